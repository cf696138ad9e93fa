import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, list_messages
from forecast_helpers import ISSUE_TIME, get_verdict_parameters
from markupsafe import escape

import floodfan
from floodfan.reports.figures.critical_rainfall import plot_critical_rainfall
from floodfan.reports.summaries.bulletin import build_bulletin
from floodfan.reports.summaries.critical_rainfall import build_current_table, build_wetness_tables


@pytest.fixture(scope="module")
def study(scheme):
    return floodfan.critical_rainfall(scheme, wetness_percent="50,90", thresholds_m3s=[100, 2000, 1e6])


@pytest.fixture(scope="module")
def quiet_forecast(scheme, basin):
    return scheme.forecast(basin, at=ISSUE_TIME)


def get_bulletin_parameters(forecast):
    return {message.code: message.parameters for message in list_messages(build_bulletin(forecast).critical_rainfall)}


def test_cells_are_rounded_down_and_marked_beyond_the_record(study):
    within, far_beyond, unreached = (table.table.rows[1][1] for table in build_wetness_tables(study))
    rain_mm = study.table.query("wetness_percent == 90 and duration_h == 6").rain_mm.tolist()
    assert within == f"{int(rain_mm[0])} / {int(rain_mm[1])}"
    assert far_beyond == f"{int(rain_mm[2])}** / {int(rain_mm[3])}**"
    assert unreached == ">988 / >988"  # 422 mm × 6 h ^ 0.475


def test_each_mark_is_explained_only_under_a_table_that_has_it(study):
    codes = [[code for code in list_codes(table.notes) if "status" in code] for table in build_wetness_tables(study)]
    assert codes[1:] == [["critical_rainfall.status_far_beyond_record"], ["critical_rainfall.status_not_reached"]]


def test_verdict_states_initial_flow_omitted_durations_and_extrapolation(scheme, study):
    parameters = get_verdict_parameters(study)
    initial_m3s = scheme.record.flow_m3s[scheme.record.find_row(study.reference_time)]
    assert parameters["critical_rainfall.reference_state"]["flow"].parameters["flow_m3s"] == initial_m3s
    assert parameters["critical_rainfall.durations_omitted"]["durations_h"] == (1, 3)
    assert len(parameters["critical_rainfall.flow_beyond_record"]["thresholds"]) == 2


def test_daily_scheme_is_cautioned_against_for_flash_floods(stored_scheme):
    study = floodfan.critical_rainfall(stored_scheme, wetness_percent=80)
    assert set(study.table.duration_h) == {24}
    assert "critical_rainfall.daily_step" in list_codes(study.verdict.caution_messages)


def test_curves_are_the_tables_values(study):
    lines = [line for panel in plot_critical_rainfall(study, [0]).panels for line in panel.marks]
    expected = study.table.query("flow_m3s == 100").sort_values(["chance", "duration_h", "wetness_percent"]).rain_mm
    assert np.concatenate([line.y for line in lines]).tolist() == expected.tolist()


def test_saved_study_has_its_table_and_reference_time(study, tmp_path):
    study.save(tmp_path)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "critical_rainfall.csv").rain_mm, study.table.rain_mm)
    summary = json.loads((tmp_path / "critical_rainfall.json").read_text("utf-8"))
    assert pd.Timestamp(summary["reference_time"]) == study.reference_time
    assert (tmp_path / "report.html").read_text("utf-8").count("<svg") == 2  # an unreached flow has no curves


def test_bulletin_gives_the_lowest_stage_from_warning_that_needs_rain(add_stages, quiet_forecast):
    forecast = add_stages(quiet_forecast, levels_m={"warning": 1.5, "guaranteed": 2})
    assert get_bulletin_parameters(forecast)["reports.level"]["level_m"] == 1.5
    expected_mm = forecast.critical_rainfall.query("stage == 'warning' and chance == 0.5").rain_mm.iloc[-1]
    assert get_bulletin_parameters(forecast)["critical_rainfall.storm"]["rain"] == str(int(expected_mm))


def test_bulletin_skips_exceeded_stages(add_stages, quiet_forecast):
    forecast = add_stages(quiet_forecast, flows_m3s={"warning": 0.1, "guaranteed": 200})
    assert get_bulletin_parameters(forecast)["reports.exact_flow"]["flow_m3s"] == 200
    assert build_bulletin(add_stages(quiet_forecast, flows_m3s={"warning": 0.1})).critical_rainfall is None


def test_bulletin_says_if_the_chance_is_substantial_without_rain(scheme, basin, rising_time):
    flow_m3s = scheme.forecast(basin, at=rising_time, rain="none").peak_m3s.quantile(0.65)
    forecast = scheme.forecast(basin, at=rising_time, thresholds_m3s=[flow_m3s])
    assert get_bulletin_parameters(forecast)["critical_rainfall.chance_without_rain"]["probability"] == 0.2


def test_rain_is_withheld_from_the_bulletin_if_the_forecast_misses_the_rise(quiet_forecast):
    request = replace(quiet_forecast.request, flow_so_far_m3s=1.1 * quiet_forecast.members.iloc[0].max())
    forecast = replace(quiet_forecast, request=request)
    assert build_bulletin(forecast).critical_rainfall is None
    assert "critical_rainfall.peak_indeterminate" in list_codes(build_current_table(forecast).notes)


def test_saved_forecast_has_its_critical_rainfall_in_csv_report_and_bulletin(quiet_forecast, tmp_path):
    quiet_forecast.save(tmp_path)
    saved_mm = pd.read_csv(tmp_path / "critical_rainfall.csv").rain_mm
    np.testing.assert_array_equal(saved_mm, quiet_forecast.critical_rainfall.rain_mm)
    assert build_current_table(quiet_forecast).table.format_html() in (tmp_path / "report.html").read_text("utf-8")
    sentence = escape(str(build_bulletin(quiet_forecast).critical_rainfall))
    assert sentence in (tmp_path / "bulletin.html").read_text("utf-8")


def test_command_tabulates_the_stages_of_a_basin_config(run_command, stored_scheme_directory, tmp_path):
    river = stored_scheme_directory.parent / "river.csv"
    (tmp_path / "basin.toml").write_text(f"files = ['{river}']\nflows_m3s = {{ guaranteed = 60 }}", "utf-8")
    options = "--durations", "1d,2d", "--chance", "10", "--wetness", "90", "--language", "zh", "--out", tmp_path / "out"
    assert run_command("critical-rainfall", stored_scheme_directory, tmp_path / "basin.toml", *options)[0] == 0
    table = pd.read_csv(tmp_path / "out" / "critical_rainfall.csv").query("stage == 'guaranteed'")
    cases = table[["flow_m3s", "wetness_percent", "duration_h", "chance"]].to_numpy().tolist()
    assert cases == [[60, 90, 24, 0.1], [60, 90, 48, 0.1]]
