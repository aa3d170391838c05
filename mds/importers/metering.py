"""Progress for the calls that read and write other formats."""

import io
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mds.base.progress import Meter, Progress
from mds.storage.io.readers import ByteFile

# Work is reported in hundredths, or more often if a hundredth is over `_LONGEST_STEP`.
_STEPS, _LONGEST_STEP = 100, 1 << 20
_SMALLEST_PIECE_BYTES = 64 << 10


class _Cancelled(BaseException):
    """Carries what `progress` raised past the handlers that would blame the file for it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class CallMeter(Meter):
    """The meter of one public call, as a `with` block around all its work.

    It may be advanced as often as is convenient. If the block ends well, so does the count. If
    `progress` raises, the block raises that same exception.
    """

    _reported = 0

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, raised, traceback)
        except _Cancelled as cancelled:
            raised = cancelled
        if isinstance(raised, _Cancelled):
            context = raised.error.__context__
            try:
                raise raised.error
            finally:
                raised.error.__context__ = context  # Keep the carrier out of the user's traceback.

    def advance(self, amount: int) -> None:
        if self.progress:
            self.done = min(self.done + amount, self.total)
            step = min(self.total // _STEPS, _LONGEST_STEP, self.total - self._reported)
            if self.done - self._reported >= max(1, step):
                self.report()

    def report(self) -> None:
        """Call `progress` even if nothing has moved, which gives it a chance to cancel."""
        if self.progress:
            self._reported = self.done
            try:
                self.progress(self.done, self.total)
            except BaseException as error:
                raise _Cancelled(error) from None

    @property
    def piece_bytes(self) -> int:
        """The size of the pieces in which to make a read that would otherwise be one long call."""
        return max(_SMALLEST_PIECE_BYTES, self.total // _STEPS)


def file_meter(progress: Progress | None, paths: Iterable[Path | None]) -> CallMeter:
    """Counts the bytes of files as they are stored. A pipe has no size, and counts as one byte."""
    total = 0
    for path in filter(None, paths if progress else ()):
        with suppress(OSError):  # Opening the file raises the error, in its turn.
            status = os.stat(path)
            total += status.st_size if stat.S_ISREG(status.st_mode) else 1
    return CallMeter(progress, total)


class MeteredStream(io.RawIOBase):
    """Advances a meter as a stream is read from start to end. Closing it leaves that one open.

    A read counts when the next one starts, since only then has the reader worked through it.
    """

    def __init__(self, stream: io.BufferedIOBase, meter: CallMeter) -> None:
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
        elif self._uncounted >= _LONGEST_STEP:
            self._meter.report()
            self._uncounted = 0
        size = self._stream.readinto1(out[: self._meter.piece_bytes])
        self._uncounted += size
        return size


class MeteredFile(ByteFile):
    """Advances a meter by every byte that is read, at whatever offset."""

    def __init__(self, file: ByteFile, meter: CallMeter) -> None:
        self._file, self._meter, self.name = file, meter, file.name

    def size(self) -> int:
        return self._file.size()

    def read_some(self, offset: int, out: memoryview) -> int:
        done, step = 0, self._meter.piece_bytes
        while done < len(out):
            if not (size := self._file.read_some(offset + done, out[done : done + step])):
                break
            done += size
            self._meter.advance(size)
        return done
