"""`loader`, and the `DataLoader` that it makes of a set and a batch size."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, overload

from torch import Tensor

from mds.core.arguments import Count, Positive, check, checked
from mds.core.dtypes import Array
from mds.core.errors import SchemaError, warn
from mds.core.generics import B
from mds.core.rows import Rows, pick
from mds.core.sources.base import Source
from mds.core.sources.memory import read_batch
from mds.dataset.feeding.feed import Feed, refuse_beside_feed
from mds.dataset.sets import DataSet, MultiDataSet, source_of
from mds.dataset.strips import by_strips
from mds.sampling.cursor import Cursor, Pass, Resumable, cursor_of
from mds.torch.batches import Batch, RaggedTensor, to_batch
from mds.torch.feeding import FeedLoader, distributed_ranking, feed_loader
from mds.torch.resumable import Loader

R = TypeVar("R")
Unpadded: TypeAlias = Batch[Tensor | RaggedTensor]


_BATCH_OPTIONS = inspect.signature(DataSet.batches).parameters.keys()
# With these, a count of batches would no longer say which rows were seen.
_ORDER_OPTIONS = {"sampler", "batch_sampler", "drop_last", "in_order"}
_LOADER_FLAGS = {"pin_memory", "persistent_workers"}


@dataclass(frozen=True)
class _Reader:
    """What a worker holds: it is sent the rows of one batch at a time."""

    source: Source
    pad: bool

    def __getitem__(self, rows: Any) -> Batch:
        return to_batch(read_batch(self.source, rows, self.pad))


@dataclass(frozen=True)
class _Sampler:
    """The rows of each batch from the cursor to the end of its pass. It moves no cursor."""

    cursor: Cursor
    selected: Rows

    def __len__(self) -> int:
        return len(self.cursor)

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cursor
        batches = cursor.schedule.batches(cursor.position, cursor.end_of_pass)
        return (pick(self.selected, rows) for rows in batches)


class SetLoader(Resumable, Loader[B]):
    """The `DataLoader` that `loader` returns for a set.

    Each iteration goes on after the last batch consumed, so one after the end starts a new epoch.
    """

    def __init__(
        self, source: Source, cursor: Cursor, pad: bool, has_rank: bool, **options: Any
    ) -> None:
        # A view's rows stay here, so that a worker holds nothing that grows with the set.
        whole, selected = by_strips(source, cursor.schedule.windows).as_selection()
        sampler = _Sampler(cursor, selected)
        reader: Any = _Reader(whole, pad)
        super().__init__(reader, batch_size=None, sampler=sampler, **options)
        self._cursor, self._has_rank, self._is_resuming = cursor, has_rank, False

    def __iter__(self) -> Iterator[B]:  # type: ignore[override, unused-ignore]
        cursor = self._cursor
        if cursor.position % max(1, cursor.schedule.per_epoch) and not self._is_resuming:
            warn(
                "this loader goes on in the middle of its epoch, where a stock DataLoader would "
                "start again",
                "for that, and under trainers, use mds.torch.loader(mds.Feed(ds, batch_size))",
            )
        if not self._has_rank and distributed_ranking()[1] > 1:
            warn(
                "under torch.distributed, this loader gives every process the same batches",
                "use mds.torch.loader(mds.Feed(ds, batch_size)), or give rank and world_size",
            )
        self._is_resuming = False
        cursor.begin_turn()
        return Pass(cursor, cursor.end_of_pass, super().__iter__, super().__iter__())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state, whatever `num_workers` it was saved with."""
        self._cursor.restore(state)
        self._cursor.begin_turn()
        self._is_resuming = True


@overload
def loader(ds: Feed, *, collate_fn: Callable[[Any], R], **options: Any) -> FeedLoader[R]: ...
@overload
def loader(ds: Feed[MultiDataSet[Array]], **options: Any) -> FeedLoader[Batch]: ...
@overload
def loader(ds: Feed[DataSet], **options: Any) -> FeedLoader[Unpadded]: ...
@overload
def loader(ds: Feed[Mapping[str, Any]], **options: Any) -> FeedLoader[dict[str, Tensor]]: ...
@overload
def loader(
    ds: DataSet, batch_size: int, *, collate_fn: Callable[[Any], R], **options: Any
) -> Loader[R]: ...
@overload
def loader(
    ds: DataSet, batch_size: int, *, pad: Literal[False], **options: Any
) -> Loader[Unpadded]: ...
@overload
def loader(ds: DataSet, batch_size: int, **options: Any) -> Loader[Batch]: ...
@checked
def loader(
    ds: Feed | DataSet,
    batch_size: Positive | None = None,
    *,
    num_workers: Count = 0,
    **options: Any,
) -> Loader[Any]:
    """A `DataLoader` of `Batch`es, each read in one call.

    It takes a `Feed`, or a set with a batch size and the options of `batches`; and those options of
    `DataLoader` that do not decide the order.
    A `collate_fn` is called, in the worker, with each `Batch`.
    """
    if refused := sorted(_ORDER_OPTIONS & options.keys()):
        raise SchemaError(
            f"the loader chooses its own rows, so it takes no {refused[0]}",
            "use shuffle, last, rank and world_size, or give d = mds.torch.Dataset(ds) and "
            "collate_fn=d.collate to a stock DataLoader",
        )
    for flag in _LOADER_FLAGS & options.keys():
        options[flag] = check(flag, options[flag], bool)
    ours = {name: options.pop(name) for name in _BATCH_OPTIONS & options.keys()}
    if isinstance(ds, Feed):
        refuse_beside_feed(batch_size, ours)
        return feed_loader(ds, num_workers=num_workers, **options)
    source, batch_size = source_of(ds), check("batch_size", batch_size, Positive)
    cursor = cursor_of(ds.batches(batch_size, **ours))
    return SetLoader(
        source, cursor, ours.get("pad", True), "rank" in ours, num_workers=num_workers, **options
    )
