"""What joins the stations of a river system: routed inflows, common rain analogues, and correlated errors.

Forecasts and hindcasts both use it. They add the stations from upstream to downstream, and then issue in that order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.assimilation.analysis import FlowEstimate
from floodfan.domain.basin import Basin
from floodfan.domain.river_system import FittedReach, Topology, get_system_inflow, set_system_inflow
from floodfan.forecasting.forecaster import ForecastEngine, Forecaster
from floodfan.forecasting.pool_operation import PoolOperator
from floodfan.hydrology.reach import Reach
from floodfan.postprocessing.members import PERSISTENT_NOISE
from floodfan.simulation.ensemble import Coupling
from floodfan.simulation.forcing_ensemble import Climatology, draw_stratified_uniform, fit_climatology

_PLANNED_FLOW_DEVIATION = 0.05  # of the change that a release plan causes downstream


@dataclass(frozen=True, eq=False, kw_only=True)
class RiverModel:
    """The part of a river system's schemes that issues forecasts. A reach has the name of the station above it."""

    topology: Topology
    forecasters: Mapping[str, Forecaster]
    reaches: Mapping[str, FittedReach]
    noise: Mapping[str, np.ndarray]  # (noise column, member), correlated between stations; empty for one station

    @cached_property
    def analogues(self) -> RainAnalogues:
        return RainAnalogues({station: forecaster.record for station, forecaster in self.forecasters.items()})


class RainAnalogues:
    """Future rain in which each member has the same analogue time at every station of the fitted `records`."""

    def __init__(self, records: Mapping[str, Basin]) -> None:
        self._records = records
        self._mean_mm = pd.Series({station: np.nanmean(record.rain_mm) for station, record in records.items()})
        self._areas_km2 = pd.Series({station: record.area_km2 for station, record in records.items()})
        self._mean_record = self.average_rain(records)
        self.climatology: Climatology = fit_climatology(self._mean_record)

    def average_rain(self, basins: Mapping[str, Basin]) -> Basin:
        """Return a basin with the rain of all `basins`, relative to its mean, from those that have it at each time."""
        first = next(iter(basins.values()))
        first_time = min(basin.times[0] for basin in basins.values())
        last_time = max(basin.times[-1] for basin in basins.values())
        times = pd.date_range(first_time, last_time, freq=first.step, name="time", unit="s")
        totals, expected_totals = np.zeros((2, len(times)))
        for station, basin in basins.items():
            rows = slice(first_row := times.get_loc(basin.times[0]), first_row + len(basin))
            totals[rows] += self._areas_km2[station] * np.nan_to_num(basin.rain_mm)
            expected_totals[rows] += self._areas_km2[station] * self._mean_mm[station] * ~np.isnan(basin.rain_mm)
        ratios = np.divide(totals, expected_totals, out=np.full(len(times), np.nan), where=expected_totals > 0)
        table = pd.DataFrame({"rain_mm": ratios, "pet_mm": 0.0})
        return Basin.from_table(table, name=first.name, step_h=first.step_h, times=times, area_km2=1.0)

    def get_rain_mm(self, station: str, rows: np.ndarray) -> np.ndarray:
        """Return the rain of `station` at `rows` of `climatology.rain_mm`, which wrap around."""
        return self._rain_mm[station].take(rows, mode="wrap")

    @cached_property
    def _rain_mm(self) -> dict[str, np.ndarray]:
        """Where a station has no rain, it has the ratio of the others to their mean."""
        times = self._mean_record.times[~np.isnan(self._mean_record.rain_mm)]
        return {
            station: pd.Series(record.rain_mm, record.times)
            .reindex(times)
            .fillna(pd.Series(self._mean_mm[station] * self.climatology.rain_mm, times))
            .to_numpy()
            for station, record in self._records.items()
        }


class Outflow(NamedTuple):
    """What leaves a station after some issues."""

    members_m3s: np.ndarray  # (issue, step, member)
    planned_m3s: np.ndarray | None = None  # (issue, step): the change in it that release plans cause, if there is one

    def take(self, indices: np.ndarray) -> Outflow:
        return Outflow(self.members_m3s[indices], None if self.planned_m3s is None else self.planned_m3s[indices])


class _Station(NamedTuple):
    engine: ForecastEngine
    outflow: FlowEstimate | None  # on the rows of the engine's history; None at an outlet
    inflow_m3s: pd.Series


