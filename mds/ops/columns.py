"""What a `column` argument names: a field, else a metadata key, or an array in their place."""

from collections.abc import Hashable, Iterator, Mapping, Set, Sized
from contextlib import suppress
from dataclasses import is_dataclass, replace
from numbers import Number
from typing import Any, NamedTuple, cast

import numpy as np

from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import ragged
from mds.core.convert.values import one_array
from mds.core.dtypes import Array, blanks
from mds.core.field import Field
from mds.core.masks import names_a_class, valid_items
from mds.core.rows import Rows
from mds.core.schema import FieldSchema, Schema
from mds.ops.building import with_fields
from mds.sources.accessors import Metadata, metadata_items
from mds.sources.base import Source
from mds.sources.copying import materialize_rows
from mds.sources.memory import no_rows
from mds.sources.side_by_side import SideBySide, with_schema
from mds.sources.streaming import portions


class RowValues(NamedTuple):
    """A value for each row, as one field of a source."""

    source: Source
    field: FieldSchema
    names: Array | None = None
    """What its codes stand for."""

    @property
    def is_single(self) -> bool:
        """Whether each row is one value."""
        return self.field.is_single

    def complete(self, remedy: str) -> "RowValues":
        """These values, if each row has exactly one."""
        if not self.is_single:
            raise SchemaError(f"found {self.field.column}", "name a column with one value a row")
        if not (has_value := self.has_value(range(self.source.length))).all():
            raise SchemaError(f"row {has_value.argmin()} has no value", remedy)
        return self

    def portions(self) -> Iterator[Rows]:
        return portions(self.source, [self.field.values_key])

    def stored(self, rows: Rows) -> Any:
        key = self.field.values_key
        return self.source.take(rows, [key])[key]

    def preloaded(self, meter: Meter) -> "RowValues":
        """These values, read into memory first if the meter is to report their rows."""
        if not meter.progress:
            return self
        alone = with_schema(self.source, Schema((self.field,)))
        return self._replace(source=materialize_rows(alone, meter))

    def all_stored(self, meter: Meter) -> Any:
        return self.preloaded(meter).stored(range(self.source.length))

    def has_value(self, rows: Rows) -> Array:
        field, present = self.field, np.ones(len(rows), np.bool_)
        if field.mask and not field.mask.depth and set(field.mask.shape) <= {1}:
            present &= self.source.take_decoded(rows, field.mask_key).reshape(-1) != 0
        if field.classes is not None and self.is_single:
            present &= names_a_class(self.stored(rows).reshape(-1), field.classes)
        return present

    def read(self, rows: Rows) -> tuple[Any, Array | None]:
        """The values, with names for codes; and which items are valid, unless all are."""
        field, values = self.field, self.source.take_decoded(rows, self.field.values_key)
        mask = field.mask and self.source.take_decoded(rows, field.mask_key)
        valid, (levels, items) = valid_items(field, values, mask), ragged.unnest(values)
        if self.names is not None:
            valid = (items >= 0) & (items < len(self.names)) & (True if valid is None else valid)
            items = _at(self.names, np.where(valid, items.astype(np.int64), -1))
        is_whole = valid is None or valid.all()
        return ragged.nest(levels, items), None if is_whole else np.broadcast_to(valid, items.shape)  # type: ignore[arg-type]


def _at(array: Array, positions: Array) -> Array:
    """`array[positions]`, but -1 gives a blank, so that no other row's value is under the mask."""
    return np.concatenate([array, blanks((1, *array.shape[1:]), array.dtype)]).take(positions, 0)


def chosen_fields(schema: Schema, names: list[str]) -> tuple[FieldSchema, ...]:
    """The fields that a `fields` argument names, which must be at least one."""
    with concerning("fields"):
        if not names:
            raise SchemaError("the list is empty", f"choose among {list(schema)}")
        return schema.only(names).fields


def passes(source: Source, column: Any) -> int:
    """How often a job on this column goes through the rows: a metadata key is gathered first."""
    return 1 + (isinstance(column, str) and column not in source.schema)


def column_meter(source: Source, progress: Progress | None, *names: Any) -> Meter:
    """A meter for a job that goes through the rows of these columns."""
    return Meter(progress, source.length * sum(passes(source, name) for name in names))


def column_names(source: Source, meter: Meter) -> set[str]:
    """The fields, and every key in any row's metadata."""
    items = metadata_items(source, meter) if source.schema.has_metadata else ()
    return {*source.schema, *(key for item in items if isinstance(item, dict) for key in item)}


