"""Parsing of delimited text, an Excel workbook or a DataFrame into tables."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice, pairwise
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from floodfan.domain.variables import MAX_CELL_COUNT, MAX_COLUMN_COUNT
from floodfan.io.files import decode_text, read_bytes
from floodfan.io.tables.blocks import build_table, split_tables
from floodfan.io.tables.grid_axes import find_grid_axis, pad_grid_row, parse_month_name
from floodfan.io.tables.header_detection import HEADER_SEARCH_ROW_COUNT, Header, TableReadOptions, find_header
from floodfan.io.tables.table import Table, may_have_thousands_separator
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import format_cell, normalize_text, truncate_names
from floodfan.utils.threads import run_in_threads

type TableSource = str | Path | pd.DataFrame

_SEPARATORS = ",;\t|， "
_WIDTH_SAMPLE_BYTES = 1_000_000
_DECIMAL_SAMPLE_LENGTH = 100_000
_CHUNK_ROW_COUNT = 16_384  # so that pandas works within the processor's cache
_PART_BYTE_COUNT = 2**20  # parsed by one thread; constant, so that no inferred dtype depends on the thread count
_YEAR_TITLE = re.compile(r"\d{4}(?:$|年 ?(?:$|[^\d ]))")
_COMMENT_PREFIX = re.compile(r"^#+ +(?=\D)")
_EMPTY_CELL = '""'
_SPACE_BEFORE_BRACKET = re.compile(r"\s+(?=[(\[])")
_SPACE_BEFORE_CLOCK = re.compile(
    r"(?<=\d[-/.]\d\d) +(?=\d\d?:\d\d)|(?<=\d[-/.]\d) +(?=\d\d?:\d\d)|(?<=\d{4}) +(?=\d\d?:)"
)

_XLSX_SIGNATURE = b"PK\x03\x04"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MAX_UNPACKED_MB = 2000
# Calamine allocates every cell up to the last row and column. Above this count, a sheet must be densely filled.
_MAX_SPARSE_CELL_COUNT = 2_000_000
_MIN_FILLED_FRACTION = 0.02
_CHUNK_BYTES = 1 << 22
_MAX_TAG_BYTES = 1000
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})\d+"[^>/]*>(?!</)')
_LAST_FILLED_CELL = re.compile(rb'.* r="([A-Z]{1,3})(\d+)"[^>/]*>(?!</)', re.DOTALL)


def read_table(source: TableSource, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Return the table of `source` that has the most of the `required` and `optional` columns, in any letter case.

    Raise InputError if it lacks a required column or has no rows. Title lines and empty rows of a file are dropped.
    """
    expected_columns = {name.lower() for name in (*required, *optional)}
    validate_table_source(source, list(required or optional))
    options = TableReadOptions(expected_columns.__contains__, lambda header: header not in ("time", "start", "end"))
    if isinstance(source, pd.DataFrame):
        table = convert_dataframe(source, options, is_time_series="time" in expected_columns)
    else:
        tables = parse_tables(Path(source), read_bytes(Path(source)), options)
        table = max(tables, key=lambda table: len(expected_columns.intersection(table.cells)))
    if missing_columns := [name for name in required if name.lower() not in table.cells]:
        raise InputError(
            Message(
                "tables.columns_missing",
                source=table.name,
                missing=missing_columns,
                required=list(required),
                columns=truncate_names(table.cells),
            )
        )
    table.validate_has_rows()
    return table


def validate_table_source(source: object, columns: Sequence[str]) -> None:
    """Raise InputError unless `source` is a path or a DataFrame. The message lists the expected `columns`."""
    if not isinstance(source, str | PathLike | pd.DataFrame):
        raise InputError(Message("tables.source_type_invalid", columns=columns, type_name=type(source).__name__))


def parse_tables(path: Path, content: bytes, options: TableReadOptions) -> list[Table]:
    """Return every table in `content`, which was read from `path`.

    The leading bytes determine the format, since many files named .xls are delimited text.
    """
    if is_workbook(content):
        tables = _parse_workbook(path, content, options)
    else:
        _validate_text_size(path, content)
        tables = _parse_delimited_text(path, content, options)
    sheets = [table.sheet for table in tables]

    def get_label(table: Table) -> str:
        if len(tables) == 1:
            return path.stem
        return table.sheet if sheets.count(table.sheet) == 1 else table.label

    return [replace(table, label=get_label(table), file_stem=path.stem) for table in tables]


