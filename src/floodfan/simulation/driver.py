"""Runs a basin's model through its record: gap-filled forcing, restarts between segments, and the final state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import find_runs
from floodfan.hydrology.basin_model import BasinModel, list_parameter_names
from floodfan.hydrology.compiled_component import CHUNK_STEP_COUNT
from floodfan.hydrology.component import Forcing, Restart
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import LUMPED_NETWORK, REACH_NAMES, RiverNetwork, compute_initial_flows
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.hydrology.snow import includes_snow
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message

MAX_SIMULATED_VALUE_COUNT = 1_000_000_000  # 8 GB
_CHUNK_VALUE_COUNT = 250_000
_MAX_FILLED_GAP_DAYS = 15  # in the daily rain of an inter-segment gap
_MIN_DAILY_RAIN_MM = 1e-9  # as a divisor


def list_sampleable_names(basin: Basin) -> tuple[str, ...]:
    """Return the parameters of `basin` that can be sampled: all but the snow's."""
    return list_parameter_names(build_river_network(basin))


def build_river_network(basin: Basin) -> RiverNetwork:
    """Return the sub-basins and upstream inflows of `basin`, with their distances from the outlet."""
    subbasins = basin.config.subbasins
    if not subbasins:
        return RiverNetwork(inflow_reaches=basin.inflow_reaches)
    total_km2 = sum(subbasin.area_km2 for subbasin in subbasins)
    area_fractions = tuple(subbasin.area_km2 / total_km2 for subbasin in subbasins)
    return RiverNetwork(area_fractions, tuple(subbasin.reaches for subbasin in subbasins), basin.inflow_reaches)


