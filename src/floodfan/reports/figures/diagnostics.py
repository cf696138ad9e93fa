"""Diagnostic figures: the posterior, its chains, the parameters' sensitivity, and the scores of a hindcast."""

from collections.abc import Collection, Sequence
from itertools import combinations, cycle
from typing import Any

import numpy as np
import pandas as pd

from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.inference.diagnostics import MAX_RHAT, compute_rhat, compute_running_moments, compute_scale_reduction
from floodfan.inference.posterior import Posterior
from floodfan.reports.drawing.chart import Axis, Chart, Panel, split_into_rows
from floodfan.reports.drawing.style import BLUE, GREY, ORANGE, RED, SERIES_COLORS, SMALL_FONT_SIZE, TEXT_COLOR, WIDTH_IN
from floodfan.reports.formatting import describe_future_rain, format_decimal, format_to_resolution
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message

_PRIOR_DRAW_COUNT = 20_000
_HISTOGRAM_BIN_COUNT = 50
_ZOOM_FRACTION = 0.1  # a posterior narrower than this fraction of its prior gets its own axis range
_MAX_MARGINAL_COLUMN_COUNT = 5
_MAX_WIDE_PANEL_COUNT = 3
_PAIR_BIN_COUNT = 30
_PAIR_PADDING = 1  # in bins, on each side
_STRONG_CORRELATION = 0.5
_DENSITY_COLORS = np.array([(247, 251, 255), (107, 174, 214), (8, 48, 107)])  # as RGB, from none to the highest

_MAX_CHAIN_POINT_COUNT = 250
_MAX_LEGEND_ENTRY_COUNT = 8
_RHAT_POINT_COUNT = 6
_MIN_RHAT_DRAW_COUNT = 8
_MAX_DISPLAYED_SCALE_REDUCTION = 2
_LEAD_TICK_STEPS = 1.2, 2.4, 6  # in hours, these give fractions and multiples of a day


def plot_marginals(posterior: Posterior) -> Chart:
    parameter_count = len(posterior.names)
    normal_scores = np.random.default_rng(0).standard_normal((_PRIOR_DRAW_COUNT, parameter_count))
    prior_draws = posterior.prior.from_normal(normal_scores)
    panels = []
    for index, name in enumerate(posterior.names):
        panel = Panel(Axis(), Axis(is_visible=False), title=name)
        zoom = _draw_marginal(panel, posterior.draws[..., index].ravel(), prior_draws[:, index])
        if name in PARAMETERS and (unit := PARAMETERS[name].unit_label):
            panel.title = Message("figures.name_and_unit", name=name, unit=unit)
        if zoom:
            panel.title = Message("figures.zoomed", title=panel.title, zoom=zoom)
        panels.append(panel)
    rows = split_into_rows(panels, _MAX_MARGINAL_COLUMN_COUNT)
    height_in = len(rows) * (2.2 if parameter_count <= _MAX_WIDE_PANEL_COUNT else 1.45)
    return Chart(rows, height_in, legend=panels[0].list_labelled_marks(), tick_font_size=SMALL_FONT_SIZE)


def _draw_marginal(panel: Panel, posterior_draws: np.ndarray, prior_draws: np.ndarray) -> float | None:
    """Draw both histograms, and return the factor by which the axis is zoomed, if it is."""
    low, high = np.quantile(posterior_draws, [0.001, 0.999])
    prior_low, prior_high = np.quantile(prior_draws, [0.001, 0.999])
    is_zoomed = 0 < high - low < _ZOOM_FRACTION * (prior_high - prior_low)
    margin = (high - low) / 4
    limits = (low - margin, high + margin) if is_zoomed else (min(low, prior_low), max(high, prior_high))
    edges = np.linspace(*limits, _HISTOGRAM_BIN_COUNT + 1)
    posterior_heights, prior_heights = (
        np.histogram(draws, edges)[0] / len(draws) for draws in (posterior_draws, prior_draws)
    )
    panel.add_steps(edges, posterior_heights, opacity=0.75, label=Message("figures.posterior"))
    corners = edges.repeat(2)[1:-1]
    panel.add_line(corners, prior_heights.repeat(2), color=ORANGE, width=1.2, label=Message("figures.prior"))
    panel.y_axis.start_at(0)
    return (prior_high - prior_low) / np.ptp(edges) if is_zoomed else None


