"""Ctrl-C, or a signal handler, at any line."""

import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import mds
from tests.support import quick_and_full
from tests.support.damage.interrupts import Breaker, in_own_thread, moments, open_descriptors

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc"),
    # Python reports and drops an interrupt that falls while it closes an abandoned generator.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore:.*never closed"),
]


def numbered(start, stop):
    return mds.MultiDataSet({"n": np.arange(start, stop)})


OLD, NEW = numbered(0, 2), numbered(2, 5)
# With the buffer below, the second is written at once and the others wait.
BATCHES = [numbered(2, 3), numbered(3, 300), numbered(300, 301)]


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr("mds.storage.binary.growing._BUFFER_BYTES", 24_000)


@pytest.fixture(autouse=True)
def no_collector():
    """Nothing may wait for the garbage collector to release it."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def rows_at(path):
    with mds.open(path) as lazy:
        return lazy.features["n"][:].tolist() if len(lazy) else []


def assert_nothing_is_left(path, descriptors, breaker):
    assert os.listdir(path.parent) == [path.name], breaker.lines[-3:]
    assert open_descriptors() == descriptors, breaker.lines[-3:]


JOBS = {
    "set.mds": lambda path: NEW.save(path),
    "set.zarr": lambda path: NEW.save(path),
    "shards": lambda path: mds.reshard(NEW, path, shards=1),
}


@pytest.mark.parametrize("name", JOBS)
@quick_and_full(47)
@in_own_thread
def test_a_save_leaves_the_old_set_or_the_new(tmp_path, name, stride):
    path = tmp_path / name

    def trial(breaker):
        if name == "shards":
            mds.reshard(OLD, path, shards=1, sync=False)  # It is refused if the folder is locked.
        else:
            OLD.save(path, sync=False)
        with suppress(KeyboardInterrupt), breaker:
            JOBS[name](path)

    descriptors, found = open_descriptors(), set()
    for at in moments(trial)[::-stride]:  # From the last, which is after the commit.
        trial(breaker := Breaker(at))
        assert_nothing_is_left(path, descriptors, breaker)
        found.add(tuple(rows_at(path)))
        gc.collect(1)
    assert found == {(0, 1), (2, 3, 4)}


class Script:
    """Appends `BATCHES` with a commit before the last, and notes how far it came."""

    def __init__(self, path, mode):
        self.path, self.mode, self.writer = path, mode, None
        OLD.save(path, sync=False)
        self.appended = self.committed = 2

    def run(self):
        with mds.Writer(self.path, self.mode, sync=False) as self.writer:
            for batch in BATCHES:
                if batch is BATCHES[-1]:
                    self.writer.commit()
                    self.committed = self.appended
                self.writer.append(batch)
                self.appended += len(batch)
        self.committed = self.appended

    def end(self):
        """Where the file's rows end. They must be whole batches, in order."""
        mds.verify(self.path)
        rows = rows_at(self.path)
        first = 0 if self.mode == "a" or rows == [0, 1] else 2
        assert rows == list(range(first, first + len(rows)))
        assert first + len(rows) in (2, 3, 300, 301)
        return first + len(rows)


@pytest.mark.parametrize("mode", "wa")
@quick_and_full(47)
@in_own_thread
def test_a_writer_keeps_its_commits_and_lets_go(tmp_path, mode, stride):
    def trial(breaker):
        script = Script(tmp_path / "set.mds", mode)
        with suppress(KeyboardInterrupt), breaker:
            script.run()
        script.writer = None
        return script

    descriptors = open_descriptors()
    for at in moments(trial)[::stride]:
        script = trial(breaker := Breaker(at))
        assert_nothing_is_left(script.path, descriptors, breaker)
        assert script.end() >= script.committed
        gc.collect(1)


