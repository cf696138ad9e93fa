"""The content of a document as plain data. `word.py` renders it, in the caller's language."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from floodfan.reports.drawing.chart import Chart
from floodfan.utils.messages import Message

type Text = Message | str


@dataclass(frozen=True)
class Emphasis:
    """A table cell that stands out in colour and in monochrome print."""

    text: Text


type Cell = Text | Emphasis


@dataclass(frozen=True)
class Column:
    """The header of a table column. Adjacent columns with an equal `group` share a header above their own."""

    name: Text
    unit: str = ""
    group: Text = ""
    is_left_aligned: bool = False


@dataclass(frozen=True, eq=False)
class Table:
    caption: Text  # if it is empty, the table has no number either
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: Text = ""
    starts_page: bool = False


@dataclass(frozen=True, eq=False)
class Picture:
    """A figure. `plot` is called while the document is rendered, so that one figure is in memory at a time."""

    caption: Text  # as in `Table`
    alt_text: Text
    plot: Callable[[], Chart]
    note: Text = ""


@dataclass(frozen=True, eq=False)
class Heading:
    """`style` is the id of a paragraph style in parts/styles.xml. All but `FrontHeading` are numbered."""

    text: Text
    style: Literal["Heading1", "Heading2", "AppendixHeading", "FrontHeading"] = "Heading1"


@dataclass(frozen=True)
class Paragraph:
    """The text is followed by a cross-reference to each of `references`, which must be in the same document."""

    text: Text
    references: Sequence[Table | Picture] = ()
    style: Literal["BodyText", "Conclusion", "Formula", "Placeholder", "Note"] = "BodyText"


@dataclass(frozen=True)
class BulletList:
    items: Sequence[Text]


@dataclass(frozen=True)
class Cover:
    """A title page, with a blank line to fill in for each of `blank_labels`."""

    title_lines: Sequence[Text]
    subtitles: Sequence[Text]
    blank_labels: Sequence[Text]
    note: Text


@dataclass(frozen=True)
class TableOfContents:
    title: Text


type Block = Heading | Paragraph | BulletList | Table | Picture | Cover | TableOfContents


@dataclass(frozen=True)
class Section:
    """Blocks that start on a new A4 page. Page numbers restart when their format changes. None omits the header too."""

    blocks: Sequence[Block]
    page_number_format: Literal["decimal", "upperRoman"] | None = "decimal"
    is_landscape: bool = False


@dataclass(frozen=True)
class Document:
    title: Text  # for the page header and the file's properties
    sections: Sequence[Section]

    @property
    def blocks(self) -> list[Block]:
        return [block for section in self.sections for block in section.blocks]
