import numpy as np
import pytest
from assertions import raises_input_error
from reservoir_samples import build_flood_m3s, build_reservoir
from scipy.integrate import solve_ivp

from floodfan.domain.release_policies import FreeRelease, ReleasePlan, RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.simulation.reservoir import route_reservoir

HOUR_S = 3600
DAY_S = 86_400
WEIR = {"crest_m": 106, "width_m": 30, "coefficient": 1.8}
STORAGE_ONLY = ReservoirConfig(name="Synthetic")


def route_instants(reservoir, hours, inflow_m3s, level_m, policy, **options):
    storage_m3 = reservoir.level_to_storage(level_m)
    inflow_m3s = np.reshape(inflow_m3s, (len(hours), -1)).astype(float)
    return route_reservoir(
        reservoir, inflow_m3s, np.multiply(hours, HOUR_S), storage_m3, policy, inflow_kind="instants", **options
    )


@pytest.mark.parametrize("surface_m2", [3e4, 2e7])
def test_free_release_matches_an_ode_solver_at_uneven_steps(surface_m2):
    reservoir = build_reservoir(surface_m2)
    curve = reservoir.curve
    hours = np.array([0, 6, 7, 19, 31, 32.5, 60])
    inflow_m3s = build_flood_m3s(hours)
    routed = route_instants(reservoir, hours, inflow_m3s, 101.5, FreeRelease())

    def compute_net_inflow(time_s, storage_m3):
        release_m3s = np.interp(storage_m3, curve.storage_m3, curve.max_release_m3s)
        return np.interp(time_s / HOUR_S, hours, inflow_m3s) - release_m3s

    span_s = 0, hours[-1] * HOUR_S
    solution = solve_ivp(compute_net_inflow, span_s, routed.storage_m3[0], "LSODA", dense_output=True, rtol=1e-10)
    np.testing.assert_allclose(routed.storage_m3[:, 0], solution.sol(hours * HOUR_S)[0], rtol=1e-6)
    fine_times_s = np.arange(*span_s, 5)
    fine_m3 = solution.sol(fine_times_s)[0]
    assert routed.peak_storage_m3[0] == pytest.approx(fine_m3.max(), rel=1e-6)
    assert routed.peak_time_s[0] == pytest.approx(fine_times_s[fine_m3.argmax()], abs=10)
    assert routed.peak_release_m3s[0] == pytest.approx(reservoir.compute_capacity_m3s(fine_m3.max()), rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_plans_match_small_explicit_steps(seed):
    rng = np.random.default_rng(seed)
    lane_count = 30
    reservoir = build_reservoir(5e5, has_capacity=False, spillway=WEIR, gated_capacity=200, levels_m={"dead": 101})
    hours = np.append(0, rng.integers(1, 7, 6).cumsum())
    inflow_m3s = rng.choice([0, 50, 200, 900], (len(hours), lane_count))
    plan = ReleasePlan(np.array([0, 2.5, 9]) * HOUR_S, rng.choice([0, 50, 200, 400, np.inf], (3, lane_count)))
    routed = route_instants(reservoir, hours, inflow_m3s, rng.uniform(100, 108, lane_count), plan)

    step_s = 20
    storage_m3 = routed.storage_m3[0]
    grid_m3 = np.linspace(0, 2e7, 4001)
    grid_spill_m3s = 1.8 * 30 * (reservoir.storage_to_level(grid_m3) - 106).clip(0) ** 1.5
    times_s = np.arange(step_s / 2, hours[-1] * HOUR_S, step_s)
    fine_m3s = np.transpose([np.interp(times_s / HOUR_S, hours, lane) for lane in inflow_m3s.T])
    targets_m3s = plan.release_m3s[plan.starts_s.searchsorted(times_s) - 1]
    expected_m3 = [storage_m3]
    for flow_m3s, target_m3s in zip(fine_m3s, targets_m3s, strict=True):
        spill_m3s = np.interp(storage_m3, grid_m3, grid_spill_m3s)
        release_m3s = np.clip(target_m3s, spill_m3s, spill_m3s + 200 * (storage_m3 > 5.2e5))
        storage_m3 = storage_m3 + step_s * (flow_m3s - release_m3s)
        expected_m3.append(storage_m3)
    expected_m = reservoir.storage_to_level(np.array(expected_m3)[hours * HOUR_S // step_s])
    np.testing.assert_allclose(routed.level_m, expected_m, atol=0.01)


@pytest.mark.parametrize("policy", [FreeRelease(), RuleRelease(), ReleasePlan.hold(150)])
@pytest.mark.parametrize("surface_m2", [1e4, 2e6])
def test_result_does_not_depend_on_the_step_and_keeps_its_bounds(policy, surface_m2):
    rng = np.random.default_rng(1)
    rules = [{"above_m": 104, "release_m3s": 150}, {"above_m": 105, "release_m3s": 50}]
    rules.append({"above_m": 107, "release_m3s": "free"})
    reservoir = build_reservoir(surface_m2, spillway=WEIR, rules=rules)
    hours = np.arange(0, 241, 24)
    inflow_m3s = rng.choice([0, 50, 150, 151, 700, 3000], (len(hours), 200))
    level_m = rng.choice([100, 102, 104, 106, 107, 109.3], 200)
    fine_hours = np.arange(241)
    fine_m3s = np.transpose([np.interp(fine_hours, hours, lane) for lane in inflow_m3s.T])
    coarse = route_instants(reservoir, hours, inflow_m3s, level_m, policy, start="2020-07-01")
    fine = route_instants(reservoir, fine_hours, fine_m3s, level_m, policy, start="2020-07-01")
    np.testing.assert_allclose(coarse.level_m, fine.level_m[::24], atol=1e-6)
    np.testing.assert_allclose(coarse.peak_level_m, fine.peak_level_m, atol=1e-6)
    assert (fine.release_m3s <= reservoir.compute_capacity_m3s(fine.storage_m3) + 1e-6).all()
    assert (fine.release_m3s >= reservoir.compute_spill_m3s(fine.storage_m3) - 1e-6).all()
    assert (fine.peak_release_m3s >= fine.mean_release_m3s.max(axis=0) - 1e-6).all()
    net_m3 = (np.trapezoid(fine_m3s, axis=0) - fine.mean_release_m3s.sum(axis=0)) * HOUR_S
    np.testing.assert_allclose(fine.storage_m3[-1] - fine.storage_m3[0], net_m3, atol=1e-3)


def test_means_through_a_linear_reservoir_match_the_exponential():
    outlet = {"storage_m3": [0, 1e8], "release_m3s": [0, 1e8 / DAY_S]}
    reservoir = ReservoirConfig.model_validate({"name": "Synthetic", "capacity": outlet})
    routed = route_reservoir(
        reservoir, np.full((3, 1), 100.0), np.arange(4) * DAY_S, 0, FreeRelease(), inflow_kind="means"
    )
    decay = np.exp(-np.arange(4.0))
    np.testing.assert_allclose(routed.storage_m3[:, 0], 100 * DAY_S * (1 - decay[1:]), rtol=1e-12)
    np.testing.assert_allclose(routed.release_m3s[:, 0], 100 * (1 + np.diff(decay)), rtol=1e-12)
    assert np.isnan(routed.level_m).all()


def test_rule_holds_the_level_by_releasing_the_inflow():
    reservoir = build_reservoir(levels_m={"flood_limit": 106}, rules=[{"above": "flood_limit", "release_m3s": 300}])
    routed = route_instants(reservoir, [0, 1, 2, 3], [100, 200, 250, 350], 106, RuleRelease(), start="2020-07-01")
    np.testing.assert_allclose(routed.release_m3s[:, 0], [100, 200, 250, 300])
    np.testing.assert_allclose(routed.storage_m3[:, 0] - routed.storage_m3[0], [0, 0, 0, 50 * 1800 / 2], atol=1e-6)


def test_each_lane_has_the_season_of_its_own_start():
    rules = [{"release_m3s": 70, "start": "12-01", "end": "02-29"}, {"release_m3s": 10}]
    reservoir = ReservoirConfig.model_validate({"name": "Synthetic", "rules": rules, "min_release_m3s": 20})
    starts = np.array(["1969-11-30T18", "2021-02-28T12", "2020-02-28T12", "2020-07-01"], "M8[s]")
    routed = route_reservoir(
        reservoir, np.zeros((1, 4)), [0, DAY_S], 1e9, RuleRelease(), inflow_kind="means", start=starts
    )
    np.testing.assert_allclose(routed.release_m3s[0], [57.5, 45, 70, 20])


def test_empty_pool_releases_only_its_inflow():
    inflow_m3s = np.full((2, 1), 10.0)
    routed = route_reservoir(STORAGE_ONLY, inflow_m3s, [0, 100, 200], 500, ReleasePlan.hold(99), inflow_kind="means")
    np.testing.assert_allclose(routed.release_m3s[:, 0], [15, 10])
    assert routed.min_storage_m3[0] == 0


def test_level_above_the_curve_is_extrapolated_and_flagged():
    routed = route_instants(build_reservoir(), [0, 10], [[1, 1000], [1, 1000]], 111, ReleasePlan.hold(0))
    assert routed.is_above_curve.tolist() == [False, True]
    assert routed.peak_level_m[1] == pytest.approx(112 + (3.6e7 - 2e6 * 1.92) / (2e6 * 1.94))


@pytest.mark.parametrize(
    ("policy", "code"), [(FreeRelease(), "reservoirs.capacity_required"), (RuleRelease(), "reservoirs.rules_required")]
)
def test_policy_that_the_reservoir_lacks_data_for_is_refused(policy, code):
    with raises_input_error(code):
        route_reservoir(STORAGE_ONLY, np.ones((1, 1)), [0, 1], 0, policy, inflow_kind="means", start="2020-01-01")


def test_missing_inflow_is_refused():
    with pytest.raises(ValueError, match="finite"):
        route_instants(build_reservoir(), [0, 1], [1, np.nan], 105, FreeRelease())
