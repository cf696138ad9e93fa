"""Parsing of times, time zones and durations from text."""

import re
from datetime import date, timedelta, timezone, tzinfo
from typing import NoReturn, Protocol
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_cell, normalize_text

Time = str | date
type Duration = str | pd.Timedelta

MAX_UTC_OFFSET_H = 14
_MAX_UTC_OFFSET_S = MAX_UTC_OFFSET_H * 3600
_MAX_DAYLIGHT_SAVING_S = 3600
_MAX_QUOTED_LENGTH = 40
_HOURS_BY_UNIT = {"min": 1 / 60, "h": 1, "d": 24, "分钟": 1 / 60, "小时": 1, "天": 24, "日": 24}
_DURATION = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) *({'|'.join(_HOURS_BY_UNIT)})")
_UTC_OFFSET = r"(?:z|utc|gmt)|(?:utc|gmt)? ?[-+]\d\d?(?::?\d\d)?"
_DATE = re.compile(
    r"'?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>\d{8}|\d\d?[a-z]{3}\d{4}|\w{1,9}?(?:[-/年 ]|\. ?)\w{1,9}?(?:[-/月 ]|[.,] ?)\d{1,4})"
)
_CLOCK = re.compile(
    r"[日号]?[ t_,:]*(?:(?:星期|周). )?(?P<meridiem_prefix>上午|下午)? ?"
    r"(?:(?P<hour>\d\d?)[:时点h]?(?:(?P<minute>\d\d|(?<!\d)\d)[:分]?(?:(?P<second>\d\d?(?:\.\d+)?)秒?)?)?"
    rf" ?(?P<meridiem>am|pm|上午|下午)? ?(?P<offset>{_UTC_OFFSET})?)?"
)
_TIME = re.compile(_DATE.pattern + _CLOCK.pattern)
_CLOCK_THEN_DATE = re.compile(r"^\s*(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?)(?:,? +|_)(.*\d{4}.*)", re.IGNORECASE)
_DATE_SEPARATOR = re.compile(r"[-/.年月 ,]+")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DAY_FIRST_FORMAT = "%d-%m-%Y"
_MONTH_FIRST_FORMAT = "%m-%d-%Y"
_MONTH_NAME_FORMATS = "%d-%b-%Y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y", "%d%b%Y", "%d-%b-%y"
_DATE_FORMATS = "%Y-%m-%d", "%Y%m%d", _DAY_FIRST_FORMAT, _MONTH_FIRST_FORMAT, *_MONTH_NAME_FORMATS


class RowSource(Protocol):
    """The origin of a column of cells, such as a table, which adds its location to an error."""

    def raise_input_error(self, row: int, problem: Message) -> NoReturn: ...


class _SingleTime:
    """A `RowSource` for one time that is not in a table."""

    def __init__(self, time: Time) -> None:
        self._time = time

    def raise_input_error(self, row: int, problem: Message) -> NoReturn:
        raise InputError(Message("tables.time_invalid", text=str(self._time)))


def parse_time(time: Time) -> pd.Timestamp:
    """Parse one `time` in any format that `parse_times` accepts."""
    return parse_times(_SingleTime(time), pd.Series([time]))[0]


def parse_optional_time(time: Time | None) -> pd.Timestamp | None:
    return None if time is None else parse_time(time)


def parse_time_or_date(time: Time) -> pd.Timestamp | date:
    """Parse one end of a period. A `time` with no clock time gives a date, which stands for that whole day."""
    return parse_time(time).date() if is_bare_date(time) else parse_time(time)


def parse_times(source: RowSource, cells: pd.Series, order: str | None = None) -> pd.DatetimeIndex:
    """Parse a column of times, to a resolution of one second.

    `cells` holds text or timestamps, indexed by the row numbers of `source`. `order` is "day_first", "month_first", or
    None to infer it. If the cells have UTC offsets, the result has the smallest, which is that of standard time.
    """
    if not pd.api.types.is_datetime64_any_dtype(cells):
        return _parse_text_times(source, cells, order)
    if cells.isna().any():
        source.raise_input_error(cells.isna().idxmax(), Message("tables.time_empty"))
    times = pd.DatetimeIndex(cells, name="time")
    if times.tz is not None:
        local_times = times.tz_localize(None)
        times = _convert_to_standard_time(local_times, local_times - times.tz_convert(None))
    return times.round("s").as_unit("s")  # spreadsheet times have rounding errors of microseconds


def is_time_text(text: str) -> bool:
    """Return whether `text` has the form of one date, with or without a clock time, and nothing else."""
    return bool(_TIME.fullmatch(normalize_text(_CLOCK_THEN_DATE.sub(r"\2 \1", text))))


