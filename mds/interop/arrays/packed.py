"""The CF conventions, by which netCDF and xarray pack values and mark the missing ones."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from mds.core.dtypes import Array
from mds.core.foreign import Unpacked
from mds.core.ragged import Ragged, nest, unnest

Warn: TypeAlias = Callable[[str, str], None]
"""Takes what is odd about the array, and the way out."""

AMBIGUOUS_FILL = "a fill value that its writer did not choose, and that may be a real value"
"""The key of an attribute that the containers add, and that no file has."""

_FILLS = ("_FillValue", "missing_value")
_BOUNDS = ("valid_min", "valid_max", "valid_range")
_NUMBERS = (*_FILLS, *_BOUNDS, "scale_factor", "add_offset")


def unpack(stored: Array, attributes: Mapping[str, Any], warn: Warn) -> Unpacked:
    """The values that the stored ones stand for. A convention that is not applied is warned of."""
    numbers = {name: np.ravel(attributes[name]) for name in _NUMBERS if name in attributes}
    if stored.dtype.kind in "US":
        fills = (numbers[name] for name in _FILLS if name in numbers)
        texts = [fill for fill in fills if fill.dtype.kind in "US" and all(fill)]
        return Unpacked(stored, _present(stored, [t.astype(stored.dtype.kind) for t in texts]))
    if stored.dtype.kind not in "iufc":
        return Unpacked(stored)
    for name, value in numbers.items():
        if value.dtype.kind not in "iufc" or (
            name not in _FILLS and len(value) != 1 + (name == "valid_range")
        ):
            warn(
                f"has {name}={attributes[name]!r:.60}, so its values are read as stored",
                "apply it yourself",
            )
            return Unpacked(stored)
    stored, numbers = _with_meant_sign(stored, numbers, str(attributes.get("_Unsigned")).lower())
    present = _present(stored, [numbers[name] for name in _FILLS if name in numbers])
    _warn_of_the_rest(stored if present is None else stored[present], numbers, attributes, warn)
    values = _scaled(stored, numbers)
    return Unpacked(values if present is None else np.where(present, values, 0), present)


def unpack_ragged(stored: Ragged, attributes: Mapping[str, Any], warn: Warn) -> Unpacked:
    levels, items = unnest(stored)
    values, present, _ = unpack(items, attributes, warn)
    if present is not None and len(levels) > 1:
        warn(
            "has fill values, which no mask can mark at this depth, so they are read as 0",
            "give it one axis",
        )
        present = None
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


def _warn_of_the_rest(
    stored: Array, numbers: dict[str, Array], attributes: Mapping[str, Any], warn: Warn
) -> None:
    low, high = numbers.get("valid_range", (numbers.get("valid_min"), numbers.get("valid_max")))
    if (low is not None and (stored < low).any()) or (high is not None and (stored > high).any()):
        warn(
            "has values outside its valid_range, valid_min or valid_max",
            "mask them if they stand for gaps",
        )
    if (fill := attributes.get(AMBIGUOUS_FILL)) is not None and (stored == fill).any():
        warn(
            f"has the fill value {fill}, which netCDF or xarray takes for a gap, and which is "
            "read as a number",
            "mask it if it is one",
        )
    units = str(attributes.get("units"))
    if re.match(r"\s*\w+\s+since\s+-?\d", units) or str(attributes.get("dtype")).startswith(
        "timedelta"
    ):
        warn(
            f"holds times, which are read as numbers of {units!r:.60}",
            "for times, pass xarray's values to mds.MultiDataSet",
        )