class RiverCoupler:
    """Holds the assimilated history of each station of `model` that has been added."""

    def __init__(self, model: RiverModel) -> None:
        self.model = model
        self._stations: dict[str, _Station] = {}
        self._step_h = next(iter(model.forecasters.values())).record.step_h

    def add_station(self, station: str, engine: ForecastEngine, operator: PoolOperator | None) -> None:
        """Every station above `station` must have been added. A reservoir has an `operator`."""
        outflow = None
        if station in self.model.topology.downstream:
            outflow = operator.outflow if operator else engine.estimate_flow()
        self._stations[station] = _Station(engine, outflow, get_system_inflow(engine.history))

    def get_engine(self, station: str) -> ForecastEngine:
        return self._stations[station].engine

    def route_history(self, station: str) -> pd.Series:
        """Return the system inflow of `station` by time, from the first time at which it may have changed."""
        inflows_m3s = []
        first_times = []
        for source in self.model.topology.upstream[station]:
            times, outflow = self._get_outflow(source)
            inflows_m3s.append(pd.Series(self._get_reach(source).route_series(outflow.flow_m3s, self._step_h), times))
            first_times.append(times[outflow.first_new_row])
        return sum(inflows_m3s[1:], inflows_m3s[0])[min(first_times) :].dropna()

    def attach_inflow(self, station: str, basin: Basin) -> Basin:
        """Return `basin` with its system inflow. The rows before `route_history` have that of the fitted record."""
        if not self.model.topology.upstream[station]:
            return basin
        fitted_m3s = get_system_inflow(self.model.forecasters[station].record).reindex(basin.times)
        return set_system_inflow(basin, self.route_history(station).reindex(basin.times).fillna(fitted_m3s).to_numpy())

    def compute_silence_h(self, station: str, time: pd.Timestamp) -> float:
        """Return for how long the outflow of `station` has been estimated at `time`, or 0 if it is observed."""
        times, outflow = self._get_outflow(station)
        return float(outflow.age_steps[times.get_loc(time)] * self._step_h)

    def couple_station(
        self,
        station: str,
        times: pd.DatetimeIndex,
        step_count: int,
        outflows: Mapping[str, Outflow],
        *,
        is_rain_unknown: bool,
    ) -> tuple[Coupling, np.ndarray | None]:
        """Return the coupling of the issues at `times`, and the change in its inflow that release plans cause.

        `outflows` has those issues for each station directly above `station`.
        """
        noise = self.model.noise.get(station)
        if noise is None:
            return Coupling(), None
        rain_mm = self._sample_rain(station, times, step_count) if is_rain_unknown else None
        sources = self.model.topology.upstream[station]
        if not sources:
            return Coupling(noise, rain_mm), None

        inflow_m3s = np.zeros((len(times), step_count, noise.shape[1]))
        planned_m3s = np.zeros((len(times), step_count))
        for source in sources:
            reach = self._get_reach(source)
            members_m3s, change_m3s = outflows[source]
            routed_m3s = reach.route_future(members_m3s, self._step_h)
            inflow_m3s += routed_m3s + self._route_past(source, times, members_m3s)
            if change_m3s is not None:
                unplanned_m3s = reach.route_future(np.maximum(members_m3s - change_m3s[..., None], 0), self._step_h)
                planned_m3s += (routed_m3s - unplanned_m3s).mean(-1)
        reference_m3s = self._limit_reference(station, times, inflow_m3s.mean(-1) - planned_m3s)
        inflow_m3s += _PLANNED_FLOW_DEVIATION * abs(planned_m3s[..., None]) * noise[PERSISTENT_NOISE]
        return Coupling(noise, rain_mm, reference_m3s, inflow_m3s.clip(0)), planned_m3s if planned_m3s.any() else None

    def _limit_reference(self, station: str, times: pd.DatetimeIndex, inflow_m3s: np.ndarray) -> np.ndarray:
        """Return the part of the (issue, step) `inflow_m3s` that the error model may correct, having learned to.

        It would damp a flood beyond its record.
        """
        forecaster = self.model.forecasters[station]
        latest_m3s = self._stations[station].inflow_m3s.reindex(times).fillna(0).to_numpy()[:, None]
        return np.minimum(inflow_m3s, np.fmax(latest_m3s, get_system_inflow(forecaster.record).max()))

    def _route_past(self, source: str, times: pd.DatetimeIndex, members_m3s: np.ndarray) -> np.ndarray:
        """Return the (issue, step, member or 1) flow from the water that left `source` up to `times`.

        Where that was estimated, each member's error in its first step has grown since the last observation.
        """
        reach = self._get_reach(source)
        history_times, outflow = self._get_outflow(source)
        issue_rows = history_times.get_indexer(times)[:, None]
        ages = np.arange(max(map(len, reach.compute_kernels(self._step_h))))
        past_m3s = outflow.flow_m3s[np.maximum(issue_rows - ages, 0)]
        step_count = members_m3s.shape[1]
        routed_m3s = reach.route_past(past_m3s, step_count, self._step_h)[..., None]
        silent_steps = outflow.age_steps[issue_rows]
        if not silent_steps.any():
            return routed_m3s
        uncertain_m3s = past_m3s * np.sqrt(np.maximum(silent_steps - ages, 0) / (silent_steps + 1))
        first_m3s = members_m3s[:, :1]
        errors = first_m3s / np.maximum(first_m3s.mean(-1, keepdims=True), 1e-9) - 1
        certain_m3s = reach.route_past(past_m3s - uncertain_m3s, step_count, self._step_h)[..., None]
        return routed_m3s + errors * (routed_m3s - certain_m3s)

    def _sample_rain(self, station: str, times: pd.DatetimeIndex, step_count: int) -> np.ndarray:
        """Return the (issue, step, member) rain. Every station must have been added."""
        first = next(iter(self.model.forecasters.values()))
        analogues = self.model.analogues
        variates = draw_stratified_uniform(first.seed, times.as_unit("s").asi8, first.error_model.member_count)
        rows = analogues.climatology.select_analogue_rows(self._rain_indices[times].to_numpy(), variates)
        return analogues.get_rain_mm(station, rows[:, None] + np.arange(1, step_count + 1)[:, None])

    @cached_property
    def _rain_indices(self) -> pd.Series:
        analogues = self.model.analogues
        mean_history = analogues.average_rain(
            {name: station.engine.history for name, station in self._stations.items()}
        )
        return pd.Series(analogues.climatology.compute_rain_index(mean_history), mean_history.times)

    def _get_reach(self, source: str) -> Reach:
        return self.model.reaches[source].reach

    def _get_outflow(self, source: str) -> tuple[pd.DatetimeIndex, FlowEstimate]:
        engine, outflow, _ = self._stations[source]
        if outflow is None:
            raise ValueError(f"source={source!r} is an outlet of the system")
        return engine.history.times, outflow
