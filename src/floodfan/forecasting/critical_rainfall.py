"""Critical rainfall from one state of a basin: the rain that takes the river above each warning threshold."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum, auto
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import DEFAULT_CRITICAL_PROBABILITIES, count_storm_horizon_steps
from floodfan.forecasting.forecaster import Forecaster
from floodfan.forecasting.rating_error import RatingError
from floodfan.forecasting.storm_search import StormSimulator, search_rain_totals
from floodfan.forecasting.water_levels import LevelEnsemble
from floodfan.utils.messages import Message

DEFAULT_DURATIONS_H = 1, 3, 6, 12, 24
FAR_BEYOND_RECORD_RATIO = 2  # to the record's greatest rain of the same duration

_COLUMNS = "stage", "level_m", "flow_m3s", "duration_h", "chance", "rain_mm", "status", "record_rain_mm", "horizon_h"


class RainStatus(StrEnum):
    """How to read a critical rainfall. The values are stored in outputs."""

    WITHIN_RECORD = auto()
    BEYOND_RECORD = auto()
    FAR_BEYOND_RECORD = auto()
    ALREADY_EXCEEDED = auto()  # the rain is 0
    NO_RAIN_NEEDED = auto()  # the rain is 0
    NOT_REACHED = auto()  # the rain is NaN: the greatest that a forecast accepts is too little
    NO_RATING = auto()  # the rain is NaN: the threshold is a level with no known flow


class Threshold(NamedTuple):
    """A warning stage, or a flow that is none."""

    stage: str | None
    level_m: float | None  # if the threshold is defined by it
    flow_m3s: float | None  # None for a level without a rating
    is_exceeded: bool = False  # at the issue time
    meaning: Message | None = None  # of a default threshold


class CriticalRainfallSolver:
    """Computes the critical rainfall of the state of `simulator` on demand, and caches it."""

    def __init__(
        self, forecaster: Forecaster, simulator: StormSimulator, rating_error: RatingError | None = None
    ) -> None:
        self._forecaster = forecaster
        self._simulator = simulator
        self._rating_error = rating_error
        self._tables: dict[tuple[object, ...], pd.DataFrame] = {}

    def with_conditions(
        self, relative_soil_moisture: float, rating_error: RatingError | None
    ) -> CriticalRainfallSolver:
        overrides = self._simulator.overrides._replace(relative_soil_moisture=relative_soil_moisture)
        return CriticalRainfallSolver(self._forecaster, self._simulator._replace(overrides=overrides), rating_error)

    def compute_table(
        self,
        thresholds: tuple[Threshold, ...],
        step_counts: tuple[int, ...] | None = None,
        probabilities: tuple[float, ...] = DEFAULT_CRITICAL_PROBABILITIES,
    ) -> pd.DataFrame:
        """Return a row for each of `thresholds`, storm duration in `step_counts`, and probability, in that order."""
        key = thresholds, step_counts or list_default_step_counts(self._forecaster.record.step_h), probabilities
        if key not in self._tables:
            self._tables[key] = self._build_table(*key)
        return self._tables[key].copy()

    def _build_table(
        self, thresholds: tuple[Threshold, ...], step_counts: tuple[int, ...], probabilities: tuple[float, ...]
    ) -> pd.DataFrame:
        record = self._forecaster.record
        horizon_steps = self._simulator.extend_horizon(
            max(step_counts),
            count_storm_horizon_steps(max(step_counts), record.step_h),
            self._forecaster.max_lead_steps,
        )
        is_exceeded = np.array([threshold.is_exceeded for threshold in thresholds], bool)
        flows_m3s = np.array([threshold.flow_m3s for threshold in thresholds], float)
        rain_mm = np.full((len(thresholds), len(step_counts), len(probabilities)), np.nan)
        rain_mm[is_exceeded] = 0
        if (is_searched := ~is_exceeded & ~np.isnan(flows_m3s)).any():
            is_level = np.array([threshold.level_m is not None for threshold in thresholds])[is_searched]
            rain_mm[is_searched] = search_rain_totals(
                self._simulator,
                flows_m3s[is_searched],
                step_counts,
                np.array(probabilities),
                horizon_steps,
                partial(self._compute_peaks, is_level),
            )
        record_mm = {step_count: _compute_record_rain_mm(record, step_count) for step_count in step_counts}
        cells = zip(product(thresholds, step_counts, probabilities), rain_mm.flat, strict=True)
        table = pd.DataFrame(
            {
                "stage": threshold.stage,
                "level_m": threshold.level_m,
                "flow_m3s": threshold.flow_m3s,
                "duration_h": round(step_count * record.step_h, 4),
                "chance": probability,
                "rain_mm": total_mm,
                "status": _classify_rain(threshold, total_mm, record_mm[step_count]).value,
                "record_rain_mm": record_mm[step_count],
                "horizon_h": round(horizon_steps * record.step_h, 4),
            }
            for (threshold, step_count, probability), total_mm in cells
        ).reindex(columns=_COLUMNS)  # without thresholds, there is no row to name them
        return table.astype({"stage": "str", "level_m": float, "flow_m3s": float})

    def _compute_peaks(self, is_level: np.ndarray, flow_m3s: np.ndarray) -> np.ndarray:
        """Return the peaks for `search_rain_totals`. Where a threshold `is_level`, they have the rating's error."""
        peaks_m3s = flow_m3s.max(axis=1, keepdims=True)
        if self._rating_error is None or not is_level.any():
            return peaks_m3s
        return np.where(
            is_level[:, None], self._rating_error.compute_equivalent_peaks_m3s(flow_m3s)[:, None], peaks_m3s
        )


