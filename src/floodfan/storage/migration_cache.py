"""The cache of migrated schemes, so that each is learned once however many processes load it."""

import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION
from floodfan.storage.container import ContainerBytes
from floodfan.storage.schemes import SCHEME_CONTAINER
from floodfan.utils.atomic_write import write_file_atomically
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError, MigrationWarning, issue_warning
from floodfan.utils.messages import Message

CACHE_ENVIRONMENT_VARIABLE = "FLOODFAN_CACHE"
_SUBDIRECTORY_NAME = ".floodfan-cache"
_KEY_LENGTH = 24  # hexadecimal digits; a full digest could exceed the 260 characters of a Windows path
_LOCK_TIMEOUT_S = 300


class CacheEntry:
    """The migrated version of the scheme whose files in `directory` have the contents `original`.

    It is one ZIP file, which is written atomically and has checksums. It is stored below `directory`, or in the user's
    cache directory if that is read-only. `CACHE_ENVIRONMENT_VARIABLE` replaces both.
    """

    def __init__(self, original: ContainerBytes, directory: Path) -> None:
        digest = sha256(f"{SCHEME_CONTAINER.format} {FORECAST_MODEL_VERSION}".encode())
        for content in original:
            digest.update(sha256(content).digest())
        self._directory = directory
        file_name = f"{digest.hexdigest()[:_KEY_LENGTH]}.zip"
        self._paths = [cache_directory / file_name for cache_directory in _list_cache_directories(directory)]

    def read(self) -> ContainerBytes | None:
        """Return the contents of the migrated scheme's files, or None if they are absent or damaged."""
        json_name, npz_name = SCHEME_CONTAINER.file_names
        for path in self._paths:
            with suppress(*DESERIALIZATION_ERRORS, NotImplementedError), zipfile.ZipFile(path) as zip_file:
                return zip_file.read(json_name), zip_file.read(npz_name)
        return None

    def write(self, migrated: ContainerBytes) -> None:
        """Store `migrated` in the first cache directory that accepts it. Warn if none does."""
        for path in self._paths:
            with suppress(InputError, OSError):
                with write_file_atomically(path) as staging_path, zipfile.ZipFile(staging_path, "w") as zip_file:
                    for name, content in zip(SCHEME_CONTAINER.file_names, migrated, strict=True):
                        zip_file.writestr(name, content)
                return
        message = Message("storage.cache_unwritable", path=self._directory, variable=CACHE_ENVIRONMENT_VARIABLE)
        issue_warning(message, MigrationWarning)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other migrations of this scheme, if possible. Without the lock, they only repeat the same work.

        The operating system releases the lock of a process that dies.
        """
        from filelock import FileLock  # slow to import

        with ExitStack() as stack:
            if path := next((path for path in self._paths if _is_writable(path.parent)), None):
                with suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
                    stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S))
            yield


def _list_cache_directories(directory: Path) -> list[Path]:
    if configured_directory := os.environ.get(CACHE_ENVIRONMENT_VARIABLE):
        return [Path(configured_directory)]
    return [directory / _SUBDIRECTORY_NAME, user_cache_path("floodfan", appauthor=False)]


def _is_writable(directory: Path) -> bool:
    """Create `directory`, and a file in it. On Windows `os.access` ignores permissions, and a lock would time out."""
    probe_path = directory / f".probe-{uuid.uuid4().hex[:8]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        probe_path.touch()
        probe_path.unlink()
    except OSError:
        return False
    return True
