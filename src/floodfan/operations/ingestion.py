"""The ingestion of a delivery of observations into an archive, and the snapshot that a cycle reads back.

A delivery is read with the archive's earlier configuration, and is validated against the stored values before anything
is written.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin, to_inflow_column
from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.observations import Observations
from floodfan.domain.river_system import remove_system_inflow
from floodfan.domain.staleness import find_present
from floodfan.domain.suspect_values import Ruling
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeAxis, from_epoch_s, to_epoch_s
from floodfan.domain.variables import GAUGED_KINDS
from floodfan.forecasting.scheme import SchemeBasis
from floodfan.io.records import is_basin_config, read_observations
from floodfan.operations.archive import ArchiveTables, Station, TimeOrDate, report_corruption
from floodfan.operations.revisions import EARLIEST_S, LATEST_S, AdditionSummary, RevisionStore
from floodfan.preprocessing.checks import validate_compatible, validate_overlap
from floodfan.preprocessing.records import build_recent_basin, extract_events, extract_observations
from floodfan.storage.cycles import BasinContext, compute_basis_digest, decode_context
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

type DeliverySource = Basin | BasinConfig | Path | pd.DataFrame

_LEVEL_VARIABLES = "level_m", "pool_level_m"
_OUTLET_VARIABLES = "flow_m3s", "storage_m3", *_LEVEL_VARIABLES
# The thresholds by which another station's values are recognized.
_CHANGE_FRACTION = 0.05  # by which a rain or a flow must differ to count as changed
_CHANGE_LEVEL_M = 0.05
_MIN_VALUE_COUNT = 3
_MIN_REPEATED_FRACTION = 0.8
_MIN_REWRITE_DAYS = 7
_MIN_RANK_CORRELATION = 0.8
_MAX_FLOW_RATIO = 1.5
_MAX_LEVEL_OFFSET_M = 1.0


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The archive as of one change. Times are seconds since 1970 on the station's clock."""

    axis: TimeAxis
    context: BasinContext
    change: int
    present_s: int | None = None  # partial values whose interval has ended by then are omitted
    until_s: int | None = None  # observations that end later are omitted
    notes: tuple[Message, ...] = ()
    min_end_s: int | None = None  # the basin is padded with blank rows up to this time

    def load_basin(self, revisions: RevisionStore, record: Basin, first_label_s: int | None = None) -> Basin:
        """Return the observations on the step of the scheme's `record`, from `first_label_s` on or all of them."""
        axis = self.axis
        context = self.context
        first_end_s = EARLIEST_S
        events = context.events
        if first_label_s is not None:
            first_end_s = first_label_s + axis.label_to_end_s - axis.step_s + 1
            events = {name: (first_s, last_s) for name, (first_s, last_s) in events.items() if last_s >= first_label_s}
        last_end_s = LATEST_S if self.until_s is None else self.until_s
        observations = Observations(
            name=context.name,
            config=context.config,
            axis=axis,
            series=revisions.load_series(
                axis, first_end_s, last_end_s, self.change, self.present_s, len(record.gauges)
            ),
            notes=self.notes,
            events=events,
            has_event_column=True,
            first_label_s=first_label_s,
            min_end_s=self.min_end_s,
        )
        utc_offset_h = None if context.utc_offset_s is None else context.utc_offset_s / HOUR_S
        return replace(build_recent_basin(observations, record), utc_offset_h=utc_offset_h)


