"""Reading as training runs do: from many shards, compressed, and with a cold cache."""

import os
import resource
import subprocess
from contextlib import contextmanager

import datasets
import numpy as np

import mds
from benchmarks import workloads
from benchmarks.measure import compare, drop_from_cache, each_of, remove
from benchmarks.peers import Lance
from benchmarks.workloads import epoch

SHARDS, SHARD_ROWS = 1000, 540


@contextmanager
def descriptors(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def shards(folder, size):
    whole, out = workloads.mixed(SHARDS * SHARD_ROWS), folder / "out.mds"
    paths = [folder / f"shards/{number}.mds" for number in range(SHARDS)]
    for number, path in enumerate(paths):
        whole[number * SHARD_ROWS : (number + 1) * SHARD_ROWS].save(path, sync=False)
    whole.save(folder / "one.mds", sync=False)
    table = whole.to_arrow().replace_schema_metadata()
    datasets.Dataset(table, fingerprint="rows").save_to_disk(folder / "theirs", num_shards=SHARDS)
    os.sync()
    batches = epoch(len(whole), 200)

    def against(job, name, other):
        with mds.open(folder / "shards") as lazy:
            assert lazy[batches[0]] == whole[batches[0]]
            jobs = (each_of(each.__getitem__, batches) for each in (lazy, other))
            return compare(job, name, *jobs, per=len(batches))

    def cat():
        with open(out, "wb") as file:
            subprocess.run(["cat", *paths], stdout=file, check=True)

    with descriptors(8192):
        yield against("256 random rows of 1,000 shards", "one file", mds.open(folder / "one.mds"))
    with descriptors(1024):
        theirs = datasets.load_from_disk(folder / "theirs").with_format("arrow")
        yield against("the same, with 1,024 descriptors", "datasets", theirs)
        yield compare(
            "open 1,000 shards",
            "datasets",
            lambda: mds.open(folder / "shards"),
            lambda: datasets.load_from_disk(folder / "theirs"),
        )
        yield compare(
            "merge 1,000 shards",
            "cat",
            lambda: mds.merge(folder / "shards", out=out, sync=False),
            cat,
            before=lambda: remove(out),
        )


def odd_shards(folder, size):
    """Sets of many files that are not all alike, against as many rows in 1,000 plain ones."""
    whole = workloads.mixed(SHARDS * SHARD_ROWS)
    batches = epoch(len(whole), 200)

    def saved(name, count, change=lambda shard, number: shard):
        for number in range(count):
            shard = whole[number * len(whole) // count : (number + 1) * len(whole) // count]
            change(shard, number).save(folder / f"{name}/{number}.mds", sync=False)
        return mds.open(folder / name)

    def with_own_classes(shard, number):
        classes = [f"speaker {50 * number + each}" for each in range(100)]
        return shard.replace(labels={"label": mds.Field(shard.labels[0], classes=classes)})

    plain = saved("plain", SHARDS)
    others = {
        "each with its own classes": lambda: saved("classes", SHARDS, with_own_classes),
        "merged with 5 rows in memory": lambda: mds.open([whole[:5], folder / "plain"]),
        "20,000 of them": lambda: saved("many", 20 * SHARDS),
    }
    for name, make in others.items():
        with make() as lazy:
            jobs = (each_of(each.__getitem__, batches) for each in (lazy, plain))
            yield compare(f"256 random rows of shards, {name}", "plain", *jobs, per=len(batches))


def compressed_rows(folder, size):
    """Real MNIST, from the folder that MDS_MNIST names, repeated to `size`."""
    from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

    digits = mds.read_mnist(os.environ["MDS_MNIST"], "test")
    whole = digits[np.arange(size // 785) % len(digits)]
    ours, theirs = folder / "set.mds", folder / "set.array_record"
    whole.save(ours, compression="zstd", block_bytes=784)
    writer = ArrayRecordWriter(str(theirs), "group_size:1,zstd")
    for image, label in zip(whole.features[0], whole.labels[0].tolist(), strict=True):
        writer.write(image.tobytes() + bytes([label]))
    writer.close()
    print(f"zstd size: {ours.stat().st_size / theirs.stat().st_size:.3f} of ArrayRecord's")
    # As ArrayRecordDataSource opens it.
    reader = ArrayRecordReader(
        str(theirs), "readahead_buffer_size:0", file_reader_buffer_size=32768
    )

    def read(rows):
        return np.frombuffer(b"".join(reader.read(rows.tolist())), np.uint8).reshape(-1, 785)

    lazy = mds.open(ours, limits=mds.Limits(cache_bytes=0))
    batches = epoch(len(whole), 200)
    assert lazy[batches[0]].features[0].tobytes() == read(batches[0])[:, :784].tobytes()
    yield compare(
        "256 random MNIST rows under zstd, past the cache",
        "ArrayRecord",
        each_of(lazy.__getitem__, batches),
        each_of(read, batches),
        per=len(batches),
        rounds=5,
    )


def cold_rows(folder, size):
    """Opening and ten batches, of a file of twice `size`."""
    arrays = {"x": workloads.noise((size // 1024, 512))}
    ours, theirs, batches = folder / "set.mds", folder / "set.lance", epoch(len(arrays["x"]), 10)
    Lance().save(arrays, theirs)
    for block_bytes in (None, 4096):
        mds.MultiDataSet(arrays).save(ours, block_bytes=block_bytes)
        yield compare(
            "256 random 2 kB rows, cold cache" + ", 4 kB blocks" * bool(block_bytes),
            "Lance",
            lambda: each_of(mds.open(ours).__getitem__, batches)(),
            lambda: each_of(Lance().reader(theirs), batches)(),
            before=lambda: drop_from_cache(ours, theirs / "data"),
            per=len(batches),
        )
