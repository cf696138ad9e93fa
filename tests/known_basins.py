"""Synthetic basins whose true parameters and errors are known."""

import numpy as np
import scalar_model
import synthetic
from scipy.signal import lfilter

import floodfan

AREA_KM2 = 300
TRUTH = {
    "K": 0.9, "B": 0.35, "IM": 0.03, "UM": 18.0, "LM": 70.0, "DM": 45.0, "C": 0.15, "SM": 32.0, "EX": 1.4,
    "KI": 0.35, "KG": 0.25, "CI": 0.6, "CG": 0.98, "CS": 0.55, "L": 8.5,
}  # fmt: skip
SNOW = {"TT": 0.5, "TM": 0.0, "TB": 0.0, "DDF": 3.5, "SUN": 0.0, "SCF": 1.0, "TLAG": 0.0, "COVER": 1.0}


def generate_known_table(*, days, step_h, seed, noise=0.06):
    """Return weather and the true model's flow, with autocorrelated errors that grow with the flow."""
    table = synthetic.generate_weather(days=days, step_h=step_h, seed=seed)
    rain_mm, pet_mm = (table[name].to_numpy(copy=True) for name in ("rain_mm", "pet_mm"))
    values = np.array([*TRUTH.values()])
    sqrt_flow = np.sqrt(scalar_model.simulate_flow_m3s(values, rain_mm, pet_mm, float(step_h), AREA_KM2))
    errors = lfilter([0.6], [1, -0.8], np.random.default_rng(seed).standard_normal(len(table)))
    return table.assign(flow_m3s=(np.maximum(sqrt_flow + noise * (1 + sqrt_flow / 2) * errors, 0) ** 2).round(4))


def generate_snowy_table(*, days, seed):
    """Return a daily table with months of frost. Its snow is a degree-day pack that shares no code with floodfan's."""
    table = synthetic.generate_weather(days=days, step_h=24, seed=seed)
    rng = np.random.default_rng(seed)
    season_c = 4 - 12 * np.cos(2 * np.pi * (table.index.day_of_year - 15) / 365)
    table["temp_c"] = (season_c + lfilter([2], [1, -0.75], rng.standard_normal(days))).to_numpy().round(1)
    pack_mm = 0
    water_mm = []
    for rain_mm, temp_c in zip(table.rain_mm, table.temp_c, strict=True):
        melt_mm = min(pack_mm, SNOW["DDF"] * max(temp_c - SNOW["TM"], 0))
        pack_mm += rain_mm * (temp_c < SNOW["TT"]) - melt_mm
        water_mm.append(rain_mm * (temp_c >= SNOW["TT"]) + melt_mm)
    values = np.array([*TRUTH.values()])
    pet_mm = table.pet_mm.to_numpy(copy=True)
    flow_m3s = scalar_model.simulate_flow_m3s(values, np.array(water_mm), pet_mm, 24.0, AREA_KM2)
    return table.assign(flow_m3s=(flow_m3s * np.exp(lfilter([0.04], [1, -0.8], rng.standard_normal(days)))).round(3))


def get_interval_width(forecast, lead_index=0):
    return forecast.table.q95[lead_index] - forecast.table.q05[lead_index]


def replace_values(table, rows, column, value):
    table = table.copy()
    table.loc[rows, column] = value
    return table


def compute_true_level_m(flow_m3s):
    return 20 + 0.4 * flow_m3s**0.45


def build_basin_with_levels(table, noise_m):
    level_m = compute_true_level_m(table.flow_m3s) + noise_m * np.random.default_rng(1).standard_normal(len(table))
    return floodfan.read_basin(table.assign(level_m=level_m.round(2)), area_km2=AREA_KM2)


def generate_gauge_rain_mm(areal_rain_mm, gauge_count, seed=1):
    """Return (step, gauge) depths that scatter around `areal_rain_mm`. Light rain is patchy, and heavy rain is not."""
    rng = np.random.default_rng(seed)
    areal_rain_mm = np.asarray(areal_rain_mm)[:, None]
    noise = 0.3 * rng.laplace(size=(len(areal_rain_mm), gauge_count))
    return (np.maximum(np.cbrt(areal_rain_mm) + noise * (areal_rain_mm > 0) - 0.2, 0) ** 3).round(1)


def replace_rain_with_gauges(table, gauges):
    gauge_rain_mm = generate_gauge_rain_mm(table.rain_mm, len(gauges))
    columns = {f"rain_{gauge}_mm": rain_mm for gauge, rain_mm in zip(gauges, gauge_rain_mm.T, strict=True)}
    return table.drop(columns="rain_mm").assign(**columns)
