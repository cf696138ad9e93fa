"""A history after quality control and assimilation: what is settled, and the explanations of what is still in doubt.

An issue's *window* is its last `BasinProfile.window_steps` rows. As a block leaves the window, its doubted values
are decided and its rain is *committed*, so the work for each step is constant. Within the window nothing is final:
each *explanation* accepts or rejects the doubted values, and has its own analysis of the rain.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from floodfan.assimilation.quality_control import (
    FaultClassifier,
    FaultFeatures,
    FaultProbabilities,
    Faults,
    ObservedSeries,
)
from floodfan.assimilation.smoother import RainSmoother, Windows
from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.domain.suspect_values import REJECTION_PROBABILITY
from floodfan.hydrology.component import Restart
from floodfan.simulation.checkpoints import SimulationLog
from floodfan.simulation.driver import Driver
from floodfan.simulation.forcing_ensemble import ForcingEnsemble
from floodfan.simulation.members import SET_COUNT, RunoffModel
from floodfan.simulation.profile import BasinProfile
from floodfan.utils.threads import run_in_threads

GROUP_COUNT = 32  # of members, each with one explanation; it sets the resolution of their probabilities
MIN_MIXED_PROBABILITY = 0.5 / GROUP_COUNT

# The prior standard deviation of a step's rain.
_RELATIVE_RAIN_ERROR = 0.45
_MISSING_RAIN_STORMS = 0.5  # in units of `BasinProfile.storm_mm`
_MISSED_RAIN_STORMS = 0.8  # if a gauge that reads 0 has certainly failed
_REJECTED_RAIN_FRACTION = 0.15  # of the rejected value, if that is more
_TYPO_FACTOR = 10
_MIN_MISSED_PROBABILITY = 0.003
_DOUBTFUL_RAIN_STORMS = 0.1  # a larger deviation where no rain is recorded makes the problem strongly nonlinear
_DOUBTFUL_ITERATION_COUNT = 3

_ESTIMATED_DAYS = 90  # before the row from which a run resumes: the memory of a reach, and then that of an error
_ERROR_MEMORY_DAYS = 30


class Evidence(NamedTuple):
    """What users and neighbouring gauges say about each (step,) value."""

    is_flow_accepted: np.ndarray
    is_rain_accepted: np.ndarray
    alternative_rain_mm: np.ndarray  # if a decision on a gauge were the opposite
    alternative_probability: np.ndarray

    @classmethod
    def build_empty(cls, step_count: int) -> Evidence:
        return cls(np.zeros(step_count, bool), np.zeros(step_count, bool), np.zeros(step_count), np.zeros(step_count))


class Thresholds(NamedTuple):
    """An explanation rejects each value whose probability of being wrong exceeds its threshold."""

    flow: np.ndarray
    rain: np.ndarray
    gauge: np.ndarray

    @classmethod
    def build_most_probable(cls, count: int) -> Thresholds:
        return cls(*np.full((len(cls._fields), count), 0.5))

    def take(self, indices: np.ndarray) -> Thresholds:
        return Thresholds(*(values[indices] for values in self))


# Each kind has every level once. The odd strides form a lattice, which makes the kinds nearly independent.
GROUP_THRESHOLDS = Thresholds(*((np.arange(GROUP_COUNT) * [[1], [9], [19]] % GROUP_COUNT + 0.5) / GROUP_COUNT))


class Explanations(NamedTuple):
    """The distinct explanations of some issues, in the order of the issues."""

    issue_indices: np.ndarray  # (explanation,)
    thresholds: Thresholds  # (explanation,)
    by_group: np.ndarray  # (issue, group): the index of an explanation


class WindowData(NamedTuple):
    """The (explanation, step) observations that an explanation accepts."""

    rows: np.ndarray
    sqrt_flow: np.ndarray  # NaN where it is missing or rejected
    recorded_mm: np.ndarray  # likewise
    expected_mm: np.ndarray  # `recorded_mm`, with the mean rain of the month for NaN, or a tenth of a rejected value


class FlowEstimate(NamedTuple):
    """A river's (step,) flow, of which no value depends on a later observation."""

    flow_m3s: np.ndarray
    age_steps: np.ndarray  # of the last accepted observation, which is 0 unless the flow is estimated
    first_new_row: int  # the earlier rows are as they were when the checkpoint of this run was saved


