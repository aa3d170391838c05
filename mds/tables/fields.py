"""From a batch's flat columns to fields: nulls become masks, and distinct values classes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.choices import Choices, NullListsError, is_among, naming
from mds.core.convert.flat import FlatColumn
from mds.core.dtypes import Ints, cast_exactly, family
from mds.core.field import column_of, pad_bytes
from mds.core.merge.attrs import DropAttrs, UnitedAttrs
from mds.core.schema import METADATA, FieldSchema, Schema
from mds.sources.base import Table
from mds.sources.memory import Memory
from mds.tables import known_fields, uniting
from mds.tables.batches import TableBatch, blaming, stored_items, type_of
from mds.tables.casting import cast
from mds.tables.known_fields import TableColumn
from mds.tables.metadata import encoded_items


class ClassCodes:
    """Gives each class of one column the same code in every batch.

    The classes are known only when all rows have been read. Until then a field has codes but no
    names, so that the cost of a batch does not grow with the classes before it.
    """

    def __init__(self) -> None:
        self.has_order, self._codes = True, dict[Any, int]()
        self._pad_bytes: bytes | None = None
        # Most batches have the same classes as the one before, so its translation is kept.
        self._known: object = None
        self._own_names: dict[Any, Any] = {}
        self._names: object = None
        self._new_codes: Ints = np.empty(0, np.int64)

    def recoded(self, flat: FlatColumn, field: FieldSchema) -> tuple[FlatColumn, FieldSchema]:
        """`field` has the classes of the set that the table was made from, if any."""
        if field.classes is not self._known:
            self._known, self._names = field.classes, None
            self._own_names = dict(
                zip(mapping.class_names(field), field.classes or (), strict=True)
            )
            self._add(field.classes or ())
        if flat.classes is not self._names:
            self._names = flat.classes
            names = flat.classes or ()
            self._new_codes = self._add(
                [self._own_names.get(n, n) for n in names] if self._own_names else names
            )
        old, field = flat.elements, replace(field, classes=field.classes or ())
        # Another negative code, such as -100 among Hugging Face's labels, stays as it is.
        codes = np.where(old == -1, known_fields.code_under_a_null(field), old)
        codes[old >= 0] = self._new_codes[old[old >= 0]]
        self._pad_bytes = self._pad_bytes or field.pad_bytes
        pad = field.pad_bytes or (pad_bytes(-1, field.dtype) if field.dtype.kind == "i" else None)
        flat = replace(flat, elements=cast_exactly(codes, field.dtype))
        return flat, replace(field, classes=None, pad_bytes=pad)

    def _add(self, names: Any) -> Ints:
        return np.array(
            [self._codes.setdefault(name, len(self._codes)) for name in names], np.int64
        )

    def named(self, field: FieldSchema) -> FieldSchema:
        return replace(field, classes=tuple(self._codes), pad_bytes=self._pad_bytes)

    def in_order(self, field: FieldSchema) -> FieldSchema:
        """Sort classes that have no order of their own, so that the rows' order has no effect."""
        return field if self.has_order else replace(field, classes=tuple(sorted(self._codes)))


