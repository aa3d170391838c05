"""Nothing destroys a good set, or stores a bad one in its place."""

import os
import subprocess

import fsspec
import numpy as np
import pytest

import mds
from tests.support import WINDOWS, posix_only, python_command, run_python, speech
from tests.support.damage.faults import intercepted


def append(data, path, mode="w"):
    with mds.Writer(path, mode) as writer:
        writer.append(data)


WRITES = {
    "save.mds": lambda data, path: data.save(path),
    "save.zarr": lambda data, path: data.save(path),
    "view.mds": lambda data, path: mds.open(data).shuffle(0).save(path),
    "merge.mds": lambda data, path: mds.merge([data, data], out=path),
    "writer.mds": append,
    "append.mds": lambda data, path: append(data, path, "a"),
    "shards": lambda data, path: mds.reshard(data, path, shards=2),
}


@pytest.fixture(params=WRITES)
def write(request):
    return WRITES[request.param]


@pytest.fixture
def target(tmp_path, request, write):
    """It holds a good set."""
    write(speech(), path := tmp_path / request.node.callspec.params["write"])
    return path


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("speaker", lambda data: data.labels["speaker"].put(3, 7)),
        ("tokens", lambda data: data.features["tokens"].offsets.put(0, 1)),
        ("tokens", lambda data: data.features["tokens"].offsets.put(5, 0)),
        ("tokens", lambda data: data.features["tokens"].offsets.put(-1, 99)),
        ("audio", lambda data: data.features["audio"].resize(12, 3, 5)),
    ],
)
def test_codes_offsets_and_shapes_that_were_changed_are_refused(write, target, field, change):
    before, data = mds.load(target), speech()
    change(data)
    with pytest.raises(
        mds.SchemaError, match=f"field '{field}' was changed after the set was made"
    ):
        write(data, target)
    assert mds.load(target) == before


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_values_that_change_during_a_save_give_a_sound_set(path, compression):
    values = np.random.RandomState(0).randint(256, size=(3000, 3000), dtype=np.uint8)

    def change_then(call, real, *arguments):
        np.add(values, 1, out=values)
        return real(*arguments)

    with intercepted(change_then):
        mds.MultiDataSet(values).save(path, compression=compression, sync=False)
    mds.verify(path)


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_offsets_that_change_during_a_save_give_an_error(path, step):
    speech().save(path)
    ragged = mds.Ragged(np.zeros(9 * step)[::step], [0, 3, 6, 9])
    data = mds.MultiDataSet({"first": [1, 2, 3], "rows": ragged})
    with pytest.raises(mds.SchemaError, match="offsets of field 'rows' changed while"):
        data.save(path, progress=lambda *_: ragged.offsets.put(1, 8))
    assert mds.load(path) == speech()


def test_codes_that_change_during_a_save_give_an_error(path):
    (data := speech()).save(path)
    with pytest.raises(mds.SchemaError, match="field 'speaker' was changed"):
        data.save(path, progress=lambda *_: data.labels["speaker"].put(5, 7))
    assert mds.load(path) == speech()


def test_a_read_only_target_is_respected(write, target):
    if WINDOWS and target.is_dir():
        pytest.skip("Windows has no read-only folders")
    before, mode = mds.load(target), target.stat().st_mode
    target.chmod(mode & ~0o222)
    with pytest.raises(PermissionError, match=f"read-only.*{target.name}"):
        write(speech(3), target)
    target.chmod(mode)
    assert mds.load(target) == before


def test_an_empty_list_replaces_nothing_and_is_not_verified(path, tmp_path):
    speech().save(path)
    mds.reshard(speech(), folder := tmp_path / "shards", shards=2)
    for attempt in (
        lambda: mds.merge([], out=path),
        lambda: mds.reshard(iter(()), folder, shards=2),
        lambda: mds.verify([]),
        lambda: mds.load([]).save(path),
        lambda: mds.merge(mds.open([]), out=path),
        lambda: mds.reshard(mds.open([]), folder, shards=2),
        lambda: mds.verify(mds.open([])),
    ):
        with pytest.raises(mds.SchemaError, match=r"sources? is empty"):
            attempt()
    assert mds.open(path) == mds.open(folder) == speech()
    assert len(mds.merge([], out=tmp_path / "new.mds")) == 0


