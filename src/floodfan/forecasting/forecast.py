"""One forecast: an ensemble of whole hydrographs for each scenario, and the statistics derived from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import NormalDist

import numpy as np
import pandas as pd

from floodfan.assimilation.screening import remove_rejected_values, screen_latest_step
from floodfan.domain.basin import Basin, Scenarios
from floodfan.domain.forecast_options import ForecastOptions
from floodfan.domain.gap_filling import find_last_valid_rows
from floodfan.domain.rating import find_rated_flows
from floodfan.domain.river_system import remove_system_inflow
from floodfan.domain.suspect_values import (
    REJECTION_PROBABILITY,
    Assessment,
    ImpliedRain,
    Ruling,
    build_suspect_table,
    match_rulings,
)
from floodfan.forecasting.critical_rainfall import (
    CriticalRainfallSolver,
    Threshold,
    add_flow_thresholds,
    convert_stages_to_thresholds,
)
from floodfan.forecasting.forecaster import ForecastBatch, Forecaster, QuantileTableBuilder
from floodfan.forecasting.later_readings import LaterState, apply_later_readings
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.pool_operation import PoolOperator
from floodfan.forecasting.rated_flows import fill_flows_from_levels
from floodfan.forecasting.rating_error import RatingError, add_rating_error
from floodfan.forecasting.request import ForecastRequest, RainAssumption, RainKind, resolve_request
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.storm_search import StormSimulator
from floodfan.forecasting.water_levels import (
    LevelEnsemble,
    compute_levels,
    compute_stage_probabilities,
    find_levels_behind_flows,
    select_rating,
)
from floodfan.simulation.checkpoints import CheckpointSet, InputHasher
from floodfan.simulation.ensemble import ManualOverrides
from floodfan.simulation.forcing_ensemble import FutureRain
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.quantiles import format_quantile_column
from floodfan.verification.scores import compute_sorted_quantiles

MIN_RISE_RATIO = 1.05  # of the median peak to the current flow, for the river to count as rising
MIN_CASE_FRACTION = 0.05  # of the members; fewer are too few for a forecast with, or without, a suspect flow

_MEMBERS_PER_SAMPLED_SCENARIO = 4
# A station with a short record counts as gauged if it has flows on this many of the latest days.
_MIN_GAUGED_DAY_COUNT = 7
_GAUGED_WINDOW_DAYS = 90


@dataclass(frozen=True, eq=False, repr=False)
class IssuedForecast:
    """The forecast of one scenario. `members`, `uncorrected` and `rain_mm` are (valid time, member)."""

    scheme: FittedScheme
    request: ForecastRequest
    rain_assumption: RainAssumption  # one of the request's
    thresholds_m3s: dict[float, Message | None]  # a default threshold has its description
    history: Basin  # all that was known at the issue time, which is its last row, without rejected flows or gauges
    recorded: Basin  # the last rows of `history` as they were delivered, with flows from levels
    simulated_m3s: np.ndarray  # through `history`, without updating from observed flow
    assessment: Assessment  # its mask indexes `members`
    latest_flow_time: pd.Timestamp | None  # of the flow to which that mask refers
    latest_flow_m3s: float  # its value, which `history` lacks if it is rejected
    disputed_stages: pd.Series  # like `stages.passed_now`, if that flow were right
    rulings: tuple[Ruling, ...]  # those of the request that match a value
    is_flow_rated: bool  # whether the last flow of `history` was derived from a level
    scenario_count: int  # of the weather scenarios that the members are divided among
    has_future_temperature: bool
    missing_future_rain_step_count: int  # with observed rain; those steps have the mean of their month
    future_inflow_m3s: np.ndarray | None  # the sum of its own inflows at each lead, if they were given or observed
    sampled_inflow_m3s: np.ndarray | None  # that sum as (lead, member), if the future of any of them was sampled
    table: pd.DataFrame  # a row for each lead
    members: pd.DataFrame  # m³/s
    uncorrected: pd.DataFrame  # m³/s, from Xin'anjiang without assimilation or the error model
    rain_mm: pd.DataFrame
    levels: LevelEnsemble | None  # if there is a rating
    level_table: pd.DataFrame | None  # like `table`, in m
    stages: pd.DataFrame  # the exceedance probability of each of the basin's warning stages
    own_wetness: float  # the simulated relative soil moisture, before any override
    checkpoints: CheckpointSet  # for the next forecast to resume from
    simulated_step_count: int  # since the checkpoint that this forecast resumed from
    critical_rainfall_solver: CriticalRainfallSolver
    pool: PoolForecast | None  # of a reservoir, whose inflow the members are, if its storage and release are known
    pool_age_h: float  # of the last trusted reading of that pool; infinite if there is none
    later_state: LaterState | None  # from readings inside the first step that fill no step
    others: tuple[IssuedForecast, ...] = ()  # for the request's alternative rains, then its alternative inflows

    def __repr__(self) -> str:
        history = self.history
        horizon_h = len(self.members) * history.step_h
        return f"<Forecast for {history.name}, {horizon_h:g} h from {history.get_label(-1)}, rain {self.rain}>"

    @property
    def issued(self) -> pd.Timestamp:
        return self.history.times[-1]

    @property
    def rain(self) -> RainKind:
        return self.rain_assumption.kind

    @property
    def planned_request(self) -> ForecastRequest:
        """`request` with a recommended release as its plan, which a solver need not find again to the last digit."""
        if not (self.pool and self.request.releases):
            return self.request
        return replace(self.request, releases={plan.label: plan.policy for plan in self.pool.scenarios})

    @property
    def stale_h(self) -> float:
        return self.request.stale_h

    @property
    def skipped_row_count(self) -> int:
        return self.request.skipped_row_count

    @property
    def suspect_values(self) -> pd.DataFrame:
        """A row for each recent value that may be wrong, and for each ruling in effect."""
        return build_suspect_table(self.assessment.suspect_values, self.rulings)

    @property
    def implied_rain(self) -> ImpliedRain | None:
        """The rain that the river implies, if that is much more than was recorded."""
        return self.assessment.implied_rain

    @property
    def has_unexplained_rise(self) -> bool:
        """Whether the river is in a rise that the recorded rain does not explain."""
        return self.assessment.has_unexplained_rise

    @property
    def rejection_fraction(self) -> float:
        """The fraction of members that reject the latest observed flow."""
        return float(self.assessment.flow_rejection_mask.mean())

    @property
    def is_observation_suspect(self) -> bool:
        """Whether any member rejects the latest observed flow."""
        return self.rejection_fraction > 0

    @property
    def is_observation_doubted(self) -> bool:
        """Whether the members that accept the latest observed flow, and those that reject it, each give a forecast."""
        return MIN_CASE_FRACTION <= self.rejection_fraction <= 1 - MIN_CASE_FRACTION

    @property
    def is_current_flow_rejected(self) -> bool:
        """Whether the flow at the issue time was rejected, by most members or by a ruling."""
        return bool(np.isnan(self.history.flow_m3s[-1]) and not np.isnan(self.recorded.flow_m3s[-1]))

    @property
    def is_ungauged(self) -> bool:
        """Whether no flow is expected: the scheme's record has little, and so have the latest observations."""
        if not self.scheme.forecaster.is_short:
            return False
        rows = slice(-self.history.count_steps(days=_GAUGED_WINDOW_DAYS), None)
        gauged_times = self.history.times[rows][~np.isnan(self.history.flow_m3s[rows])]
        return gauged_times.normalize().nunique() < _MIN_GAUGED_DAY_COUNT

    @property
    def flow_so_far_m3s(self) -> float | None:
        """The latest flow in the unfinished first step, from its row or from a later reading."""
        later_m3s = self.later_state.flow_m3s if self.later_state else None
        return self.request.flow_so_far_m3s if later_m3s is None else later_m3s

    @property
    def level_so_far_m(self) -> float | None:
        """Like `flow_so_far_m3s`."""
        later_m = self.later_state.level_m if self.later_state else None
        return self.request.level_so_far_m if later_m is None else later_m

    @property
    def is_later_state_higher(self) -> bool:
        """Whether a later reading of the river or the pool is above this forecast."""
        return bool(self.later_state and self.later_state.is_above_forecast)

    @property
    def is_interval_exceeded(self) -> bool:
        """Whether the flow so far, in an unfinished first step, is above that step's 90% prediction interval."""
        flow_m3s = self.request.flow_so_far_m3s
        return flow_m3s is not None and flow_m3s > self.members.iloc[0].quantile(0.95)

    @property
    def chance_dry(self) -> pd.Series:
        """The fraction of members with no flow, at each valid time."""
        return pd.Series((self.members.to_numpy() == 0).mean(axis=1), self.members.index)

    @property
    def peak_m3s(self) -> pd.Series:
        """Each member's maximum flow within the horizon."""
        return pd.Series(self.members.to_numpy().max(0), self.members.columns)

    @property
    def peak_time(self) -> pd.Series:
        return pd.Series(self.members.index.to_numpy()[self.members.to_numpy().argmax(0)], self.members.columns)

    @property
    def volume_m3(self) -> pd.Series:
        return pd.Series(self.members.to_numpy().sum(0) * self.history.step.total_seconds(), self.members.columns)

    @property
    def critical_thresholds(self) -> tuple[Threshold, ...]:
        """The warning stages and flows of `critical_rainfall`."""
        current_flows_m3s = self.history.flow_m3s[-1], self.flow_so_far_m3s
        stage_thresholds = convert_stages_to_thresholds(self.stages, self.levels)
        return add_flow_thresholds(stage_thresholds, self.thresholds_m3s, current_flows_m3s)

    @property
    def critical_rainfall(self) -> pd.DataFrame:
        """The rain from the issue time that exceeds each threshold: a row for each one, duration and probability.

        It is computed on first use. That rain replaces the forecast's own, and its other assumptions are kept. Below
        other stations of a river system it has no rows, since a storm on the local area alone would need far too much.
        """
        thresholds = () if self.history.has_system_inflow else self.critical_thresholds
        return self.critical_rainfall_solver.compute_table(thresholds)

    def outlook(self) -> pd.DataFrame:
        """Return the 5, 50 and 95% quantiles of the members' peaks, peak times, volumes and rain totals."""
        percents = 5, 50, 95
        statistics = {"peak_m3s": self.peak_m3s, "volume_m3": self.volume_m3, "rain_mm": self.rain_mm.sum()}
        columns = {name: compute_sorted_quantiles(np.sort(values), percents) for name, values in statistics.items()}
        columns["peak_time"] = self._compute_peak_time_quantiles(np.divide(percents, 100))
        if self.levels:
            columns["peak_level_m"] = compute_sorted_quantiles(np.sort(self.levels.members.max()), percents)
        return pd.DataFrame(columns, list(map(format_quantile_column, percents)))

    def _compute_peak_time_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """All members share one routing, so in a rise, the uncertainty of a short record's is added in quadrature."""
        times = self.members.index
        *rows, median_row = np.quantile(self.members.to_numpy().argmax(0), [*levels, 0.5], method="nearest")
        deviation_steps = self.scheme.forecaster.timing_deviation_h / self.history.step_h if median_row > 0 else 0
        scores = np.array([NormalDist().inv_cdf(level) for level in levels])
        offsets = np.sign(scores) * np.hypot(rows - median_row, scores * deviation_steps).round()
        return times[(median_row + offsets).astype(int).clip(0, len(times) - 1)].to_numpy()

    def chance_above(self, flow_m3s: float) -> float:
        """Return the fraction of members that exceed `flow_m3s` at any time within the horizon."""
        return float((self.members.to_numpy().max(0) > flow_m3s).mean())


