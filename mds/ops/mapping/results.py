"""What the function of `map` returns for each batch, and the merge of all those results."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import concerning
from mds.core import ragged
from mds.core.changes import Cast
from mds.core.convert.libraries import is_set
from mds.core.dtypes import (
    FLOAT64,
    INT64,
    UINT64,
    DType,
    common_dtype,
    dtype_name,
    of_any_width,
    to_storable,
)
from mds.core.field import Field, assemble, column_of, with_dtype
from mds.core.merge.batch_types import BatchType, unite
from mds.core.rows import offsets_of
from mds.core.schema import FieldSchema, Schema
from mds.ops.building import with_fields
from mds.sources.base import Source, Table
from mds.sources.copying import materialize
from mds.sources.memory import Memory, blank_rows, check_unaltered, no_rows
from mds.sources.merging import merged
from mds.sources.rewritten import Rewritten
from mds.sources.side_by_side import SideBySide, origins_in
from mds.sources.streaming import stream
from mds.tables.objects import to_memory

Form: TypeAlias = tuple[tuple[str, str, int, bool], ...]
"""For each field its name, its dtype, its depth, and whether it is all nulls or empty lists."""

# What Python's numbers are read as. Only these are widened: the function chose any other dtype.
_INFERRED = {INT64, UINT64, FLOAT64}
# A merge's own advice names arguments that `map` lacks.
_REMEDY = (
    "return the same columns, dtypes and attrs for every batch, with rows of unequal length as "
    "lists or mds.Ragged.from_rows(arrays), or padded in mds.Field(..., time_axis=...)"
)


def to_source(result: Any) -> Memory:
    """The result as a source. It is a copy, since the function may fill the same arrays again."""
    if is_set(result):
        source = result._source
    elif isinstance(result, Mapping):
        if plain := _of_plain_numbers(result):
            return plain
        source = _of_columns(result)
    else:
        with concerning(f"a {type(result).__name__}", "return a dict of columns, or a set"):
            source = to_memory(result)
    check_unaltered(source)
    return materialize(source)


def _of_plain_numbers(columns: Mapping[Any, Any]) -> Memory | None:
    """A fast path for lists and arrays of numbers, as from a tokenizer. Otherwise None."""
    fields, table = [], Table()
    for name, column in columns.items():
        if not (type(name) is str and name.isidentifier()) or (values := _numbers(column)) is None:
            return None
        fields.append(field := FieldSchema(name, "feature", *column_of(values)))
        table[field.values_key] = values
    lengths = set(map(len, table.values()))
    return Memory(Schema(tuple(fields)), lengths.pop(), table) if len(lengths) == 1 else None


def _numbers(column: Any) -> ragged.Values | None:
    if type(column) is np.ndarray:
        return to_storable(column.copy()) if column.ndim and column.dtype.kind in "biuf" else None
    if type(column) is not list:
        return None
    types, levels = set(map(type, column)), []
    if types == {list}:
        levels = [offsets_of(np.fromiter(map(len, column), INT64, len(column)))]
        types = set(map(type, column := list(chain.from_iterable(column))))
    with suppress(OverflowError):
        if types in ({int}, {float}):
            items = np.fromiter(column, INT64 if int in types else FLOAT64, len(column))
            return ragged.wrap(items, levels[0]) if levels else items
    return None


def _of_columns(columns: Mapping[Any, Any]) -> Source:
    others = {name: each for name, each in columns.items() if not isinstance(each, Field)}
    table = to_memory(others)
    if len(others) == len(columns):
        return table
    fields, arrays = {name: columns[name] for name in columns if name not in others}, table.arrays
    for spec in table.schema.fields:
        fields[spec.name] = assemble(spec, arrays[spec.values_key], arrays.get(spec.mask_key))
    names = [*(name for name in columns if name in fields), *fields]
    return with_fields(no_rows(Schema()), {name: fields[name] for name in names})


def numpy_rows(result: Any, part: Source) -> Iterator[tuple[str, DType]]:
    """The fields whose rows came as NumPy arrays. Unlike lists, those may not turn into floats."""
    for field in part.schema.fields:
        if not (field.depth or field.shape):
            continue
        column = result.get(field.name) if isinstance(result, Mapping) else None
        first = column[0] if isinstance(column, list | tuple) and column else column
        is_numpy = is_set(result) or isinstance(first, np.ndarray | ragged.Ragged | Field)
        if is_numpy and not _is_untyped(part, field):
            yield field.name, field.dtype


def form_of(part: Source) -> Form:
    fields = sorted(part.schema.fields, key=lambda field: field.name)
    return tuple(
        (f.name, dtype_name(of_any_width(f.dtype)), f.depth, _is_untyped(part, f)) for f in fields
    )


def _is_untyped(part: Source, field: FieldSchema) -> bool:
    if field.depth and not part.sizes(range(part.length), field.values_key)[field.depth]:
        return True
    if field.mask is None or field.column[:2] != (FLOAT64, ()) or field.pad_bytes:
        return False  # Nulls alone are read as single floats.
    return not any(ragged.unnest(mask)[1].any() for mask in stream(part, field.mask_key))


class Forms:
    """Refuses the first result that does not merge with those before it."""

    def __init__(self) -> None:
        self._examples: dict[Form, Source] = {}
        self._last: Schema | None = None

    def admit(self, part: Source) -> Form:
        form = form_of(part)
        if part.length and (form not in self._examples or part.schema != self._last):
            names = ["an earlier result"] * len(self._examples) + ["this one"]
            with concerning("what fn returned", _REMEDY):
                united([*self._examples.values(), part], names)
            self._examples.setdefault(form, part)
            self._last = part.schema
        return form


def united(parts: Sequence[Source], names: Sequence[str] | None = None) -> Source:
    """The merge of the results, once each field has the type that all of them show together."""
    filled = [part for part in parts if part.length] or [*parts[:1]] or [no_rows(Schema())]
    names = names and ([n for n, part in zip(names, parts, strict=True) if part.length] or names)
    forms = list(map(form_of, filled))
    if len(set(forms)) == 1:
        return merged(filled, names=names)
    all_names = dict.fromkeys(name for part in filled for name in part.schema)
    filled = [_with_members(*each, all_names) for each in zip(filled, forms, strict=True)]
    forms = list(map(form_of, filled))
    found = defaultdict[str, list[tuple[FieldSchema, BatchType]]](list)
    for form, part in dict(zip(forms, filled, strict=True)).items():
        for field, own in _types(part, form):
            found[field.name].append((field, own))
    templates = {name: _template(each) for name, each in found.items()}
    return merged(
        [_retyped(*each, templates) for each in zip(filled, forms, strict=True)], names=names
    )


def _with_members(part: Source, form: Form, names: Collection[str]) -> Source:
    """Where a batch has only `[]` or None in place of dicts, give it the keys of the others'."""
    untyped = {name for name, _, _, is_untyped in form if is_untyped}
    fields, origins = [], origins_in(part)
    for field in part.schema.fields:
        members = [n for n in names if n.startswith(f"{field.name}.") and n not in part.schema]
        for name in members if members and field.name in untyped else [field.name]:
            fields.append(member := replace(field, name=name))
            origins |= {
                member.values_key: (part, field.values_key),
                member.mask_key: (part, field.mask_key),
            }
    if fields == list(part.schema.fields):
        return part
    return SideBySide(replace(part.schema, fields=tuple(fields)), part.length, origins)


