"""The rows of each part of a split, and the pairs of sets for cross-validation."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mds.base.errors import ArgumentError, SchemaError, concerning, warn
from mds.base.progress import Meter, Progress
from mds.core.display import counted
from mds.core.dtypes import Ints, without_bfloat16
from mds.core.rows import Rows, as_index
from mds.ops.columns import column_meter, row_values
from mds.ops.distinct import first_rows
from mds.ops.views.overlaps import require_no_shared_step
from mds.sampling import splits
from mds.sampling.orders import to_seed
from mds.sampling.stable import stable_parts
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


class SplitRule(NamedTuple):
    """The options that `split` and `folds` share."""

    seed: int | None
    stratify: Any
    group: Any
    stable_by: Any
    shuffle: bool = True

    @property
    def is_grouped(self) -> bool:
        return self.group is not None or self.stable_by is not None


def split_rows(
    source: Source, sizes: Any, rule: SplitRule, progress: Progress | None
) -> list[Rows]:
    if rule.stable_by is not None:
        parts = _stable_rows(source, splits.to_fractions(sizes, "stable_by"), rule, progress)
    else:
        counts = splits.to_counts(sizes, source.length)
        strata, groups = _strata_and_groups(source, rule, progress)
        if strata is not None and (is_null := strata < 0).any():
            # Unlike folds, splits have always numbered this stratum by its first row, as any other.
            # A seed must keep giving the same parts.
            strata[is_null] = is_null.argmax()
        seed = to_seed(rule.seed) if rule.shuffle else None
        parts = splits.split(counts, seed, _codes(strata), _codes(groups))
    require_no_shared_step(source, parts, rule.is_grouped)
    return parts


def fold_rows(source: Source, k: int, rule: SplitRule, progress: Progress | None) -> list[Rows]:
    """The test rows of each fold."""
    if k > source.length:
        raise SchemaError(f"k={k} folds need more than {source.length} examples", "ask for fewer")
    if rule.stable_by is not None:
        tests = _stable_rows(source, [Fraction(1, k)] * k, rule, progress)
    else:
        strata, groups = _strata_and_groups(source, rule, progress)
        each, more = divmod(source.length, k)
        counts = [each + (fold < more) for fold in range(k)]
        tests = splits.split(counts, to_seed(rule.seed), _codes(strata), _codes(groups))
    require_no_shared_step(source, tests, rule.is_grouped)
    return tests


def _stable_rows(
    source: Source, fractions: list[Fraction], rule: SplitRule, progress: Progress | None
) -> list[Rows]:
    is_given = {
        "stratify": rule.stratify is not None,
        "group": rule.group is not None,
        "shuffle=False": not rule.shuffle,
        "seed=None": rule.seed is None,
    }
    for option in filter(is_given.get, is_given):
        raise ArgumentError(
            f"with {option}, a row's part would depend on more than its value in stable_by",
            "leave one out; stable_by already keeps rows of one value together",
        )
    with concerning("stable_by"), column_meter(source, progress, rule.stable_by) as meter:
        column = row_values(source, rule.stable_by, meter).complete(
            "it could change sides when it gets one, so fill it in, or leave it out with filter"
        )
        firsts, inverse = np.unique(first_rows(column, meter), return_inverse=True)
        values = without_bfloat16(column.read(firsts)[0].reshape(-1))
        found = stable_parts(values, fractions, rule.seed or 0)
    parts = splits.rows_of_parts(found[inverse], len(fractions))
    if empty := [part for part, rows in enumerate(parts) if fractions[part] and not len(rows)]:
        warn(
            f"part {empty[0]} is empty, as none of the {counted(len(firsts), 'value')} of "
            "stable_by falls to it; try another seed, before you rest on this split"
        )
    return parts


def _strata_and_groups(
    source: Source, rule: SplitRule, progress: Progress | None
) -> tuple[Ints | None, Ints | None]:
    given = (column for column in (rule.stratify, rule.group) if column is not None)
    with column_meter(source, progress, *given) as meter:
        return _strata(source, rule.stratify, meter), _groups(source, rule.group, meter)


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
