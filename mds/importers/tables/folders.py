"""Which files a folder or a pattern stands for: those that the tool which wrote them would read."""

import errno
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import combinations
from typing import NamedTuple

from mds.base.errors import CorruptFileError, FormatError, SchemaError
from mds.core.display import natural_order
from mds.importers.tables.files import is_part, kind_by_name, suffix_of
from mds.storage.io import globs
from mds.storage.io.locations import Location
from mds.storage.io.searches import Search, is_pattern

# A log says which of such a table's files are current. For each: what marks it, and what reads it.
_LOGGED_TABLES = {
    "_delta_log": ("a Delta table", "deltalake.DeltaTable(path).to_pyarrow_dataset()"),
    ".hoodie": ("a Hudi table", "pyarrow.Table.from_batches(hudi.HudiTable(path).read_snapshot())"),
    "_versions": ("a Lance dataset", "lance.dataset(path)"),
}
_ICEBERG = (
    "an Iceberg table",
    "pyiceberg.table.StaticTable.from_metadata(path).scan().to_arrow_batch_reader()",
)
_UNREAD_SUFFIXES = ("orc", "avro", "xlsx", "xls", "ods")
# Prose with a comma in each line would pass for CSV.
_DOCUMENT = re.compile(r"(?i:readme(\.txt)?|.*\.(md|rst))|LICEN[CS]E(\.txt)?")
_SPLITS = [
    re.compile(rf"(?i)(?<![a-z])({words})(?![a-z])")
    for words in ("train|training", "validation|valid|val|dev", "test|testing|eval|evaluation")
]


class Found(NamedTuple):
    """The files that one name stands for.

    Attributes:
        root: The folder that was searched, or None for a file that was named outright.
        is_folder: Whether the name was that of `root`, and not a pattern.
    """

    files: list[Location]
    root: Location | None = None
    is_folder: bool = False


def find(where: Location, output: Location | None) -> Found:
    """A pattern or a folder must not also find `output`."""
    if is_pattern(where) and (where.is_listable or not where.exists()):
        root = where
        while is_pattern(root):
            root = root.parent()
        found = Found(_matches(where, root), root)
        missing = globs.no_match(where.name)
    elif where.is_folder():
        _refuse_logged_above(where)
        found = Found(list(_walk(where)), where, is_folder=True)
        missing = no_table_in(where)
    elif where.local_path and not where.exists():
        raise globs.no_match(where.name)
    else:
        return Found([where])
    if output:
        Search(where, found.files, found.is_folder).refuse_as_source(output)
    if not found.files:
        raise missing
    return found


