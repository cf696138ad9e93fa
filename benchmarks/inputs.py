"""The synthetic files that commands.py runs on, in the directories `small` and `large` (ten times as long)."""

import shutil

import numpy as np
import pandas as pd
import peers
import synthetic

import floodfan
from floodfan.demo.lake import lake
from floodfan.demo.river import DEMO_STATIONS, RESERVOIR_TOML, generate_demo_files, generate_river
from floodfan.demo.synthetic import AREA_KM2, generate_hourly_basin

FITTED_YEARS = 2
GAUGE_COUNT = 20
RUN_INFO = """<Run><timeZone>0</timeZone><time0 {0}/><endDateTime {1}/><inputTimeSeriesFile>in.xml</inputTimeSeriesFile>
<outputDiagnosticFile>diagnostics.xml</outputDiagnosticFile><outputTimeSeriesFile>out.xml</outputTimeSeriesFile>
<properties><string key="scheme" value="../scheme"/></properties></Run>"""


def write_inputs(root, seed):
    table = generate_hourly_basin(years=FITTED_YEARS + 30, seed=seed).shift(-32 * 365, freq="D")
    training = table[: FITTED_YEARS * 8760]
    later = table[FITTED_YEARS * 8760 :]
    scheme = floodfan.fit(floodfan.read_basin(training, area_km2=AREA_KM2))
    scheme.save(root / "scheme")
    floodfan.rules(lake(years=3), lead="3d", classes=[3.2])  # compiles
    for name, model in peers.train_quantile_models(training, ["unknown"]).items():
        model.save_model(root / f"{name}.txt")
    for size, scale in (("small", 1), ("large", 10)):
        directory = root / size
        shutil.rmtree(directory, ignore_errors=True)  # of a run that was interrupted
        directory.mkdir()
        hourly = later[: 3 * 8760 * scale]
        hourly.to_csv(directory / "hourly.csv")
        _add_gauges(hourly, seed).to_csv(directory / "gauges.csv")
        _resample_to_six_hours(hourly).to_csv(directory / "six_hourly.csv")
        synthetic.draw_prior_sets(64, seed=seed).to_csv(directory / "sets.csv", index=False)
        lake(years=3 * scale, seed=seed).to_csv(directory / "lake.csv")
        scheme.forecast(later[:500], at=later.index[499], horizon=f"{48 * scale}h").save(directory / "issued")
        for row_count in range(100, 100 + 10 * scale):
            scheme.forecast(later[:row_count], at=later.index[row_count - 1], archive=directory / "cycles.db")
        _write_fews_run(later[: 240 * scale], directory)
        later[:240].to_csv(directory / "latest.csv")
        forecast_manifest = _build_manifest("latest.csv", 10 * scale).assign(scheme="../scheme")
        forecast_manifest.to_csv(directory / "forecasts.csv", index=False)
        _resample_to_six_hours(later[: 2 * 8784]).to_csv(directory / "short.csv")
        _build_manifest("short.csv", 2 if scale == 1 else 6).to_csv(directory / "fits.csv", index=False)
    write_river_inputs(root, later.flow_m3s, seed)


def write_river_inputs(root, flow_m3s, seed):
    """Write a reservoir with 30 or 300 days of inflow, and a river system with 1 or 10 years since its fit."""
    tables = generate_river(DEMO_STATIONS, days=11 * 365, step_h=6, seed=seed)
    end_row = int(np.argmax(flow_m3s[300 * 24 :])) + 305 * 24
    for size, scale in (("small", 1), ("large", 10)):
        directory = root / size
        (directory / "reservoir.toml").write_text(f'name = "Dam"\n{RESERVOIR_TOML}', "utf-8")
        flow_m3s[:end_row][-30 * 24 * scale :].rename("inflow_m3s").to_csv(directory / "inflow.csv")
        (directory / "river").mkdir()
        for name, text in generate_demo_files().items():
            (directory / "river" / name).write_text(text, "utf-8")
        for name, table in tables.items():
            table[: (1 + scale) * 365 * 4].to_csv(directory / "river" / f"{name}.csv")
        pd.Series(list(tables), name="name").to_csv(directory / "river" / "stations.csv", index=False)
    system = floodfan.read_system(root / "small" / "river" / "system.toml")
    floodfan.fit(system.until(tables["Town"].index[365 * 4])).save(root / "river_schemes")


def _add_gauges(table, seed):
    """Replace the basin's rain by gauges with random errors and 1% of missing values."""
    rng = np.random.default_rng(seed)
    rain_mm = table.rain_mm.to_numpy() * rng.lognormal(0, 0.2, (GAUGE_COUNT, len(table)))
    rain_mm[rng.random(rain_mm.shape) < 0.01] = np.nan
    gauges = {f"rain_{index}_mm": gauge_mm.round(1) for index, gauge_mm in enumerate(rain_mm)}
    return table.drop(columns="rain_mm").assign(**gauges)


def _resample_to_six_hours(table):
    aggregations = {"rain_mm": "sum", "pet_mm": "sum", "flow_m3s": "last"}
    return table.resample("6h", closed="right", label="right").agg(aggregations)[1:-1].round(3)


def _build_manifest(data, basin_count):
    return pd.DataFrame({"name": range(basin_count), "data": data, "area_km2": AREA_KM2})


def _format_pi_time(time):
    return f'date="{time:%Y-%m-%d}" time="{time:%H:%M:%S}"'


def _write_fews_run(table, directory):
    series = (
        f"<series><header><type>{kind}</type><locationId>river</locationId><parameterId>{name}</parameterId>"
        f'<timeStep unit="second" multiplier="3600"/><units>{unit}</units></header>'
        + "".join(f'<event {_format_pi_time(time)} value="{value}"/>' for time, value in table[column].items())
        + "</series>"
        for column, kind, name, unit in (
            ("rain_mm", "accumulative", "P.obs", "mm"),
            ("flow_m3s", "instantaneous", "Q.obs", "m3/s"),
        )
    )
    opening = '<TimeSeries xmlns="http://www.wldelft.nl/fews/PI"><timeZone>0</timeZone>'
    (directory / "in.xml").write_text(f"{opening}{''.join(series)}</TimeSeries>", "utf-8")
    issue_time = table.index[-1]
    run_info = RUN_INFO.format(_format_pi_time(issue_time), _format_pi_time(issue_time + pd.Timedelta("48h")))
    (directory / "run.xml").write_text(run_info, "utf-8")
