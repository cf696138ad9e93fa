"""Resolution of the user's `RulingOption`s against a basin, into a `Ruling` for each value."""

from collections.abc import Iterator, Sequence
from datetime import date

import numpy as np

from floodfan.domain.basin import Basin, to_gauge_column
from floodfan.domain.rating import find_rated_flows
from floodfan.domain.suspect_values import Ruling, RulingOption, get_ruled_series
from floodfan.domain.timeline import LevelRecord
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, truncate_names


def resolve_rulings(
    options: Sequence[RulingOption], basin: Basin | LevelRecord, earlier_rulings: Sequence[Ruling] = ()
) -> tuple[Ruling, ...]:
    """Return the rulings of `options` on the values in `basin`, and those `earlier_rulings` that they do not replace.

    Raise `InputError` if an option matches no value, or if two options disagree on one.
    """
    rulings: dict[tuple[str, date], Ruling] = {}
    for option in options:
        for ruling in _expand_option(option, basin):
            if rulings.setdefault((ruling.series, ruling.time), ruling).action != ruling.action:
                time = to_display_time(ruling.time, basin.step_h)
                raise InputError(Message("suspects.ruling_conflict", series=ruling.series, time=time))
    merged = {(ruling.series, ruling.time): ruling for ruling in earlier_rulings} | rulings
    return tuple(merged[key] for key in sorted(merged))


def _expand_option(option: RulingOption, basin: Basin | LevelRecord) -> Iterator[Ruling]:
    """A flow that comes from a level is ruled on as that level, which stays the same when the rating changes."""
    series = _find_series(option, basin)
    values_by_series = get_ruled_series(basin)
    last_time = max(basin.find_last_time(option.last), basin.to_record_time(option.last))
    is_in_period = (basin.times >= basin.to_record_time(option.first)) & (basin.times <= last_time)
    is_from_level = np.zeros(len(basin), bool)
    if series == "flow_m3s" and isinstance(basin, Basin):
        is_from_level = (np.isnan(basin.flow_m3s) & ~np.isnan(basin.level_m)) | find_rated_flows(basin)
    has_value = is_from_level | ~np.isnan(values_by_series[series])
    rows = np.flatnonzero(is_in_period & has_value)
    if len(rows) == 0:
        raise InputError(_describe_unmatched_option(option, basin, has_value))
    for row in rows:
        ruled_series = "level_m" if is_from_level[row] else series
        yield Ruling(option.action, ruled_series, basin.times[row], float(values_by_series[ruled_series][row]))


def _find_series(option: RulingOption, basin: Basin | LevelRecord) -> str:
    series_by_name = {normalize_text(series): series for series in get_ruled_series(basin)}
    if isinstance(basin, LevelRecord):
        series_by_name |= {role: column for role, column in basin.pool_columns.items() if column in basin.series}
    gauge_columns = to_gauge_column(option.name), to_gauge_column(option.name.removesuffix("站"))
    for name in (gauge_columns[0], option.series, gauge_columns[1], option.name):
        if series := series_by_name.get(normalize_text(name)):
            return series
    names = truncate_names(["flow", "level", "rain", *basin.gauges] if isinstance(basin, Basin) else series_by_name)
    raise InputError(Message("suspects.ruling_series_unknown", name=option.name, names=names))


def _describe_unmatched_option(option: RulingOption, basin: Basin | LevelRecord, has_value: np.ndarray) -> Message:
    rows = np.flatnonzero(has_value)
    if len(rows) == 0:
        return Message("suspects.ruling_series_empty", name=option.name, time=basin.get_label(-1))
    nearest_row = rows[abs(basin.times[rows] - basin.to_record_time(option.first)).argmin()]
    is_single = option.first == option.last
    return Message(
        "suspects.ruling_unmatched",
        name=option.name,
        period=option.first if is_single else Message("records.period", first=option.first, last=option.last),
        nearest=basin.get_label(nearest_row),
    )
