"""Alerts: changes that a forecaster must see. Each is raised once, and stays open until it is acknowledged.

They come from comparing each station's state with the one stored at the last comparison, so a change is found
whatever caused it, and also across a restart.
"""

import json
import sqlite3
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from floodfan.utils.messages import Message, using_language
from floodfan.workspace.audit import AuditEvent, record_event
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.overview import WARNING_COLORS, StationState, get_station_state, list_station_states
from floodfan.workspace.station_forecasts import Color
from floodfan.workspace.stations import MAX_STATION_COUNT
from floodfan.workspace.store import Workspace, get_utc_time

type AlertKind = Literal[
    "color_raised",
    "color_lowered",
    "failed",
    "stale",
    "clock_mismatch",
    "source_silent",
    "source_failed",
    "file_refused",
    "what_if_lapsed",
    "correction_replaced",
    "export_failed",
    "cluster_lost",
]

_MIN_FAILURE_COUNT = 2  # of consecutive polls, so that one lost connection raises nothing
_SEVERITIES: dict[AlertKind, int] = {"color_lowered": 0, "cluster_lost": 1, "what_if_lapsed": 1, "file_refused": 1}
_FAULT_SEVERITY = 2  # of the other kinds. A raised colour is above it
_KINDS_BY_EVENT_CODE: dict[str, AlertKind] = {
    "workspace.audit_lapsed": "what_if_lapsed",
    "workspace.audit_correction_replaced": "correction_replaced",
}


class Alert(Model):
    id: int
    created_utc: datetime
    kind: AlertKind
    severity: int  # orders alerts: the higher, the more urgent
    station_id: int | None
    station_name: str | None
    color: Color | None  # the new one, for a change of colour
    text: LocalizedText
    acknowledged_utc: datetime | None
    acknowledged_by: str | None

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**dict(row) | {"text": json.loads(row["text"])})


class OpenAlerts(Model):
    count: int
    last_id: int  # the latest one's, or 0
    alerts: list[Alert]  # the most urgent first; there may be fewer than `count`


class _AlertState(Model):
    """What has been reported of a station."""

    color: Color | None = None  # a warning colour
    doubted_issue: datetime | None = None  # of the first forecast that lost `color` to a doubt
    faults: frozenset[str] = frozenset()


class _Feed(NamedTuple):
    """A station's source and inbox."""

    has_source: bool = False
    is_unpolled: bool = False
    failure_count: int = 0
    source_error: str | None = None
    inbox_error: str | None = None


def update_alerts(workspace: Workspace) -> list[StationState]:
    """Raise an alert for each change since the last call. Return the states that were compared."""
    states = list_station_states(workspace)
    stored_texts = dict(map(tuple, workspace.fetch_all("SELECT station_id, state FROM alert_states")))
    feeds = _load_feeds(workspace)
    changes = []
    for state in states:
        previous = _parse_state(stored_texts.get(state.id, "{}"))
        feed = feeds.get(state.id, _Feed())
        color, doubted_issue = _determine_color(state, previous)
        faults = _determine_faults(state, feed, previous)
        if (color, doubted_issue, faults) != (previous.color, previous.doubted_issue, previous.faults):
            changes.append(
                (state, feed, previous, _AlertState(color=color, doubted_issue=doubted_issue, faults=faults))
            )
    if changes:
        with workspace.transaction() as connection:
            for state, feed, previous, current in reversed(changes):  # the latest of equal severity is listed first
                connection.execute("REPLACE INTO alert_states VALUES (?, ?)", [state.id, current.model_dump_json()])
                for kind, text in _describe_changes(state, feed, previous, current):
                    raise_alert(workspace, kind, text, state)
    _raise_event_alerts(workspace)
    return states


def raise_alert(workspace: Workspace, kind: AlertKind, text: LocalizedText, state: StationState | None = None) -> None:
    """Store an alert, of the station that has `state` if one is given, and queue it for any webhook."""
    color = state.color if state and kind in ("color_raised", "color_lowered") else None
    severity = _SEVERITIES.get(kind, _FAULT_SEVERITY + _get_color_rank(color))
    with workspace.transaction() as connection:
        cursor = connection.execute(
            "INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
            [
                *(get_utc_time().isoformat(), kind, severity),
                *(state and state.id, state and state.name, color, text.model_dump_json()),
            ],
        )
        if workspace.settings.webhook_url:
            connection.execute("INSERT INTO outbox VALUES (?)", [cursor.lastrowid])


