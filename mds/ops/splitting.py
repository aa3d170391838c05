"""The rows of each part of a split, and the pairs of sets for cross-validation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_index
from mds.ops.columns import row_values
from mds.ops.distinct import first_rows
from mds.ops.reading import column_meter
from mds.sampling import splits
from mds.sampling.orders import to_seed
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
    source: Source,
    sizes: Any,
    shuffle: bool,
    seed: int | None,
    stratify: Any,
    group: Any,
    progress: Progress | None,
) -> list[Rows]:
    counts = splits.to_counts(sizes, source.length)
    strata, groups = _strata_and_groups(source, stratify, group, progress)
    if strata is not None and (is_null := strata < 0).any():
        # Unlike folds, splits have always numbered this stratum by its first row, as any other.
        # A seed must keep giving the same parts.
        strata[is_null] = is_null.argmax()
    return splits.split(counts, to_seed(seed) if shuffle else None, _codes(strata), _codes(groups))


def fold_rows(
    source: Source, k: int, seed: int | None, stratify: Any, group: Any, progress: Progress | None
) -> list[Rows]:
    """The test rows of each fold."""
    if k > source.length:
        raise SchemaError(f"k={k} folds need more than {source.length} examples", "ask for fewer")
    strata, groups = _strata_and_groups(source, stratify, group, progress)
    each, more = divmod(source.length, k)
    counts = [each + (fold < more) for fold in range(k)]
    return splits.split(counts, to_seed(seed), _codes(strata), _codes(groups))


def _strata_and_groups(
    source: Source, stratify: Any, group: Any, progress: Progress | None
) -> tuple[Ints | None, Ints | None]:
    given = (column for column in (stratify, group) if column is not None)
    with column_meter(source, progress, *given) as meter:
        return _strata(source, stratify, meter), _groups(source, group, meter)


def _strata(source: Source, stratify: Any, meter: Meter) -> Ints | None:
    """For each row, the first row of its stratum. Rows with no value are one stratum, -1."""
    if stratify is None:
        return None
    with concerning("stratify"):
        column = row_values(source, stratify, meter)
        return np.where(column.has_value(range(source.length)), first_rows(column, meter), -1)


def _groups(source: Source, group: Any, meter: Meter) -> Ints | None:
    """For each row, the first row of its group. A row with no value is a group of its own."""
    if group is None:
        return None
    with concerning("group"):
        return first_rows(row_values(source, group, meter), meter)


def _codes(values: Ints | None) -> Ints | None:
    return None if values is None else np.unique(values, return_inverse=True)[1]
