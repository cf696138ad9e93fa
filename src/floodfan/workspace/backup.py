"""A copy of a workspace that is consistent although the server runs, and its restoration.

workspace.db is copied first. It refers to schemes, cycles and changes that are never removed, so the later copies of
the other files have all of them. An archive may then be ahead of it, which is harmless for deliveries and cycles: the
copy has a cycle due for each basin. It is not for a correction, which would lack its author and reason, so the steps
are repeated if an observation was edited meanwhile.
"""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from fnmatch import fnmatch
from pathlib import Path

from floodfan.operations.archive import open_archive
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.bulletins.records import get_last_number
from floodfan.workspace.credentials import list_api_tokens, revoke_api_token
from floodfan.workspace.models import ConflictError
from floodfan.workspace.sources import INBOX_DIRECTORY
from floodfan.workspace.stations import get_station_archive, list_basins, list_stations, request_cycle
from floodfan.workspace.store import DATABASE_NAME, Workspace, copy_database, get_utc_time

_BACKUP = DirectoryKind(Message("access.backup_kind"), (DATABASE_NAME,), b"SQLite format 3")
_EXCLUDED_PATTERNS = "workspace.*db*", "archives", "jobs", "server.log*", ".*"  # of the workspace's own entries
_MAX_ATTEMPT_COUNT = 10
_SKIPPED_ALERT_ID_COUNT = 1_000_000  # a webhook's receiver drops an id that it has had


def create_backup(workspace: Workspace, output_directory: str | Path) -> None:
    """Write a workspace without sessions to `output_directory`, which must be new or empty. It appears whole."""
    output_directory = Path(output_directory).resolve()
    if output_directory.is_relative_to(workspace.directory):
        raise InputError(Message("access.backup_inside_workspace", directory=output_directory))
    if output_directory.exists():
        if output_directory.is_file() or any(output_directory.iterdir()):
            raise InputError(Message("access.backup_exists", directory=output_directory))
        output_directory.rmdir()
    with _BACKUP.write_atomically(output_directory) as staging_directory:
        try:
            _copy_databases(workspace, staging_directory)
        except sqlite3.Error as error:
            raise InputError(Message("utils.write_failed", path=output_directory, cause=str(error))) from error
        _copy_files(workspace.directory, staging_directory)


def restore_backup(backup: Workspace, actor: str, last_number: int, *, keep_credentials: bool = False) -> None:
    """Make `backup` a workspace that can be served, given what it cannot know of the time since it was made.

    Args:
        last_number: That of the last bulletin that was issued this year, or 0.
        keep_credentials: No account or token has been revoked since. Otherwise all of them are.
    """
    year = backup.get_clock().get_station_time().year
    with backup.transaction() as connection:
        if backup.find_backup_time() is None:
            raise ConflictError(Message("access.not_a_backup", directory=backup.directory))
        if last_number < (known_number := get_last_number(backup, year)):
            raise InputError(Message("access.last_number_too_low", number=last_number, known_number=known_number))
        connection.execute("REPLACE INTO lost_bulletin_numbers VALUES (?, ?)", [year, last_number])
        (last_alert_id,) = backup.fetch_one("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'alerts'")
        connection.execute("DELETE FROM sqlite_sequence WHERE name = 'alerts'")
        connection.execute(
            "INSERT INTO sqlite_sequence VALUES ('alerts', ?)", [last_alert_id + _SKIPPED_ALERT_ID_COUNT]
        )
        connection.execute("DELETE FROM outbox")
        connection.execute("UPDATE state SET backup_utc = NULL")
        record_event(backup, actor, Message("access.audit_restored", year=year, number=last_number + 1))
        if not keep_credentials:
            for (name,) in backup.fetch_all("UPDATE accounts SET is_enabled = 0 WHERE is_enabled RETURNING name"):
                record_event(backup, actor, Message("access.audit_account_disabled", name=name))
            for token in list_api_tokens(backup):
                revoke_api_token(backup, actor, token.id)


def _copy_databases(workspace: Workspace, directory: Path) -> None:
    archive_versions: dict[int, tuple[int, int]] = {}  # the last change and cycle in each station's copy
    edits_query = "SELECT max(id), count(restored_utc) FROM observation_edits"
    for _ in range(_MAX_ATTEMPT_COUNT):
        copy_database(workspace.database_path, directory / DATABASE_NAME)
        with closing(Workspace(directory)) as backup:
            stations = [station for basin in list_basins(backup) for station in list_stations(backup, basin.id)]
            for station in stations:  # also the retired ones
                path = get_station_archive(workspace, station)
                # The write lock waits for a writer that has committed to workspace.db, but not yet to the archive.
                with open_archive(path, writing=True, commit=False) as tables:
                    version = tables.revisions.get_last_change(), tables.get_last_cycle_number()
                    if archive_versions.get(station.id) != version:
                        copy_database(path, get_station_archive(backup, station))
                        archive_versions[station.id] = version
            if backup.fetch_one(edits_query) == workspace.fetch_one(edits_query):
                _mark_as_backup(backup)
                return
    raise ConflictError(Message("access.backup_conflict", attempt_count=_MAX_ATTEMPT_COUNT))


def _mark_as_backup(backup: Workspace) -> None:
    """A restored session could be one that has been revoked since."""
    with backup.transaction() as connection:
        connection.execute("UPDATE state SET backup_utc = coalesce(backup_utc, ?)", [get_utc_time().isoformat()])
        connection.execute("DELETE FROM sessions")
        for basin in list_basins(backup):
            request_cycle(backup, basin.id)


def _copy_files(source_directory: Path, destination_directory: Path) -> None:
    """Copy all but the databases. A file that is removed meanwhile is a job's temporary one."""
    for parent, directory_names, file_names in os.walk(
        source_directory, onerror=_raise_unless_missing, followlinks=True
    ):
        relative_path = Path(parent).relative_to(source_directory)
        if not relative_path.parts:
            for names in directory_names, file_names:
                names[:] = [name for name in names if not any(fnmatch(name, pattern) for pattern in _EXCLUDED_PATTERNS)]
        elif relative_path.parts[0] == INBOX_DIRECTORY and len(relative_path.parts) > 1:
            for names in directory_names, file_names:
                names[:] = [name for name in names if _is_inbox_content(Path(parent, name))]
        (destination_directory / relative_path).mkdir(exist_ok=True)
        for name in file_names:
            with suppress(FileNotFoundError):
                _copy_file(Path(parent, name), destination_directory / relative_path / name)


def _is_inbox_content(path: Path) -> bool:
    """Others write to an inbox, and a link could name any file. On Windows, Excel's lock file cannot be read."""
    return not (path.is_symlink() or path.is_junction() or path.name.startswith("~$"))


def _copy_file(source_path: Path, destination_path: Path) -> None:
    """Keep the permissions, since workspace.toml may have a password. The owner needs write access to sync the copy.

    Keep the modification time too, by which a poll recognizes a file that it has read, and orders the others.
    """
    source_stat = source_path.stat()
    destination_path.touch(source_stat.st_mode & 0o777 | 0o200)
    shutil.copyfile(source_path, destination_path)
    os.utime(destination_path, ns=(source_stat.st_atime_ns, source_stat.st_mtime_ns))


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
