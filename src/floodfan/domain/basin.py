"""A basin's record at the model's step, and scenarios of its future forcing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from floodfan.domain import gap_filling
from floodfan.domain.basin_config import DEFAULT_UPSTREAM_REACHES
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.timeline import DAY_S, Timeline
from floodfan.domain.variables import POOL_NAMES
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message, Text, render_all
from floodfan.utils.text import normalize_text
from floodfan.utils.time_parsing import Time
from floodfan.utils.units import compute_m3s_per_mm

SERIES_NAMES = ["rain_mm", "pet_mm", "flow_m3s", "temp_c", "level_m", "spread_rain_mm", *POOL_NAMES.values()]
TABLE_NAMES = ["subbasin_rain_mm", "upstream_m3s", "gauge_rain_mm"]
_REQUIRED_COLUMNS = ["rain_mm", "pet_mm", "flow_m3s"]  # in the clean table, even if empty
_MAX_LISTED_GAP_COUNT = 5
_MAX_INFLOW_AGE_H = 24

SYSTEM_INFLOW = "(system)"
"""The last inflow of a station in a river system: the flow of the stations above it, routed to its outlet."""


class Event(NamedTuple):
    """A flood that the input names, with its first and last label in ISO 8601 form."""

    name: str
    first: str
    last: str


class LaterReadings(NamedTuple):
    """The readings in a record's last step, if they stop before its end, like today's hourly ones in a daily step."""

    step_start: pd.Timestamp
    time: pd.Timestamp  # of the latest
    values: dict[str, float]  # the latest of each series at the outlet, by its column in the clean table
    rain_mm: float  # the mean of the totals of the gauges that reported
    median_rain_mm: float  # of those totals, which one faulty gauge among three cannot raise


class Scenarios(NamedTuple):
    """Future forcing with shape (scenario, step), from the step after the issue time."""

    rain_mm: np.ndarray
    temp_c: np.ndarray | None = None
    upstream_m3s: np.ndarray | None = None  # (scenario, step, inflow)

    def take(self, indices: np.ndarray) -> Scenarios:
        """Return the scenarios at `indices`."""
        arrays: list[Any] = [None if array is None else array[indices] for array in self]
        return Scenarios(*arrays)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Basin(Timeline):
    """A basin's forcing and observations. The first axis of every array is `times`, and NaN is a missing value.

    The fields hold the input. The `filled_*` properties have its gaps imputed, and the `*_mask` properties identify
    the steps that gaps make unreliable.

    Attributes:
        times: The label of each step.
        rain_mm, pet_mm, flow_m3s: The basin's mean rain, its evaporation and the flow at its outlet.
        temp_c, level_m: The air temperature and the level at the outlet, if the record has them.
        gaps: The gaps in the weather.
        notes: What was assumed or repaired in reading.
    """

    area_km2: float  # below any upstream inflow
    rain_mm: np.ndarray  # the areal mean, as a total per step
    pet_mm: np.ndarray
    flow_m3s: np.ndarray  # for a reservoir its inflow, as stated or else back-calculated
    temp_c: np.ndarray
    level_m: np.ndarray  # a river's stage, and never a pool's level
    pool_level_m: np.ndarray  # the last reading in each step
    storage_m3: np.ndarray  # at the end of each step, with any mistyped value: see `estimate_pool_state`
    release_m3s: np.ndarray  # the day's mean, or below a day the report that holds at the end of the step
    spread_rain_mm: np.ndarray  # daily totals divided evenly among their steps, where `rain_mm` is missing
    subbasin_rain_mm: np.ndarray  # (step, sub-basin), in the order of `config.subbasins`
    upstream_m3s: np.ndarray  # (step, inflow)
    gauge_rain_mm: np.ndarray  # (step, gauge)
    inflows: tuple[str, ...] = ()
    gauges: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    is_segmented: bool = False  # it holds only floods or flood seasons, and the model is reinitialised for each
    later_readings: LaterReadings | None = None  # they are not stored
    # The labels of the steps whose rain is a share of a total that ends later. They are not stored either.
    midway_times: np.ndarray = field(default_factory=lambda: np.empty(0, "M8[s]"))

    @classmethod
    def from_table(cls, table: pd.DataFrame, **fields: Any) -> Self:
        """Build a basin from the columns `SERIES_NAMES` of `table`, and other `fields`. An absent column is all NaN."""
        arrays: dict[str, Any] = dict.fromkeys(TABLE_NAMES, np.empty((len(table), 0)))
        for name in SERIES_NAMES:
            arrays[name] = table[name].to_numpy(float, copy=True) if name in table else np.full(len(table), np.nan)
        return cls(**arrays | fields)

    def __repr__(self) -> str:
        summary = Message(
            "records.basin_repr", name=self.name, area_km2=self.area_km2, period=self.period, step_h=self.step_h
        )
        return f"<Basin {summary}>"

    def select_rows(self, rows: slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in ("times", *SERIES_NAMES, *TABLE_NAMES)})

    def until(self, time: Time) -> Self:
        """Return the record up to and including `time`. A bare date includes every row of that date."""
        return super().until(time).detect_segmentation()

    def select_completed_steps(self, time: Time) -> Self:
        """Return the rows whose steps have ended by `time`, with `later_readings` only if they have too."""
        basin = super().select_completed_steps(time)
        is_too_late = self.later_readings and self.later_readings.time > self.find_last_end(time)
        return replace(basin, later_readings=None) if is_too_late else basin

    def detect_segmentation(self) -> Self:
        """Return a copy whose `is_segmented` is determined from the gaps in its rain."""
        return replace(self, is_segmented=gap_filling.is_segmented_record(self.rain_mm, self.step_h))

    def find_event_rows(self, event: Event) -> slice:
        return slice(int(self.times.searchsorted(event.first)), int(self.times.searchsorted(event.last, side="right")))

    def table(self) -> pd.DataFrame:
        """Return the clean table. Between segments it omits the rows that have at most evaporation and temperature."""
        columns = {name: getattr(self, name) for name in SERIES_NAMES}
        columns |= dict(zip(map(to_inflow_column, self.inflows), self.upstream_m3s.T, strict=True))
        columns |= dict(zip(map(to_gauge_column, self.gauges), self.gauge_rain_mm.T, strict=True))
        table = pd.DataFrame(columns, self.times)
        table = table.loc[:, table.notna().any() | table.columns.isin(_REQUIRED_COLUMNS)]
        has_values = table.drop(columns=["pet_mm", "temp_c"], errors="ignore").notna().any(axis=1)
        if self.events:
            event_names = np.full(len(self), "", object)
            for event in reversed(self.events):
                event_names[self.find_event_rows(event)] = event.name
            table["event"] = event_names
        if self.step_h == 24 and self.axis.phase_s:  # otherwise a label such as 08:00 could start or end its day
            table["start"] = self.times
        return table[~self.inter_segment_mask | has_values].reset_index()

    @cached_property
    def months(self) -> np.ndarray:
        """The month of each row, from 1."""
        return self._compute_by_date(lambda dates: dates.month)

    @cached_property
    def days_of_year(self) -> np.ndarray:
        """The day of the year of each row, from 1."""
        return self._compute_by_date(lambda dates: dates.day_of_year)

    def _compute_by_date(self, get_field: Callable[[pd.DatetimeIndex], pd.Index]) -> np.ndarray:
        """Return a field of the calendar for each row. pandas would convert each row, and not each date."""
        days = self.times.as_unit("s").asi8 // DAY_S
        dates = pd.DatetimeIndex((DAY_S * np.arange(days[0], days[-1] + 1)).view("M8[s]"))
        return get_field(dates).to_numpy()[days - days[0]]

    # Properties of the basin

    @property
    def m3s_per_mm(self) -> float:
        """The flow that carries 1 mm of runoff off the basin in one step."""
        return compute_m3s_per_mm(self.area_km2, self.step_h)

    @cached_property
    def median_annual_peak_m3s(self) -> float:
        """The median of the annual maximum flows, over the years with at least half as many values as the fullest."""
        first_rows = np.arange(0, len(self), self.count_steps(days=365.25))
        counts = np.add.reduceat(~np.isnan(self.flow_m3s), first_rows)
        # A record of selected floods contains each year's maximum, however few values it has.
        min_count = 1 if self.is_segmented else max(counts.max() / 2, 1)
        peaks_m3s = np.fmax.reduceat(self.flow_m3s, first_rows)[counts >= min_count]
        return float(np.median(peaks_m3s)) if len(peaks_m3s) else np.nan

    @cached_property
    def is_routed(self) -> bool:
        """Whether any water passes through a river reach, so that the parameters KE and XE have an effect."""
        return any(self.inflow_reaches) or any(subbasin.reaches for subbasin in self.config.subbasins)

    @cached_property
    def inflow_reaches(self) -> tuple[int, ...]:
        """The number of reaches between each of `inflows` and the outlet."""
        reaches = self.config.upstream_reaches
        counts = {normalize_text(name): count for name, count in reaches.items()} if isinstance(reaches, dict) else {}
        counts[SYSTEM_INFLOW] = 0
        default_count = DEFAULT_UPSTREAM_REACHES if isinstance(reaches, dict) else reaches
        return tuple(counts.get(normalize_text(inflow), default_count) for inflow in self.inflows)

    @property
    def has_system_inflow(self) -> bool:
        return self.inflows[-1:] == (SYSTEM_INFLOW,)

    @property
    def own_inflows(self) -> tuple[str, ...]:
        """The inflows that the basin's own data give."""
        return self.inflows[:-1] if self.has_system_inflow else self.inflows

    @property
    def has_pool(self) -> bool:
        """Whether the outlet is a reservoir."""
        has_readings = any(np.isfinite(getattr(self, name)).any() for name in POOL_NAMES.values())
        return self.config.reservoir is not None or has_readings

    @property
    def reservoir(self) -> ReservoirConfig:
        """The reservoir of a basin that `has_pool`. One that is known only by its readings has no curve or limit."""
        return self.config.reservoir or ReservoirConfig(name=self.name)

    @property
    def has_temperature(self) -> bool:
        """Whether more than half of the steps have a temperature."""
        return bool(np.isnan(self.temp_c).mean() < 0.5)

    # Imputed forcing

    @cached_property
    def known_rain_mm(self) -> np.ndarray:
        """`rain_mm`, or `spread_rain_mm` where that is missing."""
        return np.where(np.isnan(self.rain_mm), self.spread_rain_mm, self.rain_mm)

    @cached_property
    def filled_rain_mm(self) -> np.ndarray:
        return gap_filling.fill_rain(self.known_rain_mm, self.step_h)

    @cached_property
    def filled_pet_mm(self) -> np.ndarray:
        return gap_filling.fill_evaporation(self.pet_mm, self.times)

    @cached_property
    def filled_temp_c(self) -> np.ndarray:
        if np.isnan(self.temp_c).all():
            return np.zeros(len(self))
        cycles = gap_filling.fit_temperature_cycles(self.times, self.temp_c)
        climatological_c = gap_filling.compute_climatological_temp_c(cycles, self.times)
        return gap_filling.fill_temperature(self.temp_c, climatological_c, self.step_h)

    @cached_property
    def filled_upstream_m3s(self) -> np.ndarray:
        """`upstream_m3s` filled forward, since a release holds until the next is reported."""
        if self.upstream_m3s.size == 0:
            return self.upstream_m3s
        return pd.DataFrame(self.upstream_m3s).ffill().bfill().fillna(0).to_numpy(float, copy=True)

    # Gaps, and the steps that they affect

    @cached_property
    def upstream_age_h(self) -> np.ndarray:
        """At each step, the age of the latest observation, maximised over the inflows; infinite before the first."""
        age_steps = np.zeros(len(self))
        for inflow_m3s in self.upstream_m3s.T:
            last_rows = gap_filling.find_last_valid_rows(inflow_m3s)
            age_steps = np.maximum(age_steps, np.where(last_rows < 0, np.inf, np.arange(len(self)) - last_rows))
        return self.step_h * age_steps

    @property
    def stale_upstream_mask(self) -> np.ndarray:
        return self.upstream_age_h > _MAX_INFLOW_AGE_H

    @cached_property
    def inter_segment_gaps(self) -> list[slice]:
        """The rows between consecutive segments. They exclude the last row, so that a forecast can start there."""
        if not self.is_segmented:
            return []
        event_starts = {self.find_event_rows(event).start for event in self.events}
        min_length = self.count_steps(days=gap_filling.MIN_INTER_SEGMENT_GAP_DAYS)
        return [
            slice(rows.start, min(rows.stop, len(self) - 1))
            for rows in gap_filling.find_runs(np.isnan(self.rain_mm), self.count_steps(days=1))
            if rows.stop - rows.start >= min_length
            or (rows.stop in event_starts and np.isnan(self.spread_rain_mm[rows]).all())
        ]

    @cached_property
    def inter_segment_mask(self) -> np.ndarray:
        return gap_filling.build_mask(self.inter_segment_gaps, len(self))

    @cached_property
    def untimed_rain_mask(self) -> np.ndarray:
        """The steps between segments, and those with only a daily rain total. No test forecast is issued there."""
        return self.inter_segment_mask | (np.isnan(self.rain_mm) & ~np.isnan(self.spread_rain_mm))

    @property
    def midway_mask(self) -> np.ndarray:
        """The steps of `midway_times`. A forecast from one knows part of the coming rain, so it is no fair test."""
        return self.times.isin(self.midway_times)

    @cached_property
    def gap_affected_mask(self) -> np.ndarray:
        """The steps whose simulated flow depends on a long gap in the rain or in an inflow."""
        is_affected = gap_filling.build_mask(self._gap_affected_rows, len(self))
        return is_affected | self.untimed_rain_mask | self.stale_upstream_mask

    @cached_property
    def gap_affected_steps_ahead(self) -> int:
        """The number of steps after the end of the record that a long gap in the rain still affects."""
        return max([0, *(rows.stop - len(self) for rows in self._gap_affected_rows)])

    @cached_property
    def _gap_affected_rows(self) -> list[range]:
        return gap_filling.find_gap_affected_rows(np.where(self.inter_segment_mask, 0, self.known_rain_mm), self.step_h)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """Every gap in the weather within the segments: series, first, last, steps, and long (a long gap in rain)."""
        weather = {"rain_mm": self.known_rain_mm, "pet_mm": self.pet_mm}
        if self.has_temperature:
            weather["temp_c"] = self.temp_c
        rows = []
        for name, values in weather.items():
            for gap in gap_filling.find_gaps(np.where(self.inter_segment_mask, 0, values)):
                is_long = name == "rain_mm" and not gap.is_short(self.step_h)
                rows.append((name, gap.first_row, gap.first_row + gap.step_count - 1, gap.step_count, is_long))
        table = pd.DataFrame(rows, columns=["series", "first", "last", "steps", "long"]).astype({"long": bool})
        return table.assign(**{column: self.times[table[column].to_numpy(int)] for column in ("first", "last")})

    # Notes

    @property
    def notes(self) -> tuple[Text, ...]:
        """What was assumed in reading the record, and where its weather is missing, in the current locale."""
        return render_all(self.note_messages)

    @property
    def note_messages(self) -> tuple[Message, ...]:
        return (*self.input_notes, *self._describe_segments(), *self.gap_notes)

    @cached_property
    def gap_notes(self) -> tuple[Message, ...]:
        """A message for each kind of gap in `gaps`."""
        return tuple(self._describe_gaps())

    def _describe_gaps(self) -> Iterator[Message]:
        gaps = self.gaps
        if len(short_gaps := gaps[(gaps.series == "rain_mm") & ~gaps.long]):
            yield Message("records.short_rain_gaps", gaps=self._list_gaps(short_gaps))
        if len(long_gaps := gaps[gaps.long]):
            yield Message("records.long_rain_gaps", gaps=self._list_gaps(long_gaps))
        if len(pet_gaps := gaps[gaps.series == "pet_mm"]):
            yield Message("records.evaporation_gaps", gaps=self._list_gaps(pet_gaps))
        if len(temperature_gaps := gaps[gaps.series == "temp_c"]):
            yield Message("records.temperature_gaps", gaps=self._list_gaps(temperature_gaps))

    def _list_gaps(self, gaps: pd.DataFrame) -> Message | list[Any]:
        """Return the latest of `gaps`, as a message parameter."""
        periods: list[Any] = []
        for gap in gaps.tail(_MAX_LISTED_GAP_COUNT).itertuples():
            first = to_display_time(gap.first, self.step_h)
            last = to_display_time(gap.last, self.step_h)
            periods.append(Message("records.period", first=first, last=last) if gap.steps > 1 else first)
        if len(gaps) > len(periods):
            return Message("records.and_earlier_gaps", gaps=periods, count=len(gaps) - len(periods))
        return periods

    def _describe_segments(self) -> Iterator[Message]:
        if not self.inter_segment_gaps:
            return
        yield Message("records.segments", count=len(gap_filling.find_runs(~self.inter_segment_mask[:-1])))
        unforced_count = sum(bool(np.isnan(self.spread_rain_mm[rows]).all()) for rows in self.inter_segment_gaps)
        if unforced_count < len(self.inter_segment_gaps):
            yield Message("records.segment_gaps_with_daily_rain", count=len(self.inter_segment_gaps) - unforced_count)
        if unforced_count:
            yield Message("records.segment_gaps_without_rain", count=unforced_count)


