"""Parts that depend only on a value, the seed and the fractions. spec/splits.md has the rule."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from mds.base.errors import SchemaError
from mds.core.dtypes import ATTOSECONDS, Ints


def stable_parts(values: Iterable[Any], fractions: Sequence[Fraction], seed: int) -> Ints:
    """The part of each value."""
    hashes = np.fromiter((xxh3_64_intdigest(_key(value), seed) for value in values), np.uint64)
    edges = (int(total * (1 << 64)) for total in accumulate(fractions))
    return np.array([edge for edge in edges if edge < 1 << 64], np.uint64).searchsorted(
        hashes, "right"
    )


def _key(value: Any) -> bytes:
    """A number is its digits, since a column of ids becomes text once one id has a letter."""
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, np.datetime64) and not np.isnat(value):
        return b"%d" % _nanoseconds(value)
    is_integer = isinstance(value, int | np.bool_) or np.dtype(type(value)).kind in "iu"
    if is_integer or (isinstance(value, float | np.floating) and float(value).is_integer()):
        return b"%d" % int(value)
    raise SchemaError(
        f"the value {value!r:.60} would not stay the same in another type",
        "name a column of text, bytes, whole numbers or dates",
    )


def _nanoseconds(time: np.datetime64) -> int:
    unit = np.datetime_data(time.dtype)[0]
    unit = unit if unit in ATTOSECONDS else "s"
    return int(time.astype(f"M8[{unit}]").astype(np.int64)) * ATTOSECONDS[unit] // 10**9
