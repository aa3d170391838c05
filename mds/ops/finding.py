"""Looking up rows by their keys."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Number
from typing import Any, Literal, TypeAlias

import numpy as np

from mds.base.errors import MissingKeyError, SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.dtypes import ATTOSECONDS, Array, Ints, without_bfloat16
from mds.ops.columns import RowValues, column_meter, hashable, of_array, row_values
from mds.sources.base import Source

Missing: TypeAlias = Literal["error", "drop"]


def keys_of(column: RowValues, meter: Meter | None = None) -> Iterator[Hashable]:
    """Each row's value as a Python object, since those compare exactly. None for no value."""
    portions = (meter or Meter()).counting(column.portions())
    return chain.from_iterable(_keys(column, rows) for rows in portions)


def _keys(column: RowValues, rows: Any) -> list[Hashable]:
    values, valid = column.read(rows)
    levels, items = ragged.unnest(values)
    items = _as_python(items)
    if valid is not None:
        items[~valid] = None
    if column.is_single and column.names is None:
        return list(items.reshape(-1).tolist())
    each = items.reshape(-1) if column.is_single else ragged.nest(levels, items)
    return [
        _as_key(row) if has_value else None
        for row, has_value in zip(each, column.has_value(rows), strict=True)
    ]


def _as_key(row: Any) -> Hashable:
    return tuple(map(_as_key, row)) if isinstance(row, ragged.Ragged) else hashable(row)


def _as_python(items: Array) -> Array:
    """NaN and NaT become None, and times a count in one unit, so that equal ones match."""
    if items.dtype.kind not in "Mm":
        items = without_bfloat16(items)
        objects = items.astype(object)
        if items.dtype.kind in "fc":
            objects[np.isnan(items)] = None
        return objects
    if items.dtype.kind == "M" and np.datetime_data(items.dtype)[0] in ("Y", "M"):
        items = items.astype("M8[D]")
    unit, multiple = np.datetime_data(items.dtype)
    scale, kind = (
        (ATTOSECONDS[unit], items.dtype.kind)
        if unit in ATTOSECONDS
        else (12 if unit == "Y" else 1, "months")
    )
    ticks = items.astype(np.int64).astype(object) * (scale * multiple)
    objects = np.frompyfunc(partial(_Time, kind), 1, 1)(ticks)
    return np.where(np.isnat(items), np.array(None), objects)


@dataclass(frozen=True, slots=True)
class _Time:
    kind: str
    count: int


def find(
    source: Source, column: Any, keys: Any, missing: Missing, progress: Progress | None
) -> Any:
    is_one = (
        isinstance(keys, str | bytes)
        or getattr(keys, "ndim", None) == 0
        or not hasattr(keys, "__iter__")
    )
    with concerning("keys"):
        given = [keys] if is_one else keys if hasattr(keys, "shape") else list(keys)
        wanted = of_array(given)
        wanted_keys = list(keys_of(wanted))
    with column_meter(source, progress, column) as meter:
        with concerning("column"):
            values = row_values(source, column, meter)
        with concerning(f"column {column!r}" if isinstance(column, str) else "column"):
            found = _rows_of(wanted_keys, values, meter)
            if missing == "error" and (found < 0).any():
                remedy = 'check it against ds.column(), or pass missing="drop"'
                raise missing_keys(wanted, found, remedy)
            require_alike_keys(wanted, values, found, "the column has")
    found = found[found >= 0]
    return next(iter(found.tolist()), None) if is_one else found


def matches(keys: RowValues, column: RowValues, meter: Meter) -> Ints:
    """For each of the keys, the row of the column that has it, or -1.

    Only the keys of the shorter of the two are held in memory.
    """
    if _are_integers(keys) and _are_integers(column):
        return _rows_of_integers(keys, column, meter)
    own, are_few = keys_of(keys, meter), keys.source.length < column.source.length
    return _rows_of(list(own) if are_few else own, column, meter)


def _are_integers(column: RowValues) -> bool:
    is_plain = column.is_single and column.names is None and column.field.mask is None
    return is_plain and column.field.dtype.kind in "iu" and column.field.dtype != np.uint64


