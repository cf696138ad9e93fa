import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.layout import compute_layout, select_ticks
from floodfan.reports.drawing.matplotlib_figure import render_figure
from floodfan.reports.drawing.svg import format_band_path, format_path, render_svg
from floodfan.reports.drawing.ticks import convert_to_days, convert_to_times, format_time_ticks

MARK_COLOR = "#123456"
TIMES = pd.date_range("2020-07-01", periods=4, freq="6h")
MARKUP = "呈村 </text><script>$\\x$ & {0} %s"


def list_paths(chart):
    """Return the points of each subpath that has `MARK_COLOR`."""
    elements = ElementTree.fromstring(render_svg(chart)).iterfind(f".//*[@stroke='{MARK_COLOR}']")
    subpaths = (subpath for element in elements for subpath in element.get("d").split("M")[1:])
    return [np.array(re.findall(r"(-?[\d.]+) (-?[\d.]+)", subpath), float) for subpath in subpaths]


def select_x_ticks(axis, low, high, length=500):
    return select_ticks(axis, "x", (low, high), length, Chart([[Panel()]], 1))


@pytest.mark.parametrize("options", [{}, {"limits": (50, 0)}, {"is_logarithmic": True}])
def test_svg_points_equal_those_of_matplotlib(options):
    panel = Panel(y_axis=Axis(**options))
    panel.add_line(TIMES, [1, 40, 7, 20], color=MARK_COLOR)
    chart = Chart([[Panel()], [panel]], 4)
    figure = render_figure(chart)
    figure.set_dpi(72)
    [line] = figure.axes[1].lines
    x, y = line.get_transform().transform(line.get_xydata()).T
    [points] = list_paths(chart)
    np.testing.assert_allclose(points, np.column_stack([x, figure.bbox.height - y]), atol=0.06)


def test_line_is_broken_at_missing_values():
    assert format_path(np.arange(5.0), np.array([1, 2, np.nan, 4, np.nan])) == "M0 1h0L1 2M3 4h0"


def test_area_is_broken_at_missing_values():
    panel = Panel()
    panel.add_area(range(5), 0, [1, 2, np.nan, 4, 5], color=MARK_COLOR)
    assert [len(points) for points in list_paths(Chart([[panel]], 2))] == [4, 4]


def test_interval_at_a_single_time_is_a_vertical_bar():
    panel = Panel()
    bar = panel.add_interval(TIMES[:2], np.array([np.nan, 10]), np.array([np.nan, 30]))
    assert bar.width > 5
    assert bar.y.tolist() == [10, 30]
    assert (convert_to_times(bar.x) == TIMES[1]).all()


@pytest.mark.parametrize(("first", "expected"), [(np.nan, "M7 1h0L9 1L9 3L7 3"), (2, "M0 2h0L9 1L9 3L0 2")])
def test_band_path_has_a_width(first, expected):
    assert format_band_path(np.array([0, 9]), np.array([first, 1]), np.array([first, 3]), bar_width=2) == expected


def test_axis_of_zeros_has_no_negative_tick():
    axis = Axis()
    axis.add_values([0, 0])
    assert select_x_ticks(axis, *axis.compute_limits())[0][0] == 0


def test_text_is_never_markup():
    panel = Panel(Axis(label=MARKUP), Axis(label=MARKUP), title=MARKUP)
    panel.add_text(0, 0, MARKUP)
    chart = Chart([[panel]], 3, title=MARKUP, legend=[panel.add_line([0, 1], [0, 1], label=MARKUP)])
    assert list(ElementTree.fromstring(render_svg(chart)).itertext()).count(MARKUP) == 6


def test_matplotlib_draws_dollar_signs_as_text():
    panel = Panel(title="$\\x$")
    chart = Chart([[panel]], 2, legend=[panel.add_line([0, 1], [0, 1], label="$\\x$")])
    assert render_figure(chart)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("values", [[], [np.nan, np.nan], [0, 0], [3e9, 3e9], [1, 1 + 1e-15], [0, np.inf]])
def test_degenerate_data_give_finite_coordinates(values):
    panel = Panel()
    panel.add_line(TIMES[: len(values)], values, marker="o")
    assert not re.search(r"nan|inf", render_svg(Chart([[panel]], 2)))


def test_long_legend_wraps_within_the_chart():
    panel = Panel()
    legend = [panel.add_line([0, 1], [0, 1], label=f"scenario {index} with a long name") for index in range(24)]
    layout = compute_layout(Chart([[panel]], 2, legend=legend))
    assert 1 < len(layout.legend_column_widths) < 24
    assert sum(layout.legend_column_widths) <= layout.width


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e8), st.floats(200, 600))
def test_number_labels_state_their_ticks(low, span, length):
    values, labels = zip(*select_x_ticks(Axis(), low, low + span, length), strict=True)
    assert len(values) >= 2
    assert low - 1e-6 * span <= values[0] < values[-1] <= low + span * (1 + 1e-6)
    stated_values = [float(label.replace(",", "").replace("−", "-")) for label in labels]
    assert stated_values == pytest.approx(values, abs=1e-5 * span)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-30_000, 30_000), st.floats(-1.5, 4.5))
def test_time_ticks_are_in_range_and_the_first_has_its_year(low, span_exponent):
    high = low + 10**span_exponent
    values, labels = zip(*select_x_ticks(Axis(is_time=True), low, high), strict=True)
    assert 2 <= len(values) <= 14
    assert low - 1e-7 <= values[0] < values[-1] <= high + 1e-7
    assert str(convert_to_times(values[0]).item().year) in labels[0]


@pytest.mark.parametrize(
    ("language", "expected"),
    [("en", ["12:00\n31 Dec 2020", "00:00\n1 Jan", "12:00"]), ("zh", ["12:00\n2020-12-31", "00:00\n01-01", "12:00"])],
)
def test_time_labels_have_the_date_where_it_changes(language, expected):
    times = pd.date_range("2020-12-31 12:00", periods=3, freq="12h").to_numpy()
    assert format_time_ticks(convert_to_days(times), language) == expected


def test_matplotlib_ticks_follow_a_zoom():
    panel = Panel()
    panel.add_line([0, 100], [0, 1])
    [axes] = render_figure(Chart([[panel]], 2)).axes
    axes.set_xlim(10, 11)
    assert [label.get_text() for label in axes.get_xticklabels()][:2] == ["10.0", "10.1"]
