"""Routing that conserves mass: linear reservoirs, a sub-basin's channel network, and Muskingum river reaches.

The equations are in docs/methods/model.md.
"""

from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np

from floodfan.hydrology.block import Block, Index
from floodfan.hydrology.compiled_component import CompiledComponent
from floodfan.hydrology.component import Forcing, InitialFlows, ModelComponent, Restart
from floodfan.hydrology.parameters import Bounds, Parameter, ParameterSets, PriorRange, get_declarations
from floodfan.hydrology.simd import Lanes, flush_to_zero, multiply_above_floor, multiply_add
from floodfan.utils.messages import Message

MAX_LAG_H = 2400
MAX_GROUNDWATER_MM_PER_DAY = 2  # any more is the recession of a flood, and drains quickly
MAX_BASE_FLOW_MM_PER_DAY = 10  # a segment's first flow is not checked, so it must not be able to cause a flood
_MIN_RIVER_PRIOR_H = 24  # the lowest upper end of the prior of the whole river's travel time


def route_linear_reservoir(previous_outflow: Lanes, inflow: Lanes, recession: Lanes, fraction: Lanes = 1.0) -> Lanes:
    """Return the outflow of one step, for `fraction` of `inflow` and the recession constant `recession` per step."""
    return multiply_add(recession, previous_outflow, multiply_above_floor((1 - recession) * fraction, inflow))


def route_cubic_store(content: Lanes, inflow: Lanes, inverse_scale: Lanes) -> tuple[Lanes, Lanes]:
    """Return the new content and the outflow of one step of dS/dt = -(inverse_scale² / 2) S³, after `inflow`."""
    filled = content + inflow
    relative_content = filled * inverse_scale
    remaining = filled / np.sqrt(multiply_add(relative_content, relative_content, 1.0))
    return flush_to_zero(remaining), filled - remaining


class ChannelParameters(NamedTuple):
    """If both are zero, the channel network's outflow is its inflow."""

    CS: Lanes  # recession constant, per step
    L: Lanes  # lag, in hours


CHANNEL_NAMES = ChannelParameters._fields


class Channel(CompiledComponent):
    """Lag-and-route through a channel network: the lag L, then the linear reservoir CS.

    A `RunoffComponent` includes this process in its own kernel, which avoids storing the runoff.
    """

    def __init__(self, parameter_sets: ParameterSets, *, step_h: float, lane_count: int | None = None) -> None:
        state = np.zeros((count_channel_rows(parameter_sets, step_h), len(parameter_sets)))
        parameters = parameter_sets.select_columns(CHANNEL_NAMES)
        super().__init__(parameters, state, step_h=step_h, lane_count=lane_count)

    @classmethod
    def emit_steps(cls, block: Block) -> int:
        channel = ChannelEmitter(block, block.parameters.load_rows(ChannelParameters), outflow_row=0)
        with block.loop_over_steps() as step:
            channel.inflow[step] = block.load_inflow(step)
            channel.route_step(step)
        return channel.queue_row

    @property
    def state_names(self) -> tuple[str, ...]:
        return list_channel_rows(len(self.state))


def count_channel_rows(parameter_sets: ParameterSets, step_h: float) -> int:
    """Return the row count of a channel's state: its outflow, and the queue that the longest lag needs."""
    lag_h = parameter_sets.get_column("L")
    max_lag_h = lag_h.max()
    if not 0 <= lag_h.min() <= max_lag_h <= MAX_LAG_H:
        raise ValueError(f"L must be from 0 to {MAX_LAG_H}, because the kernels index memory by it")
    queue_length = int(max_lag_h / step_h) + 1
    return 1 + queue_length


@cache
def list_channel_rows(row_count: int) -> tuple[str, ...]:
    """Return the names of a channel's state rows. queue_N is the inflow of N steps before the next one."""
    return "channel_outflow", *(f"queue_{age}" for age in range(row_count - 1, 0, -1))


class ChannelEmitter:
    """Emits lag-and-route within a kernel. `p` has CS and L, and the channel's state starts at `outflow_row`.

    The (step, lane) `inflow` continues the lag queue. The lag is interpolated linearly between whole steps.
    """

    def __init__(self, block: Block, p: Any, outflow_row: int) -> None:
        self.queue_row = outflow_row + 1
        self.inflow = block.state.slice_from(block.state_row_count)
        self._block = block
        self._outflow_row = outflow_row
        self._recession = p.CS
        lag_steps = p.L / block.step_h
        self._whole_steps = np.floor(lag_steps)
        self._older_weight = (1 - p.CS) * (lag_steps - self._whole_steps)
        self._newer_weight = (1 - p.CS) - self._older_weight
        self._older = block.create_variable(self._load_lagged_inflow(-1))

    def route_step(self, step: Index) -> None:
        """Store the outflow of `step`, whose `inflow` has been set."""
        state = self._block.state
        newer = self._load_lagged_inflow(step)
        weighted_inflow = multiply_add(self._newer_weight, newer, self._older_weight * self._older.value)
        outflow = flush_to_zero(multiply_add(self._recession, state[self._outflow_row], weighted_inflow))
        state[self._outflow_row] = outflow
        self._older.value = newer
        self._block.emit_outflow(step, outflow)

    def _load_lagged_inflow(self, step: Index) -> Lanes:
        return self.inflow.slice_from(step).load_lagged(self._whole_steps)


class ReachParameters(NamedTuple):
    KE: Annotated[Lanes, Parameter(Message("model.ke"), "hours", Bounds(0, MAX_LAG_H), PriorRange(0, 24))]
    XE: Annotated[Lanes, Parameter(Message("model.xe"), "", Bounds(-1, 0.5), PriorRange(0, 0.5))]


