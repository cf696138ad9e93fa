"""Figures of rain and flow against time: their shared elements, a record, a holdout test, and its floods."""

import math
from typing import Any

import numpy as np
import pandas as pd

from floodfan.domain.basin import Basin
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation
from floodfan.reports.drawing.chart import Axis, Chart, Line, Panel, split_into_rows
from floodfan.reports.drawing.style import (
    BLUE,
    GREY,
    ORANGE,
    RAIN_COLOR,
    RED,
    SERIES_COLORS,
    TEXT_COLOR,
)
from floodfan.reports.formatting import describe_future_rain, translate_value
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

OBSERVED_STYLE: dict[str, Any] = {"color": TEXT_COLOR, "marker": ".", "width": 1.2}

_MAX_POINT_COUNT = 3000
_MIN_SEGMENT_LABEL_DISTANCE = 1 / 8  # as a fraction of the axis
_MAX_MISSING_FRACTION_FOR_LINE = 0.3  # sparser series need markers, since isolated values draw no line
_DOUBLE_MASS_POINT_COUNT = 500
_OTHER_GAUGE_COLOR = "#c5cbd4"
_BAR_WIDTH_FRACTION = 0.9

_INTERVAL_STYLES: dict[str, dict[str, Any]] = {
    "predictive": {"color": BLUE, "opacity": 0.2},
    "parameter": {"color": ORANGE, "opacity": 0.55},
}
_FLOOD_COLUMN_COUNT = 3
_FLOOD_PANEL_HEIGHT_IN = 2.05
_FLOOD_RAIN_HEIGHT_FRACTION = 0.2
_MAX_FLOOD_MARKER_COUNT = 40


def create_hydrograph_panels(step_h: float) -> tuple[Panel, Panel]:
    """Return a panel of rain and one of flow, with the same time axis."""
    time_axis = Axis()
    rain_panel = Panel(time_axis, Axis(label=Message("figures.rain_axis", step_h=step_h), has_grid=True))
    return rain_panel, Panel(time_axis, Axis(label=Message("figures.flow_axis"), has_grid=True))


def build_hydrograph_chart(rain_panel: Panel, flow_panel: Panel, height_in: float) -> Chart:
    """Return the rain above the flow, with a legend of the marks of `flow_panel`."""
    legend = flow_panel.list_labelled_marks()
    return Chart([[rain_panel], [flow_panel]], height_in, height_ratios=(1, 3.5), legend=legend)


def hang_rain(rain_panel: Panel) -> None:
    rain_panel.y_axis.limits = max(rain_panel.y_axis.compute_limits()[1], 1), 0


def scale_hydrograph_panels(rain_panel: Panel, flow_panel: Panel) -> None:
    """Hang the rain from the top, and start the flow at zero."""
    hang_rain(rain_panel)
    flow_panel.y_axis.limits = 0, 1.03 * max(flow_panel.y_axis.compute_limits()[1], 0) or 1


def draw_rain_bars(panel: Panel, times: pd.DatetimeIndex, rain_mm: Any, step_h: float, **style: Any) -> None:
    """Draw a daily total centred on its date, and a shorter one over the step that ends at its time."""
    step = pd.Timedelta(hours=step_h)
    centres = times if step_h == 24 else times - step / 2
    panel.add_bars(centres, rain_mm, _BAR_WIDTH_FRACTION * step, **style)
    missing_times = centres[np.isnan(np.asarray(rain_mm))]
    if len(missing_times):
        panel.add_markers(missing_times, 0, "x", color=RED, label=Message("figures.missing"))


def draw_fan(panel: Panel, times: pd.DatetimeIndex, quantiles: np.ndarray) -> Line:
    """Draw `quantiles`, of shape (time, 5): the 5, 25, 50, 75 and 95% quantiles. Return the median's line."""
    q05, q25, q50, q75, q95 = quantiles.T
    panel.add_interval(times, q05, q95, opacity=0.18, label=Message("reports.interval_90"))
    panel.add_interval(times, q25, q75, opacity=0.33, label=Message("figures.interval_50"))
    return draw_median(panel, times, q50, width=1.8, label=Message("figures.median"))


def draw_median(panel: Panel, times: Any, medians: np.ndarray, **style: Any) -> Line:
    """Draw a line, or a horizontal bar if only one of `medians` is known."""
    if np.isfinite(medians).sum() == 1:
        style |= {"marker": "_", "marker_size": 20}
    return panel.add_line(times, medians, **style)


