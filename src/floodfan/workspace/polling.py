"""One poll of a station's source or inbox, which delivers what has changed."""

import logging
import os
import time
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.timeline import from_epoch_s
from floodfan.io.data_files import expand_paths
from floodfan.io.files import confine_paths
from floodfan.io.formats.sl323_rain import DAY_STARTS_H
from floodfan.io.records import is_basin_config
from floodfan.operations.archive import open_archive
from floodfan.utils.errors import InputError, describe_os_error
from floodfan.utils.messages import Message
from floodfan.workspace.forecasts import describe_failure
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.observations import deliver_observations
from floodfan.workspace.sources import compute_origin, find_source_path, get_inbox_directory, read_source_configs
from floodfan.workspace.stations import Station, build_topology, get_basin, get_station_archive, list_stations
from floodfan.workspace.store import Workspace, get_utc_time

SETTLE_S = 2.0
READ_DIRECTORY = "read"  # within an inbox

_RECENT_PERIOD = timedelta(days=3)  # before the last successful read of a database
_DAILY_PERIOD = timedelta(days=30)  # the same, for the first read of each day and for a requested one
_BEIJING_UTC_OFFSET_H = 8
_CONFIG_CACHE_S = 10  # the stations of a river system share one file
_MAX_KEPT_FILE_COUNT = 20
_RETENTION = timedelta(days=1)  # for which a file stays in its inbox at least, and a refused one is retried
_MAX_INBOX_FILE_MB = 20
_INBOX_SUFFIXES = ".csv", ".txt", ".tsv", ".dat", ".xlsx", ".xlsm", ".xls", ".rdb", ".xml", ".json"
# Lock files of Excel, WPS and LibreOffice, unfinished downloads and copies, and the files of Windows Explorer.
_IGNORED_PREFIXES = "~", "."
_IGNORED_SUFFIXES = ".tmp", ".part", ".filepart", ".crdownload", ".downloading", ".lock", "thumbs.db", "desktop.ini"

_logger = logging.getLogger(__name__)


class SettleTracker:
    """Tells whether files are still being written. It compares no file's time with the clock, which may differ."""

    def __init__(self, settle_s: float = SETTLE_S) -> None:
        self._settle_s = settle_s
        self._sightings: dict[Hashable, tuple[str, float]] = {}

    def has_settled(self, key: Hashable, fingerprint: str) -> bool:
        """Return whether `key` had the same `fingerprint` at a call at least `settle_s` ago."""
        if self._sightings.get(key, ("",))[0] != fingerprint:
            self._sightings[key] = fingerprint, time.monotonic()
        if time.monotonic() - self._sightings[key][1] < self._settle_s:
            return False
        del self._sightings[key]
        return True


def poll_source(workspace: Workspace, station: Station, tracker: SettleTracker) -> bool:
    """Deliver the station's source unless it is unchanged, and record the outcome. A failure is not raised.

    Return false if its files have not settled, so that the poll is still due.
    """
    poll = workspace.fetch_optional("SELECT * FROM polls WHERE station_id = ?", station.id)
    path = find_source_path(workspace, station.basin_id)
    if poll is None or path is None:
        return True
    clock = workspace.get_clock()
    values: dict[str, object] = {}
    error = None
    try:
        cache_key = path.exists() and _compute_file_fingerprint(path.stat()), time.monotonic() // _CONFIG_CACHE_S
        config = _read_cached_configs(workspace, station.basin_id, path, cache_key)[station.name]
        values["origin"] = compute_origin(config)
        file_digest = _compute_file_digest(config)
        last_file_digest = (poll["fingerprint"] or "").partition(" ")[0]
        if config.files and file_digest != last_file_digest and not tracker.has_settled(station.id, file_digest):
            return False
        settings = config.model_dump_json(), clock.replay_time, get_basin(workspace, station.basin_id).version_id
        fingerprint = f"{file_digest} {_compute_digest(settings)}"
        if config.database or poll["error"] or fingerprint != poll["fingerprint"]:
            values["fingerprint"] = fingerprint
            with workspace.transaction(is_visible=False) as connection:
                connection.execute("UPDATE polls SET is_reading = 1 WHERE station_id = ?", [station.id])
            now = clock.get_station_time(_BEIJING_UTC_OFFSET_H)
            if config.database:
                read_time = poll["read_time"] and datetime.fromisoformat(poll["read_time"])
                since = _choose_first_time(workspace, station, read_time, now, is_requested=poll["request_count"] > 0)
                config = _limit_database_rows(config, since)
            deliver_observations(workspace, station.id, config if is_basin_config(path) else path)
            if config.database:
                values["read_time"] = now.isoformat()
    except Exception as cause:
        error = _describe_read_failure(cause)
    record_poll(workspace, station.id, error, served_count=poll["request_count"], **values)
    return True


