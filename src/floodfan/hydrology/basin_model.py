"""The model of a whole basin: its graph of components, and the layout and bounds of its parameters."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache

import numpy as np

from floodfan.hydrology.component import OUTLET, Forcing, Junction, ModelGraph, Node
from floodfan.hydrology.extended_xinanjiang import EXTENSION_NAMES, EXTENSION_PARAMETERS, ExtendedXinanjiang
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import (
    LUMPED_NETWORK,
    ROUTING_PARAMETER_GROUPS,
    ROUTING_PARAMETERS,
    MuskingumReach,
    RiverNetwork,
    UpstreamInflow,
)
from floodfan.hydrology.runoff import RunoffComponent, SubbasinRain
from floodfan.hydrology.snow import SNOW_NAMES, SNOW_PARAMETERS, Snowpack, includes_snow
from floodfan.hydrology.xinanjiang import XINANJIANG_PARAMETERS, Xinanjiang
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.units import compute_m3s_per_mm

PARAMETERS = XINANJIANG_PARAMETERS | EXTENSION_PARAMETERS | ROUTING_PARAMETERS | SNOW_PARAMETERS
"""Every parameter that a user can set, in the column order of stored results."""
PARAMETER_NAMES = tuple(PARAMETERS)
SAMPLEABLE_NAMES = (*XINANJIANG_PARAMETERS, *EXTENSION_PARAMETERS, *ROUTING_PARAMETERS)
"""All but the snow's parameters, which a user cannot select for sampling."""
STRUCTURES: dict[str, type[Xinanjiang]] = {"textbook": Xinanjiang, "extended": ExtendedXinanjiang}


class BasinModel(ModelGraph):
    """A basin's components, for each member of `parameter_sets`, whose values must be within their bounds.

    Sub-basin N is the chain rain_N, snow_N, runoff_N; it has snow if `parameter_sets` includes snow parameters. The
    river is the chain of the nodes reach_N, of which reach_0 drains to the outlet. Each upstream_N is an inflow.

    `state` is (row, member), with the rows of `state_names`: every sub-basin's runoff, then the reaches, then the snow.
    Stored results depend on that order. The default is a cold start. By default, `runoff_model` is the structure of
    Xin'anjiang that `parameter_sets` names.
    """

    def __init__(
        self,
        parameter_sets: ParameterSets,
        *,
        step_h: float,
        area_km2: float,
        network: RiverNetwork = LUMPED_NETWORK,
        runoff_model: type[RunoffComponent] | None = None,
        state: np.ndarray | None = None,
        lane_count: int | None = None,
    ) -> None:
        runoff_model = runoff_model or get_runoff_model(parameter_sets.names)
        self.member_count = len(parameter_sets)
        self._area_fractions = network.area_fractions
        m3s_per_mm = compute_m3s_per_mm(area_km2, step_h)
        self._subbasins = [
            runoff_model(parameter_sets, step_h=step_h, m3s_per_mm=m3s_per_mm * fraction, lane_count=lane_count)
            for fraction in network.area_fractions
        ]
        has_snow = includes_snow(parameter_sets)
        nodes = {}
        for index, runoff in enumerate(self._subbasins):
            nodes[f"runoff_{index}"] = Node(runoff, (f"snow_{index}" if has_snow else f"rain_{index}",))
        for index in range(network.reach_count):
            reach = MuskingumReach(parameter_sets, step_h=step_h, index=index, lane_count=lane_count)
            nodes[f"reach_{index}"] = Node(reach, _list_tributaries(network, index + 1))
        for index in range(len(self._subbasins)):
            nodes[f"rain_{index}"] = Node(SubbasinRain(index))
            if has_snow:
                snowpack = Snowpack(parameter_sets, step_h=step_h, lane_count=lane_count)
                nodes[f"snow_{index}"] = Node(snowpack, (f"rain_{index}",))
        for index in range(len(network.inflow_reaches)):
            nodes[f"upstream_{index}"] = Node(UpstreamInflow(index))
        nodes[OUTLET] = Node(Junction(), _list_tributaries(network, 0))
        super().__init__(nodes)
        if state is not None:
            self.state = state

    @property
    def is_runoff_only(self) -> bool:
        """Whether the outlet's flow is that of one runoff component, with no other process but the snow above it."""
        return self.nodes.keys() <= {"rain_0", "snow_0", "runoff_0", OUTLET}

    @property
    def relative_soil_moisture(self) -> float:
        """The soil water as a fraction of its capacity, averaged over the members and by area."""
        subbasins = zip(self._subbasins, self._area_fractions, strict=True)
        return sum(area_fraction * runoff.relative_soil_moisture for runoff, area_fraction in subbasins)

    def rescale_soil_moisture(self, current: float, target: float) -> None:
        """Move all soil stores towards full or empty, in the proportion that takes `current` to `target`."""
        for runoff in self._subbasins:
            runoff.rescale_soil_moisture(current, target)

    def simulate_relative_soil_moisture(self, forcing: Forcing) -> np.ndarray:
        """Like `run`, but return the relative soil moisture as (step, member). The reaches do not advance."""
        contributions = []
        for index, (runoff, area_fraction) in enumerate(zip(self._subbasins, self._area_fractions, strict=True)):
            rain_plus_melt_mm = self.simulate_inflow(f"runoff_{index}", forcing)
            contributions.append(area_fraction * runoff.simulate_relative_soil_moisture(rain_plus_melt_mm, forcing))
        return np.sum(contributions, axis=0)


