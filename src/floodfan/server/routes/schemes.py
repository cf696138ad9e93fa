"""The routes of schemes: their versions, comparison, tuning, publication and documents."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, HTMLResponse

from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.server.dependencies import Approver, CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import render_page
from floodfan.utils.messages import Message, get_language
from floodfan.workspace import comparison, jobs, scheme_documents, scheme_fits, stations, tuning, versions
from floodfan.workspace.comparison import RatedBasin, RatedVersion, VersionComparison
from floodfan.workspace.jobs import Job
from floodfan.workspace.models import Model, NotFoundError, Reason
from floodfan.workspace.scheme_documents import DocumentFormat, DocumentRequest
from floodfan.workspace.scheme_fits import TunedFitRequest
from floodfan.workspace.stations import BasinEntry
from floodfan.workspace.tuning import TuningRequest, TuningResult, TuningStart
from floodfan.workspace.uploads import list_uploads
from floodfan.workspace.version_summaries import VersionSummary, get_version_summary

api = APIRouter(tags=["schemes"])
pages = APIRouter()

StationName = Annotated[str | None, Query(max_length=200)]
QueryIdentifier = Annotated[int, Query(ge=1, le=2**53 - 1)]

_FIT_KINDS: tuple[jobs.JobKind, ...] = "fit", "tuned_fit"


class Publication(Model):
    reason: Reason
    allow_unconverged: bool = False


class Retirement(Model):
    is_retired: bool


@api.get("/schemes")
def list_schemes(workspace: CurrentWorkspace, _: Viewer) -> list[RatedBasin]:
    """Return every basin, with the rating of its published version, or else of its latest."""
    return comparison.list_rated_basins(workspace)


@api.get("/basins/{basin_id}/versions")
def list_versions(workspace: CurrentWorkspace, _: Viewer, basin_id: Identifier) -> list[RatedVersion]:
    """Return the versions of a basin's scheme, the latest first."""
    return comparison.list_rated_versions(workspace, stations.get_basin(workspace, basin_id).id)


@api.put("/basins/{basin_id}/retirement")
def set_retired(workspace: CurrentWorkspace, user: Approver, basin_id: Identifier, body: Retirement) -> BasinEntry:
    """Take a basin off duty, or put it back. All that it has stored is kept."""
    return stations.set_retired(workspace, user.name, basin_id, is_retired=body.is_retired)


@api.get("/versions/{version_id}")
def get_version(workspace: CurrentWorkspace, _: Viewer, version_id: Identifier) -> VersionSummary:
    """Return each station's verdict, periods, grades, scores and parameters."""
    return get_version_summary(workspace, version_id)


@api.get("/versions/{version_id}/comparisons/{other_id}")
def compare_versions(
    workspace: CurrentWorkspace, _: Viewer, version_id: Identifier, other_id: Identifier
) -> VersionComparison:
    """Return two versions of one basin side by side, and whether they had the same test."""
    return comparison.compare_versions(workspace, version_id, other_id)


@api.post("/versions/{version_id}/publish")
def publish_version(
    workspace: CurrentWorkspace, user: Approver, version_id: Identifier, body: Publication
) -> BasinEntry:
    """Make a version that of the operational forecasts. Publishing an earlier one rolls back."""
    return versions.publish_version(
        workspace, user.name, version_id, body.reason, allow_unconverged=body.allow_unconverged
    )


@api.get("/versions/{version_id}/tuning")
def get_tuning_start(
    workspace: CurrentWorkspace, _: Forecaster, version_id: Identifier, station: StationName = None
) -> TuningStart:
    """Return a station's starting parameters with their ranges, its observed floods, and the starting result."""
    return tuning.get_tuning_start(workspace, version_id, station)


@api.post("/versions/{version_id}/tuning")
def grade_parameters(
    workspace: CurrentWorkspace, _: Forecaster, version_id: Identifier, body: TuningRequest
) -> TuningResult:
    """Return the hydrographs and pass rates of all floods under these parameters. Nothing is stored."""
    return tuning.grade_parameters(workspace, version_id, body)


