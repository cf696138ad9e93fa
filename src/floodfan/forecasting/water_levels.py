"""A forecast's water levels: its rating, its members as levels, and the exceedance probability of each warning stage.

The rating is the configured one, or else one that is fitted to the record's own levels and flows.
"""

from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import BasinConfig, RatingCurve, WarningStage
from floodfan.domain.rating import (
    convert_flows_by_time,
    flow_to_level,
    level_to_flow,
    select_curve,
    validate_warning_levels,
)
from floodfan.utils.errors import InputError

FITTED_RATING_DAYS = 5 * 365  # older pairs are dropped, because channels change
HIGH_FLOW_QUANTILE = 0.95
MAX_SCATTER_M = 0.3

_MIN_PAIR_COUNT = 100
_FLOW_BIN_COUNT = 40
_MIN_BIN_SIZE = 5
_SCATTER_QUANTILE = 0.9
_SCATTER_SCORE = 1.645  # that quantile of the magnitude of a standard normal variate
_MAX_DEVIATION_M = 1  # a larger residual is another datum
_MAX_SCATTER_FRACTION = 0.1  # of the curve's range of levels
_MIN_FLOOD_FRACTION = 0.5  # of the median annual peak, which a fitted curve must reach

_MIN_RECENT_COUNT = 3  # of the observations that determine a shift of the rating
_MAX_UNCONFIRMED_SHIFT_M = 0.3
_INVERSION_POINT_COUNT = 201
_NEAR_WARNING_MARGIN_M = 0.5
_NEAR_WARNING_FLOW_FRACTION = 0.8


class Rating(NamedTuple):
    curve: RatingCurve
    scatter_m: float  # the 90% quantile of a fitted curve's absolute residuals in high flow; NaN if it is configured
    deviation_m: float = 0  # the standard deviation of any curve's residuals in high flow; 0 without recorded pairs
    high_flow_m3s: float = 1  # the lowest of those flows


class LevelEnsemble(NamedTuple):
    members: pd.DataFrame  # m, as (valid time, member)
    current_level_m: float  # observed, or from the rating; NaN without an observation
    rating_residual_m: float  # of the last level that was observed with a flow
    shift_m: float  # added to the rating's levels, at the current flow
    max_rated_level_m: float  # higher levels are extrapolated
    scatter_m: float  # as in `Rating`
    is_level_observed: bool  # whether `current_level_m` was observed, and not derived from the flow
    curve: RatingCurve
    shift_flow_m3s: float  # above this flow, `shift_m` decays

    def convert_to_level(self, flow_m3s: np.ndarray) -> np.ndarray:
        """Return the levels in m, by the shifted rating that gave `members`."""
        return _apply_shifted_rating(self.curve, flow_m3s, self.shift_m, self.shift_flow_m3s)

    def convert_to_flow(self, level_m: float) -> float:
        """Return the least flow in m³/s that gives `level_m`, by the shifted rating that gave `members`."""
        unshifted_m = level_m + abs(self.shift_m) * np.linspace(-1, 1, _INVERSION_POINT_COUNT)
        flows_m3s = level_to_flow(self.curve, unshifted_m)
        levels_m = self.convert_to_level(flows_m3s)
        return float(np.interp(level_m, np.maximum.accumulate(levels_m), flows_m3s))


def select_rating(fitted: Basin, basin: Basin, reference: Basin | None = None) -> Rating | None:
    """Return the rating in use at the last row of `basin`, given the scheme's `fitted` record.

    The flows of `reference`, by default `fitted`, show what is typical of the river. They may be simulated, so they are
    never paired with a level.
    """
    reference = fitted if reference is None else reference
    config = basin.config
    if config.rating:
        curve = select_curve(config.rating, basin.times[-1])
        if not np.isnan(reference.flow_m3s).all():
            validate_warning_levels(config.levels_m, curve, reference.flow_m3s)
        return Rating(curve, np.nan, *_measure_configured_scatter(fitted, config))
    if np.isnan(basin.level_m).all() and np.isnan(fitted.level_m).all():
        return None
    return fit_plausible_rating(collect_pairs(fitted, basin), reference, config)


