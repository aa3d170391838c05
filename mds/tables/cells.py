"""Cells of text as numbers, bools and times. Importing this module imports pyarrow."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import SchemaError
from mds.core.convert.arrow import pa
from mds.core.dtypes import Array, DType, cast_exactly, dtype_name, kind

import pyarrow.compute as pc  # isort: skip (the import above says how to install it)

Parse: TypeAlias = Callable[[Any], Any]
"""Gives the values of an Arrow array of cells, or raises `ValueError` if one does not fit."""

# Arrow's casts are slow to fail, so each is tried on this many cells first.
_FIRST_CELLS = 16
_LARGEST_EXACT_FLOAT = 2**53


def _matching(pattern: str, cells: Any) -> Any:
    """The cells themselves, if each is of this form."""
    if pc.all(pc.match_substring_regex(cells, f"^(?i:{pattern})$")).as_py() is False:
        raise ValueError
    return cells


def _bools(cells: Any) -> Any:
    return _matching("true|false", cells).cast(pa.bool_())


def _numbers(arrow_type: Any, cells: Any) -> Any:
    """Not `007`, `0x1F` or `+49`: as numbers they would lose how they are written."""
    numbers = cells.cast(arrow_type)
    # On the bytes, since a regular expression would take three times as long as the cast.
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    data = np.frombuffer(cells.buffers()[2] or b" ", np.uint8)
    starts, stops = offsets[:-1], offsets[1:]
    starts = starts + (data.take(starts, mode="clip") == ord("-"))
    first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    is_padded = (first == ord("0")) & (second != ord(".")) & (second | 32 != ord("e"))
    if ((is_padded & (stops - starts > 1)) | ((first == ord("+")) & (stops > starts))).any():
        raise ValueError
    return numbers


def _floats(cells: Any) -> Any:
    return _unrounded(_numbers(pa.float64(), cells), cells)


def _unrounded(floats: Any, cells: Any) -> Any:
    """Refuse an integer that may have been rounded, and a number that became infinity."""
    if len(large := cells.filter(pc.greater_equal(pc.abs(floats), float(_LARGEST_EXACT_FLOAT)))):
        _matching(r".*[.ei].*", large)
        _matching(r"[-+]?inf(inity)?", cells.filter(pc.is_inf(floats)))
    return floats


def _times(arrow_type: Any, cells: Any) -> Any:
    return cells.cast(arrow_type)


def has_points(cells: Any) -> bool:
    return bool(pc.any(pc.match_substring(cells, ".")).as_py())


def _with_decimal_comma(cells: Any) -> Any:
    if has_points(cells):
        raise ValueError
    return _floats(pc.replace_substring(cells, ",", "."))


_TIME_TYPES = [pa.date32(), *(pa.timestamp(u, z) for z in (None, "UTC") for u in ("us", "ns"))]
_TIMES: list[Parse] = [partial(_times, each) for each in _TIME_TYPES]
_POINTS_FOR_THOUSANDS: Parse = partial(_matching, r"-?([1-9]\d{0,2}(\.\d{3})+|\d+)")

# A column is read in the first of these ways that fits all of its cells. If none does, it is text.
_READINGS: list[Parse] = [
    _bools,
    partial(_numbers, pa.int64()),
    partial(_numbers, pa.uint64()),
    partial(_matching, "nan|inf|infinity"),  # With no number beside them, these are words.
    _POINTS_FOR_THOUSANDS,  # 1.500 may be 1500, so it stays text.
    _floats,
    _with_decimal_comma,
    *_TIMES,
]
_BETWEEN_SEMICOLONS = (_POINTS_FOR_THOUSANDS, _with_decimal_comma)


def _trimmed(cells: Any) -> Any:
    """Without spaces at either end. A cell of spaces alone is a null."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _parsed(parse: Parse, cells: Any) -> Any:
    """The values, or None if a cell does not fit. Spaces around a value do not matter."""
    with suppress(ValueError):
        parse(cells[:_FIRST_CELLS])
        return parse(cells)
    with suppress(ValueError):
        parse(_trimmed(cells[:_FIRST_CELLS]))
        return parse(_trimmed(cells))
    return None


