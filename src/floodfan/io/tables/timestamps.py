"""The timestamp of each row of a table, assembled from one column or from several."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import timezone
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import TableLayout
from floodfan.domain.timeline import DAY_S
from floodfan.domain.variables import INTERVAL_BOUNDS, TIME_PARTS
from floodfan.io.tables.blocks import SUMMARY_LABEL
from floodfan.io.tables.grid_axes import parse_month_name
from floodfan.io.tables.labels import find_time_zone, find_years
from floodfan.io.tables.table import Table
from floodfan.preprocessing.intervals import find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_cell, normalize_text, truncate_names
from floodfan.utils.time_parsing import get_standard_offset, parse_time_zone, parse_times

ColumnsByKind = Mapping[str, list[str]]

_DATE_PARTS = *TIME_PARTS, "day_of_year"
_SAMPLE_CELL_COUNT = 50  # from which the format of a column is detected
_CLOCK = r"\d\d?(?:[:时点]\d{0,2}分?(?::\d\d(?:\.\d+)?)?)? ?(?:am|pm)?|[012]?\d[0-5]\d|0?\.\d+"
_END_OF_DAY = re.compile(r"[ t](24|23:59)\D*(\d\d\D*){0,2}$")
_STARTS_WITH_TIME = r"^\d|\d\d?[-/., ]+\d{4}|\d{4}[-/]"
_MONTH_AND_DAY = r"^(\d\d?)[-/.月](\d\d?)日?( .*|(?<=日).*)?$"
_YEAR_AND_MONTH = r"(?:1[89]|2[01])\d\d[-/.年]?\d\d?月?"
_EXCEL_SERIAL_DATE = r"[1-6]\d{4}(?:\.\d+)?"
_EXCEL_EPOCH = pd.Timestamp("1899-12-30")
_MONTH_DAY_HEADER = re.compile(r"(?:月\W?日|mm\W?dd|month\W*day)\W*$")
_HOUR_MINUTE_HEADER = re.compile(r"(?<![日d])(?:时\W?分|hh\W?mm)\W*$")
_ZONE_IN_HEADER = re.compile(r"(?:utc|gmt) ?(?:[-+]\d\d?(?::\d\d)?)?|北京")
_DITTO_MARKS = "〃", '"', "”", "同上"
_INTERVAL_RESOLUTION_S = 300
_MAX_INCLUSIVE_END_GAP_S = 60  # an end such as 08:59 stands for 09:00
# Changes of the month number between consecutive rows.
_MAX_ROLLOVER_CHANGE = -6  # this or less starts a new year
_MIN_AMBIGUOUS_CHANGE = -8  # November then May is two floods out of order as often as it is a new year


class Timestamps(NamedTuple):
    """The times of a table's rows, in seconds since 1970 on the table's own clock."""

    times_s: np.ndarray
    starts_s: np.ndarray | None  # of the intervals of totals, where the table states them
    ends_s: np.ndarray
    utc_offset_s: int | None
    is_relabelled: bool = False  # whether daily rows, stamped 24:00 or with both bounds, now have their day's start


def drop_summary_rows(table: Table, time_columns: list[str], value_columns: list[str]) -> Table:
    """Drop the totals and remarks under `table` or between its months, and rows with neither a time nor a value."""
    cells = table.cells
    if text_columns := [column for column in time_columns if cells[column].dtype.kind not in "Mfi"]:
        is_candidate = ~np.strings.isdigit(cells[text_columns[0]].to_numpy(object).astype("U1"))
    else:
        is_candidate = np.all([cells[column].isna() for column in time_columns], axis=0)
    if not is_candidate.any():
        return table
    rows = cells[is_candidate]
    texts = rows.drop(columns=value_columns).astype(object).fillna("").astype(str)
    texts = texts.apply(lambda column: column.str.strip().str.lower())
    has_time = texts[time_columns].apply(lambda column: column.str.contains(_STARTS_WITH_TIME)).any(axis=1)
    has_label = texts.apply(lambda column: column.str.match(f"#|{SUMMARY_LABEL}")).any(axis=1)
    is_dropped = is_candidate.copy()
    is_dropped[is_candidate] = (~has_time & (has_label | rows[value_columns].isna().all(axis=1))).to_numpy()
    return replace(table, cells=cells[~is_dropped])


def list_interval_bounds(columns: ColumnsByKind) -> list[str]:
    """Return which of "start" and "end" have any of `columns`."""
    return [
        bound for bound in INTERVAL_BOUNDS if any(names for kind, names in columns.items() if kind.startswith(bound))
    ]


def build_timestamps(table: Table, columns: ColumnsByKind, layout: TableLayout) -> Timestamps:
    """Return the time of each row of `table`. `columns` lists its columns for each kind, such as "time" or "month"."""
    # A further time column with no value in any row, such as one of --:--, is ignored.
    time_columns = [
        column
        for index, column in enumerate(columns.get("time", []))
        if index == 0 or (table.normalize_column(column) != "").any()
    ]
    columns = {**columns, "time": time_columns}
    bounds = list_interval_bounds(columns)
    if len(bounds) == 2:
        return _build_intervals(table, columns, layout)
    uses_bound = bool(bounds) and not (time_columns and _has_own_date(table, columns, bounds[0]))
    selected_columns = _select_bound_columns(table, columns, bounds[0]) if uses_bound else columns
    time_cells, dates = _assemble_times(table, selected_columns, layout)
    timestamps = _convert_to_seconds(table, time_cells, dates, time_columns, layout)
    if uses_bound and bounds == ["start"]:
        step_s = find_typical_spacing_s(np.sort(timestamps.times_s)) or DAY_S
        if step_s < DAY_S:
            return timestamps._replace(starts_s=timestamps.times_s, ends_s=timestamps.times_s + step_s)
    return timestamps


def _has_own_date(table: Table, columns: ColumnsByKind, bound: str) -> bool:
    if columns.get(f"{bound}_day"):
        return True
    return not all(_is_clock_column(table, column) for column in columns.get(bound, []))


def _select_bound_columns(table: Table, columns: ColumnsByKind, bound: str) -> ColumnsByKind:
    """Return the columns that give the time of `bound`: its own, and the shared ones for any part that it lacks."""
    part_columns = {part: columns.get(f"{bound}_{part}") or columns.get(part, []) for part in _DATE_PARTS}
    shared_columns = [] if _has_own_date(table, columns, bound) else columns["time"]
    return {**part_columns, "station": columns.get("station", []), "time": [*shared_columns, *columns.get(bound, [])]}


def _build_intervals(table: Table, columns: ColumnsByKind, layout: TableLayout) -> Timestamps:
    bound_cells = [
        _assemble_times(table, _select_bound_columns(table, columns, bound), layout)[0] for bound in INTERVAL_BOUNDS
    ]
    # Parsed as one column, so that both bounds have the same order of day and month.
    timestamps = _convert_to_seconds(table, pd.concat(bound_cells), None, columns["time"], layout)
    starts_s, ends_s = np.split(timestamps.times_s, 2)
    if not _has_own_date(table, columns, "end"):
        ends_s = np.where(ends_s <= starts_s, ends_s + DAY_S, ends_s)  # the interval crosses midnight
    gaps_s = -ends_s % _INTERVAL_RESOLUTION_S
    has_inclusive_ends = ((gaps_s > 0) & (gaps_s <= _MAX_INCLUSIVE_END_GAP_S)).all()
    if has_inclusive_ends and not (starts_s % _INTERVAL_RESOLUTION_S).any():
        ends_s = ends_s + gaps_s
    has_equal_dates = not (starts_s % DAY_S).any() and (ends_s == starts_s).all()
    if has_equal_dates or (ends_s - starts_s == DAY_S).all():
        return Timestamps(starts_s, None, starts_s, timestamps.utc_offset_s, is_relabelled=True)
    if (is_reversed := ends_s <= starts_s).any():
        table.raise_input_error(table.cells.index[is_reversed.argmax()], Message("tables.interval_reversed"))
    return Timestamps(ends_s, starts_s, ends_s, timestamps.utc_offset_s)


def _convert_to_seconds(
    table: Table, time_cells: pd.Series, dates: pd.Series | None, time_columns: list[str], layout: TableLayout
) -> Timestamps:
    """Parse the results of `_assemble_times`, in the zone that a header, `layout` or the title states."""
    times = parse_times(table, time_cells, layout.dates)
    is_end_of_day = time_cells.dtype.kind != "M" and all(
        _END_OF_DAY.search(normalize_text(cell)) for cell in time_cells.to_numpy(object)
    )
    if is_end_of_day:
        times = (times - pd.Timedelta(seconds=1)).normalize().as_unit("s")
    if dates is not None:
        times = _apply_midnight_rollover(times, dates)
    header_zone = _ZONE_IN_HEADER.search(" ".join(time_columns))
    zone = header_zone[0].replace("北京", "+08:00") if header_zone else layout.zone
    zone = zone or (None if times.is_normalized else find_time_zone(table))
    if times.tz is None and zone:
        times = _localize_to_standard_time(table, times, zone)
    utc_offset_s = None if times.tz is None else round(times[0].utcoffset().total_seconds())
    times_s = times.tz_localize(None).asi8
    return Timestamps(times_s, None, times_s, utc_offset_s, is_relabelled=is_end_of_day)


def _apply_midnight_rollover(times: pd.DatetimeIndex, dates: pd.Series) -> pd.DatetimeIndex:
    """Add a day after midnight, if each of `dates` labels a day that starts at a later hour such as 08:00."""
    is_decrease = np.r_[False, np.diff(times.asi8) < 0]
    run_numbers = (dates != dates.shift()).cumsum().to_numpy()
    is_rollover = is_decrease & (np.diff(run_numbers, prepend=0) == 0)
    added_days = pd.Series(is_rollover).groupby(run_numbers).cumsum().to_numpy()
    in_first_run = run_numbers == 1
    if added_days.any() and not added_days[in_first_run].any():  # the table may start after midnight
        clocks_s = times.asi8 % DAY_S
        day_start_s = clocks_s[np.diff(run_numbers, prepend=1) > 0].min()
        added_days = added_days + (in_first_run & (clocks_s[in_first_run].max() < day_start_s))
    shifted_times = (times + pd.to_timedelta(added_days, "D")).as_unit("s")
    runs = pd.Series(shifted_times.asi8).groupby(run_numbers)
    max_run_duration_s = (runs.max() - runs.min()).max()
    improves_order = 2 * (np.diff(shifted_times.asi8) < 0).sum() < is_decrease.sum()
    return shifted_times if added_days.max() == 1 and max_run_duration_s <= DAY_S and improves_order else times


def _localize_to_standard_time(table: Table, times: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    """Convert local `times` in `zone` to its standard time. Bare dates stay as they are."""
    standard_zone = timezone(get_standard_offset(zone, times[-1].year))
    if times.is_normalized:
        return times.tz_localize(standard_zone)
    ascending = slice(None, None, -1 if times[0] > times[-1] else 1)
    try:
        localized_times = times[ascending].tz_localize(parse_time_zone(zone), ambiguous="infer")[ascending]
    except ValueError as error:
        raise InputError(Message("tables.local_time_invalid", source=table.name, zone=zone)) from error
    return localized_times.tz_convert(standard_zone)


def _assemble_times(table: Table, columns: ColumnsByKind, layout: TableLayout) -> tuple[pd.Series, pd.Series | None]:
    """Return each row's full time, as text unless the cells are timestamps, and its date if the clock is separate."""
    time_columns = columns.get("time", [])
    clock_columns = [column for column in time_columns if _is_clock_column(table, column)]
    date_columns = [column for column in time_columns if column not in clock_columns]
    for names in (date_columns, clock_columns, *(columns.get(part, []) for part in TIME_PARTS)):
        if len(names) > 1:
            raise InputError(
                Message("tables.time_columns_conflict", source=table.name, first=names[0], second=names[1])
            )
    clock_columns = clock_columns or columns.get("hour", [])
    if date_columns and not clock_columns and _has_full_dates(table, date_columns[0]):
        return table.cells[date_columns[0]], None
    dates = _normalize_dates(table, date_columns[0]) if date_columns else _join_date_parts(table, columns, layout)
    if not clock_columns:
        return _complete_dates(table, dates, columns, layout), None
    dates = _complete_dates(table, _forward_fill(dates), columns, layout)  # often written only where they change
    bare_dates = dates.str.replace(r"[ t](00:00(:00)?)?$", "", regex=True)
    if bare_dates.str.contains(r":|时|^\d{10}").any():  # the dates have a clock time already
        return dates, None
    return bare_dates + " " + _normalize_clocks(table, clock_columns[0], columns.get("minute", [])), bare_dates


