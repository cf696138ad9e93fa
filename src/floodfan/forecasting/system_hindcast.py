"""Forecasts of a river system from every step of its records, and their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import HindcastOptions, HindcastRain
from floodfan.domain.river_system import Topology, extend_rows, locate_errors
from floodfan.forecasting.coupling import Outflow, RiverCoupler, RiverModel
from floodfan.forecasting.forecaster import Recorder
from floodfan.forecasting.hindcast import (
    HindcastRecorder,
    HindcastResult,
    describe_hindcast_stage,
    fill_rated_flows,
    plan_hindcast,
    summarize_hindcast,
)
from floodfan.forecasting.pool_operation import PoolOperator
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.utils.messages import Message, Text, render_all
from floodfan.utils.progress import Progress
from floodfan.utils.threads import partition_range, run_in_threads

_CHUNK_STEP_COUNT = 8192  # issues times the steps of each: 17 MB for each array of members


@dataclass(frozen=True, eq=False, repr=False)
class SystemHindcastResult:
    """The tables are those of each station's hindcast, with `station` as their first column or index level."""

    stations: Mapping[str, HindcastResult]

    def __repr__(self) -> str:
        return f"<Hindcast of {len(self.stations)} stations, rain {self.rain}>"

    @property
    def rain(self) -> HindcastRain:
        return next(iter(self.stations.values())).rain

    @property
    def step_h(self) -> float:
        return next(iter(self.stations.values())).step_h

    @property
    def table(self) -> pd.DataFrame:
        return self._concat_tables("table").reset_index("station").reset_index(drop=True)

    @property
    def scores(self) -> pd.DataFrame:
        return self._concat_tables("scores")

    @property
    def pit(self) -> pd.DataFrame:
        return self._concat_tables("pit")

    @property
    def exceedances(self) -> pd.DataFrame:
        return self._concat_tables("exceedances")

    @property
    def note_messages(self) -> tuple[Message, ...]:
        return tuple(
            Message("utils.error_in", origin=station, problem=note)
            for station, hindcast in self.stations.items()
            for note in hindcast.note_messages
        )

    @property
    def notes(self) -> tuple[Text, ...]:
        return render_all(self.note_messages)

    def _concat_tables(self, name: str) -> pd.DataFrame:
        tables = {station: getattr(hindcast, name) for station, hindcast in self.stations.items()}
        return pd.concat(tables, names=["station"])


def run_system_hindcast(
    system: FittedSystem, basins: Mapping[str, Basin], options: HindcastOptions, progress: Progress
) -> SystemHindcastResult:
    """Issue a forecast from every row from `options.start` on, and score those that no scheme above a station saw."""
    topology = system.topology
    first_unseen_times = {
        station: max(system.schemes[name].record.times[-1] for name in topology.list_branch(station))
        for station in topology.stations
    }
    recorders = {}
    rated_basins = {}
    for station, scheme in system.schemes.items():
        with locate_errors(station):
            basin = basins[station]
            plan = plan_hindcast(scheme.forecaster, basin, options, find_untimed_rows(topology, station, basins))
            is_unseen = basin.times[plan.rows] >= first_unseen_times[station]
            recorders[station] = HindcastRecorder(plan._replace(scored_mask=plan.scored_mask & is_unseen))
            rated_basins[station] = fill_rated_flows(scheme, plan.basin)
    listed_recorders = {station: [recorder] for station, recorder in recorders.items()}
    replay = SystemReplay(system.model, rated_basins, listed_recorders)
    replay.record_forecasts(listed_recorders, options.rain, progress)
    return SystemHindcastResult(
        {
            station: summarize_hindcast(scheme, recorders[station], rated_basins[station])
            for station, scheme in system.schemes.items()
        }
    )


def find_untimed_rows(topology: Topology, station: str, basins: Mapping[str, Basin]) -> np.ndarray:
    """Return the mask of the rows of `station` at which it, or a station above it, has untimed rain."""
    times = basins[station].times
    untimed_mask = np.zeros(len(times), bool)
    for name in topology.list_branch(station):
        if basins[name].untimed_rain_mask.any():
            untimed_mask |= times.isin(basins[name].times[basins[name].untimed_rain_mask])
    return untimed_mask


