"""Forecasts and their outputs from a scheme whose record has no flow."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error
from forecast_helpers import get_verdict_parameters
from known_basins import AREA_KM2, TRUTH, generate_known_table

import floodfan
from floodfan.domain.basin_config import BasinConfig
from floodfan.operations.cycles import review_cycles
from floodfan.reports import overview
from floodfan.reports.summaries.bulletin import build_bulletin

RECORD_DAY_COUNT = 1100
ISSUE_TIME = "2004-06-15"
RATING = [{"level_m": [10.0, 11.0, 14.0], "flow_m3s": [0.0, 20.0, 300.0]}]


@pytest.fixture(scope="module")
def river():
    return generate_known_table(days=1400, step_h=24, seed=1)


@pytest.fixture(scope="module")
def weather(river):
    """The rows after the scheme's record, with no flow column."""
    return river[RECORD_DAY_COUNT:].drop(columns="flow_m3s")


@pytest.fixture(scope="module")
def ungauged_scheme(river):
    record = floodfan.read_basin(river[:RECORD_DAY_COUNT].drop(columns="flow_m3s"), area_km2=AREA_KM2)
    return floodfan.fit(record, settings={"fixed": TRUTH})


@pytest.fixture(scope="module")
def forecast(ungauged_scheme, weather):
    return ungauged_scheme.forecast(weather, at=ISSUE_TIME)


def configure(table, **settings):
    basin = floodfan.read_basin(table, area_km2=AREA_KM2)
    return replace(basin, config=basin.config.override_with(BasinConfig.model_validate(settings)))


def test_forecast_is_not_doubtful_and_says_that_there_is_no_gauge(forecast):
    assert forecast.status == "ok"
    assert "forecasting.outlook_ungauged" in get_verdict_parameters(forecast)


def test_bulletin_has_one_line_on_the_missing_record(forecast):
    assert list_codes(build_bulletin(forecast).cautions) == ["bulletin.no_flow_record"]


def test_default_thresholds_are_called_estimates(ungauged_scheme, forecast):
    highest_m3s = max(forecast.thresholds_m3s)
    assert highest_m3s == np.nanmax(ungauged_scheme.reference_record.flow_m3s)
    assert forecast.thresholds_m3s[highest_m3s].code == "forecasting.estimated_record_peak"


@pytest.mark.parametrize(("gauged_day_count", "expected_status"), [(1, "ok"), (30, "doubtful")])
def test_missing_flow_is_a_warning_only_if_a_gauge_was_reporting(
    ungauged_scheme, river, gauged_day_count, expected_status
):
    recent = river[RECORD_DAY_COUNT:][:ISSUE_TIME].copy()
    recent.loc[~recent.index.isin(recent.index[-3 - gauged_day_count : -3]), "flow_m3s"] = np.nan
    assert ungauged_scheme.forecast(recent, at=ISSUE_TIME).status == expected_status


def test_flood_that_has_just_passed_is_reported(forecast):
    simulated_m3s = forecast.simulated_m3s.copy()
    simulated_m3s[-1] = 2 * max(forecast.thresholds_m3s)
    parameters = get_verdict_parameters(replace(forecast, simulated_m3s=simulated_m3s))
    assert parameters["forecasting.simulated_peak"]["flow_m3s"] == simulated_m3s[-1]


def test_gauged_scheme_is_doubtful_without_flow(stored_scheme, stored_scheme_directory):
    river = pd.read_csv(stored_scheme_directory.parent / "river.csv")
    forecast = stored_scheme.forecast(river.assign(flow_m3s=np.nan), at=river.time.iloc[-1])
    assert "observation_missing" in overview.build_forecast_row(forecast)["warning_codes"].split()


def test_levels_are_never_paired_with_simulated_flows(ungauged_scheme, river):
    levels = river.assign(level_m=10 + np.sqrt(river.flow_m3s) / 4).drop(columns="flow_m3s")
    record = replace(ungauged_scheme.record, level_m=levels.level_m[:RECORD_DAY_COUNT].to_numpy())
    scheme = replace(ungauged_scheme, forecaster=replace(ungauged_scheme.forecaster, record=record))
    forecast = scheme.forecast(levels, at=ISSUE_TIME)
    assert (forecast.levels, forecast.status) == (None, "ok")


def test_warning_level_is_validated_against_the_simulated_flows(ungauged_scheme, weather):
    with raises_input_error("records.implausible_warning_level"):
        ungauged_scheme.forecast(configure(weather, rating=RATING, levels_m={"warning": 112.0}), at=ISSUE_TIME)


def test_hindcast_without_flow_has_forecasts_and_no_scores(ungauged_scheme, weather):
    hindcast = ungauged_scheme.hindcast(weather[:60], leads="1d", rain="observed")
    assert hindcast.table.q50.notna().sum() == 59
    assert hindcast.scores.cases.tolist() == [0, 0]
    assert "forecasting.short_record_hindcast" in list_codes(hindcast.note_messages)


def test_critical_rainfall_gives_the_stated_chance(ungauged_scheme, weather):
    study = floodfan.critical_rainfall(ungauged_scheme, wetness_percent=80, chance_percent=50)
    row = study.table.iloc[0]
    forecast = ungauged_scheme.forecast(
        ungauged_scheme.record, at=study.reference_time, wetness_percent=80, rain=f"{row.rain_mm}mm/24h"
    )
    assert forecast.chance_above(row.flow_m3s) == pytest.approx(0.5, abs=0.025)
    assert {"critical_rainfall.simulated_flow", "provenance.ungauged"} <= get_verdict_parameters(study).keys()


def test_archive_resumes_reproduces_and_grades_nothing(ungauged_scheme, weather, forecast, tmp_path):
    path = tmp_path / "cycles.db"
    ungauged_scheme.forecast(weather[:"2004-06-01"], at="2004-06-01", archive=path)
    ungauged_scheme.forecast(weather["2004-06-02":ISSUE_TIME], at=ISSUE_TIME, archive=path)
    np.testing.assert_allclose(floodfan.Archive(path).reproduce(2).members, forecast.members, rtol=1e-4)
    assert review_cycles(path).status.tolist() == ["too few readings", "open"]


def test_saved_scheme_has_no_table_of_a_test(ungauged_scheme, tmp_path):
    ungauged_scheme.save(tmp_path)
    assert {path.stem for path in tmp_path.glob("*.csv")} == {"parameters", "gaps"}
    assert floodfan.load(tmp_path).trial is None


def test_saved_forecast_is_exported_as_ok(forecast, tmp_path):
    forecast.save(tmp_path / "forecast")
    assert json.loads((tmp_path / "forecast" / "forecast.json").read_bytes())["status"] == "ok"
    floodfan.export(tmp_path / "forecast", tmp_path / "forecast.xml", station="1", zone="+08:00")
    assert "<event" in (tmp_path / "forecast.xml").read_text("utf-8")


@pytest.mark.parametrize("fitting", [True, False])
def test_overview_marks_the_scheme_as_ungraded_and_no_flow_as_missing(ungauged_scheme, forecast, tmp_path, fitting):
    row = overview.build_scheme_row(ungauged_scheme) if fitting else overview.build_forecast_row(forecast)
    summary = pd.DataFrame([{"name": "a", "status": "ok", "message": "", "folder": "a", "page": False} | row])
    overview.save_overview(summary, tmp_path, fitting=fitting)
    assert "ungraded" in (tmp_path / "overview.html").read_text("utf-8")
    assert overview.summarize_batch(summary, fitting=fitting).caution_messages == ()
