"""A daily scheme, fed with hourly rows that stop at 14:00."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_messages

from floodfan import Archive
from floodfan.reports.summaries.bulletin import build_bulletin, summarize_cycle
from floodfan.reports.summaries.forecast import assess_forecast


def build_hourly_table(scheme, rain_mm=0.0, flow_ratio=1.0):
    record = scheme.record
    times = pd.date_range(record.times[-1] + pd.Timedelta(hours=25), periods=5 * 24 + 14, freq="h", name="time")
    table = pd.DataFrame({"rain_mm": 0.0, "flow_m3s": record.flow_m3s[-1] * np.linspace(1, 0.9, len(times))}, times)
    table.loc[times[-12] :, "rain_mm"] = rain_mm
    table.loc[times[-1], "flow_m3s"] *= flow_ratio
    return table


@pytest.mark.parametrize(("rain_mm", "flow_ratio", "has_warning"), [(0, 1, False), (0.3, 1, False), (0, 20, True)])
def test_rise_today_is_a_warning(stored_scheme, rain_mm, flow_ratio, has_warning):
    table = build_hourly_table(stored_scheme, rain_mm, flow_ratio)
    forecast = stored_scheme.forecast(table, now=table.index[-1])
    assert ("later_readings" in assess_forecast(forecast).codes) == has_warning
    assert "later_readings" not in assess_forecast(stored_scheme.forecast(table, at=table.index[60].date())).codes


def test_replay_of_last_complete_step_ignores_later_readings(stored_scheme, tmp_path):
    table = build_hourly_table(stored_scheme, flow_ratio=20)
    issue_time = stored_scheme.forecast(table, now=table.index[-1]).issued
    replay = stored_scheme.forecast(table, at=issue_time, archive=tmp_path / "cycles.db")
    assert "later_readings" not in assess_forecast(replay).codes
    assert "later_readings" not in assess_forecast(Archive(tmp_path / "cycles.db").reproduce(1)).codes


def test_rain_today_enters_the_forecast(stored_scheme):
    dry, wet = (build_hourly_table(stored_scheme, rain_mm) for rain_mm in (0, 12))
    forecast = stored_scheme.forecast(wet, now=wet.index[-1], rain=["unknown", "none", "150mm/1d"])
    assert [scenario.rain_mm.iloc[0].min() for scenario in (forecast, *forecast.others)] == [144, 144, 294]
    expected = stored_scheme.forecast(dry, now=dry.index[-1], rain="144mm/1d")
    pd.testing.assert_frame_equal(forecast.others[0].members, expected.members)


def test_rain_at_one_gauge_of_five_is_only_a_warning(gauged_scheme):
    table = build_hourly_table(gauged_scheme)
    gauges = {f"rain_{gauge}_mm": table.rain_mm for gauge in gauged_scheme.record.gauges}
    table = table.drop(columns="rain_mm").assign(**gauges)
    table.loc[table.index[-1], "rain_A_mm"] = 200
    forecast = gauged_scheme.forecast(table, now=table.index[-1])
    assert forecast.rain_mm.iloc[0].min() == 0
    assert "later_readings" in assess_forecast(forecast).codes


def test_flood_today_sets_the_color_and_withholds_the_peak(stored_scheme):
    record = stored_scheme.record
    config = record.config.model_copy(update={"flows_m3s": {"warning": 500, "guaranteed": 2000}, "levels_m": {}})
    scheme = replace(stored_scheme, forecaster=replace(stored_scheme.forecaster, record=replace(record, config=config)))
    table = build_hourly_table(scheme)
    table.loc[table.index[-1], "flow_m3s"] = 900
    forecast = scheme.forecast(table, now=table.index[-1])
    bulletin = build_bulletin(forecast)
    assert bulletin.alert.color == "yellow"
    assert {tile.value.code for tile in bulletin.tiles} == {"system_reports.peak_indeterminate"}
    assert bulletin.stage_rows[0].outcome.code == "system_reports.peak_indeterminate"
    for headline in (bulletin.lead, summarize_cycle(forecast).headline_message):
        parameters = {message.code: message.parameters for message in list_messages(headline)}
        assert parameters["reports.flow"] == {"flow_m3s": 900}
        assert "reports.outlook_later_higher" in parameters


def test_readings_after_until_are_ignored(stored_scheme):
    table = build_hourly_table(stored_scheme, flow_ratio=20)
    forecast = stored_scheme.forecast(table, until=table.index[-5], now=table.index[-5])
    assert forecast.later_state is None


@pytest.mark.parametrize("option", ["until", "at"])
def test_rain_today_counts_with_a_stated_limit_or_issue_time(stored_scheme, option):
    table = build_hourly_table(stored_scheme, rain_mm=12)
    now = table.index[-1]
    expected = stored_scheme.forecast(table, now=now)
    forecast = stored_scheme.forecast(table, now=now, **{option: {"until": now, "at": expected.issued}[option]})
    assert forecast.rain_mm.iloc[0].min() == 144
    pd.testing.assert_frame_equal(forecast.members, expected.members)


def test_rain_today_is_hindsight_in_a_replay(stored_scheme):
    table = build_hourly_table(stored_scheme, rain_mm=12)
    issue_time = stored_scheme.forecast(table, now=table.index[-1]).issued
    assert stored_scheme.forecast(table, at=issue_time).rain_mm.iloc[0].min() == 0
