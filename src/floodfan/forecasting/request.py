"""Resolution of `ForecastOptions` against a basin: the issue time, the horizon, and each scenario as arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from floodfan.assimilation.screening import remove_rejected_values, screen_latest_step
from floodfan.domain.basin import Basin, LaterReadings, Scenarios
from floodfan.domain.forecast_options import (
    MAX_SCENARIO_COUNT,
    ForecastOptions,
    InflowPlan,
    RainKeyword,
    RainTotals,
    ReleaseReader,
    Releases,
    count_default_horizon_steps,
    count_storm_horizon_steps,
)
from floodfan.domain.observations import ScenarioTable
from floodfan.domain.release_limits import DownstreamPoint
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.domain.staleness import compute_stale_h, find_last_finished_row, find_present
from floodfan.domain.suspect_values import Ruling
from floodfan.domain.timeline import count_steps
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.rain_continuation import repeat_scenarios, replace_last_steps, sample_following_rain
from floodfan.forecasting.rulings import resolve_rulings
from floodfan.preprocessing.checks import validate_lag, validate_temperature_range
from floodfan.preprocessing.merging import compute_rain_envelope_mm
from floodfan.preprocessing.scenarios import get_rain_before_issue, resample_scenarios
from floodfan.simulation.ensemble import NO_COUPLING, Coupling
from floodfan.simulation.forcing_ensemble import FutureRain
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

RainKind = Literal["unknown", "observed", "none", "scenario", "ensemble"]

_MAX_INFLOW_RATIO = 20  # to the maximum flow of the scheme's reference record
_MIN_LATER_RAIN_MM = 5  # less, in readings that fill no step, does not change the rain assumptions


class RainAssumption(NamedTuple):
    """The future rain of one scenario, on the scheme's steps."""

    label: str  # as the user gave it
    kind: RainKind
    future: FutureRain
    padded_step_count: int = 0  # steps appended to a table that ends before the default horizon
    ignored_rain_mm: float = 0  # a table's rain in excess of the observations, up to the issue time
    coupling: Coupling = NO_COUPLING  # of one issue, for a station of a river system
    table_member_count: int = 0  # if those steps have unknown rain; in an archived cycle without it, they are dry


class UpstreamDoubt(NamedTuple):
    """A station higher up in a river system whose own forecast is doubtful."""

    station: str
    silence_h: float  # for which its flow has been estimated; 0 if that is observed
    mean_flow_m3s: float  # of its forecast
    is_reservoir: bool  # whose outflow is its release
    area_fraction: float = 0  # its whole drainage area, over that of the station that receives the doubt


@dataclass(frozen=True, eq=False)
class ForecastRequest:
    """Every assumption of a forecast. With the same scheme and observations, it reproduces the forecast."""

    issued: pd.Timestamp
    step_count: int  # the horizon
    rain_assumptions: tuple[RainAssumption, ...]  # the primary scenario, then the alternatives
    inflow_m3s: np.ndarray | None  # the planned (step, inflow) flow; NaN for an inflow without a plan
    relative_soil_moisture: float | None  # overrides the simulated tension water, from 0 to 1
    percents: list[float]
    thresholds_m3s: list[float] | None
    skipped_row_count: int  # empty rows at the end of the data, after the issue time
    stale_h: float  # the age of the last observation if it was stale, and otherwise 0
    inflow_label: str = ""  # the plan as the user gave it
    other_inflows: tuple[tuple[str, np.ndarray], ...] = ()  # the label and flow of each alternative plan
    is_inflow_sampled: bool = False  # where it has no plan; in an archived cycle without this key, it was held
    has_rating_error: bool = False  # in the members' levels; an archived cycle without this key had none
    is_replay: bool = False  # the issue time is stated and the clock is not, so any later reading is hindsight
    rulings: tuple[Ruling, ...] = ()  # including those of earlier cycles, even on values that have since changed
    upstream_doubts: tuple[UpstreamDoubt, ...] = ()
    releases: Releases = field(default_factory=dict)  # as the user stated them
    downstream: DownstreamPoint | None = None  # in a river system, the station that those releases are judged at
    # These describe the step after the issue time, if its row holds values although the step is unfinished.
    rain_so_far_mm: float | None = None
    flow_so_far_m3s: float | None = None
    level_so_far_m: float | None = None
    elapsed_fraction: float = 0

    @property
    def has_overrides(self) -> bool:
        """Whether the inflow, the soil moisture or a reservoir's release was set manually."""
        return self.inflow_m3s is not None or self.relative_soil_moisture is not None or bool(self.releases)

    def find_later_readings(self, basin: Basin) -> LaterReadings | None:
        """Return the later readings of `basin`, if they lie in the step after the issue time, and are not hindsight."""
        readings = None if self.is_replay else basin.later_readings
        return readings if readings and readings.step_start == basin.get_step_end(self.issued) else None

    def add_rain_so_far(self, rain_mm: np.ndarray) -> np.ndarray:
        """Return the sampled (case, step, ...) `rain_mm`, with the elapsed part of its first step as observed."""
        rain_mm = rain_mm.copy()
        rain_mm[:, 0] = (self.rain_so_far_mm or 0) + (1 - self.elapsed_fraction) * rain_mm[:, 0]
        return rain_mm


