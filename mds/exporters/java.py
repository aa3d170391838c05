"""From plain values to a serialised Java list, in classes that every JVM has.

They are `Boolean`, `Long` (`BigInteger` from 2**63 on), `Double`, `String`, `byte[]`, `ArrayList`
and `LinkedHashMap`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from mds.importers.nd4j.layout import STREAM_MAGIC, encode_name, encode_text

_NULL, _REFERENCE, _CLASS, _OBJECT, _STRING, _ARRAY = b"p", b"q", b"r", b"s", b"t", b"u"
_BLOCK, _END, _LONG_STRING = b"w", b"x", b"|"
_FIRST_HANDLE = 0x7E0000
_SERIALIZABLE, _HAS_WRITE_METHOD = 2, 1


class _Class(NamedTuple):
    name: str
    version: int
    fields: str = ""
    """Each a type letter and a name, in Java's order. `[` is an array of bytes."""
    parent: _Class | None = None
    has_write_method: bool = False


_NUMBER = _Class("java.lang.Number", 0x86AC951D0B94E08B)
_BOOLEAN = _Class("java.lang.Boolean", 0xCD207280D59CFAEE, "Zvalue")
_LONG = _Class("java.lang.Long", 0x3B8BE490CC8F23DF, "Jvalue", _NUMBER)
_DOUBLE = _Class("java.lang.Double", 0x80B3C24A296BFB04, "Dvalue", _NUMBER)
_BIG_INTEGER = _Class("java.math.BigInteger", 0x8CFC9F1FA93BFB1D, "Isignum [magnitude", _NUMBER)
_BYTES = _Class("[B", 0xACF317F8060854E0)
_LIST = _Class("java.util.ArrayList", 0x7881D21D99C7619D, "Isize", None, True)
_HASH_MAP = _Class("java.util.HashMap", 0x0507DAC1C31660D1, "FloadFactor Ithreshold", None, True)
_MAP = _Class("java.util.LinkedHashMap", 0x34C04E5C106CC0FB, "ZaccessOrder", _HASH_MAP)


def encode_list(count: int, batches: Iterable[list[Any]]) -> Iterator[bytes]:
    """A stream with one `ArrayList` of all the batches' items, a piece for each batch."""
    encoder = _JavaWriter()
    yield STREAM_MAGIC + encoder.list_start(count)
    for batch in batches:
        yield b"".join(map(encoder.value, batch))
    yield _END


class _JavaWriter:
    """Java numbers every class and object as it is written, so calls must come in file order."""

    def __init__(self) -> None:
        self._next_handle = _FIRST_HANDLE
        self._references: dict[_Class | None, bytes] = {None: _NULL}

    def value(self, value: Any) -> bytes:
        match value:
            case None:
                return _NULL
            case bool():
                return self._new(_BOOLEAN) + struct.pack(">?", value)
            case int() if value < 2**63:
                return self._new(_LONG) + struct.pack(">q", value)
            case int():
                sign = struct.pack(">i", 1)
                return self._new(_BIG_INTEGER) + sign + self.value(value.to_bytes(8))
            case float():
                return self._new(_DOUBLE) + struct.pack(">d", value)
            case str():
                return self._string(value)
            case bytes():
                return self._new(_BYTES, _ARRAY) + struct.pack(">i", len(value)) + value
            case list():
                return self.list_start(len(value)) + b"".join(map(self.value, value)) + _END
            case _:
                return self._map(value)

    def list_start(self, count: int) -> bytes:
        return self._new(_LIST) + struct.pack(">i", count) + _block(count)

    def _map(self, value: dict[str, Any]) -> bytes:
        # The reader works out its own threshold and number of buckets.
        start = self._new(_MAP) + struct.pack(">fi", 0.75, 12) + _block(16, len(value))
        entries = b"".join(map(self.value, chain.from_iterable(value.items())))
        return start + entries + _END + struct.pack(">?", False)

    def _string(self, text: str) -> bytes:
        self._next_handle += 1
        data = encode_text(text)
        if len(data) < 1 << 16:
            return _STRING + struct.pack(">H", len(data)) + data
        return _LONG_STRING + struct.pack(">q", len(data)) + data

    def _new(self, kind: _Class, tag: bytes = _OBJECT) -> bytes:
        start = tag + self._describe(kind)
        self._next_handle += 1
        return start

    def _describe(self, kind: _Class | None) -> bytes:
        if kind is None or kind in self._references:
            return self._references[kind]
        self._references[kind] = _REFERENCE + struct.pack(">i", self._next_handle)
        self._next_handle += 1
        fields = kind.fields.split()
        flags = _SERIALIZABLE | (_HAS_WRITE_METHOD if kind.has_write_method else 0)
        data = _CLASS + encode_name(kind.name)
        data += struct.pack(">QBH", kind.version, flags, len(fields))
        for field in fields:
            data += field[0].encode() + encode_name(field[1:])
            if field[0] == "[":
                data += self._string(_BYTES.name)
        return data + _END + self._describe(kind.parent)


def _block(*numbers: int) -> bytes:
    return _BLOCK + struct.pack(f">B{len(numbers)}i", 4 * len(numbers), *numbers)
