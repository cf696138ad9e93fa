"""The mixed-integer programme that shapes a release schedule, solved by HiGHS with cutting planes.

The schedule is the current release plus a sum of candidate gate changes. Each has a start, a duration, a size, and a
binary variable for whether it is made. The members are not in the programme: each solution is routed exactly, and what
it violates is linearised and added as a cut (Kelley 1960). So a schedule is only returned after it has passed the exact
routing, whatever the shape of the curves.

Every limit on the solver is a count of nodes or iterations, never a time, so a result does not depend on the load.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from floodfan.forecasting.release_problem import GateChange, LinearFunctions, ReleaseProblem, Schedule
from floodfan.simulation.reservoir import RoutedLanes

MAX_NODE_COUNT = 200
_MAX_CUT_ROUND_COUNT = 25
_MAX_INTEGER_ROUND_COUNT = 4
_MAX_STORAGE_CUT_COUNT = 6  # in one round
_START_COUNT = 16  # of the steps at which a gate change may start
_DOWNSTREAM_START_COUNT = 12
_UNIFORM_START_WEIGHT = 0.5  # in standard deviations of the flow from elsewhere
_DURATION_DIVISORS = 1, 3  # of the duration of the largest gate change
_TRACKED_STEP_COUNT = 24
_MEMBER_GROUP_COUNT = 6  # each has one cut for the sum of its downstream peaks, which keeps the programme small

# The programme measures flows in a typical release, and volumes in that release over the horizon.
_CUT_MARGIN = 2e-5
_PEAK_TOLERANCE = 2e-3
_GATE_CHANGE_COST = 0.005
_VARIATION_COST = 0.002
_PEAK_GAP = 0.01
_TIE_GAP = 0.02

Objective = Literal["peak", "ties"]


@dataclass(frozen=True, eq=False, kw_only=True)
class StorageTargets:
    """What a schedule must achieve, and what it should among those that do."""

    max_storage_m3: np.ndarray  # (member,), inf for a member that may pass every level
    end_storage_m3: float  # of the median member
    tracked_storage_m3: np.ndarray  # (step,), which the median member should be close to


class _Candidates(NamedTuple):
    """The gate changes that a schedule may consist of."""

    first_steps: np.ndarray  # (candidate,)
    last_steps: np.ndarray
    max_sizes_m3s: np.ndarray
    shapes: np.ndarray  # (step, candidate), which rise from 0 to 1


class _Solution(NamedTuple):
    sizes_m3s: np.ndarray  # (candidate,)
    is_made: np.ndarray
    threshold_m3s: float
    peak_excesses_m3s: np.ndarray  # (group,): the sum over its members of the downstream peak above the threshold


class _PeakCuts(NamedTuple):
    """Each bounds a group's peak excess from below, by the sum of some members' peaks above the threshold."""

    groups: np.ndarray  # (cut,)
    member_counts: np.ndarray
    sums: LinearFunctions


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the upper median along the last axis, which is the value of a member."""
    return np.quantile(values, 0.5, axis=-1, method="higher")


