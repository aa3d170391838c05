"""A source as it is seen in a merge: some of its fields, cast, recoded, padded and masked."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from mds.base.cached import cached
from mds.base.progress import Meter
from mds.core import messagepack, ragged
from mds.core.dtypes import Array, Ints
from mds.core.merge.convert import Conversions
from mds.core.rows import Rows, Steps, as_index
from mds.core.schema import METADATA, Key, Schema
from mds.sources.base import Source, Table, crop
from mds.sources.copying import copy_dense
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading


class Converted(Source):
    """`schema` must be one that the source fits. It may leave out fields."""

    def __init__(self, source: Source, schema: Schema) -> None:
        self._source, self.schema = source, schema
        self.length, self.access = source.length, source.access

    @cached
    def conversions(self) -> Conversions:
        return Conversions(self._source.schema, self.schema)

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        unchanged = self.conversions.unchanged
        table = self._source.take(rows, [key for key in keys if key in unchanged])
        if changed := [key for key in keys if key not in unchanged]:
            dense = [key for key in changed if not self.schema.columns[key].depth]
            table |= copy_dense(self, self.shares(rows), dense, Meter())
            table |= {key: self._take_ragged(rows, key) for key in changed if key not in dense}
        return table

    def _take_ragged(self, rows: Rows, key: Key) -> ragged.Values:
        if key == METADATA:
            return messagepack.no_items(len(rows))
        own = self._source.take_decoded(rows, key) if key in self._source.schema.columns else None
        return self._converted(own, key, lambda: self.lengths(rows, key)[0])

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        if key in self.conversions.unchanged:
            return self._source.take_steps(steps, key)
        own = crop(self._source, steps, key) if key in self._source.schema.columns else None
        return self._converted(own, key, lambda: steps.counts)

    def _converted(self, own: Any, key: Key, lengths: Callable[[], Ints]) -> ragged.Ragged:
        conversion = self.conversions[key.field]
        if key.kind == "mask":
            return conversion.step_mask(own, lengths())
        values: ragged.Ragged = ragged.to_stored(conversion.converted(own))
        return values

    def take_into(self, rows: Rows, out: Table, positions: Rows) -> None:
        taken = self._source.take(rows, [key for key in out if key in self._source.schema.columns])
        for key, column in out.items():
            conversion = self.conversions[key.field]
            if key.kind == "mask":
                conversion.put_mask(taken.get(key), column, as_index(positions))
            else:
                conversion.put_values(taken[key], column, as_index(positions))

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        if key in self.conversions.unchanged:
            return self._source.take_decoded(rows, key)
        return super().take_decoded(rows, key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        if key in self.conversions.unchanged:
            return self._source.take_padded(rows, key, fill)
        return super().take_padded(rows, key, fill)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if self._keeps_lengths(key):
            return self._source.lengths(rows, key)
        if key == METADATA:
            return np.ones((1, len(rows)), np.int64)  # Absent metadata is one byte a row.
        if key.kind == "mask":
            return self._source.lengths(rows, self.schema[key.field].values_key)[:1]
        return lengths_by_reading(self, rows, key)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        if self._keeps_lengths(key):
            return self._source.sizes(rows, key)
        return super().sizes(rows, key)

    def _keeps_lengths(self, key: Key) -> bool:
        is_numbers = key.kind == "values" and key not in self.schema.string_columns
        return is_numbers or key in self.conversions.unchanged

    def segments(self) -> Sequence[Source]:
        return self._source.segments()

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return Converted(excerpt(self._source, rows), self.schema), range(len(rows))


def converted(sources: Sequence[Source], schema: Schema) -> list[Source]:
    """Each source with exactly the columns of `schema`, wrapped only if it needs to be."""
    # Many sources share a schema, which is slow to hash or compare if it has many classes.
    known: dict[int, Conversions] = {}
    results = []
    for source in sources:
        if (conversions := known.get(id(source.schema))) is None:
            conversions = known[id(source.schema)] = Conversions(source.schema, schema)
        if not conversions.changes_nothing:
            source = Converted(source, schema)
            source.conversions = conversions
        results.append(source)
    return results
