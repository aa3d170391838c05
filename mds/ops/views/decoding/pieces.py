"""A large stored file, of which only the pieces that a decoder asks for are read."""

import io
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from mds.core.rows import Steps
from mds.ops.views.decoding.files import CONTENT
from mds.sources.base import Access, Source

# So much is read on each side of what is asked for, since a seek probes around its target.
_MARGIN_BYTES = {Access.MAP: 48 << 10, Access.DISK: 48 << 10, Access.NETWORK: 512 << 10}
_MARGINS_IN_LARGE = 16


def is_large(files: Source, size: int) -> bool:
    """Whether a crop is quicker from pieces than from the whole file."""
    return files.access != Access.MEMORY and size > _MARGINS_IN_LARGE * _MARGIN_BYTES[files.access]


class FileInPieces(io.RawIOBase):
    """One row's bytes as a file.

    An error cannot pass through libsndfile, so a read keeps it, and the `with` block raises it.
    """

    def __init__(self, files: Source, row: int, size: int) -> None:
        self._files, self.row, self.size = files, row, size
        self.pieces: list[tuple[int, memoryview]] = []
        self._position = 0
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        if self._error:
            raise self._error

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, out: Any) -> int:
        wanted = range(self._position, min(self._position + len(out), self.size))
        if not wanted or self._error:
            return 0
        try:
            out[: len(wanted)] = self._bytes(wanted)
        except BaseException as error:
            self._error = error
            return 0
        self._position = wanted.stop
        return len(wanted)

    def _bytes(self, wanted: range) -> memoryview:
        for start, piece in reversed(self.pieces):
            if start <= wanted.start and wanted.stop <= start + len(piece):
                return piece[wanted.start - start : wanted.stop - start]
        fetch(self._files, [(self, wanted)])
        return self._bytes(wanted)


def fetch(files: Source, wanted: Sequence[tuple[FileInPieces, range]]) -> None:
    """Give files these pieces of their bytes. One read for many costs little more than for one."""
    if not wanted:
        return
    margin = _MARGIN_BYTES[files.access]
    rows = np.array([file.row for file, _ in wanted])
    starts = np.array([max(0, span.start - margin) for _, span in wanted])
    stops = np.array([min(file.size, span.stop + margin) for file, span in wanted])
    pieces: Iterable[Any] = files.take_steps(Steps(rows, starts, stops - starts), CONTENT)
    for (file, _), start, piece in zip(wanted, starts.tolist(), pieces, strict=True):
        file.pieces.append((start, piece.data))
