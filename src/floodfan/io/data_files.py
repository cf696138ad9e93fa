"""Reading of a basin's data files into raw series: each file by its format, and each rain table as its gauge."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from floodfan.domain.basin_config import BasinConfig, DirectoryMember, FileConfig
from floodfan.domain.observations import RawSeries, SourceData
from floodfan.domain.variables import POOL_STATE_KINDS, Variable
from floodfan.io.files import decode_text, is_confined, read_bytes, resolve_path
from floodfan.io.formats.pi_xml import is_pi_series_file, read_pi_observations
from floodfan.io.formats.public_datasets import (
    NETCDF_SIGNATURES,
    is_caravan_table,
    is_usgs_file,
    parse_usgs_table,
    read_caravan_netcdf,
    rename_caravan_columns,
)
from floodfan.io.tables.columns import ColumnResolver, identify_columns
from floodfan.io.tables.labels import find_station
from floodfan.io.tables.parsing import parse_tables
from floodfan.io.tables.reshaping import melt_grid
from floodfan.io.tables.series import TableReader, build_station_error
from floodfan.io.tables.table import Table
from floodfan.preprocessing.intervals import find_typical_spacing_s
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text

MAX_FILE_COUNT = 5000
_OUTLET_KINDS = "flow", "level", *POOL_STATE_KINDS
_DATA_SUFFIXES = ".csv", ".txt", ".tsv", ".dat", ".xlsx", ".xlsm", ".xls", ".rdb", ".nc"
_JSON_SUFFIXES = ".json", ".geojson"
# The name of a sheet or file that holds a period, a version or a copy of one series, and not a gauge.
_NOT_A_GAUGE = re.compile(
    r"sheet|工作表|\(\d+\)$|^\D{0,2}(?:19|20)\d\d(?:\D|$|[01]\d[0-3]\d)|\d[年月日号]|副本|原始|修[正改订]|订正|整编|"
    r"备份|时段|逐[时日]|预报|雷达|(?<![a-z])(?:copy|old|new|raw|final|original|corrected|revised|backup|hourly|daily|"
    r"v\d+|forecast|fcst|nwp|sim|model|scenario|radar|satellite|era5)(?![a-z])"
)
_AREAL_RAIN = re.compile(r"面雨|面平均|流域平均|\bareal\b|(?:^|\n)(?:basin|catchment|mean|average|流域|平均|汇总)$")
_YEAR_SUFFIX = re.compile(r"(?<=\D)[ _-]?(?:19|20)\d\d年?$")
_MIN_WET_STEP_COUNT = 3  # of shared steps, to distinguish two gauges from two versions of one series


class _GaugeCandidate(NamedTuple):
    """A table with one column of rain whose header names no gauge."""

    table: Table
    path: Path
    series: RawSeries
    series_index: int  # in `SourceData.series`
    has_only_rain: bool


def read_files(
    config: BasinConfig, directory: Path, source_data: SourceData, *, keep_unknown_columns: bool, has_pool: bool = False
) -> None:
    """Append the series of `config.files`, whose paths are relative to `directory`, to `source_data`.

    The keyword arguments are those of `ColumnResolver`.
    """
    candidates: list[_GaugeCandidate] = []
    for file in config.files:
        reader = TableReader(
            config.resolve_layout(file), config.area_km2, keep_unknown_columns=keep_unknown_columns, has_pool=has_pool
        )
        paths = expand_paths(file, directory)
        is_only_file = len(paths) == 1 and not isinstance(file, DirectoryMember)
        for path in paths:
            if is_pi_series_file(path):
                read_pi_observations(path, reader, source_data)
            else:
                candidates += _read_table_file(path, reader, source_data, is_only_file=is_only_file)
    for index, name in _name_gauges(candidates, config).items():
        series = source_data.series[index]
        source_data.series[index] = replace(series, variable=series.variable._replace(station=name))


def expand_paths(file: FileConfig, directory: Path) -> list[Path]:
    """Return the files that `file.path` names: a file, a directory or a glob pattern, relative to `directory`."""
    if "://" in file.path:
        raise InputError(Message("formats.path_is_url"))
    path = resolve_path(directory, file.path)
    if path.is_dir():
        matches = list(filter(is_data_file, path.iterdir()))
    elif "*" not in file.path:
        return [path]
    elif Path(file.path).is_absolute():
        matches = list(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    else:
        matches = list(directory.glob(file.path))
    # Excel keeps a lock file, named ~$..., beside each open workbook.
    paths = sorted(match for match in matches if match.is_file() and not match.name.startswith(("~$", ".")))
    if not 0 < len(paths) <= MAX_FILE_COUNT:
        raise InputError(Message("formats.file_count_invalid", path=path, file_count=len(paths), limit=MAX_FILE_COUNT))
    return paths


def load_tables(path: Path, resolver: ColumnResolver, source_data: SourceData) -> Iterator[Table]:
    """Yield the tables of `path`, reshaped and with their columns identified. Record their headers in `source_data`."""
    content = read_bytes(path)
    source_data.files.append(path)
    if content.startswith(NETCDF_SIGNATURES):
        if is_confined():  # HDF5 has external links and external storage, which name other files
            raise InputError(Message("formats.netcdf_not_confined", path=path))
        table, settings = read_caravan_netcdf(path, resolver.layout.station)
        source_data.settings = settings | source_data.settings
        tables = [table]
    elif is_pi_series_file(path):
        tables = []  # each series has its own times and unit
    elif is_usgs_file(content):
        tables = [parse_usgs_table(path, decode_text(path, content), source_data.notes)]
    else:
        tables = parse_tables(path, content, resolver.read_options)
    for table in tables:
        if is_caravan_table(table):
            table = rename_caravan_columns(table, source_data.notes)
        source_data.headers |= dict.fromkeys(table.cells)
        for part in identify_columns(melt_grid(table, resolver.layout), resolver):
            source_data.headers |= dict.fromkeys(part.cells)
            yield part


def is_data_file(path: Path) -> bool:
    if path.suffix.lower() in _JSON_SUFFIXES and path.is_file():  # a basin's outline has these suffixes too
        return is_usgs_file(read_bytes(path))
    return path.suffix.lower() in _DATA_SUFFIXES or is_pi_series_file(path)


def _read_table_file(
    path: Path, reader: TableReader, source_data: SourceData, *, is_only_file: bool
) -> list[_GaugeCandidate]:
    """Append the series of `path` to `source_data`, and return its tables that may be rain gauges."""
    tables = _select_time_series(list(load_tables(path, reader, source_data)), reader, source_data, is_only_file)
    tables = _select_station(tables, reader)
    reader = replace(reader, area_km2=reader.area_km2 or source_data.settings.get("area_km2"))
    may_be_events = not is_only_file or len({(str(table.name), table.title, table.label) for table in tables}) > 1
    candidates = []
    for number, table in enumerate(tables, 1):
        first_index = len(source_data.series)
        reader.read_series(table, source_data)
        table_series = source_data.series[first_index:]
        names = [series.name for series in table_series]
        if names.count("rain_mm") == 1:
            index = first_index + names.index("rain_mm")
            has_only_rain = len(names) == 1
            candidates.append(_GaugeCandidate(table, path, source_data.series[index], index, has_only_rain))
        if may_be_events:
            name = path.stem if len(tables) == 1 else table.label or f"{table.sheet or path.stem} {number}"
            source_data.series += _build_event_series(name, table_series)
    return candidates


def _select_time_series(
    tables: list[Table], resolver: ColumnResolver, source_data: SourceData, is_only_file: bool
) -> list[Table]:
    """Return those of one file's `tables` that hold time series, and report the others in `source_data`."""
    selected_tables = [table for table in tables if resolver.is_time_series(table)]
    # One of several files may be a note or a rating. A sole file, or one with rain, is read to raise its error.
    has_rain = any(resolver.get_kind(tables[0], column) == "rain" for column in tables[0].cells)
    if not selected_tables and (is_only_file or has_rain):
        selected_tables = tables[:1]
    for table in tables:
        if any(table is selected for selected in selected_tables):
            continue
        if any(table.name == selected.name for selected in selected_tables):  # another part of the same sheet
            unknown_columns = [column for column in table.cells if not resolver.get_kind(table, column)]
            source_data.unused_columns += map(table.get_header, unknown_columns)
        else:
            source_data.notes.append(Message("formats.table_unused", source=table.name))
    return selected_tables


