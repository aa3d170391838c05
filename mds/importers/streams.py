"""Other programs' files as streams: unpacked, metered, and never trusted about their sizes."""

import bz2
import gzip
import io
import lzma
import math
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from mds.base import magic
from mds.base.errors import (
    CorruptFileError,
    FormatError,
    LimitError,
    MdsError,
    SchemaError,
    concerning,
    problem_of,
    remedy_of,
    reword,
)
from mds.base.progress import LONGEST_STEP, STEPS, Meter
from mds.core.display import format_bytes, printable
from mds.core.dtypes import Array, DType, dtype_name
from mds.storage.io import syscalls
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile

FETCH_AGAIN = "copy or download it again"

# Python 3.14's default is 128 KiB, which a `peek` copies. It reads no faster.
BUFFER_BYTES = 8 << 10
_FILE_BUFFER_BYTES = 4 << 20  # Each read of a `ByteFile` may be a request over the network.
_READ_BYTES = 1 << 20
_PLAIN_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f]*")
_SMALLEST_STEP_BYTES = 64 << 10


# Opening


def local_path(location: Location) -> Path:
    if not location.local_path:
        raise SchemaError(f"{location.name}: this reader takes local files", "download it first")
    return Path(location.local_path)


@contextmanager
def open_bytes(
    location: Location, meter: Meter | None, count_every: int = BUFFER_BYTES
) -> Iterator[io.BufferedReader]:
    """The content of a plain or compressed file. Errors from the block name the file."""
    with (
        open_stream(location) as file,
        unpacked(metered(file, meter, count_every), location.name) as plain,
    ):
        yield plain


def open_stream(location: Location) -> io.BufferedReader:
    if path := location.local_path:
        return cast(io.BufferedReader, open(path, "rb", BUFFER_BYTES))
    return as_stream(location.file())


def as_stream(file: ByteFile, buffer_bytes: int | None = None) -> io.BufferedReader:
    return io.BufferedReader(_FileStream(file), buffer_bytes or _FILE_BUFFER_BYTES)


class _FileStream(io.RawIOBase):
    def __init__(self, file: ByteFile) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, out: Any) -> int:
        wanted = memoryview(out)[: max(0, self._size - self._position)]
        self._file.read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)


@contextmanager
def unpacked(file: io.BufferedReader, name: str) -> Iterator[io.BufferedReader]:
    """As `open_bytes`. If the block refuses a known kind of file, the error names its reader."""
    with concerning(printable(name)), _decompressed(file) as plain:
        head = plain.peek(magic.HEAD_BYTES)[: magic.HEAD_BYTES]
        try:
            yield plain
        except FormatError as error:
            if not (kind := magic.identify(head)):
                if name.lower().endswith(".bin") and not _PLAIN_TEXT.fullmatch(head):
                    reword(error, remedy=magic.advice_by_name(name))
                raise
            refusal = magic.wrong_kind(problem_of(error), head)
            if _PLAIN_TEXT.fullmatch(head) and (own := remedy_of(error)):
                # Text may start like another kind by chance, as with a first word "<head>".
                reword(refusal, remedy=f"if it is, {kind.advice}; if not, {own}")
            raise refusal from None


@contextmanager
def _decompressed(file: io.BufferedReader) -> Iterator[io.BufferedReader]:
    if not (kind := magic.identify(file.peek(magic.HEAD_BYTES), among=magic.PACKED)):
        yield file
        return
    stream, damage = _decompressor(kind, file)
    with stream as plain:
        try:
            yield plain
        except (EOFError, OSError, damage) as error:
            if isinstance(error, MdsError) or getattr(error, "errno", None):
                raise  # gzip and bzip2 report damage as an OSError with no number.
            problem = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
            raise CorruptFileError(
                f"the compressed data {problem}{_at_byte(file)}", FETCH_AGAIN
            ) from None


def _decompressor(kind: magic.FileKind, file: io.BufferedReader) -> tuple[Any, type[Exception]]:
    """The stream of plain bytes, and its own error for damage."""
    if kind is magic.GZIP:
        return gzip.open(file), zlib.error
    if kind is magic.XZ:
        return lzma.open(file), lzma.LZMAError
    if kind is magic.BZIP2:
        return bz2.open(file), OSError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large public dumps are written with `zstd --long=31`.
    options = {int(zstd.DecompressionParameter.window_log_max): 31}
    return zstd.open(file, options=options), zstd.ZstdError


