"""The errors and warnings that users see."""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def _message(problem: str, remedy: str | None) -> str:
    return problem if remedy is None else f"{problem}; {remedy}"


class MdsError(Exception):
    """The root of every error that this package defines."""

    def __init__(self, problem: str = "", remedy: str | None = None) -> None:
        super().__init__(_message(problem, remedy))
        self._problem, self._remedy = problem, remedy


def problem_of(error: Exception) -> str:
    """What an error says is wrong, without the way out."""
    return error._problem if isinstance(error, MdsError) else str(error)


def remedy_of(error: MdsError) -> str | None:
    return error._remedy


def reword(error: MdsError, problem: str | None = None, remedy: str | None = None) -> None:
    MdsError.__init__(error, problem or error._problem, remedy or error._remedy)


class SchemaError(MdsError, ValueError):
    """Input is malformed, or does not match other input."""


class ArgumentError(SchemaError, TypeError):
    """An argument has the wrong type or value."""


class MissingKeyError(SchemaError, KeyError):
    """No row has a key that was asked for."""

    __str__ = SchemaError.__str__  # `KeyError` would put the message in quotes.


class WorkerDiedError(MdsError, RuntimeError):
    """A process ended in the middle of its work."""


class MisuseError(MdsError, RuntimeError):
    """An object was used from a process or at a moment in which that is not safe."""


class FormatError(MdsError, ValueError):
    """A file is not of the kind that was expected."""


class CorruptFileError(MdsError, ValueError):
    """A file is of the right kind, but damaged or cut short."""


class UnsupportedVersionError(MdsError, ValueError):
    """A file needs a newer release of this package."""


class LimitError(MdsError, ValueError):
    """Input is larger than a stated limit."""


class SourceChangedError(MdsError, RuntimeError):
    """A file was replaced or removed while it was in use."""


class OccupiedError(FormatError, FileExistsError):
    """The target of a save holds something that is not ours to replace."""


class LockedError(MdsError, BlockingIOError):
    """Another writer holds the file."""


class TransferError(MdsError, OSError):
    """A remote store could not be reached, or broke off."""


class RefusedError(TransferError, PermissionError):
    """A remote store refused the credentials."""


class MdsWarning(UserWarning):
    """About speed, size, what a file system cannot do, or what the caller asked for by name."""


@contextmanager
def concerning(subject: str, remedy: str | None = None) -> Iterator[None]:
    """Start the message of any `MdsError` with the file or field that it is about.

    `remedy` takes the place of its way out.
    """
    try:
        yield
    except MdsError as error:
        reword(error, f"{subject}: {problem_of(error).removeprefix(f'{subject}: ')}", remedy)
        raise


def warn(problem: str, remedy: str | None = None) -> None:
    """Warn at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("mds."):
        frame, level = frame.f_back, level + 1
    warnings.warn(_message(problem, remedy), MdsWarning, stacklevel=level)


def install_hint(extra: str) -> str:
    return f'in a clone of multidataset, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this needs {error.name}, from the extra multidataset[{extra}]; {install_hint(extra)}",
            name=error.name,
        ) from None
