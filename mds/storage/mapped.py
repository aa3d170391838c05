"""The shortest way to a batch: dense columns of a mapped file, once every block is checked."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mds.core.dtypes import Array, Ints, from_bytes
from mds.core.schema import Column, Key
from mds.core.source import Table
from mds.core.spans import windows
from mds.storage.columns import Arrays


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
    sources = [(key, windows(buffer, each.item_bytes), each) for key, each in columns.items()]
    parts_of = arrays.parts_of

    def gather(rows: Ints) -> Table:
        starts = shifts.take(parts_of(rows), 1) + sizes * rows
        return {
            key: np.ndarray((len(rows), *column.shape), column.dtype, source[own])
            for (key, source, column), own in zip(sources, starts, strict=True)
        }

    return gather


def _take(whole: dict[Key, Array], rows: Ints) -> Table:
    return {key: array.take(rows, 0) for key, array in whole.items()}
