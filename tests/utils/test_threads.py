import threading

import pytest

from floodfan.utils.threads import _read_thread_count, get_thread_count, run_in_background, run_in_threads

TIMEOUT_S = 30


def test_caller_takes_items_while_worker_is_busy(set_thread_count):
    set_thread_count(2)
    has_worker_started = threading.Event()
    is_last_item_done = threading.Event()
    threads = {}

    def run_item(item):
        threads[item] = threading.current_thread()
        if item == 0:
            assert has_worker_started.wait(TIMEOUT_S)
        elif item == 1:
            has_worker_started.set()
            assert is_last_item_done.wait(TIMEOUT_S)
        elif item == 3:
            is_last_item_done.set()

    run_in_threads(run_item, range(4))
    assert [threads[item] is threading.current_thread() for item in range(4)] == [True, False, True, True]


@pytest.mark.parametrize("failing_item", range(4))
def test_error_of_any_item_reaches_caller(set_thread_count, failing_item):
    set_thread_count(2)
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda item: 1 / (item - failing_item), range(4))


def test_background_function_overlaps_block_and_may_use_threads(set_thread_count):
    set_thread_count(2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_S)

    def count_threads():
        barrier.wait()
        return get_thread_count()

    with run_in_background(count_threads) as wait_for_result:
        barrier.wait()
        assert wait_for_result() == 2


def test_background_function_runs_in_caller_with_one_thread(set_thread_count):
    set_thread_count(1)
    with run_in_background(threading.current_thread) as wait_for_result:
        assert wait_for_result() is threading.current_thread()


@pytest.mark.parametrize("thread_count", [1, 2])
def test_error_of_background_function_reaches_caller(set_thread_count, thread_count):
    set_thread_count(thread_count)
    with run_in_background(lambda: 1 / 0) as wait_for_result, pytest.raises(ZeroDivisionError):
        wait_for_result()


@pytest.mark.parametrize(("text", "expected"), [("3", 3), (" 1 ", 1), ("", 7), ("0", 7), ("all", 7)])
def test_thread_count_is_read_from_environment_or_processor(monkeypatch, text, expected):
    monkeypatch.setenv("NUMBA_NUM_THREADS", text)
    monkeypatch.setattr("os.process_cpu_count", lambda: 7)
    assert _read_thread_count() == expected
