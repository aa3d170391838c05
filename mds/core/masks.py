"""Combining masks."""

from typing import Any

import numpy as np

from mds.core.ragged import Ragged, wrap


def restricted(mask: Any, valid: Any) -> Any:
    """`mask`, with zeros where the bools `valid` are false. Missing axes are the last ones."""
    if mask is None or valid is None:
        return valid if mask is None else mask
    for steps in (mask, valid):
        if isinstance(steps, Ragged):
            each = (
                m.values if isinstance(m, Ragged) else m.repeat(steps.lengths)
                for m in (mask, valid)
            )
            return wrap(restricted(*each), steps.offsets)
    rank = max(mask.ndim, valid.ndim)
    mask, valid = (m.reshape(m.shape + (1,) * (rank - m.ndim)) for m in (mask, valid))
    return np.where(valid, mask, np.zeros((), mask.dtype))
