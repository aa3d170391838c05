"""`ds.windows`: an example for each window that slides along the steps of a row."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, warn
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.merge.window_mark import WindowMark, mark_of, single_columns
from mds.core.rows import Rows, Steps, as_array, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.ops import row_lengths
from mds.ops.columns import chosen_fields
from mds.sources.base import Source, Table, crop
from mds.sources.memory import blank_rows
from mds.sources.selection import excerpt
from mds.sources.side_by_side import SideBySide, beside, with_schema
from mds.sources.streaming import lengths_by_reading, portions

NEXT = ".next"
"""Ends the name of the label that holds a field's horizon."""


def windows(
    source: Source,
    names: list[str],
    size: int,
    stride: int,
    horizon: int,
    progress: Progress | None,
) -> Source:
    row_lengths.check_step_counts(size=size, stride=stride, horizon=horizon)
    fields = chosen_fields(source.schema, names)
    for field in fields:
        if field.depth > 1 or not (field.depth or field.time_axis):
            raise SchemaError(
                f"fields: {field.name!r}, {field.column}, is not one series for each example",
                "make series of a table's rows with series(), name fields with one ragged level, "
                "or give this one a time_axis with mds.Field",
            )
    dense = [field for field in fields if not field.depth]
    if len(dense) < len(fields):
        lengths = row_lengths.common_lengths(
            source, [field for field in fields if field.depth], progress
        )
    else:  # A row ends at the last step that is valid in any of the fields.
        with Meter(progress, source.length * len(dense)) as meter:
            lengths = np.max([row_lengths.steps(source, field, meter) for field in dense], axis=0)
    for field in dense:
        if field.steps < lengths.max(initial=0) or field.steps != dense[0].steps:
            raise SchemaError(
                f"fields: {field.name!r} has {field.steps} steps, which the others do not match",
                "name only fields with the same steps",
            )
    if any(each.decodes_files for each in source.walk()):
        # A file that does not decode has no steps, and must not pass for one that is too short.
        source.take(np.flatnonzero(lengths == 0), [field.values_key for field in fields])
    counts = np.maximum((lengths - size - horizon) // stride + 1, 0)
    if source.length and not counts.any():
        warn(
            f"there are no windows, as one takes {size + horizon:,} steps and the longest row has "
            f"{lengths.max():,}"
        )
    past = Windows(source, names, size, stride, counts, span=size + horizon)
    cut: Source = past
    if horizon:
        future = Windows(with_schema(source, Schema(fields)), names, horizon, stride, counts, size)
        cut = beside([past, _as_labels(future, source.schema)])
    mark = _mark(source.schema, names, size + horizon, stride, int(counts.max(initial=0)))
    return with_schema(cut, mark.put_on(cut.schema))


def _mark(rows: Schema, names: list[str], span: int, stride: int, most: int) -> WindowMark:
    """`most` is the largest number of windows in a row. The rows may be windows themselves."""
    earlier = mark_of(rows) or WindowMark([], [])
    if earlier.cut is None:
        return earlier
    repeated = [each for each in single_columns(rows) if each not in names]
    cut = None if span > stride and most > 1 else [*earlier.cut, span, stride]
    return WindowMark(repeated, cut)


def _as_labels(future: Source, taken: Schema) -> Source:
    fields = future.schema.fields
    labels = [replace(field, name=field.name + NEXT, role="label") for field in fields]
    for name in (label.name for label in labels if label.name in taken):
        raise SchemaError(f"horizon: there is a field {name!r} already", "rename it")
    schema = Schema(tuple(labels))
    keys = zip(schema.columns, future.schema.columns, strict=True)
    return SideBySide(schema, future.length, {key: (future, own) for key, own in keys})


class Windows(Source):
    """Row `i` of the source has `counts[i]` windows. Its other fields are repeated for each.

    Args:
        offset: The step at which the first window starts.
        span: The steps that an example uses from its start on, if a horizon makes them more.
    """

    operation = "windows"
    expands_rows = True

    def __init__(
        self,
        source: Source,
        names: Sequence[str],
        size: int,
        stride: int,
        counts: Ints,
        offset: int = 0,
        span: int | None = None,
    ) -> None:
        self.offset, self._span = offset, size if span is None else span
        self._source, self.names, self._size, self._stride = source, names, size, stride
        self._first_windows = offsets_of(counts)
        self.schema = source.schema.with_fields(with_steps(source.schema[n], size) for n in names)
        self.length, self.access = int(self._first_windows[-1]), source.access
        self._cut = {key for name in names for key in source.schema[name].step_keys}

    @property
    def _counts(self) -> Ints:
        """Pickling reads each argument of the constructor from an attribute."""
        return np.diff(self._first_windows)

    def children(self) -> Sequence[Source]:
        return [self._source]

    def _steps(self, windows: Rows) -> Steps:
        """Which steps of which of the source's rows these windows are."""
        windows = as_array(windows)
        rows = self._first_windows.searchsorted(windows, "right") - 1
        starts = self.offset + (windows - self._first_windows[rows]) * self._stride
        return Steps(rows, starts, np.full(len(rows), self._size))

    def rows_below(self, windows: Rows) -> Ints:
        return self._steps(windows).rows

    def spans(self, windows: Rows) -> tuple[Ints, Ints, Ints]:
        """For each window: its row in the source, and the steps where its use starts and stops."""
        rows, starts, _ = self._steps(windows)
        return rows, starts, starts + self._span

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        steps = self._steps(rows)
        table = self._source.take(steps.rows, [key for key in keys if key not in self._cut])
        for key in self._cut.intersection(keys):
            if self._source.schema.column(key).depth:
                items = crop(self._source, steps, key).values
                values = items.reshape(len(rows), *self.schema.column(key).shape)
            else:
                values = dense_steps(self._source, steps, key, self._size)
            table[key] = ragged.to_stored(values)
        return table

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key in self._cut:
            return lengths_by_reading(self, rows, key)
        return self._source.lengths(self._steps(rows).rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        steps = self._steps(rows)
        used, positions = np.unique(steps.rows, return_inverse=True)
        counts = self._first_windows[used + 1] - self._first_windows[used]
        shape = self._size, self._stride, counts, self.offset, self._span
        own = Windows(excerpt(self._source, used), self.names, *shape)
        return own, own._first_windows[positions] + (steps.starts - self.offset) // self._stride


def dense_steps(source: Source, steps: Steps, key: Key, size: int) -> Array:
    """These steps of a column that has a time axis, each row padded to `size`."""
    field, (dtype, shape, _) = source.schema[key.field], source.schema.column(key)
    axis = (field.time_axis or 1) if len(shape) == len(field.shape) else 1
    out = np.empty((len(steps.rows), *shape[: axis - 1], size, *shape[axis:]), dtype)
    by_step, order = np.moveaxis(out, axis, 1), np.argsort(steps.rows)
    rising = steps.rows[order]
    for some in portions(source, [key], np.unique(rising)):
        # Ask for a single row as a range: it may be long, and in memory that copies nothing.
        whole = source.take_decoded(range(some[0], some[0] + 1) if len(some) == 1 else some, key)
        own = order[slice(*rising.searchsorted([some[0], some[-1] + 1]))]
        rows = np.searchsorted(some, steps.rows[own])[:, None]
        times = np.minimum(steps.starts[own, None] + np.arange(size), field.steps - 1)
        by_step[own] = np.moveaxis(whole, axis, 1)[rows, times]
    if (steps.counts < size).any():
        is_padding = np.arange(size) >= steps.counts[:, None]
        by_step[is_padding] = blank_rows(replace(field, shape=()), 1) if key.kind == "values" else 0
    return out


def with_steps(field: FieldSchema, size: int) -> FieldSchema:
    """The field as a dense one of `size` steps."""
    mask: Any = field.mask
    if field.depth:
        mask = Column(mask.dtype, (size,)) if field.masks_steps else mask
        return replace(field, shape=(size, *field.shape), depth=0, mask=mask, time_axis=1)

    def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = field.time_axis if len(shape) == len(field.shape) else 1
        return tuple(size if each == axis else own for each, own in enumerate(shape, 1))

    mask = mask._replace(shape=cut(mask.shape)) if field.masks_steps else mask
    return replace(field, shape=cut(field.shape), mask=mask)
