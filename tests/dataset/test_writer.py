"""`mds.Writer`. test_crashes.py interrupts it."""

import gc
import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mds
from mds import MultiDataSet
from mds.storage.io import syscalls
from tests.support import ROOT, WINDOWS, posix_only, python_command, run_python, slow, speech
from tests.support.damage.faults import intercepted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.mds"


def test_w_publishes_at_its_first_commit(path):
    speech(1).save(path)
    with mds.Writer(path) as writer:
        writer.append(speech(2))
        assert len(mds.open(path)) == 1
        writer.commit()
        writer.append(speech(3, steps=7))
        assert len(mds.open(path)) == 2
    assert mds.load(path) == mds.merge([speech(2), speech(3, steps=7)])


@pytest.mark.parametrize("mode", "wa")
def test_an_exception_discards_uncommitted_rows(path, mode):
    large = MultiDataSet(np.arange(10**6))
    large[:3].save(path)

    def interrupted():
        with mds.Writer(path, mode) as writer:
            writer.append(large)
            raise KeyboardInterrupt

    size = path.stat().st_size
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (mds.load(path), path.stat().st_size) == (large[:3], size)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("mode", "wa")
def test_no_rows_give_an_empty_set(path, mode):
    with mds.Writer(path, mode):
        pass
    assert mds.load(path) == MultiDataSet()
    with mds.Writer(path, mode) as writer:
        writer.append(speech()[:0])
    assert mds.load(path) == speech()[:0]


def test_a_mismatched_batch_is_refused_and_the_writer_goes_on(path):
    with mds.Writer(path) as writer:
        writer.append(speech(2))
        with pytest.raises(mds.SchemaError, match=r"'id'.*set\.mds, but float64 in the batch"):
            writer.append(speech(2).replace(labels={"id": np.zeros(2)}))
        writer.append(speech(2))
    assert len(mds.load(path)) == 4
    with pytest.raises(ValueError, match="is closed"):
        writer.append(speech())


def test_single_examples_from_one_reused_buffer_share_blocks(path):
    buffer = np.zeros((1, 8), np.int64)
    with mds.Writer(path) as writer:
        for number in range(1000):
            buffer[:] = number
            writer.append(MultiDataSet(buffer))
    assert mds.load(path).features[0][:, 0].tolist() == list(range(1000))
    assert path.stat().st_size < 1000 * buffer.nbytes + 1000


def test_readers_keep_their_snapshot(path):
    speech().save(path)
    before = mds.open(path)
    with mds.Writer(path, "a") as writer:
        writer.append(speech(20_000, steps=50))  # Large enough to be written at once.
        assert run_python("print(len(mds.load(sys.argv[1])))", path) == "12"
    assert before == pickle.loads(pickle.dumps(before)) == speech()
    assert len(mds.open(path)) == 20_012


def test_an_append_touches_only_the_new_rows(path, monkeypatch):
    with mds.Writer(path, sync=False) as writer:
        for _ in range(300):
            writer.append(MultiDataSet(np.zeros(2000)))
            writer.commit()
    moved, read_at = [], syscalls.read_at
    monkeypatch.setattr(syscalls, "read_at", lambda *a: moved.append(len(a[1])) or read_at(*a))

    def count(call, real, *arguments):
        moved.append(len(arguments[1]) if call == "write_at" else 0)
        return real(*arguments)

    with intercepted(count), mds.Writer(path, "a") as writer:
        writer.append(MultiDataSet(np.ones(1)))
    assert sum(moved) < 10_000
    assert mds.open(path)[-1].features[0].tolist() == [1]


@pytest.mark.parametrize("mode", "wa")
def test_a_second_appender_is_refused(path, mode):
    with mds.Writer(path, mode) as writer:
        if mode == "w":
            writer.commit()
        with pytest.raises(mds.MdsError, match=r"set\.mds is being appended to"):
            mds.Writer(path, "a")
    mds.Writer(path, "a").close()


@pytest.mark.skipif(not WINDOWS, reason="other systems replace an open file")
def test_a_save_over_an_open_writer_is_refused(path):
    with mds.Writer(path, "a") as writer:
        writer.append(speech(2))
        with pytest.raises(PermissionError, match="replaces no open file"):
            speech(5).save(path)
    assert (mds.load(path), os.listdir(path.parent)) == (speech(2), [path.name])


@pytest.mark.parametrize(
    "mode", ["w", pytest.param("a", marks=posix_only("to replace open files"))]
)
def test_a_commit_to_a_replaced_file_is_refused(path, mode):
    writer = mds.Writer(path, mode)
    writer.append(speech(2))
    speech(5).save(path)
    with pytest.raises(mds.SourceChangedError, match="append them again"):
        writer.commit()
    assert mds.load(path) == speech(5)


