"""NumPy's npz. `np.load` would allocate whatever size a header claims."""

import io
import zipfile
from pathlib import Path
from typing import cast

from numpy.lib import format as npy

from mds.base.errors import FormatError
from mds.core.dtypes import require_storable
from mds.importers.arrays.container import Found
from mds.importers.metering import CallMeter
from mds.importers.streams import metered, read_array, require_end

_ENCRYPTED = 1


class Npz:
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    def size(self, name: str) -> int:
        return self._zip.getinfo(f"{name}.npy").file_size

    def read(self, name: str, meter: CallMeter) -> Found | None:
        try:
            member = self._zip.getinfo(f"{name}.npy")
        except KeyError:
            return None
        if member.flag_bits & _ENCRYPTED:
            raise FormatError("it is encrypted", "unpack it, and zip it without a password")
        with cast(io.BufferedReader, self._zip.open(member)) as unzipped:
            file = metered(unzipped, meter)
            is_first_version = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, dtype = header(file)
            if dtype.hasobject:
                raise FormatError(
                    "it holds pickled Python objects, and reading never unpickles",
                    "save it as numbers or text, or if you trust it, use "
                    "np.load(allow_pickle=True)",
                )
            require_storable(dtype)
            array = read_array(file, dtype, shape[::-1] if is_fortran else shape)
            require_end(file, array)
        return Found(array.T if is_fortran else array)

    def close(self) -> None:
        self._zip.close()
