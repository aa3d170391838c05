"""What `map` computes from windows shares steps as they do, so it keeps their mark."""

import numpy as np

from mds.core.merge.window_mark import mark_of, series_columns, single_columns
from mds.core.schema import METADATA, Key
from mds.ops.distinct import row_digests
from mds.sources.base import Source
from mds.sources.side_by_side import with_schema


class BatchMark:
    """Made before `fn` gets the batch, which it may change in place."""

    def __init__(self, batch: Source) -> None:
        self._mark, self._length = mark_of(batch.schema), batch.length
        self._series = [row_digests(batch, _key(each)) for each in series_columns(batch.schema)]

    def put_on(self, result: Source) -> Source:
        if not (self._mark and result.length):
            return result
        schema = result.schema
        series = [each for each in single_columns(schema) if self._tells_series(result, each)]
        mark = self._mark.merged_with(mark_of(schema) or self._mark)
        return with_schema(result, mark._replace(series=series).put_on(schema))

    def _tells_series(self, result: Source, column: str | None) -> bool:
        """Whether it has a series column of the batch, row for row or as `fn` chose its rows."""
        values = row_digests(result, _key(column))
        if result.length == self._length:
            return any(np.array_equal(values, each) for each in self._series)
        is_from_batch = column in series_columns(result.schema)
        return is_from_batch and any(np.isin(values, each).all() for each in self._series)


def _key(column: str | None) -> Key:
    return METADATA if column is None else Key("values", column)
