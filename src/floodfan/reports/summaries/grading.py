"""The text of a flood study: its grades, the sample that they rest on, the causes of failures, and the rules used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from floodfan.reports.formatting import (
    describe_grade,
    describe_list,
    describe_range,
    format_decimal,
    format_signed_percent,
    join_sentences,
)
from floodfan.reports.summaries.verdict import MessageTable, Verdict
from floodfan.utils.formatting import MISSING_VALUE, format_percent
from floodfan.utils.messages import Message
from floodfan.verification.failure_causes import list_failed_items
from floodfan.verification.grades import (
    CONFIDENCE_LEVEL,
    GRADES,
    TOLERANCE_ITEMS,
    Tolerances,
    compute_max_delays_h,
    get_lowest_grade,
)

if TYPE_CHECKING:  # a check does not load the models
    from floodfan.forecasting.flood_study import FloodStudy

_MAX_LISTED_FLOOD_COUNT = 5
_MAX_LISTED_CAUSE_COUNT = 3
_MIN_FRACTION_OF_NOMINAL_COVERAGE = 0.85
_PERMITTED_USES = {
    "A": Message("reports.use_official"),
    "B": Message("reports.use_official"),
    "C": Message("reports.use_reference"),
}


def summarize_floods(study: FloodStudy) -> Verdict:
    period = _select_period(study)
    headline = join_sentences(
        None if study.converged else Message("reports.grades_not_converged"), describe_grades(study)
    )
    in_sample_cautions = []
    if period != "test" and not study.may_be_tuned:  # the headline says so for given parameters
        in_sample_cautions.append(Message("reports.floods_in_sample"))
    return Verdict(
        headline,
        tuple(describe_flood_scores(study)),
        (*in_sample_cautions, *study.warnings, *find_flood_cautions(study)),
        (*find_flood_notes(study), *study.notes),
    )


def describe_grades(study: FloodStudy, period: str | None = None) -> Message:
    """Return the headline grade of `period`, with its qualifications. The default is the test, if it has floods."""
    period = period or _select_period(study)
    if period not in study.grades.index:
        return Message("reports.no_test_flood")
    # A few well simulated test floods must not conceal a lower grade on the many calibration floods.
    grade = study.grades.grade[period]
    is_calibration_worse = get_lowest_grade(study.grades.grade.get("calibration", grade), grade) != grade
    is_provisional = grade in _PERMITTED_USES and not study.has_sufficient_sample
    nonstandard_names = study.settings.tolerances.nonstandard_names
    return join_sentences(
        _describe_period_grade(study, "calibration") if is_calibration_worse else None,
        _describe_period_grade(study, period),
        Message("grading.provisional") if is_provisional else None,
        Message("grading.nonstandard_tolerances", names=nonstandard_names) if nonstandard_names else None,
        Message("grading.may_be_tuned") if study.may_be_tuned else None,
    )


def describe_permitted_use(study: FloodStudy) -> Message | None:
    """Return the use that the standard allows. None if the test grade is none, provisional, or not the lowest."""
    grades = study.grades
    if "test" not in grades.index or grades.provisional["test"]:
        return None
    grade = grades.grade["test"]
    return _PERMITTED_USES.get(grade) if get_lowest_grade(*grades.grade) == grade else None


def describe_flood_count(period: str, flood_count: int) -> Message:
    return Message("reports.test_floods" if period == "test" else "reports.calibration_floods", count=flood_count)


def describe_floods(study: FloodStudy, period: str) -> Message:
    """Return the number and kind of the floods of `period`."""
    flood_count = study.grades.floods[period]
    if study.may_be_tuned and len(study.grades) == 1:
        return Message("grading.floods", count=flood_count)
    return describe_flood_count(period, flood_count)


def describe_flood_scores(study: FloodStudy, period: str | None = None) -> Iterator[Message]:
    """Yield the details of a verdict on the floods of `period`, which is as in `describe_grades`."""
    period = period or _select_period(study)
    if period not in study.grades.index:
        return
    row = study.grades.loc[period]
    yield join_sentences(
        Message("reports.pass_rates", peak=row.peak, peak_time=row.peak_time, depth=row.depth, nse=row.nse),
        describe_permitted_use(study),
        _describe_grade_limits(row),
    )
    if "peak_level" in row:
        yield Message("grading.level_pass_rate", rate=row.peak_level, grade=describe_grade(row.peak_level_grade))
    if "updated_grade" in row:
        yield Message(
            "grading.updated_pass_rates",
            peak=row.updated_peak,
            peak_time=row.updated_peak_time,
            depth=row.updated_depth,
            nse=row.updated_nse,
            grade=describe_grade(row.updated_grade),
        )
    yield from _describe_common_causes(study.table[study.table.period == period])
    if study.has_intervals and study.has_given_parameters:
        percent = study.settings.band_percent
        yield Message("grading.predictive_coverage", percent=percent, coverage=row.predictive_coverage)
    elif study.has_intervals:
        yield Message(
            "reports.flood_coverage",
            percent=study.settings.band_percent,
            parameter_coverage=row.parameter_coverage,
            predictive_coverage=row.predictive_coverage,
        )


def find_flood_cautions(study: FloodStudy) -> Iterator[Message]:
    if study.excluded_floods:
        floods = describe_list(study.excluded_floods, _MAX_LISTED_FLOOD_COUNT, are_clauses=True)
        yield Message("reports.floods_excluded", count=len(study.excluded_floods), floods=floods)
    if "test" in study.grades.index and study.has_intervals:
        percent = study.settings.band_percent
        coverage = study.grades.predictive_coverage["test"]
        if coverage < _MIN_FRACTION_OF_NOMINAL_COVERAGE * percent / 100:
            yield Message("reports.low_flood_coverage", percent=percent, coverage=coverage)


def find_flood_notes(study: FloodStudy) -> Iterator[Message]:
    settings = study.settings
    flood_count = len(study.table)
    if 0 < study.sample_size.test_flood_count < settings.tolerances.min_test_flood_count:
        yield Message("reports.few_test_floods", count=study.sample_size.test_flood_count)
    if flood_count and not study.has_sufficient_sample:
        yield _describe_sample_size(study)
    if isinstance(settings.floods, int) and flood_count < settings.floods:
        yield Message("reports.fewer_floods_than_requested", requested=settings.floods, actual=flood_count)
    if isinstance(settings.floods, list) and flood_count < len(settings.floods):
        yield Message("reports.listed_floods_outside_record", count=len(settings.floods) - flood_count)
    if settings.fixed and not settings.fixed_tuned_until and not study.has_given_parameters:
        yield Message("reports.fixed_parameters", names=list(settings.fixed))


def build_grade_table(study: FloodStudy) -> MessageTable:
    """Return a row for each item, and a column for each period without updating and, if it was graded, with it."""
    grades = study.grades.sort_index(ascending=False)
    prefixes = ("", "updated_") if "updated_grade" in grades else ("",)
    columns = [(period, prefix, row) for prefix in prefixes for period, row in grades.iterrows()]
    headers = [
        Message(f"grading.heading_{prefix or 'simulated_'}floods", floods=describe_floods(study, period))
        for period, prefix, _ in columns
    ]
    rows: list[tuple[Message | str, ...]] = [
        (_describe_item(item), *(_describe_score(row, prefix, item) for _, prefix, row in columns))
        for item in (*TOLERANCE_ITEMS, "hydrograph", "nse", "timeliness")
        if item in grades
    ]
    overall_grades = []
    for _, prefix, row in columns:
        grade = row[f"{prefix}grade"]
        name = describe_grade(grade)
        is_marked = row.provisional and grade in _PERMITTED_USES
        overall_grades.append(Message("grading.provisional_grade", grade=name) if is_marked else name)
    return MessageTable((Message("grading.item"), *headers), (*rows, (Message("grading.overall"), *overall_grades)))


def describe_sample(study: FloodStudy) -> list[Message]:
    """Return the size of the sample against the required one, and what it leaves uncertain."""
    if study.table.empty:
        return []
    period = _select_period(study)
    row = study.grades.loc[period]
    ranges = {
        item: describe_range(*(format_percent(row[f"{item}_{side}"]) for side in ("lower", "upper")))
        for item in ("peak", "peak_time", "depth")
    }
    limits = Message(
        "grading.pass_rate_limits", floods=describe_floods(study, period), confidence=CONFIDENCE_LEVEL, **ranges
    )
    return [_describe_sample_size(study), join_sentences(limits, _describe_grade_limits(row))]


def describe_timeliness(study: FloodStudy) -> list[Message]:
    """Return the lead time that the floods allow, and the timeliness grade or the delay that would earn each."""
    if "lead_h" not in study.grades:
        return []
    tolerances = study.settings.tolerances
    row = study.grades.loc[_select_period(study)]
    if row.lead_h == 0:
        return [Message("grading.no_lead_time", step_h=study.step_h)]
    max_minutes = np.floor(np.round(60 * np.array(compute_max_delays_h(row.lead_h, tolerances)), 6))
    if tolerances.issue_delay_h is None:
        result = Message("grading.timeliness_ungraded")
    else:
        result = Message(
            "grading.timeliness_graded",
            delay_h=tolerances.issue_delay_h,
            coefficient=row.timeliness,
            grade=describe_grade(row.timeliness_grade),
        )
    return [Message("grading.max_delays", lead_h=row.lead_h, minutes=max_minutes), result]


def describe_level_basis(study: FloodStudy) -> list[Message]:
    """Return what the peak levels were compared with, or that they were not graded."""
    if "peak_level_observed" not in study.table:
        return [Message("grading.levels_ungraded")]
    observed_count = study.table.peak_level_observed.sum()
    is_configured = study.table.peak_over_rating.notna().any()
    messages = [Message("grading.levels_by_configured_rating" if is_configured else "grading.levels_by_fitted_rating")]
    if observed_count < len(study.table):
        messages.append(Message("grading.levels_unobserved", count=len(study.table) - observed_count))
    return messages


def build_cause_table(study: FloodStudy) -> MessageTable:
    """Return a row for each failed flood, the test's first: its name, period, failed items and likely cause."""
    headers = tuple(Message(f"grading.heading_{name}") for name in ("flood", "period", "failed_items", "cause"))
    rows = [
        (
            row["flood"],
            MISSING_VALUE if study.may_be_tuned else Message(f"grading.period_{row['period']}"),
            Message("reports.list", items=[_describe_item(item) for item in list_failed_items(row)]),
            cause,
        )
        for row in study.table.sort_values("period", ascending=False, kind="stable").to_dict("records")
        if (cause := describe_cause(row))
    ]
    return MessageTable(headers, tuple(rows))


