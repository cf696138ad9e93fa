"""Rain reports in the layout of SL 323, from a database or a file.

DRP is the depth over the interval INTV that ends at TM. DYP is the depth over the day that ends at 08:00. In every
frame, TM and start are seconds of Beijing time. This module must not import SQLAlchemy, which is optional.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

from floodfan.domain.timeline import DAY_S, HOUR_S
from floodfan.preprocessing.intervals import find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

DAY_STARTS_H = 8


def build_rain_totals(source: Message | str, rows: pd.DataFrame, latest_s: int, notes: list[Message]) -> pd.DataFrame:
    """Return the reports of one gauge as depths DRP, in mm, over the intervals from start to TM.

    `rows` has the columns TM, DRP, INTV and DYP. `latest_s` is the time of the last report of any station. The column
    is_implied marks the zeros that the gauge did not report. Assumptions are appended to `notes`.
    """
    if "is_implied" not in rows:
        rows = rows.assign(is_implied=False)
    is_day_end = rows.TM % DAY_S == DAY_STARTS_H * HOUR_S
    daily_rows = rows[rows.DYP.notna() & is_day_end]  # at other hours, DYP is 0 or a running total
    repeats_daily_total = is_day_end & rows.INTV.isna() & (rows.DRP == rows.DYP)
    interval_rows = rows[rows.DRP.notna() & ~repeats_daily_total]
    interval_rows = interval_rows.assign(start=interval_rows.TM - _infer_intervals_s(source, interval_rows, notes))
    totals = [interval_rows, daily_rows.assign(start=daily_rows.TM - DAY_S, DRP=daily_rows.DYP, is_implied=False)]
    last_daily_s = daily_rows.TM[daily_rows.DYP >= 0].max()  # a missing-value code does not show that the gauge works
    is_day_open = len(interval_rows) and last_daily_s < latest_s < last_daily_s + DAY_S
    if is_day_open and not _reports_dry_intervals(interval_rows, last_daily_s):
        notes.append(Message("database.unreported_rain_is_zero"))
        totals.append(_build_implied_zeros(interval_rows, last_daily_s, latest_s))
    return pd.concat(totals).sort_values("TM", kind="stable")


def decode_durations_s(source: Message | str, rows: pd.DataFrame, column: str, notes: list[Message]) -> pd.Series:
    """Return `column`, which is INTV or INQDR, in seconds, with NaN where it is empty or 0.

    Its encoding is hours.minutes, so 0.30 is half an hour. Some bureaus write 0.5, which the spacing of TM reveals.
    """
    durations = rows[column]
    hours, minutes = np.divmod((durations * 100).round(), 100)
    for duration, times_s in rows.TM[minutes > 0].groupby(durations):
        if find_typical_spacing_s(times_s.to_numpy()) == round(duration * HOUR_S):
            minutes = minutes.mask(duration == durations, round(duration % 1 * 60))
            notes.append(Message("database.duration_is_decimal", column=column, value=duration))
    invalid_rows = rows[(minutes >= 60) | (hours < 0)]
    if len(invalid_rows):
        raise InputError(
            Message(
                "database.duration_invalid",
                source=source,
                column=column,
                value=invalid_rows[column].iloc[0],
                time=pd.Timestamp(invalid_rows.TM.iloc[0], unit="s"),
            )
        )
    return (hours * HOUR_S + minutes * 60).replace(0, np.nan)


def _infer_intervals_s(source: Message | str, rows: pd.DataFrame, notes: list[Message]) -> pd.Series:
    """A row without INTV gets the commonest interval, or the time since the previous row if that is shorter."""
    intervals_s = decode_durations_s(source, rows, "INTV", notes)
    if missing_count := int(intervals_s.isna().sum()):
        typical_s = intervals_s.mode()[0] if missing_count < len(rows) else HOUR_S
        intervals_s = intervals_s.fillna(rows.TM.diff().replace(0, np.nan).fillna(typical_s).clip(upper=typical_s))
        notes.append(Message("database.interval_assumed", source=source, row_count=missing_count))
    return intervals_s.astype(np.int64)


def _reports_dry_intervals(rows: pd.DataFrame, day_end_s: int) -> bool:
    """Return whether the gauge sent zeros for most of the day that ends at `day_end_s`. Its silence is then a fault."""
    is_zero = (rows.DRP == 0) & ~rows.is_implied.astype(bool)
    zeros = rows[is_zero & rows.TM.between(day_end_s - DAY_S, day_end_s, "right")].drop_duplicates("TM")
    durations_s = zeros.TM - zeros.start
    return bool(durations_s[durations_s < DAY_S].sum() > DAY_S / 2)


def _build_implied_zeros(rows: pd.DataFrame, start_s: int, end_s: int) -> pd.DataFrame:
    """Return a zero for each interval from `start_s` to `end_s` that `rows` do not cover.

    A gauge reports nothing while it is dry, and confirms that it works only at 08:00.
    """
    rows = rows[start_s < rows.TM]
    edges_s = np.unique([start_s, end_s, *rows.start[rows.start > start_s], *rows.TM])
    gaps = [(start, end) for start, end in pairwise(edges_s) if not ((rows.start < end) & (start < rows.TM)).any()]
    return pd.DataFrame(gaps, [0] * len(gaps), ["start", "TM"], np.int64).assign(DRP=0.0, is_implied=True)
