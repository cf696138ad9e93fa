"""The stations of one export, which share an issue time: those of a river system, or a single basin."""

import json
import os
from base64 import b32encode
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from floodfan.exchange.exported_forecast import (
    PRODUCT_NAME,
    SUMMARY_NAME,
    SYSTEM_SUMMARY_NAME,
    ExportedForecast,
    find_system_directory,
    read_saved_forecast,
    report_corruption,
)
from floodfan.exchange.regulated_forecast import TABLE_NAME, RegulatedForecast, read_regulated_forecast
from floodfan.reports.summaries.verdict import ForecastStatus
from floodfan.utils.atomic_write import recover_pending_commit
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan.domain.river_system import Topology

_MAX_READ_ATTEMPT_COUNT = 5
_SHARED_KEYS = "issued", "step_h", "day_starts_h"  # of each station's forecast.json
_PLAN_DIGEST_LENGTH = 4  # so that a plan code fits the standard's 20 characters


class StationForecast(NamedTuple):
    location_id: str  # in a file
    forecast: ExportedForecast
    regulated: RegulatedForecast | None = None  # of a reservoir


@dataclass(frozen=True, eq=False, kw_only=True)
class ForecastSet:
    """Forecasts with the same times, quantiles and member count. Member k is one future in all of them."""

    name: str
    stations: Mapping[str, StationForecast]  # by name, upstream first
    default_plan: str = PRODUCT_NAME  # PLCD in a database
    is_system: bool = False  # whether the stations are of a river system, even if only one is selected

    @classmethod
    def from_basin(
        cls, forecast: ExportedForecast, regulated: RegulatedForecast | None = None, location_id: str | None = None
    ) -> Self:
        station = StationForecast(location_id or forecast.basin_name, forecast, regulated)
        return cls(name=forecast.basin_name, stations={forecast.basin_name: station})

    @property
    def forecasts(self) -> list[ExportedForecast]:
        return [station.forecast for station in self.stations.values()]

    @property
    def status(self) -> ForecastStatus:
        """The warnings of all stations."""
        return ForecastStatus.from_cautions(
            warning._replace(message=self.label_message(name, warning.message))
            for name, station in self.stations.items()
            for warning in station.forecast.status.warnings
        )

    def label_message(self, station: str, message: Message) -> Message:
        """Return `message`, prefixed with `station` if this is a river system."""
        return Message("utils.error_in", origin=station, problem=message) if self.is_system else message

    def assign_zone(self, zone: tzinfo) -> Self:
        """As `ExportedForecast.assign_zone`, for every station."""
        return self._transform_series(lambda series: series.assign_zone(zone))

    def convert_zone(self, utc_offset_h: float) -> Self:
        """As `ExportedForecast.convert_zone`, for every station."""
        return self._transform_series(lambda series: series.convert_zone(utc_offset_h))

    def _transform_series(self, transform: Callable[[Any], Any]) -> Self:
        stations = {
            name: StationForecast(location_id, transform(forecast), regulated and transform(regulated))
            for name, (location_id, forecast, regulated) in self.stations.items()
        }
        return replace(self, stations=stations)


def read_forecast_set(directory: Path, station: str | None = None) -> ForecastSet:
    """Read the saved forecast of a basin, of a river system, or of one station in a system's `stations` directory.

    Args:
        station: in a river system's `directory`, the name of the only station to read. Otherwise the location id.
    """
    root = find_system_directory(directory) or directory
    for _ in range(_MAX_READ_ATTEMPT_COUNT):  # another process may commit a later forecast during the read
        recover_pending_commit(root)
        initial_stat = _stat_summary(root)
        try:
            forecasts = _read_directory(directory, root, station)
        except InputError:
            if _is_unchanged(root, initial_stat):
                raise
        else:
            if _is_unchanged(root, initial_stat):
                return forecasts
    raise InputError(Message("exchange.forecast_changing", directory=directory))


def _stat_summary(directory: Path) -> os.stat_result | None:
    """A commit removes this file first and restores it last."""
    for name in (SYSTEM_SUMMARY_NAME, SUMMARY_NAME):
        try:
            return (directory / name).stat()
        except OSError:
            continue
    return None


def _is_unchanged(directory: Path, initial_stat: os.stat_result | None) -> bool:
    recover_pending_commit(directory)
    stat = _stat_summary(directory)
    if stat is None or initial_stat is None:
        return stat is initial_stat
    return os.path.samestat(stat, initial_stat) and stat.st_mtime_ns == initial_stat.st_mtime_ns


def _read_directory(directory: Path, root: Path, station: str | None) -> ForecastSet:
    if not (root / SYSTEM_SUMMARY_NAME).is_file():
        forecasts = ForecastSet.from_basin(*_read_station(directory), station)
        with report_corruption(directory):
            return replace(forecasts, default_plan=_choose_plan([json.loads((directory / SUMMARY_NAME).read_bytes())]))
    from floodfan.storage.systems import decode_topology, get_station_path  # it imports the model, which is slow

    with report_corruption(root):
        topology = decode_topology(json.loads((root / SYSTEM_SUMMARY_NAME).read_bytes()))
    directories = {name: root / get_station_path(name) for name in topology.stations}
    if directory == root:
        return _read_system(root, topology, directories, [topology.find_station(station)] if station else directories)
    forecasts = ForecastSet.from_basin(*_read_station(directory), station)
    return replace(forecasts, default_plan=_read_system(root, topology, directories, []).default_plan)


