"""What the three kinds of container have in common."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, SchemaError
from mds.core.display import printable
from mds.core.dtypes import Array
from mds.core.rows import ceil_divide
from mds.core.schema import Shape
from mds.importers.metering import CallMeter
from mds.importers.streams import FETCH_AGAIN


class Found(NamedTuple):
    """An array as it is stored, before any convention is applied."""

    values: Any
    attributes: Mapping[str, Any] = {}
    unwritten: str | None = None
    """The parts for which the file has no value, in words, such as "3 of its 8 chunks"."""


class Container(Protocol):
    def names(self) -> Iterable[str]: ...

    def size(self, name: str) -> int:
        """The bytes by which reading this array advances the meter."""

    def read(self, name: str, meter: CallMeter) -> Found | None: ...

    def close(self) -> None: ...


@contextmanager
def decoding() -> Iterator[None]:
    """Libraries and their codecs answer bad bytes with errors of every kind."""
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


def require_axes(array: Any) -> None:
    if not array.shape:
        raise SchemaError("it has no axes", "choose arrays that have the examples on axis 0")


def chunk_grid(shape: Shape, chunk: Shape) -> list[int]:
    """The number of chunks along each axis."""
    return [ceil_divide(size, max(1, edge)) for size, edge in zip(shape, chunk, strict=True)]


def nominal_bytes(array: Any) -> int:
    """Of an HDF5 or Zarr array. An item of variable length counts only as a reference to it."""
    return int(math.prod(array.shape) * array.dtype.itemsize)


def read_whole(array: Any, meter: CallMeter) -> Array:
    """`array[...]` of an HDF5 or Zarr array. To show progress, it is read in pieces."""
    if not meter.progress or nominal_bytes(array) <= meter.piece_bytes:
        values = np.asarray(array[...])
        meter.advance(nominal_bytes(array))
        return values
    shape, item_bytes = array.shape, array.dtype.itemsize
    # A piece is made of whole chunks, so that none is decoded twice. Its last axes grow first.
    edges = list(array.chunks or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        times = max(1, meter.piece_bytes // (math.prod(edges) * item_bytes))
        edges[axis] = min(shape[axis], edges[axis] * times)
    slices = (
        [slice(start, start + edge) for start in range(0, size, edge)]
        for size, edge in zip(shape, edges, strict=True)
    )
    for number, where in enumerate(product(*slices)):
        piece = np.asarray(array[where])
        if not number:  # An HDF5 array dtype adds axes to the piece.
            values = np.empty(shape + piece.shape[len(shape) :], piece.dtype)
        values[where] = piece
        meter.advance(math.prod(piece.shape[: len(shape)]) * item_bytes)
    return values