@pytest.mark.parametrize("name", ["new/", "x.parquet", "x.NPZ", "x.csv", "x.jsonl", "x.mds.gz"])
@pytest.mark.parametrize("how", ["save.mds", "merge.mds", "writer.mds", "append.mds"])
def test_no_file_is_written_under_a_misleading_name(tmp_path, how, name):
    with pytest.raises((mds.SchemaError, IsADirectoryError), match=r"another format|is a folder"):
        WRITES[how](speech(), f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_a_name_that_is_asked_for_is_allowed(tmp_path):
    speech().save(f"{tmp_path}/store.zarr/")
    speech().save(tmp_path / "x.npz", format="mds")
    append(speech(), tmp_path / "x.npz", "a")
    assert [len(mds.open(tmp_path / name)) for name in ("store.zarr", "x.npz")] == [12, 24]


KILLED = """
    import os
    mds.MultiDataSet(np.zeros(10**6)).save(sys.argv[1], progress=lambda *_: os._exit(9))
"""


@pytest.mark.parametrize("name", ["set.mds", "set.zarr", "local://set.mds"])
def test_the_next_save_deletes_what_a_killed_one_left(tmp_path, name):
    scheme, separator, name = name.rpartition("://")
    target = f"{scheme}{separator}{tmp_path / name}"
    assert subprocess.run(python_command(KILLED, target)).returncode == 9
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    speech().save(target)
    assert os.listdir(tmp_path) == [name]


def test_a_save_leaves_alone_one_that_is_still_running(path):
    inner = []
    speech(5).save(path, progress=lambda *_: inner or inner.append(speech(2).save(path)))
    assert inner
    assert mds.load(path) == speech(5)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_saves_to_long_names_that_begin_alike_leave_each_other_alone(tmp_path, scheme):
    names = [f"{'librispeech-' * 5}{rank}.mds" for rank in range(2)]
    first, second = (f"{scheme}{tmp_path / name}" for name in names)
    inner = []
    speech(5).save(first, progress=lambda *_: inner or inner.append(speech(2).save(second)))
    assert (mds.load(first), mds.load(second)) == (speech(5), speech(2))
    assert sorted(os.listdir(tmp_path)) == names


@posix_only("links")
def test_a_staging_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/0123456789ab").write_text("mine")
    (tmp_path / ".set.mds.saving.tmp").symlink_to("theirs")
    speech().save(tmp_path / "set.mds")
    assert os.listdir(tmp_path / "theirs") == ["0123456789ab"]
    assert len(os.listdir(tmp_path)) == 3


def test_a_name_with_brackets_deletes_no_other_set(tmp_path, suffix):
    other, ours = (f"memory://{tmp_path.name}/{run}/a.{suffix}" for run in ("run1", "run[1]"))
    speech(3).save(other)
    for rows in (4, 5):
        speech(rows).save(ours)
    assert (mds.load(other), mds.load(ours)) == (speech(3), speech(5))
    assert not [name for name in fsspec.filesystem("memory").find(tmp_path.name) if ".tmp" in name]


@pytest.mark.parametrize("start", ["atexit.register(job)", "threading.Thread(target=late).start()"])
def test_saving_works_while_the_interpreter_shuts_down(tmp_path, start):
    code = f"""
        import atexit, threading
        def job():
            data = mds.MultiDataSet(np.ones((3000, 1000), np.float32))
            data.save("a.mds", sync=False)
            mds.open("a.mds").save("b.zarr", compression="zstd", sync=False)
            mds.reshard("b.zarr", "shards", shards=3, shuffle=True, sync=False)
            with mds.Writer("c.mds", compression="lz4", sync=False) as writer:
                for batch in mds.open("shards").batches(100):
                    writer.append(batch)
            data.save("memory://d.mds")
            print(mds.load("c.mds") == mds.load("memory://d.mds") == data)
        def late():
            threading.main_thread().join()
            job()
        {start}
    """
    assert run_python(code, cwd=tmp_path) == "True"


@pytest.mark.skipif(not WINDOWS, reason="needs drives")
def test_a_missing_drive_is_not_found(write, request):
    with pytest.raises(FileNotFoundError):
        write(speech(), f"Q:/folder/{request.node.callspec.params['write']}")
    with pytest.raises(FileNotFoundError):
        mds.open("Q:/folder/*.mds")
