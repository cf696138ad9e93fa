"""The routes of uploads: their files, how they are read, and their fit."""

from http import HTTPStatus
from typing import Annotated, get_args

from fastapi import APIRouter, File, Form, Query, Request, UploadFile
from fastapi.responses import HTMLResponse

from floodfan.domain.basin_config import MAX_AREA_KM2
from floodfan.server.charts import Line, RainBars, TimeChart
from floodfan.server.dependencies import CurrentWorkspace, Forecaster, Identifier, Viewer
from floodfan.server.pages import add_template_function, render_message, render_page
from floodfan.workspace import jobs, scheme_fits, uploads
from floodfan.workspace.jobs import Job
from floodfan.workspace.models import Model
from floodfan.workspace.reading_options import MAX_FILE_COUNT, Encoding, Meaning, ReadingOptions
from floodfan.workspace.scheme_fits import FitRequest
from floodfan.workspace.stations import get_basin
from floodfan.workspace.upload_reading import Reading, RecordChart, find_reading
from floodfan.workspace.uploads import Purpose, Upload

api = APIRouter(tags=["uploads"])
pages = APIRouter()


class UploadState(Model):
    upload: Upload
    job: Job  # that reads it
    reading: Reading | None  # None until that job is done


@api.post("/uploads", status_code=HTTPStatus.CREATED)
def create_upload(
    workspace: CurrentWorkspace,
    user: Forecaster,
    files: Annotated[list[UploadFile], File()],
    purpose: Annotated[Purpose, Form()] = "scheme",
    basin_id: Annotated[int | None, Form(ge=1, le=2**53 - 1)] = None,
    area_km2: Annotated[float | None, Form(gt=0, le=MAX_AREA_KM2)] = None,
) -> Upload:
    """Store up to 200 files, and queue their reading. With `basin_id`, they are a new record of that basin."""
    contents = ((file.filename, file.file.read()) for file in files if file.filename)
    options = ReadingOptions(area_km2=area_km2)
    return uploads.create_upload(workspace, user.name, contents, purpose=purpose, basin_id=basin_id, options=options)


@api.get("/uploads")
def list_uploads(workspace: CurrentWorkspace, _: Viewer, purpose: Purpose = "scheme") -> list[Upload]:
    """Return the uploads for schemes or for level rules, the latest first."""
    return uploads.list_uploads(workspace, purpose)


@api.get("/uploads/{upload_id}")
def get_upload(workspace: CurrentWorkspace, _: Viewer, upload_id: Identifier) -> UploadState:
    """Return what was read from an upload, or the problem and the option that resolves it."""
    upload = uploads.get_upload(workspace, upload_id)
    job = jobs.get_job(workspace, upload.job_id)  # before the reading, so that a job that is done has one
    return UploadState(upload=upload, job=job, reading=find_reading(workspace, upload_id))


@api.put("/uploads/{upload_id}/options")
def set_reading_options(
    workspace: CurrentWorkspace, user: Forecaster, upload_id: Identifier, options: ReadingOptions
) -> Upload:
    """Replace the options with which an upload is read, and queue its reading."""
    return uploads.set_reading_options(workspace, user.name, upload_id, options)


@api.delete("/uploads/{upload_id}", status_code=HTTPStatus.NO_CONTENT)
def delete_upload(workspace: CurrentWorkspace, user: Forecaster, upload_id: Identifier) -> None:
    """Remove an upload's files. Versions and rules that were fitted on them remain."""
    uploads.delete_upload(workspace, user.name, upload_id)


@api.post("/uploads/{upload_id}/fits", status_code=HTTPStatus.ACCEPTED)
def submit_fit(workspace: CurrentWorkspace, user: Forecaster, upload_id: Identifier, body: FitRequest) -> Job:
    """Queue the fit of a scheme. The job's `result_id` is then that of a new, unpublished version."""
    return scheme_fits.submit_fit(workspace, user.name, upload_id, body)


@pages.get("/schemes/uploads/{upload_id}")
@pages.get("/level-rules/uploads/{upload_id}")
def show_upload(
    request: Request,
    workspace: CurrentWorkspace,
    user: Viewer,
    upload_id: Identifier,
    station: Annotated[str, Query(max_length=200)] = "",
) -> HTMLResponse:
    state = get_upload(workspace, user, upload_id)
    stations = state.reading.stations if state.reading else []
    return render_page(
        request,
        "upload.html",
        **dict(state),
        station=next((reading for reading in stations if reading.name == station), stations[-1] if stations else None),
        basin=state.upload.basin_id and get_basin(workspace, state.upload.basin_id),
        fits=jobs.list_jobs(workspace, ("fit", "rules"), upload_id=upload_id, finished_count=3),
        meanings=get_args(Meaning.__value__),
        encodings=[(name, name.upper()) for name in get_args(Encoding.__value__)],
    )


@add_template_function
def get_upload_limits() -> dict[str, int]:
    return {"max_count": MAX_FILE_COUNT, "max_mb": uploads.MAX_UPLOAD_MB}


@add_template_function
def build_record_chart(chart: RecordChart) -> TimeChart:
    """A storage, which level rules may forecast, is labelled by its column, since that states its unit."""
    label_code = {"level_m": "figures.level_axis", "flow_m3s": "figures.flow_axis"}.get(chart.quantity)
    rain = RainBars(render_message("building.chart_rain", step_h=chart.step_h), "rain", chart.times, chart.rain_mm)
    return TimeChart(
        label=render_message(label_code) if label_code else chart.quantity,
        quantity=chart.quantity,
        step_h=chart.step_h,
        lines=[Line(render_message("building.chart_values", step_h=chart.step_h), "median", chart.times, chart.values)],
        rain=[rain] if any(value is not None for value in chart.rain_mm) else [],
    )
