"""`ds.decode_audio`."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple, Self

import numpy as np

from mds.base.errors import CorruptFileError, SchemaError
from mds.base.progress import Progress
from mds.base.threads import CPU_THREADS, NETWORK_THREADS
from mds.core.dtypes import Ints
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
from mds.ops.views.decoding.pieces import FileInPieces, fetch, is_large
from mds.sources.base import ROWS_AT_ONCE, Access, Source

# For fewer samples at a time, threads mostly wait for Python's lock.
_WORTH_A_THREAD = 1 << 16
# More spans of one file, as its windows are, mostly lie close together.
_MOST_GUESSES = 16


class _Request(NamedTuple):
    """All that a read wants of one file, which is opened once."""

    row: int
    size: Size
    spans: dict[int, range]
    """By their positions in the result."""


def decoded_audio(
    source: Source, name: str, rate: int | None, channels: int | None, progress: Progress | None
) -> Source:
    audio.soundfile()  # Report a missing library now, not at the first read.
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
        return self._samples(Steps(as_array(rows), 0 * lengths, lengths), self._whole_files)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        return self._samples(steps, self._files_to_crop)

    def _samples(self, steps: Steps, opened: Callable[[list[_Request]], list[Any]]) -> Ragged:
        offsets, shape = offsets_of(steps.counts), self._column.shape
        values = np.zeros((offsets[-1], *(shape or [1])), np.float32)

        def decode(pair: tuple[_Request, IO[bytes]]) -> None:
            (row, size, spans), file = pair
            with self._blaming(row), file, audio.opened(file) as recording:
                found = recording.size
                if not recording.is_length_stated:
                    found = found._replace(frames=size.frames)
                self._require_size(found, size)
                for at, span in spans.items():
                    samples = recording.samples(span, size.frames, self._rate, not shape)
                    values[offsets[at] : offsets[at + 1]] = samples

        requests = self._requests(steps)
        threads = CPU_THREADS if values.size > _WORTH_A_THREAD * len(steps.rows) else 0
        threads = NETWORK_THREADS if self.access == Access.NETWORK else threads
        on_threads(decode, list(zip(requests, opened(requests), strict=True)), threads)
        return wrap(values.reshape(offsets[-1], *shape), offsets)

    def _requests(self, steps: Steps) -> list[_Request]:
        spans = defaultdict[int, dict[int, range]](dict)
        for at in np.flatnonzero(is_present(self._files, steps.rows)).tolist():
            row, start, count = (int(each[at]) for each in steps)
            spans[row][at] = range(start, start + count)
        sizes = sizes_of(self._files, np.array(list(spans), np.int64), Size._fields).T.tolist()
        return [
            _Request(row, Size(*size), spans[row]) for row, size in zip(spans, sizes, strict=True)
        ]

    def _whole_files(self, requests: list[_Request]) -> list[io.BytesIO]:
        rows = np.array([each.row for each in requests], np.int64)
        return list(map(io.BytesIO, self._files.take_decoded(rows, CONTENT)))

    def _files_to_crop(self, requests: list[_Request]) -> list[io.BytesIO | FileInPieces]:
        rows = np.array([each.row for each in requests], np.int64)
        large = {
            request.row: FileInPieces(self._files, request.row, size)
            for request, size in zip(
                requests, self._files.lengths(rows, CONTENT)[0].tolist(), strict=True
            )
            if is_large(self._files, size)
        }
        wanted = [
            (file, span)
            for request in requests
            if (file := large.get(request.row))
            for span in self._likely_bytes(request, file.size)
        ]
        with suppress(CorruptFileError):  # The file that needs those bytes raises it, by name.
            fetch(self._files, wanted)
        small = iter(self._whole_files([each for each in requests if each.row not in large]))
        return [large.get(each.row) or next(small) for each in requests]

    def _likely_bytes(self, request: _Request, file_bytes: int) -> list[range]:
        """The header, and where each span lies if the file's bit rate is even."""
        rate, frames, _ = request.size
        per_step = file_bytes * rate / max(1, frames * self._rate)
        spans = request.spans.values()
        likely = (range(int(each.start * per_step), int(each.stop * per_step)) for each in spans)
        return [range(0), *likely] if len(spans) <= _MOST_GUESSES else []
