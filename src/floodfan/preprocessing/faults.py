"""Suspect values in a record: gauge and clock faults, which are reported, and spikes, which a fit excludes.

A fault is never repaired, since its values could be real. docs/methods/data_preparation.md lists the criteria.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.gap_filling import find_run_edges, find_runs
from floodfan.domain.rating import apply_rating
from floodfan.preprocessing.lag_regression import find_complete_rows, fit_lag_regression
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import MAX_UTC_OFFSET_H

_MAX_REGRESSION_ROW_COUNT = 100_000
_MIN_T_STATISTIC = 6
_MIN_EARLY_RESPONSE_FRACTION = 0.25
_MIN_FLATLINE_DAYS = 2
_MIN_FLOW_FLATLINE_STEPS = 4
_MIN_FLOW_FLATLINE_RAIN_MM = 50
_MIN_RAIN_FLATLINE_STEPS = 12
_MAX_UNRECORDED_RAIN_MM = 100  # at the other gauges, while one records zero
_MIN_RAIN_SPIKE_MM = 50
_MIN_RAIN_SPIKE_RATIO = 10  # to the sum of the other gauges over three steps
_MIN_COMPARED_RAIN_MM = 500
_MAX_GAUGE_TOTAL_RATIO = 2
_MAX_RATING_ERROR_FRACTION = 0.2
_MAX_LISTED_GAUGE_FAULT_COUNT = 5
_MIN_FLOW_SPIKE_RATIO = 10  # to both neighbouring flows


def find_faults(basin: Basin) -> tuple[Message, ...]:
    """Return a warning for each sign of a wrong clock, a failed gauge or a wrong rating curve."""
    faults = [
        *_check_clocks(basin),
        *_check_flow_flatline(basin),
        *_check_rain_flatline(basin, basin.rain_mm, gauge=None),
        *_check_rating(basin),
    ]
    gauge_faults = list(_check_rain_gauges(basin))
    faults += gauge_faults[:_MAX_LISTED_GAUGE_FAULT_COUNT]
    if len(gauge_faults) > _MAX_LISTED_GAUGE_FAULT_COUNT:
        faults.append(Message("records.more_gauge_faults", count=len(gauge_faults) - _MAX_LISTED_GAUGE_FAULT_COUNT))
    return tuple(faults)


def estimate_flow_lead_steps(basin: Basin) -> int:
    """Return the number of steps by which the flow starts to rise before its rain is recorded, or 0.

    The change in log flow is regressed on earlier and later rain. Given the earlier rain, later rain should have no
    significant coefficient.
    """
    lead_count = max(round(MAX_UTC_OFFSET_H / basin.step_h), 2)
    window_length = 3 * lead_count + 1
    flow_m3s = pd.Series(basin.flow_m3s).interpolate(limit=2, limit_area="inside")
    change = np.log(flow_m3s + flow_m3s.mean() / 10 + 1e-9).diff().to_numpy()
    change = np.r_[np.full(lead_count, np.nan), change][: len(basin)]  # delayed, so that later rain is a lag too
    is_used = find_complete_rows(basin.rain_mm, window_length) & np.isfinite(change)
    rows = np.flatnonzero(is_used)[-_MAX_REGRESSION_ROW_COUNT:]
    if len(rows) < 10 * window_length:
        return 0
    is_used[: rows[0]] = False
    window = slice(rows[0] - window_length + 1, None)
    weights, standard_errors = fit_lag_regression(basin.rain_mm[window], change[window], is_used[window], window_length)
    significant_weights = np.where(weights > _MIN_T_STATISTIC * standard_errors + 1e-12, weights, 0)[::-1]
    lead_weights = significant_weights[-lead_count:]
    if lead_weights.sum() <= _MIN_EARLY_RESPONSE_FRACTION * significant_weights.sum():
        return 0
    return int(np.flatnonzero(lead_weights > lead_weights.max() / 3)[-1]) + 1


def remove_flow_spikes(basin: Basin) -> Basin:
    """Return `basin` with NaN for each one-step spike in flow that neither the rain nor an inflow explains.

    This uses the following step, so it is for a fit, never for a forecast.
    """
    flow_m3s = pd.Series(basin.flow_m3s)
    neighbour_m3s = np.maximum(flow_m3s.shift(1), flow_m3s.shift(-1))
    recent_rain_mm = pd.Series(basin.rain_mm).rolling(basin.count_steps(days=3) + 2).sum().shift(-1)
    recent_inflow_m3s = pd.Series(basin.filled_upstream_m3s.sum(axis=1)).rolling(3, min_periods=1).max()
    # No basin drains a storm in one hour, so at short steps rain cannot explain a spike.
    exceeds_rain = (flow_m3s - neighbour_m3s > recent_rain_mm * basin.m3s_per_mm) | (basin.step_h <= 1)
    is_spike = (flow_m3s > _MIN_FLOW_SPIKE_RATIO * neighbour_m3s) & (flow_m3s > flow_m3s.quantile(0.99))
    rows = np.flatnonzero(is_spike & exceeds_rain & (flow_m3s > 2 * recent_inflow_m3s))
    if len(rows) == 0:
        return basin
    row = rows[np.argmax(basin.flow_m3s[rows])]
    note = Message("records.flow_spikes", count=len(rows), flow_m3s=basin.flow_m3s[row], time=basin.get_label(row))
    cleaned_m3s = basin.flow_m3s.copy()
    cleaned_m3s[rows] = np.nan
    return replace(basin, flow_m3s=cleaned_m3s).with_note(note)


def _check_clocks(basin: Basin) -> Iterator[Message]:
    if lead_steps := estimate_flow_lead_steps(basin):
        yield Message("records.flow_leads_rain", lead_h=lead_steps * basin.step_h)


def _check_flow_flatline(basin: Basin) -> Iterator[Message]:
    flow_m3s = pd.Series(basin.flow_m3s)
    is_constant = (flow_m3s.diff() == 0).to_numpy() & (basin.flow_m3s > flow_m3s.quantile(0.25))
    runs = find_runs(is_constant, max(basin.count_steps(days=_MIN_FLATLINE_DAYS), _MIN_FLOW_FLATLINE_STEPS))
    flatlines = [rows for rows in runs if np.nansum(basin.rain_mm[rows]) > _MIN_FLOW_FLATLINE_RAIN_MM]
    if flatlines:
        rows = max(flatlines, key=lambda rows: np.nansum(basin.rain_mm[rows]))
        yield Message(
            "records.flow_flatline",
            flow_m3s=basin.flow_m3s[rows.start],
            period=_describe_period(basin, rows, len(flatlines)),
            rain_mm=np.nansum(basin.rain_mm[rows]),
        )


def _check_rain_flatline(basin: Basin, rain_mm: np.ndarray, gauge: str | None) -> Iterator[Message]:
    # A daily total that was divided evenly gives equal values for one day.
    min_length = max(basin.count_steps(days=_MIN_FLATLINE_DAYS), _MIN_RAIN_FLATLINE_STEPS)
    is_constant = np.r_[False, rain_mm[1:] == rain_mm[:-1]] & (rain_mm > 0)
    is_constant[is_constant] = rain_mm[is_constant] * 24 / basin.step_h >= 1
    flatlines = find_runs(is_constant, min_length)
    if not flatlines:
        return
    value_mm = float(rain_mm[flatlines[-1].start])
    period = _describe_period(basin, flatlines[-1], len(flatlines))
    if gauge is None:
        yield Message("records.rain_flatline", rain_mm=value_mm, period=period)
    else:
        yield Message("records.gauge_flatline", gauge=gauge, rain_mm=value_mm, period=period)


def _check_rain_gauges(basin: Basin) -> Iterator[Message]:
    """Compare each gauge with the mean of the others."""
    if len(basin.gauges) < 2:
        return
    gauges_mm = np.ascontiguousarray(basin.gauge_rain_mm.T)
    sums_mm = sum(np.where(np.isnan(rain_mm), 0, rain_mm) for rain_mm in gauges_mm)
    other_counts = len(gauges_mm) - 1.0 - np.isnan(gauges_mm).sum(axis=0, dtype=np.int32)
    has_others = other_counts > 0
    divisors = np.maximum(other_counts, 1)
    for gauge, rain_mm in zip(basin.gauges, gauges_mm, strict=True):
        yield from _check_rain_flatline(basin, rain_mm, gauge)
        is_comparable = ~np.isnan(rain_mm) & has_others
        others_mm = np.zeros(len(rain_mm) + 1)  # the last element is the neighbour of both the first and the last row
        np.divide(sums_mm - rain_mm, divisors, out=others_mm[:-1], where=is_comparable)

        zero_runs = find_run_edges(rain_mm == 0)
        unrecorded_mm = np.add.reduceat(others_mm, zero_runs.ravel())[::2]
        outages = [slice(*edges) for edges in zero_runs[unrecorded_mm > _MAX_UNRECORDED_RAIN_MM].tolist()]
        if outages:
            rows = max(outages, key=lambda rows: others_mm[rows].sum())
            period = _describe_period(basin, rows, len(outages))
            yield Message("records.gauge_outage", gauge=gauge, period=period, rain_mm=others_mm[rows].sum())

        heavy_rows = np.flatnonzero(rain_mm > _MIN_RAIN_SPIKE_MM)
        nearby_mm = others_mm[heavy_rows[:, None] + np.arange(-1, 2)].sum(axis=1) * other_counts[heavy_rows]
        is_spike = (other_counts[heavy_rows] > 1) & (rain_mm[heavy_rows] > _MIN_RAIN_SPIKE_RATIO * nearby_mm)
        if len(spike_rows := heavy_rows[is_spike]):
            row = int(spike_rows[rain_mm[spike_rows].argmax()])
            yield Message("records.gauge_spike", gauge=gauge, rain_mm=rain_mm[row], time=basin.get_label(row))

        if (others_total_mm := others_mm.sum()) > _MIN_COMPARED_RAIN_MM and not outages:
            ratio = float(rain_mm.sum(where=is_comparable) / others_total_mm)
            if not 1 / _MAX_GAUGE_TOTAL_RATIO < ratio < _MAX_GAUGE_TOTAL_RATIO:
                yield Message("records.gauge_total_mismatch", gauge=gauge, ratio=ratio)


def _check_rating(basin: Basin) -> Iterator[Message]:
    if not basin.config.rating:
        return
    rated_m3s, _ = apply_rating(basin.config.rating, basin.times, basin.level_m)
    is_high = (basin.flow_m3s > pd.Series(basin.flow_m3s).quantile(0.9)) & ~np.isnan(rated_m3s)
    if is_high.any():
        ratio = float(np.median(rated_m3s[is_high] / basin.flow_m3s[is_high]))
        if abs(ratio - 1) > _MAX_RATING_ERROR_FRACTION:
            yield Message("records.rating_mismatch", ratio=ratio)


def _describe_period(basin: Basin, rows: slice, occurrence_count: int) -> Message:
    period = Message("records.period", first=basin.get_label(rows.start), last=basin.get_label(rows.stop - 1))
    if occurrence_count == 1:
        return period
    return Message("records.period_and_others", period=period, count=occurrence_count - 1)
