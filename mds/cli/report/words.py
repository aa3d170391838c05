"""Figures and values as short text, for the terminal and the page alike."""

import math
import reprlib
from typing import Any

import numpy as np

from mds.cli.report.survey import FieldFigures
from mds.cli.report.tallies import Balance, Numbers
from mds.core.display import counted
from mds.core.dtypes import kind

_DIGITS, _MOST_DIGITS = 4, 17

_plain = reprlib.Repr()
_plain.maxstring = _plain.maxother = 80
_plain.maxlevel, _plain.maxdict, _plain.maxlist = 3, 8, 8


def plain_value(value: Any) -> str:
    """Metadata or an attr, of whatever size."""
    return clipped(_plain.repr(value), 400)


def clipped(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def number(value: float, digits: int = _DIGITS) -> str:
    if isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:,.{digits}g}"


def percent(share: float) -> str:
    """A share, never rounded to 0% or 100% unless it is exactly that."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def measure(numbers: Numbers, value: float) -> str:
    """A point on the scale of `numbers`, in their own terms."""
    if not math.isfinite(value):
        return "beyond float64"
    if kind(numbers.dtype) in "mM":
        ticks = min(max(int(value), numbers.low), numbers.high)
        return str(np.int64(ticks).view(numbers.dtype))
    if numbers.is_whole and value == int(value):
        return number(int(value))
    # Values far from zero and close together need more digits to tell them apart.
    closeness = abs(value) / ((numbers.high - numbers.low) or math.inf)
    return number(value, min(_DIGITS + int(math.log10(max(1, closeness))), _MOST_DIGITS))


def span(numbers: Numbers) -> str:
    if not numbers.count:
        return ""
    low, high = measure(numbers, numbers.low), measure(numbers, numbers.high)
    return low if numbers.low == numbers.high else f"{low} to {high}"


def lengths(figures: FieldFigures) -> str:
    """Such as "3 to 17, mean 9.5", for each level."""
    return "; inside, ".join(
        span(level) + (f", mean {number(round(level.mean, 1))}" if level.low < level.high else "")
        for level in figures.lengths
        if level.count
    )


def padding(figures: FieldFigures) -> str:
    if figures.padding is None:
        return ""
    if figures.field.depth:
        own = "" if figures.masked_out is None else f"; {percent(figures.masked_out)} masked out"
        return f"{percent(figures.padding)} if padded to the longest{own}"
    return f"{percent(figures.padding)} masked out"


def class_name(name: Any) -> str:
    return clipped(str(name)) or "''"


def classes(balance: Balance) -> str:
    """Such as "10 classes, 892 to 1,135 of each"."""
    count = len(balance.names)
    words = f"{count:,} class{'' if count == 1 else 'es'}"
    if count > 1 and balance.counts.any():
        least, most = int(balance.counts.min()), int(balance.counts.max())
        words += f", {least:,}{f' to {most:,}' if least < most else ''} of each"
        words += f", {balance.unused:,} unused" if balance.unused else ""
    return words + (f", {counted(balance.unnamed, 'value')} with none" if balance.unnamed else "")
