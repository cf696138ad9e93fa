"""Readings inside a forecast's first step that fill no step, such as today's hourly values for a daily scheme.

They do not update the models. They give the present state, and show whether the forecast is already too low.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin, LaterReadings
from floodfan.forecasting.pool import PoolForecast
from floodfan.forecasting.water_levels import LevelEnsemble

# By these, a reading must exceed both the present value and the first step's 95% quantile.
_LEVEL_MARGIN_M = 0.1
_FLOW_MARGIN_RATIO = 1.1
_STORAGE_MARGIN_RATIO = 1.01
_EXPECTED_STAGE_PROBABILITY = 0.5


class LaterState(NamedTuple):
    """The state that `readings` give. A value that was not read comes from the rating or the curve, or is None."""

    readings: LaterReadings
    flow_m3s: float | None
    level_m: float | None
    storage_m3: float | None
    is_above_forecast: bool  # or at a warning stage that the forecast does not expect


class UpdatedOutlook(NamedTuple):
    state: LaterState | None
    stages: pd.DataFrame
    pool: PoolForecast | None


def apply_later_readings(
    readings: LaterReadings | None,
    history: Basin,
    members: pd.DataFrame,
    levels: LevelEnsemble | None,
    stages: pd.DataFrame,
    pool: PoolForecast | None,
) -> UpdatedOutlook:
    """Return `stages` and `pool`, with the limits that `readings` exceed marked as exceeded now."""
    if readings is None:
        return UpdatedOutlook(None, stages, pool)
    flow_m3s = readings.values.get("flow_m3s")
    level_m = readings.values.get("level_m")
    if levels and level_m is None and flow_m3s is not None:
        level_m = float(levels.convert_to_level(np.array([flow_m3s]))[0])
    elif levels and flow_m3s is None and level_m is not None:
        flow_m3s = levels.convert_to_flow(level_m)
    storage_m3 = readings.values.get("storage_m3")
    if pool and pool.reservoir.curve and "pool_level_m" in readings.values:
        storage_m3 = float(pool.reservoir.level_to_storage(readings.values["pool_level_m"]))

    is_above = any(
        value > _compute_limit(name, value, history, members, levels, pool) for name, value in readings.values.items()
    )
    is_reached = stages.level_m <= (np.nan if level_m is None else level_m)
    is_reached |= ~stages.by_level.astype(bool) & (stages.flow_m3s <= (np.nan if flow_m3s is None else flow_m3s))
    if is_reached.any():
        is_above |= (is_reached & ~stages.passed_now & ~(stages.chance >= _EXPECTED_STAGE_PROBABILITY)).any()
        stages = stages.assign(passed_now=stages.passed_now | is_reached)
    if pool and storage_m3 is not None:
        earlier_limits = pool.limits
        pool = replace(pool, later_storage_m3=storage_m3)
        is_new = pool.limits.above_at_start & ~earlier_limits.above_at_start
        is_above |= (is_new & (earlier_limits.chance < _EXPECTED_STAGE_PROBABILITY)).any()
    return UpdatedOutlook(LaterState(readings, flow_m3s, level_m, storage_m3, bool(is_above)), stages, pool)


def _compute_limit(
    name: str,
    value: float,
    history: Basin,
    members: pd.DataFrame,
    levels: LevelEnsemble | None,
    pool: PoolForecast | None,
) -> float:
    """Return the highest reading of the series `name` that agrees with the forecast."""
    first_row = -len(members)
    if name == "flow_m3s":
        return _FLOW_MARGIN_RATIO * _compute_upper_bound(members.iloc[0], history.flow_m3s[-1])
    if name == "level_m" and levels:
        present_m = levels.current_level_m
        if present_m == value:  # resampling may have taken this reading for the level at the issue time
            present_m = levels.convert_to_level(history.flow_m3s[-1:])[0]
        return _LEVEL_MARGIN_M + _compute_upper_bound(levels.members.iloc[0], present_m)
    if name == "pool_level_m" and pool:
        return _LEVEL_MARGIN_M + _compute_upper_bound(pool.lanes.level_m[first_row], pool.initial_level_m)
    if name == "storage_m3" and pool:
        return _STORAGE_MARGIN_RATIO * _compute_upper_bound(pool.lanes.storage_m3[first_row], pool.initial_storage_m3)
    return np.inf


def _compute_upper_bound(members: np.ndarray, present: float) -> float:
    return float(np.fmax(np.quantile(members, 0.95), present))
