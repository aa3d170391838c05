"""How many rows each stratum gives to each part of a split."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mds.base.errors import LimitError
from mds.core.dtypes import Array, Ints

# Each pair of a stratum and a part takes 10 bytes. None can be skipped, since each draws a random
# number, and a seed must keep giving the same split.
_MOST_PAIRS, _PAIRS_AT_ONCE = 1 << 28, 1 << 18


def apportioned(strata: Ints, counts: Ints, random: "np.random.RandomState") -> Iterator[Ints]:
    """A `[stratum, part]` table of row counts, a few strata at a time.

    Its rows add up to `strata` and its columns to `counts`. Each entry is the exact proportional
    count, rounded up or down.
    """
    shape, step = (len(strata), len(counts)), max(1, _PAIRS_AT_ONCE // len(counts))
    if len(strata) * len(counts) > _MOST_PAIRS:
        raise LimitError(
            f"stratify: {len(strata):,} values times {len(counts):,} parts is past the limit of "
            f"{_MOST_PAIRS:,}",
            "stratify by a column with fewer values, or split into a few parts and split those",
        )
    priority, up, down = np.empty(shape), np.empty(shape, np.bool_), np.empty(shape, np.bool_)
    slices, excess = [slice(at, at + step) for at in range(0, len(strata), step)], -counts
    for some in slices:
        table, remainders = np.divmod(np.outer(strata[some], counts), counts.sum())
        # Round up each stratum's largest remainders, with ties broken at random.
        priority[some] = remainders + random.random_sample(table.shape)
        ranks = (-priority[some]).argsort(axis=1, kind="stable").argsort(axis=1)
        up[some] = ranks < (strata[some] - table.sum(axis=1))[:, None]
        down[some] = ~up[some] & (remainders > 0)
        excess += (table + up[some]).sum(axis=0)
    # That leaves some parts too large. Move rows from them to parts that are too small, in the
    # strata where the rounding was closest.
    while excess.any():
        path = _path_to_shortfall(up, down, excess)
        links = [(a, b, np.flatnonzero(up[:, a] & down[:, b])) for a, b in pairwise(path)]
        most = min(excess[path[0]], -excess[path[-1]], *(len(able) for _, _, able in links))
        for giver, taker, able in links:
            moved = able[
                np.argsort(priority[able, giver] - priority[able, taker], kind="stable")[:most]
            ]
            up[moved, giver] = down[moved, taker] = False
            up[moved, taker] = down[moved, giver] = True
        excess[[path[0], path[-1]]] += -most, most
    return (np.outer(strata[some], counts) // counts.sum() + up[some] for some in slices)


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
