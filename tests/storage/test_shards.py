import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import tempfile
import tracemalloc
from collections import Counter
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

import mds
from mds.distributed import shuffling
from tests.support import ROOT, flip, python_command, speech, strategies
from tests.support.rivals import check_every_race

MANIFEST = "mds-shards.json"


class Inline(Executor):
    """Runs each task from its pickle, as another machine would, after calling `before`."""

    def __init__(self, before=lambda number: None, times=1):
        self.before, self.times, self.sent = before, times, []

    def submit(self, task):
        self.sent.append(pickle.dumps(task))
        future = Future()
        try:
            self.before(len(self.sent) - 1)
            results = [pickle.loads(self.sent[-1])() for _ in range(self.times)]
            future.set_result(results[0])
        except Exception as error:
            future.set_exception(error)
        return future


def reshard(sources, folder, shards=3, **options):
    return mds.reshard(sources, folder, shards=shards, sync=False, **options)


def shuffled(data, seed):
    """The order that the spec gives."""
    return data[np.argsort(np.random.PCG64(seed).random_raw(len(data)))]


def shard_paths(folder):
    return sorted(Path(folder).glob("mds-shards-*/*.mds"))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def numbers(count):
    return mds.MultiDataSet({"n": np.arange(count)})


@pytest.fixture
def folder(tmp_path):
    """A shard set of `speech(12)`."""
    reshard(speech(12), tmp_path / "set")
    return tmp_path / "set"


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


def test_processes_and_repeated_tasks_give_the_same(folder, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for executor in (pool, Inline(times=2)):
            options = {"shuffle": True, "seed": 1, "memory": 2000, "executor": executor}
            assert reshard(folder, tmp_path / "out", **options) == shuffled(speech(12), 1)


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


def test_lazy_views_are_sources(folder, tmp_path):
    view = mds.open([folder, folder], fields=["tokens", "id"]).shuffle(3)
    assert reshard(view, tmp_path / "a", executor=Inline()) == view
    options = {"shuffle": True, "seed": 0, "memory": 900, "executor": Inline()}
    assert reshard(view, tmp_path / "b", **options) == shuffled(view, 0)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_worker_stays_within_its_memory(tmp_path, ragged):
    values = np.zeros(60_000_000, np.uint8)
    values = (
        mds.Ragged(values, np.arange(0, len(values) + 1, 500)) if ragged else values[:1_000_000]
    )
    mds.MultiDataSet(values).save(tmp_path / "in.mds", sync=False)
    tracemalloc.start()
    try:
        reshard(
            tmp_path / "in.mds",
            tmp_path / "out",
            1,
            shuffle=True,
            memory=16 * 10**6,
            executor=Inline(),
        )
        assert tracemalloc.get_traced_memory()[1] < 16 * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_task_is_sent_only_its_own_inputs(tmp_path, shuffle):
    data = mds.MultiDataSet(np.zeros((200, 100)))
    for source in (data, reshard(data, tmp_path / "in", 100)):
        executor = Inline()
        reshard(source, tmp_path / "out", 20, shuffle=shuffle, memory=30_000, executor=executor)
        assert max(map(len, executor.sent)) < len(pickle.dumps(source)) / 5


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


def test_the_other_functions_take_the_folder(folder, tmp_path):
    assert mds.load(folder) == speech(12)
    assert pickle.loads(pickle.dumps(mds.open(folder))) == speech(12)
    assert mds.merge([folder, folder], out=tmp_path / "a.mds") == mds.merge([speech(12)] * 2)
    assert mds.open(shutil.move(folder, tmp_path / "moved")) == speech(12)
    flip(shard_paths(tmp_path / "moved")[1], 70)
    with pytest.raises(mds.CorruptFileError, match=r"00001\.mds.*audio"):
        mds.verify(tmp_path / "moved")


def test_a_url_holds_a_shard_set(tmp_path):
    url = f"memory://{tmp_path.name}/set"
    reshard(speech(12), url)
    assert reshard(url, url, 2, shuffle=True, seed=2, memory=2000) == shuffled(speech(12), 2)
    assert mds.open(f"{url}/*/*.mds") == shuffled(speech(12), 2)


def test_the_fixture_reads():
    mds.verify(ROOT / "fixtures/v1/shards/speech")
    assert mds.open(ROOT / "fixtures/v1/shards/speech") == shuffled(speech(12), 0)


def test_a_missing_shard_is_named_when_it_is_touched(folder):
    shard_paths(folder)[1].unlink()
    data = mds.open(folder)
    assert data[:4] == speech(12)[:4]
    for read in (data.load, lambda: mds.verify(folder)):
        with pytest.raises(mds.CorruptFileError, match=r"00001\.mds: this shard is missing"):
            read()


def _append(paths):
    with mds.Writer(paths[0], "a") as writer:
        writer.append(speech(1))


@pytest.mark.parametrize(
    "tamper",
    [
        lambda paths: shutil.copy(paths[1], paths[0]),
        lambda paths: speech(4, first=1).save(paths[0]),
        _append,
    ],
)
def test_a_stale_or_swapped_shard_is_named(folder, tamper):
    tamper(shard_paths(folder))
    with pytest.raises(mds.CorruptFileError, match=r"00000\.mds: this shard is stale or swapped"):
        mds.load(folder)


def test_a_reader_never_mixes_two_sets(folder):
    data = mds.open(folder)
    first = data[:4]
    reshard(folder, folder, shuffle=True)
    assert data[:4] == first
    for reader in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(mds.SourceChangedError, match="open it again"):
            reader[4:]


def test_no_damage_to_the_manifest_changes_the_data(folder):
    whole = (folder / MANIFEST).read_bytes()
    minor_version = whole.index(b"[1,0]") + 3
    for offset in set(range(len(whole) - 1)) - {minor_version}:
        flipped = whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]
        for damaged in (flipped, whole[:offset]):
            (folder / MANIFEST).write_bytes(damaged)
            with pytest.raises(mds.CorruptFileError, match=MANIFEST):
                mds.open(folder)


