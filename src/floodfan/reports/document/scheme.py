"""The scheme document: its cover, and the order of its chapters."""

from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.document.blocks import Cover, Document, Section, TableOfContents
from floodfan.reports.document.chapters.basin import build_basin_chapter
from floodfan.reports.document.chapters.conclusions import build_conclusion_chapter, build_summary
from floodfan.reports.document.chapters.critical_rainfall import build_critical_rainfall_chapter
from floodfan.reports.document.chapters.floods import (
    build_cause_appendix,
    build_flood_table_appendix,
    build_hydrograph_appendix,
)
from floodfan.reports.document.chapters.grades import build_grade_chapter
from floodfan.reports.document.chapters.method import build_method_chapter
from floodfan.reports.document.chapters.parameters import build_parameter_chapter
from floodfan.reports.document.chapters.record import build_record_chapter
from floodfan.reports.document.chapters.reproduction import build_reproduction_appendix
from floodfan.reports.summaries.scheme import summarize_scheme
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress

_COVER_BLANKS = "office", "prepared", "checked", "reviewed", "approved", "date"


def build_scheme_document(scheme: FittedScheme, progress: Progress = ignore_progress) -> Document:
    """Return the content of the document of `scheme`. Its figures are not drawn yet."""
    record = scheme.record
    verdict = summarize_scheme(scheme)
    subtitles = [Message("document.cover_model", step_h=record.step_h)]
    if record.config.station_code:
        subtitles.append(Message("document.cover_station", code=record.config.station_code))
    title = Message("document.title", name=record.name)
    title_lines = record.name, Message("document.cover_title")
    blanks = [Message(f"document.blank_{name}") for name in _COVER_BLANKS]
    chapters = [
        *build_basin_chapter(scheme),
        *build_record_chapter(scheme),
        *build_method_chapter(scheme),
        *build_parameter_chapter(scheme),
        *build_grade_chapter(scheme),
        *build_critical_rainfall_chapter(scheme, verdict.caution_messages, progress),
        *build_conclusion_chapter(scheme, verdict),
    ]
    sections = [
        Section([Cover(title_lines, subtitles, blanks, Message("document.cover_note"))], page_number_format=None),
        Section([TableOfContents(Message("document.contents"))], page_number_format="upperRoman"),
        Section(list(build_summary(scheme, verdict))),
        Section(chapters),
    ]
    if scheme.trial is not None and len(scheme.trial.floods.table):
        for build_appendix in (build_flood_table_appendix, build_cause_appendix, build_hydrograph_appendix):
            if blocks := list(build_appendix(scheme.trial.floods)):
                sections.append(Section(blocks, is_landscape=True))
    sections.append(Section(list(build_reproduction_appendix(scheme))))
    return Document(title, sections)
