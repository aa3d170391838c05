"""`MultiDataSet` and `LazyDataSet`, and the operations that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    Self,
    TypeAlias,
    Unpack,
    cast,
    overload,
)

import numpy as np

from mds.base.arguments import (
    OWN_CHECK,
    Amount,
    Bounds,
    Count,
    Names,
    Positive,
    Seed,
    check,
    checked,
    listed,
)
from mds.base.cached import computed
from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter, Progress
from mds.core import display
from mds.core.dtypes import Array, Ints
from mds.core.field import Field, TimeAxis, assemble
from mds.core.generics import AnyV, V
from mds.core.merge.attrs import DropAttrs
from mds.core.rows import Rows, to_rows
from mds.core.schema import FieldSchema, Key, Role, Schema
from mds.dataset.options import BatchOptions, MapOptions
from mds.distributed.workers import ExecutorChoice
from mds.loader.engine import Engine
from mds.loader.iterators import Batches
from mds.loader.planning import WINDOW_BYTES, EngineOptions, Shuffle
from mds.media.images import Mode
from mds.ops import building, finding, identity, reading, selecting, splitting, statistics
from mds.ops.building import KEEP
from mds.ops.mapping import Resume
from mds.ops.reading import with_masks_by_name
from mds.ops.views import (
    conforming,
    joining,
    packed,
    series,
    stacked,
    step_parts,
    trimming,
    updating,
    windows,
)
from mds.ops.views.decoding.audio import decoded_audio
from mds.ops.views.decoding.images import decoded_images
from mds.ops.views.packed import Overlong
from mds.ops.views.series import Gap
from mds.sampling import orders
from mds.sampling.orders import to_seed
from mds.sampling.plans.plan import Last
from mds.sources import compare
from mds.sources.accessors import ByField, LazyArray, Metadata
from mds.sources.base import Source
from mds.sources.copying import materialize, materialize_rows
from mds.sources.flattening import flatten_if_deep
from mds.sources.memory import Memory, holding, read_batch
from mds.sources.selection import Selection
from mds.sources.side_by_side import with_schema
from mds.sources.streaming import field_bytes, padded_bytes, portions, total_bytes
from mds.storage.io.targets import PathLike, StorageOptions, Target, to_location
from mds.storage.layout.codecs import FileOptions
from mds.storage.layout.limits import Limits
from mds.storage.read.context import ReadContext
from mds.storage.save import Destination, SaveOptions, check_storable, optional_destination
from mds.storage.shards.committing import ShardFolder, commit
from mds.storage.shards.manifest import EXAMPLE_SHARD

if TYPE_CHECKING:
    import pandas
    import pyarrow

OfBatch: TypeAlias = Callable[["MultiDataSet[Any]"], object]

# Sizing a batch beforehand would nearly double the time to pad it, and the system itself refuses
# an array that is larger than the machine's memory.
_BATCH_ROWS = 4096


class DataSet(ABC, Generic[AnyV]):
    """What a set can do, wherever its rows are. The work is done in `mds.ops`, on sources.

    A `column` is a field, else a metadata key; an array may stand in its place. A row has no value
    if its per-example mask is zero or its class code negative.
    """

    _described_as = "a MultiDataSet or a LazyDataSet"
    _source: Source
    _limits = Limits()

    @abstractmethod
    def _column(self, key: Key) -> Any:
        """A column as users get it: an array, or one that is read when it is indexed."""

    @abstractmethod
    def _selected(self, rows: Rows) -> Self:
        """A set of this kind with these rows."""

    @abstractmethod
    def _derived(self, source: Source) -> Self:
        """A set of this kind with the source's rows."""

    def _view(self, source: Source) -> Self:
        """As `_derived`, for a view on top of this set's source."""
        return self._derived(flatten_if_deep(source))

    def _require_room(self, size: int) -> None:
        reading.require_room(self._source, self._limits, size)

    # Contents

    @computed
    def schema(self) -> Schema:
        """Names, roles, dtypes, shapes and mask slots, without data."""
        return self._source.schema

    @computed
    def features(self) -> ByField[AnyV]:
        """The features' values, by name or by position."""
        return ByField(self._fields_of("feature"), self._values)

    @computed
    def labels(self) -> ByField[AnyV]:
        """The labels' values, by name or by position."""
        return ByField(self._fields_of("label"), self._values)

    @computed
    def features_masks(self) -> ByField[AnyV | None]:
        """For each feature, its mask or `None`."""
        return ByField(self._fields_of("feature"), self._mask)

    @computed
    def labels_masks(self) -> ByField[AnyV | None]:
        """For each label, its mask or `None`."""
        return ByField(self._fields_of("label"), self._mask)

    @computed
    def fields(self) -> ByField[Field[AnyV]]:
        """Every feature and label, with its mask and options."""
        return ByField(self._fields_of(None), lambda f: assemble(f, self._values(f), self._mask(f)))

    def _values(self, field: FieldSchema) -> Any:
        return self._column(field.values_key)

    def _mask(self, field: FieldSchema) -> Any:
        return None if field.mask is None else self._column(field.mask_key)

    def _fields_of(self, role: Role | None) -> dict[str, FieldSchema]:
        return self._source.schema.by_role[role]

    @property
    def metadata(self) -> Sequence[Any] | None:
        """One item for each example, or `None`. Items are copies: change them with `replace`."""
        return Metadata(self._source) if self.schema.has_metadata else None

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Facts about the whole set."""
        return MappingProxyType(self.schema.attrs)

    @property
    def version(self) -> str | None:
        """A short text that names these very rows, unread. None if some are in memory."""
        return identity.version_of(self._source)

    def to_dict(self) -> dict[str, AnyV]:
        """Each field's values by its name, and each mask as `<name>_mask`."""
        fields = self.schema.fields
        return with_masks_by_name(
            {f.name: self._values(f) for f in fields}, {f.name: self._mask(f) for f in fields}
        )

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
        """`nbytes` under its name in ND4J. With `by_field`, a dict by name."""
        sizes = field_bytes(self._source)
        return sizes if by_field else sum(sizes.values())

    def __len__(self) -> int:
        return self._source.length

    def __repr__(self) -> str:
        return display.summary(type(self).__name__, self.schema, len(self))

    def _repr_html_(self) -> str:
        return display.summary_html(type(self).__name__, self.schema, len(self))

    # Reading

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

    @overload
    def batches(
        self, batch_size: int, *, pad: Literal[True] = True, **options: Unpack[BatchOptions]
    ) -> Batches[MultiDataSet[Array]]: ...
    @overload
    def batches(
        self, batch_size: int, *, pad: bool, **options: Unpack[BatchOptions]
    ) -> Batches[MultiDataSet]: ...
    @checked
    def batches(
        self,
        batch_size: Positive,
        *,
        shuffle: Shuffle = False,
        seed: Seed | None = None,
        epochs: Count | None = 1,
        last: Last = "keep",
        pad: bool = True,
        bucket_by: Any = None,
        rank: Count = 0,
        world_size: Positive = 1,
        window_bytes: Positive = WINDOW_BYTES,
    ) -> Batches[MultiDataSet[Any]]:
        """The batches of a `Feed` with these options, as one resumable iterator over all epochs.

        Args:
            seed: `None` draws one, which a state then keeps.
            epochs: `None` never ends.
            last: As for a feed; or `"keep"` a short batch and repeat no row, so that a rank may
                lack one; or fill it up by an `"overlap"` with the batches before.
        """
        if rank >= world_size:
            raise SchemaError(f"rank must be below world_size={world_size}, found {rank}")
        draws_seed = bool(shuffle) and seed is None
        if draws_seed and world_size > 1:
            raise SchemaError("ranks must agree on each epoch's order", "give all of them one seed")
        seed = to_seed(seed) if shuffle else seed or 0
        options = EngineOptions(batch_size, shuffle, seed, last, pad, bucket_by, window_bytes)
        engine = Engine.of({"": self._source}, options, (rank, world_size))
        return _batches(engine, epochs, draws_seed)

    @checked
    def column(self, name: Any, *, progress: Progress | None = None) -> Array:
        """A column as an array, with class names for codes, and masked where it has no value.

        A ragged field gives a `Ragged`, which type checkers are not told.
        """
        return cast(Array, reading.column(self._source, name, progress))

    @overload
    def find(
        self,
        column: Any,
        keys: str | bytes | float | np.generic,
        *,
        missing: Literal["error"] = "error",
        progress: Progress | None = None,
    ) -> int: ...
    @overload
    def find(
        self,
        column: Any,
        keys: str | bytes | float | np.generic,
        *,
        missing: Literal["drop"],
        progress: Progress | None = None,
    ) -> int | None: ...
    @overload
    def find(
        self,
        column: Any,
        keys: Iterable[Any],
        *,
        missing: finding.Missing = "error",
        progress: Progress | None = None,
    ) -> Ints: ...
    @overload
    def find(self, column: Any, keys: object, *, progress: Progress | None = None) -> int: ...
    @checked
    def find(
        self,
        column: Any,
        keys: Any,
        *,
        missing: finding.Missing = "error",
        progress: Progress | None = None,
    ) -> Any:
        """The row of each key, or of one. No key may be repeated in the column.

        Args:
            missing: A key that no row has is an `"error"`; or `"drop"` it. One key then gives None.
        """
        return finding.find(self._source, column, keys, missing, progress)

    @checked
    def stats(
        self, name: Any, *, axis: statistics.Axes = None, progress: Progress | None = None
    ) -> statistics.Stats:
        """The count, mean, std, min and max of a column's valid values, over examples and steps.

        Args:
            axis: Pool these axes instead.
        """
        return statistics.column_stats(self._source, name, axis, progress)

    @checked
    def copy(self, *, progress: Progress | None = None) -> MultiDataSet:
        """The set in memory of its own."""
        self._require_room(total_bytes(self._source))
        with Meter(progress, len(self)) as meter:
            return in_memory(materialize_rows(self._source, meter))

    @checked
    def padded(self, *, progress: Progress | None = None) -> MultiDataSet[Array]:
        """The set in memory, with each ragged field as a dense array and a mask."""
        if len(self) > _BATCH_ROWS or self._limits.load_bytes is not None:
            self._require_room(padded_bytes(self._source))
        with Meter(progress, len(self)) as meter:
            source = self._source
            if progress and isinstance(self, LazyDataSet):  # One in memory shares its arrays.
                source = materialize_rows(source, meter)
            return in_memory(read_batch(source, range(len(self)), pad=True))

    # Choosing rows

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
        seed: Seed | None = 0,
        stratify: Any = None,
        group: Any = None,
        stable_by: Any = None,
        progress: Progress | None = None,
    ) -> tuple[Self, ...]:
        """Disjoint sets that cover this one. Each keeps its rows in their present order.

        Args:
            sizes: Counts, or fractions that add up to 1.
            shuffle: Whether rows go to their parts at random.
            seed: The same seed gives the same parts on any machine. `None` draws one.
            stratify: A field's name, a metadata key or an array, whose values every part gets in
                the same proportions.
            group: Likewise; rows with one value stay together, which makes sizes approximate.
            stable_by: Likewise, but a row's part depends only on this value, the seed and the
                fractions. So none changes sides when the set grows, shrinks or is reordered.
        """
        rule = splitting.SplitRule(seed, stratify, group, stable_by, shuffle)
        return tuple(map(self._selected, splitting.split_rows(self._source, sizes, rule, progress)))

    @checked
    def split_steps(
        self,
        sizes: Annotated[Sequence[float], OWN_CHECK],
        *,
        gap: Count = 0,
        progress: Progress | None = None,
    ) -> tuple[Self, ...]:
        """Each example cut in time by these fractions, with its earlier steps in earlier parts.

        Args:
            gap: The steps to leave out at the start of each later part.
        """
        return tuple(map(self._view, step_parts.split_steps(self._source, sizes, gap, progress)))

    @checked
    def folds(
        self,
        k: Annotated[int, Bounds(2)],
        *,
        seed: Seed | None = 0,
        stratify: Any = None,
        group: Any = None,
        stable_by: Any = None,
        progress: Progress | None = None,
    ) -> Sequence[tuple[Self, Self]]:
        """`k` pairs of a training and a test set. Each row is tested once. See `split`."""
        rule = splitting.SplitRule(seed, stratify, group, stable_by)
        tests = splitting.fold_rows(self._source, k, rule, progress)
        return splitting.Folds(tests, self._selected)

    @checked
    def filter(
        self,
        fn: OfBatch,
        *,
        fields: Names | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """The rows for which `fn(batch)`, a bool for each row, is true. It sees only `fields`."""
        seen, meter = _seen(self._source, fields), Meter(progress, self._source.length)
        return self._selected(selecting.kept_rows(seen, lambda rows: fn(in_memory(rows)), meter))

    @checked
    def sort(self, by: Any, *, descending: bool = False, progress: Progress | None = None) -> Self:
        """In a stable order of a column, with missing values last. A sequence sorts by length."""
        return self._selected(selecting.sorted_rows(self._source, by, descending, progress))

    @checked
    def unique(self, by: Any = None, *, progress: Progress | None = None) -> Self:
        """The first row of each value of a column, or of each example without its metadata."""
        return self._selected(selecting.unique_rows(self._source, by, progress))

    # Changing fields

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
        The nulls of a list or of a table's column take the place of a per-example mask.
        """
        arrays, masks = (
            building.by_role(features, labels),
            building.by_role(features_masks, labels_masks),
        )
        return self._view(building.rebuild(self._source, arrays, masks, metadata, attrs))

    @checked
    def rename(self, names: Mapping[str, str]) -> Self:
        """With new names for fields, given as `{old: new}`."""
        return self._view(joining.renamed(self._source, names))

    @checked
    def join(
        self,
        other: DataSet,
        *,
        on: Any = None,
        missing: joining.Missing = "error",
        drop_attrs: DropAttrs = False,
        progress: Progress | None = None,
    ) -> Self:
        """Both sets' fields side by side, with this set's order and metadata.

        Args:
            on: The column whose keys match the rows, or a tuple of one for each set. By default,
                their positions do, and a column that both sets have must be equal.
            missing: A row whose key `other` lacks is an `"error"`; or `"mask"` or `"drop"` it.
            drop_attrs: As in `open`.
        """
        return self._view(
            joining.joined(self._source, other._source, on, missing, drop_attrs, progress)
        )

    @checked
    def update(self, other: DataSet, *, on: Any, progress: Progress | None = None) -> Self:
        """This set, with the values and masks of `other`'s fields in the rows whose keys match.

        Args:
            on: As in `join`. Each key of `other` must be in it once, and in this set.
        """
        return self._view(updating.updated(self._source, other._source, on, progress))

    @checked
    def trim_classes(
        self, fields: Names | None = None, *, progress: Progress | None = None
    ) -> Self:
        """The same examples, without the classes that no row has. The others keep their order."""
        names = None if fields is None else listed(fields)
        return self._view(trimming.trimmed(self._source, names, progress))

    @checked
    def stack(self, fields: Names, into: str) -> Self:
        """These dense fields of one shape as the one field `into`, along a new last axis.

        It has a mask for each element if any of them has a mask. No value is rounded.
        """
        return self._view(stacked.stacked(self._source, listed(fields), into))

    @checked
    def conform(self, like: DataSet, *, progress: Progress | None = None) -> Self:
        """The same examples under another set's class codes and dtypes."""
        return self._view(conforming.conformed(self._source, like._source.schema, progress))

    @overload
    def map(
        self, fn: OfBatch, *, out: None = None, **options: Unpack[MapOptions]
    ) -> MultiDataSet: ...
    @overload
    def map(self, fn: OfBatch, *, out: PathLike, **options: Unpack[MapOptions]) -> LazyDataSet: ...
    @checked
    def map(
        self,
        fn: OfBatch,
        *,
        fields: Names | None = None,
        batch_size: Positive = 1000,
        out: PathLike | None = None,
        workers: Count = 0,
        executor: ExecutorChoice = None,
        resume: Resume = False,
        progress: Progress | None = None,
        **saving: Unpack[SaveOptions],
    ) -> MultiDataSet | LazyDataSet:
        """The merge of what `fn(batch)` returns for each batch: a set, or a dict of columns.

        Args:
            fields: Those that `fn` sees. Only what it returns is kept; `join` adds that to a set.
            out: Stream to this path or URL, with the options of `save`, and return it opened.
            workers: Run `fn` in this many new processes.
            executor: Or on a `concurrent.futures.Executor`, or on `"ray"`.
            resume: Go on from the batches that an earlier call for this `out` finished, if `fn`
                still gives the same for the first and the last of them; or with `"force"`, anyway.
        """
        from mds.ops.mapping.job import MapJob

        job = MapJob(
            _seen(self._source, fields), fn, in_memory, batch_size, workers, executor, progress
        )
        destination = optional_destination(out, saving)
        if destination is None:
            return in_memory(job.in_memory(self._limits, resume))
        return LazyDataSet(job.to_file(destination, self._limits, resume), self._limits)

    @checked
    def series(
        self,
        by: Any = None,
        *,
        time: Any,
        max_gap: Annotated[Gap | None, OWN_CHECK] = None,
        progress: Progress | None = None,
    ) -> Self:
        """An example for each value of the column `by`, with its rows as steps in order of `time`.

        A null or NaN is a masked step. The metadata is dropped.

        Args:
            max_gap: A longer time between two rows starts a new example.
        """
        return self._view(series.series(self._source, by, time, max_gap, progress))

    @checked
    def windows(
        self,
        fields: Annotated[Names, OWN_CHECK],
        size: Positive,
        *,
        stride: Positive | None = None,
        horizon: Count = 0,
        progress: Progress | None = None,
    ) -> LazyDataSet:
        """An example for each whole window of these fields' steps. The other fields repeat.

        The result is always lazy, as windows that overlap would take many times the memory.

        Args:
            horizon: Each field also gives the label `<name>.next`: so many steps that follow.
        """
        if isinstance(fields, dict):
            raise ArgumentError(
                "fields is a dict, but all fields get windows of one size",
                "give a list of names; for the steps that follow a window, pass horizon=",
            )
        names = listed(check("fields", fields, Names))
        source = windows.windows(self._source, names, size, stride or size, horizon, progress)
        return LazyDataSet(flatten_if_deep(source), self._limits)

    @checked
    def decode_images(
        self,
        field: str,
        *,
        size: Annotated[int | tuple[int, int] | None, OWN_CHECK] = None,
        mode: Mode | None = "RGB",
        upright: bool = True,
        progress: Progress | None = None,
    ) -> LazyDataSet:
        """A lazy set in which this field of image files is their pixels, `[H, W, C]` each.

        Args:
            size: `(height, width)` scales to cover it and cuts out the centre, for a dense field.
                One number is the shorter side, and `None` the stored size, for a ragged one.
            mode: The uint8 channels; or `None` for the stored numbers, such as a palette's indices.
            upright: Whether to turn each picture as its EXIF says.
            progress: Called if the headers must be read, as there are no size fields.
        """
        source = decoded_images(self._source, field, size, mode, upright, progress)
        return LazyDataSet(flatten_if_deep(source), self._limits)

    @checked
    def decode_audio(
        self,
        field: str,
        *,
        rate: Annotated[int, Bounds(1, 10**7)] | None = None,
        channels: Annotated[int, Bounds(1, 1024)] | None = 1,
        progress: Progress | None = None,
    ) -> LazyDataSet:
        """A lazy set in which this field of audio files is their samples, as ragged float32.

        Args:
            rate: Resample to so many a second. By default, all files must have one rate.
            channels: 1 mixes down, to `[N, *]`. More give `[N, *, C]`, as does `None` for all.
            progress: Called if the headers must be read, as there are no size fields.
        """
        source = decoded_audio(self._source, field, rate, channels, progress)
        return LazyDataSet(flatten_if_deep(source), self._limits)

    @checked
    def packed(
        self,
        fields: Names,
        length: Positive,
        *,
        overlong: Overlong = "error",
        keep: str | None = None,
        strip_steps: Positive | None = packed.STRIP_STEPS,
        progress: Progress | None = None,
    ) -> Self:
        """These ragged fields packed into masked rows, with `position_ids` and `segment_ids`.

        Args:
            overlong: A sequence past `length` is an `"error"`; or `"split"` or `"truncate"` it.
            keep: A column, such as an id, to add as a ragged field: the sequences in each row.
            strip_steps: Sequences share a row only within a run of about so many steps, so that
                the rows can be read by blocks. `None` packs the set as a whole.
        """
        options = overlong, keep, strip_steps, progress
        return self._view(packed.packed(self._source, listed(fields), length, *options))

    # Comparing

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DataSet):
            return NotImplemented
        return not compare.differences(self._source, other._source, most=1)

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that `array == ds` is False too, not an attempt to convert.

    @checked
    def equals(
        self,
        other: Any,
        *,
        rtol: Amount = 0,
        atol: Amount = 0,
        metadata: bool = True,
        progress: Progress | None = None,
    ) -> bool:
        """As `==`, but numbers are compared by value, within `atol + rtol * abs(other)`.

        `metadata=False` leaves out metadata and attrs. Class codes must always match.
        """
        if not isinstance(other, DataSet):
            return False
        tolerance = compare.Tolerance(rtol, atol)
        return not compare.differences(
            self._source,
            other._source,
            tolerance=tolerance,
            metadata=metadata,
            progress=progress,
            most=1,
        )

    @checked
    def fingerprint(self, *, progress: Progress | None = None) -> str:
        """A digest of the content, which is the same for equal sets in any format."""
        return compare.fingerprint(self._source, progress)

    # Writing

    @checked
    def save(
        self,
        target: Target,
        *,
        progress: Progress | None = None,
        **saving: Unpack[SaveOptions],
    ) -> None:
        """Write the set, all or nothing, to a path, a URL or a binary file object.

        Args:
            format: `"mds"` or `"zarr"`. By default Zarr for a name that ends in `.zarr`.
            compression: `None`, `"zstd"` or `"lz4"`.
            block_bytes: The size that the blocks of an `.mds` file aim for; usually 64 KiB.
            sync: `False` skips `fsync`. The save stays atomic, but may not outlive a power cut.
            storage_options: Passed to fsspec for a URL.
            progress: Called as `progress(done, total)`.
        """
        Destination(target, saving, progress).save(self._source)

    @checked
    def commit(
        self,
        folder: PathLike,
        *,
        message: str | None = None,
        storage_options: StorageOptions = None,
        progress: Progress | None = None,
        **saving: Unpack[FileOptions],
    ) -> LazyDataSet:
        """Make this set a folder's next version, and return that opened.

        Only what the folder does not hold yet is written, by default with its compression. If this
        set was opened from the folder, and that has moved on since, the commit is refused.
        """
        source, location = self._source, to_location(folder, storage_options)
        check_storable(source, location, EXAMPLE_SHARD)
        target = ShardFolder(location, saving, ReadContext(self._limits))
        return LazyDataSet(commit(source, target, self.version, message, progress), self._limits)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows for pyarrow, polars or DuckDB, read afresh at each call and only as needed."""
        return reading.arrow_stream(self._source, requested_schema)

    @checked
    def to_arrow(self, *, progress: Progress | None = None) -> pyarrow.Table:
        """All rows as a pyarrow `Table`, from which `from_table` makes the set again."""
        return reading.to_arrow(self._source, self._limits, progress)

    @checked
    def to_pandas(self, *, progress: Progress | None = None) -> pandas.DataFrame:
        """All rows as a `DataFrame` with nullable dtypes."""
        return reading.to_pandas(self._source, self._limits, progress)


class MultiDataSet(DataSet[V]):
    """Features and labels that agree on the number of examples, in memory.

    It shares memory with the arrays that it is given. Its structure never changes. In annotations,
    `MultiDataSet[np.ndarray]` is a set with no ragged field.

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
            building.by_role(features, labels),
            building.by_role(features_masks, labels_masks),
            metadata,
            attrs,
            time_axis,
        )

    def _column(self, key: Key) -> Any:
        return self._source.arrays[key]

    def _selected(self, rows: Rows) -> Self:
        return self._derived(read_batch(self._source, rows, pad=False))

    def _derived(self, source: Source) -> Self:
        if not isinstance(source, Memory):
            source = read_batch(source, range(source.length), pad=False)
        result = object.__new__(type(self))
        result._source = _for_users(source)
        return result

    def __getitem__(self, index: Any) -> MultiDataSet:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        # A slice with a step is still a view of each dense array.
        arrays = {key: column[index] for key, column in self._source.arrays.items()}
        length = len(range(len(self))[index])
        return in_memory(holding(self.schema, length, arrays, self._source.checkouts))