def rewrite(folder, version=(1, 0), **changes):
    body = json.dumps(json.loads((folder / MANIFEST).read_text())["set"] | changes)
    digest = xxh3_64_hexdigest(body.encode())
    text = f'{{"mds_shards": {list(version)}, "checksum": "{digest}", "set": {body}}}'
    (folder / MANIFEST).write_text(text)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"version": (2, 0)}, mds.UnsupportedVersionError, "upgrade"),
        ({"requires": ["levitation"]}, mds.UnsupportedVersionError, "levitation"),
        ({"subfolder": "../other"}, mds.CorruptFileError, "foreign name"),
        ({"shards": []}, mds.CorruptFileError, "malformed"),
        ({"shards": [[0, 4, "", 0]] * 2}, mds.CorruptFileError, "listed twice"),
        ({"shards": [[0, 4, "", 1]]}, mds.CorruptFileError, "schema is missing"),
        ({"shards": [[0, 2**62, "", 0]]}, mds.LimitError, "number of examples"),
    ],
)
def test_a_manifest_that_breaks_a_rule_is_refused(folder, changes, error, words):
    rewrite(folder, **changes)
    with pytest.raises(error, match=words):
        mds.open(folder)


def test_optional_parts_are_skipped_and_limits_hold(folder):
    rewrite(folder, version=(1, 7), comment="from a later release")
    assert mds.open(folder) == speech(12)
    with pytest.raises(mds.LimitError, match="size of the manifest"):
        mds.open(folder, limits=mds.Limits(manifest_bytes=100))


def test_a_large_set_opens_from_its_manifest_alone(folder):
    rewrite(folder, shards=[[n, 10**6, "0" * 16, 0] for n in range(100_000)])
    assert len(mds.open(folder)) == 10**11


@pytest.mark.parametrize("task", [0, 3, -1])
def test_a_failed_job_leaves_the_folder_as_it_was(folder, tmp_path, task):
    options, counting = {"shuffle": True, "memory": 3000}, Inline()
    reshard(speech(30), tmp_path / "trial", executor=counting, **options)

    def fail(number):
        if number == task % len(counting.sent):
            raise OSError("the disk is full")

    before = files(folder)
    with pytest.raises(OSError, match="the disk is full"):
        reshard(speech(30), folder, executor=Inline(fail), **options)
    assert files(folder) == before
    assert mds.open(folder) == speech(12)


def kill_a_job(folder):
    code = """
        import os
        def die(done, total):
            if done > total * 0.6:
                os._exit(9)
        data = mds.MultiDataSet(np.arange(99))
        mds.reshard(data, sys.argv[1], shards=9, shuffle=True, memory=2000, progress=die)
    """
    assert subprocess.run(python_command(code, folder)).returncode == 9


