"""Copying scattered pieces of one buffer: the inner loop of every batch."""

from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Array, Bytes, Ints, as_bytes
from mds.core.rows import expand, offsets_of

# Up to this many items in a span, one NumPy call for all spans beats a slice for each.
_FEW_TO_PACK = 24
_FEW_TO_PAD = 192
# Bounds the indices and Python objects that are alive at once.
_SPANS_AT_ONCE = 8192


def windows(buffer: Bytes, size: int) -> Array:
    """The buffer as overlapping elements of `size` bytes, one at each byte, to index by offset."""
    return np.ndarray((len(buffer) - size + 1,), (np.void, size), buffer, strides=(1,))


def gather(buffer: Bytes, starts: Ints, size: int) -> Bytes:
    """The `size` bytes at each start, end to end."""
    if not (size and len(starts)):
        return np.empty(0, np.uint8)
    return windows(buffer, size)[starts].view(np.uint8)


def step_mask(lengths: Ints, steps: int) -> Array:
    """`[N, steps]` booleans, true for the first `lengths[i]` of row `i`."""
    ramp = np.zeros(2 * steps, np.uint8)
    ramp[:steps] = 1
    return gather(ramp, steps - lengths, steps).view(np.bool_).reshape(len(lengths), steps)


class Spans(NamedTuple):
    """For each `i`, `counts[i]` items of `item_bytes` from byte `starts[i]` of a buffer."""

    buffer: Bytes
    starts: Ints
    counts: Ints
    item_bytes: int

    def packed(self) -> Bytes:
        """All spans end to end."""
        buffer, starts, counts, item_bytes = self
        positions = offsets_of(counts * item_bytes)
        out = np.empty(positions[-1], np.uint8)
        for first in range(0, len(starts) if len(out) else 0, _SPANS_AT_ONCE):
            last = min(first + _SPANS_AT_ONCE, len(starts))
            some, target = slice(first, last), out[positions[first] : positions[last]]
            if len(target) <= _FEW_TO_PACK * (last - first) * item_bytes:
                items = expand(starts[some], counts[some], item_bytes)
                target[:] = gather(buffer, items, item_bytes)
            else:
                _copy(buffer, starts[some], counts[some] * item_bytes, out, positions[some])
        return out

    def padded(self, steps: int, fill: Array) -> Bytes:
        """Each span followed by copies of the element `fill`, up to `steps` items."""
        buffer, starts, counts, item_bytes = self
        width = steps * item_bytes
        if not (width and len(starts)):
            return np.empty(0, np.uint8)
        padding = as_bytes(np.full(width // fill.itemsize, fill))
        if steps <= _FEW_TO_PAD and item_bytes <= 8 and starts.max() + width <= len(buffer):
            # Copy a full row's width for each span, then overwrite the excess with padding.
            out = gather(buffer, starts, width)
            item = f"u{item_bytes}" if item_bytes in (1, 2, 4, 8) else f"V{item_bytes}"
            np.putmask(out.view(item), ~step_mask(counts, steps), padding[:item_bytes].view(item))
            return out
        out = np.empty(len(starts) * width, np.uint8)
        source, target, tail, position = buffer.data, out.data, padding.data, 0
        for start, size in zip(starts.tolist(), (counts * item_bytes).tolist(), strict=True):
            target[position : position + size] = source[start : start + size]
            target[position + size : position + width] = tail[size:]
            position += width
        return out


def _copy(buffer: Bytes, starts: Ints, sizes: Ints, out: Bytes, positions: Ints) -> None:
    source, target = buffer.data, out.data
    for start, size, position in zip(
        starts.tolist(), sizes.tolist(), positions.tolist(), strict=True
    ):
        target[position : position + size] = source[start : start + size]
