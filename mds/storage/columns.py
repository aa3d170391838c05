"""Reading columns out of stored arrays, for parts that store them alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from mds.core import ragged
from mds.core.dtypes import INT64, Array, Bytes, Ints, from_bytes
from mds.core.lazy import lazy
from mds.core.rows import Rows, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.core.source import Source, Table
from mds.core.spans import Spans, step_mask
from mds.storage.arrays import StoredArray
from mds.storage.blocks import BlockStore
from mds.storage.index import ArrayId


class OffsetsError(Exception):
    """Offsets that pass their checksum, but do not rise from 0 to the length of their values."""

    def __init__(self, key: Key) -> None:
        self.key = key


class Arrays(dict[tuple[Key, int], StoredArray]):
    """A file's arrays, each prepared when it is first read."""

    def __init__(self, store: BlockStore) -> None:
        self.store, self.row_starts = store, store.index.part_row_starts

    def __missing__(self, array: tuple[Key, int]) -> StoredArray:
        return self.setdefault(array, StoredArray(self.store, ArrayId(*array)))

    @lazy
    def parts_of(self) -> Callable[[Ints], Ints | int]:
        """Finds the part that holds each row."""
        ends = self.row_starts[1:]
        if len(ends) == 1:
            return lambda rows: 0
        # A search mispredicts at every step. In a table with a step below the shortest part, a
        # row is in the part of its entry or in the next.
        shift = int(np.diff(self.row_starts).min()).bit_length() - 1
        if ends[-1] >> shift > 64 * len(ends):
            return lambda rows: ends.searchsorted(rows, "right")
        table = ends.searchsorted(np.arange(0, ends[-1], 1 << shift), "right")
        return lambda rows: (parts := table[rows >> shift]) + (rows >= ends[parts])


class _Items(NamedTuple):
    """Where a choice of rows leads at the end of a ragged column's offsets."""

    levels: list[Ints]
    parts: Ints | int
    low: Ints
    high: Ints


class Stretch(Source):
    """Consecutive parts, from `first_part`, that store the columns asked for as `schema` says."""

    def __init__(self, arrays: Arrays, schema: Schema, first_part: int, last_part: int) -> None:
        self._arrays, self._first_part = arrays, first_part
        self._first_row = int(arrays.row_starts[first_part])
        self.schema, self.access = schema, arrays.store.access
        self.length = int(arrays.row_starts[last_part + 1]) - self._first_row

    def _in_file(self, rows: Rows) -> tuple[Rows, Ints | int]:
        first = self._first_row
        if not isinstance(rows, range):
            rows = rows + first if first else rows
            return rows, self._arrays.parts_of(rows)
        rows = range(rows.start + first, rows.stop + first)
        low, high = self._arrays.row_starts.searchsorted([rows.start, rows.stop - 1], "right")
        return rows, np.arange(low - 1, high)

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        rows, parts = self._in_file(rows)
        table, columns = {}, self.schema.columns
        for key in keys:
            column = columns[key]
            read = self._ragged if column.depth else self._dense
            table[key] = read(rows, parts, key, column)
        return table

    def extents(self, rows: Rows, key: Key) -> Ints:
        return ragged.extents(self._follow(*self._in_file(rows), key).levels, range(len(rows)))

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        column = self.schema.columns[key]
        if column.depth > 1 or isinstance(rows, range):
            return super().take_padded(rows, key, fill)
        _, parts, low, high = self._follow(*self._in_file(rows), key)
        array, size = self._arrays[key, 1], column.item_bytes
        spans = array.spans(parts, array.part_starts[parts] + low * size, high - low, size)
        return ragged.pad_spans(spans, column.shape, fill)

    def _dense(self, rows: Rows, parts: Ints | int, key: Key, column: Column) -> Array:
        array, origin = self._arrays[key, 0], 0
        if self._first_part:
            origin = int(array.part_starts[self._first_part]) - self._first_row * column.item_bytes
        if not isinstance(rows, range):
            return array.rows(parts, rows, column, origin)
        size = column.item_bytes
        data = array.read(origin + rows.start * size, origin + rows.stop * size)
        return from_bytes(data, column.dtype, (len(rows), *column.shape))

    def _ragged(self, rows: Rows, parts: Ints | int, key: Key, column: Column) -> ragged.Values:
        levels, parts, low, high = self._follow(rows, parts, key)
        array = self._arrays[key, column.depth]
        data = _entries(array, parts, low, high - low, column.item_bytes, isinstance(rows, range))
        items = from_bytes(data, column.dtype, (levels[-1][-1], *column.shape))
        values: ragged.Values = ragged.nest(levels, items)
        return values

    def _follow(self, rows: Rows, parts: Ints | int, key: Key) -> _Items:
        """Walk down the offsets, with a span of entries for each row, or each part of a range."""
        starts = self._arrays.row_starts[parts]
        if isinstance(rows, range):
            low = np.maximum(rows.start - starts, 0)
            high = np.minimum(rows.stop, self._arrays.row_starts[parts + 1]) - starts
        else:
            low = rows - starts
            high = low + 1
        levels = []
        for level in range(self.schema.columns[key].depth):
            array, inner = self._arrays[key, level], self._arrays[key, level + 1]
            sizes = high - low + 1
            adjacent = isinstance(rows, range)
            entries = _entries(array, parts, low, sizes, INT64.itemsize, adjacent).view(INT64)
            ends = np.cumsum(sizes)
            first, last = entries[ends - sizes], entries[ends - 1]
            available = inner.counts[parts] - (level + 1 < self.schema.columns[key].depth)
            is_end = high == array.counts[parts] - 1
            wrong = (
                (last > available) | ((low == 0) & (first != 0)) | (is_end & (last != available))
            )
            if wrong.any() or entries.min() < 0 or (offsets := _rebased(entries, ends)) is None:
                raise OffsetsError(key)
            levels.append(offsets)
            low, high = first, last
        return _Items(levels, parts, low, high)


