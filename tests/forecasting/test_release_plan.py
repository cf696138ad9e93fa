"""Recommended release plans for synthetic reservoirs and floods, against closed forms, enumeration and a full MILP."""

import math
from itertools import product

import numpy as np
import pytest
from assertions import raises_input_error
from hypothesis import given, settings
from hypothesis import strategies as st
from reservoir_samples import build_flood_m3s, build_reservoir
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult, milp
from scipy.stats import binomtest

from floodfan.domain.release_limits import DownstreamPoint, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.forecasting.release_plan import MAX_STEP_COUNT, recommend_release, split_members
from floodfan.forecasting.release_problem import ReleaseProblem
from floodfan.simulation.reservoir import route_reservoir

STEP_S = 10_000.0  # so 100 m³/s for one step is 1e6 m³
GRID_TOLERANCE = 1.1e-3  # a release has four significant digits
UNLIMITED = ReservoirConfig(name="Synthetic")
INITIAL_M3 = 1e8


def recommend(inflow_m3s, room_m3, *, reservoir=UNLIMITED, initial_m3=INITIAL_M3, downstream=None, **limits):
    """Plan for (step,) or (step, member) means, with `room_m3` between the initial and the highest storage."""
    inflow_m3s = np.array(inflow_m3s, float).reshape(len(inflow_m3s), -1)
    times_s = STEP_S * np.arange(len(inflow_m3s) + 1)
    limits = ReleaseLimits(max_storage_m3=initial_m3 + room_m3, **limits)
    return recommend_release(
        reservoir, inflow_m3s, times_s, initial_m3, limits, inflow_kind="means", downstream=downstream
    )


def draw_members_m3s(seed, member_count, step_count=24):
    rng = np.random.default_rng(seed)
    peaks_m3s = 600 * np.exp(0.3 * rng.standard_normal(member_count))
    return build_flood_m3s(np.arange(step_count)[:, None] + 0.5, peaks_m3s, rng.uniform(4, 12, member_count))


def compute_rise_m3(inflow_m3s, release_m3s):
    """Return the highest storage above the initial one, by the water balance along the first axis."""
    return STEP_S * np.cumsum(inflow_m3s - release_m3s, axis=0).max(axis=0)


