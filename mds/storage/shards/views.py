"""A saved view: a row map over the files of other sets.

It is stored as an `.mds` file of no rows, with the row map in the place of the schema. So it is
checked and replaced as any file is, and earlier releases say "upgrade".
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from posixpath import join, normpath

import msgspec

from mds.base.cached import cached
from mds.base.errors import (
    FormatError,
    SchemaError,
    SourceChangedError,
    concerning,
)
from mds.base.pickling import picklable
from mds.core.schema import Key, Schema
from mds.sources.base import Source
from mds.sources.checkouts import Checkout, Checkouts
from mds.sources.memory import Memory
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.files import BinaryFile
from mds.storage.binary.format import BinaryFormat
from mds.storage.binary.manifest import ManifestReader
from mds.storage.binary.records import Header
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.remote.urls import is_url
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.errors import IsAViewError, require
from mds.storage.layout.schema_json import VERSIONS, VIEW, StoredCount, parse
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.read.stored import Stored
from mds.storage.rowmaps import paths
from mds.storage.rowmaps.placements import rowmap_of
from mds.storage.rowmaps.rowmap import ListedFile, RowMap
from mds.storage.rowmaps.snapshot import FileStore, Snapshot
from mds.storage.rowmaps.tracing import Unplaced, trace
from mds.storage.shards.manifest import MANIFEST
from mds.storage.zarr.format import ZarrFormat

_STORE_IT = "commit or save the set first, and save a view of what that gives"


class _Origin(msgspec.Struct):
    """A `Checkout`, with its folder as the path from the view to that folder's manifest."""

    manifest: str
    number: StoredCount
    version: str
    newest: StoredCount


class _Head(msgspec.Struct, omit_defaults=True):
    version: str
    opened: list[_Origin] = []


def _origins(source: Source, folder: Location) -> Iterator[_Origin]:
    """The checkouts of those shard sets that a path leads to from the view's folder."""
    for each in source.checkouts:
        if is_url(each.name):
            path = paths.path_to_url(folder, each.folder)
        else:
            path = paths.path_between(folder, LocalLocation(each.name))
        if path and paths.is_relative(manifest := normpath(join(path, MANIFEST))):
            yield _Origin(manifest, each.number, each.version, each.newest)


def _checkouts(origins: list[_Origin], folder: Location) -> Iterator[Checkout]:
    for each in origins:
        require(paths.is_relative(each.manifest), "a path is not relative")
        # A view and its files may have been moved without a folder that they were copied from.
        if paths.stays_in_store(folder, each.manifest):
            at = paths.follow(folder, each.manifest).parent()
            yield Checkout(at.resolved(), at.name, each.number, each.version, each.newest)


def _folder_of(view: Location) -> Location:
    """Where its paths start. A link to a view may lie anywhere."""
    is_link = view.local_path and os.path.islink(view.local_path)
    return (LocalLocation(os.path.realpath(view.name)) if is_link else view).parent()


def _rowmap_of_view(source: Source, target: Location) -> RowMap:
    folder, schema = _folder_of(target), source.schema
    found = trace(
        source, folder, lambda p: paths.is_relative(p) and paths.stays_in_store(folder, p)
    )
    for unplaced in found.unplaced:
        for key in filter(schema.columns.__contains__, unplaced.keys):
            raise _refusal(key, unplaced, target)
    unknown = {key for unplaced in found.unplaced for key in unplaced.keys}
    rowmap = rowmap_of(schema, source.length, [each.without(unknown) for each in found.placements])
    if any(target.is_within(paths.follow(folder, file.path)) for file in rowmap.files):
        raise SchemaError(
            f"the view would replace {target.name}, which holds its rows", "rename it"
        )
    return rowmap


def _refusal(key: Key, unplaced: Unplaced, target: Location) -> SchemaError:
    reached, problem = unplaced.reached, f"a view holds no values, but {key}"
    if isinstance(reached, Memory):
        return SchemaError(f"{problem} is in memory, wholly or in part", _STORE_IT)
    if not isinstance(reached, Stored | Deferred | Snapshot):
        return SchemaError(f"{problem} is computed by {reached.operation}", _STORE_IT)
    if unplaced.is_out_of_reach:
        return SchemaError(
            f"no relative path leads from {target.name} to {reached.name}",
            "save the view on the same disk or in the same bucket as its files, with no '::' or "
            "backslash in the path between them",
        )
    return SchemaError(f"{problem} is not used as {reached.name} stores it", _STORE_IT)


