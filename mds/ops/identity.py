"""A digest of how a source is made, which is its `version`. It reads no stored rows."""

import pickle
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from mds.base import pickling
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.compare import fingerprint
from mds.sources.memory import BlankRow, Memory
from mds.sources.side_by_side import with_schema
from mds.storage.read.deferred import Deferred
from mds.storage.read.stored import Stored
from mds.storage.rowmaps.rowmap import VERSION_DIGITS
from mds.storage.rowmaps.snapshot import Snapshot

T = TypeVar("T")


def _children_first(root: Source) -> Iterator[Source]:
    """The root and every source beneath it, each once and after its children.

    Sources share children: after `n` rounds of split and merge, `2**n` paths lead to one file.
    """
    seen, path = {root}, [(root, iter(root.children()))]
    while path:
        child = next((each for each in path[-1][1] if each not in seen), None)
        if child is None:
            yield path.pop()[0]
        else:
            seen.add(child)
            path.append((child, iter(child.children())))


def summary(root: Source, summarize: Callable[[Source, Callable[[Source], T]], T]) -> T:
    """`summarize(root, of)`, where `of(child)` gives the same for a child and computes it once."""

    @cache
    def of(source: Source) -> T:
        return summarize(source, of)

    for source in _children_first(root):  # In this order, so that no call recurses deeply.
        of(source)
    return of(root)


def identity(source: Source, digest_of: Callable[[Memory], str]) -> str:
    """A digest of how the source is made, from which saves and arrays. It reads no stored rows."""
    return summary(source, lambda each, of: _identity(each, of, digest_of))


def version_of(source: Source) -> str | None:
    """A short name for the source's rows, or None if some of them are in memory."""
    if isinstance(source, Snapshot):
        return source.version
    in_memory = (leaf for leaf in source.leaves() if isinstance(leaf, Memory))
    if isinstance(source, Memory) or any(m.length and type(m) is not BlankRow for m in in_memory):
        return None
    return identity(source, digest_of_fields)[:VERSION_DIGITS]


def _identity(
    source: Source, of: Callable[[Source], str], digest_of: Callable[[Memory], str]
) -> str:
    """The digest of the source's pickle, in which each child is replaced by its own identity."""

    class Identifier(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Source) and value is not source:
                return str, (of(value),)
            if isinstance(value, Snapshot):
                return str, (value.version,)
            if isinstance(value, Stored | Deferred):
                return str, (value.digest,)
            if isinstance(value, Memory):
                return str, (digest_of(value),)
            # Where and when a folder was opened says nothing of the rows.
            return (
                pickling.reduced(value, 4, without="checkouts")
                if value is source
                else NotImplemented
            )

    return pickling.digest(source, Identifier).hex()


def digest_of_fields(source: Memory) -> str:
    """It leaves out the metadata, which is slow to bring into a canonical form."""
    return fingerprint(with_schema(source, Schema(source.schema.fields)))
