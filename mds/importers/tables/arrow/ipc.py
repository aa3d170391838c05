"""Arrow's own files and streams."""

import struct
from collections.abc import Iterator
from typing import Any

from mds.base.errors import SchemaError
from mds.core.convert.arrow import pa, with_leaves
from mds.importers.tables.arrow.contents import Contents, RowRange, opened, require_one_file
from mds.importers.tables.files import Kind, TableFile

_MAGIC = b"ARROW1"


def contents(file: TableFile) -> Contents:
    is_stream = file.kind is Kind.ARROW_STREAM
    all_batches = _of_streams if is_stream else _of_file

    def read(names: list[str]) -> Iterator[tuple[Any, float]]:
        with opened(file) as source:
            for batch, size in all_batches(file, source):
                yield _validated(batch.select(names)), size

    with opened(file) as source:
        schema = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(source).schema
        if not is_stream:
            require_one_file(file, _unclaimed_bytes(file), _MAGIC)
        source.seek(0)
        is_empty = next(all_batches(file, source), None) is None
    return Contents(schema, 0 if is_empty else None, [RowRange(0, read)])


def _of_file(file: TableFile, source: Any) -> Iterator[tuple[Any, float]]:
    reader = pa.ipc.open_file(source)
    for number in range(reader.num_record_batches):
        yield reader.get_batch(number), file.size / reader.num_record_batches


def _of_streams(file: TableFile, source: Any) -> Iterator[tuple[Any, float]]:
    """A program that appends to a file starts another stream in it."""
    schema, start = None, 0
    while source.tell() < file.size:
        reader = pa.ipc.open_stream(source)
        if reader.schema != (schema := reader.schema if schema is None else schema):
            raise SchemaError(
                f"{file.name}: another stream starts after byte {start:,}, with other columns",
                "write each to a file of its own",
            )
        for batch in reader:
            yield batch, source.tell() - start
            start = source.tell()


def _validated(batch: Any) -> Any:
    """Nothing else checks the offsets in the file.

    Times and decimals are checked as plain bytes: older writers exceed their ranges, harmlessly.
    """

    def as_bytes(kind: Any) -> Any:
        is_ranged = pa.types.is_temporal(kind) or pa.types.is_decimal(kind)
        return pa.binary(kind.byte_width) if is_ranged else kind

    for array in batch.columns:
        plain = with_leaves(array.type, as_bytes)
        (array if plain == array.type else array.view(plain)).validate(full=True)
    return batch


def _unclaimed_bytes(file: TableFile) -> int:
    """How far the footer lies past the last block that it lists. It is a FlatBuffers table."""
    end = file.size - len(_MAGIC) - 4
    start = end - struct.unpack("<i", file.file.read(end, 4))[0]
    footer = file.file.read(start, end - start)

    def number(form: str, at: int) -> int:
        return int(struct.unpack_from(form, footer, at)[0])

    table, ends = number("<I", 0), [0]
    slots = table - number("<i", table)
    for slot in range(8, min(12, number("<H", slots)), 2):  # The dictionaries, and the batches.
        if offset := number("<H", slots + slot):
            vector = table + offset + number("<I", table + offset)
            blocks = footer[vector + 4 : vector + 4 + 24 * number("<I", vector)]
            ends += map(sum, struct.iter_unpack("<qi4xq", blocks))
    return int(start - max(ends))
