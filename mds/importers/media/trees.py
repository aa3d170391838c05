"""The files in a folder, a zip or a tar, read where they are."""

import io
import posixpath
import stat
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TypeAlias

from mds.base import magic
from mds.base.errors import CorruptFileError, FormatError, MdsError
from mds.base.progress import Meter
from mds.base.threads import NETWORK_THREADS, ordered_map
from mds.core.display import format_bytes
from mds.importers.pipeline import PART_BYTES, Import
from mds.importers.streams import FETCH_AGAIN, as_stream, metered, unpacked
from mds.sources.base import Access
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile

# One file is read whole, and a small archive may claim any size for it.
MOST_FILE_BYTES = 4 << 30
# A zip is read in any order. Fetching this much in vain costs less than one more request.
_REMOTE_ZIP_BYTES = 512 << 10
_ENCRYPTED, _UTF8_NAMES = 0x1, 0x800  # Flags of a zip's member.


class Unreadable(NamedTuple):
    problem: str


Content: TypeAlias = bytes | Unreadable
Contents: TypeAlias = Generator[Content, None, None]


class Member(NamedTuple):
    path: str
    """Relative, with `/`. That of a folder ends in `/`."""
    place: Any = None
    """Where its tree finds its bytes."""
    link: str | None = None
    """The path that it leads to, if it is a symbolic link in an archive."""


class Tree(Protocol):
    def members(self) -> Iterator[Member]:
        """Those that are not hidden, in any order."""

    def read(self, members: Sequence[Member]) -> Contents:
        """In this order."""


@contextmanager
def open_tree(location: Location, job: Import) -> Iterator[Tree]:
    if location.is_folder():
        yield Folder(location, job.output)
        return
    with closing(location.file()) as file:
        if magic.identify(file.read(0, magic.HEAD_BYTES)) is magic.ZIP:
            yield Zip(file, location)
        else:
            yield Tar(file, location, job)


def _is_hidden(path: str) -> bool:
    return any(name.startswith(".") or name == "__MACOSX" for name in path.split("/"))


def _relative(name: str, is_folder: bool = False) -> str:
    """An archive's name for a member, without `./`, `../` or `/` at its start."""
    return posixpath.normpath(f"/{name}").lstrip("/") + "/" * is_folder


def _target(link: str, written: str) -> str:
    return _relative(posixpath.join(posixpath.dirname(link), written))


def _too_large(size: int) -> Unreadable:
    return Unreadable(
        f"it has {format_bytes(size)}, past the limit of {format_bytes(MOST_FILE_BYTES)}"
    )


class Folder:
    def __init__(self, root: Location, output: Location | None) -> None:
        self._root, self._output = root, output

    def members(self) -> Iterator[Member]:
        return self._walk(self._root, "", [self._root.resolved()])

    def _walk(self, folder: Location, prefix: str, above: list[str]) -> Iterator[Member]:
        """`above` has the real names of the folders on the way here, since a link may lead back."""
        for name in (name for name in folder.entries() if not _is_hidden(name)):
            if not (child := folder.child(name)).is_folder():
                yield Member(prefix + name)
                continue
            real = child.resolved()
            leads_back = any(f"{each}/".startswith(f"{real.rstrip('/')}/") for each in above)
            if not (leads_back or (self._output and child.is_within(self._output))):
                yield Member(f"{prefix}{name}/")
                yield from self._walk(child, f"{prefix}{name}/", [*above, real])

    def read(self, members: Sequence[Member]) -> Contents:
        threads = 0 if self._root.local_path else NETWORK_THREADS
        return ordered_map(self._content, members, threads)

    def _content(self, member: Member) -> Content:
        location = self._root.child(member.path)
        try:
            if location.is_stream():
                return Unreadable("it is a pipe or a device")
            with closing(location.file()) as file:
                size = file.size()
                return _too_large(size) if size > MOST_FILE_BYTES else file.read(0, size)
        except OSError as error:
            if not self._root.local_path:  # The store is at fault, not the file.
                raise
            return Unreadable(error.strerror or str(error))


class Zip:
    def __init__(self, file: ByteFile, location: Location) -> None:
        is_remote = location.access == Access.NETWORK
        buffer_bytes = _REMOTE_ZIP_BYTES if is_remote else io.DEFAULT_BUFFER_SIZE
        try:
            self._zip = zipfile.ZipFile(as_stream(file, buffer_bytes))
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            if isinstance(error.__context__, MdsError):  # zipfile blames the zip for a failed read.
                raise error.__context__ from None
            raise CorruptFileError(
                f"{location.name}: the zip is damaged or cut short ({error})", FETCH_AGAIN
            ) from None

    def members(self) -> Iterator[Member]:
        for entry in self._zip.infolist():
            name = entry.filename.replace("\\", "/")  # As some tools of Windows write it.
            if not entry.flag_bits & _UTF8_NAMES:  # macOS and Info-ZIP write UTF-8 all the same.
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not _is_hidden(path := _relative(name, name.endswith("/"))):
                yield Member(path, entry, self._link(path, entry))

    def _link(self, path: str, entry: zipfile.ZipInfo) -> str | None:
        written = self._bytes(entry) if stat.S_ISLNK(entry.external_attr >> 16) else None
        return (
            _target(path, written.decode(errors="replace")) if isinstance(written, bytes) else None
        )

    def read(self, members: Sequence[Member]) -> Contents:
        return (self._content(member.place) for member in members)

    def _content(self, entry: zipfile.ZipInfo) -> Content:
        if stat.S_ISLNK(entry.external_attr >> 16):
            return Unreadable("it is a link")
        return self._bytes(entry)

    def _bytes(self, entry: zipfile.ZipInfo) -> Content:
        if entry.file_size > MOST_FILE_BYTES:
            return _too_large(entry.file_size)
        if entry.flag_bits & _ENCRYPTED:
            return Unreadable("it is encrypted")
        try:
            with self._zip.open(entry) as file:
                return file.read(entry.file_size + 1)
        except (MdsError, MemoryError):
            raise
        except Exception as error:  # Each of zipfile's decompressors has errors of its own.
            return Unreadable(str(error) or "it is cut short")


