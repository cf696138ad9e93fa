"""Level-pool routing, dS/dt = I(t) − Q(S), solved exactly for an inflow and a release that are piecewise linear.

The release Q is a target, clipped to the range from the spill to the capacity. Where Q has the slope m and the inflow
the slope r, the change x in storage obeys x' = d + r t − m x, with the initial net inflow d. Its solution is

    x(t) = d t φ₁(−m t) + r t² φ₂(−m t),    φ₁(z) = (eᶻ − 1) / z,    φ₂(z) = (φ₁(z) − 1) / z.

The solver follows it from one breakpoint of Q to the next. At a jump of Q that encloses the inflow, the storage is
constant and the release equals the inflow: the sliding solution of Filippov.
"""

import math
from typing import NamedTuple

import numpy as np

from floodfan.hydrology.simd import kernel
from floodfan.utils.compilation import compile_subroutine

# The columns of the table of segments.
SEGMENT_COLUMNS = "start_m3", "spill_m3s", "spill_slope", "capacity_m3s", "capacity_slope"
_START, _SPILL, _SPILL_SLOPE, _CAPACITY, _CAPACITY_SLOPE = range(len(SEGMENT_COLUMNS))
_MAX_SERIES_ARGUMENT = 0.01  # below it, φ₂ by its formula would lose digits
_MAX_ITERATION_COUNT = 100
_TIME_TOLERANCE = 1e-5  # relative. Newton's method squares it in the step that is applied last


class PoolSolution(NamedTuple):
    """The result of `solve_level_pool`."""

    storage_m3: np.ndarray  # (step + 1, lane), at the bounds of the steps
    release_m3s: np.ndarray  # (step + 1, lane), immediately after each bound
    max_storage_m3: np.ndarray  # (step, lane), within each step and at its bounds
    min_storage_m3: np.ndarray  # (lane,)
    peak_time_s: np.ndarray  # (lane,), the first time of the highest storage
    peak_release_m3s: np.ndarray  # (lane,)


def build_segments(starts_m3: np.ndarray, spill_m3s: np.ndarray, capacity_m3s: np.ndarray) -> np.ndarray:
    """Return the table of segments, as (segment, `SEGMENT_COLUMNS`).

    The arguments are (point,), in ascending order of storage. A repeated storage is a jump. The last two points
    continue to infinity, and nothing is released below the first. A capacity may be inf.
    """
    is_segment = np.diff(starts_m3) > 0
    widths_m3 = np.diff(starts_m3)[is_segment]
    spill_slopes = np.diff(spill_m3s)[is_segment] / widths_m3
    capacity_slopes = np.diff(np.where(np.isinf(capacity_m3s), 0, capacity_m3s))[is_segment] / widths_m3
    capacity_slopes[-1] = max(capacity_slopes[-1], spill_slopes[-1])
    segments = np.zeros((len(widths_m3) + 2, len(SEGMENT_COLUMNS)))
    segments[0, _START] = -1e300
    segments[-1, _START] = np.inf  # only ends the last segment
    for column, values in (_START, starts_m3), (_SPILL, spill_m3s), (_CAPACITY, capacity_m3s):
        segments[1:-1, column] = values[:-1][is_segment]
    segments[1:-1, _SPILL_SLOPE] = np.maximum(spill_slopes, 0)
    segments[1:-1, _CAPACITY_SLOPE] = np.maximum(capacity_slopes, 0)
    return segments


def solve_level_pool(
    segments: np.ndarray,
    times_s: np.ndarray,
    start_inflow_m3s: np.ndarray,
    end_inflow_m3s: np.ndarray,
    initial_storage_m3: np.ndarray,
    period_starts_s: np.ndarray,
    targets_m3s: np.ndarray,
    offsets_s: np.ndarray,
) -> PoolSolution:
    """Route each lane through the pool of `segments`, from `build_segments`. All values but targets must be finite.

    `times_s` is (step + 1,), the ascending bounds of the steps. The inflows are (step, lane), at each step's start and
    end. `targets_m3s` is (period, lane or 1, segment or 1); inf opens all outlets. A lane is in the last period that
    starts by its time plus its entry of `offsets_s`, or else in the first.
    """
    step_count, lane_count = start_inflow_m3s.shape
    solution = PoolSolution(
        np.empty((step_count + 1, lane_count)),
        np.empty((step_count + 1, lane_count)),
        np.empty((step_count, lane_count)),
        np.array(initial_storage_m3, float),
        np.full(lane_count, times_s[0], float),
        np.zeros(lane_count),
    )
    solution.storage_m3[0] = initial_storage_m3
    period_ends_s = np.append(period_starts_s[1:], np.inf)
    arrays = segments, times_s, start_inflow_m3s, end_inflow_m3s, period_ends_s, targets_m3s, offsets_s
    inputs = [np.require(array, float, ["C", "W"]) for array in arrays]  # one layout, so one compilation
    inputs.append(segments[:, _START].searchsorted(initial_storage_m3, "right") - 1)
    inputs.append(period_ends_s.searchsorted(times_s[0] + offsets_s, "right"))
    inputs.append(solution.storage_m3[0].copy())
    _route_lanes(*[*inputs, *solution])
    return solution


