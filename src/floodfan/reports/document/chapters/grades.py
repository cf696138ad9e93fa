"""The accuracy of a scheme: the rules of grading, and its grades without and with updating."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from floodfan.forecasting.flood_study import FloodStudy
from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation
from floodfan.reports.document.blocks import Block, BulletList, Column, Heading, Paragraph, Picture, Table
from floodfan.reports.document.cells import convert_message_table, format_rounded_down
from floodfan.reports.document.chapters.floods import describe_flood_span, describe_period
from floodfan.reports.document.figures import plot_single_flood
from floodfan.reports.figures.diagnostics import plot_scores
from floodfan.reports.figures.hydrographs import plot_holdout_simulation, plot_largest_flood
from floodfan.reports.formatting import (
    describe_duration,
    describe_future_rain,
    describe_range,
    format_decimal,
    join_sentences,
)
from floodfan.reports.summaries.grading import (
    build_grade_table,
    describe_clause_sources,
    describe_grades,
    describe_level_basis,
    describe_sample,
    describe_timeliness,
    describe_tolerances,
)
from floodfan.reports.summaries.scheme import is_untested_in_system
from floodfan.utils.formatting import MISSING_VALUE, format_flow, to_display_time
from floodfan.utils.messages import Message
from floodfan.verification.grades import OVERALL_GRADE_ITEMS

_UPDATED_ITEMS = "peak", "peak_time", "depth", "hydrograph", "nse"


def build_grade_chapter(scheme: FittedScheme) -> Iterator[Block]:
    yield Heading(Message("document.accuracy"))
    trial = scheme.trial
    if trial is None:
        yield Paragraph(
            Message("system_reports.no_common_test" if is_untested_in_system(scheme) else "document.not_tested")
        )
        return
    if trial.is_outdated:
        yield Paragraph(Message("reports.scores_outdated"), style="Conclusion")
    study = trial.floods
    yield Heading(Message("document.grading_rules"), "Heading2")
    yield from _describe_rules(study)
    yield Heading(Message("document.periods"), "Heading2")
    yield from _describe_periods(scheme, trial)
    if len(study.table):
        yield Heading(Message("document.flood_grades"), "Heading2")
        yield from _describe_flood_grades(trial)
    yield Heading(Message("document.simulated_hydrographs"), "Heading2")
    yield from _describe_simulation(scheme, trial)
    yield Heading(Message("document.with_updating"), "Heading2")
    yield from _describe_updated_forecasts(scheme, trial)
    yield Heading(Message("document.probabilistic_scores"), "Heading2")
    yield from _describe_scores(trial)


def _describe_rules(study: FloodStudy) -> Iterator[Block]:
    yield Paragraph(Message("document.rules_introduction"))
    yield Paragraph("DC = 1 − Σ(Qc − Qo)² / Σ(Qo − Qm)²", style="Formula")
    yield Paragraph(Message("document.nse_symbols"))
    yield BulletList(describe_tolerances(study.settings.tolerances))
    if names := study.settings.tolerances.nonstandard_names:
        yield Paragraph(Message("grading.nonstandard_tolerances", names=names), style="Conclusion")
    disclaimer, *sources = describe_clause_sources()
    yield Paragraph(disclaimer)
    yield BulletList(sources)


def _describe_periods(scheme: FittedScheme, trial: HoldoutEvaluation) -> Iterator[Block]:
    record = scheme.record
    floods = trial.floods.table
    rows = []
    for period, first_row, last_row in (("calibration", 0, trial.first_row - 1), ("test", trial.first_row, -1)):
        peaks_m3s = floods[floods.period == period].get("observed_peak_m3s", pd.Series())
        rows.append(
            (
                describe_period(period),
                describe_range(record.get_label(first_row), record.get_label(last_row)),
                str(len(peaks_m3s)),
                describe_range(*map(format_flow, peaks_m3s.agg(["min", "max"]))) if len(peaks_m3s) else MISSING_VALUE,
            )
        )
    columns = (
        Column(Message("pages.period")),
        Column(Message("document.span")),
        Column(Message("pages.flood_count")),
        Column(Message("pages.observed_peak"), "m³/s"),
    )
    table = Table(Message("document.periods"), columns, rows)
    code = "document.split_sample" if scheme.posterior.names else "document.split_sample_given"
    yield Paragraph(Message(code), [table])
    yield table
    yield Paragraph(join_sentences(*describe_sample(trial.floods)) if len(floods) else Message("reports.no_test_flood"))


def build_summary_table(trial: HoldoutEvaluation) -> Table:
    """Return the scores that determine the grade of each period. `trial` has at least one flood."""
    grades = trial.floods.grades
    prefixes = ("", "updated_") if "updated_grade" in grades and not trial.is_outdated else ("",)
    rows = [
        (
            Message("document.updated" if prefix else "document.not_updated"),
            describe_period(period),
            *_format_scores(row, [prefix + item for item in OVERALL_GRADE_ITEMS]),
            Message(f"document.overall_grade_{row[f'{prefix}grade'].lower()}"),
        )
        for prefix in prefixes
        for period, row in grades.to_dict("index").items()
    ]
    columns = (
        Column(Message("document.updating_column")),
        Column(Message("pages.period")),
        *_list_score_columns(OVERALL_GRADE_ITEMS),
        Column(Message("pages.grade")),
    )
    return Table(Message("document.summary_table"), columns, rows, Message("document.summary_note"))


def _describe_flood_grades(trial: HoldoutEvaluation) -> Iterator[Block]:
    study = trial.floods
    estimator = "given" if study.has_given_parameters else study.settings.single_forecast
    caption = Message("document.grade_table")
    table = convert_message_table(
        caption, build_grade_table(study), text_columns=[0], note=Message("pages.grade_cells")
    )
    yield Paragraph(join_sentences(Message("pages.grades_help"), Message(f"pages.graded_{estimator}")))
    if "updated_grade" in study.grades:
        yield Paragraph(Message("pages.graded_with_updating"))
    yield Paragraph(join_sentences(describe_grades(study), Message("document.see_appendices")), [table])
    yield table
    if "cause" not in study.table:
        yield Paragraph(Message("document.graded_by_earlier_version"))
        return
    yield Paragraph(join_sentences(*describe_level_basis(study)))
    yield Paragraph(join_sentences(*describe_timeliness(study)))


def _describe_simulation(scheme: FittedScheme, trial: HoldoutEvaluation) -> Iterator[Block]:
    nse_code = "reports.routed_simulation_nse" if scheme.record.inflows else "reports.simulation_nse"
    nse = Message(nse_code, nse=trial.simulation_nse)
    simulation = Picture(Message("document.simulation_figure"), nse, partial(plot_holdout_simulation, scheme))
    pictures = [simulation, *_list_largest_floods(trial.floods)]
    yield Paragraph(Message("document.whole_test_period", finding=nse), pictures)
    yield from pictures


def _list_largest_floods(study: FloodStudy) -> Iterator[Picture]:
    for period, floods in study.table.groupby("period"):
        largest = floods.loc[[floods.observed_peak_m3s.idxmax()]]
        flood = largest.iloc[0]
        yield Picture(
            Message(
                "document.largest_flood_figure",
                period=describe_period(period),
                span=describe_flood_span(largest, study.step_h),
            ),
            Message(
                "document.largest_flood_alt_text",
                flood=flood.flood,
                observed_m3s=flood.observed_peak_m3s,
                time=to_display_time(flood.observed_peak_time, study.step_h),
                simulated_m3s=flood.simulated_peak_m3s,
            ),
            partial(plot_single_flood, study, flood.flood),
        )


def _list_score_columns(items: Sequence[str]) -> list[Column]:
    pass_rate = Message("document.pass_rate")
    return [
        Column(Message("pages.flood_count")),
        *(
            Column(Message("document.nse"))
            if item == "nse"
            else Column(Message(f"grading.item_{item}"), "%", pass_rate)
            for item in items
        ),
    ]


def _format_scores(row: Mapping[str, Any], items: Sequence[str]) -> Iterator[Message | str]:
    yield str(row["floods"])
    for item in items:
        score = format_rounded_down(row[item], 3) if item.endswith("nse") else format_rounded_down(100 * row[item], 1)
        grade = Message(f"document.short_grade_{row[f'{item}_grade'].lower()}")
        yield Message("document.score_and_grade", score=score, grade=grade)


def _label_model(trial: HoldoutEvaluation, caption: Message) -> Message:
    return Message("document.of_earlier_model", caption=caption) if trial.is_outdated else caption


def _describe_updated_forecasts(scheme: FittedScheme, trial: HoldoutEvaluation) -> Iterator[Block]:
    if len(trial.updated_grades):
        rows = []
        grades = trial.updated_grades.query("forecaster == 'scheme' or rain == 'unknown'")
        for lead_h, lead_grades in grades.groupby("lead_h"):
            for index, row in enumerate(lead_grades.to_dict("records")):
                is_scheme = row["forecaster"] == "scheme"
                method = Message(f"document.method_{row['rain']}" if is_scheme else "document.method_persistence")
                rows.append(("" if index else describe_duration(lead_h), method, *_format_scores(row, _UPDATED_ITEMS)))
        columns = (
            Column(Message("pages.lead_time")),
            Column(Message("pages.forecast")),
            *_list_score_columns(_UPDATED_ITEMS),
        )
        caption = _label_model(trial, Message("document.updated_grade_table"))
        table = Table(caption, columns, rows, Message("document.updated_grade_note"))
        yield Paragraph(Message("pages.updated_grades_help"), [table])
        yield table
    if len(trial.largest_flood):
        times = trial.largest_flood.valid
        span = describe_range(*(to_display_time(time, scheme.record.step_h) for time in (times.min(), times.max())))
        picture = Picture(
            _label_model(trial, Message("document.updated_flood_figure", span=span)),
            Message("document.updated_flood_alt_text"),
            partial(plot_largest_flood, scheme),
        )
        yield Paragraph(Message("pages.largest_flood_help"), [picture])
        yield picture


def _describe_scores(trial: HoldoutEvaluation) -> Iterator[Block]:
    columns = (
        Column(Message("pages.future_rain")),
        Column(Message("pages.lead_time")),
        Column(Message("pages.case_count")),
        Column(Message("document.scheme"), "m³/s", "CRPS"),
        Column(Message("document.persistence"), "m³/s", "CRPS"),
        Column(Message("reports.heading_coverage_90"), "%"),
    )
    tables = []
    for subset, scores in trial.scores[trial.scores.cases > 0].groupby("subset"):
        rows = [
            (
                describe_future_rain(row.rain),
                describe_duration(row.lead_h),
                f"{row.cases:,.0f}",
                format_flow(row.crps_m3s),
                format_flow(row.persistence_crps_m3s),
                format_decimal(100 * row.coverage_90, 0),
            )
            for row in scores.sort_values(["rain", "lead_h"]).itertuples()
        ]
        note = Message("document.flood_steps_note") if subset == "floods" else ""
        tables.append(Table(_label_model(trial, Message(f"document.score_table_{subset}")), columns, rows, note))
    picture = Picture(
        _label_model(trial, Message("document.score_figure")),
        Message("document.score_alt_text"),
        partial(plot_scores, trial.scores),
    )
    yield Paragraph(Message("document.scores"), [*tables, picture])
    yield from tables
    yield picture
