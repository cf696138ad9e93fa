"""Uploaded files, and the options with which they are read. The server stores them, and only workers parse them."""

import json
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field

from floodfan.io.files import is_portable_name
from floodfan.utils.atomic_write import sync_file
from floodfan.utils.errors import InputError, describe_os_error
from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.jobs import finish_job, list_jobs, remove_directory, submit_job
from floodfan.workspace.models import ConflictError, Model
from floodfan.workspace.reading_options import MAX_FILE_COUNT, ReadingOptions
from floodfan.workspace.stations import get_basin
from floodfan.workspace.store import Workspace, get_utc_time

type Purpose = Literal["scheme", "rules"]

MAX_UPLOAD_MB = 50
MAX_TOTAL_MB = 2000
MAX_UPLOAD_COUNT = 1000
MAX_NAME_LENGTH = 120  # of a file's path within its upload, so that the whole stays within Windows' 260

_DIRECTORY_NAME = "uploads"
_MIN_ORPHAN_AGE_S = 3600
_SELECT_UPLOADS = (
    "SELECT id, purpose, basin_id, directory, file_names, size_bytes, actor, created_utc, options, job_id FROM uploads"
)


class Upload(Model):
    id: int
    purpose: Purpose
    basin_id: int | None  # for which it is a new record
    file_names: list[str]  # relative paths, with /
    size_bytes: int
    actor: str
    created_utc: datetime
    options: ReadingOptions
    job_id: int  # the latest that reads it
    directory: str = Field(exclude=True)

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**dict(row) | {name: json.loads(row[name]) for name in ("file_names", "options")})


def create_upload(
    workspace: Workspace,
    actor: str,
    files: Iterable[tuple[str, bytes]],
    *,
    purpose: Purpose = "scheme",
    basin_id: int | None = None,
    options: ReadingOptions | None = None,
) -> Upload:
    """Store `files`, each a relative path and a content, and queue their reading. Hidden files are left out."""
    contents = _validate_files(files)
    size_bytes = sum(map(len, contents.values()))
    _validate_capacity(workspace, size_bytes)
    if basin_id is not None:
        get_basin(workspace, basin_id)
    directory = workspace.directory / _DIRECTORY_NAME / secrets.token_hex(8)
    try:
        for name, content in contents.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
            sync_file(directory / name)
        with workspace.transaction() as connection:
            _validate_capacity(workspace, size_bytes)
            (upload_id,) = connection.execute(
                "INSERT INTO uploads VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, '{}', 0, NULL) RETURNING id",
                [
                    *(purpose, basin_id, directory.name, json.dumps(sorted(contents)), size_bytes),
                    *(actor, get_utc_time().isoformat()),
                ],
            ).fetchone()
            message = Message("building.audit_uploaded", name=min(contents), count=len(contents))
            record_event(workspace, actor, message)
            return set_reading_options(workspace, actor, upload_id, options or ReadingOptions())
    except BaseException as error:
        remove_directory(directory)
        if isinstance(error, OSError):
            cause = describe_os_error(error)
            raise InputError(Message("utils.write_failed", path=_DIRECTORY_NAME, cause=cause)) from error
        raise


def set_reading_options(workspace: Workspace, actor: str, upload_id: int, options: ReadingOptions) -> Upload:
    """Replace the options of an upload, and queue its reading. Fits that are already queued keep theirs."""
    files = [file for file in options.files if file.model_dump(exclude_defaults=True).keys() != {"name"}]
    options = options.model_copy(update={"files": files})
    with workspace.transaction() as connection:
        upload = get_upload(workspace, upload_id)
        for file in options.files:
            if file.name not in upload.file_names:
                raise InputError(Message("building.file_missing", path=file.name))
        finish_job(workspace, upload.job_id, "cancelled")
        title = Message("building.job_read", name=upload.file_names[0])
        job = submit_job(workspace, actor, "read", title, options, upload_id=upload_id)
        connection.execute(
            "UPDATE uploads SET options = ?, job_id = ?, reading = NULL WHERE id = ?",
            [options.model_dump_json(), job.id, upload_id],
        )
    return get_upload(workspace, upload_id)


