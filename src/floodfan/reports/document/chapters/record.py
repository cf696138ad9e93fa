"""The data of a scheme, and the results of their checks."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from floodfan.calibration.data_requirements import find_water_balance_faults
from floodfan.domain.basin import Basin
from floodfan.domain.settings import FloodMark
from floodfan.forecasting.drift import detect_scheme_drift
from floodfan.forecasting.scheme import FittedScheme
from floodfan.preprocessing.faults import find_faults
from floodfan.reports.document.blocks import Block, BulletList, Column, Heading, Paragraph, Picture, Table
from floodfan.reports.document.cells import drop_empty_columns, format_completeness, format_table_time
from floodfan.reports.figures.hydrographs import plot_double_mass_curves, plot_record
from floodfan.reports.formatting import format_decimal, join_sentences
from floodfan.reports.summaries.drift import describe_drift
from floodfan.utils.formatting import MISSING_VALUE, format_flow
from floodfan.utils.messages import Message

_MIN_COMPLETENESS_FOR_TOTAL = 0.95


def build_record_chapter(scheme: FittedScheme) -> Iterator[Block]:
    record = scheme.record
    has_flow = bool(np.isfinite(record.flow_m3s).any())
    yield Heading(Message("document.data"))
    yield Heading(Message("document.data_used"), "Heading2")
    period = record.period
    if record.utc_offset_h is not None:
        period = Message("reports.period_in_zone", period=period, utc_offset_h=record.utc_offset_h)
    table = drop_empty_columns(_build_annual_table(record))
    picture = Picture(
        Message("document.record_figure"),
        Message("document.record_alt_text", period=record.period),
        partial(plot_record, record),
    )
    exhibits: list[Table | Picture] = [table, picture] if has_flow else [table]
    yield Paragraph(
        join_sentences(
            Message("document.record_period", period=period),
            Message("document.record_step", step_h=record.step_h),
            Message("document.segmented") if record.is_segmented else None,
            None if has_flow else Message("document.no_flow"),
            Message("document.rated_flows") if record.has_rated_flows else None,
        ),
        exhibits,
    )
    yield Paragraph(Message("document.data_placeholder"), style="Placeholder")
    yield from exhibits
    if scheme.settings.flood_marks:
        marks = _build_flood_mark_table(scheme.settings.flood_marks)
        yield Paragraph(Message("provenance.flood_marks", count=len(marks.rows)), [marks])
        yield marks

    yield Heading(Message("document.checks"), "Heading2")
    faults = (*find_faults(record), *find_water_balance_faults(record))
    outcome = Message("document.faults_found" if faults else "document.no_faults_found")
    yield Paragraph(
        join_sentences(Message("document.checks_made" if has_flow else "document.rain_checks_made"), outcome)
    )
    yield BulletList(faults)
    if record.note_messages:
        yield Paragraph(Message("document.reading_notes"))
        yield BulletList(record.note_messages)
    if has_flow:
        yield from _describe_consistency(scheme)


def _describe_consistency(scheme: FittedScheme) -> Iterator[Block]:
    yield Heading(Message("document.consistency"), "Heading2")
    picture = Picture(
        Message("pages.double_mass"),
        Message("document.double_mass_alt_text"),
        partial(plot_double_mass_curves, scheme.record),
    )
    yield from map(Paragraph, describe_drift(detect_scheme_drift(scheme)))
    yield Paragraph(Message("document.double_mass"), [picture])
    yield picture


def _build_flood_mark_table(marks: Sequence[FloodMark]) -> Table:
    columns = (
        Column(Message("document.date")),
        Column(Message("grading.item_peak"), "m³/s"),
        Column(Message("grading.item_peak_level"), "m"),
        Column(Message("document.mark_error"), "%"),
    )
    rows = [
        (
            f"{pd.Timestamp(mark.time):%Y-%m-%d}",
            MISSING_VALUE if mark.peak_m3s is None else f"{mark.peak_m3s:,g}",
            MISSING_VALUE if mark.level_m is None else format_decimal(mark.level_m),
            f"{mark.error_percent:g}",
        )
        for mark in sorted(marks, key=lambda mark: mark.time)
    ]
    return Table(Message("document.mark_table"), columns, rows)


def compute_annual_statistics(record: Basin) -> pd.DataFrame:
    """Return a row for each calendar year that has data, over the steps within segments.

    A total is the mean of the recorded values times `day_count`, or NaN if too many values are missing. `runoff_mm`
    excludes the upstream inflow.
    """
    runoff_mm = (record.flow_m3s - record.filled_upstream_m3s.sum(axis=1)) / record.m3s_per_mm
    series = {
        "rain_mm": record.known_rain_mm,
        "pet_mm": record.pet_mm,
        "runoff_mm": np.where(record.stale_upstream_mask, np.nan, runoff_mm),
        "flow_m3s": record.flow_m3s,
    }
    steps = pd.DataFrame(series, record.times)[~record.inter_segment_mask]
    years = steps.groupby(steps.index.year)
    completeness = years.count().div(years.size(), axis=0)
    totals = years.mean().mul(years.size(), axis=0).where(completeness >= _MIN_COMPLETENESS_FOR_TOTAL)
    flow_m3s = steps.flow_m3s.dropna()
    return totals.drop(columns="flow_m3s").assign(
        day_count=years.size() / record.count_steps(days=1),
        rain_completeness=completeness.rain_mm,
        flow_completeness=completeness.flow_m3s,
        runoff_ratio=totals.runoff_mm / totals.rain_mm.where(totals.rain_mm > 0),
        max_flow_m3s=years.flow_m3s.max(),
        max_flow_time=flow_m3s.groupby(flow_m3s.index.year).idxmax(),
    )


def _build_annual_table(record: Basin) -> Table:
    completeness = Message("document.completeness")
    maximum = Message("document.max_flow")
    columns = (
        Column(Message("document.year")),
        Column(Message("document.day_count")),
        Column(Message("document.rain"), "mm"),
        Column(Message("document.evaporation"), "mm"),
        Column(Message("document.local_runoff" if record.inflows else "pages.runoff_depth"), "mm"),
        Column(Message("document.runoff_ratio")),
        Column(Message("document.flow"), "m³/s", maximum),
        Column(Message("pages.time"), group=maximum),
        Column(Message("document.rain"), "%", completeness),
        Column(Message("document.flow"), "%", completeness),
    )
    rows = [
        (
            str(year.Index),
            *(format_decimal(value, 0) for value in (year.day_count, year.rain_mm, year.pet_mm, year.runoff_mm)),
            format_decimal(year.runoff_ratio),
            format_flow(year.max_flow_m3s),
            format_table_time(year.max_flow_time, record.step_h),
            format_completeness(year.rain_completeness),
            format_completeness(year.flow_completeness),
        )
        for year in compute_annual_statistics(record).itertuples()
    ]
    note = Message("document.annual_note", min_completeness=_MIN_COMPLETENESS_FOR_TOTAL, step_h=record.step_h)
    return Table(Message("document.annual_table"), columns, rows, note)
