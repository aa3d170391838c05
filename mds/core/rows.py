"""Choices of rows, checked once so that nothing below has to."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mds.core.dtypes import INT64, UINT64, Ints

Rows: TypeAlias = range | Ints
"""Row numbers that are in bounds: a range with step 1, or an array in any order."""


class Steps(NamedTuple):
    """`counts[i]` steps of the ragged row `rows[i]`, from `starts[i]` on. All are in bounds."""

    rows: Ints
    starts: Ints
    counts: Ints

    def at(self, positions: Rows) -> "Steps":
        return Steps(*(each[as_index(positions)] for each in self))


def to_rows(index: Any, length: int) -> Rows:
    """The rows that an integer, a slice, integers or booleans choose out of `length`."""
    # The usual batch, checked in one pass: viewed as unsigned, a negative row is huge.
    if type(index) is np.ndarray and index.dtype == INT64 and index.ndim == 1 and len(index):
        unsigned = index.view(UINT64)
        if unsigned.item(unsigned.argmax()) < length:
            return index
    if isinstance(index, slice):
        span = range(length)[index]
        if span.step == 1:
            return range(span.start, span.start + len(span))
        return np.arange(span.start, span.stop, span.step, dtype=np.int64)
    if is_single(index):
        row = operator.index(index)
        if not -length <= row < length:
            raise _out_of_range(row, length)
        return range(row % length, row % length + 1)
    rows = np.asarray(index)
    if hasattr(index, "filled") and np.ma.is_masked(index):  # As from comparing a `column`.
        if rows.dtype.kind != "b":
            raise IndexError("a masked entry chooses no row; leave those out with .compressed()")
        rows = index.filled(False)
    if isinstance(index, tuple) or rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise IndexError(
            "choose rows by an integer, a slice, or a flat list of integers or booleans, not "
            f"{type(index).__name__} {index!r:.60}; for a field, use .features or .labels"
        )
    if rows.dtype.kind == "b":
        if len(rows) != length:
            raise IndexError(f"{len(rows)} booleans cannot choose among {length} rows")
        return np.flatnonzero(rows)
    if not rows.size:
        return np.empty(0, np.int64)
    for extreme in (int(rows.min()), int(rows.max())):
        if not -length <= extreme < length:
            raise _out_of_range(extreme, length)
    return rows.astype(np.int64) % length


def is_single(index: Any) -> bool:
    """Whether `index` is one integer, of Python, NumPy or a tensor library."""
    if isinstance(index, int):
        return not isinstance(index, bool)
    return getattr(index, "ndim", None) == 0 and np.asarray(index).dtype.kind in "iu"


def _out_of_range(row: int, length: int) -> IndexError:
    return IndexError(f"row {row} is out of range for {length} rows")


def as_array(rows: Rows) -> Ints:
    return np.arange(rows.start, rows.stop, dtype=np.int64) if isinstance(rows, range) else rows


def as_index(rows: Rows) -> slice | Ints:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def pick(rows: Rows, chosen: Rows) -> Rows:
    """The entries of `rows` at the positions `chosen`."""
    if isinstance(chosen, range):
        return rows[chosen.start : chosen.stop]
    if isinstance(rows, range):
        return chosen + rows.start if rows.start else chosen
    return rows[chosen]


def ceil_divide(total: int, step: int) -> int:
    return -(-total // step)


def in_steps(rows: Rows, step: int) -> Iterator[Rows]:
    return (rows[start : start + step] for start in range(0, len(rows), step))


def in_budgets(sizes: Ints, budget: int) -> Iterator[range]:
    """Runs of positions whose sizes add up to at most `budget`. A larger size is a run alone."""
    ends, start = np.cumsum(sizes), 0
    while start < len(ends):
        limit = ends[start] - sizes[start] + budget
        stop = max(start + 1, int(ends.searchsorted(limit, "right")))
        yield range(start, stop)
        start = stop


def offsets_of(lengths: Any) -> Ints:
    """Where each of these lengths starts when laid end to end, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand(starts: Ints, counts: Ints, step: int = 1) -> Ints:
    """`counts[i]` numbers from `starts[i]` on, for each `i`."""
    offsets = offsets_of(counts) * step
    return np.repeat(starts - offsets[:-1], counts) + np.arange(0, offsets[-1], step)


def members(offsets: Ints, rows: Rows) -> tuple[Ints, Ints]:
    """The numbers between the offsets of these rows, end to end, and how many each row has."""
    first = offsets[as_array(rows)]
    counts = offsets[as_array(rows) + 1] - first
    return expand(first, counts), counts
