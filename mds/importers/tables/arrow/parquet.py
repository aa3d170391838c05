"""Parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mds.base.errors import FormatError, SchemaError
from mds.core.convert.arrow import pa
from mds.core.convert.choices import Choices
from mds.core.dtypes import Ints
from mds.core.rows import in_budgets, offsets_of
from mds.importers.tables.arrow.contents import Contents, RowRange, opened, require_one_file
from mds.importers.tables.files import TableFile
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS

import pyarrow.compute as pc  # isort: skip (an import above says how to install it)
from pyarrow.parquet import ParquetFile  # isort: skip

_MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20
_RANGE_BYTES = 8 * BATCH_BYTES
# If all strings were as long as the longest, a batch may be so many times its usual size.
_WORST_GROWTH = 16
# A row group of no more rows is not probed, which would take as long as reading it.
_FEW_ROWS, _PROBED_ROWS = 1024, 64


def contents(files: Sequence[TableFile], choices: Choices) -> Iterator[Contents]:
    footers = list(map(_footer, files))
    unit = _unit_of_int96(files, footers, choices)
    return (_contents(file, footer, unit) for file, footer in zip(files, footers, strict=True))


def _footer(file: TableFile) -> Any:
    with opened(file) as source:
        try:
            footer = ParquetFile(source).metadata
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            if file.file.tail(len(_MAGIC)) != _MAGIC:
                raise
            raise FormatError(
                f"{file.name} seems whole, but pyarrow cannot read it ({error})",
                "in Python, try mds.from_table(duckdb.read_parquet(path))",
            ) from None
        require_one_file(file, _unclaimed_bytes(file, footer), _MAGIC)
    return footer


def _unclaimed_bytes(file: TableFile, footer: Any) -> int:
    """How far the footer lies past the last column. In one file, only indexes lie between."""
    end = len(_MAGIC)
    if footer.num_row_groups and footer.num_columns:
        last = footer.row_group(footer.num_row_groups - 1).column(footer.num_columns - 1)
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
    return int(file.size - 2 * len(_MAGIC) - footer.serialized_size - end)


def _open(source: Any, footer: Any, unit: str = "ns", **options: Any) -> Any:
    """With these options, memory does not grow with a row group."""
    return ParquetFile(
        source,
        metadata=footer,
        pre_buffer=False,
        buffer_size=_BUFFER_BYTES,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=unit,
        **options,
    )


def _contents(file: TableFile, footer: Any, unit: str) -> Contents:
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    sizes = np.array([group.total_byte_size for group in groups], np.int64)
    starts = offsets_of([group.num_rows for group in groups])
    stored_row = file.size / max(1, footer.num_rows)

    def read(numbers: range, names: list[str]) -> Iterator[tuple[Any, float]]:
        with opened(file) as source:
            parquet = _open(source, footer, unit)
            paths = enumerate(parquet.reader.column_paths)
            leaves = [leaf for leaf, path in paths if path[0] in names]
            for number in numbers:
                rows = _batch_rows(source, footer, number, leaves)
                for batch in _joined(parquet.reader.iter_batches(rows, [number], leaves)):
                    yield _without_spark_overflow(batch, footer, unit), len(batch) * stored_row

    runs = list(in_budgets(sizes, _RANGE_BYTES)) or [range(0)]
    ranges = [RowRange(starts.item(numbers.start), partial(read, numbers)) for numbers in runs]
    with opened(file) as source:
        return Contents(_open(source, footer, unit).schema_arrow, footer.num_rows, ranges)


def _batch_rows(source: Any, footer: Any, number: int, leaves: Sequence[int]) -> int:
    """How many rows of a row group make a batch.

    Its stored size does not show how far repeated values expand. So this goes by the count of the
    values too, and by the longest string that a dictionary may put in every row.
    """
    group = footer.row_group(number)
    usual = worst = 0
    for leaf in leaves:
        chunk, column = group.column(leaf), footer.schema.column(leaf)
        width = max(4 if column.physical_type in ("INT32", "FLOAT") else 8, column.length)
        usual += max(chunk.total_uncompressed_size, chunk.num_values * width)
        is_string = column.physical_type == "BYTE_ARRAY" and column.logical_type.type != "DECIMAL"
        if is_string and group.num_rows > _FEW_ROWS:
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value may repeat the one before.
                worst += BATCH_BYTES * group.num_rows // _FEW_ROWS
            elif chunk.has_dictionary_page:
                worst += chunk.num_values * _longest_in_dictionary(source, footer, number, leaf)
    size = worst if worst > _WORST_GROWTH * usual else usual
    return max(1, min(BATCH_BYTES * group.num_rows // max(1, size), BATCH_ROWS))


def _joined(pieces: Iterable[Any]) -> Iterator[Any]:
    """Record batches that turned out small, as fewer. Each has a cost in Python."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (size := size + piece.nbytes) >= BATCH_BYTES // 2 or len(piece) == BATCH_ROWS:
            yield pa.concat_batches(waiting) if waiting[1:] else piece
            waiting, size = [], 0
    if waiting:
        yield pa.concat_batches(waiting) if waiting[1:] else waiting[0]


