"""Parquet and Arrow files as one table."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from mds.base.progress import Meter
from mds.base.threads import chain_ahead
from mds.core.convert.choices import Choices
from mds.importers.tables.arrow import ipc, parquet
from mds.importers.tables.arrow.contents import RowRange
from mds.importers.tables.files import Kind, TableFile
from mds.tables.arrow import ArrowTableReader, struct_members
from mds.tables.batches import TableBatch, TableBatches
from mds.tables.hub import media_beside

# Two ranges are decoded at once, and each this far ahead. Memory grows with both.
_BATCHES_AHEAD = 12


def batches(files: Sequence[TableFile], choices: Choices, meter: Meter) -> TableBatches:
    meter.total = sum(file.size for file in files)
    of_parquet = parquet.contents([file for file in files if file.kind is Kind.PARQUET], choices)
    found = [(f, next(of_parquet) if f.kind is Kind.PARQUET else ipc.contents(f)) for f in files]
    # The column types of a file with no rows are ignored.
    found = [(file, each) for file, each in found if each.length != 0] or found[:1]
    structs = struct_members(each.schema for _, each in found)
    readers = [
        ArrowTableReader(
            each.schema,
            choices,
            file.name,
            each.length,
            structs=structs,
            find_media=media_beside(file.location),
        )
        for file, each in found
    ]
    siblings = [reader.no_rows() for reader in readers] if len(readers) > 1 else []
    streams = [
        _sized_batches(reader, list(filter(reader.reads, contents.schema.names)), rows)
        for reader, (_, contents) in zip(readers, found, strict=True)
        for rows in contents.ranges
    ]
    try:
        for batch, size in chain_ahead(streams, _BATCHES_AHEAD):
            yield batch._replace(siblings=siblings)
            meter.advance(size)
    finally:
        for stream in streams:
            with suppress(ValueError):  # A thread is still stuck in it.
                stream.close()
    meter.finish()


def _sized_batches(
    reader: ArrowTableReader, names: list[str], rows: RowRange
) -> Generator[tuple[TableBatch, int], None, None]:
    """Each batch with its share of the file's bytes. A large record batch becomes several."""
    row_bytes = 0.0

    def record_batches() -> Iterator[Any]:
        nonlocal row_bytes
        for record_batch, size in rows.read(names):
            row_bytes = size / max(1, len(record_batch))
            yield record_batch

    for batch in reader.batches(record_batches(), rows.first_row):
        yield batch, int(batch.length * row_bytes)
