"""A chart as an `<svg>` element. Its text stays text, which the reader's browser draws in its own fonts."""

import io
import zlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from floodfan.reports.drawing.chart import Area, Chart, Line, Text
from floodfan.reports.drawing.layout import (
    LEGEND_FONT_SIZE,
    LEGEND_ROW_HEIGHT,
    LEGEND_SAMPLE_WIDTH,
    MAX_LEGEND_LINE_WIDTH,
    PADDING,
    TICK_LENGTH,
    TITLE_FONT_SIZE,
    PanelLayout,
    arrange_legend,
    compute_layout,
    measure_x_ticks,
    scale_values,
    select_ticks,
)
from floodfan.reports.drawing.style import FONT_SIZE, GREY, GRID_COLOR, LINE_SPACING, TEXT_COLOR

_FONTS = "system-ui, 'Segoe UI', 'Microsoft YaHei', 'Noto Sans CJK SC', sans-serif"
_DASH_PATTERNS = {"--": (3.7, 1.6), "-.": (6.4, 1.6, 1, 1.6), ":": (1, 1.65)}  # in line widths
_TEXT_ANCHORS = {"left": "start", "center": "middle", "right": "end"}
_HEIGHT_FRACTIONS_ABOVE = {"top": 0, "center": 0.5, "bottom": 1}
_BASELINE_EM = 0.93  # below the top of a line of text
_MAX_COORDINATE = 1e5  # browsers drop a path that reaches far beyond the view
_CIRCLE = "m-{0} 0a{0} {0} 0 1 0 {1} 0a{0} {0} 0 1 0-{1} 0"
_MARKER_PATHS = {  # relative to the centre; {0} is half of the size, and {1} the size
    ".": _CIRCLE,
    "o": _CIRCLE,
    "s": "m-{0}-{0}h{1}v{1}h-{1}z",
    "D": "m0-{0}l{0} {0}-{0} {0}-{0}-{0}z",
    "^": "m0-{0}l{0} {1}h-{1}z",
    "v": "m0 {0}l{0}-{1}h-{1}z",
    "x": "m-{0}-{0}l{1} {1}m0-{1}l-{1} {1}",
    "X": "m-{0}-{0}l{1} {1}m0-{1}l-{1} {1}",
    "|": "m0-{0}v{1}",
    "_": "m-{0} 0h{1}",
}


def render_svg(chart: Chart) -> str:
    layout = compute_layout(chart)
    elements = [element for panel in layout.panels for element in _PanelRenderer(panel, chart).render()]
    if chart.title:
        title = Text(layout.width / 2, 0, str(chart.title), size=TITLE_FONT_SIZE, horizontal="center", vertical="top")
        elements.append(_render_text(title))
    widths = layout.legend_column_widths
    elements += _render_legend(chart.legend, widths, (layout.width - sum(widths)) / 2, layout.legend_top)
    size = f"{layout.width:.0f} {layout.height:.0f}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" width="{layout.width:.0f}pt" '
        f'height="{layout.height:.0f}pt" font-family="{_FONTS}" fill="none" stroke-linejoin="round">'
        f'<rect width="100%" height="100%" fill="white"/>\n{"\n".join(elements)}</svg>'
    )


def format_path(x: np.ndarray, y: np.ndarray) -> str:
    """Return a line that is broken at each NaN. A point between two gaps has zero length, and shows as its line cap."""
    points = np.column_stack([x, y]).clip(-_MAX_COORDINATE, _MAX_COORDINATE).round(1)
    is_known = ~np.isnan(points).any(axis=1)
    is_start = is_known & ~np.r_[False, is_known[:-1]]
    commands = np.where(is_start[is_known], "M%g %gh0", "L%g %g")
    return "".join(commands.tolist()) % tuple(points[is_known].ravel().tolist())


def format_band_path(x: np.ndarray, low: np.ndarray, high: np.ndarray, bar_width: float) -> str:
    """Return the outline of the known points of a band. A single point becomes a bar of `bar_width`, to its left."""
    points = np.column_stack([x, low, high])
    points = points[~np.isnan(points).any(axis=1)]
    if len(points) == 1:
        points = np.vstack([points - (bar_width, 0, 0), points])
    x, low, high = points.T
    return format_path(np.r_[x, x[::-1]], np.r_[low, high[::-1]])


