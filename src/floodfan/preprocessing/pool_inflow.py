"""A reservoir's inflow from its water balance, inflow = d(storage)/dt + release. See docs/methods/reservoirs.md.

Every result depends only on the readings up to its own time, and on none that is more than `MEMORY_DAYS` older.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.observations import Spans
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeGrid
from floodfan.utils.units import compute_m3s_per_mm

MEMORY_DAYS = 60

# The release between reports
_MAX_ROUTINE_SPACING_S = 25 * HOUR_S
_MAX_RELEASE_HOLD_S = 30 * DAY_S

# The noise of a reading
_NOISE_WINDOW = "16D"
_NOISE_QUANTILE = 0.3  # below the median, so that floods in the window do not raise it
_HALF_NORMAL_QUANTILE = 0.3853  # at `_NOISE_QUANTILE`
_MIN_NOISE_SAMPLE_COUNT = 3
_MAX_DIFFERENCE_SPAN_S = 4 * DAY_S
_MAX_RESOLUTION_FRACTION = 0.01  # of the storage
_WIND_CORRELATION_S = 6 * HOUR_S
_MAX_WIND_NOISE_RATIO = 3  # to the noise between consecutive readings

# Screening
_MAX_READING_SPACING_S = 7 * DAY_S
_OUTLIER_Z = 10
_MIN_SCREENING_SAMPLE_COUNT = 10
_INITIAL_TOLERANCE_FRACTION = 5e-3  # of the storage, until the noise is known
_MIN_TOLERANCE_FRACTION = 2e-4
_RELEASE_ERROR_FRACTION = 0.2
_MAX_UNFORCED_GROWTH = 1.5  # of the inflow between two readings
_MAX_CONFIRMED_GROWTH = 10  # after a withheld rise
_MIN_HOURLY_RECESSION = 0.3
_MIN_RISE_TIME_S = 4 * HOUR_S  # in which the inflow can rise to the intensity of the rain
_MIN_STUCK_JUMP_FRACTION = 0.02  # of the storage

# Smoothing
_LONGEST_WINDOW_S = 48 * HOUR_S
_LONGEST_WINDOW_MIN_STEPS = 6
_WINDOW_RATIO = 3
_SUBDAILY_RESIDUAL_Z = 2
_DAILY_RESIDUAL_Z = 1  # at this step the estimated noise includes much of the inflow's own variation
_MAX_EXTRAPOLATION_S = 45 * 60  # a longer one overshoots a sharp peak
_EXTRAPOLATION_Z = 40
_DEFICIT_MEMORY_S = 5 * DAY_S
_MAX_SPACING_GROWTH = 1.5
_MAX_STEADY_CHANGE_FRACTION = 0.2


class PoolReadings(NamedTuple):
    """At most one reading for each step, in order of time. The arrays have shape (reading,)."""

    rows: np.ndarray  # the step that contains each reading, or that ends at it
    times_s: np.ndarray
    storage_m3: np.ndarray


class ReleaseMeans(NamedTuple):
    """The mean release over the interval that ends at each of some times; NaN if it is not known throughout."""

    late_m3s: np.ndarray  # if each gate moved at the time of its report
    early_m3s: np.ndarray  # if it moved just after the previous report, where the times leave that open


class ScreenedReadings(NamedTuple):
    """The result of `screen_readings`. The arrays have shape (reading,)."""

    inflow_m3s: np.ndarray  # the mean since the previous trusted reading; NaN if unknown or withheld
    is_trusted: np.ndarray
    noise_m3: np.ndarray  # the standard deviation of a reading's error; 0 until it can be estimated


def select_readings(grid: TimeGrid, times_s: np.ndarray, storage_m3: np.ndarray) -> PoolReadings:
    """Return the last reading in each step of `grid`, unless it is less than half a step after the previous one."""
    rows = grid.edges_s.searchsorted(times_s) - 1
    indices = np.flatnonzero((np.diff(rows, append=-2) != 0) & (rows >= 0) & (rows < grid.step_count))
    indices = indices[np.diff(times_s[indices], prepend=-np.inf) >= grid.step_s / 2]
    return PoolReadings(rows[indices], times_s[indices], storage_m3[indices])


def compute_max_rise_m3s(rain_mm: np.ndarray, upstream_m3s: np.ndarray, area_km2: float, step_s: int) -> np.ndarray:
    """Return the rise of the inflow within each step that the recent rain and the (step, inflow) flows can explain."""
    rain_m3s = rain_mm * compute_m3s_per_mm(area_km2, step_s / HOUR_S) * min(step_s / _MIN_RISE_TIME_S, 1)
    forcing_m3s = pd.Series(np.nan_to_num(rain_m3s) + np.nansum(upstream_m3s, axis=1))
    return forcing_m3s.rolling(max(DAY_S // step_s, 3), min_periods=1).max().to_numpy()


def smooth_inflow(grid: TimeGrid, readings: PoolReadings, screened: ScreenedReadings) -> np.ndarray:
    """Return the non-negative inflow in m³/s, with shape (step,). It is NaN in a step without a usable reading.

    At a daily step it is the day's mean, and otherwise an estimate for the end of the step.
    """
    inflow_m3s = np.full(grid.step_count, np.nan)
    is_valid = ~np.isnan(screened.inflow_m3s)
    rows = readings.rows[is_valid]
    if len(rows) == 0:
        return inflow_m3s
    step_s = grid.step_s
    # A reading's mean applies to all steps since the previous one. Those steps feed the filter, and get no result.
    step_counts = np.diff(rows, prepend=rows[0] - 1)
    smoothed_m3s = screened.inflow_m3s[is_valid].repeat(step_counts)
    noise_m3s = screened.noise_m3[is_valid].repeat(step_counts) / step_s
    max_residual_m3s = noise_m3s * (_DAILY_RESIDUAL_Z if step_s == DAY_S else _SUBDAILY_RESIDUAL_Z)
    window_steps = max(_LONGEST_WINDOW_S // step_s, _LONGEST_WINDOW_MIN_STEPS)
    while window_steps > 2:  # a line passes through two points
        smoothed_m3s = _shrink_to_trend(smoothed_m3s, window_steps, max_residual_m3s)
        window_steps = round(window_steps / _WINDOW_RATIO)
    if step_s < DAY_S:
        smoothed_m3s = _extrapolate_to_step_end(smoothed_m3s, noise_m3s, step_s)
    smoothed_m3s = _carry_deficits(smoothed_m3s, _DEFICIT_MEMORY_S // step_s)
    inflow_m3s[rows] = np.add.reduceat(smoothed_m3s, step_counts.cumsum() - step_counts) / step_counts
    inflow_m3s[readings.rows[_find_unresolved_intervals(readings, screened, step_s)]] = np.nan
    return inflow_m3s


# The release


def find_release_expiries_s(reports: Spans) -> np.ndarray:
    """Return the time until which each of the instantaneous `reports` holds, if no other follows.

    A source that reports at a fixed interval, or repeats an unchanged value, has failed when it is silent. Any other
    reports only changes.
    """
    spacings_s = np.diff(reports.ends_s, prepend=np.nan)
    is_repeated = np.diff(reports.values, prepend=np.nan) == 0
    holds_s = np.select(
        [is_repeated, spacings_s == _shift(spacings_s)],
        [np.maximum(2 * spacings_s, _MAX_ROUTINE_SPACING_S), 2 * spacings_s],
        _MAX_RELEASE_HOLD_S,
    )
    return reports.ends_s + np.minimum(holds_s, _MAX_RELEASE_HOLD_S).astype(np.int64)


def average_release(reports: Spans, means: Spans, times_s: np.ndarray) -> ReleaseMeans:
    """Return the mean release between consecutive `times_s`, from sorted `means`, or else instantaneous `reports`.

    A report holds until the next. A release that keeps rising or falling, as over a spillway, is linear between two
    reports, unless one of `times_s` lies between them: its result must not depend on the later report.
    """
    stated_m3s = _average_spans(means, times_s)
    if len(reports.values) == 0:
        return ReleaseMeans(stated_m3s, stated_m3s)
    starts_s = reports.ends_s
    next_starts_s = np.r_[starts_s[1:], starts_s[-1] + _MAX_RELEASE_HOLD_S]
    changes_m3s = np.diff(reports.values, append=reports.values[-1])
    is_bracketed = (times_s.searchsorted(starts_s, side="right") == times_s.searchsorted(next_starts_s)) & (
        next_starts_s - starts_s <= _MAX_ROUTINE_SPACING_S
    )
    is_linear = is_bracketed & (changes_m3s * _shift(changes_m3s) > 0)
    ends_s = np.where(is_bracketed, next_starts_s, np.minimum(next_starts_s, find_release_expiries_s(reports)))
    late_m3s = reports.values + changes_m3s * is_linear / 2
    early_m3s = late_m3s + changes_m3s * (is_bracketed & ~is_linear)
    return ReleaseMeans(
        *(
            np.where(np.isnan(stated_m3s), _average_spans(Spans(starts_s, ends_s, values), times_s), stated_m3s)
            for values in (late_m3s, early_m3s)
        )
    )


def _average_spans(spans: Spans, times_s: np.ndarray) -> np.ndarray:
    """Return the mean of disjoint `spans` over the interval that ends at each of `times_s`, if they cover it."""
    if len(spans.values) == 0:
        return np.full(len(times_s), np.nan)
    indices = np.maximum(spans.starts_s.searchsorted(times_s, side="right") - 1, 0)
    lengths_s = spans.lengths_s
    elapsed_s = np.clip(times_s - spans.starts_s[indices], 0, lengths_s[indices])
    covered_s = np.r_[0, lengths_s.cumsum()][indices] + elapsed_s
    volumes_m3 = np.r_[0, (spans.values * lengths_s).cumsum()][indices] + spans.values[indices] * elapsed_s
    durations_s = np.diff(times_s, prepend=np.nan)
    is_covered = np.diff(covered_s, prepend=np.nan) == durations_s
    return np.where(is_covered, np.diff(volumes_m3, prepend=np.nan) / durations_s, np.nan)


# Noise and outliers


def screen_readings(readings: PoolReadings, release: ReleaseMeans, max_rise_m3s: np.ndarray) -> ScreenedReadings:
    """Return the mean inflow up to each of `readings`, without those whose jump neither noise nor rain explains.

    At its own time, a mistyped reading cannot be told from the onset of a flood whose rain was not recorded. So it is
    withheld, and the next reading either confirms it or is differenced against the one before it.

    Args:
        release: between the readings.
        max_rise_m3s: as from `compute_max_rise_m3s`, with shape (step,).
    """
    storage_m3 = readings.storage_m3
    durations_s = np.diff(readings.times_s, prepend=np.nan)
    durations_s[durations_s > _MAX_READING_SPACING_S] = np.nan
    net_m3s = np.diff(storage_m3, prepend=np.nan) / durations_s
    # A gate that moved between two reports did so at the time that changes the inflow least.
    low_m3s, high_m3s = np.sort([net_m3s + release.late_m3s, net_m3s + release.early_m3s], axis=0)
    direct_m3s = net_m3s + release.late_m3s
    direct_m3s = np.where(np.isnan(_shift(direct_m3s)), direct_m3s, np.clip(_shift(direct_m3s), low_m3s, high_m3s))

    volumes_m3 = direct_m3s * durations_s
    noise_m3, is_noise_known = _estimate_noise_m3(readings, volumes_m3)
    tolerance_fractions = np.where(is_noise_known, _MIN_TOLERANCE_FRACTION, _INITIAL_TOLERANCE_FRACTION)
    tolerances_m3 = np.fmax(_OUTLIER_Z * noise_m3, tolerance_fractions * _shift(storage_m3))
    tolerances_m3s = tolerances_m3 / durations_s + _RELEASE_ERROR_FRACTION * release.late_m3s
    rises_m3s = max_rise_m3s[readings.rows] * np.diff(readings.rows, prepend=0)

    def find_bounds_m3s(previous_m3s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the plausible range of an inflow after `previous_m3s`, which is by default that of a steady pool."""
        recession = _MIN_HOURLY_RECESSION ** (durations_s / HOUR_S)
        lower_m3s = np.nan_to_num(np.minimum(recession * previous_m3s, _MAX_UNFORCED_GROWTH * previous_m3s))
        base_m3s = np.where(np.isnan(previous_m3s), release.late_m3s, np.maximum(previous_m3s, 0))
        return lower_m3s - tolerances_m3s, _MAX_UNFORCED_GROWTH * base_m3s + rises_m3s + tolerances_m3s

    # The mean over two intervals, for a reading that follows an outlier.
    bridged_m3s = (volumes_m3 + _shift(volumes_m3)) / (durations_s + _shift(durations_s))
    earlier_m3s = _shift(direct_m3s, 2)
    earlier_m3s = np.where(np.isnan(earlier_m3s), release.late_m3s, earlier_m3s)
    lower_m3s, upper_m3s = find_bounds_m3s(earlier_m3s)
    follows_outlier = 2 * abs(bridged_m3s - earlier_m3s) < abs(_shift(direct_m3s) - earlier_m3s)
    can_bridge = follows_outlier & (bridged_m3s >= lower_m3s) & (bridged_m3s <= upper_m3s)

    inflow_m3s = direct_m3s
    for _ in range(2):  # the second pass compares with bridged values
        previous_m3s = _shift(inflow_m3s)
        lower_m3s, upper_m3s = find_bounds_m3s(previous_m3s)
        is_high = direct_m3s > upper_m3s
        confirms_rise = (_shift(is_high) == 1) & (direct_m3s <= _MAX_CONFIRMED_GROWTH * previous_m3s)
        is_outlier = (is_high & ~confirms_rise) | (direct_m3s < lower_m3s)
        inflow_m3s = np.where(is_outlier & can_bridge, bridged_m3s, direct_m3s)
    is_withheld = _include_repeated_outliers(storage_m3, is_outlier & ~can_bridge)
    return ScreenedReadings(np.where(is_withheld, np.nan, inflow_m3s), ~is_withheld, noise_m3)


