"""What `map` computes from windows shares steps as they do, so it keeps their mark."""

from itertools import groupby

import numpy as np

from mds.core.dtypes import Array
from mds.core.merge.window_mark import mark_of, series_columns, single_columns
from mds.core.schema import METADATA, Key
from mds.ops.distinct import row_digests
from mds.sources.base import Source
from mds.sources.side_by_side import with_schema


class BatchMark:
    """Made before `fn` gets the batch, which it may change in place."""

    def __init__(self, batch: Source) -> None:
        self._batch, self._mark, self._series = batch, mark_of(batch.schema), _series_digests(batch)

    def put_on(self, result: Source) -> Source:
        if not (self._mark and result.length):
            return result
        schema = result.schema
        series = [each for each in single_columns(schema) if self._tells_series(result, each)]
        mark = self._mark.merged_with(mark_of(schema) or self._mark)
        return with_schema(result, mark._replace(series=series).put_on(schema))

    def _tells_series(self, result: Source, column: str | None) -> bool:
        """Whether each row has the value of a series column in the row that it was made from."""
        values = row_digests(result, _key(column))
        if any(np.array_equal(values, each) for each in self._series.values()):
            return True
        if column in series_columns(result.schema) and self._is_unaltered():
            # `fn` has chosen rows of the batch by the set's own methods.
            return any(np.isin(values, each).all() for each in self._series.values())
        has_other_rows = result.length != self._batch.length and column in self._series
        return has_other_rows and _keeps_order(values, self._series[column])

    def _is_unaltered(self) -> bool:
        now = _series_digests(self._batch)
        return all(np.array_equal(now[column], each) for column, each in self._series.items())


def _series_digests(batch: Source) -> dict[str | None, Array]:
    return {column: row_digests(batch, _key(column)) for column in series_columns(batch.schema)}


def _keeps_order(values: Array, original: Array) -> bool:
    """Whether `values` could be made by dropping and repeating entries of the original."""
    remaining = iter(original.tolist())
    return all(value in remaining for value, _ in groupby(values.tolist()))


def _key(column: str | None) -> Key:
    return METADATA if column is None else Key("values", column)