class ReleaseProgramme:
    """Optimises schedules for the members of `problem`, and keeps its cuts from one call to the next.

    `flat` holds a typical release. `safest` is a flat schedule that meets every target, and no schedule exceeds it,
    except to hold the current release.
    """

    def __init__(self, problem: ReleaseProblem, flat: Schedule, safest: Schedule, extra_steps: np.ndarray) -> None:
        """Gate changes may start at a limited number of steps, and at `extra_steps`."""
        limits = problem.limits
        min_release_m3s = problem.reservoir.min_release_m3s
        self._problem = problem
        self._safest_m3s = safest.release_m3s
        self._base_m3s = min_release_m3s if limits.current_release_m3s is None else limits.current_release_m3s
        self._floor_m3s = problem.build_flat_schedule(min_release_m3s).release_m3s.clip(max=min_release_m3s)
        self._ceiling_m3s = safest.release_m3s.clip(min(self._base_m3s, limits.max_release_m3s))
        self._flow_scale_m3s = max(flat.release_m3s.max(), self._base_m3s, 1e-3 * self._ceiling_m3s.max(), 1e-3)
        self._volume_scale_m3 = self._flow_scale_m3s * problem.durations_s.sum()
        self._candidates = self._list_candidates(flat, safest, extra_steps)
        self._tracked_steps = np.unique(np.linspace(0, len(flat.release_m3s) - 1, _TRACKED_STEP_COUNT).astype(int))
        # (tracked step, step): gives the volume that is released up to the end of each tracked step
        self._released_volumes = problem.durations_s * (
            np.arange(len(flat.release_m3s)) <= self._tracked_steps[:, None]
        )
        self._was_made: np.ndarray | None = None  # the candidates of the last schedule
        self._storage_cuts: list[tuple[np.ndarray, LinearFunctions]] = []  # member −1 is the median's end storage
        self._peak_cuts: list[_PeakCuts] = []
        if problem.downstream is not None:
            routed = problem.route_release(flat.release_m3s)
            peaks_m3s = problem.compute_downstream_flow_m3s(routed.mean_release_m3s).max(axis=0)
            groups = peaks_m3s.argsort(kind="stable").argsort() * _MEMBER_GROUP_COUNT // problem.member_count
            self._group_mask = np.equal.outer(np.arange(_MEMBER_GROUP_COUNT), groups)
            self._add_peak_cuts(flat.release_m3s, routed, None)

    def minimize_relaxed_peak(self, targets: StorageTargets) -> np.ndarray | None:
        """Return the (step,) release with the lowest downstream peak if gate changes may be fractional, or None."""
        solution = self._solve_with_cuts(targets, "peak", math.inf, None)
        return None if solution is None else self._compose_release(solution.sizes_m3s)

    def optimize_schedule(
        self, targets: StorageTargets, objective: Objective, max_peak_m3s: float = math.inf
    ) -> Schedule | None:
        """Return a schedule that meets `targets` in the exact routing, or None if the solver finds none.

        "peak" minimises the downstream statistic. "ties" keeps it within `max_peak_m3s`, and minimises the distance
        from the tracked storage, with a cost for each gate change.
        """
        relaxed = self._solve_with_cuts(targets, objective, max_peak_m3s, None)
        if relaxed is None:
            return None
        # After an earlier schedule, only its gate changes and those of the relaxation are searched.
        is_allowed = None if self._was_made is None else self._was_made | (abs(relaxed.sizes_m3s) > 1e-6)
        for _ in range(_MAX_INTEGER_ROUND_COUNT):
            selection = self._solve(targets, objective, max_peak_m3s, is_allowed, is_integer=True)
            if selection is None:
                return None
            if solution := self._solve_with_cuts(targets, objective, max_peak_m3s, selection.is_made):
                schedule = self._round_schedule(solution)
                routed = self._problem.route_release(schedule.release_m3s)
                if not self._add_storage_cuts(targets, schedule.release_m3s, routed):
                    self._was_made = selection.is_made
                    return schedule
        return None

    def _list_candidates(self, flat: Schedule, safest: Schedule, extra_steps: np.ndarray) -> _Candidates:
        times_s = self._problem.times_s
        step_count = len(times_s) - 1
        ramp_m3s_per_s = self._problem.limits.ramp_m3s_per_h / 3600
        range_m3s = np.ptp([*self._ceiling_m3s, *self._floor_m3s, self._base_m3s])
        starts = np.union1d(self._list_start_steps(), extra_steps)
        starts = starts[(starts >= 0) & (starts < step_count)].astype(int)
        longest_s = min(range_m3s, 2 * self._flow_scale_m3s) / ramp_m3s_per_s
        spans = {
            (start, int(np.clip(times_s.searchsorted(times_s[start] + longest_s / divisor) - 1, start, step_count - 1)))
            for start in starts
            for divisor in _DURATION_DIVISORS
        }
        rows = []
        for first, last in sorted(spans):
            duration_s = times_s[last + 1] - times_s[first]
            shape = ((times_s[1:] - times_s[first]) / duration_s).clip(0, 1)
            rows.append((first, last, min(ramp_m3s_per_s * duration_s, range_m3s), shape))
        for schedule in (flat, safest) if flat is not safest else (flat,):
            for change in schedule.gate_changes:
                if change.last_step > 0:  # at the full ramp rate, so that these schedules are solutions
                    size_m3s = change.release_m3s - self._base_m3s
                    rows.append(
                        (0, change.last_step, abs(size_m3s), (schedule.release_m3s - self._base_m3s) / size_m3s)
                    )
        first_steps, last_steps, max_sizes_m3s, shapes = map(np.array, zip(*rows, strict=True))
        return _Candidates(first_steps, last_steps, max_sizes_m3s, shapes.T)

    def _list_start_steps(self) -> np.ndarray:
        """Return evenly spaced steps, or for a downstream point, steps that are denser where its other flow is high."""
        problem = self._problem
        step_count = len(problem.durations_s)
        if problem.downstream is None or step_count <= _START_COUNT:
            return np.arange(0, step_count, math.ceil(step_count / _START_COUNT))
        arrival_steps = np.arange(step_count) + problem.downstream.kernel.argmax()
        other_m3s = problem.downstream.other_flow_m3s.mean(axis=1).take(arrival_steps, mode="clip")
        weights = np.cumsum(other_m3s - other_m3s.min() + _UNIFORM_START_WEIGHT * other_m3s.std() + 1e-9)
        return weights.searchsorted(np.arange(_DOWNSTREAM_START_COUNT) / _DOWNSTREAM_START_COUNT * weights[-1])

    def _compose_release(self, sizes_m3s: np.ndarray) -> np.ndarray:
        return (self._base_m3s + self._candidates.shapes @ sizes_m3s).clip(0)

    def _round_schedule(self, solution: _Solution) -> Schedule:
        """Round each release up to the grid, which cannot raise a storage, unless that exceeds the ramp rate."""
        candidates = self._candidates
        grid_m3s = self._problem.release_grid_m3s
        release_m3s = np.full(len(candidates.shapes), self._base_m3s, float)
        exact_m3s = self._base_m3s
        changes = []
        for index in sorted(np.flatnonzero(solution.is_made), key=candidates.first_steps.__getitem__):
            first_step = int(candidates.first_steps[index])
            last_step = int(candidates.last_steps[index])
            previous_m3s = release_m3s[-1]
            exact_m3s += solution.sizes_m3s[index]
            rounded_m3s = grid_m3s.take(grid_m3s.searchsorted(exact_m3s - 1e-7 * self._flow_scale_m3s), mode="clip")
            max_size_m3s = candidates.max_sizes_m3s[index] * (1 + 1e-12)
            size_m3s = np.clip(rounded_m3s - previous_m3s, -max_size_m3s, max_size_m3s)
            new_m3s = rounded_m3s if size_m3s == rounded_m3s - previous_m3s else previous_m3s + size_m3s
            release_m3s += size_m3s * candidates.shapes[:, index]
            release_m3s[last_step:] = new_m3s
            if size_m3s or (first_step == 0 and self._problem.limits.current_release_m3s is None):
                changes.append(GateChange(first_step, last_step, float(new_m3s)))
        return Schedule(release_m3s, tuple(changes))

    # Cuts

    def _solve_with_cuts(
        self, targets: StorageTargets, objective: Objective, max_peak_m3s: float, is_made: np.ndarray | None
    ) -> _Solution | None:
        """Solve the LP, for the gate changes of `is_made` or for fractional ones, until it needs no cut."""
        solution = None
        for _ in range(_MAX_CUT_ROUND_COUNT):
            previous = solution
            solution = self._solve(targets, objective, max_peak_m3s, is_made, is_integer=False)
            if solution is None or (previous and np.array_equal(previous.sizes_m3s, solution.sizes_m3s)):
                break
            release_m3s = self._compose_release(solution.sizes_m3s)
            routed = self._problem.route_release(release_m3s)
            cut_count = self._add_storage_cuts(targets, release_m3s, routed)
            if not cut_count + self._add_peak_cuts(release_m3s, routed, solution):
                break
        return solution

    def _add_storage_cuts(self, targets: StorageTargets, release_m3s: np.ndarray, routed: RoutedLanes) -> int:
        """Linearise the storages that violate `targets` the most, and return their count."""
        problem = self._problem
        excess_m3 = routed.peak_storage_m3 - targets.max_storage_m3
        members = np.argsort(-excess_m3, kind="stable")[: min(_MAX_STORAGE_CUT_COUNT, np.count_nonzero(excess_m3 > 0))]
        labels = members
        times_s = routed.peak_time_s[members]
        storage_m3 = routed.peak_storage_m3[members]
        if (end_m3 := compute_median(routed.storage_m3[-1])) > targets.end_storage_m3:
            members = np.append(members, np.argmax(routed.storage_m3[-1] == end_m3))
            labels = np.append(labels, -1)
            times_s = np.append(times_s, problem.times_s[-1])
            storage_m3 = np.append(storage_m3, end_m3)
        if not len(members):
            return 0

        actual_m3s = routed.mean_release_m3s[:, members]
        weights = -(times_s - problem.times_s[:-1, None]).clip(0, problem.durations_s[:, None])
        offsets_m3 = storage_m3 - (weights * actual_m3s).sum(axis=0)

        def linearize_storage(spill_mask: np.ndarray | bool) -> LinearFunctions:
            sums = problem.linearize_release_sums(
                release_m3s, routed, members, weights, has_capacity=True, spill_mask=spill_mask
            )
            return sums._replace(intercepts=sums.intercepts + offsets_m3)

        # A tangent gives no credit for a release above the spill. If that excludes even the safest schedule, the
        # gates replace the spillway wherever they can.
        cuts = linearize_storage(True)
        is_admissible = cuts.evaluate(self._safest_m3s) <= self._get_bounds_m3(targets, labels)
        if not is_admissible.all():
            cuts = linearize_storage(is_admissible | (actual_m3s > self._safest_m3s[:, None]))
        self._storage_cuts.append((labels, cuts))
        return len(members)

    def _add_peak_cuts(self, release_m3s: np.ndarray, routed: RoutedLanes, solution: _Solution | None) -> int:
        """Linearise the downstream peaks of the groups that `solution` underestimates, and return their count."""
        problem = self._problem
        if problem.downstream is None:
            return 0
        # A release that the capacity limits is concave in the target, so it counts in full: the cuts are then valid.
        flow_m3s = problem.compute_downstream_flow_m3s(np.maximum(routed.mean_release_m3s, release_m3s[:, None]))
        excesses_m3s = flow_m3s.max(axis=0) - (solution.threshold_m3s if solution else 0)
        mask = self._group_mask & (excesses_m3s > 0)
        errors_m3s = mask @ excesses_m3s - (solution.peak_excesses_m3s if solution else 0)
        tolerance_m3s = _PEAK_TOLERANCE * problem.downstream.compute_statistic_m3s(flow_m3s.max(axis=0))
        if solution and errors_m3s.clip(0).sum() <= tolerance_m3s * problem.downstream.tail_fraction * len(
            excesses_m3s
        ):
            return 0
        groups = np.flatnonzero(errors_m3s > 0)
        members = np.arange(problem.member_count)
        steps = flow_m3s.argmax(axis=0)
        arrivals = problem.linearize_release_sums(
            release_m3s, routed, members, problem.downstream_matrix[steps].T, has_capacity=False, spill_mask=True
        )
        other_m3s = problem.downstream.other_flow_m3s[steps.clip(max=len(release_m3s) - 1), members]
        sums = LinearFunctions(mask[groups] @ (arrivals.intercepts + other_m3s), mask[groups] @ arrivals.gradients)
        self._peak_cuts.append(_PeakCuts(groups, mask[groups].sum(axis=1), sums))
        return len(groups)

    @staticmethod
    def _get_bounds_m3(targets: StorageTargets, labels: np.ndarray) -> np.ndarray:
        return np.append(targets.max_storage_m3, targets.end_storage_m3)[labels]

    def _list_storage_excesses(self, targets: StorageTargets) -> LinearFunctions:
        """Return the functions that must be at most 0, in m³. None of them excludes the safest schedule."""
        problem = self._problem
        parts = [
            cuts._replace(intercepts=cuts.intercepts - self._get_bounds_m3(targets, labels))
            for labels, cuts in self._storage_cuts
        ]
        highest_m3 = targets.max_storage_m3.max(where=np.isfinite(targets.max_storage_m3), initial=0)
        if not problem.reservoir.compute_spill_m3s(highest_m3):  # the water balance bounds each storage from below
            excess_m3 = problem.initial_storage_m3 + (problem.cumulative_inflow_m3 - targets.max_storage_m3).max(axis=1)
            parts.append(LinearFunctions(excess_m3[self._tracked_steps], -self._released_volumes))
        excesses = _join_functions(parts, len(problem.durations_s))
        intercepts = excesses.intercepts + _CUT_MARGIN * self._volume_scale_m3
        intercepts = np.minimum(intercepts, -excesses.gradients @ self._safest_m3s)
        highest_excess_m3 = intercepts + np.maximum(
            excesses.gradients * self._floor_m3s, excesses.gradients * self._ceiling_m3s
        ).sum(axis=1)
        return LinearFunctions(intercepts[highest_excess_m3 > 0], excesses.gradients[highest_excess_m3 > 0])

    # The programme

    def _solve(
        self,
        targets: StorageTargets,
        objective: Objective,
        max_peak_m3s: float,
        is_made: np.ndarray | None,
        *,
        is_integer: bool,
    ) -> _Solution | None:
        """Solve the programme with the present cuts, once.

        `is_made` fixes the binary variables. With `is_integer` it is only their upper bound.
        """
        problem = self._problem
        downstream = problem.downstream
        candidates = self._candidates
        candidate_count = len(candidates.first_steps)
        step_count = len(problem.durations_s)
        flow_scale_m3s = self._flow_scale_m3s
        tracked_steps = self._tracked_steps
        model = _Model(
            size=candidate_count,
            magnitude=candidate_count,
            is_made=candidate_count,
            distance=len(tracked_steps),
            # The mean of the highest peaks is the minimum of threshold + mean excess / tail fraction (Rockafellar and
            # Uryasev 2000).
            threshold=1,
            peak_excess=_MEMBER_GROUP_COUNT,
        )

        def bound_functions(functions: LinearFunctions, scale: float, **terms: np.ndarray) -> None:
            """Require `functions` / `scale` + `terms` ≤ 0."""
            matrix = functions.gradients @ candidates.shapes * flow_scale_m3s / scale
            upper = -functions.evaluate(np.full(step_count, self._base_m3s)) / scale
            model.add_rows(-np.inf, upper, size=matrix, **terms)

        self._add_gate_rows(model)
        upper = 1 if is_made is None else is_made
        model.set_bounds("is_made", 0 if is_integer or is_made is None else is_made, upper)
        bound_functions(self._list_storage_excesses(targets), self._volume_scale_m3)
        if downstream is not None:
            bound_functions(
                _join_functions([cuts.sums for cuts in self._peak_cuts], step_count),
                flow_scale_m3s,
                threshold=-np.concatenate([cuts.member_counts for cuts in self._peak_cuts])[:, None],
                peak_excess=-np.eye(_MEMBER_GROUP_COUNT)[np.concatenate([cuts.groups for cuts in self._peak_cuts])],
            )
            weights = np.full((1, _MEMBER_GROUP_COUNT), 1 / (downstream.tail_fraction * problem.member_count))
            model.add_rows(-np.inf, max_peak_m3s / flow_scale_m3s, threshold=np.ones((1, 1)), peak_excess=weights)
            if objective == "peak":
                model.set_costs(threshold=1, peak_excess=weights[0])
        if objective == "ties":
            surplus_m3 = problem.initial_storage_m3 + compute_median(problem.cumulative_inflow_m3[tracked_steps])
            surplus_m3 -= targets.tracked_storage_m3[tracked_steps]
            for sign in 1, -1:
                distances = LinearFunctions(sign * surplus_m3, -sign * self._released_volumes)
                bound_functions(distances, self._volume_scale_m3, distance=-np.eye(len(tracked_steps)))
            # The end of the horizon has half of the weight.
            distance_costs = (1 / len(tracked_steps) + (tracked_steps == step_count - 1)) / 2
            model.set_costs(distance=distance_costs, is_made=_GATE_CHANGE_COST, magnitude=_VARIATION_COST)

        values = model.solve("is_made" if is_integer else None, _PEAK_GAP if objective == "peak" else _TIE_GAP)
        if values is None:
            return None
        return _Solution(
            sizes_m3s=flow_scale_m3s * values["size"],
            is_made=values["is_made"] > 0.5,
            threshold_m3s=flow_scale_m3s * values["threshold"][0],
            peak_excesses_m3s=flow_scale_m3s * values["peak_excess"],
        )

    def _add_gate_rows(self, model: _Model) -> None:
        """Constrain the sizes, the count and the spacing of the gate changes, and the range of the release."""
        limits = self._problem.limits
        times_s = self._problem.times_s
        first_steps, last_steps, max_sizes_m3s, shapes = self._candidates
        identity = np.eye(len(first_steps))
        sizes = np.diag(max_sizes_m3s / self._flow_scale_m3s)
        model.add_rows(-np.inf, 0, magnitude=identity, is_made=-sizes)
        for sign in 1, -1:
            model.add_rows(-np.inf, 0, size=sign * identity, magnitude=-identity)
        model.add_rows(0, limits.max_gate_change_count, is_made=np.ones((1, len(first_steps))))
        # A current release above the safest one may be held, but not returned to.
        model.set_bounds("size", -np.inf, 0 if self._safest_m3s[-1] < self._base_m3s else np.inf)

        # At most one gate change occupies each start, by its duration or by the interval that follows it.
        starts = np.unique(first_steps)[:, None]
        is_too_soon = times_s[starts] - times_s[first_steps] < 3600 * limits.min_gate_interval_h - 1e-6
        is_occupying = (starts >= first_steps) & ((starts <= last_steps) | is_too_soon)
        model.add_rows((starts[:, 0] == 0) & (limits.current_release_m3s is None), 1, is_made=is_occupying)

        # The release and its bounds are linear between these steps.
        is_bend = np.diff([self._floor_m3s, self._ceiling_m3s], 2, prepend=0, append=0).round(6).any(axis=0)
        steps = np.unique(np.concatenate([(first_steps - 1).clip(0), last_steps, np.flatnonzero(is_bend)]))
        lower, upper = (np.array([self._floor_m3s, self._ceiling_m3s]) - self._base_m3s) / self._flow_scale_m3s
        model.add_rows(lower[steps], upper[steps], size=shapes[steps])


