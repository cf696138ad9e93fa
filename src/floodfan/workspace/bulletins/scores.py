"""The errors of issued peaks and of the model's own, once their horizon has been observed.

`update_scores` stores them, so that reading them opens no archive.
"""

import logging
import math
from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from floodfan.operations.cycles import may_miss_peak
from floodfan.verification.grades import Tolerances, compute_level_errors, compute_time_tolerance_h, rate_error
from floodfan.workspace.bulletins.adjustments import LEVEL_QUANTITIES, Section
from floodfan.workspace.bulletins.life_cycle import get_mode
from floodfan.workspace.bulletins.records import BulletinReference, get_bulletin
from floodfan.workspace.models import Model
from floodfan.workspace.observations import ObservationTable, list_observations
from floodfan.workspace.station_forecasts import Quantity
from floodfan.workspace.stations import get_basin, get_station
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import get_station_schemes, load_version

type Item = Literal["level_m", "flow_m3s", "pool_level_m", "storage_million_m3", "peak_time_h"]
type Rating = Literal["excellent", "good", "pass", "fail"]
type CaseStatus = Literal["pending", "scored", "too_few_observations", "no_peak", "failed"]

ITEMS = get_args(Item.__value__)
RELATIVE_ITEMS = "flow_m3s", "storage_million_m3"  # their errors are fractions of the observed peak
REVISION_DAYS = 30  # after its horizon, in which a bulletin is scored again when observations arrive

_MIN_STORAGE_TOLERANCE_FRACTION = 0.01
_EDIT_COUNT = "(SELECT count(*) + count(restored_utc) FROM observation_edits WHERE station_id = stations.id)"

_logger = logging.getLogger(__name__)


class ItemScore(Model):
    """An error is forecast minus observed, in the unit of `item`, or for RELATIVE_ITEMS as a fraction."""

    item: Item
    is_adjusted: bool
    observed: float  # the peak, or its hours after the basis of the forecast
    tolerance: float  # in the unit of the errors
    issued_error: float
    model_error: float
    issued_rating: Rating
    model_rating: Rating


class CaseScores(Model):
    """One station of one bulletin."""

    bulletin: BulletinReference
    station_id: int
    station_name: str
    is_reservoir: bool
    status: CaseStatus
    items: list[ItemScore]


class ItemTotal(Model):
    item: Item
    case_count: int
    issued_pass_rate: float
    model_pass_rate: float
    issued_mean_absolute_error: float
    model_mean_absolute_error: float
    adjusted_count: int  # of the cases in which this item was adjusted
    improved_count: int  # of those, in which the absolute error is smaller than the model's
    worsened_count: int


class _Case(NamedTuple):
    bulletin_id: int
    mode: str
    section: Section


def list_totals(workspace: Workspace, station_id: int | None = None) -> list[ItemTotal]:
    """Return the totals of each item that has a case. Exercises count only while the workspace is in one."""
    rows = workspace.fetch_all(
        """
        SELECT item, count(*) AS case_count,
            avg(issued_rating <> 'fail') AS issued_pass_rate, avg(model_rating <> 'fail') AS model_pass_rate,
            avg(abs(issued_error)) AS issued_mean_absolute_error, avg(abs(model_error)) AS model_mean_absolute_error,
            sum(is_adjusted) AS adjusted_count, sum(abs(issued_error) < abs(model_error)) AS improved_count,
            sum(abs(issued_error) > abs(model_error)) AS worsened_count
        FROM bulletin_scores WHERE mode = ? AND station_id = coalesce(?, station_id) GROUP BY item
        """,
        get_mode(workspace),
        station_id,
    )
    return sorted((ItemTotal(**row) for row in rows), key=lambda total: ITEMS.index(total.item))


def list_cases(
    workspace: Workspace,
    *,
    station_id: int | None = None,
    bulletin_id: int | None = None,
    offset: int = 0,
    limit: int = 50,
) -> list[CaseScores]:
    """Return the stations of issued bulletins with their scores, the latest bulletin first."""
    condition, value = ("bulletins.id = ?", bulletin_id) if bulletin_id else ("mode = ?", get_mode(workspace))
    rows = workspace.fetch_all(
        f"""
        SELECT bulletins.id, year, number, station_id, name, is_reservoir, coalesce(status, 'pending')
        FROM bulletins JOIN bulletin_stations ON bulletin_id = bulletins.id JOIN stations ON stations.id = station_id
            LEFT JOIN bulletin_score_cases USING (bulletin_id, station_id)
        WHERE state = 'issued' AND {condition} AND station_id = coalesce(?, station_id)
        ORDER BY year DESC, number DESC, station_id LIMIT ? OFFSET ?
        """,
        *(value, station_id, limit, offset),
    )
    query = f"SELECT {', '.join(ItemScore.model_fields)} FROM bulletin_scores WHERE bulletin_id = ? AND station_id = ?"
    return [
        CaseScores(
            bulletin=BulletinReference(id=row_id, year=year, number=number),
            station_id=row_station_id,
            station_name=name,
            is_reservoir=is_reservoir,
            status=status,
            items=[ItemScore(**row) for row in workspace.fetch_all(f"{query} ORDER BY rowid", row_id, row_station_id)],
        )
        for row_id, year, number, row_station_id, name, is_reservoir, status in rows
    ]


