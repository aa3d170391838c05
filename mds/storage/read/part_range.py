"""Reading rows from consecutive parts: from row numbers, through offsets, to spans of bytes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from mds.core import ragged, strings
from mds.core.dtypes import INT64, Array, Bytes, Ints, from_bytes, is_string
from mds.core.rows import Rows, Steps, offsets_of
from mds.core.schema import Column, Key, Schema
from mds.core.spans import Spans, gather
from mds.sources.base import Source, Table
from mds.storage.read.stored_array import StoredArray, StoredArrays

_PAIR_BYTES = 2 * INT64.itemsize
_NOT_TEXT = "a text is not utf-8"


class MalformedError(Exception):
    """Offsets or text that pass their checksum, but break a rule."""

    def __init__(self, key: Key, problem: str) -> None:
        self.key, self.problem = key, problem


class _ItemSpans(NamedTuple):
    """The items of some ragged rows: in each of `parts`, those from `low` up to `high`.

    `levels` has the offsets of the result, counted from 0.
    """

    levels: list[Ints]
    parts: Ints | int
    low: Ints
    high: Ints


class PartRange(Source):
    """Consecutive parts as a source. It reads only columns that all store as `schema` says."""

    def __init__(
        self, arrays: StoredArrays, schema: Schema, first_part: int, last_part: int
    ) -> None:
        self._arrays, self._first_part = arrays, first_part
        self._first_row = int(arrays.row_starts[first_part])
        self.schema, self.access = schema, arrays.block_reader.access
        self.length = int(arrays.row_starts[last_part + 1]) - self._first_row

    def children(self) -> Sequence[Source]:
        return ()

    def _in_file(self, rows: Rows) -> tuple[Rows, Ints | int]:
        """The rows by their numbers in the file, and the parts that hold them."""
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

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return ragged.level_lengths(
            self._follow_offsets(*self._in_file(rows), key).levels, range(len(rows))
        )

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        column = self.schema.column(key)
        if not is_string(column.dtype) or column.stored.depth > 1 or isinstance(rows, range):
            return super().take_decoded(rows, key)
        try:
            return strings.of_spans(*self._spans(rows, key)[:3], column.dtype)
        except UnicodeDecodeError:
            raise MalformedError(key, _NOT_TEXT) from None

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        column = self.schema.columns[key]
        if column.depth > 1 or isinstance(rows, range):
            return super().take_padded(rows, key, fill)
        return ragged.pad_spans(self._spans(rows, key), column.shape, fill)

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        return self._ragged(*self._in_file(steps.rows), key, self.schema.columns[key], steps)

    def _spans(self, rows: Rows, key: Key) -> Spans:
        """Where the items of scattered rows lie, for a column with one ragged level."""
        _, parts, low, high = self._follow_offsets(*self._in_file(rows), key)
        array, size = self._arrays[key, 1], self.schema.columns[key].item_bytes
        return array.spans(parts, array.part_starts[parts] + low * size, high - low, size)

    def _dense(self, rows: Rows, parts: Ints | int, key: Key, column: Column) -> Array:
        array, origin = self._arrays[key, 0], 0
        if self._first_part:
            origin = int(array.part_starts[self._first_part]) - self._first_row * column.item_bytes
        if not isinstance(rows, range):
            return array.rows(parts, rows, column, origin)
        size = column.item_bytes
        data = array.read(origin + rows.start * size, origin + rows.stop * size)
        return from_bytes(data, column.dtype, (len(rows), *column.shape))

    def _ragged(
        self, rows: Rows, parts: Ints | int, key: Key, column: Column, steps: Steps | None = None
    ) -> ragged.Ragged:
        levels, parts, low, high = self._follow_offsets(rows, parts, key, steps)
        if key.kind == "mask":
            of_whole_rows = self._follow_offsets(rows, parts, key).levels if steps else levels
            self._check_mask_lengths(rows, parts, key, of_whole_rows[0])
        array = self._arrays[key, column.depth]
        data = _entries(array, parts, low, high - low, column.item_bytes, isinstance(rows, range))
        items = from_bytes(data, column.dtype, (levels[-1][-1], *column.shape))
        if key in self.schema.string_columns:
            _check_strings(key, self.schema.string_columns[key], levels, data)
        values: ragged.Ragged = ragged.nest(levels, items)
        return values

    def _check_mask_lengths(self, rows: Rows, parts: Ints | int, mask: Key, offsets: Ints) -> None:
        values = self.schema[mask.field].values_key
        if not np.array_equal(offsets, self._follow_offsets(rows, parts, values).levels[0]):
            raise MalformedError(mask, "its rows have other lengths than the field's")

    def _follow_offsets(
        self, rows: Rows, parts: Ints | int, key: Key, steps: Steps | None = None
    ) -> _ItemSpans:
        """Follow the offsets down to the items, and check them on the way.

        Scattered rows give one span each. A range gives one span for each of its parts.
        """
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
            if level or isinstance(rows, range):
                first, last, lengths = _offset_spans(
                    array, parts, low, high, isinstance(rows, range)
                )
            else:  # A fast path for the usual batch: gather two offsets for each row.
                pairs = array.part_starts[parts] + low * INT64.itemsize
                entries = gather(*array.locate(parts, pairs, _PAIR_BYTES), _PAIR_BYTES).view(INT64)
                first, last = entries[::2], entries[1::2]
                lengths = last - first
            available = inner.counts[parts] - (level + 1 < self.schema.columns[key].depth)
            is_end = high == array.counts[parts] - 1
            wrong = (
                (last > available) | ((low == 0) & (first != 0)) | (is_end & (last != available))
            )
            if (wrong | (first < 0) | (last < 0)).any() or lengths.min(initial=0) < 0:
                raise MalformedError(
                    key, "its offsets do not rise from 0 to the length of its values"
                )
            if steps and not level:
                first, lengths = first + steps.starts, steps.counts
                last = first + lengths
            levels.append(offsets_of(lengths))
            low, high = first, last
        return _ItemSpans(levels, parts, low, high)


def _check_strings(key: Key, column: Column, levels: list[Ints], data: Bytes) -> None:
    if column.shape and (np.diff(levels[column.depth]) != math.prod(column.shape)).any():
        raise MalformedError(key, f"an item does not have the shape of {column}")
    if column.dtype.kind == "T" and not strings.is_utf8(levels[-1], data):
        raise MalformedError(key, _NOT_TEXT)


def _entries(
    array: StoredArray, parts: Ints | int, low: Ints, counts: Ints, size: int, adjacent: bool
) -> Bytes:
    """`counts` entries from each of `low`, end to end. Adjacent spans take a single read."""
    starts = array.part_starts[parts] + low * size
    if adjacent:
        return array.read(int(starts[0]), int(starts[-1] + counts[-1] * size))
    return array.spans(parts, starts, counts, size).packed()


def _offset_spans(
    array: StoredArray, parts: Ints | int, low: Ints, high: Ints, adjacent: bool
) -> tuple[Ints, Ints, Ints]:
    """The first and the last offset of each span, and the lengths of all lists in the spans."""
    sizes = high - low + 1
    entries = _entries(array, parts, low, sizes, INT64.itemsize, adjacent).view(INT64)
    ends, lengths = np.cumsum(sizes), entries[1:] - entries[:-1]
    lengths[entries[1:] < entries[:-1]] = -1  # The difference may have overflowed.
    lengths = np.delete(lengths, ends[:-1] - 1) if len(ends) > 1 else lengths
    return entries[ends - sizes], entries[ends - 1], lengths
