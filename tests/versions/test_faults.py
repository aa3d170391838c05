"""After any fault or race, a folder is its old version or the new one, and a prune clears it."""

import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

import mds
from mds.storage.io import syscalls
from tests.support import python_command, quick_and_full, sampled
from tests.support.damage.faults import Disk, Failure, intercepted, lay_out
from tests.support.damage.interrupts import Breaker, in_own_thread, moments
from tests.support.histories import ADDED, Corpus, check_every_fault, check_every_race, race, words
from tests.support.servers import drivers  # noqa: F401  # It registers plain://.

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and fork")

JOBS = [("append", True), ("commit", True), ("prune", True), ("append", False), ("commit", False)]
each_job = pytest.mark.parametrize(("job", "has_history"), JOBS)


def durably(corpus, job):
    return corpus.prune if job == "prune" else partial(getattr(corpus, job), sync=True)


@pytest.mark.parametrize("kind", ["cut off", "full", "lost reply"])
@each_job
@quick_and_full(5)
def test_a_fault_at_each_step_on_an_object_store(tmp_path, job, has_history, kind, stride):
    check_every_fault(f"memory://{tmp_path.name}", None, job, kind, has_history, stride)


@pytest.mark.parametrize("persistent", [False, True])
@each_job
@quick_and_full(11)
def test_a_disk_that_fills_at_each_system_call(tmp_path, job, has_history, persistent, stride):
    for at in itertools.count(step=stride):
        corpus, has_failed = Corpus(tmp_path, has_history=has_history), True
        failure = Failure(at, persistent, OSError(errno.ENOSPC, "No space left on device"))
        with suppress(OSError), intercepted(failure):
            durably(corpus, job)()
            has_failed = False
        assert corpus.words() == corpus.old + ADDED[job] * (not has_failed), failure.calls
        corpus.check_whole()
        corpus.check_nothing_else_is_left()
        if not failure.happened:
            break
    assert at > 10


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
@each_job
@quick_and_full(11)
def test_a_kill_at_each_system_call(tmp_path, job, has_history, stride):
    found = set()
    for at in itertools.count(step=stride):
        corpus, calls = Corpus(tmp_path, has_history=has_history), itertools.count()

        def die(name, real, *arguments, at=at, calls=calls):
            return os._exit(9) if next(calls) == at else real(*arguments)

        if not (child := os.fork()):
            with suppress(Exception), intercepted(die):
                durably(corpus, job)()
                os._exit(0)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        found.add(tuple(corpus.words()))
        corpus.check_whole()
        corpus.append(9)
        corpus.check_nothing_else_is_left()
        if not status:
            break
    assert found == {tuple(corpus.old), tuple(corpus.old + ADDED[job])}


@linux_only
@pytest.mark.sweep
@each_job
def test_a_power_cut_at_each_system_call(tmp_path, job, has_history):
    corpus, rng, images = Corpus(tmp_path, has_history=has_history), random.Random(0), []
    with closing(Disk(corpus.url)) as disk:

        def record(name, real, *arguments):
            result = real(*arguments)
            disk.record(name, *arguments)
            images.append(disk.after_power_cut(rng))
            return result

        with intercepted(record):
            durably(corpus, job)()
        ended = [disk.after_power_cut(rng) for _ in range(8)]
    new = corpus.old + ADDED[job]
    for image in [*images, *ended]:
        shutil.rmtree(corpus.url)
        lay_out(image, Path(corpus.url))
        assert corpus.words() == new or (corpus.words() == corpus.old and image not in ended)
        corpus.check_whole()


@linux_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("job", ["append", "prune"])
@quick_and_full(61, full=int(os.environ.get("MDS_INTERRUPT_STRIDE", "7")))
@in_own_thread
def test_ctrl_c_leaves_the_old_version_or_the_new(tmp_path, job, stride):
    def trial(breaker):
        corpus = Corpus(tmp_path)
        with suppress(KeyboardInterrupt), breaker:
            getattr(corpus, job)()
        return corpus

    for at in moments(trial, ["publishing.py", "cleanup.py", "pruning.py"])[::stride]:
        corpus = trial(breaker := Breaker(at))
        assert corpus.words() in (corpus.old, corpus.old + ADDED[job]), breaker.lines[-3:]
        corpus.check_whole()
        corpus.append(9)


RACES = [
    *((pair, True) for pair in itertools.product(["append", "commit", "prune"], repeat=2)),
    *((pair, True) for pair in itertools.permutations(["restore", "prune"])),
    *((pair, True) for pair in itertools.permutations(["reshard", "append"])),
    *((pair, False) for pair in [("append",) * 2, ("commit", "append"), ("append", "prune")]),
    *((pair, False) for pair in itertools.permutations(["reshard", "append"])),
]


@pytest.mark.parametrize("race", sampled(RACES, every=3), ids=str)
@quick_and_full(9)
def test_a_rival_at_each_step(tmp_path, race, stride):
    check_every_race(tmp_path, None, *race, stride)


@pytest.mark.sweep
@pytest.mark.parametrize("race", RACES, ids=str)
def test_two_jobs_that_both_stop_on_the_way(tmp_path, race):
    stride = int(os.environ.get("MDS_RACE_STRIDE", "97"))
    check_every_race(f"memory://{tmp_path.name}", None, *race, stride, pauses_both=True)


@pytest.mark.parametrize("error", [OSError("no"), mds.SourceChangedError("another job wrote")])
def test_an_append_that_has_landed_does_not_fail_on_the_copy(tmp_path, monkeypatch, error):
    corpus, write = Corpus(tmp_path), Mock(side_effect=error)
    monkeypatch.setattr("mds.storage.shards.publishing.HistoryJob.write", write)
    corpus.append()
    write.assert_called()
    assert corpus.words() == [*corpus.old, 7]


