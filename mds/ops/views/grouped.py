"""Runs of adjacent rows as the steps of ragged rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mds.core.dtypes import Ints
from mds.core.ragged import Ragged, wrap
from mds.core.rows import Rows, Steps, as_array, expand, members, offsets_of
from mds.core.schema import FieldSchema, Key, Schema
from mds.sources.base import Source, Table
from mds.sources.selection import excerpt


class Grouped(Source):
    """Row `i` has the source's rows from `offsets[i]` to `offsets[i + 1]` as its steps.

    The source has only dense fields, whose masks are for each example.
    """

    operation = "series or packed"

    def __init__(self, source: Source, offsets: Ints) -> None:
        self._source, self._offsets = source, offsets
        self.schema = Schema(tuple(map(_with_steps, source.schema.fields)))
        self.length, self.access = len(offsets) - 1, source.access

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        below, counts = members(self._offsets, rows)
        taken, offsets = self._source.take(below, keys), offsets_of(counts)
        return {key: wrap(values, offsets) for key, values in taken.items()}

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        below = expand(self._offsets[steps.rows] + steps.starts, steps.counts)
        return wrap(self._source.take(below, [key])[key], offsets_of(steps.counts))

    def lengths(self, rows: Rows, key: Key) -> Ints:
        levels = [self._offsets[as_array(rows) + 1] - self._offsets[as_array(rows)]]
        if self._source.schema.columns[key].depth:  # Text, whose bytes are a further level.
            below, counts = members(self._offsets, rows)
            offsets = offsets_of(counts)
            levels += [
                np.diff(offsets_of(own)[offsets]) for own in self._source.lengths(below, key)
            ]
        return np.stack(levels)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        below, counts = members(self._offsets, rows)
        return Grouped(excerpt(self._source, below), offsets_of(counts)), range(len(rows))


def _with_steps(field: FieldSchema) -> FieldSchema:
    return replace(field, depth=1, mask=field.mask and field.mask._replace(depth=1))
