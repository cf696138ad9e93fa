"""The reader of Delft-FEWS PI-XML: its elements, its time series, and the variable that each series holds."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, iterparse
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import TableLayout
from floodfan.domain.observations import TOTAL_KINDS, RawSeries, SourceData, mask_missing_codes
from floodfan.domain.timeline import DAY_S, HOUR_S, TimeConvention
from floodfan.domain.variables import CANONICAL_NAMES, Variable
from floodfan.io.files import decode_text, read_bytes
from floodfan.io.tables.labels import parse_header
from floodfan.io.tables.pool_headers import is_pool_record, parse_pool_header
from floodfan.io.tables.series import TableReader
from floodfan.io.tables.table import Table
from floodfan.io.tables.units import convert_units, get_rate_period_s, resolve_unit
from floodfan.preprocessing.intervals import find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.utils.time_parsing import MAX_UTC_OFFSET_H, parse_time_zone

NAMESPACE = "http://www.wldelft.nl/fews/PI"
ZONE_TAGS = "timeZone", "daylightSavingObservingTimeZone"
MAX_LISTED_LABEL_COUNT = 10  # in a message
_EPOCH = datetime(1970, 1, 1)
_SNIFF_BYTE_COUNT = 4000
_MAX_CAUSE_LENGTH = 200
_FIRST_UNRELIABLE_FLAG = 6  # 0 to 2 are reliable, 3 to 5 doubtful, 6 to 8 unreliable, and 9 is missing
_TIME_UNITS_S = {"second": 1, "minute": 60, "hour": HOUR_S, "day": DAY_S, "week": 7 * DAY_S}
_METRES_ABOVE_DATUM_PATTERN = re.compile(r"m ?\+? ?[A-Z]{2,4}")  # such as mNAP, m+MSL and m AOD
_FORECAST_PATTERN = re.compile(r"(?i)(?<![a-z])(fc|fcst|nwp|sim|simulated)(?![a-z])|forecast(ed)?|predicted|预报")
_MAX_PERMUTED_QUALIFIER_COUNT = 5
_DAYLIGHT_SAVING_ZONES = {
    "AET": "Australia/Sydney",
    "AGT": "America/Argentina/Buenos_Aires",
    "AST": "America/Anchorage",
    "AWT": "Australia/Perth",
    "AZT": "Asia/Baku",
    "BET": "America/Sao_Paulo",
    "CET": "Europe/Brussels",
    "CNT": "America/St_Johns",
    "CST": "America/Chicago",
    "EET": "Europe/Athens",
    "IET": "America/Indiana/Indianapolis",
    "MET": "Europe/Brussels",
    "MST": "America/Phoenix",
    "NET": "Asia/Yerevan",
    "NST": "Pacific/Auckland",
    "PST": "America/Los_Angeles",
    "WET": "Europe/Lisbon",
}


class PiSeries(NamedTuple):
    """One series element. Times are seconds at `offset_s`, which is standard time in a zone with daylight saving."""

    location: str
    parameter: str
    qualifiers: tuple[str, ...]
    member: str  # "" outside an ensemble
    unit: str
    is_instant: bool  # otherwise each value covers the interval that ends at its time
    step_s: int | None
    offset_s: int | None
    times_s: np.ndarray  # ascending; in a series without events, its start and its end
    starts_s: np.ndarray | None  # of the interval that ends at each time, if the time step or the events state it
    values: np.ndarray  # NaN where missing or unreliable
    unreliable_count: int

    @property
    def label(self) -> str:
        return "/".join((self.location, self.parameter, *self.qualifiers))

    def head(self, count: int) -> PiSeries:
        starts_s = None if self.starts_s is None else self.starts_s[:count]
        return self._replace(times_s=self.times_s[:count], starts_s=starts_s, values=self.values[:count])


class IdentifiedSeries(NamedTuple):
    series: PiSeries
    variable: Variable  # of the kind "unused" if [columns] says so
    is_forecast: bool  # its id is like P.forecast, so it holds no observations


class _SchemaError(ValueError):
    """An invalid element. `translate_parse_errors` adds the path and the remedy to its `cause`."""

    def __init__(self, cause: Message) -> None:
        super().__init__(cause)
        self.cause = cause


_SERIES_PARSER: ContextVar[Callable[[Path, tzinfo | None], list[PiSeries]]] = ContextVar("series_parser")


# Elements


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Turn any error in parsing `path` within the block into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (ParseError, ValueError, LookupError, ArithmeticError) as error:
        if isinstance(error, _SchemaError):
            cause = error.cause
        elif isinstance(error, KeyError):
            cause = Message("pi_xml.item_missing", name=error.args[0])
        else:
            cause = Message.from_text(str(error)[:_MAX_CAUSE_LENGTH])
        raise InputError(Message("pi_xml.invalid", path=path, cause=cause)) from error


def decode_xml(path: Path, content: bytes) -> str:
    """Decode `content` by the encoding of its XML declaration, or else by detection."""
    declaration = re.match(rb"<\?xml[^>]*encoding=[\"']([\w-]+)", content)
    return content.decode(declaration[1].decode()) if declaration else decode_text(path, content)


def iterate_elements(path: Path) -> Iterator[Element]:
    """Yield each element at its end tag, so the root comes last. The namespace is removed from every tag."""
    text = decode_xml(path, read_bytes(path))
    if "<!DOCTYPE" in text:  # its entities could exhaust the memory, or include other files
        raise InputError(Message("pi_xml.doctype_forbidden", path=path))
    for _, element in iterparse(io.StringIO(text)):
        element.tag = element.tag.rpartition("}")[2]
        yield element


def get_child(parent: Element, tag: str) -> Element:
    """Return the first child with `tag`, or raise KeyError."""
    child = parent.find(tag)
    if child is None:
        raise KeyError(tag)
    return child


def parse_element_time(element: Element, date_attribute: str = "date", time_attribute: str = "time") -> datetime:
    """Return the naive time that two attributes of `element` give."""
    time = datetime.fromisoformat(f"{element.attrib[date_attribute]}T{element.attrib[time_attribute]}")
    if time.tzinfo:
        raise _SchemaError(Message("pi_xml.time_has_zone", time=time.isoformat(" ")))
    return time


def parse_pi_zone(element: Element) -> tzinfo:
    """Parse one of `ZONE_TAGS`. An empty timeZone is 0.0, the schema's default."""
    text = (element.text or "").strip()
    if element.tag != "timeZone":
        if text not in _DAYLIGHT_SAVING_ZONES:
            zones = list(_DAYLIGHT_SAVING_ZONES)
            raise _SchemaError(Message("pi_xml.zone_unknown", tag=element.tag, zone=text, zones=zones))
        return ZoneInfo(_DAYLIGHT_SAVING_ZONES[text])
    offset_h = float(text or 0)
    if not abs(offset_h) <= MAX_UTC_OFFSET_H:
        raise _SchemaError(Message("pi_xml.offset_out_of_range", offset=text, limit_h=MAX_UTC_OFFSET_H))
    return timezone(timedelta(minutes=round(offset_h * 60)))


