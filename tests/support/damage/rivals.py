"""Two jobs in one folder, with one held up at each of its steps while the other runs."""

import itertools
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest import mock

import numpy as np

import mds
from mds.storage.io.local import LocalLocation
from mds.storage.io.remote.location import RemoteLocation

DATA = mds.MultiDataSet({"n": np.arange(6)})


class PausedThread(threading.Thread):
    """Runs `work`, and pauses before its storage call number `pause_at` until `finish`."""

    def __init__(self, work, pause_at):
        super().__init__(daemon=True)
        self._work, self._pause_at = work, pause_at
        self._stopped, self._go = threading.Event(), threading.Event()
        self.steps, self.succeeded = 0, False
        self.start()
        assert self._stopped.wait(60)

    def step(self):
        self.steps += 1
        if self.steps - 1 == self._pause_at:
            self._stopped.set()
            self._go.wait(60)

    def run(self):
        try:
            with suppress(mds.MdsError):
                self._work()
                self.succeeded = True
        finally:
            self._stopped.set()

    def finish(self):
        self._go.set()
        self.join(60)


def _stepping(real):
    def call(*arguments, **options):
        if isinstance(thread := threading.current_thread(), PausedThread):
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


def check_every_race(folder, options, stride=1):
    """The first job stops at a step, the second runs to a step, and then both finish."""
    reshard = partial(mds.reshard, folder, folder, shards=1, sync=False, **options)
    with _counting_steps():
        mds.reshard(DATA, folder, shards=1, **options)
        (alone := PausedThread(reshard, None)).finish()
        assert alone.succeeded
        pairs = list(itertools.product(range(alone.steps), range(alone.steps + 9)))
        for pauses in pairs[::stride]:
            jobs = [PausedThread(reshard, pause) for pause in pauses]
            for job in jobs:
                job.finish()
            assert mds.load(folder, **options) == DATA, pauses
            assert any(job.succeeded for job in jobs), pauses


def check_every_zarr_race(prefix, options, stride=1):
    """The same for two saves of different sets, to a new prefix and over an old store."""
    sets = [mds.MultiDataSet({name: np.arange(6)}) for name in "ab"]
    with _counting_steps(), mock.patch("mds.storage.io.leases._MAX_BACKOFF_SECONDS", 0):
        DATA.save(f"{prefix}/alone.zarr", **options)
        (
            alone := PausedThread(partial(DATA.save, f"{prefix}/alone.zarr", **options), None)
        ).finish()
        cases = list(itertools.product([False, True], range(alone.steps), range(alone.steps)))
        for number, (is_over, *pauses) in enumerate(cases[::stride]):
            url = f"{prefix}/{number}.zarr"
            if is_over:
                DATA.save(url, **options)
            jobs = [
                PausedThread(partial(s.save, url, **options), p)
                for s, p in zip(sets, pauses, strict=True)
            ]
            for job in jobs:
                job.finish()
            mds.verify(url, **options)
            saved = [data for data, job in zip(sets, jobs, strict=True) if job.succeeded]
            assert mds.load(url, **options) in saved, pauses
