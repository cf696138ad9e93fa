"""The verdicts on a river system's check, schemes and forecast, and the tables and diagrams of the first two."""

from collections.abc import Iterator
from itertools import combinations
from urllib.parse import quote

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import compute_water_balance
from floodfan.calibration.system_check import CheckedSystem
from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.reports.formatting import (
    describe_list,
    describe_range,
    describe_short_time,
    format_decimal,
    join_sentences,
)
from floodfan.reports.river_system.bulletin import (
    SystemBulletin,
    build_system_bulletin,
    describe_scenario_outcome,
    describe_status,
    label_messages,
    label_station,
    rank_scenario_stations,
)
from floodfan.reports.river_system.diagram import RiverDiagram, StationLabel, build_diagram
from floodfan.reports.summaries.provenance import find_provenance_cautions
from floodfan.reports.summaries.reservoir_forecast import list_input_notes
from floodfan.reports.summaries.scheme import (
    assess_scheme,
    describe_scheme_headline,
    find_convergence_cautions,
    find_scheme_weaknesses,
    summarize_check,
)
from floodfan.reports.summaries.verdict import MessageTable, Verdict, WarningCode
from floodfan.storage.systems import get_station_path
from floodfan.utils.formatting import MISSING_VALUE, format_flow, format_percent
from floodfan.utils.messages import Message

_MAX_LISTED_COUNT = 10  # of the stations, or of the cautions, in a forecast's verdict
_MAX_MATRIX_STATION_COUNT = 12
_MIN_STATED_LOSS_FRACTION = 0.005
_PASSED_CODES = "reports.scheme_passed", "reports.scheme_narrow"


def get_report_link(station: str) -> str:
    return f"./{quote(get_station_path(station))}/report.html"


# The forecast


def summarize_system_forecast(forecast: IssuedSystemForecast) -> Verdict:
    return summarize_system_bulletin(build_system_bulletin(forecast))


def summarize_system_bulletin(bulletin: SystemBulletin) -> Verdict:
    """Return the few lines that concern this cycle. Standing cautions are only counted."""
    first = bulletin.first_forecast
    cautions = [shared for shared in bulletin.other_cautions if not shared.caution.is_standing]
    # The table's column of statuses says as much, and the cause is listed at its own station.
    messages = [shared.message for shared in cautions if shared.caution.code != WarningCode.UPSTREAM_DOUBTFUL]
    messages = [*bulletin.silence_warnings, *bulletin.overrides, *messages]
    details = [
        Message(
            "system_reports.issued",
            name=bulletin.forecast.topology.name,
            time=first.history.get_label(-1),
            horizon_h=bulletin.horizon_h,
        ),
        *bulletin.assumptions,
    ]
    for index, name in list(enumerate(bulletin.scenario_names))[1:]:
        station = rank_scenario_stations(bulletin, index)[0]
        outcome = describe_scenario_outcome(station.forecast)
        details.append(Message("system_reports.scenario_peak", scenario=name, station=station.name, outcome=outcome))
    if (omitted_count := len(bulletin.stations) - _MAX_LISTED_COUNT) > 0:
        details.insert(0, Message("system_reports.more_stations", count=omitted_count))
    if standing_count := len(bulletin.other_cautions) - len(cautions):
        details.append(Message("system_reports.standing_cautions", count=standing_count))
    forecasts = bulletin.forecast.stations
    notes = ((name, note) for name, forecast in forecasts.items() for note in list_input_notes(forecast))
    return Verdict(
        join_sentences(bulletin.stale_warning, bulletin.lead, bulletin.alert.message),
        tuple(details),
        _truncate_messages(messages, "system_reports.more_cautions"),
        _truncate_messages(label_messages(notes, len(forecasts)), "system_reports.more_notes"),
        _build_outlook_table(bulletin),
    )


def _truncate_messages(messages: list[Message], code: str) -> tuple[Message, ...]:
    omitted_count = len(messages) - _MAX_LISTED_COUNT
    return (*messages[:_MAX_LISTED_COUNT], *([Message(code, count=omitted_count)] if omitted_count > 0 else []))


def _build_outlook_table(bulletin: SystemBulletin) -> MessageTable:
    headers = (
        Message("system_reports.heading_station"),
        Message("bulletin.heading_color"),
        Message("system_reports.heading_now"),
        Message("system_reports.heading_peak"),
        Message("reports.interval_90"),
        Message("reports.heading_peak_time"),
        Message("system_reports.heading_status"),
    )
    rows = tuple(
        (
            *(station.name, station.badge, station.peak.present, station.peak.median, station.peak.interval),
            describe_short_time(station.peak.time) if station.peak.time else MISSING_VALUE,
            describe_status(station.status),
        )
        for station in bulletin.stations[:_MAX_LISTED_COUNT]
    )
    return MessageTable(headers, rows)


# The schemes


