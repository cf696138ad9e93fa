"""Trivial jobs for the tests of the job runner. A worker process imports this module, so it imports little."""

import os
import sys
import time

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.jobs import JobHandler
from floodfan.workspace.models import Model


class SampleParameters(Model):
    action: str


def run_sample_job(context, progress):
    """`block_once` waits in its first run, and returns in its second what the first left in the scratch directory."""
    action = SampleParameters.model_validate_json(context.job.parameters).action
    context.output_directory.mkdir(parents=True)
    (context.output_directory / "output").write_text(str(os.getpid()))
    checkpoint_path = context.scratch_directory / "checkpoint"
    if action == "block_once" and not checkpoint_path.exists():
        checkpoint_path.write_text(str(os.getpid()))
        progress(Message("building.reading"), 0.5)
        time.sleep(600)
    if action == "refuse":
        raise InputError(Message("building.file_missing", path=context.workspace.directory / "a.csv"))
    if action == "raise":
        raise KeyError(str(context.workspace.directory))
    if action == "exit":
        os._exit(1)
    return int(checkpoint_path.read_text()) if checkpoint_path.exists() else 0


def commit_sample_job(context, result):
    context.workspace.connection.execute(
        "INSERT INTO level_rules VALUES (NULL, 'sample', ?, '', '', '')", [context.output_directory.name]
    )
    return result


SAMPLE_HANDLERS = {"fit": JobHandler(run_sample_job, commit_sample_job, "samples")}

if __name__ == "__main__":
    from job_samples import SAMPLE_HANDLERS as IMPORTABLE_HANDLERS

    from floodfan.workspace.job_runner import run_job_queues
    from floodfan.workspace.store import Workspace

    with run_job_queues(Workspace(sys.argv[1]), IMPORTABLE_HANDLERS):
        time.sleep(600)