class StoredObservations(NamedTuple):
    """In place of a delivery: all that an archive holds, for a caller that stores deliveries apart from cycles."""

    context: BasinContext
    notes: tuple[Message, ...]  # on the last delivery
    rulings: tuple[Ruling, ...]  # replace those of the last cycle

    def take_snapshot(self, tables: ArchiveTables, record: Basin, now: pd.Timestamp | None) -> Snapshot:
        """Return the archive as of its last change. `record` is the scheme's, and `now` is as in `store_delivery`."""
        axis = tables.get_station().axis
        utc_offset_s = self.context.utc_offset_s if axis.utc_offset_s is None else axis.utc_offset_s
        utc_offset_h = None if utc_offset_s is None else utc_offset_s / HOUR_S
        present = find_present(replace(record, utc_offset_h=utc_offset_h), now)
        return Snapshot(
            axis=axis,
            context=self.context,
            change=tables.revisions.get_last_change(),
            present_s=None if present is None else to_epoch_s(present),
            notes=self.notes,
        )


def store_delivery(
    tables: ArchiveTables,
    basis: SchemeBasis,
    scheme_digest: str,
    source: DeliverySource,
    *,
    now: pd.Timestamp | None,
    until: TimeOrDate | None,
    observations: Observations | None = None,
    is_manual: bool = False,
) -> Snapshot:
    """Store the observations in `source` as one change, and return the archive as of that change.

    Args:
        tables: An archive that is open for writing.
        basis: That of the scheme, whose digest is `scheme_digest`.
        scheme_digest: The result of `compute_scheme_digest`.
        source: The delivery.
        now: The present, which decides whether a value is partial; by default the clock's time.
        until: Observations that end later are not stored.
        observations: The content of `source`, if the function from `build_delivery_reader` has read it already.
        is_manual: As in `RevisionStore.add`.
    """
    record = basis.record
    station = tables.find_station()
    reference, last_context = _build_reference(tables, basis, scheme_digest, source)
    delivery, basin = _read_delivery(tables, source, reference, observations)
    last_end = None if until is None else basin.find_last_end(until)
    present = find_present(basin, now)
    if last_end is not None:
        delivery = delivery.until(to_epoch_s(last_end))

    axis = station.axis if station else delivery.axis
    shift_s = delivery.find_shift_s(axis)
    aligned_delivery = delivery.shift_to_axis(axis)
    if station:
        _validate_station(tables, station, aligned_delivery)
        _backfill_from_record(tables, station, record, basin.times[0])
    else:
        station = Station(name=delivery.config.name or record.name, axis=axis)
        tables.set_station(station)
        tables.add_identifier("name", record.config.name)
        tables.add_identifier("code", record.config.station_code)
    present_s = None if present is None else to_epoch_s(present) + shift_s
    addition = _add_observations(tables, station, aligned_delivery, present_s, is_manual)

    context = BasinContext(
        name=delivery.name,
        utc_offset_s=delivery.axis.utc_offset_s,
        config=_remove_station_code(delivery.config),
        events=_merge_events(last_context.events if last_context else {}, extract_events(basin)),
    )
    return Snapshot(
        axis=axis,
        context=context,
        change=addition.change,
        present_s=present_s,
        until_s=None if last_end is None else to_epoch_s(last_end) + shift_s,
        notes=(*delivery.notes, *_describe_addition(addition)),
        min_end_s=_find_last_gauged_end_s(aligned_delivery),
    )


def build_delivery_reader(
    tables: ArchiveTables, basis: SchemeBasis, scheme_digest: str, source: DeliverySource
) -> Callable[[], Observations | None]:
    """Return a function that reads `source` for `store_delivery` after `tables` are closed.

    A source that hangs then holds no lock on the archive.
    """
    if isinstance(source, Basin):
        return lambda: None
    reference, _ = _build_reference(tables, basis, scheme_digest, source)
    return partial(read_observations, source, reference, tables.revisions.find_regular_durations_s())


