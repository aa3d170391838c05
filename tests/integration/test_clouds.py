"""The real drivers of Azure, Google Cloud and the Hugging Face Hub, against servers on loopback."""

import json
import re
import uuid
from contextlib import suppress

import numpy as np
import pytest

import mds
from tests.support import speech
from tests.support.places import Behaviour, Place
from tests.support.servers import clouds, hub, proxy

REPOSITORY = "hf://datasets/u/r"


@pytest.fixture(scope="module", params=["az", "gs"])
def store(request, tmp_path_factory):
    server = clouds.azurite if request.param == "az" else clouds.google
    with server(tmp_path_factory.mktemp(request.param), "tests") as options:
        yield request.param, options


@pytest.fixture
def place(store):
    protocol, options = store
    return Place(f"{protocol}://tests/{uuid.uuid4().hex}/{{}}", options)


class TestClouds(Behaviour):
    pass


def test_a_folder_of_partitions_is_imported(place):
    for number in (1, 2):
        part = mds.MultiDataSet({"x": [number]})
        mds.write_parquet(part, place.url(f"table/n={number}/0.parquet"), **place.options)
    for name in ("table", "table/*/*.parquet"):
        found = mds.read_table(place.url(name), out=place.url("out.mds"), **place.options)
        assert found == mds.MultiDataSet({"x": [1, 2], "n": [1, 2]})


def test_a_pinned_version_is_asked_for(place, store):
    """Neither emulator keeps versions, so this looks at the requests."""
    protocol, options = store
    query = {"az": "versionid=2024-01-01", "gs": "generation=17"}[protocol]
    url, port = place.write(speech(), "set.mds"), re.search(r"0\.1:(\d+)", str(options))[1]
    with proxy.relay(int(port)) as relay:
        relayed = json.loads(json.dumps(options).replace(f":{port}", f":{relay.port}"))
        with suppress(OSError):
            mds.load(f"{url}?{query}", storage_options=relayed)
    assert {query.encode() in each for each in relay.requests if b"set.mds?" in each} == {True}


@pytest.fixture
def served(tmp_path):
    with hub.server(tmp_path) as server:
        server.options = {"endpoint": server.url, "token": False}
        yield server


class TestHub(Behaviour):
    @pytest.fixture
    def place(self, served, tmp_path):
        return Place(f"{REPOSITORY}/{{}}", served.options, folder=tmp_path)


def test_the_calls_to_the_hub_do_not_grow_with_the_files(served, tmp_path):
    data = mds.MultiDataSet({"x": np.arange(40)})
    for row in range(40):
        mds.write_parquet(data[row], tmp_path / f"tables/{row}.parquet", sync=False)
        data[row].save(tmp_path / f"sets/{row}.mds", sync=False)
    mds.reshard(data, tmp_path / "shards", shards=40, sync=False)
    for read, paths in [
        (mds.read_table, f"{REPOSITORY}/tables/*.parquet"),
        (mds.read_table, f"{REPOSITORY}/tables"),
        (mds.read_table, [f"{REPOSITORY}/tables/{row}.parquet" for row in range(40)]),
        (mds.load, f"{REPOSITORY}/sets/*.mds"),
        (mds.load, f"{REPOSITORY}/sets"),
        (mds.load, [f"{REPOSITORY}/sets/{row}.mds" for row in range(40)]),
        (mds.load, f"{REPOSITORY}/shards"),
    ]:
        served.requests.clear()
        assert read(paths, storage_options=served.options) == data
        # Threads that open shards at once may each list their folder.
        assert 0 < len(served.requests) <= (20 if paths == f"{REPOSITORY}/shards" else 5)
