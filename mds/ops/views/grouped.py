"""Runs of adjacent rows as the steps of ragged rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mds.core import ragged
from mds.core.dtypes import Ints
from mds.core.ragged import Ragged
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

    def _members(self, rows: Rows) -> tuple[Ints, Ints]:
        """The source's rows in these rows, and where each row's start among them."""
        found, counts = members(self._offsets, rows)
        return found, offsets_of(counts)

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        members, offsets = self._members(rows)
        taken = self._source.take(members, keys)
        return {key: _nested(offsets, values) for key, values in taken.items()}

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        members = expand(self._offsets[steps.rows] + steps.starts, steps.counts)
        return _nested(offsets_of(steps.counts), self._source.take(members, [key])[key])

    def lengths(self, rows: Rows, key: Key) -> Ints:
        levels = [self._offsets[as_array(rows) + 1] - self._offsets[as_array(rows)]]
        if self._source.schema.columns[key].depth:  # Text, whose bytes are a further level.
            members, offsets = self._members(rows)
            levels += [
                np.diff(offsets_of(own)[offsets]) for own in self._source.lengths(members, key)
            ]
        return np.stack(levels)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        members, offsets = self._members(rows)
        return Grouped(excerpt(self._source, members), offsets), range(len(rows))


def _with_steps(field: FieldSchema) -> FieldSchema:
    return replace(field, depth=1, mask=field.mask and field.mask._replace(depth=1))


def _nested(offsets: Ints, values: ragged.Values) -> Ragged:
    levels, items = ragged.unnest(values)
    nested: Ragged = ragged.nest([offsets, *levels], items)
    return nested
