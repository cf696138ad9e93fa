"""The guarantees of `floodfan.sample`, for every method."""

import numpy as np
import pytest
import xarray
from arviz_stats.base import array_stats
from assertions import raises_input_error
from known_posteriors import KNOWN_POSTERIORS, is_uniform
from scipy import stats

import floodfan
from floodfan.inference.priors import build_independent_prior
from floodfan.inference.sampling import SAMPLING_METHODS, SamplerConfig, sample_posterior

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not converged")
BOUNDED = KNOWN_POSTERIORS["bounded"]


def sample_known(name, **options):
    log_likelihood, priors, _ = KNOWN_POSTERIORS[name]
    return floodfan.sample(**{"log_likelihood": log_likelihood, "priors": priors} | options)


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_sampling_without_draws_runs_until_converged(method):
    posterior = sample_known("bounded", method=method)
    assert posterior.converged
    assert array_stats.rhat(posterior.draws[..., 0]) <= 1.01
    assert array_stats.ess(posterior.draws[..., 0]) >= 400
    assert is_uniform(BOUNDED.to_uniform(posterior.draws))


@pytest.mark.parametrize("name", KNOWN_POSTERIORS)
def test_batched_independent_proposals_sample_the_known_posterior(name):
    log_likelihood, priors, to_uniform = KNOWN_POSTERIORS[name]
    config = SamplerConfig(chains=4, lookahead=7, particle_count=1024)
    posterior = sample_posterior(log_likelihood, build_independent_prior(priors), config, seed=1)
    assert posterior.converged
    batches = posterior.draws.reshape(40, -1, len(priors))  # four chains are too few to estimate a standard error
    assert is_uniform(to_uniform(batches))


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_model_runs_are_batched_within_prior_and_reproducible(method):
    batches = []

    def record_batch(rows):
        batches.append(rows.copy())
        return -rows.sum(1)

    priors = {"a": stats.uniform(), "b": stats.expon()}
    first, same_seed, other_seed = (
        floodfan.sample(record_batch, priors, method=method, seed=seed, chains=8, draws=50, burn_in=20)
        for seed in (4, 4, 5)
    )
    assert first.draws.shape == (8, 30, 2)
    assert first.burn_in_draws.shape == (8, 20, 2)
    assert (first.draws == same_seed.draws).all()
    assert (first.draws != other_seed.draws).any()
    rows = np.concatenate(batches)
    assert len(rows) == first.model_runs + same_seed.model_runs + other_seed.model_runs > 2 * len(batches)
    assert rows.min() >= 0
    assert rows[:, 0].max() <= 1


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_nan_likelihood_is_counted_and_rejected(method):
    nan_counts = []

    def compute_log_likelihood(rows):
        nan_counts.append((rows[:, 0] < 0).sum())
        return np.where(rows[:, 0] < 0, np.nan, 0.0)

    with pytest.warns(UserWarning, match=r"a = -\d"):
        posterior = floodfan.sample(compute_log_likelihood, {"a": stats.norm()}, method=method, draws=400)
    assert posterior.nan_count == sum(nan_counts) > 0
    assert is_uniform(stats.halfnorm.cdf(posterior.draws))
    assert len(posterior.nan_examples) == 10
    assert all(example["a"] < 0 for example in posterior.nan_examples)


def test_distant_narrow_modes_have_correct_weights():
    lower = stats.norm(-5, 0.1)
    upper = stats.norm(4, 0.3)
    posterior = floodfan.sample(
        lambda x: np.logaddexp(np.log(0.2) + lower.logpdf(x).sum(1), np.log(0.8) + upper.logpdf(x).sum(1)),
        dict.fromkeys("abc", stats.uniform(-10, 20)),
    )
    assert is_uniform(0.2 * lower.cdf(posterior.draws) + 0.8 * upper.cdf(posterior.draws))


@pytest.mark.parametrize("seed", [2, 4])
def test_warm_up_keeps_narrower_mode_in_eight_dimensions(seed):
    """The narrower mode has 30% of the posterior, but a few percent of the tempered one when the modes separate."""

    def compute_log_normal(x, mean, scale):
        return -0.5 * (((x - mean) / scale) ** 2).sum(1) - x.shape[1] * np.log(scale)

    posterior = floodfan.sample(
        lambda x: np.logaddexp(
            np.log(0.7) + compute_log_normal(x, -2, 0.4), np.log(0.3) + compute_log_normal(x, 2, 0.25)
        ),
        dict.fromkeys("abcdefgh", stats.uniform(-6, 12)),
        seed=seed,
    )
    assert (posterior.draws > 0).mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("options", [{"chains": 4, "max_model_runs": 1}, {"chains": 1, "draws": 6000}])
