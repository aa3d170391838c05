"""The length of each row: what `bucket_by` names, and the steps of a field."""

from collections.abc import Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np

from mds.core.dtypes import INT64, Array, Ints, cast_exactly, is_string, to_array
from mds.core.errors import ArgumentError, SchemaError, concerning
from mds.core.foreign import is_foreign, unpack
from mds.core.progress import Meter
from mds.core.ragged import Ragged
from mds.core.rows import as_index, in_steps
from mds.core.schema import FieldSchema, Schema
from mds.core.sources.base import ROWS_AT_ONCE, Source
from mds.core.sources.copying import materialize_rows
from mds.core.sources.side_by_side import under
from mds.core.sources.streaming import stream
from mds.dataset.views import metadata_items


def lengths(source: Source, criterion: Any, meter: Meter | None = None) -> Ints:
    """Each row's length: its steps, up to a mask's last valid one; its bytes; or as given."""
    if not source.length:
        return np.empty(0, np.int64)
    meter = meter or Meter()
    with concerning("bucket_by"):
        if isinstance(criterion, str) and criterion in source.schema:
            return _field_lengths(source, source.schema[criterion], meter)
        if isinstance(criterion, Ragged):
            criterion = criterion.lengths
        given = to_array(list(_per_example(source, criterion, meter)))
        if given.ndim != 1:
            raise SchemaError(f"give one length for each example, found the shape {given.shape}")
        if given.dtype.kind == "f" and np.isfinite(given).all():
            return np.unique(given, return_inverse=True)[1]  # Only the order of lengths matters.
        return cast_exactly(given, INT64)


def steps(source: Source, field: FieldSchema, meter: Meter | None = None) -> Ints:
    """Those of each row of a field with a time axis: all, or up to its mask's last valid one."""
    if field.masks_steps:
        return lengths(source, field.name, meter)
    return np.full(source.length, field.steps)


def ends(valid: Array) -> Ints:
    """For each row of `[N, T]` booleans, the number of steps up to its last true one."""
    found: Ints = (valid * np.arange(1, valid.shape[1] + 1)).max(axis=1, initial=0)
    return found


def _field_lengths(source: Source, field: FieldSchema, meter: Meter) -> Ints:
    if field.depth or (is_string(field.dtype) and not field.shape):
        found = np.empty(source.length, np.int64)
        # In one call if nobody watches, since a shuffled view would read each block many times.
        step = ROWS_AT_ONCE if meter.progress else source.length
        for rows in meter.counting(in_steps(range(source.length), step)):
            found[as_index(rows)] = source.lengths(rows, field.values_key)[0]
        return found
    if field.time_axis is None or field.mask is None:
        raise SchemaError(
            f"the rows of field {field.name!r}, {field.column}, all have one length",
            "name a ragged field or one with a time_axis and a mask, or give an array of lengths",
        )
    others = tuple(axis for axis in field.axes if axis != field.time_axis)
    parts = []
    for mask in meter.counting(stream(source, field.mask_key)):
        valid = field.aligned_mask(mask, len(mask)).any(axis=others)
        parts.append(ends(np.broadcast_to(valid, (len(mask), field.steps))))
    return np.concatenate(parts)


def preloaded_field(source: Source, field: FieldSchema, meter: Meter) -> Source:
    """A source to read all of a field from in one call. To report its rows, it is read here."""
    return materialize_rows(under(source, Schema((field,))), meter) if meter.progress else source


def require_array(column: Any, *also_refused: type) -> None:
    is_odd = isinstance(column, (Mapping, Set, bytes, *also_refused))
    if is_odd or not isinstance(column, Sized) or getattr(column, "ndim", 1) == 0:
        raise ArgumentError(
            f"expected a field's name, a metadata key or an array, found {column!r:.40}"
        )


def _per_example(source: Source, criterion: Any, meter: Meter) -> Any:
    """The values under a metadata key, or those of an array."""
    if isinstance(criterion, str):
        return _under_key(source, criterion, meter)
    require_array(criterion, Ragged)
    if len(criterion) != source.length:
        raise SchemaError(
            f"found {len(criterion)} values for {source.length} examples", "give one for each"
        )
    if is_foreign(type(criterion)):
        values, present, _ = unpack(criterion, keeps_classes=False)
        if present is None:
            return to_array(values)
        return np.where(present, to_array(values).astype(object), np.array(None)).tolist()
    return np.asarray(criterion) if hasattr(criterion, "__array__") else criterion


def _under_key(source: Source, key: str, meter: Meter) -> Iterator[Any]:
    missing = f"{key!r} is not among the fields {list(source.schema)}"
    if not source.schema.has_metadata:
        raise SchemaError(f"{missing}, and the set has no metadata")
    for row, item in enumerate(metadata_items(source, meter)):
        if not isinstance(item, dict) or key not in item:
            raise SchemaError(
                f"{missing}, nor a key in the metadata of row {row}, {item!r:.80}",
                "name one that every example has, or give an array",
            )
        yield item[key]
