"""The basins on which the shipped networks are trained, and a quick calibration of both runoff models for each."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from floodfan.calibration.data_requirements import build_scored_mask
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.calibration.objectives import UNSCORED, Likelihood, SquaredErrors
from floodfan.calibration.optimization import OptimizerOptions, minimize_loss
from floodfan.calibration.pipeline import build_free_prior, fit_auxiliary_sets
from floodfan.calibration.priors import build_snow_prior
from floodfan.domain.basin import Basin
from floodfan.domain.settings import Attributes, Settings
from floodfan.hydrology.basin_model import build_parameter_sets
from floodfan.hydrology.parameters import ParameterSets
from floodfan.inference.priors import join_priors
from floodfan.simulation.members import MemberParameters
from floodfan.utils.progress import ignore_progress
from floodfan.utils.threads import get_thread_count, limit_to_one_thread

FITTED_FRACTION = 0.5  # of each record; the networks also see the models' errors on the rest

_SEARCH = OptimizerOptions(max_generation_count=130, tolerance=4e-3, crossover_probability=0.9)
_AUXILIARY_SET_COUNT = 2
_WARM_UP_DAYS = 45
_MIN_SNOWFALL_FRACTION = 0.03  # of the precipitation, below 0 °C


class PoolBasin(NamedTuple):
    record: Basin
    region: str  # the first two digits of a USGS station number, which identify a major drainage area
    attributes: Attributes = Attributes()

    @property
    def fitted(self) -> Basin:
        """The part of the record on which the runoff models are calibrated."""
        return self.record.head(round(FITTED_FRACTION * len(self.record)))


def read_pool(directory: Path) -> list[PoolBasin]:
    """Read the daily basins of basins.csv and series.parquet, as docs/methods/pretraining.md describes them.

    A basin without evaporation is left out.
    """
    catalogue = pd.read_csv(directory / "basins.csv", index_col="basin", encoding="utf-8")
    attributes = catalogue.rename(columns={"elevation_mean_m": "elevation_m"}).reindex(columns=Attributes.model_fields)
    basins = []
    for name, table in pd.read_parquet(directory / "series.parquet").groupby("basin"):
        table = table.set_index("time").asfreq("D")
        times = table.index.as_unit("s")
        record = Basin.from_table(table, name=name, step_h=24.0, times=times, area_km2=catalogue.area_km2[name])
        if np.isfinite(record.pet_mm).any():
            known_attributes = Attributes.model_validate(attributes.loc[name].dropna().to_dict())
            basins.append(PoolBasin(record, name.rpartition("_")[2][:2], known_attributes))
    return basins


def has_snowfall(record: Basin) -> bool:
    rain_mm = record.filled_rain_mm
    return bool(rain_mm[record.temp_c < 0].sum() > _MIN_SNOWFALL_FRACTION * rain_mm.sum())


def calibrate_quickly(record: Basin, seed: int) -> MemberParameters:
    """Return one optimum of Xin'anjiang and two of the auxiliary model, by shorter searches than those of a fit."""
    settings = Settings.model_validate({})
    with_snow = has_snowfall(record)
    scored_mask = build_scored_mask(record, settings, max_warm_up_days=min(_WARM_UP_DAYS, record.duration_days / 4))
    errors = SquaredErrors(record, np.where(scored_mask, 0, UNSCORED), {}, use_sqrt=True)
    prior = build_free_prior(record, settings)
    if with_snow:
        snow_prior = build_snow_prior({})
        prior = join_priors(prior.names + snow_prior.names, [prior, snow_prior])
    compute_loss = Likelihood(errors, {}, errors.counts, has_free_snow=with_snow).compute_loss
    optimum = minimize_loss(compute_loss, prior, _SEARCH, seed=seed, progress=ignore_progress)
    auxiliary_sets = fit_auxiliary_sets(
        record,
        scored_mask,
        with_snow=with_snow,
        seed=seed,
        cache=EvaluationCache(),
        progress=ignore_progress,
        set_count=_AUXILIARY_SET_COUNT,
        options=_SEARCH,
    )
    return MemberParameters(build_parameter_sets(prior.names, optimum[None], {}), auxiliary_sets)


def load_or_calibrate(basin: PoolBasin, cache_directory: Path, seed: int) -> MemberParameters:
    """Return the parameters of `basin` from `cache_directory`, after calibrating them if they are absent."""
    path = cache_directory / f"{basin.record.name}.npz"
    if not path.exists():
        arrays: dict[str, np.ndarray] = {}
        for model, sets in calibrate_quickly(basin.fitted, seed)._asdict().items():
            arrays |= {f"{model}_names": np.array(sets.names), f"{model}_values": sets.values}
        np.savez(path, allow_pickle=False, **arrays)
    with np.load(path) as stored:
        return MemberParameters(
            *(
                ParameterSets(tuple(stored[f"{model}_names"].tolist()), stored[f"{model}_values"])
                for model in MemberParameters._fields
            )
        )


def map_basins[Result](function: Callable[[PoolBasin, int], Result], basins: Sequence[PoolBasin]) -> Iterator[Result]:
    """Yield `function` of each basin and its index, from one process for each core."""
    yield _call_on_one_thread(function, basins[0], 0)  # compiles the kernels once, for all processes
    with ProcessPoolExecutor(get_thread_count(), get_context("spawn")) as executor:
        yield from executor.map(partial(_call_on_one_thread, function), basins[1:], range(1, len(basins)))


def _call_on_one_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with limit_to_one_thread(), threadpool_limits(1):
        return function(*arguments)