def plot_pairs(posterior: Posterior) -> Chart:
    """Plot each pair's density below the diagonal, and its rank correlation above.

    All densities are one image, which is far faster than a grid of axes.
    """
    parameter_count = len(posterior.names)
    draws = posterior.pooled_draws
    limits = np.quantile(draws, [0.005, 0.995], axis=0).T
    correlations = pd.DataFrame(draws).corr("spearman").to_numpy()
    cell_size = _PAIR_BIN_COUNT + 2 * _PAIR_PADDING
    image = np.full((parameter_count * cell_size, parameter_count * cell_size), np.nan)
    panel = Panel(*(Axis(limits=ends, is_visible=False) for ends in ((0, parameter_count), (parameter_count, 0))))
    for x, y in combinations(range(parameter_count), 2):
        counts = np.histogram2d(draws[:, y], draws[:, x], _PAIR_BIN_COUNT, limits[[y, x]])[0][::-1]
        cell = image[y * cell_size + _PAIR_PADDING :, x * cell_size + _PAIR_PADDING :]
        cell[:_PAIR_BIN_COUNT, :_PAIR_BIN_COUNT] = np.sqrt(counts / counts.max())
        is_strong = abs(correlations[x, y]) >= _STRONG_CORRELATION
        style: dict[str, Any] = {"color": TEXT_COLOR, "is_bold": True} if is_strong else {"color": GREY}
        text = format_decimal(correlations[x, y])
        panel.add_text(y + 0.5, x + 0.5, text, horizontal="center", vertical="center", **style)
    for index, (name, (low, high)) in enumerate(zip(posterior.names, limits, strict=True)):
        panel.add_text(index + 0.5, index + 0.42, name, horizontal="center", color=BLUE, size=10)
        low_text, high_text = (format_to_resolution(limit, high - low) for limit in (low, high))
        label = Message("figures.two_line_range", low=low_text, high=high_text)
        panel.add_text(index + 0.5, index + 0.48, label, horizontal="center", vertical="top", color=GREY, size=7)
    channels = [np.interp(image, (0, 0.5, 1), values) for values in _DENSITY_COLORS.T]
    panel.image = np.nan_to_num(np.dstack(channels), nan=255).astype(np.uint8)
    return Chart([[panel]], min(WIDTH_IN, 2.5 + 1.1 * parameter_count))


def _format_percent_tick(fraction: float) -> str:
    return f"{round(100 * fraction, 6):zg}%"


def _create_percent_axis(*, has_grid: bool = True, **options: Any) -> Axis:
    return Axis(format_tick=_format_percent_tick, has_grid=has_grid, **options)


def plot_sensitivity(indices: pd.DataFrame, sampled_names: Collection[str]) -> Chart:
    """Plot the column `total` of `indices`, which has a row for each parameter."""
    if indices.empty:
        raise InputError(Message("figures.no_sensitivity"))
    panel = Panel(Axis(ticks=list(enumerate(indices.index))), _create_percent_axis(label=Message("figures.sobol_axis")))
    sampled_mask = indices.index.isin(sampled_names)
    for mask, color, label in (
        (sampled_mask, BLUE, Message("figures.sampled")),
        (~sampled_mask, GREY, Message("figures.fixed")),
    ):
        if mask.any():
            panel.add_bars(np.flatnonzero(mask), indices.total[mask], 0.8, color=color, label=label)
    panel.y_axis.start_at(0)
    return Chart([[panel]], 2.3, legend=panel.list_labelled_marks())


