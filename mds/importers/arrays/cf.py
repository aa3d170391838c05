"""The CF conventions, by which netCDF and xarray pack values, mark gaps and store times."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import Array
from mds.core.masks import restricted
from mds.core.ragged import Ragged, nest, unnest

AMBIGUOUS_FILL = "a fill value that its writer did not choose, and that may be a real value"
"""The key of an attribute that the containers add, and that no file has."""

_FILLS = ("_FillValue", "missing_value")
_BOUNDS = ("valid_min", "valid_max", "valid_range")
_NUMBERS = (*_FILLS, *_BOUNDS, "scale_factor", "add_offset")

_SINCE = re.compile(r"\s*(?P<unit>\w+)\s+since\s+(?P<start>-?\d.*?)\s*", re.IGNORECASE)
_START = re.compile(
    r"(?P<year>\d{1,4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"([ T]+(?P<hour>\d\d?)(:(?P<minute>\d\d?)(:(?P<second>\d\d?)(\.(?P<fraction>\d{0,9}))?)?)?)?"
    r"\s*(Z|UTC|GMT|(?P<sign>[-+])(?P<zone_hours>\d\d?)(:?(?P<zone_minutes>\d\d))?)?"
)
_NANOSECONDS = {
    name: size
    for names, size in [
        ("day d", 86_400 * 10**9),
        ("hour hr h", 3600 * 10**9),
        ("minute min", 60 * 10**9),
        ("second sec s", 10**9),
        ("millisecond msec ms", 10**6),
        ("microsecond usec us", 10**3),
        ("nanosecond nsec ns", 1),
    ]
    for singular in names.split()
    for name in (singular, f"{singular}s")
}
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
# Before this day the standard calendar is the Julian one, which NumPy lacks.
_REFORM = np.datetime64("1582-10-15")
_NOT_A_TIME = np.iinfo(np.int64).min


class Interpreted(NamedTuple):
    values: Any
    present: Any = None
    """A mask that is false at the gaps, if there are any."""


def not_applied(problem: str) -> FormatError:
    return FormatError(problem, "for the stored values, pass raw=True")


def unpack(stored: Array, attributes: Mapping[str, Any]) -> Interpreted:
    """The values that the stored ones stand for. A convention that cannot be applied is refused."""
    numbers = {name: np.ravel(attributes[name]) for name in _NUMBERS if name in attributes}
    if stored.dtype.kind in "UST":
        fills = (numbers[name] for name in _FILLS if name in numbers)
        texts = [fill for fill in fills if fill.dtype.kind in "US" and all(fill)]
        return Interpreted(stored, _present(stored, [t.astype(stored.dtype.kind) for t in texts]))
    if stored.dtype.kind not in "iufc":
        return Interpreted(stored)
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
    if _are_times(attributes):
        try:
            values = _to_times(values, attributes)
        except ValueError as error:
            raise not_applied(f"it holds times that cannot be read: {error}") from None
    return Interpreted(values, present)


def unpack_ragged(stored: Ragged, attributes: Mapping[str, Any]) -> Interpreted:
    levels, items = unnest(stored)
    values, present = unpack(items, attributes)
    if present is not None and len(levels) > 1:
        raise not_applied("it has gaps, which no mask can mark at this depth")
    return Interpreted(nest(levels, values), None if present is None else nest(levels, present))


def _with_meant_sign(
    stored: Array, numbers: dict[str, Array], is_unsigned: str
) -> tuple[Array, dict[str, Array]]:
    """Apply `_Unsigned`: to the values, and to the fill values and bounds of the same type."""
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
    """False at the fill values, or None if there are none. NaN stays NaN, and is not marked."""
    missing = np.zeros(stored.shape if fills else 0, np.bool_)
    for fill in (each for some in fills for each in some):
        with np.errstate(over="ignore"):  # A float32 array may have a float64 attribute.
            missing |= stored == (fill.astype(stored.dtype) if stored.dtype.kind == "f" else fill)
    return ~missing if missing.any() else None


def _scaled(stored: Array, numbers: dict[str, Array]) -> Array:
    scale = numbers.get("scale_factor", np.ones(1, np.float32))
    offset = numbers.get("add_offset", np.zeros(1, np.float32))
    if scale == 1 and offset == 0:
        return stored
    values: Array = (
        stored.astype(np.result_type(stored, scale, offset, np.float32)) * scale + offset
    )
    return values


def _in_valid_range(
    stored: Array, scaled: Array, present: Array | None, numbers: dict[str, Array]
) -> Array | None:
    """False outside the valid range, or None if all values are inside.

    Bounds should be in stored units, but some writers give float bounds in unpacked ones.
    """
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


# Times: numbers with a unit such as `days since 1970-01-01`.


def _text(attribute: Any) -> str:
    """Some writers store a text as an array of one."""
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def _are_times(attributes: Mapping[str, Any]) -> bool:
    is_duration = _text(attributes.get("dtype")).startswith("timedelta")
    return is_duration or bool(_SINCE.fullmatch(_text(attributes.get("units"))))


def _to_times(numbers: Array, attributes: Mapping[str, Any]) -> Array:
    """Dates in UTC, or durations: in microseconds, unless the file counts nanoseconds.

    It raises a `ValueError` if NumPy cannot hold them.
    """
    units = _text(attributes.get("units"))
    since = _SINCE.fullmatch(units)
    step = _NANOSECONDS.get((since["unit"] if since else units).lower())
    start = _nanoseconds_since_1970(since["start"]) if since else 0
    if step is None or start is None or numbers.dtype.kind == "c":
        raise ValueError(f"the unit is {units!r:.60}")
    unit, tick = ("ns", 1) if step == 1 or start % 1000 else ("us", 1000)
    ticks = _ticks(numbers, step // tick, start // tick)
    if not since:
        return ticks.view(f"m8[{unit}]")
    dates = ticks.view(f"M8[{unit}]")
    calendar = _text(attributes.get("calendar", "standard")).lower()
    if calendar not in _CALENDARS:
        raise ValueError(f"the calendar is {calendar!r:.40}")
    is_early = (
        np.datetime64(start // 10**9, "s") < _REFORM or (dates.astype("M8[D]") < _REFORM).any()
    )
    if is_early and calendar != "proleptic_gregorian":
        raise ValueError(f"{units!r:.60} reaches into the Julian calendar")
    return dates


def _ticks(numbers: Array, step: int, start: int) -> Array:
    is_missing = np.isnan(numbers) | (numbers.astype(np.float64) == _NOT_A_TIME)
    numbers = np.where(is_missing, np.zeros((), numbers.dtype), numbers)
    rough = numbers.astype(np.float64) * step
    if (
        max(abs(start), np.abs(rough).max(initial=0), np.abs(rough + start).max(initial=0))
        >= 9.2e18
    ):
        raise ValueError("some lie outside the range of NumPy's times")
    ticks = numbers.astype(np.int64) * step + start
    if numbers.dtype.kind == "f":  # Add the fractions separately, so that whole units stay exact.
        ticks += np.rint(np.modf(numbers.astype(np.float64))[0] * step).astype(np.int64)
    return np.where(is_missing, _NOT_A_TIME, ticks)


def _nanoseconds_since_1970(start: str) -> int | None:
    if not (found := _START.fullmatch(start)):
        return None
    part = {name: int(text or 0) for name, text in found.groupdict().items() if name != "sign"}
    day = np.datetime64("{year:04}-{month:02}-{day:02}".format(**part)).astype(np.int64)
    zone = (60 * part["zone_hours"] + part["zone_minutes"]) * (-1 if found["sign"] == "-" else 1)
    seconds = ((int(day) * 24 + part["hour"]) * 60 + part["minute"] - zone) * 60 + part["second"]
    return seconds * 10**9 + int((found["fraction"] or "").ljust(9, "0"))