class TestOneHydrograph:
    def test_a_triangle_into_an_empty_pool_is_cut_flat(self):
        inflow_m3s = np.interp(np.arange(31), [0, 10, 30], [0, 1000, 0])[:, None]
        volume_m3 = 1000 * 30 * STEP_S / 2
        limits = ReleaseLimits(max_storage_m3=0.3 * volume_m3)
        result = recommend_release(UNLIMITED, inflow_m3s, STEP_S * np.arange(31), 0, limits, inflow_kind="instants")
        assert result.routed.peak_release_m3s[0] == pytest.approx(1000 * (1 - math.sqrt(0.3)), rel=GRID_TOLERANCE)
        assert result.routed.peak_storage_m3[0] <= limits.max_storage_m3
        assert (result.status, result.governing_requirement, result.verified_risk) == ("met", "max_storage", None)

    def test_prerelease_follows_the_tangent_to_the_mass_curve(self):
        inflow_m3s = draw_members_m3s(1, 1)[:, 0]
        expected_m3s = np.max((inflow_m3s.cumsum() - 2e7 / STEP_S) / np.arange(1, 25))
        assert recommend(inflow_m3s, 2e7).release_m3s.max() == pytest.approx(expected_m3s, rel=GRID_TOLERANCE)

    def test_the_release_falls_after_the_flood_instead_of_draining_the_pool(self):
        reservoir = ReservoirConfig(name="Synthetic", storages_m3={"flood_limit": INITIAL_M3})
        result = recommend([900] * 4 + [50] * 28, 1e7, reservoir=reservoir, current_release_m3s=50)
        assert result.release_m3s.max() == pytest.approx(650, rel=GRID_TOLERANCE)
        assert result.routed.storage_m3[-1, 0] == pytest.approx(INITIAL_M3, rel=0.005)
        assert result.routed.min_storage_m3[0] > 0.97 * INITIAL_M3

    def test_outlets_that_limit_the_early_release_do_not_delay_the_return_to_the_flood_limit(self):
        reservoir = build_reservoir(5e6, levels_m={"flood_limit": 104})
        initial_m3, max_m3 = reservoir.level_to_storage([104, 108])
        inflow_m3s = build_flood_m3s(np.arange(48.0), peak_h=12)
        result = recommend(inflow_m3s, max_m3 - initial_m3, reservoir=reservoir, initial_m3=initial_m3)
        flat = ReleasePlan.hold(result.release_m3s.max())
        fastest = route_reservoir(
            reservoir, inflow_m3s[:, None], STEP_S * np.arange(49), initial_m3, flat, inflow_kind="means"
        )
        assert np.sum(result.routed.level_m > 104.3) == np.sum(fastest.level_m > 104.3)
        assert result.routed.level_m[-1, 0] == pytest.approx(104, abs=0.1)

    def test_without_a_flood_limit_the_pool_returns_to_its_initial_storage(self):
        result = recommend([900] * 4 + [50] * 12, 1e7)
        assert result.release_m3s.max() == pytest.approx(650, rel=GRID_TOLERANCE)
        assert result.routed.storage_m3[-1, 0] == pytest.approx(INITIAL_M3, rel=0.005)

    def test_a_flood_that_fits_needs_only_the_minimum_release(self):
        reservoir = ReservoirConfig(name="Synthetic", min_release_m3s=12, storages_m3={"flood_limit": 2 * INITIAL_M3})
        result = recommend([300] * 6, INITIAL_M3, reservoir=reservoir, current_release_m3s=12)
        assert result.release_m3s.tolist() == [12] * 6
        assert (result.gate_changes, result.governing_requirement) == ((), "min_release")

    def test_the_current_release_is_held_until_the_pool_is_at_the_flood_limit(self):
        reservoir = ReservoirConfig(name="Synthetic", storages_m3={"flood_limit": INITIAL_M3 - 2e7})
        result = recommend([100] * 16, 1e7, reservoir=reservoir, current_release_m3s=500)
        assert result.release_m3s == pytest.approx([500] * 5 + [100] * 11, rel=0.01)

    def test_a_stated_end_storage_may_raise_the_release_above_the_inflow(self):
        result = recommend([100] * 10, 1e7, end_storage_m3=INITIAL_M3 - 2e7)
        assert result.release_m3s == pytest.approx([300] * 10, rel=GRID_TOLERANCE)
        assert result.governing_requirement == "end_storage"

    def test_the_flood_limit_never_raises_the_release_above_the_inflow(self):
        reservoir = ReservoirConfig(name="Synthetic", storages_m3={"flood_limit": INITIAL_M3 - 2e7})
        result = recommend([150, 100, 100, 100], 1e7, reservoir=reservoir, current_release_m3s=10)
        assert (result.status, result.release_m3s.tolist()) == ("met", [150] * 4)

    def test_the_end_target_follows_the_season(self):
        seasons = [{"start": "06-01", "end": "08-31", "flood_limit_m3": 5e7}]
        reservoir = ReservoirConfig(name="Synthetic", storages_m3={"flood_limit": 9e7}, seasons=seasons)
        arguments = reservoir, np.full((2, 1), 50.0), [0, 86400, 172800], 6e7, ReleaseLimits(max_storage_m3=1e8)
        results = [
            recommend_release(*arguments, inflow_kind="means", start=day) for day in ("2020-05-01", "2020-05-31")
        ]
        assert [result.end_target_m3 for result in results] == [9e7, 5e7]

    def test_prerelease_keeps_the_spill_within_the_peak(self):
        spillway = {"storage_m3": [INITIAL_M3, INITIAL_M3 + 1e7], "release_m3s": [0, 1000]}
        reservoir = ReservoirConfig(name="Synthetic", spillway=spillway, gated_capacity=1000)
        result = recommend([0, 0, 900, 900, 0, 0], 1e8, reservoir=reservoir)
        # After four steps the pool holds (1800 − 4 q) × 1e4 m³ above the crest, where it spills 1800 − 4 q = q.
        assert result.routed.peak_release_m3s[0] == pytest.approx(360, rel=GRID_TOLERANCE)
        assert result.governing_requirement == "spillway"


