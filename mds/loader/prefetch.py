"""Reading batches ahead of the consumer, several in one call."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import groupby, pairwise

import numpy as np

from mds.base.locks import Lock
from mds.base.threads import LARGE_READ_BYTES, ordered_map
from mds.core.dtypes import Ints
from mds.core.rows import in_budgets, offsets_of
from mds.loader.reading import BatchReader, BatchTask
from mds.sources.base import Access, Source
from mds.sources.memory import Memory, read
from mds.sources.streaming import row_bytes

# A prefetch is as many batches as fit this size. From a disk it should stay in the processor's
# cache; from a network it should fill parallel requests, or be a whole window.
_PREFETCH_BYTES = {Access.MAP: 2 << 20, Access.DISK: 2 << 20, Access.NETWORK: 8 << 20}
# The sizes of about these many rows are looked up at once.
_MEASURED_ROWS, _MOST_TASKS = 1 << 16, 4096
_LARGE_BYTES = 30 << 20  # glibc adapts to arrays of up to 32 MiB.


def prefetched(reader: BatchReader, tasks: Iterator[BatchTask]) -> Iterator[Memory]:
    """A plain reader's batches. In a forked child they end early, as it has no thread."""
    source, shapes, in_turn = reader.source, reader.shapes, Lock()

    def read_together(batches: list[Ints]) -> Memory:
        if len(batches) == 1:
            return shapes.plain_batch(source, batches[0])
        return read(source, np.concatenate(batches))

    def fetch(some: list[BatchTask]) -> tuple[list[Ints], Memory | None]:
        batches = [task.rows for task in some]
        with suppress(Exception):
            if not reader.window_bytes or _is_whole_window(some):
                return batches, read_together(batches)
            # The parts of a window share blocks, which two threads would both download.
            in_turn.call(partial(reader.fetch_window, some[0]))
            return batches, in_turn.call(partial(read_together, batches))
        return batches, None

    _keep_freed_buffers()
    # Two threads that decode would often decode the same block, and padding holds Python's lock.
    # Windows share few blocks, so one downloads while the other is checked.
    only_copies = source.access == Access.MAP and not shapes.pads
    threads, process = 2 if only_copies or reader.window_bytes else 1, os.getpid()
    for batches, fetched in ordered_map(fetch, _prefetches(source, tasks), threads, patience=0):
        if fetched is None:
            # Reread each batch alone, so that the error is raised at the batch that causes it.
            yield from (shapes.plain_batch(source, each) for each in batches)
        elif len(batches) == 1:
            yield fetched
        else:
            edges = offsets_of(list(map(len, batches))).tolist()
            yield from (shapes.plain_batch(fetched, range(*ends)) for ends in pairwise(edges))
        if os.getpid() != process:
            return


@cache
def _keep_freed_buffers() -> None:
    """Free one large array, after which glibc reuses smaller ones rather than return them.

    Otherwise each prefetch faults its pages in anew, which nearly doubles the time of an epoch. The
    array is never touched, so it takes no memory. Other allocators are not affected.
    """
    np.empty(_LARGE_BYTES, np.uint8)


def _prefetches(source: Source, tasks: Iterator[BatchTask]) -> Iterator[list[BatchTask]]:
    """The batches, in lists that are each read in one call, and lie in one window."""
    for _, of_window in groupby(tasks, lambda task: id(task.window)):
        while some := _next_tasks(of_window):
            batches = [task.rows for task in some]
            try:
                sizes = row_bytes(source, source.schema.columns, np.concatenate(batches))
            except Exception:  # The batch with the damaged lengths raises it when it is read.
                yield from ([each] for each in some)
                continue
            batch_bytes = np.add.reduceat(sizes, offsets_of(list(map(len, batches)))[:-1])
            budget = LARGE_READ_BYTES if _is_whole_window(some) else 0
            budget = budget if sizes.sum() <= budget else _PREFETCH_BYTES[source.access]
            for chosen in in_budgets(batch_bytes, budget):
                yield some[chosen.start : chosen.stop]


def _is_whole_window(tasks: list[BatchTask]) -> bool:
    window = tasks[0].window
    return window is not None and sum(len(task.rows) for task in tasks) >= len(window)


def _next_tasks(upcoming: Iterator[BatchTask]) -> list[BatchTask]:
    """Many rows' worth; or a whole window, unless that has very many batches."""
    tasks, count = [], 0
    for task in upcoming:
        tasks.append(task)
        count += len(task.rows)
        if count >= _MEASURED_ROWS and (task.window is None or len(tasks) >= _MOST_TASKS):
            break
    return tasks
