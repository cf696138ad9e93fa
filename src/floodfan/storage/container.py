"""The file pair of a stored result: JSON metadata and an NPZ file of arrays. Neither holds a pickle."""

import ast
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from floodfan.utils.atomic_write import recover_pending_commit
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message

type Metadata = dict[str, Any]
"""JSON values, by stored key."""

type Arrays = dict[str, Any]
"""Arrays and DataFrames, by stored key."""

type ContainerBytes = tuple[bytes, bytes]
"""The contents of the JSON file and of the NPZ file."""

type Decoder[Result] = Callable[[Metadata, Arrays], Result]

_MAX_READ_ATTEMPTS = 5
_MAX_DISPLAYED_LENGTH = 80
# Fitted and simulated numbers deflate by a few per cent, and take far longer to inflate than to read.
_MAX_DEFLATED_FRACTION = 0.25
_MIN_DEFLATED_BYTES = 4096
_NPY_HEADER = re.compile(
    rb"\x93NUMPY(?:\x01\x00..|\x02\x00....|(?P<utf8>\x03)\x00....)"  # the version, and the header's length
    rb"\{'descr': (?P<dtype>[^\n]+), 'fortran_order': (?P<fortran>False|True), 'shape': \((?P<shape>[\d, ]*)\), \} *\n",
    re.DOTALL,
)
_MAX_NPY_HEADER_BYTES = 10_000  # as in `np.load`
_METADATA_COPY_KEY = "description"
_CHECKSUM_KEY = "arrays_sha256"
# No array depends on a basin's name or its warning stages, so users may edit those.
_EDITABLE_KEYS = (
    "record.name",
    "record.description.name",
    "record.description.levels_m",
    "record.description.flows_m3s",
)
_MISSING = object()


class InconsistencyError(InputError):
    """The parts of a stored result contradict each other."""


def validate_consistency(condition: Any, contradiction: Message) -> None:
    """Raise `InconsistencyError` with `contradiction` unless `condition` is true."""
    if not condition:
        raise InconsistencyError(contradiction)


def validate_agreement(condition: Any, key: str, source: str) -> None:
    """Raise `InconsistencyError` unless `condition`, which tests the stored `key` against the stored key `source`."""
    validate_consistency(condition, Message("storage.key_mismatch", key=key, source=source))


