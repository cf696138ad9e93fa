"""A synthetic hourly river: the gain from its upstream stations, and the time of a cycle of many stations.

usage: river_system.py [DIRECTORY]

DIRECTORY keeps the fitted schemes, which take a quarter of an hour, for the next run.
"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import floodfan
from floodfan.demo.river import SyntheticStation, format_system, generate_river
from floodfan.domain.river_system import Topology
from floodfan.fitting.river_system import draw_correlated_noise

STATIONS = (
    SyntheticStation("Upper", 900, travel_time_h=20),
    SyntheticStation("Tributary", 600, travel_time_h=12),
    SyntheticStation("Town", 300, ("Upper", "Tributary")),
)
DAY_COUNT = 1280
FITTED_UNTIL = "2003-06-30"
LEADS = "3h,6h,12h,24h,48h"
SILENT_HOURS = 12  # of every day
COPY_COUNTS = 2, 17, 68  # of the three stations
CYCLE_COUNT = 3


def load_or_fit(directory, record):
    if not directory.exists():
        floodfan.fit(record.until(FITTED_UNTIL)).save(directory)
    return floodfan.load(directory)


def build_lumped_basin(tables):
    """Return Town as one basin, with the mean rain of all three areas."""
    area_km2 = sum(station.area_km2 for station in STATIONS)
    rain_mm = sum(station.area_km2 / area_km2 * tables[station.name].rain_mm for station in STATIONS)
    return floodfan.read_basin(tables["Town"].assign(rain_mm=rain_mm), area_km2=area_km2)


def score_floods(hindcast, issue_times):
    """Return the CRPS and the 90% coverage by lead, from 19 quantiles, at `issue_times`."""
    table = hindcast.table[hindcast.table.issued.isin(issue_times)].dropna(subset="observed")
    levels = np.arange(5, 100, 5) / 100
    errors = table.observed.to_numpy()[:, None] - table.filter(regex=r"^q\d").to_numpy()
    scores = {
        "crps_m3s": 2 * np.maximum(levels * errors, (levels - 1) * errors).mean(1),
        "coverage": (errors[:, 0] >= 0) & (errors[:, -1] <= 0),
    }
    return pd.DataFrame(scores).groupby(table.lead_h.to_numpy()).mean()


def report_skill(schemes, lumped_scheme, tables):
    """Floods are the issues with the top 5% of the flow, or of the last day's rain, by the fitted years."""
    lumped = build_lumped_basin(tables)
    signals = pd.DataFrame({"flow": lumped.flow_m3s, "rain": pd.Series(lumped.rain_mm).rolling(24).sum()})
    signals.index = lumped.times
    flood_times = lumped.times[(signals > signals[:FITTED_UNTIL].quantile(0.95)).any(axis=1)]
    upper = tables["Upper"]
    is_silent = (upper.index > FITTED_UNTIL) & (upper.index.hour < SILENT_HOURS)
    silent_tables = tables | {"Upper": upper.assign(flow_m3s=upper.flow_m3s.mask(is_silent))}
    silent_times = flood_times[(flood_times.hour >= SILENT_HOURS // 2) & (flood_times.hour < SILENT_HOURS)]
    for rain in ("observed", "unknown"):
        options = {"leads": LEADS, "rain": rain, "quantiles": range(5, 100, 5)}
        lumped_hindcast = lumped_scheme.hindcast(lumped, **options)
        for label, observations, times in (
            ("all gauges", tables, flood_times),
            ("Upper silent", silent_tables, silent_times),
        ):
            system = score_floods(schemes.hindcast(observations, **options)["Town"], times)
            alone = score_floods(lumped_hindcast, times)
            table = system.assign(crps_ratio=system.crps_m3s / alone.crps_m3s, lumped_coverage=alone.coverage)
            print(f"\nrain {rain}, {label}\n{table.round(2).rename_axis('lead_h').to_string()}", flush=True)


def copy_system(schemes, tables, copy_count):
    """Return `copy_count` copies of the river as one system, and their tables."""
    names = {(name, copy): f"{name} {copy}" for copy in range(copy_count) for name in schemes.schemes}
    upstream = schemes.topology.upstream
    links = [(new_name, [names[source, copy] for source in upstream[name]]) for (name, copy), new_name in names.items()]
    correlation = pd.DataFrame(np.kron(np.eye(copy_count), schemes.error_correlation), names.values(), names.values())
    copies = replace(
        schemes,
        topology=Topology.from_links("Copies", links),
        schemes={new_name: schemes.schemes[name] for (name, _), new_name in names.items()},
        fitted_reaches={new: schemes.fitted_reaches[name] for (name, _), new in names.items() if name != "Town"},
        error_correlation=correlation,
        noise=draw_correlated_noise(correlation, 256, seed=1),
    )
    return copies, {new_name: tables[name] for (name, _), new_name in names.items()}


def time_cycles(issue_forecast, times):
    """Return the last forecast, and the least wall time of a cycle after the first."""
    durations_s = []
    for issued in times:
        start_s = time.perf_counter()
        forecast = issue_forecast(issued)
        durations_s.append(time.perf_counter() - start_s)
    return forecast, min(durations_s[1:])


def report_speed(schemes, tables, directory):
    """Each cycle delivers the last day to an archive, in a flood. The peer issues as many unconnected basins."""
    peak_time = tables["Town"].flow_m3s["2003-07-02":"2003-10-31"].idxmax()
    times = pd.date_range(end=peak_time - pd.Timedelta(hours=6), periods=CYCLE_COUNT + 1, freq="h")

    def select_delivery(table, issued):
        return table[FITTED_UNTIL if issued == times[0] else issued - pd.Timedelta(days=1) : issued]

    def issue_system(system, system_tables, archive, issued):
        deliveries = {name: select_delivery(table, issued) for name, table in system_tables.items()}
        return system.forecast(deliveries, archive=archive, now=issued)

    def issue_basin(issued):
        return schemes["Upper"].forecast(
            select_delivery(tables["Upper"], issued), archive=directory / "one.db", now=issued
        )

    _, basin_s = time_cycles(issue_basin, times)
    print("\n| Stations | Cycle, s | With its files, s | Each station, ms | Over unconnected basins |")
    print("|--:|--:|--:|--:|--:|")
    for copy_count in COPY_COUNTS:
        system, system_tables = copy_system(schemes, tables, copy_count)
        forecast, cycle_s = time_cycles(
            partial(issue_system, system, system_tables, directory / str(copy_count)), times
        )
        _, save_s = time_cycles(
            lambda _, forecast=forecast: forecast.save(directory / f"out{len(forecast.stations)}"), times[:2]
        )
        count = len(system.schemes)
        print(
            f"| {count} | {cycle_s:.1f} | {cycle_s + save_s:.1f} | {1000 * cycle_s / count:.0f} "
            f"| {cycle_s / count / basin_s:.2f} |",
            flush=True,
        )


def run_benchmark(work_directory, scratch_directory):
    work_directory.mkdir(parents=True, exist_ok=True)
    tables = generate_river(STATIONS, days=DAY_COUNT, step_h=1, seed=7)
    for name, table in tables.items():
        table.to_csv(work_directory / f"{name}.csv")
    (work_directory / "system.toml").write_text(format_system("Synthetic river", STATIONS), "utf-8")
    schemes = load_or_fit(work_directory / "system", floodfan.read_system(work_directory / "system.toml"))
    print(schemes.reaches.round(1).to_string(index=False))
    report_skill(schemes, load_or_fit(work_directory / "lumped", build_lumped_basin(tables)), tables)
    report_speed(schemes, tables, scratch_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run_benchmark(Path(sys.argv[1] if sys.argv[1:] else temporary), Path(temporary))
