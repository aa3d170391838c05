"""The CF conventions, by which netCDF and xarray pack values and mark the missing ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import Array
from mds.core.foreign import Unpacked
from mds.core.masks import restricted
from mds.core.ragged import Ragged, nest, unnest
from mds.importers.arrays import times

AMBIGUOUS_FILL = "a fill value that its writer did not choose, and that may be a real value"
"""The key of an attribute that the containers add, and that no file has."""

_FILLS = ("_FillValue", "missing_value")
_BOUNDS = ("valid_min", "valid_max", "valid_range")
_NUMBERS = (*_FILLS, *_BOUNDS, "scale_factor", "add_offset")


def not_applied(problem: str) -> FormatError:
    return FormatError(problem, "for the stored values, pass raw=True")


def unpack(stored: Array, attributes: Mapping[str, Any]) -> Unpacked:
    """The values that the stored ones stand for. A convention that cannot be applied is refused."""
    numbers = {name: np.ravel(attributes[name]) for name in _NUMBERS if name in attributes}
    if stored.dtype.kind in "UST":
        fills = (numbers[name] for name in _FILLS if name in numbers)
        texts = [fill for fill in fills if fill.dtype.kind in "US" and all(fill)]
        return Unpacked(stored, _present(stored, [t.astype(stored.dtype.kind) for t in texts]))
    if stored.dtype.kind not in "iufc":
        return Unpacked(stored)
    for name, value in numbers.items():
        if value.dtype.kind not in "iufc" or (
            name not in _FILLS and len(value) != 1 + (name == "valid_range")
        ):
            raise not_applied(f"its {name}={attributes[name]!r:.60} cannot be applied")
    stored, numbers = _with_meant_sign(stored, numbers, str(attributes.get("_Unsigned")).lower())
    values = _scaled(stored, numbers)
    present = _present(stored, [numbers[name] for name in _FILLS if name in numbers])
    present = restricted(present, _in_valid_range(stored, values, present, numbers))
    fill = attributes.get(AMBIGUOUS_FILL)
    if fill is not None and ((stored if present is None else stored[present]) == fill).any():
        raise not_applied(
            f"it holds {fill}, which netCDF or xarray takes for a gap, but which may be a number"
        )
    values = values if present is None else np.where(present, values, 0)
    if times.are_times(attributes):
        try:
            values = times.decoded(values, attributes)
        except ValueError as error:
            raise not_applied(f"it holds times that cannot be read: {error}") from None
    return Unpacked(values, present)


def unpack_ragged(stored: Ragged, attributes: Mapping[str, Any]) -> Unpacked:
    levels, items = unnest(stored)
    values, present, _ = unpack(items, attributes)
    if present is not None and len(levels) > 1:
        raise not_applied("it has gaps, which no mask can mark at this depth")
    return Unpacked(nest(levels, values), None if present is None else nest(levels, present))


def _with_meant_sign(
    stored: Array, numbers: dict[str, Array], is_unsigned: str
) -> tuple[Array, dict[str, Array]]:
    """Fill values and bounds of the stored type have the wrong sign too."""
    if is_unsigned not in ("true", "false") or stored.dtype.kind not in "iu":
        return stored, numbers
    dtype = np.dtype(f"{'u' if is_unsigned == 'true' else 'i'}{stored.itemsize}")
    recast = {
        name: value.astype(dtype)
        for name, value in numbers.items()
        if (name in _FILLS and value.dtype.kind in "iu")
        or (name in _BOUNDS and value.dtype.name == stored.dtype.name)
    }
    return stored.astype(dtype), numbers | recast


def _present(stored: Array, fills: list[Array]) -> Array | None:
    """A fill value of NaN marks nothing, as NaN stays NaN."""
    missing = np.zeros(stored.shape if fills else 0, np.bool_)
    for fill in (each for some in fills for each in some):
        with np.errstate(over="ignore"):  # A float32 array may have a float64 attribute.
            missing |= stored == (fill.astype(stored.dtype) if stored.dtype.kind == "f" else fill)
    return ~missing if missing.any() else None


def _scaled(stored: Array, numbers: dict[str, Array]) -> Array:
    scale, offset = (
        numbers.get("scale_factor", np.ones(1, np.float32)),
        numbers.get("add_offset", np.zeros(1, np.float32)),
    )
    if scale == 1 and offset == 0:
        return stored
    values: Array = (
        stored.astype(np.result_type(stored, scale, offset, np.float32)) * scale + offset
    )
    return values


def _in_valid_range(
    stored: Array, scaled: Array, present: Array | None, numbers: dict[str, Array]
) -> Array | None:
    """None if all values are. Bounds are in stored units, though some writers' floats are not."""
    bounds = numbers.get("valid_range", (numbers.get("valid_min"), numbers.get("valid_max")))
    if all(bound is None for bound in bounds):
        return None
    outside = _outside(stored, *bounds)
    has_floats = any(bound is not None and bound.dtype.kind == "f" for bound in bounds)
    is_doubtful = has_floats and stored.dtype.kind in "iu"
    if is_doubtful and restricted(outside != _outside(scaled, *bounds), present).any():
        raise not_applied("its valid range may be in packed or in unpacked units")
    return ~outside if outside.any() else None


def _outside(values: Array, low: Any, high: Any) -> Array:
    outside = np.zeros(values.shape, np.bool_)
    for bound, is_past in ((low, np.less), (high, np.greater)):
        if bound is not None:
            with np.errstate(over="ignore"):  # A float32 array may have a float64 attribute.
                own = bound.astype(values.dtype) if values.dtype.kind == "f" else bound
            outside |= is_past(values, own)
    return outside
