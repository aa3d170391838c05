import multiprocessing
import pickle
import tempfile
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.distributed import shuffling
from mds.distributed.workers import results_in_order, to_runner
from tests.support import peak_bytes, speech, strategies
from tests.support.shards import Inline, files, numbers, reshard, shard_paths, shuffled


@given(
    sets=strategies.shards(promote=True),
    shards=st.integers(1, 6),
    seed=st.none() | st.integers(0, 9),
    memory=st.sampled_from([400, 3000, 10**9]),
    compression=st.sampled_from([None, "zstd"]),
    stored=st.booleans(),
)
def test_the_result_is_the_merge(sets, shards, seed, memory, compression, stored):
    expected = mds.merge(sets, promote=True)
    with tempfile.TemporaryDirectory() as root:
        for number in range(0, len(sets) * stored, 2):
            sets[number].save(f"{root}/{number}.mds", sync=False)
            sets[number] = f"{root}/{number}.mds"
        result = reshard(
            sets,
            f"{root}/out",
            shards,
            shuffle=seed is not None,
            seed=seed,
            memory=max(memory, expected.nbytes // 10),
            promote=True,
            compression=compression,
        )
        assert mds.diff(result, expected if seed is None else shuffled(expected, seed)) == []
        mds.verify(f"{root}/out")
        lengths = [len(mds.open(path)) for path in shard_paths(f"{root}/out")]
        assert len(lengths) == shards
        assert max(lengths) - min(lengths) <= 1
        assert len(files(Path(root, "out"))) == shards + 2


@pytest.mark.parametrize(("shards", "memory"), [(1, 9000), (7, 9000), (40, 30_000), (7, 10**9)])
def test_the_order_depends_on_the_seed_alone(tmp_path, shards, memory):
    data = speech(300)
    data[:100].save(tmp_path / "a.zarr")
    sources = [tmp_path / "a.zarr", data[100:]]
    result = reshard(sources, tmp_path / "out", shards, shuffle=True, seed=5, memory=memory)
    assert result == shuffled(data, 5)


def test_processes_and_repeated_tasks_give_the_same(shard_set, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for executor in (pool, Inline(times=2)):
            options = {"shuffle": True, "seed": 1, "memory": 2000, "executor": executor}
            assert reshard(shard_set, tmp_path / "out", **options) == shuffled(speech(12), 1)


def test_no_seed_draws_one(tmp_path):
    first = reshard(numbers(50), tmp_path, shuffle=True).load()
    assert first != reshard(numbers(50), tmp_path, shuffle=True)


def test_every_order_is_as_likely_even_when_keys_are_equal():
    counts = Counter(
        tuple(shuffling.sort_order(shuffling.sort_keys(seed, range(3)) >> 63, seed))
        for seed in range(1800)
    )
    assert len(counts) == 6
    assert sum((count - 300) ** 2 / 300 for count in counts.values()) < 20.5  # p = 0.001


def test_equal_keys_do_not_let_the_plan_in(tmp_path, monkeypatch):
    keys = shuffling.sort_keys
    monkeypatch.setattr(shuffling, "sort_keys", lambda *given: keys(*given) >> 61 << 61)
    one, other = (
        reshard(numbers(200), tmp_path / name, shards, shuffle=True, seed=0, memory=memory)
        for name, shards, memory in (("a", 9, 3000), ("b", 2, 10**9))
    )
    assert one == other
    assert sorted(one.features["n"]) == list(range(200))


def test_lazy_views_are_sources(shard_set, tmp_path):
    view = mds.open([shard_set, shard_set], fields=["tokens", "id"]).shuffle(3)
    assert reshard(view, tmp_path / "a", executor=Inline()) == view
    options = {"shuffle": True, "seed": 0, "memory": 900, "executor": Inline()}
    assert reshard(view, tmp_path / "b", **options) == shuffled(view, 0)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.sweep
def test_a_worker_stays_within_its_memory(tmp_path, ragged):
    values = np.zeros(60_000_000, np.uint8)
    values = (
        mds.Ragged(values, np.arange(0, len(values) + 1, 500)) if ragged else values[:1_000_000]
    )
    mds.MultiDataSet(values).save(tmp_path / "in.mds", sync=False)
    with peak_bytes() as peak:
        reshard(
            tmp_path / "in.mds",
            tmp_path / "out",
            1,
            shuffle=True,
            memory=16 * 10**6,
            executor=Inline(),
        )
    assert peak() < 16 * 10**6


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_task_is_sent_only_its_own_inputs(tmp_path, shuffle):
    data = mds.MultiDataSet(np.zeros((200, 100)))
    shards = reshard(data, tmp_path / "in", 100)
    # The pickle of a merge has an entry for each shard, where that of one shard set has a list.
    for source, whole in ((data, data), (shards, mds.open([shards, data[:1]]))):
        executor = Inline()
        reshard(source, tmp_path / "out", 20, shuffle=shuffle, memory=30_000, executor=executor)
        assert max(map(len, executor.sent)) < len(pickle.dumps(whole)) / 5


def test_the_caller_does_not_hold_the_block_tables_of_its_inputs(tmp_path, tiny_blocks):
    mds.MultiDataSet(np.zeros((5000, 3))).save(tmp_path / "0.mds")
    held = []

    def stop(number):
        held.append(tracemalloc.get_traced_memory()[0])
        raise InterruptedError

    tracemalloc.start()
    with pytest.raises(InterruptedError):
        reshard([tmp_path / "0.mds"] * 40, tmp_path / "out", executor=Inline(stop))
    tracemalloc.stop()
    assert held[0] < 40 * 5000 * 4  # A block's checksum alone has 8 bytes.


def test_progress_rises_to_its_total(tmp_path):
    calls = []
    reshard(speech(40), tmp_path, shuffle=True, memory=4000, progress=lambda *c: calls.append(c))
    assert len(calls) > 3
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1]


def test_a_slow_first_task_does_not_idle_the_other_workers():
    last_ran = threading.Event()
    tasks = [lambda: last_ran.wait(60), *[int] * 500, last_ran.set]
    with ThreadPoolExecutor(2) as pool, to_runner(pool, memory=0)(tasks) as results:
        assert list(results) == [True, *[0] * 500, None]


def test_no_more_tasks_than_the_window_run_ahead_of_the_results():
    executor = Inline()
    results = results_in_order([int] * 20, executor=executor, window=3)
    assert [len(executor.sent) for _ in results] == [min(20, 3 + taken) for taken in range(20)]


def test_ctrl_c_stops_the_task_whose_result_was_awaited():
    class Interrupted(Future):
        def result(self):
            raise KeyboardInterrupt

    futures = [Interrupted(), Future()]
    executor, unsubmitted = Inline(), iter(futures)
    executor.submit = lambda task: next(unsubmitted)
    with pytest.raises(KeyboardInterrupt):
        next(results_in_order([int, int], executor=executor))
    assert all(future.cancelled() for future in futures)


def test_a_dead_worker_is_named_and_leaves_nothing(tmp_path):
    def die(number):
        if number == 1:
            raise BrokenExecutor

    with pytest.raises(mds.MdsError, match="a worker died"):
        reshard(numbers(9), tmp_path, executor=Inline(die))
    assert files(tmp_path) == []
