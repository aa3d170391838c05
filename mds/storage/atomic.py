"""Replacing a local file or folder all at once."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mds.storage import system

TEMPORARY_SUFFIX = ".tmp"
_ASIDE_SUFFIX = ".aside"


def temporary_beside(path: str) -> str:
    """A new name that is hidden, and never taken for data."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")


def is_temporary(name: str) -> bool:
    return name.startswith(".") and name.endswith((TEMPORARY_SUFFIX, _ASIDE_SUFFIX))


def aside_name(name: str) -> str:
    """Where an old folder waits while it is replaced in two steps."""
    return f".{name}{_ASIDE_SUFFIX}"


def original_name(name: str) -> str:
    """The inverse of `aside_name`; any other name stays as it is."""
    is_aside = name.startswith(".") and name.endswith(_ASIDE_SUFFIX)
    return name[1 : -len(_ASIDE_SUFFIX)] if is_aside else name


def make_folders(path: str, sync: bool) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folders(parent, sync)
        with suppress(FileExistsError):
            system.make_folder(path)
        if sync:
            system.sync_folder(parent)


class NewFile:
    """A temporary file that takes the place of `path` when it is published."""

    def __init__(self, path: str, sync: bool) -> None:
        self.path, self._sync = os.path.realpath(path), sync
        if os.path.isdir(self.path):
            raise IsADirectoryError(f"{path} is a folder; give the file a name of its own")
        make_folders(os.path.dirname(self.path), sync)
        self._temporary = temporary_beside(self.path)
        self.descriptor = system.create(self._temporary)
        _copy_permissions(self.path, self._temporary)

    def publish(self, *, replace: bool = True) -> None:
        if self._sync:
            system.sync(self.descriptor)
        (system.rename if replace else system.link)(self._temporary, self.path)
        if self._sync:
            system.sync_folder(os.path.dirname(self.path))

    def close(self) -> None:
        os.close(self.descriptor)
        with suppress(FileNotFoundError):
            os.unlink(self._temporary)


@contextmanager
def new_folder(path: str, sync: bool) -> Iterator[str]:
    """A temporary folder that takes the place of `path` if the block ends well."""
    path = os.path.realpath(path)
    parent, name = os.path.split(path)
    make_folders(parent, sync)
    temporary = temporary_beside(path)
    try:
        system.make_folder(temporary)
        yield temporary
        _copy_permissions(path, temporary)
        if sync:
            for folder, _, _ in os.walk(temporary, topdown=False):
                system.sync_folder(folder)
        aside = os.path.join(parent, aside_name(name))
        if not os.path.exists(path):
            system.rename(temporary, path)
        elif not system.exchange(temporary, path):
            _replace_in_two_steps(temporary, path, aside, sync)
        if sync:
            system.sync_folder(parent)
        if os.path.exists(aside):
            system.rename(aside, temporary)  # A kill must not leave half of it under this name.
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _replace_in_two_steps(new: str, path: str, aside: str, sync: bool) -> None:
    """Between the steps, and after a kill between them, readers find the old folder aside."""
    shutil.rmtree(aside, ignore_errors=True)
    system.rename(path, aside)
    try:
        if sync:
            system.sync_folder(os.path.dirname(path))
        system.rename(new, path)
    except BaseException:
        with suppress(OSError):
            system.rename(aside, path)
        raise


def _copy_permissions(old: str, new: str) -> None:
    with suppress(OSError):
        os.chmod(new, stat.S_IMODE(os.stat(old).st_mode))