def _longest_in_dictionary(source: Any, footer: Any, number: int, leaf: int) -> int:
    """Read as a dictionary, the first value comes with all the others."""
    reader = _open(source, footer, read_dictionary=[leaf]).reader
    for batch in reader.iter_batches(_PROBED_ROWS, [number], [leaf]):
        if len(values := getattr(array := _leaf_of(batch[0]), "dictionary", array)):
            return int(pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py() or 0)
    return 0


def _leaf_of(array: Any) -> Any:
    """The values within the lists and structs of a column that was read alone."""
    while pa.types.is_nested((array := getattr(array, "storage", array)).type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array


# INT96, in which Spark, Hive and Impala write times: a day and its nanoseconds. Read as
# nanoseconds, a time before 1677 or after 2262 wraps around.

_DAY = 86_400_000_000
_JULIAN_DAY_ZERO = -2_440_588 * _DAY
# Past the year 287,000 Spark overflows into a negative day, which pyarrow reads as unsigned.
_SPARK_OVERFLOW = (2**32 * _DAY + 2**64 // 1000) % 2**64


def _int96_columns(footer: Any) -> list[str]:
    return [each.path for each in footer.schema if each.physical_type == "INT96"]


def _unit_of_int96(files: Sequence[TableFile], footers: Sequence[Any], choices: Choices) -> str:
    """Nanoseconds if they hold all such times of all the files, or else microseconds."""
    too_far = too_fine = None
    for file, footer in zip(files, footers, strict=True):
        for path in _int96_columns(footer):
            if not choices.reads((name := path.partition(".")[0],)):
                continue
            both = zip(*(_ticks(file, footer, path, unit) for unit in ("us", "ns")), strict=True)
            for micros, nanos in both:
                if (np.abs(micros) >= 2**63 // 1000).any():
                    too_far = f"{name!r} of {file.name}"
                has_nanos = (nanos != micros * 1000) & (micros >= _JULIAN_DAY_ZERO)  # Both wrap.
                if has_nanos.any() and name not in choices.types:
                    too_fine = name, file.name
    if too_far and too_fine:
        raise SchemaError(
            f"column {too_far} has times outside 1677 to 2262, and {too_fine[0]!r} of "
            f"{too_fine[1]} has nanoseconds, which no unit holds together",
            f"to cut them off, pass types={{{too_fine[0]!r}: 'datetime64[us]'}}",
        )
    return "us" if too_far else "ns"


def _ticks(file: TableFile, footer: Any, path: str, unit: str) -> Iterator[Ints]:
    with opened(file) as source:
        for batch in _open(source, footer, unit).iter_batches(columns=[path]):
            yield _leaf_of(batch[0]).view(pa.int64()).drop_null().to_numpy()


def _without_spark_overflow(batch: Any, footer: Any, unit: str) -> Any:
    for name in set(_int96_columns(footer) if unit == "us" else ()) & set(batch.column_names):
        times = batch[name]
        micros = times.view(pa.int64()).fill_null(0).to_numpy()
        mended = np.where(micros < _JULIAN_DAY_ZERO, micros - _SPARK_OVERFLOW, micros)
        array = pa.array(mended, mask=np.asarray(times.is_null())).view(times.type)
        batch = batch.set_column(batch.column_names.index(name), name, array)
    return batch
