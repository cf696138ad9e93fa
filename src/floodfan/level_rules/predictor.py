"""Forecasts by a rule list: imputation of missing features, members, range checks and the table of results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from floodfan.domain.timeline import LevelRecord
from floodfan.forecasting.forecaster import Forecaster
from floodfan.level_rules.cases import Cases
from floodfan.level_rules.config import RuleConfig
from floodfan.level_rules.features import DATE_MONTH_FACTOR, Feature, compute_features, impute_missing
from floodfan.level_rules.rule_list import IMPUTATION_COUNT, RuleList
from floodfan.level_rules.spread import MEMBER_COUNT
from floodfan.trees.structure import find_first_match
from floodfan.utils.quantiles import format_quantile_column
from floodfan.utils.threads import partition_range, run_in_threads
from floodfan.verification.scores import compute_sorted_crps, compute_sorted_quantiles

_MEMBER_INDEX_Q10 = MEMBER_COUNT // 10
_MEMBER_INDEX_Q90 = MEMBER_COUNT * 9 // 10
_HINDCAST_PERCENTS = 5, 50, 95
_CHUNK_SIZE = 2000  # cases


@dataclass(frozen=True, eq=False)
class TrainingRanges:
    """The ranges of the training data. An axis `bound` holds the minimum, and then the maximum."""

    feature_ranges: np.ndarray  # (bound, feature), over all steps with a level
    rule_ranges: np.ndarray  # (bound, rule, feature), over each rule's cases
    change_range: np.ndarray  # (bound,), of the change over one lead time
    months: np.ndarray  # in which there were cases

    def compute_valid_ranges(self, rules: RuleList, feature_values: np.ndarray) -> np.ndarray:
        """Return the ranges (bound, case, feature) in which `feature_values` (case, feature) are interpolations.

        That is the fired rule's range where extrapolating its formula adds more than the width of its 80% interval,
        and otherwise the range of the whole record.
        """
        rule_indices, _, scales = rules.evaluate(feature_values, np.zeros(len(feature_values)))
        rule_ranges = self.rule_ranges[:, rule_indices]
        unscaled_widths = rules.residuals[:, _MEMBER_INDEX_Q90] - rules.residuals[:, _MEMBER_INDEX_Q10]
        interval_widths = scales * unscaled_widths[rule_indices]
        distances_outside = np.maximum(rule_ranges[0] - feature_values, feature_values - rule_ranges[1])
        extrapolations = abs(rules.coefficients[rule_indices]) * distances_outside
        is_complete = rules.count_missing_features(feature_values)[:, None] == 0
        uses_rule_range = is_complete & (extrapolations > interval_widths[:, None])
        return np.where(uses_rule_range, rule_ranges, self.feature_ranges[:, None])


def compute_training_ranges(
    feature_values: np.ndarray, cases: Cases, rules: RuleList, record: LevelRecord
) -> TrainingRanges:
    """Return the ranges of `cases`, and of `feature_values` (step, feature), for all steps of `record` with a level."""
    rule_indices = find_first_match(rules.paths, cases.feature_values)
    rule_tables = [
        cases.feature_values[rule_indices == rule] if rule in rule_indices else cases.feature_values
        for rule in range(len(rules))
    ]
    minima = [rule_table.min(axis=0) for rule_table in rule_tables]
    maxima = [rule_table.max(axis=0) for rule_table in rule_tables]
    changes = cases.future_levels - cases.current_levels
    return TrainingRanges(
        feature_ranges=np.array([np.nanmin(feature_values, axis=0), np.nanmax(feature_values, axis=0)]),
        rule_ranges=np.array([minima, maxima]),
        change_range=np.array([changes.min(), changes.max()]),
        months=np.unique(record.times[cases.rows].month),
    )


@dataclass(frozen=True, eq=False)
class RulePredictor:
    """Everything that a forecast by rules requires, apart from recent observations."""

    config: RuleConfig
    features: tuple[Feature, ...]  # the first is the target's current value
    rules: RuleList
    donors: np.ndarray  # (donor, feature)
    training_ranges: TrainingRanges
    lower_bound: float | None  # of the target
    forecaster: Forecaster | None  # of the scheme that supplies features

    def compute_feature_values(self, record: LevelRecord, rows: range) -> np.ndarray:
        """Return the features (row, feature) at `rows` of `record`, with NaN for a missing value."""
        return compute_features(self.features, record, rows, self.config, self.forecaster)

    def predict_members(self, feature_values: np.ndarray, current_levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the fired rules (case, imputation), and the sorted future levels (case, member).

        `feature_values` is (case, feature), and `current_levels` (case,).
        """
        rule_indices, locations, scales = self.rules.evaluate(feature_values, current_levels)
        members = locations[:, None] + scales[:, None] * self.rules.residuals[rule_indices]
        fired_rules = np.repeat(rule_indices[:, None], IMPUTATION_COUNT, axis=1)
        is_incomplete = self.rules.count_missing_features(feature_values) > 0
        if is_incomplete.any():
            fired_rules[is_incomplete], members[is_incomplete] = self._predict_with_imputation(
                feature_values[is_incomplete], current_levels[is_incomplete]
            )
        members = members.round(8)
        return fired_rules, members if self.lower_bound is None else np.maximum(members, self.lower_bound)

    def build_out_of_range_mask(self, feature_values: np.ndarray) -> np.ndarray:
        """Return a mask of the values of `feature_values` (case, feature) that are outside the training ranges.

        Only the features in use, those of the target, and the date are checked.
        """
        is_of_target = [
            feature.column == self.features[0].column and not feature.reference for feature in self.features
        ]
        minima, maxima = self.training_ranges.compute_valid_ranges(self.rules, feature_values)
        mask = (self.rules.used_feature_mask | is_of_target) & ((feature_values < minima) | (feature_values > maxima))
        mask[:, [feature.kind == "above_base" for feature in self.features]] &= ~mask[:, :1]  # it repeats the target
        date_index = [feature.kind for feature in self.features].index("date")
        months = feature_values[:, date_index] // DATE_MONTH_FACTOR
        mask[:, date_index] = ~np.isin(months, self.training_ranges.months)
        return mask

    def _predict_with_imputation(
        self, feature_values: np.ndarray, current_levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        imputed = impute_missing(feature_values, self.donors, IMPUTATION_COUNT).reshape(-1, feature_values.shape[1])
        results = self.rules.evaluate(imputed, current_levels.repeat(IMPUTATION_COUNT))
        fired_rules, locations, scales = (values.reshape(-1, IMPUTATION_COUNT) for values in results)
        # Each imputation takes a strided sample of its rule's sorted residuals, which spans their whole range.
        strided_residuals = self.rules.residuals.reshape(len(self.rules), -1, IMPUTATION_COUNT)
        residuals = strided_residuals[fired_rules, :, np.arange(IMPUTATION_COUNT)]
        members = locations[..., None] + scales[..., None] * residuals
        return fired_rules, np.sort(members.reshape(-1, MEMBER_COUNT))


def find_lower_bound(record: LevelRecord) -> float | None:
    """Return 0 for a target that is a flow or a storage and was never negative, and otherwise None."""
    is_quantity = record.target.endswith("_m3s") or record.target == record.pool_columns.get("storage")
    return 0.0 if is_quantity and np.nanmin(record.level) >= 0 else None


def get_future_levels(record: LevelRecord, lead_steps: int) -> np.ndarray:
    """Return the target `lead_steps` after each step of `record`, with NaN where there is none."""
    return record.series[record.target].shift(-lead_steps).to_numpy()


def build_forecast_table(
    predictor: RulePredictor,
    record: LevelRecord,
    rows: np.ndarray,
    feature_values: np.ndarray,
    percents: Sequence[float] = _HINDCAST_PERCENTS,
    *,
    start_rows: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return a forecast from each of `rows` of `record`, with the columns of forecast.csv and hindcast.csv.

    Each of `rows` must have a level. `feature_values` is (row, feature), and `percents` selects the quantiles.
    `start_rows` are those of the levels that the forecasts start from, by default `rows`.
    """
    lead_steps = predictor.config.lead_steps
    current_levels = record.level[rows if start_rows is None else start_rows]
    observed_levels = get_future_levels(record, lead_steps)[rows]
    chunks: list[dict[str, np.ndarray]] = [{} for _ in range(0, len(rows), _CHUNK_SIZE)]

    def forecast_chunks(indices: range) -> None:
        for index in indices:
            cases = slice(index * _CHUNK_SIZE, (index + 1) * _CHUNK_SIZE)
            chunks[index] = _compute_columns(
                predictor, feature_values[cases], current_levels[cases], observed_levels[cases], percents
            )

    run_in_threads(forecast_chunks, partition_range(len(chunks)))
    issue_times = record.times[rows]
    columns = {"issued": issue_times, "valid": issue_times + lead_steps * record.step, "observed": observed_levels}
    return pd.DataFrame(columns | {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]})


def _compute_columns(
    predictor: RulePredictor,
    feature_values: np.ndarray,
    current_levels: np.ndarray,
    observed_levels: np.ndarray,
    percents: Sequence[float],
) -> dict[str, np.ndarray]:
    fired_rules, members = predictor.predict_members(feature_values, current_levels)
    probabilities = predictor.config.compute_class_probabilities(members)
    quantiles = compute_sorted_quantiles(members, percents)
    return {
        **{f"p{class_index}": values for class_index, values in enumerate(probabilities.T)},
        "mean": members.mean(axis=1),
        "rule": _find_modal_rules(fired_rules, len(predictor.rules)) + 1,
        **dict(zip(map(format_quantile_column, percents), quantiles.T, strict=True)),
        "crps": compute_sorted_crps(members, observed_levels),
        "now": current_levels,
        "inputs_missing": predictor.rules.count_missing_features(feature_values),
        "inputs_beyond_range": predictor.build_out_of_range_mask(feature_values).sum(axis=1),
    }


def _find_modal_rules(fired_rules: np.ndarray, rule_count: int) -> np.ndarray:
    """Return the most frequent rule in each row of `fired_rules` (case, imputation). The first wins a tie."""
    case_count = len(fired_rules)
    cells = fired_rules + rule_count * np.arange(case_count)[:, None]
    return np.bincount(cells.ravel(), minlength=case_count * rule_count).reshape(case_count, rule_count).argmax(axis=1)
