"""Sentences on the observations that a forecast rejected or doubted, the user's rulings, and rain that was missed."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.suspect_values import MIN_NAMED_PROBABILITY, REJECTION_PROBABILITY, Ruling, SuspectValue
from floodfan.forecasting.forecast import MIN_CASE_FRACTION, IssuedForecast
from floodfan.preprocessing.areal_rain import parse_gauge_name
from floodfan.reports.formatting import describe_probability, format_decimal, join_sentences
from floodfan.reports.summaries.verdict import Caution, WarningCode
from floodfan.utils.formatting import format_flow, to_display_time
from floodfan.utils.messages import Message

_MAX_LINE_COUNT = 4  # of each of rejected values, doubted values and rulings
_RULING_WINDOW_DAYS = 30  # older rulings are only counted
_MIN_RAIN_CHANGE_MM = 0.05


class _Run(NamedTuple):
    """Values of one series that share a sentence, ascending in time."""

    series: str
    times: list[pd.Timestamp]
    values: list[float]
    kind: str  # that of a `SuspectValue`, or the action of a `Ruling`
    probability: float = np.nan  # the highest


def find_suspect_cautions(forecast: IssuedForecast) -> Iterator[Caution]:
    """Yield the warnings on the latest flow, on each run of rejected values, and on an unexplained rise."""
    rejected_runs, _ = _group_suspect_values(forecast)
    if latest := _find_latest_suspect_flow(forecast):
        message = Message(
            "suspects.latest_flow",
            flow_m3s=latest.value,
            time=to_display_time(latest.time, forecast.history.step_h),
            probability=latest.probability,
        )
        yield Caution(WarningCode.OBSERVATION_SUSPECT, message)
    lines = [_describe_rejection(forecast, run) for run in rejected_runs[:_MAX_LINE_COUNT]]
    if omitted_count := _count_omitted_values(rejected_runs):
        lines.append(Message("suspects.more_rejected", count=omitted_count))
    for message in lines:
        yield Caution(WarningCode.OBSERVATION_SUSPECT, message)
    if implied := forecast.implied_rain:
        message = Message(
            "suspects.implied_rain_without_record" if implied.recorded_mm is None else "suspects.implied_rain",
            period=_describe_period(forecast, [implied.first, implied.last]),
            recorded_mm=implied.recorded_mm,
            estimated_mm=implied.estimated_mm,
        )
        yield Caution(WarningCode.UNEXPLAINED_RISE, message)
    elif forecast.has_unexplained_rise and not forecast.is_observation_doubted:
        yield Caution(WarningCode.UNEXPLAINED_RISE, Message("reports.unexplained_rise"))


def describe_doubts_and_rulings(forecast: IssuedForecast) -> Iterator[Message]:
    """Yield the doubted values and the user's rulings. They neither set the status nor withhold an all-clear."""
    _, doubted_runs = _group_suspect_values(forecast)
    for run in doubted_runs[:_MAX_LINE_COUNT]:
        values = _describe_values(forecast, run)
        yield Message("suspects.doubted", values=values, reason=_describe_reason(run))
    if omitted_count := _count_omitted_values(doubted_runs):
        yield Message("suspects.more_doubted", count=omitted_count)

    ruled_runs = _group_rulings(forecast)
    for run in ruled_runs[:_MAX_LINE_COUNT]:
        code = "suspects.accepted_by_user" if run.kind == "accept" else "suspects.rejected_by_user"
        yield Message(code, values=_describe_values(forecast, run))
    if omitted_count := _count_omitted_values(ruled_runs):
        yield Message("suspects.more_rulings", count=omitted_count)


def describe_old_rulings(forecast: IssuedForecast) -> Message | None:
    """Return the number of rulings that are still in effect, but too old to be named."""
    old_count = len(forecast.rulings) - sum(len(run.times) for run in _group_rulings(forecast))
    return Message("suspects.old_rulings", count=old_count, window_days=_RULING_WINDOW_DAYS) if old_count else None


