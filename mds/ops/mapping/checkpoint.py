"""The results of a `map` so far, in a hidden folder that outlives a kill.

It holds a log, and an `.mds` file for each combination of column types that the results have had.
The log's first line says what is being mapped. Each further line says where a result's rows are,
and is written once they are committed.
"""

import json
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import takewhile
from typing import NamedTuple, Self

import xxhash

from mds.base.errors import LockedError, MdsError, SchemaError, problem_of
from mds.base.progress import Meter
from mds.ops.identity import identity
from mds.ops.mapping.results import Forms, united
from mds.sources.base import Source
from mds.sources.compare import differences, fingerprint
from mds.sources.copying import materialize
from mds.sources.selection import Selection
from mds.storage.binary.growing import GrowingFile
from mds.storage.io import atomic, checkpoints
from mds.storage.io.local import LocalLocation, naming_os_errors
from mds.storage.layout.codecs import Encoding
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext
from mds.storage.save import Destination


class _Entry(NamedTuple):
    """A line of the log: which rows of which file hold the result of how many input batches."""

    file: str
    start: int
    stop: int
    batches: int


class Checkpoint:
    def __init__(
        self, destination: Destination, source: Source, batch_size: int, resume: bool
    ) -> None:
        self._name = destination.location.name
        self._folder = checkpoints.folder_for(destination.location)
        self._job = {
            "fields": list(source.schema),
            "batch_size": batch_size,
            "the source": identity(source, fingerprint),
        }
        self._resume, self._log = resume, self._folder / "log.jsonl"
        self._lock = checkpoints.lock_for(self._folder)
        self._forms, self._entries = Forms(), list[_Entry]()
        self._open: tuple[str, GrowingFile] | None = None

    @property
    def batches(self) -> int:
        return sum(entry.batches for entry in self._entries)

    def __enter__(self) -> Self:
        try:
            atomic.make_folders(str(self._folder.parent), sync=False)
            if not self._lock.try_acquire():
                raise LockedError(
                    f"another map is writing {self._name}", "wait for it, or name another out"
                )
            if self._resume:
                self._read_log()
            if not self._entries:
                atomic.remove(str(self._folder))
                self._folder.mkdir()
            lines = [f"{json.dumps(each)}\n" for each in [self._job, *self._entries]]
            with LocalLocation(str(self._log)).replacing(sync=False) as sink:
                sink.write("".join(lines).encode())
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close_file()
            if error is None or not self._entries:
                atomic.remove(str(self._folder))
            else:
                error.add_note(
                    f"{self.batches:,} finished batches are kept in {self._folder}; "
                    f"resume=True goes on from them"
                )
        finally:
            self._lock.release()

    def _read_log(self) -> None:
        """Stop at a line that was cut short, or whose rows were lost in a power cut."""
        lines = []
        with suppress(FileNotFoundError, ValueError), self._log.open("rb") as log:
            for line in log:
                lines.append(json.loads(line))
        for what, value in self._job.items() if lines[1:] else ():
            if (earlier := lines[0].get(what)) != value:
                change = "" if what == "the source" else f" ({earlier!r:.200}, not {value!r:.200})"
                raise SchemaError(
                    f"resume: {what} is not as it was when {self._name} was begun{change}",
                    "pass what was passed then, or run without resume to start again",
                )
        lengths = {path.name: self._intact_rows(path.name) for path in self._folder.glob("*.mds")}
        entries = (_Entry(*line) for line in lines[1:])
        self._entries = list(
            takewhile(lambda each: each.stop <= lengths.get(each.file, -1), entries)
        )
        for name, start, stop, _ in {each.file: each for each in self._entries}.values():
            with closing(self._opened(name)) as file:
                self._forms.admit(materialize(Selection(file, range(start, stop))))

    def _intact_rows(self, name: str) -> int:
        """The rows of a file. If it is damaged, remove it and return -1."""
        with suppress(MdsError), closing(self._opened(name)) as file:
            file.verify(Meter())
            return file.length
        atomic.remove(str(self._folder / name))
        return -1

    def _opened(self, name: str) -> Source:
        return Finder(ReadContext(None)).open(LocalLocation(str(self._folder / name)))[0]

    def check_results(self, rerun: Callable[[range], list[Source]]) -> None:
        """Refuse to resume unless `rerun` repeats the first and the last result that is kept."""
        if not self._entries:
            return
        first, last = self._entries[0], self._entries[-1]
        for start, entry in {0: first, self.batches - last.batches: last}.items():
            results = rerun(range(start, start + entry.batches))
            with closing(self._opened(entry.file)) as file:
                found = _difference(Selection(file, range(entry.start, entry.stop)), results)
            if found:
                raise SchemaError(
                    f"resume: from batch {start} on, fn gives other results than those kept for "
                    f"{self._name} ({found})",
                    'run without resume to start again; or if fn is random, pass resume="force"',
                )

    def add(self, part: Source, batches: int) -> None:
        name = f"{xxhash.xxh3_64_hexdigest(repr(self._forms.admit(part)).encode())}.mds"
        with naming_os_errors(str(self._folder)):
            if self._open is None or self._open[0] != name:
                self._close_file()
                path = str(self._folder / name)
                self._open = name, GrowingFile(path, Encoding(), replace=False, sync=False)
                self._open[1].open()
            file = self._open[1]
            file.append(part)
            file.commit()
            entry = _Entry(name, file.rows - part.length, file.rows, batches)
            with self._log.open("a") as log:
                log.write(f"{json.dumps(entry)}\n")
        self._entries.append(entry)

    def _close_file(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def finish(self, destination: Destination) -> None:
        self._close_file()
        runs: list[tuple[str, int, int]] = []
        for name, start, stop, _ in self._entries:
            if runs and (runs[-1][0], runs[-1][2]) == (name, start):
                start = runs.pop()[1]
            runs.append((name, start, stop))
        files = {name: self._opened(name) for name in {name for name, _, _ in runs}}
        try:
            parts = [Selection(files[name], range(*ends)) for name, *ends in runs]
            destination.save(united(parts))
        finally:
            for file in files.values():
                file.close()


def _difference(kept: Source, results: list[Source]) -> str | None:
    """Merge both sides first, since merging with other results may have widened the kept rows."""
    try:
        both = united([kept, *results], ["those kept", *["the new ones"] * len(results)])
    except SchemaError as error:
        return problem_of(error)
    old, new = (
        Selection(both, rows) for rows in (range(kept.length), range(kept.length, both.length))
    )
    return next(iter(differences(old, new, most=1)), None)
