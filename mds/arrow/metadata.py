"""Metadata as plain columns, one for each key. Importing this module imports pyarrow."""

from collections.abc import Collection
from typing import Any

from mds.arrow import mapping
from mds.core import messagepack
from mds.core.convert.arrow import pa
from mds.core.schema import METADATA
from mds.sources.base import Source
from mds.sources.streaming import stream

# Keys that are data, such as ids, would each become a column as long as the table.
_MOST_KEYS = 1000
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
}
_EMPTY_LIST = pa.large_list(pa.null())
_MIXED = pa.null()


class MetadataColumns:
    """A key gets a column if its values have one type. All else stays in a column of MessagePack.

    A table's columns must be known before its first row, so this reads all of the metadata once.
    """

    def __init__(self, source: Source, taken: Collection[str]) -> None:
        found: dict[str, Any] = {}
        self._has_rest = False
        for encoded in stream(source, METADATA):
            for item in messagepack.decode_items(encoded):
                self._has_rest |= not isinstance(item, dict) or None in item.values()
                for key, value in item.items() if isinstance(item, dict) else ():
                    if key not in found and len(found) == _MOST_KEYS:
                        self._has_rest = True
                    elif value is not None:
                        found[key] = _united(found.get(key), _type_of(value))
        self.types = {
            key: kind
            for key, kind in found.items()
            if kind not in (_MIXED, _EMPTY_LIST) and key not in {*taken, mapping.METADATA_COLUMN}
        }
        self._has_rest |= len(self.types) < len(found) or not self.types

    def arrays(self, encoded: Any) -> dict[str, Any]:
        items = messagepack.decode_items(encoded)
        arrays = {
            key: pa.array([_take(item, key) for item in items], kind)
            for key, kind in self.types.items()
        }
        if self._has_rest:
            rest = list(map(messagepack.encode, items))
            arrays[mapping.METADATA_COLUMN] = pa.array(rest, pa.large_binary())
        return arrays


def _take(item: Any, key: str) -> Any:
    """A null stands for a missing key, so a value of None stays in the item."""
    return item.pop(key) if isinstance(item, dict) and item.get(key) is not None else None


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        kinds = set(map(_type_of, value)) or {None}
        if len(kinds) > 1 or kinds & {_MIXED, _EMPTY_LIST}:
            return _MIXED
        return pa.large_list(kinds.pop()) if value else _EMPTY_LIST
    is_huge = type(value) is int and value >= 2**63
    return _MIXED if is_huge else _TYPES.get(type(value), _MIXED)


def _united(old: Any, new: Any) -> Any:
    if old is None or old is new or old == new:
        return new
    if _EMPTY_LIST in (old, new) and pa.types.is_large_list(old) and pa.types.is_large_list(new):
        return new if old == _EMPTY_LIST else old
    return _MIXED
