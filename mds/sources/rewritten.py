"""A source in which the items of some columns are changed as they are read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from mds.base.errors import concerning
from mds.core import ragged
from mds.core.dtypes import Array, Ints, is_string
from mds.core.masks import valid_items
from mds.core.rows import Rows, Steps
from mds.core.schema import Key, Schema
from mds.sources.base import Source, Table, crop
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading

Change: TypeAlias = Callable[[Array, Array | None], Array]
"""From items, and which of them are valid, to new items of the same shape. It must pickle."""


class Rewritten(Source):
    """`schema` has the source's columns, with the dtypes that the changes give."""

    operation = "a Normalizer, conform or another change of its values"

    def __init__(self, source: Source, schema: Schema, changes: Mapping[Key, Change]) -> None:
        self._source, self.schema, self._changes = source, schema, changes
        self.length, self.access = source.length, source.access

    def children(self) -> Sequence[Source]:
        return [self._source]

    @property
    def changes(self) -> Mapping[Key, Change]:
        return self._changes

    def alters(self, key: Key) -> bool:
        """Whether this column differs from the source's."""
        return key in self._changes

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        table = self._source.take(rows, [key for key in keys if key not in self._changes])
        read = partial(self._source.take_decoded, rows)
        return table | {key: self._changed(read, key) for key in keys if key in self._changes}

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        if key in self._changes:
            return super().take_decoded(rows, key)
        return self._source.take_decoded(rows, key)

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        if key not in self._changes:
            return self._source.take_steps(steps, key)
        cropped: ragged.Ragged = self._changed(partial(crop, self._source, steps), key)
        return cropped

    def _changed(self, read: Callable[[Key], Any], key: Key) -> Any:
        field, values = self._source.schema[key.field], read(key)
        mask = read(field.mask_key) if field.mask and key.kind == "values" else None
        levels, items = ragged.unnest(values)
        with concerning(str(key)):
            changed = self._changes[key](items, valid_items(field, values, mask))
        return ragged.to_stored(ragged.nest(levels, changed))

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key in self._changes and is_string(self.schema.column(key).dtype):
            return lengths_by_reading(self, rows, key)
        return self._source.lengths(rows, key)[: self.schema.columns[key].depth]

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return Rewritten(excerpt(self._source, rows), self.schema, self._changes), range(len(rows))
