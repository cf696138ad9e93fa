"""The manifest: the table that lists the basins of a batch."""

from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from floodfan.io.files import read_bytes
from floodfan.io.tables.header_detection import TableReadOptions
from floodfan.io.tables.parsing import TableSource, convert_dataframe, parse_tables, validate_table_source
from floodfan.io.tables.table import Table
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import encode_file_name, format_cell, normalize_text

FIT_COLUMNS = "name", "data", "area_km2", "settings", "until"
FORECAST_COLUMNS = "name", "data", "scheme", "rain", "archive"

_ALL_COLUMNS = frozenset(FIT_COLUMNS + FORECAST_COLUMNS)
_MAX_BASIN_COUNT = 20_000
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True, kw_only=True)
class ManifestEntry:
    """One row. The text fields are parsed when its job is built, so that an invalid value fails only its own basin."""

    name: str
    data_path: Path
    scheme_directory: Path | None
    settings_path: Path | None
    archive_path: Path | None
    base_directory: Path  # of relative paths
    area_text: str
    until_text: str
    rain_text: str

    @property
    def directory_name(self) -> str:
        return encode_file_name(self.name)


class Manifest(NamedTuple):
    entries: list[ManifestEntry]
    headers: dict[str, str]  # the header as written, by normalized name, of each column that has a value

    def list_unused_columns(self, used_columns: tuple[str, ...]) -> list[str]:
        return [header for column, header in self.headers.items() if column not in used_columns]


def read_manifest(source: TableSource) -> Manifest:
    """Read a manifest from a file or a DataFrame. Its paths are relative to the file, or to the working directory."""
    table = _read_table(source)
    base_directory = Path() if isinstance(source, pd.DataFrame) else Path(source).parent
    texts = {column: cells.map(_format_cell) for column, cells in table.cells.items()}
    entries = []
    rows_by_name: dict[str, int] = {}
    rows_by_archive: dict[Path, int] = {}
    for row in table.cells.index:
        cells = {column: texts[column][row] if column in texts else "" for column in _ALL_COLUMNS}
        if not cells["data"] or not 0 < len(cells["name"]) <= _MAX_NAME_LENGTH:
            table.raise_input_error(row, Message("operations.entry_incomplete", max_length=_MAX_NAME_LENGTH))
        entry = _build_entry(cells, base_directory)
        first_row = rows_by_name.setdefault(normalize_text(entry.name), row)
        if first_row != row:
            table.raise_input_error(row, Message("operations.duplicate_name", name=entry.name, first_row=first_row))
        first_row = rows_by_archive.setdefault(entry.archive_path.resolve(), row) if entry.archive_path else row
        if first_row != row:
            problem = Message("operations.duplicate_archive", path=cells["archive"], first_row=first_row)
            table.raise_input_error(row, problem)
        entries.append(entry)
    headers = {column: table.headers.get(column, column) for column, cells in texts.items() if cells.any()}
    return Manifest(entries, headers)


def _read_table(source: TableSource) -> Table:
    validate_table_source(source, ["name", "data", "area_km2"])
    options = TableReadOptions(is_known=_ALL_COLUMNS.__contains__, is_number=lambda header: False)
    if isinstance(source, pd.DataFrame):
        table = convert_dataframe(source, options, is_time_series=False)
    else:
        path = Path(source)
        table = parse_tables(path, read_bytes(path), options._replace(has_single_header_row=True))[0]
    if not {"name", "data"} <= set(table.cells) or table.cells.empty:
        raise InputError(Message("operations.manifest_incomplete", source=table.name))
    if len(table.cells) > _MAX_BASIN_COUNT:
        raise InputError(
            Message(
                "operations.too_many_basins",
                source=table.name,
                basin_count=len(table.cells),
                max_count=_MAX_BASIN_COUNT,
            )
        )
    return table


def _build_entry(cells: dict[str, str], base_directory: Path) -> ManifestEntry:
    def resolve_path(column: str) -> Path | None:
        return base_directory / cells[column] if cells[column] else None

    return ManifestEntry(
        name=cells["name"],
        data_path=base_directory / cells["data"],
        scheme_directory=resolve_path("scheme"),
        settings_path=resolve_path("settings"),
        archive_path=resolve_path("archive"),
        base_directory=base_directory,
        area_text=cells["area_km2"],
        until_text=cells["until"],
        rain_text=cells["rain"],
    )


def _format_cell(cell: object) -> str:
    """Return a cell as it was typed. Excel stores the name 601 as a float, and a date as its midnight."""
    if pd.isna(cell):
        return ""
    if isinstance(cell, date) and (not isinstance(cell, datetime) or (cell.time() == time() and not cell.tzinfo)):
        return f"{cell:%Y-%m-%d}"
    return format_cell(cell).strip()
