"""Choosing the fastest way to read each column of a file.

The general way, `ColumnReader.merged`, reads any column. Three fast paths give the same result:
`_direct_reader`, `PaddedParts` and `RecodedParts`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from mds.base.cached import cached
from mds.core.dtypes import Array, Bytes, Ints, from_bytes
from mds.core.merge.rows import needs_recoding
from mds.core.rows import Rows
from mds.core.schema import METADATA, Column, FieldSchema, Key, Schema
from mds.core.spans import Spans, step_mask, windows
from mds.sources.base import Access, Source, Table
from mds.sources.merging import Concat
from mds.storage.io.maps import PerMap
from mds.storage.read.part_range import PartRange
from mds.storage.read.recoded_parts import RecodedParts
from mds.storage.read.stored_array import StoredArrays

_DirectRead: TypeAlias = Callable[[Ints], Table]


class ColumnReader:
    """Reads the columns of one file. `uniform` has those that no part needs converted."""

    def __init__(self, arrays: StoredArrays, access: Access) -> None:
        self._arrays, self._access = arrays, access
        self._index = index = arrays.block_reader.index
        self._whole = PartRange(arrays, index.schema, 0, len(index.part_layouts) - 1)
        self.uniform = {
            key
            for key in index.schema.columns
            if all(_needs_no_conversion(layout, index.schema, key) for layout in index.layouts)
        }
        self._direct = PerMap[dict[tuple[Key, ...], _DirectRead]]()

    @cached
    def merged(self) -> Source:
        """The parts end to end, each converted to the schema. It reads any column."""
        layouts = self._index.part_layouts
        cuts = [0, *(np.flatnonzero(np.diff(layouts)) + 1).tolist(), len(layouts)]
        ranges = [
            PartRange(self._arrays, self._index.layouts[layouts[first]], first, stop - 1)
            for first, stop in pairwise(cuts)
        ]
        return Concat(ranges, self._index.schema)

    def source_of(self, key: Key) -> Source:
        """The source that reads any rows of this column."""
        return self._whole if key in self.uniform else self._recoded.get(key) or self.merged

    @cached
    def _recoded(self) -> dict[Key, Source]:
        return {
            field.values_key: RecodedParts(self._arrays, self._whole, self.merged, field.name)
            for field in self._index.schema.fields
            if field.classes is not None
            and field.values_key not in self.uniform
            and RecodedParts.can_read(field, [each[field.name] for each in self._index.layouts])
        }

    @cached
    def _padded(self) -> dict[Key, PaddedParts]:
        schema, readers = self._index.schema, {}
        for key in schema.columns.keys() - self.uniform - {METADATA}:
            field, parts = schema[key.field], [each[key.field] for each in self._index.layouts]
            is_dense = not (field.depth or schema.columns[key].depth)
            if is_dense and PaddedParts.can_read(key, field, parts):
                readers[key] = PaddedParts(self._arrays, key, field, parts)
        return readers

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        table: Table = {}
        if not isinstance(rows, range):
            table = self._from_map(rows, tuple(keys))
            if len(table) == len(keys):
                return table
            table |= {key: self._padded[key].take(rows) for key in keys if key in self._padded}
        by_source: dict[Source, list[Key]] = {}
        for key in keys:
            if key not in table:
                by_source.setdefault(self.source_of(key), []).append(key)
        for source, own in by_source.items():
            table |= source.take(rows, own)
        return table

    def _from_map(self, rows: Ints, keys: tuple[Key, ...]) -> Table:
        """Those of the columns that can be copied straight from the map."""
        if self._access != Access.MAP or (mapped := self._arrays.block_reader.map()) is None:
            return {}
        readers = self._direct.get(mapped) or self._direct.set(mapped, {})
        if (read := readers.get(keys)) is None:
            columns = {key: self._index.schema.columns[key] for key in keys if key in self.uniform}
            dense = {key: c for key, c in columns.items() if c.item_bytes and not c.depth}
            if (read := _direct_reader(self._arrays, dense)) is None:
                return {}
            readers[keys] = read
        return read(rows)


def _needs_no_conversion(layout: Schema, schema: Schema, key: Key) -> bool:
    if key not in layout.columns or layout.column(key) != schema.column(key):
        return False
    if key.kind != "mask":
        return key == METADATA or not needs_recoding(layout[key.field], schema[key.field])
    # The values decide for a mask. A dense mask of [N, 1] has the schema's shape, yet needs padding
    # if its values are shorter. A ragged mask is checked against the offsets of its values, so the
    # two must be read the same way.
    part, whole = layout[key.field], schema[key.field]
    return part.column == whole.column if whole.depth else part.shape == whole.shape


def _direct_reader(arrays: StoredArrays, columns: dict[Key, Column]) -> _DirectRead | None:
    """A function that copies rows of dense, uniform columns straight from the map.

    It checks no block, so the result is None until all blocks of these columns have been checked.
    """
    if not columns:
        return lambda rows: {}
    views = []
    for key in columns:
        view = arrays[key, 0].view()
        if view is None or view.unchecked is not None:
            return None
        views.append(view)
    buffer, shifts = views[0].buffer, np.array([view.shifts for view in views])
    if shifts.shape[1] == 1:
        whole = {
            key: from_bytes(buffer[start:], column.dtype, (arrays.row_starts[-1], *column.shape))
            for (key, column), start in zip(columns.items(), shifts[:, 0], strict=True)
        }
        return partial(_take, whole)
    sizes = np.array([[column.item_bytes] for column in columns.values()])
    # If all rows lie at multiples of their size, the map is one array of rows, and `take` is
    # fastest.
    aligned = (shifts % sizes == 0).all(axis=1, keepdims=True)
    shifts, steps = np.where(aligned, shifts // sizes, shifts), np.where(aligned, 1, sizes)
    readers = [
        (key, _by_row(buffer, column) if is_aligned else _by_byte(buffer, column))
        for (key, column), is_aligned in zip(columns.items(), aligned[:, 0], strict=True)
    ]
    parts_of = arrays.parts_of

    def gather(rows: Ints) -> Table:
        positions = shifts.take(parts_of(rows), 1)
        positions += steps * rows
        return {key: read(positions[number]) for number, (key, read) in enumerate(readers)}

    return gather


def _by_row(buffer: Bytes, column: Column) -> Callable[[Ints], Array]:
    shape = (len(buffer) // column.item_bytes, *column.shape)
    return partial(from_bytes(buffer, column.dtype, shape).take, axis=0)


def _by_byte(buffer: Bytes, column: Column) -> Callable[[Ints], Array]:
    source, (dtype, shape, _) = windows(buffer, column.item_bytes), column
    return lambda starts: np.ndarray((len(starts), *shape), dtype, source[starts])


def _take(whole: dict[Key, Array], rows: Ints) -> Table:
    return {key: array.take(rows, 0) for key, array in whole.items()}


class PaddedParts:
    """Reads scattered rows of a dense column whose parts differ only along the time axis.

    All rows are padded in one pass, where `merged` would convert each part on its own.
    """

    def __init__(
        self, arrays: StoredArrays, key: Key, field: FieldSchema, parts: list[FieldSchema]
    ) -> None:
        assert field.time_axis is not None
        self._arrays, self._key, self._axis = arrays, key, field.time_axis - 1
        is_mask = key.kind == "mask"
        self._column = arrays.block_reader.index.schema.columns[key]
        self._shape = field.mask_axes() if is_mask else field.shape
        self._fill = np.zeros((), self._column.dtype) if is_mask else field.fill()
        layouts = arrays.block_reader.index.part_layouts
        self._steps = np.array([part.shape[self._axis] for part in parts])[layouts]
        has_array = [not is_mask or part.mask is not None for part in parts]
        self._has_array = np.array(has_array)[layouts]

    @staticmethod
    def can_read(key: Key, field: FieldSchema, parts: list[FieldSchema]) -> bool:
        if all(part.shape == field.shape for part in parts):
            return False
        if key.kind == "values":
            return all(
                part.dtype == field.dtype and not needs_recoding(part, field) for part in parts
            )
        assert field.mask is not None
        for part in parts:
            axes = zip(field.axes, part.shape, field.mask_axes(), strict=True)
            wanted = tuple(own if axis == field.time_axis else size for axis, own, size in axes)
            if part.mask and (part.mask.dtype, part.mask_axes()) != (field.mask.dtype, wanted):
                return False
        return True

    def take(self, rows: Ints) -> Array:
        parts = np.broadcast_to(self._arrays.parts_of(rows), rows.shape)
        # A part may store no mask. All of its own steps are then valid.
        stored = self._has_array[parts]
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
        # A row holds one series of steps for each index of the axes before the time axis.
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
