"""One call of `map`: its batches, where they run, and where their results go."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from mds.core.errors import ArgumentError, concerning, warn
from mds.core.progress import Meter, Progress
from mds.core.rows import Rows, ceil_divide, in_steps, pick
from mds.core.sources.base import Source, to_copy
from mds.core.sources.copying import materialize
from mds.core.sources.memory import Memory, read_batch
from mds.core.sources.merging import merged
from mds.core.sources.selection import excerpt
from mds.dataset.mapping.checkpoint import Checkpoint
from mds.dataset.mapping.results import Forms, to_source, united
from mds.dataset.operations.filtering import naming_rows
from mds.distributed.executors import ExecutorChoice
from mds.distributed.workers import Shipped, results_in_order
from mds.storage.layout.limits import Limits, within_load_limit
from mds.storage.open import Finder
from mds.storage.read.session import Session
from mds.storage.save import Destination


@dataclass(frozen=True)
class Job:
    source: Source
    fn: Callable[[Any], Any]
    to_set: Callable[[Memory], Any]
    batch_size: int
    workers: int
    executor: ExecutorChoice
    progress: Progress | None

    def __post_init__(self) -> None:
        if self.workers and self.executor is not None:
            raise ArgumentError("workers and executor both say where fn runs", "give one")

    def in_memory(self, limits: Limits, resume: bool) -> Memory:
        if resume:
            raise ArgumentError("resume=True goes on with a file", "pass out= too")
        forms, parts = Forms(), []
        with closing(self._results(0)) as results:
            for rows, part in zip(
                self._batches(0), within_load_limit(results, limits), strict=True
            ):
                with naming_rows("map", rows):
                    forms.admit(part)
                parts.append(part)
        return materialize(united(parts))

    def to_file(self, destination: Destination, limits: Limits, resume: bool) -> Source:
        with Checkpoint(destination, self.source, self.batch_size, resume) as checkpoint:
            if done := checkpoint.batches:
                total = ceil_divide(self.source.length, self.batch_size)
                warn(
                    f"{destination.location.name}: reusing {done:,} of {total:,} batches",
                    "if fn has changed since, run without resume",
                )
            with closing(self._results(done)) as results:
                for rows, part in zip(self._batches(done), results, strict=True):
                    with naming_rows("map", rows):
                        checkpoint.add(part)
            checkpoint.finish(destination)
        return merged(Finder(Session(limits)).open(destination.location))

    def _batches(self, first: int) -> Iterator[Rows]:
        return in_steps(range(first * self.batch_size, self.source.length), self.batch_size)

    def _results(self, first: int) -> Generator[Source, None, None]:
        meter = Meter(self.progress, self.source.length)
        meter.advance(first * self.batch_size)
        fn, (base, base_rows) = Shipped((self.fn, self.to_set), "fn"), self.source.as_selection()
        whole = Shipped(base, "the set")
        is_here = not self.workers and self.executor is None
        # A worker that is sent all of a lazy set opens its files once, not for each batch.
        sends_all = is_here or (
            all(leaf.table is None for leaf in base.leaves()) and (self.workers or whole.is_small())
        )

        def task(rows: Rows) -> Callable[[], Source]:
            if sends_all:
                return partial(_apply, fn, whole, pick(base_rows, rows))
            return partial(_apply, fn, excerpt(self.source, rows), range(len(rows)))

        tasks, shipped = map(task, self._batches(first)), [fn, whole] if sends_all else [fn]
        with closing(results_in_order(tasks, self.workers, self.executor, shipped)) as results:
            for rows in self._batches(first):
                with naming_rows("map", rows):
                    part = next(results)
                yield part
                meter.advance(len(rows))


def _apply(fn: Shipped, source: Source | Shipped, rows: Rows) -> Source:
    function, to_set = fn.value
    own: Source = source.value if isinstance(source, Shipped) else source
    result = function(to_set(read_batch(own, to_copy(own, rows), pad=False)))
    with concerning("what fn returned"):
        return to_source(result)
