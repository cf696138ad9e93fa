"""The time model of a record: timestamp conventions, the regular time axis, and the base class of all records.

A time whose name ends in `_s` is an integer count of seconds since 1970 on the record's own clock.
"""

from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import Duration, Time, is_bare_date, parse_duration_h, parse_time

HOUR_S = 3600
DAY_S = 86_400
_STEP_COUNT_TOLERANCE = 1e-6
_MAX_HISTORY_DAYS = 730  # of the fitted record that `LevelRecord.prepend_history` copies
# A format 1 file stores its notes as English sentences.
_FORMAT_1_RATED_FLOWS_PREFIX = "Flows taken from the level by the rating"

Stamp = Literal["instant", "start", "end", "date"]
"""A value is measured at its timestamp (`instant`), or is a total or mean over the interval that starts or ends there.

A `date` has no time zone, and denotes one of the record's own days.
"""


class TimeConvention(NamedTuple):
    """What the timestamps of a series mean. A field is None where the source does not state it.

    Every source declares one for each series, and only `preprocessing.intervals` interprets it.
    """

    stamp: Stamp | None = None
    utc_offset_s: int | None = None


class TimeAxis(NamedTuple):
    """The regular steps of a record, with no first or last step."""

    step_s: int
    phase_s: int  # offset of the labels from a multiple of `step_s`
    day_start_s: int  # after midnight
    utc_offset_s: int | None

    @property
    def label_to_end_s(self) -> int:
        """The offset from a label to the end of its step. A step shorter than a day is labelled at its end."""
        return DAY_S + self.day_start_s - self.phase_s if self.step_s == DAY_S else 0


