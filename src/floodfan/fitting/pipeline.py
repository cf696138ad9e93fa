"""From a record to a scheme: a holdout fit that is evaluated on the latest years, then a final fit on all of them."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_limits

from floodfan import __version__
from floodfan.assimilation.screening import screen_observations
from floodfan.calibration.data_requirements import (
    build_scored_mask,
    select_floods,
    validate_scored_length,
    validate_warning_levels_against,
)
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.holdout_split import can_hold_out, find_first_holdout_row
from floodfan.calibration.pipeline import Calibration, fit_auxiliary_sets
from floodfan.calibration.plan import CalibrationPlan, calibrate_record, rank_basin_parameters
from floodfan.calibration.regional_prior import Donor
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.fitting.adaptation import adapt_error_model
from floodfan.fitting.holdout import HoldoutFit, evaluate_holdout
from floodfan.fitting.pretrained import load_networks
from floodfan.fitting.short_records import build_short_record_error_model, select_short_record_members
from floodfan.fitting.training_data import build_training_assimilator
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation
from floodfan.hydrology.basin_model import build_parameter_sets
from floodfan.hydrology.snow import includes_snow
from floodfan.simulation.members import MemberParameters
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, nest_progress

_MEMBER_COUNT = 256
# For the auxiliary model and the error model. Updating corrects most of a cold start, and the first year's floods are
# worth more than the remaining error costs.
_MAX_WARM_UP_DAYS = 45
_RECORDED_PACKAGES = "jax", "numba", "numpy", "pandas", "scipy"


def fit_scheme(
    basin: Basin,
    settings: Settings,
    seed: int,
    cache: EvaluationCache,
    progress: Progress,
    donors: Sequence[Donor] = (),
) -> FittedScheme:
    """Return the scheme for `basin`. `cache` stores model evaluations, so that an interrupted fit can resume."""
    plan = CalibrationPlan.prepare(basin, settings, seed, cache, donors)
    floods = select_floods(basin, plan.settings)
    holdout = None
    if can_hold_out(basin, floods, plan.settings):
        holdout_progress = nest_progress(progress, Message("forecasting.holdout_fit"))
        holdout = _fit_and_evaluate_holdout(basin, floods, plan, holdout_progress)
    return replace(fit_final_scheme(basin, floods, plan, progress), trial=holdout, donors=tuple(donors))


def fit_final_scheme(basin: Basin, floods: Sequence[Flood], plan: CalibrationPlan, progress: Progress) -> FittedScheme:
    """Return the scheme that is fitted on the whole of `basin`, without a holdout evaluation."""
    final_progress = nest_progress(progress, Message("forecasting.final_fit"))
    calibration, forecaster = calibrate_and_train(basin, floods, plan, final_progress)
    if plan.is_short:
        validate_warning_levels_against(forecaster.reference_record)

    progress(Message("forecasting.ranking_parameters"), 0)
    posterior = calibration.posterior
    values = dict(zip(posterior.names, posterior.pooled_draws[0].tolist(), strict=True)) | dict(posterior.fixed)
    return FittedScheme(
        settings=plan.settings,
        calibration=calibration,
        sensitivity=rank_basin_parameters(basin, floods, plan, values),
        forecaster=forecaster.with_checkpoints(),
        trial=None,
        versions={
            "floodfan": __version__,
            **{name: version(name) for name in _RECORDED_PACKAGES},
            "python": platform.python_version(),
        },
    )


def rescore_scheme(scheme: FittedScheme, progress: Progress) -> FittedScheme:
    """Return `scheme` with a holdout evaluation of the current forecast model, and its outdated one as `earlier_trial`.

    The scheme's own parameters have seen the holdout period, so the holdout fit is repeated with its seed and settings.
    """
    if not scheme.has_outdated_trial:
        return scheme
    plan = CalibrationPlan.prepare(
        scheme.record, scheme.settings, scheme.forecaster.seed, EvaluationCache(), scheme.donors
    )
    floods = select_floods(scheme.record, scheme.settings)
    holdout_progress = nest_progress(progress, Message("forecasting.holdout_fit"))
    holdout = _fit_and_evaluate_holdout(scheme.record, floods, plan, holdout_progress)
    return replace(scheme, trial=holdout, earlier_trial=scheme.trial)


def calibrate_and_train(
    record: Basin, floods: Sequence[Flood], plan: CalibrationPlan, progress: Progress
) -> tuple[Calibration, Forecaster]:
    """Fit the posterior, the auxiliary model, the climatology and the error model to the whole of `record`."""
    calibration = calibrate_record(record, floods, plan, progress)
    posterior = calibration.posterior
    draws = posterior.pooled_draws
    indices = np.random.default_rng(plan.seed).choice(len(draws), _MEMBER_COUNT, replace=len(draws) < _MEMBER_COUNT)
    xinanjiang_sets = build_parameter_sets(posterior.names, draws[indices], posterior.fixed)
    if plan.is_short:
        member_parameters = select_short_record_members(
            plan.build_calibrator(record, floods), xinanjiang_sets, plan.seed
        )
    else:
        auxiliary_sets = fit_auxiliary_sets(
            record,
            build_scored_mask(record, plan.settings, max_warm_up_days=_MAX_WARM_UP_DAYS),
            with_snow=includes_snow(xinanjiang_sets),
            seed=plan.seed,
            cache=plan.cache,
            progress=nest_progress(progress, Message("forecasting.auxiliary_model")),
        )
        member_parameters = MemberParameters(xinanjiang_sets, auxiliary_sets)

    stage = Message("forecasting.training_error_model")
    progress(stage, 0)
    forecaster = fit_forecaster(record, plan.settings, member_parameters, plan.seed, is_short=plan.is_short)
    progress(stage, 1)
    return calibration, forecaster


def fit_forecaster(
    record: Basin, settings: Settings, member_parameters: MemberParameters, seed: int, *, is_short: bool = False
) -> Forecaster:
    """Fit the climatology, the profile and the error model to `record`. The result has no checkpoints.

    This is all that the migration of a stored scheme learns, so it may depend on nothing but these arguments.
    """
    scored_mask = build_scored_mask(record, settings, max_warm_up_days=_MAX_WARM_UP_DAYS)
    networks = load_networks()
    member_count = len(member_parameters.xinanjiang)
    with threadpool_limits(1, "blas"):  # the number of BLAS threads could change the last bit of a sum
        screened = screen_observations(record, record).basin
        assimilator = build_training_assimilator(screened, member_parameters, seed, is_short=is_short)
        if is_short:
            error_model = build_short_record_error_model(assimilator, networks, scored_mask, member_count)
        else:
            error_model = adapt_error_model(assimilator, networks, scored_mask, member_count)
    return Forecaster(
        is_short=is_short,
        record=record,
        seed=seed,
        member_parameters=member_parameters,
        climatology=assimilator.climatology,
        profile=assimilator.profile,
        fault_classifier=networks.fault_classifier,
        error_model=error_model,
    )


def fit_holdout(
    training_record: Basin, floods: Sequence[Flood], plan: CalibrationPlan, progress: Progress
) -> HoldoutFit:
    """Fit the rows of `training_record`, which precede the holdout. `floods` are those of the whole record."""
    if not plan.is_regional:
        validate_scored_length(training_record, plan.settings, Message("forecasting.calibration_period"))
    training_floods = [flood for flood in floods if flood.first_row < len(training_record)]
    calibration, forecaster = calibrate_and_train(training_record, training_floods, plan, progress)
    return HoldoutFit(calibration.posterior, forecaster)


def _fit_and_evaluate_holdout(
    basin: Basin, floods: Sequence[Flood], plan: CalibrationPlan, progress: Progress
) -> HoldoutEvaluation:
    fit = fit_holdout(basin.head(find_first_holdout_row(basin, floods, plan.settings)), floods, plan, progress)
    return evaluate_holdout(fit, basin, floods, plan.settings, progress)
