"""A synthetic river with a reservoir. Its reaches are nonlinear stores, so no fit can reproduce them exactly."""

import tomllib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from floodfan.demo.synthetic import TRUE_PARAMETERS, generate_weather
from floodfan.domain.release_policies import RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.hydrology.basin_model import BasinModel
from floodfan.hydrology.component import Forcing
from floodfan.hydrology.parameters import ParameterSets
from floodfan.hydrology.simd import LANE_COUNT
from floodfan.simulation.reservoir import route_reservoir

RESERVOIR_TOML = """\
levels_m = { dead = 108, flood_limit = 120, normal = 122, design = 125.5, check = 127, crest = 128.5 }
min_release_m3s = 4
planning = { max_level_m = 124, ramp_m3s_per_h = 60 }
curve.level_m = [100, 108, 114, 118, 120, 122, 124, 126, 128, 130]
curve.storage_m3 = [0, 12e6, 36e6, 60e6, 75e6, 92e6, 111e6, 132e6, 155e6, 180e6]
curve.max_release_m3s = [0, 30, 110, 240, 340, 460, 600, 760, 940, 1140]
rules = [
    { above = "dead", release_m3s = 8 },
    { above_m = 118, release_m3s = 25 },
    { above = "flood_limit", release_m3s = 120 },
    { above = "normal", release_m3s = 280 },
    { above_m = 124, release_m3s = "free" },
]
"""
_INITIAL_LEVEL_M = 118
_STORM_FACTOR_H = 24  # the time for which an area keeps its share of the common rain
_STORM_LOG_DEVIATION = 0.45
_RAIN_LOG_ERROR = 0.2
_FLOW_LOG_ERROR = 0.03
_FLOW_ERROR_MEMORY_H = 20
_CHANNEL_RECESSIONS = 0.82, 0.9  # the range of CS, per hour
_STORE_COUNT = 4
_STORE_EXPONENT = 1.25  # of its content, in its outflow


class SyntheticStation(NamedTuple):
    name: str
    area_km2: float  # the local area
    upstream: tuple[str, ...] = ()
    travel_time_h: float = 0  # to the next station, at the mean flow
    is_reservoir: bool = False


DEMO_STATIONS = (
    SyntheticStation("Dam", 900, travel_time_h=12, is_reservoir=True),
    SyntheticStation("Tributary", 500, travel_time_h=8),
    SyntheticStation("Town", 300, ("Dam", "Tributary")),
)


_DEMO_STEP_H = 6
_DEMO_DAY_COUNT = 600
_DEMO_SETTINGS = 'settings = "parameters.toml"'
_DEMO_STAGES = "flows_m3s = { warning = 300, guaranteed = 600 }"


def generate_demo_files() -> dict[str, str]:
    """Return the text of the demo river's files, by name. Its parameters are given, so that it is fitted quickly."""
    tables = generate_river(DEMO_STATIONS, days=_DEMO_DAY_COUNT, step_h=_DEMO_STEP_H)
    settings = {station: _DEMO_SETTINGS for station in tables} | {"Town": f"{_DEMO_SETTINGS}\n{_DEMO_STAGES}"}
    parameters = TRUE_PARAMETERS | {"CS": round(np.mean(_CHANNEL_RECESSIONS) ** _DEMO_STEP_H, 2), "L": 1.0}
    return {
        "system.toml": format_system("Synthetic river", DEMO_STATIONS, settings),
        "parameters.toml": "[fixed]\n" + "".join(f"{key} = {value}\n" for key, value in parameters.items()),
        **{f"{station}.csv": table.to_csv(lineterminator="\n") for station, table in tables.items()},
    }


