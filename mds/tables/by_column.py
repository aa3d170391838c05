"""Tables that are a dict of columns, or a pandas `DataFrame`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.choices import Choices, require_distinct
from mds.core.convert.leaves import array_leaf
from mds.core.convert.values import ValueType
from mds.core.dtypes import BYTES, to_array
from mds.sources.accessors import in_memory_form
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, Batch, Columns, blaming

_Add: TypeAlias = Callable[[Columns, slice], None]
"""Converts some rows of one column."""

_FIRST_ROWS, _OBSERVED_ROWS = 64, 4096


def frame_columns(frame: Any) -> dict[str, Any]:
    """An index with a name is data. Any other only numbers the rows."""
    named = [
        (name, frame.index.get_level_values(level).to_series())
        for level, name in enumerate(frame.index.names)
        if name is not None
    ]
    own = [(str(name), column) for name, column in frame.items()]
    with concerning("table"):
        require_distinct(name for name, _ in own)
    columns, indexes = dict(own), {str(name): index for name, index in named}
    for name, index in named:
        if not index.array.equals((indexes | columns)[str(name)].array):
            raise SchemaError(f"table: the index's name {name!r} is used twice", "rename one")
    return indexes | columns


def is_unlike_arrow(column: Any) -> bool:
    """Whether this is a column of polars that only its Python values can stand for."""
    return str(getattr(column, "dtype", "")) in ("Object", "Int128", "UInt128")


def batches(table: Mapping[Any, Any], choices: Choices) -> Iterator[Batch]:
    root, lengths, adders = ValueType((), choices), {}, []
    for name, column in table.items():
        if root.reads(name):
            lengths[name] = _length(name, column)
            adders.append(_adder(name, column, root.member(name), choices))
    if len(set(lengths.values())) > 1:
        raise SchemaError(
            f"table: the columns have the lengths {lengths!r:.200}", "make them equal"
        )

    length, step = max(lengths.values(), default=0), _FIRST_ROWS

    def read(first: int, rows: range) -> Columns:
        nonlocal step
        columns = Columns([], {})
        for add in adders:
            add(columns, slice(first + rows.start, first + rows.stop))
        # The size of these rows decides how many come next.
        size = sum(leaf.elements.nbytes for leaf in columns.leaves)
        step = max(1, min(BATCH_BYTES * len(rows) // max(1, size), 8 * len(rows), BATCH_ROWS))
        return columns

    first = 0
    while True:
        count = min(step, length - first)
        yield Batch(count, partial(read, first), partial(_place, first))
        if (first := first + count) == length:
            return


def _place(first: int, row: int) -> str:
    return f"row {first + row}"


def _length(name: str, column: Any) -> int:
    is_column = (
        isinstance(column, Sequence)
        or hasattr(column, "__array__")
        or hasattr(column, "__arrow_c_stream__")
    )
    if is_column and not isinstance(column, str | bytes) and getattr(column, "ndim", None) != 0:
        return len(column)
    raise SchemaError(
        f"table: column {name!r} is a {type(column).__name__}",
        "give a list or an array with one entry for each row; of a DatasetDict, choose a split",
    )


def _adder(name: str, column: Any, found: ValueType, choices: Choices) -> _Add:
    pandas, column = sys.modules.get("pandas"), in_memory_form(column)
    if pandas and isinstance(column, pandas.Series | pandas.Index):
        column = _of_series(name, column)
    if is_unlike_arrow(column):
        column = column.to_list()
    if hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__"):
        return _arrow_adder(name, column, choices)
    if (
        name in choices.metadata
        or isinstance(column, Sequence)
        or (isinstance(column, np.ndarray) and column.dtype == BYTES)
    ):
        values = list(column)
        for first in range(0, len(values), _OBSERVED_ROWS):
            some = values[first : first + _OBSERVED_ROWS]
            found = blaming(
                partial(found.observing, some), len(some), partial(_place, first), "the table"
            )
        return lambda columns, rows: found.add(columns, values[rows])
    return partial(_add_array, name, column)


def _of_series(name: str, series: Any) -> Any:
    """Not by Arrow's own conversion, which takes every NaN for a null and rounds mixed numbers."""
    if not isinstance(series.dtype, np.dtype):
        from mds.arrow.export import pa
        from mds.tables.arrow import converting

        with converting(name):
            return pa.array(series)
    if series.dtype.kind not in "OMm":
        return series.to_numpy()
    if series.dtype.kind != "O":
        return np.ma.masked_array(series.to_numpy(), np.asarray(series.isna()))
    return [
        None if is_null else value for value, is_null in zip(series, series.isna(), strict=True)
    ]


def _arrow_adder(name: str, column: Any, choices: Choices) -> _Add:
    from mds.arrow.export import pa
    from mds.tables.arrow import Reader

    chunks = pa.chunked_array(
        column if hasattr(column, "__arrow_c_stream__") else [pa.array(column)]
    )
    reader = Reader(pa.schema([]), choices)
    return lambda columns, rows: reader.add(columns, (name,), chunks[rows].combine_chunks())


def _add_array(name: str, column: Any, columns: Columns, rows: slice) -> None:
    values, present = column[rows], None
    with concerning(f"column {name!r}"):
        if isinstance(values, np.ma.MaskedArray):
            present = ~np.ma.getmaskarray(values)
            values = np.ma.filled(values, np.zeros(1, values.dtype)[0])
        levels, items = ragged.unnest(values)
        leaf = array_leaf((name,), to_array(items), present)
    for offsets in reversed(levels):
        leaf = leaf.under(offsets, None)
    columns.leaves.append(leaf)