def get_upload(workspace: Workspace, upload_id: int | None) -> Upload:
    return Upload.from_row(workspace.fetch_one(f"{_SELECT_UPLOADS} WHERE id = ?", upload_id))


def list_uploads(workspace: Workspace, purpose: Purpose) -> list[Upload]:
    """Return the uploads for `purpose`, the latest first."""
    rows = workspace.fetch_all(f"{_SELECT_UPLOADS} WHERE purpose = ? ORDER BY id DESC", purpose)
    return list(map(Upload.from_row, rows))


def get_upload_directory(workspace: Workspace, upload: Upload) -> Path:
    return workspace.directory / _DIRECTORY_NAME / upload.directory


def delete_upload(workspace: Workspace, actor: str, upload_id: int) -> None:
    """Remove an upload's files. Schemes and rules hold their own records, so they are not affected."""
    with workspace.transaction() as connection:
        upload = get_upload(workspace, upload_id)
        if list_jobs(workspace, ("fit", "rules"), upload_id=upload_id, finished_count=0):
            raise ConflictError(Message("building.upload_in_use"))
        finish_job(workspace, upload.job_id, "cancelled")
        connection.execute("DELETE FROM uploads WHERE id = ?", [upload_id])
        record_event(workspace, actor, Message("building.audit_upload_deleted", name=upload.file_names[0]))
    remove_directory(get_upload_directory(workspace, upload))


def remove_orphaned_uploads(workspace: Workspace) -> None:
    """Remove the files that a process left when it was killed during an upload or a deletion."""
    names = {row[0] for row in workspace.fetch_all("SELECT directory FROM uploads")}
    for directory in (workspace.directory / _DIRECTORY_NAME).glob("*"):
        if directory.name not in names and time.time() - directory.stat().st_mtime > _MIN_ORPHAN_AGE_S:
            remove_directory(directory)


def hide_directory(value: Any, directory: Path) -> Any:
    """Return a message, a text or a tuple of those, with each path in `directory` made relative to it."""
    match value:
        case Message():
            parameters = {name: hide_directory(item, directory) for name, item in value.parameters.items()}
            return Message(value.code, **parameters)
        case tuple():
            return tuple(hide_directory(item, directory) for item in value)
        case str():
            for prefix in (f"{directory}{os.sep}", repr(f"{directory}{os.sep}")[1:-1]):
                value = value.replace(prefix, "")
            return value.replace(str(directory), ".")
    return value


def _validate_files(files: Iterable[tuple[str, bytes]]) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    file_keys: set[PurePosixPath] = set()
    directory_keys: set[PurePosixPath] = set()
    for name, content in files:
        parts = name.split("/")
        if not all(map(is_portable_name, parts)) or len(name) > MAX_NAME_LENGTH:
            shown_name = repr(name[:MAX_NAME_LENGTH])
            raise InputError(Message("building.file_name_invalid", name=shown_name, max_length=MAX_NAME_LENGTH))
        if any(part.startswith((".", "~$")) for part in parts):
            continue
        key = PurePosixPath(name.casefold())  # as Windows and macOS compare names
        if key in file_keys or key in directory_keys or not file_keys.isdisjoint(key.parents):
            raise InputError(Message("building.file_name_repeated", name=name))
        file_keys.add(key)
        directory_keys.update(key.parents)
        contents[name] = content
        if len(contents) > MAX_FILE_COUNT or sum(map(len, contents.values())) > MAX_UPLOAD_MB * 1e6:
            raise InputError(Message("building.upload_too_large", max_count=MAX_FILE_COUNT, max_mb=MAX_UPLOAD_MB))
    if not contents:
        raise InputError(Message("building.no_files"))
    return contents


def _validate_capacity(workspace: Workspace, added_bytes: int) -> None:
    upload_count, stored_bytes = workspace.fetch_one("SELECT count(*), total(size_bytes) FROM uploads")
    if upload_count >= MAX_UPLOAD_COUNT or stored_bytes + added_bytes > MAX_TOTAL_MB * 1e6:
        raise InputError(Message("building.storage_full", max_count=MAX_UPLOAD_COUNT, max_mb=MAX_TOTAL_MB))
