"""Observations as append-only revisions, so that the archive can be read as of any change.

An observation is identified by its variable and its interval. Its value is that of its latest revision, and a revision
with no value is a deletion. Times are seconds since 1970 on the station's clock.

A table of revisions has the columns end_s, start_s, change, value and basis, and is sorted by the first three.
"""

import sqlite3
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.observations import SUBBASIN_RAIN, ObservedSeries, Spans, concatenate_spans
from floodfan.domain.timeline import TimeAxis
from floodfan.domain.variables import GAUGED_KINDS
from floodfan.preprocessing.intervals import find_mode

type Action = Literal["add", "correct", "delete", "undo"]

REVISION_SCHEMA = (
    "CREATE TABLE variables (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, kind TEXT NOT NULL)",
    "CREATE TABLE changes (number INTEGER PRIMARY KEY, received TEXT NOT NULL, action TEXT NOT NULL, "
    "first_end_s INTEGER)",
    "CREATE TABLE origins (id INTEGER PRIMARY KEY, station TEXT NOT NULL, source TEXT NOT NULL, "
    "UNIQUE (station, source))",
    "CREATE TABLE revisions (variable INTEGER NOT NULL, end_s INTEGER NOT NULL, start_s INTEGER NOT NULL, "
    "change INTEGER NOT NULL, value REAL, basis INTEGER NOT NULL, origin INTEGER NOT NULL, "
    "PRIMARY KEY (variable, end_s, start_s, change)) WITHOUT ROWID",
    "CREATE VIEW observations AS SELECT change, action, station, name AS variable, "
    "datetime(start_s, 'unixepoch') AS start, datetime(end_s, 'unixepoch') AS time, value, "
    "CASE basis WHEN 0 THEN 'reported' WHEN 1 THEN 'partial' ELSE 'implied' END AS basis, "
    "datetime(received) AS received_utc, source FROM revisions JOIN variables ON variables.id = variable "
    "JOIN changes ON number = change JOIN origins ON origins.id = origin",
)
EARLIEST_S = -(2**62)
LATEST_S = 2**62
_LATEST_CHANGE = 2**62

# The values of the column basis.
_REPORTED = 0
_PARTIAL = 1  # reported before its interval ended
_IMPLIED = 2  # a zero for a blank cell or an absent row

_INTERVAL_COLUMNS = ["end_s", "start_s"]
_REVISION_DTYPE = np.dtype([("end_s", "i8"), ("start_s", "i8"), ("change", "i8"), ("value", "f8"), ("basis", "i8")])
_BASIN_RAIN = "rain_mm"
_RAIN_KINDS = "rain", "spread_rain", SUBBASIN_RAIN
_ACCUMULATED_KINDS = *_RAIN_KINDS, "pet"
_RELATIVE_TOLERANCE = 1e-9  # within which a value counts as resent
# A variable is regular if this fraction of its latest revisions have the same duration.
_MIN_REGULAR_FRACTION = 0.8
_RECENT_REVISION_COUNT = 5


class Variable(NamedTuple):
    id: int
    name: str
    kind: str


class AdditionSummary(NamedTuple):
    change: int  # the archive's last change, which is an earlier one if no value was new
    corrected_count: int
    still_deleted_count: int  # values that were resent exactly as they were deleted


class ChangeSummary(NamedTuple):
    """The result of a deletion or an undo."""

    number: int  # the argument that undoes it; 0 if nothing changed
    observation_count: int


