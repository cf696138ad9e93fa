"""The scheduler with real worker processes, and cycles on a Dask cluster within this process."""

import logging
import sqlite3
from contextlib import closing
from datetime import timedelta

import psutil
import pytest
from console_fixtures import SINGLE, get_station_id, run_due_cycles, set_replay_time, wait_until
from distributed import LocalCluster

from floodfan.domain import staleness
from floodfan.operations.cycles import reproduce_cycle
from floodfan.utils.messages import Message
from floodfan.workspace import alerts, cluster_cycles, forecasts, observations, scheduler, sources, stations
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.scheduler import DueCycle, Scheduler, order_due_cycles
from floodfan.workspace.workers import Job, JobOutcome, Worker


@pytest.fixture
def creek(workspace):
    return stations.get_station(workspace, get_station_id(workspace, SINGLE))


@pytest.fixture
def start_scheduler(workspace):
    schedulers = []

    def create_scheduler(**settings):
        workspace.settings = workspace.settings.model_copy(update=settings)
        schedulers.append(Scheduler(workspace, is_polling=False))
        return schedulers[-1]

    yield create_scheduler
    for started in schedulers:
        started.stop_workers()


def run_until(running_scheduler, is_done):
    return wait_until(lambda: running_scheduler.run_step() or is_done(), timeout_s=180)


def list_due_names(workspace):
    return [basin.name for basin in stations.list_basins(workspace) if basin.is_cycle_due]


def list_alert_kinds(workspace):
    return [alert.kind for alert in alerts.list_open_alerts(workspace, 100).alerts]


