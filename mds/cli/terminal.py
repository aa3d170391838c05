"""All that the command prints. Text is never read as markup, and never steers the terminal."""

from __future__ import annotations

import base64
import io
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from mds.base.progress import Progress
from mds.core.display import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Piece: TypeAlias = str | tuple[str, str]
"""Text, or text and its style."""

_UNBOUNDED_WIDTH = 100_000


def prepare() -> None:
    """Make any text printable, also where a stream is closed or cannot encode it."""
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@cache
def _console(stream: TextIO) -> Console:
    from rich.console import Console

    return Console(file=stream, width=None if stream.isatty() else _UNBOUNDED_WIDTH)


def _text(*pieces: Piece) -> Text:
    from rich.text import Text

    styled = ((piece, "") if isinstance(piece, str) else piece for piece in pieces)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        # Or Python would try to write the rest again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _rendered(content: Any, stream: TextIO, **options: Any) -> str:
    with _console(stream).capture() as capture:
        _console(stream).print(content, **options)
    return capture.get()


def show(*pieces: Piece, on_stderr: bool = False, cropped: bool = False) -> None:
    """One line. If it is `cropped`, it ends at the terminal's edge."""
    stream = sys.stderr if on_stderr else sys.stdout
    options = {"no_wrap": True, "overflow": "ellipsis"} if cropped else {"soft_wrap": True}
    _write(_rendered(_text(*pieces), stream, **options), stream)


def complain(kind: str, message: str) -> None:
    show(
        (f"{kind}:", "bold red" if kind == "error" else "bold yellow"),
        f" {message}",
        on_stderr=True,
    )


def show_table(rows: Sequence[Sequence[Piece]], titles: Sequence[str] = ()) -> None:
    from rich.table import Table

    table = Table(box=None, show_header=bool(titles), pad_edge=False, header_style="dim")
    for title in titles or [""] * len(rows[0]):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    lines = _rendered(table, sys.stdout).splitlines()
    _write("".join(f"{line.rstrip()}\n" for line in lines), sys.stdout)


def show_json(document: dict[str, Any]) -> None:
    _write(json.dumps(_strict(document), indent=2, allow_nan=False) + "\n", sys.stdout)


def _strict(value: Any) -> Any:
    """What JSON lacks becomes text: "NaN", "Infinity", and bytes in base64."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, str | int | float | None) else str(value)


@contextmanager
def progress(doing: str) -> Iterator[Progress | None]:
    """A bar on a terminal, gone when the block ends. It pulses until it is first told a total."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as bars

    columns = doing, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
    console = _console(sys.stderr)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
