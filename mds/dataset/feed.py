"""`Feed`: the batches of a whole training run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, Unpack, overload

import numpy as np

from mds.base.arguments import Amount, Count, Positive, Seed, check, checked
from mds.base.cached import cached
from mds.base.errors import ArgumentError, SchemaError
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.generics import B
from mds.core.strings import checked_text
from mds.dataset.options import FeedOptions
from mds.dataset.sets import DataSet, MultiDataSet, in_memory, source_of
from mds.loader.engine import Engine
from mds.loader.iterators import EpochIterator
from mds.loader.launchers import torch_ranking
from mds.loader.planning import WINDOW_BYTES, EngineOptions, Shuffle
from mds.sampling.plans.plan import Ranking
from mds.sources.base import Source
from mds.sources.memory import Memory, read_batch

Data: TypeAlias = DataSet | Mapping[str, DataSet]
Pad: TypeAlias = bool | Mapping[str, Positive | bool]


class Resumable:
    """What a feed and its torch loader share."""

    _engine: Engine

    @property
    def epochs_completed(self) -> int:
        """The number, from 0, of the epoch that the state is in. It rises with each last batch."""
        return self._engine.tracker.position.epoch

    @checked
    def set_epoch(self, epoch: Count) -> None:
        """Choose the epoch of the next iteration. A state just loaded in it keeps its position."""
        self._engine.tracker.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch consumed, as plain JSON. All ranks have the same."""
        return self._engine.tracker.state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next iteration go on from a state, on any number of ranks and workers.

        `strict=False` accepts other rows. If the epoch's plan then differs, the epoch restarts.
        """
        self._engine.tracker.restore(state, check("strict", strict, bool))

    @checked
    def rows_at(self, step: Count, *, epoch: Count = 0) -> Ints | dict[str, Ints]:
        """The rows of a step on all ranks, unread: an array, or for a mix a dict of them by name.

        Steps count from 0 at the start of `epoch`, and go on into later epochs.
        """
        rows = self._engine.tracker.rows_at(self._ranking[1], epoch, step)
        return rows[""] if list(rows) == [""] else rows

    @checked
    def skip(self, steps: Count) -> None:
        """Move on from the last batch consumed, as if so many more had been. All ranks must."""
        self._engine.tracker.skip(self._ranking[1], steps)

    @property
    def _ranking(self) -> Ranking:
        return self._engine.ranking or torch_ranking() or (0, 1)


class Feed(Resumable, Generic[B]):
    """Batches for any number of ranks, which resume exactly. Each iteration is the next epoch.

    A peek at one batch, `next(iter(feed))`, does not count as an iteration.

    Args:
        data: A set, or a dict of sets by name.
        batch_size: The rows of a batch on each rank. Beside `max_tokens`, the most.
        max_tokens: `{field: n}`: a batch's rows times its padded width is at most `n`.
        shuffle: `True` gives each epoch its own order. `"blocks"` mixes about `window_bytes` at a
            time, for compressed or remote sets that are larger than the cache.
        weights: Each set's share of the rows, by name.
        weigh_by: A field of whose steps, after any crop, the weights are shares instead.
        balance: A column whose values are drawn equally often.
        bucket_by: A sequence field, a metadata key or an array: batch rows of like length.
        crop: `{field: n}`: at most `n` steps, from a random start if shuffled.
        pad: Whether ragged fields are padded; or for some of them, a width or False.
        pad_multiple: Round widths up to this, so that a compiler sees few shapes.
        transform: `fn(batch, rng)` returns the batch to use, or a dict of arrays.
        last: If the rows do not fill a last batch on every rank: make those batches smaller and
            `"repeat"` a row only where one would be empty, `"drop"` them, or `"fill"` them with
            rows whose masks are zero. To evaluate, `"keep"` each row once, so that some ranks may
            have one batch fewer.
        on_damage: `"mask"` turns damaged rows into such rows, with a warning.
        with_rows: Add the feature `mds.row`, and in a mix `mds.source`.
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
        weigh_by: str | None = None,
        balance: Any = None,
        bucket_by: Any = None,
        crop: Mapping[str, Positive] | None = None,
        pad: Pad = True,
        pad_multiple: Positive = 1,
        transform: Callable[[Any, Any], Any] | None = None,
        last: Literal["repeat", "drop", "fill", "keep"] = "repeat",
        on_damage: Literal["error", "mask"] = "error",
        with_rows: bool = False,
        rank: Count | None = None,
        world_size: Positive | None = None,
        window_bytes: Positive = WINDOW_BYTES,
    ) -> None:
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise ArgumentError(
                f"rank is {rank} and world_size {world_size}",
                "give both, with the rank from 0, or neither",
            )
        options = EngineOptions(
            batch_size=batch_size,
            max_tokens=max_tokens or {},
            shuffle=shuffle,
            seed=seed,
            weights=weights,
            balance=balance,
            bucket_by=bucket_by,
            crop=crop or {},
            pad=pad,
            pad_multiple=pad_multiple,
            transform=Transform(transform) if transform else None,
            last=last,
            on_damage=on_damage,
            weigh_by=weigh_by,
            with_rows=with_rows,
            window_bytes=window_bytes,
        )
        ranking = None if rank is None or world_size is None else (rank, world_size)
        self._engine = Engine.of(_by_name(data), options, ranking)

    @cached
    def _engine(self) -> Engine:
        """Only a feed that release 1.1 pickled lacks one. `mds.old_names` made its attributes."""
        old = vars(self)
        engine: Engine = old.pop("_bookmark").engine(old.pop("_reader"), old.pop("_ranking"))
        return engine

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._engine.tracker.rounds_of_rank(self._engine.ranking or (0, 1))

    def __iter__(self) -> Iterator[B]:
        engine = self._engine
        return EpochIterator(
            engine.tracker, engine.checked_ranking, partial(engine.read, in_memory)
        )


