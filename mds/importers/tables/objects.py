"""A table that is a Python object as batches, with its progress."""

from collections.abc import Iterator, Mapping
from typing import Any

from mds.base.progress import Meter
from mds.core.convert.choices import Choices
from mds.importers.pipeline import Import
from mds.importers.tables import rows
from mds.tables.batches import TableBatch, TableBatches
from mds.tables.objects import column_batches


def batches(table: Any, choices: Choices, job: Import) -> TableBatches:
    """The job's meter counts rows, and gets its total here."""
    meter = job.meter
    meter.total = _length(table) if meter.progress else 0
    if (typed := column_batches(table, choices)) is not None:
        return _counted(typed, meter)
    return rows.batches(rows.in_groups(table, meter), choices, "the table", job)


def _length(table: Any) -> int:
    """Its rows, or 0 if it cannot tell them without reading them."""
    if hasattr(type(table), "fetchall"):  # The `len` of a DuckDB query runs the query.
        return 0
    try:
        return len(next(iter(table.values()), ()) if isinstance(table, Mapping) else table)
    except (TypeError, NotImplementedError):  # A wrapper, such as tqdm, may fail to have one.
        return 0


def _counted(batches: Iterator[TableBatch], meter: Meter) -> TableBatches:
    for batch in batches:
        yield batch
        meter.total = max(meter.total, meter.done + batch.length)
        meter.advance(batch.length)
    meter.finish()