class IssueRow(NamedTuple):
    row: int
    unfinished_row: int | None  # the next row, if it holds values although its step is unfinished


class _ResampledTable(NamedTuple):
    table: ScenarioTable
    scenarios: Scenarios


def resolve_request(
    forecaster: Forecaster, basin: Basin, options: ForecastOptions, earlier_rulings: Sequence[Ruling] = ()
) -> ForecastRequest:
    """Return the request that `options` define for the observations in `basin`, which must end by `options.until`.

    `earlier_rulings` are those of an archive's last cycle. They hold unless `options` rule on the same value.
    """
    row, unfinished_row = find_issue_row(basin, at=options.at, now=options.now)
    known_basin = basin.head((unfinished_row or row) + 1)
    rulings = resolve_rulings(options.rulings, known_basin, earlier_rulings)
    validate_lag(remove_rejected_values(basin.head(row + 1), rulings), forecaster.record)

    step_count = None if options.horizon is None else forecaster.count_lead_steps(options.horizon)
    rains = [
        _ResampledTable(rain, resample_scenarios(rain, basin, basin.times[row], step_count, basin.own_inflows))
        if isinstance(rain, ScenarioTable)
        else rain
        for rain in options.rains
    ]
    if step_count is None:
        step_count = forecaster.validate_lead_steps(_choose_horizon_steps(rains, basin.step_h))

    rain_assumptions = tuple(_resolve_rain(rain, forecaster, basin, row, step_count) for rain in rains)
    inflows = _resolve_inflows(options.inflow_plans, basin, step_count)
    _validate_inflows([flow_m3s for _, flow_m3s in inflows], rain_assumptions, forecaster.reference_record)
    inflow_label, inflow_m3s = inflows[0] if inflows else ("", None)
    request = ForecastRequest(
        issued=basin.times[row],
        step_count=step_count,
        rain_assumptions=rain_assumptions,
        inflow_m3s=inflow_m3s,
        inflow_label=inflow_label,
        other_inflows=tuple(inflows[1:]),
        is_inflow_sampled=bool(basin.own_inflows),
        has_rating_error=True,
        is_replay=options.at is not None and options.now is None,
        relative_soil_moisture=options.relative_soil_moisture,
        percents=list(map(float, options.percents)),
        thresholds_m3s=None if options.thresholds_m3s is None else list(options.thresholds_m3s),
        skipped_row_count=len(basin) - 1 - _find_last_observed_row(basin) if options.at is None else 0,
        stale_h=compute_stale_h(basin, row, at=options.at, now=options.now),
        rulings=rulings,
        releases=_resolve_releases(options.read_releases, basin.head(row + 1), step_count),
    )
    if unfinished_row is None:
        readings = request.find_later_readings(basin)
        if readings and readings.median_rain_mm >= _MIN_LATER_RAIN_MM:
            request = replace(request, elapsed_fraction=(readings.time - readings.step_start) / basin.step)
            return _add_first_step_rain(request, options, readings.median_rain_mm)
        return request
    screened = screen_latest_step(known_basin, forecaster.record, rulings).basin
    return _add_unfinished_step(request, options, screened, len(screened) - 1)


