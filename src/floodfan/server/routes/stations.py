"""One station: its forecast, its observations and their edits, and its settings."""

import math
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, UploadFile
from fastapi.responses import HTMLResponse
from pydantic import Field

from floodfan.reports.formatting import STAGE_COLORS
from floodfan.server.charts import Line, Marker, TimeChart, build_fan_chart
from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.maps import build_river_diagram
from floodfan.server.pages import add_template_function, render_message, render_page
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace import deliveries, forecasts, observations, overview, station_settings, stations
from floodfan.workspace.deliveries import ObservationRows
from floodfan.workspace.forecasts import EarlierForecast
from floodfan.workspace.models import MAX_REASON_LENGTH, Justification, NotFoundError
from floodfan.workspace.observations import (
    DEFAULT_STEP_COUNT,
    MAX_STEP_COUNT,
    DeliveryResult,
    EditRequest,
    ObservationEdit,
    ObservationTable,
)
from floodfan.workspace.overview import StationState
from floodfan.workspace.station_forecasts import Fan, Quantity, StationForecast, SuspectObservation
from floodfan.workspace.stations import Station, StationSettings

StepCount = Annotated[int, Query(ge=1, le=MAX_STEP_COUNT)]

_MAX_EARLIER_LINE_COUNT = 6


class RevisedSettings(StationSettings):
    revision: int = Field(ge=0, le=2**53 - 1, description="A change names the revision that it is based on.")


api = APIRouter(tags=["stations"])
pages = APIRouter()
add_template_function(observations.describe_series)


@api.get("/stations/{station_id}")
def get_station(workspace: CurrentWorkspace, _: Viewer, station_id: Identifier) -> StationState:
    """The station's colour and condition now, and the summary of its last forecast."""
    return overview.get_station_state(workspace, station_id)


@api.get("/stations/{station_id}/forecast")
def get_forecast(workspace: CurrentWorkspace, _: Viewer, station_id: Identifier) -> overview.CurrentForecast:
    """The last operational forecast, with the state that says whether it is still current."""
    state = overview.get_station_state(workspace, station_id)
    if (forecast := forecasts.find_forecast(workspace, station_id)) is None:
        raise NotFoundError(Message("console.explain_waiting"))
    return overview.CurrentForecast(state=state, forecast=forecast)


@api.get("/stations/{station_id}/earlier-forecasts")
def list_earlier_forecasts(workspace: CurrentWorkspace, _: Viewer, station_id: Identifier) -> list[EarlierForecast]:
    """The medians and peaks of the last forecast from each of the latest issue times, the earliest first."""
    return forecasts.list_earlier_forecasts(workspace, stations.get_station(workspace, station_id).id, datetime.min)


@api.get("/stations/{station_id}/observations")
def list_observations(
    workspace: CurrentWorkspace, _: Viewer, station_id: Identifier, steps: StepCount = DEFAULT_STEP_COUNT
) -> ObservationTable:
    """The latest steps as a cycle reads them, and the edits in effect."""
    return observations.list_observations(workspace, station_id, steps)


@api.post("/stations/{station_id}/observations")
def post_observations(
    workspace: CurrentWorkspace, user: Forecaster, station_id: Identifier, body: ObservationRows
) -> DeliveryResult:
    """Store new or revised observations. They are on the disk when this answers, and the forecast follows."""
    return deliveries.deliver_rows(workspace, user.name, station_id, body)


@api.post("/stations/{station_id}/observation-files")
def post_observation_file(
    workspace: CurrentWorkspace,
    user: Forecaster,
    station_id: Identifier,
    file: UploadFile,
    reason: Annotated[str, Form(max_length=MAX_REASON_LENGTH)] = "",
) -> DeliveryResult:
    """Store the observations in a table: CSV, TXT or Excel, of up to 2 MB."""
    return deliveries.deliver_file(workspace, user.name, station_id, file.filename or "", file.file, reason)


@api.post("/stations/{station_id}/edits")
def edit_observation(
    workspace: CurrentWorkspace, user: Forecaster, station_id: Identifier, body: EditRequest
) -> ObservationEdit:
    """Correct, reject or accept one observation. The forecast follows."""
    return observations.edit_observation(workspace, user.name, station_id, body)


@api.post("/edits/{edit_id}/restore")
def restore_observation(
    workspace: CurrentWorkspace, user: Forecaster, edit_id: Identifier, body: Justification
) -> ObservationEdit:
    """Withdraw an edit, so that the observation is as it was delivered."""
    return observations.restore_observation(workspace, user.name, edit_id, body.reason)