def _rows_of_integers(keys: RowValues, column: RowValues, meter: Meter) -> Ints:
    """As `_rows_of`, by sorting the shorter of the two, and with no Python object for each row."""

    def portions(values: RowValues) -> Iterator[Ints]:
        read = (values.stored(rows) for rows in meter.counting(values.portions()))
        return (each.reshape(-1).astype(np.int64) for each in chain([np.empty(0)], read))

    if keys.source.length < column.source.length:
        wanted = [np.concatenate(list(portions(keys)))]
        values, rows, start = [], [], 0
        for portion in portions(column):
            rows.append(start + (found := np.flatnonzero(np.isin(portion, wanted[0]))))
            values.append(portion[found])
            start += len(portion)
        return _look_up(wanted, np.concatenate(values), np.concatenate(rows), column)
    all_values = np.concatenate(list(portions(column)))
    return _look_up(portions(keys), all_values, np.arange(len(all_values)), column)


def _look_up(keys: Iterable[Ints], values: Ints, rows: Ints, column: RowValues) -> Ints:
    """`values` are those of the column in these rows, which are in rising order."""
    order = np.argsort(values, kind="stable")
    values, rows, found = values[order], np.append(rows[order], -1), []
    for some in keys:
        first = values.searchsorted(some)
        times = values.searchsorted(some, "right") - first
        for at in first[times > 1][:1].tolist():
            raise _repeated_key(column, rows[at], rows[at + 1])
        found.append(rows[np.where(times, first, -1)])
    return np.concatenate(found)


def _repeated_key(column: RowValues, row: int, other_row: int) -> SchemaError:
    return SchemaError(
        f"rows {row} and {other_row} both have the key {shown_key(column, row)}",
        "keep the first of each with unique()",
    )


def _rows_of(keys: Iterable[Hashable], column: RowValues, meter: Meter) -> Ints:
    """It is an error if one of the keys is in two rows. Other keys may be."""
    wanted = set(keys) if isinstance(keys, list) else None
    rows, repeats = dict[Hashable, int](), dict[int, int]()
    for row, key in enumerate(keys_of(column, meter)):
        is_wanted = key is not None and (wanted is None or key in wanted)
        if is_wanted and (first := rows.setdefault(key, row)) != row:
            repeats.setdefault(first, row)
    found = np.fromiter((rows.get(key, -1) for key in keys), np.int64)
    for row in found[np.isin(found, list(repeats))][:1].tolist():
        raise _repeated_key(column, row, repeats[row])
    return found


def missing_keys(keys: RowValues, found: Ints, remedy: str) -> MissingKeyError:
    first, count = int(found.argmin()), int((found < 0).sum())
    more = f", nor {count - 1:,} more" if count > 1 else ""
    return MissingKeyError(f"no row has the key {shown_key(keys, first)}{more}", remedy)


def shown_key(column: RowValues, row: int) -> str:
    if not column.has_value(rows := range(row, row + 1))[0]:
        return f"of row {row}, which has no value"
    value = column.read(rows)[0][0]
    if isinstance(value, np.generic | np.ndarray):
        value = str(value) if value.dtype.kind in "Mm" else value.tolist()
    return f"{value!r:.80}"


def require_alike_keys(keys: RowValues, column: RowValues, found: Ints, owner: str) -> None:
    """If nothing matches because one side has numbers and the other text, say so."""
    if len(found) and (found < 0).all():
        own, theirs = (_key_kinds(keys_of(each)) for each in (keys, column))
        if own and theirs and not own & theirs:
            raise SchemaError(
                f"the keys are {min(own)}, but {owner} {min(theirs)}", "convert one of them"
            )


def _key_kinds(keys: Any) -> set[str]:
    """The kinds of these keys, such as numbers or text. Keys of two kinds never match."""
    types = set(map(type, keys)) - {type(None)}
    words = {str: "text", _Time: "times", tuple: "lists", frozenset: "dicts"}
    return {"numbers" if issubclass(each, Number) else words.get(each, "bytes") for each in types}
