"""The element types that a set can hold, and conversions that lose nothing."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mds.base.errors import SchemaError, import_extra
from mds.core.foreign import is_foreign, unpack

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)
INT64 = np.dtype(np.int64)
# Strings: values of any length. NumPy's "U" and "S" are fixed-width, and are not called strings.
TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype(object)

_NAMES = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|complex(64|128)|[US][1-9][0-9]{0,7}"
    r"|(datetime|timedelta)64(\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\])?"
)
_LARGEST_EXACT_FLOAT = 2**53
_DEEPEST_LIST = 64  # NumPy allows no more axes, and a list may hold itself.
_STRINGS = {"text": TEXT, "bytes": BYTES}
_STRING_OF_KIND = {"U": TEXT, "T": TEXT, "S": BYTES, "O": BYTES}


def is_string(dtype: DType) -> bool:
    return dtype.kind in "TO"


def of_any_width(dtype: DType) -> DType:
    """For text or bytes, the string dtype that holds them. Any other dtype stays."""
    return _STRING_OF_KIND.get(dtype.kind, dtype)


@lru_cache(maxsize=1024)
def dtype_name(dtype: DType) -> str:
    """The name that files and messages use."""
    if is_string(dtype):
        return "text" if dtype.kind == "T" else "bytes"
    return dtype.str[1:] if dtype.kind in "US" else dtype.name


def parse_dtype(name: str) -> DType:
    if name in _STRINGS:
        return _STRINGS[name]
    if not _NAMES.fullmatch(name):
        raise _cannot_store(f"dtype {name!r}")
    dtype: DType = np.dtype(
        import_extra("ml_dtypes", "bfloat16").bfloat16 if name == "bfloat16" else name
    )
    return dtype


def _cannot_store(what: str, remedy: str | None = None) -> SchemaError:
    return SchemaError(
        f"{what} cannot be stored",
        remedy or "convert it with .astype() to bool, a number, a time, text or bytes",
    )


def require_storable(dtype: DType) -> None:
    if dtype.names:
        raise _cannot_store(
            f"records, with the columns {list(dtype.names)!r:.300},",
            "given them as an array `a`, use mds.from_table({n: a[n] for n in a.dtype.names})",
        )
    parse_dtype(dtype_name(dtype))


def to_python(value: Any) -> Any:
    """One element of an array as a plain value. Strings are such already."""
    return value.item() if isinstance(value, np.generic) else value


def kind(dtype: DType) -> str:
    """NumPy's letter for the family, with bfloat16 among the floats."""
    return "f" if dtype.kind == "V" else dtype.kind


def without_bfloat16(array: Array) -> Array:
    """As float32, if it is bfloat16, which NumPy does not sort or search for NaN."""
    return array.astype(np.float32) if array.dtype.kind == "V" and not array.dtype.names else array


def widest(dtypes: Iterable[DType]) -> DType | None:
    """The dtype that holds all of these, if they are of one family."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    kinds = {kind(dtype) for dtype in distinct}
    if kinds in ({"U", "T"}, {"S", "O"}):
        return _STRING_OF_KIND[kinds.pop()]
    if len(kinds) > 1 or not kinds <= set("iufcUS"):
        return None
    largest = max(distinct, key=lambda dtype: dtype.itemsize)
    # Neither of float16 and bfloat16 holds the other.
    return np.dtype(np.float32) if kinds == {"f"} and largest.itemsize == 2 else largest


def refuse_integers_beside_floats(dtypes: Iterable[DType]) -> None:
    """For the NumPy rows of one column. Their scales most often differ, as those of audio do."""
    names = {kind(dtype): dtype_name(dtype) for dtype in set(dtypes)}
    integer, floating = names.get("i") or names.get("u"), names.get("f") or names.get("c")
    if integer and floating:
        raise SchemaError(
            f"it has rows of {integer} beside rows of {floating}, whose scales may differ",
            "bring them to one scale, and convert them with .astype()",
        )


def to_array(data: Any) -> Array:
    """`data` as an array of a supported dtype, sharing its memory where possible."""
    if type(data) is np.ndarray:
        array = data
    elif is_foreign(type(data)):
        array = _without_nulls(data)
    else:
        array = by_numpy(data) if (strings := _listed_strings(data)) is None else strings
    if array.ndim == 0:
        raise SchemaError(
            f"expected an array with the examples on axis 0, found a {type(data).__name__} with "
            "no axes",
            _way_to_axes(array[()]),
        )
    if is_string(array.dtype):
        return array if array.dtype == TEXT else _to_strings(array.astype(object, copy=False))
    require_storable(array.dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _listed_strings(data: Any) -> Array | None:
    """Plain lists of `str` or `bytes`, as objects. NumPy's fixed width would cut edits."""
    first = data
    for _ in range(_DEEPEST_LIST):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    if first is data or not isinstance(first, str | bytes):
        return None
    with suppress(ValueError):  # Rows of unequal shapes, which `by_numpy` explains.
        objects = np.array(data, object)
        element = str if isinstance(first, str) else bytes
        if all(issubclass(each, element) for each in set(map(type, objects.flat))):
            return objects
    return None


def _way_to_axes(value: object) -> str:
    if hasattr(value, "toarray"):
        return "make a sparse matrix dense with .toarray()"
    if hasattr(value, "collect"):
        return "pass its .collect()"
    if isinstance(value, Mapping):
        return "for a dict of columns, use mds.from_table"
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return "pass list() of it"
    return "give a value for each example, or put one about the whole set in attrs"


