"""Parquet and Arrow files as one table. Importing this module imports pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mds.core.errors import CorruptFileError, MdsError, SchemaError
from mds.core.progress import Meter
from mds.core.threads import read_ahead
from mds.interop.streams import FETCH_AGAIN
from mds.interop.tables.arrow import Reader, pa
from mds.interop.tables.files import TableFile
from mds.interop.tables.leaves import BATCH_BYTES, BATCH_ROWS, Batch, Choices

_BUFFER_BYTES = 1 << 20


def batches(files: Sequence[TableFile], choices: Choices, meter: Meter) -> Iterator[Batch]:
    readers, columns = [], dict[str, tuple[Any, str]]()
    for file in files:
        with _opened(file) as (schema, _):
            readers.append(reader := Reader(schema, choices, file.name))
        for field in schema:
            if reader.reads(field.name):
                columns[field.name] = _united(field, file.name, columns.get(field.name))
    united = pa.schema([field for field, _ in columns.values()])
    for file, reader in zip(files, readers, strict=True):
        yield from reader.batches(read_ahead(_record_batches(file, united)), united)
        meter.advance(file.file.size())


def _united(field: Any, file: str, earlier: tuple[Any, str] | None) -> tuple[Any, str]:
    if earlier is None:
        return field.with_nullable(True), file
    try:
        both = [pa.schema([each]) for each in (earlier[0], field)]
        return pa.unify_schemas(both, promote_options="permissive").field(0), earlier[1]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        raise SchemaError(
            f"column {field.name!r} is {earlier[0].type} in {earlier[1]}, but {field.type} in "
            f"{file}",
            "cast it in one of them, or leave it out",
        ) from None


def _record_batches(file: TableFile, united: Any) -> Iterator[Any]:
    with _opened(file) as (schema, read):
        yield from read([name for name in schema.names if name in united.names])


@contextmanager
def _opened(file: TableFile) -> Iterator[tuple[Any, Any]]:
    """A file's schema, and a function that reads record batches with at least some columns."""
    path = None if file.location.is_stream() else file.location.local_path
    try:
        with pa.OSFile(path) if path else pa.PythonFile(file.stream(), "r") as source:
            yield _parquet(source) if file.format == "parquet" else _ipc(source, file.format)
    except (MdsError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        problem = f"{file.name} is damaged or cut short ({str(error).strip():.200})"
        raise CorruptFileError(problem, FETCH_AGAIN) from None


def _parquet(source: Any) -> tuple[Any, Any]:
    from pyarrow.parquet import ParquetFile

    # With these, memory does not grow with a row group.
    file = ParquetFile(
        source, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
    )

    def read(names: list[str]) -> Iterator[Any]:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            fitting = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            yield from file.iter_batches(max(1, min(fitting, BATCH_ROWS)), [number], names)

    return file.schema_arrow, read


def _ipc(source: Any, format: str) -> tuple[Any, Any]:
    file = pa.ipc.open_file(source) if format == "arrow" else pa.ipc.open_stream(source)

    def read(names: list[str]) -> Iterator[Any]:
        for batch in (
            map(file.get_batch, range(file.num_record_batches)) if format == "arrow" else file
        ):
            batch.validate(full=True)  # Nothing else checks the offsets in the file.
            yield batch

    return file.schema, read
