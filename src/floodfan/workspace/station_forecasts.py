"""A station's forecast as the console shows it and a bulletin keeps it: plain data, with its text in each language."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Literal, Self

import numpy as np
import pandas as pd

from floodfan.domain.rating import find_rated_flows
from floodfan.domain.suspect_values import MIN_NAMED_PROBABILITY, REJECTION_PROBABILITY
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.figures.forecast import FAN_PERCENTS, Limit, list_flow_limits, list_stage_limits
from floodfan.reports.figures.pool import convert_storage
from floodfan.reports.formatting import STAGE_COLORS, describe_range, describe_short_time, describe_stage
from floodfan.reports.river_system.bulletin import StationOutlook, build_station_outlook
from floodfan.reports.river_system.charts import list_pool_limits
from floodfan.reports.summaries.bulletin import build_bulletin
from floodfan.reports.summaries.critical_rainfall import build_current_table
from floodfan.reports.summaries.forecast import (
    get_horizon_h,
    get_outlook,
    is_level_stage,
    is_peak_indeterminate,
    is_rise_expected,
)
from floodfan.reports.summaries.pool import round_peak_time
from floodfan.reports.summaries.reservoir_forecast import (
    build_pool_stages,
    describe_limit,
    get_pool_outlook,
    is_pool_rise_expected,
    list_input_notes,
)
from floodfan.reports.summaries.verdict import MessageTable
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles
from floodfan.workspace.models import LocalizedText, Model

type Color = Literal["red", "orange", "yellow", "blue", "doubt", "plain"]
type Quantity = Literal["level_m", "flow_m3s", "pool_level_m", "storage_million_m3", "release_m3s"]
type Trend = Literal["rising", "steady", "falling", "unknown"]
type Values = list[float | None]

MEDIAN_INDEX = FAN_PERCENTS.index(50)

_MIN_PAST_STEP_COUNT = 12
_PAST_HORIZON_RATIO = 1.5
_FALL_RATIO = 0.95  # of the median flow at the horizon to the present one, for the river to count as falling
_POOL_FALL_RATIO = 0.998  # the same for a storage
_CURVE_PEAK_RATIO = 5
_CURVE_POINT_COUNT = 48
_EXTRAPOLATED_FLOW_RATIOS = 1.1, 1.25, 1.5, 1.75, 2  # to the top of a rating, above which a warning line may be


class Interval(Model):
    q05: float
    q50: float
    q95: float


class LimitLine(Model):
    value: float
    label: LocalizedText
    color: str  # in CSS


class Fan(Model):
    """The observations of one quantity, and its forecast."""

    quantity: Quantity  # for a reservoir, flow_m3s is its inflow
    label: LocalizedText  # with its unit
    observed: Values  # at `past_times`, without rejected values
    quantiles: list[Values]  # 5, 25, 50, 75 and 95%, each at `times`. The first value is the present one
    peak: Interval  # of the members' highest values
    limits: list[LimitLine]
    so_far: float | None = None  # the latest value of the unfinished step after the issue time

    @property
    def median(self) -> Values:
        return self.quantiles[MEDIAN_INDEX]

    @property
    def latest(self) -> float | None:
        return self.median[0] if self.so_far is None else self.so_far


class ForecastSummary(Model):
    """A row of the overview. The peak is that of a reservoir's pool, or else of the level, or else of the flow."""

    color: Color
    badge: LocalizedText  # `color` in words
    status: Literal["ok", "doubtful", "stale"]  # when it was made
    warning_codes: tuple[str, ...]
    has_stages: bool
    present: LocalizedText
    peak: LocalizedText
    peak_interval: LocalizedText
    peak_time: datetime | None  # None if the peak cannot be told
    limit: LocalizedText  # the warning stage, or without stages the lowest threshold
    probability: float | None  # of exceeding `limit` within the horizon
    outcome: LocalizedText  # that probability in words, or that `limit` is exceeded now
    trend: Trend
    risk: tuple[float, ...]  # orders the stations: the higher, the more dangerous
    issued: datetime  # the label of the last step that it knew
    basis_time: datetime  # the end of that step
    observed_until: datetime  # the end of the last step with a value at the outlet, or if it is ungauged with rain
    utc_offset_h: float | None  # of these times, if known
    step_h: float
    horizon_h: float


