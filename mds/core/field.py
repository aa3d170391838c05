"""One array with its mask and options, and the rules that tie them together."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.pickling import picklable
from mds.core.convert.libraries import is_foreign
from mds.core.dtypes import (
    TEXT,
    Array,
    Classes,
    DType,
    canonical_bytes,
    cast_exactly,
    dtype_name,
    is_string,
    kind,
    to_storable,
)
from mds.core.generics import V
from mds.core.masks import restricted
from mds.core.messagepack import to_plain
from mds.core.ragged import Ragged, Values, of_foreign, to_values, unnest
from mds.core.schema import ADDED_OPTIONS, Column, FieldSchema, Role, Schema, options_of

TimeAxis: TypeAlias = int | Mapping[str, int | None] | None


@dataclass(frozen=True, eq=False, init=False)
class Field(Generic[V]):
    """An array or a `Ragged`, with what it takes to pad and read it.

    Args:
        mask: Non-zero where the values are valid. It is per example (`[N]`, `[N, 1]`), per step
            (`[N, T]`), or has the values' rank with each axis equal or 1. For a `Ragged` it is
            `[N]`, or a `Ragged` with the same lengths and one value a step.
        time_axis: The one axis that may be padded: 1 for `[N, T, C]`, 2 for `[N, C, T]`.
        pad_value: What to pad with. By default zero, `""` for text, and -1 with `classes`.
        classes: The names of an integer field's codes. A negative code means "no class".
    """

    values: V
    mask: V | None
    time_axis: int | None
    pad_value: Any
    classes: Classes | None

    def __init__(
        self,
        values: Any,
        *,
        mask: Any = None,
        time_axis: int | None = None,
        pad_value: Any = None,
        classes: Iterable[str | int] | None = None,
    ) -> None:
        present, classes = None, None if classes is None else _to_classes(classes)
        if is_foreign(type(values)):
            values, present, own = of_foreign(
                values, keeps_classes=classes is None, classes=classes
            )
            classes = _to_classes(own) if classes is None and own is not None else classes
        values = to_values(values)
        if mask is not None:
            mask = to_values(mask, "mask")
            if len(mask) != len(values):
                raise SchemaError(
                    f"the mask has {len(mask)} examples, but the values have {len(values)}",
                    "both need the examples on axis 0",
                )
        vars(self).update(
            values=values,
            mask=mask,
            time_axis=None if time_axis is None else _to_axis(time_axis),
            pad_value=None if pad_value is None else to_pad(pad_value, values.dtype),
            classes=classes,
        )
        check_field(describe(self, "", "feature"), time_axis_may_follow=True)
        if isinstance(mask, Ragged):
            check_steps(values, mask)
        if self.classes is not None:
            check_codes(unnest(values)[1], self.classes, self.pad_value)
        if present is not None:
            mark_nulls(self, present)

    @property
    def _options(self) -> dict[str, Any]:
        """For pickling, which looks up each parameter of `_unchecked` by its name."""
        return options_of(self)


# A field that was made or pickled without a newer option has its default.
for _name, _default in ADDED_OPTIONS.items():
    setattr(Field, _name, _default)


def mark_nulls(field: Field[Any], present: Values) -> None:
    """Mask and pad the nulls of a new field. Values with nulls are a copy, so it is in place."""
    _pad_nulls(field, present)
    vars(field)["mask"] = mask_with_nulls(field, present)


def _pad_nulls(field: Field[Any], present: Values) -> None:
    if field.pad_value is None and (field.classes is None or field.values.dtype.kind == "u"):
        return
    values = field.values
    if isinstance(present, Ragged):
        values, present = values.values, present.values
    if not isinstance(values, Ragged):  # A null list is empty.
        values[np.logical_not(present)] = describe(field, "", "feature").fill()


def mask_with_nulls(field: Field[Any], present: Values) -> Any:
    """The field's mask, with zeros at the nulls. `present` is for rows, steps or all elements."""
    mask, spec = field.mask, describe(field, "", "feature")
    if mask is None or spec.depth or len(present.shape) == 1:
        return restricted(mask, present)
    check_field(spec)
    return restricted(spec.aligned_mask(mask, len(mask)), present)


def assemble(spec: FieldSchema, values: Any, mask: Any) -> Field[Any]:
    """The `Field` for columns that are known to fit `spec`, without checking them again."""
    return _unchecked(values, mask, options_of(spec))


def _unchecked(values: Any, mask: Any, options: dict[str, Any]) -> Field:
    field = object.__new__(Field)
    vars(field).update(values=values, mask=mask, **options)
    return field


picklable(Field, _unchecked)


def describe(field: Field[Any], name: str, role: Role) -> FieldSchema:
    """The schema of a field. The inverse of `assemble`."""
    column, mask = column_of(field.values), None if field.mask is None else column_of(field.mask)
    options = options_of(field) | {"pad_value": pad_bytes(field.pad_value, column.dtype)}
    return FieldSchema(name, role, *column, mask).with_stored_options(options)


def column_of(values: Values) -> Column:
    shape: tuple[Any, ...] = values.shape
    dtype, depth = values.dtype, shape.count(None)
    # A text array's own dtype object holds its strings, so a schema must not keep that alive.
    return Column(TEXT if dtype == TEXT else dtype, shape[1 + depth :], depth)


def check_steps(values: Ragged, mask: Ragged) -> None:
    if (differ := values.lengths != mask.lengths).any():
        row = differ.argmax()
        raise SchemaError(
            f"row {row} has {values.lengths[row]} steps, but its mask has {mask.lengths[row]}",
            "give the mask one value for each step",
        )


