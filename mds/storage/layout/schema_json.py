"""Schemas and layouts as JSON, with the versions and features that a reader must know."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, TypeAlias, TypeVar, get_type_hints

import msgspec

from mds.base.errors import (
    CorruptFileError,
    SchemaError,
    concerning,
    problem_of,
)
from mds.core import messagepack
from mds.core.dtypes import dtype_name, is_string, parse_dtype
from mds.core.field import check_field, pad_bytes
from mds.core.merge.itemless import typed_as
from mds.core.merge.schema import fits
from mds.core.schema import ADDED_OPTIONS, OPTIONS, Column, FieldOptions, FieldSchema, Role, Schema
from mds.storage.layout.errors import IsAViewError, malformed, needs_upgrade
from mds.storage.layout.limits import Limits, check_limit, check_schema

T = TypeVar("T")
StoredCount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

VERSIONS = [(1, 0), (1, 1), (1, 2)]
# What version 1.2 adds. Each marks a document that holds a row map.
HISTORY, VIEW = "history", "view"
# What version 1.1 adds. A schema that uses one names it, so that release 1.0 says "upgrade".
ITEMLESS_PARTS = "itemless-parts"
_FEATURES: dict[str, Callable[[FieldSchema], object]] = {
    "text": lambda field: field.dtype.kind == "T",
    "bytes": lambda field: field.dtype.kind == "O",
    "ragged-masks": lambda field: field.depth and field.mask,
}
_KNOWN = (*_FEATURES, ITEMLESS_PARTS, HISTORY, VIEW)


class _Mask(msgspec.Struct, omit_defaults=True):
    dtype: str
    shape: list[StoredCount]
    depth: StoredCount = 0


class _LayoutField(msgspec.Struct):
    dtype: str
    shape: list[StoredCount]
    mask: _Mask | None


class _Layout(msgspec.Struct):
    fields: list[_LayoutField]
    metadata: bool


class _FieldWithoutOptions(msgspec.Struct):
    name: str
    role: Role
    dtype: str
    shape: list[StoredCount]
    depth: StoredCount
    mask: _Mask | None


def _option(name: str) -> Any:
    """An option as a member of a struct. One that format 1.0 lacks may be left out."""
    kind = get_type_hints(FieldOptions)[OPTIONS[name]]
    return (name, kind, ADDED_OPTIONS[name]) if name in ADDED_OPTIONS else (name, kind)


_Field: Any = msgspec.defstruct(
    "_Field",
    list(map(_option, OPTIONS)),
    bases=(_FieldWithoutOptions,),
    omit_defaults=True,
    kw_only=True,
)


class Requirements(msgspec.Struct):
    requires: list[str]


class _SchemaDocument(Requirements):
    fields: list[_Field]
    metadata: bool
    attrs: bytes


def check_version(major: int) -> None:
    if major > VERSIONS[-1][0]:
        raise needs_upgrade(f"format version {major}")
    if major < VERSIONS[0][0]:
        raise CorruptFileError(f"there is no format version {major}", "restore it from a copy")


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, SchemaError) as error:
        raise malformed(what, problem_of(error)) from None


def parse(data: bytes, kind: type[T], what: str) -> T:
    with _parsing(what):
        return msgspec.json.decode(data, type=kind)


def requirements(data: bytes, what: str = "the schema") -> list[str]:
    """The features that a document names, which must all be known."""
    names = parse(data, Requirements, what).requires
    if unknown := [name for name in names if name not in _KNOWN]:
        raise needs_upgrade(f"the features {unknown!r:.200}")
    return names


def _features_of(schema: Schema) -> list[str]:
    return [name for name, uses in _FEATURES.items() if any(map(uses, schema.fields))]


def version_of(schema: Schema) -> tuple[int, int]:
    """The lowest format version that can store this schema."""
    return VERSIONS[bool(_features_of(schema))]


def _encode_mask(mask: Column | None) -> _Mask | None:
    return None if mask is None else _Mask(dtype_name(mask.dtype), list(mask.shape), mask.depth)


def _decode_mask(mask: _Mask | None) -> Column | None:
    return None if mask is None else Column(parse_dtype(mask.dtype), tuple(mask.shape), mask.depth)


def encode_schema(schema: Schema, has_itemless_parts: bool = False) -> bytes:
    requires = _features_of(schema) + [ITEMLESS_PARTS] * has_itemless_parts
    fields = [
        _Field(
            field.name,
            field.role,
            dtype_name(field.dtype),
            list(field.shape),
            field.depth,
            _encode_mask(field.mask),
            **field.stored_options,
        )
        for field in schema.fields
    ]
    return msgspec.json.encode(
        _SchemaDocument(requires, fields, schema.has_metadata, schema.encoded_attrs)
    )


@lru_cache(maxsize=128)  # Shards mostly share a few schemas.
def decode_schema(data: bytes, limits: Limits) -> Schema:
    if VIEW in (requires := requirements(data)):
        raise IsAViewError(
            "it is a view, which has no rows of its own",
            "name the set that it was saved from, or read it by its path with mds.open",
        )
    document = parse(data, _SchemaDocument, "the schema")
    check_limit(limits, "fields", len(document.fields), "the number of fields")
    with _parsing("the schema"):
        schema = Schema(
            tuple(map(_decode_field, document.fields)), document.metadata, document.attrs
        )
        roles = [field.role for field in schema.fields]
        if len(set(schema)) < len(schema) or roles != sorted(roles):
            raise SchemaError("names must be unique, and features must come before labels")
        if not isinstance(messagepack.decode(document.attrs), dict):
            raise SchemaError("attrs are not a map")
        for name in set(_features_of(schema)) - set(requires):
            raise SchemaError(
                f"it uses {name!r}, but does not require it: in version 1.0 there is no text or "
                "bytes, and a Ragged takes no mask"
            )
    check_schema(limits, schema)
    return schema


def _decode_field(document: _Field) -> FieldSchema:
    with concerning(f"field {document.name!r}"):
        field = FieldSchema(
            document.name,
            document.role,
            parse_dtype(document.dtype),
            tuple(document.shape),
            document.depth,
            _decode_mask(document.mask),
        ).with_stored_options(msgspec.structs.asdict(document))
        messagepack.to_plain(field.classes)  # JSON also holds integers past 64 bits.
        check_field(field)
        if field.pad_bytes is None:
            return field
        if not is_string(field.dtype) and len(field.pad_bytes) != field.dtype.itemsize:
            raise SchemaError("pad_value is not one element")
        if field.dtype.kind == "U":
            field.pad_bytes.decode("utf-32-le", "surrogatepass")  # NumPy's error is unclear.
        return replace(field, pad_bytes=pad_bytes(field.pad_value, field.dtype))


def encode_layout(layout: Schema) -> bytes:
    fields = [
        _LayoutField(dtype_name(field.dtype), list(field.shape), _encode_mask(field.mask))
        for field in layout.fields
    ]
    return msgspec.json.encode(_Layout(fields, layout.has_metadata))


def decode_layouts(data: bytes, schema: Schema) -> list[Schema]:
    """How parts are stored. Only dtypes, shapes, masks and metadata may differ from `schema`."""
    documents = parse(data, list[_Layout], "a layout")
    with _parsing("a layout"):
        return [_decode_layout(document, schema) for document in documents]


def _decode_layout(document: _Layout, schema: Schema) -> Schema:
    if len(document.fields) != len(schema) or document.metadata > schema.has_metadata:
        raise SchemaError("it has other fields or metadata than the schema")
    fields = []
    for stored, whole in zip(document.fields, schema.fields, strict=True):
        part = whole
        found = parse_dtype(stored.dtype), tuple(stored.shape), _decode_mask(stored.mask)
        if found != (whole.dtype, whole.shape, whole.mask):
            part = replace(whole, dtype=found[0], shape=found[1], mask=found[2], pad_bytes=None)
            with concerning(f"field {whole.name!r}"):
                # The classes were checked with the schema, and checking them again is slow.
                if whole.depth or len(part.shape) == len(whole.shape):
                    check_field(replace(part, classes=None))
                # `check_index` checks that a ragged part of another type has no items.
                if not fits(typed_as(part, whole) if whole.depth else part, whole):
                    raise SchemaError(f"{part.column} does not merge to {whole.column}")
                if part.shape != whole.shape and not whole.depth:
                    whole.fill()
        fields.append(part)
    return Schema(tuple(fields), document.metadata)
