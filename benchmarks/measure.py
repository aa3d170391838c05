"""Timing two things in turn, and watching memory."""

import gc
import os
import shutil
import statistics
import subprocess
import sys
import textwrap
import time
from typing import NamedTuple


class Result(NamedTuple):
    job: str
    against: str
    ours: float
    theirs: float
    ratio: float
    """Above 1, we are faster."""

    def __str__(self):
        times = f"{self.ours * 1e3:10.3f} ms, {self.against} {self.theirs * 1e3:.3f} ms"
        return f"{self.job:46} {self.ratio:8.2f}x {times}"


def seconds(work):
    start = time.perf_counter()
    kept = work()  # noqa: F841 (freeing the result is not part of the job)
    return time.perf_counter() - start


def compare(job, against, ours, theirs, *, before=lambda: None, rounds=9, per=1):
    """The median ratio over rounds that alternate who goes first, after one to warm up."""
    times = {ours: [], theirs: []}
    for number in range(rounds + 1):
        for work in (ours, theirs)[:: 1 if number % 2 else -1]:
            before()
            gc.collect()
            times[work].append(seconds(work) / per)
    a, b = times[ours][1:], times[theirs][1:]
    ratio = statistics.median(y / x for x, y in zip(a, b, strict=True))
    return Result(job, against, statistics.median(a), statistics.median(b), ratio)


def each_of(read, batches):
    def work():
        for rows in batches:
            read(rows)

    return work


def remove(*paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def drop_from_cache(*paths):
    os.sync()
    for path in paths:
        for file in path.iterdir() if path.is_dir() else [path]:
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


_CHILD = """
import re, sys, time, numpy as np, mds
from benchmarks.workloads import *
def resident(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")
before, mapped, start = resident("VmRSS"), resident("RssFile"), time.perf_counter()
{work}
print(time.perf_counter() - start, resident("VmHWM") - before, resident("RssFile") - mapped)
"""


def in_new_process(setup, work):
    """Seconds, the rise in peak resident memory, and how much of it is mapped files (Linux)."""
    code = _CHILD.format(setup=textwrap.dedent(setup), work=textwrap.dedent(work))
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return tuple(map(float, output.split()))
