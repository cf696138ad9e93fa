"""Validation of a whole record, and of later data against the record that a model was fitted on.

These checks raise `InputError` for mistakes that no single value reveals: a wrong unit, station or time convention.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import find_gaps
from floodfan.domain.timeline import DAY_S, HOUR_S, Timeline
from floodfan.preprocessing.lag_regression import find_complete_rows, fit_lag_regression
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import MAX_UTC_OFFSET_H

_MAX_MISSING_FRACTION_WITHOUT_ZERO = 0.2
_MAX_DAILY_PET_MM = 50
_MAX_MEAN_DAILY_PET_MM = 12  # over a year; pans in hot deserts stay below it
_MAX_PET_RATIO = 3  # to the fitted record's mean in that season
_PET_TOLERANCE_MM_PER_DAY = 3
_TEMPERATURE_TOLERANCE_C = 8  # beyond the fitted record's extremes in that season
_MIN_CORRELATION_DAYS = 90
_MIN_RANK_CORRELATION = 0.7
_MIN_UNIT_CHECK_DAYS = 7
_MAX_FLOW_CORRECTION_RATIO = 4

# Detection of values that are repeated at shifted times
_MIN_MATCH_COUNT = 3
_MIN_MATCH_FRACTION = 0.8
_MAX_COMPARED_ROW_COUNT = 2000

# Detection of a changed lag between rain and flow. docs/methods/data_preparation.md has the method.
SUSPECT_SHIFT_EVIDENCE = 1.0
_CLEAR_SHIFT_EVIDENCE = 4.0
_MAX_REGRESSION_ROW_COUNT = 20_000
_MIN_FLOWS_PER_LAG = 4  # in the fitted record, for a regression that is not mostly noise
_MAX_CACHED_RECORD_COUNT = 16
_RECENT_DAYS = 365
_MIN_SHIFT_H = 5
_RESPONSE_H = 72
_ANTECEDENT_HALF_LIFE_DAYS = 10
_BLOCK_DAYS = 3
_MAX_RESPONSE_GAIN = 3
_ERROR_FLOOR_RATIO = 1.5  # to a block's typical variance, so that low-flow periods contribute no evidence


class RainShift(NamedTuple):
    hours: float = 0  # by which the rain is late
    evidence: float = 0


def validate_dry_steps(name: str | Message, column: str, rain_mm: np.ndarray) -> None:
    """Reject rain that has several gaps and no zero, since its dry steps were omitted. One gap is a failed gauge."""
    is_often_missing = np.count_nonzero(np.isnan(rain_mm)) > _MAX_MISSING_FRACTION_WITHOUT_ZERO * len(rain_mm)
    if is_often_missing and not (rain_mm == 0).any() and len(find_gaps(rain_mm)) > 1:
        raise InputError(Message("records.dry_steps_omitted", name=name, column=column))


def validate_evaporation_per_step(basin: Basin) -> None:
    """Reject evaporation that is not a total per step. It is measured daily, and tables often repeat that total."""
    is_valid = ~np.isnan(basin.pet_mm)
    days, times_of_day_s = np.divmod(basin.times.as_unit("s").asi8[is_valid], DAY_S)
    day_starts = np.flatnonzero(np.diff(days, prepend=days[:1] - 1))
    if len(day_starts) >= 7 and len(pd.unique(times_of_day_s)) <= basin.count_steps(days=1) / 2:
        raise InputError(Message("records.evaporation_intermittent", name=basin.name))
    daily_mm = np.add.reduceat(basin.pet_mm[is_valid], day_starts)
    if daily_mm.max(initial=0) > _MAX_DAILY_PET_MM:
        day = basin.times[is_valid][day_starts[daily_mm.argmax()]].date()
        raise InputError(Message("records.daily_evaporation_too_large", name=basin.name, mm=daily_mm.max(), day=day))
    if len(daily_mm) >= 365 and daily_mm.mean() > _MAX_MEAN_DAILY_PET_MM:
        raise InputError(Message("records.annual_evaporation_too_large", name=basin.name, mm=365 * daily_mm.mean()))


def validate_compatible(basin: Basin, fitted: Basin) -> None:
    """Reject a `basin` that cannot be joined to the record that a scheme was `fitted` on."""
    basin.validate_same_axis(fitted)
    _validate_same_basin(basin, fitted)
    _validate_evaporation_range(basin, fitted)
    validate_temperature_range(basin.name, basin.times, basin.temp_c, fitted)
    if basin.times[0] > fitted.times[-1] or basin.times[-1] < fitted.times[0]:
        return  # the other checks compare values at the same times
    for column in ("rain_mm", "flow_m3s"):
        new = pd.Series(getattr(basin, column), basin.times.as_unit("s").asi8)
        earlier = pd.Series(getattr(fitted, column), fitted.times.as_unit("s").asi8)
        validate_overlap(basin.name, column, new, earlier, basin.axis.step_s)
    fitted_m3s = pd.Series(fitted.flow_m3s, fitted.times)
    validate_same_river(basin, basin.flow_m3s, fitted_m3s)
    _validate_flow_unit(basin, fitted_m3s)


def validate_temperature_range(name: str | Message, times: pd.DatetimeIndex, temp_c: np.ndarray, fitted: Basin) -> None:
    """Reject a mean of `temp_c` far outside the range of `fitted` in the months of `times`.

    Winter temperatures in °F are within the physical limits, and would melt all the snow.
    """
    is_valid = ~np.isnan(temp_c)
    if not (fitted.has_temperature and is_valid.any()):
        return
    monthly_extremes = pd.Series(fitted.temp_c).groupby(fitted.times.month).agg(["min", "max"])
    min_c, max_c = monthly_extremes.reindex(times.month[is_valid]).mean()
    mean_c = temp_c[is_valid].mean()
    if mean_c < min_c - _TEMPERATURE_TOLERANCE_C or mean_c > max_c + _TEMPERATURE_TOLERANCE_C:
        raise InputError(Message("records.temperature_mismatch", name=name, mean_c=mean_c, min_c=min_c, max_c=max_c))


def validate_same_river(record: Timeline, values: np.ndarray, fitted: pd.Series) -> None:
    """Reject the flows or levels `values` of `record` if they are uncorrelated with `fitted`, indexed by time.

    Over a season of overlap, a corrected record still has a high rank correlation with the original.
    """
    min_pair_count = record.count_steps(days=_MIN_CORRELATION_DAYS)
    if len(values) < min_pair_count:
        return
    pairs = pd.DataFrame({"new": values, "fitted": fitted.reindex(record.times).to_numpy()}).dropna()
    has_overlap = len(pairs) >= min_pair_count and (pairs.nunique() > 10).all()
    if has_overlap and pairs.corr("spearman").iloc[0, 1] < _MIN_RANK_CORRELATION:
        raise InputError(Message("records.different_river", name=record.name))


def validate_overlap(name: str, column: str, new: pd.Series, earlier: pd.Series, step_s: int) -> None:
    """Reject `new` values that repeat `earlier` ones at shifted times. Both are indexed by seconds, in order."""
    new = new.dropna()
    earlier = earlier.dropna()
    # Rounded values recur by coincidence. A real shift also conflicts with the known values at the same times.
    if (new - earlier.reindex(new.index)).abs().gt(1e-6 * new.abs()).sum() < _MIN_MATCH_COUNT:
        return
    is_distinctive = (new > 0) & (new.diff() != 0) & (new.index <= earlier.index[-1] + DAY_S)
    new = new[is_distinctive].tail(_MAX_COMPARED_ROW_COUNT)
    shifts_s = np.arange(-DAY_S, DAY_S + 1, step_s)
    times_s = new.index.to_numpy() - shifts_s[:, None]
    indices = earlier.index.to_numpy().searchsorted(times_s).clip(max=len(earlier) - 1)
    is_present = earlier.index.to_numpy()[indices] == times_s
    is_match = is_present & np.isclose(earlier.to_numpy()[indices], new.to_numpy(), rtol=1e-6, atol=0)
    match_counts = is_match.sum(axis=1)
    best_index = int(match_counts.argmax())
    if (
        new[is_match[best_index]].nunique() >= _MIN_MATCH_COUNT
        and match_counts[best_index] >= _MIN_MATCH_FRACTION * is_present[best_index].sum()
        and match_counts[best_index] > 2 * match_counts[len(shifts_s) // 2]
    ):
        shift = _describe_shift(shifts_s[best_index] / HOUR_S)
        raise InputError(Message("records.values_repeated_with_shift", name=name, column=column, shift=shift))


def validate_lag(basin: Basin, fitted: Basin) -> None:
    """Reject a `basin` whose lag between rain and flow clearly differs from that of the `fitted` record.

    Data that declare a time convention of their own are not checked.
    """
    if (basin.config.daily_stamp, basin.config.stamps) != (fitted.config.daily_stamp, fitted.config.stamps):
        return
    shift = find_rain_shift(basin, fitted)
    if shift.evidence > _CLEAR_SHIFT_EVIDENCE:
        raise InputError(Message("records.rain_lag_changed", name=basin.name, shift=_describe_shift(shift.hours)))


@lru_cache(maxsize=1)  # a forecast's verdict, status and summary each call it
def find_rain_shift(basin: Basin, fitted: Basin) -> RainShift:
    """Return the shift of the rain of `basin` that best explains its rises, in the steps that `fitted` lacks.

    The change in log flow is regressed on lagged rain in `fitted`. The regression then predicts the changes in `basin`,
    with the rain at each shift. The evidence sums the log ratio of squared errors over blocks of a few days, so that
    one unusual storm has little weight.
    """
    basin = basin.select_rows(slice(-basin.count_steps(days=_RECENT_DAYS), None))
    is_unseen = (basin.times > fitted.times[-1]) | (basin.times < fitted.times[0])
    lag_count = max(round(_RESPONSE_H / max(basin.step_h, 1)), 6)
    if is_unseen.sum() <= 2 * lag_count or np.isfinite(fitted.flow_m3s).sum() < _MIN_FLOWS_PER_LAG * lag_count:
        return RainShift()
    offset_m3s, weights, change_variance = _fit_record_response(fitted, lag_count)

    max_shift = int(np.ceil(MAX_UTC_OFFSET_H / basin.step_h))
    shifts = np.arange(-max_shift, max_shift + 1)
    shifts = np.r_[0, shifts[abs(shifts) * basin.step_h >= _MIN_SHIFT_H]]
    response = np.convolve(_compute_effective_rain(basin), weights, "valid")
    response = np.pad(response, (lag_count - 1 + max_shift, max_shift), constant_values=np.nan)
    predictions = np.lib.stride_tricks.sliding_window_view(response, len(basin))[max_shift + shifts]
    change = _compute_log_flow_change(basin, offset_m3s)
    is_valid = is_unseen & np.isfinite(change) & np.isfinite(predictions).all(axis=0)
    block_steps = max(basin.count_steps(days=_BLOCK_DAYS), 5)
    error_floor = _ERROR_FLOOR_RATIO * block_steps * change_variance
    if not is_valid.any() or not error_floor > 0:
        return RainShift()

    predictions = predictions[:, is_valid]
    change = change[is_valid]
    blocks = np.flatnonzero(is_valid) // block_steps
    gains = (predictions @ change / np.maximum((predictions**2).sum(axis=1), 1e-12)).clip(0, _MAX_RESPONSE_GAIN)
    block_errors = np.array([np.bincount(blocks, errors) for errors in (change - gains[:, None] * predictions) ** 2])
    losses = np.log(block_errors + error_floor).sum(axis=1)
    return RainShift(float(shifts[losses.argmin()] * basin.step_h), float(losses[0] - losses.min()))


def _validate_same_basin(basin: Basin, fitted: Basin) -> None:
    code = basin.config.station_code or ""
    fitted_code = fitted.config.station_code or ""
    numbers = {code.lstrip("0"), fitted_code.lstrip("0")}
    if len(numbers) > 1 and all(number.isdigit() for number in numbers):
        raise InputError(Message("records.station_mismatch", name=basin.name, station=code, fitted_station=fitted_code))
    if basin.area_km2 != fitted.area_km2:
        raise InputError(
            Message("records.area_mismatch", name=basin.name, area_km2=basin.area_km2, fitted_km2=fitted.area_km2)
        )
    if basin.inflow_reaches != fitted.inflow_reaches:
        raise InputError(Message("records.inflows_mismatch", name=basin.name))
    if _get_subbasin_geometry(basin) != _get_subbasin_geometry(fitted):
        raise InputError(Message("records.subbasins_mismatch", name=basin.name))


def _get_subbasin_geometry(basin: Basin) -> list[tuple[float, int]]:
    return [(subbasin.area_km2, subbasin.reaches) for subbasin in basin.config.subbasins]


def _validate_evaporation_range(basin: Basin, fitted: Basin) -> None:
    is_valid = ~np.isnan(basin.pet_mm)
    steps_per_day = basin.count_steps(days=1)
    if is_valid.sum() < steps_per_day:
        return
    is_fitted = ~np.isnan(fitted.pet_mm)
    fitted_months = fitted.months[is_fitted]
    counts, totals_mm = (np.bincount(fitted_months, weights, 13) for weights in (None, fitted.pet_mm[is_fitted]))
    months = basin.months[is_valid]
    months = months[counts[months] > 0]
    expected_mm = steps_per_day * np.mean(totals_mm[months] / counts[months]) if len(months) else np.nan
    actual_mm = steps_per_day * basin.pet_mm[is_valid].mean()
    if actual_mm > _MAX_PET_RATIO * expected_mm + _PET_TOLERANCE_MM_PER_DAY:
        raise InputError(
            Message("records.evaporation_mismatch", name=basin.name, actual_mm=actual_mm, expected_mm=expected_mm)
        )


def _validate_flow_unit(basin: Basin, fitted: pd.Series) -> None:
    fitted_m3s = fitted.reindex(basin.times).to_numpy()
    is_paired = (basin.flow_m3s > 0) & (fitted_m3s > 0)
    if is_paired.sum() < basin.count_steps(days=_MIN_UNIT_CHECK_DAYS):
        return
    ratio = np.median(basin.flow_m3s[is_paired] / fitted_m3s[is_paired])
    if not 1 / _MAX_FLOW_CORRECTION_RATIO < ratio < _MAX_FLOW_CORRECTION_RATIO:
        raise InputError(Message("records.flow_unit_mismatch", name=basin.name, ratio=ratio))


def _compute_effective_rain(basin: Basin) -> np.ndarray:
    """Return the rain weighted by that of the preceding weeks, as a proxy for runoff."""
    half_life = basin.count_steps(days=_ANTECEDENT_HALF_LIFE_DAYS)
    return basin.rain_mm * np.sqrt(pd.Series(basin.rain_mm).ewm(halflife=half_life).mean().to_numpy())


def _compute_log_flow_change(basin: Basin, offset_m3s: float) -> np.ndarray:
    return np.diff(np.log(basin.flow_m3s + offset_m3s), prepend=np.nan)


@lru_cache(maxsize=_MAX_CACHED_RECORD_COUNT)
def _fit_record_response(fitted: Basin, lag_count: int) -> tuple[float, np.ndarray, float]:
    """Return the offset in m³/s of the log flow, the weight of each lag of rain, and the variance of the changes."""
    offset_m3s = np.nanmean(fitted.flow_m3s) / 10
    training = fitted.select_rows(slice(-_MAX_REGRESSION_ROW_COUNT, None))
    change = _compute_log_flow_change(training, offset_m3s)
    rain = _compute_effective_rain(training)
    is_used = np.isfinite(change) & find_complete_rows(rain, lag_count)
    return offset_m3s, fit_lag_regression(rain, change, is_used, lag_count).weights, pd.Series(change).var()


def _describe_shift(shift_h: float) -> Message:
    if shift_h > 0:
        return Message("records.later_by", hours=shift_h)
    return Message("records.earlier_by", hours=-shift_h)