class TestRisk:
    def test_the_peak_is_that_of_the_full_scenario_milp(self):
        inflow_m3s = draw_members_m3s(2, 38, step_count=12)
        result = recommend(inflow_m3s, 1.5e7, risk=0.2, current_release_m3s=30, ramp_m3s_per_h=50)
        fitted_m3s = inflow_m3s[:, ~result.verification_mask]
        # The variables are 12 releases, the peak, and whether each of 19 members may pass. 0.2 × 20 − 1 members may.
        ramp_m3s = 50 * STEP_S / 3600
        is_first = np.arange(12) == 0
        releases = np.eye(12, 32)
        balances = np.tile(releases.cumsum(axis=0), (19, 1)) + 1e4 * np.eye(19, 32, 13).repeat(12, axis=0)
        constraints = [
            LinearConstraint(balances, (fitted_m3s.cumsum(axis=0) - 1.5e7 / STEP_S).T.ravel()),
            LinearConstraint(releases - np.eye(1, 32, 12), ub=0),
            LinearConstraint(releases - np.eye(12, 32, -1), 30 * is_first - ramp_m3s, 30 * is_first + ramp_m3s),
            LinearConstraint(np.arange(32) > 12, ub=3),
        ]
        is_binary = np.arange(32) > 12
        bounds = Bounds(0, np.where(is_binary, 1, np.inf))
        expected = milp(np.eye(32)[12], constraints=constraints, integrality=is_binary, bounds=bounds)
        assert result.release_m3s.max() == pytest.approx(expected.fun, rel=GRID_TOLERANCE)

    @pytest.mark.parametrize("risk", [0.05, 0.2])
    def test_the_risk_on_fresh_members_is_near_the_stated_one(self, risk):
        fresh_m3s = draw_members_m3s(1000, 5000)
        plans = [recommend(draw_members_m3s(seed, 256), 1.5e7, risk=risk).release_m3s for seed in range(12)]
        risks = [np.mean(compute_rise_m3(fresh_m3s, plan[:, None]) > 1.5e7) for plan in plans]
        assert np.mean(risks) == pytest.approx(risk, abs=3 * math.sqrt(risk * (1 - risk) / 128 / 12))

    def test_a_looser_risk_never_raises_the_peak(self):
        inflow_m3s = draw_members_m3s(3, 256)
        peaks_m3s = [recommend(inflow_m3s, 1.5e7, risk=risk).release_m3s.max() for risk in (0, 0.01, 0.05, 0.2, 0.5)]
        assert peaks_m3s == sorted(peaks_m3s, reverse=True)
        assert peaks_m3s[0] > 1.3 * peaks_m3s[-1]

    def test_verification_counts_the_held_out_members(self):
        inflow_m3s = draw_members_m3s(4, 256)
        result = recommend(inflow_m3s, 1.5e7, risk=0.1)
        rise_m3 = compute_rise_m3(inflow_m3s[:, result.verification_mask], result.release_m3s[:, None])
        expected_count = int(np.sum(rise_m3 > 1.5e7))
        assert (result.verified_risk.exceedance_count, result.verified_risk.member_count) == (expected_count, 128)
        assert result.verified_risk.interval == pytest.approx(tuple(binomtest(expected_count, 128).proportion_ci(0.9)))

    def test_verification_members_cannot_change_the_plan_but_can_refute_it(self):
        inflow_m3s = draw_members_m3s(5, 256)
        result = recommend(inflow_m3s, 1.5e7)
        refuted = recommend(inflow_m3s * np.where(result.verification_mask, 1.5, 1), 1.5e7)
        assert refuted.release_m3s.tolist() == result.release_m3s.tolist()
        assert (result.status, refuted.status, refuted.meets_limits) == ("met", "not_confirmed", False)

    @pytest.mark.parametrize("period", [2, 4, 5])
    def test_the_split_is_balanced_for_ordered_and_periodic_members(self, period):
        mask = split_members(256, 0.05)
        assert mask.reshape(-1, 2).sum(axis=1).tolist() == [1] * 128
        assert [mask[phase::period].mean() for phase in range(period)] == pytest.approx([0.5] * period, abs=0.15)

    @pytest.mark.parametrize(
        ("member_count", "risk", "is_verified", "is_resolved"),
        [(256, 0.05, True, True), (256, 0.01, True, False), (256, 0.001, False, False), (10, 0.05, False, False)],
    )
    def test_too_few_members_cannot_resolve_the_risk(self, member_count, risk, is_verified, is_resolved):
        result = recommend(draw_members_m3s(6, member_count), 1.5e7, risk=risk)
        assert (result.verified_risk is not None, result.is_risk_resolved) == (is_verified, is_resolved)
        assert is_verified or result.risk.exceedance_count == 0