class TextTable(Model):
    """A table whose first column names its rows."""

    headers: list[LocalizedText]
    rows: list[list[LocalizedText]]

    @classmethod
    def render(cls, table: MessageTable) -> Self:
        return cls(headers=_render_all(table.headers), rows=list(map(_render_all, table.rows)))


class KeyFigure(Model):
    heading: LocalizedText
    value: LocalizedText
    remarks: list[LocalizedText]


class StageOutcome(Model):
    color: str
    color_name: LocalizedText
    name: LocalizedText
    value: LocalizedText
    outcome: LocalizedText
    bar_fraction: float


class SuspectObservation(Model):
    series: str
    time: datetime
    value: float
    probability: float  # of being wrong

    @property
    def is_rejected(self) -> bool:
        return self.probability > REJECTION_PROBABILITY


class PlannedRelease(Model):
    start: datetime
    release_m3s: float


class ColorThreshold(Model):
    """A value above which the station has a warning colour."""

    color: Color
    quantity: Quantity
    value: float
    label: LocalizedText  # with the value
    is_exceeded: bool  # now


class LevelCurve(Model):
    """The rating or the storage curve that gave the forecast's levels. Both lists increase."""

    levels_m: list[float]
    values: list[float]  # flows in m³/s, or for a pool storages in 10⁶ m³


class StationForecast(Model):
    summary: ForecastSummary
    cycle_number: int | None  # in the station's archive; None for a what-if
    version_id: int  # of the scheme
    adopted_id: int | None  # the what-if that it assumes
    past_times: list[datetime]  # up to the issue time
    times: list[datetime]  # from the issue time
    past_rain_mm: Values
    rain_mm: list[Values]  # the median and the 95% quantile, each at `times` after the first
    fans: list[Fan]  # that of the summary's peak first
    lead: LocalizedText
    alert: LocalizedText  # what gives it its colour
    key_figures: list[KeyFigure]
    stages: list[StageOutcome]
    threshold_probabilities: list[LocalizedText]  # for a station with no stages
    assumptions: list[LocalizedText]
    overrides: list[LocalizedText]
    cautions: list[LocalizedText]
    remarks: list[LocalizedText]
    notes: list[LocalizedText]  # on how the observations were read
    critical_rainfall_text: LocalizedText | None
    critical_rainfall: TextTable | None
    critical_rainfall_notes: list[LocalizedText]
    release_table: TextTable | None
    release_schedule: list[PlannedRelease]  # of a recommended plan
    suspects: list[SuspectObservation]
    judged_since: datetime  # quality control has settled all earlier observations
    wetness_percent: float  # the model's own
    peak_time_range: LocalizedText  # its 90% interval
    thresholds: list[ColorThreshold]
    curve: LevelCurve | None

    def keep_settled_suspects(self, previous: StationForecast) -> Self:
        """Add the values that `previous` rejected, which a forecast no longer lists once they are settled."""
        settled = [
            suspect
            for suspect in previous.suspects
            if suspect.is_rejected and self.past_times[0] <= suspect.time < self.judged_since
        ]
        return self.model_copy(update={"suspects": settled + self.suspects})

    def find_fan(self, quantity: str | None) -> Fan:
        """Return the fan of `quantity`, or the first if there is none."""
        return next((fan for fan in self.fans if fan.quantity == quantity), self.fans[0])


