import os
import shutil
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import pandas as pd
import pytest
from assertions import list_codes
from distributed import Client
from fit_stubs import patch_optimizers
from known_basins import AREA_KM2, TRUTH, generate_known_table

import floodfan
from floodfan import batch_fit, batch_forecast
from floodfan.domain.forecast_options import ForecastOptions
from floodfan.operations.batch import ForecastJob, execute_job
from floodfan.operations.manifest import read_manifest
from floodfan.utils.messages import get_language, using_language

SPECIAL_NAMES = ["<script>", "=1+1", "'; --", "../x", "CON", "summary.csv", "呈村"]


class DaskCluster(NamedTuple):
    address: str
    workers: list[subprocess.Popen]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers on loopback, in their own working directory."""
    directory = tmp_path_factory.mktemp("cluster")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # so that the workers can import fit_stubs

    def start_process(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", "scheduler.json"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)

    scheduler = start_process("scheduler", "--port", "0")
    workers = [start_process("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
    try:
        with Client(scheduler_file=directory / "scheduler.json", set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            yield DaskCluster(client.scheduler.address, workers)
    finally:
        for process in (scheduler, *workers):
            process.kill()
            process.wait()


@pytest.fixture
def build_job(stored_scheme_directory, tmp_path):
    """Return a function that builds the forecast job of the stored scheme for a table."""

    def build(table, rain="unknown"):
        table.to_csv(tmp_path / "latest.csv")
        (entry,) = read_manifest(pd.DataFrame({"name": ["a"], "data": [tmp_path / "latest.csv"]})).entries
        options = ForecastOptions(now=pd.Timestamp("2003-06-20 12:00"))
        return ForecastJob.from_entry(entry, stored_scheme_directory, rain, options, include_pages=False)

    return build


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def test_job_renders_in_its_own_language_only(recent, build_job):
    with using_language("zh"):
        job = build_job(recent)
    assert "洪".encode() in execute_job(job).files["forecast.json"]
    assert get_language() == "en"


def test_job_error_is_message_without_temporary_paths(recent, build_job):
    with pytest.raises(floodfan.InputError) as raised:
        execute_job(build_job(recent.assign(flow_m3s="high")))
    assert "tables.row_error" in list_codes([raised.value.message])
    assert raised.value.message.parameters["source"] == "latest.csv"


def test_job_reads_transferred_rain_table(recent, build_job, tmp_path):
    times = pd.date_range(recent.index[-1], periods=3, name="time")[1:]
    pd.DataFrame({"rain_mm": [30.0, 5.0]}, times).to_csv(tmp_path / "storm.csv")
    job = build_job(recent, tmp_path / "storm.csv")
    (tmp_path / "storm.csv").unlink()
    result = execute_job(job)
    assert result.summary["rain"] == "scenario"
    assert result.files.keys().isdisjoint({"latest.csv", "storm.csv"})


def test_job_digest_depends_on_observations_rain_and_language(recent, build_job):
    digests = [build_job(recent).compute_digest(), build_job(recent[:-1]).compute_digest()]
    digests.append(build_job(recent, "none").compute_digest())
    with using_language("zh"):
        digests.append(build_job(recent).compute_digest())
    assert len(set(digests)) == len(digests)
    assert build_job(recent).compute_digest() == digests[0]


def test_batch_maintains_archive_per_basin(cluster, stored_scheme, stored_scheme_directory, recent, tmp_path):
    manifest = pd.DataFrame({"name": ["a"], "data": [tmp_path / "a.csv"], "scheme": [stored_scheme_directory]})
    options = {"archives": tmp_path / "archives", "scheduler": cluster.address, "now": "2003-06-20 12:00"}
    for rows, message in ((recent[:-1], ""), (recent[-1:], ""), (recent[-1:], "unchanged")):
        rows.to_csv(tmp_path / "a.csv")
        assert list(batch_forecast(manifest, tmp_path / "out", pages=1, **options).message) == [message]
    expected_m3s = pytest.approx(list(stored_scheme.forecast(recent).table.q50), rel=1e-5)
    archive = floodfan.Archive(tmp_path / "archives" / "a.db")
    assert list(pd.read_csv(tmp_path / "out/a/forecast.csv").q50) == expected_m3s
    assert list(archive.review().number) == [1, 2]
    assert list(archive.reproduce(2).table.q50) == expected_m3s


def test_local_batch_keeps_rulings_of_archive(stored_scheme, stored_scheme_directory, recent, tmp_path):
    archive = floodfan.Archive(tmp_path / "archives" / "a.db")
    expected = stored_scheme.forecast(recent[:-1], reject=("flow", recent.index[-2]), archive=archive.path).rulings
    recent[-1:].to_csv(tmp_path / "a.csv")
    manifest = pd.DataFrame({"name": ["a"], "data": [tmp_path / "a.csv"], "scheme": [stored_scheme_directory]})
    batch_forecast(manifest, tmp_path / "out", pages=0, archives=tmp_path / "archives")
    assert archive.reproduce(2).rulings == expected


@pytest.mark.parametrize("failure", ["invalid_data", "missing_data", "missing_scheme"])
def test_failed_basin_has_no_current_forecast(cluster, stored_scheme_directory, recent, tmp_path, failure):
    shutil.copytree(stored_scheme_directory, tmp_path / "out/a")
    recent.to_csv(tmp_path / "a.csv")
    manifest = pd.DataFrame({"name": ["a"], "data": [tmp_path / "a.csv"]})
    run_batch = partial(batch_forecast, manifest, tmp_path / "out", pages=0, scheduler=cluster.address)
    directory = tmp_path / "out" / run_batch().folder[0]
    earlier_files = read_files(directory)
    assert "forecast.csv" in earlier_files

    if failure == "invalid_data":
        recent.assign(flow_m3s="high").to_csv(tmp_path / "a.csv")
    else:
        (tmp_path / ("a.csv" if failure == "missing_data" else "out/a/scheme.json")).unlink()
    for _ in range(2):
        assert list(run_batch().status) == ["failed"]
        assert read_files(directory) == {}
        assert read_files(directory / "outdated") == earlier_files

    shutil.copy(stored_scheme_directory / "scheme.json", tmp_path / "out/a")
    recent.to_csv(tmp_path / "a.csv")
    assert list(run_batch().status) == ["ok"]
    assert read_files(directory).keys() == earlier_files.keys()


def test_failed_basin_keeps_files_of_other_programs(stored_scheme_directory, recent, tmp_path):
    (tmp_path / "out/a").mkdir(parents=True)
    (tmp_path / "out/a/forecast.json").write_bytes(b"{}")
    recent.to_csv(tmp_path / "a.csv")
    manifest = pd.DataFrame({"name": ["a"], "data": [tmp_path / "a.csv"], "scheme": [stored_scheme_directory]})
    assert list(batch_forecast(manifest, tmp_path / "out").status) == ["failed"]
    assert [path.name for path in (tmp_path / "out/a").iterdir()] == ["forecast.json"]


@pytest.mark.usefixtures("stub_optimizer")
def test_batch_fit_equals_single_fit_reports_failure_and_resumes(cluster, tmp_path, run_command):
    with Client(cluster.address, set_as_default=False) as client:
        client.run(patch_optimizers)  # `stub_optimizer` patches only this process
    generate_known_table(days=800, step_h=24, seed=2).to_csv(tmp_path / "a.csv")
    fixed_lines = "".join(f"{name} = {value}\n" for name, value in TRUTH.items() if name not in ("K", "SM"))
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(f'sampler = {{method = "am", draws = 100}}\n[fixed]\n{fixed_lines}', "utf-8")
    manifest_path = tmp_path / "basins.csv"
    manifest_path.write_text(
        f"name,data,area_km2,settings\ntiny,a.csv,30,\na,a.csv,{AREA_KM2},settings.toml\n", "utf-8"
    )
    output_directory = tmp_path / "out"
    exit_code, _, errors = run_command(
        "batch", "fit", manifest_path, "--seed", 5, "--scheduler", cluster.address, "--out", output_directory
    )
    summary = pd.read_csv(output_directory / "summary.csv")
    assert exit_code == 2
    assert summary[["name", "status"]].values.tolist() == [["tiny", "failed"], ["a", "ok"]]
    assert "30 km²" in summary.message[0]
    assert summary.message[0] in errors

    basin = floodfan.read_basin(tmp_path / "a.csv", area_km2=AREA_KM2)
    floodfan.fit(basin, seed=5, settings=settings_path).save(tmp_path / "single")
    assert (output_directory / "a/posterior.csv").read_bytes() == (tmp_path / "single/posterior.csv").read_bytes()
    assert batch_fit(manifest_path, output_directory, seed=5).message[1] == "unchanged"


def test_all_forecasts_complete_when_one_worker_is_killed(
    cluster, scheme, scheme_directory, table, rising_time, tmp_path
):
    names = [*SPECIAL_NAMES, *map(str, range(13))]
    data_paths = [tmp_path / f"{index}.csv" for index in range(len(names))]
    last_rows = table.index.get_loc(rising_time) - 15 * pd.RangeIndex(len(names))[::-1]
    for path, last_row in zip(data_paths, last_rows, strict=True):
        table[: last_row + 1]["2004":].to_csv(path)
    manifest = pd.DataFrame({"name": names, "data": data_paths, "scheme": scheme_directory})

    def kill_worker(stage, fraction):
        if fraction > 0.2:
            cluster.workers[0].kill()

    output_directory = tmp_path / "parent" / "out"
    summary = batch_forecast(manifest, output_directory, scheduler=cluster.address, pages=1, progress=kill_worker)
    assert cluster.workers[0].poll() is not None
    assert list(summary.name) == names
    assert set(summary.status) == {"ok"}
    for index in (3, 19):
        written = pd.read_csv(output_directory / summary.folder[index] / "forecast.csv")
        assert list(written.q50) == pytest.approx(list(scheme.forecast(data_paths[index]).table.q50))
    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert len(list(output_directory.glob("*/forecast.json"))) == len(names)

    written_summary = pd.read_csv(output_directory / "summary.csv")
    assert set(written_summary.forecast_status) == {"stale"}
    assert written_summary.name[1] == "'=1+1"
    page = (output_directory / "overview.html").read_text("utf-8")
    highest_risk_name = names[summary.chance_yearly_peak.idxmax()]
    lowest_risk_name = names[summary.peak_over_yearly.idxmin()].replace("<script>", "&lt;script&gt;")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "呈村" in page
    assert page.index(f">{highest_risk_name}<") < page.index(f">{lowest_risk_name}<")
    assert [path.parent.name for path in output_directory.glob("*/bulletin.html")] == [highest_risk_name]

    table[: last_rows[0]]["2004":].to_csv(data_paths[0])
    (output_directory / summary.folder[1] / "forecast.csv").write_text("edited", "utf-8")
    second_summary = batch_forecast(manifest, output_directory, pages=1, scheduler=cluster.address)
    assert list(second_summary.message) == ["", ""] + ["unchanged"] * 18


def test_unused_manifest_columns_are_named(tmp_path, run_command):
    (tmp_path / "basins.csv").write_text("name,data,Untill,rain,remark\na,absent.csv,2020-01-01,none,\n", "utf-8")
    with pytest.warns(UserWarning, match="Untill, rain"):
        summary = batch_fit(tmp_path / "basins.csv", tmp_path / "out")
    assert summary.attrs["unused_columns"] == ["Untill", "rain"]
    assert "Untill, rain" in (tmp_path / "out" / "overview.html").read_text("utf-8")
    assert "Untill." in run_command("batch", "forecast", tmp_path / "basins.csv", "--out", tmp_path / "out")[1]


@pytest.mark.parametrize(
    ("task", "option", "value"),
    [("fit", "--pages", 10), ("fit", "--rain", "unknown"), ("forecast", "--seed", 1), ("forecast", "--pages", -1)],
)
def test_inapplicable_batch_option_is_refused(tmp_path, run_command, task, option, value):
    (tmp_path / "basins.csv").write_text("name,data\na,a.csv\n", "utf-8")
    exit_code, _, errors = run_command("batch", task, tmp_path / "basins.csv", option, value, "--out", tmp_path / "out")
    assert exit_code == 2
    assert option.removeprefix("--") in errors
    assert not (tmp_path / "out").exists()
