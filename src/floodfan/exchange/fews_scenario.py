"""The forecast options of a Delft-FEWS run: its horizon, and the forcing that its series give for the future.

Times in seconds are on the clock of the observations.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta, timezone
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain import staleness
from floodfan.domain.basin import Basin, to_inflow_name
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.forecast_options import FlowPeriod, ForecastOptions, InflowPlan, count_default_horizon_steps
from floodfan.domain.observations import Observations, RawSeries, ScenarioTable, Spans, concatenate_spans
from floodfan.domain.timeline import HOUR_S, TimeConvention, TimeGrid, from_epoch_s, to_epoch_s
from floodfan.domain.variables import Variable
from floodfan.exchange.fews_inputs import FewsRun, ForecastSeries, RunInputs
from floodfan.forecasting.forecaster import Forecaster
from floodfan.io.formats.pi_xml import MAX_LISTED_LABEL_COUNT
from floodfan.preprocessing.areal_rain import compute_areal_rain
from floodfan.preprocessing.intervals import build_intervals
from floodfan.preprocessing.merging import enforce_physical_limits, merge_spans
from floodfan.preprocessing.records import build_recent_basin
from floodfan.preprocessing.resampling import ResampledSeries, resample_instants, resample_totals
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

_JOIN_RESOLUTION_S = 600  # observed and forecast rain are joined at time0, rounded down to a multiple of this
_DECIMAL_COUNT = 4  # of rain in mm and inflow in m³/s
_MIN_GAP_SAMPLE_COUNT = 32  # of the members with which a gap in the rain is filled
_SEASON_FRACTION = 1 / 6  # of the record's steps, the nearest in the time of year, from which those are drawn


class FewsScenario(NamedTuple):
    options: ForecastOptions
    time0: pd.Timestamp  # in standard time; naive if the observations have no zone
    rain_gaps: list[Message]  # warnings that make the forecast doubtful
    warnings: list[Message]
    notes: list[Message]


class _TimedForecast(NamedTuple):
    raw: RawSeries
    member: str
    spans: Spans  # without the missing values


def build_scenario(run: FewsRun, inputs: RunInputs, observations: Observations, forecaster: Forecaster) -> FewsScenario:
    """Return the options of the forecast for `run`. `observations` include any values after time0."""
    is_replay = inputs.rain == "observed"
    if is_replay and run.archive_path:
        raise InputError(Message("fews.replay_with_archive"))
    offset_s = observations.axis.utc_offset_s
    if offset_s is None:
        offset_s = round(run.utc_offset_h * HOUR_S)
    time0_s = to_epoch_s(run.time0) + offset_s
    if not any((series.spans.ends_s <= time0_s).any() for series in observations.series.values()):
        raise InputError(Message("fews.no_observations_before_time0", path=run.path))
    basin = build_recent_basin(observations.until(time0_s), forecaster.record)
    forecasts = _convert_to_spans(inputs.forecasts, basin, offset_s)
    full_grid = _build_grid(basin, time0_s, to_epoch_s(run.end) + offset_s, forecasts)
    grid = full_grid._replace(step_count=min(full_grid.step_count, forecaster.max_lead_steps))

    # In the rerun of a past time0, an observed series continues with what happened, and not with a forecast.
    age_h = (staleness.get_clock_time() - run.time0) / pd.Timedelta(hours=1)
    can_continue = bool(run.properties.rain) or age_h <= staleness.compute_max_age_h(basin.step_h)
    future = _FutureForcing(grid, time0_s, observations, forecasts, forecaster.record, can_continue)
    if grid != full_grid:
        future.warnings.append(Message("fews.horizon_truncated", end=from_epoch_s(grid.edges_s[-1])))
    if inputs.rain is None:
        future.add_rain()
        if run.properties.rain and future.rain_mm is None:
            raise InputError(Message("fews.selected_rain_empty", rain=run.properties.rain))
    if not is_replay:
        if not isinstance(inputs.rain, ScenarioTable):
            future.add_temperature_and_inflows(include_observed=inputs.rain is None)
        future.report_unused_observations()

    table = future.build_table()
    # A table or a plan starts at the first step of `grid`, whatever else the archive holds.
    needs_issue_time = is_replay or table is not None or bool(future.inflow_plans)
    now = run.time0.tz_convert(timezone(timedelta(hours=run.utc_offset_h)))
    if observations.axis.utc_offset_s is None:
        now = now.tz_localize(None)
    options = ForecastOptions(
        at=grid.times[0] - basin.step if needs_issue_time else None,
        now=now,
        until=None if is_replay else now,
        horizon=grid.step_count * basin.step,
        rains=(table or inputs.rain or "unknown",),
        inflow_plans=tuple(future.inflow_plans),
    )
    return FewsScenario(options, now, future.rain_gaps, future.warnings, future.notes)


@dataclass
class _FutureForcing:
    """Collects the rain, temperature and inflows on `grid`, and the diagnostics about them."""

    grid: TimeGrid  # the steps from the issue time to the horizon
    time0_s: int
    observations: Observations
    forecasts: list[_TimedForecast]
    fitted: Basin
    can_continue: bool  # whether the values of an observed series after time0 may be used as its forecast
    rain_mm: np.ndarray | None = None  # (member, step)
    temp_c: np.ndarray | None = None  # (step,)
    inflow_plans: list[InflowPlan] = field(default_factory=list)
    handled_names: set[str] = field(default_factory=set)  # of the series that were used, or have a warning
    rain_gaps: list[Message] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)

    def add_rain(self) -> None:
        """Set `rain_mm`, if there is any. Observed series take precedence up to time0, and forecasts after it."""
        grid = self.grid
        start_s = int(grid.edges_s[0])
        substep_s = math.gcd(grid.step_s, (self.time0_s - start_s) // _JOIN_RESOLUTION_S * _JOIN_RESOLUTION_S)
        substeps = TimeGrid(start_s + substep_s, substep_s, grid.step_count * grid.step_s // substep_s, 0)
        is_future = substeps.labels_s > self.time0_s
        gauges_mm = self._resample_observed_rain(substeps)
        rain_mm = _average_gauges(gauges_mm, substeps, self.observations.config)
        if not self.can_continue:
            rain_mm = np.where(is_future, np.nan, rain_mm)
        if rains := _select_rain(self.forecasts):
            forecast_mm = _average_forecasts(rains, substeps, self.observations.config)
            rain_mm = np.where(np.isnan(forecast_mm) | (~is_future & ~np.isnan(rain_mm)), rain_mm, forecast_mm)
            labels = list(dict.fromkeys(rain.raw.column for rain in rains))[:MAX_LISTED_LABEL_COUNT]
            self.notes.append(Message("fews.rain_from_forecast", labels=labels, count=len(rain_mm)))
        elif self._is_rain_scenario(rain_mm[0, is_future]):
            self.handled_names.update(gauges_mm)
            self.notes.append(Message("fews.rain_from_observations"))
        else:
            return
        gap_ends_s = substeps.labels_s[np.isnan(rain_mm).any(axis=0)]
        if len(gap_ends_s):
            self.rain_gaps.append(
                Message(
                    "fews.rain_gap",
                    duration_h=len(gap_ends_s) * substep_s / HOUR_S,
                    start=from_epoch_s(gap_ends_s[0] - substep_s),
                    end=from_epoch_s(gap_ends_s[-1]),
                )
            )
        rain_mm = rain_mm.reshape(len(rain_mm), grid.step_count, -1)
        totals_mm = np.nansum(rain_mm, axis=2)
        if len(gap_ends_s):
            totals_mm = _fill_rain_gaps(totals_mm, np.isnan(rain_mm).mean(axis=2), self.fitted, grid.times[0])
        self.rain_mm = totals_mm.round(_DECIMAL_COUNT)

    def add_temperature_and_inflows(self, *, include_observed: bool) -> None:
        """With `include_observed`, an observed series is a forecast too, if it continues into the last step."""
        kinds = {forecast.raw.name: forecast.raw.variable.kind for forecast in self.forecasts}
        for name, series in self.observations.series.items():
            if include_observed and self.can_continue and (series.spans.known.ends_s > self.grid.edges_s[-2]).any():
                kinds[name] = series.kind
        fitted_inflows = set(map(normalize_text, self.fitted.inflows))
        for name, kind in kinds.items():
            values = self._resample_instants(name) if kind in ("temp", "upstream") else None
            if values is None:
                continue
            self.handled_names.add(name)
            if kind == "upstream" and normalize_text(to_inflow_name(name)) in fitted_inflows:
                self.inflow_plans.append(_build_inflow_plan(name, values, self.grid.step_s))
            elif kind == "upstream" or np.isnan(self.fitted.temp_c).all():
                self.warnings.append(Message("fews.series_not_fitted", name=name))
            elif self.rain_mm is None:
                self.warnings.append(Message("fews.temperature_without_rain", name=name))
            else:
                self.temp_c = values

    def report_unused_observations(self) -> None:
        """Unused inflow after time0 is a warning. So is unused rain, unless a forecast replaced it."""
        names = []
        nonzero_kinds = set()
        for name, series in self.observations.series.items():
            spans = series.spans.known
            values = spans.values[spans.ends_s > self.time0_s]
            if len(values) and name not in self.handled_names:
                names.append(name)
                if values.any():
                    nonzero_kinds.add(series.kind)
        if names:
            is_warning = "upstream" in nonzero_kinds or ("rain" in nonzero_kinds and not _select_rain(self.forecasts))
            messages = self.warnings if is_warning else self.notes
            messages.append(Message("fews.later_observations_unused", names=names[:MAX_LISTED_LABEL_COUNT]))

    def build_table(self) -> ScenarioTable | None:
        """Return the rain and the temperature, labelled as the record's rows are; None if the rain is unknown."""
        if self.rain_mm is None:
            return None

        def build_series(kind: str, unit: str, column: str, values: np.ndarray) -> RawSeries:
            return RawSeries(
                variable=Variable(kind, unit=unit, is_explicit=True),
                source="Delft-FEWS",
                column=column,
                unit=unit,
                rows=np.zeros(len(values), int),
                times_s=self.grid.labels_s,
                values=values,
                convention=TimeConvention(),
            )

        member_rain = {
            f"member_{number}": build_series("rain", "mm", f"member_{number}", values)
            for number, values in enumerate(self.rain_mm, 1)
        }
        other_series = [] if self.temp_c is None else [build_series("temp", "c", "temp_c", self.temp_c)]
        return ScenarioTable("table", "Delft-FEWS", member_rain, other_series)

    def _resample_observed_rain(self, grid: TimeGrid) -> dict[str, np.ndarray]:
        """Return each gauge's rain in mm, with the shape (1, step)."""
        spans_by_name = {
            name: concatenate_spans([series.spans.known, series.implied])
            for name, series in self.observations.series.items()
            if series.kind == "rain"
        }
        return {name: resample_totals(grid, spans)[None] for name, spans in spans_by_name.items() if len(spans.values)}

    def _is_rain_scenario(self, observed_mm: np.ndarray) -> bool:
        """A few dry reports that arrived after time0 must not turn unknown rain into none."""
        is_missing = np.isnan(observed_mm)
        mean_total_mm = np.nanmean(self.fitted.rain_mm) * self.grid.step_count
        return not is_missing.all() and (not is_missing.any() or np.nansum(observed_mm) > mean_total_mm)

    def _resample_instants(self, name: str) -> np.ndarray | None:
        """Return a temperature or an inflow by step, forward-filled; None if it has no value after time0.

        Of an ensemble, the mean is returned.
        """
        observed = [self.observations.series[name].spans.known] if name in self.observations.series else []
        members = [forecast.spans for forecast in self.forecasts if forecast.raw.name == name]
        if not self.can_continue:
            observed = [spans.take(spans.ends_s <= self.time0_s) for spans in observed]
        if not any((spans.ends_s > self.time0_s).any() for spans in members or observed):
            return None
        # One step earlier, so that the last observation fills a gap at the start.
        first_label_s = self.grid.first_label_s - self.grid.step_s
        grid = self.grid._replace(first_label_s=first_label_s, step_count=self.grid.step_count + 1)

        def resample_mean(all_spans: list[Spans]) -> pd.Series:
            rows = [resample_instants(grid, spans, keep_peaks=False, hold_daily_means=True) for spans in all_spans]
            return pd.DataFrame(np.reshape(rows, (-1, grid.step_count))).mean()

        values = resample_mean(members).fillna(resample_mean(observed)).ffill().bfill().to_numpy()[1:]
        return None if np.isnan(values).all() else values


