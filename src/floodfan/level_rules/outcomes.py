"""The outcome of one readable rule: a linear formula for the change, and a scale for its error, in two features."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_TERM_COUNT = 2

_RIDGE_FRACTION = 0.01  # of each feature's variance
_REWEIGHTING_COUNT = 3
_MIN_VARYING_CASE_COUNT = 16  # a feature that is nearly constant in a rule's cases has no identifiable slope
_PARAMETER_PENALTY = 0.75  # in the mean loss of an independent case
_SECOND_TERM_PENALTY = 3  # in the mean squared error of an independent case
_SCALE_FRACTIONS = np.array([0.25, 0.5, 0.7, 0.83, 0.92])  # of the mean scale, that a feature may account for
_SCREENING_FRACTION = 0.7  # at which the candidate features of a scale are compared


class Scale(NamedTuple):
    """The factor 1 + `slope` × feature, by which a rule's errors are multiplied."""

    feature_index: int = 0
    slope: float = 0.0

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        """Return the factor (case,) for `values` (feature, case)."""
        return 1 + self.slope * values[self.feature_index]


class Outcome(NamedTuple):
    feature_indices: list[int]  # of the formula's terms
    coefficients: np.ndarray  # (term,)
    scale: Scale
    errors: np.ndarray  # (case,)
    scales: np.ndarray  # (case,)
    cost: float  # the loss, with a penalty for each parameter


