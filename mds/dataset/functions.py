"""Opening, loading, merging, verifying, recovering and comparing sets."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, TypeAlias, TypedDict, Unpack, overload

from mds.core import compare
from mds.core.arguments import Names, checked
from mds.core.errors import ArgumentError, SchemaError
from mds.core.field import TimeAxis
from mds.core.joined import join
from mds.core.progress import Meter, Progress
from mds.core.source import Source
from mds.dataset.sets import DataSet, LazyDataSet, MultiDataSet, source_of
from mds.storage import recovery
from mds.storage.cache import Session
from mds.storage.codecs import Compression
from mds.storage.limits import Limits
from mds.storage.opening import open_place, open_target
from mds.storage.places import LocalPlace, Place
from mds.storage.recovery import Recovery
from mds.storage.saving import Destination, Format, require_sources
from mds.storage.targets import StorageOptions, Target, is_file_object, to_place

Sources: TypeAlias = DataSet | Target | Iterable[DataSet | Target]


def to_sources(
    sources: Sources, session: Session, storage_options: StorageOptions, skip: Place | None = None
) -> list[Source]:
    items: list[Any] = sources if isinstance(sources, list) else [sources]
    opened: list[Source] = []
    for item in items:
        if isinstance(item, DataSet):
            opened.append(source_of(item))
        else:
            opened += open_target(item, session, storage_options, skip)
    return opened


@checked
def open(
    sources: Sources,
    *,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
) -> LazyDataSet:
    """Open one source, or several as their merge, without reading any rows.

    Args:
        sources: A path, a URL, a glob, a folder, a binary file object or a set; or a list of them.
        fields: Keep only these fields.
        time_axis: A dict by name, or one axis for every rank-3 field that has none.
        promote: Widen differing dtypes within signed, unsigned, float or complex.
        storage_options: Passed to fsspec for a URL.
        limits: Other bounds than the default ones.
    """
    session = Session(limits)
    names = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
    opened = to_sources(sources, session, storage_options)
    joined = join(opened, fields=names, time_axis=time_axis, promote=promote)
    return LazyDataSet(joined.simplified(), session.limits)


@checked
def load(
    sources: Sources,
    *,
    fields: Names | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read and verify whatever `open` takes, into memory of its own."""
    return open(
        sources,
        fields=fields,
        time_axis=time_axis,
        promote=promote,
        storage_options=storage_options,
        limits=limits,
    ).load(progress=progress)


class _MergeOptions(TypedDict, total=False):
    time_axis: TimeAxis
    promote: bool
    format: Format
    compression: Compression
    sync: bool
    storage_options: StorageOptions
    limits: Limits | None
    progress: Progress | None


@overload
def merge(
    sources: Sources, *, out: None = None, **options: Unpack[_MergeOptions]
) -> MultiDataSet: ...
@overload
def merge(sources: Sources, *, out: Target, **options: Unpack[_MergeOptions]) -> LazyDataSet: ...
@checked
def merge(
    sources: Sources,
    *,
    out: Target | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    format: Format = None,
    compression: Compression = None,
    sync: bool = True,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> MultiDataSet | LazyDataSet:
    """Join sets end to end, padding along each time axis and keeping masks right.

    It takes what `open` takes. With `out` and the options of `save`, it streams to that target
    and returns it opened; otherwise it returns a set in memory.
    """
    session = Session(limits)
    if out is None:
        if format or compression:
            raise SchemaError("format and compression describe a file; pass out= as well")
        joined = join(
            to_sources(sources, session, storage_options), time_axis=time_axis, promote=promote
        )
        return LazyDataSet(joined, session.limits).load(progress=progress)
    destination = Destination(out, format, compression, sync, storage_options, progress)
    place = destination.place
    opened = to_sources(sources, session, storage_options, skip=place)
    require_sources(opened, place)
    joined = join(opened, time_axis=time_axis, promote=promote)
    destination.save_merged(joined)
    if place is None or (isinstance(place, LocalPlace) and place.is_stream()):
        return LazyDataSet(joined, session.limits)  # A stream cannot be read back.
    return LazyDataSet(open_place(place, session)[0], session.limits)


@checked
def verify(
    source: Sources,
    *,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> None:
    """Read every stored byte. On damage, raise a `CorruptFileError` with the fields and rows."""
    opened = to_sources(source, Session(limits), storage_options)
    if not opened:
        raise ArgumentError("source is empty, so nothing was verified; check the pattern behind it")
    meter = Meter(progress, sum(each.length for each in opened))
    for each in opened:
        each.verify(meter)
    meter.finish()


@checked
def recover(
    source: Target,
    out: Target,
    *,
    format: Format = None,
    compression: Compression = None,
    sync: bool = True,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> Recovery:
    """Save every intact example of a damaged set to `out`, and say which rows are lost.

    It never changes `source`. The options are those of `save`.
    """
    destination = Destination(out, format, compression, sync, storage_options, progress)
    place = None if is_file_object(source) else to_place(source, storage_options)
    read, written = (_place_of(each, storage_options) for each in (source, out))
    if source is out or (read and written and written.is_within(read)):
        raise SchemaError("recover never changes its input; give out another path")
    intact, report = recovery.find_intact(place or source, Session(limits))
    destination.save(intact)
    return report


def _place_of(target: Target, storage_options: StorageOptions) -> Place | None:
    """Where a path or an open file is, if that can be told."""
    name = getattr(target, "name", None) if is_file_object(target) else target
    return to_place(name, storage_options) if isinstance(name, str | os.PathLike) else None


@checked
def diff(a: DataSet, b: DataSet) -> list[str]:
    """How two sets differ, in words. It is empty exactly when `a == b`."""
    return list(compare.differences(source_of(a), source_of(b)))
