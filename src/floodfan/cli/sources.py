"""The commands that give a workspace its basins and their sources. Only they can name a path or a database."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import floodfan
from floodfan.cli.options import Language, SchemeDirectory
from floodfan.cli.serving import WorkspaceDirectory
from floodfan.cli.terminal import print_message, print_notes
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import progress_bar

if TYPE_CHECKING:
    from floodfan.workspace.stations import BasinEntry
    from floodfan.workspace.store import Workspace

Source = Annotated[
    Path | None,
    Argument(metavar="[DATA]", help="What to poll: a table, a directory of them, a basin.toml or a system.toml."),
]


def run_add(
    directory: Annotated[Path, Argument(metavar="WORKSPACE", help="The directory of the data. It is created if new.")],
    scheme_directory: SchemeDirectory,
    source: Source = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="The basin's name. By default, the scheme's.")] = None,
    allow_unconverged: Annotated[
        bool, Option("--allow-unconverged", help="Publish a fit that has not converged. Its forecasts are doubtful.")
    ] = False,
    language: Language = "en",
) -> None:
    """Publish a saved scheme or river system, also while the workspace is served. A known name gets a new version."""
    from pydantic import TypeAdapter, ValidationError

    from floodfan.workspace.accounts import OPERATOR_ACTOR
    from floodfan.workspace.models import Name
    from floodfan.workspace.sources import add_basin
    from floodfan.workspace.store import Workspace
    from floodfan.workspace.versions import get_version

    with progress_bar() as progress:
        scheme = floodfan.load(scheme_directory, progress=progress)
    if isinstance(scheme, floodfan.LevelRules):
        raise InputError(Message("api.scheme_required", directory=scheme_directory))
    if name is None:
        name = scheme.topology.name if isinstance(scheme, floodfan.SystemScheme) else scheme.record.name
    try:
        name = TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise InputError(Message("schedule.name_invalid", name=name)) from None
    workspace = Workspace(directory, create=True)
    basin = add_basin(workspace, OPERATOR_ACTOR, name, scheme, source, allow_unconverged=allow_unconverged)
    number = get_version(workspace, basin.version_id or 0).number
    print_message(Message("workspace.audit_published", basin=name, number=number))
    _print_sources(workspace, basin)
    _poll_stations(workspace, basin)


def run_source(
    directory: WorkspaceDirectory,
    name: Annotated[str, Argument(metavar="NAME", help="The name of a basin or a river system.")],
    source: Source = None,
    remove: Annotated[bool, Option("--remove", help="Stop polling its source. Its inboxes stay.")] = False,
    language: Language = "en",
) -> None:
    """Show, change or remove the source that is polled for a basin, also while the workspace is served."""
    from floodfan.workspace.accounts import OPERATOR_ACTOR
    from floodfan.workspace.sources import get_basin_by_name, set_source
    from floodfan.workspace.store import Workspace

    if source and remove:
        raise InputError(Message("schedule.source_and_remove"))
    workspace = Workspace(directory)
    basin = get_basin_by_name(workspace, name)
    if source or remove:
        set_source(workspace, OPERATOR_ACTOR, basin.id, source)
    _print_sources(workspace, basin)
    if source:
        _poll_stations(workspace, basin)


def _poll_stations(workspace: Workspace, basin: BasinEntry) -> None:
    """Read the basin's source once, so that the operator sees a failure now. The server then retries it."""
    from floodfan.workspace.cycle_status import get_cycle_status
    from floodfan.workspace.polling import SettleTracker, poll_source
    from floodfan.workspace.stations import list_stations

    for station in list_stations(workspace, basin.id):
        poll_source(workspace, station, SettleTracker(settle_s=0))
    for status in get_cycle_status(workspace).stations:
        if status.basin_id == basin.id and status.source_error:
            note = Message("schedule.alert_source_failed", station=status.name, cause=str(status.source_error))
            print_notes([note], error=True)


def _print_sources(workspace: Workspace, basin: BasinEntry) -> None:
    from floodfan.workspace.sources import find_source_path, get_inbox_directory
    from floodfan.workspace.stations import list_stations

    path = find_source_path(workspace, basin.id)
    print_message(Message("schedule.source_path", path=path) if path else Message("schedule.source_absent"))
    for station in list_stations(workspace, basin.id):
        print_message(
            Message("schedule.inbox_path", station=station.name, path=get_inbox_directory(workspace, station))
        )
