"""The path that every forecast, hindcast and score takes: quality control, assimilation, simulation, error model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from floodfan.assimilation.analysis import Evidence, FlowEstimate
from floodfan.assimilation.assessment import assess_window
from floodfan.assimilation.assimilator import AssimilatedHistory, Assimilator, PreparedHistory
from floodfan.assimilation.branches import SoilChange
from floodfan.assimilation.quality_control import FaultClassifier
from floodfan.assimilation.screening import screen_observations
from floodfan.calibration.regional_prior import estimate_response_h
from floodfan.domain.basin import Basin
from floodfan.domain.suspect_values import Assessment, Ruling, Screening, SuspectValue
from floodfan.domain.timeline import Timeline, count_steps
from floodfan.postprocessing.error_model import MAX_LEAD_DAYS, MAX_MEMBER_VALUE_COUNT, ErrorModel
from floodfan.simulation.checkpoints import CheckpointSet, InputHasher
from floodfan.simulation.ensemble import NO_COUPLING, NO_OVERRIDES, Coupling, ManualOverrides
from floodfan.simulation.forcing_ensemble import FutureRain, MemberRain, prepend_spin_up
from floodfan.simulation.inflow_ensemble import InflowEnsemble
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.quantiles import format_quantile_column
from floodfan.verification.scores import compute_sorted_quantiles

_REPORTED_MOISTURE_ERROR = 0.005  # a bulletin rounds it to a per cent, and typing that back must change nothing


@dataclass(frozen=True, eq=False, kw_only=True)
class Forecaster(Assimilator):
    """The part of a scheme that issues forecasts."""

    fault_classifier: FaultClassifier
    error_model: ErrorModel
    checkpoints: CheckpointSet | None = None  # at the end of `record`

    @property
    def max_lead_steps(self) -> int:
        return self.record.count_steps(days=MAX_LEAD_DAYS)

    @property
    def timing_deviation_h(self) -> float:
        """The standard deviation of a peak's time that the members lack: 0, unless the record is short."""
        return self.error_model.scale_deviation * estimate_response_h(self.record.area_km2)

    def create_engine(
        self,
        basin: Basin,
        *,
        first_issue_row: int | None = None,
        checkpoints: CheckpointSet | None = None,
        rulings: Sequence[Ruling] = (),
        skips_forgotten_years: bool = False,
    ) -> ForecastEngine:
        """Assimilate the observations of `basin`, and return the engine that issues forecasts from its rows.

        With a `first_issue_row`, the models resume from the latest valid state in `checkpoints` or in this
        forecaster's own, and the engine serves only that row and later ones. `skips_forgotten_years` is as in
        `assimilate`.
        """
        screening = screen_observations(basin, self.record, rulings)
        assimilated = self.assimilate(
            self._prepare_screened_history(screening),
            self.fault_classifier,
            first_issue_row=first_issue_row,
            checkpoint_sets=[saved for saved in (self.checkpoints, checkpoints) if saved],
            skips_forgotten_years=skips_forgotten_years,
        )
        return ForecastEngine(assimilated, self.error_model, screening.gauge_suspects, self._inflow_ensemble)

    def screen_history(self, basin: Basin, rulings: Sequence[Ruling] = ()) -> PreparedHistory:
        """Return the inputs of `create_engine` that the validity of a checkpoint depends on."""
        return self._prepare_screened_history(screen_observations(basin, self.record, rulings))

    def with_checkpoints(self) -> Forecaster:
        """Return a copy that holds the models' states at the end of `record`."""
        assimilated = self.assimilate(
            self._prepare_screened_history(self._record_screening),
            self.fault_classifier,
            first_issue_row=len(self.record) - 1,
            checkpoint_sets=[self.checkpoints] if self.checkpoints else [],
        )
        return replace(self, checkpoints=assimilated.log.build_checkpoints())

    def count_lead_steps(self, lead_time: pd.Timedelta) -> int:
        """Return `lead_time` in steps. Raise `InputError` if it is fractional, or beyond `max_lead_steps`."""
        return self.validate_lead_steps(count_steps(lead_time, self.record.step_h))

    def validate_lead_steps(self, step_count: int) -> int:
        """Return `step_count`. Raise `InputError` if it exceeds `max_lead_steps`."""
        if step_count > self.max_lead_steps:
            step_h = self.record.step_h
            raise InputError(
                Message("forecasting.lead_too_long", lead_h=step_count * step_h, max_h=self.max_lead_steps * step_h)
            )
        return step_count

    @cached_property
    def _inflow_ensemble(self) -> InflowEnsemble:
        return InflowEnsemble(self.record, self.member_parameters, self.seed)

    @cached_property
    def _record_screening(self) -> Screening:
        return screen_observations(self.record, self.record)

    def _prepare_screened_history(self, screening: Screening) -> PreparedHistory:
        """The spin-up is screened too, so the result does not depend on how much of the record the data repeat."""
        history = prepend_spin_up(screening.basin, self._record_screening.basin)
        spin_up_step_count = len(history) - len(screening.basin)
        record_rows = self.record.match_times(history.times[:spin_up_step_count])
        pairs = zip(_select_evidence(self._record_screening), _select_evidence(screening), strict=True)
        evidence = Evidence(*(np.r_[earlier[record_rows] * (record_rows >= 0), later] for earlier, later in pairs))
        return PreparedHistory(InputHasher(history, evidence, self.profile), evidence, spin_up_step_count)


