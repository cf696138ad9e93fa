"""The routes of level rules."""

from http import HTTPStatus

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, HTMLResponse

from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import render_page
from floodfan.workspace import level_rules
from floodfan.workspace.jobs import Job, list_jobs
from floodfan.workspace.level_rules import RuleSet, RulesRequest
from floodfan.workspace.uploads import list_uploads

api = APIRouter(tags=["level_rules"])
pages = APIRouter()


@api.post("/uploads/{upload_id}/level-rules", status_code=HTTPStatus.ACCEPTED)
def submit_rules(workspace: CurrentWorkspace, user: Forecaster, upload_id: Identifier, body: RulesRequest) -> Job:
    """Queue the fit of level rules on an upload whose purpose is `rules`. The job's `result_id` is then theirs."""
    return level_rules.submit_rules(workspace, user.name, upload_id, body)


@api.get("/level-rules")
def list_rule_sets(workspace: CurrentWorkspace, _: Viewer) -> list[RuleSet]:
    """Return all sets of level rules, the latest first."""
    return level_rules.list_rule_sets(workspace)


@api.get("/level-rules/{rule_set_id}")
def get_rule_set(workspace: CurrentWorkspace, _: Viewer, rule_set_id: Identifier) -> RuleSet:
    """Return a set's rules, scores and verdict."""
    return level_rules.get_rule_set(workspace, rule_set_id)


@api.get(
    "/level-rules/{rule_set_id}/report",
    response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_rules_report(workspace: CurrentWorkspace, _: Viewer, rule_set_id: Identifier) -> FileResponse:
    """Download a set's report, as one HTML file."""
    rule_set = level_rules.get_rule_set(workspace, rule_set_id)
    path = level_rules.get_rules_directory(workspace, rule_set) / "report.html"
    return FileResponse(path, filename=f"{rule_set.name}.html", media_type="application/octet-stream")


@api.delete("/level-rules/{rule_set_id}", status_code=HTTPStatus.NO_CONTENT)
def delete_rule_set(workspace: CurrentWorkspace, user: Forecaster, rule_set_id: Identifier) -> None:
    """Remove a set of level rules."""
    level_rules.delete_rule_set(workspace, user.name, rule_set_id)


@pages.get("/level-rules")
def show_rule_sets(request: Request, workspace: CurrentWorkspace, _: Viewer) -> HTMLResponse:
    return render_page(
        request,
        "level_rule_sets.html",
        rule_sets=level_rules.list_rule_sets(workspace),
        uploads=list_uploads(workspace, "rules"),
        fits=list_jobs(workspace, ["rules"], finished_count=3),
    )


@pages.get("/level-rules/{rule_set_id}")
def show_rule_set(request: Request, workspace: CurrentWorkspace, _: Viewer, rule_set_id: Identifier) -> HTMLResponse:
    rule_set = level_rules.get_rule_set(workspace, rule_set_id)
    return render_page(request, "level_rule_set.html", rule_set=rule_set, score_names=level_rules.SCORE_NAMES)
