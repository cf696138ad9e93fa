"""The detection rate, date error and false alarms of docs/methods/skill.md, on changes injected into real records.

python benchmarks/drift.py SOURCE [--first 3] [--years 20]

SOURCE is the pool directory of docs/methods/pretraining.md, of which every seventh basin is used, from the index
`--first`. Or it is a CSV file with the columns data and area_km2, and a row for each record.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

import floodfan
from floodfan.calibration.optimization import OptimizerOptions, minimize_loss
from floodfan.calibration.priors import DefaultPrior
from floodfan.forecasting.flood_grading import TYPICAL_SNOW_VALUES
from floodfan.hydrology.basin_model import build_parameter_sets
from floodfan.hydrology.xinanjiang import compute_prior_ranges
from floodfan.preprocessing.drift import detect_drift
from floodfan.pretraining.pool import read_pool
from floodfan.simulation.driver import Driver
from floodfan.utils.progress import ignore_progress

BASIN_STRIDE = 7
SEARCH = OptimizerOptions(40, 1e-3, 0.9)
SERIES_NAMES = "rain_mm", "pet_mm", "flow_m3s", "temp_c"


def read_records(source, first_index):
    if source.is_dir():
        return [basin.record for basin in read_pool(source)[first_index::BASIN_STRIDE]]
    records = [floodfan.read_basin(row.data, area_km2=row.area_km2) for row in pd.read_csv(source).itertuples()]
    return [replace(record, gauges=(), gauge_rain_mm=record.gauge_rain_mm[:, :0]) for record in records]


def replace_after(basin, row, name, values):
    return replace(basin, **{name: np.r_[getattr(basin, name)[:row], values[row:]]})


def scale_series(name, factor):
    return lambda basin, row, rng: replace_after(basin, row, name, factor * getattr(basin, name))


def add_dam(basin, row, rng):
    """Pass 60% of the flow through a linear reservoir with a time constant of ten days."""
    retention = np.exp(-basin.step_h / 240)
    inflow_m3s = pd.Series(basin.flow_m3s).interpolate(limit_direction="both")
    release_m3s = lfilter([1 - retention], [1, -retention], inflow_m3s)
    return replace_after(basin, row, "flow_m3s", 0.4 * basin.flow_m3s + 0.6 * release_m3s)


def thin_gauge_network(basin, row, rng):
    """Miss 30% of the days' rain, and raise the rest so that the mean is unchanged."""
    is_caught = rng.random(len(basin)) > 0.3
    factors = is_caught[np.arange(len(basin)) // basin.count_steps(days=1)] / 0.7
    return replace_after(basin, row, "rain_mm", factors * basin.rain_mm)


def reorder_years(basin, rng=None):
    """Shuffle the years with `rng`, or else sort them from the driest to the wettest. Neither leaves any drift.

    Each year starts in the month of the lowest flow, so that the joins disturb little.
    """
    year_steps = basin.count_steps(days=365)
    driest_month = pd.Series(basin.flow_m3s).groupby(basin.times.month).mean().idxmin()
    first_row = int(np.argmax(basin.times.month == driest_month))
    rows = first_row + np.arange((len(basin) - first_row) // year_steps * year_steps).reshape(-1, year_steps)
    order = rng.permutation(len(rows)) if rng else np.nansum(basin.rain_mm[rows], axis=1).argsort()
    selected = basin.select_rows(slice(first_row, first_row + rows.size))
    return replace(selected, **{name: getattr(basin, name)[rows[order].ravel()] for name in SERIES_NAMES})


CASES = {  # the kind that is correct, and the change
    "unchanged": (None, lambda basin, row, rng: basin),
    "years shuffled": (None, lambda basin, row, rng: reorder_years(basin, rng)),
    "dry years first": (None, lambda basin, row, rng: reorder_years(basin)),
    "flow +20%": ("rating", scale_series("flow_m3s", 1.2)),
    "flow -30%": ("rating", scale_series("flow_m3s", 0.7)),
    "dam": ("regulation", add_dam),
    "rain -20%": ("rain_gauges", scale_series("rain_mm", 0.8)),
    "fewer gauges": ("rain_gauges", thin_gauge_network),
}


def simulate_fitted_flow(basin):
    """Return the flow of one optimum for the whole of `basin`, which like a scheme's has seen any change in it."""
    driver = Driver(basin)
    prior = DefaultPrior(compute_prior_ranges(basin.area_km2, basin.step_h))
    snow_values = TYPICAL_SNOW_VALUES if basin.has_temperature else {}
    warm_up_steps = basin.count_steps(days=180)

    def simulate_rows(rows):
        return driver.simulate_flow(driver.build_model(build_parameter_sets(prior.names, rows, snow_values)))

    def compute_loss(rows):
        errors = (np.sqrt(simulate_rows(rows)) - np.sqrt(basin.flow_m3s)[:, None])[warm_up_steps:]
        return np.log(np.nansum(errors**2, axis=0))

    return simulate_rows(minimize_loss(compute_loss, prior, SEARCH, seed=1, progress=ignore_progress)[None])[:, 0]


def iterate_trials(basins):
    """Yield each case of each basin, the time of its change, the changed record, and its simulated flow."""
    for index, basin in enumerate(basins):
        rng = np.random.default_rng(index)
        row = int(rng.uniform(0.25, 0.75) * len(basin))
        for case, (_, apply_change) in CASES.items():
            changed = apply_change(basin, row, rng)
            yield case, basin.times[row], changed, simulate_fitted_flow(changed)


def score_trials(trials):
    """A change counts as detected if one is reported within two years of it. Without one, any report counts."""
    rows = []
    for case, time, basin, simulated_m3s in trials:
        kind = CASES[case][0]
        for method, flow_m3s in (("check", None), ("scheme", simulated_m3s)):
            changes = detect_drift(basin, flow_m3s).changes
            row = {"case": case, "method": method, "reported": bool(changes) and kind is None}
            nearest = min(changes, key=lambda change: abs(change.time - time), default=None)
            if kind and nearest and abs(nearest.time - time).days <= 730:
                row["reported"] = True
                row["error_days"] = abs(nearest.time - time).days
                row["in_interval"] = float(nearest.earliest <= time <= nearest.latest)
                row["right_kind"] = float(nearest.kind == kind)
                row["undecided"] = float(nearest.kind == "water_balance")
            rows.append(row)
    groups = pd.DataFrame(rows).groupby(["case", "method"], sort=False)
    return groups.mean().assign(error_days=groups.error_days.median(), basins=groups.size())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--first", type=int, default=3, help="the index of the first basin")
    parser.add_argument("--years", type=float, default=20, help="the length to which each record is cut")
    arguments = parser.parse_args()
    records = read_records(arguments.source, arguments.first)
    records = [record.head(record.count_steps(days=365.25 * arguments.years)) for record in records]
    with threadpool_limits(1):
        print(score_trials(iterate_trials(records)).round(2).to_string())