def plot_chains(posterior: Posterior) -> Chart:
    """Plot the running mean and variance, Gelman and Rubin's √R, and the rank-normalised split R-hat."""
    all_draws = np.concatenate([posterior.burn_in_draws, posterior.draws], axis=1)
    burn_in_count = posterior.burn_in_draws.shape[1]
    chain_count, draw_count, parameter_count = posterior.draws.shape
    # The running statistics start at the second draw.
    indices = np.unique(np.linspace(0, all_draws.shape[1] - 2, _MAX_CHAIN_POINT_COUNT).astype(int))
    draw_numbers = indices + 2
    means, variances = _compute_displayed_moments(posterior, all_draws, indices)
    label = Message("figures.draw_axis_with_burn_in" if burn_in_count else "figures.draw_axis")
    draw_axis = Axis(label=label, limits=(0, all_draws.shape[1]))
    panels = [Panel(draw_axis) for _ in range(4)]
    mean_panel, variance_panel, reduction_panel, rhat_panel = panels

    def draw_lines(panel: Panel, x: np.ndarray, columns: np.ndarray, **options: Any) -> None:
        for values, color in zip(columns.T, cycle(SERIES_COLORS)):
            has_few_lines = columns.shape[1] <= _MAX_LEGEND_ENTRY_COUNT
            style = {"color": color, "width": 1} if has_few_lines else {"width": 0.8, "opacity": 0.5}
            panel.add_line(x, values, **style, **options)

    draw_lines(mean_panel, draw_numbers, means)
    draw_lines(variance_panel, draw_numbers, np.where(variances > 0, variances, np.nan))
    variance_panel.y_axis.is_logarithmic = bool(burn_in_count and (variances > 0).any())
    legend = mean_panel.marks.copy() if 1 < parameter_count <= _MAX_LEGEND_ENTRY_COUNT else []
    for line, name in zip(legend, posterior.names, strict=False):
        line.label = name

    draw_lines(reduction_panel, draw_numbers, np.minimum(compute_scale_reduction(all_draws)[indices], 1e3))
    max_reduction = reduction_panel.y_axis.compute_limits()[1]
    reduction_panel.y_axis.limits = 0.95, min(max(max_reduction, 1.05), _MAX_DISPLAYED_SCALE_REDUCTION)
    reduction_panel.add_horizontal_line(1, color=TEXT_COLOR, width=0.6)
    lengths = np.linspace(0, draw_count, _RHAT_POINT_COUNT + 1).astype(int)
    lengths = np.unique(lengths.clip(min(draw_count, _MIN_RHAT_DRAW_COUNT)))[1:]
    rhats = [compute_rhat(posterior.draws[:, :length]) for length in lengths]
    draw_lines(rhat_panel, burn_in_count + lengths, np.reshape(rhats, (-1, parameter_count)), marker=".")
    rhat_panel.add_horizontal_line(MAX_RHAT, color=RED, width=0.8, dash=":")

    name = posterior.names[0]
    titles = (
        Message("figures.chain_means" if parameter_count == 1 else "figures.pooled_means", name=name),
        Message("figures.chain_variances" if parameter_count == 1 else "figures.pooled_variances", name=name),
        Message("figures.scale_reduction" if chain_count > 1 else "figures.scale_reduction_undefined"),
        Message("figures.rhat", limit=MAX_RHAT),
    )
    for panel, title in zip(panels, titles, strict=True):
        panel.title = title
        if burn_in_count:
            panel.add_area([0, burn_in_count], 0, 1, relative="y", color=GREY, opacity=0.12)
    return Chart(split_into_rows(panels, 2), 5, legend=legend, tick_font_size=SMALL_FONT_SIZE)


