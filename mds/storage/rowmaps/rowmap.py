"""A row map, and its form as JSON."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from mds.base.cached import cached
from mds.base.errors import LimitError
from mds.base.pickling import picklable
from mds.core.dtypes import INT64, Ints
from mds.core.ranges import Ranges
from mds.core.rows import offsets_of
from mds.core.schema import METADATA, Key, Schema
from mds.storage.layout.errors import malformed, require
from mds.storage.layout.index import MAX_COUNT
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.layout.schema_json import (
    Requirements,
    StoredCount,
    decode_schema,
    encode_schema,
    parse,
)

MAX_FILES = 1_000_000
VERSION_DIGITS = 16
"""The length of the text that names a set's rows."""

_RANGE_BYTES = 2 * INT64.itemsize
# For a column of each kind, the kinds of a file's columns that it may be read from.
_ORIGINS = {"values": ("values",), "mask": ("mask", "values"), "metadata": ("metadata",)}


@picklable
class ListedFile(msgspec.Struct, array_like=True, frozen=True, gc=False):
    path: str
    """Relative to the folder of the shard set or the view."""
    rows: Annotated[int, msgspec.Meta(ge=0, lt=MAX_COUNT)]
    digest: str


@picklable
@dataclass(frozen=True)
class GroupInput:
    """Files that have a group's columns under the same names. With no files, one blank row."""

    files: list[ListedFile]
    keys: tuple[Key, ...]

    @cached
    def length(self) -> int:
        return sum([file.rows for file in self.files] or [1])


def edges_of(files: list[ListedFile]) -> Ints:
    """Where the rows of each file of an input start, and where the last ones end."""
    return offsets_of([file.rows for file in files] or [1])


@picklable
@dataclass(frozen=True)
class ColumnGroup:
    """Columns that come from the same rows of the same files.

    A key that the schema lacks, of a mask or the metadata, says that these files lack it too. So if
    rows that have one are appended later, no file needs to be opened.
    """

    keys: tuple[Key, ...]
    inputs: list[GroupInput]
    ranges: Ranges
    """Of the rows of the inputs, end to end."""


def possible_keys(schema: Schema) -> list[Key]:
    """The schema's columns, and the masks and the metadata that it might have."""
    return [*(key for each in schema.fields for key in (each.values_key, each.mask_key)), METADATA]


class _Input(msgspec.Struct):
    files: list[StoredCount]
    columns: tuple[Key, ...]


class _Group(msgspec.Struct):
    columns: tuple[Key, ...]
    inputs: list[_Input]
    ranges: StoredCount
    rows: bytes


class _Document(Requirements):
    schema: msgspec.Raw
    examples: StoredCount
    files: Annotated[list[ListedFile], msgspec.Meta(max_length=MAX_FILES)]
    groups: list[_Group]


