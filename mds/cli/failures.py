"""Errors in the words of the command line."""

from typing import Any

import typer

from mds.base.errors import MdsError

FAILURE, BAD_USAGE = 1, 2

# Typer names this class only through a subclass, and newer releases have moved it.
UsageError: Any = typer.BadParameter.__base__


def explain(error: Any) -> str:
    """An error or a warning as one line."""
    if isinstance(error, UsageError):
        command = getattr(error.ctx, "command_path", "mds")
        return f"{error.format_message().rstrip('.')} (see `{command} --help`)"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    if not isinstance(error, MdsError | OSError | ImportError | Warning):
        return f"unexpected {type(error).__name__}: {error}; set MDS_TRACEBACK=1 to see where"
    return str(error)
