"""The steps of a calibration: snow values, the optimum, the posterior, sensitivity, and the auxiliary runoff model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import assign_folds, build_scored_mask
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.flood_likelihood import FloodLikelihood
from floodfan.calibration.flow_statistics import FlowStatistics
from floodfan.calibration.objectives import UNSCORED, Likelihood, Objective, SquaredErrors, build_likelihood
from floodfan.calibration.optimization import (
    COARSE_SEARCH,
    FINE_SEARCH,
    HIGH_DIMENSIONAL_SEARCH,
    OptimizerOptions,
    minimize_loss,
)
from floodfan.calibration.priors import (
    build_prior,
    build_snow_prior,
    build_uniform_prior,
    compute_basin_ranges,
    compute_default_ranges,
)
from floodfan.calibration.regional_prior import NO_MOMENTS, Moments
from floodfan.calibration.structure_selection import build_empty_scores
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.hydrology.auxiliary_runoff import AUXILIARY_RANGES, AuxiliaryRunoffModel
from floodfan.hydrology.basin_model import split_snow_values, validate_parameter_values
from floodfan.hydrology.block import Matrix
from floodfan.hydrology.extended_xinanjiang import EXTENSION_NAMES
from floodfan.hydrology.parameters import ParameterSets, PriorRange
from floodfan.hydrology.simd import Lanes
from floodfan.hydrology.snow import SNOW_NAMES
from floodfan.inference.diagnostics import compute_sobol_indices
from floodfan.inference.posterior import Posterior
from floodfan.inference.priors import UniformPrior, join_priors
from floodfan.inference.protocols import LogDensity, NanLog, Prior, describe_nan_runs
from floodfan.inference.sampling import sample_posterior, validate_sampler_config
from floodfan.simulation.driver import build_river_network, list_sampleable_names
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress, nest_progress

_SOBOL_BASE_SAMPLE_COUNT = 512

# Snow is tried only if this fraction of the precipitation falls below this temperature.
_MIN_COLD_FRACTION = 0.01
_COLD_THRESHOLD_C = 4
_MIN_SNOW_LOSS_REDUCTION = 0.1  # in log MSE; eight more parameters reduce it a little in any basin

_AUXILIARY_FOLD_COUNT = 4
_BIAS_CORRECTION_GAIN = 0.8
_BIAS_TIME_CONSTANT_STEPS = 8.5  # at a step of 1 h; it is divided by the square root of the step in hours
_MIN_WEIGHT_DIVISOR = 10  # of the mean square root of flow
_MIN_TOTAL_LOSS = 1e-300
# The columns of the auxiliary model's observations. The last is the row of the total, or -1 if the step is not scored.
_SQRT_FLOW_COLUMN, _WEIGHT_COLUMN, _SMOOTHING_COLUMN, _TOTAL_COLUMN = range(4)
_TOTAL_ROW, _BIAS_ROW = range(2)


@dataclass(frozen=True, eq=False)
class Calibration[SampledObjective = Likelihood | FloodLikelihood]:
    posterior: Posterior
    likelihood: SampledObjective
    prior_ranges: dict[str, PriorRange]  # of the sampled parameters that have no prior in the settings
    moments: Moments = NO_MOMENTS  # of those that have the regional prior; the others are uniform in their ranges
    structure_scores: pd.DataFrame = field(default_factory=build_empty_scores)


def calibrate(
    basin: Basin, floods: Sequence[Flood], settings: Settings, seed: int, cache: EvaluationCache, progress: Progress
) -> Calibration[Likelihood]:
    """Sample the posterior of the textbook model in its declared ranges, under the likelihood that `settings` selects.

    Parameters that are neither sampled nor fixed, such as the snow's, keep their optimised values.
    """
    validate_parameter_values(settings.fixed, Message("calibration.fixed_values"))
    sampled_names = settings.select_sampled_names(list_sampleable_names(basin))
    sampled_prior = _build_basin_prior(basin, sampled_names, settings, settings.fixed)
    validate_sampler_config(sampled_prior, settings.sampling_plan)
    nan_log = NanLog()
    snow_progress = nest_progress(progress, Message("calibration.snow"))
    snow_values = _fit_snow_values(basin, settings, seed, cache, snow_progress, nan_log)
    likelihood = build_likelihood(basin, floods, settings, snow_values)
    calibration = calibrate_objective(likelihood, basin, settings, seed, cache, progress, nan_log)

    fixed = {**calibration.posterior.fixed, **snow_values}
    nan_examples = tuple(_complete_example(example, fixed) for example in calibration.posterior.nan_examples)
    return replace(calibration, posterior=replace(calibration.posterior, fixed=fixed, nan_examples=nan_examples))


def calibrate_objective[SampledObjective: Objective](
    objective: SampledObjective,
    basin: Basin,
    settings: Settings,
    seed: int,
    cache: EvaluationCache,
    progress: Progress,
    nan_log: NanLog,
) -> Calibration[SampledObjective]:
    """Optimise any `objective`, condition it on its optimum, and sample it, with the priors and sampler of `settings`.

    The free parameters of `objective` must be those of `build_free_prior`.
    """
    free_prior = build_free_prior(basin, settings)
    sampled_names = settings.select_sampled_names(list_sampleable_names(basin))
    # A coarse optimum is enough to estimate the autocorrelation time of the errors.
    options = FINE_SEARCH if free_prior.names != sampled_names or settings.is_per_flood else COARSE_SEARCH
    compute_loss = cache.wrap_function(objective.compute_loss)
    best_values = minimize_loss(compute_loss, free_prior, options, seed=seed, progress=progress, nan_log=nan_log)
    optimum = {**objective.fixed, **dict(zip(free_prior.names, best_values.tolist(), strict=True))}
    objective = objective.condition_on_optimum(optimum, sampled_names)

    ranges = compute_default_ranges(basin, sampled_names, settings.priors, objective.fixed)
    prior = build_prior(sampled_names, ranges, settings.priors)
    posterior = sample_posterior(
        cache.wrap_function(objective), prior, settings.sampling_plan, seed=seed, progress=progress, nan_log=nan_log
    )
    return Calibration(replace(posterior, log_likelihood=objective, fixed=objective.fixed), objective, ranges)


def compute_sensitivity(
    basin: Basin, floods: Sequence[Flood], settings: Settings, seed: int, snow: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Return the Sobol' indices of log MSE, with every parameter but the snow's free in its prior.

    `snow` holds all snow parameters, or none. By default they are fitted first.
    """
    nan_log = NanLog()
    if snow is None:
        snow = _fit_snow_values(basin, settings, seed, EvaluationCache(), ignore_progress, nan_log)
    likelihood = replace(build_likelihood(basin, floods, settings, snow), fixed=_select_extension(settings.fixed))
    prior = _build_basin_prior(basin, list_sampleable_names(basin), settings, {})
    return rank_parameters(likelihood.compute_loss, prior, seed, nan_log)


