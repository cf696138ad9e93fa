import subprocess
import sys

import job_samples
import psutil
import pytest
from assertions import raises_input_error
from console_fixtures import wait_until
from job_samples import SAMPLE_HANDLERS, SampleParameters

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import ignore_progress
from floodfan.workspace import job_runner, jobs
from floodfan.workspace.job_processes import WorkerLimits, run_in_worker
from floodfan.workspace.job_runner import run_job, run_job_queues
from floodfan.workspace.models import LocalizedText
from floodfan.workspace.store import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace", create=True)


def submit_sample(workspace, action):
    return jobs.submit_job(workspace, "test", "fit", Message("building.jobs"), SampleParameters(action=action)).id


def wait_for_end(workspace, job_id):
    wait_until(lambda: not jobs.get_job(workspace, job_id).is_active)
    return jobs.get_job(workspace, job_id)


def wait_for_worker(workspace, job_id):
    wait_until(lambda: jobs.get_job(workspace, job_id).fraction == 0.5)
    return psutil.Process(int((workspace.directory / "jobs" / str(job_id) / "checkpoint").read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def count_results(workspace):
    return workspace.fetch_one("SELECT count(*) FROM level_rules")[0]


def list_leftovers(workspace):
    return [*workspace.directory.glob("jobs/*"), *workspace.directory.glob("samples/*")]


def test_job_of_a_killed_runner_resumes_and_commits_once(workspace):
    job_id = submit_sample(workspace, "block_once")
    with subprocess.Popen([sys.executable, job_samples.__file__, workspace.directory]) as runner:
        try:
            worker = wait_for_worker(workspace, job_id)
        finally:
            runner.kill()
    wait_until(lambda: has_ended(worker))
    assert count_results(workspace) == 0

    with run_job_queues(workspace, SAMPLE_HANDLERS):
        job = wait_for_end(workspace, job_id)
    assert (job.status, job.result_id) == ("done", worker.pid)
    assert count_results(workspace) == 1
    assert list_leftovers(workspace) == [workspace.directory / "samples" / job.token]


def test_cancellation_kills_the_worker_and_starts_the_next_job(workspace):
    job_id = submit_sample(workspace, "block_once")
    next_id = submit_sample(workspace, "exit")
    with run_job_queues(workspace, SAMPLE_HANDLERS):
        worker = wait_for_worker(workspace, job_id)
        assert worker.nice() == getattr(psutil, "IDLE_PRIORITY_CLASS", 19)
        assert jobs.get_job(workspace, next_id).status == "queued"
        jobs.cancel_job(workspace, "test", job_id)
        next_job = wait_for_end(workspace, next_id)
    assert has_ended(worker)
    assert jobs.get_job(workspace, job_id).status == "cancelled"
    assert next_job.error == LocalizedText.render(Message("building.worker_died"))
    assert list_leftovers(workspace) == []


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        (WorkerLimits("low", max_memory_mb=20), "building.memory_exceeded"),
        (WorkerLimits("low", max_cpu_s=0.05), "building.time_exceeded"),
    ],
)
def test_worker_is_killed_at_its_limit(workspace, limits, code):
    handler = SAMPLE_HANDLERS["fit"]
    context = handler.build_context(workspace, jobs.get_job(workspace, submit_sample(workspace, "block_once")))
    with raises_input_error(code):
        run_in_worker(handler.run, context, limits, ignore_progress, lambda: False)


def test_workers_traceback_reaches_the_parents_log_but_not_the_message(workspace, caplog):
    handler = SAMPLE_HANDLERS["fit"]
    context = handler.build_context(workspace, jobs.get_job(workspace, submit_sample(workspace, "raise")))
    with pytest.raises(InputError) as error:
        run_in_worker(handler.run, context, WorkerLimits("low"), ignore_progress, lambda: False)
    assert error.value.message == Message("workspace.unexpected_error", name="KeyError")
    assert "in run_sample_job" in caplog.text


def test_failure_names_no_path_of_the_machine(workspace, monkeypatch):
    monkeypatch.setattr(job_runner, "HANDLERS", SAMPLE_HANDLERS)
    job = run_job(workspace, submit_sample(workspace, "refuse"))
    assert job.error == LocalizedText.render(Message("building.file_missing", path="a.csv"))


def test_job_that_is_cancelled_before_its_commit_has_no_result(workspace, monkeypatch):
    handler = SAMPLE_HANDLERS["fit"]

    def run_and_cancel(context, progress):
        handler.run(context, progress)
        jobs.cancel_job(workspace, "test", context.job.id)

    monkeypatch.setattr(job_runner, "HANDLERS", {"fit": handler._replace(run=run_and_cancel)})
    assert run_job(workspace, submit_sample(workspace, "return")).status == "cancelled"
    assert count_results(workspace) == 0
    assert list_leftovers(workspace) == []


def test_failed_commit_is_rolled_back(workspace, monkeypatch):
    handler = SAMPLE_HANDLERS["fit"]

    def commit_and_fail(context, result):
        handler.commit(context, result)
        raise OSError

    monkeypatch.setattr(job_runner, "HANDLERS", {"fit": handler._replace(commit=commit_and_fail)})
    assert run_job(workspace, submit_sample(workspace, "return")).status == "failed"
    assert count_results(workspace) == 0


def test_repeated_submission_returns_the_active_job(workspace):
    assert submit_sample(workspace, "return") == submit_sample(workspace, "return")


def test_full_queue_is_refused(workspace, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_ACTIVE_JOB_COUNT", 1)
    submit_sample(workspace, "return")
    with raises_input_error("building.queue_full"):
        submit_sample(workspace, "exit")