def record_poll(
    workspace: Workspace, station_id: int, error: Message | None, *, served_count: int | None = None, **values: object
) -> None:
    """Record the end of a poll that served `served_count` requests, by default all. `values` are further columns."""
    text = error and _encode_error(workspace, error)
    values |= {"polled_utc": get_utc_time().isoformat(), "is_reading": False, "error": text}
    last = workspace.fetch_optional("SELECT error, request_count FROM polls WHERE station_id = ?", station_id)
    if error and last and last["error"] != text and _logger.hasHandlers():  # only a server's log has the directories
        _logger.warning("the poll of station_id=%s failed: %s", station_id, error)
    with workspace.transaction(is_visible=last is not None and tuple(last) != (text, 0)) as connection:
        connection.execute(
            f"UPDATE polls SET {', '.join(f'{name} = ?' for name in values)}, failure_count = (failure_count + 1) * ?, "
            "request_count = max(request_count - coalesce(?, request_count), 0) WHERE station_id = ?",
            [*values.values(), error is not None, served_count, station_id],
        )


def list_inbox_changes(workspace: Workspace, station: Station) -> dict[str, str]:
    """Return the fingerprint of each file that is due to be read, by name, the oldest first.

    It also creates a missing inbox, drops the records of removed files, and moves old files that were read.
    """
    directory = get_inbox_directory(workspace, station)
    replay_time = workspace.fetch_one("SELECT replay_time FROM state")[0]
    files = {name: f"{_compute_file_fingerprint(stat)} {replay_time}" for name, stat in _scan_inbox(directory)}
    rows = workspace.fetch_all("SELECT * FROM inbox_files WHERE station_id = ? ORDER BY found_utc DESC", station.id)
    if not rows:
        return files
    now = get_utc_time()
    retry_before = (now - timedelta(minutes=workspace.settings.poll_minutes)).isoformat()
    retained_since = (now - _RETENTION).isoformat()
    removed_names = [row["name"] for row in rows if row["name"] not in files]
    unchanged_rows = [row for row in rows if files.get(row["name"]) == row["fingerprint"] and not row["is_reading"]]
    for row in unchanged_rows:
        if not (row["error"] and row["read_utc"] < retry_before and row["found_utc"] > retained_since):
            del files[row["name"]]
    for row in [row for row in unchanged_rows if not row["error"]][_MAX_KEPT_FILE_COUNT:]:
        if row["found_utc"] < retained_since:
            _move_read_file(directory / row["name"], datetime.fromisoformat(row["found_utc"]))
    if removed_names:
        with workspace.transaction() as connection:
            statement = "DELETE FROM inbox_files WHERE station_id = ? AND name = ?"
            connection.executemany(statement, [(station.id, name) for name in removed_names])
    return files


def poll_inbox(workspace: Workspace, station: Station, tracker: SettleTracker, max_duration_s: float = 10) -> bool:
    """Deliver each new or changed file of the station's inbox on its own. A failure is recorded for its file.

    Return false if a file has not settled, or was not reached within `max_duration_s`.
    """
    deadline = time.monotonic() + max_duration_s
    changes = list_inbox_changes(workspace, station)
    settled_names = [name for name in changes if tracker.has_settled((station.id, name), changes[name])]
    for name in settled_names:
        if time.monotonic() > deadline:
            return False
        with workspace.transaction(is_visible=False) as connection:
            # Another file that is marked so was interrupted, and must count as unread.
            statement = "DELETE FROM inbox_files WHERE station_id = ? AND is_reading AND name != ?"
            connection.execute(statement, [station.id, name])
            connection.execute(
                "INSERT INTO inbox_files VALUES (?1, ?2, ?3, ?4, ?4, 1, NULL, NULL) ON CONFLICT DO UPDATE SET "
                "found_utc = iif(fingerprint = ?3, found_utc, ?4), fingerprint = ?3, read_utc = ?4, is_reading = 1",
                [station.id, name, changes[name], get_utc_time().isoformat()],
            )
        error = None
        try:
            path = get_inbox_directory(workspace, station) / name
            _validate_inbox_file(path)
            _deliver_changed_content(workspace, station, path)
        except Exception as cause:
            error = _describe_read_failure(cause)
        record_inbox_read(workspace, station.id, error)
    return len(settled_names) == len(changes)


def record_inbox_read(workspace: Workspace, station_id: int, error: Message | None) -> None:
    """Record the outcome for the file that is being read."""
    with workspace.transaction() as connection:
        connection.execute(
            "UPDATE inbox_files SET is_reading = 0, error = ? WHERE station_id = ? AND is_reading",
            [error and _encode_error(workspace, error), station_id],
        )


