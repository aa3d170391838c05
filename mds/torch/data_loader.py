"""A `Feed` as a `DataLoader` that trainers can take apart and rebuild.

To a trainer it is a stock loader whose sampler yields tasks, each standing for a whole batch.

- Lightning builds the loader again around a wrapper of that sampler. We take only the rank and the
  world size from the wrapper.
- Accelerate builds a loader of its own from the parts, and hands the sampler's tasks to the ranks
  in turn. So the sampler yields the tasks of all ranks.
- Iterated directly, the loader reads only this rank's tasks, through an inner `DataLoader`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler, get_worker_info
from typing_extensions import TypeVar

from mds.base.arguments import Count, Positive, check, checked
from mds.base.errors import MisuseError, SchemaError
from mds.core.dtypes import Array
from mds.dataset.feed import FEED_OPTIONS, Feed, Resumable, as_memory, engine_for
from mds.dataset.sets import DataSet, MultiDataSet
from mds.distributed.shipping import picklable_call
from mds.loader.engine import Engine
from mds.loader.iterators import EpochIterator
from mds.loader.launchers import torch_ranking
from mds.loader.reading import BatchReader, BatchTask, Damage, DamageWatch, called
from mds.sampling.plans.permutation import hashed
from mds.sampling.plans.plan import Ranking, RoundGroup
from mds.storage.io.cache.cache import share_with_other_workers
from mds.torch import lightning
from mds.torch.batches import Batch, RaggedTensor, as_tensor, to_batch

B = TypeVar("B", covariant=True, default=Batch)
R = TypeVar("R")
Unpadded: TypeAlias = Batch[Tensor | RaggedTensor]

# With these, a count of batches would no longer say which rows were seen.
_ORDER_OPTIONS = {"sampler", "batch_sampler", "drop_last", "in_order"}
_LOADER_FLAGS = {"pin_memory", "persistent_workers"}
WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device"),
)


@overload
def loader(ds: Feed, *, collate_fn: Callable[[Any], R], **options: Any) -> Loader[R]: ...
@overload
def loader(ds: Feed[MultiDataSet[Array]], **options: Any) -> Loader[Batch]: ...
@overload
def loader(ds: Feed[DataSet], **options: Any) -> Loader[Unpadded]: ...
@overload
def loader(ds: Feed[Mapping[str, Any]], **options: Any) -> Loader[dict[str, Tensor]]: ...
@overload
def loader(
    ds: DataSet, batch_size: int | None = None, *, collate_fn: Callable[[Any], R], **options: Any
) -> Loader[R]: ...
@overload
def loader(
    ds: DataSet, batch_size: int | None = None, *, pad: Literal[False], **options: Any
) -> Loader[Unpadded]: ...
@overload
def loader(ds: DataSet, batch_size: int | None = None, **options: Any) -> Loader[Batch]: ...
@checked
def loader(
    ds: Feed | DataSet,
    batch_size: Positive | None = None,
    *,
    num_workers: Count = 0,
    **options: Any,
) -> Loader[Any]:
    """A `DataLoader` of `Batch`es, each read in one call.

    It takes a `Feed`, or a set with the arguments of one, which is then unshuffled unless asked;
    and those options of `DataLoader` that do not decide the order.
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
    own = inspect.signature(DataLoader).parameters.keys() - FEED_OPTIONS
    of_feed = {name: options.pop(name) for name in options.keys() - own}
    engine, collate = engine_for(ds, batch_size, of_feed), options.pop("collate_fn", None)
    return Loader(
        _TaskDataset(engine.reader),
        sampler=_AllRanksSampler(engine),
        collate_fn=_Collate(collate),
        num_workers=num_workers,
        **options,
    )


class Loader(Resumable, DataLoader[B]):
    """What `loader` returns: a `DataLoader` that resumes. Each iteration is the next epoch."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        holder = options.get("batch_sampler")  # Lightning wraps the sampler in one to predict.
        sampler, found = lightning.unwrapped(holder.sampler if holder else options.get("sampler"))
        if not isinstance(sampler, _AllRanksSampler):
            raise MisuseError(
                "a Feed chooses its own rows, so its loader takes no other sampler",
                "for Lightning's overfit_batches, use limit_train_batches and shuffle=False",
            )
        self._all_ranks = _AllRanksSampler(sampler.engine, found) if found else sampler
        if not holder:
            options["sampler"] = self._all_ranks
        super().__init__(dataset, **options)
        self._engine = sampler.engine
        self._inner: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": None}

    def __len__(self) -> int:
        return self._engine.tracker.rounds_of_rank(self._ranking)

    @property
    def _ranking(self) -> Ranking:
        return self._all_ranks.ranking

    def __iter__(self) -> Iterator[B]:  # type: ignore[override, unused-ignore]
        return EpochIterator(self._engine.tracker, self._all_ranks.checked_ranking, self._read)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """As that of a `Feed`."""
        super().load_state_dict(state, strict)
        lightning.align_progress(self._batches_done)

    def _batches_done(self) -> int:
        """In the state's epoch. A state between two epochs has finished the earlier one."""
        tracker = self._engine.tracker
        if not tracker.position.is_mid_epoch:
            return len(self)
        return len(self) - tracker.rounds_left(self._all_ranks.world_size, tracker.position)

    def _read(self, groups: Iterator[RoundGroup], rank: int) -> Iterator[Any]:
        if self._inner is None:  # Not before now, since Lightning sets worker_init_fn late.
            self._inner = self._inner_loader()
        self._inner.sampler.tasks = self._all_ranks.tasks(groups, range(rank, rank + 1))
        if self.generator is None:
            # Torch would draw the workers' seed from the model's generator, and so a resumed run,
            # which starts one more iterator, would get other dropout.
            seed = hashed(self._engine.reader.seed, self.epochs_completed, rank)
            self._inner.generator = torch.Generator().manual_seed(int(seed[0]))
        try:
            for batch, damage in self._inner:
                self._engine.damage_watch.note(damage)
                yield batch
        except (Exception, KeyboardInterrupt):
            self._inner = None  # Persistent workers may have died, as they do at Ctrl-C.
            raise

    def _inner_loader(self) -> Any:
        collate: Any = self.collate_fn
        return DataLoader(
            self.dataset,
            batch_size=None,
            sampler=_InnerSampler(),
            collate_fn=collate.keeping_damage,
            generator=self.generator,
            **{name: getattr(self, name) for name in WORKER_OPTIONS},
        )