class TestUnmetLimits:
    @pytest.mark.parametrize(
        ("capacity_m3s", "limits", "expected_restrictions"),
        [
            (300, {}, ("capacity",)),
            (300, {"max_release_m3s": 100, "ramp_m3s_per_h": 1000}, ("max_release", "capacity")),
            (2000, {"max_release_m3s": 300}, ("max_release",)),
            (2000, {"ramp_m3s_per_h": 10}, ("ramp",)),
            (2000, {"ramp_m3s_per_h": 10, "max_release_m3s": 300}, ("max_release", "ramp")),
        ],
    )
    def test_the_binding_restriction_is_named(self, capacity_m3s, limits, expected_restrictions):
        reservoir = ReservoirConfig(name="Synthetic", capacity=capacity_m3s)
        result = recommend([800] * 4, 1e7, reservoir=reservoir, current_release_m3s=0, **limits)
        assert (result.status, result.unmet_requirements) == ("infeasible", ("max_storage",))
        assert result.binding_restrictions == expected_restrictions

    def test_the_safest_plan_attains_the_lowest_risk_and_the_lowest_level(self):
        inflow_m3s = draw_members_m3s(7, 256)
        result = recommend(inflow_m3s, 1.5e7, reservoir=ReservoirConfig(name="Synthetic", capacity=250))
        rise_m3 = compute_rise_m3(inflow_m3s, 250)
        assert result.risk.probability == result.lowest_risk.probability == np.mean(rise_m3 > 1.5e7) > 0.05
        assert result.routed.peak_storage_m3.max() - INITIAL_M3 == pytest.approx(rise_m3.max(), rel=2e-3)

    def test_an_unreachable_end_storage_is_approached(self):
        result = recommend([100] * 5, 1e7, end_storage_m3=0.5 * INITIAL_M3, max_release_m3s=400)
        assert (result.status, result.unmet_requirements) == ("infeasible", ("end_storage",))
        assert result.release_m3s == pytest.approx([400] * 5, rel=0.005)

    def test_a_pool_that_starts_above_the_limit_rises_no_further_and_returns(self):
        result = recommend([500, 100, 100, 100, 100], -1e7)
        assert (result.status, result.meets_limits) == ("already_above", False)
        assert result.routed.peak_storage_m3[0] == INITIAL_M3
        assert result.routed.storage_m3[-1, 0] <= INITIAL_M3 - 1e7

    def test_a_solver_without_a_solution_leaves_the_flat_plan(self, monkeypatch):
        monkeypatch.setattr("scipy.optimize.milp", lambda *_, **__: OptimizeResult(x=None, status=1))
        result = recommend([900] * 4 + [50] * 8, 1e7)
        assert (result.status, result.is_refined) == ("met", False)
        assert result.release_m3s == pytest.approx([650] * 12, rel=GRID_TOLERANCE)

    @pytest.mark.parametrize(
        ("reservoir", "step_count", "limits", "code"),
        [
            ({}, 3, {"risk": 5}, "value_out_of_range"),
            ({}, 3, {"risk": math.nan}, "value_out_of_range"),
            ({}, 3, {"max_gate_change_count": 0}, "value_out_of_range"),
            ({}, 3, {"ramp_m3s_per_h": 10}, "current_release_required"),
            ({}, MAX_STEP_COUNT + 1, {}, "too_many_steps"),
            ({"min_release_m3s": 20}, 3, {"max_release_m3s": 10}, "release_range_empty"),
            ({"storages_m3": {"dead": 1e6}}, 3, {"end_storage_m3": 0}, "limit_below_dead"),
            ({"spillway": {"storage_m3": [1e8, 2e8], "release_m3s": [0, 500]}}, 3, {}, "gates_required"),
        ],
    )
    def test_invalid_input_is_refused(self, reservoir, step_count, limits, code):
        with raises_input_error(f"planning.{code}"):
            recommend([100] * step_count, 1e7, reservoir=ReservoirConfig(name="Synthetic", **reservoir), **limits)