def _types(part: Source, form: Form) -> Iterator[tuple[FieldSchema, BatchType]]:
    for name, _, _, is_untyped in form:
        field = part.schema[name]
        yield field, BatchType(field.column, field.classes is not None, is_untyped)


def _template(found: list[tuple[FieldSchema, BatchType]]) -> tuple[FieldSchema, BatchType]:
    """The field that the results follow. The merge reports any that cannot."""
    position, dtype = unite([own for _, own in found])
    field, chosen = found[position]
    if all(own.is_untyped or _may_widen(each) for each, own in found):
        field = with_dtype(field, dtype)
    return field, chosen


def _may_widen(field: FieldSchema) -> bool:
    return field.classes is None and field.dtype in _INFERRED


def _retyped(
    part: Source, form: Form, templates: Mapping[str, tuple[FieldSchema, BatchType]]
) -> Source:
    for field, own in list(_types(part, form)):
        template, chosen = templates[field.name]
        if own.adopts(chosen) and field.column != template.column:
            part = with_fields(part, {field.name: _nulls_as(part, field, template)})
        elif _may_widen(field) and _may_widen(template) and field.dtype != template.dtype:
            part = _cast(part, field, common_dtype({field.dtype, template.dtype}))
    return part


def _cast(part: Source, field: FieldSchema, dtype: DType) -> Source:
    schema = part.schema.with_fields([with_dtype(field, dtype)])
    return Rewritten(part, schema, {field.values_key: Cast(dtype)})


def _nulls_as(part: Source, field: FieldSchema, template: FieldSchema) -> Field:
    """An untyped field, with its own lists and mask, in the template's type."""
    rows = range(part.length)
    levels, items = ragged.unnest(part.take_decoded(rows, field.values_key))
    blanks = blank_rows(replace(template, depth=template.depth - field.depth), len(items))
    return assemble(
        template,
        ragged.nest(levels, blanks),
        field.mask and part.take_decoded(rows, field.mask_key),
    )
