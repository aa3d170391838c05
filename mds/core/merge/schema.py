"""The schema that several schemas merge to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, NoReturn

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.dtypes import BOOL, Classes, DType, dtype_name, holds, kind, to_python, widest
from mds.core.field import TimeAxis, declare_time_axes, pad_bytes
from mds.core.schema import ADDED_OPTIONS, UNNAMED_PADS, Column, FieldSchema, Schema, Shape


class _Input(NamedTuple):
    name: str
    field: FieldSchema


def resolve(
    inputs: Mapping[Schema, str], *, time_axis: TimeAxis = None, promote: bool = False
) -> Schema:
    """The merged schema, without attrs. `inputs` gives each schema's name for messages."""
    first, first_name = next(iter(inputs.items()))
    for schema, name in inputs.items():
        if set(schema) != set(first):
            odd = next(
                field for field in chain(first, schema) if (field in first) != (field in schema)
            )
            raise SchemaError(
                f"field {odd!r} is not in every input: {first_name} has {list(first)}, but {name} "
                f"has {list(schema)}",
                "add it, or choose the common ones with mds.open(fields=...)",
            )
    by_field = {
        field: [_Input(name, schema[field]) for schema, name in inputs.items()] for field in first
    }
    adopted = Schema(tuple(map(_adopt_time_axis, by_field.values())))
    fields = []
    for field in declare_time_axes(adopted, time_axis).fields:
        with concerning(f"field {field.name!r}"):
            fields.append(_resolve_field(by_field[field.name], field.time_axis, promote))
    return Schema(tuple(fields), any(schema.has_metadata for schema in inputs))


def _adopt_time_axis(inputs: Sequence[_Input]) -> FieldSchema:
    declared = [each for each in inputs if each.field.time_axis is not None]
    with concerning(f"field {inputs[0].field.name!r}"):
        _agree(declared, "time_axis", lambda f: f.time_axis, "transpose one of them")
    return (declared or inputs)[0].field


def _agree(
    inputs: Sequence[_Input],
    what: str,
    shown: Callable[[FieldSchema], object],
    remedy: str,
    compared: Callable[[FieldSchema], object] | None = None,
) -> None:
    """Refuse inputs that differ in `compared`, which is by default what the message shows."""
    compared = compared or shown
    for other in inputs[1:]:
        if compared(other.field) != compared(inputs[0].field):
            _mismatch(inputs[0], other, what, shown, remedy)


def _mismatch(
    one: _Input, other: _Input, what: str, shown: Callable[[FieldSchema], object], remedy: str
) -> NoReturn:
    raise SchemaError(
        f"{what} is {shown(one.field)} in {one.name}, but {shown(other.field)} in {other.name}",
        remedy,
    )


def _resolve_field(inputs: Sequence[_Input], time_axis: int | None, promote: bool) -> FieldSchema:
    _agree(inputs, "the role", lambda f: f.role, "move it with .replace()")
    _agree(
        inputs,
        "the layout",
        lambda f: f"ragged (depth {f.depth})" if f.depth else "dense",
        "make them alike, with .padded() or mds.Ragged.from_rows",
    )
    for option in ADDED_OPTIONS:
        _agree(inputs, option, attrgetter(option), "use one")
    shape = _resolve_shape(inputs, time_axis)
    dtype = _resolve_dtype(inputs, "the dtype", lambda f: f.dtype, promote)
    classes = _unite_classes(inputs, dtype)
    fields = [replace(each.field, time_axis=time_axis) for each in inputs]
    padded = any(field.shape != shape for field in fields)
    merged = replace(
        fields[0],
        dtype=dtype,
        shape=shape,
        classes=classes,
        pad_bytes=_resolve_pad(inputs, dtype, classes),
    )
    if padded:
        merged.fill()  # Refuse a pad value that the dtype cannot hold before any data moves.
    elif all(field.mask is None for field in fields):
        return merged
    weighted = [each for each in inputs if _mask_dtype(each.field) != BOOL]
    mask_dtype = (
        _resolve_dtype(weighted, "the mask's dtype", _mask_dtype, promote) if weighted else BOOL
    )
    mask_shape = _mask_shape(fields, merged, padded)
    return replace(merged, mask=Column(mask_dtype, mask_shape, max(map(_mask_depth, fields))))


def _mask_depth(field: FieldSchema) -> int:
    return 0 if field.mask is None else field.mask.depth


def _mask_dtype(field: FieldSchema) -> DType:
    return BOOL if field.mask is None else field.mask.dtype


def _resolve_shape(inputs: Sequence[_Input], time_axis: int | None) -> Shape:
    first = inputs[0].field
    for other in inputs[1:]:
        if _without(other.field.shape, time_axis) != _without(first.shape, time_axis):
            remedy = _remedy_for_shapes(first, other.field, time_axis)
            _mismatch(inputs[0], other, "the shape", lambda f: f.column, remedy)
    return tuple(map(max, zip(*(each.field.shape for each in inputs), strict=True)))


