"""What a set's attributes return: its fields by name, its metadata, and arrays still on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mds.base.errors import ArgumentError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter
from mds.core import messagepack
from mds.core.dtypes import Array, Ints, dtype_name
from mds.core.ragged import Ragged, Values
from mds.core.rows import Rows, Steps, is_single, to_rows
from mds.core.schema import METADATA, FieldSchema, Key
from mds.sources.base import Source, crop
from mds.sources.streaming import column_bytes, portions

T = TypeVar("T", covariant=True)
D = TypeVar("D")


class ByField(Mapping[str, T]):
    """A read-only mapping, in order, by name or by position."""

    def __init__(self, fields: Mapping[str, FieldSchema], get: Callable[[FieldSchema], T]) -> None:
        self._fields, self._get = fields, get

    def __getitem__(self, key: str | int) -> T:
        if isinstance(key, int | np.integer):
            if not -len(self) <= key < len(self):
                raise IndexError(f"there is no position {key} among {list(self)}")
            key = list(self._fields)[key]
        if key not in self._fields:
            raise KeyError(f"{key!r} is not among {list(self)}")
        return self._get(self._fields[key])

    @overload
    def get(self, key: str | int) -> T | None: ...
    @overload
    def get(self, key: str | int, default: D) -> T | D: ...
    def get(self, key: str | int, default: Any = None) -> Any:
        try:
            return self[key]
        except LookupError:
            return default

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


@picklable
class Metadata(Sequence[Any]):
    """One item for each example. Each read decodes a new copy, so changing it changes no set."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, index: Any) -> Any:
        items = _decoded(self._source, to_rows(index, len(self)))
        return items[0] if is_single(index) else items

    def __iter__(self) -> Iterator[Any]:
        return metadata_items(self._source, Meter())

    def __len__(self) -> int:
        return self._source.length

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Metadata | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(
            ours is theirs or ours == theirs for ours, theirs in zip(self, other, strict=True)
        )

    def __repr__(self) -> str:
        shown = ", ".join(f"{item!r:.80}" for item in self[:3])
        return f"[{shown}{f', ... {len(self) - 3:,} more' if len(self) > 3 else ''}]"


def metadata_items(source: Source, meter: Meter) -> Iterator[Any]:
    for rows in meter.counting(portions(source, [METADATA], budget=1 << 18)):
        yield from _decoded(source, rows)


def _decoded(source: Source, rows: Rows) -> list[Any]:
    encoded = source.take(rows, [METADATA])[METADATA]
    with concerning(source.name or "the set"):
        return messagepack.decode_items(encoded)


@picklable
class LazyArray(NDArrayOperatorsMixin):
    """An array or a `Ragged` that is read when it is indexed. Axis 0 chooses what is read.

    Arithmetic and comparisons read all of it.
    """

    def __init__(self, source: Source, key: Key) -> None:
        self._source, self._key = source, key
        self.dtype, shape, depth = source.schema.column(key)
        self.shape: tuple[int | None, ...] = (source.length, *[None] * depth, *shape)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self._source.length

    @property
    def nbytes(self) -> int:
        return column_bytes(self._source, self._key)

    @property
    def lengths(self) -> Ints:
        """The length of each row of a ragged field. It reads no values."""
        if None not in self.shape:
            raise AttributeError(f"{self._key} is not ragged, so it has no lengths")
        lengths: Ints = self._source.lengths(range(len(self)), self._key)[0]
        return lengths

    @overload
    def __getitem__(self, index: slice | list[int] | Array) -> Values: ...
    @overload
    def __getitem__(self, index: SupportsIndex | EllipsisType | tuple[Any, ...]) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is Ellipsis:
            return self[:][index] if rest else self[:]
        rows = to_rows(first, len(self))
        is_crop = rest and None in self.shape and (isinstance(rest[0], slice) or is_single(rest[0]))
        if is_crop and is_single(first):
            return self._steps_of(rows[0], *rest)
        if rest and None in self.shape and not is_single(first):
            raise IndexError(
                f"{self._key} is ragged, so choose steps of one row at a time: [i, a:b]"
            )
        values = self._source.take_decoded(rows, self._key)
        if not rest:
            return values[0] if is_single(first) else values
        if isinstance(values, Ragged) and is_single(first):
            return values[0][tuple(rest)]
        # Index the rows that were read with the same kind of index as the user gave, so that
        # NumPy combines it with the other axes as it would for the whole array.
        if is_single(first):
            return values[(0, *rest)]
        own = slice(None) if isinstance(first, slice) else np.arange(len(values))
        return values[(own, *rest)]

    def _steps_of(self, row: int, index: Any, *rest: Any) -> Any:
        """Only the steps from the first to the last that `index` chooses are read."""
        length = int(self._source.lengths(range(row, row + 1), self._key)[0, 0])
        if not (isinstance(index, slice) or -length <= index < length):
            raise IndexError(f"step {index} is out of range for row {row}, which has {length}")
        chosen = range(length)[index] if isinstance(index, slice) else to_rows(index, length)
        low, high = sorted([chosen[0], chosen[-1]]) if len(chosen) else (0, -1)
        steps = Steps(np.array([row]), np.array([low]), np.array([high + 1 - low]))
        own = slice(None, None, index.step) if isinstance(index, slice) else 0
        return crop(self._source, steps, self._key).values[(own, *rest) if rest else own]

    def __iter__(self) -> Iterator[Any]:
        for rows in portions(self._source, [self._key]):
            yield from self._source.take_decoded(rows, self._key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, LazyArray) for each in options.get("out", ())):
            return NotImplemented
        if self.dtype.kind in "iu" and any(isinstance(each, str) for each in inputs):
            raise ArgumentError(
                f"{self._key} holds integers, not names",
                f"for the names of classes, use ds.column({self._key.field!r})",
            )
        return getattr(ufunc, method)(*map(in_memory_form, inputs), **options)

    def __repr__(self) -> str:
        return f"LazyArray(shape={self.shape}, dtype={dtype_name(self.dtype)})"


def in_memory_form(values: Any) -> Any:
    return values[:] if isinstance(values, LazyArray) else values


def origin_of(array: LazyArray) -> tuple[Source, Key]:
    return array._source, array._key
