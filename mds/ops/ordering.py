"""The order that `sort` gives."""

import numpy as np

from mds.base.errors import SchemaError
from mds.base.progress import Meter
from mds.core import strings
from mds.core.dtypes import TEXT, Array, Ints, is_string, without_bfloat16
from mds.ops import row_lengths
from mds.ops.columns import RowValues
from mds.sampling.sorting import ranks, stable_order, string_ranks


def order(column: RowValues, descending: bool, meter: Meter) -> Ints:
    """Last come NaN and NaT, and then the rows with no value, in either direction."""
    keys, is_number = _ranks(column, meter)
    keys = -keys if descending else keys
    for is_earlier in (is_number, column.has_value(range(len(keys)))):
        if is_earlier is not None and not is_earlier.all():
            keys = np.where(is_earlier, keys, keys.max() + 1)
    return stable_order(keys)


def _ranks(column: RowValues, meter: Meter) -> tuple[Ints, Array | None]:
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
