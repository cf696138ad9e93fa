"""A forecast of a reservoir's pool: every member of an inflow under each release policy, and their statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.forecast_options import DEFAULT_PERCENTS
from floodfan.domain.release_limits import DownstreamPoint, RecommendedRelease
from floodfan.domain.release_policies import ReleasePlan, ReleasePolicy
from floodfan.domain.reservoir import POOL_LIMITS, ReservoirConfig
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.forecasting.release_plan import Recommendation, recommend_release
from floodfan.simulation.reservoir import RANGE_TOLERANCE, RoutedLanes, route_reservoir
from floodfan.utils.quantiles import format_quantile_column
from floodfan.verification.scores import compute_sorted_quantiles

_OUTLOOK_PERCENTS = 5, 50, 95
_FLOW_TOLERANCE_FRACTION = 0.01  # a smaller difference between two flows is not reported
_FLOW_TOLERANCE_M3S = 0.001


@dataclass(frozen=True, eq=False, repr=False)
class PoolForecast:
    """The pool under one release policy. One hydrograph is an ensemble of one member.

    Levels are NaN if the reservoir has no curve. Peaks include the initial state, and the times between rows.
    """

    reservoir: ReservoirConfig
    inflow: ReservoirInflow
    initial_storage_m3: float
    label: str  # of the policy
    policy: ReleasePolicy
    lanes: RoutedLanes  # a lane for each member
    others: tuple[PoolForecast, ...] = ()  # under the alternative policies
    recommendation: Recommendation | None = None  # if `policy` is its plan
    downstream: DownstreamPoint | None = None  # in a river system
    later_storage_m3: float | None = None  # read within the first step; it counts towards the limits exceeded now

    def __repr__(self) -> str:
        bounds = self.inflow.bounds
        return f"<Routing through {self.reservoir.name}, {bounds[0]} to {bounds[-1]}, release {self.label}>"

    @property
    def scenarios(self) -> tuple[PoolForecast, ...]:
        """This forecast, then its `others`."""
        return self, *self.others

    @property
    def is_ensemble(self) -> bool:
        return self.inflow.member_count > 1

    @property
    def present_storage_m3(self) -> float:
        return self.initial_storage_m3 if self.later_storage_m3 is None else self.later_storage_m3

    @property
    def initial_level_m(self) -> float:
        return float(self.reservoir.storage_to_level(self.initial_storage_m3))

    @property
    def inflow_m3s(self) -> pd.DataFrame:
        """As (time, member), like `release_m3s`, `storage_m3` and `level_m`."""
        return self._label_members(self.inflow.flow_m3s)

    @property
    def release_m3s(self) -> pd.DataFrame:
        return self._label_members(self.lanes.release_m3s)

    @property
    def storage_m3(self) -> pd.DataFrame:
        return self._label_members(self.lanes.storage_m3)

    @property
    def level_m(self) -> pd.DataFrame:
        return self._label_members(self.lanes.level_m)

    @property
    def peak_level_m(self) -> pd.Series:
        """Each member's highest level."""
        return pd.Series(self.lanes.peak_level_m, self._member_numbers)

    @property
    def peak_time(self) -> pd.Series:
        """The first time of each member's highest level, to the minute."""
        times = self.inflow.bounds[0] + pd.to_timedelta(self.lanes.peak_time_s, "s")
        return pd.Series(times.round("min").as_unit("s"), self._member_numbers)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of routing.csv. For an ensemble, each value is the median of the members."""
        medians = {name: np.median(values, axis=1) for name, values in self._get_series().items()}
        return pd.DataFrame({"time": self.inflow.labels, **medians})

    @property
    def quantile_table(self) -> pd.DataFrame:
        """Like `table`, with columns such as level_m_q05."""
        columns = {"time": self.inflow.labels}
        for name, values in self._get_series().items():
            quantiles = compute_sorted_quantiles(np.sort(values), DEFAULT_PERCENTS)
            names = (f"{name}_{format_quantile_column(percent)}" for percent in DEFAULT_PERCENTS)
            columns |= dict(zip(names, quantiles.T, strict=True))
        return pd.DataFrame(columns)

    @cached_property
    def limits(self) -> pd.DataFrame:
        """A row for each limit but the dead storage, with the fraction of members that are above it at any time.

        Each step has the flood limit of its season. The table gives the lowest of those.
        """
        bounds = self.inflow.bounds
        midpoints = bounds[:-1] + (bounds[1:] - bounds[:-1]) / 2
        rows = {}
        for name in POOL_LIMITS:
            limit_m3 = self.reservoir.compute_limit_m3(name, midpoints)
            if name == "dead" or np.isnan(limit_m3).all():
                continue
            threshold_m3 = limit_m3 * (1 + RANGE_TOLERANCE)
            rows[name] = (
                float(self.reservoir.storage_to_level(np.nanmin(limit_m3))),
                np.nanmin(limit_m3),
                (self.lanes.max_storage_m3 > threshold_m3[:, None]).any(axis=0).mean(),
                max(self.initial_storage_m3, self.present_storage_m3) > threshold_m3[0],
            )
        columns = {"level_m": float, "storage_m3": float, "chance": float, "above_at_start": bool}
        return pd.DataFrame(rows.values(), pd.Index(rows, name="limit"), list(columns)).astype(columns)

    @property
    def comparison(self) -> pd.DataFrame:
        """The rows of plans.csv: one for each of `scenarios`."""
        table = pd.DataFrame([scenario._build_comparison_row() for scenario in self.scenarios])
        if (recommended := self.recommended) and recommended.recommendation:
            max_storage_m3 = recommended.recommendation.limits.max_storage_m3
            table["chance_plan_limit"] = [scenario._compute_chance(max_storage_m3) for scenario in self.scenarios]
            table["meets_limits"] = [
                scenario.recommendation and scenario.recommendation.meets_limits for scenario in self.scenarios
            ]
        return table

    @property
    def recommended(self) -> PoolForecast | None:
        """The one of `scenarios` that has a `recommendation`."""
        return next((scenario for scenario in self.scenarios if scenario.recommendation), None)

    @property
    def schedule(self) -> pd.DataFrame | None:
        """The rows of schedule.csv: each release of the recommended plan holds from its time to the next row's."""
        if not (recommended := self.recommended) or not recommended.recommendation:
            return None
        plan = recommended.recommendation.plan
        times = self.inflow.bounds[self.inflow.times_s.searchsorted(plan.starts_s)]
        return pd.DataFrame({"time": times, "release_m3s": plan.release_m3s})

    @property
    def beyond_curve_fraction(self) -> float:
        """The fraction of members for which the curve, or an outlet's table, was extrapolated."""
        return float((self.lanes.is_above_curve | self.lanes.is_below_curve).mean())

    @property
    def rising_fraction(self) -> float:
        """The fraction of members that are at their highest level at the end, and still rise."""
        is_rising = _exceeds_flow(self.inflow.flow_m3s[-1], self.lanes.release_m3s[-1])
        return float((is_rising & np.isclose(self.lanes.peak_time_s, self.inflow.times_s[-1], 0, 1)).mean())

    def outlook(self) -> pd.DataFrame:
        """Return the 5, 50 and 95% quantiles of the members' peaks, the pool's peak time, and its final state."""
        lanes = self.lanes
        statistics = {
            "peak_level_m": lanes.peak_level_m,
            "peak_storage_m3": lanes.peak_storage_m3,
            "peak_inflow_m3s": self.inflow.flow_m3s.max(axis=0),
            "peak_release_m3s": lanes.peak_release_m3s,
            "end_level_m": lanes.level_m[-1],
            "end_storage_m3": lanes.storage_m3[-1],
        }
        if self.downstream:
            statistics["peak_downstream_m3s"] = self.downstream.compute_peaks_m3s(lanes.mean_release_m3s)
        columns = {
            name: compute_sorted_quantiles(np.sort(values), _OUTLOOK_PERCENTS) for name, values in statistics.items()
        }
        columns["peak_time"] = self.peak_time.quantile(np.divide(_OUTLOOK_PERCENTS, 100), "nearest").to_numpy()
        return pd.DataFrame(columns, list(map(format_quantile_column, _OUTLOOK_PERCENTS)))

    def chance_above(self, level_m: float) -> float:
        """Return the fraction of members that are above `level_m` at any time."""
        return self._compute_chance(float(self.reservoir.level_to_storage(level_m)))

    def find_plan_deviations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (step, member) masks of where less, and where more, is released than a plan states."""
        release_m3s = self.lanes.mean_release_m3s
        target_m3s = release_m3s
        if isinstance(self.policy, ReleasePlan):
            target_m3s = self.policy.compute_step_means(self.inflow.times_s)
        return _exceeds_flow(target_m3s, release_m3s), _exceeds_flow(release_m3s, target_m3s)

    @property
    def _member_numbers(self) -> pd.RangeIndex:
        return pd.RangeIndex(1, self.inflow.member_count + 1, name="member")

    def _compute_chance(self, storage_m3: float) -> float:
        return float((self.lanes.peak_storage_m3 > storage_m3 * (1 + RANGE_TOLERANCE)).mean())

    def _label_members(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self.inflow.labels.rename("time"), self._member_numbers)

    def _get_series(self) -> dict[str, np.ndarray]:
        lanes = self.lanes
        return {
            "inflow_m3s": self.inflow.flow_m3s,
            "release_m3s": lanes.release_m3s,
            "storage_m3": lanes.storage_m3,
            "level_m": lanes.level_m,
        }

    def _build_comparison_row(self) -> dict[str, Any]:
        outlook = self.outlook()
        row: dict[str, Any] = {"plan": self.label}
        for name in (
            "peak_level_m",
            "peak_storage_m3",
            "peak_time",
            "peak_release_m3s",
            *(["peak_downstream_m3s"] if self.downstream else []),
            "end_level_m",
            "end_storage_m3",
        ):
            row[name] = outlook[name].q50
            if self.is_ensemble and name.startswith("peak"):
                row |= {f"{name}_q05": outlook[name].q05, f"{name}_q95": outlook[name].q95}
        row |= {f"chance_{name}": probability for name, probability in self.limits.chance.items()}
        return row | {"chance_beyond_curve": self.beyond_curve_fraction}


def forecast_pool(
    reservoir: ReservoirConfig,
    inflow: ReservoirInflow,
    initial_storage_m3: float,
    policies: Mapping[str, ReleasePolicy | RecommendedRelease],
    downstream: DownstreamPoint | None = None,
) -> PoolForecast:
    """Route every member of `inflow` under each of `policies`, by label. All but the first give `others`.

    A recommended plan has the lowest peak at `downstream`, or without it the lowest peak release.
    """
    arguments = reservoir, inflow.flow_m3s, inflow.times_s, initial_storage_m3
    start = inflow.bounds[0].to_datetime64()
    forecasts = []
    for label, policy in policies.items():
        recommendation = None
        if isinstance(policy, RecommendedRelease):
            recommendation = recommend_release(
                *arguments, policy.limits, inflow_kind=inflow.kind, start=start, downstream=downstream
            )
            policy = recommendation.plan
        lanes = route_reservoir(*arguments, policy, inflow_kind=inflow.kind, start=start)
        forecasts.append(
            PoolForecast(reservoir, inflow, initial_storage_m3, label, policy, lanes, (), recommendation, downstream)
        )
    return replace(forecasts[0], others=tuple(forecasts[1:]))


def _exceeds_flow(flow_m3s: np.ndarray, reference_m3s: np.ndarray) -> np.ndarray:
    return flow_m3s > reference_m3s * (1 + _FLOW_TOLERANCE_FRACTION) + _FLOW_TOLERANCE_M3S