def describe_cause(row: Mapping[str, Any]) -> Message | None:
    """Return the likely cause of failure, with its evidence, for a row of `FloodStudy.table`. None if it has none."""
    cause = row.get("cause")
    if not cause:
        return None
    evidence_code = cause
    if cause == "rain_low" and row["direct_runoff_ratio"] > 1:
        evidence_code = "runoff_exceeds_rain"
    elif cause in ("rain_low", "rain_high"):
        evidence_code = "rain" if np.isnan(row["wetness_change"]) else "rain_or_wetness"
    elif cause in ("flat_peak", "sharp_peak"):
        evidence_code = "shape"
    elif cause == "timing":
        evidence_code = "late" if row["peak_time_error_h"] > 0 else "early"
    evidence = Message(
        f"grading.evidence_{evidence_code}",
        **{name: value for name, value in row.items() if isinstance(value, float)},
        time_error_h=abs(row["peak_time_error_h"]),
        signed_shape_error=format_signed_percent(row["shape_error"]),
        signed_wetness_change=format_signed_percent(row["wetness_change"]),
    )
    return Message("grading.cause_with_evidence", cause=_describe_cause_name(cause), evidence=evidence)


def describe_tolerances(tolerances: Tolerances) -> list[Message]:
    """Return a sentence for each rule of grading, with the values of `tolerances`."""
    return [
        Message("pages.peak_tolerance", fraction=tolerances.peak_share),
        Message(
            "grading.level_tolerance",
            fraction=tolerances.level_fraction,
            min_m=tolerances.min_level_m,
            flow_fraction=tolerances.min_level_flow_fraction,
        ),
        Message("pages.time_tolerance", fraction=tolerances.peak_time_share, min_h=tolerances.peak_time_least_h),
        Message(
            "pages.depth_tolerance",
            fraction=tolerances.depth_share,
            min_mm=tolerances.depth_least_mm,
            max_mm=tolerances.depth_most_mm,
        ),
        Message(
            "pages.hydrograph_tolerance",
            fraction=tolerances.hydrograph_share,
            min_fraction=tolerances.hydrograph_least_share,
        ),
        Message("pages.nse_definition"),
        Message("pages.grade_limits", pass_rates=tolerances.pass_rates, nse_limits=tolerances.nse_limits),
        Message("grading.timeliness_limits", limits=tolerances.timeliness_limits, delays_h=tolerances.delay_limits_h),
        _describe_required_sample(tolerances),
    ]


