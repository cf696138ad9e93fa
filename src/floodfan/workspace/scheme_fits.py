"""The jobs that make a new version: the fit of an upload, and the fit of a version with hand-tuned parameters."""

import json
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Annotated

import pandas as pd
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from floodfan.api.fitting import fit
from floodfan.calibration.data_requirements import resolve_settings, select_floods
from floodfan.domain.basin import Basin
from floodfan.domain.river_system import RiverSystem, Topology
from floodfan.domain.settings import Settings
from floodfan.forecasting.request import find_issue_row
from floodfan.forecasting.scheme import FittedScheme
from floodfan.forecasting.system_scheme import FittedSystem
from floodfan.hydrology.snow import SNOW_NAMES
from floodfan.io.records import read_basin
from floodfan.io.river_system import read_system
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace import versions
from floodfan.workspace.jobs import Job, JobContext, JobHandler, JobProgress, submit_job
from floodfan.workspace.models import MAX_REASON_LENGTH, ConflictError, Model, Name, Reason
from floodfan.workspace.reading_options import ReadingOptions
from floodfan.workspace.stations import get_basin
from floodfan.workspace.store import Workspace
from floodfan.workspace.tuning import TuningRequest, complete_request
from floodfan.workspace.upload_reading import get_usable_reading
from floodfan.workspace.upload_sources import UploadSource, open_upload
from floodfan.workspace.uploads import get_upload, hide_directory

# Those that do not concern sampling.
_KEPT_SETTINGS = "held_back_share", "warm_up_days", "thresholds_m3s", "floods", "band_percent", "tolerances"

RecordDate = Annotated[date, Field(ge=date(1700, 1, 1), le=date(2200, 1, 1))]


class FitRequest(Model):
    name: Name | None = None  # of a new basin; by default the one that the files state
    until: RecordDate | None = None  # the last day to fit on. Later rows reach the station when it is first published
    note: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_REASON_LENGTH)] = ""


class TunedFitRequest(TuningRequest):
    note: Reason


class _FitParameters(Model):
    name: str
    until: date | None
    note: str
    options: ReadingOptions  # as they were when the job was submitted


class _TunedFitParameters(TunedFitRequest):
    version_id: int


def submit_fit(workspace: Workspace, actor: str, upload_id: int, request: FitRequest) -> Job:
    """Queue the fit of an upload that has been read. Its result is an unpublished version of the upload's basin."""
    with workspace.transaction():
        upload = get_upload(workspace, upload_id)
        reading = get_usable_reading(workspace, upload, "scheme")
        basin_id = upload.basin_id
        if basin_id is None:
            name = request.name or _validate_name(reading.name)
            # Only a second fit of the same upload may add to an existing basin without having chosen it.
            if row := workspace.fetch_optional("SELECT id FROM basins WHERE name = ?", name):
                basin_id = row[0]
                query = "SELECT 1 FROM jobs WHERE upload_id = ? AND basin_id = ?"
                if not workspace.fetch_optional(query, upload_id, basin_id):
                    raise ConflictError(Message("building.name_taken", name=name))
        else:
            basin = get_basin(workspace, basin_id)
            name = basin.name
            if basin.is_system != reading.is_system:
                raise ConflictError(Message("workspace.other_kind_of_basin", basin=name))
        parameters = _FitParameters(name=name, until=request.until, note=request.note, options=upload.options)
        title = Message("building.job_fit", name=name)
        return submit_job(workspace, actor, "fit", title, parameters, upload_id=upload_id, basin_id=basin_id)


def submit_tuned_fit(workspace: Workspace, actor: str, version_id: int, request: TunedFitRequest) -> Job:
    """Queue a fit of a version's record with every parameter given. Its result is an unpublished version."""
    complete = complete_request(workspace, version_id, request)
    parameters = _TunedFitParameters(version_id=version_id, note=request.note, **complete.model_dump())
    version = versions.get_version(workspace, version_id)
    title = Message("building.job_tuned_fit", name=complete.station, number=version.number)
    return submit_job(workspace, actor, "tuned_fit", title, parameters, basin_id=version.basin_id)


def _validate_name(name: str) -> str:
    try:
        return TypeAdapter[str](Name).validate_python(name)
    except ValidationError:
        raise InputError(Message("console.invalid_missing", field="name")) from None


