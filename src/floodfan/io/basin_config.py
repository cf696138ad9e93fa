"""Reading of basin.toml with the outlines, ratings and reservoir that it names, and generation of its template."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from floodfan.domain.basin_config import BasinConfig, FileConfig, TableLayout
from floodfan.domain.observations import SourceData
from floodfan.domain.rating import build_curve_settings
from floodfan.domain.variables import CANONICAL_NAMES, Variable
from floodfan.io.data_files import expand_paths, load_tables
from floodfan.io.files import read_bytes, read_text, read_toml, resolve_path, validate_not_system
from floodfan.io.reservoir_config import parse_reservoir, read_reservoir
from floodfan.io.tables.columns import ColumnResolver
from floodfan.io.tables.header_detection import TableReadOptions
from floodfan.io.tables.labels import parse_header
from floodfan.io.tables.parsing import parse_tables
from floodfan.io.tables.pool_headers import is_pool_record
from floodfan.io.tables.units import convert_units, find_stated_unit
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message
from floodfan.utils.time_parsing import parse_times
from floodfan.utils.validation import validate_model

_READING_EXAMPLES = (
    'step = "1h"',
    'zone = "+08:00"',
    "day_starts_h = 8",
    'dates = "day_first"',
    'no_rain = "blank"',
    "missing = [9999]",
    "latitude = 30.0",
)
_STATION_EXAMPLES = (
    "levels_m = { warning = 13.5, guaranteed = 15.0, record = 16.2 }",
    "flows_m3s = { warning = 800, guaranteed = 1200 }",
    'rating = "rating.csv"',
    'reservoir = "reservoir.toml"',
)


def read_basin_config(path: Path) -> BasinConfig:
    """Read and validate the basin.toml at `path`. Paths in it are relative to its directory."""
    settings = read_toml(path)
    validate_not_system(settings, path)
    config = parse_basin_config(settings, path)
    if not config.files and not config.database:
        raise InputError(Message("formats.config_without_data", path=path))
    return config


def parse_basin_config(settings: dict[str, Any], path: Path) -> BasinConfig:
    """Return the configuration of the `settings` of the file at `path`, with the tables that they name read in."""
    subbasins = settings.get("subbasins")
    for catchment in (settings, *(subbasins if isinstance(subbasins, list) else ())):
        if isinstance(catchment, dict) and isinstance(catchment.get("outline"), str):
            catchment["outline"] = _read_outline(resolve_path(path.parent, catchment["outline"]))
    if isinstance(settings.get("rating"), str):
        settings["rating"] = _read_rating(resolve_path(path.parent, settings["rating"]))
    if isinstance(reservoir := settings.get("reservoir"), str):
        settings["reservoir"] = read_reservoir(resolve_path(path.parent, reservoir))
    elif isinstance(reservoir, dict):
        named = {"name": settings.get("name", path.stem)} | reservoir
        settings["reservoir"] = parse_reservoir(named, path.parent, f"{path} [reservoir]")
    return validate_model(BasinConfig, settings, str(path), secret="database")


def format_config_template(data_path: Path, area_km2: float | None, directory: Path) -> str:
    """Return a basin.toml, to be saved in `directory`, that states how the columns of `data_path` are interpreted."""
    path = data_path.resolve()
    if path.anchor == directory.resolve().anchor:  # Windows has no relative path between drives
        path = Path(os.path.relpath(path, directory.resolve()))
    lines = [
        f"name = {_quote_toml(data_path.stem)}",
        f"area_km2 = {area_km2:.10g}" if area_km2 else "# area_km2 = 100",
        f"files = [{_quote_toml(path.as_posix())}]",
        *_format_comment(Message("formats.template_options"), *_READING_EXAMPLES),
        *_format_comment(Message("formats.template_station"), *_STATION_EXAMPLES),
        *_format_comment(Message("formats.template_columns")),
        "[columns]",
        *(f"{_quote_toml(header)} = {_quote_toml(mapping)}" for header, mapping in _infer_mappings(data_path).items()),
    ]
    return "\n".join(lines) + "\n"


def _read_outline(path: Path) -> list[list[float]]:
    """Return the outer ring, as [longitude, latitude] points, of the only polygon in a GeoJSON file."""
    text = read_text(path)
    try:
        document = json.loads(text)
        (feature,) = document.get("features", [document])
        geometry = feature.get("geometry", feature)
        (rings,) = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
        return [[float(point[0]), float(point[1])] for point in rings[0]]
    except (*DESERIALIZATION_ERRORS, AttributeError) as error:
        raise InputError(Message("formats.outline_invalid", path=path)) from error


def _read_rating(path: Path) -> list[dict[str, Any]]:
    """Return the settings of each curve in a table of levels and flows, with an optional column of start times."""
    options = TableReadOptions(lambda header: parse_header(header) is not None, lambda header: False)
    table, *other_tables = parse_tables(path, read_bytes(path), options)
    variables = {column: variable for column in table.cells if (variable := parse_header(column))}
    kinds = ["start" if variable.kind == "time" else variable.kind for variable in variables.values()]
    if other_tables or kinds.count("level") != 1 or kinds.count("flow") != 1 or kinds.count("start") > 1:
        raise InputError(Message("formats.rating_table_invalid", path=path))
    points = pd.DataFrame({"start": pd.NaT}, table.cells.index)
    for kind, (column, variable) in zip(kinds, variables.items(), strict=True):
        if kind == "start":
            start_texts = table.normalize_column(column)[lambda texts: texts != ""]
            starts = pd.Series(parse_times(table, start_texts), start_texts.index)
            points["start"] = starts.reindex(points.index).ffill()
        elif kind in ("level", "flow"):
            points[kind] = convert_units(table, column, variable, table.parse_numbers(column).to_numpy(), None, None)
    return build_curve_settings(points)


def _infer_mappings(data_path: Path) -> dict[str, str]:
    """Return the `[columns]` entry of each header in the first file of `data_path`."""
    resolver = ColumnResolver(TableLayout(), keep_unknown_columns=False)
    first_path = expand_paths(FileConfig(path=str(data_path)), Path())[0]
    source_data = SourceData()
    tables = list(load_tables(first_path, resolver, source_data))
    resolver = replace(resolver, has_pool=is_pool_record(source_data.headers, has_river_levels=False))
    mappings = {}
    for table in tables:
        for column in table.cells:
            if table.get_attributes(column).kind:
                continue  # identified by a title or a parameter column, so it may differ in the next sheet
            variable = resolver.resolve_column(table, column)
            if variable:
                variable = variable._replace(unit=find_stated_unit(table, variable) or variable.unknown_unit or None)
            mappings[table.get_header(column)] = _format_mapping(variable) if variable else "unused"
    return mappings


def _format_mapping(variable: Variable) -> str:
    """Return the canonical name of `variable`, or a name such as "flow (l/s)" if it has another unit."""
    if variable.kind == "storage" and variable.unit is None:  # its canonical name would state a unit
        return "storage"
    if variable.kind not in CANONICAL_NAMES or variable.unit is None:
        return variable.name
    base_name, _, canonical_unit = variable.name.rpartition("_")
    return variable.name if variable.unit.replace("/", "") == canonical_unit else f"{base_name} ({variable.unit})"


def _format_comment(explanation: Message, *examples: str) -> list[str]:
    """Return a blank line, and the lines of `explanation` and `examples` as TOML comments."""
    return ["", *(f"# {line}" for line in (*str(explanation).splitlines(), *examples))]


def _quote_toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # TOML has the same escapes as JSON
