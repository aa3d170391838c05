"""Arrow's arrays of single values as leaves."""

from typing import Any

import numpy as np

from mds.arrow.export import pa
from mds.base.errors import SchemaError
from mds.core import ragged
from mds.core.convert.choices import Path
from mds.core.convert.leaves import Leaf
from mds.core.dtypes import BYTES, INT64, TEXT, Array

types = pa.types

# A float64 keeps every decimal number of this many digits apart from all others.
_FLOAT_DIGITS = 15


def present_in(array: Any) -> Array | None:
    return np.asarray(array.is_valid()) if array.null_count else None


def is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_bytes(kind: Any) -> bool:
    tests = types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary
    return any(test(kind) for test in tests)


def leaf_of(path: Path, array: Any) -> Leaf:
    kind, present = array.type, (present_in(array),)
    if is_text(kind) or _is_bytes(kind):
        return Leaf(path, TEXT if is_text(kind) else BYTES, _strings(array), present)
    if types.is_null(kind):
        return Leaf(path, np.dtype(np.float64), np.zeros(len(array)), present, is_untyped=True)
    numbers = (
        _times(array)
        if types.is_temporal(kind) and not types.is_interval(kind)
        else _numbers(array)
    )
    return Leaf(path, numbers.dtype, numbers, present)


def _strings(array: Any) -> ragged.Ragged:
    array = array.cast(pa.large_string() if is_text(array.type) else pa.large_binary())
    array.validate(full=True)  # Reading Parquet does not check that text is UTF-8.
    if array.null_count:
        array = array.fill_null(pa.scalar("", array.type))
    _, offsets, data = array.buffers()
    if not len(array):
        return ragged.wrap(np.empty(0, np.uint8), np.zeros(1, np.int64))
    offsets = np.frombuffer(offsets, INT64, len(array) + 1, array.offset * INT64.itemsize)
    return ragged.wrap(
        np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]
    )


def _numbers(array: Any) -> Array:
    kind = array.type
    if types.is_decimal(kind) and (kind.scale <= 0 or kind.precision <= _FLOAT_DIGITS):
        # By way of text, since Arrow's own cast does not always find the nearest float.
        return _numbers(
            array.cast(pa.int64())
            if kind.scale <= 0
            else array.cast(pa.string()).cast(pa.float64())
        )
    if not (types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind)):
        raise SchemaError(f"no dtype holds {kind} exactly", "cast it to floats or to text")
    if types.is_float16(kind):  # Arrow has no `fill_null` for float16.
        return _numbers(array.view(pa.uint16())).view(np.float16)
    if array.null_count:
        array = array.fill_null(False if types.is_boolean(kind) else 0)
    return np.asarray(array)


def _times(array: Any) -> Array:
    """Zoned times count from 1970 in UTC already. A time of day is the time since midnight."""
    if types.is_date(array.type):
        return _numbers(array.cast(pa.date32()).view(pa.int32())).astype("M8[D]")
    kind = array.type
    ticks = _numbers(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    return ticks.astype(INT64, copy=False).view(
        f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]"
    )
