"""NumPy's npz. `np.load` would allocate whatever size a header claims."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import cast

from numpy.lib import format as npy

from mds.base.errors import FormatError
from mds.base.progress import Meter
from mds.core.dtypes import DType, require_storable
from mds.core.schema import Shape
from mds.importers.arrays.container import FileArray, require_axes
from mds.importers.pipeline import Import
from mds.importers.portions import Portions, in_row_order, is_one_portion, read_portions
from mds.importers.streams import metered, require_shape

_ENCRYPTED = 1


class Npz:
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    def find(self, name: str, job: Import) -> FileArray | None:
        try:
            member = self._zip.getinfo(f"{name}.npy")
        except KeyError:
            return None
        if member.flag_bits & _ENCRYPTED:
            raise FormatError("it is encrypted", "unpack it, and zip it without a password")
        with self._open(member, None) as file:
            shape, _, _ = read_npy_header(file)
        require_axes(shape)
        return FileArray(shape, member.file_size, partial(self._portions, member, job))

    @contextmanager
    def _open(self, member: zipfile.ZipInfo, meter: Meter | None) -> Iterator[io.BufferedReader]:
        with cast(io.BufferedReader, self._zip.open(member)) as file:
            yield metered(file, meter)

    def _portions(self, member: zipfile.ZipInfo, job: Import, axis: int) -> Portions:
        """`axis` is always 0, as no convention of an npz file reverses the axes."""
        with self._open(member, job.meter) as file:
            shape, is_fortran, dtype = read_npy_header(file)
            if not is_fortran:
                yield from read_portions(file, dtype, shape, job)
            elif is_one_portion(dtype, shape, job):
                yield from (whole.T for whole in read_portions(file, dtype, shape[::-1], job))
            else:
                elements = read_portions(file, dtype, (math.prod(shape),), job)
                strides = tuple(accumulate(shape[:-1], mul, initial=1))
                yield from in_row_order(elements, dtype.newbyteorder("="), shape, strides, job)

    def close(self) -> None:
        self._zip.close()


def read_npy_header(file: io.BufferedIOBase) -> tuple[Shape, bool, DType]:
    """The shape, whether the order is Fortran's, and the dtype."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise FormatError(
            "it holds pickled Python objects, and reading never unpickles",
            "save it as numbers or text, or if you trust it, use np.load(allow_pickle=True)",
        )
    require_storable(dtype)
    require_shape(shape)
    return shape, is_fortran, dtype
