"""The migration of a scheme from an earlier forecast model: the current model is fitted to its stored basis."""

import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION, FittedScheme, SchemeBasis
from floodfan.storage import format_2
from floodfan.storage.container import Container, ContainerBytes
from floodfan.storage.migration_cache import CacheEntry
from floodfan.storage.schemes import SCHEME_CONTAINER, pack_scheme, unpack_scheme, unpack_scheme_basis
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.errors import DESERIALIZATION_ERRORS
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress, ignore_progress


def read_scheme(
    directory: Path, container: Container = SCHEME_CONTAINER, progress: Progress = ignore_progress
) -> FittedScheme:
    """Read the scheme in `directory`. Raise InputError if it is missing, corrupt or of a newer format."""
    return unpack_scheme(read_current_contents(directory, container, progress), directory, container)


def read_current_contents(
    directory: Path, container: Container = SCHEME_CONTAINER, progress: Progress = ignore_progress
) -> ContainerBytes:
    """Return the contents of the scheme's files in `directory`, migrated if necessary. The files are not modified."""
    original = container.read_bytes(directory)
    if not needs_migration(original[0]):
        return original
    cache_entry = CacheEntry(original, directory)
    if migrated := cache_entry.read():
        return migrated
    basis = unpack_scheme_basis(original, directory, container)
    stage = Message("storage.migrating_scheme", path=directory)
    progress(stage, 0)
    with cache_entry.hold_lock():
        migrated = cache_entry.read()  # written by the process that held the lock
        if migrated is None:
            migrated = migrate_scheme(basis)
            cache_entry.write(migrated)
    progress(stage, 1)
    return migrated


def needs_migration(json_bytes: bytes) -> bool:
    """Return whether the scheme.json `json_bytes` has an earlier forecast model. Decoding reports a damaged one."""
    with suppress(*DESERIALIZATION_ERRORS, AttributeError):
        return bool(json.loads(json_bytes).get("model_version", format_2.MODEL_VERSION) < FORECAST_MODEL_VERSION)
    return False


def migrate_scheme(basis: SchemeBasis) -> ContainerBytes:
    """Fit the current forecast model to `basis`, and return the contents of that scheme's files."""
    from floodfan.fitting import pipeline  # slow to import

    forecaster = pipeline.fit_forecaster(
        basis.record, basis.settings, basis.member_parameters, basis.seed, is_short=basis.is_short
    )
    return pack_scheme(basis.build_scheme(forecaster.with_checkpoints()))


def back_up_older_format(directory: Path, kind: DirectoryKind, container: Container) -> None:
    """If `directory` holds a result in an older format N, copy its files to the subdirectory format_N."""
    if not container.exists_in(directory):
        return
    try:
        version = int(json.loads((directory / container.file_names[0]).read_bytes())["format"])
    except DESERIALIZATION_ERRORS:
        return
    if version >= container.format:
        return
    backup_directory = directory / f"format_{version}"
    for number in count(2):
        if not backup_directory.exists():
            break
        backup_directory = directory / f"format_{version}-{number}"
    with kind.write_atomically(backup_directory) as staging_directory:
        for name in kind.files:
            if (directory / name).is_file():
                shutil.copyfile(directory / name, staging_directory / name)
