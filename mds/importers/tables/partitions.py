"""Folders such as `lang=de`, which hold a column that the files in them leave out."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias
from urllib.parse import unquote

from mds.core.convert.choices import Choices
from mds.core.convert.flat import Columns
from mds.importers.tables.folders import is_partition, parts_of
from mds.storage.io.locations import Location
from mds.tables.batches import TableBatch, TableBatches

Partitions: TypeAlias = dict[str, dict[str, str]]
"""For each column, its value in each file that has one, by the file's name."""

_NULLS = ("", "__HIVE_DEFAULT_PARTITION__")


def of_files(files: Sequence[Location], roots: Sequence[Location]) -> Partitions:
    """A folder that is above all the files and all the searched `roots` is no partition."""
    folders = {file.name: parts_of(file)[:-1] for file in files if not file.is_stream()}
    levels = zip(*folders.values(), *map(parts_of, roots), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    found: Partitions = {}
    for name, parts in folders.items():
        for key, _, value in (part.partition("=") for part in parts[shared:] if is_partition(part)):
            own = found.setdefault(unquote(key), {})
            if value not in _NULLS:
                own[name] = unquote(value)
    return found


def values_by_file(found: Partitions, choices: Choices) -> dict[str, dict[str, Any]]:
    """For each file, the values that its folders give it, as Python objects."""
    by_file: dict[str, dict[str, Any]] = {}
    for key, (values, row_of) in _columns(found, choices).items():
        for file, row in row_of.items():
            by_file.setdefault(file, {})[key] = values[row].as_py()
    return by_file


def _columns(found: Partitions, choices: Choices) -> dict[str, tuple[Any, dict[str, int]]]:
    """For each column: its values, typed as in CSV, and each file's row. Row 0 is a null."""
    from mds.core.convert.arrow import pa
    from mds.tables.cells import typed

    columns = {}
    for key, values in found.items():
        if choices.reads((key,)):
            cells = pa.array([None, *values.values()], pa.string())
            rows = {name: row for row, name in enumerate(values, 1)}
            columns[key] = cells if key in choices.types else typed(cells), rows
    return columns


def with_partitions(batches: TableBatches, found: Partitions, choices: Choices) -> TableBatches:
    """The batches, with a column for each kind of folder that they do not have yet."""
    from mds.core.convert.arrow import Flattener, pa

    columns = _columns(found, choices)

    def read(batch: TableBatch, rows: range) -> Columns:
        own = batch.read(rows)
        names = {*own.metadata, *(flat.path[0] for flat in own.flat)}
        for key, (values, row_of) in columns.items():
            if key not in names:  # Some tools write the column into the files too.
                value = values[row_of.get(batch.file, 0)]
                Flattener(choices).add(own, (key,), pa.repeat(value, len(rows)))
        return own

    def extended(batch: TableBatch) -> TableBatch:
        return batch._replace(read=partial(read, batch))

    siblings: Sequence[TableBatch] = ()
    with closing(batches):
        for batch in batches:
            siblings = siblings or list(map(extended, batch.siblings))
            yield extended(batch)._replace(siblings=siblings)
