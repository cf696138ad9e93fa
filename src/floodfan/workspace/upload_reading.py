"""The job that reads an upload, and its result: what was read, or the cause of a failure and the rows that show it."""

import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import CheckedRecord, check_record
from floodfan.domain.basin_config import BasinConfig, FileConfig
from floodfan.domain.timeline import Timeline
from floodfan.io.files import decode_text, read_bytes
from floodfan.io.records import read_level_record, read_record
from floodfan.io.settings import read_settings
from floodfan.io.tables.columns import ColumnResolver
from floodfan.io.tables.parsing import is_workbook, parse_tables, read_sheets
from floodfan.reports.river_system.summaries import summarize_system_check
from floodfan.reports.summaries.scheme import summarize_check
from floodfan.reports.summaries.verdict import Verdict
from floodfan.utils.errors import InputError, UnusedInputWarning
from floodfan.utils.messages import Message
from floodfan.utils.text import format_cell
from floodfan.workspace.jobs import JobContext, JobHandler, JobProgress
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.reading_options import ReadingOptions
from floodfan.workspace.reading_problems import find_field, list_parameter_values, reword_for_page
from floodfan.workspace.station_forecasts import Values, to_values
from floodfan.workspace.store import Workspace
from floodfan.workspace.upload_sources import UploadSource, open_upload
from floodfan.workspace.uploads import Upload, get_upload, hide_directory

_MAX_PREVIEW_COUNT = 12  # besides the files that have options of their own
_MAX_SHEET_COUNT = 4
_PREVIEW_ROW_COUNT = 10
_MAX_CELL_COUNT = 40
_MAX_LINE_LENGTH = 300
_MAX_LISTED_COUNT = 100  # of columns, gaps, notes or choices
_MAX_POINT_COUNT = 500


class Findings(Model):
    headline: LocalizedText
    cautions: list[LocalizedText]
    details: list[LocalizedText]
    notes: list[LocalizedText]


class SeriesOrigin(Model):
    series: str
    source: LocalizedText
    column: str
    unit: str
    is_unit_assumed: bool


class RecordChart(Model):
    """A point has the total rain and the highest value of `step_h` hours."""

    quantity: str
    step_h: float
    times: list[datetime]
    rain_mm: Values
    values: Values


class StationReading(Model):
    name: str
    findings: Findings
    first_time: datetime
    last_time: datetime
    step_h: float
    origins: list[SeriesOrigin]
    chart: RecordChart


class SheetPreview(Model):
    name: str  # empty for a text file, whose lines are not split into cells
    rows: dict[int, list[str]]  # by their number in the file


class FilePreview(Model):
    name: str
    is_used: bool
    sheet_names: list[str]
    sheets: list[SheetPreview]
    headers: list[str]


class ReadingProblem(Model):
    text: LocalizedText
    field: str | None  # of `ReadingOptions`, or of the `FileOptions` of `file_name`
    file_name: str | None
    row: int | None
    stations: list[str]  # the choices for `station`


class Reading(Model):
    name: str
    is_system: bool
    problem: ReadingProblem | None  # why nothing can be fitted
    findings: Findings | None  # of a whole river system
    stations: list[StationReading]
    notes: list[LocalizedText]  # on the settings files
    previews: list[FilePreview]


def find_reading(workspace: Workspace, upload_id: int) -> Reading | None:
    """Return None while the upload's job is active, or if that job failed."""
    (text,) = workspace.fetch_one("SELECT reading FROM uploads WHERE id = ?", upload_id)
    return Reading.model_validate_json(text) if text else None


def get_usable_reading(workspace: Workspace, upload: Upload, purpose: str) -> Reading:
    """Raise ConflictError unless the upload has been read for `purpose`, with no problem."""
    reading = find_reading(workspace, upload.id)
    if upload.purpose != purpose or reading is None or reading.problem:
        raise ConflictError(Message("building.upload_not_ready"))
    return reading


def render_findings(verdict: Verdict) -> Findings:
    def render_all(messages: Iterable[Message]) -> list[LocalizedText]:
        return list(map(LocalizedText.render, messages))[:_MAX_LISTED_COUNT]

    return Findings(
        headline=LocalizedText.render(verdict.headline_message),
        cautions=render_all(verdict.caution_messages),
        details=render_all(verdict.detail_messages),
        notes=render_all(verdict.note_messages),
    )


