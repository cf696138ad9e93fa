"""From the records of a river system to its schemes: the reaches, each local area, and the errors' correlation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
from scipy.special import ndtri

from floodfan.calibration.evaluation_cache import open_evaluation_cache
from floodfan.calibration.plan import CalibrationPlan
from floodfan.calibration.system_check import get_observed_outflow
from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import HindcastRain, count_default_horizon_steps
from floodfan.domain.river_system import FittedReach, RiverSystem, Topology, locate_errors
from floodfan.domain.settings import Settings
from floodfan.fitting.holdout import HoldoutFit, HoldoutScorer
from floodfan.fitting.pipeline import fit_final_scheme, fit_holdout
from floodfan.fitting.station_records import StationRecord, prepare_station
from floodfan.forecasting.coupling import RiverModel
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.pool_operation import PoolOperator
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_hindcast import Recorders, SystemReplay, find_untimed_rows
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.postprocessing.members import NOISE_COUNT
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress, nest_progress
from floodfan.verification.scores import compute_pit_range

_MAX_UNOBSERVED_FRACTION = 0.1  # of a station's gauged steps; with more, it waits for the scheme of the station above
_SCORE_PERIOD_H = 12
_HIGH_WATER_QUANTILE = 0.7
_PRIOR_CORRELATION = 0.3
_PRIOR_PAIR_COUNT = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class StationJob:
    """The fit of one station's local area, which can run on a worker."""

    record: StationRecord
    seed: int
    checkpoint: Path | None
    measures_errors: bool


class StationFit(NamedTuple):
    scheme: FittedScheme  # without its holdout evaluation
    holdout: HoldoutFit | None
    error_scores: pd.Series  # of `scheme`, by time
    holdout_error_scores: pd.Series  # of `holdout`, on the rows that it was fitted on


type JobRunner = Callable[[Mapping[str, StationJob]], Iterable[tuple[str, StationFit]]]
"""Runs `fit_station` on independent jobs, and yields their results in any order."""


def fit_station(job: StationJob, progress: Progress = ignore_progress) -> StationFit:
    basin, settings, floods, first_holdout_row, _ = job.record
    with open_evaluation_cache(job.checkpoint) as cache:
        plan = CalibrationPlan.prepare(basin, settings, job.seed, cache)
        holdout = None
        if first_holdout_row is not None:
            holdout_progress = nest_progress(progress, Message("forecasting.holdout_fit"))
            holdout = fit_holdout(basin.head(first_holdout_row), floods, plan, holdout_progress)
        scheme = fit_final_scheme(basin, floods, plan, progress)
    error_scores, holdout_error_scores = (
        measure_error_scores(forecaster) if forecaster and job.measures_errors else pd.Series(dtype=float)
        for forecaster in (scheme.forecaster, holdout and holdout.forecaster)
    )
    return StationFit(scheme, holdout, error_scores, holdout_error_scores)


