"""A masked array that never takes a missing value for the number that lies under its mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy import ma

from mds.base.callers import callers
from mds.base.errors import ArgumentError
from mds.core.dtypes import Array

# For each operator, the value that decides its result whatever the other operand is.
_DECIDING = {np.bitwise_or: True, np.logical_or: True, np.bitwise_and: False, np.logical_and: False}

# NumPy functions that call a method of the array, move its mask with it, or read no values.
_KEEP_MASKS = {
    *("shape", "ndim", "size", "result_type", "may_share_memory", "shares_memory"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "array_repr", "array_str"),
    *("sum", "prod", "mean", "std", "var", "min", "max", "amin", "amax", "any", "all"),
    *("argmin", "argmax", "cumsum", "cumprod", "round", "around", "clip"),
    *("sort", "argsort", "nonzero", "flatnonzero", "take", "repeat", "split", "array_split"),
    *("reshape", "ravel", "transpose", "squeeze", "swapaxes", "moveaxis", "expand_dims", "flip"),
}
# Those whose counterpart in `numpy.ma` respects the mask.
_RIGHT_IN_MA = {
    *("where", "concatenate", "stack", "hstack", "vstack", "column_stack", "append"),
    *("median", "average", "ptp", "diff", "copy"),
}


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: nullable(getattr(ma.MaskedArray, name)(self, other))


class NullableArray(ma.MaskedArray[Any, Any]):
    """`|` and `&` follow SQL. A function of NumPy's respects the mask, or raises.

    Booleans are false under the mask, so that as an index they choose no row without a value.
    """

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, ["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"]
    )

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self[...] = self | other
        return self

    def __iand__(self, other: Any) -> Any:  # type: ignore[misc]
        self[...] = self & other
        return self

    def __array_wrap__(self, obj: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A ufunc's `reduce` and `accumulate` give no context, and `matmul` has a signature.
        combines_values = not context or context[0].signature
        if combines_values and not _is_called_by_numpy() and _has_gaps([self, context]):
            raise _takes_zeros(f"np.{context[0].__name__}" if context else "a ufunc's method")
        result = super().__array_wrap__(obj, context, return_scalar)
        if not context or result is ma.masked or result.dtype != np.bool_:
            return result
        if (deciding := _DECIDING.get(context[0])) is not None:
            a, b = (ma.filled(each, not deciding).astype(bool) for each in context[1][:2])
            is_decided = (a == deciding) | (b == deciding)
            result = ma.masked_array(context[0](a, b), ma.getmaskarray(result) & ~is_decided)
        return nullable(result)

    def __array_function__(
        self, func: Any, types: Iterable[type], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        name = func.__name__
        if _is_called_by_numpy() or name in _KEEP_MASKS or not _has_gaps([*args, *kwargs.values()]):
            return super().__array_function__(func, types, args, kwargs)
        if name in _RIGHT_IN_MA:
            return nullable(getattr(ma, name)(*args, **kwargs))
        if name == "isin":
            return _isin(*args, **kwargs)
        if name == "count_nonzero":
            return func(ma.filled(self.astype(bool), False), *args[1:], **kwargs)
        raise _takes_zeros(f"np.{name}")

    def __reduce__(self) -> Any:
        return ma.masked_array(self.data, self.mask).__reduce__()


def nullable(array: Any) -> Any:
    """A masked array as a `NullableArray`. Anything else stays as it is."""
    if not isinstance(array, ma.MaskedArray) or array is ma.masked:
        return array
    data = array.filled(False) if array.dtype == np.bool_ else ma.getdata(array)
    return NullableArray(data, ma.getmaskarray(array))


def _is_called_by_numpy() -> bool:
    """`numpy.ma` itself hands masked arrays to any function, and looks after their masks."""
    return next((module for module, _ in callers() if module != __name__), "").startswith("numpy.")


def _takes_zeros(function: str) -> ArgumentError:
    return ArgumentError(
        f"{function} would take the rows with no value for zeros",
        "leave them out with .compressed(), or give them a value with .filled(value)",
    )


def _has_gaps(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_gaps, value))
    return isinstance(value, ma.MaskedArray) and bool(ma.getmaskarray(value).any())


def _isin(element: Any, test_elements: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(test_elements, ma.MaskedArray):
        test_elements = test_elements.compressed()
    found: Array = np.isin(ma.getdata(element), test_elements, *args, **kwargs)
    return nullable(ma.masked_array(found, ma.getmask(element))) if _has_gaps(element) else found
