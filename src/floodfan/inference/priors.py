"""Priors built from scipy.stats distributions and from other priors."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from floodfan.inference.protocols import Prior
from floodfan.utils.compilation import create_kernel_decorator
from floodfan.utils.deferred import special
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_UPPER_TAIL_START = 5  # in normal space; beyond it, the cumulative probability loses precision as it rounds to 1


def compute_normal_cdf(points: np.ndarray) -> np.ndarray:
    """As `scipy.special.ndtr`, which a forecast would import only to draw the prior in its report."""
    values = np.array(points, float, order="C")
    _replace_by_normal_cdf(values.reshape(-1))
    return values


@create_kernel_decorator(Path(__file__).parent)
def _replace_by_normal_cdf(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = 0.5 * math.erfc(-values[index] * math.sqrt(0.5))


def build_independent_prior(distributions: Mapping[str, Any], option: str = "priors") -> Prior:
    """Return the product of `distributions`, which has a frozen, continuous scipy.stats distribution by parameter.

    Errors refer to `distributions` as `option`.
    """
    if not isinstance(distributions, Mapping) or not distributions:
        raise InputError(Message("inference.distributions_missing", option=option))
    uniform_bounds = {}
    normal_moments = {}
    factors: list[Prior] = []
    for name, distribution in distributions.items():
        _validate_distribution(distribution, option, name)
        # A call to scipy.stats takes longer than a sampler's whole step, so the two commonest families avoid it.
        if distribution.dist.name == "uniform":
            uniform_bounds[name] = distribution.support()
        elif distribution.dist.name == "norm":
            normal_moments[name] = distribution.mean(), distribution.std()
        else:
            factors.append(_ScipyPrior(name, distribution))
    if uniform_bounds:
        factors.append(UniformPrior(tuple(uniform_bounds), *np.array(list(uniform_bounds.values()), float).T))
    if normal_moments:
        factors.append(_NormalPrior(tuple(normal_moments), *np.array(list(normal_moments.values())).T))
    return join_priors(tuple(distributions), factors)


def join_priors(names: tuple[str, ...], factors: Sequence[Prior]) -> Prior:
    """Return the product of the independent priors `factors`, with its parameters in the order of `names`."""
    return factors[0] if factors[0].names == names else _ProductPrior(names, factors)


class UniformPrior:
    """Independent uniform distributions between `low` and `high`, which have the shape (parameter,)."""

    def __init__(self, names: tuple[str, ...], low: np.ndarray, high: np.ndarray) -> None:
        self.names = names
        self._low = low
        self._high = high
        self._log_normalizer = -np.log(high - low).sum()

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        return self._low + (self._high - self._low) * compute_normal_cdf(points)

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        return special.ndtri((values - self._low) / (self._high - self._low))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        support_mask = ((values >= self._low) & (values <= self._high)).all(axis=1)
        return np.where(support_mask, self._log_normalizer, -np.inf)


class CorrelatedPrior:
    """A Gaussian copula: a multivariate normal distribution in the normal space of `base`, whose support it keeps.

    `mean` is (parameter,), and `covariance` is (parameter, parameter).
    """

    def __init__(self, base: Prior, mean: np.ndarray, covariance: np.ndarray) -> None:
        self.names = base.names
        self._base = base
        self._mean = mean
        self._factor = np.linalg.cholesky(covariance)
        self._inverse_factor = np.linalg.inv(self._factor)

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        # Unlike a BLAS product, einsum gives each row the same last bit in a batch of any size.
        return self._base.from_normal(self._mean + np.einsum("...j,ij->...i", points, self._factor))

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        return self._whiten(self._base.to_normal(values))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        log_densities = self._base.log_density(values)
        with np.errstate(invalid="ignore"):
            base_points = self._base.to_normal(values)
            log_ratios = (base_points**2 - self._whiten(base_points) ** 2).sum(1) / 2
        return (
            np.where(np.isfinite(log_ratios), log_densities + log_ratios, -np.inf)
            - np.log(self._factor.diagonal()).sum()
        )

    def _whiten(self, base_points: np.ndarray) -> np.ndarray:
        return np.einsum("...j,ij->...i", base_points - self._mean, self._inverse_factor)


class _NormalPrior:
    def __init__(self, names: tuple[str, ...], mean: np.ndarray, standard_deviation: np.ndarray) -> None:
        self.names = names
        self._mean = mean
        self._standard_deviation = standard_deviation
        self._log_normalizer = -np.log(np.sqrt(2 * np.pi) * standard_deviation).sum()

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        return self._mean + self._standard_deviation * points

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        return (values - self._mean) / self._standard_deviation

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return self._log_normalizer - 0.5 * (self.to_normal(values) ** 2).sum(axis=1)


class _ScipyPrior:
    """One parameter with any continuous distribution, transformed through its quantile function."""

    def __init__(self, name: str, distribution: Any) -> None:
        self.names: tuple[str, ...] = (name,)
        self._distribution = distribution

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        tail_mask = points > _UPPER_TAIL_START
        with np.errstate(all="ignore"):
            values = self._distribution.ppf(compute_normal_cdf(points))
            if tail_mask.any():
                values[tail_mask] = self._distribution.isf(compute_normal_cdf(-points[tail_mask]))
        return values

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        lower_tail = self._distribution.cdf(values)
        upper_tail = self._distribution.sf(values)
        return np.where(lower_tail < upper_tail, special.ndtri(lower_tail), -special.ndtri(upper_tail))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return self._distribution.logpdf(values[:, 0])


class _ProductPrior:
    def __init__(self, names: tuple[str, ...], factors: Sequence[Prior]) -> None:
        self.names = names
        self._factors = [(factor, np.array([names.index(name) for name in factor.names])) for factor in factors]
        self._column_order = np.argsort(np.concatenate([columns for _, columns in self._factors]))

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        return self._join_columns([factor.from_normal(points[..., columns]) for factor, columns in self._factors])

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        return self._join_columns([factor.to_normal(values[..., columns]) for factor, columns in self._factors])

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return np.sum([factor.log_density(values[:, columns]) for factor, columns in self._factors], axis=0)

    def _join_columns(self, blocks: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(blocks, axis=-1)[..., self._column_order]


def _validate_distribution(distribution: Any, option: str, name: str) -> None:
    if not hasattr(getattr(distribution, "dist", None), "logpdf"):
        raise InputError(Message("inference.distribution_not_continuous", option=option, name=name))
    with np.errstate(all="ignore"):
        quartiles = np.ravel([distribution.ppf(0.25), distribution.ppf(0.75)])
    if len(quartiles) != 2 or not -np.inf < quartiles[0] < quartiles[1] < np.inf:
        raise InputError(Message("inference.distribution_degenerate", option=option, name=name))
