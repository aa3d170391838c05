"""`ds.stack`: dense fields of one shape as one field, along a new last axis."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.dtypes import BOOL, Array, DType, Ints, cast_exactly, dtype_name, family, holding_all
from mds.core.field import pad_bytes
from mds.core.rows import Rows
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.core.strings import checked_text
from mds.ops.columns import chosen_fields
from mds.sources.base import Source, Table
from mds.sources.selection import excerpt
from mds.sources.side_by_side import SideBySide, origins_in, with_schema
from mds.sources.streaming import lengths_by_reading

# What the fields must agree on, and how to make them.
_SHARED = {
    "role": "move one with .replace()",
    "shape": "stack fields of one shape",
    "time_axis": "give them one, with mds.Field",
    "classes": "give them the same classes, with mds.Field",
}


def stacked(source: Source, names: list[str], into: str) -> Source:
    """The stacked field takes the place of the first of its parts."""
    schema = source.schema
    chosen_fields(schema, names)  # Only for its checks: it does not keep the order of `names`.
    if checked_text(into) in schema and into not in names:
        raise SchemaError(f"into: there is a field {into!r} already", "choose another name")
    parts = Schema(tuple(schema[name] for name in dict.fromkeys(names)))
    stack = Stacked(with_schema(source, parts), names, into)
    first = next(name for name in schema if name in parts)
    fields = (
        stack.schema[into] if field.name == first else field
        for field in schema.fields
        if field.name == first or field.name not in parts
    )
    origins = origins_in(source) | origins_in(stack)
    return SideBySide(replace(schema, fields=tuple(fields)), source.length, origins)


class Stacked(Source):
    """One field, `into`, of the source's fields with these names."""

    operation = "stack"

    def __init__(self, source: Source, names: Sequence[str], into: str) -> None:
        self._source, self._names, self._into = source, list(names), into
        self._parts = [source.schema[name] for name in names]
        with concerning("fields"):
            self.schema = Schema((_stacked_field(self._parts, into),))
        self.length, self.access = source.length, source.access

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        table = {}
        for key in keys:
            dtype, shape, _ = self.schema.column(key)
            out = np.empty((len(rows), *shape), dtype)
            for position, part in enumerate(self._parts):
                with concerning(f"field {part.name!r}, stacked", "convert it with .replace()"):
                    out[..., position] = cast_exactly(self._read(part, key, rows), dtype)
            table[key] = ragged.to_stored(out)
        return table

    def _read(self, part: FieldSchema, key: Key, rows: Rows) -> Any:
        if key.kind == "values":
            return self._source.take_decoded(rows, part.values_key)
        mask: Array | None = part.mask and self._source.take_decoded(rows, part.mask_key)
        return part.aligned_mask(mask, len(rows))

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return lengths_by_reading(self, rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return Stacked(excerpt(self._source, rows), self._names, self._into), range(len(rows))


def _stacked_field(parts: list[FieldSchema], into: str) -> FieldSchema:
    first = parts[0]
    for part in parts:
        if part.depth:
            raise SchemaError(
                f"{part.name!r} is ragged", "make it dense first, with padded() or windows()"
            )
        for option, remedy in _SHARED.items():
            if (own := getattr(part, option)) != (wanted := getattr(first, option)):
                raise SchemaError(
                    f"the {option} is {wanted!r:.80} in {first.name!r}, but {own!r:.80} in "
                    f"{part.name!r}",
                    remedy,
                )
        if family(part.dtype) != family(first.dtype) and BOOL not in (part.dtype, first.dtype):
            raise SchemaError(
                f"{first.name!r} is {dtype_name(first.dtype)}, but {part.name!r} is "
                f"{dtype_name(part.dtype)}",
                "stack numbers with numbers; read_table and from_table cast with types=",
            )
    dtype, shape = _dtype_of([part.dtype for part in parts]), (*first.shape, len(parts))
    masks = [part.mask.dtype for part in parts if part.mask]
    pads = {pad_bytes(part.pad_value, dtype) for part in parts}
    return replace(
        first,
        name=into,
        dtype=dtype,
        shape=shape,
        mask=Column(_dtype_of(masks), shape) if masks else None,
        pad_bytes=pads.pop() if len(pads) == 1 else None,
    )


def _dtype_of(dtypes: list[DType]) -> DType:
    """No dtype holds every int64 beside floats or uint64. One that does not fit is an error."""
    if not (candidates := holding_all(set(dtypes))):
        names = " and ".join(sorted(set(map(dtype_name, dtypes))))
        raise SchemaError(f"they are {names}", "stack fields of one kind")
    return candidates[0]
