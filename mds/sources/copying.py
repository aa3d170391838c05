"""Copying the rows of one or more sources into new arrays, on threads if they are large."""

from collections.abc import Collection, Iterable
from typing import TypeAlias

import numpy as np

from mds.base.progress import Meter
from mds.base.threads import (
    CPU_THREADS,
    LARGE_READ_BYTES,
    NETWORK_THREADS,
    PORTION_BYTES,
    ordered_map,
)
from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, in_steps
from mds.core.schema import Column, Key
from mds.sources.base import Access, Source, SubRead, Table
from mds.sources.memory import Memory
from mds.sources.streaming import portions, total_bytes

Unnested: TypeAlias = tuple[list[Ints], Array]
"""Ragged rows as their offsets at each level, and their items."""

# Below this many bytes, handing a sub-read to a thread costs more than copying it.
_WORTH_A_THREAD = 256 << 10


def materialize(source: Source, meter: Meter | None = None) -> Memory:
    """The whole source in memory of its own. The meter advances by bytes."""
    rows, keys = range(source.length), source.schema.columns
    # Read scattered rows in one call: in portions, each block would be decoded many times.
    if source.access != Access.MEMORY and (meter is None or source.is_scattered()):
        table = source.take(rows, keys)
    else:
        table = copy_rows(source, source.sub_reads(rows), rows, keys, meter)
    return Memory(source.schema, source.length, table, source.checkouts)


def materialize_rows(source: Source, meter: Meter) -> Memory:
    """As `materialize`, for a meter that counts rows."""
    by_bytes = meter.stage(source.length, total_bytes(source)) if meter.progress else None
    return materialize(source, by_bytes)


def copy_rows(
    source: Source, reads: list[SubRead], rows: Rows, keys: Collection[Key], meter: Meter | None
) -> Table:
    """As `source.take`, given `source.sub_reads(rows)`, and always into new arrays."""
    meter, columns = meter or Meter(), source.schema.columns
    table = copy_dense(source, reads, [key for key in keys if not columns[key].depth], meter)
    for key in keys:
        if columns[key].depth:
            table[key] = _copy_ragged(source, reads, rows, key, meter)
    return table


def copy_dense(source: Source, reads: list[SubRead], keys: list[Key], meter: Meter) -> Table:
    columns, count = source.schema.columns, sum(len(read.rows) for read in reads)
    table = {key: np.empty((count, *columns[key].shape), columns[key].dtype) for key in keys}
    row_bytes = sum(columns[key].item_bytes for key in keys)
    if not row_bytes:
        return table

    def fill(read: SubRead) -> int:
        read.source.take_into(read.rows, table, read.positions)
        return len(read.rows) * row_bytes

    step = max(1, PORTION_BYTES // row_bytes)
    if source.access == Access.NETWORK and reads and not isinstance(reads[0].rows, range):
        # Portions of scattered rows share blocks, which threads would download at the same time.
        step = max(step, LARGE_READ_BYTES // row_bytes)
    small_reads = (
        SubRead(owner, *portion)
        for owner, rows, positions in reads
        for portion in zip(in_steps(rows, step), in_steps(positions, step), strict=True)
    )
    for size in ordered_map(fill, small_reads, _threads(source, count * row_bytes, len(reads))):
        meter.advance(size)
    return table


def _threads(source: Source, size: int, read_count: int) -> int:
    if source.access == Access.NETWORK:
        return NETWORK_THREADS
    return CPU_THREADS if size > max(2 * PORTION_BYTES, read_count * _WORTH_A_THREAD) else 0


def _copy_ragged(
    source: Source, reads: list[SubRead], rows: Rows, key: Key, meter: Meter
) -> Ragged:
    column, threads = source.schema.columns[key], _threads(source, 0, len(reads))

    def take(request: tuple[Source, Rows]) -> Unnested:
        owner, own = request
        return ragged.unnest(owner.take(own, [key])[key])

    if isinstance(rows, range) and source.access != Access.MEMORY:
        # Allocate the result first and fill it in portions, so that no set is in memory twice.
        small = ((owner, some) for owner, own, _ in reads for some in portions(owner, [key], own))
        sizes = source.sizes(rows, key)
        return _concatenate(ordered_map(take, small, threads), sizes, column, meter)
    results = list(ordered_map(take, (read[:2] for read in reads), threads))
    return join_ragged(results, reads, column, meter)


def join_ragged(
    results: list[Unnested], reads: list[SubRead], column: Column, meter: Meter
) -> Ragged:
    """The result of a read, from those of its sub-reads."""
    sizes = [sum(len(read.rows) for read in reads)] + [
        sum(int(levels[level][-1]) for levels, _ in results) for level in range(column.depth)
    ]
    joined = _concatenate(results, sizes, column, meter)
    if len(reads) < 2 or isinstance(reads[0].positions, range):
        return joined
    reordered: Ragged = ragged.take(joined, order_of(reads))
    return reordered


def order_of(reads: list[SubRead]) -> Ints:
    """For each position of a read, where its row is once the sub-reads are laid end to end."""
    return np.argsort(np.concatenate([read.positions for read in reads]))


def _concatenate(
    results: Iterable[Unnested], sizes: list[int], column: Column, meter: Meter
) -> Ragged:
    out = np.empty((sizes[-1], *column.shape), column.dtype)
    joined = [np.zeros(size + 1, np.int64) for size in sizes[:-1]]
    filled = [0] * len(sizes)
    for levels, items in results:
        for level, offsets in enumerate(levels):
            start = filled[level]
            np.add(offsets, filled[level + 1], out=joined[level][start : start + len(offsets)])
            filled[level] += len(offsets) - 1
        out[filled[-1] : filled[-1] + len(items)] = items
        filled[-1] += len(items)
        meter.advance(items.nbytes)
    result: Ragged = ragged.nest(joined, out)
    return result
