"""HDF5. A file can name other files in three ways, and we follow none of them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from mds.core.dtypes import Array, dtype_name, parse_dtype
from mds.core.errors import FormatError, SchemaError, import_extra
from mds.interop.arrays.container import fixed_width
from mds.interop.streams import claimed_bytes

_MOST_SOFT_LINKS = 16  # As in the HDF5 library.


class Hdf5:
    def __init__(self, path: Path) -> None:
        self._h5py = import_extra("h5py", "hdf5")
        self._file = self._h5py.File(path, "r")

    def names(self) -> list[str]:
        names: list[str] = []
        self._file.visit(names.append)
        return [name for name in names if isinstance(self._file[name], self._h5py.Dataset)]

    def read(self, name: str) -> tuple[Array, str | None] | None:
        dataset = self._find(name)
        if not isinstance(dataset, self._h5py.Dataset):
            return None
        if dataset.external or dataset.is_virtual:
            raise _outside("is virtual" if dataset.is_virtual else "has external storage")
        if not dataset.shape:
            raise SchemaError("it has no axes", "choose arrays that have the examples on axis 0")
        claimed_bytes(dataset.dtype, dataset.shape)
        claimed_bytes(dataset.dtype, dataset.chunks or ())
        text = self._h5py.check_string_dtype(dataset.dtype)
        if text and text.length is None:
            return fixed_width(dataset.asstr("utf-8")[...]), _absent(dataset)
        dtype = dataset.dtype.base  # h5py gives the axes of an array dtype after the dataset's.
        parse_dtype(dtype_name(dtype))
        # By its name, the dtype comes without the notes that h5py attaches to it.
        return dataset[...].view(np.dtype(dtype.str)), _absent(dataset)

    def _find(self, name: str) -> Any:
        """Take a step at a time, since any of them may be a link that leaves the file."""
        node, steps, links = self._file, name.split("/"), 0
        while steps:
            if (step := steps.pop(0)) in ("", "."):
                continue
            link = node.get(step, getlink=True) if isinstance(node, self._h5py.Group) else None
            if link is None:
                return None
            if isinstance(link, self._h5py.ExternalLink):
                raise _outside(f"is an external link to {link.filename!r:.200}")
            if not isinstance(link, self._h5py.SoftLink):
                node = node[step]
                continue
            if (links := links + 1) > _MOST_SOFT_LINKS:
                raise FormatError("its links run in a circle", "name the dataset itself")
            steps = link.path.split("/") + steps
            node = self._file if link.path.startswith("/") else node
        return node

    def close(self) -> None:
        self._file.close()


def _absent(dataset: Any) -> str | None:
    if dataset.chunks is None:
        return "all its values" if dataset.size and not dataset.id.get_storage_size() else None
    edges = zip(dataset.shape, dataset.chunks, strict=True)
    chunks = math.prod(-(-size // edge) for size, edge in edges)
    absent = chunks - dataset.id.get_num_chunks()
    return f"{absent:,} of its {chunks:,} chunks" if absent > 0 else None


def _outside(how: str) -> FormatError:
    return FormatError(
        f"it {how}, and reading never follows a file to other files",
        "read the file that holds the data, or copy the data into this one",
    )
