"""Parsing of what a reservoir is routed from: an inflow table, an initial level or storage, and releases."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import TableLayout
from floodfan.domain.forecast_options import MAX_SCENARIO_COUNT, InflowPlan
from floodfan.domain.observations import RawSeries, SourceData
from floodfan.domain.release_limits import RecommendedRelease
from floodfan.domain.release_policies import FreeRelease, ReleasePlan, ReleasePolicy, RuleRelease
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.reservoir_inflow import ReservoirInflow
from floodfan.domain.timeline import DAY_S, HOUR_S, to_epoch_s
from floodfan.domain.variables import TIME_KINDS
from floodfan.io.files import read_bytes
from floodfan.io.tables.columns import identify_columns
from floodfan.io.tables.labels import get_header_kind
from floodfan.io.tables.parsing import TableSource, convert_dataframe, parse_tables, validate_table_source
from floodfan.io.tables.series import TableReader
from floodfan.io.tables.table import Table
from floodfan.io.what_if import parse_inflow_plan
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, remove_letter_spacing, truncate_names

MAX_ROW_COUNT = 200_000
RECOMMENDED_LABEL = "recommended"

type ReleaseSource = TableSource | float | pd.Series | InflowPlan

_POLICIES_BY_KEYWORD: dict[str, tuple[str, ReleasePolicy]] = {
    **dict.fromkeys(("free", "敞泄"), ("free", FreeRelease())),
    **dict.fromkeys(("rules", "规则"), ("rules", RuleRelease())),
}
_RECOMMENDED_KEYWORDS = RECOMMENDED_LABEL, "推荐"
# The words that distinguish each column from another flow.
_FLOW_WORDS = {
    "inflow_m3s": re.compile(r"inflow|\binq\b|入库(?:流量)?|来水(?:流量|量)?"),
    "release_m3s": re.compile(
        r"(?:planned[ _])?(?:releases?|outflow)|\botq\b|(?:计划)?(?:出库|下?泄[洪流]?)(?:流?量)?"
    ),
}
# A spacing of rows above both of these is probably a gap.
_MAX_SPACING_RATIO = 4  # to the median spacing
_MAX_SPACING_S = DAY_S
_MIN_STORAGE_FRACTION = 0.001  # of the reservoir's size; a smaller initial storage is probably in 10⁴ m³
_MAX_STORAGE_RATIO = 3


def read_inflow_table(source: TableSource | pd.Series) -> ReservoirInflow:
    """Read a table of time and inflow_m3s, as instants that are linear between its rows."""
    series, notes = _read_flow_series(source, "inflow_m3s")
    if len(series.values) < 2:
        raise InputError(Message("reservoirs.inflow_too_short", source=series.source))
    times = pd.DatetimeIndex(series.times_s.astype("M8[s]"), name="time")
    spacings_s = np.diff(series.times_s)
    cautions = []
    if spacings_s.max() > max(_MAX_SPACING_RATIO * np.median(spacings_s), _MAX_SPACING_S):
        row = spacings_s.argmax()
        cautions.append(Message("reservoirs.inflow_gap", first=times[row], last=times[row + 1]))
    if (series.values < 0).any():
        notes.append(Message("reservoirs.inflow_negative", min_m3s=series.values.min()))
    if times.is_normalized:
        notes.append(Message("reservoirs.dates_are_instants"))
    offset_s = series.convention.utc_offset_s
    utc_offset_h = None if offset_s is None else offset_s / HOUR_S
    return ReservoirInflow("instants", times, times, series.values[:, None], utc_offset_h, (*cautions,), (*notes,))


def parse_initial_storage(reservoir: ReservoirConfig, level_m: float | None, storage_m3: float | None) -> float:
    """Return the storage in m³ from exactly one of `level_m` and `storage_m3`."""
    values = [value for value in (level_m, storage_m3) if value is not None]
    if len(values) != 1 or not isinstance(values[0], Real) or not math.isfinite(values[0]):
        raise InputError(Message("reservoirs.initial_state_invalid"))
    value = float(values[0])
    if level_m is not None:
        reservoir.validate_level(value, Message("reservoirs.initial_level"))
        if reservoir.curve and value < min(reservoir.curve.level_m[0], float(reservoir.storage_to_level(0))):
            raise InputError(
                Message("reservoirs.level_below_empty", level_m=value, empty_m=reservoir.storage_to_level(0))
            )
        return float(reservoir.level_to_storage(value))
    if not is_storage_plausible(reservoir, value):
        raise InputError(Message("reservoirs.initial_storage_implausible", storage_m3=value))
    return value


def is_storage_plausible(reservoir: ReservoirConfig, storage_m3: float) -> bool:
    """Return whether `storage_m3` can be in m³, by the size of `reservoir`."""
    size_m3 = reservoir.size_m3
    is_too_small = storage_m3 != 0 and storage_m3 < _MIN_STORAGE_FRACTION * size_m3
    return not (is_too_small or 0 < _MAX_STORAGE_RATIO * size_m3 < storage_m3)


def parse_releases(
    sources: Sequence[ReleaseSource],
    inflow: ReservoirInflow,
    request_recommendation: Callable[[], RecommendedRelease],
) -> dict[str, ReleasePolicy | RecommendedRelease]:
    """Return the policy of each of `sources` by a distinct label. A plan's times count from the start of `inflow`.

    `request_recommendation` is called if one of them is "recommended".
    """
    if not 1 <= len(sources) <= MAX_SCENARIO_COUNT:
        raise InputError(Message("reservoirs.release_count_invalid", max_count=MAX_SCENARIO_COUNT))
    policies: dict[str, ReleasePolicy | RecommendedRelease] = {}
    for number, source in enumerate(sources, start=1):
        if isinstance(source, str) and normalize_text(source) in _RECOMMENDED_KEYWORDS:
            if RECOMMENDED_LABEL in policies:
                raise InputError(Message("planning.recommended_repeated"))
            policies[RECOMMENDED_LABEL] = request_recommendation()
        else:
            label, policy = _parse_release(source, inflow)
            policies[f"{label} ({number})" if label in (*policies, RECOMMENDED_LABEL) else label] = policy
    return policies


def _parse_release(source: ReleaseSource, inflow: ReservoirInflow) -> tuple[str, ReleasePolicy]:
    if isinstance(source, pd.DataFrame | pd.Series):
        return "table", _read_plan_table(source, inflow)
    if isinstance(source, InflowPlan):
        return source.label, _convert_plan(source)
    text = normalize_text(source)
    if text in _POLICIES_BY_KEYWORD:
        return _POLICIES_BY_KEYWORD[text]
    if isinstance(source, PathLike) or (isinstance(source, str) and Path(source).is_file()):
        return Path(source).name, _read_plan_table(Path(source), inflow)
    try:
        plan = parse_inflow_plan(text)
    except InputError:
        plan = None
    if plan is None or plan.inflow_name or not all(period.duration > pd.Timedelta(0) for period in plan.periods):
        raise InputError(Message("reservoirs.release_invalid", release=str(source)))
    return plan.label, _convert_plan(plan)


def _convert_plan(plan: InflowPlan) -> ReleasePlan:
    starts_s = np.cumsum([0, *(period.duration.total_seconds() for period in plan.periods)])
    release_m3s = np.array([*(period.flow_m3s for period in plan.periods), plan.final_flow_m3s])
    return ReleasePlan(starts_s, release_m3s)


def _read_plan_table(source: TableSource | pd.Series, inflow: ReservoirInflow) -> ReleasePlan:
    """Read a table of time and release_m3s. Each release applies from its time until the next row's."""
    series, _ = _read_flow_series(source, "release_m3s")
    if (series.values < 0).any():
        series.raise_input_error(int(series.values.argmin()), Message("reservoirs.release_negative"))
    start_s = to_epoch_s(inflow.bounds[0])
    starts_s = (series.times_s - start_s).astype(float)
    offset_s = series.convention.utc_offset_s
    if offset_s is not None and inflow.utc_offset_h is not None:
        starts_s += inflow.utc_offset_h * HOUR_S - offset_s
    elif inflow.kind == "means" and not (series.times_s % DAY_S).any():  # a date is one of the record's own days
        starts_s += start_s % DAY_S
    if starts_s[0] > 0 or starts_s[-1] < -DAY_S:
        first, last = pd.to_datetime(series.times_s[[0, -1]], unit="s")
        raise InputError(
            Message("reservoirs.plan_misaligned", source=series.source, first=first, last=last, start=inflow.bounds[0])
        )
    return ReleasePlan(starts_s, series.values)


