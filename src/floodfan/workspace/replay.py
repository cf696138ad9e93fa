"""A replay of a past period: its clock, which forecasters advance, and the forecasts from before its start."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

import pandas as pd

from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.forecasts import build_options, describe_failure, issue_forecasts, store_earlier_forecast
from floodfan.workspace.models import ConflictError, Model
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.sources import request_poll
from floodfan.workspace.station_forecasts import build_station_forecast
from floodfan.workspace.stations import get_basin
from floodfan.workspace.store import Workspace


class Replay(Model):
    time: datetime  # the present, on every station's clock
    step_h: float  # by which it advances: the shortest step of a station
    has_ended: bool
    is_updating: bool  # whether a poll or a cycle is due


def start_replay(workspace: Workspace, start_time: datetime, end_time: datetime) -> None:
    with workspace.transaction() as connection:
        connection.execute("UPDATE state SET replay_time = ?", [start_time.isoformat()])
        connection.execute("DELETE FROM replay_end")
        connection.execute("INSERT INTO replay_end VALUES (?)", [end_time.isoformat()])


def find_replay(workspace: Workspace) -> Replay | None:
    """Return None if the workspace follows the system clock."""
    row = workspace.fetch_optional(
        "SELECT replay_time AS time, (SELECT coalesce(min(step_h), 1) FROM stations) AS step_h, "
        "EXISTS (SELECT * FROM replay_end WHERE end_time <= replay_time) AS has_ended, "
        "EXISTS (SELECT * FROM basins JOIN stations ON basin_id = basins.id "
        "LEFT JOIN polls ON station_id = stations.id "
        "WHERE NOT is_retired AND (requested_count > completed_count OR request_count)) AS is_updating "
        "FROM state WHERE replay_time IS NOT NULL"
    )
    return Replay(**row) if row else None


def advance_replay(workspace: Workspace, actor: str, current_time: datetime) -> datetime:
    """Move the replay on by one step from `current_time`, poll every source, and return the new time."""
    with workspace.transaction() as connection:
        replay = find_replay(workspace)
        if replay is None or replay.has_ended:
            raise ConflictError(Message("schedule.no_replay"))
        if replay.time != current_time:
            raise ConflictError(Message("schedule.replay_moved"))
        time = replay.time + timedelta(hours=replay.step_h)
        connection.execute("UPDATE state SET replay_time = ?", [time.isoformat()])
        request_poll(workspace)
        record_event(workspace, actor, Message("schedule.audit_replay_advanced", time=time))
    return time


def request_backfill(workspace: Workspace, basin_id: int, issue_times: Iterable[datetime]) -> None:
    """Have the scheduler compute the basin's forecasts from `issue_times`, when no cycle is due."""
    with workspace.transaction(is_visible=False) as connection:
        values = [(basin_id, time.isoformat()) for time in issue_times]
        connection.executemany("REPLACE INTO backfill_requests VALUES (?, ?)", values)


def claim_backfill_request(workspace: Workspace) -> tuple[int, datetime] | None:
    """Remove the request with the latest issue time, and return its basin's id and that time."""
    row = workspace.fetch_optional("SELECT basin_id, issued FROM backfill_requests ORDER BY issued DESC LIMIT 1")
    if row is None:
        return None
    with workspace.transaction(is_visible=False) as connection:
        connection.execute("DELETE FROM backfill_requests WHERE basin_id = ? AND issued = ?", tuple(row))
    return row["basin_id"], datetime.fromisoformat(row["issued"])


def run_backfill(workspace: Workspace, basin_id: int, issued: datetime) -> None:
    """Add the forecast that a cycle at `issued` would have made to the earlier forecasts. A failure adds none."""
    basin = get_basin(workspace, basin_id)
    options = replace(build_options(workspace), at=pd.Timestamp(issued), now=None)
    try:
        forecasts = {
            station_id: build_station_forecast(forecast, version_id=basin.version_id or 0)
            for station_id, forecast in issue_forecasts(
                workspace, basin, Scenario(), commit=False, options=options
            ).items()
        }
    except Exception as error:
        describe_failure(error)
        return
    with workspace.transaction():
        for station_id, forecast in forecasts.items():
            store_earlier_forecast(workspace, station_id, forecast)
