"""Rebuilding the feeds, `batches` and Keras datasets that release 1.1 pickled.

Such a pickle names the classes below, and holds their attributes. They collect those and make an
`Engine` of them, so that today's classes need not know the old names.
"""

from typing import Any, NamedTuple

from mds.compat import blocks
from mds.core.dtypes import Ints
from mds.dataset import feed
from mds.dataset.sets import in_memory
from mds.loader import iterators, shapes
from mds.loader.engine import Engine
from mds.loader.planning import WINDOW_BYTES, EngineOptions, Shuffle
from mds.loader.reading import BatchReader
from mds.loader.state import Description
from mds.loader.tracker import Tracker
from mds.ops.row_records import digest_of_integers
from mds.sampling.plans import mixture
from mds.sampling.plans.plan import Plan, PoolAssignment, Position, Ranking, SequentialPlan
from mds.sampling.plans.pools import PooledPlan
from mds.sampling.plans.source_orders import BalancedOrder, SourceOrder
from mds.sources.base import Source
from mds.sources.compare import schema_digest


class OldObject:
    """Only holds attributes, which tell what kind of object it was."""


Feed = feed.Feed
Reader = Shapes = DamageWatch = Mixture = Cursor = Epoch = OldObject
InOrder = Pooled = Laps = BlockLaps = BalancedLaps = batches = OldObject
# These were tuples, and today's have the same entries in the same order.
Place, Deal = Position, PoolAssignment
Ingredient, WindowShuffle = mixture.WeightedSource, blocks.WindowShuffle


class Buckets(NamedTuple):
    lengths: Ints
    pool_batches: int


class Bookmark:
    def engine(self, old_reader: Any, ranking: Ranking | None) -> Engine:
        """A feed and its loaders share one."""
        if "_engine" not in vars(self):
            reader = _reader(old_reader)
            self._engine = Engine(_tracker(self, reader), reader, ranking)
        return self._engine


class Schedule:
    def engine(self: Any, source: Source, pad: bool, position: int) -> Engine:
        """One that has loaded the state which this schedule had at that position."""
        lengths, pool = self.buckets or (None, None)
        shuffle: Shuffle = "blocks" if self.windows else self.seed is not None
        options = EngineOptions(
            self.batch_size, shuffle, self.seed or 0, self.last, pad, lengths, WINDOW_BYTES
        )
        engine = Engine.of({"": source}, options, (self.rank, self.world_size))
        kept = ("length", "batch_size", "last", "seed", "rank", "world_size")
        state = {name: getattr(self, name) for name in kept} | {
            "version": 1,
            "shuffle": shuffle,
            "window": self.windows and list(self.windows),
            "bucket_by": None if lengths is None else digest_of_integers(lengths),
            "pool": pool,
            "schema": schema_digest(source.schema),
            "position": position,
        }
        engine.tracker.restore(state, strict=True)
        return engine


class Batches(iterators.Batches[Any]):
    def __setstate__(self, old: dict[str, Any]) -> None:
        source, pad, _, cursor = old["_read"].args
        engine = cursor.schedule.engine(source, pad, cursor.position)
        become(self, iterators.Batches(engine, cursor._settings["epochs"], False, in_memory))


class Fed:
    """The epochs of a Keras dataset of a feed."""

    def engine(self: Any, reader: Any) -> Any:
        return self._bookmark.engine(reader, (self._rank, self._world_size))


class Scheduled:
    """The epochs of a Keras dataset of a set."""

    def engine(self: Any, reader: Any) -> Any:
        position = self._number * (len(self._epoch.edges) - 1)
        return self._schedule.engine(reader.source, True, position)


def become(old: object, new: object) -> None:
    """The unpickler has already handed `old` out, so that very object must turn into `new`."""
    old.__class__, old.__dict__ = type(new), vars(new)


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
        return blocks.BlockOrder(old.length, old.key, old.windows)
    if hasattr(old, "_members"):
        return BalancedOrder(old.length, old.key, old._sizes, old._members)
    return SourceOrder(old.length, old.key)