def _read_flow_series(source: TableSource | pd.Series, name: str) -> tuple[RawSeries, list[Message]]:
    """Return the flow `name` of `source` at distinct times, with no missing value, and the notes on reading it."""
    if isinstance(source, pd.Series):
        source = source.to_frame(name)
    validate_table_source(source, ["time", name])
    reader = TableReader(TableLayout(), None, keep_unknown_columns=False)
    if isinstance(source, pd.DataFrame):
        tables = [convert_dataframe(source, reader.read_options, is_time_series=True)]
    else:
        tables = parse_tables(Path(source), read_bytes(Path(source)), reader.read_options)
    tables = [part for table in tables for part in identify_columns(table, reader)]
    candidates = [(table, *item) for table in tables for item in _find_flow_columns(table, name, reader).items()]
    if len(candidates) != 1:
        columns = truncate_names(map(tables[0].get_header, tables[0].cells))
        raise InputError(Message("reservoirs.flow_table_invalid", source=tables[0].name, name=name, columns=columns))
    ((table, column, mapping),) = candidates
    if len(table.cells) > MAX_ROW_COUNT:
        raise InputError(Message("reservoirs.too_many_rows", source=table.name, max_count=MAX_ROW_COUNT))
    key_columns = [key for key in table.cells if reader.get_kind(table, key) in (*TIME_KINDS, "station")]
    reader = replace(reader, layout=TableLayout(columns={table.get_header(column): mapping} if mapping else {}))
    data = SourceData()
    reader.read_series(replace(table, cells=table.cells[[*key_columns, column]]), data)
    return _select_complete_rows(data.series[0]), data.notes


