"""What `shuffle="blocks"` fetches of a remote set."""

import pickle
import re
import sys
from collections import deque
from itertools import islice

import numpy as np
import pytest

import mds
from mds.sampling.plans import source_orders
from mds.storage.binary.files import BinaryFile
from tests.support import flip, sampled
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


# A corpus and its settings at a thirty-second of their usual sizes.
BLOCK_BYTES, WINDOW_BYTES, STRIP_STEPS = 2048, 2 << 20, 1 << 15


def documents(count=25_000, seed=0, tokens=(200, 800)):
    random = np.random.RandomState(seed)
    offsets = np.cumsum([0, *random.randint(*tokens, count)])
    tokens = mds.Ragged(random.randint(50_000, size=offsets[-1]).astype(np.uint16), offsets)
    return mds.MultiDataSet({"tokens": tokens}, {"id": np.arange(count)})


def fetched(server, make, world_size, state=None, steps=None):
    """The bytes that all ranks fetch, each with its own memory, and the state that they end in."""
    server.sent = 0
    for rank in range(world_size):
        limits = mds.Limits(cache_bytes=4 * WINDOW_BYTES)
        feed = make(
            lambda name: mds.open(f"{server.url}/{name}", limits=limits),  # noqa: B023
            shuffle="blocks",
            window_bytes=WINDOW_BYTES,
            rank=rank,
            world_size=world_size,
        )
        if state:
            feed.load_state_dict(state)
        deque(islice(feed, steps), 0)
    return server.sent, feed.state_dict()


def packed(data):
    return data.packed("tokens", 512, overlong="split", strip_steps=STRIP_STEPS)


