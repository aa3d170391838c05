"""Telling what kind of table an object is."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mds.base.errors import ArgumentError
from mds.base.progress import Meter
from mds.core.convert.choices import Choices
from mds.dataset.sets import DataSet, source_of
from mds.importers.pipeline import Import
from mds.importers.tables import rows
from mds.tables import by_column
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, Batch, Batches

# The rows in a batch of a Hugging Face set whose size is not known.
_STREAMED_ROWS = 1000


def batches(table: Any, choices: Choices, job: Import) -> Batches:
    """The job's meter counts rows, and gets its total here."""
    meter = job.meter
    meter.total = _length(table) if meter.progress else 0
    if (typed := _by_columns(table, choices)) is not None:
        return _counted(typed, meter)
    if isinstance(table, Iterable) and not isinstance(table, str | bytes):
        return rows.batches(rows.in_groups(table, meter), choices, "the table", job)
    raise _no_table(table, "for files use mds.read_table, and of a polars LazyFrame its collect()")


def _by_columns(table: Any, choices: Choices) -> Iterator[Batch] | None:
    """None if the table has no columns of its own, and so may be an iterable of dicts."""
    pandas, polars, hub = map(sys.modules.get, ("pandas", "polars", "datasets"))
    if pandas and isinstance(table, pandas.DataFrame):
        return by_column.batches(by_column.frame_columns(table), choices)
    if (
        polars
        and isinstance(table, polars.DataFrame)
        and any(map(by_column.is_unlike_arrow, table))
    ):
        return by_column.batches(table.to_dict(), choices)
    if hub and isinstance(table, hub.Dataset | hub.IterableDataset) and table.features:
        # With a transform, its rows are whatever that returns.
        if getattr(table, "format", {}).get("type") != "custom":
            return _hub_batches(table, choices)
    elif hasattr(table, "__arrow_c_stream__"):
        return _arrow_batches(table, choices)
    return by_column.batches(table, choices) if isinstance(table, Mapping) else None


def _length(table: Any) -> int:
    """Its rows, or 0 if it cannot tell them without reading them."""
    if hasattr(type(table), "fetchall"):  # The `len` of a DuckDB query runs the query.
        return 0
    try:
        return len(next(iter(table.values()), ()) if isinstance(table, Mapping) else table)
    except (TypeError, NotImplementedError):  # A wrapper, such as tqdm, may fail to have one.
        return 0


def _counted(batches: Iterator[Batch], meter: Meter) -> Batches:
    for batch in batches:
        yield batch
        meter.total = max(meter.total, meter.done + batch.length)
        meter.advance(batch.length)
    meter.finish()


def _no_table(table: object, remedy: str) -> ArgumentError:
    return ArgumentError(
        "table must be Arrow data, a data frame, a dict of columns or an iterable of dicts, "
        f"found a {type(table).__name__}",
        remedy,
    )


def _arrow_batches(table: Any, choices: Choices) -> Iterator[Batch]:
    from mds.arrow.export import Export, pa
    from mds.tables.arrow import Reader

    if isinstance(table, DataSet):  # Through a stream, its errors would lose their class.
        export = Export(source_of(table))
        return Reader(export.schema, choices).batches(export.batches())
    try:
        stream = pa.RecordBatchReader.from_stream(table)
    except pa.ArrowInvalid as error:
        raise _no_table(table, f"give a column a name, as in {{'x': column}} ({error})") from None
    length = table.num_rows if isinstance(table, pa.Table | pa.RecordBatch) else None
    return Reader(stream.schema, choices, length=length).batches(stream)


def _hub_batches(dataset: Any, choices: Choices) -> Iterator[Batch]:
    """Iterate the set, since its Arrow table does not reflect a `select`, `filter` or `shuffle`."""
    from mds.tables.arrow import Reader

    size = _STREAMED_ROWS
    if data := getattr(dataset, "data", None):
        size = max(1, min(BATCH_ROWS, BATCH_BYTES * len(data) // max(1, data.nbytes)))
    tables = dataset.with_format("arrow").iter(size)
    record_batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    return Reader(dataset.features.arrow_schema, choices).batches(record_batches)
