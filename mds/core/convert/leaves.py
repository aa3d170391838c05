"""A leaf: some rows of one column, flat, with its nulls."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.core import ragged, strings
from mds.core.convert.choices import Path
from mds.core.dtypes import (
    BYTES,
    INT64,
    Array,
    DType,
    Ints,
    cast_exactly,
    is_string,
    kind,
    of_any_width,
    widest,
)
from mds.core.rows import offsets_of
from mds.core.schema import Classes, Column

UINT64 = np.dtype(np.uint64)
_FAMILIES = {"b": "bools", "T": "text", "O": "bytes", "M": "times", "m": "durations"}


@dataclass(frozen=True)
class Leaf:
    """Some rows of a column that holds no struct."""

    path: Path
    dtype: DType
    elements: Any
    """Flat, in stored form. Nulls are zero, empty, or the code -1."""
    present: tuple[Array | None, ...] = (None,)
    """For the rows and the entries along each axis, which are not null. None means all.

    A null list is empty, and all that lies in a null of fixed size is null too.
    """
    axes: tuple[Ints | int, ...] = ()
    """The offsets of each ragged axis, then the size of each fixed one."""
    classes: Classes | None = None
    is_untyped: bool = False
    """Whether nothing but nulls was seen, so that its dtype is only a default."""

    @property
    def levels(self) -> list[Ints]:
        return [axis for axis in self.axes if not isinstance(axis, int)]

    @property
    def column(self) -> Column:
        shape = tuple(axis for axis in self.axes if isinstance(axis, int))
        return Column(self.dtype, shape, len(self.axes) - len(shape))

    def under(self, axis: Ints | int, present: Array | None) -> Leaf:
        """The leaf as the entries of one more axis, on the outside."""
        return replace(self, axes=(axis, *self.axes), present=(present, *self.present))

    def items(self, rows: int) -> Any:
        """The elements in their shape, without the ragged levels."""
        shape = (self.levels[-1][-1] if self.levels else rows, *self.column.shape)
        if is_string(self.dtype):
            return ragged.nest_strings([], shape, self.elements.offsets, self.elements.values)
        return self.elements.reshape(shape)

    def decoded(self) -> Array:
        if not is_string(self.dtype):
            return np.asarray(self.elements)
        return strings.split(self.elements.offsets, self.elements.values, self.dtype)

    def own_nulls(self, axis: int) -> Array | None:
        """The nulls along an axis, but for those inside an outer null. The rows are axis 0."""
        if (present := self.present[axis]) is None:
            return None
        nulls, outer = ~present, self.present[axis - 1] if axis else None
        if outer is not None and isinstance(size := self.axes[axis - 1], int):
            nulls &= np.repeat(outer, size)
        return nulls if nulls.any() else None

    def mask(self, rows: int) -> Any:
        """The coarsest mask that marks every null: one for each row, step or element."""
        axes = [axis for axis in range(len(self.present)) if self.own_nulls(axis) is not None]
        if not axes:
            return None
        present, (_, shape, depth) = np.asarray(self.present[axes[-1]]), self.column
        if axes == [0]:
            return present
        if not depth:
            return np.repeat(present, math.prod(shape[axes[-1] :])).reshape(rows, *shape)
        if axes[-1] > 1:
            raise SchemaError(
                "a null lies within one step of a list, and a mask can only mark whole steps",
                "replace such nulls with a value",
            )
        return ragged.wrap(present, self.levels[0])

    def with_ragged_rows(self, rows: int) -> Leaf:
        """The leaf with its first fixed axis as a ragged one."""
        if not self.axes:
            raise SchemaError("ragged names it, but it holds single values", "leave it out there")
        (size, *inner), outer = self.axes, self.present[0]
        kept = np.ones(rows, np.bool_) if outer is None else outer
        present = [
            None
            if each is None
            else each.reshape(rows, len(each) // max(1, rows))[kept].reshape(-1)
            for each in self.present[1:]
        ]
        chosen = np.flatnonzero(np.repeat(kept, math.prod(self.column.shape)))
        elements, axes = ragged.take(self.elements, chosen), (offsets_of(kept * size), *inner)
        return replace(self, elements=elements, present=(outer, *present), axes=axes)

    def as_classes(self) -> Leaf:
        """The leaf with a code for each distinct value."""
        if self.classes is not None:
            return self
        present = self.present[-1]
        where = slice(None) if present is None else present
        values = self.decoded()[where]
        if len(values) and self.dtype.kind not in "iuT":
            raise SchemaError(
                f"classes are text or integers, found {self.column}",
                "convert the column; in pandas, integers with gaps need .astype('Int64')",
            )
        names: dict[Any, int] = {}
        codes = np.full(len(self.elements), -1)
        codes[where] = [names.setdefault(value, len(names)) for value in values.tolist()]
        return replace(self, dtype=INT64, elements=codes, classes=tuple(names))


def array_leaf(path: Path, array: Array, present: Array | None = None) -> Leaf:
    """Rows of an array. `present` has one entry for each row, or else for each element."""
    array = cast_exactly(array, dtype := of_any_width(array.dtype))
    shape, levels = array.shape, [present] + [None] * (array.ndim - 1)
    if present is not None and present.ndim > 1:
        levels = [*[None] * (array.ndim - 1), present.reshape(-1)]
    elif present is not None:
        levels = [np.repeat(present, math.prod(shape[1:stop])) for stop in range(1, len(shape) + 1)]
    return Leaf(path, dtype, ragged.to_stored(array.reshape(-1)), tuple(levels), shape[1:])


def common_dtype(dtypes: set[DType]) -> DType:
    """For values of one family. An integer that it cannot hold is refused when it is cast."""
    kinds = set(map(kind, dtypes))
    if dtypes and (same := widest(dtypes)) is not None:
        return same
    if kinds and kinds <= set("Mm"):
        return np.result_type(*dtypes)
    if kinds == set("iu"):
        return UINT64 if UINT64 in dtypes else np.result_type(*dtypes)
    return np.dtype(complex if "c" in kinds else float)


def family(dtype: DType) -> str:
    """Values of different families never share a column."""
    return _FAMILIES.get(of_any_width(dtype).kind, "numbers")


def zero(dtype: DType) -> Array:
    return np.array(b"", BYTES) if dtype == BYTES else np.zeros((), dtype)
