"""`ds.decode_audio`."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Self, cast

import numpy as np

from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged, wrap
from mds.core.rows import Rows, Steps, as_array, in_steps, offsets_of
from mds.core.schema import Column, Key
from mds.media import audio
from mds.media.audio import Size
from mds.ops.views.decoding.files import (
    CONTENT,
    Decoding,
    files_in,
    in_place_of_files,
    is_present,
    on_threads,
    sizes_of,
    with_measured_sizes,
    with_size_fields,
)
from mds.sources.base import ROWS_AT_ONCE, Access, Source

# To crop a larger file, read only the pieces of it that the decoder asks for.
_LARGE_BYTES = {Access.NETWORK: 16 << 20, Access.DISK: 1 << 20, Access.MAP: 1 << 20}
_PIECES_IN_LARGE = 16


def decoded_audio(
    source: Source, name: str, rate: int | None, channels: int | None, progress: Progress | None
) -> Source:
    audio.soundfile()
    files = files_in(source, name)
    files = with_size_fields(files, source, name, Size._fields) or with_measured_sizes(
        files, Size._fields, audio.size_of, progress
    )
    if rate is None:
        rate = _only(_found(files, "rate"), name, "rates", "pass rate= to resample them")
    column = Column(np.dtype(np.float32), _item_shape(files, name, channels), depth=1)
    view = DecodedAudio(files, name, column, range(source.length), rate)
    return in_place_of_files(source, name, view)


def _item_shape(files: Source, name: str, channels: int | None) -> tuple[int, ...]:
    if channels == 1:
        return ()
    found, remedy = _found(files, "channels"), "pass channels=1 to mix them down"
    if channels is None:
        return (_only(found, name, "channels", remedy),)
    for count in found.keys() - {1, channels}:
        raise SchemaError(
            f"field {name!r}: row {found[count]} has {count} channels, not 1 or {channels}", remedy
        )
    return (channels,)


def _found(files: Source, size: str) -> dict[int, int]:
    """Each value that a size has, with its first row."""
    found: dict[int, int] = {}
    for rows in in_steps(range(files.length), ROWS_AT_ONCE):
        values, firsts = np.unique(sizes_of(files, rows, [size]), return_index=True)
        found = dict(zip(values.tolist(), (firsts + rows[0]).tolist(), strict=True)) | found
    return {value: row for value, row in found.items() if value}


def _only(found: dict[int, int], name: str, sizes: str, remedy: str) -> int:
    if len(found) > 1:
        listed = ", ".join(f"{value} in row {row}" for value, row in sorted(found.items())[:4])
        raise SchemaError(f"field {name!r}: the {sizes} differ, with {listed}", remedy)
    return next(iter(found), 1)


class DecodedAudio(Decoding):
    def __init__(self, files: Source, name: str, column: Column, numbers: Rows, rate: int) -> None:
        super().__init__(files, name, column, Size._fields, numbers)
        self._rate = rate

    def _over(self, files: Source, numbers: Rows) -> Self:
        return type(self)(files, self._name, self._column, numbers, self._rate)

    def _decoded_sizes(self, rows: Rows) -> Ints:
        rates, frames = sizes_of(self._files, rows, ["rate", "frames"])
        lengths = audio.resampled_length(frames, rates.clip(1), self._rate)
        present, (channels,) = is_present(self._files, rows), self._column.shape or (1,)
        return np.array([present * self._rate, lengths, present * channels])

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._decoded_sizes(rows)[1:2]

    def _decoded(self, rows: Rows) -> Ragged:
        lengths = self._decoded_sizes(rows)[1]
        return self._samples(Steps(as_array(rows), 0 * lengths, lengths), in_pieces=False)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        return self._samples(steps, in_pieces=self._files.access != Access.MEMORY)

    def _samples(self, steps: Steps, in_pieces: bool) -> Ragged:
        """Each file is opened once, however many spans of it are asked for."""
        spans = defaultdict[int, list[tuple[int, range]]](list)
        for at in np.flatnonzero(is_present(self._files, steps.rows)).tolist():
            row, start, count = (int(each[at]) for each in steps)
            spans[row].append((at, range(start, start + count)))
        rows, shape = np.array(list(spans), np.int64), self._column.shape
        stated = sizes_of(self._files, rows, Size._fields).T.tolist()

        def decode(job: tuple[int, list[int], IO[bytes]]) -> list[tuple[int, Array]]:
            row, size, file = job[0], Size(*job[1]), job[2]
            with self._blaming(row), _keeping_errors(file), audio.opened(file) as recording:
                found = recording.size
                if not recording.is_length_stated:
                    found = found._replace(frames=size.frames)
                self._require_size(found, size)
                return [
                    (at, recording.samples(span, size.frames, self._rate, not shape))
                    for at, span in spans[row]
                ]

        jobs = list(zip(spans, stated, self._opened(rows, in_pieces), strict=True))
        pieces = {at: samples for each in on_threads(decode, jobs) for at, samples in each}
        offsets = offsets_of(steps.counts)
        values = np.empty((offsets[-1], *shape), np.float32)
        for at, samples in pieces.items():
            values[offsets[at] : offsets[at + 1]] = samples if shape else samples[:, 0]
        return wrap(values, offsets)

    def _opened(self, rows: Ints, in_pieces: bool) -> list[IO[bytes]]:
        files = self._files
        if not in_pieces:
            return list(map(io.BytesIO, files.take_decoded(rows, CONTENT)))
        sizes, large = files.lengths(rows, CONTENT)[0], _LARGE_BYTES[files.access]
        small = iter(self._opened(rows[sizes <= large], in_pieces=False))
        return [
            cast(IO[bytes], _StoredFile(files, row, size, large // _PIECES_IN_LARGE))
            if size > large
            else next(small)
            for row, size in zip(rows.tolist(), sizes.tolist(), strict=True)
        ]


class _StoredFile(io.RawIOBase):
    """One row's bytes as a file. It keeps an error, which could not pass through libsndfile."""

    def __init__(self, files: Source, row: int, size: int, piece_bytes: int) -> None:
        self._files, self._row, self._size, self._piece_bytes = files, row, size, piece_bytes
        self._position, self._start, self._piece = 0, 0, np.empty(0, np.uint8)
        self.error: BaseException | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, out: Any) -> int:
        start, count = self._position, min(len(out), self._size - self._position)
        if count <= 0 or self.error:
            return 0
        try:
            if not self._start <= start <= self._start + len(self._piece) - count:
                self._fetch(start, min(max(count, self._piece_bytes), self._size - start))
        except BaseException as error:
            self.error = error
            return 0
        out[:count] = self._piece[start - self._start :][:count].data
        self._position += count
        return count

    def _fetch(self, start: int, count: int) -> None:
        steps = Steps(np.array([self._row]), np.array([start]), np.array([count]))
        self._start, self._piece = start, cast(Array, self._files.take_steps(steps, CONTENT).values)


@contextmanager
def _keeping_errors(file: object) -> Iterator[None]:
    """Raise what a read of the file raised, in place of what the decoder made of it."""
    try:
        yield
    finally:
        if isinstance(file, _StoredFile) and file.error:
            raise file.error