class Converter:
    """Converts the batches of one table, and keeps what they share: types, classes and attrs."""

    def __init__(self, choices: Choices, drop_attrs: DropAttrs = False) -> None:
        self.choices, self._attrs = choices, UnitedAttrs(drop_attrs)
        self._classes = defaultdict[str, ClassCodes](ClassCodes)
        self._templates: dict[str, TableColumn] | None = None
        self._null_axes: dict[str, set[int]] = {}
        self._first_dense: dict[str, tuple[FieldSchema, str]] = {}

    def convert(self, batch: TableBatch) -> Memory:
        if batch.siblings and self._templates is None:
            self._templates = uniting.templates(map(self._no_rows, batch.siblings))
        part = blaming(lambda rows: self._part(batch, rows), batch.length, batch.place, batch.file)
        part.name = batch.file
        if part.length:
            self._require_same_shapes(part.schema, batch.file)
        self._attrs = self._attrs.united_with({batch.known.encoded_attrs: batch.file})
        return part

    def _require_same_shapes(self, schema: Schema, file: str) -> None:
        """The merge would refuse these too, but advise a `time_axis`, which tables do not take."""
        for field in (f for f in schema.fields if not f.depth and f.time_axis is None):
            first, first_file = self._first_dense.setdefault(field.name, (field, file))
            if field.shape != first.shape:
                raise SchemaError(
                    f"column {field.name!r} is {first.column} in {first_file}, but {field.column} "
                    f"in {file}",
                    "if only its first axis differs, name it in ragged=",
                )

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

    def _part(self, batch: TableBatch, rows: range) -> Memory:
        found, metadata = batch.read(rows)
        self.choices.require_seen()
        columns, fields, table = known_fields.matched(found, batch.known), [], Table()
        encoded = columns.pop(mapping.METADATA_COLUMN, None)
        metadata = dict.fromkeys(self.choices.metadata, [None] * len(rows)) | metadata
        if encoded or metadata:
            flat = encoded.flat if encoded else None
            table[METADATA] = encoded_items(flat, metadata, self.choices, len(rows))
        columns = self._as_chosen(columns, len(rows))
        if self._templates is not None:
            columns = uniting.conformed(columns, self._templates, len(rows))
        for name, column in columns.items():
            with naming(column.flat.path):
                field, values, mask = self._field(name, column, len(rows))
            fields.append(field)
            table |= {field.values_key: values} | ({} if mask is None else {field.mask_key: mask})
        fields.sort(key=lambda field: field.role)
        schema = Schema(tuple(fields), METADATA in table)
        return Memory(schema, len(rows), table)

    def _no_rows(self, batch: TableBatch) -> tuple[str, dict[str, TableColumn]]:
        with concerning(batch.file):
            columns = known_fields.matched(batch.read(range(0)).flat, batch.known)
            columns.pop(mapping.METADATA_COLUMN, None)
            return batch.file, self._as_chosen(columns, 0)

    def _as_chosen(self, columns: dict[str, TableColumn], rows: int) -> dict[str, TableColumn]:
        """Apply the arguments `types`, `ragged` and `classes`."""
        changed = {}
        for name, (flat, known, own_mask) in columns.items():
            with naming(flat.path):
                if (dtype := self.choices.dtype_of(flat.path)) is not None:
                    if known and (known.classes or family(known.dtype) != family(dtype)):
                        known = replace(known, classes=None, pad_bytes=None)
                    flat = cast(flat, dtype)
                if is_among(flat.path, self.choices.ragged) and not (
                    flat.levels or flat.is_untyped
                ):
                    if own_mask:
                        raise SchemaError(
                            "it is dense with a mask, so it cannot be made ragged",
                            "leave it out of ragged=",
                        )
                    flat = flat.with_ragged_rows(rows)
                    known = known and replace(known, mask=None, time_axis=None)
                if is_among(flat.path, self.choices.classes) and flat.classes is None:
                    self._classes[name].has_order = False
                    # They are sorted in the end, and are looked up faster if they are so now.
                    flat = flat.as_classes(sort=True)
                    known = known and replace(known, pad_bytes=None)
            changed[name] = TableColumn(flat, known, own_mask)
        return changed

    def _note_nulls(self, name: str, lists: FlatColumn) -> None:
        """The two kinds of null may be in different batches."""
        axes = {axis for axis in (0, 1) if lists.own_nulls(axis) is not None}
        if len(axes := axes | self._null_axes.get(name, set())) > 1:
            raise NullListsError.found()
        self._null_axes[name] = axes

    def _field(self, name: str, column: TableColumn, rows: int) -> tuple[FieldSchema, Any, Any]:
        (flat, known, own_mask), choices = column, self.choices
        field = known or FieldSchema(name, "feature", *type_of(flat))
        field = replace(
            field,
            role="label" if is_among(flat.path, choices.labels) else field.role,
            pad_bytes=pad_bytes(field.pad_value, flat.dtype),
            **type_of(flat)._asdict(),
        )
        if flat.classes is not None:
            flat, field = self._classes[name].recoded(flat, field)
        mask = known_fields.mask(TableColumn(flat, known, own_mask), rows)
        if flat.levels and not own_mask and not is_among(flat.path, choices.ragged):
            self._note_nulls(name, flat)
        field = replace(field, mask=None if mask is None else column_of(mask))
        return field, ragged.nest(flat.levels, stored_items(flat, rows)), mask
