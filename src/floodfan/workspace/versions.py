"""The versions of each basin's scheme. A version never changes, and one of them is published."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from floodfan.domain.basin import Basin
from floodfan.domain.river_system import Topology, remove_system_inflow
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.operations.archive import open_archive
from floodfan.operations.ingestion import store_delivery
from floodfan.operations.system_cycles import get_archive_path
from floodfan.preprocessing.checks import validate_compatible
from floodfan.storage.container import Container
from floodfan.storage.cycles import BasinContext, compute_scheme_digest, decode_context, encode_context, encode_notes
from floodfan.storage.migration import read_scheme
from floodfan.storage.schemes import SCHEME_CONTAINER, decode_basin, decode_config, encode_basin, write_scheme
from floodfan.storage.systems import SYSTEM_CONTAINER, get_station_path, read_system_schemes, write_system
from floodfan.utils.atomic_write import sync_file
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import encode_file_name, truncate_names
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import ConflictError, Model
from floodfan.workspace.stations import (
    MAX_STATION_COUNT,
    SELECT_BASINS,
    BasinEntry,
    Station,
    StationSettings,
    build_topology,
    get_archive_directory,
    get_basin,
    list_stations,
    request_cycle,
)
from floodfan.workspace.store import Workspace, get_utc_time
from floodfan.workspace.version_summaries import VersionSummary, build_version_summary

type BasinScheme = FittedScheme | FittedSystem

SCHEMES_DIRECTORY = "schemes"

_MAX_CACHED_VERSION_COUNT = 8  # each takes about 10 MB for every station
_INITIAL_DAYS = 30  # of a scheme's record, with which a new station's archive starts


class SchemeVersion(Model):
    id: int
    basin_id: int
    number: int  # within its basin
    directory: str
    created_utc: datetime
    actor: str
    note: str


class StagedVersion(NamedTuple):
    basin_name: str
    directory_name: str
    is_system: bool
    summary: VersionSummary


def get_version(workspace: Workspace, version_id: int) -> SchemeVersion:
    return SchemeVersion(**workspace.fetch_one("SELECT * FROM scheme_versions WHERE id = ?", version_id))


def list_versions(workspace: Workspace, basin_id: int) -> list[SchemeVersion]:
    """Return the versions of a basin, the latest first."""
    rows = workspace.fetch_all("SELECT * FROM scheme_versions WHERE basin_id = ? ORDER BY number DESC", basin_id)
    return [SchemeVersion(**row) for row in rows]


def get_version_directory(workspace: Workspace, version: SchemeVersion) -> Path:
    """Return the directory of `version`, which `floodfan.load` opens."""
    return workspace.directory / SCHEMES_DIRECTORY / version.directory


def load_version(workspace: Workspace, version_id: int) -> BasinScheme:
    return load_directory(get_version_directory(workspace, get_version(workspace, version_id)))


def load_published_scheme(workspace: Workspace, basin: BasinEntry) -> BasinScheme:
    if basin.version_id is None:
        raise ConflictError(Message("workspace.not_published", basin=basin.name))
    return load_version(workspace, basin.version_id)


def preload_published_scheme(workspace: Workspace, basin_id: int) -> None:
    """Read the basin's scheme into the cache. Whatever needs it reports any error."""
    with suppress(InputError):
        load_published_scheme(workspace, get_basin(workspace, basin_id))


def read_last_record_row(workspace: Workspace, station: Station) -> Basin:
    """Return the last row of the published scheme's record, for its series and axis. It loads no scheme."""
    version = get_version(workspace, get_basin(workspace, station.basin_id).version_id or 0)
    return _get_last_row_container(station.name).read(get_version_directory(workspace, version), decode_basin)


def get_station_schemes(scheme: BasinScheme, basin_name: str) -> Mapping[str, FittedScheme]:
    """Return the scheme of each station by its name. A single station has the name of its basin."""
    return scheme.schemes if isinstance(scheme, FittedSystem) else {basin_name: scheme}


def get_station_scheme(workspace: Workspace, version_id: int, station: str | None) -> tuple[str, FittedScheme]:
    """Return the name and the scheme of a version's `station`, which may be None if it has only one."""
    basin = get_basin(workspace, get_version(workspace, version_id).basin_id)
    schemes = get_station_schemes(load_version(workspace, version_id), basin.name)
    name = next(iter(schemes)) if station is None and len(schemes) == 1 else station
    if name is None or name not in schemes:
        raise InputError(Message("systems.station_unknown", name=name or "", names=list(schemes)[:20]))
    return name, schemes[name]


def add_version(workspace: Workspace, actor: str, name: str, scheme: BasinScheme, note: str = "") -> SchemeVersion:
    """Store `scheme` as the next version of the basin `name`, which is created if it is new. It is not published."""
    directory = workspace.directory / SCHEMES_DIRECTORY / secrets.token_hex(8)
    return commit_version(workspace, actor, stage_version(directory, name, scheme), note)


