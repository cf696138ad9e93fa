"""Critical rainfall for readers: its tables, its assumptions and limits, and the bulletin's sentence."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.forecasting.critical_rainfall import (
    DEFAULT_DURATIONS_H,
    FAR_BEYOND_RECORD_RATIO,
    RainStatus,
    Threshold,
    list_default_step_counts,
)
from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.storm_search import compute_max_rain_mm
from floodfan.reports.formatting import describe_duration, describe_stage, join_sentences
from floodfan.reports.summaries.forecast import is_peak_indeterminate
from floodfan.reports.summaries.provenance import find_provenance_cautions
from floodfan.reports.summaries.scheme import find_convergence_cautions, find_scheme_weaknesses
from floodfan.reports.summaries.verdict import MessageTable, Verdict
from floodfan.utils.formatting import MISSING_VALUE
from floodfan.utils.messages import Message

_HEADLINE_WETNESS_PERCENT = 80
_MIN_WHOLE_MM = 10  # less rain is shown with a decimal
_MARKS = {RainStatus.BEYOND_RECORD: "*", RainStatus.FAR_BEYOND_RECORD: "**"}
_BEYOND_RECORD = RainStatus.BEYOND_RECORD, RainStatus.FAR_BEYOND_RECORD


class RainTable(NamedTuple):
    """A table of critical rainfall, with a column for each duration."""

    title: Message
    table: MessageTable
    notes: tuple[Message, ...]  # how to read its cells


def summarize_critical_rainfall(study: CriticalRainfallStudy) -> Verdict:
    """Return one row of the table as the headline, the assumptions as the details, and the limits as the cautions."""
    table = study.table
    wetness_percent = table.wetness_percent[(table.wetness_percent - _HEADLINE_WETNESS_PERCENT).abs().idxmin()]
    rows = table[table.wetness_percent == wetness_percent]
    headline = _describe_next_threshold(study.thresholds, rows) or Message("critical_rainfall.no_threshold_left")
    return Verdict(
        Message("critical_rainfall.headline", wetness=wetness_percent / 100, text=headline),
        tuple(_describe_study_assumptions(study)),
        tuple(_find_study_cautions(study)),
    )


def build_wetness_tables(study: CriticalRainfallStudy) -> list[RainTable]:
    """Return a table for each of `study.thresholds`, with a row for each soil wetness."""
    tables = []
    for threshold, rows in zip(study.thresholds, split_by_threshold(study.table, study.thresholds), strict=True):
        groups = [(f"{percent:g}%", group) for percent, group in rows.groupby("wetness_percent")]
        title = describe_threshold(threshold)
        if threshold.level_m is not None and threshold.flow_m3s is not None:
            title = Message("critical_rainfall.level_with_flow", threshold=title, flow_m3s=threshold.flow_m3s)
        table = _build_message_table(Message("critical_rainfall.heading_wetness"), groups)
        tables.append(RainTable(title, table, tuple(_explain_cells(rows))))
    return tables


def build_current_table(forecast: IssuedForecast) -> RainTable | None:
    """Return the critical rainfall of `forecast`, with a row for each threshold, or None below other stations."""
    if forecast.history.has_system_inflow:
        return None
    table = forecast.critical_rainfall
    thresholds = forecast.critical_thresholds
    groups = list(zip(map(describe_threshold, thresholds), split_by_threshold(table, thresholds), strict=True))
    return RainTable(
        Message("critical_rainfall.current_title"),
        _build_message_table(Message("critical_rainfall.heading_threshold"), groups),
        (*_explain_cells(table), *_describe_current_assumptions(forecast, table)),
    )


def describe_current_critical_rainfall(forecast: IssuedForecast) -> Message | None:
    """Return the bulletin's sentence, or None if no threshold is left or the forecast misses the current rise."""
    if is_peak_indeterminate(forecast) or forecast.history.has_system_inflow:
        return None
    text = _describe_next_threshold(forecast.critical_thresholds, forecast.critical_rainfall)
    if text is None:
        return None
    return join_sentences(Message("critical_rainfall.from_issue", text=text), _describe_rain_so_far(forecast))


