"""The element types that a set can hold, and casts that lose nothing."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mds.base.errors import ArgumentError, SchemaError, import_extra

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]
Classes: TypeAlias = tuple[str | int, ...]

BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
FLOAT64 = np.dtype(np.float64)
# Strings: values of any length. NumPy's "U" and "S" are fixed-width, and are not called strings.
TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype(object)

_NAMES = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|complex(64|128)|[US][1-9][0-9]{0,7}"
    r"|(datetime|timedelta)64(\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\])?"
)
_FAMILIES = {"b": "bools", "T": "text", "O": "bytes", "M": "times", "m": "durations"}
_STRINGS = {"text": TEXT, "bytes": BYTES}
_STRING_OF_KIND = {"U": TEXT, "T": TEXT, "S": BYTES, "O": BYTES}

ATTOSECONDS: dict[str, int] = {
    unit: 1000**n for n, unit in enumerate(["as", "fs", "ps", "ns", "us", "ms", "s"])
}
"""The length of each of NumPy's units of time that has a fixed one."""
ATTOSECONDS |= {
    unit: seconds * 10**18
    for unit, seconds in [("m", 60), ("h", 3600), ("D", 86_400), ("W", 604_800)]
}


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


def to_dtype(given: Any) -> DType:
    """A dtype as users name it: as NumPy does, but `str` and `bytes` have any length."""
    try:
        is_ours = isinstance(given, str) and given in (*_STRINGS, "bfloat16")
        dtype = of_any_width(
            parse_dtype(given) if is_ours else np.dtype("" if given is None else given)
        )
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentError(
            f"{given!r:.40} is not a dtype", 'name one such as "float32", "int64" or "text"'
        ) from None
    require_storable(dtype)
    if dtype.kind in "Mm" and np.datetime_data(dtype)[0] == "generic":
        raise ArgumentError(f"{dtype.name} has no unit", f'name one, as in "{dtype.name}[us]"')
    return dtype if dtype.isnative else dtype.newbyteorder("=")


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
    """One element of an array as a plain value. A string is one already."""
    return value.item() if isinstance(value, np.generic) else value


def kind(dtype: DType) -> str:
    """As `dtype.kind`, but bfloat16 counts as a float."""
    return "f" if dtype.kind == "V" else dtype.kind


def without_bfloat16(array: Array) -> Array:
    """As float32, if it is bfloat16, which NumPy does not sort or search for NaN."""
    return array.astype(np.float32) if array.dtype.kind == "V" and not array.dtype.names else array


def widest(dtypes: Iterable[DType]) -> DType | None:
    """The dtype that holds all of these, if they are of one kind, such as signed integers."""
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


def holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` is of the same kind as `narrow`, and has room for all its values."""
    # Test for None first, since NumPy finds None equal to float64.
    return (common := widest([wide, narrow])) is not None and common == wide


def family(dtype: DType) -> str:
    """Such as "numbers" or "text". Values of different families never share a column."""
    return _FAMILIES.get(of_any_width(dtype).kind, "numbers")


def common_dtype(dtypes: set[DType]) -> DType:
    """The best dtype for values of one family. Casting refuses an integer that it cannot hold."""
    kinds = set(map(kind, dtypes))
    if dtypes and (same := widest(dtypes)) is not None:
        return same
    if kinds and kinds <= set("Mm"):
        return np.result_type(*dtypes)
    if kinds == set("iu"):
        return UINT64 if UINT64 in dtypes else np.result_type(*dtypes)
    return np.dtype(complex if "c" in kinds else float)


def holding_all(dtypes: set[DType]) -> list[DType]:
    """The dtypes that may hold the values of these side by side, best first."""
    if (same := widest(dtypes)) is not None:
        return [same]
    kinds = set(map(kind, dtypes))
    if not (kinds <= set("biufc") or kinds in ({"M"}, {"m"})):
        return []
    common = np.result_type(*(np.float32 if each.kind == "V" else each for each in dtypes))
    is_rounding = kinds <= set("biu") and common.kind == "f"
    return [INT64, UINT64, common] if is_rounding else [common]


def blanks(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros or empty strings, to stand in for missing values."""
    return np.full(shape, b"", dtype) if dtype == BYTES else np.zeros(shape, dtype)


def refuse_integers_beside_floats(dtypes: Iterable[DType]) -> None:
    """Check the NumPy rows of one column: int16 and float32 audio, say, differ in scale."""
    names = {kind(dtype): dtype_name(dtype) for dtype in set(dtypes)}
    integer, floating = names.get("i") or names.get("u"), names.get("f") or names.get("c")
    if integer and floating:
        raise SchemaError(
            f"it has rows of {integer} beside rows of {floating}, whose scales may differ",
            "bring them to one scale, and convert them with .astype()",
        )


def to_storable(array: Array) -> Array:
    """The array in a supported dtype and native byte order. It is copied only if it must be."""
    if is_string(array.dtype):
        return array if array.dtype == TEXT else _to_strings(array.astype(object, copy=False))
    require_storable(array.dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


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
