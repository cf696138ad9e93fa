"""The curves of critical rainfall against soil wetness."""

from collections.abc import Sequence
from itertools import cycle

from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy
from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    SMALL_FONT_SIZE,
    TEXT_COLOR,
)
from floodfan.reports.formatting import describe_duration
from floodfan.reports.summaries.critical_rainfall import describe_threshold, split_by_threshold
from floodfan.utils.messages import Message

_ROW_HEIGHT_IN = 2.7
_COLORS = RED, ORANGE, GREY, BLUE, TEXT_COLOR
_MARKERS = "os^Dvx"  # distinguish the curves in a monochrome print


def plot_critical_rainfall(study: CriticalRainfallStudy, threshold_indices: Sequence[int] | None = None) -> Chart:
    """Return a row of panels for each threshold, by default all, with a panel for each probability."""
    indices = range(len(study.thresholds)) if threshold_indices is None else threshold_indices
    tables = split_by_threshold(study.table, study.thresholds)
    wetness_axis = Axis(label=Message("critical_rainfall.heading_wetness"), format_tick="{:g}%".format, has_grid=True)
    panel_rows = []
    for index in indices:
        threshold = Message("critical_rainfall.panel_threshold", threshold=describe_threshold(study.thresholds[index]))
        rain_axis = Axis(label=Message("critical_rainfall.rain_axis"), has_grid=True)
        panels: list[Panel] = []
        for probability, rows in tables[index].groupby("chance"):
            title = Message("critical_rainfall.panel", probability=probability)
            panel = Panel(
                wetness_axis, rain_axis, title=title if panels else f"{threshold}\n{title}", is_title_left=True
            )
            for (duration_h, curve), color, marker in zip(rows.groupby("duration_h"), cycle(_COLORS), cycle(_MARKERS)):
                label = describe_duration(duration_h)
                panel.add_line(curve.wetness_percent, curve.rain_mm, color=color, marker=marker, label=label)
            panels.append(panel)
        rain_axis.start_at(0)
        panel_rows.append(panels)
    legend = panel_rows[0][0].list_labelled_marks()
    return Chart(panel_rows, _ROW_HEIGHT_IN * len(indices), legend=legend, tick_font_size=SMALL_FONT_SIZE)
