"""The recommended release plan: the lowest downstream peak at a stated risk of passing a storage.

More release never raises a member's storage. So among all plans with one peak, the safest moves to that peak at once
and holds it, and a bisection over such flat plans, in the exact routing, finds the lowest peak release. The MILP of
release_programme.py then breaks ties, and minimises the peak at a downstream point if there is one.

The chance constraint follows the scenario approach (Campi and Garatti 2011). If k of n exchangeable members pass the
storage or just reach it, a new member passes it with a probability of about k / (n + 1).
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from floodfan.domain.release_limits import DownstreamPoint, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.forecasting.release_problem import GateChange, ReleaseProblem, Schedule
from floodfan.forecasting.release_programme import ReleaseProgramme, StorageTargets, compute_median
from floodfan.simulation.reservoir import InflowKind, RoutedLanes
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.verification.grades import estimate_pass_rate_limits

MAX_STEP_COUNT = 2000
_SPLIT_SEED = 0
_SAFEST_TOLERANCE = 1e-3  # of the excess over a limit that fully open outlets leave
_SUPPORT_TOLERANCE = 2e-4  # of the released volume, within which a member counts as reaching the storage
_MAX_BALANCE_ROUND_COUNT = 2
_BALANCE_TOLERANCE = 0.01  # of the volume that passes the pool
_PEAK_TIE_FRACTION = 0.003  # downstream peaks that differ by less are equal
_MAX_DISCARD_ROUND_COUNT = 6
_DRAWDOWN_HORIZON_FRACTION = 0.1  # without a capacity, no plan empties the pool in less than this part of the horizon

# "met": every limit holds. "not_confirmed": the verification members contradict the stated risk. "already_above": the
# pool starts above the storage. "infeasible": no plan meets the limits.
PlanStatus = Literal["met", "not_confirmed", "already_above", "infeasible"]
Requirement = Literal["max_storage", "end_storage", "spillway", "min_release", "downstream"]
Restriction = Literal["ramp", "max_release", "capacity"]


@dataclass(frozen=True)
class RiskEstimate:
    """How many of some members pass the storage in the exact routing."""

    exceedance_count: int
    member_count: int

    @property
    def probability(self) -> float:
        return self.exceedance_count / self.member_count

    @property
    def interval(self) -> tuple[float, float]:
        """The 90% Clopper-Pearson interval of the probability."""
        return estimate_pass_rate_limits(self.exceedance_count, self.member_count)


@dataclass(frozen=True, eq=False, kw_only=True)
class Recommendation:
    """One plan for all members. Unless `status` is "met", it is the best that was found, and does not meet the limits.

    For a pool that starts above the storage, each risk is that of a further rise.
    """

    status: PlanStatus
    limits: ReleaseLimits
    plan: ReleasePlan
    release_m3s: np.ndarray  # (step,): the plan's target in each step
    gate_changes: tuple[GateChange, ...]
    routed: RoutedLanes  # all members under the plan
    downstream_flow_m3s: np.ndarray | None  # (step, member) at the downstream point
    governing_requirement: Requirement  # the one that sets the peak
    end_target_m3: float | None  # the stated end storage, or else the reservoir's flood limit
    risk: RiskEstimate  # of all members
    verification_mask: np.ndarray  # (member,): those that the plan was not optimised on
    verified_risk: RiskEstimate | None  # of those members, or None if there are too few to hold any out
    lowest_risk: RiskEstimate  # of all members, under the highest release that the limits permit
    unmet_requirements: tuple[Requirement, ...]  # which no plan meets
    binding_restrictions: tuple[Restriction, ...]  # which prevent that
    is_refined: bool  # false if the solver found nothing, so that the plan is the flat one

    @property
    def meets_limits(self) -> bool:
        return self.status == "met"

    @property
    def is_risk_resolved(self) -> bool:
        """Whether the verification members could confirm the stated risk, if none of them passed the storage."""
        return bool(
            self.verified_risk and replace(self.verified_risk, exceedance_count=0).interval[1] <= self.limits.risk
        )


def recommend_release(
    reservoir: ReservoirConfig,
    inflow_m3s: np.ndarray,
    times_s: ArrayLike,
    initial_storage_m3: float,
    limits: ReleaseLimits,
    *,
    inflow_kind: InflowKind,
    start: ArrayLike | None = None,
    downstream: DownstreamPoint | None = None,
) -> Recommendation:
    """Return the plan with the lowest peak, of the release or at `downstream`, that keeps `limits`.

    The lanes of `inflow_m3s` are equally likely members, or one hydrograph. It, `times_s`, `inflow_kind` and `start`
    are as in `route_reservoir`. Only a seasonal flood limit requires `start`.
    """
    from threadpoolctl import threadpool_limits  # every report imports this module

    problem = ReleaseProblem(
        reservoir=reservoir,
        inflow_m3s=np.asarray(inflow_m3s, float),
        times_s=np.asarray(times_s, float),
        initial_storage_m3=float(initial_storage_m3),
        inflow_kind=inflow_kind,
        limits=limits,
        downstream=downstream,
    )
    _validate_problem(problem)
    with threadpool_limits(1, "blas"):  # the rounding of a matrix product depends on the number of threads
        return _solve_problem(problem, _compute_guide_storage_m3(problem, start))


def _solve_problem(problem: ReleaseProblem, guide_m3: np.ndarray) -> Recommendation:
    limits = problem.limits
    downstream = problem.downstream
    is_already_above = problem.initial_storage_m3 > limits.max_storage_m3
    max_storage_m3 = max(limits.max_storage_m3, problem.initial_storage_m3)
    end_storage_m3 = math.inf if limits.end_storage_m3 is None else limits.end_storage_m3
    if is_already_above:
        end_storage_m3 = min(end_storage_m3, limits.max_storage_m3)

    def list_unmet_requirements(routed: RoutedLanes) -> tuple[Requirement, ...]:
        is_unmet: dict[Requirement, bool] = {
            "max_storage": _estimate_risk(routed.peak_storage_m3, max_storage_m3).probability > limits.risk,
            "end_storage": bool(compute_median(routed.storage_m3[-1]) > end_storage_m3),
        }
        return tuple(name for name in is_unmet if is_unmet[name])

    fully_open = _route_fully_open(problem)
    unmet = list_unmet_requirements(fully_open)
    is_safest = "max_storage" in unmet
    verification_mask = split_members(problem.member_count, 0 if is_safest else limits.risk)
    planner = _Planner(
        problem.select_members(~verification_mask), max_storage_m3, end_storage_m3, guide_m3, is_safest=is_safest
    )
    flat, requirement = planner.find_flat_schedule()
    if downstream is None or unmet:
        refined = planner.break_ties(flat)
    else:
        refined = planner.protect_downstream_point(flat)
        requirement = "downstream"
    schedule = refined or flat

    routed = problem.route_release(schedule.release_m3s)
    verified_risk = None
    status: PlanStatus = "already_above" if is_already_above else "infeasible" if unmet else "met"
    if verification_mask.any():
        verified_risk = _estimate_risk(routed.peak_storage_m3[verification_mask], max_storage_m3)
        if status == "met" and verified_risk.interval[0] > limits.risk:
            status = "not_confirmed"
    downstream_m3s = None
    if downstream is not None:
        downstream_m3s = problem.compute_downstream_flow_m3s(routed.mean_release_m3s)[: len(schedule.release_m3s)]
    end_target_m3 = min(guide_m3[-1], end_storage_m3)
    return Recommendation(
        status=status,
        limits=limits,
        plan=problem.build_plan(schedule.release_m3s),
        release_m3s=schedule.release_m3s,
        gate_changes=schedule.gate_changes,
        routed=routed,
        downstream_flow_m3s=downstream_m3s,
        governing_requirement=requirement,
        end_target_m3=float(end_target_m3) if math.isfinite(end_target_m3) else None,
        risk=_estimate_risk(routed.peak_storage_m3, max_storage_m3),
        verification_mask=verification_mask,
        verified_risk=verified_risk,
        lowest_risk=_estimate_risk(fully_open.peak_storage_m3, max_storage_m3),
        unmet_requirements=unmet,
        binding_restrictions=_find_binding_restrictions(problem, list_unmet_requirements) if unmet else (),
        is_refined=refined is not None,
    )


def split_members(member_count: int, risk: float) -> np.ndarray:
    """Return the (member,) mask of the verification members: none, if the others could not resolve `risk`.

    One of each two neighbours is drawn, with a fixed seed and whatever their values. So both halves cover members that
    are ordered or stratified, and no period in the members' order, such as that of a weather ensemble, biases them.
    """
    mask = np.zeros(member_count, bool)
    pair_count = member_count // 2
    if _count_support_members(member_count - pair_count, risk) > 0:
        mask[2 * np.arange(pair_count) + (np.random.default_rng(_SPLIT_SEED).random(pair_count) < 0.5)] = True
    return mask


def _count_support_members(member_count: int, risk: float) -> int:
    """Return how many members may pass the storage or just reach it."""
    return math.floor(risk * (member_count + 1) + 1e-9)


def _estimate_risk(peak_storage_m3: np.ndarray, max_storage_m3: float) -> RiskEstimate:
    return RiskEstimate(int(np.count_nonzero(peak_storage_m3 > max_storage_m3)), len(peak_storage_m3))


def _validate_problem(problem: ReleaseProblem) -> None:
    step_count = len(problem.durations_s)
    reservoir = problem.reservoir
    limits = problem.limits
    if step_count > MAX_STEP_COUNT:
        raise InputError(Message("planning.too_many_steps", count=step_count, limit=MAX_STEP_COUNT))
    storages_m3 = np.append(reservoir.list_breakpoints_m3(), limits.max_storage_m3)
    if (reservoir.compute_capacity_m3s(storages_m3) <= reservoir.compute_spill_m3s(storages_m3)).all():
        raise InputError(Message("planning.gates_required", name=reservoir.name))
    if limits.max_release_m3s < reservoir.min_release_m3s:
        raise InputError(
            Message("planning.release_range_empty", max_m3s=limits.max_release_m3s, min_m3s=reservoir.min_release_m3s)
        )
    stated_m3 = [value for value in (limits.max_storage_m3, limits.end_storage_m3) if value is not None]
    if min(stated_m3) < reservoir.limits_m3.get("dead", 0):
        raise InputError(Message("planning.limit_below_dead"))
    if problem.downstream is not None:
        if problem.downstream.other_flow_m3s.shape != (shape := (step_count, problem.member_count)):
            raise ValueError(f"other_flow_m3s has the shape {problem.downstream.other_flow_m3s.shape}, not {shape}")
        if not np.allclose(problem.durations_s, problem.durations_s[0]):
            raise ValueError("a downstream point requires evenly spaced times_s")


def _compute_guide_storage_m3(problem: ReleaseProblem, start: ArrayLike | None) -> np.ndarray:
    """Return the (step,) storage to return to: the stated one, the flood limit, the normal storage, or inf."""
    reservoir = problem.reservoir
    if problem.limits.end_storage_m3 is not None:
        return np.full(len(problem.durations_s), problem.limits.end_storage_m3)
    if start is None and reservoir.seasons:
        raise ValueError("a seasonal flood limit requires start")
    times = np.asarray(0 if start is None else start, "M8[s]") + problem.times_s[1:].astype("m8[s]")
    return np.nan_to_num(
        reservoir.compute_limit_m3("flood_limit", times), nan=reservoir.limits_m3.get("normal", np.inf)
    )


def _route_fully_open(problem: ReleaseProblem) -> RoutedLanes:
    return problem.route_release(problem.build_flat_schedule(problem.release_grid_m3s[-1]).release_m3s)


def _find_binding_restrictions(
    problem: ReleaseProblem, list_unmet_requirements: Callable[[RoutedLanes], tuple[Requirement, ...]]
) -> tuple[Restriction, ...]:
    """Return the fewest restrictions without which a plan would meet the requirements.

    If the capacity prevents that too, return it after each other restriction that raises the pool.
    """
    limits = problem.limits
    relaxations: dict[tuple[Restriction, ...], ReleaseLimits] = {
        ("max_release",): replace(limits, max_release_m3s=math.inf),
        ("ramp",): replace(limits, ramp_m3s_per_h=math.inf),
        ("max_release", "ramp"): replace(limits, max_release_m3s=math.inf, ramp_m3s_per_h=math.inf),
    }
    routings = {names: _route_fully_open(replace(problem, limits=relaxed)) for names, relaxed in relaxations.items()}
    for restrictions, routed in routings.items():
        if not list_unmet_requirements(routed):
            return restrictions

    def sum_storages_m3(routed: RoutedLanes) -> float:
        return float(np.mean(routed.peak_storage_m3 + routed.storage_m3[-1]))

    highest_m3 = (
        sum_storages_m3(_route_fully_open(problem)) - _BALANCE_TOLERANCE * problem.cumulative_inflow_m3[-1].mean()
    )
    raising = [names[0] for names in routings if len(names) == 1 and sum_storages_m3(routings[names]) < highest_m3]
    return (*raising, "capacity")


class _Planner:
    """Optimises on the members of `problem`. A limit that fully open outlets miss is replaced by what they attain."""

    def __init__(
        self,
        problem: ReleaseProblem,
        max_storage_m3: float,
        end_storage_m3: float,
        guide_m3: np.ndarray,
        *,
        is_safest: bool,
    ) -> None:
        """With `is_safest`, no member may rise more than necessary above `max_storage_m3`."""
        fully_open = _route_fully_open(problem)
        self._problem = problem
        # Without a guide storage the pool returns to its initial one, but only as far as that raises no peak.
        self._tracked_m3 = np.where(np.isinf(guide_m3), problem.initial_storage_m3, guide_m3)
        self._tracked_m3 = self._tracked_m3.clip(max=problem.limits.max_storage_m3)
        self._max_storage_m3 = np.full(problem.member_count, max_storage_m3)
        self._support_count = 1
        if is_safest:
            self._max_storage_m3 = _widen_limit(self._max_storage_m3, fully_open.peak_storage_m3)
        else:
            self._support_count = max(_count_support_members(problem.member_count, problem.limits.risk), 1)
        self._is_avoidable = fully_open.peak_storage_m3 <= self._max_storage_m3
        self._support_count = max(self._support_count, int(np.count_nonzero(~self._is_avoidable)) + 1)
        self._end_storage_m3 = float(_widen_limit(end_storage_m3, compute_median(fully_open.storage_m3[-1])))
        if problem.limits.end_storage_m3 is None:
            natural_m3s = float(compute_median(problem.inflow_m3s.max(axis=0)))
            natural_m3s = max(natural_m3s, problem.limits.current_release_m3s or 0)
            index = int(problem.release_grid_m3s.searchsorted(natural_m3s, "right")) - 1
            natural = problem.build_flat_schedule(problem.release_grid_m3s[max(index, 0)])
            attained_m3 = float(compute_median(problem.route_release(natural.release_m3s).storage_m3[-1]))
            self._end_storage_m3 = min(self._end_storage_m3, max(float(guide_m3[-1]), attained_m3))

    def find_flat_schedule(self) -> tuple[Schedule, Requirement]:
        """Return the lowest flat schedule that meets every requirement, and the requirement that sets it."""
        problem = self._problem
        grid_m3s = problem.release_grid_m3s
        current_m3s = problem.limits.current_release_m3s or 0

        def is_met(requirement: Requirement, release_m3s: float) -> bool:
            routed = problem.route_release(problem.build_flat_schedule(release_m3s).release_m3s)
            if requirement == "end_storage":
                return bool(compute_median(routed.storage_m3[-1]) <= self._end_storage_m3)
            is_failure = routed.peak_storage_m3 > self._max_storage_m3
            if requirement == "spillway":  # a spill above the plan's release would be the peak
                is_failure = routed.peak_release_m3s > max(release_m3s, current_m3s) * (1 + 1e-9)
            return int(np.count_nonzero(is_failure)) < self._support_count

        index = 0
        governing: Requirement = "min_release"
        requirements: list[Requirement] = ["max_storage", "end_storage"]
        if problem.reservoir.spillway and problem.downstream is None:
            requirements.append("spillway")
        for requirement in requirements:
            if not is_met(requirement, grid_m3s[index]):
                index = bisect.bisect_left(grid_m3s, True, index, len(grid_m3s) - 1, key=partial(is_met, requirement))
                governing = requirement
        return problem.build_flat_schedule(grid_m3s[index]), governing

    def break_ties(self, flat: Schedule) -> Schedule | None:
        """Return the schedule, with the peak of `flat`, that keeps the median member closest to the guide storage.

        No member passes the storage that did not under `flat`, and none that did rises higher or spills more.
        """
        problem = self._problem
        routed = problem.route_release(flat.release_m3s)
        max_storage_m3 = self._max_storage_m3
        if problem.reservoir.spillway:
            storages_m3 = np.union1d(problem.reservoir.list_breakpoints_m3(), max_storage_m3)
            peak_m3s = max(flat.release_m3s.max(), problem.limits.current_release_m3s or 0)
            spill_m3s = problem.reservoir.compute_spill_m3s(storages_m3)
            max_storage_m3 = np.minimum(max_storage_m3, np.interp(peak_m3s, spill_m3s, storages_m3))
        targets = self._build_targets(np.maximum(max_storage_m3, routed.peak_storage_m3))
        event_steps = self._list_event_steps(routed)
        # The programme tracks the water balance of the target release, from which the capacity and the spill deviate.
        # Until the last event a schedule is usually the flat one, and so has its deviation.
        errors_m3 = self._compute_balance_errors_m3(flat)
        errors_m3 = errors_m3[np.arange(len(errors_m3)).clip(max=max(event_steps.max() - 1, 0))]
        schedule = None
        for _ in range(_MAX_BALANCE_ROUND_COUNT):
            corrected = replace(targets, tracked_storage_m3=targets.tracked_storage_m3 - errors_m3)
            refined = ReleaseProgramme(problem, flat, flat, event_steps).optimize_schedule(corrected, "ties")
            if refined is None:
                break
            schedule = refined
            assumed_m3 = errors_m3
            errors_m3 = self._compute_balance_errors_m3(schedule)
            if abs(errors_m3 - assumed_m3).max() <= _BALANCE_TOLERANCE * schedule.release_m3s @ problem.durations_s:
                break
        return schedule

    def protect_downstream_point(self, flat: Schedule) -> Schedule | None:
        """Return the schedule with the lowest statistic of the downstream peaks, or `flat` if that has it."""
        problem = self._problem
        programme = ReleaseProgramme(problem, flat, self._build_safest_schedule(flat), np.empty(0))
        targets = self._discard_members(programme)
        lowest = programme.optimize_schedule(targets, "peak")
        if lowest is None:
            return None
        peak_m3s = min(self._compute_statistic_m3s(lowest), self._compute_statistic_m3s(flat))
        # The programme counts the whole target, even where the capacity limits the release.
        bound_m3s = self._compute_statistic_m3s(lowest, min_release_m3s=lowest.release_m3s[:, None])
        tidied = programme.optimize_schedule(targets, "ties", bound_m3s * (1 + _PEAK_TIE_FRACTION))
        for schedule in tidied, lowest:
            if schedule and self._compute_statistic_m3s(schedule) <= peak_m3s * (1 + 2 * _PEAK_TIE_FRACTION):
                return schedule
        return flat

    def _discard_members(self, programme: ReleaseProgramme) -> StorageTargets:
        """Exempt the members with the highest storages in batches, until the support count is used."""
        problem = self._problem
        is_protected = self._is_avoidable.copy()
        accepted = targets = self._build_targets(np.where(is_protected, self._max_storage_m3, np.inf))
        for _ in range(_MAX_DISCARD_ROUND_COUNT if self._support_count > 1 else 0):
            release_m3s = programme.minimize_relaxed_peak(targets)
            if release_m3s is None:
                break
            excess_m3 = problem.route_release(release_m3s).peak_storage_m3 - self._max_storage_m3
            tolerance_m3 = _SUPPORT_TOLERANCE * release_m3s @ problem.durations_s
            spare_count = self._support_count - np.count_nonzero(excess_m3 > -tolerance_m3)
            if spare_count >= 0:
                accepted = targets
            if spare_count <= 0 or (excess_m3[is_protected] <= -tolerance_m3).all():
                break
            discard_count = np.count_nonzero(excess_m3 > tolerance_m3) + math.ceil(spare_count / 2)
            is_protected = self._is_avoidable.copy()
            is_protected[np.argsort(-np.where(is_protected, excess_m3, np.inf), kind="stable")[:discard_count]] = False
            targets = self._build_targets(np.where(is_protected, self._max_storage_m3, np.inf))
        return accepted

    def _build_safest_schedule(self, flat: Schedule) -> Schedule:
        """Return the flat schedule at the highest release that can be of use."""
        problem = self._problem
        drawdown_s = max(_DRAWDOWN_HORIZON_FRACTION * problem.durations_s.sum(), problem.durations_s.min())
        active_m3 = self._max_storage_m3.max() - problem.reservoir.limits_m3.get("dead", 0)
        useful_m3s = problem.inflow_m3s.max() + active_m3 / drawdown_s
        if problem.reservoir.has_capacity:
            useful_m3s = float(problem.reservoir.compute_capacity_m3s(self._max_storage_m3.max()))
        useful_m3s = max(useful_m3s, flat.release_m3s[-1], problem.limits.current_release_m3s or 0)
        grid_m3s = problem.release_grid_m3s
        return problem.build_flat_schedule(grid_m3s.take(grid_m3s.searchsorted(useful_m3s), mode="clip"))

    def _build_targets(self, max_storage_m3: np.ndarray) -> StorageTargets:
        return StorageTargets(
            max_storage_m3=max_storage_m3,
            end_storage_m3=self._end_storage_m3,
            tracked_storage_m3=self._tracked_m3,
        )

    def _list_event_steps(self, routed: RoutedLanes) -> np.ndarray:
        """Return where the release can fall: after the last critical peak, and once the median pool is at its guide."""
        problem = self._problem
        critical_members = np.argsort(routed.peak_storage_m3, kind="stable")[-self._support_count :]
        peak_step = problem.times_s.searchsorted(routed.peak_time_s[critical_members].max())
        is_above_guide = compute_median(routed.storage_m3[-len(self._tracked_m3) :]) > self._tracked_m3
        return np.array([peak_step, np.flatnonzero(is_above_guide).max(initial=-1) + 1])

    def _compute_balance_errors_m3(self, schedule: Schedule) -> np.ndarray:
        """Return the (step,) median storage in the exact routing, minus that if every member released the target."""
        problem = self._problem
        released_m3 = np.cumsum(schedule.release_m3s * problem.durations_s)
        balance_m3 = problem.initial_storage_m3 + compute_median(problem.cumulative_inflow_m3) - released_m3
        return compute_median(problem.route_release(schedule.release_m3s).storage_m3[-len(released_m3) :]) - balance_m3

    def _compute_statistic_m3s(self, schedule: Schedule, min_release_m3s: np.ndarray | float = 0) -> float:
        problem = self._problem
        if problem.downstream is None:
            raise ValueError("_compute_statistic_m3s requires a downstream point")
        release_m3s = np.maximum(problem.route_release(schedule.release_m3s).mean_release_m3s, min_release_m3s)
        return problem.downstream.compute_statistic_m3s(problem.compute_downstream_flow_m3s(release_m3s).max(axis=0))


def _widen_limit(limit_m3: np.ndarray | float, attainable_m3: np.ndarray) -> np.ndarray:
    """Return `limit_m3`, or slightly more than `attainable_m3` where that is higher."""
    return np.where(attainable_m3 > limit_m3, attainable_m3 + _SAFEST_TOLERANCE * (attainable_m3 - limit_m3), limit_m3)
