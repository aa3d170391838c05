"""What the three kinds of container have in common."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, SchemaError
from mds.base.progress import Meter
from mds.core.display import printable
from mds.core.dtypes import Array, as_bytes
from mds.core.rows import ceil_divide
from mds.core.schema import Shape
from mds.importers.pipeline import Import
from mds.importers.portions import Portions, row_ranges
from mds.importers.streams import FETCH_AGAIN, claimed_bytes, step_bytes

# What Python spends on an item of variable length, besides its content.
_OBJECT_BYTES = 100


class FileArray(NamedTuple):
    """An array as it is stored, before any convention is applied. Nothing of it is read yet."""

    shape: Shape
    nbytes: int
    """By how much reading it advances the meter."""
    portions: Callable[[int], Portions]
    """Reads it, cut along this axis."""
    attributes: Mapping[str, Any] = {}
    unwritten: str | None = None
    """Where the file has no values, in words, such as "3 of its 8 chunks"."""


class Container(Protocol):
    def names(self) -> Iterable[str]: ...

    def find(self, name: str, job: Import) -> FileArray | None: ...

    def close(self) -> None: ...


@contextmanager
def decoding() -> Iterator[None]:
    """Turn the errors of every kind that libraries raise for bad bytes into ours."""
    try:
        yield
    except (MdsError, MemoryError, PermissionError, BlockingIOError, ImportError):
        raise
    except NotImplementedError as error:
        raise unsupported(error) from error
    except Exception as error:
        raise CorruptFileError(
            f"it cannot be decoded ({_words_of(error)})",
            f"if it is damaged or cut short, {FETCH_AGAIN}",
        ) from error


def unsupported(error: Exception) -> FormatError:
    return FormatError(
        f"it uses something that cannot be read here ({_words_of(error)})",
        "write it again as plain numbers or text, with a standard compression",
    )


def _words_of(error: Exception) -> str:
    return f"{printable(str(error) or type(error).__name__):.300}"


def require_axes(shape: Shape) -> None:
    if not shape:
        raise SchemaError("it has no axes", "choose arrays that have the examples on axis 0")


def chunk_grid(shape: Shape, chunk: Shape) -> list[int]:
    """The number of chunks along each axis."""
    return [ceil_divide(size, max(1, edge)) for size, edge in zip(shape, chunk, strict=True)]


# HDF5 and Zarr arrays, which are stored in chunks and can be sliced


def nominal_bytes(array: Any) -> int:
    """An item of variable length counts only as a reference to it."""
    return int(math.prod(array.shape) * array.dtype.itemsize)


def require_room(array: Any, chunk: Shape, job: Import) -> None:
    """Refuse a chunk that would not fit in memory, and without `out` such an array too."""
    if math.isinf(job.part_bytes):
        claimed_bytes(array.dtype, array.shape)
    claimed_bytes(array.dtype, chunk)


def sliced(array: Any, axis: int, job: Import, whole_chunks: bool = True) -> Portions:
    """The array in portions along an axis. With `whole_chunks`, no chunk is decoded twice."""
    spans = list(map(range, array.shape))
    if math.isinf(job.part_bytes) or axis >= len(spans) or not nominal_bytes(array):
        yield _read(array, spans, job.meter)
        return
    length, is_variable = array.shape[axis], array.dtype.kind in "OT"
    row_bytes = nominal_bytes(array) // length
    chunk = array.chunks if array.chunks and whole_chunks else [1] * len(spans)
    room = 2 * max(job.part_bytes, math.prod(chunk) * array.dtype.itemsize, row_bytes)
    # The size of variable items shows only once they are read, so such portions start small.
    rows, stop = 1 if is_variable else job.part_bytes / row_bytes, 0
    while stop < length:
        start, stop = stop, min(length, stop + max(1, int(rows) // chunk[axis]) * chunk[axis])
        spans[axis] = range(start, stop)
        if is_variable:
            portion = _read(array, spans, job.meter)
            size = sum(_OBJECT_BYTES + getattr(item, "nbytes", len(item)) for item in portion.flat)
            rows = (stop - start) * min(2, job.part_bytes / size)
            yield portion
        elif (stop - start) * row_bytes > room:
            yield from _by_way_of_a_file(array, spans, axis, job)
        else:
            yield _read(array, spans, job.meter)


def _by_way_of_a_file(array: Any, spans: list[range], axis: int, job: Import) -> Portions:
    """Rows that many long, thin chunks share, as h5py's automatic ones do.

    Tiles of whole chunks are decoded into a temporary file, and each portion takes its rows from
    every tile.
    """
    others = [len(span) for each, span in enumerate(spans) if each != axis]
    tiles = []
    with tempfile.TemporaryFile(dir=job.scratch) as file:
        for where in _tiles(array, spans, int(job.part_bytes)):
            tile = np.moveaxis(_read(array, _within(spans, where), job.meter), axis, 0)
            tiles.append((file.tell(), (slice(None), *where[:axis], *where[axis + 1 :])))
            file.write(as_bytes(tile).data)
        dtype, shape = tile.dtype, (len(tile), *others, *tile.shape[len(spans) :])
        for rows in row_ranges(dtype, shape, job):
            portion = np.empty((len(rows), *shape[1:]), dtype)
            for offset, where in tiles:
                share = portion[where]
                file.seek(offset + rows.start * share[:1].nbytes)
                share[...] = np.frombuffer(file.read(share.nbytes), dtype).reshape(share.shape)
            yield np.moveaxis(portion, 0, axis)


def _read(array: Any, spans: Sequence[range], meter: Meter) -> Array:
    """These positions on each axis. To show progress, a long read is made a tile at a time."""
    shape = tuple(map(len, spans))
    size = claimed_bytes(array.dtype, shape)
    if not meter.progress or size <= step_bytes(meter):
        values = np.asarray(array[... if shape == tuple(array.shape) else _slices(spans)])
        meter.advance(size)
        return values
    for number, where in enumerate(_tiles(array, spans, step_bytes(meter))):
        tile = np.asarray(array[_slices(_within(spans, where))])
        if not number:  # An HDF5 array dtype adds axes.
            values = np.empty(shape + tile.shape[len(shape) :], tile.dtype)
        values[where] = tile
        meter.advance(math.prod(tile.shape[: len(shape)]) * array.dtype.itemsize)
    return values


def _tiles(array: Any, spans: Sequence[range], tile_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Cut the spans into boxes of whole chunks, of about this size. The last axes grow first."""
    edges = list(array.chunks or [1] * len(spans))
    for axis in reversed(range(len(spans))):
        times = max(1, tile_bytes // (math.prod(edges) * array.dtype.itemsize))
        edges[axis] = min(len(spans[axis]), edges[axis] * times)
    slices = (
        [slice(start, start + edge) for start in range(0, len(span), edge)]
        for span, edge in zip(spans, edges, strict=True)
    )
    return product(*slices)


def _within(spans: Sequence[range], tile: tuple[slice, ...]) -> list[range]:
    return [span[each] for span, each in zip(spans, tile, strict=True)]


def _slices(spans: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in spans)
