"""HDF5. A file can name other files in three ways, and we follow none of them."""

import importlib
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mds.base.errors import FormatError, LockedError, import_extra
from mds.core.convert.arrays import to_array
from mds.core.dtypes import TEXT, Array, DType, require_storable
from mds.core.ragged import Values, nest
from mds.core.rows import offsets_of
from mds.importers.arrays import matlab
from mds.importers.arrays.cf import AMBIGUOUS_FILL
from mds.importers.arrays.container import (
    FileArray,
    chunk_grid,
    nominal_bytes,
    require_axes,
    require_room,
    sliced,
    unsupported,
)
from mds.importers.pipeline import Import
from mds.importers.portions import Portions

_MOST_SOFT_LINKS = 16  # As in the HDF5 library.
_NETCDF_FILL = 9.969209968386869e36  # For gaps in floats, unless `_FillValue` names another.
_NETCDF_INTEGER_FILLS = {
    "int16": 1 - 2**15,
    "int32": 1 - 2**31,
    "int64": 2 - 2**63,
    "uint16": 2**16 - 1,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
}
_MATLAB_INTERNALS = ("#refs#", "#subsystem#")


class Hdf5:
    def __init__(self, path: Path) -> None:
        self._h5py = import_extra("h5py", "hdf5")
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")  # It gives HDF5 more filters.
        try:
            self._file = self._h5py.File(path, "r")
        except BlockingIOError:
            raise LockedError("another program has it open for writing", "close it there") from None

    def names(self) -> list[str]:
        names: list[str] = []
        self._file.visit(names.append)
        names = [name for name in names if not str(name).startswith(_MATLAB_INTERNALS)]
        return [name for name in names if isinstance(self._file[name], self._h5py.Dataset)]

    def find(self, name: str, job: Import) -> FileArray | None:
        if (dataset := self._follow(name)) is None:
            return None
        attributes = _attributes(dataset)
        matlab.require_plain(attributes)
        if not isinstance(dataset, self._h5py.Dataset):
            return None
        if dataset.external or dataset.is_virtual:
            raise _outside("is virtual" if dataset.is_virtual else "has external storage")
        require_axes(dataset.shape)
        if matlab.OCTAVE in dataset.parent.attrs:
            attributes[matlab.OCTAVE] = True
        convert = self._converter(dataset, attributes)
        require_room(dataset, dataset.chunks or (), job)
        if dataset.dtype.kind == "f" and float(dataset.fillvalue) == _NETCDF_FILL:
            attributes.setdefault("_FillValue", _NETCDF_FILL)
        fill = _NETCDF_INTEGER_FILLS.get(dataset.dtype.name)
        if fill and "_FillValue" not in attributes and dataset.fillvalue == fill:
            attributes[AMBIGUOUS_FILL] = fill  # Real data, such as loud audio, may hold it too.
        options = dataset.id.get_create_plist()
        has_fill = options.fill_value_defined() == self._h5py.h5d.FILL_VALUE_USER_DEFINED
        return FileArray(
            dataset.shape + dataset.dtype.shape,
            nominal_bytes(dataset),
            partial(self._portions, dataset, convert, job),
            attributes,
            None if has_fill else _unwritten(dataset),
        )

    def _portions(
        self, dataset: Any, convert: Callable[[Array], Values], job: Import, axis: int
    ) -> Portions:
        # Items of variable length lie outside the chunks, so a chunk says nothing of their size.
        try:
            yield from map(convert, sliced(dataset, axis, job, not dataset.dtype.hasobject))
        except OSError:
            self._require_filters(dataset)
            raise

    def _converter(self, dataset: Any, attributes: dict[str, Any]) -> Callable[[Array], Values]:
        """How to turn what h5py reads into the values of a field."""
        try:
            dtype = dataset.dtype.base  # h5py gives the axes of an array dtype after the dataset's.
        except (TypeError, ValueError) as error:
            raise unsupported(error) from error
        if self._h5py.check_ref_dtype(dtype):
            raise FormatError("it holds references to other arrays", "name those instead")
        if (text := self._h5py.check_string_dtype(dtype)) and text.length is None:
            return _decoded
        if (item := self._h5py.check_vlen_dtype(dtype)) is not None:
            if attributes.get("PSEUDOATOM"):
                raise FormatError("it holds PyTables' pickles or text", "read it with PyTables")
            return partial(_ragged, item=item)
        if matlab.CLASS in attributes and dtype.names == ("real", "imag"):
            return np.asarray
        require_storable(dtype)
        # Rebuild the dtype from its name, to drop the metadata that h5py attaches to it.
        return lambda values: np.asarray(values.view(np.dtype(dtype.str)))

    def _require_filters(self, dataset: Any) -> None:
        options = dataset.id.get_create_plist()
        for number, _, _, name in map(options.get_filter, range(options.get_nfilters())):
            if not self._h5py.h5z.filter_avail(number):
                raise FormatError(
                    f"it needs the HDF5 filter {number} {name[:20]!r}, which is not installed",
                    "run `pip install hdf5plugin`, which has the common ones, or write with gzip",
                )

    def _follow(self, name: str) -> Any:
        """The node at a path. Each step is checked, since any may be a link out of the file."""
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


def _attributes(node: Any) -> dict[str, Any]:
    """The attributes that h5py can read, with bytes decoded as text."""
    attributes = {}
    for name in node.attrs:
        with suppress(OSError, TypeError):  # h5py cannot read every type.
            value = node.attrs[name]
            attributes[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return attributes


def _decoded(texts: Array) -> Array:
    try:
        return np.array([text.decode() for text in texts.flat], TEXT).reshape(texts.shape)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"the text {error.object!r:.60} is not UTF-8, but may be Latin-1",
            'read it with h5py, as in file[name].asstr("latin-1")[:], and pass that to '
            "mds.MultiDataSet",
        ) from None


def _ragged(rows: Array, item: DType) -> Values:
    """Rows of variable length as a `Ragged`. Each further axis of `rows` becomes a level too."""
    if item.hasobject:
        raise FormatError("its rows of variable length hold further ones", "flatten them")
    require_storable(item)
    dtype = np.dtype(item.str)
    # h5py gives the bytes of the file, but may label them as being in this machine's order.
    items = np.concatenate(
        [np.empty(0, dtype), *(row.view(dtype) for row in rows.flat if len(row))]
    )
    sizes = zip(np.cumprod(rows.shape), rows.shape[1:], strict=False)
    levels = [np.arange(count + 1, dtype=np.int64) * size for count, size in sizes]
    values: Values = nest([*levels, offsets_of(list(map(len, rows.flat)))], to_array(items))
    return values


def _unwritten(dataset: Any) -> str | None:
    if dataset.chunks is None:
        return "all its values" if dataset.size and not dataset.id.get_storage_size() else None
    chunks = math.prod(chunk_grid(dataset.shape, dataset.chunks))
    absent = chunks - dataset.id.get_num_chunks()
    return f"{absent:,} of its {chunks:,} chunks" if absent > 0 else None


def _outside(how: str) -> FormatError:
    return FormatError(
        f"it {how}, and reading never follows a file to other files",
        "read the file that holds the data, or copy the data into this one",
    )
