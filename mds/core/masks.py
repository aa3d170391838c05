"""Combining masks, and telling which values are valid."""

from typing import Any

import numpy as np

from mds.core.dtypes import Array, Classes
from mds.core.ragged import Ragged, unnest, wrap
from mds.core.schema import FieldSchema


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


def valid_items(field: FieldSchema, values: Any, mask: Any) -> Array | None:
    """Bools that broadcast to the innermost items of `values`. None if there is no mask."""
    if mask is None:
        return None
    if not field.depth:
        return field.aligned_mask(mask, len(values)).astype(np.bool_)
    own_levels, weights = unnest(mask)
    valid = weights.astype(np.bool_)
    for offsets in unnest(values)[0][len(own_levels) :]:
        valid = valid.repeat(np.diff(offsets))
    return valid.reshape(len(valid), *[1] * len(field.shape))


def names_a_class(codes: Array, classes: Classes) -> Array:
    return (codes >= 0) & (codes < len(classes))