def stage_version(directory: Path, name: str, scheme: BasinScheme, later_rows: Sequence[Basin] = ()) -> StagedVersion:
    """The first half of `add_version`, for a worker: write `scheme` to `directory`, within `SCHEMES_DIRECTORY`.

    `later_rows` has, for each station in order, observations that are delivered at the first publication.
    """
    if isinstance(scheme, FittedScheme) and scheme.record.has_system_inflow:
        raise InputError(Message("workspace.station_of_system", name=name))
    _write_directory(directory, name, scheme, later_rows)
    summary = build_version_summary(get_station_schemes(scheme, name))
    return StagedVersion(name, directory.name, isinstance(scheme, FittedSystem), summary)


def commit_version(workspace: Workspace, actor: str, staged: StagedVersion, note: str) -> SchemeVersion:
    """The second half of `add_version`. It is brief, so it may be part of a larger transaction."""
    name = staged.basin_name
    summary = staged.summary
    with workspace.transaction() as connection:
        connection.execute("INSERT OR IGNORE INTO basins (name, is_system) VALUES (?, ?)", [name, staged.is_system])
        basin = BasinEntry.from_row(workspace.fetch_one(f"{SELECT_BASINS} WHERE name = ?", name))
        if basin.is_system != staged.is_system:
            raise ConflictError(Message("workspace.other_kind_of_basin", basin=name))
        number = len(list_versions(workspace, basin.id)) + 1
        (version_id,) = connection.execute(
            "INSERT INTO scheme_versions VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING id",
            [basin.id, number, staged.directory_name, get_utc_time().isoformat(), actor, note],
        ).fetchone()
        connection.execute(
            "INSERT INTO version_summaries VALUES (?, ?, ?)",
            [version_id, summary.rating.model_dump_json(), summary.model_dump_json()],
        )
        record_event(workspace, actor, Message("workspace.audit_version_added", basin=name, number=number), reason=note)
    return get_version(workspace, version_id)


def read_later_rows(workspace: Workspace, version: SchemeVersion) -> list[Basin]:
    """Return the `later_rows` with which `version` was staged."""
    directory = get_version_directory(workspace, version)
    containers = (_get_later_rows_container(index) for index in count())
    existing = takewhile(lambda container: container.exists_in(directory), containers)
    return [container.read(directory, decode_basin) for container in existing]


def validate_successor(
    workspace: Workspace, basin: BasinEntry, topology: Topology, records: Mapping[str, Basin]
) -> None:
    """Raise InputError if a scheme of `records` could not replace the published one of `basin`."""
    topology.validate_same_river(build_topology(basin.name, list_stations(workspace, basin.id)))
    for name, published in get_station_schemes(load_published_scheme(workspace, basin), basin.name).items():
        published_record = remove_system_inflow(published.record)
        record = remove_system_inflow(records[name])
        try:
            validate_compatible(published_record.head(1), record)
        except InputError:
            validate_compatible(record, published_record)  # the same error, with the new record as its subject
            raise


def validate_converged(scheme: BasinScheme, basin_name: str, remedy: Message) -> None:
    """Raise ConflictError if the fit of any station of `scheme` has not converged."""
    schemes = get_station_schemes(scheme, basin_name)
    if names := [name for name, station_scheme in schemes.items() if not station_scheme.posterior.converged]:
        raise ConflictError(Message("workspace.not_converged", names=truncate_names(names), remedy=remedy))


def publish_version(
    workspace: Workspace, actor: str, version_id: int, reason: str = "", *, allow_unconverged: bool = False
) -> BasinEntry:
    """Make a version that of the basin's operational forecasts. Publishing an earlier one rolls back.

    The first publication puts the basin's stations on duty. Later versions must have the same stations and steps.
    """
    version = get_version(workspace, version_id)
    basin = get_basin(workspace, version.basin_id)
    scheme = load_version(workspace, version_id)
    if not allow_unconverged:
        validate_converged(scheme, basin.name, Message("workspace.remedy_unconverged_confirmation"))
    schemes = get_station_schemes(scheme, basin.name)
    topology = scheme.topology if isinstance(scheme, FittedSystem) else Topology(basin.name, {basin.name: ()})
    if basin.version_id is None:
        _validate_station_count(workspace, len(schemes))
        later_rows = dict(zip(schemes, read_later_rows(workspace, version), strict=False))
        contexts = {
            name: _create_archive(workspace, basin, name, schemes[name], later_rows.get(name))
            for name in topology.stations
        }
    else:
        validate_successor(workspace, basin, topology, {name: scheme.record for name, scheme in schemes.items()})
    with workspace.transaction() as connection:
        if get_basin(workspace, basin.id).version_id != basin.version_id:
            raise ConflictError(Message("workspace.published_meanwhile", basin=basin.name))
        for name, upstream in topology.upstream.items():
            record = schemes[name].record
            if basin.version_id is None:
                connection.execute(
                    "INSERT INTO stations VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
                    [
                        *(basin.id, name, json.dumps(upstream), record.has_pool, record.step_h),
                        *(StationSettings().model_dump_json(), encode_context(contexts[name]), encode_notes(())),
                    ],
                )
            else:
                _apply_record_config(workspace, basin.id, name, record)
        connection.execute("UPDATE basins SET version_id = ? WHERE id = ?", [version_id, basin.id])
        message = Message("workspace.audit_published", basin=basin.name, number=version.number)
        record_event(workspace, actor, message, reason=reason)
        request_cycle(workspace, basin.id, is_urgent=True, has_new_input=True)
    return get_basin(workspace, basin.id)


