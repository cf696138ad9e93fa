import json

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes, raises_input_error

import floodfan
from floodfan.assimilation.level_screening import find_level_spikes
from floodfan.io.records import read_level_record

DAY = "2005-03-01"


def replace_levels(lake, levels_by_day, last_day=DAY):
    table = lake["2004-12-01":last_day].copy()
    for day, level in levels_by_day.items():
        table.loc[day, "level_m"] = level
    return table


@pytest.mark.parametrize("level", [0.0, 0.31, 13.12, 31.2])
@pytest.mark.parametrize("at", [None, DAY])
def test_false_level_is_rejected_and_forecast_equals_that_without_it(rules, lake, level, at):
    forecast = rules.forecast(replace_levels(lake, {DAY: level}), at=at)
    np.testing.assert_array_equal(forecast.members, rules.forecast(replace_levels(lake, {DAY: np.nan})).members)
    assert forecast.suspect_values[["series", "value", "decision"]].values.tolist() == [["level_m", level, "rejected"]]
    assert "level_rules.headline_rejected" in list_codes([forecast.verdict.headline])


def test_outage_of_zeros_stays_rejected_and_recovery_is_accepted(rules, lake):
    table = lake["2004-12-01":"2005-06-01"].copy()
    table.loc[DAY:"2005-05-31", "level_m"] = 0
    assert rules.forecast(table[:-1]).issued == pd.Timestamp("2005-02-28")
    assert rules.forecast(table).issued == table.index[-1]


def test_only_row_that_is_false_gives_error(rules, lake):
    table = pd.DataFrame({"level_m": 0.0, "rain_mm": 0.0}, pd.date_range("2010-01-01", periods=2))
    with raises_input_error("level_rules.every_level_rejected", value=0):
        rules.forecast(table)


def add_rise(lake, rules, ratio, rain_mm, last_day=DAY):
    """Return a table whose level on `DAY` rises by `ratio` times the record's largest, after `rain_mm` in 3 days."""
    level = round(lake.level_m["2005-02-28"] + ratio * np.diff(rules.record.level).max(), 2)
    table = replace_levels(lake, {DAY: level}, last_day)
    table.loc["2005-02-27":DAY, "rain_mm"] = rain_mm / 3
    return table


@pytest.mark.parametrize(
    ("ratio", "rain_mm", "expected"),
    [(2, 0, "rejected"), (2, np.nan, "doubted"), (6, 300, "doubted"), (40, 300, "rejected"), (40, np.nan, "rejected")],
)
def test_record_rise_is_used_only_if_rain_can_explain_it(rules, lake, ratio, rain_mm, expected):
    forecast = rules.forecast(add_rise(lake, rules, ratio, rain_mm))
    assert list(forecast.suspect_values.decision) == [expected]
    assert (forecast.issued == pd.Timestamp(DAY)) == (expected == "doubted")
    assert f"level_rules.headline_{expected}" in list_codes([forecast.verdict.headline])


def test_failed_rain_gauge_cannot_reject_rise_that_record_has_seen(rules, lake):
    assert rules.forecast(add_rise(lake, rules, 0.95, 0)).issued == pd.Timestamp(DAY)


@pytest.mark.parametrize(("ratio", "expected_day"), [(3, "2005-03-02"), (40, "2005-02-28")])
def test_second_observation_confirms_rejected_rise_unless_implausible_in_any_storm(rules, lake, ratio, expected_day):
    table = add_rise(lake, rules, ratio, 0, "2005-03-02")
    table.loc["2005-03-02", ["level_m", "rain_mm"]] = table.level_m[DAY] + 0.01, 0
    assert rules.forecast(table).issued == pd.Timestamp(expected_day)


@pytest.mark.parametrize(("rain_mm", "action"), [(0, "accept"), (300, "reject")])
def test_verdict_gives_forecast_under_opposite_decision(rules, lake, rain_mm, action):
    table = add_rise(lake, rules, 3, rain_mm)
    forecast = rules.forecast(table)
    overruled = rules.forecast(table, **{action: f"level@{DAY}"})
    np.testing.assert_array_equal(forecast.alternative.members, overruled.members)
    assert overruled.issued != forecast.issued
    assert f"level_rules.alternative_if_{action}ed" in list_codes(forecast.verdict.cautions)


def test_doubted_rise_is_rejected_only_if_it_falls_back(rules, lake):
    table = add_rise(lake, rules, 6, 300, "2005-03-02")
    spike = rules.forecast(table)
    table.loc["2005-03-02", "level_m"] = table.level_m[DAY] - 0.1
    assert list(spike.suspect_values.decision) == ["rejected"]
    assert np.isnan(spike.history.level[-2])
    assert list(rules.forecast(table).history.level[-2:]) == list(table.level_m[-2:])


