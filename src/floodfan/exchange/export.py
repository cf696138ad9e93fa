"""Writes a forecast for another system: as Delft-FEWS PI-XML, as CF NetCDF, or to the bureau database."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree.ElementTree import Comment, Element, SubElement, indent, tostring

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig
from floodfan.domain.timeline import HOUR_S
from floodfan.exchange.exported_forecast import PRODUCT_NAME, ExportedForecast
from floodfan.exchange.forecast_set import ForecastSet, StationForecast
from floodfan.exchange.regulated_forecast import RegulatedForecast
from floodfan.io.basin_config import read_basin_config
from floodfan.io.files import describes_system, read_toml
from floodfan.io.formats.pi_xml import NAMESPACE
from floodfan.reports.summaries.verdict import ForecastStatus
from floodfan.utils.atomic_write import validate_output_file, write_file_atomically
from floodfan.utils.errors import InputError, describe_os_error, require_extra
from floodfan.utils.messages import Message, render_all
from floodfan.utils.text import normalize_text, truncate_names

if TYPE_CHECKING:
    from scipy.io import netcdf_file

# It marks a file as an export, which a later one may replace. So it is the same in every language.
_SIGNATURE = f"Written by {PRODUCT_NAME}"
_SIGNATURE_SEARCH_BYTE_COUNT = 1000

# Both 3 and 5 are doubtful. From 6 on, Delft-FEWS would not compute with a forecast that the user chose to export.
_PI_EVENT_FLAGS = {"ok": "0", "doubtful": "3", "stale": "5"}
_PI_SERIES_VERSION = "1.13"  # the first that has properties
_PI_DIAGNOSTICS_VERSION = "1.2"
_PI_SCHEMA_URL = "http://fews.wldelft.nl/schemas/version1.0/pi-schemas"
_ILLEGAL_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_CF_TIME_ATTRIBUTES = {"units": "seconds since 1970-01-01 00:00:00 +0000", "calendar": "standard"}
_CF_STATUS_FLAGS = "ok", "doubtful", "stale"  # in the order of their flag values
_CF_COORDINATES = "forecast_reference_time station_id"


class _Quantity(NamedTuple):
    pi_id: str
    pi_units: str
    cf_name: str
    cf_attributes: dict[str, str]
    is_state: bool = False  # an instant, even at a daily step


_CF_FLOW = {"standard_name": "water_volume_transport_in_river_channel", "units": "m3 s-1"}
_CF_LEVEL = {"standard_name": "water_surface_height_above_reference_datum", "units": "m"}
_FLOW = _Quantity("Q.forecast", "m3/s", "flow", _CF_FLOW)
_LEVEL = _Quantity("H.forecast", "m", "level", _CF_LEVEL)
_POOL_QUANTITIES = {
    "level_m": _Quantity("H.pool.forecast", "m", "pool_level", _CF_LEVEL, is_state=True),
    "storage_m3": _Quantity("V.pool.forecast", "m3", "pool_storage", {"units": "m3"}, is_state=True),
    "release_m3s": _Quantity("Q.release.forecast", "m3/s", "release", _CF_FLOW),
}


class _Values(NamedTuple):
    """One quantity at one station. Both tables have a row for each step."""

    quantity: _Quantity
    statistics: pd.DataFrame  # with columns like mean and q05
    members: pd.DataFrame | None


class DiagnosticLevel(IntEnum):
    FATAL = 0
    ERROR = 1
    WARNING = 2
    INFO = 3
    DEBUG = 4


class Diagnostic(NamedTuple):
    """A line of a PI-XML diagnostics file."""

    level: DiagnosticLevel
    message: Message


def export_forecasts(
    forecasts: ForecastSet,
    destination: Path,
    *,
    station: str | None = None,
    office: str | None = None,
    plan: str | None = None,
    allow_stale: bool = False,
) -> list[Message]:
    """Write `forecasts` to a FILE.xml, a FILE.nc or the databases of a TOML file, and return what was done.

    `station`, `office` and `plan` apply only to a database, and `station` only to a single basin: it is its code, or
    its name in a system.toml. A stale forecast raises InputError unless `allow_stale` is set.
    """
    for name, (_, forecast, _) in forecasts.stations.items():
        _validate_not_stale(name, forecast.status, allow_stale)
    suffix = destination.suffix.lower()
    if suffix == ".toml":
        contents = {name: (forecast, regulated) for name, (_, forecast, regulated) in forecasts.stations.items()}
        station = None if forecasts.is_system else station
        return _export_to_databases(contents, destination, station, office, plan or forecasts.default_plan)
    if suffix not in (".xml", ".nc"):
        raise InputError(Message("exchange.destination_unknown", path=destination))
    if office or plan:
        raise InputError(Message("exchange.database_options_unused"))
    utc_offset_h = forecasts.forecasts[0].utc_offset_h
    if utc_offset_h is None:
        raise InputError(Message("exchange.zone_missing", basin=forecasts.name))
    _validate_distinct_locations(forecasts)
    _validate_replaceable(destination)
    if suffix == ".xml":
        _write_pi_series(forecasts, destination, utc_offset_h)
    else:
        _write_netcdf(forecasts.convert_zone(0), destination)
    return [Message("exchange.file_written", path=destination)]


def export_regulated_forecast(
    regulated: RegulatedForecast,
    config_path: Path,
    *,
    station: str | None = None,
    office: str | None = None,
    plan: str | None = None,
    allow_stale: bool = False,
) -> list[Message]:
    """Like `export_forecasts`, for a routing alone, which only a database can take."""
    _validate_not_stale(regulated.name, regulated.status, allow_stale)
    if config_path.suffix.lower() != ".toml":
        raise InputError(Message("pool.routing_needs_database", path=config_path))
    contents = {regulated.name: (None, regulated)}
    return _export_to_databases(contents, config_path, station, office, plan or f"{PRODUCT_NAME}-routing")


def _validate_not_stale(name: str, status: ForecastStatus, allow_stale: bool) -> None:
    if status.value == "stale" and not allow_stale:
        raise InputError(Message("exchange.forecast_stale", basin=name, reason=status.warnings[0].message))


def _validate_distinct_locations(forecasts: ForecastSet) -> None:
    names_by_id: dict[str, str] = {}
    for name, (location_id, _, _) in forecasts.stations.items():
        if (first := names_by_id.setdefault(location_id, name)) != name:
            raise InputError(Message("exchange.code_repeated", first=first, second=name, station_code=location_id))


def _export_to_databases(
    contents: Mapping[str, tuple[ExportedForecast | None, RegulatedForecast | None]],
    config_path: Path,
    station: str | None,
    office: str | None,
    plan: str,
) -> list[Message]:
    """Write the `contents` of each station to its database. `station` is as in `export_forecasts`."""
    is_system = describes_system(read_toml(config_path))
    if is_system:
        configs = _select_system_configs(list(contents), config_path, station)
    elif len(contents) == 1:
        configs = dict.fromkeys(contents, read_basin_config(config_path))
    else:
        raise InputError(Message("exchange.system_config_required", path=config_path))
    targets = {}
    for name, config in configs.items():
        has_forecast = contents[name][0] is not None
        if database := config.database:
            own_code = database.reservoir or (database.river if has_forecast else None)
            if code := own_code if is_system else station or own_code:
                targets[name] = database, code
        if is_system or name in targets:
            continue
        if database is None:
            raise InputError(Message("exchange.database_missing", path=config_path))
        if has_forecast:
            raise InputError(Message("exchange.station_missing", path=config_path))
        raise InputError(Message("pool.reservoir_code_missing", path=config_path))
    if missing_names := [name for name in configs if name not in targets]:
        raise InputError(
            Message("exchange.stations_without_code", path=config_path, names=truncate_names(missing_names))
        )
    with require_extra("database", Message("exchange.database_feature")):
        from floodfan.exchange.bureau import DatabaseExport, Sender, write_to_databases
    exports = [
        DatabaseExport(name, database, Sender(code, office or PRODUCT_NAME, plan), *contents[name])
        for name, (database, code) in targets.items()
    ]
    return write_to_databases(exports, config_path.parent)


def _select_system_configs(names: Sequence[str], config_path: Path, station: str | None) -> dict[str, BasinConfig]:
    """Return the configuration of each of `names`. `station` is the name in system.toml of a single basin."""
    from floodfan.io.river_system import read_system_config  # it imports the model, which is slow

    config = read_system_config(config_path)
    topology = config.topology
    if station:
        station = topology.find_station(station)
        if normalize_text(names[0]) in {normalize_text(name) for name in topology.stations if name != station}:
            raise InputError(Message("exchange.station_conflict", name=names[0], station=station))
    return {name: config.stations[station or topology.find_station(name)] for name in names}


def _list_values(station: StationForecast) -> Iterator[_Values]:
    """Yield each quantity that `station` has. A reservoir without a curve has no pool level."""
    _, forecast, regulated = station
    yield _Values(_FLOW, forecast.flow_m3s, forecast.members_m3s)
    if forecast.level_m is not None:
        yield _Values(_LEVEL, forecast.level_m, None)
    for column, quantity in _POOL_QUANTITIES.items():
        if regulated and regulated.table[column].notna().any():
            yield _Values(quantity, regulated.table[column].to_frame("q50"), regulated.members.get(column))


def _validate_replaceable(path: Path) -> None:
    """Only an earlier export may be overwritten: any other XML or NetCDF file may hold observations."""
    validate_output_file(path)
    if path.is_file() and not _is_export(path):
        raise InputError(Message("exchange.destination_not_export", path=path))


def remove_export(path: Path) -> None:
    """Remove the file at `path` if it is an earlier export."""
    try:
        if path.is_file() and _is_export(path):
            path.unlink()
    except OSError as error:
        raise InputError(Message("utils.write_failed", path=path, cause=describe_os_error(error))) from None


def _is_export(path: Path) -> bool:
    """An empty file counts as one, since it holds nothing to lose."""
    with path.open("rb") as file:
        prefix = file.read(_SIGNATURE_SEARCH_BYTE_COUNT)
    return not prefix or _SIGNATURE.encode() in prefix


# PI-XML


def write_diagnostics(diagnostics: Iterable[Diagnostic], path: Path) -> None:
    """Write a PI-XML diagnostics file, in the caller's language."""
    root = _build_pi_root("Diag", "pi_diag.xsd", _PI_DIAGNOSTICS_VERSION)
    for level, message in diagnostics:
        SubElement(root, "line", level=str(level.value), description=_sanitize_xml_text(str(message)))
    _write_xml(root, path)


