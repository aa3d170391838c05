"""The commands that make new sets out of stored ones."""

import math
import re
from enum import StrEnum
from fractions import Fraction
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from mds.cli import terminal
from mds.cli.failures import FAILURE
from mds.cli.inspecting import file_names
from mds.cli.options import Inputs, Merging, Reading, Seed, Sources
from mds.cli.outputs import (
    BlockBytes,
    Compression,
    Force,
    SetOutput,
    save_together,
)
from mds.core.display import counted
from mds.dataset import api
from mds.dataset.sets import LazyDataSet, source_of
from mds.sampling.orders import to_seed


class OutputFormat(StrEnum):
    mds = "mds"
    zarr = "zarr"
    parquet = "parquet"
    nd4j = "nd4j"


class Executor(StrEnum):
    threads = "threads"
    ray = "ray"


def _seed_if(shuffle: bool, seed: int | None, default: int | None = None) -> int | None:
    if seed is not None and not shuffle:
        raise BadParameter("it has no use without shuffling", param_hint="--seed")
    return to_seed(default if seed is None else seed) if shuffle else None


def _seed_note(seed: int | None) -> str:
    return "" if seed is None else f" (seed {seed})"


def _open_to_rewrite(inputs: Inputs, out: SetOutput) -> LazyDataSet:
    """The output may replace a single input, but not one of several: a pattern likely caught it."""
    with terminal.progress("opening"):
        dataset = inputs.open()
    if len(names := file_names(dataset)) > 1:
        out.require_apart_from(names)
    return dataset


def merge(sources: Sources, out: SetOutput, merging: Merging) -> None:
    """Join sets end to end, with padding and masks as needed.

    Example:
      mds merge 'shards/*.mds' -o all.mds
    """
    if len(sources) > 1:
        out.require_apart_from(sources)  # A shell's pattern may match an earlier output.
    with out.clearing_up(), terminal.progress("merging") as progress:
        merged = api.merge(
            sources, out=out.output, progress=progress, **out.options(), **merging.options()
        )
    out.tell_written(len(merged))


def split(
    sizes: Annotated[
        str, Option(metavar="A,B,...", help="Fractions that add up to 1, or numbers of examples.")
    ],
    output: Annotated[
        list[str], Option("--output", "-o", metavar="PATH", help="A path or URL for each size.")
    ],
    inputs: Inputs,
    stratify: Annotated[
        str | None, Option(metavar="NAME", help="A field or metadata key to keep in proportion.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="NAME", help="A field or metadata key whose rows stay together.")
    ] = None,
    stable_by: Annotated[
        str | None, Option(metavar="NAME", help="As --group, but no row moves when the set grows.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Choose the rows at random, or cut in order.")] = True,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, max=2**32 - 1, help="By default 0.")
    ] = None,
    force: Force = False,
    compression: Compression = None,
    block_bytes: BlockBytes = None,
) -> None:
    """Divide a set into disjoint parts.

    Example:
      mds split all.mds --sizes 0.8,0.2 -o train.mds -o test.mds --stratify speaker --seed 0
    """
    amounts, seed = _to_sizes(sizes), _seed_if(shuffle, seed, default=0)
    outs = [
        SetOutput(
            output=path,
            force=force,
            compression=compression,
            block_bytes=block_bytes,
            storage_option=inputs.storage_option,
        )
        for path in output
    ]
    if len(outs) != len(amounts) or len({out.location.resolved() for out in outs}) < len(outs):
        raise BadParameter(
            f"{len(amounts)} sizes need as many different paths", param_hint="--output"
        )
    with terminal.progress("splitting"):
        dataset = inputs.open()
        for out in outs:
            out.require_apart_from(file_names(dataset))
        parts = dataset.split(
            amounts, shuffle=shuffle, seed=seed, stratify=stratify, group=group, stable_by=stable_by
        )
    save_together(outs, parts)
    for out, part in zip(outs, parts, strict=True):
        out.tell_written(len(part), _seed_note(seed))


def _to_sizes(text: str) -> list[float]:
    try:
        sizes = [int(size) if size.strip().isdecimal() else float(size) for size in text.split(",")]
        if min(sizes) >= 0 and (isinstance(sum(sizes), int) or math.isclose(sum(sizes), 1)):
            return sizes
    except ValueError:
        pass
    raise BadParameter(
        f"expected fractions that add up to 1, such as 0.8,0.2, or counts, found {text!r}",
        param_hint="--sizes",
    )