def _entries(
    array: StoredArray, parts: Ints | int, low: Ints, counts: Ints, size: int, adjacent: bool
) -> Bytes:
    starts = array.part_starts[parts] + low * size
    if adjacent:
        return array.read(int(starts[0]), int(starts[-1] + counts[-1] * size))
    return array.spans(parts, starts, counts, size).packed()


def _rebased(entries: Ints, ends: Ints) -> Ints | None:
    """Several spans of offsets as one that starts at 0. None if any of them falls."""
    if len(ends) == 1:
        entries -= entries[0]
        return None if (entries[1:] < entries[:-1]).any() else entries
    lengths = np.delete(entries[1:] - entries[:-1], ends[:-1] - 1)
    return None if lengths.min(initial=0) < 0 else offsets_of(lengths)


class Steps:
    """Scattered rows of a column whose parts differ only in length, padded in one pass."""

    def __init__(
        self, arrays: Arrays, key: Key, field: FieldSchema, parts: list[FieldSchema]
    ) -> None:
        assert field.time_axis is not None
        self._arrays, self._key, self._axis = arrays, key, field.time_axis - 1
        is_mask = key.kind == "mask"
        self._column = arrays.store.index.schema.columns[key]
        self._shape = field.mask_axes() if is_mask else field.shape
        self._fill = np.zeros((), self._column.dtype) if is_mask else field.fill()
        layouts = arrays.store.index.part_layouts
        self._steps = np.array([part.shape[self._axis] for part in parts])[layouts]
        self._stored = np.array([not is_mask or part.mask is not None for part in parts])[layouts]

    @staticmethod
    def suits(key: Key, field: FieldSchema, parts: list[FieldSchema]) -> bool:
        if all(part.shape == field.shape for part in parts):
            return False
        if key.kind == "values":
            return all(part.dtype == field.dtype for part in parts)
        assert field.mask is not None
        for part in parts:
            axes = zip(field.axes, part.shape, field.mask_axes(), strict=True)
            wanted = tuple(own if axis == field.time_axis else size for axis, own, size in axes)
            if part.mask and (part.mask.dtype, part.mask_axes()) != (field.mask.dtype, wanted):
                return False
        return True

    def take(self, rows: Ints) -> Array:
        parts = np.broadcast_to(self._arrays.parts_of(rows), rows.shape)
        stored = self._stored[parts]
        if stored.all():
            out = self._padded(rows, parts)
        else:
            out = np.empty((len(rows), *self._shape), self._column.dtype)
            along_time = [
                size if axis == self._axis else 1 for axis, size in enumerate(self._shape)
            ]
            valid = step_mask(self._steps[parts], self._shape[self._axis])
            out[...] = valid.reshape(len(rows), *along_time)
            if stored.any():
                out[stored] = self._padded(rows[stored], parts[stored])
        return out.reshape(len(rows), *self._column.shape)

    def _padded(self, rows: Ints, parts: Ints) -> Array:
        array, steps = self._arrays[self._key, 0], self._steps[parts]
        # A row is one series for each index of the axes before time.
        series = math.prod(self._shape[: self._axis])
        step_bytes = self._fill.itemsize * math.prod(self._shape[self._axis + 1 :])
        sizes = steps * (series * step_bytes)
        starts = array.part_starts[parts] + (rows - self._arrays.row_starts[parts]) * sizes
        buffer, starts = array.locate(parts, starts, sizes)
        if series != 1:
            starts = (starts[:, None] + np.outer(steps * step_bytes, np.arange(series))).ravel()
            steps = np.repeat(steps, series)
        data = Spans(buffer, starts, steps, step_bytes).padded(self._shape[self._axis], self._fill)
        return from_bytes(data, self._column.dtype, (len(rows), *self._shape))
