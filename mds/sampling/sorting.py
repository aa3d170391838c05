"""Stable orders. NumPy's own stable sort is several times slower than its unstable one."""

import numpy as np

from mds.core.dtypes import Array, Bytes, Ints
from mds.core.spans import gather

# Below this many ties, Python sorts them faster than further passes of NumPy do.
_FEW_TIES = 2000


def stable_order(keys: Ints) -> Ints:
    bits = len(keys).bit_length()
    if not len(keys) or int(keys.max()) - int(keys.min()) >= 1 << 63 - bits:
        return np.argsort(keys, kind="stable")
    # With its position in its low bits no key is tied, so any sort is stable.
    packed: Ints = (keys - keys.min()) << bits | np.arange(len(keys))
    packed.sort()
    return packed & (1 << bits) - 1


def ranks(values: Array) -> Ints:
    """Integers that compare as the values do. There must be no NaN."""
    if values.dtype.kind in "biu" and values.itemsize < 8:
        return values.astype(np.int64)
    if (
        values.dtype == np.int64
        and len(values)
        and max(-int(values.min()), int(values.max())) < 1 << 32
    ):
        return values
    return np.unique(values, return_inverse=True)[1]


def string_ranks(offsets: Ints, data: Bytes) -> Ints:
    """As `ranks`, for strings by their bytes. Each pass sorts those still tied by a few more."""
    data = np.concatenate([data, np.zeros(8, np.uint8)])
    result = np.zeros(len(offsets) - 1, np.int64)
    """For each string, how many are known to come before it."""
    tied, groups, depth = np.arange(len(result)), np.zeros(len(result), np.uint64), 0
    while len(tied) > _FEW_TIES:
        # A key is the group of ties, then the next bytes, then how many of them there are.
        width = (61 - int(groups[-1]).bit_length()) // 8
        starts = offsets[tied] + depth
        taken = np.minimum(offsets[tied + 1] - starts, width).astype(np.uint64)
        words = gather(data, starts, 8).view(">u8") >> np.uint64(64 - 8 * width)
        absent = (width - taken) * 8
        keys = (groups << np.uint64(8 * width) | words >> absent << absent) << np.uint64(3) | taken
        order = keys.argsort()
        tied, keys = tied[order], keys[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        result[tied] += _run_starts(is_first) - _run_starts(
            np.append(True, groups[1:] != groups[:-1])
        )
        goes_on = ~(is_first & np.append(is_first[1:], True)) & (keys & np.uint64(7) == width)
        tied, groups, depth = (
            tied[goes_on],
            is_first[goes_on].cumsum(dtype=np.uint64),
            depth + width,
        )
    rests = map(slice, (offsets[tied] + depth).tolist(), offsets[tied + 1].tolist())
    entries = sorted(
        zip(
            result[tied].tolist(),
            (data[rest].tobytes() for rest in rests),
            tied.tolist(),
            strict=True,
        )
    )
    places: dict[object, int] = {}
    for place, (rank, rest, string) in enumerate(entries):
        result[string] += places.setdefault((rank, rest), place) - places.setdefault(rank, place)
    return result


def _run_starts(is_first: Array) -> Ints:
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first)
