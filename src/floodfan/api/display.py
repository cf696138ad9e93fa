"""Display of results: figures, notebook summaries and the language. matplotlib is imported only when it is used."""

from __future__ import annotations  # so that inspect.signature does not evaluate Figure

from typing import TYPE_CHECKING

from floodfan.utils.errors import InputError
from floodfan.utils.messages import LANGUAGES, Message, set_language

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NotebookDisplay:
    """As the last value of a notebook's cell, it shows its verdict, its first plot and its main table."""

    def _repr_html_(self) -> str:
        from floodfan.reports.notebook import render_notebook_summary

        return render_notebook_summary(self)


def plot(result: object, kind: str | None = None) -> Figure:
    """Return a matplotlib figure of a basin or any result. Some have several kinds, such as a posterior's "pairs"."""
    from floodfan.reports.drawing.matplotlib_figure import render_figure
    from floodfan.reports.figures.registry import build_chart

    return render_figure(build_chart(result, kind))


def use_language(language: str) -> None:
    """Give text in English ("en") or Chinese ("zh") from now on: verdicts, pages, figures, errors and progress.

    Each thread may choose its own. One that does not takes the main thread's.
    """
    code = str(language).strip().lower()
    if code not in LANGUAGES:
        raise InputError(Message("utils.unknown_language", language=str(language)))
    set_language(code)
