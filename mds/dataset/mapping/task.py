"""What a worker of `map` does with some batches."""

import time
from itertools import groupby
from typing import NamedTuple

from mds.core.errors import concerning
from mds.core.rows import Rows, in_steps
from mds.core.sources.base import Source, to_copy
from mds.core.sources.concat import Concat
from mds.core.sources.copying import materialize
from mds.core.sources.memory import read_batch
from mds.dataset.mapping.results import to_source
from mds.distributed.workers import Failure, Shipped


class Outcome(NamedTuple):
    results: list[tuple[Source, int]]
    """Each with the number of batches that it is of."""
    seconds: float
    failure: Failure | None
    """That of the batch after the results."""


def run_batches(fn: Shipped, source: Source | Shipped, rows: Rows, batch_size: int) -> Outcome:
    parts, failure, start = [], None, time.perf_counter()
    try:
        function, to_set = fn.value
        own: Source = source.value if isinstance(source, Shipped) else source
        for some in in_steps(rows, batch_size):
            result = function(to_set(read_batch(own, to_copy(own, some), pad=False)))
            with concerning("what fn returned"):
                parts.append(to_source(result))
    except Exception as error:
        failure = Failure(error)
    results: list[tuple[Source, int]] = []
    for schema, group in groupby(parts, lambda part: part.schema):
        alike = list(group)
        results.append((materialize(Concat(alike, schema)) if alike[1:] else alike[0], len(alike)))
    return Outcome(results, time.perf_counter() - start, failure)
