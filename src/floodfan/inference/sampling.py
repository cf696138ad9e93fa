"""Runs a sampler: for a fixed number of draws, or in rounds until it converges or exhausts its budget."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import getfullargspec
from itertools import chain, islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from floodfan.inference.diagnostics import MAX_RHAT, MIN_ESS, compute_ess, compute_rhat
from floodfan.inference.gibbs import NORMAL_SPACE_LIMIT, sample_arms, sample_gibbs
from floodfan.inference.metropolis import (
    sample_adaptive_metropolis,
    sample_metropolis,
    sample_metropolis_hastings,
    sample_mixture,
)
from floodfan.inference.posterior import Posterior
from floodfan.inference.protocols import (
    DEFAULT_METHOD,
    ChainState,
    LogDensity,
    NanLog,
    Prior,
    Sampler,
    SamplerContext,
    TargetDensity,
    broadcast_option,
    describe_values,
)
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress

DEFAULT_CHAIN_COUNT = 64
DEFAULT_MAX_MODEL_RUNS = 5_000_000
_MIN_CHAIN_COUNT = 4  # to run until converged
_MAX_CHAIN_COUNT = 2048
_MAX_TOTAL_DRAW_COUNT = 10_000_000  # over all chains
_MAX_MODEL_RUNS = 10**15
_MIN_RETAINED_DRAW_COUNT = 8  # per chain, so that split R-hat can compare its halves

_MAX_START_ATTEMPT_COUNT = 200
_MIN_CHAIN_COUNT_FOR_RANDOM_START = 64
_BOUND_START_POINT = 5  # in normal space, for a start on a bound of the prior, which is infinitely far away there

_MIN_ROUND_DRAW_COUNT = 125  # per chain
_MIN_ROUND_TOTAL_DRAW_COUNT = 2000
_ROUND_TUNING_STEP_COUNT = 50
_THINNING_SAFETY_FACTOR = 1.1
_THINNING_GROWTH_RANGE = 1.25, 1.75
_MAX_POOLED_ROUND_COUNT = 3
_DEFAULT_LOOKAHEAD = 2

_PARTICLE_COUNT = 2048
_TARGET_ESS_FRACTION = 0.5
_MIN_MOVES_PER_TEMPERATURE = 4  # with fewer, a narrow mode often loses all its particles
_MAX_MOVES_PER_TEMPERATURE = 6
_MIN_MOVED_FRACTION = 0.85  # of the particles, at each temperature
_REFINEMENT_ROUND_COUNT = 2
_REFINEMENT_RUN_COUNT = 16_384  # in each round
_MAX_MOVES_PER_REFINEMENT_ROUND = 16


class SamplingMethod(NamedTuple):
    title: Message
    sampler: Sampler
    uses_normal_space: bool = False
    initial_thinning: int = 4


SAMPLING_METHODS = {
    "mixture": SamplingMethod(Message("inference.method_mixture"), sample_mixture, uses_normal_space=True),
    "metropolis": SamplingMethod(Message("inference.method_metropolis"), sample_metropolis),
    "mh": SamplingMethod(Message("inference.method_mh"), sample_metropolis_hastings),
    "gibbs": SamplingMethod(Message("inference.method_gibbs"), sample_gibbs, initial_thinning=1),
    "arms": SamplingMethod(Message("inference.method_arms"), sample_arms, uses_normal_space=True, initial_thinning=1),
    "am": SamplingMethod(Message("inference.method_am"), sample_adaptive_metropolis),
}


@dataclass(frozen=True)
class SamplerConfig:
    """The validated arguments of `floodfan.sample`.

    With `draws`, each chain makes exactly that many, including `burn_in`. Without, the chains run until converged.
    `options` are the keyword arguments of the method's sampler.
    """

    method: str = DEFAULT_METHOD
    chains: int = DEFAULT_CHAIN_COUNT
    draws: int | None = None
    burn_in: int | None = None
    start: Any = None
    max_model_runs: int = DEFAULT_MAX_MODEL_RUNS
    options: Mapping[str, Any] = field(default_factory=dict)
    lookahead: int = _DEFAULT_LOOKAHEAD  # as in `SamplerContext`, while the chains run until converged
    particle_count: int = _PARTICLE_COUNT  # of the sequential Monte Carlo that starts the chains

    def __post_init__(self) -> None:
        self._validate_method()
        if self.draws:
            self._validate_count("chains", 1, _MAX_CHAIN_COUNT)
        else:
            self._validate_count("chains", _MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT, Message("inference.chains_hint"))
        self._validate_count("max_model_runs", 1, _MAX_MODEL_RUNS)
        if self.draws is None:
            if self.burn_in is not None:
                raise InputError(Message("inference.burn_in_without_draws"))
            if self.start is not None:
                raise InputError(Message("inference.start_without_draws"))
            return
        self._validate_count("draws", 2 * _MIN_RETAINED_DRAW_COUNT, _MAX_TOTAL_DRAW_COUNT // self.chains)
        if self.burn_in is not None:
            self._validate_count("burn_in", 0, self.draws - _MIN_RETAINED_DRAW_COUNT, Message("inference.burn_in_hint"))
        if self.max_model_runs != DEFAULT_MAX_MODEL_RUNS:
            raise InputError(Message("inference.max_model_runs_with_draws"))

    def _validate_method(self) -> None:
        if not isinstance(self.method, str) or self.method not in SAMPLING_METHODS:
            methods = list(SAMPLING_METHODS)
            raise InputError(Message("inference.method_unknown", method=str(self.method), methods=methods))
        options = getfullargspec(SAMPLING_METHODS[self.method].sampler).kwonlyargs
        unknown = [name for name in self.options if name not in options]
        if unknown and options:
            raise InputError(
                Message("inference.option_unknown", method=self.method, option=unknown[0], options=options)
            )
        if unknown:
            raise InputError(Message("inference.method_has_no_options", method=self.method, option=unknown[0]))

    def _validate_count(self, name: str, minimum: int, maximum: int, hint: Message | None = None) -> None:
        """Convert the field `name` to an int, so that a float such as 1e4 is accepted."""
        value: Any = getattr(self, name)
        if not (isinstance(value, Real) and minimum <= float(value) <= maximum and value % 1 == 0):
            parameters: dict[str, Any] = {"name": name, "minimum": minimum, "maximum": maximum, "value": repr(value)}
            if hint:
                raise InputError(Message("inference.count_invalid_with_hint", hint=hint, **parameters))
            raise InputError(Message("inference.count_invalid", **parameters))
        object.__setattr__(self, name, int(float(value)))


def sample_posterior(
    log_likelihood: LogDensity,
    prior: Prior,
    config: SamplerConfig,
    *,
    seed: int,
    progress: Progress = ignore_progress,
    nan_log: NanLog | None = None,
) -> Posterior:
    """Sample the posterior of `log_likelihood` and `prior`. Failed evaluations are added to `nan_log`."""
    from threadpoolctl import threadpool_limits  # reading the settings imports this module, but does not sample

    # The matrices are too small for BLAS threads to help, and the thread count could change the last bit of a sum.
    with threadpool_limits(1, "blas"):
        runner = _Runner(TargetDensity(prior, log_likelihood, nan_log), config, np.random.default_rng(seed), progress)
        if config.draws is None or config.method == DEFAULT_METHOD:
            runner.initialize_by_smc()
        return runner.sample_until_converged() if config.draws is None else runner.sample_fixed_length(config.draws)


def validate_sampler_config(prior: Prior, config: SamplerConfig) -> None:
    """Raise InputError for an invalid start or option before any model run, by one step on the prior alone."""
    if config.method != DEFAULT_METHOD or config.start is not None:
        target = TargetDensity(prior, lambda rows: np.zeros(len(rows)))
        runner = _Runner(target, config, np.random.default_rng(0), ignore_progress)
        next(runner.generate_draws(1, Message("inference.stage_sampling")))


class _Runner:
    """One run of a sampler. Points are in the method's space: normal space, or the parameters' own units."""

    def __init__(
        self, target: TargetDensity, config: SamplerConfig, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._target = target
        self._config = config
        self._progress = progress
        self._method = SAMPLING_METHODS[config.method]
        uses_normal_space = self._method.uses_normal_space
        evaluate = target.evaluate_in_normal_space if uses_normal_space else target.evaluate_in_parameter_space
        prior_samples = self._to_method_space(rng.standard_normal((_PARTICLE_COUNT, len(target.prior.names))))
        self._context = SamplerContext(rng, target.prior, evaluate, prior_samples)
        self._state = self._draw_initial_state() if config.start is None else self._evaluate_start()

    def initialize_by_smc(self) -> None:
        """Replace the reference samples, and the chains unless the user set their start, with posterior samples."""
        context = replace(self._context, evaluate=self._target.evaluate_in_normal_space)
        stage = Message("inference.stage_warm_up")
        particles, samples = run_tempered_smc(
            context, self._target.nan_log, lambda done: self._progress(stage, done), self._config.particle_count
        )
        self._context = replace(self._context, reference_samples=self._to_method_space(samples))
        if self._config.start is None:
            start_points = _select_start_points(context.rng, particles, self._config.chains)
            self._state = self._context.evaluate(self._to_method_space(start_points))

    def sample_fixed_length(self, draw_count: int) -> Posterior:
        burn_in = draw_count // 2 if self._config.burn_in is None else self._config.burn_in
        self._context = replace(self._context, tuning_step_count=burn_in)
        draws = list(self.generate_draws(draw_count, Message("inference.stage_sampling")))
        return self._build_posterior(draws, burn_in)

    def sample_until_converged(self) -> Posterior:
        """Run at least two rounds, each with proposals that are fitted to the earlier draws.

        The result is the longest sequence of the latest rounds that has converged. It omits earlier ones, in which a
        chain may have been stuck until the proposals were fitted again.
        """
        chain_count = self._config.chains
        is_default = self._config.method == DEFAULT_METHOD
        lookahead = self._config.lookahead if is_default else 0
        tuning_step_count = 0 if is_default else _ROUND_TUNING_STEP_COUNT
        self._context = replace(self._context, tuning_step_count=tuning_step_count, lookahead=lookahead)
        draw_count = max(_MIN_ROUND_DRAW_COUNT, _MIN_ROUND_TOTAL_DRAW_COUNT // chain_count)
        thinning = self._method.initial_thinning * max((1 + lookahead) // 2, 1)
        latest_rounds: deque[list[np.ndarray]] = deque(maxlen=_MAX_POOLED_ROUND_COUNT)
        round_number = 1
        while True:
            initial_run_count = self._target.model_run_count
            stage = Message("inference.stage_round", number=round_number)
            draws = list(self.generate_draws(draw_count, stage, tuning_step_count, thinning))
            latest_rounds.appendleft(draws)
            if round_number > 1:
                # Two rounds are the least evidence of convergence, so one alone must follow at least two others.
                for pooled_count in range(len(latest_rounds), 0 if round_number > 2 else 1, -1):
                    pooled_rounds = reversed(list(latest_rounds)[:pooled_count])
                    candidate = self._build_posterior(list(chain.from_iterable(pooled_rounds)), burn_in=0)
                    if candidate.converged:
                        return candidate
                    if pooled_count == 2:
                        posterior = candidate
                # A proposal outside the prior costs no model run, but the loop must end even if all are outside.
                run_count = self._target.model_run_count
                unthinned_cost = max((run_count - initial_run_count) / thinning, chain_count * draw_count)
                max_thinning = int((self._config.max_model_runs - run_count) / unthinned_cost)
                if max_thinning < thinning:
                    return posterior
                thinning = min(_increase_thinning(thinning, posterior), max_thinning)
            # A well-fitted mixture needs more samples than one round has.
            reference_samples = np.concatenate([self._context.reference_samples[::2], *draws])
            self._context = replace(self._context, reference_samples=reference_samples)
            round_number += 1

    def generate_draws(
        self, draw_count: int, stage: Message, skipped_step_count: int = 0, thinning: int = 1
    ) -> Iterator[np.ndarray]:
        """Yield the points, of shape (chain, parameter), of every `thinning`-th step after the skipped ones."""
        states = self._method.sampler(self._context, self._state, **self._config.options)
        states = islice(states, skipped_step_count + thinning - 1, skipped_step_count + thinning * draw_count, thinning)
        for draw_number, state in enumerate(states, 1):
            self._state = state
            self._progress(stage, draw_number / draw_count)
            yield state.points

    def _build_posterior(self, points_by_draw: list[np.ndarray], burn_in: int) -> Posterior:
        target = self._target
        values = np.stack(points_by_draw, axis=1)
        if self._method.uses_normal_space:
            is_at_limit = abs(values[:, burn_in:]).max(axis=(0, 1)) > NORMAL_SPACE_LIMIT - 1
            if is_at_limit.any():
                raise InputError(Message("inference.prior_too_narrow", name=target.prior.names[is_at_limit.argmax()]))
            values = target.prior.from_normal(values)
        burn_in_draws, draws = np.split(values, [burn_in], axis=1)
        return Posterior(
            prior=target.prior,
            log_likelihood=target.log_likelihood,
            method=self._config.method,
            has_adaptive_length=self._config.draws is None,
            burn_in_draws=burn_in_draws,
            draws=draws,
            rhat=compute_rhat(draws),
            ess=compute_ess(draws),
            model_runs=target.model_run_count,
            nan_count=target.nan_log.count,
            nan_examples=tuple(target.nan_log.examples),
        )

    def _to_method_space(self, normal_points: np.ndarray) -> np.ndarray:
        return normal_points if self._method.uses_normal_space else self._target.prior.from_normal(normal_points)

    def _draw_initial_state(self) -> ChainState:
        """Draw from the prior, because chains that share a start can agree by accident."""
        context = self._context
        shape = self._config.chains, len(context.prior.names)
        valid_points: list[np.ndarray] = []
        for _ in range(_MAX_START_ATTEMPT_COUNT):
            candidates = context.evaluate(self._to_method_space(context.rng.standard_normal(shape)))
            valid_points.extend(candidates.points[np.isfinite(candidates.log_density)])
            if len(valid_points) >= self._config.chains:
                break
        if not valid_points:
            raise InputError(self._target.nan_log.append_first_example(Message("inference.no_valid_start")))
        return context.evaluate(np.resize(valid_points, shape))

    def _evaluate_start(self) -> ChainState:
        prior = self._target.prior
        values = broadcast_option(self._config.start, prior.names, "start", row_count=self._config.chains)
        state = self._target.evaluate_in_parameter_space(values)
        invalid_rows = values[np.isinf(state.log_density)]
        if len(invalid_rows):
            start = describe_values(dict(zip(prior.names, invalid_rows[0], strict=True)))
            if np.isinf(state.log_prior).any():
                raise InputError(Message("inference.start_outside_prior", values=start))
            raise InputError(Message("inference.start_likelihood_zero", values=start))
        if not self._method.uses_normal_space:
            return state
        points = np.nan_to_num(prior.to_normal(values), neginf=-_BOUND_START_POINT, posinf=_BOUND_START_POINT)
        return self._context.evaluate(points)


def _select_start_points(rng: np.random.Generator, particles: np.ndarray, chain_count: int) -> np.ndarray:
    """Few chains are selected by farthest-point sampling, because a random choice might put them all in one mode."""
    if chain_count >= _MIN_CHAIN_COUNT_FOR_RANDOM_START:
        return rng.choice(particles, chain_count, replace=False)
    standardized = particles / particles.std(axis=0)
    min_distances = np.full(len(particles), np.inf)
    indices = [0]
    for _ in range(chain_count - 1):
        min_distances = np.minimum(min_distances, ((standardized - standardized[indices[-1]]) ** 2).sum(axis=1))
        indices.append(int(np.argmax(min_distances)))
    return particles[indices]


def _increase_thinning(thinning: int, posterior: Posterior) -> int:
    """R-hat - 1 is about inversely proportional to the chain length, and the ESS is proportional to it."""
    required_growth = max((posterior.rhat.max() - 1) / (MAX_RHAT - 1), MIN_ESS / posterior.ess.min())
    return math.ceil(thinning * float(np.clip(_THINNING_SAFETY_FACTOR * required_growth, *_THINNING_GROWTH_RANGE)))


def run_tempered_smc(
    context: SamplerContext,
    nan_log: NanLog,
    report_progress: Callable[[float], None],
    particle_count: int = _PARTICLE_COUNT,
) -> tuple[np.ndarray, np.ndarray]:
    """Move particles from the prior to the posterior, which finds its modes and their weights.

    This is sequential Monte Carlo with adaptive tempering (Del Moral et al.): the target is prior x likelihood ** β,
    and β rises from 0 to 1. `context.evaluate` works in normal space. Return the final particles, and the larger sample
    of points that they visited at the posterior, both of shape (row, parameter).
    """
    parameter_count = len(context.prior.names)
    particles = context.evaluate(context.rng.standard_normal((particle_count, parameter_count)))
    if np.isfinite(particles.log_likelihood).sum() <= parameter_count:
        raise InputError(nan_log.append_first_example(Message("inference.likelihood_zero_in_prior")))
    beta = 0.0
    while beta < 1:
        particles, beta = _advance_tempering(context, particles, beta)
        report_progress(beta / 2)
    move_count = int(np.clip(_REFINEMENT_RUN_COUNT // particle_count, 2, _MAX_MOVES_PER_REFINEMENT_ROUND))
    visited_points = [particles.points]
    for round_number in range(1, _REFINEMENT_ROUND_COUNT + 1):
        moves = sample_mixture(replace(context, reference_samples=np.concatenate(visited_points)), particles)
        states = list(islice(moves, 1, move_count, 2))
        particles = states[-1]
        visited_points += [state.points for state in states]
        report_progress((1 + round_number / _REFINEMENT_ROUND_COUNT) / 2)
    return particles.points, np.concatenate(visited_points[1:])


def _advance_tempering(context: SamplerContext, particles: ChainState, beta: float) -> tuple[ChainState, float]:
    """Increase `beta` until the ESS of the weights falls to its target, resample systematically, and move."""
    from scipy.optimize import brentq  # slow to import, and reading the settings imports this module

    particle_count = len(particles.points)
    particles = particles.take(np.isfinite(particles.log_likelihood))
    relative_log_likelihood = particles.log_likelihood - particles.log_likelihood.max()

    def compute_ess_excess(increment: float) -> float:
        weights = np.exp(increment * relative_log_likelihood)
        return weights.mean() ** 2 / (weights**2).mean() - _TARGET_ESS_FRACTION

    if compute_ess_excess(1 - beta) >= 0:
        new_beta = 1.0
    else:
        new_beta = beta + brentq(compute_ess_excess, 0, 1 - beta, xtol=1e-300, rtol=1e-3, maxiter=999)
    cumulative_weights = np.exp((new_beta - beta) * relative_log_likelihood).cumsum()
    positions = (context.rng.random() + np.arange(particle_count)) / particle_count * cumulative_weights[-1]
    particles = particles.take(cumulative_weights.searchsorted(positions))
    tempered_context = replace(
        context,
        reference_samples=particles.points,
        evaluate=lambda points: _temper_likelihood(context.evaluate(points), new_beta),
    )
    moves = sample_mixture(tempered_context, _temper_likelihood(particles, new_beta))
    resampled_points = particles.points
    for particles in islice(moves, _MIN_MOVES_PER_TEMPERATURE - 1, _MAX_MOVES_PER_TEMPERATURE):
        if (particles.points != resampled_points).any(axis=1).mean() >= _MIN_MOVED_FRACTION:
            break
    return _temper_likelihood(particles, 1 / new_beta), new_beta


def _temper_likelihood(state: ChainState, beta: float) -> ChainState:
    return state._replace(log_likelihood=beta * state.log_likelihood)