def fit_system(
    system: RiverSystem,
    settings: Mapping[str, Settings],
    seed: int,
    checkpoints: Mapping[str, Path],
    run_jobs: JobRunner,
    progress: Progress,
) -> FittedSystem:
    """Return the schemes of `system`. `checkpoints` has the file of each station's evaluation cache, if it has one.

    A station is fitted on the observed flows of those above it, so all stations are independent jobs. Only one whose
    upstream gauge has long gaps waits for that station's scheme, which fills them.
    """
    topology = system.config.topology
    outflows = {station: get_observed_outflow(basin) for station, basin in system.basins.items()}
    incomplete = {
        source
        for source, station in topology.downstream.items()
        if _compute_unobserved_fraction(outflows[source], system.basins[station]) > _MAX_UNOBSERVED_FRACTION
    }
    records: dict[str, StationRecord] = {}
    fits: dict[str, StationFit] = {}
    while pending := [station for station in topology.stations if station not in fits]:
        jobs = {}
        for station in pending:
            if not incomplete.intersection(topology.upstream[station], pending):
                progress(Message("systems.preparing", station=station), 0)
                with locate_errors(station):
                    records[station] = prepare_station(system, station, outflows, settings[station])
                jobs[station] = StationJob(
                    record=records[station],
                    seed=seed,
                    checkpoint=checkpoints.get(station),
                    measures_errors=len(topology.stations) > 1,
                )
        fits |= run_jobs(jobs)
        for station in incomplete.intersection(jobs):
            outflows[station] = outflows[station].fillna(_estimate_outflow(fits[station].scheme.forecaster))

    fits = {station: fits[station] for station in topology.stations}
    reaches = {name: reach for station in topology.stations for name, reach in records[station].reaches.items()}
    schemes = _evaluate_holdouts(topology, records, fits, reaches, seed, progress)
    for source, station in topology.downstream.items():
        # A forecast takes the inflow before the checkpoint of the source from the record of the station below it.
        if schemes[source].record.times[-1] > schemes[station].record.times[-1]:
            schemes[source] = replace(schemes[source], forecaster=replace(schemes[source].forecaster, checkpoints=None))
    correlation = estimate_correlation({station: fit.error_scores for station, fit in fits.items()})
    return FittedSystem(
        topology=topology,
        schemes=schemes,
        fitted_reaches=reaches,
        error_correlation=correlation,
        noise=draw_correlated_noise(correlation, _count_members(fits), seed),
    )


def measure_error_scores(forecaster: Forecaster) -> pd.Series:
    """Return, by issue time, the normal score of the flow at half the default horizon, in the record's high water.

    The rain and the inflow are the observed ones, so the error is that of the local area alone.
    """
    record = forecaster.record
    lead_steps = count_default_horizon_steps(record.step_h) // 2
    period_steps = max(round(_SCORE_PERIOD_H / record.step_h), 1)
    clock_steps = (record.times - pd.Timestamp(0)) // record.step
    is_usable = ~np.isnan(record.flow_m3s) & ~record.gap_affected_mask
    rows = np.flatnonzero(
        is_usable[:-lead_steps] & is_usable[lead_steps:] & (clock_steps[:-lead_steps] % period_steps == 0)
    )
    scores = pd.DataFrame({"score": np.nan, "median_m3s": np.nan}, record.times[rows])
    for batch in forecaster.create_engine(record).issue_forecasts(rows, np.array([lead_steps]), "observed"):
        members_m3s = np.sort(batch.flow_m3s[:, 0])
        levels = compute_pit_range(members_m3s, record.flow_m3s[rows[batch.indices] + lead_steps]).mean(-1)
        scores.iloc[batch.indices] = np.column_stack([ndtri(levels), np.median(members_m3s, axis=-1)])
    return scores.score[scores.median_m3s > scores.median_m3s.quantile(_HIGH_WATER_QUANTILE)]


