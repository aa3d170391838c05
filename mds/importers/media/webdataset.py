"""WebDataset: tars in which the files of an example share a key."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Unpack

from mds.base.arguments import Names, listed
from mds.base.errors import LimitError, SchemaError
from mds.base.progress import Meter, Progress
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.media.examples import (
    Example,
    Failures,
    Fields,
    advising_metadata,
    parts_of,
    rows_of,
)
from mds.importers.media.kinds import kind_of
from mds.importers.media.trees import Member, Tar
from mds.importers.pipeline import Import, Parts, Spool, reader
from mds.storage.io.locations import Location
from mds.storage.io.searches import Files
from mds.storage.io.targets import PathLike, Target
from mds.storage.layout.limits import Limits
from mds.storage.save import SaveOptions

_TARS = Files(
    "No tar in the folder", (".tar", ".tgz", *(f".tar.{s}" for s in ("gz", "xz", "bz2", "zst")))
)
_NUMBERS = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_TARS = 10**6


@reader
def read_webdataset(
    paths: Target | Iterable[Target],
    *,
    skip_broken: bool = False,
    metadata: Names = (),
    out: PathLike | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """An example for each `key` of each tar, with a field for each suffix. Nothing is unpickled.

    Args:
        paths: A path, a URL, a glob, a folder, or a range as in `"a-{000..099}.tar"`; or a list.
        skip_broken: Leave out an example with a file that cannot be read, with a warning.
        metadata: Those of `json`, `npy` and the other fields that go into each example's metadata.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the tars that are read, and twice their bytes in all.
    """
    job = Import(out, saving, progress, limits)
    given = paths if isinstance(paths, list) else [paths]
    tars = job.find([each for path in given for each in _expanded(path)], _TARS)
    job.meter.total *= 2
    fields = Fields("key", listed(metadata))
    return job.run(advising_metadata(_parts(job, tars, fields, Failures(skip_broken))))


def _expanded(path: Any) -> list[Any]:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (isinstance(name, str) and (found := _NUMBERS.search(name))):
        return [path]
    first, last, rests = int(found[1]), int(found[2]), _expanded(name[found.end() :])
    numbers = range(first, last + 1) or range(first, last - 1, -1)
    if len(numbers) * len(rests) > _MOST_TARS:
        raise LimitError(f"{found[0]} names over {_MOST_TARS:,} tars", "give a narrower range")
    start, width = name[: found.start()], len(found[1] if first <= last else found[2])
    return [f"{start}{number:0{width}}{rest}" for number in numbers for rest in rests]


def _parts(job: Import, tars: list[Location], fields: Fields, failures: Failures) -> Parts:
    streams = {tar: tar.file() for tar in tars if tar.is_stream()}  # These open only once.

    @contextmanager
    def opened(location: Location) -> Iterator[tuple[Tar, int]]:
        """The tar, and its share of the meter in each pass."""
        if location in streams:
            yield Tar(streams[location], location, job), 1
            return
        with closing(location.file()) as file:
            yield Tar(file, location, job), file.size()

    def rows() -> Iterator[tuple[dict[str, Any], int]]:
        for location, examples in zip(tars, listings, strict=True):
            failures.prefix = f"{location.base_name}: " if tars[1:] else ""
            with opened(location) as (tar, share):
                meter = job.meter.stage(share, len(examples))
                yield from rows_of(tar, examples, fields, failures, meter)

    with closing(Spool[list[Example]](job)) as listings:
        for location in tars:
            with opened(location) as (tar, share), job.meter.stage(share, share) as meter:
                examples = _scanned(tar, fields, meter)
            if not examples:
                raise SchemaError(f"{location.name} has no files with a suffix", "leave it out")
            listings.add(examples)
        fields.finish()
        yield from parts_of(rows(), fields)
    failures.report("the WebDataset" if tars[1:] else tars[0].name)


def _split(path: str) -> tuple[str, str]:
    """The key and the suffix, which is empty for a folder or a file such as README."""
    folder, slash, name = path.rpartition("/")
    stem, _, suffix = name.partition(".")
    return folder + slash + stem, suffix.lower()


def _scanned(tar: Tar, fields: Fields, meter: Meter) -> list[Example]:
    """The files of a key need not be adjacent, as they are not after a plain `tar cf`."""
    by_key = defaultdict[str, list[tuple[str, Member]]](list)
    for member, content in tar.scan(lambda path: kind_of(_split(path)[1]).has_own_type, meter):
        key, suffix = _split(member.path)
        if suffix:
            by_key[key].append((suffix, member))
        if content is not None:
            fields.note_file(member.path, kind_of(suffix), content)
    examples = [Example(key, files) for key, files in by_key.items()]
    fields.note_examples(examples)
    return examples
