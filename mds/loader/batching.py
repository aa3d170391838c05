"""From the options of `batches` to a cursor, and from the cursor's rows to data."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

from mds.base.errors import SchemaError
from mds.compat.schedule import Last, Schedule
from mds.loader.cursor import Cursor
from mds.loader.prefetch import prefetched
from mds.loader.strips import by_strips
from mds.ops import row_lengths
from mds.ops.identity import SourceRows
from mds.sampling.orders import to_seed
from mds.sampling.partial_orders import Buckets, WindowShuffle
from mds.sources.base import Access, Source
from mds.sources.compare import schema_digest
from mds.sources.memory import Memory, read_batch
from mds.sources.streaming import total_bytes

T = TypeVar("T")
Shuffle: TypeAlias = bool | Literal["blocks"]

# A quarter of the default cache, since a window also touches part of a block at each end of each
# strip, in every column.
WINDOW_BYTES = 64 << 20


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
        raise SchemaError("ranks must agree on each epoch's order", "give all of them one seed")
    windows = windows_of(source, shuffle, window_bytes)
    buckets = None
    if bucket_by is not None:
        scattered = shuffle and not windows
        window = None if scattered else window_bytes // (batch_size * mean_row_bytes(source))
        buckets = Buckets.fitting(row_lengths.lengths(source, bucket_by), window)
    used_seed = to_seed(seed) if shuffle else None
    schedule = Schedule(
        source.length, batch_size, last, used_seed, windows, buckets, rank, world_size
    )
    return Cursor(
        schedule,
        epochs,
        drawn=bool(shuffle) and seed is None,
        facts={"schema": schema_digest(source.schema), "pad": pad},
        rows=SourceRows(source),
    )


def windows_of(
    source: Source, shuffle: Shuffle, window_bytes: int = WINDOW_BYTES
) -> WindowShuffle | None:
    if shuffle != "blocks":
        return None
    return WindowShuffle.fitting(window_bytes, mean_row_bytes(source))


def mean_row_bytes(source: Source) -> int:
    """The mean size in memory, not in a file, so that equal sets get equal orders."""
    return max(1, total_bytes(source) // max(1, source.length))


def batches(source: Source, pad: bool, wrap: Callable[[Memory], T], cursor: Cursor) -> Iterator[T]:
    """The batches from the cursor's position to the end."""
    schedule, start, stop = cursor.schedule, cursor.position, cursor.stop
    if source.access == Access.MEMORY:
        return (wrap(read_batch(source, rows, pad)) for rows in schedule.batches(start, stop))
    source = by_strips(source, schedule.windows)
    return map(wrap, prefetched(source, schedule.by_epoch(start, stop), pad))
