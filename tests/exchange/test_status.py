"""The status of a forecast, from its data to JSON, Excel and the export."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.domain import staleness
from floodfan.exchange.exported_forecast import ExportedForecast, read_saved_forecast
from floodfan.reports.export import save_forecast
from floodfan.reports.summaries.forecast import assess_forecast, build_outlook_row
from floodfan.utils.messages import Message, render_all

STORED = Path(__file__).parents[1] / "stored" / "format_1"
FRESH_TIME = "2003-06-20 06:00"  # six hours after the end of the stored river's last day


@pytest.fixture
def observations():
    return pd.read_csv(STORED / "river.csv", index_col="time", parse_dates=True)


@pytest.fixture
def set_clock(monkeypatch):
    return lambda time: monkeypatch.setattr(staleness, "get_clock_time", lambda: pd.Timestamp(f"{time}+08:00"))


def read_summary(directory):
    return json.loads((directory / "forecast.json").read_bytes())


def read_active_sheet(path):
    with ZipFile(path) as archive:
        index = int(re.search(rb'activeTab="(\d+)"', archive.read("xl/workbook.xml"))[1])
    return pd.read_excel(path, sheet_name=index, engine="calamine")


def test_standing_cautions_leave_status_ok(stored_scheme, observations):
    forecast = stored_scheme.forecast(observations, now=FRESH_TIME, rain="none", wetness_percent=50)
    assert forecast.verdict.cautions
    assert assess_forecast(forecast).to_dict() == {"status": "ok", "warnings": []}


@pytest.mark.parametrize(
    ("column", "rows", "value", "expected_codes"),
    [
        ("rain_mm", [-2], np.nan, ("rain_missing",)),
        ("rain_mm", [-40], np.nan, ()),
        ("rain_mm", list(range(-20, -8)), np.nan, ("rain_missing",)),
        ("flow_m3s", [-2, -1], np.nan, ("observation_missing",)),
        ("flow_m3s", [-10], np.nan, ()),
    ],
)
def test_only_gaps_that_affect_forecast_are_warnings(stored_scheme, observations, column, rows, value, expected_codes):
    observations.loc[observations.index[rows], column] = value
    assert assess_forecast(stored_scheme.forecast(observations, now=FRESH_TIME)).codes == expected_codes


def test_outlier_observation_makes_forecast_doubtful(stored_scheme, observations):
    observations.loc[observations.index[-1], "flow_m3s"] = 150
    row = build_outlook_row(stored_scheme.forecast(observations, now=FRESH_TIME))
    assert row["status"] == "doubtful"
    assert {"observation_suspect", "unexplained_rise"} & set(row["warning_codes"].split())


def test_indeterminate_peak_is_first_warning(stored_scheme, observations):
    forecast = stored_scheme.forecast(observations, now=FRESH_TIME, rain="none")
    forecast = replace(forecast, assessment=forecast.assessment._replace(has_unexplained_rise=True))
    status = assess_forecast(forecast)
    assert status.codes == ("peak_indeterminate", "unexplained_rise")
    assert status.warnings[0].message.render() == forecast.verdict.headline


def test_flow_above_interval_of_unfinished_step_makes_peak_indeterminate(stored_scheme, observations):
    forecast = stored_scheme.forecast(observations, now=FRESH_TIME, rain="none")
    forecast = replace(forecast, request=replace(forecast.request, rain_so_far_mm=0, flow_so_far_m3s=500))
    assert assess_forecast(forecast).codes == ("peak_indeterminate", "step_unfinished")


def test_unconverged_scheme_makes_forecast_doubtful(stored_scheme, observations, monkeypatch):
    monkeypatch.setattr(type(stored_scheme.posterior), "converged", False)
    assert assess_forecast(stored_scheme.forecast(observations, now=FRESH_TIME)).codes == ("not_converged",)


def test_stale_status_reaches_json_and_excel(stored_scheme, observations, tmp_path):
    observations.loc[observations.index[-1], "flow_m3s"] = np.nan
    stored_scheme.forecast(observations, now="2003-06-23 09:00").save(tmp_path)
    summary = read_summary(tmp_path)
    assert summary["status"] == "stale"
    assert [warning["code"] for warning in summary["warnings"]] == ["stale_data", "observation_missing"]
    assert read_active_sheet(tmp_path / "tables.xlsx").to_numpy().tolist() == [
        ["stale", warning["code"], warning["message"]] for warning in summary["warnings"]
    ]
    assert "q50" in pd.read_excel(tmp_path / "tables.xlsx", engine="calamine")


@pytest.mark.parametrize(
    ("now", "last_level_m", "expected_status"),
    [("1994-01-01 06:00", 2.92, "ok"), ("1994-01-01 06:00", np.nan, "stale"), ("1993-12-31 23:00", np.nan, "doubtful")],
)
def test_rules_forecast_saves_status(tmp_path, now, last_level_m, expected_status):
    levels = pd.read_csv(STORED / "lake.csv", index_col="time", parse_dates=True)
    levels.loc[levels.index[-1], "level_m"] = last_level_m
    floodfan.load(STORED / "rules").forecast(levels, now=now).save(tmp_path)
    assert read_summary(tmp_path)["status"] == expected_status
    assert set(read_active_sheet(tmp_path / "tables.xlsx").status) == {expected_status}


@pytest.mark.parametrize("suffix", [".xml", ".nc", ".toml"])
def test_stale_forecast_is_rejected_for_every_destination(write_forecast, tmp_path, suffix):
    destination = tmp_path / f"out{suffix}"
    with raises_input_error("exchange.forecast_stale"):
        floodfan.export(write_forecast(stale_h=81), destination)
    assert not destination.exists()


def test_allow_stale_option_exports_stale_forecast(write_forecast, tmp_path, run_command):
    exit_code, output, _ = run_command(
        "export", write_forecast(stale_h=81), "--to", tmp_path / "out.xml", "--allow-stale"
    )
    assert exit_code == 0
    assert str(Message("exchange.status", status="stale")) in output
    assert (tmp_path / "out.xml").is_file()


def test_forecast_in_memory_exports_same_values_as_saved_forecast(stored_scheme, observations, tmp_path):
    observations.loc[observations.index[-2], "rain_mm"] = np.nan
    forecast = stored_scheme.forecast(observations, now=FRESH_TIME, rain="20mm/1d", wetness_percent=50)
    save_forecast(forecast, tmp_path, include_pages=False)
    saved = vars(read_saved_forecast(tmp_path))
    for name, value in vars(ExportedForecast.from_forecast(forecast, forecast.verdict)).items():
        if isinstance(value, pd.DataFrame):
            assert list(value.index) == list(saved[name].index)
            np.testing.assert_allclose(value, saved[name], rtol=1e-9)
        elif name == "verdict_messages":
            assert render_all(value) == render_all(saved[name])
        elif name == "status":
            assert value.to_dict() == saved[name].to_dict()
        else:
            assert value == saved[name]


def test_live_forecast_expires_after_saving(stored_scheme, observations, tmp_path, set_clock):
    set_clock(FRESH_TIME)
    save_forecast(stored_scheme.forecast(observations), tmp_path, include_pages=False)
    set_clock("2003-06-21 02:59")
    assert read_saved_forecast(tmp_path).status.value == "ok"
    set_clock("2003-06-21 03:01")
    assert read_saved_forecast(tmp_path).status.value == "stale"
    assert read_saved_forecast(tmp_path).status.codes == ("expired",)


def test_replay_never_expires(stored_scheme, observations, tmp_path, set_clock):
    set_clock("2020-01-01 00:00")
    save_forecast(stored_scheme.forecast(observations, at=observations.index[-1]), tmp_path, include_pages=False)
    set_clock("2030-01-01 00:00")
    assert read_saved_forecast(tmp_path).status.value == "ok"


@pytest.mark.parametrize(
    ("changes", "expected_status", "expected_codes"),
    [
        ({"verdict": {"headline": "", "cautions": []}}, "ok", ()),
        ({"what_if": {"wetness": 0.9, "inflow_m3s": None}}, "ok", ()),  # its one caution states the override
        ({}, "doubtful", ("unclassified",)),
        ({"stale_h": 81}, "stale", ("stale_data", "unclassified")),
    ],
)
def test_status_is_derived_for_summary_without_one(write_forecast, changes, expected_status, expected_codes):
    forecast = read_saved_forecast(write_forecast(**changes))
    assert forecast.status.value == expected_status
    assert forecast.status.codes == expected_codes


def test_summary_without_status_expires_if_file_was_written_while_fresh(write_forecast):
    directory = write_forecast()
    saved_at_s = pd.Timestamp("2020-07-01 08:30+08:00").timestamp()
    os.utime(directory / "forecast.json", (saved_at_s, saved_at_s))
    assert read_saved_forecast(directory).status.codes == ("expired", "unclassified")
