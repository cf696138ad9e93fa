from dataclasses import replace

import numpy as np
import pytest
from forecast_helpers import get_verdict_parameters
from known_basins import AREA_KM2, generate_known_table, get_interval_width, replace_values

import floodfan
from floodfan.calibration.priors import compute_default_ranges
from floodfan.fitting.pipeline import fit_forecaster
from floodfan.pretraining.pool import calibrate_quickly
from floodfan.verification.scores import compute_brier_score


@pytest.fixture(scope="module")
def intermittent_table():
    """The bed absorbs the median flow, which leaves it dry for half of the time."""
    table = generate_known_table(days=9 * 365, step_h=24, seed=6)
    return table.assign(flow_m3s=(table.flow_m3s - table.flow_m3s.median()).clip(lower=0))


def test_interval_widens_smoothly_and_stays_calibrated_as_observation_ages(scheme, table):
    sparse = table.assign(flow_m3s=table.flow_m3s.where(np.arange(len(table)) % 41 == 0))
    hindcast = scheme.hindcast(sparse, leads="6h", rain="observed").table
    age_steps = table.index.get_indexer(hindcast.issued) % 41
    widths = ((hindcast.q95**0.5 - hindcast.q05**0.5) / (1 + hindcast.q50**0.5 / 2)).groupby(age_steps).mean()
    assert widths[:3].mean() < widths[20:].mean()
    assert widths.pct_change().abs().max() < 0.3
    true_m3s = table.flow_m3s[hindcast.valid].to_numpy()
    is_covered = (hindcast.q05 <= true_m3s) & (true_m3s <= hindcast.q95)
    assert is_covered[age_steps > 0].mean() == pytest.approx(0.9, abs=0.08)


def test_missing_flow_widens_interval_and_is_reported(scheme, table):
    complete = table[:"2004-09-01"]
    forecast = scheme.forecast(replace_values(complete, slice("2004-08-29", None), "flow_m3s", np.nan), rain="none")
    assert get_interval_width(forecast) > 1.2 * get_interval_width(scheme.forecast(complete, rain="none"))
    assert get_verdict_parameters(forecast)["reports.observation_old"]["age_h"] == 96


def test_forecast_follows_observed_flow(scheme, table, rising_time):
    higher = replace_values(table[:rising_time], rising_time, "flow_m3s", table.flow_m3s[rising_time] * 1.2)
    baseline_m3s = scheme.forecast(table[:rising_time], rain="none").table.q50[0]
    assert scheme.forecast(higher, rain="none").table.q50[0] > baseline_m3s


def test_interval_is_wider_in_rise_than_in_low_flow(scheme, table, rising_time):
    low_flow_forecast = scheme.forecast(table[: table.flow_m3s["2004":].idxmin()], rain="none")
    assert get_interval_width(scheme.forecast(table[:rising_time], rain="none")) > 5 * get_interval_width(
        low_flow_forecast
    )


def test_perennial_river_is_not_forecast_to_dry_up(scheme, table):
    forecast = scheme.forecast(table, at=table.flow_m3s["2004":].idxmin(), horizon="30d", rain="none")
    assert not forecast.chance_dry.any()


@pytest.fixture(scope="module")
def intermittent_scheme(intermittent_table, stored_scheme):
    """A scheme whose error model is adapted to the intermittent river. Its runoff models never run dry."""
    record = floodfan.read_basin(intermittent_table[:"2005-12-31"], area_km2=AREA_KM2)
    parameters = calibrate_quickly(record, seed=1)
    parameters = parameters._replace(xinanjiang=parameters.xinanjiang.select_members(np.zeros(128, int)))
    return replace(stored_scheme, forecaster=fit_forecaster(record, stored_scheme.settings, parameters, seed=1))


@pytest.fixture(scope="module")
def dry_forecasts(intermittent_scheme, intermittent_table):
    """For each issue: the probability of no flow two days later, and whether the river was dry then and before."""
    hindcast = intermittent_scheme.hindcast(intermittent_table, leads="2d", rain="observed", quantiles=range(1, 100))
    table = hindcast.table.dropna()
    return table[["issued"]].assign(
        probability=(table.filter(regex="^q") == 0).mean(axis=1),
        is_dry=table.observed == 0,
        was_dry=intermittent_table.flow_m3s[table.issued].to_numpy() == 0,
    )


@pytest.mark.parametrize(("low", "high", "tolerance"), [(0, 1, 0.06), (0, 0.1, 0.08), (0.8, 1, 0.1)])
def test_zero_flow_probability_is_calibrated(dry_forecasts, low, high, tolerance):
    selected = dry_forecasts[dry_forecasts.probability.between(low, high)]
    assert selected.probability.mean() == pytest.approx(selected.is_dry.mean(), abs=tolerance)


def test_zero_flow_probability_beats_persistence(dry_forecasts):
    score, persistence_score = (
        compute_brier_score(dry_forecasts[column].to_numpy(float), dry_forecasts.is_dry.to_numpy())
        for column in ("probability", "was_dry")
    )
    assert score < 0.5 * persistence_score


def test_zero_flow_probability_is_reported(intermittent_scheme, intermittent_table, dry_forecasts):
    issue = dry_forecasts.loc[abs(dry_forecasts.probability - 0.5).idxmin()]
    forecast = intermittent_scheme.forecast(intermittent_table, at=issue.issued, rain="observed")
    assert forecast.chance_dry.iloc[1] == pytest.approx(issue.probability, abs=0.02)
    assert "reports.dry_probability" in get_verdict_parameters(forecast)


@pytest.mark.parametrize(("area_km2", "expected_max_mm"), [(100, 120), (9000, 1000)])
def test_low_runoff_ratio_allows_deeper_soil(intermittent_table, area_km2, expected_max_mm):
    basin = floodfan.read_basin(intermittent_table, area_km2=area_km2)
    assert compute_default_ranges(basin, ("LM",), {}, {})["LM"].high == expected_max_mm
