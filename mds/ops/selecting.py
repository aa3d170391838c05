"""The rows that `filter`, `sort` and `unique` choose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mds.base.errors import MdsError, SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import strings
from mds.core.convert.arrays import to_array
from mds.core.display import format_rows
from mds.core.dtypes import TEXT, Array, Ints, dtype_name, is_string, without_bfloat16
from mds.core.rows import Rows
from mds.core.sorting import ranks, stable_order, string_ranks
from mds.ops import distinct, row_lengths
from mds.ops.columns import RowValues, column_meter, row_values
from mds.sources.base import Source, to_copy
from mds.sources.memory import Memory, read_batch
from mds.sources.streaming import portions


@contextmanager
def naming_rows(call: str, rows: Rows) -> Iterator[None]:
    """Name the rows in any error. A user's own keeps its type and traceback, and gains a note."""
    subject = f"{call}, on {format_rows([range(rows[0], rows[-1] + 1)])}"
    try:
        with concerning(subject):
            yield
    except MdsError:
        raise
    except Exception as error:
        error.add_note(f"In {subject}")
        raise


def kept_rows(source: Source, fn: Callable[[Memory], Any], meter: Meter) -> Ints:
    """The rows for which `fn`, given a batch, returns true."""
    kept = [np.empty(0, np.int64)]
    for rows in meter.counting(portions(source, source.schema.columns)):
        batch = read_batch(source, to_copy(source, rows), pad=False)
        with naming_rows("filter", rows):
            kept.append(np.flatnonzero(_to_bools(fn(batch), len(rows))) + rows[0])
    return np.concatenate(kept)


def _to_bools(result: Any, count: int) -> Array:
    remedy = 'return a bool for each row of the batch, as batch.column("score") > 0.5 does'
    if isinstance(result, np.ndarray) and hasattr(result, "filled") and result.dtype.kind == "b":
        result = result.filled(False)  # A row with no value passes no test.
    with concerning("what fn returned", remedy):
        bools = to_array(_of_list(result) if isinstance(result, list) else result)
    if bools.dtype.kind != "b" or bools.shape not in ((count,), (count, 1)):
        raise SchemaError(
            f"fn returned {dtype_name(bools.dtype)} {list(bools.shape)} for {count} rows", remedy
        )
    return bools


def _of_list(items: list[Any]) -> Any:
    if set(map(type, items)) == {bool}:
        return np.frombuffer(bytes(items), np.bool_)  # Twice as fast as NumPy's own way.
    return [False if item is np.ma.masked else item for item in items]


def unique_rows(source: Source, by: Any, progress: Progress | None) -> Ints:
    with column_meter(source, progress, by) as meter:
        if by is None:
            firsts = distinct.first_examples(source, meter)
        else:
            with concerning("by"):
                firsts = distinct.first_rows(row_values(source, by, meter), meter)
    return np.flatnonzero(firsts == np.arange(len(firsts)))


def sorted_rows(source: Source, by: Any, descending: bool, progress: Progress | None) -> Ints:
    with concerning("by"), column_meter(source, progress, by) as meter:
        return _order(row_values(source, by, meter), descending, meter)


def _order(column: RowValues, descending: bool, meter: Meter) -> Ints:
    """Last come NaN and NaT, and then the rows with no value, in either direction."""
    keys, is_number = ranks_of(column, meter)
    keys = -keys if descending else keys
    for is_earlier in (is_number, column.has_value(range(len(keys)))):
        if is_earlier is not None and not is_earlier.all():
            keys = np.where(is_earlier, keys, keys.max() + 1)
    return stable_order(keys)


def ranks_of(column: RowValues, meter: Meter) -> tuple[Ints, Array | None]:
    """Integers that compare as the rows do, and which rows are not NaN, if any may be."""
    field = column.field
    if not column.source.length:
        return np.empty(0, np.int64), None
    if field.depth or (field.time_axis and field.mask and not column.is_single):
        return row_lengths.lengths(column.source, field.name, meter), None
    if not column.is_single or field.dtype.kind == "c":
        raise SchemaError(
            f"rows of {field.column} have no order",
            "give an array with one number for each example",
        )
    values = column.all_stored(meter)
    if is_string(field.dtype):
        values = values.values if field.shape else values
        return string_ranks(values.offsets, values.values), None
    values = values.reshape(-1)
    if column.names is not None:
        by_code = np.append(_name_ranks(column.names), 0)
        keys = by_code.take(values.astype(np.int64), mode="clip")
        return keys, keys >= 0
    if values.dtype.kind in "biuUS":
        return ranks(values), None
    values = without_bfloat16(values)
    is_number = ~np.isnan(values)
    return ranks(np.where(is_number, values, np.zeros((), values.dtype))), is_number


def _name_ranks(names: Array) -> Ints:
    """Numbers come before text. NaN has no rank, and gets -1."""
    if names.dtype == TEXT:
        return string_ranks(*strings.join(names))
    listed, found = names.tolist(), np.full(len(names), -1)
    ranked = (n for n, name in enumerate(listed) if not (isinstance(name, float) and name != name))
    try:
        by_name = sorted(ranked, key=lambda n: (isinstance(listed[n], str), listed[n]))
    except (TypeError, ValueError) as error:
        raise SchemaError(
            f"its values have no order ({error})", "give an array of numbers"
        ) from None
    found[by_name] = np.arange(len(by_name))
    return found
