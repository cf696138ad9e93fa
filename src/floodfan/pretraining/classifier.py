"""Pre-training of the fault classifier, by the cross-entropy of injected faults."""

from typing import NamedTuple

import numpy as np
import optax
import pandas as pd

from floodfan.assimilation.analysis import build_observed_series
from floodfan.assimilation.assimilator import Assimilator
from floodfan.assimilation.quality_control import FaultClassifier, FaultFeatures, Faults, compute_fault_logits
from floodfan.domain.basin import Basin
from floodfan.fitting.fault_injection import inject_faults, label_faults
from floodfan.postprocessing.network import (
    Array,
    InputLayout,
    Weights,
    initialize_layer,
    initialize_stack,
    stack_columns,
)
from floodfan.postprocessing.training import Schedule, draw_batches, minimize_loss
from floodfan.simulation.checkpoints import SimulationLog
from floodfan.simulation.ensemble import OpenLoopSimulation
from floodfan.simulation.profile import SQRT_FLOW_OFFSET

PRIOR_RATE_FACTORS = Faults(flow_wrong=0.15, rain_too_high=0.03, rain_missed=0.5)
"""The assumed rates of real faults, as multiples of those in `fitting.fault_injection`."""

_TRAINING_RATE_FACTOR = 1.5
_WIDTH = 80
_DEPTH = 2
_HINDSIGHT_FRACTION = 0.4
_FAULT_SAMPLING_WEIGHT = 12
_FLOOD_WEIGHT_OFFSET = 0.2  # in units of `sqrt_flow`
_RECENT_FAULT_STEPS = 2  # beyond one time unit
_SKIPPED_DAYS = 45  # at the start of a record


class FaultSamples(NamedTuple):
    inputs: Array  # (sample, input)
    labels: Array  # (sample, field of Faults)
    weights: Array  # likewise; they undo the sampling, and are 0 for a fault that the value cannot have


class _SampleSets(NamedTuple):
    faults: FaultSamples


def draw_fault_samples(
    assimilator: Assimilator, record: Basin, count: int, rng: np.random.Generator
) -> tuple[tuple[str, ...], FaultSamples]:
    """Return the input names, and `count` values of `record` with injected faults. Faults and real extremes prevail."""
    profile = assimilator.profile
    faulty = inject_faults(record, profile, _TRAINING_RATE_FACTOR, rng)
    prepared = assimilator.prepare_history(faulty)
    log = SimulationLog(prepared.hasher, (), None)
    forcing = assimilator.build_forcing(log.history)
    open_loop = OpenLoopSimulation(log, forcing, assimilator.member_parameters.xinanjiang)
    series = build_observed_series(forcing, profile, open_loop.flow_m3s)
    features = FaultFeatures(series, profile)

    labels = np.column_stack(label_faults(faulty, record, profile))
    log_flow = np.log(profile.to_sqrt_flow(faulty.flow_m3s) + SQRT_FLOW_OFFSET)
    jumps = np.nan_to_num(abs(np.diff(log_flow, prepend=log_flow[0])))
    extremeness = jumps / (jumps.mean() + 1e-3) + 4 * np.nan_to_num(faulty.rain_mm) / profile.storm_mm
    oversampling = np.where(labels.any(1), _FAULT_SAMPLING_WEIGHT, (0.5 + extremeness / 2).clip(max=12))
    # Faults in floods matter most. A weight that depends only on the inputs leaves the posterior unbiased.
    flood_weights = _FLOOD_WEIGHT_OFFSET + series.simulated_sqrt_flow[prepared.spin_up_step_count :].clip(max=5)
    sampling_weights = oversampling * flood_weights
    sampling_weights[: record.count_steps(days=_SKIPPED_DAYS)] = 0
    rows = rng.choice(len(record), count, p=sampling_weights / sampling_weights.sum())
    hindsight_steps = rng.choice(features.review_steps[1:], count) * (rng.random(count) < _HINDSIGHT_FRACTION)
    history_rows = rows + prepared.spin_up_step_count
    columns = features.build_columns(history_rows, hindsight_steps)
    weights = np.column_stack(features.possible_faults)[history_rows] * oversampling.mean() / oversampling[rows, None]
    weights *= _weigh_other_faults(labels, profile.unit_steps + _RECENT_FAULT_STEPS)[rows]
    return tuple(columns), FaultSamples(stack_columns(columns), labels[rows], weights.astype(np.float32))


def _weigh_other_faults(labels: np.ndarray, step_count: int) -> np.ndarray:
    """Return the (step, field of Faults) weights that give every fault but the predicted one its prior rate.

    A jump may be a wrong value, or the end of one in the last `step_count` steps. Both are rarer than in training, and
    `train_classifier` corrects only the first.
    """
    is_recent = pd.DataFrame(labels).rolling(step_count, min_periods=1).max().to_numpy(bool)
    factors = np.where(is_recent, np.divide(PRIOR_RATE_FACTORS, _TRAINING_RATE_FACTOR), 1)
    return factors.prod(1, keepdims=True) / np.where(labels, factors, 1)


def train_classifier(names: tuple[str, ...], samples: FaultSamples, schedule: Schedule, seed: int) -> FaultClassifier:
    """Return a classifier whose probabilities hold at `PRIOR_RATE_FACTORS`."""
    rng = np.random.default_rng(seed)
    layout = InputLayout.from_samples(names, samples.inputs)
    weights = initialize_stack("classifier", len(names), _WIDTH, _DEPTH, rng)
    weights["output"] = initialize_layer(_WIDTH, len(Faults._fields), 0.1, rng)
    weights["output"][-1] = -4
    anchor = {name: np.zeros_like(layer) for name, layer in weights.items()}
    batches = [draw_batches(np.arange(len(samples.labels)), schedule, rng)]
    standardized = _SampleSets(samples._replace(inputs=layout.standardize(samples.inputs)))
    weights = minimize_loss(_compute_loss, weights, anchor, batches, standardized, schedule, seed)
    output_layer = weights["output"].copy()
    output_layer[-1] += np.log(np.divide(PRIOR_RATE_FACTORS, _TRAINING_RATE_FACTOR))  # Bayes' rule, for other rates
    return FaultClassifier(layout, weights | {"output": output_layer})


def _compute_loss(weights: Weights, sample_sets: _SampleSets, key: Array) -> Array:
    samples = sample_sets.faults
    logits = compute_fault_logits(weights, samples.inputs)
    return 20 * (optax.sigmoid_binary_cross_entropy(logits, samples.labels) * samples.weights).mean()
