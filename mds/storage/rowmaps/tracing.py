"""Finding which rows and columns of a source lie in files that a row map may list.

Each column is followed down through the views, as a read would go, but nothing is read. A row map
converts a file's field to the set's in one step, as a merge does. So a column can be listed only if
each view on the way either passes it on as it is, or converts it as a merge does.
"""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mds.core.field import pad_bytes
from mds.core.merge.rows import Conversion
from mds.core.ranges import Moves, Ranges
from mds.core.schema import METADATA, FieldSchema, Key, Schema
from mds.sources.base import Source
from mds.sources.flattening import RewriteChain
from mds.sources.memory import BlankRow
from mds.sources.merging import Concat, Converted
from mds.sources.rewritten import Rewritten
from mds.sources.selection import ChosenRows
from mds.sources.side_by_side import SideBySide
from mds.storage.io.locations import Location
from mds.storage.read.deferred import Deferred, can_be_read_as
from mds.storage.read.stored import Stored
from mds.storage.rowmaps.paths import follow, path_between
from mds.storage.rowmaps.placements import Placement, placements_of
from mds.storage.rowmaps.rowmap import ListedFile, edges_of, possible_keys
from mds.storage.rowmaps.snapshot import Snapshot


class Unplaced(NamedTuple):
    """Rows of some columns that no file holds as they are."""

    keys: list[Key]
    positions: Ranges
    reached: Source
    """How far they could be followed."""
    is_out_of_reach: bool
    """Whether a file holds them, but may not be listed."""


@dataclass
class Trace:
    placements: list[Placement] = field(default_factory=list)
    unplaced: list[Unplaced] = field(default_factory=list)


class _Sought(NamedTuple):
    """One column of the traced set, as it is known in a source below."""

    key: Key
    """Its key there. A mask or metadata that is absent there follows another column."""
    field: FieldSchema | None
    """What the field was before the conversions that lie above; None for the metadata."""


class _Task(NamedTuple):
    source: Source
    moves: Moves
    sought: dict[Key, _Sought]


def trace(source: Source, folder: Location, may_list: Callable[[str], object]) -> Trace:
    """Where all rows of all `possible_keys` are. `may_list` judges a path from the folder."""
    return _Tracer(source.schema, folder, may_list).run(source)


