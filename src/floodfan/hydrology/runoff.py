"""What all rainfall-runoff structures share: a sub-basin's rain, cold start, restart and soil moisture."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from floodfan.hydrology.block import Block, Index
from floodfan.hydrology.compiled_component import CompiledComponent, KernelPointer, call_kernel
from floodfan.hydrology.component import Forcing, ModelComponent, Restart
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import ChannelEmitter, count_channel_rows, list_channel_rows
from floodfan.hydrology.simd import Lanes, kernel, select_register


class SubbasinRain(ModelComponent):
    """A source whose outflow is the precipitation on the sub-basin `index`, in mm per step."""

    def __init__(self, index: int) -> None:
        self._index = index

    def run(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        return self._compute_rain_mm(forcing)

    def apply_restart(self, restart: Restart, daily_inflow: np.ndarray | None) -> np.ndarray | None:
        return None if restart.daily_forcing is None else self._compute_rain_mm(restart.daily_forcing)

    def _compute_rain_mm(self, forcing: Forcing) -> np.ndarray:
        if forcing.subbasin_rain_ratios is None:
            return forcing.rain_mm
        return forcing.rain_mm * forcing.subbasin_rain_ratios[..., self._index, None]


class StoreLayout(NamedTuple):
    """The state rows of a runoff structure, and their roles. The channel's rows follow them."""

    names: tuple[str, ...]
    soil: tuple[str, ...]  # the first rows
    step_independent: tuple[str, ...]  # the first rows, whose values have the same meaning at any time step
    quick_outflow: str
    slow_outflow: str


class RunoffEquations(NamedTuple):
    """A runoff structure. The classes are NamedTuples of its parameter rows and its store rows. Depths are in mm."""

    parameter_class: type[Any]
    store_class: type[Any]
    compute_step_constants: Callable[..., Any]  # of the parameters and `step_h`
    compute_net_rain: Callable[..., Lanes]  # of the parameters, the rain P and the potential evaporation EM
    # Of the parameters, the constants, the stores, P, the positive net rain PE and the evaporation demand that rain has
    # not met. It returns the new stores and the runoff.
    advance_stores: Callable[..., tuple[Any, Lanes]]


