"""Rebuilding a `Feed` that release 1.1 pickled.

Such a pickle names the classes below, and holds their attributes. They only collect those, so that
today's classes need not know the old names.
"""

from typing import Any

from mds.dataset import feed
from mds.loader import shapes
from mds.loader.engine import Engine
from mds.loader.reading import BatchReader
from mds.loader.state import Description
from mds.loader.tracker import Tracker
from mds.sampling.plans import mixture, source_orders
from mds.sampling.plans.plan import Plan, PoolAssignment, Position, SequentialPlan
from mds.sampling.plans.pools import PooledPlan
from mds.sampling.plans.source_orders import BalancedOrder, BlockOrder, SourceOrder


class _OldObject:
    """Only holds attributes, which tell what kind of object it was."""


Bookmark = Reader = Shapes = DamageWatch = Mixture = _OldObject
InOrder = Pooled = Laps = BlockLaps = BalancedLaps = _OldObject
# These were tuples, and today's have the same entries in the same order.
Place, Deal = Position, PoolAssignment
Ingredient, WindowShuffle = mixture.WeightedSource, source_orders.WindowShuffle


class _OldFeed:
    def __setstate__(self, old: dict[str, Any]) -> None:
        reader = _reader(old["_reader"])
        engine = Engine(_tracker(old["_bookmark"], reader), reader, old["_ranking"])
        # The unpickler has already handed this very object out, so it must become the feed.
        self.__class__ = feed.Feed  # type: ignore[assignment]
        vars(self).update(vars(feed.feed_of(engine)))


Feed = _OldFeed


def _reader(old: Any) -> BatchReader:
    return BatchReader(
        old.source,
        shapes.Shapes(old.shapes.crop, old.shapes.pad, old.shapes.multiple),
        feed.Transform(old.transform) if old.transform else None,
        old.seed,
        old.crops_at_random,
        old.fills,
        old.masks_damage,
    )


def _tracker(old: Any, reader: BatchReader) -> Tracker:
    mixed = [each._replace(order=_order(each.order)) for each in old._mixture.ingredients]
    return Tracker(
        _plan(old._plan),
        mixture.Mixture(mixed, old._mixture.origin, old._mixture.since),
        Description(old._settings, old._sources, {}, reader.source.schema, version=1),
        old.position,
        next_start=old._next_start or Position(old._begun + 1),
        loaded=old.loaded,
        is_delegated=old.is_lent,
    )


def _plan(old: Any) -> Plan:
    if hasattr(old, "batch_size"):
        return SequentialPlan(old.last, old.batch_size)
    return PooledPlan(
        old.last, old.capacities, old.lengths, old.seed, old.most_rows, keeps_order=False
    )


def _order(old: Any) -> SourceOrder:
    if hasattr(old, "windows"):
        return BlockOrder(old.length, old.key, old.windows)
    if hasattr(old, "_members"):
        return BalancedOrder(old.length, old.key, old._sizes, old._members)
    return SourceOrder(old.length, old.key)