def get_standard_offset_s(time: datetime) -> int:
    """Return the UTC offset of an aware `time`, without daylight saving."""
    return round(((time.utcoffset() or timedelta()) - (time.dst() or timedelta())).total_seconds())


# Time series


def is_pi_series_file(path: Path) -> bool:
    """Return whether `path` is a PI-XML TimeSeries file. A data directory may also hold the XML of other programs."""
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(_SNIFF_BYTE_COUNT).replace(b"\0", b"")  # UTF-16 has a zero byte beside each ASCII letter
    return NAMESPACE.encode() in prefix and bool(re.search(rb"<(\w+:)?TimeSeries\s", prefix))


def read_pi_series(path: Path, default_zone: tzinfo | None = None) -> list[PiSeries]:
    """Return every series of the file at `path`. `default_zone` applies if the file states none."""
    return _SERIES_PARSER.get(_parse_series_file)(path, default_zone)


@contextmanager
def cache_pi_series() -> Iterator[None]:
    """Within the block, `read_pi_series` parses each file once."""
    with _SERIES_PARSER.set(cache(_parse_series_file)):
        yield


def count_shared_events(members: list[PiSeries]) -> int:
    """Return the number of leading events that are equal in all `members`."""
    length = min(len(member.values) for member in members)
    events = np.array([(member.times_s[:length], member.values[:length]) for member in members])
    is_shared = np.isclose(events, events[0], rtol=0, atol=0, equal_nan=True).all(axis=(0, 1))
    return int(np.logical_and.accumulate(is_shared).sum())


def _parse_series_file(path: Path, default_zone: tzinfo | None) -> list[PiSeries]:
    all_series = []
    zone = default_zone
    has_events = False
    with translate_parse_errors(path):
        for element in iterate_elements(path):
            if element.tag in ZONE_TAGS:
                zone = parse_pi_zone(element)
            elif element.tag == "series":
                has_events |= element.find("event") is not None
                all_series.append(_parse_series(element, zone))
                element.clear()
    if not has_events and path.with_suffix(".bin").exists():
        raise InputError(Message("pi_xml.binary_unsupported", path=path))
    return all_series


