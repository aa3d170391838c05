"""The root attribute that makes a Zarr group an `mds` store, and the paths of its arrays."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError
from mds.core.schema import METADATA, Column, Schema
from mds.storage.layout.checksums import hex_checksum
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import damaged, malformed
from mds.storage.layout.index import ArrayId
from mds.storage.layout.schema_json import StoredCount, check_version, parse

ROOT = "zarr.json"
# The copy of the root, in the first array's folder. It is named like a chunk, though no chunk has
# this name. Beside the root, zarr-python would warn of it.
SPARE = "c.00"
ATTRIBUTE = "mds"
CRC_SIZE = 4
CHUNK = np.dtype([("checksum", "<u8"), ("size", "<u4")])
CODECS = {None: Codec.RAW, "zstd": Codec.ZSTD, "lz4": Codec.BLOSC_LZ4}

_SAFE_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


class ArrayEntry(msgspec.Struct, omit_defaults=True):
    path: str
    count: StoredCount
    chunk_rows: StoredCount
    metadata_checksum: str
    chunks: bytes
    """One `CHUNK` record for each chunk."""
    text_bytes: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]] | None = None
    """For text, the bytes of the strings in each chunk."""


class StoreManifest(msgspec.Struct):
    examples: StoredCount
    schema: dict[str, Any]
    compression: str | None
    arrays: list[ArrayEntry]


class _RootVersion(msgspec.Struct):
    version: tuple[StoredCount, StoredCount]


class Root(_RootVersion, omit_defaults=True):
    """The root attribute. Without a manifest, a first save to object storage is unfinished."""

    checksum: str | None = None
    manifest: dict[str, Any] | None = None
    save: str | None = None
    """On object storage, a random name that tells two saves of equal sets apart."""
    staged: str | None = None
    """On object storage, the subfolder that holds the arrays until they are copied into place."""

    @classmethod
    def of(cls, manifest: StoreManifest, version: tuple[int, int]) -> Root:
        document = msgspec.to_builtins(manifest)
        return cls(version, _manifest_checksum(document), document)

    def encode(self) -> bytes:
        group = {"zarr_format": 3, "node_type": "group", "attributes": {ATTRIBUTE: self}}
        return msgspec.json.format(msgspec.json.encode(group), indent=2)

    @classmethod
    def decode(cls, data: bytes) -> Root:
        try:
            group = msgspec.json.decode(data, type=dict[str, Any])
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise damaged(f"{ROOT} is not valid JSON ({error})") from None
        attributes = group.get("attributes")
        if not isinstance(attributes, dict) or ATTRIBUTE not in attributes:
            raise plain_zarr()
        ours = msgspec.json.encode(attributes[ATTRIBUTE])
        check_version(parse(ours, _RootVersion, ROOT).version[0])
        if (group.get("zarr_format"), group.get("node_type")) != (3, "group"):
            raise damaged(f"{ROOT} no longer describes a Zarr v3 group")
        return parse(ours, cls, ROOT)

    def matches_spare(self, spare: bytes) -> bool:
        try:
            copy = Root.decode(spare)
        except MdsError:
            return False
        return (copy.checksum, copy.manifest) == (self.checksum, self.manifest)

    def checked_manifest(self) -> StoreManifest:
        if self.manifest is None:
            raise CorruptFileError("a save to it has not finished", "wait for it, or save it again")
        if _manifest_checksum(self.manifest) != self.checksum:
            raise damaged(f"the manifest in {ROOT} fails its checksum")
        if self.staged is not None and not re.fullmatch(r"\.[\w.]+\.tmp", self.staged):
            raise malformed(ROOT, "the staged folder is not inside the store")
        return parse(msgspec.json.encode(self.manifest), StoreManifest, "the manifest")


def _manifest_checksum(document: dict[str, Any]) -> str:
    return hex_checksum(msgspec.json.encode(document, order="sorted"))


def plain_zarr() -> FormatError:
    return FormatError(
        "a plain Zarr store, not one that mds wrote",
        "read it with mds.read_arrays(path, features=...)",
    )


def array_path(schema: Schema, array: ArrayId) -> str:
    """The path of an array in the store. A field name that is unsafe as a path is replaced."""
    key, level = array
    if key == METADATA:
        stem = "_metadata"
    elif _SAFE_NAME.fullmatch(key.field):
        stem = key.field
    else:
        stem = f"_field{schema.positions[key.field]}"
    if key.kind == "mask":
        stem += ".mask"
    return stem if level == schema.columns[key].depth else f"{stem}.offsets.{level}"


class Chunking(NamedTuple):
    """How an array is cut into chunks: along its first axis only, into `rows` entries each."""

    path: str
    column: Column
    rows: int

    @property
    def chunk_bytes(self) -> int:
        return self.rows * self.column.item_bytes

    @property
    def strings(self) -> int:
        """The number of strings in a chunk, or 0 if the array is not text."""
        return self.rows * math.prod(self.column.shape) if self.column.dtype.kind == "T" else 0

    def chunk_path(self, number: int) -> str:
        return f"{self.path}/c.{number}{'.0' * len(self.column.shape)}"
