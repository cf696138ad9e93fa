"""The distribution of each rule's errors, widened so that its interval holds on new cases and in high water."""

from typing import NamedTuple

import numpy as np

from floodfan.level_rules.cases import Cases
from floodfan.level_rules.features import Feature
from floodfan.level_rules.round_numbers import find_roundest

MEMBER_COUNT = 200

_HIGH_WATER_QUANTILE = 0.95
_EXTREME_QUANTILE = 0.99
_SPLIT_QUANTILES = 0.915, 0.945
_MIN_CHANGE_RATIO = 2  # of the mean absolute change in high water to that of all cases, for it to grow with the level
_PERIOD_DAYS = 60
_PERIOD_INFLATION = 3  # over the number of periods that a rule's cases are from
_POOLED_WEIGHT = 10  # in independent cases
_MIN_HIGH_WATER_CASE_COUNT = 5
_HIGH_WATER_PRIOR_WEIGHT = 10  # in independent cases
_MAX_HIGH_WATER_FACTOR = 9
_TAIL_PROBABILITIES = 0.05, 0.95
_MEMBER_PROBABILITIES = (np.arange(MEMBER_COUNT) + 0.5) / MEMBER_COUNT


class HighWater(NamedTuple):
    """How the training cases behave at high levels."""

    level: float  # from which a case is in high water
    extreme_level: float  # a rule with a case this high may fire beyond the training range
    scale_index: int | None  # if changes grow with the level, the feature that measures its height
    split_level: float | None  # in that case, the round level above which cases have their own rules
    period_steps: float  # of a period within which cases may belong to one flood or season

    def find_required_scale_index(self, levels: np.ndarray) -> int | None:
        """Return the feature that must scale the errors of a rule whose cases start from `levels`, if any."""
        return self.scale_index if levels.max() >= self.extreme_level else None


def analyze_high_water(features: tuple[Feature, ...], cases: Cases, steps_per_day: float) -> HighWater:
    level, extreme_level = np.quantile(cases.current_levels, [_HIGH_WATER_QUANTILE, _EXTREME_QUANTILE], method="lower")
    magnitudes = abs(cases.changes)
    grows_with_level = magnitudes[cases.current_levels >= level].mean() > _MIN_CHANGE_RATIO * magnitudes.mean()
    height_index = next((index for index, feature in enumerate(features) if feature.kind == "above_base"), 0)
    has_height = cases.feature_values[:, height_index].min() >= 0
    scale_index = height_index if grows_with_level and has_height else None
    low, high = np.quantile(cases.current_levels, _SPLIT_QUANTILES, method="lower")
    split_level = find_roundest(low, high) if grows_with_level and low < high else None
    return HighWater(level, extreme_level, scale_index, split_level, _PERIOD_DAYS * steps_per_day)


def estimate_residuals(
    errors: np.ndarray, rule_indices: np.ndarray, cases: Cases, high_water: HighWater, correlated_case_count: float
) -> np.ndarray:
    """Return the sorted, equally likely residuals (rule, member), from the standardised `errors` (case,) of `cases`.

    Every rule must occur in `rule_indices` (case,). `correlated_case_count` cases count as one independent case.
    """
    masks = [rule_indices == rule for rule in range(rule_indices.max() + 1)]
    sizes = np.array([abs(errors[mask]).mean() for mask in masks])
    pooled_shape = np.quantile(errors / np.where(sizes > 0, sizes, 1)[rule_indices], _MEMBER_PROBABILITIES)
    residuals = []
    for mask, size in zip(masks, sizes, strict=True):
        pooled_fraction = _POOLED_WEIGHT / (_POOLED_WEIGHT + mask.sum() / correlated_case_count)
        # A new error is below the i-th of n with the probability i / (n + 1), which is Weibull's plotting position.
        own_members = np.quantile(errors[mask], _MEMBER_PROBABILITIES, method="weibull")
        members = (1 - pooled_fraction) * own_members + pooled_fraction * (size or sizes.mean()) * pooled_shape
        median = np.median(members)
        high_water_errors = errors[mask & (cases.current_levels >= high_water.level)]
        deviations = _widen_tails(members - median, high_water_errors - median, correlated_case_count)
        # Errors on the training cases understate those on new ones, the more so the fewer floods they are from.
        period_count = len(np.unique(cases.rows[mask] // high_water.period_steps))
        residuals.append(median + deviations * (1 + _PERIOD_INFLATION / period_count))
    return np.array(residuals)


def _widen_tails(deviations: np.ndarray, high_water_errors: np.ndarray, correlated_case_count: float) -> np.ndarray:
    """Scale each half of `deviations`, whose median is 0, toward covering `high_water_errors`. Neither is narrowed."""
    if len(high_water_errors) < _MIN_HIGH_WATER_CASE_COUNT:
        return deviations
    bounds = np.quantile(deviations, _TAIL_PROBABILITIES)
    required_bounds = np.quantile(high_water_errors, _TAIL_PROBABILITIES, method="weibull")
    ratios = np.divide(required_bounds, bounds, out=np.ones(2), where=bounds != 0)
    weight = 1 / (1 + _HIGH_WATER_PRIOR_WEIGHT * correlated_case_count / len(high_water_errors))
    factors = np.clip(1 + weight * (ratios - 1), 1, _MAX_HIGH_WATER_FACTOR)
    return deviations * np.where(deviations < 0, *factors)
