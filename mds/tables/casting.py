"""The argument `types`: a column in the dtype that the user asks for."""

from dataclasses import replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.convert.choices import Choices
from mds.core.convert.flat import Columns, FlatColumn, encoded
from mds.core.convert.values import ValueType
from mds.core.dtypes import BYTES, TEXT, Array, DType, blanks, cast_exactly, dtype_name, family

_REMEDY = "correct it, name it in nulls= if it marks a gap in CSV, or ask for another type"


def cast(flat: FlatColumn, dtype: DType) -> FlatColumn:
    """Floats may round. Any other value that the dtype cannot hold exactly is an error."""
    if (flat := flat.without_classes()).dtype == dtype:
        return flat
    where = slice(None) if flat.present[-1] is None else flat.present[-1]
    elements = blanks((len(flat.elements),), dtype)
    if len(values := flat.decoded()[where]):
        with concerning("types", _REMEDY):
            elements[where] = _converted(values, dtype)
    return replace(flat, dtype=dtype, elements=encoded(elements))


def _converted(values: Array, dtype: DType) -> Array:
    if values.dtype == BYTES:
        try:
            values = np.array([each.decode() for each in values], TEXT)
        except UnicodeDecodeError as error:
            raise SchemaError(f"{error.object!r:.60} is not UTF-8") from None
    if dtype == TEXT:
        return values.astype(TEXT)
    if dtype == BYTES:
        return np.array([each.encode() for each in values.astype(TEXT).tolist()], BYTES)
    if values.dtype == TEXT:
        from mds.core.convert.arrow import pa
        from mds.tables.cells import as_dtype

        return as_dtype(pa.array(values.tolist(), pa.string()), dtype)
    if family(dtype) in ("times", "durations") and family(values.dtype) != family(dtype):
        raise SchemaError(f"{dtype_name(dtype)} cannot hold {values.item(0)!r}")
    return cast_exactly(values, dtype)


def cast_values(values: list[Any], dtype: DType) -> list[Any]:
    """As `cast`, for a column of single values that goes into the metadata."""
    found = ValueType(("",), Choices(types={"": dtype}), 1).observing(values, range(len(values)))
    found.add(columns := Columns([], {}), values)
    if len(columns.flat) != 1 or columns.flat[0].axes or columns.flat[0].path != ("",):
        raise SchemaError("in the metadata, only single values are cast", "leave it out of types=")
    elements = cast(columns.flat[0], dtype).decoded()
    return [None if old is None else new for old, new in zip(values, elements, strict=True)]
