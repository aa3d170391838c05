"""`MultiDataSet` and `LazyDataSet`, and the operations that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias, Unpack, overload

from mds.base.arguments import OWN_CHECK, Amount, Count, Names, Positive, Seed, checked, listed
from mds.base.errors import SchemaError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter, Progress
from mds.core import display
from mds.core.dtypes import Array
from mds.core.field import TimeAxis
from mds.core.generics import AnyV, V
from mds.core.rows import Rows, to_rows
from mds.core.schema import Key
from mds.dataset.exporting import Exporting
from mds.dataset.methods import Operations
from mds.dataset.options import BatchOptions, MapOptions
from mds.distributed.workers import ExecutorChoice
from mds.loader.engine import Engine
from mds.loader.iterators import Batches
from mds.loader.planning import WINDOW_BYTES, EngineOptions, Shuffle
from mds.ops import building, selecting
from mds.ops.mapping import Resume
from mds.ops.views import windows
from mds.sampling.orders import to_seed
from mds.sampling.plans.plan import Last
from mds.sources import compare
from mds.sources.accessors import LazyArray
from mds.sources.base import Source
from mds.sources.copying import materialize, materialize_rows
from mds.sources.memory import Memory, holding, read_batch
from mds.sources.selection import Selection
from mds.sources.side_by_side import with_schema
from mds.sources.streaming import padded_bytes, portions, total_bytes
from mds.storage.io.targets import PathLike
from mds.storage.layout.limits import Limits
from mds.storage.save import SaveOptions, optional_destination

OfBatch: TypeAlias = Callable[["MultiDataSet[Any]"], object]

# Sizing a batch beforehand would nearly double the time to pad it, and the system itself refuses
# an array that is larger than the machine's memory.
_BATCH_ROWS = 4096


class DataSet(Operations[AnyV], Exporting):
    """What a set can do, wherever its rows are."""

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
    def windows(
        self,
        fields: Names,
        size: Positive,
        *,
        stride: Positive | None = None,
        progress: Progress | None = None,
    ) -> LazyDataSet:
        """An example for each whole window of these fields' steps. The other fields repeat.

        The result is always lazy, as windows that overlap would take many times the memory.
        """
        source = windows.windows(self._source, listed(fields), size, stride or size, progress)
        return LazyDataSet(source, self._limits)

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

    def __repr__(self) -> str:
        return display.summary(type(self).__name__, self.schema, len(self))

    def _repr_html_(self) -> str:
        return display.summary_html(type(self).__name__, self.schema, len(self))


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
        return in_memory(holding(self.schema, len(range(len(self))[index]), arrays))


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
    schema = source.schema
    return holding(schema, source.length, source.arrays) if schema.string_columns else source


def _batches(
    engine: Engine, epochs: int | None, has_drawn_seed: bool
) -> Batches[MultiDataSet[Any]]:
    return Batches(engine, epochs, has_drawn_seed, in_memory)


picklable(MultiDataSet, in_memory)
picklable(Batches, _batches)


def source_of(dataset: DataSet) -> Source:
    return dataset._source