def is_write_locked(path):
    with closing(sqlite3.connect(path, timeout=0, autocommit=True)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def test_order_of_due_cycles(workspace):
    template = sources.get_basin_by_name(workspace, SINGLE)
    now = 1000
    cases = {  # in the order of danger, with the time of the request
        "receiving system": (now, {"is_system": True}),
        "dangerous": (now - 1, {}),
        "calm": (now - 100, {}),
        "published": (now - 50, {"is_urgent": True}),
        "overdue": (now - 400, {}),
        "corrected": (now, {"is_urgent": True}),
    }
    cycles = [
        DueCycle(template.model_copy(update={"id": index, "name": name, **fields}), time, time)
        for index, (name, (time, fields)) in enumerate(cases.items())
    ]
    ordered = order_due_cycles(cycles[::-1], {index: index for index in range(len(cases))}, now)
    assert [basin.name for basin in ordered] == ["corrected", "published", "overdue", "dangerous", "calm"]


def test_worker_killed_in_cycle_fails_one_basin_and_is_replaced(workspace, creek, start_scheduler):
    archive_path = stations.get_station_archive(workspace, creek)
    first_forecast = forecasts.find_forecast(workspace, creek.id)
    stations.request_cycle(workspace, creek.basin_id)  # before the start, as after a kill of the server
    running = start_scheduler()
    running.run_step()
    (worker,) = running.workers
    with closing(sqlite3.connect(archive_path, autocommit=True)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM cycles")  # this read lock keeps the cycle from committing
        wait_until(lambda: is_write_locked(archive_path), timeout_s=120)
        assert psutil.Process(worker.process.pid).nice() >= 10
        worker.process.kill()
        run_until(running, lambda: "failed" in list_alert_kinds(workspace))
    errors = {basin.name: basin.error for basin in stations.list_basins(workspace) if basin.error}
    assert errors == {SINGLE: LocalizedText.render(Message("schedule.cycle_crashed"))}
    assert forecasts.find_forecast(workspace, creek.id) == first_forecast

    stations.request_cycle(workspace, creek.basin_id, is_urgent=True)
    run_until(running, lambda: not list_due_names(workspace))
    assert stations.get_basin(workspace, creek.basin_id).error is None
    assert forecasts.find_forecast(workspace, creek.id).cycle_number == first_forecast.cycle_number + 1


def test_poller_that_exceeds_its_memory_on_an_inbox_file_is_stopped(workspace, creek, start_scheduler, monkeypatch):
    workspace.connection.execute("INSERT INTO inbox_files VALUES (?, 'a.xlsx', '', '', '', 1, NULL, NULL)", [creek.id])
    monkeypatch.setattr(scheduler, "MAX_INBOX_MEMORY_MB", 0)
    running = start_scheduler()
    for _ in range(2):
        running._supervise_poller()
    (error,) = workspace.fetch_one("SELECT error FROM inbox_files")
    assert error == LocalizedText.render(Message("building.memory_exceeded", limit_mb=0)).model_dump_json()


def test_cycle_past_its_timeout_is_stopped(workspace, creek, start_scheduler):
    stations.request_cycle(workspace, creek.basin_id)
    running = start_scheduler(cycle_timeout_s=0.01)
    running.run_step()
    (worker,) = running.workers
    error = run_until(running, lambda: stations.get_basin(workspace, creek.basin_id).error)
    assert error == LocalizedText.render(Message("schedule.cycle_timed_out", limit_s=0.01))
    assert not worker.process.is_alive()


def test_exception_in_job_is_logged_by_parent_without_password(workspace, monkeypatch, caplog):
    monkeypatch.setenv("FLOODFAN_DB_PASSWORD", "secret_word")
    worker = Worker(workspace, "test")
    try:
        worker.submit_job(Job(getattr, ("secret_word",), timeout_s=120))
        assert wait_until(worker.collect_outcome, timeout_s=120) == JobOutcome("crashed")
    finally:
        worker.stop_process()
    assert "AttributeError" in caplog.text
    assert "secret_word" not in caplog.text


def test_failed_cycle_is_retried_after_poll_interval(workspace, creek, monkeypatch):
    result = forecasts.CycleResult({}, Message("schedule.cycle_crashed"))
    forecasts.store_cycle_result(workspace, stations.get_basin(workspace, creek.basin_id), result)
    forecasts.request_scheduled_cycles(workspace)
    assert list_due_names(workspace) == []
    later_time = staleness.get_clock_time() + timedelta(minutes=5)
    monkeypatch.setattr(staleness, "get_clock_time", lambda: later_time)
    forecasts.request_scheduled_cycles(workspace)
    assert list_due_names(workspace) == [SINGLE]


@pytest.mark.parametrize(
    ("settings", "version", "expected_count"),
    [({"office": "other"}, None, 0), ({"horizon_h": 24}, None, 2), ({}, "99", 2)],
)
def test_start_requests_cycles_of_other_configuration(
    workspace, start_scheduler, monkeypatch, settings, version, expected_count
):
    monkeypatch.setattr(forecasts, "__version__", version or forecasts.__version__)
    start_scheduler(**settings)
    assert len(list_due_names(workspace)) == expected_count


def test_forecast_in_unfinished_step_is_repeated_when_step_ends(workspace, creek, system_flood_time, tmp_path):
    set_replay_time(workspace, system_flood_time + timedelta(hours=3))  # a replay delivers no later row
    (tmp_path / "rain.csv").write_text(f"time,rain_mm\n{system_flood_time + timedelta(hours=3)},8\n", "utf-8")
    observations.deliver_observations(workspace, creek.id, tmp_path / "rain.csv")
    set_replay_time(workspace, system_flood_time + timedelta(hours=2))
    run_due_cycles(workspace)
    due_names = []
    for hours in 2.5, 3, 3.5:
        set_replay_time(workspace, system_flood_time + timedelta(hours=hours))
        forecasts.request_scheduled_cycles(workspace)
        due_names.append(list_due_names(workspace))
        run_due_cycles(workspace)
    assert due_names == [[], [SINGLE], []]


def test_result_of_earlier_request_does_not_replace_later_one(workspace, creek):
    earlier_basin = stations.get_basin(workspace, creek.basin_id)
    stations.request_cycle(workspace, creek.basin_id)
    forecasts.store_cycle_result(workspace, stations.get_basin(workspace, creek.basin_id), forecasts.CycleResult({}))
    forecasts.store_cycle_result(workspace, earlier_basin, forecasts.CycleResult({}, Message("schedule.cycle_crashed")))
    assert stations.get_basin(workspace, creek.basin_id).error is None


def test_cluster_cycle_equals_local_one_and_stays_due_if_cluster_is_lost(workspace, creek):
    local_forecast = forecasts.find_forecast(workspace, creek.id)
    options = {"processes": False, "n_workers": 1, "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with LocalCluster(protocol="tcp://", host="127.0.0.1", **options) as cluster:
        workspace.settings = workspace.settings.model_copy(update={"scheduler": cluster.scheduler_address})
        stations.request_cycle(workspace, creek.basin_id)
        assert cluster_cycles.run_cluster_cycles(workspace, [creek.basin_id]) is None
    number = local_forecast.cycle_number + 1
    assert forecasts.find_forecast(workspace, creek.id) == local_forecast.model_copy(update={"cycle_number": number})
    reproduced = reproduce_cycle(stations.get_station_archive(workspace, creek), number)
    assert reproduced.issued == local_forecast.summary.issued

    stations.request_cycle(workspace, creek.basin_id)
    assert cluster_cycles.run_cluster_cycles(workspace, [creek.basin_id]).code == "schedule.cluster_disconnected"
    assert list_due_names(workspace) == [SINGLE]


class InlineWorker:
    """Runs each job in this process, when its outcome is collected."""

    def __init__(self, workspace, name):
        self.workspace = workspace
        self.job = None
        self.elapsed_s = 0
        self.connection = self.process = self
        self.closed = False

    def submit_job(self, job):
        self.job = job

    def collect_outcome(self):
        job = self.job
        self.job = None
        return job and JobOutcome("finished", job.function(self.workspace, *job.arguments))

    def is_alive(self):
        return not self.closed

    def measure_memory_mb(self):
        return 0

    def stop_process(self):
        self.closed = True


def test_lost_cluster_raises_one_alert_and_cycles_run_locally(workspace, creek, start_scheduler, monkeypatch):
    batches = []

    def run_failing_cluster(_, basin_ids):
        batches.append(list(basin_ids))
        return Message("schedule.cluster_unresponsive") if len(batches) > 1 else None

    monkeypatch.setattr(scheduler, "Worker", InlineWorker)
    monkeypatch.setattr(scheduler, "wait", lambda *_: None)
    monkeypatch.setattr(scheduler, "run_cluster_cycles", run_failing_cluster)
    monkeypatch.setattr(forecasts, "warm_up_process", lambda _: None)
    running = start_scheduler(scheduler="unused", poll_minutes=0.001)
    run_until(running, lambda: batches)
    stations.request_cycle(workspace, creek.basin_id)
    run_until(running, lambda: len(batches) > 3 and not list_due_names(workspace))
    assert batches[:4] == [[], [creek.basin_id], [], []]
    assert stations.get_basin(workspace, creek.basin_id).error is None
    assert list_alert_kinds(workspace).count("cluster_lost") == 1
