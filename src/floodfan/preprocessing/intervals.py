"""Convert the timestamps of each raw series to time intervals on one clock, and choose the record's time axis.

docs/reference/input_files.md states the rules. `build_intervals` applies them in stages, and the sections below
follow its order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin_config import BasinConfig, is_valid_step
from floodfan.domain.observations import TOTAL_KINDS, RawSeries, Spans
from floodfan.domain.timeline import DAY_S, HOUR_S, Stamp, TimeAxis, Timeline, compute_remainder_s, from_epoch_s
from floodfan.domain.variables import POOL_STATE_KINDS
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import get_standard_offset

_DAILY_TOLERANCE_S = 2 * HOUR_S  # observers are early or late, and clocks change to summer time
_MIN_SUBDAILY_SPACING_COUNT = 24
_MIN_REGULAR_FRACTION = 0.8  # of the spacings of a series that has a step
_MIN_INFORMATIVE_SPACING_COUNT = 3  # fewer spacings cannot show that a series is regular, or that it is not
_MIN_SPARSE_PET_REGULAR_FRACTION = 0.5
_MIN_WET_ONLY_STEP_S = 300
_INSTANT_DURATION_S = 0
_EMPTY_ROW_DURATION_S = 60  # any positive length serves for a row with no value
_MIN_EQUAL_SPACING_COUNT = 4  # so many consecutive equal spacings are another step, not missing rows


class TimedSeries(NamedTuple):
    """A raw series with the interval of each of its rows."""

    raw: RawSeries
    spans: Spans


class _SteppedSeries(NamedTuple):
    raw: RawSeries
    step_s: int | None  # its native step; None if it is irregular


def build_intervals(
    name: str | Message,
    series: Sequence[RawSeries],
    config: BasinConfig,
    fitted: Timeline | None,
    known_durations_s: Mapping[str, int] | None = None,
    *,
    needs_rain: bool = True,
) -> tuple[TimeAxis, list[TimedSeries]]:
    """Return the record's time axis, and each of the numeric `series` with its intervals on that clock.

    Args:
        name: of the record, for messages.
        fitted: the record that `series` update, if any. They take its axis.
        known_durations_s: by lower-case series name, the typical interval of earlier deliveries; 0 for instants.
        needs_rain: if not, `series` without rain keep their labels, and by default their finest step, up to a day.
    """
    required_step_s = round(HOUR_S * fitted.step_h) if fitted else config.step_s
    stepped = []
    for raw in map(_round_times, series):
        known_duration_s = (known_durations_s or {}).get(raw.name.lower())
        stepped.append(_SteppedSeries(raw, _find_native_step_s(raw, required_step_s, known_duration_s)))
    is_without_rain = not (needs_rain or any(raw.variable.kind == "rain" for raw in series))
    if is_without_rain and not required_step_s:
        own_step_s = min([DAY_S, *(item.step_s for item in stepped if item.step_s)])
        required_step_s = own_step_s if is_valid_step(own_step_s) else None
    step_s = _choose_step_s(name, stepped, required_step_s, fitted)
    stepped = [_resolve_stamp(item, step_s, config, fitted) for item in stepped]
    utc_offset_s = _choose_utc_offset_s(stepped, config, fitted)
    stepped = [_convert_time_zone(item, utc_offset_s) for item in stepped]
    day_start_s = _choose_day_start_s(stepped, config, fitted)
    if fitted and step_s == DAY_S:
        _validate_daily_stamps(stepped, fitted, day_start_s)
        shift_s = _find_day_shift_s(stepped, config, fitted, day_start_s)
        stepped = [_shift_clock(item, shift_s) for item in stepped]
        utc_offset_s = None if utc_offset_s is None else utc_offset_s + shift_s
    phase_s = _choose_phase_s(stepped, step_s, day_start_s, config, fitted)
    if is_without_rain and not fitted and step_s < DAY_S:
        phase_s = next((find_mode(raw.times_s % step_s) for raw, own_s in stepped if own_s == step_s), phase_s)
    axis = TimeAxis(step_s, phase_s, day_start_s, utc_offset_s)
    timed_series: list[TimedSeries] = []
    for item in stepped:
        spans = _build_spans(item, day_start_s)
        if timed_series and np.array_equal(spans.starts_s, previous_starts_s := timed_series[-1].spans.starts_s):
            spans = spans._replace(starts_s=previous_starts_s)  # the columns of a wide table share one array
        timed_series.append(TimedSeries(item.raw, spans))
    return axis, timed_series


# The spacing of timestamps


def compute_spacings_s(times_s: np.ndarray) -> np.ndarray:
    """Return the positive differences of ascending `times_s`."""
    spacings_s = np.diff(times_s)
    return spacings_s if spacings_s.min(initial=1) > 0 else spacings_s[spacings_s > 0]


def find_typical_spacing_s(times_s: np.ndarray) -> int | None:
    """Return the most frequent spacing of ascending `times_s`, or None for a single time.

    A table that is daily except during floods has the spacing of its floods.
    """
    return _select_typical_spacing_s(compute_spacings_s(times_s))


def _select_typical_spacing_s(spacings_s: np.ndarray) -> int | None:
    if len(spacings_s) == 0:
        return None
    is_subdaily = spacings_s <= DAY_S // 2
    subdaily_s = spacings_s if is_subdaily.all() else spacings_s[is_subdaily]
    typical_s = find_mode(subdaily_s if len(subdaily_s) >= _MIN_SUBDAILY_SPACING_COUNT else spacings_s)
    return DAY_S if abs(typical_s - DAY_S) <= _DAILY_TOLERANCE_S else typical_s


def find_mode(values: np.ndarray) -> int:
    """Return the most frequent of the integer `values`, and of a tie the smallest."""
    middle = values[len(values) // 2]
    if 2 * np.count_nonzero(values == middle) > len(values):  # the common case, which needs no sort
        return int(middle)
    unique_values, counts = np.unique(values, return_counts=True)
    return int(unique_values[counts.argmax()])


def drop_sorted_duplicates(ascending: np.ndarray) -> np.ndarray:
    """Like `np.unique`, for integers that are already sorted."""
    is_new = ascending[1:] > ascending[:-1]
    return ascending if is_new.all() else ascending[np.r_[True, is_new]]


def round_to_minute_s(times_s: np.ndarray) -> np.ndarray:
    return (times_s + 30) // 60 * 60


def _round_times(raw: RawSeries) -> RawSeries:
    """Round to minutes, since a logger's clock drifts by seconds, unless two rows would get the same time."""
    if raw.starts_s is not None or not compute_remainder_s(raw.times_s, 60).any():
        return raw
    rounded_s = round_to_minute_s(raw.times_s)
    are_distinct = np.count_nonzero(np.diff(rounded_s)) == np.count_nonzero(np.diff(raw.times_s))
    return replace(raw, times_s=rounded_s) if are_distinct else raw