def rank_parameters(compute_loss: LogDensity, prior: Prior, seed: int, nan_log: NanLog | None = None) -> pd.DataFrame:
    """Return the Sobol' indices of `compute_loss` over `prior`, whose parameters must be independent."""
    nan_log = nan_log or NanLog()

    def compute_finite_loss(rows: np.ndarray) -> np.ndarray:
        losses = compute_loss(rows)
        nan_log.record(prior.names, rows[np.isnan(losses)])
        finite_mask = np.isfinite(losses)
        return np.where(finite_mask, losses, max(losses[finite_mask], default=0))  # an invalid set gets the worst loss

    indices = compute_sobol_indices(compute_finite_loss, prior, base_sample_count=_SOBOL_BASE_SAMPLE_COUNT, seed=seed)
    if nan_log.count:
        warnings.warn(str(describe_nan_runs(nan_log.count, nan_log.examples)), stacklevel=4)
    return indices


def build_free_prior(basin: Basin, settings: Settings) -> Prior:
    """Return the prior of the runoff and reach parameters that are sampled or optimised."""
    free_names = tuple(name for name in list_sampleable_names(basin) if name not in settings.fixed)
    return _build_basin_prior(basin, free_names, settings, settings.fixed)


def _select_extension(values: Mapping[str, float]) -> dict[str, float]:
    """A published likelihood takes the parameters of the extended structure only as given values."""
    return {name: value for name, value in values.items() if name in EXTENSION_NAMES}