class _UploadReader:
    def __init__(self, source: UploadSource) -> None:
        self._source = source
        self._is_system = False
        self._config = BasinConfig()
        self._used_paths: set[Path] = set()
        self._stations: list[StationReading] = []
        self._findings: Findings | None = None
        self._name = ""
        self._notes: list[Message] = []

    def read(self, purpose: str) -> Reading:
        failure: Message | None = None
        with warnings.catch_warnings(record=True, action="always", category=UnusedInputWarning) as caught:
            try:
                if purpose == "rules":
                    self._read_level_record()
                else:
                    failure = self._check_records()
            except InputError as error:
                failure = error.message
        texts = [str(warning.message) for warning in caught if warning.category is UnusedInputWarning]
        notes = [*self._notes, *map(Message.from_text, dict.fromkeys(texts))]
        failure = hide_directory(failure, self._source.directory)
        problem = self._describe_problem(failure) if failure else None
        return Reading(
            name=self._name,
            is_system=self._is_system,
            problem=problem,
            findings=self._findings,
            stations=self._stations,
            notes=[LocalizedText.render(self._adapt_message(note)) for note in notes],
            previews=[self._preview_file(name, problem, failure) for name in self._select_preview_names(problem)],
        )

    def _check_records(self) -> Message | None:
        """Return the error that a fit would raise."""
        if path := self._source.find_toml("system"):
            from floodfan.api.systems import check_system  # it imports the forecaster, which is slow

            self._is_system = True
            if self._source.options != ReadingOptions():
                self._notes.append(Message("building.options_unused"))
            system = check_system(path)
            self._name = system.topology.name
            self._findings = self._render_verdict(summarize_system_check(system))
            for name, checked in system.stations.items():
                self._add_station(name, checked)
            refusals = ((name, checked.refusal_message) for name, checked in system.stations.items())
            return next((Message("utils.error_in", origin=name, problem=text) for name, text in refusals if text), None)
        self._config = self._source.build_config()
        checked = check_record(read_record(self._config))
        self._name = checked.basin.name
        self._add_station(self._name, checked)
        if settings_path := self._source.find_toml("settings", "parameters"):
            read_settings(self._source.get_fit_settings(), step_h=checked.basin.step_h)
            self._notes.append(Message("building.settings_used", name=settings_path))
        if self._config.has_clock_correction:
            self._notes.append(Message("building.clock_correction"))
        return checked.refusal_message

    def _read_level_record(self) -> None:
        if self._source.find_toml("system"):
            raise InputError(Message("building.system_for_rules"))
        self._config = self._source.build_config()
        record = read_level_record(self._config, target=None, name=None)
        clean = read_record(self._config, for_model=False)
        self._name = record.name
        verdict = Verdict(
            Message("building.rules_record", name=record.name, target=record.target),
            (Message("reports.record_period", period=record.period, step_h=record.step_h),),
            note_messages=record.input_notes,
        )
        chart = _build_chart(record, record.series.rain_mm.to_numpy(), record.target, record.level)
        self._add_reading(record.name, record, verdict, pd.DataFrame(clean.origins), chart)

    def _add_station(self, name: str, checked: CheckedRecord) -> None:
        basin = checked.basin
        quantity = "level_m" if np.isnan(basin.flow_m3s).all() and np.isfinite(basin.level_m).any() else "flow_m3s"
        chart = _build_chart(basin, basin.rain_mm, quantity, getattr(basin, quantity))
        self._add_reading(name, basin, summarize_check(checked), checked.columns, chart)

    def _add_reading(
        self, name: str, record: Timeline, verdict: Verdict, columns: pd.DataFrame, chart: RecordChart
    ) -> None:
        directory = self._source.directory
        self._used_paths |= {
            directory / file_name
            for file_name in self._source.file_names
            if columns.source.str.contains(str(directory / file_name), regex=False).any()
        }
        origins = [
            SeriesOrigin(
                series=row["series"],
                source=LocalizedText.render(hide_directory(row["source"], directory)),
                column=row["column"],
                unit=row["unit"],
                is_unit_assumed=row["assumed"],
            )
            for row in columns.head(_MAX_LISTED_COUNT).to_dict("records")
        ]
        self._stations.append(
            StationReading(
                name=name,
                findings=self._render_verdict(verdict),
                first_time=record.times[0].to_pydatetime(),
                last_time=record.times[-1].to_pydatetime(),
                step_h=record.step_h,
                origins=origins,
                chart=chart,
            )
        )

    def _adapt_message(self, value: Any) -> Any:
        """The page has no fields for a river system, so its remedies still refer to the TOML files."""
        return reword_for_page(hide_directory(value, self._source.directory), has_fields=not self._is_system)

    def _render_verdict(self, verdict: Verdict) -> Findings:
        parts = verdict.headline_message, verdict.detail_messages, verdict.caution_messages, verdict.note_messages
        return render_findings(Verdict(*self._adapt_message(parts)))

    def _describe_problem(self, failure: Message) -> ReadingProblem:
        names = self._source.file_names
        texts = [str(value).replace("\\", "/") for value in list_parameter_values(failure, "source", "path", "origin")]
        file_name = max((name for name in names if any(name in text for text in texts)), key=len, default=None)
        return ReadingProblem(
            text=LocalizedText.render(self._adapt_message(failure)),
            field=None if self._is_system else find_field(failure),
            file_name=file_name,
            row=next(iter(list_parameter_values(failure, "row")), None),
            stations=list(map(str, list_parameter_values(failure, "stations")))[:_MAX_LISTED_COUNT],
        )

    def _select_preview_names(self, problem: ReadingProblem | None) -> list[str]:
        """Return the file of the problem first, and the files that were not used before the others."""
        names = [problem.file_name] if problem and problem.file_name else []
        if self._is_system:
            return names
        data_names = [self._source.get_relative_name(Path(file.path)) for file in self._config.files]
        data_names.sort(key=lambda name: self._source.directory / name in self._used_paths)
        names += data_names[:_MAX_PREVIEW_COUNT]
        names += [file.name for file in self._source.options.files]
        return [name for name in dict.fromkeys(names) if name in self._source.file_names]

    def _preview_file(self, name: str, problem: ReadingProblem | None, failure: Message | None) -> FilePreview:
        path = self._source.directory / name
        entry = next((file for file in self._config.files if file.path == str(path)), FileConfig(path=name))
        resolver = ColumnResolver(self._config.resolve_layout(entry), keep_unknown_columns=False)
        content = read_bytes(path)
        is_cause = problem is not None and problem.file_name in (name, None)
        row = problem.row if problem and is_cause else None
        headers = [column.header for column in self._source.options.get_file_options(name).columns]
        sheets: dict[str, list[list[object]]] = {}
        with suppress(InputError):
            if is_workbook(content):
                sheets = {sheet: rows or [] for sheet, rows in read_sheets(path, content).items()}
            else:
                sheets = {"": [[line] for line in _decode_leniently(path, content, resolver.layout.encoding)]}
            for table in parse_tables(path, content, resolver.read_options):
                headers += map(table.get_header, table.cells)
        if failure and is_cause:  # the parameters of a long table, or the series of a file that is no table
            has_own_columns = len(self._config.files) == 1 or (problem is not None and problem.file_name == name)
            names = ("header", "parameters", "columns") if has_own_columns else ()
            known_headers = set(map(str.lower, headers))
            cited_headers = map(str, list_parameter_values(failure, *names))
            headers += [text for text in cited_headers if text.lower() not in known_headers]
        cited_sheets = list_parameter_values(failure, "sheet") if failure else []
        shown_sheets = sorted(sheets, key=lambda sheet: sheet not in (*cited_sheets, resolver.layout.sheet))
        return FilePreview(
            name=name,
            is_used=path in self._used_paths,
            sheet_names=list(filter(None, sheets))[:_MAX_LISTED_COUNT],
            sheets=[_preview_sheet(sheet, sheets[sheet], row) for sheet in shown_sheets[:_MAX_SHEET_COUNT]],
            headers=[text for text in dict.fromkeys(headers) if 0 < len(text) <= 200][:_MAX_LISTED_COUNT],
        )


