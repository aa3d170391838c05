"""Storing the positions and segments of packed rows in the narrowest type that holds them.

Models want them as int64, and as such they would take eight times the room of their tokens. A part
of an `.mds` file may have a narrower type than its schema, and is widened as it is read.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import INT64, Array, DType
from mds.core.schema import FieldSchema, Schema
from mds.sources.base import Source
from mds.sources.rewritten import Rewritten
from mds.sources.streaming import stream

POSITIONS, SEGMENTS = "position_ids", "segment_ids"
_TYPES = [np.dtype(each) for each in ("int8", "int16", "int32", "int64")]


def _counters(schema: Schema) -> list[FieldSchema]:
    if not (POSITIONS in schema and SEGMENTS in schema):
        return []
    both = schema[POSITIONS], schema[SEGMENTS]
    return [f for f in both if f == FieldSchema(f.name, f.role, INT64, f.shape, time_axis=1)]


def saved_bytes(schema: Schema) -> int:
    """About how much less a row takes in a file than in memory."""
    return sum(field.column.item_bytes * 3 // 4 for field in _counters(schema))


def narrowed(source: Source) -> Source:
    """The source as a part of a file holds it."""
    fields = [replace(f, dtype=_narrowest(source, f)) for f in _counters(source.schema)]
    casts = {field.values_key: partial(_cast, field.dtype) for field in fields}
    return Rewritten(source, source.schema.with_fields(fields), casts) if fields else source


def _narrowest(source: Source, field: FieldSchema) -> DType:
    extent = max(map(_extent, stream(source, field.values_key)), default=0)
    return next(dtype for dtype in _TYPES if extent <= np.iinfo(dtype).max)


def _extent(values: Array) -> int:
    return max(int(values.max(initial=0)), -1 - int(values.min(initial=0)))


def _cast(dtype: DType, values: Array, valid: Array | None) -> Array:
    if _extent(values := values.copy()) > np.iinfo(dtype).max:
        raise SchemaError("its values changed while the set was being saved", "save it again")
    return values.astype(dtype)
