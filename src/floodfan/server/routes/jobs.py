"""The routes of background jobs, and the lifespan in which they run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import get_args

from fastapi import APIRouter, FastAPI

from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.workspace import jobs
from floodfan.workspace.job_runner import run_job_queues
from floodfan.workspace.jobs import Job, JobKind

_FINISHED_JOB_COUNT = 50


@asynccontextmanager
async def _run_jobs(app: FastAPI) -> AsyncIterator[None]:
    with run_job_queues(app.state.workspace):
        yield


api = APIRouter(tags=["jobs"], lifespan=_run_jobs)
pages = APIRouter()


@api.get("/jobs")
def list_jobs(workspace: CurrentWorkspace, _: Viewer) -> list[Job]:
    """Return the active jobs in the order of their queues, and then the latest 50 others."""
    return jobs.list_jobs(workspace, get_args(JobKind.__value__), finished_count=_FINISHED_JOB_COUNT)


@api.get("/jobs/revision")
def get_job_revision(workspace: CurrentWorkspace, _: Viewer) -> str:
    """Return a text that changes with the workspace's revision, and with the progress of any job."""
    return jobs.get_job_revision(workspace)


@api.get("/jobs/{job_id}")
def get_job(workspace: CurrentWorkspace, _: Viewer, job_id: Identifier) -> Job:
    """Return a job's status and progress, and when it has ended its error or the id of its result."""
    return jobs.get_job(workspace, job_id)


@api.post("/jobs/{job_id}/cancel")
def cancel_job(workspace: CurrentWorkspace, user: Forecaster, job_id: Identifier) -> Job:
    """End a queued or running job without a result."""
    return jobs.cancel_job(workspace, user.name, job_id)