@api.post("/versions/{version_id}/tuned-fits", status_code=HTTPStatus.ACCEPTED)
def submit_tuned_fit(
    workspace: CurrentWorkspace, user: Forecaster, version_id: Identifier, body: TunedFitRequest
) -> Job:
    """Queue a fit with these parameters given. The job's `result_id` is then that of a new, unpublished version."""
    return scheme_fits.submit_tuned_fit(workspace, user.name, version_id, body)


@api.post("/versions/{version_id}/documents", status_code=HTTPStatus.ACCEPTED)
def submit_documents(
    workspace: CurrentWorkspace, user: Forecaster, version_id: Identifier, body: DocumentRequest
) -> Job:
    """Return the job that writes a station's scheme document and report. It is queued unless they exist."""
    return scheme_documents.submit_documents(workspace, user.name, version_id, body)


@api.get(
    "/jobs/{job_id}/documents/{document_format}",
    response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_document(
    workspace: CurrentWorkspace, _: Viewer, job_id: Identifier, document_format: DocumentFormat
) -> FileResponse:
    """Download the scheme document (docx) or the report (html) that a job has written."""
    path, name = scheme_documents.get_document(workspace, jobs.get_job(workspace, job_id), document_format)
    return FileResponse(path, filename=name, media_type="application/octet-stream")


@pages.get("/schemes")
def show_schemes(request: Request, workspace: CurrentWorkspace, _: Viewer) -> HTMLResponse:
    return render_page(
        request,
        "schemes.html",
        basins=comparison.list_rated_basins(workspace),
        uploads=list_uploads(workspace, "scheme"),
        fits=jobs.list_jobs(workspace, _FIT_KINDS, finished_count=3),
    )


@pages.get("/schemes/{basin_id}")
def show_basin(
    request: Request,
    workspace: CurrentWorkspace,
    _: Viewer,
    basin_id: Identifier,
    version: Annotated[int | None, Query(ge=1, le=2**53 - 1)] = None,
    station: StationName = None,
) -> HTMLResponse:
    basin = stations.get_basin(workspace, basin_id)
    rated_versions = comparison.list_rated_versions(workspace, basin_id)
    selected_id = version or basin.version_id or rated_versions[0].id
    if not (selected := next((rated for rated in rated_versions if rated.id == selected_id), None)):
        raise NotFoundError(Message("workspace.not_found"))
    summaries = get_version_summary(workspace, selected_id).stations
    summary = next((summary for summary in summaries if summary.name == station), summaries[-1])
    return render_page(
        request,
        "scheme_versions.html",
        basin=basin,
        versions=rated_versions,
        selected=selected,
        summaries=summaries,
        summary=summary,
        stations=stations.list_stations(workspace, basin_id),
        fits=jobs.list_jobs(workspace, _FIT_KINDS, basin_id=basin_id, finished_count=2),
        documents_job=scheme_documents.find_documents_job(workspace, selected_id, summary.name, get_language()),
        declarations=PARAMETERS,
    )


@pages.get("/schemes/{basin_id}/comparison")
def show_comparison(
    request: Request,
    workspace: CurrentWorkspace,
    _: Viewer,
    basin_id: Identifier,
    first: QueryIdentifier,
    second: QueryIdentifier,
    station: StationName = None,
) -> HTMLResponse:
    result = comparison.compare_versions(workspace, first, second)
    if result.first.basin_id != basin_id:
        raise NotFoundError(Message("workspace.not_found"))
    pairs = {pair.first.name: pair for pair in result.stations}
    return render_page(
        request,
        "scheme_comparison.html",
        basin=stations.get_basin(workspace, basin_id),
        comparison=result,
        pair=pairs.get(station or "") or next(reversed(pairs.values()), None),
        declarations=PARAMETERS,
    )


@pages.get("/schemes/versions/{version_id}/tuning")
def show_tuning(
    request: Request, workspace: CurrentWorkspace, _: Forecaster, version_id: Identifier, station: StationName = None
) -> HTMLResponse:
    version = versions.get_version(workspace, version_id)
    return render_page(
        request,
        "scheme_tuning.html",
        basin=stations.get_basin(workspace, version.basin_id),
        scheme_version=version,
        start=tuning.get_tuning_start(workspace, version_id, station),
    )
