"""Two jobs in one folder, with one held up at each of its steps while the other runs."""

import itertools
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np

import mds
from mds.storage.io.local import LocalLocation
from mds.storage.io.remote.location import RemoteLocation

DATA = mds.MultiDataSet({"n": np.arange(6)})


class PausingJob(threading.Thread):
    """Runs `work`, and pauses before its storage call number `pause_at` until it gets `go`."""

    def __init__(self, work, pause_at, stopped):
        super().__init__(daemon=True)
        self._work, self._pause_at, self._stopped = work, pause_at, stopped
        self.go, self.steps, self.error = threading.Event(), 0, None

    def step(self):
        self.steps += 1
        if self.steps - 1 == self._pause_at:
            self._stopped.set()
            self.go.wait(60)

    def run(self):
        try:
            self._work()
        except Exception as error:
            self.error = error
        self._stopped.set()

    def finish(self):
        self.go.set()
        self.join(60)
        assert not self.is_alive()
        assert isinstance(self.error, mds.MdsError | None), self.error


def _paused(work, pause_at):
    (job := PausingJob(work, pause_at, stopped := threading.Event())).start()
    assert stopped.wait(60)
    return job


def _stepping(real):
    def call(*arguments, **options):
        if isinstance(thread := threading.current_thread(), PausingJob):
            thread.step()
        return real(*arguments, **options)

    return call


@contextmanager
def _counting_steps():
    with ExitStack() as stack:
        for kind in (LocalLocation, RemoteLocation):
            for name in ("exists", "entries", "read_children", "put", "replacing", "remove"):
                stack.enter_context(mock.patch.object(kind, name, _stepping(getattr(kind, name))))
        yield


def check_every_reshard_race(folder, options, stride=1):
    """The first job stops at a step, the second runs to a step, and then both finish."""
    reshard = partial(mds.reshard, folder, folder, shards=1, sync=False, **options)
    with _counting_steps():
        mds.reshard(DATA, folder, shards=1, **options)
        (alone := _paused(reshard, None)).finish()
        assert not alone.error
        pairs = list(itertools.product(range(alone.steps), range(alone.steps + 9)))
        for pauses in pairs[::stride]:
            jobs = [_paused(reshard, pause) for pause in pauses]
            for job in jobs:
                job.finish()
            assert mds.load(folder, **options) == DATA, pauses
            assert any(not job.error for job in jobs), pauses


def check_every_zarr_race(prefix, options, stride=1):
    """The same for two saves of different sets, to a new prefix and over an old store."""
    sets = [mds.MultiDataSet({name: np.arange(6)}) for name in "ab"]
    with _counting_steps(), mock.patch("mds.storage.io.leases._MAX_BACKOFF_SECONDS", 0):
        DATA.save(f"{prefix}/alone.zarr", **options)
        (alone := _paused(partial(DATA.save, f"{prefix}/alone.zarr", **options), None)).finish()
        cases = list(itertools.product([False, True], range(alone.steps), range(alone.steps)))
        for number, (is_over, *pauses) in enumerate(cases[::stride]):
            url = f"{prefix}/{number}.zarr"
            if is_over:
                DATA.save(url, **options)
            jobs = [
                _paused(partial(s.save, url, **options), p)
                for s, p in zip(sets, pauses, strict=True)
            ]
            for job in jobs:
                job.finish()
            mds.verify(url, **options)
            saved = [data for data, job in zip(sets, jobs, strict=True) if not job.error]
            assert mds.load(url, **options) in saved, pauses