def is_bare_date(time: object) -> bool:
    """Return whether `time` is written as a date with no clock time."""
    match = _TIME.fullmatch(normalize_text(time))
    return bool(match and match["hour"] is None)


def parse_time_zone(zone: str) -> tzinfo:
    """Parse `zone`, which is a UTC offset such as "+08:00" or an IANA name such as "Europe/Berlin"."""
    if re.fullmatch(_UTC_OFFSET, zone.strip().lower()):
        offset_s = _parse_utc_offset_s(zone)
        if abs(offset_s) <= _MAX_UTC_OFFSET_S:
            return timezone(timedelta(seconds=offset_s))
    try:
        return ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        raise InputError(Message("tables.time_zone_invalid")) from None


def get_standard_offset(zone: str, year: int) -> pd.Timedelta:
    """Return the UTC offset of `zone` in `year` without daylight saving time, in either hemisphere."""
    return min(pd.Timestamp(year, month, 15, tzinfo=parse_time_zone(zone)).utcoffset() for month in (1, 7))


def parse_duration_h(duration: Duration) -> float:
    """Return `duration`, such as "30min", "12h" or "3d", in hours."""
    if isinstance(duration, timedelta | np.timedelta64):
        return pd.Timedelta(duration) / pd.Timedelta(hours=1)
    if match := _DURATION.fullmatch(str(duration).strip().lower()):
        return float(match[1]) * _HOURS_BY_UNIT[match[2]]
    raise InputError(Message("tables.duration_invalid", text=str(duration)))


def _parse_utc_offset_s(text: str) -> int:
    match = re.search(r"([-+])(\d\d?):?(\d\d)?$", text.strip())
    if not match:
        return 0
    sign = -1 if match[1] == "-" else 1
    return sign * (int(match[2]) * 3600 + int(match[3] or 0) * 60)


def _parse_text_times(source: RowSource, cells: pd.Series, order: str | None) -> pd.DatetimeIndex:
    """Parse each distinct date and each distinct clock time once, since a long record repeats both."""
    texts = cells.tolist()
    if pd.api.types.infer_dtype(cells.to_numpy(object), skipna=False) != "string":
        texts = [cell if isinstance(cell, str) else normalize_cell(cell) for cell in texts]
    if texts and _CLOCK_THEN_DATE.match(texts[0]):
        texts = [_CLOCK_THEN_DATE.sub(r"\2 \1", text) for text in texts]
    content = "\0".join([*texts, ""]).encode(errors="replace")
    stops = np.flatnonzero(np.frombuffer(content, np.uint8) == 0)
    if len(stops) > len(texts):
        index = ["\0" in text for text in texts].index(True)
        source.raise_input_error(cells.index[index], Message("tables.time_contains_nul"))
    starts = np.r_[0, stops + 1][:-1]
    # Texts that differ only in their digits have their clock time at the same offset.
    pattern_codes, patterns = _factorize_slices(content.translate(_DIGITS_TO_ZEROS), starts, stops)
    clock_starts = starts + np.array([_measure_date_bytes(pattern) for pattern in patterns], int)[pattern_codes]
    date_codes, date_texts = _factorize_slices(content, starts, clock_starts)
    clock_codes, clock_texts = _factorize_slices(content, clock_starts, stops)
    dates, alternative_dates = (
        distinct_dates[date_codes] for distinct_dates in _parse_dates(date_texts, np.bincount(date_codes), order)
    )
    clocks_s, offsets_s = np.array([_parse_clock(text) for text in clock_texts]).reshape(-1, 2)[clock_codes].T

    if (is_invalid := np.isnat(dates) | np.isnan(clocks_s)).any():
        text = normalize_cell(texts[is_invalid.argmax()], lower=False)[:_MAX_QUOTED_LENGTH]
        problem = Message("tables.time_invalid", text=text) if text else Message("tables.time_empty")
        source.raise_input_error(cells.index[is_invalid.argmax()], problem)
    if (is_ambiguous := dates != alternative_dates).any():
        index = is_ambiguous.argmax()
        source.raise_input_error(cells.index[index], Message("tables.date_order_ambiguous", text=texts[index]))
    times = pd.DatetimeIndex(dates + clocks_s.astype("m8[s]"), name="time")
    if np.isnan(offsets_s).all():
        return times
    _validate_offsets(source, cells.index, offsets_s)
    return _convert_to_standard_time(times, pd.TimedeltaIndex(offsets_s.astype("m8[s]")))