def _is_month_day_header(column: str) -> bool:
    return bool(_MONTH_DAY_HEADER.search(column)) and not re.search("年|yy|year", column)


def _is_clock_column(table: Table, column: str) -> bool:
    if table.cells[column].dtype.kind == "M" or _is_month_day_header(column):
        return False
    filled_cells = (cell for cell in table.cells[column].to_numpy(object) if pd.notna(cell))
    pattern = rf"{_CLOCK}|\d\d?\.\d\d?" if _HOUR_MINUTE_HEADER.search(column) else _CLOCK
    matches = [bool(re.fullmatch(pattern, normalize_cell(cell))) for cell in islice(filled_cells, _SAMPLE_CELL_COUNT)]
    return 2 * sum(matches) > len(matches)


def _has_full_dates(table: Table, column: str) -> bool:
    cells = table.cells[column]
    return (cells.dtype.kind == "M" or _detect_partial_format(cells) is None) and not _is_month_day_header(column)


def _detect_partial_format(dates: pd.Series) -> str | None:
    """Return the pattern that `dates` match, if it is one that `_complete_dates` must expand."""
    sample = list(map(normalize_cell, dates.iloc[:_SAMPLE_CELL_COUNT].tolist()))
    patterns = _MONTH_AND_DAY, _EXCEL_SERIAL_DATE, _YEAR_AND_MONTH
    return next((pattern for pattern in patterns if all(re.fullmatch(pattern, date) for date in sample)), None)