class TestDownstreamPoint:
    def test_the_release_compensates_a_tributary_one_step_ahead(self):
        other_m3s = np.array([[100.0], [100], [400], [100], [100], [100]])
        point = DownstreamPoint(np.array([0.0, 1.0]), other_m3s)
        result = recommend([300] * 6, 1e7, downstream=point, end_storage_m3=INITIAL_M3)
        # A level flow q from the second step on needs releases of 6 q − 900 in all, which must equal 1800.
        assert result.downstream_flow_m3s[1:, 0] == pytest.approx([450] * 5, rel=0.015)

    @pytest.mark.parametrize(
        ("seed", "gate_change_count", "tail_fraction"), [(1, 1, 1), (2, 2, 1), (3, 2, 1 / 3), (4, 4, 1)]
    )
    def test_no_enumerated_plan_has_a_lower_peak(self, seed, gate_change_count, tail_fraction):
        rng = np.random.default_rng(seed)
        inflow_m3s = rng.uniform(100, 500, (4, 3))
        other_m3s = rng.uniform(0, 100, (4, 3)) + np.array([[0], [300], [100], [0]])
        point = DownstreamPoint(np.array([0.6, 0.4]), other_m3s, tail_fraction)

        def compute_objective_m3s(plans_m3s):
            padded_m3s = np.pad(plans_m3s, [(1, 0), (0, 0)])[[0, 1, 2, 3, 4, 4]]
            flow_m3s = (0.6 * padded_m3s[1:] + 0.4 * padded_m3s[:-1])[..., None] + other_m3s[[0, 1, 2, 3, 3], None]
            return np.sort(flow_m3s.max(axis=0))[:, -round(3 * tail_fraction) :].mean(axis=1)

        plans_m3s = np.array(list(product(range(0, 501, 25), repeat=4))).T
        is_feasible = (compute_rise_m3(inflow_m3s[:, None], plans_m3s[..., None]) <= 5e6).all(axis=1)
        is_feasible &= np.count_nonzero(np.diff(plans_m3s, axis=0, prepend=100), axis=0) <= gate_change_count
        expected_m3s = compute_objective_m3s(plans_m3s[:, is_feasible]).min()
        result = recommend(
            inflow_m3s, 5e6, downstream=point, current_release_m3s=100, max_gate_change_count=gate_change_count
        )
        assert np.count_nonzero(np.diff(result.release_m3s, prepend=100)) <= gate_change_count
        assert compute_rise_m3(inflow_m3s, result.release_m3s[:, None]).max() <= 5e6
        assert expected_m3s - 25 <= compute_objective_m3s(result.release_m3s[:, None])[0] <= 1.01 * expected_m3s

    def test_members_are_exempted_up_to_the_stated_risk(self):
        inflow_m3s = draw_members_m3s(8, 128, step_count=8)
        point = DownstreamPoint(np.array([0.5, 0.5]), 0.5 * inflow_m3s[::-1])
        result = recommend(inflow_m3s, 1e7, downstream=point, risk=0.2)
        is_exceeding = compute_rise_m3(inflow_m3s, result.release_m3s[:, None]) > 1e7
        assert 0.12 <= is_exceeding[~result.verification_mask].mean() <= 0.2