def list_open_alerts(workspace: Workspace, limit: int) -> OpenAlerts:
    """Return the `limit` most urgent alerts that are not acknowledged, and the number of all."""
    count, last_id = workspace.fetch_one(
        "SELECT count(*), coalesce(max(id), 0) FROM alerts INDEXED BY open_alerts WHERE acknowledged_utc IS NULL"
    )
    query = "SELECT * FROM alerts WHERE acknowledged_utc IS NULL AND id <= ? ORDER BY severity DESC, id DESC LIMIT ?"
    rows = workspace.fetch_all(query, last_id, limit) if count else []
    return OpenAlerts(count=count, last_id=last_id, alerts=list(map(Alert.from_row, rows)))


def list_acknowledged_alerts(workspace: Workspace, limit: int) -> list[Alert]:
    """Return the latest `limit` alerts that are acknowledged, the latest first."""
    query = "SELECT * FROM alerts WHERE acknowledged_utc IS NOT NULL ORDER BY id DESC LIMIT ?"
    return list(map(Alert.from_row, workspace.fetch_all(query, limit)))


def acknowledge_alert(workspace: Workspace, actor: str, alert_id: int) -> Alert:
    """Acknowledge one alert. If someone has already, that stands."""
    with workspace.transaction():
        alert = Alert.from_row(workspace.fetch_one("SELECT * FROM alerts WHERE id = ?", alert_id))
        if _mark_acknowledged(workspace, actor, alert_id, alert_id):
            message = Message("schedule.audit_acknowledged", number=alert_id)
            record_event(workspace, actor, message, station_id=alert.station_id)
    return Alert.from_row(workspace.fetch_one("SELECT * FROM alerts WHERE id = ?", alert_id))


def acknowledge_alerts(workspace: Workspace, actor: str, last_id: int) -> int:
    """Acknowledge the open alerts up to `last_id`, and return their number. One that was raised since stays open."""
    with workspace.transaction():
        if count := _mark_acknowledged(workspace, actor, 0, last_id):
            record_event(workspace, actor, Message("schedule.audit_all_acknowledged", count=count))
    return count


def _mark_acknowledged(workspace: Workspace, actor: str, first_id: int, last_id: int) -> int:
    return workspace.connection.execute(
        "UPDATE alerts INDEXED BY open_alerts SET acknowledged_utc = ?, acknowledged_by = ? "
        "WHERE acknowledged_utc IS NULL AND id BETWEEN ? AND ?",
        [get_utc_time().isoformat(), actor, first_id, last_id],
    ).rowcount


@lru_cache(MAX_STATION_COUNT)
def _parse_state(text: str) -> _AlertState:
    return _AlertState.model_validate_json(text)


def _load_feeds(workspace: Workspace) -> dict[int, _Feed]:
    rows = workspace.fetch_all("SELECT station_id, polled_utc IS NULL, failure_count, error FROM polls")
    feeds = {station_id: _Feed(True, *values) for station_id, *values in rows}
    query = "SELECT station_id, error, max(found_utc) FROM inbox_files WHERE error IS NOT NULL GROUP BY station_id"
    for station_id, error, _ in workspace.fetch_all(query):
        feeds[station_id] = feeds.get(station_id, _Feed())._replace(inbox_error=error)
    return feeds


def _get_color_rank(color: str | None) -> int:
    return len(WARNING_COLORS) - WARNING_COLORS.index(color) if color in WARNING_COLORS else 0


def _determine_color(state: StationState, previous: _AlertState) -> tuple[Color | None, datetime | None]:
    """Return the warning colour to report, and `doubted_issue`.

    A doubtful forecast ends a colour only once one from a later issue time agrees, since one bad value can cause it.
    """
    if state.color in WARNING_COLORS:
        return state.color, None
    if previous.color and state.forecast and state.condition != "ok":
        doubted_issue = previous.doubted_issue or state.forecast.issued
        if state.forecast.issued <= doubted_issue:
            return previous.color, doubted_issue
    return None, None


