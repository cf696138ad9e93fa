"""A component from outside the package takes part in runs, branches, saved states and restarts."""

from dataclasses import replace

import numpy as np
import pytest
from known_basins import TRUTH
from model_inputs import build_forcing
from scipy.signal import lfilter

from floodfan.calibration.objectives import SquaredErrors
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.component import OUTLET, Junction, ModelComponent, ModelGraph, Node
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import RiverNetwork
from floodfan.simulation.driver import Driver

RELEASE_FRACTIONS = np.array([0.1, 0.5, 0.9])
PARAMETER_SETS = ParameterSets((*TRUTH, "RELEASE"), np.array([[*TRUTH.values(), rate] for rate in RELEASE_FRACTIONS]))
FORCING = build_forcing(6, 1, 80)


class Reservoir(ModelComponent):
    """It releases the fraction RELEASE of its storage in each step, and is empty after a restart."""

    state_names = ("storage",)

    def __init__(self, parameter_sets):
        self._release_fractions = parameter_sets.get_column("RELEASE")
        self._storage = np.zeros(len(parameter_sets))

    def get_state(self):
        return self._storage[None].copy()

    def set_state(self, state):
        self._storage = state[0].copy()

    def run(self, inflow, forcing):
        outflow = np.empty((len(inflow), len(self._storage)))
        for row, step_inflow in enumerate(inflow):
            outflow[row] = self._release_fractions * (self._storage + step_inflow)
            self._storage += step_inflow - outflow[row]
        return outflow

    def apply_restart(self, restart, daily_inflow):
        self._storage[:] = 0


def route_reservoir(inflow):
    """Return the outflow of an initially empty `Reservoir`, for an `inflow` of the shape (step, member)."""
    columns = zip(inflow.T, RELEASE_FRACTIONS, strict=True)
    return np.column_stack([lfilter([fraction], [1, fraction - 1], column) for column, fraction in columns])


def build_model(*, reservoir_below=OUTLET, network=None):
    model = BasinModel(PARAMETER_SETS, step_h=6, area_km2=100, network=network or RiverNetwork())
    if reservoir_below:
        model.insert_component("dam", Reservoir(PARAMETER_SETS), below=reservoir_below)
    return model


def test_component_below_outlet_routes_all_flow():
    natural_m3s = build_model(reservoir_below=None).run(FORCING)
    np.testing.assert_allclose(build_model().run(FORCING), route_reservoir(natural_m3s), rtol=1e-10)


def test_component_below_subbasin_routes_only_its_flow():
    natural_m3s = build_model(reservoir_below=None).run(FORCING)
    model = build_model(reservoir_below="runoff_1", network=RiverNetwork((0.75, 0.25), (0, 0)))
    expected = 0.75 * natural_m3s + route_reservoir(0.25 * natural_m3s)
    np.testing.assert_allclose(model.run(FORCING), expected, rtol=1e-10)


def test_component_state_is_named_saved_and_restored():
    model = build_model()
    model.run(FORCING.take(slice(50)))
    resumed = build_model()
    resumed.state = model.state
    assert model.state_names[-1] == "dam.storage"
    assert model.state[-1].min() > 0
    np.testing.assert_array_equal(resumed.run(FORCING.take(slice(50, None))), build_model().run(FORCING)[50:])


def test_component_without_branch_method_takes_part_in_branches():
    forks = np.array([0, 30, 30, 60])
    future_rows = forks[:, None] + np.arange(20)
    future = FORCING.take(future_rows)
    futures = [future._replace(rain_mm=future.rain_mm + 5), future]
    wet_m3s, actual_m3s = build_model().run_branches(FORCING.take(slice(60)), forks, futures)
    np.testing.assert_array_equal(actual_m3s, build_model().run(FORCING)[future_rows])
    assert np.all(wet_m3s[:, -1] > actual_m3s[:, -1])


def test_branches_resume_from_their_final_states_and_leave_model_unchanged():
    forks = np.array([0, 30, 30, 60])
    rows = forks[:, None] + np.arange(20)
    model = build_model()
    states = model.record_states(FORCING.take(slice(60)), forks)
    _, states = model.run_from_states(FORCING.take(rows[:, :8]), states)
    flow_m3s, _ = model.run_from_states(FORCING.take(rows[:, 8:]), states)
    expected_m3s = build_model().run(FORCING)
    np.testing.assert_array_equal(flow_m3s, expected_m3s[rows[:, 8:]])
    np.testing.assert_array_equal(model.run(FORCING.take(slice(60, None))), expected_m3s[60:])


def test_driver_restarts_component_after_inter_segment_gap(basin):
    record = basin.head(900)
    rain_mm = record.rain_mm.copy()
    rain_mm[300:600] = np.nan
    driver = Driver(replace(record, rain_mm=rain_mm, is_segmented=True))
    natural_m3s = driver.simulate_flow(driver.build_model(PARAMETER_SETS))
    model = driver.build_model(PARAMETER_SETS)
    model.insert_component("dam", Reservoir(PARAMETER_SETS), below=OUTLET)
    flow_m3s = driver.simulate_flow(model)
    for segment in (slice(300), slice(600, None)):
        np.testing.assert_allclose(
            flow_m3s[segment], route_reservoir(natural_m3s[segment]), rtol=1e-10, equal_nan=False
        )


@pytest.mark.parametrize("scorer", ["compute_mean_squares", "build_channel_scorer"])
def test_objective_scores_every_component_of_the_graph(basin, monkeypatch, scorer):
    """A lumped basin is otherwise scored by one fused kernel, which would skip the reservoir."""
    record = basin.head(900)
    natural_m3s = Driver(record).simulate_flow(Driver(record).build_model(PARAMETER_SETS))
    expected = ((route_reservoir(natural_m3s) - record.flow_m3s[:, None]) ** 2).mean(0) / record.m3s_per_mm**2
    build_natural_model = Driver.build_model

    def build_regulated_model(driver, parameter_sets, **options):
        model = build_natural_model(driver, parameter_sets, **options)
        model.insert_component("dam", Reservoir(parameter_sets), below=OUTLET)
        return model

    monkeypatch.setattr(Driver, "build_model", build_regulated_model)
    monkeypatch.setattr(SquaredErrors, "_add_snow_values", lambda _, parameter_sets: parameter_sets)
    errors = SquaredErrors(record, np.zeros(len(record), int), {}, use_sqrt=False)
    is_channel = scorer == "build_channel_scorer"
    score = errors.build_channel_scorer(TRUTH | {"RELEASE": 0.5}) if is_channel else errors.compute_mean_squares
    np.testing.assert_allclose(score(PARAMETER_SETS)[:, 0], expected, rtol=1e-9)


@pytest.mark.parametrize("upstream", [(), ("a", "a"), ("a", "unknown"), ("a", OUTLET)])
def test_graph_that_is_not_a_tree_is_rejected(upstream):
    with pytest.raises(ValueError, match="exactly one node"):
        ModelGraph({"a": Node(Junction()), OUTLET: Node(Junction(), upstream)})


@pytest.mark.parametrize(("name", "below"), [("runoff_0", OUTLET), ("weir", "unknown")])
def test_insertion_with_duplicate_or_unknown_name_is_rejected(name, below):
    with pytest.raises(ValueError, match="must be new"):
        build_model().insert_component(name, Junction(), below=below)
