"""What `shuffle="blocks"` fetches of a remote set."""

import pickle

import numpy as np
import pytest

import mds
from tests.support import flip
from tests.support.servers import web

# Three strips, of 32 blocks each.
ROWS = np.arange(192, dtype=np.int32).repeat(8192).reshape(192, -1)
DENSE = mds.MultiDataSet({"x": ROWS})
RAGGED = mds.MultiDataSet({"x": mds.Ragged.from_rows(list(ROWS[:, 2:]))})


@pytest.fixture
def server(tmp_path):
    with web.server(tmp_path) as running:
        yield running


def opened(data, server, folder):
    data.save(folder / "set.mds", sync=False)
    lazy = mds.open(f"{server.url}/set.mds")
    server.requests.clear()
    server.sent = 0
    return lazy


def unchanged(batch, rng):
    return batch


READERS = {
    "batches": lambda data: data.batches(16, shuffle="blocks", seed=0),
    "feed": lambda data: mds.Feed(data, 16, shuffle="blocks"),
    "batch by batch": lambda data: mds.Feed(data, 16, shuffle="blocks", transform=unchanged),
    "mixed": lambda data: mds.Feed(
        {"remote": data, "local": data[:8]}, 16, shuffle="blocks", transform=unchanged
    ),
    "pickled": lambda data: pickle.loads(
        pickle.dumps(mds.Feed(data, 16, shuffle="blocks", transform=unchanged))
    ),
}


@pytest.mark.parametrize("data", [DENSE, RAGGED], ids=["dense", "ragged"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_an_epoch_takes_few_requests_and_no_byte_twice(server, tmp_path, data, read):
    assert list(read(opened(data, server, tmp_path))) == list(read(data))
    assert len(server.requests) < 30
    assert server.sent < 1.1 * data.nbytes


def test_one_of_many_ranks_fetches_only_its_rows(server, tmp_path):
    feed = mds.Feed(opened(DENSE, server, tmp_path), 1, shuffle="blocks", rank=0, world_size=64)
    assert len(list(feed)) == 3
    assert server.sent <= 3 * 65536


def test_damage_in_a_strip_costs_only_the_rows_of_its_block(server, tmp_path):
    lazy = opened(DENSE, server, tmp_path)
    flip(tmp_path / "set.mds", 1000)
    with pytest.warns(UserWarning, match="masks its rows"):
        batches = list(mds.Feed(lazy, 16, shuffle="blocks", on_damage="mask"))
    kept = [batch.features["x"][batch.features_masks["x"], 0] for batch in batches]
    assert sorted(np.concatenate(kept)) == list(range(2, 192))