def _compute_edges(centres: Any) -> np.ndarray:
    """Return the edges of adjacent bars, which are halfway between `centres`."""
    centres = np.asarray(centres)
    return np.r_[centres[:1], centres[:-1] + np.diff(centres) / 2, centres[-1:]]


class _RecordAxis:
    """A long record along one axis. Its segments are adjacent, without the gaps between them."""

    def __init__(self, basin: Basin, first_row: int = 0) -> None:
        self._basin = basin
        self._rows = first_row + np.flatnonzero(~basin.inter_segment_mask[first_row:])
        self._block_starts = np.arange(0, len(self._rows), math.ceil(len(self._rows) / _MAX_POINT_COUNT))
        self._is_segmented = len(self._rows) < len(basin) - first_row
        self.positions = self._block_starts if self._is_segmented else basin.times[self._rows[self._block_starts]]

    def downsample(self, values: np.ndarray) -> np.ndarray:
        """Return the maximum of each block of steps, which keeps every peak in a drawing of bounded size."""
        return np.fmax.reduceat(values[self._rows], self._block_starts)

    def draw_rain(self, panel: Panel, downsampled_mm: np.ndarray) -> None:
        panel.add_steps(_compute_edges(self.positions), downsampled_mm, color=RAIN_COLOR, edge_width=0.5)

    def draw_segments(self, panel: Panel) -> None:
        """Mark the start of each segment, and label some with their dates."""
        if not self._is_segmented:
            return
        starts = np.flatnonzero(np.diff(self._rows, prepend=-2) > 1)
        ticks = [0]
        for start in starts.tolist():
            if start - ticks[-1] >= _MIN_SEGMENT_LABEL_DISTANCE * len(self._rows):
                ticks.append(start)
        panel.x_axis.ticks = list(zip(ticks, self._basin.times[self._rows[ticks]].strftime("%Y-%m-%d"), strict=True))
        panel.x_axis.label = Message("figures.segments_axis")
        heights = np.tile([0, 1, np.nan], len(starts))
        panel.add_line(starts.repeat(3), heights, relative="y", color=GREY, opacity=0.3, width=0.6)


def _select_marker(values: np.ndarray) -> dict[str, Any]:
    return {"marker": ".", "marker_size": 2} if np.isnan(values).mean() > _MAX_MISSING_FRACTION_FOR_LINE else {}


def plot_record(basin: Basin) -> Chart:
    axis = _RecordAxis(basin)
    has_only_levels = np.isnan(basin.flow_m3s).all() and np.isfinite(basin.level_m).any()
    rain_mm = axis.downsample(basin.rain_mm)
    pet_mm = axis.downsample(basin.pet_mm)
    outlet_values = axis.downsample(basin.level_m if has_only_levels else basin.flow_m3s)
    rain_panel, outlet_panel = create_hydrograph_panels(basin.step_h)
    pet_panel = Panel(rain_panel.x_axis)
    axis.draw_rain(rain_panel, rain_mm)
    if basin.inflows:
        inflow_m3s = axis.downsample(basin.upstream_m3s.sum(axis=1))
        outlet_panel.add_line(axis.positions, inflow_m3s, color=ORANGE, width=0.7, label=Message("figures.inflow"))
    style: dict[str, Any] = {"color": TEXT_COLOR, "width": 0.8} | _select_marker(outlet_values)
    outlet_panel.add_line(axis.positions, outlet_values, label=Message("figures.outlet"), **style)
    pet_panel.add_line(axis.positions, pet_mm, color=GREY, width=0.7)
    legend = outlet_panel.list_labelled_marks()
    missing_marks = []
    for panel, values, label in (
        (rain_panel, rain_mm, Message("figures.step_rain_axis")),
        (outlet_panel, outlet_values, Message("figures.level_axis" if has_only_levels else "figures.flow_axis")),
        (pet_panel, pet_mm, Message("figures.evaporation_axis")),
    ):
        panel.y_axis.label = label
        missing_positions = axis.positions[np.isnan(values)]
        if len(missing_positions):
            style = {"color": RED, "marker_size": 6, "relative": "y", "label": Message("figures.missing")}
            missing_marks.append(panel.add_markers(missing_positions, 0, "|", **style))
    hang_rain(rain_panel)
    axis.draw_segments(pet_panel)
    rows = [[rain_panel], [outlet_panel], [pet_panel]]
    return Chart(rows, 5.4, height_ratios=(1.2, 3, 0.8), legend=[*legend, *missing_marks[:1]])


