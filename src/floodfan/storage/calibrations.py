"""The codec of a scheme's calibration: its prior, its likelihood and its posterior."""

import numpy as np

from floodfan.calibration.flood_likelihood import FloodLikelihood, FloodMarks
from floodfan.calibration.objectives import Likelihood, SquaredErrors
from floodfan.calibration.pipeline import Calibration
from floodfan.calibration.priors import build_prior
from floodfan.calibration.regional_prior import Moments
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Settings
from floodfan.hydrology.basin_model import get_runoff_model, split_snow_values
from floodfan.hydrology.parameters import PriorRange, PriorScale
from floodfan.inference.posterior import Posterior
from floodfan.inference.protocols import LogDensity, Prior
from floodfan.simulation.driver import list_sampleable_names
from floodfan.storage.container import Arrays, Metadata, decode_indexed_table

_SCALES = {
    "VALUE": PriorScale.VALUE,
    "LOG_VALUE": PriorScale.LOG_VALUE,
    "TIME_CONSTANT": PriorScale.TIME_CONSTANT,
    "STEP_TIME_CONSTANT": PriorScale.STEP_TIME_CONSTANT,
    "OUTFLOW_SUM": PriorScale.OUTFLOW_SUM,
    "OUTFLOW_SHARE": PriorScale.OUTFLOW_SHARE,
}
_SCALE_KEYS = {scale: key for key, scale in _SCALES.items()}
_MARK_KEYS = "marks.first_rows", "marks.end_rows", "marks.peaks_m3s", "marks.deviations"  # the fields of FloodMarks


def encode_calibration(calibration: Calibration) -> tuple[Metadata, Arrays]:
    posterior = calibration.posterior
    metadata = {
        "priors": {
            name: [low, high, _SCALE_KEYS[scale]] for name, (low, high, scale) in calibration.prior_ranges.items()
        },
        "posterior": {
            "method": posterior.method,
            "in_rounds": posterior.has_adaptive_length,
            "model_runs": posterior.model_runs,
            "nan_count": posterior.nan_count,
            "fixed": dict(posterior.fixed),
            "nan_examples": posterior.nan_examples,
        },
    }
    arrays: Arrays = {
        "posterior.burn_in_draws": posterior.burn_in_draws,
        "posterior.draws": posterior.draws,
        "posterior.rhat": posterior.rhat,
        "posterior.ess": posterior.ess,
    }
    likelihood = calibration.likelihood
    if isinstance(likelihood, Likelihood):
        return metadata, arrays | {
            "likelihood.counts": likelihood.effective_counts,
            "likelihood.variances": likelihood.variances,
            "groups": likelihood.squared_errors.groups,
        }
    return metadata, arrays | {
        "posterior.names": np.array(posterior.names, str),
        "likelihood.autocorrelation_steps": np.array(likelihood.autocorrelation_steps),
        "groups": likelihood.groups,
        **dict(zip(_MARK_KEYS, likelihood.marks, strict=True)),
        "regional.names": np.array(calibration.moments.names, str),
        "regional.mean": calibration.moments.mean,
        "regional.covariance": calibration.moments.covariance,
        "structure_scores": calibration.structure_scores.reset_index(),
    }


def decode_calibration(metadata: Metadata, arrays: Arrays, record: Basin, settings: Settings) -> Calibration:
    ranges = {name: PriorRange(low, high, _SCALES[scale]) for name, (low, high, scale) in metadata["priors"].items()}
    fixed = metadata["posterior"]["fixed"]
    if settings.likelihood != "flood_weighted":
        fixed_parameters, snow_parameters = split_snow_values(fixed)
        likelihood = Likelihood(
            squared_errors=SquaredErrors(record, arrays["groups"], snow_parameters, use_sqrt=not settings.is_per_flood),
            fixed=fixed_parameters,
            effective_counts=arrays["likelihood.counts"],
            variances=arrays.get("likelihood.variances"),
        )
        prior = build_prior(settings.select_sampled_names(list_sampleable_names(record)), ranges, settings.priors)
        return Calibration(_decode_posterior(metadata["posterior"], arrays, prior, likelihood), likelihood, ranges)

    names = tuple(arrays["posterior.names"].tolist())
    flood_likelihood = FloodLikelihood(
        basin=record,
        runoff_model=get_runoff_model([*names, *fixed]),
        names=names,
        fixed=fixed,
        groups=arrays["groups"],
        marks=FloodMarks._make(arrays[key] for key in _MARK_KEYS),
        autocorrelation_steps=float(arrays["likelihood.autocorrelation_steps"]),
    )
    moments = Moments(tuple(arrays["regional.names"].tolist()), arrays["regional.mean"], arrays["regional.covariance"])
    prior = build_prior(names, ranges, settings.priors, moments)
    posterior = _decode_posterior(metadata["posterior"], arrays, prior, flood_likelihood)
    return Calibration(posterior, flood_likelihood, ranges, moments, decode_indexed_table(arrays["structure_scores"]))


def _decode_posterior(metadata: Metadata, arrays: Arrays, prior: Prior, log_likelihood: LogDensity) -> Posterior:
    return Posterior(
        prior=prior,
        log_likelihood=log_likelihood,
        method=metadata["method"],
        has_adaptive_length=metadata["in_rounds"],
        burn_in_draws=arrays["posterior.burn_in_draws"],
        draws=arrays["posterior.draws"],
        rhat=arrays["posterior.rhat"],
        ess=arrays["posterior.ess"],
        model_runs=metadata["model_runs"],
        nan_count=metadata["nan_count"],
        fixed=metadata["fixed"],
        nan_examples=tuple(metadata["nan_examples"]),
    )
