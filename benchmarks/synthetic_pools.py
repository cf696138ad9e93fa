"""Synthetic reservoirs whose inflow is known: floods on a base flow, through a prism-shaped pool with gates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.integrate import cumulative_trapezoid
from scipy.signal import lfilter

BASIN_AREA_KM2 = 3000
BASE_FLOW_M3S = 15
BOTTOM_M = 100
INITIAL_DEPTH_M = 30
FLOOD_SPACING_H = 12 * 24
SUBSTEP_COUNT = 12  # in an hour
WIND_CORRELATION_H = 6


class SyntheticPool(NamedTuple):
    table: pd.DataFrame  # hourly: time, rain_mm, pet_mm, storage_m3 (from the level, rounded to 1 cm) and release_m3s
    inflow_m3s: np.ndarray  # at each time
    storage_m3: np.ndarray  # without noise
    flood_rows: list[slice]
    surface_m2: float

    @property
    def level_table(self):
        """`table` with the level in place of the storage."""
        level_m = (BOTTOM_M + self.table.storage_m3 / self.surface_m2).round(2)
        return self.table.drop(columns="storage_m3").assign(pool_level_m=level_m)

    @property
    def curve(self):
        return {"level_m": [BOTTOM_M, BOTTOM_M + 100], "storage_m3": [0, 100 * self.surface_m2]}


def generate_pool(*, seed, days, surface_km2, wind_cm=0.0, sensor_cm=0.3):
    """Floods peak at 200 to 3,000 m³/s after 5 to 16 hours. Each day at 08:00 the gates are set from the storage."""
    rng = np.random.default_rng(seed)
    hour_count = 24 * days
    hours = np.arange(hour_count * SUBSTEP_COUNT) / SUBSTEP_COUNT
    inflow_m3s = np.full(len(hours), float(BASE_FLOW_M3S))
    rain_mm = np.zeros(hour_count)
    flood_rows = []
    for earliest_h in range(20 * 24, hour_count - 6 * 24, FLOOD_SPACING_H):
        start_h = earliest_h + rng.uniform(0, 48)
        rise_h = rng.uniform(5, 16)
        phase = np.maximum(hours - start_h, 0) / rise_h
        recession = 0.06 * -np.expm1(-(phase**2)) * np.exp(-phase * rise_h / 50)
        flood_m3s = np.exp(rng.uniform(np.log(200), np.log(3000))) * ((phase * np.exp(1 - phase)) ** 4 + recession)
        inflow_m3s += flood_m3s
        runoff_mm = flood_m3s.sum() * 3.6 / SUBSTEP_COUNT / BASIN_AREA_KM2
        rain_mm[int(start_h) : int(start_h) + 6] = round(runoff_mm / 3, 1)  # half of the rain runs off
        flood_rows.append(slice(int(start_h), int(start_h) + 72))

    volumes_m3 = np.diff(cumulative_trapezoid(inflow_m3s, 3600 * hours, initial=0)[::SUBSTEP_COUNT])
    surface_m2 = 1e6 * surface_km2
    storage_m3 = np.full(hour_count, INITIAL_DEPTH_M * surface_m2)
    release_m3s = np.full(hour_count, float(BASE_FLOW_M3S))
    for row in range(1, hour_count):
        storage_m3[row] = storage_m3[row - 1] + volumes_m3[row - 1] - 3600 * release_m3s[row - 1]
        target_m3s = max(round(BASE_FLOW_M3S + (storage_m3[row] - storage_m3[0]) / (4 * 86_400), -1), 0)
        release_m3s[row] = target_m3s if row % 24 == 8 else release_m3s[row - 1]

    correlation = np.exp(-1 / WIND_CORRELATION_H)
    wind = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=hour_count))
    depth_m = (storage_m3 / surface_m2 + (wind_cm * wind + sensor_cm * rng.normal(size=hour_count)) / 100).round(2)
    table = pd.DataFrame(
        {
            "time": pd.date_range("2020-04-01", periods=hour_count, freq="h"),
            "rain_mm": rain_mm,
            "pet_mm": 0.1,
            "storage_m3": (depth_m * surface_m2).round(),
            "release_m3s": release_m3s,
        }
    )
    return SyntheticPool(table, inflow_m3s[::SUBSTEP_COUNT], storage_m3, flood_rows, surface_m2)
