"""Parquet and Arrow files as one table. Importing this module imports pyarrow."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mds.arrow.export import pa
from mds.base import magic
from mds.base.errors import CorruptFileError, MdsError
from mds.base.progress import Meter
from mds.base.threads import chain_ahead
from mds.core.convert.choices import Choices
from mds.core.rows import in_budgets, offsets_of
from mds.importers.streams import FETCH_AGAIN
from mds.importers.tables.files import TableFile
from mds.tables.arrow import ArrowTableReader
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, TableBatch, TableBatches

_BUFFER_BYTES = 1 << 20
# Two ranges are decoded at once, and each this far ahead. Memory grows with both.
_BATCHES_AHEAD = 12
_RANGE_BYTES = 8 * BATCH_BYTES
_PROBED_ROWS = 64


class _Range(NamedTuple):
    """Consecutive rows of a file, which can be read on their own."""

    first_row: int
    read: Callable[[list[str]], Iterator[tuple[Any, float]]]
    """Record batches with at least these columns, each with its share of the file's bytes."""


class _Contents(NamedTuple):
    schema: Any
    length: int | None
    """Its number of rows, if that is known."""
    ranges: list[_Range]


def batches(files: Sequence[TableFile], choices: Choices, meter: Meter) -> TableBatches:
    found = [
        (file.name, (_parquet if file.kind is magic.PARQUET else _ipc)(file)) for file in files
    ]
    # The column types of a file with no rows are ignored.
    found = [(name, each) for name, each in found if each.length != 0] or found[:1]
    readers = [ArrowTableReader(each.schema, choices, name, each.length) for name, each in found]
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
    reader: ArrowTableReader, names: list[str], rows: _Range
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


@contextmanager
def _opened(file: TableFile) -> Iterator[Any]:
    path = None if file.location.is_stream() else file.location.local_path
    try:
        with pa.OSFile(path) if path else pa.PythonFile(file.stream(), "r") as source:
            yield source
    except (MdsError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        problem = f"{file.name} is damaged or cut short ({str(error).strip():.200})"
        raise CorruptFileError(problem, FETCH_AGAIN) from None


def _parquet(file: TableFile) -> _Contents:
    from pyarrow.parquet import ParquetFile

    with _opened(file) as source:
        parquet = ParquetFile(source)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    sizes = np.array([group.total_byte_size for group in groups], np.int64)
    starts = offsets_of([group.num_rows for group in groups])
    stored_row = file.file.size() / max(1, metadata.num_rows)

    def read(numbers: range, names: list[str]) -> Iterator[tuple[Any, float]]:
        with _opened(file) as source:
            # With these options, memory does not grow with a row group.
            own = ParquetFile(
                source,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES,
                page_checksum_verification=True,
            )
            # A stored size does not show how far repeated values expand.
            probe = next(own.iter_batches(_PROBED_ROWS, numbers[:1], names), None)
            decoded_row = probe.nbytes // len(probe) if probe else 1
            for number in numbers:
                row = max(1, decoded_row, sizes.item(number) // max(1, groups[number].num_rows))
                rows = max(1, min(BATCH_BYTES // row, BATCH_ROWS))
                for batch in own.iter_batches(rows, [number], names):
                    yield batch, len(batch) * stored_row

    runs = list(in_budgets(sizes, _RANGE_BYTES)) or [range(0)]
    ranges = [_Range(starts.item(numbers.start), partial(read, numbers)) for numbers in runs]
    return _Contents(schema, metadata.num_rows, ranges)


def _ipc(file: TableFile) -> _Contents:
    is_stream = file.kind is magic.ARROW_STREAM
    size = file.file.size()
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file

    def read(names: list[str]) -> Iterator[tuple[Any, float]]:
        with _opened(file) as source:
            own, start = open_reader(source), 0
            for batch in own if is_stream else map(own.get_batch, range(own.num_record_batches)):
                batch.validate(full=True)  # Nothing else checks the offsets in the file.
                end = source.tell() if is_stream else start + size / own.num_record_batches
                yield batch, end - start
                start = end

    with _opened(file) as source:
        own = open_reader(source)
        is_empty = next(iter(own), None) is None if is_stream else not own.num_record_batches
        return _Contents(own.schema, 0 if is_empty else None, [_Range(0, read)])
