"""Synthetic floods whose simulation fails for a known cause, for benchmarks and tests."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import floodfan
from floodfan import grade
from floodfan.demo.synthetic import AREA_KM2, TRUE_PARAMETERS, generate_weather
from floodfan.domain.floods import find_floods

SNOW = {"TT": 0.0, "TM": 0.5, "TB": 0.0, "DDF": 4.0, "SUN": 0.0, "SCF": 1.0, "TLAG": 0.0, "COVER": 1.0}
FLOODS_PER_YEAR = 4
FLOW_LOG_ERROR = 0.05
RAIN_LOG_ERROR = 0.25  # of each day, in the case rain_noise


def generate_basin(years, seed, parameters=TRUE_PARAMETERS):
    """Return an hourly basin with exact rain, and the flow of `parameters` with an autocorrelated error of 5%."""
    table = generate_weather(days=365 * years, step_h=1, seed=seed)
    rng = np.random.default_rng(seed)
    if "DDF" in parameters:
        season_c = 4 - 12 * np.cos(2 * np.pi * table.index.day_of_year / 365)
        table["temp_c"] = season_c + lfilter([0.5], [1, -0.99], rng.standard_normal(len(table)))
    basin = floodfan.read_basin(table.assign(flow_m3s=1.0), area_km2=AREA_KM2)
    errors = lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.standard_normal(len(table)))
    return replace(basin, flow_m3s=floodfan.simulate(basin, parameters)[0].to_numpy() * np.exp(FLOW_LOG_ERROR * errors))


def grade_known_causes(years, seed):
    """Return a row for each failed flood: its `true_cause`, and its columns from `grade`."""
    basin = generate_basin(years, seed)
    floods = find_floods(basin, FLOODS_PER_YEAR * years, first_row=basin.count_steps(days=365))
    periods = [(basin.times[flood.first_row], basin.times[flood.end_row - 1]) for flood in floods]

    def change_rain(select_rows, factor):
        rain_mm = basin.rain_mm.copy()
        for flood in floods:
            rows = select_rows(flood)
            rain_mm[rows] = factor * basin.rain_mm[rows]
        return replace(basin, rain_mm=rain_mm)

    flood_mask = np.isin(np.arange(len(basin)), np.r_[*(flood.rows for flood in floods)])

    def select_earlier_rows(flood):
        rows = np.arange(flood.first_row - basin.count_steps(days=20), flood.first_row)
        return rows[~flood_mask[rows]]

    def select_heaviest_rows(flood):
        """They are not adjacent, since a flood with a longer gap is not graded."""
        rows = np.arange(flood.first_row + 1, flood.end_row - 1, 2)
        return rows[basin.rain_mm[rows].argsort()[-3:]]

    daily_factors = np.random.default_rng(seed).lognormal(0, RAIN_LOG_ERROR, 365 * years).repeat(24)
    cases = [
        ("rain_noise", replace(basin, rain_mm=daily_factors * basin.rain_mm), {}),
        ("rain_low", change_rain(lambda flood: flood.rows, 0.7), {}),
        ("rain_high", change_rain(lambda flood: flood.rows, 1.4), {}),
        ("wetness", change_rain(select_earlier_rows, 0.3), {}),
        ("wetness", change_rain(select_earlier_rows, 2), {}),
        ("missing_rain", change_rain(select_heaviest_rows, np.nan), {}),
        ("timing", basin, {"L": 9.5}),
        ("flat_peak", basin, {"CS": 0.93, "L": 1}),
        ("sharp_peak", basin, {"CS": 0.2, "L": 6}),
    ]
    tables = [
        grade(record, TRUE_PARAMETERS | changes, floods=periods).table.assign(true_cause=cause)
        for cause, record, changes in cases
    ]
    snowy_basin = generate_basin(years, seed, TRUE_PARAMETERS | SNOW)
    tables.append(grade(snowy_basin, TRUE_PARAMETERS, floods=len(floods)).table.assign(true_cause="snow"))
    return pd.concat(tables, ignore_index=True).query("cause != ''")
