"""Each job yields its results. `folder` is empty when a job starts."""

import compileall
import os
import subprocess
import sys
from collections import deque
from itertools import pairwise

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import mds
from benchmarks import (
    clusters,
    feeding,
    media,
    operations,
    remote,
    series,
    tables,
    training,
    versions,
    workloads,
)
from benchmarks.measure import compare, drop_from_cache, each_of, remove
from benchmarks.peers import OTHERS, Npy, Npz, Zarr
from benchmarks.workloads import arrays_of, epoch

DENSE = {"wide": workloads.wide, "narrow": workloads.narrow}


def for_each(makers):
    """Make a job of a function of one workload."""

    def decorate(job):
        def run(folder, size):
            for name, make in makers.items():
                (folder / name).mkdir()
                for result in job(folder / name, make(size)):
                    yield result._replace(job=f"{result.job}, {name}")
                remove(folder / name)

        return run

    return decorate


def saved_twice(folder, dataset):
    dataset.save(folder / "set.mds")
    Npy().save(arrays_of(dataset), folder / "npy")
    os.sync()
    return folder / "set.mds", folder / "npy"


def drain(batches):
    deque(batches, maxlen=0)


@for_each(DENSE)
def save(folder, dataset):
    ours, theirs, arrays = folder / "set.mds", folder / "npy", arrays_of(dataset)

    def write_and_sync():
        with open(theirs, "wb") as file:
            for array in arrays.values():
                file.write(array)
            file.flush()
            os.fsync(file.fileno())

    def before():
        remove(ours, theirs)

    yield compare(
        "save(sync=False)",
        "np.save",
        lambda: dataset.save(ours, sync=False),
        lambda: Npy().save(arrays, theirs),
        before=before,
    )
    yield compare(
        "save", "write + fsync", lambda: dataset.save(ours), write_and_sync, before=before, rounds=5
    )


@for_each(DENSE)
def load(folder, dataset):
    ours, theirs = saved_twice(folder, dataset)
    yield compare("load", "np.load", lambda: mds.load(ours), lambda: Npy().load(theirs))


@for_each(DENSE)
def rows(folder, dataset):
    ours, theirs = saved_twice(folder, dataset)
    lazy, memmap, batches = mds.open(ours), Npy().reader(theirs), epoch(len(dataset))
    bare, count = each_of(memmap, batches), len(batches)
    yield compare("256 random rows", "memmap", each_of(lazy.__getitem__, batches), bare, per=count)

    def memmap_epoch():
        each_of(memmap, epoch(len(dataset)))()

    yield compare(
        "a later epoch of batches()",
        "memmap",
        lambda: drain(lazy.batches(256, shuffle=True)),
        memmap_epoch,
    )


def first_epoch(path, length):
    return lambda: each_of(mds.open(path).__getitem__, epoch(length))()


@for_each(DENSE)
def epochs(folder, dataset):
    ours, theirs = saved_twice(folder, dataset)
    length, first = len(dataset), first_epoch(ours, len(dataset))

    def bare():
        each_of(Npy().reader(theirs), epoch(length))()

    yield compare("first epoch", "memmap", first, bare)
    yield compare(
        "first epoch, cold cache",
        "memmap",
        first,
        bare,
        before=lambda: drop_from_cache(ours, theirs),
        rounds=3,
    )


def parts(folder, size):
    def cut(dataset):
        return (dataset[a:b] for a, b in pairwise(np.linspace(0, len(dataset), 257).astype(int)))

    for name, shards in (
        ("wide", lambda: cut(workloads.wide(size))),
        ("narrow", lambda: cut(workloads.narrow(size))),
        ("unequal T", lambda: workloads.unequal_shards(size, 256)),
    ):
        for number, shard in enumerate(shards()):
            shard.save(folder / f"shards/{number}.mds", sync=False)
        paths = folder / "parts.mds", folder / "one.mds"
        merged = mds.merge(folder / "shards", out=paths[0])
        merged.save(paths[1])
        remove(folder / "shards")
        yield compare(
            f"first epoch, 256 parts, {name}",
            "one part",
            *(first_epoch(path, len(merged)) for path in paths),
        )


@for_each(DENSE)
def peers(folder, dataset):
    ours, arrays, batches = folder / "set.mds", arrays_of(dataset), epoch(len(dataset), 20)
    dataset.save(ours)
    lazy = mds.open(ours)
    for peer in OTHERS:
        theirs = folder / peer.name
        peer.save(arrays, theirs)
        os.sync()
        yield compare(
            "load", peer.name, lambda: mds.load(ours), lambda p=peer, t=theirs: p.load(t), rounds=5
        )
        if peer.reader:
            read, some = peer.reader(theirs), batches[: 2 if peer.name == "zarr" else None]
            assert np.array_equal(read(some[0])["label"], arrays["label"][some[0]])
            yield compare(
                "256 random rows",
                peer.name,
                each_of(lazy.__getitem__, some),
                each_of(read, some),
                per=len(some),
                rounds=5,
            )
        remove(theirs)


