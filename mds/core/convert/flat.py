"""`FlatColumn`, the form that every library's columns are converted to first."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from mds.base.errors import SchemaError
from mds.core import strings
from mds.core.convert.choices import NeedsTextError, Path, UnfitError
from mds.core.dtypes import (
    INT64,
    Array,
    Bytes,
    Classes,
    DType,
    Ints,
    blanks,
    cast_exactly,
    dtype_name,
    is_string,
    of_any_width,
)
from mds.core.rows import offsets_of
from mds.core.sorting import string_ranks
from mds.core.spans import Spans


@dataclass(frozen=True)
class EncodedStrings:
    """Strings as Arrow and our files hold them, so that an import need not decode them."""

    offsets: Ints
    data: Bytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.data.nbytes

    def at(self, positions: Ints) -> tuple[Ints, Bytes]:
        """The offsets and the bytes of these strings."""
        starts, stops = self.offsets[positions], self.offsets[positions + 1]
        return offsets_of(stops - starts), Spans(self.data, starts, stops - starts, 1).packed()


def encoded(elements: Array) -> Array | EncodedStrings:
    """A flat array as the `elements` of a `FlatColumn`."""
    return EncodedStrings(*strings.join(elements)) if is_string(elements.dtype) else elements


class Columns(NamedTuple):
    """Some rows of a table. Each member of a struct is a column of its own."""

    flat: list[FlatColumn]
    metadata: dict[str, list[Any]]
    """The values of the columns that go into the examples' metadata, by name."""


