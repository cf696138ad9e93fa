"""The appendices on single floods: their errors with pass marks, and their hydrographs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from floodfan.forecasting.flood_study import FloodStudy
from floodfan.reports.document.blocks import Block, Cell, Column, Emphasis, Heading, Paragraph, Picture, Table
from floodfan.reports.document.cells import (
    FAIL_MARK,
    PASS_MARK,
    convert_message_table,
    drop_empty_columns,
    format_signed,
    format_table_time,
)
from floodfan.reports.figures.hydrographs import plot_floods
from floodfan.reports.formatting import describe_range, format_decimal, join_sentences
from floodfan.reports.summaries.grading import build_cause_table, describe_level_basis
from floodfan.utils.formatting import MISSING_VALUE, format_flow, to_display_time
from floodfan.utils.messages import Message

_FLOODS_PER_PAGE = 6
_MAX_SHARED_PAGE_ROW_COUNT = 8  # a longer table starts on a new page

_PEAK = Message("grading.item_peak")
_LEVEL = Message("grading.item_peak_level")
_PEAK_TIME = Message("grading.item_peak_time")
_DEPTH = Message("grading.item_depth")
_OBSERVED = Message("document.observed")
_SIMULATED = Message("document.simulated")
_PASS = Message("document.pass")


class _FloodColumn(NamedTuple):
    header: Column
    key: str  # in `FloodStudy.table`
    format_value: Callable[[Any], Cell]


def describe_period(period: str) -> Message:
    """Return the name of `period`, which is "calibration" or "test"."""
    return Message(f"document.period_{period}")


def describe_flood_span(floods: pd.DataFrame, step_h: float) -> Message:
    """Return the range from the first start to the last end of `floods`, which are rows of `FloodStudy.table`."""
    return describe_range(to_display_time(floods.start.min(), step_h), to_display_time(floods.end.max(), step_h))


def build_flood_table_appendix(study: FloodStudy) -> Iterator[Block]:
    yield Heading(Message("document.flood_tables"), "AppendixHeading")
    for index, table in enumerate(_list_flood_tables(study)):
        yield replace(table, starts_page=index > 0 and len(table.rows) > _MAX_SHARED_PAGE_ROW_COUNT)


def _list_flood_tables(study: FloodStudy) -> Iterator[Table]:
    tolerances = study.settings.tolerances
    marks = Message("document.flood_table_note", pass_mark=PASS_MARK, fail_mark=FAIL_MARK)
    depth_rule = Message(
        "pages.depth_tolerance",
        fraction=tolerances.depth_share,
        min_mm=tolerances.depth_least_mm,
        max_mm=tolerances.depth_most_mm,
    )
    simulation_note = join_sentences(marks, Message("document.no_peak_fails"), depth_rule)
    yield from _build_tables(study, "document.flood_table", _list_simulation_columns(study.step_h), simulation_note)
    if "peak_level_rating" in study.table:
        level_note = join_sentences(marks, *describe_level_basis(study))
        yield from _build_tables(study, "document.level_table", _list_level_columns(), level_note)
    if "updated_nse" in study.table:
        updated_note = join_sentences(marks, Message("pages.graded_with_updating"))
        yield from _build_tables(study, "document.updated_table", _list_updated_columns(study.step_h), updated_note)


def _build_tables(study: FloodStudy, caption_code: str, columns: list[_FloodColumn], note: Message) -> Iterator[Table]:
    """Yield a table for each period, with those of `columns` that `study` has."""
    columns = [column for column in columns if column.key in study.table]
    headers = [Column(Message("document.row_number")), Column(Message("pages.flood"))]
    headers += [column.header for column in columns]
    for period, floods in study.table.groupby("period"):
        rows = [
            [str(number), flood["flood"], *(column.format_value(flood[column.key]) for column in columns)]
            for number, flood in enumerate(floods.to_dict("records"), 1)
        ]
        yield Table(Message(caption_code, period=describe_period(period)), headers, rows, note)


def _list_simulation_columns(step_h: float) -> list[_FloodColumn]:
    return [
        _FloodColumn(Column(Message("document.rain"), "mm"), "rain_mm", _format_depth),
        _FloodColumn(Column(_OBSERVED, "m³/s", _PEAK), "observed_peak_m3s", format_flow),
        _FloodColumn(Column(_SIMULATED, "m³/s", _PEAK), "simulated_peak_m3s", format_flow),
        *_list_error_columns(_PEAK),
        _FloodColumn(
            Column(_OBSERVED, "", _PEAK_TIME), "observed_peak_time", partial(format_table_time, step_h=step_h)
        ),
        *_list_error_columns(_PEAK_TIME),
        _FloodColumn(Column(_OBSERVED, "mm", _DEPTH), "observed_depth_mm", _format_depth),
        *_list_error_columns(_DEPTH),
        _FloodColumn(Column(Message("document.nse")), "nse", format_decimal),
    ]


def _list_level_columns() -> list[_FloodColumn]:
    return [
        _FloodColumn(Column(_OBSERVED, "m", _LEVEL), "observed_peak_level_m", format_decimal),
        _FloodColumn(Column(_SIMULATED, "m", _LEVEL), "simulated_peak_level_m", format_decimal),
        *_list_error_columns(_LEVEL),
        _FloodColumn(
            Column(Message("document.observed_level_source")),
            "peak_level_observed",
            lambda is_observed: Message("document.level_gauged" if is_observed else "document.level_rated"),
        ),
    ]


def _list_updated_columns(step_h: float) -> list[_FloodColumn]:
    columns = [
        _FloodColumn(Column(Message("document.basis_time")), "issued", partial(format_table_time, step_h=step_h)),
        *(column for item in (_PEAK, _LEVEL, _PEAK_TIME, _DEPTH) for column in _list_error_columns(item)),
        _FloodColumn(Column(Message("document.nse")), "nse", format_decimal),
    ]
    return [column._replace(key=f"updated_{column.key}") for column in columns]


def _list_error_columns(item: Message) -> list[_FloodColumn]:
    """Return the columns of the error, the tolerance if it is stored, and the pass mark of one graded `item`."""
    error = Message("document.error")
    tolerance = Message("document.tolerance")
    columns_by_item: dict[Message, list[tuple[Message, str, str, Callable[[Any], Cell]]]] = {
        _PEAK: [(error, "%", "peak_error", _format_relative_error), (_PASS, "", "peak_rating", _format_mark)],
        _LEVEL: [
            (error, "m", "peak_level_error_m", partial(format_signed, decimal_count=2)),
            (tolerance, "m", "peak_level_tolerance_m", format_decimal),
            (_PASS, "", "peak_level_rating", _format_mark),
        ],
        _PEAK_TIME: [
            (error, "h", "peak_time_error_h", _format_time_error),
            (tolerance, "h", "peak_time_tolerance_h", lambda hours: f"{round(hours, 1):g}"),
            (_PASS, "", "peak_time_rating", _format_mark),
        ],
        _DEPTH: [
            (error, "mm", "depth_error_mm", partial(format_signed, decimal_count=1)),
            (error, "%", "volume_error", _format_relative_error),
            (_PASS, "", "depth_rating", _format_mark),
        ],
    }
    return [
        _FloodColumn(Column(name, unit, item), key, format_value)
        for name, unit, key, format_value in columns_by_item[item]
    ]


def _format_depth(depth_mm: float) -> str:
    return format_decimal(depth_mm, 1)


def _format_relative_error(fraction: float) -> str:
    """One decimal, so that an error just beyond a tolerance of 20% does not read as 20%."""
    return format_signed(100 * fraction, 1)


def _format_time_error(hours: float) -> str:
    return format_signed(hours, 0 if float(hours).is_integer() else 1)


def _format_mark(rating: object) -> Cell:
    if rating == "fail":
        return Emphasis(FAIL_MARK)
    return PASS_MARK if rating in ("excellent", "good", "pass") else MISSING_VALUE


def build_cause_appendix(study: FloodStudy) -> Iterator[Block]:
    """Yield nothing unless a flood has failed."""
    causes = build_cause_table(study)
    if causes.rows:
        title = Message("pages.failed_floods")
        table = drop_empty_columns(convert_message_table(title, causes, text_columns=[2, 3]))
        yield Heading(title, "AppendixHeading")
        yield Paragraph(Message("pages.failed_floods_help"), [table])
        yield table


def build_hydrograph_appendix(study: FloodStudy) -> Iterator[Block]:
    yield Heading(Message("document.hydrographs"), "AppendixHeading")
    for period, floods in study.table.groupby("period"):
        for first_index in range(0, len(floods), _FLOODS_PER_PAGE):
            page = floods.iloc[first_index : first_index + _FLOODS_PER_PAGE]
            subject = {"period": describe_period(period), "span": describe_flood_span(page, study.step_h)}
            yield Picture(
                Message("document.hydrographs_figure", **subject),
                Message("document.hydrographs_alt_text", floods=list(page.flood)),
                partial(plot_floods, replace(study, table=page), period),
                Message("document.hydrographs_note"),
            )
