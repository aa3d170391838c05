"""Destinations for bytes that are written in order, without seeking."""

import errno
import io
from typing import IO, Protocol

from mds.storage.io import syscalls
from mds.storage.io.maps import HUGE_PAGE_BYTES
from mds.storage.io.syscalls import Buffer

# Smaller pieces are joined, because one system call takes a limited number of buffers.
_SMALL_PIECE_BYTES = 64 << 10


class Sink(Protocol):
    def write(self, *pieces: Buffer) -> None: ...

    def reserve(self, size: int) -> None:
        """A hint that at least `size` more bytes will follow."""


class DescriptorSink:
    def __init__(self, descriptor: syscalls.Descriptor, position: int = 0) -> None:
        self._descriptor, self.position = descriptor, position

    def write(self, *pieces: Buffer) -> None:
        syscalls.write_at(self._descriptor, pieces, self.position)
        self.position += sum(map(len, pieces))

    def reserve(self, size: int) -> None:
        if size > 1 << 20:
            syscalls.reserve(self._descriptor, self.position, size)


class AlignedWriter:
    """Buffers its input so that each write ends at the boundary of a huge page.

    Linux then caches the file in huge pages, which are much faster to map. Large pieces are not
    copied, so the caller must not change a piece after writing it.
    """

    def __init__(self, sink: Sink, position: int) -> None:
        self.sink, self.position = sink, position
        self._held: list[Buffer] = []

    def write(self, data: Buffer) -> None:
        view = memoryview(data)
        self.position += len(view)
        if (overhang := self.position % HUGE_PAGE_BYTES) < len(view):
            self.sink.write(*self._held, view[: len(view) - overhang])
            self._held, view = [], view[len(view) - overhang :]
        if len(view) >= _SMALL_PIECE_BYTES:
            self._held.append(view)
        elif self._held and isinstance(last := self._held[-1], bytearray):
            last.extend(view)
        elif view:
            self._held.append(bytearray(view))

    def flush(self) -> None:
        held, self._held = self._held, []
        if held:
            self.sink.write(*held)


class StreamSink:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def write(self, *pieces: Buffer) -> None:
        for piece in pieces:
            self._write(piece)

    def _write(self, data: Buffer) -> None:
        # A custom stream may keep a reference to its argument, and may accept only `bytes`.
        view = memoryview(data if isinstance(self._stream, io.IOBase) else bytes(data))
        while view:
            # An unbuffered stream may write fewer bytes. A custom one may return None.
            written: int | None = self._stream.write(view)
            if written is None and isinstance(self._stream, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "The stream is full; save to a blocking one")
            view = view[len(view) if written is None else written :]

    def reserve(self, size: int) -> None:
        pass
