"""The rows of each part of a split, and the pairs of sets for cross-validation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter
from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_index
from mds.ops.columns import row_values
from mds.ops.distinct import first_rows
from mds.sampling import splits
from mds.sources.base import Source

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


def split_rows(
    source: Source, counts: list[int], seed: int | None, stratify: Any, group: Any, meter: Meter
) -> list[Rows]:
    strata = _strata(source, stratify, meter)
    if strata is not None and (is_null := strata < 0).any():
        # Seeded splits are frozen, and they order this stratum by its first row, as any other.
        strata[is_null] = is_null.argmax()
    return splits.split(counts, seed, _codes(strata), _codes(_groups(source, group, meter)))


def test_rows(
    source: Source, count: int, seed: int, stratify: Any, group: Any, meter: Meter
) -> list[Rows]:
    if count > source.length:
        raise SchemaError(
            f"k={count} folds need more than {source.length} examples", "ask for fewer"
        )
    strata, groups = _strata(source, stratify, meter), _groups(source, group, meter)
    each, more = divmod(source.length, count)
    counts = [each + (fold < more) for fold in range(count)]
    return splits.split(counts, seed, _codes(strata), _codes(groups))


def _strata(source: Source, stratify: Any, meter: Meter) -> Ints | None:
    """For each row, the first of its stratum. Rows with no value are one stratum, and have -1."""
    if stratify is None:
        return None
    with concerning("stratify"):
        column = row_values(source, stratify, meter)
        return np.where(column.has_value(range(source.length)), first_rows(column, meter), -1)


def _groups(source: Source, group: Any, meter: Meter) -> Ints | None:
    """For each row, the first of its group. A row with no value is a group of its own."""
    if group is None:
        return None
    with concerning("group"):
        return first_rows(row_values(source, group, meter), meter)


def _codes(values: Ints | None) -> Ints | None:
    return None if values is None else np.unique(values, return_inverse=True)[1]
