"""An archived cycle as the forecast that it stored, in any format and without the model that issued it."""

import json
import re
from typing import Any, get_args

import pandas as pd

from floodfan.domain import staleness
from floodfan.domain.basin_config import WarningStage
from floodfan.domain.timeline import HOUR_S, compute_label_to_end
from floodfan.forecasting.request import ForecastRequest
from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.forecasting.water_levels import list_stage_thresholds
from floodfan.operations.archive import ArchiveTables, CycleRow
from floodfan.reports.stored_forecast import summarize_stored_values
from floodfan.reports.summaries.verdict import Caution, ForecastStatus, WarningCode, compute_expiry, describe_stale_data
from floodfan.storage import cycles as codecs
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message

# The floodfan that wrote each format. Their cycles did not store it.
_FORMAT_1_VERSION = "0.1.0"
_FORMAT_2_VERSION = "0.2.0"
_QUANTILE_NAMES = "q05", "q50", "q95"
_THRESHOLD_KEY = re.compile(r"chance_above_(.+)_m3s")


def read_stored_forecast(tables: ArchiveTables, number: int, cycle: CycleRow) -> StoredForecast:
    """Return the stored results of `cycle`, which has the `number` in `tables`."""
    table = codecs.decode_quantiles(cycle.quantiles_csv)
    summary = json.loads(cycle.forecast_json) if cycle.forecast_json else _rebuild_summary(tables, cycle)
    if cycle.verdict_json:
        summary["verdict"] = json.loads(cycle.verdict_json)
    else:
        summary["verdict"] = summarize_stored_values(summary, step_count=len(table)).to_dict()
    members = None
    if cycle.members_npz:
        members_m3s = codecs.unpack_members(cycle.members_npz)
        members = pd.DataFrame(members_m3s, pd.Index(table.valid)).rename_axis(columns="member")
    return StoredForecast(
        number=number,
        model_version=cycle.model_version,
        summary=summary,
        table=table,
        level_table=codecs.decode_quantiles(cycle.levels_csv) if cycle.levels_csv else None,
        members=members,
    )


def _rebuild_summary(tables: ArchiveTables, cycle: CycleRow) -> dict[str, Any]:
    """Return the keys of forecast.json that a cycle of format 1 or 2 determines, except the verdict."""
    row = json.loads(cycle.summary_json)
    request = codecs.decode_request(cycle.request_json)
    context = codecs.decode_context(cycle.context_json)
    station = tables.get_station()
    step_h = station.axis.step_s / HOUR_S
    utc_offset_h = None if context.utc_offset_s is None else context.utc_offset_s / HOUR_S
    basis_time = request.issued + compute_label_to_end(request.issued, step_h, context.config.day_starts_h)
    created = pd.Timestamp(cycle.created_utc).tz_convert(staleness.get_clock_time().tzinfo)
    expiry = compute_expiry(basis_time, step_h, utc_offset_h, created)
    stage_levels_m, stage_flows_m3s = list_stage_thresholds(context.config)
    return {
        "floodfan": _FORMAT_2_VERSION if "status" in row else _FORMAT_1_VERSION,
        "basin": context.config.name or station.name,
        "issued": request.issued.isoformat(),
        **_rebuild_status(row, request, step_h).to_dict(),
        "rain": request.rain_assumptions[0].kind,
        **{
            name: {quantile: row[f"{name}_{quantile}"] for quantile in _QUANTILE_NAMES}
            for name in ("peak_m3s", "peak_level_m")
            if f"{name}_q50" in row
        },
        "rain_mm": {"q50": row["rain_mm"]},
        "peak_time": {"q50": pd.Timestamp(row["peak_time"]).isoformat()},
        "chances": [
            {"above_m3s": float(match[1]), "chance": value}
            for key, value in row.items()
            if (match := _THRESHOLD_KEY.fullmatch(key))
        ],
        "stages": {
            stage: {"level_m": stage_levels_m.get(stage), "flow_m3s": stage_flows_m3s.get(stage), "chance": row[key]}
            for stage in get_args(WarningStage)
            if (key := f"chance_{stage}") in row
        },
        "expires": None if expiry is None else expiry.isoformat(),
        "step_h": step_h,
        "utc_offset_h": utc_offset_h,
        "day_starts_h": context.config.day_starts_h,
        "stale_h": request.stale_h,
        "what_if": {
            "rain": row["rain"],
            "wetness": request.relative_soil_moisture,
            "inflow_m3s": _sum_planned_inflows(request),
        },
    }


def _sum_planned_inflows(request: ForecastRequest) -> list[float] | None:
    """Return the total at each step of the inflows that had a plan. The others' values were not stored."""
    return None if request.inflow_m3s is None else pd.DataFrame(request.inflow_m3s).sum(axis=1).tolist()


def _rebuild_status(row: dict[str, Any], request: ForecastRequest, step_h: float) -> ForecastStatus:
    """Format 2 stored the codes of the warnings. Format 1 stored no warning, so its forecasts cannot be "ok"."""
    if "status" in row:
        cautions = [
            Caution(
                WarningCode(code) if code in WarningCode else WarningCode.UNCLASSIFIED,
                Message("operations.stored_warning", warning_code=code),
            )
            for code in row["warning_codes"].split()
            if code != WarningCode.STALE_DATA
        ]
    else:
        cautions = [Caution(WarningCode.UNCLASSIFIED, Message("operations.warnings_not_stored"))]
    if request.stale_h:
        message = describe_stale_data(to_display_time(request.issued, step_h), request.stale_h)
        cautions.append(Caution(WarningCode.STALE_DATA, message))
    return ForecastStatus.from_cautions(cautions)