def _normalize_dates(table: Table, column: str) -> pd.Series:
    """Return a column of dates as text. Under a header such as 月日, 619 and the number 6.19 become 6月19."""
    texts = table.normalize_column(column)
    if not _is_month_day_header(column):
        return texts
    is_number = table.cells[column].map(lambda cell: isinstance(cell, float)).to_numpy(bool)
    is_truncated = is_number & texts.str.fullmatch(r"\d\d?\.[123]").to_numpy(bool)
    if is_truncated.any() and not texts.str.contains(r"\.0\d").any() and not _is_sorted_as_decimals(texts):
        index = is_truncated.argmax()
        text = texts.iloc[index]
        problem = Message("tables.day_ambiguous", column=column, text=text, digit=int(text[-1]))
        table.raise_input_error(texts.index[index], problem)
    texts = texts.mask(is_truncated, texts + "0")
    return texts.str.replace(r"^(\d\d?)(?:[-/.](\d\d?)|(\d\d))$", r"\1月\2\3", regex=True)


def _is_sorted_as_decimals(texts: pd.Series) -> bool:
    """Return whether dates such as 6.19, 6.2 are in order only if 6.2 is day 20."""
    dates = texts[texts != ""]
    parts = dates.str.extract(r"^(\d\d?)\.(\d\d?)$").astype(float)
    is_sorted_as_integers = (100 * parts[0] + parts[1]).is_monotonic_increasing
    return pd.to_numeric(dates, errors="coerce").is_monotonic_increasing and not is_sorted_as_integers