def describe_clause_sources() -> list[Message]:
    """Return how each rule of grading is known: second-hand, from memory, or as floodfan's own interpretation."""
    return [
        Message("pages.standard_disclaimer"),
        Message("grading.clauses_second_hand"),
        Message("grading.clauses_from_memory"),
        Message("grading.clauses_interpreted"),
        Message("grading.clauses_newer_edition"),
    ]


def _select_period(study: FloodStudy) -> str:
    return "calibration" if list(study.grades.index) == ["calibration"] else "test"


def _describe_period_grade(study: FloodStudy, period: str) -> Message:
    floods = describe_floods(study, period)
    grade = study.grades.grade[period]
    if grade not in _PERMITTED_USES:
        return Message("reports.simulation_ungraded", floods=floods)
    return Message("reports.simulation_graded", floods=floods, grade=describe_grade(grade))


def _describe_grade_limits(row: pd.Series) -> Message | None:
    """Return the range of grades that the floods of one row of `FloodStudy.grades` allow, unless it is one grade."""
    if row.lowest_grade == row.highest_grade:
        return None
    lowest = Message("grading.below_c") if row.lowest_grade == GRADES[-1] else describe_grade(row.lowest_grade)
    highest = describe_grade(row.highest_grade)
    return Message("grading.grade_range", count=row.floods, lowest=lowest, highest=highest)