class _Span(NamedTuple):
    """Where a tar has a file's bytes, once it is decompressed."""

    offset: int
    size: int


class Tar:
    """Plain or compressed. The place of a member is a `_Span`, or why it has none."""

    def __init__(self, file: ByteFile, location: Location, job: Import) -> None:
        self._file, self._name, self._job = file, location.name, job
        self._is_local = location.access != Access.NETWORK

    def _opened(self, meter: Meter | None = None) -> AbstractContextManager[io.BufferedReader]:
        buffer_bytes = io.DEFAULT_BUFFER_SIZE if self._is_local else None
        return unpacked(metered(as_stream(self._file, buffer_bytes), meter), self._name)

    def members(self) -> Iterator[Member]:
        return (member for member, _ in self.scan(lambda path: False, None))

    def scan(
        self, is_wanted: Callable[[str], bool], meter: Meter | None
    ) -> Iterator[tuple[Member, Content | None]]:
        """The members in stored order, with the content of those that are wanted."""
        spans: dict[str, _Span] = {}
        with self._opened(meter) as plain:
            for entry in _entries(plain):
                path, place = _relative(entry.name, entry.isdir()), _place(entry, spans)
                if isinstance(place, _Span):
                    spans[path] = place
                if path.strip("/") and not _is_hidden(path):
                    content = _content(plain, place) if is_wanted(path) else None
                    link = _target(path, entry.linkname) if entry.issym() else None
                    yield Member(path, place, link), content

    def read(self, members: Sequence[Member]) -> Contents:
        if not members:
            return
        is_packed = magic.identify(self._file.read(0, magic.HEAD_BYTES), among=magic.PACKED)
        places = [member.place for member in members]
        with self._opened() as plain:
            if self._is_local and not is_packed:
                yield from (_content(plain, place) for place in places)
            else:
                yield from self._in_one_pass(plain, places)

    def _in_one_pass(self, plain: io.BufferedReader, places: list[_Span | Unreadable]) -> Contents:
        """To go back would be to start again, so a file that comes before its turn waits."""
        uses = Counter(place for place in places if isinstance(place, _Span))
        coming, waiting = iter(sorted(uses)), dict[_Span, _Span]()
        with tempfile.SpooledTemporaryFile(8 * PART_BYTES, dir=self._job.scratch) as spool:
            for place in places:
                if isinstance(place, Unreadable):
                    yield place
                    continue
                while place not in waiting:
                    plain.seek((span := next(coming)).offset)
                    start = spool.seek(0, io.SEEK_END if waiting else io.SEEK_SET)
                    waiting[span] = _Span(start, spool.write(plain.read(span.size)))
                uses[place] -= 1
                yield _content(spool, waiting[place] if uses[place] else waiting.pop(place))


def _entries(plain: io.BufferedReader) -> Iterator[tarfile.TarInfo]:
    try:
        tar = tarfile.TarFile(fileobj=plain, encoding="utf-8")
    except tarfile.TarError:
        raise FormatError("it is not a tar", f"if it should be, {FETCH_AGAIN}") from None
    with suppress(tarfile.TarError):
        yield from iter(tar.next, None)
        # tarfile takes a damaged header for the end. The true end has two blocks of zeros.
        is_blank = all(not piece.strip(b"\0") for piece in iter(lambda: plain.read(1 << 16), b""))
        if is_blank and plain.tell() >= tar.offset + 2 * tarfile.BLOCKSIZE:
            return
    raise CorruptFileError(f"the tar is damaged or cut short near byte {tar.offset:,}", FETCH_AGAIN)


def _place(entry: tarfile.TarInfo, earlier: dict[str, _Span]) -> _Span | Unreadable:
    if entry.islnk() or entry.issym():
        target = _target(entry.name if entry.issym() else "", entry.linkname)
        return earlier.get(target) or Unreadable("it is a link to no earlier file in the tar")
    if entry.issparse() or not entry.isfile():
        return Unreadable("it is not a plain file")
    return (
        _too_large(entry.size)
        if entry.size > MOST_FILE_BYTES
        else _Span(entry.offset_data, entry.size)
    )


def _content(file: Any, place: _Span | Unreadable) -> Content:
    if isinstance(place, Unreadable):
        return place
    file.seek(place.offset)
    content: bytes = file.read(place.size)
    return content if len(content) == place.size else Unreadable("it is cut short")
