"""What-ifs: forecasts under other assumptions, which change the operational one only when they are adopted."""

import sqlite3
from datetime import datetime

from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.forecasts import issue_forecasts
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.station_forecasts import StationForecast, build_station_forecast
from floodfan.workspace.stations import (
    BasinEntry,
    get_basin,
    get_delivered_context,
    get_station,
    list_stations,
    request_cycle,
)
from floodfan.workspace.store import Workspace, get_utc_time
from floodfan.workspace.versions import read_last_record_row

MAX_WHAT_IF_COUNT = 6  # of each person in each basin; a further one replaces the oldest

_SELECT_WHAT_IFS = """
    SELECT what_ifs.*, what_ifs.input_count = basins.input_count AS is_current, adopted_id IS what_ifs.id AS is_adopted,
        content
    FROM what_ifs JOIN basins ON basins.id = basin_id JOIN what_if_forecasts ON what_if_id = what_ifs.id
    WHERE station_id = ?
"""


class WhatIf(Model):
    id: int
    basin_id: int
    actor: str
    created_utc: datetime
    scenario: Scenario
    description: LocalizedText
    is_current: bool  # whether the basin's observations, settings and scheme are still those that it used
    is_adopted: bool
    forecast: StationForecast  # of the station that was asked for


class PlanChoice(Model):
    """A reservoir's release, or an inflow from outside the basin, for which a scenario can give a plan."""

    station: str
    inflow: str | None  # None for a release
    keywords: list[str]  # what a release can be, other than a schedule


def list_plan_choices(workspace: Workspace, basin_id: int) -> list[PlanChoice]:
    choices = []
    for station in list_stations(workspace, basin_id):
        if station.is_reservoir:
            reservoir = get_delivered_context(workspace, station.id).config.reservoir
            available = {
                "recommended": reservoir and reservoir.planning,
                "rules": reservoir and reservoir.rules,
                "free": reservoir,
            }
            keywords = [keyword for keyword, basis in available.items() if basis]
            choices.append(PlanChoice(station=station.name, inflow=None, keywords=keywords))
        inflows = read_last_record_row(workspace, station).own_inflows
        choices += [PlanChoice(station=station.name, inflow=inflow, keywords=[]) for inflow in inflows]
    return choices


def run_what_if(workspace: Workspace, actor: str, station_id: int, scenario: Scenario) -> WhatIf:
    """Forecast the station's whole basin under `scenario`, from its latest observations, and keep the result."""
    basin = get_basin(workspace, get_station(workspace, station_id).basin_id)
    failed_ids = {station_id for (station_id,) in workspace.fetch_all("SELECT station_id FROM station_errors")}
    failed_ids &= {station.id for station in list_stations(workspace, basin.id)}
    excluded_ids = () if station_id in failed_ids else failed_ids  # a failed station's own what-if gives the cause
    forecasts = {
        forecast_id: build_station_forecast(forecast, version_id=basin.version_id or 0)
        for forecast_id, forecast in issue_forecasts(
            workspace, basin, scenario, commit=False, excluded_ids=excluded_ids
        ).items()
    }
    issued = forecasts[station_id].summary.issued
    with workspace.transaction(is_visible=False) as connection:
        (what_if_id,) = connection.execute(
            "INSERT INTO what_ifs VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING id",
            [
                basin.id,
                actor,
                get_utc_time().isoformat(),
                issued.isoformat(),
                basin.input_count,
                scenario.model_dump_json(),
            ],
        ).fetchone()
        connection.executemany(
            "INSERT INTO what_if_forecasts VALUES (?, ?, ?)",
            [(what_if_id, forecast_id, forecast.model_dump_json()) for forecast_id, forecast in forecasts.items()],
        )
        connection.execute(
            "DELETE FROM what_ifs WHERE id IN (SELECT what_ifs.id FROM what_ifs JOIN basins ON basins.id = basin_id "
            "WHERE basin_id = ? AND actor = ? AND adopted_id IS NOT what_ifs.id ORDER BY 1 DESC LIMIT -1 OFFSET ?)",
            [basin.id, actor, MAX_WHAT_IF_COUNT],
        )
        return _convert_row(workspace.fetch_one(f"{_SELECT_WHAT_IFS} AND what_ifs.id = ?", station_id, what_if_id))


def list_what_ifs(workspace: Workspace, actor: str, station_id: int) -> list[WhatIf]:
    """Return the what-ifs of `actor` in the station's basin, and the adopted one, the earliest first."""
    get_station(workspace, station_id)
    query = f"{_SELECT_WHAT_IFS} AND (actor = ? OR is_adopted) ORDER BY what_ifs.id"
    return list(map(_convert_row, workspace.fetch_all(query, station_id, actor)))


def delete_what_if(workspace: Workspace, actor: str, what_if_id: int) -> None:
    with workspace.transaction(is_visible=False) as connection:
        (basin_id,) = workspace.fetch_one("SELECT basin_id FROM what_ifs WHERE id = ? AND actor = ?", what_if_id, actor)
        if get_basin(workspace, basin_id).adopted_id == what_if_id:
            raise ConflictError(Message("workspace.what_if_adopted"))
        connection.execute("DELETE FROM what_ifs WHERE id = ?", [what_if_id])


def adopt_what_if(workspace: Workspace, actor: str, what_if_id: int, reason: str) -> BasinEntry:
    """Make the basin's operational forecast assume the what-if's scenario, until its issue time moves on."""
    with workspace.transaction() as connection:
        row = workspace.fetch_one("SELECT * FROM what_ifs WHERE id = ?", what_if_id)
        basin = get_basin(workspace, row["basin_id"])
        if row["input_count"] != basin.input_count:
            raise ConflictError(Message("workspace.what_if_outdated"))
        connection.execute("UPDATE basins SET adopted_id = ? WHERE id = ?", [what_if_id, basin.id])
        description = Scenario.model_validate_json(row["scenario"]).describe()
        message = Message("workspace.audit_adopted", basin=basin.name, scenario=description)
        record_event(workspace, actor, message, reason=reason)
        request_cycle(workspace, basin.id, is_urgent=True)
    return get_basin(workspace, basin.id)


def withdraw_adoption(workspace: Workspace, actor: str, basin_id: int, reason: str) -> BasinEntry:
    """Return the basin's operational forecast to the default assumptions."""
    with workspace.transaction() as connection:
        basin = get_basin(workspace, basin_id)
        if basin.adopted_id is None:
            raise ConflictError(Message("workspace.nothing_adopted"))
        connection.execute("UPDATE basins SET adopted_id = NULL WHERE id = ?", [basin_id])
        record_event(workspace, actor, Message("workspace.audit_withdrawn", basin=basin.name), reason=reason)
        request_cycle(workspace, basin_id, is_urgent=True)
    return get_basin(workspace, basin_id)


def _convert_row(row: sqlite3.Row) -> WhatIf:
    scenario = Scenario.model_validate_json(row["scenario"])
    return WhatIf(
        **{name: row[name] for name in ("id", "basin_id", "actor", "created_utc", "is_current", "is_adopted")},
        scenario=scenario,
        description=LocalizedText.render(scenario.describe()),
        forecast=StationForecast.model_validate_json(row["content"]),
    )
