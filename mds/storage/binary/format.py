"""Opening, salvaging and saving an `.mds` file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain

from mds.base.errors import concerning
from mds.base.progress import Meter
from mds.core.merge.schema import resolve
from mds.core.schema import Schema
from mds.sources.base import Access, Source
from mds.storage.binary.encoder import begin_file
from mds.storage.binary.files import BinaryFile, MultiFile
from mds.storage.binary.merging import add_merged
from mds.storage.binary.salvage import salvage
from mds.storage.io.locations import Location
from mds.storage.io.sinks import Sink
from mds.storage.layout.codecs import Encoding, to_encoding
from mds.storage.layout.limits import check_writable
from mds.storage.read.context import ReadContext
from mds.storage.read.format import Salvage, SavedFormat, WriteOptions


class BinaryFormat(SavedFormat):
    name, suffix = "mds", ".mds"

    def open(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        with suppress(FileNotFoundError, IsADirectoryError):
            return [BinaryFile(location.file(), location, context)]
        return None

    def check_opened(self, sources: Sequence[Source]) -> None:
        by_schema: dict[tuple[int, int], list[BinaryFile]] = {}
        for each in sources:
            if isinstance(each, BinaryFile) and each.access != Access.NETWORK:
                by_schema.setdefault(each.trailer.schema_identity, []).append(each)
        for files in by_schema.values():
            files[0].check_index()
            if len(files) > 1:
                # Building one index checks all the files at once.
                MultiFile(files, files[0].schema)

    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        with suppress(FileNotFoundError, IsADirectoryError), concerning(location.name):
            return salvage(location.file(), context)
        return None

    @contextmanager
    def staged(self, source: Source, location: Location, options: WriteOptions) -> Iterator[None]:
        with location.replacing(options.sync) as sink:
            encoder = begin_file(
                sink, to_encoding(options.compression, options.block_bytes), source.schema
            )
            if options.keeps_parts:
                add_merged(encoder, [source], source.schema, options.meter)
            else:
                encoder.add_source(source, options.meter)
            encoder.finish(source.schema)
            yield

    def write_parts(
        self,
        parts: Iterable[Source],
        sink: Sink,
        encoding: Encoding,
        completed: Callable[[Schema], Schema],
    ) -> None:
        """Write each source as a part as it arrives. They have equal attrs, and no classes yet.

        `completed` adds to the merged schema what is known only at the end.
        """
        first = next(parts := iter(parts))
        encoder = begin_file(sink, encoding, schema := first.schema)
        name = first.name or "the first rows"
        for part in chain([first], parts):
            schema = resolve({schema: name, part.schema: part.name or "later rows"})
            check_writable(schema)
            encoder.add_source(part, Meter())
        encoder.finish(completed(replace(schema, encoded_attrs=first.schema.encoded_attrs)))
