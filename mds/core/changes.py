"""What `conform`, `Normalizer` and `series` do to items as they are read."""

from dataclasses import dataclass

import numpy as np

from mds.base.cached import cached
from mds.base.errors import SchemaError, concerning
from mds.base.pickling import picklable
from mds.core.dtypes import (
    Array,
    Classes,
    DType,
    Ints,
    blanks,
    cast_exactly,
    is_string,
    kind,
    of_any_width,
    without_bfloat16,
)
from mds.core.masks import names_a_class
from mds.core.rows import as_index, in_steps
from mds.core.schema import FieldSchema

# Scaling goes in pieces, as float64 values take several times the memory of the result.
_SCALED_AT_ONCE = 1 << 16


@picklable
@dataclass(frozen=True)
class Cast:
    """To `dtype`. A valid item that does not fit is an error, and a masked one becomes blank."""

    dtype: DType

    def __call__(self, items: Array, valid: Array | None) -> Array:
        try:
            return self._exactly(items)
        except SchemaError:
            if valid is None:
                raise
        # Keep the masked items that do fit, so that a row reads the same in any batch.
        kept = np.flatnonzero(valid | self._fitting(items))
        cast = blanks(items.shape, self.dtype)
        cast.reshape(-1)[kept] = self._exactly(items.take(kept))
        return cast

    def _fitting(self, items: Array) -> Array:
        kinds = {kind(of_any_width(dtype)) for dtype in (items.dtype, self.dtype)}
        if len(kinds) > 1 and not kinds <= set("biuf"):
            return np.zeros(items.shape, np.bool_)
        with np.errstate(all="ignore"):
            cast = (items.astype(object) if is_string(items.dtype) else items).astype(self.dtype)
        if kinds <= set("fc"):  # Floats may round.
            return np.asarray(np.isfinite(cast) == np.isfinite(items))
        if kinds <= set("mM"):
            return np.asarray((cast.astype(items.dtype) == items) | np.isnat(items))
        return np.asarray(cast.astype(object) == items.astype(object))  # Python compares exactly.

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
    """From codes of `classes` to those of `field`. A negative code stays if the dtype is signed."""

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
        pad, is_unsigned = self.field.pad_value, self.field.dtype.kind == "u"
        if pad is None or 0 <= pad < len(self.field.classes or ()):
            return Cast(self.field.dtype)(codes, valid)  # No pad value can say "no class".
        is_padding = (codes < 0) & ((items >= 0) | is_unsigned)
        return np.where(is_padding, pad, Cast(self.field.dtype)(codes * ~is_padding, valid))


@picklable
@dataclass(frozen=True, eq=False)
class Scale:
    """`(x - offset) / scale` of the valid items, in float64; or the inverse.

    Attributes:
        pad: What the other items become. With None they stay as they are.
    """

    offset: Array
    scale: Array
    dtype: DType
    is_inverse: bool
    pad: Array | None = None

    def __call__(self, items: Array, valid: Array | None) -> Array:
        scaled = np.empty(items.shape, self.dtype)
        step = max(1, _SCALED_AT_ONCE // max(1, items[:1].size))
        for some in map(as_index, in_steps(range(len(items)), step)):
            scaled[some] = self._scaled(items[some], None if valid is None else valid[some])
        return scaled

    def _scaled(self, items: Array, valid: Array | None) -> Array:
        values, where = items.astype(np.float64), True if valid is None else valid
        if self.is_inverse:
            np.multiply(values, self.scale, values, where=where)
            np.add(values, self.offset, values, where=where)
        else:
            np.subtract(values, self.offset, values, where=where)
            np.divide(values, self.scale, values, where=where)
        if valid is not None and self.pad is not None:
            np.copyto(values, self.pad.astype(np.float64), where=~valid)
        with concerning("once scaled", "convert the field to a wider dtype first"):
            return cast_exactly(values, self.dtype)


@picklable
@dataclass(frozen=True, eq=False)
class FillNans:
    """A row that has a NaN anywhere becomes all padding."""

    pad: Array

    def __call__(self, items: Array, valid: Array | None) -> Array:
        is_nan = np.isnan(without_bfloat16(items))
        return np.where(
            is_nan.any(axis=tuple(range(1, is_nan.ndim)), keepdims=True), self.pad, items
        )
