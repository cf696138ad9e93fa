"""The summary of a scheme document, and its conclusions and limits."""

from collections.abc import Iterator

import numpy as np

from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.document.blocks import Block, BulletList, Heading, Paragraph
from floodfan.reports.document.chapters.grades import build_summary_table
from floodfan.reports.document.permitted_use import assess_permitted_use
from floodfan.reports.formatting import join_sentences
from floodfan.reports.summaries.grading import describe_permitted_use
from floodfan.reports.summaries.provenance import describe_provenance
from floodfan.reports.summaries.scheme import describe_basin_config
from floodfan.reports.summaries.verdict import Verdict
from floodfan.utils.messages import Message

_MAX_SUMMARY_CAUTION_COUNT = 3
_SUMMARY_NOTE_CODES = "reports.fixed_parameters", "reports.segmented_record"


def build_summary(scheme: FittedScheme, verdict: Verdict) -> Iterator[Block]:
    record = scheme.record
    yield Heading(Message("document.summary"), "FrontHeading")
    yield Paragraph(
        join_sentences(
            Message("document.purpose", name=record.name, area_km2=record.area_km2, step_h=record.step_h),
            Message("document.record_period", period=record.period),
            *describe_provenance(scheme),
        )
    )
    yield from _state_conclusion(scheme)
    if scheme.trial is not None and len(scheme.trial.floods.table):
        table = build_summary_table(scheme.trial)
        yield Paragraph(verdict.headline_message, [table])
        yield table
    elif scheme.trial is not None:
        yield Paragraph(verdict.headline_message)
    qualifications = [note for note in verdict.note_messages if note.code in _SUMMARY_NOTE_CODES]
    if record.step_h == 24:
        qualifications.append(Message("reports.daily_mean_flows"))
    if qualifications:
        yield Paragraph(join_sentences(*qualifications))
    if cautions := verdict.caution_messages:
        yield Paragraph(Message("document.cautions"))
        omitted_count = len(cautions) - _MAX_SUMMARY_CAUTION_COUNT
        omitted = [Message("document.more_cautions", count=omitted_count)] if omitted_count > 0 else []
        yield BulletList([*cautions[:_MAX_SUMMARY_CAUTION_COUNT], *omitted])
    yield Paragraph(Message("document.not_a_certificate"))


def _state_conclusion(scheme: FittedScheme) -> Iterator[Block]:
    use = assess_permitted_use(scheme)
    yield Paragraph(use.conclusion, style="Conclusion")
    yield BulletList(use.reservations)


def build_conclusion_chapter(scheme: FittedScheme, verdict: Verdict) -> Iterator[Block]:
    yield Heading(Message("document.conclusions"))
    yield Heading(Message("document.grade_and_use"), "Heading2")
    yield from _state_conclusion(scheme)
    yield Paragraph(Message("document.not_a_certificate"))
    yield Heading(Message("document.findings"), "Heading2")
    yield Paragraph(verdict.headline_message)
    # The verdict's own sentence on the permitted use has fewer reservations than the conclusion above.
    permission = describe_permitted_use(scheme.trial.floods) if scheme.trial is not None else None
    yield BulletList([finding for finding in verdict.detail_messages if not _contains_message(finding, permission)])
    yield Heading(Message("document.limits"), "Heading2")
    if verdict.caution_messages:
        yield Paragraph(Message("document.cautions"))
        yield BulletList(verdict.caution_messages)
    yield Paragraph(Message("document.further_limits"))
    record = scheme.record
    # The chapters on the basin and its data have these already.
    reported_notes = {*record.note_messages, *describe_basin_config(record), *assess_permitted_use(scheme).reservations}
    notes = [note for note in verdict.note_messages if note not in reported_notes]
    yield BulletList([*notes, *_list_general_limits(scheme)])


def _contains_message(message: Message, part: Message | None) -> bool:
    nested = (value for value in message.parameters.values() if isinstance(value, Message))
    return message == part or any(_contains_message(value, part) for value in nested)


def _list_general_limits(scheme: FittedScheme) -> Iterator[Message]:
    record = scheme.record
    if np.isfinite(record.flow_m3s).any():
        yield Message("document.limit_extrapolation", flow_m3s=np.nanmax(record.flow_m3s))
    if record.step_h == 24:
        yield Message("reports.daily_mean_flows")
    yield Message("document.limit_rain")
    is_regulated = record.has_pool or record.has_system_inflow
    yield Message("system_reports.limit_regulation" if is_regulated else "document.limit_regulation")
    yield Message("document.limit_revision")
