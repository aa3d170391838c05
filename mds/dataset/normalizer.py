"""Scaling fields by the statistics of a training set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, SupportsIndex, TypeVar

import msgspec
import numpy as np

from mds.base.arguments import Names, checked, listed
from mds.base.errors import ArgumentError, SchemaError
from mds.base.pickling import _restore, picklable
from mds.base.progress import Meter, Progress
from mds.core import dtypes
from mds.core.changes import Scale
from mds.core.field import with_dtype
from mds.core.schema import FieldSchema, Schema
from mds.dataset.sets import DataSet, source_of
from mds.ops.columns import chosen_fields
from mds.ops.statistics import Axes, pooled_axes, stats
from mds.ops.views.windows import NEXT
from mds.sources.rewritten import Rewritten

D = TypeVar("D", bound=DataSet)


class _Scaling(msgspec.Struct, forbid_unknown_fields=True):
    shape: list[int | None]
    """The field's shape, with None for each axis that was pooled."""
    time_axis: int | None
    offset: list[float]
    scale: list[float]


class _State(msgspec.Struct, forbid_unknown_fields=True):
    mds_normalizer: Literal[1]
    kind: Literal["standard", "minmax"]
    fields: dict[str, _Scaling]


class Normalizer:
    """Scales the valid values of some fields. `fit` and `from_state` make one."""

    _state: _State

    def __init__(self) -> None:
        raise ArgumentError("a Normalizer is not built directly", "use mds.Normalizer.fit")

    @classmethod
    @checked
    def fit(
        cls,
        ds: DataSet,
        fields: Names,
        *,
        kind: Literal["standard", "minmax"] = "standard",
        axis: Axes = None,
        progress: Progress | None = None,
    ) -> Normalizer:
        """Learn from the valid values of these fields.

        Args:
            kind: `"standard"` gives a mean of 0 and a deviation of 1; `"minmax"` the range 0 to 1.
            axis: The axes to pool, as in `stats`. They must include 0.
        """
        chosen = chosen_fields(ds.schema, listed(fields))
        meter = Meter(progress, len(ds) * len(chosen))
        scalings = {field.name: _fitted(ds, field, kind, axis, meter) for field in chosen}
        return cls.from_state(msgspec.to_builtins(_State(1, kind, scalings)))

    @classmethod
    @checked
    def from_state(cls, state: Mapping[str, Any]) -> Normalizer:
        """The normalizer whose `state_dict` this is."""
        normalizer = object.__new__(cls)
        try:
            normalizer._state = msgspec.convert(state, _State)
            for scaling in normalizer._state.fields.values():
                offset, scale = _arrays(scaling)
                if not (np.isfinite([offset, scale]).all() and (scale > 0).all()):
                    raise ValueError("a number is not finite, or a scale not above 0")
        except (ValueError, msgspec.ValidationError) as error:
            raise SchemaError(
                f"state is not a Normalizer's ({error})", "pass what state_dict() gave"
            ) from None
        return normalizer

    def state_dict(self) -> dict[str, Any]:
        """All that the normalizer has learnt, as plain JSON. It fits in a set's attrs."""
        state: dict[str, Any] = msgspec.to_builtins(self._state)
        return state

    @checked
    def __call__(self, ds: D) -> D:
        """The set with the fields scaled. A lazy one is scaled as it is read."""
        return self._applied(ds, is_inverse=False)

    @checked
    def revert(self, ds: D) -> D:
        """The set with those of the fields that it has in their original units, as floats."""
        return self._applied(ds, is_inverse=True)

    def _scalings_for(self, schema: Schema, is_inverse: bool) -> dict[str, _Scaling]:
        """A field's horizon is scaled as it is. Predictions may have only some of the fields."""
        own = self._state.fields
        known = {name + NEXT: scaling for name, scaling in own.items()} | own
        found = {name: scaling for name, scaling in known.items() if name in schema}
        missing = [name for name in own if name not in found]
        if missing and not (is_inverse and found):
            raise SchemaError(
                f"the set lacks the field {missing[0]!r}, which this Normalizer scales",
                f"rename one of {list(schema)!r:.400}, or scale the fields before you stack them",
            )
        return found

    def _applied(self, ds: D, is_inverse: bool) -> D:
        fields, changes = [], {}
        for name, scaling in self._scalings_for(ds.schema, is_inverse).items():
            scaling = _laid_out_for(old := ds.schema[name], scaling)
            is_float = dtypes.kind(old.dtype) == "f"
            dtype = old.dtype if is_float else np.result_type(old.dtype, np.float32)
            fields.append(with_dtype(old, dtype))
            # The items of a ragged field have one axis for examples and steps together.
            offset, scale = (each.reshape(each.shape[old.depth :]) for each in _arrays(scaling))
            changes[old.values_key] = Scale(offset, scale, dtype, is_inverse, fields[-1].fill())
        return ds._view(Rewritten(source_of(ds), ds.schema.with_fields(fields), changes))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _restore, ("Normalizer", {"state": self.state_dict()})

    def __repr__(self) -> str:
        return f"Normalizer({self._state.kind!r}, fields={list(self._state.fields)})"


