"""Arrow's and Hugging Face's types for tensors, as plain lists."""

import math
from typing import Any

import numpy as np

from mds.arrow.export import among_nulls, in_fixed_lists, pa
from mds.base.errors import SchemaError
from mds.core.rows import offsets_of


def fixed(array: Any) -> Any:
    storage, shape = array.storage, array.type.shape
    order = (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(array.type.permutation or range(len(shape)))
    )
    entries = storage.flatten()  # It leaves out the null rows.
    rows = len(storage) - storage.null_count
    if array.type.permutation:
        entries = entries.take((np.arange(rows)[:, None] * order.size + order.ravel()).ravel())
    return among_nulls(
        np.asarray(storage.is_valid()), in_fixed_lists(entries, (rows, *order.shape))
    )


def variable(array: Any) -> Any:
    """Ragged on its first axis."""
    storage = array.storage
    data, shapes = storage.drop_null().flatten()
    shapes = np.asarray(shapes.flatten()).reshape(len(shapes), shapes.type.list_size)
    if "permutation" in str(array.type) or (shapes[:, 1:] != shapes[:1, 1:]).any():
        raise SchemaError(
            "its tensors are permuted, or differ in shape past their first axis",
            "transpose or pad them, or store each as bytes",
        )
    item_shape = shapes[0, 1:].tolist() if len(shapes) else [0] * (shapes.shape[1] - 1)
    offsets = offsets_of(shapes[:, 0])
    items = in_fixed_lists(data.flatten(), (offsets[-1], *item_shape))
    items.validate(full=True)
    return among_nulls(
        np.asarray(storage.is_valid()), pa.LargeListArray.from_arrays(offsets, items)
    )


def with_shape(kind: Any, shape: list[int | None] | None) -> Any:
    """The type with its sizes fixed, but for those of None, if it is lists as deep as the shape."""
    inner = kind
    for _ in shape or ():
        if not (pa.types.is_list(inner) or pa.types.is_large_list(inner)):
            return kind
        inner = inner.value_type
    if not shape or pa.types.is_nested(getattr(inner, "storage_type", inner)):
        return kind
    for size in reversed(shape):
        inner = pa.list_(inner, -1 if size is None else size)
    return inner
