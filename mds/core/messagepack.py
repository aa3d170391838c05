"""Metadata and attrs: plain values, held as MessagePack.

Encoded, metadata is one more ragged array of bytes. So it is sliced, merged, shuffled and stored
by the code that does so for fields, and costs nothing until someone looks at it.
"""

import math
from collections.abc import Iterable, Mapping, Set
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from mds.base.errors import CorruptFileError, SchemaError, concerning, problem_of, reword
from mds.core.ragged import Ragged, wrap
from mds.core.rows import offsets_of
from mds.core.strings import checked_key, checked_text

MAX_DEPTH = 64
NO_ATTRS = msgspec.msgpack.encode({})

_NONE = msgspec.msgpack.encode(None)
encode = msgspec.msgpack.Encoder().encode
_encode_sorted = msgspec.msgpack.Encoder(order="sorted").encode
_decode = msgspec.msgpack.Decoder().decode


def to_plain(value: Any, depth: int = 0) -> Any:
    """A copy of `value` in the few types that a file can hold."""
    if isinstance(value, str):
        return checked_text(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise SchemaError(
                f"an integer of {value.bit_length()} bits does not fit in 64", "store it as text"
            )
        return int(value)
    if isinstance(value, float):
        return math.nan if math.isnan(value) else float(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if depth >= MAX_DEPTH:
        raise SchemaError(f"values nest deeper than {MAX_DEPTH} levels", "flatten them")
    if isinstance(value, list | tuple):
        return [to_plain(item, depth + 1) for item in value]
    if isinstance(value, dict | Mapping):
        return {checked_key(key): to_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.generic) and (value.dtype.kind in "biu" or _is_float(value)):
        return to_plain(value.item())
    raise SchemaError(
        f"a {type(value).__name__} cannot be stored",
        "convert it to None, bool, int, float, str, bytes, a list, or a dict with text keys",
    )


def _is_float(value: np.generic) -> bool:
    return value.dtype.name in ("float16", "float32", "bfloat16")


def encode_attrs(attrs: Mapping[str, Any] | None) -> bytes:
    if attrs is None:
        return NO_ATTRS
    if not isinstance(attrs, Mapping):
        raise SchemaError(f"attrs must be a dict, found a {type(attrs).__name__}")
    with concerning("attrs"):
        return encode(to_plain(attrs))


def encode_items(items: Iterable[Any]) -> Ragged:
    """One row of bytes for each example's metadata."""
    is_table = isinstance(items, Mapping) or hasattr(items, "columns")
    if is_table or isinstance(items, str | bytes | Set) or not isinstance(items, Iterable):
        raise SchemaError(
            f"metadata must be a list with one item per example, found a {type(items).__name__}",
            'pass its rows, as from .to_dict("records") or in polars .to_dicts()'
            if hasattr(items, "columns")
            else "facts about the whole set go in attrs",
        )
    data, lengths = bytearray(), list[int]()
    try:
        for item in items:
            encoded = encode(to_plain(item))
            data += encoded
            lengths.append(len(encoded))
    except SchemaError as error:
        reword(error, f"metadata of row {len(lengths)}: {problem_of(error)}")
        raise
    return wrap(np.frombuffer(data, np.uint8), offsets_of(lengths))


def no_items(count: int) -> Ragged:
    """Metadata of `None` for each of `count` examples."""
    return wrap(np.full(count, _NONE[0], np.uint8), np.arange(count + 1, dtype=np.int64))


def decode(data: bytes | memoryview) -> Any:
    try:
        return to_plain(_decode(data))
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise CorruptFileError(
            f"stored metadata is not plain MessagePack ({error})", "write the file again"
        ) from None


def decode_items(encoded: Ragged) -> list[Any]:
    data = np.ascontiguousarray(encoded.values).data
    return [decode(data[start:stop]) for start, stop in pairwise(encoded.offsets.tolist())]


def canonical(value: Any) -> bytes:
    """Bytes that are equal for equal plain values. Key order is ignored; 1, 1.0 and True differ."""
    return _encode_sorted(value)
