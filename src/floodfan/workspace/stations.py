"""A workspace's basins and stations, their settings, and the requests for their cycles.

A basin is what one cycle forecasts: a single station, or a river system.
"""

import json
import re
import sqlite3
import unicodedata
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from floodfan.domain.basin_config import BasinConfig, Latitude, Longitude, WarningStage
from floodfan.domain.river_system import Topology
from floodfan.operations.system_cycles import get_archive_path
from floodfan.reports.formatting import describe_list, describe_stage
from floodfan.storage.cycles import BasinContext, decode_context
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.validation import validate_model
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.store import Workspace

MAX_STATION_COUNT = 5000

LevelM = Annotated[float, Field(ge=-500, le=9000)]

SELECT_BASINS = """
    SELECT *, (SELECT error FROM stations JOIN station_errors ON station_id = stations.id
        WHERE basin_id = basins.id ORDER BY station_id) AS error
    FROM basins
"""

_MAX_RATING_POINT_COUNT = 2000
_RATING_LINE = re.compile(r"(-?\d+(?:\.\d+)?)[\s,;]+(\d+(?:\.\d+)?)")
_SELECT_STATIONS = "SELECT stations.* FROM stations JOIN basins ON basins.id = basin_id"


class RatingTable(Model):
    level_m: list[LevelM] = Field(min_length=2, max_length=_MAX_RATING_POINT_COUNT)
    flow_m3s: list[Annotated[float, Field(ge=0, le=1e6)]] = Field(min_length=2, max_length=_MAX_RATING_POINT_COUNT)


def _parse_rating(rating: Any) -> Any:
    """Convert text with a level and a flow on each line, as it is pasted from a spreadsheet. A header is skipped."""
    if not isinstance(rating, str):
        return rating
    points = []
    for line in unicodedata.normalize("NFKC", rating).splitlines():
        if match := _RATING_LINE.fullmatch(line.strip()):
            points.append(match.groups())
        elif line.strip() and (points or re.match(r"\s*-?\d", line)):
            raise InputError(Message("workspace.rating_line_invalid", line=line[:60]))
    return {"level_m": [level for level, _ in points], "flow_m3s": [flow for _, flow in points]}


class StationSettings(Model):
    """What is set in the console. A stage or a rating that is not comes from the station's data, or its scheme."""

    longitude: Longitude | None = None
    latitude: Latitude | None = None
    levels_m: dict[WarningStage, LevelM] = Field(default={})
    flows_m3s: dict[WarningStage, Annotated[float, Field(gt=0, le=1e6)]] = Field(default={})
    rating: Annotated[RatingTable | None, BeforeValidator(_parse_rating, RatingTable | str | None)] = None

    @model_validator(mode="after")
    def _validate_coordinates(self) -> Self:
        if (self.longitude is None) != (self.latitude is None):
            raise InputError(Message("workspace.coordinate_missing"))
        return self

    def apply(self, config: BasinConfig) -> BasinConfig:
        """Return `config` with these settings. Raise InputError if its stages or its rating are then out of order."""
        values: dict[str, Any] = {
            key: getattr(config, key) | stages for key in ("levels_m", "flows_m3s") if (stages := getattr(self, key))
        }
        if self.rating:
            values["rating"] = [self.rating.model_dump()]
        return config.override_with(validate_model(BasinConfig, values, Message("workspace.station_settings")))

    def describe(self) -> Message:
        parts = [
            Message("reports.named_level", stage=describe_stage(stage, by_level=True), level_m=level_m)
            for stage, level_m in self.levels_m.items()
        ]
        parts += [
            Message("reports.named_flow", stage=describe_stage(stage, by_level=False), flow_m3s=flow_m3s)
            for stage, flow_m3s in self.flows_m3s.items()
        ]
        if self.rating:
            points = [
                Message("workspace.rating_point", level_m=level_m, flow_m3s=flow_m3s)
                for level_m, flow_m3s in zip(self.rating.level_m, self.rating.flow_m3s, strict=True)
            ]
            parts.append(Message("workspace.rating_range", point_count=len(points), first=points[0], last=points[-1]))
        if self.longitude is not None:
            parts.append(Message("workspace.coordinates", longitude=self.longitude, latitude=self.latitude))
        return describe_list(parts, len(parts), are_clauses=True) if parts else Message("workspace.no_settings")