def _convert_to_spans(forecasts: list[ForecastSeries], basin: Basin, offset_s: int) -> list[_TimedForecast]:
    if not forecasts:
        return []
    config = BasinConfig(zone=f"{pd.Timestamp(0, tz=timezone(timedelta(seconds=offset_s))):%:z}")
    _, intervals = build_intervals(Message("fews.forecast_input"), [item.raw for item in forecasts], config, basin)
    timed_forecasts = []
    for forecast, (raw, spans) in zip(forecasts, intervals, strict=True):
        valid_spans = enforce_physical_limits(raw, spans, None, [], for_model=True)
        timed_forecasts.append(_TimedForecast(*forecast, merge_spans([(raw, valid_spans)], "refuse").known))
    return timed_forecasts


def _build_grid(basin: Basin, time0_s: int, end_s: int, forecasts: list[_TimedForecast]) -> TimeGrid:
    """Return the steps after the last one that has an observation and has ended by time0, up to `end_s`.

    If `end_s` is within a step of time0, they cover the default horizon and all of the forecast rain.
    """
    axis = basin.axis
    labels_s = basin.times.as_unit("s").asi8
    has_value = ~np.isnan([basin.rain_mm, basin.flow_m3s, basin.level_m]).all(axis=0)
    has_ended = labels_s + axis.label_to_end_s <= time0_s
    issue_label_s = int(labels_s[has_value & has_ended].max(initial=labels_s[0] - axis.step_s))
    start_s = issue_label_s + axis.label_to_end_s
    if end_s - time0_s < axis.step_s:
        rain_ends_s = [int(rain.spans.ends_s.max(initial=time0_s)) for rain in _select_rain(forecasts)]
        end_s = max([start_s + count_default_horizon_steps(basin.step_h) * axis.step_s, *rain_ends_s])
    return TimeGrid(issue_label_s + axis.step_s, axis.step_s, (end_s - start_s) // axis.step_s, axis.label_to_end_s)


def _select_rain(forecasts: list[_TimedForecast]) -> list[_TimedForecast]:
    return [forecast for forecast in forecasts if forecast.raw.variable.kind == "rain"]


def _average_forecasts(rains: list[_TimedForecast], grid: TimeGrid, config: BasinConfig) -> np.ndarray:
    """Return the basin's mean rain in mm, with the shape (member, step). A single location is the basin's mean."""
    member_indices = {member: index for index, member in enumerate(dict.fromkeys(rain.member for rain in rains))}
    by_location: dict[str, np.ndarray] = defaultdict(lambda: np.full((len(member_indices), grid.step_count), np.nan))
    for raw, member, spans in rains:
        location = normalize_text(raw.variable.station or raw.station_code)
        by_location[location][member_indices[member]] = resample_totals(grid, spans)
    if len(by_location) == 1:
        return by_location.popitem()[1]
    areas_km2 = {normalize_text(subbasin.name): subbasin.area_km2 for subbasin in config.subbasins}
    if areas_km2.keys() == by_location.keys():
        return np.average([by_location[name] for name in areas_km2], axis=0, weights=list(areas_km2.values()))
    return _average_gauges({f"rain_{name}_mm": values for name, values in by_location.items()}, grid, config)


def _average_gauges(gauges_mm: dict[str, np.ndarray], grid: TimeGrid, config: BasinConfig) -> np.ndarray:
    """Weight gauges as the record does. The arrays have the shape (member, step), and canonical names as keys."""
    if not gauges_mm:
        return np.full((1, grid.step_count), np.nan)
    flattened = {name: values.ravel() for name, values in gauges_mm.items()}
    resampled = ResampledSeries(grid._replace(step_count=next(iter(flattened.values())).size), flattened, {}, [])
    areal_rain = compute_areal_rain(Message("fews.future_rain"), resampled, config, is_update=True)
    return areal_rain.rain_mm.reshape(-1, grid.step_count)


def _fill_rain_gaps(rain_mm: np.ndarray, gap_fractions: np.ndarray, record: Basin, time: pd.Timestamp) -> np.ndarray:
    """Return an ensemble of the (member, step) `rain_mm`, whose gaps have rain of `record` from the season of `time`.

    `gap_fractions` is the part of each value's step that has no rain value. The sequences are evenly spaced quantiles
    of the total that they add.
    """
    member_count, step_count = rain_mm.shape
    day_offsets = (record.times.day_of_year.to_numpy() - time.day_of_year + 182) % 365 - 182
    start_rows = np.flatnonzero(~np.isnan(record.rain_mm))
    distances = abs(day_offsets[start_rows])
    start_rows = start_rows[distances <= np.quantile(distances, _SEASON_FRACTION)]
    recorded_mm = np.nan_to_num(record.rain_mm, nan=np.nanmean(record.rain_mm))
    sequences_mm = recorded_mm.take(start_rows[:, None] + np.arange(step_count), mode="wrap")
    order = np.argsort(sequences_mm @ gap_fractions.mean(axis=0), kind="stable")
    members = np.arange(member_count * math.ceil(_MIN_GAP_SAMPLE_COUNT / member_count)) % member_count
    ranks = ((np.arange(len(members)) + 0.5) / len(members) * len(order)).astype(int)
    return rain_mm[members] + gap_fractions[members] * sequences_mm[order[ranks]]


def _build_inflow_plan(name: str, values_m3s: np.ndarray, step_s: int) -> InflowPlan:
    """Return a plan that has a period for each step of the series `name`."""
    *flows_m3s, final_flow_m3s = (round(max(value, 0.0), _DECIMAL_COUNT) for value in values_m3s.tolist())
    periods = tuple(FlowPeriod(flow_m3s, pd.Timedelta(seconds=step_s)) for flow_m3s in flows_m3s)
    return InflowPlan(name, normalize_text(to_inflow_name(name)), periods, final_flow_m3s)
