"""The error model's forward pass, from features and noise to members. It is written once for NumPy and for JAX.

In units of the mean flow, a member is

    (dry + wet)² + gain × inflow response             with known rain
    dry² + gain × response + gain × inflow response   with unknown rain, where each member has its own response

`dry` is the `sqrt_flow` without more rain or inflow, and `wet` is what the stated rain adds. It is never negative, and
is 0 without rain. The network never sees the future inflow or the latest flow. They enter only through nondecreasing
functions, so more of either never lowers a member.
"""

from typing import NamedTuple

import numpy as np

from floodfan.postprocessing.features import MODEL_COUNT
from floodfan.postprocessing.lead_features import FeatureBatch, WetBatch
from floodfan.postprocessing.network import (
    Array,
    Weights,
    apply_layer,
    compute_sigmoid,
    initialize_layer,
    initialize_stack,
    run_stack,
)

# The columns of the noise, which are independent standard normal variates.
PERSISTENT_NOISE, _SLOW_COS, _SLOW_SIN, _FAST_COS, _FAST_SIN = range(5)
NOISE_COUNT = 5
# A member's score is a Gaussian process in the log of the lead time, with these variances and angular frequencies.
_PERSISTENT_VARIANCE = 0.5
_SLOW_VARIANCE = 0.38
_FAST_VARIANCE = 0.12
_SLOW_FREQUENCY = 0.9
_FAST_FREQUENCY = 2.2

_INNOVATION_KNOTS = 0.0, 1.0, 3.0, 9.0, np.inf  # in units of the expected innovation, on each side
_SEGMENT_COUNT = len(_INNOVATION_KNOTS) - 1
_INNOVATION_PER_LEVEL = 0.04
_SLOPE_NOISE_EXPONENT = 0.8
_TERM_GAIN = 0.3
_MAX_LOG_SCALE = 5
_DRY_SCALES = 0.4, 0.4, 0.05, 0.1  # at an output of 0: linear below and above, then quadratic below and above
_WET_SCALES = 0.08, 0.2, 0.04  # at an output of 0: the smoothing of the bound at 0, then linear and quadratic above
_MAX_WET_LOG_DEVIATION = 1.0  # below the median
_UNTRUSTED_WET_DEVIATION = 0.12  # far beyond the record, as a fraction of the rise
_MAX_WET_INNOVATION_GAIN = 0.25
_MAX_LOG_MEMBER_GAIN = 2
_MAX_INFLOW_NOISE = 0.1


class NetworkShape(NamedTuple):
    issue_width: int
    issue_depth: int
    lead_width: int  # of the dry and of the wet stack
    lead_depth: int


class Spread(NamedTuple):
    """Factors on the noise, which broadcast to (issue, lead, 1)."""

    lower: Array = 1.0
    upper: Array = 1.0
    rain: Array = 1.0  # on the noise of what a known rain adds, and on the response to an unknown one


class Outputs(NamedTuple):
    """The network's outputs, whose last axis has the length that `initialize_weights` gives."""

    issue_terms: Array  # (issue, ...)
    innovation_scale: Array  # (issue, ...)
    dry_terms: Array  # (issue, lead, ...) from here on
    dry_scales: Array
    slopes: Array  # for each side of the innovation: the slope of each segment, and then its noise
    inflow_noise: Array
    rain: Array  # the weights of the wet terms and then their noise, or the gains of the members' responses


def initialize_weights(batch: FeatureBatch, shape: NetworkShape, rng: np.random.Generator) -> Weights:
    """Return a network for the inputs and terms of `batch`, whose rain must be known."""
    if batch.wet is None:
        raise ValueError("batch.wet is None, but the shape of the wet stack depends on it")
    width = shape.lead_width
    weights = initialize_stack("issue", batch.issue_inputs.shape[-1], shape.issue_width, shape.issue_depth, rng)
    weights |= initialize_stack("dry", batch.dry_inputs.shape[-1], width, shape.lead_depth, rng)
    weights |= initialize_stack("wet", batch.wet.inputs.shape[-1], width, shape.lead_depth, rng)
    for name, input_count, output_count, gain in (
        ("issue_to_dry", shape.issue_width, width, 0.7),
        ("issue_to_wet", shape.issue_width, width, 0.5),
        ("dry_to_wet", width, width, 0.5),
        ("issue_terms", shape.issue_width, batch.issue_terms.shape[-1], 0),
        ("innovation_scale", shape.issue_width, 1, 0),
        ("dry_terms", width, batch.dry_terms.shape[-1] + 1, 0),
        ("dry_scales", width, len(_DRY_SCALES), 0),
        ("slopes", width, 4 * _SEGMENT_COUNT, 0),
        ("inflow_noise", width, 1, 0),
        ("member_gains", width, 3 * MODEL_COUNT + 2, 0),
        ("wet_outputs", width, batch.wet.terms.shape[-1] + len(_WET_SCALES) + 2, 0),
    ):
        weights[name] = initialize_layer(input_count, output_count, gain, rng)
    return weights


