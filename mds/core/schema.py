"""What a set holds, without the data."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mds.base.cached import cached
from mds.base.errors import SchemaError
from mds.base.pickling import picklable
from mds.core import messagepack
from mds.core.dtypes import BOOL, BYTE, Array, Classes, DType, dtype_name, is_string

Role: TypeAlias = Literal["feature", "label"]
Shape: TypeAlias = tuple[int, ...]

UNNAMED_PADS: dict[type, str | int] = {str: "<pad>", int: -1}
"""What stands in for the name of a class that only serves as the pad value."""

# Messages show no more axes than NumPy allows, since a damaged file may claim any depth.
_MOST_AXES = 64


@picklable
class Key(NamedTuple):
    """Names a column: a field's values, a field's mask, or the set's metadata."""

    kind: Literal["values", "mask", "metadata"]
    field: str

    def __str__(self) -> str:
        if self.kind == "metadata":
            return "the metadata"
        return f"{'the mask of ' if self.kind == 'mask' else ''}field {self.field!r}"


METADATA = Key("metadata", "")


@picklable
class Column(NamedTuple):
    """The type of a column: `depth` ragged axes, then items of `shape`."""

    dtype: DType
    shape: Shape
    depth: int = 0

    @property
    def item_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def stored(self) -> Column:
        """The type of its stored form, in which strings are ragged rows of bytes."""
        if not is_string(self.dtype):
            return self
        return Column(BYTE, (), self.depth + bool(self.shape) + 1)

    def __str__(self) -> str:
        axes = ["N", *"*" * min(self.depth, _MOST_AXES), *map(str, self.shape)]
        return f"{dtype_name(self.dtype)} [{', '.join(axes)}]"


@dataclass(frozen=True, kw_only=True)
class FieldOptions:
    """What a field has besides its arrays. Files, comparison, merging and `Field` follow this list.

    A new option needs a default. While it has that value it is left out of files and fingerprints,
    and whatever was stored without it gets that value.
    """

    time_axis: int | None = None
    pad_bytes: bytes | None = None
    """The option `pad_value`, as bytes, so that a schema with a NaN here equals itself."""
    classes: Classes | None = None


OPTIONS = {
    "pad_value" if each.name == "pad_bytes" else each.name: each.name
    for each in fields(FieldOptions)
}
"""For each option's name in `Field` and in files, its attribute in a schema."""

ADDED_OPTIONS = {
    name: getattr(FieldOptions, attribute)
    for name, attribute in OPTIONS.items()
    if name not in ("time_axis", "pad_value", "classes")  # These are stored even when unset.
}
"""The default of each option that format 1.0 lacks."""


def options_of(field: object) -> dict[str, Any]:
    """The options of a `Field` or a `FieldSchema`, as `Field` takes them."""
    return _without_unset({name: getattr(field, name) for name in OPTIONS})


def _without_unset(options: dict[str, Any]) -> dict[str, Any]:
    for name, default in ADDED_OPTIONS.items():
        if options[name] == default:
            del options[name]
    return options


