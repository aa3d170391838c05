"""A shuffled epoch from an S3 server on loopback, with latency added. It needs `weed`."""

import multiprocessing
import os
import shutil
from contextlib import contextmanager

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


def remote(folder, size):
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The loopback server has no TLS.
    (folder / "server").mkdir()
    with s3.server(folder / "server", "data") as upstream, slowed(upstream) as (port, traffic):
        direct, options = s3.storage_options(upstream), s3.storage_options(port)
        boto_options = {"aws_access_key_id": s3.KEY, "aws_secret_access_key": s3.SECRET}
        boto_options |= {"endpoint_url": options["endpoint_url"], "region_name": "us-east-1"}
        for name in ("wide", "narrow"):
            whole = getattr(workloads, name)(size)
            shards = round(whole.nbytes / SHARD_BYTES)
            mds.reshard(whole, f"s3://data/{name}", shards=shards, storage_options=direct)
            _save_for_litdata(workloads.arrays_of(whole), folder / name)
            s3fs.S3FileSystem(**direct).put(str(folder / name), f"data/{name}-lit", recursive=True)

            def ours(name=name):
                lazy = mds.open(f"s3://data/{name}", storage_options=options)
                return sum(map(len, mds.Feed(lazy, 256, shuffle="blocks")))

            def theirs(name=name):
                dataset = litdata.StreamingDataset(
                    f"s3://data/{name}-lit",
                    cache_dir=str(folder / "cache"),
                    shuffle=True,
                    storage_options=boto_options,
                )
                batches = litdata.StreamingDataLoader(dataset, batch_size=256)
                return sum(len(batch["label"]) for batch in batches)

            def forget():
                shutil.rmtree(folder / "cache", ignore_errors=True)

            for who, job in (("mds", ours), ("litdata", theirs)):
                forget(), traffic()
                assert job() == len(whole)
                requests, downloaded = traffic()
                print(f"{name}, {who}: {requests:,} requests, {downloaded / MB:,.0f} MB")
            job = f"a shuffled epoch from S3, {name}"
            yield compare(job, "litdata", ours, theirs, before=forget, rounds=3)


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
