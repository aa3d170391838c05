"""From any table to a set, in memory or streamed to a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeAlias, Unpack

from mds.base.arguments import Count, Names, listed
from mds.base.errors import SchemaError, concerning, reword
from mds.base.progress import Progress
from mds.core.convert.choices import Choices, UnfitError
from mds.core.dtypes import to_dtype
from mds.core.merge.attrs import DropAttrs
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.tables import finding, json_files, objects, partitions
from mds.importers.tables.csv.options import CsvOptions
from mds.importers.tables.files import Kind, TableFile
from mds.sources.base import Source
from mds.sources.merging import merged
from mds.sources.streaming import total_bytes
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
    types: Mapping[str, Any] | None = None,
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
        ragged: Those whose NumPy arrays have steps, on their first axis. Lists are always ragged.
        metadata: Those that go into each example's metadata, a dict by name. It takes any column.
        types: For some columns, the dtype to cast them to. `str` is text of any length.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the rows done and the rows in all, or so far if that is not known.
    """
    choices = _choices(labels, classes, ragged, metadata, None, types)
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
    types: Mapping[str, Any] | None = None,
    separator: str | None = None,
    skip_rows: Count | None = None,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    quotes: bool | None = None,
    escape: str | None = None,
    nulls: Names = (),
    drop_attrs: DropAttrs = False,
    out: PathLike | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """As `from_table`, from Parquet, Arrow, JSON or CSV files. A column that one lacks is null.

    Args:
        paths: A path, a URL, a glob, a folder or a binary file object; or a list of them.
        fields: Read only these columns, and those that the other arguments name.
        separator: Of CSV. By default, whichever of `,` `;` tab and `|` the header has.
        skip_rows: The lines above the header, or with `names` above the values. If it is given,
            no row is refused for looking like a title, a header or a total.
        names: Those of the columns, for CSV with no header.
        encoding: Of CSV, if it is not UTF-8.
        quotes: `False` if quotes are plain characters, as in many files of transcripts.
        escape: What comes before a quote within quotes, if it is not doubled: Spark's backslash.
        nulls: Cells of CSV that are nulls, besides empty ones, such as `"NA"`. With `""`, so are
            the blank lines of a file of one column.
        drop_attrs: As in `open`, for files that `write_parquet` wrote.
        progress: Called with the bytes of the files that are read, and their bytes in all. JSON
            counts twice. The total grows if CSV is read again, as a late cell has changed a type.
    """
    choices = _choices(labels, classes, ragged, metadata, fields, types)
    csv = CsvOptions(separator, skip_rows, names, encoding, quotes, tuple(listed(nulls)), escape)
    job = Import(out, saving, progress, limits)
    files, folders = finding.open_table(job, paths, is_csv=bool(separator or names))

    def run(batches: TableBatches) -> MultiDataSet | LazyDataSet:
        batches = partitions.with_partitions(batches, folders, choices) if folders else batches
        return _run(job, batches, Converter(choices, drop_attrs))

    with ExitStack() as opened:
        for each in files:
            opened.callback(each.file.close)
        if files[0].kind is Kind.CSV:
            from mds.importers.tables.csv.table import imported

            return imported(files, folders, csv, choices, job.meter, run)
        if csv.are_given:
            raise _not_csv(files[0])
        if files[0].kind is Kind.JSON:
            defaults = partitions.values_by_file(folders, choices) if folders else None
            return run(json_files.batches(files, choices, job, defaults))
        from mds.importers.tables.arrow.table import batches

        return run(batches(files, choices, job.meter))


def _not_csv(file: TableFile) -> SchemaError:
    remedy = "leave out the options of CSV"
    if file.kind is Kind.JSON:
        remedy += (
            ", and save it as UTF-8 if it is not; if it is CSV, end its name in .csv and pass "
            "separator="
        )
    return SchemaError(f"{file.name} is {file.kind}", remedy)


def _choices(
    labels: Names,
    classes: Names,
    ragged: Names,
    metadata: Names,
    fields: Names | None,
    types: Mapping[str, Any] | None,
) -> Choices:
    with concerning("types"):
        dtypes = {name: to_dtype(given) for name, given in (types or {}).items()}
    named = listed(labels), listed(classes), listed(ragged), listed(metadata)
    choices = Choices(*named, None if fields is None else listed(fields), dtypes)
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
        for number, source in enumerate(_converted(batches, converter)):
            if source.length or not number:
                waiting.append(source)
                size += total_bytes(source) + _COLUMN_BYTES * len(source.schema.columns)
            if size > BATCH_BYTES // 2:
                yield merged(waiting)
                waiting, size = [], 0
    if waiting:
        yield merged(waiting)


def _converted(batches: TableBatches, converter: Converter) -> Iterator[Source]:
    """The refusal of a column that no field can hold gets the arguments that take it."""
    try:
        yield from map(converter.convert, batches)
    except UnfitError as error:
        reword(error, remedy=error.remedy_for_tables())
        raise
