"""Python's values as flat columns, with nothing rounded.

A column's type is found from all its rows before any is converted.
"""

from __future__ import annotations

import copy
import datetime
import decimal
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from mds.base.errors import LimitError, SchemaError
from mds.core.convert.choices import (
    Choices,
    NeedsTextError,
    Path,
    UnfitError,
    dotted,
    is_among,
    naming,
)
from mds.core.convert.field_arrays import field_arrays
from mds.core.convert.flat import Columns, FlatColumn, encoded, exact_float, flat_column
from mds.core.convert.libraries import (
    by_numpy,
    columns_by_path,
    is_foreign,
    shared_array,
)
from mds.core.dtypes import (
    BOOL,
    BYTES,
    FLOAT64,
    INT64,
    TEXT,
    UINT64,
    Array,
    DType,
    blanks,
    cast_exactly,
    common_dtype,
    family,
    is_string,
    kind,
    of_any_width,
    refuse_integers_beside_floats,
    to_storable,
)
from mds.core.rows import offsets_of
from mds.core.strings import checked_key

# Keys that are data, such as ids, would each become a column as long as the table.
MOST_COLUMNS = 10_000
_DEEPEST = 16
_FORMS = {list: "lists", dict: "dicts", np.ndarray: "NumPy arrays", object: "single values"}
_DTYPES = {
    bool: BOOL,
    int: INT64,
    float: FLOAT64,
    complex: np.dtype(complex),
    str: TEXT,
    bytes: BYTES,
}
_NUMPY_SCALARS = {np.dtype(code).type for code in "?bhilqBHILQefdFDMm"}
_PLAIN = {*_DTYPES, *_NUMPY_SCALARS, list, dict, NoneType}
_CONVERSIONS: list[tuple[Any, Any]] = [
    (str, str.__str__),
    (bytes | bytearray | memoryview, bytes),
    (int, int),
    (float, float),
    (list | tuple | range, list),
    (Mapping, dict),
]
_MICROSECOND = datetime.timedelta(microseconds=1)


