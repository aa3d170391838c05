"""Times by the CF conventions: numbers with a unit such as `days since 1970-01-01`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mds.core.dtypes import Array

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


def _text(attribute: Any) -> str:
    """Some writers store a text as an array of one."""
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def are_times(attributes: Mapping[str, Any]) -> bool:
    is_duration = _text(attributes.get("dtype")).startswith("timedelta")
    return is_duration or bool(_SINCE.fullmatch(_text(attributes.get("units"))))


def decoded(numbers: Array, attributes: Mapping[str, Any]) -> Array:
    """Dates in UTC, or durations: in microseconds, unless the file counts nanoseconds.

    A `ValueError` says why they cannot be had.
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
    dates, calendar = (
        ticks.view(f"M8[{unit}]"),
        _text(attributes.get("calendar", "standard")).lower(),
    )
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
        raise ValueError("some lie outside the range of NumPy's")
    ticks = numbers.astype(np.int64) * step + start
    if numbers.dtype.kind == "f":  # Apart from the whole units, so that those stay exact.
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
