"""A forecast's fan of flow or level, with its other scenarios and the station's warning stages."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from floodfan.domain.rating import flow_to_level, select_curve
from floodfan.domain.suspect_values import REJECTION_PROBABILITY
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.reports.drawing.chart import Axis, Chart, Line, Panel
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    ORANGE,
    RAIN_COLOR,
    RED,
    TEXT_COLOR,
)
from floodfan.reports.figures.hydrographs import (
    OBSERVED_STYLE,
    build_hydrograph_chart,
    create_hydrograph_panels,
    draw_fan,
    draw_median,
    draw_rain_bars,
    scale_hydrograph_panels,
)
from floodfan.reports.formatting import describe_stage, format_decimal
from floodfan.reports.summaries.forecast import describe_scenarios
from floodfan.utils.errors import InputError
from floodfan.utils.formatting import format_flow
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles

_STAGE_LINE_COLORS = {"near_warning": BLUE, "warning": "#a88400", "guaranteed": ORANGE, "record": RED}
# None of these is a warning colour. The line styles distinguish up to 24 scenarios.
SCENARIO_COLORS = "#1b8a5a", "#8e44ad", "#7b4b2a", "#d6479a", "#12a3b4", "#5c6b12"
SCENARIO_LINE_STYLES = "-", "--", "-.", ":"
FAN_PERCENTS = 5, 25, 50, 75, 95
_HISTORY_OVER_HORIZON = 1.5
_MIN_HISTORY_STEP_COUNT = 14
_NEAR_LIMIT_FRACTION = 0.5  # of the data's range: the axis extends this far for any limit
_PRINCIPAL_LIMIT_FRACTION = 3  # and this far for a principal one
_LABEL_HEIGHT_FRACTION = 0.08
_LABEL_WIDTH_FRACTION = 0.27
_REJECTED_STYLE: dict[str, Any] = {"marker": "X", "marker_size": 7, "color": RED}


class Limit(NamedTuple):
    """A level or flow to mark by a horizontal line."""

    value: float
    label: Message
    color: str
    is_principal: bool  # if it is too high to draw, its label is still shown


def plot_bulletin_fan(forecast: IssuedForecast) -> Chart:
    """Plot the level, unless there is none or all warning stages are flows."""
    stages = forecast.stages
    if forecast.levels and (stages.empty or stages.by_level.any()):
        return plot_level_fan(forecast, height_in=3.1)
    return plot_flow_fan(forecast, height_in=3.6)


def plot_flow_fan(forecast: IssuedForecast, height_in: float = 5) -> Chart:
    history = forecast.history
    past_rows = select_past_rows(forecast)
    past_times = history.times[past_rows]
    rain_panel, panel = create_hydrograph_panels(history.step_h)
    _draw_rain(rain_panel, forecast)
    median = _draw_members(panel, forecast, forecast.members, history.flow_m3s[-1])
    panel.add_line(
        past_times.append(forecast.members.index),
        np.append(forecast.simulated_m3s[past_rows], np.median(forecast.uncorrected, axis=1)),
        color=GREY,
        dash="--",
        width=1,
        label=Message("figures.uncorrected"),
    )
    if not np.isnan(history.flow_m3s[past_rows]).all():
        label = Message("figures.from_level" if forecast.is_flow_rated else "figures.observed")
        panel.add_line(past_times, history.flow_m3s[past_rows], label=label, **OBSERVED_STYLE)
    if history.inflows:
        inflow_m3s = history.upstream_m3s[past_rows].sum(axis=1)
        panel.add_line(past_times, inflow_m3s, color=ORANGE, width=0.8, label=Message("figures.inflow"))
    _draw_upstream_members(panel, forecast)
    if history.has_pool:
        panel.y_axis.label = Message("figures.inflow_axis")
    _draw_later_observations(panel, forecast.table)
    _mark_rejected_values(panel, forecast, forecast.recorded.flow_m3s, history.flow_m3s, format_flow)
    _draw_scenarios(panel, forecast, median, lambda other: other.members)
    rain_panel.add_vertical_line(forecast.issued, color=GREY, width=0.8)
    scale_hydrograph_panels(rain_panel, panel)
    draw_limits(panel, list(list_flow_limits(forecast)))
    return build_hydrograph_chart(rain_panel, panel, height_in)


def plot_level_fan(forecast: IssuedForecast, height_in: float = 3.8) -> Chart:
    levels = forecast.levels
    if levels is None or forecast.level_table is None:
        raise InputError(Message("figures.no_levels"))
    panel = Panel(y_axis=Axis(label=Message("figures.level_axis"), has_grid=True))
    median = _draw_members(panel, forecast, levels.members, levels.current_level_m)
    _draw_past_levels(panel, forecast)
    _draw_later_observations(panel, forecast.level_table)
    scenarios = (forecast, *forecast.others)
    max_level_m = max(np.quantile(_get_level_members(scenario), 0.95, axis=1).max() for scenario in scenarios)
    if max_level_m > levels.max_rated_level_m:
        style: dict[str, Any] = {"color": GREY, "opacity": 0.1, "label": Message("figures.beyond_rating")}
        panel.add_area([0, 1], levels.max_rated_level_m, max_level_m, relative="x", **style)
    _mark_rejected_levels(panel, forecast)
    _draw_scenarios(panel, forecast, median, _get_level_members)
    draw_limits(panel, list(list_stage_limits(forecast, by_level=True)))
    return Chart([[panel]], height_in, legend=panel.list_labelled_marks())


def _get_level_members(forecast: IssuedForecast) -> pd.DataFrame:
    assert forecast.levels  # all scenarios of a forecast share its rating
    return forecast.levels.members


def select_past_rows(forecast: IssuedForecast) -> slice:
    return slice(-max(round(_HISTORY_OVER_HORIZON * len(forecast.members)), _MIN_HISTORY_STEP_COUNT), None)


def _draw_rain(panel: Panel, forecast: IssuedForecast) -> None:
    history = forecast.history
    past_rows = select_past_rows(forecast)
    times = forecast.members.index
    label = Message("figures.observed_rain")
    draw_rain_bars(
        panel, history.times[past_rows], history.rain_mm[past_rows], history.step_h, color=RAIN_COLOR, label=label
    )
    is_uncertain = forecast.rain in ("unknown", "ensemble")
    if forecast.rain != "none":
        label = Message("figures.mean_future_rain" if is_uncertain else "figures.assumed_rain")
        draw_rain_bars(
            panel, times, forecast.rain_mm.mean(axis=1), history.step_h, color=ORANGE, opacity=0.75, label=label
        )
    if is_uncertain:
        high_mm = np.quantile(forecast.rain_mm, 0.95, axis=1)
        label = Message("figures.high_future_rain")
        draw_rain_bars(panel, times, high_mm, history.step_h, color=ORANGE, opacity=0.25, label=label)
    _mark_rejected_rain(panel, forecast)
    panel.legend = panel.list_labelled_marks()


def _draw_past_levels(panel: Panel, forecast: IssuedForecast) -> None:
    """Draw the observed levels, or if there are none, those that the configured rating gives for the flows."""
    history = forecast.history
    past_rows = select_past_rows(forecast)
    levels_m = history.level_m[past_rows]
    label = Message("figures.observed")
    if np.isnan(levels_m).all() and history.config.rating:
        levels_m = flow_to_level(select_curve(history.config.rating, forecast.issued), history.flow_m3s[past_rows])
        label = Message("figures.from_flow")
    if not np.isnan(levels_m).all():
        panel.add_line(history.times[past_rows], levels_m, label=label, **OBSERVED_STYLE)


def _mark_rejected_values(
    panel: Panel, forecast: IssuedForecast, recorded: np.ndarray, used: np.ndarray, format_value: Callable[[float], str]
) -> None:
    """Mark the `recorded` values that `used` lacks. Both end at the issue time.

    A value beyond the other data is marked at the edge of the panel, so that it does not flatten the hydrograph. The
    latest of those is labelled with its value.
    """
    past_rows = select_past_rows(forecast)
    values = recorded[past_rows]
    is_rejected = ~np.isnan(values) & np.isnan(used[-len(values) :])
    if not is_rejected.any():
        return
    times = forecast.recorded.times[past_rows][is_rejected]
    values = values[is_rejected]
    bottom, top = panel.y_axis.compute_limits()
    is_high = values > top
    is_beyond = is_high | (values < bottom)
    label = Message("suspects.legend_rejected")
    panel.add_markers(times[~is_beyond], values[~is_beyond], label=label, **_REJECTED_STYLE)
    edge_marks = panel.add_markers(times[is_beyond], is_high[is_beyond], relative="y", **_REJECTED_STYLE)
    for index in np.flatnonzero(is_beyond)[-1:]:
        text = f"{format_value(values[index])} {'↑' if is_high[index] else '↓'}"
        style = {"color": RED, "horizontal": "right", "offset": (-4, -14 if is_high[index] else 2)}
        panel.add_text(edge_marks.x[-1], edge_marks.y[-1], text, relative="y", **style)


def _mark_rejected_levels(panel: Panel, forecast: IssuedForecast) -> None:
    """Mark the rejected values of the series that `_draw_past_levels` draws."""
    history = forecast.history
    if np.isnan(forecast.recorded.level_m[select_past_rows(forecast)]).all() and history.config.rating:
        curve = select_curve(history.config.rating, forecast.issued)
        _mark_rejected_values(
            panel, forecast, flow_to_level(curve, forecast.recorded.flow_m3s), history.flow_m3s, format_decimal
        )
    else:
        _mark_rejected_values(panel, forecast, forecast.recorded.level_m, history.level_m, format_decimal)


def _mark_rejected_rain(panel: Panel, forecast: IssuedForecast) -> None:
    """Mark the steps in which the areal rain or a gauge was rejected, on the line from which the bars hang."""
    history = forecast.history
    rejected_times = [
        suspect.time
        for suspect in forecast.assessment.suspect_values
        if suspect.probability > REJECTION_PROBABILITY and suspect.series.startswith("rain_")
    ]
    rejected_times += [
        ruling.time for ruling in forecast.rulings if ruling.action == "reject" and ruling.series.startswith("rain_")
    ]
    times = history.times[select_past_rows(forecast)]
    times = times[times.isin(rejected_times)]
    if len(times):
        centres = times if history.step_h == 24 else times - history.step / 2
        label = Message("suspects.legend_rejected")
        panel.add_markers(centres, 0, label=label, **_REJECTED_STYLE)


def _draw_members(panel: Panel, forecast: IssuedForecast, members: pd.DataFrame, current_value: float) -> Line:
    """Draw the fan of `members`, of shape (time, member). It opens from `current_value`, unless that is NaN.

    Return the median's line.
    """
    quantiles = compute_sorted_quantiles(np.sort(members.to_numpy()), FAN_PERCENTS)
    quantiles = np.vstack([np.full(len(FAN_PERCENTS), current_value), quantiles])
    panel.add_vertical_line(forecast.issued, color=GREY, width=0.8)
    return draw_fan(panel, members.index.insert(0, forecast.issued), quantiles)


def _draw_upstream_members(panel: Panel, forecast: IssuedForecast) -> None:
    """Continue the inflow from upstream with the median and 90% interval of its members, if they differ."""
    history = forecast.history
    system_m3s = forecast.rain_assumption.coupling.inflow_m3s
    members_m3s = forecast.sampled_inflow_m3s
    if system_m3s is not None:
        if members_m3s is None:
            own_m3s = forecast.future_inflow_m3s
            members_m3s = np.reshape(
                history.filled_upstream_m3s[-1, :-1].sum() if own_m3s is None else own_m3s, (-1, 1)
            )
        members_m3s = members_m3s + system_m3s[0, :, : forecast.members.shape[1]]
    if members_m3s is None:
        return
    quantiles = compute_sorted_quantiles(np.sort(members_m3s), (5, 50, 95)).T
    low_m3s, median_m3s, high_m3s = np.insert(quantiles, 0, history.upstream_m3s[-1].sum(), axis=1)
    times = forecast.members.index.insert(0, forecast.issued)
    panel.add_area(times, low_m3s, high_m3s, color=ORANGE, opacity=0.12)
    panel.add_line(times, median_m3s, color=ORANGE, width=0.8)


def _draw_later_observations(panel: Panel, table: pd.DataFrame) -> None:
    if table.observed.notna().any():
        label = Message("figures.observed_later")
        panel.add_markers(table.valid, table.observed, "o", color=TEXT_COLOR, marker_fill="white", label=label)


def _draw_scenarios(
    panel: Panel, forecast: IssuedForecast, median: Line, get_members: Callable[[IssuedForecast], pd.DataFrame]
) -> None:
    """Overlay the median of each other scenario. The forecast's own `median` is renamed, and listed before them."""
    if not forecast.others:
        return
    median.label, *other_names = map(str, describe_scenarios(forecast))
    panel.marks.remove(median)
    panel.marks.append(median)
    styles = product(SCENARIO_LINE_STYLES, SCENARIO_COLORS)
    for other, name, (dash, color) in zip(forecast.others, other_names, styles, strict=False):
        medians = np.append(median.y[0], np.median(get_members(other), axis=1))
        draw_median(panel, median.x, medians, color=color, dash=dash, label=name)