def _build_basin_prior(basin: Basin, names: tuple[str, ...], settings: Settings, fixed: Mapping[str, float]) -> Prior:
    return build_prior(names, compute_default_ranges(basin, names, settings.priors, fixed), settings.priors)


def _complete_example(example: dict[str, float], fixed: Mapping[str, float]) -> dict[str, float]:
    """Return the free values of a NaN run, followed by the other values of its parameter set."""
    return example | {name: value for name, value in fixed.items() if name not in example}


def _fit_snow_values(
    basin: Basin, settings: Settings, seed: int, cache: EvaluationCache, progress: Progress, nan_log: NanLog
) -> dict[str, float]:
    """Return all snow parameters, optimised jointly with the free runoff parameters, or none if snow is negligible."""
    fixed_snow = split_snow_values(settings.fixed)[1]
    is_required = settings.snow or bool(fixed_snow)
    validate_snow_settings(basin, settings)
    is_complete = len(fixed_snow) == len(SNOW_NAMES)
    if is_complete or settings.snow is False or not (is_required or has_cold_precipitation(basin)):
        return fixed_snow

    errors = SquaredErrors(basin, np.where(build_scored_mask(basin, settings), 0, UNSCORED), {}, use_sqrt=True)

    def optimize(prior: Prior, *, with_snow: bool) -> tuple[dict[str, float], float]:
        compute_loss = Likelihood(errors, settings.fixed, errors.counts, has_free_snow=with_snow).compute_loss
        cached_loss = cache.wrap_function(compute_loss)
        best = minimize_loss(cached_loss, prior, HIGH_DIMENSIONAL_SEARCH, seed=seed, progress=progress, nan_log=nan_log)
        return dict(zip(prior.names, best.tolist(), strict=True)), compute_loss(best[None])[0]

    runoff_prior = build_free_prior(basin, settings)
    snow_prior = build_snow_prior(fixed_snow)
    joint_prior = join_priors(runoff_prior.names + snow_prior.names, [runoff_prior, snow_prior])
    values, loss_with_snow = optimize(joint_prior, with_snow=True)
    if not is_required and loss_with_snow > optimize(runoff_prior, with_snow=False)[1] - _MIN_SNOW_LOSS_REDUCTION:
        return {}
    return split_snow_values(values | fixed_snow)[1]


def validate_snow_settings(basin: Basin, settings: Settings) -> None:
    if (settings.snow or split_snow_values(settings.fixed)[1]) and not basin.has_temperature:
        raise InputError(Message("calibration.snow_needs_temperature", basin=basin.name, period=basin.period))


def has_cold_precipitation(
    basin: Basin, threshold_c: float = _COLD_THRESHOLD_C, min_fraction: float = _MIN_COLD_FRACTION
) -> bool:
    """Return whether more than `min_fraction` of the precipitation falls below `threshold_c`."""
    rain_mm = basin.filled_rain_mm
    return basin.has_temperature and bool(rain_mm[basin.temp_c < threshold_c].sum() > min_fraction * rain_mm.sum())


