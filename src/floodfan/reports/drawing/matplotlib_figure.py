"""A chart as a matplotlib figure. Importing matplotlib takes longer than a forecast, so no page uses this module.

Nothing here changes `matplotlib.rcParams` or the warning filters, which all threads share.
"""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from matplotlib.font_manager import findSystemFonts, fontManager
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import Formatter, Locator, NullLocator
from matplotlib.transforms import Transform, blended_transform_factory, offset_copy

from floodfan.reports.drawing.chart import Area, Axis, Chart, Line
from floodfan.reports.drawing.layout import (
    LEGEND_FONT_SIZE,
    MAX_LEGEND_LINE_WIDTH,
    PADDING,
    TITLE_FONT_SIZE,
    PanelLayout,
    compute_layout,
    select_ticks,
)
from floodfan.reports.drawing.style import FONT_SIZE, GREY, GRID_COLOR, POINTS_PER_INCH
from floodfan.reports.drawing.ticks import convert_to_times
from floodfan.utils.messages import using_language

_CHINESE_FONTS = "Microsoft YaHei", "SimHei", "PingFang SC", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"
_LEGEND_STYLE: dict[str, Any] = {
    "frameon": False,
    "fontsize": LEGEND_FONT_SIZE,
    "columnspacing": 1,
    "handletextpad": 0.6,
    "labelspacing": 0.4,
    "borderaxespad": 0,
}


class _NotebookFigure(Figure):
    """A notebook displays a plain `Figure` only after pyplot has been used in it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _ChartLocator(Locator):
    """The ticks of `select_ticks` for the present view, so that they follow a user's zoom."""

    def __init__(self, chart_axis: Axis, direction: str, length: float, chart: Chart) -> None:
        self._offset = _get_epoch_offset(chart_axis)
        self._select_ticks = cache(lambda limits: select_ticks(chart_axis, direction, limits, length, chart))

    def list_ticks(self) -> dict[float, str]:
        assert self.axis is not None
        ticks = self._select_ticks(tuple(np.subtract(self.axis.get_view_interval(), self._offset)))
        return {value + self._offset: label for value, label in ticks}

    def __call__(self) -> Sequence[float]:
        return list(self.list_ticks())


class _ChartFormatter(Formatter):
    def __init__(self, locator: _ChartLocator, chart_axis: Axis) -> None:
        self._locator = locator
        self._chart_axis = chart_axis

    def format_ticks(self, values: list[float]) -> list[str]:
        labels = self._locator.list_ticks()
        return [labels.get(value) or self(value) for value in values]

    def __call__(self, x: float, pos: int | None = None) -> str:
        if self._chart_axis.is_time:
            return np.datetime_as_string(convert_to_times(x - _get_epoch_offset(self._chart_axis)), "m").item()
        return f"{x:g}"


def render_figure(chart: Chart) -> Figure:
    """Return `chart` as a figure, with a font for its Chinese text if one is installed."""
    with using_language(chart.language):
        layout = compute_layout(chart)
        figure = _NotebookFigure((layout.width / POINTS_PER_INCH, layout.height / POINTS_PER_INCH))
        figure.set_layout_engine("none")
        artists: dict[Line | Area, Artist] = {}
        axes_by_axis: dict[Axis, Axes] = {}
        for panel_layout in layout.panels:
            panel = panel_layout.panel
            left, top, width, height = np.divide(panel_layout.box, (layout.width, layout.height) * 2)
            axes = figure.add_axes(
                (left, 1 - top - height, width, height),
                sharex=axes_by_axis.get(panel.x_axis),
                sharey=axes_by_axis.get(panel.y_axis),
            )
            axes_by_axis |= {panel.x_axis: axes, panel.y_axis: axes}
            artists |= {mark: _draw_mark(axes, mark, panel.x_axis) for mark in panel.marks}
            _draw_axes(axes, panel_layout, chart)
            _draw_annotations(axes, panel_layout)
            if panel.legend:
                options = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": len(panel.legend)}
                _add_legend(axes, panel.legend, artists, options)
        if chart.legend:
            options = {
                "loc": "upper center" if chart.is_legend_above else "lower center",
                "ncols": len(layout.legend_column_widths),
            }
            _add_legend(figure, chart.legend, artists, options)
        if chart.title:
            figure.suptitle(str(chart.title), y=1 - 2 / layout.height, fontsize=TITLE_FONT_SIZE)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *find_chinese_font()])
    return figure


def _get_epoch_offset(axis: Axis) -> float:
    """Return matplotlib's coordinate of the axis's zero. A user may have changed its epoch of dates."""
    return float(date2num(np.datetime64(0, "D"))) if axis.is_time else 0


