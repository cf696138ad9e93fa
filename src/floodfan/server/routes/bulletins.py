"""The routes of bulletins: their lists, their life cycle, their Word file and their export."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from floodfan.server.charts import Band, Line, RainBars, TimeChart
from floodfan.server.dependencies import Approver, CurrentWorkspace, Forecaster, Identifier, User, Viewer
from floodfan.server.pages import add_template_function, render_page
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, get_language
from floodfan.workspace.audit import AuditEvent
from floodfan.workspace.bulletins import exports, life_cycle, records, scores
from floodfan.workspace.bulletins.adjustments import Adjustment, describe_quantity, describe_value
from floodfan.workspace.bulletins.documents import DocumentSection
from floodfan.workspace.bulletins.drift import Drift, assess_drift
from floodfan.workspace.bulletins.life_cycle import MAX_SECTION_COUNT, DriftAcceptance, Remark
from floodfan.workspace.bulletins.records import Bulletin, BulletinEntry, Selection
from floodfan.workspace.models import ConflictError, Model, Name, Reason
from floodfan.workspace.overview import get_station_state, list_station_states
from floodfan.workspace.signers import Signer
from floodfan.workspace.station_forecasts import StationForecast
from floodfan.workspace.store import Workspace

PAGE_SIZE = 50

_DOCX_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_DOCX_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {_DOCX_TYPE: {}}}}

PositiveInteger = Annotated[int, Field(ge=1, le=2**53 - 1)]
IdFilter = Annotated[int | None, Query(ge=1, le=2**53 - 1)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=200)]

api = APIRouter(tags=["bulletins"])
pages = APIRouter()

for _function in describe_quantity, describe_value, records.find_latest_bulletin, records.list_bulletins:
    add_template_function(_function)


class SignedRequest(Model):
    name: Name | None = Field(default=None, description="Your name. It is used only if you have no account.")

    def build_signer(self, user: User) -> Signer:
        typed_name = None if user.has_account else self.name
        return Signer(account=user.name, is_authenticated=user.has_account, typed_name=typed_name)


class DraftRequest(SignedRequest):
    station_id: PositiveInteger
    other_station_ids: list[PositiveInteger] = Field(default=[], max_length=MAX_SECTION_COUNT)


class ChangeRequest(SignedRequest):
    revision: PositiveInteger


class StationAdjustment(Adjustment):
    station_id: PositiveInteger


class DraftEditRequest(ChangeRequest):
    adjustments: list[StationAdjustment] = Field(default=[], max_length=MAX_SECTION_COUNT)
    remark: Remark = ""


class ReasonRequest(ChangeRequest):
    reason: Reason


class IssueRequest(ChangeRequest):
    acceptance: DriftAcceptance | None = None


class ApprovalRequest(IssueRequest):
    author_name: Name | None = Field(default=None, description="Required if the draft has no named author.")


@api.get("/bulletins")
def list_bulletins(
    workspace: CurrentWorkspace,
    user: Viewer,
    selection: Selection = "all",
    station_id: IdFilter = None,
    offset: Offset = 0,
    limit: Limit = PAGE_SIZE,
) -> list[BulletinEntry]:
    """List bulletins, the latest first."""
    return records.list_bulletins(workspace, selection, station_id=station_id, offset=offset, limit=limit)


@api.post("/bulletins")
def create_draft(workspace: CurrentWorkspace, user: Forecaster, body: DraftRequest) -> Bulletin:
    """Draft a bulletin for a station and any others of its basin. If they have an open bulletin, return that."""
    return life_cycle.create_draft(workspace, body.build_signer(user), [body.station_id, *body.other_station_ids])


@api.get("/bulletins/{bulletin_id}")
def get_bulletin(workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier) -> Bulletin:
    """Get a bulletin. `document` is what it says, and the forecasts in `content` are the model's."""
    return records.get_bulletin(workspace, bulletin_id)


