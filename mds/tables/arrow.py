"""Arrow's tables as batches, by what pandas, Hugging Face and we noted in their metadata.

Importing this module imports pyarrow.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core.convert.arrow import Flattener, Members, pa, require_known_type
from mds.core.convert.choices import Choices, Path, naming, require_distinct
from mds.core.convert.columns import row_name
from mds.core.convert.flat import Columns
from mds.core.rows import ceil_divide
from mds.core.schema import Schema
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import decode_schema
from mds.tables.batches import BATCH_BYTES, TableBatch
from mds.tables.hub import (
    FindMedia,
    HubFeatures,
    has_media_by_path,
    media_beside,
    with_files_read_in,
)

# A table with media by path is read in batches that start small, and never pass this many rows.
_MOST_MEDIA_ROWS = 256


class ArrowTableReader:
    """Reads the batches of one table.

    Args:
        structs: If it is one of several files, `struct_members` of all.
    """

    def __init__(
        self,
        schema: Any,
        choices: Choices,
        file: str = "the table",
        length: int | None = None,
        *,
        structs: Mapping[Path, Iterable[str]] | None = None,
        find_media: FindMedia | None = None,
    ) -> None:
        self._schema, self._choices, self._file = schema, choices, file
        metadata, self.known = schema.metadata or {}, Schema()
        self._index = _PandasIndex(schema.names, metadata, length)
        with concerning(file):
            require_distinct(schema.names)
            for name in (name for name in self._index.lost if choices.reads((name,))):
                raise SchemaError(
                    f"pandas kept the index {name!r} as a range, which may not fit these rows",
                    "call reset_index() on the DataFrame first, with drop=True to leave it out",
                )
        self.features = HubFeatures.of_schema(metadata)
        self._flattener = _TableFlattener(
            choices, self.features, structs or {}, find_media or media_beside(None)
        )
        if mapping.SCHEMA_KEY in metadata:
            with concerning(f"{file}: the mds schema in its metadata"):
                self.known = decode_schema(metadata[mapping.SCHEMA_KEY], Limits())
        as_fields = {*choices.labels, *choices.classes, *choices.ragged, *(choices.fields or ())}
        keys = json.loads(metadata.get(mapping.METADATA_KEYS_KEY, "[]"))
        self._metadata_keys = set(keys) - as_fields
        """The columns that an export made of its examples' metadata."""
        self._linked_rows = 1
        """How many rows make a batch once their media is read in, judging by the last batch."""

    def reads(self, name: str) -> bool:
        """Whether a column at the top of the table is wanted."""
        if name in self._index.unnamed:
            return False
        field = name.removesuffix(mapping.MASK_SUFFIX)
        is_mask = field in self.known and name not in self.known
        is_metadata = name == mapping.METADATA_COLUMN or name in self._metadata_keys
        return self._choices.reads((field if is_mask else name,)) or is_metadata

    def batches(self, record_batches: Iterable[Any], start: int = 0) -> Iterator[TableBatch]:
        """There is always at least one batch, so that a table with no rows still has fields."""
        first = start
        for whole in filter(len, record_batches):  # pyarrow crashes on sizing an empty union.
            step = ceil_divide(len(whole), max(1, whole.nbytes // BATCH_BYTES))
            is_linked = has_media_by_path(whole, self.features.media)
            while len(whole):
                some = whole[: min(step, self._linked_rows) if is_linked else step]
                yield self._batch(some, first)
                whole, first = whole[len(some) :], first + len(some)
        if first == start:
            yield self.no_rows()

    def no_rows(self) -> TableBatch:
        arrays = [pa.nulls(0, field.type) for field in self._schema]
        return self._batch(pa.record_batch(arrays, schema=self._schema), 0)

    def _batch(self, batch: Any, first: int) -> TableBatch:
        read = partial(self._read, batch, first)
        return TableBatch(len(batch), read, partial(row_name, first), self._file, self.known)

    def _read(self, batch: Any, first: int, rows: range) -> Columns:
        columns, some = Columns([], {}), batch.slice(rows.start, len(rows))
        for name, numbers in self._index.ranges.items():
            if self.reads(name):
                own = numbers[first + rows.start : first + rows.stop]
                self._flattener.add(
                    columns, (name,), pa.array(np.arange(own.start, own.stop, own.step))
                )
        for field, array in zip(some.schema, some.columns, strict=True):
            if not self.reads(field.name):
                continue
            if field.name in self._metadata_keys:
                columns.metadata[field.name] = array.to_pylist()
                continue
            if field.name not in self._choices.metadata:
                with naming((field.name,)):
                    require_known_type(field)
            self._flattener.add(columns, (field.name,), array)
        if self.features.media and rows:
            size = sum(flat.elements.nbytes for flat in columns.flat)
            fitting = BATCH_BYTES * len(rows) // max(1, size)
            self._linked_rows = max(1, min(fitting, 2 * len(rows), _MOST_MEDIA_ROWS))
        return columns._replace(flat=list(map(self.features.with_classes, columns.flat)))


class _TableFlattener(Flattener):
    """Gives a struct the members that it has in any file, and media their bytes."""

    def __init__(
        self,
        choices: Choices,
        features: HubFeatures,
        structs: Mapping[Path, Iterable[str]],
        find_media: FindMedia,
    ) -> None:
        super().__init__(choices, features.shapes)
        self._media, self._structs, self._find_media = features.media, structs, find_media

    def members(self, path: Path, array: Any) -> Members:
        own = super().members(path, array)
        if pa.types.is_struct(array.type) or pa.types.is_null(array.type):
            absent = (name for name in self._structs.get(path, ()) if name not in dict(own))
            own += [(name, pa.nulls(len(array))) for name in absent]
        if path in self._media and self._choices.reads((*path, "bytes")):
            with naming(path):
                return with_files_read_in(own, self._find_media)
        return own


def struct_members(schemas: Iterable[Any]) -> dict[Path, dict[str, None]]:
    """For each struct in these schemas, the names of the members that it has in any of them."""
    found = defaultdict[Path, dict[str, None]](dict)

    def add(path: Path, kind: Any) -> None:
        for field in map(kind.field, range(kind.num_fields)):
            if pa.types.is_struct(kind):
                found[path][field.name] = None
            add((*path, field.name) if pa.types.is_struct(kind) else path, field.type)

    for field in chain.from_iterable(schemas):
        add((field.name,), field.type)
    return dict(found)


class _PandasIndex:
    """The index of a table that pandas wrote. One with a name is data; any other is left out."""

    def __init__(
        self, columns: Sequence[str], metadata: Mapping[bytes, bytes], length: int | None
    ) -> None:
        levels = json.loads(metadata.get(b"pandas", "{}")).get("index_columns", ())
        stored = (level for level in levels if isinstance(level, str))
        self.unnamed = {name for name in stored if re.fullmatch(r"__index_level_\d+__", name)}
        self.ranges: dict[str, range] = {}
        """The indexes of evenly spaced integers, which pandas does not store as columns."""
        self.lost: list[str] = []
        """Such ranges that are not known to fit the rows, as in a slice of the table."""
        for level in levels:
            if (
                isinstance(level, dict)
                and level["name"] is not None
                and level["name"] not in columns
            ):
                numbers = range(level["start"], level["stop"], level["step"])
                if len(numbers) == length:
                    self.ranges[str(level["name"])] = numbers
                else:
                    self.lost.append(str(level["name"]))
