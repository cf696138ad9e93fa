"""One forecast of a river system: every station at the same issue time, with member k one future along the river."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from floodfan.domain import staleness
from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.forecast_options import ForecastOptions
from floodfan.domain.release_limits import DownstreamPoint
from floodfan.domain.river_system import Topology, extend_rows, locate_errors
from floodfan.domain.suspect_values import Ruling
from floodfan.forecasting.coupling import Outflow, RiverCoupler
from floodfan.forecasting.forecast import IssuedForecast, ScenarioRunner
from floodfan.forecasting.pool_operation import HELD_RELEASE
from floodfan.forecasting.rain_continuation import replace_last_steps
from floodfan.forecasting.request import ForecastRequest, UpstreamDoubt, find_issue_row, resolve_request
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.hydrology.reach import convolve_steps
from floodfan.simulation.checkpoints import CheckpointSet
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

MIN_DOUBTFUL_FLOW_FRACTION = 0.1  # of a station's forecast; a doubt about less of its water does not pass on to it


@dataclass(frozen=True, eq=False, repr=False)
class IssuedSystemForecast:
    topology: Topology
    stations: Mapping[str, IssuedForecast]  # in the order of `topology.stations`

    def __repr__(self) -> str:
        history = next(iter(self.stations.values())).history
        return f"<Forecast for {self.topology.name}, {len(self.stations)} stations from {history.get_label(-1)}>"

    @property
    def issued(self) -> pd.Timestamp:
        return next(iter(self.stations.values())).issued

    @property
    def step_h(self) -> float:
        return next(iter(self.stations.values())).history.step_h

    @property
    def table(self) -> pd.DataFrame:
        """The `table` of every station, after the column `station`."""
        tables = {station: forecast.table for station, forecast in self.stations.items()}
        return pd.concat(tables, names=["station"]).reset_index("station").reset_index(drop=True)


class StationInput(NamedTuple):
    basin: Basin
    checkpoints: CheckpointSet | None = None
    rulings: tuple[Ruling, ...] = ()  # of an earlier cycle


class InflowStore(Protocol):
    def __call__(self, station: str, coupler: RiverCoupler, issued: pd.Timestamp) -> StationInput:
        """Return the input of `station` up to `issued`, with the system inflow that `coupler` routes to it."""


def issue_system_forecast(
    system: FittedSystem,
    inputs: Mapping[str, StationInput],
    options: Mapping[str, ForecastOptions],
    is_doubtful: Callable[[IssuedForecast], bool],
    store_inflow: InflowStore | None = None,
) -> IssuedSystemForecast:
    """Issue the forecast of every station, at the latest time at which any has an observation.

    Args:
        options: by station. They have the same times, and the same number of rain scenarios.
        is_doubtful: whether a forecast has a warning of its own, which then passes downstream.
        store_inflow: for an archive. By default, the inflow is added to the basins of `inputs`.
    """
    basins, requests = _resolve_requests(system, inputs, options)
    issued = next(iter(requests.values())).issued
    coupler = RiverCoupler(system.model)
    runners = {}
    for station, scheme in system.schemes.items():
        with locate_errors(station):
            if store_inflow:
                basin, checkpoints, _ = store_inflow(station, coupler, issued)
            else:
                basin, checkpoints = coupler.attach_inflow(station, basins[station]), inputs[station].checkpoints
            runners[station] = ScenarioRunner(scheme, basin, requests[station], checkpoints)
        coupler.add_station(station, runners[station].engine, runners[station].operator)

    return _RiverPass(coupler, runners, is_doubtful).issue_forecasts(requests)


class _RiverPass:
    """Issues the stations of `coupler` from upstream to downstream."""

    def __init__(
        self,
        coupler: RiverCoupler,
        runners: Mapping[str, ScenarioRunner],
        is_doubtful: Callable[[IssuedForecast], bool],
    ) -> None:
        self._coupler = coupler
        self._topology = coupler.model.topology
        self._runners = runners
        self._is_doubtful = is_doubtful
        self._forecasts: dict[str, IssuedForecast] = {}
        self._outflows: dict[str, list[Outflow]] = {}  # for each rain scenario
        self._doubts: dict[str, list[UpstreamDoubt]] = {}  # that each station passes on
        local_areas_km2 = {station: runner.engine.history.area_km2 for station, runner in runners.items()}
        self._areas_km2 = self._topology.accumulate_areas_km2(local_areas_km2)

    def issue_forecasts(self, requests: Mapping[str, ForecastRequest]) -> IssuedSystemForecast:
        """A stated release is judged by the flow below it, so the whole river is first issued with the release held.

        Then each such reservoir, the highest first, gets its releases, and the stations below it are issued again.
        """
        current_requests = dict(requests)
        planned_stations = []
        for station, request in requests.items():
            runner = self._runners[station]
            if runner.operator and request.releases and station in self._topology.downstream:
                held_release = runner.operator.hold_release(np.array([runner.history_row]))
                current_requests[station] = replace(request, releases={HELD_RELEASE: held_release})
                planned_stations.append(station)
            self._issue_station(station, current_requests[station])
        for reservoir in planned_stations:
            path = self._topology.list_path(reservoir)
            current_requests[reservoir] = replace(requests[reservoir], downstream=self._build_downstream_point(path))
            for station in path:
                self._issue_station(station, current_requests[station])
        return IssuedSystemForecast(self._topology, self._forecasts)

    def _issue_station(self, station: str, request: ForecastRequest) -> None:
        runner = self._runners[station]
        doubts = tuple(
            doubt._replace(area_fraction=self._areas_km2[doubt.station] / self._areas_km2[station])
            for source in self._topology.upstream[station]
            for doubt in self._doubts[source]
        )
        request, planned_m3s = _couple_request(self._coupler, station, request, self._outflows)
        with locate_errors(station):
            forecast = self._forecasts[station] = runner.run_request(replace(request, upstream_doubts=doubts))
        if station not in self._topology.downstream:
            return
        scenarios = zip((forecast, *forecast.others), planned_m3s, strict=False)
        self._outflows[station] = [_get_outflow(runner, scenario, planned) for scenario, planned in scenarios]
        self._doubts[station] = list(find_material_doubts(forecast))
        is_reservoir = runner.operator is not None
        has_no_gauge = forecast.is_ungauged and not is_reservoir
        silence_h = 0.0 if has_no_gauge else self._coupler.compute_silence_h(station, request.issued)
        if silence_h or self._is_doubtful(forecast):
            # A reservoir may have to release its inflow, however little it is assumed to.
            mean_flow_m3s = float(max(self._outflows[station][0].members_m3s.mean(), forecast.table["mean"].mean()))
            self._doubts[station].append(UpstreamDoubt(station, silence_h, mean_flow_m3s, is_reservoir))

    def _build_downstream_point(self, path: list[str]) -> DownstreamPoint:
        """Return the first station below the reservoir `path[0]` with warning stages or a pool, or else the next."""
        histories = [self._forecasts[station].history for station in path]
        is_protected = [bool(basin.config.levels_m or basin.config.flows_m3s or basin.has_pool) for basin in histories]
        end_index = is_protected.index(True, 1) if any(is_protected[1:]) else 1
        kernel = np.ones(1)
        for station in path[:end_index]:
            peak_m3s = self._forecasts[station].peak_m3s.median()
            reach = self._coupler.model.reaches[station].reach
            kernel = np.convolve(kernel, reach.select_kernel(peak_m3s, histories[0].step_h))
        held_pool = self._forecasts[path[0]].pool
        if held_pool is None:
            raise ValueError(f"the reservoir {path[0]!r} was issued without a release")
        release_m3s = held_pool.lanes.mean_release_m3s
        flow_m3s = self._forecasts[path[end_index]].members.to_numpy()
        flow_m3s = flow_m3s.take(range(release_m3s.shape[1]), axis=1, mode="wrap")
        return DownstreamPoint(kernel, flow_m3s - convolve_steps(kernel, release_m3s), name=path[end_index])


def find_material_doubts(forecast: IssuedForecast) -> tuple[UpstreamDoubt, ...]:
    """Return the upstream doubts that concern a material part of the water in `forecast`, or of its drainage area.

    The area counts because a doubtful forecast may miss a flood, and so understate its own part of the water.
    """
    min_flow_m3s = MIN_DOUBTFUL_FLOW_FRACTION * forecast.table["mean"].mean()
    return tuple(
        doubt
        for doubt in forecast.request.upstream_doubts
        if doubt.mean_flow_m3s >= min_flow_m3s or doubt.area_fraction >= MIN_DOUBTFUL_FLOW_FRACTION
    )


def _get_outflow(runner: ScenarioRunner, forecast: IssuedForecast, planned_m3s: np.ndarray | None) -> Outflow:
    """Return the flow of a river, or the mean release of a reservoir. `planned_m3s` is the change in the inflow."""
    engine = runner.engine
    members_m3s = forecast.members.to_numpy()[None]
    if operator := runner.operator:
        rows = np.array([runner.history_row])
        planned_m3s = None
        if forecast.pool:
            members_m3s = forecast.pool.lanes.mean_release_m3s[None]
        else:
            members_m3s = operator.compute_release(rows, members_m3s, is_rain_observed=forecast.rain == "observed")
        if forecast.request.releases:
            planned_m3s = members_m3s.mean(-1) - operator.outflow.flow_m3s[rows]
    # An ensemble of rain may drop the last few members. Others take their indices, and are dropped again below.
    return Outflow(members_m3s.take(range(engine.member_count), axis=-1, mode="wrap"), planned_m3s)


def _couple_request(
    coupler: RiverCoupler, station: str, request: ForecastRequest, outflows: Mapping[str, list[Outflow]]
) -> tuple[ForecastRequest, list[np.ndarray | None]]:
    """Return `request` with the coupling of each rain scenario, and the change that release plans cause in each."""
    assumptions = []
    changes_m3s = []
    for index, rain in enumerate(request.rain_assumptions):
        arriving = {name: outflows[name][index] for name in coupler.model.topology.upstream[station]}
        coupling, planned_m3s = coupler.couple_station(
            station,
            pd.DatetimeIndex([request.issued]),
            request.step_count,
            arriving,
            is_rain_unknown=rain.kind == "unknown" or bool(rain.table_member_count),
        )
        if coupling.rain_mm is not None and isinstance(rain.future, Scenarios):  # the same analogues follow each table
            rain = rain._replace(
                future=replace_last_steps(rain.future, coupling.rain_mm[0, -rain.padded_step_count :].T)
            )
            coupling = coupling._replace(rain_mm=None)
        if coupling.rain_mm is not None and request.rain_so_far_mm:
            coupling = coupling._replace(rain_mm=request.add_rain_so_far(coupling.rain_mm))
        assumptions.append(rain._replace(coupling=coupling))
        changes_m3s.append(planned_m3s)
    return replace(request, rain_assumptions=tuple(assumptions)), changes_m3s


def _resolve_requests(
    system: FittedSystem, inputs: Mapping[str, StationInput], options: Mapping[str, ForecastOptions]
) -> tuple[dict[str, Basin], dict[str, ForecastRequest]]:
    """Return each basin with rows up to the issue time, and requests that all have that time and one horizon."""
    shared = next(iter(options.values()))
    basins = {station: inputs[station].basin for station in system.schemes}
    if shared.at is not None:
        latest = max(basins.values(), key=lambda basin: basin.times[-1])
        earliest = min(basins.values(), key=lambda basin: basin.times[0])
        widest = extend_rows(latest, earliest.times[0], latest.times[-1])
        at = widest.times[widest.find_row(shared.at)]
        basins = {station: extend_rows(basin, at - basin.step, at) for station, basin in basins.items()}
    rows = {}
    for station, basin in basins.items():
        with locate_errors(station):
            rows[station] = find_issue_row(basin, at=shared.at, now=shared.now).row
    leader = max(basins, key=lambda station: basins[station].times[rows[station]])
    issued = basins[leader].times[rows[leader]]
    stale_h = staleness.compute_stale_h(basins[leader], rows[leader], at=shared.at, now=shared.now)

    def resolve_station(station: str, horizon: pd.Timedelta | None) -> ForecastRequest:
        station_options = replace(options[station], horizon=horizon)
        if basins[station].times[rows[station]] < issued:
            # Without `now`, a stated issue time would make this a replay.
            station_options = replace(station_options, at=issued, now=shared.now or staleness.get_clock_time())
        with locate_errors(station):
            basin = extend_rows(basins[station], issued, issued)
            request = resolve_request(
                system.schemes[station].forecaster, basin, station_options, inputs[station].rulings
            )
        return replace(request, stale_h=stale_h)

    requests = {station: resolve_station(station, shared.horizon) for station in basins}
    step_count = max(request.step_count for request in requests.values())
    for station, request in requests.items():
        if request.step_count < step_count:
            requests[station] = resolve_station(station, step_count * basins[station].step)
    _validate_ensemble_sizes(requests)
    return {station: extend_rows(basin, issued, issued) for station, basin in basins.items()}, requests


def _validate_ensemble_sizes(requests: Mapping[str, ForecastRequest]) -> None:
    """Member k takes scenario k modulo their count, so the counts must agree for it to be one storm."""
    for assumptions in zip(*(request.rain_assumptions for request in requests.values()), strict=True):
        stations_by_count = {
            rain.table_member_count or len(rain.future.rain_mm): station
            for station, rain in zip(requests, assumptions, strict=True)
            if rain.kind == "ensemble" and isinstance(rain.future, Scenarios)
        }
        if len(stations_by_count) > 1:
            counts, stations = zip(*stations_by_count.items(), strict=True)
            raise InputError(Message("systems.ensemble_sizes_differ", stations=stations, counts=counts))
