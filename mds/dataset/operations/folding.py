"""The pairs of sets for cross-validation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mds.core.dtypes import Ints
from mds.core.errors import SchemaError, concerning
from mds.core.progress import Meter
from mds.core.rows import Rows, as_index
from mds.core.sources.base import Source
from mds.dataset.operations.columns import row_values
from mds.dataset.operations.distinct import first_rows
from mds.sampling import splits

T = TypeVar("T")


class Folds(Sequence[tuple[T, T]]):
    """Each pair is made when it is asked for, so that a set in memory is not held k times."""

    def __init__(self, tests: list[Rows], select: Callable[[Rows], T]) -> None:
        self._tests, self._select = tests, select

    def __len__(self) -> int:
        return len(self._tests)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[fold] for fold in range(len(self))[index]]
        is_training = np.ones(sum(map(len, self._tests)), np.bool_)
        is_training[as_index(self._tests[index])] = False
        return self._select(np.flatnonzero(is_training)), self._select(self._tests[index])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self)} pairs of a training and a test set>"


def test_rows(
    source: Source, count: int, seed: int, stratify: Any, group: Any, meter: Meter
) -> list[Rows]:
    """Rows with no value are one stratum, but each is a group of its own."""
    if count > source.length:
        raise SchemaError(
            f"k={count} folds need more than {source.length} examples", "ask for fewer"
        )
    strata = groups = None
    if stratify is not None:
        with concerning("stratify"):
            column = row_values(source, stratify, meter)
            strata = _codes(
                np.where(column.has_value(range(source.length)), first_rows(column, meter), -1)
            )
    if group is not None:
        with concerning("group"):
            groups = _codes(first_rows(row_values(source, group, meter), meter))
    each, more = divmod(source.length, count)
    return splits.split([each + (fold < more) for fold in range(count)], seed, strata, groups)


def _codes(values: Ints) -> Ints:
    return np.unique(values, return_inverse=True)[1]
