"""The search, against closed-form hydrographs whose critical rainfall is known exactly."""

from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floodfan.domain.basin import Scenarios
from floodfan.forecasting.forecaster import ForecastBatch
from floodfan.forecasting.storm_search import Storm, StormSimulator, compute_max_rain_mm, search_rain_totals
from floodfan.simulation.ensemble import NO_OVERRIDES, ManualOverrides

BASE_FLOW_M3S = 5
PROBABILITIES = np.array([0.2, 0.5, 0.8])
NORMAL_SCORES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


class ThresholdRunoffEngine:
    """An hourly engine whose peak is base flow plus a lognormal multiple of the rain beyond `deficit_mm`."""

    history = SimpleNamespace(step_h=1)

    def __init__(self, deficit_mm=0.0, log_deviation=0.2, peak_lead=6):
        self.deficit_mm = deficit_mm
        self.gains = np.exp(log_deviation * NORMAL_SCORES)
        self.peak_lead = peak_lead
        self.calls = []

    def issue_forecasts(self, rows, leads, future, overrides):
        self.calls.append((future, overrides))
        runoff_mm = np.maximum(future.rain_mm.sum(axis=1) - self.deficit_mm, 0)
        shape = leads / self.peak_lead * np.exp(1 - leads / self.peak_lead)
        flow_m3s = BASE_FLOW_M3S + runoff_mm[:, None, None] * shape[:, None] * self.gains
        yield ForecastBatch(np.arange(len(rows)), flow_m3s, future.rain_mm[..., None])


def search(engine, flows_m3s, step_counts=(3,), **fields):
    simulator = StormSimulator(engine, 0, NO_OVERRIDES, **fields)
    return search_rain_totals(simulator, np.array(flows_m3s, float), step_counts, PROBABILITIES, 24)


@given(st.floats(0, 150), st.floats(0.05, 0.5), st.floats(15, 200))
def test_rain_matches_closed_form(deficit_mm, log_deviation, flow_m3s):
    gains = np.exp([log_deviation * NormalDist().inv_cdf(1 - probability) for probability in PROBABILITIES])
    rain_mm = search(ThresholdRunoffEngine(deficit_mm, log_deviation), [flow_m3s])[0, 0]
    assert rain_mm == pytest.approx(deficit_mm + (flow_m3s - BASE_FLOW_M3S) / gains, rel=0.02)


def test_flow_below_base_flow_needs_no_rain():
    assert (search(ThresholdRunoffEngine(), [BASE_FLOW_M3S - 1]) == 0).all()


def test_flow_just_above_base_flow_needs_positive_rain():
    assert (search(ThresholdRunoffEngine(), [BASE_FLOW_M3S + 0.001]) == 0.1).all()


def test_rain_beyond_envelope_is_nan_only_for_that_duration():
    rain_mm = search(ThresholdRunoffEngine(), [2 * compute_max_rain_mm(1, 1)], step_counts=(1, 12))[0]
    assert np.isnan(rain_mm).tolist() == [[True] * 3, [False] * 3]


def test_rain_so_far_reduces_the_required_rain():
    rain_mm = search(ThresholdRunoffEngine(), [105], rain_so_far_mm=30)[0, 0, 1]
    assert rain_mm == pytest.approx(70, rel=0.01)


def test_all_targets_share_a_few_engine_calls():
    engine = ThresholdRunoffEngine(40)
    search(engine, [80, 100, 150, 200], step_counts=(1, 3, 6, 12, 24))
    assert len(engine.calls) <= 8


@pytest.mark.parametrize(
    ("peak_lead", "max_steps", "expected_steps"),
    [(6, 720, 48), (45, 720, 96), (100, 720, 192), (900, 720, 192), (100, 60, 60)],
)
def test_horizon_is_extended_to_contain_the_peak(peak_lead, max_steps, expected_steps):
    simulator = StormSimulator(ThresholdRunoffEngine(peak_lead=peak_lead), 0, NO_OVERRIDES)
    assert simulator.extend_horizon(24, 48, max_steps) == expected_steps


def test_planned_inflow_and_scenario_weather_persist_to_the_horizon():
    engine = ThresholdRunoffEngine()
    scenarios = Scenarios(np.full((1, 2), 99.0), np.array([[1.0, 2]]), np.array([[[10.0], [20]]]))
    simulator = StormSimulator(engine, 0, ManualOverrides(np.array([[30.0], [40]])), scenarios)
    simulator.simulate_storms([Storm(6, 2)], 3)
    [(future, overrides)] = engine.calls
    arrays = [*future, overrides.inflow_m3s]
    assert [array.ravel().tolist() for array in arrays] == [[3, 3, 0], [1, 2, 2], [10, 20, 20], [30, 40, 40]]
