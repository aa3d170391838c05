"""A `Feed` as a `DataLoader` that trainers can take apart and rebuild.

To them it is a stock loader, whose sampler gives tasks and whose "batches" are of one task each.
Lightning builds it again around a wrapper of that sampler, from which it takes only the ranks.
Accelerate builds a loader of its own from the parts, and deals the sampler's tasks out in turn, so
the sampler gives those of all ranks. Ours reads only this rank's, through an inner loader.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from mds.base.errors import MisuseError
from mds.core.ragged import Ragged
from mds.dataset.feed import Bookmarked, Feed
from mds.dataset.sets import source_of
from mds.loader.bookmark import EpochIterator, Task, tasks_of
from mds.loader.launchers import torch_ranking
from mds.loader.reading import Damage, DamageWatch, Reader, called
from mds.sampling.plans.permutation import hashed
from mds.sampling.plans.plan import Place, Stint
from mds.sources.memory import read_batch
from mds.torch import lightning
from mds.torch.batches import Batch, to_batch, to_torch

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    B = TypeVar("B", covariant=True, default=Batch)  # See `core/generics.py`.
else:
    from mds.core.generics import B

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device"),
)


class _Tasks:
    """The dataset: it is indexed by tasks."""

    total_length = 0
    """Accelerate's `gather_for_metrics` would take a remainder of this for repeated rows."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._length = reader.without_view(), reader.source.length

    def __len__(self) -> int:
        return self._length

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


class _AllRanks(Sampler[Task]):
    """`group` has this process's rank and their number, if Lightning has said them."""

    def __init__(self, feed: Feed, group: tuple[int, int] | None = None) -> None:
        self.feed, self._group = feed, group

    @property
    def world_size(self) -> int:
        return (self.feed._ranking or self._group or torch_ranking() or (0, 1))[1]

    def checked_ranking(self) -> tuple[int, int]:
        return self.feed._checked_ranking(self._group or torch_ranking())

    def set_epoch(self, epoch: int) -> None:
        lightning.load_pending_states()
        is_resuming = self.feed._bookmark.loaded and lightning.is_finishing_an_epoch()
        if not (is_resuming or lightning.is_fabric_counting()):
            self.feed.set_epoch(epoch)

    def __len__(self) -> int:
        return self.feed._bookmark.steps(self.world_size) * self.world_size

    def __iter__(self) -> Iterator[Task]:
        bookmark, (_, world_size) = self.feed._bookmark, (ranking := self.checked_ranking())
        if bookmark.loaded not in (None, bookmark.next_start):
            raise MisuseError(
                "a loader that was made from ours, as by Accelerate's prepare, has chosen epoch "
                f"{bookmark.next_start.epoch}, and so would not go on from the loaded state",
                "to resume with load_state_dict, leave the loader out of prepare",
            )
        start, _ = bookmark.begin(ranking)
        bookmark.note_going_on()
        bookmark.is_lent = True
        yield from self.tasks(bookmark.stints(world_size, start), range(world_size))

    def tasks(self, stints: Iterator[Stint], ranks: range) -> Iterator[Task]:
        return map(self.feed._reader.beneath_view, tasks_of(stints, ranks))


class _OwnTasks:
    """The inner loader's sampler."""

    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class Loader(Bookmarked, DataLoader[B]):
    """What `loader` returns: a `DataLoader` that resumes. Each iteration is the next epoch."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        holder = options.get("batch_sampler")  # Lightning gives one to `predict`.
        sampler, group = lightning.unwrapped(holder.sampler if holder else options.get("sampler"))
        if not isinstance(sampler, _AllRanks):
            raise MisuseError(
                "a Feed chooses its own rows, so its loader takes no other sampler",
                "for Lightning's overfit_batches, use limit_train_batches and shuffle=False",
            )
        self._ranks = _AllRanks(sampler.feed, group) if group else sampler
        if not holder:
            options["sampler"] = self._ranks
        super().__init__(dataset, **options)
        self._bookmark = sampler.feed._bookmark
        self._inner: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": None}

    def __len__(self) -> int:
        return self._bookmark.steps(self._ranks.world_size)

    def __iter__(self) -> Iterator[B]:  # type: ignore[override, unused-ignore]
        return EpochIterator(self._bookmark, self._ranks.checked_ranking, self._read)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """As that of a `Feed`."""
        super().load_state_dict(state, strict)
        lightning.align_progress(self._steps_done)

    def _steps_done(self) -> int:
        """A state at the start of an epoch has finished the one before."""
        if (place := self._bookmark.place) == Place(place.epoch):
            return len(self)
        return len(self) - self._bookmark.steps_left(self._ranks.world_size, place)

    def _read(self, stints: Iterator[Stint], rank: int) -> Iterator[Any]:
        feed = self._ranks.feed
        if self._inner is None:  # Not before now, since Lightning sets worker_init_fn late.
            self._inner = self._inner_loader()
        self._inner.sampler.tasks = self._ranks.tasks(stints, range(rank, rank + 1))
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
) -> Loader[Any]:
    return Loader(
        _Tasks(feed._reader), sampler=_AllRanks(feed), collate_fn=_Collate(collate_fn), **options
    )
