"""Assigning whole groups of rows to the parts of a split.

Every group has the same chance to land in a part: that part's fraction of the set. Balancing the
parts directly would keep large groups out of small parts. So the groups are first assigned to equal
folds, the folds are laid end to end in a random order, and that line is cut into the parts.
"""

from typing import NamedTuple

import numpy as np

from mds.base.errors import SchemaError
from mds.core.display import counted
from mds.core.dtypes import Array, Ints

_MOST_FOLDS = 100
# Bounds the table of how many rows of each stratum each fold has.
_MOST_CELLS = 1 << 24
# A cut within this fraction of an average group from a fold's edge counts as on the edge.
_CLOSE_IN_GROUPS = 0.1


class _GroupCounts(NamedTuple):
    """Group `g` has `amounts[i]` rows of `kinds[i]`, for each `i` from `edges[g]` to the next edge.

    A kind is what must be balanced: kind 0 counts all rows, and kind `s + 1` those of stratum `s`.
    """

    edges: Ints
    kinds: Ints
    amounts: Ints

    @classmethod
    def of(cls, groups: Ints, strata: Ints | None) -> "_GroupCounts":
        count = 1 if strata is None else int(strata.max()) + 2
        cells = groups if strata is None else np.append(groups * count, groups * count + strata + 1)
        cells, amounts = np.unique(cells, return_counts=True)
        return cls(cells.searchsorted(np.arange(groups.max() + 2) * count), cells % count, amounts)

    @property
    def sizes(self) -> Ints:
        return self.amounts[self.edges[:-1]]

    def rarest(self) -> tuple[Ints, Ints]:
        """For each group: how many groups have its rarest kind, and which kind that is.

        A kind that only one group has cannot be balanced, so it counts as the commonest.
        """
        frequency = np.bincount(self.kinds)
        frequency[frequency == 1] = frequency[0]
        ranks = frequency[self.kinds] * len(frequency) + self.kinds
        fewest, kinds = np.divmod(np.minimum.reduceat(ranks, self.edges[:-1]), len(frequency))
        return fewest, kinds


def parts_of_groups(
    counts: Ints, groups: Ints, strata: Ints | None, random: "np.random.RandomState"
) -> Ints:
    """The part of each group. `counts` has the rows that each part should get."""
    contents, wanted = _GroupCounts.of(groups, strata), np.flatnonzero(counts)
    sizes, (frequency, rarest) = contents.sizes, contents.rarest()
    if len(sizes) < len(wanted):
        raise SchemaError(
            f"{counted(len(sizes), 'group')} cannot fill {len(wanted)} parts",
            "ask for fewer parts, or group by something finer",
        )
    cuts = counts[wanted].cumsum()[:-1] / counts.sum()
    # A stratum with fewer groups than folds could miss a part, so its groups get fewer folds.
    fold_counts = np.minimum(
        frequency, _count_folds(cuts, len(sizes), int(contents.kinds.max()) + 1)
    )
    parts = np.empty(len(sizes), np.int64)
    for count in np.unique(fold_counts).tolist():
        members = np.flatnonzero(fold_counts == count)
        folds = _assign_folds(contents, members, rarest, count, random)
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


def _assign_folds(
    contents: _GroupCounts, members: Ints, rarest: Ints, count: int, random: "np.random.RandomState"
) -> Ints:
    """Give each of these groups to the fold that so far has the fewest rows of its kinds."""
    edges, assigned = contents.edges.tolist(), np.zeros((contents.kinds.max() + 1, count))
    weights = 1 / np.bincount(contents.kinds, contents.amounts)  # A row of a rare kind counts more.
    folds = np.empty(len(members), np.int64)
    # Large groups tend to come first, which leaves small ones to even things out.
    priority = contents.sizes[members] * random.uniform(0.6, 1, len(members))
    for member in np.argsort(-priority, kind="stable").tolist():
        group = members.item(member)
        own = slice(edges[group], edges[group + 1])
        kinds, amounts = contents.kinds[own], contents.amounts[own]
        # Not a matrix product, whose rounding differs between CPUs and would break ties apart.
        crowding = ((amounts * weights[kinds])[:, None] * assigned[kinds]).sum(axis=0)
        alike = assigned[rarest[group]]
        if not alike.all():  # Its rarest kind must reach every fold before it comes twice in one.
            crowding[alike > 0] = np.inf
        folds[member] = fold = crowding.argmin()
        assigned[kinds, fold] += amounts
    return folds


def _middles(folds: Ints, sizes: Ints, rarest: Ints) -> Array:
    """Where in its fold each group lies, from 0 to 1. Strata have the same order in every fold."""
    order, totals = np.lexsort((rarest, folds)), np.bincount(folds, sizes)
    ends = np.empty(len(sizes))
    ends[order] = sizes[order].cumsum()
    middles: Array = (ends - sizes / 2 - (totals.cumsum() - totals)[folds]) / totals[folds]
    return middles


def _fill_empty(parts: Ints, count: int, random: "np.random.RandomState") -> None:
    """Move a random group into each part that has none."""
    members = np.bincount(parts, minlength=count)
    for empty in np.flatnonzero(members == 0):
        moved = random.choice(np.flatnonzero(members[parts] > 1))
        members[parts[moved]] -= 1
        parts[moved], members[empty] = empty, 1
