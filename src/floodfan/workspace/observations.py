"""A station's observations: their delivery, their latest values, and forecasters' edits of them.

A correction, and the rejection of a series that quality control does not judge, is a change in the station's archive.
Any other rejection or acceptance is a ruling, which each cycle is given.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import Field, NaiveDatetime, model_validator

from floodfan.domain.basin import SYSTEM_INFLOW, Basin, to_inflow_column
from floodfan.domain.observations import Observations, ObservedSeries, RawSeries, Spans
from floodfan.domain.suspect_values import Ruling, RulingOption, get_ruled_series
from floodfan.domain.timeline import TimeAxis, TimeConvention, from_epoch_s
from floodfan.domain.variables import Variable
from floodfan.forecasting.request import find_issue_row
from floodfan.forecasting.rulings import resolve_rulings
from floodfan.forecasting.scheme import FittedScheme
from floodfan.io.records import is_basin_config
from floodfan.operations.archive import ArchiveTables, open_archive
from floodfan.operations.ingestion import DeliverySource, StoredObservations, build_delivery_reader, store_delivery
from floodfan.preprocessing.merging import enforce_physical_limits
from floodfan.preprocessing.records import extract_observations
from floodfan.storage import cycles as codecs
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import MISSING_VALUE, to_display_time
from floodfan.utils.messages import Message, has_translation
from floodfan.workspace.audit import SYSTEM_ACTOR, record_event
from floodfan.workspace.models import ConflictError, Model, Reason
from floodfan.workspace.station_forecasts import SuspectObservation, Values, to_values
from floodfan.workspace.stations import (
    Station,
    get_basin,
    get_station,
    get_station_archive,
    get_station_context,
    request_cycle,
)
from floodfan.workspace.store import Workspace, get_utc_time
from floodfan.workspace.versions import get_station_schemes, load_published_scheme, read_last_record_row

type ObservationReader = Callable[[], Observations | None]

DEFAULT_STEP_COUNT = 24
MAX_STEP_COUNT = 1000  # that are listed, and so can be edited

_MARGIN_DAYS = 3  # the first steps of a window may lack a total that started before it
_MAX_LABEL_OFFSET = timedelta(days=2)  # from the label of a step to its end
_MAX_EARLIER_YEARS = 80  # before the scheme's record
_OUTLET_SERIES = "level_m", "flow_m3s"
_RESERVOIR_SERIES = "pool_level_m", "storage_m3", "release_m3s", "flow_m3s"


class DeliveryResult(Model):
    change: int  # the archive's last change
    is_new: bool  # whether any value was added or revised


class EditRequest(Model):
    action: Literal["correct", "reject", "accept"]
    series: str = Field(max_length=200)  # a key of `ObservationTable.series`
    time: NaiveDatetime  # a label of `ObservationTable.times`
    value: float | None = Field(default=None, ge=-1e3, le=1e12)  # the correct one
    reason: Reason

    @model_validator(mode="after")
    def _validate_value(self) -> Self:
        if (self.value is None) == (self.action == "correct"):
            raise InputError(Message("workspace.edit_value"))
        return self


class ObservationEdit(Model):
    id: int
    station_id: int
    action: Literal["correct", "reject", "accept"]
    series: str
    time: datetime
    recorded_value: float | None
    corrected_value: float | None
    change: int | None  # in the archive; None for a ruling
    reason: str
    actor: str
    created_utc: datetime
    restored_utc: datetime | None

    def applies_to(self, value: float | None) -> bool:
        """Return whether the edit is in effect where the station now has `value`. A later delivery can supersede it."""
        expected = self.recorded_value if self.change is None else self.corrected_value
        if value is None or expected is None:
            return value is None and expected is None
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=1e-3)


class ObservationTable(Model):
    times: list[datetime]  # the labels of the steps, on the station's clock
    series: dict[str, Values]  # by column of the clean table, with corrections, and with rejected values
    edits: list[ObservationEdit]  # those in effect

    def is_revised(self, suspect: SuspectObservation) -> bool:
        """Return whether the value that `suspect` names has since been edited or replaced."""
        value = dict(zip(self.times, self.series.get(suspect.series, ()), strict=False)).get(suspect.time)
        is_edited = any((edit.series, edit.time) == (suspect.series, suspect.time) for edit in self.edits)
        return is_edited or (value is not None and not math.isclose(value, suspect.value, abs_tol=1e-3))


class _OpenStation(NamedTuple):
    workspace: Workspace
    station: Station
    record: Basin  # the last row of its scheme's
    tables: ArchiveTables

    def load_latest_steps(self, step_count: int) -> Basin:
        """Return the latest `step_count` steps, as a cycle would read them.

        A back-calculated inflow is left out. It is no observation, and changes with the rows around it.
        """
        record = self.record
        snapshot = get_stored_observations(self.workspace, self.station).take_snapshot(
            self.tables, record, self.workspace.get_clock().now
        )
        axis = snapshot.axis
        first_label_s = self.tables.revisions.find_last_end_s() - axis.label_to_end_s
        first_label_s -= (step_count + record.count_steps(days=_MARGIN_DAYS)) * axis.step_s
        first_label_s -= (first_label_s - axis.phase_s) % axis.step_s
        basin = snapshot.load_basin(self.tables.revisions, record, first_label_s)
        if basin.has_pool:
            basin = replace(basin, flow_m3s=np.where(self._find_stated_flows(basin, axis), basin.flow_m3s, np.nan))
        return basin.select_rows(slice(-step_count, None))

    def _find_stated_flows(self, basin: Basin, axis: TimeAxis) -> np.ndarray:
        """Return a mask of the steps of `basin` in which a stored flow ends."""
        ends_s = basin.times.as_unit("s").asi8 + axis.label_to_end_s
        is_stated = np.zeros(len(basin), bool)
        if variable := self.tables.revisions.get_variables().get("flow_m3s"):
            rows = self.tables.revisions.select_current(variable, ends_s[0] - axis.step_s + 1, ends_s[-1])
            is_stated[ends_s.searchsorted(rows.end_s)] = True
        return is_stated


def deliver_observations(
    workspace: Workspace,
    station_id: int,
    source: DeliverySource,
    *,
    actor: str | None = None,
    reason: str = "",
    run_reader: Callable[[ObservationReader], Observations | None] = operator.call,
) -> DeliveryResult:
    """Store new or revised observations, as `forecast --archive` does. If there are any, a cycle becomes due.

    `source` is a table, its path, or the configuration of files or a database. In a replay, later rows are left out.
    The archive records every delivery. That of an `actor` is also audited, if it has a `reason` or revises a value.
    One with a `reason` is a person's, so a feed does not revert it by repeating the values that it replaced.
    `run_reader` calls the function that reads `source`, by default in this process.
    """
    clock = workspace.get_clock()
    until = clock.now if clock.replay_time else None
    with _open_station(workspace, station_id, writing=False) as (_, station, record, tables):
        scheme = _load_scheme(workspace, station)
        digest = codecs.compute_scheme_digest(scheme)
        read_source = build_delivery_reader(tables, scheme.basis, digest, source)
    observations = run_reader(read_source)  # without any lock, since a database or a file server may hang
    with open_archive(get_station_archive(workspace, station), writing=True) as tables:
        last_change = tables.revisions.get_last_change()
        snapshot = store_delivery(
            tables,
            scheme.basis,
            digest,
            source,
            now=clock.now,
            until=until,
            observations=observations,
            is_manual=bool(reason),
        )
        if snapshot.change > last_change:
            # Refuses what no cycle could read, such as a time in the future, before it is committed.
            opened = _OpenStation(workspace, station, record, tables)
            _find_issue_time(opened)
            _validate_first_time(tables, last_change, scheme.record)
            _review_corrections(opened, last_change, is_feed=not reason)
        stored_text = workspace.fetch_one("SELECT context FROM stations WHERE id = ?", station_id)[0]
        context = snapshot.context
        if not is_basin_config(source):
            context = context._replace(config=codecs.decode_context(stored_text).config)
        text = codecs.encode_context(context._replace(name=station.name))
        if snapshot.change > last_change or text != stored_text:
            with workspace.transaction() as connection:
                values = text, codecs.encode_notes(tuple(map(workspace.hide_directory, snapshot.notes))), station_id
                connection.execute("UPDATE stations SET context = ?, notes = ? WHERE id = ?", values)
                request_cycle(workspace, station.basin_id, is_urgent=bool(reason), has_new_input=True)
                if snapshot.change > last_change:
                    delivery = station_id, get_utc_time().isoformat()
                    connection.execute("REPLACE INTO deliveries VALUES (?, ?)", delivery)
                if actor and (
                    reason or any(note.code == "operations.observations_corrected" for note in snapshot.notes)
                ):
                    message = Message("workspace.audit_delivery", station=station.name, change=snapshot.change)
                    record_event(workspace, actor, message, station_id=station_id, reason=reason)
    return DeliveryResult(change=snapshot.change, is_new=snapshot.change > last_change)


def get_stored_observations(workspace: Workspace, station: Station) -> StoredObservations:
    """Return what a cycle needs to forecast from the station's archive."""
    rulings = tuple(
        Ruling("accept" if edit.action == "accept" else "reject", edit.series, pd.Timestamp(edit.time), value)
        for edit in _list_edits(workspace, station.id)
        if edit.change is None and (value := edit.recorded_value) is not None
    )
    (notes,) = workspace.fetch_one("SELECT notes FROM stations WHERE id = ?", station.id)
    return StoredObservations(get_station_context(workspace, station), codecs.decode_notes(notes), rulings)


