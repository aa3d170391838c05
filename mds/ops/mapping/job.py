"""One call of `map`: its batches, where they run, and where their results go."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mds.base.errors import ArgumentError, concerning
from mds.base.progress import Meter, Progress
from mds.core.dtypes import DType, refuse_integers_beside_floats
from mds.core.rows import pick
from mds.core.schema import Schema
from mds.distributed.shipping import Shipped
from mds.distributed.workers import ExecutorChoice, results_in_order
from mds.ops.mapping import Resume
from mds.ops.mapping.checkpoint import Checkpoint
from mds.ops.mapping.results import Forms, united
from mds.ops.mapping.task import Outcome, run_batches
from mds.ops.selecting import naming_rows
from mds.sources.base import Access, Source
from mds.sources.checkouts import all_of
from mds.sources.copying import materialize
from mds.sources.memory import Memory, no_rows, read
from mds.sources.merging import merged
from mds.sources.selection import excerpt
from mds.sources.streaming import total_bytes
from mds.storage.layout.limits import Limits, check_gathered
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext
from mds.storage.save import Destination, check_replaceable

# A task holds about this long a run of batches, since each trip to a worker costs a millisecond.
_TASK_SECONDS = 0.2
# A kill loses the running tasks, so a task is never more than this fraction of the finished work.
_TASK_FRACTION = 1 / 8


@dataclass(frozen=True)
class MapJob:
    source: Source
    fn: Callable[[Any], Any]
    to_set: Callable[[Memory], Any]
    batch_size: int
    workers: int
    executor: ExecutorChoice
    progress: Progress | None
    _numpy_rows: dict[str, set[DType]] = field(default_factory=dict, init=False)
    """For each field, the dtypes of the NumPy rows that `fn` has returned so far."""

    def __post_init__(self) -> None:
        if self.workers and self.executor is not None:
            raise ArgumentError("workers and executor both say where fn runs", "give one")

    @property
    def _is_local(self) -> bool:
        return not self.workers and self.executor is None

    def in_memory(self, limits: Limits, resume: Resume) -> Memory:
        if resume:
            raise ArgumentError("resume=True continues writing a file", "pass out= too")
        forms, parts, size = Forms(), [], 0

        def keep(part: Source, batches: int) -> None:
            nonlocal size
            check_gathered(limits, size := size + total_bytes(part))
            forms.admit(part)
            parts.append(part)

        self._run_rest(0, keep)
        whole = materialize(united(parts))
        checkouts = all_of([self.source.checkouts, whole.checkouts])
        return Memory(whole.schema, whole.length, whole.table, checkouts)

    def to_file(self, destination: Destination, limits: Limits, resume: Resume) -> Source:
        check_replaceable(self.source, destination.location)
        _try_out(destination)
        with Checkpoint(destination, self.source, self.batch_size, bool(resume)) as checkpoint:
            if resume != "force":
                checkpoint.check_results(self._results_of)
            self._run_rest(checkpoint.batches, checkpoint.add)
            checkpoint.finish(destination)
        context = ReadContext(limits, self.source.checkouts)
        return merged(Finder(context).open(destination.location))

    def _results_of(self, batches: range) -> list[Source]:
        size, parts = self.batch_size, list[Source]()
        rows = range(self.source.length)[batches.start * size : batches.stop * size]
        self._run(rows, lambda part, _: parts.append(part), Meter())
        return parts

    def _run_rest(self, skipped: int, keep: Callable[[Source, int], None]) -> None:
        rows = range(self.source.length)[skipped * self.batch_size :]
        meter = Meter(self.progress, self.source.length)
        meter.advance(self.source.length - len(rows))
        self._run(rows, keep, meter)

    def _run(self, rows: range, keep: Callable[[Source, int], None], meter: Meter) -> None:
        """Hand each result to `keep`, in order, with how many input batches it covers."""
        size = self.batch_size
        sizer = _TaskSizer(rows, size, is_fixed=self._is_local)
        with closing(self._outcomes(sizer)) as outcomes:
            while rows:
                with naming_rows("map", rows[:size]):
                    results, seconds, failure = next(outcomes)
                for part, batches, numpy_rows in results:
                    with naming_rows("map", rows[:size]):
                        self._check_dtypes(numpy_rows)
                        keep(part, batches)
                    meter.advance(len(rows[: batches * size]))
                    rows = rows[batches * size :]
                if failure:
                    with naming_rows("map", rows[:size]):
                        failure.raise_here()
                sizer.record(sum(each.batches for each in results), seconds)

    def _check_dtypes(self, numpy_rows: Iterable[tuple[str, DType]]) -> None:
        for name, dtype in numpy_rows:
            (seen := self._numpy_rows.setdefault(name, set())).add(dtype)
            with concerning(f"what fn returned as {name!r}"):
                refuse_integers_beside_floats(seen)

    def _outcomes(self, task_rows: Iterable[range]) -> Generator[Outcome, None, None]:
        base, base_rows = self.source.as_selection()
        fn, whole = Shipped((self.fn, self.to_set), "fn"), Shipped(base, "the set")
        # A worker that is sent all of a lazy set opens its files once, not for each task.
        is_lazy = all(leaf.table is None for leaf in base.leaves())
        sends_all = self._is_local or (is_lazy and (self.workers or whole.is_small()))

        def task(rows: range) -> Callable[[], Outcome]:
            if sends_all:
                return partial(run_batches, fn, whole, pick(base_rows, rows), self.batch_size)
            # In memory, send the rows: an excerpt of windows would hold each series whole.
            own = (read if self.source.access == Access.MEMORY else excerpt)(self.source, rows)
            return partial(run_batches, fn, own, range(len(rows)), self.batch_size)

        shipped = [fn, whole] if sends_all else [fn]
        return results_in_order(map(task, task_rows), self.workers, self.executor, shipped)


class _TrialOverError(Exception):
    pass


def _try_out(destination: Destination) -> None:
    """Begin a save and abandon it, so that a bad `out` is refused before the work is done."""
    if destination.location.local_path:  # An object store would keep a trace of it.
        with suppress(_TrialOverError), destination.staged(no_rows(Schema())):
            raise _TrialOverError


class _TaskSizer:
    """Gives the rows of each task: more batches at a time, once they have proved to be quick."""

    def __init__(self, rows: range, batch_size: int, is_fixed: bool) -> None:
        self._rows, self._batch_size, self._is_fixed = rows, batch_size, is_fixed
        self._done, self._batches = 0, 1

    def record(self, batches: int, seconds: float) -> None:
        self._done += batches
        fitting = int(_TASK_SECONDS * batches / max(seconds, 1e-6))
        self._batches = (
            1 if self._is_fixed else max(1, min(fitting, int(self._done * _TASK_FRACTION)))
        )

    def __iter__(self) -> Iterator[range]:
        rest = self._rows
        while rows := rest[: self._batches * self._batch_size]:
            rest = rest[len(rows) :]
            yield rows
