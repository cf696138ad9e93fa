"""Splitting of the cells under a header into tables: sections stacked vertically, and blocks side by side."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.io.tables.grid_axes import find_grid_axis, parse_month_name
from floodfan.io.tables.header_detection import (
    DATA_CELL_PATTERN,
    DATE_PATTERN,
    Header,
    Rows,
    TableReadOptions,
    find_header,
    find_repeated_time_columns,
)
from floodfan.io.tables.table import ColumnAttributes, Table
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import format_cell, normalize_text, remove_letter_spacing

# The label of a row or a column of totals, statistics or remarks.
SUMMARY_LABEL = (
    r"(?:[年月旬]?(?:[合总小]计|总[数量]|统计|平均|最[大小高低])|[上中下]旬|[备附]?注|说明"
    r"|(?:grand )?total|sum|mean|average|max|min|notes?\b|source)"
)
_SUMMARY_ROW = re.compile(rf"{SUMMARY_LABEL}(?!.*daily)")
_YEAR = r"(?<![\d./-])(?:18|19|20)\d\d(?![\d./-])"
_SECTION_TITLE = re.compile(
    rf"^\W*(?:year|年份)?\W*{_YEAR} ?年?\W*$|(?:表(?:\W*续)?|站)\W*$|^\W*(?:站名|站码|station(?: \w+)?) ?[:：]"
    rf"|^(?=.*{_YEAR}).*(?:flow|discharge|rain|precip|evap|level|stage|流量|水位|降水|雨量|蒸发|摘录)",
    re.IGNORECASE,
)
# The text that differs between the pages of one table.
_PAGINATION = re.compile(
    r"[第共] ?\d+ ?页|page \d+(?: of \d+)?|续表?|cont(?:inued|'?d)|(?:制表|校核|复核|审核)人?[:：]\S*|\W", re.IGNORECASE
)
_UNIT_FOOTNOTE = re.compile(r"(?:#|[备附]?注|说明|notes?\b).*(?:单位|unit|\bin )|单位|units?\b", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d?[:：时]")
_UNIT_HEADERS = "unit", "units", "单位"
_MIN_TITLE_SEARCH_ROW_COUNT = 3
_SECTION_SEARCH_ROW_COUNT = 12


class _Block(NamedTuple):
    names: list[str]
    title: str
    heading: str  # the text above this block that is not above its neighbours
    body: pd.DataFrame
    header: Header


def split_tables(name: str | Message, header: Header, body: pd.DataFrame, options: TableReadOptions) -> list[Table]:
    """Return the tables of the source `name`, of which `header` is the first header.

    `body` has the cells from the first data row on, with NaN where empty. Pages and blocks that repeat one header under
    one title are concatenated in reading order.
    """
    body = body.set_axis(body.index + header.first_data_row + 1)
    blocks = [
        block
        for section_header, section in _split_sections(header, body, options)
        for block in _split_columns(name, section_header, section, options)
    ]
    tables: list[Table] = []
    for _, group in groupby(blocks, _get_table_key):
        first_block, *later_blocks = group
        cells = first_block.body
        if later_blocks:
            cells = pd.concat([cells, *(block.body for block in later_blocks)])
        table = build_table(name, first_block.names, cells, options, first_block.header.attributes)
        tables.append(
            replace(
                table,
                title=first_block.title,
                footnote=_find_footnote(cells),
                label=first_block.heading,
                earlier_titles=tuple(dict.fromkeys(earlier.title for earlier in reversed(tables))),
                is_grid=first_block.header.is_grid,
            )
        )
    return [table for table in tables if len(table.cells)] or tables[:1]


def build_table(
    name: str | Message,
    headers: Sequence[str],
    body: pd.DataFrame,
    options: TableReadOptions,
    attributes: Sequence[ColumnAttributes] = (),
) -> Table:
    """Build a table from `body`, whose columns have `headers` and `attributes` in the same order.

    Columns with no header are dropped, as are duplicates of an unknown header.
    """
    headers = _qualify_unit_headers(headers)
    column_indices = _index_columns(name, headers, options)
    if len(column_indices) < body.shape[1]:
        body = body.iloc[:, list(column_indices.values())]
    return Table(
        name,
        body.set_axis(list(column_indices), axis=1),
        {column: " ".join(headers[index].split()) for column, index in column_indices.items()},
        decimal=options.decimal,
        attributes={column: attributes[index] for column, index in column_indices.items() if index < len(attributes)},
    )


def _qualify_unit_headers(headers: Sequence[str]) -> Sequence[str]:
    """If several columns are headed "unit", name each after the column on its left."""
    if sum(normalize_text(header) in _UNIT_HEADERS for header in headers) < 2:
        return headers
    return [
        f"{previous} unit" if normalize_text(header) in _UNIT_HEADERS else header
        for previous, header in pairwise(["", *headers])
    ]


def _index_columns(name: str | Message, headers: Sequence[str], options: TableReadOptions) -> Mapping[str, int]:
    """Return the first index of each normalized header. Raise InputError for a duplicate that would be read."""
    column_indices: dict[str, int] = {}
    for index, header in enumerate(headers):
        column = normalize_text(header)
        is_read = options.is_known(column) and column != "unused"
        is_grid_label = parse_month_name(header) or header == "31"
        if column in column_indices and (is_read or (is_grid_label and find_grid_axis(headers))):
            raise InputError(Message("tables.column_duplicate", source=name, column=column))
        if column:
            column_indices.setdefault(column, index)
    return column_indices


def _get_table_key(block: _Block) -> tuple[list[str], str, str]:
    return list(map(normalize_text, block.names)), _PAGINATION.sub("", block.title), block.heading


def _find_footnote(cells: pd.DataFrame) -> str:
    last_rows = _format_rows(cells.iloc[-_SECTION_SEARCH_ROW_COUNT:])
    return _join_title(row for row in last_rows if _UNIT_FOOTNOTE.match(" ".join(row).strip()))


def _split_sections(
    header: Header, body: pd.DataFrame, options: TableReadOptions
) -> Iterator[tuple[Header, pd.DataFrame]]:
    """Start a section at each repeated header, and at each title line among the data."""
    filled_counts = body.notna().to_numpy().sum(axis=1)
    if not filled_counts.all():
        body = body[filled_counts > 0]
        filled_counts = filled_counts[filled_counts > 0]
    header_positions = _find_repeated_headers(header, body)
    title_positions = _find_title_lines(header, body, filled_counts) if options.get_role else []
    max_title_count = max(sum(map(any, header.title_rows)), _MIN_TITLE_SEARCH_ROW_COUNT)
    section_start = 0
    for position in sorted({*header_positions, *title_positions}):
        if position < section_start:
            continue
        window_start = max(section_start, position - max_title_count)
        rows = _format_rows(body.iloc[window_start : position + _SECTION_SEARCH_ROW_COUNT + max_title_count])
        title_start = position
        while title_start > window_start and _is_title(rows[title_start - window_start - 1]):
            title_start -= 1
        rows = rows[title_start - window_start :]
        title_count = next((index for index, row in enumerate(rows) if not _is_title(row)), len(rows))
        if any(title_start <= later <= max(position, title_start + title_count) for later in header_positions):
            next_header = find_header(rows, options) or header
            skipped_count = next_header.first_data_row
            if not next_header.top_row:
                next_header = _replace_title(next_header, header.title_rows)
        elif title_start + title_count < len(body):
            next_header = _replace_title(header, rows[:title_count])
            skipped_count = title_count
        else:
            continue  # a remark under the table
        yield header, body.iloc[section_start:title_start]
        header = next_header
        section_start = title_start + skipped_count
    yield header, body.iloc[section_start:]


def _replace_title(header: Header, title_rows: Rows) -> Header:
    return header._replace(rows=[*title_rows, *header.rows[header.top_row :]], top_row=len(title_rows))


def _find_repeated_headers(header: Header, body: pd.DataFrame) -> list[int]:
    """Return the positions of the rows of `body` that start as `header` does."""
    if header.top_row == header.first_data_row:  # the file has no header, or `TableReadOptions.header` replaces it
        return []
    top_cells = header.rows[header.top_row]
    if header.is_grid and (axis := find_grid_axis(top_cells)):
        is_match = body[axis.first_index].map(format_cell) == top_cells[axis.first_index]
        positions = np.flatnonzero(is_match).tolist()
        rows = _format_rows(body.iloc[positions])
        return [position for position, row in zip(positions, rows, strict=True) if find_grid_axis(row)]
    column = next(index for index, text in enumerate(top_cells) if text)
    return np.flatnonzero(body[column].to_numpy(object) == top_cells[column]).tolist() if column in body else []


def _find_title_lines(header: Header, body: pd.DataFrame, filled_counts: np.ndarray) -> list[int]:
    """Return the positions of single-cell rows that are titles, and so may change the year or the station."""
    positions = np.flatnonzero(filled_counts == 1)
    if not len(positions):
        return []
    cells = body.iloc[positions].to_numpy(object)
    texts = map(format_cell, cells[pd.notna(cells)])
    return [
        position
        for position, text in zip(positions.tolist(), texts, strict=True)
        if _SECTION_TITLE.search(text) and _is_title([text]) and (header.is_grid or not text.isdigit())
    ]


def _is_title(row: Sequence[str]) -> bool:
    cells = [cell for cell in row if cell]
    if len(cells) == 1 and re.fullmatch(r"(?:18|19|20)\d\d", cells[0]):
        return True
    if DATA_CELL_PATTERN.match(cells[0]) or parse_month_name(cells[0]) or _SUMMARY_ROW.match(normalize_text(cells[0])):
        return False
    if cells[0].startswith("#"):
        return True
    # A row of a yearbook extract may omit its date, and have only a clock time.
    has_time = any(DATE_PATTERN.match(cell) or _CLOCK.match(cell) for cell in cells)
    return not has_time and 2 * sum(bool(DATA_CELL_PATTERN.match(cell)) for cell in cells) <= len(cells)


def _format_rows(body: pd.DataFrame) -> list[list[str]]:
    return [list(map(format_cell, row)) for row in body.to_numpy(object).tolist()]


def _split_columns(
    name: str | Message, header: Header, body: pd.DataFrame, options: TableReadOptions
) -> Iterator[_Block]:
    """Start a block wherever the time columns repeat. Columns left of the first block belong to all blocks."""
    names = _align_names(header, body, options)
    _validate_width(name, len(names), body)
    body = body.reindex(columns=range(len(names)))
    spans = _find_column_spans(names, options)
    if len(spans) == 1:
        yield _Block(names, _join_title(header.title_rows), "", body, header)
        return
    heading_rows = [row for row in header.title_rows if _has_parallel_headings(row, spans)]
    title = _join_title(row for row in header.title_rows if row not in heading_rows)
    for span in spans:
        columns = [*range(spans[0].start), *(column for column in span if names[column])]
        cells = body.loc[body[list(span)].notna().any(axis=1), columns].set_axis(range(len(columns)), axis=1)
        heading = _join_title(row[span.start : span.stop] for row in heading_rows)
        yield _Block([names[column] for column in columns], title, heading, cells, header._replace(attributes=()))


def _align_names(header: Header, body: pd.DataFrame, options: TableReadOptions) -> list[str]:
    """Return a name for each column of `body`, undoing what pandas, R and merged cells do to a header."""
    names = _strip_duplicate_suffixes(header.names, options)
    while len(names) > 1 and not names[-1] and header.top_row < header.first_data_row and len(names) > body.shape[1]:
        names.pop()
    if not names[0] and body.iloc[:1, 0].astype(str).str.match(r"\d{4}[-/]\d\d?[-/]\d").any():
        names[0] = "time"  # pandas writes an index without a header
    for index, text in enumerate(names[:-1]):
        if re.fullmatch("起[止讫]时[间分]", text) and not names[index + 1] and body[index + 1].count() > len(body) / 2:
            names[index : index + 2] = "start", "end"  # one merged cell over both columns
    if _has_row_names(names, body, options):
        names.insert(0, "")
    if header.is_grid and names[-1] == names[0]:  # a wide grid repeats its row labels on the right
        names[-1] = ""
    return names


def _strip_duplicate_suffixes(names: Sequence[str], options: TableReadOptions) -> list[str]:
    """Undo the renaming of repeated blocks' headers by pandas or R, as in `date,rain,date.1,rain.1`."""
    base_names = [re.sub(r"\.\d+$", "", text) for text in names]
    return base_names if find_repeated_time_columns(base_names, options) else list(names)


