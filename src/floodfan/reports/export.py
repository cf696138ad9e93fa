"""The output directories of checks, schemes, flood studies, forecasts and critical rainfall, and the files in them."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan import __version__
from floodfan.calibration.data_requirements import CheckedRecord
from floodfan.domain import staleness
from floodfan.domain.suspect_values import ImpliedRain
from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation
from floodfan.reports.formatting import get_basin_name
from floodfan.reports.pool_export import (
    POOL_TABLES,
    build_member_tables,
    build_pool_document,
    build_pool_tables,
    write_pool_tables,
)
from floodfan.reports.summaries.critical_rainfall import (
    build_wetness_tables,
    split_by_threshold,
    summarize_critical_rainfall,
)
from floodfan.reports.summaries.forecast import (
    assess_forecast,
    build_outlook_row,
    get_outlook,
    get_planned_inflow_m3s,
    summarize_forecast,
)
from floodfan.reports.summaries.grading import summarize_floods
from floodfan.reports.summaries.scheme import summarize_check
from floodfan.reports.summaries.verdict import ForecastStatus, compute_expiry
from floodfan.reports.tables import validate_table_path, write_csv, write_tables, write_workbook
from floodfan.storage.container import write_json
from floodfan.storage.migration import back_up_older_format
from floodfan.storage.schemes import SCHEME_CONTAINER, write_scheme
from floodfan.utils.atomic_write import DirectoryKind, write_file_atomically
from floodfan.utils.messages import Message

# `reports.pages` is imported within each function, since it imports Jinja and the charts.

_STAGE_COLUMNS = ["level_m", "flow_m3s", "chance"]
_FLOOD_TABLES = "grades", "floods", "hydrographs"
_HOLDOUT_TABLES = "updated_grades", "scores", "pit", "exceedances", "outlooks", "chances", "reliability"
_EARLIER_TABLES = tuple(f"earlier_{name}" for name in (*_FLOOD_TABLES, *_HOLDOUT_TABLES))
_SCHEME_TABLES = "posterior", "parameters", "sensitivity", *_FLOOD_TABLES, *_HOLDOUT_TABLES, "gaps", *_EARLIER_TABLES
_FORECAST_TABLES = "forecast", "level", "members", "uncorrected", "scenarios", "suspect_values", "critical_rainfall"
_SIGNATURE = b'"floodfan"'
_CLEAN_TABLE_SIGNATURE = b"time,rain_mm,pet_mm,flow_m3s"


def list_report_files(*table_names: str) -> tuple[str, ...]:
    return (*(f"{name}.csv" for name in table_names), "tables.xlsx", "report.html")


CHECK_DIRECTORY = DirectoryKind(Message("reports.kind_check"), ("check.json", *list_report_files("gaps")), _SIGNATURE)
SCHEME_DIRECTORY = DirectoryKind(
    Message("reports.kind_scheme"), (*SCHEME_CONTAINER.file_names, *list_report_files(*_SCHEME_TABLES)), _SIGNATURE
)
FLOODS_DIRECTORY = DirectoryKind(
    Message("reports.kind_floods"), ("floods.json", *list_report_files(*_FLOOD_TABLES)), _SIGNATURE
)
FORECAST_DIRECTORY = DirectoryKind(
    Message("reports.kind_forecast"),
    ("forecast.json", *list_report_files(*_FORECAST_TABLES, *POOL_TABLES), "bulletin.html"),
    _SIGNATURE,
)
CRITICAL_RAINFALL_DIRECTORY = DirectoryKind(
    Message("critical_rainfall.kind"), ("critical_rainfall.json", *list_report_files("critical_rainfall")), _SIGNATURE
)


def save_check(checked: CheckedRecord, output_directory: Path, system_name: str = "") -> None:
    from floodfan.reports.pages import render_check_page

    summary = {
        "floodfan": __version__,
        "basin": checked.basin.name,
        "can_be_fitted": not checked.refusal,
        "verdict": summarize_check(checked).to_dict(),
    }
    with CHECK_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(summary, directory / "check.json")
        write_tables({"gaps": checked.basin.gaps}, directory, checked.basin.step_h)
        (directory / "report.html").write_text(render_check_page(checked, system_name), encoding="utf-8")


def export_clean_table(checked: CheckedRecord, path: Path) -> None:
    validate_table_path(path, *checked.files, replaces=(_CLEAN_TABLE_SIGNATURE,))
    with write_file_atomically(path) as staging_path:
        write_csv(checked.basin.table(), staging_path, checked.basin.step_h)


def save_scheme(scheme: FittedScheme, output_directory: Path, system_name: str = "") -> None:
    from floodfan.reports.pages import render_scheme_page

    tables = {
        "parameters": scheme.parameters.reset_index(),
        "sensitivity": scheme.sensitivity.reset_index(),
        **(_build_holdout_tables(scheme.trial) if scheme.trial else {}),
        "gaps": scheme.record.gaps,
    }
    if scheme.sensitivity.empty:
        del tables["sensitivity"]
    if scheme.earlier_trial:
        tables |= {f"earlier_{name}": table for name, table in _build_holdout_tables(scheme.earlier_trial).items()}
    if scheme.is_migrated:
        back_up_older_format(output_directory, SCHEME_DIRECTORY, SCHEME_CONTAINER)
    with SCHEME_DIRECTORY.write_atomically(output_directory) as directory:
        write_scheme(scheme, directory)
        if scheme.posterior.names:
            write_csv(scheme.posterior.table(), directory / "posterior.csv", scheme.record.step_h)
        write_tables(tables, directory, scheme.record.step_h)
        (directory / "report.html").write_text(render_scheme_page(scheme, system_name), encoding="utf-8")


def _build_holdout_tables(holdout: HoldoutEvaluation) -> dict[str, pd.DataFrame]:
    """Return the tables of `holdout`, by name. Those of an earlier forecast model get the column `model_version`."""
    tables = _build_flood_tables(holdout.floods) | {name: getattr(holdout, name) for name in _HOLDOUT_TABLES}
    if holdout.is_outdated:
        return {name: table.assign(model_version=holdout.model_version) for name, table in tables.items()}
    return tables


def save_floods(study: FloodStudy, output_directory: Path) -> None:
    from floodfan.reports.pages import render_floods_page

    summary = {
        "floodfan": __version__,
        "basin": study.name,
        "settings": study.settings.model_dump(include={"band_percent", "single_forecast", "tolerances"}),
        "verdict": summarize_floods(study).to_dict(),
    }
    with FLOODS_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(summary, directory / "floods.json")
        write_tables(_build_flood_tables(study), directory, study.step_h)
        (directory / "report.html").write_text(render_floods_page(study), encoding="utf-8")


def _build_flood_tables(study: FloodStudy) -> dict[str, pd.DataFrame]:
    return dict(zip(_FLOOD_TABLES, (study.grades.reset_index(), study.table, study.hydrographs), strict=True))


def save_critical_rainfall(study: CriticalRainfallStudy, output_directory: Path) -> None:
    from floodfan.reports.figures.critical_rainfall import plot_critical_rainfall
    from floodfan.reports.pages import render_template

    step_h = study.scheme.record.step_h
    verdict = summarize_critical_rainfall(study)
    summary = {
        "floodfan": __version__,
        "basin": get_basin_name(study.scheme.record, study.station),
        "step_h": step_h,
        "reference_time": study.reference_time.isoformat(),
        "initial_flow_m3s": study.initial_flow_m3s,
        "verdict": verdict.to_dict(),
    }
    figures = (
        plot_critical_rainfall(study, [index]) if (rows.rain_mm > 0).any() else None
        for index, rows in enumerate(split_by_threshold(study.table, study.thresholds))
    )
    sections = zip(build_wetness_tables(study), figures, strict=True)
    page = render_template(
        "critical_rainfall.html", step_h, scheme=study.scheme, study=study, verdict=verdict, sections=sections
    )
    with CRITICAL_RAINFALL_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(summary, directory / "critical_rainfall.json")
        write_tables({"critical_rainfall": study.table}, directory, step_h)
        (directory / "report.html").write_text(page, encoding="utf-8")


def save_forecast(
    forecast: IssuedForecast, output_directory: Path, *, include_members: bool = True, include_pages: bool = True
) -> None:
    """Write forecast.json and the CSV tables.

    `include_pages` adds the pages, the workbook and the critical rainfall, which are far slower.
    """
    with FORECAST_DIRECTORY.write_atomically(output_directory) as directory:
        write_forecast(forecast, directory, include_members=include_members, include_pages=include_pages)


def write_forecast(forecast: IssuedForecast, directory: Path, *, include_members: bool, include_pages: bool) -> None:
    """Write the files of `save_forecast` into the existing `directory`, which the caller commits."""
    step_h = forecast.history.step_h
    status = assess_forecast(forecast)
    scenarios = _build_scenario_rows(forecast)
    has_suspects = forecast.assessment.suspect_values or forecast.rulings
    suspect_values = forecast.suspect_values if has_suspects else pd.DataFrame()  # an empty table is slow to build
    tables = {"forecast": forecast.table}
    if forecast.others:
        tables["scenarios"] = scenarios
    if forecast.level_table is not None:
        tables["level"] = forecast.level_table
    if len(suspect_values):
        tables["suspect_values"] = suspect_values
    write_json(_build_forecast_summary(forecast, status, scenarios, suspect_values), directory / "forecast.json")
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv", step_h)
    if include_members:
        for name, members in (("members", forecast.members), ("uncorrected", forecast.uncorrected)):
            write_csv(members.add_prefix("member_").reset_index(), directory / f"{name}.csv", step_h)
    if pool := forecast.pool:
        pool_tables = build_pool_tables(pool)
        member_tables = build_member_tables(pool) if include_members else {}
        write_pool_tables(pool_tables | member_tables, directory, pool.inflow.label_step_h)
        tables |= pool_tables
    if include_pages:
        _write_forecast_pages(forecast, status, tables, directory)


def _write_forecast_pages(
    forecast: IssuedForecast, status: ForecastStatus, tables: dict[str, pd.DataFrame], directory: Path
) -> None:
    from floodfan.reports.pages import render_bulletin_page, render_forecast_page

    sheets = tables | {
        "peak": forecast.outlook().rename_axis("quantile").reset_index(),
        "stages": forecast.stages[_STAGE_COLUMNS].reset_index(),
    }
    if not forecast.history.has_system_inflow:
        sheets["critical_rainfall"] = forecast.critical_rainfall
        write_csv(forecast.critical_rainfall, directory / "critical_rainfall.csv", forecast.history.step_h)
    write_workbook(sheets, directory / "tables.xlsx", status, flow_sheet_names=["forecast"])
    (directory / "report.html").write_text(render_forecast_page(forecast), encoding="utf-8")
    (directory / "bulletin.html").write_text(render_bulletin_page(forecast), encoding="utf-8")


def build_forecast_document(forecast: IssuedForecast) -> dict[str, Any]:
    """Return the content of forecast.json, as `save_forecast` writes it."""
    scenarios = _build_scenario_rows(forecast)
    return _build_forecast_summary(forecast, assess_forecast(forecast), scenarios, forecast.suspect_values)


def _build_scenario_rows(forecast: IssuedForecast) -> pd.DataFrame:
    """Return a row for each assumption of rain and inflow, or no rows if there is only one."""
    if not forecast.others:
        return pd.DataFrame()
    scenarios = (forecast, *forecast.others)
    table = pd.DataFrame(map(build_outlook_row, scenarios))
    if forecast.request.other_inflows:
        table.insert(1, "inflow", [scenario.request.inflow_label for scenario in scenarios])
    return table


def _build_forecast_summary(
    forecast: IssuedForecast, status: ForecastStatus, scenarios: pd.DataFrame, suspect_values: pd.DataFrame
) -> dict[str, Any]:
    """Return the content of forecast.json."""
    history = forecast.history
    outlook = get_outlook(forecast)
    expiry = compute_forecast_expiry(forecast)
    planned_inflow_m3s = get_planned_inflow_m3s(forecast)
    return {
        "floodfan": __version__,
        "basin": get_basin_name(forecast.scheme.record, history),
        "station_code": history.config.station_code,
        "issued": forecast.issued.isoformat(),
        **status.to_dict(),
        **({"pool": forecast.pool and build_pool_document(forecast.pool)} if history.has_pool else {}),
        "rain": forecast.rain,
        **outlook.assign(peak_time=outlook.peak_time.map(pd.Timestamp.isoformat)).to_dict(),
        "chances": [
            {"above_m3s": flow_m3s, "chance": forecast.chance_above(flow_m3s)} for flow_m3s in forecast.thresholds_m3s
        ],
        "stages": json.loads(forecast.stages[_STAGE_COLUMNS].to_json(orient="index")),
        "current_flow_m3s": None if pd.isna(history.flow_m3s[-1]) else float(history.flow_m3s[-1]),
        "chance_dry": forecast.chance_dry.tolist(),
        "expires": None if expiry is None else expiry.isoformat(),
        "step_h": history.step_h,
        "utc_offset_h": history.utc_offset_h,
        "day_starts_h": history.config.day_starts_h,
        "stale_h": forecast.stale_h,
        "wetness": forecast.own_wetness,
        "what_if": {
            "rain": forecast.rain_assumption.label,
            "wetness": forecast.request.relative_soil_moisture,
            "inflow_m3s": None if planned_inflow_m3s is None else planned_inflow_m3s.tolist(),
            "release": next(iter(forecast.request.releases), None),
        },
        "scenarios": convert_to_records(scenarios),
        "suspect_values": convert_to_records(suspect_values),
        "implied_rain": _encode_implied_rain(forecast.implied_rain),
        "verdict": summarize_forecast(forecast).to_dict(),
    }


def compute_forecast_expiry(forecast: IssuedForecast) -> pd.Timestamp | None:
    """Return the time after which `forecast` is stale if it is saved now, as in `compute_expiry`."""
    history = forecast.history
    basis = history.get_step_end(forecast.issued)
    return compute_expiry(basis, history.step_h, history.utc_offset_h, staleness.get_clock_time())


def convert_to_records(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="records", date_format="iso", date_unit="s")) if len(table) else []


def _encode_implied_rain(implied_rain: ImpliedRain | None) -> dict[str, Any] | None:
    if implied_rain is None:
        return None
    return {
        "first": implied_rain.first.isoformat(),
        "last": implied_rain.last.isoformat(),
        "recorded_mm": implied_rain.recorded_mm,
        "estimated_mm": float(implied_rain.estimated_mm),
    }
