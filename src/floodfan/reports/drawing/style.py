"""The colours and font sizes of charts, and the size of their text. Lengths are in points."""

from floodfan.reports.formatting import count_display_columns

BLUE = "#1f5fa8"
ORANGE = "#c96a00"
RED = "#b3261e"
GREY = "#7a8494"
RAIN_COLOR = "#5b9bb5"
TEXT_COLOR = "#1c2330"
GRID_COLOR = "#e3e7ed"
SERIES_COLORS = BLUE, ORANGE, "#1b8a5a", RED, "#8e44ad", "#7b4b2a", "#d6479a", GREY, "#5c6b12", "#12a3b4"

WIDTH_IN = 9.5
POINTS_PER_INCH = 72
FONT_SIZE = 10
SMALL_FONT_SIZE = 9
LINE_SPACING = 1.2

_NARROW_CHARACTERS = frozenset(" .,:;'()-/ijlftr")
_NARROW_WIDTH_EM = 0.35
_WIDE_CHARACTERS = frozenset("%mMW")
_LATIN_WIDTH_EM = 0.63  # that of DejaVu Sans, the widest of the common fonts


def estimate_text_width(text: str, font_size: float) -> float:
    """Return the width of the longest line of `text`. The font is not known, since the reader's browser selects it."""
    return font_size * max(sum(map(_estimate_character_width, line)) for line in text.split("\n"))


def estimate_text_height(text: str, font_size: float) -> float:
    return LINE_SPACING * font_size * len(text.splitlines())


def _estimate_character_width(character: str) -> float:
    if character in _NARROW_CHARACTERS:
        return _NARROW_WIDTH_EM
    return 1 if character in _WIDE_CHARACTERS or count_display_columns(character) == 2 else _LATIN_WIDTH_EM
