"""The content of a river system's bulletin: its colour and status, its stations by danger, and their cautions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.reports.formatting import (
    STAGE_COLORS,
    describe_flow_range,
    describe_list,
    describe_pool_state,
    describe_probability,
    describe_range,
    describe_short_time,
    format_decimal,
    join_sentences,
)
from floodfan.reports.river_system.diagram import RiverDiagram, StationLabel, build_diagram
from floodfan.reports.summaries.bulletin import (
    Alert,
    describe_alert_stage,
    describe_lead,
    determine_cycle_alert,
    is_present_level_observed,
    list_cautions,
)
from floodfan.reports.summaries.forecast import (
    assess_forecast,
    build_outlook_row,
    build_release_table,
    build_scenario_table,
    describe_overrides,
    describe_rain_padding,
    describe_scenario_rain,
    describe_stage_in_reach,
    describe_stale_forecast,
    get_horizon_h,
    get_outlook,
    get_peak_label,
    get_stated_rain_mm,
    is_peak_indeterminate,
)
from floodfan.reports.summaries.pool import format_pool_state, round_peak_time
from floodfan.reports.summaries.reservoir_forecast import (
    build_alert_stages,
    describe_advice,
    describe_inflow,
    describe_release_assumption,
    get_pool_outlook,
)
from floodfan.reports.summaries.verdict import (
    LIKELY_PROBABILITY,
    POSSIBLE_PROBABILITY,
    Caution,
    ForecastStatus,
    MessageTable,
    WarningCode,
)
from floodfan.utils.formatting import MISSING_VALUE
from floodfan.utils.messages import Message

SILENCE_CODES = "systems.upstream_silent", "systems.release_silent"

_MAX_LISTED_STATION_COUNT = 8
_SEVERITIES = {color: index for index, color in enumerate(STAGE_COLORS.values(), start=1)}


class Peak(NamedTuple):
    """A station's main quantity: a reservoir's pool, or else its level, or else its flow."""

    present: Message
    median: Message
    interval: Message | str
    time: date | None  # None if the peak cannot be told


@dataclass(frozen=True, eq=False)
class StationOutlook:
    name: str
    forecast: IssuedForecast
    alert: Alert
    status: ForecastStatus
    peak: Peak
    has_stages: bool
    limit: Message  # the warning stage, or without stages the lowest threshold
    probability: float  # of exceeding `limit`; NaN if that is a level with no rating
    is_exceeded: bool  # now
    risk: tuple[float, ...]  # orders the stations
    silence_h: float  # for which the stations below have had no observation of its outflow

    @property
    def badge(self) -> Message:
        if self.alert.color == "doubt" and not self.has_stages and self.status.value == "ok":
            return Message("system_reports.badge_no_stages")
        return Message(f"system_reports.badge_{self.alert.color}")

    @property
    def flags(self) -> tuple[Message, ...]:
        flags = [Message("system_reports.flag_silent", age_h=self.silence_h)] if self.silence_h else []
        return (*flags, *([] if self.status.value == "ok" else [describe_status(self.status)]))

    @property
    def outcome(self) -> Message | str:
        if self.is_exceeded:
            return Message("bulletin.exceeded")
        is_unknown = np.isnan(self.probability) or (self.peak.time is None and self.probability < POSSIBLE_PROBABILITY)
        return Message("reports.unknown") if is_unknown else describe_probability(self.probability)


class SharedCaution(NamedTuple):
    """A caution, and all stations that have it."""

    caution: Caution
    stations: tuple[str, ...]
    message: Message  # with those stations
    bulletin_message: Message


@dataclass(frozen=True, eq=False)
class SystemBulletin:
    forecast: IssuedSystemForecast
    stations: Sequence[StationOutlook]  # the most dangerous first
    cautions: Sequence[SharedCaution]  # warnings in the order of their codes, and then the others

    @property
    def status(self) -> ForecastStatus:
        return ForecastStatus.from_cautions(Caution(shared.caution.code, shared.message) for shared in self.cautions)

    @property
    def first_forecast(self) -> IssuedForecast:
        return self.stations[0].forecast

    @property
    def stale_warning(self) -> Message | None:
        return describe_stale_forecast(self.first_forecast)

    @property
    def horizon_h(self) -> float:
        return get_horizon_h(self.first_forecast)

    @property
    def lead(self) -> Message:
        return label_station(self.stations[0].name, describe_lead(self.first_forecast))

    @property
    def alert(self) -> Alert:
        """The most severe colour. It is an all-clear only if that of every station is one."""
        first = self.stations[0]
        qualifications = list(self._qualify_alert())
        if first.alert.color in _SEVERITIES:
            return first.alert._replace(qualifications=(*first.alert.qualifications, *qualifications))
        if all(station.alert.color == "plain" for station in self.stations):
            statements = {station.alert.statement for station in self.stations}
            statement = statements.pop() if len(statements) == 1 else Message("bulletin.conditional_all_clear")
            return Alert("plain", statement)
        has_stages = any(station.has_stages for station in self.stations)
        statement = Message("system_reports.no_all_clear" if has_stages else "system_reports.no_stages")
        return Alert("doubt", statement, tuple(qualifications))

    def _qualify_alert(self) -> Iterator[Message]:
        others = [
            Message("system_reports.station_with", name=station.name, value=station.badge)
            for station in self.stations[1:]
            if station.alert.color in _SEVERITIES
        ]
        if others:
            yield Message("system_reports.other_colors", stations=describe_list(others, _MAX_LISTED_STATION_COUNT))
        # These have a reason of their own for no all-clear, which no caution states.
        yield from label_messages(
            (
                (station.name, station.alert.statement)
                for station in self.stations
                if station.alert.statement.code in ("bulletin.other_scenario_alert", "suspects.color_reached_if_right")
                and station.alert.color == "doubt"
            ),
            len(self.stations),
        )
        if indeterminate := [station.name for station in self.stations[1:] if station.peak.time is None]:
            names = describe_list(indeterminate, _MAX_LISTED_STATION_COUNT)
            yield Message("system_reports.peaks_indeterminate", stations=names)
        without_stages = [station for station in self.stations if not station.has_stages]
        if 0 < len(without_stages) < len(self.stations):
            names = describe_list([station.name for station in without_stages], _MAX_LISTED_STATION_COUNT)
            yield Message("system_reports.some_without_stages", stations=names)
        at_risk = [
            Message("system_reports.station_with", name=station.name, value=station.outcome)
            for station in without_stages
            if station.is_exceeded or station.probability >= POSSIBLE_PROBABILITY
        ]
        if at_risk:
            yield Message("system_reports.above_threshold", stations=describe_list(at_risk, _MAX_LISTED_STATION_COUNT))
        if doubtful_count := sum(station.status.value == "doubtful" for station in self.stations):
            yield Message("system_reports.doubtful_count", count=doubtful_count, total_count=len(self.stations))

    @property
    def silence_warnings(self) -> list[Message]:
        return [shared.message for shared in self.cautions if shared.caution.message.code in SILENCE_CODES]

    @property
    def other_cautions(self) -> list[SharedCaution]:
        """Those that are not shown above the diagram."""
        return [
            shared
            for shared in self.cautions
            if shared.caution.message.code not in SILENCE_CODES and shared.caution.code != WarningCode.STALE_DATA
        ]

    @property
    def diagram(self) -> RiverDiagram:
        labels = {
            station.name: StationLabel(
                is_reservoir=station.forecast.history.has_pool,
                color=station.alert.color,
                badge=station.badge,
                text=describe_peak(station.peak),
                flags=station.flags,
                is_outflow_uncertain=bool(station.silence_h),
            )
            for station in self.stations
        }
        return build_diagram(self.forecast.topology, labels)

    @property
    def assumptions(self) -> list[Message]:
        """The rain, and each reservoir's release."""
        forecasts = self.forecast.stations
        rains = {
            kind: _describe_rain([forecast for forecast in forecasts.values() if forecast.rain == kind])
            for kind in {forecast.rain for forecast in forecasts.values()}
        }
        pairs = [(name, rains[forecast.rain]) for name, forecast in forecasts.items()]
        pairs += [(name, note) for name, forecast in forecasts.items() if (note := describe_rain_padding(forecast))]
        for name, forecast in forecasts.items():
            if pool := forecast.pool:
                pairs += [
                    (name, message) for message in (describe_release_assumption(forecast, pool), *describe_advice(pool))
                ]
        return label_messages(pairs, len(forecasts))

    @property
    def threshold_meanings(self) -> list[Message]:
        """What the thresholds are that stand in for the warning stages of stations that have none."""
        thresholds = (station.forecast.thresholds_m3s for station in self.stations if not station.has_stages)
        meanings = (meanings[min(meanings)] or Message("system_reports.threshold_given") for meanings in thresholds)
        return list(dict.fromkeys(meanings))

    @property
    def overrides(self) -> list[Message]:
        forecasts = self.forecast.stations
        pairs = ((name, message) for name, forecast in forecasts.items() for message in describe_overrides(forecast))
        return label_messages(pairs, len(forecasts))

    @property
    def scenario_names(self) -> list[Message]:
        """A numbered name for each assumption of rain, or none if there is only one."""
        names = []
        by_station = (list_rain_scenarios(station.forecast) for station in self.stations)
        for number, scenarios in enumerate(zip(*by_station, strict=True), start=1):
            name, *other_names = map(describe_scenario_rain, scenarios)
            if any(str(other_name) != str(name) for other_name in other_names):
                name = Message("system_reports.rain_by_station", totals=_describe_rain_totals(scenarios, 0.5))
            names.append(Message("reports.numbered_scenario", number=number, name=name))
        return names if len(names) > 1 else []

    @property
    def scenario_table(self) -> MessageTable | None:
        if not (names := self.scenario_names):
            return None
        rows: tuple[tuple[Message | str, ...], ...] = tuple(
            (station.name, *map(describe_scenario_outcome, list_rain_scenarios(station.forecast)))
            for station in self.stations
        )
        return MessageTable((Message("system_reports.heading_station"), *names), rows)

    @property
    def plan_tables(self) -> list[tuple[str, MessageTable]]:
        """Each station's alternative releases, and its alternative plans of an inflow from outside the system."""
        tables = []
        for station in self.stations:
            forecast = station.forecast
            inflow_table = build_scenario_table(forecast) if forecast.request.other_inflows else None
            tables += [(station.name, table) for table in (build_release_table(forecast), inflow_table) if table]
        return tables

    def build_station_table(self) -> pd.DataFrame:
        """Return the rows of stations.csv, the most dangerous first."""
        rows = [
            {
                "station": station.name,
                "color": station.alert.color,
                "silence_h": station.silence_h,
                "current_flow_m3s": station.forecast.history.flow_m3s[-1],
                **build_outlook_row(station.forecast, include_thresholds=False),
                "threshold_m3s": (threshold_m3s := min(station.forecast.thresholds_m3s)),
                "chance_threshold": station.forecast.chance_above(threshold_m3s),
            }
            for station in self.stations
        ]
        table = pd.DataFrame(rows)
        first_columns = ["station", "color", "status", "warning_codes"]
        return table[[*first_columns, *table.columns.drop(first_columns)]]


