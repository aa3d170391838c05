"""A plan, a position in it, and the reader of its batches."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mds.base.errors import concerning
from mds.base.pickling import picklable
from mds.base.threads import ordered_map
from mds.loader import launchers, planning
from mds.loader.planning import EngineOptions
from mds.loader.prefetch import prefetched
from mds.loader.reading import BatchReader, BatchTask, DamageWatch, tasks_of
from mds.loader.shapes import Shapes
from mds.loader.strips import by_strips
from mds.loader.tracker import Tracker
from mds.sampling.plans.plan import Ranking, RoundGroup
from mds.sources.base import Access, Source
from mds.sources.memory import Memory, read_batch
from mds.sources.merging import merged


@picklable
class Engine:
    """`ranking` is `None` if the user gave none, so that a framework may find it."""

    def __init__(self, tracker: Tracker, reader: BatchReader, ranking: Ranking | None) -> None:
        self.tracker, self.reader, self.ranking = tracker, reader, ranking
        self.damage_watch = DamageWatch()

    @classmethod
    def of(
        cls, sources: Mapping[str, Source], options: EngineOptions, ranking: Ranking | None
    ) -> "Engine":
        """An engine before its first batch. A lone set has the name `""`."""
        whole = _merged(sources, options)
        shapes = Shapes.of(whole, options.crop, options.pad, options.pad_multiple)
        reader = BatchReader(
            whole,
            shapes,
            options.transform,
            options.seed,
            crops_at_random=bool(options.shuffle),
            fills=options.last == "fill",
            masks_damage=options.on_damage == "mask",
        )
        return cls(planning.tracker(sources, whole, shapes, options), reader, ranking)

    def checked_ranking(self, found: Ranking | None = None) -> Ranking:
        """The ranking that was given, else the one that a framework has `found`."""
        if not (ranking := self.ranking or found):
            launchers.require_alone()
        return ranking or (0, 1)

    def read(
        self, wrap: Callable[[Memory], Any], groups: Iterator[RoundGroup], rank: int
    ) -> Iterator[Any]:
        """One rank's batches. Each is what the transform returns or, without one, what `wrap` does.

        In a forked child they end early, because the child lacks the thread that reads ahead.
        """
        reader = self.reader
        if reader.transform or not reader.is_plain:
            return self._read_tasks(wrap, tasks_of(groups, range(rank, rank + 1)))
        source, pad = reader.source, reader.shapes.pads
        rows = (group.batch(number, rank) for group in groups for number in range(group.rounds))
        if source.access == Access.MEMORY:
            return (wrap(read_batch(source, each, pad)) for each in rows)
        return map(wrap, prefetched(source, rows, pad))

    def _read_tasks(
        self, wrap: Callable[[Memory], Any], tasks: Iterator[BatchTask]
    ) -> Iterator[Any]:
        reader, process = self.reader, os.getpid()
        threads = int(reader.source.access != Access.MEMORY)
        for key, batch, damage in ordered_map(
            lambda task: (task.key, *reader.read(task)), tasks, threads, patience=0
        ):
            self.damage_watch.note(damage)
            yield reader.transformed(batch, key) if reader.transform else wrap(batch)
            if os.getpid() != process:
                return


def _merged(sources: Mapping[str, Source], options: EngineOptions) -> Source:
    """The source that batches are read from."""
    parts = list(sources.values())
    if options.shuffle == "blocks" and options.balance is None:  # Balanced rows come from anywhere.
        parts = [by_strips(each, planning.windows(each, options.window_bytes)) for each in parts]
    if len(parts) == 1:
        return parts[0]
    with concerning("data"):
        return merged(parts, drop_attrs=True, names=[repr(name) for name in sources])
