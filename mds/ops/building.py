"""From the arguments of the constructor and of `replace` to a source."""

from collections.abc import Mapping, Sequence, Set, Sized
from dataclasses import replace
from itertools import chain, count
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.core import messagepack
from mds.core.convert.arrays import to_array
from mds.core.convert.libraries import is_foreign
from mds.core.dtypes import Array, blanks
from mds.core.field import (
    Field,
    TimeAxis,
    assemble,
    check_codes,
    check_field,
    check_steps,
    declare_time_axes,
    describe,
    mark_nulls,
)
from mds.core.merge.attrs import changed_attrs
from mds.core.merge.window_mark import WINDOWS, series_columns, with_series
from mds.core.ragged import Ragged, to_values, unnest
from mds.core.schema import METADATA, FieldSchema, Key, Role, Schema, options_of
from mds.core.strings import checked_text
from mds.sources.accessors import LazyArray, in_memory_form, origin_of
from mds.sources.base import Source, Table
from mds.sources.checkouts import Checkouts, all_of, with_values_from
from mds.sources.memory import Memory, holding
from mds.sources.side_by_side import SideBySide
from mds.sources.streaming import stream

Groups: TypeAlias = dict[Role, dict[str, Field]]

KEEP: Any = type("Keep", (), {"__repr__": lambda _: "<unchanged>"})()
"""An argument of `replace` that was left out."""

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__")


def by_role(features: Any, labels: Any) -> dict[Role, Any]:
    return {"feature": features, "label": labels}


def build(
    arrays: Mapping[Role, Any],
    masks: Mapping[Role, Any],
    metadata: Any,
    attrs: Mapping[str, Any] | None,
    time_axis: TimeAxis,
) -> Memory:
    groups: Groups = {}
    for role, given in arrays.items():
        named = _named_arrays(given, role, [])
        role_masks = _named_masks(masks[role], role, list(named))
        groups[role] = {name: _to_field(name, named[name], role_masks.get(name)) for name in named}
    encoded = None if metadata is None else messagepack.encode_items(metadata)
    schema, length, table = _assemble(groups, encoded, messagepack.encode_attrs(attrs), time_axis)
    return holding(schema, length, {key: in_memory_form(each) for key, each in table.items()})


def rebuild(
    old: Source, arrays: Mapping[Role, Any], masks: Mapping[Role, Any], metadata: Any, attrs: Any
) -> Source:
    """Lazy arrays are not read, so the result is in memory only if all its columns are."""
    groups: Groups = {
        role: _replaced_fields(old, role, given, masks[role]) for role, given in arrays.items()
    }
    if metadata is KEEP:
        encoded = _held(old, METADATA)
    else:
        encoded = None if metadata is None else messagepack.encode_items(metadata)
    if attrs is None:  # The mark of windows goes only if it is named.
        attrs = dict.fromkeys(old.schema.attrs.keys() - {WINDOWS})
    own_attrs = changed_attrs(old.schema.attrs, {} if attrs is KEEP else attrs)
    schema, length, table = _assemble(groups, encoded, own_attrs, None)
    if WINDOWS in old.schema.attrs and (attrs is KEEP or WINDOWS not in attrs):
        replaced: set[str | None] = set() if metadata is KEEP else {None}
        for role, given in arrays.items():
            names = list(old.schema.by_role[role])
            replaced.update(() if given is KEEP else _named_arrays(given, role, names))
        schema = with_series(schema, (c for c in series_columns(old.schema) if c not in replaced))
    return _to_source(schema, length, table, old.checkouts)


def _held(source: Source, key: Key) -> Any:
    """A column as an array in memory or a lazy one. None if the source lacks it."""
    if key not in source.schema.columns:
        return None
    return source.arrays[key] if isinstance(source, Memory) else LazyArray(source, key)


def _to_source(schema: Schema, length: int, arrays: Table, checkouts: Checkouts) -> Source:
    if not any(isinstance(each, LazyArray) for each in arrays.values()):
        return holding(schema, length, arrays, checkouts)
    origins = {
        key: origin_of(array) if isinstance(array, LazyArray) else _alone(schema, key, array)
        for key, array in arrays.items()
    }
    theirs = all_of(source.checkouts for source, _ in origins.values())
    return SideBySide(schema, length, origins, with_values_from(checkouts, theirs))