def build_station_forecast(
    forecast: IssuedForecast, *, version_id: int, cycle_number: int | None = None, adopted_id: int | None = None
) -> StationForecast:
    """Return what the console shows of `forecast`. Only one with a `cycle_number` gets the slow critical rainfall."""
    history = forecast.history
    is_operational = cycle_number is not None
    bulletin = build_bulletin(forecast, include_critical_rainfall=is_operational)
    rain_table = (
        build_current_table(forecast) if is_operational and not (history.has_pool and forecast.stages.empty) else None
    )
    rows = slice(-max(round(_PAST_HORIZON_RATIO * len(forecast.members)), _MIN_PAST_STEP_COUNT) - 1, None)
    schedule = forecast.pool.schedule if forecast.pool else None
    render = LocalizedText.render
    return StationForecast(
        summary=_build_summary(build_station_outlook(history.name, forecast, 0)),
        cycle_number=cycle_number,
        version_id=version_id,
        adopted_id=adopted_id,
        past_times=list(history.times[rows].to_pydatetime()),
        times=list(forecast.members.index.insert(0, forecast.issued).to_pydatetime()),
        past_rain_mm=to_values(history.rain_mm[rows]),
        rain_mm=list(map(to_values, compute_sorted_quantiles(np.sort(forecast.rain_mm.to_numpy()), (50, 95)).T)),
        fans=list(_build_fans(forecast, rows)),
        lead=render(bulletin.lead),
        alert=render(bulletin.alert.message),
        key_figures=[
            KeyFigure(heading=render(tile.heading), value=render(tile.value), remarks=_render_all(tile.remarks))
            for tile in bulletin.tiles
        ],
        stages=[
            StageOutcome(
                color=row.color,
                color_name=render(row.color_name),
                name=render(row.name),
                value=render(row.value),
                outcome=render(row.outcome),
                bar_fraction=row.bar_fraction,
            )
            for row in bulletin.stage_rows
        ],
        threshold_probabilities=_render_all(bulletin.threshold_probabilities),
        assumptions=_render_all(bulletin.assumptions),
        overrides=_render_all(bulletin.overrides),
        cautions=_render_all(filter(None, [bulletin.stale_warning, *bulletin.cautions])),
        remarks=_render_all(bulletin.remarks),
        notes=_render_all(list_input_notes(forecast)),
        critical_rainfall_text=render(bulletin.critical_rainfall) if bulletin.critical_rainfall else None,
        critical_rainfall=rain_table and TextTable.render(rain_table.table),
        critical_rainfall_notes=_render_all(rain_table.notes if rain_table else ()),
        release_table=bulletin.release_table and TextTable.render(bulletin.release_table),
        release_schedule=[]
        if schedule is None
        else [PlannedRelease(start=start, release_m3s=value) for start, value in schedule.itertuples(index=False)],
        suspects=list(_list_suspects(forecast)),
        judged_since=history.times[-forecast.scheme.forecaster.profile.window_steps :][0].to_pydatetime(),
        wetness_percent=round(100 * forecast.own_wetness, 1),
        peak_time_range=render(_describe_peak_time_range(forecast)),
        thresholds=list(_build_thresholds(forecast)),
        curve=_build_curve(forecast),
    )


def to_values(array: np.ndarray, decimal_count: int = 3) -> Values:
    """Return `array` as JSON holds it: rounded, with None for NaN."""
    return [None if value != value else value for value in np.round(array.astype(float), decimal_count).tolist()]


def _render_all(messages: Iterable[Message | str]) -> list[LocalizedText]:
    return list(map(LocalizedText.render, messages))


def _build_summary(outlook: StationOutlook) -> ForecastSummary:
    forecast = outlook.forecast
    history = forecast.history
    peak = outlook.peak
    render = LocalizedText.render
    return ForecastSummary.model_validate(
        {
            "color": outlook.alert.color,
            "badge": render(outlook.badge),
            "status": outlook.status.value,
            "warning_codes": outlook.status.codes,
            "has_stages": outlook.has_stages,
            "present": render(peak.present),
            "peak": render(peak.median),
            "peak_interval": render(peak.interval),
            "peak_time": peak.time and pd.Timestamp(peak.time).to_pydatetime(),
            "limit": render(outlook.limit),
            "probability": None if np.isnan(outlook.probability) else outlook.probability,
            "outcome": render(outlook.outcome),
            "trend": _determine_trend(forecast),
            "risk": np.nan_to_num(np.array(outlook.risk, float)).tolist(),
            "issued": forecast.issued.to_pydatetime(),
            "basis_time": history.get_step_end(forecast.issued).to_pydatetime(),
            "observed_until": history.get_step_end(_find_last_observed_label(forecast)).to_pydatetime(),
            "utc_offset_h": history.utc_offset_h,
            "step_h": history.step_h,
            "horizon_h": get_horizon_h(forecast),
        }
    )


