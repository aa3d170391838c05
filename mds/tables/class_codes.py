"""The classes of a table's columns, which are known only when all rows have been read.

Until then a field has codes but no names, so that a batch costs no more for the classes before it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.core.convert.leaves import Leaf
from mds.core.dtypes import Ints, cast_exactly
from mds.core.field import pad_bytes
from mds.core.schema import FieldSchema
from mds.tables.known_fields import code_under_a_null


class ClassCodes:
    """Gives each class of one column the same code in every batch."""

    def __init__(self) -> None:
        self.has_order, self._codes = True, dict[Any, int]()
        self._pad_bytes: bytes | None = None
        # Most batches have the same classes as the one before, so its translation is kept.
        self._known: object = None
        self._own_names: dict[Any, Any] = {}
        self._names: object = None
        self._new_codes: Ints = np.empty(0, np.int64)

    def recoded(self, leaf: Leaf, field: FieldSchema) -> tuple[Leaf, FieldSchema]:
        """`field` has the classes of the set that the table was made from, if any."""
        if field.classes is not self._known:
            self._known, self._names = field.classes, None
            self._own_names = dict(
                zip(mapping.class_names(field), field.classes or (), strict=True)
            )
            self._add(field.classes or ())
        if leaf.classes is not self._names:
            self._names = leaf.classes
            self._new_codes = self._add([self._own_names.get(n, n) for n in leaf.classes or ()])
        old, field = leaf.elements, replace(field, classes=field.classes or ())
        # Another negative code, such as -100 among Hugging Face's labels, stays as it is.
        codes = np.where(old == -1, code_under_a_null(field), old)
        codes[old >= 0] = self._new_codes[old[old >= 0]]
        self._pad_bytes = self._pad_bytes or field.pad_bytes
        pad = field.pad_bytes or (pad_bytes(-1, field.dtype) if field.dtype.kind == "i" else None)
        leaf = replace(leaf, elements=cast_exactly(codes, field.dtype))
        return leaf, replace(field, classes=None, pad_bytes=pad)

    def _add(self, names: Any) -> Ints:
        return np.array(
            [self._codes.setdefault(name, len(self._codes)) for name in names], np.int64
        )

    def named(self, field: FieldSchema) -> FieldSchema:
        return replace(field, classes=tuple(self._codes), pad_bytes=self._pad_bytes)

    def in_order(self, field: FieldSchema) -> FieldSchema:
        """Classes with no order of their own get one that does not depend on the rows'."""
        return field if self.has_order else replace(field, classes=tuple(sorted(self._codes)))
