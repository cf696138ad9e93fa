"""A version's scheme document and report. They take seconds to draw, so a job writes them, once for each language."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from floodfan.api.document import write_document
from floodfan.utils.messages import Message, using_language
from floodfan.workspace.jobs import Job, JobContext, JobHandler, JobProgress, submit_job
from floodfan.workspace.models import Model, NotFoundError
from floodfan.workspace.store import Workspace
from floodfan.workspace.versions import get_station_scheme, get_version

type DocumentFormat = Literal["docx", "html"]

_DIRECTORY_NAME = "documents"


class DocumentRequest(Model):
    station: str | None = Field(default=None, max_length=200)  # required for a river system
    language: Literal["en", "zh"]


class _DocumentParameters(DocumentRequest):
    version_id: int


def submit_documents(workspace: Workspace, actor: str, version_id: int, request: DocumentRequest) -> Job:
    """Return the job that writes both files. It is queued unless it is active already, or its files exist."""
    station, _ = get_station_scheme(workspace, version_id, request.station)
    version = get_version(workspace, version_id)
    job = find_documents_job(workspace, version_id, station, request.language)
    if job and (job.is_active or job.status == "done"):
        return job
    title = Message("building.job_documents", name=station, number=version.number)
    parameters = _DocumentParameters(station=station, language=request.language, version_id=version_id)
    return submit_job(workspace, actor, "documents", title, parameters, basin_id=version.basin_id)


def find_documents_job(workspace: Workspace, version_id: int, station: str, language: str) -> Job | None:
    """Return the latest job for these documents. None if there is none, or if its files have been removed."""
    parameters = _DocumentParameters.model_construct(station=station, language=language, version_id=version_id)
    query = "SELECT * FROM jobs WHERE kind = 'documents' AND parameters = ? ORDER BY id DESC LIMIT 1"
    row = workspace.fetch_optional(query, parameters.model_dump_json())
    job = Job.from_row(row) if row else None
    return None if job and job.status == "done" and not _get_path(workspace, job, "docx").is_file() else job


def get_document(workspace: Workspace, job: Job, document_format: DocumentFormat) -> tuple[Path, str]:
    """Return the path of a file that `job` wrote, and a name to save it under."""
    path = _get_path(workspace, job, document_format)
    if job.kind != "documents" or job.status != "done" or not path.is_file():
        raise NotFoundError(Message("workspace.not_found"))
    parameters = _DocumentParameters.model_validate_json(job.parameters)
    number = get_version(workspace, parameters.version_id).number
    stem = Message(f"building.file_{document_format}", name=parameters.station, number=number)
    return path, f"{stem.render(parameters.language)}.{document_format}"


def _get_path(workspace: Workspace, job: Job, document_format: DocumentFormat) -> Path:
    return DOCUMENTS_HANDLER.build_context(workspace, job).output_directory / f"scheme.{document_format}"


def _write_documents(context: JobContext, progress: JobProgress) -> None:
    from floodfan.reports.pages import render_scheme_page  # slow to import

    workspace, job, _, output_directory = context
    parameters = _DocumentParameters.model_validate_json(job.parameters)
    _, scheme = get_station_scheme(workspace, parameters.version_id, parameters.station)
    output_directory.mkdir(parents=True, exist_ok=True)
    with using_language(parameters.language):
        write_document(scheme, _get_path(workspace, job, "docx"), overwrite=True, progress=progress)
        _get_path(workspace, job, "html").write_text(render_scheme_page(scheme), "utf-8")


DOCUMENTS_HANDLER = JobHandler(_write_documents, lambda context, result: None, _DIRECTORY_NAME)