def build_system_bulletin(forecast: IssuedSystemForecast) -> SystemBulletin:
    silences_h = {
        doubt.station: doubt.silence_h
        for below in forecast.stations.values()
        for doubt in below.request.upstream_doubts
    }
    stations = [
        build_station_outlook(name, station_forecast, silences_h.get(name, 0.0))
        for name, station_forecast in forecast.stations.items()
    ]
    stations.sort(key=lambda station: station.risk, reverse=True)
    return SystemBulletin(forecast, stations, _share_cautions(stations))


def build_station_outlook(name: str, forecast: IssuedForecast, silence_h: float) -> StationOutlook:
    alert = determine_cycle_alert(forecast)
    stages = build_alert_stages(forecast)
    if stages.empty:
        threshold_m3s = min(forecast.thresholds_m3s)
        limit = describe_inflow(forecast, Message("system_reports.threshold", flow_m3s=threshold_m3s))
        probability = forecast.chance_above(threshold_m3s)
        is_exceeded = bool(np.fmax(forecast.history.flow_m3s[-1], forecast.flow_so_far_m3s or 0) > threshold_m3s)
        probability_sum = max(probability, is_exceeded)
    else:
        stage = "warning" if "warning" in stages.index else stages.index[0]
        limit = describe_alert_stage(forecast, stage)
        probability = float(stages.chance[stage])
        is_exceeded = bool(stages.passed_now[stage])
        probability_sum = np.fmax(stages.chance.astype(float), stages.passed_now.astype(float)).sum()
    if forecast.is_later_state_higher and probability < LIKELY_PROBABILITY:
        probability = np.nan
    annual_peak_m3s = forecast.scheme.reference_record.median_annual_peak_m3s
    relative_peak = get_outlook(forecast).peak_m3s.q50 / max(annual_peak_m3s, 1e-9)
    return StationOutlook(
        name=name,
        forecast=forecast,
        alert=alert,
        status=assess_forecast(forecast),
        peak=_build_peak(forecast),
        has_stages=not stages.empty,
        limit=limit,
        probability=probability,
        is_exceeded=is_exceeded,
        risk=(_SEVERITIES.get(alert.color, 0), is_peak_indeterminate(forecast), probability_sum, relative_peak),
        silence_h=silence_h,
    )