class Driver:
    """Builds models for `basin`, and runs them through its record."""

    def __init__(self, basin: Basin) -> None:
        self.basin = basin
        self.network = build_river_network(basin)

    @property
    def is_lumped_and_continuous(self) -> bool:
        return self.network == LUMPED_NETWORK and not self.basin.is_segmented

    @cached_property
    def subbasin_rain_ratios(self) -> np.ndarray | None:
        """Each sub-basin's rain over the basin mean, as (step, sub-basin), and 1 if that is unknown."""
        if not self.basin.config.subbasins:
            return None
        subbasin_mm = self.basin.subbasin_rain_mm
        mean_mm = self.basin.known_rain_mm[:, None]
        known_mask = (mean_mm > 0) & ~np.isnan(subbasin_mm)
        return np.divide(subbasin_mm, mean_mm, out=np.ones(subbasin_mm.shape), where=known_mask)

    @property
    def upstream_m3s(self) -> np.ndarray | None:
        return self.basin.filled_upstream_m3s if self.basin.inflows else None

    @cached_property
    def forcing(self) -> Forcing:
        """The record's inputs, with their gaps filled."""
        basin = self.basin
        series = basin.filled_rain_mm[:, None], basin.filled_pet_mm, basin.filled_temp_c
        return Forcing(*series, self.subbasin_rain_ratios, self.upstream_m3s)

    @cached_property
    def restarts(self) -> list[Restart]:
        """One for the start of each segment of a segmented record."""
        starts_with_segment = self.basin.is_segmented and not self.basin.inter_segment_mask[0]
        initial_gaps = [slice(0, 0)] if starts_with_segment else []
        return [self.build_restart(rows) for rows in (*initial_gaps, *self.basin.inter_segment_gaps)]

    def build_model(
        self,
        parameter_sets: ParameterSets,
        *,
        runoff_model: type[RunoffComponent] | None = None,
        state: np.ndarray | None = None,
        lane_count: int | None = None,
    ) -> BasinModel:
        """Return a `BasinModel` with the area, step and river network of the basin."""
        return BasinModel(
            parameter_sets,
            step_h=self.basin.step_h,
            area_km2=self.basin.area_km2,
            network=self.network,
            runoff_model=runoff_model,
            state=state,
            lane_count=lane_count,
        )

    def iterate_chunks(
        self, models: Sequence[BasinModel], first_row: int, end_row: int, chunk_size: int
    ) -> Iterator[slice]:
        """Yield the rows for the caller to run, without the inter-segment gaps. After each gap, restart `models`."""
        for restart in self.restarts:
            if first_row < restart.rows.stop <= end_row or first_row == restart.rows.stop == 0:
                yield from _split_rows(first_row, restart.rows.start, chunk_size)
                for model in models:
                    model.apply_restart(restart)
                first_row = restart.rows.stop
            elif restart.rows.start < end_row < restart.rows.stop:
                end_row = restart.rows.start
        yield from _split_rows(first_row, end_row, chunk_size)

    def iterate_model_chunks(self, model: BasinModel, first_row: int, end_row: int) -> Iterator[slice]:
        """Like `iterate_chunks`, with chunks whose flow takes a bounded amount of memory."""
        chunk_size = max(_CHUNK_VALUE_COUNT // model.member_count, CHUNK_STEP_COUNT)
        return self.iterate_chunks([model], first_row, end_row, chunk_size)

    def run_chunks(
        self, model: BasinModel, first_row: int = 0, end_row: int | None = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield rows and their flow in m³/s as (step, member), in bounded memory for any length of record."""
        for rows in self.iterate_model_chunks(model, first_row, len(self.basin) if end_row is None else end_row):
            yield rows, model.run(self.forcing.take(rows))

    def simulate_flow(self, model: BasinModel, first_row: int = 0, end_row: int | None = None) -> np.ndarray:
        """Return the flow in m³/s as (step, member), with NaN in the inter-segment gaps."""
        end_row = len(self.basin) if end_row is None else end_row
        if self.is_lumped_and_continuous:
            return model.run(self.forcing.take(slice(first_row, end_row)))
        flow_m3s = np.full((end_row - first_row, model.member_count), np.nan)
        for rows, chunk_m3s in self.run_chunks(model, first_row, end_row):
            flow_m3s[rows.start - first_row : rows.stop - first_row] = chunk_m3s
        return flow_m3s

    def build_restart(self, rows: slice) -> Restart:
        """Return the restart after the gap `rows`."""
        basin = self.basin
        steps_per_day = basin.count_steps(days=1)
        unknown_step_count = max(
            (
                gap.stop
                for gap in find_runs(np.isnan(basin.spread_rain_mm[rows]))
                if gap.start == 0 or gap.stop - gap.start > _MAX_FILLED_GAP_DAYS * steps_per_day
            ),
            default=0,
        )
        daily_forcing, daily_step_h = self._build_daily_forcing(slice(rows.start + unknown_step_count, rows.stop))
        last_day_m3s = basin.flow_m3s[max(rows.stop - steps_per_day + 1, 0) : rows.stop + 1]
        latest_m3s = np.r_[np.nan, last_day_m3s[~np.isnan(last_day_m3s)]][-1]
        upstream_m3s = basin.filled_upstream_m3s[rows.stop]
        flows = compute_initial_flows(self.network, latest_m3s, upstream_m3s, basin.m3s_per_mm, basin.step_h)
        if daily_forcing and basin.inflows:  # below a dam, the daily run estimates base flow better than the gauge
            flows = flows._replace(slow_mm=np.nan)
        return Restart(rows, unknown_step_count / steps_per_day, daily_forcing, daily_step_h, flows)

    def _build_daily_forcing(self, rows: slice) -> tuple[Forcing | None, float]:
        """Return the forcing of `rows` in equal steps of about a day, which end with `rows`, and that step in hours."""
        step_count = rows.stop - rows.start
        if step_count == 0:
            return None, 24
        duration_h = step_count * self.basin.step_h
        day_count = max(round(duration_h / 24), 1)

        def sum_by_day(values: np.ndarray) -> np.ndarray:
            day_edges = np.linspace(0, step_count, day_count + 1)
            return np.diff(np.interp(day_edges, np.arange(step_count + 1), np.r_[0, values.cumsum()]))

        forcing = self.forcing.take(rows)
        rain_mm = self.basin.spread_rain_mm[rows]
        rain_mm = np.nan_to_num(rain_mm, nan=np.nanmean(rain_mm))
        daily_rain_mm = np.maximum(sum_by_day(rain_mm), 0)[:, None]
        daily_ratios = None
        if forcing.subbasin_rain_ratios is not None:
            subbasin_mm = np.column_stack([sum_by_day(rain_mm * ratios) for ratios in forcing.subbasin_rain_ratios.T])
            daily_ratios = subbasin_mm.clip(0) / np.maximum(daily_rain_mm, _MIN_DAILY_RAIN_MM)
        daily_temp_c = sum_by_day(forcing.temp_c) * day_count / step_count
        return Forcing(daily_rain_mm, sum_by_day(forcing.pet_mm), daily_temp_c, daily_ratios), duration_h / day_count


def _split_rows(first_row: int, end_row: int, chunk_size: int) -> Iterator[slice]:
    return (slice(start, min(start + chunk_size, end_row)) for start in range(first_row, end_row, chunk_size))


@dataclass(frozen=True, eq=False, repr=False)
class SimulationState:
    """The state of a simulation after the step labelled `time`."""

    time: pd.Timestamp
    step_h: float
    parameter_sets: ParameterSets
    water_mm: np.ndarray  # (row, member), with the rows of `BasinModel.state_names`
    gap_affected_step_count: int  # the number of later steps that a long gap in the rain still affects

    def __repr__(self) -> str:
        label = to_display_time(self.time, self.step_h)
        return str(Message("model.state_repr", time=label, set_count=len(self.parameter_sets)))


def run_simulation(
    basin: Basin, parameter_table: pd.DataFrame, start: SimulationState | None
) -> tuple[pd.DataFrame, Callable[[], SimulationState]]:
    """Run each row of `parameter_table` through `basin`, from the state `start` or else from a cold start.

    Return the flow in m³/s as (time, set), with NaN where a long gap in the rain affects it, and a function that
    builds the final state, which takes as long as a short run.
    """
    if len(basin) * len(parameter_table) > MAX_SIMULATED_VALUE_COUNT:
        raise InputError(
            Message(
                "model.too_many_values",
                set_count=len(parameter_table),
                step_count=len(basin),
                limit=MAX_SIMULATED_VALUE_COUNT,
            )
        )
    parameter_sets = select_basin_parameters(basin, parameter_table)
    driver = Driver(basin)
    model = driver.build_model(parameter_sets)
    inherited_step_count = 0
    if start is not None:
        _validate_continuation(basin, parameter_sets, model, start)
        model.state = start.water_mm
        driver.restarts = [restart for restart in driver.restarts if restart.rows.stop > 0]
        inherited_step_count = start.gap_affected_step_count
    flow_m3s = driver.simulate_flow(model)
    flow_m3s[basin.gap_affected_mask.nonzero()] = np.nan
    flow_m3s[:inherited_step_count] = np.nan

    def build_final_state() -> SimulationState:
        affected_step_count = max(inherited_step_count - len(basin), basin.gap_affected_steps_ahead)
        return SimulationState(basin.times[-1], basin.step_h, parameter_sets, model.state, affected_step_count)

    return pd.DataFrame(flow_m3s, basin.times, parameter_table.index, copy=False), build_final_state


def select_basin_parameters(basin: Basin, parameter_table: pd.DataFrame) -> ParameterSets:
    """Return a copy of the columns that `basin` uses. Raise InputError if it cannot run them."""
    names = tuple(parameter_table.columns.tolist())
    has_reach_columns = REACH_NAMES[0] in names
    if basin.is_routed and not has_reach_columns:
        raise InputError(Message("model.reach_parameters_missing", basin=basin.name))
    if has_reach_columns and not basin.is_routed:
        warn_of_unused_input(Message("model.reach_parameters_unused", basin=basin.name))
        return select_basin_parameters(basin, parameter_table.drop(columns=list(REACH_NAMES)))
    parameter_sets = ParameterSets(names, parameter_table.to_numpy(copy=True))
    if includes_snow(parameter_sets) and not basin.has_temperature:
        raise InputError(Message("model.snow_needs_temperature", basin=basin.name))
    return parameter_sets


def _validate_continuation(
    basin: Basin, parameter_sets: ParameterSets, model: BasinModel, start: SimulationState
) -> None:
    if start.step_h != basin.step_h or start.time + basin.step != basin.times[0]:
        raise InputError(
            Message(
                "model.state_not_contiguous",
                state_time=to_display_time(start.time, start.step_h),
                state_step_h=start.step_h,
                record_time=basin.get_label(0),
                record_step_h=basin.step_h,
            )
        )
    if not np.array_equal(start.parameter_sets.values, parameter_sets.values):
        raise InputError(Message("model.state_parameters_differ"))
    if start.water_mm.shape != (len(model.state_names), model.member_count):
        raise InputError(Message("model.state_network_differs"))