@compile_subroutine
def _find_piece(
    segments: np.ndarray, segment: int, target_m3s: float, storage_m3: float, direction: float
) -> tuple[float, float, float]:
    """Return the release, its slope, and the storage at which that slope ends, from `storage_m3` in `direction`."""
    start_m3 = segments[segment, _START]
    end_m3 = segments[segment + 1, _START]
    spill_m3s = segments[segment, _SPILL]
    spill_slope = segments[segment, _SPILL_SLOPE]
    capacity_m3s = segments[segment, _CAPACITY]
    capacity_slope = segments[segment, _CAPACITY_SLOPE]
    # The release is the capacity below `lower_m3`, the spill above `upper_m3`, and the target between them.
    lower_m3 = start_m3
    if target_m3s > capacity_m3s:
        lower_m3 = min(start_m3 + (target_m3s - capacity_m3s) / capacity_slope, end_m3)
    if storage_m3 < lower_m3 or (storage_m3 == lower_m3 and direction < 0):
        release_m3s = capacity_m3s + capacity_slope * (storage_m3 - start_m3)
        return release_m3s, capacity_slope, lower_m3 if direction > 0 else start_m3
    upper_m3 = start_m3
    if target_m3s > spill_m3s:
        upper_m3 = max(min(start_m3 + (target_m3s - spill_m3s) / spill_slope, end_m3), lower_m3)
    if storage_m3 < upper_m3 or (storage_m3 == upper_m3 and direction < 0):
        return target_m3s, 0.0, upper_m3 if direction > 0 else lower_m3
    return spill_m3s + spill_slope * (storage_m3 - start_m3), spill_slope, end_m3 if direction > 0 else upper_m3


@compile_subroutine
def _compute_change(net_m3s: float, trend: float, slope: float, duration_s: float) -> float:
    """Return x(`duration_s`), for d = `net_m3s`, r = `trend` and m = `slope`."""
    z = -slope * duration_s
    if z > -_MAX_SERIES_ARGUMENT:
        phi_2 = 1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720 + z * (1 / 5040)))))
        return duration_s * (net_m3s * (1 + z * phi_2) + trend * duration_s * phi_2)
    time_constant_s = 1 / slope
    response_s = (1 - math.exp(z)) * time_constant_s
    return net_m3s * response_s + trend * (duration_s - response_s) * time_constant_s


@compile_subroutine
def _find_arrival_s(net_m3s: float, trend: float, slope: float, duration_s: float, distance_m3: float) -> float:
    """Return when x, which increases throughout `duration_s`, equals `distance_m3`.

    The curvature of x has one sign and decays. So the root of its second-order expansion is early if x is convex, and
    that of its first-order expansion if x is concave. Newton's method converges from there.
    """
    curvature = max(trend - slope * net_m3s, 0.0)
    time_s = 2 * distance_m3 / (net_m3s + math.sqrt(net_m3s * net_m3s + 2 * curvature * distance_m3))
    for _ in range(_MAX_ITERATION_COUNT):
        change_m3 = _compute_change(net_m3s, trend, slope, time_s)
        rate_m3s = net_m3s + trend * time_s - slope * change_m3
        if not rate_m3s > 0:
            break
        correction_s = (distance_m3 - change_m3) / rate_m3s
        time_s += correction_s
        if abs(correction_s) <= _TIME_TOLERANCE * time_s:
            break
    return min(time_s, duration_s)