def load_latest_basin(workspace: Workspace, station: Station) -> Basin:
    """Return the latest steps as a cycle would read them with the settings of `station`, which need not be stored."""
    with _open_station(workspace, station.id, writing=False) as opened:
        return opened._replace(station=station).load_latest_steps(MAX_STEP_COUNT)


def find_issue_time(workspace: Workspace, station_id: int) -> pd.Timestamp:
    """Return the label of the step at which a forecast of the station alone would be issued now."""
    with _open_station(workspace, station_id, writing=False) as opened:
        return _find_issue_time(opened)


def list_observations(workspace: Workspace, station_id: int, step_count: int = DEFAULT_STEP_COUNT) -> ObservationTable:
    """Return the latest `step_count` steps, as the next cycle will read them."""
    with _open_station(workspace, station_id, writing=False) as opened:
        basin = opened.load_latest_steps(step_count)
    series = {name: to_values(values) for name, values in _get_series(basin).items()}
    rows = {time: row for row, time in enumerate(basin.times.to_pydatetime())}
    edits = [
        edit
        for edit in _list_edits(workspace, station_id)
        if edit.time in rows and edit.series in series and edit.applies_to(series[edit.series][rows[edit.time]])
    ]
    return ObservationTable(times=list(rows), series=series, edits=edits)


