"""The handover of a shift: a frozen summary and a note, which the incoming forecaster acknowledges."""

import json
import sqlite3
from datetime import datetime, timedelta

from floodfan.utils.messages import Message
from floodfan.workspace.alerts import OpenAlerts, list_open_alerts
from floodfan.workspace.audit import AuditEvent, record_event
from floodfan.workspace.bulletins.records import OPEN_STATES, BulletinEntry, list_bulletins, select_entries
from floodfan.workspace.models import ConflictError, LocalizedText, Model, PermissionDeniedError
from floodfan.workspace.overview import WARNING_COLORS, StationState, list_station_states
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.signers import Signer
from floodfan.workspace.store import Workspace, get_utc_time

MAX_ITEM_COUNT = 100  # of each list of a snapshot; its counts are complete

_FIRST_SHIFT = timedelta(hours=24)
_CHANGE_CODES = tuple(
    f"workspace.audit_{name}"
    for name in (
        *("correct", "reject", "accept", "restore", "correction_kept", "correction_replaced"),
        *("adopted", "withdrawn", "lapsed"),
    )
)
_ENTRY_COLUMNS = "id, created_utc, author, note, recipient, acknowledged_utc"


class AdoptedWhatIf(Model):
    basin_name: str
    description: LocalizedText


class ShiftSnapshot(Model):
    start_utc: datetime  # the time of the previous handover, or else a day earlier
    station_time: datetime  # at which it was taken
    stations: list[StationState]  # with a warning colour or an unreliable forecast, the most dangerous first
    station_count: int
    open_bulletins: list[BulletinEntry]
    open_count: int
    issued_bulletins: list[BulletinEntry]  # in the shift
    issued_count: int
    adopted_what_ifs: list[AdoptedWhatIf]  # in effect
    changes: list[AuditEvent]  # edits of observations and adoptions of what-ifs in the shift, the latest first
    change_count: int
    open_alerts: OpenAlerts | None = None  # None in a handover of format 1


class HandoverEntry(Model):
    id: int
    created_utc: datetime
    author: Signer
    note: str
    recipient: Signer | None  # who acknowledged it
    acknowledged_utc: datetime | None


class Handover(HandoverEntry):
    snapshot: ShiftSnapshot


def take_snapshot(workspace: Workspace) -> ShiftSnapshot:
    """Return the summary of the present shift."""
    if previous := workspace.fetch_optional(
        "SELECT created_utc, last_audit_id FROM handovers ORDER BY id DESC LIMIT 1"
    ):
        start_utc, start_id = previous
    else:
        start_utc = (get_utc_time() - _FIRST_SHIFT).isoformat()
        query = "SELECT coalesce((SELECT id FROM audit WHERE created_utc < ? ORDER BY id DESC LIMIT 1), 0)"
        (start_id,) = workspace.fetch_one(query, start_utc)
    stations = [
        state for state in list_station_states(workspace) if state.color in WARNING_COLORS or state.is_unreliable
    ]
    issued_ids = (
        "SELECT DISTINCT bulletin_id FROM audit CROSS JOIN bulletin_events ON audit_id = audit.id "
        "WHERE audit.id > ? AND code = 'issuing.audit_issued'"
    )
    changes = f"FROM audit WHERE id > ? AND code IN {_CHANGE_CODES}"
    change_rows = workspace.fetch_all(f"SELECT * {changes} ORDER BY id DESC LIMIT ?", start_id, MAX_ITEM_COUNT)
    adopted_rows = workspace.fetch_all(
        "SELECT name, scenario FROM basins JOIN what_ifs ON what_ifs.id = adopted_id ORDER BY name"
    )
    return ShiftSnapshot(
        start_utc=start_utc,
        station_time=workspace.get_clock().get_station_time().replace(second=0, microsecond=0),
        stations=stations[:MAX_ITEM_COUNT],
        station_count=len(stations),
        open_bulletins=list_bulletins(workspace, "open", limit=MAX_ITEM_COUNT),
        open_count=workspace.fetch_one(f"SELECT count(*) FROM bulletins WHERE state IN {OPEN_STATES}")[0],
        issued_bulletins=select_entries(
            workspace, f"id IN ({issued_ids}) ORDER BY year DESC, number DESC LIMIT ?", start_id, MAX_ITEM_COUNT
        ),
        issued_count=workspace.fetch_one(f"SELECT count(*) FROM ({issued_ids})", start_id)[0],
        adopted_what_ifs=[
            AdoptedWhatIf(
                basin_name=name, description=LocalizedText.render(Scenario.model_validate_json(scenario).describe())
            )
            for name, scenario in adopted_rows
        ],
        changes=list(map(AuditEvent.from_row, change_rows)),
        change_count=workspace.fetch_one(f"SELECT count(*) {changes}", start_id)[0],
        open_alerts=list_open_alerts(workspace, MAX_ITEM_COUNT),
    )


def create_handover(workspace: Workspace, signer: Signer, note: str = "") -> Handover:
    """End the shift: store its summary with `note`."""
    signer.require_name()
    with workspace.transaction() as connection:
        values = get_utc_time().isoformat(), signer.model_dump_json(), note, take_snapshot(workspace).model_dump_json()
        (handover_id,) = connection.execute(
            "INSERT INTO handovers VALUES (NULL, ?, (SELECT coalesce(max(id), 0) FROM audit), ?, ?, NULL, NULL, ?) "
            "RETURNING id",
            values,
        ).fetchone()
        record_event(workspace, signer.actor, Message("issuing.audit_handed_over", id=handover_id))
    return get_handover(workspace, handover_id)


def acknowledge_handover(workspace: Workspace, signer: Signer, handover_id: int) -> Handover:
    """Take over the shift, as someone other than the handover's author."""
    signer.require_name()
    with workspace.transaction() as connection:
        handover = get_handover(workspace, handover_id)
        if handover.recipient:
            raise ConflictError(Message("issuing.already_acknowledged", name=handover.recipient.name))
        if signer.has_same_name(handover.author):
            raise PermissionDeniedError(Message("issuing.recipient_is_author"))
        values = signer.model_dump_json(), get_utc_time().isoformat(), handover_id
        connection.execute("UPDATE handovers SET recipient = ?, acknowledged_utc = ? WHERE id = ?", values)
        record_event(workspace, signer.actor, Message("issuing.audit_acknowledged", id=handover_id))
    return get_handover(workspace, handover_id)


def get_handover(workspace: Workspace, handover_id: int) -> Handover:
    row = workspace.fetch_one(f"SELECT {_ENTRY_COLUMNS}, snapshot FROM handovers WHERE id = ?", handover_id)
    return Handover.model_validate(_parse_row(row))


def list_handovers(workspace: Workspace, *, offset: int = 0, limit: int = 50) -> list[HandoverEntry]:
    """Return the latest first."""
    rows = workspace.fetch_all(
        f"SELECT {_ENTRY_COLUMNS} FROM handovers ORDER BY id DESC LIMIT ? OFFSET ?", limit, offset
    )
    return [HandoverEntry.model_validate(_parse_row(row)) for row in rows]


def _parse_row(row: sqlite3.Row) -> dict[str, object]:
    json_names = "author", "recipient", "snapshot"
    return {name: json.loads(value) if value and name in json_names else value for name, value in dict(row).items()}
