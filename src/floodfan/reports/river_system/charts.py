"""The small charts of a system's stations, as data, and their geometry in SVG."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.pool import PoolForecast
from floodfan.reports.drawing.svg import format_band_path, format_path
from floodfan.reports.drawing.ticks import compute_number_ticks
from floodfan.reports.figures.forecast import FAN_PERCENTS, Limit, list_flow_limits, list_stage_limits
from floodfan.reports.figures.pool import LIMIT_COLORS, convert_storage
from floodfan.reports.formatting import describe_short_time
from floodfan.reports.river_system.bulletin import list_rain_scenarios
from floodfan.reports.summaries.reservoir_forecast import describe_limit
from floodfan.utils.formatting import to_display_time
from floodfan.utils.messages import Message
from floodfan.verification.scores import compute_sorted_quantiles

_MIN_PAST_STEP_COUNT = 6
_MAX_LIMIT_DISTANCE = 2  # in ranges of the data; a more distant limit would flatten it
_NEAR_LIMIT_DISTANCE = 0.3  # for a chart that shows a limit already
_MIN_LEVEL_RANGE_M = 0.2

# The plot area within a view box of 360 by 190.
_LEFT = 46
_RIGHT = 346
_TOP = 6
_BOTTOM = 170
_LABEL_HEIGHT = 11
_BAR_WIDTH = 12


class FanChart(NamedTuple):
    """The fan starts at the last of `past_times`, where it may be NaN."""

    axis_label: Message
    step_h: float
    past_times: pd.DatetimeIndex
    observed: np.ndarray
    times: pd.DatetimeIndex
    quantiles: np.ndarray  # (time, 5), at `FAN_PERCENTS`
    other_medians: list[np.ndarray]  # of the other rain scenarios
    limits: list[Limit]
    is_flow: bool
    release_m3s: np.ndarray | None = None  # the median at `times`


def build_fan_charts(forecast: IssuedForecast) -> Iterator[FanChart]:
    """Yield a reservoir's pool and then its inflow, or a river's level or else its flow."""
    history = forecast.history
    scenarios = list_rain_scenarios(forecast)
    rows = slice(-max(len(forecast.members) // 2, _MIN_PAST_STEP_COUNT) - 1, None)

    def build_chart(
        code: str, observed: np.ndarray, members: Sequence[np.ndarray], limits: list[Limit], start: float
    ) -> FanChart:
        quantiles, *others = (
            np.insert(compute_sorted_quantiles(np.sort(values), FAN_PERCENTS), 0, start, axis=0) for values in members
        )
        return FanChart(
            axis_label=Message(code),
            step_h=history.step_h,
            past_times=history.times[rows],
            observed=observed[rows],
            times=forecast.members.index.insert(0, forecast.issued),
            quantiles=quantiles,
            other_medians=[values[:, FAN_PERCENTS.index(50)] for values in others],
            limits=limits,
            is_flow=code.endswith("flow_axis"),
        )

    step_count = len(forecast.members)
    if pool := forecast.pool:
        code = "reservoirs.level_axis" if pool.reservoir.curve else "reservoirs.storage_axis"
        members = [convert_storage(pool, s.pool.lanes.storage_m3[-step_count:]) for s in scenarios if s.pool]
        start = float(convert_storage(pool, pool.initial_storage_m3))
        observed = convert_storage(pool, history.storage_m3)
        yield build_chart(code, observed, members, list_pool_limits(pool), start)
    elif forecast.levels and (forecast.stages.empty or forecast.stages.by_level.any()):
        members = [scenario.levels.members.to_numpy() for scenario in scenarios if scenario.levels]
        limits = list(list_stage_limits(forecast, by_level=True))
        yield build_chart("figures.level_axis", history.level_m, members, limits, forecast.levels.current_level_m)
        return
    code = "figures.inflow_axis" if history.has_pool else "figures.flow_axis"
    members = [scenario.members.to_numpy() for scenario in scenarios]
    limits = list(list_stage_limits(forecast, by_level=False) if pool else list_flow_limits(forecast))
    chart = build_chart(code, history.flow_m3s, members, limits, history.flow_m3s[-1])
    if pool:
        release_m3s = np.append(history.release_m3s[-1], np.median(pool.lanes.release_m3s[-step_count:], axis=1))
        chart = chart._replace(axis_label=Message("system_reports.flows_axis"), release_m3s=release_m3s)
    yield chart


def list_pool_limits(pool: PoolForecast) -> list[Limit]:
    return [
        Limit(float(convert_storage(pool, storage_m3)), describe_limit(pool, name), LIMIT_COLORS[name], True)
        for name, storage_m3 in pool.limits.storage_m3.items()
    ]


class ChartGeometry(NamedTuple):
    """SVG path data and label coordinates."""

    bands: list[str]
    median: str
    observed: str
    release: str
    other_medians: list[tuple[str, float]]  # with the y of its end
    limits: list[tuple[float, float, Limit]]  # the y of the line and of its label
    distant_limit: Limit | None  # the lowest, if all are above the chart
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, Message]]  # the start, the issue time and the end


def compute_geometry(chart: FanChart) -> ChartGeometry:
    low, high = compute_value_range(chart)
    first_time, issue_time, last_time = chart.past_times[0], chart.times[0], chart.times[-1]

    def to_x(times: pd.DatetimeIndex) -> np.ndarray:
        return _LEFT + (_RIGHT - _LEFT) * np.asarray((times - first_time) / (last_time - first_time))

    def to_y(values: np.ndarray | float) -> np.ndarray:
        return _BOTTOM - (_BOTTOM - _TOP) * (np.asarray(values) - low) / (high - low)

    x = to_x(chart.times)
    q05, q25, q50, q75, q95 = to_y(chart.quantiles).T
    limits = []
    label_y = np.inf
    for limit in sorted(chart.limits, key=lambda limit: limit.value):
        if low <= limit.value <= high:
            label_y = min(float(to_y(limit.value)) - 2, label_y - _LABEL_HEIGHT)
            limits.append((float(to_y(limit.value)), label_y, limit))
    distant_limits = [] if limits else [limit for limit in chart.limits if limit.value > high]
    ticks = compute_number_ticks(low, high, 5)
    tick_times = pd.DatetimeIndex([first_time, issue_time, last_time])
    return ChartGeometry(
        bands=[format_band_path(x, q05, q95, _BAR_WIDTH), format_band_path(x, q25, q75, _BAR_WIDTH)],
        median=format_path(x, q50),
        observed=format_path(to_x(chart.past_times), to_y(chart.observed)),
        release="" if chart.release_m3s is None else format_path(x, to_y(chart.release_m3s)),
        other_medians=[(format_path(x, to_y(values)), float(to_y(values[-1]))) for values in chart.other_medians],
        limits=limits,
        distant_limit=min(distant_limits, key=lambda limit: limit.value, default=None),
        y_ticks=[(float(to_y(tick)), f"{tick:,.6g}") for tick in ticks],
        x_ticks=[
            (tick_x, describe_short_time(to_display_time(time, chart.step_h)))
            for tick_x, time in zip(to_x(tick_times), tick_times, strict=True)
        ],
    )


def compute_value_range(chart: FanChart) -> tuple[float, float]:
    release_m3s = np.empty(0) if chart.release_m3s is None else chart.release_m3s
    values = np.concatenate([chart.observed, chart.quantiles.ravel(), *chart.other_medians, release_m3s])
    return extend_value_range(values, [limit.value for limit in chart.limits], is_flow=chart.is_flow)


def extend_value_range(values: np.ndarray, limits: Sequence[float], *, is_flow: bool) -> tuple[float, float]:
    """Return the range of `values`, extended to the next of `limits` if that is near. A flow's starts at 0."""
    low = 0.0 if is_flow else float(np.nanmin(values))
    high = max(float(np.nanmax(values)), low + _MIN_LEVEL_RANGE_M)
    next_limit = min((limit for limit in limits if limit > high), default=np.inf)
    has_limit = any(low <= limit <= high for limit in limits)
    if next_limit < high + (_NEAR_LIMIT_DISTANCE if has_limit else _MAX_LIMIT_DISTANCE) * (high - low):
        high = next_limit
    return low - (0 if is_flow else 0.04 * (high - low)), high + 0.1 * (high - low)
