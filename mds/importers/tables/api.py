"""From any table to a set, in memory or streamed to a file."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any, TypeAlias, Unpack

from mds.base.arguments import Names, listed
from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.convert.choices import Choices
from mds.core.merge.attrs import DropAttrs
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.tables import files, json_lines, objects, rows
from mds.sources.base import Source
from mds.sources.merging import merged
from mds.sources.streaming import total_bytes
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike, Target
from mds.storage.layout.limits import Limits
from mds.storage.save import SaveOptions
from mds.tables.batches import BATCH_BYTES, TableBatches
from mds.tables.fields import Converter

Paths: TypeAlias = Target | Iterable[Target]

# What Python spends on a waiting batch, for each of its columns.
_COLUMN_BYTES = 1000


@reader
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
    job = Import(out, saving, progress, limits)
    return _run(job, objects.batches(table, choices, job), Converter(choices))


@reader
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
    job = Import(out, saving, progress, limits)
    batches = _file_batches(job, job.find(paths, files.FILES), choices)
    return _run(job, batches, Converter(choices, drop_attrs))


def _file_batches(job: Import, locations: list[Location], choices: Choices) -> TableBatches:
    found, meter = files.open_files(locations), job.meter
    with ExitStack() as opened:
        for each in found:
            opened.callback(each.file.close)
        # By now a pipe has been copied to a file, and so has a size too.
        meter.total = sum(each.file.size() for each in found) if meter.progress else 0
        if found[0].kind is None:
            meter.total *= 2
            groups = opened.enter_context(closing(json_lines.groups(found, meter)))
            yield from rows.batches(groups, choices, found[0].name, job)
        else:
            from mds.importers.tables import arrow_files

            yield from arrow_files.batches(found, choices, meter)
    files.warn_of_partitions(found, choices.seen)


def _choices(
    labels: Names, classes: Names, ragged: Names, metadata: Names, fields: Names | None
) -> Choices:
    chosen = None if fields is None else listed(fields)
    choices = Choices(listed(labels), listed(classes), listed(ragged), listed(metadata), chosen)
    for name in set(choices.metadata) & {*choices.labels, *choices.classes, *choices.ragged}:
        raise SchemaError(f"column {name!r} is named as metadata and as a field", "choose one")
    return choices


def _run(job: Import, batches: TableBatches, converter: Converter) -> MultiDataSet | LazyDataSet:
    return job.run(
        _parts(batches, converter),
        completed=converter.completed,
        recoded=converter.with_sorted_classes if converter.choices.classes else None,
        copies=True,  # A batch may be a view of the caller's table, or of Arrow's buffers.
    )


def _parts(batches: TableBatches, converter: Converter) -> Parts:
    """Small batches are merged into parts of a good size. The first is kept even with no rows."""
    waiting, size = list[Source](), 0
    with closing(batches):
        for number, source in enumerate(map(converter.convert, batches)):
            if source.length or not number:
                waiting.append(source)
                size += total_bytes(source) + _COLUMN_BYTES * len(source.schema.columns)
            if size >= BATCH_BYTES // 2:
                yield merged(waiting)
                waiting, size = [], 0
    if waiting:
        yield merged(waiting)
