"""The state of each station's source, inbox and cycle, and forecasters' requests to run them now."""

import json
from collections import defaultdict
from datetime import datetime
from pathlib import PurePath

from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.services import ServiceStatus, get_service_statuses
from floodfan.workspace.sources import get_inbox_name, request_poll
from floodfan.workspace.stations import BasinEntry, get_basin, request_cycle
from floodfan.workspace.store import Workspace

_MAX_LISTED_FILE_COUNT = 3


class RefusedFile(Model):
    name: str
    error: LocalizedText


class StationCycleStatus(Model):
    id: int
    name: str
    basin_id: int
    basin_name: str
    source_name: str | None  # of the file or directory that the operator named
    inbox: str  # its path within the workspace
    polled_utc: datetime | None
    delivered_utc: datetime | None  # of its last new value, from its source, its inbox or the API
    cycled_utc: datetime | None
    is_poll_due: bool  # by a request, and not by the schedule
    is_cycle_due: bool
    source_error: LocalizedText | None
    cycle_error: LocalizedText | None
    refused_file_count: int
    refused_files: list[RefusedFile]  # the latest few in its inbox

    @property
    def has_error(self) -> bool:
        return bool(self.source_error or self.cycle_error or self.refused_file_count)


class CycleStatus(Model):
    services: list[ServiceStatus]  # those that have been started
    due_cycle_count: int  # of basins
    urgent_cycle_count: int
    outbox_count: int  # of alerts that the webhook has yet to accept
    stations: list[StationCycleStatus]  # those with an error first


def get_cycle_status(workspace: Workspace) -> CycleStatus:
    refused_rows = defaultdict(list)
    query = "SELECT station_id, name, error FROM inbox_files WHERE error IS NOT NULL ORDER BY found_utc DESC"
    for row in workspace.fetch_all(query):
        refused_rows[row["station_id"]].append(row)
    stations = []
    for row in workspace.fetch_all(
        "SELECT stations.id, stations.name, stations.basin_id, basins.name AS basin_name, path AS source_name, "
        "polled_utc, delivered_utc, cycled_utc, coalesce(request_count, 0) > 0 AS is_poll_due, "
        "requested_count > completed_count AS is_cycle_due, polls.error AS source_error, "
        "(SELECT error FROM station_errors WHERE station_id = stations.id) AS cycle_error "
        "FROM stations JOIN basins ON basins.id = stations.basin_id LEFT JOIN sources ON sources.basin_id = basins.id "
        "LEFT JOIN polls ON polls.station_id = stations.id LEFT JOIN deliveries ON deliveries.station_id = stations.id "
        "WHERE NOT is_retired ORDER BY basins.name, stations.id"
    ):
        files = refused_rows.get(row["id"], [])
        values = dict(row) | {name: row[name] and json.loads(row[name]) for name in ("source_error", "cycle_error")}
        values["source_name"] = row["source_name"] and PurePath(row["source_name"]).name
        listed_files = [
            RefusedFile(name=name, error=json.loads(error)) for _, name, error in files[:_MAX_LISTED_FILE_COUNT]
        ]
        inbox = get_inbox_name(row["id"], row["name"])
        stations.append(
            StationCycleStatus(**values, inbox=inbox, refused_file_count=len(files), refused_files=listed_files)
        )
    due_count, urgent_count = workspace.fetch_one(
        "SELECT count(*), coalesce(sum(is_urgent), 0) FROM basins "
        "WHERE requested_count > completed_count AND version_id AND NOT is_retired"
    )
    return CycleStatus(
        services=list(get_service_statuses(workspace).values()),
        due_cycle_count=due_count,
        urgent_cycle_count=urgent_count,
        outbox_count=workspace.fetch_one("SELECT count(*) FROM outbox")[0],
        stations=sorted(stations, key=lambda station: not station.has_error),
    )


def request_run(workspace: Workspace, actor: str, basin_id: int) -> BasinEntry:
    """Poll the basin's source, read its refused inbox files again, and run its cycle before others."""
    with workspace.transaction() as connection:
        basin = get_basin(workspace, basin_id)
        if not basin.is_on_duty:
            raise ConflictError(Message("schedule.not_on_duty", basin=basin.name))
        connection.execute(
            "UPDATE inbox_files SET fingerprint = '' "
            "WHERE error IS NOT NULL AND station_id IN (SELECT id FROM stations WHERE basin_id = ?)",
            [basin_id],
        )
        request_poll(workspace, basin_id)
        request_cycle(workspace, basin_id, is_urgent=True)
        record_event(workspace, actor, Message("schedule.audit_run_requested", basin=basin.name))
    return get_basin(workspace, basin_id)


def request_all_polls(workspace: Workspace, actor: str) -> None:
    """Poll every source. A cycle follows wherever there is a new value."""
    with workspace.transaction():
        request_poll(workspace)
        record_event(workspace, actor, Message("schedule.audit_polls_requested"))
