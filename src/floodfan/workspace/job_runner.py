"""The runner of a workspace's jobs. It has three queues, so that no reading or document waits for a fit."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from floodfan.utils.messages import Message
from floodfan.utils.progress import ignore_progress
from floodfan.workspace import level_rules, scheme_documents, scheme_fits, upload_reading, uploads
from floodfan.workspace.forecasts import describe_failure
from floodfan.workspace.job_processes import JobInterruptedError, WorkerLimits, run_in_process, run_in_worker
from floodfan.workspace.jobs import (
    IS_ACTIVE,
    JOBS_DIRECTORY,
    Job,
    JobContext,
    JobHandler,
    JobKind,
    finish_job,
    get_job,
    remove_directory,
)
from floodfan.workspace.models import LocalizedText, NotFoundError
from floodfan.workspace.store import Workspace

HANDLERS: Mapping[JobKind, JobHandler] = {
    "read": upload_reading.READ_HANDLER,
    "fit": scheme_fits.FIT_HANDLER,
    "tuned_fit": scheme_fits.TUNED_FIT_HANDLER,
    "rules": level_rules.RULES_HANDLER,
    "documents": scheme_documents.DOCUMENTS_HANDLER,
}

_POLL_INTERVAL_S = 0.25

_logger = logging.getLogger(__name__)


class _Queue(NamedTuple):
    kinds: tuple[JobKind, ...]
    limits: WorkerLimits


_QUEUES = {
    "readings": _Queue(("read",), WorkerLimits("low", max_memory_mb=1000, max_cpu_s=120)),
    "fits": _Queue(("fit", "tuned_fit", "rules"), WorkerLimits("idle")),
    "documents": _Queue(("documents",), WorkerLimits("idle")),
}


@contextmanager
def run_job_queues(workspace: Workspace, handlers: Mapping[JobKind, JobHandler] = HANDLERS) -> Iterator[None]:
    """Run jobs in worker processes during the block. One that is unfinished at its end resumes in the next."""
    is_stopping = threading.Event()
    uploads.remove_orphaned_uploads(workspace)
    threads = [
        threading.Thread(
            target=_serve_queue, args=(workspace, handlers, name, is_stopping), name=f"floodfan-{name}", daemon=True
        )
        for name in _QUEUES
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_stopping.set()
        for thread in threads:
            thread.join()


def run_job(workspace: Workspace, job_id: int) -> Job:
    """Run a queued job in this process, with no limits, and return it. It is for a workspace with no server."""
    job = get_job(workspace, job_id)
    handler = HANDLERS[job.kind]
    _execute_job(workspace, job, handler, lambda context: run_in_process(handler.run, context, ignore_progress))
    return get_job(workspace, job_id)


def _serve_queue(
    workspace: Workspace, handlers: Mapping[JobKind, JobHandler], name: str, is_stopping: threading.Event
) -> None:
    """The holder of the queue's lock is its only runner, so a job that it finds running was interrupted."""
    queue = _QUEUES[name]
    lock = FileLock(workspace.directory / f".{name}.lock", blocking=False)
    while not is_stopping.is_set():
        try:
            with suppress(Timeout), lock:
                _remove_finished_directories(workspace, handlers, queue)
                while not is_stopping.is_set():
                    if job := _find_next_job(workspace, queue):
                        _supervise_job(workspace, job, handlers[job.kind], queue.limits, is_stopping)
                    else:
                        is_stopping.wait(_POLL_INTERVAL_S)
        except Exception:  # such as a full disk, which may be temporary
            _logger.exception("the queue of %s failed", name)
        is_stopping.wait(20 * _POLL_INTERVAL_S)
    workspace.close()


def _find_next_job(workspace: Workspace, queue: _Queue) -> Job | None:
    query = f"SELECT * FROM jobs WHERE {IS_ACTIVE} AND kind IN (SELECT value FROM json_each(?)) ORDER BY id LIMIT 1"
    row = workspace.fetch_optional(query, json.dumps(queue.kinds))
    return Job.from_row(row) if row else None


def _supervise_job(
    workspace: Workspace, job: Job, handler: JobHandler, limits: WorkerLimits, is_stopping: threading.Event
) -> None:
    def store_progress(stage: Message, fraction: float) -> None:
        values = LocalizedText.render(stage).model_dump_json(), fraction, job.id
        with workspace.transaction(is_visible=False) as connection:
            connection.execute("UPDATE jobs SET stage = ?, fraction = ? WHERE id = ?", values)

    def is_interrupted() -> bool:
        status = workspace.fetch_one("SELECT status FROM jobs WHERE id = ?", job.id)[0]
        return is_stopping.is_set() or status != "running"

    def run_worker(context: JobContext) -> Any:
        return run_in_worker(handler.run, context, limits, store_progress, is_interrupted)

    _execute_job(workspace, job, handler, run_worker, is_stopping)


def _execute_job(
    workspace: Workspace,
    job: Job,
    handler: JobHandler,
    run: Callable[[JobContext], Any],
    is_stopping: threading.Event | None = None,
) -> None:
    with workspace.transaction() as connection:
        statement = f"UPDATE jobs SET status = 'running', stage = NULL, fraction = 0 WHERE id = ? AND {IS_ACTIVE}"
        if not connection.execute(statement, [job.id]).rowcount:
            return
    context = handler.build_context(workspace, job)
    try:
        result = run(context)
        with workspace.transaction() as connection:
            if finish_job(workspace, job.id, "done"):
                result_id = handler.commit(context, result)
                connection.execute("UPDATE jobs SET result_id = ? WHERE id = ?", [result_id, job.id])
    except JobInterruptedError:
        pass
    except Exception as error:
        # A service manager signals the worker together with the server, which must not count as the job's failure.
        if not (is_stopping and is_stopping.wait(2 * _POLL_INTERVAL_S)):
            message = uploads.hide_directory(describe_failure(error), workspace.directory)
            finish_job(workspace, job.id, "failed", message)
    _remove_directories(handler.build_context(workspace, get_job(workspace, job.id)))


def _remove_finished_directories(workspace: Workspace, handlers: Mapping[JobKind, JobHandler], queue: _Queue) -> None:
    """Remove what remains of jobs that ended while no runner was alive."""
    for directory in (workspace.directory / JOBS_DIRECTORY).glob("[0-9]*"):
        with suppress(NotFoundError, ValueError):
            job = get_job(workspace, int(directory.name))
            if job.kind in queue.kinds:
                _remove_directories(handlers[job.kind].build_context(workspace, job))


def _remove_directories(context: JobContext) -> None:
    if context.job.status in ("failed", "cancelled"):
        remove_directory(context.output_directory)
    if not context.job.is_active:
        remove_directory(context.scratch_directory)
