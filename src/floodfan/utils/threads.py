"""Work spread over threads. Compiled kernels release the GIL, so plain threads serve on every platform."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache


def _read_thread_count() -> int:
    """Return what `numba.config` would, without the import of numba, which some commands never need."""
    text = os.environ.get("NUMBA_NUM_THREADS", "").strip()
    return (int(text) if text.isdecimal() else 0) or os.process_cpu_count() or 1


_THREAD_COUNT = _read_thread_count()
_thread_state = threading.local()


def get_thread_count() -> int:
    """Return the cores that this process may use, or NUMBA_NUM_THREADS if that is set; 1 within parallel work."""
    return 1 if getattr(_thread_state, "is_limited", False) else _THREAD_COUNT


def run_in_threads[Item](function: Callable[[Item], None], items: Sequence[Item]) -> None:
    """Call `function` on each item. The caller's thread takes the first, and then any that no thread has started."""
    if len(items) < 2 or get_thread_count() == 1:
        for item in items:
            function(item)
        return
    pool = _get_pool(os.getpid(), get_thread_count() - 1)
    futures = [pool.submit(_run_on_one_thread, function, item) for item in items[1:]]
    try:
        _run_on_one_thread(function, items[0])
        for item, future in zip(items[1:], futures, strict=True):
            if future.cancel():
                _run_on_one_thread(function, item)
    except BaseException:
        wait(futures)
        raise
    for future in futures:
        if not future.cancelled():
            future.result()


@contextmanager
def run_in_background[Result](function: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Run `function` concurrently with the block, and yield a function that waits for its result.

    Unlike an item of `run_in_threads`, `function` may use the thread pool. With one thread, it runs when it is awaited.
    """
    if get_thread_count() == 1:
        yield function
        return
    with ThreadPoolExecutor(1, thread_name_prefix="floodfan-background") as executor:
        yield executor.submit(copy_context().run, function).result


def partition_range(count: int) -> list[range]:
    """Return `range(count)` as one contiguous part for each thread."""
    part_count = min(count, get_thread_count())
    return [range(count * index // part_count, count * (index + 1) // part_count) for index in range(part_count)]


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Start no threads within the block, for work that is already one of many parallel jobs."""
    was_limited = getattr(_thread_state, "is_limited", False)
    _thread_state.is_limited = True
    try:
        yield
    finally:
        _thread_state.is_limited = was_limited


def _run_on_one_thread[Item](function: Callable[[Item], None], item: Item) -> None:
    with limit_to_one_thread():  # nested parallel work would deadlock, waiting for the thread that it occupies
        function(item)


@cache
def _get_pool(process_id: int, worker_count: int) -> ThreadPoolExecutor:
    # Keyed on the process, because a forked child inherits a pool but not its threads.
    return ThreadPoolExecutor(worker_count, thread_name_prefix="floodfan")
