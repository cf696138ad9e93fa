"""Forecast cycles as history grows, and a batch of synthetic basins with distinct schemes.

python benchmarks/province.py [BASIN_COUNT]

Fitting 1,000 schemes would take a day, so all are derived from one fit. Each has its own factor on the area and flows,
its own checkpoints, its own observations and its own files, of about 2.5 MB. The parameters and the networks' weights
are equal, but each basin decodes its own copy: no loaded scheme, checkpoint or forecast serves two basins.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import measure_process, time_call

import floodfan
from floodfan.demo import synthetic
from floodfan.storage.schemes import write_scheme
from floodfan.utils.threads import get_thread_count, limit_to_one_thread

FITTED_YEARS = 3
DAYS_SINCE_FIT = 10
DEFAULT_BASIN_COUNT = 1000
AREA_FACTOR_RANGE = 0.5, 2


def generate_record(*, years):
    return synthetic.generate_hourly_basin(years=years).shift(
        -30 * 365, freq="D"
    )  # no observation may lie in the future


def print_cycle_times(scheme, directory):
    table = generate_record(years=FITTED_YEARS + 21)
    first_row = len(scheme.record)
    archive = directory / "cycles.db"
    cold_scheme = replace(scheme, forecaster=replace(scheme.forecaster, checkpoints=None))
    for years in (2, 20):
        row = first_row + years * 8760
        scheme.forecast(table[first_row:row], archive=archive)
        deliveries = (table[end_row - 24 : end_row] for end_row in range(row + 1, row + 6))
        cycle_s = min(time_call(scheme.forecast, delivery, archive=archive)[1] for delivery in deliveries)
        _, full_run_s = time_call(cold_scheme.forecast, table[first_row:row])
        print(
            f"{years} years after the fit: a cycle takes {cycle_s:.2f} s, "
            f"{full_run_s / cycle_s:.1f}x as fast as a whole run"
        )


def derive_scheme(scheme, area_factor):
    """Return `scheme` for a basin with the same runoff depths and `area_factor` times the area."""
    record = scheme.record
    area_km2 = record.area_km2 * area_factor
    config = record.config.model_copy(update={"area_km2": area_km2})
    record = replace(record, area_km2=area_km2, config=config, flow_m3s=record.flow_m3s * area_factor)
    profile = scheme.forecaster.profile
    profile = replace(
        profile, mean_flow_m3s=profile.mean_flow_m3s * area_factor, max_flow_m3s=profile.max_flow_m3s * area_factor
    )
    forecaster = replace(scheme.forecaster, record=record, profile=profile, checkpoints=None)
    return replace(scheme, forecaster=forecaster.with_checkpoints())


def write_basin(scheme, later_table, directory, index, area_factor):
    (directory / "schemes" / str(index)).mkdir(parents=True)
    with limit_to_one_thread():
        write_scheme(derive_scheme(scheme, area_factor), directory / "schemes" / str(index))
    table = later_table[: 24 * DAYS_SINCE_FIT + index % 500]
    table.assign(flow_m3s=(table.flow_m3s * area_factor).round(2)).to_csv(directory / f"{index}.csv")


def write_basins(scheme, later_table, directory, basin_count):
    """Write the manifest basins.csv, and each basin's scheme and observations."""
    indices = range(basin_count)
    area_factors = np.geomspace(*AREA_FACTOR_RANGE, basin_count).tolist()
    with ThreadPoolExecutor(get_thread_count()) as executor:
        list(executor.map(partial(write_basin, scheme, later_table, directory), indices, area_factors))
    manifest = pd.DataFrame({"name": indices, "data": [f"{index}.csv" for index in indices]})
    manifest.to_csv(directory / "basins.csv", index=False)


def print_batch_time(scheme, directory, basin_count):
    write_basins(scheme, generate_record(years=FITTED_YEARS + 1)[len(scheme.record) :], directory, basin_count)
    single, batch = (
        measure_process([sys.executable, "-m", "floodfan", *command_line.split(), "--horizon", "72h"], cwd=directory)
        for command_line in (
            "forecast schemes/0 0.csv --out one",
            "batch forecast basins.csv --schemes schemes --out all",
        )
    )
    print(
        f"{basin_count} basins, 10 with pages: {batch.elapsed_s:.0f} s and {batch.peak_mb:.0f} MB, "
        f"{basin_count * single.elapsed_s / batch.elapsed_s:.0f}x as fast as the command once for each"
    )


def main(basin_count=DEFAULT_BASIN_COUNT):
    training = generate_record(years=FITTED_YEARS + 1)[: FITTED_YEARS * 8760]
    scheme = floodfan.fit(floodfan.read_basin(training, area_km2=synthetic.AREA_KM2))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print_cycle_times(scheme, directory)
        print_batch_time(scheme, directory, int(basin_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
