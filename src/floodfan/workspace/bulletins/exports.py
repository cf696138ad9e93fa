"""The export of an issued bulletin to the databases of its stations' sources, and the record of each attempt."""

import logging
import threading
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from floodfan.domain.basin_config import DatabaseConfig
from floodfan.domain.staleness import compute_max_age_h
from floodfan.exchange.exported_forecast import PRODUCT_NAME, ExportedForecast, parse_warnings
from floodfan.exchange.regulated_forecast import RegulatedForecast
from floodfan.operations.archive import open_archive
from floodfan.operations.stored_forecasts import read_stored_forecast
from floodfan.reports.formatting import join_sentences
from floodfan.reports.summaries.verdict import Caution, ForecastStatus, WarningCode
from floodfan.utils.errors import InputError, require_extra
from floodfan.utils.messages import Message, using_language
from floodfan.workspace.alerts import raise_alert
from floodfan.workspace.audit import SYSTEM_ACTOR
from floodfan.workspace.bulletins.adjustments import Section, describe_color
from floodfan.workspace.bulletins.documents import describe_condition
from floodfan.workspace.bulletins.life_cycle import get_mode
from floodfan.workspace.bulletins.records import (
    Bulletin,
    BulletinEntry,
    get_bulletin,
    record_bulletin_event,
    select_entries,
)
from floodfan.workspace.forecasts import describe_failure
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.overview import UNRELIABLE_CONDITIONS
from floodfan.workspace.sources import find_source_config
from floodfan.workspace.stations import get_station, get_station_archive
from floodfan.workspace.store import Workspace, get_utc_time

ISSUED_PLAN = f"{PRODUCT_NAME}-issued"
MODEL_PLAN = f"{PRODUCT_NAME}-model"

_LOCK_NAME = ".export.lock"
_LOCK_TIMEOUT_S = 20
_MAX_LISTED_COUNT = 20
_CHECK_INTERVAL_S = 5
# The latest bulletin of each station whose last successful export was that of another.
_SELECT_OVERDUE_IDS = """
    SELECT DISTINCT latest_bulletins.bulletin_id FROM (
        SELECT station_id, bulletin_id, max(id) FROM bulletin_exports JOIN bulletin_stations USING (bulletin_id)
        WHERE outcome = 'succeeded' GROUP BY station_id
    ) AS exported
    JOIN bulletin_supersessions USING (bulletin_id, station_id) JOIN latest_bulletins USING (station_id)
"""

_logger = logging.getLogger(__name__)


class ExportAttempt(Model):
    id: int
    bulletin_id: int
    actor: str
    created_utc: datetime
    outcome: Literal["started", "succeeded", "failed"]  # it stays "started" if the server was stopped
    text: LocalizedText


def export_bulletin(workspace: Workspace, actor: str, bulletin_id: int) -> ExportAttempt:
    """Write the stations for which the bulletin is in force. A failure is recorded, and raised as InputError.

    Exports run one at a time, so that a bulletin is never written after its successor.
    """
    try:
        with FileLock(workspace.directory / _LOCK_NAME, timeout=_LOCK_TIMEOUT_S):
            return _run_attempt(workspace, actor, get_bulletin(workspace, bulletin_id))
    except Timeout:
        raise ConflictError(Message("issuing.export_busy")) from None


def run_exporter(workspace: Workspace, stop_event: threading.Event) -> None:
    """Call `export_successors` until `stop_event` is set. It needs a thread of its own, since a database may hang."""
    while not stop_event.wait(_CHECK_INTERVAL_S):
        try:
            export_successors(workspace)
        except Exception:
            _logger.exception("export_successors failed")


def export_successors(workspace: Workspace) -> None:
    """Export each bulletin in force whose predecessor is still the latest in a database.

    A failure raises an alert, and is retried after the poll interval.
    """
    retry_utc = get_utc_time() - timedelta(minutes=workspace.settings.poll_minutes)
    for entry in select_entries(workspace, f"id IN ({_SELECT_OVERDUE_IDS})"):
        attempts = list_exports(workspace, entry.id)
        if find_export_refusal(workspace, entry) or (attempts and attempts[0].created_utc > retry_utc):
            continue
        try:
            export_bulletin(workspace, SYSTEM_ACTOR, entry.id)
        except ConflictError:  # it has been superseded meanwhile, or another export is running
            continue
        except InputError as error:
            if not any(attempt.actor == SYSTEM_ACTOR and attempt.outcome == "failed" for attempt in attempts):
                message = Message("issuing.alert_export_failed", bulletin=entry.describe(), cause=error.message)
                raise_alert(workspace, "export_failed", LocalizedText.render(message))


