"""`map`: its results, its workers, and what is left when either is killed."""

import os
import pickle
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import permutations
from multiprocessing import get_context

import numpy as np
import pytest

import mds
from mds import Field, MultiDataSet, Ragged, SchemaError
from tests.support import flip, posix_only, python_command, speech

NUMBERS = MultiDataSet({"n": np.arange(20)})
DOUBLED = MultiDataSet({"twice": 2 * np.arange(20)})


def doubling(log=None, fails_at=None):
    """Notes the first row of each batch that it finishes."""

    def double(batch):
        if fails_at in batch.features["n"]:
            return 1 // 0
        if log is not None:
            log.append(int(batch.features["n"][0]))
        return {"twice": 2 * batch.features["n"]}

    return double


@pytest.fixture(params=[None, "out.mds", "out.zarr"])
def out(request, tmp_path):
    return request.param and tmp_path / request.param


def test_it_is_the_merge_of_the_results(out, tmp_path):
    def change(batch):
        first = int(batch.labels["id"][0])
        who = Field(np.zeros(first, int), classes=[f"from {first}"])
        return speech(first, steps=first + 1, first=first).replace(labels={"who": who})

    calls = []
    result = speech(7).map(change, batch_size=2, out=out, progress=lambda *call: calls.append(call))
    assert result == mds.merge([change(speech(7)[start:]) for start in (0, 2, 4, 6)])
    assert calls == [(2, 7), (4, 7), (6, 7), (7, 7)]
    assert list(tmp_path.iterdir()) == [out] * bool(out)


@pytest.mark.parametrize(
    "values",
    [
        [None, "text"],
        [None, 1, 2.5],
        [[], None, [[1, 2]]],
        [[None], ["a"], []],
        [None, np.ones(2, np.int8)],
        [[1], [0.5]],
        [1, 2**63, None],
        [1, 2**63, 0.5],
    ],
    ids=str,
)
def test_no_type_depends_on_which_batch_came_first(out, values):
    for order in map(list, permutations(values)):
        result = NUMBERS[: len(order)].map(
            lambda b, order=order: {"x": [order[b.features["n"][0]]]}, batch_size=1, out=out
        )
        assert mds.diff(result, mds.from_table({"x": order})) == []
        result.close() if out else None


def test_columns_may_be_fields_and_may_be_filled_again():
    buffer = np.zeros(10)

    def fill(batch):
        buffer[:] = batch.features["n"]
        return {
            "x": buffer,
            "y": Field(Ragged(buffer, np.arange(11)), mask=buffer > 5),
            "z": ["a"] * 10,
        }

    result = NUMBERS.map(fill, batch_size=10)
    assert list(result.fields) == ["x", "y", "z"]
    assert result.features["x"].tolist() == result.features["y"].values.tolist() == list(range(20))
    assert result.features_masks["y"].sum() == 14


def test_nothing_in_or_out(out):
    assert NUMBERS[:0].map(lambda batch: 1 // 0, out=out) == MultiDataSet()
    assert (
        speech().map(lambda batch: batch[:0], batch_size=5, out=out and out.with_stem("b"))
        == speech()[:0]
    )


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"x": ["a"]}, "int64 in an earlier result, but text in this one"),
        ({"y": [1]}, "not in every input.*; return the same columns"),
        (None, "return a dict of columns"),
        ({"x": [1], "y": []}, "lengths"),
    ],
)
def test_a_bad_result_is_refused_at_its_rows(out, second, problem):
    results = iter([{"x": [1]}, second])
    with pytest.raises(SchemaError, match=f"map, on rows 5-9: .*{problem}"):
        NUMBERS.map(lambda batch: next(results), batch_size=5, out=out)
    assert not (out and out.exists())


def test_an_integer_is_not_rounded_to_fit_later_floats():
    results = iter([{"x": [2**53 + 1]}, {"x": [0.5]}])
    with pytest.raises(SchemaError, match="float64 cannot hold 9007199254740993"):
        NUMBERS.map(lambda batch: next(results), batch_size=10)


@pytest.fixture(params=["here", "workers", "threads", "processes"])
def where(request):
    if request.param in ("here", "workers"):
        yield {"workers": 2 * (request.param == "workers")}
        return
    is_threads = request.param == "threads"
    with (
        ThreadPoolExecutor(2)
        if is_threads
        else ProcessPoolExecutor(1, get_context("spawn")) as pool
    ):
        yield {"executor": pool}