def _select_station(tables: list[Table], resolver: ColumnResolver) -> list[Table]:
    """If the titles of `tables` name several stations of flow or level, drop all but the one that the layout names."""
    stations_by_index = {
        index: station
        for index, table in enumerate(tables)
        if any(resolver.get_kind(table, column) in _OUTLET_KINDS for column in table.cells)
        if (station := find_station(table))
    }
    stations = list(dict.fromkeys(stations_by_index.values()))
    if len(stations) < 2:
        return tables
    required_station = normalize_text(resolver.layout.station).removesuffix("站")
    if required_station not in map(normalize_text, stations):
        raise build_station_error(tables[0].name, stations)
    return [
        table
        for index, table in enumerate(tables)
        if normalize_text(stations_by_index.get(index, required_station)) == required_station
    ]


def _build_event_series(name: str, table_series: list[RawSeries]) -> list[RawSeries]:
    """Label a table's flow or level as the event `name`. Only the whole record shows whether it is a separate flood."""
    series_by_kind = {series.variable.kind: series for series in table_series}
    outlet_series = next(filter(None, map(series_by_kind.get, _OUTLET_KINDS)), None)
    if "event" in series_by_kind or not outlet_series:
        return []
    labels = np.full(len(outlet_series.values), name, object)
    return [replace(outlet_series, variable=Variable("event"), column="", values=labels)]


