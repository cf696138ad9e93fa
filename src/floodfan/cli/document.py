"""The command that writes a scheme's document."""

from pathlib import Path
from typing import Annotated

from typer import Option

from floodfan.cli.options import Language, SchemeDirectory
from floodfan.cli.terminal import print_message, print_written
from floodfan.utils.messages import Message
from floodfan.utils.progress import progress_bar


def run_document(
    scheme_directory: SchemeDirectory,
    output_path: Annotated[Path, Option("--out", metavar="FILE.docx", help="The Word document to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE.docx, with any edits made to it.")] = False,
    language: Language = "en",
) -> None:
    """Write the scheme document in Word, for a bureau to edit and submit."""
    from floodfan.reports.document.destination import validate_document_path

    validate_document_path(output_path, overwrite=overwrite)
    from floodfan.api.document import write_document
    from floodfan.api.loading import load_scheme

    with progress_bar() as progress:
        write_document(load_scheme(scheme_directory, progress), output_path, overwrite=overwrite, progress=progress)
    print_written(output_path)
    print_message(Message("document.next_steps"))
