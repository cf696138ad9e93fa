"""The audit log: who changed what, when and why. Its rows can be neither changed nor removed."""

import sqlite3
from datetime import datetime
from typing import Self

from floodfan.utils.messages import Message
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.store import Workspace, get_utc_time

SYSTEM_ACTOR = "floodfan"


class AuditEvent(Model):
    id: int
    created_utc: datetime
    actor: str
    code: str
    station_id: int | None
    text: LocalizedText
    reason: str

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls.model_validate(dict(row) | {"text": LocalizedText.model_validate_json(row["text"])})


def record_event(
    workspace: Workspace, actor: str, message: Message, *, station_id: int | None = None, reason: str = ""
) -> None:
    """Append an event. Call it within the transaction that makes the change, so that neither exists alone."""
    values = (
        get_utc_time().isoformat(),
        actor,
        message.code,
        station_id,
        LocalizedText.render(message).model_dump_json(),
    )
    with workspace.transaction() as connection:
        connection.execute(
            "INSERT INTO audit (created_utc, actor, code, station_id, text, reason) VALUES (?, ?, ?, ?, ?, ?)",
            [*values, reason],
        )


def list_events(
    workspace: Workspace, *, station_id: int | None = None, before_id: int | None = None, limit: int = 100
) -> list[AuditEvent]:
    """Return the latest `limit` events whose id is below `before_id`, the latest first."""
    filters = {"station_id = ?": station_id, "id < ?": before_id}
    filters = {condition: value for condition, value in filters.items() if value is not None}
    query = f"SELECT * FROM audit WHERE {' AND '.join(filters) or 1} ORDER BY id DESC LIMIT ?"
    return list(map(AuditEvent.from_row, workspace.fetch_all(query, *filters.values(), limit)))


def list_station_names(workspace: Workspace) -> dict[int, str]:
    """Return the name of every station that an event may have, also a retired one, by id."""
    query = (
        "SELECT stations.id, iif(is_system, basins.name || ' / ', '') || stations.name "
        "FROM stations JOIN basins ON basins.id = basin_id ORDER BY basins.name, stations.id"
    )
    return {station_id: name for station_id, name in workspace.fetch_all(query)}