def convert_dataframe(frame: pd.DataFrame, options: TableReadOptions, *, is_time_series: bool) -> Table:
    """Return `frame` as a table. If `is_time_series`, a time index becomes a column and empty rows are dropped."""
    index_name = normalize_text(frame.index.name)
    has_time_index = isinstance(frame.index, pd.DatetimeIndex) or index_name in ("time", "date", "datetime")
    if is_time_series and has_time_index and "time" not in map(normalize_text, frame.columns):
        frame = frame.reset_index(names="time")
    body = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
    if is_time_series:  # each row of a parameter table corresponds to a column of results, so it keeps its empty rows
        body = body.dropna(how="all")
    return build_table(Message("tables.dataframe"), list(map(str, frame.columns)), body, options)


# Delimited text


def _validate_text_size(path: Path, content: bytes) -> None:
    """Reject a table that is too large before it is decoded, estimating its width from its last lines."""
    lines = content[-_WIDTH_SAMPLE_BYTES:].splitlines()[-HEADER_SEARCH_ROW_COUNT:] or [b""]
    width = 1 + max(
        sorted(line.count(separator) for line in lines)[len(lines) // 2] for separator in (b",", b";", b"\t", b"|")
    )
    _validate_shape(path, content.count(b"\n") if len(content) * width > MAX_CELL_COUNT else 0, width)


def _validate_shape(path: Path, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT or row_count * column_count > MAX_CELL_COUNT:
        raise InputError(
            Message("tables.table_too_large", path=path, max_columns=MAX_COLUMN_COUNT, max_cells=MAX_CELL_COUNT)
        )


def _parse_delimited_text(path: Path, content: bytes, options: TableReadOptions) -> list[Table]:
    text = decode_text(path, content, options.encoding).rstrip("\x1a")
    if re.match(r"\s*<", text):
        raise InputError(Message("tables.markup_unsupported", path=path))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = _get_first_lines(text)
    try:
        separator, header = _detect_separator(lines, options)
        if header is None or not re.search(f"[^{_SEPARATORS}\n]", text):
            if options.header is None:
                raise InputError(Message("tables.file_empty", path=path))
            raise InputError(Message("tables.header_setting_unmatched", path=path))
        body = text[sum(len(line) + 1 for line in lines[: header.first_data_row]) :]
        del text  # each copy of a large file adds to the peak memory
        marks = _detect_decimal_marks(body[:_DECIMAL_SAMPLE_LENGTH], separator)
        # A locale with a point for thousands has a comma for decimals, and so does not separate cells by commas.
        has_decimal_point = marks == {"."} or (not marks and separator == ",")
        decimal = options.decimal or ("," if marks == {","} else None)
        if separator == " ":
            body = _align_space_separated(path, header, body)
        elif separator == "\t":
            body = _align_tab_separated(header, body)
        body_bytes = body.encode()
        del body
        body_decimal = decimal or ("." if has_decimal_point else None)
        cells = _parse_body(path, body_bytes, separator, header, options, body_decimal)
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(Message("tables.csv_invalid", path=path)) from error
    tables = split_tables(str(path), header, cells, options)
    return [replace(table, decimal=decimal, has_decimal_point=has_decimal_point) for table in tables]


def _get_first_lines(text: str) -> list[str]:
    """Return the lines in which a header is searched for, without copying the rest of `text`."""
    return [line[0] for line in islice(re.finditer("^.*", text, re.MULTILINE), HEADER_SEARCH_ROW_COUNT)]


def _detect_separator(lines: list[str], options: TableReadOptions) -> tuple[str, Header | None]:
    """Return the separator that gives the best header, and that header.

    The space is tried last, since it also occurs within titles and names.
    """
    sample = "".join(lines)
    best_separator = ","
    best_header = None
    for separator in _SEPARATORS:
        if separator not in sample and separator != ",":
            continue
        if separator == " " and best_header and _is_conclusive(best_header, options):
            break
        header = find_header(_split_lines(lines, separator), options)
        if header and (best_header is None or header.score > best_header.score):
            best_separator = separator
            best_header = header
    return best_separator, best_header


def _is_conclusive(header: Header, options: TableReadOptions) -> bool:
    is_time_series = header.is_grid or (len(header.names) > 1 and any(map(options.is_time, header.names)))
    return header.score.precedes_data and header.score.known_count > 1 and is_time_series


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    """Return the cells of each line. A header with line breaks in its cells is assigned to its last line."""
    if separator == " ":  # a unit in brackets stays in the cell of its name
        lines = [_SPACE_BEFORE_BRACKET.sub("", line.strip().replace("\t", " ")) for line in lines]
        lines = [_COMMENT_PREFIX.sub("#", line) for line in lines]
    rows: list[list[str]] = [[] for _ in lines]
    reader = csv.reader((f"{line} " for line in lines), delimiter=separator, skipinitialspace=True)
    first_line = 0
    for cells in reader:
        last_line = reader.line_num - 1
        index = first_line if lines[first_line][:1].isdigit() else last_line
        rows[index] = [cell.strip() for cell in (cells[:-1] if separator == " " else cells)]
        first_line = last_line + 1
    return rows


def _detect_decimal_marks(body: str, separator: str) -> set[str]:
    """Return the marks that occur in some cell of `body` where they cannot be thousands separators."""

    def is_decimal_mark(mark: str, thousands_separator: str) -> bool:
        boundary = '"' if mark == separator else f'{separator}"\n'
        number = rf"[\d{thousands_separator}]*\d[{mark}](?:\d\d?|\d{{4,}})|(?:0|\d{{4,}})[{mark}]\d+"
        return mark in body and bool(re.search(f"[{boundary}] *-?(?:{number}) *[{boundary}]", f"\n{body}\n"))

    thousands_separators = {",": ".", ".": "" if separator == "," else ","}
    return {mark for mark, thousands in thousands_separators.items() if is_decimal_mark(mark, thousands)}


def _align_space_separated(path: Path, header: Header, body: str) -> str:
    """Insert a placeholder for each empty cell, which would otherwise shift the later cells of its row left."""
    width = len(header.names)
    if len(body.partition("\n")[0].split()) > width:
        body = _SPACE_BEFORE_CLOCK.sub("T", body.replace("\t", " "))
    padded_lines = body.split("\n")
    lines = [line.replace("\t", " ").strip() for line in padded_lines]
    short_indices = [index for index, line in enumerate(lines) if len(line.split()) < width and _is_data_line(line)]
    if not short_indices:
        return "\n".join(lines)
    axis = find_grid_axis(header.names) if header.is_grid else None
    spans = _find_fixed_width_spans([line for line in padded_lines if _is_data_line(line.strip())])
    for index in short_indices:
        cells = lines[index].split()
        if len(spans) == width:
            cells = [padded_lines[index][span].strip() or _EMPTY_CELL for span in spans]
        elif axis:
            cells = pad_grid_row(cells, axis, width)
        if len(cells) < width:
            row = header.first_data_row + index + 1
            raise InputError(Message("tables.width_mismatch", source=path, row=row, cell_count=len(cells), width=width))
        lines[index] = " ".join(cells)
    return "\n".join(lines)


def _is_data_line(line: str) -> bool:
    """Return whether `line` starts with a number or a month, and is not a title that starts with its year."""
    return bool(line and (line[0].isdigit() or parse_month_name(line.split()[0])) and not _YEAR_TITLE.match(line))


def _find_fixed_width_spans(lines: list[str]) -> list[slice]:
    """Return the character ranges between the positions that are blank in all `lines`, if those are padded."""
    if any("\t" in line for line in lines) or "  " not in max(lines, key=lambda line: len(line.split())).strip():
        return []
    positions = {index for line in lines for index, character in enumerate(line) if character != " "}
    mask = "".join("x" if position in positions else " " for position in range(max(positions) + 1))
    return [slice(*run.span()) for run in re.finditer("x+", mask)]


def _align_tab_separated(header: Header, body: str) -> str:
    """Give each row the header's tabs, if tabs and spaces only pad the cells and every row has a cell for each name."""
    if all(line.count("\t") + 1 == len(header.names) for line in _get_first_lines(body) if line.strip()):
        return body
    template = "\t".join("{}" if name else "" for name in header.names)
    name_count = sum(map(bool, header.names))
    lines = []
    for line in body.split("\n"):
        cells = _SPACE_BEFORE_CLOCK.sub("T", line).split()
        if cells and len(cells) != name_count:
            return body
        lines.append(template.format(*cells) if cells else "")
    return "\n".join(lines)


def _parse_body(
    path: Path, content: bytes, separator: str, header: Header, options: TableReadOptions, decimal: str | None
) -> pd.DataFrame:
    """Numbers stay text if `decimal` is None, since the text 1.250 is evidence of the mark and its float is not."""
    decimal = None if decimal == separator else decimal
    if not separator.isascii():  # the C parser of pandas requires a one-byte separator
        content = content.replace(separator.encode(), b"\x1f")
        separator = "\x1f"
    row_count, width = _measure_lines(content, separator.encode())
    width = max(width, len(header.names))
    _validate_shape(path, row_count, width)
    number_columns = {
        index for index, name in enumerate(header.names) if decimal and options.is_number(normalize_text(name))
    }
    cells = _parse_csv(content, separator, width, number_columns, decimal)
    if text_columns := {index for index in number_columns if _needs_text(header.names[index], cells[index], options)}:
        cells = _parse_csv(content, separator, width, number_columns - text_columns, decimal)
    if len(cells) < row_count and _has_rows_within_quotes(cells, separator):
        raise csv.Error("a quoted cell spans data rows")
    return cells


def _measure_lines(content: bytes, separator: bytes) -> tuple[int, int]:
    """Return the line count, and the maximum cell count of a line."""
    if separator == b" ":
        widths = [len(line.split()) for line in io.BytesIO(content)]
        return len(widths), max(widths, default=0)
    delimiters = content.translate(None, bytes(set(range(256)) - {separator[0], ord("\n")}))
    line_ends = np.flatnonzero(np.frombuffer(delimiters + b"\n", np.uint8) == ord("\n"))
    return len(line_ends) - (content[-1:] in b"\n"), int(np.diff(line_ends, prepend=-1).max())


def _parse_csv(
    content: bytes, separator: str, width: int, number_columns: set[int], decimal: str | None
) -> pd.DataFrame:
    """Parse the lines of `content`, which has no header, in threads. The C parser of pandas releases the GIL."""
    header_line = separator.encode().join([b"x"] * width) + b"\n"
    parts = _partition_lines(content)
    chunks_by_part: list[list[pd.DataFrame]] = [[] for _ in parts]

    def parse_part(index: int) -> None:
        with pd.read_csv(
            io.BytesIO(header_line + content[parts[index]]),
            sep=separator,
            header=0,
            names=range(width),
            dtype={column: object for column in range(width) if column not in number_columns},
            decimal=decimal or ".",
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=_CHUNK_ROW_COUNT,
        ) as chunks:
            chunks_by_part[index].extend(chunks)

    run_in_threads(parse_part, range(len(parts)))
    return pd.concat(chain.from_iterable(chunks_by_part), ignore_index=True)


def _partition_lines(content: bytes) -> list[slice]:
    """Return ranges of whole lines of about `_PART_BYTE_COUNT`, or one range if a quoted cell could span lines."""
    starts = [0]
    if b'"' not in content:
        while start := content.find(b"\n", starts[-1] + _PART_BYTE_COUNT, -1) + 1:
            starts.append(start)
    return [slice(start, end) for start, end in pairwise([*starts, len(content)])]


def _needs_text(header: str, cells: pd.Series, options: TableReadOptions) -> bool:
    """Return whether the notation matters: 1.120 beside 940, or a level of 88.00 beside an abbreviated 68."""
    if cells.dtype.kind != "f":
        return False
    values = cells.to_numpy()
    if options.get_role and options.get_role(normalize_text(header)) == "level":
        levels = values[np.isfinite(values)]
        may_be_abbreviated = (levels > 0) & (levels < 1000) & (levels == np.floor(levels))
        if (may_be_abbreviated[1:] & (abs(np.diff(levels)) > 1)).any():
            return True
    return may_have_thousands_separator(values)


def _has_rows_within_quotes(cells: pd.DataFrame, separator: str) -> bool:
    """Detect data rows between two stray quotes, such as ditto marks. A multi-line remark has no date and separator."""
    data_row = re.compile(rf"\n(?=.*{re.escape(separator)}).*?(?:\d{{4}}|\d\d?(?:\D\d\d?){{2}})")
    text_columns = cells.select_dtypes(object)
    return any(data_row.search(str(text)) for _, column in text_columns.items() for text in column.unique())


# Workbooks


def is_workbook(content: bytes) -> bool:
    return content.startswith((_XLSX_SIGNATURE, _XLS_SIGNATURE))


def read_sheets(path: Path, content: bytes, selected_sheet: str | None = None) -> dict[str, list[list[Any]] | None]:
    """Return the rows of each sheet of a workbook. With a `selected_sheet`, those of the others are None."""
    try:
        if content.startswith(_XLSX_SIGNATURE):
            _validate_xlsx_size(path, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        return {
            sheet: workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python(
                skip_empty_area=False, empty_as_none=True
            )
            if selected_sheet is None or normalize_text(sheet) == normalize_text(selected_sheet)
            else None
            for sheet in workbook.sheet_names
        }
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(Message("tables.workbook_invalid", path=path)) from error


def _parse_workbook(path: Path, content: bytes, options: TableReadOptions) -> list[Table]:
    """Return the tables of `options.sheet`, or of every sheet if that is None."""
    sheets = read_sheets(path, content, options.sheet)
    rows_by_sheet = {sheet: rows for sheet, rows in sheets.items() if rows is not None}
    if not rows_by_sheet:
        raise InputError(Message("tables.sheet_missing", path=path, sheet=str(options.sheet), sheets=list(sheets)))
    tables = []
    for sheet, rows in rows_by_sheet.items():
        if header := find_header([list(map(format_cell, row)) for row in rows[:HEADER_SEARCH_ROW_COUNT]], options):
            body = pd.DataFrame(rows[header.first_data_row :], columns=range(len(rows[0])), dtype=object)
            body = body.infer_objects().apply(_convert_sheet_column)
            name = Message("tables.sheet", path=path, sheet=sheet) if len(sheets) > 1 else str(path)
            tables += [replace(table, sheet=sheet) for table in split_tables(name, header, body, options)]
    if not tables:
        raise InputError(Message("tables.file_empty", path=path))
    return tables


def _validate_xlsx_size(path: Path, content: bytes) -> None:
    """Check the size of each sheet before it is loaded. The dimension that a sheet declares is unreliable."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_MB * 1e6:
        raise InputError(Message("tables.workbook_too_large", path=path, limit_mb=_MAX_UNPACKED_MB))
    for member_name in archive.namelist():
        if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", member_name):
            continue
        with archive.open(member_name) as stream:
            last_column, row_count, filled_count = _measure_sheet(stream)
        column_count = sum(26**power * (ord(letter) - 64) for power, letter in enumerate(reversed(last_column)))
        cell_count = row_count * column_count
        is_sparse = cell_count > _MAX_SPARSE_CELL_COUNT and filled_count < _MIN_FILLED_FRACTION * cell_count
        if is_sparse or column_count > MAX_COLUMN_COUNT or cell_count > MAX_CELL_COUNT:
            raise InputError(
                Message(
                    "tables.sheet_too_large",
                    path=path,
                    last_cell=f"{last_column}{row_count}",
                    filled_count=filled_count,
                    max_columns=MAX_COLUMN_COUNT,
                    max_cells=MAX_CELL_COUNT,
                    max_sparse_cells=_MAX_SPARSE_CELL_COUNT,
                )
            )


def _measure_sheet(stream: IO[bytes]) -> tuple[str, int, int]:
    """Return the letters of the last filled column, the number of the last filled row, and the filled cell count."""
    columns = {b""}
    row_count = 0
    filled_count = 0
    remainder = b""
    while chunk := stream.read(_CHUNK_BYTES):
        text = remainder + chunk
        end = text.rfind(b"<") + 2  # a match ends before the last tag
        cell_columns = _FILLED_CELL.findall(text, 0, end)
        columns.update(cell_columns)
        filled_count += len(cell_columns)
        if cell_columns and (last_cell := _LAST_FILLED_CELL.match(text, 0, end)):
            row_count = max(row_count, int(last_cell[2]))
        remainder = text[max(end - 2, len(text) - _MAX_TAG_BYTES) :]
    return max(columns, key=lambda letters: (len(letters), letters)).decode(), row_count, filled_count


def _convert_sheet_column(cells: pd.Series) -> pd.Series:
    """Convert blank text to NaN, and the duration that Excel stores for 24:00 to the text of a clock time."""

    def convert_cell(cell: object) -> object:
        if isinstance(cell, timedelta):
            hours, minutes = divmod(round(cell.total_seconds() / 60), 60)
            return f"{hours}:{minutes:02}"
        return None if isinstance(cell, str) and not cell.strip() else cell

    if pd.api.types.infer_dtype(cells) == "date":  # calamine returns midnight as a date, and other times as datetimes
        return cells.astype("M8[us]")
    return cells.map(convert_cell) if cells.dtype.kind in "Om" else cells