def _decode_leniently(path: Path, content: bytes, encoding: str | None) -> list[str]:
    try:
        return decode_text(path, content, encoding).splitlines()
    except InputError:
        return content.decode(errors="replace").splitlines()


def _preview_sheet(name: str, rows: list[list[object]], cited_row: int | None) -> SheetPreview:
    """Return the first rows, and those around the row number that an error cites."""
    numbers = {*range(1, _PREVIEW_ROW_COUNT + 1), *(range(cited_row - 2, cited_row + 3) if cited_row else ())}
    cells = {
        number: [
            (cell if isinstance(cell, str) else format_cell(cell))[:_MAX_LINE_LENGTH]
            for cell in rows[number - 1][:_MAX_CELL_COUNT]
        ]
        for number in sorted(numbers)
        if 1 <= number <= len(rows)
    }
    return SheetPreview(name=name, rows=cells)


def _build_chart(record: Timeline, rain_mm: np.ndarray, quantity: str, values: np.ndarray) -> RecordChart:
    step_count = math.ceil(len(values) / _MAX_POINT_COUNT)
    table = pd.DataFrame({"time": record.times, "rain_mm": rain_mm, "value": np.asarray(values, float)})
    groups = table.groupby(np.arange(len(table)) // step_count)
    return RecordChart(
        quantity=quantity,
        step_h=step_count * record.step_h,
        times=list(groups.time.last().dt.to_pydatetime()),
        rain_mm=to_values(groups.rain_mm.sum(min_count=1).to_numpy(), 1),
        values=to_values(groups.value.max().to_numpy()),
    )


def _read_upload(context: JobContext, progress: JobProgress) -> Reading:
    workspace, job, *_ = context
    with open_upload(workspace, job.upload_id, ReadingOptions.model_validate_json(job.parameters)) as source:
        return _UploadReader(source).read(get_upload(workspace, job.upload_id).purpose)


def _store_reading(context: JobContext, reading: Reading) -> None:
    statement = "UPDATE uploads SET reading = ? WHERE job_id = ?"
    context.workspace.connection.execute(statement, [reading.model_dump_json(), context.job.id])


READ_HANDLER = JobHandler(_read_upload, _store_reading)
