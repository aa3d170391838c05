"""From a saved `MultiDataSet`, `DataSet` or array to a set."""

from collections.abc import Collection
from contextlib import closing
from itertools import islice
from typing import Any, TypeAlias, Unpack

from mds.base import magic
from mds.base.arguments import Names, listed
from mds.base.errors import (
    CorruptFileError,
    FormatError,
    MdsError,
    SchemaError,
    concerning,
    import_extra,
    problem_of,
    reword,
)
from mds.base.progress import Progress
from mds.core.display import counted, printable
from mds.core.dtypes import Array
from mds.core.field import TimeAxis
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.nd4j.layout import (
    LATER_MODES,
    METADATA_MARKER,
    MODES,
    STREAM_MAGIC,
    SavedArray,
    Scanner,
    damaged,
    scan_array,
    starts_earliest_layout,
)
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.portions import require_one_length, side_by_side
from mds.importers.streams import MeteredFile
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike, Target
from mds.storage.save import SaveOptions

_Arrays: TypeAlias = dict[str, SavedArray]

_GROUPS = ("features_{}", "labels_{}", "features_{}_mask", "labels_{}_mask")
_LISTS = ("metadata", "label_names")
# What each bit of a DataSet's first byte announces, lowest first. The parts come in that order.
_SAME_LABELS = "labels that are the features"
_DATASET_PARTS = (
    *("features_0", "labels_0", _SAME_LABELS, "features_0_mask", "labels_0_mask"),
    *_LISTS,
)
_PARTS_SHOWN = 20


