"""Rows of unequal length, stored without padding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from mds.base.arguments import check
from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.base.pickling import picklable
from mds.base.threads import PORTION_BYTES, run_all
from mds.core import strings
from mds.core.convert.arrays import of_lists, to_array
from mds.core.convert.libraries import holds_nulls, is_arrow, is_foreign, refuse_pil_image
from mds.core.dtypes import (
    INT64,
    Array,
    Classes,
    DType,
    Ints,
    as_bytes,
    canonical_bytes,
    cast_exactly,
    dtype_name,
    from_bytes,
    is_string,
    refuse_integers_beside_floats,
    widest,
)
from mds.core.rows import Rows, Steps, expand, in_steps, is_single, offsets_of, to_rows
from mds.core.spans import Spans, step_mask


class Ragged:
    """Rows of unequal length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` may itself be a `Ragged`, as for documents of sentences of words.
    """

    __slots__ = ("_offsets", "_values")

    def __init__(self, values: Any, offsets: Any) -> None:
        self._values: Values = to_values(values)
        with concerning("offsets"):
            array = to_array(offsets)
        check_offsets(array, len(self._values))
        self._offsets: Ints = array.astype(np.int64, copy=False)

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: DTypeLike | None = None) -> Ragged:
        """Copy rows into a `Ragged`.

        Each level of nested lists is a ragged level, whatever its lengths. An array is ragged on
        its first axis only. Empty rows do not affect the dtype.
        """
        # A Series gives its rows when iterated, but a table gives its columns, and Arrow scalars.
        if is_foreign(type(rows)) and not hasattr(type(rows), "to_list"):
            rows = to_values(rows, "rows")
        rows = check("rows", rows, Iterable[Any])
        try:
            dtype = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError):
            raise ArgumentError(f"dtype must be a NumPy dtype, found {dtype!r:.40}") from None
        for number, row in enumerate(rows):
            if not _is_sequence(row):
                refuse_pil_image(type(row))
                raise SchemaError(
                    f"row {number} is {row!r:.40}", "each row must be a list or array"
                )
        filled = [row for row in rows if len(row)]
        deciding = filled or [row for row in rows if hasattr(row, "dtype")][:1]
        values: Values
        if any(_is_nested(row) for row in filled):
            values = cls.from_rows(chain.from_iterable(filled), dtype)
        elif all(isinstance(row, list | tuple) for row in deciding):
            flat: Any = list(chain.from_iterable(filled))
            if dtype is not None and is_string(dtype):
                flat = np.fromiter(flat, object, len(flat))
            elif dtype is not None and dtype.kind in "US":
                flat = of_lists(flat)
            values = _join_rows([to_array(flat)], dtype)
        elif isinstance(deciding[0], Ragged):  # All rows are empty, but their depth is known.
            levels, items = unnest(deciding[0])
            values = nest(levels, _join_rows([items], dtype))
        else:
            arrays = [to_array(row) for row in deciding]
            if dtype is None:
                pairs = zip(arrays, deciding, strict=True)
                refuse_integers_beside_floats(a.dtype for a, row in pairs if hasattr(row, "dtype"))
            values = _join_rows(arrays, dtype)
        return cls(values, offsets_of([len(row) for row in rows]))

    @property
    def values(self) -> Values:
        return self._values

    @property
    def offsets(self) -> Ints:
        return self._offsets

    @property
    def lengths(self) -> Ints:
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """As an array's shape, with `None` for each ragged axis."""
        return (len(self), None, *self._values.shape[1:])

    @property
    def nbytes(self) -> int:
        if not is_string(self.dtype):
            return self._offsets.nbytes + self._values.nbytes
        levels = stored_levels(self)
        return sum(map(len, levels)) * INT64.itemsize + int(levels[-1][-1])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: slice | list[int]) -> Ragged: ...
    @overload
    def __getitem__(self, index: Any) -> Values: ...
    def __getitem__(self, index: Any) -> Values:
        """One row, or `[row, steps]` of it; a `Ragged` for a slice, integers or booleans."""
        if isinstance(index, tuple) and len(index) > 1 and is_single(index[0]):
            steps: Values = self[index[0]][index[1:] if len(index) > 2 else index[1]]
            return steps
        chosen: Ragged = take(self, to_rows(index, len(self)))
        return chosen.values if is_single(index) else chosen

    def __iter__(self) -> Iterator[Values]:
        return (self._values[start:stop] for start, stop in pairwise(self._offsets.tolist()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ragged):
            return NotImplemented
        (levels, items), (other_levels, other_items) = map(unnest, map(to_stored, (self, other)))
        return (
            (self.dtype, self.shape) == (other.dtype, other.shape)
            and all(map(np.array_equal, levels, other_levels))
            and np.array_equal(canonical_bytes(items), canonical_bytes(other_items))
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """The rows as one array if they are equally long, as those of one picture are."""
        levels, items = unnest(self)
        sizes = [np.unique(np.diff(offsets)).tolist() or [0] for offsets in levels]
        if any(len(each) > 1 for each in sizes):
            raise TypeError(
                "the rows of this Ragged differ in length, so it is not one array; use its "
                ".values, or the set's .padded()"
            )
        shape = (len(self), *(size for (size,) in sizes), *items.shape[1:])
        return np.asarray(items.reshape(shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Ragged(shape={self.shape}, dtype={dtype_name(self.dtype)})"


Values: TypeAlias = Array | Ragged


def to_values(data: Any, argument: str = "values") -> Values:
    if isinstance(data, Ragged):
        return data
    with concerning(argument):
        if not is_foreign(type(data)):
            return to_array(data)
        values, present, _ = of_foreign(data, keeps_classes=False)
        if present is not None:
            raise holds_nulls(data)
        return values


def of_foreign(
    data: Any, *, keeps_classes: bool, classes: Classes | None = None
) -> tuple[Values, Values | None, Classes | None]:
    """The values, the mask of nulls and the classes of data from pandas, polars or Arrow."""
    from mds.core.convert.foreign import unpack  # Here, to keep `import mds` quick.

    levels, items, mask, classes = unpack(data, keeps_classes=keeps_classes, classes=classes)
    return nest(levels, items), None if mask is None else nest(*mask), classes


def check_offsets(array: Array, items: int) -> None:
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        found = f"{dtype_name(array.dtype)} of shape {array.shape}"
    elif array[0] != 0 or array[-1] != items:
        found = f"they run from {array[0]} to {array[-1]}"
    elif (falls := array[1:] < array[:-1]).any():
        found = f"they fall at position {falls.argmax() + 1}"
    else:
        return
    raise SchemaError(
        f"offsets must be integers that rise from 0 to len(values) = {items}, found: {found}",
        "mds.Ragged.from_rows builds them for you",
    )


def _is_sequence(item: Any) -> bool:
    if isinstance(item, list | tuple | range) or bool(getattr(item, "shape", ())):
        return True
    return is_arrow(item)


def _is_nested(row: Any) -> bool:
    return isinstance(row, Ragged) or (isinstance(row, list | tuple) and _is_sequence(row[0]))


def _join_rows(arrays: Sequence[Array], dtype: DTypeLike | None) -> Array:
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise SchemaError(
            f"rows may differ on their first axis only, found items of shapes {list(shapes)[:4]}",
            _remedy_for_shapes([array.shape for array in arrays]),
        )
    dtypes = {array.dtype for array in arrays}
    if dtype is not None:
        target = np.dtype(dtype)
        if target.kind in "US" and not target.itemsize:
            target = np.result_type(target, *dtypes)
    elif all(each.kind in "biufc" for each in dtypes):
        target = np.result_type(*dtypes)
    elif (common := widest(dtypes)) is not None:
        target = common
    else:
        names = sorted(map(dtype_name, dtypes))
        raise SchemaError(f"rows have the dtypes {names}", "convert them to one")
    return np.concatenate([cast_exactly(array, target) for array in arrays])


def _remedy_for_shapes(shapes: list[tuple[int, ...]]) -> str:
    if len(set(map(len, shapes))) > 1:
        return "give them all the same number of axes"
    if sum(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)) == 1:
        return "transpose them so that the axis of unequal length comes first"
    return "bring them to one size, or pass row.tolist() for each, which makes every axis ragged"


def wrap(values: Values, offsets: Ints) -> Ragged:
    """A `Ragged` of pieces that are known to fit, without checking them again."""
    ragged = object.__new__(Ragged)
    ragged._values, ragged._offsets = values, offsets
    return ragged


picklable(Ragged, wrap)


def unnest(values: Values) -> tuple[list[Ints], Array]:
    """The offsets of each level, outermost first, and the innermost items."""
    levels = []
    while isinstance(values, Ragged):
        levels.append(values.offsets)
        values = values.values
    return levels, values


def nest(levels: Sequence[Ints], items: Array) -> Any:
    """The inverse of `unnest`."""
    values: Values = items
    for offsets in reversed(levels):
        values = wrap(values, offsets)
    return values


def to_stored(values: Values) -> Any:
    """The stored form, in which strings are ragged rows of bytes. All else stays as it is."""
    if not is_string(values.dtype):
        return values
    levels, items = unnest(values)
    return nest_strings(levels, items.shape, *strings.join(items))


def from_stored(stored: Any, dtype: DType, shape: tuple[int, ...], depth: int) -> Any:
    """The inverse of `to_stored`."""
    if not is_string(dtype):
        return stored
    levels, data = unnest(stored)
    items = strings.split(levels[-1], data, dtype).reshape(len(levels[depth]) - 1, *shape)
    return nest(levels[:depth], items)


def nest_strings(levels: list[Ints], shape: tuple[int, ...], offsets: Ints, data: Array) -> Any:
    """The stored form of an array of strings of this shape, under these ragged levels."""
    count, *item_shape = shape
    # An item of several strings is one more level, whose lists all have the same length.
    items = [np.arange(count + 1, dtype=np.int64) * math.prod(item_shape)] if item_shape else []
    return nest([*levels, *items, offsets], data)


def stored_levels(values: Values) -> list[Ints]:
    """The offsets of the stored form of strings, without joining their bytes."""
    levels, items = unnest(values)
    offsets = offsets_of(strings.byte_lengths(items))
    return unnest(nest_strings(levels, items.shape, offsets, np.empty(0, np.uint8)))[0]


def level_lengths(levels: Sequence[Ints], rows: Rows) -> Ints:
    """`[depth, N]`: how many entries each of the rows has at each level."""
    counts = np.empty((len(levels), len(rows)), np.int64)
    if isinstance(rows, range):
        edges: Any = slice(rows.start, rows.stop + 1)
        for level, offsets in enumerate(levels):
            edges = offsets[edges]
            np.subtract(edges[1:], edges[:-1], counts[level])
        return counts
    low, high = rows, rows + 1
    for level, offsets in enumerate(levels):
        low, high = offsets[low], offsets[high]
        counts[level] = high - low
    return counts


def take(values: Any, rows: Rows) -> Any:
    """Rows of an array or a `Ragged`: a view for a range, else a copy."""
    if not isinstance(values, Ragged):
        return values[rows.start : rows.stop] if isinstance(rows, range) else _copy(values, rows)
    if isinstance(rows, range):
        offsets = values.offsets[rows.start : rows.stop + 1]
        return wrap(take(values.values, range(offsets[0], offsets[-1])), offsets - offsets[0])
    starts = values.offsets[rows]
    return _take_spans(values.values, starts, values.offsets[rows + 1] - starts)


def take_steps(values: Ragged, steps: Steps) -> Ragged:
    return _take_spans(values.values, values.offsets[steps.rows] + steps.starts, steps.counts)


def _take_spans(inner: Values, starts: Ints, lengths: Ints) -> Ragged:
    offsets = offsets_of(lengths)
    if isinstance(inner, Ragged) or not inner.flags.c_contiguous or is_string(inner.dtype):
        return wrap(take(inner, expand(starts, lengths)), offsets)
    packed = _spans(inner, starts, lengths).packed()
    return wrap(from_bytes(packed, inner.dtype, (offsets[-1], *inner.shape[1:])), offsets)


def _copy(array: Array, rows: Ints) -> Array:
    if not (array.flags.c_contiguous and array.flags.aligned):
        return np.ascontiguousarray(array[rows])  # `take` would first copy the whole array.
    row_bytes = array.nbytes // max(1, len(array))
    if len(rows) * row_bytes < 8 * PORTION_BYTES or is_string(array.dtype):  # No gain in threads.
        return array.take(rows, 0)
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)

    def fill(some: Rows) -> None:
        part = slice(some[0], some[-1] + 1)
        array.take(rows[part], 0, out[part], "clip")  # The default mode buffers `out`.

    run_all(fill, in_steps(range(len(rows)), max(1, 4 * PORTION_BYTES // row_bytes)))
    return out


def _spans(items: Array, starts: Ints, lengths: Ints) -> Spans:
    item_bytes = items.itemsize * math.prod(items.shape[1:])
    return Spans(as_bytes(items), starts * item_bytes, lengths, item_bytes)


def pad_spans(spans: Spans, item_shape: tuple[int, ...], fill: Array) -> tuple[Array, Array]:
    """Spans as the rows of one array, and the mask of their steps."""
    steps = int(spans.counts.max(initial=0))
    shape = (len(spans.counts), steps, *item_shape)
    return from_bytes(spans.padded(steps, fill), fill.dtype, shape), step_mask(spans.counts, steps)


def pad(ragged: Ragged, rows: Rows, fill: Array) -> tuple[Array, Array]:
    """The rows as one array, padded at the end of each ragged axis, and its mask."""
    inner = ragged.values
    if isinstance(rows, range) or isinstance(inner, Ragged) or not inner.flags.c_contiguous:
        ragged = take(ragged, rows)
        inner, starts, lengths = ragged.values, ragged.offsets[:-1], ragged.lengths
    else:
        starts = ragged.offsets[rows]
        lengths = ragged.offsets[rows + 1] - starts
    if not isinstance(inner, Ragged):
        return _pad_items(inner, starts, lengths, fill)
    items, valid = pad(inner, range(len(inner)), fill)
    values, _ = _pad_items(items, starts, lengths, fill)
    mask, _ = _pad_items(valid, starts, lengths, np.array(False))
    return values, mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))


def _pad_items(items: Array, starts: Ints, lengths: Ints, fill: Array) -> tuple[Array, Array]:
    if not is_string(items.dtype):
        return pad_spans(_spans(items, starts, lengths), items.shape[1:], fill)
    mask = step_mask(lengths, int(lengths.max(initial=0)))
    values = np.full((*mask.shape, *items.shape[1:]), fill, items.dtype)
    values[mask] = _copy(items, expand(starts, lengths))
    return values, mask
