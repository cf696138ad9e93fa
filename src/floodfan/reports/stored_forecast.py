"""The verdict and the output directory of a forecast that is read from an archive instead of being recomputed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.reports.export import FORECAST_DIRECTORY
from floodfan.reports.formatting import describe_flow_range, describe_range, describe_stage
from floodfan.reports.summaries.verdict import (
    Caution,
    ForecastStatus,
    MessageTable,
    Verdict,
    WarningCode,
    count_overrides,
)
from floodfan.reports.tables import write_csv, write_workbook
from floodfan.storage.container import write_json
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message


def summarize_stored_forecast(forecast: StoredForecast) -> Verdict:
    """Return the verdict as it was issued, after a caution that it is the stored one."""
    texts = forecast.summary["verdict"]
    scenario_table = None
    if "scenario_table" in texts:
        headers, *rows = map(tuple, texts["scenario_table"])
        scenario_table = MessageTable(headers, tuple(rows))
    notice = Message("reports.stored_forecast", number=forecast.number, model_version=forecast.model_version)
    return Verdict(
        Message.from_text(texts["headline"]),
        tuple(map(Message.from_text, texts["details"])),
        (notice, *map(Message.from_text, texts["cautions"])),
        tuple(map(Message.from_text, texts["notes"])),
        scenario_table,
    )


def summarize_stored_values(summary: dict[str, Any], *, step_count: int) -> Verdict:
    """Return a verdict for a cycle that stored none. `summary` has the keys of forecast.json."""
    step_h = summary["step_h"]
    peak_m3s = summary["peak_m3s"]
    headline = Message(
        "reports.stored_peak",
        horizon_h=step_count * step_h,
        issued=to_display_time(pd.Timestamp(summary["issued"]), step_h),
        flow_m3s=peak_m3s["q50"],
        interval=describe_flow_range(peak_m3s["q05"], peak_m3s["q95"]),
        time=to_display_time(pd.Timestamp(summary["peak_time"]["q50"]), step_h),
    )
    cautions = [Message.from_text(warning["message"]) for warning in summary["warnings"]]
    if count_overrides(summary):
        cautions.insert(0, Message("reports.stored_overrides"))
    return Verdict(headline, tuple(_describe_stored_details(summary)), tuple(cautions))


def _describe_stored_details(summary: dict[str, Any]) -> Iterator[Message]:
    rain_kind = Message("exchange.rain_kind_" + summary["rain"])
    yield Message("exchange.future_rain", kind=rain_kind, total_mm=summary["rain_mm"]["q50"])
    if level_m := summary.get("peak_level_m"):
        interval = describe_range(f"{level_m['q05']:.2f}", f"{level_m['q95']:.2f}")
        yield Message("reports.stored_level", level_m=level_m["q50"], interval=interval)
    for stage, values in summary["stages"].items():
        stage_name = describe_stage(stage, by_level=level_m is not None and values["level_m"] is not None)
        yield Message("reports.stored_stage_probability", stage=stage_name, probability=values["chance"])
    for threshold in summary["chances"]:
        limit = Message("reports.exact_flow", flow_m3s=threshold["above_m3s"])
        yield Message("reports.stored_probability", limit=limit, probability=threshold["chance"])


def save_stored_forecast(forecast: StoredForecast, output_directory: Path) -> None:
    """Write forecast.json, the stored tables, tables.xlsx and report.html, so that `export` can read them."""
    from floodfan.reports.pages import render_template  # matplotlib is slow to import

    verdict = summarize_stored_forecast(forecast)
    origin = {"cycle": forecast.number, "model_version": forecast.model_version}
    tables = {"forecast": forecast.table}
    if scenarios := forecast.summary.get("scenarios"):
        tables["scenarios"] = pd.DataFrame(scenarios).astype({"peak_time": "datetime64[s]"})
    if forecast.level_table is not None:
        tables["level"] = forecast.level_table
    sheets = tables | {"peak": forecast.outlook().rename_axis("quantile").reset_index()}
    if forecast.members is not None:
        tables["members"] = forecast.members.add_prefix("member_").reset_index()
    with FORECAST_DIRECTORY.write_atomically(output_directory) as directory:
        write_json(forecast.summary | {"verdict": verdict.to_dict(), "stored": origin}, directory / "forecast.json")
        for name, table in tables.items():
            write_csv(table, directory / f"{name}.csv", forecast.step_h)
        write_workbook(sheets, directory / "tables.xlsx", _decode_status(forecast), flow_sheet_names=["forecast"])
        page = render_template("stored_forecast.html", forecast.step_h, forecast=forecast, verdict=verdict)
        (directory / "report.html").write_text(page, encoding="utf-8")


def _decode_status(forecast: StoredForecast) -> ForecastStatus:
    return ForecastStatus.from_cautions(
        Caution(WarningCode(warning["code"]), Message.from_text(warning["message"]))
        for warning in forecast.summary["warnings"]
    )
