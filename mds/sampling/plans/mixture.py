"""Mixing sources: which gives each draw, so that any run of draws is near their weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.sampling.plans.source_orders import BalancedOrder, SourceOrder

Counts: TypeAlias = tuple[int, ...]
"""For each source, how many draws it has given."""

_MEASURED_ROUNDS, _MEASURED_DRAWS = 1 << 14, 1 << 20


@picklable
class WeightedSource(NamedTuple):
    order: SourceOrder
    first_row: int
    """Where its rows start among those of all sources."""
    weight: int


@picklable
@dataclass(frozen=True, eq=False)
class Mixture:
    """Several sources, drawn from by weight.

    A resume may change the weights. The present ones hold since the epoch and the offset in
    `since`, at which point the sources' counts were `origin`.
    """

    sources: Sequence[WeightedSource]
    origin: Counts
    since: tuple[int, int] = (0, 0)

    @cached
    def per_epoch(self) -> int:
        """The draws of an epoch: as many as all sources have rows."""
        return sum(each.order.length for each in self.sources)

    @property
    def weights(self) -> list[int]:
        return [each.weight for each in self.sources]

    @property
    def draws_each_row_once(self) -> bool:
        """Whether every epoch is a whole pass over every source."""
        return all(
            weight == order.length
            and not isinstance(order, BalancedOrder)
            and not count % max(1, weight)
            for (order, _, weight), count in zip(self.sources, self.counts(0, 0), strict=True)
        )

    @property
    def is_mix(self) -> bool:
        """Whether draws come from several sources or groups in a fixed cycle."""
        return sum(map(bool, self.weights)) > 1 or any(
            each.order.cycle > 1 for each in self.sources
        )

    def favours_ranks(self, batch_size: int, world_size: int) -> bool:
        """Whether ranks that take batches in turn would get unequal shares of sources or groups."""
        if world_size == 1 or not self.is_mix:
            return False
        if any(batch_size % each.order.cycle for each in self.sources):
            return True
        return _favours_ranks(tuple(self.weights), batch_size, world_size)

    def most_draws(self) -> Array:
        """For each row, a bound on how often one epoch draws it."""
        bounds = np.zeros(self.per_epoch)
        shares = _shares(self.weights, self.per_epoch)
        for (order, first, weight), draws in zip(self.sources, shares, strict=True):
            if weight:
                chances = 1 / order.length if (own := order.chances()) is None else own
                bounds[first : first + order.length] = np.ceil(
                    chances * (draws + order.cycle + len(shares))
                )
        return bounds

    def excess(self, costs: Array, deviations: float) -> float:
        """How far runs of adjacent rows can raise the cost of an epoch's draws above the mean."""
        if self.draws_each_row_once:
            return 0
        shares = zip(self.sources, _shares(self.weights, self.per_epoch), strict=True)
        return sum(
            order.excess(costs[first : first + order.length], draws, deviations)
            for (order, first, weight), draws in shares
            if weight
        )

    def _number(self, epoch: int, offset: int) -> int:
        """The number of a draw, counted from `since`."""
        return (epoch - self.since[0]) * self.per_epoch + offset - self.since[1]

    def counts(self, epoch: int, offset: int) -> Counts:
        shares = _shares(self.weights, self._number(epoch, offset))
        return tuple(map(sum, zip(self.origin, shares, strict=True)))

    def rows(self, epoch: int, offset: int, count: int) -> Ints:
        """The rows of `count` draws, numbered through all sources."""
        if len(self.sources) == 1:
            ((order, first_row, _),) = self.sources
            rows = order.rows(self.origin[0] + self._number(epoch, offset), count)
            return first_row + rows if first_row else rows
        counts = self.counts(epoch, offset)
        owners = _owners(self.weights, self._number(epoch, offset), count)
        rows = np.empty(count, np.int64)
        rows[owners.argsort(kind="stable")] = self._by_source(
            counts, self.counts(epoch, offset + count)
        )
        return rows

    def between(self, start: Counts, stop: Counts) -> Ints:
        """The rows drawn from one count to another under any weights, evenly interleaved."""
        if len(self.sources) == 1:
            return self._by_source(start, stop)
        times = [(np.arange(b - a) + 0.5) / max(1, b - a) for a, b in zip(start, stop, strict=True)]
        return self._by_source(start, stop)[np.concatenate(times).argsort(kind="stable")]

    def only_between(self, start: Counts, stop: Counts) -> "Mixture":
        """A mixture whose first draws are those from one count to another, as many as it weighs."""
        spans = [each for each in zip(self.sources, start, stop, strict=True) if each[2] > each[1]]
        sources = [each._replace(weight=b - a) for each, a, b in spans]
        return Mixture(sources, tuple(a for _, a, _ in spans))

    def owners_of(self, rows: Ints) -> Ints:
        """For each row, a number that the rows of one source share."""
        return np.sort([each.first_row for each in self.sources]).searchsorted(rows, "right")

    def _by_source(self, start: Counts, stop: Counts) -> Ints:
        spans = zip(self.sources, start, stop, strict=True)
        rows = [each.first_row + each.order.rows(a, b - a) for each, a, b in spans if b > a]
        return np.concatenate([np.empty(0, np.int64), *rows])


@lru_cache(maxsize=64)
def _favours_ranks(weights: tuple[int, ...], batch_size: int, world_size: int) -> bool:
    """Whether a rank's share of a source is further off than chance would put it.

    Spans of several lengths are tried, as weights such as 1 and 1.001 even out only in the end.
    """
    per_round = batch_size * world_size
    rounds = max(1, min(_MEASURED_ROUNDS, _MEASURED_DRAWS // per_round))
    ranks = np.arange(rounds * per_round) // batch_size % world_size
    cells = _owners(weights, 0, len(ranks)) * world_size + ranks
    while rounds:
        counts = np.bincount(cells[: rounds * per_round], minlength=len(weights) * world_size)
        counts = counts.reshape(-1, world_size)
        fair = counts.mean(axis=1, keepdims=True)
        if (np.abs(counts - fair) > np.maximum(fair / 20, 3 * np.sqrt(fair) + 1)).any():
            return True
        rounds //= 4
    return False


def _halved(weights: Sequence[int], draws: int) -> tuple[int, int, int]:
    """Cut the sources in two. Returns where, the first half's draws, and a rounding remainder."""
    middle, total = len(weights) // 2, max(1, sum(weights))
    return middle, *divmod(draws * sum(weights[:middle]) + total // 2, total)


def _shares(weights: Sequence[int], draws: int) -> list[int]:
    """How many of the first `draws` draws each source gives."""
    if len(weights) == 1:
        return [draws]
    middle, first, _ = _halved(weights, draws)
    return _shares(weights[:middle], first) + _shares(weights[middle:], draws - first)


def _owners(weights: Sequence[int], start: int, count: int) -> Ints:
    """The source of each of `count` draws, from draw `start` on."""
    owners = np.zeros(count, np.int64)
    if len(weights) > 1 and count:
        middle, first, remainder = _halved(weights, start)
        draws = np.arange(count + 1, dtype=np.int64)
        firsts = (remainder + draws * sum(weights[:middle])) // sum(weights)
        is_first, taken = np.diff(firsts) > 0, int(firsts[-1])
        owners[is_first] = _owners(weights[:middle], first, taken)
        owners[~is_first] = middle + _owners(weights[middle:], start - first, count - taken)
    return owners
