from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import raises_input_error
from matplotlib.dates import num2date

import floodfan
from floodfan.reports.drawing.matplotlib_figure import find_chinese_font, render_figure
from floodfan.reports.figures.forecast import plot_bulletin_fan
from floodfan.reports.summaries.forecast import describe_scenarios
from floodfan.utils.messages import Message


def get_curves(axes):
    return {line.get_label(): line.get_ydata() for line in axes.lines}


def get_marked_values(axes):
    return [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == ":"]


def test_fan_has_forecast_median(flood_forecast):
    medians = get_curves(floodfan.plot(flood_forecast).axes[1])[str(Message("figures.median"))]
    np.testing.assert_array_equal(medians[1:], flood_forecast.table.q50)


@pytest.mark.parametrize(("kind", "scale"), [("fan", 1), ("level", 0.01)])
def test_other_scenarios_are_overlaid(scenario_forecast, add_stages, kind, scale):
    figure = floodfan.plot(add_stages(scenario_forecast), kind)
    names = list(map(str, describe_scenarios(scenario_forecast)))
    curves = get_curves(figure.axes[-1])
    for name, scenario in zip(names[1:], scenario_forecast.others, strict=True):
        np.testing.assert_allclose(curves[name][1:], scale * scenario.table.q50, rtol=1e-5)
    assert [text.get_text() for text in figure.legends[0].get_texts()][-3:] == names


def test_one_step_fan_without_a_present_flow_shows_its_interval(scheme, table, rising_time):
    table = table.assign(flow_m3s=table.flow_m3s.where(table.index < rising_time))
    forecast = scheme.forecast(table, at=rising_time, horizon="6h")
    curves = get_curves(floodfan.plot(forecast).axes[1])
    np.testing.assert_allclose(curves[str(Message("reports.interval_90"))], forecast.table[["q05", "q95"]].iloc[0])


def test_warning_flows_replace_default_thresholds(flood_forecast, add_stages):
    forecast = add_stages(has_rating=False, flows_m3s={"warning": 200.0})
    assert min(flood_forecast.thresholds_m3s) in get_marked_values(floodfan.plot(flood_forecast).axes[1])
    assert get_marked_values(floodfan.plot(forecast).axes[1]) == [160, 200]


def test_users_threshold_is_marked_beside_warning_flows(add_stages):
    forecast = replace(add_stages(has_rating=False, flows_m3s={"warning": 200.0}), thresholds_m3s={123.0: None})
    assert get_marked_values(floodfan.plot(forecast).axes[1]) == [123, 160, 200]


def test_distant_warning_flow_is_named_without_flattening_the_fan(add_stages):
    axes = floodfan.plot(add_stages(has_rating=False, flows_m3s={"warning": 90_000.0})).axes[1]
    assert axes.get_ylim()[1] < 10_000
    assert any("90,000" in text.get_text() for text in axes.texts)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [({"levels_m": {"warning": 2.0}}, [1.5, 2]), ({"flows_m3s": {"warning": 200.0}}, [160, 200])],
)
def test_bulletin_plots_the_quantity_that_has_stages(add_stages, stages, expected):
    assert get_marked_values(render_figure(plot_bulletin_fan(add_stages(**stages))).axes[-1]) == expected


@pytest.mark.parametrize("step", ["10min", "6h", "5D"])
def test_flood_panels_have_dates(scheme, step):
    study = scheme.trial.floods
    steps = study.hydrographs[study.hydrographs.flood == study.table.flood[0]]
    times = pd.date_range("2003-07-30 08:00", periods=len(steps), freq=step)
    [axes] = floodfan.plot(replace(study, table=study.table[:1], hydrographs=steps.assign(time=times))).axes
    labels = [label.get_text() for label in axes.get_xticklabels()]
    assert 2 <= len(labels) <= 13
    assert "2003" in labels[0]
    assert f"{num2date(axes.get_xticks()[0]):%b}" in labels[0]
    np.testing.assert_array_equal(axes.lines[0].get_xdata(), times)


def test_hindcast_plot_has_its_coverage(scheme, basin):
    hindcast = scheme.hindcast(basin, leads="6h,1d")
    expected = hindcast.scores.xs("all", level="subset").coverage_90
    np.testing.assert_array_equal(floodfan.plot(hindcast).axes[1].lines[0].get_ydata(), expected)


def test_marginals_have_a_panel_for_each_parameter(scheme):
    titles = [axes.get_title() for axes in floodfan.plot(scheme.posterior).axes]
    assert [title.split()[0].strip(",") for title in titles] == list(scheme.posterior.names)


def test_largest_flood_shows_unknown_rain_first(scheme):
    assert floodfan.plot(scheme).axes[0].get_title().endswith(str(Message("reports.unknown")))


def test_unavailable_plot_is_refused(flood_forecast):
    with raises_input_error("figures.unknown_kind", kinds=["fan", "level", "pool"]):
        floodfan.plot(flood_forecast, "pairs")
    with raises_input_error("figures.no_levels"):
        floodfan.plot(flood_forecast, "level")


@pytest.mark.parametrize("kind", ["record", "totals"])
def test_figure_displays_without_pyplot(basin, kind):
    assert floodfan.plot(basin, kind)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(not find_chinese_font(), reason="no Chinese font is installed")
def test_chinese_figure_has_every_glyph(scenario_forecast, chinese):
    floodfan.plot(scenario_forecast)._repr_png_()
