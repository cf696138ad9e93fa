"""The posterior's members simulated through a basin's history, without any updating from observed flow."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.parameters import ParameterSets
from floodfan.simulation.checkpoints import SimulationLog
from floodfan.simulation.forcing_ensemble import ForcingEnsemble, FutureRain

_CHUNK_STEPS = 2048  # bounds memory for a record of any length
_LOG_NAME = "open_loop"


class ManualOverrides(NamedTuple):
    """A user's overrides, which apply to a single issue row."""

    inflow_m3s: np.ndarray | None = None  # (step, inflow); NaN is no override
    relative_soil_moisture: float | None = None
    is_inflow_held: bool = False  # an inflow without a plan keeps its last value, instead of being sampled

    def apply_inflow(self, future: Forcing) -> Forcing:
        """Return the (issue, step) forcing `future` with the planned inflows."""
        if self.inflow_m3s is None or future.upstream_m3s is None:
            return future
        return future._replace(upstream_m3s=np.where(np.isnan(self.inflow_m3s), future.upstream_m3s, self.inflow_m3s))


NO_OVERRIDES = ManualOverrides()


class Coupling(NamedTuple):
    """What a river system sets in the members of one station, so that each member is one future along the river.

    The models and the error model see `reference_m3s` as the future system inflow. What each member's own inflow
    differs from that is added afterwards, unchanged.
    """

    noise: np.ndarray | None = None  # (noise column, member), in place of the error model's own
    rain_mm: np.ndarray | None = None  # (issue, step, member), in place of the station's own analogues
    reference_m3s: np.ndarray | None = None  # (issue, step)
    inflow_m3s: np.ndarray | None = None  # (issue, step, member)

    def take(self, indices: np.ndarray) -> Coupling:
        """Return the issues at `indices`."""
        return Coupling(self.noise, *(None if values is None else values[indices] for values in self[1:]))

    def apply_forcing(self, future: Forcing) -> Forcing:
        """Return the (issue, step) forcing `future` with the members' rain, and the reference inflow."""
        if self.rain_mm is not None:
            future = future._replace(rain_mm=self.rain_mm)
        if self.reference_m3s is None or future.upstream_m3s is None:
            return future
        return future._replace(upstream_m3s=np.dstack([future.upstream_m3s[..., :-1], self.reference_m3s]))

    def add_member_inflow(self, flow_m3s: np.ndarray, leads: np.ndarray) -> np.ndarray:
        """Return the (issue, lead, member) `flow_m3s`, which has the reference inflow, with each member's own.

        A member's deficit below the reference shrinks with a lower inflow, so that it cannot dry up a flowing river.
        """
        if self.inflow_m3s is None or self.reference_m3s is None:
            return flow_m3s
        inflow_m3s = self.inflow_m3s[:, leads - 1]
        reference_m3s = self.reference_m3s[:, leads - 1, None]
        ratios = np.minimum(inflow_m3s / np.maximum(reference_m3s, 1e-9), 1)
        return np.maximum(flow_m3s + inflow_m3s - reference_m3s, ratios * flow_m3s)


NO_COUPLING = Coupling()


class OpenLoopSimulation:
    """Xin'anjiang with `parameter_sets`, run through the history of `log` on the recorded rain."""

    def __init__(self, log: SimulationLog, forcing: ForcingEnsemble, parameter_sets: ParameterSets) -> None:
        self._log = log
        self._forcing = forcing
        self._driver = forcing.driver
        self._parameter_sets = parameter_sets
        self.flow_m3s = log.allocate_series(_LOG_NAME)
        """The (step,) central simulation: the square of the members' mean square root."""

        model_row, model = self._restore_model(log.start_row)
        for end_row in (*log.rows_to_save, len(log.history)):
            for rows, chunk in self._iterate_forcing(model, model_row, end_row):
                self.flow_m3s[rows] = np.sqrt(model.run(chunk)).mean(1) ** 2
            if end_row in log.rows_to_save:
                log.save_state(_LOG_NAME, end_row, model.state)
            model_row = end_row
        # The model does not run in an inter-segment gap, which takes the flow with which it restarts.
        for gap in log.history.inter_segment_gaps:
            self.flow_m3s[gap] = self.flow_m3s[gap.stop]

    def simulate_relative_soil_moisture(self) -> np.ndarray:
        """Return the members' mean tension water at each step, as a fraction of its capacity."""
        first_row, model = self._restore_model(0)
        soil_moisture = np.full(len(self.flow_m3s), np.nan)
        for rows, forcing in self._iterate_forcing(model, first_row, len(self.flow_m3s)):
            soil_moisture[rows] = model.simulate_relative_soil_moisture(forcing).mean(1)
        return soil_moisture

    def compute_relative_soil_moisture(self, row: int) -> float:
        """Return the members' mean tension water at the start of `row`, as a fraction of its capacity."""
        return self._advance_to(row).relative_soil_moisture

    def simulate_future(
        self,
        row: int,
        step_count: int,
        future: FutureRain,
        overrides: ManualOverrides = NO_OVERRIDES,
        coupling: Coupling = NO_COUPLING,
    ) -> np.ndarray:
        """Return the (step, member) flow in m³/s after `row`. Members cycle through the scenarios of `future`.

        `coupling` has an issue for each scenario.
        """
        model = self._advance_to(row)
        if overrides.relative_soil_moisture is not None:
            model.rescale_soil_moisture(model.relative_soil_moisture, overrides.relative_soil_moisture)
        model.run(self._forcing.build_past(np.array([row])))
        scenario_count = 1 if isinstance(future, str) else len(future.rain_mm)
        futures = overrides.apply_inflow(self._forcing.build_future(np.full(scenario_count, row), step_count, future))
        no_past = self._forcing.build_past(np.arange(0))
        flow_m3s = model.run_branches(no_past, np.zeros(scenario_count, int), [coupling.apply_forcing(futures)])[0]
        flow_m3s = coupling.add_member_inflow(flow_m3s, np.arange(1, step_count + 1))
        members = np.arange(model.member_count)
        return flow_m3s[members % scenario_count, :, members].T

    def _advance_to(self, row: int) -> BasinModel:
        """Return a new model in its state at the start of `row`."""
        first_row, model = self._restore_model(row)
        for _, forcing in self._iterate_forcing(model, first_row, row):
            model.run(forcing)
        return model

    def _iterate_forcing(self, model: BasinModel, first_row: int, end_row: int) -> Iterator[tuple[slice, Forcing]]:
        for rows in self._driver.iterate_chunks([model], first_row, end_row, _CHUNK_STEPS):
            yield rows, self._forcing.build_past(np.arange(rows.start, rows.stop))

    def _restore_model(self, row: int) -> tuple[int, BasinModel]:
        known_row, state = self._log.find_state(_LOG_NAME, row)
        return known_row, self._driver.build_model(self._parameter_sets, state=state)
