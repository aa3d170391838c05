"""From the arrays of a container to a set."""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from mds.core.arguments import checked, listed
from mds.core.display import printable
from mds.core.errors import FormatError, SchemaError, concerning, warn, worded
from mds.core.field import Field, TimeAxis, mask_with_nulls
from mds.core.foreign import Unpacked
from mds.core.progress import Progress
from mds.core.ragged import Ragged
from mds.dataset.sets import MultiDataSet
from mds.interop.arrays import matlab, packed
from mds.interop.arrays.container import Container, Found, decoding
from mds.interop.arrays.hdf5 import Hdf5
from mds.interop.arrays.npz import Npz
from mds.interop.arrays.plain_zarr import PlainZarr
from mds.interop.metering import CallMeter
from mds.interop.paths import OPEN_IT, local_path
from mds.storage.io.targets import PathLike

Choice: TypeAlias = str | Mapping[str, str] | Iterable[str]

_NAMES_SHOWN = 40
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_OTHER_READERS = {
    b"\x93NUMPY": "read it with np.load",
    b"MATLAB 5": "read it with scipy.io.loadmat",
    b"CDF": "read it with xarray",
    b"PAR1": worded("read it with {}", "mds.read_table", "`mds import table`"),
    b"\x89MDS": OPEN_IT,
}


@checked
def read_arrays(
    path: PathLike,
    *,
    features: Choice | None,
    labels: Choice | None = (),
    masks: Mapping[str, str | None] | None = None,
    time_axis: TimeAxis = None,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read named arrays from an npz file, an HDF5 file or a plain Zarr folder.

    Nothing is ever unpickled, and HDF5 links to other files are refused.

    Args:
        features, labels: An array's name, a list of names, or a dict from field to array.
        masks: A dict from a field's name to the name of the array that masks it.
        time_axis: As in `MultiDataSet`. A per-step mask on a rank-3 array needs it.
        progress: Called with the uncompressed bytes read, and those of all the chosen arrays.
    """
    path = local_path(path)
    shown = printable(str(path))
    features, labels, masks = _by_field(features), _by_field(labels), masks or {}
    fields = [*features, *labels]
    if not set(masks) <= set(fields):
        raise SchemaError(
            f"masks must be a dict from fields among {fields} to arrays, found {masks!r:.80}"
        )
    with CallMeter(progress) as meter, concerning(shown), closing(_open(path)) as container:
        if not fields:
            raise SchemaError("no array was chosen", _choices(container))
        names = [*features.values(), *labels.values(), *filter(None, masks.values())]
        arrays = _read_all(container, list(dict.fromkeys(names)), shown, meter)

        def field(name: str, array: str) -> Field:
            mask = masks.get(name)
            with concerning(f"field {name!r}"):
                return Field(arrays[array].values, mask=arrays[mask].values if mask else None)

        data = MultiDataSet(
            {name: field(name, array) for name, array in features.items()},
            {name: field(name, array) for name, array in labels.items()},
            time_axis=time_axis,
        )

        def with_gaps(chosen: dict[str, str]) -> dict[str, Any]:
            gaps = {name: arrays[array].present for name, array in chosen.items()}
            return {n: mask_with_nulls(data.fields[n], g) for n, g in gaps.items() if g is not None}

        return data.replace(features_masks=with_gaps(features), labels_masks=with_gaps(labels))


def _by_field(names: Choice | None) -> dict[str, str]:
    if isinstance(names, Mapping):
        return dict(names)
    return {name: name for name in listed(() if names is None else names)}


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
    readers = (reader for magic, reader in _OTHER_READERS.items() if start.startswith(magic))
    way_out = next(readers, "pass one, or a Zarr folder")
    raise FormatError(f"it is not an npz or HDF5 file: byte 0 starts {start!r}", way_out)


def _read_all(
    container: Container, names: list[str], shown: str, meter: CallMeter
) -> dict[str, Unpacked]:
    """Each array, as the conventions of its file mean it."""
    for name in names if meter.progress else ():
        with suppress(Exception):  # Reading the array says what is wrong with it.
            meter.total += container.size(name)
    found = {name: _read(container, name, shown, meter) for name in names}
    arrays = {}
    for name, (stored, _, attributes) in found.items():
        tell = partial(_warn_of, shown, name)
        with concerning(f"array {name!r}"), decoding():
            if matlab.CLASS in attributes:
                arrays[name] = Unpacked(matlab.restored(stored, attributes))
            elif isinstance(stored, Ragged):
                arrays[name] = packed.unpack_ragged(stored, attributes, tell)
            else:
                arrays[name] = packed.unpack(stored, attributes, tell)
        if matlab.OCTAVE in attributes:
            tell("is read with its axes in reverse, as Octave stores it", "its .T is Octave's")
    is_matlab = all(matlab.CLASS in each.attributes for each in found.values())
    if is_matlab and matlab.agree_on_last_axis_only([each.values for each in arrays.values()]):
        warn(
            f"{shown}: in MATLAB's order, these arrays agree only on their last axis, so that is "
            "taken for the examples, and all axes are in reverse",
        )
        return {name: Unpacked(each.values.T) for name, each in arrays.items()}
    return arrays


def _warn_of(shown: str, name: str, problem: str, remedy: str) -> None:
    warn(f"{shown}: array {name!r} {problem}", remedy)


def _read(container: Container, name: str, shown: str, meter: CallMeter) -> Found:
    with concerning(f"array {name!r}"), decoding():
        found = container.read(name, meter)
    if found is None:
        raise SchemaError(f"there is no array {name!r}", _choices(container))
    if found.absent:
        _warn_of(
            shown,
            name,
            f"lacks {found.absent}, which read as its fill value",
            "that is right if its writer left them out, but if they were lost, copy it again",
        )
    return found


def _choices(container: Container) -> str:
    with decoding():
        names = list(islice(container.names(), _NAMES_SHOWN + 1))
    if not names:
        return "it holds no arrays (if it is a zipped Zarr store, unpack it)"
    return f"choose among {names[:_NAMES_SHOWN]}{' and more' * (len(names) > _NAMES_SHOWN)}"