def generate_river(
    stations: Sequence[SyntheticStation], *, days: int, step_h: int, seed: int = 1, weather: pd.DataFrame | None = None
) -> dict[str, pd.DataFrame]:
    """Return the table of each of `stations`, of which each follows those above it.

    The river runs at an hourly step. A reservoir's table has its level, to the centimetre, and its release. By
    default, the hourly `weather` is generated from `seed`.
    """
    if weather is None:
        weather = generate_weather(days=days, step_h=1, seed=seed)
    rng = np.random.default_rng([seed, 2])
    common_errors = _draw_anomalies(rng, len(weather), _STORM_FACTOR_H)
    arriving_m3s: dict[str, np.ndarray] = {}
    tables = {}
    for station in stations:
        share = np.exp(_STORM_LOG_DEVIATION * _draw_anomalies(rng, len(weather), _STORM_FACTOR_H))
        rain_mm = weather.rain_mm.to_numpy() * share / share.mean()
        rain_errors = (common_errors + _draw_anomalies(rng, len(weather), _STORM_FACTOR_H)) / np.sqrt(2)
        flow_m3s = _simulate_runoff(rain_mm * np.exp(_RAIN_LOG_ERROR * rain_errors), weather, station.area_km2, rng)
        flow_m3s += sum(arriving_m3s[name] for name in station.upstream)
        if station.is_reservoir:
            level_m, flow_m3s = _operate_reservoir(flow_m3s, weather.index)
            observations = {"pool_level_m": level_m, "release_m3s": flow_m3s}
        else:
            flow_errors = _draw_anomalies(rng, len(weather), _FLOW_ERROR_MEMORY_H)
            observations = {"flow_m3s": flow_m3s * np.exp(_FLOW_LOG_ERROR * flow_errors)}
        arriving_m3s[station.name] = _route_reach(flow_m3s, station.travel_time_h)
        totals = weather.assign(rain_mm=rain_mm).rolling(step_h).sum()
        tables[station.name] = totals.assign(**observations)[step_h::step_h].round(2).abs()
    return tables


def format_system(name: str, stations: Sequence[SyntheticStation], settings: dict[str, str] | None = None) -> str:
    """Return the system.toml for tables that are saved as NAME.csv. `settings` has further lines, by station."""
    lines = [f'name = "{name}"']
    for station in stations:
        lines += [
            "",
            "[[reservoirs]]" if station.is_reservoir else "[[stations]]",
            f'name = "{station.name}"',
            f'data = "{station.name}.csv"',
            f"area_km2 = {station.area_km2:g}",
            f"upstream = {list(station.upstream)}".replace("'", '"'),
            *(RESERVOIR_TOML.splitlines() if station.is_reservoir else ()),
            *(settings or {}).get(station.name, "").splitlines(),
        ]
    return "\n".join(lines) + "\n"


def _draw_anomalies(rng: np.random.Generator, hour_count: int, memory_h: float) -> np.ndarray:
    """Return an hourly AR(1) series of standard normal variates."""
    correlation = np.exp(-1 / memory_h)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(hour_count))


def _simulate_runoff(
    rain_mm: np.ndarray, weather: pd.DataFrame, area_km2: float, rng: np.random.Generator
) -> np.ndarray:
    varied = {name: TRUE_PARAMETERS[name] * rng.uniform(0.7, 1.3) for name in ("SM", "DM", "B", "L")}
    parameter_sets = ParameterSets.from_mapping(TRUE_PARAMETERS | varied | {"CS": rng.uniform(*_CHANNEL_RECESSIONS)})
    model = BasinModel(parameter_sets, step_h=1, area_km2=area_km2, lane_count=LANE_COUNT)
    return model.run(Forcing(rain_mm[:, None], weather.pet_mm.to_numpy(), np.zeros(len(weather))))[:, 0].copy()


def _operate_reservoir(inflow_m3s: np.ndarray, times: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Return the hourly level and release under the rules of `RESERVOIR_TOML`."""
    reservoir = ReservoirConfig.model_validate(tomllib.loads(RESERVOIR_TOML) | {"name": "synthetic"})
    lanes = route_reservoir(
        reservoir,
        inflow_m3s[:, None],
        3600.0 * np.arange(len(times)),
        reservoir.level_to_storage(_INITIAL_LEVEL_M),
        RuleRelease(),
        inflow_kind="instants",
        start=times[0].to_datetime64(),
    )
    return lanes.level_m[:, 0], lanes.release_m3s[:, 0]


def _route_reach(inflow_m3s: np.ndarray, travel_time_h: float) -> np.ndarray:
    """Delay the hourly flow by half of `travel_time_h`, and pass it through stores that drain faster when full."""
    lag_steps = round(travel_time_h / 2)
    flows_m3s = np.pad(inflow_m3s, (lag_steps, 0), "edge")[: len(inflow_m3s)].tolist()
    mean_m3s = float(inflow_m3s.mean())
    store_h = travel_time_h / 2 / _STORE_COUNT
    for _ in range(_STORE_COUNT if store_h else 0):
        content = flows_m3s[0] * store_h  # in m³/s times hours
        for row, flow_m3s in enumerate(flows_m3s):
            content += flow_m3s
            flows_m3s[row] = min(mean_m3s * (content / mean_m3s / (store_h + 1)) ** _STORE_EXPONENT, content)
            content -= flows_m3s[row]
    return np.array(flows_m3s)