def update_scores(workspace: Workspace, max_case_count: int = 50) -> int:
    """Score the cases whose horizon has ended, or whose observations have changed since. Return how many were due."""
    now = workspace.get_clock().get_station_time()
    rows = workspace.fetch_all(
        f"""
        WITH inputs AS MATERIALIZED (
            SELECT stations.id AS station_id, input_count, {_EDIT_COUNT} AS edit_count
            FROM stations JOIN basins ON basins.id = basin_id
        )
        SELECT station_id, inputs.input_count, inputs.edit_count, bulletin_id
        FROM inputs JOIN bulletin_stations USING (station_id)
            LEFT JOIN bulletin_score_cases AS cases USING (bulletin_id, station_id)
        WHERE valid_until <= ? AND (
            cases.edit_count IS NOT inputs.edit_count OR cases.input_count <> inputs.input_count AND valid_until > ?
        ) AND (SELECT state FROM bulletins WHERE id = bulletin_id) = 'issued'
        ORDER BY station_id LIMIT ?
        """,
        (now + timedelta(days=1)).isoformat(),  # a station's clock may be ahead; its observations decide
        (now - timedelta(days=REVISION_DAYS)).isoformat(),
        max_case_count,
    )
    for (station_id, *counts), station_rows in groupby(rows, lambda row: row[:3]):
        bulletins = (get_bulletin(workspace, row["bulletin_id"]) for row in station_rows)
        cases = [_Case(bulletin.id, bulletin.mode, bulletin.content.get_section(station_id)) for bulletin in bulletins]
        try:
            results = _score_station(workspace, station_id, [case.section for case in cases])
        except Exception:  # one station's fault must not prevent the scores of the others
            _logger.exception("scoring failed for station_id=%d", station_id)
            results = [("failed", [])] * len(cases)
        with workspace.transaction(is_visible=False):
            for case, (status, scores) in zip(cases, results, strict=True):
                _store_case(workspace, case, status, scores, counts)
    return len(rows)


def score_section(
    section: Section, observations: ObservationTable, tolerances: Tolerances
) -> tuple[CaseStatus, list[ItemScore]]:
    """Return the errors of each issued peak, and of its time if the observed peak is inside the horizon."""
    forecast = section.forecast
    if section.is_indeterminate and section.adjustment.peak is None:
        return "no_peak", []
    if observations.times[-1] < forecast.times[-1]:
        return "pending", []
    table = _remove_rejected_values(observations).reindex(forecast.times)
    series = {
        fan.quantity: _select_observed(section, table, fan.quantity)
        for fan in forecast.fans
        if fan.quantity != "release_m3s"
    }
    series = {quantity: observed for quantity, observed in series.items() if not may_miss_peak(observed[1:])}
    scores = [score for quantity in series for score in _score_peak(section, quantity, series[quantity], tolerances)]
    if (quantity := forecast.fans[0].quantity) in series:
        scores += _score_time(section, series[quantity], tolerances)
    return "scored" if scores else "too_few_observations", scores


def _score_station(
    workspace: Workspace, station_id: int, sections: list[Section]
) -> list[tuple[CaseStatus, list[ItemScore]]]:
    station = get_station(workspace, station_id)
    basin_name = get_basin(workspace, station.basin_id).name
    span = workspace.get_clock().get_station_time() - min(section.forecast.times[0] for section in sections)
    step_count = math.ceil((max(span, timedelta()) + timedelta(days=2)) / timedelta(hours=station.step_h))
    observations = list_observations(workspace, station_id, step_count)
    results = []
    for section in sections:
        scheme = get_station_schemes(load_version(workspace, section.forecast.version_id), basin_name)[station.name]
        results.append(score_section(section, observations, scheme.settings.tolerances))
    return results


