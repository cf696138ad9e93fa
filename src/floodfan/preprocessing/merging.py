"""Check the raw series of all sources against physical limits, and merge them into `Observations`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig, DuplicatePolicy
from floodfan.domain.observations import (
    EMPTY_SPANS,
    NON_NEGATIVE_KINDS,
    Observations,
    ObservedSeries,
    RawSeries,
    SourceData,
    Spans,
    concatenate_spans,
)
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeAxis, Timeline, from_epoch_s
from floodfan.domain.variables import POOL_STATE_KINDS
from floodfan.preprocessing.intervals import TimedSeries, build_intervals, drop_sorted_duplicates, round_to_minute_s
from floodfan.preprocessing.resampling import build_grid
from floodfan.utils.messages import Message
from floodfan.utils.units import compute_m3s_per_mm

# The envelope of the world's record rainfalls: depth = coefficient × hours ** exponent.
_RAIN_ENVELOPE_COEFFICIENT_MM = 422
_RAIN_ENVELOPE_EXPONENT = 0.475
_MIN_AIR_TEMPERATURE_C = -90
_MAX_AIR_TEMPERATURE_C = 60
_MAX_HOURLY_PET_MM = 10  # the limit grows with the square root of the duration, and is at least 1 mm an hour
_MAX_DEW_MM = 1.0
_MAX_ROUNDING_ERROR = 1e-3  # as left by differencing a year's accumulated rain in single precision
_MAX_NEGATIVE_FLOW_FRACTION = 0.05
# A reservoir's inflow is back-calculated from its level, whose noise can make it negative.
_BACK_CALCULATED_HEADER = re.compile(r"inq|inflow|入库", re.IGNORECASE)
_MIN_COUNT_TO_BOUND_NOISE = 100

_MIN_ISOLATION_S = 300 * DAY_S
_MAX_ISOLATED_ROW_COUNT = 3
_MAX_SPACING_S = 20 * 365 * DAY_S
_MAX_IMPLIED_DRY_S = 60 * DAY_S  # a longer time with no row stays missing


def build_observations(
    name: str,
    config: BasinConfig,
    data: SourceData,
    fitted: Timeline | None,
    *,
    for_model: bool,
    known_durations_s: Mapping[str, int] | None = None,
) -> Observations:
    """Return the numeric series of `data` as one series for each column of the clean table.

    Args:
        name: of the record.
        fitted: the record that `data` updates, if any.
        for_model: False for level rules, which need only the rain to be within physical limits.
        known_durations_s: as for `build_intervals`.
    """
    numeric_series = [raw for raw in data.series if not raw.is_text]
    extent_kinds = "rain", "flow", "level", *POOL_STATE_KINDS
    _validate_years([raw for raw in numeric_series if raw.variable.kind in extent_kinds] or numeric_series)
    axis, timed_series = build_intervals(name, numeric_series, config, fitted, known_durations_s, needs_rain=for_model)

    notes = list(data.notes)
    if fitted and fitted.utc_offset_h is None and axis.utc_offset_s is not None:
        notes.append(Message("records.assumed_fitted_clock", offset_h=axis.utc_offset_s / HOUR_S))
    series = _merge_by_column(name, timed_series, axis, config, notes, for_model=for_model)
    for column, count in data.missing_code_counts.items():
        if count:
            notes.append(Message("records.missing_codes", count=count, column=column))
    if data.unused_columns:
        notes.append(Message("records.unused_columns", columns=list(dict.fromkeys(data.unused_columns))))

    if not fitted and not config.daily_stamp and any(map(_is_end_stamped_daily_rain, timed_series)):
        config = config.override_with(BasinConfig(daily_stamp="end"))
    return Observations(
        name,
        config.drop_source_settings(),
        axis,
        series,
        tuple(notes),
        stated_name=data.settings["name"],
        stated_code=data.settings["station_code"],
        events=_find_events(data.series, axis),
        has_event_column=any(raw.variable.kind == "event" and raw.column for raw in data.series),
    )


def compute_rain_envelope_mm(hours: np.ndarray) -> np.ndarray:
    """Return the envelope of the world's record rainfalls over `hours`. It also bounds any basin's runoff."""
    return _RAIN_ENVELOPE_COEFFICIENT_MM * hours**_RAIN_ENVELOPE_EXPONENT


def enforce_physical_limits(
    series: RawSeries, spans: Spans, area_km2: float | None, notes: list[Message], *, for_model: bool
) -> Spans:
    """Return the `spans` of `series` with numerical noise repaired, or raise `InputError` for an impossible value.

    Args:
        area_km2: bounds the flow; None for no bound.
        notes: receives a message for each repair.
        for_model: False to check only rain and temperature.
    """
    kind = series.variable.kind
    values = spans.values
    if kind in NON_NEGATIVE_KINDS:
        is_rounding_error = (values < 0) & (values > -_MAX_ROUNDING_ERROR)
        if is_rounding_error.any():
            values = np.where(is_rounding_error, 0, values)
    if kind in ("temp", "tmax", "tmin"):
        _validate_air_temperature(series, values)
    elif kind in ("rain", "spread_rain"):
        _validate_range(series, values, spans.lengths_s, 0, compute_rain_envelope_mm, area_km2)
    elif for_model and kind == "pet":
        values = _repair_dew(values, notes)
        _validate_range(series, values, spans.lengths_s, 0, _compute_max_pet_mm, area_km2)
    elif for_model and kind in ("flow", "upstream", "release"):
        values, min_m3s = _repair_negative_flows(series, values, notes)
        compute_max_m3s = partial(_compute_max_flow_m3s, area_km2 if kind == "flow" and area_km2 else np.inf)
        _validate_range(series, values, spans.lengths_s, min_m3s, compute_max_m3s, area_km2)
    return spans._replace(values=values)


def merge_spans(parts: Sequence[tuple[RawSeries, Spans]], policy: DuplicatePolicy) -> Spans:
    """Return the spans of all `parts` sorted, each interval once. A valid value takes precedence over a missing one.

    The spans of each part start with those of its raw series, row for row. `policy` resolves conflicting values.
    """
    spans = concatenate_spans([spans for _, spans in parts]) if len(parts) > 1 else parts[0][1]
    if (spans.starts_s[1:] > spans.starts_s[:-1]).all():
        return spans
    precedence = np.arange(len(spans.values)) * (-1 if policy == "last" else 1)
    order = np.lexsort((precedence, np.isnan(spans.values), spans.ends_s, spans.starts_s))
    spans = spans.take(order)
    is_duplicate = (np.diff(spans.starts_s) == 0) & (np.diff(spans.ends_s) == 0)
    is_conflict = is_duplicate & (abs(np.diff(spans.values)) > 1e-9 * abs(spans.values[1:]))
    if policy == "refuse" and is_conflict.any():
        position = int(is_conflict.argmax())
        first, first_index = _locate_span(parts, order[position])
        second, second_index = _locate_span(parts, order[position + 1])
        problem = Message(
            "records.conflicting_values",
            column=second.column,
            time=from_epoch_s(second.times_s[second_index]),
            value=spans.values[position + 1],
            other_location=first.describe_location(first_index),
            other_value=spans.values[position],
        )
        second.raise_input_error(second_index, problem)
    return spans.take(np.r_[True, ~is_duplicate])


def find_text_step_ends_s(text: RawSeries, axis: TimeAxis) -> np.ndarray:
    """Return the end of the step on `axis` to which each row of a `text` column belongs."""
    times_s = text.times_s
    source_offset_s = text.convention.utc_offset_s
    if source_offset_s is not None and axis.utc_offset_s is not None and (times_s % DAY_S).any():
        times_s = times_s + axis.utc_offset_s - source_offset_s
    if axis.step_s == DAY_S:
        return times_s // DAY_S * DAY_S + axis.day_start_s + DAY_S
    return round_to_minute_s(times_s)


def _validate_years(series: Sequence[RawSeries]) -> None:
    """Reject an isolated timestamp before a grid is allocated, since a mistyped year can span centuries of steps."""
    arrays = [series[0].times_s]
    for raw in series[1:]:
        if not np.array_equal(raw.times_s, arrays[-1]):  # the columns of a table have equal times, so sort those once
            arrays.append(raw.times_s)
    times_s = drop_sorted_duplicates(np.sort(np.concatenate(arrays)))
    spacings_s = np.diff(times_s)
    split_indices = np.flatnonzero(spacings_s > _MIN_ISOLATION_S) + 1
    if len(split_indices) == 0:
        return
    outliers_s = [
        cluster_s[0]
        for cluster_s in np.split(times_s, split_indices)
        if len(cluster_s) <= _MAX_ISOLATED_ROW_COUNT and 10 * len(cluster_s) < len(times_s)
    ]
    for index in split_indices[spacings_s[split_indices - 1] > _MAX_SPACING_S]:
        outliers_s.append(times_s[index - 1] if index < len(times_s) / 2 else times_s[index])
    if outliers_s:
        time_s = outliers_s[0]
        raw = next(raw for raw in series if time_s in raw.times_s)
        problem = Message("records.isolated_time", time=from_epoch_s(time_s))
        raw.raise_input_error(int(raw.times_s.searchsorted(time_s)), problem)


def _validate_air_temperature(series: RawSeries, temp_c: np.ndarray) -> None:
    is_invalid = (temp_c < _MIN_AIR_TEMPERATURE_C) | (temp_c > _MAX_AIR_TEMPERATURE_C)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        series.raise_input_error(
            index, Message("records.invalid_temperature", column=series.column, value=temp_c[index])
        )


def _compute_max_pet_mm(hours: np.ndarray) -> np.ndarray:
    return np.maximum(_MAX_HOURLY_PET_MM * np.sqrt(hours), hours)


def _compute_max_flow_m3s(area_km2: float, hours: np.ndarray) -> np.ndarray:
    duration_h = np.maximum(hours, 1)
    return compute_rain_envelope_mm(duration_h) * compute_m3s_per_mm(area_km2, 1) / duration_h


def _validate_range(
    series: RawSeries,
    values: np.ndarray,
    lengths_s: np.ndarray,
    min_value: float,
    compute_max_values: Callable[[np.ndarray], np.ndarray],
    area_km2: float | None,
) -> None:
    """`compute_max_values` returns the upper limit for each duration in hours."""
    is_uniform = (lengths_s == lengths_s[:1]).all()
    is_invalid = (values < min_value) | (values > compute_max_values(lengths_s[: 1 if is_uniform else None] / HOUR_S))
    if not is_invalid.any():
        return
    index = int(is_invalid.argmax())
    value = values[index]
    if value < 0:
        problem = Message("records.negative_value", column=series.column, value=value)
    elif series.variable.kind == "flow":
        problem = Message("records.flow_too_large", column=series.column, value=value, area_km2=area_km2)
    else:
        duration_h = lengths_s[index] / HOUR_S
        problem = Message("records.total_too_large", column=series.column, value=value, duration_h=duration_h)
    series.raise_input_error(index, problem)


def _repair_dew(pet_mm: np.ndarray, notes: list[Message]) -> np.ndarray:
    is_negative = pet_mm < 0
    if not (is_negative.any() and pet_mm[is_negative].min() > -_MAX_DEW_MM and np.nansum(pet_mm) > 0):
        return pet_mm
    notes.append(Message("records.dew", count=is_negative.sum()))
    return np.where(is_negative, 0, pet_mm)


def _repair_negative_flows(series: RawSeries, flow_m3s: np.ndarray, notes: list[Message]) -> tuple[np.ndarray, float]:
    """Return the flows with occasional negative ones set to NaN, and the lower limit of a valid flow."""
    is_negative = flow_m3s < 0
    if is_negative.any() and _BACK_CALCULATED_HEADER.search(series.column):
        # Noise is symmetric, so a value far below 0 is a missing-value code.
        return flow_m3s, -2 * np.nanmax(flow_m3s) if len(flow_m3s) > _MIN_COUNT_TO_BOUND_NOISE else -np.inf
    if 0 < is_negative.mean() <= _MAX_NEGATIVE_FLOW_FRACTION:
        notes.append(Message("records.negative_flows_dropped", count=is_negative.sum(), column=series.column))
        return np.where(is_negative, np.nan, flow_m3s), 0
    return flow_m3s, 0


def _locate_span(parts: Sequence[tuple[RawSeries, Spans]], position: int) -> tuple[RawSeries, int]:
    """Return the raw series and the row of the span at `position` in the concatenated `parts`."""
    for raw, spans in parts:
        if position < len(spans.values):
            return raw, min(position, len(raw.rows) - 1)
        position -= len(spans.values)
    raise IndexError("position exceeds the number of spans")


def _merge_by_column(
    name: str,
    timed_series: Sequence[TimedSeries],
    axis: TimeAxis,
    config: BasinConfig,
    notes: list[Message],
    *,
    for_model: bool,
) -> dict[str, ObservedSeries]:
    has_inflow = any(raw.variable.kind == "upstream" for raw, _ in timed_series)
    area_km2 = None if has_inflow else config.area_km2  # the local area does not bound a flow that includes inflow
    rain_shift_s = round(config.rain_shift_h * HOUR_S)
    parts_by_column: dict[str, list[TimedSeries]] = defaultdict(list)
    for raw, spans in timed_series:
        spans = enforce_physical_limits(raw, spans, area_km2, notes, for_model=for_model)
        if raw.variable.kind == "rain" and rain_shift_s:
            spans = spans.shift_times(rain_shift_s)
        column = next((column for column in parts_by_column if column.lower() == raw.name.lower()), raw.name)
        parts_by_column[column].append(TimedSeries(raw, spans))
    series = {column: _merge_parts(parts, config.two_values) for column, parts in parts_by_column.items()}

    wet_only_parts = [part for parts in parts_by_column.values() for part in parts if part.raw.omits_dry_steps]
    if wet_only_parts:
        # The step that contains the last wet interval is complete, since the rest of it was dry.
        ends_s = [spans.ends_s.max() + axis.step_s - 1 for raw, spans in wet_only_parts if raw.starts_s is not None]
        edges_s = build_grid(name, series, axis, min_end_s=max(ends_s, default=None)).edges_s
        for column, parts in parts_by_column.items():
            series[column] = series[column]._replace(implied=_imply_dry_spans(parts, series[column], edges_s))
    return series


def _merge_parts(parts: list[TimedSeries], policy: DuplicatePolicy) -> ObservedSeries:
    reported_parts = []
    implied_parts = [EMPTY_SPANS]
    for raw, spans in parts:
        if raw.is_implied is not None:
            implied_parts.append(spans.take(raw.is_implied))
            spans = spans._replace(values=np.where(raw.is_implied, np.nan, spans.values))
        reported_parts.append(TimedSeries(raw, spans))
    reported = merge_spans(reported_parts, policy)
    implied = concatenate_spans(implied_parts)
    if len(implied.values):
        implied = implied.exclude_intervals(reported.known)
    first = parts[0].raw
    other_count = len({raw.source for raw, _ in parts}) - 1
    source = Message("records.several_sources", first=first.source, count=other_count) if other_count else first.source
    # An archive stores the source as data, so it must not depend on the caller's language.
    stored_source = source if isinstance(source, str) else str(source.render("en"))
    return ObservedSeries(first.variable.kind, reported, implied, stored_source, first.station_code)


def _imply_dry_spans(parts: list[TimedSeries], series: ObservedSeries, edges_s: np.ndarray) -> Spans:
    """A gauge's only table covers the whole record. One of several covers only its own steps."""
    dry_parts = [series.implied]
    for raw, spans in parts:
        if not raw.omits_dry_steps:
            continue
        edge_indices = [0, len(edges_s) - 1]
        if len(parts) > 1:
            first_index = edges_s.searchsorted(spans.starts_s.min(), side="right") - 1
            edge_indices = [first_index, edges_s.searchsorted(spans.ends_s.max())]
        dry_parts.append(_find_dry_spans(spans, *edges_s.take(edge_indices, mode="clip")))
    return concatenate_spans(dry_parts).exclude_intervals(series.spans.known)