def plot_double_mass_curves(basin: Basin) -> Chart:
    """Plot cumulative runoff, and each gauge's cumulative rain, against the basin's cumulative rain.

    A change of slope in either panel is a change in a gauge, a rating or the basin. Several gauges without any flow
    have only their own panel.
    """
    has_gauge_panel = len(basin.gauges) > 1
    panels = []
    if np.isfinite(basin.flow_m3s).any() or not has_gauge_panel:
        panels.append(_plot_cumulative_runoff(basin))
    if has_gauge_panel:
        panels.append(_plot_cumulative_gauge_rain(basin))
    for panel in panels:
        panel.x_axis.label = Message("figures.cumulative_basin_rain_axis")
    return Chart([panels], 3.6, legend=panels[-1].list_labelled_marks()[::-1])


def _plot_cumulative_runoff(basin: Basin) -> Panel:
    panel = Panel()
    runoff_m3s = basin.flow_m3s - basin.filled_upstream_m3s.sum(axis=1)
    if basin.area_km2 > 0:
        runoff = runoff_m3s / basin.m3s_per_mm
        panel.y_axis.label = Message("figures.cumulative_runoff_depth_axis")
    else:
        runoff = runoff_m3s * basin.step.total_seconds() / 1e6
        panel.y_axis.label = Message("figures.cumulative_runoff_volume_axis")
    panel.add_line(*_compute_double_mass_curve(basin, runoff), color=TEXT_COLOR)
    return panel


def _plot_cumulative_gauge_rain(basin: Basin) -> Panel:
    """The gauges that deviate most from the basin's rain have a colour and a label, and are drawn driest first."""
    panel = Panel(y_axis=Axis(label=Message("figures.cumulative_gauge_rain_axis"), has_grid=True))
    curves_mm = np.array([_compute_double_mass_curve(basin, rain_mm) for rain_mm in basin.gauge_rain_mm.T])
    deviations_mm = curves_mm[:, 1] - curves_mm[:, 0]
    indices = np.argsort(-abs(deviations_mm).max(axis=1), kind="stable")
    labelled_indices, other_indices = np.split(indices, [len(SERIES_COLORS)])
    for index in other_indices:
        label = Message("figures.other_gauges", gauge_count=len(other_indices)) if index == other_indices[0] else ""
        panel.add_line(*curves_mm[index], color=_OTHER_GAUGE_COLOR, width=0.7, label=label)
    sorted_indices = sorted(labelled_indices, key=lambda index: deviations_mm[index, -1])
    for index, color in zip(sorted_indices, SERIES_COLORS, strict=False):
        panel.add_line(*curves_mm[index], color=color, width=1.1, label=basin.gauges[index])
    return panel


def _compute_double_mass_curve(basin: Basin, values: np.ndarray) -> np.ndarray:
    """Return the (2, point) cumulative sums of the basin's rain and of `values`, over the steps that have both."""
    steps = np.column_stack([np.r_[0, basin.rain_mm], np.r_[0, values]])
    totals = steps[~np.isnan(steps).any(axis=1)].cumsum(axis=0)
    return totals[np.linspace(0, len(totals) - 1, _DOUBLE_MASS_POINT_COUNT).astype(int)].T


def get_trial(scheme: FittedScheme) -> HoldoutEvaluation:
    """Return the holdout evaluation that a figure shows. Raise InputError if `scheme` has none."""
    if scheme.trial is None:
        raise InputError(Message("figures.no_test"))
    return scheme.trial


def plot_largest_flood(scheme: FittedScheme) -> Chart:
    record = scheme.record
    hindcast = get_trial(scheme).largest_flood
    rain_panel, flow_panel = create_hydrograph_panels(record.step_h)
    rain_panels = [rain_panel, Panel(rain_panel.x_axis, rain_panel.y_axis)]
    flow_panels = [flow_panel, Panel(flow_panel.x_axis, flow_panel.y_axis)]
    for rain_panel, flow_panel, rain_kind in zip(rain_panels, flow_panels, ("unknown", "observed"), strict=True):
        rows = hindcast[hindcast.rain == rain_kind]
        times = pd.DatetimeIndex(rows.valid)
        rain_mm = pd.Series(record.rain_mm, record.times).reindex(times)
        draw_rain_bars(rain_panel, times, rain_mm, record.step_h, color=RAIN_COLOR)
        draw_fan(flow_panel, times, rows[["q05", "q25", "q50", "q75", "q95"]].to_numpy())
        flow_panel.add_line(times, rows.observed, label=Message("figures.observed"), **OBSERVED_STYLE)
        rain_kind_name = describe_future_rain(rain_kind)
        rain_panel.title = Message("figures.lead_and_rain", lead_h=rows.lead_h.max(), rain=rain_kind_name)
    scale_hydrograph_panels(rain_panel, flow_panel)
    return Chart([rain_panels, flow_panels], 4.4, height_ratios=(1, 3.5), legend=flow_panel.list_labelled_marks())


