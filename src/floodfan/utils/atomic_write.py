"""Outputs that appear whole or not at all, whatever kills the process and however many write at once.

A result is written to a temporary directory. One rename makes that the output directory's `.floodfan-ready`, which is
the commit: from then on, whoever next uses the directory can finish moving the files into place.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from floodfan.utils.errors import InputError, describe_os_error
from floodfan.utils.messages import Message

_PENDING_DIRECTORY_NAME = ".floodfan-ready"
_JOURNAL_NAME = ".order"  # a line for each file: + to move it into place, - to delete the previous one
_LOCK_NAME = ".floodfan.lock"
_LOCK_TIMEOUT_S = 120
_STALE_AFTER_S = 86_400
_STALE_SEARCH_PERIOD_S = 3600
_MAX_ATTEMPT_COUNT = 5
_SIGNATURE_WITHIN_BYTES = 200


@dataclass(frozen=True)
class DirectoryKind:
    """A kind of output directory. Its first file identifies it, by having `signature` near its start.

    The others may be in subdirectories, such as `stations/A/scheme.json`.
    """

    name: Message
    files: tuple[str, ...]
    signature: bytes

    def validate_destination(self, directory: Path, *input_paths: Path) -> None:
        """Refuse a `directory` in which writing would replace anything but an earlier output of this kind."""
        _validate_ancestor(directory, directory)
        if not directory.exists():
            return
        recover_pending_commit(directory)
        existing_names = [name for name in self.files if (directory / name).exists()]
        for name in self.files:
            if name in existing_names or "/" in name:
                validate_output_file(directory / name, *input_paths)
        if existing_names and not self._has_signature(directory):
            raise InputError(Message("utils.foreign_file", directory=directory, file=existing_names[0], kind=self.name))

    @contextmanager
    def write_atomically(self, directory: Path) -> Iterator[Path]:
        """Yield an empty directory, whose files move to `directory` on success. Other files there are not touched."""
        self.validate_destination(directory)
        with _create_temporary_directory(directory if directory.exists() else directory.parent, directory) as temporary:
            staging_directory = temporary / "new"
            staging_directory.mkdir()
            yield staging_directory
            for path in filter(Path.is_file, staging_directory.rglob("*")):
                sync_file(path)
            with suppress(OSError):  # another run has just created it
                if not directory.exists():
                    staging_directory.rename(directory)
            if staging_directory.exists():
                commit_files(staging_directory, directory, self.files)

    def remove_files(self, directory: Path) -> None:
        """Remove all files of this kind from `directory`, or none of them."""
        with self.write_atomically(directory):
            pass

    def _has_signature(self, directory: Path) -> bool:
        for _ in range(_MAX_ATTEMPT_COUNT):  # another run may be committing its own files
            with suppress(FileNotFoundError), (directory / self.files[0]).open("rb") as file:
                return self.signature in file.read(_SIGNATURE_WITHIN_BYTES)
            recover_pending_commit(directory)
        return False


def validate_output_file(path: Path, *input_paths: Path | None) -> None:
    """Refuse a `path` that cannot be a file, or that is one of `input_paths`."""
    _validate_ancestor(path.parent, path)
    if path.is_dir():
        raise InputError(Message("utils.output_is_directory", path=path))
    if any(input_path and path.resolve() == input_path.resolve() for input_path in input_paths):
        raise InputError(Message("utils.output_is_input", path=path))


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` on success."""
    validate_output_file(path)
    with _create_temporary_directory(path.parent, path) as temporary:
        staging_path = temporary / path.name
        yield staging_path
        sync_file(staging_path)
        staging_path.replace(path)


def sync_file(path: Path) -> None:
    """Write the content to the disk, or a power cut could leave the file's new name without it."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def commit_files(staging_directory: Path, directory: Path, names: Sequence[str]) -> None:
    """Replace the files `names` of `directory` by those of `staging_directory`.

    The first name identifies a result. It leaves first and arrives last, so a mixture is never taken for a result.
    """
    journal = "".join(f"{'+' if (staging_directory / name).exists() else '-'}{name}\n" for name in reversed(names))
    (staging_directory / _JOURNAL_NAME).write_text(journal, "utf-8")
    sync_file(staging_directory / _JOURNAL_NAME)
    pending = directory / _PENDING_DIRECTORY_NAME
    completed_moves = []
    with _lock_directory(directory):
        _replay_journal(directory)
        staging_directory.rename(pending)
        earlier_paths = [directory / name for name in names if (directory / name).exists()]
        moves = [(path, pending / f".earlier-{index}") for index, path in enumerate(earlier_paths)]
        moves += [(pending / name, directory / name) for name in reversed(names) if (pending / name).exists()]
        try:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                completed_moves.append((source, target))
        except OSError:
            _roll_back(completed_moves, directory)
            pending.rename(staging_directory)
            raise
        pending.rename(staging_directory)


def recover_pending_commit(directory: Path) -> None:
    """Wait for a commit that is in progress, or finish one that was interrupted."""
    if (directory / _PENDING_DIRECTORY_NAME).exists():
        with _lock_directory(directory):
            _replay_journal(directory)


def _roll_back(moves: list[tuple[Path, Path]], directory: Path) -> None:
    try:
        for source, target in reversed(moves):
            target.replace(source)
    except OSError as error:
        raise InputError(
            Message("utils.commit_pending", directory=directory, cause=describe_os_error(error))
        ) from error


def _replay_journal(directory: Path) -> None:
    pending = directory / _PENDING_DIRECTORY_NAME
    if not pending.exists():
        return
    journal_path = pending / _JOURNAL_NAME
    for line in journal_path.read_text("utf-8").splitlines() if journal_path.exists() else ():
        name = Path(line[1:])
        if name.anchor or ".." in name.parts:
            continue
        if line[0] == "-":
            (directory / name).unlink(missing_ok=True)
        elif (pending / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (pending / name).replace(directory / name)
    shutil.rmtree(pending)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock of a process that dies."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        with FileLock(directory / _LOCK_NAME, timeout=_LOCK_TIMEOUT_S):
            yield
    except Timeout:
        raise InputError(Message("utils.lock_timeout", directory=directory, timeout_s=_LOCK_TIMEOUT_S)) from None


def _validate_ancestor(directory: Path, output_path: Path) -> None:
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise InputError(Message("utils.ancestor_is_file", path=output_path, ancestor=ancestor))


@contextmanager
def _create_temporary_directory(parent: Path, output_path: Path) -> Iterator[Path]:
    # Not tempfile.mkdtemp: on Windows, files keep its owner-only permissions when they are moved out.
    temporary = parent / f".floodfan-{uuid.uuid4().hex[:8]}"
    try:
        temporary.mkdir(parents=True)
        _remove_stale_directories(parent, int(time.time() // _STALE_SEARCH_PERIOD_S))
        yield temporary
    except OSError as error:
        raise InputError(Message("utils.write_failed", path=output_path, cause=describe_os_error(error))) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@lru_cache
def _remove_stale_directories(parent: Path, period_index: int) -> None:
    """A run that was killed leaves its temporary directory.

    `parent` is listed once for each `period_index`, or a batch's time would grow with the square of its basin count.
    """
    for temporary in parent.glob(f".floodfan-{'[0-9a-f]' * 8}"):
        with suppress(OSError):
            if time.time() - temporary.stat().st_mtime > _STALE_AFTER_S:
                shutil.rmtree(temporary)
