"""The migration of a batch's schemes: workers fit the forecast model in parallel, and the client caches the results."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from floodfan.operations.cluster import Cluster
from floodfan.operations.worker_pool import WorkerPool
from floodfan.storage.container import ContainerBytes
from floodfan.storage.migration import migrate_scheme, needs_migration
from floodfan.storage.migration_cache import CacheEntry
from floodfan.storage.schemes import SCHEME_CONTAINER, unpack_scheme_basis
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.utils.threads import limit_to_one_thread


class MigrationJob(NamedTuple):
    original: ContainerBytes
    directory: Path  # for error messages


def execute_migration(job: MigrationJob) -> ContainerBytes:
    """Run `job` on a worker, with one thread."""
    with limit_to_one_thread():
        return migrate_scheme(unpack_scheme_basis(job.original, job.directory))


def migrate_schemes(
    directories: Iterable[Path], workers: Cluster | WorkerPool, progress: Progress
) -> dict[Path, Exception]:
    """Cache the migration of each scheme in `directories` that lacks one. Return the errors, by directory.

    Each result is cached as it arrives, so an interrupted batch resumes.
    """
    pending_directories = [directory for directory in dict.fromkeys(directories) if _find_job(directory)]

    def iterate_jobs() -> Iterator[tuple[tuple[Path, CacheEntry], MigrationJob]]:
        # Each scheme is read again, so that only the running jobs are in memory.
        for job in filter(None, map(_find_job, pending_directories)):
            yield (job.directory, CacheEntry(job.original, job.directory)), job

    errors: dict[Path, Exception] = {}
    if not pending_directories:
        return errors
    stage = Message("operations.migrating_schemes", scheme_count=len(pending_directories))
    progress(stage, 0)
    for index, ((directory, cache_entry), outcome) in enumerate(workers.run_jobs(execute_migration, iterate_jobs())):
        if isinstance(outcome, tuple):
            cache_entry.write(outcome)
        else:
            errors[directory] = outcome
        progress(stage, (index + 1) / len(pending_directories))
    return errors


def _find_job(directory: Path) -> MigrationJob | None:
    """Return None if the scheme in `directory` is current, cached or unreadable. Its forecast reports the last."""
    try:
        if not needs_migration(SCHEME_CONTAINER.read_metadata_bytes(directory)):
            return None
        original = SCHEME_CONTAINER.read_bytes(directory)
    except InputError, OSError:
        return None
    if needs_migration(original[0]) and CacheEntry(original, directory).read() is None:
        return MigrationJob(original, directory)
    return None
