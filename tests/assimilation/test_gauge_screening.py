from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_basins import generate_gauge_rain_mm
from scipy import integrate, stats

from floodfan.assimilation import gauge_screening
from floodfan.assimilation.gauge_screening import (
    MEMORY_DAYS,
    ResidualDistribution,
    compute_fault_probabilities,
    compute_outage_odds,
    fit_gauge_model,
)

GAUGES = tuple("ABCDEFGHIJ")
STEP_H = 24


def generate_record_mm(seed, gauge_count=10, step_count=1500):
    rng = np.random.default_rng(seed)
    areal_rain_mm = (rng.random(step_count) < 0.4) * rng.gamma(0.6, 18, step_count)
    return generate_gauge_rain_mm(areal_rain_mm, gauge_count, seed)


@pytest.fixture(scope="module")
def model():
    return fit_gauge_model(GAUGES, generate_record_mm(1), STEP_H)


def compute_last_probabilities(model, *rows_mm):
    return compute_fault_probabilities(model, GAUGES, np.array(rows_mm, float))[-1]


def generate_faulty_record_mm(seed):
    rng = np.random.default_rng(seed)
    rain_mm = generate_record_mm(seed, step_count=40)
    rain_mm[5:30, 2] = 0
    rain_mm[rng.random(rain_mm.shape) < 0.1] = np.nan
    rain_mm[rng.random(rain_mm.shape) < 0.02] = 300
    return rain_mm


def test_spike_is_rejected_and_its_neighbours_are_not(model):
    probabilities = compute_last_probabilities(model, [888, 1.2, 0, 0, 0.4, 1.9, 0, 0, 0.1, 0])
    assert probabilities[0] > 0.99
    assert probabilities[1:].max() < 0.05


def test_tenfold_error_in_storm_is_rejected(model):
    assert compute_last_probabilities(model, [620, 55, 70, 48, 66, 81, 59, 40, 62, 73])[0] > 0.99


def test_storm_beyond_record_at_all_gauges_is_accepted(model):
    assert compute_last_probabilities(model, [620, 550, 700, 480, 660, 810, 590, 400, 620, 730]).max() < 0.05


def test_recorded_values_are_rarely_rejected(model):
    rain_mm = generate_record_mm(2)
    assert (compute_fault_probabilities(model, GAUGES, rain_mm) > 0.5).sum() < 0.002 * (rain_mm > 0).sum()


def test_local_storm_is_accepted_only_where_record_has_them(model):
    rng = np.random.default_rng(3)
    convective_mm = generate_record_mm(1)
    rows = rng.choice(len(convective_mm), 300, replace=False)
    convective_mm[rows, rng.integers(10, size=300)] += rng.exponential(20, 300).round(1)
    storm_mm = [60, 1, 0, 0, 2, 0, 0, 0, 0, 0]
    assert compute_last_probabilities(fit_gauge_model(GAUGES, convective_mm, STEP_H), storm_mm)[0] < 0.2
    assert compute_last_probabilities(model, storm_mm)[0] > 0.5


def test_copied_gauges_do_not_narrow_model():
    copied_mm = generate_record_mm(1)
    copied_mm[:, 3:] = copied_mm[:, [2]]
    rain_mm = generate_record_mm(2)
    probabilities = compute_fault_probabilities(fit_gauge_model(GAUGES, copied_mm, STEP_H), GAUGES, rain_mm)
    assert (probabilities[rain_mm > 0] > 0.5).mean() < 0.005


def test_evidence_of_outage_accumulates_and_rain_resets_it(model):
    rain_mm = np.tile([0, 0.5, 0, 0.9, 0.3, 0, 1.1, 0.6, 0.2, 0.8], (7, 1))
    rain_mm[:, [2, 5]] += np.arange(7)[:, None] % 2
    rain_mm[[0, 5], 0] = 1
    probabilities = compute_fault_probabilities(model, GAUGES, rain_mm)[:, 0]
    assert (np.diff(probabilities[1:5]) > 0).all()
    assert probabilities[6] < probabilities[2]


def test_zero_in_widespread_storm_is_rejected(model):
    storm_mm = [0, 55, 70, 48, 66, 81, 59, 40, 62, 73]
    assert compute_last_probabilities(model, storm_mm, storm_mm)[0] > 0.99


def test_spike_does_not_make_dry_gauges_of_small_network_look_stuck():
    gauges = GAUGES[:3]
    model = fit_gauge_model(gauges, generate_record_mm(1, gauge_count=3), STEP_H)
    probabilities = compute_fault_probabilities(model, gauges, np.array([[888.0, 0, 0]]))[0]
    assert (probabilities > 0.2).tolist() == [True, False, False]


def test_value_with_one_neighbour_is_never_doubted(model):
    assert not compute_last_probabilities(model, [888, 0, *[np.nan] * 8]).any()


@pytest.mark.parametrize(("gauge_count", "step_count"), [(0, 1500), (2, 1500), (10, 20), (10, 0)])
def test_no_model_is_fitted_to_too_few_values(gauge_count, step_count):
    assert fit_gauge_model(GAUGES[:gauge_count], generate_record_mm(1, gauge_count, step_count), STEP_H) is None


