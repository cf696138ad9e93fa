"""Synthetic gauge faults in a record, from which the networks learn to recognise real ones and to forecast anyway.

Rates are onsets per time unit. Gauges fail in storms, so half of the onsets are drawn in proportion to the rain.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.assimilation.quality_control import Faults
from floodfan.domain.basin import Basin
from floodfan.simulation.profile import BasinProfile

_MIN_FLOW_ERROR = 0.2  # as a fraction; a flat line that is closer to the truth is not a fault yet
_NEGLIGIBLE_FLOW = 0.05  # of the mean flow
_MIN_RAIN_ERROR_STORMS = 0.25  # as a depth over one time unit


class _Process(NamedTuple):
    rate: float
    min_units: float  # the duration is log-uniform, and at least one step
    max_units: float


_FLOW_SPIKES = _Process(0.004, 0.03, 1.6)
_FLOW_TYPOS = _Process(0.003, 0.03, 2.5)
_FLOW_ZEROS = _Process(0.0015, 0.05, 12)
_FLAT_LINES = _Process(0.002, 1, 20)
_FLOW_GAPS = _Process(0.003, 0.1, 30)
_LONG_FLOW_GAPS = _Process(0.00012, 100, 900)  # which teach a forecast without any gauge
_SPARSE_FLOW = _Process(0.0003, 20, 200)
_RAIN_SPIKES = _Process(0.002, 0.01, 0.8)
_RAIN_TYPOS = _Process(0.003, 0.01, 0.8)
_RAIN_ZEROS = _Process(0.007, 0.8, 10)
_RAIN_GAPS = _Process(0.008, 0.3, 12)
_LONG_RAIN_GAPS = _Process(0.00006, 20, 300)
_RECORD_GAPS = _Process(0.0003, 15, 200)  # in both series, as before a short history
_SHARED_OUTAGE_PROBABILITY = 0.25  # that rain is missing at a flow spike, as when one logger fails


def inject_faults(record: Basin, profile: BasinProfile, rate_factor: float, rng: np.random.Generator) -> Basin:
    """Return `record` with faults in its flow and its rain, at `rate_factor` times the rates of this module."""
    flow_m3s = record.flow_m3s.copy()
    rain_mm = record.rain_mm.copy()
    unit_steps = profile.unit_steps
    wetness = np.nan_to_num(pd.Series(record.rain_mm).rolling(2 * unit_steps, center=True).mean().to_numpy())
    onset_probabilities = (1 / len(record) + wetness / wetness.sum()) / 2

    def draw_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    def iterate_faults(process: _Process) -> Iterator[slice]:
        count = rng.poisson(rate_factor * process.rate * len(record) / unit_steps)
        for row in rng.choice(len(record), count, p=onset_probabilities):
            step_count = max(round(draw_log_uniform(process.min_units, process.max_units) * unit_steps), 1)
            yield slice(row, row + step_count)

    for rows in iterate_faults(_RAIN_SPIKES):
        rain_mm[rows.start] += profile.max_rain_mm * draw_log_uniform(0.5, 12)
    for rows in iterate_faults(_RAIN_TYPOS):
        rain_mm[rows.start] *= 10
    for rows in iterate_faults(_RAIN_ZEROS):
        rain_mm[rows] *= 0
    for rows in (*iterate_faults(_RAIN_GAPS), *iterate_faults(_LONG_RAIN_GAPS)):
        rain_mm[rows] = np.nan
    for rows in iterate_faults(_FLOW_SPIKES):
        if rng.random() < 0.5:
            flow_m3s[rows] += profile.max_flow_m3s * draw_log_uniform(0.1, 10)
        else:
            flow_m3s[rows] *= draw_log_uniform(2.5, 100) ** rng.choice([-1, 1])
        if rng.random() < _SHARED_OUTAGE_PROBABILITY:
            rain_mm[max(rows.start - rng.choice([0, 1, 3]) * unit_steps, 0) : rows.stop] = np.nan
    for rows in iterate_faults(_FLOW_TYPOS):
        flow_m3s[rows] *= rng.choice([0.1, 10])
    for rows in iterate_faults(_FLOW_ZEROS):
        flow_m3s[rows] *= 0
    for rows in iterate_faults(_FLAT_LINES):
        flow_m3s[rows] = flow_m3s[rows.start] + 0 * flow_m3s[rows]
    for rows in (*iterate_faults(_FLOW_GAPS), *iterate_faults(_LONG_FLOW_GAPS)):
        flow_m3s[rows] = np.nan
    for rows in iterate_faults(_RECORD_GAPS):
        flow_m3s[rows] = rain_mm[rows] = np.nan
    for rows in iterate_faults(_SPARSE_FLOW):
        period_steps = max(round(draw_log_uniform(0.5, 3) * unit_steps), 2)
        flow_m3s[rows][np.arange(len(flow_m3s[rows])) % period_steps > 0] = np.nan

    if record.is_segmented:  # an injected gap must not become an inter-segment gap
        rain_mm = np.where(np.isnan(rain_mm), record.rain_mm, rain_mm)
    is_changed = ~np.isclose(rain_mm, record.rain_mm, rtol=0, atol=0, equal_nan=True)
    subbasin_rain_mm = np.where(is_changed[:, None], np.nan, record.subbasin_rain_mm)
    return replace(record, flow_m3s=flow_m3s, rain_mm=rain_mm, subbasin_rain_mm=subbasin_rain_mm)


def label_faults(faulty: Basin, record: Basin, profile: BasinProfile) -> Faults[np.ndarray]:
    """Return the (step,) masks of the values in `faulty` that differ substantially from those in `record`."""
    flows_m3s = np.array([faulty.flow_m3s, record.flow_m3s]) + _NEGLIGIBLE_FLOW * profile.mean_flow_m3s
    min_rain_error_mm = _MIN_RAIN_ERROR_STORMS * profile.storm_mm * profile.unit_steps
    missed_mm = pd.Series(np.where(faulty.rain_mm == 0, record.rain_mm, 0))
    return Faults(
        flow_wrong=flows_m3s.max(0) > (1 + _MIN_FLOW_ERROR) * flows_m3s.min(0),
        rain_too_high=faulty.rain_mm - record.rain_mm > min_rain_error_mm,
        rain_missed=missed_mm.rolling(profile.window_steps, min_periods=1).sum().to_numpy() > min_rain_error_mm,
    )
