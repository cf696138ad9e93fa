"""Fitted rules, and the diagnostics stored with them: validation scores, support, and changes from an earlier fit."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme
from floodfan.level_rules.config import RuleConfig
from floodfan.level_rules.features import SCHEME_FEATURE_KINDS, Feature
from floodfan.level_rules.predictor import RulePredictor, build_forecast_table
from floodfan.verification.scores import build_confusion_matrix, compute_coverage, compute_ranked_probability_score

FLOOD_SEPARATION_DAYS = 7
# The scores of readable rules have these of a model tree too, and its "rules", "conditions" and "terms".
COMPARED_SCORE_NAMES = "rps", "crps", "accuracy", "coverage_90", "high_coverage_90"
MODEL_TREE_PREFIX = "model_tree_"
_MAX_FLOOD_TIME_FRACTION = 0.25
_HIGH_WATER_QUANTILE = 0.95
_MIN_JACCARD_INDEX = 0.7  # of the cases on which two rules fire, for them to match


@dataclass(frozen=True, eq=False)
class Validation:
    """The skill of rules in their calibration period and in a later one, beside that of two reference forecasts."""

    refitted: bool  # whether the saved rules were then fitted again, on both periods
    hindcast: pd.DataFrame  # of the validation period
    scores: pd.DataFrame  # a row for each period
    confusion: pd.DataFrame  # a row for each period, forecaster and observed class

    @property
    def scored_cases(self) -> pd.DataFrame:
        return select_scored_cases(self.hindcast)


class ExceedanceScores(NamedTuple):
    """How the validation cases that ended at or above a class limit were forecast, by the median and by persistence."""

    class_index: int  # of the class above the limit
    case_count: int
    hit_count: int
    false_alarm_count: int
    persistence_hit_count: int
    persistence_false_alarm_count: int
    brier_ratio: float  # the Brier score of the probabilities over that of persistence; inf if that is 0

    @property
    def beats_persistence(self) -> bool:
        """Whether the rules miss no more cases, and have both a higher threat score and a lower Brier score."""
        threat_score = self.hit_count / (self.case_count + self.false_alarm_count)
        persistence_threat_score = self.persistence_hit_count / (self.case_count + self.persistence_false_alarm_count)
        misses_no_more = self.hit_count >= self.persistence_hit_count
        return misses_no_more and threat_score > persistence_threat_score and self.brier_ratio < 1


@dataclass(frozen=True, kw_only=True)
class RuleChanges:
    """The differences between earlier rules and these. Rules are numbered from 1."""

    earlier_period: tuple[pd.Timestamp, pd.Timestamp]  # the first and last labels of their record
    earlier_form: str
    earlier_rule_count: int
    matched_rules: list[list[int]]  # pairs of a rule and the earlier rule that fires on nearly the same cases
    added_features: list[Feature]
    removed_features: list[Feature]
    class_change_fraction: float  # of the cases, on which the forecast class differs
    new_case_count: int  # the cases after the earlier rules' record
    new_case_crps: float | None  # of the earlier rules
    new_case_persistence_crps: float | None


@dataclass(frozen=True, eq=False, repr=False)
class FittedRules:
    record: LevelRecord  # that they were fitted on
    predictor: RulePredictor
    rule_support: pd.DataFrame  # a row for each rule
    candidates: pd.DataFrame  # a row for each tree that was compared
    validation: Validation
    scheme: FittedScheme | None
    scheme_model_version: int | None  # of the forecast model that computed the scheme's features in the fit
    changes: RuleChanges | None
    version: str  # of floodfan

    @property
    def config(self) -> RuleConfig:
        return self.predictor.config

    @property
    def has_changed_inputs(self) -> bool:
        """Whether a rule uses a feature of the scheme, whose forecast model has been replaced since the fit."""
        if self.scheme_model_version in (None, FORECAST_MODEL_VERSION):
            return False
        used_features = compress(self.predictor.features, self.predictor.rules.used_feature_mask)
        return any(feature.kind in SCHEME_FEATURE_KINDS for feature in used_features)

    @property
    def lead_h(self) -> float:
        return self.config.lead_steps * self.record.step_h


def count_distinct_days(times: pd.DatetimeIndex) -> int:
    return times.normalize().nunique()


def score_periods(
    config: RuleConfig,
    calibration_hindcast: pd.DataFrame,
    validation_hindcast: pd.DataFrame,
    spike_times: pd.DatetimeIndex,
    *,
    refitted: bool,
) -> Validation:
    """Score two tables from `build_forecast_table`. The forecast class is that of the median.

    Validation cases that start or end at one of `spike_times` are not scored, unless there are no others.
    """
    is_suspect = validation_hindcast.issued.isin(spike_times) | validation_hindcast.valid.isin(spike_times)
    hindcast = validation_hindcast.assign(suspect=is_suspect.astype(int))
    periods = {"calibration": calibration_hindcast, "validation": select_scored_cases(hindcast)}
    past_changes = np.sort((calibration_hindcast.observed - calibration_hindcast.now).round(9))
    scores = [{"period": period} | _compute_scores(config, cases, past_changes) for period, cases in periods.items()]
    matrices = {
        (period, forecaster): build_confusion_matrix(
            config.classify(levels), config.classify(cases.observed), config.class_count
        )
        for period, cases in periods.items()
        for forecaster, levels in (("rules", cases.q50), ("persistence", cases.now))
    }
    confusion = pd.concat(matrices, names=["period", "forecaster"]).reset_index()
    return Validation(refitted, hindcast, pd.DataFrame(scores), confusion)


def select_scored_cases(hindcast: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `hindcast` that have an outcome, without the suspect ones if there are others."""
    verifiable = hindcast.dropna(subset="observed")
    return verifiable[verifiable.suspect == verifiable.suspect.min()]