def _write_pi_series(forecasts: ForecastSet, path: Path, utc_offset_h: float) -> None:
    root = _build_pi_root("TimeSeries", "pi_timeseries.xsd", _PI_SERIES_VERSION)
    root.append(Comment(f" {_SIGNATURE} {forecasts.forecasts[0].version} "))
    SubElement(root, "timeZone").text = str(float(utc_offset_h))
    _write_xml(root, path, chain.from_iterable(map(_build_station_series, forecasts.stations.values())))


def _build_station_series(station: StationForecast) -> Iterator[Element]:
    """Yield the statistics of each quantity, and then the members of each."""
    forecast = station.forecast
    verdict = " ".join(render_all(forecast.verdict_messages))
    # A warning that arose after the forecast was issued, such as its expiry, is not in its verdict.
    later_warnings = [text for text in render_all(forecast.warning_messages) if text not in verdict]
    member_description = f"{forecast.describe_rain()} {forecast.describe_status()}"
    description = " ".join((*later_warnings, verdict, member_description))
    all_values = list(_list_values(station))
    for quantity, statistics, _ in all_values:
        for statistic, values in statistics.items():
            yield _build_pi_series(station, quantity, {"qualifierId": statistic}, values, description)
    for quantity, _, members in all_values:
        for index, (_, values) in enumerate(() if members is None else members.items()):
            ids = {"ensembleId": PRODUCT_NAME, "ensembleMemberIndex": str(index)}
            yield _build_pi_series(station, quantity, ids, values, member_description)