def _find_dry_spans(spans: Spans, first_s: int, last_s: int) -> Spans:
    """Return totals of 0 for the time from `first_s` to `last_s` that no span covers."""
    spans = spans.take(np.argsort(spans.starts_s, kind="stable"))
    gap_starts_s = np.r_[first_s, np.maximum.accumulate(spans.ends_s)]
    gap_ends_s = np.r_[spans.starts_s, last_s]
    is_dry = (gap_ends_s > gap_starts_s) & (gap_ends_s - gap_starts_s <= _MAX_IMPLIED_DRY_S)
    # Among sub-daily rain, spans of a whole day would be treated as daily totals.
    max_length_s = DAY_S - 1 if spans.lengths_s.min() < DAY_S else DAY_S
    gap_edges_s = [
        np.r_[np.arange(start_s, end_s, max_length_s), end_s]
        for start_s, end_s in zip(gap_starts_s[is_dry], gap_ends_s[is_dry], strict=True)
    ]
    starts_s = np.concatenate([gap_starts_s[:0], *(edges_s[:-1] for edges_s in gap_edges_s)])
    ends_s = np.concatenate([gap_starts_s[:0], *(edges_s[1:] for edges_s in gap_edges_s)])
    return Spans(starts_s, ends_s, np.zeros(len(ends_s)))


def _is_end_stamped_daily_rain(series: TimedSeries) -> bool:
    raw, spans = series
    is_table_rain = raw.variable.kind == "rain" and raw.starts_s is None
    return is_table_rain and raw.convention.stamp == "end" and bool((spans.lengths_s == DAY_S).all())


def _find_events(series: Sequence[RawSeries], axis: TimeAxis) -> dict[str, tuple[int, int]]:
    """Return the first and last label of each event."""
    events: dict[str, tuple[int, int]] = {}
    for raw in series:
        if raw.variable.kind != "event":
            continue
        for event, labels_s in pd.Series(find_text_step_ends_s(raw, axis) - axis.label_to_end_s).groupby(raw.values):
            if event:
                bounds_s = [int(labels_s.min()), int(labels_s.max()), *events.get(event, ())]
                events[event] = min(bounds_s), max(bounds_s)
    return events