def _build_peak(forecast: IssuedForecast) -> Peak:
    outlook = get_outlook(forecast)
    time: date = get_peak_label(forecast, outlook)
    if pool := forecast.pool:
        pool_outlook = get_pool_outlook(pool)
        low, _, high = (format_pool_state(pool.reservoir, value) for value in pool_outlook.peak_storage_m3)
        present = describe_pool_state(pool.reservoir, pool.present_storage_m3)
        if forecast.pool_age_h and pool.later_storage_m3 is None:
            present = Message("system_reports.estimated", value=present)
        median = describe_pool_state(pool.reservoir, pool_outlook.peak_storage_m3.q50)
        interval = describe_range(low, high)
        time = round_peak_time(pool, pool_outlook.peak_time.q50)
    elif forecast.levels and (forecast.stages.empty or forecast.stages.by_level.any()):
        low_m, median_m, high_m = outlook.peak_level_m
        current_m = forecast.level_so_far_m or forecast.levels.current_level_m
        level = Message("reports.level", level_m=current_m)
        if not is_present_level_observed(forecast):
            level = Message("system_reports.estimated", value=level)
        present = _describe_present(forecast, current_m, level)
        median = Message("reports.level", level_m=median_m)
        interval = describe_range(format_decimal(low_m), format_decimal(high_m))
    else:
        low_m3s, median_m3s, high_m3s = outlook.peak_m3s
        current_m3s = forecast.flow_so_far_m3s or forecast.history.flow_m3s[-1]
        present = _describe_present(forecast, current_m3s, Message("reports.flow", flow_m3s=current_m3s))
        median = describe_inflow(forecast, Message("reports.flow", flow_m3s=median_m3s))
        interval = describe_flow_range(low_m3s, high_m3s)
    if is_peak_indeterminate(forecast):
        return Peak(present, Message("system_reports.peak_indeterminate"), MISSING_VALUE, None)
    return Peak(present, median, interval, time)


