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

AMBIGUOUS_FILL = "the fill value of a Zarr v2 array that xarray may have written"
"""An attribute of our own making."""

_FILLS = ("_FillValue", "missing_value")
_NUMBERS = (*_FILLS, "scale_factor", "add_offset", "valid_min", "valid_max", "valid_range")


def unpack(stored: Array, attributes: Mapping[str, Any], warn: Warn) -> Unpacked:
    """The values that the stored ones stand for. A convention that is not applied is warned of."""
    numbers = {name: np.ravel(attributes[name]) for name in _NUMBERS if name in attributes}
    if stored.dtype.kind in "US":
        present = _present(
            stored,
            [
                fill.astype(stored.dtype.kind)
                for name, fill in numbers.items()
                if name in _FILLS and fill.dtype.kind in "US" and all(fill)
            ],
        )
        return Unpacked(stored, present)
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
    if attributes.get("_Unsigned") in ("true", "false") and stored.dtype.kind in "iu":
        kind = "u" if attributes["_Unsigned"] == "true" else "i"
        stored = stored.astype(f"{kind}{stored.itemsize}")
        numbers = {
            name: value.astype(stored.dtype)
            if value.dtype.kind in "iu" and name in _FILLS
            else value
            for name, value in numbers.items()
        }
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
    if attributes.get(AMBIGUOUS_FILL) and (stored == 0).any():
        warn(
            "has the fill value 0, which xarray takes for a gap, and which is read as 0",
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
