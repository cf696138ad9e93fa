"""The floods of a record: detected in its flow, listed in the settings, or named in the input."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import is_bare_date

MAX_FLOOD_DAYS = 30
_MAX_RISE_DAYS = 10
_MAX_RESPONSE_DAYS = 3
_MIN_FLOW_COUNT = 3
_MIN_PEAK_HEIGHT = 1e-9
_LOW_WATER_QUANTILE = 0.1
_MIN_PROMINENCE_FRACTION = 0.5  # of a peak's height above low water
_RISE_START_FRACTION = 0.05  # of a peak's height above the flow before the flood
_RECESSION_END_FRACTION = 0.1  # likewise
_NEGLIGIBLE_RAIN_FRACTION = 0.05  # of the maximum rain before the peak
_PEAK_AT_BOUNDARY = Message("records.flood_peak_at_boundary")


class Flood(NamedTuple):
    name: str
    first_row: int
    end_row: int  # exclusive

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.end_row)


class _Candidate(NamedTuple):
    peak_row: int
    first_row: int
    end_row: int
    defect: Message | None  # why the flood cannot be used


class _Peaks(NamedTuple):
    rows: np.ndarray
    flow_m3s: np.ndarray  # at every step, with its gaps interpolated
    height_m3s: np.ndarray  # above low water, and one step longer
    response_steps: int


def find_floods(basin: Basin, count: int, *, first_row: int, min_peak_m3s: float = 0) -> list[Flood]:
    """Return up to `count` of the highest well-recorded floods that start at `first_row` or later, in order of time."""
    usable = (candidate for candidate in _find_candidates(basin, first_row, min_peak_m3s) if candidate.defect is None)
    return _build_floods(basin, [(candidate.first_row, candidate.end_row) for candidate in islice(usable, count)])


def describe_skipped_floods(basin: Basin, floods: Sequence[Flood], *, first_row: int) -> tuple[Message, ...]:
    """Return why `find_floods` skipped each flood that is higher than the lowest of `floods`, the highest first."""
    min_peak_m3s = min((np.nanmax(basin.flow_m3s[flood.rows]) for flood in floods), default=np.inf)
    return tuple(
        Message(
            "records.skipped_flood",
            peak_m3s=basin.flow_m3s[candidate.peak_row],
            time=basin.get_label(candidate.peak_row),
            defect=candidate.defect,
        )
        for candidate in _find_candidates(basin, first_row, min_peak_m3s)
        if candidate.defect is not None
    )


def resolve_listed_floods(
    basin: Basin, periods: Sequence[Sequence[str]], *, warm_up_end_row: int, first_row: int
) -> list[Flood]:
    """Return the floods of the setting `floods`, whose `periods` are inclusive pairs of ISO 8601 times or dates.

    A flood that starts before `first_row` or ends after the record is omitted. An unusable one raises `InputError`.
    """
    row_ranges: list[tuple[int, int]] = []
    for start, end in sorted((basin.to_record_time(start), _resolve_end(basin, end)) for start, end in periods):
        start_row = int(basin.times.searchsorted(start))
        end_row = int(basin.times.searchsorted(end, side="right"))
        if end > basin.times[-1] or start_row < first_row:
            continue
        if start < basin.times[0]:
            raise InputError(Message("records.listed_flood_before_record", start=start, period=basin.period))
        if end_row - start_row > basin.count_steps(days=MAX_FLOOD_DAYS):
            raise InputError(Message("records.listed_flood_too_long", start=start, max_days=MAX_FLOOD_DAYS))
        if start_row < max(warm_up_end_row, 1):
            raise InputError(Message("records.listed_flood_in_warm_up", start=start))
        if row_ranges and start_row < row_ranges[-1][1] - 1:
            other_start = basin.get_label(row_ranges[-1][0])
            raise InputError(Message("records.listed_floods_overlap", start=start, other_start=other_start))
        if (defect := _find_defect(basin, start_row, end_row)) is not None:
            raise InputError(Message("records.listed_flood_unusable", start=start, defect=defect))
        row_ranges.append((start_row, end_row))
    return _build_floods(basin, row_ranges)


def resolve_named_floods(basin: Basin, *, first_row: int) -> tuple[list[Flood], tuple[Message, ...]]:
    """Return the usable `basin.events` that start at `first_row` or later, and the reason for each skipped one.

    Where two overlap, the shared steps are the spin-up of the later one, which starts where the earlier one ends.
    """
    floods: list[Flood] = []
    skipped = []
    for event in basin.events:
        rows = basin.find_event_rows(event)
        # The first step of a segment only initialises the base flow.
        starts_segment = rows.start == 0 or basin.inter_segment_mask[rows.start - 1]
        start_row = max(rows.start + int(starts_segment), floods[-1].end_row if floods else 0)
        if start_row < first_row or pd.Timestamp(event.last) > basin.times[-1]:
            continue
        if start_row < rows.stop:
            defect = _find_defect(basin, start_row, rows.stop)
        else:
            defect = Message("records.flood_within_another")
        if defect is None or defect == _PEAK_AT_BOUNDARY:
            floods.append(Flood(event.name, start_row, rows.stop))
        else:
            skipped.append(Message("records.skipped_event", name=event.name, defect=defect))
    return floods, tuple(skipped)


def _resolve_end(basin: Basin, end: str) -> pd.Timestamp:
    """A bare date includes every row that is labelled with that date, whatever the phase of the steps."""
    time = basin.to_record_time(end)
    if not is_bare_date(end):
        return time
    last_second = time.normalize() + pd.Timedelta(days=1, seconds=-1)
    return last_second - (last_second - basin.times[0]) % basin.step


@lru_cache(maxsize=1)  # the selected and the skipped floods both need it, for each parameter set that is graded
def _find_peaks(basin: Basin) -> _Peaks:
    observed_rows = np.flatnonzero(~np.isnan(basin.flow_m3s))
    flow_m3s = np.interp(np.arange(len(basin)), observed_rows, basin.flow_m3s[observed_rows])
    flow_m3s[basin.inter_segment_mask] = flow_m3s[observed_rows].min()  # separates floods in different segments
    # The appended zero gives a peak to a flood at the end of the record.
    height_m3s = np.append(flow_m3s - np.quantile(flow_m3s[observed_rows], _LOW_WATER_QUANTILE), 0)
    # A slight trend breaks the tie between two equal maxima, so that they count as one flood.
    tilted_m3s = height_m3s * (1 - 1e-9 * np.arange(len(height_m3s)) / len(height_m3s))
    peak_rows = find_prominent_peaks(tilted_m3s, _MIN_PROMINENCE_FRACTION, basin.count_steps(days=MAX_FLOOD_DAYS))
    return _Peaks(peak_rows, flow_m3s, height_m3s, _estimate_response_steps(basin, flow_m3s))


def find_prominent_peaks(heights: np.ndarray, min_fraction: float, max_distance: int) -> np.ndarray:
    """Return the indices of the positive maxima whose prominence is at least `min_fraction` of their height.

    The heights must fall that far on each side within `max_distance` steps, before they exceed the peak. Importing
    `scipy.signal.find_peaks` for this would take a sixth of the `floods` command.
    """
    padded = np.r_[np.inf, heights, np.inf]
    peaks = 1 + np.flatnonzero((heights >= _MIN_PEAK_HEIGHT) & (heights > padded[:-2]) & (heights >= padded[2:]))
    for direction in (-1, 1):
        is_confirmed = np.zeros(len(padded), bool)
        for distance in range(1, max_distance + 1):
            falls = padded[peaks] - padded[peaks + direction * distance]
            has_fallen = falls >= min_fraction * padded[peaks]
            is_confirmed[peaks[has_fallen]] = True
            peaks = peaks[~has_fallen & (falls >= 0)]
            if not len(peaks):
                break
        peaks = np.flatnonzero(is_confirmed)
    return peaks - 1


def _find_candidates(basin: Basin, first_row: int, min_peak_m3s: float) -> Iterator[_Candidate]:
    """Yield the separate floods that start at `first_row` or later, the highest first."""
    if np.count_nonzero(~np.isnan(basin.flow_m3s)) < _MIN_FLOW_COUNT:
        return
    peak_rows, flow_m3s, height_m3s, response_steps = _find_peaks(basin)
    padded_rows = [0, *peak_rows.tolist(), len(flow_m3s) - 1]
    for index in np.argsort(-flow_m3s[peak_rows], kind="stable"):
        previous_row, peak_row, next_row = padded_rows[index : index + 3]
        if flow_m3s[peak_row] < min_peak_m3s:
            return
        start_row, end_row = _find_extent(basin, flow_m3s, previous_row, peak_row, next_row, response_steps)
        if start_row < max(first_row, 1):
            continue
        is_last = index == len(peak_rows) - 1
        if is_last and height_m3s[peak_row:-1].min() > _MIN_PROMINENCE_FRACTION * height_m3s[peak_row]:
            yield _Candidate(peak_row, start_row, end_row, Message("records.flood_unfinished"))
        else:
            yield _Candidate(peak_row, start_row, end_row, _find_defect(basin, start_row, end_row))


def _find_defect(basin: Basin, first_row: int, end_row: int) -> Message | None:
    """Return why the flood in these rows cannot be graded, or None."""
    rows = slice(first_row, end_row)
    flow_m3s = basin.flow_m3s[rows]
    observed_rows = np.flatnonzero(~np.isnan(flow_m3s))
    if len(observed_rows) < _MIN_FLOW_COUNT or np.ptp(flow_m3s[observed_rows]) == 0:
        return Message("records.flood_too_few_flows", min_count=_MIN_FLOW_COUNT)
    if basin.gap_affected_mask[rows].any():
        if basin.stale_upstream_mask[rows].any():
            return Message("records.flood_inflow_missing")
        return Message("records.flood_after_rain_gap")
    spacings = np.diff(np.r_[-1, observed_rows, len(flow_m3s)])
    typical_spacing = np.median(spacings[1:-1])
    peak_index = int(np.argmax(flow_m3s[observed_rows]))
    has_gap_at_peak = spacings[peak_index : peak_index + 2].max() > max(typical_spacing, len(flow_m3s) / 10)
    if has_gap_at_peak or spacings.max() > max(typical_spacing, len(flow_m3s) / 3):
        return Message("records.flood_flow_gap")
    return _PEAK_AT_BOUNDARY if peak_index in (0, len(observed_rows) - 1) else None


def _find_extent(
    basin: Basin, flow_m3s: np.ndarray, previous_row: int, peak_row: int, next_row: int, response_steps: int
) -> tuple[int, int]:
    """Return the first and the exclusive end row of a flood: from before its rain until the flow has receded.

    `previous_row` and `next_row` are the neighbouring peaks, or the ends of the record.
    """
    earliest_row = max(previous_row, peak_row - basin.count_steps(days=_MAX_RISE_DAYS))
    rising_m3s = flow_m3s[earliest_row:peak_row]
    base_m3s = rising_m3s.min()
    height_m3s = flow_m3s[peak_row] - base_m3s
    rise_row = earliest_row + np.flatnonzero(rising_m3s <= base_m3s + _RISE_START_FRACTION * abs(height_m3s))[-1]
    rain_row = max(int(rise_row) - response_steps, 0)
    rain_mm = np.nan_to_num(basin.rain_mm[earliest_row : peak_row + 1])
    dry_rows = earliest_row + np.flatnonzero(rain_mm <= _NEGLIGIBLE_RAIN_FRACTION * rain_mm.max())
    dry_row = int(dry_rows[dry_rows <= rain_row].max(initial=min(earliest_row, rain_row)))

    gaps = basin.inter_segment_gaps
    segment_start = max((rows.stop + 1 for rows in gaps if rows.stop < peak_row), default=0)
    segment_end = min((rows.start for rows in gaps if rows.start > peak_row), default=len(basin))
    first_row = min(max(dry_row, rain_row - 2 * (peak_row - rain_row), previous_row + 2, segment_start), peak_row - 1)
    max_end_row = min(next_row + 1, first_row + basin.count_steps(days=MAX_FLOOD_DAYS), segment_end)
    falling_m3s = flow_m3s[peak_row:max_end_row]
    receded_m3s = max(base_m3s + _RECESSION_END_FRACTION * height_m3s, falling_m3s.min())
    return first_row, peak_row + int(np.argmax(falling_m3s <= receded_m3s)) + 1


def _estimate_response_steps(basin: Basin, flow_m3s: np.ndarray) -> int:
    """Return the lag that maximises the cross-correlation of the rain and the rise in flow."""
    rain_mm = np.nan_to_num(basin.rain_mm)
    rise_m3s = np.maximum(np.diff(flow_m3s, prepend=flow_m3s[0]), 0)
    lags = range(min(basin.count_steps(days=_MAX_RESPONSE_DAYS) + 1, len(flow_m3s)))
    # `einsum` uses one thread. On a busy machine, BLAS takes far longer to start its threads than to sum.
    return max(lags, key=lambda lag: np.einsum("i,i", rain_mm[: len(rain_mm) - lag], rise_m3s[lag:]))


def _build_floods(basin: Basin, row_ranges: list[tuple[int, int]]) -> list[Flood]:
    """Sort the floods, and name each by its start. Of two that overlap, the later starts at the earlier's last step."""
    floods: list[Flood] = []
    for first_row, end_row in sorted(row_ranges):
        if floods and first_row < floods[-1].end_row:
            first_row = floods[-1].end_row - 1
            floods[-1] = floods[-1]._replace(end_row=first_row)
        start = basin.times[first_row]
        floods.append(Flood(f"{start:%Y%m%d%H%M}" if start.minute else f"{start:%Y%m%d%H}", first_row, end_row))
    return floods
