"""Statistics of the simulated flow that the model's last kernel accumulates, so that no hydrograph is stored."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.block import Block, OutflowReducer
from floodfan.hydrology.compiled_component import CompiledComponent, Reduction, select_lane_count
from floodfan.hydrology.component import OUTLET, Forcing, Junction
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.hydrology.simd import LANE_COUNT
from floodfan.hydrology.snow import SNOW_NAMES, Snowpack
from floodfan.simulation.driver import Driver
from floodfan.utils.threads import get_thread_count, partition_range, run_in_threads

_NARROW_LANE_COUNT = 16  # so that a few sets do not pay for the widest block
_MIN_THREADED_VALUE_COUNT = 100_000  # between two restarts; with less, threads mostly wait for the GIL


class _PassThrough(CompiledComponent):
    """A component whose outflow is its inflow, which applies a reduction to flow that no single kernel computes."""

    def __init__(self, member_count: int) -> None:
        super().__init__(np.empty((member_count, 0)), np.empty((0, member_count)), step_h=0, lane_count=LANE_COUNT)

    @classmethod
    def emit_steps(cls, block: Block) -> int:
        with block.loop_over_steps() as step:
            block.emit_outflow(step, block.load_inflow(step))
        return 0


class FlowStatistics:
    """Runs parameter sets through `basin`, and applies `reducer` to their flow times `flow_scale`.

    `observations` is the (step, column) array that `reducer` reads, and `statistic_count` is the number of rows that it
    updates. `shared_values` are parameter values that every set will have.
    """

    def __init__(
        self,
        basin: Basin,
        reducer: OutflowReducer,
        observations: np.ndarray,
        statistic_count: int,
        *,
        flow_scale: float = 1.0,
        runoff_model: type[RunoffComponent] | None = None,
        shared_values: Mapping[str, float] | None = None,
    ) -> None:
        self.driver = Driver(basin)
        self._reduction = Reduction(reducer, observations, flow_scale)
        self._statistic_count = statistic_count
        self._runoff_model = runoff_model
        shared_values = shared_values or {}
        self._has_shared_snow = self.driver.is_lumped_and_continuous and shared_values.keys() >= set(SNOW_NAMES)
        if self._has_shared_snow:  # it is simulated once, and its outflow replaces the rain
            snowpack = Snowpack(ParameterSets.from_mapping(shared_values), step_h=basin.step_h, lane_count=LANE_COUNT)
            forcing = self.driver.forcing
            self.driver.forcing = forcing._replace(rain_mm=snowpack.run(forcing.rain_mm, forcing).copy())

    def build_model(self, parameter_sets: ParameterSets, lane_count: int = LANE_COUNT) -> BasinModel:
        """Return the model that `driver` must run."""
        if self._has_shared_snow:
            names = tuple(name for name in parameter_sets.names if name not in SNOW_NAMES)
            parameter_sets = ParameterSets(names, parameter_sets.select_columns(names))
        return self.driver.build_model(parameter_sets, runoff_model=self._runoff_model, lane_count=lane_count)

    def compute(self, parameter_sets: ParameterSets, first_row: int, end_row: int) -> np.ndarray:
        """Return the (statistic, set) results from a cold start at `first_row`. Each thread runs some of the sets."""
        set_count = len(parameter_sets)
        statistics = np.zeros((self._statistic_count, set_count))
        is_threaded = set_count * min(end_row - first_row, self._mean_segment_length) >= _MIN_THREADED_VALUE_COUNT
        thread_count = get_thread_count() if is_threaded else 1
        is_narrow = set_count <= _NARROW_LANE_COUNT * thread_count
        lane_count = select_lane_count(set_count, _NARROW_LANE_COUNT if is_narrow else LANE_COUNT)

        def run_blocks(blocks: range) -> None:
            members = slice(blocks.start * lane_count, blocks.stop * lane_count)
            model = self.build_model(parameter_sets.select_members(members), lane_count)
            for rows in self.driver.iterate_model_chunks(model, first_row, end_row):
                self._add_run(model, rows, statistics[:, members])

        block_count = math.ceil(set_count / lane_count)
        if block_count and end_row > first_row:
            run_in_threads(run_blocks, partition_range(block_count) if is_threaded else [range(block_count)])
        return statistics

    def add_flow(self, flow_m3s: np.ndarray, rows: slice, statistics: np.ndarray) -> None:
        """Update the (statistic, set) `statistics` with the (step, set) flow of `rows`."""
        self.add_outflow(_PassThrough(statistics.shape[1]), flow_m3s, rows, statistics)

    def add_outflow(
        self, component: CompiledComponent, inflow: np.ndarray, rows: slice, statistics: np.ndarray
    ) -> None:
        """Advance `component` through `rows`, and update the (statistic, set) `statistics` with its outflow."""
        reduction = self._reduction._replace(observations=self._reduction.observations[rows])
        component.reduce_outflow(inflow, self._get_forcing(rows), reduction, statistics)

    def _add_run(self, model: BasinModel, rows: slice, statistics: np.ndarray) -> None:
        outlet, (name, *other_names) = model.nodes[OUTLET]
        component = model.nodes[name].component
        if isinstance(outlet, Junction) and not other_names and isinstance(component, CompiledComponent):
            self.add_outflow(component, model.simulate_inflow(name, self._get_forcing(rows)), rows, statistics)
        else:
            self.add_flow(model.run(self._get_forcing(rows)), rows, statistics)

    def _get_forcing(self, rows: slice) -> Forcing:
        return self.driver.forcing.take(rows)

    @cached_property
    def _mean_segment_length(self) -> float:
        basin = self.driver.basin
        return (~basin.inter_segment_mask).sum() / (len(basin.inter_segment_gaps) + 1)
