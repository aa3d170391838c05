"""No single damaged page loses a set. tests/integration/test_pages.py tries every page."""

import os
import shutil
import warnings

import numpy as np
import pytest
import zarr

import mds
from tests.support import flip, pages, speech
from tests.support.forge import saved
from tests.support.pages import each_page, recovered, rows

LARGE = rows(0, 1050)


@pytest.mark.parametrize("write", pages.FILES)
def test_each_page_that_holds_a_manifest(tmp_path, write):
    ends = write(tmp_path / "set.mds")
    pages.check_pages_of_file(tmp_path / "set.mds", ends, pages.near_a_manifest)


def test_the_first_schema_is_not_the_only_one(tmp_path):
    with mds.Writer(path := tmp_path / "set.mds", sync=False) as writer:
        for first in range(0, 1200, 20):
            writer.append(rows(first, 20))
            writer.commit()
    good, data = mds.load(path), path.read_bytes()
    assert data.count(b'{"requires"') == 2
    for offset in (data.index(b'{"requires"'), data.rindex(b'{"requires"')):
        flip(path, offset + 3)
        assert recovered(path, good) == set()
        flip(path, offset + 3)


def test_a_flipped_version_is_damage(tmp_path):
    LARGE.save(path := tmp_path / "set.mds")
    flip(path, 8, bit=1)
    assert recovered(path, LARGE) == set()


def test_a_spare_is_small_and_never_passes_for_the_end(tmp_path, monkeypatch):
    data = mds.MultiDataSet(np.zeros((5000, 1000), np.uint8))
    with_spare = saved(data)
    monkeypatch.setattr("mds.storage.binary.encoder.SPARE_FROM_BYTES", 10**9)
    assert 1 < len(with_spare) / len(saved(data)) < 1.005
    (tmp_path / "cut.mds").write_bytes(with_spare[: with_spare.index(b"MDSSPARE") + 8])
    with pytest.raises(mds.CorruptFileError, match="cut short"):
        mds.open(tmp_path / "cut.mds")
    assert str(mds.recover(tmp_path / "cut.mds", tmp_path / "out.mds")).endswith("lost none")


@pytest.mark.parametrize("name", ["set.mds", "set.zarr", "shards"])
def test_verify_reports_a_damaged_spare(tmp_path, name):
    path = tmp_path / name
    mds.reshard(LARGE, path, shards=2) if name == "shards" else LARGE.save(path)
    spare = {"set.zarr": path / "audio/c.00", "shards": path / ".mds-shards.json.spare.tmp"}
    flip(spare.get(name, path), path.read_bytes().index(b"MDSSPARE") if path.is_file() else 200)
    assert mds.load(path) == LARGE
    with pytest.raises(mds.CorruptFileError, match="though the data is whole"):
        mds.verify(path)


@pytest.mark.parametrize("name", ["set.zarr/zarr.json", "shards/mds-shards.json"])
def test_a_root_or_a_manifest_that_is_damaged_or_gone(tmp_path, name):
    file, good = tmp_path / name, LARGE.replace(attrs={"long": "x" * 5000})
    for data in (speech(), good):
        mds.reshard(data, file.parent, shards=3) if "shards" in name else data.save(file.parent)
    for _ in each_page(file):
        with pytest.raises(mds.CorruptFileError, match="mds recover"):
            mds.open(file.parent)
        assert recovered(file.parent, good) == set()
    for word in (b'"mds', b"1"):  # It then looks foreign, or newer.
        flip(file, offset := file.read_bytes().index(word) + len(word) - 1, bit=1)
        assert recovered(file.parent, good) == set()
        flip(file, offset, bit=1)
    file.unlink()
    with pytest.raises(mds.CorruptFileError, match=r"is missing.*mds recover"):
        mds.open(file.parent)
    assert recovered(file.parent, good) == set()


def test_other_zarr_readers_do_not_see_the_spare(tmp_path):
    mds.MultiDataSet({"x": np.zeros(200_000)}).save(tmp_path / "set.zarr")
    assert (tmp_path / "set.zarr/x/c.00").exists()
    with warnings.catch_warnings(action="error"):
        group = zarr.open_group(tmp_path / "set.zarr", mode="r")
        assert (list(group), group["x"][:].shape) == (["x"], (200_000,))


def test_a_spare_goes_with_its_set(tmp_path):
    mds.reshard(LARGE, tmp_path, shards=2)
    mds.reshard(speech(), tmp_path, shards=2)
    assert len(os.listdir(tmp_path)) == 2


def test_recover_from_a_shard_set_leaves_out_what_is_missing_swapped_or_damaged(tmp_path):
    mds.reshard(good := rows(0, 50), tmp_path, shards=5)
    shards = sorted(tmp_path.glob("*/*.mds"))
    shards[0].unlink()
    shutil.copy(shards[3], shards[2])
    flip(shards[4], 100)
    assert recovered(tmp_path, good) == {*range(10), *range(20, 30), *range(40, 50)}