class _AllRanksSampler(Sampler[BatchTask]):
    """`found` is the ranking in Lightning's data-parallel group, if Lightning has given one."""

    def __init__(self, engine: Engine, found: Ranking | None = None) -> None:
        self.engine, self._found = engine, found

    @property
    def ranking(self) -> Ranking:
        return self.engine.ranking or self._found or torch_ranking() or (0, 1)

    @property
    def world_size(self) -> int:
        return self.ranking[1]

    def checked_ranking(self) -> Ranking:
        return self.engine.checked_ranking(self._found or torch_ranking())

    def set_epoch(self, epoch: int) -> None:
        lightning.load_pending_states()
        is_resuming = self.engine.tracker.loaded and lightning.is_finishing_an_epoch()
        if not (is_resuming or lightning.is_fabric_counting()):
            self.engine.tracker.set_epoch(check("epoch", epoch, Count))

    def __len__(self) -> int:
        return self.engine.tracker.rounds(self.world_size) * self.world_size

    def __iter__(self) -> Iterator[BatchTask]:
        """Only a loader that another library has rebuilt calls this."""
        tracker, (_, world_size) = self.engine.tracker, (ranking := self.checked_ranking())
        if tracker.loaded not in (None, tracker.next_start):
            raise MisuseError(
                "another library rebuilt this loader, as Accelerate's prepare does, and chose "
                f"epoch {tracker.next_start.epoch}, so it would not go on from the loaded state",
                "to resume with load_state_dict, leave the loader out of prepare",
            )
        if tracker.plan.last == "keep" and world_size > 1:
            raise MisuseError(
                "another library rebuilt this loader, as Accelerate's prepare does, and would even "
                'out the ranks\' batches, which last="keep" forbids',
                "leave the loader out of prepare",
            )
        start, _ = tracker.begin(ranking)
        tracker.note_more_than_a_peek()
        tracker.is_delegated = True
        yield from self.tasks(tracker.groups(world_size, start), range(world_size))

    def tasks(self, groups: Iterator[RoundGroup], ranks: range) -> Iterator[BatchTask]:
        reader = self.engine.reader
        return map(self.engine.for_workers, map(reader.beneath_view, reader.tasks(groups, ranks)))


class _InnerSampler:
    """Yields the tasks that the outer loader has set."""

    tasks: Iterator[BatchTask]

    def __iter__(self) -> Iterator[BatchTask]:
        return self.tasks


class _TaskDataset:
    """Indexed by a task, it gives that task's whole batch."""

    total_length = 0
    """With another value, Accelerate's `gather_for_metrics` would cut rows off the last batch."""

    def __init__(self, reader: BatchReader) -> None:
        self._reader, self._length = reader.without_view(), reader.source.length

    def __getstate__(self) -> dict[str, Any]:
        transform = self._reader.transform and picklable_call(self._reader.transform, "transform")
        return vars(self) | {"_reader": replace(self._reader, transform=transform)}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, task: BatchTask) -> tuple[Any, Damage | None]:
        if (worker := get_worker_info()) and worker.num_workers > 1:
            share_with_other_workers(task.worker_cache)
        result, damage = self._reader.result(task)
        if isinstance(result, Mapping):
            return {name: as_tensor(value) for name, value in result.items()}, damage
        return to_batch(as_memory(result, pad=False)), damage


class _Collate:
    """Applies the user's `collate_fn`. A rebuilt loader calls this with a list of one batch."""

    def __init__(self, collate: Callable[[Any], Any] | None) -> None:
        self._collate, self._watch = collate, DamageWatch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_collate": self._collate and picklable_call(self._collate, "collate_fn")
        }

    def keeping_damage(self, read: tuple[Any, Damage | None]) -> tuple[Any, Damage | None]:
        """For the inner loader, whose warnings must come from the main process."""
        return (called("collate_fn", self._collate, read[0]), read[1]) if self._collate else read

    def __call__(self, reads: list[tuple[Any, Damage | None]]) -> Any:
        ((batch, damage),) = map(self.keeping_damage, reads)
        self._watch.note(damage)
        return batch
