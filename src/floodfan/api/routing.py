"""Routing of a hydrograph, or of every member of a forecast, through a reservoir."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan.api.display import NotebookDisplay
from floodfan.domain.release_limits import RecommendedRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.exchange.exported_forecast import ExportedForecast, read_saved_forecast
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.pool import PoolForecast, forecast_pool
from floodfan.io.release_limits import parse_release_limits
from floodfan.io.reservoir_config import parse_reservoir, read_reservoir
from floodfan.io.routing_inputs import (
    RECOMMENDED_LABEL,
    ReleaseSource,
    parse_initial_storage,
    parse_releases,
    read_inflow_table,
)
from floodfan.io.tables.parsing import TableSource
from floodfan.reports.pool_export import save_routing
from floodfan.reports.summaries.forecast import summarize_forecast
from floodfan.reports.summaries.pool import InflowSource, assess_pool, summarize_pool
from floodfan.reports.summaries.verdict import Caution, Verdict, WarningCode
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

type ReservoirSource = str | Path | Mapping[str, Any] | ReservoirConfig

# The warnings of a reservoir's forecast that concern its own routing, and not its inflow.
_ROUTING_WARNING_CODES = (
    WarningCode.POOL_UNKNOWN,
    WarningCode.RELEASE_ASSUMED,
    WarningCode.BEYOND_CURVE,
    WarningCode.LIMITS_NOT_MET,
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Routing(PoolForecast, NotebookDisplay):
    """A reservoir's pool and release.

    Attributes:
        table, quantile_table, limits, comparison: The rows of routing.csv, quantiles.csv, limits.csv and plans.csv.
        level_m, storage_m3, release_m3s, inflow_m3s: As (time, member). A single hydrograph is one member.
        peak_level_m, peak_time: A value for each member. The peak may lie between two rows.
        beyond_curve_fraction: The fraction of members that leave the reservoir's curve.
        recommendation, schedule: The recommended plan, if this routing follows it, and the rows of schedule.csv.
        label, others: The name of this release, and the routings of the further releases.
    """

    source: InflowSource

    @property
    def verdict(self) -> Verdict:
        return summarize_pool(self, self.source)

    @property
    def status(self) -> str:
        """Whether it is "ok", "doubtful" or "stale". The verdict says why."""
        return assess_pool(self, self.source).value

    def save(self, folder: str | Path) -> None:
        """Write report.html, routing.json, and the tables as CSV and in tables.xlsx."""
        save_routing(self, self.source, Path(folder))


def route(
    reservoir: ReservoirSource,
    inflow: TableSource | pd.Series | IssuedForecast,
    *,
    release: ReleaseSource | Sequence[ReleaseSource],
    level_m: float | None = None,
    storage_m3: float | None = None,
    max_level_m: float | str | None = None,
    max_storage_m3: float | None = None,
    risk_percent: float | None = None,
    end_level_m: float | str | None = None,
    end_storage_m3: float | None = None,
    current_release_m3s: float | None = None,
    max_release_m3s: float | None = None,
    ramp_m3s_per_h: float | None = None,
    max_gate_changes: int | None = None,
    min_gate_interval_h: float | None = None,
) -> Routing:
    """Route `inflow` through `reservoir`, which is the path of a reservoir.toml or a mapping of its settings.

    `inflow` is a table of time and inflow_m3s, which is linear between its rows, a `Forecast`, or the directory of a
    saved one. `level_m`, or else `storage_m3`, is the pool at the table's first row, or at the forecast's issue time.

    `release` is "free", "rules", a flow in m³/s, a plan like "800/6h,200", or a table of time and release_m3s. In a
    list, the first is the result's own, and the rest give `others`.

    "recommended" is the plan with the lowest peak release that passes `max_level_m`, a level or the name of a limit,
    with a probability of at most `risk_percent`, by default 5. The arguments from `max_level_m` on apply only to it,
    and replace the settings under `planning`. The plan is advice: floodfan operates nothing.
    """
    config = _load_reservoir(reservoir)
    initial_storage_m3 = parse_initial_storage(config, level_m, storage_m3)
    members, source = _load_inflow(inflow)
    options = {
        "max_level_m": max_level_m,
        "max_storage_m3": max_storage_m3,
        "risk_percent": risk_percent,
        "end_level_m": end_level_m,
        "end_storage_m3": end_storage_m3,
        "current_release_m3s": current_release_m3s,
        "max_release_m3s": max_release_m3s,
        "ramp_m3s_per_h": ramp_m3s_per_h,
        "max_gate_changes": max_gate_changes,
        "min_gate_interval_h": min_gate_interval_h,
    }
    policies = parse_releases(
        release if isinstance(release, list | tuple) else [release],
        members,
        lambda: RecommendedRelease(parse_release_limits(config, members.bounds, options)),
    )
    if RECOMMENDED_LABEL not in policies and (names := [name for name in options if options[name] is not None]):
        raise InputError(Message("planning.options_unused", names=names))
    pool = forecast_pool(config, members, initial_storage_m3, policies)
    others = tuple(Routing(**vars(other), source=source) for other in pool.others)
    return Routing(**vars(replace(pool, others=others)), source=source)


def _load_reservoir(source: ReservoirSource) -> ReservoirConfig:
    if isinstance(source, ReservoirConfig):
        return source
    if isinstance(source, Mapping):
        return parse_reservoir(source, Path(), "reservoir")
    if not isinstance(source, str | PathLike):
        raise InputError(Message("reservoirs.reservoir_invalid", type_name=type(source).__name__))
    return read_reservoir(Path(source))


def _load_inflow(source: TableSource | pd.Series | IssuedForecast) -> tuple[ReservoirInflow, InflowSource]:
    if isinstance(source, IssuedForecast):
        forecast = ExportedForecast.from_forecast(source, summarize_forecast(source))
    elif isinstance(source, str | PathLike) and Path(source).is_dir():
        forecast = read_saved_forecast(Path(source))
    else:
        return read_inflow_table(source), InflowSource()
    if forecast.members_m3s is None:
        raise InputError(Message("reservoirs.members_missing", directory=source))
    inflow = ReservoirInflow.from_members(
        forecast.members_m3s.to_numpy(),
        forecast.basis_time,
        forecast.step_h,
        forecast.current_flow_m3s,
        forecast.utc_offset_h,
    )
    warning_texts = set(map(str, forecast.warning_messages))
    other_cautions = (Caution(None, text) for text in forecast.verdict_messages[1:] if str(text) not in warning_texts)
    cautions = tuple(
        caution._replace(message=Message("reservoirs.inflow_caution", text=caution.message))
        for caution in (*forecast.status.warnings, *other_cautions)
        if caution.code not in _ROUTING_WARNING_CODES
    )
    origin = Message("reservoirs.inflow_forecast", name=forecast.basin_name, rain=forecast.describe_rain())
    return inflow, InflowSource((origin,), cautions)