def _normalize_clocks(table: Table, column: str, minute_columns: list[str]) -> pd.Series:
    """Return a column of hours or clock times as text that `parse_times` accepts."""
    texts = table.normalize_column(column)
    if (texts == "").any():
        table.raise_input_error((texts == "").idxmax(), Message("tables.hour_empty", column=column))
    if minute_columns:
        return texts.str.rstrip("时") + ":" + table.normalize_column(minute_columns[0]).replace("", "0")
    numbers = pd.to_numeric(texts, errors="coerce")
    if numbers.isna().any():
        return texts
    has_fraction = numbers % 1 != 0
    if not has_fraction.any():
        digits = numbers.astype(int).astype(str)
        return digits.str.zfill(4) if texts.str.fullmatch(r"\d{3,4}").any() else digits + ":00"
    if numbers.max() <= 1:  # a fraction of the day, as Excel stores a time
        minutes = (numbers * (DAY_S // 60)).round().astype(int)
        return (minutes // 60).astype(str) + ":" + (minutes % 60).astype(str)
    if _HOUR_MINUTE_HEADER.search(column) and numbers.max() <= 24:  # 8.30 is 08:30
        return numbers.map("{:05.2f}".format).str.replace(".", ":")
    index = has_fraction.argmax()
    table.raise_input_error(texts.index[index], Message("tables.hour_ambiguous", column=column, text=texts.iloc[index]))


def _join_date_parts(table: Table, columns: ColumnsByKind, layout: TableLayout) -> pd.Series:
    """Return dates as text, from columns of the year, and of the month and day or the day of the year."""
    if columns.get("month"):
        months = _normalize_date_part(table, columns["month"][0])
        months = months.replace({name: str(number) for name in months.unique() if (number := parse_month_name(name))})
        return _resolve_years(table, columns, months, layout) + "-" + months + "-" + _resolve_days(table, columns)
    if columns.get("year"):
        # A column named day is the day of the year only if it exceeds 31.
        for column in (*columns.get("day_of_year", []), *columns.get("day", [])):
            if column not in columns.get("day", []) or table.parse_numbers(column).max() > 31:
                return _convert_days_of_year(table, _normalize_date_part(table, columns["year"][0]), column)
    raise InputError(Message("tables.date_column_missing", source=table.name, columns=truncate_names(table.cells)))


def _convert_days_of_year(table: Table, years: pd.Series, column: str) -> pd.Series:
    days = _normalize_date_part(table, column)
    dates = pd.to_datetime(years + " " + days, format="%Y %j", errors="coerce").dt.strftime("%Y-%m-%d").fillna("")
    if (is_invalid := (dates.str[:4] != years).to_numpy()).any():
        index = is_invalid.argmax()
        problem = Message("tables.day_of_year_invalid", column=column, day=days.iloc[index], year=years.iloc[index])
        table.raise_input_error(days.index[index], problem)
    return dates


def _complete_dates(table: Table, dates: pd.Series, columns: ColumnsByKind, layout: TableLayout) -> pd.Series:
    """Expand `dates` that lack the year or the day, or that are Excel's serial numbers."""
    pattern = _detect_partial_format(dates)
    if pattern == _MONTH_AND_DAY:
        first_date = dates.iloc[0]
        if layout.dates is None and "月" not in f"{first_date}{columns.get('time')}":
            table.raise_input_error(dates.index[0], Message("tables.date_without_year", text=first_date))
        months, days, clocks = (part for _, part in dates.str.extract(_MONTH_AND_DAY).fillna("").items())
        if layout.dates == "day_first" and "月" not in first_date:
            months, days = days, months
        return _resolve_years(table, columns, months, layout) + "-" + months + "-" + days + " " + clocks.str.strip()
    if pattern == _EXCEL_SERIAL_DATE and pd.to_numeric(dates, errors="coerce").notna().all():
        decimal_count = dates.str.partition(".")[2].str.len().max()
        resolution = "15min" if decimal_count <= 2 else "5min" if decimal_count == 3 else "min"
        return (_EXCEL_EPOCH + pd.to_timedelta(dates.astype(float), "D")).dt.round(resolution).astype(str)
    if pattern == _YEAR_AND_MONTH:
        return dates.str.replace(r"^(\d{4})\D?(\d\d?)月?$", r"\1-\2-", regex=True) + _resolve_days(table, columns)
    return dates


def _forward_fill(texts: pd.Series) -> pd.Series:
    """Return `texts` with each blank or ditto mark replaced by the text above it."""
    return texts.mask(texts.isin(("", *_DITTO_MARKS))).ffill().fillna("")


def _normalize_date_part(table: Table, column: str) -> pd.Series:
    return _forward_fill(table.normalize_column(column).str.replace(r"\.0*$|[年月日]$", "", regex=True))


def _resolve_days(table: Table, columns: ColumnsByKind) -> pd.Series | str:
    return _normalize_date_part(table, columns["day"][0]) if columns.get("day") else "1"


def _resolve_years(table: Table, columns: ColumnsByKind, months: pd.Series, layout: TableLayout) -> pd.Series:
    """Return each row's year as text: from its column, or else counted from `layout.year` or the table's captions."""
    if columns.get("year"):
        return _normalize_date_part(table, columns["year"][0])
    caption_years = find_years(table)
    # Each station's rows start again at the first year.
    stations = table.normalize_column(columns["station"][0]) if columns.get("station") else pd.Series("", months.index)
    stations = _forward_fill(stations).to_numpy()
    changes = pd.to_numeric(months, errors="coerce").groupby(stations).diff()
    is_ascending = (changes > 0).sum() >= changes.between(_MAX_ROLLOVER_CHANGE + 1, -1).sum()
    has_ambiguous_change = is_ascending and changes.between(_MIN_AMBIGUOUS_CHANGE, _MAX_ROLLOVER_CHANGE).any()
    has_reverse_rollover = (changes == 11).any()  # January then December
    if has_reverse_rollover or (layout.year is None and (len(caption_years) != 1 or has_ambiguous_change)):
        raise InputError(Message("tables.year_unknown", source=table.name))
    rollovers = ((changes <= _MAX_ROLLOVER_CHANGE) & is_ascending).groupby(stations).cumsum()
    return ((layout.year or caption_years[0]) + rollovers).astype(str)