def run_forecast(scheme: FittedScheme, basin: Basin, options: ForecastOptions) -> IssuedForecast:
    """Issue the forecast that `options` define, from the observations in `basin`."""
    if options.until is not None:
        basin = basin.select_completed_steps(options.until)
    return issue_forecast(scheme, basin, resolve_request(scheme.forecaster, basin, options))


def issue_forecast(
    scheme: FittedScheme, basin: Basin, request: ForecastRequest, checkpoints: CheckpointSet | None = None
) -> IssuedForecast:
    """Issue every scenario of `request`. `checkpoints` are those of an earlier forecast for the same basin."""
    return ScenarioRunner(scheme, basin, request, checkpoints, skips_forgotten_years=True).run_request(request)


def can_resume(
    scheme: FittedScheme, basin: Basin, row: int, checkpoints: CheckpointSet, rulings: Sequence[Ruling] = ()
) -> bool:
    """Return whether a forecast from `row` would resume from `checkpoints`, and so needs no rows before `basin`."""
    hasher = build_input_hasher(scheme.forecaster, basin.head(row + 1), rulings)
    return bool(hasher.find_valid_rows(checkpoints, len(hasher.history) - 1))


def build_input_hasher(forecaster: Forecaster, basin: Basin, rulings: Sequence[Ruling]) -> InputHasher:
    """Return the hasher of what a forecast from `basin` assimilates: with flows from levels, screened, and spun up."""
    rated_basin = fill_flows_from_levels(basin, forecaster.record, rulings, forecaster.reference_record)
    return forecaster.screen_history(rated_basin, rulings).hasher


