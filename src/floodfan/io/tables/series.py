"""Extraction of a table's columns as `RawSeries`: one for each variable and station, in canonical units."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.observations import TOTAL_KINDS, RawSeries, SourceData, mask_missing_codes
from floodfan.domain.timeline import DAY_S, Stamp, TimeConvention
from floodfan.domain.variables import CANONICAL_NAMES, POOL_STATE_KINDS, TIME_KINDS, Variable
from floodfan.io.formats.sl323_rain import build_rain_totals
from floodfan.io.tables.columns import STAMPS_BY_STATISTIC, ColumnResolver
from floodfan.io.tables.labels import OTHER_KIND, find_station_code, list_missing_codes
from floodfan.io.tables.omitted_metres import restore_omitted_metres
from floodfan.io.tables.table import Table
from floodfan.io.tables.timestamps import Timestamps, build_timestamps, drop_summary_rows, list_interval_bounds
from floodfan.io.tables.units import convert_units, find_stated_unit, get_rate_period_s, needs_duration, resolve_unit
from floodfan.preprocessing.intervals import compute_spacings_s, find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names
from floodfan.utils.time_parsing import is_bare_date

_NO_FLOW_WORDS = "河干", "干涸", "断流", "连底冻", "dry"
_MISSING_WORD_VALUES = dict.fromkeys(("m", "missing"), "nan")
_WORD_VALUES_BY_KIND = {
    "rain": dict.fromkeys(("t", "tr", "trace", "微量"), "0"),
    "flow": dict.fromkeys(_NO_FLOW_WORDS, "0"),
    "level": dict.fromkeys(_NO_FLOW_WORDS, "nan"),
    "pool_level": dict.fromkeys((*_NO_FLOW_WORDS, "库干"), "nan"),
    "release": dict.fromkeys((*_NO_FLOW_WORDS, "全关", "关闸", "closed"), "0"),
}
_DSS_MISSING_CODES = -901, -902
_STATION_NAME_HEADER = re.compile("name|stnm|名")
# Rows are irregular if this fraction of their spacings is below this fraction of the typical one.
_MAX_IRREGULAR_FRACTION = 0.01
_MIN_SPACING_RATIO = 0.9


class _StationRows(NamedTuple):
    """The rows of one station, in order of time."""

    table: Table  # with only these rows
    indices: np.ndarray  # of these rows in the whole table, and so in `timestamps`
    timestamps: Timestamps  # of the whole table
    times_s: np.ndarray  # of these rows
    columns_by_kind: dict[str, list[str]]


@dataclass(frozen=True)
class TableReader(ColumnResolver):
    """Reads the series of tables under the settings of one file. `area_km2` converts a flow given as a depth."""

    area_km2: float | None

    def read_series(self, table: Table, source_data: SourceData) -> None:
        """Append each series of `table` to `source_data`, with its notes, headers and unused columns."""
        variables = _drop_unitless_storage(table, self.resolve_table(table), source_data)
        source_data.headers |= dict.fromkeys(table.cells)
        source_data.unused_columns += [table.get_header(column) for column in table.cells if column not in variables]
        columns_by_kind: dict[str, list[str]] = defaultdict(list)
        for column, variable in variables.items():
            columns_by_kind[variable.kind].append(column)
        series_kinds = *CANONICAL_NAMES, "event", OTHER_KIND
        variables = {column: variable for column, variable in variables.items() if variable.kind in series_kinds}
        if time_columns := [column for kind in TIME_KINDS for column in columns_by_kind[kind]]:
            table = drop_summary_rows(table, time_columns, list(variables))
        table.validate_has_rows()
        timestamps = build_timestamps(table, columns_by_kind, self.layout)
        has_clock_time = bool((timestamps.times_s % DAY_S).any())

        has_only_rain = all(variable.kind in ("rain", "event", OTHER_KIND) for variable in variables.values())
        for station, indices in self._group_by_station(table, columns_by_kind["station"], has_only_rain).items():
            indices = indices[np.argsort(timestamps.times_s[indices], kind="stable")]
            station_table = replace(table, cells=table.cells.iloc[indices])
            rows = _StationRows(station_table, indices, timestamps, timestamps.times_s[indices], columns_by_kind)
            table_code = _get_station_code(rows.table, columns_by_kind["station"]) or find_station_code(table)
            for column, variable in variables.items():
                # A gauge that the header names is not the station of the row or the title.
                station_code = table.get_attributes(column).station_code or ("" if variable.station else table_code)
                if station and has_only_rain and variable.kind == "rain":
                    variable = variable._replace(station=station)
                stamp = self._resolve_stamp(table, column, variable, columns_by_kind, timestamps, has_clock_time)
                source_data.series.append(self._build_series(rows, column, variable, stamp, station_code, source_data))

    def _group_by_station(self, table: Table, columns: list[str], has_only_rain: bool) -> dict[str, np.ndarray]:
        """Return the row indices of each rain gauge, or of the one station that the layout selects."""
        if not columns:
            return {"": np.arange(len(table.cells))}
        required_code = self.layout.station and normalize_text(self.layout.station)
        matching_columns = (name for name in columns if (table.normalize_column(name) == required_code).any())
        column = next(matching_columns, columns[0]) if required_code else columns[0]
        codes = table.normalize_column(column, lower=False)
        codes = codes.mask(codes == "").ffill().fillna("")
        indices_by_code = codes.groupby(codes.to_numpy(), sort=False).indices
        selected_codes = [
            code
            for code in indices_by_code
            if not required_code or required_code in (normalize_text(code), f"usgs-{code}")
        ]
        if len(selected_codes) == 1 or (selected_codes and has_only_rain):
            return {code: indices_by_code[code] for code in selected_codes}
        raise build_station_error(table.name, list(indices_by_code))

    def _resolve_stamp(
        self,
        table: Table,
        column: str,
        variable: Variable,
        columns_by_kind: dict[str, list[str]],
        timestamps: Timestamps,
        has_clock_time: bool,
    ) -> Stamp | None:
        """Return the stamp that basin.toml declares, that the file states, or that a time column's name implies."""
        if timestamps.is_relabelled:
            return "start" if has_clock_time and variable.kind in TOTAL_KINDS else None
        for kind, declared_stamp in self.layout.stamps.items():
            if kind == variable.kind or (variable.kind in POOL_STATE_KINDS and kind in ("level", *POOL_STATE_KINDS)):
                return declared_stamp
        stated_stamp = STAMPS_BY_STATISTIC.get(table.get_attributes(column).statistic)
        if stated_stamp == "end" and not has_clock_time:
            # DSS writes the end of a day as 24:00 or as its bare date. A spreadsheet makes that the next day's 00:00.
            time_cell = table.cells[columns_by_kind["time"][-1]].iloc[0]
            if not isinstance(time_cell, str):
                raise InputError(
                    Message("tables.stamp_ambiguous", source=table.name, column=column, kind=variable.kind)
                )
            return None if is_bare_date(time_cell) else "end"
        if not has_clock_time:
            return None
        bounds = list_interval_bounds(columns_by_kind)
        if variable.kind in POOL_STATE_KINDS and "start" in bounds:  # a daily clean table, whose rows are days
            return "date"
        if stated_stamp or variable.kind not in TOTAL_KINDS:
            return stated_stamp
        if "start" in bounds:
            return "start"
        return "end" if bounds and not columns_by_kind["time"] else None

    def _build_series(
        self,
        rows: _StationRows,
        column: str,
        variable: Variable,
        stamp: Stamp | None,
        station_code: str,
        source_data: SourceData,
    ) -> RawSeries:
        table = rows.table
        timestamps = rows.timestamps
        values, unit = self._parse_values(rows, column, variable, source_data)
        series = RawSeries(
            variable=variable,
            source=table.name,
            column=table.get_header(column),
            unit=unit,
            rows=table.cells.index.to_numpy(),
            times_s=rows.times_s,
            values=values,
            convention=TimeConvention(stamp, timestamps.utc_offset_s),
            is_unit_assumed=find_stated_unit(table, variable) is None,
            station_code=station_code,
        )
        if variable.kind not in TOTAL_KINDS:
            return series
        omits_dry_steps = variable.kind == "rain" and self.layout.no_rain == "no_row"
        series = replace(series, rate_s=get_rate_period_s(unit), omits_dry_steps=omits_dry_steps)
        if self._may_leave_dry_cells_blank(table, variable):
            series = replace(series, is_implied=_find_blank_cells(table, column) & (values == 0))
        if timestamps.starts_s is not None:
            series = series.with_intervals(timestamps.starts_s[rows.indices], timestamps.ends_s[rows.indices])
        return _apply_sl323_intervals(series, table, column, timestamps.times_s.max(), source_data)

    def _parse_values(
        self, rows: _StationRows, column: str, variable: Variable, source_data: SourceData
    ) -> tuple[np.ndarray, str]:
        """Return the values of `column` in their canonical unit, or as text, and the unit that the source has."""
        table = rows.table
        if variable.kind == "event" or (variable.kind == OTHER_KIND and not table.is_numeric_column(column)):
            return table.normalize_column(column, lower=variable.kind == OTHER_KIND).to_numpy(object), ""
        word_values = _MISSING_WORD_VALUES | _WORD_VALUES_BY_KIND.get(variable.kind, {})
        values = table.parse_numbers(column, word_values).to_numpy()
        if self._may_leave_dry_cells_blank(table, variable):
            values = np.where(self._find_dry_cells(rows, column, values, source_data), 0, values)
        missing_codes = [*self.layout.missing, *list_missing_codes(table)]
        missing_codes += _DSS_MISSING_CODES if table.get_attributes(column).statistic else ()
        values, code_count = mask_missing_codes(values, variable.kind, missing_codes)
        source_data.missing_code_counts[column] += code_count
        if variable.kind == OTHER_KIND:
            return values, ""
        unit = resolve_unit(table, column, variable)
        if variable.kind in ("level", "pool_level") and unit == "m":
            values = self._restore_levels(rows, column, values, source_data)
        step_s = _find_regular_step_s(rows.times_s) if needs_duration(variable.kind, unit) else None
        values = convert_units(table, column, variable, values, self.area_km2, step_s)
        if variable.kind == "rain" and (duration_columns := rows.columns_by_kind["duration_days"]):
            values = _mask_accumulations(table, duration_columns[0], values, source_data)
        return values, unit

    def _may_leave_dry_cells_blank(self, table: Table, variable: Variable) -> bool:
        return variable.kind == "rain" and (self.layout.no_rain != "zero" or table.is_grid)

    def _find_dry_cells(self, rows: _StationRows, column: str, rain: np.ndarray, source_data: SourceData) -> np.ndarray:
        """Return a mask of the blank cells of `column` that mean no rain."""
        table = rows.table
        is_blank = _find_blank_cells(table, column)
        if self.layout.no_rain != "zero":
            # Dates that are entered in advance, after the last observation, say nothing about the rain.
            outlet_columns = [
                name for kind in ("flow", "level", *POOL_STATE_KINDS) for name in rows.columns_by_kind[kind]
            ]
            is_observed = table.cells[[column, *outlet_columns]].notna().any(axis=1) | (not outlet_columns)
            return is_blank & (np.arange(len(rain)) <= np.flatnonzero(is_observed).max(initial=-1))
        # A yearbook grid leaves dry days blank. A month with no entry stays missing: the gauge may have been closed.
        months = rows.times_s.astype("M8[s]").astype("M8[M]")
        is_dry = is_blank & np.isin(months, months[~is_blank])
        if is_dry.sum() <= (rain == 0).sum():
            return np.zeros_like(is_dry)
        source_data.notes.append(Message("tables.blank_days_dry", source=table.name))
        return is_dry

    def _restore_levels(
        self, rows: _StationRows, column: str, levels_m: np.ndarray, source_data: SourceData
    ) -> np.ndarray:
        """Restore omitted metres, which refer to the row above in the file and not to the previous time."""
        file_order = np.argsort(rows.indices)
        table = replace(rows.table, cells=rows.table.cells[[column]].iloc[file_order])
        restored_m = np.empty_like(levels_m)
        restored_m[file_order] = restore_omitted_metres(table, column, levels_m[file_order], self.layout.omitted_metres)
        if not np.array_equal(restored_m, levels_m, equal_nan=True):
            source_data.notes.append(Message("tables.metres_restored", source=table.name))
        return restored_m