def _select_transform(axes: Axes, relative: str) -> Transform:
    if not relative:
        return axes.transData
    return blended_transform_factory(*(axes.transAxes if name in relative else axes.transData for name in "xy"))


def _draw_mark(axes: Axes, mark: Line | Area, x_axis: Axis) -> Artist:
    x = convert_to_times(mark.x) if x_axis.is_time and "x" not in mark.relative else mark.x
    style: dict[str, Any] = {"color": mark.color, "alpha": mark.opacity, "label": str(mark.label) or None}
    style["transform"] = _select_transform(axes, mark.relative)
    if isinstance(mark, Area):
        return axes.fill_between(x, mark.low, mark.high, lw=mark.edge_width, **style)
    [line] = axes.plot(
        x,
        mark.y,
        ls=mark.dash if mark.width else "",
        lw=mark.width,
        solid_capstyle="round" if mark.width < MAX_LEGEND_LINE_WIDTH else "butt",
        marker=mark.marker,
        ms=mark.marker_size,
        mfc=mark.marker_fill or mark.color,
        mew={"X": 0, "_": 2.2}.get(mark.marker, 1),
        clip_on=mark.width > 0,
        **style,
    )
    return line


def _draw_axes(axes: Axes, layout: PanelLayout, chart: Chart) -> None:
    panel = layout.panel
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    for name, spine, axis, length, has_labels in (
        ("x", "bottom", panel.x_axis, layout.box.width, layout.has_x_labels),
        ("y", "left", panel.y_axis, layout.box.height, layout.has_y_labels),
    ):
        drawn_axis = axes.xaxis if name == "x" else axes.yaxis
        if axis.is_logarithmic:
            axes.set(**{f"{name}scale": "log"})
        axes.set(**{f"{name}lim": np.add(axis.compute_limits(), _get_epoch_offset(axis))})
        locator = _ChartLocator(axis, name, length, chart)
        drawn_axis.set_major_locator(locator)
        drawn_axis.set_major_formatter(_ChartFormatter(locator, axis))
        drawn_axis.set_minor_locator(NullLocator())
        drawn_axis.set_tick_params(
            "major", False, labelsize=chart.tick_font_size, pad=2, **{f"label{spine}": has_labels}
        )
        drawn_axis.set_label_text(str(axis.label) if has_labels else "", fontsize=FONT_SIZE)
        drawn_axis.labelpad = 2
        drawn_axis.set_visible(axis.is_visible)
        axes.spines[spine].set_visible(axis.is_visible)
        if axis.has_grid:
            drawn_axis.grid(color=GRID_COLOR, lw=0.7)


def _draw_annotations(axes: Axes, layout: PanelLayout) -> None:
    panel = layout.panel
    if panel.image is not None:
        axes.imshow(panel.image, extent=(*axes.get_xlim(), *axes.get_ylim()), aspect="auto", interpolation="none")
    for text in panel.texts:
        transform = _select_transform(axes, text.relative)
        axes.text(
            text.x + (0 if "x" in text.relative else _get_epoch_offset(panel.x_axis)),
            text.y,
            text.text,
            transform=offset_copy(transform, axes.get_figure(root=True), *text.offset, units="points"),
            color=text.color,
            fontsize=text.size,
            weight="bold" if text.is_bold else "normal",
            ha=text.horizontal,
            va=text.vertical,
        )
    style: dict[str, Any] = {"fontsize": layout.title_font_size, "pad": PADDING + 2, "y": 1}
    axes.set_title(str(panel.title), loc="left" if panel.is_title_left else "center", color=panel.title_color, **style)
    axes.set_title(str(panel.note), loc="right", color=GREY, **style)


def _add_legend(
    parent: Axes | Figure, marks: list[Line | Area], artists: dict[Line | Area, Artist], options: dict[str, Any]
) -> None:
    labels = [str(mark.label) for mark in marks]
    legend: Legend = parent.legend([artists[mark] for mark in marks], labels, **options, **_LEGEND_STYLE)
    for line in legend.get_lines():
        line.set_linewidth(min(line.get_linewidth(), MAX_LEGEND_LINE_WIDTH))


@cache
def find_chinese_font() -> tuple[str, ...]:
    """Return the name of an installed Chinese font as a tuple, which is empty if there is none."""
    if set(fontManager.get_font_names()).isdisjoint(_CHINESE_FONTS):
        # matplotlib's cache lacks any font that was installed after its first use.
        for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
            with suppress(OSError, RuntimeError):  # a font that it cannot read
                fontManager.addfont(path)
    installed_names = set(fontManager.get_font_names())
    return tuple(name for name in _CHINESE_FONTS if name in installed_names)[:1]
