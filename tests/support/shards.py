"""Helpers for the tests of shard sets and of the jobs that write them."""

import pickle
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np

import mds


class Inline(Executor):
    """Runs each task from its pickle, as another machine would, after calling `before`."""

    def __init__(self, before=lambda number: None, times=1):
        self.before, self.times, self.sent = before, times, []

    def submit(self, task):
        self.sent.append(pickle.dumps(task))
        future = Future()
        try:
            self.before(len(self.sent) - 1)
            results = [pickle.loads(self.sent[-1])() for _ in range(self.times)]
            future.set_result(results[0])
        except Exception as error:
            future.set_exception(error)
        return future


def reshard(sources, folder, shards=3, **options):
    return mds.reshard(sources, folder, shards=shards, sync=False, **options)


def shuffled(data, seed):
    """The order that the spec gives."""
    return data[np.argsort(np.random.PCG64(seed).random_raw(len(data)))]


def shard_paths(folder):
    return sorted(Path(folder).glob("mds-shards-*/*.mds"))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def numbers(count):
    return mds.MultiDataSet({"n": np.arange(count)})
