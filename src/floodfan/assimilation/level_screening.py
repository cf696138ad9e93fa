"""Quality control for level rules, which have no model: each value against the record's largest changes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.suspect_values import (
    MIN_SUSPECT_PROBABILITY,
    REJECTION_PROBABILITY,
    Ruling,
    SuspectValue,
    match_rulings,
)
from floodfan.domain.timeline import LevelRecord
from floodfan.utils.messages import Message

_RECENT_DAYS = 7
# The odds of an error are (ratio / _EVEN_ODDS_RATIO) ** _ODDS_EXPONENT, for a change over the record's largest.
_EVEN_ODDS_RATIO = 2
_ODDS_EXPONENT = 4
_ZERO_ODDS_FACTOR = 20  # a failed gauge often reads exactly 0
_MAX_RECORD_UNDERSHOOT_FRACTION = 0.25  # of its range, by which a level may be below the record after any gap
_MAX_SPIKE_REMAINDER = 0.25  # of a rise, that may be left at the next observation
_MIN_CHANGE_FRACTION = 0.02  # of the record's range, that is always plausible

# Rejecting a true rise suppresses a flood warning, so a rise within the bounds below is at most doubted.
_MAX_PLAUSIBLE_RISE_PROBABILITY = 0.3
_MAX_PLAUSIBLE_RISE_RATIO = 4  # to the reference rise, with no rain or inflow and a record of `_LONG_RECORD_DAYS`
_LONG_RECORD_DAYS = 3650
_FLOW_EXPONENT = 2  # a flow grows with about the square of the stage
_MAX_EXCESS_RATIO = 3  # of the height above the record's highest value, to its range
_MAX_EXCESS_M = 5
_MAX_EXCESS_FACTOR = 2  # in a record storm; it is bounded because a reservoir's inflow may be computed from its level

_FORCING_DAYS = 3
_UNKNOWN_FORCING = 1.0  # equal to the record's highest
# The reference rise is the record's largest at a forcing of up to `_FORCING_FACTOR` × forcing + `_FORCING_MARGIN`.
_FORCING_FACTOR = 2
_FORCING_MARGIN = 0.05

# With hindsight, a flashy river's peak is a flood within these bounds.
_MIN_FLOOD_FORCING = 0.25
_MAX_FLOOD_PEAK_RATIO = 15  # of its height above the running median, to the 99% quantile of such heights


class LevelScreening(NamedTuple):
    record: LevelRecord  # rejected values are NaN
    suspect_values: tuple[SuspectValue, ...]  # over `MIN_SUSPECT_PROBABILITY`, ascending in time
    spike_rows: list[int]  # of the values that were used when they arrived, and rejected at the next observation


class _ChangeLimits(NamedTuple):
    """The extremes of a fitted record. Changes are per `usual_gap_steps`, the median time between observations."""

    usual_gap_steps: float
    forcings: np.ndarray  # (observation,), ascending; see `_compute_forcings`
    reference_rises: np.ndarray  # (observation,): the largest rise at up to each of `forcings`
    short_record_factor: float  # by which real rises may exceed those of a record shorter than `_LONG_RECORD_DAYS`
    tolerance_exponent: int
    max_fall: float
    max_undershoot: float  # below the lowest value of the preceding `_RECENT_DAYS`
    # The same two as fractions of the height above `lowest`, since a river falls faster from a higher flood.
    max_fall_fraction: float
    max_undershoot_fraction: float
    max_before_zero: float  # the highest value that a 0 followed, or else the lowest that is positive
    lowest: float
    highest: float
    max_excess: float  # above `highest`

    def look_up_reference_rise(self, forcing: np.ndarray) -> np.ndarray:
        """Return the record's largest rise after a similar or lower `forcing`."""
        counts = self.forcings.searchsorted(_FORCING_FACTOR * forcing + _FORCING_MARGIN, side="right")
        return self.reference_rises[np.where(counts > 0, counts - 1, -1)]


