"""A station's archive: its SQLite file and tables, and manual edits of its observations.

Each use of the file is one transaction, so a cycle is stored completely or not at all.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from floodfan.domain.timeline import DAY_S, TimeAxis, to_epoch_s
from floodfan.forecasting.scheme import FittedScheme, SchemeBasis
from floodfan.io.tables.labels import parse_header
from floodfan.operations.revisions import EARLIEST_S, LATEST_S, REVISION_SCHEMA, ChangeSummary, RevisionStore, Variable
from floodfan.preprocessing.records import extract_observations
from floodfan.storage import cycles as codecs
from floodfan.storage import format_2
from floodfan.storage.container import ContainerBytes
from floodfan.storage.schemes import SchemeInputs, pack_scheme, unpack_scheme, unpack_scheme_basis, unpack_scheme_inputs
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message

type IdentifierKind = Literal["name", "code", "alias"]

type TimeOrDate = pd.Timestamp | date
"""An instant, or a date that denotes its whole day."""

ARCHIVE_FORMAT = 3
_APPLICATION_ID = 0x464C464E
_LOCK_TIMEOUT_S = 120
_MAX_LISTED_VARIABLE_COUNT = 20
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {ARCHIVE_FORMAT}",
    "CREATE TABLE IF NOT EXISTS schemes (digest TEXT PRIMARY KEY, description BLOB NOT NULL, arrays BLOB NOT NULL)",
    "CREATE TABLE station (only INTEGER PRIMARY KEY, name TEXT NOT NULL, step_s INTEGER NOT NULL, "
    "phase_s INTEGER NOT NULL, day_start_s INTEGER NOT NULL, utc_offset_s INTEGER)",
    "CREATE TABLE identifiers (kind TEXT NOT NULL, identifier TEXT NOT NULL, change INTEGER, "
    "PRIMARY KEY (kind, identifier))",
    "CREATE TABLE contexts (digest TEXT PRIMARY KEY, context TEXT NOT NULL)",
    "CREATE TABLE cycles (number INTEGER PRIMARY KEY, issued TEXT NOT NULL, made TEXT NOT NULL, scheme TEXT NOT NULL, "
    "context TEXT NOT NULL, change INTEGER NOT NULL, present_s INTEGER, until_s INTEGER, notes TEXT NOT NULL, "
    "request TEXT NOT NULL, summary TEXT NOT NULL, quantiles TEXT NOT NULL, levels TEXT, verdict TEXT, "
    "model_version INTEGER NOT NULL, forecast TEXT, members BLOB)",
    "CREATE TABLE state (only INTEGER PRIMARY KEY, scheme TEXT NOT NULL, change INTEGER NOT NULL, "
    "first_label_s INTEGER, trace BLOB NOT NULL)",
    *REVISION_SCHEMA,
)
_SELECT_CYCLES = "SELECT *, contexts.context AS context_json FROM cycles JOIN contexts ON digest = cycles.context"


class Station(NamedTuple):
    name: str
    axis: TimeAxis  # of all stored times


@dataclass(frozen=True, kw_only=True)
class CycleRow:
    """A forecast as it was issued. `floodfan.storage.cycles` decodes its cells."""

    issued: str  # ISO 8601, on the station's clock
    created_utc: str  # ISO 8601
    scheme_digest: str
    context_json: str
    change: int  # the last one that the forecast used
    present_s: int | None
    until_s: int | None
    notes_json: str
    request_json: str
    summary_json: str
    quantiles_csv: str
    levels_csv: str | None
    verdict_json: str | None  # None in a cycle of format 1
    model_version: int  # of the forecast model
    forecast_json: str | None  # forecast.json without its verdict; None in a cycle of format 1 or 2
    members_npz: bytes | None  # None in a cycle of format 1 or 2


class ResumeState(NamedTuple):
    """The cache from which the next cycle resumes. It can always be recomputed."""

    scheme_digest: str
    change: int
    first_label_s: int | None  # of the observations that the checkpoints need; None for all
    checkpoints_npz: bytes


class ArchiveTables:
    """Access to an open archive. `path` names it in error messages."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self.connection = connection
        self.path = path
        self.revisions = RevisionStore(connection)

    def create_schema(self) -> None:
        for statement in _SCHEMA:
            self.connection.execute(statement)

    def find_station(self) -> Station | None:
        """Return the station, or None before the first delivery."""
        row = self.connection.execute("SELECT name, step_s, phase_s, day_start_s, utc_offset_s FROM station").fetchone()
        if row is None:
            return None
        name, step_s, phase_s, day_start_s, utc_offset_s = row
        axis = TimeAxis(step_s=step_s, phase_s=phase_s, day_start_s=day_start_s, utc_offset_s=utc_offset_s)
        return Station(name=name, axis=axis)

    def get_station(self) -> Station:
        """Return the station of an archive that has had a delivery."""
        if (station := self.find_station()) is None:
            raise InputError(Message("operations.archive_corrupt", path=self.path))
        return station

    def set_station(self, station: Station) -> None:
        axis = station.axis
        values = station.name, axis.step_s, axis.phase_s, axis.day_start_s, axis.utc_offset_s
        self.connection.execute("REPLACE INTO station VALUES (1, ?, ?, ?, ?, ?)", values)

    def get_identifiers(self, kind: IdentifierKind) -> list[str]:
        rows = self.connection.execute("SELECT identifier FROM identifiers WHERE kind = ?", [kind])
        return [identifier for (identifier,) in rows]

    def add_identifier(self, kind: IdentifierKind, identifier: str | None, change: int | None = None) -> None:
        """Accept `identifier`, if there is one. It is removed when the `change` that introduced it is undone."""
        if identifier:
            self.connection.execute("INSERT OR IGNORE INTO identifiers VALUES (?, ?, ?)", [kind, identifier, change])

    def remove_identifiers(self, change: int) -> None:
        self.connection.execute("DELETE FROM identifiers WHERE change = ?", [change])

    def get_scheme(self, digest: str) -> FittedScheme:
        """Return the scheme of a cycle that the current forecast model issued."""
        return unpack_scheme(self._get_scheme_contents(digest), self.path)

    def get_scheme_basis(self, digest: str) -> SchemeBasis:
        """Return the scheme of any cycle, without its forecast model."""
        return unpack_scheme_basis(self._get_scheme_contents(digest), self.path)

    def get_scheme_inputs(self, digest: str) -> SchemeInputs:
        """Return the record and settings of any cycle's scheme."""
        return unpack_scheme_inputs(self._get_scheme_contents(digest), self.path)

    def find_first_scheme_digest(self) -> str | None:
        row = self.connection.execute("SELECT digest FROM schemes ORDER BY rowid").fetchone()
        return row and row[0]

    def add_scheme(self, digest: str, scheme: FittedScheme) -> None:
        if not self.connection.execute("SELECT 1 FROM schemes WHERE digest = ?", [digest]).fetchone():
            self.connection.execute("INSERT INTO schemes VALUES (?, ?, ?)", [digest, *pack_scheme(scheme)])

    def find_cycle(self, number: int) -> CycleRow | None:
        return next((cycle for _, cycle in self._select_cycles("WHERE number = ?", [number])), None)

    def find_last_cycle(self) -> CycleRow | None:
        return self.find_cycle(self.get_last_cycle_number())

    def get_last_cycle_number(self) -> int:
        """Return 0 if there is no cycle."""
        return self.connection.execute("SELECT max(number) FROM cycles").fetchone()[0] or 0

    def iterate_cycles(self) -> Iterator[tuple[int, CycleRow]]:
        """Yield each cycle's number and row, in order."""
        return self._select_cycles("ORDER BY number")

    def add_cycle(self, cycle: CycleRow, number: int | None = None) -> None:
        """Store `cycle`, by default under the next number. Equal contexts are stored once."""
        context_digest = sha256(cycle.context_json.encode()).hexdigest()
        self.connection.execute("INSERT OR IGNORE INTO contexts VALUES (?, ?)", [context_digest, cycle.context_json])
        values = {
            "number": number,
            "issued": cycle.issued,
            "made": cycle.created_utc,
            "scheme": cycle.scheme_digest,
            "context": context_digest,
            "change": cycle.change,
            "present_s": cycle.present_s,
            "until_s": cycle.until_s,
            "notes": cycle.notes_json,
            "request": cycle.request_json,
            "summary": cycle.summary_json,
            "quantiles": cycle.quantiles_csv,
            "levels": cycle.levels_csv,
            "verdict": cycle.verdict_json,
            "model_version": cycle.model_version,
            "forecast": cycle.forecast_json,
            "members": cycle.members_npz,
        }
        placeholders = ", ".join(f":{column}" for column in values)
        self.connection.execute(f"INSERT INTO cycles ({', '.join(values)}) VALUES ({placeholders})", values)

    def find_resume_state(self) -> ResumeState | None:
        row = self.connection.execute("SELECT scheme, change, first_label_s, trace FROM state").fetchone()
        if row is None:
            return None
        digest, change, first_label_s, checkpoints = row
        return ResumeState(
            scheme_digest=digest, change=change, first_label_s=first_label_s, checkpoints_npz=checkpoints
        )

    def set_resume_state(self, state: ResumeState) -> None:
        values = state.scheme_digest, state.change, state.first_label_s, state.checkpoints_npz
        self.connection.execute("REPLACE INTO state VALUES (1, ?, ?, ?, ?)", values)

    def _get_scheme_contents(self, digest: str) -> ContainerBytes:
        return self.connection.execute("SELECT description, arrays FROM schemes WHERE digest = ?", [digest]).fetchone()

    def _select_cycles(self, clause: str, parameters: Sequence[Any] = ()) -> Iterator[tuple[int, CycleRow]]:
        cursor = self.connection.execute(f"{_SELECT_CYCLES} {clause}", parameters)
        for values in cursor:
            row = sqlite3.Row(cursor, values)
            cycle = CycleRow(
                issued=row["issued"],
                created_utc=row["made"],
                scheme_digest=row["scheme"],
                context_json=row["context_json"],
                change=row["change"],
                present_s=row["present_s"],
                until_s=row["until_s"],
                notes_json=row["notes"],
                request_json=row["request"],
                summary_json=row["summary"],
                quantiles_csv=row["quantiles"],
                levels_csv=row["levels"],
                verdict_json=row["verdict"],
                model_version=row["model_version"],
                forecast_json=row["forecast"],
                members_npz=row["members"],
            )
            yield row["number"], cycle


