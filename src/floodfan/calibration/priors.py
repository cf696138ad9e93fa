"""The prior of the free parameters: the declared ranges, adapted to the basin, or the settings' distributions."""

from collections.abc import Mapping

import numpy as np

from floodfan.calibration.data_requirements import compute_runoff_ratio
from floodfan.calibration.regional_prior import NO_MOMENTS, Moments
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Distribution
from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.hydrology.parameters import PriorRange, PriorScale
from floodfan.hydrology.snow import SNOW_PARAMETERS
from floodfan.hydrology.xinanjiang import DRY_BASIN_RANGES, compute_prior_ranges
from floodfan.inference.priors import CorrelatedPrior, UniformPrior, build_independent_prior, join_priors
from floodfan.inference.protocols import Prior
from floodfan.simulation.driver import build_river_network
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_MIN_MASS_WITHIN_BOUNDS = 0.5
_DRY_RUNOFF_RATIO = 0.1
_SINGLE_OUTFLOW_FRACTIONS = 0.01, 0.99  # the range of KI or KG alone, as fractions of 1 less the other


def compute_basin_ranges(basin: Basin) -> dict[str, PriorRange]:
    """Return the ranges of the runoff and routing parameters that suit the area, step and river network of `basin`."""
    ranges = compute_prior_ranges(basin.area_km2, basin.step_h)
    return ranges | build_river_network(basin).compute_prior_ranges(ranges["L"].high, basin.step_h)


def compute_default_ranges(
    basin: Basin, names: tuple[str, ...], distributions: Mapping[str, Distribution], fixed: Mapping[str, float]
) -> dict[str, PriorRange]:
    """Return a range for each of `names` that has no prior in `distributions`."""
    basin_ranges = compute_basin_ranges(basin)
    # Below an upstream inflow, the local runoff is a difference of two flows, and too uncertain for this test.
    if not basin.inflows and compute_runoff_ratio(basin) < _DRY_RUNOFF_RATIO:
        basin_ranges |= DRY_BASIN_RANGES
    ranges = {name: basin_ranges[name] for name in names if name not in distributions}
    for name, other_name in (("KI", "KG"), ("KG", "KI")):
        if name in ranges and other_name not in ranges:
            upper_bound = 1 - fixed.get(other_name, 0)
            low, high = (fraction * upper_bound for fraction in _SINGLE_OUTFLOW_FRACTIONS)
            ranges[name] = PriorRange(low, high)
    return ranges


def build_prior(
    names: tuple[str, ...],
    ranges: Mapping[str, PriorRange],
    distributions: Mapping[str, Distribution],
    moments: Moments = NO_MOMENTS,
) -> Prior:
    """Return the joint prior of `names`. Each takes its entry in `ranges`, or else in `distributions`.

    Those of `moments` have that distribution within their ranges, and the others a uniform one.
    """
    if not names:
        return UniformPrior((), np.empty(0), np.empty(0))
    priors: list[Prior] = []
    uniform_ranges = dict(ranges)
    if moments.names:
        base = DefaultPrior({name: uniform_ranges.pop(name) for name in moments.names})
        priors.append(CorrelatedPrior(base, moments.mean, moments.covariance))
    if uniform_ranges:
        priors.append(DefaultPrior(uniform_ranges))
    if frozen_distributions := {name: distributions[name].freeze() for name in names if name not in ranges}:
        priors.append(build_independent_prior(frozen_distributions))
    for name, distribution in frozen_distributions.items():
        bounds = PARAMETERS[name].bounds
        if distribution.cdf(bounds.high) - distribution.cdf(bounds.low) < _MIN_MASS_WITHIN_BOUNDS:
            raise InputError(Message("calibration.prior_out_of_bounds", name=name, bounds=bounds.describe()))
    return join_priors(names, priors)


def build_uniform_prior(ranges: Mapping[str, PriorRange]) -> UniformPrior:
    """Return the prior that is uniform in the value of each parameter."""
    return UniformPrior(tuple(ranges), *_stack_limits(ranges))


def build_snow_prior(fixed: Mapping[str, float]) -> UniformPrior:
    """Return the prior of the snow parameters that are not `fixed`."""
    return build_uniform_prior({name: snow.prior for name, snow in SNOW_PARAMETERS.items() if name not in fixed})


class DefaultPrior:
    """A prior that is uniform in the quantity that each range's `PriorScale` names."""

    def __init__(self, ranges: Mapping[str, PriorRange]) -> None:
        def find_columns(*scales: PriorScale) -> np.ndarray:
            return np.flatnonzero([prior_range.scale in scales for prior_range in ranges.values()])

        self.names = tuple(ranges)
        self._log_columns = find_columns(PriorScale.LOG_VALUE)
        self._recession_columns = find_columns(PriorScale.TIME_CONSTANT, PriorScale.STEP_TIME_CONSTANT)
        # The interval that each recession applies to, in the unit of its time constant.
        self._intervals = np.where(np.isin(self._recession_columns, find_columns(PriorScale.TIME_CONSTANT)), 24, 1)
        self._ki_column = find_columns(PriorScale.OUTFLOW_SUM)
        self._kg_column = find_columns(PriorScale.OUTFLOW_SHARE)
        limits = _stack_limits(ranges)
        for columns in (self._log_columns, self._recession_columns):
            limits[:, columns] = np.log(limits[:, columns])
        self._uniform = UniformPrior(self.names, *limits)

    def from_normal(self, points: np.ndarray) -> np.ndarray:
        values = self._uniform.from_normal(points)
        values[..., self._log_columns] = np.exp(values[..., self._log_columns])
        values[..., self._recession_columns] = np.exp(-self._intervals * np.exp(-values[..., self._recession_columns]))
        values[..., self._kg_column] *= values[..., self._ki_column]
        values[..., self._ki_column] -= values[..., self._kg_column]
        return values

    def to_normal(self, values: np.ndarray) -> np.ndarray:
        return self._uniform.to_normal(self._transform_to_scales(values))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        transformed = self._transform_to_scales(values)
        log_densities = self._uniform.log_density(transformed)
        support_mask = np.isfinite(log_densities)
        recessions = values[support_mask][:, self._recession_columns]
        outflow_sum = transformed[support_mask][:, self._ki_column]
        log_jacobians = np.log(-recessions * np.log(recessions)).sum(1) + np.log(outflow_sum).sum(1)
        log_densities[support_mask] -= log_jacobians + transformed[support_mask][:, self._log_columns].sum(1)
        return log_densities

    def _transform_to_scales(self, values: np.ndarray) -> np.ndarray:
        transformed = values.copy()
        with np.errstate(divide="ignore", invalid="ignore"):
            transformed[..., self._ki_column] += transformed[..., self._kg_column]
            transformed[..., self._kg_column] /= transformed[..., self._ki_column]
            time_constants = -self._intervals / np.log(transformed[..., self._recession_columns])
            transformed[..., self._recession_columns] = np.log(time_constants)
            transformed[..., self._log_columns] = np.log(transformed[..., self._log_columns])
        return transformed


def _stack_limits(ranges: Mapping[str, PriorRange]) -> np.ndarray:
    """Return an array of the shape (low and high, parameter)."""
    return np.array([(prior_range.low, prior_range.high) for prior_range in ranges.values()], float).T