def run_network(weights: Weights, batch: FeatureBatch) -> Outputs:
    issue = run_stack(weights, "issue", batch.issue_inputs)
    dry = run_stack(weights, "dry", batch.dry_inputs, apply_layer(weights["issue_to_dry"], issue)[:, None])
    if batch.wet is None:
        rain_outputs = apply_layer(weights["member_gains"], dry)
    else:
        offset = apply_layer(weights["issue_to_wet"], issue)[:, None] + apply_layer(weights["dry_to_wet"], dry)
        rain_outputs = apply_layer(weights["wet_outputs"], run_stack(weights, "wet", batch.wet.inputs, offset))
    return Outputs(
        **{name: apply_layer(weights[name], issue) for name in ("issue_terms", "innovation_scale")},
        **{name: apply_layer(weights[name], dry) for name in ("dry_terms", "dry_scales", "slopes", "inflow_noise")},
        rain=rain_outputs,
    )


class MemberParts(NamedTuple):
    """Each is (issue, lead, member), in units of the mean flow."""

    without_rain: Array  # a negative value is a dry river
    with_rain: Array


def compose_members(outputs: Outputs, batch: FeatureBatch, scores: Array, spread: Spread) -> MemberParts:
    """Return the members with the standard normal `scores`, which broadcast to (issue, lead, member).

    With known rain, a member increases with its score, so the score Φ⁻¹(p) gives the quantile p.
    """
    xp = batch.base.__array_namespace__()
    correction = _TERM_GAIN * (outputs.issue_terms * batch.issue_terms).sum(-1)
    innovation_scale = (
        _INNOVATION_PER_LEVEL * batch.level * _exp_bounded(outputs.innovation_scale[:, 0], _MAX_LOG_SCALE)
    )
    innovation = xp.where(xp.isnan(batch.latest), 0, xp.nan_to_num(batch.latest) - batch.expected - correction)
    relative_innovation = (innovation / innovation_scale)[:, None, None]
    scores = scores * xp.where(scores < 0, spread.lower, spread.upper)

    location = batch.base + _TERM_GAIN * (outputs.dry_terms[..., 1:] * batch.dry_terms).sum(-1)
    location += (0.5 + _TERM_GAIN * outputs.dry_terms[..., 0]) * correction[:, None]
    dry = location[..., None] + _compute_dry_noise(outputs.dry_scales, batch.scale, scores)
    dry += _compute_update(outputs.slopes, relative_innovation, innovation_scale[:, None, None], scores)

    inflow = batch.inflow_response[..., None]
    inflow = inflow + inflow * _MAX_INFLOW_NOISE * compute_sigmoid(outputs.inflow_noise - 1) * xp.clip(scores, -4, 4)
    without_rain = dry * abs(dry) + inflow
    wetness = xp.asinh(relative_innovation)
    if batch.wet is None:
        added = _scale_member_responses(outputs.rain, batch, scores, wetness) * spread.rain
        return MemberParts(without_rain, without_rain + added)
    total = dry + _compute_wet_rise(outputs.rain, batch.wet, scores * spread.rain, wetness)
    return MemberParts(without_rain, total * abs(total) + inflow)


def compute_scores(phase: Array, noise: Array) -> Array:
    """Return (issue, lead, member) standard normal variates, which are smooth in the (issue, lead) `phase`.

    `noise` is (noise column, member).
    """
    scores = _PERSISTENT_VARIANCE**0.5 * noise[PERSISTENT_NOISE]
    for variance, frequency, cos_column, sin_column in (
        (_SLOW_VARIANCE, _SLOW_FREQUENCY, _SLOW_COS, _SLOW_SIN),
        (_FAST_VARIANCE, _FAST_FREQUENCY, _FAST_COS, _FAST_SIN),
    ):
        angle = frequency * phase[..., None]
        scores = scores + variance**0.5 * (np.cos(angle) * noise[cos_column] + np.sin(angle) * noise[sin_column])
    return scores


def _compute_dry_noise(log_scales: Array, scale: Array, scores: Array) -> Array:
    """The squares give each side an exponential tail of its own weight."""
    xp = scores.__array_namespace__()
    scales = scale[..., None] * xp.asarray(_DRY_SCALES, xp.float32) * _exp_bounded(log_scales, _MAX_LOG_SCALE)
    lower = xp.minimum(scores, 0)
    upper = scores - lower
    return lower * (scales[..., 0:1] - scales[..., 2:3] * lower) + upper * (scales[..., 1:2] + scales[..., 3:4] * upper)


