"""Python's many types as a few plain ones, and single values as an array, with nothing rounded."""

import datetime
import decimal
import sys
from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.core import ragged
from mds.core.convert.leaves import zero
from mds.core.dtypes import BOOL, BYTES, INT64, TEXT, DType, cast_exactly, kind, to_array

_MICROSECOND = datetime.timedelta(microseconds=1)
DTYPES = {
    bool: BOOL,
    int: INT64,
    float: np.dtype(float),
    complex: np.dtype(complex),
    str: TEXT,
    bytes: BYTES,
}
_NULLS = [("pandas", "NA"), ("pandas", "NaT")]
_PLAIN = {*DTYPES, list, dict, NoneType}


def normalized(values: list[Any]) -> tuple[list[Any], set[type]]:
    if not (types := set(map(type, values))) <= _PLAIN:
        values = [value if type(value) in _PLAIN else _plain(value) for value in values]
        types = set(map(type, values))
    return values, types


def is_masked_value(value: Any) -> bool:
    """Whether it is `np.ma.masked`, or another array of no axes whose one value is masked."""
    return isinstance(value, np.ma.MaskedArray) and not value.ndim and bool(np.ma.is_masked(value))


def _plain(value: Any) -> Any:
    """The value as one of the plain types, a NumPy scalar or a NumPy array."""
    if any(value is getattr(sys.modules.get(module), name, None) for module, name in _NULLS):
        return None
    if isinstance(value, decimal.Decimal):
        return _decimal(value)
    if isinstance(value, np.generic) and value.dtype.kind not in "US":
        return to_array(np.reshape(value, 1))[0]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _time(value)
    for types, convert in _CONVERSIONS:
        if isinstance(value, types):
            return convert(value)
    if isinstance(value, ragged.Ragged) or getattr(value, "dtype", None) == BYTES:
        return list(value)
    if is_masked_value(value):
        return None
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return to_array(value) if np.ndim(value) else _plain(np.asarray(value)[()])
    raise SchemaError(
        f"a {type(value).__name__} cannot be stored", "convert it to a number, text or bytes"
    )


_CONVERSIONS: list[tuple[Any, Any]] = [
    (str, str.__str__),
    (bytes | bytearray | memoryview, bytes),
    (int, int),
    (float, float),
    (list | tuple | range, list),
    (Mapping, dict),
]


def _decimal(value: decimal.Decimal) -> int | float:
    if value.is_finite() and int(value.as_tuple().exponent) in range(20):
        return int(value)
    if value.is_finite() and decimal.Decimal(repr(float(value))) != value:
        raise SchemaError(f"no dtype holds {value!r:.60} exactly", "convert it to a float or text")
    return float(value)


def _time(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # Of pandas, which has nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.time) and not value.tzinfo:
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta) and abs(value // _MICROSECOND) < 2**63:
        return np.timedelta64(value // _MICROSECOND, "us")
    if not isinstance(value, datetime.date):
        raise SchemaError(f"no dtype holds {value!r:.60}", "convert it to a number")
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value)


def elements(values: list[Any], dtype: DType) -> Any:
    blank = zero(dtype)[()]
    values = [blank if value is None else value for value in values]
    if dtype.kind in "TO":
        return ragged.to_stored(
            cast_exactly(to_array(np.fromiter(values, BYTES, len(values))), dtype)
        )
    if dtype.kind in "Mm":
        return np.array([cast_exactly(np.reshape(value, 1), dtype)[0] for value in values], dtype)
    integers = [int(value) for value in values if isinstance(value, int | np.integer)]
    if kind(dtype) in "iu":
        values, bounds = integers, np.iinfo(dtype)
        extremes = min(values, default=0), max(values, default=0)
        wrong = (n for n in extremes if not bounds.min <= n <= bounds.max)
    else:
        wrong = (n for n in integers if abs(n) > 2**53 and (abs(n) >= 2**1023 or float(n) != n))
    for number in wrong:
        raise SchemaError(
            f"its values make it {dtype}, which cannot hold the integer {number!r:.40}",
            "convert the column to floats or to text yourself",
        )
    return np.array(values, dtype)