def to_gauge_column(gauge: str) -> str:
    """Return the name of a rain gauge's column in the clean table."""
    return f"rain_{gauge}_mm"


def match_gauges(gauges: Sequence[str], known_gauges: Sequence[str]) -> np.ndarray:
    """Return the index in `known_gauges` of each of `gauges`, by its normalised name, or -1."""
    indices = {normalize_text(gauge): index for index, gauge in enumerate(known_gauges)}
    return np.array([indices.get(normalize_text(gauge), -1) for gauge in gauges], int)


def to_inflow_column(inflow: str) -> str:
    """Return the name of an inflow's column in the clean table. An unnamed inflow is ""."""
    return f"upstream_{inflow}_m3s" if inflow else "upstream_m3s"


def to_inflow_name(column: str) -> str:
    """The inverse of `to_inflow_column`."""
    return column.removesuffix("_m3s").removeprefix("upstream").removeprefix("_")


def match_inflow_columns(inflows: Sequence[str], columns: Iterable[str], source: str | Message) -> list[str]:
    """Return the element of `columns` for each of a scheme's `inflows`. A single inflow matches any name.

    `source` names the table in the error for a missing column.
    """
    candidates = {
        normalize_text(column): column
        for column in columns
        if column.startswith("upstream_") and column.endswith("_m3s")
    }
    if len(candidates) == len(inflows) == 1:
        return list(candidates.values())
    required = [normalize_text(to_inflow_column(inflow)) for inflow in inflows]
    for column in required:
        if column not in candidates:
            raise InputError(Message("records.inflow_column_missing", source=source, column=column))
    return [candidates[column] for column in required]
