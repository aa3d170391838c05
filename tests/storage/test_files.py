"""Saving, loading and opening, in both formats."""

import io
import multiprocessing
import os
import pickle
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from mds.storage.read import blocks
from tests.support import WINDOWS, peak_bytes, posix_only, python_command, run_python, slow, speech
from tests.support.damage.forge import EditableFile, saved


def test_another_process_tells_an_absent_mask_from_a_real_minus_one(path):
    minus_one = np.array([-1], np.float32)
    MultiDataSet([minus_one, minus_one], features_masks=[None, minus_one]).save(path)
    masks = run_python("print(list(mds.load(sys.argv[1]).features_masks.values()))", path)
    assert masks == "[None, array([-1.], dtype=float32)]"


def test_nothing_of_an_earlier_save_remains(path):
    speech().save(path)
    MultiDataSet([1]).save(path)
    assert mds.load(path) == MultiDataSet([1])
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("compression", ["zstd", *slow(None, "lz4")])
def test_a_set_of_many_megabytes(path, compression):
    random = np.random.RandomState(0)
    lengths = random.randint(0, 3000, 4000)
    dataset = MultiDataSet(
        {
            "strided": random.randint(0, 9, (700, 4000)).T,
            "ragged": Ragged(
                random.randint(0, 9, lengths.sum(), np.int16), [0, *np.cumsum(lengths)]
            ),
        },
        metadata=list(range(4000)),
    )
    dataset.save(path, compression=compression, sync=False)
    lazy = mds.open(path, limits=mds.Limits(cache_bytes=1 << 20))
    assert mds.load(path) == lazy == dataset
    assert lazy.shuffle(1).load() == dataset.shuffle(1)
    assert lazy[123:3456] == dataset[123:3456]


def test_the_content_decides_the_format(tmp_path):
    speech().save(tmp_path / "folder.mds", format="zarr")
    speech().save(tmp_path / "file.zarr", format="mds")
    assert (tmp_path / "folder.mds").is_dir()
    assert (tmp_path / "file.zarr").is_file()
    assert mds.load(tmp_path) == mds.merge([speech(), speech()])


@pytest.mark.parametrize("option", [{"compression": "gzip"}, {"format": "npz"}])
def test_a_bad_option_is_refused_before_writing(path, option):
    with pytest.raises(mds.SchemaError, match=next(iter(option))):
        speech().save(path, **option)
    assert not path.exists()


@posix_only("links and modes")
def test_a_save_follows_a_link_and_keeps_permissions(path):
    speech(1).save(path)
    path.chmod(0o700)
    link = path.with_stem("link")
    link.symlink_to(path)
    speech(2).save(link)
    assert (link.is_symlink(), len(mds.open(path)), path.stat().st_mode & 0o777) == (True, 2, 0o700)


def test_loaded_arrays_are_writable_and_their_own(path):
    speech().save(path)
    lazy = mds.open(path)
    for read in (lambda: lazy[[0, 1]], lambda: lazy[:2], lazy.load):
        read().features["audio"][:] = -1
        read().features["tokens"].values[:] = -1
    assert lazy == speech()