class RunoffComponent(CompiledComponent):
    """One sub-basin: runoff generation from rain plus melt in mm, and then its channel network.

    A subclass declares its layouts and its equations. `m3s_per_mm` converts the outflow from mm per step.
    """

    equations: ClassVar[RunoffEquations]
    parameter_names: ClassVar[tuple[str, ...]]  # including CS and L
    stores: ClassVar[StoreLayout]

    def __init__(
        self, parameter_sets: ParameterSets, *, step_h: float, m3s_per_mm: float = 1.0, lane_count: int | None = None
    ) -> None:
        super().__init__(
            parameter_sets.select_columns(self.parameter_names),
            self.build_cold_state(parameter_sets, step_h),
            step_h=step_h,
            output_scale=m3s_per_mm,
            lane_count=lane_count,
        )
        self._cold_soil = self._get_soil().copy()

    @classmethod
    @abstractmethod
    def compute_cold_soil(cls, parameter_sets: ParameterSets) -> Any:
        """Return the soil rows at a cold start, broadcastable to (row, member)."""

    @abstractmethod
    def get_soil_capacity(self) -> np.ndarray:
        """Return the capacity of each soil row, with the columns of `state`."""

    @classmethod
    def emit_steps(cls, block: Block) -> int:
        """Emit the equations three times: with net rain in some lane, with evaporation alone, and with neither.

        A constant 0 removes the work that depends on it. That work would leave such a lane unchanged, bit for bit.
        """
        equations = cls.equations
        builder = block.builder
        p = block.parameters.load_rows(equations.parameter_class)
        constants = equations.compute_step_constants(p, block.step_h)
        channel = ChannelEmitter(block, p, outflow_row=len(cls.stores.names))

        def emit_step(step: Index, *weather: Lanes, register: int | None = None) -> None:
            inputs = (select_register(value, register) for value in (p, constants, *weather))
            state = block.state.select_register(register)
            old_stores = state.load_rows(equations.store_class)
            stores, runoff_mm = equations.advance_stores(next(inputs), next(inputs), old_stores, *inputs)
            state.update_rows(old_stores, stores)
            channel.inflow.select_register(register)[step] = runoff_mm

        def emit_dry_step(step: Index, P: Lanes, demand: Lanes) -> None:
            """Its instructions are too few to need interleaving, so one register at a time avoids spills."""
            for register in range(block.state.register_count):
                emit_step(step, P, 0.0, demand, register=register)

        with block.loop_over_steps() as step:
            EM = block.forcing.broadcast(step)
            has_weather = builder.or_(block.may_have_inflow(step), (EM != 0).emit_any())
            with builder.if_else(has_weather) as (with_weather, without_weather):
                with without_weather:
                    emit_dry_step(step, 0.0, 0.0)
                with with_weather:
                    P = block.load_inflow(step)
                    net_rain = equations.compute_net_rain(p, P, EM)
                    with builder.if_else((net_rain > 0).emit_any()) as (with_net_rain, without_net_rain):
                        with without_net_rain:
                            emit_dry_step(step, P, -net_rain)
                        with with_net_rain:
                            PE = np.maximum(net_rain, 0.0)
                            emit_step(step, P, PE, PE - net_rain)
            channel.route_step(step)
        return channel.queue_row

    @classmethod
    def build_cold_state(cls, parameter_sets: ParameterSets, step_h: float) -> np.ndarray:
        """Return the state as (row, member), with the soil half full and all other rows zero."""
        state = np.zeros((len(cls.stores.names) + count_channel_rows(parameter_sets, step_h), len(parameter_sets)))
        state[: len(cls.stores.soil)] = cls.compute_cold_soil(parameter_sets)
        return state

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.stores.names + list_channel_rows(len(self.state) - len(self.stores.names))

    def apply_restart(self, restart: Restart, daily_inflow: np.ndarray | None) -> None:
        """Take the soil from a run on daily rain, and the base flow from the observed flow if that determines it."""
        state = self.state
        slow_row = self.stores.names.index(self.stores.slow_outflow)
        quick_row = self.stores.names.index(self.stores.quick_outflow)
        first_flux_row = len(self.stores.step_independent)

        soil = self._get_soil()
        soil[:] = self._cold_soil + restart.retained_fraction * (soil - self._cold_soil)
        slow_mm = state[slow_row] * restart.retained_fraction
        quick_mm = 0.0
        first_cleared_row = len(self.stores.soil) if restart.unknown_days else first_flux_row
        state[first_cleared_row:] = 0
        if daily_inflow is not None and restart.daily_forcing is not None:
            steps_per_day = restart.daily_step_h / self.step_h
            state[slow_row] = slow_mm * steps_per_day
            self.run_at_step(restart.daily_step_h, daily_inflow, restart.daily_forcing)
            slow_mm = state[slow_row] / steps_per_day
            state[first_flux_row:] = 0
        if not math.isnan(restart.initial_flows.slow_mm):
            slow_mm[:] = restart.initial_flows.slow_mm
            quick_mm = restart.initial_flows.quick_mm
        state[slow_row] = slow_mm
        state[quick_row] = quick_mm
        state[len(self.stores.names) :] = slow_mm + quick_mm

    @property
    def relative_soil_moisture(self) -> float:
        """The mean over the members of the soil water as a fraction of its capacity."""
        fractions = self._get_soil().sum(0) / self.get_soil_capacity().sum(0)
        return float(fractions[: self.member_count].mean())

    def rescale_soil_moisture(self, current: float, target: float) -> None:
        """Move each soil row towards full or empty, in the proportion that takes the fraction `current` to `target`."""
        soil = self._get_soil()
        if target > current:
            soil += (self.get_soil_capacity() - soil) * (target - current) / (1 - current)
        elif target < current:
            soil *= target / current

    def simulate_relative_soil_moisture(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        """Like `run`, but return the soil water as a fraction of its capacity, as (step, member)."""
        inflow, series, soil_mm = self._prepare_arrays(inflow, forcing)
        _simulate_soil(self.kernel_pointer, self.parameters, self.state, inflow, series, len(self.stores.soil), soil_mm)
        return (soil_mm / self.get_soil_capacity().sum(0))[..., : self.member_count]

    def _get_soil(self) -> np.ndarray:
        """Return a view of the soil rows of `state`."""
        return self.state[: len(self.stores.soil)]


@kernel
def _simulate_soil(
    pointer: KernelPointer,
    parameters: np.ndarray,
    state: np.ndarray,
    inflow: np.ndarray,
    forcing: np.ndarray,
    soil_row_count: int,
    totals: np.ndarray,
) -> None:
    """Fill the (step, member) array `totals` with the sum of the soil rows."""
    for step in range(len(forcing)):
        rows = slice(step, step + 1)
        call_kernel(pointer, parameters, state, inflow[rows], forcing[rows], totals[rows], 1.0)
        for member in range(state.shape[1]):
            totals[step, member] = state[0, member]
            for row in range(1, soil_row_count):
                totals[step, member] += state[row, member]
