"""Copying the rows of one or more sources into new arrays, on threads if they are large."""

from collections.abc import Collection, Iterable

import numpy as np

from mds.base.progress import Meter
from mds.base.threads import CPU_THREADS, NETWORK_THREADS, PORTION_BYTES, ordered_map
from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, in_steps
from mds.core.schema import Column, Key
from mds.sources.base import Access, Share, Source, Table
from mds.sources.memory import Memory
from mds.sources.streaming import portions, total_bytes

# Below this, handing a piece to a thread costs more than copying it.
_WORTH_A_THREAD = 256 << 10


def materialize(source: Source, meter: Meter | None = None) -> Memory:
    """The whole source in memory of its own. The meter advances by bytes."""
    rows, keys = range(source.length), source.schema.columns
    # In portions, scattered rows would decode the same blocks again and again.
    if source.access != Access.MEMORY and (meter is None or source.is_scattered()):
        table = source.take(rows, keys)
    else:
        table = copy_shares(source, source.shares(rows), rows, keys, meter)
    return Memory(source.schema, source.length, table)


def materialize_rows(source: Source, meter: Meter) -> Memory:
    """As `materialize`, for a meter that counts rows."""
    by_bytes = meter.stage(source.length, total_bytes(source)) if meter.progress else None
    return materialize(source, by_bytes)


def copy_shares(
    source: Source, shares: list[Share], rows: Rows, keys: Collection[Key], meter: Meter | None
) -> Table:
    """As `source.take`, given `source.shares(rows)`, and always into new arrays."""
    meter, columns = meter or Meter(), source.schema.columns
    table = copy_dense(source, shares, [key for key in keys if not columns[key].depth], meter)
    for key in keys:
        if columns[key].depth:
            table[key] = _copy_ragged(source, shares, rows, key, meter)
    return table


def copy_dense(source: Source, shares: list[Share], keys: list[Key], meter: Meter) -> Table:
    columns, count = source.schema.columns, sum(len(share.rows) for share in shares)
    table = {key: np.empty((count, *columns[key].shape), columns[key].dtype) for key in keys}
    row_bytes = sum(columns[key].item_bytes for key in keys)
    if not row_bytes:
        return table

    def fill(share: Share) -> int:
        share.source.take_into(share.rows, table, share.positions)
        return len(share.rows) * row_bytes

    step = max(1, PORTION_BYTES // row_bytes)
    pieces = (
        Share(owner, *piece)
        for owner, rows, positions in shares
        for piece in zip(in_steps(rows, step), in_steps(positions, step), strict=True)
    )
    for size in ordered_map(fill, pieces, _threads(source, count * row_bytes, len(shares))):
        meter.advance(size)
    return table


def _threads(source: Source, size: int, pieces: int) -> int:
    if source.access == Access.NETWORK:
        return NETWORK_THREADS
    return CPU_THREADS if size > max(2 * PORTION_BYTES, pieces * _WORTH_A_THREAD) else 0


def _copy_ragged(source: Source, shares: list[Share], rows: Rows, key: Key, meter: Meter) -> Ragged:
    column, threads = source.schema.columns[key], _threads(source, 0, len(shares))

    def read(share: tuple[Source, Rows]) -> tuple[list[Ints], Array]:
        owner, own = share
        return ragged.unnest(owner.take(own, [key])[key])

    if isinstance(rows, range) and source.access != Access.MEMORY:
        # With the sizes known first, a whole set is never in memory twice.
        small = ((owner, some) for owner, own, _ in shares for some in portions(owner, [key], own))
        sizes = source.sizes(rows, key)
        return _concatenate(ordered_map(read, small, threads), sizes, column, meter)
    pieces = list(ordered_map(read, (share[:2] for share in shares), threads))
    return join_ragged(pieces, shares, column, meter)


def join_ragged(
    pieces: list[tuple[list[Ints], Array]], shares: list[Share], column: Column, meter: Meter
) -> Ragged:
    """The result of a read, from the unnested rows that each share gave."""
    sizes = [sum(len(share.rows) for share in shares)] + [
        sum(int(levels[level][-1]) for levels, _ in pieces) for level in range(column.depth)
    ]
    joined = _concatenate(pieces, sizes, column, meter)
    if len(shares) < 2 or isinstance(shares[0].positions, range):
        return joined
    reordered: Ragged = ragged.take(joined, order_of(shares))
    return reordered


def order_of(shares: list[Share]) -> Ints:
    """For each position of a read, where its row is once the shares are laid end to end."""
    return np.argsort(np.concatenate([share.positions for share in shares]))


def _concatenate(
    pieces: Iterable[tuple[list[Ints], Array]], sizes: list[int], column: Column, meter: Meter
) -> Ragged:
    out = np.empty((sizes[-1], *column.shape), column.dtype)
    joined = [np.zeros(size + 1, np.int64) for size in sizes[:-1]]
    filled = [0] * len(sizes)
    for levels, items in pieces:
        for level, offsets in enumerate(levels):
            start = filled[level]
            np.add(offsets, filled[level + 1], out=joined[level][start : start + len(offsets)])
            filled[level] += len(offsets) - 1
        out[filled[-1] : filled[-1] + len(items)] = items
        filled[-1] += len(items)
        meter.advance(items.nbytes)
    result: Ragged = ragged.nest(joined, out)
    return result