def test_a_killed_job_leaves_the_earlier_set_and_the_next_cleans_up(folder):
    kill_a_job(folder)
    assert len(shard_paths(folder)) > 3
    assert mds.open(folder) == mds.open(folder / "**/*.mds") == speech(12)
    assert reshard(numbers(5), folder, 2) == numbers(5)
    assert len(files(folder)) == 4


def test_an_unfinished_job_never_opens_as_data(tmp_path):
    kill_a_job(tmp_path)
    paths = shard_paths(tmp_path)
    for name in (tmp_path, paths[0].parent, tmp_path / "*", tmp_path / "**/*.mds"):
        with pytest.raises(FileNotFoundError, match=r"unfinished shard set.*run it again"):
            mds.open(name)


def test_shards_whose_manifest_is_lost_can_be_listed_by_hand(folder):
    (folder / MANIFEST).unlink()
    assert reshard(shard_paths(folder), folder, executor=Inline()) == speech(12)


def test_a_damaged_spill_fails_the_job(tmp_path):
    for offset in (20, -20):

        def damage(number, offset=offset):
            for spill in tmp_path.glob("*/*.spill"):
                flip(spill, offset % spill.stat().st_size)

        with pytest.raises(mds.CorruptFileError, match="temporary file is damaged"):
            reshard(numbers(99), tmp_path, 1, shuffle=True, executor=Inline(damage))
        assert files(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*is a shard set, so")
def test_files_that_are_not_ours_stay(folder):
    subfolder = shard_paths(folder)[0].parent
    (folder / "mds-shards-old").mkdir()
    theirs = [folder / "00000.mds", folder / ".a.tmp", folder / "mds-shards-old/00000.mds"]
    theirs += [subfolder / "notes.txt", subfolder / ".notes.tmp"]
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        assert reshard(folder, folder, 2) == speech(12)
    assert [path.read_text() for path in theirs] == ["mine"] * 5
    assert sorted(os.listdir(subfolder)) == [".notes.tmp", "notes.txt"]


@pytest.mark.filterwarnings("ignore:.*is a shard set, so")
def test_a_job_does_not_read_its_own_output(tmp_path):
    speech(12).save(tmp_path / "a.mds")
    assert reshard(tmp_path / "**/*.mds", tmp_path / "out") == speech(12)
    with pytest.warns(UserWarning, match="out' is the output"):
        assert reshard(tmp_path / "**/*.mds", tmp_path / "out") == speech(12)
    assert reshard(tmp_path, tmp_path) == speech(12)
    assert mds.open(tmp_path / "a.mds") == speech(12)


def test_a_file_or_a_store_is_no_folder(path):
    speech(12).save(path)
    with pytest.raises(FileExistsError, match="folder of its own"):
        reshard(path, path)
    assert mds.open(path) == speech(12)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shards": 0}, mds.SchemaError, "shards must be"),
        ({"shards": 10**9}, mds.LimitError, "ask for fewer"),
        ({"memory": "1GB"}, mds.SchemaError, "memory must be"),
        ({"memory": 100, "shuffle": True}, mds.LimitError, "at least 375 bytes"),
        ({"seed": -1}, mds.SchemaError, "seed must be"),
        ({"executor": "dask"}, mds.SchemaError, "executor must be"),
        ({"compression": "gzip"}, mds.SchemaError, "compression must be"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        reshard(numbers(1000), tmp_path, **options)
    assert files(tmp_path) == []


def test_files_beside_a_shard_set_are_not_ignored_silently(tmp_path):
    mds.reshard(mds.MultiDataSet([1, 2]), tmp_path, shards=2)
    mds.MultiDataSet([3]).save(tmp_path / "late.mds")
    with pytest.warns(UserWarning, match=r"late\.mds"):
        assert len(mds.open(tmp_path)) == 2


def test_a_second_job_in_a_local_folder_is_refused(folder):
    def rival(number):
        with pytest.raises(BlockingIOError, match="another job is writing"):
            reshard(numbers(5), folder)

    assert reshard(numbers(9), folder, executor=Inline(rival)) == numbers(9)


def test_a_job_that_another_has_overtaken_does_not_commit(tmp_path):
    url = f"memory://{tmp_path.name}/set"
    executor = Inline(lambda number: number == 1 and reshard(numbers(5), url))
    with pytest.raises(mds.SourceChangedError, match="one job at a time"):
        reshard(numbers(9), url, executor=executor)
    assert mds.open(url) == numbers(5)


def test_no_race_of_two_jobs_loses_the_set_where_there_are_no_locks(tmp_path):
    check_every_race(f"memory://{tmp_path.name}/set", {}, stride=5)
