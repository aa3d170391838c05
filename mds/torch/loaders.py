"""`loader`: from a feed, or a set and its options, to a `DataLoader`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar, overload

from torch import Tensor
from torch.utils.data import DataLoader

from mds.base.arguments import Count, Positive, check, checked
from mds.base.errors import SchemaError
from mds.core.dtypes import Array
from mds.dataset.feed import FEED_OPTIONS, Feed, to_feed
from mds.dataset.sets import DataSet, MultiDataSet
from mds.torch.batches import Batch, RaggedTensor
from mds.torch.feeding import Loader, feed_loader

R = TypeVar("R")
Unpadded: TypeAlias = Batch[Tensor | RaggedTensor]

# With these, a count of batches would no longer say which rows were seen.
_ORDER_OPTIONS = {"sampler", "batch_sampler", "drop_last", "in_order"}
_LOADER_FLAGS = {"pin_memory", "persistent_workers"}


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
    return feed_loader(to_feed(ds, batch_size, of_feed), num_workers=num_workers, **options)