def no_table_in(folder: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No Parquet, Arrow, JSON or CSV file in it", folder.name)


def parts_of(location: Location) -> list[str]:
    return [part for part in location.path.replace(os.sep, "/").split("/") if part]


def is_partition(name: str) -> bool:
    return bool(re.fullmatch(r"[^=]+=.*", name, re.DOTALL))


def _is_hidden(name: str) -> bool:
    """As for Spark, `_temporary` is hidden, but not the partition `_day=1`."""
    return name.startswith(".") or (name.startswith("_") and not is_partition(name))


def _is_piece(name: str) -> bool:
    """Whether a folder holds a piece of the table around it, as `lang=de` or `jan.parquet` does."""
    return is_partition(name) or kind_by_name(name) is not None


def _is_table(name: str) -> bool:
    return bool(kind_by_name(name)) or (is_part(name) and not suffix_of(name))


def _walk(folder: Location, above: tuple[str, ...] = ()) -> Iterator[Location]:
    """`above` has the real names of the folders on the way here, since a link may lead back."""
    if (resolved := folder.resolved()) in above:
        return
    entries = sorted(folder.entries(), key=natural_order)
    _refuse_logged(folder, entries)
    if "dataset_dict.json" in entries:
        splits = [name for name in entries if folder.child(name).is_folder()]
        raise SchemaError(
            f"{folder.name} holds a Hugging Face DatasetDict, with the splits {splits!r:.200}",
            "name the folder of one split",
        )
    if (saved := _saved_by_datasets(folder, entries)) is not None:
        yield from map(folder.child, saved)
        return
    for name in (name for name in entries if not _is_hidden(name) and not _is_hub_cache(name)):
        if (child := folder.child(name)).is_folder():
            if not name.lower().endswith(".zarr"):
                yield from _walk(child, (*above, resolved))
        elif _is_table(name):
            yield child
        elif suffix_of(name) in _UNREAD_SUFFIXES:
            raise FormatError(
                f"{child.name} is a table in a format that is not read",
                "convert it; or choose the other files with a pattern",
            )


def _matches(pattern: Location, root: Location) -> list[Location]:
    depth = len(parts_of(root))
    spelled_out = [part for part in parts_of(pattern)[depth:] if _is_hidden(part)]

    def is_shown(name: str) -> bool:
        is_asked_for = any(fnmatchcase(name, globs.for_glob(part)) for part in spelled_out)
        return is_asked_for or not _is_hidden(name)

    matches = [each for each in pattern.matches() if all(map(is_shown, parts_of(each)[depth:]))]
    folders = [each for each in matches if each.is_folder()]
    files = {each.name: each for each in matches if not _DOCUMENT.fullmatch(each.base_name)}
    for folder in folders:
        files.pop(folder.name, None)
    current = _current(list(files.values()), depth)
    # `data/*` takes in partitions. Beside files, it passes over other folders, as a shell does.
    for folder in (each for each in folders if _is_piece(each.base_name) or not files):
        _refuse_logged_above(folder)
        current += _walk(folder)
    _refuse_logged_above(root)
    return Search(pattern, list({each.name: each for each in current}.values())).in_order()


def _current(files: list[Location], depth: int) -> list[Location]:
    """Of the files that a pattern matches, those that are not stale by their folders' records."""
    saved: dict[tuple[str, ...], list[str] | None] = {}
    for folder in (file.parent() for file in files):
        while len(parts := tuple(parts_of(folder))) >= depth and parts not in saved:
            entries = [] if is_partition(folder.base_name) else folder.entries()
            _refuse_logged(folder, entries)
            saved[parts], folder = _saved_by_datasets(folder, entries), folder.parent()

    def is_current(file: Location) -> bool:
        names = saved[tuple(parts_of(file)[:-1])]
        return not _is_hub_cache(file.base_name) if names is None else file.base_name in names

    return list(filter(is_current, files))


def _refuse_logged_above(folder: Location) -> None:
    """A partition, or Iceberg's `data`, may be a part of a table that has a log."""
    with suppress(PermissionError):
        while is_partition(folder.base_name) or folder.base_name == "data":
            _refuse_logged(folder := folder.parent(), folder.entries())


def _refuse_logged(folder: Location, entries: Sequence[str]) -> None:
    kinds = [_LOGGED_TABLES[name] for name in entries if name in _LOGGED_TABLES]
    if "metadata" in entries and (metadata := folder.child("metadata")).is_folder():
        kinds += [_ICEBERG for name in metadata.entries() if name.endswith(".metadata.json")]
    for described, reader in kinds:
        raise FormatError(
            f"{folder.name} is {described}, whose files may hold deleted and repeated rows",
            f"in Python, read it with mds.from_table({reader})",
        )


def _is_hub_cache(name: str) -> bool:
    """What a `map` or a `shuffle` of Hugging Face datasets leaves beside a set's own files."""
    return bool(re.fullmatch(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow", name))


def _saved_by_datasets(folder: Location, entries: Sequence[str]) -> list[str] | None:
    """The files of a folder that `save_to_disk` wrote, or None for any other folder."""
    if not {"state.json", "dataset_info.json"} <= set(entries):
        return None
    try:
        state = json.loads(folder.read_children(["state.json"])[0] or b"")
        names = [each["filename"] for each in state["_data_files"]]
    except (ValueError, LookupError, TypeError):
        names = [None]
    for name in (name for name in names if name not in entries):
        raise CorruptFileError(
            f"{folder.name}: state.json "
            + ("does not list the files" if name is None else f"lists {name!r:.80}, which is gone"),
            "copy the folder again, or list its files by name",
        )
    return names


def require_one_table(folder: Location, files: Sequence[Location]) -> None:
    """Refuse a folder whose files seem to be of several tables, which one set would mix."""
    depth = len(parts_of(folder))
    paths = [parts_of(file)[depth:] for file in files]
    patterns = " with ".join(sorted({f"`**/{_pattern_for(path[-1])}`" for path in paths}))
    remedy = (
        f"name one, or choose the files with a pattern; {patterns} after the folder takes them all"
    )
    plain = ["/".join(part for part in path if not is_partition(part)) for path in paths]
    of_splits = dict.fromkeys(next(filter(split.search, plain), None) for split in _SPLITS)
    for one, other in combinations(filter(None, of_splits), 2):
        raise SchemaError(f"{folder.name} holds several splits, such as {one} and {other}", remedy)
    homes = {tuple(part for part in path[:-1] if not _is_piece(part)) for path in paths}
    for home in sorted(homes):
        if any(home[:length] in homes for length in range(len(home))):
            raise SchemaError(
                f"{folder.name} has tables in {'/'.join(home)}/, and others above that", remedy
            )


def _pattern_for(name: str) -> str:
    """One that matches tables with such a name, but not a README beside them."""
    if suffix := suffix_of(name):
        return "*" + name[name.lower().rindex(f".{suffix}") :]
    return "part-*" if name.startswith("part-") else f"{name[0]}*_*"
