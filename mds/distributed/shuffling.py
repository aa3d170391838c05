"""A uniform shuffle of a set that fits in no memory, in two passes.

Row `i` gets number `i` of the seed's random stream as its sort key, and the result is the rows in
order of key. So the result depends on neither the memory nor the workers.

The first pass, `_scatter`, reads the set a partition at a time, and writes each partition to a
spill file, grouped into buckets by the keys' leading bits. The second, `_gather`, reads a few
buckets from every spill, sorts them, and writes shards.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from mds.base.errors import LimitError
from mds.base.progress import Meter
from mds.base.threads import ordered_map
from mds.core.display import format_bytes
from mds.core.dtypes import Array, Bytes, Ints
from mds.core.rows import in_budgets, offsets_of
from mds.core.schema import Schema
from mds.distributed.sizing import SizedRange, combined, measure
from mds.distributed.spills import KeyedRows, join_records, read_records, write_spill
from mds.distributed.workers import Runner
from mds.sources.base import Access, Source
from mds.sources.memory import read
from mds.sources.selection import Selection, excerpt
from mds.sources.streaming import total_bytes
from mds.storage.shards.job import ShardJob
from mds.storage.shards.manifest import Shard

# A partition is what a worker holds at once. The rest of its memory is for copies and buffers.
_PARTITIONS_PER_MEMORY = 3
# Besides its bytes, a row in a partition costs its key, its bucket and its place in the order.
_ROW_OVERHEAD = 32
# A bucket on the edge between two tasks is read by both, so buckets must be small.
_BUCKETS_PER_PARTITION = 8
# Large buffers are slow, since the allocator takes each one fresh from the system. So buckets and
# reads are only as large as it takes to hide the fixed cost of a record or a request.
_SMALL_BUCKET, _AMPLE_RECORD = 8 << 20, 512 << 10
_AMPLE_READ = {Access.DISK: 1 << 20, Access.NETWORK: 64 << 20}
# To keep workers busy a set is cut into this many partitions, unless they would be small.
_WANTED_PARTITIONS, _SMALL_PARTITION = 8, 32 << 20
# The second pass reads a little of every spill at a time, so more partitions mean smaller reads.
# With more than a few partitions, the memory must allow reads of `_LEAST_READ`.
_FEW_PARTITIONS, _LEAST_READ = 256, 16 << 10


def sort_keys(seed: int, rows: range) -> Array:
    """The rows' random keys. NumPy never changes this stream, and it can start at any row."""
    return np.random.PCG64(seed).advance(rows.start).random_raw(len(rows))


def sort_order(keys: Array, seed: int) -> Ints:
    """The rows in order of key. Ties are shuffled too, or they would keep the input's order."""
    order = np.argsort(keys)
    ordered = keys[order]
    for key in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
        tied = order[ordered.searchsorted(key) : ordered.searchsorted(key, "right")]
        tied.sort()
        np.random.RandomState([seed, *divmod(int(key), 1 << 32)]).shuffle(tied)
    return order


