"""Simulation, calibration and sensitivity of the hydrological model, and sampling of any other model."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, overload

import pandas as pd

from floodfan.api.arguments import prepare_calibration, validate_basin, validate_seed
from floodfan.calibration.data_requirements import select_floods
from floodfan.calibration.evaluation_cache import EvaluationCache, open_evaluation_cache
from floodfan.calibration.plan import CalibrationPlan, calibrate_record, rank_basin_parameters
from floodfan.domain.basin import Basin
from floodfan.domain.floods import Flood
from floodfan.domain.settings import Settings
from floodfan.inference.posterior import Posterior
from floodfan.inference.priors import build_independent_prior
from floodfan.inference.protocols import DEFAULT_METHOD, LogDensity, describe_nan_runs
from floodfan.inference.sampling import (
    DEFAULT_CHAIN_COUNT,
    DEFAULT_MAX_MODEL_RUNS,
    SamplerConfig,
    sample_posterior,
    validate_sampler_config,
)
from floodfan.io.parameter_tables import ParameterSource, read_parameter_sets
from floodfan.io.settings import SettingsSource
from floodfan.simulation.driver import SimulationState, run_simulation
from floodfan.utils.messages import Message, render_all
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress


class State(SimulationState):
    """The stores after the last step of `simulate`, from which a later simulation can start."""

    def save(self, path: str | Path) -> None:
        """Write the state to an NPZ file."""
        from floodfan.storage.states import write_state  # slow to import

        write_state(self, Path(path))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a state that `save` wrote."""
        from floodfan.storage.states import read_state  # slow to import

        return cls(**vars(read_state(Path(path))))


@overload
def simulate(
    basin: Basin, sets: ParameterSource, *, start: State | None = None, return_state: Literal[False] = False
) -> pd.DataFrame: ...
@overload
def simulate(
    basin: Basin, sets: ParameterSource, *, start: State | None = None, return_state: Literal[True]
) -> tuple[pd.DataFrame, State]: ...
def simulate(basin: Basin, sets: ParameterSource, *, start: State | None = None, return_state: bool = False) -> Any:
    """Return the flow in m³/s as (time, set), and with `return_state` also the final state.

    `sets` has a row for each parameter set; a mapping is one set. `start` is the state to continue from.
    """
    flow_m3s, build_final_state = run_simulation(validate_basin(basin), read_parameter_sets(sets), start)
    _warn_of_gaps(basin)
    return (flow_m3s, State(**vars(build_final_state()))) if return_state else flow_m3s


def sample(
    log_likelihood: LogDensity,
    priors: Mapping[str, Any],
    *,
    method: str | None = None,
    chains: int = DEFAULT_CHAIN_COUNT,
    draws: int | None = None,
    burn_in: int | None = None,
    start: Any = None,
    max_model_runs: int = DEFAULT_MAX_MODEL_RUNS,
    seed: int = 1,
    progress: TextProgress = ignore_progress,
    **options: Any,
) -> Posterior:
    """Sample the posterior of any model. `priors` maps names to frozen scipy.stats distributions.

    `log_likelihood` takes an (n, parameter) array. `draws` counts the `burn_in`, by default half of them. Without it,
    the chains run until they have converged, or to `max_model_runs`. `options` are the method's own.
    """
    prior = build_independent_prior(priors)
    method = DEFAULT_METHOD if method is None else method
    config = SamplerConfig(method, chains, draws, burn_in, start, max_model_runs, options)
    if draws is None:
        validate_sampler_config(prior, config)
    seed = validate_seed(seed)
    posterior = sample_posterior(log_likelihood, prior, config, seed=seed, progress=render_progress(progress))
    _warn_of_sampling_problems(posterior)
    return posterior


def calibrate(
    basin: Basin,
    *,
    seed: int = 1,
    settings: SettingsSource = None,
    checkpoint: str | Path | None = None,
    progress: TextProgress = ignore_progress,
) -> Posterior:
    """Sample the posterior of all the parameters, or of those that the settings vary.

    With a `checkpoint` file, the same call resumes an interrupted one.
    """
    basin, parsed_settings = prepare_calibration(basin, settings)
    with open_evaluation_cache(None if checkpoint is None else Path(checkpoint)) as cache:
        plan = CalibrationPlan.prepare(basin, parsed_settings, validate_seed(seed), cache, for_fit=False)
        result = calibrate_record(
            basin, _select_likelihood_floods(basin, parsed_settings), plan, render_progress(progress)
        )
    _warn_of_gaps(basin)
    _warn_of_sampling_problems(result.posterior)
    return result.posterior


def sensitivity(basin: Basin, *, seed: int = 1, settings: SettingsSource = None) -> pd.DataFrame:
    """Return each parameter's Sobol' indices: its fraction of the variance of the objective over the prior."""
    basin, parsed_settings = prepare_calibration(basin, settings)
    plan = CalibrationPlan.prepare(basin, parsed_settings, validate_seed(seed), EvaluationCache(), for_fit=False)
    return rank_basin_parameters(basin, _select_likelihood_floods(basin, parsed_settings), plan)


def _select_likelihood_floods(basin: Basin, settings: Settings) -> list[Flood]:
    return [] if settings.likelihood == "effective" else select_floods(basin, settings)


def _warn_of_gaps(basin: Basin) -> None:
    if basin.gap_notes:
        warnings.warn(" ".join(render_all(basin.gap_notes)), stacklevel=3)


def _warn_of_sampling_problems(posterior: Posterior) -> None:
    if not posterior.converged:
        warnings.warn(str(Message("api.not_converged", diagnostics=posterior.nonconvergence_message)), stacklevel=3)
    if posterior.nan_count:
        warnings.warn(str(describe_nan_runs(posterior.nan_count, posterior.nan_examples)), stacklevel=3)
