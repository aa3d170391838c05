"""A plan, a position in it, and the reader of its batches."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mds.base.errors import concerning
from mds.base.pickling import picklable
from mds.base.threads import ordered_map
from mds.loader import launchers, planning
from mds.loader.numbering import with_row_numbers
from mds.loader.planning import EngineOptions
from mds.loader.prefetch import prefetched
from mds.loader.reading import BatchReader, BatchTask, DamageWatch
from mds.loader.shapes import Shapes
from mds.loader.tracker import Tracker
from mds.sampling.plans.plan import Ranking, RoundGroup
from mds.sampling.plans.windows import WindowPlan
from mds.sources.base import Access, Source
from mds.sources.memory import Memory
from mds.sources.merging import as_one_input, merged
from mds.storage.io.cache.cache import Cache, temporary_cache

# Workers are at most a window apart, and the edges of strips add to each.
_CACHED_WINDOWS = 4


@picklable
class Engine:
    """`ranking` is `None` if the user gave none, so that a framework may find it."""

    def __init__(self, tracker: Tracker, reader: BatchReader, ranking: Ranking | None) -> None:
        self.tracker, self.reader, self.ranking = tracker, reader, ranking
        self.damage_watch = DamageWatch()
        self._worker_caches: dict[int, Cache] = {}

    @classmethod
    def of(
        cls, sources: Mapping[str, Source], options: EngineOptions, ranking: Ranking | None
    ) -> "Engine":
        """An engine before its first batch. A lone set has the name `""`."""
        whole = _merged(sources)
        shapes = Shapes.of(whole, options.crop, options.pad, options.pad_multiple)
        tracker = planning.tracker(sources, whole, shapes, options)
        is_remote_by_blocks = whole.access == Access.NETWORK and isinstance(
            tracker.plan, WindowPlan
        )
        reader = BatchReader(
            with_row_numbers(whole, sources) if options.with_rows else whole,
            shapes,
            options.transform,
            options.seed,
            crops_at_random=bool(options.shuffle),
            fills=options.last == "fill",
            masks_damage=options.on_damage == "mask",
            window_bytes=options.window_bytes * is_remote_by_blocks,
        )
        return cls(tracker, reader, ranking)

    def for_workers(self, task: BatchTask) -> BatchTask:
        """A rank's workers all read each of its windows, so they fetch it through one cache."""
        if not self.reader.window_bytes:
            return task
        if (process := os.getpid()) not in self._worker_caches:
            cache = temporary_cache(self, _CACHED_WINDOWS * self.reader.window_bytes)
            self._worker_caches[process] = cache
        return task._replace(worker_cache=self._worker_caches[process])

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
        reader, source = self.reader, self.reader.source
        tasks = reader.tasks(groups, range(rank, rank + 1))
        if reader.transform or not reader.is_plain:
            return self._read_tasks(wrap, tasks)
        if source.access != Access.MEMORY:
            return map(wrap, prefetched(reader, tasks))
        rows = (group.batch(number, rank) for group in groups for number in range(group.rounds))
        return (wrap(reader.shapes.plain_batch(source, each)) for each in rows)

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


def _merged(sources: Mapping[str, Source]) -> Source:
    if len(parts := list(sources.values())) == 1:
        return parts[0]
    with concerning("data"):
        names = [repr(name) for name in sources]
        return merged(list(map(as_one_input, parts)), drop_attrs=True, names=names)