@pytest.mark.parametrize(("inflow_m3s", "expected"), [(1, "rejected"), (8000, "doubted")])
def test_inflow_explains_rise_in_storage(reservoir_rules, reservoir, inflow_m3s, expected):
    table = reservoir[:"2007-01-31"].copy()
    table.loc["2007-01-29":, "inflow_m3s"] = 1, 1, inflow_m3s
    table.loc["2007-01-31", "storage_m3"] += 7e8
    assert list(reservoir_rules.forecast(table).suspect_values.decision) == [expected]


def test_false_storage_is_excluded_from_fit(reservoir, reservoir_rules):
    table = reservoir.copy()
    table.loc["2003-03-03", "storage_m3"] *= 10
    rules = floodfan.rules(table, lead="3d", classes=[8e8, 9e8], until="2005-12-31")
    assert np.nanmax(rules.record.level) == reservoir_rules.record.level.max()
    assert "level_rules.storage_spikes" in list_codes(rules.verdict.notes)


@pytest.mark.parametrize(("rain_mm", "expected_count"), [(0, 1), (250, 0)])
def test_brief_peak_of_flashy_river_is_spike_only_without_rain(rain_mm, expected_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rain_mm": rng.exponential(20, 2000) * (rng.random(2000) < 0.1)})
    table["level_m"] = 1 + table.rain_mm / 50
    table.loc[998:1000] = [0, 1], [0, 1], [rain_mm, 6]
    record = read_level_record(table.set_axis(pd.date_range("2001", periods=2000)), target=None, name=None)
    assert find_level_spikes(record).sum() == expected_count


def test_tenfold_flow_in_dry_weather_is_rejected(river_rules, river):
    is_dry = river.rain_mm.rolling(3).sum() == 0
    table = river[: river.flow_m3s[is_dry & (river.flow_m3s < 100)]["1959":].idxmax()].copy()
    table.loc[table.index[-1], "flow_m3s"] *= 10
    assert river_rules.forecast(table).issued == table.index[-2]


def test_real_record_flood_is_not_rejected(river_rules, river):
    hindcast = river_rules.validation.hindcast
    assert hindcast.now.max() == river.flow_m3s.max() > 2 * river_rules.record.level.max()
    assert not hindcast.suspect.any()


def test_zero_flow_in_flood_is_rejected(river_rules, river):
    table = river[: river.flow_m3s.idxmax()].copy()
    table.loc[table.index[-1], "flow_m3s"] = 0
    assert river_rules.forecast(table).issued == table.index[-2]


def test_hindcast_equals_forecast_around_false_levels(lake, fit_lake_rules):
    table = lake["1999":"2005-03-31"].copy()
    table.loc[[DAY, "2005-03-10", "2005-03-20"], "level_m"] = 5.0, 0.0, 13.0
    table.loc[DAY, "rain_mm"] = 200
    rules = fit_lake_rules(table)
    hindcast = rules.validation.hindcast.set_index("issued")
    for day in (DAY, "2005-03-02", "2005-03-10", "2005-03-11", "2005-03-20", "2005-03-21"):
        assert hindcast.q95[day] == rules.forecast(table[:day]).table.q95[0]
    assert list(hindcast.suspect[[DAY, "2005-03-10"]]) == [1, 1]


def test_rulings_overrule_quality_control(rules, lake):
    accepted = rules.forecast(replace_levels(lake, {DAY: 0.0}), accept=f"水位@{DAY}")
    assert accepted.table.now[0] == 0
    assert list(accepted.suspect_values.decision) == ["accepted_by_user"]
    rejected = rules.forecast(lake[:DAY], reject=[("level", DAY), ("rain", "2005-02-28")])
    assert rejected.issued == pd.Timestamp("2005-02-28")
    assert np.isnan(rejected.history.series.rain_mm.iloc[-1])
    assert list_codes(rejected.verdict.cautions).count("suspects.rejected_by_user") == 2
    with raises_input_error("suspects.ruling_unmatched"):
        rules.forecast(lake, at=DAY, reject="level@2005-03-02")


def test_command_reports_rejection_and_takes_its_printed_ruling(run_command, rules, lake, tmp_path):
    rules.save(tmp_path / "rules")
    table = replace_levels(lake, {DAY: 0.0})
    table.to_csv(tmp_path / "lake.csv")
    arguments = "forecast", tmp_path / "rules", tmp_path / "lake.csv", "--at", DAY, "--out", tmp_path / "out"
    assert run_command(*arguments)[0] == 0
    summary = json.loads((tmp_path / "out" / "forecast.json").read_bytes())
    assert summary["status"] == "doubtful"
    assert summary["warnings"][0]["code"] == "observation_suspect"
    assert summary["suspect_values"][0]["decision"] == "rejected"
    ruling = floodfan.load(tmp_path / "rules").forecast(table).verdict.notes[0].parameters["argument"]
    assert run_command(*arguments, "--accept", ruling)[0] == 0
    assert list(pd.read_csv(tmp_path / "out" / "suspect_values.csv").decision) == ["accepted_by_user"]
