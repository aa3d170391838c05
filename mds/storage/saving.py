"""Writing a source to a target, in the format that the target asks for."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mds.core.errors import SchemaError
from mds.core.joined import Joined
from mds.core.progress import Meter, Progress
from mds.core.source import Source, total_bytes
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.merging import add_merged
from mds.storage.binary.records import Header
from mds.storage.codecs import Compression, to_codec
from mds.storage.limits import check_writable
from mds.storage.places import Place
from mds.storage.sinks import Sink, StreamSink
from mds.storage.targets import StorageOptions, Target, is_file_object, to_place
from mds.storage.zarr.publishing import publish
from mds.storage.zarr.writer import write_arrays

Format: TypeAlias = Literal["mds", "zarr"] | None

_OTHER_FORMATS = (".nd4j", ".npy", ".npz", ".h5", ".hdf5")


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
        to_codec(self.compression)
        if self.format not in (None, "mds", "zarr"):
            raise SchemaError(f"format must be 'mds' or 'zarr', found {self.format!r}")
        if isinstance(self.target, io.TextIOBase):
            raise TypeError("the target is open as text; open it with mode 'wb'")
        name = self.place.base_name.lower() if self.place and not self.format else ""
        if name.endswith(_OTHER_FORMATS):
            raise SchemaError(
                f"{self.target} is named as another format, but would be an .mds file; "
                "end the name in .mds or .zarr (`mds convert` and write_nd4j write ND4J's format)"
            )
        if self.place is None and self.format == "zarr":
            raise SchemaError(
                "a Zarr store is a folder, so it needs a path or a URL, not a file object"
            )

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
        elif self.format == "zarr" or (
            not self.format and place.base_name.lower().endswith(".zarr")
        ):
            publish(
                place,
                lambda folder: write_arrays(source, folder, self.compression, self.sync, meter),
                self.sync,
            )
        else:
            with place.replacing(self.sync) as sink:
                write_file(sink)
        meter.finish()