def describe_threshold(threshold: Threshold) -> Message:
    if threshold.level_m is None:
        value = Message("reports.exact_flow", flow_m3s=threshold.flow_m3s)
    else:
        value = Message("reports.level", level_m=threshold.level_m)
    if threshold.stage:
        stage = describe_stage(threshold.stage, by_level=threshold.level_m is not None)
        return Message("critical_rainfall.stage", stage=stage, value=value)
    if threshold.meaning:
        return Message("reports.default_threshold", flow_m3s=threshold.flow_m3s, meaning=threshold.meaning)
    return value


def split_by_threshold(table: pd.DataFrame, thresholds: tuple[Threshold, ...]) -> list[pd.DataFrame]:
    """Return the consecutive rows of `table` that belong to each of `thresholds`."""
    return [table.iloc[indices] for indices in np.split(np.arange(len(table)), len(thresholds))]


def _describe_next_threshold(thresholds: tuple[Threshold, ...], table: pd.DataFrame) -> Message | None:
    """Describe the first threshold that needs rain, at the highest probability. `near_warning` comes last."""
    pairs = zip(thresholds, split_by_threshold(table, thresholds), strict=True)
    candidates = [
        (threshold, rows)
        for threshold, rows in pairs
        if threshold.flow_m3s is not None and (rows.rain_mm[rows.chance == rows.chance.max()] != 0).all()
    ]
    if not candidates:
        return None
    threshold, rows = min(candidates, key=lambda candidate: candidate[0].stage == "near_warning")
    rainless_chance = rows.chance[rows.rain_mm == 0].max()
    rows = rows[rows.chance == rows.chance.max()]
    *others, last = [
        Message("critical_rainfall.storm", rain=_format_rain(row), duration_h=row.duration_h)
        for row in rows.itertuples()
    ]
    extrapolated_h = rows.duration_h[rows.status.isin(_BEYOND_RECORD)].tolist()
    return join_sentences(
        Message(
            "critical_rainfall.storms",
            threshold=describe_threshold(threshold),
            probability=rows.chance.iloc[0],
            storms=Message("critical_rainfall.alternatives", others=others, last=last) if others else last,
        ),
        Message("critical_rainfall.some_beyond_record", durations_h=extrapolated_h) if extrapolated_h else None,
        Message("critical_rainfall.chance_without_rain", probability=rainless_chance) if rainless_chance > 0 else None,
    )


def _build_message_table(heading: Message, groups: list[tuple[Any, pd.DataFrame]]) -> MessageTable:
    """Return a row for each named group, whose cells hold every probability, and a row of the record's rain."""
    record_mm = groups[0][1].groupby("duration_h").record_rain_mm.first()
    rows = [(name, *(_format_cell(cell) for _, cell in group.groupby("duration_h"))) for name, group in groups]
    rows.append((Message("critical_rainfall.record_row"), *(f"{rain_mm:.0f}" for rain_mm in record_mm)))
    return MessageTable((heading, *map(describe_duration, record_mm.index)), tuple(rows))


def _format_cell(rows: pd.DataFrame) -> Message | str:
    if (rows.status == RainStatus.ALREADY_EXCEEDED).all():
        return Message("critical_rainfall.exceeded")
    if (rows.status == RainStatus.NO_RATING).all():
        return MISSING_VALUE
    return " / ".join(_format_rain(row) + _MARKS.get(row.status, "") for row in rows.itertuples())


def _format_rain(row: Any) -> str:
    """Round down, so that a printed value never warns later than the computed one."""
    if row.status == RainStatus.NOT_REACHED:
        return f">{compute_max_rain_mm(1, row.duration_h):.0f}"
    return f"{row.rain_mm:g}" if row.rain_mm < _MIN_WHOLE_MM else str(math.floor(row.rain_mm))


