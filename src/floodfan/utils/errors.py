"""The exception and the warning that users are meant to see."""

import errno
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from floodfan.utils.messages import Message, has_translation

# What reading a truncated, edited or foreign file of stored results can raise.
DESERIALIZATION_ERRORS = OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class InputError(ValueError):
    """A mistake in the user's data, settings or request.

    Its `message` names the cause and the remedy. `str` renders that in the caller's language.
    """

    def __init__(self, message: Message | str) -> None:
        """Text is accepted from users' own code, which may raise this public exception."""
        self.message = Message.from_text(message) if isinstance(message, str) else message
        super().__init__(str(message))

    def __str__(self) -> str:
        return str(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), vars(self)

    @property
    def code(self) -> str:
        return self.message.code


class UnusedInputWarning(UserWarning):
    """An input is accepted but has no effect, such as a column of remarks. Commands print it as a note."""


class MigrationWarning(UserWarning):
    """A stored scheme is from an earlier forecast model, and needs the user's action. Commands print it as a note."""


def describe_os_error(error: OSError) -> Message | str:
    """Return the cause of `error`. Text that is more specific than its errno's, as on Windows, is not translated."""
    number = error.errno or 0
    code = f"utils.os_{errno.errorcode.get(number, '').lower()}"
    if has_translation(code) and error.strerror == os.strerror(number):
        return Message(code)
    return error.strerror or str(error)


def issue_warning(message: Message, category: type[UserWarning]) -> None:
    """Warn with the text of `message`, at the caller's first line outside floodfan."""
    warnings.warn(str(message), category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def warn_of_unused_input(message: Message) -> None:
    issue_warning(message, UnusedInputWarning)


@contextmanager
def require_extra(extra: str, purpose: Message) -> Iterator[None]:
    """Turn a failed import within the block into an error that names the optional dependency `extra`."""
    try:
        yield
    except ImportError as error:
        raise InputError(Message("utils.missing_extra", purpose=purpose, extra=extra)) from error