def list_default_step_counts(step_h: float) -> tuple[int, ...]:
    """Return those of `DEFAULT_DURATIONS_H` that are whole multiples of `step_h`, in steps; or else one step."""
    step_counts = np.divide(DEFAULT_DURATIONS_H, step_h)
    return tuple(step_counts[np.isclose(step_counts, step_counts.round())].round().astype(int).tolist()) or (1,)


def convert_stages_to_thresholds(stages: pd.DataFrame, levels: LevelEnsemble | None) -> list[Threshold]:
    """Return the rows of a forecast's `stages`. A level has the flow that the forecast's `levels` convert to it."""
    thresholds = []
    for row in stages.itertuples():
        if levels is not None and row.by_level:
            threshold = Threshold(row.Index, row.level_m, levels.convert_to_flow(row.level_m))
        elif np.isnan(row.flow_m3s):
            threshold = Threshold(row.Index, row.level_m, None)
        else:
            threshold = Threshold(row.Index, None, row.flow_m3s)
        thresholds.append(threshold._replace(is_exceeded=bool(row.passed_now)))
    return thresholds


def add_flow_thresholds(
    stage_thresholds: Sequence[Threshold],
    thresholds_m3s: Mapping[float, Message | None],
    current_flows_m3s: Iterable[float | None],
) -> tuple[Threshold, ...]:
    """Append `thresholds_m3s`. A default one, which has a description, is omitted if any stage has a flow."""
    has_stage_flow = any(threshold.flow_m3s is not None for threshold in stage_thresholds)
    current_m3s = max((flow_m3s for flow_m3s in current_flows_m3s if flow_m3s and flow_m3s > 0), default=0)
    flow_thresholds = (
        Threshold(None, None, flow_m3s, bool(current_m3s > flow_m3s), meaning)
        for flow_m3s, meaning in thresholds_m3s.items()
        if meaning is None or not has_stage_flow
    )
    return (*stage_thresholds, *flow_thresholds)


def _compute_record_rain_mm(record: Basin, step_count: int) -> float:
    """Return the greatest rain of `record` in `step_count` consecutive steps."""
    return round(float(np.convolve(np.nan_to_num(record.known_rain_mm), np.ones(step_count)).max()), 1)


def _classify_rain(threshold: Threshold, total_mm: float, record_mm: float) -> RainStatus:
    if threshold.is_exceeded:
        return RainStatus.ALREADY_EXCEEDED
    if threshold.flow_m3s is None:
        return RainStatus.NO_RATING
    if np.isnan(total_mm):
        return RainStatus.NOT_REACHED
    if total_mm == 0:
        return RainStatus.NO_RAIN_NEEDED
    if total_mm > FAR_BEYOND_RECORD_RATIO * record_mm:
        return RainStatus.FAR_BEYOND_RECORD
    return RainStatus.BEYOND_RECORD if total_mm > record_mm else RainStatus.WITHIN_RECORD