OUTLETS = {
    "weir": {"has_capacity": True},
    "none": {"has_capacity": False},
    "spillway": {
        "has_capacity": False,
        "gated_capacity": 350,
        "spillway": {"crest_m": 107, "width_m": 30, "coefficient": 1.7},
    },
}


@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000),
    outlets=st.sampled_from(list(OUTLETS)),
    member_count=st.sampled_from([1, 5, 60]),
    current_m3s=st.sampled_from([10, 150, 600]),
    ramp_m3s_per_h=st.sampled_from([20, 100, math.inf]),
    gate_change_count=st.integers(1, 4),
    interval_h=st.sampled_from([0, 12]),
)
def test_every_limit_holds_in_the_exact_routing(
    seed, outlets, member_count, current_m3s, ramp_m3s_per_h, gate_change_count, interval_h
):
    reservoir = build_reservoir(
        5e6, levels_m={"dead": 102.5, "flood_limit": 105}, min_release_m3s=10, **OUTLETS[outlets]
    )
    initial_m3, max_m3, end_m3 = reservoir.level_to_storage([105, 109, 106])
    inflow_m3s = draw_members_m3s(seed, member_count, step_count=25)
    times_s = np.append(0, np.random.default_rng(seed).uniform(2, 4, 24).cumsum() * 3600)
    limits = ReleaseLimits(
        max_storage_m3=max_m3,
        risk=0.1,
        end_storage_m3=end_m3,
        current_release_m3s=current_m3s,
        ramp_m3s_per_h=ramp_m3s_per_h,
        max_gate_change_count=gate_change_count,
        min_gate_interval_h=interval_h,
    )
    result = recommend_release(reservoir, inflow_m3s, times_s, initial_m3, limits, inflow_kind="instants")
    changes_m3s = np.diff(result.release_m3s, prepend=current_m3s)
    assert (abs(changes_m3s) <= ramp_m3s_per_h * np.diff(times_s) / 3600 * (1 + 1e-9)).all()
    assert result.release_m3s.min() >= 10
    assert len(result.gate_changes) <= gate_change_count
    assert (np.diff(times_s[[change.first_step for change in result.gate_changes]]) >= 3600 * interval_h).all()
    moving_steps = [step for change in result.gate_changes for step in range(change.first_step, change.last_step + 1)]
    assert np.flatnonzero(changes_m3s).tolist() == moving_steps

    fitted_m3s = inflow_m3s[:, ~result.verification_mask]
    routed = route_reservoir(reservoir, fitted_m3s, times_s, initial_m3, result.plan, inflow_kind="instants")
    if result.status == "infeasible":
        assert result.risk.probability > 0.1 or np.median(result.routed.storage_m3[-1]) > end_m3
    else:
        assert np.mean(routed.peak_storage_m3 > max_m3) <= max(0.1, 2 * result.lowest_risk.probability)
        assert np.median(routed.storage_m3[-1]) <= end_m3


@pytest.mark.parametrize(("outlets", "target_m3s"), [("weir", 500), ("spillway", 60)])
def test_the_adjoint_gradient_matches_finite_differences(outlets, target_m3s):
    reservoir = build_reservoir(5e6, **OUTLETS[outlets])
    problem = ReleaseProblem(
        reservoir=reservoir,
        inflow_m3s=build_flood_m3s(np.arange(60.0)[:, None]),
        times_s=3600.0 * np.arange(61),
        initial_storage_m3=float(reservoir.level_to_storage(105)),
        inflow_kind="means",
        limits=ReleaseLimits(max_storage_m3=1e9),
        downstream=None,
    )
    release_m3s = np.full(60, float(target_m3s))
    routed = problem.route_release(release_m3s)
    volume = problem.linearize_release_sums(
        release_m3s, routed, np.array([0]), np.ones((60, 1)), has_capacity=True, spill_mask=True
    )
    expected = [
        (problem.route_release(release_m3s + 0.01 * step).mean_release_m3s - routed.mean_release_m3s).sum() / 0.01
        for step in np.eye(60)
    ]
    assert volume.gradients[0] == pytest.approx(expected, abs=0.05)
    assert volume.evaluate(release_m3s)[0] == pytest.approx(routed.mean_release_m3s.sum())
