"""The routes of shift handovers and of the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import render_page
from floodfan.server.routes.bulletins import PAGE_SIZE, IdFilter, Limit, Offset, SignedRequest
from floodfan.workspace import audit, handovers
from floodfan.workspace.bulletins.life_cycle import Remark
from floodfan.workspace.handovers import Handover, HandoverEntry, ShiftSnapshot

_HANDOVER_PAGE_SIZE = 10

api = APIRouter(tags=["handover and audit"])
pages = APIRouter()


class HandoverRequest(SignedRequest):
    note: Remark = ""


@api.get("/audit")
def list_audit_events(
    workspace: CurrentWorkspace,
    user: Viewer,
    station_id: IdFilter = None,
    before_id: IdFilter = None,
    limit: Limit = PAGE_SIZE,
) -> list[audit.AuditEvent]:
    """List the audit log, the latest event first. For the next page, pass the last id as `before_id`."""
    return audit.list_events(workspace, station_id=station_id, before_id=before_id, limit=limit)


@api.get("/shift")
def get_shift(workspace: CurrentWorkspace, user: Viewer) -> ShiftSnapshot:
    """Summarize the present shift, as a handover would."""
    return handovers.take_snapshot(workspace)


@api.get("/handovers")
def list_handovers(
    workspace: CurrentWorkspace, user: Viewer, offset: Offset = 0, limit: Limit = PAGE_SIZE
) -> list[HandoverEntry]:
    """List handovers, the latest first."""
    return handovers.list_handovers(workspace, offset=offset, limit=limit)


@api.post("/handovers")
def create_handover(workspace: CurrentWorkspace, user: Forecaster, body: HandoverRequest) -> Handover:
    """Hand over the shift: store its summary with a note."""
    return handovers.create_handover(workspace, body.build_signer(user), body.note)


@api.get("/handovers/{handover_id}")
def get_handover(workspace: CurrentWorkspace, user: Viewer, handover_id: Identifier) -> Handover:
    """Get a handover with its summary."""
    return handovers.get_handover(workspace, handover_id)


@api.post("/handovers/{handover_id}/acknowledge")
def acknowledge_handover(
    workspace: CurrentWorkspace, user: Forecaster, handover_id: Identifier, body: SignedRequest
) -> Handover:
    """Acknowledge another forecaster's handover."""
    return handovers.acknowledge_handover(workspace, body.build_signer(user), handover_id)


@pages.get("/audit")
def show_audit_log(
    request: Request,
    workspace: CurrentWorkspace,
    user: Viewer,
    station_id: Annotated[int, Query(ge=0, le=2**53 - 1)] = 0,  # 0 is the form's value for all stations
    before_id: IdFilter = None,
) -> HTMLResponse:
    return render_page(
        request,
        "audit.html",
        events=audit.list_events(workspace, station_id=station_id or None, before_id=before_id, limit=PAGE_SIZE + 1),
        station_names=audit.list_station_names(workspace),
        station_id=station_id,
        before_id=before_id,
        page_size=PAGE_SIZE,
    )


@pages.get("/handover")
def show_shift(request: Request, workspace: CurrentWorkspace, user: Viewer, offset: Offset = 0) -> HTMLResponse:
    return render_page(
        request,
        "handover.html",
        handover=None,
        snapshot=handovers.take_snapshot(workspace),
        entries=handovers.list_handovers(workspace, offset=offset, limit=_HANDOVER_PAGE_SIZE + 1),
        offset=offset,
        page_size=_HANDOVER_PAGE_SIZE,
    )


@pages.get("/handover/{handover_id}")
def show_handover(request: Request, workspace: CurrentWorkspace, user: Viewer, handover_id: Identifier) -> HTMLResponse:
    handover = handovers.get_handover(workspace, handover_id)
    return render_page(request, "handover.html", handover=handover, snapshot=handover.snapshot)
