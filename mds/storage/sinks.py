"""Where a writer's bytes go, in order and without seeking."""

import errno
import io
from typing import IO, Protocol

from mds.storage import system
from mds.storage.system import Buffer


class Sink(Protocol):
    def write(self, data: Buffer) -> None: ...

    def reserve(self, size: int) -> None:
        """A hint that at least `size` more bytes will follow."""


class DescriptorSink:
    def __init__(self, descriptor: system.Descriptor, position: int = 0) -> None:
        self._descriptor, self.position = descriptor, position

    def write(self, data: Buffer) -> None:
        system.write_at(self._descriptor, data, self.position)
        self.position += len(data)

    def reserve(self, size: int) -> None:
        if size > 1 << 20:
            system.reserve(self._descriptor, self.position, size)


class StreamSink:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def write(self, data: Buffer) -> None:
        # The caller fills its buffer again, and a home-made stream may keep what it is given.
        view = memoryview(data if isinstance(self._stream, io.IOBase) else bytes(data))
        while view:
            # An unbuffered stream may take only a part; a home-made one may not say.
            written: int | None = self._stream.write(view)
            if written is None and isinstance(self._stream, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "The stream is full; save to a blocking one")
            view = view[len(view) if written is None else written :]

    def reserve(self, size: int) -> None:
        pass