@api.get("/stations/{station_id}/settings")
def get_station_settings(workspace: CurrentWorkspace, _: Viewer, station_id: Identifier) -> RevisedSettings:
    """What was set in the console. Stages and a rating that are not set come from the station's data or scheme."""
    station = stations.get_station(workspace, station_id)
    return RevisedSettings(**dict(station.settings), revision=station.settings_revision)


@api.put("/stations/{station_id}/settings")
def put_station_settings(
    workspace: CurrentWorkspace, user: Forecaster, station_id: Identifier, body: RevisedSettings
) -> Station:
    """Replace the station's coordinates, warning stages and rating. The forecast follows."""
    settings = StationSettings(**body.model_dump(exclude={"revision"}))
    return station_settings.update_station_settings(workspace, user.name, station_id, settings, body.revision)


@pages.get("/stations/{station_id}")
def show_station(
    request: Request,
    workspace: CurrentWorkspace,
    _: Viewer,
    station_id: Identifier,
    quantity: Quantity | None = None,
    steps: StepCount = DEFAULT_STEP_COUNT,
) -> HTMLResponse:
    state = overview.get_station_state(workspace, station_id)
    forecast = forecasts.find_forecast(workspace, station_id)
    values: dict[str, object] = {"forecast": forecast}
    suspects = forecast.suspects if forecast else []
    try:
        table = observations.list_observations(workspace, station_id, steps)
        suspects = [suspect for suspect in suspects if not table.is_revised(suspect)]
        values |= {"table": table, "edits": {(edit.series, edit.time): edit for edit in table.edits}}
    except InputError as error:  # the forecast and its warning must show even if the archive cannot be read
        values |= {"table": None, "table_error": workspace.hide_directory(error.message)}
    if forecast:
        fan = forecast.find_fan(quantity)
        earlier = forecasts.list_earlier_forecasts(workspace, station_id, forecast.past_times[0])[:-1]
        earlier = [past for past in earlier if fan.quantity in past.medians][::-1]
        earlier = earlier[:: math.ceil(len(earlier) / _MAX_EARLIER_LINE_COUNT) or 1]
        values |= {
            "fan": fan,
            "chart": _build_chart(forecast, fan, earlier, suspects),
            "outcomes": [past.compare_with(forecast, fan) for past in earlier],
        }
    return render_page(
        request,
        "station.html",
        state=state,
        suspects={(suspect.series, suspect.time): suspect for suspect in suspects},
        steps=steps,
        more_steps=min(5 * steps, MAX_STEP_COUNT),
        diagram=state.is_system and build_river_diagram(overview.list_station_states(workspace, state.basin_id)),
        **values,
    )


@pages.get("/stations/{station_id}/settings")
def show_station_settings(
    request: Request, workspace: CurrentWorkspace, _: Viewer, station_id: Identifier
) -> HTMLResponse:
    station = stations.get_station(workspace, station_id)
    return render_page(
        request,
        "station_settings.html",
        state=overview.get_station_state(workspace, station_id),
        settings=station.settings,
        revision=station.settings_revision,
        inherited=stations.get_delivered_context(workspace, station_id).config,
        stage_colors=STAGE_COLORS,
    )


def _build_chart(
    forecast: StationForecast, fan: Fan, earlier: list[EarlierForecast], suspects: list[SuspectObservation]
) -> TimeChart:
    chart = build_fan_chart(forecast, fan)
    label = render_message("console.earlier_forecasts")
    for index, past in enumerate(earlier):
        count = sum(time <= forecast.times[-1] for time in past.times)
        values = past.medians[fan.quantity][:count]
        chart.lines.append(Line(label, "earlier", past.times[:count], values, is_listed=index == 0))
    observed = dict(zip(forecast.past_times, fan.observed, strict=True))
    for suspect in suspects:
        if suspect.time in observed:
            # Another quantity's marker is on the line, or at the top if that is rain or has no value there.
            value = suspect.value if suspect.series == fan.quantity else observed[suspect.time]
            value = math.inf if value is None or suspect.series.startswith("rain") else value
            code, symbol = ("console.rejected", "×") if suspect.is_rejected else ("console.doubted", "?")
            chart.markers.append(Marker(render_message(code), symbol, suspect.time, value))
    return chart
