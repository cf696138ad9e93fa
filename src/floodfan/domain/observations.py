"""Series before they are resampled to the model's step.

A reader returns `RawSeries`, collected in `SourceData`. `preprocessing` assigns each value its time interval (`Spans`),
and merges all sources into `Observations`, which is also what an archive stores.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.timeline import DAY_S, TimeAxis, TimeConvention
from floodfan.domain.variables import Variable
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

TOTAL_KINDS = "rain", "spread_rain", "pet"  # variables that accumulate over an interval
NON_NEGATIVE_KINDS = *TOTAL_KINDS, "flow", "upstream", "release", "storage"
SUBBASIN_RAIN = "subbasin_rain"  # the kind of a sub-basin's mean rain, from a `Basin` or a format 1 archive

_NEGATIVE_MISSING_CODES = -99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999, -32768
_POSITIVE_MISSING_CODES = 999.9, 9999, 9999.9, 99999, 999999, 32766, 32767
_MIN_POSITIVE_CODE_RATIO = 3  # to the maximum of the other values
_MIN_CODE_JUMP_RATIO = 1.5  # to or from the nearest other value on each side


@dataclass(frozen=True, eq=False)
class RawSeries:
    """One series as its source provides it.

    The arrays have shape (row,), in order of time. Times are seconds since 1970 on the source's own clock.
    """

    variable: Variable  # an unrecognised column has the kind "other", and its header as the station
    source: str | Message  # the name of the file or table, for messages
    column: str
    unit: str  # in the source; `values` are already converted
    rows: np.ndarray  # row numbers as the user sees them; 0 where the source has none
    times_s: np.ndarray
    values: np.ndarray  # numbers with NaN where missing, or text with ""
    convention: TimeConvention
    # The start of each row's interval, if the source states it. The stamp is then "end". An instant has length 0.
    starts_s: np.ndarray | None = None
    rate_s: int | None = None  # if `values` are rates of rain or evaporation, their unit of time
    omits_dry_steps: bool = False  # whether a time with no row had no rain
    is_implied: np.ndarray | None = None  # a mask of the zeros that replace a blank cell or an absent report
    is_unit_assumed: bool = False
    station_code: str = ""  # of the station that measured it, if the source states one

    @property
    def name(self) -> str:
        """The name of its column in the clean table."""
        return self.variable.station if self.variable.kind == "other" else self.variable.name

    @property
    def is_text(self) -> bool:
        return self.values.dtype == object

    def shift_times(self, shift_s: int) -> Self:
        starts_s = None if self.starts_s is None else self.starts_s + shift_s
        return replace(self, times_s=self.times_s + shift_s, starts_s=starts_s)

    def with_intervals(self, starts_s: np.ndarray, ends_s: np.ndarray) -> Self:
        """Return a copy whose values are totals or means over these intervals."""
        return replace(self, starts_s=starts_s, times_s=ends_s, convention=self.convention._replace(stamp="end"))

    def describe_location(self, index: int) -> Message | str:
        """Return the source and row number of `values[index]`, as a message parameter."""
        row = int(self.rows[index])
        return Message("records.source_row", source=self.source, row=row) if row else self.source

    def raise_input_error(self, index: int, problem: Message) -> NoReturn:
        """Raise an `InputError` for `problem`, prefixed with the location of `values[index]`."""
        raise InputError(Message("records.at_location", location=self.describe_location(index), problem=problem))


@dataclass
class SourceData:
    """Everything that was read from a record's files and database. Each reader appends to it."""

    series: list[RawSeries] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)  # what was assumed or repaired
    missing_code_counts: Counter[str] = field(default_factory=Counter)  # by column
    headers: dict[str, None] = field(default_factory=dict)  # an ordered set of all normalised headers
    files: list[Path] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # fields of `BasinConfig` that the sources state


@dataclass(frozen=True, eq=False)
class ScenarioTable:
    """A table of future forcing: one scenario, or an ensemble with a column for each member's rain."""

    label: str  # the file's name, or "table" for a DataFrame or a Series
    source_name: str | Message  # for messages
    member_rain: dict[str, RawSeries]  # by header
    other_series: list[RawSeries]  # temperature and inflows, which all members share


class Spans(NamedTuple):
    """Values with their time intervals. Each is a total or a mean; an instant's interval has length 0."""

    starts_s: np.ndarray
    ends_s: np.ndarray
    values: np.ndarray

    @property
    def lengths_s(self) -> np.ndarray:
        return self.ends_s - self.starts_s

    @property
    def known(self) -> Spans:
        """The spans whose value is not NaN."""
        is_missing = np.isnan(self.values)
        return self.take(~is_missing) if is_missing.any() else self

    def take(self, indices: np.ndarray) -> Spans:
        """Return the spans that `indices`, an integer array or a mask, selects."""
        return Spans(self.starts_s[indices], self.ends_s[indices], self.values[indices])

    def shift_times(self, shift_s: int) -> Spans:
        return Spans(self.starts_s + shift_s, self.ends_s + shift_s, self.values)

    def sort_by_time(self) -> Spans:
        """Return the spans in a stable order of start, then end."""
        return self.take(np.lexsort((self.ends_s, self.starts_s)))

    def exclude_intervals(self, other: Spans) -> Spans:
        """Return the spans whose interval is not in `other`, each interval once."""
        if len(self.values) == 0:
            return self
        intervals = pd.MultiIndex.from_arrays([self.starts_s, self.ends_s])
        excluded = pd.MultiIndex.from_arrays([other.starts_s, other.ends_s])
        return self.take(~intervals.duplicated() & ~intervals.isin(excluded))


