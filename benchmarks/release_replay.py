"""Shasta's floods, re-planned daily from floodfan's forecasts, against the record, a fixed rule and perfect foresight.

usage: release_replay.py RECORDS WORK [--sweep]

RECORDS has shasta/series.csv, with daily time, inflow_m3s, outflow_m3s, storage_m3 and rain_mm. WORK keeps the scheme
and its forecasts for the next run. Inflow, rain and the recorded operation are real. The evaporation, the outlet, the
limits and the fixed rule are synthetic.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import find_peaks

import floodfan
from floodfan.domain.release_limits import DEFAULT_RISK, ReleaseLimits
from floodfan.domain.release_policies import ReleasePlan, RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.forecasting.release_plan import recommend_release
from floodfan.simulation.reservoir import route_reservoir

BASIN_CONFIG = """name = "Shasta"
area_km2 = 17000
files = ["shasta.csv"]
pet_mm_by_month = [25, 40, 70, 105, 145, 175, 205, 180, 130, 80, 35, 20]
"""
FITTED_UNTIL = "2003-09-30"
DAY_S = 86400.0
MIN_FLOOD_M3S = 1200
DAYS_BEFORE_PEAK = 12
DAYS_AFTER_PEAK = 24
MAX_HORIZON_DAYS = 20
HORIZON_DAYS = 5

WINTER_FLOOD_LIMIT_M3 = 4.2e9
FLOOD_STORAGE_M3 = 6e8  # between the flood limit and the highest storage; about what the largest recorded floods used
MIN_RELEASE_M3S = 90
MAX_RELEASE_M3S = 2200
RAMP_M3S_PER_H = 25
RULE_BAND_COUNT = 6
MIN_GATE_CHANGE_M3S = 25  # from one day's mean release to the next


class Flood(NamedTuple):
    """`days` starts with the day at whose end the replay starts."""

    name: str
    days: pd.DataFrame
    reservoir: ReservoirConfig
    initial_storage_m3: float
    limits: ReleaseLimits

    def route_days(self, inflow_m3s, initial_storage_m3, policy):
        times_s = DAY_S * np.arange(len(inflow_m3s) + 1)
        inflow_m3s = np.asarray(inflow_m3s)[:, None]
        return route_reservoir(
            self.reservoir, inflow_m3s, times_s, initial_storage_m3, policy, inflow_kind="means", start="2000-01-01"
        )


def build_reservoir(flood_limit_m3):
    """The fixed rule raises the release in equal bands, up to the highest release in the top band."""
    rules = [
        {
            "above_m3": flood_limit_m3 + FLOOD_STORAGE_M3 * band / RULE_BAND_COUNT,
            "release_m3s": MAX_RELEASE_M3S * (band + 1) / RULE_BAND_COUNT,
        }
        for band in range(RULE_BAND_COUNT)
    ]
    return ReservoirConfig(
        name="Shasta",
        storages_m3={"dead": 7e8, "flood_limit": flood_limit_m3},
        capacity={"storage_m3": [7e8, 4e9, 5.6e9], "release_m3s": [0, 2000, 5000]},
        min_release_m3s=MIN_RELEASE_M3S,
        rules=rules,
    )


def list_floods(record, *, is_as_recorded):
    """Return the floods after the fit.

    As recorded, each starts from its recorded state, and those whose pool stayed below the winter's flood limit are
    left out. The storage that the operators returned to stands for their rule curve. Otherwise each starts at the
    winter's flood limit, with the inflow passing through.
    """
    record = record[record.index > FITTED_UNTIL]
    floods = []
    for peak in find_peaks(record.inflow_m3s, height=MIN_FLOOD_M3S, distance=DAYS_AFTER_PEAK)[0]:
        days = record.iloc[peak - DAYS_BEFORE_PEAK : peak + DAYS_AFTER_PEAK + 1]
        flood_limit_m3 = initial_m3 = WINTER_FLOOD_LIMIT_M3
        current_m3s = max(days.inflow_m3s.iloc[0], MIN_RELEASE_M3S)
        if is_as_recorded:
            if days.storage_m3.max() < WINTER_FLOOD_LIMIT_M3:
                continue
            flood_limit_m3 = max(flood_limit_m3, days.storage_m3.iloc[-1])
            initial_m3 = days.storage_m3.iloc[0]
            current_m3s = max(days.outflow_m3s.iloc[0], MIN_RELEASE_M3S)
        limits = ReleaseLimits(
            max_storage_m3=flood_limit_m3 + FLOOD_STORAGE_M3,
            current_release_m3s=current_m3s,
            max_release_m3s=MAX_RELEASE_M3S,
            ramp_m3s_per_h=RAMP_M3S_PER_H,
        )
        floods.append(
            Flood(f"{record.index[peak]:%Y-%m-%d}", days, build_reservoir(flood_limit_m3), initial_m3, limits)
        )
    return floods


def load_forecasts(record, issue_days, work_directory):
    """Return the (lead, member) inflow by issue day, with future rain unknown. It fits and forecasts only once."""
    path = work_directory / "shasta_forecasts.npz"
    forecasts = dict(np.load(path)) if path.exists() else {}
    if missing_days := sorted({f"{day:%Y-%m-%d}" for day in issue_days} - set(forecasts)):
        table = record[["rain_mm", "inflow_m3s"]].rename(columns={"inflow_m3s": "flow_m3s"})
        table.to_csv(work_directory / "shasta.csv")
        (work_directory / "shasta.toml").write_text(BASIN_CONFIG, encoding="utf-8")
        basin = floodfan.read_basin(work_directory / "shasta.toml")
        if not (work_directory / "shasta_scheme").exists():
            floodfan.fit(basin.until(FITTED_UNTIL), seed=1).save(work_directory / "shasta_scheme")
        scheme = floodfan.load(work_directory / "shasta_scheme")
        for day in missing_days:
            forecasts[day] = scheme.forecast(
                basin.until(day), at=day, horizon=f"{MAX_HORIZON_DAYS}d"
            ).members.to_numpy()
        np.savez(path, **forecasts)
    return forecasts


def replan_daily(flood, forecasts, *, risk=DEFAULT_RISK, horizon_days=HORIZON_DAYS, end_fraction=None):
    """Follow each day's plan for one day. Return the daily releases and storages.

    `end_fraction` states the end storage, as a fraction of the flood storage above the flood limit.
    """
    limits = replace(flood.limits, risk=risk)
    if end_fraction is not None:
        limits = replace(limits, end_storage_m3=limits.max_storage_m3 - (1 - end_fraction) * FLOOD_STORAGE_M3)
    storage_m3 = flood.initial_storage_m3
    rows = []
    for issue_day, inflow_m3s in zip(flood.days.index[:-1], flood.days.inflow_m3s.iloc[1:], strict=True):
        members_m3s = forecasts[f"{issue_day:%Y-%m-%d}"][:horizon_days]
        times_s = DAY_S * np.arange(horizon_days + 1)
        result = recommend_release(flood.reservoir, members_m3s, times_s, storage_m3, limits, inflow_kind="means")
        routed = flood.route_days([inflow_m3s], storage_m3, ReleasePlan.hold(result.release_m3s[0]))
        storage_m3 = routed.storage_m3[0, 0]
        limits = replace(limits, current_release_m3s=result.release_m3s[0])
        rows.append((routed.release_m3s[0, 0], storage_m3))
    return np.array(rows).T


def follow_rule(flood):
    routed = flood.route_days(flood.days.inflow_m3s.iloc[1:], flood.initial_storage_m3, RuleRelease())
    return routed.release_m3s[:, 0], routed.storage_m3[:, 0]


def plan_with_foresight(flood):
    inflow_m3s = flood.days.inflow_m3s.to_numpy()[1:, None]
    times_s = DAY_S * np.arange(len(flood.days))
    routed = recommend_release(
        flood.reservoir, inflow_m3s, times_s, flood.initial_storage_m3, flood.limits, inflow_kind="means"
    ).routed
    return routed.release_m3s[:, 0], routed.storage_m3[:, 0]


def score_operation(flood, release_m3s, storage_m3):
    """Storages are in million m³ above the flood limit."""
    flood_limit_m3 = flood.reservoir.limits_m3["flood_limit"]
    changes_m3s = np.diff(release_m3s, prepend=flood.limits.current_release_m3s)
    return {
        "peak_m3s": np.max(release_m3s),
        "highest": (np.max(storage_m3) - flood_limit_m3) / 1e6,
        "end": (np.asarray(storage_m3)[-1] - flood_limit_m3) / 1e6,
        "days_above": np.sum(storage_m3 > flood.limits.max_storage_m3),
        "gate_changes": np.sum(abs(changes_m3s) > MIN_GATE_CHANGE_M3S),
    }


def compare_operations(floods, forecasts, *, is_as_recorded):
    rows = {}
    for flood in floods:
        operations = {"recorded": (flood.days.outflow_m3s[1:], flood.days.storage_m3[1:])} if is_as_recorded else {}
        operations["fixed rule"] = follow_rule(flood)
        operations["re-planned"] = replan_daily(flood, forecasts)
        operations["foresight"] = plan_with_foresight(flood)
        for name, operation in operations.items():
            rows[flood.name, round(flood.days.inflow_m3s.max()), name] = score_operation(flood, *operation)
    return pd.DataFrame(rows).T.rename_axis(["flood", "inflow_m3s", "operation"])


def summarize_scores(scores):
    return {
        "mean_peak_m3s": scores.peak_m3s.mean(),
        "highest": scores.highest.max(),
        "floods_above": (scores.days_above > 0).sum(),
        "mean_end": scores.end.mean(),
        "mean_gate_changes": scores.gate_changes.mean(),
    }


def sweep_settings(floods, forecasts):
    """Vary one setting at a time from the defaults."""
    settings = [{}, *({"risk": risk} for risk in (0.01, 0.02, 0.1, 0.2))]
    settings += [{"horizon_days": days} for days in (2, 3, 10, MAX_HORIZON_DAYS)]
    settings += [{"end_fraction": fraction} for fraction in (0, 0.5, 1)]
    rows = {}
    for setting in settings:
        scores = [score_operation(flood, *replan_daily(flood, forecasts, **setting)) for flood in floods]
        rows[str(setting or "defaults")] = summarize_scores(pd.DataFrame(scores))
    return pd.DataFrame(rows).T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("records", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sweep", action="store_true", help="also vary the risk, the horizon and the end storage")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    record = pd.read_csv(arguments.records / "shasta" / "series.csv", index_col="time", parse_dates=True)
    full_floods = list_floods(record, is_as_recorded=False)
    forecasts = load_forecasts(record, [day for flood in full_floods for day in flood.days.index[:-1]], arguments.work)
    for title, is_as_recorded in ("From the recorded state", True), ("From the flood limit", False):
        floods = list_floods(record, is_as_recorded=is_as_recorded)
        scores = compare_operations(floods, forecasts, is_as_recorded=is_as_recorded)
        summary = {name: summarize_scores(rows) for name, rows in scores.groupby("operation", sort=False)}
        print(f"\n{title}\n{scores.round().astype(int).to_string()}\n{pd.DataFrame(summary).T.round(1).to_string()}")
    if arguments.sweep:
        print(f"\nSettings, from the flood limit\n{sweep_settings(full_floods, forecasts).round(1).to_string()}")


if __name__ == "__main__":
    main()