@dataclass(frozen=True)
class FlatColumn:
    """Some rows of one column: all their elements in a line, their axes, and their nulls."""

    path: Path
    dtype: DType
    elements: Any
    """An array, or `EncodedStrings`. A null is zero, empty, or the code -1."""
    present: tuple[Array | None, ...] = (None,)
    """Which rows are not null, and then which entries along each axis. None means all.

    A null list is empty, and everything inside a null of fixed size is null too.
    """
    axes: tuple[Ints | int, ...] = ()
    """The offsets of each ragged axis, then the size of each fixed one."""
    classes: Classes | None = None
    class_dtype: DType | None = None
    """The dtype that the values had before they became `classes`."""
    is_untyped: bool = False
    """Whether nothing but nulls was seen, so that its dtype is only a default."""

    @property
    def levels(self) -> list[Ints]:
        return [axis for axis in self.axes if not isinstance(axis, int)]

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the fixed axes."""
        return tuple(axis for axis in self.axes if isinstance(axis, int))

    def under(self, axis: Ints | int, present: Array | None) -> FlatColumn:
        """The same elements, with the rows grouped along a new outermost axis."""
        return replace(self, axes=(axis, *self.axes), present=(present, *self.present))

    def items_shape(self, rows: int) -> tuple[int, ...]:
        """The shape of the array that lies below the ragged levels."""
        return (self.levels[-1][-1] if self.levels else rows, *self.shape)

    def decoded(self) -> Array:
        """The elements as a flat array."""
        if not is_string(self.dtype):
            return np.asarray(self.elements)
        return strings.split(self.elements.offsets, self.elements.data, self.dtype)

    def own_nulls(self, axis: int) -> Array | None:
        """The nulls along an axis, except those inside an outer null. Axis 0 is the rows."""
        if (present := self.present[axis]) is None:
            return None
        nulls, outer = ~present, self.present[axis - 1] if axis else None
        if outer is not None and isinstance(size := self.axes[axis - 1], int):
            nulls &= np.repeat(outer, size)
        return nulls if nulls.any() else None

    def mask(self, rows: int) -> tuple[list[Ints], Array] | None:
        """The coarsest mask that marks every null: one for each row, step or element.

        It comes with its ragged levels: one for a mask of steps, otherwise none.
        """
        axes = [axis for axis in range(len(self.present)) if self.own_nulls(axis) is not None]
        if not axes:
            return None
        present, shape = np.asarray(self.present[axes[-1]]), self.shape
        if axes == [0] or (not self.levels and math.prod(shape) == 1):
            return [], present
        if not self.levels:
            return [], np.repeat(present, math.prod(shape[axes[-1] :])).reshape(rows, *shape)
        if axes[-1] > 1:
            raise UnfitError(
                "a null lies within one step of a list, and a mask can only mark whole steps",
                "replace such nulls with a value",
            )
        return self.levels[:1], present

    def with_ragged_rows(self, rows: int) -> FlatColumn:
        """The column with its first fixed axis as a ragged one."""
        if not self.axes:
            raise SchemaError(
                "it holds single values, so it cannot be made ragged", "leave it out of ragged="
            )
        (size, *inner), outer = self.axes, self.present[0]
        kept = np.ones(rows, np.bool_) if outer is None else outer
        present = [
            None
            if each is None
            else each.reshape(rows, len(each) // max(1, rows))[kept].reshape(-1)
            for each in self.present[1:]
        ]
        chosen = np.flatnonzero(np.repeat(kept, math.prod(self.shape)))
        elements, axes = encoded(self.decoded()[chosen]), (offsets_of(kept * size), *inner)
        return replace(self, elements=elements, present=(outer, *present), axes=axes)

    def without_classes(self) -> FlatColumn:
        """The column with the name of each class in place of its code."""
        if self.classes is None or (dtype := self.class_dtype) is None:
            return replace(self, classes=None)
        # The code of a null is -1, which takes the blank at the end.
        names = np.concatenate([np.array(self.classes, dtype), blanks((1,), dtype)])
        elements = encoded(names[self.elements])
        return replace(self, dtype=dtype, elements=elements, classes=None, class_dtype=None)

    def as_classes(self, *, sort: bool = False) -> FlatColumn:
        """The column with a code for each distinct value, in the order that they come or sorted."""
        if self.classes is not None:
            return self
        present, elements = self.present[-1], self.elements
        rows = np.arange(len(elements)) if present is None else np.flatnonzero(present)
        codes, names = np.full(len(elements), -1), list[Any]()
        if len(rows) and self.dtype.kind not in "iuT":
            raise SchemaError(
                f"classes are text or integers, found {dtype_name(self.dtype)}",
                "convert the column; in pandas, integers with gaps need .astype('Int64')",
            )
        if len(rows) and self.dtype.kind == "T":
            ranks = string_ranks(elements.offsets, elements.data)[rows]
            firsts, codes[rows] = _numbered(ranks, sort)
            offsets, data = elements.at(rows[firsts])
            names = strings.split(offsets, data, self.dtype).tolist()
        elif len(rows):
            firsts, codes[rows] = _numbered(np.unique(elements[rows], return_inverse=True)[1], sort)
            names = elements[rows[firsts]].tolist()
        return replace(
            self, dtype=INT64, elements=codes, classes=tuple(names), class_dtype=self.dtype
        )


def _numbered(ranks: Ints, sort: bool) -> tuple[Ints, Ints]:
    """For each distinct rank, where it first comes; and for each rank, which of those it is."""
    firsts = np.full(ranks.max() + 1, len(ranks))
    np.minimum.at(firsts, ranks, np.arange(len(ranks)))
    used = np.flatnonzero(firsts < len(ranks))
    order, codes = used if sort else used[firsts[used].argsort()], np.empty_like(firsts)
    codes[order] = np.arange(len(order))
    return firsts[order], codes[ranks]


def exact_float(value: Decimal) -> float:
    """The float that prints as this number."""
    if value.is_finite() and Decimal(repr(float(value))) != value:
        raise NeedsTextError(
            f"no dtype holds {value!r:.60} exactly", "convert it to a float or text"
        )
    return float(value)


def flat_column(path: Path, array: Array, present: Array | None = None) -> FlatColumn:
    """Rows of an array. `present` has one entry for each row, or else for each element."""
    array = cast_exactly(array, dtype := of_any_width(array.dtype))
    shape, levels = array.shape, [present] + [None] * (array.ndim - 1)
    if present is not None and present.ndim > 1:
        levels = [*[None] * (array.ndim - 1), present.reshape(-1)]
    elif present is not None:
        levels = [np.repeat(present, math.prod(shape[1:stop])) for stop in range(1, len(shape) + 1)]
    return FlatColumn(path, dtype, encoded(array.reshape(-1)), tuple(levels), shape[1:])
