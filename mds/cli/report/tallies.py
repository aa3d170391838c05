"""Summaries that take values piece by piece, in memory that does not grow with their number."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mds.core.dtypes import Array, Classes, DType, Ints, is_string, kind

_BINS = 64
_FLOAT_BITS = 52
_LEAST_EXPONENT = -1074
# Few enough that their float64 copies stay in the processor's cache.
_VALUES_AT_ONCE = 1 << 16
_MOST_DISTINCT = 100_000
_MOST_DISTINCT_BYTES = 16 << 20


class Histogram:
    """Bin `i` counts the values from `i * 2**exponent` up to the next bin.

    As the range grows, neighbouring bins join, so one pass gives exact counts.
    """

    def __init__(self, whole_numbers: bool) -> None:
        self.exponent = 0 if whole_numbers else _LEAST_EXPONENT
        self.counts: Counter[int] = Counter()

    def add(self, values: Array, low: float, high: float) -> None:
        """`low` and `high` bound these values and all earlier ones."""
        before = self.exponent
        if largest := max(-low, high):
            # A bin is never narrower than the gap between two floats.
            self.exponent = max(self.exponent, math.frexp(largest)[1] - _FLOAT_BITS)
        while self._bin(high) - self._bin(low) >= _BINS:
            self.exponent += 1
        joined: Counter[int] = Counter()
        for number, count in self.counts.items():
            joined[number >> (self.exponent - before)] += count
        first = int(self._bin(low))
        joined.update(dict(enumerate(np.bincount(self._bin(values) - first).tolist(), first)))
        self.counts = +joined

    def _bin(self, values: Any) -> Any:
        scaled = np.ldexp(values, -self.exponent)
        # A tiny negative value underflows to zero, but belongs below it.
        return np.floor(scaled).astype(np.int64) - ((scaled == 0) & (values < 0))

    @property
    def bins(self) -> range:
        return range(min(self.counts), max(self.counts) + 1)

    def edge(self, number: int) -> float:
        """Where a bin starts."""
        with np.errstate(over="ignore"):
            return float(np.ldexp(float(number), self.exponent))


class Numbers:
    """The range and spread of the finite values, and how many others there are.

    Complex numbers count by their magnitude, and text and bytes by length. NaT counts as NaN.
    """

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.count = self.nans = self.infinities = 0
        self.low: Any = None
        self.high: Any = None
        self.mean = self._squares = 0.0
        self.histogram = Histogram(self.is_whole)

    @property
    def is_whole(self) -> bool:
        return kind(self.dtype) not in "fc"

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / self.count)

    def add(self, values: Array) -> None:
        flat = values.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, len(flat), _VALUES_AT_ONCE):
                finite = self._finite(flat[start : start + _VALUES_AT_ONCE])
                if len(finite):
                    self._add_finite(finite)

    def _finite(self, values: Array) -> Array:
        family = kind(values.dtype)
        if family in "US":
            return np.strings.str_len(values)
        if family in "TO":
            return np.fromiter(map(len, values), np.int64)
        if family in "biu":
            return values
        numbers = as_floats(values) if family in "fc" else values.view(np.int64)
        finite = np.isfinite(numbers if family in "fc" else values)
        if finite.all():
            return numbers
        nans = int(np.isnan(values).sum())
        self.nans += nans
        self.infinities += len(values) - int(finite.sum()) - nans
        return numbers[finite]

    def _add_finite(self, values: Array) -> None:
        low, high = values.min().item(), values.max().item()
        self.low = low if self.low is None else min(self.low, low)
        self.high = high if self.high is None else max(self.high, high)
        floats = values.astype(np.float64, copy=False)
        self.histogram.add(floats, float(self.low), float(self.high))
        # Squares are summed about each piece's own mean, so a large offset costs no precision.
        mean, total = float(floats.mean()), self.count + len(floats)
        shift, share = mean - self.mean, len(floats) / total
        self._squares += float(np.square(floats - mean).sum()) + self.count * share * shift * shift
        self.mean += shift * share
        self.count = total


def as_floats(values: Array) -> Array:
    """Numbers as float64; complex ones as their magnitudes."""
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            return np.abs(values.astype(np.complex128))
        return values.astype(np.float64)


@dataclass(frozen=True)
class Balance:
    """How often each class occurs, and how many valid values name no class."""

    names: tuple[Any, ...]
    counts: Ints
    unnamed: int = 0

    @property
    def total(self) -> int:
        return int(self.counts.sum()) + self.unnamed

    @property
    def unused(self) -> int:
        return int((self.counts == 0).sum())

    def commonest_first(self) -> Ints:
        return np.argsort(-self.counts, kind="stable")


class ClassCounter(Protocol):
    is_counting: bool
    """False once the values have turned out not to be classes."""

    def add(self, values: Array, valid: Array | None) -> None: ...

    def balance(self) -> Balance | None: ...


class Codes:
    """Counts a field that has `classes`."""

    is_counting = True

    def __init__(self, classes: Classes) -> None:
        self._classes, self._unnamed = classes, 0
        self._counts = np.zeros(len(classes), np.int64)

    def add(self, values: Array, valid: Array | None) -> None:
        codes = only_valid(values, valid)
        named = codes[(codes >= 0) & (codes < len(self._classes))]
        np.add.at(self._counts, named.astype(np.intp), 1)
        self._unnamed += len(codes) - len(named)

    def balance(self) -> Balance:
        return Balance(self._classes, self._counts, self._unnamed)


class DistinctValues:
    """Counts each value of a label with no `classes`, unless there are too many to be classes."""

    def __init__(self) -> None:
        self.is_counting, self._longest = True, 1
        self._counts: Counter[Any] = Counter()

    def add(self, values: Array, valid: Array | None) -> None:
        chosen, size = only_valid(values, valid), values.itemsize
        if is_string(chosen.dtype):
            chosen = chosen.astype(object)  # NumPy would stop comparing at a NUL.
            self._longest = size = max(self._longest, max(map(len, chosen), default=0))
        distinct, counts = np.unique(chosen, return_counts=True)
        most = min(_MOST_DISTINCT, _MOST_DISTINCT_BYTES // size)
        if len(distinct) <= most:
            self._counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        if max(len(distinct), len(self._counts)) > most:
            self.is_counting, self._counts = False, Counter()

    def balance(self) -> Balance | None:
        # Values that hardly repeat are identifiers or measurements.
        if not self._counts or 2 * len(self._counts) > self._counts.total():
            return None
        names = tuple(sorted(self._counts))
        return Balance(names, np.array([self._counts[name] for name in names], np.int64))


class OneHot:
    """Counts `[N, C]` labels by position, as long as each row holds one 1 among zeros."""

    def __init__(self, width: int) -> None:
        self.is_counting = True
        self._counts = np.zeros(width, np.int64)

    def add(self, values: Array, valid: Array | None) -> None:
        rows = values if valid is None else values[valid.all(axis=1)]
        ones = rows == 1
        self.is_counting = bool((ones | (rows == 0)).all() and (ones.sum(axis=1) == 1).all())
        self._counts += ones.sum(axis=0)

    def balance(self) -> Balance | None:
        if not (self.is_counting and self._counts.any()):
            return None
        return Balance(tuple(range(len(self._counts))), self._counts)


def only_valid(values: Array, valid: Array | None) -> Array:
    """The values that count, flat. `valid` broadcasts to them."""
    return values.reshape(-1) if valid is None else values[np.broadcast_to(valid, values.shape)]