class TimeGrid(NamedTuple):
    """A finite range of steps, onto which series are resampled."""

    first_label_s: int
    step_s: int
    step_count: int
    label_to_end_s: int  # as in `TimeAxis`

    @property
    def step_h(self) -> float:
        return self.step_s / HOUR_S

    @property
    def labels_s(self) -> np.ndarray:
        return self.first_label_s + self.step_s * np.arange(self.step_count)

    @property
    def edges_s(self) -> np.ndarray:
        """The start of the first step and the end of every step, with shape (step_count + 1,)."""
        return self.first_label_s + self.label_to_end_s + self.step_s * np.arange(-1, self.step_count)

    @property
    def times(self) -> pd.DatetimeIndex:
        step = pd.Timedelta(seconds=self.step_s)
        return pd.date_range(
            from_epoch_s(self.first_label_s), periods=self.step_count, freq=step, name="time", unit="s"
        )

    def scatter_values(self, ends_s: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return, for each step, the element of `values` whose `ends_s` is the end of that step, or NaN."""
        offsets_s = ends_s - (self.first_label_s + self.label_to_end_s)
        rows = offsets_s // self.step_s
        is_on_grid = (rows * self.step_s == offsets_s) & (rows >= 0) & (rows < self.step_count)
        series = np.full(self.step_count, np.nan, values.dtype)
        selection = slice(None) if is_on_grid.all() else is_on_grid
        series[rows[selection]] = values[selection]
        return series

    def has_edges_at(self, times_s: np.ndarray) -> bool:
        """Return whether all of `times_s` are step boundaries."""
        return not compute_remainder_s(times_s - (self.first_label_s + self.label_to_end_s), self.step_s).any()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Timeline:
    """The regularly spaced rows of a record, and how it was read. Subclasses add the values."""

    name: str
    step_h: float
    times: pd.DatetimeIndex  # the labels, without a time zone
    utc_offset_h: float | None = None  # of `times`, if known
    input_notes: tuple[Message, ...] = ()  # what was assumed or repaired in the input
    config: BasinConfig = field(default_factory=BasinConfig)  # also applies to later observations

    def __len__(self) -> int:
        return len(self.times)

    @property
    def step(self) -> pd.Timedelta:
        return to_timedelta(self.step_h)

    @property
    def duration_days(self) -> float:
        return len(self) * self.step / pd.Timedelta(days=1)

    @property
    def period(self) -> Message:
        """The range from the first label to the last."""
        return Message("records.period", first=self.get_label(0), last=self.get_label(-1))

    @property
    def axis(self) -> TimeAxis:
        step_s = round(self.step_h * HOUR_S)
        phase_s = to_epoch_s(self.times[0]) % step_s
        if self.config.day_starts_h is not None:
            day_start_s = round(self.config.day_starts_h * HOUR_S)
        else:
            day_start_s = phase_s if step_s == DAY_S else 0
        utc_offset_s = None if self.utc_offset_h is None else round(self.utc_offset_h * HOUR_S)
        return TimeAxis(step_s, phase_s, day_start_s, utc_offset_s)

    @property
    def has_explicit_day_start(self) -> bool:
        """Whether a daily record specifies the hour at which its days start. Bare dates do not."""
        return self.config.day_starts_h is not None or self.axis.phase_s > 0

    @property
    def has_rated_flows(self) -> bool:
        """Whether any flow was computed from a level by a rating curve."""
        return any(
            note.code == "records.rated_flows"
            or note.parameters.get("text", "").startswith(_FORMAT_1_RATED_FLOWS_PREFIX)
            for note in self.input_notes
        )

    def count_steps(self, *, days: float) -> int:
        """Return the nearest whole number of steps in `days`."""
        return round(days * 24 / self.step_h)

    def get_label(self, row: int) -> date:
        """Return the label of `row` as a message parameter: a date if it is a bare date, or else a time."""
        return to_display_time(self.times[row], self.step_h)

    def match_times(self, times: pd.DatetimeIndex) -> np.ndarray:
        """Return the row that is labelled with each of `times`, or -1."""
        step_s = round(self.step_h * HOUR_S)
        offsets_s = times.as_unit("s").asi8 - to_epoch_s(self.times[0])
        rows = offsets_s // step_s
        return np.where((rows * step_s == offsets_s) & (rows >= 0) & (rows < len(self)), rows, -1)

    def get_step_end(self, label: pd.Timestamp) -> pd.Timestamp:
        return label + compute_label_to_end(label, self.step_h, self.config.day_starts_h)

    def with_note(self, note: Message) -> Self:
        """Return a copy with `note` appended to `input_notes`."""
        return replace(self, input_notes=(*self.input_notes, note))

    def select_rows(self, rows: slice) -> Self:
        return replace(self, times=self.times[rows])

    def head(self, row_count: int) -> Self:
        return self.select_rows(slice(row_count))

    def until(self, time: Time) -> Self:
        """Return the record up to and including `time`. A bare date includes every row of that date."""
        return self.head(self._count_rows_until(self.find_last_time(time), time))

    def select_completed_steps(self, time: Time) -> Self:
        """Return the rows whose steps have ended by `time`."""
        last_label = self.find_last_end(time) - pd.Timedelta(seconds=self.axis.label_to_end_s)
        return self.head(self._count_rows_until(last_label, time))

    def find_last_time(self, time: Time) -> pd.Timestamp:
        """Return the last second that `time` denotes, on this record's clock."""
        if is_bare_date(time):
            return parse_time(time) + pd.Timedelta(seconds=DAY_S - 1)
        return self.to_record_time(time)

    def find_last_end(self, time: Time) -> pd.Timestamp:
        """Like `find_last_time`, but in a daily record a bare date lasts until the step of that date has ended."""
        if self.step_h == 24 and is_bare_date(time):
            return self.get_step_end(self.to_record_time(time))
        timestamp = parse_time(time)
        return self.find_last_time(time) if timestamp.tz or is_bare_date(time) else timestamp

    def find_first_row(self, time: Time) -> int:
        """Return the index of the first row at or after `time`."""
        row = int(self.times.searchsorted(self.to_record_time(time)))
        if row == len(self):
            raise InputError(Message("records.time_after_record", time=time, period=self.period))
        return row

    def find_row(self, time: Time) -> int:
        """Return the index of the row whose label is `time`."""
        label = self.to_record_time(time)
        row = self._count_rows_until(label, time) - 1
        if self.times[row] != label:
            raise InputError(
                Message("records.time_not_a_row", time=time, period=self.period, nearest=self.get_label(row))
            )
        return row

    def to_record_times(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        """Convert `times` to this record's labels. In a daily record, bare dates denote the rows of those days."""
        if times.tz is not None:
            if self.utc_offset_h is None:
                raise InputError(Message("records.unexpected_time_zone", source=times[0].isoformat(" ")))
            return times.tz_convert(None) + pd.Timedelta(hours=self.utc_offset_h)
        if self.step_h == 24 and times.is_normalized:
            return times + (self.times[0] - self.times[0].normalize())
        return times

    def to_record_time(self, time: Time) -> pd.Timestamp:
        return self.to_record_times(pd.DatetimeIndex([parse_time(time)]))[0]

    def validate_same_axis(self, fitted: Timeline) -> None:
        """Raise `InputError` unless this record has the step, UTC offset, day start and phase of `fitted`."""
        if self.step_h != fitted.step_h:
            raise InputError(
                Message("records.step_mismatch", name=self.name, step_h=self.step_h, fitted_step_h=fitted.step_h)
            )
        if None not in (self.utc_offset_h, fitted.utc_offset_h) and self.utc_offset_h != fitted.utc_offset_h:
            raise InputError(
                Message(
                    "records.utc_offset_mismatch",
                    name=self.name,
                    offset_h=self.utc_offset_h,
                    fitted_offset_h=fitted.utc_offset_h,
                )
            )
        are_days_explicit = self.step_h == 24 and self.has_explicit_day_start and fitted.has_explicit_day_start
        if are_days_explicit and self.axis.day_start_s != fitted.axis.day_start_s:
            raise InputError(
                Message(
                    "records.day_start_mismatch",
                    name=self.name,
                    start_h=self.axis.day_start_s / HOUR_S,
                    fitted_start_h=fitted.axis.day_start_s / HOUR_S,
                )
            )
        if (self.times[0] - fitted.times[0]) % self.step:
            raise InputError(
                Message("records.phase_mismatch", name=self.name, time=self.times[0], fitted_time=fitted.times[0])
            )

    def _count_rows_until(self, last_label: pd.Timestamp, requested_time: Time) -> int:
        row_count = int(self.times.searchsorted(last_label, side="right"))
        if row_count == 0:
            raise InputError(Message("records.time_before_record", time=requested_time, period=self.period))
        return row_count


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LevelRecord(Timeline):
    """The record that level rules are fitted on: a level or a flow, with rain and any other columns."""

    target: str  # the column that is forecast
    series: pd.DataFrame  # indexed by `times`; a missing number is NaN, and missing text is ""
    pool_columns: dict[str, str] = field(default_factory=dict)  # a reservoir's "inflow", "release" and "storage"
    converted_from_unit: str = ""  # the target's unit in the source, if it was converted; it is not stored

    @property
    def level(self) -> np.ndarray:
        """The values of `target`, which may be a flow."""
        return self.series[self.target].to_numpy()

    def select_rows(self, rows: slice) -> Self:
        return replace(self, times=self.times[rows], series=self.series.iloc[rows])

    def reindex_times(self, times: pd.DatetimeIndex) -> Self:
        """Return the record on `times`, with missing values in any new rows."""
        return replace(self, times=times, series=fill_missing_text(self.series.reindex(times)))

    def prepend_history(self, fitted: LevelRecord) -> Self:
        """Return this record preceded by the end of `fitted`, so that a few recent rows suffice for a forecast."""
        history_start = max(fitted.times[0], self.times[0] - pd.Timedelta(days=_MAX_HISTORY_DAYS))
        series = pd.concat([fitted.series[fitted.times < self.times[0]], self.series])
        times = pd.date_range(min(history_start, self.times[0]), self.times[-1], freq=self.step, name="time", unit="s")
        return replace(self, series=series).reindex_times(times)


def fill_missing_text(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with "" for every missing value in its non-numeric columns."""
    return table.fillna(dict.fromkeys(table.select_dtypes(exclude="number"), ""))


def count_steps(duration: Duration, step_h: float) -> int:
    """Return the number of steps of `step_h` hours in `duration`, which must be a positive multiple of the step."""
    duration_h = parse_duration_h(duration)
    step_count = round(duration_h / step_h)
    if step_count < 1 or abs(step_count - duration_h / step_h) > _STEP_COUNT_TOLERANCE:
        raise InputError(
            Message(
                "records.duration_off_step",
                duration_h=duration_h,
                step_h=step_h,
                suggestion=_format_duration_argument(max(step_count, 1) * step_h),
            )
        )
    return step_count


def compute_label_to_end(label: pd.Timestamp, step_h: float, day_starts_h: float | None) -> pd.Timedelta:
    """Return the offset from `label` to the end of its step.

    A sub-daily row is labelled at its end. A daily row is labelled at its start, or by its date.
    """
    if step_h < 24:
        return pd.Timedelta(0)
    start = label if day_starts_h is None else label.normalize() + pd.Timedelta(hours=day_starts_h)
    return start + to_timedelta(step_h) - label


def compute_remainder_s(times_s: np.ndarray, period_s: int) -> np.ndarray:
    """Return `times_s % period_s`. NumPy's own modulo is several times slower."""
    return times_s - times_s // period_s * period_s


@cache
def to_timedelta(step_h: float) -> pd.Timedelta:
    """Convert hours to a `Timedelta` in whole seconds."""
    return pd.Timedelta(seconds=round(step_h * HOUR_S)).as_unit("s")


def to_epoch_s(time: pd.Timestamp) -> int:
    return round(time.timestamp())


def from_epoch_s(time_s: int) -> pd.Timestamp:
    return pd.Timestamp(time_s, unit="s")


def _format_duration_argument(hours: float) -> str:
    """Return `hours` in the syntax of `parse_duration_h`, which is the same in every language."""
    if hours % 24 == 0:
        return f"{hours / 24:g}d"
    return f"{hours:g}h" if hours % 1 == 0 else f"{hours * 60:.0f}min"
