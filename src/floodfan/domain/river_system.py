"""A river system: which station drains to which, the reaches between them, and each station's record."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from floodfan.domain.basin import SERIES_NAMES, SYSTEM_INFLOW, TABLE_NAMES, Basin, to_inflow_column
from floodfan.domain.basin_config import BasinConfig
from floodfan.hydrology.reach import Reach, ReachLayer
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names
from floodfan.utils.time_parsing import Time

MAX_STATION_COUNT = 500
MAX_TRAVEL_TIME_H = 240  # of one reach
MAX_LOSS_FRACTION = 0.9

ReachSource = Literal["given", "calibrated", "estimated"]


@dataclass(frozen=True)
class Topology:
    """The stations directly above each station. Every station follows its whole branch, which is contiguous."""

    name: str
    upstream: Mapping[str, tuple[str, ...]]

    @classmethod
    def from_links(cls, name: str, links: Sequence[tuple[str, Sequence[str]]]) -> Self:
        """Validate and order the `links`: each station, with those directly above it.

        Names match in any letter case and width. Raise `InputError` for a repeated or an unknown name, for a cycle, and
        for a station above two others, whose water would count twice.
        """
        names: dict[str, str] = {}
        for station, _ in links:
            if normalize_text(station) in names:
                raise InputError(Message("systems.station_repeated", station=station))
            names[normalize_text(station)] = station
        upstream: dict[str, tuple[str, ...]] = {}
        for station, sources in links:
            if unknown := [source for source in sources if normalize_text(source) not in names]:
                known = truncate_names(names.values())
                raise InputError(Message("systems.upstream_unknown", station=station, name=unknown[0], names=known))
            upstream[station] = tuple(names[normalize_text(source)] for source in sources)
        try:
            TopologicalSorter(upstream).prepare()
        except CycleError as error:
            raise InputError(Message("systems.cycle", path=" → ".join(error.args[1]))) from None
        downstream: dict[str, str] = {}
        for station, sources in upstream.items():
            for source in sources:
                if source in downstream:
                    raise InputError(
                        Message("systems.counted_twice", station=source, first=downstream[source], second=station)
                    )
                downstream[source] = station
        outlets = [station for station in upstream if station not in downstream]
        return cls(name, {station: upstream[station] for station in _list_branches(upstream, outlets)})

    @property
    def stations(self) -> tuple[str, ...]:
        return tuple(self.upstream)

    @cached_property
    def downstream(self) -> dict[str, str]:
        """The station directly below each one that is not an outlet."""
        return {source: station for station, sources in self.upstream.items() for source in sources}

    def list_branch(self, station: str) -> list[str]:
        """Return all stations above `station`, and then `station` itself."""
        return _list_branches(self.upstream, [station])

    def list_path(self, station: str) -> list[str]:
        """Return `station`, and then each station below it."""
        path = [station]
        while path[-1] in self.downstream:
            path.append(self.downstream[path[-1]])
        return path

    def accumulate_areas_km2(self, local_areas_km2: Mapping[str, float]) -> dict[str, float]:
        """Return the whole drainage area of each station."""
        areas_km2: dict[str, float] = {}
        for station, sources in self.upstream.items():
            areas_km2[station] = local_areas_km2[station] + sum(areas_km2[source] for source in sources)
        return areas_km2

    def find_station(self, name: object) -> str:
        """Return the station that a user calls `name`. Raise `InputError` if there is none."""
        for station in self.upstream:
            if normalize_text(station) == normalize_text(name):
                return station
        raise InputError(Message("systems.station_unknown", name=str(name), names=truncate_names(self.upstream)))

    def validate_same_river(self, fitted: Topology) -> None:
        """Raise `InputError` unless these are the stations and links that schemes were `fitted` for."""
        for station in (*fitted.upstream, *self.upstream):
            sources = self.upstream.get(station), fitted.upstream.get(station)
            if sources[0] is None or sources[1] is None or set(sources[0]) != set(sources[1]):
                raise InputError(Message("systems.topology_changed", station=station))


class ReachConfig(NamedTuple):
    """What system.toml states of a reach. A field that is None is calibrated."""

    layer: ReachLayer | None = None
    loss_fraction: float | None = None


class FittedReach(NamedTuple):
    reach: Reach
    source: ReachSource  # of its routing; "estimated" is from the area, for lack of flows


@dataclass(frozen=True, eq=False, kw_only=True)
class SystemConfig:
    """system.toml. A reach has the name of the station above it."""

    topology: Topology
    stations: Mapping[str, BasinConfig]  # with absolute paths
    reaches: Mapping[str, ReachConfig]
    settings_paths: Mapping[str, Path]
    reservoirs: frozenset[str]  # the stations that are listed as such


@dataclass(frozen=True, eq=False, repr=False)
class RiverSystem:
    """The record of each station of a river. Its area and rain are local, and its flow is that of the whole river."""

    config: SystemConfig
    basins: Mapping[str, Basin]

    def __repr__(self) -> str:
        return f"<River system {self.config.topology.name}: {', '.join(self.basins)}>"

    def until(self, time: Time) -> Self:
        """Return the records up to and including `time`. A bare date includes every row of that date."""
        basins = {}
        for station, basin in self.basins.items():
            with locate_errors(station):
                basins[station] = basin.until(time)
        return replace(self, basins=basins)


class LocatedError(InputError):
    """Its message starts with the parameter `origin`."""


@contextmanager
def locate_errors(origin: str) -> Iterator[None]:
    """Prefix an `InputError` within the block with `origin`, such as the name of a station."""
    try:
        yield
    except InputError as error:
        raise LocatedError(Message("utils.error_in", origin=origin, problem=error.message)) from error


def validate_common_axis(basins: Mapping[str, Basin]) -> None:
    """Raise `InputError` unless all `basins` have the same steps, on the same clock."""
    first_station = next(iter(basins))
    zoned_station = next((name for name, basin in basins.items() if basin.utc_offset_h is not None), first_station)
    for station, basin in basins.items():
        for other in (first_station, zoned_station):
            axes = basin.axis, basins[other].axis
            offsets_s = {axis.utc_offset_s for axis in axes} - {None}
            if len({(axis.step_s, axis.phase_s, axis.label_to_end_s) for axis in axes}) > 1 or len(offsets_s) > 1:
                code = "systems.steps_differ" if basin.step_h != basins[other].step_h else "systems.clocks_differ"
                raise InputError(
                    Message(code, station=station, step_h=basin.step_h, other=other, other_step_h=basins[other].step_h)
                )


def validate_own_inflows(basin: Basin, sources: Sequence[str]) -> None:
    """Raise `InputError` if a column of `basin` may be the flow of one of the stations `sources` above it."""
    ambiguous_names = {"", *map(normalize_text, sources)} if sources else set()
    for inflow in basin.own_inflows:
        if normalize_text(inflow) in ambiguous_names:
            raise InputError(Message("systems.inflow_counted_twice", column=to_inflow_column(inflow), sources=sources))


def extend_rows(basin: Basin, first_time: pd.Timestamp, last_time: pd.Timestamp) -> Basin:
    """Return `basin` with blank rows, so that it covers `first_time` to `last_time`."""
    first_time = min(first_time, basin.times[0])
    times = pd.date_range(first_time, max(last_time, basin.times[-1]), freq=basin.step, name="time", unit="s")
    if len(times) == len(basin):
        return basin
    first_row = times.get_loc(basin.times[0])
    row_padding = first_row, len(times) - first_row - len(basin)
    series = {name: np.pad(getattr(basin, name), row_padding, constant_values=np.nan) for name in SERIES_NAMES}
    series |= {
        name: np.pad(getattr(basin, name), (row_padding, (0, 0)), constant_values=np.nan) for name in TABLE_NAMES
    }
    return replace(basin, times=times, **series)  # type: ignore[arg-type]


def set_system_inflow(basin: Basin, inflow_m3s: np.ndarray) -> Basin:
    """Return `basin` with the (step,) flow that arrives at its outlet from the stations above it.

    That is rounded to single precision, so that the last bit of a sum cannot invalidate a checkpoint.
    """
    own = remove_system_inflow(basin)
    upstream_m3s = np.column_stack([own.upstream_m3s, inflow_m3s.astype(np.float32)]).astype(float)
    return replace(basin, inflows=(*own.inflows, SYSTEM_INFLOW), upstream_m3s=upstream_m3s)


def get_system_inflow(basin: Basin) -> pd.Series:
    return pd.Series(basin.upstream_m3s[:, -1] if basin.has_system_inflow else np.nan, basin.times)


def remove_system_inflow(basin: Basin) -> Basin:
    """Return `basin` as its own files give it."""
    if not basin.has_system_inflow:
        return basin
    return replace(basin, inflows=basin.own_inflows, upstream_m3s=basin.upstream_m3s[:, :-1])


def _list_branches(upstream: Mapping[str, Sequence[str]], outlets: Sequence[str]) -> list[str]:
    """Return `outlets` and all stations above them, in post-order."""
    pending = list(outlets)
    stations = []
    while pending:
        stations.append(pending.pop())
        pending += upstream[stations[-1]]
    return stations[::-1]
