"""An `.mds` file as a source."""

from __future__ import annotations

from dataclasses import dataclass

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, FormatError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter
from mds.sources.base import Access
from mds.storage.binary.blocks import FileBlockReader
from mds.storage.binary.file_index import checked_index
from mds.storage.binary.manifest import Manifest, ManifestReader
from mds.storage.binary.multi_file import Combinable
from mds.storage.binary.records import HEADER_SIZE, Header, Trailer
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile, changed
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import damaged
from mds.storage.layout.index import check_attained
from mds.storage.layout.schema_json import version_of
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Opener


class BinaryFile(Combinable):
    format = "mds"

    def __init__(
        self,
        file: ByteFile,
        location: Location,
        context: ReadContext,
        commit: Trailer | None = None,
    ) -> None:
        """Open the newest commit, or the given one, whatever has been appended since."""
        self.trailer: Trailer
        self.file, self._location, self.context = file, location, context
        self.name, self.access = file.name, file.access
        self._manifest_reader = ManifestReader(file, context.limits)
        with concerning(self.name):
            header, self.trailer = self._manifest_reader.newest()
        if commit is not None:
            self.trailer = commit
        file.seal(self.trailer.end, self.trailer.encode())
        if commit is not None:
            file.check_unchanged()
        with concerning(self.name):
            self.schema = self._manifest_reader.schema(self.trailer)
        self.version, self.length = max(header.version, version_of(self.schema)), self.trailer.rows
        self.digest = self.trailer.hex_digest
        # A remote manifest waits for the first read, to keep opening cheap.
        if self.access != Access.NETWORK and self.manifest.codecs - {Codec.RAW}:
            self.access = Access.DISK

    @cached
    def manifest(self) -> Manifest:
        # The first caller takes the reader that has the file's end in memory. Threads cannot
        # share it, so any other makes its own.
        reader = vars(self).pop("_manifest_reader", None)
        try:
            with concerning(self.name):
                reader = reader or ManifestReader(self.file, self.context.limits)
                return Manifest(self.schema, reader.commits(self.trailer))
        except CorruptFileError:
            self.file.check_unchanged()
            raise

    def open_blocks(self) -> FileBlockReader:
        file_index = checked_index([self.manifest], self.schema, self.context.limits)
        check_attained(file_index.index)
        return FileBlockReader(self.file, file_index, self.context)

    @property
    def block_reader(self) -> FileBlockReader:
        assert isinstance(self.arrays.block_reader, FileBlockReader)
        return self.arrays.block_reader

    def opener(self) -> Opener:
        if self._location.is_stream():
            raise TypeError(
                f"a set that reads the stream {self.name} cannot be pickled; open a path"
            )
        return FileOpener(self._location, self.context, self.trailer)

    def stored_bytes(self) -> int:
        return self.trailer.end

    def verify(self, meter: Meter) -> None:
        super().verify(meter)
        with concerning(self.name):
            self._verify_unused_bytes()

    def _verify_unused_bytes(self) -> None:
        """Check the slots, older schemas and padding, whose damage reveals a bad disk."""
        # Twice, in case the first read met an appender in the middle of writing a slot.
        if not any(all(Header.decode(self.file.read(0, HEADER_SIZE)).slots) for _ in range(2)):
            raise damaged(
                "one of the two commit slots fails its checksum, though the data is whole"
            )
        reader = ManifestReader(self.file, self.context.limits)
        for trailer in reader.chain(self.trailer):
            if trailer.has_own_schema:
                reader.schema_bytes(trailer)
        gaps = [(a, b - a) for a, b in self.block_reader.file_index.padding.T.tolist() if b > a]
        for (start, _), padding in zip(gaps, self.file.read_many(gaps), strict=True):
            if padding.any():
                raise damaged(
                    f"the padding at byte {start:,} is not zero, though the data is whole"
                )

    def close(self) -> None:
        super().close()
        self.file.close()


@picklable
@dataclass(frozen=True)
class FileOpener(Opener):
    location: Location
    context: ReadContext
    commit: Trailer

    def identity(self) -> str:
        return self.commit.hex_digest

    def open(self) -> BinaryFile:
        try:
            file = self.location.file()
            file.seal(self.commit.end, self.commit.encode())
            return BinaryFile(file, self.location, self.context, self.commit)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FormatError):
            raise changed(self.location.name) from None
