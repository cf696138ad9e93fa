"""The loss and the optimiser, against independent references."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import numba
import numpy as np
import pytest
import scoringrules

from floodfan.postprocessing import training
from floodfan.postprocessing.lead_features import FeatureBatch
from floodfan.postprocessing.members import MemberParts
from floodfan.postprocessing.training import Samples, Schedule, compute_crps, draw_batches, minimize_loss

ISSUE_COUNT = 5
MEMBER_COUNT = 16
EMPTY_BATCH = FeatureBatch(*np.zeros((len(FeatureBatch._fields), ISSUE_COUNT)))


class Targets(NamedTuple):
    values: np.ndarray


@pytest.fixture
def score_members(monkeypatch):
    """Return the loss for given (issue, lead, member) members, which take the role of the weights."""
    monkeypatch.setattr(training, "run_network", lambda weights, batch: weights)
    monkeypatch.setattr(training, "compose_members", lambda members, *arguments: MemberParts(None, members))
    batch = EMPTY_BATCH._replace(member_responses=np.zeros((ISSUE_COUNT, 2, MEMBER_COUNT)))

    def compute_loss(members, observed):
        samples = Samples(batch, observed, None, None, None)
        return compute_crps(members, samples, jax.random.key(1))

    return jax.jit(compute_loss)


@pytest.fixture
def members():
    return np.random.default_rng(1).lognormal(size=(ISSUE_COUNT, 2, MEMBER_COUNT))


@pytest.fixture
def observed():
    return np.random.default_rng(2).lognormal(size=(ISSUE_COUNT, 2))


def test_loss_is_fair_crps(score_members, members, observed):
    tied_members = members.round(1)
    expected = scoringrules.crps_ensemble(observed, tied_members, estimator="fair")
    np.testing.assert_allclose(score_members(tied_members, observed), expected, atol=1e-5)


def test_loss_with_known_rain_averages_to_crps_of_lognormal_distribution(monkeypatch, observed):
    monkeypatch.setattr(training, "run_network", lambda weights, batch: None)
    monkeypatch.setattr(training, "compose_members", lambda _, batch, scores, spread: MemberParts(None, 2**scores))
    samples = Samples(EMPTY_BATCH._replace(member_responses=None), observed, None, None, None)
    losses = jax.vmap(lambda key: compute_crps({}, samples, key))(jax.random.split(jax.random.key(1), 200))
    np.testing.assert_allclose(losses.mean(0), scoringrules.crps_lognormal(observed, 0, np.log(2)), rtol=0.04)


def test_gradient_matches_finite_differences_of_fair_crps(score_members, members, observed):
    gradient = jax.jit(jax.grad(lambda values: score_members(values, observed).sum()))(members)
    perturbation = np.random.default_rng(3).normal(0, 1e-7, members.shape)
    upper, lower = (
        scoringrules.crps_ensemble(observed, members + sign * perturbation, estimator="fair").sum() for sign in (1, -1)
    )
    assert (np.asarray(gradient) * perturbation).sum() == pytest.approx((upper - lower) / 2, rel=1e-4)


def test_negative_members_have_no_loss_in_dry_river(score_members, members, observed):
    np.testing.assert_allclose(score_members(-1 - members, 0 * observed), 0, atol=1e-7)


def test_trickle_has_loss_in_dry_river(score_members, members, observed):
    assert (score_members(1e-6 + 0 * members, 0 * observed) > 1e-3).all()


def test_batches_use_each_index_equally_often():
    batches = draw_batches(np.array([3, 5, 8, 9]), Schedule(6, 10, 1, 0), np.random.default_rng(1))
    np.testing.assert_array_equal(np.bincount(batches.ravel())[[3, 5, 8, 9]], 15)


def test_optimizer_fits_used_weight_and_decays_unused_weight_to_anchor():
    def compute_loss(weights, targets, key):
        return abs(weights["used"] - targets.values).mean()

    schedule = Schedule(step_count=600, batch_size=101, learning_rate=0.1, weight_decay=0.2)
    targets = Targets(np.linspace(0, 1, 101, dtype=np.float32) ** 2 + 2)
    batches = [draw_batches(np.arange(101), schedule, np.random.default_rng(1))]
    initial = {"used": np.zeros((1, 1), np.float32), "unused": np.zeros((1, 1), np.float32)}
    anchor = {name: values + 2.25 for name, values in initial.items()}
    anchor["used"] -= 0.25
    weights = minimize_loss(compute_loss, initial, anchor, batches, targets, schedule, seed=1)
    np.testing.assert_allclose([weights["used"], weights["unused"]], 2.25, atol=0.04)


class TestCompilationCache:
    @pytest.fixture
    def enable_cache(self, monkeypatch):
        """Return a function of the application's setting and of numba's directory, which returns JAX's settings."""

        def enable(configured_directory, numba_directory):
            settings = {}
            config = SimpleNamespace(jax_compilation_cache_dir=configured_directory, update=settings.__setitem__)
            monkeypatch.setattr(training, "jax", SimpleNamespace(config=config))
            monkeypatch.setattr(numba.config, "CACHE_DIR", str(numba_directory))
            training._enable_compilation_cache.__wrapped__()
            return settings

        return enable

    def test_cache_is_beside_that_of_numba(self, enable_cache, tmp_path):
        settings = enable_cache(None, tmp_path)
        assert settings["jax_compilation_cache_dir"] == str(tmp_path / "jax")
        assert settings.keys() <= jax.config.values.keys()

    def test_setting_of_application_is_kept(self, enable_cache, tmp_path):
        assert enable_cache("own", tmp_path) == {}

    def test_unwritable_directory_leaves_cache_disabled(self, enable_cache, tmp_path):
        (tmp_path / "file").touch()
        assert enable_cache(None, tmp_path / "file") == {}
