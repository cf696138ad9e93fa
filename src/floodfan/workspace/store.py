"""A workspace's directory, its SQLite database and its clock.

Several threads and processes use one workspace. Code that opens a station's archive does so outside a transaction of
this database, or else before it, so that the two locks are always taken in one order.
"""

import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan.domain import staleness
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_time_zone
from floodfan.workspace.models import ConflictError, NotFoundError
from floodfan.workspace.settings import SETTINGS_NAME, WorkspaceSettings, read_workspace_settings

DATABASE_NAME = "workspace.db"
WORKSPACE_FORMAT = 2

_APPLICATION_ID = 0x464C5753
_LOCK_TIMEOUT_S = 60
_SCHEMA_DIRECTORY = Path(__file__).with_name("schema")
# The directory of a text that is an absolute path, or of a quoted one within a text.
_PARENT_DIRECTORY_PATTERN = re.compile(r"""(?:^|(?<=['"]))(?:/|\\\\|[A-Za-z]:[/\\])(?:[^'"\n]*[/\\])?(?=[^'"\n])""")


class Workspace:
    """The data of a duty console. The functions of `floodfan.workspace` take it as their first argument."""

    def __init__(
        self, directory: str | Path, *, create: bool = False, settings: WorkspaceSettings | None = None
    ) -> None:
        """With `create`, a `directory` that is missing or empty becomes a workspace. `settings` replace its file."""
        self.directory = Path(directory).resolve()
        self.database_path = self.directory / DATABASE_NAME
        self.settings = settings or read_workspace_settings(self.directory)
        self._thread_state = threading.local()
        if not self.database_path.is_file():
            self._create_directory(create)
        try:
            self._open_database()
        except sqlite3.Error as error:
            raise InputError(Message("workspace.unusable", path=self.database_path, cause=str(error))) from error

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker has the settings of its server, even if their file has been edited since."""
        return partial(Workspace, settings=self.settings), (self.directory,)

    def __repr__(self) -> str:
        return f"<Workspace {self.directory}>"

    @property
    def connection(self) -> sqlite3.Connection:
        """This thread's connection. Its rows are `sqlite3.Row`."""
        if not hasattr(self._thread_state, "connection"):
            self._thread_state.connection = _ThreadConnection(self.database_path)
        return self._thread_state.connection.connection

    def close(self) -> None:
        """Close this thread's connection. Those of other threads close when they end."""
        vars(self._thread_state).pop("connection", None)

    @contextmanager
    def transaction(self, *, is_visible: bool = True) -> Iterator[sqlite3.Connection]:
        """Write all of the block or none of it, on the disk by its end. A nested block joins the outer one.

        Open pages reload after a change that `is_visible`.
        """
        connection = self.connection
        if connection.in_transaction:
            yield connection
            return
        connection.execute("BEGIN IMMEDIATE")
        try:
            yield connection
            if is_visible:
                connection.execute("UPDATE state SET revision = revision + 1")
            connection.execute("COMMIT")
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")

    def fetch_all(self, query: str, *parameters: Any) -> Sequence[sqlite3.Row]:
        return self.connection.execute(query, parameters).fetchall()

    def fetch_optional(self, query: str, *parameters: Any) -> sqlite3.Row | None:
        return next(iter(self.fetch_all(query, *parameters)), None)

    def fetch_one(self, query: str, *parameters: Any) -> sqlite3.Row:
        """Return the first row. Raise NotFoundError if there is none."""
        if (row := self.fetch_optional(query, *parameters)) is None:
            raise NotFoundError(Message("workspace.not_found"))
        return row

    def get_revision(self) -> int:
        return int(self.fetch_one("SELECT revision FROM state")[0])

    def get_clock(self) -> Clock:
        (replay_time,) = self.fetch_one("SELECT replay_time FROM state")
        zone = parse_time_zone(self.settings.zone) if self.settings.zone else None
        return Clock(zone, replay_time and datetime.fromisoformat(replay_time))

    def find_backup_time(self) -> datetime | None:
        """Return when it was copied, in the workspace's zone, if it is a backup that has not been restored."""
        (backup_utc,) = self.fetch_one("SELECT backup_utc FROM state")
        return self.get_clock().to_local_time(datetime.fromisoformat(backup_utc)) if backup_utc else None

    def validate_restored(self) -> None:
        """Raise ConflictError for a backup, which would reuse bulletin numbers and admit revoked credentials."""
        if time := self.find_backup_time():
            raise ConflictError(Message("access.backup_not_restored", directory=self.directory, time=time))

    def hide_directory(self, message: Message) -> Message:
        """Return `message` with the workspace's files named from its root, and other files without their directory."""

        def convert_value(value: Any) -> Any:
            if isinstance(value, Message):
                return self.hide_directory(value)
            if isinstance(value, tuple):
                return tuple(map(convert_value, value))
            if isinstance(value, str):
                return _PARENT_DIRECTORY_PATTERN.sub("", value.replace(str(self.directory), "."))
            return value

        return Message(message.code, **{name: convert_value(value) for name, value in message.parameters.items()})

    def _create_directory(self, create: bool) -> None:
        if not create:
            raise InputError(Message("workspace.missing", directory=self.directory))
        if self.directory.is_file() or any(path.name != SETTINGS_NAME for path in self.directory.glob("[!.]*")):
            raise InputError(Message("workspace.directory_in_use", directory=self.directory))
        self.directory.mkdir(parents=True, exist_ok=True)
        self.database_path.touch(0o600)  # it holds password hashes and sessions

    def _open_database(self) -> None:
        connection = self.connection
        if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            connection.execute("PRAGMA journal_mode = WAL")
            with self.transaction(is_visible=False):
                self._create_schema()
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise InputError(Message("workspace.directory_in_use", directory=self.directory))
        if (version := self._get_format()) > WORKSPACE_FORMAT:
            raise InputError(
                Message("storage.newer_format", path=self.database_path, version=version, max_version=WORKSPACE_FORMAT)
            )
        if version < WORKSPACE_FORMAT:
            self._migrate_schema()

    def _get_format(self) -> int:
        return int(self.fetch_one("PRAGMA user_version")[0])

    def _migrate_schema(self) -> None:
        """Keep a copy of the database as it was. Another process may have migrated it while this one waited."""
        with self.transaction() as connection:
            if (version := self._get_format()) < WORKSPACE_FORMAT:
                copy_database(self.database_path, self.database_path.with_suffix(f".format{version}.db"))
            for next_version in range(version + 1, WORKSPACE_FORMAT + 1):
                connection.executescript((_SCHEMA_DIRECTORY / "migrations" / f"{next_version}.sql").read_text("utf-8"))
                connection.execute(f"PRAGMA user_version = {next_version}")

    def _create_schema(self) -> None:
        for path in sorted(_SCHEMA_DIRECTORY.glob("*.sql")):
            self.connection.executescript(path.read_text("utf-8"))
        self.connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.connection.execute(f"PRAGMA user_version = {WORKSPACE_FORMAT}")