def _build_pi_series(
    station: StationForecast, quantity: _Quantity, ids: dict[str, str], values: pd.Series, description: str
) -> Element:
    forecast = station.forecast
    status = forecast.status.value
    # The schema fixes this order. A string is an element's text, and a dict its attributes.
    header_fields: dict[str, str | dict[str, str]] = {
        "type": "mean" if forecast.has_daily_means and not quantity.is_state else "instantaneous",
        "locationId": station.location_id,
        "parameterId": quantity.pi_id,
        **ids,
        "timeStep": {"unit": "second", "multiplier": str(round(forecast.step_h * HOUR_S))},
        "startDate": _format_pi_time(values.index[0]),
        "endDate": _format_pi_time(values.index[-1]),
        "forecastDate": _format_pi_time(forecast.basis_time),
        "missVal": "NaN",
        "stationName": forecast.basin_name,
        "units": quantity.pi_units,
        "sourceSystem": PRODUCT_NAME,
        "fileDescription": description,
    }
    series = Element("series")
    header = SubElement(series, "header")
    for tag, content in header_fields.items():
        if isinstance(content, str):
            SubElement(header, tag).text = _sanitize_xml_text(content)
        else:
            SubElement(header, tag, content)
    properties = SubElement(series, "properties")
    SubElement(properties, "string", key="status", value=status)
    if forecast.status.codes:
        SubElement(properties, "string", key="warning_codes", value=" ".join(forecast.status.codes))
    for time, value in values.items():
        text = "NaN" if math.isnan(value) else f"{value:.10g}"
        SubElement(series, "event", _format_pi_time(time), value=text, flag=_PI_EVENT_FLAGS[status])
    return series


