"""The overview of all stations, and the revision that open pages poll."""

import threading
from collections import Counter
from datetime import date
from functools import lru_cache
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from floodfan.server.dependencies import CurrentWorkspace, Identifier, Viewer
from floodfan.server.maps import build_river_diagram, build_station_map
from floodfan.server.pages import add_template_function, render_fragment, render_page
from floodfan.utils.messages import LANGUAGES, get_language
from floodfan.utils.text import normalize_text
from floodfan.workspace import overview, stations
from floodfan.workspace.overview import WARNING_COLORS, StationState
from floodfan.workspace.stations import MAX_STATION_COUNT

type Group = Literal["red", "orange", "yellow", "blue", "unreliable", "doubt", "plain"]

_MAX_DIAGRAM_COUNT = 3  # of the most dangerous river systems
_AGE_RESOLUTION_H = 5 / 60

# Concurrent requests would each render the rows that are not cached yet, and under the GIL gain nothing.
_rendering_lock = threading.Lock()

api = APIRouter(tags=["stations"])
pages = APIRouter()


@api.get("/stations")
def list_stations(workspace: CurrentWorkspace, _: Viewer) -> list[StationState]:
    """The stations on duty, the most dangerous first. Read `condition` before `forecast`, which may be old."""
    return overview.list_station_states(workspace)


@api.get("/revision")
def get_revision(workspace: CurrentWorkspace, _: Viewer) -> int:
    """A number that grows with each change in the workspace."""
    return workspace.get_revision()


@api.get("/basins/{basin_id}/revision")
def get_basin_revision(workspace: CurrentWorkspace, _: Viewer, basin_id: Identifier) -> int:
    """A number that grows when a cycle of this basin is requested, and when it ends."""
    basin = stations.get_basin(workspace, basin_id)
    return basin.requested_count + basin.completed_count


@pages.get("/")
def show_overview(
    request: Request,
    workspace: CurrentWorkspace,
    _: Viewer,
    show: Group | None = None,
    search: Annotated[str, Query(max_length=60)] = "",
) -> HTMLResponse:
    states = overview.list_station_states(workspace)
    counts = Counter(group for state in states for group in _list_groups(state))
    selected = [state for state in states if not show or show in _list_groups(state)]
    if text := normalize_text(search):
        selected = [state for state in selected if text in normalize_text(f"{state.name} {state.basin_name}")]
    system_ids = list(dict.fromkeys(state.basin_id for state in selected if state.is_system))
    with _rendering_lock:
        return render_page(
            request,
            "overview.html",
            total_count=len(states),
            states=selected,
            counts=counts,
            show=show,
            search=search,
            station_map=build_station_map(selected),
            diagrams=[
                build_river_diagram([state for state in states if state.basin_id == basin_id])
                for basin_id in system_ids[:_MAX_DIAGRAM_COUNT]
            ],
            hidden_system_count=len(system_ids[_MAX_DIAGRAM_COUNT:]),
        )


@add_template_function
def render_overview_row(state: StationState, today: date) -> Markup:
    """Most rows are the same from one request to the next, and for every user."""
    age_h = state.age_h and max(round(state.age_h / _AGE_RESOLUTION_H) * _AGE_RESOLUTION_H, 0)
    return _render_row(state.model_copy(update={"age_h": age_h}), today, get_language())


@lru_cache(len(LANGUAGES) * MAX_STATION_COUNT)
def _render_row(state: StationState, today: date, language: str) -> Markup:
    return render_fragment("partials/overview_row.html", state=state, today=today)


def _list_groups(state: StationState) -> list[str]:
    """A stale station with a warning colour counts in both groups."""
    if state.is_unreliable:
        return ["unreliable", *([state.color] if state.color in WARNING_COLORS else [])]
    return [state.color]