def test_two_appends_may_begin_a_history_in_the_same_moment(tmp_path):
    for pauses in [(6, 18), (2, 17)]:
        corpus = Corpus(f"memory://{tmp_path.name}", has_history=False)
        assert [job.error for job in race([corpus.append] * 2, pauses)] == [None, None]
        assert corpus.words() == [0, 1, 7, 7]


def test_a_prune_spares_an_append_that_has_only_made_its_subfolder(tmp_path):
    for pause in range(30):
        corpus = Corpus(f"memory://{tmp_path.name}")
        jobs = race([corpus.append, corpus.prune], (2, pause))
        assert [job.error for job in jobs] == [None, None]
        assert corpus.words() == [1, 2, 7]


def test_sixteen_processes_append_at_once_beside_a_prune(tmp_path):
    code = """
        print(flush=True)
        input()
        for number in range(3):
            mds.append(sys.argv[1], mds.MultiDataSet([int(sys.argv[2]) * 3 + number]), sync=False)
    """
    folder, pipes = tmp_path / "corpus", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen(python_command(code, folder, n), **pipes) for n in range(16)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.write(b"\n")
        job.stdin.flush()
    while any(job.poll() is None for job in jobs):
        with suppress(FileNotFoundError):
            mds.prune(folder, keep=3)
        time.sleep(0.2)
    assert [(job.communicate(), job.returncode)[1] for job in jobs] == [0] * 16
    assert sorted(mds.load(folder).features[0]) == list(range(48))
    assert mds.versions(folder)[-1].number == 48


@pytest.mark.parametrize("store", ["no hard links", "plain://host"])
def test_a_store_that_cannot_exclude_a_rival_says_so_and_uses_a_lease(tmp_path, monkeypatch, store):
    monkeypatch.setattr(syscalls, "link", lambda *paths: False)
    monkeypatch.setattr("mds.storage.io.leases._MAX_BACKOFF_SECONDS", 0.05)
    folder = f"{store}{tmp_path.as_posix()}/corpus" if "//" in store else tmp_path / "corpus"
    with (
        pytest.warns(mds.MdsWarning, match="cannot refuse to overwrite"),
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda n: mds.append(folder, words(n), sync=False), range(8)))
    assert mds.load(folder).sort("word") == words(*range(8))


def stall_a_job(corpus, seconds_ago, *markers):
    """As a job on another machine leaves its subfolder."""
    (subfolder := Path(corpus.url) / f"mds-shards-{0:016x}").mkdir()
    then = time.time() - seconds_ago
    (subfolder / f".lease.{'0' * 12}-{'0' * 8}-1.tmp").write_text(f"{then:.0f}")
    for marker in (".running.tmp", *markers):
        (subfolder / marker).write_text(f"{then:.0f} elsewhere")
    words(99).save(subfolder / "00000.mds", sync=False)
    return subfolder


@pytest.mark.parametrize(("seconds_ago", "stays"), [(100, True), (130, False)])
def test_a_prune_spares_a_job_on_another_machine_while_its_lease_lasts(
    tmp_path, seconds_ago, stays
):
    subfolder = stall_a_job(corpus := Corpus(tmp_path), seconds_ago)
    corpus.prune()
    assert subfolder.exists() == stays


def test_a_job_that_stalled_in_its_commit_keeps_a_prune_out_for_an_hour(tmp_path):
    subfolder = stall_a_job(corpus := Corpus(tmp_path), 3500, ".committing.tmp")
    with pytest.raises(BlockingIOError, match=r"nothing was pruned.*in an hour"):
        corpus.prune()
    assert corpus.words(1) == [0, 1]
    corpus.append()
    (subfolder / ".committing.tmp").write_text(f"{time.time() - 3700:.0f} elsewhere")
    corpus.check_nothing_else_is_left()


def test_a_long_job_renews_its_lease(tmp_path, monkeypatch):
    def wait_for_a_renewal(done, total):
        (lease,) = Path(corpus.url).glob("*/.lease.*[0-9].tmp")
        lease.write_text("0")
        while lease.read_text() == "0":
            time.sleep(0.01)
        corpus.prune()

    corpus = Corpus(tmp_path)
    monkeypatch.setattr("mds.storage.io.leases._RENEW_SECONDS", 0.05)
    mds.append(corpus.url, words(7), progress=wait_for_a_renewal, sync=False)
    assert corpus.words() == [1, 2, 7]


def test_a_job_that_wakes_up_late_in_its_commit_does_not_go_on(tmp_path, monkeypatch):
    corpus = Corpus(tmp_path)
    monkeypatch.setattr("mds.storage.shards.claims.LONGEST_COMMIT_SECONDS", -1)
    with pytest.raises(mds.SourceChangedError, match="changed nothing"):
        corpus.append()
    assert corpus.words() == corpus.old


@pytest.mark.parametrize("job", ["append", "prune"])
def test_ctrl_c_while_a_job_clears_its_markers_keeps_its_files(tmp_path, monkeypatch, job):
    def interrupted(subfolder):
        monkeypatch.undo()
        subfolder.child(".committing.tmp").remove()
        raise KeyboardInterrupt

    corpus = Corpus(tmp_path)
    monkeypatch.setattr("mds.storage.shards.cleanup.remove_scratch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        getattr(corpus, job)()
    assert corpus.words() == corpus.old + ADDED[job]
