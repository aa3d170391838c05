"""Statistics of a field's valid values, in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.dtypes import Array, Ints, kind
from mds.core.masks import names_a_class, valid_items
from mds.core.rows import Rows
from mds.core.schema import FieldSchema
from mds.ops.columns import RowValues, column_meter, row_values
from mds.sources.base import Source
from mds.sources.streaming import portions

Axes: TypeAlias = int | Sequence[int] | None

# Values are converted to float64, which makes this much of a one-byte dtype 4 MiB.
_BYTES_AT_ONCE = 512 << 10


@dataclass(frozen=True, eq=False)
class Stats:
    """Each attribute has the axes that were not pooled, or is a NumPy scalar if none is left.

    Where `count` is 0, the others are NaN.
    """

    count: Ints
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]


class _Moments(NamedTuple):
    size: Array
    mean: Array
    squares: Array
    """The sum of squared distances from the mean. A plain sum of squares would lose precision."""
    low: Array
    high: Array


def column_stats(source: Source, name: Any, axis: Axes, progress: Progress | None) -> Stats:
    with column_meter(source, progress, name) as meter:
        with concerning("name"):
            column = row_values(source, name, meter)
            _require_numbers(column, name)
        return stats(column.source, column.field, pooled_axes(column.field, axis), meter)


def _require_numbers(column: RowValues, name: Any) -> None:
    # Lists and mixed values come as codes that only tell them apart, and have no mean.
    is_numbered = column.names is not None and column.field.classes is None
    if is_numbered or kind(column.field.dtype) not in "biuf":
        found = "lists or mixed values" if is_numbered else column.field.column
        subject = repr(name) if isinstance(name, str) else "the array"
        raise SchemaError(f"{subject} holds {found}", "choose a column of real numbers")


def pooled_axes(field: FieldSchema, axis: Axes) -> tuple[int, ...]:
    """The axes that the `axis` argument names, numbered as in the padded field."""
    rank, steps = 1 + field.depth + len(field.shape), set(range(1, field.depth + 1))
    if axis is None:
        return tuple(sorted({0, field.time_axis or 0, *steps}))
    given = [axis] if isinstance(axis, int) else list(axis)
    axes = {each % rank for each in given}
    if len(axes) < len(given) or not all(-rank <= each < rank for each in given):
        raise SchemaError(
            f"axis={axis} does not fit field {field.name!r}, {field.column}",
            f"name each of 0 to {rank - 1} at most once",
        )
    if not steps <= axes:
        raise SchemaError(
            f"axis={axis} leaves out a ragged axis of field {field.name!r}, {field.column}",
            "add it, or use padded()",
        )
    return tuple(sorted(axes))


def stats(source: Source, field: FieldSchema, axes: tuple[int, ...], meter: Meter) -> Stats:
    with np.errstate(all="ignore"):
        parts = _portion_moments(source, field, axes, meter)
        if 0 in axes:
            moments = reduce(_combined, parts)
        else:
            moments = _Moments(*map(np.concatenate, zip(*parts, strict=True)))
        size, mean, squares, low, high = moments
        std = np.sqrt(np.maximum(squares, 0) / size)
    return Stats(
        size[()], *(np.where(size > 0, each, np.nan)[()] for each in (mean, std, low, high))
    )


def _portion_moments(
    source: Source, field: FieldSchema, axes: tuple[int, ...], meter: Meter
) -> Iterator[_Moments]:
    """The moments of each portion. The first portion is empty, so that there is always one."""
    own_axes = tuple({max(0, axis - field.depth) for axis in axes})
    all_rows = [range(0), *portions(source, [field.values_key], budget=_BYTES_AT_ONCE)]
    for rows in meter.counting(all_rows):
        levels, items, valid = _read(source, field, rows)
        if 0 in axes or not field.depth:
            # One ragged row may be far larger than a portion.
            step = max(1, _BYTES_AT_ONCE // max(1, items[:1].nbytes))
            for some in (slice(n, n + step) for n in range(0, max(1, len(items)), step)):
                yield _moments(items[some], valid[some], own_axes)
            continue
        edges = reduce(lambda outer, offsets: offsets[outer], levels, np.arange(len(rows) + 1))
        for row in map(slice, edges[:-1], edges[1:]) if len(rows) else [slice(0)]:
            yield _Moments(
                *(each[None][: len(rows)] for each in _moments(items[row], valid[row], own_axes))
            )


def _read(source: Source, field: FieldSchema, rows: Rows) -> tuple[list[Array], Array, Array]:
    values = source.take_decoded(rows, field.values_key)
    levels, items = ragged.unnest(values)
    valid: Any = valid_items(
        field, values, field.mask and source.take_decoded(rows, field.mask_key)
    )
    valid = True if valid is None else valid
    if field.classes is not None:
        valid = valid & names_a_class(items, field.classes)
    return levels, items, np.broadcast_to(valid, items.shape)


def _moments(items: Array, valid: Array, axes: tuple[int, ...]) -> _Moments:
    values, size = items.astype(np.float64), np.asarray(valid.sum(axes))
    where: Any = True if valid.all() else valid
    low = values.min(axes, initial=np.inf, where=where)
    high = values.max(axes, initial=-np.inf, where=where)
    mean = values.sum(axes, where=where) / np.maximum(size, 1)
    values -= np.expand_dims(mean, axes)
    # The centred values should add up to 0. What they do add up to corrects the mean's rounding.
    error = np.nan_to_num(values.sum(axes, where=where) / np.maximum(size, 1), posinf=0, neginf=0)
    squares = np.square(values, values).sum(axes, where=where) - size * error**2
    return _Moments(size, *map(np.asarray, (mean + error, squares, low, high)))


def _combined(a: _Moments, b: _Moments) -> _Moments:
    size = np.asarray(a.size + b.size)
    weight, shift = b.size / np.maximum(size, 1), b.mean - a.mean
    mean = np.where(np.isfinite(shift), a.mean + shift * weight, a.mean + b.mean)
    squares = a.squares + b.squares + a.size * weight * shift * shift
    return _Moments(size, mean, squares, np.minimum(a.low, b.low), np.maximum(a.high, b.high))
