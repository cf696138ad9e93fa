"""Synthetic basins with steps shorter than a day, which the daily pool lacks.

A pool basin's daily rain is split by a random cascade. The "true" flow is that of other rain, since gauges err, through
a blend of runoff models with random parameters. So no model that is calibrated on the result is ever exact.
"""

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.hydrology.auxiliary_runoff import AuxiliaryRunoffModel
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.runoff import RunoffComponent
from floodfan.hydrology.xinanjiang import Xinanjiang
from floodfan.pretraining.pool import PoolBasin
from floodfan.simulation.driver import Driver
from floodfan.simulation.forcing_ensemble import compute_ewma

STEPS_H = 1 / 6, 0.5, 1.0, 1.0, 1.0, 3.0, 6.0, 12.0
"""Consecutive synthetic basins take these in turn."""

_STEP_COUNT = 18_000
_MIN_DAY_COUNT = 400
_CASCADE_SPLITS = 2, 2, 2, 3, 2, 3  # from a day down to 10 minutes
_DRY_PART_PROBABILITIES = 0.3, 0.22, 0.15, 0.12, 0.08, 0.05  # at each split
_SPLIT_CONCENTRATIONS = 1.2, 1.5, 2, 2.5, 4, 4  # of the gamma weights of the wet parts
_FINEST_STEP_H = 1 / 6
_VARIANT_COUNT = 3  # of each structure