@picklable
class LazyDataSet(DataSet[LazyArray]):
    """A set whose rows stay in their files until they are indexed. `mds.open` returns one.

    It can be shared between threads, and pickles as paths and row numbers, never as data.
    """

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._limits = source, limits

    def _column(self, key: Key) -> LazyArray:
        return LazyArray(self._source, key)

    def _selected(self, rows: Rows) -> Self:
        return self._derived(Selection(self._source, rows))

    def _derived(self, source: Source) -> Self:
        return type(self)(source, self._limits)

    @checked
    def load(self, *, progress: Progress | None = None) -> MultiDataSet:
        """Read and verify all of it."""
        source, size = self._source, total_bytes(self._source)
        self._require_room(size)
        meter = Meter(progress, size) if progress else None
        loaded = materialize(source, meter)
        if meter:
            meter.finish()
        return in_memory(loaded)

    @checked
    def save_view(
        self, target: PathLike, *, sync: bool = True, storage_options: StorageOptions = None
    ) -> None:
        """Write a small file that `mds.open` reads as this set. It only names its rows."""
        saving = SaveOptions(sync=sync, storage_options=storage_options)
        with Destination(target, saving, is_view=True).staged_view(self._source, self.version):
            pass

    def close(self) -> None:
        """Release open files and cached blocks. A later read opens the files again."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _seen(source: Source, fields: Names | None) -> Source:
    remedy = f"choose among {list(source.schema)}; fn sees the metadata in any case"
    with concerning("fields", remedy if source.schema.has_metadata else None):
        return source if fields is None else with_schema(source, source.schema.only(listed(fields)))


def in_memory(source: Memory) -> MultiDataSet[Any]:
    """A set of columns that are known to fit their schema, without checking them again."""
    result = object.__new__(MultiDataSet)
    result._source = _for_users(source)
    return result


def _for_users(source: Memory) -> Memory:
    if not source.schema.string_columns:
        return source
    return holding(source.schema, source.length, source.arrays, source.checkouts)


def _batches(
    engine: Engine, epochs: int | None, has_drawn_seed: bool
) -> Batches[MultiDataSet[Any]]:
    return Batches(engine, epochs, has_drawn_seed, in_memory)


picklable(MultiDataSet, in_memory)
picklable(Batches, _batches)


def source_of(dataset: DataSet) -> Source:
    return dataset._source