@for_each({"frames": workloads.frames, "tokens": workloads.tokens})
def padding(folder, dataset):
    dataset.save(folder / "set.mds")
    ragged, batches = dataset.features[0], epoch(len(dataset), 200)
    options = {"per": len(batches), "rounds": 5}
    tensors = torch.from_numpy(ragged.values).split(ragged.lengths.tolist())
    theirs = each_of(
        lambda rows: pad_sequence([tensors[row] for row in rows.tolist()], batch_first=True),
        batches,
    )
    lazy = mds.open(folder / "set.mds")
    for where, source in (("memory", mds.open(dataset)), ("disk", lazy)):
        ours = each_of(lambda rows, source=source: source.select(rows).padded(), batches)
        yield compare(f"padded batch from {where}", "pad_sequence", ours, theirs, **options)
    chosen = lazy.select(np.concatenate(batches))
    job = "padded batches() from disk"
    yield compare(job, "pad_sequence", lambda: drain(chosen.batches(256)), theirs, **options)


def merge(folder, size):
    shards = [folder / f"{number}.mds" for number in range(16)]
    for shard, path in zip(workloads.unequal_shards(size, 16), shards, strict=True):
        shard.save(path)
    out = folder / "all.mds"

    def cat():
        with open(out, "wb") as file:
            subprocess.run(["cat", *shards], stdout=file, check=True)

    yield compare(
        "merge of 16 files",
        "cat",
        lambda: mds.merge(shards, out=out, sync=False),
        cat,
        before=lambda: remove(out),
    )


@for_each(DENSE)
def memory(folder, dataset):
    shards = [dataset[a:b] for a, b in pairwise(np.linspace(0, len(dataset), 17).astype(int))]
    pieces, arrays = [arrays_of(shard) for shard in shards], arrays_of(dataset)

    def take():
        order = np.random.RandomState(0).permutation(len(dataset))
        return [array.take(order, 0) for array in arrays.values()]

    yield compare(
        "merge in memory",
        "np.concatenate",
        lambda: mds.merge(shards),
        lambda: [np.concatenate([each[name] for each in pieces]) for name in arrays],
    )
    yield compare("shuffle in memory", "take", lambda: dataset.shuffle(0), take)


def compression(folder, size):
    """Real MNIST, from the folder that MDS_MNIST names."""
    dataset = mds.read_mnist(os.environ["MDS_MNIST"], "test")
    ours, theirs, arrays = folder / "set.mds", folder / "set.npz", arrays_of(dataset)

    def save_ours():
        dataset.save(ours, compression="zstd", sync=False)

    def save_theirs():
        Npz().save(arrays, theirs, np.savez_compressed)

    yield compare(
        "zstd save, MNIST",
        "compressed npz",
        save_ours,
        save_theirs,
        before=lambda: remove(ours, theirs),
    )
    save_ours(), save_theirs()
    print(f"zstd size: {ours.stat().st_size / theirs.stat().st_size:.3f} of compressed npz")
    yield compare(
        "zstd load, MNIST",
        "compressed npz",
        lambda: mds.load(ours),
        lambda: Npz().load(theirs),
        rounds=21,
    )


@for_each(DENSE)
def zarr(folder, dataset):
    ours, theirs, arrays = folder / "set.zarr", folder / "plain.zarr", arrays_of(dataset)
    saves = (lambda: dataset.save(ours, sync=False)), (lambda: Zarr().save(arrays, theirs))
    yield compare("Zarr save", "zarr-python", *saves, before=lambda: remove(ours, theirs), rounds=5)
    remove(ours, theirs)
    for each in saves:
        each()
    os.sync()
    yield compare(
        "Zarr load", "zarr-python", lambda: mds.load(ours), lambda: Zarr().load(theirs), rounds=5
    )


def opening(folder, size):
    count, path = size // 50, folder / "set.mds"
    metadata = (f"utterance-{number}" for number in range(count))
    mds.MultiDataSet(workloads.noise((count, 8)), np.arange(count), metadata=metadata).save(path)
    np.save(folder / "one.npy", workloads.noise((count, 8)))
    row = count // 3
    yield compare(
        f"open and read a row of {count:,}",
        "memmap, one array",
        lambda: mds.open(path)[row].metadata[0],
        lambda: np.load(folder / "one.npy", mmap_mode="r")[row].copy(),
        rounds=41,
    )


def imports(folder, size):
    def running(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    compileall.compile_dir(os.path.dirname(mds.__file__), quiet=2)  # As pip does.
    for code in ("import mds", "from mds import load"):
        yield compare(code, "import numpy", running(code), running("import numpy"), rounds=21)


JOBS = {
    "shards": training.shards,
    "odd-shards": training.odd_shards,
    "compressed-rows": training.compressed_rows,
    "cold-rows": training.cold_rows,
    "remote": remote.remote,
    "versions": versions.versions,
    "save": save,
    "load": load,
    "rows": rows,
    "epochs": epochs,
    "parts": parts,
    "padding": padding,
    "merge": merge,
    "memory": memory,
    "compression": compression,
    "zarr": zarr,
    "text": tables.text,
    "parquet": tables.parquet,
    "csv": tables.csv,
    "classes": tables.classes,
    "images": media.images,
    "audio": media.audio,
    "choosing": operations.choosing,
    "mapping": operations.mapping,
    "packing": operations.packing,
    "series": series.series,
    "shares": clusters.shares,
    "cached": clusters.cached,
    "mixing": clusters.mixing,
    "many-ranks": clusters.many_ranks,
    "cropping": operations.cropping,
    "budgets": feeding.budgets,
    "starting": feeding.starting,
    "opening": opening,
    "imports": imports,
    "peers": peers,
}
