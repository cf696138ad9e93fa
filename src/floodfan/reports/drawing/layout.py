"""Where a chart's panels, ticks and legend go. Lengths are in points, from the upper left."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from floodfan.reports.drawing import ticks as tick_values
from floodfan.reports.drawing.chart import Area, Axis, Chart, Line, Panel
from floodfan.reports.drawing.style import (
    FONT_SIZE,
    LINE_SPACING,
    POINTS_PER_INCH,
    estimate_text_height,
    estimate_text_width,
)
from floodfan.utils.messages import using_language

TICK_LENGTH = 3.5
PADDING = 3.5
TITLE_FONT_SIZE = 11
TITLE_HEIGHT = 20
LEGEND_FONT_SIZE = 9.5
LEGEND_ROW_HEIGHT = 15
LEGEND_SAMPLE_WIDTH = 19
MAX_LEGEND_LINE_WIDTH = 7

_LEGEND_ENTRY_OVERHEAD = LEGEND_SAMPLE_WIDTH + 16
_RIGHT_MARGIN = 17
_MIN_PANEL_SIZE = 10
_MIN_TICK_DISTANCE = {"x": 42, "y": 21}
_MIN_LABEL_GAP = 9
_MAX_INTERVAL_COUNT = {"x": 13, "y": 8}


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class PanelLayout(NamedTuple):
    panel: Panel
    box: Box
    has_x_labels: bool  # false above a panel that has the same axis
    has_y_labels: bool  # false to the right of one
    left_margin: float
    title_font_size: float


class ChartLayout(NamedTuple):
    width: float
    height: float
    panels: list[PanelLayout]
    legend_column_widths: list[float]  # the entries fill one column after the other
    legend_top: float


def compute_layout(chart: Chart) -> ChartLayout:
    rows = chart.rows
    width = chart.width_in * POINTS_PER_INCH
    height = chart.height_in * POINTS_PER_INCH
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(rows[0]))]
    x_labelled = {panel for column in columns for panel in {panel.x_axis: panel for panel in column}.values()}
    y_labelled = {panel for row in rows for panel in {panel.y_axis: panel for panel in reversed(row)}.values()}

    column_widths, row_count = arrange_legend(chart.legend, width)
    legend_height = row_count * LEGEND_ROW_HEIGHT + PADDING if row_count else 0
    top_margins = [max(map(_measure_top_margin, row)) for row in rows]
    top_margins[0] += TITLE_HEIGHT if chart.title else 0
    bottom_margins = [
        max(_measure_bottom_margin(panel.x_axis, chart) if panel in x_labelled else PADDING for panel in row)
        for row in rows
    ]
    vertical_spans = _divide_length(height, top_margins, bottom_margins, chart.height_ratios)
    left_margins = [
        max(
            _measure_left_margin(panel.y_axis, panel_height, chart) if panel in y_labelled else 2 * PADDING
            for panel, (_, panel_height) in zip(column, vertical_spans, strict=False)
        )
        for column in columns
    ]
    right_margins = [max(map(_measure_right_margin, column)) for column in columns]
    horizontal_spans = _divide_length(width, left_margins, right_margins, chart.width_ratios)

    panels = [
        PanelLayout(
            panel=panel,
            box=Box(left, top + (legend_height if chart.is_legend_above else 0), panel_width, panel_height),
            has_x_labels=panel in x_labelled,
            has_y_labels=panel in y_labelled,
            left_margin=left_margin,
            title_font_size=_fit_title(panel, panel_width, chart.tick_font_size + 1),
        )
        for row, (top, panel_height) in zip(rows, vertical_spans, strict=True)
        for panel, (left, panel_width), left_margin in zip(row, horizontal_spans, left_margins, strict=False)
    ]
    return ChartLayout(width, height + legend_height, panels, column_widths, 0 if chart.is_legend_above else height)


def arrange_legend(marks: Sequence[Line | Area], max_width: float) -> tuple[list[float], int]:
    """Return the width of each column, and the least count of rows with which they fit in `max_width`."""
    widths = [estimate_text_width(str(mark.label), LEGEND_FONT_SIZE) + _LEGEND_ENTRY_OVERHEAD for mark in marks]
    for row_count in range(1, len(marks) + 1):
        column_widths = [float(column.max()) for column in np.array_split(widths, math.ceil(len(marks) / row_count))]
        if sum(column_widths) <= max_width or row_count == len(marks):
            return column_widths, row_count
    return [], 0


def select_ticks(
    axis: Axis, direction: str, limits: Sequence[float], length: float, chart: Chart
) -> list[tuple[float, str]]:
    """Return the densest round ticks within `limits` whose labels do not touch, with those labels.

    `direction` is "x" or "y", and `length` is that of the axis.
    """
    low, high = sorted(limits)
    if not axis.is_visible:
        return []
    if axis.ticks is not None:
        return [(value, label) for value, label in axis.ticks if low <= value <= high]
    selected: list[tuple[float, str]] = []
    preferred_count = min(length / _MIN_TICK_DISTANCE[direction], _MAX_INTERVAL_COUNT[direction])
    for ticks in _generate_ticks(axis, low, high, 3 * max(preferred_count, 2)):
        if len(ticks) < 2 and selected:
            break
        labels = _format_ticks(axis, ticks, chart.language)
        selected = list(zip(ticks.tolist(), labels, strict=True))
        distances = length * np.diff(scale_values(axis, (low, high), ticks))
        widths = np.array([estimate_text_width(label, chart.tick_font_size) for label in labels])
        is_legible = direction == "y" or (distances >= (widths[1:] + widths[:-1]) / 2 + _MIN_LABEL_GAP).all()
        if is_legible and (distances >= 0.97 * length / preferred_count).all():
            break
    return selected


def scale_values(axis: Axis, limits: Sequence[float], values: np.ndarray) -> np.ndarray:
    """Return `values` as fractions of the way from the first of `limits` to the second."""
    if axis.is_logarithmic:
        return np.log(values / limits[0]) / math.log(limits[1] / limits[0])
    return (values - limits[0]) / (limits[1] - limits[0])


def _generate_ticks(axis: Axis, low: float, high: float, max_interval_count: float) -> Iterator[np.ndarray]:
    if axis.is_time:
        return tick_values.generate_time_ticks(low, high, max_interval_count)
    if axis.is_logarithmic and (decade_count := math.log10(high / low)) >= 2:
        count = min(max_interval_count, decade_count)
        return (10**ticks for ticks in tick_values.generate_number_ticks(math.log10(low), math.log10(high), count))
    return tick_values.generate_number_ticks(low, high, max_interval_count, axis.tick_steps)


def _format_ticks(axis: Axis, ticks: np.ndarray, language: str) -> list[str]:
    if axis.format_tick:
        with using_language(language):
            return list(map(axis.format_tick, ticks.tolist()))
    if axis.is_time:
        return tick_values.format_time_ticks(ticks, language)
    return [f"{tick:g}" for tick in ticks] if axis.is_logarithmic else tick_values.format_number_ticks(ticks)


def _divide_length(
    length: float, starts: Sequence[float], ends: Sequence[float], ratios: Sequence[float] | None
) -> list[tuple[float, float]]:
    """Return the offset and the size of each row or column, whose margins are `starts` and `ends`."""
    weights = np.array(ratios or [1] * len(starts), float)
    sizes = np.maximum((length - sum(starts) - sum(ends)) * weights / weights.sum(), _MIN_PANEL_SIZE)
    offsets = np.cumsum(sizes + starts + ends) - sizes - ends
    return list(zip(offsets.tolist(), sizes.tolist(), strict=True))


def _measure_top_margin(panel: Panel) -> float:
    title_height = estimate_text_height(str(panel.title), TITLE_FONT_SIZE) + (PADDING if panel.title else 0)
    return 2 * PADDING + max(title_height, LEGEND_ROW_HEIGHT - PADDING if panel.legend else 0)


def measure_x_ticks(axis: Axis, chart: Chart) -> float:
    """Return the height of the ticks and their labels."""
    return TICK_LENGTH + PADDING + LINE_SPACING * chart.tick_font_size * (2 if axis.is_time else 1)


def _measure_bottom_margin(axis: Axis, chart: Chart) -> float:
    if not axis.is_visible:
        return PADDING
    label_height = estimate_text_height(str(axis.label), FONT_SIZE) + (PADDING if axis.label else 0)
    return measure_x_ticks(axis, chart) + label_height + PADDING


def _measure_left_margin(axis: Axis, panel_height: float, chart: Chart) -> float:
    if not axis.is_visible:
        return _RIGHT_MARGIN
    labels = [label for _, label in select_ticks(axis, "y", axis.compute_limits(), panel_height, chart)]
    label_height = estimate_text_height(str(axis.label), FONT_SIZE) + (PADDING if axis.label else 0)
    return label_height + estimate_text_width("\n".join(labels), chart.tick_font_size) + TICK_LENGTH + 2 * PADDING


def _measure_right_margin(panel: Panel) -> float:
    """Leave room for the texts that start at the panel's right edge."""
    outer_texts = (text for text in panel.texts if "x" in text.relative and text.x == 1 and text.horizontal == "left")
    return max([_RIGHT_MARGIN, *(estimate_text_width(text.text, text.size) + 2 * PADDING for text in outer_texts)])


def _fit_title(panel: Panel, panel_width: float, font_size: float) -> float:
    """Return the font size, at most `font_size`, at which the title and the note fit above the panel."""
    width = sum(estimate_text_width(str(text), font_size) for text in (panel.title, panel.note)) + PADDING
    return font_size * min((panel_width + _RIGHT_MARGIN) / width, 1)
