"""Reading of system.toml, and of the records of its stations."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from floodfan.domain.basin import Basin
from floodfan.domain.basin_config import MAX_REACH_COUNT, BasinConfig, Code, CodeList, FileConfig
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.river_system import (
    MAX_LOSS_FRACTION,
    MAX_STATION_COUNT,
    MAX_TRAVEL_TIME_H,
    ReachConfig,
    RiverSystem,
    SystemConfig,
    Topology,
    locate_errors,
    validate_common_axis,
    validate_own_inflows,
)
from floodfan.hydrology.reach import ReachLayer
from floodfan.io.basin_config import parse_basin_config, read_basin_config
from floodfan.io.files import describes_system, read_toml, resolve_path
from floodfan.io.records import is_basin_config, read_basin
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import StrictModel, validate_model

_MAX_NAME_LENGTH = 60
_SQLITE_PATH = re.compile(r"(?:sqlite[+\w]*:///|(?!.*://))(.*)")
# A key at the top of system.toml applies to every station, so it must not describe any one of them.
_STATION_KEYS = "area_km2", "files", "station_code", "rating", "levels_m", "flows_m3s", "reservoir", "subbasins"


class _StationEntry(StrictModel):
    """Its other keys are those of basin.toml, and for a reservoir those of reservoir.toml."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[Code, Field(min_length=1, max_length=_MAX_NAME_LENGTH)]
    """A name that is unique in any letter case, without a colon or a semicolon."""
    data: str | None = Field(default=None, min_length=1)
    """A table, a directory or a basin.toml, with the local area's rain and the whole river's flow. It may be omitted if
    the entry has a `database`.
    """
    upstream: CodeList = Field(default=[])
    """The stations and reservoirs directly above it."""
    settings: str | None = None
    """A settings file for this station, in place of `--settings`."""

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        if re.search(r"[:;：；\x00-\x1f]", self.name) or self.name != self.name.strip():
            raise InputError(Message("systems.name_invalid", name=self.name))
        return self


class _ReachEntry(StrictModel):
    source: Code = Field(alias="from")
    """The station at the upstream end."""
    to: Code
    """The station at the downstream end."""
    lag_h: float | None = Field(default=None, ge=0)
    """A pure delay. The reach is calibrated unless `lag_h` or `KE` is given."""
    KE: float | None = Field(default=None, ge=0)
    """The Muskingum travel time of each segment, in hours. `lag_h` + `KE` × `segments` may be up to 240."""
    XE: float = Field(default=0, ge=-1, le=0.5)
    """The Muskingum weight of the inflow."""
    segments: int = Field(default=1, ge=1, le=MAX_REACH_COUNT)
    """The number of equal segments."""
    loss_percent: float | None = Field(default=None, ge=0, le=100 * MAX_LOSS_FRACTION)
    """The part of the flow that never reaches the lower gauge. By default it is calibrated."""

    def build_config(self) -> ReachConfig:
        loss_fraction = None if self.loss_percent is None else self.loss_percent / 100
        if self.KE is None and {"XE", "segments"} & self.model_fields_set:
            raise InputError(Message("systems.reach_without_ke", source=self.source))
        if self.lag_h is None and self.KE is None:
            return ReachConfig(None, loss_fraction)
        layer = ReachLayer(0.0, self.lag_h or 0.0, self.KE or 0.0, self.XE, self.segments)
        if layer.travel_time_h > MAX_TRAVEL_TIME_H:
            raise InputError(
                Message(
                    "systems.reach_too_slow", source=self.source, time_h=layer.travel_time_h, max_h=MAX_TRAVEL_TIME_H
                )
            )
        return ReachConfig(layer, loss_fraction)


class _SystemFile(StrictModel):
    """Its other keys are those of basin.toml, which apply to every station."""

    model_config = ConfigDict(extra="allow")

    name: Code | None = None
    """The system's name in reports."""
    stations: list[_StationEntry] = Field(default=[])
    """The river stations. A system has at most 500 stations."""
    reservoirs: list[_StationEntry] = Field(default=[])
    """The reservoirs, with the same keys as stations."""
    reaches: list[_ReachEntry] = Field(default=[])
    """The reaches whose routing or loss is known."""


def is_system_config(source: object) -> bool:
    """Return whether `source` is the path of a system.toml."""
    if not isinstance(source, str | Path) or not is_basin_config(source):
        return False
    return describes_system(read_toml(Path(source)))


def read_system(path: str | Path) -> RiverSystem:
    """Read a system.toml, and the record of each of its stations and reservoirs."""
    config = read_system_config(Path(path))
    basins = {}
    for station, station_config in config.stations.items():
        with locate_errors(station):
            basins[station] = read_basin(station_config)
    return build_system(config, basins)


