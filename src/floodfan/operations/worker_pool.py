"""Jobs in local processes, with only a few in memory at a time. A process that crashes affects only its own job."""

import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Self

from threadpoolctl import threadpool_limits

from floodfan.operations.cluster import JOBS_PER_THREAD, ClusterError
from floodfan.utils.allocator import retain_freed_memory
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.processes import PROCESS_CONTEXT, bind_to_parent

_MAX_ATTEMPT_COUNT = 2
_JOIN_TIMEOUT_S = 5
_POLL_INTERVAL_S = 0.5  # on Windows, Ctrl+C does not interrupt a wait without a timeout


class WorkerPool:
    """`worker_count` processes, which start with the first job. `error` is set if they cannot start.

    Each has its own pipe, on which a thread waits. In a `ProcessPoolExecutor`, a crash fails all jobs, or blocks them
    for ever if it interrupts the transfer of a result.
    """

    def __init__(self, worker_count: int) -> None:
        self.error: ClusterError | None = None
        self._worker_count = worker_count
        self._threads = ThreadPoolExecutor(worker_count, thread_name_prefix="floodfan-worker")
        self._workers: list[_Worker] = []
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    def run_jobs[Key](
        self, execute: Callable[[Any], Any], jobs: Iterable[tuple[Key, Any]]
    ) -> Iterator[tuple[Key, Any]]:
        """Yield each job's key and `execute(job)`, as `Cluster.run_jobs` does."""
        running: dict[Future[Any], Key] = {}

        def collect_results(max_running_count: int) -> Iterator[tuple[Key, Any]]:
            while len(running) > max_running_count:
                for future in wait(running, _POLL_INTERVAL_S, FIRST_COMPLETED).done:
                    yield running.pop(future), future.exception() or future.result()

        for key, job in jobs:
            if not self._workers:
                self._start_workers()
            if self.error:
                yield key, self.error
                continue
            running[self._threads.submit(self._run_on_idle_worker, execute, job)] = key
            yield from collect_results(JOBS_PER_THREAD * self._worker_count - 1)
        yield from collect_results(0)

    def _start_workers(self) -> None:
        """If a script lacks `if __name__ == "__main__":`, each worker runs it again, and `_Worker` raises there."""
        for _ in range(self._worker_count):
            self._workers.append(_Worker())
            self._idle_workers.put(self._workers[-1])
        try:
            for worker in self._workers:
                worker.exchange_payload(pickle.dumps((abs, 0)))
        except EOFError, OSError:
            self.error = ClusterError(Message("operations.workers_not_started"))

    def _run_on_idle_worker(self, execute: Callable[[Any], Any], job: Any) -> Any:
        payload = pickle.dumps((execute, job))
        worker = self._idle_workers.get()
        try:
            for _ in range(_MAX_ATTEMPT_COUNT):
                try:
                    return pickle.loads(worker.exchange_payload(payload))
                except EOFError, OSError:
                    worker.restart_process()
            raise InputError(Message("operations.worker_crashed", attempt_count=_MAX_ATTEMPT_COUNT))
        finally:
            self._idle_workers.put(worker)


class _Worker:
    """One process. Any thread may call `close`."""

    def __init__(self) -> None:
        self._is_closed = False
        self._lock = threading.Lock()
        self._start_process()

    def exchange_payload(self, payload: bytes) -> bytes:
        """Send a pickled job, and return its pickled result. Raise EOFError or OSError if the process has ended."""
        self._connection.send_bytes(payload)
        return self._connection.recv_bytes()

    def restart_process(self) -> None:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._stop_process()
            self._start_process()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_process()

    def _start_process(self) -> None:
        self._connection, child_connection = PROCESS_CONTEXT.Pipe()
        process = PROCESS_CONTEXT.Process(target=_serve_jobs, args=(child_connection,), daemon=True)
        with child_connection:
            process.start()
        self._process = process  # only a process that has started can be killed

    def _stop_process(self) -> None:
        self._process.kill()
        self._process.join(_JOIN_TIMEOUT_S)


def _serve_jobs(connection: Connection) -> None:
    bind_to_parent()
    retain_freed_memory()
    # The variables limit the libraries that load later, and `threadpool_limits` those that are already loaded.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    threadpool_limits(1)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_execute_payload(connection.recv_bytes()))


def _execute_payload(payload: bytes) -> Any:
    try:
        execute, job = pickle.loads(payload)
        return execute(job)
    except Exception as error:
        return error