class FileOrViewFormat(BinaryFormat):
    @contextmanager
    def staged_view(
        self, source: Source, version: str | None, target: Location, sync: bool
    ) -> Iterator[None]:
        rowmap = _rowmap_of_view(source, target)
        origins = list(_origins(source, _folder_of(target)))
        head = msgspec.json.encode(_Head(version or rowmap.digest(), origins))
        with target.replacing(sync) as sink:
            sink.write(Header.new(VERSIONS[2]).encode())
            document = rowmap.encode(VIEW).removesuffix(b"}") + b"," + head.removeprefix(b"{")
            Encoder(sink, Encoding()).finish_with(document)
            yield

    def open(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        try:
            return super().open(location, context)
        except IsAViewError:
            if location.is_stream():
                raise
        return [_open_view(location, context)]

    def stored_files(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        found = self.open(location, context)
        view = found[0] if found else None
        return view.files() if isinstance(view, Snapshot) and view.rowmap.files else found


def _open_view(location: Location, context: ReadContext) -> Snapshot:
    with concerning(location.name):
        reader = ManifestReader(location.file(), context.limits)
        data = reader.schema_bytes(reader.newest()[1])
        rowmap, folder = RowMap.decode(data, context.limits), _folder_of(location)
        for file in rowmap.files:
            require(paths.is_relative(file.path), "a file has a path that is not relative")
            if not paths.stays_in_store(folder, file.path):
                raise SourceChangedError(
                    f"its path {file.path!r:.200} leads out of this bucket or server",
                    "keep a view where it was saved, or move its files with it",
                )
        head = parse(data, _Head, "the manifest")
        opened = tuple(_checkouts(head.opened, folder))
    return Snapshot(rowmap, ViewStore(location, context, opened), location.name, head.version)


@picklable
@dataclass(frozen=True)
class ViewStore(FileStore):
    view: Location
    context: ReadContext
    copied_from: Checkouts = ()

    @cached
    def folder(self) -> Location:
        return _folder_of(self.view)

    def deferred(self, file: ListedFile, schema: Schema) -> Deferred:
        location = paths.follow(self.folder, file.path)
        opener = ViewedFileOpener(location, file, self.view.name, self.context)
        return Deferred(opener, location.name, schema, file.rows, location.access)


@picklable
@dataclass(frozen=True)
class ViewedFileOpener(Opener):
    location: Location
    file: ListedFile
    view: str
    context: ReadContext

    def identity(self) -> str:
        return self.file.digest

    def located(self) -> Location:
        return self.location

    def open(self) -> Stored:
        key, found = (self.location.name, self.file.digest), None
        with suppress(FormatError):
            found = self.context.open_files.get(key) or self._file() or self._store()
        if found is None and not self.location.exists():
            raise SourceChangedError(
                f"{self.view} is a view of {self.location.name}, which was pruned or moved",
                "put it back if it was moved; or choose the rows again from the newest version, "
                "and save a new view",
            )
        if found is None or (found.digest, found.length) != (self.file.digest, self.file.rows):
            raise SourceChangedError(
                f"{self.view} is a view of {self.location.name}, which has changed since",
                "put the old file back, or save the view again",
            )
        self.context.open_files[key] = found
        return found

    def _file(self) -> Stored | None:
        """A `Writer` may have appended to it, which leaves the earlier commits as they were."""
        location = self.location
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            newest = BinaryFile(location.file(), location, self.context)
            if newest.digest != self.file.digest:
                for commit in newest.manifest.commits:
                    if commit.trailer.hex_digest == self.file.digest:
                        return BinaryFile(location.file(), location, self.context, commit.trailer)
            return newest
        return None

    def _store(self) -> Stored | None:
        return next(iter(ZarrFormat().open(self.location, self.context) or ()), None)
