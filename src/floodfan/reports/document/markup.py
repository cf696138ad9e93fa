"""WordprocessingML elements that python-docx has no API for: fields, bookmarks, and runs of arbitrary text."""

import re
from typing import Any

from docx.oxml import OxmlElement
from docx.oxml.ns import qn

from floodfan.reports.document.blocks import Text

_LINE_BREAKS = re.compile(r"[\t\n\v\f\r\x85\u2028\u2029]+")
# Control characters, code points that XML 1.0 excludes, and bidirectional overrides, which would reorder later text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]")


def sanitize_text(text: Text) -> str:
    """Return the rendered `text` on one line, without the characters that a document cannot hold."""
    return _UNPRINTABLE.sub("", _LINE_BREAKS.sub(" ", str(text)))


def create_element(tag: str, *children: Any, **attributes: object) -> Any:
    """Return the element `w:tag`. `attributes` are in the same namespace."""
    element = OxmlElement(f"w:{tag}", {qn(f"w:{name}"): str(value) for name, value in attributes.items()})
    element.extend(children)
    return element


def create_run(text: Text, style: str | None = None) -> Any:
    """Return a run of `text`, which is never parsed as markup or as a field."""
    properties = [create_element("rPr", create_element("rStyle", val=style))] if style else []
    return create_element("r", *properties, _create_text_element("t", sanitize_text(text)))


def create_paragraph(style: str, *content: Any, keep_with_next: bool = False) -> Any:
    properties = create_element("pPr", create_element("pStyle", val=style))
    if keep_with_next:
        properties.append(create_element("keepNext"))
    return create_element("p", properties, *content)


def create_field(instruction: str, cached_result: str) -> list[Any]:
    """Return the runs of a field, which shows `cached_result` until it is updated. `instruction` has no users' text."""
    return [*create_field_start(instruction), create_run(cached_result), create_field_end()]


def create_field_start(instruction: str) -> list[Any]:
    return [
        create_element("r", create_element("fldChar", fldCharType="begin")),
        create_element("r", _create_text_element("instrText", f" {instruction} ")),
        create_element("r", create_element("fldChar", fldCharType="separate")),
    ]


def create_field_end() -> Any:
    return create_element("r", create_element("fldChar", fldCharType="end"))


def create_bookmark(name: str, bookmark_id: int, *content: Any) -> list[Any]:
    return [
        create_element("bookmarkStart", id=bookmark_id, name=name),
        *content,
        create_element("bookmarkEnd", id=bookmark_id),
    ]


def _create_text_element(tag: str, text: str) -> Any:
    element = create_element(tag)
    element.set(qn("xml:space"), "preserve")
    element.text = text
    return element