def _name_gauges(candidates: list[_GaugeCandidate], config: BasinConfig) -> dict[int, str]:
    """Return the name of each of `candidates` that is a separate gauge, by its `series_index`."""
    candidates = [candidate for candidate in candidates if not _is_areal_rain(candidate)]
    rain_only = [candidate for candidate in candidates if candidate.has_only_rain]
    names = {candidate.series_index: station for candidate in rain_only if (station := find_station(candidate.table))}
    if len(set(names.values())) < 2:
        names = {}
    concurrent_pairs = [
        (first, second)
        for _, file_candidates in groupby(rain_only, lambda candidate: candidate.path)
        for first, second in permutations(file_candidates, 2)
        if _is_concurrent(first.series, second.series)
    ]
    if config.two_values == "refuse":
        for first, second in concurrent_pairs:
            first_label = _get_gauge_label(first.table)
            if first_label and _get_gauge_label(second.table) not in ("", first_label):
                names.setdefault(first.series_index, first_label)
        names = names or _name_gauges_by_file(rain_only)
    for first, second in concurrent_pairs:
        if first.series_index not in names and second.series_index in names and not first.series.variable.is_explicit:
            gauge = names[second.series_index]
            raise InputError(Message("formats.gauge_unnamed", source=first.table.name, gauge=gauge))
    gauge_series = [candidate.series for candidate in rain_only if candidate.series_index in names]
    for table, _, series, index, has_only_rain in candidates:
        # The outlet's table has flow beside its own gauge's rain, under the header that the other gauges have.
        if has_only_rain or series.variable.is_explicit:
            continue
        if any(_is_parallel(series, gauge) for gauge in gauge_series):
            names[index] = find_station(table) or _get_gauge_label(table)
    return names


def _is_areal_rain(candidate: _GaugeCandidate) -> bool:
    return bool(
        _AREAL_RAIN.search(f"{candidate.table.title}\n{candidate.series.column}\n{candidate.table.label}".lower())
    )


def _get_gauge_label(table: Table) -> str:
    """Return the name of the table's block, sheet or file, or "" if it cannot be a gauge's."""
    label = table.label or table.sheet
    return "" if _NOT_A_GAUGE.search(normalize_text(label)) else label


def _name_gauges_by_file(candidates: list[_GaugeCandidate]) -> dict[int, str]:
    """Name a gauge after each file, if the files have one layout and differ on most wet steps.

    Two versions of one series agree on most, and so stay one series, whose conflict is reported later.
    """
    names = {
        candidate.series_index: _get_gauge_label(
            replace(candidate.table, label=_YEAR_SUFFIX.sub("", candidate.path.stem))
        )
        for candidate in candidates
    }
    if not all(names.values()):
        return {}
    for _, _, series, index, _ in candidates:
        other_series = (other.series for other in candidates if names[other.series_index] != names[index])
        if not any(_is_parallel(series, other) and _differs_when_wet(series, other) for other in other_series):
            return {}
    return names


def _is_concurrent(first: RawSeries, second: RawSeries) -> bool:
    """Return whether two series overlap for at least half of the shorter one's duration."""
    overlap_s = min(first.times_s[-1], second.times_s[-1]) - max(first.times_s[0], second.times_s[0])
    return bool(overlap_s >= 0 and 2 * overlap_s >= min(np.ptp(first.times_s), np.ptp(second.times_s)))


def _is_parallel(first: RawSeries, second: RawSeries) -> bool:
    """Return whether two series have the same header and step, and are concurrent."""
    if normalize_text(first.column) != normalize_text(second.column) or not _is_concurrent(first, second):
        return False
    return find_typical_spacing_s(first.times_s) == find_typical_spacing_s(second.times_s)


def _differs_when_wet(first: RawSeries, second: RawSeries) -> bool:
    """Return whether two rain series differ on most of their shared wet steps."""
    _, first_indices, second_indices = np.intersect1d(first.times_s, second.times_s, return_indices=True)
    rain_mm = np.array([first.values[first_indices], second.values[second_indices]])
    wet_mm = rain_mm[:, rain_mm.max(axis=0) > 0]
    return wet_mm.shape[1] >= _MIN_WET_STEP_COUNT and bool((wet_mm[0] != wet_mm[1]).mean() > 0.5)
