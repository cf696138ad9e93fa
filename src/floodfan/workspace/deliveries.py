"""Observations that a person or a program sends: rows of numbers, or a table's file."""

import threading
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Annotated, BinaryIO

import pandas as pd
from pydantic import Field, StringConstraints

from floodfan.domain.observations import Observations
from floodfan.domain.timeline import HOUR_S
from floodfan.io.files import is_portable_name
from floodfan.io.tables.parsing import is_workbook
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_time
from floodfan.workspace.job_processes import WorkerLimits, call_confined, call_in_worker
from floodfan.workspace.models import MAX_REASON_LENGTH, Model
from floodfan.workspace.observations import DeliveryResult, ObservationReader, deliver_observations, list_series_names
from floodfan.workspace.stations import get_delivered_context, get_station
from floodfan.workspace.store import Workspace
from floodfan.workspace.uploads import MAX_NAME_LENGTH, hide_directory

MAX_ROW_COUNT = 10_000
MAX_FILE_BYTES = 2_000_000

_MAX_SERIES_COUNT = 600
_READER_LIMITS = WorkerLimits("low", max_memory_mb=600, max_cpu_s=60)
_READER_LOCK = threading.Lock()  # one worker at a time, so that concurrent requests share the memory limit
_MAX_SHORT_TEXT_BYTES = 100_000
_MAX_SHORT_TEXT_CELL_COUNT = 500_000
_TABLE_SUFFIXES = ".csv", ".txt", ".tsv", ".xls", ".xlsx"
_ISO_TIME_PATTERN = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?(Z|[+-][0-9]{2}:[0-9]{2})?)?$"


class ObservationRow(Model):
    time: Annotated[str, StringConstraints(pattern=_ISO_TIME_PATTERN)]  # means what it would in the station's table
    values: dict[Annotated[str, StringConstraints(max_length=200)], Annotated[float, Field(ge=-1e5, le=1e12)]] = Field(
        min_length=1, max_length=_MAX_SERIES_COUNT
    )


class ObservationRows(Model):
    rows: list[ObservationRow] = Field(min_length=1, max_length=MAX_ROW_COUNT)
    reason: str = Field(default="", max_length=MAX_REASON_LENGTH)


def deliver_rows(workspace: Workspace, actor: str, station_id: int, body: ObservationRows) -> DeliveryResult:
    """Store `body`, whose keys are columns of the clean table, like rain_mm. Any other key is an error."""
    names = list_series_names(workspace, station_id)
    keys = dict.fromkeys(key for row in body.rows for key in row.values)
    if unknown_keys := [key for key in keys if key not in names]:
        raise InputError(Message("workspace.series_unknown", name=unknown_keys[0], names=names[:30]))
    if body.reason:
        _validate_times(workspace, station_id, body.rows)
    table = pd.DataFrame([{"time": row.time, **row.values} for row in body.rows])
    return deliver_observations(workspace, station_id, table, actor=actor, reason=body.reason)


def _validate_times(workspace: Workspace, station_id: int, rows: list[ObservationRow]) -> None:
    """Refuse a typed time after the present step. It would become the issue time, and no edit removes a step."""
    step_h = get_station(workspace, station_id).step_h
    margin = timedelta(hours=0 if step_h == 24 else step_h)  # a shorter step is labelled at its end
    utc_offset_s = get_delivered_context(workspace, station_id).utc_offset_s
    clock = workspace.get_clock()
    for time in (parse_time(row.time) for row in rows):
        offset_s = time.utcoffset().total_seconds() if time.tz else utc_offset_s
        present = clock.get_station_time(None if offset_s is None else offset_s / HOUR_S).replace(
            second=0, microsecond=0
        )
        if time.tz_localize(None) > present + margin:
            raise InputError(Message("workspace.reading_in_future", time=time.tz_localize(None), present=present))


def deliver_file(
    workspace: Workspace, actor: str, station_id: int, file_name: str, file: BinaryIO, reason: str = ""
) -> DeliveryResult:
    """Store the table in `file`. Of `file_name` only the last component is used, and a configuration is refused.

    A worker process parses it unless it is short text, since a small workbook can expand to gigabytes.
    """
    client_path = PureWindowsPath(file_name)
    suffix = client_path.suffix.lower()
    if suffix not in _TABLE_SUFFIXES:
        raise InputError(Message("workspace.file_not_table", suffixes=_TABLE_SUFFIXES))
    if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise InputError(Message("workspace.file_too_large", max_mb=MAX_FILE_BYTES / 1e6))
    is_name_usable = is_portable_name(client_path.name) and len(client_path.name) <= MAX_NAME_LENGTH
    with TemporaryDirectory(prefix=".", dir=workspace.directory, ignore_cleanup_errors=True) as directory:
        path = Path(directory, client_path.name if is_name_usable else f"upload{suffix}")
        path.write_bytes(content)
        run_reader = partial(_run_reader, path.parent, is_bounded=_is_short_text(content))
        try:
            return deliver_observations(workspace, station_id, path, actor=actor, reason=reason, run_reader=run_reader)
        except InputError as error:
            raise type(error)(hide_directory(error.message, path.parent)) from None


def _is_short_text(content: bytes) -> bool:
    """A table has at most as many cells as its line count times the length of its longest line."""
    if len(content) > _MAX_SHORT_TEXT_BYTES or is_workbook(content):
        return False
    lines = content.splitlines()
    return len(lines) * max(map(len, lines), default=0) <= _MAX_SHORT_TEXT_CELL_COUNT


def _run_reader(directory: Path, reader: ObservationReader, *, is_bounded: bool) -> Observations | None:
    """Starting a worker takes much longer than reading a table whose size `is_bounded`."""
    if is_bounded:
        observations = call_confined(directory, reader)
    else:
        with _READER_LOCK:
            observations = call_in_worker(partial(call_confined, directory, reader), _READER_LIMITS)
    return observations and replace(observations, notes=hide_directory(observations.notes, directory))