def summarize_system(system: FittedSystem) -> Verdict:
    schemes = system.schemes
    codes = {station: assess_scheme(scheme).code for station, scheme in schemes.items()}
    unconverged = [station for station, scheme in schemes.items() if not scheme.posterior.converged]
    unproven = [station for station, code in codes.items() if code not in _PASSED_CODES]
    headline = join_sentences(
        Message("system_reports.not_converged", stations=_list_stations(unconverged)) if unconverged else None,
        Message(
            "system_reports.schemes_passed",
            name=system.topology.name,
            passed_count=len(schemes) - len(unproven),
            count=len(schemes),
        ),
        Message("system_reports.schemes_unproven", stations=_list_stations(unproven)) if unproven else None,
    )
    station_cautions = (
        (station, caution)
        for station, scheme in schemes.items()
        for find_cautions in (find_convergence_cautions, find_provenance_cautions, find_scheme_weaknesses)
        for caution in find_cautions(scheme)
    )
    details = [
        *(label_station(station, describe_scheme_headline(scheme)) for station, scheme in schemes.items()),
        *_describe_reaches(system),
    ]
    if len(schemes) > 1:
        correlations = build_correlation_table(system).correlation
        extent = describe_range(format_decimal(correlations.min()), format_decimal(correlations.max()))
        details.append(Message("system_reports.correlation_range", range=extent))
    return Verdict(
        headline,
        tuple(details),
        (*_find_reach_cautions(system), *label_messages(station_cautions, len(schemes))),
        (Message("system_reports.see_station_reports"),),
    )


def _list_stations(stations: list[str]) -> Message:
    return describe_list(stations, _MAX_LISTED_COUNT)


def _describe_travel_time(system: FittedSystem, station: str) -> Message:
    first, *others = system.fitted_reaches[station].reach.layers
    layers = [Message("system_reports.upper_layer", hours=o.travel_time_h, flow_m3s=o.above_m3s) for o in others]
    return Message("reports.clauses", items=[Message("system_reports.hours", hours=first.travel_time_h), *layers])


def _describe_reaches(system: FittedSystem) -> Iterator[Message]:
    for station, below in system.topology.downstream.items():
        reach, source = system.fitted_reaches[station]
        yield join_sentences(
            Message(
                "system_reports.reach",
                station=station,
                below=below,
                time=_describe_travel_time(system, station),
                source=Message(f"system_reports.source_{source}"),
            ),
            Message("system_reports.reach_loss", fraction=reach.loss_fraction)
            if reach.loss_fraction >= _MIN_STATED_LOSS_FRACTION
            else None,
        )


def _find_reach_cautions(system: FittedSystem) -> Iterator[Message]:
    for station, below in system.topology.downstream.items():
        if system.fitted_reaches[station].source == "estimated":
            yield Message("system_reports.reach_estimated", station=station, below=below)


def build_scheme_diagram(system: FittedSystem) -> RiverDiagram:
    labels = {}
    for station, scheme in system.schemes.items():
        text = Message("system_reports.area", area_km2=scheme.record.area_km2)
        fitted = system.fitted_reaches.get(station)
        if fitted:
            text = Message("system_reports.area_and_time", area=text, time=_describe_travel_time(system, station))
        is_estimated = bool(fitted and fitted.source == "estimated")
        is_passed = assess_scheme(scheme).code in _PASSED_CODES
        failure = Message("system_reports.badge_weak" if scheme.trial else "system_reports.badge_untested")
        labels[station] = StationLabel(
            is_reservoir=scheme.record.has_pool,
            color="plain" if is_passed else "doubt",
            badge=Message("system_reports.badge_passed") if is_passed else failure,
            text=text,
            flags=(Message("system_reports.flag_estimated"),) if is_estimated else (),
            is_outflow_uncertain=is_estimated,
            link=get_report_link(station),
        )
    return build_diagram(system.topology, labels)


def build_reach_table(system: FittedSystem) -> MessageTable:
    """Return a row for each layer of each reach."""
    names = "reach", "layer", "travel_time", "lag", "muskingum", "loss", "source"
    rows = tuple(
        (
            f"{row['from']} → {row['to']}",
            format_flow(row["above_m3s"]),
            format_decimal(row["travel_time_h"], 1),
            format_decimal(row["lag_h"], 1),
            f"{row['segments']} × ({row['KE']:.1f}, {row['XE']:.2f})" if row["segments"] else MISSING_VALUE,
            format_percent(row["loss_percent"] / 100),
            Message(f"system_reports.source_{row['source']}"),
        )
        for row in system.reaches.to_dict("records")
    )
    return MessageTable(tuple(Message(f"system_reports.heading_{name}") for name in names), rows)


def build_score_table(system: FittedSystem) -> pd.DataFrame:
    """Return the rows of scores.csv: those of each tested station, after its name."""
    scores = {station: scheme.trial.scores for station, scheme in system.schemes.items() if scheme.trial}
    if not scores:
        return pd.DataFrame(columns=["station", "rain", "lead_h", "subset"])
    return pd.concat(scores, names=["station"]).reset_index("station").reset_index(drop=True)


