import io
import zipfile

import docx
import pytest
from docx.enum.section import WD_ORIENTATION
from docx.oxml.ns import qn
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from matplotlib import font_manager
from PIL import Image

from floodfan.reports.document import word_images
from floodfan.reports.document.blocks import (
    BulletList,
    Column,
    Cover,
    Document,
    Emphasis,
    Heading,
    Paragraph,
    Picture,
    Section,
    Table,
    TableOfContents,
)
from floodfan.reports.document.word import render_docx
from floodfan.reports.document.word_tables import compute_column_widths
from floodfan.reports.drawing import matplotlib_figure
from floodfan.reports.drawing.chart import Chart, Panel
from floodfan.utils.messages import get_language, using_language

MARKUP_TEXT = '</w:t><w:fldSimple w:instr="DATE"/> &amp; { PAGE } {0} %1 $x^2$'


def plot_line(height_in=1.0):
    panel = Panel()
    panel.add_line([0, 1], [0, 1])
    return Chart([[panel]], height_in, width_in=7)


def open_document(*blocks, title="Title"):
    return docx.Document(io.BytesIO(render_docx(Document(title, [Section(blocks)]))))


def list_instructions(word):
    return [element.text.strip() for element in word.element.iter(qn("w:instrText"))]


@pytest.fixture(scope="module")
def content():
    columns = [Column("flood"), Column("observed", "m³/s", "peak"), Column("error", "%", "peak")]
    first_table = Table("First", columns, [["a", "1", Emphasis("2")]], "A note")
    second_table = Table("Second", columns[:1], [[str(index)] for index in range(40)])
    picture = Picture("Line", "A rising line", plot_line)
    body = [
        Heading("One"),
        Heading("One one", "Heading2"),
        Paragraph("Text.", [second_table, picture]),
        first_table,
        Heading("Two"),
        Heading("Two one", "Heading2"),
        BulletList(["item"]),
        picture,
    ]
    sections = [
        Section([Cover(["Title"], ["Subtitle"], ["Approved by"], "Draft")], page_number_format=None),
        Section([TableOfContents("Contents")], page_number_format="upperRoman"),
        Section(body),
        Section([Heading("Floods", "AppendixHeading"), second_table], is_landscape=True),
    ]
    with using_language("en"):
        return render_docx(Document("Title", sections))


@pytest.fixture(scope="module")
def word(content):
    return docx.Document(io.BytesIO(content))


def test_every_part_is_well_formed_and_every_style_is_defined(content, word):
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        parts = [etree.fromstring(package.read(name)) for name in package.namelist() if name.endswith(".xml")]
    tags = map(qn, ("w:pStyle", "w:rStyle", "w:tblStyle", "w:basedOn", "w:next"))
    used_styles = {element.get(qn("w:val")) for tag in tags for part in parts for element in part.iter(tag)}
    assert "ThreeLineTable" in used_styles
    assert used_styles <= {definition.style_id for definition in word.styles}


def test_pages_are_a4_in_both_orientations(word):
    sizes = [(round(pages.page_width.mm), round(pages.page_height.mm)) for pages in word.sections]
    assert sizes == [(210, 297)] * 3 + [(297, 210)]
    assert word.sections[-1].orientation == WD_ORIENTATION.LANDSCAPE


def test_page_numbers_start_after_the_cover_and_restart_with_their_format(word):
    numberings = [[dict(element.attrib) for element in pages._sectPr.xpath("w:pgNumType")] for pages in word.sections]
    assert numberings == [
        [],
        [{qn("w:fmt"): "upperRoman", qn("w:start"): "1"}],
        [{qn("w:fmt"): "decimal", qn("w:start"): "1"}],
        [{qn("w:fmt"): "decimal"}],
    ]
    assert [len(pages.footer._element.xpath(".//w:instrText")) for pages in word.sections] == [0, 1, 1, 1]


def test_headings_are_numbered_by_their_style(word):
    headings = [paragraph for paragraph in word.paragraphs if paragraph.style.name in ("Heading 1", "Heading 2")]
    assert [heading.text for heading in headings] == ["One", "One one", "Two", "Two one"]
    assert all(heading.style.element.xpath("w:pPr/w:numPr") for heading in headings)


def test_contents_are_a_field_with_an_entry_for_each_heading(word):
    entries = [paragraph.text.partition("\t")[0] for paragraph in word.paragraphs if "toc " in paragraph.style.name]
    assert entries == ["1  One", "1.1  One one", "2  Two", "2.1  Two one", "Appendix A  Floods"]
    assert list_instructions(word)[0].startswith("TOC ")


def test_fields_are_balanced_and_refer_to_existing_bookmarks(word):
    marks = [element.get(qn("w:fldCharType")) for element in word.element.iter(qn("w:fldChar"))]
    assert marks.count("begin") == marks.count("end") == len(list_instructions(word))
    targets = {text.split()[1] for text in list_instructions(word) if text.startswith(("REF", "PAGEREF"))}
    assert len(targets) == 7
    assert targets <= set(word.element.xpath("//w:bookmarkStart/@w:name"))


