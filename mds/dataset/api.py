"""Opening, loading, merging, verifying, recovering and comparing sets."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias, Unpack, overload

from mds.base.arguments import Names, checked, listed
from mds.base.errors import ArgumentError, SchemaError
from mds.base.progress import Meter, Progress
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs
from mds.dataset.options import MergeOptions
from mds.dataset.sets import DataSet, LazyDataSet, MultiDataSet, source_of
from mds.ops import comparing
from mds.ops.views.overlaps import marked_if_shared
from mds.sources.base import Source
from mds.sources.flattening import flatten_if_deep
from mds.sources.merging import NO_SOURCES, merged
from mds.storage.io.cache.cache import Cache
from mds.storage.io.locations import Location
from mds.storage.io.targets import StorageOptions, Target, to_location
from mds.storage.layout.limits import Limits
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext
from mds.storage.recover import Recovery, find_intact
from mds.storage.save import Destination, SaveOptions, refuse_file_options

Sources: TypeAlias = DataSet | Target | Iterable[DataSet | Target]


def to_sources(
    sources: Sources, finder: Finder, storage_options: StorageOptions, cache: Cache | None = None
) -> list[Source]:
    items: list[Any] = sources if isinstance(sources, list) else [sources]
    # All are located before any is opened, so that URLs of one store share its listings.
    locate = partial(to_location, storage_options=storage_options, cache=cache)
    return finder.find([source_of(i) if isinstance(i, DataSet) else locate(i) for i in items])


def _merged(
    sources: Sources,
    context: ReadContext,
    fields: Names | None,
    time_axis: TimeAxis,
    promote: bool,
    drop_attrs: DropAttrs,
    storage_options: StorageOptions,
    version: int | str | None = None,
    cache: Cache | None = None,
) -> Source:
    """What `open`, `load` and `merge` all begin with."""
    if version is None:
        opened = to_sources(sources, Finder(context), storage_options, cache)
    else:
        folder = to_location(_only_folder(sources), storage_options, cache)
        opened = [Finder(context).open_version(folder, version)]
    names = None if fields is None else listed(fields)
    whole = merged(
        opened, fields=names, time_axis=time_axis, promote=promote, drop_attrs=drop_attrs
    )
    return marked_if_shared(whole) if opened[1:] else whole


def _only_folder(sources: Any) -> Any:
    items = sources if isinstance(sources, list) else [sources]
    if len(items) != 1 or isinstance(items[0], DataSet):
        raise ArgumentError(
            "version is that of one folder", "open each folder at its version, and merge the sets"
        )
    return items[0]


@checked
def open(
    sources: Sources,
    *,
    version: int | str | None = None,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    storage_options: StorageOptions = None,
    cache: Cache | None = None,
    limits: Limits | None = None,
) -> LazyDataSet:
    """Open one source, or several as their merge, without reading any rows.

    Args:
        sources: A path, a URL, a glob, a folder, a binary file object or a set; or a list of them.
        version: Of a shard set: its number, from 1, or its `version`. By default the newest.
        fields: Keep only these fields.
        time_axis: A dict by name, or one axis for every rank-3 field that has none.
        promote: Widen differing dtypes within signed, unsigned, float or complex.
        drop_attrs: The attrs to leave out, or `True` for those on which the sources disagree.
        storage_options: Passed to fsspec for a URL.
        cache: Keep what is fetched from URLs on a local disk.
        limits: Other bounds than the default ones.
    """
    context = ReadContext(limits)
    source = _merged(
        sources, context, fields, time_axis, promote, drop_attrs, storage_options, version, cache
    )
    return LazyDataSet(flatten_if_deep(source), context.limits)


@checked
def load(
    sources: Sources,
    *,
    version: int | str | None = None,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    storage_options: StorageOptions = None,
    cache: Cache | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read and verify whatever `open` takes, into memory of its own."""
    context = ReadContext(limits)
    source = _merged(
        sources, context, fields, time_axis, promote, drop_attrs, storage_options, version, cache
    )
    return LazyDataSet(source, context.limits).load(progress=progress)


@overload
def merge(
    sources: Sources, *, out: None = None, **options: Unpack[MergeOptions]
) -> MultiDataSet: ...
@overload
def merge(sources: Sources, *, out: Target, **options: Unpack[MergeOptions]) -> LazyDataSet: ...
@checked
def merge(
    sources: Sources,
    *,
    out: Target | None = None,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """Join sets end to end, padding along each time axis and keeping masks right.

    It takes what `open` takes. With `out` and the options of `save`, it streams to that target
    and returns it opened; otherwise it is `load`.
    """
    context, storage_options = ReadContext(limits), saving.get("storage_options")
    if out is None:
        refuse_file_options(saving)
    destination = None if out is None else Destination(out, saving, progress)
    source = _merged(sources, context, fields, time_axis, promote, drop_attrs, storage_options)
    if destination is None:
        return LazyDataSet(source, context.limits).load(progress=progress)
    destination.save(source, keeps_parts=True)
    if not destination.location.is_stream():  # A stream cannot be read back.
        (source,) = Finder(ReadContext(limits, source.checkouts)).open(destination.location)
    return LazyDataSet(source, context.limits)


def open_location(location: Location, limits: Limits | None) -> LazyDataSet:
    context = ReadContext(limits)
    return LazyDataSet(merged(Finder(context).open(location)), context.limits)


@checked
def verify(
    source: Sources,
    *,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> None:
    """Read every stored byte, of every version of a shard set.

    On damage, raise a `CorruptFileError` with the fields and rows.
    """
    opened = to_sources(source, Finder(ReadContext(limits), verifies=True), storage_options)
    if all(each.schema is NO_SOURCES for each in opened):
        raise ArgumentError(
            "source is empty, so nothing was verified", "check the pattern behind it"
        )
    with Meter(progress, sum(each.length for each in opened)) as meter:
        for each in opened:
            each.verify(meter)


@checked
def recover(
    source: Target,
    out: Target,
    *,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> Recovery:
    """Save every intact example of a damaged set to `out`, and say which rows are lost.

    It never changes `source`. The options are those of `save`.
    """
    destination = Destination(out, saving, progress)
    location = to_location(source, saving.get("storage_options"))
    if destination.location.is_within(location):
        raise SchemaError("recover never changes its input", "give out another path")
    intact, report = find_intact(location, ReadContext(limits))
    destination.save(intact)
    return report


@checked
def diff(a: DataSet, b: DataSet, *, on: Any = None, progress: Progress | None = None) -> list[str]:
    """How two sets differ, in words. Without `on`, it is empty exactly when `a == b`.

    Args:
        on: A column of keys by which rows are paired, whatever their order.
    """
    return comparing.differences(source_of(a), source_of(b), on, progress)
