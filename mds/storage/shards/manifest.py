"""The manifest: the one file that makes a folder a shard set."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import msgspec

from mds.base.errors import CorruptFileError, SchemaError, concerning, problem_of
from mds.base.pickling import picklable
from mds.core.merge.schema import resolve
from mds.core.schema import Schema
from mds.storage.io.locations import Location
from mds.storage.layout.checksums import hex_checksum
from mds.storage.layout.errors import require
from mds.storage.layout.index import MAX_COUNT
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.layout.schema_json import (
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

MANIFEST = "mds-shards.json"
SPARE = f".{MANIFEST}.spare.tmp"
SUBFOLDER = re.compile(r"mds-shards-[0-9a-f]{16}")
EXAMPLE_SHARD = f"mds-shards-{0:016x}/00000.mds"
"""A typical path of a shard in its set, to test whether a pattern would match new shards."""
MAX_SHARDS = 1_000_000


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


class _ShardsVersion(msgspec.Struct):
    mds_shards: tuple[StoredCount, StoredCount]


class _Envelope(_ShardsVersion):
    checksum: str
    set: msgspec.Raw


class _SetDocument(Requirements):
    subfolder: str
    schemas: list[msgspec.Raw]
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1, max_length=MAX_SHARDS)]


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
    def decode(cls, data: bytes, limits: Limits) -> ShardManifest:
        check_version(parse(data, _ShardsVersion, "the manifest").mds_shards[0])
        envelope = parse(data, _Envelope, "the manifest")
        body = bytes(envelope.set)
        if hex_checksum(body) != envelope.checksum:
            raise CorruptFileError(
                "the manifest fails its checksum, so it was damaged, edited or reformatted"
            )
        requirements(body, "the manifest")
        found = parse(body, _SetDocument, "the manifest")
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


def read_manifest(folder: Location, limits: Limits, name: str = MANIFEST) -> ShardManifest | None:
    """The folder's manifest, or its spare, or None if there is no such file."""
    location = folder.child(name)
    with suppress(FileNotFoundError, IsADirectoryError), concerning(location.name):
        check_limit(limits, "manifest_bytes", location.file().size(), "the size of the manifest")
        (data,) = folder.read_children([name])
        try:
            return None if data is None else ShardManifest.decode(data, limits)
        except CorruptFileError as error:
            has_spare = name != SPARE and folder.child(SPARE).exists()
            recover = "try `mds recover` on the folder, " * has_spare
            remedy = (
                f"restore it from a copy, {recover}or pass a list of the shards' paths to "
                "mds.reshard"
            )
            raise CorruptFileError(problem_of(error), remedy) from None
    return None


def committed_subfolder(folder: Location, limits: Limits) -> str | None:
    """The subfolder that the manifest names, or None if there is no manifest."""
    manifest = read_manifest(folder, limits)
    return manifest.subfolder if manifest else None