def screen_levels(record: LevelRecord, fitted: LevelRecord, rulings: Sequence[Ruling] = ()) -> LevelScreening:
    """Apply `rulings` to `record`, and remove the values of its target that are more likely wrong than right.

    `fitted` is the rules' record. A value is judged by the accepted ones before it, and a rise again by the next one.
    """
    series = record.series.copy()
    accepted_rows = set()
    for row, ruling in match_rulings(record, rulings):
        if ruling.action == "reject":
            series.loc[record.times[row], ruling.series] = np.nan
        elif ruling.series == record.target:
            accepted_rows.add(row)
    levels = series[record.target].to_numpy(copy=True)
    limits = _measure_change_limits(fitted)
    recent_steps = record.count_steps(days=_RECENT_DAYS)
    forcings = _compute_forcings(series, fitted)
    probabilities, spike_rows = _remove_wrong_levels(levels, forcings, limits, recent_steps, accepted_rows)
    suspect_values = tuple(
        SuspectValue(record.target, record.times[row], float(series[record.target].iloc[row]), "wrong", probability)
        for row, probability in probabilities.items()
        if probability > MIN_SUSPECT_PROBABILITY
    )
    series[record.target] = levels
    return LevelScreening(replace(record, series=series), suspect_values, spike_rows)


def find_level_spikes(record: LevelRecord) -> np.ndarray:
    """Return a mask of the values that jump or drop for up to three observations, as entry errors and outages do.

    This uses later steps, so it is for a fit and its scores, never for a forecast. Unless the target is a level or a
    storage, such a spike may be real, and the mask is all False.
    """
    level = record.series[record.target].dropna()
    low, high = level.quantile([0.01, 0.99])
    heights = level - level.rolling(7, center=True, min_periods=4).median()
    forcings = pd.Series(_compute_forcings(record.series, record), record.times)[level.index]
    is_flood = (forcings > _MIN_FLOOD_FORCING) & (heights <= _MAX_FLOOD_PEAK_RATIO * heights.quantile(0.99))
    is_spike = ((heights > 2 * (high - low)) & ~is_flood) | ((-heights > (high - low) / 2) & (level <= low))
    is_screened = record.target.endswith("_m") or record.target == record.pool_columns.get("storage")
    return record.times.isin(level.index[is_spike]) & (is_screened and high > low)


def remove_level_spikes(record: LevelRecord) -> LevelRecord:
    """Return `record` with NaN for the values of `find_level_spikes`."""
    is_spike = find_level_spikes(record)
    if not is_spike.any():
        return record
    level = record.series[record.target]
    row = int(np.argmax((level - level.median()).abs().where(is_spike, 0)))
    details = {"count": is_spike.sum(), "time": record.get_label(row)}
    if record.target.endswith("_m"):
        note = Message("records.level_spikes", level_m=level.iloc[row], **details)
    else:
        note = Message("level_rules.storage_spikes", column=record.target, value=level.iloc[row], **details)
    return replace(record, series=record.series.assign(**{record.target: level.mask(is_spike)})).with_note(note)


def _compute_forcings(series: pd.DataFrame, fitted: LevelRecord) -> np.ndarray:
    """Return (step,): the recent rain or inflow over its maximum in `fitted`, for the column where that is highest."""
    # A station's own flow may be computed from its level, so it is no evidence for that level.
    excluded_columns = {fitted.target, fitted.pool_columns.get("release"), "flow_m3s"}
    columns = [
        column
        for column in fitted.series.select_dtypes("number")
        if (re.fullmatch(r"rain_(.+_)?mm|.+_m3s", column) and column not in excluded_columns)
        or column == fitted.pool_columns.get("inflow") != fitted.target
    ]
    window_steps = fitted.count_steps(days=_FORCING_DAYS)
    maxima = fitted.series[columns].rolling(window_steps).mean().max()
    ratios = series[columns].rolling(window_steps).mean() / maxima.where(maxima > 0)
    forcings = np.fmax.reduce(ratios.to_numpy(float), axis=1, initial=np.nan)
    return np.nan_to_num(forcings, nan=_UNKNOWN_FORCING).clip(min=0)


