"""The execution of one job or call, in this process or in a worker process with limits of memory and processor time."""

import logging
import math
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from floodfan.io.files import confine_paths
from floodfan.utils.atomic_write import sync_file
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, Text
from floodfan.utils.processes import PROCESS_CONTEXT, Priority, run_pickled_call
from floodfan.utils.progress import ignore_progress
from floodfan.workspace.jobs import JobContext, JobProgress, remove_directory

type JobFunction = Callable[[JobContext, JobProgress], Any]

_POLL_INTERVAL_S = 0.05
_PROGRESS_INTERVAL_S = 1.0

_logger = logging.getLogger(__name__)


class WorkerLimits(NamedTuple):
    priority: Priority
    max_memory_mb: float = math.inf
    max_cpu_s: float = math.inf


class JobInterruptedError(Exception):
    """The job was cancelled, or the server is stopping."""


def run_in_process(function: JobFunction, context: JobContext, progress: JobProgress) -> Any:
    """Return the result of `function`, once its output files are on the disk."""
    context.scratch_directory.mkdir(parents=True, exist_ok=True)
    remove_directory(context.output_directory)
    result = function(context, progress)
    for path in context.output_directory.rglob("*"):
        if path.is_file():
            sync_file(path)
    return result


def run_in_worker(
    function: JobFunction,
    context: JobContext,
    limits: WorkerLimits,
    progress: JobProgress,
    is_interrupted: Callable[[], bool],
) -> Any:
    """Return the result of `run_in_process` in a new process, which has ended by the time this returns or raises.

    The worker never takes the database's write lock: at a low priority, it would keep the server waiting for it.
    """
    return call_in_worker(partial(run_in_process, function, context), limits, progress, is_interrupted)


def call_in_worker(
    function: Callable[[JobProgress], Any],
    limits: WorkerLimits,
    progress: JobProgress = ignore_progress,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> Any:
    """Return the result of `function` in a new process. Raise InputError if it fails or exceeds `limits`."""
    receiver, sender = PROCESS_CONTEXT.Pipe(duplex=False)
    call = pickle.dumps(partial(_run_worker, function))
    process = PROCESS_CONTEXT.Process(target=run_pickled_call, args=(limits.priority, call, sender))
    with receiver:
        with sender:
            process.start()
        try:
            while not is_interrupted():
                _validate_usage(process.pid, limits)
                if not receiver.poll(_POLL_INTERVAL_S):
                    continue
                match receiver.recv():
                    case "progress", stage, fraction:
                        progress(stage, fraction)
                    case "error", message:
                        raise InputError(message)
                    case "exception", name, traceback_text:  # which may have paths, so it goes only to the log
                        _logger.error("worker process %s failed:\n%s", process.pid, traceback_text)
                        raise InputError(Message("workspace.unexpected_error", name=name))
                    case "result", result:
                        return result
            raise JobInterruptedError
        except EOFError, BrokenPipeError:
            raise InputError(Message("building.worker_died")) from None
        finally:
            process.kill()
            process.join()


def call_confined[Result](directory: Path, function: Callable[[], Result], _: JobProgress = ignore_progress) -> Result:
    """Return the result of `function`, which can read only in `directory`. A worker imports no model to run this."""
    with confine_paths(directory):
        return function()


def _validate_usage(pid: int | None, limits: WorkerLimits) -> None:
    with suppress(psutil.Error):  # a process that has ended closes its pipe, which reports that
        process = psutil.Process(pid)
        if process.memory_info().rss > limits.max_memory_mb * 1e6:
            raise InputError(Message("building.memory_exceeded", limit_mb=limits.max_memory_mb))
        if sum(process.cpu_times()[:2]) > limits.max_cpu_s:
            raise InputError(Message("building.time_exceeded", limit_s=limits.max_cpu_s))


def _run_worker(function: Callable[[JobProgress], Any], sender: Connection) -> None:
    last_stage = None
    last_time_s = -math.inf

    def send_progress(stage: Message | Text, fraction: float) -> None:
        nonlocal last_stage, last_time_s
        if stage != last_stage or time.monotonic() - last_time_s >= _PROGRESS_INTERVAL_S:
            last_stage = stage
            last_time_s = time.monotonic()
            sender.send(("progress", Message(stage.code, **stage.parameters), float(fraction)))

    try:
        sender.send(("result", function(send_progress)))
    except InputError as error:
        sender.send(("error", error.message))
    except Exception as error:  # only the parent process has the handler of server.log
        sender.send(("exception", type(error).__name__, traceback.format_exc()))
