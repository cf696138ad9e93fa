"""The regional prior, learned from a pool of basins by empirical Bayes.

Expectation-maximisation alternates between each basin's posterior under the current prior, in its Laplace
approximation, and the ridge regression of those posteriors on the basins' attributes. Parameters that fit each basin
need not predict a new one best: floods are selected by their observed peaks, so they make a fit too wet. Gauss-Newton
steps therefore move the regression toward the least error of the prior's mean hydrograph.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from floodfan.calibration.basin_attributes import compute_attributes
from floodfan.calibration.data_requirements import build_scored_mask, select_floods
from floodfan.calibration.priors import DefaultPrior
from floodfan.calibration.regional_calibration import RegionalCalibrator, Regionalization, has_snowfall
from floodfan.calibration.regional_prior import RUNOFF_MODELS, RegionalModel, Regression, compute_regional_ranges
from floodfan.calibration.structure_selection import Candidate
from floodfan.domain.settings import Attributes, Settings
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.snow import SNOW_NAMES
from floodfan.pretraining.pool import PoolBasin, map_basins
from floodfan.simulation.driver import Driver

_ITERATION_COUNT = 2
# The slopes partly describe how the pool's rain and evaporation were measured, so tuning starts from smaller ones.
_SLOPE_FACTOR = 0.5
_TUNING_STEP_COUNT = 3
_TUNING_PAIR_COUNT = 32  # of antithetic draws from the prior
_TUNING_PENALTY = 0.03  # for each basin, on the squared change of its prior mean, in standard deviations
_ERROR_FLOOR = 0.1  # of the variance of the flow, so that the best basins do not dominate
_RIDGE_PENALTY = 25  # in basins
_CORRELATION_SHRINKAGE = 0.15
_MAX_DAYS = 3650  # of each record; the rest adds time, and little information

_logger = logging.getLogger(__name__)

type _Estimate = tuple[np.ndarray, np.ndarray]
"""The mean and the covariance of the probits of one basin's parameters."""


def learn_regional_model(basins: Sequence[PoolBasin]) -> RegionalModel:
    return tune_regional_model(basins, estimate_regional_model(basins))


def estimate_regional_model(basins: Sequence[PoolBasin], iteration_count: int = _ITERATION_COUNT) -> RegionalModel:
    """Return the regression of every runoff model's parameters on the attributes of `basins`."""
    attributes = np.array([compute_attributes(basin.record, basin.attributes) for basin in basins])
    complete = attributes[~np.isnan(attributes).any(1)]
    regressions = {}
    for model_name, runoff_model in RUNOFF_MODELS.items():
        names = runoff_model.parameter_names + SNOW_NAMES
        regressions[model_name] = Regression(names, np.zeros((1 + attributes.shape[1], len(names))), np.eye(len(names)))
    limits = np.array([np.nanmin(attributes, 0), np.nanmax(attributes, 0)])
    model = RegionalModel(complete.mean(0), np.cov(complete.T), limits, regressions)
    predictors = np.array([model.standardize_attributes(row)[0] for row in attributes])
    for iteration in range(iteration_count):
        _logger.info("Learning the regional prior: pass %d of %d", iteration + 1, iteration_count)
        estimates = list(map_basins(partial(estimate_posteriors, model=model), basins))
        regressions = {
            name: _fit_regression(regression.names, predictors, [estimate[name] for estimate in estimates])
            for name, regression in regressions.items()
        }
        model = replace(model, regressions=regressions)
    return model


def tune_regional_model(
    basins: Sequence[PoolBasin], initial: RegionalModel, step_count: int = _TUNING_STEP_COUNT
) -> RegionalModel:
    """Return `initial` with the coefficients that best predict the flow of `basins` as if they were ungauged."""
    slope_factors = np.r_[1, np.full(len(initial.attribute_mean), _SLOPE_FACTOR)][:, None]
    shrunk = {
        name: regression._replace(coefficients=slope_factors * regression.coefficients)
        for name, regression in initial.regressions.items()
    }
    model = replace(initial, regressions=shrunk)
    for step in range(step_count):
        _logger.info("Tuning the regional prior: step %d of %d", step + 1, step_count)
        systems = list(map_basins(partial(linearize_prediction, model=model), basins))
        regressions = {
            name: _take_newton_step(regression, shrunk[name], [system[name] for system in systems])
            for name, regression in model.regressions.items()
        }
        model = replace(model, regressions=regressions)
    return model


class _Linearization(NamedTuple):
    """Half the log of one basin's squared error, as a quadratic in the mean of its prior."""

    predictors: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray


