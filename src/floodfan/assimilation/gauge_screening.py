"""The probability that a rain gauge's value is wrong, given the other gauges. See docs/methods/forecasting.md.

A correct gauge is dry with a probability that is logistic in its neighbours' rain. Otherwise the cube root of its depth
is a linear function of theirs, plus a residual with exponential tails. Both are fitted to the scheme's record. Bayes'
rule weighs that model against three faults: a spike, a tenfold entry error, and an outage that reads 0.

Depths are in mm, as (step, gauge), with NaN for a missing value. A `root` is the cube root of a depth that was divided
by its gauge's catch ratio. No result depends on a later step, or on one more than `MEMORY_DAYS` and a step earlier.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from floodfan.domain.basin import match_gauges
from floodfan.utils.compilation import create_kernel_decorator
from floodfan.utils.deferred import special

MEMORY_DAYS = 5

# The prior rates of faults, for one gauge.
SPIKES_PER_DAY = 1 / 2000
SPIKE_MEDIAN_MM = 150  # of a lognormal distribution
SPIKE_LOG_SD = 1.2
TENFOLD_ERROR_PROBABILITY = 1 / 2000  # of a value above 0
OUTAGES_PER_DAY = 1 / 1000
MEAN_OUTAGE_DAYS = 10

_MIN_NEIGHBOUR_COUNT = 2  # of two gauges that disagree, either may be wrong
_MIN_WET_CASE_COUNT = 200  # to fit the model
_MAX_CASE_COUNT = 20_000
_PRIOR_TOTAL_MM = 200  # shrinks a catch ratio toward 1
_PRIOR_ROW_COUNT = 20  # shrinks a pair's variogram toward that of all pairs
_MIN_ROOT_SCALE = 0.2  # so that gauges which were interpolated from each other may still differ
_RIDGE_PENALTY = 0.1
_NEWTON_ITERATION_COUNT = 7
_REWEIGHTING_COUNT = 2
_HUBER_THRESHOLD = 3  # in mean absolute residuals
_RESIDUAL_QUANTILES = 0.05, 0.5, 0.95, 0.995  # each leaves a tenth of the probability beyond the next one inward
_PROBABILITY_DECIMAL_COUNT = 9  # matrix products differ in their last bits with the number of rows

_compile_kernel = create_kernel_decorator(Path(__file__).parent)


class GaugeNetwork(NamedTuple):
    """How the gauges relate to each other."""

    catch_ratios: np.ndarray  # (gauge,): its total over that of the gauges' mean
    neighbour_weights: np.ndarray  # (gauge, gauge): symmetric, with a zero diagonal


class ResidualDistribution(NamedTuple):
    """Three exponential pieces: below the median, from there to the 95% quantile, and beyond that."""

    median: float
    lower_scale: float
    upper_scale: float
    tail_scale: float

    @classmethod
    def fit(cls, residuals: np.ndarray) -> Self:
        """Match quantiles, which the faults in a record hardly move. `residuals` have a mean absolute value near 1."""
        quantiles = np.quantile(residuals, _RESIDUAL_QUANTILES)
        lower_scale, upper_scale, tail_scale = np.maximum(np.diff(quantiles) / np.log(10), 0.5)
        return cls(quantiles[1], lower_scale, upper_scale, max(tail_scale, upper_scale, 1))

    def compute_log_density(self, residuals: np.ndarray) -> np.ndarray:
        excess = residuals - self.median
        tail_excess = excess - np.log(10) * self.upper_scale
        return np.select(
            [excess < 0, tail_excess < 0],
            [
                np.log(0.5 / self.lower_scale) + excess / self.lower_scale,
                np.log(0.5 / self.upper_scale) - excess / self.upper_scale,
            ],
            np.log(0.05 / self.tail_scale) - tail_excess / self.tail_scale,
        )


class GaugeModel(NamedTuple):
    """The distribution of a correct gauge's value, given its neighbours. The coefficients serve all gauges."""

    gauges: tuple[str, ...]
    step_h: float
    network: GaugeNetwork
    isolated_wet_probability: float  # of rain at a gauge whose neighbours are all dry
    dry_coefficients: np.ndarray  # for `_Cases.dry_features`
    location_coefficients: np.ndarray  # for `_Cases.depth_features`
    scale_coefficients: np.ndarray  # for the same
    min_scale: float
    residuals: ResidualDistribution

    def select_network(self, gauges: Sequence[str]) -> GaugeNetwork:
        """Return the network of `gauges`. One that the fitted record lacks is an average neighbour of all others."""
        indices = match_gauges(gauges, self.gauges)
        catch_ratios, weights = self.network
        weights = np.pad(weights, (0, 1), constant_values=np.median(weights[weights > 0]))[np.ix_(indices, indices)]
        np.fill_diagonal(weights, 0)
        return GaugeNetwork(np.append(catch_ratios, 1)[indices], weights)


