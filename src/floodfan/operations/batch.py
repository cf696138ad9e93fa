"""Fits or forecasts of every basin in a manifest. An unchanged result is skipped, and a failure affects one basin.

A job holds all that it reads and returns all that it writes, so a worker shares no disk with the client.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import pandas as pd

from floodfan import __version__
from floodfan.calibration.data_requirements import prepare_for_fit
from floodfan.calibration.evaluation_cache import EvaluationCache
from floodfan.domain.basin import Basin
from floodfan.domain.forecast_options import ForecastOptions, RainOption
from floodfan.domain.settings import Settings
from floodfan.forecasting.forecast import run_forecast
from floodfan.io.files import read_bytes
from floodfan.io.records import is_basin_config, read_basin, read_recent_basin
from floodfan.io.river_system import is_system_config
from floodfan.io.settings import read_settings, validate_standalone_source
from floodfan.io.what_if import parse_batch_rain, parse_rain_option
from floodfan.operations.archive import open_archive
from floodfan.operations.batch_migration import migrate_schemes
from floodfan.operations.cluster import Cluster, ClusterError
from floodfan.operations.cycles import CycleInput, CycleOutput, begin_cycle, finish_cycle, issue_cycle
from floodfan.operations.manifest import FIT_COLUMNS, FORECAST_COLUMNS, Manifest, ManifestEntry
from floodfan.operations.worker_pool import WorkerPool
from floodfan.preprocessing.checks import validate_compatible
from floodfan.reports import overview
from floodfan.reports.export import FORECAST_DIRECTORY, SCHEME_DIRECTORY, save_scheme, write_forecast
from floodfan.storage.container import ContainerBytes
from floodfan.storage.cycles import encode_context
from floodfan.storage.migration import read_current_contents
from floodfan.storage.schemes import SCHEME_CONTAINER, unpack_scheme, unpack_scheme_inputs
from floodfan.utils.atomic_write import DirectoryKind
from floodfan.utils.errors import DESERIALIZATION_ERRORS, InputError
from floodfan.utils.messages import Message, get_language, using_language
from floodfan.utils.progress import Progress, ignore_progress
from floodfan.utils.threads import get_thread_count, limit_to_one_thread

type SummaryRow = dict[str, Any]

_RECEIPT_FILE = "batch.json"
_OUTDATED_SUBDIRECTORY = "outdated"
_UNCHANGED = "unchanged"  # the value of the column message for a skipped basin, in every language


class TransferredFile(NamedTuple):
    """An input file that the worker parses."""

    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path) -> TransferredFile:
        return cls(path.name, read_bytes(path))

    def parse_in[Result](self, directory: Path, parse: Callable[[Path], Result]) -> Result:
        """Return `parse` of a copy in `directory`, which is then deleted."""
        path = directory / self.name
        path.write_bytes(self.content)
        result = parse(path)
        path.unlink()
        return result


class JobResult(NamedTuple):
    summary: SummaryRow
    files: dict[str, bytes]  # by name
    cycle_output: CycleOutput | None = None  # for the basin's archive


@dataclass(frozen=True, eq=False, kw_only=True)
class FitJob:
    basin: Basin
    settings: Settings
    seed: int
    language: str

    @classmethod
    def from_entry(cls, entry: ManifestEntry, seed: int) -> FitJob:
        _validate_single_basin(entry)
        try:
            area_km2 = float(entry.area_text) if entry.area_text else None
        except ValueError:
            raise InputError(Message("operations.area_invalid", area=entry.area_text)) from None
        basin = read_basin(entry.data_path, area_km2=area_km2, name=entry.name)
        if entry.until_text:
            basin = basin.until(entry.until_text)
        settings = read_settings(entry.settings_path, step_h=basin.step_h)
        return cls(basin=prepare_for_fit(basin, settings), settings=settings, seed=seed, language=get_language())

    def compute_digest(self) -> str:
        """Return a hash of everything that can change the result."""
        return _hash_values(*_list_basin_values(self.basin), self.settings, self.seed, self.language)

    def run(self, temporary_directory: Path) -> JobResult:
        from floodfan.fitting.pipeline import fit_scheme  # the samplers are slow to import

        scheme = fit_scheme(self.basin, self.settings, self.seed, EvaluationCache(), ignore_progress)
        output_directory = temporary_directory / "output"
        save_scheme(scheme, output_directory)
        return JobResult(overview.build_scheme_row(scheme), _read_files(output_directory))


@dataclass(frozen=True, eq=False, kw_only=True)
class ForecastJob:
    scheme_bytes: ContainerBytes
    scheme_directory: Path  # for error messages
    observations: TransferredFile | Basin | CycleInput
    rain: TransferredFile | RainOption  # replaces `options.rains`; a table is read with the basin's configuration
    options: ForecastOptions
    include_pages: bool
    language: str

    @classmethod
    def from_entry(
        cls,
        entry: ManifestEntry,
        scheme_directory: Path,
        rain: RainOption | Path,
        options: ForecastOptions,
        *,
        include_pages: bool,
    ) -> ForecastJob:
        """Read the inputs of `entry`, whose own rain overrides `rain`. Store its observations, if it has an archive."""
        _validate_single_basin(entry)
        validate_standalone_source(scheme_directory)
        scheme_bytes = read_current_contents(scheme_directory)
        observations: TransferredFile | Basin | CycleInput
        if entry.archive_path:
            scheme = unpack_scheme(scheme_bytes, scheme_directory)
            with open_archive(entry.archive_path, writing=True, create=True) as tables:
                observations = begin_cycle(tables, scheme, entry.data_path, options)
        elif is_basin_config(entry.data_path) or entry.data_path.is_dir():
            record = unpack_scheme_inputs(scheme_bytes, scheme_directory).record
            observations = read_recent_basin(entry.data_path, record)
        else:
            observations = TransferredFile.read(entry.data_path)
        if entry.rain_text:
            rain = parse_batch_rain(entry.rain_text, entry.base_directory)
        return cls(
            scheme_bytes=scheme_bytes,
            scheme_directory=scheme_directory,
            observations=observations,
            rain=TransferredFile.read(rain) if isinstance(rain, Path) else rain,
            options=options,
            include_pages=include_pages,
            language=get_language(),
        )

    @property
    def cycle(self) -> CycleInput | None:
        return self.observations if isinstance(self.observations, CycleInput) else None

    def compute_digest(self) -> str:
        """Return a hash of everything that can change the forecast. Its pages are tracked separately."""
        observation_values: Sequence[object]
        if isinstance(self.observations, CycleInput):
            snapshot = self.observations.snapshot
            observation_values = snapshot.change, encode_context(snapshot.context), *self.observations.rulings
        elif isinstance(self.observations, Basin):
            observation_values = _list_basin_values(self.observations)
        else:
            observation_values = self.observations
        rain_values = self.rain if isinstance(self.rain, TransferredFile) else [self.rain]
        return _hash_values(*self.scheme_bytes, *observation_values, *rain_values, self.options, self.language)

    def run(self, temporary_directory: Path) -> JobResult:
        scheme = unpack_scheme(self.scheme_bytes, self.scheme_directory)
        basin = self._load_basin(scheme.record, temporary_directory)
        rain = self.rain
        if isinstance(rain, TransferredFile):
            rain = rain.parse_in(temporary_directory, lambda path: parse_rain_option(path, basin.config))
        options = replace(self.options, rains=(rain,))
        forecast = issue_cycle(scheme, self.cycle, options) if self.cycle else run_forecast(scheme, basin, options)
        # No subdirectory: on some file systems, the removal of each takes milliseconds.
        write_forecast(
            forecast, temporary_directory, include_members=self.include_pages, include_pages=self.include_pages
        )
        return JobResult(
            summary=overview.build_forecast_row(forecast) | {"page": self.include_pages},
            files=_read_files(temporary_directory),
            cycle_output=CycleOutput.from_forecast(forecast) if self.cycle else None,
        )

    def archive_result(self, path: Path, result: JobResult) -> None:
        """Finish this job's cycle in the archive `path`."""
        if self.cycle and result.cycle_output:
            scheme = unpack_scheme(self.scheme_bytes, self.scheme_directory)
            with open_archive(path, writing=True) as tables:
                finish_cycle(tables, scheme, self.cycle, result.cycle_output)

    def _load_basin(self, record: Basin, temporary_directory: Path) -> Basin:
        basin = self.observations
        if isinstance(basin, CycleInput):
            return basin.basin
        if isinstance(basin, TransferredFile):
            basin = basin.parse_in(temporary_directory, lambda path: read_recent_basin(path, record))
        validate_compatible(basin, record)
        return basin


