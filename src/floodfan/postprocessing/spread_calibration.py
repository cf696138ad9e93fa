"""The members' noise, and what is set by out-of-fold errors: the width of the 90% interval, and when a bed is dry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from floodfan.postprocessing.error_model import SPREAD_CLASS_COUNT, interpolate_spread, weigh_spread_classes
from floodfan.postprocessing.members import NOISE_COUNT, Outputs, Spread, compose_members
from floodfan.postprocessing.training import Samples, take_samples
from floodfan.utils.threads import run_in_threads

_TAIL_PROBABILITY = 0.05
_ITERATION_COUNT = 5
_KNOWN_RAIN_MEMBER_COUNT = 64
_PRIOR_SAMPLE_COUNT = 150  # pseudo-samples at the target frequency, so that a rare level keeps a factor near 1
_NOISE_FACTOR_LIMITS = 0.75, 1.8
_GAIN_LIMITS = 0.85, 1.3  # with unknown rain, the factor of the response scales it, and not its noise
_MIN_DRY_FRACTION = 0.02  # fewer zeros may be faults
_CHUNK_SIZE = 512


class MemberVariates(NamedTuple):
    noise: np.ndarray  # (noise column, member)
    groups: np.ndarray  # (member,)


def draw_member_variates(member_count: int, group_count: int, rng: np.random.Generator) -> MemberVariates:
    """Return normal variates and equal groups from a scrambled Sobol' sequence, so that every subset is balanced."""
    points = rng.permutation(qmc.Sobol(NOISE_COUNT + 1, rng=rng).random(member_count))
    ranks = points.argsort(0).argsort(0).T
    noise = ndtri((ranks[1:] + 0.5) / member_count).astype(np.float32)
    return MemberVariates(noise, ranks[0] * group_count // member_count)


def fit_spread_factors(samples: Samples, outputs: Outputs, rng: np.random.Generator) -> np.ndarray:
    """Return the (field of Spread, class) factors for `samples`, of which `outputs` are out-of-fold predictions.

    The dry noise is set on samples in which little rain is added, and the response on the others.
    """
    batch = samples.batch
    is_rain_known = batch.wet is not None
    if batch.wet is None:
        member_count = batch.member_responses.shape[-1]
        is_wet = batch.member_responses.mean(-1) > abs(batch.base) * batch.scale
    else:
        member_count = _KNOWN_RAIN_MEMBER_COUNT
        is_wet = batch.wet.scale > batch.scale
    scores = rng.standard_normal((len(batch.level), 1, member_count), np.float32)
    frequencies = samples.frequencies[:, None] * (samples.weights > 0) * weigh_spread_classes(batch)[..., None]
    sides = np.ones_like(is_wet), np.ones_like(is_wet) if is_rain_known else ~is_wet

    factors = np.ones((len(Spread._fields), SPREAD_CLASS_COUNT))
    for _ in range(_ITERATION_COUNT):
        below, above = _measure_tails(samples, outputs, scores, factors)
        outside = (below + above) / 2 if is_rain_known else above
        for index, (tails, mask) in enumerate(zip((below, above, outside), (*sides, is_wet), strict=True)):
            factors[index] *= [_estimate_factor(tails, weights * mask) for weights in frequencies]
        factors = factors.clip(*_NOISE_FACTOR_LIMITS)
        if not is_rain_known:
            factors[-1] = factors[-1].clip(*_GAIN_LIMITS)
    return factors


def fit_dry_flow(samples: Samples, outputs: Outputs, rng: np.random.Generator) -> float:
    """Return the flow below which as many members lie as outcomes were 0. `samples` must have known rain.

    A network that is adapted gently leaves a trickle in a bed that the runoff models never dry.
    """
    frequencies = samples.frequencies[:, None] * (samples.weights > 0)
    dry_fraction = np.average(samples.observed == 0, weights=frequencies)
    if dry_fraction < _MIN_DRY_FRACTION:
        return 0.0
    scores = rng.standard_normal((*samples.observed.shape, 1), np.float32)
    members = compose_members(outputs, samples.batch, scores, Spread()).with_rain[..., 0]
    return max(float(np.quantile(members, dry_fraction, weights=frequencies, method="inverted_cdf")), 0.0)


def _measure_tails(samples: Samples, outputs: Outputs, scores: np.ndarray, factors: np.ndarray) -> Sequence[np.ndarray]:
    """Return the (issue, lead) probabilities that the outcome is in the lower tail, and in the upper one.

    Among n independent members, an outcome's rank r stands for a probability that is uniform on [r, r + 1] / (n + 1).
    """
    member_count = scores.shape[-1]
    ranks = np.empty((2, *samples.observed.shape))

    def rank_chunk(start: int) -> None:
        issues = slice(start, start + _CHUNK_SIZE)
        chunk = take_samples(samples, issues)
        spread = interpolate_spread(factors, chunk.batch)
        members = compose_members(take_samples(outputs, issues), chunk.batch, scores[issues], spread).with_rain
        observed = chunk.observed[..., None]
        members = np.maximum(members, 0)
        ranks[:, issues] = (members < observed).sum(-1), (members <= observed).sum(-1) + 1

    run_in_threads(rank_chunk, range(0, len(samples.rows), _CHUNK_SIZE))
    low, high = ranks / (member_count + 1)
    return [
        ((_TAIL_PROBABILITY - low) / (high - low)).clip(0, 1),
        ((high - 1 + _TAIL_PROBABILITY) / (high - low)).clip(0, 1),
    ]


def _estimate_factor(tails: np.ndarray, weights: np.ndarray) -> float:
    """Return the factor on a normal deviation that would turn the weighted mean of `tails` into the target."""
    if not weights.any():
        return 1
    effective_count = weights.sum() ** 2 / (weights**2).sum()
    frequency = np.average(tails, weights=weights)
    frequency += (_TAIL_PROBABILITY - frequency) * _PRIOR_SAMPLE_COUNT / (_PRIOR_SAMPLE_COUNT + effective_count)
    return float(ndtri(_TAIL_PROBABILITY) / ndtri(min(frequency, 0.3)))