class _Neighbourhood(NamedTuple):
    """Summaries of the other gauges, as (row, gauge). They are 0 where fewer than two of those have a value."""

    neighbour_count: np.ndarray
    mean_root: np.ndarray  # weighted, with the highest lowered to the second highest, so that no spike can raise it
    max_root: np.ndarray
    wet_fraction: np.ndarray  # weighted


class _Cases(NamedTuple):
    """The values that have enough neighbours, in the rows where any gauge has rain. The first axis is the case."""

    rows: np.ndarray
    gauge_indices: np.ndarray
    roots: np.ndarray
    has_wet_neighbour: np.ndarray
    dry_features: np.ndarray
    depth_features: np.ndarray
    scale_factors: np.ndarray  # the mean of few neighbours is itself uncertain


def fit_gauge_model(gauges: Sequence[str], rain_mm: np.ndarray, step_h: float) -> GaugeModel | None:
    """Return the model of the record `rain_mm`, or None if it has too few wet values with two neighbours."""
    if len(gauges) <= _MIN_NEIGHBOUR_COUNT:
        return None
    wet_rows = np.flatnonzero((rain_mm > 0).any(axis=1))
    stride = len(wet_rows) * len(gauges) // _MAX_CASE_COUNT + 1
    rows = wet_rows[::stride]
    if len(rows) == 0:
        return None
    rain_mm = rain_mm.copy()
    rain_mm[rows] = _remove_copies(rain_mm[rows])
    network = _fit_network(rain_mm[rows])
    cases = _build_cases(rain_mm, rows, network)
    is_wet = cases.roots > 0
    if is_wet.sum() < _MIN_WET_CASE_COUNT:
        return None

    dry_counts = np.delete(rain_mm == 0, wet_rows, axis=0).sum(axis=1)
    dry_case_count = dry_counts[dry_counts > _MIN_NEIGHBOUR_COUNT].sum()
    isolated_count = stride * (~cases.has_wet_neighbour).sum()
    dry_coefficients = _fit_logistic(cases.dry_features[cases.has_wet_neighbour], ~is_wet[cases.has_wet_neighbour])

    features = cases.depth_features[is_wet]
    location_coefficients = _fit_robust_linear(features, cases.roots[is_wet])
    residuals = (cases.roots[is_wet] - features @ location_coefficients) / cases.scale_factors[is_wet]
    scale_coefficients = _fit_robust_linear(features, abs(residuals))
    min_scale = max(float(np.median(abs(residuals))), _MIN_ROOT_SCALE)
    return GaugeModel(
        gauges=tuple(gauges),
        step_h=step_h,
        network=network,
        isolated_wet_probability=(isolated_count + 1) / (isolated_count + dry_case_count + 2),
        dry_coefficients=dry_coefficients,
        location_coefficients=location_coefficients,
        scale_coefficients=scale_coefficients,
        min_scale=min_scale,
        residuals=ResidualDistribution.fit(residuals / np.maximum(features @ scale_coefficients, min_scale)),
    )


def compute_fault_probabilities(model: GaugeModel, gauges: Sequence[str], rain_mm: np.ndarray) -> np.ndarray:
    """Return the (step, gauge) probability that a value above 0 is too high, and that a 0 is part of an outage.

    It is 0 for a missing value, for one with fewer than two neighbours, and in a step in which no gauge has rain.
    """
    probabilities = np.zeros(rain_mm.shape)
    if len(gauges) <= _MIN_NEIGHBOUR_COUNT:
        return probabilities
    network = model.select_network(gauges)
    cases = _build_cases(rain_mm, np.flatnonzero((rain_mm > 0).any(axis=1)), network)
    dry_logits = cases.dry_features @ model.dry_coefficients

    wet_probabilities = np.where(cases.has_wet_neighbour, special.expit(-dry_logits), model.isolated_wet_probability)
    is_wet = cases.roots > 0
    wet_cases = _Cases(*(values[is_wet] for values in cases))
    wet_cells = wet_cases.rows, wet_cases.gauge_indices
    probabilities[wet_cells] = special.expit(
        _compute_too_high_log_odds(model, wet_cases, rain_mm[wet_cells], wet_probabilities[is_wet])
    )

    dry_cells = cases.rows[~is_wet], cases.gauge_indices[~is_wet]
    likelihood_ratios = np.where(rain_mm > 0, 0.0, 1.0)
    likelihood_ratios[dry_cells] = 1 / np.maximum(special.expit(dry_logits[~is_wet]), 1 / _MAX_CASE_COUNT)
    odds = compute_outage_odds(likelihood_ratios, *dry_cells, model.step_h)
    probabilities[dry_cells] = 1 - 1 / (1 + odds)
    return probabilities.round(_PROBABILITY_DECIMAL_COUNT)


