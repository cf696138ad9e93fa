"""Unknown rain after a scenario table that ends before the horizon."""

from dataclasses import replace

import numpy as np

from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.river_system import extend_rows
from floodfan.forecasting.forecaster import Forecaster
from floodfan.simulation.forcing_ensemble import draw_stratified_uniform

_MIN_SCENARIO_COUNT = 48  # resolves the 95% quantile of the sampled rain
_RAIN_MEMORY_DAYS = 90


def repeat_scenarios(scenarios: Scenarios, member_count: int) -> Scenarios:
    """Return copies of `scenarios`, each to be continued differently. Every member keeps its original scenario."""
    count = len(scenarios.rain_mm)
    members_per_scenario = max(member_count // count, 1)
    divisors = (factor for factor in range(1, members_per_scenario) if members_per_scenario % factor == 0)
    factor = next((factor for factor in divisors if factor * count >= _MIN_SCENARIO_COUNT), members_per_scenario)
    return scenarios.take(np.arange(factor * count) % count)


def sample_following_rain(forecaster: Forecaster, history: Basin, stated_mm: np.ndarray, step_count: int) -> np.ndarray:
    """Return the (member, step) unknown rain after the (scenario, step) `stated_mm`, which follows `history`."""
    recent = history.select_rows(slice(-history.count_steps(days=_RAIN_MEMORY_DAYS), None))
    extended = extend_rows(recent, recent.times[0], recent.times[-1] + stated_mm.shape[1] * recent.step)
    extended = replace(extended, rain_mm=np.r_[recent.rain_mm, stated_mm.mean(0)])
    climatology = forecaster.climatology
    times_s = extended.times[-1:].as_unit("s").asi8
    variates = draw_stratified_uniform(forecaster.seed, times_s, forecaster.error_model.member_count)
    rows = climatology.select_analogue_rows(climatology.compute_rain_index(extended)[-1:], variates)
    return climatology.get_analogue_rain_mm(rows.T, np.arange(1, step_count + 1))


def replace_last_steps(scenarios: Scenarios, member_rain_mm: np.ndarray) -> Scenarios:
    """Return `scenarios`, whose last steps have the (member, step) rain of evenly spaced members."""
    rain_mm = scenarios.rain_mm.copy()
    members = ((np.arange(len(rain_mm)) + 0.5) * len(member_rain_mm) / len(rain_mm)).astype(int)
    rain_mm[:, -member_rain_mm.shape[1] :] = member_rain_mm[members]
    return scenarios._replace(rain_mm=rain_mm)