def _include_repeated_outliers(storage_m3: np.ndarray, is_outlier: np.ndarray) -> np.ndarray:
    """A far outlier is not confirmed by the same value, such as the 0 of a failed sensor."""
    changes_m3 = np.diff(storage_m3, prepend=np.nan)
    run_starts = np.maximum.accumulate(np.where(changes_m3 != 0, np.arange(len(storage_m3)), 0))
    is_far_outlier = is_outlier & (abs(changes_m3) > _MIN_STUCK_JUMP_FRACTION * _shift(storage_m3))
    return is_outlier | is_far_outlier[run_starts]


def _estimate_noise_m3(readings: PoolReadings, volumes_m3: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard deviation of each reading's error, from earlier readings, and whether those suffice.

    `volumes_m3` is the inflow since the previous reading. The error is the largest of three: that between consecutive
    readings, that of wind set-up, which persists for hours, and that of rounding, which a steady pool hides.
    """
    times = pd.DatetimeIndex(readings.times_s.astype("M8[s]"))

    def roll(values: np.ndarray, min_count: int) -> pd.api.typing.Rolling:
        return pd.Series(values, times).rolling(_NOISE_WINDOW, min_periods=min_count, closed="left")

    def estimate_deviation_m3(differences_m3: np.ndarray) -> np.ndarray:
        quantiles_m3 = roll(abs(differences_m3), _MIN_NOISE_SAMPLE_COUNT).quantile(_NOISE_QUANTILE)
        return quantiles_m3.to_numpy() / _HALF_NORMAL_QUANTILE

    changes_m3 = abs(np.diff(readings.storage_m3, prepend=np.nan))
    has_repeats = roll(changes_m3, 1).min().to_numpy() == 0
    is_increment = (changes_m3 > 0) & (changes_m3 < _MAX_RESOLUTION_FRACTION * readings.storage_m3)
    # Delayed by one more reading, so that the jump to an outlier does not excuse the jump back.
    increments_m3 = _shift(np.where(is_increment, changes_m3, np.nan))
    resolutions_m3 = np.where(has_repeats, roll(increments_m3, 1).min(), np.nan)
    differences_m3 = _compute_third_differences(readings.times_s, volumes_m3, np.arange(len(times)) - 1)
    noise_m3 = np.fmax(estimate_deviation_m3(differences_m3), resolutions_m3 / np.sqrt(12))
    lagged_indices = readings.times_s.searchsorted(readings.times_s - _WIND_CORRELATION_S, side="right") - 1
    wind_m3 = estimate_deviation_m3(_compute_third_differences(readings.times_s, volumes_m3, lagged_indices))
    noise_m3 = np.fmax(noise_m3, np.minimum(wind_m3, _MAX_WIND_NOISE_RATIO * noise_m3))
    has_samples = roll(differences_m3, 0).count().to_numpy() >= _MIN_SCREENING_SAMPLE_COUNT
    return np.nan_to_num(noise_m3), has_samples & ~(has_repeats & np.isnan(resolutions_m3))


def _compute_third_differences(times_s: np.ndarray, volumes_m3: np.ndarray, lagged_indices: np.ndarray) -> np.ndarray:
    """Return the third divided difference of the cumulative inflow, scaled to the deviation of independent errors.

    It is 0 for an inflow that is linear in time. `lagged_indices` has the reading that precedes each, or -1.
    """
    index_columns = [np.arange(len(times_s))]
    for _ in range(3):
        index_columns.append(np.r_[lagged_indices, -1][index_columns[-1]])
    last_indices = index_columns[0]
    first_indices = index_columns[-1]
    gap_counts = np.isnan(volumes_m3).cumsum()
    is_valid = (first_indices >= 0) & (gap_counts[first_indices] == gap_counts[last_indices])
    is_valid &= times_s[last_indices] - times_s[first_indices] <= _MAX_DIFFERENCE_SPAN_S
    indices = np.column_stack(index_columns)[is_valid]
    node_times_s = times_s[indices].astype(float)
    weights = 1 / (node_times_s[:, :, None] - node_times_s[:, None, :] + np.eye(4)).prod(axis=2)
    cumulative_m3 = np.nancumsum(volumes_m3)[indices]
    differences_m3 = np.full(len(times_s), np.nan)
    differences_m3[is_valid] = np.vecdot(weights, cumulative_m3 - cumulative_m3[:, :1])
    differences_m3[is_valid] /= np.linalg.norm(weights, axis=1)
    return differences_m3


def _find_unresolved_intervals(readings: PoolReadings, screened: ScreenedReadings, step_s: int) -> np.ndarray:
    """Return a mask of the readings that end a gap. A mean over a gap is not the inflow at its end, unless steady."""
    durations_s = np.diff(readings.times_s, prepend=np.nan)
    is_gap = durations_s > _MAX_SPACING_GROWTH * np.fmax(_shift(durations_s), step_s)
    previous_m3s = _shift(screened.inflow_m3s)
    max_change_m3s = _MAX_STEADY_CHANGE_FRACTION * abs(previous_m3s) + 3 * screened.noise_m3 / _shift(durations_s)
    is_steady = abs(screened.inflow_m3s - previous_m3s) <= max_change_m3s
    return (is_gap | (durations_s > _MAX_SPACING_GROWTH * DAY_S)) & ~is_steady


# Smoothing. Each stage adds the difference of a bounded series, so it conserves the volume over any long period.


def _shrink_to_trend(inflow_m3s: np.ndarray, window_steps: int, max_residual_m3s: np.ndarray) -> np.ndarray:
    """Move the cumulative inflow towards its least-squares line over the window, by at most the residual's limit.

    Noise is within the limit, and is removed. A flood exceeds it, and passes. Volumes are in m³/s times one step.
    """
    lags = np.arange(window_steps)
    endpoint_weights = (4 * window_steps - 2 - 6 * lags) / (window_steps * (window_steps + 1))
    padded_m3s = np.pad(inflow_m3s, (window_steps - 2, 0), mode="edge")
    residuals_m3s = np.convolve(padded_m3s, 1 - endpoint_weights.cumsum()[:-1], "valid")
    shifts_m3s = residuals_m3s * max_residual_m3s / np.maximum(np.hypot(residuals_m3s, max_residual_m3s), 1e-12)
    return inflow_m3s - np.diff(shifts_m3s, prepend=0)


def _extrapolate_to_step_end(mean_m3s: np.ndarray, noise_m3s: np.ndarray, step_s: int) -> np.ndarray:
    """A step's mean lags its end by half a step. Only the flow far above the noise is extrapolated."""
    threshold_m3s = _EXTRAPOLATION_Z * noise_m3s
    excess_m3s = np.hypot(np.maximum(mean_m3s, 0), threshold_m3s) - threshold_m3s
    return mean_m3s + min(0.5, _MAX_EXTRAPOLATION_S / step_s) * np.diff(excess_m3s, prepend=excess_m3s[0])


def _carry_deficits(inflow_m3s: np.ndarray, memory_steps: int) -> np.ndarray:
    """Deduct each negative inflow from those that follow. A deficit that outlasts `memory_steps` is a real loss."""
    cumulative_m3s = np.r_[0, inflow_m3s.cumsum()]
    earlier_max_m3s = pd.Series(cumulative_m3s[:-1]).rolling(memory_steps, min_periods=1).max().to_numpy()
    return np.maximum(cumulative_m3s[1:] - earlier_max_m3s, 0)


def _shift(values: np.ndarray, lag: int = 1) -> np.ndarray:
    """Return `values` as floats, delayed by `lag` elements and padded with NaN."""
    return np.r_[np.full(lag, np.nan), values][: len(values)]
