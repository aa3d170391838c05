"""A dense column whose parts differ in length along the time axis."""

import math

import numpy as np

from mds.core.dtypes import Array, Ints, from_bytes
from mds.core.merge.convert import needs_recoding
from mds.core.schema import FieldSchema, Key
from mds.core.spans import Spans, step_mask
from mds.storage.read.stored_array import Arrays


class PaddedParts:
    """Scattered rows of a column whose parts differ only in length, padded in one pass."""

    def __init__(
        self, arrays: Arrays, key: Key, field: FieldSchema, parts: list[FieldSchema]
    ) -> None:
        assert field.time_axis is not None
        self._arrays, self._key, self._axis = arrays, key, field.time_axis - 1
        is_mask = key.kind == "mask"
        self._column = arrays.block_reader.index.schema.columns[key]
        self._shape = field.mask_axes() if is_mask else field.shape
        self._fill = np.zeros((), self._column.dtype) if is_mask else field.fill()
        layouts = arrays.block_reader.index.part_layouts
        self._steps = np.array([part.shape[self._axis] for part in parts])[layouts]
        self._stored = np.array([not is_mask or part.mask is not None for part in parts])[layouts]

    @staticmethod
    def suits(key: Key, field: FieldSchema, parts: list[FieldSchema]) -> bool:
        if all(part.shape == field.shape for part in parts):
            return False
        if key.kind == "values":
            return all(
                part.dtype == field.dtype and not needs_recoding(part, field) for part in parts
            )
        assert field.mask is not None
        for part in parts:
            axes = zip(field.axes, part.shape, field.mask_axes(), strict=True)
            wanted = tuple(own if axis == field.time_axis else size for axis, own, size in axes)
            if part.mask and (part.mask.dtype, part.mask_axes()) != (field.mask.dtype, wanted):
                return False
        return True

    def take(self, rows: Ints) -> Array:
        parts = np.broadcast_to(self._arrays.parts_of(rows), rows.shape)
        stored = self._stored[parts]
        if stored.all():
            out = self._padded(rows, parts)
        else:
            out = np.empty((len(rows), *self._shape), self._column.dtype)
            along_time = [
                size if axis == self._axis else 1 for axis, size in enumerate(self._shape)
            ]
            valid = step_mask(self._steps[parts], self._shape[self._axis])
            out[...] = valid.reshape(len(rows), *along_time)
            if stored.any():
                out[stored] = self._padded(rows[stored], parts[stored])
        return out.reshape(len(rows), *self._column.shape)

    def _padded(self, rows: Ints, parts: Ints) -> Array:
        array, steps = self._arrays[self._key, 0], self._steps[parts]
        # A row is one series for each index of the axes before time.
        series = math.prod(self._shape[: self._axis])
        step_bytes = self._fill.itemsize * math.prod(self._shape[self._axis + 1 :])
        sizes = steps * (series * step_bytes)
        starts = array.part_starts[parts] + (rows - self._arrays.row_starts[parts]) * sizes
        buffer, starts = array.locate(parts, starts, sizes)
        if series != 1:
            starts = (starts[:, None] + np.outer(steps * step_bytes, np.arange(series))).ravel()
            steps = np.repeat(steps, series)
        data = Spans(buffer, starts, steps, step_bytes).padded(self._shape[self._axis], self._fill)
        return from_bytes(data, self._column.dtype, (len(rows), *self._shape))
