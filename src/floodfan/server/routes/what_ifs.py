"""What-ifs: running them, comparing them, and adopting one."""

from fastapi import APIRouter, BackgroundTasks, Request
from fastapi.responses import HTMLResponse

from floodfan.server.charts import Band, Line, build_fan_chart
from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import render_message, render_page
from floodfan.workspace import forecasts, overview, stations, versions, what_ifs
from floodfan.workspace.models import Justification
from floodfan.workspace.scenarios import Scenario
from floodfan.workspace.station_forecasts import Quantity
from floodfan.workspace.stations import BasinEntry
from floodfan.workspace.what_ifs import WhatIf

api = APIRouter(tags=["what-ifs"])
pages = APIRouter()


@api.get("/stations/{station_id}/what-ifs")
def list_what_ifs(workspace: CurrentWorkspace, user: Viewer, station_id: Identifier) -> list[WhatIf]:
    """Your what-ifs in the station's basin, and the adopted one, each with its forecast for this station."""
    return what_ifs.list_what_ifs(workspace, user.name, station_id)


@api.post("/stations/{station_id}/what-ifs")
def run_what_if(workspace: CurrentWorkspace, user: Forecaster, station_id: Identifier, body: Scenario) -> WhatIf:
    """Forecast the station's basin under other assumptions. The operational forecast does not change."""
    return what_ifs.run_what_if(workspace, user.name, station_id, body)


@api.delete("/what-ifs/{what_if_id}", status_code=204)
def delete_what_if(workspace: CurrentWorkspace, user: Forecaster, what_if_id: Identifier) -> None:
    """Remove one of your what-ifs, unless it is adopted."""
    what_ifs.delete_what_if(workspace, user.name, what_if_id)


@api.post("/what-ifs/{what_if_id}/adopt")
def adopt_what_if(
    workspace: CurrentWorkspace, user: Forecaster, what_if_id: Identifier, body: Justification
) -> BasinEntry:
    """Make the operational forecast of the whole basin assume it, until its issue time moves on."""
    return what_ifs.adopt_what_if(workspace, user.name, what_if_id, body.reason)


@api.post("/basins/{basin_id}/withdraw-adoption")
def withdraw_adoption(
    workspace: CurrentWorkspace, user: Forecaster, basin_id: Identifier, body: Justification
) -> BasinEntry:
    """Return the basin's operational forecast to the default assumptions."""
    return what_ifs.withdraw_adoption(workspace, user.name, basin_id, body.reason)


@pages.get("/stations/{station_id}/what-ifs")
def show_what_ifs(
    request: Request,
    workspace: CurrentWorkspace,
    user: Viewer,
    tasks: BackgroundTasks,
    station_id: Identifier,
    quantity: Quantity | None = None,
) -> HTMLResponse:
    state = overview.get_station_state(workspace, station_id)
    forecast = forecasts.find_forecast(workspace, station_id)
    listed = what_ifs.list_what_ifs(workspace, user.name, station_id)
    if user.has_role("forecaster"):  # while the form is being filled in
        tasks.add_task(versions.preload_published_scheme, workspace, state.basin_id)
    fan = chart = None
    if forecast:
        fan = forecast.find_fan(quantity)
        chart = build_fan_chart(forecast, fan)
        chart.lines[1] = chart.lines[1]._replace(label=render_message("console.operational"))
        del chart.bands[1:], chart.rain[:2]
        for number, what_if in enumerate(listed, start=1):
            other = what_if.forecast.find_fan(fan.quantity)
            if what_if.is_current and other.quantity == fan.quantity:
                style = f"series-{number}"
                label = render_message("console.what_if_number", number=number)
                chart.lines.append(Line(label, style, what_if.forecast.times, other.median))
                if number == len(listed):
                    label = f"{label}: {render_message('console.interval', percent=90)}"
                    chart.bands.append(
                        Band(label, style, what_if.forecast.times, other.quantiles[0], other.quantiles[-1])
                    )
    return render_page(
        request,
        "what_ifs.html",
        state=state,
        forecast=forecast,
        fan=fan,
        chart=chart,
        what_ifs=listed,
        stations=stations.list_stations(workspace, state.basin_id),
        choices=what_ifs.list_plan_choices(workspace, state.basin_id),
    )
