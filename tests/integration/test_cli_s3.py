"""The command against a real S3 server."""

import json

import pytest
import s3fs

import mds
from mds.cli import main
from tests.support import flip, speech


@pytest.fixture
def run(bucket):
    flags = [f"-S{key}={json.dumps(value)}" for key, value in bucket.options.items()]
    return lambda line: main([*line.split(), *flags])


def test_every_writer_reaches_a_bucket(run, bucket, tmp_path):
    url = bucket.url
    speech().save(tmp_path / "a.mds")
    assert run(f"convert {tmp_path}/a.mds -o {url}/a.zarr") == 0
    assert run(f"convert {tmp_path}/a.mds -o {url}/a.zarr") == 2
    assert run(f"split {url}/a.zarr --sizes 5,7 --no-shuffle -o {url}/p1.mds -o {url}/p2.zarr") == 0
    assert run(f"merge {url}/p* -o {url}/all.mds") == 0
    assert run(f"reshard {url}/all.mds -o {url}/shards --shards 2") == 0
    assert run(f"verify {url}/shards") == 0
    assert run(f"report {url}/shards -o {url}/page.html") == 0
    assert mds.load(f"{url}/shards", storage_options=bucket.options) == speech()
    assert b"<h2>Schema</h2>" in s3fs.S3FileSystem(**bucket.options).cat(f"{url}/page.html")


def test_a_failed_split_leaves_nothing_in_the_bucket(run, bucket, tmp_path, tiny_blocks):
    bad = tmp_path / "bad.mds"
    speech().save(bad)
    flip(bad, bad.read_bytes().index(speech().features["audio"][11].tobytes()))
    outputs = " ".join(f"-o {bucket.url}/{name}" for name in ("x.mds", "y.zarr", "z.zarr"))
    assert run(f"split {bad} --sizes 2,2,8 --no-shuffle {outputs}") == 1
    left = s3fs.S3FileSystem(skip_instance_cache=True, **bucket.options).find(
        bucket.url, detail=True
    )
    # SeaweedFS has real folders, and lists the emptied prefix as one.
    assert [name for name, entry in left.items() if entry["type"] != "directory"] == []
