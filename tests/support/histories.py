"""Jobs on a history, with a fault or a rival at each of their calls to the store."""

import errno
import itertools
import re
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from unittest import mock

import fsspec
import numpy as np

import mds
from mds.base.errors import TransferError
from mds.storage.io.local import LocalLocation
from mds.storage.io.remote.location import RemoteLocation
from tests.support.damage.rivals import PausingJob

WRITES = ("put", "create", "replacing")
CALLS = (*WRITES, "remove", "exists", "entries", "read_children")


def words(*numbers):
    return mds.MultiDataSet({"word": np.array([f"<word{n}>" for n in numbers], "S10")})


class Corpus:
    """A new folder whose first version, a plain shard set, has the words 0 and 1.

    With `has_history`, version 2 adds word 2, and version 3 drops word 0.
    """

    def __init__(self, parent, options=None, has_history=True):
        self.url, self.options = f"{parent}/{uuid.uuid4().hex}", {"storage_options": options}
        self.store = fsspec.url_to_fs(self.url, **(options or {}))[0]
        mds.reshard(words(0, 1), self.url, shards=1, sync=False, **self.options)
        if has_history:
            self.append(2)
            self.open().select([1, 2]).commit(self.url, sync=False, **self.options)
        self.old = self.words()

    def open(self, version=None):
        return mds.open(self.url, version=version, **self.options)

    def words(self, version=None):
        return [int(word[5:-1]) for word in self.open(version).features["word"][:]]

    def append(self, word=7, sync=False):
        mds.append(self.url, words(word), sync=sync, **self.options)

    def commit(self, word=8, sync=False):
        mds.open([self.open(), words(word)]).commit(self.url, sync=sync, **self.options)

    def restore(self):
        self.open(1).commit(self.url, sync=False, **self.options)

    def reshard(self):
        mds.reshard(self.url, self.url, shards=1, sync=False, **self.options)

    def prune(self):
        mds.prune(self.url, **self.options)

    def files(self):
        self.store.invalidate_cache()
        return self.store.find(self.url)

    def check_whole(self):
        mds.verify(self.url, **self.options)
        for each in mds.versions(self.url, **self.options):
            assert len(self.words(each.number)) == each.rows

    def check_nothing_else_is_left(self):
        """After a prune, the folder holds each word of its one version once, and no other."""
        words_before = self.words()
        self.prune()
        stored = b"".join(map(self.store.cat_file, files := self.files()))
        assert sorted(map(int, re.findall(rb"<word(\d+)>", stored))) == sorted(words_before)
        assert not [name for name in files if ".tmp" in name]
        assert self.words() == words_before


ADDED = {"append": [7], "commit": [8], "prune": [], "reshard": []}


@contextmanager
def hooked(hook):
    """Send each call of a location through `hook(name, call)`. No job waits for long."""

    def wrap(name, real):
        @contextmanager
        def replacing(*arguments, **options):
            with ExitStack() as stack:
                yield stack.enter_context(real(*arguments, **options))
                hook(name, stack.close)

        def call(*arguments, **options):
            return hook(name, lambda: real(*arguments, **options))

        return replacing if name == "replacing" else call

    def back_off(seconds=None):
        hook("back_off", lambda: time.sleep(0.001))

    with ExitStack() as stack:
        for kind, name in itertools.product((LocalLocation, RemoteLocation), CALLS):
            stack.enter_context(mock.patch.object(kind, name, wrap(name, getattr(kind, name))))
        for module in ("io.leases", "shards.publishing", "shards.pruning"):
            stack.enter_context(mock.patch(f"mds.storage.{module}.back_off", back_off))
        stack.enter_context(mock.patch("mds.storage.shards.publishing._RETRY_SECONDS", (0, 0)))
        yield


class Fault:
    """At write or delete number `at`: the job is cut off, the store is full, or a reply is lost."""

    def __init__(self, kind, at):
        self._kind, self._left, self.happened = kind, at, False

    def __call__(self, name, call):
        is_now = False
        if name in (*WRITES, "remove"):
            is_now, self._left = self._left == 0, self._left - 1
        self.happened |= is_now
        if self._kind == "cut off" and self.happened:
            raise TransferError("the connection is gone")
        if self._kind == "full" and self.happened and name in WRITES:
            raise OSError(errno.ENOSPC, "No space left on device")
        result = call()
        if self._kind == "lost reply" and is_now:
            raise TransferError("no reply came")
        return result


def check_every_fault(parent, options, job, kind, has_history=True, stride=1):
    outcomes = set()
    for at in itertools.count(step=stride):
        corpus, error = Corpus(parent, options, has_history), None
        try:
            with hooked(fault := Fault(kind, at)):
                getattr(corpus, job)()
        except OSError as raised:
            error = raised
        new = corpus.old + ADDED[job]
        if error is None:
            assert corpus.words() == new, at
        elif "not known whether" in str(error):
            assert corpus.words() in (corpus.old, new), at
        else:  # So it is safe to run the job again.
            assert corpus.words() == corpus.old, (at, error)
        outcomes.add(error is None)
        corpus.check_whole()
        corpus.append(9)
        corpus.check_nothing_else_is_left()
        if not fault.happened:
            break
    assert outcomes == {True, False}


def race(works, pauses):
    """Each job in turn runs to its pause, or until it must wait. Then each in turn goes on."""
    stopped = threading.Event()

    def hook(name, call):
        if name == "back_off":
            stopped.set()
        elif isinstance(job := threading.current_thread(), PausingJob):
            job.step()
        return call()

    jobs = [PausingJob(work, pause, stopped) for work, pause in zip(works, pauses, strict=True)]
    with hooked(hook):
        for job, begin in [*((j, j.start) for j in jobs), *((j, j.go.set) for j in jobs)]:
            stopped.clear()
            begin()
            while job.is_alive() and not stopped.wait(0.01):
                pass
        for job in jobs:
            job.join(60)
            assert not job.is_alive()
    return jobs


def check_every_race(parent, options, names, has_history=True, stride=1, pauses_both=False):
    """The first job stops at each step. The second runs to its end, or also stops at each step."""

    def run(pauses):
        corpus = Corpus(parent, options, has_history)
        return corpus, race([getattr(corpus, name) for name in names], pauses)

    first, second = (job.steps for job in run([None, None])[1])
    cases = itertools.product(range(first), range(second) if pauses_both else [None])
    for pauses in list(cases)[::stride]:
        corpus, jobs = run(pauses)
        for name, job in zip(names, jobs, strict=True):
            may_fail = name != "append" or "reshard" in names
            assert job.error is None or (may_fail and isinstance(job.error, mds.MdsError)), (
                pauses,
                job.error,
            )
        done = [name for name, job in zip(names, jobs, strict=True) if job.error is None]
        assert done or not has_history, pauses
        if "restore" in done:
            assert corpus.words() in ([0, 1], [0, 1, 7]), pauses
        else:
            landed = [word for name in done for word in ADDED[name]]
            assert sorted(corpus.words()) == sorted(corpus.old + landed), pauses
        corpus.check_whole()
        corpus.check_nothing_else_is_left()
