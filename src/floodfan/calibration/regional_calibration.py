"""Calibration under the regional prior and the flood-weighted likelihood, from any amount of flow or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.basin_attributes import compute_attributes
from floodfan.calibration.data_requirements import (
    MIN_SCORED_DAYS,
    build_scored_mask,
    count_gauged_days,
    is_short_record,
    resolve_settings,
    select_floods,
)
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.flood_likelihood import NO_MARKS, FloodLikelihood, FloodMarks
from floodfan.calibration.flood_marks import resolve_flood_marks
from floodfan.calibration.objectives import UNSCORED, exclude_river_spin_up
from floodfan.calibration.pipeline import Calibration, has_cold_precipitation, rank_parameters, validate_snow_settings
from floodfan.calibration.posterior_mode import PosteriorMode, find_posterior_mode
from floodfan.calibration.priors import build_prior, compute_default_ranges
from floodfan.calibration.regional_prior import (
    AUXILIARY,
    RUNOFF_MODELS,
    Donor,
    Moments,
    RegionalModel,
    compute_regional_ranges,
    load_regional_model,
)
from floodfan.calibration.structure_selection import Candidate, build_empty_scores, select_candidate
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Distribution, Settings
from floodfan.hydrology.basin_model import (
    STRUCTURES,
    get_structure,
    list_parameter_names,
    split_snow_values,
    validate_parameter_values,
)
from floodfan.hydrology.extended_xinanjiang import EXTENSION_NAMES
from floodfan.hydrology.parameters import ParameterSets, PriorRange
from floodfan.hydrology.snow import includes_snow
from floodfan.inference.posterior import Posterior
from floodfan.inference.protocols import DEFAULT_METHOD, Prior
from floodfan.inference.sampling import sample_posterior, validate_sampler_config
from floodfan.simulation.driver import build_river_network
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress

_MIN_SNOWFALL_FRACTION = 0.02  # of the precipitation, below this temperature, for snow where no flow can test it
_SNOWFALL_THRESHOLD_C = 2
_APPROXIMATE_PAIR_COUNT = 48
_MIN_SHARED_DAYS = 20
_SAME_RIVER_CORRELATION = 0.998  # of daily flows; it allows for a revised rating
_LOOKAHEAD = 7
_PARTICLE_COUNT = 1024  # the prior is informative, so fewer find the posterior


@dataclass(frozen=True, eq=False, kw_only=True)
class Regionalization:
    """What is known of a basin apart from its flow. The holdout fit and the final fit share it."""

    attributes: np.ndarray
    donors: Sequence[Donor] = ()
    marks: FloodMarks = NO_MARKS
    model: RegionalModel | None = None  # by default, the one that ships with the package

    @classmethod
    def describe_basin(cls, basin: Basin, settings: Settings, donors: Sequence[Donor] = ()) -> Regionalization:
        attributes = compute_attributes(basin, settings.attributes)
        return cls(attributes=attributes, donors=donors, marks=resolve_flood_marks(basin, settings.flood_marks))

    def predict_moments(self, model_name: str) -> Moments:
        moments = (self.model or load_regional_model()).predict_moments(model_name, self.attributes)
        return moments.condition_on_donors([donor.anomalies[model_name] for donor in self.donors])


class PriorSpecification(NamedTuple):
    """All that a scheme stores to rebuild a prior, beside the settings."""

    prior: Prior
    ranges: dict[str, PriorRange]
    moments: Moments


class RegionalCalibrator:
    """Builds the likelihood and the prior of any runoff model for `basin`, with the settings' values and priors."""

    def __init__(
        self, basin: Basin, floods: Sequence[Flood], settings: Settings, regionalization: Regionalization
    ) -> None:
        self.basin = basin
        self.settings = settings
        self._regionalization = regionalization
        marks = regionalization.marks
        self._marks = marks.select_marks(marks.end_rows <= len(basin))
        scored_mask = exclude_river_spin_up(basin, build_scored_mask(basin, settings))
        self._groups = np.where(scored_mask, 0, UNSCORED)
        for number, flood in enumerate((flood for flood in floods if scored_mask[flood.rows].any()), 1):
            self._groups[flood.rows][scored_mask[flood.rows]] = number

    def build_likelihood(self, model_name: str, names: tuple[str, ...], fixed: Mapping[str, float]) -> FloodLikelihood:
        return FloodLikelihood(
            basin=self.basin,
            runoff_model=RUNOFF_MODELS[model_name],
            names=names,
            fixed=fixed,
            groups=self._groups,
            marks=self._marks,
        )

    def specify_prior(self, model_name: str, names: tuple[str, ...], fixed: Mapping[str, float]) -> PriorSpecification:
        """The reaches have their default ranges, as has KI or KG without the other."""
        distributions = self.get_distributions(model_name)
        regional_ranges = compute_regional_ranges(self.basin, model_name)
        regional_names = tuple(name for name in names if name in regional_ranges and name not in distributions)
        if not {"KI", "KG"} <= set(regional_names):
            regional_names = tuple(name for name in regional_names if name not in ("KI", "KG"))
        other_names = tuple(name for name in names if name not in regional_names)
        ranges = {name: regional_ranges[name] for name in regional_names}
        ranges |= compute_default_ranges(self.basin, other_names, distributions, fixed)
        moments = self._regionalization.predict_moments(model_name).select_names(regional_names)
        return PriorSpecification(build_prior(names, ranges, distributions, moments), ranges, moments)

    def build_problem(self, candidate: Candidate) -> tuple[FloodLikelihood, Prior]:
        """Return the likelihood and the prior of all the parameters of `candidate` that are not given."""
        model_name = candidate.structure
        fixed = {} if model_name == AUXILIARY else self.settings.fixed
        names = tuple(name for name in self.list_names(candidate) if name not in fixed)
        return self.build_likelihood(model_name, names, fixed), self.specify_prior(model_name, names, fixed).prior

    def find_mode(self, candidate: Candidate) -> PosteriorMode:
        return find_posterior_mode(*self.build_problem(candidate))

    def draw_approximately(self, candidate: Candidate, seed: int) -> ParameterSets:
        """Return draws of the free parameters, from the normal approximation of the posterior at its mode."""
        likelihood, prior = self.build_problem(candidate)
        points = find_posterior_mode(likelihood, prior).draw_points(
            _APPROXIMATE_PAIR_COUNT, np.random.default_rng(seed)
        )
        return ParameterSets(prior.names, prior.from_normal(points))

    def release_held_parameters(self, members: ParameterSets, seed: int) -> ParameterSets:
        """Return the posterior draws `members`, with the values that were held at their mode drawn too.

        Those come from the normal approximation, given each member's sampled values. The sampled parameters come first,
        and the prior's Cholesky factor is triangular, so their normal coordinates do not depend on the others.
        """
        candidate = Candidate(get_structure(members.names), includes_snow(members))
        likelihood, prior = self.build_problem(candidate)
        is_held = ~np.isin(prior.names, _select_sampled_names(self, candidate.structure))
        if self.settings.vary or not is_held.any():
            return members
        points = prior.to_normal(members.select_columns(prior.names))
        points = find_posterior_mode(likelihood, prior).redraw_coordinates(points, is_held, np.random.default_rng(seed))
        values = members.values.copy()
        held_columns = [members.names.index(name) for name in np.array(prior.names)[is_held]]
        values[:, held_columns] = prior.from_normal(points)[:, is_held]
        return ParameterSets(members.names, values)

    def find_mode_values(self, candidate: Candidate) -> dict[str, float]:
        """Return every parameter's value: its given one, or that at the mode."""
        likelihood, prior = self.build_problem(candidate)
        values = find_posterior_mode(likelihood, prior).values.tolist() if prior.names else []
        return dict(zip(prior.names, values, strict=True)) | dict(likelihood.fixed)

    def list_names(self, candidate: Candidate) -> tuple[str, ...]:
        runoff_model = RUNOFF_MODELS[candidate.structure]
        network = build_river_network(self.basin)
        return list_parameter_names(network, with_snow=candidate.has_snow, runoff_model=runoff_model)

    def measure_anomalies(self, candidate: Candidate, mode: PosteriorMode) -> dict[str, float]:
        """Return how far the probit of each regional parameter lies from its prior mean at `mode`."""
        names = mode.likelihood.names
        moments = self.specify_prior(candidate.structure, names, mode.likelihood.fixed).moments
        offsets = np.linalg.cholesky(moments.covariance) @ mode.point[[names.index(name) for name in moments.names]]
        return dict(zip(moments.names, offsets.tolist(), strict=True))

    def get_distributions(self, model_name: str) -> Mapping[str, Distribution]:
        return {} if model_name == AUXILIARY else self.settings.priors


