"""The scheme document, in Word."""

from pathlib import Path

from floodfan.forecasting.scheme import FittedScheme
from floodfan.reports.document.destination import save_docx, validate_document_path
from floodfan.utils.errors import InputError, warn_of_unused_input
from floodfan.utils.messages import Message, get_language
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress


def write_document(
    scheme: FittedScheme, path: str | Path, *, overwrite: bool = False, progress: TextProgress = ignore_progress
) -> None:
    """Write the document of `scheme` to the .docx file `path`, in the language that `use_language` has set.

    An existing file may have been edited, so it raises InputError unless `overwrite` is set.
    """
    # python-docx and matplotlib are slow to import.
    from floodfan.reports.document.scheme import build_scheme_document
    from floodfan.reports.document.word import render_docx
    from floodfan.reports.document.word_images import get_figure_language

    if not isinstance(scheme, FittedScheme):
        raise InputError(Message("document.scheme_required", type_name=type(scheme).__name__))
    output_path = Path(path)
    validate_document_path(output_path, overwrite=overwrite)
    if get_figure_language() != get_language():
        warn_of_unused_input(Message("document.no_chinese_font"))
    report_progress = render_progress(progress)
    content = render_docx(build_scheme_document(scheme, report_progress), report_progress)
    save_docx(content, output_path, overwrite=overwrite)
