"""Table cells and columns that several chapters share."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from floodfan.reports.document.blocks import Cell, Column, Table, Text
from floodfan.reports.formatting import format_decimal
from floodfan.reports.summaries.verdict import MessageTable
from floodfan.utils.formatting import MISSING_VALUE, to_display_time
from floodfan.utils.messages import Message

PASS_MARK = "√"
FAIL_MARK = "×"


def format_table_time(time: pd.Timestamp, step_h: float) -> str:
    """Return a step's label in digits, which is compact and the same in every language."""
    if pd.isna(time):
        return MISSING_VALUE
    return f"{time:%Y-%m-%d %H:%M}" if to_display_time(time, step_h) is time else f"{time:%Y-%m-%d}"


def format_signed(value: float, decimal_count: int) -> str:
    if round(value, decimal_count) == 0:
        return format_decimal(0, decimal_count)
    return ("+" if value > 0 else "") + format_decimal(value, decimal_count)


def format_rounded_down(value: float, decimal_count: int) -> str:
    """Return `value` so that it never seems to reach a limit that it misses."""
    scale = 10**decimal_count
    return format_decimal(np.floor(round(value * scale, 6)) / scale, decimal_count)


def format_completeness(fraction: float) -> str:
    """Return a percentage without its sign. It is 100 only if nothing is missing."""
    return format_rounded_down(100 * fraction, 0)


def drop_empty_columns(table: Table) -> Table:
    indices = [index for index in range(len(table.columns)) if any(row[index] != MISSING_VALUE for row in table.rows)]
    rows = [[row[index] for index in indices] for row in table.rows]
    return replace(table, columns=[table.columns[index] for index in indices], rows=rows)


def build_fact_table(caption: Text, facts: Iterable[tuple[Text, Cell]], note: Text = "") -> Table:
    columns = [Column(Message(code), is_left_aligned=True) for code in ("document.item", "document.value")]
    return Table(caption, columns, list(facts), note)


def convert_message_table(caption: Text, table: MessageTable, *, text_columns: Iterable[int], note: Text = "") -> Table:
    """`text_columns` are the indices of the left-aligned columns."""
    indices = set(text_columns)
    columns = [Column(header, is_left_aligned=index in indices) for index, header in enumerate(table.headers)]
    return Table(caption, columns, table.rows, note)
