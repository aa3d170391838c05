"""Every place where users keep data, but S3, which is in tests/integration/test_s3.py."""

import gc
import threading

import fsspec
import numpy as np
import pytest

import mds
from tests.support import slow
from tests.support.places import WIDE, Behaviour, Place, zipped
from tests.support.servers import drivers, web

KINDS = [
    *("path", "memory"),
    *slow("file", "local", "plain", "ahead", "zip"),
    *slow("http", "simplecache::http", "filecache::memory"),
]


@pytest.fixture(params=KINDS)
def place(request, tmp_path):
    (folder := tmp_path / "the place").mkdir()
    cache = {"cache_storage": str(tmp_path / "cache")}
    with web.server(folder) as server:
        server.for_folder = 404
        served = {"folder": folder, "has_globs": False}
        yield {
            "path": Place(f"{folder}/{{}}"),
            "file": Place(f"{folder.as_uri()}/{{}}"),
            "local": Place(f"local://{folder}/{{}}"),
            "memory": Place(f"memory://{tmp_path.name}/{{}}"),
            "plain": Place(f"plain://host{folder}/{{}}"),
            "ahead": Place(f"ahead://host{folder}/{{}}"),
            "zip": zipped(folder),
            "http": Place(f"{server.url}/{{}}", **served),
            "simplecache::http": Place(f"simplecache::{server.url}/{{}}", cache, **served),
            "filecache::memory": Place(
                f"filecache::memory://{tmp_path.name}/{{}}", {"filecache": cache}
            ),
        }[request.param]


class TestEveryPlace(Behaviour):
    pass


def test_a_driver_that_reads_ahead_fetches_only_what_is_asked_for(tmp_path):
    mds.open([WIDE] * 6).save(url := f"ahead://host{tmp_path}/set.mds")
    lazy = mds.open(url)
    lazy[0]
    drivers.ReadAhead.fetched.clear()
    assert lazy[[5, 45, 85]] == WIDE[[5, 5, 5]]
    assert sum(drivers.ReadAhead.fetched) == 3 * 65536


def test_a_save_is_one_commit_of_equal_parts_and_a_failed_one_is_none(tmp_path, monkeypatch):
    def stop(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("mds.storage.io.remote.uploads.PART_BYTES", 300_000)
    data, url = mds.open([WIDE] * 4), f"ahead://host{tmp_path}/set.mds"
    drivers.ReadAhead.commits.clear()
    with pytest.raises(KeyboardInterrupt):
        data.save(url, progress=stop)
    gc.collect()
    drivers.ReadAhead.parts.clear()
    data.save(url)
    assert drivers.ReadAhead.commits == [f"{tmp_path}/set.mds"]
    assert set(drivers.ReadAhead.parts[:-1]) == {300_000}
    assert not fsspec.filesystem("ahead", host="host").transaction.files


def test_a_block_cache_is_left_to_fsspec(tmp_path):
    WIDE.save(tmp_path / "set.mds")
    url, options = f"blockcache::ahead://host{tmp_path}/set.mds", {"cache_storage": f"{tmp_path}/c"}
    assert mds.load(url, storage_options=options) == WIDE


def test_a_percent_sign_in_a_file_url_is_written_as_its_code(tmp_path):
    WIDE.save(f"{tmp_path.as_uri()}/top%2541.mds")
    assert mds.load(tmp_path / "top%41.mds") == WIDE


def test_a_chain_may_end_in_a_plain_path(tmp_path):
    zipped(tmp_path / "files").write(WIDE, "set.mds")
    assert mds.load(f"zip://set.mds::{tmp_path}/files.zip") == WIDE


@pytest.mark.parametrize(
    "write",
    [
        lambda url: WIDE.save(f"{url}.mds"),
        lambda url: WIDE.save(url, format="zarr"),
        lambda url: mds.reshard(WIDE, url, shards=2),
        lambda url: mds.append(url, WIDE),
        WIDE.commit,
        mds.prune,
    ],
)
def test_a_name_is_not_cut_at_a_question_mark(write, tmp_path):
    with pytest.raises(mds.SchemaError, match="has a query") as refusal:
        write(f"memory://{tmp_path.name}/run?key=TOKEN")
    assert "TOKEN" not in str(refusal.value)
    assert not fsspec.filesystem("memory").find(tmp_path.name)


def test_a_driver_that_cuts_names_at_a_question_mark_never_reaches_another_set(tmp_path):
    mds.reshard(WIDE, tmp_path / "run", shards=2)
    mds.reshard(WIDE[:3], tmp_path / "run1", shards=2)
    folder = f"plain://host{tmp_path}"
    assert mds.load(f"{folder}/run?") == WIDE[:3]
    for name in ("run?3.mds", "run?3/set.mds", "run?3.zarr"):
        with pytest.raises(FileNotFoundError, match=r"name with '\?'"):
            WIDE[:1].save(f"{folder}/{name}")
    assert mds.load(tmp_path / "run") == WIDE


def test_a_pattern_at_the_top_of_an_archive(tmp_path):
    place = zipped(tmp_path / "files")
    for number in range(2):
        place.write(mds.MultiDataSet([number]), f"{number}.mds")
    assert place.open("*.mds") == place.open("") == mds.MultiDataSet([0, 1])


def test_no_thread_outlives_a_load(tmp_path):
    mds.MultiDataSet(np.zeros((4000, 1000))).save(tmp_path / "set.mds", sync=False)
    before = set(threading.enumerate())
    mds.load(tmp_path / "set.mds")
    assert set(threading.enumerate()) <= before
