"""A row map as a source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mds.base.cached import cached
from mds.core.ranges import Ranges
from mds.core.rows import Rows
from mds.core.schema import METADATA, FieldSchema, Key, Schema
from mds.sources.base import Source, SubRead
from mds.sources.checkouts import Checkout, Checkouts
from mds.sources.memory import BlankRow, no_rows
from mds.sources.merging import Concat
from mds.sources.proxy import Proxy
from mds.sources.selection import spliced
from mds.sources.side_by_side import Origins, SideBySide, plain_schema
from mds.storage.io.locations import Location
from mds.storage.read.deferred import Deferred
from mds.storage.rowmaps.rowmap import ColumnGroup, GroupInput, ListedFile, RowMap, possible_keys


class FileStore(ABC):
    """Where the files of a row map are, and how to open them. It pickles."""

    folder: Location
    """What their paths start from."""
    checkout: Checkout | None = None
    """The version that the row map is, if any."""
    copied_from: Checkouts = ()
    """For a view: the versions that it was made from."""

    @abstractmethod
    def deferred(self, file: ListedFile, schema: Schema) -> Deferred: ...

    def source_of(self, file: ListedFile, schema: Schema) -> Source:
        """All rows of the file, converted to the schema."""
        return self.deferred(file, schema)


class Snapshot(Proxy):
    """One version of a shard set, or a view. No file is opened until it is read."""

    is_flat = True

    def __init__(self, rowmap: RowMap, store: FileStore, name: str, version: str) -> None:
        self.rowmap, self.store, self.name, self.version = rowmap, store, name, version
        self.schema, self.length, self.access = rowmap.schema, rowmap.length, store.folder.access
        self.checkouts = (store.checkout,) if store.checkout else store.copied_from

    @cached
    def _is_a_merge(self) -> bool:
        """Whether it is all of its files, end to end, and hides no mask or metadata of theirs."""
        keys, groups = tuple(possible_keys(self.schema)), self.rowmap.groups
        if len(groups) != 1 or len(groups[0].inputs) != 1:
            return False
        (only,) = groups[0].inputs
        is_whole = groups[0].ranges == Ranges.of(range(only.length))
        return is_whole and bool(only.files) and groups[0].keys == only.keys == keys

    def _make_target(self) -> Source:
        if not self.length:
            return no_rows(self.schema)
        if self._is_a_merge:
            return self._merge(self.rowmap.groups[0].inputs[0].files, self.schema)
        origins: dict[Key, tuple[Source, Key]] = {}
        for group in self.rowmap.groups:
            origins |= self._origins_of_group(group)
        return SideBySide(self.schema, self.length, origins)

    def _origins_of_group(self, group: ColumnGroup) -> Origins:
        keys = [key for key in group.keys if key in self.schema.columns]
        plain, inputs = plain_schema(self.schema, keys), list[Source]()
        for each in group.inputs:
            origins = self._origins_of_input(group, each)
            named = {own: origins[key] for own, key in zip(plain.columns, keys, strict=True)}
            inputs.append(SideBySide(plain, each.length, named))
        source = spliced(Concat(inputs, plain) if inputs[1:] else inputs[0], group.ranges)
        return {key: (source, own) for key, own in zip(keys, plain.columns, strict=True)}

    def _origins_of_input(self, group: ColumnGroup, input: GroupInput) -> Origins:
        pairs = zip(group.keys, input.keys, strict=True)
        own_keys = {key: own for key, own in pairs if key in self.schema.columns}
        origins: dict[Key, tuple[Source, Key]] = {}
        for schema, keys in _schemas_to_read(self.schema, own_keys):
            source = self._merge(input.files, schema) if input.files else BlankRow(schema)
            origins |= {key: (source, own_keys[key]) for key in keys}
        return origins

    def _merge(self, files: list[ListedFile], schema: Schema) -> Source:
        sources = [self.store.source_of(file, schema) for file in files]
        return Concat(sources, schema) if sources[1:] else sources[0]

    def files(self) -> list[Deferred]:
        """Each listed file once, to verify. Its schema has every field that it is read as."""
        fields = defaultdict[str | None, list[FieldSchema]](list)
        for leaf in self.leaves():
            fields[leaf.name] += leaf.schema.fields
        names = (self.store.deferred(file, Schema()).name for file in self.rowmap.files)
        pairs = zip(self.rowmap.files, names, strict=True)
        return [self.store.deferred(file, Schema(tuple(fields[name]))) for file, name in pairs]

    def children(self) -> Sequence[Source]:
        return [self._target]

    def inputs(self) -> Sequence[Source]:
        return self._target.inputs() if self._is_a_merge else [self]

    def sub_reads(self, rows: Rows) -> list[SubRead]:
        return self._target.sub_reads(rows)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self._target.narrowed(rows)


def _schemas_to_read(schema: Schema, keys: dict[Key, Key]) -> Iterator[tuple[Schema, list[Key]]]:
    """What to read files as, to get these columns from those of theirs; and which each gives.

    One schema will do, unless a field of the files is read as two.
    """
    uses = defaultdict[tuple[str, str, bool], list[Key]](list)
    for key, own in keys.items():
        if key != METADATA:
            uses[key.field, own.field, key.kind != own.kind].append(key)
    fields = defaultdict[int, list[FieldSchema]](list, {0: []})
    given = defaultdict[int, list[Key]](list, {0: [METADATA] if METADATA in keys else []})
    times_read = Counter[str]()
    for (name, own_name, is_mask_from_values), used in uses.items():
        field = replace(schema[name], name=own_name)
        if is_mask_from_values:
            field = FieldSchema(own_name, field.role, *schema.column(used[0]))
        elif schema[name].mask_key not in used:
            field = replace(field, mask=None)
        fields[times_read[own_name]].append(field)
        given[times_read[own_name]] += used
        times_read[own_name] += 1
    for number, own_fields in fields.items():
        yield Schema(tuple(own_fields), METADATA in given[number]), given[number]
