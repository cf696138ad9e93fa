"""Rendering of a `Document` as a .docx file whose headings, captions, references and contents stay editable."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from string import ascii_uppercase
from typing import Any, NamedTuple

import docx
from docx.enum.section import WD_ORIENTATION
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.shared import Emu, Length, Mm
from jinja2 import Environment, PackageLoader, StrictUndefined

from floodfan import __version__
from floodfan.reports.document.blocks import (
    Block,
    BulletList,
    Cover,
    Document,
    Heading,
    Paragraph,
    Picture,
    Section,
    Table,
    TableOfContents,
    Text,
)
from floodfan.reports.document.markup import (
    create_bookmark,
    create_element,
    create_field,
    create_field_end,
    create_field_start,
    create_paragraph,
    create_run,
    sanitize_text,
)
from floodfan.reports.document.word_images import render_png
from floodfan.reports.document.word_tables import create_table
from floodfan.utils.messages import Message, get_language
from floodfan.utils.progress import Progress, ignore_progress

_A4_SIZE = Mm(210), Mm(297)
_MARGIN = Mm(25)
_LANDSCAPE_VERTICAL_MARGIN = Mm(22)
_HEADER_DISTANCE = Mm(13)
_PICTURE_TEXT_HEIGHT = Mm(38)  # of a page, left for a heading, a caption and a note
_MAX_PROPERTY_LENGTH = 255
_UNUSED_RELATIONSHIP_NAMES = "thumbnail", "stylesWithEffects", "customXml"  # in python-docx's template
_REFERENCE_MARKER = "\0"
_CONTENTS_INSTRUCTION = r'TOC \o "1-2" \h \z \u'
_UNKNOWN_PAGE_NUMBER = "–"
_WORD_2013_ONLY = (
    '<mc:AlternateContent xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    ' xmlns:w15="http://schemas.microsoft.com/office/word/2012/wordml">'
    '<mc:Choice Requires="w15"/><mc:Fallback/></mc:AlternateContent>'
)


class _Target(NamedTuple):
    """A heading, table or picture that a field can refer to."""

    bookmark_id: int
    bookmark_name: str
    number: str  # as Word will compute it


def render_docx(document: Document, progress: Progress = ignore_progress) -> bytes:
    """Return the .docx file of `document`, in the caller's language."""
    return _WordRenderer(document, progress).render()