def shuffle(inputs: Inputs, out: SetOutput, seed: Seed = None) -> None:
    """Put the examples in a random order.

    It reads rows at random. For a set far larger than memory, or on an object store, use
    `mds reshard --shuffle`.

    Example:
      mds shuffle all.mds -o shuffled.mds --seed 0
    """
    dataset, seed = _open_to_rewrite(inputs, out), to_seed(seed)
    out.save(dataset.shuffle(seed))
    out.tell_written(len(dataset), _seed_note(seed))


def convert(
    inputs: Inputs,
    out: SetOutput,
    format: Annotated[OutputFormat | None, Option(help="By default, the output's suffix.")] = None,
) -> None:
    """Write a set as .mds, Zarr, Parquet or ND4J, or recompress it.

    Example:
      mds convert train.mds -o train.zarr --compression zstd
      mds convert train.mds -o train.bin --format nd4j
    """
    format = format or OutputFormat.__members__.get(out.suffix[1:])
    if format is None:
        raise BadParameter(
            f"{out.name} does not end in .mds, .zarr, .parquet or .nd4j, so say which to write",
            param_hint="--format",
        )
    if format == OutputFormat.nd4j and out.codec:
        raise BadParameter("ND4J files are not compressed", param_hint="--compression")
    if format in (OutputFormat.nd4j, OutputFormat.parquet) and out.block_bytes:
        raise BadParameter("only .mds files have a block size", param_hint="--block-bytes")
    dataset = _open_to_rewrite(inputs, out)
    if format == OutputFormat.parquet:
        from mds.exporters.parquet import write_parquet

        with terminal.progress("writing") as progress:
            write_parquet(
                dataset,
                out.output,
                compression=out.codec,
                storage_options=out.storage_options,
                progress=progress,
            )
    elif format == OutputFormat.nd4j:
        from mds.exporters.nd4j import write_location

        with terminal.progress("writing") as progress:
            write_location(source_of(dataset), out.location, progress)
    else:
        out.save(dataset, format=format.value)
    out.tell_written(len(dataset))


def reshard(
    sources: Sources,
    shards: Annotated[int, Option(metavar="N", min=1, help="How many files to write.")],
    out: SetOutput,
    merging: Merging,
    shuffle: Annotated[bool, Option("--shuffle", help="Shuffle the whole set.")] = False,
    seed: Seed = None,
    memory: Annotated[
        str, Option(metavar="SIZE", help="What each worker may use to shuffle.")
    ] = "1GB",
    executor: Annotated[
        Executor, Option(help="Work on this machine, or on a running Ray cluster.")
    ] = Executor.threads,
) -> None:
    """Write a folder of balanced shards, shuffled if you like.

    The set may be far larger than memory.

    Example:
      mds reshard 'shards/*.mds' -o balanced --shards 8 --shuffle --seed 0
    """
    from mds.dataset import resharding

    seed, budget = _seed_if(shuffle, seed), _to_bytes(memory)
    if len(sources) > 1:
        out.require_apart_from(sources)
    with out.clearing_up(), terminal.progress("resharding") as progress:
        written = resharding.reshard(
            sources,
            out.output,
            shards=shards,
            shuffle=shuffle,
            seed=seed,
            executor="ray" if executor == Executor.ray else None,
            memory=budget,
            progress=progress,
            **out.options(),
            **merging.options(),
        )
    out.tell_written(len(written), f" in {counted(shards, 'shard')}{_seed_note(seed)}")


def _to_bytes(text: str) -> int:
    number = r"\d+(?:\.\d+)?|\d{1,3}(?:,\d{3})+(?= ?b|$)"  # Messages print 84,375 bytes.
    if match := re.fullmatch(rf"({number}) ?(?:([kmgt])(i?))?(?:b|bytes)?", text.strip().lower()):
        amount, prefix, binary = match[1].replace(",", ""), match[2], match[3]
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if size := int(Fraction(amount) * (1024 if binary else 1000) ** power):
            return size
    raise BadParameter(f"expected a size such as 500MB, found {text!r}", param_hint="--memory")


def recover(
    source: Annotated[str, Argument(metavar="SOURCE", help="A damaged file, store or shard set.")],
    out: SetOutput,
    reading: Reading,
) -> None:
    """Copy the intact examples out of a damaged set.

    It never changes SOURCE. If rows are lost, it writes the rest, says which, and exits with 1.

    Example:
      mds recover damaged.mds -o rescued.mds
    """
    out.require_apart_from([source])
    with out.clearing_up(), terminal.progress("recovering") as progress:
        recovery = api.recover(
            source, out.output, progress=progress, **out.options(), **reading.options()
        )
    out.tell((out.name, "bold"), f": {recovery}")
    if recovery.lost or recovery.tail_unknown:
        raise Exit(FAILURE)


COMMANDS = [merge, split, shuffle, convert, reshard, recover]
