"""Rows as Arrow blocks, and back from the NumPy batches that Ray makes of any block."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from mds.core import messagepack, ragged
from mds.core.dtypes import INT64, Array, DType, to_array
from mds.core.errors import CorruptFileError, SchemaError, concerning
from mds.core.field import Field
from mds.core.ragged import Ragged, Values
from mds.core.rows import offsets_of
from mds.core.schema import METADATA, Column, Key, Role, Schema, options_of
from mds.core.sources.memory import Memory
from mds.dataset import building
from mds.storage.layout.schema_json import encode_schema
from mds.storage.read.blocks import checksum

_METADATA, _MARK, _MASK_SUFFIX = "mds.metadata", "mds.schema", ".mask"


class Template(NamedTuple):
    """What is known about the columns of a batch."""

    schema: Schema
    labels: frozenset[str]
    mark: int | None
    """If set, rows must not have been read with another schema."""


def schema_mark(schema: Schema) -> int:
    return checksum(encode_schema(schema)) >> 1


def column_names(schema: Schema) -> dict[Key, str]:
    names = {
        key: {"values": key.field, "mask": key.field + _MASK_SUFFIX, "metadata": _METADATA}[
            key.kind
        ]
        for key in schema.columns
    }
    for name in {_METADATA, _MARK, *(names[key] for key in names if key.kind == "mask")}:
        if name in schema:
            raise SchemaError(f"in Ray, the name of field {name!r} is taken", "rename the field")
    return names


def _carrier(dtype: DType) -> DType:
    """The dtype in which values travel: their own, unless Arrow lacks it or would alter it."""
    if dtype.kind == "c":
        return np.dtype((np.finfo(dtype).dtype, 2))
    return np.dtype(np.float32) if dtype.kind == "V" else INT64 if dtype.kind in "Mm" else dtype


def to_block(rows: Memory) -> Any:
    columns = {}
    for key, name in column_names(rows.schema).items():
        levels, items = ragged.unnest(rows.table[key])
        items = np.ascontiguousarray(items)
        if key == METADATA:
            buffers = [None, pa.py_buffer(levels[0]), pa.py_buffer(items)]
            columns[name] = pa.Array.from_buffers(pa.large_binary(), rows.length, buffers)
        else:
            carrier = _carrier(items.dtype)
            items = items.astype(carrier) if items.dtype.kind == "V" else items.view(carrier)
            columns[name] = _to_arrow(ragged.nest(levels, items))
    return pa.table({**columns, _MARK: np.full(rows.length, schema_mark(rows.schema))})


def _to_arrow(values: Values) -> Any:
    """Tensors where Ray has them, since it hands those to a function as whole arrays."""
    levels, items = ragged.unnest(values)
    if items.ndim > 1 and all(items.shape[1:]) and items.dtype.kind not in "US":
        if not levels:
            return ArrowTensorArray.from_numpy(items)
        if len(levels) == 1:
            return ArrowVariableShapedTensorArray.from_numpy(list(values))
    flat = items.reshape(-1)
    # From an array, Arrow would end a text at its first NUL.
    text = {"U": pa.large_string(), "S": pa.large_binary()}.get(flat.dtype.kind)
    array = pa.array(flat) if text is None else pa.array(flat.tolist(), text)
    counts = np.cumprod(items.shape)
    levels += [np.arange(n + 1) * size for n, size in zip(counts, items.shape[1:], strict=False)]
    for offsets in reversed(levels):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array


def from_batch(batch: Mapping[str, Array], template: Template) -> Memory:
    schema, batch = template.schema, dict(batch)
    marks, metadata = batch.pop(_MARK, None), batch.pop(_METADATA, None)
    if template.mark is not None and marks is not None and (marks != template.mark).any():
        raise SchemaError(
            "some rows were read with another schema, so their codes may mean other classes",
            "read all sources in one mds.ray.read, or say what the rows are with like=",
        )
    if missing := sorted(template.labels - batch.keys()):
        raise SchemaError(f"labels names {missing}, but the columns are {list(batch)}")
    masks = {
        name: batch.pop(name + _MASK_SUFFIX)
        for name in list(batch)
        if name in batch and name + _MASK_SUFFIX in batch and name + _MASK_SUFFIX not in schema
    }
    groups: dict[Role, dict[str, Field]] = {"feature": {}, "label": {}}
    for name in [*(n for n in schema if n in batch), *(n for n in batch if n not in schema)]:
        is_label = name in template.labels or name in schema.by_role["label"]
        with concerning(f"column {name!r}"):
            field = _to_field(schema, name, batch[name], masks.get(name))
        groups["label" if is_label else "feature"][name] = field
    items = None if metadata is None else [_decode_item(item) for item in metadata]
    return building.build(groups, dict.fromkeys(groups), items, schema.attrs, None)


def _decode_item(encoded: Any) -> Any:
    try:
        return None if encoded is None else messagepack.decode(encoded)
    except CorruptFileError:
        raise SchemaError(
            f"column {_METADATA!r} holds {encoded!r:.60}, which is not MessagePack",
            "encode each item with msgspec.msgpack.encode",
        ) from None


def _to_field(schema: Schema, name: str, values: Array, mask: Any) -> Field:
    known = schema.by_role[None].get(name)
    if mask is not None:
        mask = _to_values(mask, known.mask if known else None)
    if known is None:
        return Field(_to_values(values, None), mask=mask)
    return Field(_to_values(values, known.column), mask=mask, **options_of(known))


def _to_values(column: Array, known: Column | None) -> Values:
    """A column that is not known is ragged if Ray holds its rows as separate arrays."""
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
    items = _restored(_to_items(rows), known)
    values: Values = ragged.nest(levels, items)
    return values


def _to_items(column: Any) -> Array:
    """One array, of what Ray holds as arrays of objects."""

    def unboxed(value: Any) -> Any:
        is_boxed = isinstance(value, np.ndarray) and value.dtype == object
        return [unboxed(item) for item in value] if is_boxed else value

    return to_array(unboxed(column))


def _restored(items: Array, known: Column) -> Array:
    """Undo what travel did to the dtype. What a function did to it stays."""
    dtype, carrier = known.dtype, _carrier(known.dtype)
    if not items.size and not (len(items) and all(known.shape)):
        return np.empty((len(items), *known.shape), dtype)  # Ray keeps no type without a value.
    if dtype.kind in "US" and items.dtype.kind == dtype.kind:
        return items.astype(np.result_type(items.dtype, dtype))
    if items.dtype != carrier.base or items.shape[items.ndim - carrier.ndim :] != carrier.shape:
        return items
    if dtype.kind == "c":
        return np.ascontiguousarray(items).view(dtype)[..., 0]
    return items.astype(dtype, copy=False)