def _describe_sample_size(study: FloodStudy) -> Message:
    return join_sentences(
        _describe_required_sample(study.settings.tolerances),
        Message("grading.actual_sample", **study.sample_size._asdict()),
    )


def _describe_required_sample(tolerances: Tolerances) -> Message:
    return Message(
        "grading.required_sample",
        flood_count=tolerances.min_flood_count,
        years=tolerances.min_years,
        test_flood_count=tolerances.min_test_flood_count,
        test_years=tolerances.min_test_years,
    )


def _describe_score(row: pd.Series, prefix: str, item: str) -> Message | str:
    if item == "timeliness":  # it does not depend on updating
        prefix = ""
    score = row[prefix + item]
    text = format_decimal(score) if item in ("nse", "timeliness") else format_percent(score)
    return Message("grading.score_and_grade", score=text, grade=describe_grade(row[f"{prefix}{item}_grade"]))


def _describe_common_causes(floods: pd.DataFrame) -> Iterator[Message]:
    if "cause" not in floods or (floods.cause == "").all():
        return
    counts = floods.cause[floods.cause != ""].value_counts()
    causes = [
        Message("grading.cause_and_count", cause=_describe_cause_name(str(cause)), flood_count=count)
        for cause, count in counts.head(_MAX_LISTED_CAUSE_COUNT).items()
    ]
    yield Message("grading.common_causes", count=counts.sum(), causes=causes)


def _describe_cause_name(cause: str) -> Message:
    return Message(f"grading.cause_name_{cause}")


def _describe_item(item: str) -> Message:
    return Message(f"grading.item_{item}")
