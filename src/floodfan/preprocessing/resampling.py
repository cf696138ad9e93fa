"""Resample observations to the model's step.

Rain and evaporation keep their totals. At a sub-daily step, a flow or another instantaneous value depends on no
observation that is over half a step later: interpolation between distant observations would leak the future into a
hindcast, and the model does not need a value at every step. docs/methods/data_preparation.md states the rules.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import LaterReadings
from floodfan.domain.basin_config import RatingCurve
from floodfan.domain.gap_filling import MIN_INTER_SEGMENT_GAP_DAYS, find_runs
from floodfan.domain.observations import (
    EMPTY_SPANS,
    SUBBASIN_RAIN,
    TOTAL_KINDS,
    Observations,
    ObservedSeries,
    Spans,
    concatenate_spans,
)
from floodfan.domain.rating import apply_rating, describe_rated_flows, find_implausible_levels, get_level_range_m
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeAxis, TimeGrid, from_epoch_s
from floodfan.domain.variables import GAUGED_KINDS, MAX_CELL_COUNT, POOL_NAMES, POOL_STATE_KINDS
from floodfan.preprocessing.intervals import find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

MAX_STEP_COUNT = 3_000_000  # 57 years of 10-minute steps
_MAX_TRACE_RAIN_MM = 1.0  # the timing of less rain than this is immaterial
_MAX_DRIZZLE_MM_PER_H = 0.25
_TEMPERATURE_HOLD_H = 6
_SPARSE_TEMPERATURE_FRACTION = 0.4  # of the steps missing, above which a temperature is held
_MAX_INTERPOLATION_S = 25 * HOUR_S  # between the observations in a daily mean
_MIN_DAY_COVERAGE = 0.75
_MAX_OFFSET_DISTANCE_S = 3 * DAY_S
_MIN_OFFSET_DISTANCE_STEPS = 10


class ResampledSeries(NamedTuple):
    """Series with shape (step,), by column of the clean table."""

    grid: TimeGrid
    series: dict[str, np.ndarray]
    spread_mm: dict[str, np.ndarray]  # of each rain series with daily totals, where those are all that is known
    notes: list[Message]


def resample_observations(observations: Observations, *, for_model: bool) -> ResampledSeries:
    """Return every series on the grid that covers `observations`. A rating curve converts levels that have no flow.

    With `for_model`, negative flows are offset against their neighbours. `pool_records` resamples a reservoir's series.
    """
    name = observations.name
    rating = observations.config.rating
    series = {column: _include_implied_zeros(series) for column, series in observations.series.items()}
    grid = build_grid(
        name, series, observations.axis, first_label_s=observations.first_label_s, min_end_s=observations.min_end_s
    )
    if grid.step_count * len(series) > MAX_CELL_COUNT:
        raise InputError(
            Message(
                "records.too_many_values",
                name=name,
                series_count=len(series),
                step_count=grid.step_count,
                limit=MAX_CELL_COUNT,
            )
        )
    resampled = ResampledSeries(grid, {}, {}, [])
    if rating and "level_m" in series:
        flow = series["flow_m3s"].spans.known if "flow_m3s" in series else None
        flow = _add_rated_flows(name, flow, series["level_m"].spans.known, rating, resampled.notes)
        series["flow_m3s"] = ObservedSeries("flow", flow)
    for column, observed in series.items():
        if observed.kind not in POOL_NAMES:
            _resample_series(resampled, column, observed)
        if for_model and observed.kind in ("flow", "upstream"):
            negative_count = int((resampled.series[column] < 0).sum())
            if negative_count:
                resampled.series[column] = offset_negative_flows(resampled.series[column], grid.step_s)
                resampled.notes.append(Message("records.negative_inflows_offset", count=negative_count))
    return resampled


def build_grid(
    name: str | Message,
    series: Mapping[str, ObservedSeries],
    axis: TimeAxis,
    *,
    first_label_s: int | None = None,
    min_end_s: int | None = None,
) -> TimeGrid:
    """Return the steps of `axis` that cover the rain, flow and level. A last step that has not ended is omitted.

    Other series determine the extent only if there are none of those. `first_label_s` fixes the start, and `min_end_s`
    extends the end.
    """
    step_s = axis.step_s
    extents = [spans for observed in series.values() if len((spans := _select_extent(observed, step_s)).values)]
    extents = extents or [observed.spans for observed in series.values() if len(observed.spans.values)]
    if not extents:
        raise InputError(Message("records.no_observations", name=name))
    first_end_s = min(min(spans.starts_s.min() + 1, spans.ends_s.min()) for spans in extents)
    last_end_s = max(*(spans.ends_s.max() for spans in extents), min_end_s or first_end_s)
    end_phase_s = axis.phase_s + axis.label_to_end_s
    first_index = -((end_phase_s - first_end_s) // step_s) if first_label_s is None else first_label_s // step_s
    step_count = int((last_end_s - end_phase_s) // step_s - first_index + 1)
    if step_count > MAX_STEP_COUNT:
        raise InputError(Message("records.too_many_steps", name=name, step_count=step_count, limit=MAX_STEP_COUNT))
    return TimeGrid(int(first_index * step_s + axis.phase_s), step_s, max(step_count, 1), axis.label_to_end_s)


def find_later_readings(observations: Observations) -> LaterReadings | None:
    """Return the readings that end inside the last step with any, unless the latest ends with that step."""
    gauged = {name: series for name, series in observations.series.items() if series.kind in GAUGED_KINDS}
    known_ends_s = (series.spans.ends_s[~np.isnan(series.spans.values)] for series in gauged.values())
    last_end_s = max((int(ends_s.max()) for ends_s in known_ends_s if len(ends_s)), default=None)
    axis = observations.axis
    if last_end_s is None or not (elapsed_s := (last_end_s - axis.phase_s - axis.label_to_end_s) % axis.step_s):
        return None
    start_s = last_end_s - elapsed_s
    values = {}
    totals_mm = []
    for name, series in gauged.items():
        spans = series.spans.take(series.spans.ends_s > start_s).known
        if len(spans.values) and series.kind == "rain":
            totals_mm.append(np.nansum(split_overlaps(spans)[1]))
        elif len(spans.values):
            values[name] = float(spans.values[spans.ends_s.argmax()])
    mean_mm, median_mm = (float(average(totals_mm or [0])) for average in (np.mean, np.median))
    return LaterReadings(from_epoch_s(start_s), from_epoch_s(last_end_s), values, mean_mm, median_mm)


def find_midway_times(observations: Observations, grid: TimeGrid) -> np.ndarray:
    """Return the labels of the steps whose rain, at most gauges, is a share of a total that ends a step or more later.

    A step at whose end any gauge completes such a total is omitted, so that staggered gauges leave some steps to score.
    """
    gauges = [series.spans for series in observations.series.values() if series.kind == "rain"]
    ends_s = grid.edges_s[1:]
    midway_counts = np.zeros(grid.step_count, int)
    has_total_end = np.zeros(grid.step_count, bool)
    for spans in gauges:
        is_long = (spans.lengths_s > grid.step_s) & ((spans.lengths_s < DAY_S) | (grid.step_s == DAY_S))
        if not is_long.any():
            continue
        totals = spans.take(is_long).known
        started_counts = np.sort(totals.starts_s).searchsorted(ends_s)
        ended_counts = np.sort(totals.ends_s).searchsorted(ends_s + grid.step_s)
        midway_counts += (started_counts > ended_counts) & ~np.isin(ends_s, spans.known.ends_s)
        has_total_end |= ended_counts > np.sort(totals.ends_s).searchsorted(ends_s)
    return grid.labels_s[(2 * midway_counts > len(gauges)) & ~has_total_end].astype("M8[s]")


def _select_extent(series: ObservedSeries, step_s: int) -> Spans:
    """Return the spans that extend a record. A daily mean of flow gives no value at a shorter step."""
    if series.kind in ("flow", "level") and step_s < DAY_S and (is_daily := series.spans.lengths_s >= DAY_S).any():
        return series.spans.take(~is_daily)
    return series.spans if series.kind in ("rain", "spread_rain", "flow", "level", *POOL_STATE_KINDS) else EMPTY_SPANS


def _include_implied_zeros(series: ObservedSeries) -> ObservedSeries:
    if len(series.implied.values) == 0:
        return series
    return series._replace(spans=concatenate_spans([series.spans, series.implied]).sort_by_time())


def _resample_series(resampled: ResampledSeries, column: str, series: ObservedSeries) -> None:
    """Add `series` to `resampled` as `column`, with its notes."""
    grid = resampled.grid
    kind = series.kind
    is_total = kind in (*TOTAL_KINDS, SUBBASIN_RAIN)
    is_outlet = kind in ("flow", "level")
    is_subdaily = grid.step_s < DAY_S
    is_on_grid = _matches_steps(grid, series.spans, are_instants=is_subdaily and not is_total)
    spans = series.spans if is_on_grid else series.spans.known
    if is_on_grid:
        values = grid.scatter_values(spans.ends_s, spans.values)
    elif kind == "rain":
        values, spread_mm = _resample_rain(grid, series.spans)
        if not np.isnan(spread_mm).all():
            resampled.spread_mm[column] = spread_mm
    elif is_total:
        values = resample_totals(grid, spans)
    else:
        values = resample_instants(grid, spans, keep_peaks=is_outlet, hold_daily_means=not is_outlet)
    hold_steps = int(_TEMPERATURE_HOLD_H / grid.step_h) - 1
    if kind == "temp" and hold_steps > 0 and np.isnan(values).mean() > _SPARSE_TEMPERATURE_FRACTION:
        values = pd.Series(values).ffill(limit=hold_steps).to_numpy()
    resampled.series[column] = values
    if is_on_grid:
        return

    lengths_s = spans.lengths_s
    if is_outlet and is_subdaily and (daily_count := int((lengths_s >= DAY_S).sum())):
        resampled.notes.append(Message("records.daily_means_unused", count=daily_count, column=column))
    is_on_step = (lengths_s == grid.step_s) | ((lengths_s == 0) & (is_subdaily and not is_total))
    if not is_on_step.all() or not grid.has_edges_at(spans.ends_s):
        resampled.notes.append(_describe_resampling(kind, grid.step_h))
        if kind == "flow" and not is_subdaily and not np.isnan(values).all():
            resampled.notes.append(
                Message(
                    "records.peak_above_daily_mean",
                    peak_m3s=spans.values.max(),
                    mean_m3s=np.nanmax(values),
                )
            )


def _describe_resampling(kind: str, step_h: float) -> Message:
    match kind:
        case "rain":
            return Message("records.rain_resampled", step_h=step_h)
        case "pet":
            return Message("records.evaporation_resampled", step_h=step_h)
        case "flow":
            return Message("records.flow_resampled", step_h=step_h)
        case "level":
            return Message("records.level_resampled", step_h=step_h)
    return Message("records.other_resampled", step_h=step_h)


# Totals: rain and evaporation


def resample_totals(grid: TimeGrid, spans: Spans) -> np.ndarray:
    """Return the total of each step, with each value distributed uniformly over its span.

    A step that is not wholly covered is NaN.
    """
    spans = spans.known
    if _matches_steps(grid, spans):
        return grid.scatter_values(spans.ends_s, spans.values)
    edges_s, amounts = split_overlaps(spans)

    def sum_by_step(quantities: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(grid.edges_s, edges_s, np.r_[0, quantities.cumsum()]))

    totals = sum_by_step(np.nan_to_num(amounts))
    covered_s = sum_by_step(np.diff(edges_s) * ~np.isnan(amounts))
    return np.where(covered_s > grid.step_s - 0.5, np.maximum(totals, 0).round(9), np.nan)


def _matches_steps(grid: TimeGrid, spans: Spans, *, are_instants: bool = False) -> bool:
    return bool((spans.lengths_s == (0 if are_instants else grid.step_s)).all()) and grid.has_edges_at(spans.ends_s)


def _resample_rain(grid: TimeGrid, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Return the rain of each step, and, where only a daily total is known, that total divided among its steps."""
    is_daily = (spans.lengths_s >= DAY_S) & (grid.step_s < DAY_S)
    combined_mm = resample_totals(grid, spans)
    if not is_daily.any():
        return combined_mm, np.full(grid.step_count, np.nan)
    rain_mm = resample_totals(grid, spans.take(~is_daily))
    steps_per_day = DAY_S // grid.step_s
    if not is_daily.all():
        # A daily total shows that the steps with no row were dry, or it contains their rain.
        for rows in find_runs(np.isnan(rain_mm) & ~np.isnan(combined_mm)):
            if combined_mm[rows].sum() <= _MAX_TRACE_RAIN_MM:
                rain_mm[rows] = combined_mm[rows]
            elif rows.stop - rows.start < MIN_INTER_SEGMENT_GAP_DAYS * steps_per_day:
                rain_mm[rows] = np.where(combined_mm[rows] == 0, 0, np.nan)
        for rows in find_runs(np.isnan(rain_mm)):
            if (
                rows.stop - rows.start < steps_per_day
                and combined_mm[rows].max() <= _MAX_DRIZZLE_MM_PER_H * grid.step_h
            ):
                rain_mm[rows] = combined_mm[rows]
    return rain_mm, np.where(np.isnan(rain_mm), combined_mm, np.nan)