def score_exceedances(fitted: FittedRules) -> list[ExceedanceScores]:
    """Return the scores at each class limit that the validation period reached, the lowest first."""
    cases = fitted.validation.scored_cases
    scores = []
    for class_index, limit in enumerate(fitted.config.class_limits, 1):
        is_reached, is_forecast, is_persisted = (cases[column] >= limit for column in ("observed", "q50", "now"))
        probabilities = cases[[f"p{index}" for index in range(class_index, fitted.config.class_count)]].sum(axis=1)
        persistence_error = (is_persisted != is_reached).sum()
        if is_reached.any():
            scores.append(
                ExceedanceScores(
                    class_index=class_index,
                    case_count=int(is_reached.sum()),
                    hit_count=int((is_forecast & is_reached).sum()),
                    false_alarm_count=int((is_forecast & ~is_reached).sum()),
                    persistence_hit_count=int((is_persisted & is_reached).sum()),
                    persistence_false_alarm_count=int((is_persisted & ~is_reached).sum()),
                    brier_ratio=float(((probabilities - is_reached) ** 2).sum() / persistence_error)
                    if persistence_error
                    else np.inf,
                )
            )
    return scores


def compute_hit_rates(fitted: FittedRules) -> pd.DataFrame:
    """Return a row for each rule: its validation cases, and the fractions within its 90% interval and in its class.

    A refit of readable rules keeps their conditions, so these are the first fit's. Other refitted rules have no cases.
    """
    rules = fitted.predictor.rules
    cases = fitted.validation.scored_cases
    if fitted.validation.refitted and rules.form != "readable":
        cases = cases[:0]
    hits = pd.DataFrame(
        {
            "hit_rate": cases.observed.between(cases.q05, cases.q95),
            "class_hit_rate": fitted.config.classify(cases.q50) == fitted.config.classify(cases.observed),
        }
    )
    by_rule = hits.groupby(cases.rule)
    rule_numbers = pd.RangeIndex(1, len(rules) + 1)
    rates = by_rule.mean().reindex(rule_numbers).astype(float)
    rates.insert(0, "validation_cases", by_rule.size().reindex(rule_numbers, fill_value=0))
    return rates.reset_index(drop=True)


def _compute_scores(config: RuleConfig, cases: pd.DataFrame, past_changes: np.ndarray) -> dict[str, object]:
    """Return a row of scores.csv. The references are persistence, and persistence plus the sorted `past_changes`."""
    observed_class = config.classify(cases.observed)
    forecast_class = config.classify(cases.q50)
    current_class = config.classify(cases.now)
    changes_to_limits = (np.array(config.class_limits) - cases.now.to_numpy()[:, None]).round(9)
    reference_cdf = past_changes.searchsorted(changes_to_limits) / len(past_changes)
    probabilities = {
        "rps": cases[[f"p{class_index}" for class_index in range(config.class_count)]].to_numpy(),
        "persistence_rps": np.eye(config.class_count)[current_class],
        "past_changes_rps": np.diff(reference_cdf, prepend=0, append=1),
    }
    # High water is selected by the forecast: selecting by the outcome would bias the coverage.
    high_water_cases = cases[cases.q50 >= cases.q50.quantile(_HIGH_WATER_QUANTILE)]
    is_rise_observed = observed_class > current_class
    is_rise_forecast = forecast_class > current_class
    return {
        "first_issued": cases.issued.iloc[0],
        "last_issued": cases.issued.iloc[-1],
        "cases": len(cases),
        "days": count_distinct_days(pd.DatetimeIndex(cases.issued)),
        "accuracy": (forecast_class == observed_class).mean(),
        "persistence_accuracy": (current_class == observed_class).mean(),
        **{
            name: compute_ranked_probability_score(values, observed_class).mean()
            for name, values in probabilities.items()
        },
        "crps": cases.crps.mean(),
        "persistence_crps": _compute_persistence_crps(cases),
        "coverage_90": _compute_coverage_90(cases),
        "high_coverage_90": _compute_coverage_90(high_water_cases),
        "rises": int(is_rise_observed.sum()),
        "rises_foreseen": int((is_rise_observed & is_rise_forecast).sum()),
        "false_rises": int((~is_rise_observed & is_rise_forecast).sum()),
    }