def _compute_gap_maxima(forcings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows` but the first, the maximum of `forcings` since the preceding one."""
    return np.maximum.reduceat(forcings[: rows.max(initial=0) + 1], rows[:-1] + 1)


def _measure_change_limits(fitted: LevelRecord) -> _ChangeLimits:
    rows, levels, undershoots = _list_observations(fitted.level, fitted.count_steps(days=_RECENT_DAYS))
    usual_gap_steps = float(np.median(np.diff(rows)))
    gap_counts = np.maximum(np.diff(rows) / usual_gap_steps, 1)
    changes = np.diff(levels) / gap_counts
    level_range = np.ptp(levels)
    min_change = _MIN_CHANGE_FRACTION * level_range
    is_high = levels[:-1] > np.median(levels)
    heights = levels[:-1] - levels.min()
    low_heights = levels[1:] + undershoots - levels.min()
    is_recently_high = low_heights > np.median(heights)
    forcings = _compute_gap_maxima(_compute_forcings(fitted.series, fitted), rows)
    order = forcings.argsort()
    # With this floor, a failed rain gauge cannot cause the rejection of a rise that the record has seen.
    min_reference_rise = max(changes.max(), min_change) / _MAX_PLAUSIBLE_RISE_RATIO
    day_count = len(rows) * usual_gap_steps * fitted.step_h / 24
    short_record_factor = math.sqrt(max(_LONG_RECORD_DAYS / day_count, 1))
    is_flow = fitted.target.endswith("_m3s")
    if is_flow:
        max_excess = np.inf
    elif fitted.target.endswith("_m"):
        max_excess = max(_MAX_EXCESS_RATIO * level_range, _MAX_EXCESS_M) * short_record_factor
    else:
        max_excess = _MAX_EXCESS_RATIO * max(level_range, levels.max())
    # A level may pass through 0 like any other value.
    lowest_positive = levels[levels > 0].min() if levels.min() >= 0 else np.inf
    return _ChangeLimits(
        usual_gap_steps=usual_gap_steps,
        forcings=forcings[order],
        reference_rises=np.maximum.accumulate(changes[order]).clip(min=max(min_reference_rise, min_change)),
        short_record_factor=short_record_factor,
        tolerance_exponent=_FLOW_EXPONENT if is_flow else 1,
        max_fall=max(-changes.min(), min_change),
        max_undershoot=max((undershoots / gap_counts).max(), min_change),
        max_fall_fraction=(-changes[is_high] / heights[is_high]).max(initial=0),
        max_undershoot_fraction=((undershoots / gap_counts)[is_recently_high] / low_heights[is_recently_high]).max(
            initial=0
        ),
        max_before_zero=levels[:-1][levels[1:] == 0].max(initial=lowest_positive),
        lowest=levels.min(),
        highest=levels.max(),
        max_excess=max_excess,
    )


def _list_observations(levels: np.ndarray, recent_steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows and values of the observations, and how far all but the first are below the recent lowest."""
    rows = np.flatnonzero(~np.isnan(levels))
    recent_lows = pd.Series(levels).rolling(recent_steps, min_periods=1).min().to_numpy()[rows]
    return rows, levels[rows], recent_lows[:-1] - levels[rows[1:]]


def _remove_wrong_levels(
    levels: np.ndarray, forcings: np.ndarray, limits: _ChangeLimits, recent_steps: int, accepted_rows: set[int]
) -> tuple[dict[int, float], list[int]]:
    """Set the rejected `levels` to NaN. Return the probability of an error by row, and the rows of spikes."""
    rows, values, undershoots = _list_observations(levels, recent_steps)
    # Any other observation has a probability of 0, unless it closely follows a suspect one.
    is_unusual = np.ones(len(rows), bool)
    is_unusual[1:] = (
        (np.diff(values) > limits.look_up_reference_rise(_compute_gap_maxima(forcings, rows)))
        | (undershoots > limits.max_undershoot)
        | ((values[1:] == 0) & (values[:-1] > limits.max_before_zero))
    )
    probabilities: dict[int, float] = {}
    spike_rows = []
    used_rows: list[int] = []
    suspect_index = -recent_steps
    for index, (row, is_judged) in enumerate(zip(rows.tolist(), is_unusual.tolist(), strict=True)):
        if (is_judged or index <= suspect_index + recent_steps) and row not in accepted_rows:
            if len(used_rows) > 1 and probabilities.get(used_rows[-1]):
                spike_probability = _compute_spike_probability(levels, [*used_rows[-2:], row], limits)
                if spike_probability > REJECTION_PROBABILITY:
                    spike_rows.append(used_rows.pop())
                    probabilities[spike_rows[-1]] = spike_probability
                    levels[spike_rows[-1]] = np.nan
            previous_row = used_rows[-1] if used_rows else None
            # A second observation rules out an entry error, so the rain gauges may have missed a storm.
            is_repeated = previous_row is not None and values[index - 1] > levels[previous_row]
            probability = _compute_rise_probability(
                levels, forcings, row, previous_row, limits, is_repeated=is_repeated
            ) or _compute_fall_probability(levels, row, previous_row, limits, recent_steps)
            if probability:
                probabilities[row] = probability
                suspect_index = index
            if probability > REJECTION_PROBABILITY:
                levels[row] = np.nan
                continue
        used_rows.append(row)
    return probabilities, spike_rows


def _compute_rise_probability(
    levels: np.ndarray,
    forcings: np.ndarray,
    row: int,
    previous_row: int | None,
    limits: _ChangeLimits,
    *,
    is_repeated: bool,
) -> float:
    """Judge the rise to `levels[row]` from `previous_row`, or without one from the record's highest value.

    is_repeated: whether the preceding observation was a rise too, and was rejected.
    """
    level_range = limits.highest - limits.lowest
    if previous_row is None:
        forcing = _UNKNOWN_FORCING
        ratio = (levels[row] - limits.highest) / level_range
    else:
        forcing = forcings[previous_row + 1 : row + 1].max(initial=_UNKNOWN_FORCING if is_repeated else 0)
        gap_count = max((row - previous_row) / limits.usual_gap_steps, 1)
        reference_rise = min(float(limits.look_up_reference_rise(forcing)) * gap_count, level_range)
        ratio = (levels[row] - levels[previous_row]) / reference_rise
    max_ratio = _MAX_PLAUSIBLE_RISE_RATIO * (limits.short_record_factor * (1 + forcing)) ** limits.tolerance_exponent
    probability = _convert_to_probability(ratio)
    max_level = limits.highest + limits.max_excess * np.clip(forcing, 1, _MAX_EXCESS_FACTOR)
    is_plausible = ratio <= max_ratio and levels[row] <= max_level
    return min(probability, _MAX_PLAUSIBLE_RISE_PROBABILITY) if is_plausible else probability


def _compute_fall_probability(
    levels: np.ndarray, row: int, previous_row: int | None, limits: _ChangeLimits, recent_steps: int
) -> float:
    """Judge a fall to `levels[row]` by the accepted values up to `previous_row`, or else by the record's range."""
    level = levels[row]
    level_range = limits.highest - limits.lowest
    max_undershoot = max(limits.max_undershoot, _MAX_RECORD_UNDERSHOOT_FRACTION * level_range)
    if previous_row is None:
        fall_ratio = (limits.lowest - level) / max_undershoot
        zero_ratio = 0.0
    else:
        gap_count = max((row - previous_row) / limits.usual_gap_steps, 1)
        recent_low = np.nanmin(levels[max(previous_row + 1 - recent_steps, 0) : previous_row + 1])
        max_drop = max(limits.max_undershoot, limits.max_undershoot_fraction * (recent_low - limits.lowest))
        fall_ratio = max(
            (recent_low - level) / (max_drop * gap_count),
            (min(recent_low, limits.lowest) - level) / max_undershoot,
        )
        zero_ratio = (level == 0) * levels[previous_row] / limits.max_before_zero
    fall_probability = _convert_to_probability(fall_ratio, _ZERO_ODDS_FACTOR if level == 0 else 1)
    return max(fall_probability, _convert_to_probability(zero_ratio))


def _compute_spike_probability(levels: np.ndarray, rows: list[int], limits: _ChangeLimits) -> float:
    """Judge the middle of three `rows`, a doubted rise, by how fast the level falls back to where it was."""
    before, peak, after = levels[rows]
    if abs(after - before) > _MAX_SPIKE_REMAINDER * (peak - before):
        return 0.0
    gap_count = max((rows[2] - rows[1]) / limits.usual_gap_steps, 1)
    max_fall = max(limits.max_fall, limits.max_fall_fraction * (peak - limits.lowest))
    return _convert_to_probability((peak - after) / (max_fall * gap_count))


def _convert_to_probability(ratio: float, odds_factor: float = 1) -> float:
    """Return the probability of an error, for a change that is `ratio` times the record's largest."""
    odds = odds_factor * (ratio / _EVEN_ODDS_RATIO) ** _ODDS_EXPONENT
    return float(odds / (1 + odds)) if ratio > 1 else 0.0
