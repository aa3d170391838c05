"""Cutting a source into ranges of rows that each fit a task's memory."""

from functools import partial
from itertools import chain, pairwise, starmap
from typing import NamedTuple

from mds.core.rows import in_steps, offsets_of
from mds.distributed.workers import Runner
from mds.sources.base import Access, Source
from mds.sources.selection import excerpt
from mds.sources.streaming import bytes_of, portions


class SizedRange(NamedTuple):
    """Consecutive rows, and the memory that they take."""

    rows: range
    size: int


def measure(source: Source, budget: int, runner: Runner, most_rows: int) -> list[SizedRange]:
    """Cut all rows into ranges that fit the budget, or have one row. None spans two inputs."""
    starts = offsets_of([each.length for each in source.inputs()]).tolist()
    tasks = (
        partial(_measure, excerpt(source, rows), rows.start, budget, most_rows)
        for rows in starmap(range, pairwise(starts))
    )
    is_ragged = any(column.depth for column in source.schema.columns.values())
    if is_ragged and source.access != Access.MEMORY:
        with runner(tasks) as results:  # Every offset must be read, so the workers do it.
            return list(chain.from_iterable(results))
    return [each for task in tasks for each in task()]


def _measure(source: Source, first: int, budget: int, most_rows: int) -> list[SizedRange]:
    columns = source.schema.columns
    ranges = [
        SizedRange(
            range(first + rows[0], first + rows[-1] + 1),
            sum(bytes_of(columns[key], source.sizes(rows, key)) for key in columns),
        )
        for portion in portions(source, columns, budget=budget)
        for rows in in_steps(portion, most_rows)
    ]
    return combined(ranges, budget, most_rows)


def combined(ranges: list[SizedRange], budget: int, most_rows: int) -> list[SizedRange]:
    """The ranges with neighbours joined, for as long as they stay within both bounds."""
    result = ranges[:1]
    for rows, size in ranges[1:]:
        last = result[-1]
        if last.size + size <= budget and len(last.rows) + len(rows) <= most_rows:
            result[-1] = SizedRange(range(last.rows.start, rows.stop), last.size + size)
        else:
            result.append(SizedRange(rows, size))
    return result
