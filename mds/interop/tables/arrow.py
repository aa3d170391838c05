"""Arrow's record batches as batches of leaves. Importing this module imports pyarrow."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.core import ragged
from mds.core.dtypes import BYTES, INT64, TEXT, Array
from mds.core.errors import SchemaError, concerning, import_extra
from mds.core.rows import ceil_divide, in_steps, offsets_of
from mds.core.schema import Schema
from mds.interop.tables import tensors
from mds.interop.tables.hub_features import HubFeatures
from mds.interop.tables.leaves import BATCH_BYTES, Batch, Choices, Columns, Leaf, Path, dotted
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import decode_schema

pa = import_extra("pyarrow", "arrow")
types = pa.types

# A float64 keeps every decimal number of this many digits apart from all others.
_FLOAT_DIGITS = 15


class Reader:
    """Reads the batches of one table."""

    def __init__(self, schema: Any, choices: Choices, file: str = "the table") -> None:
        self._choices, self._file = choices, file
        metadata, self.known = schema.metadata or {}, Schema()
        for name, count in Counter(schema.names).most_common(1):
            if count > 1:
                raise SchemaError(f"{file}: two columns have the name {name!r}", "rename one")
        self.features = HubFeatures.of_schema(metadata)
        if mapping.SCHEMA_KEY in metadata:
            with concerning(f"{file}: the mds schema in its metadata"):
                self.known = decode_schema(metadata[mapping.SCHEMA_KEY], Limits())

    def reads(self, name: str) -> bool:
        """Whether a column at the top of the table is wanted."""
        field = name.removesuffix(mapping.MASK_SUFFIX)
        is_mask = field in self.known and name not in self.known
        return self._choices.reads((field if is_mask else name,)) or name == mapping.METADATA_COLUMN

    def batches(
        self, record_batches: Iterable[Any], schema: Any, start: int = 0
    ) -> Iterator[Batch]:
        """With the columns of `schema`. There is always one, so that no rows still have fields."""
        first = start
        for whole in record_batches:
            pieces = max(1, whole.nbytes // BATCH_BYTES)
            for rows in in_steps(range(len(whole)), max(1, ceil_divide(len(whole), pieces))):
                yield self._batch(whole.slice(rows[0], len(rows)), schema, first)
                first += len(rows)
        if first == start:
            yield self._batch(pa.record_batch({}), schema, 0)

    def _batch(self, batch: Any, schema: Any, first: int) -> Batch:
        read = partial(self._read, batch, schema)
        return Batch(len(batch), read, lambda row: f"row {first + row}", self._file, self.known)

    def _read(self, batch: Any, schema: Any, rows: range) -> Columns:
        columns, some = Columns([], {}), batch.slice(rows.start, len(rows))
        arrays = dict(zip(some.schema.names, some.columns, strict=True))
        for field in schema:
            array = arrays[field.name] if field.name in arrays else pa.nulls(len(rows), field.type)
            if self.reads(field.name):
                with _converting(field.name):
                    array = array if array.type == field.type else array.cast(field.type)
                self.add(columns, (field.name,), array)
        return columns

    def add(self, columns: Columns, path: Path, array: Any) -> None:
        name = dotted(path)
        if name in self._choices.metadata:
            with _converting(name):
                columns.metadata[name] = array.to_pylist()
        elif types.is_struct(array.type):
            for member, child in self._members(path, array):
                self.add(columns, member, child)
        else:
            with _converting(name):
                columns.leaves.extend(self._leaves(path, array))

    def _members(self, path: Path, struct: Any) -> Iterator[tuple[Path, Any]]:
        for field, child in zip(struct.type, struct.flatten(), strict=True):
            if self._choices.reads(member := (*path, field.name)):
                yield member, child

    def _leaves(self, path: Path, array: Any) -> Iterator[Leaf]:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from self._leaves(path, _plain(array, self.features.shapes.get(dotted(path))))
        elif types.is_run_end_encoded(kind):
            from pyarrow.compute import run_end_decode

            yield from self._leaves(path, run_end_decode(array))
        elif types.is_dictionary(kind):
            yield from self._dictionary(path, array)
        elif types.is_struct(kind):
            for member, child in self._members(path, array):
                if dotted(member) in self._choices.metadata:
                    raise SchemaError("a part of a list cannot be metadata", "name the whole list")
                yield from self._leaves(member, child)
        elif types.is_map(kind):
            yield from self._leaves(
                path, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
            )
        elif types.is_fixed_size_list(kind) and not _holds_lists(kind):
            leaves = self._leaves(path, _fixed_entries(array))
            yield from (leaf.under(kind.list_size, _present(array)) for leaf in leaves)
        elif hasattr(array, "value_lengths"):
            offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
            leaves = self._leaves(path, array.flatten())
            yield from (leaf.under(offsets, _present(array)) for leaf in leaves)
        else:
            yield self.features.with_classes(_leaf(path, array))

    def _dictionary(self, path: Path, array: Any) -> Iterator[Leaf]:
        names, kind = array.dictionary, array.type.value_type
        if not (_is_text(kind) or types.is_integer(kind)):
            yield from self._leaves(path, array.dictionary_decode())
            return
        array.validate(full=True)
        codes = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        named = _leaf(path, names).as_classes()
        codes = np.append(named.elements, -1)[codes]
        yield replace(named, elements=codes, present=(codes >= 0,))


@contextmanager
def _converting(name: str) -> Iterator[None]:
    with concerning(f"column {name!r}"):
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError, OverflowError) as error:
            raise SchemaError(f"it does not convert ({error})", "mend it, or cast it") from None


def _present(array: Any) -> Array | None:
    return np.asarray(array.is_valid()) if array.null_count else None


def _holds_lists(kind: Any) -> bool:
    """Whether a list of any length lies in it. Every axis outside that is then ragged too."""
    kind = getattr(kind, "storage_type", kind)
    is_fixed = types.is_fixed_size_list(kind) or types.is_struct(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(_holds_lists, inner)) if is_fixed else bool(types.is_nested(kind))


def _fixed_entries(array: Any) -> Any:
    size = array.type.list_size
    entries = array.values.slice(array.offset * size, len(array) * size)
    if (present := _present(array)) is None:
        return entries
    return entries.take(pa.array(np.arange(len(entries)), mask=~np.repeat(present, size)))


def _plain(array: Any, shape: list[int | None] | None) -> Any:
    """An array of an extension type in plain ones. `shape` is what Hugging Face says of it."""
    kind = array.type
    if kind.extension_name == "arrow.fixed_shape_tensor":
        return tensors.fixed(array)
    if kind.extension_name == "arrow.variable_shape_tensor":
        return tensors.variable(array)
    if kind.extension_name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    return array.storage if shape is None else tensors.of_lists(array.storage, shape)


def _is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_bytes(kind: Any) -> bool:
    tests = types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary
    return any(test(kind) for test in tests)


def _leaf(path: Path, array: Any) -> Leaf:
    kind, present = array.type, (_present(array),)
    if _is_text(kind) or _is_bytes(kind):
        return Leaf(path, TEXT if _is_text(kind) else BYTES, _strings(array), present)
    if types.is_null(kind):
        return Leaf(path, np.dtype(np.float64), np.zeros(len(array)), present)
    numbers = (
        _times(array)
        if types.is_temporal(kind) and not types.is_interval(kind)
        else _numbers(array)
    )
    return Leaf(path, numbers.dtype, numbers, present)


def _strings(array: Any) -> ragged.Ragged:
    array = array.cast(pa.large_string() if _is_text(array.type) else pa.large_binary())
    array.validate(full=True)  # Reading Parquet does not check that text is UTF-8.
    if array.null_count:
        array = array.fill_null(pa.scalar("", array.type))
    _, offsets, data = array.buffers()
    if not len(array):
        return ragged.wrap(np.empty(0, np.uint8), np.zeros(1, np.int64))
    offsets = np.frombuffer(offsets, INT64, len(array) + 1, array.offset * INT64.itemsize)
    return ragged.wrap(
        np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]
    )


def _numbers(array: Any) -> Array:
    kind = array.type
    if types.is_decimal(kind) and (kind.scale <= 0 or kind.precision <= _FLOAT_DIGITS):
        # By way of text, since Arrow's own cast does not always find the nearest float.
        return _numbers(
            array.cast(pa.int64())
            if kind.scale <= 0
            else array.cast(pa.string()).cast(pa.float64())
        )
    if not (types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind)):
        raise SchemaError(f"no dtype holds {kind} exactly", "cast it to floats or to text")
    if types.is_float16(kind):  # Arrow cannot fill those.
        return _numbers(array.view(pa.uint16())).view(np.float16)
    if array.null_count:
        array = array.fill_null(False if types.is_boolean(kind) else 0)
    return np.asarray(array)


def _times(array: Any) -> Array:
    """Zoned times count from 1970 in UTC already. A time of day is the time since midnight."""
    if types.is_date(array.type):
        return _numbers(array.cast(pa.date32()).view(pa.int32())).astype("M8[D]")
    kind = array.type
    ticks = _numbers(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    return ticks.astype(INT64, copy=False).view(
        f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]"
    )
