"""Arrow's record batches as batches of leaves. Importing this module imports pyarrow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.arrow.export import pa
from mds.base.errors import SchemaError, concerning
from mds.core.convert import tensors
from mds.core.convert.arrow_values import is_text, leaf_of, present_in
from mds.core.convert.choices import Choices, Path, dotted, require_distinct
from mds.core.convert.leaves import Leaf
from mds.core.dtypes import Ints
from mds.core.rows import ceil_divide, in_steps, offsets_of
from mds.core.schema import Schema
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import decode_schema
from mds.tables.batches import BATCH_BYTES, Batch, Columns
from mds.tables.hub_features import HubFeatures
from mds.tables.pandas_index import PandasIndex

types = pa.types

# Extension types whose storage is just what they mean.
_PLAIN_EXTENSIONS = ("arrow.uuid", "arrow.json", "datasets.features.")


class Reader:
    """Reads the batches of one table."""

    def __init__(
        self, schema: Any, choices: Choices, file: str = "the table", length: int | None = None
    ) -> None:
        self._schema, self._choices, self._file = schema, choices, file
        metadata, self.known = schema.metadata or {}, Schema()
        self._index = PandasIndex(schema.names, metadata, length)
        self._dictionaries: dict[Path, tuple[Any, Leaf]] = {}
        with concerning(file):
            require_distinct(schema.names)
            for name in (name for name in self._index.lost if choices.reads((name,))):
                raise SchemaError(
                    f"pandas kept the index {name!r} as a range, which may not fit these rows",
                    "call reset_index() on the DataFrame first, with drop=True to leave it out",
                )
        self.features = HubFeatures.of_schema(metadata)
        if mapping.SCHEMA_KEY in metadata:
            with concerning(f"{file}: the mds schema in its metadata"):
                self.known = decode_schema(metadata[mapping.SCHEMA_KEY], Limits())

    def reads(self, name: str) -> bool:
        """Whether a column at the top of the table is wanted."""
        if name in self._index.unnamed:
            return False
        field = name.removesuffix(mapping.MASK_SUFFIX)
        is_mask = field in self.known and name not in self.known
        return self._choices.reads((field if is_mask else name,)) or name == mapping.METADATA_COLUMN

    def batches(self, record_batches: Iterable[Any], start: int = 0) -> Iterator[Batch]:
        """There is always one, so that a table with no rows still has fields."""
        first = start
        for whole in record_batches:
            pieces = max(1, whole.nbytes // BATCH_BYTES)
            for rows in in_steps(range(len(whole)), max(1, ceil_divide(len(whole), pieces))):
                yield self._batch(whole.slice(rows[0], len(rows)), first)
                first += len(rows)
        if first == start:
            yield self.no_rows()

    def no_rows(self) -> Batch:
        arrays = [pa.nulls(0, field.type) for field in self._schema]
        return self._batch(pa.record_batch(arrays, schema=self._schema), 0)

    def _batch(self, batch: Any, first: int) -> Batch:
        read = partial(self._read, batch, first)
        return Batch(len(batch), read, lambda row: f"row {first + row}", self._file, self.known)

    def _read(self, batch: Any, first: int, rows: range) -> Columns:
        columns, some = Columns([], {}), batch.slice(rows.start, len(rows))
        for name, numbers in self._index.ranges.items():
            if self.reads(name):
                own = numbers[first + rows.start : first + rows.stop]
                self.add(columns, (name,), pa.array(np.arange(own.start, own.stop, own.step)))
        for field, array in zip(some.schema, some.columns, strict=True):
            if self.reads(field.name):
                with converting(field.name):
                    _require_meaning(field)
                self.add(columns, (field.name,), array)
        return columns

    def add(self, columns: Columns, path: Path, array: Any) -> None:
        name = dotted(path)
        if name in self._choices.metadata:
            with converting(name):
                columns.metadata[name] = array.to_pylist()
        elif types.is_struct(array.type):
            for member, child in self._members(path, array):
                self.add(columns, member, child)
        else:
            with converting(name):
                columns.leaves.extend(self._leaves(path, array))

    def _members(self, path: Path, struct: Any) -> Iterator[tuple[Path, Any]]:
        for field, child in zip(struct.type, struct.flatten(), strict=True):
            if self._choices.reads(member := (*path, field.name)):
                yield member, child

    def _leaves(self, path: Path, array: Any) -> Iterator[Leaf]:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from self._leaves(path, _plain(array))
        elif (fixed := tensors.with_shape(kind, self.features.shapes.get(dotted(path)))) != kind:
            yield from self._leaves(path, array.cast(fixed))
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
            yield from (leaf.under(kind.list_size, present_in(array)) for leaf in leaves)
        elif hasattr(array, "value_lengths"):
            leaves = self._leaves(path, array.flatten())
            offsets = _offsets(array)
            yield from (leaf.under(offsets, present_in(array)) for leaf in leaves)
        else:
            yield self.features.with_classes(leaf_of(path, array))

    def _dictionary(self, path: Path, array: Any) -> Iterator[Leaf]:
        names, kind = array.dictionary, array.type.value_type
        if not (is_text(kind) or types.is_integer(kind)):
            yield from self._leaves(path, array.dictionary_decode())
            return
        if path not in self._dictionaries or not self._dictionaries[path][0].equals(names):
            self._dictionaries[path] = names, leaf_of(path, names).as_classes()
        named, codes = self._dictionaries[path][1], np.full(len(array), -1)
        indices = array.indices.drop_null().to_numpy()
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(names):
            raise SchemaError("a code lies outside its dictionary", "write the table again")
        codes[np.asarray(array.indices.is_valid())] = named.elements[indices]
        yield replace(named, elements=codes, present=(codes >= 0,))


@contextmanager
def converting(name: str) -> Iterator[None]:
    with concerning(f"column {name!r}"):
        try:
            yield
        except (
            pa.ArrowInvalid,
            pa.ArrowNotImplementedError,
            pa.ArrowTypeError,
            UnicodeError,
            OverflowError,
        ) as error:
            raise SchemaError(f"it does not convert ({error})", "mend it, or cast it") from None


def _holds_lists(kind: Any) -> bool:
    """Whether a list of any length lies in it. Every axis outside that is then ragged too."""
    kind = getattr(kind, "storage_type", kind)
    is_fixed = types.is_fixed_size_list(kind) or types.is_struct(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(_holds_lists, inner)) if is_fixed else bool(types.is_nested(kind))


def _offsets(lists: Any) -> Ints:
    """Of `lists.flatten()`, which leaves out whatever lies under a null."""
    lengths = lists.value_lengths()
    return offsets_of((lengths.fill_null(0) if lengths.null_count else lengths).to_numpy())


def _fixed_entries(array: Any) -> Any:
    size = array.type.list_size
    entries = array.values.slice(array.offset * size, len(array) * size)
    if (present := present_in(array)) is None:
        return entries
    return entries.take(pa.array(np.arange(len(entries)), mask=~np.repeat(present, size)))


def _require_meaning(field: Any) -> None:
    """Arrow gives an extension type that no imported library knows as its storage."""
    name = (field.metadata or {}).get(b"ARROW:extension:name")
    if name and not isinstance(field.type, pa.BaseExtensionType):
        _require_plain(name.decode(errors="replace"))


def _require_plain(extension: str) -> None:
    if not extension.startswith(_PLAIN_EXTENSIONS):
        raise SchemaError(f"its type is {extension!r:.60}", "cast it to numbers, times or text")


def _plain(array: Any) -> Any:
    """An array of an extension type in plain ones."""
    kind = array.type
    if kind.extension_name == "arrow.fixed_shape_tensor":
        return tensors.fixed(array)
    if kind.extension_name == "arrow.variable_shape_tensor":
        return tensors.variable(array)
    if kind.extension_name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    _require_plain(kind.extension_name)
    return array.storage