def test_captions_and_forward_references_have_the_same_numbers(word):
    texts = [" ".join(paragraph.text.split()) for paragraph in word.paragraphs]
    assert {"Table 1 First", "Table 2 Second", "Figure 1 Line", "Text. See Table 2, Figure 1."} <= set(texts)
    assert [text.split()[1] for text in list_instructions(word) if "SEQ" in text] == ["Table", "Figure", "Table"]


def test_grouped_header_has_two_repeated_rows(word):
    table = word.tables[0]
    assert [[cell.text for cell in row.cells] for row in table.rows] == [
        ["flood", "peak", "peak"],
        ["flood", "observed\n(m³/s)", "error\n(%)"],
        ["a", "1", "2"],
    ]
    assert [bool(row._tr.xpath("w:trPr/w:tblHeader")) for row in table.rows] == [True, True, False]


def test_only_a_long_table_may_split_across_pages(word):
    short_rows, long_rows = ([bool(row._tr.xpath(".//w:keepNext")) for row in table.rows] for table in word.tables)
    assert short_rows[-1]  # with its note
    assert long_rows[1:] == [True] + [False] * 37 + [True, False]


def test_long_text_wraps_before_a_number_does():
    table = Table("", [Column("flood"), Column("cause")], [["2001102200", "word " * 200]])
    number_twips, text_twips = compute_column_widths(table, 9000)
    assert number_twips >= 10 * 90  # a digit of 9 pt type is 4.5 pt wide
    assert 8990 < number_twips + text_twips <= 9000


def test_picture_has_alt_text_and_the_width_of_the_text(word):
    (shape,) = word.inline_shapes
    assert shape._inline.docPr.get("descr") == "A rising line"
    assert shape.width.mm == pytest.approx(160, abs=0.1)


def test_tall_picture_is_scaled_to_its_page():
    (shape,) = open_document(Picture("Tall", "Tall", lambda: plot_line(19))).inline_shapes
    assert shape.height.mm < 297 - 2 * 25
    assert shape.height / shape.width == pytest.approx(19 / 7, rel=0.01)


def test_image_background_is_white():
    with Image.open(word_images.render_png(Picture("Line", "Line", plot_line), 3)) as image:
        assert image.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_figures_are_in_english_without_a_chinese_font(monkeypatch, chinese):
    monkeypatch.setattr(word_images, "find_chinese_font", tuple)
    languages = []
    word_images.render_png(Picture("", "", lambda: languages.append(get_language()) or plot_line()), 1)
    assert languages == ["en"]


def test_font_that_is_newer_than_the_font_cache_is_found(monkeypatch):
    path = font_manager.findfont("DejaVu Serif")
    other_fonts = [font for font in font_manager.fontManager.ttflist if font.name != "DejaVu Serif"]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", other_fonts)
    monkeypatch.setattr(matplotlib_figure, "findSystemFonts", lambda: [str(path)])
    monkeypatch.setattr(matplotlib_figure, "_CHINESE_FONTS", ("DejaVu Serif",))
    assert matplotlib_figure.find_chinese_font.__wrapped__() == ("DejaVu Serif",)


def test_chinese_has_east_asian_fonts_and_labels(chinese):
    word = open_document(Table("洪水", [Column("a")], []))
    assert word.styles.element.xpath("w:docDefaults//w:rFonts/@w:eastAsia") == ["宋体"]
    assert word.styles["Heading 1"].element.xpath("w:rPr/w:rFonts/@w:eastAsia") == ["黑体"]
    assert list_instructions(word) == [r"SEQ 表 \* ARABIC"]


def test_markup_and_field_syntax_stay_text():
    word = open_document(Paragraph(MARKUP_TEXT), Table("a", [Column("a")], [[MARKUP_TEXT]]), title=MARKUP_TEXT)
    assert word.paragraphs[0].text == MARKUP_TEXT
    assert word.tables[0].cell(1, 0).text == MARKUP_TEXT
    assert word.sections[0].header.paragraphs[0].text == MARKUP_TEXT
    assert list_instructions(word) == [r"SEQ Table \* ARABIC"]


def test_control_characters_are_removed():
    word = open_document(Paragraph("a\x00\x13b\x15\ud800\uffff\u202e\r\nc"), title="x" * 300 + "\x07")
    assert word.paragraphs[0].text == "ab c"


@settings(max_examples=15)
@given(st.text(st.characters(codec=None, exclude_categories=())))
def test_any_text_keeps_its_letters(text):
    word = open_document(Heading(text), Table(text, [Column(text, group=text)], [[text]], text), title=text)
    assert list(filter(str.isalpha, word.paragraphs[0].text)) == list(filter(str.isalpha, text))
