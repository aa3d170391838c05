"""Two jobs in one folder, with one held up at each of its steps while the other runs."""

import itertools
import threading
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np

import mds
from mds.storage.io.local import LocalLocation
from mds.storage.io.remote.location import RemoteLocation

DATA = mds.MultiDataSet({"n": np.arange(6)})


class Job(threading.Thread):
    """An in-place reshard that stops before its step number `pause_at`, until it is finished."""

    def __init__(self, folder, options, pause_at):
        super().__init__(daemon=True)
        self._folder, self._options, self._pause_at = folder, options, pause_at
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
                mds.reshard(self._folder, self._folder, shards=1, sync=False, **self._options)
                self.succeeded = True
        finally:
            self._stopped.set()

    def finish(self):
        self._go.set()
        self.join(60)


def _stepping(real):
    def call(*arguments, **options):
        if isinstance(job := threading.current_thread(), Job):
            job.step()
        return real(*arguments, **options)

    return call


def check_every_race(folder, options, stride=1):
    """The first job stops at a step, the second runs to a step, and then both finish."""
    with ExitStack() as stack:
        for kind in (LocalLocation, RemoteLocation):
            for name in ("exists", "entries", "read_children", "put", "replacing", "remove"):
                stack.enter_context(mock.patch.object(kind, name, _stepping(getattr(kind, name))))
        mds.reshard(DATA, folder, shards=1, **options)
        (alone := Job(folder, options, None)).finish()
        assert alone.succeeded
        pairs = list(itertools.product(range(alone.steps), range(alone.steps + 9)))
        for pauses in pairs[::stride]:
            jobs = [Job(folder, options, pause) for pause in pauses]
            for job in jobs:
                job.finish()
            assert mds.load(folder, **options) == DATA, pauses
            assert any(job.succeeded for job in jobs), pauses
