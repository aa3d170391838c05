"""One stored array across all parts of a file, addressed as one span of decoded bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mds.base.cached import cached
from mds.base.threads import LARGE_READ_BYTES
from mds.core.dtypes import Array, Bytes, Ints, from_bytes
from mds.core.rows import expand, in_budgets, offsets_of
from mds.core.schema import Column, Key
from mds.core.spans import Spans, gather
from mds.storage.io.maps import MemoryMap, PagePrefetcher, PerMap
from mds.storage.layout.index import ArrayId
from mds.storage.read.blocks import BlockReader

# A read below this size caches its blocks, since the next read is likely to be nearby.
_SMALL_READ = 256 << 10
# The most decoded bytes that one scattered read holds at a time.
_HELD_BYTES = 16 << 20
# Blocks of about this size cost more to handle one by one than to copy.
_SMALL_BLOCK = 4096


class StoredArray:
    """The runs of one array in all parts, end to end. Positions count their decoded bytes.

    Attributes:
        blocks: The numbers of its blocks in the index.
        edges: The position at which each block starts, and then the end.
        part_starts: The same for each part.
        counts: The number of entries in each part.
    """

    def __init__(self, block_reader: BlockReader, array: ArrayId) -> None:
        index = block_reader.index
        runs = index.runs_of(array)
        first = index.run_block_starts[runs]
        sizes = np.where(runs < 0, 0, index.run_block_starts[runs + 1] - first)
        self.block_reader, self._view = block_reader, PerMap[MappedArray]()
        self.blocks = expand(first, sizes)
        self.edges = offsets_of(index.blocks.decoded[self.blocks])
        self.counts = np.where(runs < 0, 0, index.run_counts[runs])
        self._part_blocks = offsets_of(sizes)
        self.part_starts = self.edges[self._part_blocks]
        is_raw = len(self.blocks) and not index.blocks.codecs[self.blocks].any()
        self._offsets = block_reader.map_offsets(self.blocks) if is_raw else None
        self._prefetcher = PagePrefetcher()

    def read(self, start: int, stop: int) -> Bytes:
        """The bytes of one span. This avoids the map, so that streaming does not fill memory."""
        out = np.empty(stop - start, np.uint8)
        if not len(out):
            return out
        edges = self.edges
        first, last = (edges.searchsorted([start, stop - 1], "right") - 1).tolist()
        whole = range(first + (edges[first] < start), last + (edges[last + 1] == stop))
        if whole:
            inside = out[edges[whole.start] - start : edges[whole.stop] - start]
            self.block_reader.load_in_parallel(self.blocks[whole.start : whole.stop], inside)
        for edge in {first, last}:
            if edge not in whole:
                origin = int(edges[edge])
                block = self._block(edge, keep=len(out) < _SMALL_READ)
                low, high = max(start, origin), min(stop, origin + len(block))
                out[low - start : high - start] = block[low - origin : high - origin]
        return out

    def _block(self, position: int, keep: bool) -> Bytes:
        blocks = self.blocks[position : position + 1]
        if keep:
            return self.block_reader.load_cached(blocks)[0]
        out = np.empty(self.edges[position + 1] - self.edges[position], np.uint8)
        self.block_reader.load_joined(blocks, out)
        return out

    def rows(self, parts: Ints | int, rows: Ints, column: Column, origin: int) -> Array:
        """Scattered rows of a dense column, whose row 0 would lie at position `origin`."""
        size = column.item_bytes
        view = self.view() if size else None  # A row of no bytes lies in no block.
        starts = rows * size + origin if origin else rows * size
        if view is None:
            data = gather(*self.locate(parts, starts, size), size)
        else:
            if view.unchecked is not None:  # A row lies within one block.
                view.check(self, self._blocks_at(starts))
            data = gather(view.buffer, starts + view.shifts[parts], size)
        return from_bytes(data, column.dtype, (len(rows), *column.shape))

    def spans(self, parts: Ints | int, starts: Ints, counts: Ints, item_bytes: int) -> Spans:
        return Spans(*self.locate(parts, starts, counts * item_bytes), counts, item_bytes)

    def locate(self, parts: Ints | int, starts: Ints, sizes: Ints | int) -> tuple[Bytes, Ints]:
        """A buffer that holds these spans, checked, and where each of them starts in it."""
        view = self.view()
        if view is None:
            return self._through_cache(starts, np.broadcast_to(sizes, starts.shape))
        if view.unchecked is not None:
            view.check(self, self.blocks_touched(starts, sizes)[0])
        return view.buffer, starts + view.shifts[parts]

    @cached
    def _usual_bytes(self) -> int:
        """The size of every block but the last, which is no larger; or else 0."""
        sizes = np.diff(self.edges)
        is_even = len(sizes) and (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0]
        return int(sizes[0]) if is_even else 0

    def _blocks_at(self, positions: Ints) -> Ints:
        """A binary search is slow among many small blocks."""
        size = self._usual_bytes
        return positions // size if size else self.edges.searchsorted(positions, "right") - 1

    def blocks_touched(self, starts: Ints, sizes: Ints | int) -> tuple[Ints, Ints]:
        """The blocks of these spans, as indices into `blocks`, and their number for each span."""
        first = self._blocks_at(starts)
        stops = starts + sizes
        if ((stops <= self.edges.take(first + 1, mode="clip")) & (stops > starts)).all():
            return first, np.ones_like(first)
        counts = (self.edges.searchsorted(stops, "left") - first) * (sizes > 0)
        return expand(first, counts), counts

    def view(self) -> MappedArray | None:
        """The array in the file's map. None if it is compressed, or the file is not mapped."""
        if self._offsets is None or (mapped := self.block_reader.map()) is None:
            return None
        view = self._view.get(mapped)
        if view is None:
            first = self._part_blocks[:-1].clip(max=len(self.blocks) - 1)
            shifts = self._offsets[first] - self.edges[first]
            view = self._view.set(mapped, MappedArray(mapped, self._offsets, shifts))
        return view

    def _through_cache(self, starts: Ints, sizes: Ints) -> tuple[Bytes, Ints]:
        """As `locate`, without a map of raw blocks."""
        positions, counts = self.blocks_touched(starts, sizes)
        needed = np.sort(positions)  # Several times faster than `np.unique`.
        needed = needed[np.diff(needed, prepend=-1) > 0]
        needed_sizes = self.edges[needed + 1] - self.edges[needed]
        if (joined := self._concatenated(needed, needed_sizes, sizes)) is not None:
            home = self.edges[needed].searchsorted(starts, "right") - 1
            moved = starts - self.edges[needed][home] + offsets_of(needed_sizes)[home]
            return joined, moved * (sizes > 0)
        targets = offsets_of(sizes)
        out = np.empty(targets[-1], np.uint8)
        # Cut the spans at block edges, and visit each block once.
        order = np.argsort(positions, kind="stable")
        positions, owners = positions[order], np.repeat(np.arange(len(starts)), counts)[order]
        low = np.maximum(starts[owners], self.edges[positions])
        high = np.minimum((starts + sizes)[owners], self.edges[positions + 1])
        pieces = np.stack(
            [
                positions,
                low - self.edges[positions],
                targets[owners] + low - starts[owners],
                high - low,
            ]
        )
        target = out.data
        for group in in_budgets(needed_sizes, _HELD_BYTES):
            some = needed[group.start : group.stop]
            decoded = (block.data for block in self.block_reader.load_cached(self.blocks[some]))
            blocks = dict(zip(some.tolist(), decoded, strict=True))
            first, last = positions.searchsorted([some[0], some[-1] + 1])
            for position, start, at, size in zip(*pieces[:, first:last].tolist(), strict=True):
                target[at : at + size] = blocks[position][start : start + size]
        return out, targets[:-1]

    def _concatenated(self, positions: Ints, block_sizes: Ints, sizes: Ints) -> Bytes | None:
        """These blocks end to end, or None if copying each span out of them costs less."""
        reader, blocks = self.block_reader, self.blocks[positions]
        total, wanted = int(block_sizes.sum()), int(sizes.sum())
        are_small = 0 < total <= min(_SMALL_BLOCK * len(blocks), max(_HELD_BYTES, 2 * wanted))
        # Caching a small block costs about as much as decoding it. That is worth it if the whole
        # file fits in the cache, or if the block holds other rows that later batches may need.
        is_worth_caching = reader.fits_cache or (
            total > 2 * wanted and reader.cache.could_hold(block_sizes)
        )
        if are_small and not is_worth_caching and (mapped := reader.map()):
            starts = reader.map_offsets(blocks)
            assert starts is not None
            stops = starts + reader.index.blocks.stored[blocks]
            return self._prefetcher.read(
                mapped.pages, starts, stops, partial(reader.decode_small, blocks)
            )
        is_mostly_used = total <= min(2 * wanted, LARGE_READ_BYTES)
        if 0 < total <= _SMALL_BLOCK * len(sizes) and (total <= _HELD_BYTES or is_mostly_used):
            return np.concatenate(reader.load_cached(blocks))
        return None


