"""Finding the versions of a shard set.

Each version is a numbered manifest. The folder's own manifest is a copy of a recent one, so a
reader starts there, and tries the next numbers until one is missing. That works without a listing,
which a web server lacks. A shard set without a history has a plain manifest, and is version 1.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

import msgspec

from mds.base.cached import cached
from mds.base.errors import (
    CorruptFileError,
    MissingKeyError,
    RefusedError,
    concerning,
    problem_of,
)
from mds.base.magic import identify
from mds.base.threads import ordered_map
from mds.core.merge.attrs import UnitedAttrs
from mds.core.merge.itemless import resolve_leniently
from mds.core.schema import Schema
from mds.sources.merging import item_count
from mds.storage.binary.files import BinaryFile
from mds.storage.binary.manifest import codecs_in
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding, compression_of, to_encoding
from mds.storage.layout.errors import require
from mds.storage.layout.limits import check_limit
from mds.storage.read.context import ReadContext
from mds.storage.rowmaps.rowmap import VERSION_DIGITS, ListedFile, RowMap
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    Head,
    ShardManifest,
    VersionManifest,
    decode_manifest,
    shard_name,
    shard_path,
)

VERSIONS_FOLDER = "mds-versions"

_NUMBERED = re.compile(r"([0-9]{8,18})\.json")
# A head with a long message takes a second read.
_HEAD_BYTES, _LONGEST_HEAD_BYTES = 1 << 10, 1 << 17
_NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


def version_name(number: int) -> str:
    return f"{number:08}.json"


def read_manifest(
    location: Location, context: ReadContext
) -> ShardManifest | VersionManifest | None:
    """None if there is no such file."""
    with suppress(*_NO_FILE), concerning(location.name):
        size = location.file().size()
        check_limit(context.limits, "manifest_bytes", size, "the size of the manifest")
        if (data := location.content()) is None:
            return None
        if (last := context.last_manifest)[0] != data:
            last = context.last_manifest = data, decode_manifest(data, context.limits)
        manifest: ShardManifest | VersionManifest = last[1]
        return manifest
    return None


def _read_start(location: Location) -> bytes | None:
    """Enough of a manifest to hold its head, or None if there is no such file."""
    with suppress(*_NO_FILE):
        start = (file := location.file()).read(0, _HEAD_BYTES)
        if not location.is_listable and identify(start):
            return None  # Some web servers answer any path with a page.
        is_cut = b"\n" not in start and b'"head":' in start
        return file.read(0, _LONGEST_HEAD_BYTES) if is_cut else start
    return None


def _read_head(location: Location) -> Head | None:
    """None if it is missing or damaged."""
    with suppress(CorruptFileError), concerning(location.name):
        return Head.decode(_read_start(location) or b"")
    return None


class History:
    """The versions of a folder, as they are when each fact is first needed."""

    def __init__(self, folder: Location, context: ReadContext) -> None:
        self.folder, self.context = folder, context
        self.versions_folder = folder.child(VERSIONS_FOLDER)

    def again(self) -> History:
        self.folder.forget_listings()
        return History(self.folder, self.context)

    def location_of(self, number: int) -> Location:
        return self.versions_folder.child(version_name(number))

    # The folder's own manifest

    @cached
    def own_manifest(self) -> ShardManifest | VersionManifest | CorruptFileError | None:
        """An error is kept, since a history can do without this copy."""
        try:
            return read_manifest(self.folder.child(MANIFEST), self.context)
        except CorruptFileError as error:
            return error

    @cached
    def copied_head(self) -> Head | None:
        """The head of the folder's own manifest, if there is a history. It reads no row map."""
        if "own_manifest" not in vars(self) and (head := _read_head(self.folder.child(MANIFEST))):
            return head
        own = self.own_manifest
        return own.head if isinstance(own, VersionManifest) else None

    @cached
    def is_kept(self) -> bool:
        """Whether the folder keeps a history, even one that has no version yet."""
        if self.copied_head or isinstance(self.own_manifest, ShardManifest):
            return bool(self.copied_head)
        return bool(self.listed_numbers)

    def plain_manifest(self) -> ShardManifest | None:
        """The manifest of a shard set without a history, or None if the folder holds none."""
        own = None if self.is_kept else self.own_manifest
        if isinstance(own, CorruptFileError):
            recover = "try `mds recover` on the folder, " * self.folder.child(SPARE).exists()
            raise CorruptFileError(
                problem_of(own),
                f"restore it from a copy, {recover}or pass a list of the shards' paths to "
                "mds.reshard",
            )
        return own if isinstance(own, ShardManifest) else None

    # Numbers

    @cached
    def listed_numbers(self) -> list[int]:
        return sorted(int(found[1]) for found in map(_NUMBERED.fullmatch, self._entries) if found)

    @cached
    def _entries(self) -> list[str]:
        with suppress(NotADirectoryError, RefusedError):
            return self.versions_folder.entries() if self.folder.is_listable else []
        return []

    @cached
    def numbers(self) -> range:
        """The numbers of the kept versions. The manifest of one may be damaged or missing."""
        if not self.is_kept:
            return range(1, 2 if self.plain_manifest() else 1)
        if not (copy := self.copied_head):
            return range(self.listed_numbers[0], self.listed_numbers[-1] + 1)
        # A listing also shows the versions that follow a manifest that was lost.
        is_last = max(self._entries, default="") == version_name(copy.number)
        known = copy.number if is_last else max([copy.number, *self.listed_numbers])
        newest = next(number for number in count(known) if not self._has(number + 1))
        return range((self.head(newest) or copy).oldest, newest + 1)

    def _has(self, number: int) -> bool:
        with suppress(RefusedError):  # So answers a store that may not be listed.
            return _read_start(self.location_of(number)) is not None
        return False

    # Versions

    def newest(self) -> VersionManifest | None:
        _ = self.own_manifest  # Most often it is the newest, so read it whole at once.
        return self.manifest(self.numbers[-1]) if self.numbers else None

    def manifest(self, number: int) -> VersionManifest:
        if plain := self.plain_manifest():
            return as_version(self.folder, plain, self.context)
        is_copied = self.copied_head and self.copied_head.number == number
        own = self.own_manifest if is_copied else None
        if isinstance(own, VersionManifest) and own.head.number == number:
            return own
        return self.numbered_manifest(number)

    def numbered_manifest(self, number: int) -> VersionManifest:
        location = self.location_of(number)
        others = (n for n in (number - 1, number + 1) if n in self.numbers)
        remedy = "restore it from a copy" + next(
            (
                f"; the other versions do not need it, so one opens with version={other}, and "
                "committing that one goes on from it"
                for other in others
            ),
            "",
        )
        location.forget_listings()  # It may be newer than the driver's.
        try:
            found = read_manifest(location, self.context)
            if found is None:
                self.again().require_version(number)  # It may have been pruned just now.
                raise CorruptFileError(f"{location.name}: this manifest is missing")
            with concerning(location.name):
                is_right = isinstance(found, VersionManifest) and found.head.number == number
                require(is_right, "it is not that of this version")
        except CorruptFileError as error:
            raise CorruptFileError(problem_of(error), remedy) from None
        assert isinstance(found, VersionManifest)
        return found

    def head(self, number: int) -> Head | None:
        """None if it is damaged."""
        if plain := self.plain_manifest():
            seconds = self.folder.child(MANIFEST).modified()
            time = None if seconds is None else datetime.fromtimestamp(seconds, UTC)
            head = as_version(self.folder, plain, self.context).head
            return msgspec.structs.replace(head, time=time)
        if self.copied_head and self.copied_head.number == number:
            return self.copied_head
        found = _read_head(self.location_of(number))
        return found if found and found.number == number else None

    def heads(self, numbers: Sequence[int]) -> Iterator[Head]:
        return filter(None, ordered_map(self.head, numbers, self.folder.request_threads))

    def number_of(self, version: int | str) -> int:
        """If several versions have the same rows, and so the same name, this gives the newest."""
        if isinstance(version, int) or (version.isdecimal() and len(version) < VERSION_DIGITS):
            return self.require_version(int(version))
        for head in self.heads(self.require_some()[::-1]):
            if head.version == version:
                return head.number
        raise MissingKeyError(
            f"{self.folder.name} has no version {version!r:.40}",
            "it may have been pruned, or be that of a view; mds.versions lists those that are left",
        )

    def require_version(self, number: int) -> int:
        if number not in (numbers := self.require_some()):
            state = "was pruned" if 0 < number < numbers[0] else "does not exist"
            left = f"{numbers[0]} to {numbers[-1]}" if numbers[1:] else f"only {numbers[0]}"
            raise MissingKeyError(
                f"{self.folder.name}: version {number} {state}", f"the folder has {left}"
            )
        return number

    def require_some(self) -> range:
        if not self.numbers:
            problem = "No shard set is here, and only a shard set has versions"
            raise FileNotFoundError(errno.ENOENT, problem, self.folder.name)
        return self.numbers