type Recorders = Mapping[str, Sequence[Recorder]]
"""By station. Their rows are those of its basin."""


class SystemReplay:
    """The stations of `model`, assimilated through `basins`, which can issue at all times of `recorders`."""

    def __init__(self, model: RiverModel, basins: Mapping[str, Basin], recorders: Recorders) -> None:
        self.coupler = RiverCoupler(model)
        self._operators: dict[str, PoolOperator] = {}
        self._basins = basins
        self._topology = model.topology
        times = self._list_issue_times(recorders)
        first_time = min(station_times[0] for station_times in times.values() if len(station_times))
        last_time = max(basin.times[-1] for basin in basins.values())
        for station, forecaster in model.forecasters.items():
            basin = self.coupler.attach_inflow(station, extend_rows(basins[station], first_time, last_time))
            engine = forecaster.create_engine(basin, first_issue_row=basin.times.get_loc(first_time))
            if basin.has_pool:
                self._operators[station] = PoolOperator(engine)
            self.coupler.add_station(station, engine, self._operators.get(station))

    def record_forecasts(self, recorders: Recorders, rain: HindcastRain, progress: Progress) -> None:
        """Issue the forecasts of `recorders`, a few times at a time, so that memory does not grow with their count."""
        times = self._list_issue_times(recorders)
        all_times = pd.DatetimeIndex(np.unique(np.concatenate(list(times.values()))))
        step_count = max(int(recorder.leads[-1]) for listed in recorders.values() for recorder in listed)
        chunk_size = max(_CHUNK_STEP_COUNT // step_count, 1)

        def issue_partition(partition: range) -> None:
            for start in partition[::chunk_size]:
                stop = min(start + chunk_size, partition.stop)
                chunk_times = {
                    station: listed[listed.slice_indexer(all_times[start], all_times[stop - 1])]
                    for station, listed in times.items()
                }
                self._record_chunk(recorders, chunk_times, step_count, rain)
                if partition.start == 0:  # the caller's thread
                    progress(describe_hindcast_stage(rain), stop / len(partition))

        run_in_threads(issue_partition, partition_range(len(all_times)))

    def _record_chunk(
        self, recorders: Recorders, times: Mapping[str, pd.DatetimeIndex], step_count: int, rain: HindcastRain
    ) -> None:
        outflows: dict[str, Outflow] = {}
        for station, sources in self._topology.upstream.items():
            issue_times = times[station]
            if issue_times.empty:
                continue
            arriving = {name: outflows.pop(name).take(times[name].get_indexer(issue_times)) for name in sources}
            coupling, _ = self.coupler.couple_station(
                station, issue_times, step_count, arriving, is_rain_unknown=rain == "unknown"
            )
            engine = self.coupler.get_engine(station)
            rows = engine.history.times.get_indexer(issue_times) - engine.spin_up_step_count
            batches = engine.issue_forecasts(rows, np.arange(1, step_count + 1), rain, coupling=coupling)
            flow_m3s = np.concatenate([batch.flow_m3s for batch in batches])
            basin_rows = (issue_times - self._basins[station].times[0]) // self._basins[station].step
            for recorder in recorders.get(station, ()):
                _, issues, indices = np.intersect1d(basin_rows, recorder.rows, assume_unique=True, return_indices=True)
                if len(indices):
                    recorder.add_members(indices, flow_m3s[issues[:, None], recorder.leads - 1])
            if station not in self._topology.downstream:
                continue
            if operator := self._operators.get(station):
                history_rows = rows + engine.spin_up_step_count
                flow_m3s = operator.compute_release(history_rows, flow_m3s, is_rain_observed=rain == "observed")
            outflows[station] = Outflow(flow_m3s)

    def _list_issue_times(self, recorders: Recorders) -> dict[str, pd.DatetimeIndex]:
        """Return each station's times: those of its own recorders, and those of the station below it."""
        times: dict[str, pd.DatetimeIndex] = {}
        for station in reversed(self._topology.stations):
            basin_times = self._basins[station].times
            parts = [basin_times[recorder.rows] for recorder in recorders.get(station, ())]
            downstream_times = times.get(self._topology.downstream.get(station, ""), basin_times[:0])
            times[station] = pd.DatetimeIndex(np.unique(np.concatenate([downstream_times, *parts])))
        return times