@kernel
def _route_lanes(
    segments: np.ndarray,
    times_s: np.ndarray,
    start_inflow_m3s: np.ndarray,
    end_inflow_m3s: np.ndarray,
    period_ends_s: np.ndarray,
    targets_m3s: np.ndarray,
    offsets_s: np.ndarray,
    segment_indices: np.ndarray,
    period_indices: np.ndarray,
    peak_storage_m3: np.ndarray,
    storages_m3: np.ndarray,
    releases_m3s: np.ndarray,
    max_storages_m3: np.ndarray,
    min_storage_m3: np.ndarray,
    peak_time_s: np.ndarray,
    peak_release_m3s: np.ndarray,
) -> None:
    """Fill the arrays of a `PoolSolution`. A last step of no length gives the release at the last bound."""
    step_count, lane_count = start_inflow_m3s.shape
    for step in range(step_count + 1):
        is_last = step == step_count
        start_s = times_s[step]
        duration_s = 0.0 if is_last else times_s[step + 1] - start_s
        for lane in range(lane_count):
            first_m3s = end_inflow_m3s[step - 1, lane] if is_last else start_inflow_m3s[step, lane]
            inflow_trend = 0.0 if is_last else (end_inflow_m3s[step, lane] - first_m3s) / duration_s
            target_lane = min(lane, targets_m3s.shape[1] - 1)
            segment = segment_indices[lane]
            period = period_indices[lane]
            storage_m3 = storages_m3[step, lane]
            max_storage_m3 = storage_m3
            max_release_m3s = peak_release_m3s[lane]
            time_s = 0.0
            end_s = 0.0  # of the part of the step that is in one period
            direction = 1.0
            is_part_start = True
            is_step_start = True
            while True:
                if is_part_start:
                    while period_ends_s[period] - offsets_s[lane] - start_s <= time_s:
                        period += 1
                    end_s = min(period_ends_s[period] - offsets_s[lane] - start_s, duration_s)
                if direction > 0:
                    while storage_m3 >= segments[segment + 1, _START]:
                        segment += 1
                else:
                    while storage_m3 <= segments[segment, _START]:
                        segment -= 1
                target_m3s = targets_m3s[period, target_lane, min(segment, targets_m3s.shape[2] - 1)]
                release_m3s, slope, bound_m3 = _find_piece(segments, segment, target_m3s, storage_m3, direction)
                inflow_m3s = first_m3s + inflow_trend * time_s
                # From here on, the net inflow, the trend and the change are positive in `direction`.
                net_m3s = (inflow_m3s - release_m3s) * direction
                trend = inflow_trend * direction
                if is_part_start and direction > 0 and net_m3s < 0:
                    direction = -1.0
                    continue
                is_part_start = False
                current_m3s = release_m3s if net_m3s > 0 else inflow_m3s
                max_release_m3s = max(max_release_m3s, current_m3s)
                if is_step_start:
                    releases_m3s[step, lane] = current_m3s
                    is_step_start = False
                    if is_last:
                        break

                # The direction reverses only to that of the trend, so at most once in each part.
                if net_m3s <= 0 and trend < 0:
                    direction = -direction
                    continue
                if net_m3s <= 0:  # the storage is constant until the inflow reaches the release
                    time_s = min(time_s - net_m3s / trend, end_s) if trend > 0 else end_s
                    net_m3s = 0.0
                    max_release_m3s = max(max_release_m3s, first_m3s + inflow_trend * time_s)
                if time_s < end_s:
                    span_s = end_s - time_s
                    change_m3 = _compute_change(net_m3s, trend, slope, span_s)
                    is_reversing = trend < 0 and net_m3s + trend * span_s < slope * change_m3
                    if is_reversing:  # x' is 0 within the span
                        turn_s = math.log1p(-slope * net_m3s / trend) / slope if slope > 0 else -net_m3s / trend
                        span_s = min(turn_s, span_s)
                        change_m3 = _compute_change(net_m3s, trend, slope, span_s)
                    distance_m3 = (bound_m3 - storage_m3) * direction
                    if change_m3 >= distance_m3:
                        time_s += _find_arrival_s(net_m3s, trend, slope, span_s, distance_m3)
                        storage_m3 = bound_m3
                        max_release_m3s = max(max_release_m3s, release_m3s + slope * distance_m3 * direction)
                    else:
                        time_s = time_s + span_s if is_reversing else end_s
                        storage_m3 += change_m3 * direction
                        max_release_m3s = max(max_release_m3s, release_m3s + slope * change_m3 * direction)
                        direction = -direction if is_reversing else direction
                    max_storage_m3 = max(max_storage_m3, storage_m3)
                    min_storage_m3[lane] = min(min_storage_m3[lane], storage_m3)
                    if storage_m3 > peak_storage_m3[lane]:
                        peak_storage_m3[lane] = storage_m3
                        peak_time_s[lane] = start_s + time_s
                if time_s >= end_s:
                    if end_s >= duration_s:
                        break
                    time_s = end_s
                    direction = 1.0
                    is_part_start = True
            segment_indices[lane] = segment
            period_indices[lane] = period
            peak_release_m3s[lane] = max_release_m3s
            if not is_last:
                storages_m3[step + 1, lane] = storage_m3
                max_storages_m3[step, lane] = max_storage_m3