def build_correlation_table(system: FittedSystem) -> pd.DataFrame:
    """Return a row for each pair of stations."""
    stations = system.error_correlation.index
    matrix = system.error_correlation.to_numpy()
    rows = [(stations[i], stations[j], matrix[i, j]) for i, j in combinations(range(len(stations)), 2)]
    return pd.DataFrame(rows, columns=["station", "other_station", "correlation"])


def build_correlation_matrix(system: FittedSystem) -> MessageTable | None:
    """Return the correlations with a numbered column for each station, or None if those are too many or only one."""
    correlation = system.error_correlation
    if not 1 < len(correlation) <= _MAX_MATRIX_STATION_COUNT:
        return None
    rows = tuple(
        (f"{number}. {station}", *map(format_decimal, values))
        for number, (station, values) in enumerate(correlation.iterrows(), start=1)
    )
    return MessageTable((Message("system_reports.heading_station"), *map(str, range(1, len(rows) + 1))), rows)


# The check


def summarize_system_check(checked: CheckedSystem) -> Verdict:
    verdicts = {station: summarize_check(station_check) for station, station_check in checked.stations.items()}
    refusals = {station: c.refusal_message for station, c in checked.stations.items() if c.refusal_message}
    balance = build_balance_table(checked)
    pairs = [
        *refusals.items(),
        *_find_balance_cautions(balance).items(),
        *((station, caution) for station, verdict in verdicts.items() for caution in verdict.caution_messages),
    ]
    name = checked.topology.name
    if refusals:
        headline = Message("system_reports.check_refused", name=name, stations=_list_stations(list(refusals)))
    else:
        headline = Message("reports.check_with_cautions" if pairs else "reports.check_passed", name=name)
    details = (
        Message("system_reports.station_record", station=station, period=c.basin.period, step_h=c.basin.step_h)
        for station, c in checked.stations.items()
    )
    notes = ((station, note) for station, verdict in verdicts.items() for note in verdict.note_messages)
    return Verdict(
        headline,
        tuple(details),
        tuple(label_messages(pairs, len(verdicts))),
        tuple(label_messages(notes, len(verdicts))),
        _format_balance_table(balance),
    )


def _find_balance_cautions(balance: pd.DataFrame) -> dict[str, Message]:
    """Return a caution for each station that has less water than arrives from upstream."""
    return {
        row.station: Message("system_reports.less_than_upstream", fraction=1 - 1 / row.upstream_fraction)
        for row in balance[balance.upstream_fraction > 1 + _MIN_STATED_LOSS_FRACTION].itertuples()
    }


def build_balance_table(checked: CheckedSystem) -> pd.DataFrame:
    """Return the rows of water_balance.csv. Ratios are of the steps that have rain, flow and the flow from above."""
    local_areas_km2 = {station: station_check.basin.area_km2 for station, station_check in checked.stations.items()}
    total_areas_km2 = checked.topology.accumulate_areas_km2(local_areas_km2)
    rows = []
    for station, station_check in checked.stations.items():
        basin = station_check.basin
        _, outflow_mm, inflow_mm = compute_water_balance(basin)
        rows.append(
            {
                "station": station,
                "local_area_km2": basin.area_km2,
                "total_area_km2": total_areas_km2[station],
                "mean_flow_m3s": pd.Series(basin.flow_m3s).mean(),
                "upstream_fraction": inflow_mm / outflow_mm if basin.inflows and outflow_mm > 0 else np.nan,
                "local_runoff_ratio": station_check.runoff_ratio if outflow_mm > 0 else np.nan,
                "can_be_fitted": not station_check.refusal_message,
            }
        )
    return pd.DataFrame(rows)


def _format_balance_table(balance: pd.DataFrame) -> MessageTable:
    names = "station", "local_area", "total_area", "mean_flow", "upstream_fraction", "runoff_ratio"
    rows = tuple(
        (
            row.station,
            *(MISSING_VALUE if np.isnan(area) else f"{area:,g}" for area in (row.local_area_km2, row.total_area_km2)),
            format_flow(row.mean_flow_m3s),
            format_percent(row.upstream_fraction),
            format_decimal(row.local_runoff_ratio),
        )
        for row in balance.itertuples()
    )
    return MessageTable(tuple(Message(f"system_reports.heading_{name}") for name in names), rows)


def build_check_diagram(checked: CheckedSystem) -> RiverDiagram:
    balance_cautions = _find_balance_cautions(build_balance_table(checked))
    labels = {}
    for station, station_check in checked.stations.items():
        color, code = "plain", "system_reports.badge_usable"
        if station_check.refusal_message:
            color, code = "red", "system_reports.badge_refused"
        elif station in balance_cautions or summarize_check(station_check).caution_messages:
            color, code = "doubt", "system_reports.badge_cautions"
        basin = station_check.basin
        labels[station] = StationLabel(
            basin.has_pool, color, Message(code), basin.period, link=get_report_link(station)
        )
    return build_diagram(checked.topology, labels)
