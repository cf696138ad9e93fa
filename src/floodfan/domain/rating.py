"""Conversion between level and flow by rating curves.

Between its points a curve is linear, as a bureau's table is interpolated. Beyond them the square root of flow is linear
in level, which approximates a natural channel.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import RatingCurve, WarningStage
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_EXTRAPOLATION_BASE_FRACTION = 0.2  # of a curve's level range, over which the slope at each end is measured
_LOW_WATER_QUANTILE = 0.25
_MIN_WARNING_HEADROOM_M = 10  # a warning level may be at least this far above the highest recorded level


def build_curve_settings(points: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the value of the setting `rating` for `points`, which has the columns start, level and flow.

    Of several levels with zero flow, only the highest belongs to a curve.
    """
    curves = []
    for start, rows in points.dropna(subset=["level", "flow"]).drop_duplicates().groupby("start", dropna=False):
        rows = rows.sort_values("level")
        rows = rows[(rows.flow != 0) | (rows.flow.shift(-1) != 0)]
        curve = {} if pd.isna(start) else {"start": start.isoformat()}
        curves.append(curve | {"level_m": rows.level.tolist(), "flow_m3s": rows.flow.tolist()})
    return curves


def select_curve(curves: Sequence[RatingCurve], time: pd.Timestamp) -> RatingCurve:
    """Return the curve that applies at `time`."""
    curves = _sort_by_start(curves)
    return curves[_find_curve_indices(curves, pd.DatetimeIndex([time]))[0]]


def apply_rating(
    curves: Sequence[RatingCurve], times: pd.DatetimeIndex, level_m: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flow in m³/s for each of `level_m` by the curve of its time, and a mask of the extrapolated flows."""
    curves = _sort_by_start(curves)
    curve_indices = _find_curve_indices(curves, times)
    flow_m3s = np.empty(len(times))
    is_extrapolated = np.empty(len(times), bool)
    for index, curve in enumerate(curves):
        mask = curve_indices == index
        curve_level_m = level_m[mask]
        flow_m3s[mask] = level_to_flow(curve, curve_level_m)
        is_extrapolated[mask] = (curve_level_m > curve.level_m[-1]) | (curve_level_m < curve.level_m[0])
    return flow_m3s, is_extrapolated


def convert_flows_by_time(curves: Sequence[RatingCurve], times: pd.DatetimeIndex, flow_m3s: np.ndarray) -> np.ndarray:
    """Return the level in m for each of `flow_m3s`, by the curve of its time."""
    curves = _sort_by_start(curves)
    levels_m = np.array([flow_to_level(curve, flow_m3s) for curve in curves])
    return levels_m[_find_curve_indices(curves, times), np.arange(len(times))]


def find_rated_flows(basin: Basin) -> np.ndarray:
    """Return a mask of the flows that the configured rating gave when `basin` was read.

    A record does not mark them, but such a flow equals the curve's value for its level. Resampling, as to a daily mean,
    breaks that equality. A flow then counts if the record has rated flows, unless it is rounded, as a reported one is.
    """
    is_paired = ~np.isnan(basin.flow_m3s + basin.level_m)
    if not basin.config.rating or not is_paired.any():
        return np.zeros(len(basin), bool)
    rated_m3s, _ = apply_rating(basin.config.rating, basin.times, basin.level_m)
    is_unrounded = is_paired & (basin.flow_m3s != basin.flow_m3s.round(3))
    return np.isclose(basin.flow_m3s, rated_m3s, rtol=1e-9, atol=0) | (basin.has_rated_flows & is_unrounded)


def level_to_flow(curve: RatingCurve, level_m: np.ndarray) -> np.ndarray:
    """Return the flow in m³/s for `level_m`, which may have any shape."""
    sqrt_flows = np.sqrt(curve.flow_m3s)
    clipped_m = np.clip(level_m, curve.level_m[0], curve.level_m[-1])
    is_above = level_m > clipped_m
    slope = np.where(is_above, *_compute_end_slopes(curve))
    sqrt_flow = np.where(is_above, sqrt_flows[-1], sqrt_flows[0]) + slope * (level_m - clipped_m)
    interpolated_m3s = np.interp(level_m, curve.level_m, curve.flow_m3s)
    return np.where(level_m == clipped_m, interpolated_m3s, np.maximum(sqrt_flow, 0) ** 2)


def flow_to_level(curve: RatingCurve, flow_m3s: np.ndarray) -> np.ndarray:
    """Return the level in m for `flow_m3s`, which may have any shape."""
    clipped_m3s = np.clip(flow_m3s, curve.flow_m3s[0], curve.flow_m3s[-1])
    slope = np.where(flow_m3s > clipped_m3s, *_compute_end_slopes(curve))
    return np.interp(flow_m3s, curve.flow_m3s, curve.level_m) + (np.sqrt(flow_m3s) - np.sqrt(clipped_m3s)) / slope


def get_level_range_m(curves: Sequence[RatingCurve]) -> tuple[float, float]:
    """Return the lowest and the highest level of all `curves`."""
    return min(curve.level_m[0] for curve in curves), max(curve.level_m[-1] for curve in curves)


def find_implausible_levels(curves: Sequence[RatingCurve], level_m: np.ndarray) -> np.ndarray:
    """Return a mask of the levels that must be entry errors, or on another datum.

    Those are above the level range of `curves` by more than twice its height, or below it by more than its height.
    """
    low_m, high_m = get_level_range_m(curves)
    return (level_m < 2 * low_m - high_m) | (level_m > 3 * high_m - 2 * low_m)


def validate_warning_levels(levels_m: Mapping[WarningStage, float], curve: RatingCurve, flow_m3s: np.ndarray) -> None:
    """Raise `InputError` if one of `levels_m` is implausible for a river with the recorded `flow_m3s`.

    With an entry error or another datum, a warning would be issued always or never.
    """
    low_m, high_m = flow_to_level(curve, np.nanquantile(flow_m3s, [_LOW_WATER_QUANTILE, 1]))
    max_level_m = high_m + max(2 * (high_m - low_m), _MIN_WARNING_HEADROOM_M)
    for stage, level_m in levels_m.items():
        if not low_m < level_m < max_level_m:
            raise InputError(
                Message("records.implausible_warning_level", stage=stage, level_m=level_m, low_m=low_m, high_m=high_m)
            )


def describe_rated_flows(count: int) -> Message:
    """Return the note for `count` flows that were computed from levels. `Timeline.has_rated_flows` detects it."""
    return Message("records.rated_flows", count=count)


def _compute_end_slopes(curve: RatingCurve) -> tuple[float, float]:
    """Return d√flow/dlevel at the top and at the bottom. The slope of two close points would be mostly rounding."""
    levels_m = curve.level_m
    sqrt_flows = np.sqrt(curve.flow_m3s)
    base_m = _EXTRAPOLATION_BASE_FRACTION * (levels_m[-1] - levels_m[0])
    below_top, above_bottom = np.interp([levels_m[-1] - base_m, levels_m[0] + base_m], levels_m, sqrt_flows)
    return (sqrt_flows[-1] - below_top) / base_m, (above_bottom - sqrt_flows[0]) / base_m


def _sort_by_start(curves: Sequence[RatingCurve]) -> list[RatingCurve]:
    return sorted(curves, key=lambda curve: curve.start or "")


def _find_curve_indices(sorted_curves: Sequence[RatingCurve], times: pd.DatetimeIndex) -> np.ndarray:
    """The first curve also applies before its start."""
    return pd.DatetimeIndex([curve.start for curve in sorted_curves[1:]]).searchsorted(times, side="right")