def collect_pairs(fitted: Basin, basin: Basin) -> pd.DataFrame:
    """Return the columns level and flow by time, up to the end of `basin`, which takes precedence over `fitted`."""
    tables = [
        pd.DataFrame({"level": record.level_m, "flow": record.flow_m3s}, record.times) for record in (basin, fitted)
    ]
    pairs = pd.concat([table[table.flow > 0].dropna()[: basin.times[-1]] for table in tables])
    return pairs[~pairs.index.duplicated()]


def find_first_rating_time(pairs: pd.DataFrame, reference: Basin) -> pd.Timestamp | None:
    """Return the time from which `pairs` are numerous enough for a rating, and reach a flood. It may be never."""
    flow_m3s = pairs.flow.sort_index()
    flood_counts = (flow_m3s >= _MIN_FLOOD_FRACTION * reference.median_annual_peak_m3s).cumsum()
    flood_counts = flood_counts.iloc[_MIN_PAIR_COUNT - 1 :]
    return next(iter(flood_counts.index[flood_counts > _MIN_BIN_SIZE / 2][:1]), None)


def fit_plausible_rating(pairs: pd.DataFrame, reference: Basin, config: BasinConfig) -> Rating | None:
    """Return the result of `fit_rating`, or None if it makes a warning level of `config` implausible."""
    try:
        if rating := fit_rating(pairs, reference):
            validate_warning_levels(config.levels_m, rating.curve, reference.flow_m3s)
    except InputError:  # the fitted curve may be at fault, which must not prevent the forecast of flow
        return None
    return rating


def fit_rating(pairs: pd.DataFrame, reference: Basin) -> Rating | None:
    """Return a rating through the recent ones of `pairs`, which `collect_pairs` gives, for the river of `reference`.

    Return None if the pairs are few or reach no flood, or if backwater, loops or a new datum leave no single curve.
    """
    pairs = pairs[pairs.index > pairs.index.max() - pd.Timedelta(days=FITTED_RATING_DAYS)]
    if len(pairs) < _MIN_PAIR_COUNT:
        return None
    highest_times = pairs.flow.nlargest(_MIN_BIN_SIZE).index
    sorted_pairs = pairs.sort_index()
    high_flow_mask = sorted_pairs.flow >= pairs.flow.quantile(HIGH_FLOW_QUANTILE)
    min_top_flow_m3s = _MIN_FLOOD_FRACTION * reference.median_annual_peak_m3s

    for curve in _iterate_candidate_curves(pairs, highest_times):
        residuals_m = sorted_pairs.level - flow_to_level(curve, sorted_pairs.flow.to_numpy())
        scatter_m = float(residuals_m[high_flow_mask].abs().quantile(_SCATTER_QUANTILE))
        peak_residual_m = residuals_m[highest_times].abs().nlargest(2).iloc[-1]  # one outlier is tolerated
        recent_residual_m = residuals_m[~high_flow_mask].tail(count_recent_steps(reference)).median()
        tolerance_m = min(MAX_SCATTER_M, _MAX_SCATTER_FRACTION * np.ptp(curve.level_m))
        if (
            scatter_m <= tolerance_m
            and peak_residual_m <= 2 * tolerance_m
            and abs(recent_residual_m) <= MAX_SCATTER_M
            and curve.flow_m3s[-1] >= min_top_flow_m3s
        ):
            return Rating(curve, scatter_m, scatter_m / _SCATTER_SCORE, pairs.flow.quantile(HIGH_FLOW_QUANTILE))
    return None


def find_levels_behind_flows(basin: Basin, rows: np.ndarray, rating: Rating | None) -> np.ndarray:
    """Return those of `rows` whose level agrees with their flow by `rating`. If that flow is wrong, so is the level."""
    if rating is None:
        return rows[:0]
    return rows[abs(basin.level_m[rows] - flow_to_level(rating.curve, basin.flow_m3s[rows])) <= MAX_SCATTER_M]


