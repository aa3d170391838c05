"""From examples that are groups of files to the parts of a set.

The files are gone through twice. The first pass finds the fields and their types, for which it
reads only JSON and npy files. The second reads all, and so no image or audio has to wait on disk.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mds.base.errors import (
    CorruptFileError,
    FormatError,
    SchemaError,
    problem_of,
    reword,
    warn,
)
from mds.base.progress import Meter
from mds.core.convert.choices import Choices
from mds.core.convert.flat import Columns
from mds.core.convert.values import ValueType
from mds.core.display import counted, printable
from mds.core.strings import checked_text
from mds.importers.media import kinds
from mds.importers.media.kinds import Kind
from mds.importers.media.trees import Content, Member, Tree, Unreadable
from mds.importers.pipeline import Parts
from mds.tables.batches import BATCH_BYTES, TableBatch, blaming
from mds.tables.fields import Converter

_ROWS_AT_ONCE = 4096
_LISTED = 20


class Example(NamedTuple):
    name: str
    """Its path or its key."""
    files: Sequence[tuple[str, Member]]
    """Each with its suffix, in lower case."""
    label: int | None = None


class Failures:
    """The files that cannot be read. Reading goes on past them, so that one error lists all."""

    def __init__(self, are_skipped: bool) -> None:
        self._are_skipped, self._count, self._listed = are_skipped, 0, list[str]()
        self.prefix = ""
        """What to say before each path, such as the name of its tar."""

    @property
    def are_fatal(self) -> bool:
        return bool(self._count) and not self._are_skipped

    def add(self, path: str, problem: str) -> None:
        self._count += 1
        if self._count <= _LISTED:
            self._listed.append(printable(f"{self.prefix}{path}: {problem}"))

    def report(self, where: str) -> None:
        more = [f"and {self._count - _LISTED:,} more"] if self._count > _LISTED else []
        listed = (
            f"{counted(self._count, 'file')} that cannot be read ({'; '.join(self._listed + more)})"
        )
        if self.are_fatal:
            raise CorruptFileError(
                f"{where} has {listed}",
                "mend or remove them, or leave their examples out with skip_broken=True",
            )
        if self._count:
            warn(f"{where}: left out the examples of {listed}")


class Fields:
    """The first pass: which field each suffix gives, and the types of all.

    `name_field` is the field of the examples' names.
    """

    def __init__(self, name_field: str, metadata: Sequence[str], has_labels: bool = False) -> None:
        self._name_field, self._has_labels = name_field, has_labels
        self._labels, self._ragged = list[str](), list[str]()  # `finish` fills these.
        self.choices = Choices(self._labels, (), self._ragged, metadata)
        self._type = ValueType((), self.choices)
        self._groups: set[frozenset[str]] = set()
        self._waiting: list[tuple[str, dict[str, Any]]] = []
        self._waiting_bytes = 0
        self._arrays: dict[tuple[Any, ...], tuple[str, dict[str, Any]]] = {}
        self._names: dict[str, str] = {}
        self._order: dict[str, int] = {}

    def note_examples(self, examples: Iterable[Example]) -> None:
        self._groups |= {frozenset(suffix for suffix, _ in each.files) for each in examples}

    def note_file(self, path: str, kind: Kind, content: Content) -> None:
        """For each file whose kind has its own type. The second pass reports one that is broken."""
        try:
            row = _columns(kind, kind.value, content)
        except ValueError:
            return
        if kind is Kind.NPY:  # Whether the field is ragged is known only at the end.
            array = row[kind.value]
            sample = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            self._arrays.setdefault((array.dtype, array.shape), (path, {kind.value: sample}))
            return
        self._waiting.append((path, row))
        self._waiting_bytes += len(content)
        if len(self._waiting) == _ROWS_AT_ONCE or self._waiting_bytes > BATCH_BYTES // 4:
            self._observe_waiting()

    def _observe_waiting(self) -> None:
        paths, rows = [path for path, _ in self._waiting], [row for _, row in self._waiting]
        self._waiting, self._waiting_bytes = [], 0
        observe = partial(self._type.observing, rows)
        self._type = blaming(observe, len(rows), lambda row: printable(paths[row]), "the files")

    def finish(self) -> None:
        self._names = _field_names(self._groups, self._name_field)
        if len({shape[:1] for _, shape in self._arrays}) > 1:
            self._ragged.append(Kind.NPY.value)
        found = {name: kinds.kind_of(suffix) for suffix, name in self._names.items()}
        found |= {Kind.LABEL.value: Kind.LABEL} if self._has_labels else {}
        self._labels += [name for name, kind in found.items() if kind is Kind.LABEL]
        sample: dict[str, Any] = {}
        for name, kind in sorted(found.items(), key=_position):
            sample |= {} if kind.is_media else {self._name_field: ""}
            sample |= kinds.sample_columns(kind, name)
        sample[self._name_field] = ""
        self._order = {name: position for position, name in enumerate(sample)}
        self._waiting += [*self._arrays.values(), ("the files", sample)]
        self._observe_waiting()

    def row(
        self, example: Example, contents: list[Content], failures: Failures
    ) -> dict[str, Any] | None:
        row: dict[str, Any] = {self._name_field: example.name}
        if example.label is not None:
            row[Kind.LABEL.value] = example.label
        is_whole = True
        for (suffix, member), content in zip(example.files, contents, strict=True):
            try:
                if (name := self._names[suffix]) in row:
                    raise FormatError(f"its example has another file for {name!r}")
                _require_utf8(member.path)
                row |= _columns(kinds.kind_of(suffix), name, content)
            except ValueError as error:
                failures.add(member.path, problem_of(error))
                is_whole = False
        return row if is_whole else None

    def batch(self, rows: list[dict[str, Any]]) -> TableBatch:
        def read(chosen: range) -> Columns:
            self._type.add(found := Columns([], {}), rows[chosen.start : chosen.stop])
            found.flat.sort(key=lambda column: self._order[column.path[0]])
            return found

        return TableBatch(
            len(rows), read, lambda at: printable(rows[at][self._name_field]), "the files"
        )


def _position(field: tuple[str, Kind]) -> tuple[int, bool, str]:
    """Fields stand in the order of their kinds, and `image` before a further one."""
    name, kind = field
    return list(Kind).index(kind), name != kind.value, name


def _require_utf8(path: str) -> None:
    try:
        checked_text(path)
    except SchemaError:
        raise FormatError("its name is not UTF-8") from None


def _columns(kind: Kind, name: str, content: Content) -> dict[str, Any]:
    if isinstance(content, Unreadable):
        raise FormatError(content.problem)
    return kinds.columns(kind, name, content)


def _field_names(groups: set[frozenset[str]], reserved: str) -> dict[str, str]:
    """The field for each suffix. Where a short name would stand for two things, it is the suffix.

    So `jpg` and `png` are both `image`, unless some example has one of each.
    """

    def short(suffix: str) -> str:
        kind = kinds.kind_of(suffix)
        return suffix if kind is Kind.OTHER else suffix.rpartition(".")[0] or kind.value

    def are_rivals(one: str, other: str) -> bool:
        is_same_kind = kinds.kind_of(one) is kinds.kind_of(other)
        return not is_same_kind or any({one, other} <= group for group in groups)

    by_name: dict[str, list[str]] = {}
    for suffix in set().union(*groups):
        by_name.setdefault(short(suffix), []).append(suffix)
    names = {}
    for name, suffixes in by_name.items():
        for suffix in suffixes:
            has_rival = any(are_rivals(suffix, other) for other in suffixes if other != suffix)
            names[suffix] = suffix if has_rival or name == reserved else name
    return {suffix: f"{name}_file" if name == reserved else name for suffix, name in names.items()}


def rows_of(
    tree: Tree, examples: Sequence[Example], fields: Fields, failures: Failures, meter: Meter
) -> Iterator[tuple[dict[str, Any], int]]:
    """The second pass: each row that can be read, and its bytes. The meter counts examples."""
    with closing(tree.read([member for each in examples for _, member in each.files])) as found:
        for example in examples:
            contents = [next(found) for _ in example.files]
            if (row := fields.row(example, contents, failures)) and not failures.are_fatal:
                yield row, sum(map(len, contents))
            meter.advance(1)


def parts_of(rows: Iterable[tuple[dict[str, Any], int]], fields: Fields) -> Parts:
    converter = Converter(fields.choices)
    waiting, size, is_first = list[dict[str, Any]](), 0, True
    for row, row_bytes in rows:
        waiting.append(row)
        if (size := size + row_bytes) >= BATCH_BYTES or len(waiting) == _ROWS_AT_ONCE:
            yield converter.convert(fields.batch(waiting))
            waiting, size, is_first = [], 0, False
    if waiting or is_first:
        yield converter.convert(fields.batch(waiting))


def advising_metadata(parts: Parts) -> Parts:
    """A JSON or npy file that no field can hold can still be kept."""
    try:
        yield from parts
    except SchemaError as error:
        for name in (Kind.JSON.value, Kind.NPY.value):
            if f"column '{name}" in problem_of(error):
                reword(error, remedy=f"to keep these files as they are, pass metadata={name!r}")
        raise