class MappedArray:
    """An array of raw blocks in a map. Each block is checked once, when it is first read.

    Attributes:
        shifts: For each part, what to add to a position to get its offset in `buffer`.
        unchecked: A flag for each block, or None once all are checked.
    """

    def __init__(self, mapped: MemoryMap, offsets: Ints, shifts: Ints) -> None:
        self.buffer, self.shifts, self._offsets = mapped.buffer, shifts, offsets
        self._pages, self._prefetcher = mapped.pages, PagePrefetcher()
        self.unchecked: Array | None = np.ones(len(offsets), np.bool_)

    def check(self, array: StoredArray, positions: Ints) -> None:
        unchecked = self.unchecked
        if unchecked is None or not len(positions := positions[unchecked[positions]]):
            return
        positions = np.unique(positions)
        starts = self._offsets[positions]
        stops = starts + array.edges[positions + 1] - array.edges[positions]
        check = partial(array.block_reader.check, array.blocks[positions])
        self._prefetcher.read(self._pages, starts, stops, check)
        unchecked[positions] = False
        if not unchecked.any():
            self.unchecked = None


class StoredArrays(dict[tuple[Key, int], StoredArray]):
    """The arrays of a file by column and level. Each is set up when it is first used."""

    def __init__(self, block_reader: BlockReader) -> None:
        self.block_reader, self.row_starts = block_reader, block_reader.index.part_row_starts

    def __missing__(self, array: tuple[Key, int]) -> StoredArray:
        return self.setdefault(array, StoredArray(self.block_reader, ArrayId(*array)))

    @cached
    def parts_of(self) -> Callable[[Ints], Ints | int]:
        """A function that gives the part of each row."""
        ends = self.row_starts[1:]
        if len(ends) == 1:
            return lambda rows: 0
        # A binary search is slow on random rows, so look up every 2**shift-th row in a table. No
        # part is shorter than that step: if rows 0, 64, 128 are listed, row 70 is in the part of
        # row 64 or in the next one.
        shift = int(np.diff(self.row_starts).min()).bit_length() - 1
        if ends[-1] >> shift > 64 * len(ends):
            return lambda rows: ends.searchsorted(rows, "right")
        table = ends.searchsorted(np.arange(0, ends[-1], 1 << shift), "right")
        return lambda rows: (parts := table[rows >> shift]) + (rows >= ends[parts])