def test_chains_confined_to_one_mode_are_not_converged(options):
    posterior = floodfan.sample(
        lambda x: np.logaddexp(-50 * ((x + 5) ** 2).sum(1), 2 - 50 * ((x - 5) ** 2).sum(1)),
        dict.fromkeys("ab", stats.uniform(-10, 20)),
        method="gibbs",
        step=0.25,
        **options,
    )
    assert not posterior.converged


def test_exhausted_budget_warns_with_remedy():
    with pytest.warns(UserWarning, match="max_model_runs"):
        posterior = floodfan.sample(
            lambda x: 40 * np.cos(12 * x).sum(1), dict.fromkeys("abcdef", stats.norm()), max_model_runs=1
        )
    assert not posterior.converged
    assert posterior.nonconvergence_message.parameters["remedy"].code == "inference.remedy_model_runs"
    assert "NOT converged" in repr(posterior)


def test_constant_chains_are_not_converged():
    posterior = sample_known("bounded", method="metropolis", draws=100, start=0.1, step=1e9)
    assert (posterior.draws == 0.1).all()
    assert not posterior.converged


def test_summary_and_log_density_match_known_posterior():
    posterior = sample_known("skewed")
    exact = stats.gamma(2.5, scale=1 / 3)
    summary = posterior.summary(80).loc["rate"]
    expected = {"mean": exact.mean(), "median": exact.median(), "q10": exact.ppf(0.1), "q90": exact.ppf(0.9)}
    assert dict(summary[list(expected)]) == pytest.approx(expected, rel=0.03)
    assert summary["mode"] == pytest.approx(0.5, abs=0.08)
    outside_support, *inside_support = posterior.log_density([[-1], [0.3], [2]])
    assert outside_support == -np.inf
    assert np.diff(inside_support) == pytest.approx(np.diff(exact.logpdf([0.3, 2])))


def test_arviz_export_round_trips_through_netcdf(tmp_path):
    posterior = sample_known("correlated", method="am", chains=3, draws=200, burn_in=50)
    posterior.to_arviz().to_netcdf(tmp_path / "posterior.nc")
    with xarray.open_datatree(tmp_path / "posterior.nc") as tree:
        assert tree.posterior.b.dims == ("chain", "draw")
        assert tree.warmup_posterior.b.shape == (3, 50)
        np.testing.assert_array_equal(tree.posterior.b, posterior.draws[..., 1])


@pytest.mark.parametrize(
    ("options", "expected_code", "expected_parameters"),
    [
        ({"method": "nuts"}, "inference.method_unknown", {"method": "nuts"}),
        ({"method": "am", "step": 1}, "inference.option_unknown", {"option": "step"}),
        ({"step": 1}, "inference.method_has_no_options", {"option": "step"}),
        ({"method": "gibbs", "step": -1}, "inference.option_not_positive", {"value": -1}),
        ({"method": "gibbs", "conditionals": {"other": print}}, "inference.parameter_unknown", {"name": "other"}),
        ({"draws": 10**9}, "inference.count_invalid", {"name": "draws", "minimum": 16}),
        ({"draws": 100, "burn_in": 100}, "inference.count_invalid_with_hint", {"maximum": 92}),
        ({"chains": 2}, "inference.count_invalid_with_hint", {"minimum": 4}),
        ({"burn_in": 100}, "inference.burn_in_without_draws", {}),
        ({"start": {"p": 2}, "draws": 100}, "inference.start_outside_prior", {}),
        ({"start": {"p": 0.5}}, "inference.start_without_draws", {}),
        ({"draws": 100, "max_model_runs": 1000}, "inference.max_model_runs_with_draws", {}),
        ({"priors": {"p": stats.poisson(3)}}, "inference.distribution_not_continuous", {"name": "p"}),
        ({"priors": {"p": stats.uniform(0, -1)}}, "inference.distribution_degenerate", {"name": "p"}),
        ({"log_likelihood": lambda rows: 0.0}, "inference.likelihood_shape_invalid", {"shape": "()"}),
        ({"log_likelihood": lambda rows: np.nan * rows[:, 0]}, "inference.no_valid_start", {}),
    ],
)
def test_invalid_argument_raises_input_error(options, expected_code, expected_parameters):
    with raises_input_error(expected_code, **expected_parameters):
        sample_known("bounded", **options)