def edit_observation(workspace: Workspace, actor: str, station_id: int, request: EditRequest) -> ObservationEdit:
    """Correct, reject or accept one value, in place of any earlier edit of it. The forecast follows."""
    with _open_station(workspace, station_id, writing=True) as opened:
        basin = opened.load_latest_steps(MAX_STEP_COUNT)
        series = request.series
        time = pd.Timestamp(request.time)
        if series not in _get_series(basin) or time not in basin.times:
            raise InputError(Message("workspace.edit_unmatched", series=series, time=request.time))
        row = basin.times.get_loc(time)
        is_ruling = request.action != "correct" and series in get_ruled_series(basin)
        if is_ruling and basin.has_pool and series == "flow_m3s" and np.isnan(basin.flow_m3s[row]):
            raise InputError(Message("workspace.inflow_back_calculated"))
        if is_ruling:
            (ruling,) = resolve_rulings([RulingOption("reject", series, series, time, time)], basin)
            series = ruling.series  # for either action it is the level, if the flow comes from that
        earlier_edits = [
            edit for edit in _list_edits(workspace, station_id) if (edit.series, edit.time) == (series, request.time)
        ]
        # A ruling on a corrected value leaves the correction in place.
        replaced_edits = [edit for edit in earlier_edits if edit.change is None or not is_ruling]
        if any([_undo_change(opened, edit) for edit in replaced_edits]):
            basin = opened.load_latest_steps(MAX_STEP_COUNT)
            row = basin.times.get_loc(time)
        recorded_value = to_values(_get_series(basin)[series][row : row + 1], decimal_count=9)[0]
        change = None if is_ruling else _change_archive(opened, basin, row, request, actor)
        with workspace.transaction() as connection:
            for edit in replaced_edits:
                _mark_restored(workspace, edit)
            (edit_id,) = connection.execute(
                "INSERT INTO observation_edits VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL) RETURNING id",
                [
                    *(station_id, request.action, series, request.time.isoformat(), recorded_value, request.value),
                    *(change, request.reason, actor, get_utc_time().isoformat()),
                ],
            ).fetchone()
            edit = _get_edit(workspace, edit_id)
            _record_edit(opened, actor, f"workspace.audit_{request.action}", edit, request.reason)
    return edit


def restore_observation(workspace: Workspace, actor: str, edit_id: int, reason: str) -> ObservationEdit:
    """Withdraw an edit, so that the value is as it was delivered, and quality control judges it again."""
    with _open_station(workspace, _get_edit(workspace, edit_id).station_id, writing=True) as opened:
        edit = _get_edit(workspace, edit_id)
        if edit.restored_utc:
            raise ConflictError(Message("workspace.already_restored"))
        _undo_change(opened, edit)
        with workspace.transaction():
            _mark_restored(workspace, edit)
            _record_edit(opened, actor, "workspace.audit_restore", edit, reason)
    return _get_edit(workspace, edit_id)


