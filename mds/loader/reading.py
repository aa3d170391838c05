"""From a task to a batch. A worker holds this, and nothing of the plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, MisuseError, SchemaError, problem_of, warn
from mds.core.dtypes import Array, Ints
from mds.core.rows import as_array, pick
from mds.core.schema import FieldSchema, Schema
from mds.dataset.sets import DataSet, in_memory
from mds.distributed.workers import Shipped
from mds.loader.bookmark import Task
from mds.loader.shapes import Shapes
from mds.sampling.plans.permutation import hashed
from mds.sampling.plans.plan import FILLER, Spot
from mds.sources.base import Source
from mds.sources.blanks import with_blank_row
from mds.sources.memory import Memory, read_batch

_MOST_LOST_BATCHES = 100


class Damage(NamedTuple):
    rows: list[int]
    is_all: bool
    problem: str


@dataclass(frozen=True)
class Reader:
    source: Source
    shapes: Shapes
    transform: Callable[[Any, Any], Any] | None = None
    seed: int = 0
    crops_at_random: bool = False
    fills: bool = False
    masks_damage: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether a batch is just what `batches` would read."""
        return self.shapes.is_plain and not (self.fills or self.masks_damage)

    @property
    def pads(self) -> bool:
        return any(self.shapes.pad.values())

    @cached
    def _rows(self) -> Source:
        return with_blank_row(self.source) if self.fills or self.masks_damage else self.source

    @property
    def schema(self) -> Schema:
        return self._rows.schema

    def varying_fields(self) -> list[FieldSchema]:
        """Those whose padded shape may differ between batches. It reads their lengths."""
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

    def without_view(self) -> "Reader":
        """For tasks from `beneath_view`, so that workers hold no row numbers."""
        return self if self.masks_damage else replace(self, source=self.source.as_selection()[0])

    def beneath_view(self, task: Task) -> Task:
        """A feed that masks damage keeps its view, since it names rows by their numbers in it."""
        if self.masks_damage:
            return task
        rows = as_array(pick(self.source.as_selection()[1], task.rows))
        return task._replace(
            rows=np.where(task.rows == FILLER, FILLER, rows) if self.fills else rows
        )

    def result(self, task: Task) -> tuple[Any, Damage | None]:
        batch, damage = self.read(task)
        return self.transformed(batch, task.spot), damage

    def read(self, task: Task) -> tuple[Memory, Damage | None]:
        if self.is_plain:
            return read_batch(self.source, task.rows, self.pads), None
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
        # Few models take a batch of no steps.
        return self.shapes.padded(batch, least=int((rows == FILLER).all())), damage

    def _fractions(self, task: Task) -> Array:
        if not (self.shapes.crop and self.crops_at_random):
            return np.zeros(len(task.rows))
        *outer, first = task.spot
        fractions: Array = (
            hashed(self.seed, *outer, first + np.arange(len(task.rows))) >> 11
        ) / 2**53
        return fractions

    def _cropped(self, rows: Ints, fractions: Array) -> Source:
        rows = np.where(rows == FILLER, self.source.length, rows)
        return self.shapes.cropped(self._rows, rows, fractions)

    def _is_damaged(self, rows: Ints, fractions: Array) -> Array:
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
        """Plans are made from them, so they raise whether or not this feed's plan needs them."""
        for field in self.source.schema.ragged_fields:
            self.source.lengths(rows, field.values_key)

    def transformed(self, batch: Memory, spot: Spot) -> Any:
        """A set, or a dict of arrays."""
        if not self.transform:
            return in_memory(batch)
        # Each number takes 64 bits, so that no two spots give the same words.
        words = np.array([self.seed, len(spot), *spot], np.int64).view(np.uint32)
        # By name, since NumPy freezes the stream of PCG64 but may change what `default_rng` uses.
        random = np.random.Generator(np.random.PCG64(words))
        result = called("transform", self.transform, in_memory(batch), random)
        if not isinstance(result, DataSet | Mapping):
            raise SchemaError(
                f"transform returned a {type(result).__name__}",
                "return the batch, or a dict of arrays",
            )
        return result


def called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A loader would take a `StopIteration` from the user's function for the end of the epoch."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise MisuseError(f"{name} raised StopIteration", "give next() a default") from error


def read_shipped(reader: Shipped, task: Task) -> tuple[Any, Damage | None]:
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