def _determine_faults(state: StationState, feed: _Feed, previous: _AlertState) -> frozenset[str]:
    faults = set()
    is_provisional = state.is_cycle_due or feed.is_unpolled  # observations may be about to reach the forecast
    for condition in "stale", "clock_mismatch":
        is_reported = condition in previous.faults
        is_possible = state.condition in (condition, "failed")  # a failure hides the age of the forecast
        if is_possible if is_reported else state.condition == condition and not is_provisional:
            faults.add(condition)
    if state.condition == "failed":
        faults.add("failed")
    if feed.failure_count >= _MIN_FAILURE_COUNT:
        faults.add("source_failed")
    if feed.inbox_error:
        faults.add("file_refused")
    return frozenset(faults)


def _describe_changes(
    state: StationState, feed: _Feed, previous: _AlertState, current: _AlertState
) -> Iterator[tuple[AlertKind, LocalizedText]]:
    forecast = state.forecast
    if forecast and current.color != previous.color:
        is_raised = _get_color_rank(current.color) > _get_color_rank(previous.color)
        code = "schedule.alert_color_raised" if is_raised else "schedule.alert_color_lowered"
        if previous.color is None:
            code = "schedule.alert_color_new"
        elif current.color is None:
            code = "schedule.alert_color_ended" if state.color == "plain" else "schedule.alert_color_doubted"
        colors = {
            name: Message(f"reports.color_{color}")
            for name, color in (("old", previous.color), ("new", current.color))
            if color
        }
        time = state.add_zone(forecast.basis_time)
        text = _render_text(code, station=state.name, peak=forecast.peak, time=time, **colors)
        yield "color_raised" if is_raised else "color_lowered", text
    new_faults = current.faults - previous.faults
    if "failed" in new_faults:
        yield "failed", _render_text("schedule.alert_failed", station=state.name, cause=state.error)
    if forecast and "stale" in new_faults:
        kind: AlertKind = "source_silent" if feed.has_source and not feed.source_error else "stale"
        yield (
            kind,
            _render_text(f"schedule.alert_{kind}", station=state.name, time=state.add_zone(forecast.observed_until)),
        )
    if "clock_mismatch" in new_faults:
        yield "clock_mismatch", _render_text("schedule.alert_clock_mismatch", station=state.name)
    if feed.source_error and "source_failed" in new_faults:
        cause = LocalizedText.model_validate_json(feed.source_error)
        yield "source_failed", _render_text("schedule.alert_source_failed", station=state.name, cause=cause)
    if feed.inbox_error and "file_refused" in new_faults:
        cause = LocalizedText.model_validate_json(feed.inbox_error)
        yield "file_refused", _render_text("schedule.alert_file_refused", station=state.name, cause=cause)


def _render_text(code: str, **parameters: object) -> LocalizedText:
    """Render a message whose `parameters` may be stored texts."""
    texts = {}
    for language in LocalizedText.model_fields:
        with using_language(language):
            values = {
                key: str(value) if isinstance(value, LocalizedText) else value for key, value in parameters.items()
            }
            texts[language] = str(Message(code, **values))
    return LocalizedText(**texts)


def _raise_event_alerts(workspace: Workspace) -> None:
    """Raise the alert of each new audit event that has one."""
    rows = workspace.fetch_all("SELECT * FROM audit WHERE id > (SELECT last_event_id FROM alert_cursor)")
    if not rows:
        return
    events = [AuditEvent.from_row(row) for row in rows if row["code"] in _KINDS_BY_EVENT_CODE]
    with workspace.transaction(is_visible=bool(events)) as connection:
        connection.execute("UPDATE alert_cursor SET last_event_id = ?", [max(row["id"] for row in rows)])
        for event in events:
            state = get_station_state(workspace, event.station_id) if event.station_id else None
            raise_alert(workspace, _KINDS_BY_EVENT_CODE[event.code], event.text, state)