def _to_axis(axis: Any) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise SchemaError(f"time_axis must be an axis number, such as 1 or 2, found {axis!r:.40}")
    return operator.index(axis)


def to_pad(value: Any, dtype: DType) -> Any:
    """`value` as a scalar of `dtype`."""
    with suppress(ValueError):
        if is_string(dtype):
            return cast_exactly(to_storable(np.fromiter([value], object)), dtype)[0]
        if (given := np.asarray(value)).ndim == 0:
            return cast_exactly(given.reshape(1), dtype)[0]
    raise SchemaError(
        f"{dtype_name(dtype)} cannot hold the pad_value {value!r:.40}",
        "choose one value that it can hold, or a wider dtype",
    )


def pad_bytes(value: Any, dtype: DType) -> bytes | None:
    if value is None:
        return None
    if is_string(dtype):
        return str.encode(value) if isinstance(value, str) else bytes(value)
    return canonical_bytes(np.array([value], dtype)).tobytes()


def with_dtype(field: FieldSchema, dtype: DType) -> FieldSchema:
    pad = None if field.pad_bytes is None else to_pad(field.pad_value, dtype)
    return replace(field, dtype=dtype, pad_bytes=pad_bytes(pad, dtype))


def _to_classes(classes: Iterable[Any]) -> Classes:
    if isinstance(classes, str | bytes | Set | Mapping) or not isinstance(classes, Iterable):
        raise SchemaError(
            f"classes must be a list of names in code order, found a {type(classes).__name__}"
        )
    with concerning("classes"):
        names = tuple(map(to_plain, classes))
    for name in names:
        if type(name) not in (str, int):
            raise SchemaError(f"the class {name!r:.40} is not text or an integer", "use str()")
    return names


def check_codes(codes: Array, classes: Classes, pad_value: Any) -> None:
    if not codes.size or int(codes.max()) < len(classes):
        return
    unnamed = codes[codes >= len(classes)]
    if pad_value is not None:
        unnamed = unnamed[unnamed != pad_value]
    if unnamed.size:
        raise SchemaError(
            f"the code {unnamed[0]} has no name among {len(classes)} classes",
            "add the missing classes, or use a negative code for none",
        )


def check_field(field: FieldSchema, *, time_axis_may_follow: bool = False) -> None:
    """Refuse options that do not fit the values."""
    if field.depth and field.time_axis is not None:
        raise SchemaError(
            "a Ragged takes no time_axis, as its offsets give each row's length",
            "leave it out, or use a padded array",
        )
    if field.time_axis is not None and field.time_axis not in field.axes:
        raise SchemaError(
            f"time_axis={field.time_axis} is not an axis of {field.column} after the examples",
            "use 1 for [N, T, C] and 2 for [N, C, T]",
        )
    if field.classes is not None:
        if field.dtype.kind not in "iu":
            raise SchemaError(
                f"classes name integer codes, found {field.column}",
                "np.unique(names, return_inverse=True) gives classes and codes",
            )
        if len(set(field.classes)) < len(field.classes):
            repeated = Counter(field.classes).most_common(1)[0][0]
            raise SchemaError(f"the class {repeated!r} is listed twice", "names must be unique")
    if field.mask is not None:
        _check_mask(field, field.mask, time_axis_may_follow)


def _check_mask(field: FieldSchema, mask: Column, time_axis_may_follow: bool) -> None:
    if kind(mask.dtype) not in "biuf":
        raise SchemaError(f"a mask holds bools, integers or floats, found {mask}", "convert it")
    if field.depth or mask.depth:
        if mask.shape or mask.depth > min(field.depth, 1):
            raise SchemaError(
                f"the mask {mask} does not fit {field.column}",
                "a Ragged takes [N] or a Ragged with one value a step, and an array takes an array",
            )
        return
    if mask.shape in ((), (1,)):
        return
    if len(mask.shape) == len(field.shape):
        if all(size in (1, full) for size, full in zip(mask.shape, field.shape, strict=True)):
            return
    elif len(mask.shape) == 1 and field.time_axis is not None:
        if mask.shape[0] == field.steps:
            return
    elif len(mask.shape) == 1 and mask.shape[0] in field.shape:
        if time_axis_may_follow:
            return
        raise SchemaError(
            f"the per-step mask {mask} on {field.column} needs a time_axis",
            f"pass time_axis={{{field.name!r}: 1}} for [N, T, ...], or 2 for [N, C, T]",
        )
    raise SchemaError(
        f"the mask {mask} does not fit {field.column} with time_axis={field.time_axis}",
        "use [N], [N, 1], [N, T], or the values' rank with each axis equal or 1",
    )


def declare_time_axes(schema: Schema, time_axis: TimeAxis) -> Schema:
    """Apply a `time_axis` argument: a dict by name, or one axis for rank-3 fields with none."""
    if time_axis is None:
        return schema
    if isinstance(time_axis, Mapping):
        with concerning("time_axis"):
            schema.require(time_axis)
        axes = {name: _to_axis(axis) for name, axis in time_axis.items() if axis is not None}
    else:
        axis = _to_axis(time_axis)
        axes = {
            field.name: axis
            for field in schema.fields
            if len(field.shape) == 2 and not field.depth and field.time_axis is None
        }
    fields = []
    for field in schema.fields:
        if field.name in axes:
            with concerning(f"field {field.name!r}"):
                if field.time_axis not in (None, axes[field.name]):
                    raise SchemaError(
                        f"it has time_axis={field.time_axis}, but the argument says "
                        f"{axes[field.name]}",
                        "leave one of them out",
                    )
                field = replace(field, time_axis=axes[field.name])
                check_field(field)
        fields.append(field)
    return replace(schema, fields=tuple(fields))
