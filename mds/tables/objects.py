"""A table that is a Python object, of whichever library, as batches or as one source."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from mds.base.errors import ArgumentError, SchemaError
from mds.core.convert.choices import Choices
from mds.core.convert.columns import is_unlike_arrow, row_name
from mds.core.convert.flat import Columns
from mds.core.convert.libraries import is_set
from mds.core.convert.values import ValueType
from mds.sources.copying import materialize
from mds.sources.memory import Memory
from mds.sources.merging import merged
from mds.storage.io.targets import to_location
from mds.tables import by_column
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, TableBatch, blaming
from mds.tables.fields import Converter

# The rows in a batch of a table whose size is not known.
_STREAMED_ROWS = 1000


def to_memory(table: Any) -> Memory:
    """A copy of a small table, with a feature for each column, as `from_table` makes it."""
    converter = Converter(choices := Choices())
    batches = column_batches(table, choices) or [_batch_of_dicts(table, choices)]
    whole = materialize(merged(list(map(converter.convert, batches))))
    return Memory(converter.completed(whole.schema), whole.length, whole.table)


def column_batches(table: Any, choices: Choices) -> Iterator[TableBatch] | None:
    """The batches of a table that is held by column. None for an iterable of dicts."""
    pandas, polars, hub = map(sys.modules.get, ("pandas", "polars", "datasets"))
    if pandas and isinstance(table, pandas.DataFrame):
        return by_column.batches(by_column.frame_columns(table), choices)
    if polars and isinstance(table, polars.DataFrame) and any(map(is_unlike_arrow, table)):
        return by_column.batches(table.to_dict(), choices)
    if hub and isinstance(table, hub.Dataset | hub.IterableDataset) and table.features:
        # With a transform, its rows are whatever that returns.
        if getattr(table, "format", {}).get("type") != "custom":
            return _hub_batches(table, choices)
    elif hasattr(type(table), "scanner") or hasattr(type(table), "to_reader"):
        return _arrow_batches(_reader_of_dataset(table), choices)
    elif hasattr(table, "__arrow_c_stream__"):
        return _arrow_batches(table, choices)
    if isinstance(table, Mapping):
        return by_column.batches(table, choices)
    if isinstance(table, Iterable) and not isinstance(table, str | bytes):
        return None
    raise _no_table(table, "for files use mds.read_table, and of a polars LazyFrame its collect()")


def _batch_of_dicts(table: Iterable[Any], choices: Choices) -> TableBatch:
    dicts, place = [], partial(row_name, 0)
    for number, row in enumerate(table):
        if not isinstance(row, Mapping):
            raise SchemaError(f"table: row {number} is {row!r:.40}", "give a dict for each row")
        # A generator may fill the same dict or array again.
        dicts.append(row if isinstance(table, list) else copy.deepcopy(dict(row)))
    if not dicts:
        raise SchemaError("the table has no rows, and so no columns", "check what made it")
    found = blaming(
        partial(ValueType((), choices).observing, dicts), len(dicts), place, "the table"
    )

    def read(rows: range) -> Columns:
        found.add(columns := Columns([], {}), dicts[rows.start : rows.stop])
        return columns

    return TableBatch(len(dicts), read, place)


def _no_table(table: object, remedy: str) -> ArgumentError:
    return ArgumentError(
        "table must be Arrow data, a data frame, a dict of columns or an iterable of dicts, "
        f"found a {type(table).__name__}",
        remedy,
    )


def _reader_of_dataset(dataset: Any) -> Any:
    """For a `pyarrow.dataset`, or a scanner of one. By default it would read gigabytes ahead."""
    if hasattr(dataset, "scanner"):
        dataset = dataset.scanner(
            batch_size=_STREAMED_ROWS, batch_readahead=2, fragment_readahead=1
        )
    return dataset.to_reader()


def _arrow_batches(table: Any, choices: Choices) -> Iterator[TableBatch]:
    from mds.arrow.export import Export, pa
    from mds.tables.arrow import ArrowTableReader

    if is_set(table):  # Through a stream, its errors would lose their class.
        export = Export(table._source)
        return ArrowTableReader(export.schema, choices).batches(export.batches())
    try:
        stream = pa.RecordBatchReader.from_stream(table)
    except pa.ArrowInvalid as error:
        raise _no_table(table, f"give a column a name, as in {{'x': column}} ({error})") from None
    length = table.num_rows if isinstance(table, pa.Table | pa.RecordBatch) else None
    return ArrowTableReader(stream.schema, choices, length=length).batches(stream)


def _hub_batches(dataset: Any, choices: Choices) -> Iterator[TableBatch]:
    """Iterate, since the set's Arrow table does not reflect a `select`, `filter` or `shuffle`."""
    from mds.tables.arrow import ArrowTableReader

    size = _STREAMED_ROWS
    if data := getattr(dataset, "data", None):
        size = max(1, min(BATCH_ROWS, BATCH_BYTES * len(data) // max(1, data.nbytes)))
    tables = dataset.with_format("arrow").iter(size)
    record_batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    reader = ArrowTableReader(dataset.features.arrow_schema, choices, find_media=to_location)
    return reader.batches(record_batches)
