"""Reading a column of classes whose parts differ only in their lists of classes."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np

from mds.core import ragged
from mds.core.dtypes import Ints
from mds.core.rows import Rows, Steps, as_array, offsets_of
from mds.core.schema import FieldSchema, Key
from mds.sources.base import Source, Table
from mds.storage.read.stored_array import StoredArrays


class RecodedParts(Source):
    """Recodes the rows of all parts in one pass, where a merge would take each on its own.

    Args:
        stored: All parts with their own codes.
        merged: The same with the schema's, the slow way.
    """

    def __init__(self, arrays: StoredArrays, stored: Source, merged: Source, name: str) -> None:
        self._arrays, self._stored, self._merged = arrays, stored, merged
        self.schema, self.length, self.access = stored.schema, stored.length, stored.access
        index, self._field = arrays.block_reader.index, stored.schema[name]
        own = [layout[name].classes or () for layout in index.layouts]
        edges, codes = offsets_of(list(map(len, own))), self._field.codes
        # Each layout's table from its codes to the schema's, end to end.
        new = np.fromiter((codes.get(each, -1) for each in chain(*own)), np.int64, edges[-1])
        self._new_codes = new.astype(self._field.dtype)
        self._firsts, self._counts = edges[index.part_layouts], np.diff(edges)[index.part_layouts]

    @staticmethod
    def can_read(field: FieldSchema, parts: list[FieldSchema]) -> bool:
        return all(part.classes is not None and part.column == field.column for part in parts)

    def children(self) -> Sequence[Source]:
        return ()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        (key,) = keys
        values = self._recoded(self._stored.take(rows, keys)[key], as_array(rows))
        return self._merged.take(rows, keys) if values is None else {key: values}

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        values = self._recoded(self._stored.take_steps(steps, key), steps.rows)
        return values if isinstance(values, ragged.Ragged) else self._merged.take_steps(steps, key)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._stored.lengths(rows, key)

    def _recoded(self, values: ragged.Values, rows: Ints) -> ragged.Values | None:
        """None if a code has no name, which the slow way reports.

        The rule is that of `check_codes`, but here each part has its own number of classes.
        """
        levels, items = ragged.unnest(values)
        parts = np.broadcast_to(self._arrays.parts_of(rows), rows.shape)
        for offsets in levels:
            parts = parts.repeat(np.diff(offsets))
        parts = parts.reshape(-1, *[1] * (items.ndim - 1))
        is_known = items < self._counts[parts]
        pad = self._field.pad_value
        if not (is_known if pad is None else is_known | (items == pad)).all():
            return None
        is_named, codes = is_known & (items >= 0), items.copy()
        codes[is_named] = self._new_codes[(items.astype(np.int64) + self._firsts[parts])[is_named]]
        recoded: ragged.Values = ragged.nest(levels, codes)
        return recoded
