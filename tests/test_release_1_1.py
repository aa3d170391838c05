"""What users keep from release 1.1, besides the files in fixtures/v1_1."""

import json
import pickle
import sys
from itertools import islice

import pytest

import mds
from fixtures.release_1_1 import make, make_lazy, make_loaders
from tests.support import ids

FACTS = json.loads((make.FOLDER / "facts.json").read_text())
LAZY = json.loads((make.FOLDER / "lazy.json").read_text())
PICKLES = pickle.loads((make.FOLDER / "lazy.pickle").read_bytes())
LOADERS = pickle.loads(make_loaders.FILE.read_bytes())["plain"]
DATA = make.make_set()


def test_pickles_and_a_normalizers_state_load():
    things = pickle.loads((make.FOLDER / "things.pickle").read_bytes())
    scaled = make.things(DATA)["normalizer"](DATA)
    assert things["set"] == DATA
    assert (
        things["normalizer"](DATA) == mds.Normalizer.from_state(FACTS["normalizer"])(DATA) == scaled
    )


def test_the_fingerprint_and_seeded_orders_stay():
    assert DATA.fingerprint() == FACTS["fingerprint"]
    assert make.orders(DATA) == FACTS["orders"]


@pytest.mark.parametrize("name", make.FEEDS)
def test_a_feed_resumes_to_the_same_rows_crops_and_generators(name):
    kept = FACTS["feeds"][name]
    if make.FEEDS[name].get("shuffle") == "blocks":  # Its next epoch has the new order.
        fresh = make.feed(DATA, name, rank=1, world_size=2)
        fresh.set_epoch(1)
        assert make.rest(DATA, name, kept["state"]) == kept["rest"][: -len(fresh)] + list(fresh)
        return
    for state in (kept["state"], make.state_after_two_steps(DATA, name)):
        assert make.rest(DATA, name, state) == kept["rest"]


@pytest.fixture
def files(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the pickles find their files by way of /proc")
    with make_lazy.among_the_files(tmp_path):
        yield


@pytest.mark.parametrize("name", PICKLES["sets"])
def test_a_pickled_lazy_set_has_the_same_rows(files, name):
    assert pickle.loads(PICKLES["sets"][name]).fingerprint() == LAZY["fingerprints"][name]


@pytest.mark.parametrize("name", PICKLES["feeds"])
def test_a_pickled_feed_goes_on(files, name):
    kept, feed = LAZY["feeds"][name], pickle.loads(PICKLES["feeds"][name])
    again = pickle.dumps(feed)
    assert b"feeding" not in again
    for each in (feed, pickle.loads(again)):
        state = each.state_dict()
        assert (type(each), ids(each)) == (mds.Feed, kept["unpickled"])
        each.load_state_dict(state)
        assert ids(each) == kept["rest"]


@pytest.mark.parametrize("name", make_lazy.FEEDS)
def test_the_state_of_a_feed_s_loader_resumes_in_mid_epoch(files, name):
    kept, rest = LAZY["feeds"][name], []
    state = kept["state"]
    for steps in (2, None):  # A state that is saved on the way must go on alike.
        feed = make_lazy.feed(name, rank=1, world_size=2)
        feed.load_state_dict(state)
        rest += ids(islice(feed, steps))
        state = feed.state_dict()
    assert rest == kept["rest"]


def state_of_another_view():
    state = LAZY["feeds"]["plain"]["state"]
    source = state["sources"][""]
    return state | {"sources": {"": source | {"facts": source["facts"] | {"view": "0" * 16}}}}


def test_an_old_state_of_another_view_is_refused(files):
    state, data = state_of_another_view(), mds.open("shards")
    with pytest.raises(mds.SchemaError, match="are not those"):
        mds.Feed(data.shuffle(0), 4).load_state_dict(state)


def test_only_the_epoch_of_an_old_state_keeps_an_order_that_has_changed(files):
    feed = make_lazy.feed("budget, in order")
    feed.load_state_dict(LAZY["feeds"]["budget, in order"]["state"])
    rest, following = ([row for rows in ids(feed) for row in rows] for _ in range(2))
    assert (rest != sorted(rest), following) == (True, list(range(43)))


def test_an_old_state_is_accepted_on_a_view_that_has_since_been_flattened(files):
    state, data = state_of_another_view(), mds.open("shards")
    for seed in range(20):
        data = data.shuffle(seed).rename({})
    feed = mds.Feed(data, 4)
    feed.load_state_dict(state)
    assert len(list(feed)) < len(data) // 4


@pytest.mark.parametrize("name", LOADERS)
def test_a_pickled_iterator_or_subclass_goes_on(name):
    pickled, rows = LOADERS[name]
    assert make_loaders.rows_of(pickle.loads(pickled)) == rows
    assert make_loaders.rows_of(pickle.loads(pickle.dumps(pickle.loads(pickled)))) == rows


@pytest.mark.parametrize("option", [{"balance": "id"}, {"max_tokens": {"tokens": 99}}], ids=str)
def test_an_old_state_does_not_switch_an_option_off(option):
    feed = mds.Feed(mds.open(make_lazy.FILES / "set.mds"), 4, seed=3, **option)
    with pytest.raises(mds.SchemaError, match=f"{next(iter(option))} is None in the state"):
        feed.load_state_dict(LAZY["set loaders"]["shuffled"]["state"])
