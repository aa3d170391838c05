"""Which versions of shard sets some rows were read from, so that a commit overwrites no rival."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

from mds.base.pickling import picklable


@picklable
@dataclass(frozen=True)
class Checkout:
    """Which version of a shard set was opened, and which was its newest then."""

    folder: str
    """Its resolved name."""
    name: str
    """Its name for messages."""
    number: int
    version: str
    newest: int


Checkouts: TypeAlias = tuple[Checkout, ...]


def all_of(several: Iterable[Checkouts]) -> Checkouts:
    return tuple(dict.fromkeys(chain.from_iterable(several)))


def with_values_from(ours: Checkouts, theirs: Checkouts) -> Checkouts:
    """For a change that keeps our rows, such as `join`. Its values may be of an older version."""
    folders = {each.folder for each in ours}
    return (*ours, *(each for each in theirs if each.folder not in folders))
