import numpy as np
import pytest
from pretrained_forecasters import build_case, extract_features
from scipy import stats

from floodfan.domain.basin import Scenarios
from floodfan.postprocessing.members import NOISE_COUNT, Spread, compose_members, run_network
from floodfan.postprocessing.spread_calibration import draw_member_variates, fit_spread_factors
from floodfan.postprocessing.training import Samples, take_samples

ISSUE_COUNT = 6000
LEADS = 1, 3


@pytest.fixture(scope="module")
def dry_predictions():
    """A batch of forecasts without future rain, and the outputs of the pre-trained network."""
    basin, forecaster = build_case("daily")
    rows = np.arange(100, 900)
    features = extract_features(forecaster, basin, rows, LEADS, Scenarios(np.zeros((len(rows), max(LEADS)))))
    network = forecaster.error_model.network
    batch = network.build_batch(features)
    return take_samples((batch, run_network(network.weights, batch)), np.arange(ISSUE_COUNT) % len(rows))


def fit_factors(predictions, true_spread, issue_count=ISSUE_COUNT):
    """Return the factors for outcomes that are drawn from the members with `true_spread`."""
    batch, outputs = take_samples(predictions, np.arange(issue_count))
    rng = np.random.default_rng(1)
    scores = rng.standard_normal((issue_count, 1, 1), np.float32)
    observed = compose_members(outputs, batch, scores, true_spread).with_rain[..., 0].clip(0)
    samples = Samples(batch, observed, np.ones_like(observed), np.ones(issue_count), np.arange(issue_count))
    return fit_spread_factors(samples, outputs, rng)


@pytest.mark.parametrize(("lower", "upper"), [(1.0, 1.0), (0.85, 1.5), (1.3, 0.85)])
def test_known_factors_are_recovered(dry_predictions, lower, upper):
    factors = fit_factors(dry_predictions, Spread(lower, upper))
    np.testing.assert_allclose(factors[:2, :2].mean(1), [lower, upper], rtol=0.08)


def test_response_factor_stays_one_without_rain(dry_predictions):
    np.testing.assert_array_equal(fit_factors(dry_predictions, Spread(1.5, 1.5), 500)[2], 1)


def test_few_samples_keep_factors_near_one(dry_predictions):
    np.testing.assert_allclose(fit_factors(dry_predictions, Spread(0.1, 0.1), 3), 1, atol=0.1)


class TestMemberVariates:
    variates = draw_member_variates(256, 32, np.random.default_rng(1))

    def test_groups_are_equal(self):
        np.testing.assert_array_equal(np.bincount(self.variates.groups), 8)

    def test_each_column_has_normal_quantiles(self):
        expected = stats.norm.ppf((np.arange(256) + 0.5) / 256)
        np.testing.assert_allclose(np.sort(self.variates.noise), np.tile(expected, (NOISE_COUNT, 1)), atol=1e-6)

    def test_noise_is_uncorrelated_with_other_columns_and_groups(self):
        correlations = np.corrcoef([*self.variates.noise, self.variates.groups])
        np.testing.assert_allclose(correlations, np.eye(NOISE_COUNT + 1), atol=0.1)
