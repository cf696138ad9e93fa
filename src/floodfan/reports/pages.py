"""Self-contained HTML pages, with no script and no external resource."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from floodfan.calibration.data_requirements import CheckedRecord
from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.forecast import IssuedForecast
from floodfan.forecasting.scheme import FittedScheme
from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.inference.sampling import SAMPLING_METHODS
from floodfan.reports import formatting
from floodfan.reports.drawing.chart import Chart
from floodfan.reports.drawing.svg import render_svg
from floodfan.reports.figures.diagnostics import plot_marginals, plot_pit, plot_scores
from floodfan.reports.figures.forecast import plot_bulletin_fan, plot_flow_fan, plot_level_fan
from floodfan.reports.figures.hydrographs import plot_double_mass_curves, plot_floods, plot_record
from floodfan.reports.figures.pool import plot_pool
from floodfan.reports.summaries import grading
from floodfan.reports.summaries.bulletin import Bulletin, build_bulletin
from floodfan.reports.summaries.critical_rainfall import build_current_table
from floodfan.reports.summaries.forecast import build_release_table, get_horizon_h, summarize_forecast
from floodfan.reports.summaries.pool import build_step_table
from floodfan.reports.summaries.provenance import describe_provenance
from floodfan.reports.summaries.scheme import is_untested_in_system, summarize_check, summarize_scheme
from floodfan.reports.template_cache import TemplateCache
from floodfan.utils.formatting import format_flow, format_percent, to_display_time
from floodfan.utils.messages import Message, get_language

# The variable part of a printed bulletin, in lines of text, beyond which its type is smaller, and its figure omitted.
_MAX_FULL_SIZE_LINE_COUNT = 12
_MAX_LINE_COUNT_WITH_FIGURE = 30
_PRINTED_LINE_BYTES = 110  # of UTF-8, in which a Chinese character counts as three


def render_check_page(checked: CheckedRecord, system_name: str = "") -> str:
    """With a `system_name`, the page is that of a station, and links to the system's."""
    verdict = summarize_check(checked)
    basin = checked.basin
    return render_template(
        "check.html",
        basin.step_h,
        checked=checked,
        verdict=verdict,
        system_name=system_name,
        has_double_mass_curves=len(basin.gauges) > 1 or pd.notna(basin.flow_m3s).any(),
    )


def render_scheme_page(scheme: FittedScheme, system_name: str = "") -> str:
    """`system_name` is as in `render_check_page`."""
    verdict = summarize_scheme(scheme)
    return render_template(
        "scheme.html",
        scheme.record.step_h,
        scheme=scheme,
        study=scheme.trial and scheme.trial.floods,
        verdict=verdict,
        system_name=system_name,
    )


def render_floods_page(study: FloodStudy) -> str:
    return render_template("floods.html", study.step_h, study=study, verdict=grading.summarize_floods(study))


def render_forecast_page(forecast: IssuedForecast) -> str:
    verdict = summarize_forecast(forecast)
    return render_template(
        "forecast.html",
        forecast.history.step_h,
        scheme=forecast.scheme,
        forecast=forecast,
        verdict=verdict,
        rain_table=build_current_table(forecast),
    )


def render_bulletin_page(forecast: IssuedForecast) -> str:
    bulletin = build_bulletin(forecast)
    line_count = _estimate_line_count(bulletin)
    return render_template(
        "bulletin.html",
        forecast.history.step_h,
        forecast=forecast,
        bulletin=bulletin,
        horizon_h=get_horizon_h(forecast),
        is_compact=line_count > _MAX_FULL_SIZE_LINE_COUNT,
        is_figure_printed=line_count <= _MAX_LINE_COUNT_WITH_FIGURE,
    )


def _estimate_line_count(bulletin: Bulletin) -> int:
    messages = (
        bulletin.stale_warning,
        *bulletin.threshold_probabilities,
        bulletin.critical_rainfall,
        *bulletin.assumptions,
        *bulletin.overrides,
        *bulletin.cautions,
    )
    text_line_count = sum(
        math.ceil(len(str(message).encode()) / _PRINTED_LINE_BYTES) for message in messages if message
    )
    tables = filter(None, (bulletin.scenario_table, bulletin.release_table))
    return text_line_count + sum(len(table.rows) + 2 for table in tables)


def render_template(template: str, step_h: float, **values: Any) -> str:
    """Return `template` in the caller's language. `step_h` decides whether the filter `time` gives dates or times.

    `message(code, **parameters)` in a template is escaped as a whole, so its parameters may hold users' text.
    """
    return _create_environment().get_template(template).render(values, step_h=step_h, language=get_language())


@cache
def _create_environment() -> Environment:
    """Return the one environment, which all threads share. It holds nothing of any one rendering."""
    environment = Environment(
        loader=PackageLoader("floodfan.reports"),
        bytecode_cache=TemplateCache(),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Callable[..., Any]] = {
        "decimal": formatting.format_decimal,
        "duration": formatting.describe_duration,
        "flow": format_flow,
        "future_rain": formatting.describe_future_rain,
        "grade": formatting.describe_grade,
        "integer": "{:,.0f}".format,
        "percent": format_percent,
        "probability": formatting.describe_probability,
        "signed_percent": formatting.format_signed_percent,
        "storage": formatting.format_storage,
        "svg": lambda chart: Markup(render_svg(chart)),
        "to_resolution": formatting.format_to_resolution,
        "value": formatting.translate_value,
    }
    environment.filters |= {name: _defer_to_rendering(function) for name, function in filters.items()}
    environment.filters["time"] = _describe_time
    functions = (
        formatting.describe_flow_range,
        formatting.describe_range,
        formatting.get_basin_name,
        formatting.join_sentences,
        grading.build_cause_table,
        grading.build_grade_table,
        grading.describe_clause_sources,
        grading.describe_floods,
        grading.describe_level_basis,
        grading.describe_sample,
        grading.describe_timeliness,
        grading.describe_tolerances,
        describe_provenance,
        build_release_table,
        build_step_table,
        is_untested_in_system,
        plot_bulletin_fan,
        plot_double_mass_curves,
        plot_floods,
        plot_flow_fan,
        plot_level_fan,
        plot_marginals,
        plot_pit,
        plot_pool,
        plot_record,
        plot_scores,
    )
    environment.globals |= {function.__name__: function for function in functions}
    environment.globals |= {"message": Message, "PARAMETERS": PARAMETERS, "SAMPLING_METHODS": SAMPLING_METHODS}
    environment.globals["build_chart"] = _build_chart
    return environment


def _build_chart(result: Any, kind: str | None = None) -> Chart:
    from floodfan.reports.figures.registry import build_chart  # it imports rules and river systems, unlike a forecast

    return build_chart(result, kind)


def _defer_to_rendering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Jinja from applying a filter to a constant at compile time, which would fix the first caller's language."""
    return pass_context(lambda _context, *arguments: function(*arguments))


@pass_context
def _describe_time(context: Context, time: pd.Timestamp) -> Message:
    return Message("reports.value", value=to_display_time(time, context["step_h"]))
