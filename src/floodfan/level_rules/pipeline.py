"""From a record to rules: fit them on its earlier part, and validate them on the rest."""

import math
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from floodfan import __version__
from floodfan.assimilation.level_screening import find_level_spikes, remove_level_spikes, screen_levels
from floodfan.domain.basin import SERIES_NAMES
from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme
from floodfan.level_rules.cases import Cases
from floodfan.level_rules.config import DEFAULT_MAX_TREE_RULE_COUNT, RuleConfig
from floodfan.level_rules.features import Feature, compute_features, impute_missing, select_donors, select_features
from floodfan.level_rules.fitted_rules import (
    COMPARED_SCORE_NAMES,
    MODEL_TREE_PREFIX,
    FittedRules,
    Validation,
    compare_rules,
    count_distinct_days,
    count_rule_support,
    is_comparable,
    score_periods,
)
from floodfan.level_rules.model_selection import RuleLearner, select_rule_list
from floodfan.level_rules.predictor import (
    RulePredictor,
    build_forecast_table,
    compute_training_ranges,
    find_lower_bound,
    get_future_levels,
)
from floodfan.level_rules.readable_rules import Splits, learn_readable_rules
from floodfan.level_rules.spread import analyze_high_water
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, nest_progress

_HOLDOUT_FRACTION = 0.3
_MIN_TRAINING_DAYS = 250
_MIN_TRAINING_LEAD_TIMES = 20
_MAX_STORAGE_TO_LIMIT_RATIO = 100
_MAX_LIMIT_DISTANCE_RATIO = 10  # of the nearest class limit from the target's values, to their range
_MIN_LEVEL_RANGE = 1e-3  # in the target's unit


class _TrainingData(NamedTuple):
    record: LevelRecord  # without spikes
    learner: RuleLearner
    cases: Cases
    table: np.ndarray  # (case, feature), with NaN for a missing value
    observed_table: np.ndarray  # (step with a level, feature)
    donors: np.ndarray
    forecaster: Forecaster | None


class _LaterCases(NamedTuple):
    rows: np.ndarray  # (case,): the issue times
    start_rows: np.ndarray  # (case,): of the last accepted level, from which the forecast starts
    table: np.ndarray  # (case, feature)
    suspect_times: pd.DatetimeIndex


class _Fit(NamedTuple):
    record: LevelRecord  # without spikes and unused columns
    predictor: RulePredictor
    candidates: pd.DataFrame
    hindcast: pd.DataFrame  # of the training cases
    splits: Splits | None  # of readable rules


def fit_rules(
    record: LevelRecord,
    config: RuleConfig,
    *,
    until: pd.Timestamp | date | None,
    scheme: FittedScheme | None,
    earlier: FittedRules | None,
    progress: Progress,
) -> FittedRules:
    """Fit rules to `record` up to and including `until`, and validate them on the later rows.

    If there are no later cases, a holdout fit is validated on the latest cases, and the rules are refitted on all.

    until: a date includes every row of that day.
    scheme: supplies features. Its record must end before the validation period.
    earlier: rules to compare the new ones with.
    """
    if scheme and len(scheme.record.config.subbasins) > 1:
        raise InputError(Message("level_rules.scheme_has_subbasins"))
    if scheme and record.series.rain_mm.isna().all():
        raise InputError(
            Message("level_rules.column_empty", source=record.name, column="rain_mm", period=record.period)
        )
    forecaster = scheme.forecaster if scheme else None
    calibration_record = record if until is None else record.until(until)
    _validate_training_record(calibration_record, config)
    _validate_class_limits(record, config)
    needs_holdout = bool(_find_case_rows(record, config)[-1] < len(calibration_record))
    if needs_holdout:
        record = calibration_record
        case_rows = _find_case_rows(record, config)
        validation_start = int(case_rows[int(len(case_rows) * (1 - _HOLDOUT_FRACTION))])
    else:
        validation_start = len(calibration_record)
    if scheme and scheme.record.times[-1] >= record.times[validation_start]:
        raise InputError(
            Message(
                "level_rules.scheme_overlaps_validation",
                scheme_end=scheme.record.get_label(-1),
                validation_start=record.get_label(validation_start),
            )
        )

    # The matrices are small, and the BLAS thread count could change the last bit of a sum.
    with threadpool_limits(1, "blas"):
        first_progress = nest_progress(progress, Message("level_rules.progress_holdout")) if needs_holdout else progress
        data = _prepare_training_data(record.head(validation_start), config, forecaster, None, first_progress)
        fit = _fit_rule_list(data, None, first_progress)
        later_cases = _prepare_later_cases(fit, record, validation_start)
        validation = _validate_fit(fit, record, later_cases, refitted=needs_holdout)
        if config.tree == "readable":
            validation = _add_model_tree_scores(validation, data, record, later_cases, first_progress)
        if needs_holdout:
            final_progress = nest_progress(progress, Message("level_rules.progress_final"))
            # Readable rules keep their conditions, so that each has its hit rate from the validation.
            features = None if fit.splits is None else fit.predictor.features
            data = _prepare_training_data(calibration_record, config, forecaster, features, final_progress)
            fit = _fit_rule_list(data, fit.splits, final_progress)
        changes = None
        if earlier and is_comparable(earlier, record, config):
            changes = compare_rules(earlier, fit.predictor, calibration_record, fit.hindcast)
        elif earlier:
            fit = fit._replace(record=fit.record.with_note(Message("level_rules.earlier_rules_not_comparable")))
    return FittedRules(
        record=fit.record,
        predictor=fit.predictor,
        rule_support=count_rule_support(fit.record, config, fit.hindcast, len(fit.predictor.rules)),
        candidates=fit.candidates,
        validation=validation,
        scheme=scheme,
        scheme_model_version=FORECAST_MODEL_VERSION if scheme else None,
        changes=changes,
        version=__version__,
    )


