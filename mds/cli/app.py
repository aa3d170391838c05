"""The commands put together, and each way of ending as an exit code."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from mds.cli import importing, inspecting, signals, terminal, versioning, writing
from mds.cli.failures import BAD_USAGE, FAILURE, UsageError, explain
from mds.cli.options import add_commands

_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
}
_BROKEN_PIPE = signals.exit_code(13)  # As if by SIGPIPE, which Windows does not name.


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        terminal.show(f"mds {metadata.version('multidataset')}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Inspect, check, convert and reshape sets of training data.

    A SOURCE is an .mds file, a Zarr store, a shard set, a view, a folder of sets or a quoted
    pattern, as a path or a URL. Several sources are read as their merge.

    The exit code is 0 for success, 1 for damage, a difference or bad data, and 2 for bad usage.
    """


def build() -> Any:
    app = typer.Typer(callback=_overview, **_SETTINGS)
    add_commands(app, [*inspecting.COMMANDS, *writing.COMMANDS, *versioning.COMMANDS])
    kinds = typer.Typer(help=importing.__doc__, **_SETTINGS)
    add_commands(kinds, importing.COMMANDS)
    app.add_typer(kinds, name="import")
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    terminal.prepare()
    try:
        with signals.as_interrupts(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: terminal.complain(
                "warning", explain(message)
            )
            if words in ([], ["import"]):
                return _run([*words, "--help"]) or BAD_USAGE
            return _run(words)
    except KeyboardInterrupt as interrupt:
        terminal.complain("stopped", "interrupted")
        return signals.exit_code(getattr(interrupt, "number", signal.SIGINT))
    except BrokenPipeError:
        return _BROKEN_PIPE
    except UsageError as error:
        terminal.complain("error", explain(error))
        return BAD_USAGE
    except Exception as error:
        if os.environ.get("MDS_TRACEBACK"):
            raise
        terminal.complain("error", explain(error))
        return FAILURE


def _run(words: list[str]) -> int:
    command = build()
    try:
        with command.make_context("mds", words) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return 0