def compute_levels(history: Basin, rating: Rating, flow_m3s: pd.DataFrame) -> LevelEnsemble:
    """Return the levels of the (valid time, member) `flow_m3s`, for a forecast from the last row of `history`.

    The rating is shifted by its residual over the last day. That shift decays as the flow rises.
    """
    curve = rating.curve
    recent_rows = slice(-count_recent_steps(history), None)
    recent_m3s = history.flow_m3s[recent_rows]
    recent_m = history.level_m[recent_rows]
    paired_mask = ~np.isnan(recent_m) & (recent_m3s > 0)
    residuals_m = recent_m[paired_mask] - flow_to_level(curve, recent_m3s[paired_mask])
    shift_m = _estimate_shift_m(residuals_m)
    reference_m3s = np.median(recent_m3s[paired_mask]) if paired_mask.any() else 1.0

    levels_m = _apply_shifted_rating(curve, flow_m3s.to_numpy(), shift_m, reference_m3s)
    is_level_observed = bool(np.isfinite(recent_m[-1]))
    current_level_m = recent_m[-1] if is_level_observed else flow_to_level(curve, recent_m3s[-1:])[0] + shift_m
    return LevelEnsemble(
        members=pd.DataFrame(levels_m, flow_m3s.index, flow_m3s.columns),
        current_level_m=float(current_level_m),
        rating_residual_m=float(residuals_m[-1]) if len(residuals_m) else 0.0,
        shift_m=shift_m,
        max_rated_level_m=curve.level_m[-1],
        scatter_m=rating.scatter_m,
        is_level_observed=is_level_observed,
        curve=curve,
        shift_flow_m3s=float(reference_m3s),
    )


def compute_stage_probabilities(
    history: Basin,
    flow_m3s: pd.DataFrame,
    levels: LevelEnsemble | None,
    level_so_far_m: float | None,
    flow_so_far_m3s: float | None,
) -> pd.DataFrame:
    """Return a row for each warning stage of `history`: its level and flow, and the probability of exceeding it.

    `flow_m3s` is (valid time, member). A stage is assessed by its level if it has one and there are `levels`, and
    otherwise by its flow. The values "so far" are those of an unfinished step after `history`.
    """
    stage_levels_m, stage_flows_m3s = list_stage_thresholds(history.config)
    rows = {}
    for stage in get_args(WarningStage):
        if stage not in stage_levels_m and stage not in stage_flows_m3s:
            continue
        stage_m = stage_levels_m.get(stage, np.nan)
        stage_m3s = stage_flows_m3s.get(stage, np.nan)
        if levels is not None and stage in stage_levels_m:
            is_by_level = True
            probability = (levels.members.max() > stage_m).mean()
            is_exceeded = levels.current_level_m > stage_m
        else:
            is_by_level = False
            probability = np.nan if np.isnan(stage_m3s) else (flow_m3s.max() > stage_m3s).mean()
            # An observed level can be compared without a rating.
            is_exceeded = bool(history.level_m[-1] > stage_m or history.flow_m3s[-1] > stage_m3s)
            is_exceeded |= flow_so_far_m3s is not None and flow_so_far_m3s > stage_m3s
        is_exceeded |= level_so_far_m is not None and level_so_far_m > stage_m
        rows[stage] = stage_m, stage_m3s, is_by_level, probability, is_exceeded
    columns = ["level_m", "flow_m3s", "by_level", "chance", "passed_now"]
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="stage"), columns)


def count_recent_steps(basin: Basin) -> int:
    """Return the number of latest observations that show whether a rating still holds."""
    return max(basin.count_steps(days=1), _MIN_RECENT_COUNT)


