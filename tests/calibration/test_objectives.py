import numpy as np
import pandas as pd
import pytest
import synthetic
from known_basins import AREA_KM2, TRUTH
from scipy.signal import lfilter

import floodfan
from floodfan.calibration.data_requirements import select_floods
from floodfan.calibration.objectives import estimate_autocorrelation_time
from floodfan.domain.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")
MM_PER_M3S = 3.6 * 6 / AREA_KM2
FLOOD_COUNT = 6


def fix_all_except(*names):
    return {name: value for name, value in TRUTH.items() if name not in names}


def calibrate_per_flood(basin, likelihood, sampled_names):
    settings = {"fixed": fix_all_except(*sampled_names), "likelihood": likelihood, "floods": FLOOD_COUNT}
    return floodfan.calibrate(basin, settings=settings | {"sampler": {"method": "am", "draws": 20}})


def sum_flood_squares(basin, parameter_table):
    """Return the sums of squared errors in mm² as (flood, set), and the step counts as (flood, 1)."""
    errors_mm = (floodfan.simulate(basin, parameter_table).to_numpy() - basin.flow_m3s[:, None]) * MM_PER_M3S
    flood_errors_mm = [errors_mm[flood.rows] for flood in select_floods(basin, Settings(floods=FLOOD_COUNT))]
    sums = np.array([(errors**2).sum(0) for errors in flood_errors_mm])
    return sums, np.array([[len(errors)] for errors in flood_errors_mm])


def test_effective_likelihood_matches_its_formula(basin):
    record = basin.until("2003-12-31 18:00")
    with pytest.warns(UserWarning, match="not converged"):
        likelihood = floodfan.calibrate(record, settings={"sampler": {"method": "am", "draws": 16}}).log_likelihood
    parameter_table = synthetic.draw_prior_sets(40, seed=1)
    errors = np.sqrt(floodfan.simulate(record, parameter_table).to_numpy()) - np.sqrt(record.flow_m3s)[:, None]
    errors = errors[len(record) // 4 :]  # after the warm-up
    expected = -likelihood.effective_counts / 2 * np.log((errors**2).mean(0) * MM_PER_M3S)
    np.testing.assert_allclose(likelihood(parameter_table.to_numpy()), expected, rtol=1e-9)
    # The synthetic errors have a lag-one correlation of 0.8, and so an autocorrelation time of 9 steps.
    assert len(errors) / likelihood.effective_counts[0] == pytest.approx(9, rel=0.35)


def test_likelihood_is_zero_for_lag_that_would_index_outside_queue(scheme):
    assert scheme.posterior.log_likelihood(np.array([[*(TRUTH | {"L": -1e9}).values()]])) == -np.inf


@pytest.mark.parametrize("sampled_names", [("CS", "L"), ("K", "CS")], ids=["channel only", "whole model"])
def test_integrated_flood_likelihood_matches_its_formula(basin, sampled_names):
    posterior = calibrate_per_flood(basin, "floods_integrated", sampled_names)
    parameter_table = synthetic.draw_prior_sets(20, seed=1, step_h=6).assign(**fix_all_except(*sampled_names))
    sums, step_counts = sum_flood_squares(basin, parameter_table)
    actual = posterior.log_likelihood(parameter_table[list(sampled_names)].to_numpy())
    expected = -(step_counts / 2 * np.log(sums)).sum(0)
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=1e-6)


def test_gaussian_flood_likelihood_uses_variances_of_optimum(basin):
    posterior = calibrate_per_flood(basin, "floods_gaussian", ["CS"])
    parameter_table = pd.DataFrame(fix_all_except("CS") | {"CS": np.linspace(0.45, 0.65, 2001)})
    sums, step_counts = sum_flood_squares(basin, parameter_table)
    variances = sums[:, [(step_counts * np.log(sums)).sum(0).argmin()]] / step_counts
    expected = -(step_counts / 2 * np.log(2 * np.pi * variances) + sums / (2 * variances)).sum(0)
    actual = posterior.log_likelihood(parameter_table[["CS"]].to_numpy())
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=1)


def test_autocorrelation_time_matches_theory_with_gap():
    series = lfilter([1], [1, -0.9], np.random.default_rng(1).standard_normal(200_000))
    series[5000:30_000] = np.nan
    assert estimate_autocorrelation_time(series, 200) == pytest.approx(19, rel=0.1)


@pytest.mark.parametrize("interval", [2, 6])
def test_autocorrelation_time_matches_theory_for_subsampled_series(interval):
    series = lfilter([1], [1, -0.95], np.random.default_rng(1).standard_normal(300_000))
    series[np.arange(len(series)) % interval > 0] = np.nan
    expected = (1 + 0.95**interval) / (1 - 0.95**interval)
    assert estimate_autocorrelation_time(series, 400) == pytest.approx(expected, rel=0.12)
