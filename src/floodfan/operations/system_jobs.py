"""The fits of a river system's stations in parallel: on the threads of this process, or on a Dask cluster."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import replace

from threadpoolctl import threadpool_limits

from floodfan.domain.river_system import locate_errors
from floodfan.fitting.river_system import StationFit, StationJob, fit_station
from floodfan.operations.cluster import Cluster
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.utils.threads import get_thread_count, limit_to_one_thread


def run_jobs_in_threads(jobs: Mapping[str, StationJob], progress: Progress) -> Iterator[tuple[str, StationFit]]:
    """`progress` follows the first unfinished job. After a failure or an interrupt, the others stop early."""
    is_cancelled = threading.Event()
    unfinished = list(jobs)
    worker_count = min(get_thread_count(), len(jobs))

    def run_job(station: str) -> tuple[str, StationFit]:
        def report_progress(stage: Message, fraction: float) -> None:
            if is_cancelled.is_set():
                raise CancelledError
            if unfinished[0] == station:
                number = len(jobs) - len(unfinished) + 1
                progress(
                    Message("systems.fitting", station=station, number=number, total=len(jobs), stage=stage), fraction
                )

        with ExitStack() as stack, locate_errors(station):
            stack.callback(unfinished.remove, station)
            if worker_count > 1:
                stack.enter_context(limit_to_one_thread())
            return station, fit_station(jobs[station], report_progress)

    # The limit on BLAS is global, so one job must not lift it while another relies on it.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(worker_count, thread_name_prefix="floodfan-fit") as pool:
        try:
            for future in as_completed([pool.submit(copy_context().run, run_job, station) for station in jobs]):
                yield future.result()
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)


def run_jobs_on_cluster(
    cluster: Cluster, jobs: Mapping[str, StationJob], progress: Progress
) -> Iterator[tuple[str, StationFit]]:
    """Workers may not share this machine's files, so their fits cannot be resumed."""
    stage = Message("systems.fitting_on_cluster")
    progress(stage, 0)
    remote_jobs = ((station, replace(job, checkpoint=None)) for station, job in jobs.items())
    for finished_count, (station, result) in enumerate(cluster.run_jobs(fit_station, remote_jobs), start=1):
        if isinstance(result, Exception):
            with locate_errors(station):
                raise result
        progress(stage, finished_count / len(jobs))
        yield station, result
