"""Calibration objectives: their protocol, the likelihoods, and the squared flow errors that those are computed from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from floodfan.calibration.data_requirements import build_scored_mask
from floodfan.calibration.flow_statistics import FlowStatistics
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import LikelihoodKind, Settings
from floodfan.hydrology.basin_model import (
    are_within_bounds,
    build_parameter_sets,
    list_parameter_names,
    split_snow_values,
)
from floodfan.hydrology.block import Matrix
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.routing import CHANNEL_NAMES, Channel
from floodfan.hydrology.simd import Lanes, multiply_add
from floodfan.simulation.driver import build_river_network
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

UNSCORED = -1
_CHANNEL_LANE_COUNT = 8
MAX_AUTOCORRELATION_DAYS = 30  # a longer bias reflects the model's structure more than its parameters
_SPARSE_LAG_RATIO = 10
_RIVER_SPIN_UP_DAYS = 0.5
_MIN_MEAN_SQUARE = 1e-30
_OBSERVED_COLUMN = 0
_GROUP_COLUMN = 1


class Objective(Protocol):
    """A measure of how well parameter values explain a record. The optimiser and the samplers need nothing else.

    `rows` is (set, parameter). Its columns are the free parameters, in the order of `PARAMETER_NAMES`.
    """

    @property
    def fixed(self) -> Mapping[str, float]:
        """The values of the parameters that are not columns of `rows`."""

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the log likelihood of each set, for a sampler. It is -inf for a set that is out of bounds."""

    def compute_loss(self, rows: np.ndarray) -> np.ndarray:
        """Return what the optimiser minimises, for each set: the log of an error, whatever the record's length."""

    def condition_on_optimum(self, optimum: Mapping[str, float], sampled_names: tuple[str, ...]) -> Self:
        """Return the objective to sample, of which only `sampled_names` are free.

        `optimum` has the best value of every parameter. Any statistic of the errors is estimated there.
        """


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The published `Objective`: a Gaussian likelihood of groups of flow errors, as in docs/methods/calibration.md.

    For a group with the effective count m and the mean squared error MSE, each setting `likelihood` gives:

    effective          One group, in the square root of flow, whose errors vary far less with the flow. They are
                       autocorrelated, so m is their count over their autocorrelation time. log L = -m/2 log MSE.
    floods_integrated  A group for each flood, in flow, with its variance integrated out. log L = sum of -m/2 log MSE.
    floods_gaussian    Each flood has the variance v of the optimum. log L = sum of -m/2 (log 2 pi v + MSE / v).
    """

    squared_errors: SquaredErrors
    fixed: Mapping[str, float]
    effective_counts: np.ndarray  # the number of independent errors that each group is equivalent to
    variances: np.ndarray | None = None  # None if they are integrated out
    kind: LikelihoodKind = "floods_integrated"  # selects the statistic that `condition_on_optimum` estimates
    has_free_snow: bool = False  # whether the snow parameters that are not fixed are columns of `rows`

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parameter_sets = build_parameter_sets(self._free_names, rows, self.fixed)
        log_likelihoods = np.full(len(rows), -np.inf)
        valid_mask = are_within_bounds(parameter_sets)
        if valid_mask.any():
            mean_squares = np.maximum(self._scorer(parameter_sets.select_members(valid_mask)), _MIN_MEAN_SQUARE)
            if self.variances is None:
                deviances = np.log(mean_squares)
            else:
                deviances = np.log(2 * np.pi * self.variances) + mean_squares / self.variances
            log_likelihoods[valid_mask] = -(deviances * self.effective_counts).sum(1) / 2
        return log_likelihoods

    def compute_loss(self, rows: np.ndarray) -> np.ndarray:
        """With the variances integrated out, this is log MSE, averaged over the groups with the weights m."""
        return -2 * self(rows) / self.effective_counts.sum()

    def condition_on_optimum(self, optimum: Mapping[str, float], sampled_names: tuple[str, ...]) -> Self:
        errors = self.squared_errors
        values = split_snow_values(optimum)[0]
        conditioned = replace(self, fixed={name: value for name, value in values.items() if name not in sampled_names})
        if self.kind == "effective":
            residuals = errors.compute_residuals(ParameterSets.from_mapping(values))
            max_lag = errors.basin.count_steps(days=MAX_AUTOCORRELATION_DAYS)
            autocorrelation_time = estimate_autocorrelation_time(residuals, max_lag)
            return replace(conditioned, effective_counts=errors.counts / autocorrelation_time)
        if self.kind == "floods_gaussian":
            mean_squares = errors.compute_mean_squares(ParameterSets.from_mapping(values))[0]
            return replace(conditioned, variances=np.maximum(mean_squares, _MIN_MEAN_SQUARE))
        return conditioned

    @cached_property
    def _free_names(self) -> tuple[str, ...]:
        names = list_parameter_names(build_river_network(self.squared_errors.basin), with_snow=self.has_free_snow)
        return tuple(name for name in names if name not in self.fixed)

    @cached_property
    def _scorer(self) -> Callable[[ParameterSets], np.ndarray]:
        if set(self._free_names) <= set(CHANNEL_NAMES):
            return self.squared_errors.build_channel_scorer(self.fixed)
        return self.squared_errors.compute_mean_squares


def build_likelihood(
    basin: Basin, floods: Sequence[Flood], settings: Settings, snow_values: Mapping[str, float]
) -> Likelihood:
    """Return the likelihood that `settings` selects, before it is conditioned on its optimum.

    `floods` are the groups of a per-flood likelihood. `snow_values` holds all snow parameters, or none.
    """
    scored_mask = exclude_river_spin_up(basin, build_scored_mask(basin, settings))
    groups = np.full(len(basin), UNSCORED)
    if not settings.is_per_flood:
        groups[scored_mask] = 0
    elif not floods:
        raise InputError(Message("calibration.no_floods", period=basin.period))
    else:
        for index, flood in enumerate(floods):
            groups[flood.rows][scored_mask[flood.rows]] = index
    errors = SquaredErrors(basin, groups, snow_values, use_sqrt=not settings.is_per_flood)
    return Likelihood(
        errors, split_snow_values(settings.fixed)[0], errors.counts, kind=settings.likelihood or "effective"
    )


def exclude_river_spin_up(basin: Basin, scored_mask: np.ndarray) -> np.ndarray:
    """Return `scored_mask` without the start of each segment below an inflow, whose estimated flows would bias KE."""
    scored_mask = scored_mask.copy()
    for gap in basin.inter_segment_gaps if basin.inflows else ():
        scored_mask[gap.stop : gap.stop + basin.count_steps(days=_RIVER_SPIN_UP_DAYS)] = False
    return scored_mask


def estimate_autocorrelation_time(series: np.ndarray, max_lag: int) -> float:
    """Return 1 + 2 x the sum of the autocorrelations, up to the first that is not positive, or to `max_lag` steps.

    NaN in `series` is a missing value. The result is in steps, and at least 1.
    """
    fft_size = 1 << (len(series) + max_lag).bit_length()
    autocovariances, pair_counts = (
        np.fft.irfft(abs(np.fft.rfft(values, fft_size)) ** 2)[: max_lag + 1]
        for values in (np.nan_to_num(series - np.nanmean(series)), np.isfinite(series))
    )
    if not autocovariances[0] > 0:
        return 1.0
    # If flow is observed only every few steps, some lags have too few pairs to show that the correlation has ended.
    sparse_mask = pair_counts[1:] < pair_counts[0] / _SPARSE_LAG_RATIO
    summed_mask = np.logical_and.accumulate((autocovariances[1:] > 0) | sparse_mask)
    return max(float(1 + 2 * autocovariances[1:][summed_mask].sum() / autocovariances[0]), 1.0)


class SquaredErrors:
    """Errors in the flow as a depth in mm per step, or with `use_sqrt` in its square root.

    `groups` gives each step's group, numbered from 0, or `UNSCORED`. `snow_values` holds all snow parameters, which
    every set then shares, or none, in which case the sets may include their own.
    """

    def __init__(self, basin: Basin, groups: np.ndarray, snow_values: Mapping[str, float], *, use_sqrt: bool) -> None:
        if groups.shape != (len(basin),):
            raise ValueError(f"expected groups of shape ({len(basin)},), got {groups.shape}")
        self.basin = basin
        self.groups = groups.astype(np.int64)
        self.use_sqrt = use_sqrt
        self.counts = np.bincount(self.groups[self.groups >= 0])
        self._snow_values = snow_values
        self._observed = self._transform_flow(basin.flow_m3s)
        self._end_row = int(np.flatnonzero(self.groups >= 0)[-1]) + 1

    def compute_mean_squares(self, parameter_sets: ParameterSets) -> np.ndarray:
        """Return the mean squared errors as (set, group)."""
        return self._average_sums(self._statistics.compute(self._add_snow_values(parameter_sets), 0, self._end_row))

    def build_channel_scorer(self, fixed: Mapping[str, float]) -> Callable[[ParameterSets], np.ndarray]:
        """Return a faster `compute_mean_squares`, for sets without snow that differ from `fixed` only in CS and L.

        Such sets have the same runoff, which is therefore simulated once.
        """
        unrouted_set = ParameterSets.from_mapping({**fixed, **dict.fromkeys(CHANNEL_NAMES, 0.0)})
        if self.basin.is_segmented or not self._statistics.build_model(unrouted_set).is_runoff_only:
            return self.compute_mean_squares
        runoff_m3s = self._simulate_flow_m3s(unrouted_set)[: self._end_row, None].copy()

        def score_channel(parameter_sets: ParameterSets) -> np.ndarray:
            channel = Channel(parameter_sets, step_h=self.basin.step_h, lane_count=_CHANNEL_LANE_COUNT)
            sums = np.zeros((len(self.counts), len(parameter_sets)))
            self._statistics.add_outflow(channel, runoff_m3s, slice(self._end_row), sums)
            return self._average_sums(sums)

        return score_channel

    def compute_residuals(self, parameter_set: ParameterSets) -> np.ndarray:
        """Return the error of a single set at every step, or NaN if the step is not scored."""
        residuals = self._observed - self._transform_flow(self._simulate_flow_m3s(parameter_set))
        return np.where(self.groups >= 0, residuals, np.nan)

    @cached_property
    def _statistics(self) -> FlowStatistics:
        return FlowStatistics(
            self.basin,
            _add_squared_sqrt_error if self.use_sqrt else _add_squared_error,
            np.column_stack([self._observed, self.groups]),
            len(self.counts),
            flow_scale=1 / self.basin.m3s_per_mm,
            shared_values=self._snow_values,
        )

    def _average_sums(self, sums: np.ndarray) -> np.ndarray:
        """Convert the (group, set) `sums` to (set, group) means, whose rows are contiguous in a batch of any size."""
        return np.ascontiguousarray(sums.T) / np.maximum(self.counts, 1)

    def _add_snow_values(self, parameter_sets: ParameterSets) -> ParameterSets:
        return build_parameter_sets(parameter_sets.names, parameter_sets.values, self._snow_values)

    def _simulate_flow_m3s(self, parameter_set: ParameterSets) -> np.ndarray:
        model = self._statistics.build_model(self._add_snow_values(parameter_set))
        return self._statistics.driver.simulate_flow(model)[:, 0]

    def _transform_flow(self, flow_m3s: np.ndarray) -> np.ndarray:
        depth_mm = flow_m3s / self.basin.m3s_per_mm
        return np.sqrt(depth_mm) if self.use_sqrt else depth_mm


def _add_squared_error(flow_mm: Lanes, observations: Matrix, sums: Matrix) -> None:
    """An `OutflowReducer` with a row for each group."""
    with observations.if_index_is_present(_GROUP_COLUMN) as group:
        error = flow_mm - observations.broadcast(0, _OBSERVED_COLUMN)
        sums[group] = multiply_add(error, error, sums[group])


def _add_squared_sqrt_error(flow_mm: Lanes, observations: Matrix, sums: Matrix) -> None:
    _add_squared_error(np.sqrt(flow_mm), observations, sums)