def _build_pi_root(tag: str, schema_name: str, version: str) -> Element:
    namespaces = {
        "xmlns": NAMESPACE,
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{NAMESPACE} {_PI_SCHEMA_URL}/{schema_name}",
    }
    return Element(tag, namespaces, version=version)


def _format_pi_time(time: pd.Timestamp) -> dict[str, str]:
    return {"date": time.date().isoformat(), "time": time.time().isoformat()}


def _sanitize_xml_text(text: str) -> str:
    return _ILLEGAL_XML_CHARACTERS.sub("\ufffd", text)


def _write_xml(root: Element, path: Path, further_children: Iterable[Element] = ()) -> None:
    """`further_children` follow those of `root`. They are streamed, since a system may have millions of events."""
    indent(root)
    opening, _, last_line = tostring(root, "UTF-8", xml_declaration=True).decode().rpartition("\n")
    with write_file_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write(opening)
        for child in further_children:
            indent(child, level=1)
            file.write(f"\n  {tostring(child, 'unicode')}")
        file.write(f"\n{last_line}")


# NetCDF


def _write_netcdf(forecasts: ForecastSet, path: Path) -> None:
    """Write `forecasts`, which are in UTC, as CF time series in the orthogonal multidimensional representation.

    Delft-FEWS imports the variables whose dimensions are time and stations, with or without realization.
    """
    from scipy.io import netcdf_file  # slow to import

    status = forecasts.status
    comments = (
        forecasts.label_message(name, Message.from_text(_render_comment(station.forecast)))
        for name, station in forecasts.stations.items()
    )
    with write_file_atomically(path) as temporary_path, netcdf_file(temporary_path, "w") as file:
        _set_attributes(
            file,
            history=f"{_SIGNATURE} {forecasts.forecasts[0].version}",  # first, where `_validate_replaceable` searches
            Conventions="CF-1.8",
            featureType="timeSeries",
            title=f"Flood forecast for {forecasts.name}",
            source="The Xin'anjiang model, its posterior and a model of its errors",
            future_rain=" ".join(dict.fromkeys(forecast.future_rain for forecast in forecasts.forecasts)),
            status=status.value,
            warning_codes=" ".join(status.codes),
            warnings="\n".join(render_all(warning.message for warning in status.warnings)),
            comment="\n".join(render_all(comments)),
        )
        _add_coordinates(file, forecasts)
        _add_values(file, forecasts)
        _add_status(file, forecasts)
        if forecasts.is_system:
            _add_station_texts(file, forecasts)


def _render_comment(forecast: ExportedForecast) -> str:
    return " ".join(render_all((*forecast.verdict_messages, forecast.describe_rain())))


def _add_coordinates(file: netcdf_file, forecasts: ForecastSet) -> None:
    forecast = forecasts.forecasts[0]
    location_ids = [station.location_id for station in forecasts.stations.values()]
    _add_texts(file, "id", location_ids, cf_role="timeseries_id", long_name="station identification code")
    basis_s = forecast.basis_time.timestamp()
    times_s = forecast.flow_m3s.index.map(pd.Timestamp.timestamp)
    _add_variable(
        file, "forecast_reference_time", (), basis_s, standard_name="forecast_reference_time", **_CF_TIME_ATTRIBUTES
    )
    _add_variable(file, "time", ("time",), times_s, standard_name="time", axis="T", **_CF_TIME_ATTRIBUTES)
    if forecast.has_daily_means:
        _set_attributes(file.variables["time"], bounds="time_bounds")
        _add_variable(file, "time_bounds", ("time", "ends"), np.column_stack([np.r_[basis_s, times_s[:-1]], times_s]))
    percents = list(forecast.percents.values())
    _add_variable(
        file, "percentile", ("percentile",), percents, long_name="non-exceedance probability", units="percent"
    )
    member_tables = [forecast.members_m3s for forecast in forecasts.forecasts if forecast.members_m3s is not None]
    if member_tables:
        member_indices = np.arange(member_tables[0].shape[1], dtype="i4")
        _add_variable(file, "realization", ("realization",), member_indices, standard_name="realization", units="1")


