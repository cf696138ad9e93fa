"""A table of raw cells with its titles, and the conversion of a column to numbers or normalized text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_cell

# For each decimal mark, a number that has the other mark as its thousands separator.
_GROUPED_NUMBERS = {".": r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?", ",": r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"}
# A quality flag beside a number, as in 12.3*, 12.3 B or e12.3. Letters that can mean a unit or a factor are excluded.
_QUALITY_FLAG = r"^(?:e|[*※⊕φ]) ?(?=\d)|(?<=\d) ?(?:[abepu]|[·.]?[*※⊕φ+]+)$"
# Excel's text prefix, a space or an apostrophe between thousands, and a quality flag.
_IGNORED_CHARACTERS = rf"^'|(?<=\d)[ '\u2019](?=\d{{3}}(?!\d))|{_QUALITY_FLAG}"
# The geometric mean of 1 and 1,000: above this ratio, 1.120 is nearer to its neighbours as 1120 than as 1.12.
_THOUSANDS_RATIO = 31.6
_MAX_QUOTED_LENGTH = 40


class ColumnAttributes(NamedTuple):
    """What a file states about a column outside its header. A field is "" where it states nothing."""

    kind: str = ""
    unit: str = ""
    station_code: str = ""
    gauge: str = ""  # the name of a rain gauge
    statistic: str = ""  # in the terms of HEC-DSS, such as inst-val, per-aver or per-cum


@dataclass(frozen=True)
class Table:
    """Unconverted cells under one header.

    The columns of `cells` are normalized headers. Its index has the source's row numbers, from 1, which may repeat.
    """

    name: str | Message  # identifies the file and sheet in messages
    cells: pd.DataFrame
    headers: Mapping[str, str] = field(default_factory=dict)  # each column's header as written
    title: str = ""  # the text above the header
    footnote: str = ""  # the notes under the table that mention a unit
    decimal: str | None = None  # the decimal mark, if the settings or the rest of the file determine it
    has_decimal_point: bool = False  # some cell has an unambiguous decimal point, and none has such a comma
    attributes: Mapping[str, ColumnAttributes] = field(default_factory=dict)
    is_grid: bool = False  # whether the file has a column for each month, or for each day of the month
    label: str = ""  # the name of this table alone: its block's heading, its sheet's name or its file's stem
    earlier_titles: tuple[str, ...] = ()  # of the tables above it in its sheet, nearest first
    sheet: str = ""
    file_stem: str = ""

    def get_header(self, column: str) -> str:
        """Return the header of `column` as written in the source."""
        return self.headers.get(column, column)

    def get_attributes(self, column: str) -> ColumnAttributes:
        return self.attributes.get(column, ColumnAttributes())

    def with_attributes(self, column: str, **attributes: str) -> Self:
        """Return a copy in which `column` has these fields of `ColumnAttributes` replaced."""
        return replace(self, attributes={**self.attributes, column: self.get_attributes(column)._replace(**attributes)})

    def raise_input_error(self, row: int, problem: Message) -> NoReturn:
        """Raise InputError for `problem`, prefixed with the table's name and the row number `row`."""
        raise InputError(Message("tables.row_error", source=self.name, row=int(row), problem=problem))

    def validate_has_rows(self) -> None:
        if self.cells.empty:
            raise InputError(Message("tables.no_rows", source=self.name))

    def parse_numbers(self, column: str, replacements: Mapping[str, str] | None = None) -> pd.Series:
        """Return `column` as floats, with NaN for an empty cell.

        `replacements` maps a lower-case word, such as "trace", to the text of its numeric value.
        """
        cells = self.cells[column]
        if _has_numeric_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            values = self._parse_mixed_cells(column, replacements or {}).to_numpy()
        if (is_infinite := np.isinf(values)).any():
            self.raise_input_error(cells.index[is_infinite.argmax()], Message("tables.number_infinite", column=column))
        return pd.Series(values, cells.index, copy=False)

    def normalize_column(self, column: str, *, lower: bool = True) -> pd.Series:
        """Return `column` as normalized text, in lower case if `lower`, with "" for an empty cell."""
        codes, distinct_texts = self._factorize_column(column, lower)
        return pd.Series(np.array(distinct_texts, object)[codes], self.cells.index, object)

    def is_numeric_column(self, column: str) -> bool:
        """Return whether at least half of the non-empty cells are numbers, so that one entry error is tolerated."""
        if _has_numeric_dtype(self.cells[column]):
            return True
        counts = self.normalize_column(column).value_counts().drop("", errors="ignore")
        return 2 * counts[counts.index.str.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?")].sum() >= counts.sum()

    def _factorize_column(self, column: str, lower: bool = True) -> tuple[np.ndarray, list[str]]:
        """Return each cell's index into the distinct normalized texts, and those texts."""
        codes, distinct_cells = pd.factorize(self.cells[column].to_numpy(object))
        texts = [normalize_cell(cell, lower) for cell in distinct_cells.tolist()]
        return codes, [*texts, ""]  # an empty cell has the code -1

    def _parse_mixed_cells(self, column: str, replacements: Mapping[str, str]) -> pd.Series:
        """Keep the fractions that a workbook stores as floats, which have no decimal mark, and parse the rest."""
        cells = self.cells[column]
        if cells.dtype == object:
            is_float = cells.map(lambda cell: isinstance(cell, float) and cell % 1 > 0)
            if is_float.any():
                values = replace(self, cells=cells.mask(is_float).to_frame()).parse_numbers(column, replacements)
                return values.mask(is_float.to_numpy(), cells.where(is_float).to_numpy(float))
        return self._parse_text_cells(column, replacements)

    def _parse_text_cells(self, column: str, replacements: Mapping[str, str]) -> pd.Series:
        cells = self.cells[column]
        codes, distinct_texts = self._factorize_column(column)
        texts = pd.Series([replacements.get(text, text or "nan") for text in distinct_texts], dtype=object)
        texts = texts.str.replace(_IGNORED_CHARACTERS, "", regex=True)
        decimal = self._infer_decimal_mark(texts, codes)
        if decimal is None:
            mark = "," if texts.str.contains(",").any() else "."
            index = texts.str.contains(mark, regex=False).to_numpy()[codes].argmax()
            problem = Message("tables.decimal_mark_ambiguous", mark=mark, column=column, text=str(cells.iloc[index]))
            self.raise_input_error(cells.index[index], problem)
        texts = texts.str.replace("," if decimal == "." else ".", "").str.replace(",", ".")
        is_invalid = (pd.to_numeric(texts, errors="coerce").isna() & (texts != "nan")).to_numpy()[codes]
        if is_invalid.any():
            index = is_invalid.argmax()
            text = str(cells.iloc[index])[:_MAX_QUOTED_LENGTH]
            self.raise_input_error(cells.index[index], Message("tables.number_invalid", column=column, text=text))
        return pd.Series(texts.to_numpy(object).astype(float)[codes], cells.index)

    def _infer_decimal_mark(self, texts: pd.Series, codes: np.ndarray) -> str | None:
        """Return the decimal mark of the distinct `texts`, or None if it is ambiguous.

        A mark is a candidate if the other one occurs only as a thousands separator.
        """
        with_comma = texts[texts.str.contains(",")]
        with_point = texts[texts.str.contains(r"\.")]
        candidates = [
            mark
            for mark, with_other_mark in ((".", with_comma), (",", with_point))
            if with_other_mark.str.fullmatch(_GROUPED_NUMBERS[mark]).all()
        ]
        # Beside 20,5, a cell such as 1.125 may have been entered with a decimal point.
        if candidates == [","] and len(with_point) and not self.decimal and not with_point.str.contains(",").any():
            return None
        if len(candidates) < 2:
            return next(iter(candidates), None)
        if (with_comma.str.count(",") > 1).any():  # a number has one decimal mark at most
            return "."
        if self.decimal or len(with_comma):
            return self.decimal
        # Beside 950, 1.250 may be 1250. Beside 1300 it is not, since 1300 has no thousands separator.
        digit_counts = texts[texts.str.fullmatch(r"[-+]?\d+")].str.lstrip("-+").str.len()
        if not len(with_point) or not digit_counts.max() <= 3:
            return "."
        # Another column's 0.5 may come from another source, so this column's magnitudes must agree.
        values = pd.to_numeric(texts, errors="coerce").to_numpy(float)[codes]
        return "." if self.has_decimal_point and not may_have_thousands_separator(values) else None


def may_have_thousands_separator(values: np.ndarray) -> bool:
    """Return whether the fractions among `values` would be nearer to their integer neighbours if 1,000 times larger."""
    if ((values > 0) & (values < 1)).any():  # as in nearly all rain, which then needs no copy
        return False
    values = np.abs(values[np.isfinite(values) & (values != 0)])
    if not len(values) or values.min() < 1 or values.max() >= 1000:
        return False
    is_integer = values == np.floor(values)
    transitions = np.flatnonzero(np.diff(is_integer))
    ratios = values[transitions + is_integer[transitions + 1]] / values[transitions + is_integer[transitions]]
    return bool(len(ratios) and 2 * (ratios > _THOUSANDS_RATIO).sum() >= len(ratios))


def _has_numeric_dtype(cells: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells)
