"""From a pool of basins to both networks: calibration, samples with injected faults, and gradient descent."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from floodfan.assimilation.assimilator import Assimilator
from floodfan.assimilation.quality_control import FaultClassifier
from floodfan.calibration.data_requirements import build_scored_mask
from floodfan.domain.settings import Settings
from floodfan.fitting.pretrained import Networks
from floodfan.fitting.training_data import FaultMix, SampleBuilder, build_training_assimilator
from floodfan.postprocessing.error_model import ErrorNetwork
from floodfan.postprocessing.lead_features import BASIN_SPECIFIC_INPUTS, Inputs
from floodfan.postprocessing.members import NetworkShape, initialize_weights
from floodfan.postprocessing.network import Array, InputLayout, Weights
from floodfan.postprocessing.training import (
    ForecastSamples,
    Samples,
    Schedule,
    compute_forecast_loss,
    draw_batches,
    list_inputs,
    minimize_loss,
    standardize_samples,
)
from floodfan.pretraining.classifier import FaultSamples, draw_fault_samples, train_classifier
from floodfan.pretraining.pool import PoolBasin, load_or_calibrate, map_basins

type InputNames = Inputs[tuple[str, ...]]

_FAULT_MIX = FaultMix(rate_factor=0.9, wrong_value_weight=0.25)
_FAULT_INJECTION_COUNT = 6  # into each record, for the classifier
_WARM_UP_DAYS = 60
_SIGNATURE_NOISE = 0.4  # in standard deviations; without it, the network would learn each basin by its signatures

_logger = logging.getLogger(__name__)


class Recipe(NamedTuple):
    """The defaults are those of the shipped networks. Sample counts are for each basin."""

    seed: int = 1
    synthetic_basin_count: int = 96
    fault_sample_count: int = 7200
    classifier_schedule: Schedule = Schedule(
        24_000, batch_size=768, learning_rate=4e-3, weight_decay=0.1, uses_muon=True
    )
    known_rain_issue_count: int = 3400
    unknown_rain_issue_count: int = 1800
    shape: NetworkShape = NetworkShape(issue_width=128, issue_depth=2, lead_width=64, lead_depth=1)
    error_schedule: Schedule = Schedule(24_000, batch_size=384, learning_rate=3e-3, weight_decay=0.15, uses_muon=True)


def pretrain_networks(basins: Sequence[PoolBasin], cache_directory: Path, recipe: Recipe) -> Networks:
    """Train the fault classifier, and then the error network on forecasts that pass through it."""
    classifier = _pretrain_classifier(basins, cache_directory, recipe)
    _logger.info("Drawing forecasts")
    draw = partial(draw_basin_forecasts, cache_directory=cache_directory, classifier=classifier, recipe=recipe)
    names, samples = _merge_parts(map_basins(draw, basins), len(basins))
    _logger.info("Training the error network")
    signature_count = len(_build_assimilator(basins[0], cache_directory, recipe.seed).profile.signatures)
    return Networks(classifier, train_error_network(names, samples, signature_count, recipe))


def _pretrain_classifier(basins: Sequence[PoolBasin], cache_directory: Path, recipe: Recipe) -> FaultClassifier:
    _logger.info("Calibrating %d basins, and drawing faults", len(basins))
    draw = partial(draw_basin_faults, cache_directory=cache_directory, recipe=recipe)
    names, samples = _merge_parts(map_basins(draw, basins), len(basins))
    _logger.info("Training the fault classifier")
    return train_classifier(names, samples, recipe.classifier_schedule, recipe.seed)


def _merge_parts[Names, Tree](parts: Iterator[tuple[Names, Tree]], part_count: int) -> tuple[Names, Tree]:
    """Concatenate the samples of equally long `parts` as they arrive, so that they are never in memory twice."""
    names, first_samples = next(parts)
    merged = jax.tree.map(lambda values: np.ascontiguousarray(np.concatenate([values] * part_count)), first_samples)
    for index, (_, samples) in enumerate(parts, 1):
        for target, values in zip(jax.tree.leaves(merged), jax.tree.leaves(samples), strict=True):
            target.reshape(part_count, *values.shape)[index] = values
    return names, merged


def draw_basin_faults(
    basin: PoolBasin, index: int, *, cache_directory: Path, recipe: Recipe
) -> tuple[tuple[str, ...], FaultSamples]:
    assimilator = _build_assimilator(basin, cache_directory, recipe.seed)
    rng = np.random.default_rng([recipe.seed, 0, index])
    count = recipe.fault_sample_count // _FAULT_INJECTION_COUNT
    parts = (draw_fault_samples(assimilator, basin.record, count, rng) for _ in range(_FAULT_INJECTION_COUNT))
    return _merge_parts(parts, _FAULT_INJECTION_COUNT)


def draw_basin_forecasts(
    basin: PoolBasin, index: int, *, cache_directory: Path, classifier: FaultClassifier, recipe: Recipe
) -> tuple[InputNames, ForecastSamples]:
    builder = SampleBuilder(
        _build_assimilator(basin, cache_directory, recipe.seed),
        classifier,
        basin.record,
        build_scored_mask(basin.record, Settings.model_validate({}), max_warm_up_days=_WARM_UP_DAYS),
        fault_mix=_FAULT_MIX,
        rng=np.random.default_rng([recipe.seed, 1, index]),
    )
    samples = builder.draw_samples(recipe.known_rain_issue_count, recipe.unknown_rain_issue_count)
    return builder.input_names, samples


def train_error_network(
    names: InputNames, samples: ForecastSamples, signature_count: int, recipe: Recipe
) -> ErrorNetwork:
    """`samples` is standardised in place. The first `signature_count` issue inputs are the basins' signatures."""
    rng = np.random.default_rng(recipe.seed)
    layouts = []
    for index, layout_names in enumerate(names):
        inputs = [arrays[index] for part in samples if index < len(arrays := list_inputs(part.batch))]
        is_specific = np.isin(layout_names, BASIN_SPECIFIC_INPUTS)
        for values in inputs:
            values[..., is_specific] = 0
        layout = InputLayout.from_samples(layout_names, np.concatenate([values[::17] for values in inputs]))
        layout.deviation[is_specific] = 1
        layouts.append(layout)
    weights = initialize_weights(samples.rain_known.batch, recipe.shape, rng)
    for name, layout in zip(Inputs._fields, layouts, strict=True):
        weights[f"{name}.input"][:-1][np.isin(layout.names, BASIN_SPECIFIC_INPUTS)] = 0
    network = ErrorNetwork(Inputs(*layouts), weights)
    standardize_samples(samples, network)

    schedule = recipe.error_schedule
    batches = [draw_batches(np.arange(len(part.rows)), schedule, rng) for part in samples]
    anchor = {name: np.zeros_like(layer) for name, layer in weights.items()}
    compute_loss = partial(_compute_noisy_loss, signature_count=signature_count)
    return ErrorNetwork(
        network.layouts, minimize_loss(compute_loss, weights, anchor, batches, samples, schedule, recipe.seed)
    )


def _compute_noisy_loss(weights: Weights, samples: ForecastSamples, key: Array, *, signature_count: int) -> Array:
    noise_key, loss_key = jax.random.split(key)

    def add_noise(part: Samples) -> Samples:
        inputs = part.batch.issue_inputs
        noise = _SIGNATURE_NOISE * jax.random.normal(noise_key, (len(inputs), signature_count))
        return part._replace(batch=part.batch._replace(issue_inputs=inputs.at[:, :signature_count].add(noise)))

    return compute_forecast_loss(weights, ForecastSamples(*map(add_noise, samples)), loss_key)


def _build_assimilator(basin: PoolBasin, cache_directory: Path, seed: int) -> Assimilator:
    return build_training_assimilator(basin.fitted, load_or_calibrate(basin, cache_directory, seed), seed)