def list_series_names(workspace: Workspace, station_id: int) -> list[str]:
    """Return the columns of the clean table that the station's scheme reads."""
    record = read_last_record_row(workspace, get_station(workspace, station_id))
    outlet_names = _RESERVOIR_SERIES if record.has_pool else _OUTLET_SERIES
    return list(dict.fromkeys([*outlet_names, *_get_series(record), "pet_mm", "temp_c"]))


def describe_series(series: str, *, is_reservoir: bool) -> Message:
    """Return the name and unit of a column of the clean table."""
    if series == "flow_m3s" and is_reservoir:
        return Message("workspace.series_inflow")
    if has_translation(f"workspace.series_{series}"):
        return Message(f"workspace.series_{series}")
    kind, _, rest = series.partition("_")
    code = "workspace.series_gauge" if kind == "rain" else "workspace.series_upstream"
    return Message(code, name=rest.rpartition("_")[0])


@contextmanager
def _open_station(workspace: Workspace, station_id: int, *, writing: bool) -> Iterator[_OpenStation]:
    station = get_station(workspace, station_id)
    record = read_last_record_row(workspace, station)
    with open_archive(get_station_archive(workspace, station), writing=writing) as tables:
        yield _OpenStation(workspace, station, record, tables)


def _load_scheme(workspace: Workspace, station: Station) -> FittedScheme:
    basin = get_basin(workspace, station.basin_id)
    return get_station_schemes(load_published_scheme(workspace, basin), basin.name)[station.name]


def _find_issue_time(opened: _OpenStation) -> pd.Timestamp:
    basin = opened.load_latest_steps(DEFAULT_STEP_COUNT)
    return basin.times[find_issue_row(basin, at=None, now=opened.workspace.get_clock().now).row]


def _review_corrections(opened: _OpenStation, last_change: int, *, is_feed: bool) -> None:
    """End each correction whose value the delivery after `last_change` has replaced, or else apply it again.

    A feed's value that is nearer to the wrong one than to the correction is the same fault, so the correction holds.
    """
    workspace, station, _, tables = opened
    first_time = from_epoch_s(tables.revisions.find_first_end_s(last_change)) - _MAX_LABEL_OFFSET
    edits = [
        edit for edit in _list_edits(workspace, station.id) if edit.action == "correct" and edit.time >= first_time
    ]
    if not edits:
        return
    basin = opened.load_latest_steps(MAX_STEP_COUNT)
    series = _get_series(basin)
    for edit in edits:
        if edit.series not in series or edit.time not in basin.times or edit.corrected_value is None:
            continue
        row = basin.times.get_loc(edit.time)
        (value,) = to_values(series[edit.series][row : row + 1], decimal_count=9)
        if value is None or edit.applies_to(value):
            continue
        is_same_fault = edit.recorded_value is not None and (
            abs(value - edit.recorded_value) < abs(value - edit.corrected_value)
        )
        revised_edit = edit.model_copy(update={"recorded_value": value})
        with workspace.transaction() as connection:
            if is_feed and is_same_fault:
                _store_value(opened, basin, row, edit.series, edit.corrected_value, edit.actor)
                values = value, tables.revisions.get_last_change(), edit.id
                connection.execute("UPDATE observation_edits SET recorded_value = ?, change = ? WHERE id = ?", values)
            else:
                _mark_restored(workspace, edit)
            if is_feed:
                code = "workspace.audit_correction_kept" if is_same_fault else "workspace.audit_correction_replaced"
                _record_edit(opened, SYSTEM_ACTOR, code, revised_edit, "")


def _validate_first_time(tables: ArchiveTables, last_change: int, record: Basin) -> None:
    """Refuse a mistyped year in the changes after `last_change`. Every later cycle would have to start from it."""
    first_time = from_epoch_s(tables.revisions.find_first_end_s(last_change))
    if first_time.year < record.times[0].year - _MAX_EARLIER_YEARS:
        raise InputError(Message("workspace.delivery_too_early", time=first_time, first=record.get_label(0)))


def _get_series(basin: Basin) -> dict[str, np.ndarray]:
    """Return the series that a forecaster can edit: the outlet's first, and of the optional ones those with values."""
    names = _RESERVOIR_SERIES if basin.has_pool else _OUTLET_SERIES
    series = {name: getattr(basin, name) for name in names}
    if basin.has_pool:
        del series["storage_m3" if basin.reservoir.curve and np.isfinite(basin.pool_level_m).any() else "pool_level_m"]
    elif not basin.config.rating and np.isnan(basin.level_m).all():
        del series["level_m"]
    series |= {name: values for name, values in get_ruled_series(basin).items() if name not in _OUTLET_SERIES}
    inflows = zip(basin.inflows, basin.upstream_m3s.T, strict=True)
    return series | {to_inflow_column(name): values for name, values in inflows if name != SYSTEM_INFLOW}