class AnalyzedHistory:
    """The history of `log`, with one analysis of its rain for each of `models`.

    `simulated_m3s` is the open-loop simulation. The committed series are valid up to `committed_end_row`.
    """

    def __init__(
        self,
        log: SimulationLog,
        forcing: ForcingEnsemble,
        models: Sequence[RunoffModel],
        profile: BasinProfile,
        classifier: FaultClassifier,
        evidence: Evidence,
        simulated_m3s: np.ndarray,
    ) -> None:
        history = log.history
        self.log = log
        self.forcing = forcing
        self.models = models
        self.profile = profile
        self._evidence = evidence
        self.observed = build_observed_series(forcing, profile, simulated_m3s)
        self.expected_mm = profile.monthly_rain_mm[history.months - 1] * ~history.inter_segment_mask
        accepted = Faults(evidence.is_flow_accepted, evidence.is_rain_accepted, evidence.is_rain_accepted)
        self._judge_values = partial(FaultProbabilities, classifier, FaultFeatures(self.observed, profile), accepted)
        self.probabilities = self._judge_values(log.start_row)
        self.driver = self._build_driver()

        self.sqrt_flow = log.allocate_series("accepted_sqrt_flow")
        self.recorded_mm = log.allocate_series("recorded_rain")
        self.analyzed_mm = [log.allocate_series(f"{model.name}_rain") for model in models]
        self.committed_end_row = self._find_block_start(len(history) - profile.window_steps) + profile.unit_steps
        weather = np.column_stack([forcing.observed.pet_mm, forcing.observed.temp_c])
        routed_inflows = [self._route_inflow(model) for model in models]
        self.routed_inflow = np.mean(routed_inflows, axis=0)
        """The (step,) upstream inflow at the outlet, in units of the mean flow."""
        self._smoothers = [
            RainSmoother(model, history, self.driver.network, profile, weather, inflow)
            for model, inflow in zip(models, routed_inflows, strict=True)
        ]
        self._commit_history()

    def list_explanations(self, issue_rows: np.ndarray) -> Explanations:
        rows = self._list_window_rows(issue_rows)
        faults = self.probabilities.get_probabilities(rows, issue_rows[:, None])
        probabilities = faults.flow_wrong, faults.rain_too_high, self._evidence.alternative_probability[rows]
        keys = np.arange(len(rows))[:, None].repeat(GROUP_COUNT, axis=1)
        for kind_probabilities, thresholds in zip(probabilities, GROUP_THRESHOLDS, strict=True):
            keys *= rows.shape[1] + 1
            doubted = np.flatnonzero(kind_probabilities.max(1) > MIN_MIXED_PROBABILITY)
            # The rejected values of one kind are nested sets, so their count identifies them.
            keys[doubted] += (kind_probabilities[doubted, None] > thresholds[:, None]).sum(-1)
        _, first_indices, by_group = np.unique(keys, return_index=True, return_inverse=True)
        issue_indices, groups = np.divmod(first_indices, GROUP_COUNT)
        return Explanations(issue_indices, GROUP_THRESHOLDS.take(groups), by_group)

    def select_window_data(self, issue_rows: np.ndarray, thresholds: Thresholds) -> WindowData:
        """Return the window of each of `issue_rows`, without the values that its `thresholds` reject."""
        rows = self._list_window_rows(issue_rows)
        faults = self.probabilities.get_probabilities(rows, issue_rows[:, None])
        evidence = self._evidence
        recorded_mm = np.where(faults.rain_too_high > thresholds.rain[:, None], np.nan, self.observed.rain_mm[rows])
        uses_alternative = evidence.alternative_probability[rows] > thresholds.gauge[:, None]
        recorded_mm = np.where(uses_alternative, evidence.alternative_rain_mm[rows], recorded_mm)
        mistyped_mm = np.minimum(self.observed.rain_mm[rows] / _TYPO_FACTOR, self.profile.max_rain_mm)
        return WindowData(
            rows=rows,
            sqrt_flow=np.where(faults.flow_wrong > thresholds.flow[:, None], np.nan, self.observed.sqrt_flow[rows]),
            recorded_mm=recorded_mm,
            expected_mm=np.where(np.isnan(recorded_mm), np.fmax(self.expected_mm[rows], mistyped_mm), recorded_mm),
        )

    def analyze_windows(self, data: WindowData, *, uses_latest_flow: bool) -> list[np.ndarray]:
        """Return the (explanation, step) rain in mm that each model implies.

        Members omit the latest flow here. The error model adds it, in a way that cannot lower them as it rises.
        """
        windows = self._build_windows(data, uses_latest_flow=uses_latest_flow)
        pairs = zip(self._smoothers, self.analyzed_mm, strict=True)
        return [smoother.analyze(windows, committed_mm) for smoother, committed_mm in pairs]

    def compute_missed_probabilities(self, data: WindowData, *, uses_latest_flow: bool) -> np.ndarray:
        """Return the (explanation, step) probability that a recorded 0 is a failure of the rain gauge."""
        probabilities = self.probabilities.compute_rain_missed(data.rows).astype(float)
        if not uses_latest_flow:
            probabilities[:, -1] = probabilities[:, -2]
        # The river shows a failure only after the rain, so a doubt also applies to the earlier steps.
        probabilities = np.maximum.accumulate(probabilities[:, ::-1], axis=1)[:, ::-1]
        return probabilities * ((data.recorded_mm == 0) & ~self._evidence.is_rain_accepted[data.rows])

    def estimate_flow(self) -> FlowEstimate:
        """Return each flow that was accepted as it arrived, and else the simulation with its last error, fading."""
        history = self.log.history
        start_row = self.log.start_row
        probabilities = self.probabilities
        if start_row:
            probabilities = self._judge_values(max(start_row - history.count_steps(days=_ESTIMATED_DAYS), 0))
        errors = self.observed.sqrt_flow - self.observed.simulated_sqrt_flow
        errors[probabilities.flow_wrong_at_arrival > REJECTION_PROBABILITY] = np.nan
        last_rows = find_last_valid_rows(errors)
        age_steps = np.arange(len(errors)) - last_rows
        weights = np.maximum(1 - age_steps / history.count_steps(days=_ERROR_MEMORY_DAYS), 0) ** 3
        sqrt_flow = self.observed.simulated_sqrt_flow + np.where(last_rows < 0, 0, weights * errors[last_rows])
        estimated_m3s = np.maximum(sqrt_flow, 0) ** 2 * self.profile.mean_flow_m3s
        return FlowEstimate(np.where(age_steps, estimated_m3s, history.flow_m3s), age_steps, start_row)

    def describe_states(self, issue_rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return each model's assimilated soil water and snow at the start of the windows of `issue_rows`."""
        return {
            f"{model.name}_{name}": values
            for model, smoother in zip(self.models, self._smoothers, strict=True)
            for name, values in smoother.describe_states(issue_rows - self.profile.window_steps + 1).items()
        }

    def _list_window_rows(self, issue_rows: np.ndarray) -> np.ndarray:
        return issue_rows[:, None] + np.arange(1 - self.profile.window_steps, 1)

    def _find_block_start(self, row: int) -> int:
        return int(self.profile.find_block_starts(self.log.history, np.array(row)))

    def _build_windows(self, data: WindowData, *, uses_latest_flow: bool) -> Windows:
        sqrt_flow = data.sqrt_flow.copy()
        if not uses_latest_flow:
            sqrt_flow[:, -1] = np.nan
        has_flow = ~np.isnan(sqrt_flow).all(1)  # the other windows are not analysed, whatever their deviation
        missed_probabilities = np.zeros(sqrt_flow.shape)
        missed_probabilities[has_flow] = self.compute_missed_probabilities(
            WindowData(*(values[has_flow] for values in data)), uses_latest_flow=uses_latest_flow
        )
        missed_storms = _MISSED_RAIN_STORMS * np.sqrt(np.maximum(missed_probabilities - _MIN_MISSED_PROBABILITY, 0))
        storms = np.where(np.isnan(data.recorded_mm), _MISSING_RAIN_STORMS, missed_storms)
        deviation_mm = _RELATIVE_RAIN_ERROR * data.expected_mm + storms * self.profile.storm_mm
        # If the river confirms a rejected value after all, the analysis must be able to restore it.
        rejected_mm = np.where(np.isnan(data.recorded_mm), np.nan_to_num(self.observed.rain_mm[data.rows]), 0)
        deviation_mm = np.maximum(deviation_mm, _REJECTED_RAIN_FRACTION * rejected_mm)
        iteration_counts = np.where(storms.max(1) > _DOUBTFUL_RAIN_STORMS, _DOUBTFUL_ITERATION_COUNT, 1)
        iteration_counts *= deviation_mm.any(1) & has_flow
        return Windows(data.rows[:, 0].copy(), data.expected_mm, deviation_mm, sqrt_flow, iteration_counts)

    def _commit_history(self) -> None:
        log = self.log
        profile = self.profile
        unit_steps = profile.unit_steps
        first_row = self._find_block_start(log.start_row + unit_steps - 1)
        self.sqrt_flow[log.start_row : first_row] = self.recorded_mm[log.start_row : first_row] = np.nan
        block_rows = np.arange(first_row, self.committed_end_row, unit_steps)
        thresholds = Thresholds.build_most_probable(len(block_rows))
        data = self.select_window_data(block_rows + profile.window_steps - 1, thresholds)
        self.sqrt_flow[first_row : self.committed_end_row] = data.sqrt_flow[:, :unit_steps].ravel()
        self.recorded_mm[first_row : self.committed_end_row] = data.recorded_mm[:, :unit_steps].ravel()
        windows = self._build_windows(data, uses_latest_flow=True)

        lumped_driver = Driver(log.history)
        lumped_driver.restarts = [_remove_subbasins(restart) for restart in self.driver.restarts]
        states: list[dict[int, np.ndarray]] = [{} for _ in self.models]

        def commit_model(index: int) -> None:
            smoother = self._smoothers[index]
            committed_mm = self.analyzed_mm[index]
            committed_mm[first_row : self.committed_end_row] = data.expected_mm[:, :unit_steps].ravel()  # for the gaps
            if (state := log.find_state(f"{self.models[index].name}_smoother", log.start_row)[1]) is not None:
                smoother.model.state = np.tile(state, smoother.model.member_count // SET_COUNT)
            model_row = first_row
            for end_row in (*log.rows_to_save, self.committed_end_row):
                for rows in lumped_driver.iterate_chunks([smoother.model], model_row, end_row, len(log.history)):
                    blocks = slice(*block_rows.searchsorted([rows.start, rows.stop]))
                    smoother.commit_blocks(Windows(*(values[blocks] for values in windows)), committed_mm)
                states[index][end_row] = smoother.model.state[:, :SET_COUNT]
                model_row = end_row
            smoother.record_state(self.committed_end_row)

        run_in_threads(commit_model, range(len(self.models)))
        for model, model_states in zip(self.models, states, strict=True):  # in an order that no thread can change
            for row in log.rows_to_save:
                log.save_state(f"{model.name}_smoother", row, model_states[row])

    def _build_driver(self) -> Driver:
        """Return a driver that restarts at a block a whole window before each segment, so that no window spans one."""
        driver = Driver(self.log.history)
        restarts: list[Restart] = []
        for restart in self.forcing.driver.restarts:
            first_row = self._find_block_start(restart.rows.start + self.profile.unit_steps - 1)
            end_row = self._find_block_start(restart.rows.stop - self.profile.window_steps)
            if first_row < end_row:
                early_restart = driver.build_restart(slice(first_row, end_row))
                restarts.append(early_restart._replace(initial_flows=restart.initial_flows))
        driver.restarts = restarts
        return driver

    def _route_inflow(self, model: RunoffModel) -> np.ndarray:
        """Return the (step,) upstream inflows at the outlet, in units of the mean flow."""
        if self.driver.upstream_m3s is None:
            return np.zeros(len(self.log.history))
        return model.route_inflow(self.driver, self.driver.upstream_m3s[None])[0] / self.profile.mean_flow_m3s


def _remove_subbasins(restart: Restart) -> Restart:
    if restart.daily_forcing is None:
        return restart
    return restart._replace(daily_forcing=restart.daily_forcing._replace(subbasin_rain_ratios=None))


def build_observed_series(forcing: ForcingEnsemble, profile: BasinProfile, simulated_m3s: np.ndarray) -> ObservedSeries:
    """Return what quality control reads of the history of `forcing`. Flow between segments counts as missing."""
    history = forcing.driver.basin
    return ObservedSeries(
        sqrt_flow=profile.to_sqrt_flow(np.where(history.inter_segment_mask, np.nan, history.flow_m3s)),
        rain_mm=history.known_rain_mm,
        simulated_sqrt_flow=profile.to_sqrt_flow(simulated_m3s),
        temp_c=forcing.observed.temp_c,
    )
