"""The Metropolis-Hastings samplers, which update all parameters together.

With π the posterior density and q the proposal density, each accepts a move from θ to θ' with the probability
min(1, π(θ') q(θ | θ') / (π(θ) q(θ' | θ))). They differ in q. In formulas, d is the number of parameters.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from floodfan.inference.priors import build_independent_prior
from floodfan.inference.protocols import (
    ChainState,
    Prior,
    SamplerContext,
    broadcast_positive_option,
    validate_parameter_names,
)
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

# For a normal posterior, the best random-walk step is OPTIMAL_STEP_SCALE / √d standard deviations. Its acceptance rate
# is 0.44 for d = 1, and tends to 0.234 as d grows.
OPTIMAL_STEP_SCALE = 2.4
_ASYMPTOTIC_ACCEPTANCE_RATE = 0.234
_UNIVARIATE_ACCEPTANCE_EXCESS = 0.206
_JUMP_PROBABILITY = 0.1
# The Robbins-Monro gain at tuning step n is _GAIN_SCALE / (n + _GAIN_OFFSET) ** _GAIN_EXPONENT.
_GAIN_SCALE = 3
_GAIN_OFFSET = 5
_GAIN_EXPONENT = 0.6
_ADAPTATION_STEPS = frozenset(50 * 2**exponent for exponent in range(30))
_ADAPTATION_END_FRACTION = 0.8  # of the tuning steps; the rest let the step size converge

_SUPPORT_CHECK_LIMIT = 4.0  # a proposal must cover the prior up to this far in normal space

_INITIAL_STEPS_PER_PARAMETER = 100
_RELATIVE_EPSILON = 1e-9  # of each variance

_DEGREES_OF_FREEDOM = 10.0
_SAMPLES_PER_COMPONENT_AND_PARAMETER = 40
_TAIL_SAMPLES_PER_COMPONENT_AND_PARAMETER = 6
_MAX_COMPONENT_COUNT = 12  # in each fit
_BULK_FIT_COUNT = 2
_TAIL_QUANTILE = 0.94  # of each of the two scores that select the tails
_TAIL_WEIGHT = 0.2
_EM_ITERATION_COUNT = 9
_MAX_EM_SAMPLE_COUNT = 8192
_EM_JITTER = 1e-12
_EM_CHUNK_SIZE = 256  # the arrays of this many samples stay in the CPU cache
_CRANK_NICOLSON_STEP_SIZES = np.array([1.0, 1.0, 1.0, 0.8, 0.6, 0.45, 0.3, 0.15])  # equally likely
_LOCAL_STEP_SIZES = np.array([0.6, 0.45, 0.45, 0.3, 0.3, 0.15])  # for a step that independent draws follow

type Proposal = Callable[[np.random.Generator, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps values of shape (chain, parameter) to new ones, and to log q(old | new) - log q(new | old) for each chain."""


def draw_acceptance_mask(rng: np.random.Generator, log_ratio: np.ndarray) -> np.ndarray:
    """Apply the Metropolis rule: each element is true with the probability min(1, exp(`log_ratio`))."""
    return log_ratio > -rng.standard_exponential(log_ratio.shape)


def sample_metropolis(context: SamplerContext, state: ChainState, *, step: Any = None) -> Iterator[ChainState]:
    """Random-walk Metropolis (Metropolis et al. 1953): q is normal and symmetric, so it cancels.

    `step` is the standard deviation of q, by parameter. If it is None, the covariance and each chain's step size are
    tuned, and some proposals include a differential evolution jump.
    """
    chain_count, parameter_count = state.points.shape
    is_tuned = step is None
    if is_tuned:
        covariance = context.reference_covariance
        initial_step_sizes = np.full(chain_count, OPTIMAL_STEP_SCALE / np.sqrt(parameter_count))
    else:
        covariance = np.diag(broadcast_positive_option(step, context.prior.names, "step") ** 2)
        initial_step_sizes = np.ones(chain_count)
    cholesky_factor = np.linalg.cholesky(covariance)
    step_sizes = initial_step_sizes
    history = []
    for step_number in count(1):
        increments = step_sizes[:, None] * context.rng.standard_normal(state.points.shape) @ cholesky_factor.T
        jumps = draw_differential_evolution_jumps(context, chain_count) if is_tuned else 0
        proposals = context.evaluate(state.points + increments + jumps)
        acceptance_mask = draw_acceptance_mask(context.rng, proposals.log_density - state.log_density)
        state = state.apply_proposals(proposals, acceptance_mask)
        if is_tuned and step_number <= context.tuning_step_count:
            history.append(state.points)
            step_sizes = step_sizes * compute_step_multipliers(acceptance_mask, parameter_count, len(history))
            if is_adaptation_step(context, step_number):
                covariance = estimate_within_chain_covariance(np.array(discard_transient(history)), covariance)
                cholesky_factor = np.linalg.cholesky(covariance)
                step_sizes = initial_step_sizes
                history = []
        yield state


