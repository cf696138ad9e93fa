"""Adaptation of the pre-trained error network to one basin, and the calibration of its spread out of fold."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from floodfan.assimilation.analysis import GROUP_COUNT
from floodfan.assimilation.assimilator import Assimilator
from floodfan.calibration.data_requirements import assign_folds
from floodfan.fitting.pretrained import Networks
from floodfan.fitting.training_data import FaultMix, SampleBuilder
from floodfan.postprocessing.error_model import ErrorModel, SpreadFactors
from floodfan.postprocessing.members import Outputs, run_network
from floodfan.postprocessing.network import Array, Weights
from floodfan.postprocessing.spread_calibration import draw_member_variates, fit_dry_flow, fit_spread_factors
from floodfan.postprocessing.training import (
    ForecastSamples,
    Samples,
    Schedule,
    compute_forecast_loss,
    concatenate_samples,
    draw_batches,
    minimize_loss,
    standardize_samples,
    take_samples,
)
from floodfan.utils.threads import run_in_threads

_FOLD_COUNT = 4
# One record has few faults to learn from, and their large errors would drown the gradient of the others.
_FAULT_MIX = FaultMix(rate_factor=0.5, wrong_value_weight=0.1, gap_weight=0.1)
_INPUT_NOISE = 0.6  # in standard deviations; it prevents the network from memorising single floods
_MIN_FLOW_FRACTION = 0.25  # of the lowest observed flow, so that a perennial river does not dry up through noise alone
_MIN_LONG_RECORD_STEPS = 9000


class _Effort(NamedTuple):
    known_rain_issue_count: int
    unknown_rain_issue_count: int
    schedule: Schedule


_SHORT_RECORD_EFFORT = _Effort(6000, 4000, Schedule(300, batch_size=64, learning_rate=2e-4, weight_decay=10))
_LONG_RECORD_EFFORT = _Effort(12_000, 6000, Schedule(800, batch_size=64, learning_rate=6e-4, weight_decay=5))


def adapt_error_model(
    assimilator: Assimilator, networks: Networks, scored_mask: np.ndarray, member_count: int
) -> ErrorModel:
    """Return the error model of `member_count` members for the steps of the assimilator's record in `scored_mask`.

    One copy of the network is trained without each fold, with a decay toward the pre-trained weights. The result is the
    mean of the copies' weights, and its spread comes from their errors on the folds that they never saw.
    """
    record = assimilator.record
    rng = np.random.default_rng(assimilator.seed)
    pretrained = networks.error_network
    known_count, unknown_count, schedule = (
        _LONG_RECORD_EFFORT if scored_mask.sum() >= _MIN_LONG_RECORD_STEPS else _SHORT_RECORD_EFFORT
    )
    builder = SampleBuilder(assimilator, networks.fault_classifier, record, scored_mask, fault_mix=_FAULT_MIX, rng=rng)
    samples = builder.draw_samples(known_count, unknown_count)
    standardize_samples(samples, pretrained)
    step_folds = assign_folds(record, scored_mask, _FOLD_COUNT)
    folds = [step_folds[part.rows] for part in samples]
    batches = [
        [draw_batches(np.flatnonzero(part_folds != fold), schedule, rng) for part_folds in folds]
        for fold in range(_FOLD_COUNT)
    ]
    anchor = pretrained.weights
    fold_weights = [anchor] * _FOLD_COUNT

    def train_without(fold: int) -> None:
        seed = assimilator.seed * _FOLD_COUNT + fold
        fold_weights[fold] = minimize_loss(_compute_noisy_loss, anchor, anchor, batches[fold], samples, schedule, seed)

    run_in_threads(train_without, range(_FOLD_COUNT))
    known, unknown = (_predict_out_of_fold(*pair, fold_weights) for pair in zip(samples, folds, strict=True))
    spread_factors = SpreadFactors(fit_spread_factors(*known, rng), fit_spread_factors(*unknown, rng))
    mean_weights = {name: np.mean([weights[name] for weights in fold_weights], axis=0) for name in anchor}
    variates = draw_member_variates(member_count, GROUP_COUNT, rng)
    return ErrorModel(
        network=replace(pretrained, weights=mean_weights),
        spread_factors=spread_factors,
        noise=variates.noise,
        groups=variates.groups,
        min_flow=_MIN_FLOW_FRACTION * float(record.flow_m3s[scored_mask].min()) / assimilator.profile.mean_flow_m3s,
        dry_flow=fit_dry_flow(*known, rng),
    )


def _compute_noisy_loss(weights: Weights, samples: ForecastSamples, key: Array) -> Array:
    def add_noise(part: Samples) -> Samples:
        inputs = part.batch.issue_inputs
        noisy_inputs = inputs + _INPUT_NOISE * 3**0.5 * jax.random.uniform(key, inputs.shape, minval=-1, maxval=1)
        return part._replace(batch=part.batch._replace(issue_inputs=noisy_inputs))

    return compute_forecast_loss(weights, ForecastSamples(*map(add_noise, samples)), key)


def _predict_out_of_fold(samples: Samples, folds: np.ndarray, fold_weights: list[Weights]) -> tuple[Samples, Outputs]:
    """Return `samples` in the order of their `folds`, and the outputs of the network that never saw each."""
    parts = [take_samples(samples, np.flatnonzero(folds == fold)) for fold in range(len(fold_weights))]
    outputs = [run_network(weights, part.batch) for weights, part in zip(fold_weights, parts, strict=True)]
    return concatenate_samples(parts), concatenate_samples(outputs)