def calibrate_regionally(
    calibrator: RegionalCalibrator, *, is_short: bool, seed: int, cache: EvaluationCache, progress: Progress
) -> Calibration[FloodLikelihood]:
    """Choose a structure, and sample its posterior. Parameters that are not sampled keep their values at the mode.

    By default those are the snow's and the extension's, whose thresholds and ridges chains cross too slowly.
    """
    settings = calibrator.settings
    validate_parameter_values(settings.fixed, Message("calibration.fixed_values"))
    candidates = list_candidates(calibrator.basin, settings, is_short=is_short)
    candidate, scores = candidates[0], build_empty_scores()
    if sampled_names := _select_sampled_names(calibrator, candidate.structure):
        prior = calibrator.specify_prior(candidate.structure, sampled_names, settings.fixed).prior
        validate_sampler_config(prior, settings.sampling_plan)
    if len(candidates) > 1:
        candidate, scores = select_candidate(candidates, calibrator.build_problem, progress)

    fixed = dict(settings.fixed)
    autocorrelation_steps = 1.0
    free_names = tuple(name for name in calibrator.list_names(candidate) if name not in fixed)
    sampled_names = _select_sampled_names(calibrator, candidate.structure)
    if free_names:
        mode = calibrator.find_mode(candidate)
        autocorrelation_steps = mode.likelihood.autocorrelation_steps
        values = zip(free_names, mode.values.tolist(), strict=True)
        fixed |= {name: value for name, value in values if name not in sampled_names}

    likelihood = calibrator.build_likelihood(candidate.structure, sampled_names, fixed)
    likelihood = replace(likelihood, autocorrelation_steps=autocorrelation_steps)
    prior, ranges, moments = calibrator.specify_prior(candidate.structure, sampled_names, fixed)
    if sampled_names:
        config = settings.sampling_plan
        if config.method == DEFAULT_METHOD:
            config = replace(config, lookahead=_LOOKAHEAD, particle_count=max(_PARTICLE_COUNT, config.chains))
        posterior = sample_posterior(cache.wrap_function(likelihood), prior, config, seed=seed, progress=progress)
    else:
        posterior = Posterior.build_degenerate(prior, likelihood)
    posterior = replace(posterior, log_likelihood=likelihood, fixed=fixed)
    return Calibration(posterior, likelihood, ranges, moments, scores)