def describe_overruling(forecast: IssuedForecast) -> Message | None:
    """Return the options of the command that overrule quality control, for the latest values that are named."""
    rejected_runs, doubted_runs = _group_suspect_values(forecast)
    runs = [*rejected_runs, *doubted_runs]
    if latest := _find_latest_suspect_flow(forecast):
        runs.insert(0, _Run(latest.series, [latest.time], [latest.value], latest.kind))
    if not runs:
        return None
    run = runs[0]
    labels = (to_display_time(time, forecast.history.step_h) for time in dict.fromkeys((run.times[0], run.times[-1])))
    name = run.series if parse_gauge_name(run.series) else run.series.partition("_")[0]
    return Message("suspects.how_to_overrule", argument=f"{name}@{'..'.join(map(_format_time_argument, labels))}")


def describe_missed_rain(forecast: IssuedForecast) -> Message | None:
    """Return the sentence that follows a headline if the river implies rain in steps that were recorded as 0."""
    if not (implied := forecast.implied_rain):
        return None
    has_outage = implied.recorded_mm is not None or any(
        suspect.series == "rain_mm" and suspect.kind == "missed" and suspect.probability >= MIN_NAMED_PROBABILITY
        for suspect in forecast.assessment.suspect_values
    )
    return Message("suspects.rain_missed") if has_outage else None


def list_rejected_rain_times(forecast: IssuedForecast) -> list[pd.Timestamp]:
    """Return the labels of the areal rain values that quality control rejects."""
    rejected_runs, _ = _group_suspect_values(forecast)
    return [time for run in rejected_runs if run.series == "rain_mm" for time in run.times]


def describe_flow_source(forecast: IssuedForecast) -> Message:
    """Return the subject of a sentence on the last flow, which is either observed or derived from a level."""
    return Message("reports.last_rated_flow") if forecast.is_flow_rated else Message("reports.last_observed_flow")


def _find_latest_suspect_flow(forecast: IssuedForecast) -> SuspectValue | None:
    """Return the latest flow, if any member rejects it and enough others accept it."""
    time = forecast.latest_flow_time
    if time is None or not 0 < forecast.rejection_fraction <= 1 - MIN_CASE_FRACTION:
        return None
    return SuspectValue("flow_m3s", time, forecast.latest_flow_m3s, "wrong", forecast.rejection_fraction)


def _count_omitted_values(runs: Sequence[_Run]) -> int:
    return sum(len(run.times) for run in runs[_MAX_LINE_COUNT:])


def _group_suspect_values(forecast: IssuedForecast) -> tuple[list[_Run], list[_Run]]:
    """Return the runs of rejected values and those of doubted ones, the latest first.

    A doubted latest flow is in neither, since it has its own sentence. So is a doubted zero in a rejected outage.
    """
    latest = _find_latest_suspect_flow(forecast)
    suspects = [
        suspect
        for suspect in forecast.assessment.suspect_values
        if suspect.probability >= MIN_NAMED_PROBABILITY and not (latest and suspect[:2] == latest[:2])
    ]
    rejected = [suspect for suspect in suspects if suspect.probability > REJECTION_PROBABILITY]
    outage_series = {suspect.series for suspect in rejected if _is_gauge_outage(suspect.series, suspect.kind)}
    doubted = [
        suspect
        for suspect in suspects
        if suspect.probability <= REJECTION_PROBABILITY
        and not (suspect.kind == "missed" and suspect.series in outage_series)
    ]
    return _group_runs(rejected, forecast.history.step), _group_runs(doubted, forecast.history.step)


def _group_rulings(forecast: IssuedForecast) -> list[_Run]:
    first_time = forecast.issued - pd.Timedelta(days=_RULING_WINDOW_DAYS)
    return _group_runs([ruling for ruling in forecast.rulings if ruling.time > first_time], forecast.history.step)


