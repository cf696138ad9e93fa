"""The attributes of a basin from which its parameters are predicted: its area, its climate, and the user's."""

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.domain.settings import Attributes

_MIN_MONTH_DAYS = 10  # with data, in every calendar month, for a climate
_MIN_SEGMENTED_COVERAGE = 0.8  # of the days; with less, those with data were selected for their rain
_MIN_DEPTH_MM = 0.01  # a day, as the argument of a logarithm or as a divisor
_ELEVATION_OFFSET_M = 500  # keeps the logarithm finite below sea level
CLIMATE_NAMES = "rain", "evaporation", "snowfall", "seasonality", "rain_intensity"
ATTRIBUTE_NAMES = "area", *CLIMATE_NAMES, *Attributes.model_fields


def compute_attributes(basin: Basin, given: Attributes) -> np.ndarray:
    """Return a value for each of `ATTRIBUTE_NAMES`, on a scale where it is roughly normal, or NaN if it is unknown."""
    elevation_m, slope_percent, clay_percent, sand_percent = np.array(list(dict(given).values()), float)
    return np.r_[
        np.log(basin.area_km2),
        _compute_climate(basin),
        np.log(elevation_m + _ELEVATION_OFFSET_M),
        np.sqrt(slope_percent),
        clay_percent,
        sand_percent,
    ]


def _compute_climate(basin: Basin) -> np.ndarray:
    """Each calendar month has the same weight, so that a part of a year does not bias the means."""
    steps_per_day = basin.count_steps(days=1)
    day_count = len(basin) // steps_per_day

    def sum_by_day(values: np.ndarray) -> np.ndarray:
        return values[: day_count * steps_per_day].reshape(day_count, steps_per_day).sum(1)

    rain_mm = sum_by_day(basin.known_rain_mm)
    is_freezing = basin.has_temperature & (sum_by_day(basin.filled_temp_c) < 0)
    days = pd.DataFrame(
        {
            "rain": rain_mm,
            "squared_rain": rain_mm**2,
            "snowfall": rain_mm * is_freezing,
            "pet": sum_by_day(basin.filled_pet_mm),
        }
    )
    months = days.groupby(basin.times[: day_count * steps_per_day : steps_per_day].month)
    has_only_floods = basin.is_segmented and days.rain.notna().mean() < _MIN_SEGMENTED_COVERAGE
    if has_only_floods or (months.rain.count() >= _MIN_MONTH_DAYS).sum() < 12:
        return np.full(len(CLIMATE_NAMES), np.nan)
    monthly = months.mean()
    mean_rain_mm, mean_square_mm2, mean_pet_mm = (
        max(monthly[name].mean(skipna=False), _MIN_DEPTH_MM) for name in ("rain", "squared_rain", "pet")
    )
    pet_anomalies = (monthly.pet - mean_pet_mm) / max(monthly.pet.std(ddof=0), _MIN_DEPTH_MM)
    return np.array(
        [
            np.log(mean_rain_mm),
            np.log(mean_pet_mm),
            np.sqrt(monthly.snowfall.mean() / mean_rain_mm),
            (monthly.rain * pet_anomalies).mean() / mean_rain_mm,  # positive if the rain falls in summer
            np.log(mean_square_mm2 / mean_rain_mm**2),
        ]
    )
