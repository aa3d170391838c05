"""What the arrays of a MATLAB v7.3 file mean. It is HDF5, with each array's axes in reverse."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import Array
from mds.core.schema import Shape
from mds.importers.arrays.container import FileArray
from mds.importers.portions import Portions
from mds.importers.streams import claimed_bytes

CLASS = "MATLAB_class"
OCTAVE = "OCTAVE_NEW_FORMAT"

_INTEGERS = {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
_DTYPES = {"double": "f8", "single": "f4", "logical": "?", "char": "u2", **_INTEGERS}


def require_plain(attributes: Mapping[str, Any]) -> None:
    """Objects such as dates and strings are stored as handles, which would pass for numbers."""
    if "MATLAB_sparse" in attributes:
        raise FormatError("it is a sparse matrix of MATLAB's", "save full() of it")
    if (name := attributes.get(CLASS, "double")) not in _DTYPES:
        raise FormatError(
            f"it is MATLAB's {name!r:.40}",
            "name one of its arrays, as in `struct/member`"
            if name == "struct"
            else "save it as a matrix of numbers, logicals or char",
        )


def is_reversed(array: FileArray) -> bool:
    return CLASS in array.attributes or OCTAVE in array.attributes


def as_shown(array: FileArray) -> FileArray:
    """A reversed array as MATLAB or Octave shows it. It can be cut on its first or last axis."""
    name = array.attributes.get(CLASS)
    if name and array.attributes.get("MATLAB_empty"):
        array = _empty(array, name)
    shape = array.shape[::-1]
    if name == "char":
        shape = shape[:1] + shape[2:]

    def portions(axis: int) -> Portions:
        for stored in array.portions(0 if axis else len(array.shape) - 1):
            yield _restored(stored, name) if name else stored.T

    return array._replace(shape=shape, portions=portions)


def _empty(array: FileArray, name: str) -> FileArray:
    """In place of its values, an empty array holds its shape."""
    shape: Shape = tuple(
        size for portion in array.portions(0) for size in portion.reshape(-1).tolist()
    )
    if all(shape):
        raise FormatError(
            f"it is marked as empty, but has the shape {list(shape)!r:.60}", "save it again"
        )
    claimed_bytes(dtype := np.dtype(_DTYPES[name]), shape)
    stored = np.zeros(shape, dtype).T
    return array._replace(shape=stored.shape, portions=lambda _: (each for each in [stored]))


def _restored(stored: Array, name: str) -> Array:
    values: Array = (stored["real"] + 1j * stored["imag"] if stored.dtype.names else stored).T
    if name == "char":  # Each row is one text, in UTF-16 or, from hdf5storage, in UTF-32.
        width = 4 if values.itemsize == 4 else 2
        rows = np.moveaxis(values, 1, -1).astype(f"<u{width}")
        codec = f"utf-{8 * width}-le"
        texts = [rows[row].tobytes().decode(codec) for row in np.ndindex(rows.shape[:-1])]
        return np.array(texts, str).reshape(rows.shape[:-1])
    return values != 0 if name == "logical" else values


def agree_on_last_axis_only(arrays: Collection[FileArray]) -> bool:
    """Whether the examples must be the columns, as is usual in MATLAB, and not the rows."""
    firsts, lasts = ({each.shape[axis] for each in arrays} for axis in (0, -1))
    return all(map(is_reversed, arrays)) and len(firsts) > 1 and len(lasts) == 1
