import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, list_messages

import floodfan
from floodfan.domain.basin_config import BasinConfig
from floodfan.reports.pages import render_bulletin_page, render_forecast_page
from floodfan.reports.summaries.bulletin import build_bulletin, summarize_cycle
from floodfan.reports.summaries.forecast import build_scenario_table, describe_scenarios
from floodfan.utils.formatting import format_flow


@pytest.fixture
def river_table(stored_scheme_directory):
    """The stored scheme's rating gives 20 m³/s at 11 m, and 300 m³/s at 14 m. Its warning level is 12.5 m."""
    return pd.read_csv(stored_scheme_directory.parent / "river.csv", index_col="time", parse_dates=True)


def find_parameters(texts, code):
    return [message.parameters for text in texts for message in list_messages(text) if message.code == code]


def test_headline_gives_median_and_interval_of_member_peaks(flood_forecast):
    [parameters] = find_parameters([flood_forecast.verdict.headline], "reports.flow_with_interval")
    actual_m3s = [parameters[name] for name in ("low_m3s", "flow_m3s", "high_m3s")]
    assert actual_m3s == list(flood_forecast.outlook().peak_m3s)


def test_threshold_is_given_its_probability(scheme, basin, rising_time):
    details = scheme.forecast(basin, at=rising_time, thresholds_m3s=[1e5]).verdict.details
    [parameters] = find_parameters(details, "reports.exceedance_probability")
    assert (str(parameters["limit"]), parameters["horizon_h"], parameters["probability"]) == ("100,000 m³/s", 48, 0)


def test_zero_flow_is_called_dry(flood_forecast):
    assert replace(flood_forecast, members=0 * flood_forecast.members).verdict.headline.code == "reports.outlook_dry"


def test_forecast_within_fitted_record_is_marked(scheme, basin):
    assert "reports.forecast_in_sample" in list_codes(scheme.forecast(basin, at="2003-05-05").verdict.cautions)


def test_exceeded_limit_with_low_probability_is_called_a_recession(flood_forecast, add_stages, chinese):
    limit_m3s = 0.9 * float(flood_forecast.history.flow_m3s[-1])
    falling = replace(flood_forecast, members=1e-3 * flood_forecast.members, thresholds_m3s={limit_m3s: None})
    forecast = add_stages(falling, has_rating=False, flows_m3s={"warning": limit_m3s})
    assert list_codes(forecast.verdict.details).count("reports.recedes_below") == 3
    assert "小于1%" not in str(forecast.verdict) + render_bulletin_page(forecast)


def test_peak_time_within_one_step_is_not_called_an_interval(flood_forecast):
    members = flood_forecast.members.copy()
    members.iloc[2] = 2 * members.max()
    forecast = replace(flood_forecast, members=members)
    assert "reports.peak_time_single" in list_codes(forecast.verdict.details)
    assert list_codes(build_bulletin(forecast).tiles[-1].remarks) == ["bulletin.time_single"]


def test_scenario_table_has_each_scenarios_peak(scenario_forecast):
    headers, *rows = build_scenario_table(scenario_forecast).render_rows()
    scenarios = scenario_forecast, *scenario_forecast.others
    assert [row[1] for row in rows] == [format_flow(scenario.outlook().peak_m3s.q50) for scenario in scenarios]
    assert scenario_forecast.verdict.to_dict()["scenario_table"] == [headers, *rows]


def test_scenario_is_named_by_its_total_and_duration(scenario_forecast):
    assert find_parameters(describe_scenarios(scenario_forecast), "reports.scenario_rain_scenario") == [
        {"rain_mm": pytest.approx(100), "duration_h": 24}
    ]


@pytest.mark.parametrize(
    ("level_m", "flow_m3s", "expected_codes"),
    [
        (np.nan, 206.0, ["level_from_flow", "last_observed", "color_reached_by_rating"]),
        (13.0, np.nan, ["last_observed", "flow_from_level", "color_reached"]),
        (13.0, 206.0, ["last_observed", "last_observed", "color_reached"]),
    ],
)
def test_rated_value_is_not_called_observed(stored_scheme, river_table, level_m, flow_m3s, expected_codes):
    table = river_table.tail(120)
    table.loc[table.index[-1], ["level_m", "flow_m3s"]] = level_m, flow_m3s
    bulletin = build_bulletin(stored_scheme.forecast(table, accept=("flow", table.index[-1])))
    *tile_codes, alert_code = (f"bulletin.{code}" for code in expected_codes)
    assert [tile.remarks[-1].code for tile in bulletin.tiles[:2]] == tile_codes
    assert alert_code in list_codes([bulletin.alert.message])


def test_daily_mean_of_rated_flows_is_not_called_observed(stored_scheme, river_table, write_basin_config):
    days = river_table.tail(120)
    times = pd.date_range(days.index[-1], periods=25, freq="h", name="time")
    levels = pd.DataFrame({"level_m": np.linspace(10.5, 12, 25).round(2)}, times)
    days.loc[days.index[-1], "flow_m3s"] = np.nan
    path = write_basin_config("", days=days, levels=levels)
    forecast = stored_scheme.forecast(path, at=days.index[-1], accept=("flow", days.index[-1]))
    assert forecast.is_flow_rated


def test_missing_rating_is_stated_by_every_output(stored_scheme, river_table, write_basin_config):
    river_table["库水位"] = (148 + np.sin(np.arange(len(river_table)) / 50)).round(2)
    path = write_basin_config("levels_m = {warning = 150.0}", reservoir=river_table)
    basin = floodfan.read_basin(path)
    record = replace(stored_scheme.record, config=basin.config, level_m=basin.level_m[: len(stored_scheme.record)])
    scheme = replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=record))
    for verdict in (floodfan.check(path).verdict, scheme.verdict):
        assert "reports.no_level_forecast" in list_codes(verdict.cautions)
    forecast = scheme.forecast(path)
    for messages in (forecast.verdict.details, summarize_cycle(forecast).details, build_bulletin(forecast).remarks):
        assert "reports.no_level_forecast" in list_codes(messages)
        assert find_parameters(messages, "reports.last_level") == [{"level_m": basin.level_m[-1]}]


def get_title(page):
    return page.partition("<h1>")[2].partition("</h1>")[0]


def test_explicit_name_renames_basin(stored_scheme, river_table, write_basin_config, tmp_path):
    forecast = stored_scheme.forecast(write_basin_config('name = "戈枕水库"', today=river_table.tail(120)))
    forecast.save(tmp_path / "out")
    for name in ("bulletin.html", "report.html"):
        assert get_title((tmp_path / "out" / name).read_text("utf-8")).endswith("戈枕水库")
    assert json.loads((tmp_path / "out" / "forecast.json").read_bytes())["basin"] == "戈枕水库"
    assert forecast.verdict.details[0].parameters["name"] == "戈枕水库"


def test_file_stem_does_not_rename_basin(stored_scheme, river_table, write_basin_config, tmp_path):
    for source in (write_basin_config("", today=river_table.tail(120)), tmp_path / "today.csv"):
        assert get_title(render_bulletin_page(stored_scheme.forecast(source))).endswith("合成 synthetic")


def test_name_given_to_fit_overrides_fitted_config(stored_scheme, river_table):
    record = replace(stored_scheme.record, name="from option", config=BasinConfig(name="from file", area_km2=300.0))
    scheme = replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=record))
    assert get_title(render_forecast_page(scheme.forecast(river_table.tail(120)))).endswith("from option")