def _remove_rejected_values(observations: ObservationTable) -> pd.DataFrame:
    """A flow may have been derived from a rejected level, so it is removed with it."""
    table = pd.DataFrame(observations.series, pd.DatetimeIndex(observations.times), dtype=float)
    for edit in observations.edits:
        if edit.action == "reject":
            table.loc[edit.time, [edit.series, "flow_m3s"] if edit.series == "level_m" else edit.series] = np.nan
    return table


def _select_observed(section: Section, table: pd.DataFrame, quantity: Quantity) -> np.ndarray:
    """Return `quantity` at the forecast's times. A level that was never observed comes from the forecast's curve."""
    if quantity in table and table[quantity].iloc[1:].notna().any():
        return table[quantity].to_numpy()
    if quantity in ("level_m", "flow_m3s"):
        return section.convert_from_base(quantity, table.flow_m3s)
    return section.convert_from_base(quantity, table.reindex(columns=["storage_m3"]).storage_m3 / 1e6)


def _score_peak(
    section: Section, quantity: Quantity, observed: np.ndarray, tolerances: Tolerances
) -> Iterator[ItemScore]:
    # A forecast's peak pool includes its initial state, and a peak flow or level does not.
    is_pool = section.has_pool and quantity != "flow_m3s"
    peak = float(np.nanmax(observed if is_pool else observed[1:]))
    present = section.forecast.find_fan(quantity).median[0]
    basis = float(np.nan_to_num(observed[0], nan=peak if present is None else present))
    if quantity in LEVEL_QUANTITIES:
        peak_m3s = section.convert_to_base(quantity, peak)
        levels_m = section.convert_from_base(quantity, [peak_m3s, (1 - tolerances.min_level_flow_fraction) * peak_m3s])
        margin_m = 0 if is_pool else float(levels_m[0] - levels_m[1])
        errors = compute_level_errors(peak, peak, basis_m=basis, flow_margin_m=margin_m, tolerances=tolerances)
        tolerance = errors["peak_level_tolerance_m"]
    elif peak <= 0:  # a dry river has no relative error
        return
    elif is_pool:
        tolerance = max(tolerances.level_fraction * abs(peak - basis) / peak, _MIN_STORAGE_TOLERANCE_FRACTION)
    else:
        tolerance = tolerances.peak_share
    scale = peak if quantity in RELATIVE_ITEMS else 1
    issued, model = ((peaks[quantity] - peak) / scale for peaks in (section.issued_peaks, section.model_peaks))
    yield _build_score(quantity, peak, tolerance, issued, model)


def _score_time(section: Section, observed: np.ndarray, tolerances: Tolerances) -> Iterator[ItemScore]:
    """A maximum at either end is no peak. Counting it would credit every recession with a correct time."""
    index = int(np.nanargmax(observed))
    summary = section.forecast.summary
    if summary.peak_time and section.peak_time and 0 < index < len(observed) - 1:
        peak_time = section.step_times[index]
        issued_h, model_h = ((time - peak_time) / timedelta(hours=1) for time in (section.peak_time, summary.peak_time))
        lead_h = index * summary.step_h
        yield _build_score(
            "peak_time_h", lead_h, compute_time_tolerance_h(lead_h, summary.step_h, tolerances), issued_h, model_h
        )


def _build_score(item: str, observed: float, tolerance: float, issued_error: float, model_error: float) -> ItemScore:
    return ItemScore.model_validate(
        {
            "item": item,
            "is_adjusted": issued_error != model_error,
            "observed": observed,
            "tolerance": tolerance,
            "issued_error": issued_error,
            "model_error": model_error,
            "issued_rating": rate_error(issued_error, tolerance),
            "model_rating": rate_error(model_error, tolerance),
        }
    )


def _store_case(workspace: Workspace, case: _Case, status: str, scores: list[ItemScore], counts: list[int]) -> None:
    """`counts` are those of the basin's inputs and of the station's edits, from before the observations were read."""
    connection = workspace.connection
    key = case.bulletin_id, case.section.station_id
    connection.execute("REPLACE INTO bulletin_score_cases VALUES (?, ?, ?, ?, ?)", [*key, status, *counts])
    connection.execute("DELETE FROM bulletin_scores WHERE bulletin_id = ? AND station_id = ?", key)
    connection.executemany(
        f"INSERT INTO bulletin_scores (bulletin_id, station_id, mode, {', '.join(ItemScore.model_fields)}) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [(*key, case.mode, *dict(score).values()) for score in scores],
    )
