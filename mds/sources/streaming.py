"""How much memory a source takes, and reading it in portions of a few megabytes."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from mds.base.threads import PORTION_BYTES
from mds.core.dtypes import INT64, Ints
from mds.core.ragged import level_lengths, unnest
from mds.core.rows import Rows, in_budgets, in_steps, pick
from mds.core.schema import METADATA, Column, Key
from mds.sources.base import ROWS_AT_ONCE, Source


def bytes_of(column: Column, sizes: list[int]) -> int:
    """The memory that a column takes, given its `Source.sizes`."""
    return sum(size + 1 for size in sizes[:-1]) * INT64.itemsize + sizes[-1] * column.item_bytes


def column_bytes(source: Source, key: Key) -> int:
    if source.table is not None and key in source.table:
        return int(source.table[key].nbytes)
    return bytes_of(source.schema.columns[key], source.sizes(range(source.length), key))


def total_bytes(source: Source) -> int:
    return sum(column_bytes(source, key) for key in source.schema.columns)


def field_bytes(source: Source) -> dict[str, int]:
    """For each field, the memory that its values and its mask take."""
    sizes = dict.fromkeys(source.schema, 0)
    for key in source.schema.columns.keys() - {METADATA}:
        sizes[key.field] += column_bytes(source, key)
    return sizes


def padded_bytes(source: Source) -> int:
    """The memory that a source takes with each ragged field as a dense array and a mask."""
    total, rows = total_bytes(source), range(source.length)
    for field in source.schema.ragged_fields if rows else ():
        key, longest = field.values_key, np.zeros(field.depth, np.int64)
        if field.depth == 1:
            longest[0] = max(source.lengths(s, key)[0].max() for s in in_steps(rows, ROWS_AT_ONCE))
        else:
            for portion in stream(source, key):
                levels = unnest(portion)[0][: field.depth]
                longest = np.maximum(longest, [np.diff(each).max(initial=0) for each in levels])
        padded = len(rows) * math.prod(longest.tolist()) * (field.column.item_bytes + 1)
        total += max(0, padded - column_bytes(source, key))
    return total


def row_bytes(source: Source, keys: Collection[Key], rows: Rows) -> Ints:
    """The memory that each row takes in these columns, and at least 1."""
    sizes = np.full(len(rows), _dense_bytes(source, keys))
    for key in keys:
        if (column := source.schema.columns[key]).depth:
            counts = source.lengths(rows, key)
            sizes += (1 + counts[:-1].sum(axis=0)) * INT64.itemsize + counts[-1] * column.item_bytes
    return sizes


def _dense_bytes(source: Source, keys: Collection[Key]) -> int:
    columns = (source.schema.columns[key] for key in keys)
    return max(1, sum(column.item_bytes for column in columns if not column.depth))


def portions(
    source: Source, keys: Collection[Key], rows: Rows | None = None, budget: int = PORTION_BYTES
) -> Iterator[Rows]:
    """Cut rows (by default all) into portions that hold about `budget` bytes of these columns."""
    rows = range(source.length) if rows is None else rows
    if not any(source.schema.columns[key].depth for key in keys):
        yield from in_steps(rows, max(1, budget // _dense_bytes(source, keys)))
        return
    for some in in_steps(rows, ROWS_AT_ONCE):
        yield from (pick(some, each) for each in in_budgets(row_bytes(source, keys, some), budget))


def stream(source: Source, key: Key) -> Iterator[Any]:
    """One whole column, a portion at a time."""
    return (source.take(rows, [key])[key] for rows in portions(source, [key]))


def lengths_by_reading(source: Source, rows: Rows, key: Key) -> Ints:
    """As `source.lengths`, for a view that knows them only once it has computed the values."""
    counts, start, step = [np.empty((source.schema.columns[key].depth, 0), np.int64)], 0, 1
    while len(some := rows[start : start + step]):
        stored = source.take(some, [key])[key]
        counts.append(level_lengths(unnest(stored)[0], range(len(some))))
        # Grow the portion towards the usual size, judging by the rows that were just read.
        start, step = start + step, max(1, min(8 * step, PORTION_BYTES * step // stored.nbytes))
    return np.concatenate(counts, axis=1)