@pytest.mark.parametrize("name", ["torn-append", "torn-slot"])
def test_appending_mends_what_a_crash_left(path, name):
    path.write_bytes((ROOT / "fixtures" / "v1" / f"{name}.mds").read_bytes())
    old = mds.load(path)
    with mds.Writer(path, "a") as writer:
        writer.append(old)
    mds.verify(path)
    assert mds.load(path) == mds.merge([old, old])


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("extensions", mds.UnsupportedVersionError),
        ("broken/cut", mds.CorruptFileError),
        ("broken/magic", mds.FormatError),
    ],
)
def test_a_file_that_cannot_be_appended_to_is_left_alone(path, name, error):
    path.write_bytes(data := (ROOT / "fixtures" / "v1" / f"{name}.mds").read_bytes())
    with pytest.raises(error):
        mds.Writer(path, "a")
    assert path.read_bytes() == data


@pytest.mark.parametrize("target", ["set.zarr", "memory://set.mds"])
def test_only_local_files(target):
    with pytest.raises(mds.SchemaError, match=r"local \.mds file"):
        mds.Writer(target)


def test_a_writer_that_is_dropped_commits(path):
    writer = mds.Writer(path)
    writer.append(speech())
    del writer
    gc.collect()
    assert os.listdir(path.parent) == [path.name]
    assert mds.load(path) == speech()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        "writer = write()",
        *slow(
            "write()",
            "import threading; threading.Thread(target=write).start()",
            "import threading; type('T', (threading.Thread,), {'run': write})().start()",
        ),
        pytest.param(
            "import multiprocessing as m; m.get_context('fork').Process(target=write).start()",
            marks=[posix_only("fork"), pytest.mark.sweep],
        ),
    ],
)
def test_an_open_writer_commits_unless_an_error_ends_the_work(path, call, fails):
    speech(1).save(path)
    code = f"""
    def write(*_):
        writer = mds.Writer(sys.argv[1])
        writer.append(mds.MultiDataSet(np.zeros((3, 1 << 18))))
        writer.append(mds.MultiDataSet(np.zeros((1, 1 << 18))))
        assert not {fails}
        return writer
    {call}
    """
    done = subprocess.run(python_command(code, path), capture_output=True, text=True)
    assert ("AssertionError" in done.stderr, "ignored" in done.stderr) == (fails, False)
    assert len(mds.open(path)) == (1 if fails else 4)


@pytest.mark.parametrize(
    "call",
    [
        "try: job()\n    except KeyError: sys.exit(1)",
        *slow(
            "for _ in steps(): raise KeyError",
            "job(lambda: sys.exit('bad input'))",
            "next(held := steps()); sys.exit('bad input')",
        ),
        pytest.param(
            "from concurrent.futures import ProcessPoolExecutor as P; import multiprocessing as m\n"
            "    P(1, m.get_context('fork')).submit(job).result()",
            marks=[posix_only("fork"), pytest.mark.sweep],
        ),
    ],
)
def test_a_writer_whose_work_may_have_failed_replaces_nothing(path, call):
    speech().save(path)
    code = f"""
    def job(fail=lambda: dict()[0]):
        writer = mds.Writer(sys.argv[1])
        writer.append(mds.MultiDataSet([1]))
        print("appended", flush=True)
        fail()
    def steps():
        writer = mds.Writer(sys.argv[1])
        writer.append(mds.MultiDataSet([1]))
        print("appended", flush=True)
        yield
    {call}
    """
    done = subprocess.run(python_command(code, path), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "appended\n")
    assert mds.load(path) == speech()


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix_only("fork")), "spawn"])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.sweep
def test_a_child_commits_its_global_writer_unless_it_fails(path, method, fails):
    work = f"""
import builtins, mds
builtins.writer = mds.Writer({str(path)!r})
writer.append(mds.MultiDataSet([1]))
assert not {fails}"""
    code = f"""
    import multiprocessing
    multiprocessing.get_context({method!r}).Process(target=exec, args=({work!r}, {{}})).start()
    """
    subprocess.run(python_command(code), capture_output=True, check=True)
    assert not path.exists() if fails else mds.load(path) == MultiDataSet([1])


@pytest.mark.parametrize("mode", "wa")
@pytest.mark.sweep
def test_sys_exit_commits_what_replaces_nothing(path, mode):
    run_python(
        f"(w := mds.Writer(sys.argv[1], {mode!r})).append(mds.MultiDataSet([1])); sys.exit()", path
    )
    assert mds.load(path) == MultiDataSet([1])


def test_a_writer_is_refused_the_pattern_that_matches_it(path):
    speech().save(path.with_name("part.mds"))
    with pytest.raises(mds.SchemaError, match="one of the sources"), mds.Writer(path) as writer:
        writer.append(mds.open(path.parent))
    assert mds.load(path.parent) == speech()


