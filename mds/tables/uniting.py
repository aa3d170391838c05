"""Giving each column one type in all the files of a table."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.leaves import Leaf, array_leaf, common_dtype, family, zero
from mds.core.dtypes import cast_exactly
from mds.tables.known_fields import Typed


def models(files: Iterable[tuple[str, Mapping[str, Typed]]]) -> dict[str, Typed]:
    """For each column of any file, one of no rows in the type that holds all."""
    found: dict[str, tuple[str, Typed]] = {}
    for file, columns in files:
        for name, column in columns.items():
            first, model = found.setdefault(name, (file, column))
            if _fits_in(model.leaf, column.leaf):
                found[name] = file, column
            elif not _fits_in(column.leaf, model.leaf):
                if _form(model.leaf) != _form(column.leaf):
                    raise SchemaError(
                        f"column {name!r} is {_described(model.leaf)} in {first}, but "
                        f"{_described(column.leaf)} in {file}",
                        "cast it in one of them, or leave it out",
                    )
                found[name] = first, _widened(model, column)
    return {name: model for name, (_, model) in found.items()}


def _fits_in(leaf: Leaf, other: Leaf) -> bool:
    """Nulls, and lists of them, fit any type that is as deep."""
    return leaf.is_untyped and not leaf.column.shape and leaf.column.depth <= other.column.depth


def _form(leaf: Leaf) -> object:
    return family(leaf.dtype), leaf.classes is None, leaf.column.depth


def _described(leaf: Leaf) -> str:
    return f"{leaf.column}{'' if leaf.classes is None else ' with classes'}"


def _widened(model: Typed, column: Typed) -> Typed:
    known, dtype = model.known or column.known, common_dtype({model.leaf.dtype, column.leaf.dtype})
    if known and model.leaf.column.shape != column.leaf.column.shape:
        known.fill()  # Refuse now what could not be padded.
    return Typed(replace(model.leaf, dtype=dtype), known)


def conformed(
    columns: Mapping[str, Typed], like: Mapping[str, Typed], rows: int
) -> dict[str, Typed]:
    """The columns of one file in the types of all. Those that it lacks are null."""
    result = {}
    for name, model in like.items():
        absent = array_leaf(model.leaf.path, np.zeros(rows), np.zeros(rows, np.bool_))
        leaf, known, mask = columns.get(name) or Typed(replace(absent, is_untyped=True))
        if _fits_in(leaf, model.leaf):
            leaf = _nulls_as(leaf, model)
        elif leaf.classes is None and leaf.dtype != model.leaf.dtype:
            with concerning(f"column {name!r}"):
                elements = cast_exactly(leaf.decoded(), model.leaf.dtype)
            leaf = replace(leaf, elements=ragged.to_stored(elements))
        if model.known:  # A file keeps its own mask, and the role is that of the first.
            known = (
                replace(known, role=model.known.role) if known else replace(model.known, mask=None)
            )
        result[name] = Typed(replace(leaf, dtype=model.leaf.dtype), known, mask)
    return result


def _nulls_as(nulls: Leaf, model: Typed) -> Leaf:
    like, count = model.leaf, len(nulls.elements)
    (dtype, shape, depth), absent = like.column, np.zeros(count, np.bool_)
    if like.classes is not None:
        pad = np.array(-1)
    else:
        pad = cast_exactly(model.known.fill().reshape(1), dtype) if model.known else zero(dtype)
    deeper = depth - nulls.column.depth
    items = np.full((0 if deeper else count, *shape), pad, pad.dtype)
    leaf = array_leaf(like.path, items, None if deeper else absent)
    if dtype.kind in "US":
        leaf = replace(leaf, elements=items.reshape(-1))
    for level in reversed(range(deeper)):
        leaf = leaf.under(np.zeros(1 if level else count + 1, np.int64), None if level else absent)
    axes, present = (*nulls.axes, *leaf.axes), (*nulls.present[:-1], *leaf.present)
    return replace(leaf, axes=axes, present=present, classes=None if like.classes is None else ())
