"""From a batch's leaves to fields: nulls become masks, and distinct values classes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core import messagepack, ragged
from mds.core.convert.choices import Choices, is_among
from mds.core.convert.leaves import Leaf
from mds.core.convert.plain_values import is_masked_value
from mds.core.field import column_of, pad_bytes
from mds.core.merge.attrs import DropAttrs, UnitedAttrs
from mds.core.schema import METADATA, FieldSchema, Schema
from mds.sources.base import Table
from mds.sources.memory import Memory
from mds.tables import known_fields, uniting
from mds.tables.batches import Batch, blaming
from mds.tables.class_codes import ClassCodes
from mds.tables.known_fields import Typed


class Converter:
    def __init__(self, choices: Choices, drop_attrs: DropAttrs = False) -> None:
        self.choices, self._attrs = choices, UnitedAttrs(drop_attrs)
        self._classes = defaultdict[str, ClassCodes](ClassCodes)
        self._models: dict[str, Typed] | None = None

    def convert(self, batch: Batch) -> Memory:
        if batch.siblings and self._models is None:
            self._models = uniting.models(map(self._no_rows, batch.siblings))
        part = blaming(lambda rows: self._part(batch, rows), batch.length, batch.place, batch.file)
        part.name = batch.file
        self._attrs = self._attrs.united_with({batch.known.encoded_attrs: batch.file})
        return part

    def completed(self, schema: Schema) -> Schema:
        """The schema of all parts, with their attrs and the names of their codes."""
        return replace(self._changed(schema, ClassCodes.named), encoded_attrs=self._attrs.encoded())

    def with_sorted_classes(self, schema: Schema) -> Schema:
        return self._changed(schema, ClassCodes.in_order)

    def _changed(
        self, schema: Schema, change: Callable[[ClassCodes, FieldSchema], FieldSchema]
    ) -> Schema:
        codes = self._classes
        fields = (change(codes[f.name], f) if f.name in codes else f for f in schema.fields)
        return replace(schema, fields=tuple(fields))

    def _part(self, batch: Batch, rows: range) -> Memory:
        leaves, metadata = batch.read(rows)
        self.choices.require_seen()
        columns, fields, table = known_fields.typed(leaves, batch.known), [], Table()
        encoded = columns.pop(mapping.METADATA_COLUMN, None)
        metadata = {
            name: metadata.get(name) or [None] * len(rows) for name in self.choices.metadata
        }
        if encoded or metadata:
            table[METADATA] = _metadata(encoded.leaf if encoded else None, metadata, len(rows))
        columns = self._as_chosen(columns, len(rows))
        if self._models is not None:
            columns = uniting.conformed(columns, self._models, len(rows))
        for name, column in columns.items():
            with concerning(f"column {name!r}"):
                field, values, mask = self._field(name, column, len(rows))
            fields.append(field)
            table |= {field.values_key: values} | ({} if mask is None else {field.mask_key: mask})
        fields.sort(key=lambda field: field.role)
        schema = Schema(tuple(fields), METADATA in table)
        return Memory(schema, len(rows), table)

    def _no_rows(self, batch: Batch) -> tuple[str, dict[str, Typed]]:
        with concerning(batch.file):
            columns = known_fields.typed(batch.read(range(0)).leaves, batch.known)
            columns.pop(mapping.METADATA_COLUMN, None)
            return batch.file, self._as_chosen(columns, 0)

    def _as_chosen(self, columns: dict[str, Typed], rows: int) -> dict[str, Typed]:
        """The columns that the call names as ragged or as classes, made so."""
        changed = {}
        for name, (leaf, known, own_mask) in columns.items():
            with concerning(f"column {name!r}"):
                if is_among(leaf.path, self.choices.ragged) and not leaf.levels:
                    if own_mask:
                        raise SchemaError(
                            "ragged names it, but it is dense with a mask", "leave it out"
                        )
                    leaf = leaf.with_ragged_rows(rows)
                    known = known and replace(known, mask=None, time_axis=None)
                if is_among(leaf.path, self.choices.classes) and leaf.classes is None:
                    self._classes[name].has_order = False
                    leaf, known = leaf.as_classes(), known and replace(known, pad_bytes=None)
            changed[name] = Typed(leaf, known, own_mask)
        return changed

    def _field(self, name: str, column: Typed, rows: int) -> tuple[FieldSchema, Any, Any]:
        (leaf, known, own_mask), choices = column, self.choices
        field = known or FieldSchema(name, "feature", *leaf.column)
        field = replace(
            field,
            role="label" if is_among(leaf.path, choices.labels) else field.role,
            pad_bytes=pad_bytes(field.pad_value, leaf.dtype),
            **leaf.column._asdict(),
        )
        if leaf.classes is not None:
            leaf, field = self._classes[name].recoded(leaf, field)
        mask = known_fields.mask(Typed(leaf, known, own_mask), rows)
        field = replace(field, mask=None if mask is None else column_of(mask))
        return field, ragged.nest(leaf.levels, leaf.items(rows)), mask


def _metadata(encoded: Leaf | None, columns: dict[str, list[Any]], rows: int) -> ragged.Ragged:
    """`encoded` is the column in which a set's own metadata travels."""
    items: list[Any] = [None] * rows
    if encoded:
        stored = encoded.decoded().tolist()  # A null has become empty bytes.
        items = [None if item == b"" else mapping.decode_metadata(item) for item in stored]
    for name, values in columns.items():
        with concerning(f"column {name!r}"):
            if not all(
                isinstance(item, dict | None) and name not in (item or ()) for item in items
            ):
                raise SchemaError("the table's own metadata has no place for it", "leave it out")
            values = [messagepack.to_plain(_without_arrays(value)) for value in values]
        items = [(item or {}) | {name: value} for item, value in zip(items, values, strict=True)]
    return messagepack.encode_items(items)


def _without_arrays(value: Any) -> Any:
    """pandas holds a list as an array. Times stay what they are, and are refused."""
    if is_masked_value(value):
        return None
    if isinstance(value, np.ndarray) and value.ndim:
        return list(map(_without_arrays, value))
    return {k: _without_arrays(v) for k, v in value.items()} if isinstance(value, dict) else value
