import threading
from unittest import mock

import pytest

from mds.base.threads import ordered_map


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_results_and_errors_come_in_order_and_no_thread_is_left(threads):
    before = set(threading.enumerate())
    assert list(ordered_map(str, range(50), threads)) == list(map(str, range(50)))
    assert set(threading.enumerate()) <= before
    results = ordered_map(lambda number: 6 // number, [3, 2, 0, 1], threads)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_caller_does_the_work_if_no_thread_starts():
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert list(ordered_map(abs, range(-9, 0), 1)) == list(range(9, 0, -1))


def test_the_collector_may_close_it_inside_the_locks_of_threading():
    """A thread needs these locks to end, so joining one here would never return."""
    results = ordered_map(abs, range(100), 1)
    next(results)
    closed = threading.Event()

    def close():
        with threading._active_limbo_lock:
            results.close()
        closed.set()

    with mock.patch.object(threading.Thread, "join", side_effect=AssertionError("it joined")):
        threading.Thread(target=close, daemon=True).start()
        assert closed.wait(30)


def test_the_collector_may_close_it_in_one_of_its_own_threads():
    is_suspended, closed = threading.Event(), threading.Event()

    def work(number):
        if number == 1 and is_suspended.wait(30):
            results.close()
            closed.set()

    results = ordered_map(work, range(100), 1)
    next(results)
    is_suspended.set()
    assert closed.wait(30)