def _remedy_for_shapes(one: FieldSchema, other: FieldSchema, time_axis: int | None) -> str:
    if one.depth:
        return "the items of a Ragged must agree in shape"
    if len(one.shape) != len(other.shape):
        return "give them the same number of axes"
    if time_axis is not None:
        return f"only time_axis={time_axis} is padded, so the other axes must agree"
    axis, *more = (n for n in one.axes if one.shape[n - 1] != other.shape[n - 1])
    if more:
        return "only a time_axis is padded, so all axes but one must agree"
    return (
        "if the axis that differs is time, have it padded: "
        f"pass time_axis={ {one.name: axis} } here, or where the set is made"
    )


def _without(shape: Shape, time_axis: int | None) -> tuple[int | None, ...]:
    return tuple(None if axis == time_axis else size for axis, size in enumerate(shape, 1))


def _resolve_dtype(
    inputs: Sequence[_Input], what: str, dtype_of: Callable[[FieldSchema], DType], promote: bool
) -> DType:
    first = merged = dtype_of(inputs[0].field)
    for other in inputs[1:]:
        dtype = dtype_of(other.field)
        common = widest([merged, dtype])
        if common is None or (dtype != first and not promote and kind(dtype) not in "USTO"):
            remedy = (
                "import one again in the other's type, or cast it lazily with "
                f"one.conform(mds.open(other, fields={other.field.name!r}))"
            )
            if common is not None:
                remedy += "; or in a merge, pass promote=True to widen"
            _mismatch(inputs[0], other, what, lambda f: dtype_name(dtype_of(f)), remedy)
        merged = common
    return merged


def _unite_classes(inputs: Sequence[_Input], dtype: DType) -> Classes | None:
    _agree(
        inputs,
        "the list of classes",
        lambda f: "absent" if f.classes is None else "present",
        "give classes to every input or to none",
    )
    first = inputs[0].field.classes
    if first is None or all(each.field.classes == first for each in inputs):
        return first
    united: dict[str | int, None] = {}
    for name, field in inputs:
        united.update(dict.fromkeys(field.classes or ()))
        if len(united) - 1 > np.iinfo(dtype).max:
            raise SchemaError(
                f"with {name} there are {len(united)} classes, more codes than "
                f"{dtype_name(dtype)} can hold",
                "cast the field to a wider dtype",
            )
    return tuple(united)


def _resolve_pad(inputs: Sequence[_Input], dtype: DType, classes: Classes | None) -> bytes | None:
    def comparable(field: FieldSchema) -> object:
        pad = field.effective_pad
        return int(pad) if classes is not None else pad_bytes(pad, dtype)

    if classes is not None and _pad_with_one_class([each.field for each in inputs]):
        return pad_bytes(inputs[0].field.pad_value, dtype)  # The first input keeps its codes.
    _agree(inputs, "pad_value", lambda f: repr(to_python(f.effective_pad)), "use one", comparable)
    pad = next((each.field.pad_value for each in inputs if each.field.pad_bytes is not None), None)
    if pad is not None and classes is not None:
        for name, field in inputs:
            if len(field.classes or ()) <= int(pad) < len(classes):
                raise SchemaError(
                    f"pad_value {pad} names no class in {name}, but would mean {classes[pad]!r} "
                    "once the classes are united",
                    "pad with a negative code",
                )
    return pad_bytes(pad, dtype)


def _pad_with_one_class(fields: Sequence[FieldSchema]) -> bool:
    """Its codes may differ, and `trim_classes` may have taken its name."""
    names = {field.pad_class for field in fields}
    return None not in names and len(names - set(UNNAMED_PADS.values())) <= 1


def _mask_shape(fields: Sequence[FieldSchema], merged: FieldSchema, padded: bool) -> Shape:
    """The smallest of `[N]`, `[N, T]` and full rank that holds every mask."""
    shapes = {field.mask.shape for field in fields if field.mask is not None}
    if len(shapes) == 1 and not padded:
        return shapes.pop()
    ranks = {len(shape) for shape in shapes - {(), (1,)}}
    if len(merged.shape) in ranks:
        spanned = zip(*(field.mask_axes() for field in fields), strict=True)
        return tuple(
            size if set(sizes) != {1} or (padded and axis == merged.time_axis) else 1
            for axis, size, sizes in zip(merged.axes, merged.shape, spanned, strict=True)
        )
    if merged.time_axis is not None and (ranks or padded):
        return (merged.steps,)
    return ()


def fits(part: FieldSchema, whole: FieldSchema) -> bool:
    """Whether rows stored as `part` can be read as `whole` with nothing lost."""
    if (
        not holds(whole.dtype, part.dtype)
        or _without(part.shape, whole.time_axis) != _without(whole.shape, whole.time_axis)
        or part.shape > whole.shape
        or _mask_depth(part) > _mask_depth(whole)
    ):
        return False
    if whole.mask is None:
        return part.mask is None and part.shape == whole.shape
    if _mask_dtype(part) != BOOL and not holds(whole.mask.dtype, _mask_dtype(part)):
        return False
    axes = zip(part.shape, part.mask_axes(), whole.shape, whole.mask_axes(), strict=True)
    return all(
        whole_mask == whole_size or (part_mask == 1 and part_size == whole_size)
        for part_size, part_mask, whole_size, whole_mask in axes
    )
