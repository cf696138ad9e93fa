"""Runs of both models from their assimilated states, through an issue's window and on into its future.

Each model runs in several *variants* of its soil water and of the future rain. The difference between a variant's run
with the future rain and its run without is a *response*, whose volume cannot exceed that rain. Its unit is the
mean flow.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from floodfan.assimilation.analysis import AnalyzedHistory, Thresholds
from floodfan.domain.basin import Scenarios
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.component import BranchStates, Forcing
from floodfan.postprocessing.features import (
    ASSIMILATED,
    DRIER,
    OPEN_LOOP,
    STATE_VARIANT_NAMES,
    WETTER,
    CommittedFeatures,
    CommittedSeries,
    RawForecast,
)
from floodfan.simulation.forcing_ensemble import FutureRain, MemberRain
from floodfan.simulation.members import SET_COUNT, RunoffModel

_CHUNK_STEPS = 2048  # bounds memory for a record of any length
_BATCH_STEP_COUNT = 32_768  # issues times the steps of each
_CHUNK_VALUE_COUNT = 100_000  # of the members' runs, so that their arrays stay in the CPU cache
_MEMBER_BLOCK_SIZE = 16  # the number of members that run for an issue is a multiple of it
_INFLOW_GAIN_LIMITS = 0.6, 1.5


class _Variant(NamedTuple):
    state: int  # an index of `STATE_VARIANT_NAMES`
    future_rain_factor: float  # the response is divided by it, so it changes only the runoff ratio and the timing


# The first are those of `STATE_VARIANT_NAMES`. Each of the others has the past of one of them.
_VARIANTS = (
    _Variant(OPEN_LOOP, 1),
    _Variant(ASSIMILATED, 1),
    _Variant(DRIER, 1),
    _Variant(WETTER, 1),
    _Variant(ASSIMILATED, 0.5),
    _Variant(ASSIMILATED, 2),
    _Variant(ASSIMILATED, 5),
    _Variant(WETTER, 2),
)
_PAST_RAIN_FACTORS = 1, 1, 0.7, 1.4  # of each state variant
_STATE_LANE_COUNT = len(STATE_VARIANT_NAMES) * SET_COUNT
_STATE_LANES = np.arange(_STATE_LANE_COUNT).reshape(-1, SET_COUNT)  # (state variant, set)
_VARIANT_LANES = _STATE_LANES[[variant.state for variant in _VARIANTS]].ravel()  # the state lane of each
_FUTURE_RAIN_FACTORS = np.array([variant.future_rain_factor for variant in _VARIANTS])


class SoilChange(NamedTuple):
    """Every soil store moves in the proportion that takes the relative soil moisture `current` to `target`."""

    current: float
    target: float


class Future(NamedTuple):
    """What is assumed after some issues."""

    forcing: Forcing  # (issue, step); its rain has one member, and is 0 if it is unknown
    is_rain_missing: np.ndarray  # (issue, step): where observed rain has the mean of the month in its place
    is_weather_observed: bool
    member_rain: MemberRain | None = None  # if the rain is unknown


class VariantRuns:
    """The variants of each model, run through the committed part of `analysis`."""

    def __init__(self, analysis: AnalyzedHistory) -> None:
        self.analysis = analysis
        self._branch_models: dict[tuple[int, int], BasinModel] = {}
        log = analysis.log
        self._sqrt_flows = log.allocate_series("variants", len(analysis.models), len(STATE_VARIANT_NAMES))
        for index, runoff_model in enumerate(analysis.models):
            model_row, model = self._restore_model(runoff_model, log.start_row)
            for end_row in (*log.rows_to_save, analysis.committed_end_row):
                for rows in analysis.driver.iterate_chunks([model], model_row, end_row, _CHUNK_STEPS):
                    self._sqrt_flows[rows, index] = self.average_sets(model.run(self.build_past(index, rows)))
                if end_row in log.rows_to_save:
                    log.save_state(f"{runoff_model.name}_variants", end_row, model.state[:, _VARIANT_LANES])
                model_row = end_row
        for restart in analysis.driver.restarts:  # the models do not run in a gap
            if log.start_row < restart.rows.stop < analysis.committed_end_row:
                self._sqrt_flows[restart.rows] = self._sqrt_flows[restart.rows.stop]
        rain_per_mm = analysis.profile.rain_per_mm
        self.committed = CommittedSeries(
            observed=analysis.sqrt_flow,
            recorded_rain=analysis.recorded_mm * rain_per_mm,
            analyzed_rain=np.mean(analysis.analyzed_mm, axis=0) * rain_per_mm,
            simulated=self._sqrt_flows,
        )
        self.features = CommittedFeatures(self.committed, analysis.forcing.observed, log.history, analysis.profile)

    def build_future(self, issue_rows: np.ndarray, step_count: int, future: FutureRain) -> Future:
        forcing = self.analysis.forcing
        if isinstance(future, str) and future == "observed":
            rows = forcing.find_future_rows(issue_rows, step_count)
            observed = forcing.observed.take(rows)
            missing_mask = np.isnan(observed.rain_mm)
            rain_mm = np.where(missing_mask, self.analysis.expected_mm[rows], observed.rain_mm)
            return Future(observed._replace(rain_mm=rain_mm[..., None]), missing_mask, is_weather_observed=True)
        member_rain = None
        if isinstance(future, str):
            member_rain = forcing.draw_member_rain(issue_rows, step_count)
            future = Scenarios(np.zeros((1, step_count)))
        assumed = forcing.build_future(issue_rows, step_count, future)
        return Future(assumed, np.zeros(assumed.pet_mm.shape, bool), future.temp_c is not None, member_rain)

    def iterate_batches(
        self, issue_rows: np.ndarray, step_count: int, max_batch_size: int = _BATCH_STEP_COUNT
    ) -> Iterator[tuple[np.ndarray, Brancher]]:
        """Yield the indices of some of the ascending `issue_rows`, and a brancher that must be run once for them."""
        if len(issue_rows) == 0:
            return
        analysis = self.analysis
        window_steps = analysis.profile.window_steps
        window_rows = issue_rows - window_steps + 1
        batch_size = max(min(_BATCH_STEP_COUNT // (window_steps + step_count), max_batch_size), 1)
        restart_rows = np.array([*(restart.rows.stop for restart in analysis.driver.restarts), len(self._sqrt_flows)])
        restored = [self._restore_model(model, int(window_rows[0])) for model in analysis.models]
        model_row = restored[0][0]
        models = [model for _, model in restored]
        start = 0
        while start < len(issue_rows):
            first_row = int(window_rows[start])
            for rows in analysis.driver.iterate_chunks(models, model_row, first_row, _CHUNK_STEPS):
                for index, model in enumerate(models):
                    model.run(self.build_past(index, rows))
            next_restart_row = restart_rows[restart_rows.searchsorted(first_row, side="right")]
            end_row = min(first_row + _CHUNK_STEPS, next_restart_row)
            stop = min(start + batch_size, int(window_rows.searchsorted(end_row)))
            yield np.arange(start, stop), Brancher(self, models)
            model_row = int(window_rows[stop - 1])
            start = stop

    def get_branch_model(self, model_index: int, lane_count: int) -> BasinModel:
        """Return a model that only runs from given states, and that all batches and threads can therefore share."""
        key = model_index, lane_count
        if key not in self._branch_models:
            self._branch_models[key] = self.analysis.models[model_index].build_model(self.analysis.driver, lane_count)
        return self._branch_models[key]

    def _restore_model(self, runoff_model: RunoffModel, row: int) -> tuple[int, BasinModel]:
        known_row, state = self.analysis.log.find_state(f"{runoff_model.name}_variants", row)
        state = None if state is None else state[:, :_STATE_LANE_COUNT]  # a checkpoint has the lanes of all variants
        return known_row, runoff_model.build_model(self.analysis.driver, _STATE_LANE_COUNT, state)

    def build_past(self, model_index: int, rows: slice | np.ndarray) -> Forcing:
        analysis = self.analysis
        recorded_mm = analysis.recorded_mm[rows]
        expected_mm = np.where(np.isnan(recorded_mm), analysis.expected_mm[rows], recorded_mm)
        rain_mm = _spread_over_lanes(expected_mm, analysis.analyzed_mm[model_index][rows])
        return analysis.forcing.observed.take(rows)._replace(rain_mm=rain_mm)

    def average_sets(self, flow_m3s: np.ndarray) -> np.ndarray:
        """Return the (..., state variant) `sqrt_flow` of the (..., lane) `flow_m3s`."""
        return self.analysis.profile.to_sqrt_flow(_average_sets(flow_m3s))


class Brancher:
    """Runs one batch of issues. `models` are at the start of its first window, and are left at that of its last."""

    def __init__(self, runs: VariantRuns, models: list[BasinModel]) -> None:
        self._runs = runs
        self._analysis = runs.analysis
        self._profile = runs.analysis.profile
        self._models = models

    def run(
        self,
        issue_rows: np.ndarray,
        thresholds: Thresholds,
        future: Future,
        leads: np.ndarray,
        soil_change: SoilChange | None = None,
    ) -> RawForecast:
        """Return the forecasts at the (issue, lead) `leads`, under one explanation for each of `issue_rows`.

        With a `soil_change`, all of `issue_rows` must be equal.
        """
        analysis = self._analysis
        profile = self._profile
        data = analysis.select_window_data(issue_rows, thresholds)
        analyzed_mm = analysis.analyze_windows(data, uses_latest_flow=False)
        future_mm = future.forcing.rain_mm
        simulated_future, separate_future = _separate_inflows(future.forcing, analysis.log.history.has_system_inflow)
        past_forcing = analysis.forcing.observed.take(data.rows)

        sqrt_flows = []
        responses = []
        for index, model in enumerate(self._models):
            window_forcing = past_forcing._replace(rain_mm=_spread_over_lanes(data.expected_mm, analyzed_mm[index]))
            if soil_change is None:
                window_m3s, states = model.run_from_states(window_forcing, self._record_states(index, data.rows[:, 0]))
            else:
                window_m3s, states = _run_with_soil_change(model, window_forcing, soil_change)
            dry_future = simulated_future._replace(rain_mm=np.zeros((*future_mm.shape[:2], 1)))
            dry_m3s, _ = model.run_from_states(dry_future, states)
            sqrt_flows.append(np.hstack([self._runs.average_sets(window_m3s), self._runs.average_sets(dry_m3s)]))
            if future.member_rain is None:
                response = self._compute_variant_responses(index, states, simulated_future, dry_m3s)
            else:
                positions = future.member_rain.issue_positions[:, index :: len(self._models)]
                rain = future.member_rain._replace(issue_positions=positions)
                response = self._compute_member_responses(index, states, dry_future, dry_m3s, rain, leads)
            responses.append(response)

        earlier_rows = data.rows - profile.window_steps
        window = CommittedSeries(
            observed=data.sqrt_flow,
            recorded_rain=data.recorded_mm * profile.rain_per_mm,
            analyzed_rain=np.mean(analyzed_mm, axis=0) * profile.rain_per_mm,
            simulated=np.stack(sqrt_flows, axis=2),
        )
        pairs = zip(self._runs.committed, window, strict=True)
        missed_probability = analysis.probabilities.compute_rain_missed(data.rows[:, :-1])
        stacked_responses = np.stack(responses, axis=-1).reshape(*responses[0].shape[:2], -1)
        return RawForecast(
            leads=leads,
            series=CommittedSeries(*(np.hstack([committed[earlier_rows], recent]) for committed, recent in pairs)),
            temp_c=np.hstack(
                [analysis.forcing.observed.temp_c[earlier_rows], past_forcing.temp_c, future.forcing.temp_c]
            ),
            context=self._runs.features.build_context(issue_rows)
            | analysis.describe_states(issue_rows)
            | {"missed_rain": np.sqrt(missed_probability[:, -1]), "window_missed_rain": missed_probability.max(1)},
            last_error=self._runs.features.find_last_error(earlier_rows[:, 0] - 1),
            issue_hours=analysis.log.history.times[issue_rows].hour.to_numpy(),
            is_weather_observed=future.is_weather_observed,
            future_rain=future_mm[..., 0] * profile.rain_per_mm if future.member_rain is None else None,
            is_future_rain_missing=future.is_rain_missing,
            responses=stacked_responses,
            inflow_response=self._route_future_inflow(separate_future, data.rows, window),
            latest_inflow=analysis.log.history.filled_upstream_m3s[issue_rows].sum(1) / profile.mean_flow_m3s,
        )

    def _record_states(self, model_index: int, rows: np.ndarray) -> BranchStates:
        """Advance a model from the first of the ascending `rows` to the last, and return its state at each."""
        past_rows = np.arange(rows[0], rows[-1])
        for restart in self._analysis.driver.restarts:
            past_rows = past_rows[(past_rows < restart.rows.start) | (past_rows >= restart.rows.stop)]
        past = self._runs.build_past(model_index, past_rows)
        return self._models[model_index].record_states(past, past_rows.searchsorted(rows))

    def _compute_variant_responses(
        self, model_index: int, states: BranchStates, future: Forcing, dry_m3s: np.ndarray
    ) -> np.ndarray:
        """Return the (issue, step, variant) responses to the rain of `future`. `dry_m3s` is the flow without it."""
        model = self._runs.get_branch_model(model_index, len(_VARIANT_LANES))
        future = future._replace(rain_mm=future.rain_mm * _FUTURE_RAIN_FACTORS.repeat(SET_COUNT))
        wet_m3s, _ = model.run_from_states(future, _select_lanes(states, _VARIANT_LANES))
        added_m3s = np.maximum(wet_m3s - dry_m3s.take(_VARIANT_LANES, axis=-1), 0)
        return _average_sets(added_m3s) / _FUTURE_RAIN_FACTORS / self._profile.mean_flow_m3s

    def _compute_member_responses(
        self,
        model_index: int,
        states: BranchStates,
        future: Forcing,
        dry_m3s: np.ndarray,
        rain: MemberRain,
        leads: np.ndarray,
    ) -> np.ndarray:
        """Return the (issue, lead, member) responses to `rain`. `dry_m3s` is the flow without it, in `future`."""
        issue_count, step_count = future.pet_mm.shape
        response = np.zeros((*leads.shape, rain.issue_positions.shape[1]), np.float32)
        response_offsets = response.shape[-1] * np.arange(leads.size).reshape(*leads.shape, 1)
        block_lanes = np.resize(_STATE_LANES[ASSIMILATED], _MEMBER_BLOCK_SIZE)
        states = _select_lanes(states, block_lanes)
        dry_m3s = dry_m3s[np.arange(issue_count)[:, None], leads - 1].take(block_lanes, axis=-1)
        for group_issues, group_members in _group_wet_members(rain, step_count):
            lane_count = group_members.shape[1]
            model = self._runs.get_branch_model(model_index, lane_count)
            chunk_size = max(_CHUNK_VALUE_COUNT // (step_count * lane_count), 1)
            for start in range(0, len(group_issues), chunk_size):
                issues = group_issues[start : start + chunk_size]
                members = group_members[start : start + chunk_size]
                chunk_rain = rain._replace(issue_positions=rain.issue_positions[issues[:, None], members])
                forcing = future.take(issues)._replace(rain_mm=chunk_rain.take_leads(np.arange(1, step_count + 1)))
                wet_m3s, _ = model.run_from_states(
                    forcing, {name: _repeat_block(rows[issues], lane_count) for name, rows in states.items()}
                )
                wet_m3s = wet_m3s[np.arange(len(issues))[:, None], leads[issues] - 1]
                added_m3s = np.maximum(wet_m3s - _repeat_block(dry_m3s[issues], lane_count), 0)
                response.put(response_offsets[issues] + members[:, None], added_m3s / self._profile.mean_flow_m3s)
        return response

    def _route_future_inflow(self, future: Forcing, rows: np.ndarray, window: CommittedSeries) -> np.ndarray:
        """Return the (issue, step) response to the future inflow, with the bias that the gauge showed in `window`.

        The bias is a loss or a rating error. It is known only up to the recent inflow, and omits the latest flow.
        """
        if future.upstream_m3s is None or not future.upstream_m3s.any():
            return np.zeros(future.pet_mm.shape)
        flows_m3s = [model.route_inflow(self._analysis.driver, future.upstream_m3s) for model in self._analysis.models]
        response = np.mean(flows_m3s, axis=0) / self._profile.mean_flow_m3s
        is_observed = ~np.isnan(window.observed[:, :-1])
        observed, simulated, inflow = (
            np.where(is_observed, flow, 0).sum(1, keepdims=True)
            for flow in (
                window.observed[:, :-1] ** 2,
                (window.simulated[:, : is_observed.shape[1], :, ASSIMILATED] ** 2).mean(-1),
                self._analysis.routed_inflow[rows[:, :-1]],
            )
        )
        simulated = np.maximum(simulated, 1e-9)
        bias = (np.clip(observed / simulated, *_INFLOW_GAIN_LIMITS) - 1) * np.minimum(inflow / simulated, 1)
        return response + bias * np.minimum(response, inflow / np.maximum(is_observed.sum(1, keepdims=True), 1))


def _group_wet_members(rain: MemberRain, step_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some issues, and the (issue, lane) members that must run for them. Lane i has the set i % `SET_COUNT`.

    A member without rain in `step_count` steps has no response. The wettest come first, because a block of lanes skips
    the equations that none of them needs.
    """
    issue_count, member_count = rain.issue_positions.shape
    cumulative_mm = np.ceil(rain.series_mm).cumsum()  # whole numbers, so that no small rain is lost in rounding
    totals_mm = cumulative_mm[rain.issue_positions + step_count] - cumulative_mm[rain.issue_positions]
    # Each key ends in its member, because to sort values is several times as fast as to sort their indices.
    keys = (totals_mm.astype(np.int64) * member_count + np.arange(member_count)).reshape(issue_count, -1, SET_COUNT)
    keys = np.sort(keys, axis=1)[:, ::-1]
    members = keys.reshape(issue_count, -1) % member_count
    wet_counts = (reduce(np.maximum, keys.T) >= member_count).sum(0)  # of the set that has the most
    block_counts = -(-SET_COUNT * wet_counts // _MEMBER_BLOCK_SIZE)
    for block_count in np.unique(block_counts[block_counts > 0]):
        issues = np.flatnonzero(block_counts == block_count)
        yield issues, members[issues, : block_count * _MEMBER_BLOCK_SIZE]


def _run_with_soil_change(
    model: BasinModel, windows: Forcing, soil_change: SoilChange
) -> tuple[np.ndarray, BranchStates]:
    """Run each of the (issue, step) `windows` from the state of `model`, and return the flow and the final states.

    The soil water is set before the last step, so that it applies to the latest rain too.
    """
    initial_state = model.state
    flows_m3s = []
    states = []
    for issue in range(len(windows.pet_mm)):
        flows_m3s.append(model.run(windows.take((issue, slice(-1)))))
        model.rescale_soil_moisture(*soil_change)
        states.append(model.record_states(windows.take((issue, slice(0))), np.zeros(1, int)))
        model.state = initial_state
    joined_states = {name: np.concatenate([issue_states[name] for issue_states in states]) for name in states[0]}
    last_m3s, final_states = model.run_from_states(windows.take(np.s_[:, -1:]), joined_states)
    return np.hstack([flows_m3s, last_m3s]), final_states


def _select_lanes(states: BranchStates, lanes: np.ndarray) -> BranchStates:
    return {name: rows.take(lanes, axis=-1) if rows.size else rows for name, rows in states.items()}


def _repeat_block(values: np.ndarray, lane_count: int) -> np.ndarray:
    """Return the (..., lane) `values`, repeated to `lane_count` lanes."""
    return np.concatenate([values] * -(-lane_count // _MEMBER_BLOCK_SIZE), axis=-1)[..., :lane_count]


def _spread_over_lanes(expected_mm: np.ndarray, analyzed_mm: np.ndarray) -> np.ndarray:
    """Return the (..., state lane) past rain."""
    rains_mm = [
        expected_mm if variant == OPEN_LOOP else factor * analyzed_mm
        for variant, factor in enumerate(_PAST_RAIN_FACTORS)
    ]
    return np.stack(rains_mm, axis=-1).repeat(SET_COUNT, axis=-1)


def _average_sets(values: np.ndarray) -> np.ndarray:
    """Return the (..., variant) means of the (..., lane) `values`. It is several times as fast as `mean`."""
    by_set = values.reshape(-1, SET_COUNT).T
    return (reduce(np.add, by_set) / SET_COUNT).reshape(*values.shape[:-1], -1)


def _separate_inflows(future: Forcing, has_system_inflow: bool) -> tuple[Forcing, Forcing]:
    """Return `future` with the inflows that the models' runs include, and with those that are routed apart.

    A stated inflow is routed apart, so that no error model can cancel it. The inflow of a river system is a forecast,
    whose routing the error model corrects like the local runoff.
    """
    if future.upstream_m3s is None:
        return future, future
    simulated_m3s = np.zeros_like(future.upstream_m3s)
    if has_system_inflow:
        simulated_m3s[..., -1] = future.upstream_m3s[..., -1]
    return future._replace(upstream_m3s=simulated_m3s), future._replace(
        upstream_m3s=future.upstream_m3s - simulated_m3s
    )
