"""`Feed`: the batches of a whole training run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeAlias, Unpack, overload

import numpy as np

from mds.base.arguments import Amount, Count, Positive, Seed, check, checked
from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.base.threads import ordered_map
from mds.core.dtypes import Array
from mds.core.generics import B
from mds.core.messagepack import checked_text
from mds.dataset.options import FeedOptions
from mds.dataset.sets import DataSet, MultiDataSet, in_memory, source_of
from mds.loader import launchers
from mds.loader.batching import WINDOW_BYTES, Shuffle, windows_of
from mds.loader.bookmark import Bookmark, EpochIterator, Task, tasks_of
from mds.loader.planning import Order
from mds.loader.prefetch import prefetched
from mds.loader.reading import DamageWatch, Reader
from mds.loader.shapes import Shapes
from mds.loader.strips import by_strips
from mds.sampling.plans.plan import Last, Stint
from mds.sources.base import Access, Source
from mds.sources.memory import read_batch
from mds.sources.merging import merged

Data: TypeAlias = DataSet | Mapping[str, DataSet]
Pad: TypeAlias = bool | Mapping[str, Positive | bool]


class Bookmarked:
    """What a feed and its loader share."""

    _bookmark: Bookmark

    @property
    def epochs_completed(self) -> int:
        """The number, from 0, of the epoch that the state is in. It rises with each last batch."""
        return self._bookmark.place.epoch

    @checked
    def set_epoch(self, epoch: Count) -> None:
        """Choose the epoch of the next iteration. That of a state just loaded keeps its place."""
        self._bookmark.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch consumed, as plain JSON. All ranks have the same."""
        return self._bookmark.state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next iteration go on from a state, on any number of ranks and workers.

        `strict=False` accepts other rows. If their number or lengths differ, the epoch restarts.
        """
        self._bookmark.restore(state, check("strict", strict, bool))


class Feed(Bookmarked, Generic[B]):
    """Batches for any number of ranks, which resume exactly. Each iteration is the next epoch.

    A look at one batch, `next(iter(feed))`, does not count as an iteration.

    Args:
        data: A set, or a dict of sets by name.
        batch_size: The rows of a batch on each rank. Beside `max_tokens`, the most.
        max_tokens: `{field: n}`: a batch's rows times its padded width is at most `n`.
        shuffle, bucket_by, window_bytes: As in `batches`.
        weights: Each set's share of the rows, by name.
        balance: A column whose values are drawn equally often.
        crop: `{field: n}`: at most `n` steps, from a random start if shuffled.
        pad: Whether ragged fields are padded; or for some of them, a width or False.
        pad_multiple: Round widths up to this, so that a compiler sees few shapes.
        transform: `fn(batch, rng)` returns the batch to use, or a dict of arrays.
        last: To give all ranks as many steps, `"repeat"` the fewest rows, `"drop"` a short step, or
            `"fill"` it with rows whose masks are zero.
        on_damage: `"mask"` turns damaged rows into such rows, with a warning.
        rank, world_size: By default one process, or under the torch loader `torch.distributed`'s.
    """

    _described_as = "a Feed"

    @overload
    def __init__(
        self: Feed[MultiDataSet[Array]],
        data: Data,
        batch_size: int | None = None,
        *,
        pad: Literal[True] = True,
        transform: None = None,
        **options: Unpack[FeedOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: Feed[MultiDataSet],
        data: Data,
        batch_size: int | None = None,
        *,
        pad: Pad,
        transform: None = None,
        **options: Unpack[FeedOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        data: Data,
        batch_size: int | None = None,
        *,
        pad: Pad = True,
        transform: Callable[[MultiDataSet[Any], np.random.Generator], B] | None,
        **options: Unpack[FeedOptions],
    ) -> None: ...
    @checked
    def __init__(
        self,
        data: Data,
        batch_size: Positive | None = None,
        *,
        max_tokens: Mapping[str, Positive] | None = None,
        shuffle: Shuffle = True,
        seed: Seed = 0,
        weights: Mapping[str, Amount] | None = None,
        balance: Any = None,
        bucket_by: Any = None,
        crop: Mapping[str, Positive] | None = None,
        pad: Pad = True,
        pad_multiple: Positive = 1,
        transform: Callable[[Any, Any], Any] | None = None,
        last: Last = "repeat",
        on_damage: Literal["error", "mask"] = "error",
        rank: Count | None = None,
        world_size: Positive | None = None,
        window_bytes: Positive = WINDOW_BYTES,
    ) -> None:
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise ArgumentError(
                f"rank is {rank} and world_size {world_size}",
                "give both, with the rank from 0, or neither",
            )
        self._ranking = None if rank is None or world_size is None else (rank, world_size)
        read = sources = _by_name(data)
        if balance is None:  # It draws rows from anywhere.
            read = {
                name: by_strips(each, windows_of(each, shuffle, window_bytes))
                for name, each in sources.items()
            }
        with concerning("data"):
            whole = merged(
                list(read.values()), drop_attrs=True, names=[repr(name) for name in sources]
            )
        shapes = Shapes.of(whole, crop or {}, pad, pad_multiple)
        order = Order(
            batch_size,
            max_tokens or {},
            shuffle,
            seed,
            weights,
            balance,
            bucket_by,
            last,
            window_bytes,
        )
        self._bookmark = order.bookmark(sources, whole, shapes)
        self._reader = Reader(
            whole, shapes, transform, seed, bool(shuffle), last == "fill", on_damage == "mask"
        )
        self._watch = DamageWatch()

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._bookmark.steps((self._ranking or (0, 1))[1])

    def __iter__(self) -> Iterator[B]:
        return EpochIterator(self._bookmark, self._checked_ranking, self._read)

    def _checked_ranking(self, found: tuple[int, int] | None = None) -> tuple[int, int]:
        """The rank and the world size: those given, else those that a framework has `found`."""
        if not (ranking := self._ranking or found):
            launchers.require_alone()
        return ranking or (0, 1)

    def _read(self, stints: Iterator[Stint], rank: int) -> Iterator[Any]:
        reader, source = self._reader, self._reader.source
        if reader.is_plain and not reader.transform:
            rows = (each.batch(step, rank) for each in stints for step in range(each.steps))
            if source.access == Access.MEMORY:
                return (in_memory(read_batch(source, each, reader.pads)) for each in rows)
            return map(in_memory, prefetched(source, [rows], reader.pads))
        return self._read_tasks(tasks_of(stints, range(rank, rank + 1)))

    def _read_tasks(self, tasks: Iterator[Task]) -> Iterator[Any]:
        reader, process = self._reader, os.getpid()
        threads = int(reader.source.access != Access.MEMORY)
        for spot, batch, damage in ordered_map(
            lambda task: (task.spot, *reader.read(task)), tasks, threads, patience=0
        ):
            self._watch.note(damage)
            yield reader.transformed(batch, spot)
            if os.getpid() != process:  # A forked child has no thread, so it must start anew.
                return


FEED_OPTIONS = inspect.signature(Feed).parameters.keys() - {"data", "batch_size"}


def to_feed(data: Feed | DataSet, batch_size: int | None, options: Mapping[str, Any]) -> Feed:
    """The feed behind a framework's loader. That of a bare set is unshuffled unless asked."""
    if isinstance(data, Feed):
        for name in [*["batch_size"] * (batch_size is not None), *options]:
            raise ArgumentError(
                f"a Feed decides its own batches, so {name} has no place here",
                "give such options to mds.Feed",
            )
        return data
    for name in options.keys() - FEED_OPTIONS:
        raise ArgumentError(
            f"a Feed has no option {name!r}", f"choose among {sorted(FEED_OPTIONS)}"
        )
    feed: Feed = Feed(data, batch_size, **{"shuffle": False, **options})
    return feed


def _by_name(data: Data) -> dict[str, Source]:
    if isinstance(data, DataSet):
        return {"": source_of(data)}
    if not data:
        raise SchemaError("data is an empty dict", "give at least one set")
    return {checked_text(name): source_of(each) for name, each in data.items()}
