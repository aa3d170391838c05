"""From the arguments of the constructor and of `replace` to a source in memory."""

from collections.abc import Mapping, Sequence, Set, Sized
from dataclasses import replace
from itertools import chain, count
from typing import Any, TypeAlias

import numpy as np

from mds.core import messagepack
from mds.core.errors import ArgumentError, SchemaError, concerning
from mds.core.field import Field, TimeAxis, assemble, check_field, declare_time_axes, describe
from mds.core.ragged import Ragged
from mds.core.schema import METADATA, Role, Schema
from mds.core.sources.base import Table
from mds.core.sources.memory import Memory, holding
from mds.dataset.views import LazyArray, in_memory_form

Groups: TypeAlias = dict[Role, dict[str, Field]]

KEEP: Any = type("Keep", (), {"__repr__": lambda _: "<unchanged>"})()
"""An argument of `replace` that was left out."""

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__")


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
    return _assemble(groups, encoded, messagepack.encode_attrs(attrs), time_axis)


def rebuild(
    old: Memory, arrays: Mapping[Role, Any], masks: Mapping[Role, Any], metadata: Any, attrs: Any
) -> Memory:
    groups: Groups = {
        role: _replaced_fields(old, role, given, masks[role]) for role, given in arrays.items()
    }
    if metadata is KEEP:
        encoded = old.table.get(METADATA)
    else:
        encoded = None if metadata is None else messagepack.encode_items(metadata)
    if attrs is KEEP:
        attrs = old.schema.attrs
    elif isinstance(attrs, Mapping):
        removed = {key for key, value in attrs.items() if value is None}
        attrs = {k: v for k, v in {**old.schema.attrs, **attrs}.items() if k not in removed}
    return _assemble(groups, encoded, messagepack.encode_attrs(attrs), None)


def _replaced_fields(old: Memory, role: Role, arrays: Any, masks: Any) -> dict[str, Field]:
    fields = {
        name: assemble(spec, old.arrays[spec.values_key], old.arrays.get(spec.mask_key))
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
        changes = {"values": in_memory_form(given[name])} if name in given else {}
        if name in new_masks:
            changes["mask"] = in_memory_form(new_masks[name])
        with concerning(f"field {name!r} (it keeps its mask and options, unless given as a Field)"):
            fields[name] = replace(fields[name], **changes)
    return {name: fields[name] for name in names}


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
        return {messagepack.checked_text(name): array for name, array in given.items()}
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
        mask = in_memory_form(mask)
        if not isinstance(array, Field):
            return Field(in_memory_form(array), mask=mask)
        if isinstance(array.values, LazyArray):
            return _to_field(
                name, replace(array, values=array.values[:], mask=in_memory_form(array.mask)), mask
            )
        if mask is None:
            return array
        if array.mask is not None:
            raise SchemaError(
                "it has a mask both in its Field and in the masks argument", "give one"
            )
        return replace(array, mask=mask)


def _assemble(groups: Groups, metadata: Ragged | None, attrs: bytes, time_axis: TimeAxis) -> Memory:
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
    return holding(schema, length, table)
