"""A basin's operational forecast: the cycle that makes it, and the current and earlier ones of each station."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import pandas as pd

from floodfan import __version__
from floodfan.domain.forecast_options import ForecastOptions
from floodfan.domain.river_system import LocatedError, locate_errors
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.operations.archive import open_archive
from floodfan.operations.cycles import begin_cycle, issue_cycle, run_cycle
from floodfan.operations.system_cycles import run_system_cycle
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.audit import SYSTEM_ACTOR, record_event
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.observations import find_issue_time, get_stored_observations
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.station_forecasts import (
    Fan,
    Interval,
    Quantity,
    StationForecast,
    Values,
    build_station_forecast,
)
from floodfan.workspace.stations import (
    SELECT_BASINS,
    BasinEntry,
    Station,
    build_topology,
    get_archive_directory,
    get_basin,
    get_station,
    get_station_archive,
    list_stations,
    request_cycle,
)
from floodfan.workspace.store import Workspace, get_utc_time
from floodfan.workspace.versions import load_published_scheme

MAX_EARLIER_COUNT = 120  # of each station; its archive keeps all

_logger = logging.getLogger(__name__)


class EarlierOutcome(Model):
    issued: datetime
    peak: Interval
    observed_peak: float | None  # within its horizon, so far
    present_median: float | None  # what it gave for the later forecast's issue time


class EarlierForecast(Model):
    """The last operational forecast from one issue time."""

    times: list[datetime]  # from that time
    medians: dict[Quantity, Values]
    peaks: dict[Quantity, Interval]

    def compare_with(self, forecast: StationForecast, fan: Fan) -> EarlierOutcome:
        """Set it against the observations in `fan`, which belongs to the later `forecast`."""
        observations = zip(forecast.past_times, fan.observed, strict=True)
        values = [value for time, value in observations if self.times[0] < time <= self.times[-1] and value is not None]
        medians = dict(zip(self.times, self.medians[fan.quantity], strict=True))
        return EarlierOutcome(
            issued=self.times[0],
            peak=self.peaks[fan.quantity],
            observed_peak=max(values, default=None),
            present_median=medians.get(forecast.summary.issued),
        )


@dataclass(frozen=True)
class CycleResult:
    forecasts: Mapping[int, StationForecast]  # by station id
    error: Message | None = None  # of each station that has neither a forecast nor one of `station_errors`
    station_errors: Mapping[int, Message] = field(default_factory=dict)
    has_lapsed: bool = False  # whether the adopted what-if was for an earlier issue time
    unfinished_step_end: datetime | None = None  # the cycle is due again then, on its stations' clock


def run_basin_cycle(workspace: Workspace, basin_id: int) -> BasinEntry:
    """Forecast a basin from all that its archives hold, and make that its operational forecast.

    A failure is stored beside the last forecast, and is not raised. In a river system, an error in one station's input
    fails only that station and those below it.
    """
    basin = get_basin(workspace, basin_id)
    try:
        result = _issue_available_forecasts(workspace, basin)
    except Exception as error:
        result = CycleResult({}, describe_failure(error))
    store_cycle_result(workspace, basin, result)
    return get_basin(workspace, basin_id)


def describe_failure(error: BaseException) -> Message:
    """Return the message of an InputError. Any other error is logged, since its text may reveal the machine's paths."""
    if isinstance(error, InputError):
        return error.message
    _logger.error("unexpected error", exc_info=error)
    return Message("workspace.unexpected_error", name=type(error).__name__)


def issue_forecasts(
    workspace: Workspace,
    basin: BasinEntry,
    scenario: Scenario,
    *,
    commit: bool,
    options: ForecastOptions | None = None,
    excluded_ids: Collection[int] = (),
) -> dict[int, IssuedForecast]:
    """Return the forecast of each station under `scenario`, by id. The archives store them only if `commit`.

    By default, `options` are those of `build_options`. `excluded_ids` must include all stations below any of them.
    """
    scheme = load_published_scheme(workspace, basin)
    stations = {station.name: station for station in list_stations(workspace, basin.id)}
    scenario.validate_stations(list(stations))
    stations = {name: station for name, station in stations.items() if station.id not in excluded_ids}
    shared_options = options or build_options(workspace)
    station_options = {name: scenario.apply(shared_options, name) for name in stations}
    sources = {name: get_stored_observations(workspace, station) for name, station in stations.items()}
    if isinstance(scheme, FittedSystem):
        scheme = scheme.select_stations(stations) if excluded_ids else scheme
        directory = get_archive_directory(workspace, basin.id)
        system = run_system_cycle(
            scheme, sources, station_options, lambda name, _: station_options[name].rains, directory, commit=commit
        )
        return {stations[name].id: forecast for name, forecast in system.stations.items()}
    ((name, station),) = stations.items()
    path = get_station_archive(workspace, station)
    options = station_options[name]
    if commit:
        return {station.id: run_cycle(scheme, sources[name], options, lambda _: options.rains, path)}
    with open_archive(path, writing=False) as tables:
        cycle = begin_cycle(tables, scheme, sources[name], options)
    return {station.id: issue_cycle(scheme, cycle, options)}