class _WordRenderer:
    def __init__(self, document: Document, progress: Progress) -> None:
        self._document = document
        self._progress = progress
        self._targets = _number_targets(document.blocks)
        self._picture_count = sum(isinstance(block, Picture) for block in document.blocks)
        self._word = _create_word_document(document.title)

    def render(self) -> bytes:
        previous_section = None
        for section in self._document.sections:
            if previous_section:
                self._end_section()
            self._set_up_pages(section, previous_section)
            for block in section.blocks:
                for element in self._create_elements(block):
                    self._word.element.body.sectPr.addprevious(element)
            previous_section = section
        stream = io.BytesIO()
        self._word.save(stream)
        return stream.getvalue()

    def _end_section(self) -> None:
        self._word.add_section()
        self._word.element.body.sectPr.getprevious().style = "Spacer"  # the paragraph that holds the break

    def _set_up_pages(self, section: Section, previous_section: Section | None) -> None:
        pages = self._word.sections[-1]
        pages.orientation = WD_ORIENTATION.LANDSCAPE if section.is_landscape else WD_ORIENTATION.PORTRAIT
        pages.page_width, pages.page_height = sorted(_A4_SIZE, reverse=section.is_landscape)
        pages.left_margin = pages.right_margin = _MARGIN
        pages.top_margin = pages.bottom_margin = _LANDSCAPE_VERTICAL_MARGIN if section.is_landscape else _MARGIN
        pages.header_distance = pages.footer_distance = _HEADER_DISTANCE

        properties = self._word.element.body.sectPr
        for inherited in properties.xpath("w:pgNumType"):
            properties.remove(inherited)
        number_format = section.page_number_format
        previous_format = previous_section.page_number_format if previous_section else None
        if number_format:
            start = {} if number_format == previous_format else {"start": 1}
            properties.pgMar.addnext(create_element("pgNumType", fmt=number_format, **start))
        if bool(number_format) != bool(previous_format):
            for part, style, content in (
                (pages.header, "Header", [create_run(self._document.title)]),
                (pages.footer, "Footer", create_field("PAGE", "1")),
            ):
                part.is_linked_to_previous = False
                if number_format:
                    paragraph = part.paragraphs[0]._element
                    paragraph.getparent().replace(paragraph, create_paragraph(style, *content))

    def _get_text_area(self) -> tuple[Length, Length]:
        """Return the width and the height between the margins of the current section."""
        pages = self._word.sections[-1]
        return Emu(pages.page_width - 2 * pages.left_margin), Emu(pages.page_height - 2 * pages.top_margin)

    def _create_elements(self, block: Block) -> Iterator[Any]:
        match block:
            case Heading():
                yield create_paragraph(block.style, *self._create_bookmark(block, create_run(block.text)))
            case Paragraph():
                yield create_paragraph(block.style, create_run(block.text), *self._create_references(block.references))
            case BulletList():
                yield from (create_paragraph("ListBullet", create_run(item)) for item in block.items)
            case Table():
                if block.caption:
                    caption = self._create_caption(block, keep_with_next=True)
                    caption.pPr.pageBreakBefore_val = block.starts_page or None
                    yield caption
                yield create_table(block, self._get_text_area()[0].twips)
                yield _create_note(block.note) if block.note else create_paragraph("Spacer")
            case Picture():
                yield create_paragraph("Figure", self._create_picture_run(block))
                if block.caption:
                    yield self._create_caption(block, keep_with_next=bool(block.note))
                if block.note:
                    yield _create_note(block.note)
            case Cover():
                yield from _create_cover(block)
            case TableOfContents():
                yield create_paragraph("TOCHeading", create_run(block.title))
                yield from self._create_contents()

    def _create_bookmark(self, block: Block, *content: Any) -> list[Any]:
        target = self._targets[block]
        return create_bookmark(target.bookmark_name, target.bookmark_id, *content)

    def _create_caption(self, block: Table | Picture, *, keep_with_next: bool) -> Any:
        label = _get_caption_label(block)
        # Word's own "Insert Caption" names a sequence after its label, so captions that a user adds are counted too.
        number = create_field(rf"SEQ {label} \* ARABIC", self._targets[block].number)
        content = self._create_bookmark(block, create_run(f"{label}\N{NO-BREAK SPACE}"), *number)
        text = create_run(Message("document.caption_text", text=block.caption))
        return create_paragraph("Caption", *content, text, keep_with_next=keep_with_next)

    def _create_references(self, blocks: Sequence[Table | Picture]) -> Iterator[Any]:
        if not blocks:
            return
        sentence = Message("document.see", references=[_REFERENCE_MARKER] * len(blocks))
        prefix, *suffixes = str(sentence).split(_REFERENCE_MARKER)
        yield create_run(prefix)
        for block, suffix in zip(blocks, suffixes, strict=True):
            target = self._targets[block]
            label = f"{_get_caption_label(block)}\N{NO-BREAK SPACE}{target.number}"
            yield from create_field(rf"REF {target.bookmark_name} \h", label)
            yield create_run(suffix)

    def _create_picture_run(self, picture: Picture) -> Any:
        self._progress(
            Message("document.drawing_figures"), (int(self._targets[picture].number) - 1) / self._picture_count
        )
        width, height = self._get_text_area()
        inline = self._word.part.new_pic_inline(render_png(picture, width.inches), width, None)
        if (scale := (height - _PICTURE_TEXT_HEIGHT) / inline.extent.cy) < 1:
            for extent in inline.xpath("wp:extent | .//a:xfrm/a:ext"):
                extent.cx = round(extent.cx * scale)
                extent.cy = round(extent.cy * scale)
        inline.attrib.update(dict.fromkeys(("distT", "distB", "distL", "distR"), "0"))  # LibreOffice defaults to 3 mm
        inline.docPr.set("descr", sanitize_text(picture.alt_text))
        return create_element("r", create_element("drawing", inline))

    def _create_contents(self) -> list[Any]:
        """Return an entry for each heading. Only a word processor knows the page numbers, so each is a field."""
        paragraphs = []
        for heading, target in self._targets.items():
            if isinstance(heading, Heading):
                link = create_element(
                    "hyperlink",
                    create_run(f"{target.number}  {heading.text}" if target.number else heading.text),
                    create_element("r", create_element("tab")),
                    *create_field(rf"PAGEREF {target.bookmark_name} \h", _UNKNOWN_PAGE_NUMBER),
                    anchor=target.bookmark_name,
                )
                paragraphs.append(create_paragraph("TOC2" if heading.style == "Heading2" else "TOC1", link))
        # LibreOffice computes a PAGEREF only outside a TOC field, and does not update a TOC field on opening.
        paragraphs[0].pPr.addnext(_restrict_to_word(*create_field_start(_CONTENTS_INSTRUCTION)))
        paragraphs[-1].append(_restrict_to_word(create_field_end()))
        return paragraphs


