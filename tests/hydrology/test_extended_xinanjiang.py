import numpy as np
import pytest
import scalar_model
import synthetic
from hypothesis import given
from hypothesis import strategies as st
from known_basins import AREA_KM2, TRUTH
from scipy.integrate import solve_ivp

import floodfan
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.extended_xinanjiang import ExtendedXinanjiang
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import route_cubic_store
from floodfan.hydrology.simd import LANE_COUNT

NEUTRAL = {"PC": 1.0, "FH": 1e9, "TS": 0.001, "SN": 1e-6}
ACTIVE = {"PC": 1.1, "FH": 40.0, "TS": 5.0, "SN": 8.0}
STEP_H = 3
WEATHER = synthetic.generate_weather(days=200, step_h=STEP_H, seed=2)


def build_component(values):
    return ExtendedXinanjiang(ParameterSets.from_mapping(TRUTH | values), step_h=STEP_H, lane_count=LANE_COUNT)


def run_component(component, rain_mm, pet_mm=None):
    rain_mm = np.array(rain_mm, float)
    pet_mm = np.zeros(len(rain_mm)) if pet_mm is None else np.array(pet_mm)
    return component.run(rain_mm[:, None], Forcing(rain_mm[:, None], pet_mm, pet_mm))[:, 0]


def test_neutral_values_give_the_textbook_model():
    rain_mm, pet_mm = (WEATHER[name].to_numpy(copy=True) for name in ("rain_mm", "pet_mm"))
    expected_m3s = scalar_model.simulate_flow_m3s(np.array([*TRUTH.values()]), rain_mm, pet_mm, float(STEP_H), AREA_KM2)
    flow_m3s = run_component(build_component(NEUTRAL), rain_mm, pet_mm) * AREA_KM2 / 3.6 / STEP_H
    assert flow_m3s == pytest.approx(expected_m3s, abs=1e-5 * expected_m3s.max())


@given(st.floats(0.6, 1.6), st.floats(4, 1000), st.floats(0.2, 50), st.floats(0.1, 100))
def test_corrected_rain_is_conserved(rain_coefficient, intensity_mm, surface_h, channel_mm):
    """With no lag and no recession below the sources, all water in transit is in the new stores."""
    values = {"PC": rain_coefficient, "FH": intensity_mm, "TS": surface_h, "SN": channel_mm}
    component = build_component(values | {"CI": 0, "CG": 0, "CS": 0, "L": 0})
    recession = np.exp(-STEP_H / surface_h)

    def compute_storage_mm():
        stores = dict(zip(component.state_names, component.get_state()[:, 0], strict=True))
        soil_mm = (1 - TRUTH["IM"]) * (stores["WU"] + stores["WL"] + stores["WD"] + stores["V"])
        return soil_mm + stores["E"] + stores["SC"] + stores["QS"] * recession / (1 - recession)

    initial_mm = compute_storage_mm()
    outflow_mm = run_component(component, WEATHER.rain_mm, WEATHER.pet_mm).sum()
    assert outflow_mm + compute_storage_mm() - initial_mm == pytest.approx(rain_coefficient * WEATHER.rain_mm.sum())


@pytest.mark.parametrize("content_mm", [0.5, 20, 300])
def test_cubic_store_solves_its_differential_equation(content_mm):
    inverse_scale = 0.07
    solution = solve_ivp(lambda _, content: -(inverse_scale**2) / 2 * content**3, (0, 1), [content_mm], rtol=1e-9)
    remaining_mm, _ = route_cubic_store(np.zeros(1), np.array([content_mm]), inverse_scale)
    assert remaining_mm == pytest.approx(solution.y[0, -1], rel=1e-5)


def test_intense_rain_runs_off_more_than_the_same_depth_of_light_rain():
    def compute_runoff_mm(step_count):
        rain_mm = np.where(np.arange(200) < step_count, 40 / step_count, 0)
        return run_component(build_component(NEUTRAL | {"FH": 20}), rain_mm).sum()

    assert compute_runoff_mm(1) > 1.5 * compute_runoff_mm(20)


def test_large_flood_passes_the_channel_store_sooner():
    def compute_first_day_fraction(depth_mm):
        component = build_component(NEUTRAL | {"IM": 1, "SN": 20, "CS": 0, "L": 0})
        return run_component(component, [depth_mm] + [0] * 7).sum() / depth_mm

    assert compute_first_day_fraction(100) > 0.75 > 0.15 > compute_first_day_fraction(10)


def test_saved_state_resumes_an_unbroken_run(tmp_path):
    basin = floodfan.read_basin(WEATHER, area_km2=AREA_KM2)
    _, state = floodfan.simulate(basin.head(700), TRUTH | ACTIVE, return_state=True)
    state.save(tmp_path / "state.npz")
    start = floodfan.State.load(tmp_path / "state.npz")
    resumed = floodfan.simulate(basin.select_rows(slice(700, None)), TRUTH | ACTIVE, start=start)
    np.testing.assert_array_equal(resumed, floodfan.simulate(basin, TRUTH | ACTIVE)[700:])