def _measure_configured_scatter(fitted: Basin, config: BasinConfig) -> tuple[float, ...]:
    """Return `deviation_m` and `high_flow_m3s` from the latest pairs of `fitted`, or nothing if they are few."""
    rows = np.flatnonzero((fitted.flow_m3s > 0) & ~np.isnan(fitted.level_m))
    if len(rows) < _MIN_PAIR_COUNT:
        return ()
    rows = rows[rows > rows[-1] - fitted.count_steps(days=FITTED_RATING_DAYS)]
    high_flow_m3s = float(np.quantile(fitted.flow_m3s[rows], HIGH_FLOW_QUANTILE))
    rows = rows[fitted.flow_m3s[rows] >= high_flow_m3s]
    residuals_m = fitted.level_m[rows] - convert_flows_by_time(
        fitted.config.rating or config.rating, fitted.times[rows], fitted.flow_m3s[rows]
    )
    deviation_m = float(np.quantile(abs(residuals_m), _SCATTER_QUANTILE)) / _SCATTER_SCORE
    return (round(deviation_m, 6), high_flow_m3s) if deviation_m <= _MAX_DEVIATION_M else ()


def _iterate_candidate_curves(pairs: pd.DataFrame, highest_times: pd.Index) -> Iterator[RatingCurve]:
    """Yield the curve through all `pairs`, then those without each of the highest.

    Flood flows are sparse, so one outlier among them moves even a median.
    """
    for dropped_times in ([], *([time] for time in highest_times)):
        if curve := _fit_curve(pairs.drop(dropped_times)):
            yield curve


def _fit_curve(pairs: pd.DataFrame) -> RatingCurve | None:
    """Join the medians of bins of equal width in the square root of flow. A sparse bin extends downward."""
    pairs = pairs.sort_values("flow", ascending=False)
    sqrt_flows = np.sqrt(pairs.flow.to_numpy())
    bin_width = (sqrt_flows[_MIN_BIN_SIZE] - sqrt_flows[-1]) / _FLOW_BIN_COUNT
    bins = np.zeros(len(pairs), int)
    start = 0
    while start < len(pairs):
        bins[start:] -= 1
        start = max(start + _MIN_BIN_SIZE, int((-sqrt_flows).searchsorted(bin_width - sqrt_flows[start], "right")))
    medians = pairs.groupby(bins).median()
    points = medians.groupby(medians.level.cummax().round(3)).flow.mean().drop_duplicates()
    return RatingCurve(level_m=points.index.tolist(), flow_m3s=points.tolist()) if len(points) > 2 else None


def _apply_shifted_rating(
    curve: RatingCurve, flow_m3s: np.ndarray, shift_m: float, shift_flow_m3s: float
) -> np.ndarray:
    return flow_to_level(curve, flow_m3s) + shift_m * np.sqrt(shift_flow_m3s / np.maximum(flow_m3s, shift_flow_m3s))


def _estimate_shift_m(residuals_m: np.ndarray) -> float:
    """One entry error must not move the levels, and a failed sensor must not cancel a warning."""
    shift_m = float(np.median(residuals_m)) if len(residuals_m) else 0.0
    is_confirmed_rise = shift_m > 0 and len(residuals_m) >= _MIN_RECENT_COUNT
    return shift_m if abs(shift_m) <= _MAX_UNCONFIRMED_SHIFT_M or is_confirmed_rise else 0.0


def list_stage_thresholds(config: BasinConfig) -> tuple[dict[WarningStage, float], dict[WarningStage, float]]:
    """Return the stages' levels and flows. By default, `near_warning` is derived from `warning`."""
    levels_m = dict(config.levels_m)
    flows_m3s = dict(config.flows_m3s)
    if "near_warning" not in levels_m | flows_m3s:
        if "warning" in levels_m:
            levels_m["near_warning"] = round(levels_m["warning"] - _NEAR_WARNING_MARGIN_M, 6)
        if "warning" in flows_m3s:
            flows_m3s["near_warning"] = round(flows_m3s["warning"] * _NEAR_WARNING_FLOW_FRACTION, 6)
    return levels_m, flows_m3s
