"""Worker processes, which never outlive their parent, and may yield the processor to it."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from typing import Literal

import psutil

type Priority = Literal["low", "idle"]

PROCESS_CONTEXT = multiprocessing.get_context("spawn")

if sys.platform == "win32":
    _NICENESS = {"low": psutil.BELOW_NORMAL_PRIORITY_CLASS, "idle": psutil.IDLE_PRIORITY_CLASS}
else:
    _NICENESS = {"low": 10, "idle": 19}


def initialize_worker(priority: Priority) -> None:
    """Call it first in a process of `PROCESS_CONTEXT`. Threads that start later have its `priority` too."""
    process = psutil.Process()
    process.nice(_NICENESS[priority] if sys.platform == "win32" else max(_NICENESS[priority], process.nice()))
    if sys.platform == "linux" and priority == "idle":  # otherwise the server may queue for a core while this has one
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    bind_to_parent()


def bind_to_parent() -> None:
    """Exit when the parent process does, and ignore Ctrl+C, at which the parent stops its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def run_pickled_call(priority: Priority, pickled_call: bytes, *arguments: object) -> None:
    """A process's target. It imports the call's modules at `priority`, so that the threads of BLAS have it too."""
    initialize_worker(priority)
    pickle.loads(pickled_call)(*arguments)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
