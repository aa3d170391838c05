"""Rows as Arrow blocks, and back from the NumPy batches that Ray makes of any block."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from mds.arrow import export, mapping
from mds.arrow.mapping import MASK_SUFFIX, METADATA_COLUMN
from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.arrays import of_lists, to_array
from mds.core.dtypes import INT64, Array, DType, is_string
from mds.core.field import Field
from mds.core.ragged import Ragged, Values
from mds.core.rows import offsets_of
from mds.core.schema import Column, Key, Role, Schema, options_of
from mds.ops import building
from mds.sources.base import Source
from mds.sources.memory import Memory
from mds.storage.layout.checksums import checksum
from mds.storage.layout.schema_json import encode_schema

_MARK = "mds.schema"


class Template(NamedTuple):
    """What is known about the columns of a batch."""

    schema: Schema
    labels: frozenset[str]
    mark: int | None
    """The checksum of the schema that rows must have been read with, if that is checked."""


def schema_mark(schema: Schema) -> int:
    return checksum(encode_schema(schema)) >> 1


def column_names(schema: Schema) -> dict[Key, str]:
    return mapping.column_names(schema, schema.columns, [_MARK])


def to_block(rows: Source) -> Any:
    """As `to_arrow`, but with no nulls, which NumPy lacks: codes and times are plain integers."""
    schema, columns = rows.schema, {}
    table = rows.take(range(rows.length), schema.columns)
    for key, name in column_names(schema).items():
        columns[name] = _to_arrow(table[key], mapping.column_type(schema, key))
    return pa.table({**columns, _MARK: np.full(rows.length, schema_mark(schema))})


def _to_arrow(stored: Values, column: Column) -> Any:
    """Use Ray's tensor types where they fit, since it hands those to a function as arrays."""
    if column.dtype.kind not in "USTO":
        levels, items = ragged.unnest(stored)
        items = mapping.carried(items)
        items = items.view(INT64) if items.dtype.kind in "Mm" else items
        stored = ragged.nest(levels, items)
        if items.ndim > 1 and all(items.shape[1:]) and len(levels) < 2:
            if levels:
                return ArrowVariableShapedTensorArray.from_numpy(list(stored))
            return ArrowTensorArray.from_numpy(items)
    levels, shape, array = export.elements(stored, column)
    counts = np.cumprod(shape)
    levels += [np.arange(n + 1) * size for n, size in zip(counts, shape[1:], strict=False)]
    return export.in_lists(array, levels)


def from_batch(batch: Mapping[str, Array], template: Template) -> Memory:
    schema, batch = template.schema, dict(batch)
    marks, metadata = batch.pop(_MARK, None), batch.pop(METADATA_COLUMN, None)
    if template.mark is not None and marks is not None and (marks != template.mark).any():
        raise SchemaError(
            "some rows were read with another schema, so their codes may mean other classes",
            "read all sources in one mds.ray.read, or say what the rows are with like=",
        )
    if missing := sorted(template.labels - batch.keys()):
        raise SchemaError(f"labels names {missing}, but the columns are {list(batch)}")
    masks = {
        name: batch.pop(name + MASK_SUFFIX)
        for name in list(batch)
        if name in batch and name + MASK_SUFFIX in batch and name + MASK_SUFFIX not in schema
    }
    groups: dict[Role, dict[str, Field]] = {"feature": {}, "label": {}}
    for name in [*(n for n in schema if n in batch), *(n for n in batch if n not in schema)]:
        is_label = name in template.labels or name in schema.by_role["label"]
        with concerning(f"column {name!r}"):
            field = _to_field(schema, name, batch[name], masks.get(name))
        groups["label" if is_label else "feature"][name] = field
    items = None
    if metadata is not None:
        items = [None if item is None else mapping.decode_metadata(item) for item in metadata]
    return building.build(groups, dict.fromkeys(groups), items, schema.attrs, None)


def _to_field(schema: Schema, name: str, values: Array, mask: Any) -> Field:
    known = schema.by_role[None].get(name)
    if mask is not None:
        mask = _to_values(mask, known.mask if known else None)
    if known is None:
        return Field(_to_values(values, None), mask=mask)
    return Field(_to_values(values, known.column), mask=mask, **options_of(known))


def _to_values(column: Array, known: Column | None) -> Values:
    """`known` is the column's type. A new column is ragged if Ray holds its rows apart."""
    if known is None:
        if column.dtype == object and isinstance(column[0], np.ndarray | list):
            return Ragged.from_rows(map(_to_items, column))
        return _to_items(column)
    levels = []
    rows: Any = column
    for _ in range(known.depth):
        if not all(isinstance(row, np.ndarray | list) for row in rows):
            raise SchemaError(f"it was {known}, but is less ragged now", "give it a new name")
        levels.append(offsets_of([len(row) for row in rows]))
        filled = [row for row in rows if len(row)]
        rows = np.concatenate(filled) if filled else np.empty(0)
    items = _restored(_to_items(rows, known.dtype), known)
    values: Values = ragged.nest(levels, items)
    return values


def _to_items(column: Any, known: DType | None = None) -> Array:
    """Ray's nested arrays of objects as one array."""

    def unboxed(value: Any) -> Any:
        is_boxed = isinstance(value, np.ndarray) and value.dtype == object
        return [unboxed(item) for item in value] if is_boxed else value

    if known is not None and known.kind in "US":  # A list would become text of any length.
        return to_array(of_lists(unboxed(column)))
    if (
        known is not None
        and is_string(known)
        and (strings := np.array(unboxed(column), object)).size
    ):
        with suppress(SchemaError):  # A function may have made numbers of them.
            return to_array(strings)
    return to_array(unboxed(column))


def _restored(items: Array, known: Column) -> Array:
    """Undo the change of dtype that `to_block` made. A change by a user's function is kept."""
    dtype = known.dtype
    carrier = INT64 if dtype.kind in "Mm" else mapping.carrier(dtype)
    if not items.size and not (len(items) and all(known.shape)):
        return np.empty((len(items), *known.shape), dtype)  # Ray keeps no type without a value.
    if dtype.kind in "US" and items.dtype.kind == dtype.kind:
        return items.astype(np.result_type(items.dtype, dtype))
    if items.dtype != carrier.base or items.shape[items.ndim - carrier.ndim :] != carrier.shape:
        return items
    return mapping.uncarried(items, dtype) if dtype.kind == "c" else items.astype(dtype, copy=False)
