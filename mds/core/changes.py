"""What `conform` and `Normalizer` do to items as they are read."""

from dataclasses import dataclass

import numpy as np

from mds.core.cached import cached
from mds.core.dtypes import Array, DType, Ints, cast_exactly, is_string, of_any_width
from mds.core.errors import SchemaError, concerning
from mds.core.masks import names_a_class
from mds.core.pickling import picklable
from mds.core.schema import Classes, FieldSchema


@picklable
@dataclass(frozen=True)
class Cast:
    dtype: DType

    def __call__(self, items: Array, valid: Array | None) -> Array:
        try:
            return self._exactly(items)
        except SchemaError:
            if valid is None:
                raise
        blank = b"" if items.dtype.kind == "O" else np.zeros((), items.dtype)
        return self(np.where(valid, items, np.array(blank, items.dtype)), None)

    def _exactly(self, items: Array) -> Array:
        if not is_string(items.dtype) or of_any_width(self.dtype) != of_any_width(items.dtype):
            return cast_exactly(items, self.dtype)
        fixed = items.astype(object).astype(self.dtype)
        for before, after in zip(items.ravel().tolist(), fixed.ravel().tolist(), strict=True):
            if before != after:
                raise SchemaError(f"{self.dtype.str[1:]} cannot hold {before!r:.60}")
        return fixed


@picklable
@dataclass(frozen=True)
class Recode:
    """From codes of `classes` to those of `field`. A negative code stays."""

    classes: Classes
    field: FieldSchema

    @cached
    def _new_codes(self) -> Ints:
        return np.array([self.field.codes.get(name, -1) for name in self.classes], np.int64)

    def __call__(self, items: Array, valid: Array | None) -> Array:
        is_named = names_a_class(items, self.classes)
        codes = np.where(items < 0, items.astype(np.int64), -1)
        codes[is_named] = self._new_codes[items[is_named]]
        is_unknown = is_named & (codes < 0) & (True if valid is None else valid)
        if is_unknown.any():
            raise SchemaError(
                f"the class {self.classes[items[is_unknown][0]]!r:.60} is not in the other set"
            )
        codes[(codes < 0) & (items >= 0)] = self.field.effective_pad
        return Cast(self.field.dtype)(codes, valid)


@picklable
@dataclass(frozen=True, eq=False)
class Scale:
    """`(x - offset) / scale` of the valid items, in float64; or the inverse."""

    offset: Array
    scale: Array
    dtype: DType
    is_inverse: bool

    def __call__(self, items: Array, valid: Array | None) -> Array:
        values, where = items.astype(np.float64), True if valid is None else valid
        if self.is_inverse:
            np.multiply(values, self.scale, values, where=where)
            np.add(values, self.offset, values, where=where)
        else:
            np.subtract(values, self.offset, values, where=where)
            np.divide(values, self.scale, values, where=where)
        with concerning("once scaled", "convert the field to a wider dtype first"):
            return cast_exactly(values, self.dtype)
