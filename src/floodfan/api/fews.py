"""A forecast as a model of the General Adapter of Delft-FEWS."""

import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from floodfan.api.arguments import parse_list, validate_standalone
from floodfan.api.loading import load_scheme
from floodfan.api.schemes import Forecast, issue_scheme_forecast
from floodfan.exchange.export import Diagnostic, DiagnosticLevel, export_forecasts, remove_export, write_diagnostics
from floodfan.exchange.exported_forecast import ExportedForecast
from floodfan.exchange.fews_inputs import (
    FALLBACK_DIAGNOSTICS_NAME,
    FewsRun,
    find_diagnostics_path,
    find_output_paths,
    read_inputs,
    read_run_file,
)
from floodfan.exchange.fews_scenario import build_scenario
from floodfan.exchange.forecast_set import ForecastSet
from floodfan.exchange.regulated_forecast import RegulatedForecast
from floodfan.io.formats.pi_xml import cache_pi_series
from floodfan.io.records import read_observations
from floodfan.io.what_if import parse_percents
from floodfan.reports.summaries.verdict import Caution, ForecastStatus, WarningCode
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message


def run_for_fews(run_path: Path) -> list[Message]:
    """Issue and export the forecast that the run file at `run_path` defines, and write its diagnostics.

    Return the diagnostics above the debug level, the most severe first.
    """
    diagnostics_path = _initialize_outputs(run_path)
    diagnostics: list[Diagnostic] = []
    try:
        with cache_pi_series():
            _execute_run(read_run_file(run_path), diagnostics)
    except InputError as error:
        write_diagnostics([Diagnostic(DiagnosticLevel.ERROR, error.message), *diagnostics], diagnostics_path)
        raise
    except Exception as error:
        failure = Diagnostic(DiagnosticLevel.FATAL, Message("fews.crashed", error=repr(error)))
        stack_trace = Diagnostic(DiagnosticLevel.DEBUG, Message.from_text(traceback.format_exc()))
        write_diagnostics([failure, *diagnostics, stack_trace], diagnostics_path)
        raise
    diagnostics.sort(key=lambda diagnostic: diagnostic.level)
    write_diagnostics(diagnostics, diagnostics_path)
    return [message for level, message in diagnostics if level < DiagnosticLevel.DEBUG]


def _initialize_outputs(run_path: Path) -> Path:
    """Replace the outputs of an earlier run, which Delft-FEWS would import as new if this one failed or was killed.

    Return the path of the diagnostics. If the run file gives no usable one, report that beside the run file.
    """
    try:
        try:
            path = find_diagnostics_path(run_path)
            write_diagnostics([Diagnostic(DiagnosticLevel.FATAL, Message("fews.interrupted"))], path)
        finally:
            for output_path in find_output_paths(run_path):
                remove_export(output_path)
    except InputError as error:
        if run_path.parent.is_dir():
            fallback_path = run_path.parent / FALLBACK_DIAGNOSTICS_NAME
            write_diagnostics([Diagnostic(DiagnosticLevel.ERROR, error.message)], fallback_path)
        raise
    return path


def _execute_run(run: FewsRun, diagnostics: list[Diagnostic]) -> None:
    """Append to `diagnostics` as the run proceeds, so that a failed run keeps its warnings."""
    forecast, rain_gaps = _issue_forecast(run, diagnostics)
    verdict = forecast.verdict
    _log(diagnostics, DiagnosticLevel.WARNING, [*rain_gaps, *verdict.caution_messages])
    if run.output_directory:
        forecast.save(run.output_directory)

    exported = ExportedForecast.from_forecast(forecast, verdict).convert_zone(run.utc_offset_h)
    cautions = [*exported.status.warnings, *(Caution(WarningCode.RAIN_MISSING, gap) for gap in rain_gaps)]
    exported = replace(exported, status=ForecastStatus.from_cautions(cautions))
    if exported.status.value == "stale" and not run.properties.allow_stale:
        raise InputError(Message("fews.forecast_stale", reason=exported.warning_messages[0]))
    summary = [verdict.headline_message, *verdict.detail_messages, exported.describe_status()]
    regulated = RegulatedForecast.from_pool(forecast.pool, exported) if forecast.pool else None
    forecasts = ForecastSet.from_basin(exported, regulated, run.properties.station)
    for path in run.output_paths:
        summary += export_forecasts(forecasts, path, station=run.properties.station, allow_stale=True)
    _log(diagnostics, DiagnosticLevel.INFO, summary)
    _log(diagnostics, DiagnosticLevel.DEBUG, verdict.note_messages)


def _issue_forecast(run: FewsRun, diagnostics: list[Diagnostic]) -> tuple[Forecast, list[Message]]:
    """Return the forecast, and the warnings about gaps in its future rain."""
    scheme = load_scheme(run.scheme_directory)
    validate_standalone(scheme.record)
    inputs = read_inputs(run, scheme.record)
    _log(diagnostics, DiagnosticLevel.WARNING, inputs.warnings)
    if scheme.record.utc_offset_h is None:
        _log(diagnostics, DiagnosticLevel.WARNING, [Message("fews.scheme_has_no_zone")])
    observations = read_observations(inputs.observation_source, scheme.record, {})
    scenario = build_scenario(run, inputs, observations, scheme.forecaster)
    _log(diagnostics, DiagnosticLevel.WARNING, scenario.warnings)
    _log(diagnostics, DiagnosticLevel.INFO, scenario.notes)

    options = scenario.options
    if run.properties.quantiles:
        options = replace(options, percents=tuple(parse_percents(parse_list(run.properties.quantiles))))
    forecast = issue_scheme_forecast(
        scheme, inputs.observation_source, options, lambda _: options.rains, run.archive_path
    )
    history = forecast.history
    if history.get_step_end(forecast.issued) + history.step <= history.find_last_end(scenario.time0):
        _log(diagnostics, DiagnosticLevel.WARNING, [Message("fews.observations_end_early", end=history.get_label(-1))])
    return forecast, scenario.rain_gaps


def _log(diagnostics: list[Diagnostic], level: DiagnosticLevel, messages: Iterable[Message]) -> None:
    diagnostics.extend(Diagnostic(level, message) for message in messages)
