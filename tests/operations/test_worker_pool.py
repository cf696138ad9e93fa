"""Jobs in real local processes."""

import multiprocessing
import os
import subprocess
import sys
import time

import psutil

from floodfan.operations.cluster import JOBS_PER_THREAD
from floodfan.operations.worker_pool import WorkerPool

# A job is an expression for `eval`, so that a worker imports no test module.
CRASH_JOB = "__import__('os')._exit(1)"
PROCESS_ID_JOB = "__import__('os').getpid()"


def test_crash_and_exception_affect_only_their_own_jobs():
    jobs = {"crash": CRASH_JOB, "exception": "1 / 0", "large": "bytes(10**7)", "later": "2 + 3"}
    with WorkerPool(2) as pool:
        results = dict(pool.run_jobs(eval, jobs.items()))
    assert results["crash"].code == "operations.worker_crashed"
    assert isinstance(results["exception"], ZeroDivisionError)
    assert results["large"] == bytes(10**7)
    assert results["later"] == 5
    assert pool.error is None


def test_job_is_retried_after_its_worker_is_killed():
    with WorkerPool(1) as pool:
        ((_, killed_id),) = pool.run_jobs(eval, [(0, PROCESS_ID_JOB)])
        psutil.Process(killed_id).kill()
        ((_, replacement_id),) = pool.run_jobs(eval, [(0, PROCESS_ID_JOB)])
    assert isinstance(replacement_id, int)
    assert replacement_id not in (killed_id, os.getpid())


def test_jobs_are_consumed_as_workers_become_free_and_exit_kills_running_jobs():
    jobs = iter(enumerate([0, *[600] * 99]))
    earlier_children = set(multiprocessing.active_children())
    with WorkerPool(1) as pool:
        assert next(pool.run_jobs(time.sleep, jobs)) == (0, None)
    assert len(list(jobs)) == 100 - JOBS_PER_THREAD
    assert set(multiprocessing.active_children()) <= earlier_children


def test_script_without_main_guard_gets_one_result_with_an_error(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(
        "from floodfan.operations.worker_pool import WorkerPool\n"
        "with WorkerPool(1) as pool:\n"
        "    print(dict(pool.run_jobs(abs, [(0, -1)]))[0].code)\n",
        "utf-8",
    )
    output = subprocess.check_output([sys.executable, script_path], stderr=subprocess.DEVNULL, timeout=60)
    assert output.split() == [b"operations.workers_not_started"]


def test_worker_exits_when_its_parent_is_killed():
    program = (
        "import time\n"
        "from floodfan.operations.worker_pool import WorkerPool\n"
        "with WorkerPool(1) as pool:\n"
        "    for _ in pool.run_jobs(time.sleep, enumerate([0, 600])):\n"
        "        print(flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the worker shares the pipe, which closes when both have ended
