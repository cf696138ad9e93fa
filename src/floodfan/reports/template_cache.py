"""Compiled templates on disk, since compiling a page takes longer than rendering it."""

import hashlib
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError

import jinja2
from jinja2.bccache import Bucket, FileSystemBytecodeCache

_PACKAGE_DIRECTORY = Path(__file__).parent


class TemplateCache(FileSystemBytecodeCache):
    """Files beside the package's own bytecode, which only its owner can replace. A read-only package has none."""

    def __init__(self) -> None:
        super().__init__(str(_PACKAGE_DIRECTORY / "__pycache__"), "template-%s.cache")
        # The compiled code also depends on the environment's options and on how its filters are declared.
        self._environment_key = jinja2.__version__.encode() + (_PACKAGE_DIRECTORY / "pages.py").read_bytes()

    def get_source_checksum(self, source: str) -> str:
        return hashlib.sha256(self._environment_key + source.encode()).hexdigest()

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError, UnpicklingError):  # a power cut may leave a truncated file
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)
