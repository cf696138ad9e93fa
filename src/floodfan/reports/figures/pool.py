"""A reservoir's level fan with its limits, above its inflow and the release of each plan."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.release_policies import ReleasePlan
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    TEXT_COLOR,
)
from floodfan.reports.figures.forecast import FAN_PERCENTS, SCENARIO_COLORS, SCENARIO_LINE_STYLES, Limit, draw_limits
from floodfan.reports.figures.hydrographs import (
    draw_fan,
)
from floodfan.reports.formatting import describe_pool_state
from floodfan.reports.summaries.pool import describe_limit_name, describe_plans, find_unnamed_plan_limit_m3
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles

LIMIT_COLORS = {"flood_limit": "#a88400", "normal": GREY, "design": ORANGE, "check": RED, "crest": TEXT_COLOR}
_MAX_LABEL_LENGTH = 40


def plot_pool(pool: PoolForecast, height_in: float = 5.9) -> Chart:
    """Plot the level, or without a curve the storage, and the flows. Other plans have only their medians."""
    pool_label = Message("reservoirs.level_axis" if pool.reservoir.curve else "reservoirs.storage_axis")
    pool_panel = Panel(y_axis=Axis(label=pool_label, has_grid=True))
    flow_panel = Panel(pool_panel.x_axis, Axis(label=Message("figures.flow_axis"), has_grid=True))
    bounds = pool.inflow.bounds
    styles: list[dict[str, Any]] = [{"color": BLUE, "dash": "-", "width": 1.8}]
    styles += [
        {"color": color, "dash": dash, "width": 1.3} for dash in SCENARIO_LINE_STYLES for color in SCENARIO_COLORS
    ]
    inflow_style = {"color": TEXT_COLOR, "dash": "--", "width": 1, "label": Message("reservoirs.inflow")}
    _draw_flow(
        flow_panel, bounds, pool.inflow.flow_m3s, inflow_style, is_mean=pool.inflow.kind == "means", has_band=True
    )
    for scenario, name, style in zip(pool.scenarios, describe_plans(pool), cycle(styles)):
        _draw_pool(pool_panel, scenario, style, has_fan=scenario is pool and pool.is_ensemble)
        # A plan changes in steps, which a line between the rows would show as ramps.
        is_mean = pool.inflow.kind == "means" or isinstance(scenario.policy, ReleasePlan)
        release_m3s = scenario.lanes.mean_release_m3s if is_mean else scenario.lanes.release_m3s
        style = style | {"label": _shorten_label(name if pool.others else Message("reservoirs.release"))}
        _draw_flow(flow_panel, bounds, release_m3s, style, is_mean=is_mean, has_band=scenario is pool)
    _draw_pool_limits(pool_panel, pool)
    flow_panel.y_axis.start_at(min(pool.table.inflow_m3s.min(), 0))
    flow_panel.x_axis.fit_to_data()
    legend = [*pool_panel.list_labelled_marks(), *flow_panel.list_labelled_marks()]
    return Chart([[pool_panel], [flow_panel]], height_in, height_ratios=(3, 2), legend=legend)


def convert_storage(pool: PoolForecast, storage_m3: Any) -> np.ndarray:
    """Return the values on the pool's axis: levels in m, or storages in 10⁶ m³."""
    return pool.reservoir.storage_to_level(storage_m3) if pool.reservoir.curve else np.divide(storage_m3, 1e6)


def _draw_pool(panel: Panel, pool: PoolForecast, style: dict[str, Any], *, has_fan: bool) -> None:
    times = pool.inflow.bounds
    storage_m3 = pool.lanes.storage_m3
    if pool.inflow.kind == "means":
        storage_m3 = np.insert(storage_m3, 0, pool.initial_storage_m3, axis=0)
    if not pool.is_ensemble:  # its peak may be between two rows
        peak_time = pool.peak_time.iloc[0]
        row = times.searchsorted(peak_time)
        times = times.insert(row, peak_time)
        storage_m3 = np.insert(storage_m3, row, pool.lanes.peak_storage_m3, axis=0)
        panel.add_markers(peak_time, convert_storage(pool, storage_m3[row]), "o", color=style["color"])
    quantiles = convert_storage(pool, compute_sorted_quantiles(np.sort(storage_m3), FAN_PERCENTS))
    if has_fan:
        draw_fan(panel, times, quantiles).label = ""  # the release has the legend's entry in this colour
    else:
        panel.add_line(times, quantiles[:, FAN_PERCENTS.index(50)], **style)


def _draw_flow(
    panel: Panel,
    bounds: pd.DatetimeIndex,
    flow_m3s: np.ndarray,
    style: dict[str, Any],
    *,
    is_mean: bool,
    has_band: bool,
) -> None:
    quantiles = compute_sorted_quantiles(np.sort(flow_m3s), (5, 50, 95))
    low_m3s, median_m3s, high_m3s = (quantiles.repeat(2, axis=0) if is_mean else quantiles).T
    times = bounds.repeat(2)[1:-1] if is_mean else bounds
    if has_band and flow_m3s.shape[1] > 1:
        panel.add_area(times, low_m3s, high_m3s, color=style["color"], opacity=0.12)
    panel.add_line(times, median_m3s, **style)


def _draw_pool_limits(panel: Panel, pool: PoolForecast) -> None:
    reservoir = pool.reservoir

    def build_limit(name: Message, storage_m3: float, color: str, *, is_principal: bool) -> Limit:
        label = Message("reservoirs.limit_label", name=name, value=describe_pool_state(reservoir, storage_m3))
        return Limit(float(convert_storage(pool, storage_m3)), label, color, is_principal)

    limits = []
    next_m3 = pool.limits.storage_m3[pool.limits.chance < 1].drop("normal", errors="ignore").min()
    for name, storage_m3 in pool.limits.storage_m3.items():
        label = describe_limit_name(reservoir, name)
        seasonal_m3 = reservoir.compute_limit_m3(name, pool.inflow.bounds)
        if (seasonal_m3 == storage_m3).all():
            limits.append(build_limit(label, storage_m3, LIMIT_COLORS[name], is_principal=storage_m3 == next_m3))
        else:
            values = convert_storage(pool, seasonal_m3)
            times = pool.inflow.bounds.repeat(2)[1:]
            panel.add_line(times, values.repeat(2)[:-1], dash=":", color=LIMIT_COLORS[name], label=label)
    if (max_storage_m3 := find_unnamed_plan_limit_m3(pool)) is not None:
        name = Message("planning.max_level" if reservoir.curve else "planning.max_storage")
        limits.append(build_limit(name, max_storage_m3, BLUE, is_principal=True))
    if any(scenario.lanes.is_above_curve.any() for scenario in pool.scenarios):
        _, top_m3 = reservoir.get_tabulated_range_m3()
        limits.append(build_limit(Message("reservoirs.curve_top"), top_m3, RED, is_principal=True))
    draw_limits(panel, limits)
    if limits and any(scenario.lanes.is_above_curve.any() for scenario in pool.scenarios):
        panel.add_area(
            [0, 1], limits[-1].value, panel.y_axis.compute_limits()[1], relative="x", color=RED, opacity=0.06
        )


def _shorten_label(name: Message) -> str:
    text = str(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH]}…"
