"""The three-source Xin'anjiang model (Zhao 1992), in the mass-conserving form of docs/methods/model.md.

All depths are in mm, and the symbols are the textbook's. Each equation acts on all lanes at once. `np.any` skips work
that no lane needs, and that work leaves a lane that does not need it unchanged, bit for bit.
"""

import math
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from floodfan.hydrology.parameters import Bounds, Parameter, ParameterSets, PriorRange, PriorScale, get_declarations
from floodfan.hydrology.routing import MAX_LAG_H, route_linear_reservoir
from floodfan.hydrology.runoff import RunoffComponent, RunoffEquations, StoreLayout
from floodfan.hydrology.simd import (
    TINY,
    Lanes,
    branch_on_any,
    flush_to_zero,
    iterate_lanes,
    multiply_above_floor,
    multiply_add,
)
from floodfan.utils.messages import Message

SLICE_MM = 5.0  # the most rain in one sub-step of the free-water store
MIN_NET_RAIN_MM = 1e-4  # below this, R / PE is rounding noise
MIN_RUNOFF_AREA_FRACTION = 1e-12
CAPACITY_NAMES = "UM", "LM", "DM"
_HACK_EXPONENT = 0.6  # Hack's law: the length of the main channel grows with this power of the area
_MIN_LAG_PRIOR_STEP_COUNT = 4

_FRACTION = Bounds(0, 1)
_RATE = Bounds(0, 1, high_included=False)
_EXPONENT = Bounds(0, 100)
_DEPTH = Bounds(0, 10_000)
_POSITIVE_DEPTH = Bounds(0.001, 10_000)  # a divisor
_INTERFLOW_HOURS = PriorRange(2, 400, PriorScale.TIME_CONSTANT)
_GROUNDWATER_HOURS = PriorRange(2 * 24, 400 * 24, PriorScale.TIME_CONSTANT)
_OUTFLOW_SUM = PriorRange(0.05, 0.99, PriorScale.OUTFLOW_SUM)
_GROUNDWATER_FRACTION = PriorRange(0.02, 0.98, PriorScale.OUTFLOW_SHARE)


class XinanjiangParameters(NamedTuple):
    K: Annotated[Lanes, Parameter(Message("model.k"), "", Bounds(0, 100), PriorRange(0.2, 1.8))]
    B: Annotated[Lanes, Parameter(Message("model.b"), "", _EXPONENT, PriorRange(0.1, 1))]
    IM: Annotated[Lanes, Parameter(Message("model.im"), "", _FRACTION, PriorRange(0, 0.1))]
    UM: Annotated[Lanes, Parameter(Message("model.um"), "mm", _DEPTH, PriorRange(5, 40))]
    LM: Annotated[Lanes, Parameter(Message("model.lm"), "mm", _POSITIVE_DEPTH, PriorRange(30, 120))]
    DM: Annotated[Lanes, Parameter(Message("model.dm"), "mm", _DEPTH, PriorRange(5, 120))]
    C: Annotated[Lanes, Parameter(Message("model.c"), "", _FRACTION, PriorRange(0.05, 0.25))]
    SM: Annotated[Lanes, Parameter(Message("model.sm"), "mm", _POSITIVE_DEPTH, PriorRange(5, 150))]
    EX: Annotated[Lanes, Parameter(Message("model.ex"), "", _EXPONENT, PriorRange(1, 2))]
    KI: Annotated[Lanes, Parameter(Message("model.ki"), "per day", _RATE, _OUTFLOW_SUM)]
    KG: Annotated[Lanes, Parameter(Message("model.kg"), "per day", _RATE, _GROUNDWATER_FRACTION)]
    CI: Annotated[Lanes, Parameter(Message("model.ci"), "per day", _RATE, _INTERFLOW_HOURS)]
    CG: Annotated[Lanes, Parameter(Message("model.cg"), "per day", _RATE, _GROUNDWATER_HOURS)]
    CS: Annotated[Lanes, Parameter(Message("model.cs"), "per step", _RATE, PriorRange(0.01, 0.99))]
    L: Annotated[Lanes, Parameter(Message("model.l"), "hours", Bounds(0, MAX_LAG_H), PriorRange(0, 6))]


XINANJIANG_PARAMETERS: dict[str, Parameter] = get_declarations(XinanjiangParameters)
XINANJIANG_NAMES = XinanjiangParameters._fields
# The textbook's ranges are for humid basins. They cannot give a runoff ratio near zero.
DRY_BASIN_RANGES = {
    "K": PriorRange(0.2, 3),
    "B": PriorRange(0, 0.5),
    "UM": PriorRange(5, 600),
    "LM": PriorRange(30, 1000),
}