def _build_reference(
    tables: ArchiveTables, basis: SchemeBasis, scheme_digest: str, source: DeliverySource
) -> tuple[Basin, BasinContext | None]:
    """Return the scheme's record with the configuration that `source` is read with, and the last cycle's context."""
    record = basis.record
    station = tables.find_station()
    with report_corruption(tables.path):
        last_cycle = tables.find_last_cycle()
        last_context = decode_context(last_cycle.context_json) if last_cycle else None
        last_digest = last_cycle.scheme_digest if last_cycle else tables.find_first_scheme_digest()
        is_same_scheme = last_digest is not None and _compare_schemes(tables, last_digest, scheme_digest, basis)

    # A correction in a plain table must not restore the scheme's own rating and warning levels.
    config = last_context.config if last_context and is_same_scheme and not is_basin_config(source) else record.config
    # Once the archive exists, its own identifiers apply, which include aliases.
    reference = replace(record, config=_remove_station_code(config) if station else config)
    if last_context and last_context.utc_offset_s is not None:
        reference = replace(reference, utc_offset_h=last_context.utc_offset_s / HOUR_S)
    return reference, last_context


def _compare_schemes(tables: ArchiveTables, last_digest: str, scheme_digest: str, basis: SchemeBasis) -> bool:
    """Return whether the two digests are of the same fit. Raise InputError if they are of different basins."""
    if last_digest == scheme_digest:
        return True
    last_basis = tables.get_scheme_basis(last_digest)
    try:
        validate_compatible(last_basis.record.head(1), basis.record)
    except InputError as error:
        raise InputError(Message("operations.other_basin", path=tables.path)) from error
    return compute_basis_digest(last_basis) == compute_basis_digest(basis)  # a migration changes the scheme's digest


def _remove_station_code(config: BasinConfig) -> BasinConfig:
    return config.override_with(BasinConfig(station_code=None))


def _read_delivery(
    tables: ArchiveTables, source: DeliverySource, reference: Basin, observations: Observations | None
) -> tuple[Observations, Basin]:
    """Return the observations in `source`, and the same as a basin on the step of `reference`."""
    if isinstance(source, Basin):
        validate_compatible(source, remove_system_inflow(reference))
        delivery = extract_observations(source)
        axis = delivery.axis
        if source.utc_offset_h is None:
            axis = axis._replace(utc_offset_s=reference.axis.utc_offset_s)
        delivery = replace(delivery, config=reference.config.override_with(source.config), axis=axis)
    else:
        delivery = observations or read_observations(source, reference, tables.revisions.find_regular_durations_s())
    inflow_names = [name for name, series in delivery.series.items() if series.kind == "upstream"]
    if len(inflow_names) == len(reference.own_inflows) == 1:  # a single inflow may have any name
        new_names = {inflow_names[0]: to_inflow_column(reference.inflows[0])}
        delivery = replace(
            delivery, series={new_names.get(name, name): series for name, series in delivery.series.items()}
        )
    basin = build_recent_basin(delivery, reference)
    validate_compatible(basin, reference)
    return delivery, basin


def _backfill_from_record(tables: ArchiveTables, station: Station, record: Basin, first_label: pd.Timestamp) -> None:
    """Fill the gap from a delivery's `first_label` to the archive's earliest rain with the scheme's `record`."""
    if (first_rain_s := tables.revisions.find_first_rain_s()) is None:
        return
    last_label = from_epoch_s(first_rain_s - station.axis.label_to_end_s)
    rows = slice(int(record.times.searchsorted(first_label)), int(record.times.searchsorted(last_label, side="right")))
    if rows.start < rows.stop:
        observations = extract_observations(record.select_rows(rows)).shift_to_axis(station.axis)
        series_by_name = {
            name: series._replace(source="the scheme's record") for name, series in observations.series.items()
        }
        tables.revisions.add(series_by_name, station.name, replace_values=False)


def _add_observations(
    tables: ArchiveTables, station: Station, delivery: Observations, present_s: int | None, is_manual: bool
) -> AdditionSummary:
    """Store the values of `delivery`, and the station name and code that it states."""
    last_change = tables.revisions.get_last_change()
    # Where rain is stamped at the end of its day, a flow is that morning's observation and not a partial mean.
    means_are_final = delivery.config.daily_stamp == "end"
    addition = tables.revisions.add(
        delivery.series, station.name, present_s=present_s, means_are_final=means_are_final, is_manual=is_manual
    )
    change = addition.change if addition.change > last_change else None
    tables.add_identifier("name", delivery.stated_name, change)
    tables.add_identifier("code", delivery.stated_code, change)
    return addition


