"""What a chart shows, whichever renderer draws it: a grid of panels, each with two axes and its marks.

Sizes are in points. Text is never markup.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from floodfan.reports.drawing.style import BLUE, FONT_SIZE, SMALL_FONT_SIZE, TEXT_COLOR, WIDTH_IN
from floodfan.reports.drawing.ticks import DECIMAL_STEPS, convert_to_days
from floodfan.utils.messages import Message, get_language

_MARGIN_FRACTION = 0.05  # of the range of the data, on each side
_MIN_RELATIVE_RANGE = 1e-11
_BAR_WIDTH = 14

type Label = Message | str
type Relative = Literal["", "x", "y", "xy"]
"""The coordinates of a mark that are fractions of its panel, from the lower left, instead of data values."""


@dataclass(eq=False, kw_only=True)
class Axis:
    """Panels that have the same `Axis` share its range. An axis whose marks are times counts days since 1970."""

    label: Label = ""
    limits: tuple[float, float] | None = None  # at the left or bottom, and at the other end; by default from the data
    ticks: Sequence[tuple[float, str]] | None = None  # by default, round values
    tick_steps: Sequence[float] = DECIMAL_STEPS
    format_tick: Callable[[float], str] | None = None
    has_grid: bool = False
    is_visible: bool = True
    is_logarithmic: bool = False
    is_time: bool = False
    data_range: tuple[float, float] = (math.inf, -math.inf)

    def add_values(self, values: Any) -> np.ndarray:
        """Extend `data_range` to the numbers or times `values`, and return them as a vector of floats."""
        array = np.atleast_1d(values)
        if array.dtype.kind == "O" and array.size and isinstance(array[0], pd.Timestamp):
            array = pd.DatetimeIndex(array).to_numpy()
        if array.dtype.kind == "M":
            self.is_time = True
            array = convert_to_days(array)
        array = array.astype(float)
        finite = array[np.isfinite(array)]
        self.data_range = finite.min(initial=self.data_range[0]), finite.max(initial=self.data_range[1])
        return array

    def compute_limits(self) -> tuple[float, float]:
        """Return `limits`, or else the range of the data with a margin. The two values always differ."""
        low, high = self.limits or self.data_range
        if not math.isfinite(high - low):
            return 0, 1
        if low == high == 0 and not self.is_time:  # such as a dry river, which has no negative flow
            return -_MARGIN_FRACTION, 1
        if abs(high - low) <= _MIN_RELATIVE_RANGE * abs(high):
            margin = 1 if self.is_time else _MARGIN_FRACTION * abs(high)
            return low - margin, high + margin
        if self.limits:
            return low, high
        if self.is_logarithmic:
            factor = (high / low) ** _MARGIN_FRACTION
            return low / factor, high * factor
        return low - _MARGIN_FRACTION * (high - low), high + _MARGIN_FRACTION * (high - low)

    def start_at(self, value: float) -> None:
        """Fix the lower limit at `value`, and the upper one above the marks so far."""
        high = self.compute_limits()[1]
        self.limits = value, high if high > value else value + 1

    def fit_to_data(self) -> None:
        """Fix the limits at the marks so far, with no margin."""
        self.limits = self.data_range


@dataclass(eq=False)
class Line:
    """A line that is broken at each NaN. With a `width` of 0 it is only its markers, which may overlap the axes.

    `dash` and `marker` are matplotlib's codes: one of - -- -. : and one of . o s D ^ v x X | _.
    """

    x: np.ndarray
    y: np.ndarray
    _: KW_ONLY
    color: str = BLUE
    width: float = 1.5
    dash: str = "-"
    opacity: float = 1
    marker: str = ""
    marker_size: float = 4
    marker_fill: str | None = None  # by default, `color`
    label: Label = ""
    relative: Relative = ""


@dataclass(eq=False)
class Area:
    """The area between `low` and `high`, which is broken where either is NaN."""

    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    _: KW_ONLY
    color: str = BLUE
    opacity: float = 1
    edge_width: float = 0
    label: Label = ""
    relative: Relative = ""


@dataclass(eq=False)
class Text:
    x: float
    y: float
    text: str
    _: KW_ONLY
    color: str = TEXT_COLOR
    size: float = SMALL_FONT_SIZE
    is_bold: bool = False
    horizontal: Literal["left", "center", "right"] = "left"
    vertical: Literal["bottom", "center", "top"] = "bottom"
    offset: tuple[float, float] = (0, 0)  # to the right, and up
    relative: Relative = ""


@dataclass(eq=False)
class Panel:
    """Areas are drawn first, then lines, then texts. Texts do not extend the axes."""

    x_axis: Axis = field(default_factory=Axis)
    y_axis: Axis = field(default_factory=lambda: Axis(has_grid=True))
    _: KW_ONLY
    title: Label = ""
    title_color: str = TEXT_COLOR
    is_title_left: bool = False
    note: Label = ""  # at the right of the title
    image: np.ndarray | None = None  # (row, column, RGB) as uint8, which fills the panel
    marks: list[Line | Area] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    legend: list[Line | Area] = field(default_factory=list)  # one row above the panel

    def add_line(self, x: Any, y: Any, *, label: Label = "", relative: Relative = "", **style: Any) -> Line:
        line = Line(*self._add_coordinates(relative, x, y), label=str(label), relative=relative, **style)
        self.marks.append(line)
        return line

    def add_markers(self, x: Any, y: Any, marker: str, **style: Any) -> Line:
        return self.add_line(x, y, marker=marker, width=0, **style)

    def add_horizontal_line(self, y: float, **style: Any) -> Line:
        return self.add_line([0, 1], [y, y], relative="x", **style)

    def add_vertical_line(self, x: Any, **style: Any) -> Line:
        return self.add_line([x, x], [0, 1], relative="y", **style)

    def add_area(
        self, x: Any, low: Any, high: Any, *, label: Label = "", relative: Relative = "", **style: Any
    ) -> Area:
        area = Area(*self._add_coordinates(relative, x, low, high), label=str(label), relative=relative, **style)
        self.marks.append(area)
        return area

    def add_interval(self, x: Any, low: np.ndarray, high: np.ndarray, **style: Any) -> Line | Area:
        """Add an area, or a vertical bar if only one point is known, where an area would have no width."""
        indices = np.flatnonzero(np.isfinite(low + high))
        if len(indices) != 1:
            return self.add_area(x, low, high, **style)
        return self.add_line(np.asarray(x)[indices], np.r_[low[indices], high[indices]], width=_BAR_WIDTH, **style)

    def add_steps(self, edges: Any, heights: Any, *, base: float = 0, **style: Any) -> Area:
        """Add adjacent bars from `base` to `heights`. There is one more of `edges` than of `heights`."""
        return self.add_area(np.asarray(edges).repeat(2)[1:-1], base, np.asarray(heights).repeat(2), **style)

    def add_bars(self, centres: Any, heights: Any, width: Any, **style: Any) -> Area:
        """Add separate bars from zero. A height of NaN has no bar."""
        edges = np.column_stack([centres - width / 2, centres + width / 2]).ravel()
        heights = np.column_stack([np.nan_to_num(np.asarray(heights, float)), np.zeros(len(centres))]).ravel()
        return self.add_steps(edges, heights[:-1], **style)

    def add_text(self, x: float, y: float, text: Label, **style: Any) -> None:
        self.texts.append(Text(x, y, str(text), **style))

    def list_labelled_marks(self) -> list[Line | Area]:
        return [mark for mark in self.marks if mark.label]

    def _add_coordinates(self, relative: Relative, x: Any, *ys: Any) -> tuple[np.ndarray, ...]:
        x_axis = Axis() if "x" in relative else self.x_axis
        y_axis = Axis() if "y" in relative else self.y_axis
        return np.broadcast_arrays(x_axis.add_values(x), *map(y_axis.add_values, ys))


@dataclass(eq=False)
class Chart:
    """`rows` of panels, of which only the last may be shorter. The legend adds to `height_in`."""

    rows: list[list[Panel]]
    height_in: float
    _: KW_ONLY
    width_in: float = WIDTH_IN
    height_ratios: Sequence[float] | None = None
    width_ratios: Sequence[float] | None = None
    title: Label = ""
    legend: list[Line | Area] = field(default_factory=list)
    is_legend_above: bool = False  # for a chart that is taller than a screen, and has no title
    tick_font_size: float = FONT_SIZE
    language: str = field(default_factory=get_language)

    @property
    def panels(self) -> list[Panel]:
        return [panel for row in self.rows for panel in row]


def split_into_rows(panels: Sequence[Panel], column_count: int) -> list[list[Panel]]:
    return [list(panels[start : start + column_count]) for start in range(0, len(panels), column_count)]
