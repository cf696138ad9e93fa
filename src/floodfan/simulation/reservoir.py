"""A reservoir driven through lanes of inflow under a release policy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from floodfan.domain.release_policies import FreeRelease, ReleasePlan, ReleasePolicy
from floodfan.domain.reservoir import ReservoirConfig, find_calendar_days
from floodfan.domain.reservoir_inflow import InflowKind
from floodfan.hydrology.level_pool import SEGMENT_COLUMNS, build_segments, solve_level_pool
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

RANGE_TOLERANCE = 1e-9  # relative, so that rounding is not reported as passing a storage


@dataclass(frozen=True, eq=False)
class RoutedLanes:
    """The result of `route_reservoir`. Levels are NaN if the reservoir has no curve."""

    # With the shape of the inflow. For instants, the values at each row; a release that changes at a row has its new
    # value. For means, each step's mean release, and the storage and level at its end.
    release_m3s: np.ndarray
    storage_m3: np.ndarray
    level_m: np.ndarray
    # (step, lane)
    mean_release_m3s: np.ndarray
    max_storage_m3: np.ndarray  # within the step and at its bounds
    # (lane,), from the initial state to the end, also between rows
    peak_storage_m3: np.ndarray
    peak_level_m: np.ndarray
    peak_time_s: np.ndarray  # the first time of the peak storage, on the axis of `times_s`
    peak_release_m3s: np.ndarray
    min_storage_m3: np.ndarray
    is_above_curve: np.ndarray  # whether the curve, or an outlet's table, was extrapolated
    is_below_curve: np.ndarray


def route_reservoir(
    reservoir: ReservoirConfig,
    inflow_m3s: np.ndarray,
    times_s: ArrayLike,
    initial_storage_m3: ArrayLike,
    policy: ReleasePolicy,
    *,
    inflow_kind: InflowKind,
    start: ArrayLike | None = None,
) -> RoutedLanes:
    """Route each lane of `inflow_m3s` through `reservoir` from `initial_storage_m3`, which is one value or (lane,).

    `times_s` is (step + 1,): the bounds of the steps in seconds, which ascend and may be unevenly spaced. If
    `inflow_kind` is "instants", the inflow is (step + 1, lane) and linear between them. If "means", it is (step, lane).
    `start` is the local time, without a zone, at which `times_s` is 0: one value or (lane,). Only rules require it.

    The release is the policy's target, clipped to the range from the spillway's flow to the capacity. Gated outlets
    pass nothing below the dead storage. Inflow and storage must be finite; a negative inflow is a loss.
    """
    times_s = np.asarray(times_s, float)
    durations_s = np.diff(times_s)[:, None]
    is_mean = inflow_kind == "means"
    start_m3s, end_m3s = (inflow_m3s, inflow_m3s) if is_mean else (inflow_m3s[:-1], inflow_m3s[1:])
    if start_m3s.ndim != 2 or not 0 < len(start_m3s) == len(durations_s) or not (durations_s > 0).all():
        raise ValueError(f"inflow_m3s of shape {inflow_m3s.shape} does not match {len(times_s)} ascending times_s")
    lane_count = inflow_m3s.shape[1]
    initial_storage_m3 = np.broadcast_to(np.asarray(initial_storage_m3, float), lane_count)
    if not np.isfinite(inflow_m3s.sum() + initial_storage_m3.sum() + times_s[-1]):
        raise ValueError("inflow_m3s, times_s and initial_storage_m3 must be finite")

    offsets_s = np.zeros(lane_count)
    if isinstance(policy, FreeRelease | ReleasePlan):
        segments = _build_segments(reservoir, np.empty(0))
        period_starts_s, targets_m3s = _schedule_plan(reservoir, policy, lane_count)
    elif start is None:
        raise ValueError("operating rules require start")
    else:
        offsets_s += np.asarray(start, "M8[s]").astype(np.int64)
        span_s = offsets_s.min() + times_s[0], offsets_s.max() + times_s[-1]
        segments, period_starts_s, targets_m3s = _schedule_rules(reservoir, *span_s)
    solution = solve_level_pool(
        segments, times_s, start_m3s, end_m3s, initial_storage_m3, period_starts_s, targets_m3s, offsets_s
    )

    mean_release_m3s = np.maximum((start_m3s + end_m3s) / 2 - np.diff(solution.storage_m3, axis=0) / durations_s, 0)
    storage_m3 = solution.storage_m3[1:] if is_mean else solution.storage_m3
    peak_storage_m3 = solution.max_storage_m3.max(axis=0)
    low_m3, high_m3 = reservoir.get_tabulated_range_m3()
    return RoutedLanes(
        release_m3s=mean_release_m3s if is_mean else solution.release_m3s,
        storage_m3=storage_m3,
        level_m=reservoir.storage_to_level(storage_m3),
        mean_release_m3s=mean_release_m3s,
        max_storage_m3=solution.max_storage_m3,
        peak_storage_m3=peak_storage_m3,
        peak_level_m=reservoir.storage_to_level(peak_storage_m3),
        peak_time_s=solution.peak_time_s,
        peak_release_m3s=solution.peak_release_m3s,
        min_storage_m3=solution.min_storage_m3,
        is_above_curve=peak_storage_m3 > high_m3 * (1 + RANGE_TOLERANCE),
        is_below_curve=solution.min_storage_m3 < low_m3 * (1 - RANGE_TOLERANCE),
    )


def _build_segments(reservoir: ReservoirConfig, thresholds_m3: np.ndarray) -> np.ndarray:
    """Return the table of segments, in which each of `thresholds_m3` starts a segment."""
    dead_m3 = reservoir.limits_m3.get("dead", 0.0)
    storage_m3 = np.unique(np.concatenate([reservoir.list_breakpoints_m3(), thresholds_m3, [dead_m3]]))
    dead_index = storage_m3.searchsorted(dead_m3)
    storage_m3 = np.insert(np.append(storage_m3, 2 * storage_m3[-1] + 1), dead_index, dead_m3)  # a jump
    spill_m3s = reservoir.compute_spill_m3s(storage_m3)
    capacity_m3s = reservoir.compute_capacity_m3s(storage_m3)
    capacity_m3s[: dead_index + 1] = spill_m3s[: dead_index + 1]
    return build_segments(storage_m3, spill_m3s, capacity_m3s)


def _schedule_plan(
    reservoir: ReservoirConfig, policy: FreeRelease | ReleasePlan, lane_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts of the periods, and their targets as (period, lane or 1, 1)."""
    plan = ReleasePlan.hold(np.inf) if isinstance(policy, FreeRelease) else policy
    targets_m3s = plan.release_m3s.reshape(len(plan.starts_s), -1, 1)
    if targets_m3s.shape[1] not in (1, lane_count):
        raise ValueError(f"the plan has {targets_m3s.shape[1]} lanes, and inflow_m3s has {lane_count}")
    if not reservoir.has_capacity and np.isinf(targets_m3s).any():
        raise InputError(Message("reservoirs.capacity_required", name=reservoir.name))
    return plan.starts_s, targets_m3s


