"""Forecasts for the Leaf River when its gauges fail, and under what-if rain. Flows are in m³/s."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from known_basins import replace_values

import floodfan
from floodfan.demo import AREA_KM2, RECORD
from floodfan.domain.settings import Settings
from floodfan.fitting.pipeline import fit_forecaster
from floodfan.pretraining.pool import calibrate_quickly

DAY = pd.Timedelta(days=1)
FIT_END_TIME = pd.Timestamp("1960-09-30")
RISING_TIME = pd.Timestamp("1961-02-21")  # at 340, and 1,314 came
LOW_WATER_TIME = pd.Timestamp("1961-10-25")
FLOOD_M3S = 300


@pytest.fixture(scope="module")
def table():
    return pd.read_csv(RECORD, index_col="time", parse_dates=True)


@pytest.fixture(scope="module")
def scheme(table, stored_scheme):
    """`stored_scheme` with a forecaster for the Leaf River, whose runoff models are optimised but not sampled."""
    record = floodfan.read_basin(table[:FIT_END_TIME], area_km2=AREA_KM2)
    parameters = calibrate_quickly(record, seed=1)
    parameters = parameters._replace(xinanjiang=parameters.xinanjiang.select_members(np.zeros(256, int)))
    return replace(stored_scheme, forecaster=fit_forecaster(record, Settings(), parameters, seed=1).with_checkpoints())


def issue_with_rain_outage(scheme, table, time, day_count, rain_mm, **options):
    recent = table[FIT_END_TIME + DAY : time]
    return scheme.forecast(replace_values(recent, recent.index[-day_count:], "rain_mm", rain_mm), at=time, **options)


@pytest.mark.parametrize("rain_mm", [0.0, np.nan])
@pytest.mark.parametrize("day_count", [1, 5])
def test_interval_allows_further_rise_during_rain_outage(scheme, table, day_count, rain_mm):
    forecast = issue_with_rain_outage(scheme, table, RISING_TIME, day_count, rain_mm)
    assert forecast.outlook().peak_m3s.q95 > 1.5 * table.flow_m3s[RISING_TIME]


@pytest.mark.parametrize("rain_mm", [0.0, np.nan])
def test_rain_outage_in_flood_reports_implied_rain(scheme, table, rain_mm):
    implied_rain = issue_with_rain_outage(scheme, table, RISING_TIME, 5, rain_mm).implied_rain
    assert implied_rain.estimated_mm > 0.4 * table.rain_mm[RISING_TIME - 4 * DAY : RISING_TIME - DAY].sum()


@pytest.mark.parametrize(("rain_mm", "max_fraction"), [(0.0, 0.25), (np.nan, 0.15)])
def test_few_outcomes_exceed_interval_on_rising_days_without_rain_data(scheme, table, rain_mm, max_fraction):
    flow_m3s = table.flow_m3s
    is_rising = (flow_m3s > flow_m3s[:FIT_END_TIME].quantile(0.8)) & (flow_m3s > 1.2 * flow_m3s.shift())
    times = flow_m3s[is_rising][FIT_END_TIME + 20 * DAY : table.index[-2]].index[::2]
    upper_m3s = [issue_with_rain_outage(scheme, table, time, 3, rain_mm, horizon="1d").table.q95[0] for time in times]
    assert (flow_m3s[times + DAY] > upper_m3s).mean() <= max_fraction


def test_spike_with_blank_rain_is_more_probably_gauge_error_than_flood(scheme, table):
    faulty = replace_values(table, LOW_WATER_TIME, ["flow_m3s", "rain_mm"], [900.0, np.nan])
    assert scheme.forecast(faulty, at=LOW_WATER_TIME).chance_above(FLOOD_M3S) < 0.2


def test_interval_widens_upward_beyond_record(scheme, table):
    lower_m3s, median_m3s, upper_m3s = scheme.forecast(table, at=RISING_TIME).outlook().peak_m3s
    assert upper_m3s - median_m3s > 1.4 * (median_m3s - lower_m3s)


def test_record_flood_is_not_rejected(scheme, table):
    times = pd.date_range(RISING_TIME - 3 * DAY, periods=8)
    assert max(scheme.forecast(table, at=time).rejection_fraction for time in times) < 0.5


def test_tenfold_typo_in_flood_does_not_cancel_it(scheme, table):
    time = RISING_TIME + DAY
    faulty = replace_values(table, time, "flow_m3s", table.flow_m3s[time] / 10)
    assert scheme.forecast(faulty, at=time).peak_m3s.median() > 0.6 * scheme.forecast(table, at=time).peak_m3s.median()


@pytest.mark.parametrize("rain_mm", [200.0, 974.0])
def test_record_or_mistyped_rain_does_not_cancel_flood(scheme, table, rain_mm):
    faulty = replace_values(table, RISING_TIME, "rain_mm", rain_mm)  # 97.4 fell
    expected_m3s = scheme.forecast(table, at=RISING_TIME).peak_m3s.median()
    assert scheme.forecast(faulty, at=RISING_TIME).peak_m3s.median() > 0.75 * expected_m3s


def test_accepted_flow_recedes_no_faster_than_river_can(scheme, table):
    faulty = replace_values(table, LOW_WATER_TIME, "flow_m3s", 900.0)
    forecast = scheme.forecast(faulty, at=LOW_WATER_TIME, accept=("flow", LOW_WATER_TIME))
    assert forecast.table.q05[0] > 0.8 * 900 * (table.flow_m3s / table.flow_m3s.shift())[table.flow_m3s > 100].min()


def test_lower_accepted_flow_never_gives_higher_peak(scheme, table):
    time = RISING_TIME + DAY
    peaks_m3s = [
        scheme.forecast(
            replace_values(table, time, "flow_m3s", factor * table.flow_m3s[time]), at=time, accept=("flow", time)
        )
        .outlook()
        .peak_m3s
        for factor in (0.1, 0.3, 0.6, 1, 2)
    ]
    assert np.diff(peaks_m3s, axis=0).min() >= 0


@pytest.mark.parametrize(("time", "total_mm"), [(LOW_WATER_TIME, 500), (RISING_TIME, 100)])
@pytest.mark.parametrize(("level", "max_ratio"), [(0.5, 1.1), (0.95, 1.4)])
def test_what_if_runoff_is_within_rain(scheme, table, time, total_mm, level, max_ratio):
    forecast = scheme.forecast(table, at=time, horizon="20d", rain=[f"{total_mm}mm/1d", "none"])
    added_mm = (forecast.volume_m3 - forecast.others[0].volume_m3) / AREA_KM2 / 1000
    assert added_mm.quantile(level) < max_ratio * total_mm
