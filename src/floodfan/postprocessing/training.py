"""Gradient descent on the networks, by JAX and Optax. Only a fit and pre-training import this module."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
from platformdirs import user_cache_path
from scipy.special import ndtri

from floodfan.postprocessing.error_model import ErrorNetwork
from floodfan.postprocessing.lead_features import FeatureBatch
from floodfan.postprocessing.members import Spread, compose_members, run_network
from floodfan.postprocessing.network import Array, Weights

type LossFunction = Callable[[Weights, Any, Array], Array]
"""Of the weights, some samples and a random key."""

_QUANTILE_COUNT = 12  # with known rain
# The target for no flow, in units of the mean flow. At 0, a trickle would cost no more than a dry bed, and the
# probability of no flow would be meaningless.
_DRY_FLOW = -0.004
_SCORE_TABLE_COUNT = 16
_WARM_UP_FRACTION = 0.04
_MAX_CACHE_BYTE_COUNT = 50_000_000


class Samples(NamedTuple):
    """Past forecasts with their outcomes. The first axis of each array is the issue."""

    batch: FeatureBatch
    observed: Array  # (issue, lead), in units of the mean flow
    weights: Array  # (issue, lead), in the loss; 0 where there is no outcome
    frequencies: Array  # (issue,): proportional to the number of the record's steps that it represents
    rows: Array  # (issue,), in the record


class ForecastSamples(NamedTuple):
    rain_known: Samples
    rain_unknown: Samples


class Schedule(NamedTuple):
    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float  # toward the anchor
    uses_muon: bool = False  # for the hidden layers; from random weights, it needs fewer steps than AdamW


def take_samples[Tree](samples: Tree, indices: Array) -> Tree:
    return jax.tree.map(lambda values: values[indices], samples)


def concatenate_samples[Tree](parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *values: np.concatenate(values), *parts)


def list_inputs(batch: FeatureBatch) -> list[Array]:
    """Return the arrays of `Inputs` that `batch` has."""
    return [batch.issue_inputs, batch.dry_inputs, *([] if batch.wet is None else [batch.wet.inputs])]


def standardize_samples(samples: ForecastSamples, network: ErrorNetwork) -> None:
    """Standardise the inputs of `samples` for `network`, in place."""
    for part in samples:
        for layout, inputs in zip(network.layouts, list_inputs(part.batch), strict=False):
            inputs[:] = layout.standardize(inputs)


def compute_crps(weights: Weights, samples: Samples, key: Array) -> Array:
    """Return an unbiased estimate of the (issue, lead) CRPS.

    With known rain it is twice the mean pinball loss at stratified levels. With unknown rain it is the fair CRPS of
    independent members (Ferro, 2014, Q. J. R. Meteorol. Soc. 140, 1917-1923).
    """
    batch = samples.batch
    member_count = _QUANTILE_COUNT if batch.member_responses is None else batch.member_responses.shape[-1]
    # Drawing variates would take a third of the time. The issues are shuffled, so a fixed table serves as well.
    levels = np.random.default_rng(0).random((_SCORE_TABLE_COUNT, len(batch.level), 1, member_count))
    if batch.member_responses is None:
        levels = (np.arange(member_count) + levels) / member_count
    table_index = jax.random.randint(key, (), 0, _SCORE_TABLE_COUNT)
    scores = jnp.asarray(ndtri(levels), jnp.float32)[table_index]
    members = compose_members(run_network(weights, batch), batch, scores, Spread()).with_rain
    observed = samples.observed[..., None]
    members = jnp.where(observed > 0, members, jnp.maximum(members, _DRY_FLOW))
    errors = members - jnp.where(observed > 0, observed, _DRY_FLOW)
    if batch.member_responses is None:
        return 2 * (errors * ((errors > 0) - jnp.asarray(levels, jnp.float32)[table_index])).mean(-1)
    # The sum of the distances between members is linear in them, given their signs, which need no gradient.
    by_member = jnp.moveaxis(jax.lax.stop_gradient(members), -1, 0)
    signs = sum(
        jnp.where(members > other[..., None], 1.0, jnp.where(members < other[..., None], -1.0, 0))
        for other in by_member
    )
    return abs(errors).mean(-1) - (signs * members).sum(-1) / (member_count * (member_count - 1))


def compute_forecast_losses(weights: Weights, samples: ForecastSamples, key: Array) -> Array:
    """Return the weighted mean CRPS with known rain, and with unknown rain."""
    return jnp.stack([(compute_crps(weights, part, key) * part.weights).mean() for part in samples])


def compute_forecast_loss(weights: Weights, samples: ForecastSamples, key: Array) -> Array:
    return compute_forecast_losses(weights, samples, key).sum()


def draw_batches(indices: np.ndarray, schedule: Schedule, rng: np.random.Generator) -> np.ndarray:
    """Return (step, batch position) draws of `indices`, in shuffled passes through all of them."""
    count = schedule.step_count * schedule.batch_size
    passes = [rng.permutation(indices) for _ in range(count // len(indices) + 1)]
    return np.concatenate(passes)[:count].reshape(schedule.step_count, -1).astype(np.int32)


def minimize_loss(
    compute_loss: LossFunction,
    weights: Weights,
    anchor: Weights,
    batches: Any,
    samples: Any,
    schedule: Schedule,
    seed: int,
) -> Weights:
    """Return `weights` after gradient descent with a cosine schedule, in which they decay toward `anchor`.

    `samples` is a tuple of trees of arrays, and `batches` has the result of `draw_batches` for each.
    """
    _enable_compilation_cache()
    offsets = {name: weights[name] - anchor[name] for name in weights}
    offsets = _run_optimizer(compute_loss, schedule, offsets, anchor, batches, samples, jax.random.key(seed))
    return {name: anchor[name] + np.asarray(offsets[name]) for name in weights}


@cache
def _enable_compilation_cache() -> None:
    """Keep the compiled optimiser on disk, unless the application has given JAX a cache of its own.

    Compilation takes as long as the training itself, and its result is the same for every basin.
    """
    if jax.config.jax_compilation_cache_dir is not None:
        return
    directory = Path(numba.config.CACHE_DIR or user_cache_path("floodfan", appauthor=False)) / "jax"
    with suppress(OSError):  # without a writable directory, each process compiles again
        directory.mkdir(0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTE_COUNT)  # which also locks the directory
        jax.config.update("jax_compilation_cache_dir", str(directory))


@partial(jax.jit, static_argnums=(0, 1))
def _run_optimizer(
    compute_loss: LossFunction,
    schedule: Schedule,
    offsets: Weights,
    anchor: Weights,
    batches: Any,
    samples: Any,
    key: Array,
) -> Weights:
    warm_up_step_count = max(round(_WARM_UP_FRACTION * schedule.step_count), 1)
    rates = optax.warmup_cosine_decay_schedule(0, schedule.learning_rate, warm_up_step_count, schedule.step_count)
    decay = schedule.weight_decay
    optimizer = optax.adamw(rates, b2=0.99, weight_decay=decay)
    if schedule.uses_muon:
        muon = optax.contrib.muon(rates, weight_decay=decay, consistent_rms=0.2)
        labels = {name: "." in name for name in offsets}  # only a stack's layers have a dot
        optimizer = optax.partition({False: optimizer, True: muon}, labels)
    else:
        optimizer = optax.flatten(optimizer)  # one vector compiles sooner than many layers
    optimizer = optax.chain(optax.clip_by_global_norm(1), optimizer)

    def take_step(state: tuple[Weights, Any], step: tuple[Any, Array]) -> tuple[tuple[Weights, Any], None]:
        offsets, optimizer_state = state
        indices, step_key = step
        batch = type(samples)(*map(take_samples, samples, indices, strict=True))
        gradient = jax.grad(compute_loss)(jax.tree.map(jnp.add, anchor, offsets), batch, step_key)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, offsets)
        return (optax.apply_updates(offsets, updates), optimizer_state), None

    steps = batches, jax.random.split(key, schedule.step_count)
    return jax.lax.scan(take_step, (offsets, optimizer.init(offsets)), steps)[0][0]
