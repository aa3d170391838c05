"""Batches of like length: draws gather in a pool, which is sorted, cut and dealt out."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import Ints
from mds.core.rows import ceil_divide
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.permutation import hashed, hashed_generator
from mds.sampling.plans.plan import Deal, Place, Stint, filled, rotated
from mds.sampling.plans.quotas import Quotas, batches_in_order, full_batches


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Quotas):
    lengths: Ints
    """For each row, what a pool is sorted by."""
    rotates: bool = False
    """Whether ranks trade places at each step of an unshuffled mix, so that each sees all of it."""

    def in_version_1(self) -> "Pooled":
        return replace(self, keeps_order=False, rotates=False, _totals={})

    def stints(self, mixture: Mixture, world_size: int, place: Place) -> Iterator[Stint]:
        epoch = place.epoch
        quotas = self._uneven_quotas(mixture, world_size, epoch) if self._is_uneven else None
        while place.epoch == epoch and (place.deals or place.offset < mixture.per_epoch):
            if not place.deals or place.deals[-1].world_size != world_size:
                place = self._dealt_anew(mixture, world_size, place, quotas)
            stint = self._stint(mixture, place)
            if stint.steps:
                yield stint
            place = stint.after(stint.steps)

    def _dealt_anew(
        self, mixture: Mixture, world_size: int, place: Place, quotas: Mapping[int, int] | None
    ) -> Place:
        """A new pool; or the open one, topped up for another number of ranks."""
        epoch, offset, start, deals = place
        left, unit = mixture.per_epoch - offset, self._unit(world_size)
        if deals:
            size = -len(self._rows_left(mixture, place)) % unit
            size, quota = left if left < size + unit else size, 0
        else:
            start, size = mixture.counts(epoch, offset), self._pool_size(mixture, world_size, left)
            if quotas is None:
                quota = self._quota(mixture, world_size, size)
            else:
                quota = quotas.get(offset, 0)
        deal = Deal(mixture.counts(epoch, offset + size), world_size, quota, 0)
        return Place(epoch, offset + size, start, (*deals, deal))

    def _rows_left(self, mixture: Mixture, place: Place) -> Ints:
        """The open pool's rows that no step has consumed, found by replaying its deals."""
        rows, counts = np.empty(0, np.int64), place.pool_start
        for number, deal in enumerate(place.deals):
            rows, counts = np.append(rows, mixture.between(counts, deal.counts)), deal.counts
            if deal.done:
                batches = self._batches(rows, deal, (place.epoch, sum(counts), number))
                rows = np.delete(rows, np.concatenate(batches[: deal.done * deal.world_size]))
        return rows

    def _stint(self, mixture: Mixture, place: Place) -> Stint:
        *earlier, deal = place.deals
        rows = self._rows_left(mixture, place._replace(deals=(*earlier, deal._replace(done=0))))
        batches = self._batches(rows, deal, spot := (place.epoch, sum(deal.counts), len(earlier)))
        world_size, steps = deal.world_size, len(batches) // deal.world_size
        if deal.done > steps:
            raise SchemaError(
                f"the loaded state is at step {deal.done} of a pool of {steps}",
                "load what state_dict() returned, unchanged",
            )

        def batch(step: int, rank: int) -> Ints:
            own = rows[batches[(deal.done + step) * world_size + rank]]
            if self.last != "fill":
                return own
            return filled(own, int(self._capacities_of(own).min()) if len(own) else self._unit(1))

        def after(done: int) -> Place:
            if deal.done + done < steps:
                return place._replace(deals=(*earlier, deal._replace(done=deal.done + done)))
            is_last = place.offset >= mixture.per_epoch
            return Place(place.epoch + 1) if is_last else Place(place.epoch, place.offset)

        stint = Stint(
            steps - deal.done, batch, lambda step, rank: (*spot, deal.done + step, rank, 0), after
        )
        if self._rotates(mixture, world_size):
            return rotated(stint, hashed(*spot, np.arange(deal.done, steps)), world_size)
        return stint

    def _rotates(self, mixture: Mixture, world_size: int) -> bool:
        if not (self.rotates and self.seed is None and mixture.is_mix):
            return False
        return self.keeps_order or mixture.favours_ranks(int(np.max(self.capacities)), world_size)

    def _batches(self, rows: Ints, deal: Deal, spot: tuple[int, ...]) -> list[Ints]:
        """Positions in `rows`, for each rank of each step."""
        world_size = deal.world_size
        random = None if self.seed is None else hashed_generator(self.seed, *spot)
        order = np.arange(len(rows)) if random is None else random.permutation(len(rows))
        if self.last == "drop":
            order = order[: len(order) - len(order) % self._unit(world_size)]
        if not self.keeps_order:
            order = order[
                np.lexsort((-self.lengths[rows[order]], self._capacities_of(rows[order])))
            ]
        cut = batches_in_order if self.keeps_order else full_batches
        edges = cut(self._capacities_of(rows[order]))
        count = world_size * max(deal.steps, ceil_divide(len(edges) - 1, world_size))
        batches = [order[a:b] for a, b in pairwise(_split(edges, count))]
        # Only single rows are left to split, and some ranks still lack a batch.
        for number in range(count - len(batches)):
            batches.append(order[:0] if self.last == "fill" else batches[number])
        if self.keeps_order:
            return batches
        table = np.arange(count).reshape(-1, world_size)
        if random is None:
            table = table[
                np.argsort([batches[first].min() for first in table[:, 0]], kind="stable")
            ]
        else:
            table = np.take_along_axis(
                table, random.random_sample(table.shape).argsort(axis=1, kind="stable"), 1
            )
            table = table[random.permutation(len(table))]
        return [batches[number] for number in table.ravel().tolist()]


def _split(edges: list[int], count: int) -> list[int]:
    """The edges of `count` batches, or of as many as there can be, by halving the largest."""
    largest = [(start - stop, start) for start, stop in pairwise(edges)]
    heapq.heapify(largest)
    while len(largest) < count and largest[0][0] < -1:
        size, start = heapq.heappop(largest)
        half = -size // 2
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (size + half, start + half))
    return [*sorted(start for _, start in largest), edges[-1]]