def build_system(config: SystemConfig, basins: Mapping[str, Basin]) -> RiverSystem:
    """Return the system of `basins`. Raise `InputError` if they cannot be joined as `config` says."""
    for station, basin in basins.items():
        with locate_errors(station):
            validate_own_inflows(basin, config.topology.upstream[station])
            is_reservoir = station in config.reservoirs or basin.has_pool
            if is_reservoir and station in config.topology.downstream and np.isnan(basin.release_m3s).all():
                raise InputError(Message("systems.release_missing", station=config.topology.downstream[station]))
    validate_common_axis(basins)
    return RiverSystem(config, basins)


def read_system_config(path: Path) -> SystemConfig:
    """Read and validate the system.toml at `path`. Paths in it are relative to its directory."""
    if not is_system_config(path):
        raise InputError(Message("systems.system_required", path=path))
    file = validate_model(_SystemFile, read_toml(path), str(path))
    entries = [*file.stations, *file.reservoirs]
    if not 0 < len(entries) <= MAX_STATION_COUNT:
        raise InputError(
            Message("systems.station_count_invalid", path=path, total=len(entries), limit=MAX_STATION_COUNT)
        )
    shared_settings = file.model_extra or {}
    if misplaced := [key for key in (*_STATION_KEYS, *_StationEntry.model_fields) if key in shared_settings]:
        raise InputError(Message("systems.key_of_station", path=path, key=misplaced[0]))
    with locate_errors(str(path)):
        topology = Topology.from_links(file.name or path.stem, [(entry.name, entry.upstream) for entry in entries])
        reaches = _resolve_reaches(file.reaches, topology)
    configs = {}
    for index, entry in enumerate(entries):
        with locate_errors(entry.name):
            configs[entry.name] = _build_basin_config(
                entry, shared_settings, path, is_reservoir=index >= len(file.stations)
            )
    return SystemConfig(
        topology=topology,
        stations={station: configs[station] for station in topology.stations},
        reaches=reaches,
        settings_paths={entry.name: resolve_path(path.parent, entry.settings) for entry in entries if entry.settings},
        reservoirs=frozenset(entry.name for entry in file.reservoirs),
    )


def _resolve_reaches(entries: list[_ReachEntry], topology: Topology) -> dict[str, ReachConfig]:
    reaches = {}
    for entry in entries:
        source = topology.find_station(entry.source)
        station = topology.find_station(entry.to)
        if source not in topology.upstream[station]:
            raise InputError(Message("systems.reach_unlinked", source=source, station=station))
        if source in reaches:
            raise InputError(Message("systems.reach_repeated", source=source))
        reaches[source] = entry.build_config()
    return reaches


def _build_basin_config(
    entry: _StationEntry, shared_settings: dict[str, Any], path: Path, *, is_reservoir: bool
) -> BasinConfig:
    """In increasing precedence, settings come from the top of system.toml, from a basin.toml, and from the entry."""
    settings = dict(entry.model_extra or {})
    shared_settings = dict(shared_settings)
    shared_database = shared_settings.pop("database", {})
    if isinstance(settings.get("database"), dict) and isinstance(shared_database, dict):
        settings["database"] = shared_database | settings["database"]
    reservoir_keys = [key for key in ReservoirConfig.model_fields if is_reservoir and key in settings]
    if reservoir_keys:
        settings["reservoir"] = {key: settings.pop(key) for key in reservoir_keys}
    own = make_paths_absolute(parse_basin_config(settings | {"name": entry.name}, path), path)

    config = parse_basin_config(shared_settings, path)
    if entry.data and is_basin_config(data_path := resolve_path(path.parent, entry.data)):
        config = config.override_with(make_paths_absolute(read_basin_config(data_path), data_path))
        if own.area_km2 and config.area_km2 not in (None, own.area_km2):
            raise InputError(
                Message("systems.area_conflict", path=data_path, configured_km2=config.area_km2, area_km2=own.area_km2)
            )
    elif entry.data:
        own = own.override_with(BasinConfig(files=[FileConfig(path=str(data_path.absolute())), *own.files]))
    config = config.override_with(own)
    if not config.files and not config.database:
        raise InputError(Message("systems.data_missing", path=path))
    return config


def make_paths_absolute(config: BasinConfig, path: Path) -> BasinConfig:
    """Return `config`, which was read from the file `path`, with paths that do not depend on that file's directory."""
    directory = path.parent.absolute()
    if config.files:
        files = [
            file if "://" in file.path else file.model_copy(update={"path": str(directory / file.path)})
            for file in config.files
        ]
        config = config.override_with(BasinConfig(files=files))
    if config.database and (match := _SQLITE_PATH.fullmatch(config.database.url)):
        database = config.database.model_copy(update={"url": str(directory / match[1])})
        config = config.override_with(BasinConfig(database=database))
    return config