JOBS = {
    "plain": lambda at, **more: mds.Feed(at("a"), 64, **more),
    "packed": lambda at, **more: mds.Feed(packed(at("a")), 32, **more),
    "budget": lambda at, **more: mds.Feed(at("a"), max_tokens={"tokens": 16_384}, **more),
    "budget and buckets": lambda at, **more: mds.Feed(
        at("a"), max_tokens={"tokens": 16_384}, bucket_by="tokens", weigh_by="tokens", **more
    ),
    "mix": lambda at, **more: mds.Feed({"a": at("a"), "b": at("b")}, 64, **more),
    "part of packed": lambda at, **more: mds.Feed(
        packed(at("a")).split([0.99, 0.01])[0], 32, **more
    ),
    "saved packed": lambda at, **more: mds.Feed(at("packed"), 32, **more),
    "transform": lambda at, **more: mds.Feed(at("a"), 64, transform=unchanged, **more),
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    sets = {"a": documents(), "b": documents(6000, 1), "packed": packed(documents(9000))}
    for name, data in sets.items():
        data.save(folder / name, block_bytes=BLOCK_BYTES, sync=False)
    with web.server(folder) as running:
        yield running, {name: (folder / name).stat().st_size for name in sets}


@pytest.mark.parametrize("job", sampled(JOBS, every=7))
def test_eight_ranks_together_fetch_little_more_than_the_set(corpus, job, monkeypatch):
    monkeypatch.setattr("mds.storage.binary.manifest._TAIL_BYTES", 1024)
    server, sizes = corpus
    size = sizes["packed"] if job == "saved packed" else sizes["a"] + sizes["b"] * (job == "mix")
    # Each rank also reads the table of blocks, which is 32 times its usual share of the file.
    assert 0.98 * size < fetched(server, JOBS[job], 8)[0] < 1.25 * size


@pytest.mark.sweep
def test_a_resume_on_fewer_ranks_fetches_each_window_about_once(corpus):
    server, sizes = corpus
    _, state = fetched(server, JOBS["plain"], 8, steps=2)
    assert fetched(server, JOBS["plain"], 1, state)[0] < 1.25 * sizes["a"]


def short_documents():
    return documents(200_000, tokens=(100, 500))


USUAL_SIZES = {
    "many columns": (
        lambda: mds.MultiDataSet({f"c{n}": np.arange(10**6) for n in range(15)}),
        {"batch_size": 4096},
    ),
    "a wide table": (
        lambda: mds.MultiDataSet({f"c{n}": np.arange(400_000) for n in range(100)}),
        {"batch_size": 4096},
    ),
    "columns.zarr": (
        lambda: mds.MultiDataSet({f"c{n}": np.arange(3 * 10**6) for n in range(10)}),
        {"batch_size": 4096},
    ),
    "set.zarr": (lambda: documents(200_000), {"batch_size": 4096}),
    "short rows": (short_documents, {"max_tokens": {"tokens": 1 << 18}}),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", USUAL_SIZES)
def test_the_bound_holds_at_the_usual_sizes(server, tmp_path, name):
    make, options = USUAL_SIZES[name]
    (data := make()).save(tmp_path / name, sync=False)
    for rank in range(8):
        lazy = mds.open(f"{server.url}/{name}")
        deque(mds.Feed(lazy, shuffle="blocks", rank=rank, world_size=8, **options), 0)
    assert data.nbytes < server.sent < 1.25 * data.nbytes


@pytest.mark.sweep
@pytest.mark.filterwarnings("error::mds.MdsWarning")
def test_a_store_of_too_many_arrays_names_the_window_that_suits_it(server, tmp_path):
    data = mds.MultiDataSet({f"c{n}": np.arange(300_000) for n in range(30)})
    data.save(tmp_path / "set.zarr", sync=False)
    lazy = mds.open(f"{server.url}/set.zarr")
    with pytest.warns(mds.MdsWarning, match="more than their share") as caught:
        mds.Feed(lazy, 64, shuffle="blocks")
    window_bytes = int(re.search(r"window_bytes=(\d+)", str(caught[0].message))[1])
    mds.Feed(lazy, 64, shuffle="blocks", window_bytes=window_bytes)
    mds.Feed(mds.open(tmp_path / "set.zarr"), 64, shuffle="blocks")


@pytest.mark.sweep
def test_the_scattered_rest_of_a_window_is_fetched_once(server, tmp_path):
    data = mds.MultiDataSet({"x": np.zeros((60_000, 1000), np.uint8)})
    (feed := mds.Feed(data, 256, shuffle="blocks", rank=0, world_size=2)).skip(20)
    resumed = mds.Feed(opened(data, server, tmp_path), 256, shuffle="blocks")
    resumed.load_state_dict(feed.state_dict())
    deque(resumed, 0)
    assert server.sent < 1.1 * data.nbytes


def test_a_state_keeps_its_strips_in_a_copy_that_would_have_others(tmp_path):
    data = mds.MultiDataSet({"x": ROWS, "id": np.arange(len(ROWS))})
    data.save(tmp_path / "set.zarr", sync=False)
    feeds = [
        lambda each=each: mds.Feed(each, 8, shuffle="blocks", window_bytes=1 << 20)
        for each in (data, mds.open(tmp_path / "set.zarr"))
    ]
    assert list(feeds[0]()) != list(feeds[1]())
    for make, make_other in (feeds, feeds[::-1]):
        deque(islice(first := make(), 5), 0)
        (second := make_other()).load_state_dict(first.state_dict())
        assert list(second) == list(make())[5:]


def test_building_a_feed_opens_few_shards(server, tmp_path):
    mds.reshard(documents(20_000), tmp_path / "set", shards=40, sync=False)
    mds.Feed(mds.open(f"{server.url}/set"), 8, shuffle="blocks")
    assert len({path for path in server.requests if path.endswith(".mds")}) <= 8


def test_a_tiny_set_in_a_mix_is_not_shuffled_pass_by_pass(monkeypatch):
    calls, permuted = [], source_orders.permuted
    monkeypatch.setattr(source_orders, "permuted", lambda *a: calls.append(a) or permuted(*a))
    sets, weights = {"a": documents(3000), "b": documents(3)}, {"a": 1, "b": 1}
    next(iter(mds.Feed(sets, max_tokens={"tokens": 4096}, weights=weights, shuffle="blocks")))
    assert 0 < len(calls) < 10


@pytest.mark.parametrize(
    "options", [{"on_damage": "mask"}, {"last": "fill"}, {"with_rows": True}, None], ids=str
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, files are not mapped together")
def test_many_shards_keep_their_one_reader(tmp_path, monkeypatch, options):
    data = mds.reshard(documents(2000), tmp_path / "set", shards=50, sync=False)
    feed = (
        mds.Feed(data, 99, **options) if options else mds.Feed({"a": data, "b": documents(9)}, 99)
    )
    list(feed)
    monkeypatch.setattr(BinaryFile, "take", None)
    assert len(list(feed)) == 21


def test_damage_in_a_strip_costs_only_the_rows_of_its_block(server, tmp_path):
    lazy = opened(DENSE, server, tmp_path)
    flip(tmp_path / "set.mds", 1000)
    with pytest.warns(UserWarning, match="masks its rows"):
        batches = list(mds.Feed(lazy, 16, shuffle="blocks", on_damage="mask"))
    kept = [batch.features["x"][batch.features_masks["x"], 0] for batch in batches]
    assert sorted(np.concatenate(kept)) == list(range(2, 192))