def test_a_lambda_runs_anywhere_and_keeps_its_traceback(where, tmp_path):
    NUMBERS.save(path := tmp_path / "numbers.mds")
    for data in (NUMBERS, mds.open(path)):
        result = data.shuffle(0).map(
            lambda b: {"twice": 2 * b.features["n"]}, batch_size=3, **where
        )
        assert result == DOUBLED.shuffle(0)
    with pytest.raises(ZeroDivisionError) as caught:
        NUMBERS.map(doubling(fails_at=7), batch_size=3, **where)
    told = "".join(traceback.format_exception(caught.value))
    assert "in double" in told
    assert "In map, on rows 6-8" in told


def test_what_cannot_travel_is_named():
    class OddError(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def fail(batch):
        raise OddError(1, 2)

    with pytest.raises(RuntimeError, match="OddError: 1 and 2"):
        NUMBERS.map(fail, workers=1)
    lock = threading.Lock()
    with pytest.raises(SchemaError, match="fn cannot be sent to another process"):
        NUMBERS.map(lambda batch: lock, workers=1)


def test_resume(tmp_path):
    out, log = tmp_path / "out.mds", []
    speech().save(out)
    with pytest.raises(ZeroDivisionError, match="2 finished batches are kept"):
        NUMBERS.map(doubling(log, fails_at=10), batch_size=5, out=out)
    assert mds.load(out) == speech()
    for data, options, changed in [
        (NUMBERS, {"batch_size": 4}, "batch_size"),
        (NUMBERS.replace(labels={"y": np.ones(20)}), {"batch_size": 5}, "fields"),
        (NUMBERS[[*range(19), 0]], {"batch_size": 5}, "the source"),
    ]:
        with pytest.raises(SchemaError, match=f"resume: {changed} is not as it was"):
            data.map(doubling(log), out=out, resume=True, **options)
    assert NUMBERS.copy().map(doubling(log), batch_size=5, out=out, resume=True) == DOUBLED
    assert log == [0, 5, 0, 5, 10, 15]
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    "other",
    [
        lambda n: {"twice": np.where(n == 0, 1, 2 * n)},
        lambda n: {"twice": np.where(n == 14, 1, 2 * n)},
        lambda n: {"twice": 2 * n[1:]},
        lambda n: {"twice": 2 * n, "more": n},
    ],
)
def test_a_resume_under_another_function_is_refused(tmp_path, other):
    options = {"batch_size": 5, "out": tmp_path / "out.mds"}
    with pytest.raises(ZeroDivisionError):
        NUMBERS.map(doubling(fails_at=15), **options)
    with pytest.raises(SchemaError, match=r'(?s)other results.*resume="force".*3 finished'):
        NUMBERS.map(lambda batch: other(batch.features["n"]), resume=True, **options)
    assert NUMBERS.map(doubling(log := []), resume=True, **options) == DOUBLED
    assert log == [0, 10, 15]


def test_results_that_were_padded_and_recoded_when_kept_still_resume(tmp_path):
    def varied(batch, fails=False):
        first = int(batch.features["n"][0])
        assert not (fails and first == 15)
        steps = Field(np.ones((5, 1 + first, 2)), time_axis=1)
        return {"steps": steps, "name": Field([0] * 5, classes=[f"c{first}"])}

    options = {"batch_size": 5, "out": tmp_path / "out.mds"}
    with pytest.raises(AssertionError):
        NUMBERS.map(lambda batch: varied(batch, fails=True), **options)
    assert NUMBERS.map(varied, resume=True, **options) == NUMBERS.map(varied, batch_size=5)


@pytest.mark.parametrize("by_writer", [False, True])
def test_a_later_write_clears_what_a_failed_map_left(tmp_path, by_writer):
    with pytest.raises(ZeroDivisionError):
        NUMBERS.map(doubling(fails_at=15), batch_size=5, out=(out := tmp_path / "out.mds"))
    assert list(tmp_path.iterdir())
    mds.Writer(out).append(NUMBERS) if by_writer else NUMBERS.save(out)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("harm", "redone"),
    [("cut log", [0, 5]), ("cut file", [0, 5]), ("flip", [0, 5]), ("no resume", [0, 5])],
)
def test_what_is_not_whole_is_done_again(tmp_path, harm, redone):
    out, log = tmp_path / "out.mds", []
    with pytest.raises(ZeroDivisionError):
        NUMBERS.map(doubling(fails_at=10), batch_size=5, out=out)
    (rows,), (notes,) = tmp_path.glob(".*/*.mds"), tmp_path.glob(".*/*.jsonl")
    if harm.startswith("cut"):
        os.truncate(file := notes if harm == "cut log" else rows, file.stat().st_size - 5)
    elif harm == "flip":
        flip(rows, 70)
    assert NUMBERS.map(doubling(log), batch_size=5, out=out, resume=harm != "no resume") == DOUBLED
    assert log == [*redone, 10, 15]


