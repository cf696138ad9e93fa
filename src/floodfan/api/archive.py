"""The archive of a station's observations and forecasts."""

from __future__ import annotations  # so that inspect.signature does not evaluate SystemForecast

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from floodfan.api.display import NotebookDisplay
from floodfan.forecasting.stored_forecast import StoredForecast
from floodfan.operations.archive import add_alias, delete_observations, list_revisions, undo_change
from floodfan.operations.cycles import reproduce_cycle, review_cycles
from floodfan.operations.revisions import ChangeSummary
from floodfan.operations.system_cycles import (
    get_archive_path,
    is_system_archive,
    read_archive_topology,
    reproduce_system_cycle,
    review_system_cycles,
)
from floodfan.reports.stored_forecast import save_stored_forecast, summarize_stored_forecast
from floodfan.reports.summaries.verdict import Verdict
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import truncate_names
from floodfan.utils.time_parsing import Time, parse_time_or_date

if TYPE_CHECKING:  # only `reproduce` needs them
    from floodfan.api.schemes import Forecast
    from floodfan.api.systems import SystemForecast


class ArchivedForecast(StoredForecast, NotebookDisplay):
    """A forecast of an earlier forecast model, as it was issued.

    Attributes:
        table, level_table, members: As in a `Forecast`. The last two are None if they were not stored.
        summary: The stored keys of forecast.json.
        issued, model_version, status: The issue time, the version of the forecast model, and the status as issued.
    """

    @property
    def verdict(self) -> Verdict:
        return summarize_stored_forecast(self)

    def save(self, folder: str | Path) -> None:
        """Write report.html, forecast.json, and the stored tables as CSV and in tables.xlsx."""
        save_stored_forecast(self, Path(folder))


@dataclass(frozen=True)
class Archive:
    """The file that `Scheme.forecast` was given as `archive`, or the directory of a river system's.

    A system's observations are listed and edited one station at a time, in the archive `select_station` returns.
    """

    path: str | Path

    def select_station(self, name: str) -> Archive:
        """Return the archive of one station of a river system."""
        directory = Path(self.path)
        if not is_system_archive(directory):
            raise InputError(Message("systems.archive_not_system", path=directory))
        return Archive(get_archive_path(directory, read_archive_topology(directory).find_station(name)))

    def review(self) -> pd.DataFrame:
        """Return a row for each forecast, with its errors once its horizon has passed."""
        path = Path(self.path)
        return review_system_cycles(path) if is_system_archive(path) else review_cycles(path)

    def reproduce(self, number: int) -> Forecast | SystemForecast | ArchivedForecast:
        """Issue a forecast again, from its scheme and the observations that were known then.

        If an earlier forecast model issued it, return its stored results instead.
        """
        from floodfan.api.schemes import Forecast
        from floodfan.api.systems import SystemForecast

        if is_system_archive(Path(self.path)):
            return SystemForecast.from_result(reproduce_system_cycle(Path(self.path), number))
        forecast = reproduce_cycle(Path(self.path), number)
        result_type = ArchivedForecast if isinstance(forecast, StoredForecast) else Forecast
        return result_type(**vars(forecast))

    def list_observations(
        self, variable: str | None = None, *, start: Time | None = None, until: Time | None = None
    ) -> pd.DataFrame:
        """Return a row for each revision of `variable`, such as "flow_m3s", or of all. A deletion has no value."""
        first, last = (None if time is None else parse_time_or_date(time) for time in (start, until))
        return list_revisions(self._get_station_path(), variable, first, last)

    def delete(self, variable: str, *, start: Time, until: Time | None = None) -> ChangeSummary:
        """Delete the observations of `variable` from `start` to `until`, or just at `start`. They stay as revisions."""
        last = parse_time_or_date(start if until is None else until)
        return delete_observations(self._get_station_path(), variable, parse_time_or_date(start), last)

    def undo(self, change: int) -> ChangeSummary:
        """Revert the delivery, deletion or undo of that number, where nothing later has revised it."""
        return undo_change(self._get_station_path(), change)

    def add_alias(self, name: str) -> None:
        """Accept data with this station name or code too."""
        add_alias(self._get_station_path(), str(name))

    def _get_station_path(self) -> Path:
        path = Path(self.path)
        if is_system_archive(path):
            names = truncate_names(read_archive_topology(path).stations)
            raise InputError(Message("systems.archive_station_required", path=path, names=names))
        return path
