"""Threads for large jobs. Each job starts its own, so none is left to break a fork.

`ThreadPoolExecutor` is not used: it refuses work once the main thread has returned, and Ctrl-C can
leave its locks held. A `SimpleQueue` has neither fault.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from queue import Empty, SimpleQueue
from threading import Thread, get_ident
from typing import Generic, TypeVar

# fsspec imports this module, and Python refuses to import it for the first time at shutdown.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")
R = TypeVar("R")

# Large enough to hide Python's overhead, small enough to stay in the processor's cache.
PORTION_BYTES = 4 << 20
# A usual window of `shuffle="blocks"` fits, with the edges of its strips, and so is a single read.
LARGE_READ_BYTES = 96 << 20
# Copies are bound by memory, which a few threads fill.
CPU_THREADS = min(os.cpu_count() or 1, 4)
NETWORK_THREADS = 8

_PATIENCE_SECONDS = 60


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int = CPU_THREADS,
    *,
    patience: float | None = _PATIENCE_SECONDS,
) -> Generator[R, None, None]:
    """`map` on threads, never more than a few items ahead of the consumer.

    Of two or more threads, one is the caller's: it takes on an item when it would otherwise sleep,
    since waking a thread can cost more than the item. It does all the work if no thread starts.

    Args:
        patience: The seconds to wait for each item that is under way when the iterator fails or
            is dropped. Pass `None`, for no bound, only if you close the iterator yourself.
    """
    items = iter(items)
    first = deque(islice(items, 2 if threads else 0))
    if len(first) < 2 or sys.is_finalizing():
        yield from map(function, chain(first, items))
        return
    pool = _Pool[R](max(1, threads - 1), caller_helps=threads > 1)
    try:
        for item in chain((first.popleft() for _ in range(2)), items):
            pool.submit(partial(function, item))
            if len(pool.calls) > threads + 1:
                yield pool.next_result()
        while pool.calls:
            yield pool.next_result()
        pool.join()
    except BaseException:
        pool.abandon(patience)
        raise


def chain_ahead(streams: Iterable[Iterator[T]], ahead: int) -> Iterator[T]:
    """`chain`, with the current stream and the next each read `ahead` items early on a thread.

    No item may be None.
    """
    started: deque[tuple[_Pool[T | None], Callable[[], T | None]]] = deque()

    def finish_oldest() -> Iterator[T]:
        pool, take = started[0]
        while (item := pool.next_result()) is not None:
            pool.submit(take)
            yield item
        pool.join()
        started.popleft()

    try:
        for stream in streams:
            pool, take = _Pool[T | None](1, caller_helps=False), partial(next, stream, None)
            started.append((pool, take))
            for _ in range(ahead):
                pool.submit(take)
            if len(started) > 1:
                yield from finish_oldest()
        if started:
            yield from finish_oldest()
    except BaseException:
        for pool, _ in started:
            pool.abandon(_PATIENCE_SECONDS)
        raise


def run_all(
    function: Callable[[T], object], items: Iterable[T], threads: int = CPU_THREADS
) -> None:
    deque(ordered_map(function, items, threads), maxlen=0)


class _Call(Generic[R]):
    """A call that is made by the first thread to claim it."""

    def __init__(self, function: Callable[[], R]) -> None:
        self._function = function
        self._claims: dict[str, int] = {}
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._error: BaseException | None = None
        self.is_done = False

    def claim(self) -> bool:
        """Whether the call belongs to this thread. `setdefault` is atomic, so one thread wins."""
        return self._claims.setdefault("owner", get_ident()) == get_ident()

    def make(self, kept_errors: type[BaseException]) -> None:
        if not self.is_done and self.claim():
            try:
                self._value = self._function()
            except kept_errors as error:
                self._error = error
            del self._function
            self.is_done = True
            self._finished.put(None)

    def wait(self, seconds: float | None) -> None:
        if not self.is_done:
            with suppress(Empty):
                self._finished.get(timeout=seconds)

    def result(self) -> R:
        self.wait(None)
        if self._error is not None:
            raise self._error
        return self._value


class _Pool(Generic[R]):
    def __init__(self, size: int, caller_helps: bool) -> None:
        self._size, self._caller_helps, self._process = size, caller_helps, os.getpid()
        self._threads: list[Thread] = []
        self._queue: SimpleQueue[_Call[R] | None] = SimpleQueue()
        self.calls: deque[_Call[R]] = deque()

    def submit(self, function: Callable[[], R]) -> None:
        self.calls.append(call := _Call(function))
        if len(self._threads) < self._size:
            # A daemon, or an iterator that is never finished would keep the process alive.
            thread = Thread(target=_serve, args=(self._queue,), name="mds", daemon=True)
            with suppress(RuntimeError):  # Python 3.12 starts no thread at shutdown.
                thread.start()
                self._threads.append(thread)
        if self._threads:
            self._queue.put(call)

    def next_result(self) -> R:
        oldest = self.calls[0]
        for call in self.calls if self._caller_helps or not self._threads else ():
            if oldest.is_done:
                break
            call.make(Exception)
        result = oldest.result()
        self.calls.popleft()
        return result

    def join(self) -> None:
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def abandon(self, patience: float | None) -> None:
        """Cancel the calls that have not begun, and wait for the others.

        The garbage collector may run this in any thread, even inside `threading`'s own locks, so
        it must never join a thread.
        """
        self._queue.put(None)
        under_way = [call for call in self.calls if not call.claim()]
        if os.getpid() == self._process and not sys.is_finalizing():  # Else the threads are gone.
            for call in under_way:
                call.wait(patience)


def _serve(queue: SimpleQueue[_Call[R] | None]) -> None:
    while call := queue.get():
        call.make(BaseException)
        del call  # Or an idle thread would keep its last result in memory.
    queue.put(None)  # Pass the signal to stop on to the next thread.
