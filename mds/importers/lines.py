"""Text files, a line at a time, and the numbers in them."""

import io
import math
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mds.base.errors import FormatError, LimitError, MdsError, concerning
from mds.base.progress import Meter
from mds.core.dtypes import cast_exactly
from mds.importers.streams import open_bytes
from mds.storage.io.locations import Location

LONGEST_LINE = 1 << 26
BOM = "\ufeff"
# Only these end a key. Any other space, such as a no-break space, may be part of it.
ASCII_SPACES = " \t\n\r\v\f"
FLOAT32 = np.dtype(np.float32)
WRITE_NUMBERS = "separate numbers with spaces, and write decimals with a point"

# Bytes that are not UTF-8 are decoded as these surrogates, so that we can name their line.
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def open_lines(
    location: Location, meter: Meter, *, keeps_bom: bool = False
) -> Iterator[Iterator[str]]:
    """Every line, blank ones too. Errors from the block name the file and the line being read."""
    with open_bytes(location, meter) as file, lines_of(file, keeps_bom) as lines:
        yield lines


@contextmanager
def lines_of(file: io.BufferedReader, keeps_bom: bool = False) -> Iterator[Iterator[str]]:
    number = 0

    def lines() -> Iterator[str]:
        nonlocal number
        while line := text.readline(LONGEST_LINE + 1):
            number += 1
            plain = checked_line(line)
            yield line if keeps_bom else plain

    with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
        try:
            yield lines()
        except MdsError:
            with concerning(f"line {number}"):
                raise


def checked_utf8(text: str) -> str:
    if "\0" in text or (not text.isascii() and _UNDECODED.search(text)):
        raise FormatError(
            "it is not UTF-8 text, but binary or in another encoding such as UTF-16 or Latin-1",
            "if it is text, save it as UTF-8",
        )
    return text


def checked_line(line: str) -> str:
    if len(checked_utf8(line)) > LONGEST_LINE:
        raise LimitError(f"it is longer than {LONGEST_LINE:,} characters", "split it")
    return line.lstrip(BOM)  # Files joined by `cat` have a BOM where each began.


def split_at_ascii_spaces(text: str, most: int = 0) -> list[str]:
    return re.split(r"\s+", text.strip(ASCII_SPACES), maxsplit=most, flags=re.ASCII)


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return "_" not in word  # Python would read "1_0" as 10.


def parse_floats(text: str, remedy: str = WRITE_NUMBERS) -> "array[float]":
    """Numbers that white space separates, as float32."""
    words = text.split()
    try:
        values = array("f", map(float, words))
    except ValueError:
        values = None
    if values is None or "_" in text:
        odd = next(word for word in words if not is_number(word))
        raise FormatError(f"{odd!r:.40} is not a number", remedy)
    if not math.isfinite(sum(values)):
        cast_exactly(np.array(list(map(parse_float, words))), FLOAT32)  # Refuses what overflowed.
    return values


def parse_float(word: str) -> float:
    """As `float`, but a number that is too large is refused, and does not become infinity."""
    if math.isinf(value := float(word)) and "inf" not in word.lower():
        raise FormatError(f"float64 cannot hold {word:.40}", "correct it, or store it as text")
    return value
