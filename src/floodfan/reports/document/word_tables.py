"""Three-line tables in WordprocessingML, with repeated header rows and column widths that follow their content."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from floodfan.reports.document.blocks import Cell, Column, Emphasis, Table, Text
from floodfan.reports.document.markup import create_element, create_paragraph, create_run, sanitize_text
from floodfan.reports.formatting import count_display_columns

# Widths are in twips, a twentieth of a point. These two follow from the styles TableText and ThreeLineTable.
_EM_TWIPS = 180
_CELL_PADDING_TWIPS = 130
_BOLD_WIDTH_RATIO = 1.1
_MAX_STRETCH_RATIO = 2  # beyond which the cells of a row are too far apart to read
_MIN_TABLE_WIDTH_TWIPS = 6000
_MAX_SHORT_CELL_EM = 12  # a time, a range or a short name
_MAX_UNSPLIT_ROW_COUNT = 12  # a longer table may continue on the next page
_MIN_ROW_COUNT_AT_SPLIT = 2
_WORD = re.compile(r"[^\s\u2e80-\uffef]+|[\u2e80-\uffef]{1,3}")  # Chinese text can break between any characters


def create_table(table: Table, width_twips: int) -> Any:
    """Return the `w:tbl` element of `table`, without its caption and note."""
    widths_twips = compute_column_widths(table, width_twips)
    properties = create_element(
        "tblPr",
        create_element("tblStyle", val="ThreeLineTable"),
        create_element("tblW", w=sum(widths_twips), type="dxa"),
        create_element("jc", val="center"),
        create_element("tblLayout", type="fixed"),
        create_element("tblCaption", val=sanitize_text(table.caption)),
    )
    grid = create_element("tblGrid", *(create_element("gridCol", w=width) for width in widths_twips))
    element = create_element("tbl", properties, grid, *_create_header_rows(table.columns, widths_twips))
    for index, row in enumerate(table.rows):
        keep_with_next = _is_kept_with_next(index, len(table.rows), has_note=bool(table.note))
        cells = (
            _create_body_cell(cell, column, width, keep_with_next)
            for cell, column, width in zip(row, table.columns, widths_twips, strict=True)
        )
        element.append(create_element("tr", create_element("trPr", create_element("cantSplit")), *cells))
    return element


def compute_column_widths(table: Table, width_twips: int) -> list[int]:
    """Divide up to `width_twips` among the columns. Long cells and headers wrap first, and single words last."""
    measures_em = np.array([_measure_column(table, index) for index in range(len(table.columns))])
    for group in {column.group for column in table.columns if column.group}:
        mask = np.array([column.group == group for column in table.columns])
        shortfall_em = _BOLD_WIDTH_RATIO * _measure_longest_word(group) - measures_em[mask].sum(axis=0)
        measures_em[mask] += shortfall_em.clip(min=0) / mask.sum()
    measures_twips = measures_em * _EM_TWIPS + _CELL_PADDING_TWIPS
    width_twips = min(width_twips, max(_MAX_STRETCH_RATIO * measures_twips[:, -1].sum(), _MIN_TABLE_WIDTH_TWIPS))
    widths_twips = np.array([np.interp(width_twips, measures_twips.sum(axis=0), row) for row in measures_twips])
    return (widths_twips * width_twips / widths_twips.sum()).astype(int).tolist()


def _measure_column(table: Table, index: int) -> tuple[float, float, float]:
    """Return the widths in em that a column needs for its longest word, for its short cells, and for no wrapping."""
    column = table.columns[index]
    texts = {sanitize_text(_get_cell_text(row[index])) for row in table.rows} | {""}
    header_word_em = _BOLD_WIDTH_RATIO * _measure_longest_word(f"{column.name} {_format_unit(column)}")
    word_em = min(max(header_word_em, *map(_measure_longest_word, texts)), _MAX_SHORT_CELL_EM)
    cell_em = max(word_em, *map(_measure_text, texts))
    header_em = _BOLD_WIDTH_RATIO * _measure_text(sanitize_text(column.name))
    return word_em, min(cell_em, _MAX_SHORT_CELL_EM), max(cell_em, header_em)


def _measure_longest_word(text: Text) -> float:
    return max(map(_measure_text, _WORD.findall(sanitize_text(text))), default=0)


def _measure_text(text: str) -> float:
    """Return the width in em of `text` in DejaVu Serif, the widest common substitute for Times New Roman."""
    return sum(map(_measure_character, text))


@cache
def _measure_character(character: str) -> float:
    if count_display_columns(character) > 1 or character in "mMW%":
        return 1
    if character in " .,:;'()/-fijlt":
        return 0.38
    return 0.85 if character.isupper() or character in "w+−" else 0.64


def _get_cell_text(cell: Cell) -> Text:
    return cell.text if isinstance(cell, Emphasis) else cell


def _format_unit(column: Column) -> str:
    return f"({column.unit})" if column.unit else ""


def _is_kept_with_next(row_index: int, row_count: int, *, has_note: bool) -> bool:
    if row_index == row_count - 1:
        return has_note
    is_near_edge = row_index < _MIN_ROW_COUNT_AT_SPLIT - 1 or row_index >= row_count - _MIN_ROW_COUNT_AT_SPLIT
    return is_near_edge or row_count <= _MAX_UNSPLIT_ROW_COUNT


def _create_header_rows(columns: Sequence[Column], widths_twips: Sequence[int]) -> Iterator[Any]:
    """Yield the row of groups, if any column has one, and the row of names. A column without a group spans both."""
    has_groups = any(column.group for column in columns)
    upper_cells = []
    lower_cells = []
    for group, members in groupby(zip(columns, widths_twips, strict=True), lambda member: member[0].group):
        grouped = list(members)
        if group:
            span = create_element("gridSpan", val=len(grouped))
            paragraph = create_paragraph("TableGroup", create_run(group))
            upper_cells.append(_create_cell(paragraph, sum(width for _, width in grouped), span))
        for column, width in grouped:
            if group or not has_groups:
                lower_cells.append(_create_header_cell(column, width))
            else:
                upper_cells.append(_create_header_cell(column, width, create_element("vMerge", val="restart")))
                lower_cells.append(_create_header_cell(Column(""), width, create_element("vMerge")))
    for cells in filter(None, (upper_cells, lower_cells)):
        properties = create_element("trPr", create_element("cantSplit"), create_element("tblHeader"))
        yield create_element("tr", properties, *cells)


def _create_header_cell(column: Column, width_twips: int, *merge_properties: Any) -> Any:
    runs = [create_run(column.name)]
    if column.unit:
        runs += [create_element("r", create_element("br")), create_run(_format_unit(column))]
    paragraph = create_paragraph("TableHeaderLeft" if column.is_left_aligned else "TableHeader", *runs)
    border = create_element("tcBorders", create_element("bottom", val="single", sz=6, space=0, color="000000"))
    return _create_cell(paragraph, width_twips, *merge_properties, border)


def _create_body_cell(cell: Cell, column: Column, width_twips: int, keep_with_next: bool) -> Any:
    run = create_run(_get_cell_text(cell), "Alert" if isinstance(cell, Emphasis) else None)
    style = "TableTextLeft" if column.is_left_aligned else "TableText"
    return _create_cell(create_paragraph(style, run, keep_with_next=keep_with_next), width_twips)


def _create_cell(paragraph: Any, width_twips: int, *properties: Any) -> Any:
    width = create_element("tcW", w=width_twips, type="dxa")
    alignment = create_element("vAlign", val="center")
    return create_element("tc", create_element("tcPr", width, *properties, alignment), paragraph)
