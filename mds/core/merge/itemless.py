"""Merging ragged fields whose rows are all empty, so that their type is only a guess."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from mds.base.errors import SchemaError
from mds.core.dtypes import BOOL
from mds.core.merge.schema import resolve
from mds.core.schema import FieldSchema, Schema

HasItems: TypeAlias = Callable[[Schema, str], bool]
"""Whether any input with this schema has an item in this field."""


def resolve_leniently(inputs: Mapping[Schema, str], has_items: HasItems, **options: Any) -> Schema:
    """As `resolve`, but a ragged field with no items takes the type that other inputs give it.

    Counting items reads data, so that is done only if the inputs do not agree.
    """
    with suppress(SchemaError):
        return resolve(inputs, **options)
    names: dict[Schema, str] = {}
    for old, new in _retyped(inputs, has_items).items():
        names.setdefault(new, inputs[old])
    return resolve(names, **options)


def _retyped(schemas: Iterable[Schema], has_items: HasItems) -> dict[Schema, Schema]:
    """For each schema, a copy whose itemless fields have the type of the first with items."""
    fields = {schema: dict(schema.by_role[None]) for schema in schemas}
    for name in dict.fromkeys(field.name for schema in fields for field in schema.ragged_fields):
        ragged = [schema for schema in fields if name in schema and schema[name].depth]
        if len({(schema[name].column, schema[name].mask) for schema in ragged}) > 1:
            itemless = [schema for schema in ragged if not has_items(schema, name)]
            model = next((schema for schema in ragged if schema not in itemless), ragged[0])
            for schema in itemless:
                fields[schema][name] = typed_as(schema[name], model[name])
    return {schema: replace(schema, fields=tuple(own.values())) for schema, own in fields.items()}


def typed_as(field: FieldSchema, model: FieldSchema) -> FieldSchema:
    """An itemless field with the dtypes and item shape of `model`."""
    if field.mask and field.mask.depth == field.depth:  # Then the mask has no items either.
        mask_dtype = model.mask.dtype if model.mask else BOOL
        field = replace(field, mask=field.mask._replace(dtype=mask_dtype))
    if field.dtype != model.dtype:
        field = replace(field, dtype=model.dtype, pad_bytes=model.pad_bytes, classes=model.classes)
    return replace(field, shape=model.shape)
