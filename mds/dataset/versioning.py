"""Appending to a folder's history, listing it and pruning it. `commit` is a method of sets."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Unpack

from mds.base.arguments import Positive, checked
from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs
from mds.dataset.api import Sources, to_sources
from mds.dataset.sets import LazyDataSet
from mds.ops.views.conforming import as_delivery_to, with_nulls_typed
from mds.sources.base import Source
from mds.sources.merging import NO_SOURCES, merged
from mds.storage.io.targets import PathLike, StorageOptions, to_location
from mds.storage.layout.codecs import FileOptions
from mds.storage.layout.limits import Limits
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext
from mds.storage.save import check_storable
from mds.storage.shards import committing, pruning
from mds.storage.shards.committing import ShardFolder
from mds.storage.shards.history import History
from mds.storage.shards.manifest import EXAMPLE_SHARD


@dataclass(frozen=True)
class Version:
    """One version of a shard set.

    Attributes:
        number: Its place in the history, from 1.
        version: The name of its rows, which `lazy.version` gives too.
        time: When it was committed, in UTC. None if a store does not tell for a plain shard set.
    """

    number: int
    version: str
    time: datetime | None
    rows: int
    message: str | None


@checked
def append(
    folder: PathLike,
    data: Sources,
    *,
    message: str | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[FileOptions],
) -> LazyDataSet:
    """Add rows to a folder as its next version, and return that opened.

    Any number of jobs may append at once. The options are those of `merge` and `commit`.
    """
    context, location = ReadContext(limits), to_location(folder, storage_options)
    merge = partial(merged, time_axis=time_axis, promote=promote, drop_attrs=drop_attrs)
    source = merge(to_sources(data, Finder(context), storage_options))
    if source.schema is NO_SOURCES:
        raise SchemaError("data is an empty list", "check the pattern that made it")
    check_storable(source, location, EXAMPLE_SHARD)

    def joined(corpus: Source, rows: Source) -> Source:
        corpus = with_nulls_typed(corpus, rows.schema, promote)
        return merge([corpus, rows], names=[location.name, "data"])

    target = ShardFolder(location, saving, context)
    fit = partial(as_delivery_to, promote=promote)
    version = committing.append(source, target, fit, joined, message, progress)
    return LazyDataSet(version, context.limits)


@checked
def versions(
    folder: PathLike, *, storage_options: StorageOptions = None, limits: Limits | None = None
) -> list[Version]:
    """The versions that a shard set has, oldest first."""
    history = History(to_location(folder, storage_options), ReadContext(limits))
    heads = history.heads(history.require_some())
    return [Version(h.number, h.version, h.time, h.examples, h.message) for h in heads]


@checked
def prune(
    folder: PathLike,
    *,
    keep: Positive = 1,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> None:
    """Delete all but the newest `keep` versions, and every byte that those do not use.

    Files that hold dropped rows, replaced values or unused classes are written again without them.
    """
    location = to_location(folder, storage_options)
    pruning.prune(ShardFolder(location, {}, ReadContext(limits)), keep, progress)