def find_issue_row(basin: Basin, *, at: pd.Timestamp | None, now: pd.Timestamp | None) -> IssueRow:
    """Return the row at the time `at`, or the last with an observation, unless its step is unfinished at `now`."""
    row = _find_last_observed_row(basin) if at is None else basin.find_row(at)
    compute_stale_h(basin, row, at=at, now=now)  # rejects a row in the future
    finished_row = find_last_finished_row(basin, row, now)
    # Where daily rain is stamped at the end of its day, a flow is that morning's observation, not a partial mean.
    is_instantaneous = basin.config.daily_stamp == "end" and basin.step_h == 24 and np.isnan(basin.rain_mm[row])
    if finished_row == row or is_instantaneous:
        return IssueRow(row, None)
    if finished_row < 0:
        raise InputError(Message("forecasting.only_unfinished_step", name=basin.name, time=basin.get_label(0)))
    return IssueRow(finished_row, finished_row + 1)


def expand_rain_totals(totals: RainTotals, step_h: float, step_count: int) -> np.ndarray:
    """Return the rain in mm of each of `step_count` steps of `step_h` hours after the issue time."""
    totals_mm = np.array([period.total_mm for period in totals.periods])
    period_steps = np.array(totals.count_steps(step_h))
    if period_steps.sum() > step_count:
        raise InputError(Message("forecasting.rain_beyond_horizon", horizon_h=step_count * step_h))
    durations_h = period_steps * step_h
    if (implausible_mask := totals_mm > compute_rain_envelope_mm(durations_h)).any():
        index = implausible_mask.argmax()
        raise InputError(
            Message("forecasting.rain_implausible", total_mm=totals_mm[index], duration_h=durations_h[index])
        )
    return np.pad(np.repeat(totals_mm / period_steps, period_steps), (0, step_count - period_steps.sum()))


def expand_inflow_plans(plans: Sequence[InflowPlan], basin: Basin, step_count: int) -> np.ndarray:
    """Return the (step, inflow) flow in m³/s after the issue time, with NaN for an inflow of `basin` without a plan."""
    inflow_m3s = np.full((step_count, len(basin.inflows)), np.nan)
    for plan in plans:
        period_steps = [min(count_steps(period.duration, basin.step_h), step_count) for period in plan.periods]
        flows_m3s = [*(period.flow_m3s for period in plan.periods), plan.final_flow_m3s]
        inflow_m3s[:, _find_inflow_index(plan, basin)] = np.repeat(flows_m3s, [*period_steps, step_count])[:step_count]
    return inflow_m3s


def _find_last_observed_row(basin: Basin) -> int:
    """A spreadsheet often has its dates filled in ahead. Issuing at the last of those would skip the flood."""
    rows = np.flatnonzero(~np.isnan(basin.rain_mm) | ~np.isnan(basin.flow_m3s) | ~np.isnan(basin.level_m))
    if len(rows) == 0:
        raise InputError(Message("forecasting.no_observations", name=basin.name))
    return int(rows[-1])


def _choose_horizon_steps(rains: Sequence[RainKeyword | RainTotals | _ResampledTable], step_h: float) -> int:
    """Return the default horizon, extended to the end of each table and until the runoff of each total has passed."""
    step_counts = [count_default_horizon_steps(step_h)]
    for rain in rains:
        if isinstance(rain, RainTotals):
            step_counts.append(count_storm_horizon_steps(sum(rain.count_steps(step_h)), step_h))
        elif isinstance(rain, _ResampledTable):
            step_counts.append(rain.scenarios.rain_mm.shape[1])
    return max(step_counts)


