"""Kaldi's binary objects, which follow the marker `\\0B`. All numbers are little-endian."""

import io

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import BYTE, Array
from mds.importers.streams import read_array

# An integer is written after a byte that gives its size.
_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])
_PLAIN = {b"FV": ("<f4", 1), b"DV": ("<f8", 1), b"FM": ("<f4", 2), b"DM": ("<f8", 2)}
_EVENLY_COMPRESSED = {b"CM2": "<u2", b"CM3": "u1"}

# In a "CM" matrix, these bytes stand for a column's 0th, 25th, 75th and 100th percentiles.
_KNOTS = np.array([0, 64, 192, 255])
_SEGMENTS = _KNOTS[1:].searchsorted(np.arange(256))
_STEPS = (np.arange(256) - _KNOTS[_SEGMENTS]).astype(np.float32)


def read_binary(file: io.BufferedReader) -> Array:
    """A vector, a matrix or a vector of integers."""
    if file.peek(1).startswith(b"\4"):
        integers = _integers(file, _integers(file, 1).item())
        if file.peek(1).startswith(b"\4"):
            raise _unsupported("nested lists, such as posteriors")
        return integers
    token = read_array(file, BYTE, [3]).tobytes()
    if token in _EVENLY_COMPRESSED:
        file.read(1)  # The space that ends a token.
    token = token.removesuffix(b" ")
    if token in _PLAIN:
        dtype, rank = _PLAIN[token]
        return read_array(file, np.dtype(dtype), _integers(file, rank).tolist())
    if token != b"CM" and token not in _EVENLY_COMPRESSED:
        raise _unsupported(f"an object that starts with {token!r}")
    lowest, span = read_array(file, np.dtype("<f4"), [2])
    rows, columns = read_array(file, np.dtype("<i4"), [2]).tolist()

    # Each increment is rounded as Kaldi rounds it: one from a double, the other as a float.
    if token in _EVENLY_COMPRESSED:
        steps = read_array(file, np.dtype(_EVENLY_COMPRESSED[token]), [rows, columns])
        values: Array = lowest + np.float32(float(span) * (1 / np.iinfo(steps.dtype).max)) * steps
        return values
    steps = read_array(file, np.dtype("<u2"), [columns, 4])
    percentiles = lowest + span * np.float32(1 / 65535) * steps
    return _interpolate(percentiles, read_array(file, BYTE, [columns, rows])).T


def _interpolate(percentiles: Array, codes: Array) -> Array:
    """It rounds where Kaldi does, so that the two agree bit for bit."""
    segments = _SEGMENTS[codes]
    starts = np.take_along_axis(percentiles, segments, 1)
    rises = np.take_along_axis(np.diff(percentiles), segments, 1) * _STEPS[codes]
    values: Array = starts + rises * (1 / np.diff(_KNOTS))[segments]
    return values.astype(np.float32)


def _integers(file: io.BufferedReader, count: int) -> Array:
    integers = read_array(file, _INTEGER, [count])
    if (integers["size"] != 4).any():
        raise _unsupported("something else where a 32-bit integer belongs")
    return integers["value"].astype(np.int32)


def _unsupported(found: str) -> FormatError:
    return FormatError(
        f"expected a vector, a matrix or an alignment, found {found}",
        "convert it with Kaldi, or if it is damaged, write it again",
    )
