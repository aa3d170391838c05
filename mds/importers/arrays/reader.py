"""From the arrays of a container to a set."""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from mds.base.arguments import checked, listed
from mds.base.errors import FormatError, SchemaError, concerning
from mds.base.progress import Progress
from mds.core.display import printable
from mds.core.field import Field, TimeAxis, mask_with_nulls
from mds.core.foreign import Unpacked
from mds.core.ragged import Ragged
from mds.dataset.sets import MultiDataSet
from mds.importers.arrays import matlab, packed
from mds.importers.arrays.container import Container, Found, decoding
from mds.importers.arrays.hdf5 import Hdf5
from mds.importers.arrays.npz import Npz
from mds.importers.arrays.plain_zarr import PlainZarr
from mds.importers.metering import CallMeter
from mds.importers.paths import OPEN_IT, local_path
from mds.storage.io.targets import PathLike

Choice: TypeAlias = str | Mapping[str, str] | Iterable[str]

_NAMES_SHOWN = 40
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_OTHER_READERS = {
    b"\x93NUMPY": "read it with np.load",
    b"MATLAB 5": "read it with scipy.io.loadmat",
    b"CDF": "read it with xarray",
    b"PAR1": "read it with mds.read_table",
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
    raw: bool = False,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read named arrays from an npz file, an HDF5 file or a plain Zarr folder.

    Nothing is ever unpickled, and HDF5 links to other files are refused.

    Args:
        features, labels: An array's name, a list of names, or a dict from field to array.
        masks: A dict from a field's name to the name of the array that masks it.
        time_axis: As in `MultiDataSet`. A per-step mask on a rank-3 array needs it.
        raw: Give the stored numbers. Otherwise the file's scales, fill values, valid ranges and
            units of time are applied.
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
        arrays = _read_all(container, list(dict.fromkeys(names)), raw, meter)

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
    container: Container, names: list[str], raw: bool, meter: CallMeter
) -> dict[str, Unpacked]:
    """Each array, as the conventions of its file mean it."""
    for name in names if meter.progress else ():
        with suppress(Exception):  # Reading the array says what is wrong with it.
            meter.total += container.size(name)
    found = {name: _read(container, name, meter) for name in names}
    arrays = {}
    for name, each in found.items():
        with concerning(f"array {name!r}"), decoding():
            arrays[name] = _as_meant(each, raw)
    are_reversed = all({matlab.CLASS, matlab.OCTAVE} & set(f.attributes) for f in found.values())
    if are_reversed and matlab.agree_on_last_axis_only([each.values for each in arrays.values()]):
        return {name: Unpacked(each.values.T) for name, each in arrays.items()}
    return arrays


def _as_meant(found: Found, raw: bool) -> Unpacked:
    stored, attributes, unwritten = found
    if unwritten and not raw:
        raise packed.not_applied(f"{unwritten} were never written, and would read as zeros")
    if matlab.CLASS in attributes:
        return Unpacked(matlab.restored(stored, attributes))
    if matlab.OCTAVE in attributes:
        return Unpacked(stored.T)
    if raw:
        return Unpacked(stored)
    if isinstance(stored, Ragged):
        return packed.unpack_ragged(stored, attributes)
    return packed.unpack(stored, attributes)


def _read(container: Container, name: str, meter: CallMeter) -> Found:
    with concerning(f"array {name!r}"), decoding():
        found = container.read(name, meter)
    if found is None:
        raise SchemaError(f"there is no array {name!r}", _choices(container))
    return found


def _choices(container: Container) -> str:
    with decoding():
        names = list(islice(container.names(), _NAMES_SHOWN + 1))
    if not names:
        return "it holds no arrays (if it is a zipped Zarr store, unpack it)"
    return f"choose among {names[:_NAMES_SHOWN]}{' and more' * (len(names) > _NAMES_SHOWN)}"
