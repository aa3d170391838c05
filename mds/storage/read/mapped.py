"""The shortest way to a batch: dense columns of a mapped file, once every block is checked."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mds.core.dtypes import Array, Bytes, Ints, from_bytes
from mds.core.schema import Column, Key
from mds.core.spans import windows
from mds.sources.base import Table
from mds.storage.read.stored_array import Arrays


def direct_reader(arrays: Arrays, columns: dict[Key, Column]) -> Callable[[Ints], Table] | None:
    """A function from rows to these columns, which every part stores alike. None if not yet."""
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
    # Rows that lie at multiples of their size are an array for `take`, which is the fastest.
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
