"""Batches on real Dask processes, on loopback, that fail while the batch runs."""

import os
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
from distributed import Client

import floodfan
from floodfan.utils.messages import Message

BASIN_COUNT = 12
TIMEOUT_S = 2


class DaskProcesses:
    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        self.scheduler = self.start_process("scheduler", "--port", "0")
        with Client(scheduler_file=directory / "scheduler.json", set_as_default=False, timeout=60) as client:
            self.address = client.scheduler.address

    def start_process(self, *arguments, environment=None):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", "scheduler.json"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.processes.append(subprocess.Popen(command, cwd=self.directory, env=environment, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def start_worker(self, environment=None):
        worker = self.start_process("worker", "--nthreads", "1", "--no-nanny", environment=environment)
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=60)
        return worker


@pytest.fixture
def cluster(tmp_path):
    cluster = DaskProcesses(tmp_path)
    yield cluster
    for process in cluster.processes:
        process.kill()
        process.wait()


@pytest.fixture
def manifest(stored_scheme, stored_scheme_directory, tmp_path):
    """`stored_scheme` has cached its migration, so the batch starts with the forecasts."""
    names = [f"basin {index}" for index in range(BASIN_COUNT)]
    data_path = stored_scheme_directory.parent / "river.csv"
    table = pd.DataFrame({"name": names, "data": data_path, "scheme": stored_scheme_directory})
    table.to_csv(tmp_path / "basins.csv", index=False)
    return tmp_path / "basins.csv"


def run_until_failure(cluster, manifest, cause_failure, *, stage_code="operations.forecasting", pages=0):
    """Return the summary, and the seconds from the failure to the end of the batch."""
    failure_times = []

    def report_progress(stage, fraction):
        if stage.code == stage_code and not failure_times:
            cause_failure()
            failure_times.append(time.monotonic())

    options = {"scheduler": cluster.address, "timeout_s": TIMEOUT_S, "pages": pages, "now": "2030-01-01"}
    with pytest.warns(UserWarning):
        summary = floodfan.batch_forecast(manifest, manifest.parent / "out", progress=report_progress, **options)
    return summary, time.monotonic() - failure_times[0]


@pytest.mark.parametrize(
    ("failure", "expected_code"),
    [
        ("worker killed", "operations.no_worker"),
        ("scheduler killed", "operations.scheduler_lost"),
        ("scheduler suspended", "operations.scheduler_lost"),
    ],
)
def test_batch_ends_after_cluster_failure_and_keeps_finished_basins(cluster, manifest, failure, expected_code):
    worker = cluster.start_worker()
    cause_failure = {
        "worker killed": worker.kill,
        "scheduler killed": cluster.scheduler.kill,
        "scheduler suspended": psutil.Process(cluster.scheduler.pid).suspend,
    }[failure]
    summary, elapsed_s = run_until_failure(cluster, manifest, cause_failure)

    output_directory = manifest.parent / "out"
    finished = summary[summary.status == "ok"]
    assert elapsed_s < TIMEOUT_S + 20
    assert 0 < len(finished) < len(summary) == BASIN_COUNT
    assert {path.parent.name for path in output_directory.glob("*/forecast.csv")} == set(finished.name)
    assert summary.attrs["cluster_error"].code == expected_code
    assert set(summary.message[summary.status == "failed"]) == {summary.attrs["cluster_error"]}
    assert list(pd.read_csv(output_directory / "summary.csv").status) == list(summary.status)


def test_forecasts_stay_ranked_when_cluster_fails_while_pages_are_drawn(cluster, manifest):
    worker = cluster.start_worker()
    summary, _ = run_until_failure(
        cluster, manifest, worker.kill, stage_code="operations.rendering_pages", pages=BASIN_COUNT
    )
    assert set(summary.status) == {"ok"}
    assert 0 < summary.page.sum() < BASIN_COUNT
    assert summary.peak_m3s_q50.notna().all()


def test_command_exits_with_2_and_a_summary_without_workers_or_with_another_version(cluster, manifest, run_command):
    output_directory = manifest.parent / "out"
    arguments = "batch", "forecast", manifest, "--scheduler", cluster.address, "--out", output_directory
    exit_code, _, errors = run_command(*arguments, "--timeout", 1)
    assert exit_code == 2
    assert errors.count(str(Message("operations.no_worker", timeout_s=1))) == 1
    assert list(pd.read_csv(output_directory / "summary.csv").status) == ["failed"] * BASIN_COUNT

    other_installation = manifest.parent / "other"
    other_installation.mkdir()
    (other_installation / "floodfan.py").write_text('__version__ = "0.0.1"', "utf-8")
    cluster.start_worker(os.environ | {"PYTHONPATH": str(other_installation)})
    exit_code, _, errors = run_command(*arguments)
    assert exit_code == 2
    assert "floodfan 0.0.1" in errors
    assert f"floodfan {floodfan.__version__}" in errors
    assert not list(output_directory.glob("*/forecast.csv"))
