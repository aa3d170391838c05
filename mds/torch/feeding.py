"""A `Feed` as a `DataLoader` that trainers can take apart and rebuild.

To them it is a stock loader, whose sampler gives tasks and whose "batches" are of one task each.
Lightning leaves it alone, since that sampler is a `DistributedSampler`. Accelerate builds a loader
of its own from the parts, and deals the sampler's tasks out in turn, so the sampler gives those of
all ranks. When ours is iterated, it reads only this rank's, through an inner loader.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from mds.core.errors import MisuseError, warn
from mds.core.generics import B
from mds.core.ragged import Ragged
from mds.core.sources.memory import read_batch
from mds.dataset.feeding.feed import Bookmarked, Feed
from mds.dataset.feeding.reading import Damage, DamageWatch, Reader, called
from mds.dataset.sets import source_of
from mds.sampling.feeding.bookmark import EpochIterator, Task, tasks_of
from mds.sampling.feeding.permutation import hashed
from mds.sampling.feeding.plan import Stint
from mds.torch.batches import to_batch, to_torch
from mds.torch.resumable import Loader

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device"),
)


def distributed_ranking() -> tuple[int, int]:
    group = torch.distributed
    is_on = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if is_on else (0, 1)


class _Tasks:
    """The dataset: it is indexed by tasks."""

    total_length = 0
    """Accelerate's `gather_for_metrics` would take a remainder of this for repeated rows."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return self._reader.source.length

    def __getitem__(self, task: Task) -> tuple[Any, Damage | None]:
        result, damage = self._reader.result(task)
        if isinstance(result, Mapping):
            return {name: _as_tensor(value) for name, value in result.items()}, damage
        return to_batch(read_batch(source_of(result), range(len(result)), pad=False)), damage


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # Torch takes no reversed view, such as a flipped image.
        return to_torch(np.require(value, requirements=["C", "W"]))
    return to_torch(value) if isinstance(value, Ragged) else value


class _Collate:
    def __init__(self, collate: Callable[[Any], Any] | None) -> None:
        self._collate, self._watch = collate, DamageWatch()

    def keeping_damage(self, read: tuple[Any, Damage | None]) -> tuple[Any, Damage | None]:
        return (called("collate_fn", self._collate, read[0]), read[1]) if self._collate else read

    def __call__(self, reads: list[tuple[Any, Damage | None]]) -> Any:
        ((batch, damage),) = map(self.keeping_damage, reads)
        self._watch.note(damage)
        return batch


class _AllRanks(DistributedSampler[Task]):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def ranking(self) -> tuple[int, int]:
        return self.feed._ranking or distributed_ranking()

    def set_epoch(self, epoch: int) -> None:
        self.feed.set_epoch(epoch)

    def __len__(self) -> int:
        world_size = self.ranking()[1]
        return self.feed._bookmark.steps(world_size) * world_size

    def __iter__(self) -> Iterator[Task]:
        bookmark, world_size = self.feed._bookmark, self.ranking()[1]
        if bookmark.loaded not in (None, bookmark.next_start):
            warn(
                "a loader that was made from ours, as by Accelerate's prepare, has chosen epoch "
                f"{bookmark.next_start.epoch}, and so does not go on from the loaded state",
                "to resume with load_state_dict, leave the loader out of prepare",
            )
        start, bookmark.is_lent = bookmark.begin(), True
        yield from tasks_of(bookmark.stints(world_size, start), range(world_size))


class _OwnTasks:
    """The inner loader's sampler."""

    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class FeedLoader(Bookmarked, Loader[B]):
    """The `DataLoader` that `loader` returns for a `Feed`. Each iteration is the next epoch."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, **options)
        self._ranks: _AllRanks = cast(Any, self.batch_sampler).sampler
        if not isinstance(self._ranks, _AllRanks):
            raise MisuseError(
                "a Feed chooses its own rows, so its loader takes no other sampler",
                "for Lightning's overfit_batches, use limit_train_batches and shuffle=False",
            )
        self._bookmark = self._ranks.feed._bookmark
        self._inner: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": None}

    def __len__(self) -> int:
        return self._bookmark.steps(self._ranks.ranking()[1])

    def __iter__(self) -> Iterator[B]:  # type: ignore[override, unused-ignore]
        return EpochIterator(self._bookmark, self._ranks.ranking, self._read)

    def _read(self, stints: Iterator[Stint], rank: int) -> Iterator[Any]:
        feed = self._ranks.feed
        feed._warn_if_one_of_several(self._ranks.ranking()[1])
        if self._inner is None:  # Not before now, since Lightning sets worker_init_fn late.
            self._inner = self._inner_loader()
        self._inner.sampler.tasks = tasks_of(stints, range(rank, rank + 1))
        if self.generator is None:
            # Torch would draw the workers' seed from the model's generator, and so a resumed run,
            # which starts one more iterator, would get other dropout.
            seed = hashed(feed._reader.seed, self.epochs_completed, rank)
            self._inner.generator = torch.Generator().manual_seed(int(seed[0]))
        try:
            for batch, damage in self._inner:
                feed._watch.note(damage)
                yield batch
        except (Exception, KeyboardInterrupt):
            self._inner = None  # Persistent workers may have died, as they do at Ctrl-C.
            raise

    def _inner_loader(self) -> Any:
        collate: Any = self.collate_fn
        return DataLoader(
            self.dataset,
            batch_size=None,
            sampler=_OwnTasks(),
            collate_fn=collate.keeping_damage,
            generator=self.generator,
            **{name: getattr(self, name) for name in _WORKER_OPTIONS},
        )


def feed_loader(
    feed: Feed, collate_fn: Callable[[Any], Any] | None = None, **options: Any
) -> FeedLoader:
    return FeedLoader(
        _Tasks(feed._reader), sampler=_AllRanks(feed), collate_fn=_Collate(collate_fn), **options
    )
