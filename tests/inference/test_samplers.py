"""Each method against known posteriors and against its own definition, with negative controls."""

from itertools import cycle, islice

import numpy as np
import pytest
from assertions import raises_input_error
from hypothesis import given
from hypothesis import strategies as st
from known_posteriors import KNOWN_POSTERIORS, is_uniform
from scipy import stats

import floodfan
from floodfan.inference import gibbs, metropolis
from floodfan.inference.gibbs import Hull
from floodfan.inference.metropolis import StudentMixture, draw_acceptance_mask, sample_mixture, update_moments
from floodfan.inference.priors import build_independent_prior
from floodfan.inference.protocols import SamplerContext, TargetDensity
from floodfan.inference.sampling import SAMPLING_METHODS

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")
DRAW_COUNTS = {"mixture": 300, "metropolis": 1200, "mh": 3000, "gibbs": 1200, "arms": 300, "am": 2000}


def recovers_posterior(name, method, *, beta=1, **options):
    log_likelihood, priors, to_uniform = KNOWN_POSTERIORS[name]
    posterior = floodfan.sample(
        lambda x: beta * log_likelihood(x), priors, method=method, draws=DRAW_COUNTS[method], **options
    )
    return is_uniform(to_uniform(posterior.draws))


@pytest.mark.parametrize("method", SAMPLING_METHODS)
@pytest.mark.parametrize("name", KNOWN_POSTERIORS)
def test_method_recovers_known_posterior(name, method):
    assert recovers_posterior(name, method)


@pytest.mark.parametrize("name", KNOWN_POSTERIORS)
def test_tempered_likelihood_fails_recovery(name):
    assert not recovers_posterior(name, "mixture", beta=2 / 3)


def test_metropolis_with_inverted_ratio_fails_recovery(monkeypatch):
    def draw_inverted_mask(rng, log_ratio):
        return draw_acceptance_mask(rng, -log_ratio) & np.isfinite(log_ratio)

    monkeypatch.setattr(metropolis, "draw_acceptance_mask", draw_inverted_mask)
    assert not recovers_posterior("bimodal", "metropolis")


@pytest.mark.parametrize("has_hastings_ratio", [True, False])
def test_asymmetric_proposal_requires_hastings_ratio(has_hastings_ratio):
    def propose_lognormal_step(rng, values):
        log_factors = rng.standard_normal(len(values))
        return values * np.exp(log_factors)[:, None], has_hastings_ratio * log_factors

    assert recovers_posterior("skewed", "mh", proposal=propose_lognormal_step) == has_hastings_ratio


def test_proposal_distribution_recovers_posterior():
    assert recovers_posterior("skewed", "mh", proposal={"rate": stats.expon(scale=2)})


def test_proposal_distribution_must_cover_prior():
    with raises_input_error("inference.proposal_support_too_narrow"):
        recovers_posterior("skewed", "mh", proposal={"rate": stats.uniform(0, 1)})


@pytest.mark.parametrize(("gamma_shape", "is_exact"), [(2.5, True), (3, False)])
def test_gibbs_draws_from_user_conditional(gamma_shape, is_exact):
    conditionals = {"rate": lambda rng, values: rng.gamma(gamma_shape, 1 / 3, len(values))}
    assert recovers_posterior("skewed", "gibbs", conditionals=conditionals) == is_exact


def test_arms_without_metropolis_step_fails_on_bimodal_density(monkeypatch):
    is_metropolis_step = cycle([False, True])  # it follows each rejection test
    monkeypatch.setattr(
        gibbs, "draw_acceptance_mask", lambda rng, ratio: draw_acceptance_mask(rng, ratio) | next(is_metropolis_step)
    )
    assert not recovers_posterior("bimodal", "arms")


@given(st.integers(0, 2**32))
def test_hull_is_upper_bound_of_concave_log_density(seed):
    rng = np.random.default_rng(seed)
    knots = rng.normal(0, 2, (200, 5))
    x = rng.uniform(-8, 8, 200)
    assert (Hull(knots, -np.cosh(knots)).evaluate(x) >= -np.cosh(x) - 1e-9).all()


