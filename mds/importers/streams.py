"""Reading other programs' files without believing the sizes that they claim."""

import gzip
import io
import lzma
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np

from mds.base.errors import CorruptFileError, LimitError, concerning
from mds.core.display import format_bytes, printable
from mds.core.dtypes import Array, DType, dtype_name
from mds.importers.metering import CallMeter, MeteredStream
from mds.storage.io import syscalls

FETCH_AGAIN = "copy or download it again"

_PIECE_BYTES = 1 << 20
# Python 3.14's default is 128 KiB, which a `peek` copies. It reads no faster.
BUFFER_BYTES = 8 << 10


@contextmanager
def open_bytes(
    path: Path, meter: CallMeter | None, count_every: int = BUFFER_BYTES
) -> Iterator[io.BufferedReader]:
    """The content of a plain, gzip or xz file. Errors from the block name the file."""
    with (
        open(path, "rb", BUFFER_BYTES) as file,
        unpacked(metered(cast(io.BufferedReader, file), meter, count_every), str(path)) as plain,
    ):
        yield plain


def metered(
    file: io.BufferedReader, meter: CallMeter | None, count_every: int = BUFFER_BYTES
) -> io.BufferedReader:
    """`file`, advancing the meter as it is read. With no `progress` to call, the file itself."""
    if meter is None or not meter.progress:
        return file
    return io.BufferedReader(MeteredStream(file, meter), count_every)


@contextmanager
def unpacked(file: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    with concerning(printable(name)):
        start = file.peek(6)
        if not start.startswith((b"\x1f\x8b", b"\xfd7zXZ\0")):
            yield file
            return
        with gzip.open(file) if start[0] == 0x1F else lzma.open(file) as plain:
            try:
                yield cast(io.BufferedReader, plain)
            except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
                problem = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
                raise CorruptFileError(
                    f"the compressed data {problem}{_at_byte(file)}", FETCH_AGAIN
                ) from None


def _at_byte(file: io.BufferedIOBase) -> str:
    return f" at byte {file.tell():,}" if file.seekable() else ""


def _described(dtype: DType, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype)} {list(shape)}"


def claimed_bytes(dtype: DType, shape: Sequence[int]) -> int:
    """The size of an array that a file describes, if this machine could hold it."""
    if any(size < 0 for size in shape):
        raise CorruptFileError(f"it claims the negative shape {list(shape)}", FETCH_AGAIN)
    # Leave out axes of size 0, or they would hide a huge axis beside them.
    if dtype.itemsize * math.prod(filter(None, shape)) > (memory := syscalls.physical_memory()):
        raise LimitError(
            f"it claims {_described(dtype, shape)}, more than this machine's "
            f"{format_bytes(memory)} of memory",
            f"if it is damaged, {FETCH_AGAIN}, or else write it in parts with mds.Writer",
        )
    return dtype.itemsize * math.prod(shape)


def read_array(file: io.BufferedIOBase, dtype: DType, shape: Sequence[int]) -> Array:
    """The next bytes as an array in native byte order. Memory grows only as they arrive."""
    size, data = claimed_bytes(dtype, shape), bytearray()
    while len(data) < size:
        if not (piece := file.read(min(size - len(data), _PIECE_BYTES))):
            raise CorruptFileError(
                f"it is cut short{_at_byte(file)}: {_described(dtype, shape)} takes {size:,} "
                f"bytes, but only {len(data):,} follow",
                FETCH_AGAIN,
            )
        data += piece
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())


def require_end(file: io.BufferedIOBase, array: Array) -> None:
    """Reaching the end is also what makes gzip, xz and zip compare their checksums."""
    if file.read(1):
        raise CorruptFileError(
            f"more data follows the {array.nbytes:,} bytes of "
            f"{_described(array.dtype, array.shape)} that its header describes",
            FETCH_AGAIN,
        )
