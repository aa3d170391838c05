"""Random orders that one seed reproduces on any machine and any release."""

import os

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import Ints


def to_seed(seed: int | None) -> int:
    """The seed; for `None`, a new one."""
    return int.from_bytes(os.urandom(4), "little") if seed is None else seed


def generator(seed: int, epoch: int = 0) -> "np.random.RandomState":
    """NumPy keeps this stream frozen, which it does not promise of `Generator`."""
    return np.random.RandomState([seed, epoch])


def permutation(length: int, seed: int) -> Ints:
    return generator(seed).permutation(length).astype(np.int64, copy=False)


def sample(length: int, count: int, seed: int, replace: bool) -> Ints:
    if count > length and not (replace and length):
        way_out = "ask for fewer, or pass replace=True" if length else "the set is empty"
        raise SchemaError(f"cannot sample n={count} of {length} examples", way_out)
    if replace and count:
        return generator(seed).randint(length, size=count, dtype=np.int64)
    if count > length // 16:
        return permutation(length, seed)[:count].copy()
    # For a few rows of many, redraw the repeats. That needs no permutation of all rows.
    random, chosen = generator(seed), dict[int, None]()
    while (missing := count - len(chosen)) > 0:
        chosen.update(dict.fromkeys(random.randint(length, size=missing, dtype=np.int64).tolist()))
    return np.fromiter(chosen, np.int64)
