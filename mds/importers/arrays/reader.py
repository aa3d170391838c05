"""From the arrays of a container to a set."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from mds.base import magic
from mds.base.arguments import listed
from mds.base.errors import SchemaError, concerning
from mds.base.progress import Progress
from mds.core.display import printable
from mds.core.field import Field, TimeAxis, mask_with_nulls
from mds.core.ragged import Ragged
from mds.core.schema import Column, Schema
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.arrays import cf, matlab
from mds.importers.arrays.container import Container, FileArray, decoding
from mds.importers.arrays.hdf5 import Hdf5
from mds.importers.arrays.npz import Npz
from mds.importers.arrays.plain_zarr import PlainZarr
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.portions import Portions, require_one_length, side_by_side
from mds.importers.streams import local_path
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

Choice: TypeAlias = str | Mapping[str, str] | Iterable[str]

_NAMES_SHOWN = 40


@reader
def read_arrays(
    path: PathLike,
    *,
    features: Choice | None,
    labels: Choice | None = (),
    masks: Mapping[str, str | None] | None = None,
    time_axis: TimeAxis = None,
    raw: bool = False,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """Read named arrays from an npz file, an HDF5 file or a plain Zarr folder.

    Nothing is ever unpickled, and HDF5 links to other files are refused.

    Args:
        features, labels: An array's name, a list of names, or a dict from field to array.
        masks: A dict from a field's name to the name of the array that masks it.
        time_axis: As in `MultiDataSet`. A per-step mask on a rank-3 array needs it.
        raw: Give the stored numbers. Otherwise the file's scales, fill values, valid ranges and
            units of time are applied.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the uncompressed bytes read, and those of all the chosen arrays.
    """
    job = Import(out, saving, progress)
    assignment = _Assignment(_by_field(features), _by_field(labels), masks or {}, time_axis)
    parts = _parts(job, local_path(job.input(path)), assignment, raw)
    return job.run(parts, completed=assignment.completed)


class _Assignment:
    """Which array becomes which field or mask."""

    def __init__(
        self,
        features: dict[str, str],
        labels: dict[str, str],
        masks: Mapping[str, str | None],
        time_axis: TimeAxis,
    ) -> None:
        if not set(masks) <= set(fields := [*features, *labels]):
            raise SchemaError(
                f"masks must be a dict from fields among {fields} to arrays, found {masks!r:.80}"
            )
        self._roles, self._masks, self._time_axis = (features, labels), masks, time_axis
        self._masks_with_gaps: dict[str, Column | None] = {}
        names = [*features.values(), *labels.values(), *filter(None, masks.values())]
        self.arrays = list(dict.fromkeys(names))

    def part(self, arrays: Mapping[str, cf.Interpreted]) -> MultiDataSet:
        def field(name: str, array: str) -> Field:
            mask = self._masks.get(name)
            with concerning(f"field {name!r}"):
                return Field(arrays[array].values, mask=arrays[mask].values if mask else None)

        fields = ({name: field(name, a) for name, a in role.items()} for role in self._roles)
        part = MultiDataSet(*fields, time_axis=self._time_axis)
        features_masks, labels_masks = (
            {
                name: mask_with_nulls(part.fields[name], arrays[array].present)
                for name, array in role.items()
                if arrays[array].present is not None
            }
            for role in self._roles
        )
        part = part.replace(features_masks=features_masks, labels_masks=labels_masks)
        for name in features_masks | labels_masks:
            self._masks_with_gaps[name] = part.schema[name].mask
        return part

    def completed(self, schema: Schema) -> Schema:
        """A merge of parts with and without gaps may choose a mask of fewer axes. Undo that."""
        masks = self._masks_with_gaps.items()
        return schema.with_fields(replace(schema[name], mask=mask) for name, mask in masks)


def _parts(job: Import, path: Path, assignment: _Assignment, raw: bool) -> Parts:
    with concerning(printable(str(path))), closing(_open(path)) as container:
        if not assignment.arrays:
            raise SchemaError("no array was chosen", _choices(container))
        arrays = {name: _find(container, name, raw, job) for name in assignment.arrays}
        job.meter.total = sum(array.nbytes for array in arrays.values())
        for name in filter(lambda name: matlab.is_reversed(arrays[name]), assignment.arrays):
            with concerning(f"array {name!r}"), decoding():
                arrays[name] = matlab.as_shown(arrays[name])
        transposes = matlab.agree_on_last_axis_only(arrays.values())
        require_one_length({n: a.shape[-1 if transposes else 0] for n, a in arrays.items()})
        portions = {name: _portions(name, array, transposes) for name, array in arrays.items()}
        for rows in side_by_side(portions):
            yield assignment.part({n: _unpacked(n, rows[n], a, raw) for n, a in arrays.items()})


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
        head = file.read(magic.HEAD_BYTES)
        if magic.identify(head) is magic.ZIP:
            return Npz
        # An HDF5 signature may come after a header of another program's, as in MATLAB's files.
        for offset in (0, *(512 << doubled for doubled in range(24))):
            file.seek(offset)
            if magic.identify(file.read(magic.HEAD_BYTES)) is magic.HDF5:
                return Hdf5
    problem = f"it is not an npz or HDF5 file, as it starts with {head[:24]!r}"
    raise magic.wrong_kind(
        problem, head, magic.advice_by_name(path.name) or "pass one, or a Zarr folder"
    )


def _find(container: Container, name: str, raw: bool, job: Import) -> FileArray:
    with concerning(f"array {name!r}"), decoding():
        array = container.find(name, job)
        if array and array.unwritten and not raw:
            raise cf.not_applied(f"{array.unwritten} were never written, and would read as zeros")
    if array is None:
        raise SchemaError(f"there is no array {name!r}", _choices(container))
    return array


def _portions(name: str, array: FileArray, transposes: bool) -> Portions:
    with concerning(f"array {name!r}"), decoding():
        if transposes:
            yield from (portion.T for portion in array.portions(len(array.shape) - 1))
        else:
            yield from array.portions(0)


def _unpacked(name: str, rows: Any, array: FileArray, raw: bool) -> cf.Interpreted:
    if raw or matlab.is_reversed(array):
        return cf.Interpreted(rows)
    unpack = cf.unpack_ragged if isinstance(rows, Ragged) else cf.unpack
    with concerning(f"array {name!r}"), decoding():
        return unpack(rows, array.attributes)


def _choices(container: Container) -> str:
    with decoding():
        names = list(islice(container.names(), _NAMES_SHOWN + 1))
    if not names:
        return "it holds no arrays (if it is a zipped Zarr store, unpack it)"
    return f"choose among {names[:_NAMES_SHOWN]}{' and more' * (len(names) > _NAMES_SHOWN)}"