def _find_flow_columns(table: Table, name: str, reader: TableReader) -> dict[str, str]:
    """Return the columns that may be the flow `name`, each with a header of a plain flow in its unit, or ""."""
    headers = {column: remove_letter_spacing(column) for column in table.cells}
    mappings = {column: _FLOW_WORDS[name].sub("flow ", header) for column, header in headers.items()}
    named_columns = {
        column: mapping
        for column, mapping in mappings.items()
        if mapping != headers[column] and get_header_kind(mapping) == "flow"
    }
    return named_columns or {
        column: ""
        for column, header in headers.items()
        if reader.get_kind(table, column) == "flow"
        and not any(words.search(header) for other_name, words in _FLOW_WORDS.items() if other_name != name)
    }


def _select_complete_rows(series: RawSeries) -> RawSeries:
    """Drop repeated rows and the blank rows at the end. Raise InputError for any other blank, or for a conflict."""
    row_count = max(np.flatnonzero(~np.isnan(series.values)).max(initial=0) + 1, 1)
    values = series.values[:row_count]
    times_s = series.times_s[:row_count]
    if np.isnan(values).any():
        series.raise_input_error(int(np.isnan(values).argmax()), Message("reservoirs.cell_empty", header=series.column))
    is_new = np.append(True, np.diff(times_s) > 0)
    if (is_conflict := ~is_new[1:] & (np.diff(values) != 0)).any():
        series.raise_input_error(int(is_conflict.argmax()) + 1, Message("reservoirs.time_repeated"))
    return replace(series, rows=series.rows[:row_count][is_new], times_s=times_s[is_new], values=values[is_new])