def _prepare_training_data(
    record: LevelRecord,
    config: RuleConfig,
    forecaster: Forecaster | None,
    features: tuple[Feature, ...] | None,
    progress: Progress,
) -> _TrainingData:
    """Without `features`, they are selected from `record`."""
    record = remove_level_spikes(record)
    _validate_training_record(record, config)
    rows = _find_case_rows(record, config)
    progress(Message("level_rules.progress_features"), 0)
    if features is None:
        features, table = select_features(record, config, forecaster)
    else:
        table = compute_features(features, record, range(len(record)), config, forecaster)
    observed_table = table[~np.isnan(record.level)]
    table = table[rows]
    donors = select_donors(table)
    future_levels = get_future_levels(record, config.lead_steps)[rows]
    cases = Cases(rows, impute_missing(table, donors, 1)[:, 0], record.level[rows], future_levels)
    if config.tree.startswith("class") and np.ptp(config.classify(future_levels)) == 0:
        raise InputError(
            Message(
                "level_rules.single_class",
                period=record.period,
                column=record.target,
                minimum=future_levels.min(),
                maximum=future_levels.max(),
            )
        )

    cases_per_day = len(rows) / count_distinct_days(record.times[rows])
    steps_per_day = record.count_steps(days=1)
    cases_per_lead = max(cases_per_day * config.lead_steps / steps_per_day, 1)
    learner = RuleLearner(config, features, cases_per_day, cases_per_lead, steps_per_day)
    return _TrainingData(record, learner, cases, table, observed_table, donors, forecaster)


def _fit_rule_list(data: _TrainingData, splits: Splits | None, progress: Progress) -> _Fit:
    """`splits` are those of earlier readable rules, whose conditions the new ones then have."""
    learner = data.learner
    config = learner.config
    if config.tree == "readable":
        progress(Message("level_rules.progress_searching"), 0)
        rules, splits = learn_readable_rules(
            learner.features,
            data.cases,
            analyze_high_water(learner.features, data.cases, learner.steps_per_day),
            max_rules=config.max_rules,
            correlated_case_count=math.sqrt(learner.cases_per_day * learner.cases_per_lead),
            splits=splits,
        )
        candidates = pd.DataFrame([{"tree": "readable", "max_rules": config.max_rules, "crps": np.nan, "chosen": True}])
    else:
        rules, candidates = select_rule_list(learner, data.cases, progress)
    predictor = RulePredictor(
        config=config,
        features=learner.features,
        rules=rules,
        donors=data.donors,
        training_ranges=compute_training_ranges(data.observed_table, data.cases, rules, data.record),
        lower_bound=find_lower_bound(data.record),
        forecaster=data.forecaster,
    )
    record = _drop_unused_columns(data.record, predictor)
    return _Fit(
        record, predictor, candidates, build_forecast_table(predictor, record, data.cases.rows, data.table), splits
    )


