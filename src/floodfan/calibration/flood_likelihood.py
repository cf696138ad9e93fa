"""The likelihood `flood_weighted`: the hydrograph, each flood's peak and depth, and any surveyed flood marks.

With e the errors of flow to the power 3/4, m their effective count, and t(x) = -5/2 log(1 + x²/4) from Student's t,

    log L = -(m + 2)/2 log(m mean(e²) + 2 s²) + Σ t(log(simulated / observed) / deviation)

The sum is over the peaks, depths and marks. s is a prior guess of the errors, which matters only if m is small. Every
term may be absent, so any amount of data, down to none, gives a proper posterior.
docs/methods/calibration.md has the reasons.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from floodfan.calibration.flow_statistics import FlowStatistics
from floodfan.calibration.objectives import MAX_AUTOCORRELATION_DAYS, UNSCORED, estimate_autocorrelation_time
from floodfan.domain.basin import Basin
from floodfan.hydrology.basin_model import are_within_bounds
from floodfan.hydrology.block import Matrix
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.hydrology.simd import Lanes, multiply_add
from floodfan.hydrology.xinanjiang import Xinanjiang
from floodfan.verification.grades import Tolerances

PEAK_DEVIATION = 0.2
_DEGREES_OF_FREEDOM = 4  # a flood whose rain was badly measured must not dominate
_PRIOR_ERROR_COUNT = 2
_PRIOR_ERROR_FRACTION = 0.1  # of the root mean square of the transformed flow
_MIN_RUNOFF_RATIO = 0.2  # of the least flow that the prior error is a fraction of
# The effective count is limited, so that years of low flow cannot outweigh the floods and the prior.
_BASE_EFFECTIVE_COUNT = 45
_EFFECTIVE_COUNT_PER_YEAR = 12
_SPIN_UP_DAYS = 730  # before the first observation; earlier weather is not simulated
_MIN_FLOW_MM = 1e-9
# The columns of the observations. All but the first are rows of the statistics, or -1 if the step adds nothing to one.
_TRANSFORMED_COLUMN, _SQUARES_COLUMN, _PEAK_COLUMN, _DEPTH_COLUMN, _MARK_COLUMN = range(5)


class FloodMarks(NamedTuple):
    """Peaks that are known without a hydrograph. Each array is (mark,), and the row ranges do not overlap."""

    first_rows: np.ndarray
    end_rows: np.ndarray
    peaks_m3s: np.ndarray  # as the mean over one step
    deviations: np.ndarray  # of the logarithm, including the model's error

    def select_marks(self, mask: np.ndarray) -> FloodMarks:
        return FloodMarks(*(values[mask] for values in self))


NO_MARKS = FloodMarks(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))


class FitStatistics(NamedTuple):
    mean_squares: np.ndarray  # (set,)
    flood_errors: np.ndarray  # (peak of each flood, then depth of each flood, then mark; set), in deviations


class _Targets(NamedTuple):
    """Flows are depths in mm per step."""

    transformed: np.ndarray  # (step,)
    mark_indices: np.ndarray  # (step,), or -1
    observed: np.ndarray  # in the order of `FitStatistics.flood_errors`
    deviations: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class FloodLikelihood:
    """Its argument `rows` is (set, parameter), with the columns `names`."""

    basin: Basin
    runoff_model: type[RunoffComponent]
    names: tuple[str, ...]
    fixed: Mapping[str, float]
    groups: np.ndarray  # (step,): `UNSCORED`, 0 outside the floods, or the number of the flood from 1
    marks: FloodMarks = NO_MARKS
    autocorrelation_steps: float = 1.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the log likelihood of each set, which is -inf if it is out of bounds."""
        log_likelihoods = np.full(len(rows), -np.inf)
        is_valid = self._find_valid_sets(rows)
        if is_valid.any():
            mean_squares, flood_errors = self.compute_statistics(rows[is_valid])
            flood_terms = (_DEGREES_OF_FREEDOM + 1) * np.log1p(flood_errors**2 / _DEGREES_OF_FREEDOM)
            flow_terms = (self.effective_count + _PRIOR_ERROR_COUNT) * np.log(self._sum_squares(mean_squares))
            log_likelihoods[is_valid] = -(flow_terms + np.ascontiguousarray(flood_terms.T).sum(1)) / 2
        return log_likelihoods

    def compute_loss(self, rows: np.ndarray) -> np.ndarray:
        """Return the log of each set's mean squared error, which is inf if it is out of bounds."""
        losses = np.full(len(rows), np.inf)
        is_valid = self._find_valid_sets(rows)
        losses[is_valid] = np.log(self.compute_statistics(rows[is_valid]).mean_squares + _MIN_FLOW_MM)
        return losses

    @cached_property
    def scored_count(self) -> int:
        return int((self.groups != UNSCORED).sum())

    @cached_property
    def flood_count(self) -> int:
        return max(int(self.groups.max()), 0)

    @property
    def has_observations(self) -> bool:
        return self.scored_count + len(self.marks.peaks_m3s) > 0

    @cached_property
    def effective_count(self) -> float:
        """The number of independent errors that the scored steps are equivalent to."""
        years = self.scored_count / self.basin.count_steps(days=365)
        limit = _BASE_EFFECTIVE_COUNT + _EFFECTIVE_COUNT_PER_YEAR * years
        return min(self.scored_count / self.autocorrelation_steps, limit)

    def build_parameter_sets(self, rows: np.ndarray) -> ParameterSets:
        """Return `rows` followed by the fixed values."""
        fixed_columns = np.tile(np.array(list(self.fixed.values()), float), (len(rows), 1))
        return ParameterSets(self.names + tuple(self.fixed), np.hstack([rows, fixed_columns]))

    def select_steps(self, mask: np.ndarray) -> Self:
        """Return the likelihood of the observations in `mask`, which must split no flood."""
        groups = np.where(mask, self.groups, UNSCORED)
        numbers = np.unique(groups[groups > 0])
        groups = np.where(groups > 0, numbers.searchsorted(groups) + 1, groups)
        return replace(self, groups=groups, marks=self.marks.select_marks(mask[self.marks.first_rows]))

    def estimate_autocorrelation(self, values: np.ndarray) -> Self:
        """Return this likelihood with the autocorrelation time of the errors of the one set `values`."""
        if self.scored_count < 2:
            return self
        errors = np.full(len(self.basin), np.nan)
        for steps, flow_m3s in self._simulate_chunks(values[None]):
            errors[steps] = _transform_flow(flow_m3s[:, 0] / self.basin.m3s_per_mm) - self._targets.transformed[steps]
        max_lag = self.basin.count_steps(days=MAX_AUTOCORRELATION_DAYS)
        return replace(self, autocorrelation_steps=estimate_autocorrelation_time(errors, max_lag))

    def compute_statistics(self, rows: np.ndarray) -> FitStatistics:
        return self._normalize_sums(self._statistics.compute(self.build_parameter_sets(rows), *self._simulated_rows))

    def compute_peak_errors(self, rows: np.ndarray) -> np.ndarray:
        """Return the (flood, set) errors of the peaks, as fractions of the observed ones."""
        return np.expm1(PEAK_DEVIATION * self.compute_statistics(rows).flood_errors[: self.flood_count])

    def linearize(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Gauss-Newton Hessian of -log L at `rows[0]`, along the steps to the others."""
        products = np.zeros((len(rows), len(rows)))
        sums = np.zeros((1 + len(self._targets.observed), len(rows)))
        for steps, flow_m3s in self._simulate_chunks(rows):
            self._statistics.add_flow(flow_m3s, steps, sums)
            # The first set's errors, and the other sets' departures from it.
            is_scored = self.groups[steps] != UNSCORED
            errors = _transform_flow(flow_m3s[is_scored] * (1 / self.basin.m3s_per_mm))
            errors[:, 1:] -= errors[:, :1]
            errors[:, 0] -= self._targets.transformed[steps][is_scored]
            products += errors.T @ errors
        mean_squares, flood_errors = self._normalize_sums(sums)
        flow_weight = (self.effective_count + _PRIOR_ERROR_COUNT) / self._sum_squares(mean_squares[0])
        products *= flow_weight * self.effective_count / max(self.scored_count, 1)
        flood_errors[:, 1:] -= flood_errors[:, :1]
        flood_weights = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + flood_errors[:, :1] ** 2)
        products += flood_errors.T @ (flood_weights * flood_errors)
        return products[0, 1:], products[1:, 1:]

    def _find_valid_sets(self, rows: np.ndarray) -> np.ndarray:
        if issubclass(self.runoff_model, Xinanjiang):
            return are_within_bounds(self.build_parameter_sets(rows))
        return np.ones(len(rows), bool)  # no user's prior can take the auxiliary model out of its ranges

    def _sum_squares(self, mean_squares: np.ndarray) -> np.ndarray:
        return self.effective_count * mean_squares + _PRIOR_ERROR_COUNT * self._prior_variance

    def _normalize_sums(self, sums: np.ndarray) -> FitStatistics:
        """`sums` is (sum of squared errors, then each of `FitStatistics.flood_errors` as a depth in mm; set)."""
        targets = self._targets
        log_ratios = np.log((sums[1:] + _MIN_FLOW_MM) / (targets.observed[:, None] + _MIN_FLOW_MM))
        return FitStatistics(sums[0] / max(self.scored_count, 1), log_ratios / targets.deviations[:, None])

    def _simulate_chunks(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the (step, set) flow in m³/s, from before the first observation to the last."""
        if self.has_observations:
            model = self._statistics.build_model(self.build_parameter_sets(rows))
            yield from self._statistics.driver.run_chunks(model, *self._simulated_rows)

    @cached_property
    def _statistics(self) -> FlowStatistics:
        targets = self._targets
        is_flood = self.groups > 0
        observations = np.empty((len(self.groups), _MARK_COLUMN + 1))
        observations[:, _TRANSFORMED_COLUMN] = targets.transformed
        observations[:, _SQUARES_COLUMN] = np.where(self.groups == UNSCORED, -1, 0)
        observations[:, _PEAK_COLUMN] = np.where(is_flood, self.groups, -1)
        observations[:, _DEPTH_COLUMN] = np.where(is_flood, self.flood_count + self.groups, -1)
        mark_rows = 1 + 2 * self.flood_count + targets.mark_indices
        observations[:, _MARK_COLUMN] = np.where(targets.mark_indices >= 0, mark_rows, -1)
        return FlowStatistics(
            self.basin,
            _add_flood_statistics,
            observations,
            1 + len(targets.observed),
            flow_scale=1 / self.basin.m3s_per_mm,
            runoff_model=self.runoff_model,
            shared_values=self.fixed,
        )

    @cached_property
    def _simulated_rows(self) -> tuple[int, int]:
        observed_rows = np.flatnonzero((self.groups != UNSCORED) | (self._targets.mark_indices >= 0))
        if len(observed_rows) == 0:
            return 0, 0
        first_row = max(observed_rows[0] - self.basin.count_steps(days=_SPIN_UP_DAYS), 0)
        return 0 if self.basin.is_segmented else int(first_row), int(observed_rows[-1]) + 1

    @cached_property
    def _prior_variance(self) -> float:
        mean_square = np.nansum(self._targets.transformed**2) / max(self.scored_count, 1)
        # Otherwise a few gaugings of a dry bed would be taken as exact.
        min_mean_square = _transform_flow(_MIN_RUNOFF_RATIO * self.basin.filled_rain_mm.mean()) ** 2
        return _PRIOR_ERROR_FRACTION**2 * float(max(mean_square, min_mean_square)) + _MIN_FLOW_MM

    @cached_property
    def _targets(self) -> _Targets:
        """The deviations of peaks and depths are the standard's tolerances, whatever tolerances the user grades by."""
        flow_mm = np.where(self.groups == UNSCORED, np.nan, self.basin.flow_m3s / self.basin.m3s_per_mm)
        flood_rows = [np.flatnonzero(self.groups == number + 1) for number in range(self.flood_count)]
        peaks_mm = [flow_mm[rows].max() for rows in flood_rows]
        sums_mm = [flow_mm[rows].sum() for rows in flood_rows]
        depths_mm = np.array([flow_mm[rows].mean() * (np.ptp(rows) + 1) for rows in flood_rows]) + _MIN_FLOW_MM
        standard = Tolerances()
        tolerances_mm = (standard.depth_share * depths_mm).clip(standard.depth_least_mm, standard.depth_most_mm)
        # The geometric mean with the relative tolerance: the limits in mm say what passes, more than what is likely.
        depth_deviations = np.sqrt(standard.depth_share * tolerances_mm / depths_mm)
        mark_indices = np.full(len(flow_mm), -1)
        for index, (first_row, end_row) in enumerate(zip(self.marks.first_rows, self.marks.end_rows, strict=True)):
            mark_indices[first_row:end_row] = index
        return _Targets(
            transformed=_transform_flow(flow_mm),
            mark_indices=mark_indices,
            observed=np.r_[peaks_mm, sums_mm, self.marks.peaks_m3s / self.basin.m3s_per_mm],
            deviations=np.r_[np.full(self.flood_count, PEAK_DEVIATION), depth_deviations, self.marks.deviations],
        )


def _transform_flow(flow_mm: Lanes) -> Lanes:
    return np.sqrt(flow_mm * np.sqrt(flow_mm))


def _add_flood_statistics(flow_mm: Lanes, observations: Matrix, sums: Matrix) -> None:
    """An `OutflowReducer` of the squared errors, the peaks and the depths."""
    with observations.if_index_is_present(_SQUARES_COLUMN) as row:
        error = _transform_flow(flow_mm) - observations.broadcast(0, _TRANSFORMED_COLUMN)
        sums[row] = multiply_add(error, error, sums[row])
    with observations.if_index_is_present(_DEPTH_COLUMN) as row:
        sums[row] = sums[row] + flow_mm
    for column in (_PEAK_COLUMN, _MARK_COLUMN):
        with observations.if_index_is_present(column) as row:
            sums[row] = np.maximum(sums[row], flow_mm)
