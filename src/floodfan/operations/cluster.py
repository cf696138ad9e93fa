"""Jobs on dask.distributed, with only a few in memory at a time, and a timeout on every wait for the cluster."""

import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from floodfan import __version__
from floodfan.utils.errors import InputError, require_extra
from floodfan.utils.messages import Message

DEFAULT_TIMEOUT_S = 30.0
JOBS_PER_THREAD = 3
_POLL_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 2
_DASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "2GB"}


class ClusterError(InputError):
    """The workers cannot run any further job."""


class Cluster(ExitStack):
    """The cluster at `scheduler_address`.

    The connection is opened with the first job. `error` is set once the scheduler is lost, no worker has been available
    for `timeout_s`, or a worker has another version of floodfan.
    """

    def __init__(self, scheduler_address: str, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        super().__init__()
        self.error: ClusterError | None = None
        self._scheduler_address = scheduler_address
        self._timeout_s = timeout_s
        self._completed: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._thread_count = 0
        self._polled_at = -_POLL_INTERVAL_S
        self._workerless_since: float | None = None

    def run_jobs[Key](
        self, execute: Callable[[Any], Any], jobs: Iterable[tuple[Key, Any]]
    ) -> Iterator[tuple[Key, Any]]:
        """Yield each job's key and `execute(job)`, in order of completion. A failed job's result is its exception.

        `jobs` is consumed as workers become free. After a cluster failure, every unfinished job's result is `error`.
        """
        running: dict[Any, Key] = {}
        for key, job in jobs:
            self._poll_workers()
            future = None if self.error else self._submit_job(execute, job)
            if future is None:
                yield key, self.error
                continue
            running[future] = key
            yield from self._wait_for_results(running, JOBS_PER_THREAD * max(self._thread_count, 1) - 1)
        yield from self._wait_for_results(running, 0)

    @cached_property
    def _client(self) -> Any:
        return self.enter_context(_open_client(self._scheduler_address, self._timeout_s))

    def _submit_job(self, execute: Callable[[Any], Any], job: Any) -> Any:
        """Return the job's future, or None if the scheduler is lost."""
        from distributed.client import ClosedClientError

        async def fetch_result() -> None:
            # Fetch eagerly: a result that stays on its worker is lost if that worker dies.
            try:
                self._completed.put((future, await future))
            except Exception as error:
                self._completed.put((future, error))

        # Dask copies bytes into each of several nested pickles, but sends an array out of band.
        payload = np.frombuffer(pickle.dumps((execute, job)), np.uint8)
        try:
            future = self._client.submit(_build_task(), payload, __version__, pure=False)
        except ClosedClientError:
            self._record_lost_scheduler()
            return None
        self._client.loop.add_callback(fetch_result)
        return future

    def _wait_for_results[Key](self, running: dict[Any, Key], max_running_count: int) -> Iterator[tuple[Key, Any]]:
        while len(running) > max_running_count and not self.error:
            with suppress(Empty):
                future, reply = self._completed.get(timeout=_POLL_INTERVAL_S)
                yield running.pop(future), self._unpack_reply(future, reply)
            if running:
                self._poll_workers()
        while self.error and running and not self._completed.empty():
            future, reply = self._completed.get()
            yield running.pop(future), self._unpack_reply(future, reply)
        while self.error and running:
            yield running.popitem()[1], self.error

    def _unpack_reply(self, future: Any, reply: Any) -> Any:
        future.release()
        if isinstance(reply, CancelledError | OSError):
            self._record_lost_scheduler()
            return self.error
        if isinstance(reply, Exception):  # such as KilledWorker, for a job that crashed several workers
            return reply
        worker_address, worker_version, result = reply
        if worker_version == __version__:
            return result
        installed = f"floodfan {worker_version}" if worker_version else Message("operations.not_installed")
        self.error = self.error or ClusterError(
            Message(
                "operations.worker_version_mismatch", address=worker_address, installed=installed, version=__version__
            )
        )
        return self.error

    def _poll_workers(self) -> None:
        """Update the thread count, and set `error` if the scheduler or all workers are lost."""
        if self.error or time.monotonic() - self._polled_at < _POLL_INTERVAL_S:
            return
        client = self._client
        scheduler = client.scheduler
        if client.status != "running":
            self._record_lost_scheduler()
            return
        try:
            workers = client.sync(scheduler.identity, n_workers=-1, callback_timeout=self._timeout_s)["workers"]
        except OSError, RuntimeError:  # a closed connection pool raises RuntimeError
            self._record_lost_scheduler()
            return
        self._polled_at = time.monotonic()
        self._thread_count = sum(worker["nthreads"] for worker in workers.values() if _is_available(worker))
        self._workerless_since = None if self._thread_count else self._workerless_since or self._polled_at
        if self._workerless_since and self._polled_at - self._workerless_since >= self._timeout_s:
            self.error = ClusterError(Message("operations.no_worker", timeout_s=self._timeout_s))

    def _record_lost_scheduler(self) -> None:
        message = Message("operations.scheduler_lost", address=self._scheduler_address)
        self.error = self.error or ClusterError(message)


def _is_available(worker: dict[str, Any]) -> bool:
    """A worker that is paused for lack of memory accepts no job, but finishes those that it has started."""
    task_counts = worker["metrics"].get("task_counts", {})
    return worker["status"] == "running" or task_counts.get("executing", 0) > 0


def _build_task() -> Callable[[Any, str], tuple[str, str | None, Any]]:
    """A nested function is pickled by value, so it runs on a worker with any version of floodfan, or with none."""

    def run_job(payload: Any, expected_version: str) -> tuple[str, str | None, Any]:
        from distributed import get_worker

        address = get_worker().address
        try:
            from floodfan import __version__ as version
        except ImportError:
            return address, None, None
        if version != expected_version:
            return address, version, None
        try:
            execute, job = pickle.loads(payload)
            return address, version, execute(job)
        except Exception as error:  # returned, or the worker would log a failure that the summary reports
            return address, version, error

    return run_job


@contextmanager
def _open_client(scheduler_address: str, timeout_s: float) -> Iterator[Any]:
    with require_extra("cluster", Message("operations.cluster")):
        import dask
        from distributed import Client
        from distributed.utils import silence_logging_cmgr
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_DASK_CONFIG))
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))  # a lost scheduler would log tracebacks
        try:
            client = Client(scheduler_address, timeout=timeout_s, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                Message("operations.scheduler_unreachable", address=scheduler_address, timeout_s=timeout_s)
            ) from error
        try:
            yield client
        finally:
            with suppress(OSError):  # a lost scheduler never acknowledges
                client.close(timeout=_CLOSE_TIMEOUT_S)