def _describe_present(forecast: IssuedForecast, value: float, text: Message) -> Message:
    if np.isnan(value):
        return Message("labels.value_rejected" if forecast.is_current_flow_rejected else "system_reports.unobserved")
    return Message("suspects.value_in_doubt", value=text) if forecast.is_observation_doubted else text


def describe_peak(peak: Peak) -> Message:
    if peak.time is None:
        return Message("system_reports.peak_without_time", value=peak.median)
    return Message("system_reports.peak_at", value=peak.median, time=describe_short_time(peak.time))


def describe_status(status: ForecastStatus) -> Message:
    return Message(f"system_reports.status_{status.value}")


def list_rain_scenarios(forecast: IssuedForecast) -> Sequence[IssuedForecast]:
    return (forecast, *forecast.others)[: len(forecast.request.rain_assumptions)]


def describe_scenario_outcome(forecast: IssuedForecast) -> Message:
    """Return the median peak, with the colour in reach if there is one."""
    median = _build_peak(forecast).median
    color = describe_stage_in_reach(forecast)
    return median if color == MISSING_VALUE else Message("system_reports.station_with", name=median, value=color)


def rank_scenario_stations(bulletin: SystemBulletin, index: int) -> list[StationOutlook]:
    """Return the stations under the rain scenario at `index`, the most dangerous first."""
    stations = (build_station_outlook(s.name, list_rain_scenarios(s.forecast)[index], 0) for s in bulletin.stations)
    return sorted(stations, key=lambda station: station.risk, reverse=True)