def build_station_error(source: str | Message, stations: list[str]) -> InputError:
    """Return the error for a `source` that has several `stations`, of which the layout does not select one."""
    return InputError(
        Message("tables.station_required", source=source, stations=truncate_names(stations), first=stations[0])
    )


def _drop_unitless_storage(
    table: Table, variables: dict[str, Variable], source_data: SourceData
) -> dict[str, Variable]:
    """No unit of storage is usual enough to be assumed, and a wrong one gives an inflow that looks plausible."""
    for column, variable in variables.items():
        if variable.kind == "storage" and not find_stated_unit(table, variable):
            source_data.notes.append(
                Message("pool.storage_unit_missing", source=table.name, header=table.get_header(column))
            )
            return {name: other for name, other in variables.items() if name != column}
    return variables


def _find_blank_cells(table: Table, column: str) -> np.ndarray:
    return np.asarray(table.cells[column].isna() | (table.cells[column].astype(object) == ""))


def _find_regular_step_s(times_s: np.ndarray) -> int | None:
    """Return the duration of each row's volume or depth, or None if the rows are irregular."""
    step_s = find_typical_spacing_s(times_s)
    if step_s and (compute_spacings_s(times_s) < _MIN_SPACING_RATIO * step_s).mean() < _MAX_IRREGULAR_FRACTION:
        return step_s
    return None