def test_hull_draws_follow_its_density():
    knots = np.tile([-2.0, -0.5, 0.2, 1, 3], (40_000, 1))
    grid = np.linspace(-20, 20, 40_000)
    hull = Hull(knots, np.sin(2 * knots) - knots**2 / 2)
    cumulative = np.exp(hull.evaluate(grid)).cumsum()
    draws = hull.draw(np.random.default_rng(1))
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cumulative / cumulative[-1])).pvalue > 0.01


@given(st.integers(0, 2**32), st.sampled_from([0, 1e6]))
def test_recursive_covariance_equals_sample_covariance(seed, offset):
    draws = offset + np.random.default_rng(seed).standard_normal((40, 2, 3))
    mean = draws[0]
    covariance = np.zeros((2, 3, 3))
    for index in range(1, len(draws)):
        mean, covariance = update_moments(mean, covariance, draws[index], index)
    np.testing.assert_allclose(covariance, [np.cov(draws[:, chain].T) for chain in range(2)], atol=1e-8)


def test_adaptive_metropolis_uses_initial_variance_then_chain_covariance():
    proposals = []

    def record_proposals(rows):
        proposals.append(rows[:, 0].copy())
        return np.zeros(len(rows))

    priors = {"a": stats.uniform(-1e6, 2e6)}
    options = {"initial_variance": 0.04, "adapt_after": 10, "epsilon": 0.01}
    floodfan.sample(record_proposals, priors, method="am", chains=2000, draws=16, start=0, **options)
    trace = np.array(proposals[-17:])  # on a flat density, every proposal is accepted
    increments = np.diff(trace, axis=0)
    assert increments[:10].var() == pytest.approx(0.04, rel=0.03)
    expected_variance = 2.4**2 * (trace[:11].var(0, ddof=1) + 0.01)
    assert (increments[10] ** 2 / expected_variance).mean() == pytest.approx(1, rel=0.08)


class MixtureWithoutHastingsRatio(StudentMixture):
    def evaluate(self, points):
        return super().evaluate(points)._replace(log_density=np.zeros(len(points)))


def test_tail_components_cover_curved_ridge(monkeypatch):
    """The second parameter is normal about the square of the first. A chain stays long where its weight is high."""
    variates = np.random.default_rng(3).standard_normal((24_000, 2))
    points = np.column_stack([variates[:, 0], variates[:, 0] ** 2 + 0.5 * variates[:, 1]])

    def compute_high_log_weight():
        mixture = metropolis.fit_mixture(np.random.default_rng(1), points[:4000])
        log_weights = stats.norm.logpdf(variates[4000:]).sum(1) - mixture.evaluate(points[4000:]).log_density
        return np.quantile(log_weights, 0.999) - np.median(log_weights)

    with_tails = compute_high_log_weight()
    monkeypatch.setattr(metropolis, "_TAIL_WEIGHT", 1e-9)
    assert with_tails < compute_high_log_weight() - np.log(2)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize(
    ("mixture_class", "is_invariant"), [(StudentMixture, True), (MixtureWithoutHastingsRatio, False)]
)
def test_poorly_fitted_mixture_leaves_target_invariant(mixture_class, is_invariant, lookahead, monkeypatch):
    mixture = mixture_class(
        weights=np.array([0.7, 0.3]),
        means=np.array([[1.0, 0], [-2, 1]]),
        scale_matrices=np.array([0.3 * np.eye(2), [[2, 1], [1, 1]]]),
    )
    monkeypatch.setattr(metropolis, "fit_mixture", lambda *_: mixture)
    rng = np.random.default_rng(2)
    prior = build_independent_prior(dict.fromkeys("ab", stats.norm()))
    start = rng.standard_normal((20_000, 2))
    evaluate = TargetDensity(prior, lambda x: np.zeros(len(x))).evaluate_in_normal_space
    states = sample_mixture(SamplerContext(rng, prior, evaluate, start, lookahead=lookahead), evaluate(start))
    points = next(islice(states, 40, None)).points
    assert is_uniform(stats.norm.cdf(points).reshape(100, -1, 2)) == is_invariant