def _fitted(ds: DataSet, field: FieldSchema, kind: str, axis: Axes, meter: Meter) -> _Scaling:
    _require_numbers(field)
    if 0 not in (axes := pooled_axes(field, axis)):
        raise SchemaError(f"axis={axis} leaves out the examples", "add 0")
    found = stats(source_of(ds), field, axes, meter)
    offset, scale = (
        (found.mean, found.std) if kind == "standard" else (found.min, found.max - found.min)
    )
    if not np.all(found.count):
        raise SchemaError(
            f"field {field.name!r} has no valid value in some place",
            "fit on more rows, or pool more axes",
        )
    if not np.isfinite([offset, scale]).all():
        raise SchemaError(
            f"field {field.name!r} has NaN or infinity among its valid values",
            "mask them, or leave their rows out with filter",
        )
    shape = [None if each in axes else size for each, size in enumerate(_shape(field))]
    is_narrow = dtypes.kind(field.dtype) == "f" and field.dtype.itemsize <= 4
    rounding = float(np.finfo(np.float32 if is_narrow else np.float64).eps)
    magnitude = np.abs(np.array([found.min, found.max], np.float64)).max(axis=0)
    # A channel whose values differ by no more than their rounding counts as constant.
    scale = np.where((found.max - found.min > rounding * magnitude) & (scale > 0), scale, 1)
    return _Scaling(shape, _time_axis(field), np.ravel(offset).tolist(), np.ravel(scale).tolist())


def _shape(field: FieldSchema) -> list[int | None]:
    return [*[None] * (1 + field.depth), *field.shape]


def _time_axis(field: FieldSchema) -> int | None:
    return 1 if field.depth else field.time_axis


def _arrays(scaling: _Scaling) -> list[dtypes.Array]:
    shape = [1 if size is None else size for size in scaling.shape]
    return [np.reshape(each, shape) for each in (scaling.offset, scaling.scale)]


def _require_numbers(field: FieldSchema) -> None:
    if field.classes is not None or dtypes.kind(field.dtype) not in "biuf":
        found = field.column if field.classes is None else "class codes"
        raise SchemaError(f"field {field.name!r} is {found}", "only real numbers can be scaled")


def _laid_out_for(field: FieldSchema, scaling: _Scaling) -> _Scaling:
    """One number for all values suits a field of any shape. Other scalings must fit it."""
    _require_numbers(field)
    if set(scaling.shape) == {None}:
        return msgspec.structs.replace(scaling, shape=[None] * len(_shape(field)))
    shape, time_axes = _shape(field), {_time_axis(field), scaling.time_axis} - {None}
    sizes = zip(shape, scaling.shape, strict=False)
    if (
        len(shape) != len(scaling.shape)
        or len(time_axes) > 1
        or any(b not in (None, a) for a, b in sizes)
    ):
        raise SchemaError(
            f"field {field.name!r} is {field.column} with time_axis={field.time_axis}, but was "
            f"fitted as {scaling.shape} with time_axis={scaling.time_axis}",
            "give it that layout, or fit again with the axes that differ in axis=",
        )
    return scaling


picklable(Normalizer, Normalizer.from_state)
