"""Forecasts of an earlier forecast model are returned as they were stored."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes

import floodfan
from floodfan.exchange.exported_forecast import read_saved_forecast
from floodfan.storage.cycles import pack_members, unpack_members


@pytest.fixture
def copy_archive(stored_scheme_directory, archive_path, stub_learner):
    """Return a function that copies the sample archive of a format, such as "format_1"."""

    def copy_file(format_name):
        shutil.copy(stored_scheme_directory.parents[1] / format_name / "archive.db", archive_path)
        return floodfan.Archive(archive_path)

    return copy_file


def query_value(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        row = connection.execute(statement).fetchone()
    return row and row[0]


@pytest.mark.parametrize("format_name", ["format_1", "format_2"])
def test_earlier_cycle_is_returned_as_stored_without_learning(copy_archive, stub_learner, format_name):
    archive = copy_archive(format_name)
    summary = json.loads(query_value(archive.path, "SELECT summary FROM cycles"))
    forecast = archive.reproduce(1)
    assert isinstance(forecast, floodfan.ArchivedForecast)
    assert forecast.verdict.cautions[0].code == "reports.stored_forecast"
    assert forecast.issued == pd.Timestamp("2003-06-14")
    assert forecast.outlook().peak_m3s.tolist() == [summary[f"peak_m3s_{name}"] for name in ("q05", "q50", "q95")]
    assert forecast.summary["stages"]["near_warning"]["chance"] == summary["chance_near_warning"]
    assert forecast.summary["chances"][0] == {"above_m3s": 71.958, "chance": summary["chance_above_71.958_m3s"]}
    assert archive.review().model_version.tolist() == [1]
    assert stub_learner == []


@pytest.mark.parametrize(("format_name", "code"), [("format_1", "unclassified"), ("format_2", "not_converged")])
@pytest.mark.parametrize("language", ["en", "zh"])
def test_earlier_cycle_is_saved_and_exported(copy_archive, run_command, tmp_path, format_name, code, language):
    archive = copy_archive(format_name)
    assert (
        run_command("archive", archive.path, "--reproduce", 1, "--out", tmp_path / "out", "--language", language)[0]
        == 0
    )
    exported = read_saved_forecast(tmp_path / "out")
    np.testing.assert_allclose(exported.flow_m3s.q50, archive.reproduce(1).table.q50, rtol=1e-9)
    assert exported.status.codes == (code,)
    assert run_command("export", tmp_path / "out", "--to", tmp_path / "out.xml", "--zone", "+08:00")[0] == 0


def test_format_2_is_backed_up_and_its_state_dropped(copy_archive, tmp_path):
    archive = copy_archive("format_2")
    archive.add_alias("other")
    assert query_value(archive.path, "SELECT count(*) FROM state") == 0
    assert query_value(tmp_path / "cycles.format2.db", "SELECT count(*) FROM state") == 1
    assert query_value(tmp_path / "cycles.format2.db", "PRAGMA user_version") == 2


def test_migrated_scheme_keeps_configuration_of_last_cycle(stored_scheme, recent, copy_archive, deliver):
    archive = copy_archive("format_1")
    archive.add_alias("other")
    query_value(archive.path, "UPDATE contexts SET context = replace(context, '12.5', '12.75')")
    assert deliver(recent[-1:]).stages.level_m.warning == 12.75


def test_cycle_outlasts_next_forecast_model(recent, deliver, archive_path, monkeypatch, tmp_path):
    forecast = deliver(recent, rain=["unknown", "40mm/1d"], quantiles=[10, 50, 90])
    forecast.save(tmp_path / "issued")
    monkeypatch.setattr("floodfan.operations.cycles.FORECAST_MODEL_VERSION", 99)
    stored = floodfan.Archive(archive_path).reproduce(1)
    stored.save(tmp_path / "stored")

    for name in ("forecast.csv", "level.csv"):
        assert (tmp_path / "stored" / name).read_bytes() == (tmp_path / "issued" / name).read_bytes()
    issued_scenarios, stored_scenarios = (
        pd.read_csv(tmp_path / name / "scenarios.csv") for name in ("issued", "stored")
    )
    pd.testing.assert_frame_equal(stored_scenarios, issued_scenarios)
    assert stored.summary == json.loads((tmp_path / "issued" / "forecast.json").read_bytes())
    assert list_codes(stored.verdict.cautions)[0] == "reports.stored_forecast"
    members_m3s = read_saved_forecast(tmp_path / "stored").members_m3s
    np.testing.assert_allclose(members_m3s, forecast.members, rtol=0, atol=forecast.peak_m3s.max() / 4095)


@pytest.mark.parametrize("max_m3s", [0, 0.01, 200_000])
def test_members_are_packed_within_tolerance(max_m3s):
    members_m3s = max_m3s * np.random.default_rng(1).random((48, 256)) ** 4
    members_m3s[0] = 0
    unpacked_m3s = unpack_members(pack_members(members_m3s))
    np.testing.assert_allclose(unpacked_m3s, members_m3s, rtol=0, atol=max_m3s / 4095)
    assert (unpacked_m3s[0] == 0).all()
