"""Windows that slide along the steps of another source's rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.rows import Rows, Steps, as_array, offsets_of
from mds.core.schema import Column, FieldSchema, Key
from mds.sources.base import Source, Table, crop
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading, portions


class Windows(Source):
    """Row `i` of the source has `counts[i]` windows. Its other fields are repeated for each."""

    def __init__(
        self, source: Source, names: Sequence[str], size: int, stride: int, counts: Ints
    ) -> None:
        self._source, self._names, self._size, self._stride = source, names, size, stride
        self._first_windows = offsets_of(counts)
        self.schema = source.schema.with_fields(_windowed(source.schema[n], size) for n in names)
        self.length, self.access = int(self._first_windows[-1]), source.access
        self._cut = {key for name in names for key in source.schema[name].step_keys}

    @property
    def _counts(self) -> Ints:
        return np.diff(self._first_windows)

    def children(self) -> Sequence[Source]:
        return [self._source]

    def _steps(self, windows: Rows) -> Steps:
        windows = as_array(windows)
        rows = self._first_windows.searchsorted(windows, "right") - 1
        starts = (windows - self._first_windows[rows]) * self._stride
        return Steps(rows, starts, np.full(len(rows), self._size))

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        steps = self._steps(rows)
        table = self._source.take(steps.rows, [key for key in keys if key not in self._cut])
        for key in self._cut.intersection(keys):
            is_ragged = self._source.schema.column(key).depth
            table[key] = ragged.to_stored(
                (self._of_ragged if is_ragged else self._of_dense)(steps, key)
            )
        return table

    def _of_ragged(self, steps: Steps, key: Key) -> Array:
        items: Array = crop(self._source, steps, key).values
        return items.reshape(len(steps.rows), *self.schema.column(key).shape)

    def _of_dense(self, steps: Steps, key: Key) -> Array:
        field, (dtype, shape, _) = self.schema[key.field], self.schema.column(key)
        axis = (field.time_axis or 1) if len(shape) == len(field.shape) else 1
        out = np.empty((len(steps.rows), *shape), dtype)
        order = np.argsort(steps.rows)
        rising = steps.rows[order]
        for some in portions(self._source, [key], np.unique(rising)):
            # One long row is asked for as a range, which memory gives without a copy.
            whole = self._source.take_decoded(
                range(some[0], some[0] + 1) if len(some) == 1 else some, key
            )
            own = order[slice(*rising.searchsorted([some[0], some[-1] + 1]))]
            rows = np.searchsorted(some, steps.rows[own])[:, None]
            times = steps.starts[own, None] + np.arange(self._size)
            by_step = np.moveaxis(whole, axis, 1)
            np.moveaxis(out, axis, 1)[own] = by_step[rows, times]
        return out

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key in self._cut:
            return lengths_by_reading(self, rows, key)
        return self._source.lengths(self._steps(rows).rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        steps = self._steps(rows)
        used, positions = np.unique(steps.rows, return_inverse=True)
        counts = self._first_windows[used + 1] - self._first_windows[used]
        own = Windows(excerpt(self._source, used), self._names, self._size, self._stride, counts)
        return own, own._first_windows[positions] + steps.starts // self._stride


def _windowed(field: FieldSchema, size: int) -> FieldSchema:
    mask: Any = field.mask
    if field.depth:
        mask = Column(mask.dtype, (size,)) if field.masks_steps else mask
        return replace(field, shape=(size, *field.shape), depth=0, mask=mask, time_axis=1)

    def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = field.time_axis if len(shape) == len(field.shape) else 1
        return tuple(size if each == axis else own for each, own in enumerate(shape, 1))

    mask = mask._replace(shape=cut(mask.shape)) if field.masks_steps else mask
    return replace(field, shape=cut(field.shape), mask=mask)
