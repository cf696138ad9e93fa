import numpy as np
import pytest
from known_basins import TRUTH
from scipy import stats

import floodfan
from floodfan.calibration.priors import DefaultPrior
from floodfan.hydrology.xinanjiang import compute_prior_ranges


def test_default_prior_density_matches_jacobian_of_its_transform():
    prior = DefaultPrior(compute_prior_ranges(300, 1))
    offsets = 1e-6 * np.eye(len(prior.names))
    for point in np.random.default_rng(2).standard_normal((5, len(prior.names))):
        jacobian = (prior.from_normal(point + offsets) - prior.from_normal(point - offsets)) / 2e-6
        expected = stats.norm.logpdf(point).sum() - np.linalg.slogdet(jacobian)[1]
        assert prior.log_density(prior.from_normal(point[None]))[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"K": 5}, {"KI": 0.8}, {"KG": -0.1}, {"CG": 1}, {"CI": -1}, {"L": np.nan}, {"L": -1e-11}]
)
def test_posterior_density_is_zero_outside_prior(scheme, overrides):
    inside, outside = scheme.posterior.log_density([[*TRUTH.values()], [*(TRUTH | overrides).values()]])
    assert np.isfinite(inside)
    assert outside == -np.inf


def test_posterior_stays_within_prior_that_excludes_true_value(daily_basin):
    fixed = {name: value for name, value in TRUTH.items() if name != "K"}
    posterior = floodfan.calibrate(daily_basin, settings={"fixed": fixed, "priors": {"K": stats.uniform(1.2, 0.3)}})
    assert 1.2 <= posterior.draws.min() < np.median(posterior.draws) < 1.25


def test_range_of_ki_is_limited_by_fixed_kg(daily_basin):
    fixed = {name: value for name, value in TRUTH.items() if name != "KI"} | {"KG": 0.9}
    posterior = floodfan.calibrate(daily_basin, settings={"fixed": fixed})
    assert posterior.converged
    assert 0 < posterior.draws.min() < posterior.draws.max() < 0.1
