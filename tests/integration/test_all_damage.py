"""Every bit of the larger fixtures flipped, and every page of a large set destroyed, in turn."""

import pytest

import mds
from tests.support.damage import pages
from tests.support.damage.flips import check_every_flip_and_cut


@pytest.mark.parametrize("name", ["zstd", "lz4", "ragged", "metadata", "parts", "appended"])
def test_every_flip_and_cut_of_a_file(tmp_path, name):
    check_every_flip_and_cut(name, tmp_path)


@pytest.mark.parametrize("write", pages.FILES)
def test_every_page_of_a_file(tmp_path, write):
    pages.check_pages_of_file(tmp_path / "set.mds", write(tmp_path / "set.mds"))


def test_every_page_of_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr("mds.storage.zarr.writer.CHUNK_BYTES", 50_000)
    (good := pages.rows(0, 1050)).save(path := tmp_path / "set.zarr")
    for file in filter(lambda each: each.is_file(), sorted(path.rglob("*"))):
        for _ in pages.each_page(file):
            lost = pages.recovered(path, good)
            if file.name in ("zarr.json", "c.00"):
                assert not lost
            elif file.parent.name == "audio":
                assert len(lost) <= 50_000 // 960


def test_every_page_of_a_shard_set(tmp_path):
    mds.reshard(good := pages.rows(0, 1050), tmp_path, shards=3)
    for file in filter(lambda each: each.is_file(), sorted(tmp_path.rglob("*"))):
        for _ in pages.each_page(file):
            assert len(pages.recovered(tmp_path, good)) <= (350 if file.suffix == ".mds" else 0)
