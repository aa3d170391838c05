"""Text and bytes of any length, as their bytes end to end.

NumPy is not asked to compare or measure text: it stops at a NUL, and counts characters.
"""

import codecs
from collections.abc import Iterator

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import TEXT, Array, Bytes, DType, Ints
from mds.core.rows import offsets_of
from mds.core.spans import gather, step_mask

# UTF-8 is checked in pieces of this size, which stay in the processor's cache.
_CHECKED_BYTES = 32 << 10
# Over this many texts, of under this many bytes on average, are decoded in bulk.
_MANY, _SHORT_BYTES = 128, 100
_TEXTS_AT_ONCE = 4096


def checked_text(text: str) -> str:
    """`text` as a plain `str`, if it can be encoded as UTF-8."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SchemaError(
                f"{text!r:.60} holds a lone surrogate, which is not text", "remove it"
            ) from None
    return str.__str__(text)


def checked_key(key: object) -> str:
    """As `checked_text`, for a dict's key of any type."""
    if not isinstance(key, str):
        raise SchemaError(f"the key {key!r:.40} is not text", "convert it with str()")
    return checked_text(key)


def _each(strings: Array) -> Iterator[bytes]:
    flat = strings.reshape(-1)
    return map(str.encode, flat) if strings.dtype.kind == "T" else map(_checked_bytes, flat)


def _checked_bytes(item: object) -> bytes:
    if not isinstance(item, bytes):
        raise SchemaError(f"{item!r:.40} was put in an array of bytes", "put only bytes there")
    return item


def byte_lengths(strings: Array) -> Ints:
    """The bytes in each string, in C order."""
    return np.fromiter(map(len, _each(strings)), np.int64, strings.size)


def join(strings: Array) -> tuple[Ints, Bytes]:
    """Where each string starts, and all their bytes."""
    pieces = list(_each(strings))
    return offsets_of(list(map(len, pieces))), np.frombuffer(bytearray().join(pieces), np.uint8)


def split(offsets: Ints, data: Bytes, dtype: DType) -> Array:
    """The inverse of `join`, as a flat array. Text must be UTF-8."""
    data, sizes = np.ascontiguousarray(data), np.diff(offsets)
    is_short = len(sizes) > _MANY and len(data) < _SHORT_BYTES * len(sizes)
    if dtype == TEXT and is_short and data.all():
        return _short_texts(offsets, data, sizes)
    return of_spans(data, offsets[:-1], sizes, dtype)


def _short_texts(offsets: Ints, data: Bytes, sizes: Ints) -> Array:
    """Decode texts that hold no NUL by way of a fixed width, which NumPy converts in bulk."""
    width = min(int(sizes.max()), 3 * len(data) // len(sizes)) + 1
    is_long, data = sizes > width, np.concatenate([data, np.zeros(width, np.uint8)])
    texts = np.empty(len(sizes), np.dtypes.StringDType())
    for first in range(0, len(sizes), _TEXTS_AT_ONCE):
        some = slice(first, first + _TEXTS_AT_ONCE)
        fixed = gather(data, offsets[:-1][some], width)
        fixed *= (
            step_mask(np.where(is_long[some], 0, sizes[some]), width).reshape(-1).view(np.uint8)
        )
        texts[some] = fixed.view(f"S{width}")
    long = np.flatnonzero(is_long)
    for row, start, stop in zip(
        long.tolist(), offsets[long].tolist(), offsets[long + 1].tolist(), strict=True
    ):
        texts[row] = str(data.data[start:stop], "utf-8")
    return texts


def of_spans(buffer: Bytes, starts: Ints, sizes: Ints, dtype: DType) -> Array:
    """The string at each start. Text that is not UTF-8 is a `UnicodeDecodeError`."""
    spans = map(slice, starts.data, (starts + sizes).data)
    pieces = map(memoryview.tobytes, map(buffer.data.__getitem__, spans))
    if dtype != TEXT:
        return np.fromiter(pieces, dtype, len(sizes))
    # A new dtype object: `fromiter` corrupts text if it is given one that an array already uses.
    return np.fromiter(map(bytes.decode, pieces), np.dtypes.StringDType(), len(sizes))


def is_utf8(offsets: Ints, data: Bytes) -> bool:
    """Whether each string is valid UTF-8 on its own."""
    if data.max(initial=0) < 0x80:
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(data), _CHECKED_BYTES):
            decoder.decode(data[start : start + _CHECKED_BYTES].data)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    first_bytes = data[offsets[offsets < len(data)]]
    return not (first_bytes & 0xC0 == 0x80).any()  # No string starts inside a character.