def _at_byte(file: io.BufferedIOBase) -> str:
    return f" at byte {file.tell():,}" if file.seekable() else ""


# Arrays


def _described(dtype: DType, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype)} {list(shape)}"


def require_shape(shape: Sequence[int]) -> None:
    if any(size < 0 for size in shape):
        raise CorruptFileError(f"it claims the negative shape {list(shape)}", FETCH_AGAIN)


def claimed_bytes(dtype: DType, shape: Sequence[int]) -> int:
    """The size of an array that a file describes, if this machine could hold it."""
    require_shape(shape)
    # Leave out axes of size 0, or they would hide a huge axis beside them.
    if dtype.itemsize * math.prod(filter(None, shape)) > (memory := syscalls.physical_memory()):
        raise LimitError(
            f"it claims {_described(dtype, shape)}, more than this machine's "
            f"{format_bytes(memory)} of memory",
            f"if it is damaged, {FETCH_AGAIN}; with out= only one example must fit the memory",
        )
    return dtype.itemsize * math.prod(shape)


def read_array(file: io.BufferedIOBase, dtype: DType, shape: Sequence[int]) -> Array:
    """The next bytes as an array in native byte order. Memory grows only as they arrive."""
    size, data = claimed_bytes(dtype, shape), bytearray()
    while len(data) < size:
        if not (piece := file.read(min(size - len(data), _READ_BYTES))):
            raise CorruptFileError(
                f"it is cut short{_at_byte(file)}: {_described(dtype, shape)} takes {size:,} "
                f"bytes, but only {len(data):,} follow",
                FETCH_AGAIN,
            )
        data += piece
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())


def require_end(file: io.BufferedIOBase, dtype: DType, shape: Sequence[int]) -> None:
    """Refuse data after an array. At the end, a compressed stream also compares its checksum."""
    if file.read(1):
        raise CorruptFileError(
            f"more data follows the {dtype.itemsize * math.prod(shape):,} bytes of "
            f"{_described(dtype, shape)} that its header describes",
            FETCH_AGAIN,
        )


# Progress


def step_bytes(meter: Meter) -> int:
    """The steps in which to make a long read, so that the meter moves during it."""
    return max(_SMALLEST_STEP_BYTES, meter.total // STEPS)


def metered(
    file: io.BufferedReader, meter: Meter | None, count_every: int = BUFFER_BYTES
) -> io.BufferedReader:
    """`file`, advancing the meter as it is read. With no `progress` to call, the file itself."""
    if meter is None or not meter.progress:
        return file
    return io.BufferedReader(_MeteredStream(file, meter), count_every)


class _MeteredStream(io.RawIOBase):
    """Advances a meter as a stream is read from start to end. Closing it leaves the stream open.

    A read counts when the next one starts, since only then has the reader worked through it.
    """

    def __init__(self, stream: io.BufferedIOBase, meter: Meter) -> None:
        self._stream, self._meter, self._uncounted = stream, meter, 0
        self._is_pipe = not stream.seekable()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return not self._is_pipe

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, out: Any) -> int:
        if not self._is_pipe:
            self._meter.advance(self._uncounted)
            self._uncounted = 0
        elif self._uncounted >= LONGEST_STEP:
            self._meter.report()
            self._uncounted = 0
        size = self._stream.readinto1(out[: step_bytes(self._meter)])
        self._uncounted += size
        return size


class MeteredFile(ByteFile):
    """Advances a meter by every byte that is read, at whatever offset."""

    def __init__(self, file: ByteFile, meter: Meter) -> None:
        self._file, self._meter, self.name = file, meter, file.name

    def size(self) -> int:
        return self._file.size()

    def read_some(self, offset: int, out: memoryview) -> int:
        done, step = 0, step_bytes(self._meter)
        while done < len(out):
            if not (size := self._file.read_some(offset + done, out[done : done + step])):
                break
            done += size
            self._meter.advance(size)
        return done
