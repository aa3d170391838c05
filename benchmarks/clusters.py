"""What `shuffle="blocks"` costs a cluster, how well it shuffles, and the speed of the cache."""

import importlib
import importlib.util
import sys
import time
import types
import warnings
from collections import deque

import numpy as np

import mds
from benchmarks import workloads
from benchmarks.measure import compare, each_of, in_new_process
from tests.support.servers import web

BLOCK_BYTES, TAIL_BYTES, ENTRY_BYTES = 64 << 10, 32 << 10, 17


def documents(size, seed=0):
    """Tokens of about 1.3 kB a document, with a long tail, and an id."""
    random = np.random.default_rng(seed)
    lengths = np.minimum(random.lognormal(6, 1, size // 1330).astype(int) + 1, 8192)
    offsets = np.cumsum([0, *lengths])
    tokens = mds.Ragged(random.integers(50_000, size=offsets[-1], dtype=np.uint16), offsets)
    return mds.MultiDataSet({"tokens": tokens}, {"id": np.arange(len(lengths))})


def packed(data):
    return data.packed("tokens", 2048, overlong="split")


# For each job: the sets that it reads, and its feed.
JOBS = {
    "documents": (["a"], lambda a, **more: mds.Feed(a, 64, pad=False, **more)),
    "under a budget": (["a"], lambda a, **more: mds.Feed(a, max_tokens={"tokens": 32768}, **more)),
    "a mix": (["a", "b"], lambda a, b, **more: mds.Feed({"a": a, "b": b}, 64, pad=False, **more)),
    "lazily packed": (["a"], lambda a, **more: mds.Feed(packed(a), 16, **more)),
    "packed and saved": (["packed"], lambda a, **more: mds.Feed(a, 16, **more)),
    "in Zarr": (["a.zarr"], lambda a, **more: mds.Feed(a, 64, pad=False, **more)),
}


def shares(folder, size):
    mds.reshard(data := documents(size), folder / "a", shards=8, sync=False)
    mds.reshard(documents(size // 4, 1), folder / "b", shards=2, sync=False)
    data.save(folder / "a.zarr", sync=False)
    packed(data[: len(data) // 3]).save(folder / "packed", sync=False)
    with web.server(folder) as server:
        for job, (names, make) in JOBS.items():
            files = (p for name in names for p in [folder / name, *(folder / name).rglob("*")])
            stored = sum(path.stat().st_size for path in files if path.is_file())
            for ranks, workers in [(8, 0), (2, 2)]:
                server.sent = 0
                for rank in range(ranks):
                    sets = (mds.open(f"{server.url}/{name}") for name in names)
                    feed = make(*sets, shuffle="blocks", rank=rank, world_size=ranks)
                    deque(mds.torch.loader(feed, num_workers=workers, collate_fn=len), 0)
                print(f"{job}, {ranks} ranks of {workers} workers: {server.sent / stored:.3f} sets")
    return ()


def cached(folder, size):
    (data := workloads.narrow(size)).save(folder / "set.mds", sync=False)
    limits, batches = mds.Limits(cache_bytes=size // 8), workloads.epoch(len(data), 20)
    with web.server(folder) as server:
        lazy = mds.open(
            f"{server.url}/set.mds", cache=mds.Cache(folder / "cache", 2 * size), limits=limits
        )
        local = mds.open(folder / "set.mds")

        def epoch(data):
            options = {"shuffle": "blocks", "window_bytes": size // 32}
            return lambda: deque(mds.Feed(data, 256, **options), 0)

        yield compare(
            "an epoch by blocks from the cache", "a local file", epoch(lazy), epoch(local), rounds=3
        )
        reads = (each_of(each.__getitem__, batches) for each in (lazy, local))
        yield compare("256 random rows from the cache", "a local file", *reads, per=20, rounds=3)


def mosaic(module):
    """Its orders need only NumPy, so this leaves out the package's own imports."""
    if "streaming" not in sys.modules:
        (root,) = importlib.util.find_spec("streaming").submodule_search_locations
        for name, path in [("streaming", root), ("streaming.base", f"{root}/base")]:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [path]
    return importlib.import_module(f"streaming.base.{module}")


def mixing(folder, size):
    """Four million rows of 4 kB in 1,000 classes, sorted by class; 8 ranks to a node."""
    rows, classes, batch, window = 1 << 22, 1000, 32, 1 << 14
    data = mds.MultiDataSet({"x": np.broadcast_to(np.int8(0), (rows, 4096))})

    def ours(ranks, shuffle):
        feed = mds.Feed(data, batch, shuffle=shuffle, rank=0, world_size=ranks)
        return np.array([feed.rows_at(step) for step in range(0, len(feed), len(feed) // 100)])

    def py1e(ranks, block):
        nodes, shards = ranks // 8, np.full(rows // window, window)
        ids = mosaic("partition").get_partitions("relaxed", rows, nodes, nodes, 8, 1, batch)
        with warnings.catch_warnings(action="ignore"):
            order = mosaic("shuffle").get_shuffle("py1e", shards, nodes, 0, 0, block)
        steps = order[ids].reshape(ranks, -1, batch).swapaxes(0, 1)
        return steps[:: len(steps) // 100].reshape(-1, ranks * batch)

    def distinct(batches):
        return np.mean([len(np.unique(each * classes // rows)) for each in batches])

    for ranks in (8, 64):
        orders = {
            "shuffle=True": ours(ranks, True),
            'shuffle="blocks", 0.5 GB a node': ours(ranks, "blocks"),
            "py1e, 0.5 GB a node": py1e(ranks, 8 * window),
            "py1e, its default": py1e(ranks, max(4_000_000 // (ranks // 8), 1 << 18)),
        }
        for name, steps in orders.items():
            found = distinct(steps), distinct(steps.reshape(-1, batch))
            print(f"{ranks} ranks, {name}: {found[0]:.0f} classes a step, {found[1]:.1f} a batch")
    return ()


def many_ranks(folder, size):
    """One of 1,024 ranks on a billion rows of 4 kB, which take no memory, in shards of 256 MB."""
    data = "mds.MultiDataSet({'x': np.broadcast_to(np.int16(0), (10**9, 2048))})"
    feed = f"mds.Feed({data}, 32, shuffle='blocks', with_rows=True, rank=700, world_size=1024)"
    print("the first batch:", in_new_process("mds.Feed", f"next(iter({feed}))"))
    start = time.perf_counter()
    rows = np.concatenate([batch.features["mds.row"] for batch in eval(feed)])
    blocks, shards = np.unique(rows * 4096 // BLOCK_BYTES), np.unique(rows * 4096 >> 28)
    manifest = TAIL_BYTES + max(256 << 10, ENTRY_BYTES * (256 << 20) // BLOCK_BYTES)
    fetched = len(blocks) * BLOCK_BYTES + len(shards) * manifest
    print(f"its epoch: {time.perf_counter() - start:.1f} s, {fetched / 1e9:.2f} GB")
    print(f"which is {fetched * 1024 / 4096e9:.3f} times its share")
    return ()
