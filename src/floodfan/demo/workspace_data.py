"""The generator of the demo workspace's package data: synthetic observations, and the schemes fitted before them.

`python -m floodfan.demo.workspace_data` rewrites that archive. Run it after a change of the generator or of the
forecast model.
"""

import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import floodfan
from floodfan.demo.river import DEMO_STATIONS, SyntheticStation, format_system, generate_river
from floodfan.demo.synthetic import TRUE_PARAMETERS, generate_weather
from floodfan.demo.workspace import ARCHIVE_PATH, END_TIME, SILENT_SINCE, SILENT_STATION, START_TIME, STEP, SYSTEM_NAME
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.workspace.versions import BasinScheme, write_basin_scheme

_SINGLE_STATIONS = SyntheticStation("Creek", 350), SyntheticStation("Meadow", 650)
_SEED = 2
_DAY_COUNT = 1000
_FITTED_UNTIL = "2003-05-20"
_FIRST_SOURCE_TIME = "2003-05-21"
_STORM_FACTOR = 0.87
_STORM_SMOOTHING_H = 15
_CALIBRATED_PARAMETERS = "SM", "B", "L", "CS"  # the generator varies these by station
_DRAW_COUNT = 512
_MANTISSA_BITS = 8  # as in bfloat16
_RATING_EXPONENT = 1.8
_RATING_DEPTHS_M = np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9, 10, 12])
# The level of zero flow in m, and the flow in m³/s at a depth of 1 m.
_RATINGS = {"Tributary": (84, 18), "Town": (41, 30), "Creek": (132, 12), "Meadow": (66, 28)}
_LEVELS_M = {
    "Tributary": "{ near_warning = 88.0, warning = 89.2, guaranteed = 90.5, record = 91.6 }",
    "Town": "{ near_warning = 44.5, warning = 45.3, guaranteed = 46.4, record = 49.3 }",
    "Creek": "{ near_warning = 136.5, warning = 137.5, guaranteed = 139.0, record = 140.4 }",
    "Meadow": "{ near_warning = 71.0, warning = 72.0, guaranteed = 73.4, record = 74.9 }",
}
_SUSPECT_TIME = START_TIME - 2 * STEP
_SUSPECT_ERROR_M = 3  # one wrong digit


def generate_tables(weather: pd.DataFrame | None = None) -> dict[str, pd.DataFrame]:
    """Return the record of each station, without faults. River stations have a level too."""
    stations = *DEMO_STATIONS, *_SINGLE_STATIONS
    tables = generate_river(
        stations, days=_DAY_COUNT, step_h=STEP // pd.Timedelta(hours=1), seed=_SEED, weather=weather
    )
    for name in _RATINGS:
        levels_m, flows_m3s = _build_rating(name)
        tables[name]["level_m"] = np.interp(tables[name].flow_m3s, flows_m3s, levels_m).round(2)
    return tables


def generate_source_files() -> dict[str, str]:
    """Return the text of the files that the demo polls, by name. Creek reports only levels, of which one is wrong."""
    weather = generate_weather(days=_DAY_COUNT, step_h=1, seed=_SEED)
    # A longer and less intense storm, so that no step has more rain than the schemes were fitted on.
    weather.loc[_FIRST_SOURCE_TIME:, "rain_mm"] = _STORM_FACTOR * weather.rain_mm.rolling(_STORM_SMOOTHING_H).mean()
    tables = {name: table[_FIRST_SOURCE_TIME:END_TIME].copy() for name, table in generate_tables(weather).items()}
    tables[SILENT_STATION] = tables[SILENT_STATION][:SILENT_SINCE]
    tables["Creek"].loc[_SUSPECT_TIME, "level_m"] += _SUSPECT_ERROR_M
    tables["Creek"] = tables["Creek"].drop(columns="flow_m3s").round(2)
    return _format_files(tables, include_stages=True)


