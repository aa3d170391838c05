"""Opening, salvaging and saving an `.mds` file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mds.core.errors import concerning
from mds.core.sources.base import Source
from mds.storage.binary.encoder import begin_file
from mds.storage.binary.merging import add_merged
from mds.storage.binary.reader import BinaryFile
from mds.storage.binary.salvage import salvage
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import to_codec
from mds.storage.read.format import Salvage, SavedFormat, WriteOptions
from mds.storage.read.session import Session


class BinaryFormat(SavedFormat):
    name, suffix = "mds", ".mds"

    def open(self, location: Location, session: Session) -> list[BinaryFile] | None:
        with suppress(FileNotFoundError, IsADirectoryError):
            location = location.pinned()
            return [BinaryFile(location.file(), location, session)]
        return None

    def salvage(self, location: Location, session: Session) -> Salvage | None:
        with suppress(FileNotFoundError, IsADirectoryError), concerning(location.name):
            return salvage(location.file(), session)
        return None

    @contextmanager
    def staged(self, source: Source, location: Location, options: WriteOptions) -> Iterator[None]:
        with location.replacing(options.sync) as sink:
            encoder = begin_file(sink, to_codec(options.compression))
            if options.keeps_parts:
                add_merged(encoder, [source], source.schema, options.meter)
            else:
                encoder.add_source(source, options.meter)
            encoder.finish(source.schema)
            yield