def _add_values(file: netcdf_file, forecasts: ForecastSet) -> None:
    """Add the variables of each quantity that any station has. They are NaN at the other stations."""
    forecast = forecasts.forecasts[0]

    def add_series(quantity: _Quantity, suffix: str, tables: dict[int, Any], description: str, *outer: str) -> None:
        """`tables` has a series, or a table with a column for each index of the dimension `outer`, by station index."""
        if not tables:
            return
        *outer_shape, step_count = next(iter(tables.values())).T.shape
        data = np.full((*outer_shape, len(forecasts.stations), step_count), np.nan)
        for index, table in tables.items():
            data[..., index, :] = table.to_numpy().T
        name = quantity.cf_name + suffix
        _add_variable(
            file,
            name,
            (*outer, "stations", "time"),
            data,
            long_name=f"{quantity.cf_name.replace('_', ' ')}, {description}",
            coordinates=_CF_COORDINATES,
            cell_methods="time: mean" if forecast.has_daily_means and not quantity.is_state else "time: point",
            ancillary_variables="status",
            **quantity.cf_attributes,
        )
        if np.isnan(data).any():
            file.variables[name]._FillValue = np.float64("nan")

    all_values = [
        (index, values) for index, station in enumerate(forecasts.stations.values()) for values in _list_values(station)
    ]

    def select_statistics(quantity: _Quantity, columns: str | list[str]) -> dict[int, Any]:
        return {index: values.statistics[columns] for index, values in all_values if values.quantity is quantity}

    for quantity in (_FLOW, _LEVEL):
        add_series(quantity, "_mean", select_statistics(quantity, "mean"), "mean of the members")
        for column, percent in forecast.percents.items():
            suffix = f"_{column.replace('.', '_')}"
            add_series(quantity, suffix, select_statistics(quantity, column), f"percentile {percent:g}")
        tables = select_statistics(quantity, list(forecast.percents))
        add_series(quantity, "_percentile", tables, "by percentile", "percentile")
    for quantity in _POOL_QUANTITIES.values():
        add_series(quantity, "_q50", select_statistics(quantity, "q50"), "percentile 50")
    for quantity in (_FLOW, *_POOL_QUANTITIES.values()):
        tables = {
            index: values.members
            for index, values in all_values
            if values.quantity is quantity and values.members is not None
        }
        add_series(quantity, "", tables, "by member", "realization")


def _add_station_texts(file: netcdf_file, forecasts: ForecastSet) -> None:
    """Add what the global attributes state of a single basin."""
    _add_texts(file, "name", list(forecasts.stations), long_name="station name")
    texts = {
        "future_rain": [forecast.future_rain for forecast in forecasts.forecasts],
        "warning_codes": [" ".join(forecast.status.codes) for forecast in forecasts.forecasts],
        "warnings": ["\n".join(render_all(forecast.warning_messages)) for forecast in forecasts.forecasts],
    }
    for name, values in texts.items():
        _add_texts(file, name, values, long_name=name.replace("_", " "))


def _add_texts(file: netcdf_file, name: str, texts: Sequence[str], **attributes: str) -> None:
    """Add the variable station_`name`, with one of `texts` for each station."""
    characters = np.array([text.encode() for text in texts]).view("S1").reshape(len(texts), -1)
    _add_variable(
        file, f"station_{name}", ("stations", f"char_leng_{name}"), characters, **attributes, _Encoding="utf-8"
    )


def _add_status(file: netcdf_file, forecasts: ForecastSet) -> None:
    flags = [
        np.full(len(forecast.flow_m3s), _CF_STATUS_FLAGS.index(forecast.status.value), "i1")
        for forecast in forecasts.forecasts
    ]
    _add_variable(
        file,
        "status",
        ("stations", "time"),
        flags,
        standard_name="status_flag",
        long_name="status of the forecast",
        flag_meanings=" ".join(_CF_STATUS_FLAGS),
        coordinates=_CF_COORDINATES,
    )
    file.variables["status"].flag_values = np.arange(len(_CF_STATUS_FLAGS), dtype="i1")


def _add_variable(file: netcdf_file, name: str, dimensions: tuple[str, ...], data: Any, **attributes: str) -> None:
    values = np.asarray(data)
    for dimension, size in zip(dimensions, values.shape, strict=True):
        if dimension not in file.dimensions:
            file.createDimension(dimension, size)
    variable = file.createVariable(name, values.dtype, dimensions)
    variable.data[...] = values
    _set_attributes(variable, **attributes)


def _set_attributes(target: Any, **attributes: str) -> None:
    """Empty strings are omitted."""
    for name, text in attributes.items():
        if text:
            setattr(target, name, text.encode())  # scipy writes only ASCII from a str