def plot_holdout_simulation(scheme: FittedScheme) -> Chart:
    """Plot the holdout period without updating, or the whole record if there is no holdout."""
    record = scheme.record
    trial = scheme.trial
    axis = _RecordAxis(record, trial.first_row if trial else 0)
    observed_m3s = axis.downsample(record.flow_m3s)
    if trial:
        simulated_m3s = axis.downsample(np.pad(trial.simulated_m3s, (trial.first_row, 0)))
    else:
        simulated_m3s = axis.downsample(scheme.forecaster.simulated_m3s)
    simulated_label = Message("figures.simulated_with_inflow" if record.inflows else "figures.simulated_from_rain")
    rain_panel, flow_panel = create_hydrograph_panels(record.step_h)
    axis.draw_rain(rain_panel, axis.downsample(record.rain_mm))
    if np.isfinite(observed_m3s).any():
        style: dict[str, Any] = {"color": TEXT_COLOR, "width": 1} | _select_marker(observed_m3s)
        flow_panel.add_line(axis.positions, observed_m3s, label=Message("figures.observed"), **style)
    flow_panel.add_line(axis.positions, simulated_m3s, color=ORANGE, width=0.8, label=simulated_label)
    scale_hydrograph_panels(rain_panel, flow_panel)
    axis.draw_segments(flow_panel)
    return build_hydrograph_chart(rain_panel, flow_panel, 3.6)


def plot_floods(study: FloodStudy, period: str | None = None) -> Chart:
    """Plot a small hydrograph for each flood of `period`, by default of both periods."""
    floods = study.table if period is None else study.table[study.table.period == period]
    columns = {name: column.to_numpy() for name, column in study.hydrographs.items()}
    rows_by_flood = study.hydrographs.groupby("flood").indices
    panels = []
    for flood in floods.itertuples():
        panel = _plot_flood({name: values[rows_by_flood[flood.flood]] for name, values in columns.items()}, study)
        title = Message("figures.flood_and_period", flood=flood.flood, period=translate_value(flood.period))
        panel.title = flood.flood if period else title
        panel.note = f"{flood.rain_mm:.0f} mm"
        panels.append(panel)
    rows = split_into_rows(panels or [Panel()], _FLOOD_COLUMN_COUNT)
    return Chart(
        rows,
        len(rows) * _FLOOD_PANEL_HEIGHT_IN,
        legend=rows[0][0].list_labelled_marks(),
        is_legend_above=True,
        tick_font_size=8.5,
    )


def _plot_flood(steps: dict[str, np.ndarray], study: FloodStudy) -> Panel:
    times = steps["time"]
    observed_m3s = steps["observed"]
    highest_names = "observed", "simulated", *(f"{name}_high" for name in study.interval_names)
    top_m3s = np.nanmax([steps[name] for name in highest_names]) / (0.97 - _FLOOD_RAIN_HEIGHT_FRACTION)
    panel = Panel(Axis(), Axis(limits=(0, top_m3s)), is_title_left=True)
    rain_mm = np.nan_to_num(steps["rain_mm"])
    rain_ends = 1 - _FLOOD_RAIN_HEIGHT_FRACTION * rain_mm / max(rain_mm.max(), 1e-9)
    edges = _compute_edges(times) if study.step_h == 24 else np.r_[times[:1], times]
    panel.add_steps(edges, rain_ends, base=1, relative="y", color=RAIN_COLOR)
    for interval in reversed(study.interval_names):
        label = Message(f"reports.interval_of_{interval}", percent=study.settings.band_percent)
        limits = steps[f"{interval}_low"], steps[f"{interval}_high"]
        panel.add_area(times, *limits, label=label, **_INTERVAL_STYLES[interval])
    panel.add_line(times, steps["simulated"], color=ORANGE, width=0.8, label=Message("figures.simulated"))
    marker = "." if len(times) < _MAX_FLOOD_MARKER_COUNT or np.isnan(observed_m3s).any() else ""
    label = Message("figures.observed_m3s")
    panel.add_line(times, observed_m3s, color=TEXT_COLOR, width=1, marker=marker, marker_size=3, label=label)
    panel.x_axis.fit_to_data()
    return panel
