"""A reservoir and its members as the planner sees them: exact routing of a schedule, and its linearisation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from floodfan.domain.release_limits import DownstreamPoint, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.simulation.reservoir import InflowKind, RoutedLanes, route_reservoir

SIGNIFICANT_DIGIT_COUNT = 4
_RELEASE_DECADES = range(-2, 7)  # from 0.01 m³/s to 1e7 m³/s
_KERNEL_TAIL_FRACTION = 0.01  # of a release, which may arrive after the last step that is evaluated
_FLOW_TOLERANCE = 1e-6  # relative to the highest release
_SLOPE_STEP_FRACTION = 1e-4  # of the highest storage


class GateChange(NamedTuple):
    """A move to `release_m3s`, which starts with `first_step` and is complete in `last_step`."""

    first_step: int
    last_step: int
    release_m3s: float


class Schedule(NamedTuple):
    release_m3s: np.ndarray  # (step,), constant within each step
    gate_changes: tuple[GateChange, ...]


class LinearFunctions(NamedTuple):
    """Functions of a (step,) release: `intercepts + gradients @ release_m3s`."""

    intercepts: np.ndarray  # (function,)
    gradients: np.ndarray  # (function, step)

    def evaluate(self, release_m3s: np.ndarray) -> np.ndarray:
        return self.intercepts + self.gradients @ release_m3s


@dataclass(frozen=True, eq=False, kw_only=True)
class ReleaseProblem:
    """The first five fields are the arguments of `route_reservoir`."""

    reservoir: ReservoirConfig
    inflow_m3s: np.ndarray
    times_s: np.ndarray
    initial_storage_m3: float
    inflow_kind: InflowKind
    limits: ReleaseLimits
    downstream: DownstreamPoint | None

    @property
    def member_count(self) -> int:
        return self.inflow_m3s.shape[1]

    @cached_property
    def durations_s(self) -> np.ndarray:
        return np.diff(self.times_s)

    @cached_property
    def cumulative_inflow_m3(self) -> np.ndarray:
        """The (step, member) volume from the start to the end of each step."""
        inflow_m3s = self.inflow_m3s
        mean_m3s = inflow_m3s if self.inflow_kind == "means" else (inflow_m3s[:-1] + inflow_m3s[1:]) / 2
        return np.cumsum(mean_m3s * self.durations_s[:, None], axis=0)

    @cached_property
    def release_grid_m3s(self) -> np.ndarray:
        """The ascending releases that a gate change may end at: round numbers, and those that the limits name."""
        mantissas = np.arange(10 ** (SIGNIFICANT_DIGIT_COUNT - 1), 10**SIGNIFICANT_DIGIT_COUNT)
        rounded_m3s = [mantissas * 10.0**decade / 10 ** (SIGNIFICANT_DIGIT_COUNT - 1) for decade in _RELEASE_DECADES]
        low_m3s = self.reservoir.min_release_m3s
        high_m3s = min(self.limits.max_release_m3s, rounded_m3s[-1][-1])
        grid_m3s = np.concatenate([*rounded_m3s, [0, self.limits.current_release_m3s or 0]]).round(6)
        return np.unique(grid_m3s.clip(low_m3s, high_m3s))

    @cached_property
    def downstream_matrix(self) -> np.ndarray:
        """The (arrival step, step) response of the downstream point to the release.

        Beyond the horizon, the last release continues until the earlier ones have arrived. Otherwise a release in the
        last steps would cost nothing.
        """
        if self.downstream is None:
            raise ValueError("downstream_matrix requires a downstream point")
        step_count = len(self.durations_s)
        kernel = self.downstream.kernel
        arrived = np.cumsum(abs(kernel))
        extra_count = int(arrived.searchsorted((1 - _KERNEL_TAIL_FRACTION) * arrived[-1]))
        lags = np.subtract.outer(*[np.arange(step_count + extra_count)] * 2)
        matrix = np.where((lags >= 0) & (lags < len(kernel)), kernel.take(lags, mode="clip"), 0)
        return np.column_stack([matrix[:, : step_count - 1], matrix[:, step_count - 1 :].sum(axis=1)])

    def select_members(self, members: np.ndarray) -> ReleaseProblem:
        downstream = self.downstream
        if downstream is not None:
            downstream = replace(downstream, other_flow_m3s=downstream.other_flow_m3s[:, members])
        return replace(self, inflow_m3s=self.inflow_m3s[:, members], downstream=downstream)

    def build_flat_schedule(self, release_m3s: float) -> Schedule:
        """Return the schedule that moves to `release_m3s` as fast as the ramp rate permits, and holds it."""
        current_m3s = self.limits.current_release_m3s
        schedule_m3s = np.full(len(self.durations_s), release_m3s, float)
        if current_m3s is not None and math.isfinite(self.limits.ramp_m3s_per_h):
            reach_m3s = self.limits.ramp_m3s_per_h * np.cumsum(self.durations_s) / 3600
            schedule_m3s = schedule_m3s.clip(current_m3s - reach_m3s, current_m3s + reach_m3s)
        if release_m3s == current_m3s:
            return Schedule(schedule_m3s, ())
        last_step = int(np.argmax(schedule_m3s == schedule_m3s[-1]))
        return Schedule(schedule_m3s, (GateChange(0, last_step, float(schedule_m3s[-1])),))

    def build_plan(self, release_m3s: np.ndarray) -> ReleasePlan:
        """Return the (step,) `release_m3s` as a policy, with a period for each run of equal values."""
        is_start = np.append(True, np.diff(release_m3s) != 0)
        return ReleasePlan(self.times_s[:-1][is_start], release_m3s[is_start])

    def route_release(self, release_m3s: np.ndarray) -> RoutedLanes:
        """Route every member exactly, under the (step,) target `release_m3s`."""
        return route_reservoir(
            self.reservoir,
            self.inflow_m3s,
            self.times_s,
            self.initial_storage_m3,
            self.build_plan(release_m3s),
            inflow_kind=self.inflow_kind,
        )

    def compute_downstream_flow_m3s(self, mean_release_m3s: np.ndarray) -> np.ndarray:
        """Return the (arrival step, member) flow for a (step, member) release. The other flow holds its last value."""
        if self.downstream is None:
            raise ValueError("compute_downstream_flow_m3s requires a downstream point")
        matrix = self.downstream_matrix
        other_m3s = self.downstream.other_flow_m3s.take(np.arange(len(matrix)), axis=0, mode="clip")
        return matrix @ mean_release_m3s + other_m3s

    def linearize_release_sums(
        self,
        release_m3s: np.ndarray,
        routed: RoutedLanes,
        members: np.ndarray,
        weights: np.ndarray,
        *,
        has_capacity: bool,
        spill_mask: np.ndarray | bool,
    ) -> LinearFunctions:
        """Linearise Σ `weights` × actual release, for each of `members`, around the target `release_m3s`.

        `routed` is the routing of that target, and `weights` is (step, function). Where the capacity or the spillway
        sets the actual release, it depends on the storage and so on earlier releases, which an adjoint pass accounts
        for. Without `has_capacity`, and outside the (step, function) `spill_mask`, such a step follows the target.
        """
        reservoir = self.reservoir
        durations_s = self.durations_s[:, None]
        target_m3s = release_m3s[:, None]
        actual_m3s = routed.mean_release_m3s[:, members]
        end_m3 = routed.storage_m3[-len(durations_s) :, members]
        bounds_m3 = np.vstack([np.full(len(members), self.initial_storage_m3), end_m3])
        tolerance_m3s = _FLOW_TOLERANCE * max(release_m3s.max(), actual_m3s.max())
        is_short = (actual_m3s < target_m3s - tolerance_m3s) & has_capacity
        is_spilling = (actual_m3s > target_m3s + tolerance_m3s) & spill_mask

        following_fraction = np.ones_like(actual_m3s)  # d actual / d target
        feedback = np.zeros_like(actual_m3s)  # d actual / d storage at the step's start
        step_m3 = _SLOPE_STEP_FRACTION * bounds_m3.max() + 1
        for mask, compute_flow_m3s, sign in (
            (is_short & reservoir.has_capacity, reservoir.compute_capacity_m3s, 1),
            (is_spilling, reservoir.compute_spill_m3s, -1),
        ):
            if mask.any():
                flow_m3s = compute_flow_m3s(bounds_m3)
                slopes = (compute_flow_m3s(bounds_m3 + step_m3) - flow_m3s) / step_m3
                excess_m3s = sign * np.stack([target_m3s - flow_m3s[:-1], target_m3s - flow_m3s[1:]])
                fraction = mask * excess_m3s.clip(0).sum(axis=0) / (abs(excess_m3s).sum(axis=0) + 1e-12)
                following_fraction -= fraction
                feedback -= np.expm1(-fraction * durations_s * (slopes[:-1] + slopes[1:]) / 2) / durations_s
        # A pool that reaches the dead storage is independent of every earlier release.
        is_at_dead_storage = end_m3 <= reservoir.limits_m3.get("dead", 0.0) + 1e-6 * step_m3
        is_emptied = is_short & (is_at_dead_storage | (following_fraction == 1))
        feedback = np.where(is_emptied, 1 / durations_s, feedback)
        following_fraction[is_short & is_at_dead_storage] = 0

        sensitivities = np.array(weights, float)  # to each step's actual release, with its effect on later steps
        storage_sensitivity = np.zeros(len(members))
        for step in range(np.flatnonzero(feedback.any(axis=1)).max(initial=-1), -1, -1):
            sensitivities[step] -= durations_s[step] * storage_sensitivity
            storage_sensitivity += sensitivities[step] * feedback[step]
        gradients = sensitivities * following_fraction
        origin_m3s = np.where(is_short | is_spilling, target_m3s, actual_m3s)
        return LinearFunctions((weights * actual_m3s - gradients * origin_m3s).sum(axis=0), gradients.T)