def _is_monthly(spacing_s: int) -> bool:
    return 28 * DAY_S <= spacing_s <= 31 * DAY_S


def _has_time_of_day(raw: RawSeries) -> bool:
    """Return whether any value has a timestamp other than midnight."""
    has_time = compute_remainder_s(raw.times_s, DAY_S) > 0
    if not has_time.any():
        return False
    is_valid = ~np.isnan(raw.values)
    return bool((has_time & is_valid).any() or not is_valid.any())


# The native step of each series. A step of None means that the series is irregular.


def _find_native_step_s(raw: RawSeries, record_step_s: int | None, known_duration_s: int | None) -> int | None:
    """Take the step from explicit intervals, or else from the timestamps and any earlier deliveries."""
    if raw.starts_s is not None:
        return _infer_step_from_lengths_s(raw.times_s - raw.starts_s)
    if known_duration_s is None:
        return _infer_step_s(raw, record_step_s)
    return _infer_later_delivery_step_s(raw, record_step_s, known_duration_s)


def _infer_later_delivery_step_s(raw: RawSeries, record_step_s: int | None, known_duration_s: int) -> int | None:
    """A few scattered rows, such as corrections, determine no step. They keep that of the earlier deliveries."""
    spacings_s = compute_spacings_s(raw.times_s)
    if known_duration_s == _INSTANT_DURATION_S:
        are_instants = len(spacings_s) == 0 or _has_time_of_day(raw)
        return None if are_instants else _infer_step_s(raw, record_step_s)
    is_off_known_step = len(spacings_s) > 0 and compute_remainder_s(spacings_s, known_duration_s).any()
    if is_off_known_step:
        return _infer_step_s(raw, record_step_s)
    is_evenly_spaced = len(spacings_s) >= _MIN_INFORMATIVE_SPACING_COUNT and (spacings_s == spacings_s[0]).all()
    return _infer_step_s(raw, known_duration_s) if is_evenly_spaced else known_duration_s