@api.put("/bulletins/{bulletin_id}")
def edit_draft(
    workspace: CurrentWorkspace, user: Forecaster, bulletin_id: Identifier, body: DraftEditRequest
) -> Bulletin:
    """Replace the remark and all adjustments. A change voids an approval."""
    adjustments = {adjustment.station_id: adjustment for adjustment in body.adjustments}
    if len(adjustments) < len(body.adjustments):
        raise InputError(Message("issuing.station_repeated"))
    signer = body.build_signer(user)
    return life_cycle.edit_draft(
        workspace, signer, bulletin_id, body.revision, adjustments=adjustments, remark=body.remark
    )


@api.get("/bulletins/{bulletin_id}/drift")
def get_drift(workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier) -> Drift:
    """Compare an open bulletin with the present operational forecast."""
    bulletin = records.get_bulletin(workspace, bulletin_id)
    if not bulletin.is_open:
        raise ConflictError(Message("issuing.closed", bulletin=bulletin.describe()))
    return assess_drift(workspace, bulletin.basin_id, bulletin.content)


@api.post("/bulletins/{bulletin_id}/update")
def update_draft(
    workspace: CurrentWorkspace, user: Forecaster, bulletin_id: Identifier, body: ChangeRequest
) -> Bulletin:
    """Copy the present operational forecast into the draft. It voids an approval."""
    return life_cycle.update_draft(workspace, body.build_signer(user), bulletin_id, body.revision)


@api.post("/bulletins/{bulletin_id}/approve")
def approve_bulletin(
    workspace: CurrentWorkspace, user: Approver, bulletin_id: Identifier, body: ApprovalRequest
) -> Bulletin:
    """Approve a revision of which you are no author. If its drift has findings, `acceptance` is required."""
    signer = body.build_signer(user)
    return life_cycle.approve_bulletin(
        workspace, signer, bulletin_id, body.revision, author_name=body.author_name, acceptance=body.acceptance
    )


@api.post("/bulletins/{bulletin_id}/return")
def return_bulletin(
    workspace: CurrentWorkspace, user: Approver, bulletin_id: Identifier, body: ReasonRequest
) -> Bulletin:
    """Return a bulletin to its authors."""
    return life_cycle.return_bulletin(workspace, body.build_signer(user), bulletin_id, body.revision, body.reason)


@api.post("/bulletins/{bulletin_id}/discard")
def discard_bulletin(
    workspace: CurrentWorkspace, user: Forecaster, bulletin_id: Identifier, body: ReasonRequest
) -> Bulletin:
    """Close a bulletin without issuing it."""
    return life_cycle.discard_bulletin(workspace, body.build_signer(user), bulletin_id, body.revision, body.reason)


@api.post("/bulletins/{bulletin_id}/issue")
def issue_bulletin(
    workspace: CurrentWorkspace, user: Forecaster, bulletin_id: Identifier, body: IssueRequest
) -> Bulletin:
    """Issue an approved bulletin, and supersede the earlier one. Repeating the request changes nothing."""
    signer = body.build_signer(user)
    return life_cycle.issue_bulletin(workspace, signer, bulletin_id, body.revision, acceptance=body.acceptance)


@api.get("/bulletins/{bulletin_id}/history")
def list_bulletin_history(workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier) -> list[AuditEvent]:
    """List a bulletin's audit events, the latest first."""
    return records.list_history(workspace, records.get_bulletin(workspace, bulletin_id).id)


@api.get("/bulletins/{bulletin_id}/word", response_class=Response, responses=_DOCX_RESPONSES)
def download_bulletin(workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier) -> Response:
    """Download a bulletin as a Word file, in the language of the request: see the parameter `lang`."""
    from floodfan.workspace.bulletins.word import render_bulletin_docx  # python-docx is slow to import

    bulletin = records.get_bulletin(workspace, bulletin_id)
    stem = f"bulletin-{bulletin.year}-{bulletin.number:03}" if bulletin.number else f"draft-{bulletin.id}"
    headers = {"Content-Disposition": f'attachment; filename="{stem}-{get_language()}.docx"'}
    return Response(render_bulletin_docx(bulletin), media_type=_DOCX_TYPE, headers=headers)