def read_basin_scheme(directory: Path) -> BasinScheme:
    return read_system_schemes(directory) if SYSTEM_CONTAINER.exists_in(directory) else read_scheme(directory)


def write_basin_scheme(scheme: BasinScheme, directory: Path) -> None:
    """Create `directory`, and write `scheme` into it without its reports."""
    directory.mkdir(parents=True)
    if isinstance(scheme, FittedSystem):
        write_system(scheme, directory)
        for name, station_scheme in scheme.schemes.items():
            (station_directory := directory / get_station_path(name)).mkdir(parents=True)
            write_scheme(station_scheme, station_directory)
    else:
        write_scheme(scheme, directory)


load_directory = lru_cache(_MAX_CACHED_VERSION_COUNT)(read_basin_scheme)


def _get_last_row_container(station: str) -> Container:
    return Container(f"last_row_{encode_file_name(station)}", SCHEME_CONTAINER.kind, format=1)


def _get_later_rows_container(station_index: int) -> Container:
    return Container(f"later_rows_{station_index}", SCHEME_CONTAINER.kind, format=1)


def _write_directory(directory: Path, name: str, scheme: BasinScheme, later_rows: Sequence[Basin]) -> None:
    """Write `scheme` without its reports. No row refers to `directory` until it is whole."""
    write_basin_scheme(scheme, directory)
    for station, station_scheme in get_station_schemes(scheme, name).items():
        container = _get_last_row_container(station)
        container.write_bytes(
            directory, container.pack(*encode_basin(station_scheme.record.select_rows(slice(-1, None))))
        )
    for index, rows in enumerate(later_rows):
        container = _get_later_rows_container(index)
        container.write_bytes(directory, container.pack(*encode_basin(rows)))
    for path in filter(Path.is_file, directory.rglob("*")):
        sync_file(path)


def _validate_station_count(workspace: Workspace, added_count: int) -> None:
    if workspace.fetch_one("SELECT count(*) FROM stations")[0] + added_count > MAX_STATION_COUNT:
        raise InputError(Message("workspace.too_many_stations", max_count=MAX_STATION_COUNT))


def _create_archive(
    workspace: Workspace, basin: BasinEntry, name: str, scheme: FittedScheme, later_rows: Basin | None
) -> BasinContext:
    """Start the station's archive with the end of its scheme's record, so that it has a forecast, however stale."""
    clock = workspace.get_clock()
    record = remove_system_inflow(scheme.record)
    latest = record.select_rows(slice(-record.count_steps(days=_INITIAL_DAYS), None))
    digest = compute_scheme_digest(scheme)
    path = get_archive_path(get_archive_directory(workspace, basin.id), name)
    with open_archive(path, writing=True, create=True) as tables:
        snapshot = store_delivery(tables, scheme.basis, digest, latest, now=clock.now, until=None)
        if later_rows is not None:
            until = clock.now if clock.replay_time else None
            snapshot = store_delivery(tables, scheme.basis, digest, later_rows, now=clock.now, until=until)
        tables.add_scheme(digest, scheme)
        tables.add_identifier("alias", name)
    return snapshot.context


def _apply_record_config(workspace: Workspace, basin_id: int, name: str, record: Basin) -> None:
    """Read the station's observations as its new scheme does: with its gauge weights, and any stages that it has."""
    row = workspace.fetch_one("SELECT id, context FROM stations WHERE basin_id = ? AND name = ?", basin_id, name)
    context = decode_context(row["context"])
    kept = context.config.model_dump(include={"levels_m", "flows_m3s", "rating", "reservoir"}, exclude_unset=True)
    config = decode_config(kept).override_with(record.config)
    text = encode_context(context._replace(config=config))
    workspace.connection.execute("UPDATE stations SET context = ? WHERE id = ?", [text, row["id"]])
