"""Arrow's tables as batches, by what pandas, Hugging Face and we noted in their metadata.

Importing this module imports pyarrow.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core.convert.arrow import Flattener, pa, require_known_type
from mds.core.convert.choices import Choices, Path, dotted, naming, require_distinct
from mds.core.convert.columns import row_name
from mds.core.convert.flat import Columns, FlatColumn
from mds.core.dtypes import INT64, cast_exactly
from mds.core.field import check_codes
from mds.core.rows import ceil_divide, in_steps
from mds.core.schema import Schema
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import decode_schema
from mds.tables.batches import BATCH_BYTES, TableBatch


class ArrowTableReader:
    """Reads the batches of one table."""

    def __init__(
        self, schema: Any, choices: Choices, file: str = "the table", length: int | None = None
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
        self._flattener = Flattener(choices, self.features.shapes)
        if mapping.SCHEMA_KEY in metadata:
            with concerning(f"{file}: the mds schema in its metadata"):
                self.known = decode_schema(metadata[mapping.SCHEMA_KEY], Limits())

    def reads(self, name: str) -> bool:
        """Whether a column at the top of the table is wanted."""
        if name in self._index.unnamed:
            return False
        field = name.removesuffix(mapping.MASK_SUFFIX)
        is_mask = field in self.known and name not in self.known
        return self._choices.reads((field if is_mask else name,)) or name == mapping.METADATA_COLUMN

    def batches(self, record_batches: Iterable[Any], start: int = 0) -> Iterator[TableBatch]:
        """There is always at least one batch, so that a table with no rows still has fields."""
        first = start
        for whole in filter(len, record_batches):  # pyarrow crashes on sizing an empty union.
            pieces = max(1, whole.nbytes // BATCH_BYTES)
            for rows in in_steps(range(len(whole)), max(1, ceil_divide(len(whole), pieces))):
                yield self._batch(whole.slice(rows[0], len(rows)), first)
                first += len(rows)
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
            if self.reads(field.name):
                with naming((field.name,)):
                    require_known_type(field)
                self._flattener.add(columns, (field.name,), array)
        return columns._replace(flat=list(map(self.features.with_classes, columns.flat)))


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


class HubFeatures:
    """What Hugging Face datasets says of the columns: class names, and the shapes of arrays."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        self._classes: dict[str, tuple[str, ...]] = {}
        self.shapes: dict[str, list[int | None]] = {}
        for name, feature in features.items():
            self._add((name,), feature)

    @classmethod
    def of_schema(cls, metadata: Mapping[bytes, bytes]) -> HubFeatures:
        with suppress(KeyError):
            return cls(json.loads(metadata[b"huggingface"])["info"]["features"] or {})
        return cls({})

    def _add(self, path: Path, feature: Any) -> None:
        if isinstance(feature, list):
            self._add(path, feature[0])
        elif not isinstance(kind := feature.get("_type"), str):
            for name, member in feature.items():
                self._add((*path, name), member)
        elif kind == "ClassLabel":
            self._classes[dotted(path)] = tuple(map(str, feature["names"]))
        elif "shape" in feature:
            self.shapes[dotted(path)] = list(feature["shape"])
        elif "feature" in feature:
            self._add(path, feature["feature"])

    def with_classes(self, flat: FlatColumn) -> FlatColumn:
        classes = self._classes.get(dotted(flat.path))
        if classes is None or flat.classes is not None or flat.dtype.kind not in "iu":
            return flat
        with naming(flat.path):
            codes = cast_exactly(flat.elements, INT64)
            if (present := flat.present[-1]) is not None:
                codes = np.where(present, codes, -1)
            check_codes(codes, classes, None)
        return replace(flat, dtype=INT64, elements=codes, classes=classes)
