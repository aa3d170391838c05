"""The commands that look at sets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Exit, Option

from mds.base.errors import MdsError, SchemaError
from mds.base.progress import Meter
from mds.cli import terminal
from mds.cli.failures import FAILURE, UsageError, explain
from mds.cli.options import AsJson, Inputs, Merging, Reading, Sources, pairs
from mds.cli.outputs import Output
from mds.core.display import counted, printable
from mds.dataset import api
from mds.dataset.sets import DataSet, source_of
from mds.ops import comparing
from mds.ops.columns import of_array, row_values
from mds.ops.finding import keys_of
from mds.sources import compare
from mds.sources.base import Source
from mds.storage.io.remote.urls import shown
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext


def file_names(dataset: DataSet) -> list[str]:
    return source_of(dataset).file_names()


def _title(sources: list[str]) -> str:
    return shown(sources[0]) + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else "")


@contextmanager
def _failing_as_json(as_json: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if as_json and not isinstance(error, UsageError):
            terminal.show_json({"error": explain(error)})
        raise


def info(inputs: Inputs, as_json: AsJson = False) -> None:
    """Show fields, shapes, masks, lengths, classes and sizes.

    It reads lengths, masks and labels, and leaves the bulk of the data alone.

    Example:
      mds info train.mds
      mds info 'shards/*.mds' --json
    """
    from mds.cli import summary
    from mds.cli.report.survey import survey

    with _failing_as_json(as_json), terminal.progress("reading") as progress:
        found = survey(source_of(inputs.open()), with_values=False, progress=progress)
    if as_json:
        terminal.show_json(summary.document(found))
    else:
        summary.show(found, _title(inputs.sources))


def head(
    inputs: Inputs,
    rows: Annotated[int, Option("--rows", "-n", metavar="N", min=0, help="How many.")] = 5,
    row: Annotated[
        list[int] | None,
        Option(metavar="NUMBER", help="Show this row; -1 is the last. Repeatable."),
    ] = None,
    key: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=VALUE",
            help="Show rows with this value in a field or the metadata. Repeatable.",
        ),
    ] = None,
) -> None:
    """Show the first examples, or chosen ones.

    Example:
      mds head train.mds -n 3 --field tokens
      mds head train.mds --row 1200 --key utt=u17
    """
    from mds.cli.report import examples, words

    source = source_of(inputs.open())
    names = [printable(words.clipped(name, 30)) for name in source.schema]
    names += ["metadata"] * source.schema.has_metadata
    width = max(map(len, names), default=0)
    chosen = [_row(source, number) for number in row or ()]
    if key:  # Its column need not be among the fields that are shown.
        whole = source_of(replace(inputs, field=None).open())
        chosen += [number for each in key for number in _rows_with(whole, each, rows)]
    if not source.length:
        terminal.show("no examples")
    for number in chosen if row or key else range(min(rows, source.length)):
        texts = list(map(str, examples.entries(source, number, source.schema.fields)))
        if source.schema.has_metadata:
            texts.append(examples.metadata_text(source, number))
        terminal.show((f"row {number}", "bold"))
        for name, text in zip(names, texts, strict=True):
            terminal.show((f"  {name:{width}}  ", "cyan"), text, cropped=True)


def _row(source: Source, number: int) -> int:
    if not -source.length <= number < source.length:
        raise SchemaError(
            f"--row {number}: the set has {counted(source.length, 'example')}", "count from 0"
        )
    return number % source.length


def _rows_with(source: Source, key: str, most: int) -> list[int]:
    ((name, text),) = pairs([key], "--key").items()
    column = row_values(source, name)
    spellings, dtype = [text, text.encode(errors="surrogateescape")], column.field.dtype
    with suppress(ValueError, OverflowError):
        # The text of a float32 is not that of the float64 with its value, and a time has a unit.
        if dtype.kind in "fMm":
            spellings.append(np.array([text], "M8" if dtype.kind == "M" else dtype)[0])
        else:
            spellings.append(json.loads(text.lower() if text in ("True", "False") else text))
    wanted = {each for value in spellings for each in keys_of(of_array([value]))} - {None}
    rows = (number for number, each in enumerate(keys_of(column)) if each in wanted)
    if not (found := list(islice(rows, max(1, most)))):
        raise SchemaError(
            f"--key: no row has {text!r:.80} in {name!r}", "see its values with `mds head`"
        )
    return found[:most]


def verify(sources: Sources, reading: Reading, as_json: AsJson = False) -> None:
    """Check every stored byte, and name the damaged rows.

    Example:
      mds verify train.mds 'shards/*.mds'
    """
    options = reading.options()
    finder = Finder(ReadContext(options["limits"]), verifies=True)
    opened: list[Source] = []
    errors: list[dict[str, Any]] = []

    @contextmanager
    def checking(name: str | None) -> Iterator[None]:
        try:
            yield
        except (MdsError, OSError, ImportError) as error:
            errors.append({"source": name, "error": explain(error)})
            terminal.complain("error", explain(error))

    with terminal.progress("verifying") as progress:
        for name in sources:
            with checking(shown(name)):
                opened += api.to_sources(name, finder, options["storage_options"])
        meter, intact = Meter(progress, sum(source.length for source in opened)), []
        for source in opened:
            with checking(source.name):
                source.verify(meter)
                intact.append({"source": source.name, "examples": source.length})
    if as_json:
        terminal.show_json({"ok": not errors, "intact": intact, "failed": errors})
    elif not errors:
        files = f" in {len(opened):,} files" if len(opened) > 1 else ""
        # The files of a history also hold the rows of older versions, and corrections.
        has_history = any(each.newest > 1 for file in opened for each in file.checkouts)
        rows = counted(meter.total, "stored row" if has_history else "example")
        terminal.show(("ok", "bold green"), f": {rows}{files}, no damage")
    elif intact:
        terminal.show(f"{len(errors):,} failed, {len(intact):,} intact")
    if errors:
        raise Exit(FAILURE)


def diff(
    first: Annotated[str, Argument(metavar="SOURCE", help="A set.")],
    merging: Merging,
    second: Annotated[
        str | None, Argument(metavar="[OTHER]", help="The set to compare it with.")
    ] = None,
    version: Annotated[
        list[str] | None,
        Option(metavar="N", help="That of SOURCE, and again for the other. By default the newest."),
    ] = None,
    on: Annotated[
        str | None, Option("--key", metavar="COLUMN", help="Pair rows by it, not by position.")
    ] = None,
    rtol: Annotated[float, Option(metavar="X", min=0, help="Relative tolerance.")] = 0,
    atol: Annotated[float, Option(metavar="X", min=0, help="Absolute tolerance.")] = 0,
    metadata: Annotated[bool, Option(help="Compare metadata and attrs too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Show how two sets or two versions differ, whatever their formats.

    Without a tolerance, values must have the same bits.

    Example:
      mds diff train.mds train.zarr
      mds diff corpus --version 1 --key utt
    """
    versions = [*(version or ()), None, None]
    if len(version or ()) > 2 or not (second or version):
        raise BadParameter("give two sets, or one or two versions", param_hint="OTHER or --version")
    tolerance = compare.Tolerance(rtol, atol) if rtol or atol else None
    with _failing_as_json(as_json), terminal.progress("comparing") as progress:
        a, b = (
            source_of(api.open(name, version=number, **merging.options()))
            for name, number in zip((first, second or first), versions, strict=False)
        )
        found = comparing.differences(a, b, on, progress, tolerance, metadata)
    if as_json:
        terminal.show_json({"equal": not found, "differences": found})
    elif not found:
        terminal.show(("equal", "bold green"), f": {counted(a.length, 'example')}")
    else:
        for line in found:
            terminal.show(line)
    if found:
        raise Exit(FAILURE)


def report(
    inputs: Inputs,
    out: Output,
    count: Annotated[
        int | None, Option("-n", min=1, max=500, metavar="N", help="How many examples to show.")
    ] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help="Show the examples with its highest values.")
    ] = None,
    ascending: Annotated[bool, Option("--ascending", help="With its lowest instead.")] = False,
) -> None:
    """Write one HTML page of statistics, pictures and audio.

    The page has no scripts, and needs no other file. The set may be larger than memory.

    Example:
      mds report train.mds -o train.html
      mds report scored.mds --sort loss -n 20 -o worst.html
    """
    from mds.cli.report.page import Choice, render

    with terminal.progress("reading") as progress:
        dataset = inputs.open()
        out.require_apart_from(file_names(dataset))
        choice = Choice(count, sort, ascending)
        page = render(source_of(dataset), _title(inputs.sources), progress, choice)
    with out.location.replacing(sync=True) as sink:
        sink.write(page.encode())
    out.tell(f"wrote a report on {counted(len(dataset), 'example')} to ", (out.name, "bold"))


COMMANDS = [info, head, verify, diff, report]
