"""Giving whole groups of rows to the parts of a split, each with its part's share as its chance.

Dealing groups straight to the parts would keep large groups out of small parts. So they are dealt
to equal folds, the folds are laid end to end in a random order, and that line is cut.
"""

from typing import NamedTuple

import numpy as np

from mds.base.errors import SchemaError
from mds.core.display import counted
from mds.core.dtypes import Array, Ints

_MOST_FOLDS = 100
# Bounds the table of how many rows of each stratum each fold has.
_MOST_CELLS = 1 << 24
# A cut that misses a fold's edge by this much of a mean group is as good as on it.
_CLOSE_IN_GROUPS = 0.1


class _Holdings(NamedTuple):
    """Group `g` has `amounts[i]` rows of `kinds[i]`, for each `i` from `edges[g]` to the next edge.

    Every row is of kind 0, and also of the kind that is its stratum plus 1.
    """

    edges: Ints
    kinds: Ints
    amounts: Ints

    @classmethod
    def of(cls, groups: Ints, strata: Ints | None) -> "_Holdings":
        count = 1 if strata is None else int(strata.max()) + 2
        cells = groups if strata is None else np.append(groups * count, groups * count + strata + 1)
        cells, amounts = np.unique(cells, return_counts=True)
        return cls(cells.searchsorted(np.arange(groups.max() + 2) * count), cells % count, amounts)

    @property
    def sizes(self) -> Ints:
        return self.amounts[self.edges[:-1]]

    def rarest(self) -> tuple[Ints, Ints]:
        """For each group: of its kinds that others share, the fewest holders, and that kind."""
        holders = np.bincount(self.kinds)
        holders[holders == 1] = holders[0]
        ranks = holders[self.kinds] * len(holders) + self.kinds
        fewest, kinds = np.divmod(np.minimum.reduceat(ranks, self.edges[:-1]), len(holders))
        return fewest, kinds


def parts_of_groups(
    counts: Ints, groups: Ints, strata: Ints | None, random: "np.random.RandomState"
) -> Ints:
    holdings, wanted = _Holdings.of(groups, strata), np.flatnonzero(counts)
    sizes, (holders, rarest) = holdings.sizes, holdings.rarest()
    if len(sizes) < len(wanted):
        raise SchemaError(
            f"{counted(len(sizes), 'group')} cannot fill {len(wanted)} parts",
            "ask for fewer parts, or group by something finer",
        )
    cuts = counts[wanted].cumsum()[:-1] / counts.sum()
    # A stratum with fewer groups than folds could miss a part, so its groups get fewer folds.
    fold_counts = np.minimum(holders, _count_folds(cuts, len(sizes), int(holdings.kinds.max()) + 1))
    parts = np.empty(len(sizes), np.int64)
    for count in np.unique(fold_counts).tolist():
        members = np.flatnonzero(fold_counts == count)
        folds = _deal(holdings, members, rarest, count, random)
        # From a random start, so that every group's position is uniform over the whole line.
        within = (_middles(folds, sizes[members], rarest[members]) + random.random_sample()) % 1
        edges = _on_edges(cuts * count, counts.sum() / count)
        parts[members] = edges.searchsorted(random.permutation(count)[folds] + within, "right")
    _fill_empty(parts, len(wanted), random)
    return wanted[parts]


def _on_edges(cuts: Array, fold_rows: float) -> Array:
    """Move to the edge between two folds each cut that misses it only by the rounding of counts."""
    edges = cuts.round()
    return np.where(np.abs(cuts - edges) * fold_rows < 1, edges, cuts)


def _count_folds(cuts: Array, groups: int, strata: int) -> int:
    """The fewest folds that have an edge close to each cut. Few folds are easier to balance."""
    # Folds of one group each are as unequal as the groups. Tenths are worth it, being so common.
    most = min(_MOST_FOLDS, _MOST_CELLS // strata, max(groups // 2, min(groups, 10)))
    options = np.arange(len(cuts) + 1, max(len(cuts) + 1, most) + 1)[:, None]
    misses = np.abs((cuts * options).round() / options - cuts).max(axis=1, initial=0)
    return int(options[np.maximum(misses, _CLOSE_IN_GROUPS / groups).argmin(), 0])


def _deal(
    holdings: _Holdings, members: Ints, rarest: Ints, count: int, random: "np.random.RandomState"
) -> Ints:
    """Give each of these groups to the fold that has the fewest of the rows that it holds."""
    edges, dealt = holdings.edges.tolist(), np.zeros((holdings.kinds.max() + 1, count))
    weights = 1 / np.bincount(holdings.kinds, holdings.amounts)  # A row of a rare kind counts more.
    folds = np.empty(len(members), np.int64)
    # Large groups tend to come first, which leaves small ones to even things out.
    claims = holdings.sizes[members] * random.uniform(0.6, 1, len(members))
    for member in np.argsort(-claims, kind="stable").tolist():
        group = members.item(member)
        own = slice(edges[group], edges[group + 1])
        kinds, amounts = holdings.kinds[own], holdings.amounts[own]
        # Not a matrix product, whose rounding differs between CPUs and would break ties apart.
        crowding = ((amounts * weights[kinds])[:, None] * dealt[kinds]).sum(axis=0)
        alike = dealt[rarest[group]]
        if not alike.all():  # Its rarest kind must reach every fold before it comes twice in one.
            crowding[alike > 0] = np.inf
        folds[member] = fold = crowding.argmin()
        dealt[kinds, fold] += amounts
    return folds


def _middles(folds: Ints, sizes: Ints, rarest: Ints) -> Array:
    """Where in its fold each group lies, from 0 to 1. Strata have the same order in every fold."""
    order, totals = np.lexsort((rarest, folds)), np.bincount(folds, sizes)
    ends = np.empty(len(sizes))
    ends[order] = sizes[order].cumsum()
    middles: Array = (ends - sizes / 2 - (totals.cumsum() - totals)[folds]) / totals[folds]
    return middles


def _fill_empty(parts: Ints, count: int, random: "np.random.RandomState") -> None:
    members = np.bincount(parts, minlength=count)
    for empty in np.flatnonzero(members == 0):
        moved = random.choice(np.flatnonzero(members[parts] > 1))
        members[parts[moved]] -= 1
        parts[moved], members[empty] = empty, 1