def compute_prior_ranges(area_km2: float, step_h: float) -> dict[str, PriorRange]:
    """Return the declared prior ranges, with that of L widened for a large `area_km2` or a long `step_h`."""
    ranges = {name: parameter.prior for name, parameter in XINANJIANG_PARAMETERS.items()}
    max_lag_h = max(ranges["L"].high, _MIN_LAG_PRIOR_STEP_COUNT * step_h, math.ceil(area_km2**_HACK_EXPONENT))
    return ranges | {"L": PriorRange(0, min(max_lag_h, MAX_LAG_H))}


class XinanjiangStores(NamedTuple):
    WU: Lanes  # upper tension water
    WL: Lanes  # lower tension water
    WD: Lanes  # deep tension water
    V: Lanes  # free water as a volume, S * FR, so that none is lost when FR changes
    QI: Lanes  # interflow in the last step
    QG: Lanes  # groundwater flow in the last step
    E: Lanes  # cumulative evaporation since the cold start, which closes the water balance


class CapacityCurve(NamedTuple):
    """The distribution of point capacities: a fraction 1 - (1 - x / x_max)^exponent of the area holds less than x."""

    capacity: Lanes  # the mean
    exponent: Lanes
    inverse_capacity: Lanes
    inverse_exponent: Lanes


class StepConstants(NamedTuple):
    """The values that depend only on the parameters and the time step. Rates are per step."""

    tension_curve: CapacityCurve
    free_curve: CapacityCurve
    inverse_LM: Lanes
    free_retention: Lanes  # the fraction of the free water that does not drain
    interflow_fraction: Lanes  # of the drainage
    CI: Lanes
    CG: Lanes


def build_capacity_curve(capacity: Lanes, shape: Lanes) -> CapacityCurve:
    return CapacityCurve(capacity, 1 + shape, 1 / capacity, 1 / (1 + shape))


def compute_step_constants(p: XinanjiangParameters, step_h: Lanes) -> StepConstants:
    step_days = step_h / 24
    return StepConstants(
        tension_curve=build_capacity_curve(p.UM + p.LM + p.DM, p.B),
        free_curve=build_capacity_curve(p.SM, p.EX),
        inverse_LM=1 / p.LM,
        free_retention=np.maximum(1 - p.KI - p.KG, 0.0) ** step_days,
        interflow_fraction=p.KI / np.maximum(p.KI + p.KG, TINY),
        CI=p.CI**step_days,
        CG=p.CG**step_days,
    )


def fill_store(curve: CapacityCurve, content: Lanes, inflow: Lanes) -> Lanes:
    """Return a store's content after `inflow`: c [1 - max(0, d^(1/(1+b)) - i / (c (1+b)))^(1+b)], with d = 1 - x/c.

    The deficit d is factored out of the bracket, so that light rain on a large store is not lost in rounding.
    """
    deficit = np.maximum(multiply_add(content, -curve.inverse_capacity, 1.0), TINY)
    relative_inflow = inflow * (curve.inverse_capacity * curve.inverse_exponent)
    remainder = np.maximum(multiply_add(-relative_inflow, deficit**-curve.inverse_exponent, 1.0), 0.0)
    return multiply_add(-curve.capacity * deficit, remainder**curve.exponent, curve.capacity)


def compute_evaporation(
    p: XinanjiangParameters, c: StepConstants, WU: Lanes, WL: Lanes, WD: Lanes, demand: Lanes
) -> tuple[Lanes, ...]:
    """Return the evaporation EU, EL and ED from the three layers, for the `demand` that rain has not met."""
    EU = np.minimum(WU, demand)
    D = demand - EU
    EL = np.minimum(WL, D * np.maximum(WL * c.inverse_LM, p.C))
    ED = np.minimum(WD, np.maximum(p.C * D - EL, 0.0))
    return EU, EL, ED


def generate_runoff(c: StepConstants, W: Lanes, PE: Lanes) -> Lanes:
    """Return the runoff R of the net rain PE from the saturated area, at the total tension water W."""
    return np.minimum(np.maximum(PE + W - fill_store(c.tension_curve, W, PE), 0.0), PE)


def fill_layers(p: XinanjiangParameters, WU: Lanes, WL: Lanes, WD: Lanes, infiltration: Lanes) -> tuple[Lanes, ...]:
    """Return WU, WL and WD, filled from the top."""
    WU = WU + infiltration
    WL = WL + np.maximum(WU - p.UM, 0.0)
    WD = WD + np.maximum(WL - p.LM, 0.0)
    return np.minimum(WU, p.UM), np.minimum(WL, p.LM), WD


