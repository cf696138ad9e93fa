"""The routes of cycles, alerts and the replay. The scheduler runs during the lifespan of `api`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.concurrency import contextmanager_in_threadpool
from fastapi.responses import HTMLResponse
from pydantic import Field, NaiveDatetime

from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import add_template_function, render_page
from floodfan.utils.text import normalize_text
from floodfan.workspace import alerts, cycle_status, replay
from floodfan.workspace.models import Model
from floodfan.workspace.scheduler import run_scheduler
from floodfan.workspace.services import get_service_statuses
from floodfan.workspace.stations import BasinEntry

_MAX_ALERT_COUNT = 1000
_MAX_ROW_COUNT = 500
_ACKNOWLEDGED_ALERT_COUNT = 30


@asynccontextmanager
async def _run_background_work(app: FastAPI) -> AsyncIterator[None]:
    async with contextmanager_in_threadpool(run_scheduler(app.state.workspace)):
        yield


api = APIRouter(tags=["cycles"], lifespan=_run_background_work)
pages = APIRouter()

add_template_function(alerts.list_open_alerts)
add_template_function(get_service_statuses)
add_template_function(replay.find_replay)


class AcknowledgementRequest(Model):
    last_id: int = Field(ge=0, le=2**53 - 1)  # `OpenAlerts.last_id` of the list that was displayed


class Acknowledgement(Model):
    count: int


class ReplayTime(Model):
    time: NaiveDatetime


@api.get("/cycles")
def get_cycle_status(workspace: CurrentWorkspace, _: Viewer) -> cycle_status.CycleStatus:
    """The background services, the queue, and each station's last poll, delivery and cycle."""
    return cycle_status.get_cycle_status(workspace)


@api.post("/basins/{basin_id}/cycles", status_code=HTTPStatus.ACCEPTED)
def request_run(workspace: CurrentWorkspace, user: Forecaster, basin_id: Identifier) -> BasinEntry:
    """Poll the basin's source and run its cycle now. That has ended once `completed_count` is `requested_count`."""
    return cycle_status.request_run(workspace, user.name, basin_id)


@api.post("/polls", status_code=HTTPStatus.NO_CONTENT)
def request_all_polls(workspace: CurrentWorkspace, user: Forecaster) -> None:
    """Poll every source now. A cycle follows wherever there is a new value."""
    cycle_status.request_all_polls(workspace, user.name)


@api.get("/alerts")
def list_open_alerts(
    workspace: CurrentWorkspace, _: Viewer, limit: Annotated[int, Query(ge=0, le=_MAX_ALERT_COUNT)] = 100
) -> alerts.OpenAlerts:
    """The alerts that nobody has acknowledged, the most urgent first."""
    return alerts.list_open_alerts(workspace, limit)


@api.post("/alerts/acknowledgement")
def acknowledge_alerts(workspace: CurrentWorkspace, user: Forecaster, body: AcknowledgementRequest) -> Acknowledgement:
    """Acknowledge every open alert up to `last_id`. One that was raised since stays open."""
    return Acknowledgement(count=alerts.acknowledge_alerts(workspace, user.name, body.last_id))


@api.post("/alerts/{alert_id}/acknowledgement")
def acknowledge_alert(workspace: CurrentWorkspace, user: Forecaster, alert_id: Identifier) -> alerts.Alert:
    """Acknowledge one alert. If someone has already, that stands."""
    return alerts.acknowledge_alert(workspace, user.name, alert_id)


@api.post("/replay/steps")
def advance_replay(workspace: CurrentWorkspace, user: Forecaster, body: ReplayTime) -> ReplayTime:
    """Move a replay, such as the demo, on by one step. `time` is its present time, so a repeat is a conflict."""
    return ReplayTime(time=replay.advance_replay(workspace, user.name, body.time))


@pages.get("/cycles")
def show_cycles(
    request: Request, workspace: CurrentWorkspace, _: Viewer, search: Annotated[str, Query(max_length=100)] = ""
) -> HTMLResponse:
    status = cycle_status.get_cycle_status(workspace)
    stations = status.stations
    if key := normalize_text(search):
        stations = [station for station in stations if key in normalize_text(f"{station.name} {station.basin_name}")]
    return render_page(
        request,
        "cycles.html",
        section="cycles",
        status=status,
        search=search,
        stations=stations[:_MAX_ROW_COUNT],
        omitted_count=len(stations[_MAX_ROW_COUNT:]),
        open_alerts=alerts.list_open_alerts(workspace, _MAX_ALERT_COUNT),
        acknowledged_alerts=alerts.list_acknowledged_alerts(workspace, _ACKNOWLEDGED_ALERT_COUNT),
    )