def _describe_rain(forecasts: Sequence[IssuedForecast]) -> Message:
    """Return one sentence for `forecasts`, which have the same kind of rain."""
    if forecasts[0].rain == "none":
        return Message("reports.rain_none")
    medians, highs = (_describe_rain_totals(forecasts, quantile) for quantile in (0.5, 0.95))
    is_continued = any(forecast.rain_assumption.table_member_count for forecast in forecasts)
    message = Message(f"system_reports.assumed_rain_{forecasts[0].rain}", medians=medians, highs=highs)
    return join_sentences(message, Message("system_reports.rain_continued")) if is_continued else message


def _describe_rain_totals(forecasts: Sequence[IssuedForecast], quantile: float) -> Message:
    totals_mm = [np.quantile(get_stated_rain_mm(forecast).to_numpy().sum(0), quantile) for forecast in forecasts]
    return describe_range(f"{min(totals_mm):.0f}", f"{max(totals_mm):.0f}")


def _share_cautions(stations: Sequence[StationOutlook]) -> list[SharedCaution]:
    """Merge equal cautions. One is a warning if it is at any station, as a silent gauge may be at only some."""
    cautions: dict[Message, Caution] = {}
    names: dict[Message, dict[str, None]] = defaultdict(dict)
    for station in stations:
        for caution in (*station.status.warnings, *list_cautions(station.forecast)):
            key = (caution.bulletin_message if caution.is_standing else None) or caution.message
            names[key][station.name] = None
            if key not in cautions or (caution.code and not cautions[key].code):
                cautions[key] = caution
    shared = [
        SharedCaution(
            caution,
            tuple(names[key]),
            _label_stations(list(names[key]), key, len(stations)),
            _label_stations(list(names[key]), caution.bulletin_message or key, len(stations)),
        )
        for key, caution in cautions.items()
    ]
    codes: list[Any] = [*WarningCode, None]
    return sorted(shared, key=lambda entry: (codes.index(entry.caution.code), entry.caution.is_standing))


def label_station(station: Message | str, message: Message) -> Message:
    return Message("system_reports.at_station", station=station, text=message)


def label_messages(pairs: Iterable[tuple[str, Message]], station_count: int) -> list[Message]:
    """Return each distinct message of the (station, message) `pairs`, after its stations unless those are all."""
    stations: dict[Message, list[str]] = defaultdict(list)
    for station, message in dict.fromkeys(pairs):
        stations[message].append(station)
    return [_label_stations(names, message, station_count) for message, names in stations.items()]


def _label_stations(names: Sequence[str], message: Message, station_count: int) -> Message:
    if len(names) == station_count:
        return message
    return label_station(describe_list(names, _MAX_LISTED_STATION_COUNT), message)
