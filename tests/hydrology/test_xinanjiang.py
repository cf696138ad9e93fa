import numpy as np
import pytest
import scalar_model
from hypothesis import given
from hypothesis import strategies as st
from known_basins import TRUTH
from model_inputs import STEPS_H, build_forcing, build_rain_forcing, draw_xinanjiang_sets, seeds, steps_h
from scipy.integrate import quad

from floodfan.hydrology import xinanjiang
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.xinanjiang import Xinanjiang, XinanjiangParameters, XinanjiangStores

STEP_COUNT = 1500


def simulate_mm(parameter_sets, step_h, forcing):
    return Xinanjiang(parameter_sets, step_h=step_h).run(forcing.rain_mm, forcing)


def get_state_rows(model):
    return dict(zip(model.state_names, model.get_state(), strict=True))


def compute_total_water_mm(model, parameter_sets, step_h):
    """Return the water in all stores plus the cumulative evaporation, from the definition of each state row."""
    p = XinanjiangParameters(*parameter_sets.values.T)
    rows = get_state_rows(model)

    def compute_storage(name, recession):
        return rows[name] * recession / (1 - recession)

    subsurface_mm = compute_storage("QI", p.CI ** (step_h / 24)) + compute_storage("QG", p.CG ** (step_h / 24))
    ages = range(1, sum(name.startswith("queue_") for name in rows) + 1)
    queued_mm = sum(rows[f"queue_{age}"] * np.clip(p.L / step_h - (age - 1), 0, 1) for age in ages)
    pervious_mm = rows["WU"] + rows["WL"] + rows["WD"] + rows["V"] + subsurface_mm
    return (1 - p.IM) * pervious_mm + queued_mm + compute_storage("channel_outflow", p.CS) + rows["E"]


@pytest.mark.parametrize("step_h", STEPS_H)
def test_flow_equals_independent_scalar_model(step_h):
    parameter_sets = draw_xinanjiang_sets(70, seed=1, spread=2)
    forcing = build_forcing(step_h, 1, 4000)
    area_km2 = 3.6 * step_h  # m³/s equals mm per step
    inputs = forcing.rain_mm.ravel(), forcing.pet_mm, float(step_h), area_km2
    expected = np.column_stack([scalar_model.simulate_flow_m3s(row.copy(), *inputs) for row in parameter_sets.values])
    assert np.max(abs(simulate_mm(parameter_sets, step_h, forcing) - expected) / expected.max(0)) < 1e-7


@given(seeds, steps_h, st.sampled_from([1, 3, 30]), st.sampled_from([0.01, 1, 8]))
def test_mass_is_conserved_and_stores_stay_within_capacity(seed, step_h, spread, rain_factor):
    parameter_sets = draw_xinanjiang_sets(96, seed=seed, spread=spread)
    forcing = build_forcing(step_h, seed, STEP_COUNT)
    rain_mm = forcing.rain_mm * rain_factor
    model = Xinanjiang(parameter_sets, step_h=step_h)
    initial_mm = compute_total_water_mm(model, parameter_sets, step_h)
    flow_mm = model.run(rain_mm, forcing)
    final_mm = compute_total_water_mm(model, parameter_sets, step_h)
    np.testing.assert_allclose(final_mm + flow_mm.sum(0), initial_mm + rain_mm.sum(), rtol=1e-9)

    rows = get_state_rows(model)
    assert flow_mm.min() >= 0
    assert model.get_state().min() >= 0
    for store, capacity in {"WU": "UM", "WL": "LM", "WD": "DM", "V": "SM"}.items():
        assert np.all(rows[store] <= parameter_sets.get_column(capacity) + 1e-6)
    assert np.all(rows["E"] <= parameter_sets.get_column("K") * forcing.pet_mm.sum() + 1e-9)


@pytest.mark.parametrize(
    "overrides",
    [
        {"KI": 0, "KG": 0},
        {"B": 0, "EX": 0},
        {"IM": 1},
        {"UM": 0, "DM": 0},
        {"CI": 0, "CG": 0, "CS": 0, "L": 0},
        {"K": 0},
        {"SM": 0.001, "LM": 0.001},
        {"B": 100, "EX": 100},
        {"L": 2400},
        {"C": 1},
    ],
)
def test_mass_is_conserved_at_parameter_bounds(overrides):
    parameter_set = ParameterSets.from_mapping(TRUTH | overrides)
    forcing = build_forcing(3, 2, STEP_COUNT)
    model = Xinanjiang(parameter_set, step_h=3)
    initial_mm = compute_total_water_mm(model, parameter_set, 3)
    flow_mm = model.run(forcing.rain_mm, forcing)
    final_mm = compute_total_water_mm(model, parameter_set, 3)
    assert flow_mm.min() >= 0
    np.testing.assert_allclose(final_mm + flow_mm.sum(), initial_mm + forcing.rain_mm.sum(), rtol=1e-9)