def _read_station(directory: Path) -> tuple[ExportedForecast, RegulatedForecast | None]:
    forecast = read_saved_forecast(directory)
    if not (directory / TABLE_NAME).is_file():
        return forecast, None
    regulated = read_regulated_forecast(directory, forecast)
    return replace(forecast, status=regulated.status), regulated


def _read_system(
    root: Path, topology: Topology, directories: Mapping[str, Path], selected_names: Collection[str]
) -> ForecastSet:
    """The plan code depends on all stations, since a what-if at one changes the forecasts below it."""
    shared_values = {}
    codes = {}
    summaries = []
    for name, directory in directories.items():
        with report_corruption(directory):
            summary = json.loads((directory / SUMMARY_NAME).read_bytes())
            shared_values[name] = [summary[key] for key in _SHARED_KEYS]
            codes[name] = summary.get("station_code")
            summaries.append(summary)
    with report_corruption(root):
        default_plan = _choose_plan(summaries)
    _validate_shared(root, shared_values, "exchange.difference_issue_time")
    stations = {
        name: StationForecast(codes[name] or name, *_read_station(directories[name])) for name in selected_names
    }
    tables = {name: station.forecast.flow_m3s for name, station in stations.items()}
    table_axes = {name: (len(table), list(table.columns)) for name, table in tables.items()}
    _validate_shared(root, table_axes, "exchange.difference_axes")
    offsets_h = {name: station.forecast.utc_offset_h for name, station in stations.items()}
    known_offsets_h = {name: offset_h for name, offset_h in offsets_h.items() if offset_h is not None}
    _validate_shared(root, known_offsets_h, "exchange.difference_zone")
    forecasts = ForecastSet(
        name=topology.name,
        stations=_truncate_members(stations),
        default_plan=default_plan,
        is_system=True,
    )
    # A system has one clock, so a station that states no zone has that of the others.
    return forecasts.convert_zone(max(known_offsets_h.values())) if known_offsets_h else forecasts


def _validate_shared(directory: Path, values: Mapping[str, object], difference_code: str) -> None:
    """Raise InputError unless all stations have equal `values`."""
    first = next(iter(values), "")
    for station, value in values.items():
        if value != values[first]:
            difference = Message(difference_code)
            raise InputError(
                Message(
                    "exchange.stations_differ", directory=directory, first=first, second=station, difference=difference
                )
            )


def _truncate_members(stations: Mapping[str, StationForecast]) -> dict[str, StationForecast]:
    """Keep the members that all `stations` have. An ensemble of rain drops the last few where it applies."""
    tables = (station.forecast.members_m3s for station in stations.values())
    member_count = min((table.shape[1] for table in tables if table is not None), default=0)
    truncated = {}
    for name, (location_id, forecast, regulated) in stations.items():
        if forecast.members_m3s is not None:
            forecast = replace(forecast, members_m3s=forecast.members_m3s.iloc[:, :member_count])
        if regulated:
            members = {column: table.iloc[:, :member_count] for column, table in regulated.members.items()}
            regulated = replace(regulated, members=members)
        truncated[name] = StationForecast(location_id, forecast, regulated)
    return truncated


def _choose_plan(summaries: Sequence[dict[str, Any]]) -> str:
    """Return the plan code for the forecast.json of each station, such that only a reissue supersedes a forecast.

    A replay, and a forecast with typed assumptions, get a digest of those. The name of a rain table is left out, since
    a later table is a later forecast of the rain.
    """
    rain_kinds = [str(summary["rain"]) for summary in summaries]
    assumptions = list(map(_get_typed_assumptions, summaries))
    is_replay = any(summary.get("expires", "") is None and summary["status"] != "stale" for summary in summaries)
    if not is_replay and not any(assumptions):
        return f"{PRODUCT_NAME}-{rain_kinds[0] if len(set(rain_kinds)) == 1 else 'mixed'}"
    digest = b32encode(sha256(json.dumps([rain_kinds, assumptions], sort_keys=True).encode()).digest()).decode()
    return f"{PRODUCT_NAME}-{'replay' if is_replay else 'whatif'}-{digest[:_PLAN_DIGEST_LENGTH].lower()}"


def _get_typed_assumptions(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides in `summary`, and its rain if that was given as totals."""
    assumptions = {key: value for key, value in dict(summary["what_if"]).items() if value is not None}
    rain = assumptions.pop("rain", None)
    if rain and summary["rain"] == "scenario":
        from floodfan.io.what_if import is_rain_table  # it imports the readers of tables, which is slow

        if not is_rain_table(rain):
            assumptions["rain"] = rain
    return assumptions
