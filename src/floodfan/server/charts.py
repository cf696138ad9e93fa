"""Time charts as geometry, for the macro `time_chart` of charts.html.

Coordinates are percents of the plot area, so that a chart fills any width while its text keeps its size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from floodfan.reports.drawing.svg import format_band_path, format_path
from floodfan.reports.drawing.ticks import compute_number_ticks
from floodfan.reports.river_system.charts import extend_value_range
from floodfan.server.pages import add_template_function, format_time, format_value, render_message
from floodfan.workspace.station_forecasts import Fan, LimitLine, StationForecast, Values

_TICK_STEPS_H = 1, 2, 3, 6, 12, 24, 48, 96, 168, 336, 720, 2160, 4380, 8760, 43800
_MAX_TIME_TICK_COUNT = 8
_MIN_LABEL_DISTANCE = 5.5  # between two limits' labels
_MAX_READOUT_COUNT = 400
_MIN_RAIN_RANGE_MM = 5
_BAND_BAR_WIDTH = 20


class Line(NamedTuple):
    label: str
    style: str  # a class of charts.css: observed, median, earlier, adjusted, or series-1 to series-7
    times: Sequence[datetime]
    values: Values
    is_listed: bool = True  # in the legend and the readout


class Band(NamedTuple):
    label: str
    style: str  # outer, inner, or series-1 to series-7
    times: Sequence[datetime]
    low: Values
    high: Values


class Marker(NamedTuple):
    """A value to point out. It does not widen the range, so one beyond that is drawn at the edge."""

    label: str
    symbol: str
    time: datetime
    value: float


class RainBars(NamedTuple):
    label: str
    style: str  # rain, rain-median or rain-high
    times: Sequence[datetime]
    values_mm: Values


@dataclass(kw_only=True)
class TimeChart:
    label: str  # of its values, with their unit
    quantity: str  # as in `format_value`
    step_h: float
    lines: list[Line]
    bands: list[Band] = field(default_factory=list)
    limits: Sequence[LimitLine] = ()
    markers: list[Marker] = field(default_factory=list)
    rain: list[RainBars] = field(default_factory=list)
    issued: datetime | None = None


def build_fan_chart(forecast: StationForecast, fan: Fan) -> TimeChart:
    """Return the rain, the observations, the intervals, the median and the limits. Callers may append to it."""
    q05, q25, median, q75, q95 = fan.quantiles
    times = forecast.times
    return TimeChart(
        label=str(fan.label),
        quantity=fan.quantity,
        step_h=forecast.summary.step_h,
        lines=[
            Line(render_message("console.observed"), "observed", forecast.past_times, fan.observed),
            Line(render_message("console.median"), "median", times, median),
        ],
        bands=[
            Band(render_message("console.interval", percent=90), "outer", times, q05, q95),
            Band(render_message("console.interval", percent=50), "inner", times, q25, q75),
        ],
        limits=fan.limits,
        rain=[
            RainBars(render_message("console.rain_high"), "rain-high", times[1:], forecast.rain_mm[1]),
            RainBars(render_message("console.rain_median"), "rain-median", times[1:], forecast.rain_mm[0]),
            RainBars(render_message("console.rain_observed"), "rain", forecast.past_times, forecast.past_rain_mm),
        ],
        issued=forecast.summary.issued,
    )


@add_template_function
class ChartGeometry:
    def __init__(self, chart: TimeChart) -> None:
        self.chart = chart
        self.times = sorted({time for line in chart.lines for time in line.times})
        self._span = max(self.times[-1] - self.times[0], timedelta(hours=chart.step_h))
        series = [*(line.values for line in chart.lines), *(band.low + band.high for band in chart.bands)]
        values = np.concatenate([np.array(values, float) for values in series])
        limits = [limit.value for limit in chart.limits]
        values = values if np.isfinite(values).any() else np.zeros(1)
        self._low, self._high = extend_value_range(values, limits, is_flow=chart.quantity.endswith("_m3s"))
        rain_mm = (value or 0 for bars in chart.rain for value in bars.values_mm)
        self.max_rain_mm = math.ceil(max(_MIN_RAIN_RANGE_MM, *rain_mm, 0))

    def to_x(self, time: datetime) -> float:
        return round(100 * ((time - self.times[0]) / self._span), 2)

    def to_y(self, value: float) -> float:
        return round(min(max(100 * (self._high - value) / (self._high - self._low), 0), 100), 2)

    def format_line(self, times: Sequence[datetime], values: Values) -> str:
        """Return path data within a view box of 1000 by 1000."""
        return format_path(*self._to_view_box(times, values))

    def format_band(self, band: Band) -> str:
        x, (low, high) = self._to_view_box(band.times, [band.low, band.high])
        return format_band_path(x, low, high, _BAND_BAR_WIDTH)

    def _to_view_box(self, times: Sequence[datetime], values: Values | list[Values]) -> tuple[np.ndarray, np.ndarray]:
        y = 1000 * (self._high - np.array(values, float)) / (self._high - self._low)
        return 10 * np.array(list(map(self.to_x, times))), y

    def format_bars(self, bars: RainBars) -> str:
        """A bar hangs from the top, over the step that ends at its time. A day's is centred on its label."""
        width = 1000 * (timedelta(hours=self.chart.step_h) / self._span)
        offset = width * (0.45 if self.chart.step_h == 24 else 0.95)
        width *= 0.9
        return "".join(
            f"M{10 * self.to_x(time) - offset:.1f} 0h{width:.2f}v{1000 * value / self.max_rain_mm:.0f}h{-width:.2f}z"
            for time, value in zip(bars.times, bars.values_mm, strict=True)
            if value
        )

    def list_value_ticks(self) -> list[tuple[float, str]]:
        ticks = compute_number_ticks(self._low, self._high, 6)
        return [(self.to_y(tick), f"{tick:,.6g}") for tick in ticks]

    def list_time_ticks(self) -> Iterator[tuple[float, str, str]]:
        """Yield the x, the date and the time of day of round times."""
        span_h = self._span / timedelta(hours=1)
        tick_h = next(
            (h for h in _TICK_STEPS_H if span_h / h <= _MAX_TIME_TICK_COUNT and h >= self.chart.step_h), span_h
        )
        time = self.times[0].replace(hour=0, minute=0, second=0)
        while time <= self.times[-1]:
            if time >= self.times[0]:
                day = f"{time:%Y-%m}" if tick_h >= 720 else format_time(time.date())
                yield self.to_x(time), day, f"{time:%H:%M}" if tick_h < 24 else ""
            time += timedelta(hours=tick_h)

    def list_limits(self) -> Iterator[tuple[float, float, LimitLine]]:
        """Yield the y of each limit in the range, and that of its label, which overlaps no other."""
        label_y = math.inf
        for limit in sorted(self.chart.limits, key=lambda limit: limit.value):
            if self._low <= limit.value <= self._high:
                label_y = min(self.to_y(limit.value), label_y - _MIN_LABEL_DISTANCE)
                yield self.to_y(limit.value), label_y, limit

    def find_limit_above(self) -> LimitLine | None:
        above = (limit for limit in self.chart.limits if limit.value > self._high)
        return min(above, key=lambda limit: limit.value, default=None)

    def list_readouts(self) -> list[tuple[float, str]]:
        """Return the x of each time, and the text that states its values."""
        chart = self.chart
        parts: dict[datetime, list[str]] = {
            time: [format_time(time, chart.step_h)]
            for time in self.times[:: math.ceil(len(self.times) / _MAX_READOUT_COUNT)]
        }
        for line in (line for line in chart.lines if line.is_listed):
            for time, value in zip(line.times, line.values, strict=True):
                if time in parts and value is not None:
                    parts[time].append(f"{line.label} {format_value(value, chart.quantity)}")
        for band in chart.bands[:1]:
            for time, low, high in zip(band.times, band.low, band.high, strict=True):
                if time in parts and low != high:
                    interval = "–".join(format_value(value, chart.quantity) for value in (low, high))
                    parts[time].append(f"{band.label} {interval}")
        for bars in reversed(chart.rain):
            for time, value in zip(bars.times, bars.values_mm, strict=True):
                if time in parts and value:
                    parts[time].append(f"{bars.label} {value:.1f} mm")
        return [(self.to_x(time), " · ".join(texts)) for time, texts in parts.items()]
