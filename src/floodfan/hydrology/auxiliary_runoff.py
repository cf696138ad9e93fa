"""A second runoff structure, whose errors differ from Xin'anjiang's. All depths are in mm.

Its soil fills smoothly, as in GR4J. Intense rain can run off before the soil is full, and the main store is nonlinear.
So large floods run off sooner and more sharply than small ones, which Xin'anjiang's linear routing cannot represent.
It is an input of the error model, and its parameters have no physical interpretation.
"""

from typing import Annotated, NamedTuple

import numpy as np

from floodfan.hydrology.parameters import ParameterSets, get_declarations
from floodfan.hydrology.routing import route_cubic_store, route_linear_reservoir
from floodfan.hydrology.runoff import RunoffComponent, RunoffEquations, StoreLayout
from floodfan.hydrology.simd import Lanes

_COLD_SOIL_FRACTION = 0.5
_MIN_SOIL_FRACTION = 1e-12  # below it the soil is set to zero, so that its fourth power is never denormal


class SearchRange(NamedTuple):
    low: float
    high: float
    is_log_scale: bool = False


class AuxiliaryParameters(NamedTuple):
    rain_factor: Annotated[Lanes, SearchRange(0.6, 1.6)]
    evaporation_factor: Annotated[Lanes, SearchRange(0.2, 2)]
    soil_mm: Annotated[Lanes, SearchRange(10, 3000, is_log_scale=True)]
    bypass_fraction: Annotated[Lanes, SearchRange(1e-4, 0.3, is_log_scale=True)]  # runs off at any soil moisture
    intensity_mm: Annotated[Lanes, SearchRange(3, 30_000, is_log_scale=True)]  # hourly rain that halves infiltration
    seepage_per_day: Annotated[Lanes, SearchRange(1e-5, 0.05, is_log_scale=True)]  # from a full soil
    hillslope_h: Annotated[Lanes, SearchRange(0.3, 60, is_log_scale=True)]
    slow_fraction: Annotated[Lanes, SearchRange(0, 0.8)]
    slow_h: Annotated[Lanes, SearchRange(24, 8000, is_log_scale=True)]
    direct_fraction: Annotated[Lanes, SearchRange(0, 0.7)]
    direct_h: Annotated[Lanes, SearchRange(0.5, 100, is_log_scale=True)]
    main_mm: Annotated[Lanes, SearchRange(1, 600, is_log_scale=True)]
    CS: Annotated[Lanes, SearchRange(0, 0.6)]
    L: Annotated[Lanes, SearchRange(0, 1)]  # the range is a fraction of the maximum lag


AUXILIARY_RANGES: dict[str, SearchRange] = get_declarations(AuxiliaryParameters)


class AuxiliaryStores(NamedTuple):
    soil: Lanes  # as a fraction of its capacity
    upper_slope: Lanes  # this and the next three are outflows in the last step
    lower_slope: Lanes
    slow: Lanes
    direct: Lanes
    main: Lanes


class AuxiliaryConstants(NamedTuple):
    """The values that depend only on the parameters and the time step."""

    step_days: Lanes
    inverse_soil: Lanes
    inverse_intensity: Lanes
    inverse_main: Lanes
    hillslope_recession: Lanes
    slow_recession: Lanes
    direct_recession: Lanes


def compute_step_constants(p: AuxiliaryParameters, step_h: Lanes) -> AuxiliaryConstants:
    def compute_recession(time_constant_h: Lanes) -> Lanes:
        return np.exp(-1.0) ** (step_h / time_constant_h)

    step_days = step_h / 24
    return AuxiliaryConstants(
        step_days,
        1 / p.soil_mm,
        1 / (p.intensity_mm * np.sqrt(step_h)),
        np.sqrt(step_days) / p.main_mm,
        compute_recession(p.hillslope_h),
        compute_recession(p.slow_h),
        compute_recession(p.direct_h),
    )


def compute_net_rain(p: AuxiliaryParameters, P: Lanes, EM: Lanes) -> Lanes:
    return P * p.rain_factor - EM * p.evaporation_factor


def compute_infiltration(p: AuxiliaryParameters, c: AuxiliaryConstants, soil: Lanes, rain: Lanes) -> Lanes:
    """Return the part of the net `rain` that enters the soil, as a fraction of its capacity."""
    # GR4J's production store, (s + tanh p) / (1 + s tanh p), with p / √(1 + p²) for tanh p.
    relative_rain = rain * c.inverse_soil
    relative_rain = relative_rain / np.sqrt(1 + relative_rain * relative_rain)
    max_infiltration = (soil + relative_rain) / (1 + soil * relative_rain) - soil
    return np.maximum(max_infiltration, 0.0) * (1 - p.bypass_fraction) / (1 + rain * c.inverse_intensity)


def advance_stores(
    p: AuxiliaryParameters, c: AuxiliaryConstants, stores: AuxiliaryStores, P: Lanes, rain: Lanes, demand: Lanes
) -> tuple[AuxiliaryStores, Lanes]:
    """Return the stores after one step, and the channel network's inflow. The net rain is `rain` - `demand`."""
    infiltration = compute_infiltration(p, c, stores.soil, rain) if np.any(rain > 0) else 0.0
    soil = stores.soil + infiltration
    # Evaporation is the demand times s (2 - s), as in GR4J for a small demand. The stores below are floodfan's own.
    soil = np.maximum(soil - demand * c.inverse_soil * soil * (2 - soil), 0.0)
    seepage = p.seepage_per_day * c.step_days * (soil * soil) * (soil * soil)

    excess = np.maximum(rain - infiltration * p.soil_mm, 0.0)
    upper = route_linear_reservoir(stores.upper_slope, excess, c.hillslope_recession)
    lower = route_linear_reservoir(stores.lower_slope, upper, c.hillslope_recession)
    quick = lower * (1 - p.slow_fraction)
    slow = route_linear_reservoir(stores.slow, lower - quick + seepage * p.soil_mm, c.slow_recession)
    direct = route_linear_reservoir(stores.direct, quick, c.direct_recession, p.direct_fraction)
    main, main_outflow = route_cubic_store(stores.main, quick * (1 - p.direct_fraction), c.inverse_main)
    soil = np.where(soil > _MIN_SOIL_FRACTION, soil - seepage, 0.0)
    return AuxiliaryStores(soil, upper, lower, slow, direct, main), main_outflow + slow + direct


class AuxiliaryRunoffModel(RunoffComponent):
    """A sub-basin with a smooth soil store, two hillslope reservoirs, and slow, direct and nonlinear flow paths."""

    equations = RunoffEquations(
        AuxiliaryParameters, AuxiliaryStores, compute_step_constants, compute_net_rain, advance_stores
    )
    parameter_names = AuxiliaryParameters._fields
    stores = StoreLayout(
        AuxiliaryStores._fields, soil=("soil",), step_independent=("soil",), quick_outflow="direct", slow_outflow="slow"
    )

    @classmethod
    def compute_cold_soil(cls, parameter_sets: ParameterSets) -> float:
        return _COLD_SOIL_FRACTION

    def get_soil_capacity(self) -> np.ndarray:
        return np.ones_like(self._get_soil())
