"""Tables as CSV files, which are for programs, and as workbooks, which are for readers."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from floodfan.domain.variables import CANONICAL_NAMES
from floodfan.io.tables.labels import parse_header
from floodfan.reports.formatting import count_display_columns, translate_identifier, translate_value
from floodfan.reports.summaries.verdict import ForecastStatus
from floodfan.utils.atomic_write import validate_output_file, write_file_atomically
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, get_language

if TYPE_CHECKING:
    from xlsxwriter import Workbook

_RESULT_SIGNATURES = (
    b"issued,lead_h,",
    b"number,issued,made_utc,",
    b"time,flow_m3s\n",
    b"time,flow_1_m3s,",
    b"station,issued,lead_h,",
    b"station,number,issued,",
)
_NON_CSV_SUFFIXES = ".xlsx", ".xls", ".toml", ".nc", ".db", ".sqlite"
_INSPECTED_BYTE_COUNT = 20_000
_INSPECTED_CELL_COUNT = 1000
_CHUNK_CELL_COUNT = 100_000
_FORMULA_PREFIXES = "=+-@\t\r"
_QUOTED_CHARACTER = re.compile(r'[",\r\n]')

_MAX_SHEET_ROW_COUNT = 1_048_575  # below the header
_MIN_COLUMN_WIDTH = 12
_TIME_COLUMN_WIDTH = 17
_STATUS_COLORS = {"ok": "#c6efce", "doubtful": "#ffeb9c", "stale": "#ffc7ce"}
_STATUS_COLUMN_WIDTHS = {"status": 12, "code": 24, "warning": 100}

_PERCENT_FORMAT = "0.0%"
_FLOW_FORMAT = "[<10]0.00;[<100]0.0;#,##0"
_PARAMETER_FORMAT = "[<1]0.0000;[<100]0.000;0.00"
_DEFAULT_FORMAT = "[<1]0.000;[<1000]0.00;#,##0"
_FLOW_COLUMN = re.compile(r"observed|simulated|mean|q[\d.]+|\w+_(low|high)")  # in a sheet of flows
_FORMATS_BY_COLUMN = {  # the first pattern that matches applies
    r".*(chance|coverage|accuracy).*|probability|upstream_fraction|share_passed|up_to_.*|p\d+": _PERCENT_FORMAT,
    r"(updated_)?((peak|volume|shape)_error|peak(_time|_level)?|depth|hydrograph)(_lower|_upper)?": _PERCENT_FORMAT,
    r".*_m3s(_q[\d.]+)?": _FLOW_FORMAT,
    r".*_m(_q[\d.]+)?": "0.00",
    r".*_mm": "0.0",
    r".*_m3|ess": "#,##0",
    r"rhat": "0.000",
}
# Headers that hold a value, such as peak_m3s_q05. The groups are the parameters of the message.
_HEADER_PATTERNS = {
    r"q0?(?P<percent>\d[\d.]*)": "labels.quantile",
    r"(?P<column>\w+)_q0?(?P<percent>\d[\d.]*)": "labels.quantile_of",
    r"chance_above_(?P<flow>.+)_m3s": "labels.probability_above",
    r"up_to_(?P<limit>[\d.]+)": "labels.pit_bin",
    r"p(?P<number>\d+)": "labels.class_probability",
    r"forecast_(?P<number>\d+)": "labels.forecast_class",
    r"ended_in_(?P<number>\d+)": "labels.final_class",
    r"(?P<column>\w+)_grade": "labels.grade_of",
    r"updated_(?P<column>\w+)": "labels.of_updated",
    r"(?P<column>\w+)_lower": "labels.lower_limit_of",
    r"(?P<column>\w+)_upper": "labels.upper_limit_of",
    r"persistence_(?P<column>\w+)": "labels.of_persistence",
    r"parameter_(?P<column>\w+)": "labels.of_parameter_interval",
    r"predictive_(?P<column>\w+)": "labels.of_predictive_interval",
}
_ENUMERATED_COLUMN = re.compile(
    r"period|subset|rain|forecaster|stage|source|unit|series|tree|quantile|above_now|kind|decision|cause|limit|"
    r"color|release|"
    r"(\w+_)?(status|grade|rating)"
)


def validate_table_path(path: Path, *inputs: Path | None, replaces: tuple[bytes, ...] = _RESULT_SIGNATURES) -> None:
    """Refuse a `path` that is one of `inputs`, or holds observations and starts with none of `replaces`."""
    validate_output_file(path, *inputs)
    if path.suffix.lower() in _NON_CSV_SUFFIXES:
        raise InputError(Message("reports.table_not_csv", path=path.with_suffix(".csv")))
    if not path.is_file():
        return
    with path.open("rb") as file:
        opening = file.read(_INSPECTED_BYTE_COUNT)
    if not opening.removeprefix(BOM_UTF8).startswith(replaces) and _has_observation_header(opening):
        raise InputError(Message("reports.table_would_replace_record", path=path))


def _has_observation_header(content: bytes) -> bool:
    # Without its zero bytes, UTF-16 spells Latin letters as the other encodings do.
    texts = (content.replace(b"\0", b"").decode(encoding, "ignore") for encoding in ("utf-8", "gb18030"))
    cells = (cell for text in texts for cell in re.split(r"[,;|\t\r\n]", text)[:_INSPECTED_CELL_COUNT])
    return any(variable and variable.kind in CANONICAL_NAMES for variable in map(parse_header, cells))


def save_table(table: pd.DataFrame, path: Path, step_h: float) -> None:
    validate_table_path(path)
    with write_file_atomically(path) as staging_path:
        write_csv(table, staging_path, step_h)


def write_tables(tables: Mapping[str, pd.DataFrame], directory: Path, step_h: float) -> None:
    """Write each of `tables` as NAME.csv, and all as tables.xlsx."""
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv", step_h)
    write_workbook(tables, directory / "tables.xlsx", flow_sheet_names=["hydrographs", "earlier_hydrographs"])


def write_csv(table: pd.DataFrame, path: Path, step_h: float) -> None:
    """Write numbers to ten significant digits, and text so that it cannot run as a formula.

    `DataFrame.to_csv` takes 2 to 4 times as long.
    """
    float_mask = np.array([dtype.kind == "f" for dtype in table.dtypes], bool)
    numbers = table.take(np.flatnonzero(float_mask), axis=1).to_numpy(float)
    texts = np.empty((len(table), (~float_mask).sum()), object)
    for index, column_index in enumerate(np.flatnonzero(~float_mask)):
        texts[:, index] = _format_csv_column(table.iloc[:, column_index], step_h)
    header = ",".join(map(_format_csv_cell, table.columns.tolist()))
    # Numbers are substituted first, so that removing "nan" cannot alter text.
    line_template = ",".join(np.where(float_mask, "%.10g", "%%s")) + "\n"
    chunk_row_count = _CHUNK_CELL_COUNT // max(table.shape[1], 1) + 1
    # Excel detects UTF-8 only by its byte order mark, which some other programs misread.
    encoding = "utf-8" if all(map(str.isascii, (header, *texts.flat))) else "utf-8-sig"
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(f"{header}\n")
        for first_row in range(0, len(table), chunk_row_count):
            rows = slice(first_row, first_row + chunk_row_count)
            lines = (line_template * len(texts[rows])) % tuple(numbers[rows].ravel().tolist())
            file.write(lines.replace("nan", "") % tuple(texts[rows].flat))


def _format_csv_column(column: pd.Series, step_h: float) -> np.ndarray:
    codes, values = column.factorize()
    if column.dtype.kind == "M":
        labels = np.datetime_as_string(values.to_numpy(), "D" if step_h == 24 and values.is_normalized else "s")
        cells = [label.replace("T", " ") for label in labels.tolist()]
    else:
        cells = list(map(_format_csv_cell, values))
    return np.array([*cells, ""], object)[codes]  # a missing value has the code -1


def _format_csv_cell(value: Any) -> str:
    is_formula = isinstance(value, str) and len(value) > 1 and value[0] in _FORMULA_PREFIXES
    text = f"'{value}" if is_formula else str(value)
    return '"' + text.replace('"', '""') + '"' if _QUOTED_CHARACTER.search(text) else text


def translate_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its headers and enumerated values in the caller's language.

    In English they are the identifiers of the CSV files, by which programs read a workbook.
    """
    if get_language() == "en":
        return table
    values = {
        name: column.map(translate_value, na_action="ignore")
        for name, column in table.items()
        if _ENUMERATED_COLUMN.fullmatch(name)
    }
    return table.assign(**values).rename(columns=_translate_header)