def _describe_addition(addition: AdditionSummary) -> list[Message]:
    notes = []
    if addition.corrected_count:
        notes.append(
            Message("operations.observations_corrected", change=addition.change, count=addition.corrected_count)
        )
    if addition.still_deleted_count:
        notes.append(Message("operations.observations_still_deleted", count=addition.still_deleted_count))
    return notes


def _merge_events(
    stored_events: dict[str, tuple[int, int]], new_events: dict[str, tuple[int, int]]
) -> dict[str, tuple[int, int]]:
    """Return the first and last label of each event, over both mappings."""
    events = dict(stored_events)
    for name, (first_s, last_s) in new_events.items():
        stored_first_s, stored_last_s = events.get(name, (first_s, last_s))
        events[name] = min(first_s, stored_first_s), max(last_s, stored_last_s)
    return events


def _find_last_gauged_end_s(delivery: Observations) -> int | None:
    """Return the end of the last row of rain, flow or level. A blank row is not stored, but can be the issue time."""
    all_ends_s = (series.spans.ends_s for series in delivery.series.values() if series.kind in GAUGED_KINDS)
    return max((int(ends_s.max()) for ends_s in all_ends_s if len(ends_s)), default=None)


def _validate_station(tables: ArchiveTables, station: Station, delivery: Observations) -> None:
    """Refuse a `delivery` that names another station, or whose values are another station's or on another clock."""
    overlaps = _find_overlaps(tables, station, delivery)
    outlet_overlaps = {name: overlap for name, overlap in overlaps.items() if name in _OUTLET_VARIABLES}
    is_identified = _validate_identifiers(tables, station, delivery, outlet_overlaps)
    rewrites_rain = any(
        _is_rewritten(name, overlap[overlap.any(axis=1)])  # dry steps agree at any station
        for name, overlap in overlaps.items()
        if name not in _OUTLET_VARIABLES
    )
    for name, overlap in outlet_overlaps.items():
        if _is_from_other_station(name, overlap, is_identified, rewrites_rain):
            cause = Message(
                "operations.other_station_values",
                source=delivery.name,
                variable=name,
                path=tables.path,
                step_count=len(overlap),
            )
            raise InputError(Message("operations.delivery_refused", cause=cause, path=tables.path, variable=name))


def _find_overlaps(tables: ArchiveTables, station: Station, delivery: Observations) -> dict[str, pd.DataFrame]:
    """Return, for each gauged variable, the columns delivered and stored at the interval ends that have both.

    Raise InputError if the delivery repeats stored values at other times.
    """
    variables = tables.revisions.get_variables()
    overlaps = {}
    for name, series in delivery.series.items():
        variable = variables.get(name.lower())
        spans = series.spans.known
        if variable is None or not len(spans.values) or series.kind not in GAUGED_KINDS:
            continue
        rows = tables.revisions.select_current(variable, spans.ends_s.min() - DAY_S, spans.ends_s.max() + DAY_S)
        stored = rows.drop_duplicates("end_s", keep="last").set_index("end_s").value
        delivered = pd.Series(spans.values, spans.ends_s).groupby(level=0).last()
        try:
            validate_overlap(delivery.name, name, delivered, stored, station.axis.step_s)
        except InputError as error:
            raise InputError(
                Message("operations.delivery_refused", cause=error.message, path=tables.path, variable=name)
            ) from None
        overlaps[name] = pd.DataFrame({"delivered": delivered, "stored": stored}).dropna()
    return overlaps