def build_options(workspace: Workspace) -> ForecastOptions:
    """Return the options that all of the workspace's forecasts share."""
    horizon_h = workspace.settings.horizon_h
    return ForecastOptions(now=workspace.get_clock().now, horizon=horizon_h and pd.Timedelta(hours=horizon_h))


def store_cycle_result(workspace: Workspace, basin: BasinEntry, result: CycleResult) -> None:
    """Store the `result` of a cycle that began when the basin was `basin`. A later request stays due.

    The result is dropped if a cycle that began later has been stored already.
    """
    stations = list_stations(workspace, basin.id)
    errors = {
        station.id: LocalizedText.render(workspace.hide_directory(message)).model_dump_json()
        for station in stations
        if station.id not in result.forecasts and (message := result.station_errors.get(station.id, result.error))
    }
    with workspace.transaction() as connection:
        if get_basin(workspace, basin.id).completed_count > basin.requested_count:
            return
        for station_id, forecast in result.forecasts.items():
            _store_forecast(workspace, station_id, forecast)
        connection.executemany(
            "DELETE FROM station_errors WHERE station_id = ?", [[station.id] for station in stations]
        )
        connection.executemany("INSERT INTO station_errors VALUES (?, ?)", errors.items())
        utc_offset_h = next((forecast.summary.utc_offset_h for forecast in result.forecasts.values()), None)
        step_end = result.unfinished_step_end and result.unfinished_step_end.isoformat()
        values = basin.id, _describe_configuration(workspace), step_end, utc_offset_h
        connection.execute("REPLACE INTO cycle_conditions VALUES (?, ?, ?, ?)", values)
        connection.execute(
            "UPDATE basins SET completed_count = max(completed_count, ?1), is_urgent = is_urgent AND "
            "requested_count > ?1, cycled_utc = ?2 WHERE id = ?3",
            [basin.requested_count, get_utc_time().isoformat(), basin.id],
        )
        statement = "UPDATE basins SET adopted_id = NULL WHERE id = ? AND adopted_id = ?"
        if result.has_lapsed and connection.execute(statement, [basin.id, basin.adopted_id]).rowcount:
            record_event(workspace, SYSTEM_ACTOR, Message("workspace.audit_lapsed", basin=basin.name))


def find_unfinished_step_end(forecasts: Iterable[IssuedForecast]) -> datetime | None:
    """Return the end of the step after the issue time, if any of `forecasts` had a part of its observations."""
    for forecast in forecasts:
        if forecast.request.rain_so_far_mm is not None:
            return forecast.history.get_step_end(forecast.members.index[0]).to_pydatetime()
    return None


def request_restart_cycles(workspace: Workspace) -> None:
    """Request the cycles that failed, and those that ran under other settings or another version of floodfan."""
    _request_cycles(workspace, "error IS NOT NULL OR configuration IS NOT ?", _describe_configuration(workspace))


def request_scheduled_cycles(workspace: Workspace) -> None:
    """Request the cycles that failed a poll interval ago, and those whose unfinished step has ended."""
    retry_utc = get_utc_time() - timedelta(minutes=workspace.settings.poll_minutes)
    _request_cycles(workspace, "error IS NOT NULL AND cycled_utc <= ?", retry_utc.isoformat())
    clock = workspace.get_clock()
    query = "SELECT DISTINCT utc_offset_h FROM cycle_conditions WHERE step_end IS NOT NULL"
    for (utc_offset_h,) in workspace.fetch_all(query):
        present = clock.get_station_time(utc_offset_h).isoformat()
        _request_cycles(workspace, "utc_offset_h IS ? AND step_end <= ?", utc_offset_h, present)


def warm_up_process(workspace: Workspace) -> None:
    """Load the kernels that a cycle uses, by a forecast of the smallest basin that is not stored."""
    with suppress(InputError):
        (basin_id,) = workspace.fetch_one("SELECT basin_id FROM stations GROUP BY basin_id ORDER BY count(*) LIMIT 1")
        for forecast in issue_forecasts(workspace, get_basin(workspace, basin_id), Scenario(), commit=False).values():
            build_station_forecast(forecast, version_id=0, cycle_number=0)


def find_forecast(workspace: Workspace, station_id: int) -> StationForecast | None:
    """Return the station's latest operational forecast. Its `StationState` says whether that is still current."""
    row = workspace.fetch_optional("SELECT content FROM forecasts WHERE station_id = ?", station_id)
    return StationForecast.model_validate_json(row[0]) if row else None


def list_earlier_forecasts(workspace: Workspace, station_id: int, since: datetime) -> list[EarlierForecast]:
    """Return the forecasts that were issued from `since` on, the earliest first. The last is the current one."""
    query = "SELECT content FROM earlier_forecasts WHERE station_id = ? AND issued >= ? ORDER BY issued"
    return [
        EarlierForecast.model_validate_json(row[0]) for row in workspace.fetch_all(query, station_id, since.isoformat())
    ]