def _join_functions(parts: list[LinearFunctions], step_count: int) -> LinearFunctions:
    empty = LinearFunctions(np.empty(0), np.empty((0, step_count)))
    return LinearFunctions(*(np.concatenate(arrays) for arrays in zip(empty, *parts, strict=True)))


class _Model:
    """The arguments of `scipy.optimize.milp`, by named blocks of variables, which are at least 0 by default."""

    def __init__(self, **sizes: int) -> None:
        ends = np.cumsum(list(sizes.values()))
        self._columns = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
        self._costs = np.zeros(ends[-1])
        self._lower = np.zeros(ends[-1])
        self._upper = np.full(ends[-1], np.inf)
        self._row_blocks: list[list[np.ndarray]] = []  # each is a matrix, and its rows' lower and upper bounds

    def set_costs(self, **costs: np.ndarray | float) -> None:
        for name, values in costs.items():
            self._costs[self._columns[name]] = values

    def set_bounds(self, name: str, lower: np.ndarray | float, upper: np.ndarray | float) -> None:
        self._lower[self._columns[name]] = lower
        self._upper[self._columns[name]] = upper

    def add_rows(self, lower: np.ndarray | float, upper: np.ndarray | float, **blocks: np.ndarray) -> None:
        matrix = np.zeros((len(next(iter(blocks.values()))), len(self._costs)))
        for name, block in blocks.items():
            matrix[:, self._columns[name]] = block
        self._row_blocks.append([matrix, np.broadcast_to(lower, len(matrix)), np.broadcast_to(upper, len(matrix))])

    def solve(self, integer_name: str | None, relative_gap: float) -> dict[str, np.ndarray] | None:
        """Return the best solution that HiGHS finds within `MAX_NODE_COUNT` nodes, or None."""
        from scipy.optimize import Bounds, LinearConstraint, milp  # slow to import

        integrality = np.zeros(len(self._costs))
        if integer_name:
            integrality[self._columns[integer_name]] = 1
        result = milp(
            self._costs,
            integrality=integrality,
            bounds=Bounds(self._lower, self._upper),
            constraints=LinearConstraint(*map(np.concatenate, zip(*self._row_blocks, strict=True))),
            # Presolve saves no time here, and HiGHS prints a line whenever it has to repair a presolved solution.
            options={"node_limit": MAX_NODE_COUNT, "mip_rel_gap": relative_gap, "presolve": False},
        )
        return None if result.x is None else {name: result.x[columns] for name, columns in self._columns.items()}
