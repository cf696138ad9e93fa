"""The fan of a forecast that is read from an archive, drawn from its stored quantiles."""

from itertools import cycle

import pandas as pd

from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.style import (
    SERIES_COLORS,
)
from floodfan.reports.figures.hydrographs import (
    draw_fan,
)
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_FAN_COLUMNS = ["q05", "q25", "q50", "q75", "q95"]


def plot_stored_flow(forecast: StoredForecast) -> Chart:
    return _plot_quantiles(forecast.table, Message("figures.flow_axis"))


def plot_stored_level(forecast: StoredForecast) -> Chart:
    if forecast.level_table is None:
        raise InputError(Message("figures.no_levels"))
    return _plot_quantiles(forecast.level_table, Message("figures.level_axis"))


def _plot_quantiles(table: pd.DataFrame, axis_label: Message) -> Chart:
    """Draw a fan if `table` has the default quantiles, and otherwise a line for each of its own."""
    panel = Panel(y_axis=Axis(label=axis_label, has_grid=True))
    times = pd.DatetimeIndex(table.valid)
    if set(_FAN_COLUMNS) <= set(table.columns):
        draw_fan(panel, times, table[_FAN_COLUMNS].to_numpy())
    else:
        for (column, values), color in zip(table.filter(regex="^q").items(), cycle(SERIES_COLORS)):
            panel.add_line(times, values, color=color, marker=".", label=f"{float(column[1:]):g}%")
    return Chart([[panel]], 3.8, legend=panel.list_labelled_marks())