def _validate_identifiers(
    tables: ArchiveTables, station: Station, delivery: Observations, outlet_overlaps: dict[str, pd.DataFrame]
) -> bool:
    """Return whether `delivery` names this station. Raise InputError if it names another."""
    repeats_values = any(map(_is_repeated, outlet_overlaps.values()))
    rewrites_values = any(_is_rewritten(name, overlap) for name, overlap in outlet_overlaps.items())
    name = delivery.stated_name
    code = delivery.stated_code
    stored_names = tables.get_identifiers("name")
    stored_codes = tables.get_identifiers("code")
    identifiers = list(dict.fromkeys((station.name, *stored_names, *stored_codes)))
    accepted_identifiers = set(map(_normalize_identifier, (*identifiers, *tables.get_identifiers("alias"))))
    if code and _normalize_identifier(code) in accepted_identifiers:
        return True
    if code and (stored_codes or rewrites_values):
        other_station = code
    elif name and not accepted_identifiers.isdisjoint(map(_normalize_identifier, _list_decodings(name))):
        return True
    elif name and (stored_names or not repeats_values):  # otherwise the station's name may be just that of a file
        other_station = name
    elif code and not re.search(r"\d", code) and not repeats_values:  # a name, in a column of station codes
        other_station = code
    else:
        return False
    raise InputError(
        Message("operations.other_station", station=other_station, path=tables.path, identifiers=identifiers)
    )


def _normalize_identifier(identifier: str) -> str:
    """Remove punctuation, and the leading zeros that a spreadsheet drops from a code."""
    return re.sub(r"[\W_]", "", normalize_text(identifier)).lstrip("0")


def _list_decodings(name: str) -> list[str]:
    """Return `name` and its misdecodings. Format 1 may hold a UTF-8 name that was decoded as another encoding."""
    return [name, *(name.encode().decode(encoding, "ignore") for encoding in ("cp1252", "gb18030"))]


def _is_repeated(overlap: pd.DataFrame) -> bool:
    equal_mask = np.isclose(overlap.delivered, overlap.stored) & (overlap.stored != 0)
    return bool(equal_mask.sum() >= max(_MIN_VALUE_COUNT, _MIN_REPEATED_FRACTION * len(overlap)))


def _build_change_mask(name: str, overlap: pd.DataFrame) -> np.ndarray:
    if name in _LEVEL_VARIABLES:
        return ~np.isclose(overlap.delivered, overlap.stored, rtol=0, atol=_CHANGE_LEVEL_M)
    return ~np.isclose(overlap.delivered, overlap.stored, rtol=_CHANGE_FRACTION, atol=0)


def _is_rewritten(name: str, overlap: pd.DataFrame) -> bool:
    """Return whether the delivery changes most of the overlapping values."""
    return bool(_build_change_mask(name, overlap).sum() > len(overlap) / 2)


def _is_from_other_station(name: str, overlap: pd.DataFrame, is_identified: bool, rewrites_rain: bool) -> bool:
    """A correction changes few values or one series, or keeps the shape of the hydrograph, as a new rating does."""
    change_mask = _build_change_mask(name, overlap)
    if change_mask.sum() < _MIN_VALUE_COUNT or not _is_rewritten(name, overlap):
        return False
    changed_day_count = len(np.unique(overlap.index[change_mask] // DAY_S))
    is_long = min(changed_day_count, overlap.stored.nunique()) >= _MIN_REWRITE_DAYS
    if is_long and overlap.corr("spearman").iloc[0, 1] < _MIN_RANK_CORRELATION:
        return True
    if is_identified or not (is_long or rewrites_rain):
        return False
    if name in _LEVEL_VARIABLES:
        return bool(abs((overlap.delivered - overlap.stored).median()) > _MAX_LEVEL_OFFSET_M)
    return not 1 / _MAX_FLOW_RATIO < (overlap.delivered / overlap.stored).median() < _MAX_FLOW_RATIO
