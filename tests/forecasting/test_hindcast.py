from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from forecast_helpers import STEP, get_verdict_parameters
from known_basins import replace_values


@pytest.fixture(scope="module")
def table_with_gaps(table, rising_time):
    """Rain is missing across the time `rising`, evaporation before it, and the flow at it."""
    table = replace_values(table, slice(rising_time - STEP, rising_time + STEP), "rain_mm", np.nan)
    table = replace_values(table, slice(rising_time - 9 * STEP, rising_time - 3 * STEP), "pet_mm", np.nan)
    return replace_values(table, rising_time, "flow_m3s", np.nan)


@pytest.fixture(params=["table", "table_with_gaps"])
def observations(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("rain", ["unknown", "observed"])
def test_hindcast_equals_forecast_from_same_time(scheme, observations, rising_time, rain):
    hindcast = scheme.hindcast(observations, start=rising_time - 50 * STEP, leads="6h,24h,2d", rain=rain).table
    forecast = scheme.forecast(observations, at=rising_time, horizon="3d", rain=rain).table
    expected = forecast.iloc[[0, 3, 7]].reset_index(drop=True)
    pd.testing.assert_frame_equal(
        hindcast[hindcast.issued == rising_time].reset_index(drop=True), expected, check_exact=True
    )


def test_unknown_rain_uses_nothing_after_issue_time(scheme, observations, rising_time):
    hindcast = scheme.hindcast(observations, start=rising_time, leads="6h,2d").table[:2].drop(columns="observed")
    forecast = scheme.forecast(observations[:rising_time], at=rising_time).table.drop(columns="observed")
    np.testing.assert_array_equal(hindcast, forecast.iloc[[0, 7]])


def test_observed_rain_uses_only_weather_up_to_valid_time(scheme, table, rising_time):
    altered = replace_values(table, slice(rising_time + STEP, None), "flow_m3s", 1.0)
    altered = replace_values(altered, slice(rising_time + 3 * STEP, None), ["rain_mm", "pet_mm"], [9.0, 2.0])
    expected = scheme.hindcast(table, start=rising_time, leads="12h,2d", rain="observed").table
    hindcast = scheme.hindcast(altered, start=rising_time, leads="12h,2d", rain="observed").table
    assert (hindcast.q50[0], hindcast.q95[0]) == (expected.q50[0], expected.q95[0])
    assert hindcast.q50[1] != expected.q50[1]


def test_gap_in_observed_future_rain_is_reported(scheme, table_with_gaps, rising_time):
    forecast = scheme.forecast(table_with_gaps, at=rising_time, rain="observed")
    assert get_verdict_parameters(forecast)["reports.rain_partly_observed"]["duration_h"] == 6


def test_hindcast_is_independent_of_thread_count(scheme, table_with_gaps, set_thread_count):
    tables = []
    for thread_count in (1, 3):
        set_thread_count(thread_count)
        tables.append(scheme.hindcast(table_with_gaps, leads="6h,1d").table)
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize("rain", ["unknown", "observed"])
def test_intervals_are_calibrated_and_beat_persistence_out_of_sample(scheme, basin, rain):
    scores = scheme.hindcast(basin, leads="6h,1d,2d", rain=rain).scores
    assert scores.xs("all", level="subset").coverage_90.between(0.85, 0.95).all()
    assert scores.xs("floods", level="subset").coverage_90.between(0.78, 0.99).all()
    assert (scores.crps_m3s < 0.7 * scores.persistence_crps_m3s).all()


def test_scores_exclude_missing_flow_and_fitted_period(scheme, table):
    table = replace_values(table, slice("2004-06-01", "2004-06-10"), "flow_m3s", np.nan)
    hindcast = scheme.hindcast(table, start="2003-01-01", leads="6h")
    persistence_errors = table.flow_m3s["2003-12-31 18:00":].diff().abs()
    assert hindcast.scores.cases[6, "all"] == persistence_errors.count()
    assert hindcast.scores.persistence_crps_m3s[6, "all"] == pytest.approx(persistence_errors.mean())
    assert hindcast.notes[-1].code == "forecasting.in_sample_issues"
    assert hindcast.table.q50.notna().all()


def test_fixed_values_tuned_on_hindcast_period_are_noted(scheme, basin):
    settings = scheme.settings.model_copy(update={"fixed": {"EX": 1.4}, "fixed_tuned_until": "2005-12-31"})
    hindcast = replace(scheme, settings=settings).hindcast(basin.until("2004-01-05"), leads="6h")
    assert hindcast.notes[-1].code == "forecasting.tuned_in_sample"


def test_hindcast_without_new_rows_is_rejected(scheme):
    with raises_input_error("forecasting.hindcast_empty"):
        scheme.hindcast(scheme.record, leads="6h")


@pytest.mark.parametrize(("rain", "expected_count"), [("unknown", 20), ("observed", 0)])
def test_issues_within_longer_rain_totals_are_unscored_with_unknown_rain(scheme, table, tmp_path, rain, expected_count):
    rows = table[table.index > scheme.record.times[-1]][:160]
    steps = pd.DataFrame({"start": rows.index - STEP, "end": rows.index, "rain_mm": rows.rain_mm.to_numpy()})
    total_indices = np.r_[0:60, np.arange(60, 80).repeat(2), 80:140]
    totals = steps.groupby(total_indices).agg({"start": "first", "end": "last", "rain_mm": "sum"})
    totals.to_csv(tmp_path / "rain.csv", index=False)
    rows[["flow_m3s"]].to_csv(tmp_path / "flow.csv")
    options = {"start": rows.index[0], "leads": "6h", "rain": rain}
    step_count, total_count = (scheme.hindcast(data, **options).scores.cases.iloc[0] for data in (rows, tmp_path))
    assert step_count - total_count == expected_count
