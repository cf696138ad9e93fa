"""The scheduler: a thread that gives due cycles to worker processes, supervises the poller, and raises alerts.

Every request is stored in the workspace, so the scheduler has nothing to lose when it is killed.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import NamedTuple

from floodfan.utils.messages import Message
from floodfan.workspace import forecasts
from floodfan.workspace.alerts import raise_alert, update_alerts
from floodfan.workspace.bulletins.exports import run_exporter
from floodfan.workspace.cluster_cycles import can_run_on_cluster, run_cluster_cycles
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.poller import record_poller_crash, run_poller
from floodfan.workspace.replay import claim_backfill_request, run_backfill
from floodfan.workspace.services import HEARTBEAT_INTERVAL_S, get_service_statuses, record_service_status
from floodfan.workspace.stations import SELECT_BASINS, BasinEntry
from floodfan.workspace.store import Workspace
from floodfan.workspace.webhook import run_webhook_sender
from floodfan.workspace.workers import Job, JobOutcome, Worker

MAX_WORKER_MEMORY_MB = 500  # a worker that exceeds it is replaced after its cycle
MAX_INBOX_MEMORY_MB = 1500  # of the polling process, while it reads a file that anyone may have put in an inbox

_TICK_S = 0.1
_ERROR_DELAY_S = 5
_MIN_ALERT_INTERVAL_S = 1
_MAX_ALERT_INTERVAL_S = 10
_MAX_DEFAULT_WORKER_COUNT = 8
_MAX_SPARE_WORKER_COUNT = 2
# A spare worker starts once all have been busy for this long. In the first job, it would only compile the same kernels.
_SPARE_DELAYS_S = {"urgent": 3, "routine": 30, "first_job": 90}
_IDLE_TIMEOUT_S = 120  # of every worker but the first
_TIMEOUT_S_PER_STATION = 5  # beyond the first, in addition to the setting cycle_timeout_s
_SYSTEM_DEBOUNCE_S = 1.0  # the stations of a river system are delivered one after another
_MAX_SYSTEM_DELAY_S = 15
_MAX_WAIT_S = 300  # after which a cycle precedes those of more dangerous stations
_CLUSTER_BATCH_SIZE = 100
_POLLER_RESTART_DELAY_S = 5

_logger = logging.getLogger(__name__)


class DueCycle(NamedTuple):
    basin: BasinEntry
    due_at: float  # on the monotonic clock
    requested_at: float  # of its latest request


def order_due_cycles(cycles: list[DueCycle], ranks: dict[int, int], now: float) -> list[BasinEntry]:
    """Return the basins whose cycles may start at `now`, in order. `ranks` is 0 for the most dangerous basin's id.

    Among urgent cycles the latest request is first, so that a correction never waits behind a mass publication.
    """

    def compute_key(cycle: DueCycle) -> tuple[float, ...]:
        rank = ranks.get(cycle.basin.id, len(ranks))
        if cycle.basin.is_urgent:
            return 0, -cycle.requested_at, rank
        return (1, cycle.due_at, rank) if now - cycle.due_at > _MAX_WAIT_S else (2, 0, rank)

    def is_receiving(cycle: DueCycle) -> bool:
        is_recent = now - cycle.requested_at < _SYSTEM_DEBOUNCE_S and now - cycle.due_at < _MAX_SYSTEM_DELAY_S
        return is_recent and cycle.basin.is_system and not cycle.basin.is_urgent

    return [cycle.basin for cycle in sorted(cycles, key=compute_key) if not is_receiving(cycle)]


class Scheduler:
    """Call `run_step` repeatedly, from one thread, and finally `stop_workers`."""

    def __init__(self, workspace: Workspace, *, is_polling: bool = True) -> None:
        self.workers: list[Worker] = []
        self._workspace = workspace
        self._is_polling = is_polling
        default_worker_count = min(max((os.process_cpu_count() or 1) - 1, 1), _MAX_DEFAULT_WORKER_COUNT)
        self._max_worker_count = workspace.settings.worker_count or default_worker_count
        self._running: dict[Worker, BasinEntry] = {}  # as each was when its cycle began
        self._due: dict[int, DueCycle] = {}
        self._ranks: dict[int, int] = {}
        self._has_finished_job = False
        self._needs_warm_up = True
        self._poller: Worker | None = None
        self._cluster_worker: Worker | None = None
        self._is_cluster_available = False
        self._revisions = {"queue": -1, "alerts": -1}
        self._last_times = dict.fromkeys(("heartbeat", "alerts", "poller", "cluster"), -math.inf)
        with workspace.transaction() as connection:
            # A cluster that is still lost must not raise its alert again.
            statement = "DELETE FROM services WHERE NOT (name = 'cluster' AND error IS NOT NULL AND ?)"
            connection.execute(statement, [bool(workspace.settings.scheduler)])
            connection.execute("UPDATE polls SET is_reading = 0")
            record_service_status(workspace, "scheduler")
            if is_polling:
                record_service_status(workspace, "poller")
            forecasts.request_restart_cycles(workspace)

    def run_step(self) -> None:
        workspace = self._workspace
        self._collect_outcomes()
        if self._get_elapsed_s("alerts") >= _MIN_ALERT_INTERVAL_S and (
            self._revisions["alerts"] != workspace.get_revision()
            or self._get_elapsed_s("alerts") >= _MAX_ALERT_INTERVAL_S
        ):
            self._update_alerts()
        if (revision := workspace.get_revision()) != self._revisions["queue"]:
            self._update_queue()
            self._revisions["queue"] = revision
        basins = order_due_cycles(list(self._due.values()), self._ranks, time.monotonic())
        if workspace.settings.scheduler:
            basins = self._dispatch_to_cluster(basins)
        self._dispatch_locally(basins)
        if self._is_polling:
            self._supervise_poller()
        if self._get_elapsed_s("heartbeat") >= HEARTBEAT_INTERVAL_S:
            record_service_status(workspace, "scheduler")
            self._last_times["heartbeat"] = time.monotonic()
        if connections := [worker.connection for worker in self.workers if worker.job]:
            wait(connections, _TICK_S)
        else:
            time.sleep(_TICK_S)

    @property
    def is_idle(self) -> bool:
        """Whether a job has finished, and no other runs or is due."""
        return self._has_finished_job and not self._due and not any(worker.job for worker in self.workers)

    def stop_workers(self) -> None:
        """The cycles that they were running stay due."""
        for worker in filter(None, [*self.workers, self._poller, self._cluster_worker]):
            worker.stop_process()

    def _get_elapsed_s(self, name: str) -> float:
        return time.monotonic() - self._last_times[name]

    def _update_alerts(self) -> None:
        self._last_times["alerts"] = time.monotonic()
        self._revisions["alerts"] = self._workspace.get_revision()
        forecasts.request_scheduled_cycles(self._workspace)
        basin_ids = dict.fromkeys(state.basin_id for state in update_alerts(self._workspace))
        self._ranks = {basin_id: rank for rank, basin_id in enumerate(basin_ids)}

    def _update_queue(self) -> None:
        now = time.monotonic()
        due = {}
        for row in self._workspace.fetch_all(
            f"{SELECT_BASINS} WHERE requested_count > completed_count AND version_id AND NOT is_retired"
        ):
            cycle = self._due.get(row["id"])
            if cycle is None or cycle.basin.completed_count != row["completed_count"]:
                cycle = DueCycle(BasinEntry.from_row(row), now, now)
            elif cycle.basin.requested_count != row["requested_count"]:
                cycle = DueCycle(BasinEntry.from_row(row), cycle.due_at, now)
            due[row["id"]] = cycle
        self._due = due

    def _collect_outcomes(self) -> None:
        for worker in list(self.workers):
            job = worker.job
            if job and (outcome := worker.collect_outcome()):
                basin = self._running.pop(worker, None)
                if outcome.status == "finished":
                    self._has_finished_job = True
                    if worker.measure_memory_mb() > MAX_WORKER_MEMORY_MB:
                        worker.stop_process()
                elif basin:
                    result = forecasts.CycleResult({}, _describe_lost_cycle(outcome, job))
                    forecasts.store_cycle_result(self._workspace, basin, result)
                if basin and worker.connection.closed:
                    self._needs_warm_up = True  # of its replacement
            if not worker.job and worker is not self.workers[0] and worker.elapsed_s > _IDLE_TIMEOUT_S:
                worker.stop_process()
            if not worker.job and (worker.connection.closed or not worker.process.is_alive()):
                worker.stop_process()
                self.workers.remove(worker)

    def _dispatch_locally(self, basins: list[BasinEntry]) -> None:
        running_ids = {basin.id for basin in self._running.values()}
        for basin in basins:
            is_retrying = any(running.error for running in self._running.values())  # which may hang again
            if basin.id in running_ids or (is_retrying and basin.error and not basin.is_urgent):
                continue
            if (worker := self._find_worker(is_urgent=basin.is_urgent)) is None:
                return
            self._running[worker] = basin
            self._needs_warm_up = False
            worker.submit_job(Job(forecasts.run_basin_cycle, (basin.id,), self._compute_timeout_s(basin.id)))
        if self._due or any(worker.job for worker in self.workers):
            return
        if request := claim_backfill_request(self._workspace):
            job = Job(run_backfill, request, self._compute_timeout_s(request[0]))
        elif self._needs_warm_up and self._ranks:
            job = Job(forecasts.warm_up_process, (), self._workspace.settings.cycle_timeout_s)
        else:
            return
        self._needs_warm_up = False
        if worker := self._find_worker():
            worker.submit_job(job)

    def _find_worker(self, *, is_urgent: bool = False) -> Worker | None:
        """Return an idle worker, which is started if the limits allow, or else None."""
        if idle_worker := next((worker for worker in self.workers if not worker.job), None):
            return idle_worker
        busy_s = min((worker.elapsed_s for worker in self.workers), default=math.inf)
        case = "first_job" if not self._has_finished_job else "urgent" if is_urgent else "routine"
        max_count = self._max_worker_count if self._has_finished_job else 1
        if len(self.workers) >= max_count + _MAX_SPARE_WORKER_COUNT * (busy_s > _SPARE_DELAYS_S[case]):
            return None
        self.workers.append(Worker(self._workspace, "floodfan-cycles"))
        return self.workers[-1]

    def _compute_timeout_s(self, basin_id: int) -> float:
        (station_count,) = self._workspace.fetch_one("SELECT count(*) FROM stations WHERE basin_id = ?", basin_id)
        return float(self._workspace.settings.cycle_timeout_s + _TIMEOUT_S_PER_STATION * (station_count - 1))

    def _dispatch_to_cluster(self, basins: list[BasinEntry]) -> list[BasinEntry]:
        """Give the cluster its next batch, and return the basins that are to run locally."""
        settings = self._workspace.settings
        worker = self._cluster_worker
        if worker and (outcome := worker.collect_outcome()):
            self._record_cluster_outcome(outcome)
            self._revisions["queue"] = -1
            return [basin for basin in basins if basin.is_urgent]  # the others may have finished since they were listed
        if not self._is_cluster_available:
            if not worker and self._get_elapsed_s("cluster") >= 60 * settings.poll_minutes:
                self._cluster_worker = Worker(self._workspace, "floodfan-cluster")
                self._cluster_worker.submit_job(Job(run_cluster_cycles, ((),), settings.cycle_timeout_s))
            return basins
        running_ids = {basin.id for basin in self._running.values()}
        remote_ids = [basin.id for basin in basins if can_run_on_cluster(basin) and not basin.is_urgent]
        batch = [basin_id for basin_id in remote_ids if basin_id not in running_ids][:_CLUSTER_BATCH_SIZE]
        if worker and not worker.job and batch:
            worker.submit_job(Job(run_cluster_cycles, (batch,), settings.cycle_timeout_s))
        return [basin for basin in basins if basin.is_urgent or not can_run_on_cluster(basin)]

    def _record_cluster_outcome(self, outcome: JobOutcome) -> None:
        workspace = self._workspace
        error = outcome.result if outcome.status == "finished" else Message("schedule.cluster_unresponsive")
        self._is_cluster_available = error is None
        if error and self._cluster_worker:
            self._cluster_worker.stop_process()
            self._cluster_worker = None
            self._last_times["cluster"] = time.monotonic()
        last_status = get_service_statuses(workspace).get("cluster")
        with workspace.transaction():
            record_service_status(workspace, "cluster", error)
            if error and not (last_status and last_status.error):
                text = LocalizedText.render(Message("schedule.alert_cluster_lost", cause=error))
                raise_alert(workspace, "cluster_lost", text)

    def _supervise_poller(self) -> None:
        if poller := self._poller:
            outcome = poller.collect_outcome()
            is_frozen = False
            if poller.elapsed_s > 2 * self._workspace.settings.poll_timeout_s + 60 and not outcome:
                is_frozen = get_service_statuses(self._workspace)["poller"].has_stopped
            if outcome or is_frozen:
                poller.stop_process()
                self._poller = None
                if not outcome or outcome.status == "crashed":
                    record_poller_crash(self._workspace, Message("schedule.poll_crashed"))
            elif poller.measure_memory_mb() > MAX_INBOX_MEMORY_MB and self._workspace.fetch_optional(
                "SELECT 1 FROM inbox_files WHERE is_reading"
            ):
                poller.stop_process()
                self._poller = None
                error = Message("building.memory_exceeded", limit_mb=MAX_INBOX_MEMORY_MB)
                record_poller_crash(self._workspace, error)
        elif self._get_elapsed_s("poller") >= _POLLER_RESTART_DELAY_S:
            self._last_times["poller"] = time.monotonic()
            self._poller = Worker(self._workspace, "floodfan-polls")
            self._poller.submit_job(Job(run_poller, (), math.inf))


@contextmanager
def run_scheduler(workspace: Workspace) -> Iterator[Scheduler]:
    """Run cycles, polls, alerts, exports and the webhook in the background, until the block ends."""
    scheduler = Scheduler(workspace)
    stop_event = threading.Event()

    def run_steps() -> None:
        is_warm = False
        try:
            while not stop_event.is_set():
                try:
                    scheduler.run_step()
                    if scheduler.is_idle and not is_warm:  # a worker has compiled the kernels that what-ifs need here
                        is_warm = True
                        threading.Thread(target=forecasts.warm_up_process, args=[workspace], daemon=False).start()
                except Exception:  # such as a full disk; if it persists, the missing heartbeat shows on every page
                    _logger.exception("a step of the scheduler failed")
                    stop_event.wait(_ERROR_DELAY_S)
        finally:
            scheduler.stop_workers()

    thread = threading.Thread(target=run_steps, name="floodfan-scheduler", daemon=True)
    thread.start()
    arguments = workspace, stop_event
    threading.Thread(target=run_exporter, args=arguments, name="floodfan-exports", daemon=True).start()
    if workspace.settings.webhook_url:
        threading.Thread(target=run_webhook_sender, args=arguments, name="floodfan-webhook", daemon=True).start()
    try:
        yield scheduler
    finally:
        stop_event.set()
        thread.join()


def _describe_lost_cycle(outcome: JobOutcome, job: Job) -> Message:
    if outcome.status == "timed_out":
        return Message("schedule.cycle_timed_out", limit_s=job.timeout_s)
    return Message("schedule.cycle_crashed")