class _ThreadConnection:
    """Closes its connection when its thread ends, which Windows requires before the file can be removed."""

    def __init__(self, path: Path) -> None:
        self.connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, autocommit=True, check_same_thread=False)
        self.connection.row_factory = sqlite3.Row
        self.connection.execute("PRAGMA synchronous = FULL")
        self.connection.execute("PRAGMA foreign_keys = ON")

    def __del__(self) -> None:
        if hasattr(self, "connection"):
            self.connection.close()


class Clock:
    """The present, as of one instant. In a replay it is a past time, which is on the clock of every station."""

    def __init__(self, zone: tzinfo | None, replay_time: datetime | None) -> None:
        self.replay_time = replay_time
        self._zone = zone  # None is the machine's
        self._present = staleness.get_clock_time().to_pydatetime()

    @property
    def now(self) -> pd.Timestamp:
        """The present, as the option `now` of a forecast."""
        return pd.Timestamp(self.replay_time or self._present.astimezone(self._zone))

    def get_station_time(self, utc_offset_h: float | None = None) -> datetime:
        """Return the present on a station's clock. One with no known offset keeps the workspace's time."""
        zone = self._zone if utc_offset_h is None else timezone(timedelta(hours=utc_offset_h))
        return self.replay_time or self._present.astimezone(zone).replace(tzinfo=None)

    def to_local_time(self, time_utc: datetime) -> datetime:
        """Return `time_utc` in the workspace's zone, to the minute, as pages show it."""
        return time_utc.astimezone(self._zone).replace(tzinfo=None, second=0, microsecond=0)


def copy_database(source_path: Path, destination_path: Path) -> None:
    """Copy the committed content of a SQLite file that may be in use, with its permissions."""
    destination_path.parent.mkdir(parents=True, exist_ok=True)
    destination_path.touch(source_path.stat().st_mode & 0o777)
    with closing(sqlite3.connect(source_path)) as source, closing(sqlite3.connect(destination_path)) as destination:
        source.backup(destination)


def get_utc_time() -> datetime:
    """Return the system clock's time, to the second. Actions are recorded at it, in a replay too."""
    return staleness.get_clock_time().to_pydatetime().astimezone(UTC).replace(microsecond=0)
