"""`with_rows`: features that say where each row of a batch comes from."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import INT64, Ints
from mds.core.rows import Rows, as_array, offsets_of
from mds.core.schema import FieldSchema, Key, Schema
from mds.sources.base import Access, Source, Table
from mds.sources.side_by_side import beside

ROW, SOURCE = "mds.row", "mds.source"


def with_row_numbers(whole: Source, sources: Mapping[str, Source]) -> Source:
    """`whole` is the merge of the sources."""
    numbers = RowNumbers({name: source.length for name, source in sources.items()})
    for name in filter(whole.schema.__contains__, numbers.schema):
        raise SchemaError(f"with_rows adds the field {name!r}, which the set has", "rename it")
    return beside([whole, numbers])


class RowNumbers(Source):
    """For sets of these lengths end to end: each row's number in its set, and that set's name."""

    access = Access.MEMORY

    def __init__(self, set_lengths: Mapping[str, int]) -> None:
        self._set_lengths, self._starts = set_lengths, offsets_of(list(set_lengths.values()))
        row = FieldSchema(ROW, "feature", INT64, (), pad_bytes=np.int64(-1).tobytes())
        source = FieldSchema(SOURCE, "feature", INT64, (), classes=tuple(set_lengths))
        self.schema = Schema((row,) if list(set_lengths) == [""] else (row, source))
        self.length = int(self._starts[-1])

    def children(self) -> Sequence[Source]:
        return ()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        owners = self._starts.searchsorted(as_array(rows), "right").astype(np.int64) - 1
        return {key: owners if key.field == SOURCE else rows - self._starts[owners] for key in keys}

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return np.empty((0, len(rows)), np.int64)