class _PanelRenderer:
    def __init__(self, layout: PanelLayout, chart: Chart) -> None:
        self._layout = layout
        self._chart = chart
        self._panel = layout.panel
        self._box = layout.box
        self._x_limits = self._panel.x_axis.compute_limits()
        self._y_limits = self._panel.y_axis.compute_limits()

    def render(self) -> Iterator[str]:
        panel = self._panel
        left, top, width, height = self._box
        rectangle = f'x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}"'
        if panel.image is not None:
            yield f'<image {rectangle} preserveAspectRatio="none" href="{_encode_png(panel.image)}"/>'
        yield from self._render_x_axis()
        yield from self._render_y_axis()
        lines = [
            (mark, self._to_x(mark.x, mark.relative), self._to_y(mark.y, mark.relative))
            for mark in panel.marks
            if isinstance(mark, Line)
        ]
        clipped = [self._render_area(mark) for mark in panel.marks if isinstance(mark, Area)]
        clipped += [_render_line(line, x, y, line.width) for line, x, y in lines if line.width]
        content = "\n".join(clipped)
        # An id must be unique in the page, and the same chart must give the same bytes.
        clip_id = f"clip{zlib.crc32((rectangle + content).encode()):x}"
        yield f'<clipPath id="{clip_id}"><rect {rectangle}/></clipPath><g clip-path="url(#{clip_id})">{content}</g>'
        for line, x, y in lines:
            if line.marker:
                is_inside = (abs(x - left - width / 2) < width / 2 + 1) & (abs(y - top - height / 2) < height / 2 + 1)
                yield _render_markers(line, x[is_inside], y[is_inside])
        for text in panel.texts:
            x = self._to_x(np.array(text.x), text.relative) + text.offset[0]
            y = self._to_y(np.array(text.y), text.relative) - text.offset[1]
            yield _render_text(Text(**vars(text) | {"x": x, "y": y}), has_halo=True)
        yield from self._render_heading()

    def _to_x(self, values: np.ndarray, relative: str = "") -> np.ndarray:
        fractions = values if "x" in relative else scale_values(self._panel.x_axis, self._x_limits, values)
        return self._box.left + self._box.width * fractions

    def _to_y(self, values: np.ndarray, relative: str = "") -> np.ndarray:
        fractions = values if "y" in relative else scale_values(self._panel.y_axis, self._y_limits, values)
        return self._box.top + self._box.height * (1 - fractions)

    def _render_x_axis(self) -> Iterator[str]:
        axis = self._panel.x_axis
        if not axis.is_visible:
            return
        left, top, width, height = self._box
        bottom = top + height
        ticks = select_ticks(axis, "x", self._x_limits, width, self._chart)
        positions = self._to_x(np.array([value for value, _ in ticks])).tolist()
        if axis.has_grid:
            yield _render_stroke("".join(f"M{x:.1f} {top:.1f}V{bottom:.1f}" for x in positions), GRID_COLOR)
        tick_path = "".join(f"M{x:.1f} {bottom:.1f}v{TICK_LENGTH}" for x in positions)
        yield _render_stroke(f"M{left:.1f} {bottom:.1f}h{width:.1f}{tick_path}", TEXT_COLOR)
        if self._layout.has_x_labels:
            labels = [
                (x, bottom + TICK_LENGTH + 2, label, self._chart.tick_font_size)
                for x, (_, label) in zip(positions, ticks, strict=True)
            ]
            labels.append((left + width / 2, bottom + measure_x_ticks(axis, self._chart), str(axis.label), FONT_SIZE))
            for x, y, label, size in labels:
                yield _render_text(Text(x, y, label, size=size, horizontal="center", vertical="top"))

    def _render_y_axis(self) -> Iterator[str]:
        axis = self._panel.y_axis
        if not axis.is_visible:
            return
        left, top, width, height = self._box
        ticks = select_ticks(axis, "y", self._y_limits, height, self._chart)
        positions = self._to_y(np.array([value for value, _ in ticks])).tolist()
        if axis.has_grid:
            inner_positions = (y for y in positions if y < top + height - 1)
            yield _render_stroke("".join(f"M{left:.1f} {y:.1f}h{width:.1f}" for y in inner_positions), GRID_COLOR)
        tick_path = "".join(f"M{left:.1f} {y:.1f}h-{TICK_LENGTH}" for y in positions)
        yield _render_stroke(f"M{left:.1f} {top:.1f}v{height:.1f}{tick_path}", TEXT_COLOR)
        if not self._layout.has_y_labels:
            return
        size = self._chart.tick_font_size
        for y, (_, label) in zip(positions, ticks, strict=True):
            yield _render_text(Text(left - TICK_LENGTH - 2, y, label, size=size, horizontal="right", vertical="center"))
        if axis.label:
            text = _render_text(Text(0, 0, str(axis.label), size=FONT_SIZE, horizontal="center", vertical="top"))
            x = left - self._layout.left_margin + 2
            yield f'<g transform="translate({x:.1f} {top + height / 2:.1f}) rotate(-90)">{text}</g>'

    def _render_area(self, area: Area) -> str:
        x = self._to_x(area.x, area.relative)
        low, high = (self._to_y(values, area.relative) for values in (area.low, area.high))
        bounds = np.flatnonzero(np.diff(np.isfinite(x + low + high), prepend=False, append=False))
        outlines = []
        for start, end in bounds.reshape(-1, 2):
            outline_x = np.r_[x[start:end], x[start:end][::-1]]
            outline_y = np.r_[high[start:end], low[start:end][::-1]]
            is_level = np.diff(outline_y) == 0
            is_corner = np.r_[True, ~(is_level[:-1] & is_level[1:]), True]
            is_corner[end - start - 1 : end - start + 1] = True
            outlines.append(f"{format_path(outline_x[is_corner], outline_y[is_corner])}z")
        return _render_fill("".join(outlines), area)

    def _render_heading(self) -> Iterator[str]:
        panel = self._panel
        left, top, width, _ = self._box
        size = self._layout.title_font_size
        title = Text(left, top - PADDING, str(panel.title), color=panel.title_color, size=size)
        if not panel.is_title_left:
            title.x += width / 2
            title.horizontal = "center"
        yield _render_text(title)
        yield _render_text(Text(left + width, title.y, str(panel.note), color=GREY, size=size, horizontal="right"))
        widths, _ = arrange_legend(panel.legend, np.inf)
        yield from _render_legend(panel.legend, widths, left + width - sum(widths), top - LEGEND_ROW_HEIGHT - 2)


