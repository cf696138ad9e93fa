"""Xin'anjiang with four more processes, each of which corrects a common error in floods. All depths are in mm.

They are a coefficient on the rain, infiltration excess, a reservoir for the surface runoff, and a nonlinear channel
store, in which a large flood travels faster than a small one. docs/methods/model.md has the equations.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from floodfan.hydrology import xinanjiang
from floodfan.hydrology.parameters import Bounds, Parameter, PriorRange, PriorScale, get_declarations
from floodfan.hydrology.routing import MAX_LAG_H, route_cubic_store, route_linear_reservoir
from floodfan.hydrology.runoff import RunoffEquations
from floodfan.hydrology.simd import Lanes
from floodfan.hydrology.xinanjiang import XINANJIANG_NAMES, Xinanjiang, XinanjiangStores
from floodfan.utils.messages import Message

_LOG = PriorScale.LOG_VALUE


class ExtensionParameters(NamedTuple):
    """With PC at 1, FH at its upper bound, and TS and SN at their lower ones, the model is the textbook's."""

    PC: Annotated[Lanes, Parameter(Message("model.pc"), "", Bounds(0.1, 10), PriorRange(0.6, 1.67, _LOG))]
    FH: Annotated[Lanes, Parameter(Message("model.fh"), "mm", Bounds(0.1, 1e9), PriorRange(4, 10_000, _LOG))]
    TS: Annotated[Lanes, Parameter(Message("model.ts"), "hours", Bounds(0.001, MAX_LAG_H), PriorRange(0.1, 100, _LOG))]
    SN: Annotated[Lanes, Parameter(Message("model.sn"), "mm", Bounds(1e-6, 10_000), PriorRange(0.1, 200, _LOG))]


EXTENSION_PARAMETERS: dict[str, Parameter] = get_declarations(ExtensionParameters)
EXTENSION_NAMES = ExtensionParameters._fields

# Built from the textbook's fields, so that its equations accept this tuple.
ExtendedParameters: Any = NamedTuple(  # type: ignore[misc]
    "ExtendedParameters", [(name, Any) for name in XINANJIANG_NAMES + EXTENSION_NAMES]
)


class ExtendedStores(NamedTuple):
    """Those of `XinanjiangStores`, and two more."""

    WU: Lanes
    WL: Lanes
    WD: Lanes
    V: Lanes
    QI: Lanes
    QG: Lanes
    E: Lanes
    QS: Lanes  # surface flow in the last step
    SC: Lanes  # the content of the channel store


class ExtendedConstants(NamedTuple):
    textbook: xinanjiang.StepConstants
    inverse_intensity: Lanes  # of the net rain in one step of which half runs off
    surface_recession: Lanes
    inverse_channel_scale: Lanes


def compute_step_constants(p: Any, step_h: Lanes) -> ExtendedConstants:
    return ExtendedConstants(
        xinanjiang.compute_step_constants(p, step_h),
        # Rain is not uniform within a step, so the depth that runs off grows only with the square root of the step.
        1 / (p.FH * np.sqrt(step_h)),
        np.exp(-1.0) ** (step_h / p.TS),
        np.sqrt(step_h / 24) / p.SN,
    )


def compute_net_rain(p: Any, P: Lanes, EM: Lanes) -> Lanes:
    return xinanjiang.compute_net_rain(p, p.PC * P, EM)


def advance_stores(
    p: Any, c: ExtendedConstants, stores: ExtendedStores, P: Lanes, PE: Lanes, demand: Lanes
) -> tuple[ExtendedStores, Lanes]:
    """Return the stores after one step, and the channel network's inflow. The net rain is PE - `demand`."""
    WU, WL, WD, V, QI, QG, E, QS, SC = stores
    infiltration = PE / (1 + PE * c.inverse_intensity)
    pervious = XinanjiangStores(WU, WL, WD, V, QI, QG, E + (p.PC * P - PE))
    (WU, WL, WD, V, QI, QG, E), RS = xinanjiang.advance_pervious_area(p, c.textbook, pervious, P, infiltration, demand)
    QS = route_linear_reservoir(QS, (1 - p.IM) * (RS + (PE - infiltration)) + p.IM * PE, c.surface_recession)
    SC, quick_flow = route_cubic_store(SC, QS + (1 - p.IM) * QI, c.inverse_channel_scale)
    return ExtendedStores(WU, WL, WD, V, QI, QG, E, QS, SC), quick_flow + (1 - p.IM) * QG


class ExtendedXinanjiang(Xinanjiang):
    """A sub-basin with saturation-excess and infiltration-excess runoff, and routing that depends on the flow."""

    equations = RunoffEquations(
        ExtendedParameters, ExtendedStores, compute_step_constants, compute_net_rain, advance_stores
    )
    parameter_names = ExtendedParameters._fields
    stores = Xinanjiang.stores._replace(names=ExtendedStores._fields)