def _number_targets(blocks: Sequence[Block]) -> dict[Block, _Target]:
    counts: Counter[str] = Counter()
    targets: dict[Block, _Target] = {}
    for index, block in enumerate(blocks, 1):
        if isinstance(block, Table | Picture):
            counts[type(block).__name__] += 1
            targets[block] = _Target(index, f"_Ref{index:09}", str(counts[type(block).__name__]))
        elif isinstance(block, Heading):
            counts[block.style] += 1
            if block.style == "Heading1":
                counts["Heading2"] = 0
            numbers = {
                "FrontHeading": "",
                "Heading1": counts["Heading1"],
                "Heading2": f"{counts['Heading1']}.{counts['Heading2']}",
                "AppendixHeading": Message("document.appendix", letter=ascii_uppercase[counts["AppendixHeading"] - 1]),
            }
            targets[block] = _Target(index, f"_Toc{index:09}", str(numbers[block.style]))
    return targets


def _get_caption_label(block: Table | Picture) -> str:
    return str(Message("document.table_label" if isinstance(block, Table) else "document.figure_label"))


def _create_note(note: Text) -> Any:
    return create_paragraph("Note", create_run(Message("document.note", text=note)))


def _create_cover(cover: Cover) -> Iterator[Any]:
    yield create_paragraph("CoverTop")
    yield from (create_paragraph("Title", create_run(line)) for line in cover.title_lines)
    yield from (create_paragraph("Subtitle", create_run(subtitle)) for subtitle in cover.subtitles)
    for label in cover.blank_labels:
        tabs = create_element("r", create_element("tab"), create_element("tab"))
        yield create_paragraph("CoverBlank", create_run(label), tabs)
    yield create_paragraph("CoverNote", create_run(cover.note))


def _restrict_to_word(*runs: Any) -> Any:
    """Wrap `runs` in markup that only applications with the features of Word 2013 read."""
    alternate_content = parse_xml(_WORD_2013_ONLY)
    alternate_content[0].extend(runs)
    return alternate_content


def _create_word_document(title: Text) -> Any:
    """Return python-docx's empty document, with its styles, numbering, settings and properties replaced."""
    word: Any = docx.Document()
    for relationships in (word.part.rels, word.part.package.rels):
        for key, relationship in list(relationships.items()):
            if relationship.reltype.endswith(_UNUSED_RELATIONSHIP_NAMES):
                del relationships[key]
    word.styles.element[:] = parse_xml(_render_part("styles.xml"))
    word.part.numbering_part.element[:] = parse_xml(_render_part("numbering.xml"))
    word.settings.element[:] = parse_xml(_render_part("settings.xml"))
    word.part.part_related_by(RELATIONSHIP_TYPE.FONT_TABLE)._blob = _render_part("fontTable.xml")

    properties = word.core_properties
    properties.title = sanitize_text(title)[:_MAX_PROPERTY_LENGTH]
    properties.author = ""
    properties.comments = f"floodfan {__version__}"
    properties.language = get_language()
    properties.created = properties.modified = datetime.now(UTC)
    return word


def _render_part(name: str) -> bytes:
    template = _create_environment().get_template(name)
    return template.render(
        is_chinese=get_language() == "zh", appendix=Message("document.appendix", letter="%1")
    ).encode()


@cache
def _create_environment() -> Environment:
    loader = PackageLoader("floodfan.reports.document", "parts")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
