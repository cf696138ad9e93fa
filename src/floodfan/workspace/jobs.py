"""The queue of background jobs. It is stored, so a job outlasts the server's process.

A job has two phases. `run` computes and writes files, and may be repeated after an interruption. `commit` makes its
result visible, in the transaction that marks the job as done, so it happens exactly once.
"""

import json
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import ConflictError, LocalizedText, Model
from floodfan.workspace.store import Workspace, get_utc_time

type JobKind = Literal["read", "fit", "tuned_fit", "rules", "documents"]
type JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]
type JobProgress = Callable[[Any, float], None]
"""Called with a stage, as a `Message` or its `Text`, and the fraction of that stage that is complete."""

MAX_ACTIVE_JOB_COUNT = 200
JOBS_DIRECTORY = "jobs"
IS_ACTIVE = "status IN ('queued', 'running')"


class Job(Model):
    id: int
    kind: JobKind
    status: JobStatus
    title: LocalizedText
    actor: str
    created_utc: datetime
    finished_utc: datetime | None
    upload_id: int | None
    basin_id: int | None
    stage: LocalizedText | None
    fraction: float  # of the stage
    error: LocalizedText | None
    result_id: int | None  # of its version or its level rules
    parameters: str = Field(exclude=True)  # JSON
    token: str = Field(exclude=True)

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**dict(row) | {name: row[name] and json.loads(row[name]) for name in ("title", "stage", "error")})

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")


class JobContext(NamedTuple):
    workspace: Workspace
    job: Job
    scratch_directory: Path  # kept across an interruption, and removed when the job ends
    output_directory: Path  # absent at the start of `run`, and removed unless the job is done


class JobHandler(NamedTuple):
    run: Callable[[JobContext, JobProgress], Any]  # in a worker process. It never writes to the workspace's database
    commit: Callable[[JobContext, Any], int | None]  # takes the result of `run`, and returns `result_id`
    output_parent: str = JOBS_DIRECTORY  # the directory of the workspace that holds `output_directory`

    def build_context(self, workspace: Workspace, job: Job) -> JobContext:
        scratch_directory = workspace.directory / JOBS_DIRECTORY / str(job.id)
        parent = scratch_directory if self.output_parent == JOBS_DIRECTORY else workspace.directory / self.output_parent
        return JobContext(workspace, job, scratch_directory, parent / job.token)


def submit_job(
    workspace: Workspace,
    actor: str,
    kind: JobKind,
    title: Message,
    parameters: BaseModel,
    *,
    upload_id: int | None = None,
    basin_id: int | None = None,
) -> Job:
    """Queue a job, or return the active one that has the same parameters."""
    text = parameters.model_dump_json()
    with workspace.transaction() as connection:
        active_jobs = list(map(Job.from_row, workspace.fetch_all(f"SELECT * FROM jobs WHERE {IS_ACTIVE}")))
        for job in active_jobs:
            if (job.kind, job.parameters, job.upload_id) == (kind, text, upload_id):
                return job
        if len(active_jobs) >= MAX_ACTIVE_JOB_COUNT:
            raise InputError(Message("building.queue_full", max_count=MAX_ACTIVE_JOB_COUNT))
        (job_id,) = connection.execute(
            "INSERT INTO jobs (kind, title, parameters, token, actor, created_utc, upload_id, basin_id) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
            [
                *(kind, LocalizedText.render(title).model_dump_json(), text, secrets.token_hex(8)),
                *(actor, get_utc_time().isoformat(), upload_id, basin_id),
            ],
        ).fetchone()
    return get_job(workspace, job_id)


def get_job(workspace: Workspace, job_id: int) -> Job:
    return Job.from_row(workspace.fetch_one("SELECT * FROM jobs WHERE id = ?", job_id))


def list_jobs(
    workspace: Workspace,
    kinds: Collection[JobKind],
    *,
    upload_id: int | None = None,
    basin_id: int | None = None,
    finished_count: int = 5,
) -> list[Job]:
    """Return the active jobs of `kinds` in the order of the queue, then the latest `finished_count` others."""
    query = (
        "SELECT * FROM jobs WHERE kind IN (SELECT value FROM json_each(?1)) "
        "AND (?2 IS NULL OR upload_id = ?2) AND (?3 IS NULL OR basin_id = ?3)"
    )
    filters = json.dumps(list(kinds)), upload_id, basin_id
    active_rows = workspace.fetch_all(f"{query} AND {IS_ACTIVE} ORDER BY id", *filters)
    other_rows = workspace.fetch_all(f"{query} AND NOT {IS_ACTIVE} ORDER BY id DESC LIMIT ?4", *filters, finished_count)
    return list(map(Job.from_row, (*active_rows, *other_rows)))


def get_job_revision(workspace: Workspace) -> str:
    """Return a text that changes with the workspace's revision, and with the progress of any running job."""
    (progress,) = workspace.fetch_one("SELECT total(fraction + length(stage)) FROM jobs WHERE status = 'running'")
    return f"{workspace.get_revision()} {progress}"


def cancel_job(workspace: Workspace, actor: str, job_id: int) -> Job:
    """End a job without a result. The runner then kills its process."""
    with workspace.transaction():
        job = get_job(workspace, job_id)
        if not job.is_active:
            raise ConflictError(Message("building.job_finished"))
        finish_job(workspace, job_id, "cancelled")
        record_event(workspace, actor, Message("building.audit_cancelled", number=job_id))
    return get_job(workspace, job_id)


def finish_job(workspace: Workspace, job_id: int, status: JobStatus, error: Message | None = None) -> bool:
    """Set the final `status`. Return False if the job had one already."""
    values = status, error and LocalizedText.render(error).model_dump_json(), get_utc_time().isoformat(), job_id
    with workspace.transaction() as connection:
        statement = f"UPDATE jobs SET status = ?, error = ?, finished_utc = ? WHERE id = ? AND {IS_ACTIVE}"
        return bool(connection.execute(statement, values).rowcount)


def remove_directory(directory: Path) -> None:
    """On Windows a file may still be open. It is then left to the runner's next cleanup."""
    shutil.rmtree(directory, ignore_errors=True)