def _select_evidence(screening: Screening) -> Evidence:
    return Evidence(
        is_flow_accepted=screening.is_flow_accepted,
        is_rain_accepted=screening.is_rain_accepted,
        alternative_rain_mm=np.where(screening.alternative_probability > 0, screening.alternative_rain_mm, 0),
        alternative_probability=screening.alternative_probability,
    )


class ForecastBatch(NamedTuple):
    """The forecasts of some of the requested issues."""

    indices: np.ndarray  # (issue,), among the requested issues
    flow_m3s: np.ndarray  # (issue, lead, member)
    rain_mm: np.ndarray  # (issue, lead, member), or (issue, lead, 1) if the members share it
    inflow_change_m3s: np.ndarray | None = None  # (issue, lead, member): of the sampled inflows, from their last value


class Recorder(Protocol):
    """Summarises the forecasts from the ascending `rows` of a basin, at `leads` in steps."""

    rows: np.ndarray
    leads: np.ndarray

    def add_members(self, indices: np.ndarray, flow_m3s: np.ndarray) -> None:
        """Take the (issue, lead, member) flow from the `rows` at `indices`. Threads call it for different issues."""


class ForecastEngine:
    """Issues forecasts from one assimilated history. Its methods take rows of the basin, without the spin-up.

    The rows of `history` and of `open_loop` are `spin_up_step_count` higher.
    """

    def __init__(
        self,
        assimilated: AssimilatedHistory,
        error_model: ErrorModel,
        gauge_suspects: Sequence[SuspectValue],
        inflows: InflowEnsemble,
    ) -> None:
        self.history = assimilated.log.history
        self.open_loop = assimilated.open_loop
        self.spin_up_step_count = assimilated.spin_up_step_count
        self.simulated_step_count = len(self.history) - assimilated.log.start_row
        self.member_count = error_model.member_count
        self._log = assimilated.log
        self._runs = assimilated.runs
        self._error_model = error_model
        self._gauge_suspects = gauge_suspects
        self._inflows = inflows

    def issue_forecasts(
        self,
        rows: np.ndarray,
        leads: np.ndarray,
        future: FutureRain,
        overrides: ManualOverrides = NO_OVERRIDES,
        coupling: Coupling = NO_COUPLING,
    ) -> Iterator[ForecastBatch]:
        """Yield the forecasts from the ascending `rows`, at `leads` in steps. Scenarios have one row for each issue.

        So has `coupling`. Each member follows its group's explanation of the doubted values: a forecast is a mixture.
        """
        analysis = self._runs.analysis
        rows = rows + self.spin_up_step_count
        step_count = int(leads.max())
        error_model = self._error_model if coupling.noise is None else replace(self._error_model, noise=coupling.noise)
        unknown_inflows = self._inflows.list_unknown_inflows(future, overrides)
        max_batch_size = MAX_MEMBER_VALUE_COUNT // ((step_count if unknown_inflows else len(leads)) * self.member_count)
        soil_change = None
        if overrides.relative_soil_moisture is not None:
            own_moisture = self.open_loop.compute_relative_soil_moisture(int(rows[0]))
            if abs(overrides.relative_soil_moisture - own_moisture) > _REPORTED_MOISTURE_ERROR:
                soil_change = SoilChange(own_moisture, overrides.relative_soil_moisture)
        for indices, brancher in self._runs.iterate_batches(rows, step_count, max_batch_size):
            explanations = analysis.list_explanations(rows[indices])
            explained = indices[explanations.issue_indices]
            assumed = self._runs.build_future(
                rows[explained], step_count, future if isinstance(future, str) else future.take(explained)
            )
            if coupling.rain_mm is not None:
                assumed = assumed._replace(member_rain=MemberRain.from_array(coupling.rain_mm[explained]))
            inflow_coupling = Coupling(reference_m3s=coupling.reference_m3s).take(explained)
            forcing = inflow_coupling.apply_forcing(overrides.apply_inflow(assumed.forcing))
            raw = brancher.run(
                rows[explained],
                explanations.thresholds,
                assumed._replace(forcing=forcing),
                np.broadcast_to(leads, (len(explained), len(leads))),
                soil_change,
            )
            flow = error_model.predict_members(raw, analysis.profile, self.history.step_h)
            if len(explained) > len(indices):
                flow = _mix_explanations(flow, explanations.by_group, self._error_model.groups)
            flow_m3s = coupling.take(indices).add_member_inflow(flow * analysis.profile.mean_flow_m3s, leads)
            rain_mm = assumed.member_rain.take_leads(leads) if assumed.member_rain else forcing.rain_mm[:, leads - 1]
            batch = ForecastBatch(indices, flow_m3s, rain_mm[explanations.by_group[:, 0]])
            if unknown_inflows:
                every_lead = np.arange(1, step_count + 1)
                rain_mm = assumed.member_rain.take_leads(every_lead) if assumed.member_rain else forcing.rain_mm
                change_m3s, routed = self._inflows.draw_changes(
                    self.history,
                    rows[indices],
                    rain_mm[explanations.by_group[:, 0]],
                    unknown_inflows,
                    self.member_count,
                )
                flow_m3s = routed.add_member_inflow(flow_m3s, leads)
                batch = batch._replace(flow_m3s=flow_m3s, inflow_change_m3s=change_m3s[:, leads - 1])
            yield batch

    def assess_observations(self, row: int) -> Assessment:
        """Return the doubts about the observations up to `row`, and the rain that the river implies."""
        row += self.spin_up_step_count
        return assess_window(self._runs.analysis, row, self._error_model.groups, self._gauge_suspects)

    def estimate_flow(self) -> FlowEstimate:
        """Return the flow at the outlet in each row of `history`, as it was known then."""
        return self._runs.analysis.estimate_flow()

    def build_checkpoints(self) -> CheckpointSet:
        """Return the states from which a later engine for the same basin can resume."""
        return self._log.build_checkpoints()