@dataclass(frozen=True)
class Container:
    """The files `stem`.json and `stem`.npz.

    From format 2, the NPZ file holds a copy of the metadata and the JSON file holds the NPZ file's checksum, so an edit
    to either file is detected.
    """

    stem: str
    kind: Message  # the result's name in error messages
    format: int  # the version that is written, and the highest that is read
    builds_tables: bool = True  # otherwise its decoders receive each table as a structured array

    @property
    def file_names(self) -> tuple[str, str]:
        return f"{self.stem}.json", f"{self.stem}.npz"

    def exists_in(self, directory: Path) -> bool:
        recover_pending_commit(directory)
        return (directory / self.file_names[0]).is_file()

    def read[Result](self, directory: Path, decode: Decoder[Result]) -> Result:
        return self.unpack(self.read_bytes(directory), decode, directory)

    def read_bytes(self, directory: Path) -> ContainerBytes:
        """Return both files of the same result, even while another process replaces it."""
        json_path, npz_path = (directory / name for name in self.file_names)
        for _ in range(_MAX_READ_ATTEMPTS):
            recover_pending_commit(directory)
            with suppress(FileNotFoundError, NotADirectoryError):
                initial_stat = json_path.stat()
                contents = json_path.read_bytes(), npz_path.read_bytes()
                if os.path.samestat(initial_stat, json_path.stat()):
                    return contents
        if not json_path.is_file():
            raise InputError(Message("storage.metadata_missing", path=directory, kind=self.kind, file=json_path.name))
        raise InputError(Message("storage.arrays_missing", path=directory, kind=self.kind, file=npz_path.name))

    def read_metadata_bytes(self, directory: Path) -> bytes:
        """Return the JSON file alone, or no bytes if it cannot be read."""
        with suppress(OSError):
            recover_pending_commit(directory)
            return (directory / self.file_names[0]).read_bytes()
        return b""

    def write_bytes(self, directory: Path, contents: ContainerBytes) -> None:
        for name, content in zip(self.file_names, contents, strict=True):
            (directory / name).write_bytes(content)

    def pack(self, metadata: Metadata, arrays: Arrays) -> ContainerBytes:
        """Serialize `metadata`, with the format number, and the `arrays` that are not None."""
        metadata = {"format": self.format} | metadata
        encoded_arrays: Arrays = {key: _encode_array(array) for key, array in arrays.items() if array is not None}
        encoded_arrays[_METADATA_COPY_KEY] = np.frombuffer(_encode_json(metadata), np.uint8)
        npz_bytes = _encode_npz(encoded_arrays)
        return _encode_json(metadata | {_CHECKSUM_KEY: sha256(npz_bytes).hexdigest()}), npz_bytes

    def unpack[Result](
        self, contents: ContainerBytes, decode: Decoder[Result], path: Path, key_prefixes: tuple[str, ...] = ("",)
    ) -> Result:
        """Return `decode(metadata, arrays)`. Any failure becomes an `InputError` that names `path` as the origin.

        Only the arrays whose keys start with one of `key_prefixes` are decoded. The checksum covers them all.
        """
        json_bytes, npz_bytes = contents
        try:
            metadata = json.loads(json_bytes)
            version = metadata["format"]
            if version <= self.format:
                arrays = decode_npz(npz_bytes, (*key_prefixes, _METADATA_COPY_KEY))
                if version > 1 or _METADATA_COPY_KEY in arrays:
                    self._validate_pair(metadata, arrays.pop(_METADATA_COPY_KEY, None), npz_bytes)
                if self.builds_tables:
                    arrays = {key: _decode_array(array) for key, array in arrays.items()}
                return decode(metadata, arrays)
        except InconsistencyError as error:
            raise InputError(
                Message("storage.inconsistent", path=path, kind=self.kind, cause=error.message, file=self.file_names[0])
            ) from error
        except DESERIALIZATION_ERRORS as error:
            cause = error.message if isinstance(error, InputError) else Message.from_text(str(error).partition("\n")[0])
            raise InputError(Message("storage.corrupt", path=path, kind=self.kind, cause=cause)) from error
        raise InputError(Message("storage.newer_format", path=path, version=version, max_version=self.format))

    def _validate_pair(self, metadata: Metadata, metadata_copy: np.ndarray | None, npz_bytes: bytes) -> None:
        json_name, npz_name = self.file_names
        if metadata_copy is None or metadata.pop(_CHECKSUM_KEY, None) != sha256(npz_bytes).hexdigest():
            raise InconsistencyError(Message("storage.checksum_mismatch", json_file=json_name, npz_file=npz_name))
        for key, value, saved_value in _find_differences(metadata, json.loads(metadata_copy.tobytes())):
            raise InconsistencyError(
                Message(
                    "storage.key_edited",
                    key=key,
                    value=_describe_value(value),
                    saved_value=_describe_value(saved_value),
                    json_file=json_name,
                    npz_file=npz_name,
                )
            )


def write_json(values: dict[str, Any], path: Path) -> None:
    """Write `values` as indented UTF-8 JSON."""
    path.write_bytes(_encode_json(values))


