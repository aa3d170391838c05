"""What every kind of table is turned into first: batches of flat columns with their nulls."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mds.core import ragged, strings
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
from mds.core.errors import MdsError, SchemaError, concerning
from mds.core.rows import offsets_of
from mds.core.schema import Classes, Column, Schema

T = TypeVar("T")
Path: TypeAlias = tuple[str, ...]
"""The names of the structs around a column, and its own."""

# A batch is cut to about this size, and a part gathers as much.
BATCH_BYTES, BATCH_ROWS = 4 << 20, 1 << 16
UINT64 = np.dtype(np.uint64)
_FAMILIES = {"b": "bools", "T": "text", "O": "bytes", "M": "times", "m": "durations"}


def dotted(path: Path) -> str:
    return ".".join(path)


def names_of(path: Path) -> list[str]:
    """Each name by which a user may choose this column."""
    return list(accumulate(path, lambda outer, name: f"{outer}.{name}"))


def is_among(path: Path, names: Collection[str]) -> bool:
    return any(name in names for name in names_of(path))


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SchemaError(f"two columns have the name {name!r}", "rename one")


@dataclass(frozen=True)
class Choices:
    """The columns that the arguments of a call name."""

    labels: Collection[str]
    classes: Collection[str]
    ragged: Collection[str]
    metadata: Collection[str]
    fields: Collection[str] | None
    seen: dict[str, None] = field(default_factory=dict)
    """The name of every column and struct that was met, read or not."""

    def __deepcopy__(self, memo: object) -> Choices:
        return self  # There is one record of what was seen.

    def reads(self, path: Path) -> bool:
        """Whether anything at or below `path` is wanted."""
        self.seen[dotted(path)] = None
        if self.fields is None:
            return True
        named = [*self.fields, *self.labels, *self.classes, *self.ragged, *self.metadata]
        return is_among(path, named) or any(name.startswith(f"{dotted(path)}.") for name in named)

    def require_seen(self) -> None:
        for option in ("fields", "labels", "classes", "ragged", "metadata"):
            for name in getattr(self, option) or ():
                if name not in self.seen:
                    raise SchemaError(
                        f"{option}: there is no column {name!r}",
                        f"choose among {list(self.seen)!r:.400}",
                    )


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
        """Those along an axis that do not just lie in another null. The rows are axis 0."""
        if (present := self.present[axis]) is None:
            return None
        nulls, outer = ~present, self.present[axis - 1] if axis else None
        if outer is not None and isinstance(size := self.axes[axis - 1], int):
            nulls &= np.repeat(outer, size)
        return nulls if nulls.any() else None

    def mask(self, rows: int) -> Any:
        """The smallest kind that shows every null."""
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


class Columns(NamedTuple):
    leaves: list[Leaf]
    metadata: dict[str, list[Any]]


class Batch(NamedTuple):
    """Consecutive rows of a table."""

    length: int
    read: Callable[[range], Columns]
    """Some of them. It is called again, on fewer, to find the row that an error is about."""
    place: Callable[[int], str]
    """Such as "line 7", for a row of the batch."""
    file: str = "the table"
    known: Schema = Schema()
    """The schema of the set that the table was made from."""
    siblings: Sequence[Batch] = ()
    """If the table has several files, a batch of no rows for each."""


Batches: TypeAlias = Generator[Batch, None, None]
"""All of a table. Closing it releases the files and threads that it reads with."""


def blaming(work: Callable[[range], T], length: int, place: Callable[[int], str], file: str) -> T:
    """`work` on all rows. An error names the first row with which it arises."""

    def fails(count: int) -> bool:
        try:
            work(range(count))
        except MdsError:
            return True
        return False

    with concerning(file):
        try:
            return work(range(length))
        except MdsError:
            count = bisect_left(range(length), True, key=fails)
            if not count:
                raise
        with concerning(place(count - 1)):
            return work(range(count))  # It raises.