def _mix_explanations(flow: np.ndarray, by_group: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the (issue, lead, member) values of the (explanation, lead, member) `flow`, by each member's group."""
    mixed = flow[by_group[:, 0]]
    issues = np.flatnonzero((by_group != by_group[:, :1]).any(1))
    _, leads, members = np.indices((1, *flow.shape[1:]), sparse=True)
    mixed[issues] = flow[by_group[issues][:, None, groups], leads, members]
    return mixed


class QuantileTableBuilder:
    """Accumulates the table of forecasts and hindcasts: issued, lead_h, valid, observed, mean, q05, q50, ...

    `rows` are the issue rows of `record`, `leads` are in steps, and `observed` has a value for each row of `record`.
    """

    def __init__(
        self, record: Timeline, observed: np.ndarray, rows: np.ndarray, leads: np.ndarray, percents: Sequence[float]
    ) -> None:
        self._record = record
        self._rows = rows
        self._leads = leads
        self._percents = percents
        valid_rows = rows[:, None] + leads
        self._in_record_mask = valid_rows < len(record)
        self._quantiles = np.empty((*valid_rows.shape, len(percents)))
        self.observed = np.where(self._in_record_mask, observed.take(valid_rows, mode="clip"), np.nan)
        self.mean = np.empty(valid_rows.shape)

    def add_members(self, indices: np.ndarray, sorted_members: np.ndarray) -> None:
        """Summarise the ascending (issue, lead, member) values of the issues at `indices`."""
        self.mean[indices] = sorted_members.mean(-1)
        self._quantiles[indices] = compute_sorted_quantiles(sorted_members, self._percents)

    def build_table(self, *, within_record: bool = False) -> pd.DataFrame:
        """Return a row for each issue and lead, or only for the valid times `within_record`."""
        record = self._record
        issued = record.times[self._rows].repeat(len(self._leads))
        leads = np.tile(self._leads, len(self._rows))
        lead_h = (leads * record.step_h).round(4)
        columns = {
            "issued": issued,
            "lead_h": lead_h.astype(int) if record.step_h.is_integer() else lead_h,
            "valid": issued + leads * record.step.to_timedelta64(),
            "observed": self.observed.ravel(),
            "mean": self.mean.ravel(),
        }
        quantiles = self._quantiles.reshape(len(issued), -1).T
        table = pd.DataFrame(columns | dict(zip(map(format_quantile_column, self._percents), quantiles, strict=True)))
        return table[self._in_record_mask.ravel()].reset_index(drop=True) if within_record else table
