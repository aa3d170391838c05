"""Giving each column one type in all the files of a table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.convert.flat import FlatColumn, encoded, flat_column
from mds.core.dtypes import blanks, cast_exactly
from mds.core.merge.batch_types import BatchType, unite
from mds.tables.batches import type_of
from mds.tables.known_fields import TableColumn


def templates(files: Iterable[tuple[str, Mapping[str, TableColumn]]]) -> dict[str, TableColumn]:
    """For each column of any file, one of no rows in the type that holds all."""
    found = defaultdict[str, list[tuple[str, TableColumn]]](list)
    for file, columns in files:
        for name, column in columns.items():
            found[name].append((file, column))
    return {name: _template(name, each) for name, each in found.items()}


def _template(name: str, found: list[tuple[str, TableColumn]]) -> TableColumn:
    types = [_batch_type(column.flat) for _, column in found]
    position, dtype = unite(types)
    first_file, (first, known, _) = found[position]
    for (file, column), own in zip(found, types, strict=True):
        if own.adopts(types[position]):
            continue
        if not own.is_like(types[position]):
            raise SchemaError(
                f"column {name!r} is {_described(first)} in {first_file}, but "
                f"{_described(column.flat)} in {file}",
                "cast it in one of them, or leave it out",
            )
        known = known or column.known
        if known and column.flat.shape != first.shape:
            known.fill()  # Refuse now what could not be padded.
    return TableColumn(replace(first, dtype=dtype), known)


def _batch_type(flat: FlatColumn) -> BatchType:
    return BatchType(type_of(flat), flat.classes is not None, flat.is_untyped and not flat.shape)


def _described(flat: FlatColumn) -> str:
    return f"{type_of(flat)}{'' if flat.classes is None else ' with classes'}"


def conformed(
    columns: Mapping[str, TableColumn], like: Mapping[str, TableColumn], rows: int
) -> dict[str, TableColumn]:
    """The columns of one file in the types of all. Those that it lacks are null."""
    result = {}
    for name, template in like.items():
        absent = flat_column(template.flat.path, np.zeros(rows), np.zeros(rows, np.bool_))
        flat, known, mask = columns.get(name) or TableColumn(replace(absent, is_untyped=True))
        if _batch_type(flat).adopts(_batch_type(template.flat)):
            flat = _nulls_as(flat, template)
        elif flat.classes is None and flat.dtype != template.flat.dtype:
            with concerning(f"column {name!r}"):
                elements = cast_exactly(flat.decoded(), template.flat.dtype)
            flat = replace(flat, elements=encoded(elements))
        if template.known:  # A file keeps its own mask, and the role is that of the first.
            known = (
                replace(known, role=template.known.role)
                if known
                else replace(template.known, mask=None)
            )
        result[name] = TableColumn(replace(flat, dtype=template.flat.dtype), known, mask)
    return result


def _nulls_as(nulls: FlatColumn, template: TableColumn) -> FlatColumn:
    like, count = template.flat, len(nulls.elements)
    (dtype, shape, depth), absent = type_of(like), np.zeros(count, np.bool_)
    if like.classes is not None:
        pad = np.array(-1)
    else:
        pad = (
            cast_exactly(template.known.fill().reshape(1), dtype)
            if template.known
            else blanks((), dtype)
        )
    deeper = depth - len(nulls.levels)
    items = np.full((0 if deeper else count, *shape), pad, pad.dtype)
    flat = flat_column(like.path, items, None if deeper else absent)
    if dtype.kind in "US":
        flat = replace(flat, elements=items.reshape(-1))
    for level in reversed(range(deeper)):
        flat = flat.under(np.zeros(1 if level else count + 1, np.int64), None if level else absent)
    axes, present = (*nulls.axes, *flat.axes), (*nulls.present[:-1], *flat.present)
    return replace(flat, axes=axes, present=present, classes=None if like.classes is None else ())