class ReachState(NamedTuple):
    """The flows of the last step, in m³/s."""

    inflow: Lanes
    outflow: Lanes


REACH_PARAMETERS: dict[str, Parameter] = get_declarations(ReachParameters)
REACH_NAMES = ReachParameters._fields


class MuskingumReach(CompiledComponent):
    """One of a river's equal reaches, which stores KE (XE inflow + (1 - XE) outflow). `index` is 0 at the outlet."""

    state_names = ReachState._fields

    def __init__(
        self, parameter_sets: ParameterSets, *, step_h: float, index: int, lane_count: int | None = None
    ) -> None:
        state = np.zeros((len(self.state_names), len(parameter_sets)))
        parameters = parameter_sets.select_columns(REACH_NAMES)
        super().__init__(parameters, state, step_h=step_h, lane_count=lane_count)
        self._index = index

    @classmethod
    def emit_steps(cls, block: Block) -> int:
        C0, C1, C2 = compute_muskingum_weights(block.parameters.load_rows(ReachParameters), block.step_h)
        with block.loop_over_steps() as step:
            previous = block.state.load_rows(ReachState)
            inflow = block.load_inflow(step)
            outflow = flush_to_zero(C0 * inflow + C1 * previous.inflow + C2 * previous.outflow)
            block.state.update_rows(previous, ReachState(inflow, outflow))
            block.emit_outflow(step, outflow)
        return len(cls.state_names)

    def apply_restart(self, restart: Restart, daily_inflow: np.ndarray | None) -> None:
        self.state[:] = restart.initial_flows.reaches_m3s[self._index]


def compute_muskingum_weights(p: ReachParameters, step_h: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return C0, C1 and C2: the weights of the inflow, the previous inflow and the previous outflow.

    If XE would make a weight negative, and so allow negative flow, the largest XE that does not is used in its place.
    The weights still sum to 1, and the mean delay is still KE.
    """
    half_step_h = step_h / 2
    S = np.maximum(np.maximum(p.KE * (1 - p.XE), half_step_h), p.KE - half_step_h)
    C0 = np.maximum(half_step_h - p.KE + S, 0.0) / (S + half_step_h)
    C2 = (S - half_step_h) / (S + half_step_h)
    return C0, 1 - C0 - C2, C2


class UpstreamInflow(ModelComponent):
    """A source whose outflow is column `index` of `Forcing.upstream_m3s`."""

    def __init__(self, index: int) -> None:
        self._index = index

    def run(self, inflow: np.ndarray, forcing: Forcing) -> np.ndarray:
        if forcing.upstream_m3s is None:
            raise ValueError("the river network has inflows, but forcing.upstream_m3s is None")
        return forcing.upstream_m3s[..., self._index, None]


class RiverNetwork(NamedTuple):
    """Each sub-basin's fraction of the area, and the reach count between each source of water and the outlet.

    It declares every component below the sub-basins, and so the parameters that a fit calibrates for them.
    """

    area_fractions: tuple[float, ...] = (1.0,)
    subbasin_reaches: tuple[int, ...] = (0,)
    inflow_reaches: tuple[int, ...] = ()

    @property
    def reach_count(self) -> int:
        return max(self.subbasin_reaches + self.inflow_reaches)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return REACH_NAMES if self.reach_count else ()

    def compute_prior_ranges(self, max_lag_h: float, step_h: float) -> dict[str, PriorRange]:
        """Return the prior range of each of `parameter_names`: the declared one, but for KE.

        The travel time of the whole river may reach a day, or the basin's `max_lag_h`, and that of one reach two steps.
        """
        ranges = {name: ROUTING_PARAMETERS[name].prior for name in self.parameter_names}
        if self.reach_count:
            ranges["KE"] = PriorRange(0, max(max(_MIN_RIVER_PRIOR_H, max_lag_h) / self.reach_count, 2 * step_h))
        return ranges


LUMPED_NETWORK = RiverNetwork()
ROUTING_PARAMETER_GROUPS = (REACH_PARAMETERS,)
"""The parameters of each kind of component that a `RiverNetwork` can have."""
ROUTING_PARAMETERS = {name: parameter for group in ROUTING_PARAMETER_GROUPS for name, parameter in group.items()}


def compute_initial_flows(
    network: RiverNetwork, outlet_m3s: float, upstream_m3s: np.ndarray, m3s_per_mm: float, step_h: float
) -> InitialFlows:
    """Return the flows at the start of a segment, from the observed `outlet_m3s` (or NaN) and each upstream inflow.

    Flow is steady, plus a correction that rises linearly along the river, so that the outlet matches the observation.
    """
    max_local_mm = MAX_BASE_FLOW_MM_PER_DAY * step_h / 24
    local_mm = np.clip((outlet_m3s - upstream_m3s.sum()) / m3s_per_mm, 0, max_local_mm)
    slow_mm = np.minimum(local_mm, MAX_GROUNDWATER_MM_PER_DAY * step_h / 24)
    quick_mm = 0 if len(upstream_m3s) else local_mm - slow_mm  # below a dam, that is more likely an earlier release
    subbasin_m3s = np.nan_to_num(slow_mm + quick_mm) * m3s_per_mm * np.array(network.area_fractions)
    entering_m3s = np.bincount(network.subbasin_reaches + network.inflow_reaches, np.r_[subbasin_m3s, upstream_m3s])
    steady_m3s = entering_m3s[::-1].cumsum()[::-1]
    correction_weights = 1 - (np.arange(network.reach_count)[:, None] + [1, 0]) / max(network.reach_count, 1)
    reaches_m3s = steady_m3s[1:, None] + correction_weights * np.nan_to_num(outlet_m3s - steady_m3s[0])
    return InitialFlows(float(slow_mm), float(quick_mm), np.maximum(reaches_m3s, 0)[..., None])
