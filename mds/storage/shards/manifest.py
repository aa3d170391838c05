"""The two forms of the manifest that makes a folder a shard set: plain, or of a version."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

import msgspec

from mds.base.errors import CorruptFileError, SchemaError
from mds.base.pickling import picklable
from mds.core.merge.schema import resolve
from mds.core.schema import Schema
from mds.storage.layout.checksums import hex_checksum
from mds.storage.layout.codecs import Compression, Encoding, compression_of
from mds.storage.layout.errors import require
from mds.storage.layout.index import MAX_COUNT
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.layout.schema_json import (
    HISTORY,
    ITEMLESS_PARTS,
    VERSIONS,
    Requirements,
    StoredCount,
    check_version,
    decode_schema,
    encode_schema,
    parse,
    requirements,
    version_of,
)
from mds.storage.rowmaps.rowmap import MAX_FILES, ListedFile, RowMap

MANIFEST = "mds-shards.json"
SPARE = f".{MANIFEST}.spare.tmp"
SUBFOLDER = re.compile(r"mds-shards-[0-9a-f]{16}")
SHARD_PATH = re.compile(rf"{SUBFOLDER.pattern}/([0-9]{{5}}|[1-9][0-9]{{5,17}})\.mds")
EXAMPLE_SHARD = f"mds-shards-{0:016x}/00000.mds"
"""A typical path of a shard in its set, to test whether a pattern would match new shards."""
MAX_MESSAGE_CHARACTERS = 10_000

_WHAT = "the manifest"


@picklable
class Shard(msgspec.Struct, array_like=True, frozen=True, gc=False):
    number: StoredCount
    rows: StoredCount
    digest: str
    """The digest of the file's last commit, which covers all of its content."""
    schema: StoredCount = 0
    """A position in the manifest's schemas."""


def shard_name(number: int) -> str:
    return f"{number:05}.mds"


def shard_path(subfolder: str, number: int) -> str:
    """A shard's path from the folder of its set, as a row map lists it."""
    return f"{subfolder}/{shard_name(number)}"


def names_by_subfolder(files: Iterable[ListedFile]) -> defaultdict[str, set[str]]:
    names = defaultdict[str, set[str]](set)
    for file in files:
        subfolder, _, name = file.path.partition("/")
        names[subfolder].add(name)
    return names


class _ShardsVersion(msgspec.Struct):
    mds_shards: tuple[StoredCount, StoredCount]


class _Envelope(_ShardsVersion):
    checksum: str
    set: msgspec.Raw


def decode_manifest(data: bytes, limits: Limits) -> ShardManifest | VersionManifest:
    check_version(parse(data, _ShardsVersion, _WHAT).mds_shards[0])
    envelope = parse(data, _Envelope, _WHAT)
    body = _checked(envelope.set, envelope.checksum)
    if HISTORY in requirements(body, _WHAT):
        return VersionManifest.decode(Head.decode(data), body, limits)
    return ShardManifest.decode(body, limits)


def _checked(value: msgspec.Raw, checksum: str) -> bytes:
    if hex_checksum(data := bytes(value)) != checksum:
        raise CorruptFileError(
            "the manifest fails its checksum, so it was damaged, edited or reformatted"
        )
    return data


# A shard set without a history


class _SetDocument(Requirements):
    subfolder: str
    schemas: list[msgspec.Raw]
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1, max_length=MAX_FILES)]


@dataclass(frozen=True)
class ShardManifest:
    subfolder: str
    """Each job picks a random name, so this also identifies the set."""
    schemas: list[Schema]
    shards: list[Shard]

    def encode(self) -> bytes:
        schemas = [msgspec.Raw(encode_schema(schema)) for schema in self.schemas]
        requires = [] if _merge_without_itemless_parts(self.schemas) else [ITEMLESS_PARTS]
        body = msgspec.json.encode(_SetDocument(requires, self.subfolder, schemas, self.shards))
        version = max(VERSIONS[bool(requires)], *map(version_of, self.schemas))
        envelope = _Envelope(version, hex_checksum(body), msgspec.Raw(body))
        return msgspec.json.encode(envelope) + b"\n"

    @classmethod
    def decode(cls, body: bytes, limits: Limits) -> ShardManifest:
        found = parse(body, _SetDocument, _WHAT)
        shards, rows = found.shards, sum(shard.rows for shard in found.shards)
        check_limit(limits, "examples", rows, "the number of examples")
        require(rows < MAX_COUNT, "the number of examples is impossibly large")
        require(bool(SUBFOLDER.fullmatch(found.subfolder)), "the subfolder has a foreign name")
        require(len({shard.number for shard in shards}) == len(shards), "a shard is listed twice")
        require(max(shard.schema for shard in shards) < len(found.schemas), "a schema is missing")
        schemas = [decode_schema(bytes(schema), limits) for schema in found.schemas]
        return cls(found.subfolder, schemas, shards)


def _merge_without_itemless_parts(schemas: list[Schema]) -> bool:
    """Whether the schemas merge even if a ragged field with no items must keep its type."""
    try:
        resolve(dict.fromkeys(schemas, "a shard"))
    except SchemaError:
        return False
    return True


# One version of a history


class _FirstLine(_ShardsVersion):
    head_checksum: str
    head: msgspec.Raw


class Head(msgspec.Struct, frozen=True):
    """What is known of a version without its row map. It is the first line of its manifest."""

    number: StoredCount
    """0 for a history that has no version yet."""
    oldest: Annotated[int, msgspec.Meta(ge=1)]
    """The number of the oldest version that was kept when this was written."""
    version: str
    time: Annotated[datetime, msgspec.Meta(tz=True)] | None
    examples: StoredCount
    message: str | None = None
    compression: Compression = None
    block_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] | None = None

    def with_encoding(self, encoding: Encoding) -> Head:
        compression, block_bytes = compression_of(encoding.codec), encoding.block_bytes
        return msgspec.structs.replace(self, compression=compression, block_bytes=block_bytes)

    @classmethod
    def decode(cls, data: bytes) -> Head:
        """`data` is the start of a manifest, with at least its first line."""
        line = parse(data.partition(b",\n")[0] + b"}", _FirstLine, _WHAT)
        check_version(line.mds_shards[0])
        head = parse(_checked(line.head, line.head_checksum), Head, _WHAT)
        require(head.oldest <= max(1, head.number), "its oldest version is newer than itself")
        return head


@dataclass(frozen=True)
class VersionManifest:
    head: Head
    rowmap: RowMap
    shard_schemas: Mapping[str, Schema] = field(default_factory=dict)
    """By path, if this stands for a `ShardManifest`, which lists them."""

    def encode(self) -> bytes:
        head, body = msgspec.json.encode(self.head), self.rowmap.encode(HISTORY)
        line = msgspec.json.encode(_FirstLine(VERSIONS[2], hex_checksum(head), msgspec.Raw(head)))
        return line[:-1] + b',\n"checksum":"%b","set":%b}\n' % (hex_checksum(body).encode(), body)

    @classmethod
    def decode(cls, head: Head, body: bytes, limits: Limits) -> VersionManifest:
        rowmap = RowMap.decode(body, limits)
        require(head.examples == rowmap.length, "its head counts other examples")
        paths = (file.path for file in rowmap.files)
        require(all(map(SHARD_PATH.fullmatch, paths)), "a shard has a foreign path")
        return cls(head, rowmap)
