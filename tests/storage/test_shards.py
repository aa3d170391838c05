import io
import json
import os
import pickle
import shutil
import subprocess

import pytest
from xxhash import xxh3_64_hexdigest

import mds
from tests.support import ROOT, WINDOWS, flip, python_command, quick_and_full, speech
from tests.support.damage.rivals import check_every_reshard_race
from tests.support.shards import Inline, files, numbers, reshard, shard_paths, shuffled

MANIFEST = "mds-shards.json"


def test_the_other_functions_take_the_folder(shard_set, tmp_path):
    assert mds.load(shard_set) == speech(12)
    assert pickle.loads(pickle.dumps(mds.open(shard_set))) == speech(12)
    assert mds.merge([shard_set, shard_set], out=tmp_path / "a.mds") == mds.merge([speech(12)] * 2)
    assert mds.open(shutil.move(shard_set, tmp_path / "moved")) == speech(12)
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


def test_a_missing_shard_is_named_when_it_is_touched(shard_set):
    shard_paths(shard_set)[1].unlink()
    data = mds.open(shard_set)
    assert data[:4] == speech(12)[:4]
    for read in (data.load, lambda: mds.verify(shard_set)):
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
def test_a_stale_or_swapped_shard_is_named(shard_set, tamper):
    tamper(shard_paths(shard_set))
    with pytest.raises(mds.CorruptFileError, match=r"00000\.mds: this shard is stale or swapped"):
        mds.load(shard_set)


def test_a_reader_never_mixes_two_sets(shard_set):
    data = mds.open(shard_set)
    first = data[:4]
    reshard(shard_set, shard_set, shuffle=True)
    assert WINDOWS or data[:4] == first
    for reader in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(mds.SourceChangedError, match="open it again"):
            reader[4:]


@quick_and_full(17)
def test_no_damage_to_the_manifest_changes_the_data(shard_set, stride):
    whole = (shard_set / MANIFEST).read_bytes()
    minor_version = whole.index(b"[1,0]") + 3
    for offset in set(range(0, len(whole) - 1, stride)) - {minor_version}:
        flipped = whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]
        for damaged in (flipped, whole[:offset]):
            (shard_set / MANIFEST).write_bytes(damaged)
            with pytest.raises(mds.CorruptFileError, match=MANIFEST):
                mds.open(shard_set)


def rewrite(shard_set, version=(1, 0), **changes):
    body = json.dumps(json.loads((shard_set / MANIFEST).read_text())["set"] | changes)
    digest = xxh3_64_hexdigest(body.encode())
    text = f'{{"mds_shards": {list(version)}, "checksum": "{digest}", "set": {body}}}'
    (shard_set / MANIFEST).write_text(text)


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
def test_a_manifest_that_breaks_a_rule_is_refused(shard_set, changes, error, words):
    rewrite(shard_set, **changes)
    with pytest.raises(error, match=words):
        mds.open(shard_set)


def test_optional_parts_are_skipped_and_limits_hold(shard_set):
    rewrite(shard_set, version=(1, 7), comment="from a later release")
    assert mds.open(shard_set) == speech(12)
    with pytest.raises(mds.LimitError, match="size of the manifest"):
        mds.open(shard_set, limits=mds.Limits(manifest_bytes=100))


@pytest.mark.sweep
def test_a_large_set_opens_from_its_manifest_alone(shard_set):
    rewrite(shard_set, shards=[[n, 10**6, "0" * 16, 0] for n in range(100_000)])
    assert len(mds.open(shard_set)) == 10**11


@pytest.mark.parametrize("task", [0, 3, -1])
def test_a_failed_job_leaves_the_folder_as_it_was(shard_set, tmp_path, task):
    options, counting = {"shuffle": True, "memory": 3000}, Inline()
    reshard(speech(30), tmp_path / "trial", executor=counting, **options)

    def fail(number):
        if number == task % len(counting.sent):
            raise OSError("the disk is full")

    before = files(shard_set)
    with pytest.raises(OSError, match="the disk is full"):
        reshard(speech(30), shard_set, executor=Inline(fail), **options)
    assert files(shard_set) == before
    assert mds.open(shard_set) == speech(12)


def kill_a_job(shard_set):
    code = """
        import os
        def die(done, total):
            if done > total * 0.6:
                os._exit(9)
        data = mds.MultiDataSet(np.arange(99))
        mds.reshard(data, sys.argv[1], shards=9, shuffle=True, memory=2000, progress=die)
    """
    assert subprocess.run(python_command(code, shard_set)).returncode == 9


