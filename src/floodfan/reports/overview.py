"""A batch's basins in one table and one page, ranked by flood risk, or after fitting by grade."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.formatting import join_sentences
from floodfan.reports.summaries.forecast import assess_forecast, get_outlook
from floodfan.reports.summaries.reservoir_forecast import build_alert_stages, build_pool_row
from floodfan.reports.summaries.scheme import find_convergence_cautions, find_scheme_weaknesses
from floodfan.reports.summaries.verdict import POSSIBLE_PROBABILITY, Verdict
from floodfan.reports.tables import write_tables
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.messages import Message

OVERVIEW_DIRECTORY = DirectoryKind(
    Message("reports.kind_batch"), ("summary.csv", "tables.xlsx", "overview.html"), b"name,status,message,folder"
)
_MISSING_RAIN_WINDOW_DAYS = 3
_STAGES_BY_SEVERITY = "record", "guaranteed", "warning"
_PASSING_GRADES = ["A", "B", "C"]
_UNGRADED = "ungraded"  # with no holdout test; it sorts after "none"


def build_scheme_row(scheme: FittedScheme) -> dict[str, Any]:
    """Return the columns of summary.csv for a fitted basin."""
    trial = scheme.trial
    weakness_count = len(find_convergence_cautions(scheme) + find_scheme_weaknesses(scheme))
    row = {
        "grade": _UNGRADED,
        "test_floods": 0,
        "nse": np.nan,
        "crps_over_persistence": np.nan,
        "coverage_90": np.nan,
        "converged": bool(scheme.posterior.converged),
        "weaknesses": weakness_count,
        "provisional": False,
    }
    if trial is None:
        return row
    test_flood_count = int((trial.floods.table.period == "test").sum())
    scores = trial.scores[(trial.scores.rain == "unknown") & (trial.scores.subset == "all")]
    return row | {
        "grade": trial.floods.grades.grade["test"] if test_flood_count else "none",
        "provisional": bool(test_flood_count and trial.floods.grades.provisional["test"]),
        "test_floods": test_flood_count,
        "nse": trial.simulation_nse,
        "crps_over_persistence": float((scores.crps_m3s / scores.persistence_crps_m3s).mean()),
        "coverage_90": float(scores.coverage_90.mean()),
    }


def build_forecast_row(forecast: IssuedForecast) -> dict[str, Any]:
    """Return the columns of summary.csv for a forecast basin."""
    history = forecast.history
    stages = build_alert_stages(forecast)
    outlook = get_outlook(forecast)
    status = assess_forecast(forecast)
    annual_peak_m3s = forecast.scheme.reference_record.median_annual_peak_m3s
    return {
        "forecast_status": status.value,
        "warning_codes": " ".join(status.codes),
        "issued": forecast.issued,
        "stale_h": forecast.stale_h,
        "rain": forecast.rain,
        "reading_doubted": forecast.is_observation_suspect,
        "no_flow_now": bool(np.isnan(history.flow_m3s[-1])) and not forecast.is_ungauged,
        "rain_missing": bool(np.isnan(history.rain_mm[-history.count_steps(days=_MISSING_RAIN_WINDOW_DAYS) :]).any()),
        "above_now": next((stage for stage in _STAGES_BY_SEVERITY if stages.passed_now.get(stage, False)), ""),
        **{f"peak_m3s_{quantile}": value for quantile, value in outlook.peak_m3s.items()},
        "peak_time": outlook.peak_time.q50,
        "peak_level_m": outlook.peak_level_m.q50 if forecast.levels else np.nan,
        **{f"chance_{stage}": float(stages.chance.get(stage, np.nan)) for stage in reversed(_STAGES_BY_SEVERITY)},
        "chance_yearly_peak": forecast.chance_above(annual_peak_m3s),
        "peak_over_yearly": outlook.peak_m3s.q50 / max(annual_peak_m3s, 1e-9),
        "ungraded": forecast.scheme.trial is None,
        **(build_pool_row(forecast.pool) if forecast.pool else {}),
    }


def save_overview(summary: pd.DataFrame, output_directory: Path, *, fitting: bool) -> pd.DataFrame:
    """Write the table and the page. Return `summary` with its times parsed, still in the manifest's order."""
    from floodfan.reports.pages import render_template  # matplotlib is slow to import

    times = {
        name: pd.to_datetime(summary[name]) for name in ("issued", "peak_time", "pool_peak_time") if name in summary
    }
    summary = summary.assign(**times)
    ranked = _rank_by_grade(summary) if fitting else rank_by_flood_risk(summary)
    # The table has no time steps. Only daily forecasts are all issued and all peak at midnight.
    is_daily = all(
        pd.DatetimeIndex(column.dropna()).is_normalized for name, column in times.items() if name != "pool_peak_time"
    )
    page = render_template(
        "overview.html",
        24 if is_daily else 1,
        verdict=summarize_batch(summary, fitting=fitting),
        ranked=ranked.to_dict("records"),
        reservoirs=ranked.dropna(subset="release").to_dict("records") if "release" in ranked else [],
        failed=summary[summary.status != "ok"].to_dict("records"),
        fitting=fitting,
        quote=quote,
    )
    with OVERVIEW_DIRECTORY.write_atomically(output_directory) as directory:
        write_tables({"summary": summary}, directory, 1)
        (directory / "overview.html").write_text(page, encoding="utf-8")
    return summary