def row_values(source: Source, column: Any, meter: Meter | None = None) -> RowValues:
    if not isinstance(column, str):
        found = of_array(column)
        if found.source.length != source.length:
            raise SchemaError(
                f"found {found.source.length} values for {source.length} examples",
                "give one for each, or the name of a single column, not in a list",
            )
        return found
    if column in source.schema:
        return _of_field(source, column)
    return _of_metadata(source, column, meter or Meter())


def as_array(values: RowValues) -> Any:
    array, valid = values.read(rows := range(values.source.length))
    if not values.field.depth:
        if valid is None:
            return array
        from mds.ops.nullable import nullable  # `numpy.ma` is slow to import.

        return nullable(np.ma.masked_array(array, ~valid))
    if valid is not None or not values.has_value(rows).all():
        raise SchemaError(
            f"field {values.field.name!r} is ragged and has gaps, which a Ragged cannot show",
            "take the column of padded()",
        )
    return array


def as_field(values: RowValues, name: str) -> Source:
    """The values as a set of this one field."""
    source, field, names = values
    if names is not None and field.classes is None:
        raise SchemaError(f"no one dtype holds the values of {name!r}", "name another column")
    new = replace(field, name=name)
    origins = {new.values_key: (source, field.values_key), new.mask_key: (source, field.mask_key)}
    return SideBySide(Schema((new,)), source.length, origins)


def _of_field(source: Source, name: str) -> RowValues:
    field = source.schema[name]
    if field.classes is None:
        return RowValues(source, field)
    with suppress(SchemaError):
        return RowValues(source, field, one_array(list(field.classes))[0])
    return RowValues(source, field, _objects(field.classes))  # Text beside integers.


def _of_metadata(source: Source, key: str, meter: Meter) -> RowValues:
    values, is_known = [], source.schema.has_metadata and not source.length
    for item in metadata_items(source, meter) if source.schema.has_metadata else ():
        has_key = isinstance(item, dict) and key in item
        values.append(item[key] if has_key else None)
        is_known = is_known or has_key
    if not is_known:
        first = Metadata(source)[0] if source.schema.has_metadata else None
        keys = f" or the metadata's {list(first)!r:.200}" if isinstance(first, dict) else ""
        raise SchemaError(
            f"{key!r:.80} is neither a field nor a key in any row's metadata",
            f"choose among the fields {list(source.schema)!r:.400}{keys}",
        )
    return _of_list(values)


def of_array(array: Any) -> RowValues:
    if not (isinstance(array, Field) or _is_array(array)):
        raise ArgumentError(
            f"expected a field's name, a metadata key or an array, found {array!r:.40}"
        )
    if isinstance(array, list | tuple) or (isinstance(array, np.ndarray) and array.dtype == object):
        return _of_list(list(array) if isinstance(array, list | tuple) else array.tolist())
    if isinstance(array, np.ndarray) and hasattr(array, "filled"):
        valid = ~np.ma.getmaskarray(array)
        rows = valid.any(axis=tuple(range(1, valid.ndim)))
        array = Field(np.ma.getdata(array), mask=rows if (rows == valid.T).all() else valid)
    return _of_values(array)


def _is_array(value: Any) -> bool:
    has_rows = isinstance(value, Sized) and getattr(value, "ndim", 1) != 0
    return has_rows and not isinstance(value, Mapping | Set | bytes)


def _of_values(array: Any) -> RowValues:
    return _of_field(with_fields(no_rows(Schema()), {"values": array}), "values")


def _of_list(values: list[Any]) -> RowValues:
    """Values that no one dtype holds, such as dicts, get a code for each distinct one."""
    with suppress(SchemaError):
        array, present = one_array(values)
        return _of_values(Field(array, mask=present))
    present = np.array([value is not None for value in values], np.bool_)
    firsts: dict[Hashable, tuple[int, Any]] = {}
    with concerning("a value"):
        codes = [
            firsts.setdefault(hashable(v), (len(firsts), v))[0] if v is not None else 0
            for v in values
        ]
    names = _objects([value for _, value in firsts.values()])
    return _of_values(Field(codes, mask=present))._replace(names=names)


def _objects(values: Any) -> Array:
    return np.fromiter(values, object, len(values))


def hashable(value: Any) -> Hashable:
    """Equal for equal plain values, whether a list or a row of an array holds them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    if not isinstance(value, str | bytes | Number | None) and not is_dataclass(value):
        raise SchemaError(f"a {type(value).__name__} cannot be compared", "give plain values")
    return cast(Hashable, value)