@picklable
@dataclass(frozen=True)
class FieldSchema(FieldOptions):
    """One field. `shape` leaves out axis 0 and the `depth` ragged axes that follow it."""

    name: str
    role: Role
    dtype: DType
    shape: Shape
    depth: int = 0
    mask: Column | None = None

    @property
    def stored_options(self) -> dict[str, Any]:
        """The options as files and fingerprints hold them."""
        return _without_unset({name: getattr(self, OPTIONS[name]) for name in OPTIONS})

    def with_stored_options(self, options: Mapping[str, Any]) -> FieldSchema:
        options = {**ADDED_OPTIONS, **options}
        return replace(self, **{attribute: options[name] for name, attribute in OPTIONS.items()})

    @property
    def column(self) -> Column:
        return Column(self.dtype, self.shape, self.depth)

    @cached
    def values_key(self) -> Key:
        return Key("values", self.name)

    @cached
    def mask_key(self) -> Key:
        return Key("mask", self.name)

    @cached
    def codes(self) -> dict[str | int, int]:
        return {name: code for code, name in enumerate(self.classes or ())}

    @property
    def pad_value(self) -> Any:
        if self.pad_bytes is None or self.dtype.kind == "O":
            return self.pad_bytes
        if self.dtype.kind == "T":
            return self.pad_bytes.decode()
        return np.frombuffer(self.pad_bytes, self.dtype)[0]

    @property
    def effective_pad(self) -> Any:
        """The pad value, or the default that stands in for it."""
        if self.pad_bytes is not None:
            return self.pad_value
        if is_string(self.dtype):
            return "" if self.dtype.kind == "T" else b""
        return np.zeros((), self.dtype)[()] if self.classes is None else np.int8(-1)

    def fill(self) -> Array:
        """The element to pad with."""
        if self.pad_bytes is None and self.classes is not None and self.dtype.kind == "u":
            raise SchemaError(
                f"field {self.name!r} has classes, so it pads with -1, which "
                f"{dtype_name(self.dtype)} cannot hold",
                "use a signed dtype or set pad_value",
            )
        return np.array(self.effective_pad, self.dtype)

    @property
    def pad_class(self) -> str | int | None:
        """The class that the pad value is the code of, if any."""
        if self.classes and 0 <= (pad := int(self.effective_pad)) < len(self.classes):
            return self.classes[pad]
        return None

    def with_only_classes(self, names: Container[str | int]) -> FieldSchema:
        """Without its other classes. One that is the pad value only loses its name."""
        if self.classes is None or self.pad_class is None:
            return replace(
                self, classes=self.classes and tuple(n for n in self.classes if n in names)
            )
        classes = self.classes_with_unnamed_pad(names)
        pad = classes[int(self.pad_value)]
        # The stand-in for the pad class may be the name of another.
        kept = tuple(dict.fromkeys(name for name in classes if name in names or name == pad))
        return replace(
            self, classes=kept, pad_bytes=np.array(kept.index(pad), self.dtype).tobytes()
        )

    def classes_with_unnamed_pad(self, names: Container[str | int]) -> Classes:
        """Its classes, with a stand-in for that of the pad value, unless it is among `names`."""
        classes, pad = list(self.classes or ()), self.pad_class
        if pad is not None and pad not in names:
            classes[int(self.pad_value)] = UNNAMED_PADS[type(pad)]
        return tuple(classes)

    def mask_axes(self) -> Shape:
        """The mask's shape at the rank of the values, with 1 wherever it is broadcast."""
        shape = () if self.mask is None else self.mask.shape
        if len(shape) == len(self.shape):
            return shape
        steps = shape[0] if shape else 1
        return tuple(steps if axis == self.time_axis else 1 for axis in self.axes)

    @property
    def steps(self) -> int:
        """The size of a dense field's time axis."""
        return self.shape[(self.time_axis or 1) - 1]

    @property
    def is_single(self) -> bool:
        """Whether each row is one value."""
        return not self.depth and set(self.shape) <= {1}

    @property
    def masks_steps(self) -> bool:
        """Whether it has a mask that may differ from step to step."""
        if self.mask is None or self.time_axis is None:
            return bool(self.mask and self.mask.depth)
        return bool(self.mask.shape) and self.mask_axes()[self.time_axis - 1] == self.steps

    @property
    def step_keys(self) -> list[Key]:
        """The columns that have steps: the values, and the mask unless it is per example."""
        return [self.values_key, self.mask_key] if self.masks_steps else [self.values_key]

    def aligned_mask(self, mask: Array | None, length: int) -> Array:
        """The mask of `length` rows, as a view that broadcasts to the values. None is all valid."""
        mask = np.ones(length, BOOL) if mask is None else mask
        return mask.reshape(length, *self.mask_axes())

    @property
    def axes(self) -> range:
        """The numbers of the axes that `shape` describes in a dense field."""
        return range(1, len(self.shape) + 1)

    def padded(self, values: Array, mask: Array) -> FieldSchema:
        """This ragged field's schema once it has been padded to these arrays."""
        mask_column = Column(mask.dtype, mask.shape[1:])
        return replace(self, shape=values.shape[1:], depth=0, mask=mask_column, time_axis=1)


@picklable
@dataclass(frozen=True)
class Schema:
    """The fields of a set, features first. Index it by name; iterating gives the names."""

    fields: tuple[FieldSchema, ...] = ()
    has_metadata: bool = False
    encoded_attrs: bytes = messagepack.NO_ATTRS

    @cached
    def positions(self) -> dict[str, int]:
        return {field.name: position for position, field in enumerate(self.fields)}

    @cached
    def by_role(self) -> dict[Role | None, dict[str, FieldSchema]]:
        """The features, the labels, and under `None` all fields."""
        return {
            role: {field.name: field for field in self.fields if role in (None, field.role)}
            for role in ("feature", "label", None)
        }

    @cached
    def ragged_fields(self) -> list[FieldSchema]:
        return [field for field in self.fields if field.depth]

    @cached
    def columns(self) -> dict[Key, Column]:
        """Every column in its stored form, in the order in which files hold them."""
        columns = {}
        for field in self.fields:
            columns[field.values_key] = field.column.stored
            if field.mask is not None:
                columns[field.mask_key] = field.mask
        if self.has_metadata:
            columns[METADATA] = Column(BYTE, (), 1)
        return columns

    @cached
    def array_count(self) -> int:
        """A column is stored as its items, and its offsets at each ragged level."""
        return sum(1 + column.depth for column in self.columns.values())

    @cached
    def string_columns(self) -> dict[Key, Column]:
        """The columns of text and bytes, as users see them."""
        return {field.values_key: field.column for field in self.fields if is_string(field.dtype)}

    def column(self, key: Key) -> Column:
        """The type of a column, as users see it."""
        return self.string_columns.get(key) or self.columns[key]

    @property
    def attrs(self) -> dict[str, Any]:
        attrs: dict[str, Any] = messagepack.decode(self.encoded_attrs)
        return attrs

    def __getitem__(self, name: str) -> FieldSchema:
        return self.fields[self.positions[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.fields)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self:
                raise SchemaError(f"there is no field {name!r}", f"choose among {list(self)}")

    def with_fields(self, changed: Iterable[FieldSchema]) -> Schema:
        """The schema with each of these fields in place of the one of the same name."""
        by_name = self.by_role[None] | {field.name: field for field in changed}
        return replace(self, fields=tuple(by_name.values()))

    def only(self, names: Iterable[str]) -> Schema:
        """The schema with just these fields, in the order that it has them."""
        chosen = dict.fromkeys(names)
        self.require(chosen)
        return replace(self, fields=tuple(field for field in self.fields if field.name in chosen))