def _factorize_slices(content: bytes, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the index of each `content[start:stop]` among the distinct slices, and those as text."""
    lengths = stops - starts
    codes = np.empty(len(starts), int)
    texts: list[str] = []
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        indices = np.flatnonzero(lengths == length)
        row_codes = _factorize_rows(sliding_window_view(np.frombuffer(content, np.uint8), length)[starts[indices]])
        codes[indices] = len(texts) + row_codes
        distinct_starts = np.empty(row_codes.max() + 1, int)
        distinct_starts[row_codes] = starts[indices]
        texts += [content[start : start + length].decode() for start in distinct_starts.tolist()]
    return codes, texts


def _factorize_rows(rows: np.ndarray) -> np.ndarray:
    """Return the index of each of the byte `rows` among the distinct ones. They are compared 8 bytes at a time."""
    words = np.zeros((len(rows), -(-rows.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : rows.shape[1]] = rows
    codes = np.zeros(len(rows), int)
    for column in words.T:
        if (column != column[0]).any():
            word_codes, distinct_words = pd.factorize(column)
            codes = pd.factorize(codes * len(distinct_words) + word_codes)[0] if codes.any() else word_codes
    return codes


def _measure_date_bytes(text: str) -> int:
    """Return the offset in the UTF-8 `text` at which the clock time starts, or 0 if `text` is not a time."""
    if not (match := _TIME.fullmatch(normalize_text(text))):
        return 0
    prefixes = (text[:length] for length in range(len(text) + 1))
    return next(len(prefix.encode()) for prefix in prefixes if len(normalize_text(prefix)) >= match.end("date"))


def _parse_dates(texts: list[str], row_counts: np.ndarray, order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Parse distinct date `texts` in the format that matches the most rows.

    The second array has the month-first dates if both orders match every row, and otherwise equals the first.
    """
    bare_texts = [match["date"] if (match := _DATE.fullmatch(normalize_text(text))) else "" for text in texts]
    if not order and all("." in text for text in bare_texts):  # no convention writes 07.31.2020
        order = "day_first"
    hyphenated_texts = np.array([_DATE_SEPARATOR.sub("-", text) for text in bare_texts], object)
    excluded_format = {"day_first": _MONTH_FIRST_FORMAT, "month_first": _DAY_FIRST_FORMAT, None: None}[order]
    candidates = []
    for date_format in _DATE_FORMATS:
        if date_format == excluded_format:
            continue
        dates = _apply_date_format(hyphenated_texts, date_format)
        if np.isnat(dates).any():
            candidates.append(dates)
            continue
        if date_format != _DAY_FIRST_FORMAT or order:
            return dates, dates
        month_first_dates = _apply_date_format(hyphenated_texts, _MONTH_FIRST_FORMAT)
        return dates, dates if np.isnat(month_first_dates).any() else month_first_dates
    best_dates = min(candidates, key=lambda dates: row_counts[np.isnat(dates)].sum())
    return best_dates, best_dates


def _apply_date_format(texts: np.ndarray, date_format: str) -> np.ndarray:
    dates = pd.to_datetime(texts, format=date_format, errors="coerce", cache=False)
    if date_format.endswith("%y"):  # Excel and HEC-DSSVue omit the century: use the latest that is not in the future
        dates = dates.where(~(dates.year > pd.Timestamp.now().year + 1), dates - pd.DateOffset(years=100))
    return np.asarray(dates, "M8[s]")


def _parse_clock(text: str) -> tuple[float, float]:
    """Return the seconds since midnight (NaN if invalid) and the UTC offset in seconds (NaN if absent)."""
    if not (match := _CLOCK.fullmatch(normalize_text(text))):
        return np.nan, np.nan
    hour, minute, second = (float(match[name] or 0) for name in ("hour", "minute", "second"))
    if meridiem := match["meridiem"] or match["meridiem_prefix"]:
        hour = hour % 12 + (12 if meridiem in ("pm", "下午") else 0)
    clock_s = hour * 3600 + minute * 60 + second
    is_valid = clock_s <= 86_400 and minute < 60 and second < 60
    offset_s = _parse_utc_offset_s(match["offset"]) if match["offset"] else np.nan
    return round(clock_s) if is_valid else np.nan, offset_s


def _validate_offsets(source: RowSource, rows: pd.Index, offsets_s: np.ndarray) -> None:
    if (is_naive := np.isnan(offsets_s)).any():
        source.raise_input_error(rows[is_naive.argmax()], Message("tables.offset_missing"))
    if abs(offsets_s).max() > _MAX_UTC_OFFSET_S or np.ptp(offsets_s) > _MAX_DAYLIGHT_SAVING_S:
        source.raise_input_error(rows[abs(offsets_s).argmax()], Message("tables.offsets_inconsistent"))


def _convert_to_standard_time(local_times: pd.DatetimeIndex, offsets: pd.TimedeltaIndex) -> pd.DatetimeIndex:
    """Convert `local_times` to the smallest of `offsets`. Times that are all at midnight keep their dates."""
    standard_times = local_times if local_times.is_normalized else local_times - (offsets - offsets.min())
    return standard_times.tz_localize(timezone(offsets.min())).rename("time")