class ValueType:
    """The type of some values, as far as they have been observed.

    At depth 0 they are the rows of a table, at depth 1 a column, and below that parts of one.
    """

    def __init__(self, path: Path, choices: Choices, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise LimitError(f"values nest deeper than {_DEEPEST} levels", "flatten them")
        self._path, self._choices, self._depth = path, choices, depth
        self._form: type | None = None if depth else dict
        """`list`, `dict`, `ndarray`, or `object` for single values."""
        self._inner: ValueType | None = None
        """If the values are lists, the type of their entries."""
        self._members: dict[str, ValueType] = {}
        self._has_keys = False
        """A dict that never has a key counts as a null, so that its column still makes a field."""
        self._shape: tuple[int, ...] | None = None
        self._dtypes: set[DType] = set()
        self._empties: set[tuple[DType, tuple[int, ...]]] = set()
        """The dtype and item shape of a ragged column's empty rows."""
        self._is_ragged = is_among(path, choices.ragged)
        self._asked_dtype = choices.dtype_of(path)
        self._is_metadata = bool(path) and dotted(path) in choices.metadata

    def observing(self, values: list[Any], rows: range) -> ValueType:
        """A copy that has also seen these rows."""
        after = copy.deepcopy(self)
        after._observe(values[rows.start : rows.stop])
        return after

    def _observe(self, values: list[Any]) -> None:
        if self._is_metadata:
            return
        with naming(self._path):
            values, types = self._normalized(values)
            found = values
            if NoneType in types or self._is_ragged:
                found = [value for value in values if value is not None and self._is_typed(value)]
            self._observe_own(found, set(map(type, found)) if found is not values else types)
        if self._form is list:
            self._inner = self._inner or ValueType(self._path, self._choices, self._depth + 1)
            self._inner._observe(list(chain.from_iterable(found)))
        elif self._form is dict:
            self._observe_members(found)

    def _normalized(self, values: list[Any]) -> tuple[list[Any], set[type]]:
        if self._asked_dtype is not None:  # As text, a decimal of any length can be cast.
            values = [str(v) if isinstance(v, decimal.Decimal) else v for v in values]
        return _normalized(values)

    def _is_typed(self, value: Any) -> bool:
        """Whether the value helps to decide the column's type.

        An empty row of a ragged column does not. Its type is noted, in case all rows are empty.
        """
        if not (self._is_ragged and type(value) in (list, np.ndarray)) or len(value):
            return True
        if isinstance(value, np.ndarray):
            self._empties.add((of_any_width(value.dtype), value.shape[1:]))
        self._empties = self._empties or {(FLOAT64, ())}
        return False

    def _observe_own(self, values: list[Any], types: set[type]) -> None:
        forms = {each if each in _FORMS else object for each in types}
        forms |= {self._form} if self._form else set()
        if len(forms) > 1:
            raise _mixed(_FORMS[form] for form in forms)
        self._form = forms.pop() if forms else None
        if self._form is np.ndarray:
            self._observe_shapes({array.shape[self._is_ragged :] for array in values})
            self._dtypes |= {of_any_width(array.dtype) for array in values}
            refuse_integers_beside_floats(self._dtypes)
        elif self._form is object:
            self._dtypes |= {_DTYPES[each] for each in types & _DTYPES.keys()}
            if types - _DTYPES.keys():
                self._dtypes |= {value.dtype for value in values if isinstance(value, np.generic)}
            integers = values if len(types) == 1 else filter(_is_int, values)
            if int in types and max(integers) >= 2**63:
                self._dtypes.add(UINT64)
            is_cast = self._asked_dtype is not None and BYTES not in self._dtypes
            if is_cast and TEXT in {self._asked_dtype, *self._dtypes}:
                self._dtypes = {TEXT}  # The other values are spelled out.
        if self._empties and self._form is not None and self._form in (dict, object):
            raise _mixed([_FORMS[list], _FORMS[self._form]])
        if len(families := set(map(family, self._dtypes))) > 1:
            can_be_text = self._form is object and family(BYTES) not in families
            raise _mixed(families, NeedsTextError if can_be_text else UnfitError)

    def _observe_shapes(self, shapes: set[tuple[int, ...]]) -> None:
        if len(shapes := shapes if self._shape is None else shapes | {self._shape}) > 1:
            raise SchemaError(
                f"its arrays have {'items of ' * self._is_ragged}the shapes {sorted(shapes)[:3]}",
                "they may differ on their first axis only, if the column is named in ragged= or "
                "given as mds.Ragged.from_rows(arrays)",
            )
        self._shape = shapes.pop() if shapes else None

    def _observe_members(self, values: list[dict[Any, Any]]) -> None:
        by_key = defaultdict(list)
        for value in values:
            for key, member in value.items():
                by_key[key].append(member)
        self._has_keys |= bool(by_key)
        for key, members in by_key.items():
            if self.reads(key):
                self._member(key)._observe(members)
            if len(self._choices.seen) > MOST_COLUMNS:
                raise LimitError(
                    f"{dotted((*self._path, key))!r:.60} makes over {MOST_COLUMNS:,} columns",
                    "if a dict's keys are data, name it in metadata= or leave it out",
                )

    def reads(self, key: object) -> bool:
        return self._choices.reads((*self._path, checked_key(key)))

    def _member(self, key: str) -> ValueType:
        if key not in self._members:
            self._members[key] = ValueType((*self._path, key), self._choices, self._depth + 1)
        return self._members[key]

    def add(self, columns: Columns, values: list[Any]) -> None:
        """Convert values that have been observed."""
        name = dotted(self._path)
        if self._is_metadata:
            columns.metadata[name] = values
            return
        values, types = self._normalized(values)
        present = _present(values, types)
        if self._form is dict and self._path and not self._has_keys:
            ValueType(self._path, self._choices, self._depth).add(columns, [None] * len(values))
        elif self._form is dict:
            for key, member in self._members.items():
                member.add(columns, [value.get(key) if value else None for value in values])
        elif self._inner:
            lists = [() if value is None else value for value in values]
            self._inner.add(inner := Columns([], {}), list(chain.from_iterable(lists)))
            for part in inner.metadata:
                raise SchemaError(
                    f"{part!r} is in a list, so it cannot be metadata", f"name {name!r}"
                )
            offsets = offsets_of(list(map(len, lists)))
            columns.flat.extend(flat.under(offsets, present) for flat in inner.flat)
        else:
            with naming(self._path):
                columns.flat.append(self._flat_column(values, present))

    def _flat_column(self, values: list[Any], present: Array | None) -> FlatColumn:
        dtype, shape = common_dtype(self._dtypes), self._shape or ()
        if self._form is None and self._empties:
            # An empty list is float64 only by default, so any other type says more.
            dtype, shape = max(
                self._empties, key=lambda each: (len(each[1]), each[0] != FLOAT64, str(each))
            )
        elif self._form is not np.ndarray:
            if self._asked_dtype is not None and dtype == TEXT:
                values = [value if value is None else str(value) for value in values]
            elements = encoded(_elements(values, dtype))
            return FlatColumn(self._path, dtype, elements, (present,), is_untyped=not self._dtypes)
        if not self._is_ragged:
            return flat_column(self._path, _stacked(values, dtype, shape), present)
        blank = blanks((0, *shape), dtype)
        rows = [cast_exactly(v, dtype) if v is not None and len(v) else blank for v in values]
        items = flat_column(self._path, np.concatenate([blank, *rows]))
        return items.under(offsets_of(list(map(len, rows))), present)


def one_array(values: list[Any]) -> tuple[Array, Array | None]:
    """Single values, or arrays of one shape, as one array; and which are not None, unless all.

    It is a `SchemaError` if no dtype holds them all exactly.
    """
    values, types = _normalized(values)
    if types & {list, dict}:
        raise SchemaError("it holds lists or dicts", "flatten it")
    found = ValueType((), Choices(), depth=1)
    found._observe(values)
    dtype, shape = common_dtype(found._dtypes), found._shape
    array = _elements(values, dtype) if shape is None else _stacked(values, dtype, shape)
    return array, _present(values, types)


def _present(values: list[Any], types: set[type]) -> Array | None:
    return np.array([value is not None for value in values], bool) if NoneType in types else None


def _stacked(arrays: list[Any], dtype: DType, shape: tuple[int, ...]) -> Array:
    blank = blanks(shape, dtype)
    rows = [blank if row is None else cast_exactly(row, dtype) for row in arrays]
    return np.stack([blank, *rows])[1:]  # `stack` needs at least one.


def _elements(values: list[Any], dtype: DType) -> Array:
    """Single values as an array, with a blank for each None."""
    blank = blanks((), dtype)[()]
    values = [blank if value is None else value for value in values]
    if is_string(dtype):
        return cast_exactly(to_storable(np.fromiter(values, BYTES, len(values))), dtype)
    if dtype.kind in "Mm":
        times = (t if t.dtype == dtype else cast_exactly(t.reshape(1), dtype)[0] for t in values)
        return np.array(list(times), dtype)
    if dtype == INT64:  # The usual case, which NumPy checks faster than the code below.
        with suppress(OverflowError):
            return np.array(values, dtype)
    integers = [int(value) for value in values if isinstance(value, int | np.integer)]
    if kind(dtype) in "iu":
        values, bounds = integers, np.iinfo(dtype)
        extremes = min(values, default=0), max(values, default=0)
        wrong = (n for n in extremes if not bounds.min <= n <= bounds.max)
    else:
        wrong = (n for n in integers if abs(n) > 2**53 and (abs(n) >= 2**1023 or float(n) != n))
    for number in wrong:
        raise NeedsTextError(
            f"its values make it {dtype}, which cannot hold the integer {number!r:.40}",
            "convert the column to floats or to text",
        )
    return np.array(values, dtype)


def _is_int(value: object) -> bool:
    return type(value) is int


def _mixed(kinds: Iterable[str], error: type[UnfitError] = UnfitError) -> UnfitError:
    return error(f"it holds both {' and '.join(sorted(kinds))}", "convert them to one type")


def _normalized(values: list[Any]) -> tuple[list[Any], set[type]]:
    """The values as plain ones, and the types of those."""
    if not (types := set(map(type, values))) <= _PLAIN:
        values = [value if type(value) in _PLAIN else _plain(value) for value in values]
        types = set(map(type, values))
    return values, types


def is_masked_value(value: Any) -> bool:
    """Whether it is `np.ma.masked`, or another array of no axes whose one value is masked."""
    return isinstance(value, np.ma.MaskedArray) and not value.ndim and bool(np.ma.is_masked(value))


def _plain(value: Any) -> Any:
    """The value as one of the plain types, a NumPy scalar or a NumPy array."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, decimal.Decimal):
        return _decimal(value)
    if isinstance(value, np.generic) and value.dtype.kind not in "US":
        return to_storable(np.reshape(value, 1))[0]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _time(value)
    for types, convert in _CONVERSIONS:
        if isinstance(value, types):
            return convert(value)
    if isinstance(value, uuid.UUID):
        return value.bytes  # As Arrow holds one.
    is_ragged = isinstance(shape := getattr(value, "shape", None), tuple) and None in shape
    if is_ragged or getattr(value, "dtype", None) == BYTES:
        return list(value)
    if is_masked_value(value):
        return None
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return _array(value)
    raise SchemaError(
        f"a {type(value).__name__} cannot be stored", "convert it to a number, text or bytes"
    )


def _array(value: Any) -> Any:
    """An array, tensor or foreign column that is one row's value."""
    if type(value) is np.ndarray and value.ndim:
        return to_storable(value)
    if not is_foreign(type(value)):
        return to_storable(by_numpy(value)) if np.ndim(value) else _plain(np.asarray(value)[()])
    if (array := shared_array(value)) is not None:
        return array
    columns = [flat for each in columns_by_path(value).items() for flat in _flatten(*each)]
    return field_arrays(columns, len(value), keeps_classes=False).plain_array(value)


def _flatten(path: Path, column: Any) -> list[FlatColumn]:
    if (array := shared_array(column)) is not None:
        return [flat_column(path, array)]
    if not hasattr(column, "to_pylist"):
        return [flat_column(path, *one_array(python_values(column)))]
    from mds.core.convert.arrow import Flattener, combined, pa

    Flattener(Choices()).add(found := Columns([], {}), path, combined(pa.chunked_array(column)))
    return found.flat


def python_values(column: Any) -> list[Any]:
    """The values of a column of pandas or polars, with None for each null."""
    if hasattr(column, "isna"):  # pandas, whose null among text is NaN.
        return [None if null else each for each, null in zip(column, column.isna(), strict=True)]
    return list(column)


def _decimal(value: decimal.Decimal) -> int | float:
    if value.is_finite() and int(value.as_tuple().exponent) in range(20):
        return int(value)
    return exact_float(value)


def _time(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # A time of pandas, which may have nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.time) and not value.tzinfo:
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta) and abs(value // _MICROSECOND) < 2**63:
        return np.timedelta64(value // _MICROSECOND, "us")
    if not isinstance(value, datetime.date):
        raise UnfitError(f"no dtype holds {value!r:.60}", "convert it to a number")
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value)
