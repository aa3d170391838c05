"""`ds.split_steps`: each example cut in time."""

from collections.abc import Collection, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, warn
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.dtypes import Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, as_array
from mds.core.schema import FieldSchema, Key, Schema
from mds.ops import row_lengths
from mds.ops.views.overlaps import require_own_steps
from mds.ops.views.windows import dense_steps, with_steps
from mds.sampling.splits import to_fractions
from mds.sources.base import Source, Table
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading


def split_steps(source: Source, sizes: Any, gap: int, progress: Progress | None) -> list[Source]:
    row_lengths.check_step_counts(gap=gap)
    require_own_steps(source)
    fractions, lengths = to_fractions(sizes, "split_steps"), _lengths(source, progress)
    distinct, inverse = np.unique(lengths, return_inverse=True)
    # Each edge is a fraction of the row's length, rounded to the nearest step, and a half up.
    edges = [
        np.array([int(n * total * 2 + 1) // 2 for n in distinct.tolist()], np.int64)[inverse]
        for total in accumulate(fractions, initial=Fraction(0))
    ]
    parts = []
    for number, (starts, stops) in enumerate(pairwise(edges)):
        starts = np.minimum(starts + gap * bool(number), stops)
        size = int((stops - starts).max(initial=0))
        if source.length and fractions[number] and not size:
            warn(f"part {number} has no steps, as the longest row has only {lengths.max():,}")
        parts.append(StepRange(source, starts, stops - starts, size) if source.length else source)
    return parts


def _lengths(source: Source, progress: Progress | None) -> Ints:
    """The steps of each row, on which all fields that have steps must agree."""
    if not (fields := _with_time(source.schema)):
        raise SchemaError(
            "no field has steps", "make series of a table's rows with series(), or use split()"
        )
    reads = sum(bool(field.depth or field.masks_steps) for field in fields)
    with Meter(progress, source.length * reads) as meter:
        found = {
            field: row_lengths.lengths(source, field.name, meter)
            if field.depth
            else row_lengths.steps(source, field, meter)
            for field in fields
        }
    lengths: Ints = np.max(list(found.values()), axis=0)
    for field, own in found.items():
        differs = (own != lengths) if field.depth else (field.steps < lengths)
        if differs.any():
            row = differs.argmax()
            raise SchemaError(
                f"row {row} has {lengths[row]} steps, but {own[row]} in {field.name!r}",
                "leave out the fields that have other steps, with .replace() or fields=",
            )
    return lengths


def _with_time(schema: Schema) -> list[FieldSchema]:
    return [field for field in schema.fields if field.depth or field.time_axis]


class StepRange(Source):
    """Row `i` has `counts[i]` steps from `starts[i]` on. Dense fields are padded to `size`."""

    operation = "split_steps"

    def __init__(self, source: Source, starts: Ints, counts: Ints, size: int) -> None:
        self._source, self._starts, self._counts, self._size = source, starts, counts, size
        fields = _with_time(source.schema)
        self.schema = source.schema.with_fields(with_steps(f, size) for f in fields if not f.depth)
        self.length, self.access = source.length, source.access
        self._cut = {key for field in fields if field.depth for key in field.step_keys}
        self._padded = {key for field in fields if not field.depth for key in field.step_keys}

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        own, cut = as_array(rows), self._cut if len(rows) else set()
        steps = Steps(own, self._starts[own], self._counts[own])
        table = self._source.take(rows, [key for key in keys if key not in cut | self._padded])
        for key in cut.intersection(keys):
            table[key] = self._source.take_steps(steps, key)
        for key in self._padded.intersection(keys):
            table[key] = ragged.to_stored(dense_steps(self._source, steps, key, self._size))
        return table

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        shift = self._starts[steps.rows] if key in self._cut else 0
        return self._source.take_steps(steps._replace(starts=steps.starts + shift), key)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key not in self._cut | self._padded:
            return self._source.lengths(rows, key)
        if key in self._padded or self.schema.columns[key].depth > 1:
            return lengths_by_reading(self, rows, key)
        return self._counts[None, as_array(rows)]

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        ranges = self._starts[as_array(rows)], self._counts[as_array(rows)]
        return StepRange(excerpt(self._source, rows), *ranges, self._size), range(len(rows))
