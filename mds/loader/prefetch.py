"""Reading batches ahead of the consumer, several in one call."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise

import numpy as np

from mds.base.threads import ordered_map
from mds.core.dtypes import Ints
from mds.core.rows import in_budgets, offsets_of
from mds.sources.base import Access, Source
from mds.sources.memory import Memory, read, read_batch
from mds.sources.streaming import row_bytes

# A prefetch is as many batches as fit this size. From a disk it should stay in the processor's
# cache; from a network it should fill parallel requests.
_PREFETCH_BYTES = {Access.MAP: 2 << 20, Access.DISK: 2 << 20, Access.NETWORK: 8 << 20}
# The sizes of about these many rows are looked up at once.
_MEASURED_ROWS = 1 << 16
_LARGE_BYTES = 30 << 20  # glibc adapts to arrays of up to 32 MiB.


def prefetched(source: Source, rows: Iterator[Ints], pad: bool) -> Iterator[Memory]:
    """The batches with these rows. In a forked child they end early, as it has no thread."""

    def fetch(batches: list[Ints]) -> tuple[list[Ints], Memory | None]:
        with suppress(Exception):
            if len(batches) == 1:
                return batches, read_batch(source, batches[0], pad)
            return batches, read(source, np.concatenate(batches))
        return batches, None

    _keep_freed_buffers()
    # Two threads that decode would often decode the same block, and padding holds Python's lock.
    only_copies = source.access == Access.MAP and not (pad and source.schema.ragged_fields)
    threads, process = 2 if only_copies else 1, os.getpid()
    for batches, fetched in ordered_map(fetch, _prefetches(source, rows), threads, patience=0):
        if fetched is None:
            # Reread each batch alone, so that the error is raised at the batch that causes it.
            yield from (read_batch(source, each, pad) for each in batches)
        elif len(batches) == 1:
            yield fetched
        else:
            edges = offsets_of(list(map(len, batches))).tolist()
            yield from (read_batch(fetched, range(*ends), pad) for ends in pairwise(edges))
        if os.getpid() != process:
            return


@cache
def _keep_freed_buffers() -> None:
    """Free one large array, after which glibc reuses smaller ones rather than return them.

    Otherwise each prefetch faults its pages in anew, which nearly doubles the time of an epoch. The
    array is never touched, so it takes no memory. Other allocators are not affected.
    """
    np.empty(_LARGE_BYTES, np.uint8)


def _prefetches(source: Source, rows: Iterator[Ints]) -> Iterator[list[Ints]]:
    """The batches, in lists that are each read in one call."""
    while batches := _next_batches(rows):
        try:
            sizes = row_bytes(source, source.schema.columns, np.concatenate(batches))
        except Exception:  # The batch with the damaged lengths raises this again when it is read.
            yield from ([each] for each in batches)
            continue
        batch_bytes = np.add.reduceat(sizes, offsets_of(list(map(len, batches)))[:-1])
        for some in in_budgets(batch_bytes, _PREFETCH_BYTES[source.access]):
            yield batches[some.start : some.stop]


def _next_batches(upcoming: Iterator[Ints]) -> list[Ints]:
    batches, count = [], 0
    while count < _MEASURED_ROWS and (rows := next(upcoming, None)) is not None:
        batches.append(rows)
        count += len(rows)
    return batches
