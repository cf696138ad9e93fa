"""Where each station's observations come from: the source that the operator names, and its inbox.

Only the path of a source is stored, so the workspace's database holds no address and no password.
"""

from hashlib import sha256
from pathlib import Path

from floodfan.domain.basin_config import BasinConfig, FileConfig
from floodfan.domain.river_system import Topology
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.io.basin_config import read_basin_config
from floodfan.io.records import is_basin_config
from floodfan.io.river_system import make_paths_absolute, read_system_config
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import encode_file_name
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import ConflictError, NotFoundError
from floodfan.workspace.stations import (
    SELECT_BASINS,
    BasinEntry,
    Station,
    build_topology,
    get_basin,
    get_station,
    list_stations,
)
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import BasinScheme, add_version, publish_version, validate_converged

INBOX_DIRECTORY = "inbox"


def add_basin(
    workspace: Workspace,
    actor: str,
    name: str,
    scheme: BasinScheme,
    source: Path | None,
    *,
    allow_unconverged: bool = False,
) -> BasinEntry:
    """Publish `scheme` as the next version of the basin `name`, with `source` if one is given.

    No request over the network may give `source`, since it names a file of this machine.
    """
    if source:  # refuses a wrong path before anything is stored
        is_system = isinstance(scheme, FittedSystem)
        topology = scheme.topology if isinstance(scheme, FittedSystem) else Topology(name, {name: ()})
        read_source_configs(source.absolute(), topology, is_system=is_system)
    if not allow_unconverged:
        validate_converged(scheme, name, Message("workspace.remedy_unconverged_option"))
    basin = publish_version(workspace, actor, add_version(workspace, actor, name, scheme).id, allow_unconverged=True)
    if source:
        set_source(workspace, actor, basin.id, source)
    for station in list_stations(workspace, basin.id):
        get_inbox_directory(workspace, station).mkdir(parents=True, exist_ok=True)
    return basin


def get_basin_by_name(workspace: Workspace, name: str) -> BasinEntry:
    if row := workspace.fetch_optional(f"{SELECT_BASINS} WHERE name = ?", name):
        return BasinEntry.from_row(row)
    names = [name for (name,) in workspace.fetch_all("SELECT name FROM basins ORDER BY name LIMIT 20")]
    raise NotFoundError(Message("schedule.basin_unknown", name=name, names=names or ["–"]))


def set_source(workspace: Workspace, actor: str, basin_id: int, path: Path | None) -> None:
    """Poll `path` for the basin from now on: a table, a directory, a basin.toml or a system.toml. None removes it."""
    basin = get_basin(workspace, basin_id)
    stations = list_stations(workspace, basin_id)
    if not stations:
        raise ConflictError(Message("workspace.not_published", basin=basin.name))
    origins = {}
    if path:
        path = path.absolute()
        configs = read_source_configs(path, build_topology(basin.name, stations), is_system=basin.is_system)
        origins = {station.id: compute_origin(configs[station.name]) for station in stations}
    with workspace.transaction() as connection:
        connection.execute("DELETE FROM sources WHERE basin_id = ?", [basin_id])
        connection.executemany("DELETE FROM polls WHERE station_id = ?", [[station.id] for station in stations])
        connection.executemany("INSERT INTO polls (station_id, origin) VALUES (?, ?)", origins.items())
        if path:
            # A relative path stays valid when the workspace is moved or restored.
            is_inside = path.is_relative_to(workspace.directory)
            stored_path = path.relative_to(workspace.directory).as_posix() if is_inside else str(path)
            connection.execute("INSERT INTO sources VALUES (?, ?)", [basin_id, stored_path])
            record_event(workspace, actor, Message("schedule.audit_source_set", basin=basin.name, name=path.name))
        else:
            record_event(workspace, actor, Message("schedule.audit_source_removed", basin=basin.name))


def find_source_path(workspace: Workspace, basin_id: int) -> Path | None:
    row = workspace.fetch_optional("SELECT path FROM sources WHERE basin_id = ?", basin_id)
    return workspace.directory / row[0] if row else None


def find_source_config(workspace: Workspace, station_id: int) -> BasinConfig | None:
    """Return the station's source as its file states it now, or None if it has none. Every path in it is absolute.

    Raise InputError if that file is unreadable or invalid.
    """
    station = get_station(workspace, station_id)
    basin = get_basin(workspace, station.basin_id)
    if (path := find_source_path(workspace, basin.id)) is None:
        return None
    topology = build_topology(basin.name, list_stations(workspace, basin.id))
    return read_source_configs(path, topology, is_system=basin.is_system)[station.name]


def read_source_configs(path: Path, topology: Topology, *, is_system: bool) -> dict[str, BasinConfig]:
    """Return the configuration that the absolute `path` gives each station of `topology`, by name."""
    if not path.exists():
        raise InputError(Message("schedule.source_missing", path=path))
    if is_system:
        config = read_system_config(path)
        topology.validate_same_river(config.topology)
        return dict(config.stations)
    if is_basin_config(path):
        return {topology.stations[0]: make_paths_absolute(read_basin_config(path), path)}
    return {topology.stations[0]: BasinConfig(files=[FileConfig(path=str(path))])}


def compute_origin(config: BasinConfig) -> str:
    """Return a digest that is equal for sources that are likely to hang together."""
    origin = config.database.url if config.database else str(Path(config.files[0].path).parent)
    return sha256(origin.encode(errors="replace")).hexdigest()[:16]


def get_inbox_name(station_id: int, station_name: str) -> str:
    """Return the inbox's path within the workspace. Stations of different basins may have the same name."""
    return f"{INBOX_DIRECTORY}/{encode_file_name(f'{station_name}_{station_id}')}"


def get_inbox_directory(workspace: Workspace, station: Station) -> Path:
    return workspace.directory / get_inbox_name(station.id, station.name)


def request_poll(workspace: Workspace, basin_id: int | None = None) -> None:
    """Mark the polls of one basin, or of all, as due. The request is stored, so it outlasts the process."""
    with workspace.transaction() as connection:
        connection.execute(
            "UPDATE polls SET request_count = request_count + 1 "
            "WHERE station_id IN (SELECT id FROM stations WHERE basin_id = coalesce(?, basin_id))",
            [basin_id],
        )
