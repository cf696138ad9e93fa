"""Bulletins as they are stored, and the queries that read them."""

import json
import sqlite3
from datetime import datetime
from typing import Literal

from floodfan.utils.messages import Message
from floodfan.workspace.audit import AuditEvent, record_event
from floodfan.workspace.bulletins.documents import BulletinContent, BulletinDocument, Mode, SectionSummary
from floodfan.workspace.models import Model
from floodfan.workspace.store import Clock, Workspace

type Status = Literal["draft", "returned", "approved", "issued", "expired", "superseded", "discarded"]
"""`issued`: in force for at least one station. `expired`: its horizon has passed, and it has no successor."""
type Selection = Literal["all", "open", "issued"]

OPEN_STATES = "draft", "returned", "approved"

_ENTRY_COLUMNS = "id, basin_id, state, revision, changed_utc, year, number, mode"
_CONDITIONS = {"all": "1", "open": f"state IN {OPEN_STATES}", "issued": "state = 'issued'"}
_MAX_HISTORY_COUNT = 200


class BulletinReference(Model):
    id: int
    year: int
    number: int

    def describe(self) -> Message:
        return Message("issuing.number", year=self.year, number=self.number)


class StationEntry(SectionSummary):
    successor: BulletinReference | None  # the bulletin that superseded this one for the station
    is_expired: bool


class BulletinEntry(Model):
    """A row of a list."""

    id: int
    basin_id: int
    status: Status
    revision: int  # every change names the revision that it was made on
    changed_utc: datetime
    year: int | None
    number: int | None
    mode: Mode
    stations: list[StationEntry]  # the most severe colour first

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATES

    def describe(self) -> Message:
        if self.number:
            return Message("issuing.number", year=self.year, number=self.number)
        return Message("issuing.draft_id", id=self.id)

    def list_marks(self) -> list[Message]:
        """Return the reasons why it is not a bulletin in force, which every rendering must state."""
        marks = [] if self.mode == "operational" else [Message(f"issuing.mark_{self.mode}")]
        if self.number is None:
            return [Message("issuing.mark_discarded" if self.status == "discarded" else "issuing.mark_draft"), *marks]
        successors = {station.name: station.successor.describe() for station in self.stations if station.successor}
        if self.status == "superseded":
            return [Message("issuing.mark_superseded", successors=list(dict.fromkeys(successors.values()))), *marks]
        partial_marks = [
            Message("issuing.mark_partly_superseded", station=name, successor=successor)
            for name, successor in successors.items()
        ]
        return [*([Message("issuing.mark_expired")] if self.status == "expired" else []), *marks, *partial_marks]


class Bulletin(BulletinEntry):
    content: BulletinContent
    document: BulletinDocument


def get_bulletin(workspace: Workspace, bulletin_id: int) -> Bulletin:
    row = workspace.fetch_one(f"SELECT {_ENTRY_COLUMNS}, content, document FROM bulletins WHERE id = ?", bulletin_id)
    return Bulletin(
        **dict(_build_entry(workspace, row, workspace.get_clock())),
        content=BulletinContent.model_validate_json(row["content"]),
        document=BulletinDocument.model_validate_json(row["document"]),
    )


def list_bulletins(
    workspace: Workspace,
    selection: Selection = "all",
    *,
    station_id: int | None = None,
    offset: int = 0,
    limit: int = 50,
) -> list[BulletinEntry]:
    """Return the latest first: issued ones by their number, and any other selection by its creation."""
    condition = _CONDITIONS[selection]
    parameters = [limit, offset]
    if station_id is not None:
        condition += " AND id IN (SELECT bulletin_id FROM bulletin_stations WHERE station_id = ?)"
        parameters.insert(0, station_id)
    order = "year DESC, number DESC" if selection == "issued" else "id DESC"
    return select_entries(workspace, f"{condition} ORDER BY {order} LIMIT ? OFFSET ?", *parameters)


def find_latest_bulletin(workspace: Workspace, station_id: int) -> BulletinEntry | None:
    """Return the bulletin that was last issued for the station. It is in force unless it has expired."""
    condition = "id IN (SELECT bulletin_id FROM latest_bulletins WHERE station_id = ?)"
    return next(iter(select_entries(workspace, condition, station_id)), None)


def get_last_number(workspace: Workspace, year: int) -> int:
    """Return the number of the last bulletin that was issued in `year`, or 0."""
    return int(
        workspace.fetch_one("SELECT coalesce(max(number), 0) FROM used_bulletin_numbers WHERE year = ?", year)[0]
    )


def select_entries(workspace: Workspace, condition: str, *parameters: object) -> list[BulletinEntry]:
    """Return the rows of the table `bulletins` that meet the SQL `condition`."""
    clock = workspace.get_clock()
    rows = workspace.fetch_all(f"SELECT {_ENTRY_COLUMNS} FROM bulletins WHERE {condition}", *parameters)
    return [_build_entry(workspace, row, clock) for row in rows]


def list_history(workspace: Workspace, bulletin_id: int) -> list[AuditEvent]:
    """Return the bulletin's audit events, the latest first. They hold every text that was ever saved in it."""
    query = "SELECT audit.* FROM bulletin_events JOIN audit ON id = audit_id WHERE bulletin_id = ? ORDER BY id DESC"
    return list(map(AuditEvent.from_row, workspace.fetch_all(f"{query} LIMIT ?", bulletin_id, _MAX_HISTORY_COUNT)))


def record_bulletin_event(
    workspace: Workspace,
    actor: str,
    bulletin: BulletinEntry,
    message: Message,
    *,
    station_id: int | None = None,
    reason: str = "",
) -> None:
    """Append an audit event to the bulletin's history. By default its station is the bulletin's, if that has one."""
    if len(bulletin.stations) == 1:
        station_id = bulletin.stations[0].station_id
    with workspace.transaction() as connection:
        record_event(workspace, actor, message, station_id=station_id, reason=reason)
        connection.execute("INSERT INTO bulletin_events VALUES (?, last_insert_rowid())", [bulletin.id])


def _build_entry(workspace: Workspace, row: sqlite3.Row, clock: Clock) -> BulletinEntry:
    stations = []
    for summary, successor_id, year, number in workspace.fetch_all(
        "SELECT summary, id, year, number FROM bulletin_stations LEFT JOIN bulletin_supersessions "
        "USING (bulletin_id, station_id) LEFT JOIN bulletins ON id = successor_id WHERE bulletin_id = ? "
        "ORDER BY bulletin_stations.rowid",
        row["id"],
    ):
        values = json.loads(summary)
        is_expired = clock.get_station_time(values["utc_offset_h"]) > datetime.fromisoformat(values["valid_until"])
        successor = successor_id and BulletinReference(id=successor_id, year=year, number=number)
        stations.append(StationEntry(**values, successor=successor, is_expired=is_expired))
    status = row["state"]
    if status == "issued" and all(station.successor or station.is_expired for station in stations):
        status = "superseded" if all(station.successor for station in stations) else "expired"
    values = {name: row[name] for name in BulletinEntry.model_fields.keys() - {"status", "stations"}}
    return BulletinEntry(**values, status=status, stations=stations)
