"""What is particular to Zarr. The other modules run over both formats."""

import asyncio
import json
import os
import time

import fsspec
import numpy as np
import pytest
import tensorstore
import xarray
import zarr
import zarr.core.sync

import mds
from fixtures import make_v1
from mds.core.ragged import unnest
from tests.support import WINDOWS, quick_and_full, speech
from tests.support.damage import rivals

PORTABLE = {"M": np.int64, "m": np.int64, "V": np.uint16, "S": np.uint8}


@pytest.fixture(scope="module", autouse=True)
def zarrs_loop_stays_awake():
    """Under Wine, asyncio can miss a wake-up, and zarr-python would then wait for ever."""

    def tick():
        asyncio.get_running_loop().call_later(0.5, tick)

    async def start():
        tick()

    if WINDOWS:
        zarr.core.sync.sync(start())


def arrays_by_path(dataset):
    arrays = {}
    for name, field in dataset.fields.items():
        levels, items = unnest(field.values)
        arrays[name] = items.view(PORTABLE.get(items.dtype.kind, items.dtype))
        arrays |= {f"{name}.offsets.{level}": offsets for level, offsets in enumerate(levels)}
        if field.mask is not None:
            arrays[f"{name}.mask"] = field.mask
    return arrays


def with_zarr(path, name):
    return zarr.open_group(path, mode="r")[name][...]


def with_xarray(path, name):
    return xarray.open_zarr(path, consolidated=False)[name].values


def with_tensorstore(path, name):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / name)}}
    return tensorstore.open(spec, read=True).result().read().result()


@pytest.mark.filterwarnings("ignore:.*UTF32.*does not have a Zarr V3 specification")
@pytest.mark.parametrize("read", [with_zarr, with_xarray, with_tensorstore])
@pytest.mark.parametrize(
    ("make", "compression"),
    [(speech, None), (speech, "zstd"), (speech, "lz4")]
    + [(make_v1.SAVED[name], None) for name in ("dtypes", "ragged", "no-examples", "no-bytes")],
)
def test_other_libraries_read_our_stores(tmp_path, tiny_blocks, read, make, compression):
    make().save(tmp_path / "set.zarr", compression=compression, sync=False)
    for name, array in arrays_by_path(make()).items():
        if array.dtype.kind != "U" or read is not with_tensorstore:
            found = read(tmp_path / "set.zarr", name)
            assert (found.dtype, found.shape, found.tobytes()) == (
                array.dtype,
                array.shape,
                array.tobytes(),
            )


def test_names_are_never_paths(tmp_path):
    names = ["", "..", "../out", "zarr.json", "a/b", "Audio", "audio", "x" * 300, "_metadata"]
    dataset = mds.MultiDataSet({name: [number] for number, name in enumerate(names)}, metadata=[1])
    dataset.save(tmp_path / "set.zarr")
    assert mds.load(tmp_path / "set.zarr") == dataset
    assert os.listdir(tmp_path) == ["set.zarr"]
    assert with_zarr(tmp_path / "set.zarr", "audio").tolist() == [6]
    assert with_zarr(tmp_path / "set.zarr", "_field5").tolist() == [5]


def test_the_root_is_strict_json_and_survives_other_tools(tmp_path):
    dataset = speech().replace(attrs={"nan": float("nan"), "bytes": b"\xff"})
    dataset.save(path := tmp_path / "set.zarr")
    json.loads((path / "zarr.json").read_text(), parse_constant=pytest.fail)
    zarr.open_group(path, mode="r+").attrs["note"] = "added later"
    assert mds.load(path) == dataset


def plain_store(path, version):
    zarr.open_group(path, mode="w", zarr_format=version).create_array("x", data=np.ones(3))


def ours_with_more(path):
    speech().save(path)
    (path / "notes.txt").write_text("mine")


def ours_with_more_inside(path):
    speech().save(path)
    (path / "audio" / "notes.txt").write_text("mine")


def folder_of_photos(path):
    path.mkdir()
    (path / "photo.jpg").write_text("mine")


@pytest.mark.parametrize(
    "make",
    [
        folder_of_photos,
        ours_with_more,
        ours_with_more_inside,
        lambda p: plain_store(p, 2),
        lambda p: plain_store(p, 3),
        lambda p: p.write_text("mine"),
    ],
)
def test_what_is_not_ours_is_never_replaced(tmp_path, make):
    def everything():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    make(tmp_path / "set.zarr")
    before = everything()
    with pytest.raises(FileExistsError, match=r"set\.zarr is not replaced"):
        speech(2).save(tmp_path / "set.zarr")
    assert everything() == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_store_is_told_what_it_is(tmp_path, version):
    plain_store(tmp_path / "plain.zarr", version)
    with pytest.raises(mds.FormatError, match=r"plain\.zarr: a plain Zarr store.*read_arrays"):
        mds.load(tmp_path / "plain.zarr")


def test_a_newer_store_asks_for_an_upgrade(tmp_path):
    speech().save(path := tmp_path / "set.zarr")
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["mds"] = {"version": [2, 0], "manifest": "of another kind"}
    (path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(mds.UnsupportedVersionError, match="upgrade"):
        mds.open(path)


def test_a_store_left_aside_by_a_killed_save_is_still_found(tmp_path):
    speech().save(path := tmp_path / "set.zarr")
    path.rename(tmp_path / ".set.zarr.aside")
    for source in (path, tmp_path, tmp_path / "*.zarr"):
        assert mds.load(source) == speech()
    speech(2).save(path)
    assert os.listdir(tmp_path) == ["set.zarr"]


@quick_and_full(101, full=3)
def test_of_two_saves_to_one_prefix_one_is_there_whole(tmp_path, stride):
    rivals.check_every_zarr_race(f"memory://{tmp_path.name}", {}, stride)


def test_the_lease_of_another_machine_holds_until_it_is_old(tmp_path):
    url, store = f"memory://{tmp_path.name}/set.zarr", fsspec.filesystem("memory")
    marker = f"{url}/.lease.{'0' * 12}-{'0' * 8}-1.tmp"
    store.pipe(marker, b"%d" % time.time())
    with pytest.raises(BlockingIOError, match=r"another save is writing.*120 seconds"):
        speech().save(url)
    with pytest.raises(FileNotFoundError):
        mds.open(url)
    store.pipe(marker, b"%d" % (time.time() - 121))
    speech().save(url)
    assert mds.load(url) == speech()
    assert not store.glob(f"{url}/.*")


def test_a_save_that_was_paused_past_its_lease_stops(tmp_path, monkeypatch):
    def pause(done, total):
        monkeypatch.setattr("mds.storage.io.leases._VALID_SECONDS", 0)

    speech().save(url := f"memory://{tmp_path.name}/set.zarr")
    with pytest.raises(BlockingIOError, match="was paused or cut off"):
        speech(3).save(url, progress=pause)
    assert mds.load(url) == speech()


def test_what_a_file_manager_leaves_does_not_keep_a_store_from_being_replaced(tmp_path):
    speech().save(path := tmp_path / "set.zarr", sync=False)
    for name in ("._zarr.json", "._id", "id/._c.0", "id/.DS_Store", "Thumbs.db"):
        (path / name).write_bytes(b"\0\5\x16\7")
    speech(3).save(path, sync=False)
    assert mds.load(path) == speech(3)