class Trickle(io.RawIOBase):
    """Moves three bytes at a time, and cannot seek."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def write(self, data):
        return self.inner.write(data[:3])

    def readinto(self, out):
        return self.inner.readinto(memoryview(out)[:3])


def test_file_objects_are_left_open_and_may_be_slow():
    speech().save(out := Trickle())
    source = Trickle(out.inner.getvalue())
    assert mds.load(source) == speech()
    assert (out.closed, source.closed) == (False, False)


def test_a_file_object_is_read_from_where_it_stands():
    stream = io.BytesIO(b"prefix" + saved(speech()))
    stream.seek(6)
    assert mds.open(stream)[[3, 1]] == speech()[[3, 1]]
    stream.seek(0, os.SEEK_END)
    with pytest.raises(mds.CorruptFileError, match="rewind"):
        mds.load(stream)
    with pytest.raises(TypeError, match="'wb'"):
        speech().save(io.StringIO())


@pytest.mark.parametrize(
    "ends",
    [
        ("sys.stdin.buffer", "sys.stdout.buffer"),
        pytest.param(
            ("'/dev/stdin'", "'/dev/stdout'"), marks=[posix_only("/dev"), pytest.mark.sweep]
        ),
    ],
)
def test_pipes(ends):
    command = python_command("mds.load({})[::2].save({})".format(*ends))
    done = subprocess.run(command, input=saved(speech()), capture_output=True, check=True)
    assert done.stdout == saved(speech()[::2])


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"\x05\0\0\0" * 20, "MosaicML"),
        (b"PK\x03\x04", "read_arrays"),
        (b"\x89MDS\n\x1a\n\0", "text mode"),
    ],
)
def test_a_foreign_file_is_told_what_it_is(tmp_path, start, words):
    (tmp_path / "a.mds").write_bytes(start)
    with pytest.raises(mds.FormatError, match=rf"a\.mds.*{words}"):
        mds.open(tmp_path / "a.mds")


def test_lazy_arrays_and_views(path):
    dataset = speech()
    dataset.save(path)
    with mds.open(path) as lazy:
        audio, real = lazy.features["audio"], dataset.features["audio"]
        assert (audio.shape, audio.dtype, len(audio)) == (real.shape, real.dtype, 12)
        for index in (
            3,
            slice(2, 9, 3),
            [4, -1],
            (2, 1),
            (slice(3), 0),
            ([1, 2], [0, 1]),
            (..., 0),
        ):
            assert np.array_equal(audio[index], real[index])
        assert np.array_equal(audio, real)
        assert lazy.features["tokens"][3].tolist() == [3, 4, 5]
        assert lazy.features["tokens"].lengths.tolist() == [0, 1, 2, 3] * 3
        assert (lazy.metadata[7], lazy.features_masks["tokens"]) == ({"utt": "u7"}, None)
        view = lazy.shuffle(1).select(slice(2, 9)).sample(4, seed=2)
        assert isinstance(view, mds.LazyDataSet)
        assert view == dataset.shuffle(1)[2:9].sample(4, seed=2)
        assert lazy.as_list() == dataset.as_list()
        assert list(mds.open(path, fields=["id", "audio"]).fields) == ["audio", "id"]
        with pytest.raises(mds.SchemaError, match="no field 'typo'"):
            mds.open(path, fields=["typo"])


def test_nothing_is_read_before_it_is_asked_for_and_each_block_is_checked_once(
    path, tiny_blocks, monkeypatch
):
    speech().save(path, compression=None if path.suffix == ".mds" else "zstd")
    checked = []
    check = blocks.BlockReader.check
    monkeypatch.setattr(
        blocks.BlockReader,
        "check",
        lambda store, some, data: (checked.extend(some), check(store, some, data)),
    )
    lazy = mds.open(path).shuffle(0)
    assert "audio" in repr(lazy)
    assert len(lazy.metadata) == 12
    assert not checked
    for _ in range(2):
        lazy.as_list()
    assert len(checked) == len(set(checked)) > 12


def test_saving_a_view_over_its_own_source(path):
    speech().save(path)
    mds.open(path).shuffle(3).save(path)
    assert mds.load(path) == speech().shuffle(3)


def test_a_reader_keeps_its_snapshot_or_says_that_it_cannot(path):
    speech().save(path)
    lazy = mds.open(path)
    pickled = pickle.dumps(lazy)
    speech(first=50).save(path)
    if path.is_file() and not WINDOWS:
        assert lazy == speech()
        lazy.close()
    for stale in (lazy, pickle.loads(pickled)):
        with pytest.raises(mds.SourceChangedError, match=path.name):
            stale[[0, 1]]


def test_a_pickle_holds_absolute_paths_and_no_data(path, monkeypatch):
    speech(5000).save(path)
    monkeypatch.chdir(path.parent)
    lazy = mds.open(path.name).select([7, 3])
    lazy.load()
    pickled = pickle.dumps(lazy)
    monkeypatch.chdir("/")
    assert len(pickled) < 2500
    assert pickle.loads(pickled) == speech(5000)[[7, 3]]


def ids(lazy, rows):
    return lazy[rows].labels["id"].tolist()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize(
    "workers", ["threads", pytest.param("fork", marks=posix_only("fork")), *slow("spawn")]
)
def test_workers(path, workers, tiny_blocks):
    speech(60).save(path, compression="zstd", sync=False)
    lazy = mds.open(path)
    lazy[0]
    orders = [np.random.RandomState(seed).permutation(60).tolist() for seed in range(8)]
    pool = (
        ThreadPoolExecutor(4)
        if workers == "threads"
        else ProcessPoolExecutor(2, multiprocessing.get_context(workers))
    )
    with pool:
        assert list(pool.map(ids, [lazy] * 8, orders)) == orders


@posix_only("rlimits")
@pytest.mark.parametrize(
    ("count", "limit"), [(100, 64), pytest.param(2000, 1024, marks=pytest.mark.sweep)]
)
def test_more_shards_than_the_limit_on_open_files(tmp_path, count, limit):
    for number in range(count):
        (tmp_path / f"{number}.mds").write_bytes(saved(MultiDataSet([number])))
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
        lazy = mds.open(sys.argv[1])
        backwards = lazy[np.arange({count})[::-1]].features[0]
        merged = mds.merge(sys.argv[1], out=sys.argv[1] + "/out/all.mds", sync=False)
        print(backwards.tolist() == list(range({count}))[::-1], merged == lazy)
    """
    assert run_python(code, tmp_path) == "True True"


@pytest.mark.sweep
def test_converting_and_merging_never_hold_the_set(path, tmp_path):
    row = np.arange(2**14, dtype=np.float64)
    huge = MultiDataSet(np.broadcast_to(row, (1536, len(row))))  # 200 MB, and strided.
    other = tmp_path / ("other.zarr" if path.suffix == ".mds" else "other.mds")
    with peak_bytes() as peak:
        huge.save(path, sync=False)
    assert peak() < 64 << 20
    with peak_bytes() as peak:
        mds.merge([path], out=other, sync=False)
    assert peak() < 64 << 20
    assert mds.open(other).fingerprint() == mds.open(path).fingerprint()