def _list_suspects(forecast: IssuedForecast) -> Iterator[SuspectObservation]:
    """A flow that comes from a level is named as that level, since that is the reading to be corrected."""
    recorded = forecast.recorded
    for series, time, value, _, probability in forecast.assessment.suspect_values:
        if probability < MIN_NAMED_PROBABILITY and time != forecast.latest_flow_time:
            continue
        if series == "flow_m3s" and time in recorded.times:
            row = recorded.times.get_loc(time)
            if not np.isnan(recorded.level_m[row]) and (forecast.is_flow_rated or find_rated_flows(recorded)[row]):
                series = "level_m"
                value = recorded.level_m[row]
        yield SuspectObservation(series=series, time=time.to_pydatetime(), value=value, probability=probability)


def _find_last_observed_label(forecast: IssuedForecast) -> pd.Timestamp:
    """Rain alone moves the issue time on, so it must not hide that the gauge at the outlet has stopped."""
    recorded = forecast.recorded
    outlet_series = [recorded.flow_m3s, recorded.level_m, recorded.storage_m3]
    is_ungauged = forecast.is_ungauged and not recorded.has_pool
    rows = np.flatnonzero(~np.isnan([recorded.rain_mm] if is_ungauged else outlet_series).all(axis=0))
    return recorded.times[rows[-1] if len(rows) else 0]


def _determine_trend(forecast: IssuedForecast) -> Trend:
    """Return where the median goes from the present value."""
    if is_peak_indeterminate(forecast):
        return "rising"
    if pool := forecast.pool:
        if is_pool_rise_expected(pool):
            return "rising"
        is_falling = np.median(pool.lanes.storage_m3[-1]) < _POOL_FALL_RATIO * pool.initial_storage_m3
        return "falling" if is_falling else "steady"
    present_m3s = forecast.history.flow_m3s[-1]
    if np.isnan(present_m3s) or forecast.is_observation_doubted:
        return "unknown"
    if is_rise_expected(forecast):
        return "rising"
    return "falling" if forecast.members.iloc[-1].median() < _FALL_RATIO * present_m3s else "steady"


def _describe_peak_time_range(forecast: IssuedForecast) -> Message:
    if pool := forecast.pool:
        earliest, _, latest = (round_peak_time(pool, time) for time in get_pool_outlook(pool).peak_time)
    else:
        earliest, _, latest = (
            to_display_time(time, forecast.history.step_h) for time in get_outlook(forecast).peak_time
        )
    return describe_range(describe_short_time(earliest), describe_short_time(latest))


def _build_thresholds(forecast: IssuedForecast) -> Iterator[ColorThreshold]:
    rows = []
    if pool := forecast.pool:
        quantity = "pool_level_m" if pool.reservoir.curve else "storage_million_m3"
        rows += [
            (
                row.Index,
                quantity,
                convert_storage(pool, row.storage_m3),
                describe_limit(pool, row.limit),
                row.passed_now,
            )
            for row in build_pool_stages(pool).itertuples()
        ]
    for row in forecast.stages.itertuples():
        name = describe_stage(row.Index, by_level=is_level_stage(row))
        if is_level_stage(row):
            label = Message("reports.named_level", stage=name, level_m=row.level_m)
            rows.append((row.Index, "level_m", row.level_m, label, row.passed_now))
        else:
            label = Message("reports.named_flow", stage=name, flow_m3s=row.flow_m3s)
            rows.append((row.Index, "flow_m3s", row.flow_m3s, label, row.passed_now))
    for stage, quantity, value, label, is_exceeded in rows:
        values = {"color": STAGE_COLORS[stage], "quantity": quantity, "value": round(float(value), 6)}
        yield ColorThreshold.model_validate(
            values | {"label": LocalizedText.render(label), "is_exceeded": bool(is_exceeded)}
        )


def _build_curve(forecast: IssuedForecast) -> LevelCurve | None:
    """Tabulate the curve from zero to well above the highest member, so that an adjusted peak can be converted."""
    if (pool := forecast.pool) and (curve := pool.reservoir.curve):
        storages_m3 = np.union1d(curve.storage_m3, [0, 2 * max(pool.lanes.peak_storage_m3.max(), *curve.storage_m3)])
        values = storages_m3 / 1e6
        levels_m = pool.reservoir.storage_to_level(storages_m3)
    elif (levels := forecast.levels) and not forecast.pool:
        max_flow_m3s = _CURVE_PEAK_RATIO * max(forecast.peak_m3s.max(), 1)
        rated_m3s = levels.curve.flow_m3s
        values = np.union1d(max_flow_m3s * np.linspace(0, 1, _CURVE_POINT_COUNT) ** 3, rated_m3s)
        values = np.union1d(values, rated_m3s[-1] * np.array(_EXTRAPOLATED_FLOW_RATIOS))
        levels_m = levels.convert_to_level(values)
    else:
        return None
    levels_m, indices = np.unique(np.maximum.accumulate(levels_m.round(4)), return_index=True)
    return LevelCurve(levels_m=levels_m.tolist(), values=values[indices].round(6).tolist())


