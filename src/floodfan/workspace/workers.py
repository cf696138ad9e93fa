"""A worker process that runs one job at a time, and that can be killed at any moment."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import psutil
from threadpoolctl import threadpool_limits

from floodfan.utils.messages import LANGUAGES, set_language
from floodfan.utils.processes import PROCESS_CONTEXT, initialize_worker
from floodfan.utils.threads import limit_to_one_thread
from floodfan.workspace.store import Workspace

_PASSWORD_VARIABLE = "FLOODFAN_DB_PASSWORD"  # the module that reads it needs SQLAlchemy, which is optional

_logger = logging.getLogger(__name__)


class Job(NamedTuple):
    function: Callable[..., Any]  # of a module; it is called with the workspace and `arguments`
    arguments: tuple[Any, ...]
    timeout_s: float


class JobOutcome(NamedTuple):
    status: Literal["finished", "crashed", "timed_out"]
    result: Any = None


class Worker:
    """A job that raises an exception has the outcome "crashed", like one whose process ends."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.connection, child_connection = PROCESS_CONTEXT.Pipe()
        self.process = PROCESS_CONTEXT.Process(
            target=_serve_jobs, args=(workspace, child_connection), name=name, daemon=True
        )
        self.process.start()
        child_connection.close()
        self.job: Job | None = None
        self._changed_at = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        """The time since its job began, or since it became idle."""
        return time.monotonic() - self._changed_at

    def submit_job(self, job: Job) -> None:
        self.job = job
        self._changed_at = time.monotonic()
        with suppress(OSError):  # `collect_outcome` reports that the process has ended
            self.connection.send(job)

    def collect_outcome(self) -> JobOutcome | None:
        """Return the outcome of its job, or None if that still runs. Unless it has finished, the process is ended."""
        if self.job is None:
            return None
        try:
            outcome = self._receive_outcome()
            if outcome is None and self.elapsed_s <= self.job.timeout_s:
                return None
            outcome = outcome or JobOutcome("timed_out")
        except EOFError, OSError:
            outcome = JobOutcome("crashed")
        if outcome.status != "finished":
            self.stop_process()
        self.job = None
        self._changed_at = time.monotonic()
        return outcome

    def measure_memory_mb(self) -> float:
        with suppress(psutil.Error):
            return float(psutil.Process(self.process.pid).memory_info().rss / 1e6)
        return 0.0

    def stop_process(self) -> None:
        """SQLite rolls back any transaction that it had begun."""
        self.process.kill()
        self.process.join(timeout=5)  # a process that waits for a lost file server ends only when that call returns
        self.connection.close()

    def _receive_outcome(self) -> JobOutcome | None:
        """The log records that precede it go to this process's handlers."""
        while self.connection.poll():
            item = self.connection.recv()
            if isinstance(item, JobOutcome):
                return item
            logging.getLogger(item.name).handle(item)
        return None


class _ParentChannel(QueueHandler):
    """Sends outcomes and log records to the parent, from any thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(SimpleQueue())
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_item(self, item: JobOutcome | logging.LogRecord) -> None:
        with self._send_lock:
            self._connection.send(item)

    def enqueue(self, record: logging.LogRecord) -> None:
        if password := os.environ.get(_PASSWORD_VARIABLE):  # a driver's exception may quote it
            record.msg = record.message = record.msg.replace(password, "***")
        self.send_item(record)


def _serve_jobs(workspace: Workspace, connection: Connection) -> None:
    initialize_worker("low")
    set_language(workspace.settings.language or LANGUAGES[0])
    channel = _ParentChannel(connection)
    channel.addFilter(lambda record: not record.name.startswith("distributed"))  # it repeats what an alert says
    logging.root.addHandler(channel)
    with limit_to_one_thread(), suppress(EOFError, ConnectionError):
        while True:
            function, arguments, _ = connection.recv()
            try:
                with threadpool_limits(1):
                    outcome = JobOutcome("finished", function(workspace, *arguments))
            except Exception:
                _logger.exception("the job %s failed", function.__name__)
                outcome = JobOutcome("crashed")
            channel.send_item(outcome)
