"""Dividing rows into parts: plainly, by stratum, by group, or by both."""

import math
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, warn
from mds.core.display import counted
from mds.core.dtypes import Ints
from mds.core.rows import Rows, offsets_of
from mds.sampling import orders
from mds.sampling.groups import parts_of_groups
from mds.sampling.strata import apportioned

_NUMBERS = (int, float, Fraction, np.integer, np.floating)


def split(
    counts: list[int], seed: int | None, strata: Ints | None = None, groups: Ints | None = None
) -> list[Rows]:
    """The rows of each part, in rising order. Without a seed, earlier rows go to earlier parts.

    `strata` and `groups` give each row a code, from 0 and without gaps.
    """
    length = sum(counts)
    if not length or (seed is None and strata is None and groups is None):
        return [range(*ends) for ends in pairwise(offsets_of(counts).tolist())]
    random = orders.generator(seed or 0)
    if groups is not None:
        parts = parts_of_groups(np.array(counts), groups, strata, random)[groups]
    else:
        order = np.arange(length) if seed is None else random.permutation(length)
        tables: Iterable[Ints] = [np.array([counts])]
        if strata is not None:
            order = order[np.argsort(strata[order], kind="stable")]
            tables = apportioned(np.bincount(strata), np.array(counts), random)
        parts = np.empty(length, np.int64)
        parts[order] = np.concatenate(
            [np.repeat(np.tile(np.arange(len(counts)), len(each)), each.ravel()) for each in tables]
        )
    return rows_of_parts(parts, len(counts))


def rows_of_parts(parts: Ints, count: int) -> list[Rows]:
    ends = np.bincount(parts, minlength=count).cumsum()
    return list(np.split(np.argsort(parts, kind="stable"), ends[:-1]))


def _listed(sizes: Any) -> list[Any]:
    is_list = isinstance(sizes, Iterable) and not isinstance(sizes, bytes | Mapping | Set)
    is_list = is_list and getattr(sizes, "ndim", 1) > 0
    given = list(sizes) if is_list else []
    if not given or not all(map(_is_size, given)):
        raise SchemaError(
            "sizes must list a count or a fraction for each part, such as [0.8, 0.2], "
            f"found {sizes!r:.60}"
        )
    return given


def _are_counts(given: list[Any]) -> bool:
    return all(isinstance(size, int | np.integer) for size in given)


def to_fractions(sizes: Any, user: str) -> list[Fraction]:
    """Fractions that add up to exactly 1. `user` names what cannot take counts."""
    if _are_counts(given := _listed(sizes)):
        raise SchemaError(
            f"sizes has counts, which {user} cannot keep", "give fractions, such as [0.8, 0.2]"
        )
    # Read 0.1 as exactly a tenth, so that its binary error does not decide which part rounds up.
    fractions = [Fraction(float(size)).limit_denominator(10**9) for size in given]
    total = sum(fractions)
    if abs(float(total) - 1) > 1e-6:
        raise SchemaError(f"the fractions add up to {float(total):g}", "make them add up to 1")
    return [fraction / total for fraction in fractions]


def to_counts(sizes: Any, length: int) -> list[int]:
    """Counts as they are, or fractions rounded by largest remainder."""
    if _are_counts(given := _listed(sizes)):
        counts = [int(size) for size in given]
        if sum(counts) != length:
            raise SchemaError(
                f"the counts add up to {sum(counts)}, but the set has {length} examples",
                "make them cover it, or give fractions such as [0.8, 0.2]",
            )
        return counts
    fractions = to_fractions(given, "split")
    quotas = [fraction * length for fraction in fractions]
    counts = [int(quota) for quota in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda part: counts[part] - quotas[part])
    for part in by_remainder[: length - sum(counts)]:
        counts[part] += 1
    if empty := [part for part, count in enumerate(counts) if fractions[part] and not count]:
        warn(
            f"part {empty[0]} of the split is empty, as {given[empty[0]]} of "
            f"{counted(length, 'example')} rounds to none; give it a larger share, or give counts"
        )
    return counts


def _is_size(size: Any) -> bool:
    return isinstance(size, _NUMBERS) and not isinstance(size, bool) and bool(0 <= size < math.inf)
