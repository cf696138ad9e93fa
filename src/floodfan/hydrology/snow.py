"""Degree-day snow in five elevation bands of equal area: precipitation in, rain plus melt out.

All depths are in mm. It is the usual temperature-index method, with floodfan's own terms for radiation, the pack's
temperature and partial cover. docs/methods/model.md has the equations.
"""

from typing import Annotated, NamedTuple

import numpy as np

from floodfan.hydrology.block import Block
from floodfan.hydrology.compiled_component import CompiledComponent
from floodfan.hydrology.component import Forcing, Restart
from floodfan.hydrology.parameters import Bounds, Parameter, ParameterSets, PriorRange, get_declarations
from floodfan.hydrology.simd import Lanes, flush_to_zero
from floodfan.utils.messages import Message

BAND_COUNT = 5
MIXED_PHASE_RANGE_C = 4.0  # around TT, over which snowfall turns to rain
_MAX_WARMING_C = 2.0  # for melt, the air counts as at most this much warmer than its lagged mean
_MIN_COVER_FRACTION = 0.1  # without it, a thin pack would never melt completely
_TEMPERATURE_BOUNDS = Bounds(-20, 20)
_LAGGED_TEMPERATURE_ROW = BAND_COUNT
_PET_COLUMN = 0
_TEMPERATURE_COLUMN = 1


class SnowParameters(NamedTuple):
    TT: Annotated[Lanes, Parameter(Message("model.tt"), "°C", _TEMPERATURE_BOUNDS, PriorRange(-3, 4))]
    TM: Annotated[Lanes, Parameter(Message("model.tm"), "°C", _TEMPERATURE_BOUNDS, PriorRange(-4, 3))]
    TB: Annotated[Lanes, Parameter(Message("model.tb"), "°C", Bounds(0, 30), PriorRange(0, 8))]
    DDF: Annotated[Lanes, Parameter(Message("model.ddf"), "mm", Bounds(0, 100), PriorRange(0.2, 8))]
    SUN: Annotated[Lanes, Parameter(Message("model.sun"), "", Bounds(0, 100), PriorRange(0, 2))]
    SCF: Annotated[Lanes, Parameter(Message("model.scf"), "", Bounds(0, 10), PriorRange(0.6, 1.6))]
    TLAG: Annotated[Lanes, Parameter(Message("model.tlag"), "hours", Bounds(0, 2400), PriorRange(0, 120))]
    COVER: Annotated[Lanes, Parameter(Message("model.cover"), "mm", Bounds(0.001, 10_000), PriorRange(1, 500))]


SNOW_PARAMETERS: dict[str, Parameter] = get_declarations(SnowParameters)
SNOW_NAMES = SnowParameters._fields


class Snowpack(CompiledComponent):
    """The snow of one sub-basin. Band 0 is the coldest. A cold start has no snow."""

    state_names = *(f"pack_{band}" for band in range(BAND_COUNT)), "lagged_temp_c"

    def __init__(self, parameter_sets: ParameterSets, *, step_h: float, lane_count: int | None = None) -> None:
        state = np.zeros((len(self.state_names), len(parameter_sets)))
        parameters = parameter_sets.select_columns(SNOW_NAMES)
        super().__init__(parameters, state, step_h=step_h, lane_count=lane_count)

    @classmethod
    def emit_steps(cls, block: Block) -> int:
        p = block.parameters.load_rows(SnowParameters)
        with block.loop_over_steps() as step:
            P = block.load_inflow(step)
            EM = block.forcing.broadcast(step, _PET_COLUMN)
            air_c = block.forcing.broadcast(step, _TEMPERATURE_COLUMN)
            lagged_c = update_lagged_temperature(p, block.step_h, block.state[_LAGGED_TEMPERATURE_ROW], air_c)
            block.state[_LAGGED_TEMPERATURE_ROW] = lagged_c
            total_mm = 0.0
            for band in range(BAND_COUNT):
                pack, outflow_mm = advance_band(p, block.step_h, band, block.state[band], P, EM, air_c, lagged_c)
                block.state[band] = pack
                total_mm = total_mm + outflow_mm
            block.emit_outflow(step, total_mm / BAND_COUNT)
        return len(cls.state_names)

    def select_forcing(self, forcing: Forcing) -> np.ndarray:
        return np.stack([forcing.pet_mm, forcing.temp_c], axis=-1)

    def apply_restart(self, restart: Restart, daily_inflow: np.ndarray | None) -> np.ndarray | None:
        self.state *= restart.retained_fraction
        if daily_inflow is None or restart.daily_forcing is None:
            return None
        return self.run_at_step(restart.daily_step_h, daily_inflow, restart.daily_forcing)


def includes_snow(parameter_sets: ParameterSets) -> bool:
    """Return whether `parameter_sets` names snow parameters, so that a model built from them has a snowpack."""
    return parameter_sets.includes_any(SNOW_NAMES)


def update_lagged_temperature(p: SnowParameters, step_h: Lanes, lagged_c: Lanes, air_c: Lanes) -> Lanes:
    """Return the exponentially weighted mean of the air temperature, with the time constant TLAG."""
    return lagged_c + (air_c - lagged_c) * step_h / (step_h + p.TLAG)


def advance_band(
    p: SnowParameters, step_h: Lanes, band: int, pack: Lanes, P: Lanes, EM: Lanes, air_c: Lanes, lagged_c: Lanes
) -> tuple[Lanes, Lanes]:
    """Return a band's new pack, and its rain plus melt. The potential evaporation EM is a proxy for radiation."""
    offset_c = p.TB * (2 * band / (BAND_COUNT - 1) - 1)
    snowfall = P * np.minimum(np.maximum((p.TT - air_c - offset_c) * (1 / MIXED_PHASE_RANGE_C) + 0.5, 0.0), 1.0)
    pack = pack + p.SCF * snowfall
    excess_c = np.maximum(np.minimum(air_c, lagged_c + _MAX_WARMING_C) + offset_c - p.TM, 0.0)
    cover_fraction = np.minimum(_MIN_COVER_FRACTION + pack * (1 / p.COVER), 1.0)
    melt = np.minimum(pack, (p.DDF * (step_h / 24) + p.SUN * EM) * excess_c * cover_fraction)
    return flush_to_zero(pack - melt), P - snowfall + melt
