"""The names and types that a set's columns have in a table. This module needs no pyarrow."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mds.base.errors import CorruptFileError, SchemaError
from mds.core import messagepack
from mds.core.dtypes import BYTES, Array, DType, cast_exactly, dtype_name
from mds.core.schema import METADATA, Column, FieldSchema, Key, Schema

METADATA_COLUMN, MASK_SUFFIX = "mds.metadata", ".mask"
SCHEMA_KEY = b"mds"
"""The key of our schema in the metadata of Arrow's."""
METADATA_KEYS_KEY = b"mds.metadata"
"""Beside it, the key of a JSON list: the columns that are keys of the examples' metadata."""

_TIME_UNITS = {"M": ("D", "s", "ms", "us", "ns"), "m": ("s", "ms", "us", "ns")}


def column_names(
    schema: Schema, keys: Iterable[Key], reserved: Iterable[str] = ()
) -> dict[Key, str]:
    forms = {"values": "{}", "mask": "{}" + MASK_SUFFIX, "metadata": METADATA_COLUMN}
    names = {key: forms[key.kind].format(key.field) for key in keys}
    for name in (METADATA_COLUMN, *reserved, *(names[key] for key in names if key.kind == "mask")):
        if name in schema:
            raise SchemaError(
                f"the name of field {name!r} is taken in a table, by a mask or the metadata",
                "rename the field",
            )
    return names


def column_type(schema: Schema, key: Key) -> Column:
    return Column(BYTES, ()) if key == METADATA else schema.column(key)


def decode_metadata(item: Any) -> Any:
    """One value of the metadata's column, which a user may have edited."""
    try:
        return messagepack.decode(item)
    except CorruptFileError:
        raise SchemaError(
            f"column {METADATA_COLUMN!r} holds {item!r:.60}, which is not MessagePack",
            "rename the column, or encode each item with msgspec.msgpack.encode",
        ) from None


def masks_by_nulls(field: FieldSchema) -> bool:
    """Whether the mask is one bool for each example, which a table shows as nulls."""
    mask = field.mask
    return mask is not None and mask.dtype == bool and not mask.depth and mask.shape in ((), (1,))


def code_of_no_class(field: FieldSchema) -> int:
    """The code that a null stands for."""
    pad = int(field.effective_pad)
    return -1 if 0 <= pad < len(field.classes or ()) else pad


def has_integer_names(field: FieldSchema) -> bool:
    """Whether all class names fit int64. If not, all become text, as a column has one type."""
    classes = field.classes or ()
    return bool(classes) and all(isinstance(name, int) and name < 2**63 for name in classes)


def class_names(field: FieldSchema) -> list[str] | list[int]:
    classes = field.classes or ()
    if has_integer_names(field):
        return list(map(int, classes))
    if len(set(names := list(map(str, classes)))) < len(names):
        raise SchemaError("two of its classes have the same name as text", "rename one")
    return names


def carrier(dtype: DType) -> DType:
    """The dtype that numbers have in a table: their own, unless Arrow lacks it."""
    if dtype.kind == "c":
        return np.dtype((np.finfo(dtype).dtype, 2))
    return np.dtype(np.float32) if dtype.kind == "V" else dtype


def carried(numbers: Array) -> Array:
    """The numbers in the dtype that `carrier` gives."""
    numbers, dtype = np.ascontiguousarray(numbers), carrier(numbers.dtype)
    return numbers.astype(dtype) if numbers.dtype.kind == "V" else numbers.view(dtype)


def uncarried(numbers: Array, dtype: DType) -> Array:
    """The inverse of `carried`."""
    if dtype.kind == "c":
        return np.ascontiguousarray(numbers).view(dtype)[..., 0]
    return cast_exactly(numbers, dtype)


def time_carrier(dtype: DType) -> DType:
    """The coarsest of Arrow's units that holds these times, or else its finest."""
    if dtype.kind == "m" and np.datetime_data(dtype)[0] in ("Y", "M", "generic"):
        raise SchemaError(f"Arrow has no {dtype_name(dtype)}", "convert it with .astype()")
    choices = [np.dtype(f"{dtype.kind}8[{unit}]") for unit in _TIME_UNITS[dtype.kind]]
    return next((each for each in choices if np.can_cast(dtype, each)), choices[-1])