def _is_gauge_outage(series: str, kind: str) -> bool:
    return kind == "missed" and parse_gauge_name(series) is not None


def _group_runs(items: Iterable[SuspectValue | Ruling], step: pd.Timedelta) -> list[_Run]:
    """Join consecutive steps, and return the latest run first. A gauge's outage continues through dry steps."""

    def get_key(item: SuspectValue | Ruling) -> tuple[str, str]:
        return item.series, item.action if isinstance(item, Ruling) else item.kind

    runs = []
    for (series, kind), group in groupby(sorted(items, key=lambda item: (get_key(item), item.time)), get_key):
        chunks: list[list[SuspectValue | Ruling]] = []
        for item in group:
            if not chunks or (item.time - chunks[-1][-1].time > step and not _is_gauge_outage(series, kind)):
                chunks.append([])
            chunks[-1].append(item)
        for chunk in chunks:
            probability = max(item.probability if isinstance(item, SuspectValue) else np.nan for item in chunk)
            runs.append(_Run(series, [item.time for item in chunk], [item.value for item in chunk], kind, probability))
    return sorted(runs, key=lambda run: run.times[-1], reverse=True)


def _describe_rejection(forecast: IssuedForecast, run: _Run) -> Message:
    rejection = Message("suspects.rejected", values=_describe_values(forecast, run), reason=_describe_reason(run))
    if not parse_gauge_name(run.series) or run.times[-1] > forecast.issued:  # an unfinished step has no mean yet
        return rejection
    recorded_mm, used_mm = (
        basin.rain_mm[basin.times.isin(run.times)].sum() for basin in (forecast.recorded, forecast.history)
    )
    if abs(used_mm - recorded_mm) >= _MIN_RAIN_CHANGE_MM:
        return join_sentences(rejection, Message("suspects.mean_changed", used_mm=used_mm, recorded_mm=recorded_mm))
    is_unchanged = used_mm == recorded_mm and run.kind == "too_high"
    return join_sentences(rejection, Message("suspects.mean_unchanged") if is_unchanged else None)


def _describe_reason(run: _Run) -> Message:
    probability = describe_probability(run.probability)
    if len(run.times) > 1 and run.probability <= 0.99:
        probability = Message("suspects.up_to", probability=run.probability)
    if parse_gauge_name(run.series):
        return Message(f"suspects.gauge_reason_{run.kind}", probability=probability)
    return Message(f"suspects.river_reason_{run.kind}", probability=probability)


def _describe_values(forecast: IssuedForecast, run: _Run) -> Message:
    """Return the series of `run`, with its values and their period. Rain is given as a total."""
    period = _describe_period(forecast, run.times)
    if run.series in ("flow_m3s", "level_m"):
        format_value = format_flow if run.series == "flow_m3s" else format_decimal
        low, high = map(format_value, (min(run.values), max(run.values)))
        value = low if low == high else Message("reports.range", low=low, high=high)
        return Message("suspects.flow" if run.series == "flow_m3s" else "suspects.level", value=value, period=period)
    rain_mm = round(sum(run.values), 1)
    if gauge := parse_gauge_name(run.series):
        return Message("suspects.gauge_rain", gauge=gauge, rain_mm=rain_mm, period=period)
    return Message("suspects.areal_rain", rain_mm=rain_mm, period=period)


def _describe_period(forecast: IssuedForecast, times: Sequence[pd.Timestamp]) -> Message:
    first, last = (to_display_time(time, forecast.history.step_h) for time in (times[0], times[-1]))
    if first != last:
        return Message("suspects.period", first=first, last=last)
    return Message("suspects.at_time" if isinstance(first, datetime) else "suspects.on_date", time=first)


def _format_time_argument(label: date) -> str:
    return f"{label:%Y-%m-%d %H:%M}" if isinstance(label, datetime) else label.isoformat()
