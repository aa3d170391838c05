"""Columns of a table as the metadata of its examples."""

import datetime
import decimal
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core import messagepack
from mds.core.convert.choices import Choices
from mds.core.convert.flat import FlatColumn
from mds.core.convert.values import is_masked_value
from mds.core.ragged import Ragged
from mds.tables.casting import cast_values


def encoded_items(
    encoded: FlatColumn | None, columns: Mapping[str, list[Any]], choices: Choices, rows: int
) -> Ragged:
    """Each row's metadata.

    Args:
        encoded: The column of MessagePack that an export may have.
        columns: Those that `choices` names, and those that an export made of its metadata's keys.
    """
    items: list[Any] = [{}] * rows
    if encoded:
        stored = encoded.decoded().tolist()  # A null has become empty bytes.
        items = [None if item == b"" else mapping.decode_metadata(item) for item in stored]
    for name, values in columns.items():
        with concerning(f"column {name!r}"):
            if name in choices.types:
                values = cast_values(values, choices.types[name])
            keeps_nulls = name in choices.metadata  # In an export, a null is a missing key.
            items = [
                _with_key(item, name, value) if keeps_nulls or value is not None else item
                for item, value in zip(items, values, strict=True)
            ]
    return messagepack.encode_items(items)


def _with_key(item: Any, name: str, value: Any) -> Any:
    if not isinstance(item, dict | None) or (item or {}).get(name) is not None:
        raise SchemaError("the table's own metadata has no place for it", "leave it out")
    return (item or {}) | {name: messagepack.to_plain(_plain(value))}


def _plain(value: Any) -> Any:
    """Arrays become lists. What no plain type holds exactly, such as a time, becomes text."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(map(_plain, value))
    if is_masked_value(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.isnat(value):
            return None
        is_whole = not isinstance(value.item(), int)  # Python's times have no nanoseconds.
        return _plain(value.item()) if is_whole else str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    is_huge = isinstance(value, int) and not -(2**63) <= value < 2**64
    return str(value) if is_huge or isinstance(value, datetime.timedelta | uuid.UUID) else value