def _alone(schema: Schema, key: Key, array: Any) -> tuple[Source, Key]:
    """A source of one column, and its key there."""
    if key == METADATA:
        return Memory(Schema((), True), len(array), {key: array}), key
    field = replace(schema[key.field], mask=None)
    if key.kind == "mask":
        field = FieldSchema(field.name, field.role, *schema.column(key))
    alone = holding(Schema((field,)), len(array), {field.values_key: array})
    return alone, field.values_key


def _replaced_fields(old: Source, role: Role, arrays: Any, masks: Any) -> dict[str, Field]:
    fields = {
        name: assemble(spec, _held(old, spec.values_key), _held(old, spec.mask_key))
        for name, spec in old.schema.by_role[role].items()
        if arrays is not None
    }
    given = {} if arrays is KEEP else _named_arrays(arrays, role, list(fields))
    for name in [name for name in given if given[name] is None]:
        if fields.pop(name, None) is None:
            raise SchemaError(
                f"there is no {role} {name!r} to remove", f"choose among {list(fields)}"
            )
        del given[name]
    names = list({**fields, **given})
    if masks is None:
        masks = dict.fromkeys(names)
    new_masks = {} if masks is KEEP else _named_masks(masks, role, names)
    for name in {**given, **new_masks}:
        if name not in fields or isinstance(given.get(name), Field):
            fields[name] = _to_field(name, given[name], new_masks.get(name))
            continue
        # A bare array takes over the mask and the options of the one it replaces.
        field = fields[name]
        values, mask = given.get(name, field.values), new_masks.get(name, field.mask)
        with concerning(f"field {name!r} (it keeps its mask and options, unless given as a Field)"):
            present = None
            if name in given and (isinstance(values, list | tuple) or is_foreign(type(values))):
                mask = mask if name in new_masks else _without_null_marks(mask)
                values, present = _split_off_nones(values, field)
            mask = mask if present is None else in_memory_form(mask)
            fields[name] = _checked_field(values, mask, options_of(field))
            if present is not None:
                mark_nulls(fields[name], present)
            if name in given and isinstance(values, LazyArray) and field.classes is not None:
                for codes in stream(*origin_of(values)):
                    check_codes(unnest(codes)[1], field.classes, field.pad_value)
    return {name: fields[name] for name in names}


def _without_null_marks(mask: Any) -> Any:
    """The old mask for values that bring their own nulls: a per-example mask loses its zeros."""
    if mask is None or not set(mask.shape[1:]) <= {1}:
        return mask
    if mask.dtype == np.bool_:
        return None
    weights = in_memory_form(mask)
    return np.where(weights != 0, weights, np.ones((), weights.dtype))


def _split_off_nones(values: Any, old: Field) -> tuple[Any, Array | None]:
    """A list's values with a blank for each `None`, and a mask of those if there are any."""
    if not isinstance(values, list | tuple) or not any(each is None for each in values):
        return values, None
    present = np.array([each is not None for each in values])
    known = [each for each in values if each is not None]
    if None in old.values.shape:
        return Ragged.from_rows([] if each is None else each for each in values), present
    items = to_array(known) if known else old.values[:0]
    filled = blanks((len(values), *items.shape[1:]), items.dtype)
    filled[present] = items
    return filled, present