def separate_sources(c: StepConstants, V: Lanes, P: Lanes, PE: Lanes, R: Lanes) -> tuple[Lanes, ...]:
    """Pass R through the free-water store. Return its new volume V, the surface runoff RS, and the drainage."""
    rain_mm = np.maximum(PE, MIN_NET_RAIN_MM)
    runoff_mm = np.maximum(R, MIN_RUNOFF_AREA_FRACTION * rain_mm)
    FR = runoff_mm / rain_mm
    inverse_FR = rain_mm / runoff_mm

    def advance_slice(V: Lanes, PE: Lanes, R: Lanes, retention: Lanes) -> tuple[Lanes, ...]:
        filled = np.minimum(FR * fill_store(c.free_curve, V * inverse_FR, PE), V + R)
        return filled * retention, V + R - filled, filled - filled * retention

    def advance_slices() -> tuple[Lanes, ...]:
        # The slice count depends on P, which no parameter changes, so flow is continuous in the parameters.
        slice_count = np.maximum(np.ceil(P / SLICE_MM), 1.0)
        fraction = 1 / slice_count
        retention = np.where(slice_count > 1, c.free_retention**fraction, c.free_retention)

        def add_slice(V: Lanes, RS: Lanes, drainage: Lanes) -> tuple[Lanes, ...]:
            new_V, slice_RS, slice_drainage = advance_slice(V, PE * fraction, R * fraction, retention)
            return new_V, RS + slice_RS, drainage + slice_drainage

        return iterate_lanes(slice_count, add_slice, (V, 0.0, 0.0))

    return branch_on_any(P > SLICE_MM, advance_slices, lambda: advance_slice(V, PE, R, c.free_retention))


def advance_pervious_area(
    p: XinanjiangParameters, c: StepConstants, stores: XinanjiangStores, P: Lanes, PE: Lanes, demand: Lanes
) -> tuple[XinanjiangStores, Lanes]:
    """Return the stores after the net rain PE or the evaporation `demand`, and the surface runoff RS."""
    WU, WL, WD, V, QI, QG, E = stores
    W = WU + WL + WD  # evaporation changes it only where there is no net rain, so the runoff need not wait for that
    if np.any(demand > 0):
        EU, EL, ED = compute_evaporation(p, c, WU, WL, WD, demand)
        WU, WL, WD = WU - EU, WL - EL, WD - ED
        E = multiply_add(1 - p.IM, EU + EL + ED, E)
    R: Lanes = 0.0
    if np.any(PE > 0):
        R = generate_runoff(c, W, PE)
        WU, WL, WD = fill_layers(p, WU, WL, WD, PE - R)
    # With a net rain up to MIN_NET_RAIN_MM, the free-water store only drains.
    new_V = multiply_above_floor(V + R, c.free_retention)
    RS: Lanes = 0.0
    drainage = (V + R) * (1 - c.free_retention)
    is_wet = PE > MIN_NET_RAIN_MM
    if np.any(is_wet):
        wet_V, wet_RS, wet_drainage = separate_sources(c, V, P, PE, R)
        new_V = np.where(is_wet, flush_to_zero(wet_V), new_V)
        RS = np.where(is_wet, wet_RS, RS)
        drainage = np.where(is_wet, wet_drainage, drainage)
    QI = route_linear_reservoir(QI, drainage, c.CI, c.interflow_fraction)
    QG = route_linear_reservoir(QG, drainage, c.CG, 1 - c.interflow_fraction)
    return XinanjiangStores(WU, WL, WD, new_V, QI, QG, E), RS


def compute_net_rain(p: XinanjiangParameters, P: Lanes, EM: Lanes) -> Lanes:
    """Return the rain P less the evaporation that the potential evaporation EM demands."""
    return P - p.K * EM


def advance_stores(
    p: XinanjiangParameters, c: StepConstants, stores: XinanjiangStores, P: Lanes, PE: Lanes, demand: Lanes
) -> tuple[XinanjiangStores, Lanes]:
    """Return the stores after one step, and the channel network's inflow. The net rain is PE - `demand`."""
    WU, WL, WD, V, QI, QG, E = stores
    stores = XinanjiangStores(WU, WL, WD, V, QI, QG, E + (P - PE))
    stores, RS = advance_pervious_area(p, c, stores, P, PE, demand)
    return stores, (1 - p.IM) * (RS + stores.QI + stores.QG) + p.IM * PE


class Xinanjiang(RunoffComponent):
    """A sub-basin with saturation-excess runoff, separated into surface flow, interflow and groundwater."""

    equations = RunoffEquations(
        XinanjiangParameters, XinanjiangStores, compute_step_constants, compute_net_rain, advance_stores
    )
    parameter_names: ClassVar[tuple[str, ...]] = XINANJIANG_NAMES
    stores = StoreLayout(
        XinanjiangStores._fields,
        soil=("WU", "WL", "WD"),
        step_independent=("WU", "WL", "WD", "V"),
        quick_outflow="QI",
        slow_outflow="QG",
    )

    @classmethod
    def compute_cold_soil(cls, parameter_sets: ParameterSets) -> np.ndarray:
        return parameter_sets.select_columns(CAPACITY_NAMES).T / 2

    def get_soil_capacity(self) -> np.ndarray:
        return self.parameters[[XINANJIANG_NAMES.index(name) for name in CAPACITY_NAMES]]