EMPTY_SPANS = Spans(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class ObservedSeries(NamedTuple):
    """One column of the clean table, merged from all sources, on the record's clock."""

    kind: str
    spans: Spans  # sorted, each interval once, with NaN for a blank
    implied: Spans = EMPTY_SPANS  # zeros that replace a blank cell or an absent row
    source: str = ""
    station_code: str = ""


@dataclass(frozen=True, eq=False)
class Observations:
    """All numeric series of a record, with the time axis to which they will be resampled."""

    name: str
    config: BasinConfig
    axis: TimeAxis
    series: dict[str, ObservedSeries]  # by column of the clean table
    notes: tuple[Message, ...] = ()
    # The station as this source itself identifies it. A file name identifies none.
    stated_name: str | None = None
    stated_code: str | None = None
    events: dict[str, tuple[int, int]] = field(default_factory=dict)  # the first and last label of each, in seconds
    has_event_column: bool = False  # otherwise any `events` are the names of separate files
    # The steps cover the rain, flow and level, unless these fix their start or extend their end.
    first_label_s: int | None = None
    min_end_s: int | None = None

    def until(self, end_s: int) -> Self:
        """Return the observations whose intervals have ended by `end_s`."""
        return self._map_spans(lambda spans: spans.take(spans.ends_s <= end_s))

    def find_shift_s(self, axis: TimeAxis) -> int:
        """Return the shift that keeps each daily row's date on an `axis` whose days start at another hour."""
        return axis.day_start_s - self.axis.day_start_s if axis.step_s == DAY_S else 0

    def shift_to_axis(self, axis: TimeAxis) -> Self:
        """Return the observations on `axis`, shifted by `find_shift_s`."""
        shift_s = self.find_shift_s(axis)
        return replace(self._map_spans(lambda spans: spans.shift_times(shift_s)), axis=axis)

    def _map_spans(self, transform: Callable[[Spans], Spans]) -> Self:
        series = {
            column: series._replace(spans=transform(series.spans), implied=transform(series.implied))
            for column, series in self.series.items()
        }
        return replace(self, series=series)


def concatenate_spans(parts: Sequence[Spans]) -> Spans:
    return Spans(*map(np.concatenate, zip(*parts, strict=True)))


def to_subbasin_column(index: int) -> str:
    """Return the key in `Observations.series` of the mean rain of `config.subbasins[index]`."""
    return f"subbasin_{index + 1}_rain_mm"


def _find_jumps(values: np.ndarray, is_candidate: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return a mask of the candidates that are far above, or far below, the nearest valid value on both sides."""
    is_jump = np.zeros(len(values), bool)
    if len(valid_rows := np.flatnonzero(is_valid)):
        rows = np.flatnonzero(is_candidate)
        neighbours = values[valid_rows.take(valid_rows.searchsorted(rows) - np.array([[1], [0]]), mode="clip")]
        is_high = values[rows] > _MIN_CODE_JUMP_RATIO * neighbours.max(0)
        is_jump[rows] = is_high | (_MIN_CODE_JUMP_RATIO * values[rows] < neighbours.min(0))
    return is_jump


def mask_missing_codes(values: np.ndarray, kind: str, extra_codes: list[float]) -> tuple[np.ndarray, int]:
    """Return `values` of the variable `kind` with NaN for each missing-value code, and the number of those codes."""
    codes = [*_NEGATIVE_MISSING_CODES, *extra_codes]
    if kind in NON_NEGATIVE_KINDS:  # -9 is a valid level or temperature
        codes.append(-9)
    if not ((values <= max(codes)) | (values >= min(_POSITIVE_MISSING_CODES))).any():
        return values, 0
    is_code = np.isin(values, codes)
    is_candidate = np.isin(values, _POSITIVE_MISSING_CODES)
    # A positive code is also a possible flow, so it counts only far above all the other values, or as a jump.
    if is_candidate.any() and (~is_candidate & ~np.isnan(values)).any():
        is_code |= is_candidate & (values > _MIN_POSITIVE_CODE_RATIO * np.nanmax(np.where(is_candidate, 0, values)))
        is_code |= _find_jumps(values, is_candidate, ~(is_candidate | is_code | np.isnan(values)))
    return np.where(is_code, np.nan, values), int(is_code.sum())
