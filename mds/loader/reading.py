"""From row numbers to a batch. Workers get only this part of the engine, and no plan."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, MisuseError, problem_of, warn
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.ranges import Ranges
from mds.core.rows import as_array, pick
from mds.core.schema import FieldSchema, Key, Schema
from mds.distributed.shipping import Shipped
from mds.loader.shapes import Shapes
from mds.loader.strips import fetch_ahead
from mds.sampling.plans.permutation import hashed
from mds.sampling.plans.plan import FILLER, BatchKey, RoundGroup
from mds.sources.base import Source
from mds.sources.memory import Memory
from mds.sources.merging import with_blank_row
from mds.storage.io.cache.cache import Cache, share_with_other_workers

_MOST_LOST_BATCHES = 100


class BatchTask(NamedTuple):
    """All that it takes to read one batch."""

    rows: Ints
    key: BatchKey
    window: Ranges | None = None
    """The rows to fetch ahead, which are those of the batches around it."""
    worker_cache: Cache | None = None
    """Where the workers of its rank share what they fetch."""


class Damage(NamedTuple):
    """The rows of a batch that were masked because they could not be read."""

    rows: list[int]
    is_all: bool
    problem: str


@picklable
@dataclass(eq=False)
class BatchReader:
    source: Source
    shapes: Shapes
    transform: "Callable[[Memory, np.random.Generator], Any] | None"
    seed: int
    crops_at_random: bool
    fills: bool
    masks_damage: bool
    window_bytes: int = 0
    """Not 0 only for a remote set that is shuffled by blocks."""
    _fetched: Ranges | None = dataclasses.field(default=None, init=False)

    def task(self, group: RoundGroup, number: int, rank: int) -> BatchTask:
        window = group.window(rank) if self._fetched_keys else None
        return BatchTask(group.batch(number, rank), group.key(number, rank), window)

    def tasks(self, groups: Iterator[RoundGroup], ranks: range) -> Iterator[BatchTask]:
        for group in groups:
            for number in range(group.rounds):
                for rank in ranks:
                    yield self.task(group, number, rank)

    @cached
    def _fetched_keys(self) -> list[Key]:
        """Not what is cropped, of which little is needed, nor what would be decoded twice."""
        if not self.window_bytes or any(each.decodes_files for each in self.source.walk()):
            return []
        cropped = {name for name in self.shapes.crop if self.source.schema[name].depth}
        return [key for key in self.source.schema.columns if key.field not in cropped]

    def fetch_window(self, task: BatchTask) -> None:
        if task.window is not None and task.window != self._fetched:
            self._fetched = task.window
            fetch_ahead(self.source, task.window, self._fetched_keys)

    @property
    def is_plain(self) -> bool:
        """Whether `plain_batch` alone can read a batch."""
        return self.shapes.is_plain and not (self.fills or self.masks_damage)

    @cached
    def _with_filler(self) -> Source:
        """The source, followed by the row that stands for `FILLER` if any batch may need it."""
        return with_blank_row(self.source) if self.fills or self.masks_damage else self.source

    @property
    def schema(self) -> Schema:
        return self._with_filler.schema

    @cached
    def varying_fields(self) -> list[FieldSchema]:
        """The fields whose padded shape may differ between batches. It reads their lengths."""
        shapes, fields = self.shapes, self.source.schema.ragged_fields
        padded = [
            field
            for field in fields
            if shapes.pad[field.name] and field.depth > shapes.is_fixed(field.name)
        ]
        return [
            field
            for field in padded
            if field.depth > 1
            or np.ptp(shapes.widths(field.name, shapes.lengths(self.source, field.name)))
        ]

    @property
    def _keeps_view(self) -> bool:
        return self.masks_damage or bool(self._fetched_keys)

    def without_view(self) -> "BatchReader":
        """A reader of the set beneath a view, so that workers need not hold its row numbers.

        Warnings of damage and windows name rows by their numbers in the view, so those keep it.
        """
        return self if self._keeps_view else replace(self, source=self.source.as_selection()[0])

    def beneath_view(self, task: BatchTask) -> BatchTask:
        """The same task for the reader that `without_view` gives."""
        if self._keeps_view:
            return task
        rows = as_array(pick(self.source.as_selection()[1], task.rows))
        return task._replace(
            rows=np.where(task.rows == FILLER, FILLER, rows) if self.fills else rows
        )

    def result(self, task: BatchTask) -> tuple[Any, Damage | None]:
        batch, damage = self.read(task)
        return self.transformed(batch, task.key), damage

    def read(self, task: BatchTask) -> tuple[Memory, Damage | None]:
        self.fetch_window(task)
        if self.is_plain:
            return self.shapes.plain_batch(self.source, task.rows), None
        rows, fractions, damage = task.rows, self._fractions(task), None
        try:
            batch = self._cropped(rows, fractions)
        except CorruptFileError as error:
            if not self.masks_damage or isinstance(error, OSError):
                raise
            is_damaged = self._is_damaged(rows, fractions)
            self._require_lengths(rows[is_damaged])
            damaged, rows = rows[is_damaged].tolist(), np.where(is_damaged, FILLER, rows)
            damage = Damage(damaged, bool((rows == FILLER).all()), problem_of(error))
            batch = self._cropped(rows, fractions)
        # A batch of only filler gets one step, since few models take a batch of none.
        return self.shapes.padded(batch, least=int((rows == FILLER).all())), damage

    def _fractions(self, task: BatchTask) -> Array:
        """For each row, where its crop starts, as a fraction of the possible starts."""
        if not (self.shapes.crop and self.crops_at_random):
            return np.zeros(len(task.rows))
        *outer, first = task.key
        fractions: Array = (
            hashed(self.seed, *outer, first + np.arange(len(task.rows))) >> 11
        ) / 2**53
        return fractions

    def _cropped(self, rows: Ints, fractions: Array) -> Source:
        rows = np.where(rows == FILLER, self.source.length, rows)
        return self.shapes.cropped(self._with_filler, rows, fractions)

    def _is_damaged(self, rows: Ints, fractions: Array) -> Array:
        """For each row, whether it fails to read. Halving the batch finds those that do."""
        try:
            self._cropped(rows, fractions)
        except CorruptFileError as error:
            if isinstance(error, OSError):
                raise
            if len(rows) == 1:
                return np.ones(1, np.bool_)
            halves = map(self._is_damaged, np.array_split(rows, 2), np.array_split(fractions, 2))
            return np.concatenate(list(halves))
        return np.zeros(len(rows), np.bool_)

    def _require_lengths(self, rows: Ints) -> None:
        """Raise if the lengths are damaged. Some plans need them, so no feed masks that."""
        for field in self.source.schema.ragged_fields:
            self.source.lengths(rows, field.values_key)

    def transformed(self, batch: Memory, key: BatchKey) -> Any:
        """What the transform returns; without one, the batch."""
        if not self.transform:
            return batch
        # Each number takes 64 bits, so that no two keys give the same words.
        words = np.array([self.seed, len(key), *key], np.int64).view(np.uint32)
        # By name, since NumPy freezes the stream of PCG64 but may change what `default_rng` uses.
        random = np.random.Generator(np.random.PCG64(words))
        return called("transform", self.transform, batch, random)


def called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A loader would mistake its `StopIteration` for the epoch's end."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise MisuseError(f"{name} raised StopIteration", "give next() a default") from error


def read_shipped(reader: Shipped, task: BatchTask) -> tuple[Any, Damage | None]:
    """For worker processes. It is here so that they need not import a framework."""
    share_with_other_workers(task.worker_cache)
    result: tuple[Any, Damage | None] = reader.value.result(task)
    return result


class DamageWatch:
    """Warns of the rows that were masked, and stops a run that finds nothing else."""

    def __init__(self) -> None:
        self._lost_batches = 0

    def note(self, damage: Damage | None) -> None:
        self._lost_batches = self._lost_batches + 1 if damage and damage.is_all else 0
        if damage and self._lost_batches >= _MOST_LOST_BATCHES:
            raise CorruptFileError(
                f"{self._lost_batches} batches in a row are wholly damaged; the last: "
                f"{damage.problem}",
                "see how much is left with `mds verify`",
            )
        if damage:
            warn(f"the feed masks its rows {damage.rows!r:.400}: {damage.problem}")
