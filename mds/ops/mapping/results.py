"""What a function returns for each batch, and giving all of it one type.

A batch alone may not show a column's type: it may be all nulls or empty lists, or have whole
numbers where a later one has fractions.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import concerning
from mds.core import foreign, ragged
from mds.core.changes import Cast
from mds.core.dtypes import INT64, DType, dtype_name, of_any_width, to_array
from mds.core.field import Field, assemble, column_of, with_dtype
from mds.core.rows import offsets_of
from mds.core.schema import FieldSchema, Schema
from mds.dataset.methods import Operations
from mds.ops.building import with_fields
from mds.sources.base import Source, Table
from mds.sources.copying import materialize
from mds.sources.memory import Memory, blank_rows, check_unaltered, no_rows
from mds.sources.merging import merged
from mds.sources.rewritten import Rewritten
from mds.sources.streaming import stream

Form: TypeAlias = tuple[tuple[str, str, int, bool], ...]
"""For each field its name, its dtype, its depth, and whether it holds nothing."""

_FLOAT64 = np.dtype(np.float64)
# What Python's numbers are read as. Each gives way to those of a higher rank, if that is exact.
_RANKS: dict[DType, int] = {INT64: 1, np.dtype(np.uint64): 2, _FLOAT64: 3}
# A merge's own advice names arguments that `map` lacks.
_WAY_OUT = (
    "return the same columns, dtypes and attrs for every batch, with rows of unequal length as "
    "lists or mds.Ragged.from_rows(arrays), or padded in mds.Field(..., time_axis=...)"
)


def to_source(result: Any) -> Memory:
    """A copy, since the function may fill the same arrays again."""
    if isinstance(result, Operations):
        source = result._source
    elif isinstance(result, Mapping):
        if plain := _of_plain_numbers(result):
            return plain
        source = _of_columns(result)
    else:
        with concerning(f"a {type(result).__name__}", "return a dict of columns, or a set"):
            source = foreign.from_table(result)._source
    check_unaltered(source)
    return materialize(source)


def _of_plain_numbers(columns: Mapping[Any, Any]) -> Memory | None:
    """The usual result, such as a tokenizer's, without the work of a table. Otherwise None."""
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
        return to_array(column.copy()) if column.ndim and column.dtype.kind in "biuf" else None
    if type(column) is not list:
        return None
    types, levels = set(map(type, column)), []
    if types == {list}:
        levels = [offsets_of(np.fromiter(map(len, column), INT64, len(column)))]
        types = set(map(type, column := list(chain.from_iterable(column))))
    with suppress(OverflowError):
        if types in ({int}, {float}):
            items = np.fromiter(column, INT64 if int in types else _FLOAT64, len(column))
            return ragged.wrap(items, levels[0]) if levels else items
    return None


def _of_columns(columns: Mapping[Any, Any]) -> Source:
    others = {name: each for name, each in columns.items() if not isinstance(each, Field)}
    table = foreign.from_table(others)
    if len(others) == len(columns):
        source: Source = table._source
        return source
    fields = {name: each for name, each in columns.items() if name not in others} | dict(
        table.fields
    )
    names = [*(name for name in columns if name in fields), *fields]
    return with_fields(no_rows(Schema()), {name: fields[name] for name in names})


def numpy_rows(result: Any, part: Source) -> Iterator[tuple[str, DType]]:
    """The fields whose rows a result gave as NumPy's. Only those of Python may be widened."""
    for field in part.schema.fields:
        if not (field.depth or field.shape):
            continue
        column = result.get(field.name) if isinstance(result, Mapping) else None
        first = column[0] if isinstance(column, list | tuple) and column else column
        is_numpy = isinstance(result, Operations) or isinstance(
            first, np.ndarray | ragged.Ragged | Field
        )
        if is_numpy and not _holds_nothing(part, field):
            yield field.name, field.dtype


def form_of(part: Source) -> Form:
    fields = sorted(part.schema.fields, key=lambda field: field.name)
    return tuple(
        (f.name, dtype_name(of_any_width(f.dtype)), f.depth, _holds_nothing(part, f))
        for f in fields
    )


def _holds_nothing(part: Source, field: FieldSchema) -> bool:
    if field.depth and not part.sizes(range(part.length), field.values_key)[field.depth]:
        return True
    if field.mask is None or field.column[:2] != (_FLOAT64, ()) or field.pad_bytes:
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
            with concerning("what fn returned", _WAY_OUT):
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
    ranked: dict[str, list[tuple[tuple[bool, int, int], FieldSchema]]] = {}
    for form, part in dict(zip(forms, filled, strict=True)).items():
        for name, _, depth, is_void in form:
            rank = not is_void, depth, _RANKS.get(part.schema[name].dtype, 0)
            ranked.setdefault(name, []).append((rank, part.schema[name]))
    models = {name: max(found, key=lambda each: each[0])[1] for name, found in ranked.items()}
    return merged([_typed(*each, models) for each in zip(filled, forms, strict=True)], names=names)


def _typed(part: Source, form: Form, models: Mapping[str, FieldSchema]) -> Source:
    for name, _, depth, is_void in form:
        field, model = part.schema[name], models[name]
        if is_void and field.column != model.column and depth <= model.depth:
            part = with_fields(part, {name: _nothing_as(part, field, model)})
        elif field.classes is None and 0 < _RANKS.get(field.dtype, 0) < _RANKS.get(model.dtype, 0):
            part = _cast(part, field, model.dtype)
    return part


def _cast(part: Source, field: FieldSchema, dtype: DType) -> Source:
    schema = part.schema.with_fields([with_dtype(field, dtype)])
    return Rewritten(part, schema, {field.values_key: Cast(dtype)})


def _nothing_as(part: Source, field: FieldSchema, model: FieldSchema) -> Field:
    """A field that holds nothing, with its own lists and mask, in the model's type."""
    rows = range(part.length)
    levels, items = ragged.unnest(part.take_decoded(rows, field.values_key))
    blanks = blank_rows(replace(model, depth=model.depth - field.depth), len(items))
    return assemble(
        model, ragged.nest(levels, blanks), field.mask and part.take_decoded(rows, field.mask_key)
    )
