"""Observations that may be wrong, and the user's rulings on them, as plain data. See docs/reference/warnings.md."""

from collections.abc import Iterable
from datetime import date
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin, to_gauge_column
from floodfan.domain.timeline import LevelRecord

MIN_SUSPECT_PROBABILITY = 1 / 64  # a value with a higher probability of being wrong is listed
MIN_NAMED_PROBABILITY = 0.2  # from this probability up, reports name it
REJECTION_PROBABILITY = 0.5  # above this probability, it is rejected

_VALUE_TOLERANCE = 1e-6  # relative and absolute; a larger change is a correction
_TABLE_DTYPES = {
    "series": "str",
    "time": "datetime64[s]",
    "value": "float64",
    "kind": "str",
    "probability": "float64",
    "decision": "str",
}

type RulingAction = Literal["accept", "reject"]


class SuspectValue(NamedTuple):
    """An observation, with its probability of being wrong."""

    series: str  # a column of the clean table: "flow_m3s", "rain_mm", "rain_NAME_mm", or the target of level rules
    time: pd.Timestamp  # its label
    value: float
    kind: Literal["wrong", "too_high", "missed"]  # a wrong flow; rain too high; rain read as 0 while it rained
    probability: float


class ImpliedRain(NamedTuple):
    """The total rain of the steps from `first` to `last`: as recorded, and as the river implies it."""

    first: pd.Timestamp
    last: pd.Timestamp
    recorded_mm: float | None  # None if the rain of any of these steps is missing, or rejected as too high
    estimated_mm: float


class Assessment(NamedTuple):
    """What quality control concludes about the recent observations, at one issue time."""

    suspect_values: tuple[SuspectValue, ...]  # over `MIN_SUSPECT_PROBABILITY`, gauges included, ascending in time
    flow_rejection_mask: np.ndarray  # (member,): the members that reject the latest observed flow
    implied_rain: ImpliedRain | None  # set if the river implies much more rain than was recorded
    has_unexplained_rise: bool  # whether the accepted flows are in a rise that the recorded rain does not explain


class Screening(NamedTuple):
    """Observations after the rulings and the comparison of the rain gauges. Arrays are (step,), like `basin`."""

    basin: Basin  # rejected values are NaN, and the areal rain excludes rejected gauges
    is_flow_accepted: np.ndarray  # by the user
    is_rain_accepted: np.ndarray
    alternative_rain_mm: np.ndarray  # the areal rain if the most doubtful decision on a gauge were the opposite
    alternative_probability: np.ndarray  # of that alternative, at most 0.5; 0 where nothing is in doubt
    gauge_suspects: tuple[SuspectValue, ...]  # over `MIN_SUSPECT_PROBABILITY`, ascending in time


class RulingOption(NamedTuple):
    """A user's decision on the values of one series in a period. A date includes its whole day."""

    action: RulingAction
    name: str  # of the series, as the user gave it
    series: str  # the column of the clean table that `name` denotes, unless `name` is that of a gauge
    first: pd.Timestamp | date
    last: pd.Timestamp | date


class Ruling(NamedTuple):
    """A user's decision on one observation. It has no effect while the record holds another value."""

    action: RulingAction
    series: str  # a key of `get_ruled_series`
    time: pd.Timestamp  # its label
    value: float


def get_ruled_series(basin: Basin | LevelRecord) -> dict[str, np.ndarray]:
    """Return the series of `basin` that a ruling can name, by their columns in the clean table."""
    if isinstance(basin, LevelRecord):
        return {column: values.to_numpy() for column, values in basin.series.select_dtypes("number").items()}
    series = {"flow_m3s": basin.flow_m3s, "level_m": basin.level_m, "rain_mm": basin.rain_mm}
    return series | dict(zip(map(to_gauge_column, basin.gauges), basin.gauge_rain_mm.T, strict=True))


def match_rulings(basin: Basin | LevelRecord, rulings: Iterable[Ruling]) -> list[tuple[int, Ruling]]:
    """Return each of `rulings` whose value `basin` holds, after its row."""
    series = get_ruled_series(basin)
    rulings = [ruling for ruling in rulings if ruling.series in series]
    if not rulings:
        return []
    rows = basin.times.get_indexer(pd.DatetimeIndex([ruling.time for ruling in rulings])).tolist()
    return [
        (row, ruling)
        for row, ruling in zip(rows, rulings, strict=True)
        if row >= 0 and abs(series[ruling.series][row] - ruling.value) <= _VALUE_TOLERANCE * (1 + abs(ruling.value))
    ]


def build_suspect_table(suspect_values: Iterable[SuspectValue], rulings: Iterable[Ruling]) -> pd.DataFrame:
    """Return the rows of suspect_values.csv, ascending in time. A ruling has no kind and no probability."""
    rows: list[tuple[object, ...]] = [
        (*suspect, "rejected" if suspect.probability > REJECTION_PROBABILITY else "doubted")
        for suspect in suspect_values
    ]
    rows += [
        (ruling.series, ruling.time, ruling.value, None, np.nan, f"{ruling.action}ed_by_user") for ruling in rulings
    ]
    table = pd.DataFrame(rows, columns=list(_TABLE_DTYPES)).astype(_TABLE_DTYPES)
    return table.sort_values("time", kind="stable", ignore_index=True)
