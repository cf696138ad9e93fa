import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from floodfan.verification.change_points import convert_t_to_z, estimate_step

PERIODS = np.arange(240)
NO_COVARIATES = np.empty((len(PERIODS), 0))


def generate_series(seed, correlation=0.6):
    """Return an annual cycle, plus AR(1) errors of about unit variance that are three times as large in one season."""
    cycle = np.cos(2 * np.pi * PERIODS / 12)
    innovations = np.random.default_rng(seed).standard_normal(len(PERIODS))
    return 5 * cycle + (1 + cycle / 2) * lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations)


@pytest.mark.parametrize("correlation", [0, 0.6, 0.85])
def test_stationary_series_rarely_has_a_significant_step(correlation):
    steps = [estimate_step(generate_series(seed, correlation), NO_COVARIATES) for seed in range(100)]
    assert sum(step.is_significant for step in steps) <= 3


def test_size_error_and_date_interval_are_calibrated():
    steps = [estimate_step(generate_series(seed) + 2 * (PERIODS >= 150), NO_COVARIATES) for seed in range(100)]
    sizes = [step.size for step in steps]
    assert np.mean([step.is_significant for step in steps]) > 0.9
    assert np.mean(sizes) == pytest.approx(2, abs=0.1)
    assert np.mean([step.standard_error for step in steps]) == pytest.approx(np.std(sizes), rel=0.3)
    assert np.mean([step.earliest_period <= 150 <= step.latest_period for step in steps]) >= 0.9


def test_step_that_a_covariate_explains_is_not_significant():
    covariate = 3 * (PERIODS >= 100) + generate_series(2)
    values = generate_series(1) + 2 * covariate
    assert estimate_step(values, NO_COVARIATES).is_significant
    assert not estimate_step(values, covariate[:, None]).is_significant


def test_step_is_dated_despite_gaps_and_an_outlier():
    values = generate_series(1) + 6 * (PERIODS >= 100)
    values[PERIODS % 12 > 8] = np.nan
    values[30] = 40
    assert estimate_step(values, NO_COVARIATES).period == 100


def test_constant_series_has_no_significant_step():
    assert not estimate_step(np.ones(len(PERIODS)), NO_COVARIATES).is_significant


def test_short_series_is_not_tested():
    assert estimate_step(generate_series(1)[:47], NO_COVARIATES[:47]) is None


@pytest.mark.parametrize("degrees_of_freedom", [6, 7.125, 15, 150])
@pytest.mark.parametrize("z", [0, 0.5, 2, 4, 5])
def test_z_score_has_the_tail_probability_of_students_t(z, degrees_of_freedom):
    t = stats.t.isf(stats.norm.sf(z), degrees_of_freedom)
    assert convert_t_to_z(t, degrees_of_freedom) == pytest.approx(z, abs=0.001)
