"""`to_array`: whatever a user passes for an array, as one."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.core.convert.libraries import by_numpy, is_foreign, refuse_masked, refuse_pil_image
from mds.core.dtypes import Array, refuse_integers_beside_floats, to_storable

_DEEPEST_LIST = 64  # NumPy allows no more axes, and a list may hold itself.


def to_array(data: Any) -> Array:
    """`data` as an array of a supported dtype, sharing its memory where possible."""
    if type(data) is np.ndarray:
        array = data
    elif is_foreign(type(data)):
        array = _of_foreign(data)
    elif isinstance(data, list | tuple):
        array = of_lists(data) if (strings := _listed_strings(data)) is None else strings
    else:
        array = by_numpy(data)
    if array.ndim == 0:
        raise SchemaError(
            f"expected an array with the examples on axis 0, found a {type(data).__name__} with "
            "no axes",
            _remedy_for_no_axes(array[()]),
        )
    return to_storable(array)


def of_lists(rows: Any) -> Array:
    """Nested lists as NumPy converts them, which gives text a fixed width."""
    return by_numpy(_without_foreign_rows(rows))


def _listed_strings(data: Any) -> Array | None:
    """Plain lists of `str` or `bytes`, as objects. A fixed width would cut a later edit."""
    first = data
    for _ in range(_DEEPEST_LIST):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    if not isinstance(first, str | bytes):
        return None
    with suppress(ValueError):  # Rows of unequal shapes, which `by_numpy` explains.
        objects = np.array(data, object)
        element = str if isinstance(first, str) else bytes
        if all(issubclass(each, element) for each in set(map(type, objects.flat))):
            return objects
    return None


def _remedy_for_no_axes(value: object) -> str:
    if hasattr(value, "toarray"):
        return "make a sparse matrix dense with .toarray()"
    if hasattr(value, "collect"):
        return "pass its .collect()"
    if isinstance(value, Mapping):
        return "for a dict of columns, use mds.from_table"
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return "pass list() of it"
    return "give a value for each example, or put one about the whole set in attrs"


def _of_foreign(column: Any) -> Array:
    from mds.core.convert.foreign import unpack  # Here, to keep `import mds` quick.

    return unpack(column, keeps_classes=False).plain_array(column)


def _without_foreign_rows(rows: Any) -> Any:
    """Nested lists, with arrays in place of the foreign columns in them."""
    level, depth = rows, 0
    while len(level) and depth < _DEEPEST_LIST:
        for each in (types := set(map(type, level))):
            refuse_masked(each)
            refuse_pil_image(each)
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