def _compute_update(outputs: Array, innovation: Array, innovation_scale: Array, scores: Array) -> Array:
    """Return a piecewise linear function of `innovation` with positive slopes, which differ between members."""
    xp = scores.__array_namespace__()
    knots = xp.asarray(_INNOVATION_KNOTS, xp.float32)
    is_above = innovation > 0
    side_outputs = xp.where(is_above, outputs[..., : 2 * _SEGMENT_COUNT], outputs[..., 2 * _SEGMENT_COUNT :])
    sign = xp.where(is_above, xp.float32(1), xp.float32(-1))
    lengths = sign * innovation_scale * (xp.clip(abs(innovation), knots[:-1], knots[1:]) - knots[:-1])
    changes = 0.7 * _exp_bounded(side_outputs[..., :_SEGMENT_COUNT] / 2, 3) * lengths
    noisy_change = (changes * compute_sigmoid(side_outputs[..., _SEGMENT_COUNT:] - 1)).sum(-1, keepdims=True)
    fixed_change = changes.sum(-1, keepdims=True) - noisy_change
    return fixed_change + noisy_change * xp.exp(sign * _SLOPE_NOISE_EXPONENT * scores)


def _compute_wet_rise(outputs: Array, wet: WetBatch, scores: Array, wetness: Array) -> Array:
    """The noise is multiplicative below the median, so that it cannot cancel the rain, and additive above it."""
    xp = scores.__array_namespace__()
    term_count = wet.terms.shape[-1]
    trust = wet.trust[..., None]
    correction = _TERM_GAIN * (outputs[..., :term_count] * wet.terms).sum(-1, keepdims=True)
    signed_rise = wet.rise[..., None] + trust * correction
    factors = xp.asarray(_WET_SCALES, xp.float32) * _exp_bounded(outputs[..., term_count:-2], _MAX_LOG_SCALE)
    scales = wet.scale[..., None] * trust * factors
    median = (signed_rise + xp.sqrt(signed_rise**2 + (2 * scales[..., 0:1]) ** 2 + 1e-20)) / 2
    gain = xp.exp(_MAX_WET_INNOVATION_GAIN * compute_sigmoid(outputs[..., -2:-1] - 2) * trust * wetness)
    untrusted_deviation = _UNTRUSTED_WET_DEVIATION * (1 - trust)
    log_deviation = _MAX_WET_LOG_DEVIATION * compute_sigmoid(outputs[..., -1:] - 1) * trust + untrusted_deviation
    upper_scale = scales[..., 1:2] + untrusted_deviation * wet.rise[..., None]
    lower = xp.minimum(scores, 0)
    upper = scores - lower
    return gain * median * xp.exp(log_deviation * lower) + upper * gain * (upper_scale + scales[..., 2:3] * upper)


def _scale_member_responses(outputs: Array, batch: FeatureBatch, scores: Array, wetness: Array) -> Array:
    """Scale the light, moderate and heavy parts of each member's response, which also corrects the climatology."""
    xp = scores.__array_namespace__()
    # The members' models alternate. With the model as the last axis, each NumPy loop would have only two elements.
    response = xp.stack([batch.member_responses[..., model::MODEL_COUNT] for model in range(MODEL_COUNT)], axis=2)
    gains = _exp_bounded(outputs[..., : 3 * MODEL_COUNT] / 2, _MAX_LOG_MEMBER_GAIN)
    gains = gains.reshape(*batch.base.shape, 3, MODEL_COUNT, 1)
    saturation = (0.1 * (0.5 + batch.level) ** 2)[:, None, None, None]
    # The response up to a saturation s is response × s / (s + response). The moderate part ends at 12 s.
    light_gain, moderate_gain, heavy_gain = (gains[:, :, part] for part in range(3))
    factor = (light_gain - moderate_gain) * saturation / (saturation + response)
    factor += (moderate_gain - heavy_gain) * (12 * saturation) / (12 * saturation + response)
    factor += heavy_gain
    factor = xp.stack([factor[:, :, model] for model in range(MODEL_COUNT)], axis=-1)
    exponent = 0.6 * compute_sigmoid(outputs[..., -2:-1] - 1) * scores
    exponent += 0.3 * compute_sigmoid(outputs[..., -1:] - 1) * wetness
    return batch.member_responses * factor.reshape(*batch.base.shape, -1) * xp.exp(exponent)


def _exp_bounded(values: Array, limit: float) -> Array:
    """Return exp(`values`), whose exponent saturates smoothly at ±`limit`."""
    xp = values.__array_namespace__()
    return xp.exp(limit * xp.tanh(values / limit))