def test_a_killed_job_leaves_the_earlier_set_and_the_next_cleans_up(shard_set):
    kill_a_job(shard_set)
    assert len(shard_paths(shard_set)) > 3
    assert mds.open(shard_set) == mds.open(shard_set / "**/*.mds") == speech(12)
    assert reshard(numbers(5), shard_set, 2) == numbers(5)
    assert len(files(shard_set)) == 4


def test_an_unfinished_job_never_opens_as_data(tmp_path):
    kill_a_job(tmp_path)
    paths = shard_paths(tmp_path)
    for name in (tmp_path, paths[0].parent, tmp_path / "*", tmp_path / "**/*.mds"):
        with pytest.raises(FileNotFoundError, match=r"unfinished shard set.*run it again"):
            mds.open(name)


def test_shards_whose_manifest_is_lost_can_be_listed_by_hand(shard_set):
    (shard_set / MANIFEST).unlink()
    assert reshard(shard_paths(shard_set), shard_set, executor=Inline()) == speech(12)


def test_a_damaged_spill_fails_the_job(tmp_path):
    for offset in (20, -20):

        def damage(number, offset=offset):
            for spill in tmp_path.glob("*/*.spill"):
                flip(spill, offset % spill.stat().st_size)

        with pytest.raises(mds.CorruptFileError, match="temporary file is damaged"):
            reshard(numbers(99), tmp_path, 1, shuffle=True, executor=Inline(damage))
        assert files(tmp_path) == []


@pytest.mark.filterwarnings("ignore:Ignoring .* does not list")
def test_files_that_are_not_ours_stay(shard_set):
    subfolder = shard_paths(shard_set)[0].parent
    (shard_set / "mds-shards-old").mkdir()
    theirs = [shard_set / "00000.mds", shard_set / ".a.tmp", shard_set / "mds-shards-old/00000.mds"]
    theirs += [subfolder / "notes.txt", subfolder / ".notes.tmp"]
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        assert reshard(shard_set, shard_set, 2) == speech(12)
    assert [path.read_text() for path in theirs] == ["mine"] * 5
    assert sorted(os.listdir(subfolder)) == [".notes.tmp", "notes.txt"]


@pytest.mark.filterwarnings("ignore:Ignoring .* does not list")
def test_a_job_does_not_read_its_own_output(tmp_path):
    speech(12).save(tmp_path / "a.mds")
    with pytest.raises(mds.SchemaError, match="out is, or would become, one of the sources"):
        reshard(tmp_path / "**/*.mds", tmp_path / "out")
    assert reshard(tmp_path / "*.mds", tmp_path / "out") == speech(12)
    assert reshard(tmp_path, tmp_path) == speech(12)
    assert mds.open(tmp_path / "a.mds") == speech(12)


@pytest.mark.parametrize("name", ["new.mds", "new.zarr"])
def test_no_set_is_saved_where_a_shard_set_would_hide_it(shard_set, name):
    before = files(shard_set)
    for write in (speech(2).save, mds.Writer) if name == "new.mds" else [speech(2).save]:
        with pytest.raises(mds.SchemaError, match=f"would not include {name}.*with mds.append"):
            write(shard_set / name)
    assert files(shard_set) == before
    assert len(mds.append(shard_set, speech(2), sync=False)) == 14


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
    mds.MultiDataSet([3]).save(copy := io.BytesIO())
    (tmp_path / "late.mds").write_bytes(copy.getvalue())
    with pytest.warns(UserWarning, match=r"^Ignoring late\.mds: .*json does not list it$"):
        assert len(mds.open(tmp_path)) == 2
    for name in ("a.mds", "b.mds"):
        (tmp_path / name).write_bytes(copy.getvalue())
    with pytest.warns(UserWarning, match=r"^Ignoring a\.mds and 2 other files: .* list them$"):
        mds.open(tmp_path)


def test_a_second_job_in_a_local_folder_is_refused(shard_set):
    def rival(number):
        with pytest.raises(BlockingIOError, match="another job is writing"):
            reshard(numbers(5), shard_set)

    assert reshard(numbers(9), shard_set, executor=Inline(rival)) == numbers(9)


def test_a_job_that_another_has_overtaken_does_not_commit(tmp_path):
    url = f"memory://{tmp_path.name}/set"
    executor = Inline(lambda number: number == 1 and reshard(numbers(5), url))
    with pytest.raises(mds.SourceChangedError, match="one job at a time"):
        reshard(numbers(9), url, executor=executor)
    assert mds.open(url) == numbers(5)


@quick_and_full(103, full=5)
def test_no_race_of_two_jobs_loses_the_set_where_there_are_no_locks(tmp_path, stride):
    check_every_reshard_race(f"memory://{tmp_path.name}/set", {}, stride)