def _resolve_rain(
    rain: RainKeyword | RainTotals | _ResampledTable, forecaster: Forecaster, basin: Basin, row: int, step_count: int
) -> RainAssumption:
    if isinstance(rain, _ResampledTable):
        return _resolve_rain_table(rain, forecaster, basin, row, step_count)
    if isinstance(rain, RainTotals):
        rain_mm = expand_rain_totals(rain, basin.step_h, step_count)
        return RainAssumption(rain.label, "scenario", Scenarios(rain_mm[None]))
    if rain == "none":
        return RainAssumption(rain, rain, Scenarios(np.zeros((1, step_count))))
    future_rain_mm = basin.rain_mm[row + 1 : row + 1 + step_count]
    if rain == "observed" and (len(future_rain_mm) < step_count or np.isnan(future_rain_mm).all()):
        raise InputError(
            Message("forecasting.observed_rain_missing", horizon_h=step_count * basin.step_h, time=basin.get_label(row))
        )
    return RainAssumption(rain, rain, rain)


def _resolve_rain_table(
    rain: _ResampledTable, forecaster: Forecaster, basin: Basin, row: int, step_count: int
) -> RainAssumption:
    """After a table that ends early, the rain is unknown, and its last temperature and inflow persist."""
    table, scenarios = rain
    issued = basin.times[row]
    scenario_count, table_step_count = scenarios.rain_mm.shape
    if scenarios.temp_c is not None:
        times = pd.date_range(issued + basin.step, periods=table_step_count, freq=basin.step)
        validate_temperature_range(table.source_name, times, scenarios.temp_c[0], forecaster.record)

    padded_step_count = step_count - table_step_count
    source_steps = np.arange(step_count).clip(max=table_step_count - 1)
    future = Scenarios(
        rain_mm=np.pad(scenarios.rain_mm, ((0, 0), (0, padded_step_count))),
        temp_c=None if scenarios.temp_c is None else scenarios.temp_c[:, source_steps],
        upstream_m3s=None if scenarios.upstream_m3s is None else scenarios.upstream_m3s[:, source_steps],
    )
    early_mm = get_rain_before_issue(table, basin, issued)
    observed_mm = pd.Series(basin.rain_mm, basin.times).reindex(early_mm.index).fillna(0)
    ignored_rain_mm = float(max((early_mm - observed_mm).sum(), 0))
    kind: RainKind = "scenario" if scenario_count == 1 else "ensemble"
    assumption = RainAssumption(table.label, kind, future, padded_step_count, ignored_rain_mm)
    if not padded_step_count:
        return assumption
    following_mm = sample_following_rain(forecaster, basin.head(row + 1), scenarios.rain_mm, padded_step_count)
    future = replace_last_steps(repeat_scenarios(future, len(following_mm)), following_mm)
    return assumption._replace(future=future, table_member_count=scenario_count)


def _resolve_releases(read_releases: ReleaseReader | None, history: Basin, step_count: int) -> Releases:
    """The last row of `history` is the issue time."""
    if read_releases is None:
        return {}
    if not history.has_pool:
        raise InputError(Message("systems.release_without_reservoir", name=history.name))
    basis_time = history.get_step_end(history.times[-1])
    steps = ReservoirInflow.from_members(np.zeros((step_count, 1)), basis_time, history.step_h, 0, history.utc_offset_h)
    reported_m3s = history.release_m3s[~np.isnan(history.release_m3s)]
    return read_releases(history.reservoir, steps, float(reported_m3s[-1]) if len(reported_m3s) else None)