def fit_schemes() -> dict[str, BasinScheme]:
    """Return the scheme of each basin, by name. It takes about five minutes of CPU."""
    settings = {"fixed": {key: value for key, value in TRUE_PARAMETERS.items() if key not in _CALIBRATED_PARAMETERS}}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name, "records")
        _write_files(_format_files(generate_tables(), include_stages=False), directory)
        system = floodfan.read_system(directory / f"{SYSTEM_NAME}.toml")
        basins = [floodfan.read_basin(directory / f"{station.name}.toml") for station in _SINGLE_STATIONS]
    schemes: dict[str, BasinScheme] = {SYSTEM_NAME: floodfan.fit(system.until(_FITTED_UNTIL), settings=settings)}
    return schemes | {basin.name: floodfan.fit(basin.until(_FITTED_UNTIL), settings=settings) for basin in basins}


def write_archive(schemes: dict[str, BasinScheme], path: Path) -> None:
    """Write `schemes` and the source files. xz stores the arrays that the schemes share only once."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_files(generate_source_files(), directory / "sources")
        for basin_name, scheme in schemes.items():
            if isinstance(scheme, FittedSystem):
                scheme = replace(scheme, schemes={key: _shrink_scheme(value) for key, value in scheme.schemes.items()})
            else:
                scheme = _shrink_scheme(scheme)
            write_basin_scheme(scheme, directory / "schemes" / basin_name)
        with tarfile.open(path, "w:xz") as archive:
            for part in "sources", "schemes":
                archive.add(directory / part, part)


def _shrink_scheme(scheme: FittedScheme) -> FittedScheme:
    """Return `scheme` at a third of its size: no checkpoints, thinned chains, and its network's weights rounded."""
    posterior = scheme.posterior
    draws = posterior.draws[:, :: max(len(posterior.pooled_draws) // _DRAW_COUNT, 1)]
    error_model = scheme.forecaster.error_model
    weights = {name: _round_mantissas(values) for name, values in error_model.network.weights.items()}
    error_model = replace(error_model, network=replace(error_model.network, weights=weights))
    return replace(
        scheme,
        calibration=replace(scheme.calibration, posterior=replace(posterior, draws=draws)),
        forecaster=replace(scheme.forecaster, checkpoints=None, error_model=error_model),
    )


def _round_mantissas(values: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.round(mantissas * 2**_MANTISSA_BITS), exponents - _MANTISSA_BITS).astype(values.dtype)


def _build_rating(station: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the levels in m and the flows in m³/s of a power law."""
    zero_level_m, unit_flow_m3s = _RATINGS[station]
    return zero_level_m + _RATING_DEPTHS_M, (unit_flow_m3s * _RATING_DEPTHS_M**_RATING_EXPONENT).round(1)


def _format_files(tables: dict[str, pd.DataFrame], *, include_stages: bool) -> dict[str, str]:
    """Return NAME.csv for each station, and NAME.toml for each basin."""
    settings = {}
    for name in _RATINGS:
        levels_m, flows_m3s = _build_rating(name)
        settings[name] = f"rating = [{{ level_m = {levels_m.tolist()}, flow_m3s = {flows_m3s.tolist()} }}]\n"
        if include_stages:
            settings[name] += f"levels_m = {_LEVELS_M[name]}\n"
    files = {f"{name}.csv": table.to_csv(lineterminator="\n") for name, table in tables.items()}
    files[f"{SYSTEM_NAME}.toml"] = format_system(SYSTEM_NAME, DEMO_STATIONS, settings)
    for name, area_km2, *_ in _SINGLE_STATIONS:
        files[f"{name}.toml"] = f'name = "{name}"\narea_km2 = {area_km2}\nfiles = ["{name}.csv"]\n{settings[name]}'
    return files


def _write_files(files: dict[str, str], directory: Path) -> None:
    directory.mkdir()
    for name, text in files.items():
        (directory / name).write_bytes(text.encode())


if __name__ == "__main__":
    write_archive(fit_schemes(), ARCHIVE_PATH)
