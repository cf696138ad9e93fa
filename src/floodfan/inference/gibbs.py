"""The Gibbs samplers, which update one parameter at a time, conditional on all the others."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from floodfan.inference.metropolis import (
    OPTIMAL_STEP_SCALE,
    compute_step_multipliers,
    discard_transient,
    draw_acceptance_mask,
    draw_differential_evolution_jumps,
    is_adaptation_step,
)
from floodfan.inference.protocols import (
    ChainState,
    SamplerContext,
    broadcast_positive_option,
    validate_parameter_names,
)
from floodfan.utils.deferred import special
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

NORMAL_SPACE_LIMIT = 37.0  # the tail probability beyond it underflows a float
_KNOTS_PER_REFERENCE = 3
_KNOT_SCALE_FACTOR = 1.5  # the knots are spread more widely than the reference samples
_MAX_REJECTION_COUNT = 50  # after it, the chain keeps its value
_MAX_LOG_DENSITY_RANGE = 1e18
_ZERO_DENSITY_LOG_DROP = 30
_MIN_DIVISOR = 1e-100
_MIN_SLOPE_CHANGE = 1e-300

type Conditional = Callable[[np.random.Generator, np.ndarray], np.ndarray]
"""Maps values of shape (chain, parameter) to a draw of one parameter from its exact conditional, for each chain."""


def sample_gibbs(
    context: SamplerContext,
    state: ChainState,
    *,
    conditionals: Mapping[str, Conditional] | None = None,
    step: Any = None,
) -> Iterator[ChainState]:
    """Gibbs sampling (Geman and Geman 1984): θ_j is drawn from π(θ_j | all other parameters), for each j in turn.

    A parameter that `conditionals` omits takes a random-walk Metropolis step instead. `step` is the standard deviation
    of that step, by parameter. If it is None, it is tuned.
    """
    names = context.prior.names
    chain_count = len(state.points)
    conditionals = conditionals or {}
    if not isinstance(conditionals, Mapping) or not all(map(callable, conditionals.values())):
        raise InputError(Message("inference.conditionals_invalid"))
    validate_parameter_names(conditionals, names, "conditionals", require_all=False)
    is_tuned = step is None
    step_sizes = (
        OPTIMAL_STEP_SCALE * context.reference_scale if is_tuned else broadcast_positive_option(step, names, "step")
    )
    step_sizes = np.tile(step_sizes, (chain_count, 1))
    for step_number in count(1):
        increments = step_sizes * context.rng.standard_normal(state.points.shape)
        if is_tuned:
            increments += draw_differential_evolution_jumps(context, chain_count)
        for column, name in enumerate(names):
            if name in conditionals:
                state = _draw_from_conditional(context, state, column, conditionals[name])
                continue
            points = state.points.copy()
            points[:, column] += increments[:, column]
            proposals = context.evaluate(points)
            acceptance_mask = draw_acceptance_mask(context.rng, proposals.log_density - state.log_density)
            state = state.apply_proposals(proposals, acceptance_mask)
            if is_tuned and step_number <= context.tuning_step_count:
                step_sizes[:, column] *= compute_step_multipliers(acceptance_mask, 1, step_number)
        yield state


def _draw_from_conditional(
    context: SamplerContext, state: ChainState, column: int, conditional: Conditional
) -> ChainState:
    name = context.prior.names[column]
    points = state.points.copy()
    values = conditional(context.rng, state.points.copy())
    if np.shape(values) != (len(points),):
        raise InputError(Message("inference.conditional_shape_invalid", name=name, chain_count=len(points)))
    points[:, column] = values
    new_state = context.evaluate(points)
    invalid_values = points[np.isinf(new_state.log_density), column]
    if len(invalid_values):
        raise InputError(Message("inference.conditional_outside_support", name=name, value=float(invalid_values[0])))
    return new_state


def sample_arms(context: SamplerContext, state: ChainState) -> Iterator[ChainState]:
    """Adaptive rejection Metropolis sampling within Gibbs (Gilks, Best and Tan 1995), in normal space.

    A parameter is drawn by rejection from a `Hull` h over its conditional log density f, and each rejected point
    refines the hull. Where f is not concave, h may lie below it. With e = f - h, a Metropolis step corrects that: it
    accepts the draw with the probability min(1, exp(max(e(new), 0) - max(e(old), 0))).

    Half of a hull's initial knots follow the reference samples, and half the draws of the tuning steps.
    """
    chain_count, parameter_count = state.points.shape
    adapted_context = context
    history = []
    for step_number in count(1):
        # The knots must not depend on the chain's position, or the posterior would not be left invariant.
        knots = np.concatenate([_draw_knots(context, chain_count), _draw_knots(adapted_context, chain_count)])
        for column in range(parameter_count):
            state = _update_by_rejection(context, state, column, knots[..., column].T)
        if step_number <= context.tuning_step_count:
            history.append(state.points)
            if is_adaptation_step(context, step_number):
                adapted_context = replace(context, reference_samples=np.concatenate(discard_transient(history)))
                history = []
        yield state


def _draw_knots(context: SamplerContext, chain_count: int) -> np.ndarray:
    """Return a stratified sample of a normal distribution over the reference, of shape (knot, chain, parameter)."""
    strata = np.arange(_KNOTS_PER_REFERENCE)[:, None, None]
    variates = context.rng.random((_KNOTS_PER_REFERENCE, chain_count, len(context.prior.names)))
    standard_scores = special.ndtri((strata + variates) / _KNOTS_PER_REFERENCE)
    knots = context.reference_median + _KNOT_SCALE_FACTOR * context.reference_scale * standard_scores
    return np.clip(knots, -NORMAL_SPACE_LIMIT, NORMAL_SPACE_LIMIT)


def _update_by_rejection(context: SamplerContext, state: ChainState, column: int, knots: np.ndarray) -> ChainState:
    """Draw the parameter at `column` for every chain. `knots` has the shape (chain, knot)."""

    def evaluate_conditional(chain_indices: np.ndarray, values: np.ndarray) -> ChainState:
        points = state.points[chain_indices]
        points[:, column] = values
        return context.evaluate(points)

    pending = np.arange(len(knots))  # the indices of the chains that have no draw yet
    log_densities = evaluate_conditional(pending.repeat(knots.shape[1]), knots.ravel()).log_density.reshape(knots.shape)
    new_state = state.take(pending)
    for _ in range(_MAX_REJECTION_COUNT):
        hull = Hull(knots, log_densities)
        candidates = hull.draw(context.rng)
        proposals = evaluate_conditional(pending, candidates)
        new_excess = proposals.log_density - hull.evaluate(candidates)
        old_excess = state.log_density[pending] - hull.evaluate(state.points[pending, column])
        is_drawn = draw_acceptance_mask(context.rng, new_excess)
        log_ratio = np.maximum(new_excess, 0) - np.maximum(old_excess, 0)
        acceptance_mask = is_drawn & draw_acceptance_mask(context.rng, log_ratio)
        for values, proposed_values in zip(new_state, proposals, strict=True):
            values[pending[acceptance_mask]] = proposed_values[acceptance_mask]
        if is_drawn.all():
            break
        pending = pending[~is_drawn]
        knots = np.column_stack([knots, candidates])[~is_drawn]
        log_densities = np.column_stack([log_densities, proposals.log_density])[~is_drawn]
    return new_state


class Hull:
    """The piecewise-linear envelope of ARMS, for a batch of univariate log densities.

    `knots` and `log_densities` have the shape (row, knot). Between two knots the hull is max(their secant, min(the two
    neighbouring secants, extended)), which lies above a concave function. Beyond the outer knots, it extends the outer
    secants to ±NORMAL_SPACE_LIMIT.
    """

    def __init__(self, knots: np.ndarray, log_densities: np.ndarray) -> None:
        self._rows = np.arange(len(knots))
        order = self._rows[:, None], knots.argsort(axis=1)
        x = knots[order]
        y = _clamp_log_densities(log_densities[order])
        widths = np.diff(x)
        slopes = np.diff(y) / np.maximum(widths, _MIN_DIVISOR)
        slope_drops = np.maximum(slopes[:, :-1] - slopes[:, 1:], 0)  # at each inner knot; zero where it is convex
        left_drops = slope_drops[:, :-1]
        right_drops = slope_drops[:, 1:]

        # Each interval has one apex. Its position and its height above the secant are fractions of the width.
        apex_positions = np.empty_like(slopes)
        apex_positions[:, 0] = 0
        apex_positions[:, 1:-1] = right_drops / np.maximum(left_drops + right_drops, _MIN_SLOPE_CHANGE)
        apex_positions[:, -1] = 1
        apex_heights = np.empty_like(slopes)
        apex_heights[:, 0] = slope_drops[:, 0]
        apex_heights[:, 1:-1] = left_drops * apex_positions[:, 1:-1]
        apex_heights[:, -1] = slope_drops[:, -1]

        # The vertices are the lower limit, then knots and apexes alternately, and the upper limit.
        self._x, self._y = np.empty((2, len(x), 2 * x.shape[1] + 1))
        self._x[:, 1::2] = x
        self._y[:, 1::2] = y
        self._x[:, 2:-1:2] = np.minimum(x[:, :-1] + apex_positions * widths, x[:, 1:])
        self._y[:, 2:-1:2] = y[:, :-1] + (apex_positions * slopes + apex_heights) * widths
        for index, limit in ((0, -NORMAL_SPACE_LIMIT), (-1, NORMAL_SPACE_LIMIT)):
            self._x[:, index] = limit
            self._y[:, index] = y[:, index] + slopes[:, index] * (limit - x[:, index])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """Return the hull of each row at its element of `x`."""
        x0, x1, y0, y1 = self._get_endpoints((self._x[:, 1:-1] < x[:, None]).sum(axis=1))
        return y0 + (y1 - y0) * ((x - x0) / np.maximum(x1 - x0, _MIN_DIVISOR))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one value for each row from the density proportional to exp(hull), by inverse transform sampling."""
        widths = np.diff(self._x)
        drops = np.maximum(abs(np.diff(self._y)), _MIN_DIVISOR)
        maxima = np.where(widths > 0, np.maximum(self._y[:, :-1], self._y[:, 1:]), -np.inf)
        cumulative_mass = (widths * special.exprel(-drops) * np.exp(maxima - maxima.max(axis=1, keepdims=True))).cumsum(
            axis=1
        )
        segment_variates, position_variates = rng.random((2, len(self._rows)))
        segments = (cumulative_mass[:, :-1] <= (segment_variates * cumulative_mass[:, -1])[:, None]).sum(axis=1)
        x0, x1, y0, y1 = self._get_endpoints(segments)
        drop = drops[self._rows, segments]
        distance_from_maximum = -np.log1p(position_variates * np.expm1(-drop)) / drop * (x1 - x0)
        return np.where(y0 > y1, x0 + distance_from_maximum, x1 - distance_from_maximum)

    def _get_endpoints(self, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        start = self._rows, segments
        end = self._rows, segments + 1
        return self._x[start], self._x[end], self._y[start], self._y[end]


def _clamp_log_densities(log_densities: np.ndarray) -> np.ndarray:
    """Replace -inf by a finite value below the row's minimum, so that a secant can pass through it."""
    support_mask = log_densities > -np.inf
    if not support_mask.all():
        minima = np.where(support_mask, log_densities, np.inf).min(axis=1, keepdims=True)
        log_densities = np.where(support_mask, log_densities, np.nan_to_num(minima, posinf=0) - _ZERO_DENSITY_LOG_DROP)
    return np.maximum(log_densities, log_densities.max(axis=1, keepdims=True) - _MAX_LOG_DENSITY_RANGE)