def fit_auxiliary_sets(
    basin: Basin,
    scored_mask: np.ndarray,
    *,
    with_snow: bool,
    seed: int,
    cache: EvaluationCache,
    progress: Progress,
    set_count: int = _AUXILIARY_FOLD_COUNT,
    options: OptimizerOptions = HIGH_DIMENSIONAL_SEARCH,
) -> ParameterSets:
    """Return `set_count` sets for the `AuxiliaryRunoffModel`, each optimised without one fold of the scored steps.

    The mean of their flows has a smaller error than one set's. They have their own snow and reach values, so that the
    two models' errors differ in those too. The loss suits forecasting: it discounts a bias that updating would correct.
    """
    log_columns = np.flatnonzero([search_range.is_log_scale for search_range in AUXILIARY_RANGES.values()])
    prior = _build_auxiliary_prior(basin, log_columns, with_snow=with_snow)
    sqrt_flow = np.sqrt(np.where(scored_mask, basin.flow_m3s, np.nan))
    # Large floods have more weight, but dry steps keep some, for intermittent rivers.
    weights = np.sqrt(sqrt_flow + np.nanmean(sqrt_flow) / _MIN_WEIGHT_DIVISOR)
    smoothing = -np.expm1(-np.sqrt(basin.step_h) / _BIAS_TIME_CONSTANT_STEPS)

    def decode_rows(rows: np.ndarray) -> ParameterSets:
        values = rows.copy()
        values[:, log_columns] = np.exp(values[:, log_columns])
        return ParameterSets(prior.names, values)

    def compute_loss(statistics: FlowStatistics, rows: np.ndarray) -> np.ndarray:
        return np.log(statistics.compute(decode_rows(rows), 0, len(basin))[_TOTAL_ROW] + _MIN_TOTAL_LOSS)

    folds = assign_folds(basin, scored_mask, _AUXILIARY_FOLD_COUNT)
    optima = []
    for fold in range(set_count):
        progress(Message("calibration.optimizing"), fold / set_count)
        total_rows = np.where((folds == fold) | np.isnan(sqrt_flow), -1, _TOTAL_ROW)
        observations = np.column_stack([sqrt_flow, weights, np.full(len(basin), smoothing), total_rows])
        statistics = FlowStatistics(basin, _add_innovation, observations, 2, runoff_model=AuxiliaryRunoffModel)
        fold_loss = cache.wrap_function(partial(compute_loss, statistics))
        fold_seed = seed * _AUXILIARY_FOLD_COUNT + fold
        optimum = minimize_loss(fold_loss, prior, options, seed=fold_seed, progress=ignore_progress)
        optima.append(optimum)
    return decode_rows(np.array(optima))


def _build_auxiliary_prior(basin: Basin, log_columns: np.ndarray, *, with_snow: bool) -> Prior:
    """Return the search space, in which the parameters at `log_columns` are logarithms."""
    basin_ranges = compute_basin_ranges(basin)
    names = tuple(AUXILIARY_RANGES)
    limits = np.array([(search_range.low, search_range.high) for search_range in AUXILIARY_RANGES.values()], float).T
    limits[:, names.index("L")] *= basin_ranges["L"].high / 2
    limits[:, log_columns] = np.log(limits[:, log_columns])
    priors: list[Prior] = [UniformPrior(names, *limits)]
    if routing_names := build_river_network(basin).parameter_names:
        priors.append(build_uniform_prior({name: basin_ranges[name] for name in routing_names}))
    if with_snow:
        priors.append(build_snow_prior({}))
    return join_priors(tuple(name for prior in priors for name in prior.names), priors)


def _add_innovation(flow_m3s: Lanes, observations: Matrix, statistics: Matrix) -> None:
    """An `OutflowReducer` of the weighted innovations to the power 1.5, and of the moving mean of the errors.

    The errors are those of the square root of flow. The power lies between that of the absolute error, by which
    forecasts are scored, and that of the squared error, whose optimum is more stable.
    """
    with observations.if_index_is_present(_TOTAL_COLUMN) as total_row:
        error = np.sqrt(flow_m3s) - observations.broadcast(0, _SQRT_FLOW_COLUMN)
        bias = statistics[_BIAS_ROW]
        innovation = abs(error - _BIAS_CORRECTION_GAIN * bias)
        statistics[_BIAS_ROW] = bias + observations.broadcast(0, _SMOOTHING_COLUMN) * (error - bias)
        loss = observations.broadcast(0, _WEIGHT_COLUMN) * innovation * np.sqrt(innovation)
        statistics[total_row] = statistics[total_row] + loss