def _render_legend(marks: Sequence[Line | Area], widths: list[float], left: float, top: float) -> Iterator[str]:
    columns = np.array_split(np.arange(len(marks)), len(widths)) if marks else []
    for indices, width in zip(columns, widths, strict=True):
        x = left + PADDING + np.array([0, LEGEND_SAMPLE_WIDTH])
        for row, mark in enumerate(marks[index] for index in indices.tolist()):
            y = top + (row + 0.5) * LEGEND_ROW_HEIGHT
            if isinstance(mark, Area):
                yield _render_fill(f"M{x[0]:.1f} {y - 3.5:.1f}H{x[1]:.1f}v7H{x[0]:.1f}z", mark)
            elif mark.width:
                yield _render_line(mark, x, np.full(2, y), min(mark.width, MAX_LEGEND_LINE_WIDTH))
            if isinstance(mark, Line) and mark.marker:
                yield _render_markers(mark, x.mean(keepdims=True), np.full(1, y))
            yield _render_text(Text(x[1] + 6, y, str(mark.label), size=LEGEND_FONT_SIZE, vertical="center"))
        left += width


def _render_stroke(path: str, color: str, width: float = 0.8, attributes: str = "") -> str:
    return f'<path d="{path}" stroke="{escape(color)}" stroke-width="{width:g}"{attributes}/>' if path else ""


def _render_fill(path: str, area: Area) -> str:
    attributes = f' fill="{escape(area.color)}"{_format_opacity(area.opacity)}'
    return _render_stroke(path, area.color, area.edge_width, attributes)


def _render_line(line: Line, x: np.ndarray, y: np.ndarray, width: float) -> str:
    attributes = _format_opacity(line.opacity)
    if line.dash in _DASH_PATTERNS:
        attributes += f' stroke-dasharray="{" ".join(f"{width * part:.1f}" for part in _DASH_PATTERNS[line.dash])}"'
    elif width < MAX_LEGEND_LINE_WIDTH:
        attributes += ' stroke-linecap="round"'
    return _render_stroke(format_path(x, y), line.color, width, attributes)


def _render_markers(line: Line, x: np.ndarray, y: np.ndarray) -> str:
    size = line.marker_size * {".": 0.5, "X": 0.7}.get(line.marker, 1)
    shape = _MARKER_PATHS[line.marker].format(round(size / 2, 2), 2 * round(size / 2, 2))
    path = "".join(f"M{point[0]:.1f} {point[1]:.1f}{shape}" for point in zip(x.tolist(), y.tolist(), strict=True))
    attributes = f' fill="{escape(line.marker_fill or line.color)}"{_format_opacity(line.opacity)}'
    return _render_stroke(path, line.color, 2.2 if line.marker in "X_" else 1, attributes)


def _render_text(text: Text, *, has_halo: bool = False) -> str:
    """`text.x` and `text.y` are in the view box. A halo keeps the text legible over lines."""
    lines = text.text.splitlines()
    line_height = LINE_SPACING * text.size
    baseline = text.y - _HEIGHT_FRACTIONS_ABOVE[text.vertical] * len(lines) * line_height + _BASELINE_EM * text.size
    attributes = f'font-size="{text.size:.3g}" fill="{escape(text.color)}"'
    attributes += f' text-anchor="{_TEXT_ANCHORS[text.horizontal]}"' if text.horizontal != "left" else ""
    attributes += ' font-weight="bold"' if text.is_bold else ""
    attributes += ' stroke="white" stroke-width="2" stroke-opacity=".7" paint-order="stroke"' if has_halo else ""
    return "".join(
        f'<text x="{text.x:.1f}" y="{baseline + index * line_height:.1f}" {attributes}>{escape(line)}</text>'
        for index, line in enumerate(lines)
    )


def _format_opacity(opacity: float) -> str:
    return f' opacity="{opacity:g}"' if opacity < 1 else ""


def _encode_png(pixels: np.ndarray) -> str:
    from PIL import Image  # slow to import

    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "png")
    return f"data:image/png;base64,{b64encode(stream.getvalue()).decode()}"
