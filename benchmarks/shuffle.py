"""Time an out-of-core shuffle beside a plain copy and Ray Data's `random_shuffle`. Linux only.

    python benchmarks/shuffle.py --size 10 --budget 1

It needs free space for four times the size.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mds

GB = 10**9
FILE_BYTES = 250 * 10**6


def make_input(folder, size, row_bytes):
    """Files of random rows, each row with its number as a label."""
    files = max(2, round(size / FILE_BYTES))
    rows = size // files // (row_bytes + 8)
    values = np.random.default_rng(0).integers(0, 256, (rows, row_bytes), np.uint8)
    for number in range(files):
        ids = np.arange(number * rows, (number + 1) * rows)
        mds.MultiDataSet({"x": values}, {"id": ids}).save(folder / f"{number}.mds")
    return files


def timed(job, out, check=None):
    """The seconds that `job` takes to fill `out`, with nothing left over from the job before."""
    os.sync()
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    if check:
        check(out)
    shutil.rmtree(out)
    return seconds


def check_shuffled(source, out):
    ids = mds.open(out).labels["id"][:]
    assert np.array_equal(np.sort(ids), mds.open(source).labels["id"][:]), "rows were lost"
    assert 0.4 < np.mean(ids[1:] > ids[:-1]) < 0.6, "the rows are not shuffled"


def copy(source, out, sync):
    out.mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, out / path.name)
        if sync:
            with open(out / path.name, "rb") as file:
                os.fsync(file.fileno())


def peak_memory(process):
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024


def time_reshard(source, out, shards, sync, options):
    """The seconds, with the start of the workers, and the peak memory of each."""
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        settings = {"shuffle": True, "seed": 0, "memory": int(options.budget * GB), "sync": sync}
        seconds = timed(
            lambda: mds.reshard(source, out, shards=shards, executor=pool, **settings),
            out,
            lambda out: check_shuffled(source, out),
        )
        return seconds, [peak_memory(worker.pid) for worker in multiprocessing.active_children()]


def time_ray(source, out, home, options):
    """Without Ray's start. Its object store gets the workers' budgets; its heap is not bounded."""
    # These keep Ray on loopback, and from asking metadata servers and sending reports.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",
    )
    import ray

    ray.init(
        "local",
        num_cpus=options.workers,
        resources={"TPU": 0},
        object_store_memory=int(options.workers * options.budget * GB),
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    # Its default of at least 200 blocks would slow it down at these sizes.
    ray.data.DataContext.get_current().read_op_min_num_blocks = 2 * options.workers
    try:
        return timed(
            lambda: mds.ray.write(mds.ray.read(source).random_shuffle(seed=0), out),
            out,
            lambda out: check_shuffled(source, out),
        )
    finally:
        ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=10, help="GB of data")
    parser.add_argument("--budget", type=float, default=1, help="GB of memory for each worker")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--row-bytes", type=int, default=4096)
    parser.add_argument("--folder", help="where to work; keep it short, as Ray's sockets go there")
    parser.add_argument("--no-ray", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        source, out = Path(root, "in"), Path(root, "out")
        files = make_input(source, int(options.size * GB), options.row_bytes)
        print(
            f"{options.size:g} GB in {files} files, rows of {options.row_bytes:,} bytes, "
            f"{options.workers} workers with {options.budget:g} GB each"
        )
        for sync in (False, True):
            copying = timed(lambda sync=sync: copy(source, out, sync), out)
            seconds, peaks = time_reshard(source, out, files, sync, options)
            print("With fsync" if sync else "Without fsync")
            print(f"  copy                     {copying:7.2f} s")
            print(
                f"  mds.reshard              {seconds:7.2f} s  {seconds / copying:5.1f}x  "
                f"workers' peak memory: {', '.join(f'{peak / GB:.2f}' for peak in peaks)} GB",
                flush=True,
            )
        if not options.no_ray:
            seconds = time_ray(source, out, Path(root), options)
            print(f"  Ray Data random_shuffle  {seconds:7.2f} s  {seconds / copying:5.1f}x")


if __name__ == "__main__":
    main()