def list_exports(workspace: Workspace, bulletin_id: int) -> list[ExportAttempt]:
    """Return the latest attempts, the latest first."""
    query = "SELECT * FROM bulletin_exports WHERE bulletin_id = ? ORDER BY id DESC LIMIT ?"
    return [
        ExportAttempt.model_validate(dict(row) | {"text": LocalizedText.model_validate_json(row["text"])})
        for row in workspace.fetch_all(query, bulletin_id, _MAX_LISTED_COUNT)
    ]


def find_export_refusal(workspace: Workspace, bulletin: BulletinEntry) -> Message | None:
    """Return why a database must not receive `bulletin`, if it must not."""
    if bulletin.mode != "operational" or get_mode(workspace) != "operational":
        return Message("issuing.export_not_operational")
    return None if bulletin.status == "issued" else Message("issuing.export_not_in_force")


def is_export_overdue(workspace: Workspace, bulletin: Bulletin) -> bool:
    """Return whether `bulletin` is in force, but the last export for one of its stations was of another bulletin."""
    return bulletin.status == "issued" and bulletin.id in (row[0] for row in workspace.fetch_all(_SELECT_OVERDUE_IDS))


def _run_attempt(workspace: Workspace, actor: str, bulletin: Bulletin) -> ExportAttempt:
    if refusal := find_export_refusal(workspace, bulletin):
        raise ConflictError(refusal)
    text = LocalizedText.render(Message("issuing.export_unfinished")).model_dump_json()
    with workspace.transaction() as connection:
        (attempt_id,) = connection.execute(
            "INSERT INTO bulletin_exports VALUES (NULL, ?, ?, ?, 'started', ?) RETURNING id",
            [bulletin.id, actor, get_utc_time().isoformat(), text],
        ).fetchone()
    try:
        # One language for all users, since a text in another would make a repeat differ from the stored issue.
        with using_language(workspace.settings.language or "en"):
            result = join_sentences(*_write_bulletin(workspace, bulletin))
        outcome = "succeeded"
    except Exception as error:
        result = describe_failure(error)
        outcome = "failed"
    result = workspace.hide_directory(result)
    result_text = LocalizedText.render(result)
    is_retry = actor == SYSTEM_ACTOR and result_text in [past.text for past in list_exports(workspace, bulletin.id)]
    with workspace.transaction() as connection:
        values = outcome, result_text.model_dump_json(), attempt_id
        connection.execute("UPDATE bulletin_exports SET outcome = ?, text = ? WHERE id = ?", values)
        if not is_retry:  # which would fill the bulletin's history
            message = Message(f"issuing.audit_export_{outcome}", bulletin=bulletin.describe(), result=result)
            record_bulletin_event(workspace, actor, bulletin, message)
    if outcome == "failed":
        raise InputError(result)
    return list_exports(workspace, bulletin.id)[0]


def _write_bulletin(workspace: Workspace, bulletin: Bulletin) -> list[Message]:
    with require_extra("database", Message("exchange.database_feature")):
        from floodfan.exchange.bureau import DatabaseExport, Sender, write_to_databases

    exports = []
    for station in bulletin.stations:
        if station.successor or station.is_expired:
            continue
        section = bulletin.content.get_section(station.station_id)
        database, code = _get_destination(workspace, section)
        model = _read_model_forecast(workspace, bulletin, section)
        issued = _apply_adjustment(section, model)
        number = bulletin.describe()
        color = describe_color(station.color)
        reference_code = "issuing.reference_adjusted" if station.is_adjusted else "issuing.reference"
        for plan, forecast, reference in (
            (ISSUED_PLAN, issued, Message(reference_code, bulletin=number, color=color)),
            (MODEL_PLAN, model, Message("issuing.reference_model", bulletin=number)),
        ):
            regulated = _build_regulated_forecast(section, forecast, is_issued=plan == ISSUED_PLAN)
            sender = Sender(code, PRODUCT_NAME, plan)
            exports.append(DatabaseExport(section.name, database, sender, forecast, regulated, str(reference)))
    return write_to_databases(exports, workspace.directory)