def build_synthetic_basin(source: PoolBasin, step_h: float, rng: np.random.Generator) -> PoolBasin:
    """Return a basin without snow, with the climate and the region of `source` and steps of `step_h` hours."""
    daily = source.record
    steps_per_day = round(24 / step_h)
    day_count = min(max(_STEP_COUNT // steps_per_day, _MIN_DAY_COUNT), len(daily))
    days = slice(first_day := rng.integers(len(daily) - day_count + 1), first_day + day_count)
    times = pd.date_range(daily.times[days][0], periods=day_count * steps_per_day + 1, freq=f"{round(60 * step_h)}min")
    daylight = np.maximum(-np.cos(2 * np.pi * (np.arange(steps_per_day) + 0.5) / steps_per_day), 0) + 0.05
    table = pd.DataFrame(
        {
            "rain_mm": _split_rain(daily.filled_rain_mm[days] * rng.uniform(1, 1.8), step_h, rng),
            "pet_mm": np.outer(daily.filled_pet_mm[days], daylight / daylight.sum()).ravel(),
        }
    )
    response_h = max(step_h**0.75 * _draw_log_uniform(rng, 1.5, 30), 1)
    name = f"synthetic_{round(60 * step_h)}min_{daily.name}"
    area_km2 = response_h**1.5 * _draw_log_uniform(rng, 1, 20)
    record = Basin.from_table(table, name=name, step_h=step_h, times=times[1:].as_unit("s"), area_km2=area_km2)
    table["rain_mm"] = record.rain_mm.round(2)
    table["flow_m3s"] = _observe_flow(_simulate_true_flow(record, response_h, rng), step_h, rng)
    return PoolBasin(
        Basin.from_table(table, name=name, step_h=step_h, times=record.times, area_km2=area_km2), source.region
    )


def _split_rain(daily_mm: np.ndarray, step_h: float, rng: np.random.Generator) -> np.ndarray:
    """Each split conserves the total. Light rain is more often confined to a part of its interval."""
    rain_mm = daily_mm
    for count, dry_probability, concentration in zip(
        _CASCADE_SPLITS, _DRY_PART_PROBABILITIES, _SPLIT_CONCENTRATIONS, strict=True
    ):
        lightness = 2 / (1 + rain_mm / rain_mm[rain_mm > 0].mean())
        weights = rng.gamma(concentration, size=(len(rain_mm), count))
        is_dry = rng.random(weights.shape) < dry_probability * (0.5 + lightness[:, None])
        weights[is_dry & (weights < weights.max(1, keepdims=True))] = 0
        rain_mm = (rain_mm[:, None] * weights / weights.sum(1, keepdims=True)).ravel()
    return rain_mm.reshape(-1, round(step_h / _FINEST_STEP_H)).sum(1)


def _simulate_true_flow(record: Basin, response_h: float, rng: np.random.Generator) -> np.ndarray:
    step_h = record.step_h
    driver = Driver(record)
    rain_error = _draw_log_uniform(rng, 0.1, 0.45)
    log_factors = sum(_draw_smooth_noise(len(record), hours / step_h, rng) for hours in (1, 8, 100)) / np.sqrt(3)
    rain_mm = record.rain_mm * np.exp(rain_error * log_factors)
    # A storm reaches the basin earlier or later than the gauges, and some storms miss them.
    shift_steps = rng.uniform(0, 1.5) / step_h * _draw_smooth_noise(len(record), 24 / step_h, rng)
    edges = np.arange(len(record) + 1)
    shifted_edges = np.maximum.accumulate(np.r_[0, edges[1:] + shift_steps])
    rain_mm = np.diff(np.interp(shifted_edges, edges, np.r_[0, rain_mm.cumsum()])).clip(0)
    rain_mm += rng.uniform(0, 0.06) * np.roll(record.rain_mm, rng.integers(len(record)))
    forcing = driver.forcing._replace(rain_mm=rain_mm[:, None])

    flows_m3s = []
    for component, values in _draw_parameters(response_h, step_h, rng).items():
        scatter = np.exp(rng.normal(0, 0.3, (_VARIANT_COUNT, len(values))))
        sets = ParameterSets(tuple(values), np.array(list(values.values())) * scatter)
        for name in set(sets.names) & {"CS", "CI", "CG"}:  # drawn as time constants
            sets.get_column(name)[:] = np.exp(-1 / sets.get_column(name))
        for name in set(sets.names) & {"KI", "KG", "slow_fraction", "direct_fraction"}:
            sets.get_column(name)[:] = sets.get_column(name).clip(max=0.49 if name in ("KI", "KG") else 0.9)
        model = driver.build_model(sets, runoff_model=component)
        model.run(forcing)  # the spin-up
        flows_m3s.append(model.run(forcing))
    logits = [_draw_smooth_noise(len(record), 200 / step_h, rng) + rng.normal() for _ in range(2 * _VARIANT_COUNT)]
    weights = np.exp(np.column_stack(logits))
    return (np.hstack(flows_m3s) * weights).sum(1) / weights.sum(1)


def _draw_parameters(
    response_h: float, step_h: float, rng: np.random.Generator
) -> dict[type[RunoffComponent], dict[str, float]]:
    """CS is a time constant in steps, and CI and CG are time constants in days."""

    def draw(low: float, high: float) -> float:
        return _draw_log_uniform(rng, low, high)

    lag_h = response_h * rng.uniform(0.05, 0.5)
    xinanjiang = {"K": draw(0.6, 1.1), "B": draw(0.15, 0.8), "IM": draw(0.002, 0.05), "UM": 20, "LM": draw(40, 110)}
    xinanjiang |= {"DM": 40, "C": 0.15, "SM": draw(10, 70), "EX": 1.4, "KI": draw(0.15, 0.45), "KG": draw(0.1, 0.4)}
    xinanjiang |= {"CI": response_h * draw(1, 5) / 24, "CG": draw(8, 100), "CS": response_h / step_h * draw(0.3, 0.9)}
    auxiliary = {"rain_factor": 1, "evaporation_factor": draw(0.6, 1.1), "soil_mm": draw(60, 600)}
    auxiliary |= {
        "bypass_fraction": draw(0.002, 0.1),
        "intensity_mm": draw(20, 3000),
        "seepage_per_day": draw(5e-4, 0.01),
    }
    auxiliary |= {
        "hillslope_h": response_h * draw(0.15, 0.5),
        "slow_fraction": draw(0.1, 0.5),
        "slow_h": draw(100, 2000),
    }
    auxiliary |= {"direct_fraction": draw(0.05, 0.5), "direct_h": response_h * draw(0.2, 1), "main_mm": draw(8, 100)}
    auxiliary |= {"CS": response_h / step_h * 0.1}
    return {Xinanjiang: xinanjiang | {"L": lag_h}, AuxiliaryRunoffModel: auxiliary | {"L": lag_h * 0.7}}


def _observe_flow(flow_m3s: np.ndarray, step_h: float, rng: np.random.Generator) -> np.ndarray:
    """Add the drift of a rating, a daily cycle, the noise of a sensor, and the resolution of a stage."""
    step_count = len(flow_m3s)
    day_angle = 2 * np.pi * (np.arange(step_count) * step_h / 24 + rng.random())
    log_errors = _draw_log_uniform(rng, 0.02, 0.12) * _draw_smooth_noise(step_count, 500 / step_h, rng)
    log_errors += _draw_log_uniform(rng, 0.002, 0.04) * _draw_smooth_noise(step_count, 4 / step_h, rng)
    log_errors += _draw_log_uniform(rng, 0.001, 0.03) * np.sin(day_angle) / (1 + flow_m3s / flow_m3s.mean())
    log_errors += _draw_log_uniform(rng, 0.0005, 0.015) * rng.standard_t(3, step_count).clip(-15, 15)
    stage = np.sqrt(flow_m3s * np.exp(log_errors) / flow_m3s.mean())
    resolution = _draw_log_uniform(rng, 0.0005, 0.025)
    return flow_m3s.mean() * ((stage / resolution).round() * resolution) ** 2


def _draw_smooth_noise(step_count: int, time_constant_steps: float, rng: np.random.Generator) -> np.ndarray:
    """Return autocorrelated noise with a variance of 1."""
    noise = compute_ewma(np.r_[0, rng.standard_normal(step_count - 1)], time_constant_steps)
    noise = compute_ewma(noise, time_constant_steps / 4)
    return noise / noise.std()


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def build_synthetic_pool(pool: list[PoolBasin], basin_count: int, seed: int) -> list[PoolBasin]:
    """Return `basin_count` synthetic basins, each from another of the longest records of `pool`."""
    max_step_count = max(len(basin.record) for basin in pool)
    sources = [basin for basin in pool if len(basin.record) > max_step_count / 2]
    indices = np.random.default_rng(seed).permutation(len(sources))[:basin_count]
    return [
        build_synthetic_basin(sources[index], STEPS_H[number % len(STEPS_H)], np.random.default_rng([seed, number]))
        for number, index in enumerate(indices)
    ]