def _build_fans(forecast: IssuedForecast, rows: slice) -> Iterator[Fan]:
    history = forecast.history
    pool = forecast.pool
    flow_limits = list_stage_limits(forecast, by_level=False) if pool else list_flow_limits(forecast)
    flow_label = Message("figures.inflow_axis" if history.has_pool else "figures.flow_axis")
    fans = [_build_fan("flow_m3s", flow_label, history.flow_m3s[rows], forecast.members.to_numpy(), flow_limits)]
    if pool:
        step_count = len(forecast.members)
        release_m3s = pool.lanes.release_m3s[-step_count:]
        label = Message("workspace.release_axis")
        fans.insert(0, _build_pool_fan(pool, history.storage_m3[rows], step_count))
        fans.append(
            _build_fan(
                "release_m3s", label, history.release_m3s[rows], release_m3s, (), peaks=pool.lanes.peak_release_m3s
            )
        )
    elif levels := forecast.levels:
        limits = list_stage_limits(forecast, by_level=True)
        label = Message("figures.level_axis")
        members_m = levels.members.to_numpy()
        observed_m = history.level_m[rows]
        if np.isnan(observed_m).all():
            observed_m = levels.convert_to_level(history.flow_m3s[rows])
            label = Message("workspace.rated_level_axis")
        fan = _build_fan("level_m", label, observed_m, members_m, limits, present=levels.current_level_m)
        fans.insert(0 if forecast.stages.empty or forecast.stages.by_level.any() else 1, fan)
    so_far = {"flow_m3s": forecast.flow_so_far_m3s, "level_m": forecast.level_so_far_m}
    if pool and pool.later_storage_m3 is not None:
        so_far[fans[0].quantity] = float(convert_storage(pool, pool.later_storage_m3))
    yield from (fan.model_copy(update={"so_far": so_far.get(fan.quantity)}) for fan in fans)


def _build_pool_fan(pool: PoolForecast, observed_m3: np.ndarray, step_count: int) -> Fan:
    has_curve = bool(pool.reservoir.curve)
    return _build_fan(
        "pool_level_m" if has_curve else "storage_million_m3",
        Message("reservoirs.level_axis" if has_curve else "reservoirs.storage_axis"),
        convert_storage(pool, observed_m3),
        convert_storage(pool, pool.lanes.storage_m3[-step_count:]),
        list_pool_limits(pool),
        present=float(convert_storage(pool, pool.initial_storage_m3)),
        peaks=convert_storage(pool, pool.lanes.peak_storage_m3),
    )


def _build_fan(
    quantity: Quantity,
    label: Message,
    observed: np.ndarray,
    members: np.ndarray,
    limits: Iterable[Limit],
    *,
    present: float | None = None,
    peaks: np.ndarray | None = None,
) -> Fan:
    """`members` is (lead, member). By default, `present` is the last observed value, and `peaks` are its maxima."""
    quantiles = compute_sorted_quantiles(np.sort(members), FAN_PERCENTS)
    quantiles = np.insert(quantiles, 0, observed[-1] if present is None else present, axis=0)
    sorted_peaks = np.sort(members.max(axis=0) if peaks is None else peaks)
    q05, q50, q95 = compute_sorted_quantiles(sorted_peaks, (5, 50, 95)).tolist()
    return Fan(
        quantity=quantity,
        label=LocalizedText.render(label),
        observed=to_values(observed),
        quantiles=list(map(to_values, quantiles.T)),
        peak=Interval(q05=q05, q50=q50, q95=q95),
        limits=[
            LimitLine(value=limit.value, label=LocalizedText.render(limit.label), color=limit.color) for limit in limits
        ],
    )
