"""The schedule of polls. It runs in a process of its own, with a thread for each poll, so none delays another."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, NamedTuple

from floodfan.utils.messages import Message
from floodfan.utils.threads import limit_to_one_thread
from floodfan.workspace.polling import (
    SETTLE_S,
    SettleTracker,
    list_inbox_changes,
    poll_inbox,
    poll_source,
    record_inbox_read,
    record_poll,
)
from floodfan.workspace.services import HEARTBEAT_INTERVAL_S, record_service_status
from floodfan.workspace.stations import get_station, list_stations
from floodfan.workspace.store import Workspace, get_utc_time

_TICK_S = 0.25
_INBOX_SCAN_INTERVAL_S = 10
_SLOW_POLL_S = 0.5  # after which a poll is taken to be waiting, and the next one starts beside it
_MAX_THREAD_COUNT = 64
_MAX_THREADS_PER_ORIGIN = 4
_FIRST_RETRY_DELAY = timedelta(seconds=20)
_INBOX_ORIGIN = "inbox"
_HUNG_SUFFIX = " hung"  # of the origin of a source that timed out, so that it takes no thread from its neighbours

_logger = logging.getLogger(__name__)


class _Task(NamedTuple):
    kind: Literal["source", "inbox"]
    station_id: int


@dataclass
class _RunningPoll:
    origin: str
    started_at: float = field(default_factory=time.monotonic)
    has_timed_out: bool = False


class Poller:
    def __init__(self, workspace: Workspace, settle_s: float = SETTLE_S) -> None:
        self._workspace = workspace
        self._settle_s = settle_s
        self._tracker = SettleTracker(settle_s)
        self._running: dict[_Task, _RunningPoll] = {}
        self._finished: queue.SimpleQueue[tuple[_Task, bool]] = queue.SimpleQueue()
        self._postponed_until: dict[_Task, float] = {}
        self._inbox_tasks: set[_Task] = set()
        self._due: deque[tuple[_Task, str]] = deque()  # with the origin of each
        self._next_times = dict.fromkeys(("heartbeat", "inboxes", "queue"), 0.0)

    @property
    def needs_restart(self) -> bool:
        """Whether to end the process, which is the only way to end a thread that hangs."""
        timeout_flags = [poll.has_timed_out for poll in self._running.values()]
        is_idle = all(timeout_flags) and not self._due and not self._postponed_until
        return any(timeout_flags) and (is_idle or sum(timeout_flags) >= _MAX_THREAD_COUNT // 2)

    def run_step(self) -> None:
        """Start the next poll that is due, and wait briefly for any to finish."""
        if self._claim_interval("heartbeat", HEARTBEAT_INTERVAL_S):
            record_service_status(self._workspace, "poller")
        if self._claim_interval("inboxes", _INBOX_SCAN_INTERVAL_S):
            self._scan_inboxes()
        self._record_timeouts()
        if self._claim_interval("queue", _TICK_S):
            self._due = self._list_due_tasks()
        self._start_next_task()
        with suppress(queue.Empty):
            task, is_complete = self._finished.get(timeout=_TICK_S)
            del self._running[task]
            if is_complete:
                self._inbox_tasks.discard(task)
            else:
                self._postponed_until[task] = time.monotonic() + self._settle_s

    def _claim_interval(self, name: str, interval_s: float) -> bool:
        if is_due := time.monotonic() >= self._next_times[name]:
            self._next_times[name] = time.monotonic() + interval_s
        return is_due

    def _scan_inboxes(self) -> None:
        for station in list_stations(self._workspace):
            task = _Task("inbox", station.id)
            try:
                if task not in self._running and list_inbox_changes(self._workspace, station):
                    self._inbox_tasks.add(task)
            except OSError as error:
                _logger.error("cannot scan the inbox of station_id=%s: %s", station.id, error)

    def _list_due_tasks(self) -> deque[tuple[_Task, str]]:
        now = get_utc_time()
        interval = timedelta(minutes=self._workspace.settings.poll_minutes)
        rows = self._workspace.fetch_all(
            "SELECT station_id, origin FROM polls JOIN stations ON stations.id = station_id "
            "JOIN basins ON basins.id = basin_id WHERE NOT is_retired AND (request_count OR "
            "polled_utc NOT BETWEEN ? AND ? OR failure_count = 1 AND polled_utc <= ?) "
            "ORDER BY request_count = 0, polls.error IS NOT NULL, iif(polls.error IS NULL, polled_utc, random())",
            (now - interval).isoformat(),
            (now + interval).isoformat(),  # the clock was set back
            (now - _FIRST_RETRY_DELAY).isoformat(),
        )
        tasks = [(task, _INBOX_ORIGIN) for task in sorted(self._inbox_tasks)]
        tasks += [(_Task("source", station_id), origin) for station_id, origin in rows]
        self._postponed_until = {task: end for task, end in self._postponed_until.items() if end > time.monotonic()}
        return deque(item for item in tasks if item[0] not in self._running and item[0] not in self._postponed_until)

    def _start_next_task(self) -> None:
        polls = self._running.values()
        if len(polls) >= _MAX_THREAD_COUNT or any(time.monotonic() - poll.started_at < _SLOW_POLL_S for poll in polls):
            return
        thread_counts = Counter(poll.origin for poll in polls)
        timeout_counts = Counter(poll.origin for poll in polls if poll.has_timed_out)
        for item in list(self._due):
            task, origin = item
            if origin == _INBOX_ORIGIN or thread_counts[origin] < _MAX_THREADS_PER_ORIGIN:
                self._due.remove(item)
                self._running[task] = _RunningPoll(origin)
                threading.Thread(target=self._run_task, args=[task], daemon=True).start()
                return
            if timeout_counts[origin] >= _MAX_THREADS_PER_ORIGIN:
                self._due.remove(item)
                record_poll(self._workspace, task.station_id, Message("schedule.origin_timed_out"))

    def _run_task(self, task: _Task) -> None:
        is_complete = False
        try:
            poll = poll_source if task.kind == "source" else poll_inbox
            with limit_to_one_thread():
                is_complete = poll(self._workspace, get_station(self._workspace, task.station_id), self._tracker)
        finally:
            self._finished.put((task, is_complete))

    def _record_timeouts(self) -> None:
        timeout_s = self._workspace.settings.poll_timeout_s
        for task, poll in self._running.items():
            if not poll.has_timed_out and time.monotonic() - poll.started_at > timeout_s:
                poll.has_timed_out = True
                error = Message("schedule.poll_timed_out", limit_s=timeout_s)
                if task.kind == "source":
                    origin = poll.origin.removesuffix(_HUNG_SUFFIX) + _HUNG_SUFFIX
                    record_poll(self._workspace, task.station_id, error, origin=origin)
                else:
                    record_inbox_read(self._workspace, task.station_id, error)


def run_poller(workspace: Workspace) -> None:
    """Poll until a source hangs. The caller then replaces the process."""
    poller = Poller(workspace)
    while not poller.needs_restart:
        poller.run_step()


def record_poller_crash(workspace: Workspace, inbox_error: Message) -> None:
    """Mark as failed what the process was reading, so that its successor reads the others first."""
    for (station_id,) in workspace.fetch_all("SELECT station_id FROM polls WHERE is_reading"):
        record_poll(workspace, station_id, Message("schedule.poll_crashed"))
    for (station_id,) in workspace.fetch_all("SELECT station_id FROM inbox_files WHERE is_reading"):
        record_inbox_read(workspace, station_id, inbox_error)
