"""`MultiDataSet` and `LazyDataSet`, and the operations that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, overload

from mds.core import compare, display
from mds.core.arguments import OWN_CHECK, Amount, Count, Positive, Seed, checked
from mds.core.field import Field, TimeAxis, assemble
from mds.core.pickling import picklable
from mds.core.progress import Meter, Progress
from mds.core.rows import Rows, to_rows
from mds.core.schema import METADATA, FieldSchema, Key, Role, Schema
from mds.core.sources.base import Source
from mds.core.sources.copying import materialize
from mds.core.sources.memory import Memory, holding, read_batch
from mds.core.sources.selection import Selection
from mds.core.sources.streaming import column_bytes, portions, total_bytes
from mds.dataset import batching, building, row_keys
from mds.dataset.building import KEEP
from mds.dataset.views import ByField, LazyArray, Metadata
from mds.sampling import orders, splits
from mds.sampling.cursor import Batches
from mds.sampling.schedule import Last
from mds.storage.formats import FormatName
from mds.storage.io.targets import StorageOptions, Target
from mds.storage.layout.codecs import BlockBytes, Compression
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.save import Destination

if TYPE_CHECKING:
    from mds.arrow.export import Export


class DataSet(ABC):
    """What a set can do, wherever its rows are."""

    _source: Source
    _described_as = "a MultiDataSet or a LazyDataSet"

    @abstractmethod
    def _column(self, key: Key) -> Any: ...

    @abstractmethod
    def _selected(self, rows: Rows) -> Self: ...

    @property
    def schema(self) -> Schema:
        """Names, roles, dtypes, shapes and mask slots, without data."""
        return self._source.schema

    def _values(self, field: FieldSchema) -> Any:
        return self._column(field.values_key)

    def _mask(self, field: FieldSchema) -> Any:
        return None if field.mask is None else self._column(field.mask_key)

    def _fields_of(self, role: Role | None) -> dict[str, FieldSchema]:
        return self._source.schema.by_role[role]

    @property
    def features(self) -> ByField[Any]:
        """The features' values, by name or by position."""
        return ByField(self._fields_of("feature"), self._values)

    @property
    def labels(self) -> ByField[Any]:
        """The labels' values, by name or by position."""
        return ByField(self._fields_of("label"), self._values)

    @property
    def features_masks(self) -> ByField[Any]:
        """For each feature, its mask or `None`."""
        return ByField(self._fields_of("feature"), self._mask)

    @property
    def labels_masks(self) -> ByField[Any]:
        """For each label, its mask or `None`."""
        return ByField(self._fields_of("label"), self._mask)

    @property
    def fields(self) -> ByField[Field]:
        """Every feature and label, with its mask and options."""
        return ByField(self._fields_of(None), lambda f: assemble(f, self._values(f), self._mask(f)))

    @property
    def metadata(self) -> Sequence[Any] | None:
        """One item for each example, or `None`. Items are copies: change them with `replace`."""
        return Metadata(self._source) if self.schema.has_metadata else None

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Facts about the whole set."""
        return MappingProxyType(self.schema.attrs)

    @property
    def has_masks(self) -> bool:
        return any(field.mask is not None for field in self.schema.fields)

    @property
    def nbytes(self) -> int:
        """The bytes that values, offsets and masks take in memory."""
        return self.memory_footprint()

    @overload
    def memory_footprint(self, by_field: Literal[False] = False) -> int: ...
    @overload
    def memory_footprint(self, by_field: Literal[True]) -> dict[str, int]: ...
    @checked
    def memory_footprint(self, by_field: bool = False) -> int | dict[str, int]:
        """As `nbytes`; with `by_field`, a dict by name."""
        sizes = dict.fromkeys(self.schema, 0)
        for key in self.schema.columns.keys() - {METADATA}:
            sizes[key.field] += column_bytes(self._source, key)
        return sizes if by_field else sum(sizes.values())

    def __len__(self) -> int:
        return self._source.length

    def __getitem__(self, index: Any) -> MultiDataSet:
        """The rows at an integer, a slice, integers or booleans. Axis 0 is always kept."""
        source = self._source
        return in_memory(read_batch(source, to_rows(index, source.length), pad=False))

    def __iter__(self) -> Iterator[MultiDataSet]:
        for rows in portions(self._source, self.schema.columns):
            portion = read_batch(self._source, rows, pad=False)
            for row in range(len(rows)):
                yield in_memory(read_batch(portion, range(row, row + 1), pad=False))

    def as_list(self) -> list[MultiDataSet]:
        """One set for each example."""
        return list(self)

    def select(self, rows: Any) -> Self:
        """As `self[rows]`, but a lazy set stays lazy."""
        chosen = to_rows(rows, len(self))
        return self._selected(chosen if isinstance(chosen, range) else chosen.copy())

    @checked
    def shuffle(self, seed: Seed | None = None) -> Self:
        """The examples in a random order. `None` draws a seed."""
        return self._selected(orders.permutation(len(self), orders.to_seed(seed)))

    @checked
    def sample(self, n: Count, *, seed: Seed | None = None, replace: bool = False) -> Self:
        """`n` random examples."""
        return self._selected(orders.sample(len(self), n, orders.to_seed(seed), replace))

    @checked
    def split(
        self,
        sizes: Annotated[Sequence[float], OWN_CHECK],
        *,
        shuffle: bool = True,
        seed: Seed | None = None,
        stratify: Any = None,
        group: Any = None,
    ) -> tuple[Self, ...]:
        """Disjoint sets that cover this one. Each keeps its rows in their present order.

        Args:
            sizes: Counts, or fractions that add up to 1.
            shuffle: Whether rows go to their parts at random.
            stratify: A field's name, a metadata key or an array, whose values every part gets in
                the same proportions.
            group: Likewise; rows with one value stay together, which makes sizes approximate.
        """
        parts = splits.split(
            splits.to_counts(sizes, len(self)),
            orders.to_seed(seed) if shuffle else None,
            row_keys.codes(self._source, stratify, "stratify"),
            row_keys.codes(self._source, group, "group"),
        )
        return tuple(map(self._selected, parts))

    @checked
    def batches(
        self,
        batch_size: Positive,
        *,
        shuffle: batching.Shuffle = False,
        seed: Seed | None = None,
        epochs: Count | None = 1,
        last: Last = "keep",
        pad: bool = True,
        bucket_by: Any = None,
        rank: Count = 0,
        world_size: Positive = 1,
        window_bytes: Positive = batching.WINDOW_BYTES,
    ) -> Batches[MultiDataSet]:
        """A resumable iterator over writable batches. A lazy set reads ahead on a thread.

        Args:
            shuffle: `True` gives each epoch its own order. `"blocks"` mixes about `window_bytes`
                at a time, for compressed or remote sets that are larger than the cache.
            epochs: `None` never ends.
            last: `"keep"` a short batch, `"drop"` it, or `"overlap"` it with the one before.
            pad: Pad ragged fields to the batch's longest row, and give them masks.
            bucket_by: A sequence field, a metadata key or an array: batch rows of like length.
            rank, world_size: Yield only this process's share of each epoch.
        """
        cursor = batching.cursor(
            self._source,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            epochs=epochs,
            last=last,
            pad=pad,
            bucket_by=bucket_by,
            rank=rank,
            world_size=world_size,
            window_bytes=window_bytes,
        )
        return Batches(cursor, partial(batching.batches, self._source, pad, in_memory))

    def copy(self) -> MultiDataSet:
        """The set in memory of its own."""
        return in_memory(materialize(self._source))

    def padded(self) -> MultiDataSet:
        """The set in memory, with each ragged field as a dense array and a mask."""
        return in_memory(read_batch(self._source, range(len(self)), pad=True))

    @checked
    def save(
        self,
        target: Target,
        *,
        format: FormatName = None,
        compression: Compression = None,
        block_bytes: BlockBytes = None,
        sync: bool = True,
        storage_options: StorageOptions = None,
        progress: Progress | None = None,
    ) -> None:
        """Write the set, all or nothing, to a path, a URL or a binary file object.

        Args:
            format: `"mds"` or `"zarr"`. By default Zarr for a name that ends in `.zarr`.
            compression: `None`, `"zstd"` or `"lz4"`.
            block_bytes: The size that the blocks of an `.mds` file aim for; by default 64 KiB.
            sync: `False` skips `fsync`. The save stays atomic, but may not outlive a power cut.
            storage_options: Passed to fsspec for a URL.
            progress: Called with the work done and the work in all.
        """
        options = format, compression, block_bytes, sync, storage_options, progress
        Destination(target, *options).save(self._source)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows for pyarrow, polars or DuckDB, read afresh at each call and only as needed."""
        return _export(self._source).stream(requested_schema)

    def to_arrow(self) -> Any:
        """All rows as a pyarrow `Table`, from which `from_table` makes the set again."""
        return _export(self._source).table()

    def to_pandas(self) -> Any:
        """All rows as a `DataFrame` with nullable dtypes."""
        return _export(self._source).frame()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DataSet):
            return NotImplemented
        return not any(compare.differences(self._source, other._source))

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that `array == ds` is False too, not an attempt to convert.

    @checked
    def equals(
        self, other: Any, *, rtol: Amount = 0, atol: Amount = 0, metadata: bool = True
    ) -> bool:
        """As `==`, but numbers are compared by value, within `atol + rtol * abs(other)`.

        `metadata=False` leaves out metadata and attrs. Class codes must always match.
        """
        if not isinstance(other, DataSet):
            return False
        tolerance = compare.Tolerance(rtol, atol)
        found = compare.differences(
            self._source, other._source, tolerance=tolerance, metadata=metadata
        )
        return not any(found)

    def fingerprint(self) -> str:
        """A digest of the content, which is the same for equal sets in any format."""
        return compare.fingerprint(self._source)

    def __repr__(self) -> str:
        return display.summary(type(self).__name__, self.schema, len(self))

    def _repr_html_(self) -> str:
        return display.summary_html(type(self).__name__, self.schema, len(self))