class Station(Model):
    id: int
    basin_id: int
    name: str
    upstream: list[str]
    is_reservoir: bool
    step_h: float
    settings: StationSettings
    settings_revision: int  # counts their changes

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        values = {name: row[name] for name in cls.model_fields}
        return cls(**values | {name: json.loads(values[name]) for name in ("upstream", "settings")})


class BasinEntry(Model):
    id: int
    name: str
    is_system: bool
    version_id: int | None  # of its published scheme
    is_retired: bool
    input_count: int
    requested_count: int
    completed_count: int
    is_urgent: bool
    cycled_utc: datetime | None
    error: LocalizedText | None  # of the first station that its last cycle could not forecast
    adopted_id: int | None  # the what-if that its operational forecast assumes

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**dict(row) | {"error": row["error"] and json.loads(row["error"])})

    @property
    def is_on_duty(self) -> bool:
        return self.version_id is not None and not self.is_retired

    @property
    def is_cycle_due(self) -> bool:
        return self.is_on_duty and self.requested_count > self.completed_count


def get_basin(workspace: Workspace, basin_id: int) -> BasinEntry:
    return BasinEntry.from_row(workspace.fetch_one(f"{SELECT_BASINS} WHERE id = ?", basin_id))


def list_basins(workspace: Workspace) -> list[BasinEntry]:
    """Return every basin, also those that are retired or have no published scheme."""
    return list(map(BasinEntry.from_row, workspace.fetch_all(f"{SELECT_BASINS} ORDER BY name")))


def get_station(workspace: Workspace, station_id: int) -> Station:
    return Station.from_row(workspace.fetch_one("SELECT * FROM stations WHERE id = ?", station_id))


def list_stations(workspace: Workspace, basin_id: int | None = None) -> list[Station]:
    """Return the stations of `basin_id` from upstream to downstream, or else all that are on duty."""
    if basin_id is None:
        rows = workspace.fetch_all(f"{_SELECT_STATIONS} WHERE NOT is_retired ORDER BY stations.id")
    else:
        rows = workspace.fetch_all(f"{_SELECT_STATIONS} WHERE basin_id = ? ORDER BY stations.id", basin_id)
    return list(map(Station.from_row, rows))


def build_topology(name: str, stations: list[Station]) -> Topology:
    """Return the river of `stations`, which are all those of one basin."""
    return Topology.from_links(name, [(station.name, station.upstream) for station in stations])


def get_archive_directory(workspace: Workspace, basin_id: int) -> Path:
    return workspace.directory / "archives" / str(basin_id)


def get_station_archive(workspace: Workspace, station: Station) -> Path:
    """Return the path of the ordinary archive that holds the station's observations and cycles."""
    return get_archive_path(get_archive_directory(workspace, station.basin_id), station.name)


def get_delivered_context(workspace: Workspace, station_id: int) -> BasinContext:
    """Return the station's configuration as its scheme and its source state it."""
    return decode_context(workspace.fetch_one("SELECT context FROM stations WHERE id = ?", station_id)[0])


def get_station_context(workspace: Workspace, station: Station) -> BasinContext:
    """Return the station's configuration, with the console's settings in force."""
    context = get_delivered_context(workspace, station.id)
    config = station.settings.apply(context.config).override_with(BasinConfig(name=station.name))
    return context._replace(name=station.name, config=config)


def set_retired(workspace: Workspace, actor: str, basin_id: int, *, is_retired: bool) -> BasinEntry:
    """Take a basin off duty, or put it back. All that it has stored is kept."""
    with workspace.transaction() as connection:
        basin = get_basin(workspace, basin_id)
        connection.execute("UPDATE basins SET is_retired = ? WHERE id = ?", [is_retired, basin_id])
        code = "workspace.audit_retired" if is_retired else "workspace.audit_reinstated"
        record_event(workspace, actor, Message(code, basin=basin.name))
        request_cycle(workspace, basin_id, is_urgent=True)
    return get_basin(workspace, basin_id)


def request_cycle(workspace: Workspace, basin_id: int, *, is_urgent: bool = False, has_new_input: bool = False) -> None:
    """Mark the basin's cycle as due. The request is stored, so it outlasts the process."""
    with workspace.transaction() as connection:
        connection.execute(
            "UPDATE basins SET requested_count = requested_count + 1, is_urgent = is_urgent OR ?, "
            "input_count = input_count + ? WHERE id = ?",
            [is_urgent, has_new_input, basin_id],
        )
