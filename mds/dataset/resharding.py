"""Any sources as one shard set, in order or shuffled."""

from functools import partial
from itertools import pairwise

from mds.core.arguments import Positive, Seed, checked
from mds.core.errors import LimitError
from mds.core.field import TimeAxis
from mds.core.joined import Joined, join
from mds.core.progress import Meter, Progress
from mds.core.source import check_unaltered
from mds.dataset import functions
from mds.dataset.functions import Sources, to_sources
from mds.dataset.sets import LazyDataSet
from mds.sampling.orders import to_seed
from mds.storage.codecs import Compression, to_codec
from mds.storage.limits import Limits, check_writable
from mds.storage.opening import Survey
from mds.storage.saving import require_sources
from mds.storage.shards.excerpts import excerpt, input_folders
from mds.storage.shards.executors import ExecutorChoice, Runner, to_runner
from mds.storage.shards.job import Job, new_job
from mds.storage.shards.manifest import MAX_SHARDS, Shard
from mds.storage.shards.shuffling import write_shuffled
from mds.storage.targets import PathLike, StorageOptions, to_place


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
    compression: Compression = None,
    sync: bool = True,
    storage_options: StorageOptions = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
) -> LazyDataSet:
    """Write whatever `merge` takes as a shard set, all or nothing, and return it opened.

    The options that are not listed here are those of `merge`.

    Args:
        folder: A path or a URL. A shard set that is there is replaced, and may be a source.
        shards: How many `.mds` files to write. Their lengths differ by at most one.
        shuffle: Put all examples in a uniformly random order, which depends only on `seed` and
            their number. It needs temporary space in `folder` for one uncompressed copy.
        executor: A `concurrent.futures.Executor`, or `"ray"`. By default, a few threads.
        memory: The bytes that each worker may use to shuffle.
    """
    if shards > MAX_SHARDS:
        raise LimitError(f"shards={shards:,} is past the limit of {MAX_SHARDS:,}; ask for fewer")
    seed, codec, session = to_seed(seed), to_codec(compression), Survey(limits)
    place = to_place(folder, storage_options)
    opened = to_sources(sources, session, storage_options, skip=place)
    require_sources(opened, place)
    source = join(opened, time_axis=time_axis, promote=promote)
    check_writable(source.schema)
    check_unaltered(source)
    edges = [source.length * number // shards for number in range(shards + 1)]
    meter = Meter(progress, source.length * (2 if shuffle else 1))
    run = to_runner(executor, memory if shuffle else 0)
    with new_job(place, codec, sync, session.limits, input_folders(source)) as job:
        if shuffle and source.length:
            written = write_shuffled(source, edges, seed, memory, job, run, meter)
        else:
            written = _write_in_order(source, edges, job, run, meter)
        job.commit([source.schema], written)
    return functions.open(folder, storage_options=storage_options, limits=limits)


def _write_in_order(
    source: Joined, edges: list[int], job: Job, run: Runner, meter: Meter
) -> list[Shard]:
    shards: list[Shard] = []

    def add(shard: Shard) -> None:
        shards.append(shard)
        meter.advance(shard.rows)

    tasks = (
        partial(job.write_shard, number, source.schema, [excerpt(source, range(start, stop))])
        for number, (start, stop) in enumerate(pairwise(edges))
    )
    run(tasks, add)
    return shards