def _infer_step_from_lengths_s(lengths_s: np.ndarray) -> int | None:
    is_subdaily = lengths_s < DAY_S
    if is_subdaily.any():
        lengths_s = lengths_s[is_subdaily]
    typical_s = find_typical_spacing_s(np.r_[0, lengths_s.cumsum()])
    return typical_s if (lengths_s == typical_s).mean() >= _MIN_REGULAR_FRACTION else None


def _infer_step_s(raw: RawSeries, expected_s: int | None) -> int | None:
    """Return the step of the timestamps: by the first special case that applies, or else their typical spacing."""
    spacings_s = compute_spacings_s(raw.times_s)
    is_total = raw.variable.kind in TOTAL_KINDS
    is_single_instant = not is_total and len(spacings_s) == 0 and raw.times_s[0] % DAY_S and expected_s != DAY_S
    if is_single_instant:
        return None
    if raw.omits_dry_steps and len(spacings_s):
        return _infer_wet_only_step_s(spacings_s, expected_s)
    if expected_s == DAY_S and raw.variable.kind != "pet" and _are_scattered_days(spacings_s):
        return DAY_S

    step_s = expected_s if _fits_step(spacings_s, expected_s) else _select_typical_spacing_s(spacings_s)
    if step_s is None:
        raise InputError(Message("records.single_time", source=raw.source))
    if not is_total and step_s >= DAY_S and _has_several_rows_in_a_day(raw, len(spacings_s)):
        return None
    if is_total and (sparse_step_s := _find_sparse_step_s(raw, step_s)):
        return sparse_step_s
    return step_s if step_s >= DAY_S or _is_regular(spacings_s, step_s) else None


def _infer_wet_only_step_s(spacings_s: np.ndarray, expected_s: int | None) -> int | None:
    """Where dry steps have no row, every spacing is a multiple of the step."""
    subdaily_step_s = (expected_s or 0) if (spacings_s % DAY_S).any() else 0
    divisor_s = int(np.gcd.reduce(np.r_[spacings_s, DAY_S, subdaily_step_s]))
    return divisor_s if divisor_s >= _MIN_WET_ONLY_STEP_S else None


def _fits_step(spacings_s: np.ndarray, step_s: int | None) -> bool:
    """Return whether `step_s` is the shortest spacing, or there are too few longer ones to contradict it."""
    if not step_s:
        return False
    if len(spacings_s) < _MIN_INFORMATIVE_SPACING_COUNT:
        return bool((spacings_s >= step_s).all())
    return bool(spacings_s.min() == step_s)