def validate_donor(record: Basin, recipient: Basin) -> None:
    """Raise InputError if a donor's `record` has the flow of `recipient`, which would leak into the holdout."""
    daily_m3s = pd.concat(
        [pd.Series(basin.flow_m3s, basin.times).resample("D").mean() for basin in (record, recipient)],
        axis=1,
        join="inner",
    ).dropna()
    if len(daily_m3s) >= _MIN_SHARED_DAYS and daily_m3s.corr().iloc[0, 1] > _SAME_RIVER_CORRELATION:
        raise InputError(Message("calibration.donor_is_recipient", name=record.name))


def describe_donor(record: Basin, settings: Settings) -> Donor:
    """Fit each runoff model to a donor's `record`, so that its own structure and step need not be the recipient's."""
    settings = Settings.model_validate({"attributes": settings.attributes, "warm_up_days": settings.warm_up_days})
    regionalization = Regionalization.describe_basin(record, settings)
    day_count = count_gauged_days(record)
    if is_short_record(record, resolve_settings(record, settings)) and day_count < MIN_SCORED_DAYS:
        raise InputError(
            Message("calibration.donor_too_short", name=record.name, days=day_count, min_days=MIN_SCORED_DAYS)
        )
    calibrator = RegionalCalibrator(record, select_floods(record, settings), settings, regionalization)
    candidates = [Candidate(model_name, has_snowfall(record)) for model_name in RUNOFF_MODELS]
    anomalies = {
        candidate.structure: calibrator.measure_anomalies(candidate, calibrator.find_mode(candidate))
        for candidate in candidates
    }
    return Donor(record.name, anomalies)


def compute_regional_sensitivity(
    calibrator: RegionalCalibrator, structure: str, snow_values: Mapping[str, float], seed: int
) -> pd.DataFrame:
    """Return the Sobol' indices of log MSE, with every parameter but the snow's free in its marginal prior."""
    names = calibrator.list_names(Candidate(structure, has_snow=False))
    likelihood = calibrator.build_likelihood(structure, names, snow_values)
    if not likelihood.scored_count:
        return pd.DataFrame(columns=["alone", "total"], index=pd.Index([], dtype=str, name="parameter"), dtype=float)
    _, ranges, moments = calibrator.specify_prior(structure, names, {})
    independent_moments = moments._replace(covariance=np.diag(moments.covariance.diagonal()))
    prior = build_prior(names, ranges, calibrator.get_distributions(structure), independent_moments)
    return rank_parameters(likelihood.compute_loss, prior, seed)


def _select_sampled_names(calibrator: RegionalCalibrator, structure: str) -> tuple[str, ...]:
    settings = calibrator.settings
    names = calibrator.list_names(Candidate(structure, has_snow=False))
    free_names = tuple(
        name for name in names if (name in settings.vary if settings.vary else name not in settings.fixed)
    )
    held_names = set(EXTENSION_NAMES) - settings.named_parameters
    return tuple(name for name in free_names if name not in held_names) or free_names


def has_snowfall(basin: Basin) -> bool:
    return has_cold_precipitation(basin, _SNOWFALL_THRESHOLD_C, _MIN_SNOWFALL_FRACTION)


def list_candidates(basin: Basin, settings: Settings, *, is_short: bool) -> list[Candidate]:
    """Return the models to choose from, the simplest first. A record that `is_short` cannot tell them apart."""
    validate_snow_settings(basin, settings)
    structures = list(STRUCTURES) if settings.structure == "auto" else [settings.structure]
    names = list_parameter_names(build_river_network(basin), runoff_model=STRUCTURES[structures[0]])
    if settings.snow or split_snow_values(settings.fixed)[1]:
        snow_options = [True]
    elif settings.snow is False or settings.fixed.keys() >= set(names):  # a complete scheme is graded as it is given
        snow_options = [False]
    elif is_short:
        snow_options = [has_snowfall(basin)]
    else:
        snow_options = [False, True] if has_cold_precipitation(basin) else [False]
    return [
        Candidate(structure, has_snow)
        for has_snow in snow_options
        for structure in (structures[-1:] if is_short else structures)
    ]
