"""Normalization of user-supplied text: headers, names and table cells."""

import re
import unicodedata
from collections.abc import Iterable

import pandas as pd

_MISSING_MARKERS = {
    *("", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "缺测", "缺"),
    *("-", "--", "---", "----", "--:--", "–", "—", "——", "/", "***", "..."),
    *("#div/0!", "#value!", "#ref!", "#num!"),  # the workbook reader returns these formula errors as empty too
}
_LETTER_SPACING = re.compile(r"(?<=\b[\u3400-\u9fff])\s+(?=[\u3400-\u9fff]\b)")
_MAX_LIST_CHARACTERS = 200
# A character that some file system forbids, or the first of a name that Windows or a batch's own files reserve.
_UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f<>:"/\\|?*%]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d|summary|overview|tables)(?:\.|$)).',
    re.IGNORECASE,
)


def normalize_text(text: object) -> str:
    """Return `str(text)` in NFKC form and lower case, with single spaces, for comparing headers, names and times."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "").replace("−", "-").lower().split())


def remove_letter_spacing(text: str) -> str:
    """Return `text` without the spaces that justify a Chinese heading, as in 流 量."""
    return _LETTER_SPACING.sub("", text)


def normalize_cell(cell: object, lower: bool = True) -> str:
    """Return `cell` as stripped NFKC text, in lower case if `lower`, or "" if it marks a missing value."""
    if not isinstance(cell, str):  # a workbook stores every number as a float, including the year 2020
        cell = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    text = (cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")).strip()
    lowercase = text.lower()
    if lowercase in _MISSING_MARKERS:
        return ""
    return lowercase if lower else text


def format_cell(cell: object) -> str:
    """Return `cell` as a spreadsheet displays it, or "" if it is empty."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) else str(cell)


def encode_file_name(name: str) -> str:
    """Return `name` with unsafe characters percent-encoded, so that it stays inside its directory on any system."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", name)


def truncate_names(names: Iterable[str]) -> list[str]:
    """Return the leading `names` that fit in an error message. An ellipsis marks where the list was truncated."""
    leading_names: list[str] = []
    remaining_length = _MAX_LIST_CHARACTERS
    for name in names:
        if len(name) > remaining_length:
            return [*leading_names, f"{name[: max(remaining_length, 0)]}…"]
        leading_names.append(name)
        remaining_length -= len(name) + len(", ")
    return leading_names