def _compute_persistence_crps(cases: pd.DataFrame) -> float:
    """The CRPS of a point forecast is its absolute error."""
    return float(abs(cases.observed - cases.now).mean())


def _compute_coverage_90(cases: pd.DataFrame) -> float:
    return compute_coverage(cases.q05.to_numpy(), cases.q95.to_numpy(), cases.observed.to_numpy())


def find_flood_threshold(record: LevelRecord, config: RuleConfig) -> float:
    """Return the lowest class limit that `record` reaches less than a quarter of the time, or else the highest."""
    levels = record.level[~np.isnan(record.level)]
    rare_limits = (limit for limit in config.class_limits if (levels >= limit).mean() < _MAX_FLOOD_TIME_FRACTION)
    return next(rare_limits, config.class_limits[-1])


def count_rule_support(record: LevelRecord, config: RuleConfig, cases: pd.DataFrame, rule_count: int) -> pd.DataFrame:
    """Return a row for each rule: its cases, the distinct floods in which they began or ended, and their classes.

    `cases` is the hindcast of `record`, from `build_forecast_table`.
    """
    flood_rows = np.flatnonzero(record.level >= find_flood_threshold(record, config))
    starts_flood = np.diff(flood_rows, prepend=flood_rows[:1]) > record.count_steps(days=FLOOD_SEPARATION_DAYS)
    flood_ids = np.full(len(record), np.nan)
    flood_ids[flood_rows] = starts_flood.cumsum()
    case_flood_ids = np.fmax(*(flood_ids[record.times.get_indexer(cases[name])] for name in ("issued", "valid")))
    observed_class = config.classify(cases.observed)
    indicators = {f"ended_in_{index}": observed_class == index for index in range(config.class_count)}
    by_rule = pd.DataFrame(indicators | {"flood": case_flood_ids}).groupby(cases.rule.to_numpy())
    counts = pd.DataFrame({"cases": by_rule.size(), "floods": by_rule.flood.nunique()})
    support = counts.join(by_rule[list(indicators)].sum())
    return support.reindex(pd.RangeIndex(1, rule_count + 1, name="rule"), fill_value=0).reset_index()


def is_comparable(earlier: FittedRules, record: LevelRecord, config: RuleConfig) -> bool:
    """Return whether the `earlier` rules forecast the same quantity, from columns that `record` still has."""
    earlier_record = earlier.record
    return (
        earlier_record.target == record.target
        and earlier_record.step_h == record.step_h
        and earlier.config.lead_steps == config.lead_steps
        and earlier.config.future_rain == config.future_rain
        and (record.times[0] - earlier_record.times[0]) % record.step == pd.Timedelta(0)
        and set(earlier_record.series.select_dtypes("number")) <= set(record.series.select_dtypes("number"))
        and set(earlier_record.series) <= set(record.series)
        and earlier_record.pool_columns.items() <= record.pool_columns.items()
    )


def compare_rules(
    earlier: FittedRules, predictor: RulePredictor, record: LevelRecord, hindcast: pd.DataFrame
) -> RuleChanges:
    """Apply the `earlier` rules to the cases of `hindcast`, which `predictor` made from `record`, and compare."""
    rows = record.times.get_indexer(hindcast.issued)
    table = earlier.predictor.compute_feature_values(record, range(len(record)))[rows]
    earlier_hindcast = build_forecast_table(earlier.predictor, record, rows, table)
    intersections = pd.crosstab(hindcast.rule, earlier_hindcast.rule)
    unions = np.add.outer(intersections.sum(axis=1).to_numpy(), intersections.sum().to_numpy()) - intersections
    jaccard_indices = (intersections / unions).stack()
    matched_pairs = jaccard_indices.index[jaccard_indices >= _MIN_JACCARD_INDEX]
    features = _list_used_features(predictor)
    earlier_features = _list_used_features(earlier.predictor)
    class_differs = predictor.config.classify(earlier_hindcast.q50) != predictor.config.classify(hindcast.q50)
    new_cases = earlier_hindcast[earlier_hindcast.issued >= earlier.record.times[-1]].dropna(subset="observed")
    return RuleChanges(
        earlier_period=(earlier.record.times[0], earlier.record.times[-1]),
        earlier_form=earlier.predictor.rules.form,
        earlier_rule_count=len(earlier.predictor.rules),
        matched_rules=[[int(rule), int(earlier_rule)] for rule, earlier_rule in matched_pairs],
        added_features=[feature for feature in features if feature not in earlier_features],
        removed_features=[feature for feature in earlier_features if feature not in features],
        class_change_fraction=float(class_differs.mean()),
        new_case_count=len(new_cases),
        new_case_crps=float(new_cases.crps.mean()) if len(new_cases) else None,
        new_case_persistence_crps=_compute_persistence_crps(new_cases) if len(new_cases) else None,
    )


def _list_used_features(predictor: RulePredictor) -> list[Feature]:
    """`decimals` and `reference` are reset, because they depend on the record and must not affect equality."""
    used_features = compress(predictor.features, predictor.rules.used_feature_mask)
    return [replace(feature, decimals=0, reference=()) for feature in used_features]
