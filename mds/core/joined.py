"""Several sources end to end, read under their merged schema."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mds.core import plain, ragged
from mds.core.conform import Conversion
from mds.core.dtypes import Array, Ints
from mds.core.errors import concerning
from mds.core.field import TimeAxis
from mds.core.progress import Meter
from mds.core.ragged import Ragged
from mds.core.resolve import UnitedAttrs, resolve
from mds.core.rows import Rows, as_index, in_steps, offsets_of
from mds.core.schema import Key, Schema
from mds.core.source import Access, Chosen, Memory, Source, Table, chunks
from mds.core.threads import CHUNK_BYTES, CPU_THREADS, NETWORK_THREADS, ordered_map

# Below this, handing a piece to a thread costs more than copying it.
_WORTH_A_THREAD = 256 << 10


def join(
    sources: Sequence[Source],
    *,
    fields: Collection[str] | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
) -> Joined:
    """Resolve the schema of a merge. No data moves."""
    filled = [(number, source) for number, source in enumerate(sources) if source.length]
    filled = filled or [(0, sources[0] if sources else Memory(Schema(), 0, {}))]
    inputs: dict[Schema, str] = {}
    seen: set[int] = set()
    for number, source in filled:
        # Slices of one set share a schema, which is slow to hash if it has many classes.
        if id(source.schema) not in seen:
            seen.add(id(source.schema))
            name = source.name or f"input {number}"
            with concerning(name), concerning("fields"):
                schema = source.schema if fields is None else source.schema.only(fields)
            inputs.setdefault(schema, name)
    schema = resolve(inputs, time_axis=time_axis, promote=promote)
    attrs = UnitedAttrs(each.encoded_attrs for each in inputs).encoded()
    return Joined([source for _, source in filled], replace(schema, encoded_attrs=attrs))


class Share(NamedTuple):
    """The rows that one source gives to a read, and their positions in the result."""

    source: Source
    rows: Rows
    positions: Rows


class Joined(Source):
    """`schema` must be one that every source fits. It may leave out fields."""

    def __init__(self, sources: Sequence[Source], schema: Schema) -> None:
        self.sources, self.schema = sources, schema
        self._starts = offsets_of([source.length for source in sources])
        self.length = int(self._starts[-1])
        self.access = max(source.access for source in sources)
        self._conversions: dict[tuple[int, str], Conversion] = {}

    def __reduce__(self) -> tuple[type[Joined], tuple[Sequence[Source], Schema]]:
        return Joined, (self.sources, self.schema)

    def simplified(self) -> Source:
        """The only source, if this adds nothing to it."""
        first = self.sources[0]
        return first if len(self.sources) == 1 and first.schema == self.schema else self

    def take(self, rows: Rows, keys: Collection[Key], meter: Meter | None = None) -> Table:
        shares = self.shares(rows)
        if len(shares) == 1 and self._passes_through(source := shares[0].source, keys):
            # In pieces, scattered rows would decode their blocks again and again.
            scattered = isinstance(source, Chosen) and not isinstance(source.rows, range)
            if meter is None or scattered:
                return source.take(shares[0].rows, keys)
        meter, columns = meter or Meter(), self.schema.columns
        table = self._dense(shares, len(rows), [k for k in keys if not columns[k].depth], meter)
        for key in keys:
            if columns[key].depth:
                table[key] = self._ragged(shares, rows, key, meter)
        return table

    def extents(self, rows: Rows, key: Key) -> Ints:
        # Absent metadata is one byte a row.
        counts = np.ones((self.schema.columns[key].depth, len(rows)), np.int64)
        for source, own, positions in self.shares(rows):
            if key in source.schema.columns:
                counts[:, as_index(positions)] = source.extents(own, key)
        return counts

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        if not (len(rows) and self.schema.columns[key].depth):
            return super().sizes(rows, key)
        each = (
            source.sizes(own, key) if key in source.schema.columns else [len(own)] * 2
            for source, own, _ in self.shares(rows)
        )
        return [sum(level) for level in zip(*each, strict=True)]

    def children(self) -> Sequence[Source]:
        return self.sources

    def verify(self, meter: Meter) -> None:
        for source in self.sources:
            source.verify(meter)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def shares(self, rows: Rows) -> list[Share]:
        """Which sources hold these rows, in the order of the sources."""
        if not len(rows):
            return []
        if isinstance(rows, range):
            first, last = self._starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
            shares = []
            bounds = pairwise(self._starts[first : last + 2].tolist())
            for source, (start, stop) in zip(self.sources[first : last + 1], bounds, strict=True):
                low, high = max(start, rows.start), min(stop, rows.stop)
                positions = range(low - rows.start, high - rows.start)
                shares.append(Share(source, range(low - start, high - start), positions))
            return shares
        owners = self._starts.searchsorted(rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        own = rows[order] - self._starts[owners]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        return [Share(self.sources[owners[a]], own[a:b], order[a:b]) for a, b in pairwise(cuts)]

    def _conversion(self, source: Source, name: str) -> Conversion:
        key = id(source.schema), name
        if key not in self._conversions:
            self._conversions[key] = Conversion(source.schema[name], self.schema[name])
        return self._conversions[key]

    def _passes_through(self, source: Source, keys: Collection[Key]) -> bool:
        """Whether the source's own result is new memory in the right form."""
        return source.access != Access.MEMORY and all(
            source.schema.has_metadata
            if key.kind == "metadata"
            else self._conversion(source, key.field).is_identity
            for key in keys
        )

    def _threads(self, size: int, pieces: int) -> int:
        if self.access == Access.NETWORK:
            return NETWORK_THREADS
        return CPU_THREADS if size > max(2 * CHUNK_BYTES, pieces * _WORTH_A_THREAD) else 0

    def _dense(self, shares: list[Share], count: int, keys: list[Key], meter: Meter) -> Table:
        columns = self.schema.columns
        table = {key: np.empty((count, *columns[key].shape), columns[key].dtype) for key in keys}
        row_bytes = sum(columns[key].item_bytes for key in keys)
        if not row_bytes:
            return table

        def fill(share: Share) -> int:
            source, rows, positions = share
            taken = source.take(rows, [key for key in keys if key in source.schema.columns])
            for key in keys:
                conversion = self._conversion(source, key.field)
                if key.kind == "mask":
                    conversion.put_mask(taken.get(key), table[key], as_index(positions))
                else:
                    conversion.put_values(taken[key], table[key], as_index(positions))
            return len(rows) * row_bytes

        step = max(1, CHUNK_BYTES // row_bytes)
        pieces = (
            Share(source, *piece)
            for source, rows, positions in shares
            for piece in zip(in_steps(rows, step), in_steps(positions, step), strict=True)
        )
        for size in ordered_map(fill, pieces, self._threads(count * row_bytes, len(shares))):
            meter.advance(size)
        return table

    def _ragged(self, shares: list[Share], rows: Rows, key: Key, meter: Meter) -> Ragged:
        column = self.schema.columns[key]

        def read(share: tuple[Source, Rows]) -> tuple[list[Ints], Array]:
            source, own = share
            if key not in source.schema.columns:
                return ragged.unnest(plain.no_items(len(own)))
            levels, items = ragged.unnest(source.take(own, [key])[key])
            if key.kind == "values":
                items = self._conversion(source, key.field).recoded(items)
            return levels, items

        pieces: Iterable[tuple[list[Ints], Array]]
        threads = self._threads(0, len(shares))
        if isinstance(rows, range) and self.access != Access.MEMORY:
            # With the sizes known first, a whole set is never in memory twice.
            sizes = self.sizes(rows, key)
            pieces = ordered_map(read, _in_chunks(shares, key), threads)
        else:
            pieces = list(ordered_map(read, (share[:2] for share in shares), threads))
            sizes = [len(rows)] + [
                sum(int(levels[level][-1]) for levels, _ in pieces) for level in range(column.depth)
            ]
        out = np.empty((sizes[-1], *column.shape), column.dtype)
        joined = _concatenate(pieces, sizes, out, meter)
        if isinstance(rows, range) or len(shares) < 2:
            return joined
        order = np.argsort(np.concatenate([share.positions for share in shares]))
        reordered: Ragged = ragged.take(joined, order)
        return reordered


def _in_chunks(shares: list[Share], key: Key) -> Iterator[tuple[Source, Rows]]:
    for source, rows, _ in shares:
        keys = [key] if key in source.schema.columns else []
        yield from ((source, some) for some in chunks(source, keys, rows))


def _concatenate(
    pieces: Iterable[tuple[list[Ints], Array]], sizes: list[int], out: Array, meter: Meter
) -> Ragged:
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
