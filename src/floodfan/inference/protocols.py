"""The interface between a model and the samplers: its prior, its density, and the state of the chains."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

DEFAULT_METHOD = "mixture"
MAX_NAN_EXAMPLE_COUNT = 10
NORMAL_IQR = 1.349  # the interquartile range of the standard normal distribution
_MIN_SCALE = 1e-150  # its square is still a positive float
_MAX_STANDARD_SCORE = 5
_COVARIANCE_JITTER = 1e-9

type LogDensity = Callable[[np.ndarray], np.ndarray]
"""Maps values of shape (row, parameter) to log densities of shape (row,)."""

type NanExample = dict[str, float]


class Prior(Protocol):
    """A prior distribution. Parameters are the last axis of every array, in the order of `names`.

    In *normal space* the prior is standard normal, so every parameter is unbounded and has the same scale.
    """

    names: tuple[str, ...]

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        """Transform `points` in normal space to parameter values."""

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        """Transform parameter `values` to points in normal space."""

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """Return the log density of each row of parameter `values`; -inf outside the support."""


class ChainState(NamedTuple):
    """The current position of every chain."""

    points: np.ndarray  # (chain, parameter)
    log_prior: np.ndarray  # (chain,)
    log_likelihood: np.ndarray  # (chain,)

    @property
    def log_density(self) -> np.ndarray:
        return self.log_prior + self.log_likelihood

    def take(self, indices: np.ndarray) -> ChainState:
        """Return a copy of the chains that `indices`, or a boolean mask, selects."""
        return ChainState(*(values[indices] for values in self))

    def apply_proposals(self, proposals: ChainState, acceptance_mask: np.ndarray) -> ChainState:
        """Return a state that has `proposals` where `acceptance_mask` is true, and this state elsewhere."""
        return ChainState(
            *(np.where(acceptance_mask, new.T, old.T).T for new, old in zip(proposals, self, strict=True))
        )


@dataclass(frozen=True)
class SamplerContext:
    """The inputs that every sampler receives."""

    rng: np.random.Generator
    prior: Prior
    evaluate: Callable[[np.ndarray], ChainState]  # runs the model once, on a batch of points
    reference_samples: np.ndarray  # (sample, parameter), to scale proposals by: from the posterior, or else the prior
    tuning_step_count: int = 0  # these first steps are discarded, so a sampler may adapt in them
    lookahead: int = 0  # the steps of the default sampler whose proposals are evaluated in one batch

    @cached_property
    def reference_median(self) -> np.ndarray:
        return np.median(self.reference_samples, axis=0)

    @cached_property
    def reference_scale(self) -> np.ndarray:
        """Standard deviations estimated from the interquartile range, because a prior may have heavy tails."""
        upper_quartile, lower_quartile = np.quantile(self.reference_samples, [0.75, 0.25], axis=0)
        return np.maximum((upper_quartile - lower_quartile) / NORMAL_IQR, _MIN_SCALE)

    @cached_property
    def reference_covariance(self) -> np.ndarray:
        """The positive definite covariance of the winsorized `reference_samples`."""
        scale = self.reference_scale
        standard_scores = (self.reference_samples - self.reference_median) / scale
        standard_scores = np.clip(standard_scores, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        return (np.cov(standard_scores.T) + _COVARIANCE_JITTER * np.eye(len(scale))) * np.outer(scale, scale)


class Sampler(Protocol):
    """Advances all chains as one batch, and yields their state after each step, indefinitely.

    The options of a method are its keyword-only parameters.
    """

    def __call__(self, context: SamplerContext, state: ChainState) -> Iterator[ChainState]: ...


@dataclass
class NanLog:
    """The evaluations of a likelihood that returned NaN or +inf."""

    count: int = 0
    examples: list[NanExample] = field(default_factory=list)  # the parameter values of the first ones

    def record(self, names: Sequence[str], rows: np.ndarray) -> None:
        """Add failed evaluations, whose `rows` have the shape (evaluation, parameter)."""
        self.count += len(rows)
        for row in rows[: MAX_NAN_EXAMPLE_COUNT - len(self.examples)].tolist():
            self.examples.append(dict(zip(names, row, strict=True)))

    def append_first_example(self, message: Message) -> Message:
        """Return `message`, followed by the parameter values of the first failed evaluation if there is one."""
        if not self.examples:
            return message
        return Message("inference.with_nan_example", message=message, values=describe_values(self.examples[0]))


def describe_values(values: Mapping[str, float]) -> list[Message]:
    """Return `name = value` for each parameter."""
    return [Message("inference.parameter_value", name=name, value=float(value)) for name, value in values.items()]


def describe_nan_runs(count: int, examples: Sequence[NanExample]) -> Message:
    """Return the warning about `count` failed evaluations. A scheme of format 1 has no `examples`."""
    if not examples:
        return Message("inference.nan_runs", count=count)
    return Message("inference.nan_runs_with_example", count=count, values=describe_values(examples[0]))


class TargetDensity:
    """The unnormalized posterior density, with a count of model runs.

    The model is never run outside the prior. A likelihood of NaN or +inf is logged, and treated as zero.
    """

    def __init__(self, prior: Prior, log_likelihood: LogDensity, nan_log: NanLog | None = None) -> None:
        self.prior = prior
        self.log_likelihood = log_likelihood
        self.nan_log = nan_log or NanLog()
        self.model_run_count = 0

    def evaluate_in_parameter_space(self, values: np.ndarray) -> ChainState:
        """Evaluate parameter `values` of shape (row, parameter)."""
        log_prior = self.prior.log_density(values)
        support_mask = np.isfinite(log_prior)
        return ChainState(values, np.where(support_mask, log_prior, -np.inf), self._run_model(values, support_mask))

    def evaluate_in_normal_space(self, points: np.ndarray) -> ChainState:
        """Evaluate `points` of shape (row, parameter), whose prior is standard normal."""
        values = self.prior.from_normal(points)
        log_prior = -0.5 * np.einsum("ij,ij->i", points, points)
        return ChainState(points, log_prior, self._run_model(values, np.isfinite(values).all(axis=1)))

    def _run_model(self, values: np.ndarray, support_mask: np.ndarray) -> np.ndarray:
        log_likelihoods = np.full(len(values), -np.inf)
        rows = values[support_mask]
        if len(rows):
            result = np.asarray(self.log_likelihood(rows), float)
            if result.shape not in ((len(rows),), (len(rows), 1)):
                raise InputError(
                    Message("inference.likelihood_shape_invalid", row_count=len(rows), shape=str(result.shape))
                )
            log_likelihoods[support_mask] = result.ravel()
        failure_mask = ~(log_likelihoods < np.inf)
        log_likelihoods[failure_mask] = -np.inf
        self.model_run_count += len(rows)
        self.nan_log.record(self.prior.names, values[failure_mask])
        return log_likelihoods


def broadcast_option(value: Any, names: tuple[str, ...], option: str, *, row_count: int = 1) -> np.ndarray:
    """Return the `value` of the sampler option `option` as an array of shape (`row_count`, parameter).

    `value` is a scalar, a value for each of `names` by position or by name, or `row_count` rows of those.
    """
    is_keyed = isinstance(value, Mapping | pd.Series | pd.DataFrame)
    if is_keyed:
        validate_parameter_names(list(value.keys()), names, option, require_all=True)
    try:
        if is_keyed:
            value = np.column_stack(np.broadcast_arrays(*(np.atleast_1d(value[name]) for name in names)))
        values = np.broadcast_to(np.asarray(value, float), (row_count, len(names)))
    except TypeError, ValueError:
        values = np.array(np.nan)
    if np.isfinite(values).all():
        return values.copy()
    if row_count > 1:
        raise InputError(Message("inference.option_rows_invalid", option=option, names=list(names), rows=row_count))
    raise InputError(Message("inference.option_values_invalid", option=option, names=list(names)))


def broadcast_positive_option(value: Any, names: tuple[str, ...], option: str) -> np.ndarray:
    """Return `value` as by `broadcast_option`, with the shape (parameter,). Every element must be positive."""
    values = broadcast_option(value, names, option)[0]
    if (values <= 0).any():
        raise InputError(Message("inference.option_not_positive", option=option, value=float(values.min())))
    return values


def validate_parameter_names(keys: Collection[str], names: tuple[str, ...], option: str, *, require_all: bool) -> None:
    """Raise InputError unless the `keys` of `option` are among `names`, and with `require_all` include them all."""
    if unknown := [key for key in keys if key not in names]:
        raise InputError(Message("inference.parameter_unknown", option=option, name=str(unknown[0]), names=list(names)))
    if require_all and (missing := [name for name in names if name not in keys]):
        raise InputError(Message("inference.parameter_missing", option=option, names=missing))