def _resolve_inflows(plans: Sequence[InflowPlan], basin: Basin, step_count: int) -> list[tuple[str, np.ndarray]]:
    """Return each alternative's label and flow. The nth has each inflow's nth plan, or its first if it has fewer."""
    plans_by_inflow: dict[int, list[InflowPlan]] = defaultdict(list)
    for plan in plans:
        plans_by_inflow[_find_inflow_index(plan, basin)].append(plan)
    alternative_count = max(map(len, plans_by_inflow.values()), default=0)
    if alternative_count > MAX_SCENARIO_COUNT:
        raise InputError(
            Message("forecasting.too_many_inflow_plans", plan_count=alternative_count, max_count=MAX_SCENARIO_COUNT)
        )
    alternatives = []
    for index in range(alternative_count):
        selected = [group[index] if index < len(group) else group[0] for group in plans_by_inflow.values()]
        label = "; ".join(plan.label for plan in selected)
        alternatives.append((label, expand_inflow_plans(selected, basin, step_count)))
    return alternatives


def _find_inflow_index(plan: InflowPlan, basin: Basin) -> int:
    names = [normalize_text(name) for name in basin.own_inflows]
    if plan.inflow_name in names:
        return names.index(plan.inflow_name)
    if not plan.inflow_name and len(names) == 1:
        return 0
    if not names:
        raise InputError(Message("forecasting.no_inflow_routed", plan=plan.label))
    if not any(names):
        raise InputError(Message("forecasting.inflow_unnamed", plan=plan.label))
    raise InputError(
        Message("forecasting.inflow_unknown", plan=plan.label, inflows=basin.own_inflows, example=basin.inflows[0])
    )


def _validate_inflows(
    inflows_m3s: Sequence[np.ndarray], rain_assumptions: Sequence[RainAssumption], reference: Basin
) -> None:
    if not inflows_m3s:
        return
    if any(isinstance(rain.future, Scenarios) and rain.future.upstream_m3s is not None for rain in rain_assumptions):
        raise InputError(Message("forecasting.inflow_given_twice"))
    max_inflow_m3s = np.nanmax(inflows_m3s)
    max_flow_m3s = np.nanmax(reference.flow_m3s)
    if max_inflow_m3s > _MAX_INFLOW_RATIO * max_flow_m3s:
        raise InputError(
            Message(
                "forecasting.inflow_implausible",
                inflow_m3s=max_inflow_m3s,
                ratio=_MAX_INFLOW_RATIO,
                max_flow_m3s=max_flow_m3s,
            )
        )


def _add_unfinished_step(request: ForecastRequest, options: ForecastOptions, basin: Basin, row: int) -> ForecastRequest:
    remaining_time = basin.get_step_end(basin.times[row]) - find_present(basin, options.now, row)
    return replace(
        _add_first_step_rain(request, options, float(np.nan_to_num(basin.rain_mm[row]))),
        flow_so_far_m3s=None if np.isnan(basin.flow_m3s[row]) else float(basin.flow_m3s[row]),
        level_so_far_m=None if np.isnan(basin.level_m[row]) else float(basin.level_m[row]),
        elapsed_fraction=1 - remaining_time / basin.step,
    )


def _add_first_step_rain(request: ForecastRequest, options: ForecastOptions, rain_so_far_mm: float) -> ForecastRequest:
    """Totals are added to `rain_so_far_mm`. A table gives the whole step, so the rain so far is its minimum."""
    rain_assumptions = []
    for option, assumption in zip(options.rains, request.rain_assumptions, strict=True):
        if isinstance(assumption.future, Scenarios):
            rain_mm = assumption.future.rain_mm.copy()
            if isinstance(option, ScenarioTable):
                rain_mm[:, 0] = np.maximum(rain_mm[:, 0], rain_so_far_mm)
            else:
                rain_mm[:, 0] += rain_so_far_mm
            assumption = assumption._replace(future=assumption.future._replace(rain_mm=rain_mm))
        rain_assumptions.append(assumption)
    return replace(request, rain_assumptions=tuple(rain_assumptions), rain_so_far_mm=rain_so_far_mm)
