"""What decoding images and audio share: the files of a field, their sizes, and their errors."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from mds.base.errors import CorruptFileError, MdsError, SchemaError, problem_of, remedy_of, reword
from mds.base.progress import Meter, Progress
from mds.base.threads import CPU_THREADS, ordered_map
from mds.core.display import printable
from mds.core.dtypes import BOOL, BYTES, INT64, TEXT, Array, Ints
from mds.core.rows import Rows, as_array, as_index, in_steps, pick
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.sources.base import ROWS_AT_ONCE, Access, Source, Table
from mds.sources.memory import Memory
from mds.sources.selection import excerpt
from mds.sources.side_by_side import SideBySide, origins_in
from mds.sources.streaming import portions

T = TypeVar("T")
R = TypeVar("R")

# A source of files has these columns: the bytes, and perhaps their mask, a name, and size fields.
CONTENT, PRESENT, NAME = Key("values", "content"), Key("mask", "content"), Key("values", "name")
# Handing work to a thread costs about as much as decoding a small picture.
_TASKS_PER_READ = 16


def files_in(source: Source, name: str) -> Source:
    """The files that a bytes field, or a struct with the member `bytes`, holds."""
    schema = source.schema
    field = _bytes_field(schema, name)
    if field.column != Column(BYTES, ()):
        raise SchemaError(
            f"field {field.name!r} is {field.column}, not one file's bytes for each example",
            "import the files with mds.read_folder, or name another field",
        )
    fields = [replace(field, name=CONTENT.field)]
    origins = {CONTENT: (source, field.values_key), PRESENT: (source, field.mask_key)}
    for each in (f"{name}.path", "path", "key"):
        if each in schema and schema[each].column == Column(TEXT, ()):
            fields.append(FieldSchema(NAME.field, "feature", TEXT, ()))
            origins[NAME] = source, schema[each].values_key
            break
    files = SideBySide(Schema(tuple(fields)), source.length, origins)
    if (
        field.name != name
        and field.mask
        and origins.get(NAME) == (source, Key("values", f"{name}.path"))
    ):
        _require_embedded(files, name)
    return files


def _require_embedded(files: Source, name: str) -> None:
    """Hugging Face may store only the path of a file. Such a row is no null."""
    for rows in in_steps(range(files.length), ROWS_AT_ONCE):
        absent = as_array(rows)[~is_present(files, rows)]
        if len(named := absent[files.take_decoded(absent, NAME) != ""]):
            error = SchemaError(
                "it has the path of a file, but not its bytes",
                "import the files with mds.read_folder and join them, or leave such rows out",
            )
            blame(error, files, name, named[0], named[0])
            raise error


def _bytes_field(schema: Schema, name: str) -> FieldSchema:
    name = f"{name}.bytes" if name not in schema and f"{name}.bytes" in schema else name
    schema.require([name])
    return schema[name]


def with_size_fields(
    files: Source, source: Source, name: str, sizes: Sequence[str]
) -> Source | None:
    """The files with the size fields that lie beside them in the source, if it has them all."""
    found = {each: source.schema.by_role[None].get(f"{name}.{each}") for each in sizes}
    usable = {
        each: field
        for each, field in found.items()
        if field and field.dtype.kind in "iu" and not (field.shape or field.depth)
    }
    if len(usable) < len(sizes):
        return None
    return _beside(files, {each: (source, field.values_key) for each, field in usable.items()})


def with_measured_sizes(
    files: Source,
    sizes: Sequence[str],
    measure: Callable[[bytes], Sequence[int]],
    progress: Progress | None,
) -> Source:
    """The files with sizes from their headers. A damaged one gets zeros, and fails when read."""

    def size_of(content: bytes) -> Sequence[int]:
        try:
            return measure(content)
        except CorruptFileError:
            return [0] * len(sizes)

    found = np.zeros((len(sizes), files.length), np.int64)
    with Meter(progress, files.length) as meter:
        for rows in meter.counting(portions(files, [CONTENT])):
            found.T[as_index(rows)] = list(map(size_of, files.take_decoded(rows, CONTENT)))
    schema = Schema(tuple(FieldSchema(each, "feature", INT64, ()) for each in sizes))
    measured = Memory(schema, files.length, dict(zip(schema.columns, found, strict=True)))
    return _beside(files, {key.field: (measured, key) for key in schema.columns})


def _beside(files: Source, columns: dict[str, tuple[Source, Key]]) -> Source:
    added = [
        FieldSchema(name, "feature", *owner.schema.column(key))
        for name, (owner, key) in columns.items()
    ]
    origins = origins_in(files) | {field.values_key: columns[field.name] for field in added}
    return SideBySide(files.schema.with_fields(added), files.length, origins)


def is_present(files: Source, rows: Rows) -> Array:
    if PRESENT not in files.schema.columns:
        return np.ones(len(rows), BOOL)
    present: Array = files.take_decoded(rows, PRESENT) != 0
    return present


def sizes_of(files: Source, rows: Rows, sizes: Sequence[str]) -> Ints:
    """`[len(sizes), N]`, with zeros for a null."""
    table = files.take(rows, keys := [Key("values", each) for each in sizes])
    found: Ints = np.array([table[key] for key in keys], np.int64).clip(0) * is_present(files, rows)
    return found


def in_place_of_files(source: Source, name: str, decoding: "Decoding") -> Source:
    """The source with the decoded field where its bytes were, and size fields that describe it."""
    encoded = _bytes_field(source.schema, name)
    origins, fields = origins_in(source), []
    for field in source.schema.fields:
        if field is encoded:
            field = replace(decoding.schema[name], role=field.role, mask=field.mask)
            origins[field.mask_key] = source, encoded.mask_key
        elif field.name in decoding.schema:
            field = replace(decoding.schema[field.name], role=field.role, mask=field.mask)
        fields.append(field)
    schema = replace(source.schema, fields=tuple(fields))
    return SideBySide(schema, source.length, origins | origins_in(decoding))


def on_threads(
    function: Callable[[T], R], items: Sequence[T], threads: int = CPU_THREADS
) -> list[R]:
    step = max(1, len(items) // _TASKS_PER_READ)
    tasks = (items[some[0] : some[-1] + 1] for some in in_steps(range(len(items)), step))
    done = ordered_map(lambda some: list(map(function, some)), tasks, threads)
    return [result for results in done for result in results]


class Decoding(Source):
    """A decoded field and its size fields.

    `numbers` has each row's number in the set that was decoded, for errors in a worker.
    """

    operation = "decode_images or decode_audio"
    expands_rows = True
    decodes_files = True

    def __init__(
        self, files: Source, name: str, column: Column, sizes: Sequence[str], numbers: Rows
    ) -> None:
        self._files, self._name, self._column, self._numbers = files, name, column, numbers
        beside = (FieldSchema(f"{name}.{each}", "feature", INT64, ()) for each in sizes)
        self.schema = Schema((FieldSchema(name, "feature", *column), *beside))
        # Even from memory, a read is slow enough to be worth making ahead.
        self.length, self.access = files.length, max(files.access, Access.DISK)

    @abstractmethod
    def _decoded(self, rows: Rows) -> object:
        """The decoded column."""

    @abstractmethod
    def _decoded_sizes(self, rows: Rows) -> Ints:
        """What the size fields hold, one in each row of the result."""

    @abstractmethod
    def _over(self, files: Source, numbers: Rows) -> Self:
        """The same decoding of other files."""

    def children(self) -> Sequence[Source]:
        return [self._files]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        decoded, *beside = self.schema.columns
        table: Table = {decoded: self._decoded(rows)} if decoded in keys else {}
        if len(table) < len(keys):
            table |= zip(beside, self._decoded_sizes(rows), strict=True)
        return {key: table[key] for key in keys}

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self._over(excerpt(self._files, rows), pick(self._numbers, rows)), range(len(rows))

    def _require_size(self, found: NamedTuple, stated: Sequence[int]) -> None:
        for size, own, given in zip(found._fields, found, stated, strict=True):
            if own != given:
                raise SchemaError(
                    f"its {size} is {own}, but '{self._name}.{size}' says {given}",
                    "remove that field with .replace(), and the sizes are read from the files",
                )

    @contextmanager
    def _blaming(self, row: int) -> Iterator[None]:
        try:
            yield
        except MdsError as error:
            blame(error, self._files, self._name, row, self._numbers[row])
            raise


def blame(error: MdsError, files: Source, field: str, row: int, number: int) -> None:
    """Make an error name the field, the row and its file."""
    place = f"field {field!r}, row {number}"
    if NAME in files.schema.columns and (name := files.take_decoded(range(row, row + 1), NAME)[0]):
        place += f" ({printable(name)})"
    leave_out = 'leave the row out, or train past it with mds.Feed(..., on_damage="mask")'
    reword(error, f"{place}: {problem_of(error)}", remedy_of(error) or leave_out)