@cache
def _list_tributaries(network: RiverNetwork, reach_count: int) -> tuple[str, ...]:
    """Return the nodes whose outflow has `reach_count` reaches to pass. Routing is linear, so they share each reach."""
    return (
        *([f"reach_{reach_count}"] if reach_count < network.reach_count else []),
        *(f"runoff_{index}" for index, count in enumerate(network.subbasin_reaches) if count == reach_count),
        *(f"upstream_{index}" for index, count in enumerate(network.inflow_reaches) if count == reach_count),
    )


def get_structure(names: Iterable[str]) -> str:
    """Return the key in `STRUCTURES` of the model that has the parameters `names`."""
    return "textbook" if set(names).isdisjoint(EXTENSION_NAMES) else "extended"


def get_runoff_model(names: Iterable[str]) -> type[RunoffComponent]:
    """Return the Xin'anjiang model that has the parameters `names`."""
    return STRUCTURES[get_structure(names)]


def list_parameter_names(
    network: RiverNetwork, *, with_snow: bool = False, runoff_model: type[RunoffComponent] = Xinanjiang
) -> tuple[str, ...]:
    """Return the parameters of a `BasinModel`, in the column order of stored results."""
    return runoff_model.parameter_names + network.parameter_names + (SNOW_NAMES if with_snow else ())


def list_required_names(names: Collection[str]) -> tuple[str, ...]:
    """Return the parameters of Xin'anjiang, and all those of every other component that has one of `names`."""
    optional_groups = (EXTENSION_PARAMETERS, *ROUTING_PARAMETER_GROUPS, SNOW_PARAMETERS)
    groups = [XINANJIANG_PARAMETERS, *(group for group in optional_groups if not group.keys().isdisjoint(names))]
    return tuple(name for group in groups for name in group)


def build_parameter_sets(names: tuple[str, ...], rows: np.ndarray, fixed: Mapping[str, float]) -> ParameterSets:
    """Return the (member, parameter) array `rows`, whose columns are `names`, with the `fixed` values added.

    The columns of the result are in the order of `PARAMETER_NAMES`.
    """
    merged_names, free_columns = _merge_names(names, tuple(fixed))
    if merged_names == names:
        return ParameterSets(names, rows)
    values = np.tile([fixed.get(name, np.nan) for name in merged_names], (len(rows), 1))
    values[:, free_columns] = rows
    return ParameterSets(merged_names, values)


@cache
def _merge_names(names: tuple[str, ...], fixed_names: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the union of the names in stored order, and the index in it of each of `names`."""
    merged_names = tuple(sorted(names + fixed_names, key=PARAMETER_NAMES.index))
    if len(set(merged_names)) < len(merged_names):
        raise ValueError(f"a parameter is both free and fixed: {names} and {fixed_names}")
    return merged_names, np.array([merged_names.index(name) for name in names], int)


def split_snow_values(values: Mapping[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the values of Xin'anjiang and the routing, and those of the snow, each in stored order."""
    runoff_values = {name: values[name] for name in SAMPLEABLE_NAMES if name in values}
    snow_values = {name: values[name] for name in SNOW_NAMES if name in values}
    return runoff_values, snow_values


def are_within_bounds(parameter_sets: ParameterSets) -> np.ndarray:
    """Return a mask of the members whose values are all within their bounds, and whose KI + KG is below 1."""
    return _build_bounds_mask(parameter_sets).all(1) & (_sum_outflow_fractions(parameter_sets) < 1)


def validate_parameter_sets(parameter_sets: ParameterSets, origin: Message | None = None) -> None:
    """Raise InputError for the first value that is out of bounds. `origin` names the sets; by default, by number."""
    valid_mask = are_within_bounds(parameter_sets)
    if valid_mask.all():
        return
    member = int(valid_mask.argmin())
    origin = origin or Message("model.parameter_set", number=member + 1)
    bounds_mask = _build_bounds_mask(parameter_sets)[member]
    if bounds_mask.all():
        total = float(_sum_outflow_fractions(parameter_sets)[member])
        raise InputError(Message("model.outflow_sum_too_high", origin=origin, total=total))
    name = parameter_sets.names[bounds_mask.argmin()]
    value = float(parameter_sets.get_column(name)[member])
    parameter = PARAMETERS[name]
    bounds = parameter.bounds.describe()
    if parameter.unit:
        bounds = Message("model.interval_with_unit", interval=bounds, unit=parameter.unit_label)
    meaning = parameter.meaning
    if np.isnan(value):
        raise InputError(Message("model.parameter_empty", origin=origin, name=name, meaning=meaning, bounds=bounds))
    raise InputError(
        Message("model.parameter_out_of_bounds", origin=origin, name=name, value=value, meaning=meaning, bounds=bounds)
    )


def validate_parameter_values(values: Mapping[str, float], origin: Message) -> None:
    """Like `validate_parameter_sets`, for any subset of the parameters."""
    complete_values = {name: values.get(name, parameter.bounds.low) for name, parameter in PARAMETERS.items()}
    validate_parameter_sets(ParameterSets.from_mapping(complete_values), origin)


def _sum_outflow_fractions(parameter_sets: ParameterSets) -> np.ndarray:
    return parameter_sets.get_column("KI") + parameter_sets.get_column("KG")


def _build_bounds_mask(parameter_sets: ParameterSets) -> np.ndarray:
    low, high = _stack_bounds(parameter_sets.names)
    return (parameter_sets.values >= low) & (parameter_sets.values <= high)


@cache
def _stack_bounds(names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest valid value of each of `names`."""
    low, high, high_included = np.array([PARAMETERS[name].bounds for name in names]).T
    return low, np.where(high_included > 0, high, np.nextafter(high, low))
