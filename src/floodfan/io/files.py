"""Reading of a file as bytes, text or TOML, with a size limit and encoding detection."""

import ntpath
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from floodfan.utils.errors import InputError, describe_os_error
from floodfan.utils.messages import Message

MAX_FILE_MB = 500
_ENCODINGS = "utf-8-sig", "utf-8", "gb18030", "utf-16", "utf-16-le", "cp1252"
_MAX_NAME_BYTES = 255
_SAMPLE_BYTES = 200_000
_SAMPLE_ALIGNMENT_BYTES = 1000  # even, so that a sample of UTF-16 starts on a code unit

_confined_root: ContextVar[Path | None] = ContextVar("confined_root", default=None)


@contextmanager
def confine_paths(root: Path) -> Iterator[None]:
    """Within the block, refuse any path outside `root` and any database. `root` is absolute, and holds no links."""
    token = _confined_root.set(root)
    try:
        yield
    finally:
        _confined_root.reset(token)


def is_confined() -> bool:
    return _confined_root.get() is not None


def is_portable_name(name: str) -> bool:
    """Return whether `name` is a plain file name on every system: no separator, drive, stream, device or `..`."""
    has_separator = not set("/\\:").isdisjoint(name)
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return False
    if len(name.encode()) > _MAX_NAME_BYTES:
        return False
    return name not in ("", ".", "..") and not has_separator and not ntpath.isreserved(name)


def resolve_path(directory: Path, text: str | PathLike[str]) -> Path:
    """Return the path or pattern that a setting names. Every reader of settings calls it before any file access."""
    path = directory / text
    _validate_confinement(path)
    return path


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`. Raise InputError if it is unreadable or larger than `MAX_FILE_MB`."""
    _validate_confinement(path)
    try:
        if path.stat().st_size > MAX_FILE_MB * 1e6:
            raise InputError(Message("formats.file_too_large", path=path, limit_mb=MAX_FILE_MB))
        return path.read_bytes()
    except OSError as error:
        raise InputError(Message("formats.file_unreadable", path=path, reason=describe_os_error(error))) from error


def decode_text(path: Path, content: bytes, encoding: str | None = None) -> str:
    """Decode `content`, which was read from `path`, without its byte order mark. `encoding` is detected if None."""
    try:
        return content.decode(encoding or _detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(Message("formats.not_text", path=path)) from error


def read_text(path: Path) -> str:
    """Return the text of `path` in its detected encoding."""
    return decode_text(path, read_bytes(path))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file `path`, which may start with a UTF-8 byte order mark."""
    try:
        return tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(Message("formats.toml_not_utf8", path=path, line=line_number)) from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(Message("formats.toml_invalid", path=path, reason=str(error))) from error


def describes_system(settings: Mapping[str, Any]) -> bool:
    """Return whether the TOML `settings` are those of a system.toml."""
    return "stations" in settings or "reservoirs" in settings


def validate_not_system(settings: Mapping[str, Any], path: Path) -> None:
    """Raise InputError if the `settings` of the file `path` describe a river system, and not one basin or reservoir."""
    if describes_system(settings):
        raise InputError(Message("systems.basin_required", path=path))


def _validate_confinement(path: Path) -> None:
    """The test is lexical, so its result does not depend on which files exist."""
    if (root := _confined_root.get()) is None:
        return
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ("..",)
    if not all(is_portable_name(part.replace("*", "_")) for part in parts):
        raise InputError(Message("formats.path_not_confined"))


def _detect_encoding(content: bytes) -> str:
    """Sample from the first non-ASCII byte, which may be far into the file: ASCII bytes identify no encoding."""
    if content.isascii() and b"\0" not in content:  # UTF-16 has zero bytes
        return "ascii"
    import chardet  # it takes longer to load its models than to read most tables

    first_index = 0 if content.isascii() else int((np.frombuffer(content, np.uint8) > 127).argmax())
    start = first_index - first_index % _SAMPLE_ALIGNMENT_BYTES
    return chardet.detect(content[start : start + _SAMPLE_BYTES], include_encodings=_ENCODINGS)["encoding"] or "utf-8"
