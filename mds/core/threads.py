"""Threads for large jobs. Each job starts its own, so none is left to break a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Large enough to hide Python's overhead, small enough to stay in the processor's cache.
CHUNK_BYTES = 4 << 20
# Copies are bound by memory, which a few threads fill.
CPU_THREADS = min(os.cpu_count() or 1, 4)
NETWORK_THREADS = 8
_PATIENCE_SECONDS = 60


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int = CPU_THREADS, *, wait: bool = True
) -> Iterator[R]:
    """`map` on threads, never more than a few items ahead of the consumer.

    Of two or more threads, one is the caller's: it takes on an item when it would otherwise sleep,
    since waking a thread can cost more than the item. With `wait=False`, a dropped iterator does
    not wait for the items that are under way.
    """
    items = iter(items)
    first = deque(islice(items, 2 if threads else 0))
    if len(first) < 2:
        yield from map(function, chain(first, items))
        return
    process, pool = os.getpid(), ThreadPoolExecutor(max(1, threads - 1), "mds")
    jobs: deque[tuple[T, Future[R]]] = deque()

    def result() -> R:
        for place in range(len(jobs) if threads > 1 else 0):
            item, future = jobs[place]
            if jobs[0][1].done():
                break
            if future.cancel():
                jobs[place] = item, _run_now(function, item)
        found = jobs[0][1].result()
        jobs.popleft()
        return found

    try:
        for item in chain((first.popleft() for _ in range(2)), items):
            jobs.append((item, pool.submit(function, item)))
            if len(jobs) > threads + 1:
                yield result()
        while jobs:
            yield result()
    finally:
        if os.getpid() == process:  # A fork does not copy the threads.
            # The collector may run this in any thread, even inside `threading`'s own locks, so it
            # must never join a thread or wait without a bound.
            pool.shutdown(wait=False, cancel_futures=True)
            if wait:
                wait_for([job for _, job in jobs if not job.cancelled()], _PATIENCE_SECONDS)


def _run_now(function: Callable[[T], R], item: T) -> Future[R]:
    future: Future[R] = Future()
    try:
        future.set_result(function(item))
    except Exception as error:
        future.set_exception(error)
    return future


def run_all(
    function: Callable[[T], object], items: Iterable[T], threads: int = CPU_THREADS
) -> None:
    deque(ordered_map(function, items, threads), maxlen=0)