def _translate_header(name: str) -> str:
    header = translate_identifier("labels.column_", name)
    if header != name:
        return header
    for pattern, code in _HEADER_PATTERNS.items():
        if match := re.fullmatch(pattern, name):
            parameters = match.groupdict()
            if "column" in parameters:
                parameters["column"] = _translate_header(parameters["column"])
            return str(Message(code, **parameters))
    return name


def write_workbook(
    tables: Mapping[str, pd.DataFrame],
    path: Path,
    status: ForecastStatus | None = None,
    *,
    flow_sheet_names: Collection[str] = (),
) -> None:
    """Write a sheet for each of `tables` that is short enough for one. Text is never a formula or a number.

    A cell holds its exact value and displays it rounded. In `flow_sheet_names`, columns with no unit are flows.
    The workbook opens on the sheet of `status`. That sheet is last, since programs read the first by default.
    """
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError
    from xlsxwriter.worksheet import Worksheet

    workbook = Workbook(path, {"nan_inf_to_errors": True, "in_memory": True})
    workbook.set_properties({"created": datetime(2000, 1, 1)})  # so that the same result is the same file
    bold_format = workbook.add_format({"bold": True})
    create_cell_format = cache(lambda number_format: workbook.add_format({"num_format": number_format}))
    for name, table in tables.items():
        if len(table) > _MAX_SHEET_ROW_COUNT:
            continue
        translated_table = translate_table(table)
        sheet = workbook.add_worksheet(translate_identifier("labels.sheet_", name))
        sheet.add_write_handler(str, Worksheet.write_string)
        sheet.write_row(0, 0, translated_table.columns, bold_format)
        sheet.freeze_panes(1, 0)
        for index, (header, column) in enumerate(translated_table.items()):
            number_format = _select_number_format(table.iloc[:, index], name, is_flow_sheet=name in flow_sheet_names)
            cells = column.astype(object).where(column.notna(), None).tolist()
            sheet.write_column(1, index, cells, number_format and create_cell_format(number_format))
            min_width = _TIME_COLUMN_WIDTH if column.dtype.kind == "M" else _MIN_COLUMN_WIDTH
            sheet.set_column(index, index, max(count_display_columns(header) + 2, min_width))
    if status is not None:
        _write_status_sheet(workbook, status)
    try:
        workbook.close()
    except FileCreateError as error:
        raise error.args[0] from error  # the underlying OSError