def _parse_series(element: Element, zone: tzinfo | None) -> PiSeries:
    header = get_child(element, "header")

    def get_text(tag: str) -> str:
        return header.findtext(tag, "").strip()

    events = element.findall("event") or [get_child(header, "startDate"), get_child(header, "endDate")]
    time_step = get_child(header, "timeStep")
    step_s = _parse_step_s(time_step)
    is_instant = get_text("type") == "instantaneous"
    starts_s, times_s = _parse_intervals(events, time_step, is_instant)
    offset_s = None if zone is None else get_standard_offset_s(parse_element_time(events[-1]).replace(tzinfo=zone))
    if offset_s is not None and isinstance(zone, ZoneInfo):
        times_s = _convert_to_utc(times_s, zone) + offset_s
        if starts_s is not None:
            # A daily step follows the local clock, and has 23 or 25 hours when that changes.
            starts_s = times_s - step_s if step_s and step_s < DAY_S else _convert_to_utc(starts_s, zone) + offset_s

    values = np.array([event.get("value") or "nan" for event in events], float)
    values[values == float(get_text("missVal") or "nan")] = np.nan
    if np.isinf(values).any():
        raise _SchemaError(Message("pi_xml.value_infinite", parameter=get_text("parameterId")))
    is_unreliable = np.array([event.get("flag", 0) for event in events], int) >= _FIRST_UNRELIABLE_FLAG
    order = np.argsort(times_s, kind="stable")
    member = get_text("ensembleMemberIndex") + get_text("ensembleMemberId")
    return PiSeries(
        location=(get_child(header, "locationId").text or "").strip(),
        parameter=(get_child(header, "parameterId").text or "").strip(),
        qualifiers=tuple((qualifier.text or "").strip() for qualifier in header.findall("qualifierId")),
        member=f"{get_text('ensembleId')} {member}".strip() if member else "",
        unit=get_text("units"),
        is_instant=is_instant,
        step_s=step_s,
        offset_s=offset_s,
        times_s=times_s[order],
        starts_s=None if starts_s is None else starts_s[order],
        values=np.where(is_unreliable, np.nan, values)[order],
        unreliable_count=int((is_unreliable & ~np.isnan(values)).sum()),
    )


