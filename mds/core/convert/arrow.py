"""Arrow's arrays as flat columns. Importing this module imports pyarrow."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, import_extra
from mds.core.convert.choices import Choices, NeedsTextError, Path, UnfitError, dotted, naming
from mds.core.convert.flat import Columns, EncodedStrings, FlatColumn, exact_float
from mds.core.dtypes import BYTES, FLOAT64, INT64, TEXT, Array, Ints
from mds.core.rows import offsets_of

pa = import_extra("pyarrow", "arrow")
types = pa.types

Members: TypeAlias = list[tuple[str, Any]]
"""The name and the array of each member of a struct."""

# Extension types that mean no more than their storage does.
_PLAIN_EXTENSIONS = ("arrow.uuid", "arrow.json", "datasets.features.")
# A float64 keeps every decimal number of this many digits apart from all others.
_FLOAT_DIGITS = 15
# Below this size, chunks hold too few entries to overflow Arrow's offsets of 32 bits.
_SMALL_BYTES = 1 << 28


class Flattener:
    """Converts the arrays of one table. `shapes` has the columns whose lists have known sizes."""

    def __init__(
        self, choices: Choices, shapes: Mapping[str, list[int | None]] | None = None
    ) -> None:
        self._choices, self._shapes = choices, shapes or {}
        self._dictionaries: dict[Path, tuple[Any, FlatColumn]] = {}
        """The last dictionary of each column, which the next batch most often shares."""

    def add(self, columns: Columns, path: Path, array: Any) -> None:
        name = dotted(path)
        if path and name in self._choices.metadata:
            with converting(path):
                columns.metadata[name] = array.to_pylist()
        elif members := self.members(path, array):
            for member, child in self._chosen(path, members):
                self.add(columns, member, child)
        else:
            with converting(path):
                columns.flat.extend(self._flatten(path, array))

    def members(self, path: Path, array: Any) -> Members:
        """Those of a struct. Any other array has none."""
        if not types.is_struct(array.type):
            return []
        return list(zip(array.type.names, array.flatten(), strict=True))

    def _chosen(self, path: Path, members: Members) -> Iterator[tuple[Path, Any]]:
        for name, child in members:
            if self._choices.reads(member := (*path, name)):
                yield member, child

    def _flatten(self, path: Path, array: Any) -> Iterator[FlatColumn]:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from self._flatten(path, _plain(array))
        elif (fixed := _with_shape(kind, self._shapes.get(dotted(path)))) != kind:
            yield from self._flatten(path, array.cast(fixed))
        elif types.is_run_end_encoded(kind):
            from pyarrow.compute import run_end_decode

            yield from self._flatten(path, run_end_decode(array))
        elif types.is_dictionary(kind):
            yield from self._dictionary(path, array)
        elif members := self.members(path, array):
            for member, child in self._chosen(path, members):
                if dotted(member) in self._choices.metadata:
                    raise SchemaError("a part of a list cannot be metadata", "name the whole list")
                yield from self._flatten(member, child)
        elif types.is_map(kind):
            yield from self._flatten(
                path, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
            )
        elif types.is_fixed_size_list(kind) and not _holds_lists(kind):
            inner = self._flatten(path, _fixed_entries(array))
            yield from (flat.under(kind.list_size, _present(array)) for flat in inner)
        elif hasattr(array, "value_lengths"):
            inner = self._flatten(path, array.flatten())
            offsets = _offsets(array)
            yield from (flat.under(offsets, _present(array)) for flat in inner)
        elif types.is_decimal(kind):
            as_text = self._choices.dtype_of(path) is not None  # Text can be cast to anything.
            yield _single_values(path, _decimals_as_text(array) if as_text else _decimals(array))
        else:
            yield _single_values(path, array)

    def _dictionary(self, path: Path, array: Any) -> Iterator[FlatColumn]:
        names, kind = array.dictionary, array.type.value_type
        if not (_is_text(kind) or types.is_integer(kind)):
            yield from self._flatten(path, _taken(names, array.indices))
            return
        if path not in self._dictionaries or not self._dictionaries[path][0].equals(names):
            self._dictionaries[path] = names, _single_values(path, names).as_classes()
        named, codes = self._dictionaries[path][1], np.full(len(array), -1)
        indices = array.indices.drop_null().to_numpy()
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(names):
            raise SchemaError("a code lies outside its dictionary", "write the table again")
        codes[np.asarray(array.indices.is_valid())] = named.elements[indices]
        yield replace(named, elements=codes, present=(codes >= 0,))


@contextmanager
def converting(path: Path) -> Iterator[None]:
    """Turn pyarrow's errors into ours, with the column's name."""
    with naming(path):
        try:
            yield
        except (
            pa.ArrowInvalid,
            pa.ArrowNotImplementedError,
            pa.ArrowTypeError,
            UnicodeError,
            OverflowError,
        ) as error:
            raise SchemaError(
                f"it does not convert ({error})", "correct the values, or cast the column"
            ) from None


def _holds_lists(kind: Any) -> bool:
    """Whether it contains a list of variable length. Then every axis outside that is ragged too."""
    kind = getattr(kind, "storage_type", kind)
    is_fixed = types.is_fixed_size_list(kind) or types.is_struct(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(_holds_lists, inner)) if is_fixed else bool(types.is_nested(kind))


def _offsets(lists: Any) -> Ints:
    """The offsets into `lists.flatten()`, which leaves out the contents of null lists."""
    lengths = lists.value_lengths()
    return offsets_of((lengths.fill_null(0) if lengths.null_count else lengths).to_numpy())


def _fixed_entries(array: Any) -> Any:
    size = array.type.list_size
    entries = array.values.slice(array.offset * size, len(array) * size)
    if (present := _present(array)) is None:
        return entries
    return _taken(entries, pa.array(np.arange(len(entries)), mask=~np.repeat(present, size)))


def _taken(array: Any, indices: Any) -> Any:
    """Arrow has no `take` for its views of text and bytes."""
    return array.cast(_with_large_offsets(array.type)).take(indices)


def require_known_type(field: Any) -> None:
    """Refuse an extension type that Arrow does not know, and so passes off as its storage."""
    name = (field.metadata or {}).get(b"ARROW:extension:name")
    if name and not isinstance(field.type, pa.BaseExtensionType):
        _require_plain(name.decode(errors="replace"))


def _require_plain(extension: str) -> None:
    if not extension.startswith(_PLAIN_EXTENSIONS):
        raise UnfitError(f"its type is {extension!r:.60}", "cast it to numbers, times or text")


def _plain(array: Any) -> Any:
    """An array of an extension type, in Arrow's own types."""
    kind = array.type
    if kind.extension_name == "arrow.fixed_shape_tensor":
        return _fixed_tensors(array)
    if kind.extension_name == "arrow.variable_shape_tensor":
        return _variable_tensors(array)
    if kind.extension_name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    _require_plain(kind.extension_name)
    return array.storage


