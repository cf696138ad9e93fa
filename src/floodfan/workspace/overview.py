"""The state of each station at the present time, and their order by danger.

A stored forecast ages without any cycle, so its condition is determined whenever it is read.
"""

import json
import sqlite3
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal

from floodfan.domain.staleness import compute_max_age_h
from floodfan.reports.formatting import STAGE_COLORS
from floodfan.utils.messages import Message
from floodfan.workspace.models import LocalizedText, Model
from floodfan.workspace.station_forecasts import Color, ForecastSummary, StationForecast
from floodfan.workspace.stations import MAX_STATION_COUNT
from floodfan.workspace.store import Clock, Workspace

type Condition = Literal["failed", "stale", "clock_mismatch", "waiting", "doubtful", "ok"]
"""`failed`: the last cycle failed. `stale`: the observations are old. `clock_mismatch`: they are ahead of the clock.
`waiting`: there is no forecast yet. `doubtful`: the forecast has warnings."""

UNRELIABLE_CONDITIONS = "failed", "stale", "clock_mismatch", "waiting"
WARNING_COLORS = tuple(STAGE_COLORS.values())[::-1]  # the most severe first

_SELECT_STATES = """
    SELECT stations.id, stations.name, basin_id, basins.name AS basin_name, is_system, is_reservoir, upstream, step_h,
        station_errors.error, summary,
        requested_count > completed_count AS is_cycle_due, adopted_id IS NOT NULL AS has_adopted_what_if,
        json_extract(settings, '$.longitude') AS longitude, json_extract(settings, '$.latitude') AS latitude
    FROM stations JOIN basins ON basins.id = basin_id LEFT JOIN forecasts ON forecasts.station_id = stations.id
        LEFT JOIN station_errors ON station_errors.station_id = stations.id
"""


class StationState(Model):
    id: int
    name: str
    basin_id: int
    basin_name: str
    is_system: bool
    is_reservoir: bool
    upstream: tuple[str, ...]
    step_h: float
    longitude: float | None
    latitude: float | None
    condition: Condition
    color: Color  # never "plain" unless `condition` is "ok". A warning colour stays, whatever the condition
    age_h: float | None  # of the last observation that the forecast knew
    other_utc_offset_h: float | None  # of the forecast's times, if they are not on the workspace's clock
    is_cycle_due: bool  # a change of its input is not yet in the forecast
    has_adopted_what_if: bool
    error: LocalizedText | None
    forecast: ForecastSummary | None  # the last one, which may no longer be current

    @property
    def is_unreliable(self) -> bool:
        return self.condition in UNRELIABLE_CONDITIONS

    def add_zone(self, time: datetime | str) -> Message:
        """Return a `time` of its forecast, with its zone if that is not the workspace's."""
        if self.other_utc_offset_h is None:
            return Message("reports.value", value=time)
        return Message("workspace.time_in_zone", time=time, utc_offset_h=self.other_utc_offset_h)


class CurrentForecast(Model):
    state: StationState
    forecast: StationForecast


def list_station_states(workspace: Workspace, basin_id: int | None = None) -> list[StationState]:
    """Return the stations on duty, or those of one basin, the most dangerous first.

    Warning colours come first. Then come the stations of which nothing is known, and last those with an all-clear.
    """
    if basin_id is None:
        rows = workspace.fetch_all(f"{_SELECT_STATES} WHERE NOT is_retired")
    else:
        rows = workspace.fetch_all(f"{_SELECT_STATES} WHERE basin_id = ?", basin_id)
    return sorted(_build_states(rows, workspace.get_clock()), key=_compute_rank, reverse=True)


def get_station_state(workspace: Workspace, station_id: int) -> StationState:
    row = workspace.fetch_one(f"{_SELECT_STATES} WHERE stations.id = ?", station_id)
    return _build_states([row], workspace.get_clock())[0]


def _build_states(rows: Iterable[sqlite3.Row], clock: Clock) -> list[StationState]:
    states = []
    workspace_time = clock.get_station_time()
    for row in rows:
        values = dict(row)
        text = values.pop("summary")
        summary = text and _parse_summary(text)
        age_h = other_utc_offset_h = None
        if summary:
            station_time = clock.get_station_time(summary.utc_offset_h)
            age_h = (station_time - summary.observed_until) / timedelta(hours=1)
            other_utc_offset_h = None if station_time == workspace_time else summary.utc_offset_h
        condition = "failed" if row["error"] else _determine_condition(summary, age_h)
        color = summary.color if summary and (summary.color in WARNING_COLORS or condition == "ok") else "doubt"
        values |= {
            "error": row["error"] and json.loads(row["error"]),
            "forecast": summary,
            "other_utc_offset_h": other_utc_offset_h,
            "upstream": json.loads(row["upstream"]),
        }
        states.append(StationState(**values, condition=condition, color=color, age_h=age_h))
    return states


@lru_cache(MAX_STATION_COUNT)
def _parse_summary(text: str) -> ForecastSummary:
    return ForecastSummary.model_validate_json(text)


def _determine_condition(summary: ForecastSummary | None, age_h: float | None) -> Condition:
    if summary is None or age_h is None:
        return "waiting"
    if summary.status == "stale" or age_h > compute_max_age_h(summary.step_h):
        return "stale"
    # A day's flow may be that morning's reading. Any other observation cannot be a whole step ahead.
    return "clock_mismatch" if age_h < -summary.step_h else summary.status


def _compute_rank(state: StationState) -> tuple[object, ...]:
    severity = len(WARNING_COLORS) - WARNING_COLORS.index(state.color) if state.color in WARNING_COLORS else 0
    risk = state.forecast.risk[1:] if state.forecast else ()
    return severity, not severity and state.is_unreliable, state.condition != "ok" and not severity, risk, -state.id