class ScenarioRunner:
    """The state of the basin at the issue time, which is computed once and shared by all scenarios of a request.

    A station whose past outflow other stations need must not have `skips_forgotten_years`.
    """

    def __init__(
        self,
        scheme: FittedScheme,
        basin: Basin,
        request: ForecastRequest,
        checkpoints: CheckpointSet | None,
        *,
        skips_forgotten_years: bool = False,
    ) -> None:
        row = basin.find_row(request.issued)
        fitted = scheme.record
        reference = scheme.reference_record
        rulings = request.rulings
        has_unfinished_step = request.rain_so_far_mm is not None and row + 1 < len(basin)
        known_basin = basin.head(row + 1 + has_unfinished_step)
        uses_observed_rain = any(rain.kind == "observed" for rain in request.rain_assumptions)
        if has_unfinished_step and not uses_observed_rain:
            basin = basin.head(row + 1)  # an unfinished step's values must not appear as the outcome
        self._rating = select_rating(fitted, remove_rejected_values(basin.head(row + 1), rulings), reference)
        simulated_basin = basin.head(row + 1 + (request.step_count if uses_observed_rain else 0))
        simulated_basin = fill_flows_from_levels(simulated_basin, fitted, rulings, reference)
        self.engine = scheme.forecaster.create_engine(
            simulated_basin,
            first_issue_row=row,
            checkpoints=checkpoints,
            rulings=rulings,
            skips_forgotten_years=skips_forgotten_years,
        )
        engine = self.engine
        history_row = engine.spin_up_step_count + row
        if engine.history.inter_segment_mask[history_row]:
            raise InputError(Message("forecasting.issue_in_gap", time=basin.get_label(row)))

        self._scheme = scheme
        self._basin = basin
        self._row = row
        self._leads = np.arange(1, request.step_count + 1)
        recorded_rows = slice(max(row - history_row, 0), row + 1)  # a resumed simulation omits the early rows
        self._recorded = simulated_basin.select_rows(recorded_rows)
        self._rulings = tuple(ruling for _, ruling in match_rulings(known_basin, rulings))
        self._assessment = self.engine.assess_observations(row)
        if has_unfinished_step:
            self._assessment = _add_unfinished_suspects(self._assessment, known_basin, fitted, rulings)
        is_rated = find_rated_flows(basin.select_rows(recorded_rows)) | np.isnan(basin.flow_m3s[recorded_rows])
        self._assessed_history = engine.history.head(history_row + 1)
        latest_row = find_last_valid_rows(self._assessed_history.flow_m3s)[-1]
        self._latest_flow_time = self._assessed_history.times[latest_row] if latest_row >= 0 else None
        self._latest_flow_m3s = float(self._assessed_history.flow_m3s[latest_row])
        self._history = self._remove_rejected_flows(self._assessed_history, is_rated)
        flow_row = find_last_valid_rows(self._history.flow_m3s[-len(is_rated) :])[-1]
        self._is_flow_rated = bool(flow_row >= 0 and is_rated[flow_row])
        self._simulated_m3s = engine.open_loop.flow_m3s[: history_row + 1]
        self._thresholds_m3s = _select_thresholds(scheme, request)
        self._relative_soil_moisture = engine.open_loop.compute_relative_soil_moisture(history_row)
        self._checkpoints = engine.build_checkpoints()
        self.history_row = history_row
        self.operator = PoolOperator(engine) if engine.history.has_pool else None

    def run_request(self, request: ForecastRequest) -> IssuedForecast:
        """Issue every scenario of `request`, which may differ from the initial one in its couplings and doubts."""
        forecasts = [self._run_scenario(request, request.rain_assumptions[0])]
        request = replace(forecasts[0].planned_request, downstream=None)  # one plan must serve whichever scenario comes
        forecasts += [self._run_scenario(request, rain) for rain in request.rain_assumptions[1:]]
        for label, inflow_m3s in request.other_inflows:
            alternative = replace(request, inflow_m3s=inflow_m3s, inflow_label=label)
            forecasts.append(self._run_scenario(alternative, request.rain_assumptions[0]))
        return replace(forecasts[0], others=tuple(forecasts[1:]))

    def _run_scenario(self, request: ForecastRequest, rain: RainAssumption) -> IssuedForecast:
        future = self._resolve_future(request, rain)
        scenario_count = len(future.rain_mm) if isinstance(future, Scenarios) else 1
        overrides = ManualOverrides(request.inflow_m3s, request.relative_soil_moisture, not request.is_inflow_sampled)
        coupling = rain.coupling.take(np.zeros(scenario_count, int))
        rows = np.full(scenario_count, self._row)
        batches = self.engine.issue_forecasts(rows, self._leads, future, overrides, coupling)
        flow_m3s, rain_mm, *inflow_changes_m3s = _interleave_scenarios(batches, scenario_count)
        future_inflow_m3s = self._sum_future_inflows(request, future)
        sampled_inflow_m3s = None
        if inflow_changes_m3s:
            held_m3s = remove_system_inflow(self._history).filled_upstream_m3s[-1].sum()
            sampled_inflow_m3s = inflow_changes_m3s[0] + (
                held_m3s if future_inflow_m3s is None else future_inflow_m3s[:, None]
            )
        member_count = flow_m3s.shape[1]  # interleaving keeps the members' order, and drops only the last ones
        history_row = self.engine.spin_up_step_count + self._row
        uncorrected_m3s = self.engine.open_loop.simulate_future(
            history_row, len(self._leads), future, overrides, coupling
        )
        table = self._build_table(flow_m3s, self._basin.flow_m3s, request)

        to_frame = partial(
            pd.DataFrame, index=pd.Index(table.valid), columns=pd.RangeIndex(member_count, name="member")
        )
        members = to_frame(flow_m3s)
        levels = compute_levels(self._history, self._rating, members) if self._rating else None
        rating_error = None
        if levels and self._rating and request.has_rating_error:
            rating_error = RatingError(levels, self._rating, self._history)
            levels = add_rating_error(levels, self._rating, self._history, members)
        stages = compute_stage_probabilities(
            self._history, members, levels, request.level_so_far_m, request.flow_so_far_m3s
        )
        scenarios = future if isinstance(future, Scenarios) else None
        simulator = StormSimulator(self.engine, self._row, overrides, scenarios, request.rain_so_far_mm or 0.0)
        pool = None
        if self.operator:
            is_observed = rain.kind == "observed"
            pool = self.operator.forecast_pool(
                history_row, flow_m3s, request.releases, request.downstream, is_rain_observed=is_observed
            )
        readings = request.find_later_readings(self._recorded)
        later_state, stages, pool = apply_later_readings(readings, self._history, members, levels, stages, pool)
        return IssuedForecast(
            scheme=self._scheme,
            request=request,
            rain_assumption=rain,
            thresholds_m3s=self._thresholds_m3s,
            history=self._history,
            recorded=self._recorded,
            simulated_m3s=self._simulated_m3s,
            assessment=self._assessment._replace(
                flow_rejection_mask=self._assessment.flow_rejection_mask[:member_count]
            ),
            latest_flow_time=self._latest_flow_time,
            latest_flow_m3s=self._latest_flow_m3s,
            disputed_stages=self._find_disputed_stages(members, stages),
            rulings=self._rulings,
            is_flow_rated=self._is_flow_rated,
            scenario_count=rain.table_member_count or scenario_count,
            has_future_temperature=future.temp_c is not None if isinstance(future, Scenarios) else future == "observed",
            missing_future_rain_step_count=self._count_missing_future_rain() if rain.kind == "observed" else 0,
            future_inflow_m3s=future_inflow_m3s,
            sampled_inflow_m3s=sampled_inflow_m3s,
            table=table,
            members=members,
            uncorrected=to_frame(uncorrected_m3s[:, :member_count]),
            rain_mm=to_frame(rain_mm),
            levels=levels,
            level_table=self._build_table(levels.members.to_numpy(), self._basin.level_m, request) if levels else None,
            stages=stages,
            own_wetness=self._relative_soil_moisture,
            checkpoints=self._checkpoints,
            simulated_step_count=self.engine.simulated_step_count,
            critical_rainfall_solver=CriticalRainfallSolver(self._scheme.forecaster, simulator, rating_error),
            pool=pool,
            later_state=later_state,
            pool_age_h=float(self.operator.state.age_h[history_row]) if self.operator else np.inf,
        )

    def _remove_rejected_flows(self, history: Basin, is_rated: np.ndarray) -> Basin:
        """Return `history` without the flows that quality control rejects, and without the levels behind them.

        So no report shows such a value as the present one. `is_rated` marks the recorded flows that came from a level.
        """
        recorded = self._recorded
        spin_up_step_count = len(history) - len(recorded)
        rejected_times = [
            suspect.time
            for suspect in self._assessment.suspect_values
            if suspect.series == "flow_m3s" and suspect.probability > REJECTION_PROBABILITY
        ]
        is_rejected = history.times.isin(rejected_times)
        is_rejected[history.times == self._latest_flow_time] = (
            self._assessment.flow_rejection_mask.mean() > REJECTION_PROBABILITY
        )
        flow_m3s = np.where(is_rejected, np.nan, history.flow_m3s)

        rows = np.flatnonzero(np.isnan(flow_m3s[spin_up_step_count:]) & ~np.isnan(recorded.flow_m3s))
        rows = np.union1d(rows[is_rated[rows]], find_levels_behind_flows(recorded, rows, self._rating))
        accepted_times = [
            ruling.time for ruling in self._rulings if ruling.series == "level_m" and ruling.action == "accept"
        ]
        level_m = history.level_m.copy()
        level_m[spin_up_step_count + rows[~recorded.times[rows].isin(accepted_times)]] = np.nan
        return replace(history, flow_m3s=flow_m3s, level_m=level_m)

    def _find_disputed_stages(self, members: pd.DataFrame, stages: pd.DataFrame) -> pd.Series:
        history = self._assessed_history
        if stages.empty or np.isnan(history.flow_m3s[-1]) == np.isnan(self._history.flow_m3s[-1]):
            return stages.passed_now
        levels = compute_levels(history, self._rating, members) if self._rating else None
        return compute_stage_probabilities(history, members, levels, None, None).passed_now

    def _resolve_future(self, request: ForecastRequest, rain: RainAssumption) -> FutureRain:
        """With rain so far, replace unknown rain with scenarios that are sampled from it and include that rain."""
        if rain.kind != "unknown" or not request.rain_so_far_mm or rain.coupling.rain_mm is not None:
            return rain.future
        return Scenarios(request.add_rain_so_far(self._sampled_rain_mm))

    @cached_property
    def _sampled_rain_mm(self) -> np.ndarray:
        """The (scenario, step) unknown rain of evenly spaced members."""
        batch = next(self.engine.issue_forecasts(np.array([self._row]), self._leads, "unknown"))
        return batch.rain_mm[0].T[_MEMBERS_PER_SAMPLED_SCENARIO // 2 :: _MEMBERS_PER_SAMPLED_SCENARIO]

    def _build_table(self, members: np.ndarray, observed: np.ndarray, request: ForecastRequest) -> pd.DataFrame:
        builder = QuantileTableBuilder(self._basin, observed, np.array([self._row]), self._leads, request.percents)
        builder.add_members(np.array([0]), np.sort(np.ascontiguousarray(members))[None])
        return builder.build_table()

    def _count_missing_future_rain(self) -> int:
        rows = self.engine.spin_up_step_count + self._row + self._leads
        return int(np.isnan(self.engine.history.known_rain_mm.take(rows, mode="clip")).sum())

    def _sum_future_inflows(self, request: ForecastRequest, future: FutureRain) -> np.ndarray | None:
        basin = remove_system_inflow(self._basin)
        if (planned_m3s := request.inflow_m3s) is not None:
            planned_m3s = planned_m3s[:, : len(basin.inflows)]
            return np.where(np.isnan(planned_m3s), basin.filled_upstream_m3s[self._row], planned_m3s).sum(-1)
        if isinstance(future, Scenarios):
            return None if future.upstream_m3s is None else future.upstream_m3s[0].sum(-1)
        future_rows = slice(self._row + 1, self._row + 1 + request.step_count)
        if future == "observed" and not np.isnan(basin.upstream_m3s[future_rows]).all():
            return basin.filled_upstream_m3s[future_rows].sum(-1)
        return None


def _add_unfinished_suspects(
    assessment: Assessment, basin: Basin, fitted: Basin, rulings: Sequence[Ruling]
) -> Assessment:
    """Add the suspect gauge values of the last row of `basin`, whose step is unfinished and so is not simulated."""
    suspects = screen_latest_step(basin, fitted, rulings).gauge_suspects
    unfinished_suspects = tuple(suspect for suspect in suspects if suspect.time == basin.times[-1])
    return assessment._replace(suspect_values=assessment.suspect_values + unfinished_suspects)


def _interleave_scenarios(batches: Iterable[ForecastBatch], scenario_count: int) -> np.ndarray:
    """Return the (lead, member) flow, rain and any inflow change. Members cycle through the scenarios equally often."""
    scenario_members = []
    for batch in batches:
        values = np.stack(np.broadcast_arrays(*(array for array in batch[1:] if array is not None)), axis=1)
        member_count = values.shape[-1] // scenario_count * scenario_count
        for scenario, scenario_values in zip(batch.indices, values, strict=True):
            scenario_members.append(scenario_values[..., scenario:member_count:scenario_count].copy())
    interleaved = np.stack(scenario_members, axis=-1)
    return interleaved.reshape(*interleaved.shape[:2], -1)


def _select_thresholds(scheme: FittedScheme, request: ForecastRequest) -> dict[float, Message | None]:
    thresholds_m3s = scheme.settings.thresholds_m3s if request.thresholds_m3s is None else request.thresholds_m3s
    if len(thresholds_m3s):
        return dict.fromkeys(sorted(map(float, thresholds_m3s)))
    reference = scheme.reference_record
    codes = "forecasting.median_annual_peak", "forecasting.record_peak"
    if scheme.forecaster.is_short:
        codes = "forecasting.estimated_median_annual_peak", "forecasting.estimated_record_peak"
    flows_m3s = reference.median_annual_peak_m3s, float(np.nanmax(reference.flow_m3s))
    return dict(zip(flows_m3s, map(Message, codes), strict=True))