def combined(chunks: Any) -> Any:
    """A `ChunkedArray` as one array."""
    if chunks.num_chunks > 1 and chunks.nbytes >= _SMALL_BYTES:
        chunks = chunks.cast(_with_large_offsets(chunks.type))
    return chunks.combine_chunks()


def _with_large_offsets(kind: Any) -> Any:
    if types.is_struct(kind):
        return pa.struct([field.with_type(_with_large_offsets(field.type)) for field in kind])
    if types.is_fixed_size_list(kind):
        return pa.list_(_with_large_offsets(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_with_large_offsets(kind.value_type))
    if _is_text(kind):
        return pa.large_string()
    return pa.large_binary() if types.is_binary(kind) or types.is_binary_view(kind) else kind


def with_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The type, with each type that lies within its structs, lists and maps changed."""
    fields = [
        field.with_type(with_leaves(field.type, change))
        for field in map(kind.field, range(kind.num_fields))
    ]
    if types.is_struct(kind):
        return pa.struct(fields)
    if types.is_map(kind):
        return pa.map_(*fields[0].type)
    if types.is_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(fields[0], getattr(kind, "list_size", -1))
    return pa.large_list(fields[0]) if types.is_large_list(kind) else change(kind)


def _present(array: Any) -> Array | None:
    return np.asarray(array.is_valid()) if array.null_count else None


def _is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_bytes(kind: Any) -> bool:
    tests = types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary
    return any(test(kind) for test in tests)


def _single_values(path: Path, array: Any) -> FlatColumn:
    kind, present = array.type, (_present(array),)
    if _is_text(kind) or _is_bytes(kind):
        return FlatColumn(path, TEXT if _is_text(kind) else BYTES, _strings(array), present)
    if types.is_null(kind) or types.is_struct(kind):  # Such a struct has no members.
        absent = np.zeros(len(array), np.bool_)
        return FlatColumn(path, FLOAT64, np.zeros(len(array)), (absent,), is_untyped=True)
    numbers = (
        _times(array)
        if types.is_temporal(kind) and not types.is_interval(kind)
        else _numbers(array)
    )
    return FlatColumn(path, numbers.dtype, numbers, present)


def _strings(array: Any) -> EncodedStrings:
    array = array.cast(pa.large_string() if _is_text(array.type) else pa.large_binary())
    array.validate(full=True)  # Reading Parquet does not check that text is UTF-8.
    if array.null_count:
        array = array.fill_null(pa.scalar("", array.type))
    _, offsets, data = array.buffers()
    if not len(array):
        return EncodedStrings(np.zeros(1, np.int64), np.empty(0, np.uint8))
    offsets = np.frombuffer(offsets, INT64, len(array) + 1, array.offset * INT64.itemsize)
    return EncodedStrings(
        offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    )


def _numbers(array: Any) -> Array:
    kind = array.type
    if not (types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind)):
        raise UnfitError(f"no dtype holds {kind}", "cast it to numbers, times or text")
    if types.is_float16(kind):  # Arrow has no `fill_null` for float16.
        return _numbers(array.view(pa.uint16())).view(np.float16)
    if array.null_count:
        array = array.fill_null(False if types.is_boolean(kind) else 0)
    return np.asarray(array)


def _decimals_as_text(array: Any) -> Any:
    # Arrow's own cast to text gives small numbers an exponent, and zero as 0E-18.
    spelled = [None if each is None else f"{each:f}" for each in array.to_pylist()]
    return pa.array(spelled, pa.string())


def _decimals(array: Any) -> Any:
    """As integers if the type has no fraction, or else as floats. No value may be rounded."""
    kind = array.type
    if kind.scale <= 0:
        try:
            return array.cast(pa.decimal256(76, 0)).cast(pa.int64())
        except pa.ArrowInvalid:
            raise NeedsTextError(f"a value of {kind} is past int64", "cast it to text") from None
    # By way of text, since Arrow's own cast does not always find the nearest float.
    floats = (spelled := array.cast(pa.string())).cast(pa.float64())
    if kind.precision > _FLOAT_DIGITS:
        from pyarrow.compute import match_substring_regex

        is_long = match_substring_regex(spelled, rf"[1-9](\.?\d){{{_FLOAT_DIGITS - 1},}}\.?[1-9]")
        for value in array.filter(is_long).to_pylist():
            exact_float(value)
    return floats


def _times(array: Any) -> Array:
    """A time with a zone is stored in UTC already. A time of day is the time since midnight."""
    if types.is_date32(array.type):
        return _numbers(array.view(pa.int32())).astype("M8[D]")
    if types.is_date64(array.type):  # Some writers put a time of day in it.
        array = array.view(pa.timestamp("ms"))
    kind = array.type
    ticks = _numbers(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    return ticks.astype(INT64, copy=False).view(
        f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]"
    )


def _fixed_tensors(array: Any) -> Any:
    """Tensors of one shape, as nested lists of fixed size."""
    storage, shape = array.storage, array.type.shape
    order = (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(array.type.permutation or range(len(shape)))
    )
    entries = storage.flatten()  # It leaves out the null rows.
    rows = len(storage) - storage.null_count
    if array.type.permutation:
        entries = entries.take((np.arange(rows)[:, None] * order.size + order.ravel()).ravel())
    return among_nulls(
        np.asarray(storage.is_valid()), in_fixed_lists(entries, (rows, *order.shape))
    )


def _variable_tensors(array: Any) -> Any:
    """Tensors that differ on their first axis, as lists."""
    storage = array.storage
    data, shapes = storage.drop_null().flatten()
    shapes = np.asarray(shapes.flatten()).reshape(len(shapes), shapes.type.list_size)
    if "permutation" in str(array.type) or (shapes[:, 1:] != shapes[:1, 1:]).any():
        raise SchemaError(
            "its tensors are permuted, or differ in shape past their first axis",
            "transpose or pad them, or store each as bytes",
        )
    item_shape = shapes[0, 1:].tolist() if len(shapes) else [0] * (shapes.shape[1] - 1)
    offsets = offsets_of(shapes[:, 0])
    items = in_fixed_lists(data.flatten(), (offsets[-1], *item_shape))
    items.validate(full=True)
    return among_nulls(
        np.asarray(storage.is_valid()), pa.LargeListArray.from_arrays(offsets, items)
    )


def _with_shape(kind: Any, shape: list[int | None] | None) -> Any:
    """Nested lists with the sizes in `shape`, where None is any size. Other types stay."""
    inner = kind
    for _ in shape or ():
        if not (types.is_list(inner) or types.is_large_list(inner)):
            return kind
        inner = inner.value_type
    if not shape or types.is_nested(getattr(inner, "storage_type", inner)):
        return kind
    for size in reversed(shape):
        inner = pa.list_(inner, -1 if size is None else size)
    return inner


def in_fixed_lists(array: Any, shape: tuple[int, ...]) -> Any:
    for axis in reversed(range(1, len(shape))):
        arrow_type, count = pa.list_(array.type, shape[axis]), math.prod(shape[:axis])
        array = pa.Array.from_buffers(arrow_type, count, [None], children=[array])
    return array


def among_nulls(present: Array, array: Any) -> Any:
    """The rows of `array` where `present` is true, and nulls between them."""
    return array if present.all() else array.take(pa.array(present.cumsum() - 1, mask=~present))