def _get_station_code(table: Table, columns: list[str]) -> str:
    """Return the station of these rows: its code if `columns` has one, or else its name."""
    for column in sorted(columns, key=lambda header: bool(_STATION_NAME_HEADER.search(header))):
        if code := next(filter(None, table.normalize_column(column, lower=False)), ""):
            return str(code)
    return ""


def _mask_accumulations(table: Table, duration_column: str, rain_mm: np.ndarray, source_data: SourceData) -> np.ndarray:
    """Return `rain_mm` with NaN where `duration_column` states that a total covers several days."""
    is_accumulated = table.parse_numbers(duration_column).to_numpy() > 1
    if count := int(is_accumulated.sum()):
        source_data.notes.append(Message("tables.accumulations_masked", count=count, source=table.name))
    return np.where(is_accumulated, np.nan, rain_mm)


def _apply_sl323_intervals(
    series: RawSeries, table: Table, column: str, latest_s: int, source_data: SourceData
) -> RawSeries:
    """Give the totals DYE and DRP of a table exported from an SL 323 database the intervals that they have there."""
    if column == "dye" and series.starts_s is None and (series.times_s % DAY_S).all():
        return series.with_intervals(series.times_s - DAY_S, series.times_s)
    if column != "drp" or "intv" not in table.cells:
        return series
    daily_mm: np.ndarray | float = np.nan
    if "dyp" in table.cells:
        daily_mm, _ = mask_missing_codes(table.parse_numbers("dyp").to_numpy(), "rain", [])
    reports = pd.DataFrame(
        {
            "TM": series.times_s,
            "DRP": series.values,
            "INTV": table.parse_numbers("intv").to_numpy(),
            "DYP": daily_mm,
            "is_implied": False if series.is_implied is None else series.is_implied,
        },
        series.rows,
    )
    totals = build_rain_totals(str(table.name), reports, latest_s, source_data.notes)
    if not len(totals):
        return series
    series = replace(
        series, rows=totals.index.to_numpy(), values=totals.DRP.to_numpy(), is_implied=totals.is_implied.to_numpy(bool)
    )
    return series.with_intervals(totals["start"].to_numpy(np.int64), totals["TM"].to_numpy(np.int64))
