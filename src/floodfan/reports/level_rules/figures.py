"""Figures of levels forecast by rules, against the class limits."""

import math

import numpy as np

from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.level_rules.forecast import RuleForecast
from floodfan.reports.drawing.chart import Axis, Chart, Panel
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    RAIN_COLOR,
    TEXT_COLOR,
)
from floodfan.reports.figures.hydrographs import (
    OBSERVED_STYLE,
    build_hydrograph_chart,
    create_hydrograph_panels,
    draw_rain_bars,
    hang_rain,
)
from floodfan.reports.level_rules.colors import find_class_stages, get_class_colors
from floodfan.reports.level_rules.sentences import RuleFormatter
from floodfan.utils.messages import Message, get_language
from floodfan.verification.scores import compute_sorted_quantiles

_MAX_POINT_COUNT = 1500
# The window on each side of the validation peak, and the history before a forecast.
_PEAK_WINDOW_LEAD_TIMES = 10
_MIN_PEAK_WINDOW_STEPS = 45
_HISTORY_LEAD_TIMES = 4
_MIN_HISTORY_STEPS = 20
_VOLUME_UNITS_M3 = {"en": 1e6, "zh": 1e8}  # those of the message axis_volume_unit


def plot_validation(fitted: FittedRules) -> Chart:
    """Plot the hindcast of the whole validation period, and beside it the time around the highest observation."""
    step = fitted.record.step
    hindcast = fitted.validation.hindcast.set_index("valid")[["observed", "q05", "q50", "q95"]].asfreq(step)
    hindcast /= _get_axis_unit_size(fitted)
    if step.days < 1:
        hindcast = hindcast.interpolate(limit=fitted.record.count_steps(days=1), limit_area="inside")
    peak_window = max(_PEAK_WINDOW_LEAD_TIMES * fitted.config.lead_steps, _MIN_PEAK_WINDOW_STEPS) * step
    near_peak = hindcast[abs(hindcast.index - hindcast.observed.idxmax()) <= peak_window]
    # Downsampling to the extremes bounds the size of the drawing, and preserves every peak.
    bins = hindcast.resample(math.ceil(len(hindcast) / _MAX_POINT_COUNT) * step)
    overview = bins.max().assign(q05=bins.q05.min())

    level_axis = Axis(has_grid=True)
    panels = [
        Panel(y_axis=level_axis, title=Message("level_rules.panel_validation")),
        Panel(y_axis=level_axis, title=Message("level_rules.panel_peak")),
    ]
    median_label = str(Message("level_rules.legend_median_ahead", lead_h=fitted.lead_h))
    observed_label = str(Message("figures.observed"))
    interval_label = str(Message("reports.interval_90"))
    for panel, rows in zip(panels, (overview, near_peak), strict=True):
        panel.add_area(rows.index, rows.q05, rows.q95, color=BLUE, opacity=0.2, label=interval_label)
        panel.add_line(rows.index, rows.q50, color=BLUE, width=0.9, label=median_label)
        panel.add_line(rows.index, rows.observed, color=TEXT_COLOR, width=0.9, label=observed_label)
    _draw_class_limits(panels, fitted)
    return Chart([panels], 3.6, width_ratios=(3, 2), legend=panels[0].list_labelled_marks())


def plot_level_fan(forecast: RuleForecast) -> Chart:
    """Plot the recent rain and levels, and the forecast's intervals at the end of the lead time."""
    history_steps = max(_HISTORY_LEAD_TIMES * forecast.rules.config.lead_steps, _MIN_HISTORY_STEPS)
    history = forecast.history.select_rows(slice(-history_steps, None))
    unit_size = _get_axis_unit_size(forecast.rules)
    rain_panel, panel = create_hydrograph_panels(history.step_h)
    observed_label = str(Message("figures.observed"))
    panel.add_line(history.times, history.level / unit_size, label=observed_label, **OBSERVED_STYLE)

    # Only the end of the lead time is forecast, so no trajectory is drawn.
    row = forecast.table.iloc[0]
    q05, q25, median, q75, q95 = compute_sorted_quantiles(forecast.members / unit_size, (5, 25, 50, 75, 95))
    panel.add_line(row.valid, [q05, q95], opacity=0.25, width=14, label=Message("reports.interval_90"))
    panel.add_line(row.valid, [q25, q75], opacity=0.5, width=14, label=Message("figures.interval_50"))
    panel.add_markers(row.valid, median, "_", marker_size=20, label=Message("figures.median"))
    if not np.isnan(row.observed):
        later_label = str(Message("figures.observed_later"))
        observed = row.observed / unit_size
        panel.add_markers(row.valid, observed, "o", color=TEXT_COLOR, marker_fill="white", label=later_label)
    panel.add_vertical_line(forecast.issued, color=GREY, width=0.8)
    _draw_class_limits([panel], forecast.rules)
    if forecast.rules.record.series.rain_mm.isna().all():
        return Chart([[panel]], 3.6, legend=panel.list_labelled_marks())
    draw_rain_bars(rain_panel, history.times, history.series.rain_mm, history.step_h, color=RAIN_COLOR)
    hang_rain(rain_panel)
    return build_hydrograph_chart(rain_panel, panel, 4.2)


def _get_axis_unit_size(fitted: FittedRules) -> float:
    return _VOLUME_UNITS_M3[get_language()] if fitted.record.target.endswith("_m3") else 1


def _draw_class_limits(panels: list[Panel], fitted: FittedRules) -> None:
    """Label the y axis, and draw the limits that are within half its range of being visible."""
    formatter = RuleFormatter(fitted)
    # A user's own column name may require a font that matplotlib lacks.
    label = formatter.target_name if formatter.has_standard_target else Message("level_rules.axis_generic_target")
    unit_size = _get_axis_unit_size(fitted)
    if unit := Message("level_rules.axis_volume_unit") if unit_size > 1 else formatter.target_unit:
        label = Message("level_rules.axis_with_unit", name=label, unit=unit)
    panels[0].y_axis.label = label
    bottom, top = panels[0].y_axis.compute_limits()
    limits = [limit / unit_size for limit in fitted.config.class_limits]
    for limit, stage, color in zip(limits, find_class_stages(fitted)[1:], get_class_colors(fitted)[1:], strict=True):
        if abs(limit - (top + bottom) / 2) < top - bottom:
            for panel in panels:
                if stage:
                    panel.add_horizontal_line(limit, color=color, width=1.6, dash="--")
                else:
                    panel.add_horizontal_line(limit, color=GREY, width=0.8, dash=":")
            text = f"{limit:.10g}"
            panels[-1].add_text(1, limit, text, relative="x", vertical="center", color=TEXT_COLOR, offset=(3, 0))