def _deliver_changed_content(workspace: Workspace, station: Station, path: Path) -> None:
    """A file that was only copied or restored has a new time. Delivering it again would revert later revisions."""
    digest = f"{sha256(path.read_bytes()).hexdigest()} {workspace.get_clock().replay_time}"
    key = station.id, path.name
    if workspace.fetch_optional("SELECT 1 FROM inbox_files WHERE (station_id, name, digest) = (?, ?, ?)", *key, digest):
        return
    with confine_paths(path):  # a NetCDF file, or a name with *, could refer to other files
        deliver_observations(workspace, station.id, path)
    with workspace.transaction(is_visible=False) as connection:
        connection.execute("UPDATE inbox_files SET digest = ? WHERE (station_id, name) = (?, ?)", [digest, *key])


@lru_cache(4)
def _read_cached_configs(workspace: Workspace, basin_id: int, path: Path, _: Hashable) -> dict[str, BasinConfig]:
    basin = get_basin(workspace, basin_id)
    topology = build_topology(basin.name, list_stations(workspace, basin_id))
    return read_source_configs(path, topology, is_system=basin.is_system)


def _compute_digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:24]


def _compute_file_fingerprint(stat: os.stat_result) -> str:
    return f"{stat.st_size}:{stat.st_mtime_ns}"


def _compute_file_digest(config: BasinConfig) -> str:
    paths = [path for file in config.files for path in expand_paths(file, Path())]
    return _compute_digest([(str(path), _compute_file_fingerprint(path.stat())) for path in paths])


def _choose_first_time(
    workspace: Workspace, station: Station, read_time: datetime | None, now: datetime, *, is_requested: bool
) -> datetime:
    """Return the time, in Beijing time, from which to read a database whose last successful read was at `read_time`."""
    period = _DAILY_PERIOD if is_requested or read_time is None or read_time.date() != now.date() else _RECENT_PERIOD
    if read_time is None:
        with open_archive(get_station_archive(workspace, station), writing=False) as tables:
            read_time = from_epoch_s(tables.revisions.find_last_end_s()).to_pydatetime()
    # The row at the start of a day has the previous day's total, which would be spread over the rows that are not read.
    return (min(read_time, now) - period).replace(hour=int(DAY_STARTS_H), minute=0, second=1, microsecond=0)


def _limit_database_rows(config: BasinConfig, since: datetime) -> BasinConfig:
    database = config.database
    if database is None or (database.since and datetime.fromisoformat(database.since) >= since):
        return config
    return config.override_with(BasinConfig(database=database.model_copy(update={"since": since.isoformat()})))


def _scan_inbox(directory: Path) -> list[tuple[str, os.stat_result]]:
    """Return its regular files in order of modification. A link is left out, since it could name any file."""
    files = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                name = entry.name
                is_ignored = name.startswith(_IGNORED_PREFIXES) or name.lower().endswith(_IGNORED_SUFFIXES)
                if not is_ignored and entry.is_file(follow_symlinks=False):
                    with suppress(OSError):  # it was removed during the scan
                        files.append((_rename_undecodable(directory, name), entry.stat()))
    except FileNotFoundError:
        directory.mkdir(parents=True, exist_ok=True)
    return sorted(files, key=lambda file: (file[1].st_mtime_ns, file[0]))


def _rename_undecodable(directory: Path, name: str) -> str:
    """Return a name that SQLite can store. A Chinese name from a ZIP file of Windows is not valid UTF-8 on Linux."""
    valid_name = name.encode(errors="backslashreplace").decode().replace("\\udc", "%")
    if valid_name != name:
        (directory / name).rename(directory / valid_name)
    return valid_name


def _validate_inbox_file(path: Path) -> None:
    """A basin.toml is refused, since it could name a path or a database."""
    if path.suffix.lower() not in _INBOX_SUFFIXES:
        raise InputError(Message("schedule.inbox_type", name=path.name))
    if path.stat().st_size > _MAX_INBOX_FILE_MB * 1e6:
        raise InputError(Message("formats.file_too_large", path=path.name, limit_mb=_MAX_INBOX_FILE_MB))


def _move_read_file(path: Path, found_utc: datetime) -> None:
    destination = path.parent / READ_DIRECTORY / f"{found_utc:%Y-%m}" / f"{found_utc:%dT%H%M%S} {path.name}"
    with suppress(OSError):  # on Windows, another program has it open
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)


def _describe_read_failure(error: Exception) -> Message:
    if isinstance(error, OSError) and error.filename:
        return Message("formats.file_unreadable", path=error.filename, reason=describe_os_error(error))
    return describe_failure(error)


def _encode_error(workspace: Workspace, error: Message) -> str:
    return LocalizedText.render(workspace.hide_directory(error)).model_dump_json()
