"""Loading of saved schemes and rules."""

from __future__ import annotations  # so that inspect.signature does not evaluate LevelRules and SystemScheme

from pathlib import Path
from typing import TYPE_CHECKING

from floodfan.api.schemes import Scheme
from floodfan.storage.migration import read_scheme
from floodfan.utils.atomic_write import recover_pending_commit
from floodfan.utils.errors import InputError, MigrationWarning, issue_warning
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress

if TYPE_CHECKING:  # a scheme loads without these
    from floodfan.api.level_rules import LevelRules
    from floodfan.api.systems import SystemScheme


def load(folder: str | Path, *, progress: TextProgress = ignore_progress) -> Scheme | SystemScheme | LevelRules:
    """Open a saved scheme, the schemes of a river system, or saved rules.

    The first load of a scheme from an earlier forecast model fits the current one, which `progress` reports. The saved
    files are not modified. Every load warns that the scheme's scores are outdated, until `rescore` has replaced them.
    """
    directory = Path(folder)
    recover_pending_commit(directory)
    if (directory / "rules.json").is_file():
        from floodfan.api.level_rules import LevelRules
        from floodfan.storage.rules import read_rules

        return LevelRules(**vars(read_rules(directory, render_progress(progress))))
    if holds_system(directory):
        from floodfan.api.systems import SystemScheme
        from floodfan.storage.systems import read_system_schemes

        return SystemScheme.from_result(read_system_schemes(directory, render_progress(progress)))
    scheme = Scheme(**vars(read_scheme(directory, progress=render_progress(progress))))
    if scheme.has_outdated_trial:
        issue_warning(Message("api.scores_outdated", directory=directory), MigrationWarning)
    return scheme


def load_scheme(directory: Path, progress: TextProgress = ignore_progress) -> Scheme:
    """Open a saved scheme. Raise InputError if `directory` holds rules or a river system."""
    result = load(directory, progress=progress)
    if isinstance(result, Scheme):
        return result
    from floodfan.api.systems import SystemScheme
    from floodfan.storage.systems import get_station_path

    if isinstance(result, SystemScheme):
        example = directory / get_station_path(result.topology.stations[0])
        raise InputError(Message("systems.station_scheme_required", directory=directory, example=example))
    raise InputError(Message("api.scheme_required", directory=directory))


def holds_system(directory: Path) -> bool:
    recover_pending_commit(directory)
    return (directory / "system.json").is_file()