def _is_array_object(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim > 0
    return isinstance(item, Field) or (hasattr(item, "__array__") and getattr(item, "ndim", 1) > 0)


def _is_several(given: Any) -> bool:
    """Whether this is a list with an array in each slot, not one array as nested lists."""
    return isinstance(given, list | tuple) and all(
        item is None or _is_array_object(item) for item in given
    )


def _require_arrays(given: Any, argument: str) -> None:
    is_array = isinstance(given, Field | Sized) or any(hasattr(given, n) for n in _ARRAY_PROTOCOLS)
    if not is_array or isinstance(given, str | Set):
        raise ArgumentError(
            f"{argument} must be an array with the examples on axis 0, a list of such arrays or a "
            f"dict of them by name, found a value of type {type(given).__name__}"
        )


def _named_arrays(given: Any, role: Role, existing: Sequence[str]) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        for name in given:
            if not isinstance(name, str):
                raise SchemaError(
                    f"the {role} name {name!r:.40} is not text", "convert it with str()"
                )
        return {checked_text(name): array for name, array in given.items()}
    _require_arrays(given, f"{role}s")
    if not _is_several(given):
        if len(existing) > 1:
            raise SchemaError(f"say which of {list(existing)} the array replaces, with a dict")
        given = [given]
    unused = (name for n in count(len(existing)) if (name := f"{role}s_{n}") not in existing)
    return dict(zip(chain(existing, unused), given, strict=False))


def _named_masks(given: Any, role: Role, names: Sequence[str]) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        for name in given.keys() - set(names):
            raise SchemaError(f"{role}s_masks names {name!r}, but the {role}s are {list(names)}")
        return dict(given)
    _require_arrays(given, f"{role}s_masks")
    has_gaps = isinstance(given, list | tuple) and any(slot is None for slot in given)
    slots = given if has_gaps or _is_several(given) else [given]
    if len(slots) not in (0, len(names)):
        raise SchemaError(
            f"{role}s_masks has {len(slots)} slots for the {len(names)} {role}s {list(names)}",
            "give one for each, with None where there is no mask, or a dict by name",
        )
    return dict(zip(names, slots, strict=False))


def _to_field(name: str, array: Any, mask: Any) -> Field:
    with concerning(f"field {name!r}"):
        if not isinstance(array, Field):
            return _checked_field(array, mask, {})
        if mask is None:
            return array
        if array.mask is not None:
            raise SchemaError(
                "it has a mask both in its Field and in the masks argument", "give one"
            )
        return _checked_field(array.values, mask, options_of(array))


def _checked_field(values: Any, mask: Any, options: dict[str, Any]) -> Field:
    """As `Field`, but a lazy array is not read: an empty slice of it is checked instead."""
    if is_foreign(type(values)):  # Its nulls are combined with the mask.
        mask = in_memory_form(mask)
    if not (isinstance(values, LazyArray) or isinstance(mask, LazyArray)):
        return Field(values, mask=mask, **options)
    if not isinstance(values, LazyArray):
        values = Field(values, **options).values
    if not (mask is None or isinstance(mask, LazyArray)):
        mask = to_values(mask, "mask")
    model = Field(values[:0], mask=None if mask is None else mask[:0], **options)
    if mask is not None and len(mask) == len(values) and None in mask.shape:
        check_steps(values, mask)
    return assemble(describe(model, "", "feature"), values, mask)


def _assemble(
    groups: Groups, metadata: Any, attrs: bytes, time_axis: TimeAxis
) -> tuple[Schema, int, Table]:
    for name in groups["feature"].keys() & groups["label"].keys():
        raise SchemaError(f"{name!r} names both a feature and a label", "rename one")
    specs, table = [], Table()
    for role, fields in groups.items():
        for name, field in fields.items():
            specs.append(spec := describe(field, name, role))
            table[spec.values_key] = field.values
            if field.mask is not None:
                table[spec.mask_key] = field.mask
    if metadata is not None:
        table[METADATA] = metadata
    schema = declare_time_axes(Schema(tuple(specs), metadata is not None, attrs), time_axis)
    for spec in schema.fields:
        if spec.mask is not None:
            with concerning(f"field {spec.name!r}"):
                check_field(spec)
    first = next(iter(table), None)
    length = 0 if first is None else len(table[first])
    for key, column in table.items():
        if len(column) != length:
            raise SchemaError(
                f"{key} has {len(column)} examples, but {first} has {length}",
                "everything needs one entry for each example, on axis 0",
            )
    return schema, length, table


def with_fields(source: Source, arrays: Mapping[str, Any]) -> Source:
    """As `replace`, with each field in its own role, and a new one among the features."""
    groups = by_role({}, {})
    for name, array in arrays.items():
        groups[source.schema[name].role if name in source.schema else "feature"][name] = array
    return rebuild(source, groups, by_role(KEEP, KEEP), KEEP, KEEP)