def _prepare_later_cases(fit: _Fit, record: LevelRecord, start: int) -> _LaterCases:
    """Return a case for each level of `record` from the row `start`, as quality control left it at that time."""
    screened, _, spike_rows = screen_levels(record, fit.record)
    rows = start + np.flatnonzero(~np.isnan(record.level[start:]))
    is_used = ~np.isnan(screened.level)
    first_row = int(np.flatnonzero(is_used[: start + 1])[-1])
    table = fit.predictor.compute_feature_values(screened, range(first_row, len(record)))
    for row in spike_rows:
        if row >= first_row:
            series = screened.series.copy()
            series.loc[record.times[row], record.target] = record.level[row]
            table[row - first_row] = fit.predictor.compute_feature_values(
                replace(record, series=series), range(row, row + 1)
            )
            is_used[row] = True
    used_rows = np.flatnonzero(is_used)
    start_rows = used_rows[used_rows.searchsorted(rows, side="right") - 1]
    is_suspect = find_level_spikes(record) | (np.isnan(screened.level) & ~np.isnan(record.level))
    return _LaterCases(rows, start_rows, table[start_rows - first_row], record.times[is_suspect])


def _validate_fit(fit: _Fit, record: LevelRecord, cases: _LaterCases, *, refitted: bool) -> Validation:
    hindcast = build_forecast_table(fit.predictor, record, cases.rows, cases.table, start_rows=cases.start_rows)
    return score_periods(fit.predictor.config, fit.hindcast, hindcast, cases.suspect_times, refitted=refitted)


def _add_model_tree_scores(
    validation: Validation, data: _TrainingData, record: LevelRecord, cases: _LaterCases, progress: Progress
) -> Validation:
    """Add the size and the scores of the rules that tree="model" gives on the same cases."""
    config = replace(data.learner.config, tree="model", max_rules=DEFAULT_MAX_TREE_RULE_COUNT)
    fit = _fit_rule_list(data._replace(learner=replace(data.learner, config=config)), None, progress)
    rules = fit.predictor.rules
    scores = _validate_fit(fit, record, cases, refitted=validation.refitted).scores[list(COMPARED_SCORE_NAMES)]
    scores = scores.assign(rules=len(rules), conditions=rules.condition_counts.max(), terms=rules.term_counts.max())
    return replace(validation, scores=validation.scores.join(scores.add_prefix(MODEL_TREE_PREFIX)))


def _drop_unused_columns(record: LevelRecord, predictor: RulePredictor) -> LevelRecord:
    used_columns = {feature.column for feature in predictor.features}
    used_columns.update(record.pool_columns.values())
    used_columns.update(SERIES_NAMES if predictor.forecaster else ["rain_mm"])
    unused_columns = [column for column in record.series if column not in used_columns]
    if not unused_columns:
        return record
    note = Message("level_rules.columns_unused", columns=unused_columns)
    return replace(record, series=record.series.drop(columns=unused_columns)).with_note(note)


def _find_case_rows(record: LevelRecord, config: RuleConfig) -> np.ndarray:
    return np.flatnonzero(~np.isnan(record.level + get_future_levels(record, config.lead_steps)))


def _validate_class_limits(record: LevelRecord, config: RuleConfig) -> None:
    """Refuse limits in another unit or datum than the target's, with which every forecast would be in one class."""
    minimum, maximum = np.nanmin(record.level), np.nanmax(record.level)
    details = {"column": record.target, "minimum": minimum, "maximum": maximum}
    is_storage = record.target == record.pool_columns.get("storage")
    if is_storage and config.class_limits[-1] < np.nanmedian(record.level) / _MAX_STORAGE_TO_LIMIT_RATIO:
        raise InputError(Message("level_rules.limits_below_storage", **details))
    distance = min(max(minimum - limit, limit - maximum) for limit in config.class_limits)
    if distance > 0 and record.converted_from_unit:
        raise InputError(Message("level_rules.limits_in_source_unit", unit=record.converted_from_unit, **details))
    if distance > _MAX_LIMIT_DISTANCE_RATIO * (maximum - minimum):
        raise InputError(Message("level_rules.limits_far_from_record", **details))


def _validate_training_record(record: LevelRecord, config: RuleConfig) -> None:
    for column in (record.target, "rain_mm") if config.future_rain == "observed" else (record.target,):
        if record.series[column].isna().all():
            raise InputError(
                Message("level_rules.column_empty", source=record.name, column=column, period=record.period)
            )
    rows = _find_case_rows(record, config)
    day_count = count_distinct_days(record.times[rows])
    min_days = max(_MIN_TRAINING_DAYS, math.ceil(_MIN_TRAINING_LEAD_TIMES * config.lead_steps * record.step_h / 24))
    if day_count < min_days:
        raise InputError(
            Message(
                "level_rules.record_too_short",
                period=record.period,
                column=record.target,
                day_count=day_count,
                min_days=min_days,
            )
        )
    if np.ptp(record.level[rows]) < _MIN_LEVEL_RANGE:
        value = record.level[rows[0]]
        raise InputError(
            Message("level_rules.target_constant", period=record.period, column=record.target, value=value)
        )
