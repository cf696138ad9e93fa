"""A test for one step in the mean of a series, given covariates, with seasonal and autocorrelated errors.

The model is y = X b + d [t >= T] + e. The errors e have a variance for each season, and are prewhitened as AR(1). The
standard error of d also allows for the correlation that remains over up to two years. The statistic is the largest over
all T, so its critical value is higher than that of one comparison. docs/methods/skill.md has the measured error rates.
"""

from typing import NamedTuple

import numpy as np

PERIODS_PER_YEAR = 12
MIN_PERIOD_COUNT = 4 * PERIODS_PER_YEAR
CRITICAL_Z = 4.0

_MIN_SEGMENT_COUNT = PERIODS_PER_YEAR  # of values on each side of a step, so that both have every season
_HARMONIC_COUNT = 2
_MAX_AUTOCORRELATION = 0.9
_BANDWIDTH = 2 * PERIODS_PER_YEAR
_MIN_SEASONAL_SCALE = 0.5  # over the mean scale
_OUTLIER_LIMIT = 3  # in robust standard deviations
_DATE_CRITICAL_VALUE = 7.35  # the 95% point of the likelihood ratio for a break date
_MIN_VARIANCE = 1e-12


class Step(NamedTuple):
    """Each of its periods is the index of the first value after the step."""

    period: int
    earliest_period: int  # of an approximate 95% confidence interval
    latest_period: int
    size: float  # the mean after it minus the mean before it, given the covariates
    standard_error: float
    z_score: float  # the normal deviate with the tail probability of size / standard_error

    @property
    def is_significant(self) -> bool:
        return self.z_score > CRITICAL_Z


class _Fit(NamedTuple):
    """Least-squares fits, with one element for each candidate step."""

    sizes: np.ndarray
    step_norms: np.ndarray  # the sum of squares of the step, after the covariates
    gains: np.ndarray  # the reduction in the sum of squared errors
    best: int
    residuals: np.ndarray  # with the best candidate


def convert_t_to_z(t: float, degrees_of_freedom: float) -> float:
    """Return the normal deviate with the tail probability of Student's `t` ≥ 0, by Hill's expansion.

    With 6 or more degrees of freedom, the error is below 0.001 up to z = 5. SciPy takes longer to import than a check.
    """
    a = degrees_of_freedom - 0.5
    b = 48 * a**2
    y = a * np.log1p(t**2 / degrees_of_freedom)
    correction = y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y**2 + 100 + b)
    return float((1 + correction / b) * np.sqrt(y))


def estimate_step(values: np.ndarray, covariates: np.ndarray, *, period: int | None = None) -> Step | None:
    """Return the most likely step in `values`, or the one at `period`. None if there are too few values for one.

    `values` has `PERIODS_PER_YEAR` equal periods a year, and `covariates` is (period, covariate). A period with any
    NaN is omitted. A constant and the annual cycle are always among the covariates.
    """
    periods = np.flatnonzero(np.isfinite(values) & np.isfinite(covariates).all(axis=1))
    candidates = periods[_MIN_SEGMENT_COUNT : len(periods) - _MIN_SEGMENT_COUNT + 1]
    if period is not None:
        candidates = candidates[candidates >= period][:1]
    if len(periods) < MIN_PERIOD_COUNT or not len(candidates):
        return None
    seasons = _build_seasonal_basis(periods)
    design = np.column_stack([seasons, covariates[periods]])
    steps = (periods[:, None] >= candidates).astype(float)

    residuals = _fit_steps(values[periods], design, steps).residuals
    scales = seasons @ np.linalg.lstsq(seasons, abs(residuals))[0]
    scales = np.maximum(scales, _MIN_SEASONAL_SCALE * abs(residuals).mean() + np.sqrt(_MIN_VARIANCE))
    standardized = residuals / scales
    limit = _OUTLIER_LIMIT * 1.4826 * np.median(abs(standardized))
    clipped = standardized.clip(-limit, limit)
    cleaned = values[periods] + scales * (clipped - standardized)

    # Least squares underestimates an autocorrelation, by about this much (Kendall's bias, for two means).
    correlation = clipped[1:] @ clipped[:-1] / max(clipped @ clipped, _MIN_VARIANCE)
    correlation = np.clip(correlation + 2 * (1 + 3 * correlation) / len(periods), 0, _MAX_AUTOCORRELATION)
    retention = np.r_[0, correlation ** np.diff(periods)][:, None]

    def whiten(columns: np.ndarray) -> np.ndarray:
        scaled = columns / scales[:, None]
        return (scaled - retention * np.roll(scaled, 1, axis=0)) / np.sqrt(1 - retention**2)

    fit = _fit_steps(whiten(cleaned[:, None])[:, 0], whiten(design), whiten(steps))
    variance = _estimate_long_run_variance(fit.residuals) * len(periods) / (len(periods) - design.shape[1] - 1)
    standard_error = np.sqrt(variance / fit.step_norms[fit.best])
    size = fit.sizes[fit.best]
    degrees_of_freedom = 1.5 * len(periods) / PERIODS_PER_YEAR
    plausible = candidates[fit.gains >= fit.gains[fit.best] - _DATE_CRITICAL_VALUE * variance]
    return Step(
        period=int(candidates[fit.best]),
        earliest_period=int(plausible[0]),
        latest_period=int(plausible[-1]),
        size=float(size),
        standard_error=float(standard_error),
        z_score=convert_t_to_z(abs(size) / standard_error, degrees_of_freedom),
    )


def _build_seasonal_basis(periods: np.ndarray) -> np.ndarray:
    angles = 2 * np.pi / PERIODS_PER_YEAR * periods[:, None] * np.arange(1, _HARMONIC_COUNT + 1)
    return np.column_stack([np.ones(len(periods)), np.cos(angles), np.sin(angles)])


def _fit_steps(values: np.ndarray, design: np.ndarray, steps: np.ndarray) -> _Fit:
    """Regress `values` on `design` and each column of `steps` in turn."""
    columns = np.column_stack([values, steps])
    columns -= design @ (np.linalg.pinv(design) @ columns)
    remainder = columns[:, 0]
    step_norms = np.maximum((columns[:, 1:] ** 2).sum(axis=0), _MIN_VARIANCE)
    sizes = remainder @ columns[:, 1:] / step_norms
    gains = sizes**2 * step_norms
    best = int(gains.argmax())
    return _Fit(sizes, step_norms, gains, best, remainder - sizes[best] * columns[:, 1 + best])


def _estimate_long_run_variance(residuals: np.ndarray) -> float:
    """Return the Newey-West estimate, with a Bartlett kernel, and at least the variance of one residual."""
    covariances = np.correlate(residuals, residuals, "full")[len(residuals) - 1 :][:_BANDWIDTH] / len(residuals)
    weights = 1 - np.arange(1, _BANDWIDTH) / _BANDWIDTH
    return float(max(covariances[0] + max(2 * weights @ covariances[1:], 0), _MIN_VARIANCE))