def _parse_intervals(
    events: list[Element], time_step: Element, is_instant: bool
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the start (None if it is not stated) and the end of each event's interval, in the file's local time."""

    def parse_times_s(*attributes: str) -> np.ndarray:
        times_s = [(parse_element_time(event, *attributes) - _EPOCH).total_seconds() for event in events]
        return np.array(times_s, np.int64)

    if not is_instant and all("startDate" in event.attrib for event in events):
        return parse_times_s("startDate", "startTime"), parse_times_s("endDate", "endTime")
    times_s = parse_times_s()
    if step_s := _parse_step_s(time_step):
        return times_s - step_s, times_s
    # With a step such as times="08:00 20:00", an interval starts at the previous one of them, even without its event.
    times_of_day_s = np.unique([pd.Timedelta(f"{time}:00").seconds for time in time_step.get("times", "").split()])
    if not np.isin(times_s % DAY_S, times_of_day_s).all():
        return None, times_s
    lengths_s = np.diff(times_of_day_s, prepend=times_of_day_s[-1] - DAY_S)
    return times_s - lengths_s[times_of_day_s.searchsorted(times_s % DAY_S)], times_s


def _convert_to_utc(times_s: np.ndarray, zone: tzinfo) -> np.ndarray:
    """An ambiguous local time is in daylight saving time at its first occurrence, and in standard time after it."""
    is_first_occurrence = np.r_[True, times_s[1:] > np.maximum.accumulate(times_s)[:-1]]
    return pd.DatetimeIndex(times_s.astype("M8[s]")).tz_localize(zone, ambiguous=is_first_occurrence).asi8


def _parse_step_s(time_step: Element) -> int | None:
    """Return None for a step that is not equidistant."""
    if len(time_step.get("times", "").split()) == 1:
        return DAY_S
    unit_s = _TIME_UNITS_S.get(time_step.get("unit", ""), 0)
    return unit_s * int(time_step.get("multiplier", 1)) // int(time_step.get("divider", 1)) or None


# Variables


def read_pi_observations(path: Path, reader: TableReader, source_data: SourceData) -> None:
    """Add the observed series of the file at `path` to `source_data`, and list the others as unused."""
    source_data.files.append(path)
    layout = reader.layout
    all_series = read_pi_series(path, parse_time_zone(layout.zone) if layout.zone else None)
    deterministic_labels = {series.label for series in all_series if not series.member}
    observed = []
    for series in all_series:
        source_data.headers |= dict.fromkeys(map(normalize_text, _list_column_keys(series)))
        identified = identify_series(series, reader)
        if identified is None or identified.is_forecast or (series.member and series.label in deterministic_labels):
            source_data.unused_columns.append(series.label)
        elif identified.variable.kind in TOTAL_KINDS and np.isnan(series.values).all() and len(series.values) <= 2:
            source_data.notes.append(Message("pi_xml.series_empty", label=series.label, path=path))
        elif identified.variable.kind in CANONICAL_NAMES:
            observed.append(identified)
    observed = _merge_rain_members(observed, source_data.notes)

    rain_count = sum(variable.kind == "rain" for _, variable, _ in observed)
    series_by_name: dict[str, PiSeries] = {}
    for series, variable, _ in observed:
        is_mapped_by_location = _find_column_key(series, layout) not in (None, series.parameter)
        is_basin_mean = variable.is_explicit and (rain_count == 1 or is_mapped_by_location)
        if variable.kind == "rain" and not variable.station and not is_basin_mean:
            variable = variable._replace(station=series.location)
        first = series_by_name.setdefault(variable.name.lower(), series)
        if first is not series and first.label == series.label:
            raise InputError(Message("pi_xml.series_repeated", path=path, label=series.label))
        if first is not series:
            raise InputError(
                Message(
                    "pi_xml.series_ambiguous", path=path, first=first.label, second=series.label, name=variable.name
                )
            )
        source_data.series.append(convert_pi_series(path, series, variable, reader, source_data))


def read_pi_scenarios(path: Path, columns: dict[str, str]) -> tuple[dict[str, RawSeries], list[RawSeries]]:
    """Return the rain by member, and any temperature and inflows. `columns` is the table [columns] of basin.toml.

    A forecast series takes precedence over an observed one of the same variable.
    """
    has_pool = is_pool_record(map(normalize_text, columns.values()), has_river_levels=False)
    reader = TableReader(TableLayout(columns=columns), None, keep_unknown_columns=False, has_pool=has_pool)
    all_series = read_pi_series(path)
    identified = list(filter(None, (identify_series(series, reader) for series in all_series)))
    forecast_names = {item.variable.name for item in identified if item.is_forecast}
    identified = [item for item in identified if item.is_forecast or item.variable.name not in forecast_names]
    rains = [item for item in identified if item.variable.kind == "rain"]
    others = [item for item in identified if item.variable.kind in ("temp", "upstream")]
    if not all_series:
        raise InputError(Message("pi_xml.scenario_empty", path=path))
    if len({item.series.label for item in rains}) != 1 or len({item.series.member for item in rains}) < len(rains):
        labels = list(dict.fromkeys(series.label for series in all_series))[:MAX_LISTED_LABEL_COUNT]
        raise InputError(Message("pi_xml.scenario_rain_invalid", path=path, labels=labels))
    if repeated := [name for name, count in Counter(item.variable.name for item in others).items() if count > 1]:
        raise InputError(Message("pi_xml.scenario_series_repeated", path=path, name=repeated[0]))

    def convert_series(item: IdentifiedSeries) -> RawSeries:
        return convert_pi_series(path, item.series, item.variable, reader, SourceData())

    return {f"member {item.series.member}": convert_series(item) for item in rains}, list(map(convert_series, others))


def identify_series(series: PiSeries, reader: TableReader) -> IdentifiedSeries | None:
    """Return None if the id is unknown, or if `series` is observed at another location than the layout's station."""
    key = _find_column_key(series, reader.layout)
    if key:
        variable = _get_mapped_variable(key, reader)
        if variable is None or variable.kind not in CANONICAL_NAMES:
            return IdentifiedSeries(series, Variable("unused"), is_forecast=False)
        # Mapping a parameter does not make its series with a qualifier such as "forecast" observed.
        is_forecast = key == series.parameter and has_forecast_id(series) and not _FORECAST_PATTERN.search(key)
    else:
        variable = None if has_forecast_id(series) else _infer_variable(series.parameter)
        is_forecast = variable is None
        variable = variable or _infer_forecast_variable(series.parameter)
        if reader.has_pool and variable and variable.kind == "level":
            variable = variable._replace(kind="pool_level")
    station = reader.layout.station
    is_other_station = station and normalize_text(series.location) != normalize_text(station)
    if variable is None or (is_other_station and not is_forecast and key in (None, series.parameter)):
        return None
    return IdentifiedSeries(series, variable, is_forecast)


def has_forecast_id(series: PiSeries) -> bool:
    """Return whether the parameter or a qualifier of `series` has a word such as "forecast"."""
    return any(map(_FORECAST_PATTERN.search, (series.parameter, *series.qualifiers)))


def convert_pi_series(
    path: Path, series: PiSeries, variable: Variable, reader: TableReader, source_data: SourceData
) -> RawSeries:
    """Return `series` in the standard unit of `variable`. Notes and missing-value counts go to `source_data`."""
    file_unit = series.unit.strip("-")
    if variable.kind in ("level", "pool_level") and _METRES_ABOVE_DATUM_PATTERN.fullmatch(series.unit):
        file_unit = "m"
    stated_unit = (None if variable.is_explicit else variable.unit) or file_unit or variable.unit
    variable = variable._replace(unit=stated_unit)
    step_s = series.step_s or find_typical_spacing_s(series.times_s)
    is_total = variable.kind in TOTAL_KINDS
    if is_total and (step_s or 0) > DAY_S:
        raise InputError(Message("pi_xml.step_too_long", path=path, label=series.label))
    is_interval = is_total or not series.is_instant  # Delft-FEWS stamps an interval at its end
    values, code_count = mask_missing_codes(series.values, variable.kind, reader.layout.missing)
    source_data.missing_code_counts[series.label] += code_count
    if series.unreliable_count:
        note = Message("pi_xml.unreliable_values", value_count=series.unreliable_count, label=series.label)
        source_data.notes.append(note)
    table = Table(str(path), pd.DataFrame())
    unit = resolve_unit(table, series.label, variable)
    return RawSeries(
        variable=variable,
        source=str(path),
        column=series.label,
        unit=unit,
        rows=np.zeros(len(series.times_s), int),
        times_s=series.times_s,
        values=convert_units(table, series.label, variable, values, reader.area_km2, step_s),
        convention=TimeConvention("end" if is_interval else "instant", series.offset_s),
        starts_s=series.starts_s if is_interval else None,
        rate_s=get_rate_period_s(unit) if is_total else None,
        is_unit_assumed=not stated_unit,
        station_code=series.location,
    )


def _merge_rain_members(observed: list[IdentifiedSeries], notes: list[Message]) -> list[IdentifiedSeries]:
    """Replace a rain ensemble by the prefix that its members share, which holds the observations."""
    groups: dict[object, list[IdentifiedSeries]] = defaultdict(list)
    for index, item in enumerate(observed):
        is_rain_member = item.series.member and item.variable.kind == "rain"
        groups[item.series.label if is_rain_member else index].append(item)
    merged = []
    for group in groups.values():
        series = group[0].series
        shared_count = count_shared_events([item.series for item in group])
        if shared_count == 0:
            merged += group
            continue
        if shared_count < len(series.values):
            notes.append(Message("pi_xml.ensemble_truncated", label=series.label))
        merged.append(group[0]._replace(series=series.head(shared_count)))
    return merged


def _list_column_keys(series: PiSeries) -> list[str]:
    """Return the keys that [columns] may have for `series`. The schema gives the order of qualifiers no meaning."""
    qualifiers = series.qualifiers
    orders = permutations(qualifiers) if len(qualifiers) <= _MAX_PERMUTED_QUALIFIER_COUNT else [qualifiers]
    return [*("/".join((series.location, series.parameter, *order)) for order in orders), series.parameter]


def _find_column_key(series: PiSeries, layout: TableLayout) -> str | None:
    mapped_keys = set(map(normalize_text, layout.columns))
    return next((key for key in _list_column_keys(series) if normalize_text(key) in mapped_keys), None)


def _get_mapped_variable(key: str, reader: TableReader) -> Variable | None:
    """A canonical name such as flow_m3s identifies the variable only: the file states the unit."""
    reader.resolve_header(key)  # raises InputError for an invalid mapping
    variable = (parse_pool_header if reader.has_pool else parse_header)(reader.get_mapping(key) or "")
    return variable._replace(unit=None) if variable and variable.is_explicit else variable


def _infer_variable(parameter: str) -> Variable | None:
    variable = parse_header(re.sub(r"(?i)^h(\.obs(erved)?)?$", "level", parameter))
    if variable is None or variable.kind not in CANONICAL_NAMES:
        return None
    return variable if variable.is_explicit else Variable(variable.kind)


def _infer_forecast_variable(parameter: str) -> Variable | None:
    """P.forecast and P.ecmwf are rain. P.cumulative and P.max are other quantities."""
    name, _, suffix = _FORECAST_PATTERN.sub("", parameter).strip(" ._-").partition(".")
    return _infer_variable(name) if parse_header(f"rain {suffix}") else None
