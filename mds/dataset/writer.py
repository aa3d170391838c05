"""`Writer`, which stays safe under threads, forks, interrupts and signal handlers."""

from __future__ import annotations

import atexit
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from enum import StrEnum
from typing import Annotated, Any, Literal, Self, Unpack

from mds.base.arguments import OWN_CHECK, checked
from mds.base.errors import MisuseError, SchemaError
from mds.base.locks import Lock
from mds.core.merge.attrs import DropAttrs
from mds.dataset.endings import Ending, LastUse, child_exit_code
from mds.dataset.sets import DataSet, source_of
from mds.sources.base import Source
from mds.storage.binary.growing import GrowingFile
from mds.storage.io import checkpoints
from mds.storage.io.local import LocalLocation, naming_os_errors
from mds.storage.io.targets import PathLike
from mds.storage.layout.codecs import FileOptions
from mds.storage.save import appendable_path, check_apart, file_settings

# The errors of a call that resumes after a signal handler has closed the file.
_CLOSED_FILE_ERRORS = (ValueError, FileNotFoundError)


class _Status(StrEnum):
    OPEN = "is open"
    CLOSED = "is closed"
    ABANDONED = "is closed, and dropped the rows since its last commit"
    FAILED = "stopped when a commit failed"


class Writer:
    """Writes a local `.mds` file from batches, in bounded memory, by the rules of `merge`.

    Leaving the `with` block commits, as does dropping the writer or ending the program. An error
    that leaves the block, or that nothing catches, discards the rows since the last commit.
    Threads may share a writer, and a signal handler may close it. A forked child may not use it.

    Args:
        mode: `"w"` replaces the file at the first commit; `"a"` appends, and creates a missing one.
        drop_attrs: As in `open`.
        compression, block_bytes, sync: As in `save`.
    """

    _status = _Status.ABANDONED  # Until the file is open.

    @checked
    def __init__(
        self,
        path: PathLike,
        mode: Literal["w", "a"] = "w",
        *,
        drop_attrs: DropAttrs = False,
        **saving: Unpack[FileOptions],
    ) -> None:
        self._path = appendable_path(path, keeps_content=mode == "a")
        self._location = LocalLocation(self._path)
        encoding, sync = file_settings(saving)
        self._file = GrowingFile(
            self._path, encoding, replace=mode == "w", sync=sync, drop_attrs=drop_attrs
        )
        self._lock, self._process = Lock(), os.getpid()
        self._replaces = mode == "w" and self._location.holds_data()
        self._has_batch, self._auto_commits, self._last_use = False, True, LastUse()
        try:
            with naming_os_errors(self._path):
                self._file.open()
            self._status = _Status.OPEN
            _writers.add(self)
        except BaseException:
            self._file.close()
            raise

    @checked
    def append(self, batch: DataSet) -> None:
        """Add all of a set's rows, or none. After an error, the writer goes on without them."""
        source = source_of(batch)
        check_apart(source, self._location)
        self._call_locked(lambda: self._append(source))

    @checked
    def set_attrs(self, attrs: Annotated[Mapping[str, Any] | None, OWN_CHECK]) -> None:
        """Change the file's attrs by key, at the next commit.

        A value of `None` removes its key, and `attrs=None` removes all. These keys override those
        of this writer's batches.
        """
        self._call_locked(lambda: self._set_attrs(attrs))

    def commit(self) -> None:
        """Make every row so far durable, and visible to readers that open the file from now on."""
        self._call_locked(self._commit)

    def close(self) -> None:
        """Commit, and release the file."""
        try:
            self._require_own_process()
            # A signal handler would wait for ever for the lock of the call that it interrupted.
            self._close() if self._lock.is_mine else self._lock.call(self._close)
        except BaseException:
            self._abandon()
            raise

    def _call_locked(self, action: Callable[[], None]) -> None:
        self._require_own_process()
        if self._lock.is_mine:
            raise MisuseError(
                f"the Writer of {self._path} is in the middle of another call",
                "a signal handler may close() it, or set a flag for the loop to act on",
            )
        if self._auto_commits:
            self._last_use = LastUse()
        self._lock.call(action)

    def _append(self, source: Source) -> None:
        self._require_open()
        rows = self._file.rows + source.length
        try:
            with naming_os_errors(self._path):
                self._file.append(source)
            self._has_batch = True
        except _CLOSED_FILE_ERRORS:
            self._require_open()  # If a signal handler closed the file, that is the cause.
            raise
        if self._file.committed_rows != rows:
            self._require_open()  # Raise if a signal handler closed the file without these rows.

    def _set_attrs(self, attrs: Mapping[str, Any] | None) -> None:
        self._require_open()
        self._file.set_attrs(attrs)

    def _commit(self) -> None:
        self._require_open()
        if self._has_something_to_commit:
            self._commit_or_fail()

    @property
    def _has_something_to_commit(self) -> bool:
        return bool(self._file.rows) or self._has_batch or not self._replaces

    def _commit_or_fail(self) -> None:
        try:
            with naming_os_errors(self._path):
                self._file.commit()
        except Exception as error:
            if self._status == _Status.CLOSED and isinstance(error, _CLOSED_FILE_ERRORS):
                return  # A signal handler has finished the commit.
            # After a failed sync, what the disk holds is unknown, so write no more.
            self._release(_Status.FAILED)
            raise

    def _close(self) -> None:
        if self._status != _Status.OPEN:
            return
        if not self._has_something_to_commit:
            self._release(_Status.CLOSED)
            raise SchemaError(
                f"the Writer got no batch, so {self._path} is not replaced",
                "check what feeds it; to write a set with no rows, append one, such as ds[:0]",
            )
        self._commit_or_fail()
        self._release(_Status.CLOSED)
        checkpoints.clear(self._location)

    def _abandon(self) -> None:
        if os.getpid() == self._process:  # A forked child must leave its parent's work alone.
            self._lock.call(lambda: self._release(_Status.ABANDONED))

    def _release(self, status: _Status) -> None:
        if self._status == _Status.OPEN:
            self._status = status
        self._file.close()

    def _require_open(self) -> None:
        if self._status != _Status.OPEN:
            raise ValueError(
                f"the Writer of {self._path} {self._status}; open a new one with mode='a'"
            )

    def _require_own_process(self) -> None:
        if os.getpid() != self._process and self._status == _Status.OPEN:
            raise MisuseError(
                f"the Writer of {self._path} belongs to the process that opened it",
                "let each process write a shard of its own, and merge them",
            )

    def __enter__(self) -> Self:
        self._auto_commits = False
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.close() if kind is None else self._abandon()
        except BaseException:
            self._abandon()
            raise

    def _should_auto_commit(self, ending: Ending) -> bool:
        """Whether to commit a writer that was never closed.

        After a failure it does not commit. To replace a file, the work must clearly have succeeded.
        """
        is_ours = self._status == _Status.OPEN and os.getpid() == self._process
        if not (is_ours and self._auto_commits and self._has_something_to_commit):
            return False
        if ending == Ending.UNCLEAR and self._replaces and not self._file.committed_rows:
            self._abandon()
            raise MisuseError(
                f"the Writer of {self._path} was never closed, and its work may have failed, so "
                "the file is not replaced",
                "use it in a with block, or call close()",
            )
        return ending != Ending.FAILED

    def __del__(self) -> None:
        # At exit, Python may clear this module's names first. `_commit_at_exit` has run by then.
        if _Status is not None and self._status == _Status.OPEN:
            commits = self._should_auto_commit(self._last_use.ending_at_drop())
            self.close() if commits else self._abandon()

    def _commit_at_exit(self) -> None:
        """Commit but stay open, because another exit handler may still use the writer."""
        if self._last_use.is_on_running_thread():
            return
        if self._should_auto_commit(self._last_use.ending_at_exit()):
            self.commit()
        else:  # Python clears the uncaught error before `__del__` runs, so decide now.
            self._auto_commits = False


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register
def _commit_open_writers() -> None:
    with ExitStack() as commits:  # One that fails does not stop the others.
        for writer in _writers:
            commits.callback(writer._commit_at_exit)


def _commit_at_child_exit() -> None:
    """Commit in a child of `multiprocessing`, where `atexit` does not serve.

    A forked child runs no exit handlers, and a spawned one runs them after its error is cleared.
    """
    if child_exit_code() is not None:
        try:
            _commit_open_writers()
        except Exception:  # Raising here would end a forked child with no message.
            traceback.print_exc()


with suppress(RuntimeError):  # The process is already ending.
    threading._register_atexit(_commit_at_child_exit)  # type: ignore[attr-defined]
