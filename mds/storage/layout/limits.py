"""Limits on what a file may make its reader allocate."""

import math
from dataclasses import dataclass
from typing import ClassVar

from mds.base.arguments import Amount, check
from mds.base.errors import LimitError, concerning, problem_of
from mds.base.pickling import picklable
from mds.core.schema import Schema
from mds.storage.io import syscalls

# From this size on, a commit, a store or a shard set has a spare: a second copy of its manifest.
SPARE_FROM_BYTES = 10**6


@picklable
@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds that are checked before anything is allocated.

    Attributes:
        manifest_bytes: The schema and the block tables of one file.
        fields: Fields in a set.
        rank: Axes of a field, ragged ones included.
        nesting: Ragged levels of a field.
        block_bytes: One decoded block. A block holds whole rows, so this bounds a row too.
        examples: Examples in one file.
        load_bytes: A result in memory, as of `load`. `None` means the machine's memory.
        cache_bytes: Decoded blocks that a lazy set keeps, for compressed or remote data.
    """

    _described_as: ClassVar[str] = "an mds.Limits"

    manifest_bytes: int = 1 << 30
    fields: int = 100_000
    rank: int = 32
    nesting: int = 16
    block_bytes: int = 1 << 30
    examples: int = 10**12
    load_bytes: int | None = None
    cache_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check(name, value, Amount | None if name == "load_bytes" else Amount)


def check_limit(limits: Limits, name: str, found: int, what: str) -> None:
    allowed = getattr(limits, name)
    if allowed is None:
        allowed = syscalls.physical_memory()
    if found > allowed:
        way_out = "read it in parts with mds.open, or " if name == "load_bytes" else ""
        raise LimitError(
            f"{what} is {found:,}, past the limit of {allowed:,}",
            f"{way_out}if you trust it, pass limits=mds.Limits({name}=...)",
        )


def check_gathered(limits: Limits, size: int) -> None:
    """Check the size so far of a result that is collected in memory."""
    with concerning("without out", "pass out= to stream it to a file"):
        check_limit(limits, "load_bytes", size, "the size of the result so far")


def check_schema(limits: Limits, schema: Schema) -> None:
    check_limit(limits, "fields", len(schema), "the number of fields")
    for key in schema.columns:
        dtype, shape, depth = schema.column(key)
        check_limit(limits, "nesting", depth, f"the ragged depth of {key}")
        check_limit(limits, "rank", 1 + depth + len(shape), f"the rank of {key}")
        # Skip axes of size 0: the product would be 0, and hide a huge axis.
        size = dtype.itemsize * math.prod(filter(None, shape))
        check_limit(limits, "block_bytes", size, f"the size of one row of {key}")


def check_writable(schema: Schema) -> None:
    """Never write what a reader with the default limits would refuse."""
    try:
        check_schema(Limits(), schema)
    except LimitError as error:
        raise LimitError(
            problem_of(error), "split the set or the field, or store it as a Ragged"
        ) from None