type Job = FitJob | ForecastJob


def execute_job(job: Job) -> JobResult:
    """Run `job` on a worker, with one thread and in the job's language."""
    with tempfile.TemporaryDirectory() as name, limit_to_one_thread(), using_language(job.language):
        temporary_directory = Path(name)
        try:
            return job.run(temporary_directory)
        except InputError as error:
            raise InputError(_strip_directory(error.message, temporary_directory)) from None


def _validate_single_basin(entry: ManifestEntry) -> None:
    if is_system_config(entry.data_path):
        raise InputError(Message("exchange.system_in_manifest", path=entry.data_path))


def _strip_directory(value: Any, directory: Path) -> Any:
    """Remove the worker's temporary `directory` from the paths in a message or in one of its parameters."""
    if isinstance(value, Message):
        parameters = {name: _strip_directory(item, directory) for name, item in value.parameters.items()}
        return Message(value.code, **parameters)
    if isinstance(value, tuple):
        return tuple(_strip_directory(item, directory) for item in value)
    if isinstance(value, str):
        return value.replace(f"{directory}{os.sep}", "").replace(str(directory), os.curdir)
    return value


def _read_files(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def _list_basin_values(basin: Basin) -> list[object]:
    metadata = basin.name, basin.area_km2, basin.events, basin.config, basin.input_notes
    return [metadata, basin.table().to_csv().encode(), basin.subbasin_rain_mm.tobytes()]


def _hash_values(*values: object) -> str:
    """Return the SHA-256 of floodfan's version and `values`, each of which is bytes or has a complete repr."""
    digest = sha256()
    for value in (__version__, SCHEME_CONTAINER.format, *values):
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
        digest.update(b"\0")
    return digest.hexdigest()


def fit_basins(
    manifest: Manifest,
    output_directory: Path,
    *,
    seed: int,
    scheduler: str | None,
    timeout_s: float,
    progress: Progress,
) -> pd.DataFrame:
    """Write a scheme for each basin of `manifest`, and the overview. Return the rows of summary.csv.

    `scheduler` is the address of a Dask scheduler, or None for local processes. `timeout_s` is as in `Cluster`.
    """
    entries = manifest.entries
    subdirectories = [Path(entry.directory_name) for entry in entries]
    with _open_workers(scheduler, len(entries), timeout_s) as workers:
        batch = _Batch(entries, output_directory, subdirectories, SCHEME_DIRECTORY, workers)
        build_job = partial(FitJob.from_entry, seed=seed)
        batch.run_stage(range(len(entries)), build_job, partial(progress, Message("operations.fitting")))
        return batch.save_summary(manifest.list_unused_columns(FIT_COLUMNS))


def forecast_basins(
    manifest: Manifest,
    output_directory: Path,
    *,
    schemes_directory: Path,
    archives_directory: Path | None,
    rain: RainOption | Path,
    options: ForecastOptions,
    page_count: int,
    scheduler: str | None,
    timeout_s: float,
    progress: Progress,
) -> pd.DataFrame:
    """Write a forecast for each basin of `manifest`, and the overview. Return the rows of summary.csv.

    `schemes_directory`, `archives_directory` and `rain` apply where a row names none of its own. Pages take many times
    as long as the numbers, so they come last, and only for the `page_count` basins with the highest flood risk.
    """

    def get_scheme_directory(entry: ManifestEntry) -> Path:
        return entry.scheme_directory or schemes_directory / entry.directory_name

    def build_job(entry: ManifestEntry, *, include_pages: bool = False) -> Job:
        scheme_directory = get_scheme_directory(entry)
        if scheme_directory in migration_errors:
            raise migration_errors[scheme_directory]
        return ForecastJob.from_entry(entry, scheme_directory, rain, options, include_pages=include_pages)

    entries = manifest.entries
    if archives_directory:
        entries = [
            replace(entry, archive_path=entry.archive_path or archives_directory / f"{entry.directory_name}.db")
            for entry in entries
        ]
    subdirectories = [_choose_forecast_subdirectory(entry, output_directory) for entry in entries]
    with _open_workers(scheduler, len(entries), timeout_s) as workers:
        batch = _Batch(entries, output_directory, subdirectories, FORECAST_DIRECTORY, workers)
        migration_errors = migrate_schemes(map(get_scheme_directory, entries), workers, progress)
        batch.run_stage(range(len(entries)), build_job, partial(progress, Message("operations.forecasting")))
        page_indices = overview.rank_by_flood_risk(batch.build_summary()).index[:page_count].tolist()
        build_page_job = partial(build_job, include_pages=True)
        batch.run_stage(page_indices, build_page_job, partial(progress, Message("operations.rendering_pages")))
        return batch.save_summary(manifest.list_unused_columns(FORECAST_COLUMNS))


def _open_workers(scheduler: str | None, job_count: int, timeout_s: float) -> Cluster | WorkerPool:
    return Cluster(scheduler, timeout_s) if scheduler else WorkerPool(min(get_thread_count(), job_count))


def _choose_forecast_subdirectory(entry: ManifestEntry, output_directory: Path) -> Path:
    """If the basin's directory holds its scheme, or did at the last forecast, the forecast goes one level below."""
    subdirectory = Path(entry.directory_name)
    directory = output_directory / subdirectory
    is_nested = SCHEME_CONTAINER.exists_in(directory) or (directory / "forecast" / _RECEIPT_FILE).is_file()
    return subdirectory / "forecast" if is_nested else subdirectory


class _Submission(NamedTuple):
    """What the client retains of a running job."""

    entry_index: int
    digest: str
    job_to_archive: ForecastJob | None  # if the basin's archive lacks this forecast


class _Batch:
    """Runs jobs for `entries`, and writes each result as a `kind` of directory below `output_directory`."""

    def __init__(
        self,
        entries: Sequence[ManifestEntry],
        output_directory: Path,
        subdirectories: list[Path],
        kind: DirectoryKind,
        workers: Cluster | WorkerPool,
    ) -> None:
        overview.OVERVIEW_DIRECTORY.validate_destination(output_directory)
        self._entries = entries
        self._output_directory = output_directory
        self._subdirectories = subdirectories
        self._kind = kind
        self._workers = workers
        self._rows: dict[int, SummaryRow] = {}

    def build_summary(self) -> pd.DataFrame:
        return pd.DataFrame([self._rows[index] for index in range(len(self._entries))])

    def save_summary(self, unused_columns: list[str]) -> pd.DataFrame:
        """Write the overview, and return its table. The table's `attrs` describe the batch as a whole."""
        summary = self.build_summary()
        summary.attrs = {"cluster_error": str(self._workers.error or ""), "unused_columns": unused_columns}
        return overview.save_overview(summary, self._output_directory, fitting=self._kind is SCHEME_DIRECTORY)

    def run_stage(
        self,
        indices: Sequence[int],
        build_job: Callable[[ManifestEntry], Job],
        report_progress: Callable[[float], None],
    ) -> None:
        """Run the job of each entry in `indices` unless its result is unchanged, and record its summary row."""
        completed_count = 0

        def record_row(index: int, row: SummaryRow) -> None:
            nonlocal completed_count
            name = self._entries[index].name
            subdirectory = self._subdirectories[index].as_posix()
            # A basin that already has a row was forecast by this batch, and only its pages have failed.
            if row.get("status") == "failed" and self._kind is FORECAST_DIRECTORY and index not in self._rows:
                row |= {"message": row["message"] + self._withdraw_forecast(index)}
            self._rows[index] = {"name": name, "status": "ok", "message": "", "folder": subdirectory} | row
            completed_count += 1
            report_progress(completed_count / len(indices))

        def iterate_jobs() -> Iterator[tuple[_Submission, Job]]:
            for index in indices:
                directory = self._output_directory / self._subdirectories[index]
                try:
                    self._kind.validate_destination(directory, self._entries[index].data_path)
                    job = build_job(self._entries[index])
                    digest = job.compute_digest()
                except Exception as error:
                    record_row(index, _build_failure_row(error))
                    continue
                saved_row = _load_saved_row(directory, digest)
                if isinstance(job, ForecastJob) and job.cycle and not (saved_row and job.cycle.is_archived):
                    yield _Submission(index, digest, job), job
                elif saved_row is None or (
                    isinstance(job, ForecastJob) and job.include_pages and not saved_row["page"]
                ):
                    yield _Submission(index, digest, None), job
                else:
                    record_row(index, saved_row | {"message": _UNCHANGED})

        for submission, outcome in self._workers.run_jobs(execute_job, iterate_jobs()):
            record_row(submission.entry_index, self._process_outcome(submission, outcome))

    def _withdraw_forecast(self, index: int) -> str:
        """Move a failed basin's earlier forecast to a subdirectory. Return the text to append to its message."""
        directory = self._output_directory / self._subdirectories[index]
        kind = _include_receipt(self._kind)
        try:
            self._kind.validate_destination(directory, self._entries[index].data_path)
        except InputError, OSError:  # the files are not a forecast's, which is the cause of the failure
            return ""
        if not (directory / kind.files[0]).is_file():
            return ""
        try:
            with kind.write_atomically(directory / _OUTDATED_SUBDIRECTORY) as staging_directory:
                for name in kind.files:
                    if (directory / name).is_file():
                        shutil.copyfile(directory / name, staging_directory / name)
            kind.remove_files(directory)
        except InputError as error:
            return f" {Message('operations.outdated_forecast_remains', directory=directory, cause=error.message)}"
        return f" {Message('operations.outdated_forecast_moved', directory=directory / _OUTDATED_SUBDIRECTORY)}"

    def _process_outcome(self, submission: _Submission, outcome: JobResult | Exception) -> SummaryRow:
        """Store a job's result, and return its summary row."""
        index = submission.entry_index
        if isinstance(outcome, ClusterError) and index in self._rows:  # the forecast is saved, but not its pages
            return self._rows[index] | {"message": str(Message("operations.pages_not_written", cause=outcome.message))}
        if not isinstance(outcome, JobResult):
            return _build_failure_row(outcome)
        archive_path = self._entries[index].archive_path
        try:
            if submission.job_to_archive and archive_path:
                submission.job_to_archive.archive_result(archive_path, outcome)
            directory = self._output_directory / self._subdirectories[index]
            return _save_result(outcome, submission.digest, self._kind, directory)
        except InputError as error:
            return _build_failure_row(error)


def _build_failure_row(error: BaseException) -> SummaryRow:
    return {"status": "failed", "message": str(error) if isinstance(error, InputError) else repr(error)}


def _include_receipt(kind: DirectoryKind) -> DirectoryKind:
    return replace(kind, files=(*kind.files, _RECEIPT_FILE))


def _save_result(result: JobResult, digest: str, kind: DirectoryKind, directory: Path) -> SummaryRow:
    """Write the files of `result` and its receipt. Return its summary row as a later run would load it."""
    checksums = {name: crc32(content) for name, content in result.files.items()}
    receipt = json.dumps({"digest": digest, "files": checksums, "summary": result.summary}, default=str)
    with _include_receipt(kind).write_atomically(directory) as temporary_directory:
        for name in kind.files:
            if name in result.files:
                (temporary_directory / name).write_bytes(result.files[name])
        (temporary_directory / _RECEIPT_FILE).write_text(receipt, "utf-8")
    return json.loads(receipt)["summary"]


def _load_saved_row(directory: Path, digest: str) -> SummaryRow | None:
    """Return the summary row of an earlier job with the same `digest`, if its files are unmodified."""
    with suppress(*DESERIALIZATION_ERRORS):
        receipt = json.loads((directory / _RECEIPT_FILE).read_bytes())
        if receipt["digest"] == digest and all(
            crc32((directory / name).read_bytes()) == checksum for name, checksum in receipt["files"].items()
        ):
            return receipt["summary"]
    return None
