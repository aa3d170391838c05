"""What the three kinds of container have in common."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, SchemaError
from mds.base.progress import Meter
from mds.core.display import printable
from mds.core.dtypes import Array
from mds.core.rows import ceil_divide
from mds.core.schema import Shape
from mds.importers.pipeline import Import
from mds.importers.portions import Portions
from mds.importers.streams import FETCH_AGAIN, claimed_bytes, step_bytes

# What Python spends on an item of variable length, besides its content.
_OBJECT_BYTES = 100


class StoredArray(NamedTuple):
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

    def find(self, name: str, job: Import) -> StoredArray | None: ...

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
    claimed_bytes(array.dtype, array.shape if math.isinf(job.part_bytes) else ())
    claimed_bytes(array.dtype, chunk)


def sliced(array: Any, axis: int, job: Import, whole_chunks: bool = True) -> Portions:
    """The array in portions along an axis. With `whole_chunks`, no chunk is decoded twice."""
    if math.isinf(job.part_bytes) or axis >= len(array.shape) or not nominal_bytes(array):
        yield _read(array, 0, range(array.shape[0]), job.meter)
        return
    length, is_variable = array.shape[axis], array.dtype.kind in "OT"
    unit = array.chunks[axis] if array.chunks and whole_chunks else 1
    # The size of variable items shows only once they are read, so such portions start small.
    rows = 1 if is_variable else job.part_bytes * length // nominal_bytes(array)
    stop = 0
    while stop < length:
        start, stop = stop, min(length, stop + max(1, int(rows) // unit) * unit)
        portion = _read(array, axis, range(start, stop), job.meter)
        if is_variable:
            size = sum(_OBJECT_BYTES + getattr(item, "nbytes", len(item)) for item in portion.flat)
            rows = (stop - start) * min(2, job.part_bytes / size)
        yield portion


def _read(array: Any, axis: int, rows: range, meter: Meter) -> Array:
    """These positions along an axis. To show progress, a long read is made in steps."""
    item_bytes, rank = array.dtype.itemsize, len(array.shape)
    spans = [rows if each == axis else range(size) for each, size in enumerate(array.shape)]
    shape = tuple(map(len, spans))
    size = claimed_bytes(array.dtype, shape)
    if not meter.progress or size <= step_bytes(meter):
        is_all = shape == tuple(array.shape)
        values = np.asarray(array[... if is_all else _slices(spans)])
        meter.advance(size)
        return values
    # A step is made of whole chunks, so that none is decoded twice. Its last axes grow first.
    edges = list(array.chunks or [1] * rank)
    for each in reversed(range(rank)):
        times = max(1, step_bytes(meter) // (math.prod(edges) * item_bytes))
        edges[each] = min(shape[each], edges[each] * times)
    slices = (
        [slice(start, start + edge) for start in range(0, length, edge)]
        for length, edge in zip(shape, edges, strict=True)
    )
    for number, where in enumerate(product(*slices)):
        step = np.asarray(array[_slices(s[w] for s, w in zip(spans, where, strict=True))])
        if not number:  # An HDF5 array dtype adds axes.
            values = np.empty(shape + step.shape[rank:], step.dtype)
        values[where] = step
        meter.advance(math.prod(step.shape[:rank]) * item_bytes)
    return values


def _slices(spans: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in spans)
