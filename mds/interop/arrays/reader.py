"""From the arrays of a container to a set."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from mds.core.arguments import checked
from mds.core.display import printable
from mds.core.dtypes import Array
from mds.core.errors import FormatError, SchemaError, concerning, warn
from mds.core.field import Field, TimeAxis
from mds.dataset.sets import MultiDataSet
from mds.interop.arrays.container import Container, decoding
from mds.interop.arrays.hdf5 import Hdf5
from mds.interop.arrays.npz import Npz
from mds.interop.arrays.plain_zarr import PlainZarr
from mds.interop.paths import local_path
from mds.storage.io.targets import PathLike

Choice: TypeAlias = str | Mapping[str, str] | Iterable[str]

_NAMES_SHOWN = 40
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


@checked
def read_arrays(
    path: PathLike,
    *,
    features: Choice | None,
    labels: Choice | None = (),
    masks: Mapping[str, str | None] | None = None,
    time_axis: TimeAxis = None,
) -> MultiDataSet:
    """Read named arrays from an npz file, an HDF5 file or a plain Zarr folder.

    Nothing is ever unpickled, and HDF5 links to other files are refused.

    Args:
        features, labels: An array's name, a list of names, or a dict from field to array.
        masks: A dict from a field's name to the name of the array that masks it.
        time_axis: As in `MultiDataSet`. A per-step mask on a rank-3 array needs it.
    """
    path = local_path(path)
    shown = printable(str(path))
    features, labels, masks = _by_field(features), _by_field(labels), masks or {}
    fields = [*features, *labels]
    if not set(masks) <= set(fields):
        raise SchemaError(
            f"masks must be a dict from fields among {fields} to arrays, found {masks!r:.80}"
        )
    with concerning(shown), closing(_open(path)) as container:
        if not fields:
            raise SchemaError("no array was chosen", f"{_choices(container)}")

        def field(name: str, array: str) -> Field:
            values = _read(container, array, shown)
            mask_array = masks.get(name)
            mask = None if mask_array is None else _read(container, mask_array, shown)
            with concerning(f"field {name!r}"):
                return Field(values, mask=mask)

        return MultiDataSet(
            {name: field(name, array) for name, array in features.items()},
            {name: field(name, array) for name, array in labels.items()},
            time_axis=time_axis,
        )


def _by_field(names: Choice | None) -> dict[str, str]:
    if isinstance(names, Mapping):
        return dict(names)
    return {name: name for name in ([names] if isinstance(names, str) else names or ())}


def _open(path: Path) -> Container:
    kind = PlainZarr if path.is_dir() else _kind_of_file(path)
    with decoding():
        return kind(path)


def _kind_of_file(path: Path) -> type[Npz | Hdf5]:
    with open(path, "rb") as file:
        start = file.read(24)
        if start.startswith(b"PK"):
            return Npz
        # An HDF5 signature may come after a header of another program's, as in MATLAB's files.
        for offset in (0, *(512 << doubled for doubled in range(24))):
            file.seek(offset)
            if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
                return Hdf5
    way_out = "use np.load" if start.startswith(b"\x93NUMPY") else "pass one, or a Zarr folder"
    raise FormatError(f"it is not an npz or HDF5 file: byte 0 starts {start!r}", way_out)


def _read(container: Container, name: str, shown: str) -> Array:
    with concerning(f"array {name!r}"), decoding():
        found = container.read(name)
    if found is None:
        raise SchemaError(f"there is no array {name!r}", f"{_choices(container)}")
    values, absent = found
    if absent:
        warn(
            f"{shown}: array {name!r} lacks {absent}, which read as its fill value; that is right "
            "if its writer left them out, but if they were lost, copy it again"
        )
    return values


def _choices(container: Container) -> str:
    with decoding():
        names = list(islice(container.names(), _NAMES_SHOWN + 1))
    if not names:
        return "it holds no arrays (if it is a zipped Zarr store, unpack it)"
    return f"choose among {names[:_NAMES_SHOWN]}{' and more' * (len(names) > _NAMES_SHOWN)}"
