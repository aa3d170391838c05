"""From the options of `batches` to a cursor, and from the cursor's rows to data."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeVar

from mds.core.compare import schema_digest
from mds.core.dtypes import Ints
from mds.core.errors import SchemaError
from mds.core.rows import as_array, in_steps
from mds.core.source import Access, Memory, Source, chunks, read, read_padded, total_bytes
from mds.core.threads import ordered_map
from mds.dataset import criteria
from mds.sampling.cursor import Cursor
from mds.sampling.epochs import Blocks, Buckets, Last, Plan
from mds.sampling.orders import to_seed

T = TypeVar("T")
Shuffle: TypeAlias = bool | Literal["blocks"]

# A quarter of the default cache: runs start and end within blocks, and in every column.
WINDOW_BYTES = 64 << 20
# A parcel is as many batches as fit this size, read in one call and handed over together. From a
# disk it should stay in the processor's cache; from a network it should fill parallel requests.
_PARCEL_BYTES = {Access.MAP: 2 << 20, Access.DISK: 2 << 20, Access.NETWORK: 8 << 20}
_PARCEL_ROWS = 1 << 16


def cursor(
    source: Source,
    batch_size: int,
    *,
    shuffle: Shuffle,
    seed: int | None,
    epochs: int | None,
    last: Last,
    pad: bool,
    bucket_by: Any,
    rank: int,
    world_size: int,
    window_bytes: int,
) -> Cursor:
    """Check the options of `batches`, and stand before the first batch."""
    if rank >= world_size:
        raise SchemaError(f"rank must be below world_size={world_size}, found {rank}")
    if shuffle and seed is None and world_size > 1:
        raise SchemaError("ranks must agree on each epoch's order; give all of them one seed")
    blocks = Blocks.fitting(window_bytes, _row_bytes(source)) if shuffle == "blocks" else None
    buckets = None
    if bucket_by is not None:
        scattered = shuffle and not blocks
        window = None if scattered else window_bytes // (batch_size * _row_bytes(source))
        buckets = Buckets.fitting(criteria.lengths(source, bucket_by), window)
    used_seed = to_seed(seed) if shuffle else None
    plan = Plan(source.length, batch_size, last, used_seed, blocks, buckets, rank, world_size)
    return Cursor(
        plan,
        epochs,
        drawn=bool(shuffle) and seed is None,
        facts={"schema": schema_digest(source.schema), "pad": pad},
    )


def _row_bytes(source: Source) -> int:
    """The mean size in memory, not in a file, so that equal sets get equal orders."""
    return max(1, total_bytes(source) // max(1, source.length))


def batches(
    source: Source, pad: bool, wrap: Callable[[Memory], T], plan: Plan, start: int, stop: int | None
) -> Iterator[T]:
    """The batches from `start` to `stop`. In a forked child they end early, to be begun anew."""
    pad = pad and any(field.depth for field in source.schema.fields)
    finish = read_padded if pad else read
    if source.access == Access.MEMORY:
        for rows in plan.stretches(start, stop):
            yield wrap(finish(source, rows))
        return
    size, process = plan.batch_size, os.getpid()

    def fetch(rows: Ints) -> tuple[Ints, Memory | None]:
        with suppress(Exception):  # Read again batch by batch, it comes from the batch at fault.
            # Padding depends on the batch, so a parcel of several is padded as it is cut.
            return rows, finish(source, rows) if len(rows) <= size else read(source, rows)
        return rows, None

    # Two threads that decode would often decode the same block.
    threads = 2 if source.access == Access.MAP else 1
    for rows, parcel in ordered_map(
        fetch, _parcels(source, plan, start, stop), threads, patience=0
    ):
        if parcel is None:
            yield from (wrap(finish(source, some)) for some in in_steps(rows, size))
        elif len(rows) <= size:
            yield wrap(parcel)
        else:
            yield from (wrap(finish(parcel, some)) for some in in_steps(range(len(rows)), size))
        if os.getpid() != process:
            return  # A fork does not copy the thread.


def _parcels(source: Source, plan: Plan, start: int, stop: int | None) -> Iterator[Ints]:
    size = plan.batch_size
    for stretch in plan.stretches(start, stop, max(1, _PARCEL_ROWS // size)):
        done = 0
        with suppress(Exception):  # If the rows' sizes cannot be read, neither can some batch.
            for rows in _in_parcels(source, stretch, size):
                yield rows
                done += len(rows)
        yield from (as_array(some) for some in in_steps(stretch[done:], size))


def _in_parcels(source: Source, rows: Ints, size: int) -> Iterator[Ints]:
    """Cut rows at the last edge of a batch before each parcel's worth of bytes."""
    start = reach = 0
    for chunk in chunks(source, source.schema.columns, rows, _PARCEL_BYTES[source.access]):
        reach += len(chunk)
        stop = reach if reach == len(rows) else reach - reach % size
        if stop > start:
            yield rows[start:stop]
            start = stop
