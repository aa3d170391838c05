"""Cutting a source into the inputs of tasks."""

import copy
import os
from functools import partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from mds.core.joined import Joined
from mds.core.rows import Rows, in_steps, offsets_of, pick
from mds.core.source import Access, Chosen, Memory, Source, bytes_of, chunks, read
from mds.storage.shards.executors import Runner
from mds.storage.stored import Deferred


class Extent(NamedTuple):
    """Consecutive rows, and the memory that they take."""

    rows: range
    size: int


def excerpt(source: Source, rows: Rows) -> Source:
    """These rows, as a source that pickles without the files and arrays of any other row."""
    if not len(rows) or isinstance(source, Memory):
        return read(source, rows)
    if isinstance(source, Chosen):
        return excerpt(source.source, pick(source.rows, rows))
    if isinstance(source, Joined):
        shares = source.shares(rows)
        joined = Joined([excerpt(share.source, share.rows) for share in shares], source.schema)
        if isinstance(rows, range):
            return joined
        return Chosen(joined, np.argsort(np.concatenate([share.positions for share in shares])))
    # A copy is unopened, so its block table is freed with the task.
    return Chosen(copy.copy(source) if isinstance(source, Deferred) else source, rows)


def input_folders(source: Source) -> set[str]:
    """The base names of the folders that hold a source's files."""
    if isinstance(source, Joined):
        return set().union(*map(input_folders, source.sources))
    if isinstance(source, Chosen):
        return input_folders(source.source)
    return {os.path.basename(os.path.dirname(source.name))} if source.name else set()


def measure(source: Joined, budget: int, run: Runner, most_rows: int) -> list[Extent]:
    """Cut all rows into extents that fit the budget, or have one row. None spans two inputs."""
    extents: list[Extent] = []
    starts = offsets_of([each.length for each in source.sources]).tolist()
    tasks = (
        partial(_measure, excerpt(source, rows), rows.start, budget, most_rows)
        for rows in starmap(range, pairwise(starts))
    )
    is_ragged = any(column.depth for column in source.schema.columns.values())
    if is_ragged and source.access != Access.MEMORY:
        run(tasks, extents.extend)  # It reads every offset, which is work for the workers.
    else:
        extents = [extent for task in tasks for extent in task()]
    return sorted(extents, key=lambda extent: extent.rows.start)


def _measure(source: Source, first: int, budget: int, most_rows: int) -> list[Extent]:
    columns = source.schema.columns
    extents = [
        Extent(
            range(first + rows[0], first + rows[-1] + 1),
            sum(bytes_of(columns[key], source.sizes(rows, key)) for key in columns),
        )
        for chunk in chunks(source, columns, budget=budget)
        for rows in in_steps(chunk, most_rows)
    ]
    return combined(extents, budget, most_rows)


def combined(extents: list[Extent], budget: int, most_rows: int) -> list[Extent]:
    """Neighbours joined for as long as they stay within both bounds."""
    result = extents[:1]
    for rows, size in extents[1:]:
        last = result[-1]
        if last.size + size <= budget and len(last.rows) + len(rows) <= most_rows:
            result[-1] = Extent(range(last.rows.start, rows.stop), last.size + size)
        else:
            result.append(Extent(rows, size))
    return result