def compute_outage_odds(
    likelihood_ratios: np.ndarray, rows: np.ndarray, gauge_indices: np.ndarray, step_h: float
) -> np.ndarray:
    """Return the odds of an outage at each of `rows` and `gauge_indices`, summed over the steps where it may begin.

    `likelihood_ratios` is (step, gauge): the probability of the value in an outage, over that for a correct gauge. So
    it is 0 for rain, and 1 for a missing value. Steps before the first count as missing.
    """
    memory_steps = round(MEMORY_DAYS * 24 / step_h)
    onset_odds = np.full(memory_steps, OUTAGES_PER_DAY * step_h / 24)
    onset_odds[-1] += OUTAGES_PER_DAY * MEAN_OUTAGE_DAYS  # it began before the memory
    padded_ratios = np.pad(likelihood_ratios.T, ((0, 0), (memory_steps, 0)), constant_values=1)
    odds = np.zeros(len(rows))
    _sum_onset_odds(np.ascontiguousarray(padded_ratios), rows + memory_steps, gauge_indices.copy(), onset_odds, odds)
    return odds


@_compile_kernel
def _sum_onset_odds(
    likelihood_ratios: np.ndarray, rows: np.ndarray, gauge_indices: np.ndarray, onset_odds: np.ndarray, odds: np.ndarray
) -> None:
    """Add to `odds`. `likelihood_ratios` is (gauge, step), and `onset_odds` is the prior by the steps since onset."""
    for case in range(len(rows)):
        product = 1.0
        for lag in range(len(onset_odds)):
            ratio = likelihood_ratios[gauge_indices[case], rows[case] - lag]
            if ratio == 0:
                break
            product *= ratio
            odds[case] += onset_odds[lag] * product


def _compute_too_high_log_odds(
    model: GaugeModel, cases: _Cases, rain_mm: np.ndarray, wet_probabilities: np.ndarray
) -> np.ndarray:
    """All densities are those of the logarithm of the depth, which a tenfold error only shifts."""
    locations = cases.depth_features @ model.location_coefficients
    scales = cases.scale_factors * np.maximum(cases.depth_features @ model.scale_coefficients, model.min_scale)

    def compute_log_density(roots: np.ndarray) -> np.ndarray:
        log_densities = model.residuals.compute_log_density((roots - locations) / scales)
        return log_densities + np.log(wet_probabilities * roots / (3 * scales))

    spike_scores = np.log(rain_mm / SPIKE_MEDIAN_MM) / SPIKE_LOG_SD
    spike_odds = SPIKES_PER_DAY * model.step_h / 24
    spike = np.log(spike_odds / (SPIKE_LOG_SD * np.sqrt(2 * np.pi))) - spike_scores**2 / 2
    tenfold = np.log(TENFOLD_ERROR_PROBABILITY) + compute_log_density(cases.roots / np.cbrt(10))
    return np.logaddexp(spike, tenfold) - compute_log_density(cases.roots)


def _remove_copies(rain_mm: np.ndarray) -> np.ndarray:
    """Return `rain_mm` without the depths that three or more gauges share in a step, except at the first of them.

    Records are often completed by copying one gauge to others. A model of those would reject every real difference.
    """
    order = np.argsort(rain_mm, axis=1, kind="stable")
    sorted_mm = np.take_along_axis(rain_mm, order, axis=1)
    is_repeat = np.pad((np.diff(sorted_mm) == 0) & (sorted_mm[:, 1:] > 0), ((0, 0), (2, 1)))
    is_copy = is_repeat[:, 1:-1] & (is_repeat[:, :-2] | is_repeat[:, 2:])
    remaining_mm = np.empty_like(rain_mm)
    np.put_along_axis(remaining_mm, order, np.where(is_copy, np.nan, sorted_mm), axis=1)
    return remaining_mm


