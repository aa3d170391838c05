"""Recognising the arrays of other libraries without importing them, and NumPy's view of each."""

import re
import sys
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import Array, dtype_name, parse_dtype, to_python, to_storable

_LARGEST_EXACT_FLOAT = 2**53
# The names, in lower case, of those types of pandas, polars and Arrow that NumPy has too.
_NUMPY_TYPES = re.compile(
    r"(bool(ean)?|u?int(8|16|32|64)|float(32|64)?|double)(\[pyarrow\])?"
    r"|date|(datetime|duration)\(.*\)"
)


def is_foreign(kind: type) -> bool:
    """Whether it is a column or table of pandas, polars or Arrow.

    NumPy alone converts those with loss: beside one null, it rounds all integers to floats.
    """
    is_pandas = any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__)
    return is_arrow(kind) or (is_pandas and hasattr(kind, "__array__"))


def is_arrow(data: object) -> bool:
    exports = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    return exports and not _is_pil_image(data)  # A PIL image does too, but is no column.


def _is_pil_image(data: object) -> bool:
    """For an instance or its class."""
    pillow, kind = sys.modules.get("PIL.Image"), data if isinstance(data, type) else type(data)
    return pillow is not None and issubclass(kind, pillow.Image)


def is_set(data: object) -> bool:
    """Whether it is one of this package's sets, which also pass for Arrow data."""
    return hasattr(type(data), "features_masks")


def columns_by_path(data: Any) -> dict[tuple[str, ...], Any]:
    """A table's columns by name, or by position if names repeat. A lone column has no name."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.MultiIndex):
        data = data.to_frame(index=False, allow_duplicates=True)
    if pandas and isinstance(data, pandas.DataFrame):
        pairs = list(data.items())
    elif hasattr(type(data), "column_names"):  # A Series has its labels as attributes.
        pairs = list(zip(data.column_names, data.columns, strict=True))
    elif hasattr(type(data), "get_columns"):
        pairs = [(column.name, column) for column in data.get_columns()]
    else:
        return {(): data}
    is_unique = len({str(name) for name, _ in pairs}) == len(pairs)
    return {(str(name if is_unique else n),): column for n, (name, column) in enumerate(pairs)}


def shared_array(data: Any) -> Array | None:
    """A foreign column or table as NumPy sees it, if that needs no conversion. Otherwise None.

    That is so if it has no nulls and one type, which NumPy has too. Its memory is shared wherever
    its library allows.
    """
    columns = columns_by_path(data)
    types = set(map(_numpy_type, columns.values()))
    if None in types or len(types) > 1:
        return None
    is_table = () not in columns
    if is_table and any(map(_is_polars_array, columns.values())):
        return None  # NumPy would get objects.
    array = np.asarray(data)
    return None if array.dtype == object else to_storable(array)


def _numpy_type(column: Any) -> str | None:
    """The name of the column's type, if NumPy has that type and the column has no nulls."""
    if isinstance(dtype := getattr(column, "dtype", None), np.dtype):
        has_null_times = dtype.kind in "Mm" and getattr(column, "hasnans", False)
        return None if dtype.kind == "O" or has_null_times else dtype.name
    name = str(getattr(column, "type", None) if dtype is None else dtype).lower()
    if not (_NUMPY_TYPES.fullmatch(name) or _is_polars_array(column)):
        return None
    nulls = column.isna().sum() if hasattr(column, "isna") else column.null_count
    if nulls() if callable(nulls) else nulls:
        return None
    return _numpy_type(column.reshape((-1,))) if _is_polars_array(column) else name


def _is_polars_array(column: Any) -> bool:
    """Whether it is a column of polars whose rows are arrays of one shape."""
    return type(getattr(column, "dtype", None)).__name__ == "Array"


def holds_nulls(column: object) -> SchemaError:
    return SchemaError(
        f"the {type(column).__name__} holds nulls, and no mask can mark them here",
        "fill them first",
    )


def by_numpy(data: Any) -> Array:
    """What NumPy makes of lists or a tensor, unless that can be seen to lose something."""
    refuse_pil_image(type(data))
    try:
        if str(getattr(data, "dtype", "")) == "torch.bfloat16":
            return np.asarray(data.view(sys.modules["torch"].int16)).view(parse_dtype("bfloat16"))
        array = np.asanyarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(
            f"a {type(data).__name__} does not convert to an array ({error})",
            "for rows of unequal length, use mds.Ragged.from_rows"
            if isinstance(error, ValueError)
            else None,
        ) from None
    refuse_masked(type(array))
    array = np.asarray(array)
    # If the data had this dtype already, NumPy converted nothing and so lost nothing.
    if str(array.dtype) in str(getattr(data, "dtype", "")).lower():
        return array
    return _without_loss(data, array)


def refuse_masked(kind: type) -> None:
    if (masked := sys.modules.get("numpy.ma")) and issubclass(kind, masked.MaskedArray):
        raise SchemaError(
            "a numpy.ma array would lose its mask",
            "for a field, pass mds.Field(a.data, mask=~np.ma.getmaskarray(a)) or use "
            "mds.from_table; for a row or a mask, pass a.filled(0)",
        )


def refuse_pil_image(kind: type) -> None:
    if _is_pil_image(kind):
        raise SchemaError(
            "a PIL image is no array, as NumPy would lose its palette and orientation",
            "import image files with mds.read_folder, or store their bytes and call decode_images; "
            'for the pixels alone, pass np.asarray(image.convert("RGB"))',
        )


def _without_loss(data: Any, array: Array) -> Array:
    """Refuse `array` if NumPy, to find one dtype, made text of numbers, rounded or wrapped any."""
    large = array.dtype.kind in "fc" and (np.abs(array) >= np.float64(_LARGEST_EXACT_FLOAT)).any()
    if not (large or array.dtype.kind in "USmM") or not array.ndim:
        return array
    items = np.asarray(data.astype(object) if hasattr(data, "astype") else data, dtype=object)
    if large:  # A NumPy integer compares equal to the float that it rounds to.
        items = np.frompyfunc(to_python, 1, 1)(items)
    if large and all(type(item) is int and 0 <= item < 2**64 for item in items.flat):
        return items.astype(np.uint64)
    known = array == array
    if array.dtype.kind in "mM":
        pairs = zip(items[known], array[known], strict=True)
        changed = any(isinstance(a, np.generic) and b.astype(a.dtype) != a for a, b in pairs)
    else:
        changed = bool((items[known] != array[known].astype(object)).any())
    element = {"U": str, "S": bytes}.get(array.dtype.kind)
    if changed and element and all(isinstance(item, element) for item in items.flat):
        return items  # A fixed width drops the NULs at a value's end.
    if changed:
        raise SchemaError(
            f"mixed items would change on conversion to {dtype_name(array.dtype)}",
            "convert them to one type yourself, or make them separate fields",
        )
    return array