@pytest.mark.parametrize(
    "limit",
    [
        {"fields": 3},
        {"rank": 2},
        {"nesting": 0},
        {"block_bytes": 100},
        {"manifest_bytes": 99},
        {"examples": 11},
        {"load_bytes": 1000},
    ],
    ids=str,
)
def test_limits_can_be_lowered(path, limit):
    speech().save(path)
    with pytest.raises(mds.LimitError, match=rf"{path.name}.*mds\.Limits\({next(iter(limit))}="):
        mds.load(path, limits=mds.Limits(**limit))


def test_what_could_not_be_read_is_not_written(path):
    with pytest.raises(mds.LimitError, match="one row of field 'features_0'"):
        MultiDataSet(np.broadcast_to(np.float64(0), (1, 2**28))).save(path)


def test_progress_rises_to_its_total(path, tmp_path):
    dataset = MultiDataSet([np.zeros((3000, 500)), Field(Ragged.from_rows([[1]] * 3000))])
    for work in (
        lambda progress: dataset.save(path, progress=progress, sync=False),
        lambda progress: mds.load(path, progress=progress),
        lambda progress: mds.verify(path, progress=progress),
        lambda progress: mds.merge([path], out=tmp_path / "out.mds", sync=False, progress=progress),
    ):
        calls = []
        work(lambda *call, calls=calls: calls.append(call))
        assert len(calls) > 2
        assert calls == sorted(calls)
        assert calls[-1][0] == calls[-1][1] == calls[0][1]


def test_importing_loads_nothing_heavy():
    heavy = {"zarr", "numcodecs", "fsspec", "typer", "rich", "torch", "ray", "ml_dtypes", "pyarrow"}
    assert not heavy & set(run_python("mds.load, mds.Writer; print(*sys.modules)").split())


def test_urls(suffix, tmp_path):
    folder = f"memory://{tmp_path.name}"
    for dataset in (speech(3), speech()):
        dataset.save(f"{folder}/set.{suffix}")
    lazy = mds.open(f"{folder}/set.{suffix}")
    assert lazy.shuffle(0).load() == mds.load(folder).shuffle(0) == speech().shuffle(0)
    stale = mds.open(f"{folder}/*.{suffix}")
    speech(first=1).save(f"{folder}/set.{suffix}")
    with pytest.raises(mds.SourceChangedError):
        stale.load()
    speech().save(f"file://{tmp_path}/set.{suffix}")
    assert mds.load(tmp_path) == speech()


def test_lazy_arrays_compare_and_build_as_arrays_do(path):
    speech().save(path)
    lazy = mds.open(path)
    assert np.flatnonzero(lazy.labels["speaker"] == 1).tolist() == [1, 4, 7, 10]
    features = {"audio": lazy.fields["audio"], "tokens": lazy.features["tokens"]}
    assert speech().replace(features=features).shuffle(0) == speech().shuffle(0)


def test_a_stream_that_would_block_is_an_error():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with (
        open(reading, "rb"),
        open(writing, "wb", buffering=0) as pipe,
        pytest.raises(BlockingIOError),
    ):
        MultiDataSet(np.arange(10**6)).save(pipe)


def test_a_name_of_another_format_is_refused(tmp_path):
    with pytest.raises(mds.SchemaError, match="named as another format"):
        speech().save(tmp_path / "set.npz")
    speech().save(tmp_path / "set.npz", format="mds")
    assert mds.load(tmp_path / "set.npz") == speech()


def test_a_system_that_takes_a_few_bytes_at_a_time(path, monkeypatch):
    def write_some(descriptor, pieces, offset):
        descriptor.seek(offset)
        return descriptor.write(b"".join(pieces)[:70_001])

    monkeypatch.setattr("mds.storage.io.syscalls._write_some", write_some)
    data = MultiDataSet([np.arange(30_000) + number for number in range(12)])
    data.save(path)
    assert mds.load(path) == data


def largest_block(target):
    files = [target] if target.is_file() else target.rglob("*.mds")
    return max(EditableFile(file.read_bytes()).blocks["decoded"].max() for file in files)


def test_block_bytes_reaches_every_writer(tmp_path):
    def append(out, **options):
        with mds.Writer(out, **options) as writer:
            writer.append(mds.open(source))

    (data := MultiDataSet(np.ones((100, 100), np.uint8))).save(source := tmp_path / "in.mds")
    for number, write in enumerate(
        [
            data.save,
            append,
            lambda out, **options: mds.merge(source, out=out, **options),
            lambda out, **options: mds.recover(source, out, **options),
            lambda out, **options: mds.reshard(source, out, shards=2, **options),
            lambda out, **options: mds.from_table(dict(data.features), out=out, **options),
        ]
    ):
        write(out := tmp_path / str(number), block_bytes=250)
        assert (largest_block(out), mds.load(out)) == (200, data)
    with pytest.raises(mds.SchemaError, match=r"only \.mds files have a block size"):
        data.save(tmp_path / "set.zarr", block_bytes=250)