def store_earlier_forecast(workspace: Workspace, station_id: int, forecast: StationForecast) -> None:
    earlier = EarlierForecast(
        times=forecast.times,
        medians={fan.quantity: fan.median for fan in forecast.fans},
        peaks={fan.quantity: fan.peak for fan in forecast.fans},
    )
    values = station_id, forecast.summary.issued.isoformat(), earlier.model_dump_json()
    with workspace.transaction() as connection:
        connection.execute("REPLACE INTO earlier_forecasts VALUES (?, ?, ?)", values)


def read_cycle_number(workspace: Workspace, station: Station) -> int:
    with open_archive(get_station_archive(workspace, station), writing=False) as tables:
        return tables.get_last_cycle_number()


def _issue_available_forecasts(workspace: Workspace, basin: BasinEntry) -> CycleResult:
    """Repeat the cycle without each station that fails, and without those that need its outflow."""
    stations = list_stations(workspace, basin.id)
    station_ids = {station.name: station.id for station in stations}
    errors: dict[int, Message] = {}
    while len(errors) < len(stations):
        try:
            return replace(_issue_operational_forecasts(workspace, basin, errors), station_errors=errors)
        except LocatedError as error:
            name = error.message.parameters["origin"]
            if name not in station_ids or station_ids[name] in errors:
                raise
            for station in build_topology(basin.name, stations).list_path(name):
                errors.setdefault(station_ids[station], error.message)
    return CycleResult({}, station_errors=errors)


def _issue_operational_forecasts(workspace: Workspace, basin: BasinEntry, excluded_ids: Collection[int]) -> CycleResult:
    """An adopted what-if counts its rain and releases from its own issue time, so it does not apply to a later one."""
    scenario = Scenario()
    adopted_id = None
    if basin.adopted_id is not None:
        row = workspace.fetch_one("SELECT issued, scenario FROM what_ifs WHERE id = ?", basin.adopted_id)
        adopted_time = pd.Timestamp(row["issued"])
        stations = [station for station in list_stations(workspace, basin.id) if station.id not in excluded_ids]
        if adopted_time == max(_find_station_issue_time(workspace, basin, station) for station in stations):
            scenario = Scenario.model_validate_json(row["scenario"])
            adopted_id = basin.adopted_id
    issued = issue_forecasts(workspace, basin, scenario, commit=True, excluded_ids=excluded_ids)
    if adopted_id is not None and next(iter(issued.values())).issued != adopted_time:  # a delivery came between
        adopted_id = None
        issued = issue_forecasts(workspace, basin, Scenario(), commit=True, excluded_ids=excluded_ids)
    number = read_cycle_number(workspace, get_station(workspace, next(iter(issued))))
    forecasts = {
        station_id: build_station_forecast(
            forecast, version_id=basin.version_id or 0, cycle_number=number, adopted_id=adopted_id
        )
        for station_id, forecast in issued.items()
    }
    step_end = find_unfinished_step_end(issued.values())
    return CycleResult(forecasts, has_lapsed=adopted_id != basin.adopted_id, unfinished_step_end=step_end)


def _find_station_issue_time(workspace: Workspace, basin: BasinEntry, station: Station) -> pd.Timestamp:
    with locate_errors(station.name) if basin.is_system else nullcontext():
        return find_issue_time(workspace, station.id)


def _describe_configuration(workspace: Workspace) -> str:
    settings = workspace.settings
    return json.dumps([__version__, FORECAST_MODEL_VERSION, settings.horizon_h, settings.zone])


def _request_cycles(workspace: Workspace, condition: str, *parameters: object) -> None:
    """Request the cycle of each basin on duty that meets the SQL `condition`, unless one is due."""
    if rows := workspace.fetch_all(
        f"SELECT id FROM ({SELECT_BASINS}) LEFT JOIN cycle_conditions ON basin_id = id "
        f"WHERE version_id AND NOT is_retired AND requested_count <= completed_count AND ({condition})",
        *parameters,
    ):
        with workspace.transaction():
            for (basin_id,) in rows:
                request_cycle(workspace, basin_id)


def _store_forecast(workspace: Workspace, station_id: int, forecast: StationForecast) -> None:
    connection = workspace.connection
    if previous := find_forecast(workspace, station_id):
        forecast = forecast.keep_settled_suspects(previous)
    issued = forecast.summary.issued.isoformat()
    values = station_id, forecast.summary.model_dump_json(), forecast.model_dump_json()
    connection.execute("REPLACE INTO forecasts VALUES (?, ?, ?)", values)
    store_earlier_forecast(workspace, station_id, forecast)
    connection.execute(
        "DELETE FROM earlier_forecasts WHERE station_id = ?1 AND (issued > ?2 OR issued <= "
        "(SELECT issued FROM earlier_forecasts WHERE station_id = ?1 ORDER BY issued DESC LIMIT 1 OFFSET ?3))",
        [station_id, issued, MAX_EARLIER_COUNT],
    )