def write_shuffled(
    source: Source,
    edges: list[int],
    seed: int,
    memory: int,
    job: ShardJob,
    runner: Runner,
    meter: Meter,
) -> list[Shard]:
    """Write shard `i` with the shuffled rows from `edges[i]` to `edges[i + 1]`."""
    partitions = _plan_partitions(source, memory, runner)
    buckets = _count_buckets(partitions)
    scatters = (
        partial(_scatter, job, number, excerpt(source, each.rows), each.rows, seed, buckets)
        for number, each in enumerate(partitions)
    )
    spill_sizes = np.zeros(len(partitions), np.int64)
    rows, sizes = np.zeros((2, buckets), np.int64)
    with runner(scatters) as results:
        for number, spilled in enumerate(results):
            spill_sizes[number] = spilled.sizes.sum()
            rows += spilled.rows
            sizes += spilled.sizes
            meter.advance(len(partitions[number].rows))

    spills, starts = _Spills(job, source.schema, seed, spill_sizes), offsets_of(rows)
    # Up to half of the memory, so that a partition and the buckets on its edges are read at once.
    read_bytes = min(memory // 2, len(partitions) * _AMPLE_READ[job.folder.access])
    shards_per_task = max(1, (len(edges) - 1) // len(partitions))
    gathers = (
        _plan_gather(
            spills, first, edges[first : first + shards_per_task + 1], starts, sizes, read_bytes
        )
        for first in range(0, len(edges) - 1, shards_per_task)
    )
    shards: list[Shard] = []
    with runner(gathers) as written:
        for shard in chain.from_iterable(written):
            shards.append(shard)
            meter.advance(shard.rows)
    return shards


def _plan_partitions(source: Source, memory: int, runner: Runner) -> list[SizedRange]:
    most = max(1, memory // _PARTITIONS_PER_MEMORY)
    # Measuring ragged rows is slow, so first refuse a budget too small for the dense fields alone.
    dense = sum(column.item_bytes for column in source.schema.columns.values() if not column.depth)
    _check_memory(source.length * max(dense, _ROW_OVERHEAD), memory)
    # Measure small ranges, so that partitions come out nearly full however the inputs are cut.
    small = max(1, most // _BUCKETS_PER_PARTITION)
    ranges = measure(source, small, runner, max(1, small // _ROW_OVERHEAD))
    total = max(sum(each.size for each in ranges), source.length * _ROW_OVERHEAD)
    _check_memory(total, memory)
    size = min(most, max(total // _WANTED_PARTITIONS, _SMALL_PARTITION))
    return combined(ranges, size, size // _ROW_OVERHEAD)


def _count_buckets(partitions: list[SizedRange]) -> int:
    total = sum(each.size for each in partitions)
    small = min(total // _SMALL_BUCKET, total // len(partitions) // _AMPLE_RECORD)
    return max(small, len(partitions) * _BUCKETS_PER_PARTITION)


def _check_memory(total: int, memory: int) -> None:
    needed = _PARTITIONS_PER_MEMORY * min(total // _FEW_PARTITIONS, math.isqrt(total * _LEAST_READ))
    if memory < needed:
        raise LimitError(
            f"{memory:,} bytes are too little to shuffle {format_bytes(total)} in two passes",
            f"give memory= at least {needed:,} bytes; near that it is slow, so give all you can",
        )


class _Spilled(NamedTuple):
    """The rows and bytes of each bucket in one spill."""

    rows: Array
    sizes: Array


def _scatter(
    job: ShardJob, number: int, source: Source, rows: range, seed: int, buckets: int
) -> _Spilled:
    partition, keys = read(source, range(source.length)), sort_keys(seed, rows)
    # The narrowest dtype, since NumPy has a fast radix sort for it.
    bucket_of = ((keys >> 32) * buckets >> 32).astype(np.min_scalar_type(buckets))
    counts = np.bincount(bucket_of, minlength=buckets)
    order = np.argsort(bucket_of, kind="stable")
    groups = (order[a:b] for a, b in pairwise(offsets_of(counts).tolist()))
    records = (KeyedRows(keys[group], read(partition, group)) for group in groups)
    offsets = write_spill(job.spill(number), records, total_bytes(partition))
    return _Spilled(_in_smallest_dtype(counts), _in_smallest_dtype(np.diff(offsets)))


def _in_smallest_dtype(counts: Ints) -> Array:
    """Thousands of results may wait behind a slow task, so each should take little memory."""
    return counts.astype(np.min_scalar_type(-int(counts.max()) - 1))


@dataclass(frozen=True)
class _Spills:
    job: ShardJob
    schema: Schema
    seed: int
    offsets_at: Ints
    """For each spill, where its records end and their offsets start."""

    def sorted_buckets(self, buckets: range) -> Iterator[Source]:
        def fetch(number: int) -> list[Bytes]:
            return read_records(self.job.spill(number), int(self.offsets_at[number]), buckets)

        threads = self.job.folder.request_threads
        for records in zip(*ordered_map(fetch, range(len(self.offsets_at)), threads), strict=True):
            keys, rows = join_records(records, self.schema)
            yield Selection(rows, sort_order(keys, self.seed))


def _plan_gather(
    spills: _Spills, first_shard: int, edges: list[int], starts: Ints, sizes: Ints, read_bytes: int
) -> partial[list[Shard]]:
    """The task that writes these shards. `starts` has the first row of each bucket."""
    low = int(starts.searchsorted(edges[0], "right")) - 1
    high = int(starts.searchsorted(edges[-1], "left"))
    reads = [range(low + r.start, low + r.stop) for r in in_budgets(sizes[low:high], read_bytes)]
    skipped = edges[0] - int(starts[low])
    return partial(_gather, spills, reads, skipped, first_shard, np.diff(edges).tolist())


def _gather(
    spills: _Spills, reads: list[range], skipped: int, first_shard: int, lengths: list[int]
) -> list[Shard]:
    """`reads` has the buckets that are read together, and `lengths` the rows of each shard."""
    queue = _RowQueue(bucket for buckets in reads for bucket in spills.sorted_buckets(buckets))
    deque(queue.take(skipped), maxlen=0)  # These rows belong to the shard before.
    return [
        spills.job.write_shard(number, spills.schema, queue.take(length))
        for number, length in enumerate(lengths, first_shard)
    ]


class _RowQueue:
    """Hands out the rows of consecutive sources, any number at a time."""

    def __init__(self, sources: Iterator[Source]) -> None:
        self._sources = sources
        self._rest: Source | None = None

    def take(self, count: int) -> Iterator[Source]:
        while count:
            source = self._rest or next(self._sources)
            used = min(count, source.length)
            self._rest = (
                Selection(source, range(used, source.length)) if used < source.length else None
            )
            count -= used
            yield Selection(source, range(used))
