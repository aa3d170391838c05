"""What several modules of these tests build their inputs and expected sets with."""

import struct
from pathlib import Path

from mds import Field, MultiDataSet

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def x(values, **options):
    """A set whose only field is the feature `x`."""
    return MultiDataSet({"x": Field(values, **options)})


def written(name, content):
    """Put text or bytes in a file of the working folder, and return its name."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def idx_header(code, *shape):
    return struct.pack(f">2xBB{len(shape)}I", code, len(shape), *shape)


def idx_of(array):
    name = array.dtype.str[1:]
    return idx_header(IDX_CODES[name], *array.shape) + array.astype(f">{name}").tobytes()
