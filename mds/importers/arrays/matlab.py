"""What the arrays of a MATLAB v7.3 file mean. It is HDF5, with each array's axes in reverse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import Array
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


def restored(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """The array as MATLAB shows it."""
    name = attributes[CLASS]
    if attributes.get("MATLAB_empty"):  # In place of the values, it holds their shape.
        if all(shape := stored.reshape(-1).tolist()):
            raise FormatError(
                f"it is marked as empty, but has the shape {shape!r:.60}", "save it again"
            )
        claimed_bytes(dtype := np.dtype(_DTYPES[name]), shape)
        values = np.zeros(shape, dtype)
    elif stored.dtype.names:
        values = (stored["real"] + 1j * stored["imag"]).T
    else:
        values = stored.T
    if name == "char":  # Each row is one text, in UTF-16 or, from hdf5storage, in UTF-32.
        width = 4 if values.itemsize == 4 else 2
        rows = np.moveaxis(values, 1, -1).astype(f"<u{width}")
        codec = f"utf-{8 * width}-le"
        texts = [rows[row].tobytes().decode(codec) for row in np.ndindex(rows.shape[:-1])]
        return np.array(texts, str).reshape(rows.shape[:-1])
    return values != 0 if name == "logical" else values


def agree_on_last_axis_only(arrays: list[Array]) -> bool:
    return len({len(each) for each in arrays}) > 1 == len({each.shape[-1] for each in arrays})
