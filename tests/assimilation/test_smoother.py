"""The smoother, against an independent minimiser of its cost and in twin experiments."""

from typing import NamedTuple

import numpy as np
import pytest
from pretrained_forecasters import build_case
from scipy.optimize import least_squares

from floodfan.assimilation.smoother import RainSmoother, Windows
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.routing import LUMPED_NETWORK
from floodfan.simulation.profile import WINDOW_BLOCK_COUNT


class Twin:
    """A window that starts at a block, from the true state of one model. Its true rain is chosen by each test."""

    def __init__(self, layout_name, model_index=0):
        case = build_case(layout_name)
        basin = case.basin
        self.profile = profile = case.forecaster.profile
        self.row = int(profile.find_block_starts(basin, np.array(case.rising_row + 2)))
        runoff_model = case.forecaster.member_parameters.list_models()[model_index]
        forcing = Forcing(basin.rain_mm[:, None], basin.pet_mm, basin.filled_temp_c)
        weather = np.column_stack([forcing.pet_mm, forcing.temp_c])
        self._smoother = RainSmoother(runoff_model, basin, LUMPED_NETWORK, profile, weather, np.zeros(len(basin)))
        self._smoother.model.run(forcing.take(slice(self.row)))
        self._smoother.record_state(self.row)
        self._model = BasinModel(
            runoff_model.repeat_sets(1),
            step_h=basin.step_h,
            area_km2=basin.area_km2,
            runoff_model=runoff_model.component,
        )
        self._state = self._smoother.model.state[:, :1]
        self._forcing = forcing.take(slice(self.row, self.row + profile.window_steps))

    def spread_storms(self, block_storms):
        """Return the (step,) rain in mm of a multiple of the storm intensity for each block."""
        return self.profile.storm_mm * np.repeat(np.array(block_storms, float), self.profile.unit_steps)

    def simulate_sqrt_flow(self, rain_mm):
        self._model.state = self._state
        return self.profile.to_sqrt_flow(self._model.run(self._forcing._replace(rain_mm=rain_mm[:, None]))[:, 0])

    def analyze_rain(self, problem, iteration_count=3):
        windows = Windows(np.array([self.row]), *(values[None] for values in problem), np.array([iteration_count]))
        return self._smoother.analyze(windows, np.zeros(self.row))[0]

    def compute_residuals(self, controls, problem):
        """Return the terms whose squares sum to the cost in docs/methods/forecasting.md."""
        rain_mm = np.maximum(problem.prior_mm + controls.repeat(self.profile.unit_steps) * problem.deviation_mm, 0)
        errors = (problem.sqrt_flow - self.simulate_sqrt_flow(rain_mm)).reshape(WINDOW_BLOCK_COUNT, -1).mean(1)
        deviations = 0.015 + 0.07 * problem.sqrt_flow.reshape(WINDOW_BLOCK_COUNT, -1).mean(1)
        innovations = np.r_[errors[0] * np.sqrt(1 - 0.85**2), errors[1:] - 0.85 * errors[:-1]]
        return np.r_[controls, innovations / deviations]


class Problem(NamedTuple):
    prior_mm: np.ndarray
    deviation_mm: np.ndarray
    sqrt_flow: np.ndarray


@pytest.fixture(scope="module", params=[("daily", 0), ("daily", 1), ("snow", 0), ("ten_minutes", 0)], ids=str)
def twin(request):
    return Twin(*request.param)


def test_analysis_nearly_reaches_minimum_of_cost(twin):
    prior_mm = twin.spread_storms([0.3, 0.8, 0.2, 0.6, 0.1, 0.3])
    true_mm = twin.spread_storms([0.5, 1.5, 0.1, 0.2, 0.1, 0.3])
    problem = Problem(prior_mm, 0.45 * prior_mm, twin.simulate_sqrt_flow(true_mm))
    controls = ((twin.analyze_rain(problem) - prior_mm) / problem.deviation_mm)[:: twin.profile.unit_steps]
    zeros = np.zeros(WINDOW_BLOCK_COUNT)
    optimum = least_squares(twin.compute_residuals, zeros, bounds=(-1 / 0.45, np.inf), diff_step=1e-3, args=[problem])
    prior_cost, cost, min_cost = ((twin.compute_residuals(x, problem) ** 2).sum() for x in (zeros, controls, optimum.x))
    assert cost - min_cost < 0.05 * (prior_cost - min_cost)


def test_hidden_storm_is_recovered(twin):
    true_mm = twin.spread_storms([0, 1.2, 0, 0, 0, 0])
    problem = Problem(0 * true_mm, twin.spread_storms([0.8, 0.8, 0.8, 0, 0, 0]), twin.simulate_sqrt_flow(true_mm))
    assert twin.analyze_rain(problem).sum() == pytest.approx(true_mm.sum(), rel=0.25)


def test_exact_rain_is_unchanged(twin):
    true_mm = twin.spread_storms([0.3, 0.8, 0, 0.6, 0, 0.3])
    problem = Problem(true_mm, 0.45 * true_mm, twin.simulate_sqrt_flow(true_mm))
    np.testing.assert_allclose(twin.analyze_rain(problem), true_mm, rtol=1e-6)


def test_window_without_flow_keeps_prior(twin):
    prior_mm = twin.spread_storms([0.3, 0.8, 0, 0.6, 0, 0.3])
    np.testing.assert_allclose(twin.analyze_rain(Problem(prior_mm, 0.45 * prior_mm, np.nan * prior_mm)), prior_mm)


def test_dry_river_removes_most_of_false_storm_and_no_rain_is_negative(twin):
    prior_mm = twin.spread_storms([0, 3, 0, 0, 0, 0])
    rain_mm = twin.analyze_rain(Problem(prior_mm, 0.45 * prior_mm, 0 * prior_mm))
    assert 0 <= rain_mm.min() <= rain_mm.max() < 0.3 * prior_mm.max()
