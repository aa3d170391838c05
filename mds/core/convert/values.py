"""Python values as leaves. A column's type is found from all its rows before any is converted."""

from __future__ import annotations

import copy
from collections import defaultdict
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from mds.base.errors import LimitError, SchemaError, concerning
from mds.core.convert.choices import Choices, Path, dotted, is_among
from mds.core.convert.leaves import UINT64, Leaf, array_leaf, common_dtype, family, zero
from mds.core.convert.plain_values import DTYPES, elements, normalized
from mds.core.dtypes import (
    Array,
    DType,
    cast_exactly,
    of_any_width,
    refuse_integers_beside_floats,
)
from mds.core.messagepack import checked_text
from mds.core.rows import offsets_of
from mds.core.schema import Column
from mds.tables.batches import Columns

# Keys that are data, such as ids, would each become a column as long as the table.
MOST_COLUMNS = 10_000
_DEEPEST = 16
_FORMS = {list: "lists", dict: "dicts", np.ndarray: "NumPy arrays"}


class ValueType:
    """The type of one column, or of a part of one, as far as its values have been observed."""

    def __init__(self, path: Path, choices: Choices, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise LimitError(f"values nest deeper than {_DEEPEST} levels", "flatten them")
        self._path, self._choices, self._depth = path, choices, depth
        self._form: type | None = None if path else dict
        """`list`, `dict`, `ndarray`, or `object` for single values."""
        self._inner: ValueType | None = None
        """If the values are lists, the type of their entries."""
        self._members: dict[str, ValueType] = {}
        self._shape: tuple[int, ...] | None = None
        self._dtypes: set[DType] = set()
        self._empties: set[Column] = set()
        """The types of a ragged column's empty rows."""
        self._is_ragged = is_among(path, choices.ragged)
        self._is_metadata = bool(path) and dotted(path) in choices.metadata

    def observing(self, values: list[Any], rows: range) -> ValueType:
        """A copy that has also seen these rows."""
        after = copy.deepcopy(self)
        after._observe(values[rows.start : rows.stop])
        return after

    def _observe(self, values: list[Any]) -> None:
        if self._is_metadata:
            return
        with concerning(f"column {dotted(self._path)!r}"):
            values, types = normalized(values)
            found = values
            if NoneType in types or self._is_ragged:
                found = [value for value in values if value is not None and self._counts(value)]
            self._observe_own(found, set(map(type, found)) if found is not values else types)
        if self._form is list:
            self._inner = self._inner or ValueType(self._path, self._choices, self._depth + 1)
            self._inner._observe(list(chain.from_iterable(found)))
        elif self._form is dict:
            self._observe_members(found)

    def _counts(self, value: Any) -> bool:
        """Whether the value has a say in the column's type.

        An empty row of a ragged column has none. Its type is noted, in case all rows are empty.
        """
        if not (self._is_ragged and type(value) in (list, np.ndarray)) or len(value):
            return True
        if isinstance(value, np.ndarray):
            self._empties.add(Column(of_any_width(value.dtype), value.shape[1:]))
        self._empties = self._empties or {Column(np.dtype(float), ())}
        return False

    def _observe_own(self, values: list[Any], types: set[type]) -> None:
        forms = {each if each in _FORMS else object for each in types} | {self._form} - {None}
        if len(forms) > 1:
            raise _mixed(_FORMS.get(form, "single values") for form in forms)  # type: ignore[arg-type]
        self._form = forms.pop() if forms else None
        if self._form is np.ndarray:
            self._observe_shapes({array.shape[self._is_ragged :] for array in values})
            self._dtypes |= {of_any_width(array.dtype) for array in values}
            refuse_integers_beside_floats(self._dtypes)
        elif self._form is object:
            self._dtypes |= {DTYPES[each] for each in types & DTYPES.keys()}
            if types - DTYPES.keys():
                self._dtypes |= {value.dtype for value in values if isinstance(value, np.generic)}
            integers = values if len(types) == 1 else filter(_is_int, values)
            if int in types and max(integers) >= 2**63:
                self._dtypes.add(UINT64)
        if self._empties and self._form in (dict, object):
            raise _mixed([_FORMS[list], _FORMS.get(self._form, "single values")])
        if len(families := set(map(family, self._dtypes))) > 1:
            raise _mixed(families)

    def _observe_shapes(self, shapes: set[tuple[int, ...]]) -> None:
        if len(shapes := shapes if self._shape is None else shapes | {self._shape}) > 1:
            raise SchemaError(
                f"its arrays have {'items of ' * self._is_ragged}the shapes {sorted(shapes)[:3]}",
                "they may differ on their first axis only, if the column is named in ragged= or "
                "given as mds.Ragged.from_rows(arrays)",
            )
        self._shape = shapes.pop() if shapes else None

    def _observe_members(self, values: list[dict[Any, Any]]) -> None:
        by_key = defaultdict(list)
        for value in values:
            for key, member in value.items():
                by_key[key].append(member)
        for key, members in by_key.items():
            if self.reads(key):
                self.member(key)._observe(members)
            if len(self._choices.seen) > MOST_COLUMNS:
                raise LimitError(
                    f"{dotted((*self._path, key))!r:.60} makes over {MOST_COLUMNS:,} columns",
                    "if a dict's keys are data, put it in the metadata or leave it out",
                )

    def reads(self, key: object) -> bool:
        if not isinstance(key, str):
            raise SchemaError(f"the key {key!r:.40} is not text", "convert it with str()")
        return self._choices.reads((*self._path, checked_text(key)))

    def member(self, key: str) -> ValueType:
        if key not in self._members:
            self._members[key] = ValueType((*self._path, key), self._choices, self._depth + 1)
        return self._members[key]

    def add(self, columns: Columns, values: list[Any]) -> None:
        """Convert values that have been observed."""
        name = dotted(self._path)
        if self._is_metadata:
            columns.metadata[name] = values
            return
        values, types = normalized(values)
        present = (
            np.array([value is not None for value in values], bool) if NoneType in types else None
        )
        if self._form is dict:
            for key, member in self._members.items():
                member.add(columns, [value.get(key) if value else None for value in values])
        elif self._inner:
            lists = [() if value is None else value for value in values]
            self._inner.add(inner := Columns([], {}), list(chain.from_iterable(lists)))
            for part in inner.metadata:
                raise SchemaError(
                    f"{part!r} is in a list, so it cannot be metadata", f"name {name!r}"
                )
            offsets = offsets_of(list(map(len, lists)))
            columns.leaves.extend(leaf.under(offsets, present) for leaf in inner.leaves)
        else:
            with concerning(f"column {name!r}"):
                columns.leaves.append(self._leaf(values, present))

    def _leaf(self, values: list[Any], present: Array | None) -> Leaf:
        dtype, shape = common_dtype(self._dtypes), self._shape or ()
        if self._form is None and self._empties:
            dtype, shape, _ = max(
                self._empties, key=lambda each: (len(each.shape), each.dtype != float, str(each))
            )
        elif self._form is not np.ndarray:
            return Leaf(self._path, dtype, elements(values, dtype), (present,))
        blank = np.full((0, *shape) if self._is_ragged else shape, zero(dtype), dtype)
        arrays = [cast_exactly(v, dtype) if v is not None and len(v) else blank for v in values]
        if not self._is_ragged:
            return array_leaf(self._path, np.stack([blank, *arrays])[1:], present)
        items = array_leaf(self._path, np.concatenate([blank, *arrays]))
        return items.under(offsets_of(list(map(len, arrays))), present)


def _is_int(value: object) -> bool:
    return type(value) is int


def _mixed(kinds: Any) -> SchemaError:
    return SchemaError(
        f"it holds both {' and '.join(sorted(kinds))}",
        "convert them to one type, or put the column in the metadata",
    )
