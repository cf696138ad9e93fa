import numpy as np
import pandas as pd

import floodfan
from floodfan.reports.drawing.layout import compute_layout
from floodfan.reports.drawing.style import estimate_text_width
from floodfan.reports.figures.hydrographs import plot_double_mass_curves, plot_record
from floodfan.reports.pages import render_check_page


def build_gauge_table(daily_table, factors):
    """Return a table with a gauge g0, g1, ... for each of `factors`, which scales its rain."""
    gauges = {f"rain_g{index}_mm": factor * daily_table.rain_mm for index, factor in enumerate(factors)}
    return daily_table.drop(columns="rain_mm").assign(**gauges)


def plot_totals(table):
    return plot_double_mass_curves(floodfan.read_basin(table, area_km2=300))


def test_gauge_legend_is_ordered_like_the_curves(daily_table):
    chart = plot_totals(build_gauge_table(daily_table, [1, 1.01, 0.99]))
    assert [line.label for line in chart.legend] == ["g1", "g0", "g2"]


def test_most_deviant_gauges_have_distinct_colors(daily_table):
    chart = plot_totals(build_gauge_table(daily_table, [*np.linspace(0.99, 1.01, 28), 0.8, 1.2]))
    assert len(chart.panels[1].marks) == 30
    assert len({line.color for line in chart.legend}) == len(chart.legend) == 11
    assert (chart.legend[0].label, chart.legend[-2].label) == ("g29", "g28")


def test_gauges_without_flow_have_no_runoff_panel(daily_table):
    [panel] = plot_totals(build_gauge_table(daily_table, [0.9, 1.1]).drop(columns="flow_m3s")).panels
    assert len(panel.marks) == 2


def test_check_page_without_flow_has_no_empty_chart(daily_table):
    checked = floodfan.check(daily_table.drop(columns="flow_m3s"), area_km2=300)
    assert render_check_page(checked).count("<svg") == 1


def test_segment_labels_do_not_overlap():
    step_counts = 390, 30, 980  # the second and third segments start 2% of the axis apart
    times = np.concatenate(
        [pd.date_range(f"{2001 + index}-06-01", periods=count, freq="h") for index, count in enumerate(step_counts)]
    )
    table = pd.DataFrame({"time": times, "rain_mm": np.arange(len(times)) % 2, "pet_mm": 0.1, "flow_m3s": 20.0})
    chart = plot_record(floodfan.read_basin(table, area_km2=300))
    layout = compute_layout(chart).panels[-1]
    axis = layout.panel.x_axis
    positions, labels = zip(*axis.ticks, strict=True)
    min_distance = layout.box.width * np.diff(positions).min() / np.ptp(axis.compute_limits())
    assert min_distance > estimate_text_width(labels[0], chart.tick_font_size)