def _get_destination(workspace: Workspace, section: Section) -> tuple[DatabaseConfig, str]:
    """Return the database of the station's source, and the station's code in it."""
    config = find_source_config(workspace, section.station_id)
    if config and (database := config.database) and (code := database.reservoir or database.river):
        return database, code
    raise InputError(Message("issuing.export_no_database", station=section.name))


def _read_model_forecast(workspace: Workspace, bulletin: Bulletin, section: Section) -> ExportedForecast:
    """Return the archived cycle that `section` copied, with the bulletin's warnings added to its own."""
    summary = section.forecast.summary
    number = section.forecast.cycle_number or 0
    with open_archive(
        get_station_archive(workspace, get_station(workspace, section.station_id)), writing=False
    ) as tables:
        cycle = tables.find_cycle(number)
        if cycle is None or datetime.fromisoformat(cycle.issued) != summary.issued:
            raise InputError(Message("issuing.export_cycle_missing", station=section.name, number=number))
        stored = read_stored_forecast(tables, number, cycle)
    cautions = parse_warnings(stored.summary)
    condition = "stale" if _was_stale_at_issue(bulletin, section) else section.condition
    if condition in UNRELIABLE_CONDITIONS:
        code = WarningCode.STALE_DATA if condition == "stale" else WarningCode.UNCLASSIFIED
        cautions.append(Caution(code, describe_condition(section, condition, summary.observed_until)))
    cautions += [Caution(WarningCode.UNCLASSIFIED, Message.from_text(str(text))) for text in bulletin.document.warnings]
    step_ends = pd.DatetimeIndex(section.forecast.times[1:]) + (summary.basis_time - summary.issued)

    def select_quantiles(table: pd.DataFrame) -> pd.DataFrame:
        return table.filter(regex=r"^q[\d.]+$").astype(float).set_axis(step_ends)

    return ExportedForecast(
        basin_name=section.name,
        version=stored.summary[PRODUCT_NAME],
        basis_time=pd.Timestamp(summary.basis_time),
        step_h=summary.step_h,
        utc_offset_h=summary.utc_offset_h,
        future_rain=stored.rain,
        median_rain_mm=float(stored.summary["rain_mm"]["q50"]),
        verdict_messages=(),
        flow_m3s=select_quantiles(stored.table),
        level_m=None if stored.level_table is None else select_quantiles(stored.level_table),
        members_m3s=None,
        status=ForecastStatus.from_cautions(cautions),
    )


def _was_stale_at_issue(bulletin: Bulletin, section: Section) -> bool:
    summary = section.forecast.summary
    issued_time = bulletin.content.issued_time
    if summary.utc_offset_h is not None or issued_time is None:
        issued_time = bulletin.changed_utc.replace(tzinfo=None) + timedelta(hours=summary.utc_offset_h or 0)
    return issued_time - summary.observed_until > timedelta(hours=compute_max_age_h(summary.step_h))


def _apply_adjustment(section: Section, model: ExportedForecast) -> ExportedForecast:
    """An adjusted hydrograph has no quantiles but the median, since the model's do not describe it."""
    if section.has_pool or not section.adjustment.changes_hydrograph:
        return model
    flow_m3s, level_m = (
        pd.DataFrame({"q50": section.compute_hydrograph(quantity)[1:]}, model.flow_m3s.index)
        for quantity in ("flow_m3s", "level_m")
    )
    return replace(model, flow_m3s=flow_m3s, level_m=level_m if section.forecast.curve else None)


def _build_regulated_forecast(
    section: Section, forecast: ExportedForecast, *, is_issued: bool
) -> RegulatedForecast | None:
    """The archive has no pool, so its values come from the bulletin's own copy."""
    if not section.has_pool:
        return None
    fan = section.forecast.fans[0]
    is_adjusted = is_issued and section.adjustment.changes_hydrograph
    values = section.compute_hydrograph(fan.quantity) if is_adjusted else np.array(fan.median, float)
    columns = {
        "level_m": values[1:] if section.forecast.curve else np.nan,
        "storage_m3": 1e6 * section.convert_to_base(fan.quantity, values[1:]),
        "release_m3s": section.forecast.find_fan("release_m3s").median[1:],
    }
    return RegulatedForecast(
        name=section.name,
        basis_time=forecast.basis_time,
        utc_offset_h=forecast.utc_offset_h,
        table=pd.DataFrame(columns, forecast.flow_m3s.index),
        status=forecast.status,
    )