def list_stage_limits(forecast: IssuedForecast, *, by_level: bool) -> Iterator[Limit]:
    values = (forecast.stages.level_m if by_level else forecast.stages.flow_m3s).dropna()
    for stage, value in values.items():
        name = describe_stage(stage, by_level=by_level)
        if by_level:
            label = Message("reports.named_level", stage=name, level_m=value)
        else:
            label = Message("reports.named_flow", stage=name, flow_m3s=value)
        yield Limit(value, label, _STAGE_LINE_COLORS[stage], is_principal=stage == "warning" or value == values.min())


def list_flow_limits(forecast: IssuedForecast) -> Iterator[Limit]:
    """Yield the user's warning flows and thresholds. The default thresholds apply only to a station with no stages."""
    yield from list_stage_limits(forecast, by_level=False)
    for flow_m3s, meaning in forecast.thresholds_m3s.items():
        if not meaning:
            yield Limit(flow_m3s, Message("reports.exact_flow", flow_m3s=flow_m3s), TEXT_COLOR, is_principal=True)
        elif forecast.stages.empty:
            label = Message("reports.default_threshold", flow_m3s=flow_m3s, meaning=meaning)
            yield Limit(flow_m3s, label, GREY, is_principal=False)


def draw_limits(panel: Panel, limits: list[Limit]) -> None:
    """Draw the `limits` that are near the data. A principal one that would flatten the data is named at the top."""
    bottom, top = panel.y_axis.compute_limits()
    drawn_limits = []
    distant_limits = []
    for limit in sorted(limits, key=lambda limit: limit.value):
        max_fraction = _PRINCIPAL_LIMIT_FRACTION if limit.is_principal else _NEAR_LIMIT_FRACTION
        if limit.value < top + max_fraction * (top - bottom):
            drawn_limits.append(limit)
        elif limit.is_principal:
            distant_limits.append(limit)
    if drawn_limits:
        bottom = min(bottom, drawn_limits[0].value - 0.02 * (top - bottom)) if bottom else 0
        top = max(top, drawn_limits[-1].value + _LABEL_HEIGHT_FRACTION * (drawn_limits[-1].value - bottom))
    if distant_limits:
        top += _LABEL_HEIGHT_FRACTION * (top - bottom)
    panel.y_axis.limits = bottom, top
    label_column = 0
    previous_value = -math.inf
    for limit in drawn_limits:
        is_overlapping = limit.value - previous_value < _LABEL_HEIGHT_FRACTION * (top - bottom)
        label_column = (label_column + 1) % 3 if is_overlapping else 0
        previous_value = limit.value
        panel.add_horizontal_line(limit.value, color=limit.color, width=0.9, dash=":")
        x = 0.005 + label_column * _LABEL_WIDTH_FRACTION
        panel.add_text(x, limit.value, limit.label, relative="x", color=limit.color)
    for label_column, limit in enumerate(distant_limits[:3]):
        x = 0.005 + label_column * _LABEL_WIDTH_FRACTION
        panel.add_text(x, 1, f"↑ {limit.label}", relative="xy", vertical="top", color=limit.color)
