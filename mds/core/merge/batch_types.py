"""One type for a column whose type was inferred for each batch, or each file, on its own.

A batch alone may not show the type: it may be all nulls or empty lists, or have whole numbers where
a later one has fractions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mds.core.dtypes import FLOAT64, DType, common_dtype, family
from mds.core.schema import Column


class BatchType(NamedTuple):
    """What one batch shows of a column's type."""

    column: Column
    has_classes: bool
    is_untyped: bool
    """Whether it holds nothing but nulls or empty lists, so that its dtype is only a guess."""

    def adopts(self, other: "BatchType") -> bool:
        """Whether it has no type of its own, and its lists fit into the other's."""
        return self.is_untyped and self.column.depth <= other.column.depth

    def is_like(self, other: "BatchType") -> bool:
        """Whether a cast is all that it takes to give both one dtype."""
        return _outline(self) == _outline(other)


def _outline(found: BatchType) -> object:
    return family(found.column.dtype), found.has_classes, found.column.depth


def unite(types: Sequence[BatchType]) -> tuple[int, DType]:
    """The position of the type that the others follow, and the dtype for all that are like it.

    That is the first with a type of its own. A type that neither adopts it nor is like it is a
    conflict, which the caller reports.
    """
    typed = [each for each in types if not each.is_untyped]
    if not typed:  # An empty list is float64 only by default, so any other dtype says more.
        best = max(types, key=lambda each: (each.column.depth, each.column.dtype != FLOAT64))
        return types.index(best), best.column.dtype
    dtypes = {each.column.dtype for each in typed if each.is_like(typed[0])}
    return types.index(typed[0]), common_dtype(dtypes)