@contextmanager
def open_archive(path: Path, *, writing: bool, create: bool = False, commit: bool = True) -> Iterator[ArchiveTables]:
    """Open the archive `path` in a transaction, which is committed unless the block raises or `commit` is false.

    A second writer waits for the first. An older format is migrated: in the file if `writing`, and otherwise in memory.
    With `create`, a missing or empty file becomes an archive.
    """
    if not create and not path.is_file():
        raise InputError(Message("operations.archive_missing", path=path))
    begin_statement = "BEGIN IMMEDIATE" if writing else "BEGIN"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(_connect(path)) as connection, closing(_connect(":memory:")) as memory_connection:
            connection.execute(begin_statement)
            tables = ArchiveTables(connection, path)
            version = _read_format(connection, path, create)
            if version is None:
                tables.create_schema()
            elif version < ARCHIVE_FORMAT and writing:
                _back_up_archive(path, version)
                _migrate_tables(tables, version)
                connection.execute("COMMIT")
                connection.execute(begin_statement)
            elif version < ARCHIVE_FORMAT:
                connection.backup(memory_connection)
                tables = ArchiveTables(memory_connection, path)
                _migrate_tables(tables, version)
            yield tables
            connection.execute("COMMIT" if commit else "ROLLBACK")
    except sqlite3.Error as error:
        cause = Message.from_text(str(error))
        raise InputError(Message("operations.archive_unusable", path=path, cause=cause)) from error


@contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Turn a failure to decode a cell of the archive `path` into an InputError."""
    try:
        yield
    except InputError:
        raise
    except DESERIALIZATION_ERRORS as error:
        raise InputError(Message("operations.archive_corrupt", path=path)) from error


def _connect(path: Path | Literal[":memory:"]) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, autocommit=True)


def _read_format(connection: sqlite3.Connection, path: Path, create: bool) -> int | None:
    """Return the format number, or None for an empty file in which an archive is to be created."""
    if create and connection.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
        return None
    if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise InputError(Message("operations.not_an_archive", path=path))
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > ARCHIVE_FORMAT:
        raise InputError(Message("storage.newer_format", path=path, version=version, max_version=ARCHIVE_FORMAT))
    return int(version)


def _back_up_archive(path: Path, version: int) -> None:
    """Copy the archive to NAME.formatN.db. SQLite makes the copy: closing any other handle would release its lock."""
    backup_path = path.with_stem(f"{path.stem}.format{version}")
    for number in count(2):
        if not backup_path.exists():
            break
        backup_path = path.with_stem(f"{path.stem}.format{version}-{number}")
    with (
        write_file_atomically(backup_path) as temporary_path,
        closing(_connect(path)) as source,
        closing(_connect(temporary_path)) as destination,
    ):
        source.backup(destination)


def _migrate_tables(tables: ArchiveTables, version: int) -> None:
    """Convert the tables of the format `version` to the current format. Stored schemes remain as they are."""
    with report_corruption(tables.path):
        if version == 1:
            _migrate_format_1(tables)
        else:
            _migrate_format_2(tables)


def _migrate_format_2(tables: ArchiveTables) -> None:
    for statement in (
        f"ALTER TABLE cycles ADD COLUMN model_version INTEGER NOT NULL DEFAULT {format_2.MODEL_VERSION}",
        "ALTER TABLE cycles ADD COLUMN forecast TEXT",
        "ALTER TABLE cycles ADD COLUMN members BLOB",
        "DELETE FROM state",  # its checkpoints are those of the earlier forecast model
        f"PRAGMA user_version = {ARCHIVE_FORMAT}",
    ):
        tables.connection.execute(statement)


def _migrate_format_1(tables: ArchiveTables) -> None:
    """Convert the tables of format 1, whose cycles each hold the basin from the first row that they changed.

    Each cycle becomes one change. A value that it erased becomes a deletion, and remains as an earlier revision.
    """
    connection = tables.connection
    latest_basin = codecs.decode_format_1_basin(connection.execute("SELECT readings FROM state").fetchone()[0])
    connection.execute("DROP TABLE state")  # its observations are the union of the cycles'
    connection.execute("ALTER TABLE cycles RENAME TO format_1_cycles")
    tables.create_schema()
    (last_digest,) = connection.execute("SELECT scheme FROM format_1_cycles ORDER BY number DESC").fetchone()
    record = tables.get_scheme_inputs(last_digest).record
    station = Station(name=latest_basin.config.name or record.name, axis=latest_basin.axis)
    tables.set_station(station)

    query = "SELECT number, issued, made, scheme, request, readings, summary, quantiles FROM format_1_cycles ORDER BY 1"
    for number, issued, created_utc, digest, request, basin_npz, summary, quantiles in connection.execute(query):
        basin = codecs.decode_format_1_basin(basin_npz)
        # In format 1 a single inflow could have any name, and the hour at which a day starts shifted no label.
        if len(basin.inflows) == len(record.inflows):
            basin = replace(basin, inflows=record.inflows)
        observations = extract_observations(basin, keep_blank_series=True).shift_to_axis(station.axis)
        source = f"cycle {number} of format 1: {basin.name}"
        series_by_name = {name: series._replace(source=source) for name, series in observations.series.items()}
        addition = tables.revisions.add(series_by_name, station.name, received=created_utc, delete_blanks=True)
        context = codecs.BasinContext(
            name=basin.name, utc_offset_s=basin.axis.utc_offset_s, config=basin.config, events=observations.events
        )
        cycle = CycleRow(
            issued=issued,
            created_utc=created_utc,
            scheme_digest=digest,
            context_json=codecs.encode_context(context),
            change=addition.change,
            present_s=None,
            until_s=None,
            notes_json=codecs.encode_notes(basin.input_notes),
            request_json=codecs.migrate_format_1_request(request),
            summary_json=summary,
            quantiles_csv=quantiles,
            levels_csv=None,
            verdict_json=None,
            model_version=format_2.MODEL_VERSION,
            forecast_json=None,
            members_npz=None,
        )
        tables.add_cycle(cycle, number)
    tables.add_identifier("name", record.config.name)
    tables.add_identifier("name", latest_basin.config.name)
    connection.execute("DROP TABLE format_1_cycles")


def list_revisions(
    path: Path, variable_name: str | None, start: TimeOrDate | None, until: TimeOrDate | None
) -> pd.DataFrame:
    """Return a row for each revision of `variable_name`, or of all variables, from `start` to `until` inclusive."""
    with open_archive(path, writing=False) as tables:
        variable = None if variable_name is None else _get_variable(tables, variable_name)
        axis = tables.get_station().axis
        first_end_s = EARLIEST_S if start is None else _find_end_range_s(axis, start)[0]
        last_end_s = LATEST_S if until is None else _find_end_range_s(axis, until)[1]
        return tables.revisions.list_revisions(variable, first_end_s, last_end_s)


def delete_observations(path: Path, variable_name: str, start: TimeOrDate, until: TimeOrDate) -> ChangeSummary:
    """Delete the observations of `variable_name` from `start` to `until` inclusive. They remain as revisions."""
    with open_archive(path, writing=True) as tables:
        station = tables.get_station()
        variable = _get_variable(tables, variable_name)
        for time in (start, until):
            _validate_unambiguous(tables, variable, station.axis, time)
        first_end_s, _ = _find_end_range_s(station.axis, start)
        _, last_end_s = _find_end_range_s(station.axis, until)
        summary = tables.revisions.delete(variable, first_end_s, last_end_s, station.name)
        if not summary.observation_count:
            raise InputError(
                Message("operations.nothing_to_delete", path=path, variable=variable.name, start=start, until=until)
            )
        return summary


def undo_change(path: Path, number: int) -> ChangeSummary:
    """Revert the change `number`, wherever no later change has revised it."""
    with open_archive(path, writing=True) as tables:
        if not 1 <= number <= tables.revisions.get_last_change():
            raise InputError(Message("operations.unknown_change", path=path, number=number))
        summary = tables.revisions.undo(number, tables.get_station().name)
        if not summary.observation_count:
            raise InputError(Message("operations.change_superseded", number=number))
        tables.remove_identifiers(number)
        return summary


def add_alias(path: Path, alias: str) -> None:
    """Accept deliveries that state `alias` as their station's name or code."""
    if not alias.strip():
        raise InputError(Message("operations.alias_empty"))
    with open_archive(path, writing=True) as tables:
        tables.add_identifier("alias", alias)