def _fit_network(rain_mm: np.ndarray) -> GaugeNetwork:
    """Weight each pair by the inverse square of its variogram, so that no coordinates are needed."""
    is_valid = (~np.isnan(rain_mm)).astype(float)
    depths_mm = np.nan_to_num(rain_mm)
    expected_mm = (depths_mm.sum(axis=1) / is_valid.sum(axis=1)) @ is_valid
    catch_ratios = (depths_mm.sum(axis=0) + _PRIOR_TOTAL_MM) / (expected_mm + _PRIOR_TOTAL_MM)
    catch_ratios = catch_ratios.clip(0.5, 2)  # a ratio beyond these is that of a faulty gauge

    roots = np.cbrt(depths_mm / catch_ratios)
    square_sums = (roots**2).T @ is_valid
    squared_differences = square_sums + square_sums.T - 2 * roots.T @ roots
    pair_counts = is_valid.T @ is_valid
    np.fill_diagonal(pair_counts, 0)
    mean_variogram = squared_differences.sum() / max(pair_counts.sum(), 1)
    variogram = (squared_differences + _PRIOR_ROW_COUNT * mean_variogram) / (pair_counts + _PRIOR_ROW_COUNT)
    weights = (variogram + _MIN_ROOT_SCALE**2) ** -2
    np.fill_diagonal(weights, 0)
    return GaugeNetwork(catch_ratios, weights)


def _build_cases(rain_mm: np.ndarray, rows: np.ndarray, network: GaugeNetwork) -> _Cases:
    roots = np.cbrt(rain_mm[rows] / network.catch_ratios)
    previous_roots = np.cbrt(rain_mm[rows - 1] / network.catch_ratios)
    previous_roots[rows == 0] = np.nan
    neighbourhood = _summarize_neighbours(roots, network.neighbour_weights)
    is_case = ~np.isnan(roots) & (neighbourhood.neighbour_count >= _MIN_NEIGHBOUR_COUNT)
    count, mean_root, max_root, wet_fraction = (values[is_case] for values in neighbourhood)
    previous_mean_root = _summarize_neighbours(previous_roots, network.neighbour_weights).mean_root[is_case]
    # Rain that misses a gauge often keeps missing it, so the zeros of a run are not independent evidence.
    was_dry = ~(previous_roots[is_case] > 0)
    ones = np.ones(len(count))
    row_indices, gauge_indices = np.nonzero(is_case)
    return _Cases(
        rows=rows[row_indices],
        gauge_indices=gauge_indices,
        roots=roots[is_case],
        has_wet_neighbour=max_root > 0,
        dry_features=np.array([ones, mean_root, wet_fraction, was_dry, was_dry * previous_mean_root]).T,
        depth_features=np.array([ones, mean_root, max_root - mean_root, wet_fraction, previous_mean_root]).T,
        scale_factors=np.sqrt(1 + 1 / count),
    )


def _summarize_neighbours(roots: np.ndarray, weights: np.ndarray) -> _Neighbourhood:
    is_valid = ~np.isnan(roots)
    roots = np.where(is_valid, roots, 0)
    count = is_valid.sum(axis=1, keepdims=True) - is_valid
    weight_sums = np.where(count >= _MIN_NEIGHBOUR_COUNT, is_valid @ weights, np.inf)

    top_indices = np.argsort(-roots, axis=1, kind="stable")[:, :3]
    first, second, third = np.take_along_axis(roots, top_indices, axis=1).T[..., None]
    gauge_indices = np.arange(roots.shape[1])
    is_first = gauge_indices == top_indices[:, [0]]
    max_root = np.where(is_first, second, first)
    runner_up_root = np.where(is_first | (gauge_indices == top_indices[:, [1]]), third, second)
    max_weights = np.where(is_first, weights[top_indices[:, 1]], weights[top_indices[:, 0]])
    return _Neighbourhood(
        neighbour_count=count,
        mean_root=(roots @ weights - max_weights * (max_root - runner_up_root)) / weight_sums,
        max_root=max_root,
        wet_fraction=(roots > 0) @ weights / weight_sums,
    )


def _fit_logistic(features: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return the coefficients of a ridge logistic regression, by Newton's method."""
    coefficients = np.zeros(features.shape[1])
    for _ in range(_NEWTON_ITERATION_COUNT):
        probabilities = special.expit(features @ coefficients)
        gradient = (outcomes - probabilities) @ features - _RIDGE_PENALTY * coefficients
        coefficients += _solve_ridge(features, probabilities * (1 - probabilities), gradient)
    return coefficients


def _fit_robust_linear(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the coefficients of a ridge regression with Huber's loss, by reweighted least squares."""
    weights = np.ones(len(targets))
    for _ in range(_REWEIGHTING_COUNT + 1):
        coefficients = _solve_ridge(features, weights, weights * targets @ features)
        errors = abs(targets - features @ coefficients)
        threshold = _HUBER_THRESHOLD * max(errors.mean(), _MIN_ROOT_SCALE)
        weights = threshold / np.maximum(errors, threshold)
    return coefficients


def _solve_ridge(features: np.ndarray, weights: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    return np.linalg.solve(weights * features.T @ features + _RIDGE_PENALTY * np.eye(len(right_side)), right_side)
