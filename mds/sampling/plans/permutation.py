"""Random permutations that are computed entry by entry, and so hold nothing for each row."""

from typing import Any

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.rows import as_array
from mds.sampling import orders

_DOUBLE_ROUNDS = 4
# A cipher of fewer bits would make some orders much more likely than others.
_FEWEST_BITS = 4
# Enciphering so many more numbers costs less than another call of the cipher.
_FEW_NUMBERS = 4096


def _constants(dtype: type, *values: int) -> list[Array]:
    """NumPy converts a Python integer anew at each use, which on few rows is half of the cost."""
    return [np.array(value, dtype) for value in values]


_GOLDEN, _MIX_A, _MIX_B = _constants(
    np.uint64, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
)
_27, _30, _31 = _constants(np.uint64, 27, 30, 31)
_NOISE_A, _NOISE_B, _15, _16 = _constants(np.uint32, 0x85EBCA6B, 0xC2B2AE35, 15, 16)


def hashed(*parts: Any) -> Array:
    """64 random bits for each entry of these integers or arrays of them, by SplitMix64."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + _GOLDEN
        state = (state ^ state >> _30) * _MIX_A
        state = (state ^ state >> _27) * _MIX_B
        state = state ^ state >> _31
    return state


def hashed_generator(*parts: int) -> "np.random.RandomState":
    """A random stream, seeded by the hash of these integers."""
    return orders.generator(*divmod(int(hashed(*parts)[0]), 1 << 32))


def permuted(positions: Ints, lengths: Any, keys: Array) -> Ints:
    """The entry at each position of the permutation of `range(length)` that its key chooses.

    `lengths` and `keys` have one entry for all positions, or one for each. A Feistel cipher
    permutes a few more numbers than that, and is applied again to whatever falls past the end.
    """
    lengths = np.atleast_1d(lengths).astype(np.int64)
    bits = np.maximum(np.frexp(lengths - 1)[1], _FEWEST_BITS)
    low_bits = np.maximum(bits // 2, bits - 16).astype(np.uint32)
    highs = np.maximum(((lengths - 1) >> low_bits) + 1, 1 << _FEWEST_BITS // 2).astype(np.uint32)
    round_keys = hashed(keys, np.arange(2 * _DOUBLE_ROUNDS)[:, None]).astype(np.uint32)
    if keys.size == lengths.size == 1:
        past_end = range(int(lengths[0]), int(highs[0]) << int(low_bits[0]))
        if len(past_end) <= _FEW_NUMBERS:
            return _in_one_call(positions, past_end, low_bits, highs, round_keys)
    entries = _enciphered(positions, low_bits, highs, round_keys)
    outside = np.flatnonzero(entries >= lengths)
    while len(outside):
        own_lengths, *cipher = (
            each if each.shape[-1] == 1 else each[..., outside]
            for each in (lengths, low_bits, highs, round_keys)
        )
        entries[outside] = again = _enciphered(entries[outside], *cipher)
        outside = outside[again >= own_lengths]
    return entries


def _in_one_call(positions: Ints, past_end: range, *cipher: Array) -> Ints:
    """As `permuted`, but it enciphers all numbers past the end beforehand, and looks them up."""
    length = past_end.start
    both = _enciphered(np.concatenate([positions, as_array(past_end)]), *cipher)
    entries, table = both[: len(positions)], both[len(positions) :]
    outside = np.flatnonzero(entries >= length)
    while len(outside):
        entries[outside] = again = table[entries[outside] - length]
        outside = outside[again >= length]
    return entries


def _enciphered(numbers: Ints, low_bits: Array, highs: Array, round_keys: Array) -> Ints:
    """A number is its low bits and a high part below `highs`. Each in turn scrambles the other."""
    high = (numbers >> low_bits).astype(np.uint32)
    low, unused_bits = numbers.astype(np.uint32) - (high << low_bits), 32 - low_bits
    for first_key, second_key in zip(round_keys[::2], round_keys[1::2], strict=True):
        noise = _noise(high, first_key)
        noise >>= unused_bits
        low ^= noise
        noise = _noise(low, second_key)
        noise >>= _16
        noise *= highs
        noise >>= _16
        high += noise
        # Modulo `highs`: the difference wraps around, and so is the greater, if `high` is below it.
        np.minimum(high, np.subtract(high, highs, out=noise), out=high)
    result: Ints = high.astype(np.int64)
    result <<= low_bits
    result |= low
    return result


def _noise(half: Array, key: Array) -> Array:
    noise: Array = half + key
    noise *= _NOISE_A
    noise ^= noise >> _15
    noise *= _NOISE_B
    return noise