def feed_of(engine: Engine) -> Feed:
    feed: Feed = object.__new__(Feed)
    feed._engine = engine
    return feed


picklable(Feed, feed_of)


def _by_name(data: Data) -> dict[str, Source]:
    if isinstance(data, DataSet):
        return {"": source_of(data)}
    if not data:
        raise SchemaError("data is an empty dict", "give at least one set")
    return {checked_text(name): source_of(each) for name, each in data.items()}


@picklable
@dataclass(frozen=True)
class Transform:
    """A user's `transform`, which takes a set, for the engine, which has only sources."""

    function: Callable[[MultiDataSet, np.random.Generator], Any]

    def __call__(self, batch: Memory, random: np.random.Generator) -> DataSet | Mapping[str, Any]:
        result = self.function(in_memory(batch), random)
        if not isinstance(result, DataSet | Mapping):
            raise SchemaError(
                f"transform returned a {type(result).__name__}",
                "return the batch, or a dict of arrays",
            )
        return result


# For the frameworks' loaders.

FEED_OPTIONS = inspect.signature(Feed).parameters.keys() - {"data", "batch_size"}


def engine_for(data: Feed | DataSet, batch_size: int | None, options: Mapping[str, Any]) -> Engine:
    """The engine of a feed, or of a new feed of a bare set, which is unshuffled unless asked."""
    if isinstance(data, Feed):
        for name in [*["batch_size"] * (batch_size is not None), *options]:
            raise ArgumentError(
                f"a Feed decides its own batches, so {name} has no place here",
                "give such options to mds.Feed",
            )
        return data._engine
    for name in options.keys() - FEED_OPTIONS:
        raise ArgumentError(
            f"a Feed has no option {name!r}", f"choose among {sorted(FEED_OPTIONS)}"
        )
    return Feed(data, batch_size, **{"shuffle": False, **options})._engine


def as_memory(batch: Memory | DataSet, pad: bool) -> Memory:
    """A batch in memory, whether the engine read it or a transform returned it."""
    source = source_of(batch) if isinstance(batch, DataSet) else batch
    return read_batch(source, range(source.length), pad)