@api.get("/bulletins/{bulletin_id}/exports")
def list_bulletin_exports(
    workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier
) -> list[exports.ExportAttempt]:
    """List the latest attempts to export a bulletin."""
    return exports.list_exports(workspace, records.get_bulletin(workspace, bulletin_id).id)


@api.post("/bulletins/{bulletin_id}/exports")
def export_bulletin(workspace: CurrentWorkspace, user: Forecaster, bulletin_id: Identifier) -> exports.ExportAttempt:
    """Write a bulletin in force to the database of each station's source. A repeat writes nothing."""
    return exports.export_bulletin(workspace, user.name, bulletin_id)


@pages.get("/bulletins")
def show_bulletins(request: Request, workspace: CurrentWorkspace, user: Viewer, offset: Offset = 0) -> HTMLResponse:
    return _render_list(request, workspace, offset, None, state=None)


@pages.get("/stations/{station_id}/bulletins")
def show_station_bulletins(
    request: Request, workspace: CurrentWorkspace, user: Viewer, station_id: Identifier, offset: Offset = 0
) -> HTMLResponse:
    state = get_station_state(workspace, station_id)
    others = [other for other in list_station_states(workspace, state.basin_id) if other.id != station_id]
    return _render_list(
        request, workspace, offset, station_id, state=state, others=others, max_station_count=MAX_SECTION_COUNT
    )


@pages.get("/bulletins/{bulletin_id}")
def show_bulletin(request: Request, workspace: CurrentWorkspace, user: Viewer, bulletin_id: Identifier) -> HTMLResponse:
    bulletin = records.get_bulletin(workspace, bulletin_id)
    return render_page(
        request,
        "bulletin.html",
        bulletin=bulletin,
        drift=assess_drift(workspace, bulletin.basin_id, bulletin.content) if bulletin.is_open else None,
        history=records.list_history(workspace, bulletin_id),
        exports=exports.list_exports(workspace, bulletin_id),
        export_refusal=exports.find_export_refusal(workspace, bulletin),
        is_export_overdue=exports.is_export_overdue(workspace, bulletin),
        cases=scores.list_cases(workspace, bulletin_id=bulletin_id),
    )


def _render_list(
    request: Request, workspace: Workspace, offset: int, station_id: int | None, **values: Any
) -> HTMLResponse:
    return render_page(
        request,
        "bulletins.html",
        open_entries=[] if offset else records.list_bulletins(workspace, "open", station_id=station_id, limit=200),
        issued_entries=records.list_bulletins(
            workspace, "issued", station_id=station_id, offset=offset, limit=PAGE_SIZE + 1
        ),
        offset=offset,
        page_size=PAGE_SIZE,
        **values,
    )


@add_template_function
def build_bulletin_chart(section: DocumentSection, forecast: StationForecast) -> TimeChart:
    """Unlike `build_fan_chart`, it has only the bulletin's stored labels, which name the model's values as such."""
    fan = forecast.fans[0]
    labels = {key: str(text) for key, text in section.legend.items()}
    times = forecast.times
    q05, q25, median, q75, q95 = fan.quantiles
    return TimeChart(
        label=str(fan.label),
        quantity=fan.quantity,
        step_h=forecast.summary.step_h,
        lines=[
            Line(labels["observed"], "observed", forecast.past_times, section.observed),
            *([Line(labels["issued"], "adjusted", times, section.hydrograph)] if section.hydrograph else []),
            Line(labels["median"], "median", times, median),
        ],
        bands=[Band(labels["outer"], "outer", times, q05, q95), Band(labels["inner"], "inner", times, q25, q75)],
        limits=fan.limits,
        rain=[
            RainBars(labels["future_rain"], "rain-median", times[1:], forecast.rain_mm[0]),
            RainBars(labels["rain"], "rain", forecast.past_times, forecast.past_rain_mm),
        ],
        issued=forecast.summary.issued,
    )
