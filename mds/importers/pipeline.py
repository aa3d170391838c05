"""What every reader shares: its files, progress, classes, and where the result goes.

An importer is a generator of parts: small sets that, end to end, are the result. It yields at least
one, each of about `job.part_bytes`. (In `out`, each becomes a part in the spec's sense.) Its public
function is:

    @reader
    def read_kind(path, *, out=None, progress=None, **saving):
        job = Import(out, saving, progress)
        return job.run(_parts(job, job.file(path)))
"""

import math
import pickle
import tempfile
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np

from mds.base.arguments import checked
from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core import messagepack
from mds.core.display import natural_order
from mds.core.dtypes import Classes, Ints
from mds.core.field import Field
from mds.core.schema import Schema
from mds.dataset.api import open_location
from mds.dataset.sets import DataSet, LazyDataSet, MultiDataSet, in_memory, source_of
from mds.sources.base import Source
from mds.sources.copying import materialize
from mds.sources.memory import Memory, holding, no_rows, read_batch
from mds.sources.merging import Converted, merged
from mds.sources.streaming import total_bytes
from mds.storage.io.locations import Location
from mds.storage.io.searches import Files, find_files
from mds.storage.io.targets import PathLike, Target, to_location
from mds.storage.layout.limits import Limits, check_gathered
from mds.storage.save import SaveOptions, SchemaChange, optional_destination

P = ParamSpec("P")
T = TypeVar("T")
InMemory = TypeVar("InMemory", bound=MultiDataSet[Any], covariant=True)

Name: TypeAlias = str | int
Parts: TypeAlias = Generator[DataSet | Source, None, None]

PART_BYTES = 4 << 20


class ReaderFunction(Protocol[P, InMemory]):
    """How type checkers see a reader: `out` decides whether its result is lazy.

    Python's types cannot add a keyword to a signature. So in a call with `out`, the other arguments
    are checked only at run time.
    """

    @overload
    def __call__(self, *args: Any, out: PathLike, **kwargs: Any) -> LazyDataSet: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: Any, out: None, **kwargs: Any) -> InMemory: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: Any, out: PathLike | None, **kwargs: Any
    ) -> InMemory | LazyDataSet: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> InMemory: ...


def reader(function: Callable[P, InMemory | LazyDataSet]) -> ReaderFunction[P, InMemory]:
    """`checked`, for a public function that takes `out`."""
    return cast(ReaderFunction[P, InMemory], checked(function))


