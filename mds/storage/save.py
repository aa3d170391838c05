"""Writing a source to a target, in the format that the target asks for."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeAlias

from mds.base.errors import SchemaError
from mds.base.progress import Meter, Progress
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.memory import check_unaltered
from mds.sources.merging import NO_SOURCES, Concat
from mds.sources.streaming import total_bytes
from mds.storage.formats import DEFAULT, FORMATS, SAVED, SUFFIXES, FormatName, format_by_suffix
from mds.storage.io import checkpoints
from mds.storage.io.file_objects import FileObject
from mds.storage.io.locations import Location
from mds.storage.io.sinks import StreamSink
from mds.storage.io.targets import (
    PathLike,
    StorageOptions,
    Target,
    require_file_name,
    to_location,
)
from mds.storage.layout.codecs import Encoding, FileOptions, to_encoding
from mds.storage.layout.limits import check_writable
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred
from mds.storage.read.format import WriteOptions
from mds.storage.read.stored import Stored

SchemaChange: TypeAlias = Callable[[Schema], Schema]

VIEW_SUFFIX = ".view"
_OTHER_FORMATS = (
    *(".nd4j", ".npy", ".npz", ".h5", ".hdf5", ".hdf", ".nc", ".mat", ".ark", ".safetensors"),
    *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".lance", ".tfrecord"),
    *(".tfrecords", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".html"),
    *(".pkl", ".pickle", ".pt", ".pth", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst"),
    *(".gzip", ".joblib", ".sqlite", ".db"),
)


class SaveOptions(FileOptions, total=False):
    """The keywords of every call that writes one set, in any format and to any place."""

    format: FormatName
    storage_options: StorageOptions


def file_settings(saving: FileOptions) -> tuple[Encoding, bool]:
    """How blocks are encoded, and whether to sync."""
    encoding = to_encoding(saving.get("compression"), saving.get("block_bytes"))
    return encoding, saving.get("sync", True)


class Destination:
    """A target with the options of `save`, checked before any work is done."""

    def __init__(
        self,
        target: Target,
        saving: SaveOptions,
        progress: Progress | None = None,
        is_view: bool = False,
    ) -> None:
        self.location = to_location(target, saving.get("storage_options"))
        format = saving.get("format")
        self.format = SAVED[format] if format else format_by_suffix(self.location)
        self._compression, self._block_bytes = saving.get("compression"), saving.get("block_bytes")
        self._encoding, self._sync = file_settings(saving)
        self._progress = progress
        if self._block_bytes and self.format is not DEFAULT:
            raise SchemaError(
                f"{self.location.name}: only .mds files have a block size", "leave out block_bytes="
            )
        self.location.require_writable()
        _require_outside_sets(self.location)
        if self.format.marker is None:
            require_file_name(target)
            for each in FORMATS:
                each.check_new_file(self.location)
            if not format:
                _require_own_suffix(self.location, is_view)

    @contextmanager
    def staged(self, source: Source, *, keeps_parts: bool = False) -> Iterator[None]:
        """Write the source on entry, and let it appear only if the block ends well.

        With `keeps_parts`, the inputs of a merge are copied as they are stored. Without it, the
        file's bytes depend on the content alone.
        """
        check_storable(source, self.location)
        meter = Meter(self._progress, total_bytes(source) if self._progress else 0)
        options = WriteOptions(self._compression, self._block_bytes, self._sync, meter, keeps_parts)
        with self.format.staged(source, self.location, options):
            meter.finish()
            yield
        checkpoints.clear(self.location)

    def save(self, source: Source, *, keeps_parts: bool = False) -> None:
        with self.staged(source, keeps_parts=keeps_parts):
            pass

    def save_parts(
        self, parts: Iterable[Source], completed: SchemaChange, recoded: SchemaChange | None
    ) -> None:
        """Save the merge of one or more sources, reading each only once, in bounded memory.

        Args:
            completed: Adds to the merged schema what is known only at the end.
            recoded: Then gives the classes another order, which takes a second pass.
        """
        if self.format is DEFAULT and recoded is None:
            with self.location.replacing(self._sync) as sink:
                DEFAULT.write_parts(parts, sink, self._encoding, completed)
            checkpoints.clear(self.location)
            return
        with tempfile.TemporaryFile(dir=self.scratch_folder()) as file:
            encoding = self._encoding if self.format is DEFAULT else Encoding()
            DEFAULT.write_parts(parts, StreamSink(file), encoding, completed)
            file.seek(0)
            (source,) = DEFAULT.open(FileObject(file), ReadContext()) or []
            schema = recoded(source.schema) if recoded else source.schema
            self.save(Concat([source], schema), keeps_parts=True)

    def staged_view(self, source: Source, version: str | None) -> AbstractContextManager[None]:
        """As `staged`, for a file that only names the rows."""
        if self.format is not DEFAULT or self.location.is_stream():
            raise SchemaError(f"{self.location.name}: a view is one file", "end its name in .view")
        check_apart(source, self.location)
        return DEFAULT.staged_view(source, version, self.location, self._sync)

    def scratch_folder(self) -> str | None:
        """For temporary files: the target's folder, as the system's may be small or in memory."""
        path = None if self.location.is_stream() else self.location.local_path
        return path and str(next(folder for folder in Path(path).parents if folder.is_dir()))


def optional_destination(out: PathLike | None, saving: SaveOptions) -> Destination | None:
    """For a call that returns its result opened, or without `out` in memory."""
    if out is None:
        refuse_file_options(saving)
        return None
    destination = Destination(out, saving)
    if destination.location.is_stream():
        raise SchemaError(f"out: {destination.location.name} cannot be read back", "name a file")
    return destination


def refuse_file_options(saving: SaveOptions) -> None:
    if any(map(saving.get, ("format", "compression", "block_bytes"))):
        raise SchemaError("format, compression and block_bytes describe a file", "pass out= too")


def check_storable(source: Source, output: Location, inside: str | None = None) -> None:
    check_replaceable(source, output, inside)
    check_writable(source.schema)
    check_unaltered(source)


def check_replaceable(source: Source, output: Location, inside: str | None = None) -> None:
    # A list is most often empty because a pattern had a mistake in it.
    if source.schema is NO_SOURCES and output.holds_data():
        raise SchemaError(
            f"the list of sources is empty, so {output.name} is not replaced",
            "check the pattern that made the list, or remove the output first",
        )
    check_apart(source, output, inside)


def check_apart(source: Source, output: Location, inside: str | None = None) -> None:
    """As `Search.refuse_as_source`, for each search that found a part of the source."""
    contexts = {leaf.context for leaf in source.leaves() if isinstance(leaf, Stored | Deferred)}
    for context in contexts:
        for search in context.searches:
            search.refuse_as_source(output, inside)


def _require_outside_sets(location: Location) -> None:
    if not location.is_stream() and location.base_name.lower().endswith(SUFFIXES):
        for each in FORMATS:
            each.check_new_entry(location)


def _require_own_suffix(location: Location, is_view: bool = False) -> None:
    if location.base_name.lower().endswith(VIEW_SUFFIX) and not is_view:
        raise SchemaError(
            f"{location.name} is named as a view, but would hold a copy of the rows",
            "end the name in .mds or .zarr, or use save_view",
        )
    if location.base_name.lower().endswith(_OTHER_FORMATS):
        raise SchemaError(
            f"{location.name} is named as another format, but would be an .mds file",
            "end the name in .mds or .zarr; for other formats, see mds.write_parquet",
        )


def appendable_path(path: PathLike, keeps_content: bool) -> str:
    location = to_location(path)
    if not location.local_path or location.is_stream() or format_by_suffix(location) is not DEFAULT:
        raise SchemaError(
            f"{location.name}: a Writer needs a local .mds file",
            "write one, then convert it with mds.open(path).save(target)",
        )
    require_file_name(path)
    _require_outside_sets(location)
    if not (keeps_content and os.path.isfile(location.local_path)):
        _require_own_suffix(location)
    return location.local_path
