"""After any failure, the old set or the new one is there, whole."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import mds
from mds.storage.io import syscalls
from tests.support import python_command, run_python, slow, speech
from tests.support.damage.faults import Disk, Failure, intercepted, lay_out

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, signals and rlimits")

OLD = speech(3).replace(features={"audio": None}, labels=None, metadata=None)
NEW = speech(4, first=3).replace(features={"audio": None}, labels=None, metadata=None)
BOTH = mds.merge([OLD, NEW])


def save(path, reached, sync=True):
    NEW.save(path, sync=sync)
    reached()


def save_without_exchange(path, reached, sync=True):
    with mock.patch.object(syscalls, "exchange", return_value=False):
        save(path, reached, sync)


def merge_over_an_input(path, reached, sync=True):
    mds.merge([path, NEW], out=path, sync=sync)
    reached()


def writing(mode):
    def job(path, reached, sync=True):
        with mds.Writer(path, mode, sync=sync) as writer:
            for _ in range(2):
                writer.append(NEW)
                writer.commit()
                reached()

    return job


# For each job: its target, and what that holds at first and after each step. None is no file.
JOBS = {
    "save": (save, "set.mds", [OLD, NEW]),
    "first save": (save, "new/set.mds", [None, NEW]),
    "zarr": (save, "set.zarr", [OLD, NEW]),
    "first zarr": (save, "set.zarr", [None, NEW]),
    "zarr in two renames": (save_without_exchange, "set.zarr", [OLD, NEW]),
    "merge": (merge_over_an_input, "set.mds", [OLD, BOTH]),
    "append": (writing("a"), "set.mds", [OLD, BOTH, mds.merge([BOTH, NEW])]),
    "write": (writing("w"), "set.mds", [OLD, NEW, mds.merge([NEW, NEW])]),
}
MAIN_JOBS = ["save", "zarr", "append"]
each_job = pytest.mark.parametrize(
    "job", [*MAIN_JOBS, *slow(*(job for job in JOBS if job not in MAIN_JOBS))]
)


def prepare(folder, name, old):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if old is not None:
        old.save(folder / name, sync=False)
    return folder / name


def found_at(path):
    try:
        return mds.load(path)
    except FileNotFoundError:
        return None
    except mds.MdsError as error:
        return str(error)


@pytest.mark.parametrize("how", ["once", *slow("from then on", "interrupt")])
@each_job
def test_each_call_fails_in_turn(tmp_path, job, how):
    work, name, states = JOBS[job]
    for at in itertools.count():
        path, steps = prepare(tmp_path / "work", name, states[0]), []
        failure = Failure(
            at, how == "from then on", KeyboardInterrupt() if how == "interrupt" else None
        )
        raised = None
        try:
            with intercepted(failure):
                work(path, lambda steps=steps: steps.append(1))
        except (OSError, KeyboardInterrupt) as error:
            raised = error
        assert found_at(path) in states[len(steps) : len(steps) + 2], failure.calls
        assert raised or len(steps) == len(states) - 1
        assert not list(tmp_path.rglob("*.tmp")), failure.calls
        if not failure.happened:
            break
        if isinstance(raised, OSError):
            assert str(path) in str(raised)
        if states[0] is not None:
            work(path, lambda: None, sync=False)  # Nothing is left that bars another try.
            mds.verify(path)
    assert {"write_at", "sync"} <= set(failure.calls)


def power_cuts(tmp_path, job, sync):
    """Yield what a power cut leaves after each call, and the states that are allowed then."""
    work, name, states = JOBS[job]
    path, chance = prepare(tmp_path / "work", name, states[0]), random.Random(0)
    images, steps = {}, []

    def cut(allowed):
        for _ in range(12):
            image = disk.after_power_cut(chance)
            images[repr(image), len(steps), allowed] = image, states[len(steps) :][:allowed]

    def hook(call, real, *arguments):
        result = real(*arguments)
        disk.record(call, *arguments)
        cut(allowed=2)
        return result

    with closing(Disk(tmp_path / "work")) as disk, intercepted(hook):
        work(path, lambda: (steps.append(1), cut(allowed=1)), sync)
    for number, (image, allowed) in enumerate(images.values()):
        lay_out(image, tmp_path / str(number))
        yield found_at(tmp_path / str(number) / name), allowed


@each_job
def test_a_power_cut_leaves_a_whole_set_and_loses_no_finished_step(tmp_path, job):
    outcomes = list(power_cuts(tmp_path, job, sync=True))
    for found, allowed in outcomes:
        assert found in allowed
    assert all(state in [found for found, _ in outcomes] for state in JOBS[job][2])


@pytest.mark.parametrize("job", MAIN_JOBS)
def test_without_sync_a_power_cut_can_lose_data_but_never_falsifies_it(tmp_path, job):
    outcomes = list(power_cuts(tmp_path, job, sync=False))
    assert any(found not in allowed for found, allowed in outcomes)
    assert all(isinstance(found, str | None) or found in JOBS[job][2] for found, _ in outcomes)


def kill_after(code, path, lines):
    """Kill a writer that is in full flow, and return the last step that it reported."""
    with subprocess.Popen(python_command(code, path), stdout=subprocess.PIPE) as process:
        reported = [process.stdout.readline() for _ in range(lines)]
        # Some work of our own, so that the kill falls at another point each time.
        os.urandom(random.Random(lines).randrange(3_000_000))
        process.send_signal(signal.SIGKILL)
        return int([*reported, *process.stdout][-1])


@pytest.mark.sweep
def test_a_killed_save_leaves_a_whole_set_and_no_false_shard(path):
    code = """
        for number in range(10**6):
            mds.MultiDataSet(np.full((1000, 500), number)).save(sys.argv[1], sync=False)
            sys.stdout.write(f"{number}\\n"); sys.stdout.flush()
    """
    for lines in (1, 2, 5):
        last = kill_after(code, path, lines)
        for source in (path, path.parent, path.parent / "*"):
            values = mds.load(source).features[0]
            assert values.shape == (1000, 500)
            assert set(np.unique(values)) in ({last}, {last + 1})


@pytest.mark.sweep
def test_a_killed_appender_loses_no_commit(tmp_path):
    code = """
        with mds.Writer(sys.argv[1], "a", sync=False) as writer:
            rows = len(mds.open(sys.argv[1]))
            while True:
                writer.append(mds.MultiDataSet(np.arange(rows, rows + 50_000)))
                writer.commit()
                rows += 50_000
                sys.stdout.write(f"{rows}\\n"); sys.stdout.flush()
    """
    for lines in (1, 2, 3, 5):
        last = kill_after(code, tmp_path / "set.mds", lines)
        values = mds.load(tmp_path / "set.mds").features[0]
        assert len(values) in (last, last + 50_000)
        assert np.array_equal(values, np.arange(len(values)))


@pytest.mark.parametrize("job", MAIN_JOBS)
def test_a_full_disk(tmp_path, job):
    work, name, states = JOBS[job]
    path = prepare(tmp_path / "work", name, OLD)

    def no_room(call, real, *arguments):
        if call == "write_at" and len(arguments[1]) > 30:
            real(arguments[0], arguments[1][:30], arguments[2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with pytest.raises(OSError, match=f"No space left.*{name}"), intercepted(no_room):
        work(path, lambda: None)
    assert mds.load(path) == states[0]
    assert os.listdir(path.parent) == [name]


@pytest.mark.sweep
def test_the_kernel_refuses_to_grow_a_file(path):
    OLD.save(path)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            mds.MultiDataSet(np.zeros(10**6)).save(sys.argv[1])
        except OSError as error:
            print(error.errno)
    """
    assert run_python(code, path) == str(errno.EFBIG)
    assert mds.load(path) == OLD
    assert os.listdir(path.parent) == [path.name]


def test_a_failed_append_adds_nothing_and_the_writer_goes_on(tmp_path):
    large = mds.MultiDataSet(np.arange(10**6))
    with mds.Writer(tmp_path / "set.mds") as writer:
        writer.append(large[:5])
        with pytest.raises(OSError, match="Input/output"), intercepted(Failure(3)):
            writer.append(large)
        writer.append(large[5:9])
    assert mds.load(tmp_path / "set.mds") == large[:9]
    mds.verify(tmp_path / "set.mds")
