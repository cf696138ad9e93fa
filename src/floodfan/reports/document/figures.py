"""The figures that only the scheme document has: the rating curve, and single floods with a scale for their rain."""

import numpy as np
import pandas as pd

from floodfan.domain.basin_config import BasinConfig, RatingCurve
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    ORANGE,
    RAIN_COLOR,
)
from floodfan.reports.figures.hydrographs import (
    OBSERVED_STYLE,
    build_hydrograph_chart,
    create_hydrograph_panels,
    draw_rain_bars,
    scale_hydrograph_panels,
)
from floodfan.reports.formatting import describe_stage
from floodfan.utils.messages import Message

_MAX_MARKED_POINT_COUNT = 60


def plot_rating(curve: RatingCurve, config: BasinConfig) -> Chart:
    """Plot level against flow, as a bureau draws it, with the warning levels of `config`."""
    panel = Panel(Axis(label=Message("figures.flow_axis")), Axis(label=Message("figures.level_axis"), has_grid=True))
    marker = "." if len(curve.level_m) <= _MAX_MARKED_POINT_COUNT else ""
    panel.add_line(curve.flow_m3s, curve.level_m, color=BLUE, marker=marker)
    for stage, level_m in config.levels_m.items():
        panel.add_horizontal_line(level_m, color=GREY, width=0.8, dash="--")
        label = Message("reports.named_level", stage=describe_stage(stage, by_level=True), level_m=level_m)
        # The curve runs from the lower left to the upper right.
        x, alignment = (0.01, "left") if level_m > np.mean(panel.y_axis.compute_limits()) else (0.99, "right")
        panel.add_text(x, level_m, label, relative="x", horizontal=alignment)
    panel.x_axis.start_at(0)
    return Chart([[panel]], 3)


def plot_single_flood(study: FloodStudy, flood_name: str) -> Chart:
    """Plot the rain, and the observed and simulated flow, of one flood. The lines differ in monochrome print too."""
    steps = study.hydrographs[study.hydrographs.flood == flood_name]
    times = pd.DatetimeIndex(steps.time)
    rain_panel, panel = create_hydrograph_panels(study.step_h)
    draw_rain_bars(rain_panel, times, steps.rain_mm, study.step_h, color=RAIN_COLOR)
    interval = Message("reports.interval_of_predictive", percent=study.settings.band_percent)
    panel.add_area(times, steps.predictive_low, steps.predictive_high, color=BLUE, opacity=0.18, label=interval)
    panel.add_line(times, steps.simulated, color=ORANGE, dash="--", label=Message("figures.simulated"))
    has_markers = len(steps) <= _MAX_MARKED_POINT_COUNT or np.isnan(steps.observed).any()
    style = OBSERVED_STYLE if has_markers else OBSERVED_STYLE | {"marker": ""}
    panel.add_line(times, steps.observed, label=Message("figures.observed"), **style)
    scale_hydrograph_panels(rain_panel, panel)
    return build_hydrograph_chart(rain_panel, panel, 3.3)
