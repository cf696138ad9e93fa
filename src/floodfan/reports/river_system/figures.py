"""The charts of a river system: its diagram, its stations' fans, and their scores."""

from itertools import cycle, product
from typing import Any

import pandas as pd

from floodfan.forecasting.system_forecast import IssuedSystemForecast
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.reports.drawing.chart import Axis, Chart, Panel, split_into_rows
from floodfan.reports.drawing.style import BLUE, FONT_SIZE, RED, TEXT_COLOR, estimate_text_width
from floodfan.reports.figures.diagnostics import plot_score_curves
from floodfan.reports.figures.forecast import SCENARIO_COLORS, SCENARIO_LINE_STYLES, draw_limits
from floodfan.reports.figures.hydrographs import OBSERVED_STYLE, draw_fan, draw_median
from floodfan.reports.river_system.bulletin import build_system_bulletin
from floodfan.reports.river_system.charts import FanChart, build_fan_charts, compute_value_range
from floodfan.reports.river_system.diagram import RiverDiagram
from floodfan.reports.river_system.summaries import build_score_table
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_MAX_PANEL_COUNT = 8
_MAX_NAME_LENGTH = 28
_ROW_HEIGHT_IN = 0.42
_FILL_COLORS = {
    "blue": BLUE,
    "yellow": "#ffd92e",
    "orange": "#f58a1f",
    "red": RED,
    "plain": "white",
    "doubt": "#fff4e0",
}


def _shorten_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}…"


def plot_diagram(diagram: RiverDiagram) -> Chart:
    """Plot a row for each station. Water flows down the figure."""
    row_count = len(diagram.rows)
    axes = (Axis(limits=limits, is_visible=False) for limits in ((-0.5, 28), (row_count - 0.5, -0.5)))
    panel = Panel(*axes, title=diagram.name, is_title_left=True)
    points = {row.station: (row.lane, index) for index, row in enumerate(diagram.rows)}
    for index, row in enumerate(diagram.rows):
        label = diagram.labels[row.station]
        if row.leaving and row.downstream is not None:
            lane = row.leaving.end_lane
            style: dict[str, Any] = {"color": RED, "dash": "--"} if label.is_outflow_uncertain else {"color": BLUE}
            panel.add_line([row.lane, lane, lane], [index, index + 0.6, points[row.downstream][1]], width=1.5, **style)
        if row.arriving is not None:
            panel.add_markers(row.lane, index - 0.36, "v", marker_size=5)
        marker = "^" if label.is_reservoir else "o"
        fill = _FILL_COLORS[label.color]
        panel.add_markers(row.lane, index, marker, marker_size=11, marker_fill=fill, color=TEXT_COLOR)
        x = diagram.lane_count - 0.3
        name = _shorten_name(row.station)
        panel.add_text(x, index, name, vertical="center", size=FONT_SIZE)
        text = " · ".join(map(str, filter(None, (label.badge, *label.flags, label.text))))
        offset = estimate_text_width(f"{name}    ", FONT_SIZE), 0
        panel.add_text(x, index, text, vertical="center", color=RED if label.flags else TEXT_COLOR, offset=offset)
    return Chart([[panel]], _ROW_HEIGHT_IN * (row_count + 2))


def plot_station_fans(forecast: IssuedSystemForecast) -> Chart:
    """Plot the most dangerous stations, each with its pool, level or flow."""
    bulletin = build_system_bulletin(forecast)
    stations = bulletin.stations[:_MAX_PANEL_COUNT]
    panels = [_plot_fan(next(build_fan_charts(station.forecast)), bulletin.scenario_names) for station in stations]
    for panel, station in zip(panels, stations, strict=True):
        panel.title = " · ".join(map(str, (_shorten_name(station.name), station.badge, *station.flags)))
        panel.title_color = RED if station.flags else TEXT_COLOR
    count = len(bulletin.stations)
    title_code = "system_reports.fans_of_some" if count > len(stations) else "reports.value"
    title_message = Message(title_code, value=forecast.topology.name, shown_count=len(stations), count=count)
    rows = split_into_rows(panels, 2)
    return Chart(rows, 2.6 * len(rows) + 0.5, title=title_message, legend=panels[0].list_labelled_marks())


def _plot_fan(chart: FanChart, scenario_names: list[Message]) -> Panel:
    low, high = compute_value_range(chart)
    panel = Panel(y_axis=Axis(label=chart.axis_label, limits=(low, high), has_grid=True), is_title_left=True)
    draw_fan(panel, chart.times, chart.quantiles)
    panel.add_line(chart.past_times, chart.observed, label=Message("figures.observed"), **OBSERVED_STYLE)
    for medians, name, color in zip(chart.other_medians, scenario_names[1:], cycle(SCENARIO_COLORS), strict=False):
        draw_median(panel, chart.times, medians, color=color, width=1.2, label=str(name))
    draw_limits(panel, [limit for limit in chart.limits if low <= limit.value <= high])
    return panel


def plot_holdout_scores(system: FittedSystem) -> Chart:
    scores = build_score_table(system)
    if scores.empty:
        raise InputError(Message("system_reports.no_scores", name=system.topology.name))
    return plot_station_scores(scores[scores.rain == "unknown"], system.topology.name)


def plot_station_scores(scores: pd.DataFrame, title: str = "") -> Chart:
    """Plot each station's CRPS and coverage by lead time, over all cases. `scores` has one assumption of rain."""
    groups = scores[(scores.subset == "all") & (scores.cases > 0)].groupby("station", sort=False)
    styles = cycle(product(SCENARIO_LINE_STYLES, SCENARIO_COLORS))
    curves = [
        (rows, {"color": color, "dash": dash, "label": _shorten_name(str(station))})
        for (station, rows), (dash, color) in zip(groups, styles, strict=False)
    ]
    return plot_score_curves(curves, title)