@reader
def read_nd4j(
    source: Target,
    *,
    time_axis: TimeAxis = 2,
    only: Names | None = None,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet[Array] | LazyDataSet:
    """Read what ND4J's `MultiDataSet.save`, `DataSet.save` or `Nd4j.saveBinary` wrote.

    The fields are `features_0`, ..., `labels_0`, ... A bare array is one feature. Metadata and
    label names (as `attrs["label_names"]`) need the extra `nd4j`, and run no Java code.

    Any order of the axes is read, and comes back as C's. A scalar is one example, and
    `Nd4j.empty()` is none. In a `MultiDataSet`, a mask that is a single float -1 stands for no
    mask. An empty `DataSet` is one zero byte, and is refused, as a cut file may be that too.

    Args:
        source: A path, a URL or a binary file object.
        time_axis: As for `MultiDataSet`. Pass 1 for series that were saved as `[N, T, C]`.
        only: The parts to read, for a file whose parts do not fit one set: fields, masks such
            as `"labels_0_mask"`, `"metadata"` and `"label_names"`. A mask without its field
            becomes a field itself.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes read, and those of all the chosen parts.
    """
    job = Import(out, saving, progress)
    return job.run(_parts(job, job.input(source), time_axis, only))


def _parts(job: Import, location: Location, time_axis: TimeAxis, only: Names | None) -> Parts:
    with closing(location.file()) as file, concerning(printable(file.name)):
        scanner = Scanner(file)
        arrays, lists = _scan(scanner)
        names = [*arrays, *lists]
        chosen = set(names if only is None else listed(only))
        for name in chosen.difference(names):
            raise SchemaError(f"only: there is no part {name!r:.40}", _inventory(arrays, lists))
        wanted = {name: array for name, array in arrays.items() if name in chosen}
        if job.meter.progress:
            job.meter.total = sum(array.nbytes for array in wanted.values())
            job.meter.total += 0 if chosen.isdisjoint(lists) else scanner.left
            scanner.file = MeteredFile(file, job.meter)
        job.attrs = _read_lists(scanner, lists, chosen)
        lengths = {name: array.shape[0] for name, array in wanted.items()}
        portions = {name: array.portions(scanner.file, job) for name, array in wanted.items()}
        if (metadata := job.attrs.pop("metadata", None)) is not None:
            lengths["metadata"], portions["metadata"] = len(metadata), (each for each in [metadata])
        try:
            require_one_length(lengths)
            for rows in side_by_side(portions):
                yield _to_set(rows, time_axis, lone_masks=only is not None)
        except SchemaError as error:
            raise SchemaError(
                f"{problem_of(error)}; {_inventory(arrays, lists)}",
                "choose parts that fit one set with only=[...], or pass time_axis=1 if series "
                "are [N, T, C]",
            ) from None


def _scan(scanner: Scanner) -> tuple[_Arrays, list[str]]:
    """The arrays, and the names of the Java lists that follow them.

    The formats have no magic, so they are told apart by where the first array starts.
    """
    head = scanner.peek(512)
    if head.startswith(MODES) or starts_earliest_layout(head):
        return _scan_bare(scanner, head), []
    if head.startswith(MODES, 16) or head[:20] in (bytes(16), bytes(16) + METADATA_MARKER):
        return _scan_multi_dataset(scanner)
    if head.startswith((*MODES, STREAM_MAGIC), 1) and 0 < head[0] < 1 << len(_DATASET_PARTS):
        return _scan_dataset(scanner)
    if head == b"\0":
        raise FormatError(
            "it is one zero byte: either an empty DataSet, or all that is left of a longer file",
            "fetch it again; if it is meant to be empty, use mds.MultiDataSet() in its place",
        )
    problem = f"no ND4J set or array starts at byte 0 ({head[:20]!r})"
    if magic.identify(head) not in (None, magic.ND4J):
        raise magic.wrong_kind(problem, head)
    raise FormatError(
        f"{problem}: it is of another kind or cut short", "for other data, see `mds import --help`"
    )


def _scan_part(scanner: Scanner, name: str) -> SavedArray:
    with concerning(name):
        return scan_array(scanner)


def _scan_bare(scanner: Scanner, head: bytes) -> _Arrays:
    arrays = {"features_0": _scan_part(scanner, "features_0")}
    # Up to 0.4-rc3.10 a DataSet was its two arrays and nothing else.
    if scanner.left and not head.startswith(LATER_MODES):
        arrays["labels_0"] = _scan_part(scanner, "labels_0")
    return arrays


def _scan_multi_dataset(scanner: Scanner) -> tuple[_Arrays, list[str]]:
    counts, arrays = scanner.unpack("4i"), {}
    if min(counts) < 0:
        raise damaged(0, f"the numbers of arrays are {list(counts)}")
    for group, count in zip(_GROUPS, counts, strict=True):
        for name in map(group.format, range(count)):
            array = _scan_part(scanner, name)
            if not (name.endswith("_mask") and array.is_placeholder(scanner.file)):
                arrays[name] = array
    if scanner.peek(8) != METADATA_MARKER + STREAM_MAGIC:
        return arrays, []
    scanner.read(len(METADATA_MARKER))
    return arrays, ["metadata"]


def _scan_dataset(scanner: Scanner) -> tuple[_Arrays, list[str]]:
    flags = scanner.integer("B")
    present = [name for bit, name in enumerate(_DATASET_PARTS) if flags >> bit & 1]
    arrays = _Arrays()
    for name in present:
        if name == _SAME_LABELS:
            if "features_0" in arrays:
                arrays.setdefault("labels_0", arrays["features_0"])
        elif name not in _LISTS:
            arrays[name] = _scan_part(scanner, name)
    return arrays, [name for name in present if name in _LISTS]


def _read_lists(scanner: Scanner, names: list[str], chosen: set[str]) -> dict[str, list[Any]]:
    """Read on to the end of the file, unless only lists that nobody wants are left."""
    items: dict[str, list[Any]] = {}
    for position, name in enumerate(names):
        if chosen.isdisjoint(names[position:]):
            return items
        import_extra("javaobj", "nd4j")
        from mds.importers.nd4j.java import parse_stream, to_list

        start = scanner.offset
        try:
            with concerning(f"{name} from byte {start:,}"):
                root = parse_stream(scanner)
                if name in chosen:
                    items[name] = to_list(root, scanner.offset - start)
        except MdsError as error:
            remedy = "to read the arrays alone, name them in only=[...]"
            reword(error, str(error), remedy)
            raise
    if scanner.left:
        raise CorruptFileError(
            f"the set ends at byte {scanner.offset:,}, but the file at byte {scanner.size:,}",
            "it is cut short or damaged, or several files were joined: save each on its own",
        )
    return items


def _to_set(arrays: dict[str, Any], time_axis: TimeAxis, lone_masks: bool) -> MultiDataSet[Array]:
    """With `lone_masks`, a mask whose field is not among the arrays becomes a field itself."""
    metadata = arrays.pop("metadata", None)
    values: dict[str, dict[str, Array]] = {"features": {}, "labels": {}}
    masks: dict[str, dict[str, Array]] = {"features": {}, "labels": {}}
    for name, array in arrays.items():
        group, owner = name.partition("_")[0], name.removesuffix("_mask")
        if owner != name and (owner in arrays or not lone_masks):
            masks[group][owner] = array
        else:
            values[group][name] = array
    return MultiDataSet(*values.values(), *masks.values(), metadata=metadata, time_axis=time_axis)


def _inventory(arrays: _Arrays, lists: Collection[str]) -> str:
    shown = [f"{name} ({array})" for name, array in islice(arrays.items(), _PARTS_SHOWN)]
    if len(arrays) > _PARTS_SHOWN:
        shown.append(counted(len(arrays) - _PARTS_SHOWN, "more array"))
    return f"the file has {', '.join([*shown, *lists]) or 'no parts'}"
