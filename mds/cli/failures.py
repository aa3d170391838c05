"""Errors in the words of the command line."""

import re
from typing import Any

import typer

from mds.core.errors import MdsError

FAILURE, BAD_USAGE = 1, 2

# Typer names this class only through a subclass, and newer releases have moved it.
UsageError: Any = typer.BadParameter.__base__

# The library's messages give the way out in Python.
_IN_A_SHELL = {
    r"limits=mds\.Limits\((\w+)=\.\.\.\)": r"--limit \1=N",
    r"\b(promote|nested|normalize)=True": r"--\1",
    r"(?<=pass )time_axis=|(?<=with )time_axis= ": "--time-axis ",
    r"\bmemory=(?=\d)": "--memory ",
    r"only=\[\.\.\.\]": "--only",
    r"(?<=as )unknown=": "--unknown",
    r"ds\.replace or mds\.open\(fields=\.\.\.\)": "--field",
    r"with mds\.open\(fields=\.\.\.\)": "with `mds convert --field`",
    r"(?<= )storage_options\b": "--storage-option",
    r"mds\.read_(mnist|idx|sequences|vectors|kaldi|arrays|nd4j)\b(\([^)]*\))?": r"`mds import \1`",
}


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
    message = str(error)
    for python, shell in _IN_A_SHELL.items():
        message = re.sub(python, shell, message)
    return message