def encoding_of(history: History) -> Encoding:
    """How the folder's rows are written: as its newest version was."""
    if plain := history.plain_manifest():
        first = max(plain.shards, key=lambda shard: shard.rows)
        location = history.folder.child(plain.subfolder).child(shard_name(first.number))
        with suppress(CorruptFileError, FileNotFoundError):
            return to_encoding(compression_of(max(codecs_in(location.file()), default=0)), None)
    head = history.copied_head or next(history.heads(history.numbers[::-1]), None)
    return to_encoding(head.compression, head.block_bytes) if head else Encoding()


def as_version(folder: Location, manifest: ShardManifest, context: ReadContext) -> VersionManifest:
    """A plain shard set as version 1."""
    files = [
        ListedFile(shard_path(manifest.subfolder, shard.number), shard.rows, shard.digest)
        for shard in manifest.shards
    ]
    pairs = list(zip(files, manifest.shards, strict=True))
    schemas = {file.path: manifest.schemas[shard.schema] for file, shard in pairs}
    filled = [(file, shard) for file, shard in pairs if file.rows] or pairs[:1]
    examples = {shard.schema: file.path for file, shard in filled}
    names = {manifest.schemas[n]: f"{folder.name}/{path}" for n, path in examples.items()}

    def has_items(schema: Schema, name: str) -> bool:
        owners = (folder.child(file.path) for file, _ in filled if schemas[file.path] == schema)
        return any(item_count(BinaryFile(each.file(), each, context), name) for each in owners)

    # The format lets shards disagree in their attrs.
    attrs = UnitedAttrs(drop=True).united_with({s.encoded_attrs: n for s, n in names.items()})
    schema = replace(resolve_leniently(names, has_items), encoded_attrs=attrs.encoded())
    rowmap = RowMap.of_files(schema, files)
    return VersionManifest(Head(1, 1, rowmap.digest(), None, rowmap.length), rowmap, schemas)