class RevisionStore:
    """The tables of `REVISION_SCHEMA`, within the caller's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def get_variables(self) -> dict[str, Variable]:
        """Return the stored variables by lower-case name."""
        rows = self._connection.execute("SELECT id, name, kind FROM variables ORDER BY id")
        return {name.lower(): Variable(id=variable_id, name=name, kind=kind) for variable_id, name, kind in rows}

    def get_last_change(self) -> int:
        return int(self._connection.execute("SELECT coalesce(max(number), 0) FROM changes").fetchone()[0])

    def find_first_end_s(self, after_change: int) -> int:
        """Return the earliest interval end that a change after `after_change` revised, or `LATEST_S`."""
        query = "SELECT coalesce(min(first_end_s), ?) FROM changes WHERE number > ?"
        return int(self._connection.execute(query, [LATEST_S, after_change]).fetchone()[0])

    def find_first_rain_s(self) -> int | None:
        """Return the start of the earliest rain that was ever stored."""
        query = "SELECT start_s FROM revisions WHERE variable = ? ORDER BY end_s LIMIT 1"
        variable_ids = (variable.id for variable in self.get_variables().values() if variable.kind in _RAIN_KINDS)
        starts_s = (self._connection.execute(query, [variable_id]).fetchone()[0] for variable_id in variable_ids)
        return min(starts_s, default=None)

    def find_last_end_s(self) -> int:
        """Return the latest interval end of any rain, flow, level or pool that was ever stored, or `EARLIEST_S`."""
        query = "SELECT max(end_s) FROM revisions WHERE variable = ?"
        variables = (variable for variable in self.get_variables().values() if variable.kind in GAUGED_KINDS)
        ends_s = (self._connection.execute(query, [variable.id]).fetchone()[0] for variable in variables)
        return max(ends_s, default=EARLIEST_S)

    def find_regular_durations_s(self) -> dict[str, int]:
        """Return the duration of the latest intervals of each regular variable, by lower-case name."""
        query = "SELECT end_s - start_s FROM revisions WHERE variable = ? ORDER BY end_s DESC LIMIT ?"
        regular_durations_s = {}
        for name, variable in self.get_variables().items():
            rows = self._connection.execute(query, [variable.id, _RECENT_REVISION_COUNT]).fetchall()
            durations_s = np.array(rows).ravel()
            mode_s = find_mode(durations_s)
            if (durations_s == mode_s).mean() >= _MIN_REGULAR_FRACTION:
                regular_durations_s[name] = mode_s
        return regular_durations_s

    def select_current(
        self, variable: Variable, first_end_s: int, last_end_s: int, change: int = _LATEST_CHANGE
    ) -> pd.DataFrame:
        """Return the latest revision up to `change` of each undeleted observation that ends in the closed range."""
        latest = _select_latest(self._fetch_history(variable, first_end_s, last_end_s, change))
        return pd.DataFrame(latest[~np.isnan(latest["value"])])

    def load_series(
        self, axis: TimeAxis, first_end_s: int, last_end_s: int, change: int, present_s: int | None, gauge_count: int
    ) -> dict[str, ObservedSeries]:
        """Return the observations as of `change`, by variable name, with conflicting totals resolved.

        A partial value is omitted once its interval has ended by `present_s`. `gauge_count` is the number of rain
        gauges in the scheme's record.
        """
        tables = {}
        for variable in self.get_variables().values():
            rows = self.select_current(variable, first_end_s, last_end_s, change)
            is_unfinished = rows.end_s > (LATEST_S if present_s is None else present_s)
            rows = rows[(rows.basis != _PARTIAL) | is_unfinished]
            if variable.kind in ("rain", "pet"):
                rows = _drop_replaced_totals(_drop_contradicted_zeros(rows), axis.step_s)
            tables[variable] = rows
        rain_tables = {variable.name: rows for variable, rows in tables.items() if variable.kind == "rain"}
        subbasin_tables = {variable.name: rows for variable, rows in tables.items() if variable.kind == SUBBASIN_RAIN}
        resolved_tables = _resolve_rain_sources(rain_tables, subbasin_tables, axis, gauge_count)
        series_by_name = {}
        for variable, rows in tables.items():
            rows = resolved_tables.get(variable.name, rows)
            if len(rows):
                rows = rows.iloc[np.lexsort((rows.end_s, rows.start_s))]
                spans = Spans(rows.start_s.to_numpy(), rows.end_s.to_numpy(), rows.value.to_numpy())
                series_by_name[variable.name] = ObservedSeries(variable.kind, spans)
        return series_by_name

    def list_revisions(self, variable: Variable | None, first_end_s: int, last_end_s: int) -> pd.DataFrame:
        """Return the rows of the view `observations` that end in the closed range, for `variable` or for all."""
        query = (
            "SELECT * FROM observations WHERE variable = coalesce(?, variable) AND unixepoch(time) BETWEEN ? AND ? "
            "ORDER BY variable, time, start, change"
        )
        parameters = variable and variable.name, first_end_s, last_end_s
        table = pd.read_sql(query, self._connection, params=parameters, parse_dates=["start", "time", "received_utc"])
        return table.astype({"value": float})

    def add(
        self,
        series_by_name: Mapping[str, ObservedSeries],
        station: str,
        *,
        present_s: int | None = None,
        means_are_final: bool = False,
        received: str | None = None,
        delete_blanks: bool = False,
        replace_values: bool = True,
        is_manual: bool = False,
    ) -> AdditionSummary:
        """Store each value that is new or differs from the current one, as one change.

        Args:
            series_by_name: The values, on the station's clock.
            station: The origin of a series that has no station code.
            present_s: A value whose interval contains this time is stored as partial.
            means_are_final: Only accumulated variables, such as rain, can be partial.
            received: The change's UTC time in ISO 8601; by default the current time.
            delete_blanks: NaN deletes the stored value. Otherwise it is ignored.
            replace_values: If false, reported values are never corrected.
            is_manual: The values are corrections by hand, which a feed does not revert by resending what they replaced.
        """
        variables = self.get_variables()
        comparisons = {}
        for name, series in series_by_name.items():
            is_final = means_are_final and series.kind not in _ACCUMULATED_KINDS
            comparisons[name] = self._compare_with_stored(
                variables.get(name.lower()), series, None if is_final else present_s, delete_blanks, is_manual
            )
        if _BASIN_RAIN in series_by_name and any(series.kind == SUBBASIN_RAIN for series in series_by_name.values()):
            _propagate_changes(
                [comparisons[name] for name, series in series_by_name.items() if series.kind in _RAIN_KINDS]
            )
        if not replace_values:
            for rows in comparisons.values():
                rows["is_changed"] &= ~rows.is_correction
        updates = {name: rows[rows.is_changed] for name, rows in comparisons.items() if rows.is_changed.any()}
        action: Action = "correct" if is_manual else "add"
        change = self._insert_change(action, updates.values(), received) if updates else self.get_last_change()
        for name, rows in updates.items():
            series = series_by_name[name]
            variable = variables.get(name.lower()) or self._insert_variable(name, series.kind)
            self._insert_revisions(variable, rows, change, series.station_code or station, series.source)
        return AdditionSummary(
            change=change,
            corrected_count=sum(int(rows.is_correction.sum()) for rows in updates.values()),
            still_deleted_count=sum(int(rows.is_deleted.sum()) for rows in comparisons.values()),
        )

    def delete(self, variable: Variable, first_end_s: int, last_end_s: int, station: str) -> ChangeSummary:
        """Delete the observations of `variable` that end in the closed range, as one change."""
        rows = self.select_current(variable, first_end_s, last_end_s).assign(value=np.nan, basis=_REPORTED)
        return self._apply_updates("delete", {variable: rows}, station, "deleted by hand")

    def undo(self, change: int, station: str) -> ChangeSummary:
        """Restore the values that `change` replaced, wherever its own value is still current, as one change."""
        updates = {}
        query = "SELECT first_end_s FROM changes WHERE number = ?"
        for (first_end_s,) in self._connection.execute(query, [change]).fetchall():
            for variable in self.get_variables().values():
                history = self._fetch_history(variable, first_end_s, LATEST_S)
                revised = history[history["change"] == change]
                spans = Spans(revised["start_s"], revised["end_s"], revised["value"])
                current_values = _look_up_latest(history, spans)["value"]
                is_current = np.isclose(current_values, spans.values, rtol=0, atol=0, equal_nan=True)
                previous = pd.DataFrame(_look_up_latest(history[history["change"] < change], spans))
                updates[variable] = previous.assign(start_s=spans.starts_s, end_s=spans.ends_s)[is_current]
        return self._apply_updates("undo", updates, station, f"undo of change {change}")

    def _fetch_history(
        self, variable: Variable | None, first_end_s: int, last_end_s: int, change: int = _LATEST_CHANGE
    ) -> np.ndarray:
        """Return every revision up to `change`, as an array of `_REVISION_DTYPE`."""
        query = (
            "SELECT end_s, start_s, change, value, basis FROM revisions "
            "WHERE variable = ? AND end_s BETWEEN ? AND ? AND change <= ? ORDER BY end_s, start_s, change"
        )
        rows = self._connection.execute(query, [variable and variable.id, int(first_end_s), int(last_end_s), change])
        return np.fromiter(rows, _REVISION_DTYPE)

    def _compare_with_stored(
        self,
        variable: Variable | None,
        series: ObservedSeries,
        present_s: int | None,
        delete_blanks: bool,
        is_manual: bool,
    ) -> pd.DataFrame:
        """Return the values of `series` as revisions, with the masks is_changed, is_correction and is_deleted."""
        reported_spans = series.spans if delete_blanks else series.spans.known
        spans = concatenate_spans([reported_spans, series.implied])
        is_implied = np.arange(len(spans.values)) >= len(reported_spans.values)
        is_partial = present_s is not None and (spans.starts_s < present_s) & (present_s < spans.ends_s)
        bases = np.where(is_partial, _PARTIAL, np.where(is_implied, _IMPLIED, _REPORTED))

        history = self._fetch_history(
            variable, spans.ends_s.min(initial=LATEST_S), spans.ends_s.max(initial=EARLIEST_S)
        )
        latest = _look_up_latest(history, spans)
        has_value = ~np.isnan(latest["value"])
        edits = self.list_manual_changes(int(history["change"].min(initial=_LATEST_CHANGE)))
        is_delivered = ~np.isnan(history["value"]) & ~np.isin(history["change"], edits)
        last_values = _look_up_latest(history[is_delivered], spans)["value"]
        repeats_last_value = np.isclose(spans.values, last_values, rtol=_RELATIVE_TOLERANCE, atol=0)
        # A table repeats a wrong value by accident, even if a person sends it. A single typed value is deliberate.
        is_deliberate = is_manual and len(spans.values) == 1
        is_overruled = np.isin(latest["change"], edits) & repeats_last_value & (not is_deliberate)
        is_equal = np.isclose(spans.values, latest["value"], rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True)
        is_reported = has_value & (latest["basis"] == _REPORTED)
        has_new_basis = has_value & ~is_reported & (latest["basis"] != bases)
        is_blank_over_report = is_implied & (is_reported | (latest["value"] > 0))
        columns = {
            "end_s": spans.ends_s,
            "start_s": spans.starts_s,
            "value": spans.values,
            "basis": bases,
            "is_changed": (~is_equal | has_new_basis) & ~is_overruled & ~is_blank_over_report,
            "is_correction": ~is_equal & is_reported,
            "is_deleted": is_overruled & ~has_value,
        }
        return pd.DataFrame(columns, copy=False)

    def list_manual_changes(self, first_change: int) -> list[int]:
        """Return the numbers of the corrections and deletions by hand, from `first_change` on."""
        query = "SELECT number FROM changes WHERE number >= ? AND action IN ('correct', 'delete')"
        return [number for (number,) in self._connection.execute(query, [first_change])]

    def _apply_updates(
        self, action: Action, updates: Mapping[Variable, pd.DataFrame], station: str, source: str
    ) -> ChangeSummary:
        updates = {variable: rows for variable, rows in updates.items() if len(rows)}
        change = self._insert_change(action, updates.values(), None) if updates else 0
        for variable, rows in updates.items():
            self._insert_revisions(variable, rows, change, station, source)
        return ChangeSummary(number=change, observation_count=sum(map(len, updates.values())))

    def _insert_change(self, action: Action, updates: Iterable[pd.DataFrame], received: str | None) -> int:
        first_end_s = int(min(rows.end_s.min() for rows in updates))
        statement = "INSERT INTO changes (received, action, first_end_s) VALUES (?, ?, ?) RETURNING number"
        values = received or format_current_utc_time(), action, first_end_s
        return int(self._connection.execute(statement, values).fetchone()[0])

    def _insert_variable(self, name: str, kind: str) -> Variable:
        statement = "INSERT INTO variables (name, kind) VALUES (?, ?) RETURNING id"
        (variable_id,) = self._connection.execute(statement, [name, kind]).fetchone()
        return Variable(id=variable_id, name=name, kind=kind)

    def _insert_revisions(self, variable: Variable, rows: pd.DataFrame, change: int, station: str, source: str) -> None:
        statement = "INSERT INTO origins (station, source) VALUES (?, ?) ON CONFLICT DO UPDATE SET id = id RETURNING id"
        (origin_id,) = self._connection.execute(statement, [station, source]).fetchone()
        values = zip(
            repeat(variable.id),
            rows.end_s.tolist(),
            rows.start_s.tolist(),
            repeat(change),
            rows.value.tolist(),  # SQLite stores NaN as NULL
            rows.basis.tolist(),
            repeat(origin_id),
            strict=False,
        )
        self._connection.executemany("INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def format_current_utc_time() -> str:
    """Return the current time as the archive stores it: UTC, in ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _select_latest(history: np.ndarray) -> np.ndarray:
    """Return the last revision of each interval."""
    has_new_end = np.diff(history["end_s"], append=LATEST_S) != 0
    has_new_start = np.diff(history["start_s"], append=LATEST_S) != 0
    return history[has_new_end | has_new_start]


