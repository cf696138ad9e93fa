"""The pre-trained fault classifier, through the forecasts of a basin that it has never seen."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes
from forecast_helpers import ISSUE_TIME, STEP, find_steepest_rise, get_verdict_parameters
from known_basins import replace_values

from floodfan.domain.suspect_values import MIN_NAMED_PROBABILITY

SUSPECT_HEADLINE_CODES = {"reports.outlook_suspect", "suspects.outlook_rejected"}


def get_fault_probability(forecast, kind, time):
    """Return 0 for a value that `forecast` does not list as suspect."""
    suspects = forecast.suspect_values
    return suspects.probability[(suspects.kind == kind) & (suspects.time == time)].sum()


@pytest.mark.parametrize(
    "flows_m3s",
    [[0.0], [0.0, 0.0], [np.nan, 0.5], [np.nan] * 4 + [20.0], [20.0] * 6],
    ids=["zero", "zeros", "low after a blank", "low after a day", "flatline"],
)
def test_gauge_failure_in_flood_does_not_cancel_forecast_peak(scheme, table, rising_time, flows_m3s):
    observations = table[: rising_time + STEP]
    forecast = scheme.forecast(
        replace_values(observations, observations.index[-len(flows_m3s) :], "flow_m3s", flows_m3s)
    )
    assert forecast.peak_m3s.median() > 0.7 * scheme.forecast(observations).peak_m3s.median()
    assert SUSPECT_HEADLINE_CODES & set(list_codes([forecast.verdict.headline]))
    assert {"suspects.latest_flow", "suspects.rejected"} & set(list_codes(forecast.verdict.cautions[:1]))


def test_spike_is_flagged_and_next_observation_is_not(scheme, table):
    spiked = replace_values(table, ISSUE_TIME + STEP, "flow_m3s", 3000.0)
    assert scheme.forecast(spiked, at=ISSUE_TIME + STEP).rejection_fraction >= MIN_NAMED_PROBABILITY
    assert scheme.forecast(spiked, at=ISSUE_TIME + 2 * STEP).rejection_fraction < MIN_NAMED_PROBABILITY


@pytest.mark.parametrize("outlier_factor", [0, 30])
def test_forecast_median_is_robust_to_single_outlier(scheme, table, outlier_factor):
    dry_mask = table.rain_mm.rolling(6).sum() == 0
    time = table.flow_m3s[dry_mask]["2004":].idxmax()
    faulty = replace_values(table, time, "flow_m3s", table.flow_m3s[time] * outlier_factor)
    for issue_time in (time, time + STEP):
        expected = scheme.forecast(table, at=issue_time, rain="none").table.q50
        np.testing.assert_allclose(scheme.forecast(faulty, at=issue_time, rain="none").table.q50, expected, rtol=0.25)


@pytest.mark.parametrize("step_count", [1, 2, 3])
def test_misplaced_decimal_point_in_flood_is_rejected(scheme, table, rising_time, step_count):
    time = rising_time + step_count * STEP
    forecast = scheme.forecast(replace_values(table, time, "flow_m3s", table.flow_m3s[time] / 10), at=time)
    assert forecast.rejection_fraction > 0.5
    assert SUSPECT_HEADLINE_CODES & set(list_codes([forecast.verdict.headline]))


def test_flatline_at_peak_is_rejected(scheme, table, rising_time):
    peak_time = rising_time + 2 * STEP
    issue_time = rising_time + 18 * STEP
    flatlined = replace_values(table, slice(peak_time, issue_time), "flow_m3s", table.flow_m3s[peak_time])
    forecast = scheme.forecast(flatlined, at=issue_time)
    assert forecast.rejection_fraction >= MIN_NAMED_PROBABILITY
    assert forecast.table.q50[0] == pytest.approx(table.flow_m3s[issue_time + STEP], rel=0.5)


def test_gradual_recession_to_zero_is_accepted(scheme, table):
    times = pd.date_range(end=table.flow_m3s["2004-03":].idxmin(), periods=30, freq=STEP)
    flows_m3s = table.flow_m3s[times] * np.linspace(1, -0.3, 30).clip(0) ** 2
    forecast = scheme.forecast(replace_values(table, times, "flow_m3s", flows_m3s), at=times[-1], rain="none")
    assert forecast.rejection_fraction < 0.5  # the record never dried, so some doubt is due
    assert forecast.members.iloc[0].quantile(0.25) < 0.3 * table.flow_m3s[times[-1]]


def test_clean_flows_are_rarely_doubted(scheme, basin):
    forecaster = scheme.forecaster
    history = forecaster.assimilate(forecaster.prepare_history(basin), forecaster.fault_classifier)
    probabilities = history.runs.analysis.probabilities.flow_wrong_at_arrival[history.spin_up_step_count :]
    assert (probabilities > MIN_NAMED_PROBABILITY).mean() < 0.002


def test_missed_rain_in_flow_gap_is_judged_alike_in_any_order(scheme, basin):
    forecaster = scheme.forecaster
    prepared = forecaster.prepare_history(replace(basin, flow_m3s=np.full(len(basin), np.nan)))
    together, singly = (
        forecaster.assimilate(prepared, forecaster.fault_classifier).runs.analysis.probabilities for _ in range(2)
    )
    rows = prepared.spin_up_step_count + np.flatnonzero(basin.rain_mm == 0)[-10:]
    expected = together.compute_rain_missed(rows)
    assert (expected > 0).all()
    np.testing.assert_array_equal([singly.compute_rain_missed(row)[0] for row in rows[::-1, None]], expected[::-1])


def test_flood_without_recorded_rain_is_accepted_as_it_continues(scheme, table, rising_time):
    without_rain = replace_values(table, slice(rising_time - 8 * STEP, None), "rain_mm", 0.0)
    assert scheme.forecast(without_rain, at=rising_time + 2 * STEP).rejection_fraction < MIN_NAMED_PROBABILITY


def test_doubt_about_spike_grows_when_river_falls_back(scheme, table):
    spiked = replace_values(table, ISSUE_TIME, ["flow_m3s", "rain_mm"], [table.flow_m3s[ISSUE_TIME] + 150, np.nan])
    at_arrival, in_hindsight = (
        get_fault_probability(scheme.forecast(spiked, at=time), "wrong", ISSUE_TIME)
        for time in (ISSUE_TIME, ISSUE_TIME + 2 * STEP)
    )
    assert in_hindsight > max(at_arrival, 0.5)


def test_jump_is_doubted_less_if_preceding_rain_is_missing(scheme, table):
    flood = replace_values(table, ISSUE_TIME, "flow_m3s", table.flow_m3s[ISSUE_TIME] + 150)
    without_rain = replace_values(flood, ISSUE_TIME - STEP, "rain_mm", np.nan)
    probability, baseline = (
        get_fault_probability(scheme.forecast(data, at=ISSUE_TIME), "wrong", ISSUE_TIME)
        for data in (without_rain, flood)
    )
    assert probability < baseline


def test_jump_beyond_any_missing_rain_is_rejected(scheme, table):
    faulty = replace_values(table, ISSUE_TIME, ["flow_m3s", "rain_mm"], [1500.0, np.nan])
    assert scheme.forecast(faulty, at=ISSUE_TIME).rejection_fraction > 0.9


def test_rain_spike_is_rejected_when_river_does_not_respond(scheme, table):
    faulty = replace_values(table, ISSUE_TIME, "rain_mm", 300.0)
    assert get_fault_probability(scheme.forecast(faulty, at=ISSUE_TIME + 2 * STEP), "too_high", ISSUE_TIME) > 0.9


@pytest.mark.parametrize("factor", [10, 100])
def test_unexplained_jump_does_not_lower_peak_quantiles(scheme, table, factor):
    with_jump, without_flow = (
        scheme.forecast(replace_values(table, ISSUE_TIME, "flow_m3s", flow_m3s), at=ISSUE_TIME).outlook().peak_m3s
        for flow_m3s in (factor * table.flow_m3s[ISSUE_TIME] + 20, np.nan)
    )
    assert (with_jump >= 0.999 * without_flow).all()


def test_early_rise_is_explained_once_simulation_reaches_it(scheme, table):
    rise_time = find_steepest_rise(table)
    early_time = rise_time - STEP
    early = replace_values(table, early_time, "flow_m3s", 0.95 * table.flow_m3s[rise_time])
    assert scheme.forecast(early, at=early_time, accept=("flow", early_time)).has_unexplained_rise
    assert not scheme.forecast(early, at=rise_time, accept=("flow", early_time)).has_unexplained_rise


def test_accepted_rise_without_rain_is_reported_as_unexplained(scheme, table):
    times = [ISSUE_TIME, ISSUE_TIME + STEP]
    with_rise = replace_values(table, times, "flow_m3s", table.flow_m3s[ISSUE_TIME] + np.array([150, 220]))
    codes = get_verdict_parameters(scheme.forecast(with_rise, at=times[-1], accept=("flow", *times))).keys()
    assert codes & {"reports.unexplained_rise", "suspects.implied_rain"}
    assert "reports.outlook_no_rise" not in codes


def test_rise_without_recorded_rain_reports_implied_rain(scheme, table, rising_time):
    without_rain = replace_values(table, slice(rising_time - 8 * STEP, None), "rain_mm", 0.0)
    assert "suspects.implied_rain" in get_verdict_parameters(scheme.forecast(without_rain, at=rising_time + STEP))
