"""The accuracy of back-calculated inflow, beside three other causal methods. docs/methods/skill.md has the results.

python benchmarks/pool_inflow.py [RECORD ...]

Each RECORD is a daily CSV file with time, inflow_m3s (the operator's), outflow_m3s, storage_m3 and optionally rain_mm.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from synthetic_pools import BASIN_AREA_KM2, generate_pool

import floodfan

POOLS = {
    "5 km², calm": {"surface_km2": 5},
    "30 km², calm": {"surface_km2": 30},
    "30 km², wind": {"surface_km2": 30, "wind_cm": 1},
    "100 km², wind": {"surface_km2": 100, "wind_cm": 1},
}
SEED_COUNT = 5
DAYS = 200
LOW_FLOW_M3S = 40
TYPO_COUNT = 10  # in each record
AVERAGE_STEPS = 6
RECORD_AREA_KM2 = 17_000  # it only bounds the rise that rain explains


def compute_differences(table, step_s):
    release_m3s = table.release_m3s.shift() if step_s < 86_400 else table.release_m3s
    return table.storage_m3.diff() / step_s + release_m3s


def run_kalman_filter(differences_m3s):
    """Track the cumulative inflow and its rate. A large innovation raises the process noise. Volume is paid back."""
    noise_m3s = (differences_m3s.diff().diff().abs().rolling(384, min_periods=3).median() / 3.02).fillna(0)
    state = np.zeros(2)
    covariance = 1e6 * np.eye(2)
    transition = np.array([[1.0, 1.0], [0.0, 1.0]])
    released_m3s = 0
    inflow_m3s = []
    for cumulative_m3s, variance in zip(differences_m3s.fillna(0).cumsum(), (1.5 * noise_m3s) ** 2 + 1e-6, strict=True):
        state = transition @ state
        covariance = transition @ covariance @ transition.T + (0.02 * state[1]) ** 2 + 1e-5 * variance
        innovation = cumulative_m3s - state[0]
        covariance += max(innovation**2 / 9 - covariance[0, 0] - variance, 0)
        gain = covariance[0] / (covariance[0, 0] + variance)
        state += gain * innovation
        covariance -= np.outer(gain, covariance[0])
        inflow_m3s.append(max(state[1] + 0.15 * (state[0] - released_m3s - state[1]), 0))
        released_m3s += inflow_m3s[-1]
    return np.array(inflow_m3s)


def estimate_inflows(table, area_km2, step_s):
    differences_m3s = compute_differences(table, step_s)
    return {
        "differences": differences_m3s.to_numpy(),
        f"mean of {AVERAGE_STEPS}": differences_m3s.rolling(AVERAGE_STEPS, min_periods=1).mean().to_numpy(),
        "Kalman": run_kalman_filter(differences_m3s),
        "floodfan": floodfan.read_basin(table, area_km2=area_km2).flow_m3s,
    }


def compute_rmse(errors):
    return np.sqrt(np.nanmean(errors**2))


def score_pool(pool, inflow_m3s):
    true_m3s = pool.inflow_m3s
    errors_m3s = inflow_m3s - true_m3s
    peak_errors = [100 * (np.nanmax(inflow_m3s[rows]) / true_m3s[rows].max() - 1) for rows in pool.flood_rows]
    half_peak_rows = [
        [np.argmax(values[rows] > true_m3s[rows].max() / 2) for values in (inflow_m3s, true_m3s)]
        for rows in pool.flood_rows
    ]
    return {
        "peak bias %": np.mean(peak_errors),
        "peak error %": np.mean(np.abs(peak_errors)),
        "peak lag h": np.mean([np.nanargmax(inflow_m3s[rows]) - true_m3s[rows].argmax() for rows in pool.flood_rows]),
        "rise lag h": np.mean(np.subtract(*np.transpose(half_peak_rows))),
        "low-flow RMSE": compute_rmse(errors_m3s[true_m3s < LOW_FLOW_M3S]),
        "volume %": 100 * np.nansum(errors_m3s) / true_m3s.sum(),
        "negative %": 100 * np.mean(inflow_m3s < 0),
        "missing %": 100 * np.mean(np.isnan(inflow_m3s)),
    }


def report_synthetic_pools():
    scores = []
    for name, options in POOLS.items():
        for seed in range(SEED_COUNT):
            pool = generate_pool(seed=seed, days=DAYS, **options)
            for method, inflow_m3s in estimate_inflows(pool.table, BASIN_AREA_KM2, 3600).items():
                scores.append({"pool": name, "method": method, **score_pool(pool, inflow_m3s)})
    print(pd.DataFrame(scores).groupby(["pool", "method"], sort=False).mean().round(1).to_string())


def report_typos():
    """Count the mistyped levels that raise the inflow by over 200 m³/s, the peak of the smallest flood."""
    for typo_m in (0.1, 1, 10):
        counts = {}
        for seed in range(4 * SEED_COUNT):
            pool = generate_pool(seed=seed, days=60, **POOLS["30 km², calm"])
            rng = np.random.default_rng(seed)
            rows = 100 * rng.permutation(np.arange(1, 14))[:TYPO_COUNT] + rng.integers(0, 90, TYPO_COUNT)
            table = pool.table.copy()
            table.loc[rows, "storage_m3"] += typo_m * pool.surface_m2 * rng.choice([-1, 1], TYPO_COUNT)
            clean_inflows = estimate_inflows(pool.table, BASIN_AREA_KM2, 3600)
            for method, inflow_m3s in estimate_inflows(table, BASIN_AREA_KM2, 3600).items():
                is_raised = inflow_m3s - clean_inflows[method] > 200
                counts[method] = counts.get(method, 0) + sum(int(is_raised[row : row + 8].any()) for row in rows)
        print(f"false floods from {4 * SEED_COUNT * TYPO_COUNT} typos of {typo_m} m: {counts}")


def report_record(path):
    table = pd.read_csv(path).rename(columns={"outflow_m3s": "release_m3s"}).assign(pet_mm=2.0)
    stated_m3s = table.pop("inflow_m3s").to_numpy()
    inflows = estimate_inflows(table.assign(rain_mm=table.get("rain_mm", 0.0)), RECORD_AREA_KM2, 86_400)
    is_flood = stated_m3s > np.nanquantile(stated_m3s, 0.98)
    is_common = np.isfinite(sum(inflows.values()))
    scores = {
        method: {
            "low-flow RMSE": compute_rmse((values - stated_m3s)[is_common & (stated_m3s < np.nanmedian(stated_m3s))]),
            "flood RMSE": compute_rmse((values - stated_m3s)[is_common & is_flood]),
            "bias": np.nanmean((values - stated_m3s)[is_common]),
            "negative days": np.sum(values < 0),
            "missing flood days": np.isnan(values[is_flood]).sum(),
        }
        for method, values in inflows.items()
    }
    print(f"\n{path.parent.name}: mean inflow {np.nanmean(stated_m3s):.0f} m³/s, {is_flood.sum()} flood days")
    print(pd.DataFrame(scores).T.round(1).to_string())


def report_speed():
    pool = generate_pool(seed=0, days=3650, **POOLS["30 km², wind"])
    river_table = pool.table[["time", "rain_mm", "pet_mm"]].assign(flow_m3s=pool.inflow_m3s)
    for name, table in (("a pool", pool.table), ("a river", river_table)):
        start_s = time.process_time()
        floodfan.read_basin(table, area_km2=BASIN_AREA_KM2)
        print(f"reading 10 hourly years of {name}: {time.process_time() - start_s:.2f} s of CPU time")


report_synthetic_pools()
report_typos()
report_speed()
for argument in sys.argv[1:]:
    report_record(Path(argument))