def _look_up_latest(history: np.ndarray, spans: Spans) -> np.ndarray:
    """Return the latest revision of each span's interval, or change 0 and NaN where there is none."""
    indices = {interval: index for index, interval in enumerate(history[_INTERVAL_COLUMNS].tolist())}
    intervals = zip(spans.ends_s.tolist(), spans.starts_s.tolist(), strict=True)
    sentinel = np.array([(0, 0, 0, np.nan, _REPORTED)], _REVISION_DTYPE)
    return np.concatenate([history, sentinel])[np.fromiter((indices.get(interval, -1) for interval in intervals), int)]


def _propagate_changes(rain_comparisons: list[pd.DataFrame]) -> None:
    """Mark all rain series as changed wherever one is, in place.

    Otherwise a basin's rain would supersede the unchanged rain of the sub-basins that is delivered with it.
    """
    if len(rain_comparisons) < 2:
        return
    changed_ends_s = np.concatenate([rows.end_s[rows.is_changed] for rows in rain_comparisons])
    for rows in rain_comparisons:
        rows["is_changed"] |= rows.end_s.isin(changed_ends_s) & rows.value.notna() & ~rows.is_deleted


def _drop_contradicted_zeros(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop each implied zero that overlaps a total which another change reported."""
    is_implied = (rows.basis == _IMPLIED).to_numpy()
    if not is_implied.any() or is_implied.all():
        return rows
    reported = rows[~is_implied]
    is_contradicted = np.zeros(len(rows), bool)
    # Totals of equal duration do not nest, so only the first that ends after a zero's start needs testing.
    for duration_s, totals in reported.groupby(reported.end_s - reported.start_s):
        indices = totals.end_s.searchsorted(rows.start_s, side="right")
        nearest = totals.iloc[indices.clip(max=len(totals) - 1)]
        overlaps = (indices < len(totals)) & (nearest.start_s.to_numpy() < rows.end_s.to_numpy())
        overlaps &= (rows.end_s - rows.start_s).to_numpy() <= duration_s  # resampling prefers a shorter total anyway
        is_contradicted |= overlaps & (nearest.change.to_numpy() != rows.change.to_numpy())
    return rows[~(is_implied & is_contradicted)]


def _drop_replaced_totals(rows: pd.DataFrame, step_s: int) -> pd.DataFrame:
    """Drop each total that lies within a later total of one step. Resampling would prefer it to that correction."""
    is_step = rows.end_s - rows.start_s == step_s
    if is_step.all() or not is_step.any():
        return rows
    step_totals = rows[is_step]
    enclosing = step_totals.iloc[step_totals.end_s.searchsorted(rows.end_s).clip(max=len(step_totals) - 1)]
    is_enclosed = (enclosing.start_s.to_numpy() <= rows.start_s) & (rows.end_s <= enclosing.end_s.to_numpy())
    return rows[~(is_enclosed & (enclosing.change.to_numpy() > rows.change))]


def _resolve_rain_sources(
    rain_tables: dict[str, pd.DataFrame], subbasin_tables: dict[str, pd.DataFrame], axis: TimeAxis, gauge_count: int
) -> dict[str, pd.DataFrame]:
    """Return the revisions that apply, by variable name, where a step has both basin rain and gauge rain.

    The source with the later change applies. The gauges are one source, which needs over half of `gauge_count`.
    """
    if _BASIN_RAIN not in rain_tables or len(rain_tables) + len(subbasin_tables) == 1:
        return {}
    step_indices = {name: _find_step_indices(rows, axis) for name, rows in (rain_tables | subbasin_tables).items()}
    changes = pd.DataFrame({name: rows.change.groupby(step_indices[name]).max() for name, rows in rain_tables.items()})
    basin_changes = changes.pop(_BASIN_RAIN)
    gauge_changes = changes.max(axis=1)
    has_gauge_majority = changes.count(axis=1) > gauge_count / 2
    prefers_basin = (basin_changes > gauge_changes) | (~has_gauge_majority & (basin_changes != gauge_changes))
    basin_steps = changes.index[basin_changes.notna() & prefers_basin]
    gauge_steps = changes.index[has_gauge_majority & (gauge_changes > basin_changes)]

    resolved_tables = {
        name: rows[~step_indices[name].isin(gauge_steps if name == _BASIN_RAIN else basin_steps)]
        for name, rows in rain_tables.items()
    }
    for name, rows in subbasin_tables.items():
        is_superseded = step_indices[name].isin(gauge_steps) | (step_indices[name].map(basin_changes) > rows.change)
        resolved_tables[name] = rows[~is_superseded]
    return resolved_tables


def _find_step_indices(rows: pd.DataFrame, axis: TimeAxis) -> pd.Series:
    """Return the index of the step in which each total ends, or NaN for a total that is longer than a step."""
    step_indices = (rows.end_s - 1 - axis.phase_s - axis.label_to_end_s) // axis.step_s
    return step_indices.where(rows.end_s - rows.start_s <= axis.step_s)
