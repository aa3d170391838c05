"""One column of any library, converted some rows at a time."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mds.base.errors import MdsError, concerning
from mds.core.convert.choices import Choices, Path, dotted, naming
from mds.core.convert.flat import Columns, flat_column
from mds.core.convert.libraries import by_numpy, is_arrow
from mds.core.convert.values import ValueType, python_values
from mds.core.dtypes import BYTES, to_storable

T = TypeVar("T")

AddRows: TypeAlias = Callable[[Columns, slice], None]
"""Converts these rows of one column, and adds the result to the `Columns`."""

_OBSERVED_ROWS = 4096


def row_adder(path: Path, column: Any, choices: Choices) -> AddRows:
    """Prepare to convert a list, an array, or a column of pandas, polars or Arrow."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(column, pandas.api.extensions.ExtensionArray):
        column = pandas.Series(column)
    if pandas and isinstance(column, pandas.Series | pandas.Index):
        column = _of_series(path, column)
    if is_unlike_arrow(column):
        column = column.to_list()
    if is_arrow(column):
        return _arrow_adder(path, column, choices)
    is_objects = isinstance(column, np.ndarray) and column.dtype == BYTES
    if is_objects or isinstance(column, Sequence) or dotted(path) in choices.metadata:
        return _values_adder(path, list(column), choices)
    return partial(_add_array, path, column)


def is_unlike_arrow(column: Any) -> bool:
    """Whether this is a column of polars with a type that Arrow lacks."""
    return str(getattr(column, "dtype", "")) in ("Object", "Int128", "UInt128")


def _of_series(path: Path, series: Any) -> Any:
    """Avoid Arrow where possible: it takes every NaN for a null, and rounds mixed numbers."""
    if not isinstance(series.dtype, np.dtype):
        from mds.core.convert.arrow import converting, pa

        with converting(path):
            return pa.array(series)
    if series.dtype.kind == "O":
        return python_values(series)
    if series.dtype.kind in "Mm":
        return np.ma.masked_array(series.to_numpy(), np.asarray(series.isna()))
    return series.to_numpy()


def _arrow_adder(path: Path, column: Any, choices: Choices) -> AddRows:
    from mds.core.convert.arrow import Flattener, combined, converting, pa

    is_stream = hasattr(column, "__arrow_c_stream__")
    with converting(path):
        chunks = pa.chunked_array(column if is_stream else [pa.array(column)])
    flattener = Flattener(choices)

    def add(columns: Columns, rows: slice) -> None:
        with converting(path):
            array = combined(chunks[rows])
        flattener.add(columns, path, array)

    return add


def _values_adder(path: Path, values: list[Any], choices: Choices) -> AddRows:
    found = ValueType(path, choices, depth=1)
    for first in range(0, len(values), _OBSERVED_ROWS):
        some = values[first : first + _OBSERVED_ROWS]
        found = naming_bad_row(partial(found.observing, some), len(some), partial(row_name, first))
    return lambda columns, rows: found.add(columns, values[rows])


def _add_array(path: Path, column: Any, columns: Columns, rows: slice) -> None:
    values, present = column[rows], None
    with naming(path):
        if isinstance(values, np.ma.MaskedArray):
            present = ~np.ma.getmaskarray(values)
            values = np.ma.filled(values, np.zeros(1, values.dtype)[0])
        array = values if type(values) is np.ndarray else by_numpy(values)
        columns.flat.append(flat_column(path, to_storable(array), present))


def row_name(first: int, row: int) -> str:
    return f"row {first + row}"


def naming_bad_row(work: Callable[[range], T], length: int, place: Callable[[int], str]) -> T:
    """`work` on all rows. If it fails, bisect for the first bad row, and name that in the error."""

    def fails(count: int) -> bool:
        try:
            work(range(count))
        except MdsError:
            return True
        return False

    try:
        return work(range(length))
    except MdsError:
        count = bisect_left(range(length), True, key=fails)
        if not count:
            raise
    with concerning(place(count - 1)):
        return work(range(count))  # It raises.
