"""Random permutations that are computed entry by entry, and so hold nothing for each row."""

from typing import Any

import numpy as np

from mds.core.dtypes import Array, Ints

_ROUNDS = 8
# With fewer bits, the rounds have too little to work on for all orders to be about equally likely.
_FEWEST_BITS = 4


def hashed(*parts: Any) -> Array:
    """64 random bits for each entry of these integers or arrays of them, by SplitMix64."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def permuted(positions: Ints, lengths: Any, keys: Array) -> Ints:
    """The entry at each position of the permutation of `range(length)` that its key chooses.

    `lengths` and `keys` have one entry for all positions, or one for each. A Feistel cipher
    permutes the next power of two, and is applied again to whatever falls past the end.
    """
    lengths = np.atleast_1d(lengths)
    bits = np.maximum(np.frexp(lengths - 1)[1], _FEWEST_BITS).astype(np.uint32)
    round_keys = hashed(keys, np.arange(_ROUNDS)[:, None]).astype(np.uint32)
    entries = _enciphered(positions, bits, round_keys)
    outside = np.flatnonzero(entries >= lengths)
    while len(outside):
        own_lengths, own_bits, own_keys = (
            each if each.shape[-1] == 1 else each[..., outside]
            for each in (lengths, bits, round_keys)
        )
        entries[outside] = again = _enciphered(entries[outside], own_bits, own_keys)
        outside = outside[again >= own_lengths]
    return entries


def _enciphered(numbers: Ints, bits: Array, round_keys: Array) -> Ints:
    low_bits = bits // 2
    high = numbers >> low_bits
    halves = (numbers - (high << low_bits)).astype(np.uint32), high.astype(np.uint32)
    unused_bits = 32 - low_bits, 32 - (bits - low_bits)
    for number, key in enumerate(round_keys):
        noise = halves[~number & 1] + key
        noise *= np.uint32(0x85EBCA6B)
        noise ^= noise >> 15
        noise *= np.uint32(0xC2B2AE35)
        noise >>= unused_bits[number & 1]
        np.bitwise_xor(halves[number & 1], noise, halves[number & 1])
    result: Ints = halves[1].astype(np.int64) << low_bits | halves[0]
    return result
