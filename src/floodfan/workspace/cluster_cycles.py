"""Cycles on a Dask cluster. This machine reads and writes the archives, and each job carries all that it needs."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from floodfan.domain.forecast_options import ForecastOptions
from floodfan.forecasting.scheme import FittedScheme
from floodfan.operations.archive import open_archive
from floodfan.operations.cluster import Cluster, ClusterError
from floodfan.operations.cycles import CycleInput, CycleOutput, begin_cycle, finish_cycle, issue_cycle
from floodfan.storage.container import ContainerBytes
from floodfan.storage.migration import read_current_contents
from floodfan.storage.schemes import unpack_scheme
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, get_language, using_language
from floodfan.utils.threads import limit_to_one_thread
from floodfan.workspace.forecasts import (
    CycleResult,
    build_options,
    describe_failure,
    find_unfinished_step_end,
    store_cycle_result,
)
from floodfan.workspace.observations import get_stored_observations
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.station_forecasts import StationForecast, build_station_forecast
from floodfan.workspace.stations import BasinEntry, Station, get_basin, get_station_archive, list_stations
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import get_version, get_version_directory, load_published_scheme

_CLUSTER_TIMEOUT_S = 10


class _RemoteCycle(NamedTuple):
    scheme_bytes: ContainerBytes
    cycle: CycleInput
    options: ForecastOptions
    station_name: str
    version_id: int
    cycle_number: int
    language: str


class _RemoteResult(NamedTuple):
    forecast: StationForecast
    output: CycleOutput
    unfinished_step_end: datetime | None


class _Submission(NamedTuple):
    basin: BasinEntry
    station: Station
    scheme: FittedScheme
    job: _RemoteCycle


def can_run_on_cluster(basin: BasinEntry) -> bool:
    """A river system writes its archives between its stations' forecasts, and an adopted what-if may lapse."""
    return not basin.is_system and basin.adopted_id is None


def run_cluster_cycles(workspace: Workspace, basin_ids: Sequence[int]) -> Message | None:
    """Run the cycles of `basin_ids` on the workspace's cluster. With none, test that the cluster runs a job.

    Return the cause if the cluster is lost. The cycles that it did not finish stay due.
    """
    cluster = _open_cluster(workspace.settings.scheduler)
    try:
        if not basin_ids:
            list(cluster.run_jobs(abs, [(None, 0)]))
        for submission, outcome in cluster.run_jobs(_issue_remotely, _iterate_jobs(workspace, basin_ids)):
            if not isinstance(outcome, ClusterError):
                _store_outcome(workspace, submission, outcome)
        error: InputError | None = cluster.error
    except InputError as connection_error:
        error = connection_error
    if error is None:
        return None
    cluster.close()
    _open_cluster.cache_clear()
    # The remedy in these messages is that of a batch.
    replacements = {
        "operations.scheduler_lost": Message("schedule.cluster_disconnected", address=workspace.settings.scheduler),
        "operations.no_worker": Message("schedule.cluster_without_worker"),
    }
    return replacements.get(error.code, error.message)


@cache
def _open_cluster(address: str) -> Cluster:
    return Cluster(address, _CLUSTER_TIMEOUT_S)


def _iterate_jobs(workspace: Workspace, basin_ids: Sequence[int]) -> Iterator[tuple[_Submission, _RemoteCycle]]:
    for basin_id in basin_ids:
        basin = get_basin(workspace, basin_id)
        if basin.is_cycle_due and can_run_on_cluster(basin):
            try:
                submission = _begin_remote_cycle(workspace, basin)
            except Exception as error:
                store_cycle_result(workspace, basin, CycleResult({}, describe_failure(error)))
            else:
                yield submission, submission.job


def _begin_remote_cycle(workspace: Workspace, basin: BasinEntry) -> _Submission:
    scheme = load_published_scheme(workspace, basin)
    if not isinstance(scheme, FittedScheme):
        raise TypeError(f"basin_id={basin.id} is a river system")
    (station,) = list_stations(workspace, basin.id)
    version = get_version(workspace, basin.version_id or 0)
    options = build_options(workspace)
    # A delivery requests its cycle before it commits, so only the write lock ensures that it is read.
    with open_archive(get_station_archive(workspace, station), writing=True) as tables:
        cycle = begin_cycle(tables, scheme, get_stored_observations(workspace, station), options)
        cycle_number = tables.get_last_cycle_number() + 1
    scheme_bytes = read_current_contents(get_version_directory(workspace, version))
    job = _RemoteCycle(scheme_bytes, cycle, options, station.name, version.id, cycle_number, get_language())
    return _Submission(basin, station, scheme, job)


def _issue_remotely(job: _RemoteCycle) -> _RemoteResult:
    with limit_to_one_thread(), using_language(job.language):
        scheme = unpack_scheme(job.scheme_bytes, Path(job.station_name))
        forecast = issue_cycle(scheme, job.cycle, Scenario().apply(job.options, job.station_name))
        return _RemoteResult(
            build_station_forecast(forecast, version_id=job.version_id, cycle_number=job.cycle_number),
            CycleOutput.from_forecast(forecast),
            find_unfinished_step_end([forecast]),
        )


def _store_outcome(workspace: Workspace, submission: _Submission, outcome: _RemoteResult | Exception) -> None:
    basin, station, scheme, job = submission
    try:
        if isinstance(outcome, Exception):
            raise outcome
        with open_archive(get_station_archive(workspace, station), writing=True) as tables:
            if tables.get_last_cycle_number() >= job.cycle_number:
                return  # an urgent cycle has run locally since this one began
            finish_cycle(tables, scheme, job.cycle, outcome.output)
        result = CycleResult({station.id: outcome.forecast}, unfinished_step_end=outcome.unfinished_step_end)
    except Exception as error:
        result = CycleResult({}, describe_failure(error))
    store_cycle_result(workspace, basin, result)
