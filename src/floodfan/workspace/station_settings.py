"""The change of a station's settings in the console, which is validated against its scheme and its observations."""

from floodfan.domain.rating import validate_warning_levels
from floodfan.forecasting.water_levels import collect_pairs, fit_rating, select_rating
from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.models import ConflictError
from floodfan.workspace.observations import load_latest_basin
from floodfan.workspace.stations import (
    Station,
    StationSettings,
    get_basin,
    get_delivered_context,
    get_station,
    request_cycle,
)
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import get_station_scheme

_AUDIT_CODE = "workspace.audit_settings"


def update_station_settings(
    workspace: Workspace, actor: str, station_id: int, settings: StationSettings, revision: int | None = None
) -> Station:
    """Replace the settings of a station. Its forecast follows.

    Raise ConflictError unless `revision` is None or the station's `settings_revision`.
    """
    station = get_station(workspace, station_id)
    settings.apply(get_delivered_context(workspace, station_id).config)
    if (settings.levels_m, settings.rating) != (station.settings.levels_m, station.settings.rating):
        _validate_levels(workspace, station.model_copy(update={"settings": settings}))
    with workspace.transaction() as connection:
        if revision not in (None, get_station(workspace, station_id).settings_revision):
            query = "SELECT actor FROM audit WHERE station_id = ? AND code = ? ORDER BY id DESC LIMIT 1"
            (last_actor,) = workspace.fetch_optional(query, station_id, _AUDIT_CODE) or ["–"]
            raise ConflictError(Message("workspace.settings_conflict", actor=last_actor))
        connection.execute(
            "UPDATE stations SET settings = ?, settings_revision = settings_revision + 1 WHERE id = ?",
            [settings.model_dump_json(), station_id],
        )
        message = Message(_AUDIT_CODE, station=station.name, settings=settings.describe())
        record_event(workspace, actor, message, station_id=station_id)
        request_cycle(workspace, station.basin_id, is_urgent=True, has_new_input=True)
    return get_station(workspace, station_id)


def _validate_levels(workspace: Workspace, station: Station) -> None:
    """Raise InputError if the rating or the warning levels of `station` would fail its cycle, or leave it no levels."""
    _, scheme = get_station_scheme(workspace, get_basin(workspace, station.basin_id).version_id or 0, station.name)
    basin = load_latest_basin(workspace, station)
    reference = scheme.reference_record
    if select_rating(scheme.record, basin, reference) is None and (
        rating := fit_rating(collect_pairs(scheme.record, basin), reference)
    ):
        validate_warning_levels(basin.config.levels_m, rating.curve, reference.flow_m3s)