class _Tracer:
    def __init__(self, schema: Schema, folder: Location, may_list: Callable[[str], object]) -> None:
        self._schema, self._folder, self._may_list = schema, folder, may_list
        self._trace, self._paths = Trace(), dict[tuple[str, str], str | None]()

    def run(self, source: Source) -> Trace:
        fields = self._schema.by_role[None]
        sought = {
            key: _Sought(own, None if key == METADATA else fields[key.field])
            for key in possible_keys(self._schema)
            if (own := _followed(key, self._schema))
        }
        tasks = [_Task(source, Moves.to(Ranges.of(range(source.length))), sought)]
        while tasks:
            if (task := tasks.pop()).sought and len(task.moves.rows):
                tasks += reversed(list(self._below(task)))
        return self._trace

    def _below(self, task: _Task) -> Iterator[_Task]:
        source, moves, sought = task
        if isinstance(source, ChosenRows):
            yield _Task(source.children()[0], moves.through(source.ranges_below()), sought)
        elif isinstance(source, Concat):
            pieces, edges = source.pieces()
            own, numbers = moves.cut(edges)
            yield from (_Task(pieces[n], some, sought) for n, some in own.grouped(numbers))
        elif isinstance(source, SideBySide):
            by_child: dict[Source, dict[Key, _Sought]] = {}
            for key, each in sought.items():
                child, own_key = source.origins[each.key]
                by_child.setdefault(child, {})[key] = each._replace(key=own_key)
            yield from (_Task(child, moves, some) for child, some in by_child.items())
        elif isinstance(source, RewriteChain):
            yield task._replace(source=source.unrolled())
        elif isinstance(source, Converted | Rewritten):
            found = {key: _before(source, key, each) for key, each in sought.items()}
            self._give_up(task, [key for key in sought if not found[key]])
            yield _Task(source.children()[0], moves, {k: s for k, s in found.items() if s})
        else:
            self._place(task)

    def _give_up(self, task: _Task, keys: list[Key], is_out_of_reach: bool = False) -> None:
        if keys and len(task.moves.rows):
            positions = Ranges(task.moves.positions, task.moves.counts)
            self._trace.unplaced.append(Unplaced(keys, positions, task.source, is_out_of_reach))

    def _place(self, task: _Task) -> None:
        source, moves, _ = task
        keys = self._own_keys(task)
        if isinstance(source, Snapshot):
            placed = self._place_in_snapshot(task, source, keys)
        elif isinstance(source, BlankRow):
            placed = [key for key in keys if _has_one_blank(self._schema, key)]
            self._trace.placements.append(Placement({key: key for key in placed}, [], moves))
        elif isinstance(source, Stored | Deferred):
            if location := _location_of(source):
                file = ListedFile(location.base_name, source.length, source.digest)
                self._list(task, location.parent(), Placement(keys, [file], moves))
            else:
                self._give_up(task, list(keys), is_out_of_reach=True)
            placed = list(keys)
        else:
            placed = []
        self._give_up(task, [key for key in task.sought if key not in placed])

    def _own_keys(self, task: _Task) -> dict[Key, Key]:
        """The columns of a leaf that a merge would convert to those that are sought."""
        schema, keys = task.source.schema, dict[Key, Key]()
        for key, (own, before) in task.sought.items():
            if before is None:
                if own == METADATA or not schema.has_metadata:
                    keys[key] = METADATA
                continue
            if own == METADATA:
                continue
            stored, wanted = schema[own.field], self._schema[key.field]
            if key.kind == "values":
                if own.kind == "values" and _same_values(stored, before):
                    keys[key] = own
            elif own.kind == "values" and before.mask is not None:
                plain = FieldSchema(own.field, stored.role, *before.mask)
                if before is wanted and _same_values(stored, plain):
                    keys[key] = own
            # A file's mask is listed only with its values, so that pruning can erase either whole.
            elif (
                keys.get(wanted.values_key) == stored.values_key
                and _same_mask(stored, before)
                and can_be_read_as(stored, wanted)
            ):
                keys[key] = stored.mask_key
        return keys

    def _place_in_snapshot(self, task: _Task, source: Snapshot, keys: dict[Key, Key]) -> list[Key]:
        listed = {key for group in source.rowmap.groups for key in group.keys}
        keys = {key: own for key, own in keys.items() if own in listed}
        for placement in placements_of(source.rowmap, task.moves):
            own_keys = {k: placement.keys[own] for k, own in keys.items() if own in placement.keys}
            # A mask that is stored as a field of its own cannot be converted.
            changed = [
                key
                for key, own in own_keys.items()
                if (keys[key].kind, own.kind) == ("mask", "values")
                and not _same_mask(source.schema[keys[key].field], self._schema[key.field])
            ]
            self._give_up(task._replace(moves=placement.moves), changed)
            own_keys = {key: own for key, own in own_keys.items() if key not in changed}
            self._list(task, source.store.folder, placement._replace(keys=own_keys))
        return list(keys)

    def _list(self, task: _Task, folder: Location, placement: Placement) -> None:
        """Add a placement whose paths start at `folder`, as far as its files may be listed."""
        files, moves, is_allowed = placement.files, placement.moves, []
        is_version = isinstance(task.source, Snapshot) and task.source.store.checkout
        # The paths of the folder's own manifest were checked when it was read.
        if not is_version or self._path_to(folder, "") != ".":
            paths = [self._path_of(folder, file) for file in files]
            is_allowed = [bool(path and self._may_list(path)) for path in paths]
            files = [
                ListedFile(p or "", f.rows, f.digest) for p, f in zip(paths, files, strict=True)
            ]
        if not all(is_allowed):
            moves, numbers = placement.by_file()
            moves = moves._replace(rows=moves.rows + edges_of(files)[numbers])
            is_kept = np.array(is_allowed)[numbers]
            refused = task._replace(moves=moves.at(~is_kept))
            self._give_up(refused, list(placement.keys), is_out_of_reach=True)
            moves = moves.at(is_kept)
        if placement.keys and len(moves.rows):
            self._trace.placements.append(Placement(placement.keys, files, moves))

    def _path_of(self, folder: Location, file: ListedFile) -> str | None:
        """The shortest path. Joining two paths could lead out of our folder and back into it."""
        subfolder, name = posixpath.split(file.path)
        prefix = self._path_to(folder, subfolder)
        return prefix and posixpath.normpath(f"{prefix}/{name}")

    def _path_to(self, folder: Location, subfolder: str) -> str | None:
        if (key := (folder.name, subfolder)) not in self._paths:
            end = follow(folder, subfolder) if subfolder else folder
            self._paths[key] = path_between(self._folder, end)
        return self._paths[key]


def _followed(key: Key, schema: Schema) -> Key | None:
    """The column itself or, if it is absent, the one whose files will tell whether they have it."""
    if key in schema.columns:
        return key
    return next(iter(schema.columns), None) if key == METADATA else schema[key.field].values_key


def _before(view: Converted | Rewritten, key: Key, sought: _Sought) -> _Sought | None:
    """The same column in the view's child, unless a row map cannot say what the view does to it."""
    own, above = sought
    is_absent = own != METADATA if above is None else key.kind == "mask" and above.mask is None
    if not view.alters(own) or (is_absent and isinstance(view, Converted) and own.kind == "values"):
        return sought
    if isinstance(view, Rewritten) or own.kind != key.kind:
        return None
    below = view.children()[0].schema
    if above is not None:
        is_same = _same_values if key.kind == "values" else _same_mask
        if not is_same(view.schema[own.field], above):
            return None
        above = below[own.field]
    followed = _followed(own, below)
    return followed and _Sought(followed, above)


def _same_values(one: FieldSchema, other: FieldSchema) -> bool:
    """Whether the values mean the same in both, so that a merge would leave them as they are."""
    return one is other or (
        Conversion(one, other).keeps_values
        and (one.classes is None) == (other.classes is None)
        and one.time_axis in (None, other.time_axis)
        and _pad(one) == _pad(other)
    )


def _pad(field: FieldSchema) -> object:
    pad = field.effective_pad
    return pad_bytes(pad, field.dtype) if field.classes is None else int(pad)


def _same_mask(one: FieldSchema, other: FieldSchema) -> bool:
    return Conversion(one, other).keeps_mask and one.time_axis in (None, other.time_axis)


def _has_one_blank(schema: Schema, key: Key) -> bool:
    """Unsigned codes with no pad value are blank as 0, which a merge may recode."""
    if key.kind != "values" or (field := schema[key.field]).classes is None:
        return True
    return field.dtype.kind != "u" or field.pad_bytes is not None


def _location_of(file: Stored | Deferred) -> Location | None:
    try:
        return file.opener().located()
    except TypeError:  # It reads a file object.
        return None
