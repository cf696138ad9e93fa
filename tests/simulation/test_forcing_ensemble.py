import numpy as np
import pandas as pd
import pytest
from forecast_helpers import ISSUE_TIME, STEP, find_steepest_rise, get_verdict_parameters
from known_basins import get_interval_width, replace_values

from floodfan.simulation.forcing_ensemble import draw_keyed_uniform


def test_keyed_variate_depends_only_on_seed_and_keys():
    keys = np.arange(1000)
    variates = draw_keyed_uniform(1, keys)
    np.testing.assert_array_equal(draw_keyed_uniform(1, keys[::-7]), variates[::-7])
    assert (draw_keyed_uniform(2, keys) != variates).all()
    assert variates.mean() == pytest.approx(0.5, abs=0.03)


def test_unknown_rain_follows_climatology(scheme, basin):
    unknown, dry = (scheme.forecast(basin, at=ISSUE_TIME, horizon="4d", rain=rain) for rain in ("unknown", "none"))
    assert unknown.table.q95.iloc[-1] > 2 * dry.table.q95.iloc[-1]
    assert unknown.rain_mm.mean().mean() == pytest.approx(scheme.record.rain_mm.mean(), rel=0.5)
    assert "reports.rain_unknown" in get_verdict_parameters(unknown)
    assert "reports.rain_none" in get_verdict_parameters(dry)


def test_missing_rain_is_sampled_and_not_zero(scheme, table):
    gap = slice("2004-08-29", None)
    ungauged = replace_values(table[:"2004-09-01"], gap, "flow_m3s", np.nan)
    missing, dry = (
        scheme.forecast(replace_values(ungauged, gap, "rain_mm", rain_mm), at=ungauged.index[-1], rain="none")
        for rain_mm in (np.nan, 0.0)
    )
    assert get_interval_width(missing) > 2 * get_interval_width(dry)
    assert get_verdict_parameters(missing)["reports.rain_missing"]["duration_h"] == 96


def test_rain_missing_during_sharp_rise_is_inferred_from_river(scheme, table):
    rise_time = find_steepest_rise(table)
    without_rain = replace_values(table, slice(rise_time - 2 * STEP, rise_time), "rain_mm", np.nan)
    peak_m3s, expected_m3s = (
        scheme.forecast(data, at=rise_time, rain="none").outlook().peak_m3s for data in (without_rain, table)
    )
    assert peak_m3s.q05 < expected_m3s.q50 < peak_m3s.q95


def test_rise_after_issue_time_does_not_inform_missing_rain(scheme, table):
    rise_time = find_steepest_rise(table)
    with_rise = replace_values(table, rise_time, "rain_mm", np.nan)
    without_rise = replace_values(with_rise, rise_time, "flow_m3s", 1.0)
    pd.testing.assert_frame_equal(
        scheme.forecast(with_rise, at=rise_time - 2 * STEP, rain="observed").members,
        scheme.forecast(without_rise, at=rise_time - 2 * STEP, rain="observed").members,
    )


def test_fitted_record_serves_as_spin_up(scheme, table, rising_time):
    expected = scheme.forecast(table[:rising_time]).members
    pd.testing.assert_frame_equal(scheme.forecast(table["2004-01-01":rising_time]).members, expected, check_exact=True)


def test_single_row_after_fitted_record_is_sufficient(scheme, table):
    observations = table[:"2004-01-01 00:00"]
    np.testing.assert_array_equal(scheme.forecast(observations[-1:]).table.q50, scheme.forecast(observations).table.q50)


def test_missing_evaporation_is_filled_from_climatology(scheme, table):
    row = table[:"2004-01-01 00:00"][-1:]
    forecast = scheme.forecast(row.assign(pet_mm=np.nan))
    np.testing.assert_allclose(forecast.table.q50, scheme.forecast(row).table.q50, rtol=0.02)
    assert get_verdict_parameters(forecast)["reports.evaporation_missing"]["duration_h"] == 6


def issue_from_short_and_full_history(scheme, table, rain):
    return [scheme.forecast(table[start:"2005-09-01"], rain=rain) for start in ("2005-08-29", None)]


@pytest.mark.parametrize("rain", ["none", "50mm/12h"])
def test_interval_from_short_history_covers_median_from_full_history(scheme, table, rain):
    short, full = issue_from_short_and_full_history(scheme, table, rain)
    assert full.table.q50.between(short.table.q05, short.table.q95).all()


def test_short_history_widens_interval_of_storm(scheme, table):
    short, full = issue_from_short_and_full_history(scheme, table, "50mm/12h")
    assert get_interval_width(short, 3) > get_interval_width(full, 3)


def test_short_history_is_reported_as_missing_rain(scheme, table):
    assert "reports.rain_missing" in get_verdict_parameters(scheme.forecast(table["2005-08-29":"2005-09-01"]))