@pytest.mark.parametrize("mode", "wa")
@quick_and_full(47)
@in_own_thread
def test_a_writer_goes_on_after_an_interrupt(tmp_path, mode, stride):
    path = tmp_path / "set.mds"

    def trial(breaker):
        numbered(0, 0).save(path, sync=False)
        with mds.Writer(path, mode, sync=False) as writer:
            writer.append(numbered(0, 3))
            with suppress(KeyboardInterrupt), breaker:
                writer.append(BATCHES[1])
                writer.commit()
            with ThreadPoolExecutor(1) as other:  # It would hang on a lock that was left held.
                other.submit(writer.append, numbered(1000, 1300)).result(60)

    for at in moments(trial)[::stride]:
        trial(Breaker(at))
        mds.verify(path)
        assert rows_at(path) in ([*range(end), *range(1000, 1300)] for end in (3, 300))
        gc.collect(1)


@pytest.mark.parametrize("then", ["exit", "return"])
@pytest.mark.parametrize("mode", "wa")
@quick_and_full(47)
@in_own_thread
def test_a_handler_that_closes_a_writer_saves_every_appended_row(tmp_path, mode, then, stride):
    def trial(breaker):
        nonlocal script
        script = Script(tmp_path / "set.mds", mode)
        try:
            with suppress(SystemExit), breaker:
                script.run()
        except ValueError as error:
            return str(error)
        return "is closed"

    def handler():
        if script.writer is not None:
            script.writer.close()
            shutil.copy(script.path, tmp_path / "at once.mds")  # As `os._exit` would leave it.
            if then == "exit":
                sys.exit()

    script = None
    for at in moments(trial)[::stride]:
        (tmp_path / "at once.mds").unlink(missing_ok=True)
        said = trial(breaker := Breaker(at, handler))
        assert "is closed" in said or ("no batch" in said and script.end() == 2), breaker.lines[-3:]
        assert script.end() >= script.appended, breaker.lines[-3:]
        if (tmp_path / "at once.mds").exists():
            assert (tmp_path / "at once.mds").read_bytes() == script.path.read_bytes()
        gc.collect(1)


@pytest.mark.parametrize("where", ["memory", "file", "zstd"])
@quick_and_full(47)
@in_own_thread
def test_batches_neither_skip_nor_repeat(tmp_path, monkeypatch, where, stride):
    monkeypatch.setattr("mds.loader.prefetch._MEASURED_ROWS", 2)
    data = mds.MultiDataSet({"n": np.arange(8), "zeros": np.zeros((8, 50))})
    data.save(tmp_path / "set.mds", compression="zstd" if where == "zstd" else None)

    def trial(breaker):
        batches = (data if where == "memory" else mds.open(tmp_path / "set.mds")).batches(2)
        seen = []
        with suppress(KeyboardInterrupt), breaker:
            while (batch := next(batches, None)) is not None:
                seen.append(batch)
        while (batch := next(batches, None)) is not None:
            seen.append(batch)
        return seen

    for at in moments(trial)[::stride]:
        assert [batch.features["n"][0] for batch in trial(Breaker(at))] == [0, 2, 4, 6]


@pytest.mark.parametrize("as_file_object", [False, True])
@quick_and_full(47)
@in_own_thread
def test_a_read_leaves_no_lock_and_no_descriptor(tmp_path, as_file_object, stride):
    data = mds.MultiDataSet({"n": np.zeros((8, 50))})
    data.save(path := tmp_path / "set.mds", compression="zstd")

    def trial(breaker):
        lazy = None
        with open(path, "rb") as file:
            with suppress(KeyboardInterrupt), breaker:
                lazy = mds.open(file if as_file_object else path)
                lazy[[3, 1]]
                lazy.close()
            with ThreadPoolExecutor(1) as other:
                assert other.submit(lambda: (lazy or mds.open(path))[[5]]).result(60) == data[5]

    descriptors = open_descriptors()
    for at in moments(trial)[::stride]:
        trial(breaker := Breaker(at))
        assert_nothing_is_left(path, descriptors, breaker)
