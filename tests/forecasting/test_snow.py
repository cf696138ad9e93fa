"""Fits and forecasts of a daily basin with snow."""

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from fit_stubs import fit_with_short_holdout
from forecast_helpers import get_verdict_parameters
from known_basins import AREA_KM2, SNOW, TRUTH, generate_snowy_table, replace_values

import floodfan
from floodfan.verification.scores import compute_nse

FIXED = {name: value for name, value in TRUTH.items() if name not in ("K", "CS")}
ISSUE_DATE = "2007-02-20"  # with a deep snowpack


@pytest.fixture(scope="module")
def snow_table():
    return generate_snowy_table(days=7 * 365, seed=4)


@pytest.fixture(scope="module")
def scheme(snow_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("snow")
    fit_with_short_holdout(read_basin(snow_table[:"2005-12-31"]), settings={"fixed": FIXED}).save(directory)
    return floodfan.load(directory)


def read_basin(table):
    return floodfan.read_basin(table, area_km2=AREA_KM2)


def calibrate_fixed_values(basin, **settings):
    """Return the values that are not sampled. They are optimised before the sampler starts, so its run is short."""
    with pytest.warns(UserWarning):  # the chains do not converge
        return floodfan.calibrate(basin, settings=settings | {"sampler": {"method": "am", "draws": 16}}).fixed


def build_scenario(temp_c, rain_mm=0.0):
    return pd.DataFrame({"time": pd.date_range("2007-02-21", periods=5), "rain_mm": rain_mm, "temp_c": temp_c})


def test_fit_detects_snow_and_reproduces_later_years(scheme, snow_table):
    assert scheme.has_snow
    assert "reports.snow_modelled" in get_verdict_parameters(scheme)
    assert scheme.parameters.value["TT"] == pytest.approx(SNOW["TT"], abs=1)
    flow_m3s = floodfan.simulate(read_basin(snow_table), scheme.posterior.table()[:3])
    assert compute_nse(flow_m3s[0]["2006":].to_numpy(), snow_table.flow_m3s["2006":].to_numpy()) > 0.9


def test_snow_is_omitted_if_temperature_has_no_effect(table):
    table = table[:"2002-12-31"]
    basin = read_basin(table.assign(temp_c=9 * np.sin(np.arange(len(table)) / 50)))
    assert "DDF" not in calibrate_fixed_values(basin, fixed=FIXED)


def test_settings_disable_snow_or_fix_its_parameters(snow_table):
    basin = read_basin(snow_table[:"2003-12-31"])
    assert "DDF" not in calibrate_fixed_values(basin, fixed=FIXED, snow=False)
    fixed = calibrate_fixed_values(basin, fixed=FIXED | {"ddf": 2.5})
    assert fixed["DDF"] == 2.5
    assert set(SNOW) < set(fixed)


def test_snow_requires_temperature_and_all_its_parameters(snow_table):
    without_temperature = read_basin(snow_table.drop(columns="temp_c"))
    with raises_input_error("calibration.snow_needs_temperature"):
        floodfan.calibrate(without_temperature, settings={"snow": True})
    with raises_input_error("model.snow_needs_temperature"):
        floodfan.simulate(without_temperature, TRUTH | SNOW)
    with raises_input_error("settings.columns_missing"):
        floodfan.simulate(read_basin(snow_table), TRUTH | {"TT": 0})


def test_saved_state_includes_snowpack(snow_table, tmp_path):
    _, state = floodfan.simulate(read_basin(snow_table[:"2003-02-01"]), TRUTH | SNOW, return_state=True)
    state.save(tmp_path / "state.npz")
    start = floodfan.State.load(tmp_path / "state.npz")
    resumed = floodfan.simulate(read_basin(snow_table["2003-02-02":]), TRUTH | SNOW, start=start)
    np.testing.assert_array_equal(resumed, floodfan.simulate(read_basin(snow_table), TRUTH | SNOW)["2003-02-02":])


def test_thaw_causes_flood_and_snowfall_does_not(scheme, snow_table):
    frost_m3s, snowfall_m3s, thaw_m3s = (
        scheme.forecast(snow_table[:ISSUE_DATE], rain=scenario).peak_m3s.median()
        for scenario in (build_scenario(-12), build_scenario(-12, rain_mm=25), build_scenario(10))
    )
    assert 0.98 * frost_m3s < snowfall_m3s < 1.5 * frost_m3s
    assert thaw_m3s > 10 * frost_m3s


def test_missing_temperature_is_reported(scheme, snow_table):
    observations = snow_table["2006":ISSUE_DATE]
    complete = get_verdict_parameters(scheme.forecast(observations, rain=build_scenario(3)))
    assert not [code for code in complete if "temperature" in code]
    assert "reports.scenario_without_temperature" in get_verdict_parameters(scheme.forecast(observations, rain="none"))
    incomplete = get_verdict_parameters(scheme.forecast(observations.drop(columns="temp_c")))
    assert incomplete["reports.temperature_missing"]["duration_h"] == 180 * 24


@pytest.mark.parametrize(("factor", "offset"), [(1.8, 32), (1, 273.15)], ids=["Fahrenheit", "kelvin"])
def test_other_temperature_units_are_rejected(scheme, snow_table, factor, offset):
    codes = "records.temperature_mismatch", "records.invalid_temperature"
    observations = snow_table["2007-01-01":ISSUE_DATE]
    with raises_input_error(codes):
        scheme.forecast(observations.assign(temp_c=factor * observations.temp_c + offset))
    with raises_input_error(codes):
        scheme.forecast(snow_table[:ISSUE_DATE], rain=build_scenario(factor * -2 + offset))


def test_temperature_outlier_starts_no_thaw(scheme, snow_table):
    observations = snow_table[:ISSUE_DATE]
    forecast = scheme.forecast(replace_values(observations, ISSUE_DATE, "temp_c", 45))
    assert forecast.peak_m3s.median() < 1.5 * scheme.forecast(observations).peak_m3s.median()
    assert get_verdict_parameters(forecast)["reports.temperature_suspect"]["temp_c"] == 45


@pytest.mark.parametrize(("rain", "known_days"), [("unknown", 0), ("observed", 2)])
def test_gap_filling_does_not_leak_later_temperature(scheme, snow_table, rain, known_days):
    with_gap = replace_values(snow_table, slice("2007-03-19", "2007-03-22"), "temp_c", np.nan)
    last_known_time = pd.Timestamp("2007-03-20") + pd.Timedelta(days=known_days)
    warmer = with_gap.assign(temp_c=with_gap.temp_c + np.where(with_gap.index > last_known_time, 5, 0))
    expected = scheme.hindcast(with_gap, start="2007-03-20", leads="2d,4d", rain=rain).table
    hindcast = scheme.hindcast(warmer, start="2007-03-20", leads="2d,4d", rain=rain).table
    assert hindcast.q50[0] == expected.q50[0]
    assert hindcast.q50[20] != expected.q50[20]
