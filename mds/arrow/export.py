"""From rows to Arrow's record batches. Importing this module imports pyarrow."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.arrow.metadata import MetadataColumns
from mds.base.errors import SchemaError, concerning, import_extra
from mds.base.progress import Meter
from mds.core import ragged
from mds.core.convert.arrow import among_nulls, in_fixed_lists
from mds.core.dtypes import TEXT, Array, Ints, cast_exactly, is_string, of_any_width
from mds.core.schema import METADATA, Column, FieldSchema, Key
from mds.sources.base import Source, Table
from mds.sources.memory import check_unaltered, no_rows
from mds.sources.streaming import portions
from mds.storage.layout.schema_json import encode_schema

pa = import_extra("pyarrow", "arrow")

# A batch is also a row group of a Parquet file.
_BATCH_BYTES = 32 << 20
_NULLABLE = {"bool": "boolean", "float": "Float32", "double": "Float64", "large_string": "string"}


class Export:
    """A source as Arrow data: a stream, a table or a pandas frame."""

    def __init__(self, source: Source) -> None:
        check_unaltered(source)
        self._source, schema = source, source.schema
        nulls = {field.mask_key for field in schema.fields if mapping.masks_by_nulls(field)}
        keys = (key for key in schema.columns if key not in {*nulls, METADATA})
        self._names = mapping.column_names(schema, keys)
        self._dictionaries: dict[str, Any] = {}
        notes = {mapping.SCHEMA_KEY: encode_schema(schema)}
        self._metadata = None
        if schema.has_metadata:
            self._metadata = MetadataColumns(source, taken=self._names.values())
            notes[mapping.METADATA_KEYS_KEY] = json.dumps(list(self._metadata.types)).encode()
        arrays = self._arrays(no_rows(schema).table)
        self.schema = pa.schema(((name, each.type) for name, each in arrays.items()), notes)

    def batches(self, meter: Meter | None = None) -> Iterator[Any]:
        source, keys = self._source, self._source.schema.columns
        for rows in portions(source, keys, budget=_BATCH_BYTES):
            yield pa.record_batch(self._arrays(source.take(rows, keys)), schema=self.schema)
            if meter:
                meter.advance(len(rows))

    def stream(self, requested_schema: object) -> object:
        reader = pa.RecordBatchReader.from_batches(self.schema, self.batches())
        return reader.__arrow_c_stream__(requested_schema)

    def table(self, meter: Meter) -> Any:
        return pa.Table.from_batches(self.batches(meter), self.schema)

    def frame(self, meter: Meter) -> Any:
        pandas = import_extra("pandas", "pandas")

        def nullable(arrow_type: Any) -> Any:
            name = _NULLABLE.get(str(arrow_type))
            if pa.types.is_integer(arrow_type):
                name = str(arrow_type).replace("uint", "UInt").replace("int", "Int")
            return name and pandas.api.types.pandas_dtype(name)

        table = self.table(meter)
        frame = table.to_pandas(types_mapper=nullable)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if str(column.type) in ("float", "double"):  # pandas would take a NaN for a null.
                missing = column.is_null().to_numpy()
                frame[name] = pandas.arrays.FloatingArray(column.to_numpy().copy(), missing)
        return frame

    def _arrays(self, table: Table) -> dict[str, Any]:
        arrays = {}
        for key, name in self._names.items():
            with concerning(str(key)):
                arrays[name] = self._array(table, key)
        return arrays | (self._metadata.arrays(table[METADATA]) if self._metadata else {})

    def _array(self, table: Table, key: Key) -> Any:
        schema = self._source.schema
        if key.kind != "values":
            return to_arrow(table[key], schema.column(key))
        field, values = schema[key.field], table[key]
        valid = table[field.mask_key].reshape(-1) if mapping.masks_by_nulls(field) else None
        if valid is not None and not valid.all():
            values = ragged.take(values, np.flatnonzero(valid))
        array = (
            to_arrow(values, field.column)
            if field.classes is None
            else self._dictionary_array(values, field)
        )
        if valid is None:
            return array
        if array.null_count:
            raise SchemaError(
                "a valid row has no class or no time, but a null stands for a masked row",
                "mask such rows too, or remove the mask",
            )
        return among_nulls(valid, array)

    def _dictionary_array(self, values: Any, field: FieldSchema) -> Any:
        if (names := self._dictionaries.get(field.name)) is None:
            kind = pa.int64() if mapping.has_integer_names(field) else pa.string()
            names = self._dictionaries[field.name] = pa.array(mapping.class_names(field), kind)
        levels, items = ragged.unnest(values)
        codes, none = items.reshape(-1), mapping.code_of_no_class(field)
        unnamed = (codes < 0) | (codes >= len(names))
        for code in codes[unnamed][codes[unnamed] != none][:1]:
            raise SchemaError(
                f"the code {code} names no class, but a null would come back as {none}",
                "use one such code, and make it the pad_value",
            )
        array = pa.DictionaryArray.from_arrays(
            pa.array(codes.astype(np.int32), mask=unnamed), names
        )
        return in_lists(in_fixed_lists(array, items.shape), levels)


def to_arrow(stored: Any, column: Column) -> Any:
    levels, shape, array = elements(stored, column)
    return in_lists(in_fixed_lists(array, shape), levels)


def elements(stored: Any, column: Column) -> tuple[list[Ints], tuple[int, ...], Any]:
    """A column's ragged levels, the shape of its items, and their elements as one flat array."""
    levels, items = ragged.unnest(stored)
    if items.dtype.kind in "US":  # Arrow would cut fixed-width text at its first NUL.
        dtype = of_any_width(items.dtype)
        strings = ragged.nest(levels, cast_exactly(items, dtype))
        return elements(ragged.to_stored(strings), column._replace(dtype=dtype))
    if is_string(column.dtype):
        arrow_type = pa.large_string() if column.dtype == TEXT else pa.large_binary()
        buffers = [
            None,
            *(pa.py_buffer(np.ascontiguousarray(each)) for each in (levels[-1], items)),
        ]
        array = pa.Array.from_buffers(arrow_type, len(levels[-1]) - 1, buffers)
        return levels[: column.depth], (len(levels[column.depth]) - 1, *column.shape), array
    if items.dtype.kind in "Mm":
        return levels, items.shape, _times(items.reshape(-1))
    items = mapping.carried(items)
    return levels, items.shape, pa.array(items.reshape(-1))


def _times(times: Array) -> Any:
    times = cast_exactly(times, mapping.time_carrier(times.dtype))
    missing = np.isnat(times)
    if np.datetime_data(times.dtype)[0] == "D":  # Arrow has 32 bits for a day, and does not check.
        cast_exactly(times[~missing].view(np.int64), np.dtype(np.int32))
    return pa.array(times, mask=missing)


def in_lists(array: Any, levels: Sequence[Ints]) -> Any:
    for offsets in reversed(levels):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
