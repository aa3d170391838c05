"""Threads for large jobs. Each job starts its own, so none is left to break a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Large enough to hide Python's overhead, small enough to stay in the processor's cache.
CHUNK_BYTES = 4 << 20
# Copies are bound by memory, which a few threads fill.
CPU_THREADS = min(os.cpu_count() or 1, 6)
NETWORK_THREADS = 8


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int = CPU_THREADS
) -> Iterator[R]:
    """`map` on threads, never more than a few items ahead of the consumer."""
    items = iter(items)
    first = list(islice(items, 2))
    if threads < 1 or len(first) < 2:
        yield from map(function, chain(first, items))
        return
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads, "mds") as pool:
        running.extend(pool.submit(function, item) for item in first)
        del first
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def run_all(
    function: Callable[[T], object], items: Iterable[T], threads: int = CPU_THREADS
) -> None:
    deque(ordered_map(function, items, threads), maxlen=0)