def _fit_upload(context: JobContext, progress: JobProgress) -> versions.StagedVersion:
    workspace, job, scratch_directory, output_directory = context
    parameters = _FitParameters.model_validate_json(job.parameters)
    name = parameters.name
    checkpoint = scratch_directory / "checkpoint"
    scheme: versions.BasinScheme
    with open_upload(workspace, job.upload_id, parameters.options) as source:
        progress(Message("building.reading"), 0)
        if system_path := source.find_toml("system"):
            system = read_system(system_path)
            topology = replace(system.config.topology, name=name)
            whole = {station: _remove_paths(system.basins[station], source) for station in topology.stations}
        else:
            topology = Topology(name, {name: ()})
            whole = {name: _remove_paths(read_basin(source.build_config(name)), source)}
        records = _select_fitted_rows(whole, parameters.until)
        if job.basin_id and (basin := get_basin(workspace, job.basin_id)).version_id:
            versions.validate_successor(workspace, basin, topology, records)
        if system_path:
            system = RiverSystem(replace(system.config, topology=topology), records)
            scheme = fit(system, checkpoint=checkpoint, progress=progress)
        else:
            scheme = fit(records[name], settings=source.get_fit_settings(), checkpoint=checkpoint, progress=progress)
    later_rows = [basin.select_rows(slice(len(records[station]) - 1, None)) for station, basin in whole.items()]
    has_later_rows = any(len(rows) > 1 for rows in later_rows)
    return versions.stage_version(output_directory, name, scheme, later_rows if has_later_rows else ())


def _remove_paths(basin: Basin, source: UploadSource) -> Basin:
    """A scheme stores the notes on its input, and its documents repeat them."""
    return replace(basin, input_notes=hide_directory(basin.input_notes, source.directory))


def _select_fitted_rows(basins: Mapping[str, Basin], until: date | None) -> dict[str, Basin]:
    for basin in basins.values():
        find_issue_row(basin, at=None, now=None)  # refuses a time in the future, from which no cycle could forecast
    return {name: basin.until(until.isoformat()) if until else basin for name, basin in basins.items()}


def _fit_tuned_parameters(context: JobContext, progress: JobProgress) -> versions.StagedVersion:
    workspace, job, _, output_directory = context
    parameters = _TunedFitParameters.model_validate_json(job.parameters)
    version = versions.get_version(workspace, parameters.version_id)
    original = versions.load_version(workspace, version.id)
    station, station_scheme = versions.get_station_scheme(workspace, version.id, parameters.station)
    scheme: versions.BasinScheme = _fit_given_parameters(station_scheme, parameters.parameters, progress)
    if isinstance(original, FittedSystem) and isinstance(scheme, FittedScheme):
        scheme = _replace_station(original, station, scheme)
    name = get_basin(workspace, version.basin_id).name
    return versions.stage_version(output_directory, name, scheme, versions.read_later_rows(workspace, version))


def _fit_given_parameters(original: FittedScheme, values: dict[str, float], progress: JobProgress) -> FittedScheme:
    """Whoever tuned `values` saw every flood, so no part of the record counts as a test."""
    from floodfan.fitting.river_system import StationJob, fit_station  # its samplers are slow to import
    from floodfan.fitting.station_records import StationRecord

    record = original.record
    tuned_until = max(record.times[-1], pd.Timestamp(original.settings.fixed_tuned_until or record.times[-1]))
    settings = Settings.model_validate(
        {name: getattr(original.settings, name) for name in _KEPT_SETTINGS}
        | {"fixed": values, "fixed_tuned_until": tuned_until, "snow": not values.keys().isdisjoint(SNOW_NAMES)}
    )
    seed = original.forecaster.seed
    if not record.has_system_inflow:
        return fit(record, seed=seed, settings=settings, progress=progress)
    settings = resolve_settings(record, settings)
    station_record = StationRecord(record, settings, select_floods(record, settings), None, {})
    job = StationJob(record=station_record, seed=seed, checkpoint=None, measures_errors=False)
    return fit_station(job, progress).scheme


def _replace_station(system: FittedSystem, station: str, scheme: FittedScheme) -> FittedSystem:
    """The stations below were tested with the forecasts of the replaced scheme, so they lose their scores."""
    original = system.schemes[station].forecaster
    if scheme.forecaster.error_model.member_count != original.error_model.member_count:
        raise InputError(Message("building.member_counts_differ"))
    if original.checkpoints is None:
        scheme = replace(scheme, forecaster=replace(scheme.forecaster, checkpoints=None))
    untested = {name: replace(system.schemes[name], trial=None) for name in system.topology.list_path(station)[1:]}
    return replace(system, schemes={**system.schemes, **untested, station: scheme})


def _commit_version(context: JobContext, staged: versions.StagedVersion) -> int:
    workspace, job, *_ = context
    version = versions.commit_version(workspace, job.actor, staged, json.loads(job.parameters)["note"])
    workspace.connection.execute("UPDATE jobs SET basin_id = ? WHERE id = ?", [version.basin_id, job.id])
    return version.id


FIT_HANDLER = JobHandler(_fit_upload, _commit_version, versions.SCHEMES_DIRECTORY)
TUNED_FIT_HANDLER = JobHandler(_fit_tuned_parameters, _commit_version, versions.SCHEMES_DIRECTORY)
