"""`mds.reshard`: writing any sources as one shard set, in order or shuffled."""

from functools import partial
from itertools import pairwise
from typing import Unpack

from mds.base.arguments import Positive, Seed, checked
from mds.base.errors import LimitError
from mds.base.progress import Meter, Progress
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs
from mds.dataset import api
from mds.dataset.api import Sources, to_sources
from mds.dataset.sets import LazyDataSet
from mds.distributed.shuffling import write_shuffled
from mds.distributed.workers import ExecutorChoice, Runner, to_runner
from mds.ops.identity import version_of
from mds.sampling.orders import to_seed
from mds.sources.base import Source
from mds.sources.merging import merged
from mds.sources.selection import excerpt
from mds.storage.io.targets import PathLike, StorageOptions, to_location
from mds.storage.layout.codecs import FileOptions
from mds.storage.layout.limits import Limits
from mds.storage.open import Finder
from mds.storage.read.context import ReadContext
from mds.storage.rowmaps.rowmap import MAX_FILES
from mds.storage.save import check_storable
from mds.storage.shards.committing import ShardFolder
from mds.storage.shards.job import JobInputs, ShardJob
from mds.storage.shards.manifest import EXAMPLE_SHARD, Shard


@checked
def reshard(
    sources: Sources,
    folder: PathLike,
    *,
    shards: Positive,
    shuffle: bool = False,
    seed: Seed | None = None,
    executor: ExecutorChoice = None,
    memory: Positive = 10**9,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    **saving: Unpack[FileOptions],
) -> LazyDataSet:
    """Write whatever `merge` takes as a shard set, all or nothing, and return it opened.

    The options that are not listed here are those of `merge`.

    Args:
        folder: A path or a URL. A shard set that is there may be a source. It is replaced, or if
            it has a history, it gets a new version.
        shards: How many `.mds` files to write. Their lengths differ by at most one.
        shuffle: Put all examples in a uniformly random order, which depends only on `seed` and
            their number. It needs temporary space in `folder` for one uncompressed copy.
        executor: A `concurrent.futures.Executor`, or `"ray"`. By default, a few threads.
        memory: The bytes that each worker may use to shuffle.
    """
    if shards > MAX_FILES:
        raise LimitError(f"shards={shards:,} is past the limit of {MAX_FILES:,}", "ask for fewer")
    seed, context = to_seed(seed), ReadContext(limits)
    location = to_location(folder, storage_options)
    opened = to_sources(sources, Finder(context, defers=True), storage_options)
    source = merged(opened, time_axis=time_axis, promote=promote, drop_attrs=drop_attrs)
    check_storable(source, location, EXAMPLE_SHARD)
    edges = [source.length * number // shards for number in range(shards + 1)]
    meter = Meter(progress, source.length * (2 if shuffle else 1))
    runner = to_runner(executor, memory if shuffle else 0)
    with ShardFolder(location, saving, context).new_job(JobInputs.of(source)) as job:
        if shuffle and source.length:
            written = write_shuffled(source, edges, seed, memory, job, runner, meter)
        else:
            written = _write_in_order(source, edges, job, runner, meter)
        job.commit([source.schema], written, None if shuffle else version_of(source))
    return api.open(folder, storage_options=storage_options, limits=limits)


def _write_in_order(
    source: Source, edges: list[int], job: ShardJob, runner: Runner, meter: Meter
) -> list[Shard]:
    tasks = (
        partial(job.write_shard, number, source.schema, [excerpt(source, range(start, stop))])
        for number, (start, stop) in enumerate(pairwise(edges))
    )
    shards = []
    with runner(tasks) as written:
        for shard in written:
            shards.append(shard)
            meter.advance(shard.rows)
    return shards