@picklable
@dataclass(frozen=True)
class RowMap:
    schema: Schema
    length: int
    files: list[ListedFile]
    groups: list[ColumnGroup]

    @classmethod
    def of_files(cls, schema: Schema, files: list[ListedFile]) -> RowMap:
        """The row map of whole files, end to end."""
        keys, length = tuple(possible_keys(schema)), sum(file.rows for file in files)
        inputs = [GroupInput([file for file in files if file.rows], keys)] if length else []
        return cls(schema, length, files, [ColumnGroup(keys, inputs, Ranges.of(range(length)))])

    def digest(self) -> str:
        """A name for these rows, which does not depend on the names of the files."""
        digest = xxhash.xxh3_64(encode_schema(self.schema) + b"%d" % self.length)
        for group in self.groups:
            inputs = [[each.keys, [file.digest for file in each.files]] for each in group.inputs]
            digest.update(msgspec.json.encode([group.keys, inputs]))
            digest.update(np.stack([group.ranges.starts, group.ranges.counts]).data)
        return digest.hexdigest()

    def encode(self, feature: str) -> bytes:
        """Never write what a reader with the default limits would refuse."""
        ranges = sum(len(group.ranges.starts) for group in self.groups)
        if len(self.files) > MAX_FILES or ranges * _RANGE_BYTES > Limits().manifest_bytes:
            raise LimitError(
                f"{ranges:,} ranges of rows in {len(self.files):,} files are too many to list",
                "write the rows anew with mds.reshard",
            )
        numbers = {file: number for number, file in enumerate(self.files)}
        groups = [
            _Group(
                group.keys,
                [_Input([numbers[file] for file in i.files], i.keys) for i in group.inputs],
                len(group.ranges.starts),
                _encode_ranges(group.ranges),
            )
            for group in self.groups
        ]
        schema = msgspec.Raw(encode_schema(self.schema))
        return msgspec.json.encode(_Document([feature], schema, self.length, self.files, groups))

    @classmethod
    def decode(cls, data: bytes, limits: Limits) -> RowMap:
        """The caller checks `requires` and the paths."""
        found = parse(data, _Document, "the manifest")
        check_limit(limits, "examples", found.examples, "the number of examples")
        size = sum(group.ranges for group in found.groups) * _RANGE_BYTES
        check_limit(limits, "manifest_bytes", size, "the size of the ranges of rows")
        require(found.examples < MAX_COUNT, "the number of examples is impossibly large")
        schema = decode_schema(bytes(found.schema), limits)
        keys = Counter(key for group in found.groups for key in group.columns)
        require(max(keys.values(), default=1) == 1, "a column is in two groups")
        require(keys.keys() >= schema.columns.keys(), "a column is in no group")
        require(keys.keys() <= set(possible_keys(schema)), "a group has a column of no field")
        groups = [_decode_group(group, found.files, found.examples) for group in found.groups]
        return cls(schema, found.examples, found.files, groups)


def _decode_group(group: _Group, files: list[ListedFile], length: int) -> ColumnGroup:
    inputs = []
    for each in group.inputs:
        require(max(each.files, default=-1) < len(files), "an input has a file that is not listed")
        pairs = zip(group.columns, each.columns, strict=False)
        require(
            len(each.columns) == len(group.columns)
            and all(own.kind in _ORIGINS[key.kind] for key, own in pairs)
            and all(own == METADATA for own in each.columns if own.kind == "metadata"),
            "the columns of an input do not match those of its group",
        )
        inputs.append(GroupInput([files[number] for number in each.files], each.columns))
    available = sum(each.length for each in inputs)
    require(available < MAX_COUNT, "the number of examples is impossibly large")
    ranges = _decode_ranges(group.rows, group.ranges)
    require(
        (ranges.counts > 0) & (ranges.starts >= 0) & (ranges.counts <= available - ranges.starts),
        "a range lies outside the rows of its inputs",
    )
    require(
        ranges.offsets.max() == ranges.offsets[-1] == length,
        "the ranges do not add up to the examples",
    )
    return ColumnGroup(group.columns, inputs, ranges)


def _encode_ranges(ranges: Ranges) -> bytes:
    """The gaps between ranges are small and often equal, so they compress better than starts."""
    gaps = ranges.starts - np.append(0, ranges.starts + ranges.counts)[:-1]
    return zlib.compress(np.stack([gaps, ranges.counts]).data, 1)


def _decode_ranges(data: bytes, count: int) -> Ranges:
    stream = zlib.decompressobj()
    try:
        numbers = stream.decompress(data, count * _RANGE_BYTES + 1)
    except zlib.error as error:
        raise malformed("the manifest", f"the ranges do not decompress: {error}") from None
    require(
        len(numbers) == count * _RANGE_BYTES and stream.eof and not stream.unused_data,
        "a group has another number of ranges than it says",
    )
    gaps, counts = np.frombuffer(numbers, INT64).reshape(2, count)
    return Ranges(np.cumsum(gaps + counts) - counts, counts)