def split_overlaps(spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Return all starts and ends of `spans`, sorted, and the amount between consecutive ones, or NaN.

    Where spans overlap, the shorter takes precedence. The longer adds the remainder of its total to the uncovered time.
    """
    edges_s = np.union1d(spans.starts_s, spans.ends_s)
    lengths_s = np.diff(edges_s)
    amounts = np.full(len(lengths_s), np.nan)
    piece_indices = np.arange(len(lengths_s))
    for layer in _split_into_layers(spans):
        starts = edges_s.searchsorted(layer.starts_s)
        stops = edges_s.searchsorted(layer.ends_s)
        cumulative_amounts = np.r_[0, np.nan_to_num(amounts).cumsum()]
        cumulative_uncovered_s = np.r_[0, (lengths_s * np.isnan(amounts)).cumsum()]
        remainders = np.maximum(layer.values - (cumulative_amounts[stops] - cumulative_amounts[starts]), 0).round(9)
        rates = remainders / np.maximum(cumulative_uncovered_s[stops] - cumulative_uncovered_s[starts], 1)
        span_indices = np.maximum(starts.searchsorted(piece_indices, side="right") - 1, 0)
        is_inside = (piece_indices >= starts[span_indices]) & (piece_indices < stops[span_indices])
        amounts = np.where(is_inside & np.isnan(amounts), rates[span_indices] * lengths_s, amounts)
    return edges_s, amounts


def _split_into_layers(spans: Spans) -> list[Spans]:
    """Return groups without internal overlap: first the spans that overlap no other, then the rest by length."""
    spans = spans.sort_by_time()
    overlaps_earlier = np.r_[False, spans.starts_s[1:] < np.maximum.accumulate(spans.ends_s)[:-1]]
    overlaps_later = np.r_[spans.starts_s[1:] < spans.ends_s[:-1], False]
    is_overlapping = overlaps_earlier | overlaps_later
    layers = [spans.take(~is_overlapping)]
    overlapping = spans.take(is_overlapping)
    for length_s in np.unique(overlapping.lengths_s):
        candidates = overlapping.take(overlapping.lengths_s == length_s)
        indices = []
        covered_until_s = -np.inf
        for index, start_s in enumerate(candidates.starts_s.tolist()):
            if start_s >= covered_until_s:  # rolling totals duplicate each other
                indices.append(index)
                covered_until_s = start_s + length_s
        layers.append(candidates.take(np.array(indices)))
    return [layer for layer in layers if len(layer.values)]


# Instants and means: flow, level and temperature


def resample_instants(grid: TimeGrid, spans: Spans, *, keep_peaks: bool, hold_daily_means: bool) -> np.ndarray:
    """Return the value at each label, or at a daily step the mean of each day. A mean applies to each step it covers.

    Args:
        keep_peaks: whether a peak between two labels replaces the value of the nearest step.
        hold_daily_means: whether a daily mean applies to sub-daily steps too.
    """
    spans = spans.known
    lengths_s = spans.lengths_s
    is_daily_step = grid.step_s == DAY_S
    instants = spans.take(lengths_s == 0)
    is_usable_mean = (lengths_s > 0) & ((lengths_s < DAY_S) | is_daily_step | hold_daily_means)
    means = _resample_means(grid, spans.take(is_usable_mean))
    if is_daily_step:
        return np.where(np.isnan(means), _resample_to_days(grid, instants), means)
    if grid.has_edges_at(instants.ends_s):
        values = grid.scatter_values(instants.ends_s, instants.values)
    else:
        values = _interpolate_at_labels(grid, instants)
        if keep_peaks:
            _restore_peaks(grid, instants, values)
    return np.where(np.isnan(values), means, values)


def offset_negative_flows(flow_m3s: np.ndarray, step_s: int) -> np.ndarray:
    """Return non-negative flows with the same volume as `flow_m3s`, which has shape (step,).

    An inflow that is back-calculated from a reservoir's level has the level's noise: a negative value is adjacent to
    values that are too high. The deficit is taken from the nearest steps. Any remainder is a real loss of water.
    """
    values = flow_m3s.tolist()
    max_distance = max(_MAX_OFFSET_DISTANCE_S // step_s, _MIN_OFFSET_DISTANCE_STEPS)
    has_donor = np.convolve(flow_m3s > 0, np.ones(2 * max_distance + 1))[max_distance:] > 0
    for index in np.flatnonzero((flow_m3s < 0) & has_donor[: len(values)]).tolist():
        deficit_m3s = -values[index]
        for distance in range(1, max_distance + 1):
            donors = [row for row in (index - distance, index + distance) if 0 <= row < len(values) and values[row] > 0]
            available_m3s = sum(values[donor] for donor in donors)
            for donor in donors:
                values[donor] *= max(1 - deficit_m3s / available_m3s, 0)
            deficit_m3s -= available_m3s
            if deficit_m3s <= 0:
                break
    return np.maximum(values, 0)


def _resample_means(grid: TimeGrid, means: Spans) -> np.ndarray:
    """Return the time-weighted mean of each step that is wholly covered."""
    if _matches_steps(grid, means):
        return grid.scatter_values(means.ends_s, means.values)
    baseline = min(means.values.min(), 0)  # totals cannot be negative
    totals = means._replace(values=(means.values - baseline) * means.lengths_s / grid.step_s)
    return baseline + resample_totals(grid, totals)


def _resample_to_days(grid: TimeGrid, instants: Spans) -> np.ndarray:
    """If a gauge is observed once a day, each value belongs to the day that contains it, or that ends at it."""
    means = _compute_daily_means(grid, instants) if len(instants.values) > 1 else np.full(grid.step_count, np.nan)
    if (find_typical_spacing_s(instants.ends_s) or DAY_S) < DAY_S:
        return means
    day_ends_s = instants.ends_s + (grid.edges_s[0] - instants.ends_s) % DAY_S
    is_only_value = ~pd.Index(day_ends_s).duplicated(keep=False)
    values = grid.scatter_values(day_ends_s[is_only_value], instants.values[is_only_value])
    return np.where(np.isnan(values), means, values)


def _compute_daily_means(grid: TimeGrid, instants: Spans) -> np.ndarray:
    """Integrate by the trapezoidal rule, omitting the time between distant observations."""
    times_s = np.union1d(instants.ends_s, grid.edges_s)
    values = np.interp(times_s, instants.ends_s, instants.values)
    spacings_s = np.r_[np.inf, np.diff(instants.ends_s), np.inf][instants.ends_s.searchsorted(times_s[1:])]
    weights_s = np.diff(times_s) * (spacings_s <= _MAX_INTERPOLATION_S)
    day_indices = grid.edges_s.searchsorted(times_s[1:])
    integrals = np.bincount(day_indices, weights_s * (values[1:] + values[:-1]) / 2, grid.step_count + 2)[1:-1]
    covered_s = np.bincount(day_indices, weights_s, grid.step_count + 2)[1:-1]
    return np.where(covered_s >= _MIN_DAY_COVERAGE * DAY_S, integrals / np.maximum(covered_s, 1), np.nan)


def _interpolate_at_labels(grid: TimeGrid, instants: Spans) -> np.ndarray:
    """Interpolate between close observations, or else take one within half a step, or else give NaN."""
    labels_s = grid.labels_s
    half_step_s = grid.step_s / 2
    times_s = np.r_[-np.inf, instants.ends_s, np.inf]
    values = np.r_[np.nan, instants.values, np.nan]
    next_indices = times_s.searchsorted(labels_s)
    since_previous_s = labels_s - times_s[next_indices - 1]
    until_next_s = times_s[next_indices] - labels_s
    is_bracketed = (until_next_s <= half_step_s) & (since_previous_s <= 2 * grid.step_s)
    return np.select(
        [is_bracketed, until_next_s < half_step_s, since_previous_s <= half_step_s],
        [np.interp(labels_s, instants.ends_s, instants.values), values[next_indices], values[next_indices - 1]],
        np.nan,
    )


def _restore_peaks(grid: TimeGrid, instants: Spans, values: np.ndarray) -> None:
    """Raise `values`, in place, to each observation that is the maximum within half a day, at its nearest step."""
    observed = pd.Series(instants.values, instants.ends_s.astype("M8[s]"))
    is_local_maximum = (observed == observed.rolling("24h", center=True).max()).to_numpy()
    is_followed_by_fall = np.r_[np.diff(instants.values) <= 0, False]
    peaks = instants.take(is_local_maximum & is_followed_by_fall)
    rows = (peaks.ends_s - grid.first_label_s + (grid.step_s - 1) // 2) // grid.step_s
    is_on_grid = (rows >= 0) & (rows < grid.step_count)
    np.fmax.at(values, rows[is_on_grid], peaks.values[is_on_grid])


# Flows from levels. The rating is nonlinear, so it is applied before resampling.


def _add_rated_flows(
    name: str, flow: Spans | None, level: Spans, curves: Sequence[RatingCurve], notes: list[Message]
) -> Spans:
    """Return `flow` with a rated value for each span of `level` that has no flow. Neither has NaN."""

    def compute_keys(spans: Spans) -> np.ndarray:
        """A daily mean may end at the time of an instant, but is a different observation."""
        return 2 * spans.ends_s + (spans.lengths_s > 0)

    if flow is not None:
        level = level.take(~np.isin(compute_keys(level), compute_keys(flow)))
    level = _drop_implausible_levels(name, level, curves, notes)
    flow_m3s, is_extrapolated = apply_rating(curves, pd.DatetimeIndex(level.starts_s.astype("M8[s]")), level.values)
    if len(flow_m3s):
        notes.append(describe_rated_flows(len(flow_m3s)))
    if is_extrapolated.any():
        level_m = level.values[is_extrapolated]
        notes.append(
            Message(
                "records.rating_extrapolated",
                count=len(level_m),
                min_m=level_m.min(),
                max_m=level_m.max(),
            )
        )
    rated = level._replace(values=flow_m3s)
    spans = rated if flow is None else concatenate_spans([flow, rated])
    return spans.take(np.argsort(spans.starts_s, kind="stable"))


def _drop_implausible_levels(name: str, level: Spans, curves: Sequence[RatingCurve], notes: list[Message]) -> Spans:
    is_implausible = find_implausible_levels(curves, level.values)
    implausible_m = level.values[is_implausible]
    if 2 * len(implausible_m) > len(level.values):
        low_m, high_m = get_level_range_m(curves)
        raise InputError(
            Message("records.rating_datum_mismatch", name=name, level_m=implausible_m[0], low_m=low_m, high_m=high_m)
        )
    if len(implausible_m):
        notes.append(Message("records.levels_off_rating", count=len(implausible_m), level_m=implausible_m[-1]))
    return level.take(~is_implausible)
