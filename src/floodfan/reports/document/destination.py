"""The file of a document. Users edit it, so it is replaced only on request."""

from pathlib import Path

from floodfan.utils.atomic_write import validate_output_file, write_file_atomically
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message


def validate_document_path(path: Path, *, overwrite: bool) -> None:
    """Raise InputError unless `path` names a .docx file that is new, or may be replaced."""
    validate_output_file(path)
    if path.suffix.lower() != ".docx":
        raise InputError(Message("document.suffix_invalid", path=path))
    if path.exists() and not overwrite:
        raise InputError(Message("document.file_exists", path=path))


def save_docx(content: bytes, path: Path, *, overwrite: bool) -> None:
    with write_file_atomically(path) as staging_path:
        staging_path.write_bytes(content)
        validate_document_path(path, overwrite=overwrite)  # it may have been created while the figures were drawn
