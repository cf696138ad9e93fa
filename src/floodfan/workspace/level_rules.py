"""Level rules that are built from an upload. Their sentences, scores and verdict are shown."""

import sqlite3
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from floodfan.api.level_rules import rules
from floodfan.domain.timeline import count_steps
from floodfan.reports.level_rules.sentences import RuleFormatter
from floodfan.utils.messages import Message
from floodfan.workspace.audit import record_event
from floodfan.workspace.jobs import Job, JobContext, JobHandler, JobProgress, remove_directory, submit_job
from floodfan.workspace.models import LocalizedText, Model, Name
from floodfan.workspace.reading_options import ReadingOptions
from floodfan.workspace.scheme_fits import RecordDate
from floodfan.workspace.station_forecasts import to_values
from floodfan.workspace.store import Workspace, get_utc_time
from floodfan.workspace.upload_reading import Findings, get_usable_reading, render_findings
from floodfan.workspace.upload_sources import open_upload
from floodfan.workspace.uploads import get_upload, hide_directory

SCORE_NAMES = "rps", "persistence_rps", "crps", "persistence_crps", "coverage_90"

_DIRECTORY_NAME = "level_rules"


class RulesRequest(Model):
    """The arguments of `floodfan.rules`."""

    name: Name
    lead_h: float = Field(gt=0, le=8784)
    classes: list[float] = Field(min_length=1, max_length=9)
    names: list[Name] | None = Field(default=None, max_length=10)
    until: RecordDate | None = None
    rain: Literal["unknown", "observed"] = "unknown"
    tree: Literal["readable", "model"] = "readable"
    max_rules: int | None = Field(default=None, ge=2, le=100)


class RulesSummary(Model):
    request: RulesRequest
    findings: Findings
    rules: list[LocalizedText]
    scores: dict[str, dict[str, float | None]]  # by period: those of `SCORE_NAMES` in scores.csv


class RuleSet(Model):
    id: int
    name: str
    actor: str
    created_utc: datetime
    content: RulesSummary
    directory: str = Field(exclude=True)


class _RulesParameters(Model):
    request: RulesRequest
    options: ReadingOptions


def submit_rules(workspace: Workspace, actor: str, upload_id: int, request: RulesRequest) -> Job:
    """Queue the fit of rules on an upload that has been read."""
    with workspace.transaction():
        upload = get_upload(workspace, upload_id)
        reading = get_usable_reading(workspace, upload, "rules")
        count_steps(f"{request.lead_h:f}h", reading.stations[0].step_h)
        parameters = _RulesParameters(request=request, options=upload.options)
        title = Message("building.job_rules", name=request.name)
        return submit_job(workspace, actor, "rules", title, parameters, upload_id=upload_id)


def list_rule_sets(workspace: Workspace) -> list[RuleSet]:
    """Return all, the latest first."""
    return list(map(_parse_row, workspace.fetch_all("SELECT * FROM level_rules ORDER BY id DESC")))


def get_rule_set(workspace: Workspace, rule_set_id: int) -> RuleSet:
    return _parse_row(workspace.fetch_one("SELECT * FROM level_rules WHERE id = ?", rule_set_id))


def get_rules_directory(workspace: Workspace, rule_set: RuleSet) -> Path:
    """Return the directory of `rule_set`, which `floodfan.load` opens. It also holds report.html."""
    return workspace.directory / _DIRECTORY_NAME / rule_set.directory


def delete_rule_set(workspace: Workspace, actor: str, rule_set_id: int) -> None:
    with workspace.transaction() as connection:
        rule_set = get_rule_set(workspace, rule_set_id)
        connection.execute("DELETE FROM level_rules WHERE id = ?", [rule_set_id])
        connection.execute("UPDATE jobs SET result_id = NULL WHERE kind = 'rules' AND result_id = ?", [rule_set_id])
        record_event(workspace, actor, Message("building.audit_rules_deleted", name=rule_set.name))
    remove_directory(get_rules_directory(workspace, rule_set))


def _parse_row(row: sqlite3.Row) -> RuleSet:
    return RuleSet.model_validate(dict(row) | {"content": RulesSummary.model_validate_json(row["content"])})


def _fit_rules(context: JobContext, progress: JobProgress) -> RulesSummary:
    workspace, job, _, output_directory = context
    parameters = _RulesParameters.model_validate_json(job.parameters)
    request = parameters.request
    with open_upload(workspace, job.upload_id, parameters.options) as source:
        fitted = rules(
            source.build_config(request.name),
            lead=f"{request.lead_h:f}h",
            until=request.until and request.until.isoformat(),
            progress=progress,
            **request.model_dump(include={"classes", "names", "rain", "tree", "max_rules"}),
        )
    notes = hide_directory(fitted.record.input_notes, source.directory)
    fitted = replace(fitted, record=replace(fitted.record, input_notes=notes))
    fitted.save(output_directory)
    sentences = map(RuleFormatter(fitted).describe_rule, range(len(fitted.predictor.rules)))
    return RulesSummary(
        request=request,
        findings=render_findings(fitted.verdict),
        rules=[LocalizedText(en=sentence.render("en"), zh=sentence.render("zh")) for sentence in sentences],
        scores={
            row["period"]: dict(
                zip(SCORE_NAMES, to_values(np.array([row[name] for name in SCORE_NAMES]), 4), strict=True)
            )
            for row in fitted.validation.scores.to_dict("records")
        },
    )


def _store_rules(context: JobContext, summary: RulesSummary) -> int:
    workspace, job, _, output_directory = context
    name = summary.request.name
    record_event(workspace, job.actor, Message("building.audit_rules_added", name=name))
    values = name, output_directory.name, job.actor, get_utc_time().isoformat(), summary.model_dump_json()
    statement = "INSERT INTO level_rules VALUES (NULL, ?, ?, ?, ?, ?) RETURNING id"
    return int(workspace.connection.execute(statement, values).fetchone()[0])


RULES_HANDLER = JobHandler(_fit_rules, _store_rules, _DIRECTORY_NAME)