class MultiDataSet(DataSet):
    """Features and labels that agree on the number of examples, in memory.

    It shares memory with the arrays that it is given. Its structure never changes.

    Args:
        features, labels: One array, a list of arrays, or a dict by name. An array is a `Field`,
            a `Ragged`, or whatever NumPy converts without loss.
        features_masks, labels_masks: The same three forms, with `None` in any slot.
        metadata: One plain value for each example.
        attrs: Plain values about the whole set, by name.
        time_axis: A dict by name, or one axis for every rank-3 field that has none.
    """

    _source: Memory

    @checked
    def __init__(
        self,
        features: Any = None,
        labels: Any = None,
        features_masks: Any = None,
        labels_masks: Any = None,
        *,
        metadata: Any = None,
        attrs: Annotated[Mapping[str, Any] | None, OWN_CHECK] = None,
        time_axis: TimeAxis = None,
    ) -> None:
        self._source = building.build(
            _by_role(features, labels),
            _by_role(features_masks, labels_masks),
            metadata,
            attrs,
            time_axis,
        )

    def _column(self, key: Key) -> Any:
        return self._source.arrays[key]

    def _selected(self, rows: Rows) -> Self:
        return self._with(read_batch(self._source, rows, pad=False))

    def _with(self, source: Memory) -> Self:
        result = object.__new__(type(self))
        result._source = _for_users(source)
        return result

    def __getitem__(self, index: Any) -> MultiDataSet:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        # A slice with a step is still a view of each dense array.
        arrays = {key: column[index] for key, column in self._source.arrays.items()}
        return in_memory(holding(self.schema, len(range(len(self))[index]), arrays))

    def replace(
        self,
        *,
        features: Any = KEEP,
        labels: Any = KEEP,
        features_masks: Any = KEEP,
        labels_masks: Any = KEEP,
        metadata: Any = KEEP,
        attrs: Any = KEEP,
    ) -> Self:
        """A set with the named entries replaced or added. `None` removes; what is left out stays.

        A bare array keeps the mask and options of the field it replaces; a `Field` brings its own.
        """
        arrays, masks = _by_role(features, labels), _by_role(features_masks, labels_masks)
        return self._with(building.rebuild(self._source, arrays, masks, metadata, attrs))


