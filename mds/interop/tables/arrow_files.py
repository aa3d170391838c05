"""Parquet and Arrow files as one table. Importing this module imports pyarrow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mds.arrow.export import pa
from mds.core.errors import CorruptFileError, MdsError
from mds.core.progress import Meter
from mds.core.rows import in_budgets, offsets_of
from mds.core.threads import chain_ahead
from mds.interop.streams import FETCH_AGAIN
from mds.interop.tables.arrow import Reader
from mds.interop.tables.files import TableFile
from mds.interop.tables.leaves import BATCH_BYTES, BATCH_ROWS, Batch, Choices

_BUFFER_BYTES = 1 << 20
# Two stretches are decoded at once, and each this far ahead. Memory grows with both.
_BATCHES_AHEAD = 12
_STRETCH_BYTES = 8 * BATCH_BYTES
_PROBED_ROWS = 64


class _Stretch(NamedTuple):
    """Consecutive rows of a file, which can be read on their own."""

    first_row: int
    size: int
    """Its share of the file's bytes."""
    read: Callable[[list[str]], Iterator[Any]]
    """Record batches with at least these columns."""


_Opened: TypeAlias = tuple[Any, int | None, list[_Stretch]]
"""A file's schema, its number of rows if that is known, and its stretches."""


def batches(files: Sequence[TableFile], choices: Choices, meter: Meter) -> Iterator[Batch]:
    opened = [(file, *(_parquet if file.format == "parquet" else _ipc)(file)) for file in files]
    # A file with no rows has no say in the types.
    opened = [each for each in opened if each[2] != 0] or opened[:1]
    readers = [Reader(schema, choices, file.name, length) for file, schema, length, _ in opened]
    siblings = [reader.no_rows() for reader in readers] if len(readers) > 1 else []

    def stream(reader: Reader, names: list[str], stretch: _Stretch) -> Iterator[Batch | int]:
        yield from reader.batches(stretch.read(names), stretch.first_row)
        yield stretch.size

    streams = [
        stream(reader, list(filter(reader.reads, schema.names)), stretch)
        for reader, (_, schema, _, stretches) in zip(readers, opened, strict=True)
        for stretch in stretches
    ]
    for item in chain_ahead(streams, _BATCHES_AHEAD):
        if isinstance(item, int):
            meter.advance(item)
        else:
            yield item._replace(siblings=siblings)
    meter.finish()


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


def _parquet(file: TableFile) -> _Opened:
    from pyarrow.parquet import ParquetFile

    with _opened(file) as source:
        parquet = ParquetFile(source)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    sizes = np.array([group.total_byte_size for group in groups], np.int64)
    starts, scale = (
        offsets_of([group.num_rows for group in groups]),
        file.file.size() / max(1, sizes.sum()),
    )

    def read(numbers: range, names: list[str]) -> Iterator[Any]:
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
                yield from own.iter_batches(
                    max(1, min(BATCH_BYTES // row, BATCH_ROWS)), [number], names
                )

    return (
        schema,
        metadata.num_rows,
        [
            _Stretch(starts.item(each.start), int(scale * sizes[each].sum()), partial(read, each))
            for each in list(in_budgets(sizes, _STRETCH_BYTES)) or [range(0)]
        ],
    )


def _ipc(file: TableFile) -> _Opened:
    is_stream = file.format == "arrow stream"
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file

    def read(names: list[str]) -> Iterator[Any]:
        with _opened(file) as source:
            own = open_reader(source)
            for batch in own if is_stream else map(own.get_batch, range(own.num_record_batches)):
                batch.validate(full=True)  # Nothing else checks the offsets in the file.
                yield batch

    with _opened(file) as source:
        own = open_reader(source)
        is_empty = next(iter(own), None) is None if is_stream else not own.num_record_batches
        return own.schema, 0 if is_empty else None, [_Stretch(0, file.file.size(), read)]