def _select_number_format(column: pd.Series, sheet_name: str, *, is_flow_sheet: bool) -> str | None:
    """Return the Excel number format of `column`, or None for the general format."""
    name = str(column.name)
    if column.dtype.kind == "M":
        return "yyyy-mm-dd" if pd.DatetimeIndex(column.dropna()).is_normalized else "yyyy-mm-dd hh:mm"
    if column.dtype.kind != "f":
        return None
    if is_flow_sheet and _FLOW_COLUMN.fullmatch(name):
        return _FLOW_FORMAT
    for pattern, number_format in _FORMATS_BY_COLUMN.items():
        if re.fullmatch(pattern, name):
            return number_format
    if (column.dropna() % 1 == 0).all():
        return None
    return _PARAMETER_FORMAT if sheet_name == "parameters" else _DEFAULT_FORMAT


def _write_status_sheet(workbook: Workbook, status: ForecastStatus) -> None:
    rows = [(status.value, str(warning.code), str(warning.message)) for warning in status.warnings]
    table = translate_table(pd.DataFrame(rows or [(status.value, "", "")], columns=list(_STATUS_COLUMN_WIDTHS)))
    color = _STATUS_COLORS[status.value]
    cell_format = workbook.add_format({"bg_color": color, "text_wrap": True, "valign": "top"})
    sheet = workbook.add_worksheet(translate_identifier("labels.sheet_", "status"))
    sheet.write_row(0, 0, table.columns, workbook.add_format({"bold": True}))
    for (row, column), text in np.ndenumerate(table.to_numpy()):
        if text:
            sheet.write_string(row + 1, column, text, cell_format)
    for column, width in enumerate(_STATUS_COLUMN_WIDTHS.values()):
        sheet.set_column(column, column, width)
    sheet.set_tab_color(color)
    sheet.activate()
