"""A shuffled epoch from an S3 server on loopback, with latency added. It needs `weed`."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import s3fs

import mds
from benchmarks import workloads
from benchmarks.measure import compare
from benchmarks.workloads import MB
from tests.support.servers import proxy, s3

LATENCY_SECONDS, SHARD_BYTES = 0.03, 64 * MB


def _relay(upstream_port, pipe):
    with proxy.relay(upstream_port) as relay:
        relay.latency = LATENCY_SECONDS
        pipe.send(relay.port)
        while pipe.recv():
            pipe.send((len(relay.requests), relay.downloaded))
            relay.reset()


@contextmanager
def slowed(port):
    """A port, and a function for the requests and bytes since its last call."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    # In a process of its own, or it would compete for Python's lock.
    (process := context.Process(target=_relay, args=(port, theirs))).start()
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()


def _our_epoch(name, options, rank=0, ranks=1):
    lazy = mds.open(f"s3://data/{name}", storage_options=options)
    feed = mds.Feed(lazy, 256, shuffle="blocks", last="keep", rank=rank, world_size=ranks)
    return sum(map(len, feed))


def _their_epoch(name, options, cache, rank=0, ranks=1):
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The loopback server has no TLS.
    boto_options = {"aws_access_key_id": s3.KEY, "aws_secret_access_key": s3.SECRET}
    boto_options |= {"endpoint_url": options["endpoint_url"], "region_name": "us-east-1"}
    ranking = {"WORLD_SIZE": str(ranks), "GLOBAL_RANK": str(rank), "NNODES": "1"}
    with mock.patch.dict(os.environ, ranking):
        dataset = litdata.StreamingDataset(
            f"s3://data/{name}-lit",
            cache_dir=str(cache),
            shuffle=True,
            drop_last=False,
            storage_options=boto_options,
        )
        batches = litdata.StreamingDataLoader(dataset, batch_size=256)
        return sum(len(batch["label"]) for batch in batches)


def _on_ranks(processes, epoch):
    ranks = [each.submit(epoch, n, len(processes)) for n, each in enumerate(processes)]
    return sum(each.result() for each in ranks)


def remote(folder, size):
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    (folder / "server").mkdir()
    with ExitStack() as stack:
        upstream = stack.enter_context(s3.server(folder / "server", "data"))
        port, traffic = stack.enter_context(slowed(upstream))
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(4)]
        direct, options = s3.storage_options(upstream), s3.storage_options(port)

        def forget():
            shutil.rmtree(folder / "cache", ignore_errors=True)

        for name in ("wide", "narrow"):
            whole = getattr(workloads, name)(size)
            shards = round(whole.nbytes / SHARD_BYTES)
            mds.reshard(whole, f"s3://data/{name}", shards=shards, storage_options=direct)
            _save_for_litdata(workloads.arrays_of(whole), folder / name)
            s3fs.S3FileSystem(**direct).put(str(folder / name), f"data/{name}-lit", recursive=True)
            alone = (
                partial(_our_epoch, name, options),
                partial(_their_epoch, name, options, folder / "cache"),
            )
            jobs = {name: alone}
            if name == "wide":
                jobs["wide, on four ranks"] = [partial(_on_ranks, processes, e) for e in alone]
            for job, both in jobs.items():
                for who, epoch in zip(["mds", "litdata"], both, strict=True):
                    forget(), traffic()
                    assert epoch() == len(whole)
                    requests, downloaded = traffic()
                    print(f"{job}, {who}: {requests:,} requests, {downloaded / MB:,.0f} MB")
                job = f"a shuffled epoch from S3, {job}"
                yield compare(job, "litdata", *both, before=forget, rounds=3)


def _save_for_litdata(arrays, path):
    from litdata.streaming import Cache

    cache = Cache(str(path), chunk_bytes=SHARD_BYTES)
    for row, values in enumerate(zip(*arrays.values(), strict=True)):
        cache[row] = {
            name: each if each.ndim else each.item()
            for name, each in zip(arrays, values, strict=True)
        }
    cache.done()
    cache.merge()