def _without_nulls(column: Any) -> Array:
    values, present, _ = unpack(column, keeps_classes=False)
    if present is not None:
        raise SchemaError(
            f"the {type(column).__name__} holds nulls, and no mask can mark them here",
            "fill them first",
        )
    if not isinstance(values, np.ndarray):
        raise SchemaError(f"the {type(column).__name__} holds lists", "flatten it")
    return values


def _to_strings(objects: Array) -> Array:
    types = set(map(type, objects.flat))
    if all(issubclass(each, bytes) for each in types):
        return objects
    if not all(issubclass(each, str) for each in types):
        names = " and ".join(sorted(each.__name__ for each in types)[:4])
        raise _cannot_store(
            f"dtype 'object', with items of type {names},",
            "mds.from_table({name: values}) takes numbers, lists and None among objects; "
            "convert any others to one of those, or to text",
        )
    try:
        # As a list, since NumPy converts its own fixed-width scalars in another way.
        return np.array(list(map(str.__str__, objects.flat)), TEXT).reshape(objects.shape)
    except UnicodeEncodeError as error:
        problem = f"{error.object!r:.60} holds a lone surrogate, which is not text"
        raise SchemaError(problem, "remove it, or store bytes") from None


def by_numpy(data: Any) -> Array:
    """What NumPy makes of `data`, unless that can be seen to lose something."""
    if isinstance(data, list | tuple):
        data = _with_plain_rows(data)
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
    _refuse_masked(type(array))
    array = np.asarray(array)
    # If the data had this dtype already, NumPy converted nothing and so lost nothing.
    if str(array.dtype) in str(getattr(data, "dtype", "")).lower():
        return array
    return _without_loss(data, array)


def _with_plain_rows(rows: Any) -> Any:
    """Nested lists, with arrays in place of the foreign columns in them."""
    level, depth = rows, 0
    while level and depth < _DEEPEST_LIST:
        for each in (types := set(map(type, level))):
            _refuse_masked(each)
        if np.ndarray in types:
            refuse_integers_beside_floats(row.dtype for row in level if type(row) is np.ndarray)
        if any(map(is_foreign, types)):
            return [to_array(row) if is_foreign(type(row)) or depth else row for row in rows]
        # Lists of numbers are not searched, as that would double the time that they take.
        lists = (row for row in level if isinstance(row, list | tuple) and row)
        level = (
            [item for row in lists if not np.isscalar(row[0]) for item in row]
            if types & {list, tuple}
            else ()
        )
        depth += 1
    return rows


def _refuse_masked(kind: type) -> None:
    if (masked := sys.modules.get("numpy.ma")) and issubclass(kind, masked.MaskedArray):
        raise SchemaError(
            "a numpy.ma array would lose its mask",
            "for a field, pass mds.Field(a.data, mask=~np.ma.getmaskarray(a)) or use "
            "mds.from_table; for a row or a mask, pass a.filled(0)",
        )


def _without_loss(data: Any, array: Array) -> Array:
    """Refuse `array` if NumPy, to find one dtype, made text of numbers, rounded or wrapped any."""
    large = array.dtype.kind in "fc" and (np.abs(array) >= np.float64(_LARGEST_EXACT_FLOAT)).any()
    if not (large or array.dtype.kind in "USmM") or not array.ndim:
        return array
    items = np.asarray(data.astype(object) if hasattr(data, "astype") else data, dtype=object)
    if large:  # NumPy's own integers pass for equal to the floats that they round to.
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


def is_unicode(fixed: Array) -> bool:
    """Whether fixed-width text can be UTF-8. NumPy lets it hold any 32 bits."""
    points = as_bytes(fixed).view(np.uint32)
    return not ((points > sys.maxunicode) | ((points >= 0xD800) & (points < 0xE000))).any()


def cast_exactly(array: Array, dtype: DType) -> Array:
    """Cast, allowing floats to round but nothing to wrap, overflow or be cut."""
    if array.dtype == dtype:
        return array
    source, target = kind(array.dtype), kind(dtype)
    numbers = source in "biuf" and target in "biufc"
    if not array.size:
        return np.empty(array.shape, dtype)
    if is_string(dtype) and of_any_width(array.dtype) == dtype:
        if source == "U" and not is_unicode(array):
            raise SchemaError("it holds a lone surrogate, which is not text", "remove it")
        return _to_strings(array.astype(object))
    if numbers or source == target or (source == "i" and target in "mM"):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            if target in "fc" and source in "fc":
                kept = np.isfinite(cast) == np.isfinite(array)
            elif numbers:
                kept = (cast.real.astype(array.dtype) == array) & ((cast.real < 0) == (array < 0))
            else:
                kept = (cast.astype(array.dtype) == array) | (array != array)
        if kept.all():
            return cast
        array = array[~kept]
    raise SchemaError(f"{dtype_name(dtype)} cannot hold {array.item(0)!r}")


def as_bytes(array: Array) -> Bytes:
    """The elements in C order, as flat bytes. It copies only a strided array."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_bytes(data: Bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, data)


def canonical_bytes(array: Array) -> Bytes:
    """As `as_bytes`, with one bit pattern for every NaN."""
    data = as_bytes(array)
    if kind(array.dtype) not in "fc":
        return data
    floats = data.view(array.real.dtype)
    with np.errstate(invalid="ignore"):
        missing = np.isnan(floats)
    if missing.any():
        floats = floats.copy()
        floats[missing] = np.nan
    return floats.view(np.uint8)
