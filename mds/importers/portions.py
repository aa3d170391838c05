"""Arrays that are read a portion at a time. A portion is some consecutive rows of one array."""

import io
import math
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.dtypes import BYTE, Array, DType, as_bytes
from mds.core.schema import Shape
from mds.importers.pipeline import Import
from mds.importers.streams import read_array, require_end, require_shape

Portions: TypeAlias = Generator[Any, None, None]
"""All of one array, in at least one portion."""


def is_one_portion(dtype: DType, shape: Shape, job: Import) -> bool:
    return dtype.itemsize * math.prod(shape) <= job.part_bytes


def row_ranges(dtype: DType, shape: Shape, job: Import) -> Iterable[range]:
    """The rows of each portion."""
    if is_one_portion(dtype, shape, job):
        return [range(shape[0])]
    row_bytes = dtype.itemsize * math.prod(shape[1:])
    rows, step = range(shape[0]), max(1, int(job.part_bytes // row_bytes))
    return (rows[start : start + step] for start in rows[::step])


def read_portions(file: io.BufferedIOBase, dtype: DType, shape: Shape, job: Import) -> Portions:
    """An array in C order that takes up the rest of a stream."""
    require_shape(shape)
    for rows in row_ranges(dtype, shape, job):
        is_all = len(rows) == shape[0]
        with nullcontext() if is_all else concerning(f"from row {rows.start:,} of {shape[0]:,}"):
            portion = read_array(file, dtype, (len(rows), *shape[1:]))
        yield portion
    require_end(file, dtype, shape)


def in_row_order(
    elements: Iterable[Array], dtype: DType, shape: Shape, strides: Shape, job: Import
) -> Portions:
    """An array whose rows are scattered over its stored `elements`, by way of a temporary file.

    `strides` count elements.
    """
    with tempfile.TemporaryFile(dir=job.scratch) as file:
        for portion in elements:
            file.write(as_bytes(portion).data)
        file.flush()
        steps = [stride * dtype.itemsize for stride in strides]
        array = np.ndarray(shape, dtype, np.memmap(file, BYTE, "r"), strides=steps)
        for rows in row_ranges(dtype, shape, job):
            yield array[rows.start : rows.stop].copy()


def require_one_length(lengths: Mapping[str, int]) -> None:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise SchemaError(
                f"{name!r} has {length} examples, but {first!r} has {lengths[first]}",
                "everything needs one entry for each example, on axis 0",
            )


def side_by_side(
    arrays: Mapping[str, Portions],
    check_lengths: Callable[[Mapping[str, int]], None] = require_one_length,
) -> Iterator[dict[str, Any]]:
    """The same rows of each array, by name, although each comes in portions of its own size."""
    held: dict[str, Any] = {}
    ends, done = dict.fromkeys(arrays, 0), 0  # Where each held portion ends, and the rows yielded.

    def fetch(name: str) -> bool:
        if (portion := next(arrays[name], None)) is None:
            return False
        held[name], ends[name] = portion, ends[name] + len(portion)
        return True

    def cut(name: str, start: int, stop: int) -> Any:
        portion, first = held[name], ends[name] - len(held[name])
        return portion if stop - start == len(portion) else portion[start - first : stop - first]

    with ExitStack() as opened:
        for portions in arrays.values():
            opened.enter_context(closing(portions))
        while all(fetch(name) for name in arrays if ends[name] == done):
            start, done = done, min(ends.values(), default=0)
            yield {name: cut(name, start, done) for name in arrays}
            if not arrays:
                return
        for name in arrays:  # A file is checked at its end, and damage may explain its length.
            while fetch(name):
                pass
    check_lengths(ends)
