"""The reservoir at a basin's outlet: its state at an issue time, and its release when the user states none."""

import numpy as np

from floodfan.assimilation.analysis import FlowEstimate
from floodfan.domain.forecast_options import Releases
from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.domain.release_limits import DownstreamPoint
from floodfan.domain.release_policies import ReleasePlan, ReleasePolicy, RuleRelease
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.forecasting.forecaster import ForecastEngine
from floodfan.forecasting.pool import PoolForecast, forecast_pool
from floodfan.preprocessing.pool_records import estimate_pool_state
from floodfan.simulation.reservoir import route_reservoir
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

HELD_RELEASE = "held"
OBSERVED_RELEASE = "observed"

_MAX_HELD_DAYS = 30  # after that long without a report, a pool is taken to pass its inflow


class PoolOperator:
    """The pool through the history of `engine`. Rows are those of that history, and no row depends on a later one."""

    def __init__(self, engine: ForecastEngine) -> None:
        history = engine.history
        self.reservoir = history.reservoir
        self._history = history
        inflow = engine.estimate_flow()
        self._inflow_m3s = inflow.flow_m3s
        self.state = estimate_pool_state(history, inflow.flow_m3s)
        max_held_steps = history.count_steps(days=_MAX_HELD_DAYS)
        last_rows = find_last_valid_rows(history.release_m3s)
        age_steps = np.arange(len(history)) - last_rows
        self._is_release_known = (last_rows >= 0) & (age_steps <= max_held_steps)
        release_m3s = np.where(self._is_release_known, history.release_m3s[last_rows], inflow.flow_m3s)
        # A checkpoint does not depend on the release, so an earlier one may have been corrected.
        self.outflow = FlowEstimate(release_m3s, age_steps, max(inflow.first_new_row - max_held_steps, 0))

    def forecast_pool(
        self,
        row: int,
        members_m3s: np.ndarray,
        releases: Releases,
        downstream: DownstreamPoint | None,
        *,
        is_rain_observed: bool,
    ) -> PoolForecast | None:
        """Route the (lead, member) inflow after `row` under `releases`, or else under the default policies.

        Return None if the pool's storage is unknown, or if no release is reported or ruled.
        """
        rows = np.array([row])
        storage_m3 = self.state.storage_m3[row]
        if releases and np.isnan(storage_m3):
            raise InputError(Message("systems.pool_unknown", name=self.reservoir.name))
        if np.isnan(storage_m3) or not (releases or self._can_operate(rows)[0]):
            return None
        releases = releases or self._list_default_policies(rows, len(members_m3s), 1, is_rain_observed)
        return forecast_pool(
            self.reservoir, self.build_inflow(rows, members_m3s[None]), storage_m3, releases, downstream
        )

    def hold_release(self, rows: np.ndarray, lane_count: int = 1) -> ReleasePlan:
        """Return the plan that keeps the latest release, with `lane_count` lanes for each of `rows`."""
        return ReleasePlan.hold(self.outflow.flow_m3s[rows].repeat(lane_count))

    def compute_release(self, rows: np.ndarray, inflow_m3s: np.ndarray, *, is_rain_observed: bool) -> np.ndarray:
        """Return the (issue, step, member) mean release under the default policy, for that inflow after `rows`.

        Where the pool's storage is unknown, the latest release is held. Where that is unknown too, the inflow passes.
        """
        _, step_count, member_count = inflow_m3s.shape
        is_known = self._is_release_known[rows, None, None]
        release_m3s = np.where(is_known, self.outflow.flow_m3s[rows, None, None], inflow_m3s)
        is_routed = ~np.isnan(self.state.storage_m3[rows]) & self._can_operate(rows)
        if is_routed.any():
            rows = rows[is_routed]
            inflow = self.build_inflow(rows, inflow_m3s[is_routed])
            policy, *_ = self._list_default_policies(rows, step_count, member_count, is_rain_observed).values()
            starts = self._history.times[rows] + (inflow.bounds[0] - self._history.times[rows[0]])
            lanes = route_reservoir(
                self.reservoir,
                inflow.flow_m3s,
                inflow.times_s,
                self.state.storage_m3[rows].repeat(member_count),
                policy,
                inflow_kind=inflow.kind,
                start=starts.to_numpy().repeat(member_count),
            )
            release_m3s[is_routed] = lanes.mean_release_m3s.reshape(step_count, len(rows), -1).swapaxes(0, 1)
        return release_m3s

    def build_inflow(self, rows: np.ndarray, inflow_m3s: np.ndarray) -> ReservoirInflow:
        """Return the (issue, lead, member) `inflow_m3s` as one lane for each issue and member, timed as the first."""
        history = self._history
        _, step_count, member_count = inflow_m3s.shape
        return ReservoirInflow.from_members(
            inflow_m3s.swapaxes(0, 1).reshape(step_count, -1),
            history.get_step_end(history.times[rows[0]]),
            history.step_h,
            self._inflow_m3s[rows].repeat(member_count),
            history.utc_offset_h,
        )

    def _can_operate(self, rows: np.ndarray) -> np.ndarray:
        return self._is_release_known[rows] | bool(self.reservoir.rules)

    def _list_default_policies(
        self, rows: np.ndarray, step_count: int, lane_count: int, is_rain_observed: bool
    ) -> dict[str, ReleasePolicy]:
        """Return the main policy first. Each of `rows` has `lane_count` lanes in a plan.

        A replay with the observed rain has the observed release. Any other forecast follows the operating rules, with
        the latest release held as an alternative, or without rules holds that release.
        """
        history = self._history
        release_m3s = self.outflow.flow_m3s
        if is_rain_observed:
            periods = np.arange(step_count)
            future_m3s = release_m3s.take(rows + 1 + periods[:, None], mode="clip").repeat(lane_count, axis=1)
            return {OBSERVED_RELEASE: ReleasePlan(periods * history.step.total_seconds(), future_m3s)}
        policies: dict[str, ReleasePolicy] = {"rules": RuleRelease()} if self.reservoir.rules else {}
        if self._is_release_known[rows].all() or not policies:
            policies[HELD_RELEASE] = self.hold_release(rows, lane_count)
        return policies