class CellType:
    """The type of a column of cells, as far as they have been observed."""

    def __init__(self) -> None:
        self._reading, self.has_values = 0, False
        self.is_settled = True
        """False once the type has changed, until the earlier cells have been observed again."""
        self.is_beside_decimal_commas = False
        """If so, `1.500` may be 1500 between any separators."""

    def observe(self, cells: Any, between_semicolons: bool = False) -> None:
        while (values := self._parsed(cells, between_semicolons)) is None:
            self._reading += 1
            self.is_settled &= not self.has_values
        self.has_values |= values.null_count < len(values)
        self.is_settled |= self._reading == len(_READINGS)

    def values(self, cells: Any, between_semicolons: bool = False) -> Any:
        """The cells in the column's type, or None if one does not fit it."""
        if (values := self._parsed(cells, between_semicolons)) is None:
            return None
        if not self.has_values:
            return pa.nulls(len(cells)) if values.null_count == len(cells) else None
        return cells if values.type == cells.type else values

    def _parsed(self, cells: Any, between_semicolons: bool) -> Any:
        if self._reading == len(_READINGS):
            return cells
        parse = _READINGS[self._reading]
        may_group = parse is _POINTS_FOR_THOUSANDS and self.is_beside_decimal_commas
        if parse in _BETWEEN_SEMICOLONS and not (between_semicolons or may_group):
            return None
        return _parsed(parse, cells)


def shows_decimal_commas(cells: Any) -> bool:
    """Whether the first cells are numbers, with a comma that cannot be one between thousands."""
    first = [cell for cell in _trimmed(cells[:_FIRST_CELLS]).to_pylist() if cell]
    are_numbers = all(re.fullmatch(r"-?[\d.]+(,\d+)?", cell) for cell in first)
    return are_numbers and any(re.search(r",(?!\d{3}$)", cell) for cell in first)


def typed(cells: Any) -> Any:
    """A whole column in the type that its cells show."""
    (found := CellType()).observe(cells)
    return found.values(cells)


def as_dtype(cells: Any, dtype: DType) -> Array:
    """Cells with no null among them, in a dtype that the user has named. So `007` is now 7."""
    cells = pc.utf8_trim_whitespace(cells)
    for parse in _parsers_for(dtype):
        if (values := _parsed(parse, cells)) is not None and not values.null_count:
            return cast_exactly(values.to_numpy(zero_copy_only=False), dtype)
    if len(cells) > 1:  # Each may fit in its own way, as a time with a zone beside one without.
        half = len(cells) // 2
        return np.concatenate([as_dtype(cells[:half], dtype), as_dtype(cells[half:], dtype)])
    raise SchemaError(f"{dtype_name(dtype)} cannot hold {cells[0].as_py()!r:.60}")


def _parsers_for(dtype: DType) -> list[Parse]:
    def integers(arrow_type: Any, cells: Any) -> Any:
        # pandas writes 7.0 in a column with gaps. But 7.000 may be seven thousand.
        digits = pc.replace_substring_regex(cells, r"^\+|\.0{0,2}$", "")
        return _matching(r"-?\d+", digits).cast(arrow_type)

    def floats(cells: Any) -> Any:
        """A cell that is written as an integer must not round in a narrower dtype either."""
        values = _unrounded(cells.cast(pa.float64()), cells)
        wide = values.to_numpy(zero_copy_only=False)
        with np.errstate(all="ignore"):
            is_rounded = (wide.astype(dtype) != wide) & (np.rint(wide) == wide)
        _matching(r".*[.e].*", cells.filter(is_rounded))
        return values

    if kind(dtype) in "fc":
        return [floats, _bools]
    if kind(dtype) in "biu":
        return [partial(integers, pa.int64()), partial(integers, pa.uint64()), _bools]
    return _TIMES if dtype.kind == "M" else []
