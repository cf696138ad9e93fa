"""The routes of bulletins' scores, and the background task that keeps them current."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse

from floodfan.reports.formatting import format_decimal
from floodfan.server.dependencies import CurrentWorkspace, Viewer
from floodfan.server.pages import add_template_function, render_page
from floodfan.server.routes.bulletins import PAGE_SIZE, IdFilter, Limit, Offset
from floodfan.workspace.bulletins import scores
from floodfan.workspace.models import Model
from floodfan.workspace.stations import get_station
from floodfan.workspace.store import Workspace

_IDLE_INTERVAL_S = 15
_BUSY_INTERVAL_S = 1
_BATCH_SIZE = 10  # so that a backlog takes a small share of the server's time

_logger = logging.getLogger(__name__)


class ScoreReport(Model):
    totals: list[scores.ItemTotal]
    cases: list[scores.CaseScores]


async def _keep_scores_current(workspace: Workspace) -> None:
    case_count = 0
    while True:
        await asyncio.sleep(_BUSY_INTERVAL_S if case_count == _BATCH_SIZE else _IDLE_INTERVAL_S)
        try:
            case_count = await asyncio.to_thread(scores.update_scores, workspace, _BATCH_SIZE)
        except Exception:
            _logger.exception("update_scores failed")
            case_count = 0


@asynccontextmanager
async def _run_scoring(app: FastAPI) -> AsyncIterator[None]:
    task = asyncio.create_task(_keep_scores_current(app.state.workspace))
    yield
    task.cancel()


api = APIRouter(tags=["bulletins"], lifespan=_run_scoring)
pages = APIRouter()  # included before those of bulletins, whose /bulletins/{bulletin_id} would match its path


@api.get("/bulletin-scores")
def get_bulletin_scores(
    workspace: CurrentWorkspace, user: Viewer, station_id: IdFilter = None, offset: Offset = 0, limit: Limit = PAGE_SIZE
) -> ScoreReport:
    """Compare issued peaks and the model's own with the observed ones: in total, and for the latest bulletins."""
    cases = scores.list_cases(workspace, station_id=station_id, offset=offset, limit=limit)
    return ScoreReport(totals=scores.list_totals(workspace, station_id), cases=cases)


@pages.get("/bulletins/scores")
def show_scores(
    request: Request, workspace: CurrentWorkspace, user: Viewer, station_id: IdFilter = None, offset: Offset = 0
) -> HTMLResponse:
    return render_page(
        request,
        "bulletin_scores.html",
        station=station_id and get_station(workspace, station_id),
        totals=scores.list_totals(workspace, station_id),
        cases=scores.list_cases(workspace, station_id=station_id, offset=offset, limit=PAGE_SIZE + 1),
        offset=offset,
        page_size=PAGE_SIZE,
    )


@add_template_function
def format_score(value: float, item: str, *, is_signed: bool = False) -> str:
    """Return an error or a tolerance of `item`, with its unit."""
    if item in scores.RELATIVE_ITEMS:
        text = f"{format_decimal(100 * value, 1)}%"
    else:
        text = f"{format_decimal(value, 1)} h" if item == "peak_time_h" else f"{format_decimal(value)} m"
    return f"+{text}" if is_signed and value > 0 else text