def _get_variable(tables: ArchiveTables, name: str) -> Variable:
    """Return the stored variable `name`, which may also be any column header that denotes it."""
    variables = tables.revisions.get_variables()
    header = parse_header(name)
    for candidate in (name, header.name if header else name):
        if candidate.lower() in variables:
            return variables[candidate.lower()]
    stored_names = [variable.name for variable in variables.values()][:_MAX_LISTED_VARIABLE_COUNT]
    raise InputError(Message("operations.unknown_variable", path=tables.path, variable=name, variables=stored_names))


def _validate_unambiguous(tables: ArchiveTables, variable: Variable, axis: TimeAxis, time: TimeOrDate) -> None:
    """Refuse a time, such as 08:00, at which one daily value ends and the next starts."""
    if axis.step_s != DAY_S or _denotes_daily_step(axis, time):
        return
    time_s, _ = _find_end_range_s(axis, time)
    rows = tables.revisions.select_current(variable, time_s, time_s + DAY_S)
    is_daily = rows.end_s - rows.start_s == DAY_S
    if (is_daily & ((rows.start_s == time_s) | (rows.end_s == time_s))).any():
        raise InputError(Message("operations.time_between_days", time=time, variable=variable.name))


def _denotes_daily_step(axis: TimeAxis, time: TimeOrDate) -> bool:
    if axis.step_s != DAY_S:
        return False
    if not isinstance(time, pd.Timestamp):
        return True
    return axis.phase_s == 0 and time.tz is None and time == time.normalize()


def _find_end_range_s(axis: TimeAxis, time: TimeOrDate) -> tuple[int, int]:
    """Return the first and the last interval end that `time` denotes, on the station's clock."""
    timestamp = pd.Timestamp(time)
    time_s = to_epoch_s(timestamp)
    if timestamp.tz is not None:
        if axis.utc_offset_s is None:
            raise InputError(Message("operations.unexpected_time_zone", time=timestamp.isoformat(" ")))
        time_s += axis.utc_offset_s
    if _denotes_daily_step(axis, time):
        day_start_s = time_s // DAY_S * DAY_S + axis.day_start_s
        return day_start_s + 1, day_start_s + DAY_S
    if isinstance(time, datetime):
        return time_s, time_s
    return time_s, time_s + DAY_S - 1