def test_new_gauge_is_screened(model):
    rain_mm = np.array([[0.5, 1.0, 0.2, 888]])
    assert compute_fault_probabilities(model, ["C", "a", "B", "new"], rain_mm)[0, 3] > 0.99


@given(st.integers(0, 1000), st.integers(1, 39))
def test_later_rows_change_no_probability(model, seed, row_count):
    rain_mm = generate_faulty_record_mm(seed)
    expected = compute_fault_probabilities(model, GAUGES, rain_mm)[:row_count]
    np.testing.assert_allclose(compute_fault_probabilities(model, GAUGES, rain_mm[:row_count]), expected, atol=2e-9)


@given(st.integers(0, 1000), st.integers(1, 30))
def test_rows_before_memory_change_no_probability(model, seed, first_row):
    rain_mm = generate_faulty_record_mm(seed)
    expected = compute_fault_probabilities(model, GAUGES, rain_mm)[first_row + MEMORY_DAYS :]
    actual = compute_fault_probabilities(model, GAUGES, rain_mm[first_row:])[MEMORY_DAYS:]
    np.testing.assert_allclose(actual, expected, atol=2e-9)


@given(st.integers(0, 1000), st.permutations(range(10)))
def test_order_of_gauges_hardly_changes_probabilities(model, seed, order):
    """Only the choice among equal depths depends on the order."""
    rain_mm = generate_faulty_record_mm(seed)
    actual = compute_fault_probabilities(model, [GAUGES[index] for index in order], rain_mm[:, order])
    np.testing.assert_allclose(actual, compute_fault_probabilities(model, GAUGES, rain_mm)[:, order], atol=1e-6)


def test_residual_density_has_the_fitted_quantiles():
    residuals = stats.t(4).rvs(50_000, random_state=1)
    distribution = ResidualDistribution.fit(residuals)
    grid = np.linspace(-60, 60, 240_001)
    cdf = integrate.cumulative_trapezoid(np.exp(distribution.compute_log_density(grid)), grid, initial=0)
    probabilities = [0.05, 0.5, 0.95, 0.995]
    np.testing.assert_allclose(np.interp(np.quantile(residuals, probabilities), grid, cdf), probabilities, atol=1e-3)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)


@given(st.lists(st.floats(0.01, 1) | st.none(), min_size=5, max_size=5))
def test_outage_odds_equal_enumeration_of_hidden_states(dry_probabilities):
    """Each element is the probability that a correct gauge reads the 0 that it did, or None where it read rain."""
    onset = gauge_screening.OUTAGES_PER_DAY
    weights = {False: 0.0, True: 0.0}
    for states in product([False, True], repeat=5):
        if list(states) != sorted(states):  # an outage does not end within the memory
            continue
        prior = onset * (1 + gauge_screening.MEAN_OUTAGE_DAYS * states[0]) if states[-1] else 1
        likelihoods = [
            float(probability is not None) if is_stuck else probability or 1
            for is_stuck, probability in zip(states, dry_probabilities, strict=True)
        ]
        weights[states[-1]] += prior * np.prod(likelihoods)
    ratios = np.array([[1 / probability if probability else 0.0] for probability in dry_probabilities])
    [odds] = compute_outage_odds(ratios, np.array([4]), np.array([0]), STEP_H)
    assert odds == pytest.approx(weights[True] / weights[False])


def test_probabilities_are_calibrated_on_values_drawn_from_model(model, monkeypatch):
    """Draw correct values, spikes and tenfold errors at their prior odds, with no use of the densities."""
    fault_odds = 0.1
    monkeypatch.setattr(gauge_screening, "SPIKES_PER_DAY", fault_odds)
    monkeypatch.setattr(gauge_screening, "TENFOLD_ERROR_PROBABILITY", fault_odds)
    model = model._replace(
        network=model.network._replace(catch_ratios=np.ones(10)),
        dry_coefficients=np.zeros(5),  # half of the correct values are 0
        location_coefficients=np.array([4.0, 0, 0, 0, 0]),
        scale_coefficients=np.zeros(5),
        min_scale=0.5,
        residuals=ResidualDistribution(0, 1, 1, 1),  # Laplace
    )
    rng = np.random.default_rng(1)
    count = 40_000
    causes = rng.choice(3, count, p=np.array([1, fault_odds, fault_odds]) / (1 + 2 * fault_odds))
    true_mm = (rng.random(count) < 0.5) * np.maximum(rng.laplace(4, 0.5 * np.sqrt(1.5), count), 0) ** 3
    spikes_mm = rng.lognormal(np.log(gauge_screening.SPIKE_MEDIAN_MM), gauge_screening.SPIKE_LOG_SD, count)
    rain_mm = np.column_stack([np.choose(causes, [true_mm, spikes_mm, 10 * true_mm]), np.ones((count, 2))])
    is_wet = rain_mm[:, 0] > 0
    probabilities = compute_fault_probabilities(model, GAUGES[:3], rain_mm)[is_wet, 0]
    bins = np.digitize(probabilities, [0.1, 0.3, 0.6, 0.9])
    observed = np.bincount(bins, causes[is_wet] > 0) / np.bincount(bins)
    np.testing.assert_allclose(observed, np.bincount(bins, probabilities) / np.bincount(bins), atol=0.025)
