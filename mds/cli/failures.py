"""Errors in the words of the command line."""

import ast
import re
import shlex
from collections.abc import Callable
from typing import Any

import typer

from mds.base.errors import MdsError, MdsWarning, problem_of, remedy_of

FAILURE, BAD_USAGE = 1, 2

# Typer names this class only through a subclass, and newer releases have moved it.
UsageError: Any = typer.BadParameter.__base__

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def _time_axis(found: re.Match[str]) -> str:
    return "--time-axis " + shlex.quote(f"{ast.literal_eval(found[1])}={found[2]}")


def _type(found: re.Match[str]) -> str:
    return "--type " + shlex.quote("=".join(map(ast.literal_eval, found.groups())))


def _drop_attr(found: re.Match[str]) -> str:
    return f"--drop-attr {shlex.quote(ast.literal_eval(found[1]))}"


def _with_value(found: re.Match[str]) -> str:
    value = ast.literal_eval(found[2])
    is_tab = (found[1], value) == ("separator", "\t")
    return f"--{found[1]} {'tab' if is_tab else shlex.quote(value)}"


# What a remedy says to Python's users, and what the command says in its place.
_IN_SHELL: dict[str, str | Callable[[re.Match[str]], str]] = {
    rf"time_axis=\{{({_QUOTED}): (\d+)\}}( here, or where the set is made)?": _time_axis,
    r"time_axis=(\d+)": r"--time-axis \1",
    rf"drop_attrs=\[({_QUOTED})\]": _drop_attr,
    rf"\.replace\(attrs=\{{({_QUOTED}): None\}}\)": _drop_attr,
    r"limits=mds\.Limits\((\w+)=\.\.\.\)": r"--limit \1=N",
    r"(promote|raw)=True": r"--\1",
    r"skip_broken=True": "--skip-broken",
    r"strict=False": "--no-strict",
    r'unknown="drop"': "--unknown drop",
    r"only=\[\.\.\.\]": "--only",
    rf"types=\{{({_QUOTED}): ({_QUOTED})\}}": _type,
    rf"(metadata|ragged|separator|encoding|escape)=({_QUOTED})": _with_value,
    r"skip_rows=(\d+)": r"--skip-rows \1",
    r"skip_rows=": "--skip-rows",
    r"quotes=False": "--no-quotes",
    r"quotes=True": "--quotes",
    r"(field|null|type)s=": r"--\1",
    r"(dtype|eos|group|memory|metadata|names|ragged|separator|unknown)=": r"--\1",
    r"out=": "-o",
    r"mds\.write_parquet": "`mds convert`",
    r"block_bytes=": "--block-bytes",
    r"storage_options": "--storage-option",
    r"mds\.open\((ds, )?fields=\.\.\.\)": "`mds convert --field`",
    r"read it with mds\.(load or mds\.)?open": "it needs no import, so use `mds convert`",
    r"mds\.read_(\w+)(\(.*?\))?": r"`mds import \1`",
    r"mds\.(reshard|append)": r"`mds \1`",
    r"save_view": "`mds split`",
    r"mds\.versions": "`mds log`",
    r"version=(\d+)": r"--version \1",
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
    if isinstance(error, MdsError) and (remedy := remedy_of(error)):
        return f"{problem_of(error)}; {_in_shell(remedy)}"
    if isinstance(error, MdsWarning):
        problem, separator, remedy = str(error).rpartition("; ")
        return problem + separator + _in_shell(remedy)
    if isinstance(error, MdsError | OSError | ImportError | Warning):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}; set MDS_TRACEBACK=1 to see where"


def _in_shell(remedy: str) -> str:
    """One pass from the left, so that a user's name inside a match is never taken for a word."""

    def translate(found: re.Match[str]) -> str:
        pattern = next(each for each in _IN_SHELL if re.fullmatch(each, found[0]))
        return re.sub(pattern, _IN_SHELL[pattern], found[0], count=1)

    return re.sub(rf"(?<!\S)(?:{'|'.join(_IN_SHELL)})", translate, remedy)
