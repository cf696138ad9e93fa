"""The output directory of a routing through a reservoir."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan import __version__
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.summaries.pool import InflowSource, assess_pool, summarize_pool
from floodfan.reports.summaries.release_plan import build_plan_document
from floodfan.reports.tables import write_csv, write_workbook
from floodfan.storage.container import write_json
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.messages import Message

_MEMBER_TABLES = {"level_members": "level_m", "storage_members": "storage_m3", "release_members": "release_m3s"}
POOL_TABLES = "routing", "plans", "limits", "quantiles", "plan_hydrographs", "schedule", *_MEMBER_TABLES

ROUTING_DIRECTORY = DirectoryKind(
    Message("reservoirs.kind"),
    ("routing.json", *(f"{name}.csv" for name in POOL_TABLES), "tables.xlsx", "report.html"),
    b'"floodfan"',
)


def save_routing(pool: PoolForecast, source: InflowSource, output_directory: Path) -> None:
    from floodfan.reports.pages import render_template  # it imports matplotlib, which is slow

    step_h = pool.inflow.label_step_h
    status = assess_pool(pool, source)
    verdict = summarize_pool(pool, source)
    tables = build_pool_tables(pool)
    summary = {"floodfan": __version__, **status.to_dict(), **build_pool_document(pool), "verdict": verdict.to_dict()}
    page = render_template("routing.html", step_h, pool=pool, verdict=verdict)
    with ROUTING_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(summary, directory / "routing.json")
        write_pool_tables(tables | build_member_tables(pool), directory, step_h)
        write_workbook(tables, directory / "tables.xlsx", status)
        (directory / "report.html").write_text(page, encoding="utf-8")


def write_pool_tables(tables: dict[str, pd.DataFrame], directory: Path, step_h: float) -> None:
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv", 1 if name in ("plans", "schedule") else step_h)


def build_pool_tables(pool: PoolForecast) -> dict[str, pd.DataFrame]:
    """Return the tables of `pool` by name, without those of its members."""
    tables = {"routing": pool.table, "plans": pool.comparison}
    if len(pool.limits):
        tables["limits"] = pool.limits.reset_index()
    if (schedule := pool.schedule) is not None:
        tables["schedule"] = schedule
    if pool.is_ensemble:
        tables["quantiles"] = pool.quantile_table
    if pool.others:
        hydrographs = {scenario.label: scenario.table for scenario in pool.scenarios}
        tables["plan_hydrographs"] = pd.concat(hydrographs, names=["plan"]).reset_index("plan")
    return tables


def build_member_tables(pool: PoolForecast) -> dict[str, pd.DataFrame]:
    """Return the (time, member) tables of an ensemble by name."""
    return {
        name: getattr(pool, attribute).add_prefix("member_").reset_index()
        for name, attribute in _MEMBER_TABLES.items()
        if pool.is_ensemble and (pool.reservoir.curve or attribute != "level_m")
    }


def build_pool_document(pool: PoolForecast) -> dict[str, Any]:
    """Return the values of routing.json that describe `pool`. An unknown level is None."""
    inflow = pool.inflow
    recommended = pool.recommended
    return {
        "reservoir": pool.reservoir.name,
        "release": pool.label,
        "start": inflow.bounds[0].isoformat(),
        "end": inflow.bounds[-1].isoformat(),
        "utc_offset_h": inflow.utc_offset_h,
        "inflow_kind": inflow.kind,
        "member_count": inflow.member_count,
        "initial_level_m": pool.initial_level_m if pool.reservoir.curve else None,
        "initial_storage_m3": pool.initial_storage_m3,
        **_encode_table(pool.outlook(), "columns"),
        "limits": _encode_table(pool.limits, "index"),
        "chance_beyond_curve": pool.beyond_curve_fraction,
        "plans": _encode_table(pool.comparison, "records"),
        "recommendation": recommended
        and recommended.recommendation
        and build_plan_document(recommended, recommended.recommendation),
    }


def _encode_table(table: pd.DataFrame, orient: str) -> Any:
    return json.loads(table.to_json(orient=orient, date_format="iso", date_unit="s"))
