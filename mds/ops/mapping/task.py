"""What a worker of `map` does with some batches."""

import time
from itertools import groupby
from typing import NamedTuple

from mds.base.errors import concerning
from mds.core.dtypes import DType
from mds.core.rows import Rows, in_steps
from mds.distributed.shipping import Failure, Shipped
from mds.ops.mapping.marking import BatchMark
from mds.ops.mapping.results import numpy_rows, to_source
from mds.sources.base import Source, to_copy
from mds.sources.copying import materialize
from mds.sources.memory import read_batch
from mds.sources.merging import Concat


class Result(NamedTuple):
    """What `fn` returned for consecutive input batches, and how many batches that covers."""

    part: Source
    batches: int
    numpy_rows: set[tuple[str, DType]]


class Outcome(NamedTuple):
    """What a task returns. If a batch failed, the results are those of the batches before it."""

    results: list[Result]
    seconds: float
    failure: Failure | None


def run_batches(fn: Shipped, source: Source | Shipped, rows: Rows, batch_size: int) -> Outcome:
    singles, failure, start = [], None, time.perf_counter()
    try:
        function, to_set = fn.value
        own: Source = source.value if isinstance(source, Shipped) else source
        for some in in_steps(rows, batch_size):
            batch = read_batch(own, to_copy(own, some), pad=False)
            mark, result = BatchMark(batch), function(to_set(batch))
            with concerning("what fn returned"):
                part = mark.put_on(to_source(result))
            singles.append(Result(part, 1, set(numpy_rows(result, part))))
    except Exception as error:
        failure = Failure(error)
    results = []  # Neighbours of one type are joined, since each result costs the caller a commit.
    for (schema, dtypes), group in groupby(singles, lambda one: (one.part.schema, one.numpy_rows)):
        alike = [each.part for each in group]
        joined = materialize(Concat(alike, schema)) if alike[1:] else alike[0]
        results.append(Result(joined, len(alike), dtypes))
    return Outcome(results, time.perf_counter() - start, failure)