def _has_row_names(names: Sequence[str], body: pd.DataFrame, options: TableReadOptions) -> bool:
    """Detect R's write.table, whose header omits the column of row numbers before the dates."""
    if body.shape[1] != len(names) + 1 or not options.is_time(names[0]):
        return False
    rows = _format_rows(body.iloc[:5, :2])
    return all(re.fullmatch(r"\d{1,7}", row_name) and DATE_PATTERN.match(date) for row_name, date in rows)


def _find_column_spans(names: Sequence[str], options: TableReadOptions) -> list[range]:
    starts = find_repeated_time_columns(names, options)
    while starts and starts[0] and len({names[start - 1] for start in starts}) == 1:  # a row number or a station
        starts = [start - 1 for start in starts]
    spans = [range(start, stop) for start, stop in pairwise([*starts, len(names)])]
    if spans and all(any(names[column] and not options.is_time(names[column]) for column in span) for span in spans):
        return spans
    return [range(len(names))]


def _has_parallel_headings(row: Sequence[str], spans: Sequence[range]) -> bool:
    """Return whether `row` has text at the same offsets in every span."""
    offsets = {tuple(np.flatnonzero([*map(bool, row[span.start : span.stop])])) for span in spans}
    return len(offsets) == 1 and any(row)


def _join_title(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(" ".join(map(remove_letter_spacing, filter(None, row))) for row in rows if any(row))


def _validate_width(name: str | Message, width: int, body: pd.DataFrame) -> None:
    """Reject cells right of the header, since a decimal comma may have shifted them there.

    Flags and remarks are accepted after a last column that is mostly numbers: a shift would move a number.
    """
    if body.shape[1] <= width:
        return
    is_filled = body.iloc[:, width:].notna().to_numpy()
    if not is_filled.any():
        return
    is_too_wide = is_filled.any(axis=1)
    is_number = body.iloc[:, width - 1].map(lambda cell: bool(DATA_CELL_PATTERN.match(format_cell(cell))))
    if is_number.mean() > 0.5:
        surplus_rows = _format_rows(body.iloc[is_too_wide, width:])
        is_too_wide[is_too_wide] = [any(map(DATA_CELL_PATTERN.match, row)) for row in surplus_rows]
    if is_too_wide.any():
        position = is_too_wide.argmax()
        cell_count = width + int(np.flatnonzero(is_filled[position])[-1]) + 1
        row = int(body.index[position])
        raise InputError(Message("tables.width_mismatch", source=name, row=row, cell_count=cell_count, width=width))