def estimate_correlation(scores: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Return the positive definite correlation matrix of `scores`. A pair with few common times is near the prior."""
    table = pd.concat([series for series in scores.values() if len(series)] or [pd.Series()], axis=1, sort=True)
    table.columns = [station for station, series in scores.items() if len(series)] or [""]
    table = table.reindex(columns=list(scores)).astype(float)
    is_known = table.notna().to_numpy(float)
    pair_counts = is_known.T @ is_known
    weights = pair_counts / (pair_counts + _PRIOR_PAIR_COUNT)
    matrix = weights * table.corr().fillna(_PRIOR_CORRELATION).to_numpy() + (1 - weights) * _PRIOR_CORRELATION
    np.fill_diagonal(matrix, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    matrix = eigenvectors * np.maximum(eigenvalues, 1e-3) @ eigenvectors.T
    deviations = np.sqrt(matrix.diagonal())
    return pd.DataFrame(matrix / deviations / deviations[:, None], list(scores), list(scores)).round(6)


def draw_correlated_noise(correlation: pd.DataFrame, member_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return each station's (noise column, member) normal quantiles, in an order that has that `correlation`."""
    station_count = len(correlation)
    if station_count == 1:
        return {}
    variates = np.random.default_rng(seed).standard_normal((NOISE_COUNT * station_count, member_count))
    left, _, right = np.linalg.svd(variates - variates.mean(1, keepdims=True), full_matrices=False)
    uncorrelated = (left @ right).reshape(NOISE_COUNT, station_count, member_count)
    ranks = (np.linalg.cholesky(correlation) @ uncorrelated).argsort(-1).argsort(-1)
    noise = ndtri((ranks + 0.5) / member_count).astype(np.float32)
    return {station: noise[:, index] for index, station in enumerate(correlation)}


def _count_members(fits: Mapping[str, StationFit]) -> int:
    return next(iter(fits.values())).scheme.forecaster.error_model.member_count


def _compute_unobserved_fraction(outflow_m3s: pd.Series, basin: Basin) -> float:
    """Return the fraction of the times at which `basin` has a flow, or else of all its times, with no `outflow_m3s`."""
    times = basin.times[~np.isnan(basin.flow_m3s)]
    return float(outflow_m3s.reindex(times if len(times) else basin.times).isna().mean())


def _estimate_outflow(forecaster: Forecaster) -> pd.Series:
    record = forecaster.record
    engine = forecaster.create_engine(record)
    outflow = PoolOperator(engine).outflow if record.has_pool else engine.estimate_flow()
    return pd.Series(outflow.flow_m3s[-len(record) :], record.times).mask(record.gap_affected_mask)


def _evaluate_holdouts(
    topology: Topology,
    records: Mapping[str, StationRecord],
    fits: Mapping[str, StationFit],
    reaches: Mapping[str, FittedReach],
    seed: int,
    progress: Progress,
) -> dict[str, FittedScheme]:
    """Return each scheme with the scores of the system's forecasts, at times that no holdout fit above it saw."""
    forecasters = {station: (fit.holdout or fit.scheme).forecaster for station, fit in fits.items()}
    basins = {station: records[station].basin for station in fits}
    scorers = {}
    for station, fit in fits.items():
        basin, settings, floods, _, _ = records[station]
        excluded_mask = find_untimed_rows(topology, station, basins)
        excluded_mask |= basin.times < _find_last_fitted_flow_time(
            [forecasters[name] for name in topology.list_branch(station)]
        )
        is_testable = ~excluded_mask & ~np.isnan(basin.flow_m3s)
        if fit.holdout and is_testable.sum() > 2 * count_default_horizon_steps(basin.step_h):
            scorers[station] = HoldoutScorer(fit.holdout, basin, floods, settings, excluded_mask)
    schemes = {station: fit.scheme for station, fit in fits.items()}
    if not scorers:
        return schemes

    correlation = estimate_correlation({station: fit.holdout_error_scores for station, fit in fits.items()})
    noise = draw_correlated_noise(correlation, _count_members(fits), seed)
    model = RiverModel(topology=topology, forecasters=forecasters, reaches=reaches, noise=noise)
    recorders: dict[HindcastRain, Recorders] = {
        rain: {station: [scorer.hindcasts[rain], scorer.peaks[rain]] for station, scorer in scorers.items()}
        for rain in get_args(HindcastRain)
    }
    progress = nest_progress(progress, Message("systems.holdout"))
    replay = SystemReplay(model, basins, recorders["unknown"])
    for rain, station_recorders in recorders.items():
        replay.record_forecasts(station_recorders, rain, progress)
    for station, scorer in scorers.items():
        trial = scorer.build_evaluation(replay.coupler.get_engine(station), progress)
        schemes[station] = replace(schemes[station], trial=trial)
    return schemes


def _find_last_fitted_flow_time(forecasters: Sequence[Forecaster]) -> pd.Timestamp:
    records = [forecaster.record for forecaster in forecasters]
    return max(record.times[np.flatnonzero(~np.isnan(record.flow_m3s)).max(initial=0)] for record in records)
