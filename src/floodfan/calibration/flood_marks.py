"""Surveyed flood marks and lone peaks, converted to observations of the model's highest flow in a few steps."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from floodfan.calibration.flood_likelihood import NO_MARKS, FloodMarks
from floodfan.domain.basin import Basin
from floodfan.domain.rating import find_implausible_levels, level_to_flow, select_curve
from floodfan.domain.settings import FloodMark
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_MARGIN_DAYS = 2  # on each side of the stated date, which is often remembered and not measured
_MIN_WARM_UP_DAYS = 30
_MODEL_DEVIATION = 0.2  # of the logarithm of a simulated peak
# Fuller (1914), Trans. ASCE 77: an instantaneous peak is 1 + 2.66 A^-0.3 times the highest daily mean, with A in km².
_FULLER_FACTOR = 2.66
_FULLER_EXPONENT = -0.3
_MAX_PEAK_TO_RAIN_RATIO = 3  # to the heaviest rain of one step; it leaves room for snowmelt and for missed rain
_MIN_PEAK_TO_RAIN_RATIO = 1e-4
_RAIN_LOOKBACK_DAYS = 10


def resolve_flood_marks(basin: Basin, marks: Sequence[FloodMark]) -> FloodMarks:
    """Return `marks` in the order of time. Raise InputError for one that the weather of `basin` cannot explain."""
    resolved: list[tuple[int, int, float, float]] = []
    margin_steps = basin.count_steps(days=_MARGIN_DAYS)
    # A shorter step averages less of the peak away. That part of the ratio is taken as uncertain by half.
    peak_to_mean_ratio = 1 + _FULLER_FACTOR * basin.area_km2**_FULLER_EXPONENT * basin.step_h / 24
    for mark in sorted(marks, key=lambda mark: basin.to_record_time(mark.time)):
        time = basin.to_record_time(mark.time)
        day_rows = basin.times.searchsorted([time.normalize(), time.normalize() + pd.Timedelta(days=1)])
        rows = slice(max(int(day_rows[0]) - margin_steps, 0), min(int(day_rows[1]) + margin_steps, len(basin)))
        has_warm_up = basin.is_segmented or day_rows[0] >= basin.count_steps(days=_MIN_WARM_UP_DAYS)
        if not has_warm_up or basin.gap_affected_mask[slice(*day_rows)].all():
            raise InputError(
                Message("calibration.mark_without_rain", time=time.date(), period=basin.period, days=_MIN_WARM_UP_DAYS)
            )
        if resolved and rows.start < resolved[-1][1]:
            raise InputError(Message("calibration.marks_overlap", time=time.date(), days=2 * _MARGIN_DAYS))
        peak_m3s = _convert_to_flow(basin, mark, time)
        _validate_peak(basin, rows, peak_m3s / peak_to_mean_ratio, time)
        deviation = np.linalg.norm([_MODEL_DEVIATION, mark.error_percent / 100, np.log(peak_to_mean_ratio) / 2])
        resolved.append((rows.start, rows.stop, peak_m3s / peak_to_mean_ratio, float(deviation)))
    return FloodMarks(*map(np.array, zip(*resolved, strict=True))) if resolved else NO_MARKS


def _convert_to_flow(basin: Basin, mark: FloodMark, time: pd.Timestamp) -> float:
    if mark.peak_m3s is not None:
        return mark.peak_m3s
    if not basin.config.rating:
        raise InputError(Message("calibration.mark_without_rating", time=time.date()))
    level_m = np.array(mark.level_m)
    if find_implausible_levels(basin.config.rating, level_m):
        raise InputError(Message("calibration.mark_level_implausible", time=time.date(), level_m=float(level_m)))
    return float(level_to_flow(select_curve(basin.config.rating, time), level_m))


def _validate_peak(basin: Basin, rows: slice, flow_m3s: float, time: pd.Timestamp) -> None:
    """Raise InputError for a peak that indicates a wrong date or unit."""
    antecedent = slice(max(rows.start - basin.count_steps(days=_RAIN_LOOKBACK_DAYS), 0), rows.stop)
    rain_mm = float(basin.filled_rain_mm[antecedent].max())
    supply_m3s = rain_mm * basin.m3s_per_mm + basin.filled_upstream_m3s[antecedent].sum(1).max()
    may_melt = basin.has_temperature and (basin.temp_c[: rows.stop][-basin.count_steps(days=120) :] < 0).any()
    if may_melt:
        supply_m3s = max(supply_m3s, np.nanmax(basin.known_rain_mm) * basin.m3s_per_mm / _MAX_PEAK_TO_RAIN_RATIO)
    if not _MIN_PEAK_TO_RAIN_RATIO * supply_m3s < flow_m3s <= _MAX_PEAK_TO_RAIN_RATIO * supply_m3s:
        raise InputError(Message("calibration.mark_unexplained", time=time.date(), rain_mm=rain_mm))