def test_a_writer_that_got_no_batch_replaces_nothing(path):
    speech().save(path)
    mds.Writer(path).set_attrs({"rate": 1})
    with pytest.raises(mds.SchemaError, match="got no batch"), mds.Writer(path) as writer:
        writer.commit()
    assert os.listdir(path.parent) == [path.name]
    assert mds.load(path) == speech()
    with mds.Writer(path) as writer:
        writer.append(speech()[:0])
    assert mds.load(path) == speech()[:0]


def test_a_batch_whose_attrs_disagree_is_refused_unless_they_are_dropped_or_set(path):
    other = speech(2).replace(attrs={"rate": 8000})
    speech(1).save(path)
    with mds.Writer(path, "a") as writer:
        with pytest.raises(mds.SchemaError, match=r"16000 in .*set.mds, but 8000 in the batch"):
            writer.append(other)
        writer.set_attrs({"rate": 1})
        writer.append(other)
    assert (len(mds.open(path)), mds.open(path).attrs) == (3, {"rate": 1})
    with mds.Writer(path, "a", drop_attrs="rate") as writer:
        writer.append(other)
    assert (len(mds.open(path)), mds.open(path).attrs) == (5, {})


@pytest.mark.parametrize("rows", [10, 3000])
def test_threads_share_a_writer(path, rows):
    def work(number):
        writer.append(MultiDataSet(np.full((rows, 200), number)))
        if number % 3 == 0:
            writer.commit()

    with mds.Writer(path, sync=False) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    batches = mds.load(path).features[0].reshape(12, -1)
    assert sorted(batches.min(axis=1)) == sorted(batches.max(axis=1)) == list(range(12))


@posix_only("fork")
@pytest.mark.parametrize("commits", [*slow(0), 1])
def test_a_forked_child_is_refused_and_disturbs_nothing(path, commits):
    code = f"""
        import os
        data = mds.MultiDataSet([1, 2])
        with mds.Writer(sys.argv[1]) as writer:
            writer.append(data)
            if {commits}:
                writer.commit()
            if not os.fork():
                for call in (lambda: writer.append(data), writer.commit, writer.close):
                    try:
                        call()
                    except mds.MdsError as error:
                        print(error)
                sys.exit()
            os.wait()
            writer.append(data)
    """
    assert run_python(code, path).count("belongs to the process that opened it") == 3
    assert mds.load(path) == MultiDataSet([1, 2, 1, 2])


@posix_only("fork")
def test_a_forked_worker_does_not_keep_the_lock_of_its_killed_parent(path):
    code = """
        import os
        writer = mds.Writer(sys.argv[1], "a")
        if os.fork():
            os._exit(0)
        print(flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(code, path), **pipes) as parent:
        assert parent.stdout.readline() == b"\n", "the worker did not start"
        assert parent.wait() == 0
        mds.Writer(path, "a").close()


def test_a_handler_may_not_append_or_commit_in_the_middle_of_a_call(path):
    def handler(call, real, *arguments):
        for nested in (writer.commit, lambda: writer.append(speech())):
            with pytest.raises(mds.MdsError, match="in the middle of another call"):
                nested()
        return real(*arguments)

    with mds.Writer(path) as writer:
        writer.append(speech())
        with intercepted(handler):
            writer.commit()
    assert mds.load(path) == speech()


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.sweep
def test_a_handler_never_finds_an_import_half_done(path, compression):
    code = f"""
        from tests.support import speech
        batches = [speech(), speech(20_000, steps=50), speech(steps=3)]
        writer = mds.Writer(sys.argv[1], compression={compression!r})
        before = set(sys.modules)
        for batch in batches:
            writer.append(batch)
            writer.commit()
        writer.close()
        print(set(sys.modules) - before)
    """
    assert run_python(code, path) == "set()"


def test_what_a_handler_raises_after_closing_is_not_swallowed(path):
    def handler(call, real, *arguments):
        if not closed:
            closed.append(call)
            writer.close()
            raise TimeoutError
        return real(*arguments)

    writer, closed = mds.Writer(path), []
    writer.append(speech())
    with pytest.raises(TimeoutError), intercepted(handler):
        writer.commit()
    assert mds.load(path) == speech()


@pytest.mark.parametrize("closes", [True, False])
def test_a_writer_that_outlives_its_module_ends_quietly(path, closes):
    code = f"""
        import os
        os.writer = mds.Writer(sys.argv[1])
        os.writer.append(mds.MultiDataSet([1]))
        if {closes}:
            os.writer.close()
        sys.kept = list(sys.modules.values())
    """
    done = subprocess.run(python_command(code, path), capture_output=True)
    assert (done.returncode, done.stderr, len(mds.open(path))) == (0, b"", 1)