def linearize_prediction(basin: PoolBasin, index: int, *, model: RegionalModel) -> dict[str, _Linearization]:
    """The Jacobian of the mean flow is the regression of the draws' flows on their probits.

    Every second basin withholds its optional attributes, because most users give none.
    """
    record = basin.record
    driver = Driver(record)
    attributes = compute_attributes(record, basin.attributes if index % 2 else Attributes())
    scored_mask = build_scored_mask(record, Settings.model_validate({}))
    observed_m3s = record.flow_m3s[scored_mask]
    rng = np.random.default_rng(index)
    systems = {}
    for model_name, runoff_model in RUNOFF_MODELS.items():
        moments = model.predict_moments(model_name, attributes)
        names = moments.names if has_snowfall(record) else runoff_model.parameter_names
        moments = moments.select_names(names)
        offsets = rng.multivariate_normal(
            np.zeros(len(names)), moments.covariance, _TUNING_PAIR_COUNT, method="cholesky"
        )
        offsets = np.vstack([offsets, -offsets])
        ranges = compute_regional_ranges(record, model_name)
        values = DefaultPrior({name: ranges[name] for name in names}).from_normal(moments.mean + offsets)
        flow_m3s = driver.simulate_flow(driver.build_model(ParameterSets(names, values), runoff_model=runoff_model))
        errors = flow_m3s[scored_mask].mean(1) - observed_m3s
        # Stein's identity, which has less noise than least squares when the draws are few.
        jacobian = flow_m3s[scored_mask] @ offsets @ np.linalg.inv(moments.covariance) / len(offsets)
        scale = errors @ errors + _ERROR_FLOOR * len(errors) * observed_m3s.var()
        padding = 0, len(model.regressions[model_name].names) - len(names)
        systems[model_name] = _Linearization(
            model.standardize_attributes(attributes)[0],
            np.pad(jacobian.T @ errors / scale, padding),
            np.pad(jacobian.T @ jacobian / scale, padding),
        )
    return systems


def _take_newton_step(current: Regression, initial: Regression, systems: Sequence[_Linearization]) -> Regression:
    predictors, gradients, hessians = map(np.array, zip(*systems, strict=True))
    size = current.coefficients.size
    penalty = _TUNING_PENALTY * np.kron(_compute_ridge_matrix(predictors), np.linalg.inv(initial.covariance))
    hessian = np.einsum("ba,bc,bij->aicj", predictors, predictors, hessians, optimize=True).reshape(size, size)
    gradient = (predictors.T @ gradients).ravel() + penalty @ (current.coefficients - initial.coefficients).ravel()
    change = np.linalg.solve(hessian + penalty, gradient).reshape(current.coefficients.shape)
    return current._replace(coefficients=current.coefficients - change)


def _compute_ridge_matrix(predictors: np.ndarray) -> np.ndarray:
    return predictors.T @ predictors + np.diag([0, *[_RIDGE_PENALTY] * (predictors.shape[1] - 1)])


def estimate_posteriors(basin: PoolBasin, index: int, *, model: RegionalModel) -> dict[str, _Estimate]:
    """Return each runoff model's posterior. Without snowfall, the snow's parameters keep their conditional prior."""
    settings = Settings.model_validate({})
    record = basin.record.head(_MAX_DAYS)
    regionalization = Regionalization(attributes=compute_attributes(basin.record, basin.attributes), model=model)
    calibrator = RegionalCalibrator(record, select_floods(record, settings), settings, regionalization)
    estimates = {}
    for model_name in RUNOFF_MODELS:
        mode = calibrator.find_mode(Candidate(model_name, has_snowfall(record)))
        moments = regionalization.predict_moments(model_name)
        # The snow's parameters come last, so the leading block of this factor is that of the marginal prior.
        factor = np.linalg.cholesky(moments.covariance)
        count = len(mode.point)
        covariance = np.eye(len(factor))
        covariance[:count, :count] = np.linalg.inv(mode.precision)
        estimates[model_name] = moments.mean + factor[:, :count] @ mode.point, factor @ covariance @ factor.T
    return estimates


def _fit_regression(names: tuple[str, ...], predictors: np.ndarray, estimates: Sequence[_Estimate]) -> Regression:
    means, covariances = map(np.array, zip(*estimates, strict=True))
    coefficients = np.linalg.solve(_compute_ridge_matrix(predictors), predictors.T @ means)
    residuals = means - predictors @ coefficients
    covariance = residuals.T @ residuals / len(residuals) + covariances.mean(0)
    covariance += _CORRELATION_SHRINKAGE * (np.diag(covariance.diagonal()) - covariance)
    return Regression(names, coefficients, covariance)
