"""What the commands print. All text is printed as it is, never as markup."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from floodfan.utils.formatting import format_flow, format_percent
from floodfan.utils.messages import Message

if TYPE_CHECKING:
    from floodfan import Hindcast

_ASCII_REPLACEMENTS = str.maketrans({"³": "3", "²": "2", "−": "-", "–": "-"})
_STDOUT_DESCRIPTOR = 1
_SCORE_COLUMN_WIDTHS = 10, 8, 8, 13, 13, 13


def print_message(message: object = "", *, error: bool = False) -> None:
    """Print `message` as text, to standard error if `error`."""
    # A redirected stream on Windows uses the code page: the Chinese one has no superscripts, and others no Chinese.
    encoding = (sys.stderr if error else sys.stdout).encoding or "ascii"
    text = str(message)
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII_REPLACEMENTS)
    if not "甲".encode(encoding, "ignore"):
        text = re.sub(r" \([甲乙丙]\)", "", text)
    typer.echo(text, err=error)


@contextmanager
def discard_native_output() -> Iterator[None]:
    """Discard standard output within the block. HiGHS sometimes prints a debugging line, which no option disables."""
    sys.stdout.flush()
    saved_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDOUT_DESCRIPTOR)
        yield
    finally:
        os.dup2(saved_descriptor, _STDOUT_DESCRIPTOR)
        os.close(saved_descriptor)


def print_error(message: Message) -> None:
    print_message(Message("cli.error", problem=message), error=True)


def print_notes(notes: Iterable[Message | str], *, error: bool = False) -> None:
    for note in notes:
        print_message(Message("cli.note", note=note), error=error)


def print_written(*paths: Path) -> None:
    print_message(Message("cli.wrote", paths=paths))


def print_scores(hindcast: Hindcast) -> None:
    scores = hindcast.scores[hindcast.scores.cases > 0].reset_index()
    if scores.empty:
        print_message(Message("cli.no_scores"))
        return
    print_message(Message(f"cli.scores_with_rain_{hindcast.rain}"))
    headers = (
        Message(f"cli.score_column_{name}") for name in ("lead", "cases", "subset", "crps", "persistence", "coverage")
    )
    _print_row(headers)
    for row in scores.itertuples():
        cells = (
            Message("cli.lead", lead_h=row.lead_h),
            f"{row.cases:,}",
            Message(f"cli.subset_{row.subset}"),
            format_flow(row.crps_m3s),
            format_flow(row.persistence_crps_m3s),
            format_percent(row.coverage_90),
        )
        _print_row(cells)


def _print_row(cells: Iterable[Message | str]) -> None:
    """Right-align the cells. A Chinese character is two columns wide."""
    line = ""
    for text, width in zip(map(str, cells), _SCORE_COLUMN_WIDTHS, strict=True):
        wide_count = sum(unicodedata.east_asian_width(character) in ("W", "F") for character in text)
        line += text.rjust(width - wide_count)
    print_message(line)
