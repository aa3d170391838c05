"""Compression of one block, with the size checks that numcodecs leaves to its callers."""

from enum import IntEnum
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

from mds.base.arguments import Bounds
from mds.core.dtypes import Bytes, Ints

Compression: TypeAlias = Literal["zstd", "lz4"] | None
BlockBytes: TypeAlias = Annotated[int, Bounds(1, 1 << 30)] | None

# No valid block decodes to more than this many times its size. The extreme is zstd, which stores
# 128 KiB of one value in 4 bytes.
MAX_EXPANSION = 1 << 15
ZSTD_LEVEL = 1
BLOSC_LEVEL = 5


class FileOptions(TypedDict, total=False):
    """The keywords of every call that writes `.mds` files. `save` describes them."""

    compression: Compression
    block_bytes: BlockBytes
    sync: bool


class Codec(IntEnum):
    """The first three have their numbers in `.mds` files. Zarr offers LZ4 only inside Blosc."""

    RAW = 0
    ZSTD = 1
    LZ4 = 2
    BLOSC_LZ4 = 255


class Encoding(NamedTuple):
    """The codec and the target block size for writing an `.mds` file."""

    codec: Codec = Codec.RAW
    block_bytes: int | None = None


_CODECS: dict[Compression, Codec] = {None: Codec.RAW, "zstd": Codec.ZSTD, "lz4": Codec.LZ4}


def to_encoding(compression: Compression, block_bytes: int | None) -> Encoding:
    return Encoding(_CODECS[compression], block_bytes)


def compression_of(codec: int) -> Compression:
    return next((name for name, each in _CODECS.items() if each == codec), None)


@cache
def _implementation(codec: int) -> Any:
    import numcodecs

    if codec == Codec.BLOSC_LZ4:
        return numcodecs.Blosc("lz4", BLOSC_LEVEL, numcodecs.Blosc.NOSHUFFLE)
    return numcodecs.Zstd(ZSTD_LEVEL) if codec == Codec.ZSTD else numcodecs.LZ4()


def prepare(codec: Codec) -> None:
    """Import the codec early: a signal handler could not use an import that it interrupted."""
    if codec != Codec.RAW:
        _implementation(codec)


def encode(codec: int, data: Bytes) -> memoryview:
    return data.data if codec == Codec.RAW else memoryview(_implementation(codec).encode(data))


def decode(codec: int, stored: Bytes, out: Bytes) -> bool:
    """Fill `out`. False if `stored` does not decode to exactly that size."""
    return _claimed_size(codec, stored) == len(out) and _fill(codec, stored, out)


def decode_frames(stored: Bytes, starts: Ints, sizes: Ints, out: Bytes) -> bool:
    """As `decode`, for Zstandard blocks end to end. A single call releases the GIL for longer."""
    # Most frames have the same header as the first, so only the others are parsed.
    size, length = _zstd_header(stored)
    heads = stored.take(starts[:, None] + np.arange(length), mode="clip")
    others = np.flatnonzero((heads != stored[:length]).any(axis=1) | (sizes != size))
    claims = [_zstd_header(stored[start:])[0] for start in starts[others].tolist()]
    return claims == sizes[others].tolist() and _fill(Codec.ZSTD, stored, out)


def _fill(codec: int, stored: Bytes, out: Bytes) -> bool:
    if codec == Codec.RAW:
        out[:] = stored
        return True
    try:
        _implementation(codec).decode(stored, out)
    except (RuntimeError, ValueError):
        return False
    return True


def _claimed_size(codec: int, stored: Bytes) -> int | None:
    """The decoded size in a block's header. numcodecs does not check that it fills `out`."""
    if codec == Codec.RAW:
        return len(stored)
    head = stored[:18].tobytes()
    if codec == Codec.LZ4:
        return _number(head[:4])
    if codec == Codec.BLOSC_LZ4:
        return _number(head[4:8]) if _number(head[12:16]) == len(stored) >= 16 else None
    return _zstd_header(stored)[0]


def _zstd_header(stored: Bytes) -> tuple[int | None, int]:
    """A frame's decoded size, and the length of its header up to there. RFC 8878, 3.1.1.1."""
    head = stored[:18].tobytes()
    if len(head) < 6 or head[:4] != b"\x28\xb5\x2f\xfd":
        return None, 0
    single_segment = head[4] >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[head[4] & 3]
    width = (single_segment, 2, 4, 8)[head[4] >> 6]
    size = _number(head[start : start + width]) + (256 if width == 2 else 0)
    return size if width else None, min(start + width, len(head))


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