def _compute_displayed_moments(
    posterior: Posterior, all_draws: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return running means and variances, of shape (index, line).

    One parameter has a line for each chain, in its own units. Several have a line each, pooled and standardised.
    """
    means, variances = (values[:, indices] for values in compute_running_moments(all_draws))
    if len(posterior.names) == 1:
        return means[..., 0].T, variances[..., 0].T
    final_means = posterior.draws.mean((0, 1))
    final_sds = np.maximum(posterior.draws.std((0, 1)), 1e-150)
    return (means.mean(0) - final_means) / final_sds, (variances.mean(0) + means.var(0)) / final_sds**2


def _get_rain_color(rain_kind: str) -> str:
    return BLUE if rain_kind == "unknown" else ORANGE


def _describe_cases(rain_kind: str, subset: str) -> Message:
    code = "figures.flood_cases" if subset == "floods" else "figures.all_cases"
    return Message(code, rain=describe_future_rain(rain_kind))


def plot_scores(scores: pd.DataFrame) -> Chart:
    """Plot CRPS and coverage by lead time. `scores` has a row for each rain assumption, lead time and subset."""
    return plot_score_curves(
        [
            (
                rows,
                {
                    "color": _get_rain_color(rain_kind),
                    "dash": "-" if subset == "floods" else ":",
                    "label": _describe_cases(rain_kind, subset),
                },
            )
            for (rain_kind, subset), rows in scores[scores.cases > 0].groupby(["rain", "subset"])
        ]
    )


def plot_score_curves(curves: Sequence[tuple[pd.DataFrame, dict[str, Any]]], title: str = "") -> Chart:
    """Plot CRPS and coverage by lead time. Each of `curves` is rows of scores, with the style of their line."""
    lead_axis = Axis(label=Message("figures.lead_time_axis"))
    error_panel = Panel(lead_axis, _create_percent_axis(), title=Message("figures.relative_error"))
    coverage_panel = Panel(lead_axis, _create_percent_axis(), title=Message("reports.heading_coverage_90"))
    for rows, style in curves:
        error_panel.add_line(rows.lead_h, rows.crps_m3s / rows.persistence_crps_m3s, marker="o", **style)
        coverage_panel.add_line(rows.lead_h, rows.coverage_90, marker="o", **style)
    error_panel.add_horizontal_line(1, color=TEXT_COLOR, width=1, label=Message("figures.score_references"))
    error_panel.y_axis.start_at(0)
    if lead_axis.data_range[1] >= 24:
        lead_axis.tick_steps = _LEAD_TICK_STEPS
    coverage_panel.add_horizontal_line(0.9, color=TEXT_COLOR, width=1)
    coverage_panel.y_axis.limits = min(0.6, coverage_panel.y_axis.compute_limits()[0]), 1.01
    return Chart([[error_panel, coverage_panel]], 3, title=title, legend=error_panel.list_labelled_marks())


def plot_pit(pit: pd.DataFrame) -> Chart:
    """Plot PIT histograms, averaged over lead times. `pit` has a row for each rain assumption, lead time and subset."""
    histograms = pit.drop(columns="lead_h").groupby(["rain", "subset"]).mean().dropna()
    histograms = histograms.sort_index(ascending=[False, True])
    edges = np.linspace(0, 1, histograms.shape[1] + 1)
    fraction_axis = _create_percent_axis()
    panels = []
    for (rain_kind, subset), fractions in histograms.iterrows():
        pit_axis = Axis(label="PIT", limits=(0, 1), ticks=[(0, "0"), (0.5, "0.5"), (1, "1")])
        panel = Panel(pit_axis, fraction_axis, title=_describe_cases(rain_kind, subset))
        panel.add_steps(edges, fractions, color=_get_rain_color(rain_kind), opacity=0.7)
        panel.add_horizontal_line(1 / len(fractions), color=TEXT_COLOR, width=1)
        panels.append(panel)
    fraction_axis.start_at(0)
    return Chart([panels or [Panel()]], 2.2, tick_font_size=SMALL_FONT_SIZE)


def plot_reliability(reliability: pd.DataFrame) -> Chart:
    """Plot reliability diagrams. `reliability` has a row for each rain assumption, threshold and probability bin."""
    thresholds = reliability.groupby("threshold_m3s")
    column_count = int(np.clip(len(thresholds), 2, 4))
    frequency_axis = _create_percent_axis(label=Message("figures.frequency_axis"), limits=(-0.06, 1.06))
    panels = []
    for threshold_m3s, table in thresholds:
        label = Message("figures.probability_axis")
        probability_axis = _create_percent_axis(label=label, limits=(-0.04, 1.04), has_grid=False)
        title = Message("reports.heading_above_flow", flow_m3s=threshold_m3s)
        panel = Panel(probability_axis, frequency_axis, title=title)
        panel.add_line([0, 1], [0, 1], color=TEXT_COLOR, width=1)
        for rain_kind, points in table.groupby("rain"):
            color = _get_rain_color(rain_kind)
            label = Message("reports.future_rain", rain=describe_future_rain(rain_kind))
            panel.add_line(points.mean_chance, points.share_passed, color=color, width=1, label=label)
            for x, y, case_count in zip(points.mean_chance, points.share_passed, points.cases, strict=True):
                panel.add_markers(x, y, "o", marker_size=2.5 * case_count**0.25, color=color, opacity=0.7)
        panels.append(panel)
    rows = split_into_rows(panels or [Panel()], column_count)
    return Chart(rows, 0.4 + len(rows) * 6.2 / column_count, legend=rows[0][0].list_labelled_marks())