def summarize_batch(summary: pd.DataFrame, *, fitting: bool) -> Verdict:
    completed = summary[summary.status == "ok"]
    cautions = []
    if failed_count := len(summary) - len(completed):
        cautions.append(Message("reports.batch_failed", basin_count=failed_count))
    if summary.attrs.get("cluster_error"):
        cautions.append(Message("reports.batch_interrupted"))
    if unused_columns := summary.attrs.get("unused_columns"):
        cautions.append(Message("reports.batch_unused_columns", columns=unused_columns))
    if fitting or completed.empty:
        graded_count = completed.grade.isin(_PASSING_GRADES).sum() if len(completed) else 0
        headline = join_sentences(
            Message("reports.batch_completed", completed_count=len(completed), count=len(summary)),
            Message("reports.batch_graded", basin_count=graded_count) if fitting else None,
        )
        return Verdict(headline, (), tuple(cautions))

    unreliable_mask = completed[["no_flow_now", "rain_missing", "reading_doubted"]].astype(bool).any(axis=1)
    if unreliable_mask.any():
        cautions.append(Message("reports.batch_observations_unreliable", basin_count=unreliable_mask.sum()))
    if doubtful_count := (completed.forecast_status == "doubtful").sum():
        cautions.append(Message("reports.batch_doubtful", basin_count=doubtful_count))
    if (completed.rain != "unknown").any():
        cautions.append(Message("reports.conditional_on_rain"))
    stale_count = (completed.stale_h > 0).sum()
    at_risk_count = (_compute_stage_probabilities(completed).max(axis=1) >= POSSIBLE_PROBABILITY).sum()
    headline = join_sentences(
        Message("reports.batch_stale", basin_count=stale_count) if stale_count else None,
        Message(
            "reports.batch_at_risk",
            probability=POSSIBLE_PROBABILITY,
            basin_count=at_risk_count,
            total_count=len(completed),
        ),
    )
    return Verdict(headline, (), tuple(cautions))


def _compute_stage_probabilities(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the probability of each stage, which is 1 if it is exceeded now.

    For a basin with no warning stage, its median annual peak is used instead.
    """
    probabilities = rows[[f"chance_{stage}" for stage in _STAGES_BY_SEVERITY]].astype(float)
    for index, stage in enumerate(_STAGES_BY_SEVERITY):
        probabilities.loc[rows.above_now.isin(_STAGES_BY_SEVERITY[: index + 1]), f"chance_{stage}"] = 1.0
    return probabilities.fillna({"chance_warning": rows.chance_yearly_peak}).fillna(0)


def rank_by_flood_risk(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the completed rows by the sum of their probabilities: a likely warning precedes an unlikely record."""
    rows = summary[summary.status == "ok"]
    if rows.empty:
        return rows
    rows = rows.assign(risk=_compute_stage_probabilities(rows).sum(axis=1))
    return rows.sort_values(["risk", "peak_over_yearly"], ascending=False, kind="stable")


def _rank_by_grade(summary: pd.DataFrame) -> pd.DataFrame:
    rows = summary[summary.status == "ok"]
    if rows.empty:
        return rows
    return rows.sort_values(
        ["converged", "grade", "crps_over_persistence"], ascending=[False, True, True], kind="stable"
    )
