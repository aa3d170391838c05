"""Rebuilding the torch loaders that release 1.1 pickled, as a checkpoint may hold them."""

from typing import Any

from torch.utils.data import default_convert

from mds.dataset.feed import feed_of
from mds.old_names.feeds import OldObject, become
from mds.sources.selection import Selection
from mds.torch.data_loader import WORKER_OPTIONS, Loader, loader

_Tasks = _AllRanks = _Collate = _Reader = _Sampler = OldObject


class FeedLoader(Loader[Any]):
    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        vars(self).update(old)
        _rebuild(self, self._ranks.feed, self.collate_fn._collate)


class SetLoader(Loader[Any]):
    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        vars(self).update(old)
        source, cursor = Selection(self.dataset.source, self.sampler.selected), self._cursor
        feed = feed_of(cursor.schedule.engine(source, self.dataset.pad, cursor.position))
        _rebuild(self, feed, None if self.collate_fn is default_convert else self.collate_fn)


def _rebuild(old: object, feed: Any, collate_fn: Any) -> None:
    options = {name: getattr(old, name) for name in (*WORKER_OPTIONS, "generator")}
    become(old, loader(feed, collate_fn=collate_fn, **options))
