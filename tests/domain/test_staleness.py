"""Stale observations and unfinished steps, as a forecast treats them."""

import numpy as np
import pandas as pd
import pytest
from assertions import list_messages
from forecast_helpers import ISSUE_TIME, STEP, get_verdict_parameters

import floodfan


@pytest.fixture(scope="module")
def daily_table(stored_scheme_directory):
    """The days after the record of `stored_scheme`."""
    return pd.read_csv(stored_scheme_directory.with_name("river.csv"), index_col="time", parse_dates=True)[800:]


def forecast_mid_step(scheme, daily_table, rain_so_far_mm, **options):
    """Forecast 6 hours into the last day of `daily_table`."""
    observations = daily_table.assign(rain_mm=np.r_[daily_table.rain_mm[:-1], rain_so_far_mm])
    return scheme.forecast(observations, now=daily_table.index[-1] + STEP, **options)


def test_staleness_is_measured_against_clock_unless_issue_time_is_given(scheme, table):
    assert scheme.forecast(table[:ISSUE_TIME]).stale_h > 20 * 8760
    assert scheme.forecast(table[:ISSUE_TIME], at=ISSUE_TIME).stale_h == 0
    assert scheme.forecast(table[:ISSUE_TIME], now="2004-09-01 07:00").stale_h == 0


def test_headline_reports_stale_data(scheme, table):
    headline = scheme.forecast(table[:ISSUE_TIME], now="2004-09-03").verdict.headline_message
    parameters = {message.code: message.parameters for message in list_messages(headline)}
    assert parameters["reports.stale_data"] == {"time": ISSUE_TIME, "age_h": 48}


def test_zero_rain_so_far_does_not_imply_dry_step(stored_scheme, daily_table):
    forecast = forecast_mid_step(stored_scheme, daily_table, 0)
    assert forecast.stale_h == 0
    pd.testing.assert_frame_equal(forecast.members, stored_scheme.forecast(daily_table[:-1]).members)


def test_rain_so_far_is_lower_bound_of_first_step(stored_scheme, daily_table):
    forecast = forecast_mid_step(stored_scheme, daily_table, 60)
    assert forecast.issued == daily_table.index[-2]
    assert forecast.rain_mm.iloc[0].min() == 60 < forecast.rain_mm.iloc[0].max()
    assert forecast.peak_m3s.median() > forecast_mid_step(stored_scheme, daily_table, 0).peak_m3s.median()


def test_totals_add_to_rain_so_far_and_tables_include_it(stored_scheme, daily_table):
    tables = [pd.DataFrame({"rain_mm": [rain_mm]}, daily_table.index[-1:]) for rain_mm in (5, 50)]
    forecast = forecast_mid_step(stored_scheme, daily_table, 20, rain=["none", "30mm/1d", *tables])
    assert [scenario.rain_mm.iloc[0, 0] for scenario in (forecast, *forecast.others)] == [20, 50, 20, 50]


def test_flow_so_far_is_not_used_as_daily_mean(stored_scheme, daily_table):
    forecast = forecast_mid_step(stored_scheme, daily_table, np.nan, rain="30mm/1d")
    pd.testing.assert_frame_equal(forecast.members, stored_scheme.forecast(daily_table[:-1], rain="30mm/1d").members)


def test_flow_so_far_above_interval_is_reported_and_exceeds_stage(stored_scheme, daily_table):
    flooding = daily_table.assign(
        level_m=np.r_[np.full(len(daily_table) - 1, np.nan), 13.5], flow_m3s=np.r_[daily_table.flow_m3s[:-1], 250]
    )
    forecast = forecast_mid_step(stored_scheme, flooding, 0)
    assert forecast.is_interval_exceeded
    assert forecast.stages.passed_now.warning
    assert get_verdict_parameters(forecast)["reports.outlook_exceeded"]["flow_m3s"] == 250
    assert forecast.table.observed.isna().all()


def test_finished_day_is_used(stored_scheme, daily_table):
    last_day = daily_table.index[-1]
    assert stored_scheme.forecast(daily_table, now=last_day + pd.Timedelta(days=1)).issued == last_day


def test_unfinished_sub_daily_step_is_excluded(scheme, table, rising_time):
    assert scheme.forecast(table[:rising_time], now=rising_time - pd.Timedelta(hours=4)).issued == rising_time - STEP


@pytest.mark.parametrize(("clock_offset_h", "unfinished_count"), [(1, 0), (-4, 1), (-8, 0)])
def test_record_without_zone_uses_the_system_clock(scheme, table, monkeypatch, clock_offset_h, unfinished_count):
    """A record that is over a step ahead of the clock has another zone, so none of its rows is dropped."""
    clock_time = (ISSUE_TIME + pd.Timedelta(hours=clock_offset_h)).tz_localize("+08:00")
    monkeypatch.setattr("floodfan.domain.staleness.get_clock_time", lambda: clock_time)
    assert scheme.forecast(table[:ISSUE_TIME]).issued == ISSUE_TIME - unfinished_count * STEP


def test_rules_start_from_last_finished_day(stored_scheme_directory):
    rules = floodfan.load(stored_scheme_directory.with_name("rules"))
    lake = pd.read_csv(stored_scheme_directory.with_name("lake.csv"), index_col="time", parse_dates=True)
    forecast = rules.forecast(lake, now=lake.index[-1] + STEP)
    np.testing.assert_array_equal(forecast.members, rules.forecast(lake[:-1]).members)
