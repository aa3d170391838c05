"""`ds.split_steps`: each example cut in time."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.base.progress import Meter, Progress
from mds.core.dtypes import Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, as_array
from mds.core.schema import Key
from mds.ops import row_lengths
from mds.ops.views.overlaps import require_own_steps
from mds.ops.views.windows import Windows
from mds.sampling.splits import to_fractions
from mds.sources.base import Source, Table
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading


def split_steps(source: Source, sizes: Any, gap: int, progress: Progress | None) -> list[Source]:
    row_lengths.check_step_counts(gap=gap)
    require_own_steps(source)
    fractions, lengths = to_fractions(sizes, "split_steps"), _lengths(source, progress)
    ragged = [field.name for field in source.schema.ragged_fields]
    dense = [field.name for field in source.schema.fields if field.time_axis]
    distinct, inverse = np.unique(lengths, return_inverse=True)
    edges = [
        np.array([int(n * total * 2 + 1) // 2 for n in distinct.tolist()], np.int64)[inverse]
        for total in accumulate(fractions, initial=0 * fractions[0])
    ]
    parts = []
    for number, (starts, stops) in enumerate(pairwise(edges)):
        starts = np.minimum(starts + gap * bool(number), stops)
        part: Source = StepRange(source, ragged, starts, stops - starts) if ragged else source
        if dense and source.length:
            size, ones = int(stops[0] - starts[0]), np.ones(source.length, np.int64)
            part = Windows(part, dense, size, max(1, size), ones, int(starts[0]))
        parts.append(part)
    return parts


def _lengths(source: Source, progress: Progress | None) -> Ints:
    """The steps of each row, on which all fields that have steps must agree."""
    if not (fields := [field for field in source.schema.fields if field.depth or field.time_axis]):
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
        if (differs := np.not_equal(own if field.depth else field.steps, lengths)).any():
            row = differs.argmax()
            if field.depth or field.steps < lengths[row]:
                raise SchemaError(
                    f"row {row} has {lengths[row]} steps, but {own[row]} in {field.name!r}",
                    "leave out the fields that have other steps, with .replace() or fields=",
                )
            raise SchemaError(
                f"row {row} of {field.name!r} is padded, so it cannot be cut where the others are",
                "store the series without padding, with mds.Ragged.from_rows",
            )
    return lengths


class StepRange(Source):
    """Of these ragged fields, row `i` has `counts[i]` steps from `starts[i]` on."""

    operation = "split_steps"

    def __init__(self, source: Source, names: Sequence[str], starts: Ints, counts: Ints) -> None:
        self._source, self._names, self._starts, self._counts = source, names, starts, counts
        self.schema, self.length, self.access = source.schema, source.length, source.access
        self._cut = {key for name in names for key in source.schema[name].step_keys}

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        if not len(rows):
            return self._source.take(rows, keys)
        table = self._source.take(rows, [key for key in keys if key not in self._cut])
        own = as_array(rows)
        whole = Steps(own, np.zeros_like(own), self._counts[own])
        return table | {key: self.take_steps(whole, key) for key in keys if key in self._cut}

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        shift = self._starts[steps.rows] if key in self._cut else 0
        return self._source.take_steps(steps._replace(starts=steps.starts + shift), key)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key not in self._cut:
            return self._source.lengths(rows, key)
        if self.schema.columns[key].depth > 1:
            return lengths_by_reading(self, rows, key)
        return self._counts[None, as_array(rows)]

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        ranges = self._starts[as_array(rows)], self._counts[as_array(rows)]
        return StepRange(excerpt(self._source, rows), self._names, *ranges), range(len(rows))
