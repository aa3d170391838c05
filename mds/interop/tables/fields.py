"""From a batch's leaves to fields: nulls become masks, and distinct values classes."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.core import messagepack, ragged
from mds.core.dtypes import cast_exactly
from mds.core.errors import CorruptFileError, SchemaError, concerning
from mds.core.field import check_steps, column_of
from mds.core.schema import METADATA, FieldSchema, Schema
from mds.core.sources.base import Table
from mds.core.sources.memory import Memory
from mds.interop.tables import known_fields
from mds.interop.tables.leaves import Batch, Choices, Leaf, blaming, dotted, is_among


class Converter:
    """Gives each class the same code in every batch."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._codes: dict[str, dict[Any, int]] = {}
        self._unordered: set[str] = set()

    def convert(self, batch: Batch) -> Memory:
        part = blaming(lambda rows: self._part(batch, rows), batch.length, batch.place, batch.file)
        part.name = batch.file
        return part

    def with_sorted_classes(self, schema: Schema) -> Schema:
        """Classes that had no order of their own get one that does not depend on the rows'."""
        fields = (
            replace(field, classes=tuple(sorted(field.classes or ())))
            if field.name in self._unordered
            else field
            for field in schema.fields
        )
        return replace(schema, fields=tuple(fields))

    def _part(self, batch: Batch, rows: range) -> Memory:
        found, metadata = batch.read(rows)
        self._choices.require_seen()
        for name, count in Counter(dotted(leaf.path) for leaf in found).most_common(1):
            if count > 1:
                raise SchemaError(f"two columns have the name {name!r}", "rename one")
        leaves = {dotted(leaf.path): leaf for leaf in found}
        matching = known_fields.matching(batch.known, leaves)
        known = {f.name: f for f in matching if self._keeps_its_type(leaves[f.name], f)}
        masks = {
            name: leaves.pop(name + mapping.MASK_SUFFIX)
            for name, field in known.items()
            if field.mask and not mapping.masks_by_nulls(field)
        }
        fields, table = [], Table()
        encoded = leaves.pop(mapping.METADATA_COLUMN, None)
        if encoded or metadata:
            table[METADATA] = _metadata(encoded, metadata, len(rows))
        for name, leaf in leaves.items():
            with concerning(f"column {name!r}"):
                field, values, mask = self._field(leaf, len(rows), known.get(name), masks.get(name))
            fields.append(field)
            table |= {field.values_key: values} | ({} if mask is None else {field.mask_key: mask})
        fields.sort(key=lambda field: field.role)
        schema = Schema(tuple(fields), METADATA in table, batch.known.encoded_attrs)
        return Memory(schema, len(rows), table)

    def _field(
        self, leaf: Leaf, rows: int, known: FieldSchema | None, mask_leaf: Leaf | None
    ) -> tuple[FieldSchema, Any, Any]:
        name, choices = dotted(leaf.path), self._choices
        if known:
            leaf = known_fields.restored(leaf, known)
        if is_among(leaf.path, choices.ragged) and not leaf.levels:
            leaf = leaf.with_ragged_rows(rows)
        if is_among(leaf.path, choices.classes) and leaf.classes is None:
            leaf = leaf.as_classes()
            self._unordered.add(name)
        field = known or FieldSchema(name, "feature", *leaf.column)
        if leaf.classes is not None:
            leaf = self._recoded(leaf, field)
        values, mask = ragged.nest(leaf.levels, leaf.items(rows)), leaf.mask(rows)
        if known:
            mask = known_fields.mask(known, rows, mask, mask_leaf)
        if isinstance(mask, ragged.Ragged):
            check_steps(values, mask)
        role = "label" if is_among(leaf.path, choices.labels) else field.role
        field = replace(field, role=role, dtype=leaf.dtype, classes=leaf.classes)
        return replace(field, mask=None if mask is None else column_of(mask)), values, mask

    def _recoded(self, leaf: Leaf, field: FieldSchema) -> Leaf:
        codes = self._codes.setdefault(field.name, {})
        for name in field.classes or ():
            codes.setdefault(name, len(codes))
        new = [codes.setdefault(name, len(codes)) for name in leaf.classes or ()]
        none = -1 if field.classes is None else known_fields.code_under_a_null(field)
        old = leaf.elements
        # Another negative code, such as -100 among Hugging Face's labels, stays as it is.
        elements = np.where(old < -1, old, np.array([*new, none])[old.clip(-1)])
        return replace(
            leaf,
            dtype=field.dtype,
            elements=cast_exactly(elements, field.dtype),
            classes=tuple(codes),
        )

    def _keeps_its_type(self, leaf: Leaf, known: FieldSchema) -> bool:
        becomes_ragged = is_among(leaf.path, self._choices.ragged) and not known.depth
        gains_classes = is_among(leaf.path, self._choices.classes) and known.classes is None
        return not (becomes_ragged or gains_classes)


def _metadata(encoded: Leaf | None, columns: dict[str, list[Any]], rows: int) -> ragged.Ragged:
    """`encoded` is the column in which a set's own metadata travels."""
    items: list[Any] = [None] * rows
    if encoded:
        items = [_decoded(item) for item in encoded.decoded().tolist()]
    for name, values in columns.items():
        with concerning(f"column {name!r}"):
            if not all(
                isinstance(item, dict | None) and name not in (item or ()) for item in items
            ):
                raise SchemaError("the table's own metadata has no place for it", "leave it out")
            values = list(map(messagepack.to_plain, values))
        items = [(item or {}) | {name: value} for item, value in zip(items, values, strict=True)]
    return messagepack.encode_items(items)


def _decoded(item: object) -> Any:
    with suppress(CorruptFileError):
        if isinstance(item, bytes):
            return messagepack.decode(item) if item else None
    raise SchemaError(
        f"column {mapping.METADATA_COLUMN!r} holds {item!r:.60}, which is not MessagePack",
        "rename the column, or encode each item with msgspec.msgpack.encode",
    )