@given(seeds, steps_h, st.lists(st.integers(0, STEP_COUNT), max_size=4))
def test_resumed_run_is_identical_to_continuous_run(seed, step_h, split_rows):
    parameter_sets = draw_xinanjiang_sets(40, seed=seed)
    forcing = build_forcing(step_h, seed, STEP_COUNT)
    continuous = Xinanjiang(parameter_sets, step_h=step_h)
    state = continuous.get_state()
    flows_mm = []
    for rows in np.split(np.arange(STEP_COUNT), sorted(split_rows)):
        resumed = Xinanjiang(parameter_sets, step_h=step_h)
        resumed.set_state(state)
        flows_mm.append(resumed.run(forcing.rain_mm[rows], forcing.take(rows)))
        state = resumed.get_state()
    np.testing.assert_array_equal(np.concatenate(flows_mm), continuous.run(forcing.rain_mm, forcing))
    np.testing.assert_array_equal(state, continuous.get_state())


@given(seeds, steps_h, st.integers(0, 69))
def test_member_flow_is_independent_of_other_members(seed, step_h, member):
    parameter_sets = draw_xinanjiang_sets(70, seed=seed)
    forcing = build_forcing(step_h, seed, STEP_COUNT)
    rain_mm = np.column_stack([np.roll(forcing.rain_mm[:, 0], 7 * index) for index in range(70)])
    expected = simulate_mm(parameter_sets, step_h, forcing._replace(rain_mm=rain_mm))[:, member]
    member_forcing = forcing._replace(rain_mm=rain_mm[:, [member]])
    single_set = parameter_sets.select_members(np.array([member]))
    reversed_sets = parameter_sets.select_members(slice(None, None, -1))
    np.testing.assert_array_equal(simulate_mm(single_set, step_h, member_forcing)[:, 0], expected)
    np.testing.assert_array_equal(simulate_mm(reversed_sets, step_h, member_forcing)[:, 69 - member], expected)


@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_flow_is_independent_of_thread_count(set_thread_count, thread_count):
    parameter_sets = draw_xinanjiang_sets(200, seed=4)
    forcing = build_forcing(1, 4, STEP_COUNT)
    set_thread_count(1)
    expected = simulate_mm(parameter_sets, 1, forcing)
    set_thread_count(thread_count)
    np.testing.assert_array_equal(simulate_mm(parameter_sets, 1, forcing), expected)


def test_compiled_equations_match_plain_numpy():
    parameter_sets = draw_xinanjiang_sets(40, seed=6, CS=0.0, L=0.0)
    forcing = build_forcing(6, 6, 400)
    p = XinanjiangParameters(*parameter_sets.values.T)
    constants = xinanjiang.compute_step_constants(p, 6)
    stores = XinanjiangStores(*Xinanjiang.build_cold_state(parameter_sets, 6)[: len(XinanjiangStores._fields)])
    expected = []
    for P, EM in zip(forcing.rain_mm, forcing.pet_mm, strict=True):
        net_rain = xinanjiang.compute_net_rain(p, P, EM)
        stores, runoff_mm = xinanjiang.advance_stores(p, constants, stores, P, net_rain.clip(0), (-net_rain).clip(0))
        expected.append(runoff_mm)
    np.testing.assert_allclose(simulate_mm(parameter_sets, 6, forcing), expected, atol=1e-7)


@given(st.floats(0.1, 2), st.floats(0, 0.99), st.floats(0.001, 300))
def test_fill_store_equals_integral_of_unsaturated_area(shape, filled_fraction, inflow_mm):
    max_capacity_mm = 100 * (1 + shape)

    def integrate_content(depth_mm):
        return quad(lambda x: (1 - x / max_capacity_mm) ** shape, 0, min(depth_mm, max_capacity_mm))[0]

    initial_depth_mm = filled_fraction * max_capacity_mm
    curve = xinanjiang.build_capacity_curve(100, shape)
    content_mm = xinanjiang.fill_store(curve, integrate_content(initial_depth_mm), inflow_mm)
    assert content_mm == pytest.approx(integrate_content(initial_depth_mm + inflow_mm), abs=1e-6)


def test_fractional_lag_splits_pulse_between_two_steps():
    parameter_set = ParameterSets.from_mapping(TRUTH | {"IM": 1, "CS": 0, "L": 2.25})
    flow_mm = simulate_mm(parameter_set, 1, build_rain_forcing([8, 0, 0, 0, 0]))
    np.testing.assert_allclose(flow_mm.ravel(), [0, 0, 6, 2, 0])


def test_long_recession_reaches_zero_without_denormals():
    parameter_sets = draw_xinanjiang_sets(32, seed=7, CG=0.5, CI=0.5, CS=0.5)
    flow_mm = simulate_mm(parameter_sets, 24, build_rain_forcing(np.r_[200, np.zeros(8999)], pet_mm=1))
    assert flow_mm[flow_mm > 0].min() > 1e-100
    assert not flow_mm[-1].any()
