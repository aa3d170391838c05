"""From any table to a set, in memory or streamed to a file."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, TypeAlias, Unpack, overload

from mds.base.arguments import Names, checked, listed
from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.convert.choices import Choices
from mds.core.merge.attrs import DropAttrs
from mds.dataset import api
from mds.dataset.options import ReadOptions, TableOptions
from mds.dataset.sets import LazyDataSet, MultiDataSet, in_memory
from mds.importers.metering import CallMeter
from mds.importers.paths import one_or_more
from mds.importers.tables import files, json_lines, objects, rows
from mds.sources.base import Source
from mds.sources.converted import Converted
from mds.sources.copying import materialize
from mds.sources.memory import Memory, read
from mds.sources.merging import merged
from mds.sources.streaming import total_bytes
from mds.storage.io.targets import PathLike, Target, to_location
from mds.storage.layout.limits import Limits, check_gathered
from mds.storage.save import Destination, SaveOptions, optional_destination
from mds.tables.batches import BATCH_BYTES, Batch
from mds.tables.fields import Converter

Paths: TypeAlias = Target | Iterable[Target]

# What Python spends on a waiting batch, for each of its columns.
_COLUMN_BYTES = 1000


@overload
def from_table(
    table: Any, *, out: None = None, **options: Unpack[TableOptions]
) -> MultiDataSet: ...
@overload
def from_table(table: Any, *, out: PathLike, **options: Unpack[TableOptions]) -> LazyDataSet: ...
@checked
def from_table(
    table: Any,
    *,
    labels: Names = (),
    classes: Names = (),
    ragged: Names = (),
    metadata: Names = (),
    out: PathLike | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """A set with a field for each column. A null is a mask, and no integer is ever rounded.

    Args:
        table: From pyarrow, pandas, polars, DuckDB or Hugging Face datasets; a dict of columns; or
            an iterable of dicts.
        labels: The columns that are labels. The others are features.
        classes: Those whose distinct values, sorted, become classes.
        ragged: Those whose NumPy arrays may differ in length. Lists are always ragged.
        metadata: Those that go into each example's metadata, a dict by name.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the rows done and the rows in all, or so far if that is not known.
    """
    choices = _choices(labels, classes, ragged, metadata, None)
    destination = optional_destination(out, saving)
    meter = CallMeter(progress)
    with meter, closing(objects.batches(table, choices, _scratch(destination), meter)) as batches:
        return _collected(batches, Converter(choices), destination, limits)


@overload
def read_table(
    paths: Paths, *, out: None = None, **options: Unpack[ReadOptions]
) -> MultiDataSet: ...
@overload
def read_table(paths: Paths, *, out: PathLike, **options: Unpack[ReadOptions]) -> LazyDataSet: ...
@checked
def read_table(
    paths: Paths,
    *,
    fields: Names | None = None,
    labels: Names = (),
    classes: Names = (),
    ragged: Names = (),
    metadata: Names = (),
    drop_attrs: DropAttrs = False,
    out: PathLike | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """As `from_table`, from Parquet, Arrow or JSON Lines files. A column that one lacks is null.

    Args:
        paths: A path, a URL, a glob, a folder or a binary file object; or a list of them.
        fields: Read only these columns, and those that the other arguments name.
        drop_attrs: As in `open`, for files that `write_parquet` wrote.
        progress: Called with the bytes of the files that are read, and their bytes in all. JSON
            Lines count twice: once as they are parsed, and once as they are converted.
    """
    choices = _choices(labels, classes, ragged, metadata, fields)
    destination = optional_destination(out, saving)
    locations = [to_location(name, saving.get("storage_options")) for name in one_or_more(paths)]
    found = files.find(locations, destination.location if destination else None)
    with CallMeter(progress) as meter, ExitStack() as opened:
        for each in found:
            opened.callback(each.file.close)
        meter.total = sum(each.file.size() for each in found) if progress else 0
        if found[0].format == "json":
            meter.total *= 2
            groups = opened.enter_context(closing(json_lines.groups(found, meter)))
            batches = rows.batches(groups, choices, _scratch(destination), found[0].name, meter)
        else:
            from mds.importers.tables import arrow_files

            batches = arrow_files.batches(found, choices, meter)
        opened.enter_context(closing(batches))
        result = _collected(batches, Converter(choices, drop_attrs), destination, limits)
    files.warn_of_partitions(found, choices.seen)
    return result


def _choices(
    labels: Names, classes: Names, ragged: Names, metadata: Names, fields: Names | None
) -> Choices:
    chosen = None if fields is None else listed(fields)
    choices = Choices(listed(labels), listed(classes), listed(ragged), listed(metadata), chosen)
    for name in set(choices.metadata) & {*choices.labels, *choices.classes, *choices.ragged}:
        raise SchemaError(f"column {name!r} is named as metadata and as a field", "choose one")
    return choices


def _scratch(destination: Destination | None) -> str | None:
    return destination.scratch_folder() if destination else None


def _collected(
    batches: Iterator[Batch],
    converter: Converter,
    destination: Destination | None,
    limits: Limits | None,
) -> MultiDataSet | LazyDataSet:
    parts = _gathered(map(converter.convert, batches))
    if destination is None:
        kept, size = [], 0
        for part in parts:
            check_gathered(limits or Limits(), size := size + total_bytes(part))
            kept.append(part)
        whole = materialize(merged(kept))
        del kept
        whole = Memory(converter.completed(whole.schema), whole.length, whole.table)
        in_order = Converted(whole, converter.with_sorted_classes(whole.schema))
        return in_memory(read(in_order, range(whole.length)))
    recoded = converter.with_sorted_classes if converter.choices.classes else None
    destination.save_parts(parts, converter.completed, recoded)
    return api.open_location(destination.location, limits)


def _gathered(sources: Iterable[Source]) -> Iterator[Source]:
    """Small sources merged into parts of a good size. The first is kept even with no rows."""
    waiting, size, is_first = list[Source](), 0, True
    for source in sources:
        if source.length or is_first:
            waiting.append(source)
            size += total_bytes(source) + _COLUMN_BYTES * len(source.schema.columns)
        is_first = False
        if size >= BATCH_BYTES // 2:
            yield merged(waiting)
            waiting, size = [], 0
    if waiting:
        yield merged(waiting)