def _change_archive(opened: _OpenStation, basin: Basin, row: int, request: EditRequest, actor: str) -> int:
    """Store the correction or the deletion that `request` asks for at `row`, and return the number of that change."""
    revisions = opened.tables.revisions
    last_change = revisions.get_last_change()
    if request.action == "accept":
        raise InputError(Message("workspace.edit_not_judged"))
    _store_value(opened, basin, row, request.series, request.value, actor)
    if revisions.get_last_change() == last_change:
        raise InputError(Message("workspace.edit_without_effect"))
    if request.value is not None:
        changed = opened.load_latest_steps(MAX_STEP_COUNT)
        value = pd.Series(_get_series(changed)[request.series], changed.times)[request.time]
        if not math.isclose(value, request.value, rel_tol=1e-6, abs_tol=1e-6):
            raise InputError(Message("workspace.correction_not_read", value=request.value))
    return revisions.get_last_change()


def _store_value(opened: _OpenStation, basin: Basin, row: int, name: str, value: float | None, actor: str) -> None:
    """Store `value` as a manual change of the series `name` at `row`. None deletes the step's values."""
    revisions = opened.tables.revisions
    station = opened.tables.get_station()
    step = extract_observations(basin.select_rows(slice(row, row + 1)), keep_blank_series=True)
    series = step.shift_to_axis(station.axis).series[name]
    if value is not None:
        spans = Spans(series.spans.starts_s, series.spans.ends_s, np.array([value]))
        _validate_correction(basin, name, series.kind, spans)
        corrected = ObservedSeries(series.kind, spans, source=f"corrected by {actor}")
        revisions.add({name: corrected}, station.name, is_manual=True)
    elif variable := revisions.get_variables().get(name.lower()):
        end_s = int(series.spans.ends_s[0])
        revisions.delete(variable, end_s - station.axis.step_s + 1, end_s, station.name)


def _validate_correction(basin: Basin, name: str, kind: str, spans: Spans) -> None:
    """Apply the physical limits that a delivered value has."""
    raw = RawSeries(
        Variable(kind), basin.name, name, "", np.zeros(1, int), spans.ends_s, spans.values, TimeConvention()
    )
    enforce_physical_limits(raw, spans, basin.area_km2, [], for_model=True)
    if kind == "pool_level" and basin.reservoir.curve:
        basin.reservoir.validate_level(spans.values[0], name)


def _undo_change(opened: _OpenStation, edit: ObservationEdit) -> bool:
    """Return whether the archive changed. If the server was killed during `edit`, its number may be a delivery's."""
    revisions = opened.tables.revisions
    if edit.change is None or edit.change not in revisions.list_manual_changes(edit.change):
        return False
    return bool(revisions.undo(edit.change, opened.tables.get_station().name).observation_count)


def _list_edits(workspace: Workspace, station_id: int) -> list[ObservationEdit]:
    query = "SELECT * FROM observation_edits WHERE station_id = ? AND restored_utc IS NULL ORDER BY series, time, id"
    return [ObservationEdit(**row) for row in workspace.fetch_all(query, station_id)]


def _get_edit(workspace: Workspace, edit_id: int) -> ObservationEdit:
    return ObservationEdit(**workspace.fetch_one("SELECT * FROM observation_edits WHERE id = ?", edit_id))


def _mark_restored(workspace: Workspace, edit: ObservationEdit) -> None:
    statement = "UPDATE observation_edits SET restored_utc = ? WHERE id = ?"
    workspace.connection.execute(statement, [get_utc_time().isoformat(), edit.id])


def _record_edit(opened: _OpenStation, actor: str, code: str, edit: ObservationEdit, reason: str) -> None:
    station = opened.station
    recorded, corrected = (
        MISSING_VALUE if value is None else f"{value:.10g}" for value in (edit.recorded_value, edit.corrected_value)
    )
    message = Message(
        code,
        station=station.name,
        series=describe_series(edit.series, is_reservoir=station.is_reservoir),
        time=to_display_time(edit.time, station.step_h),
        recorded=recorded,
        corrected=corrected,
    )
    record_event(opened.workspace, actor, message, station_id=station.id, reason=reason)
    request_cycle(opened.workspace, station.basin_id, is_urgent=True, has_new_input=True)
