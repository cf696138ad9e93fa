"""A record compared with the present: whether its last observation is stale, or its last step is unfinished.

`now` is the present, or None for the system clock. A record with no zone is assumed to be in the system's zone.
"""

from datetime import UTC, datetime

import pandas as pd

from floodfan.domain.timeline import Timeline
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import MAX_UTC_OFFSET_H

_CLOCK_TOLERANCE = pd.Timedelta(minutes=10)  # between a data logger's clock and the system's
_MAX_REPORTING_DELAY_H = 2  # after the end of the step that is due next


def get_clock_time() -> pd.Timestamp:
    """Return the system clock's time, in the system's zone."""
    return pd.Timestamp(datetime.now(UTC).astimezone())


def find_present(record: Timeline, now: pd.Timestamp | None, row: int = -1) -> pd.Timestamp | None:
    """Return the time, on the clock of `record`, up to which its steps can have ended.

    Return None if the zone of a sub-daily record is assumed, and the step at `row` has not even begun in that zone.
    """
    present = _to_record_clock(record, now) + _CLOCK_TOLERANCE
    is_zone_assumed = record.step_h < 24 and record.utc_offset_h is None and (now is None or now.tz is not None)
    return None if is_zone_assumed and record.times[row] - record.step >= present - _CLOCK_TOLERANCE else present


def find_last_finished_row(record: Timeline, row: int, now: pd.Timestamp | None) -> int:
    """Return `row` if its step has ended, and otherwise the last row whose step has, or -1."""
    present = find_present(record, now, row)
    step_end = record.get_step_end(record.times[row])
    if present is None or not present < step_end <= present + record.step + pd.Timedelta(hours=MAX_UTC_OFFSET_H):
        return row
    return max(row + (present - step_end) // record.step, -1)


def compute_stale_h(record: Timeline, row: int, *, at: pd.Timestamp | None, now: pd.Timestamp | None) -> float:
    """Return the age of `row` in hours if it is stale, and otherwise 0. Raise `InputError` if it is in the future.

    A row that was requested with `at` is compared only with an explicit `now`.
    """
    if now is None and at is not None:
        return 0.0
    age_h = (_to_record_clock(record, now) - record.get_step_end(record.times[row])) / pd.Timedelta(hours=1)
    if age_h < -record.step_h - MAX_UTC_OFFSET_H:
        raise InputError(Message("forecasting.observation_in_future", name=record.name, time=record.get_label(row)))
    return age_h if age_h > compute_max_age_h(record.step_h) else 0.0


def compute_max_age_h(step_h: float) -> float:
    """Return the age beyond which the last observation is stale."""
    return step_h + _MAX_REPORTING_DELAY_H


def _to_record_clock(record: Timeline, now: pd.Timestamp | None) -> pd.Timestamp:
    present = get_clock_time() if now is None else now
    if present.tz is None:
        return present
    return present.tz_localize(None) if record.utc_offset_h is None else record.to_record_time(present)