def _has_several_rows_in_a_day(raw: RawSeries, spacing_count: int) -> bool:
    return len(compute_spacings_s(raw.times_s // DAY_S)) < spacing_count


def _is_regular(spacings_s: np.ndarray, step_s: int) -> bool:
    """Return whether most spacings are multiples of `step_s`, and at least half of those below a day equal it."""
    if len(spacings_s) < _MIN_INFORMATIVE_SPACING_COUNT:
        return True
    other_spacings_s = spacings_s[spacings_s != step_s]
    multiple_count = len(spacings_s) - np.count_nonzero(other_spacings_s % step_s)
    are_multiples = multiple_count / len(spacings_s) >= _MIN_REGULAR_FRACTION
    step_count = len(spacings_s) - len(other_spacings_s)
    return bool(are_multiples and 2 * step_count >= np.count_nonzero(spacings_s < DAY_S))


def _are_scattered_days(spacings_s: np.ndarray) -> bool:
    """Return whether the rows are whole days apart, at no regular interval."""
    return (
        len(spacings_s) > 0
        and not compute_remainder_s(spacings_s, DAY_S).any()
        and 2 * (spacings_s == find_mode(spacings_s)).sum() <= len(spacings_s)
        and not all(map(_is_monthly, spacings_s))
    )


def _find_sparse_step_s(raw: RawSeries, table_step_s: int) -> int | None:
    """Return the step of a column that has values in only some rows of its table, as daily evaporation often does.

    Return None if the column is not of that kind.
    """
    is_valid = ~np.isnan(raw.values)
    if is_valid.all():
        return None
    spacings_s = compute_spacings_s(raw.times_s[is_valid])
    step_s = _select_typical_spacing_s(spacings_s)
    if step_s is None or step_s < table_step_s:
        return None
    if step_s == table_step_s:  # the other rows hold extra observations of the flow
        return None if (spacings_s[spacings_s != step_s] % step_s).any() else step_s
    regular_fraction = (spacings_s == step_s).mean()
    if raw.variable.kind == "pet":
        is_regular = step_s <= DAY_S and regular_fraction > _MIN_SPARSE_PET_REGULAR_FRACTION
        return step_s if is_regular or _is_monthly(step_s) else None
    is_regular = len(spacings_s) >= _MIN_INFORMATIVE_SPACING_COUNT and regular_fraction >= _MIN_REGULAR_FRACTION
    reports_dry_steps = (raw.values == 0).any()  # if not, the empty rows may be its dry steps
    return step_s if is_regular and reports_dry_steps and step_s <= DAY_S else None


# The record's step, and the meaning of each timestamp


def _choose_step_s(
    name: str | Message, stepped: list[_SteppedSeries], required_s: int | None, fitted: Timeline | None
) -> int:
    """By default the step of the finest rain, or an hour if that is invalid. Daily means of flow make it a day."""
    rains = [item for item in stepped if item.raw.variable.kind == "rain"]
    finest_s = min((step_s or HOUR_S for _, step_s in rains), default=0)
    if required_s is None:
        outlet_series = [item for item in stepped if item.raw.variable.kind in ("flow", "level")]
        outlet_series = outlet_series or [item for item in stepped if item.raw.variable.kind == "release"]
        if finest_s >= DAY_S or (outlet_series and all(map(_has_daily_means, outlet_series))):
            return DAY_S
        return finest_s if is_valid_step(finest_s) else HOUR_S
    has_own_intervals = any(raw.starts_s is not None or step_s is None for raw, step_s in rains)
    if finest_s > required_s and (finest_s >= DAY_S or (fitted and not has_own_intervals)):
        step_h = finest_s / HOUR_S
        required_h = required_s / HOUR_S
        if fitted:
            raise InputError(Message("records.rain_coarser_than_fit", name=name, step_h=step_h, required_h=required_h))
        raise InputError(Message("records.rain_coarser_than_step", name=name, step_h=step_h, required_h=required_h))
    return required_s


def _has_daily_means(item: _SteppedSeries) -> bool:
    is_declared_mean = item.raw.convention.stamp in ("start", "end")
    return item.step_s == DAY_S and (is_declared_mean or not (item.raw.times_s % DAY_S).any())


def _resolve_stamp(
    item: _SteppedSeries, record_step_s: int, config: BasinConfig, fitted: Timeline | None
) -> _SteppedSeries:
    """Set the default stamp of a series whose source states none."""
    raw, step_s = item
    if raw.variable.kind in POOL_STATE_KINDS:
        item = _resolve_pool_stamp(item)
        is_declared = raw.convention.stamp == "end" or raw.column == raw.name  # the clean table has the day's end
        if item.raw.convention.stamp == "date" and not is_declared and config.day_starts_h and fitted is None:
            raise InputError(Message("pool.dated_readings_ambiguous", column=raw.column, hour=config.day_starts_h))
        return item
    if raw.convention.stamp:
        return item
    is_daily = (step_s or 0) >= DAY_S
    stamp: Stamp
    if raw.variable.kind not in TOTAL_KINDS:
        is_dated = step_s == DAY_S and record_step_s == DAY_S
        stamp = "date" if is_dated or (is_daily and not _has_time_of_day(raw)) else "instant"
    elif not is_daily:
        stamp = "end"
    elif step_s != DAY_S or not _has_time_of_day(raw):
        stamp = "date"
    else:
        stamp = _resolve_daily_stamp(raw, config, fitted)
    return item._replace(raw=replace(raw, convention=raw.convention._replace(stamp=stamp)))


def _resolve_pool_stamp(item: _SteppedSeries) -> _SteppedSeries:
    """A pool is read at an instant. A bare date means the end of that day, unless its start is declared."""
    raw, step_s = item
    stamp = raw.convention.stamp
    is_daily = (step_s or 0) >= DAY_S and (stamp == "date" or not _has_time_of_day(raw))
    if raw.starts_s is not None or not is_daily:
        stamp = "instant"
    elif stamp != "start" and stamp != "instant":
        stamp = "date"
    return item._replace(raw=replace(raw, starts_s=None, convention=raw.convention._replace(stamp=stamp)))


def _resolve_daily_stamp(totals: RawSeries, config: BasinConfig, fitted: Timeline | None) -> Stamp:
    """A daily total at 08:00 is for the day that starts then in some services, and that ends then in others."""
    if config.daily_stamp:
        return config.daily_stamp
    has_fitted_labels = fitted is not None and fitted.step_h == 24 and fitted.axis.phase_s > 0
    is_wet = totals.values > 0
    if totals.variable.kind == "rain" and is_wet.any() and not has_fitted_labels:
        index = int(is_wet.argmax())
        time = from_epoch_s(totals.times_s[index])
        totals.raise_input_error(index, Message("records.ambiguous_daily_stamp", column=totals.column, time=time))
    return "start"


# The record's clock


def _choose_utc_offset_s(stepped: list[_SteppedSeries], config: BasinConfig, fitted: Timeline | None) -> int | None:
    if fitted and fitted.utc_offset_h is not None:
        return fitted.axis.utc_offset_s
    if config.zone:
        year = from_epoch_s(stepped[0].raw.times_s[-1]).year
        return round(get_standard_offset(config.zone, year).total_seconds())
    offsets_s = [raw.convention.utc_offset_s for raw, _ in stepped if raw.convention.utc_offset_s is not None]
    if not offsets_s:
        return None
    for raw, _ in stepped:
        if raw.convention.utc_offset_s is None and _depends_on_time_zone(raw):
            raise InputError(Message("records.time_zone_missing", source=raw.source))
    return min(offsets_s)


def _depends_on_time_zone(raw: RawSeries) -> bool:
    return raw.convention.stamp != "date" or _has_time_of_day(raw)


def _convert_time_zone(item: _SteppedSeries, utc_offset_s: int | None) -> _SteppedSeries:
    source_offset_s = item.raw.convention.utc_offset_s
    if utc_offset_s is None or source_offset_s is None:
        return item
    return _shift_clock(item, utc_offset_s - source_offset_s)


def _shift_clock(item: _SteppedSeries, shift_s: int) -> _SteppedSeries:
    return item._replace(raw=item.raw.shift_times(shift_s)) if shift_s and _depends_on_time_zone(item.raw) else item


def _choose_day_start_s(stepped: list[_SteppedSeries], config: BasinConfig, fitted: Timeline | None) -> int:
    """As configured, or as in a daily `fitted` record, or else the time of day of the daily totals and means."""
    configured_s = None if config.day_starts_h is None else round(config.day_starts_h * HOUR_S)
    if fitted and fitted.step_h == 24:
        fitted_s = fitted.axis.day_start_s
        if fitted.has_explicit_day_start and configured_s not in (None, fitted_s):
            raise InputError(
                Message("records.day_start_conflict", start_h=config.day_starts_h, fitted_start_h=fitted_s / HOUR_S)
            )
        return fitted_s if configured_s is None else configured_s
    if configured_s is not None:
        return configured_s
    daily_series = [
        raw
        for raw, step_s in stepped
        if step_s == DAY_S
        and (raw.variable.kind in TOTAL_KINDS or raw.starts_s is not None)
        and not np.isnan(raw.values).all()
    ]
    if not daily_series:
        return 0
    reference = next((raw for raw in daily_series if raw.variable.kind == "rain"), daily_series[0])
    return find_mode(reference.times_s[~np.isnan(reference.values)] % DAY_S)


def _validate_daily_stamps(stepped: list[_SteppedSeries], fitted: Timeline, day_start_s: int) -> None:
    """Daily rain from a table is assigned by its date, which is wrong if its days start at another hour."""
    if not fitted.has_explicit_day_start:
        return
    for raw, step_s in stepped:
        is_stamped = step_s == DAY_S and raw.starts_s is None and raw.convention.stamp != "date"
        if raw.variable.kind != "rain" or not is_stamped or np.isnan(raw.values).all():
            continue
        time_of_day_s = find_mode(raw.times_s[~np.isnan(raw.values)] % DAY_S)
        if min(abs(time_of_day_s - day_start_s), abs(time_of_day_s - fitted.axis.phase_s)) > _DAILY_TOLERANCE_S:
            raise InputError(
                Message(
                    "records.daily_stamp_mismatch",
                    source=raw.source,
                    column=raw.column,
                    time=from_epoch_s(time_of_day_s),
                    day_start=from_epoch_s(day_start_s),
                )
            )


def _find_day_shift_s(stepped: list[_SteppedSeries], config: BasinConfig, fitted: Timeline, day_start_s: int) -> int:
    """Return the shift that aligns the days of an update with those of a `fitted` record that has no time zone."""
    if fitted.utc_offset_h is not None or config.zone:
        return 0
    for raw, step_s in stepped:
        if raw.variable.kind == "rain" and step_s == DAY_S and raw.starts_s is not None:
            source_start_s = find_mode(raw.starts_s % DAY_S)
            return day_start_s - source_start_s if 0 in (source_start_s, day_start_s) else 0
    return 0


def _choose_phase_s(
    stepped: list[_SteppedSeries], step_s: int, day_start_s: int, config: BasinConfig, fitted: Timeline | None
) -> int:
    """Rain that is at the record's step keeps its labels.

    Later rain between the steps of a `fitted` record is resampled only if both time zones are known. Otherwise it keeps
    its own phase and is rejected afterwards, since a wrong time zone is the likeliest cause.
    """
    rain = next((item.raw for item in stepped if item.raw.variable.kind == "rain" and item.step_s == step_s), None)
    if fitted:
        are_zones_known = rain is not None and None not in (fitted.utc_offset_h, rain.convention.utc_offset_s)
        if rain is None or step_s == DAY_S or are_zones_known:
            return fitted.axis.phase_s
    if rain is not None and (step_s < DAY_S or rain.starts_s is None):
        return find_mode(rain.times_s % step_s)
    return 0 if step_s == DAY_S and config.day_starts_h is not None else day_start_s % step_s


# The interval of each value


def _build_spans(item: _SteppedSeries, day_start_s: int) -> Spans:
    raw, step_s = item
    times_s = raw.times_s
    stamp = raw.convention.stamp
    is_total = raw.variable.kind in TOTAL_KINDS
    if raw.starts_s is not None:
        starts_s = raw.starts_s
        ends_s = times_s
    elif stamp == "instant" and not is_total:
        starts_s = ends_s = times_s
    elif stamp == "start" and raw.variable.kind in POOL_STATE_KINDS:  # the end of the day before
        ends_s = times_s + day_start_s
        starts_s = ends_s - DAY_S
    elif stamp == "instant":
        raise InputError(Message("records.instant_total", source=raw.source, column=raw.column))
    elif (step_s or 0) < DAY_S and stamp == "start":
        # Reversing time turns the start of each interval into its end, for which the durations can be inferred.
        mirrored = replace(raw, times_s=-times_s[::-1], values=raw.values[::-1])
        starts_s = times_s
        ends_s = times_s + _infer_durations_s(mirrored, step_s)[::-1]
    elif step_s is None or step_s < DAY_S:
        starts_s = times_s - _infer_durations_s(raw, step_s)
        ends_s = times_s
    elif step_s == DAY_S or not is_total:
        starts_s = (times_s // DAY_S - int(stamp == "end")) * DAY_S + day_start_s
        ends_s = starts_s + DAY_S
    elif _is_monthly(step_s) and raw.variable.kind == "pet":
        months = times_s.astype("M8[s]").astype("M8[M]")
        starts_s = months.astype("M8[s]").astype(np.int64) + day_start_s
        ends_s = (months + np.timedelta64(1, "M")).astype("M8[s]").astype(np.int64) + day_start_s
    else:
        raise InputError(Message("records.step_too_long", source=raw.source, column=raw.column, step_h=step_s / HOUR_S))
    values = raw.values * ((ends_s - starts_s) / raw.rate_s) if raw.rate_s else raw.values
    return Spans(starts_s, ends_s, values)


def _infer_durations_s(raw: RawSeries, step_s: int | None) -> np.ndarray:
    """Return the length of the interval that ends at each row, with shape (row,), or (1,) if all are equal.

    An interval starts at the previous value, unless rows must be missing between the two.
    """
    is_valid = ~np.isnan(raw.values)
    valid_times_s = drop_sorted_duplicates(raw.times_s[is_valid])
    if len(valid_times_s) == 0:
        return np.array([step_s or HOUR_S])
    spacings_s = np.empty_like(valid_times_s)
    spacings_s[0] = 100 * DAY_S  # the first value follows a gap
    np.subtract(valid_times_s[1:], valid_times_s[:-1], out=spacings_s[1:])
    if raw.omits_dry_steps:
        lengths_s = np.minimum(spacings_s, step_s or HOUR_S)
    elif step_s is None:
        since_full_hour_s = (valid_times_s - 1) % HOUR_S + 1
        lengths_s = np.where(spacings_s <= DAY_S, spacings_s, since_full_hour_s)
    else:
        indices = np.flatnonzero(spacings_s != step_s)
        other_s = spacings_s[indices]
        is_contiguous = (other_s < 2 * step_s) | ((other_s <= DAY_S) & _find_repeated_spacings(other_s, indices))
        lengths_s = spacings_s
        lengths_s[indices[~is_contiguous]] = step_s
    if (lengths_s == step_s).all():
        return lengths_s[:1]
    return np.where(
        is_valid, lengths_s.take(valid_times_s.searchsorted(raw.times_s), mode="clip"), step_s or _EMPTY_ROW_DURATION_S
    )


def _find_repeated_spacings(spacings_s: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a mask of the spacings in runs of at least `_MIN_EQUAL_SPACING_COUNT` equal ones at adjacent `indices`."""
    run_starts = np.flatnonzero((np.diff(spacings_s) != 0) | (np.diff(indices) > 1)) + 1
    run_lengths = np.diff(np.r_[0, run_starts, len(spacings_s)])
    return np.repeat(run_lengths >= _MIN_EQUAL_SPACING_COUNT, run_lengths)
