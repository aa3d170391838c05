"""Dividing rows into parts: plainly, by stratum, by group, or by both."""

import math
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np

from mds.core.display import counted
from mds.core.dtypes import Array, Ints
from mds.core.errors import SchemaError, warn
from mds.core.rows import Rows, offsets_of
from mds.sampling import orders
from mds.sampling.groups import parts_of_groups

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
        table = np.array([counts])
        if strata is not None:
            order = order[np.argsort(strata[order], kind="stable")]
            table = _apportion(np.bincount(strata), table[0], random)
        parts = np.empty(length, np.int64)
        parts[order] = np.repeat(np.tile(np.arange(len(counts)), len(table)), table.ravel())
    ends = np.bincount(parts, minlength=len(counts)).cumsum()
    return list(np.split(np.argsort(parts, kind="stable"), ends[:-1]))


def to_counts(sizes: Any, length: int) -> list[int]:
    """Counts as they are, or fractions rounded by largest remainder."""
    is_list = isinstance(sizes, Iterable) and not isinstance(sizes, bytes | Mapping | Set)
    is_list = is_list and getattr(sizes, "ndim", 1) > 0
    given = list(sizes) if is_list else []
    if not given or not all(map(_is_size, given)):
        raise SchemaError(
            "sizes must list a count or a fraction for each part, such as [0.8, 0.2], "
            f"found {sizes!r:.60}"
        )
    if all(isinstance(size, int | np.integer) for size in given):
        counts = [int(size) for size in given]
        if sum(counts) != length:
            raise SchemaError(
                f"the counts add up to {sum(counts)}, but the set has {length} examples",
                "make them cover it, or give fractions such as [0.8, 0.2]",
            )
        return counts
    # Read 0.1 as exactly a tenth, so that its binary error does not decide which part rounds up.
    fractions = [Fraction(float(size)).limit_denominator(10**9) for size in given]
    total = sum(fractions)
    if abs(float(total) - 1) > 1e-6:
        raise SchemaError(f"the fractions add up to {float(total):g}", "make them add up to 1")
    quotas = [fraction * length / total for fraction in fractions]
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


def _apportion(strata: Ints, counts: Ints, random: "np.random.RandomState") -> Ints:
    """`[stratum, part]` sizes with these sums, each its exact share rounded up or down."""
    table, remainders = np.divmod(np.outer(strata, counts), counts.sum())
    # Round up each stratum's largest remainders, with ties broken at random.
    claims = remainders + random.random_sample(table.shape)
    up = (-claims).argsort(axis=1).argsort(axis=1) < (strata - table.sum(axis=1))[:, None]
    down = ~up & (remainders > 0)
    # That leaves some parts too large. Move rows from them to parts that are too small, in the
    # strata where the rounding was closest.
    while (excess := (table + up).sum(axis=0) - counts).any():
        path = _path_to_shortfall(up, down, excess)
        links = [(a, b, np.flatnonzero(up[:, a] & down[:, b])) for a, b in pairwise(path)]
        most = min(excess[path[0]], -excess[path[-1]], *(len(able) for _, _, able in links))
        for giver, taker, able in links:
            moved = able[np.argsort(claims[able, giver] - claims[able, taker])[:most]]
            up[moved, giver] = down[moved, taker] = False
            up[moved, taker] = down[moved, giver] = True
    sizes: Ints = table + up
    return sizes


def _path_to_shortfall(up: Array, down: Array, excess: Ints) -> list[int]:
    """Parts from one too large to one too small, of which each can hand a row to the next."""
    paths = [[int(excess.argmax())]]
    seen = np.arange(len(excess)) == paths[0][0]
    for path in paths:  # It grows as we go: a breadth-first search.
        if excess[path[-1]] < 0:
            return path
        reached = down[up[:, path[-1]]].any(axis=0) & ~seen
        seen |= reached
        paths += sorted(
            ([*path, int(p)] for p in np.flatnonzero(reached)), key=lambda p: excess[p[-1]]
        )
    raise AssertionError("a table with whole sums can always be rounded")
