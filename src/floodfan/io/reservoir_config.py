"""Reading of reservoir.toml, with the tables of levels, storages and releases that it names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.reservoir import Outlet, ReservoirConfig, StorageCurve
from floodfan.domain.variables import Variable
from floodfan.io.files import read_bytes, read_toml, resolve_path, validate_not_system
from floodfan.io.tables.header_detection import TableReadOptions
from floodfan.io.tables.parsing import parse_tables
from floodfan.io.tables.table import Table
from floodfan.io.tables.units import BRACKETED_TEXT, convert_units, find_stated_unit, is_volume_unit, split_unit
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text, remove_letter_spacing, truncate_names
from floodfan.utils.validation import validate_model

_OUTLET_SETTINGS = "capacity", "gated_capacity", "spillway"
_QUALIFIERS = r"(?:(?:max(?:imum)?|total|gross|pool|reservoir|lake|water|surface|spillway|outlet|gated?)[ _.]*)*"
# The start of a header. The rest of it is its unit.
_HEADER_PATTERNS = {
    "level_m": r"level|stage|elev(?:ation)?|r?z|h|(?:水?库|坝[上前])?(?:水位|高程)",
    "release_m3s": r"(?:release|outflow|discharge|flow|spill)(?:[ _]capacity)?|otq|q|"
    r"(?:最大|总|溢洪道)?(?:下?泄[流洪]?(?:能力|流?量)|(?:出库)?流量)",
    "storage_m3": r"storage(?:[ _](?:volume|capacity))?|stor|volume|contents?|[wv]|"
    r"(?:总|相应|累计)?(?:库容|蓄水量|容积)",
}
_CAPACITY_HEADER = re.compile(rf"{_QUALIFIERS}capacity(?![a-z])(.*)")  # of the pool or of the outlets
_KINDS = {"level_m": "pool_level", "storage_m3": "storage", "release_m3s": "release"}


def read_reservoir(path: Path) -> ReservoirConfig:
    """Read and validate the reservoir.toml at `path`. Paths in it are relative to its directory."""
    settings = read_toml(path)
    validate_not_system(settings, path)
    return parse_reservoir(settings, path.parent, str(path))


def parse_reservoir(settings: Mapping[str, Any], directory: Path, origin: Message | str) -> ReservoirConfig:
    """Return the reservoir of `settings`, whose paths are relative to `directory`. An error starts with `origin`."""
    values = dict(settings)
    if isinstance(values.get("curve"), str):
        values["curve"] = _read_curve(resolve_path(directory, values["curve"]))
    for name in _OUTLET_SETTINGS:
        if isinstance(values.get(name), str):
            values[name] = _read_outlet(resolve_path(directory, values[name]))
    return validate_model(ReservoirConfig, values, origin)


def _read_curve(path: Path) -> StorageCurve:
    points = _read_points(path, [{"level_m", "storage_m3"}]).rename(columns={"release_m3s": "max_release_m3s"})
    return validate_model(StorageCurve, points.to_dict("list"), str(path))


def _read_outlet(path: Path) -> Outlet:
    points = _read_points(path, [{"level_m", "release_m3s"}, {"storage_m3", "release_m3s"}])
    return validate_model(Outlet, points.iloc[:, [0, -1]].to_dict("list"), str(path))


def _read_points(path: Path, layouts: list[set[str]]) -> pd.DataFrame:
    """Return the columns level_m, storage_m3 and release_m3s that `path` has, in order of the first.

    They must include one of `layouts`.
    """
    options = TableReadOptions(lambda header: _parse_header(header) is not None, lambda header: False)
    tables = parse_tables(path, read_bytes(path), options)
    matching_tables = [table for table in tables if any(layout <= set(_find_columns(table)) for layout in layouts)]
    if len(matching_tables) != 1:
        required = sorted(layouts[0])
        columns = truncate_names(map(tables[0].get_header, tables[0].cells))
        raise InputError(Message("reservoirs.table_invalid", path=path, required=required, columns=columns))
    (table,) = matching_tables
    table.validate_has_rows()
    columns_by_name = _find_columns(table)
    if unused := [table.get_header(column) for column in table.cells if column not in columns_by_name.values()]:
        warn_of_unused_input(Message("reservoirs.columns_unused", path=path, columns=truncate_names(unused)))
    names = [name for name in _KINDS if name in columns_by_name]
    points = pd.DataFrame({name: _parse_column(table, columns_by_name[name]) for name in names}, table.cells.index)
    points = points.dropna(how="all").sort_values(names[0], kind="stable")
    if "release_m3s" in points:  # blank below the lowest outlet
        points.loc[points.release_m3s.ffill().isna() & points.release_m3s.notna().any(), "release_m3s"] = 0
    for name in names:
        if points[name].isna().any():
            header = table.get_header(columns_by_name[name])
            table.raise_input_error(points[name].isna().idxmax(), Message("reservoirs.cell_empty", header=header))
    return points.drop_duplicates()


def _find_columns(table: Table) -> dict[str, str]:
    """Return the column of `table` for each quantity that it has."""
    columns: dict[str, str] = {}
    for column in table.cells:
        if (parsed := _parse_header(column)) and columns.setdefault(parsed[0], column) != column:
            headers = [table.get_header(columns[parsed[0]]), table.get_header(column)]
            raise InputError(Message("reservoirs.column_repeated", source=table.name, headers=headers, name=parsed[0]))
    return columns


def _parse_header(header: str) -> tuple[str, str] | None:
    """Return the quantity that `header` names, and the text of its unit, which may be empty."""
    text = remove_letter_spacing(normalize_text(header))
    if "area" in text:
        return None
    for name, pattern in _HEADER_PATTERNS.items():
        if match := re.fullmatch(rf"{_QUALIFIERS}(?:{pattern})(?:(?<![a-z])|(?![a-z]))(.*)", text):
            return name, _extract_unit(match[1])
    if match := _CAPACITY_HEADER.fullmatch(text):
        unit = _extract_unit(match[1])
        return "release_m3s" if re.search(r"/s|3s|cfs|cms|cumec", unit) else "storage_m3", unit
    return None


def _extract_unit(text: str) -> str:
    """Return the unit in `text`, the end of a header, without a symbol or a datum."""
    if BRACKETED_TEXT.search(text) and (unit := split_unit(f"level flow {text}")[1]):
        return unit
    text = re.sub(r"^[ _]*[zhvwq](?![a-z])", "", re.sub(r"[()\[\]]", " ", text))
    return re.sub(r"^[ _,/]+(?:in )?|_(?=m3$|f[et]|af)", "", text).strip()


def _parse_column(table: Table, column: str) -> np.ndarray:
    """Return `column` in m, m³ or m³/s."""
    name, unit = _parse_header(column) or ("", "")
    values = table.parse_numbers(column).to_numpy()
    if not unit and column == "w" and "rz" in table.cells:  # SL 323
        unit = "1e6m3"
    variable = Variable(_KINDS[name], unit=unit or None)
    is_volume = is_volume_unit(find_stated_unit(table, variable) or "m3")
    if name == "storage_m3" and not is_volume:
        raise InputError(Message("reservoirs.storage_unit_unknown", source=table.name, header=table.get_header(column)))
    if name == "release_m3s" and is_volume and not unit:  # a volume in the title is the storage's unit
        return values
    return convert_units(table, column, variable, values, None, None)
