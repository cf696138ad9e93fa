"""Export of a saved forecast to other systems."""

from pathlib import Path
from typing import Any

from floodfan.exchange.export import export_forecasts, export_regulated_forecast
from floodfan.exchange.exported_forecast import SUMMARY_NAME
from floodfan.exchange.forecast_set import read_forecast_set
from floodfan.exchange.regulated_forecast import ROUTING_SUMMARY_NAME, read_regulated_forecast
from floodfan.utils.atomic_write import recover_pending_commit
from floodfan.utils.messages import Message, render_all
from floodfan.utils.time_parsing import parse_time_zone


def export(
    folder: str | Path,
    to: str | Path,
    *,
    station: str | None = None,
    zone: str | None = None,
    office: str | None = None,
    plan: str | None = None,
    allow_stale: bool = False,
) -> str:
    """Write a saved forecast to a FILE.xml, a FILE.nc, or the databases of a basin.toml or a system.toml.

    `station` is the code to write. If `folder` or `to` is that of a river system, it is the name of one station.
    Each station's status and warnings are exported with it, and so are a reservoir's pool and release. A stale station
    raises InputError unless `allow_stale` is set. A database also takes a saved routing. Return a report of the export.
    """
    directory = Path(folder)
    destination = Path(to)
    options: dict[str, Any] = {"station": station, "office": office, "plan": plan, "allow_stale": allow_stale}
    recover_pending_commit(directory)
    if (directory / ROUTING_SUMMARY_NAME).is_file() and not (directory / SUMMARY_NAME).exists():
        routing = read_regulated_forecast(directory, None)
        routing = routing.assign_zone(parse_time_zone(zone)) if zone else routing
        outcome = export_regulated_forecast(routing, destination, **options)
        warnings = (warning.message for warning in routing.status.warnings)
        return "\n".join(render_all([Message("exchange.status", status=routing.status.value), *warnings, *outcome]))

    forecasts = read_forecast_set(directory, station)
    if zone:
        forecasts = forecasts.assign_zone(parse_time_zone(zone))
    outcome = export_forecasts(forecasts, destination, **options)
    descriptions = (
        forecasts.label_message(name, message)
        for name, (_, forecast, _) in forecasts.stations.items()
        for message in (forecast.describe_rain(), forecast.describe_status(), *forecast.warning_messages)
    )
    return "\n".join(render_all([*descriptions, *outcome]))
