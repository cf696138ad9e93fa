"""The critical rainfall of each warning stage, by soil wetness."""

from collections.abc import Collection, Iterator
from functools import partial

from floodfan.domain.forecast_options import CriticalRainfallOptions
from floodfan.forecasting.critical_rainfall_study import CriticalRainfallStudy, study_critical_rainfall
from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.document.blocks import Block, BulletList, Heading, Paragraph, Picture, Table
from floodfan.reports.document.cells import convert_message_table
from floodfan.reports.figures.critical_rainfall import plot_critical_rainfall
from floodfan.reports.formatting import join_sentences
from floodfan.reports.summaries.critical_rainfall import (
    build_wetness_tables,
    split_by_threshold,
    summarize_critical_rainfall,
)
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress


def build_critical_rainfall_chapter(
    scheme: FittedScheme, scheme_cautions: Collection[Message], progress: Progress
) -> Iterator[Block]:
    """`scheme_cautions` are in the last chapter, so this one does not repeat them."""
    yield Heading(Message("document.critical_rainfall"))
    if scheme.record.has_system_inflow:
        yield Paragraph(Message("system_reports.no_critical_rainfall"))
        return
    study = study_critical_rainfall(scheme, scheme.record, CriticalRainfallOptions(), progress)
    verdict = summarize_critical_rainfall(study)
    exhibits = list(_build_exhibits(study))
    yield Heading(Message("document.critical_rainfall_method"), "Heading2")
    yield Paragraph(Message("document.critical_rainfall_definition"))
    yield BulletList(verdict.detail_messages)
    yield Heading(Message("document.critical_rainfall_results"), "Heading2")
    yield Paragraph(verdict.headline_message, exhibits)
    yield from exhibits
    yield Paragraph(Message("document.critical_rainfall_limits"))
    yield BulletList([caution for caution in verdict.caution_messages if caution not in scheme_cautions])


def _build_exhibits(study: CriticalRainfallStudy) -> Iterator[Table | Picture]:
    """Yield a table for each threshold, and then the curves of those that need rain."""
    rain_tables = build_wetness_tables(study)
    for rain_table in rain_tables:
        caption = Message("document.critical_rainfall_table", threshold=rain_table.title)
        yield convert_message_table(caption, rain_table.table, text_columns=[0], note=join_sentences(*rain_table.notes))
    threshold_rows = split_by_threshold(study.table, study.thresholds)
    if indices := [index for index, rows in enumerate(threshold_rows) if (rows.rain_mm > 0).any()]:
        yield Picture(
            Message("document.critical_rainfall_figure"),
            Message("document.critical_rainfall_alt_text", thresholds=[rain_tables[index].title for index in indices]),
            partial(plot_critical_rainfall, study, indices),
        )