@dataclass(frozen=True, eq=False)
class OutcomeFitter:
    """Selects and fits the outcome for one set of cases."""

    values: np.ndarray  # (feature, case)
    changes: np.ndarray  # (case,)
    targets: np.ndarray  # (case,): what the formula is fitted to; `changes`, shrunk toward a wider rule's forecast
    independent_case_count: float

    def select_outcome(
        self, weights: np.ndarray, term_mask: np.ndarray, scale_mask: np.ndarray, required_scale_index: int | None
    ) -> Outcome:
        """Return the outcome with the lowest cost, which has at most `MAX_TERM_COUNT` features, its scale's included.

        weights: (case,), from `compute_weights`, to start the reweighting from.
        term_mask, scale_mask: (feature,), the features that the formula and the scale may use. The first includes
            the second.
        required_scale_index: a feature that the scale must use, if it varies.
        """
        is_varying = self._find_varying_features()
        term_indices = np.flatnonzero(is_varying & term_mask)
        if len(term_indices) == 0:
            return self._fit_formula([], Scale(), weights)
        gains = self._compute_pair_gains(term_indices, weights)
        best_pair = sorted(set(term_indices[list(np.unravel_index(gains.argmax(), gains.shape))].tolist()))
        unscaled = self._fit_formula(best_pair, Scale(), weights)
        is_scale_required = required_scale_index is not None and is_varying[required_scale_index]
        scale_indices = (
            np.array([required_scale_index]) if is_scale_required else np.flatnonzero(is_varying & scale_mask)
        )
        if len(scale_indices) == 0 or not unscaled.errors.any():
            return unscaled

        # The scale's feature is one of the two, so the formula is selected again around it.
        scale = self._select_scale(scale_indices, unscaled.errors)
        weights = compute_weights(unscaled.errors, scale.evaluate(self.values))
        partner_gains = self._compute_pair_gains(term_indices, weights)[term_indices.searchsorted(scale.feature_index)]
        pair = sorted({scale.feature_index, int(term_indices[partner_gains.argmax()])})
        candidates = [self._fit_formula(pair, scale, weights)]
        if not is_scale_required:
            candidates.append(unscaled)
            own_indices = np.intersect1d(scale_indices, best_pair)
            if len(own_indices) and scale.feature_index not in own_indices:
                scale = self._select_scale(own_indices, unscaled.errors)
                weights = compute_weights(unscaled.errors, scale.evaluate(self.values))
                candidates.append(self._fit_formula(best_pair, scale, weights))
        return min(candidates, key=lambda outcome: outcome.cost)

    def _find_varying_features(self) -> np.ndarray:
        extremes = self.values.min(axis=1, keepdims=True), self.values.max(axis=1, keepdims=True)
        extreme_counts = np.maximum(*((self.values == extreme).sum(axis=1) for extreme in extremes))
        return len(self.changes) - extreme_counts >= _MIN_VARYING_CASE_COUNT

    def _compute_pair_gains(self, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted squared error (index, index) that each pair of features removes. The diagonal has one."""
        scatter = _compute_scatter_matrix(np.vstack([self.values[indices], self.targets]), weights)
        norms = np.sqrt(np.diag(scatter)[:-1] * (1 + _RIDGE_FRACTION))
        scores = scatter[-1, :-1] / norms
        correlations = scatter[:-1, :-1] / np.outer(norms, norms)
        gains = (np.add.outer(scores**2, scores**2) - 2 * correlations * np.outer(scores, scores)) / (
            1 - correlations**2
        )
        gains -= _SECOND_TERM_PENALTY * scatter[-1, -1] / self.independent_case_count
        np.fill_diagonal(gains, scores**2)
        return gains

    def _select_scale(self, indices: np.ndarray, errors: np.ndarray) -> Scale:
        """Maximise the Laplace likelihood of `errors`: over the features at `indices`, and then over the slope."""

        def find_best(scales: np.ndarray) -> int:
            return int(np.argmin(np.log(scales).mean(axis=1) + np.log((1 / scales) @ abs(errors))))

        means = self.values[indices].mean(axis=1)
        anomalies = self.values[indices] / means[:, None] - 1
        best = find_best(1 + _SCREENING_FRACTION * anomalies)
        fraction = _SCALE_FRACTIONS[find_best(1 + _SCALE_FRACTIONS[:, None] * anomalies[best])]
        return Scale(int(indices[best]), fraction / (1 - fraction) / means[best])

    def _fit_formula(self, indices: list[int], scale: Scale, weights: np.ndarray) -> Outcome:
        """Fit the terms at `indices` by iteratively reweighted least squares."""
        scales = scale.evaluate(self.values)
        table = np.vstack([self.values[indices], self.targets])
        ridge_factors = 1 + _RIDGE_FRACTION * np.eye(len(indices))
        for _ in range(_REWEIGHTING_COUNT):
            scatter = _compute_scatter_matrix(table, weights)
            coefficients = np.linalg.solve(scatter[:-1, :-1] * ridge_factors, scatter[:-1, -1])
            target_errors = self.targets - coefficients @ table[:-1]
            target_errors -= target_errors @ weights / weights.sum()
            weights = compute_weights(target_errors, scales)
        errors = target_errors + self.changes - self.targets
        parameter_count = len(indices) + 2 + (scale.slope > 0)
        penalty_factor = 1 + _PARAMETER_PENALTY * parameter_count / self.independent_case_count
        return Outcome(indices, coefficients, scale, errors, scales, penalty_factor * compute_loss(errors, scales))


def compute_loss(errors: np.ndarray, scales: np.ndarray) -> float:
    """Return the summed score of forecasting each of `errors` by its scale times all the standardised errors.

    With A = E|X − y| and D = E|X − X'| for a forecast X, the score is 2 A / √D. It is the generalised kernel score
    h(D) + 2 h'(D) (A − D) with h = 2 √D, which is proper. h = D gives twice the CRPS, which a few floods dominate, and
    h = log D a score that is indifferent to the size of an error.
    """
    standardized = errors / scales
    order = standardized.argsort()
    standardized = standardized[order]
    count = len(standardized)
    sums = standardized.cumsum()
    distances = (standardized * np.arange(2 - count, count + 1, 2) + sums[-1] - 2 * sums) / count
    mean_distance = distances.mean()
    return float(2 * np.sqrt(scales[order] / mean_distance) @ distances) if mean_distance > 0 else 0.0


def compute_weights(errors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the least-squares weights that give absolute loss, over √scale, to `errors` above their median size."""
    magnitudes = abs(errors) / scales
    middle = len(magnitudes) // 2
    min_magnitude = max(np.partition(magnitudes, middle)[middle], magnitudes.mean() / 10) or 1
    return 1 / (scales * np.sqrt(scales) * np.maximum(magnitudes, min_magnitude))


def _compute_scatter_matrix(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sums of cross products of the rows of `table` (row, case), about their weighted means."""
    deviations = table - (table @ weights / weights.sum())[:, None]
    deviations *= np.sqrt(weights)
    return deviations @ deviations.T