class Import:
    """One call of a reader.

    Attributes:
        part_bytes: The size at which to yield a part. Without `out` it is infinite: a single part
            becomes the result as it is, so no row is ever in memory twice. See `row_ranges`.
        meter: Its total is the size of the files that `file` and `find` gave, unless the importer
            sets another before it reads.
        attrs: Those of the result, besides any that all parts have.
    """

    def __init__(
        self,
        out: PathLike | None,
        saving: SaveOptions,
        progress: Progress | None,
        limits: Limits | None = None,
    ) -> None:
        self._destination, self._limits = optional_destination(out, saving), limits
        self._storage_options = saving.get("storage_options")
        self.part_bytes = PART_BYTES if self._destination else math.inf
        self.meter = Meter(progress, throttled=True)
        self.attrs: dict[str, Any] = {}
        self._classes: dict[str, Collection[Name]] = {}
        self._codes: dict[str, dict[Name, int]] = {}

    # Files

    def locate(self, path: Target) -> Location:
        (location := to_location(path, self._storage_options)).keep_listings()
        return location

    def locate_all(self, paths: Target | Iterable[Target]) -> list[Location]:
        """One path, or a list of them. `checked` makes a list of any other iterable."""
        names: list[Any] = paths if isinstance(paths, list) else [paths]
        if not names:
            raise SchemaError("the list of paths is empty", "name at least one file")
        return list(map(self.locate, names))

    def input(self, path: Target | Location) -> Location:
        """A file or a store to read. `out` must not touch it, since an import may not keep all."""
        location = path if isinstance(path, Location) else self.locate(path)
        output = None if location.is_stream() else self.output
        if output and (location.is_within(output) or output.is_within(location)):
            raise SchemaError(
                f"the output {output.name} would overwrite the input {location.name}",
                "write it elsewhere",
            )
        return location

    def file(self, path: Target | Location) -> Location:
        """An input that the importer will read from start to end, and so counts as progress."""
        location = self.input(path)
        if self.meter.progress:
            with suppress(OSError):  # Opening the file raises the error, in its turn.
                self.meter.total += _size(location)
        return location

    def find(self, paths: Target | Iterable[Target], wanted: Files) -> list[Location]:
        """As `file`, for a file, a pattern, a folder or a list of them. `out` must match none."""
        found = (find_files(each, wanted, self.output) for each in self.locate_all(paths))
        return [self.file(file) for files in found for file in files]

    @property
    def output(self) -> Location | None:
        return self._destination.location if self._destination else None

    @property
    def scratch(self) -> str | None:
        """The folder for temporary files, or None for the system's."""
        return self._destination.scratch_folder() if self._destination else None

    # Classes. Parts hold plain codes, so that a part costs no more for the classes before it.

    def set_classes(self, field: str, names: Collection[Name]) -> None:
        """Give a field these classes, in this order. `names` may grow until the last part."""
        self._classes[field] = names

    def codes_of(self, field: str, names: Collection[Name]) -> Ints:
        """The codes of these names in the field. In the result, its classes are sorted."""
        codes = self._classes[field] = self._codes.setdefault(field, {})
        for name in sorted({name for name in names if name not in codes}, key=natural_order):
            codes[name] = len(codes)
        return np.array([codes[name] for name in names], np.int64)

    def _completed(self, schema: Schema) -> Schema:
        fields = (replace(schema[f], classes=_to_classes(c)) for f, c in self._classes.items())
        attrs = messagepack.encode_attrs(schema.attrs | self.attrs)
        return replace(schema.with_fields(fields), encoded_attrs=attrs)

    def _with_sorted_classes(self, schema: Schema) -> Schema:
        return schema.with_fields(
            replace(field, classes=tuple(sorted(field.classes or (), key=natural_order)))
            for field in schema.fields
            if field.name in self._codes
        )

    # The result

    def run(
        self,
        parts: Parts,
        *,
        completed: SchemaChange | None = None,
        recoded: SchemaChange | None = None,
        copies: bool = False,
    ) -> MultiDataSet[Any] | LazyDataSet:
        """The merge of the parts: streamed to `out` and opened, or else in memory.

        Args:
            completed: For an importer that keeps its own record of classes and attrs: adds those
                to the schema, once the last part has been read.
            recoded: Then puts the classes in their final order, which changes the codes.
            copies: Whether the parts share memory with something that the result must not.
        """
        completed = completed or self._completed
        with self.meter, closing(parts):
            sources = self._sources(parts)
            # Reading the first part tells whether there are classes to sort.
            sources = chain([next(sources, no_rows(Schema()))], sources)
            recoded = recoded or (self._with_sorted_classes if self._codes else None)
            if self._destination is None:
                return _with_schema(self._gathered(sources, copies), completed, recoded)
            self._destination.save_parts(sources, completed, recoded)
        with concerning(f"{self._destination.location.name} is written, but does not open"):
            return open_location(self._destination.location, self._limits)

    def _sources(self, parts: Parts) -> Iterator[Source]:
        for part in parts:
            yield source_of(part) if isinstance(part, DataSet) else part
        # Report the end before the commit, so that `progress` can still cancel.
        self.meter.finish()

    def _gathered(self, sources: Iterable[Source], copies: bool) -> Memory:
        kept, size = [], 0
        for source in sources:
            check_gathered(self._limits or Limits(), size := size + total_bytes(source))
            kept.append(source)
        whole = merged(kept)
        return whole if isinstance(whole, Memory) and not copies else materialize(whole)


def _size(location: Location) -> int:
    """A pipe has no size, and counts as one byte."""
    if location.is_stream():
        return 1
    with closing(location.file()) as file:
        return file.size()


def _to_classes(names: Collection[Name]) -> Classes | None:
    return Field(np.empty(0, np.int64), classes=list(names)).classes


def _with_schema(
    whole: Memory, completed: SchemaChange, recoded: SchemaChange | None
) -> MultiDataSet[Any]:
    whole = holding(completed(whole.schema), whole.length, whole.arrays)
    if recoded and (schema := recoded(whole.schema)) != whole.schema:
        whole = read_batch(Converted(whole, schema), range(whole.length), pad=False)
    return in_memory(whole)


class Spool(Generic[T]):
    """Items that wait in a temporary file, until what they depend on has been read."""

    def __init__(self, job: Import) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * PART_BYTES, dir=job.scratch)  # noqa: SIM115
        self._count = 0

    def add(self, item: T) -> None:
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