@pytest.mark.parametrize("name", ["out.mds", "out.zarr"])
def test_an_out_that_is_in_the_way_is_refused_before_the_work(tmp_path, name):
    (tmp_path / name / "precious").mkdir(parents=True)
    with pytest.raises(OSError, match=r"is a folder|is not replaced"):
        NUMBERS.map(doubling(fails_at=0), out=tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == [name, "precious"]


def test_a_task_of_windows_does_not_carry_their_whole_series():
    class Weighing(ThreadPoolExecutor):
        def submit(self, task):
            assert len(pickle.dumps(task)) < 100_000
            return super().submit(task)

    windows = MultiDataSet({"n": Ragged(np.arange(10**5), [0, 10**5])}).windows("n", 2, stride=999)
    with Weighing(1) as pool:
        assert windows.map(lambda batch: batch, batch_size=40, executor=pool) == windows


def test_two_maps_do_not_share_an_out(tmp_path):
    def inner(batch):
        return NUMBERS.map(doubling(), out=tmp_path / "out.mds")

    with pytest.raises(BlockingIOError, match="another map is writing"):
        NUMBERS.map(inner, out=tmp_path / "out.mds")
    assert list(tmp_path.iterdir()) == []


def test_a_killed_worker(tmp_path):
    def die(batch):
        return os._exit(9) if 15 in batch.features["n"] else {"twice": 2 * batch.features["n"]}

    with pytest.raises(mds.MdsError, match=r"map, on row 1[2-5]: a worker died"):
        NUMBERS.map(die, batch_size=1, out=tmp_path / "out.mds", workers=2)
    log = []
    assert (
        NUMBERS.map(doubling(log), batch_size=1, out=tmp_path / "out.mds", resume="force")
        == DOUBLED
    )
    assert log[0] > 10


def is_running(process):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", process], capture_output=True, text=True
    ).stdout
    return bool(state.strip()) and "Z" not in state


@posix_only("SIGKILL and ps")
def test_a_killed_parent(tmp_path):
    NUMBERS.save(path := tmp_path / "numbers.mds")
    code = """
    import os, time
    def slow(batch):
        if batch.features["n"][0] >= 10:
            os.write(1, b"%d\\n" % os.getpid())  # In one piece, as both workers write.
            time.sleep(600)
        return {"twice": 2 * batch.features["n"]}
    def tell(done, total):
        if done == 10:
            print("", flush=True)
    mds.open(sys.argv[1]).map(slow, batch_size=5, out=sys.argv[2], workers=2, progress=tell)
    """
    out = tmp_path / "out.mds"
    with subprocess.Popen(
        python_command(code, path, out), stdout=subprocess.PIPE, text=True
    ) as parent:
        workers = "".join(parent.stdout.readline() for _ in range(3)).split()
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline, "a worker outlived its parent"
        time.sleep(0.05)
    assert len(workers) == 2
    assert not out.exists()
    log = []
    assert mds.open(path).map(doubling(log), batch_size=5, out=out, resume="force") == DOUBLED
    assert log == [10, 15]
    assert sorted(tmp_path.iterdir()) == [path, out]


def test_quick_batches_travel_together_and_none_is_lost(tmp_path):
    data, out, log = MultiDataSet({"n": np.arange(600)}), tmp_path / "out.mds", []
    with ThreadPoolExecutor(2) as pool, pytest.raises(ZeroDivisionError, match="on rows 500-501"):
        data.map(doubling(fails_at=501), batch_size=2, out=out, executor=pool)
    assert len(next(tmp_path.glob(".*/*.jsonl")).read_text().splitlines()) < 250
    result = data.map(doubling(log), batch_size=2, out=out, resume=True)
    assert result == MultiDataSet({"twice": 2 * np.arange(600)})
    assert log[-50:] == list(range(500, 600, 2))
    assert len(log) < 100


@pytest.mark.parametrize(
    "column", [[1, 2], [0.5, 2.0], [[1], []], [[2**63], [1]], [True, False], np.ones((2, 3), ">i2")]
)
def test_columns_are_as_from_table_makes_them(column):
    assert NUMBERS.map(lambda batch: {"x": column}) == mds.from_table({"x": column})


@pytest.mark.parametrize("rows", [np.array, list, Ragged.from_rows, lambda rows: Field(rows)])
@pytest.mark.parametrize("dtypes", ["qd", "dq"])
def test_numpy_rows_of_integers_and_of_floats_do_not_mix_across_batches(out, rows, dtypes):
    def decode(batch):
        return {"audio": rows([np.ones(3, dtypes[batch.features["n"][0] // 10])])}

    for resume in (False, bool(out)):
        with pytest.raises(SchemaError, match=r"rows 10-19: .*'audio'.* beside"):
            NUMBERS.map(decode, batch_size=10, out=out, resume=resume)