def _schedule_rules(
    reservoir: ReservoirConfig, first_s: float, last_s: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the segments, the starts of the seasons since 1970, and their targets as (period, 1, segment)."""
    if not reservoir.rules:
        raise InputError(Message("reservoirs.rules_required", name=reservoir.name))
    first_day, last_day = np.array([first_s, last_s], np.int64).astype("M8[s]").astype("M8[D]")
    days = np.arange(first_day, last_day + np.timedelta64(1, "D"))
    thresholds_m3 = reservoir.compute_rule_thresholds_m3()[find_calendar_days(days)]
    is_change = np.append(True, (thresholds_m3[1:] != thresholds_m3[:-1]).any(axis=1))
    thresholds_m3 = thresholds_m3[is_change]
    segments = _build_segments(reservoir, thresholds_m3[np.isfinite(thresholds_m3)])
    starts_m3 = segments[:, SEGMENT_COLUMNS.index("start_m3")].clip(max=np.finfo(float).max)
    targets_m3s = np.zeros((len(thresholds_m3), len(segments)))
    highest_m3 = np.zeros_like(targets_m3s)
    # At one threshold, a seasonal rule overrides a rule for the whole year, and a later rule an earlier one.
    for index, rule in sorted(enumerate(reservoir.rules), key=lambda item: item[1].start is not None):
        threshold_m3 = thresholds_m3[:, index, None]
        applies = (highest_m3 <= threshold_m3) & (threshold_m3 <= starts_m3)
        targets_m3s[applies] = np.inf if rule.release_m3s == "free" else rule.release_m3s
        highest_m3 = np.where(applies, threshold_m3, highest_m3)
    period_starts_s = days[is_change].astype("M8[s]").astype(np.int64).astype(float)
    return segments, period_starts_s, np.maximum(targets_m3s, reservoir.min_release_m3s)[:, None]
