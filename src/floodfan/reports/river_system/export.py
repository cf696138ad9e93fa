"""The output directories of a river system's check, schemes and forecast. Each station's own is in `stations/`."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from floodfan import __version__
from floodfan.calibration.system_check import CheckedSystem
from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.reports.export import (
    CHECK_DIRECTORY,
    FORECAST_DIRECTORY,
    SCHEME_DIRECTORY,
    compute_forecast_expiry,
    list_report_files,
    save_check,
    save_scheme,
    write_forecast,
)
from floodfan.reports.river_system import summaries
from floodfan.reports.river_system.bulletin import SystemBulletin, build_system_bulletin
from floodfan.reports.tables import write_csv, write_tables, write_workbook
from floodfan.storage.container import write_json
from floodfan.storage.systems import SYSTEM_CONTAINER, encode_topology, get_station_path, write_system
from floodfan.utils.atomic_write import DirectoryKind, recover_pending_commit
from floodfan.utils.errors import DESERIALIZATION_ERRORS
from floodfan.utils.messages import Message

# `river_system.pages` is imported within each function, since it imports Jinja and the charts.


@dataclass(frozen=True)
class SystemDirectoryKind:
    """A directory with `files`, of which the first lists the stations, and with a `station_kind` for each station."""

    name: Message
    files: tuple[str, ...]
    station_kind: DirectoryKind

    def resolve_files(self, directory: Path, stations: Iterable[str]) -> DirectoryKind:
        """Return the kind whose commit writes `stations`, and removes any other station of an earlier output."""
        recover_pending_commit(directory)
        earlier_stations = []
        with suppress(*DESERIALIZATION_ERRORS):
            earlier_stations = [
                str(entry["name"]) for entry in json.loads((directory / self.files[0]).read_bytes())["stations"]
            ]
        # A file system may ignore letter case, and one file must not be listed twice.
        paths = {get_station_path(name).lower(): get_station_path(name) for name in (*earlier_stations, *stations)}
        station_files = (f"{path}/{name}" for path in paths.values() for name in self.station_kind.files)
        return DirectoryKind(self.name, (*self.files, *station_files), self.station_kind.signature)


SYSTEM_CHECK_DIRECTORY = SystemDirectoryKind(
    Message("systems.kind_check"), ("system_check.json", *list_report_files("water_balance")), CHECK_DIRECTORY
)
SYSTEM_SCHEMES_DIRECTORY = SystemDirectoryKind(
    SYSTEM_CONTAINER.kind,
    (*SYSTEM_CONTAINER.file_names, *list_report_files("reaches", "scores", "error_correlation")),
    SCHEME_DIRECTORY,
)
SYSTEM_FORECAST_DIRECTORY = SystemDirectoryKind(
    Message("systems.kind_forecast"),
    ("system_forecast.json", "stations.csv", "forecast.csv", "tables.xlsx", "bulletin.html"),
    FORECAST_DIRECTORY,
)


def save_system_check(checked: CheckedSystem, output_directory: Path) -> None:
    from floodfan.reports.river_system.pages import render_system_check_page

    verdict = summaries.summarize_system_check(checked)
    balance = summaries.build_balance_table(checked)
    summary = {
        "floodfan": __version__,
        **encode_topology(checked.topology),
        "can_be_fitted": bool(balance.can_be_fitted.all()),
        "verdict": verdict.to_dict(),
    }
    kind = SYSTEM_CHECK_DIRECTORY.resolve_files(output_directory, checked.stations)
    with kind.write_atomically(output_directory) as directory:
        write_json(summary, directory / "system_check.json")
        write_tables({"water_balance": balance}, directory, 1)
        (directory / "report.html").write_text(render_system_check_page(checked, verdict), encoding="utf-8")
        for station, station_check in checked.stations.items():
            save_check(station_check, directory / get_station_path(station), checked.topology.name)


def save_system_schemes(system: FittedSystem, output_directory: Path) -> None:
    from floodfan.reports.river_system.pages import render_system_scheme_page

    tables = {
        "reaches": system.reaches,
        "scores": summaries.build_score_table(system),
        "error_correlation": summaries.build_correlation_table(system),
    }
    kind = SYSTEM_SCHEMES_DIRECTORY.resolve_files(output_directory, system.schemes)
    with kind.write_atomically(output_directory) as directory:
        write_system(system, directory)
        write_tables(tables, directory, system.step_h)
        (directory / "report.html").write_text(render_system_scheme_page(system), encoding="utf-8")
        for station, scheme in system.schemes.items():
            save_scheme(scheme, directory / get_station_path(station), system.topology.name)


def save_system_forecast(forecast: IssuedSystemForecast, output_directory: Path) -> None:
    """Write the bulletin and the tables of the system. Each station's directory has no pages, which are slow."""
    from floodfan.reports.river_system.pages import render_system_bulletin

    bulletin = build_system_bulletin(forecast)
    tables = {"stations": bulletin.build_station_table(), "forecast": forecast.table}
    kind = SYSTEM_FORECAST_DIRECTORY.resolve_files(output_directory, forecast.stations)
    with kind.write_atomically(output_directory) as directory:
        write_json(_build_forecast_document(bulletin), directory / "system_forecast.json")
        for name, table in tables.items():
            write_csv(table, directory / f"{name}.csv", forecast.step_h)
        write_workbook(tables, directory / "tables.xlsx", bulletin.status, flow_sheet_names=["forecast"])
        (directory / "bulletin.html").write_text(render_system_bulletin(bulletin), encoding="utf-8")
        for station, station_forecast in forecast.stations.items():
            station_directory = directory / get_station_path(station)
            station_directory.mkdir(parents=True)
            write_forecast(station_forecast, station_directory, include_members=True, include_pages=False)


def _build_forecast_document(bulletin: SystemBulletin) -> dict[str, Any]:
    forecast = bulletin.forecast
    expiry = min(filter(None, map(compute_forecast_expiry, forecast.stations.values())), default=None)
    return {
        "floodfan": __version__,
        **encode_topology(forecast.topology),
        "issued": forecast.issued.isoformat(),
        "status": bulletin.status.value,
        "warnings": [
            {"code": shared.caution.code, "message": str(shared.message), "stations": shared.stations}
            for shared in bulletin.cautions
            if shared.caution.code
        ],
        "expires": None if expiry is None else expiry.isoformat(),
        "color": bulletin.alert.color,
        "step_h": forecast.step_h,
        "verdict": summaries.summarize_system_bulletin(bulletin).to_dict(),
    }