def _explain_cells(table: pd.DataFrame) -> Iterator[Message]:
    probabilities = " / ".join(f"{100 * probability:g}%" for probability in table.chance.unique())
    sentences = [Message("critical_rainfall.cells", probabilities=probabilities)]
    for status in table.status.drop_duplicates().sort_values():
        if status not in (RainStatus.WITHIN_RECORD, RainStatus.ALREADY_EXCEEDED):
            sentences.append(Message(f"critical_rainfall.status_{status}", ratio=FAR_BEYOND_RECORD_RATIO))
    yield join_sentences(*sentences)


def _describe_storms(table: pd.DataFrame, step_h: float) -> Iterator[Message]:
    yield Message("critical_rainfall.uniform_storm", horizon_h=table.horizon_h.max())
    resolved_h = np.multiply(list_default_step_counts(step_h), step_h).round(4)
    if omitted_h := [duration_h for duration_h in DEFAULT_DURATIONS_H if duration_h not in resolved_h]:
        yield Message("critical_rainfall.durations_omitted", step_h=step_h, durations_h=omitted_h)


def _describe_rain_so_far(forecast: IssuedForecast) -> Message | None:
    rain_mm = forecast.request.rain_so_far_mm
    return Message("critical_rainfall.rain_so_far", rain_mm=rain_mm) if rain_mm else None


def _describe_current_assumptions(forecast: IssuedForecast, table: pd.DataFrame) -> Iterator[Message]:
    if is_peak_indeterminate(forecast):
        yield Message("critical_rainfall.peak_indeterminate")
    soil_moisture = forecast.request.relative_soil_moisture
    yield join_sentences(
        Message(
            "critical_rainfall.current_state",
            time=forecast.history.get_label(-1),
            wetness=forecast.own_wetness if soil_moisture is None else soil_moisture,
        ),
        _describe_rain_so_far(forecast),
    )
    yield from _describe_storms(table, forecast.history.step_h)
    if forecast.scheme.has_snow:
        yield Message("critical_rainfall.current_snow")
    if forecast.history.step_h == 24:
        yield Message("critical_rainfall.daily_step")


def _describe_study_assumptions(study: CriticalRainfallStudy) -> Iterator[Message]:
    history = study.reference.history
    yield Message("critical_rainfall.usage")
    code = "critical_rainfall.simulated_flow" if np.isnan(history.flow_m3s[-1]) else "reports.flow"
    flow = Message(code, flow_m3s=study.initial_flow_m3s)
    yield Message("critical_rainfall.reference_state", time=history.get_label(-1), flow=flow)
    yield from _describe_storms(study.table, history.step_h)
    if study.scheme.has_snow:
        yield Message("critical_rainfall.reference_snow")
    if history.inflows:
        yield Message("critical_rainfall.reference_inflow", flow_m3s=history.filled_upstream_m3s[-1].sum())
    if study.rating and not np.isnan(study.rating.scatter_m):
        yield Message("bulletin.fitted_rating")


def _find_study_cautions(study: CriticalRainfallStudy) -> Iterator[Message]:
    scheme = study.scheme
    yield from find_convergence_cautions(scheme)
    yield from find_provenance_cautions(scheme)
    yield from find_scheme_weaknesses(scheme)
    if scheme.record.step_h == 24:
        yield Message("critical_rainfall.daily_step")
    if any(threshold.meaning for threshold in study.thresholds):
        yield Message("critical_rainfall.default_thresholds")
    max_flow_m3s = np.nanmax(scheme.reference_record.flow_m3s)
    stated = [threshold for threshold in study.thresholds if threshold.flow_m3s and not threshold.meaning]
    if untested := [describe_threshold(threshold) for threshold in stated if (threshold.flow_m3s or 0) > max_flow_m3s]:
        code = "critical_rainfall.simulated_flow" if scheme.forecaster.is_short else "reports.flow"
        flow = Message(code, flow_m3s=max_flow_m3s)
        yield Message("critical_rainfall.flow_beyond_record", thresholds=untested, flow=flow)
    if study.rating:
        top_m = study.rating.curve.level_m[-1]
        if any(threshold.level_m is not None and threshold.level_m > top_m for threshold in stated):
            yield Message("critical_rainfall.rating_extrapolated", level_m=top_m)
