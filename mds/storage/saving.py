"""Writing a source to a target, in the format that the target asks for."""

import io
import os
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from mds.core.errors import SchemaError
from mds.core.joined import Joined
from mds.core.progress import Meter, Progress
from mds.core.source import Source, check_unaltered, total_bytes
from mds.storage import atomic
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.merging import add_merged
from mds.storage.binary.records import Header
from mds.storage.codecs import Compression, to_codec
from mds.storage.limits import check_writable
from mds.storage.places import LocalPlace, Place
from mds.storage.sinks import Sink, StreamSink
from mds.storage.targets import PathLike, StorageOptions, Target, is_file_object, to_place
from mds.storage.zarr.publishing import publish
from mds.storage.zarr.writer import write_arrays

Format: TypeAlias = Literal["mds", "zarr"] | None

_OTHER_FORMATS = (
    *(".nd4j", ".npy", ".npz", ".h5", ".hdf5", ".hdf", ".nc", ".mat", ".ark", ".safetensors"),
    *(
        ".parquet",
        ".pq",
        ".arrow",
        ".feather",
        ".orc",
        ".avro",
        ".lance",
        ".tfrecord",
        ".tfrecords",
    ),
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".html"),
    *(".pkl", ".pickle", ".pt", ".pth", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst"),
)


def require_file_name(path: Any, *, any_suffix: bool = False) -> None:
    """Refuse a name that would mislead about an `.mds` file."""
    name = os.fsdecode(path)
    if name.endswith(("/", os.sep, "/.")):
        raise atomic.not_a_file(name)
    if name.lower().endswith(_OTHER_FORMATS) and not any_suffix:
        raise SchemaError(
            f"{name} is named as another format, but would be an .mds file; "
            "end the name in .mds or .zarr (`mds convert` and write_nd4j write ND4J's format)"
        )


def appendable_path(path: PathLike, keeps_content: bool) -> str:
    place = to_place(path)
    if not isinstance(place, LocalPlace) or place.is_stream() or _is_named_as_zarr(place):
        raise SchemaError(
            f"{place.name}: a Writer needs a local .mds file; write one, then convert it "
            "with mds.open(path).save(target)"
        )
    if not (keeps_content and os.path.isfile(place.name)):
        require_file_name(path)
    return place.name


def _is_named_as_zarr(place: Place) -> bool:
    return place.base_name.lower().endswith(".zarr")


def require_sources(sources: Sized, output: Place | None) -> None:
    """A list is most often empty because a pattern had a mistake in it."""
    if not sources and output is not None and output.holds_data():
        raise SchemaError(
            f"sources is empty, so {output.name} is not replaced; check the pattern that made "
            "the list, or remove the output first"
        )


@dataclass(frozen=True)
class Destination:
    """A target with the options of `save`, checked before any work is done."""

    target: Target
    format: Format = None
    compression: Compression = None
    sync: bool = True
    storage_options: StorageOptions = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if isinstance(self.target, io.TextIOBase):
            raise TypeError("the target is open as text; open it with mode 'wb'")
        if is_file_object(self.target):
            if self.format == "zarr":
                raise SchemaError(
                    "a Zarr store is a folder, so it needs a path or a URL, not a file object"
                )
        elif not self._is_zarr:
            require_file_name(self.target, any_suffix=self.format == "mds")

    @property
    def _is_zarr(self) -> bool:
        place = self.place
        return self.format == "zarr" or bool(not self.format and place and _is_named_as_zarr(place))

    @property
    def place(self) -> Place | None:
        """None for a file object."""
        return None if is_file_object(self.target) else to_place(self.target, self.storage_options)

    def save(self, source: Source) -> None:
        """Write one part, so that the bytes depend on the content alone."""
        self._write(source, lambda encoder, meter: encoder.add_source(source, meter))

    def save_merged(self, joined: Joined) -> None:
        """Keep the inputs' parts, and copy their blocks."""
        self._write(
            joined, lambda encoder, meter: add_merged(encoder, joined.sources, joined.schema, meter)
        )

    def _write(self, source: Source, add_parts: Callable[[Encoder, Meter], None]) -> None:
        check_writable(source.schema)
        check_unaltered(source)
        meter = Meter(self.progress, total_bytes(source) if self.progress else 0)

        def write_file(sink: Sink) -> None:
            sink.write(Header.new().encode())
            encoder = Encoder(sink, to_codec(self.compression))
            add_parts(encoder, meter)
            encoder.finish(source.schema)

        place = self.place
        if place is None:
            write_file(StreamSink(self.target))  # type: ignore[arg-type]
            getattr(self.target, "flush", lambda: None)()
        elif self._is_zarr:
            publish(
                place,
                lambda folder: write_arrays(source, folder, self.compression, self.sync, meter),
                self.sync,
            )
        else:
            with place.replacing(self.sync) as sink:
                write_file(sink)
        meter.finish()