def decode_npz(content: bytes, key_prefixes: tuple[str, ...] = ("",)) -> Arrays:
    """Return the arrays of an NPZ file whose keys have one of `key_prefixes`. One that needs pickle is a ValueError."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {
            member.filename.removesuffix(".npy"): _decode_npy(archive.read(member))
            for member in archive.infolist()
            if member.filename.startswith(key_prefixes)
        }


def _decode_npy(content: bytes) -> np.ndarray:
    """`np.load` compiles each header as Python source, which for a scheme's many small arrays is half of its time."""
    if not (header := _NPY_HEADER.match(content, endpos=_MAX_NPY_HEADER_BYTES)):
        raise ValueError(f"invalid NPY header {content[:_MAX_DISPLAYED_LENGTH]!r}")
    shape = [int(length) for length in header["shape"].replace(b",", b" ").split()]
    dtype = _parse_dtype(header["dtype"].decode("utf-8" if header["utf8"] else "latin1"))
    values = np.frombuffer(content, dtype, offset=header.end())  # refuses a dtype with objects
    return values.reshape(shape, order="F" if header["fortran"] == b"True" else "C").copy("K")


@lru_cache(maxsize=1024)
def _parse_dtype(description: str) -> np.dtype:
    try:
        return np.lib.format.descr_to_dtype(ast.literal_eval(description))
    except SyntaxError as error:
        raise ValueError(f"invalid dtype description {description!r}") from error


def _encode_npz(arrays: Arrays) -> bytes:
    """Return an NPZ file in which only the arrays that shrink to `_MAX_DEFLATED_FRACTION` are compressed."""
    npz_buffer = io.BytesIO()
    with zipfile.ZipFile(npz_buffer, "w") as archive:
        for key, array in arrays.items():
            npy_buffer = io.BytesIO()
            np.save(npy_buffer, array, allow_pickle=False)
            content = npy_buffer.getvalue()
            is_deflated = len(content) >= _MIN_DEFLATED_BYTES and (
                len(zlib.compress(content, zlib.Z_BEST_SPEED)) <= _MAX_DEFLATED_FRACTION * len(content)
            )
            compression = zipfile.ZIP_DEFLATED if is_deflated else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), content, compression)  # with a constant date
    return npz_buffer.getvalue()


def decode_indexed_table(array: np.ndarray) -> pd.DataFrame:
    """Return a structured array as a table whose index is its first field."""
    index_name, *names = array.dtype.names or ()
    return pd.DataFrame({name: array[name] for name in names}, pd.Index(array[index_name], name=index_name))


def _find_differences(value: Any, saved_value: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values wherever two JSON values differ, except under `_EDITABLE_KEYS`."""
    if key in _EDITABLE_KEYS or value == saved_value:
        return
    if isinstance(value, dict) and isinstance(saved_value, dict):
        for name in saved_value | value:
            child_key = f"{key}.{name}" if key else name
            yield from _find_differences(value.get(name, _MISSING), saved_value.get(name, _MISSING), child_key)
    elif isinstance(value, list) and isinstance(saved_value, list) and len(value) == len(saved_value):
        for index, element in enumerate(value):
            yield from _find_differences(element, saved_value[index], f"{key}[{index}]")
    elif value == value or saved_value == saved_value:  # NaN differs from itself
        yield key, value, saved_value


def _describe_value(value: Any) -> Message | str:
    if value is _MISSING:
        return Message("storage.missing_value")
    return json.dumps(value, ensure_ascii=False)[:_MAX_DISPLAYED_LENGTH]


def _encode_json(values: dict[str, Any]) -> bytes:
    return f"{json.dumps(values, indent=1, ensure_ascii=False)}\n".encode()


def _encode_array(value: np.ndarray | pd.DataFrame) -> np.ndarray:
    """Return an array unchanged, and a table as a structured array with its column names."""
    if isinstance(value, np.ndarray):
        return value
    columns = [
        np.array(column.tolist(), str) if column.dtype.kind == "O" else column.to_numpy() for _, column in value.items()
    ]
    return np.rec.fromarrays(columns, [(name, column.dtype) for name, column in zip(value, columns, strict=True)])


def _decode_array(array: np.ndarray) -> np.ndarray | pd.DataFrame:
    return pd.DataFrame(array) if array.dtype.names else array
