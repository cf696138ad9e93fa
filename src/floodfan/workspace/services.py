"""The health of the background services, which is stored so that any page can show it."""

import json
from datetime import datetime, timedelta
from typing import Literal

from floodfan.utils.messages import Message
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.store import Workspace, get_utc_time

type ServiceName = Literal["scheduler", "poller", "cluster", "webhook"]

HEARTBEAT_INTERVAL_S = 10
_MAX_HEARTBEAT_AGE = timedelta(seconds=60)


class ServiceStatus(Model):
    name: ServiceName
    updated_utc: datetime  # its last heartbeat, or for the cluster and the webhook its last use
    error: LocalizedText | None
    has_stopped: bool  # whether its heartbeat is overdue


def record_service_status(workspace: Workspace, name: ServiceName, error: Message | None = None) -> None:
    text = error and LocalizedText.render(error).model_dump_json()
    row = workspace.fetch_optional("SELECT error FROM services WHERE name = ?", name)
    with workspace.transaction(is_visible=(row and row[0]) != text) as connection:
        connection.execute("REPLACE INTO services VALUES (?, ?, ?)", [name, get_utc_time().isoformat(), text])


def get_service_statuses(workspace: Workspace) -> dict[ServiceName, ServiceStatus]:
    """Return the services that have been started, by name."""
    statuses = {}
    for name, updated_text, error in workspace.fetch_all("SELECT name, updated_utc, error FROM services"):
        updated_utc = datetime.fromisoformat(updated_text)
        has_stopped = name in ("scheduler", "poller") and get_utc_time() - updated_utc > _MAX_HEARTBEAT_AGE
        statuses[name] = ServiceStatus(
            name=name, updated_utc=updated_utc, error=error and json.loads(error), has_stopped=has_stopped
        )
    return statuses