@picklable
class LazyDataSet(DataSet):
    """A set whose rows stay in their files until they are indexed. `mds.open` returns one.

    It can be shared between threads, and pickles as paths and row numbers, never as data.
    """

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._limits = source, limits

    def _column(self, key: Key) -> LazyArray:
        return LazyArray(self._source, key)

    def _selected(self, rows: Rows) -> Self:
        return type(self)(Selection(self._source, rows), self._limits)

    @checked
    def load(self, *, progress: Progress | None = None) -> MultiDataSet:
        """Read and verify all of it."""
        source, size = self._source, total_bytes(self._source)
        check_limit(
            self._limits, "load_bytes", size, f"the size of {source.name or 'the set'} in memory"
        )
        meter = Meter(progress, size) if progress else None
        loaded = materialize(source, meter)
        if meter:
            meter.finish()
        return in_memory(loaded)

    def close(self) -> None:
        """Release open files and cached blocks. A later read opens the files again."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _export(source: Source) -> Export:
    from mds.arrow.export import Export

    return Export(source)


def _by_role(features: Any, labels: Any) -> dict[Role, Any]:
    return {"feature": features, "label": labels}


def in_memory(source: Memory) -> MultiDataSet:
    """A set of columns that are known to fit their schema, without checking them again."""
    result = object.__new__(MultiDataSet)
    result._source = _for_users(source)
    return result


def _for_users(source: Memory) -> Memory:
    schema = source.schema
    return holding(schema, source.length, source.arrays) if schema.string_columns else source


picklable(MultiDataSet, in_memory)


def source_of(dataset: DataSet) -> Source:
    return dataset._source