def is_adaptation_step(context: SamplerContext, step_number: int) -> bool:
    """Return whether to refit the proposal to the latest draws after the step `step_number`, counted from 1."""
    return step_number in _ADAPTATION_STEPS and step_number < _ADAPTATION_END_FRACTION * context.tuning_step_count


def discard_transient(history: list[np.ndarray]) -> list[np.ndarray]:
    """Return `history` without its first third, which still depends on the previous proposal."""
    return history[len(history) // 3 :]


def draw_differential_evolution_jumps(context: SamplerContext, chain_count: int) -> np.ndarray:
    """Return symmetric increments of shape (`chain_count`, parameter), which are zero for most chains.

    The others are the difference of two reference samples, which can move a chain to another mode.
    """
    samples = context.reference_samples
    first, second = samples[context.rng.integers(len(samples), size=(2, chain_count))]
    return (first - second) * (context.rng.random((chain_count, 1)) < _JUMP_PROBABILITY)


def compute_step_multipliers(acceptance_mask: np.ndarray, parameter_count: int, step_number: int) -> np.ndarray:
    """Return the Robbins-Monro update of each chain's step size: exp(gain x (accepted - target acceptance rate)).

    The target allows for the differential evolution jumps, which are nearly always rejected.
    """
    optimal_rate = _ASYMPTOTIC_ACCEPTANCE_RATE + _UNIVARIATE_ACCEPTANCE_EXCESS / parameter_count
    target_rate = optimal_rate * (1 - _JUMP_PROBABILITY)
    return np.exp(_GAIN_SCALE * (acceptance_mask - target_rate) / (step_number + _GAIN_OFFSET) ** _GAIN_EXPONENT)


def estimate_within_chain_covariance(history: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Return the covariance of `history`, of shape (step, chain, parameter), about each chain's own mean.

    Its diagonal is inflated if few moves were accepted. With fewer than 2d, `fallback` is returned.
    """
    parameter_count = history.shape[-1]
    move_count = np.count_nonzero(np.diff(history[..., 0], axis=0))
    if move_count < 2 * parameter_count:
        return fallback
    covariance = np.atleast_2d(np.cov((history - history.mean(axis=0)).reshape(-1, parameter_count).T))
    return covariance + np.diag(np.diag(covariance)) * parameter_count / move_count


def sample_metropolis_hastings(
    context: SamplerContext, state: ChainState, *, proposal: Proposal | Mapping[str, Any] | None = None
) -> Iterator[ChainState]:
    """Metropolis-Hastings (Hastings 1970), with any q.

    `proposal` is a `Proposal`, or a distribution by parameter for an independence sampler. By default, q is the prior.
    """
    if not callable(proposal):
        distribution = context.prior if proposal is None else _build_proposal_prior(proposal, context.prior, state)
        proposal = _build_independence_proposal(distribution)
    while True:
        points, log_hastings_ratio = proposal(context.rng, state.points.copy())
        if np.shape(points) != state.points.shape or np.shape(log_hastings_ratio) not in ((), (len(points),)):
            raise InputError(Message("inference.proposal_shape_invalid"))
        proposals = context.evaluate(np.asarray(points, float))
        with np.errstate(invalid="ignore"):  # outside the prior, the Hastings ratio may be infinite too
            log_ratio = proposals.log_density - state.log_density + log_hastings_ratio
            acceptance_mask = draw_acceptance_mask(context.rng, log_ratio)
        state = state.apply_proposals(proposals, acceptance_mask)
        yield state


def _build_independence_proposal(distribution: Prior) -> Proposal:
    def propose_points(rng: np.random.Generator, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        new_points = distribution.from_normal(rng.standard_normal(points.shape))
        log_reverse, log_forward = distribution.log_density(np.concatenate([points, new_points])).reshape(2, -1)
        return new_points, log_reverse - log_forward

    return propose_points


def _build_proposal_prior(distributions: Mapping[str, Any], prior: Prior, initial_state: ChainState) -> Prior:
    names = build_independent_prior(distributions, "proposal").names
    validate_parameter_names(names, prior.names, "proposal", require_all=True)
    distribution = build_independent_prior({name: distributions[name] for name in prior.names})
    # The chains would converge to a truncated posterior, which no diagnostic can detect.
    tail_points = np.outer([-_SUPPORT_CHECK_LIMIT, _SUPPORT_CHECK_LIMIT], np.ones(len(prior.names)))
    required_values = np.vstack([initial_state.points, prior.from_normal(tail_points)])
    if not np.isfinite(distribution.log_density(required_values)).all():
        raise InputError(Message("inference.proposal_support_too_narrow"))
    return distribution


def sample_adaptive_metropolis(
    context: SamplerContext,
    state: ChainState,
    *,
    initial_variance: Any = None,
    adapt_after: int | None = None,
    epsilon: Any = None,
) -> Iterator[ChainState]:
    """Adaptive Metropolis (Haario, Saksman and Tamminen 2001): each chain proposes from N(θ_i, C_i).

    C_i = C_0 for i ≤ `adapt_after`, and then 2.4² / d x (Cov(θ_0 … θ_{i-1}) + `epsilon` I).
    `initial_variance` is the diagonal of C_0. It and `epsilon` have a value by parameter.
    """
    names = context.prior.names
    chain_count, parameter_count = state.points.shape
    if adapt_after is None:
        adapt_after = _INITIAL_STEPS_PER_PARAMETER * parameter_count
    if not isinstance(adapt_after, Integral) or adapt_after < 2:
        raise InputError(Message("inference.adapt_after_invalid", value=str(adapt_after)))
    if initial_variance is None:
        initial_covariance = context.reference_covariance / parameter_count
    else:
        initial_covariance = np.diag(broadcast_positive_option(initial_variance, names, "initial_variance"))
    if epsilon is None:
        regularizer = np.diag(_RELATIVE_EPSILON * context.reference_scale**2)
    else:
        regularizer = np.diag(broadcast_positive_option(epsilon, names, "epsilon"))

    cholesky_factor = np.linalg.cholesky(initial_covariance)
    mean = state.points
    covariance = np.zeros((chain_count, parameter_count, parameter_count))
    for step_number in count(1):
        if step_number > adapt_after:
            cholesky_factor = np.linalg.cholesky(OPTIMAL_STEP_SCALE**2 / parameter_count * (covariance + regularizer))
        increments = (cholesky_factor @ context.rng.standard_normal((chain_count, parameter_count, 1)))[..., 0]
        proposals = context.evaluate(state.points + increments)
        acceptance_mask = draw_acceptance_mask(context.rng, proposals.log_density - state.log_density)
        state = state.apply_proposals(proposals, acceptance_mask)
        mean, covariance = update_moments(mean, covariance, state.points, step_number)
        yield state


def update_moments(
    mean: np.ndarray, covariance: np.ndarray, draw: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each chain's mean and covariance of draws 0 to `index`, given those of the draws before `draw`.

    With δ = θ_i - m_{i-1}: m_i = m_{i-1} + δ / (i + 1), and C_i = (i - 1) / i x C_{i-1} + δ δᵀ / (i + 1). This is
    Haario's recursion with its three outer products merged into one, which loses no digits to cancellation.
    """
    deviation = draw - mean
    outer_product = deviation[:, :, None] * deviation[:, None, :]
    return mean + deviation / (index + 1), (index - 1) / index * covariance + outer_product / (index + 1)


class MixtureEvaluation(NamedTuple):
    log_density: np.ndarray  # (point,), up to a constant
    responsibilities: np.ndarray  # (point, component): the probability of each component, given the point
    squared_distances: np.ndarray  # (point, component): Mahalanobis


class StudentMixture:
    """A mixture of multivariate Student t distributions: a cheap approximation of a posterior, with heavier tails.

    The shapes of `weights`, `means` and `scale_matrices` are (component,), (component, d) and (component, d, d).
    """

    def __init__(self, weights: np.ndarray, means: np.ndarray, scale_matrices: np.ndarray) -> None:
        self.weights = weights
        self.means = means
        self.scale_matrices = scale_matrices
        self.cholesky_factors = np.linalg.cholesky(scale_matrices)
        inverse_factors = np.linalg.inv(self.cholesky_factors)
        # One matrix product whitens a batch for every component, with a last coordinate of 1 for the means.
        offsets = -np.matvec(inverse_factors, means)[..., None]
        self._whitening_matrix = np.concatenate(np.concatenate([inverse_factors, offsets], axis=2))
        half_log_determinants = np.log(np.diagonal(self.cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
        self._log_coefficients = (np.log(weights) - half_log_determinants)[:, None]

    def evaluate(self, points: np.ndarray) -> MixtureEvaluation:
        """Evaluate `points` of shape (point, d)."""
        # The points are on the last axis, along which NumPy vectorizes.
        whitened = self._whitening_matrix @ np.vstack([points.T, np.ones(len(points))])
        whitened = whitened.reshape(*self.means.shape, len(points))
        squared_distances = np.einsum("kdn,kdn->kn", whitened, whitened)
        exponent = (_DEGREES_OF_FREEDOM + points.shape[1]) / 2
        log_terms = self._log_coefficients - exponent * np.log(_DEGREES_OF_FREEDOM + squared_distances)
        max_log_term = log_terms.max(axis=0)
        terms = np.exp(log_terms - max_log_term)
        total = terms.sum(axis=0)
        return MixtureEvaluation(max_log_term + np.log(total), (terms / total).T, squared_distances.T)


def fit_mixture(rng: np.random.Generator, samples: np.ndarray) -> StudentMixture:
    """Fit a mixture to `samples` of shape (sample, d): the mean of several fits to all of them, and one to their tails.

    A chain stays long wherever the mixture is too low. One fit leaves such gaps between its components, and gives none
    to a curved ridge or a small mode.
    """
    covariance = np.atleast_2d(np.cov(samples.T)) + _EM_JITTER * np.eye(samples.shape[1])
    fits = [_run_em(rng, samples, covariance, _SAMPLES_PER_COMPONENT_AND_PARAMETER) for _ in range(_BULK_FIT_COUNT)]
    max_standard_scores = (abs(samples - samples.mean(axis=0)) / np.sqrt(covariance.diagonal())).max(axis=1)
    scores = np.array([max_standard_scores, -fits[0].evaluate(samples).log_density])
    tail_samples = samples[(scores >= np.quantile(scores, _TAIL_QUANTILE, axis=1, keepdims=True)).any(axis=0)]
    tail_covariance = (covariance + np.cov(tail_samples.T)) / 2
    fits.append(_run_em(rng, tail_samples, tail_covariance, _TAIL_SAMPLES_PER_COMPONENT_AND_PARAMETER))
    fit_weights = [(1 - _TAIL_WEIGHT) / _BULK_FIT_COUNT] * _BULK_FIT_COUNT + [_TAIL_WEIGHT]
    return StudentMixture(
        weights=np.concatenate([weight * fit.weights for weight, fit in zip(fit_weights, fits, strict=True)]),
        means=np.concatenate([fit.means for fit in fits]),
        scale_matrices=np.concatenate([fit.scale_matrices for fit in fits]),
    )


def _run_em(
    rng: np.random.Generator, samples: np.ndarray, covariance: np.ndarray, samples_per_component_and_parameter: int
) -> StudentMixture:
    """Fit a mixture by expectation-maximization, from random means.

    Each scale matrix is shrunk towards `covariance`, with the weight of d / 2 samples, so none can collapse.
    """
    samples = rng.permutation(samples)[:_MAX_EM_SAMPLE_COUNT]
    sample_count, parameter_count = samples.shape
    component_count = sample_count // (samples_per_component_and_parameter * parameter_count)
    component_count = int(np.clip(component_count, 1, _MAX_COMPONENT_COUNT))
    mixture = StudentMixture(
        weights=np.full(component_count, 1 / component_count),
        means=samples[:component_count],
        scale_matrices=np.stack([covariance] * component_count),
    )
    pseudo_count = parameter_count / 2
    center = samples.mean(axis=0)
    for _ in range(_EM_ITERATION_COUNT):
        counts, moments = _sum_moments(mixture, samples, center)
        counts += pseudo_count
        offsets = moments[:, 0, 1:] / moments[:, 0, :1]
        scatter_matrices = moments[:, 1:, 1:] - offsets[:, :, None] * moments[:, :1, 1:]
        scale_matrices = (scatter_matrices + pseudo_count * covariance) / counts[:, None, None]
        mixture = StudentMixture(counts / counts.sum(), center + offsets, scale_matrices)
    return mixture


def _sum_moments(mixture: StudentMixture, samples: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's total responsibility, and its weighted sum of z zᵀ, with z = (1, sample - `center`)."""
    component_count, parameter_count = mixture.means.shape
    counts = np.zeros(component_count)
    moments = np.zeros((component_count, parameter_count + 1, parameter_count + 1))
    for start in range(0, len(samples), _EM_CHUNK_SIZE):
        chunk = samples[start : start + _EM_CHUNK_SIZE]
        _, responsibilities, squared_distances = mixture.evaluate(chunk)
        weights = responsibilities * (_DEGREES_OF_FREEDOM + parameter_count) / (_DEGREES_OF_FREEDOM + squared_distances)
        z = np.vstack([np.ones(len(chunk)), (chunk - center).T])
        counts += responsibilities.sum(axis=0)
        moments += (((weights.T + _EM_JITTER)[:, None] * z).reshape(-1, len(chunk)) @ z.T).reshape(moments.shape)
    return counts, moments


def sample_mixture(context: SamplerContext, state: ChainState) -> Iterator[ChainState]:
    """Metropolis-Hastings in normal space, with proposals that leave a fitted `StudentMixture` g invariant.

    A proposal is θ' = μ + √(1 - β²) (θ - μ) + β ε, where μ is the mean of a component and ε is its noise. With the step
    size β = 1 it is an independent draw from g, and can reach another mode. With β < 1 it is a t-preconditioned
    Crank-Nicolson move within the chain's own component, which lets a chain leave a region that g covers badly.
    Both are reversible with respect to g, so both are accepted on the ratio of π / g.

    Independent draws do not depend on the chain. So `context.lookahead` of them can follow each local move, and
    share its batch of model runs, which lets a few long chains run as efficiently as many short ones.
    """
    mixture = fit_mixture(context.rng, context.reference_samples)
    current = mixture.evaluate(state.points)
    chain_count = len(state.points)
    step_size_choices = _LOCAL_STEP_SIZES if context.lookahead else _CRANK_NICOLSON_STEP_SIZES
    rows = np.arange((2 + context.lookahead) * chain_count).reshape(-1, chain_count)  # the chains, then each proposal
    step_sizes = np.ones(rows[1:].size)
    while True:
        step_sizes[:chain_count] = step_size_choices[context.rng.integers(len(step_size_choices), size=chain_count)]
        proposals = context.evaluate(_propose_from_mixture(context.rng, mixture, state.points, current, step_sizes))
        candidates = ChainState(*map(np.concatenate, zip(state, proposals, strict=True)))
        evaluation = MixtureEvaluation(
            *map(np.concatenate, zip(current, mixture.evaluate(proposals.points), strict=True))
        )
        log_weights = candidates.log_density - evaluation.log_density
        indices = rows[0]
        for proposed_indices in rows[1:]:
            acceptance_mask = draw_acceptance_mask(context.rng, log_weights[proposed_indices] - log_weights[indices])
            indices = np.where(acceptance_mask, proposed_indices, indices)
            state = candidates.take(indices)
            yield state
        current = MixtureEvaluation(*(values[indices] for values in evaluation))


def _propose_from_mixture(
    rng: np.random.Generator,
    mixture: StudentMixture,
    points: np.ndarray,
    evaluation: MixtureEvaluation,
    step_sizes: np.ndarray,
) -> np.ndarray:
    """Return a proposal for each of `step_sizes`, which cycle through the chains at `points`."""
    chain_count, parameter_count = points.shape
    chains = np.arange(len(step_sizes)) % chain_count
    is_local = step_sizes < 1
    probabilities = np.where(is_local[:, None], evaluation.responsibilities[chains], mixture.weights)
    components = (probabilities[:, :-1].cumsum(axis=1) < rng.random((len(chains), 1))).sum(axis=1)
    # A t variate is a normal one with a random variance. A local move draws that variance given the chain's position.
    squared_distances = evaluation.squared_distances[chains, components]
    chi_square = rng.chisquare(_DEGREES_OF_FREEDOM + is_local * parameter_count)
    variances = (_DEGREES_OF_FREEDOM + is_local * squared_distances) / chi_square
    noise = np.matvec(mixture.cholesky_factors[components], rng.standard_normal((len(chains), parameter_count)))
    means = mixture.means[components]
    autocorrelations = np.sqrt(1 - step_sizes**2)
    noise_scales = step_sizes * np.sqrt(variances)
    return means + autocorrelations[:, None] * (points[chains] - means) + noise_scales[:, None] * noise
